"""Harness, launcher and report, on a mock driver. No time here says anything of a GPU."""

import ctypes
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from accuracy import random_inputs, torch_answer
from gpus import AMPERE, gpu_target
from interpreter.memory import Memory
from interpreter.ptx import Run
from support import ROOT, json_lines, run_command
from test_cuda_commands import SMALL, SPEC, tune
from test_cuda_kernels import PTXAS

import rlens_tvm
from rlens_tvm.backends.catalog import parse_schedule
from rlens_tvm.bench import doctor
from rlens_tvm.bench.kernels import bench_each
from rlens_tvm.config.options import Options
from rlens_tvm.config.suites import read_entries
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.search.packs.pack import write_pack
from rlens_tvm.views.devices import print_checkup

pytestmark = pytest.mark.long
SPLIT = "matmul:M=5,N=7,K=64,dtype=float16", "tiled:tm=4,tn=4,ty=2,tx=2,split=4"


def test_the_digest_kernel_assembles_and_sums_every_word(tmp_path):
    path = ROOT / "rlens_tvm/native/harness/digest.ptx"
    subprocess.run([PTXAS, "-arch=sm_90", path], cwd=tmp_path, check=True)
    words, memory = np.random.default_rng(0).integers(0, 2**32, 301, np.uint32), Memory(2048)
    memory.bytes[:16], memory.bytes[16:1220] = 0, words.view(np.uint8)
    Run(path.read_text(), "digest", (2, 64, 0), memory, [16, 301, 0x7C000000_00007C00, 0])
    x = words + np.arange(301, dtype=np.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 29) * 0xBF58476D1CE4E5B9
    not_finite = (~np.isfinite(words.view(np.float16))).sum()
    assert memory.bytes[:16].view(np.uint64).tolist() == [(x ^ x >> 32).sum(), not_finite]


@pytest.mark.parametrize("variable", ["MOCK_PLAIN", "MOCK_NO_JIT"])
def test_an_unwritten_output_is_found_on_either_side(mock_gpu, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, "1")
    mock_gpu.plug_in(monkeypatch)
    assert tune(tmp_path, SPLIT[0], schedule=SPLIT[1]).measured
    mock_gpu.plug_in(monkeypatch, source=lambda built: built.text.replace("< 35)", "< 34)"))
    assert "1 outputs are unwritten" in tune(tmp_path, SPLIT[0], schedule=SPLIT[1], seed=1).error


def test_a_split_sum_runs_from_python_and_with_the_launchers_own_scratch(torch_cuda, tmp_path):
    kernel = rlens_tvm.load(tune(tmp_path, SPLIT[0], schedule=SPLIT[1]).artifact)
    a, b = map(torch.from_numpy, arrays := random_inputs(SPLIT[0]))
    want = torch.from_numpy(torch_answer(SPLIT[0], arrays)).half()
    torch.testing.assert_close(kernel(a, b), want)
    for stream in (1, 2, 1):
        a, b, out = a.clone(), b.clone(), torch.zeros_like(want)
        table = (ctypes.c_void_p * 3)(*(x.data_ptr() for x in (a, b, out)))
        assert kernel._library[kernel._layout.run](table, None, ctypes.c_void_p(stream)) == 0
        torch.testing.assert_close(out, want)


def test_a_short_kernel_is_timed_in_a_graph_and_a_cold_one_alone(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch, times=lambda _: (0.002, 0))
    assert tune(tmp_path, schedule=SMALL).seconds == pytest.approx(2e-6, rel=1e-3)
    assert "chilled" not in mock_gpu.log
    assert tune(tmp_path, f"{SPEC},cold=1", schedule=SMALL).seconds == pytest.approx(5e-6, rel=1e-3)
    assert "chilled" in mock_gpu.log


def test_a_drivers_error_is_named_with_a_remedy(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch, f"{AMPERE} 0 803")
    with pytest.raises(rlens_tvm.FarmError, match=r"SYSTEM_DRIVER_MISMATCH \(803\).* reboot"):
        tune(tmp_path, require_gpu=True)


