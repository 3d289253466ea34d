"""`--target cuda` with no GPU, and with a mock driver. No time here says anything of a GPU."""

import ctypes
import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accuracy import random_inputs, torch_answer
from gpus import NO_GPU, ORIN, TX2
from support import ROOT, json_lines, refusal, run_command, run_tune, stored
from torch_mock import taking_6_ms

import rlens_tvm
from rlens_tvm.backends.base import UnfitDevice
from rlens_tvm.backends.catalog import parse_schedule
from rlens_tvm.backends.targets import choose_target, parse_target
from rlens_tvm.bench import cuda as peers
from rlens_tvm.bench import race
from rlens_tvm.bench.kernels import bench_each
from rlens_tvm.config.options import Options
from rlens_tvm.config.suites import read_entries
from rlens_tvm.ir.gpu import typical_gpu
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.search import comparison
from rlens_tvm.search.packs.pack import write_pack
from rlens_tvm.views.tables import print_bench, print_results

SPEC = "matmul:M=17,N=20,K=24"
CONV = "conv2d:N=1,C=4,H=5,W=5,K=8,R=3,S=3,layout=nhwc,bias=1"
SMALL = "tiled:tm=8,tn=8,ty=2,tx=2"


def tune(out, spec=SPEC, **flags):
    return rlens_tvm.autotune(spec, out=out, quiet=True, **{"target": "cuda", "trials": 1} | flags)


@pytest.mark.long
def test_the_bare_command_compiles_and_times_nothing(tmp_path):
    done = run_tune(tmp_path, "--target", "cuda", env=NO_GPU)
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines()[0] == "no GPU found: nothing will be timed; building for sm_87"
    assert all(word in done.stdout for word in ("registers", "spills", "occupancy", "saved"))
    rows = json_lines(run_tune(tmp_path, "--target", "cuda", "--json", env=NO_GPU))
    assert len(rows) == 3 == len(stored(tmp_path / "rlens-out/trials.db", table="results"))
    for row in rows:
        assert (row["measured"], row["seconds"], row["clock"]) == (False, None, None)
        assert (row["target"]["arch"], row["speedup"]["hints"]) == ("sm_87", None)
        assert row["registers"] in [candidate["registers"] for candidate in row["candidates"]]
        assert any(candidate["hints"]["functions"] for candidate in row["candidates"])
        files = {path.suffix: path.read_bytes() for path in Path(row["artifact"]).iterdir()}
        assert (files[".cubin"][:4], b"__global__" in files[".cu"]) == (b"\x7fELF", True)


@pytest.mark.parametrize("command", [("tune", "--require-gpu"), ("bench",)])
def test_a_gpu_can_be_required(tmp_path, command):
    done = run_command(command[0], tmp_path, "--target", "cuda", *command[1:], env=NO_GPU)
    assert (done.returncode, done.stdout, "no GPU" in done.stderr) == (3, "", True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"arch": "sm_35"}, "sm_53"),
        ({"target": "cuda -arch=sm_72", "arch": "8.7"}, "sm_87, but the target says sm_72"),
        ({"target": "llvm", "arch": "sm_87"}, "--arch needs --target cuda"),
        ({"threads": 2}, "--threads"),
        ({"policy": "pbqp"}, "learned, stock or random"),
        ({"schedule": "gemm"}, "use tiled"),
        ({"target": "llvm", "schedule": "tiled"}, "use gemm"),
    ],
)
def test_what_makes_no_sense_is_refused(tmp_path, flags, cause):
    with pytest.raises(rlens_tvm.InputError, match=cause):
        tune(tmp_path, **flags)


