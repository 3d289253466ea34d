"""Users' own operators in TE: what is recognised, what is computed, and what is refused."""

import math
import runpy

import numpy as np
import pytest
import te_differential
import torch
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, json_lines, run_command
from tvm import te, tirx, topi

import rlens_tvm
from rlens_tvm import InputError
from rlens_tvm.backends import catalog
from rlens_tvm.backends.cpu.compute.plan import plan_of
from rlens_tvm.backends.cpu.compute.prim_func import as_function, read_compute
from rlens_tvm.backends.cpu.compute.steps import Call
from rlens_tvm.farm.harness import Harness
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import BOOL, INT64
from rlens_tvm.ops.reference import make_inputs
from rlens_tvm.ops.workload import Domain
from rlens_tvm.runtime.kernel import Kernel
from rlens_tvm.search.ranking import Ranking

OPERATORS = ROOT / "schedules/operators"


def tensor(*shape, dtype="float32", name="x"):
    return te.placeholder(shape, dtype, name)


def read(tensors, const=()):
    return read_compute(as_function(tensors)).with_fixed(tuple(const))


def steps(compute):
    """Those of each call: a family's spec, or the word loops."""
    phases = plan_of(compute).phases
    return [str(own[0].workload) if isinstance(own[0], Call) else "loops" for own in phases]


def built(shop, compute, target=None):
    target = target or shop.target
    default = Ranking(catalog.templates(compute, target, 1), 1, 0).default
    return shop.builder.emit(shop.builder.lower(compute, target, default))


def loaded(shop, tensors, target=None):
    compute = read(tensors)
    binary = built(shop, compute, target).binary
    (library := shop.folder / f"{binary.name}.so").write_bytes(binary.library)
    return Kernel("own", compute.tensors, library, binary.layout, 1, compute.outputs, ())


def test_a_matmul_and_a_convolution_are_their_specs_and_nothing_more():
    a, b, k = tensor(96, 128), tensor(64, 96, name="w"), te.reduce_axis((0, 96))
    turned = te.compute((128, 64), lambda p, q: te.sum(b[q, k] * a[k, p], k), name="conv")
    assert steps(read([a, b, turned])) == ["matmul:M=128,N=64,K=96,ta=1,tb=1"]

    x, w, bias = tensor(1, 16, 28, 28), tensor(32, 16, 3, 3, name="w"), tensor(32, name="b")
    y = topi.nn.conv2d_nchw(x, w, 2, 1, 1)
    y = te.compute(y.shape, lambda n, c, i, j: te.max(y[n, c, i, j] * 0.5 + bias[c], 0))
    shape = "N=1,C=16,H=28,W=28,K=32,R=3,S=3,stride=2,pad=1"
    assert steps(read([x, w, bias, y], "wb")) == [f"conv2d:{shape},bias=1,act=relu,const=1"]


def test_softmax_attention_and_integer_products_go_to_their_families():
    q, k, v = (tensor(4, 24, 16, name=name) for name in "qkv")
    assert steps(read([k, topi.nn.softmax(topi.reshape(k, (16, 96)))])) == ["softmax:M=16,N=96"]
    weights = topi.nn.softmax(topi.nn.batch_matmul(q, k) * 0.25)
    mixed = topi.nn.batch_matmul(weights, v, transpose_b=False)
    assert steps(read([q, k, v, mixed])) == ["attention:B=1,H=4,T=24,D=16,strict=1"]
    a, b = tensor(32, 64, dtype="uint8"), tensor(48, 64, dtype="int8", name="w")
    exact = topi.nn.dense(a, b, out_dtype="int32")
    assert steps(read([a, b, exact])) == ["matmul:M=32,N=48,K=64,tb=1,dtype=int8,a=uint8"]


def test_a_transposed_convolution_multiplies_no_inserted_zero(shop):
    x, w = tensor(1, 32, 9, 10), tensor(32, 24, 3, 4, name="w")
    tensors = [x, w, topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (1, 0))]
    calls = [own for own, *_ in plan_of(read(tensors)).phases if isinstance(own, Call)]
    assert sorted((own.workload.R, own.workload.S) for own in calls) == [(1, 2)] * 2 + [(2, 2)] * 2
    data, weights = torch.randn(1, 32, 9, 10), torch.randn(32, 24, 3, 4)
    data[0, 3, 4, 4] = math.nan
    want = torch.conv_transpose2d(data.double(), weights.double(), None, 2, 1, (1, 0)).float()
    got = loaded(shop, tensors)(data, weights)
    torch.testing.assert_close(got, want, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("place", "fill"), [(0, 0.0), (1, 0.0), (0, 2.0)])
