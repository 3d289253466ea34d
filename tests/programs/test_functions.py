"""C, C++ and LLVM IR functions as workloads."""

import re

import numpy as np
import pytest
from support import json_lines, refusal, run_command, run_tune

import rlens_tvm
from rlens_tvm import InputError
from rlens_tvm.config.suites import read_entries
from rlens_tvm.farm.request import Effort
from rlens_tvm.ir.decisions import STOCK
from rlens_tvm.ir.timing import Timing
from rlens_tvm.store.report import write_report

# It traps on any value that an earlier call has left behind.
BODY = """(unsigned *data, long count, unsigned step) {
  for (long i = 0; i < count; i++) {
    if (data[i] >= 100) __builtin_trap();
    data[i] = data[i] * step + 100;
  }
}
"""
SOURCES = {
    "bump.c": f"void bump{BODY}int other(void) {{ return 1; }}",
    "bump.cc": f"#include <vector>\nnamespace n {{ void bump{BODY} }}",
}
CONFIG = """[[kernel]]
src = "bump.c"
function = "bump"
args = [{dtype = "uint32", shape = [500], role = "inout", below = 100},
        {dtype = "int64", value = 500}, {dtype = "uint32", value = 3}]
"""
QUICK = Effort(rounds=2, seconds=0.005)


@pytest.fixture
def write(tmp_path):
    def write(*changes, **files):
        config = CONFIG
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            config = config.replace(old, new)
        for name, text in (SOURCES | {"k.toml": config}).items():
            (tmp_path / name).write_text(text)
        for suffix, text in files.items():
            (tmp_path / f"bump.{suffix}").write_text(text)
        return tmp_path / "k.toml"

    return write


@pytest.mark.parametrize(
    "changes",
    [(), pytest.param(("bump.c", "bump.cc", '"bump"', '"n::bump"'), marks=pytest.mark.long)],
)
def test_a_function_that_works_in_place_is_tuned_and_loaded(write, tmp_path, changes):
    (row,) = json_lines(run_tune(tmp_path, write(*changes), "--trials=3", "--json"))
    assert (row["status"], row["measured"], row["gflops"]) == ("ok", True, None)
    assert not [note for note in row["notes"] if "failed" in note]
    memory = np.arange(1000, dtype=np.uint32) % 100
    rlens_tvm.load(row["artifact"])(memory[::2])
    assert memory[:4].tolist() == [100, 1, 106, 3]
    write_report(tmp_path / "rlens-out/trials.db", page := tmp_path / "report.html")
    text = re.sub(r'src="[^"]*"', "", page.read_text())
    assert re.findall("Schedule|schedule gain|hint gain|GFLOP|fastest library", text) == [
        "hint gain"
    ]


def test_buffers_are_reset_only_because_the_role_says_so(shop, write):
    outcomes = [
        shop.subject(*read_entries([write(*changes)])).time(STOCK, QUICK)
        for changes in [(), ('"inout", below = 100', '"out"')]
    ]
    assert isinstance(outcomes[0], Timing)
    assert outcomes[1].fault.value == "crashed"


@pytest.mark.long
@pytest.mark.parametrize("suffix", ["ll", "bc"])
def test_llvm_ir_is_a_source_too(shop, write, tmp_path, suffix):
    config = write("bump.c", f"bump.{suffix}")
    form = "-S" if suffix == "ll" else "-c"
    assert run_command("compile", tmp_path, "bump.c", "-emit-llvm", form).returncode == 0
    assert isinstance(shop.subject(*read_entries([config])).time(STOCK, QUICK), Timing)
    if suffix == "bc":
        (tmp_path / "bump.bc").write_bytes((tmp_path / "bump.bc").read_bytes()[:600])
        assert "cut short" in refusal(run_tune(tmp_path, config))


@pytest.mark.long
def test_a_misspelt_function_lists_the_others(write, tmp_path):
    line = refusal(run_tune(tmp_path, write('"bump"', '"bumb"')))
    assert line.endswith("exports no function 'bumb'; it has bump, other")


@pytest.mark.long
def test_ir_for_another_triple_is_refused(write, tmp_path):
    config = write("bump.c", "bump.ll", ll='target triple = "riscv64-unknown-linux-gnu"')
    assert "is for riscv64" in refusal(run_tune(tmp_path, config))


@pytest.mark.parametrize(
    ("changes", "source", "cause"),
    [
        (('"int64"', '"float32"'), None, "argument 2 of 'bump' is int64, but args gives float32"),
        ((', {dtype = "uint32", value = 3}', ""), None, "takes 3 arguments, not 2"),
        (('"inout"', '"in"'), None, "no result to check"),
        ((), "void bump( {", "cannot compile.*error:"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(shop, write, changes, source, cause):
    config = write(*changes, **({"c": source} if source else {}))
    with pytest.raises(InputError, match=cause):
        shop.subject(*read_entries([config])).build(STOCK)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("data[count + 64] = step;", "crashed"),
        ("data[-1] = step;", "outside"),
        ("void exit(int); exit(0);", "exit"),
        ("int missing(void); data[0] = missing();", "missing"),
    ],
)
def test_a_function_that_misbehaves_fails_with_its_reason(shop, write, body, cause):
    config = write(c=f"void bump(unsigned *data, long count, unsigned step) {{ {body} }}")
    assert cause in shop.subject(*read_entries([config])).time(STOCK, QUICK).reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (("function", "fnction"), "unknown key 'fnction'.*function"),
        (("uint32", "uint33"), "args 1 dtype: unknown dtype"),
        (("value = 3", "value = -3"), "-3 is not a value of uint32"),
        (("[500]", "[0]"), "shape 1"),
        (("bump.c", "absent.c"), "no source file"),
        (("[[kernel]]", "[[kernel"), "line 1"),
    ],
)
def test_a_bad_config_names_its_cause(write, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_entries([write(*changes)])


def test_a_config_as_people_save_it(write):
    clean = read_entries([write()])
    config = write("kernel", "Kernel", "src", " SRC", '"inout"', '" InOut"', "uint32", "UINT32")
    config.write_bytes(b"\xef\xbb\xbf\r\n" + config.read_bytes().replace(b"\n", b" \r\n"))
    assert read_entries([config]) == clean


def test_measure_replays_a_trial(shop):
    subject = shop.tile()
    spec, schedule = str(subject.runner.workload), str(subject.schedule)
    hints = {
        "functions": {subject.function: {"switches": {"greedy-reverse-local-assignment": "true"}}}
    }
    trial = rlens_tvm.measure(spec, schedule=schedule, hints=hints)
    assert (trial.status, trial.schedule) == ("timed", schedule)
    assert trial.interval[0] <= trial.speedup <= trial.interval[1]
    assert trial.code["spills"] > 0 < trial.stock_code["spills"]
    assert rlens_tvm.measure(spec, schedule=schedule).status == "tie"
    with pytest.raises(InputError, match="form of a result's"):
        rlens_tvm.measure(spec, hints={"ranges": 1})