def test_code_is_built_for_the_device_and_not_for_the_host(shop):
    gpu = replace(typical_gpu("sm_87"), name="Orin", cuda="11.4")
    orin = replace(shop.device, arch="aarch64", gpu=gpu)
    target = choose_target(parse_target(" CUDA "), orin, shop.builder)
    assert (target.mcpu, target.compiles_on_device) == ("sm_87", True)
    assert parse_target(json.dumps(target.to_json())) == parse_target(
        "cuda -arch=87 -mtriple=arm64"
    )
    lowered = shop.builder.lower(parse_workload(SPEC), target, parse_schedule(SMALL))
    library = shop.builder.emit(lowered).binary.library
    assert (library[18], b".version 7.4\n.target sm_87" in library) == (183, True)  # EM_AARCH64
    with pytest.raises(UnfitDevice, match="sm_90, but 'local' has Orin, which is sm_87"):
        choose_target(parse_target("cuda -arch=sm_90"), orin, shop.builder)
    thor = replace(orin, gpu=replace(gpu, arch="sm_110", cuda="13.0"))
    newest = choose_target(parse_target("cuda"), thor, shop.builder)
    assert (newest.mcpu, newest.compiles_on_device) == ("sm_100", True)
    for arch, on_device in {"sm_87": True, "sm_86": False}.items():
        chip = replace(orin, gpu=replace(gpu, arch=arch, cuda="12.6"))
        older = choose_target(parse_target("cuda -arch=sm_80"), chip, shop.builder)
        assert older.compiles_on_device == on_device


@pytest.mark.long
def test_tuning_on_a_gpu_checks_times_and_stores(mock_gpu, monkeypatch, tmp_path, capsys):
    mock_gpu.plug_in(monkeypatch)
    result = tune(tmp_path, trials=6)
    assert (result.status, result.measured, result.clock) == ("ok", True, "cuda_events")
    assert (result.cycles, result.device["gpu"], mock_gpu.loaded) == (None, "Ampere", {"cubin"})
    rows = stored(tmp_path / "trials.db", "status, policy")
    assert {status for status, _ in rows} <= {"timed", "tie"}
    assert mock_gpu.log.count("context") == 1
    assert {policy for _, policy in rows} == {"stock", "learned:occupancy"}
    print_results([result])
    assert f"{result.registers['per_thread']} registers" in capsys.readouterr().out
    replayed = rlens_tvm.measure(SPEC, schedule=result.schedule, hints=result.hints, target="cuda")
    assert replayed.registers == result.registers


@pytest.mark.long
@pytest.mark.parametrize(("chip", "arch"), [(ORIN, "sm_87"), (TX2, "sm_62")])
def test_an_old_driver_behind_a_tracker_compiles_the_ptx(
    mock_gpu, monkeypatch, farm, tmp_path, chip, arch
):
    farm.serve("jetson", environment={"CUDA_VISIBLE_DEVICES": ""})
    mock_gpu.plug_in(monkeypatch, chip)
    farm.serve("jetson")
    result = tune(tmp_path, CONV, schedule=SMALL, tracker=str(farm.address), key="jetson")
    assert (result.status, result.target["arch"], mock_gpu.loaded) == ("ok", arch, {"ptx"})
    assert "driver compiles the PTX" in " ".join(result.notes)


@pytest.mark.long
def test_faults_on_a_gpu(mock_gpu, monkeypatch, shop, tmp_path):
    mock_gpu.plug_in(monkeypatch)
    (mock_gpu.folder / "error").write_text("700")
    assert "faulted on the GPU" in tune(tmp_path, schedule=SMALL).error
    (mock_gpu.folder / "error").write_text("999")
    with pytest.raises(rlens_tvm.FarmError, match="lost its GPU"):
        tune(tmp_path, schedule=SMALL, wait=1)
    assert stored(tmp_path / "trials.db", "status") == [("crashed",)]
    with pytest.raises(rlens_tvm.InputError, match=r"has 1\.0 GiB"):
        tune(tmp_path, "matmul:M=16384,N=16384,K=16")


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("__syncthreads();", "", "outputs"), ("< 19)", "< 20)", "outside its arrays")],
)
def test_a_wrong_kernel_is_never_timed(mock_gpu, monkeypatch, tmp_path, old, new, cause):
    mock_gpu.plug_in(monkeypatch, source=lambda built: built.text.replace(old, new))
    result = tune(tmp_path, "matmul:M=19,N=20,K=24", schedule="tiled:tm=4,tn=4,ty=8,tx=8")
    assert (result.measured, cause in result.error) == (False, True)