def test_a_gpu_in_exclusive_mode_is_handed_back_after_each_workload(
    mock_gpu, monkeypatch, tmp_path
):
    def race(*_):
        claim = "import ctypes as c; d = c.CDLL('libcuda.so.1'); d.cuInit(0);"
        claim += "exit(d.cuDevicePrimaryCtxRetain(c.byref(c.c_void_p()), 0))"
        statuses.append(subprocess.run([sys.executable, "-c", claim]).returncode)
        return {"peers": [{"name": "cuBLAS"}]}

    statuses = []
    mock_gpu.plug_in(monkeypatch, f"{AMPERE} 3")
    monkeypatch.setattr("rlens_tvm.search.comparison.LibraryComparison.race", race)
    results = tune(tmp_path, [SPEC, SPLIT[0]], schedule=SMALL)
    assert ([result.status for result in results], statuses) == (["ok", "ok"], [0, 0])


def test_bench_says_first_that_torch_has_no_cuda(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch)
    if torch.cuda.is_available():
        pytest.skip("this torch has CUDA")
    with pytest.raises(rlens_tvm.InputError, match="torch has no CUDA"):
        list(bench_each(read_entries([SPEC]), Options(target="cuda", out=tmp_path)))
    assert not list(tmp_path.iterdir())


def test_an_orin_takes_the_ptx_of_another_amperes_kernel(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch, "Orin 87 12060 65536")
    assert tune(tmp_path, schedule=SMALL, arch="sm_80").measured
    assert mock_gpu.loaded == {"ptx"}


def test_sm_120_has_its_own_code_and_limits(builder):
    schedule = parse_schedule("tiled:tm=2,tn=2,ty=8,tx=8")
    built = builder.emit(builder.lower(parse_workload(SPEC), gpu_target("sm_120"), schedule))
    assert (".target sm_120" in built.compiled.ptx, built.gpu.threads_per_sm) == (True, 1536)


def test_the_doctor_examines_a_gpu(mock_gpu, monkeypatch, capsys):
    mock_gpu.plug_in(monkeypatch, "Old 80 11040 65536 3")
    (row,) = doctor.examine(None, [], 5)
    print_checkup(row)
    said = capsys.readouterr().out
    for words in (
        "575.57",
        "705 of 1410 MHz",
        "exclusive process",
        "GPU (2)",
        "heat",
        "CUDA 11.4,",
    ):
        assert words in said


WITH_TORCH = """
import runpy, sys
sys.modules["rlens_tvm"] = sys.modules["tvm"] = None
sys.path.insert(0, "p.pyz")
import peers, torch_mock
peers.DEVICE = "cpu"
driver = torch_mock.pretend("libcuda.so.1")
peers.library_calls = torch_mock.taking_6_ms(peers.library_calls, driver)
sys.argv = ["p.pyz"]
runpy.run_path("p.pyz", run_name="__main__")
"""


def test_a_pack_reports_on_families_libraries_and_hints(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch, times=lambda b: (1.5 if b.text != b.lowered.ir else 3, 0))
    specs = "matmul:M=2,N=32,K=32,dtype=int8,tb=1", "softmax:M=4,N=4000"
    write_pack(read_entries(specs), Options(target="cuda", arch="80", trials=4), tmp_path / "p.pyz")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-c", WITH_TORCH]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "results.json\n"), done.stderr
    for words in (
        "skinny",
        "tensor",
        "lanes",
        "wrong: 0",
        "beside cuBLAS: ",
        "beside torch: 4.000",
    ):
        assert words in done.stderr
    assert "2.000 [2.000, 2.000] times as fast as without its hints" in done.stderr
    rows = json_lines(run_command("devices", tmp_path, "import", "results.json", "--json"))
    assert (rows[1]["library"]["ratio"], rows[1]["speedup"]["hints"]) == pytest.approx((4, 2))
    assert json.loads((tmp_path / "results.json").read_text())["device"]["gpu_state"]["mhz"] == 705
