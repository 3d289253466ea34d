"""Models through import, planning and compilation, against the framework that they came from."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Lambda, loaded, node, onnx_answer, onnx_file, small_cnn, weights
from torch import nn
from torch.nn import functional as f

from rlens_tvm import InputError
from rlens_tvm.backends import arena
from rlens_tvm.config.options import Options
from rlens_tvm.models import operators as ops
from rlens_tvm.models.codegen import memory
from rlens_tvm.models.codegen.views import Buffer
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.frontend.onnx import old_opsets
from rlens_tvm.models.frontend.torch import aten
from rlens_tvm.models.passes.planner import plan

torch.manual_seed(0)
IMAGE, ROWS = (2, 6, 9, 11), (2, 7, 40)
MASK = (
    torch.zeros(7, 7)
    .index_fill(0, torch.tensor([2]), -math.inf)
    .index_fill(1, torch.tensor([4]), -math.inf)
)


def read(model, *inputs, **flags):
    return read_model(model, Options.checked(**flags), inputs)


def pools(x):
    edges = {"stride": 2, "padding": 1, "ceil_mode": True}
    return (
        f.max_pool2d(x, (3, 2), dilation=(1, 2), **edges),
        f.avg_pool2d(x, 3, **edges),
        f.avg_pool2d(x, (2, 3), count_include_pad=False, **edges),
        f.adaptive_avg_pool2d(x, (3, 1)),
    )


def functions(x):
    smooth = f.gelu(x), f.gelu(x, approximate="tanh"), f.silu(x), x.tanh(), (9 * x).exp() / 1e9
    kinked = (
        f.hardswish(x),
        f.hardsigmoid(x),
        f.leaky_relu(x, 0.2),
        x.clamp(-1, 0.5),
        x.abs().sqrt(),
    )
    return *smooth, *kinked, x.erf(), torch.where(x > 0, x**3, 1 - x), (x * x + 1).log()


def moves(x):
    left, right = x.chunk(2, 1)
    joined = torch.cat([right.relu(), left, left * right], 1)
    return (
        joined[:, 1::2, 2:, :-3].permute(3, 0, 2, 1).flatten(1),
        x,
        x[:, 0],
        f.pad(x, (1, 2), value=3),
    )


def reductions(x):
    return x.mean((2, 3)), x.sum(1), x.amax((0, 2)), x.mean(), x.softmax(1), x.log_softmax(-1)


def arguments(x):
    """Each has one that a translation could overlook."""
    y = 200 + 50 * x
    rare = torch.sub(y, (y - 300).relu(), alpha=0.5) / 200, torch.add(x, x.sin(), alpha=3)
    products = torch.addmm(x[0, 0, :, :9], x[0, 1], x[1, 0].T, beta=2, alpha=-1), x.amin(-1)
    return *rare, *products, f.selu(x), x.var(1, correction=2), f.group_norm(x, 3, eps=0.5)


TORCH = {
    "cnn": (small_cnn(), [(1, 3, 24, 24)]),
    "encoder": (nn.TransformerEncoderLayer(40, 4, 48, activation="gelu", batch_first=True), [ROWS]),
    "masked": (Lambda(lambda x: f.scaled_dot_product_attention(x, x * 2, x + 1, MASK)), [ROWS]),
    "pools": (Lambda(pools), [IMAGE]),
    "pools of many channels": (Lambda(pools), [(2, 70, 9, 11)]),
    "functions": (Lambda(functions), [ROWS]),
    "moves": (Lambda(moves), [IMAGE]),
    "reductions": (Lambda(reductions), [IMAGE]),
    "dilated same": (nn.Conv2d(6, 4, (3, 2), padding="same", dilation=(2, 3), groups=2), [IMAGE]),
    "conv1d": (nn.Sequential(nn.Conv1d(7, 5, 3, 2, 1), nn.PReLU(5), nn.MaxPool1d(2)), [ROWS]),
    "given weights": (Lambda(lambda x, w: f.conv2d(x, w, padding=1) * 2), [IMAGE, (5, 6, 3, 3)]),
    "arguments": (Lambda(arguments), [IMAGE]),
    "wide window": (nn.AvgPool2d(1280, ceil_mode=True), [(1, 1280, 7, 7)]),
    "products": (
        Lambda(lambda a, b: (a @ b, a.mT @ a, a[0] @ b[0, 0], a @ a[0, 0])),
        [ROWS, (3, 1, 40, 5)],
    ),
    "used twice": (
        Lambda(lambda c, x: ((y := c(x)).relu() + y, y + y), nn.Conv2d(6, 6, 1)),
        [IMAGE],
    ),
    "not by channel": (
        Lambda(lambda c, x: (1 - c(x)) * torch.arange(11.0), nn.Conv2d(6, 11, 1)),
        [IMAGE],
    ),
    "after the residual": (
        Lambda(lambda c, x: ((c(x) + x) * 3 + 1).relu() + 2, nn.Linear(40, 40)),
        [ROWS],
    ),
}


@pytest.mark.parametrize("name", TORCH)
def test_a_torch_model_matches_torch(shop, name):
    model, inputs = TORCH[name][0].eval(), list(map(torch.randn, TORCH[name][1]))
    want = model(*inputs)
    got = loaded(shop, read(model, *inputs), threads=3)(inputs)
    torch.testing.assert_close(
        got, list(want) if isinstance(want, tuple) else [want], atol=2e-5, rtol=1e-4
    )


def test_a_nan_wins_its_pooling_windows(shop):
    model, x = nn.MaxPool2d(3, 1, 1).eval(), torch.randn(1, 35, 6, 7)
    x[0, [1, 34], 2, 3] = torch.nan
    (got,) = loaded(shop, read(model, x), threads=1)([x])
    torch.testing.assert_close(got, model(x), atol=0, rtol=0, equal_nan=True)


def test_layers_are_fused_and_keep_one_layout():
    program = plan(read(small_cnn(), torch.empty(1, 3, 24, 24)))
    convs = [layer.workload for layer in program.layers[:-1]]
    assert all(w.bias and w.const and w.layout == "nhwc" for w in convs)
    assert [w.act for w in convs].count("none") == 2
    assert sum(w.residual for w in convs) == 2
    assert len(program.steps) - len(program.layers) == 4  # one transpose, a pool, a sum, its scale


def test_a_layer_writes_over_only_a_residual_that_is_dead(shop):
    def chain(first, inner, outer, x):
        a = x + first(x.tanh())  # an argument
        b = a + outer(inner(a))
        c = b + outer(inner(b))
        d = c + first(c)  # the layer's own input
        e = d + outer(inner(d))  # read again below
        return (g := e * d) + outer(inner(g))  # a result

    model = Lambda(chain, nn.Linear(37, 37), nn.Linear(37, 5), nn.Linear(5, 37))
    graph = read(model.requires_grad_(False), x := torch.randn(19, 37))
    program = plan(graph)
    a, b, c, *_ = (layer.out.buffer for layer in program.layers if layer.residual)
    assert memory.overwritten(program, {k.kind for k in program.layers}) == {b: a, c: a}
    assert memory.overwritten(program, ()) == {}
    torch.testing.assert_close(loaded(shop, graph, 3)([x]), [model(x)], atol=2e-5, rtol=1e-4)


def test_extreme_values_go_through_the_functions(shop):
    x = torch.tensor(
        [math.nan, math.inf, -math.inf, 0, 1e-4, -1e-20, 88.7, 89, -87, -200, 3e38] * 4
    )
    model = Lambda(lambda x: (x.exp(), x.tanh(), x.sigmoid(), x.erf(), x.relu(), x.clamp(0, 6)))
    got = loaded(shop, read(model, x))([x])
    torch.testing.assert_close(got, list(model(x)), rtol=1e-5, atol=1e-37, equal_nan=True)


def test_angles_of_any_size_are_reduced_exactly(shop):
    bits = torch.randint(-(2**31), 2**31, (4000,), generator=torch.Generator().manual_seed(0))
    special = [0, -0.0, math.inf, math.pi, math.pi / 2, float.fromhex("0x1.f37c8ap95")]
    x = torch.cat([bits.int().view(torch.float32), torch.tensor(special), torch.arange(999.0)])
    model = Lambda(lambda x: (x.sin(), x.cos(), x.tan()))
    got, want = loaded(shop, read(model, x))([x]), [y.float() for y in model(x.double())]
    torch.testing.assert_close(got, want, rtol=5e-7, atol=1e-44, equal_nan=True)


FILTERS = {"w": weights(4, 6, 3, 3), "b": weights(4)}
ONNX = {
    "dilated same": [node("Conv", "x,w,b", "y", dilations=[2, 2], pads=[2, 2, 2, 2])],
    "same upper": [node("Conv", "x,w", "y", auto_pad="SAME_UPPER", strides=[2, 3])],
    "same lower": [node("Conv", "x,w", "y", auto_pad="SAME_LOWER", strides=[4, 3])],
    "pool": [node("MaxPool", "x", "y", kernel_shape=[2, 2], auto_pad="SAME_UPPER", strides=[2, 2])],
    "average": [node("AveragePool", "x", "y", kernel_shape=[3, 3], pads=[1, 0, 2, 1])],
    "shapes": [
        node("Shape", "x", "s", end=1),
        node("Concat", "s,minus", "to", axis=0),
        node("Reshape", "x,to", "rows"),
        node("Gemm", "rows,m,b", "y", alpha=0.5, beta=2.0, transB=1),
    ],
    "selu": [node("Selu", "x", "s", alpha=2.0, gamma=3.0), node("Shrink", "s", "y", bias=0.2)],
    "norms": [node("LRN", "x", "n", size=3, alpha=0.5), node("ReduceLogSumExp", "n,minus", "y")],
    "pieces": [
        node("Split", "x", "p,q", axis=1, num_outputs=2),
        node("Max", "p,q", "r"),
        node("Gather", "r,last", "t", axis=2),
        node("Clip", "t,,half", "y"),
    ],
}
CONSTANTS = {**FILTERS, "minus": [-1], "m": weights(4, 594), "last": -1, "half": np.float32(0.5)}


@pytest.mark.parametrize("name", ONNX)
def test_an_onnx_model_matches_onnx_runtime(shop, tmp_path, name):
    path, x = (
        onnx_file(tmp_path / "m.onnx", ONNX[name], {"x": IMAGE}, CONSTANTS),
        torch.randn(IMAGE),
    )
    torch.testing.assert_close(
        loaded(shop, read(path))([x]), onnx_answer(path, [x]), atol=1e-4, rtol=1e-4
    )


def test_a_keras_model_needs_no_copy(shop, tmp_path):
    """As tf2onnx writes one: NHWC, an open batch size, padding at the end, and GELU in pieces."""
    nodes = [
        node("Pad", "image:0,sides", "padded"),
        node("Transpose", "padded", "nchw", perm=[0, 3, 1, 2]),
        node("Conv", "nchw,w", "conv", strides=[2, 2]),
        node("BatchNormalization", "conv,b,b,b,variance", "normal"),
        node("Clip", "normal,zero,six", "clipped"),
        node("Transpose", "clipped", "nhwc", perm=[0, 2, 3, 1]),
        node("MatMul", "nhwc,dense", "z"),
        node("Mul", "z,half", "halved"),
        node("Div", "z,root", "scaled"),
        node("Erf", "scaled", "erf"),
        node("Add", "one,erf", "gate"),
        node("Mul", "halved,gate", "gelu"),
        node("Softmax", "gelu", "y", axis=3),
    ]
    for number, each in enumerate(nodes):
        each.name = f"model/layer_{number}"
    numbers = {"zero": 0, "six": 6, "half": 0.5, "root": 2**0.5, "one": 1, "variance": [2] * 4}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    constants |= {**FILTERS, "sides": [0, 0, 0, 0, 0, 1, 1, 0], "dense": weights(4, 5)}
    path = onnx_file(tmp_path / "k.ONNX", nodes, {"image:0": ["unk__1", 8, 8, 6]}, constants, 11)
    with pytest.raises(
        InputError,
        match="'unk__1x8x8x6', which is not fixed; set it with --shape 'image:0=1x8x8x6'",
    ):
        read(path)
    with pytest.raises(InputError, match="does not fit"):
        read(path, shape="image:0=2x8x9x6")
    graph, x = read(path, shape=" image:0 = 2X8x8,6"), torch.randn(2, 8, 8, 6)
    steps = plan(graph).steps
    assert [(step.workload.kind, getattr(step.workload, "act", "none")) for step in steps] == [
        ("conv2d", "relu6"),
        ("matmul", "gelu"),
        ("softmax", "none"),
    ]
    torch.testing.assert_close(loaded(shop, graph)([x]), onnx_answer(path, [x]))


@pytest.mark.parametrize(
    ("refused", "named"),
    [
        (node("Pad", "x,sides", "y", mode="mirror"), "mode=mirror"),
        (node("Unique", "x", "y"), "Unique"),
        (node("Cast", "x", "y", to=11), "float64"),
        (node("Invented", "x", "y"), "Invented"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, refused, named):
    constants = {"sides": [0, 0, 1, 1] * 2}
    with pytest.raises(InputError, match=f"node '{refused.name}'.*{named}"):
        read(onnx_file(tmp_path / "m.onnx", [refused], {"x": IMAGE}, constants))


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (Lambda(lambda x: x.double().sin()), "float64"),
        (nn.AvgPool2d(2, divisor_override=3), "avg_pool2d.*divisor_override=3 is not supported"),
        (nn.BatchNorm2d(6), "eval"),
        (nn.Dropout(), "eval"),
        (Lambda(lambda x: x.cummax(1)[0].lgamma()), "cummax.*lgamma.*kernel for lgamma"),
    ],
)
def test_so_is_what_torch_asks_for(model, named):
    with pytest.raises(InputError, match=named):
        read(model, torch.empty(IMAGE))


def test_an_argument_that_a_translator_lacks_must_have_its_default(monkeypatch):
    monkeypatch.setitem(aten.TRANSLATORS, "sub", lambda x, other: x - other)
    read(Lambda(lambda x: torch.sub(x, x.sin(), alpha=1)), torch.zeros(IMAGE))
    with pytest.raises(InputError, match=r"alpha=0\.5 is not supported"):
        read(Lambda(lambda x: torch.sub(x, (x - 1e6).relu(), alpha=0.5)), torch.zeros(IMAGE))


def test_so_must_an_attribute(monkeypatch, tmp_path):
    monkeypatch.setitem(old_opsets._NEWEST, "Softmax", lambda x: ops.softmax(x, -1))
    read(onnx_file(tmp_path / "m.onnx", [node("Softmax", "x", "y", axis=-1)], {"x": IMAGE}))
    with pytest.raises(InputError, match="axis=3 is not supported"):
        read(onnx_file(tmp_path / "m.onnx", [node("Softmax", "x", "y", axis=3)], {"x": IMAGE}))


@pytest.mark.parametrize(
    ("name", "wrong", "model"),
    [
        ("sub", lambda x, other, alpha: x - other, lambda x: x.sub((x - 1e6).relu(), alpha=2)),
        ("log", lambda x: ops.LOG(x) * 2, lambda x: (-1 - x * x).log()),
        ("hardtanh", lambda x, min_val, max_val: ops.RELU(x), lambda x: f.hardtanh(x, 0, 20)),
    ],
)
def test_the_second_guard_finds_a_fault_that_the_models_own_values_hide(
    monkeypatch, name, wrong, model
):
    monkeypatch.setitem(aten.TRANSLATORS, name, wrong)
    with pytest.raises(InputError, match="differs from its framework's"):
        read(Lambda(model), torch.zeros(IMAGE))


def test_names_choose_a_part_of_a_model(shop, tmp_path):
    nodes = [
        node("Sin", "x", "s"),
        node("Conv", "s,w", "c"),
        node("Relu", "c", "r"),
        node("NonZero", "r", "y"),
    ]
    path, s = onnx_file(tmp_path / "m.onnx", nodes, {"x": IMAGE}, FILTERS), torch.randn(IMAGE)
    want = f.conv2d(s, torch.from_numpy(FILTERS["w"]))
    graph = read(path, input="s", output=["r", "c"])
    torch.testing.assert_close(loaded(shop, graph)([s]), [want.relu(), want])
    with pytest.raises(InputError, match="no tensor named 'R'; did you mean r"):
        read(path, output="R")

    model = Lambda(lambda x: {"scores": x.sin().relu(), "best": x.lgamma()})
    graph = read(model, s, input="sin", output="scores")
    torch.testing.assert_close(loaded(shop, graph)([s]), [s.relu()])


def test_a_pt2_file_with_an_open_batch_size(shop, tmp_path):
    model, x = nn.Linear(40, 3), torch.randn(5, 40)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(InputError, match=r"--shape 'input=1x40'.*--dim input_0=1"):
        read(tmp_path / "m.pt2")
    graph = read(tmp_path / "m.pt2", shape="input=5x40")
    torch.testing.assert_close(loaded(shop, graph)([x]), [model(x)])


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
@pytest.mark.parametrize("content", [b"", b"not a model\n" * 9, None])
def test_a_file_that_is_no_model(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read(tmp_path / name)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=12), st.randoms())
def test_buffers_that_live_together_never_overlap(sizes, random):
    buffers = list(map(Buffer, sizes))
    uses = [random.choices(buffers, k=3) for _ in range(10)]
    offsets, total = arena.place(uses)
    for step in range(len(uses)):
        before, after = (set().union(*part) for part in (uses[: step + 1], uses[step:]))
        spans = sorted((offsets[b], offsets[b] + b.nbytes) for b in before & after)
        ends = [0, *(end for _, end in spans)]
        assert all(end <= start for end, (start, _) in zip(ends, [*spans, (total, 0)], strict=True))


def test_a_chain_needs_only_two_buffers():
    chain = [Buffer(640) for _ in range(9)]
    assert arena.place([chain[n : n + 2] for n in range(8)])[1] == 1280
