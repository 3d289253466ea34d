"""The rule on accuracy, in whole models, and the check that export makes of it."""

import math
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import Lambda, loaded, node, onnx_file
from torch import nn
from torch.nn import functional

import rlens_tvm
from rlens_tvm.backends.builder import Builder
from rlens_tvm.config.options import Options
from rlens_tvm.models import checks
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.graph.nodes import Graph
from rlens_tvm.models.passes.planner import plan

LOWEST = torch.finfo(torch.float32).min


def graph_of(function, *inputs):
    module = function if isinstance(function, nn.Module) else Lambda(function)
    return read_model(module, Options(), inputs)


def library(shop, function, *inputs):
    model = loaded(shop, graph_of(function, *inputs))
    return lambda *given: model(given)


def assert_same(got, want, **tolerance):
    settings = {"rtol": 1e-4, "atol": 1e-5, **tolerance}
    torch.testing.assert_close(got, want, equal_nan=True, check_dtype=False, **settings)


@torch.no_grad()
def test_a_transposed_convolution_multiplies_no_inserted_zero(shop):
    torch.manual_seed(0)
    first = nn.ConvTranspose1d(1, 1, 3, stride=2, bias=False)
    first.weight.fill_(1)
    others = [
        nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2),
        nn.ConvTranspose2d(4, 2, (3, 5), (2, 3), dilation=(2, 2)),
        nn.ConvTranspose2d(4, 2, (2, 4), (1, 2), dilation=(3, 1)),
    ]
    row, image = torch.tensor([[[1, math.nan, 1, 1]]]), torch.randn(2, 4, 5, 6)
    image[0, 1, 2, 2], image[1, 3, 4, 0] = math.nan, math.inf
    layers = Lambda(lambda a, b, c, d, x, y: (a(x), b(y), c(y), d(y)), first, *others)
    got = library(shop, layers, row, image)(row, image)
    assert got[0][0, 0, 5] == 1
    assert_same(got, list(layers.double()(row.double(), image.double())))


@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_a_nan_among_a_transposed_convolutions_weights_reaches_only_its_own_tap(shop, spatial):
    torch.manual_seed(spatial)
    x, weights = torch.randn(2, 4, *(5, 3, 4)[:spatial]), torch.randn(4, 3, *(3, 2, 2)[:spatial])
    weights[1, 2].view(-1)[0], weights[3, 0].view(-1)[-1] = math.nan, math.inf
    keys = {"stride": (2, 1, 3)[:spatial], "dilation": (3, 2, 1)[:spatial], "groups": 2}
    convolve = partial(getattr(functional, f"conv_transpose{spatial}d"), padding=1, **keys)
    got = library(shop, lambda x, given: (convolve(x, given), convolve(x, weights)), x, weights)
    assert_same(got(x, weights), [convolve(x.double(), weights.double())] * 2)


def test_a_resize_keeps_an_infinity_and_reads_nothing_at_a_weight_of_zero(shop, tmp_path):
    x = torch.rand(1, 2, 5, 6)
    x[0, 0, 1, 1], x[0, 1, 2, 3] = math.inf, 1e30
    ways = [
        {"scale_factor": 2},
        {"size": (9, 4), "align_corners": True},
        {"scale_factor": (1, 1.7)},
    ]

    def resizes(x):
        return [functional.interpolate(x, mode="bilinear", **way) for way in ways]

    nodes = [node("Resize", "x,,scales", "y", mode="linear")]
    path = onnx_file(
        tmp_path / "m.onnx", nodes, {"x": x.shape}, {"scales": np.float32([1, 1, 2, 2])}
    )
    got = [*library(shop, resizes, x)(x), *loaded(shop, read_model(path, Options()))([x])]
    wanted = [y.where(y < 1e100, math.inf) for y in resizes(x.double().clip(max=1e200))]
    assert_same(got, [*wanted, wanted[0]])
    assert got[0].isinf().sum() == 16


def attend(q, k, v, change=lambda scores: scores):
    return change(q @ k.mT).softmax(-1) @ v


def test_a_hidden_key_does_not_reach_the_result(shop):
    torch.manual_seed(0)
    (q, k, v), is_hidden = torch.randn(3, 1, 2, 64, 8), torch.arange(64) > 50
    apart = (torch.arange(64) - torch.arange(64)[:, None]).abs()

    def forms(q, k, v):
        return (
            attend(q, k, v, lambda s: s.masked_fill(is_hidden, -math.inf)),
            attend(q, k, v, lambda s: s.masked_fill(is_hidden, LOWEST) + apart / 9),
            functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            attend(q, k, v, lambda s: (s + 1 / apart).masked_fill(apart == 0, -math.inf)),
        )

    graph = graph_of(lambda q, k, v: [forms(q + n, k, v)[n] for n in range(4)], q, k, v)
    assert [layer.workload.kind for layer in plan(graph).layers] == ["attention"] * 4
    model, clean = loaded(shop, graph), [forms(q + n, k, v)[n] for n in range(4)]
    assert_same(model([q, k, v]), clean)
    for bad in (math.nan, math.inf, 1e38):
        k[:, :, -1] = bad
        got = model([q, k, v])
        assert_same(got[:2], clean[:2])
        assert_same(got[2][:, :, :-1], clean[2][:, :, :-1])
        assert bad == bad or got[2][:, :, -1].isnan().all()


