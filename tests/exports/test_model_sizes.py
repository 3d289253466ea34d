"""Sizes that vary: their arithmetic, and what a library does when it is given a wrong one."""

import itertools
import json
import operator
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda, build_app, node, onnx_answer, onnx_file, weights
from support import ROOT, refusal, run_command

import rlens_tvm
from rlens_tvm.config.options import Options
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen.views import View
from rlens_tvm.models.compiler import choose, layer_entries, read_model
from rlens_tvm.models.graph import sizes
from rlens_tvm.models.graph.nodes import evaluate, new_input
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.passes.planner import plan

A, B = sizes.Dim("a", 0, 0, 5, 2), sizes.Dim("b", 1, 1, 7, 3)
EVERYWHERE = [{"a": a, "b": b} for a, b in itertools.product(range(6), range(1, 8))]
JOINS = operator.add, operator.sub, operator.mul, operator.floordiv, sizes.least, sizes.most
FORMULAS = st.recursive(
    st.sampled_from(["a", "b", -3, 1, 2, 6]),
    lambda part: st.tuples(st.sampled_from(JOINS), part, part),
    max_leaves=6,
)
TABLE, PROJECTION = weights(10, 6), weights(6, 20)
DIMS = ["batch=1..3", "length=1..9"]


def work_out(formula, names):
    if not isinstance(formula, tuple):
        return names.get(formula, formula)
    join, a, b = formula[0], *(work_out(part, names) for part in formula[1:])
    return join(a, sizes.most(b, 1) if join is operator.floordiv else b)


@settings(max_examples=400)
@given(FORMULAS)
def test_a_size_has_its_formulas_value_and_stays_within_its_bounds(formula):
    size = work_out(formula, {"a": A.size, "b": B.size})
    values = [work_out(formula, binding) for binding in EVERYWHERE]
    assert [sizes.at(size, binding) for binding in EVERYWHERE] == values
    low, high = sizes.bounds(size)
    assert low <= min(values) <= max(values) <= high


def test_an_order_is_given_only_if_it_always_holds():
    a, b = A.size, B.size
    assert a * b + b >= b
    assert (a + b) * b * 6 // (2 * (b + a)) == 3 * b
    with pytest.raises(Unsupported, match="whether a is under b"):
        _ = a < b


ENDS = st.none() | st.integers(-9, 9)


@settings(max_examples=200)
@given(ENDS, ENDS, st.sampled_from([1, 2, 3, -1, -2]))
def test_a_slice_of_a_size_that_varies_is_pythons(start, end, step):
    x = new_input("x", [B.size + 3])
    try:
        part = ops.along(x, 0, start, end, step)
    except Unsupported:
        assert not range(6)[start:end:step]
        return
    for b in range(1, 8):
        (got,) = evaluate([part], {x: torch.arange(b + 3.0)}, {"b": b})
        assert got.tolist() == list(range(b + 3))[start:end:step]


@given(
    st.permutations(range(3)), st.sampled_from([(-1,), (2, -1), (-1, 4), (2, -1, 2, 2), (4, 1, -1)])
)
def test_a_view_is_reshaped_in_place_exactly_when_torch_can(order, shape):
    view, values = View.new([2, B.size, 4]).permute(order), torch.arange(56).view(2, 7, 4)
    rest = 8 * B.size // sizes.product(n for n in shape if n > 0)
    found, turned = view.reshape([rest if n < 0 else n for n in shape]), values.permute(order)
    assert bool(found) == (turned.reshape(shape).data_ptr() == values.data_ptr())
    if found:
        form = sizes.at((found.shape, found.strides), {"b": 7})
        assert values.as_strided(*form).equal(turned.reshape(shape))


def embedding_file(path):
    nodes = [
        node("Gather", "table,ids", "rows"),
        node("MatMul", "rows,projection", "wide"),
        node("Unsqueeze", "keep,last", "kept"),
        node("Where", "kept,wide,zero", "hidden"),
        node("ArgMax", "hidden", "best", axis=2, keepdims=0),
    ]
    inputs = {"ids": (np.int64, ["batch", "length"]), "keep": (np.bool_, ["batch", "length"])}
    constants = {"table": TABLE, "projection": PROJECTION, "last": [-1], "zero": np.float32(0)}
    return onnx_file(path, nodes, inputs, constants, outputs=["hidden", "best"])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    flags = {"out": folder / "TinyNet2", "budget": 0, "db": folder / "db", "dim": DIMS}
    result = rlens_tvm.export_cpp(embedding_file(folder / "tiny_net-2.onnx"), **flags)
    assert result.dims == {"batch": [1, 3], "length": [1, 9]}
    assert "matmul:M=27,N=20,K=6,const=1" in [row["step"] for row in result.profile]
    return folder