def is_hinted(built):
    return built.text != built.lowered.ir


@pytest.mark.long
def test_a_hinted_kernel_with_another_output_is_rejected(mock_gpu, monkeypatch, tmp_path):
    def source(built):  # still within tolerance, but no longer the same bits
        return built.text.replace("fmaf(", "fmaf(1.0000002f * ") if is_hinted(built) else built.text

    mock_gpu.plug_in(monkeypatch, source=source, times=lambda b: (1 if is_hinted(b) else 2, 0))
    result = tune(tmp_path, schedule=SMALL, trials=3)
    rows = set(stored(tmp_path / "trials.db", "status, reason")[1:]) - {("tie", None)}
    assert rows == {("wrong_result", "its output differs from that of stock allocation")}
    assert (result.hints["functions"], result.speedup["hints"]) == ({}, 1)


@pytest.mark.long
@pytest.mark.parametrize(("hinted", "gain"), [((12, 150), 1), ((8, 150), 1.5)])
def test_a_hints_gain_owes_nothing_to_a_slow_first_launch(
    mock_gpu, monkeypatch, tmp_path, hinted, gain
):
    mock_gpu.plug_in(monkeypatch, times=lambda built: hinted if is_hinted(built) else (12, 150))
    result = tune(tmp_path, schedule=SMALL, trials=3)
    trials = rlens_tvm.load_trials(tmp_path / "trials.db").query("status == 'timed'")
    assert {round(s["baseline_seconds"], 6) for row in trials.samples for s in row} == {0.012}
    assert set(trials.speedup.round(3)) == {1, gain}
    assert (result.speedup["schedule"], round(result.speedup["hints"], 3)) == (1, gain)
    assert bool(result.hints["functions"]) == (gain > 1)


@pytest.mark.long
def test_load_runs_torch_tensors_on_the_current_stream(torch_cuda, tmp_path):
    kernel = rlens_tvm.load(tune(tmp_path, CONV, schedule=SMALL).artifact)
    arrays = random_inputs(CONV)
    x, w, b = map(torch.from_numpy, arrays)
    want = torch.from_numpy(torch_answer(CONV, arrays)).float()
    torch.testing.assert_close(kernel(x, w, b), want)
    assert ctypes.c_uint64.in_dll(torch_cuda, "last_stream").value == 0x5EED_0000_0001

    layer, launches = kernel.bind(w, b), ctypes.c_int.in_dll(torch_cuda, "launches")
    w.zero_()
    before, strided = launches.value, torch.empty(1, 3, 3, 16)[..., ::2]
    shifted = torch.empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert layer(shifted, out=strided) is strided
    torch.testing.assert_close(strided, want)
    assert launches.value == before + 1
    torch.testing.assert_close(layer(x, out=x.view(-1)[:72].view_as(want)), want)
    for wrong, cause in ((arrays[0], "torch CUDA tensor, not ndarray"), (x.half(), "float16")):
        with pytest.raises(ValueError, match=cause):
            layer(wrong)


@pytest.mark.long
def test_bench_compares_every_output_and_the_time_with_torch(
    torch_cuda, monkeypatch, tmp_path, capsys
):
    here = SimpleNamespace(call=lambda request, _: race.race(request | {"seconds": 0}), close=int)
    monkeypatch.setattr(comparison.Worker, "for_module", _unless(comparison, here))
    error = [0]
    monkeypatch.setattr(peers, "library_calls", taking_6_ms(peers.library_calls, torch_cuda, error))
    entries = read_entries([CONV, f"{SPEC},dtype=float16,act=gelu", "softmax:M=2,N=9,backward=1"])
    rows = list(bench_each(entries, Options(target="cuda", trials=1, out=tmp_path)))
    assert [row["peers"][0]["name"] for row in rows] == ["cuDNN", "cuBLAS", "torch"]
    # A launch of ours takes 1 ms, and the convolution packs its weights in one more.
    assert [row["peers"][0]["ratio"] for row in rows] == pytest.approx([3, 6, 6])
    assert [row["seconds"] for row in rows] == pytest.approx([2e-3, 1e-3, 1e-3])
    assert not torch.backends.cudnn.allow_tf32
    print_bench(rows, [])
    assert "hints alone" in capsys.readouterr().out
    error[0] = 0.5
    with pytest.raises(ValueError, match=r"of cuBLAS's \d+ outputs differ"):
        list(bench_each(entries[1:], Options(target="cuda", trials=1, out=tmp_path)))
    error[0] = 0
    monkeypatch.setattr(peers, "_ours", lambda *given: given[-1].zero_)
    with pytest.raises(ValueError, match=r"of our \d+ outputs differ from torch's"):
        list(bench_each(entries[1:], Options(target="cuda", trials=1, out=tmp_path)))


