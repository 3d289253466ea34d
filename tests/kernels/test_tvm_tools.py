"""Our kernels and our farm, as TVM's own tools use them."""

import logging
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
import tvm
from farms import HOST
from support import ROOT
from torch import nn
from tvm import relax, te, topi
from tvm.relax.frontend.torch import from_exported_program
from tvm.s_tir import meta_schedule

import rlens_tvm
from rlens_tvm.backends.cpu.templates.sampled import without_intrinsics

WITHOUT_US = """
import sys
sys.modules["rlens_tvm"] = sys.modules["torch"] = None
import numpy as np, tvm
x, w = (tvm.runtime.tensor(np.ones(shape, "f4")) for shape in ((40, 32), (32, 24)))
y = tvm.runtime.empty((40, 24), "float32")
tvm.runtime.load_module("op.so")["main"](x, w, y)
assert np.allclose(y.numpy(), 1 / 24)
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("net.so"), tvm.cpu())
np.save("y.npy", machine["main"](tvm.runtime.tensor(np.load("x.npy")))[0].numpy())
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    x, w = te.placeholder((40, 32), name="x"), te.placeholder((32, 24), name="w")
    tensors, out = [x, w, topi.nn.softmax(topi.matmul(x, w))], tmp_path_factory.mktemp("own")
    result = rlens_tvm.autotune(tensors, const="w", trials=1, out=out, quiet=True)
    return rlens_tvm.load(result.artifact, threads=3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(8, 20)
        self.norm.running_var.uniform_(0.5, 2), self.norm.running_mean.normal_()

    def forward(self, x):
        x = (self.norm(self.first(x)) + x).relu()
        x = (self.norm(self.second(x)) + x).relu()
        return self.head(x.mean((2, 3))).sort()[0]


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    module, x = Net().eval(), torch.randn(1, 8, 12, 12)
    return from_exported_program(torch.export.export(module, (x,))), x, module(x).detach()


def test_a_module_and_a_kernel_take_tvms_tensors_and_refuse_wrong_ones(kernel):
    x, w = torch.randn(40, 32), torch.randn(32, 24)
    given = [tvm.runtime.tensor(array.numpy()) for array in (x, w, torch.zeros(40, 24))]
    main, want = kernel.tvm_module()["main"], (x @ w).softmax(1).numpy()
    main(*given)
    np.testing.assert_allclose(given[2].numpy(), want, atol=1e-5)
    out = tvm.runtime.empty((40, 24), "float32")
    assert kernel(*given[:2], out=out) is out
    np.testing.assert_array_equal(out.numpy(), given[2].numpy())
    inside = x.view(-1)[8:968].view(40, 24)
    for arguments, cause in [
        (given[:2], r"expected 3 tensors \(x, w, "),
        ([given[1], *given[1:]], r"x must be contiguous float32 of shape \(40, 32\)"),
        ([x.double(), *given[1:]], "x must be"),
        ([torch.randn(32, 40).T, *given[1:]], "x must be"),
        ([3, *given[1:]], "x must be"),
        ([x, w, inside], "shares memory"),
    ]:
        with pytest.raises(ValueError, match=cause):
            main(*arguments)


def test_an_artifact_of_the_first_release_becomes_a_module(tmp_path):
    kernel = rlens_tvm.load(shutil.copytree(ROOT / "tests/formats/artifact-1", tmp_path / "a"))
    *inputs, out = (np.ones(tensor.shape, tensor.dtype) for tensor in kernel._tensors)
    kernel.tvm_module()["main"](*inputs, out)
    np.testing.assert_array_equal(out, kernel(*inputs))


def test_an_artifact_in_format_2_runs(tmp_path):
    kernel = rlens_tvm.load(
        shutil.copytree(ROOT / "tests/formats/artifact-2", tmp_path / "a"), threads=2
    )
    x, w = np.arange(12, dtype=np.float32).reshape(3, 4), np.float32([1, 2, 3, 4])
    total, centred = kernel.bind(w)(x)
    assert total == (x * w).sum()
    np.testing.assert_array_equal(centred, x - total)


def test_libraries_run_in_stock_tvm_without_us(kernel, net, tmp_path, caplog):
    module, x, want = net
    pipeline = rlens_tvm.relax_pipeline(budget=0, out=tmp_path / "none")
    built = tvm.compile(module, "llvm", relax_pipeline=pipeline)
    calls = [line.split()[1] for line in built.as_text().splitlines() if "call  rlens_" in line]
    assert len(set(calls)) < len(calls)  # the two convolutions share a kernel
    assert "keeps TVM's lowering" in caplog.text
    assert not (tmp_path / "none").exists()
    built.export_library(tmp_path / "net.so")
    kernel.tvm_module().export_library(tmp_path / "op.so")
    np.save(tmp_path / "x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", WITHOUT_US], cwd=tmp_path, check=True, timeout=120)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), want, atol=1e-5)


def test_a_pipeline_shares_its_budget_and_keeps_its_trials(net, tmp_path):
    module, x, want = net
    pipeline = rlens_tvm.relax_pipeline(budget=1, out=tmp_path, quiet=True)
    machine = relax.VirtualMachine(tvm.compile(module, "llvm", relax_pipeline=pipeline), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(x.numpy()))[0].numpy()
    np.testing.assert_allclose(got, want, atol=1e-5)
    (heaviest,) = rlens_tvm.load_trials(tmp_path / "trials.db").workload.unique()
    assert "1x12x12x8,8x8x3x3" in heaviest


def candidate(folder, name, body=lambda x: x * 2):
    x = te.placeholder((64, 256), name="x")
    schedule = tvm.s_tir.Schedule(
        te.create_prim_func([x, topi.sum(te.compute(x.shape, lambda *at: body(x(*at))), 1)])
    )
    schedule.parallel(schedule.get_loops(schedule.get_sblock("compute"))[0])
    tvm.tirx.build(schedule.mod, "llvm").export_library(path := str(folder / f"{name}.tar"))
    described = meta_schedule.arg_info.ArgInfo.from_entry_func(schedule.mod)
    return meta_schedule.runner.RunnerInput(path, "llvm", described)


def test_the_runner_outlives_a_crash_and_a_lost_device_on_a_closed_farm(farm, tmp_path):
    first = farm.serve("k")
    good = candidate(tmp_path, "good")
    bad = candidate(tmp_path, "bad", lambda x: tvm.tirx.call_extern("float32", "abort"))
    keys = {"tracker": str(farm.address), "key": "k"}
    with closing(rlens_tvm.MetaScheduleRunner(**keys)) as runner:
        crashed, timed = (future.result() for future in runner.run([bad, good]))
        assert "crashed" in crashed.error_msg
        assert timed.run_secs[0] > 0
        farm.serve("k")
        first.kill()
        assert runner.run([good])[0].result().run_secs[0] > 0


def test_metaschedule_tunes_through_the_runner_on_several_threads(tmp_path, device, monkeypatch):
    # TVM needs each handler to have a name, and pytest's have none.
    monkeypatch.setattr(logging.getLogger("tvm.s_tir.meta_schedule"), "handlers", [])
    a, threads = te.placeholder((32, 32)), min(2, device.cores)
    function = te.create_prim_func([a, topi.matmul(a, a)])
    target = tvm.target.Target({"kind": "llvm", "num-cores": threads})

    @tvm.ir.utils.derived_object
    class Here(meta_schedule.builder.PyBuilder):
        def build(self, inputs):
            paths = [str(tmp_path / f"{n}.tar") for n in range(len(inputs))]
            for given, path in zip(inputs, paths, strict=True):
                tvm.tirx.build(given.mod, given.target).export_library(path)
            return [meta_schedule.builder.BuilderResult(path, None) for path in paths]

    parts = {
        "builder": Here(),
        "strategy": "replay-trace",
        "cost_model": "none",
        "measure_callbacks": [meta_schedule.measure_callback.AddToDatabase()],
    }
    with closing(rlens_tvm.MetaScheduleRunner(threads=threads)) as runner, without_intrinsics():
        database = meta_schedule.tune_tir(
            function, target, str(tmp_path), 3, runner=runner, **parts
        )
    assert [0 < float(own.run_secs[0]) < 1 for own in database.get_all_tuning_records()] == [
        True
    ] * 3


def test_tvms_own_runner_works_on_an_open_server(open_farm, tmp_path):
    from tvm.s_tir.meta_schedule.runner import rpc_runner as stock

    open_farm.serve("k", "--no-secret")
    given = candidate(tmp_path, "good")
    config = stock.RPCConfig._normalized(stock.RPCConfig(HOST, open_farm.address.port, "k", 1, 30))
    effort, described = (
        stock.EvaluatorConfig(1, 2, 1, False),
        [own.as_json() for own in given.args_info],
    )
    # What each of its worker processes does.
    times = stock._worker_func(
        *[None] * 5, config, effort, 1, given.artifact_path, "cpu", described
    )
    assert [seconds > 0 for seconds in times] == [True, True]
