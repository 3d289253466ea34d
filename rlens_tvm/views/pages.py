"""HTML for notebooks and reports. It has no scripts, fetches nothing, and escapes all text."""

import base64
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from rlens_tvm.ir.loop_code import LoopCode
from rlens_tvm.ir.records import TRAINING, StoredRun
from rlens_tvm.ir.result import chip, is_tensor_code, without_noise
from rlens_tvm.ir.timing import Trial, over_default
from rlens_tvm.views import cells, plots, study, study_plots

MAX_DRAWN = 8  # runs with figures on one page, at up to a second each; tables list them all
MAX_GAINS = 50  # rows in the figure of speed-ups


def read_loops(loops: Mapping[str, Any]) -> dict[str, LoopCode]:
    return {name: LoopCode.from_json(loop) for name, loop in loops.items()}


def search_figure(trials: Sequence[Trial], loops: Mapping[str, Any]) -> plots.Figure | None:
    if not any(over_default(trials)):
        return None
    stock = read_loops(loops).get("stock")
    return plots.search(trials, stock.limit if stock and stock.bank == "vector" else None)


def report_page(
    name: str,
    runs: Sequence[StoredRun],
    iterations: Sequence[study.Row] = (),
    scores: Sequence[study.Row] = (),
) -> str:
    """A study comes first, and then the newest runs."""
    finished = [run._replace(result=without_noise(run.result)) for run in runs[::-1] if run.result]
    # A learning curve stands for the timings that training took.
    shown = (run for run in runs[::-1] if not (iterations and run.key.policy == TRAINING))
    others = [run for run in shown if run.trials and not run.result]
    counts = {
        "result": len(finished),
        "trial": sum(len(run.trials) for run in runs),
        "training run": len(study.grouped(iterations, "exp_name", "settings", "seed")),
        "score": len(scores),
    }
    held = [f"{count:,} {what}{'s' * (count != 1)}" for what, count in counts.items() if count]
    return render(
        "report.html",
        name=name,
        held=" and ".join(filter(None, (", ".join(held[:-1]), *held[-1:]))) or "0 results",
        finished=finished,
        others=others,
        results=[run.result for run in finished],
        training=study.grouped(iterations, "exp_name", "reward", "settings"),
        scores=study.grouped(study.labelled(scores), "cpu"),
    )


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlens_tvm.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(cells=cells, plots=plots, MAX_DRAWN=MAX_DRAWN, MAX_GAINS=MAX_GAINS)
    environment.globals.update(chip=chip, read_loops=read_loops, search_figure=search_figure)
    environment.globals.update(study=study, study_plots=study_plots)
    environment.tests["tensor_code"] = is_tensor_code
    environment.filters |= {"address": _address, "breakable": _breakable, "from_json": json.loads}
    return environment


def _breakable(spec: str) -> Markup:
    return Markup(",<wbr>").join(spec.split(","))  # it escapes the parts


def _address(figure: plots.Figure) -> str:
    """As an image, an SVG can neither run a script nor clash with another's ids."""
    return "data:image/svg+xml;base64," + base64.b64encode(figure._repr_svg_().encode()).decode()