def _unless(module, stand_in):
    start = module.Worker.for_module
    return lambda name, helper: stand_in if helper.endswith("race_worker") else start(name, helper)


@pytest.mark.long
def test_a_pack_runs_with_python_alone_and_its_results_import(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch)
    options = Options(target="cuda", arch="sm_80", trials=3)
    write_pack(read_entries([SPEC, f"{CONV},dtype=float16"]), options, tmp_path / "p.pyz")
    runner = [sys.executable, "-I", "-S", "p.pyz"]  # no package can be imported
    assert subprocess.run(runner, cwd=tmp_path, env=NO_GPU).returncode == 3
    subprocess.run(runner, cwd=tmp_path, check=True)
    assert subprocess.run(runner, cwd=tmp_path).returncode == 2  # it keeps earlier results

    results = json.loads((tmp_path / "results.json").read_text())
    tried = sum(len(job["candidates"]) for job in results["jobs"])
    for _ in range(2):
        rows = json_lines(run_command("devices", tmp_path, "import", "results.json", "--json"))
        assert [(r["clock"], r["device"]["gpu"]) for r in rows] == [("cuda_events", "Ampere")] * 2
        assert stored(tmp_path / "rlens-out/trials.db", "status") == [("timed",)] * tried
    packed = zipfile.ZipFile(tmp_path / "p.pyz").namelist()
    assert all(next(Path(row["artifact"]).glob("*.so")).name in packed for row in rows)

    del results["jobs"][1]["outcomes"][0]["sittings"]
    (tmp_path / "cut.json").write_text(json.dumps(results))
    said = refusal(run_command("devices", tmp_path, "import", "cut.json", "--db", "new.db"))
    assert ("finals" in said, (tmp_path / "new.db").exists()) == (True, False)


def test_the_pack_command_writes_kernels_and_a_runner(tmp_path):
    flags = "--arch", "80", "--trials", "1", "--out", "p.pyz"
    assert run_command("devices", tmp_path, "pack", SPEC, *flags).stdout == "p.pyz\n"
    names = zipfile.ZipFile(tmp_path / "p.pyz").namelist()
    assert "__main__.py" in names
    assert any(name.endswith(".so") for name in names)


def test_a_packs_results_in_format_1_import(tmp_path):
    sample = ROOT / "tests/formats/pack-results-1.json"
    (row,) = json_lines(run_command("devices", tmp_path, "import", sample, "--json"))
    assert (row["status"], row["clock"], row["trials"]) == ("ok", "cuda_events", 3)
    assert row["speedup"]["schedule_interval"]
    assert "another release made the pack" in row["notes"][0]
    assert len(stored(tmp_path / "rlens-out/trials.db")) == 3


@pytest.mark.long
def test_a_packs_runner_times_no_wrong_kernel(mock_gpu, monkeypatch, tmp_path):
    mock_gpu.plug_in(monkeypatch, source=lambda b: b.text.replace("fmaf(", "fmaf(1.001f * "))
    write_pack(read_entries([SPEC]), Options(target="cuda", arch="80", trials=1), tmp_path / "p")
    subprocess.run([sys.executable, "p"], cwd=tmp_path, check=True)
    done = run_command("devices", tmp_path, "import", "results.json")
    assert (done.returncode, "output is wrong" in done.stderr) == (3, True)