def test_an_export_loads_without_torch_or_tvm(exported):
    program = """if 1:
        import sys, json
        sys.modules.update(torch=None, tvm=None, onnx=None, ziglang=None, xgboost=None)
        import rlens_tvm
        outputs = rlens_tvm.load("TinyNet2", threads=2)([[1, 9, -2]], keep=[[1, 1, 0]])
        print(json.dumps({name: x.tolist() for name, x in outputs.items()}))"""
    outputs = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=exported))
    want = TABLE[[1, 9, -2]] @ PROJECTION * [[1], [1], [0]]
    assert list(outputs) == ["hidden", "best"]
    np.testing.assert_allclose(outputs["hidden"], [want], atol=1e-5)
    assert outputs["best"] == [want.argmax(1).tolist()]


def test_torchs_tensors_give_torchs_tensors(exported):
    ids, keep = torch.randint(10, (9, 3)).T, torch.rand(3, 9) > 0.3
    outputs = rlens_tvm.load(exported / "TinyNet2")(keep=keep, ids=ids.int())
    want = onnx_answer(exported / "tiny_net-2.onnx", [ids.contiguous(), keep])
    torch.testing.assert_close(list(outputs.values()), want)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"ids": [[1, 10]]}, "an index from 'ids' is out of range for a size of 10"),
        ({"ids": [[-11, 2]]}, "an index from 'ids'"),
        ({"ids": [[1 << 62, 2]]}, "an index from 'ids'"),
        ({"ids": [[1] * 10]}, r"'length' is 10 in 'ids'; it was exported for 1\.\.9"),
        ({"ids": [[1, 2, 3]]}, "'length' is 3 in 'ids', but 2 in 'keep'"),
        ({"ids": [1, 2]}, "'ids' must have 2 axes"),
        ({"ids": [[1.0, 2.0]]}, "'ids' must be int64, not float64"),
        ({"keep": [[2, 0]]}, "'keep' must be bool"),
        ({"Ids": 0}, "no input 'Ids'; did you mean ids"),
    ],
)
def test_a_bad_call_names_the_input_and_the_next_one_works(exported, inputs, cause):
    model, good = rlens_tvm.load(exported / "TinyNet2"), {"ids": [[3, 4]], "keep": [[1, 1]]}
    with pytest.raises(ValueError, match=cause):
        model(**good | inputs)
    np.testing.assert_allclose(model(**good)["hidden"][0], TABLE[3:5] @ PROJECTION, atol=1e-5)


def test_the_class_sets_its_sizes(exported):
    source = """#include <cstring>
    int main() {
      TinyNet2 net;
      if (net.dim("length") != 9 || net.result0_count() != net.kResult0Count) return 1;
      if (net.set_dim("length", 10) || !std::strstr(net.error_msg(), "'length' must")) return 2;
      if (net.set_dim("x", 1) || !net.set_dim("length", 2) || !net.set_dim("batch", 2)) return 3;
      for (int i = 0; i < 4; i++) net.arg0(i / 2, i % 2) = 7 + i, net.arg1_data()[i] = true;
      if (net.Run() || !std::strstr(net.error_msg(), "'ids'")) return 4;
      net.arg0(1, 1) = 0;
      if (!net.Run() || net.result0_shape()[1] != 2 || net.result1_count() != 4) return 5;
      std::fwrite(net.result0_data(), 4, net.result0_count(), stdout);
    }"""
    got = np.frombuffer(
        subprocess.check_output([build_app(exported, source, "TinyNet2")]), np.float32
    )
    np.testing.assert_allclose(got.reshape(4, 20), TABLE[[7, 8, 9, 0]] @ PROJECTION, atol=1e-5)


@pytest.mark.parametrize("name", ["model.so", "libTinyNet2.a", "model.json"])
def test_a_damaged_export_is_refused(exported, tmp_path, name):
    folder = shutil.copytree(exported / "TinyNet2", tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:-64])
    with pytest.raises(rlens_tvm.InputError, match=f"{name}' is damaged"):
        rlens_tvm.load(folder)


def test_a_folder_with_a_tuned_kernel_still_loads_as_that(tmp_path):
    for name in ("artifact-1", "model-1"):
        shutil.copytree(ROOT / "tests/formats" / name, tmp_path, dirs_exist_ok=True)
    assert isinstance(rlens_tvm.load(tmp_path), rlens_tvm.Kernel)
    assert rlens_tvm.load(tmp_path / "model.json").inputs == ["ids"]


@pytest.mark.parametrize(
    ("dim", "is_fixed", "family"),
    [
        ("tokens=1..512", True, "paired_gemm"),
        ("batch=1..512", True, "gemm"),
        ("batch=64..512", True, "paired_gemm"),
        ("tokens=1..512", False, "gemm"),
    ],
)
def test_a_product_that_mostly_has_few_rows_keeps_plain_tiles(
    shop, tmp_path, dim, is_fixed, family
):
    inputs = {"x": [dim.partition("=")[0], 768]} | ({} if is_fixed else {"w": [768, 768]})
    constants = {"w": weights(768, 768)} if is_fixed else {}
    path = onnx_file(tmp_path / "m.onnx", [node("MatMul", "x,w", "y")], inputs, constants)
    options = Options(dim=[dim], out=tmp_path)
    program = plan(read_model(path, options))
    (choice,) = choose(program, shop.cpu("znver3"), shop.builder, options).layers.values()
    assert choice.candidate.schedule.family == family
    assert [entry.plain for entry in layer_entries(program, "m")] == [family == "gemm"]


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_loads(version):
    model = rlens_tvm.load(ROOT / f"tests/formats/model-{version}")
    np.testing.assert_array_equal(model(ids=[2, 0])["y"], [[4, 5], [0, 1]])


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ([], r"--dim batch=1\.\.8 --dim length=1\.\.128"),
        (["batch=1", "lenght=2"], "no size named 'lenght'; did you mean length"),
        (["batch=3..2"], "must rise"),
        (["batch=1", "batch=2"], "twice"),
        (["batch=length", "length=batch"], "by itself"),
        (["batch=1..2", "length=batch/2"], "a sum or product"),
        (["batch=1..2", "length=batch-2"], "may be negative"),
    ],
)
def test_bad_ranges_are_refused(tmp_path, dims, cause):
    with pytest.raises(rlens_tvm.InputError, match=cause):
        read_model(embedding_file(tmp_path / "m.onnx"), Options.checked(dim=dims))


