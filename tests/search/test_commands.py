import json
import re
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from accuracy import assert_computes, random_inputs, torch_answer
from support import ROOT, TUNE, json_lines, refusal, run_command, run_tune, spilling_tile, stored

import rlens_tvm
from rlens_tvm.config.options import Options
from rlens_tvm.ops.operators import parse_workload

SPEC = "matmul:M=48,N=96,K=64"


@pytest.mark.long
def test_a_suite_is_tuned_end_to_end(shop, tmp_path):
    specs = [f"{SPEC},dtype=float16", "conv2d:N=1,C=8,H=9,W=9,K=20,R=3,S=3,pad=1,const=1"]
    (tmp_path / "suite.txt").write_text("\n".join(specs))
    # How many hint trials a search has depends on its timings, unless its schedule is fixed.
    tile, schedule = spilling_tile(shop.target)
    (tmp_path / "k.toml").write_text(f'[[kernel]]\nworkload = "{tile}"\nschedule = "{schedule}"')
    flags = "suite.txt", "k.toml", "--trials", 10, "--out", "my kernels"
    rows = json_lines(done := run_tune(tmp_path, *flags, "--json"))
    assert [row["workload"] for row in rows] == [*specs, tile]
    for row in rows:
        assert (row["schema"], row["status"], row["trials"], row["threads"]) == (1, "ok", 10, 1)
        assert (row["measured"], row["device"]["key"], row["target"]["kind"]) == (
            True,
            "local",
            "llvm",
        )
        assert row["clock"] in ("pmu_cycles", "estimated_cycles")
        flops = parse_workload(row["workload"]).flops
        assert row["gflops"] * 1e9 * row["seconds"] == pytest.approx(flops)
        assert isinstance(row["cycles"], int)
        for name in ("schedule", "hints"):
            low, high = row["speedup"][f"{name}_interval"]
            assert low <= row["speedup"][name] <= high
        assert {"spills", "reloads", "hot_spills"} <= row["registers"].keys()
        low, high = row["library"]["interval"]
        assert low <= row["library"]["ratio"] <= high
        assert_computes(row["workload"], rlens_tvm.load(row["artifact"]))
    assert "10 trials" in done.stderr
    assert "×" not in done.stderr  # the progress bar claims no gain
    policies = {name for (name,) in stored(tmp_path / "my kernels/trials.db", "policy")}
    assert len({name for name in policies if name.startswith("learned:")}) > 1  # it was updated

    table = run_tune(tmp_path, *flags).stdout
    for heading in ("GFLOP/s", "cycles", "spills", "schedule gain", "hint gain", "fastest library"):
        assert heading in table
    assert f"{rows[0]['gflops']:.1f}" in table


@pytest.mark.long
def test_bench_races_every_library(tmp_path):
    specs = [
        "matmul:M=20,N=33,K=17,ta=1,tb=1,bias=1,act=gelu",
        "matmul:M=20,N=33,K=17,batch=2,const=1,dtype=float16",
        "conv2d:N=1,C=8,H=9,W=7,K=20,R=3,S=2,pad=1x0,groups=2,const=1,layout=nhwc,bias=1,act=relu",
        "softmax:M=9,N=40",
    ]
    command = [Path(sys.executable).with_name("rlens-tvm"), "bench", *specs, "--trials=2", "--json"]
    rows = json_lines(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True))
    assert [{peer["name"] for peer in row["peers"]} for row in rows] == [
        {"NumPy", "torch", "oneDNN", "ONNX Runtime"},
        {"NumPy", "torch", "ONNX Runtime"},
        {"torch", "oneDNN", "ONNX Runtime", "ncnn", "XNNPACK"},
        {"torch", "ONNX Runtime"},
    ]
    for peer in (peer for row in rows for peer in row["peers"]):
        assert peer["interval"][0] <= peer["ratio"] <= peer["interval"][1]
    groups = ["float32 matmul", "float16 matmul", "other convolutions", "softmax"]
    assert [row["group"] for row in rows] == groups
    assert [other["name"] for other in rows[1]["others"]] == ["NumPy on float32"]
    for row in rows:
        flops = parse_workload(row["workload"]).flops
        assert row["gflops"] * 1e9 * row["seconds"] == pytest.approx(flops)
        assert row["share_of_peak"] == row["gflops"] / row["peak_gflops"]


