import json
import shutil

import numpy as np
import pytest
from support import ROOT

import rlens_tvm
from rlens_tvm.farm.harness import Harness
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ops.user_schedule import UserSchedule
from rlens_tvm.ops.work_folder import RECORDS, WORKLOADS, best_records
from rlens_tvm.runtime.kernel import Kernel

SOFTMAX = """
from tvm import s_tir, te, topi

def schedule(target):
    x = te.placeholder((70, 128), name="x")
    s = s_tir.Schedule(te.create_prim_func([x, topi.nn.softmax(x)]))
    rows, columns = s.get_loops(s.get_sblock("T_softmax_exp"))
    s.parallel(rows)
    s.vectorize(s.split(columns, [None, 16])[1])
    return s
"""


def test_the_example_is_tuned_and_runs_on_any_arrays_and_threads(tmp_path):
    result = rlens_tvm.autotune(ROOT / "schedules/own_matmul.py", trials=5, out=tmp_path)
    assert (result.status, result.trials, result.library) == ("ok", 5, None)
    assert result.gflops == pytest.approx(2 * 240 * 480 * 256 / result.seconds / 1e9)
    random = np.random.default_rng(0)
    a = random.standard_normal(240 * 256 + 1, np.float32)[1:].reshape(240, 256)
    b = random.standard_normal(256 * 480 + 3, np.float32)[3:].reshape(256, 480)
    for threads in (1, 4):
        kernel = rlens_tvm.load(result.artifact, threads=threads)
        np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-3)


def test_a_schedule_with_stages_and_a_large_buffer(shop, tmp_path):
    (tmp_path / "softmax.py").write_text(SOFTMAX)
    workload = shop.builder.inspect(UserSchedule(str(tmp_path / "softmax.py")), shop.target)
    binary = shop.builder.emit(
        shop.builder.lower(workload, shop.target, Schedule("own", ()))
    ).binary
    assert binary.layout.scratch_bytes >= 70 * 128 * 4
    (expected,) = shop.builder.expect(workload, 0)
    assert isinstance(Harness(shop.pool, workload, 3, 30).check(binary, expected), str)

    (tmp_path / "softmax.so").write_bytes(binary.library)
    kernel = Kernel("softmax", workload.tensors, tmp_path / "softmax.so", binary.layout, 3)
    x = np.random.default_rng(0).standard_normal((70, 128), np.float32)
    np.testing.assert_allclose(kernel(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)

    (tmp_path / "softmax.py").write_text(SOFTMAX.replace("16]", "8]"))
    assert shop.builder.inspect(workload, shop.target).fingerprint != workload.fingerprint


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", r"no function schedule\(target\)"),
        ("def schedule(target): return 3", "returned int"),
        ("def schedule(target): raise KeyError('my mistake')", "my mistake"),
        ("def schedule(:", "syntax"),
        ("import os; os._exit(1)", "died"),
        (SOFTMAX.replace('name="x"', '"float64", "x"'), "x is not a float32 or float16 buffer"),
    ],
    ids=["missing", "returns", "raises", "syntax", "exits", "type"],
)
def test_a_bad_schedule_file_names_its_cause(shop, tmp_path, source, cause):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(rlens_tvm.InputError, match=cause):
        shop.builder.inspect(UserSchedule(str(tmp_path / "mine.py")), shop.target)


@pytest.fixture
def work(tmp_path):
    """A work directory, and the one record in it."""
    folder = shutil.copytree(ROOT / "tests/metaschedule", tmp_path / "my work")
    return folder, json.loads((folder / RECORDS).read_text())[1]


def test_a_work_directory_gives_each_tasks_fastest_schedule(work, tmp_path, capfd):
    folder, (trace, _, target, arguments) = work
    unscheduled = [[], []]
    records = [(0, unscheduled, 2, "llvm"), (0, trace, 1, "llvm"), (0, unscheduled, 0.5, "cuda")]
    records += [(1, unscheduled, 1e10, "llvm"), (2, unscheduled, 1, "llvm")]
    lines = [json.dumps([n, [t, [s], target | {"kind": k}, arguments]]) for n, t, s, k in records]
    (folder / RECORDS).write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    (folder / WORKLOADS).write_text((folder / WORKLOADS).read_text() * 2 + '["1", "damaged"]')
    assert best_records(folder)[0].record[0] == trace

    (result,) = rlens_tvm.autotune(folder, trials=3, out=tmp_path, quiet=True)
    assert (result.status, result.workload) == ("ok", f"{folder}#0")
    assert "leaving out a task" in capfd.readouterr().err
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    np.testing.assert_allclose(rlens_tvm.load(result.artifact)(a, b), a @ b, atol=1e-3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "not a MetaSchedule work"),
        ("", "no schedule"),
        ("[0, [", "line 1"),
        ("[7, []]", "line 1"),
    ],
)
def test_a_bad_work_directory_names_its_cause(work, content, cause):
    (work[0] / RECORDS).unlink() if content is None else (work[0] / RECORDS).write_text(content)
    with pytest.raises(rlens_tvm.InputError, match=cause):
        rlens_tvm.autotune(work[0])