def test_ranges_as_users_type_them(tmp_path):
    options = Options.checked(dim=[" Batch = 1 .. 3 ", "length = 2*batch + 1"])
    (ids, _) = read_model(embedding_file(tmp_path / "m.onnx"), options).inputs.values()
    assert sizes.at(ids.shape, {"batch": 3}) == (3, 7)


def test_sizes_that_the_model_needs_to_be_equal_are_named(tmp_path):
    path = onnx_file(tmp_path / "m.onnx", [node("Add", "x,y", "z")], {"x": ["m"], "y": ["n"]})
    with pytest.raises(rlens_tvm.InputError, match=r"\[m\] and \[n\].*define one size by others"):
        read_model(path, Options.checked(dim=["m=2..4", "n=6..9"]))
    x, y = read_model(path, Options.checked(dim=["m=1..4", "n=1..4"])).inputs.values()
    assert x.shape == y.shape


def test_a_path_that_torch_traced_for_some_sizes_is_refused_for_the_others():
    model = Lambda(lambda x: x + 1 if x.shape[0] % 100 < 70 else x * 2)
    shapes = [({0: torch.export.Dim.AUTO},)]
    program = torch.export.export(model, (torch.ones(8, 3),), dynamic_shapes=shapes)
    read_model(program, Options.checked(dim="n=1..69"))
    for flags in ({"dim": "n=1..105"}, {"shape": "inputs_0=70x3"}):
        with pytest.raises(rlens_tvm.InputError, match=r"does not hold at (n=70|those sizes)"):
            read_model(program, Options.checked(**flags))


@pytest.mark.long
def test_one_library_picks_the_best_code_that_the_cpu_can_run(qemu, tmp_path):
    path = embedding_file(tmp_path / "net.onnx")
    flags = "-o", "Net", "--budget", "0s", "--dim", "batch=1", "--dim", "length=1..9", "--json"
    targets = (word for v in (2, 4, 3) for word in ("--target", f"x86-64-v{v}"))
    row = json.loads(run_command("export", tmp_path, path, *flags, *targets).stdout)
    assert [target["mcpu"] for target in row["targets"]] == [f"x86-64-v{v}" for v in (4, 3, 2)]
    assert (tmp_path / "Net/libNet.a").read_bytes().count(TABLE.tobytes()) == 1
    source = """int main() {
      Net net;
      for (int i = 0; i < 9; i++) net.arg0(0, i) = i, net.arg1(0, i) = true;
      if (!net.Run()) return std::fputs(net.error_msg(), stderr), 1;
      std::fwrite(net.result0_data(), 4, net.result0_count(), stdout);
    }"""
    app = build_app(tmp_path, source, "Net")
    for cpu in ("Nehalem", "Haswell"):
        done = subprocess.run(["qemu-x86_64", "-cpu", cpu, app], capture_output=True, check=True)
        got = np.frombuffer(done.stdout, np.float32).reshape(9, 20)
        np.testing.assert_allclose(got, TABLE[:9] @ PROJECTION, atol=1e-5)
    said = refusal(
        run_command("export", tmp_path, path, *flags, "--target=znver3", "--target=cortex-a76")
    )
    assert "one architecture" in said


@pytest.mark.long
def test_a_size_that_must_be_a_sum_of_others_is_found(tmp_path, caplog):
    nodes = [node("Concat", "cache,x", "both", axis=0), node("Mul", "both,mask", "y")]
    inputs = {"cache": ["past"], "x": ["new"], "mask": ["total"]}
    path = onnx_file(tmp_path / "m.onnx", nodes, inputs)
    dims = ["past=0..8", "new=1..4", "total=1..16"]
    rlens_tvm.export_cpp(path, out=tmp_path, dim=dims, budget=0, quiet=True)
    assert "'total' to be past+new" in caplog.text
    model, (cache, x, mask) = rlens_tvm.load(tmp_path), map(weights, (5, 2, 7))
    np.testing.assert_array_equal(model(cache, x, mask)["y"], np.r_[cache, x] * mask)
    with pytest.raises(ValueError, match=r"'mask' must have the shape \(7,\)"):
        model(cache, x, mask[1:])