def test_bench_prints_a_table(tmp_path):
    table = run_command("bench", tmp_path, "matmul:M=20,N=33,K=17", "--trials=1").stdout
    assert "of FMA peak" in table
    assert "geometric mean" in table


@pytest.mark.long
def test_metaschedule_can_be_raced(shop, tmp_path, monkeypatch):
    from rlens_tvm.bench import meta_schedule

    monkeypatch.setattr(meta_schedule, "TRIALS", 2)
    # The default strategy breeds thousands of schedules, however few it may try.
    quick = partial(meta_schedule.meta_schedule.tune_tir, strategy="replay-trace")
    monkeypatch.setattr(meta_schedule.meta_schedule, "tune_tir", quick)
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    spec = "conv2d:N=1,C=8,H=8,W=8,K=16,R=3,S=3,pad=1,layout=nhwc"
    inputs = random_inputs(spec)
    call = meta_schedule.operator_call(parse_workload(spec), inputs, shop.target, 1, tmp_path)
    np.testing.assert_allclose(call(), torch_answer(spec, inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["matmul:M=0,N=1,K=1"], "M must be"),
        ([SPEC, "matmul:M=1\n,N=[red]a\nb,K=1"], "N must be"),
        (["matmul:M=2000000,N=2000000,K=2000000"], "GiB of memory"),
        (["softmax:M=1,N=2147483647", "--timeout", "15"], "limit of 67,108,864 terms"),
        ([SPEC, "--target", "llvm -mcpu=skylak"], "skylake"),
        ([SPEC, "--budget", "nan"], "--budget"),
        ([SPEC, "--budget", "soon"], "--budget"),
        ([SPEC, "--threads", "0"], "--threads"),
        ([SPEC, "--threads", "256"], "cores"),
        ([SPEC, "--policy", "best"], "--policy"),
        ([SPEC, "--schedule", "direct:mr=2"], "use gemm"),
        ([SPEC, "--tracker", "localhost", "--key", "a"], "HOST:PORT"),
        ([SPEC, "--key", "a"], "go together"),
        ([SPEC, "--out", "/dev/null/x"], "--out"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, arguments, cause):
    assert cause in refusal(run_tune(tmp_path, *arguments))
    assert list(tmp_path.iterdir()) == []


def limited(kind, size):
    return {"preexec_fn": partial(resource.setrlimit, kind, (size, size))}


def test_a_cap_on_memory_is_the_devices_memory(tmp_path):
    done = run_tune(tmp_path, "softmax:M=1024,N=1048576", **limited(resource.RLIMIT_AS, 4 << 30))
    assert "needs 8.0 GiB of memory, but 'local' has 4.0 GiB" in refusal(done)


@pytest.mark.long
@pytest.mark.parametrize("size", [10 << 10, 40 << 10])
def test_a_write_that_fails_is_named_in_one_line(tmp_path, size):
    flags = SPEC, "--trials", 40, "--wait", 1, "--policy", "stock"
    done = run_tune(tmp_path, *flags, **limited(resource.RLIMIT_FSIZE, size))
    assert (done.returncode in (2, 3), "Traceback" in done.stderr) == (True, False)
    assert re.match(
        r"error: .*cannot (write .*too large|use '.*trials.db')", done.stderr.splitlines()[-1]
    )


@pytest.mark.long
def test_two_tuners_share_a_store(tmp_path):
    command = [*TUNE, SPEC, "--trials", "10", "--policy", "random", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "cwd": tmp_path}
    tuners = [subprocess.Popen([*command, "--seed", seed], **pipes) for seed in "12"]
    rows = [json.loads(tuner.communicate(timeout=300)[0]) for tuner in tuners]
    assert [(row["status"], row["trials"]) for row in rows] == [("ok", 10)] * 2
    assert len(stored(tmp_path / "rlens-out/trials.db")) == 20
    assert_computes(SPEC, rlens_tvm.load(rows[0]["artifact"]))


def test_help_and_load_import_nothing_heavy():
    script = "import sys, rlens_tvm.__main__, rlens_tvm; rlens_tvm.load; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "tvm", "xgboost", "scipy", "pandas", "matplotlib"} & set(modules)
    assert "--budget" in run_tune(ROOT, "--help").stdout


def test_the_version_and_times_with_units():
    assert re.fullmatch(r"rlens_tvm \d+\.\d+\S*\n", run_command("tune", ROOT, "--version").stdout)
    assert [Options.checked(budget=t).seconds for t in ("2m", " 1.5 H", "30s")] == [120, 5400, 30]
