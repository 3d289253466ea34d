"""Displays, frames and the report."""

import base64
import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from support import ROOT, refusal, run_command

import rlens_tvm
from rlens_tvm.backends.catalog import parse_schedule
from rlens_tvm.backends.cpu.listing import hot_loops
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.targets import parse_target
from rlens_tvm.ir.decisions import STOCK
from rlens_tvm.ir.loop_code import Line, LiveRange, LoopCode
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.store import database
from rlens_tvm.store.database import Store
from rlens_tvm.store.report import write_report

SPEC, OVERFULL = "matmul:M=48,N=128,K=64,const=1", "gemm:mr=12,nv=4"
HOSTILE = (
    "</td><script>document.title='owned'</script><img src=x onerror=alert(1)> $\\frac{$ &\x01名"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def figures(self):
        """The words in each."""
        images = (link.partition(",")[2] for link in self.links if link.startswith("data:"))
        return [" ".join(ElementTree.fromstring(base64.b64decode(i)).itertext()) for i in images]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    out = tmp_path_factory.mktemp("views")
    flags = {"schedule": OVERFULL, "trials": 5, "policy": "random", "seed": 3, "quiet": True}
    return rlens_tvm.autotune([SPEC], out=out, **flags), out / "trials.db"


@pytest.fixture(scope="module")
def hostile_report(tuned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    with closing(Store(tuned[1])) as source, closing(Store(folder / "a.db")) as store:
        ((_, key, trials, result),) = source.runs()
        key = replace(key, workload=HOSTILE, device_key=HOSTILE, cpu=HOSTILE, policy=HOSTILE)
        device = {**result.device, "key": HOSTILE, "cpu": HOSTILE}
        result.loops["stock"]["lines"][0][0] = HOSTILE
        named = replace(result, workload=HOSTILE, device=device, notes=[HOSTILE], schedule=HOSTILE)
        for run in (store.run(key), store.run(replace(key, seed=9))):
            for trial in trials:
                store.add_trial(run, trial)
        store.add_result(store.run(key), named)
    assert run_command("report", folder, "--db", "a.db", "--out", "a.html").returncode == 0
    return folder / "a.html"


def test_ranges_follow_values_round_the_loop():
    lines = [
        Line("reload", ["reload"], ["slot 1"], ["b"]),
        Line("multiply-add", [], ["b", "sum"], ["sum"]),
        Line("load", [], [], ["b"]),
        Line("spill", ["spill"], ["b"], ["slot 1"]),
    ]
    loop = LoopCode("vector", 3, ["idle", "sum"], lines)
    assert set(loop.ranges()) == {
        *(LiveRange("idle", -1, 4), LiveRange("sum", -1, 4)),
        *(LiveRange("b", 0, 1), LiveRange("b", 2, 3)),
        *(LiveRange("slot 1", -1, 0), LiveRange("slot 1", 3, 4)),
    }
    assert loop.pressure() == ([3, 2, 3, 2], [0, 0, 0, 1])


@pytest.mark.parametrize("cpu", ["x86-avx2", "x86-avx512", "raspberry-pi-5"])
@pytest.mark.parametrize(("schedule", "spills"), [("gemm:mr=4,nv=2", False), (OVERFULL, True)])
def test_a_listing_agrees_with_the_assembly_and_the_counts(builder, cpu, schedule, spills):
    target = offline_target(parse_target(cpu), builder.llc)
    lowered = builder.lower(parse_workload(SPEC), target, parse_schedule(schedule))
    loop = LoopCode.from_json(hot_loops(builder.llc, lowered, STOCK)["stock"])
    counts = builder.emit(lowered).hot.hot_loop
    assert len(loop.lines) == counts.instructions
    assert (loop.count("spill"), loop.count("reload")) == (counts.spills, counts.reloads)
    held, spilled = loop.pressure()
    assert 8 <= min(held) <= max(held) <= loop.limit == target.registers
    assert any(spilled) == spills
    for line in loop.lines:
        named = set(re.findall(r"(?:mm|\b[vqds])(\d+)", line.text))
        used = {re.sub(r"\D", "", p) for p in line.reads + line.writes if "slot" not in p}
        assert line.text
        assert named == used, line


def test_a_result_shows_itself(tuned):
    (result,) = tuned[0]
    page = Page(result._repr_html_())
    gains, search, registers = page.figures
    assert "hints, over stock LLVM" in gains
    assert "Speed against pressure" in search
    assert "live on the stack" in registers
    assert SPEC in page.text
    assert result.loops["stock"]["lines"][0][0] in page.text
    assert len(Page(tuned[0]._repr_html_()).figures) == 1
    for plot in (result.plot_gains, result.plot_search, result.plot_registers):
        assert "<svg" in plot()._repr_svg_()
    assert "loops" not in json.dumps(result.to_json())


def test_an_untimed_result_shows_no_figures(tmp_path):
    result = rlens_tvm.Result(
        status="failed", workload=SPEC, threads=1, target={}, device={"key": "k", "cpu": None}
    )
    assert Page(result._repr_html_()).figures == []
    assert result.trials_frame().empty
    for plot in (result.plot_search, result.plot_registers):
        with pytest.raises(rlens_tvm.InputError, match="to draw"):
            plot()


def test_a_replay_shows_stock_and_hinted_code_side_by_side():
    trial = rlens_tvm.measure(SPEC, schedule=OVERFULL, hints={"allocator": "basic"})
    assert isinstance(trial, rlens_tvm.Measurement)
    assert trial.loops["stock"]["lines"] != trial.loops["hinted"]["lines"]
    page = Page(trial._repr_html_())
    assert re.search(r"stock, \d+ instructions.*hinted, \d+ instructions", page.text, re.S)
    assert re.search(r"stock: \d+ spills.*hinted: \d+ spills", page.figures[0], re.S)


def test_frames_hold_what_was_measured(tuned):
    (result,), frame = tuned[0], rlens_tvm.load_trials(tuned[1])
    (row,) = tuned[0].to_frame().itertuples()
    assert (row.workload, row.gflops, row.hints_gain) == (
        *(SPEC, result.gflops, result.speedup["hints"]),
    )
    assert frame[result.trials_frame().columns].equals(result.trials_frame())
    assert list(frame.trial) == [1, 2, 3, 4, 5]
    assert (set(frame.seed), set(frame.search_policy)) == ({3}, {"random"})
    stock, hinted = frame.iloc[0], frame.iloc[1:].dropna(subset="speedup")
    assert stock.llvm.startswith("23.")
    assert stock.device.startswith("127.0.0.1:")
    assert min(s["seconds"] for s in stock.samples) <= stock.seconds
    assert list(hinted.over_default) == pytest.approx(list(hinted.speedup * stock.speedup))


def test_the_pressure_model_can_be_asked():
    frame = rlens_tvm.predict_pressure(SPEC, ["gemm:mr=4,nv=2", OVERFULL], target="x86-avx2")
    assert list(frame.predicted_to_spill) == [False, True]
    assert frame.predicted_pressure[0] < frame.limit[0] == 16 < frame.predicted_pressure[1]
    with pytest.raises(rlens_tvm.InputError, match="cannot compute"):
        rlens_tvm.predict_pressure(SPEC, "winograd")


def test_a_report_is_one_file_in_which_names_stay_text(hostile_report):
    page = Page(hostile_report.read_text("utf-8"))
    assert "script" not in page.tags
    assert all(link.startswith(("data:image/svg+xml;", "#run-")) for link in page.links)
    assert page.text.count(HOSTILE) == 14
    assert "Runs with no result" in page.text
    assert len(page.figures) == 4
    assert "</td><script>" in page.figures[0]


@pytest.mark.long
def test_a_browser_draws_the_report_and_runs_nothing(hostile_report, browser):
    facts = (
        "page.title, page.scripts.length, ...[...page.images].map(own => own.naturalWidth > 500)"
    )
    assert browser(hostile_report, facts) == "rlens_tvm: a.db,0,true,true,true,true"


def test_a_report_of_the_first_store_format_and_of_an_empty_store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((ROOT / "tests/formats/store-1.sql").read_text())
    Store(tmp_path / "empty.db").close()
    for name, words in (("old", "Speed-ups with their intervals"), ("empty", "holds 0 results")):
        run_command("report", tmp_path, "--db", f"{name}.db", "--out", "new/page.html")
        assert words in (tmp_path / "new/page.html").read_text("utf-8")
    assert rlens_tvm.load_trials(tmp_path / "empty.db").empty


def test_a_report_refuses_bad_input_and_loses_nothing(tuned, tmp_path):
    shutil.copy(tuned[1], tmp_path / "a.db")
    (tmp_path / "notes.txt").write_text("no database" * 99)
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection, connection:
        connection.execute("UPDATE trials SET rounds = '[[1' WHERE id = 1")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for db, out, cause in (
        ("none.db", "a.html", "there is no store"),
        ("notes.txt", "a.html", "not a database"),
        ("a.db", "a.html", "cannot use 'a.db' as a store"),
        ("a.db", "a.db", "must end in .html"),
    ):
        assert cause in refusal(run_command("report", tmp_path, "--db", db, "--out", out))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_report_of_a_large_store_reads_no_samples_and_stays_small(tuned, tmp_path, monkeypatch):
    shutil.copy(tuned[1], db := tmp_path / "a.db")
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("CREATE TEMP TABLE copy AS SELECT * FROM trials")
        connection.execute("UPDATE copy SET id = NULL")
        for _ in range(999):
            connection.execute("INSERT INTO trials SELECT * FROM copy")
    monkeypatch.delattr(database, "Round")
    write_report(db, page := tmp_path / "a.html")
    assert "5,000 trials" in page.read_text("utf-8")
    assert page.stat().st_size < 1_000_000
