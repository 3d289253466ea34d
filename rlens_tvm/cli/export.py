"""python -m rlens_tvm.export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli import running as flags


def export(
    model: Annotated[Path, Argument(help="A .onnx or .pt2 file, or a tuned kernel's folder.")],
    cpp_class: Annotated[str, Option(metavar="NS::NAME", help="The class to generate.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the header and the library.")],
    budget: Annotated[
        float | None,
        Option(metavar="SECONDS", help="For the whole model; 120. With 0, only the store is used."),
    ] = None,
    input: flags.Inputs = None,
    output: flags.Outputs = None,
    shape: flags.Shapes = None,
    policy: flags.Policy = "learned",
    target: flags.Target = "llvm",
    tracker: flags.Tracker = None,
    key: flags.Keys = None,
    db: Annotated[Path | None, Option(metavar="FILE", help="rlens-out/trials.db.")] = None,
    threads: flags.Threads = 1,
    seed: flags.Seed = 0,
    timeout: flags.Timeout = 60.0,
    wait: flags.Wait = 60.0,
    winograd: flags.Winograd = True,
    as_json: flags.Json = False,
) -> int:
    """Make a model or a tuned kernel into a C++ class and a static library."""
    given = {name: value for name, value in locals().items() if name != "as_json"}
    from rlens_tvm.tuning.suite import models_among

    models_among([model])
    from rlens_tvm.models.exporting import export_cpp
    from rlens_tvm.views.tables import print_export

    export = export_cpp(**given)
    if as_json:
        flags.print_json(export.to_json())
    else:
        print_export(export)
    return 0
