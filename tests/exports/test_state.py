"""Outputs that the library keeps for its next run."""

import re
import subprocess

import numpy as np
import pytest
import torch
from models import build_app, node, onnx_answer, onnx_file, weights

import rlens_tvm
from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.passes.planner import plan

DIMS, STATE = ["batch=1..2", "past=0..24", "new=1..20"], ["past.*=present.*"]
APP = """#include "Net_c.h"
#include <stdio.h>
int main(void) {
  demo_Net_model model;
  long ids[] = {3, 4, 5};
  float y[32];
  if (demo_Net_create(&model) || demo_Net_set_dim(&model, "batch", 1) ||
      demo_Net_set_dim(&model, "new", 1) || !demo_Net_set_dim(&model, "past", 1) ||
      demo_Net_set_result_data(&model, demo_Net_result_index("y"), y))
    return 1;
  for (int i = 0; i < 6; i++) {
    if (i == 3)
      demo_Net_reset(&model);
    if (demo_Net_set_arg_data(&model, 0, ids + i % 3) || demo_Net_run(&model))
      return 2;
    printf("%ld %ld %f\\n", demo_Net_dim(&model, "past"), demo_Net_result_size(&model, 0, 3), y[7]);
  }
  demo_Net_destroy(&model);
}"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Attention over a cache that grows, and a count of the runs, which is replaced."""
    nodes = [
        node("Gather", "table,ids", "rows"),
        node("Transpose", "rows", "q", perm=[0, 2, 1, 3]),
        node("Tanh", "q", "v"),
        node("Concat", "past.key,q", "present.key", axis=2),
        node("Concat", "past.value,v", "present.value", axis=2),
        node("Transpose", "present.key", "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "q,keys", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares,present.value", "mixed"),
        node("Add", "past.runs,one", "present.runs"),
        node("Add", "mixed,past.runs", "y"),
    ]
    cache = ["batch", 2, "past", 16]
    inputs = {
        "ids": (np.int64, ["batch", "new"]),
        "past.key": cache,
        "past.value": cache,
        "past.runs": [1],
    }
    constants = {"table": weights(9, 2, 16) / 2, "one": np.float32(1)}
    outputs = ["y", "present.key", "present.value", "present.runs"]
    return onnx_file(
        tmp_path_factory.mktemp("state") / "m.onnx", nodes, inputs, constants, outputs=outputs
    )


@pytest.fixture(scope="module")
def folder(source):
    settings = {"dim": DIMS, "state": STATE, "budget": 0, "quiet": True}
    rlens_tvm.export_cpp(source, cpp_class="demo::Net", out=source.parent / "Net", **settings)
    return source.parent


def answers(source, runs):
    kept = [torch.zeros(len(runs[0]), 2, 0, 16)] * 2 + [torch.zeros(1)]
    for ids in runs:
        y, *kept = onnx_answer(source, [ids, *kept])
        yield y


def test_each_run_goes_on_from_the_last(source, folder):
    model = rlens_tvm.load(folder / "Net", threads=2)
    assert (model.inputs, model.outputs) == (["ids"], ["y"])
    for batch in (2, 1):
        runs = [torch.randint(9, (batch, count)) for count in (17, 1, 1, 5, 20)]
        for ids, want in zip(runs, answers(source, runs), strict=True):
            with pytest.raises(ValueError, match="out of range"):  # which changes nothing
                model(ids + 9)
            torch.testing.assert_close(model(ids)["y"], want)
        with pytest.raises(ValueError, match="the state is full"):
            model(runs[1])
        model.reset()
    model([[1]])
    with pytest.raises(ValueError, match="reset it first"):
        model([[1], [2]])


def test_a_cache_is_extended_in_place(source):
    program = plan(read_model(source, Options.checked(dim=DIMS, state=STATE)))
    assert [(layer.workload.T, layer.workload.room) for layer in program.layers] == [
        (1, 44),
        (20, 44),
    ]
    assert not any("past" in str(getattr(step, "work", 0)) for step in program.steps)


def test_from_c_and_from_cpp(source, folder):
    (folder / "app.c").write_text(APP)
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", "-INet", "Net/libNet.a", "-pthread", "-lm"
    subprocess.run(["cc", "app.c", *flags, "-o", "c"], cwd=folder, check=True)
    rows = np.loadtxt(subprocess.check_output([folder / "c"], text=True).splitlines())
    wanted = answers(source, [torch.tensor([[n]]) for n in (3, 4, 5)])
    np.testing.assert_allclose(
        rows, [[n, 16, y.flatten()[7]] for n, y in enumerate(wanted, 1)] * 2, atol=1e-5
    )
    main = """int main() { demo::Net net; long ids[40] = {}; net.set_arg_data(0, ids);
      bool ran = net.Run() && net.dim("past") == 20 && !net.set_result_data(1, ids);
      return net.Reset(), !ran || net.dim("past"); }"""
    subprocess.run([build_app(folder, main, "Net")], check=True)


def test_a_users_shared_library_shows_nothing_of_ours(folder):
    whole = "-Wl,--whole-archive", "Net/libNet.a", "-Wl,--no-whole-archive"
    subprocess.run(["cc", "-shared", *whole, "-o", "user.so"], cwd=folder, check=True)
    assert "rlens" in subprocess.check_output(["nm", folder / "user.so"], text=True)
    assert "rlens" not in subprocess.check_output(["nm", "-D", folder / "user.so"], text=True)


@pytest.mark.parametrize(
    ("state", "dims", "message"),
    [
        ("past", DIMS, "must be like"),
        ("cache.*=present.*", DIMS, "no input is like 'cache.*'"),
        ("past.*=next.*", DIMS, "'past.key' has no output 'next.key'"),
        ("past.runs=present.key", DIMS, "cannot follow 'past.runs'"),
        (STATE, ["batch=1", "past=1..9", "new=1"], "'past' must start at 0"),
        (STATE, ["batch=1", "past=4", "new=1"], "cannot follow 'past.key'"),
    ],
)
def test_a_state_that_cannot_be_kept_is_refused(source, state, dims, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_model(source, Options.checked(dim=dims, state=state))