def test_attention_has_the_nans_of_the_softmax_that_was_written(shop):
    def forms(q, k, v):
        weights = (q @ k.mT * 2).softmax(-1)
        zeroed = weights.masked_fill(weights.isnan(), 0) @ v
        return attend(q, k, v), zeroed, functional.scaled_dot_product_attention(q, k, v)

    q, k, v = torch.rand(3, 3, 5, 4)
    k[0], k[1, 2, 0], k[2, 2, 0], v[2, 1, 3] = -math.inf, math.nan, math.nan, math.nan
    graph = graph_of(forms, q, k, v)
    assert len(plan(graph).layers) == 3
    assert_same(loaded(shop, graph)([q, k, v]), list(forms(q, k, v)))


def test_a_product_may_leave_the_range_of_float32_on_its_way(shop):
    x = torch.tensor([1e30, 1e30, 1e-30, 1e-30, 1e-30, 1e-30, 1e30, 3e30])
    (got,) = library(shop, torch.prod, x)(x)
    assert got.item() == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "shape", "value", "right"),
    [
        (functional.instance_norm, (1, 3, 1080, 1920), 0.7, 0),
        (lambda x: functional.adaptive_avg_pool2d(x, 1), (1, 3, 2160, 3840), 255, 255),
        (lambda x: functional.avg_pool2d(x, 1000), (1, 2, 1000, 2000), 0.7, 0.7),
        (lambda x: x.cumsum(0)[-1], (480_000,), 255, 1.224e8),
        (lambda x: x.mean(0), (2_000_000, 3), 0.7, 0.7),
        (lambda x: functional.layer_norm(x, [77]) + x.var(0), (45, 77), 12345.678, 0),
    ],
)
def test_a_long_sum_of_like_terms(shop, function, shape, value, right):
    x = torch.full(shape, float(value))
    (got,) = library(shop, function, x)(x)
    assert_same(got, torch.full_like(got, right), rtol=5e-7, atol=0)


def test_a_variance_about_a_large_mean(shop):
    x = torch.rand(2**24) + 100
    assert_same(library(shop, torch.var, x)(x)[0], x.double().var(), rtol=1e-6, atol=0)


def test_a_long_mean_and_a_long_norm_are_exported(shop, tmp_path):
    graph = graph_of(torch.mean, torch.zeros(1, 3, 1080, 1920))
    assert checks.compare(graph, loaded(shop, graph), "float32")["output0"] < 1e-7
    path = onnx_file(tmp_path / "m.onnx", [node("ReduceL2", "x", "y")], {"x": [24_000_000]})
    model = loaded(shop, graph := read_model(path, Options()))
    checks.compare(graph, model, "float32")
    assert model([torch.full([24_000_000], 0.7)])[0] == pytest.approx(0.7 * 24e6**0.5, rel=1e-6)


def standing_in(function):
    """For a library of one output."""
    return SimpleNamespace(as_graph=lambda given, _: {"output0": function(*given.values())})


def test_exports_check_finds_a_winograd_with_no_guard(shop, monkeypatch):
    def lower(*given, **more):
        lowered = real(*given, **more)
        return replace(lowered, ir=re.sub(r"(?m)^ .*call .*@plain_patch.*\n", "", lowered.ir))

    real, graph = Builder.lower, graph_of(nn.Conv2d(32, 32, 3), torch.zeros(1, 32, 18, 18))
    assert checks.compare(graph, loaded(shop, graph), "float32")["output0"] < 1e-4
    monkeypatch.setattr(Builder, "lower", lower)
    with pytest.raises(rlens_tvm.FarmError, match="an input with an outlier"):
        checks.compare(graph, loaded(shop, graph), "float32")


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda y: y * 1.01, "random inputs"),
        (lambda y: y + 1e-7, "random inputs"),  # a thousandth of the largest output would pass it
        (lambda y: y.nan_to_num(), "a NaN"),
        (lambda y: y.clip(max=500), "an outlier"),
    ],
)
def test_exports_check_judges_each_output_against_its_own_size(fault, found):
    function, x = lambda x: x * 10.0 ** -torch.arange(8), torch.zeros(2, 8)
    checks.compare(graph := graph_of(function, x), standing_in(function), "float32")
    with pytest.raises(rlens_tvm.FarmError, match=found):
        checks.compare(graph, standing_in(lambda x: fault(function(x))), "float32")


def test_exports_check_also_asks_the_users_own_file():
    graph = graph_of(torch.tanh, torch.zeros(9))
    misread = Graph(graph.inputs, graph.outputs, (), lambda: lambda xs: [xs[0].sigmoid()])
    with pytest.raises(rlens_tvm.FarmError, match="the file"):
        checks.compare(misread, standing_in(torch.tanh), "float32")


def test_an_output_is_checked_in_its_domain_or_nothing_is_written(tmp_path):
    def export(function, out):
        x = torch.zeros(4, 30)
        return rlens_tvm.export_cpp(Lambda(function), example_inputs=x, out=out, budget=0)

    narrow = export(lambda x: (x.acos(), x.acos().sum(), (-x).acosh().sum(), x * 0), tmp_path)
    assert narrow.unchecked == []
    assert narrow.difference < 1e-3
    with pytest.raises(rlens_tvm.InputError, match="'output1' no number"):
        export(lambda x: (x + 1, (-1 - x * x).log()), tmp_path / "hopeless")
    assert not list(tmp_path.glob("hopeless/*"))