def test_only_taps_that_meet_inserted_zeros_are_left_out(shop, place, fill):
    x, w, k = tensor(20), tensor(8, 4, name="w"), te.reduce_axis((0, 4))
    spread = te.compute((40,), lambda i: tirx.if_then_else(i % 2 == place, x[i // 2], fill))
    y = te.compute((8, 37), lambda c, i: te.sum(spread[i + k] * w[c, k], k))
    data, weights, whole = torch.randn(20), torch.randn(8, 4), torch.full((1, 40), fill)
    whole[0, place::2] = data
    torch.testing.assert_close(
        loaded(shop, [x, w, y])(data, weights), torch.conv1d(whole, weights[:, None])
    )


def test_the_stages_of_a_layer_norm_share_one_pass_over_the_rows():
    (phase,) = plan_of(read(runpy.run_path(OPERATORS / "layer_norm.py")["compute"]())).phases
    assert [bool(stage.steps) for stage in phase] == [True, True, False]


def test_a_rotary_angle_is_computed_once_for_all_heads(shop):
    x, rates = tensor(20, 8, 16), tensor(8, name="rates")

    def turned(t, h, d):
        angle = t.astype("float32") * te.exp(rates[d % 8])
        other = tirx.if_then_else(d < 8, -x[t, h, d + 8], x[t, h, d - 8])
        return x[t, h, d] * te.cos(angle) + other * te.sin(angle)

    tensors = [x, rates, te.compute(x.shape, turned)]
    stages = [stage for phase in plan_of(read(tensors)).phases for stage in phase]
    assert [stage.points for stage in stages if ex.found("cos", *stage.values)] == [20 * 16]
    data, logs = torch.randn(20, 8, 16), -torch.rand(8)
    angles = (torch.arange(20.0)[:, None, None] * logs.exp()).repeat(1, 1, 2)
    want = data * angles.cos() + torch.cat([-data[..., 8:], data[..., :8]], 2) * angles.sin()
    torch.testing.assert_close(loaded(shop, tensors)(data, logs), want, atol=1e-4, rtol=1e-4)


def test_an_adaptive_pool_sums_no_more_than_its_largest_window(shop):
    tensors = [x := tensor(1, 4, 30, 17), topi.nn.adaptive_pool(x, (7, 5), "avg")]
    assert list(map(ex.extent, read(tensors).stages[0].reduced)) == [6, 5]
    data = torch.randn(1, 4, 30, 17)
    want = torch.nn.functional.adaptive_avg_pool2d(data, (7, 5))
    torch.testing.assert_close(loaded(shop, tensors)(data), want)


def test_every_phase_of_a_transposed_convolution_reaches_a_softmax(shop):
    x, w = tensor(1, 6, 20), tensor(6, 4, 3, name="w")
    tensors = [x, w, topi.nn.softmax(topi.nn.conv1d_transpose_ncw(x, w, 2, 0, "float32", 0) * 0.5)]
    data, weights = torch.randn(1, 6, 20), torch.randn(6, 4, 3)
    want = (torch.conv_transpose1d(data, weights, None, 2) * 0.5).softmax(-1)
    torch.testing.assert_close(loaded(shop, tensors)(data, weights), want)


@pytest.mark.parametrize("seed", [*range(0, 1000, 106), 35, 547, 559, 630])
def test_a_drawn_program_agrees_with_tvm_and_with_float64(shop, seed):
    target = shop.runnable[seed % len(shop.runnable)]
    te_differential.compare(shop.builder, shop.pool, target, shop.folder, seed)


@settings(max_examples=300)
@given(st.data())
def test_simplifying_an_index_keeps_its_values_and_its_bounds_hold(data):
    axes, grid = [ex.axis("i", 12), ex.axis("j", 5)], np.mgrid[:12, :5]
    functions = {name: getattr(np, name) for name in ("add", "subtract", "minimum", "maximum")}
    by_number = {name: getattr(np, name) for name in ("multiply", "floor_divide", "remainder")}

    def draw(depth):
        op = data.draw(st.sampled_from([*functions, *by_number, *by_number, "select"]))
        if not depth:
            n, offset = data.draw(st.integers(0, 1)), data.draw(st.integers(-4, 4))
            return ex.linear([(axes[n], 1)], offset), grid[n] + offset
        a, x = draw(depth - 1)
        if op in by_number:
            number = data.draw(st.sampled_from([2, 3, 4, 6, 12, -2]))
            return ex.make(op, INT64, a, ex.const(number)), by_number[op](x, number)
        b, y = draw(depth - 1)
        if op == "select":
            return ex.make(op, INT64, ex.make("nonneg", BOOL, a), b, a), np.where(x >= 0, y, x)
        return ex.make(op, INT64, a, b), functions[op](x, y)

    def value(e):
        operands = list(map(value, e.args))
        if e.op == "linear":
            return sum(x * n for x, n in zip([*operands, 1], e.data, strict=True))
        if not operands:
            return e.data if e.op == "const" else grid[axes.index(e)]
        return {"select": np.where, "nonneg": lambda x: x >= 0, **functions, **by_number}[e.op](
            *operands
        )

    index, want = draw(4)
    low, high = ex.bounds(index := ex.substitute(index, {}))
    assert (value(index) == want).all()
    assert low <= want.min() <= want.max() <= high


def test_long_sums_logarithms_and_float16_are_as_exact_as_numpy_in_float64(shop):
    n = 3_000_001
    x, columns, halves = (
        tensor(n),
        tensor(n // 9, 9, name="y"),
        tensor(1 << 16, dtype="float16", name="h"),
    )
    scaled = te.compute(
        halves.shape, lambda i: (halves[i].astype("float32") * 1.37).astype("float16")
    )
    sizes = tensor(4000, name="s")
    tensors = [
        x,
        columns,
        halves,
        sizes,
        topi.sum(x),
        topi.sum(columns, 0),
        scaled,
        topi.log(sizes),
    ]
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = np.float32(
        [0, -0.0, -1, np.inf, np.nan, *np.geomspace(1e-44, 1e38, 2000), *np.linspace(0.5, 2, 1995)]
    )
    inputs = np.full(n, 255.1, np.float32), np.full((n // 9, 9), 0.7, np.float32), every, values
    for target in (shop.target, shop.runnable[-1]):
        total, totals, got, logs = loaded(shop, tensors, target)(*inputs)
        np.testing.assert_allclose([total, *totals], [255.1 * n, *[0.7 * (n // 9)] * 9], rtol=1e-6)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                got, (every.astype(np.float32) * np.float32(1.37)).astype(np.float16)
            )
            np.testing.assert_allclose(logs, np.log(values.astype(np.float64)), rtol=3e-7)


def test_inputs_are_found_in_the_domain_and_the_check_then_sees_a_small_error(shop):
    def operator(factor):
        x, y, places = tensor(50, 40), tensor(50, 40, name="y"), tensor(9, dtype="int32", name="at")
        value = te.compute(
            (9, 40), lambda i, j: te.acosh(x[places[i], j]) * te.sqrt(-y[i, j]) * factor
        )
        return read([x, y, places, value, topi.sum(value, 1)])

    compute = shop.builder.with_domains(operator(1.0))
    assert compute.bounds[:3] == (Domain.ABOVE_ONE, Domain.NEGATIVE, 50)
    x, y, places = make_inputs(compute, 0)
    first, second = shop.builder.expect(compute, 0)
    want = np.arccosh(x[places].astype(np.float64)) * np.sqrt(-y[:9].astype(np.float64))
    np.testing.assert_allclose(first.values, want.ravel()[first.positions], rtol=1e-12)
    harness, right, wrong = (
        Harness(shop.pool, compute, 1, 30),
        built(shop, compute),
        built(shop, operator(1.0005)),
    )
    for expected in (first, second):
        assert isinstance(harness.check(right.binary, expected), str)
        assert "sampled outputs are wrong" in harness.check(wrong.binary, expected).reason


def test_several_outputs_fixed_inputs_threads_and_a_stage_that_is_left_to_tvm(tmp_path):
    w, x, b = tensor(48, 40, name="W"), tensor(30, 48), tensor(40, name='b"; \\')
    y = topi.matmul(x, w) + b
    sums = topi.cumsum(y, 1)
    tensors = [w, x, b, sums, topi.argmax(topi.tanh(y / 40), 1)]
    keys = {"const": ["W", b.name], "trials": 4, "out": tmp_path, "quiet": True}
    result = rlens_tvm.autotune(tensors, target=tvm.target.Target("llvm"), **keys)
    assert (result.status, result.trials) == ("ok", 4)
    assert any("has TVM's own lowering: it is not one block" in note for note in result.notes)
    assert "compute:" in result._repr_html_()
    again = rlens_tvm.autotune(tvm.IRModule({"f": te.create_prim_func(tensors)}), **keys)
    assert again.to_json() == result.to_json()

    w, x, b = (
        np.random.default_rng(0).standard_normal(s, np.float32) for s in ((48, 40), (30, 48), 40)
    )
    kernel, out = (
        rlens_tvm.load(result.artifact, threads=3),
        (np.zeros((30, 40), "f4"), np.zeros(30, "i4")),
    )
    assert kernel.bind(w, b)(x, out=out) is out
    for sums, best in (out, kernel(w, x, b)):
        np.testing.assert_allclose(sums, (x @ w + b).cumsum(1), atol=1e-3)
        np.testing.assert_array_equal(best, (x @ w + b).argmax(1))
    with pytest.raises(ValueError, match="expected 2 arrays"):
        kernel(w, x, b, out=out[0])

    rlens_tvm.export_cpp(result.artifact, out=tmp_path / "library", cpp_class="Own")
    exported = rlens_tvm.load(tmp_path / "library", threads=2)(w, x, b)
    assert all(map(np.array_equal, exported.values(), out))


def test_a_schedule_stays_as_it_is(tmp_path):
    x = tensor(64, 32)
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, topi.sum(x, 1)]))
    result = rlens_tvm.autotune(schedule, trials=2, out=tmp_path, quiet=True)
    assert (result.status, result.schedule) == ("ok", "own:")
    assert rlens_tvm.load(result.artifact)(np.ones((64, 32), np.float32)).tolist() == [32] * 64


def test_an_operator_is_measured_like_any_workload():
    x = tensor(40, 64)
    replay = rlens_tvm.measure([x, topi.max(topi.exp(x), 0)], schedule="loops:mr=1,nv=8")
    assert replay.status == "tie"
    assert replay.registers["hot_spills"] > 0 or replay.registers["hot_pressure"] > 8


@pytest.mark.long
def test_a_file_is_raced_against_its_own_torch(tmp_path):
    (row,) = json_lines(
        run_command("bench", tmp_path, OPERATORS / "transposed_conv.py", "--trials", 1, "--json")
    )
    assert (row["peers"][0]["name"], row["group"]) == ("torch", "operators in TE")
    assert row["workload"].endswith("transposed_conv.py,const=1")


def test_every_shipped_operator_is_scheduled_whole():
    paths = sorted(OPERATORS.glob("*.py"))
    assert len(paths) >= 12
    assert not any(read(runpy.run_path(path)["compute"]()).unscheduled for path in paths)


def with_one(body, x=None):
    x = tensor(8) if x is None else x
    return [x, te.compute(x.shape, lambda i: body(x, i))]


@pytest.mark.parametrize(
    ("make", "keys", "cause"),
    [
        (lambda: with_one(lambda x, i: x[i])[1:], {}, "is an input missing"),
        (lambda: with_one(lambda x, i: x[i])[::-1], {}, "its inputs, and then"),
        (lambda: with_one(lambda x, i: x[i])[1], {}, "a list of TE tensors"),
        (lambda: [tensor(8), 3], {}, "a list of TE tensors"),
        (lambda: with_one(lambda x, i: x[i], tensor(te.var("n"))), {}, "fixed shape"),
        (lambda: with_one(lambda x, i: x[i], tensor(8, dtype="float64")), {}, "is float64"),
        (lambda: with_one(lambda x, i: x[i + 1]), {}, "reads outside 'x'"),
        (lambda: with_one(lambda x, i: te.sqrt(-1 - x[i] * x[i])), {}, "on every input"),
        (lambda: with_one(lambda x, i: x[i]), {"const": "y"}, "const names no input 'y'"),
        (lambda: with_one(lambda x, i: x[i]), {"schedule": "gemm"}, "use loops"),
        (lambda: "softmax:M=2,N=2", {"const": "x"}, "a spec has const=1"),
        (lambda: [x := tensor(8), topi.sort(x)], {}, "calls into TVM's runtime"),
        (
            lambda: with_one(lambda x, i: te.sum(x[k := te.reduce_axis((0, 8))], k, k < i)),
            {},
            "drops",
        ),
        (lambda: tvm.IRModule({}), {}, "0 functions"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, make, keys, cause):
    with pytest.raises(InputError, match=cause):
        rlens_tvm.autotune(make(), trials=1, out=tmp_path, quiet=True, **keys)
