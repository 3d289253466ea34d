"""Integers, indices, resizes and the other operators beyond plain networks."""

import math
import re
from importlib import resources

import conformance
import numpy as np
import pytest
import torch
from models import Lambda, loaded, node, onnx_answer, onnx_file, weights
from torch import nn
from torch.nn import functional as f

from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.models import operators as ops
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.graph.nodes import Elementwise
from rlens_tvm.models.operators import quantized

torch.manual_seed(0)
IMAGE = (2, 4, 6, 7)
WHOLE = torch.tensor([-(2**63), -7, -2, -1, 1, 2, 3, 7, 2**40, 2**63 - 1])


def integers(a, b):
    a, small = a[1:, None], b.to(torch.int8)
    quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
    others = a * b + 1, a ^ ~b, (a > b) | (a == 3), small * small - 3, b.clamp(-2, 3).float() / 2
    return *quotients, *others, b.cumsum(0), (b > 0).sum(), b.amax(), (a < b).all(1), b.sign()


def indices(x, places):
    picks = x[:, places], x[places[0] % 2, :, places[1]], x.index_select(3, places[0].abs())
    along = places.abs().expand(2, 4, -1, -1)
    written = x.scatter_add(3, along, x * 2), x.index_put((places[0] % 2,), x[0], accumulate=True)
    return *picks, x.gather(3, along), *written, x.flip(1, 3), x.roll(2, 2), x.tril(1)


def orders(x):
    x = x.where(x < 2, math.nan)
    return *x.topk(3, 2), *x[0].sort(stable=True), x.argmax(1), x.argmin(), *x.min(3), x.cumprod(1)


def borders(x):
    padded = (f.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular"))
    return *padded, *f.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True, return_indices=True)


def resizes(x):
    modes = [("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False)]
    resized = (f.interpolate(x, None, s, m, c) for s in (2, 1.5) for m, c in modes)
    return *resized, f.adaptive_avg_pool2d(x, (4, 3))


def volumes(conv, back, x):
    return conv(x), back(x), f.max_pool3d(x, 2), f.avg_pool3d(x, 3, 2, 1)


TORCH = {
    "integers": (Lambda(integers), [WHOLE, WHOLE]),
    "indices": (Lambda(indices), [torch.randn(IMAGE), torch.tensor([[3, -1, 0], [1, 1, -2]])]),
    "orders": (Lambda(orders), [torch.randn(IMAGE)]),
    "borders": (Lambda(borders), [torch.randn(IMAGE)]),
    "resizes": (Lambda(resizes), [torch.randn(IMAGE)]),
    "transposed": (
        nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 0), (1, 2), 2, dilation=(2, 1)),
        [torch.randn(IMAGE)],
    ),
    "volumes": (
        Lambda(volumes, nn.Conv3d(4, 6, 3, (2, 1, 1), 1, groups=2), nn.ConvTranspose3d(4, 2, 2, 2)),
        [torch.randn(2, 4, 5, 4, 6)],
    ),
}


@pytest.mark.parametrize("name", TORCH)
def test_a_torch_model_matches_torch(shop, name):
    model, inputs = TORCH[name]
    want = model.eval()(*inputs)
    got = loaded(shop, read_model(model, Options(), inputs), threads=3)(inputs)
    want = list(want) if isinstance(want, tuple) else [want]
    if name == "orders":  # torch's topk may take any of several NaNs
        del got[1], want[1]
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4, equal_nan=True)


def test_an_integer_divided_by_zero_names_the_input(shop):
    library = loaded(shop, read_model(nn.Sequential(Lambda(lambda x: 7 // x)), Options(), [WHOLE]))
    with pytest.raises(ValueError, match="from 'input' is 0"):
        library([WHOLE - 2])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_and_the_places_of_maxima_match_onnx_runtime(shop, tmp_path, mode):
    places = (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    )
    nodes = [
        node(
            "Resize", f"x,,{scale}", f"{scale}_{way}", mode=mode, coordinate_transformation_mode=way
        )
        for scale in ("twice", "more")
        for way in places
    ]
    nodes.append(
        node("MaxPool", "x", "y,at", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])
    )
    for number, each in enumerate(nodes):
        each.name = str(number)
    scales = {"twice": np.float32([1, 1, 2, 2]), "more": np.float32([1, 1, 1.5, 1.5])}
    outputs = [name for each in nodes for name in each.output]
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": IMAGE}, scales, outputs=outputs)
    x = torch.randn(IMAGE).round()
    torch.testing.assert_close(
        loaded(shop, read_model(path, Options()))([x]), onnx_answer(path, [x])
    )


def test_all_that_is_in_the_way_is_named_at_once_with_a_way_round(tmp_path):
    nodes = [
        node("MatMul", "x,w", "product"),
        *(node("Relu", a, b) for a, b in (("product", "a"), ("a", "b"), ("b", "hidden state"))),
        node("Det", "hidden state", "d"),
        node("Unique", "d", "n"),
        node("Invented", "n", "y"),
    ]
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": [3, 4, 5]}, {"w": weights(5, 4)})
    kinds = "a determinant.*Unique.*Invented.*"
    with pytest.raises(InputError, match=f"{kinds}. The rest exports with --output 'hidden state'"):
        read_model(path, Options())
    assert list(read_model(path, Options.checked(output="hidden state")).outputs) == [
        "hidden state"
    ]


@pytest.mark.long
def test_a_sample_of_onnxs_own_cases():
    """tests/conformance.py runs them all."""
    cases = dict(list(conformance.cases("").items())[::21])
    outcomes = {name: conformance.judge((conformance.ours, case)) for name, case in cases.items()}
    counted = {name: outcome for name, outcome in outcomes.items() if outcome[0]}
    assert not {k: v for k, v in counted.items() if v[0] not in ("right", "refused")}
    assert np.mean([outcome == "right" for outcome, _ in counted.values()]) > 0.8


def test_every_element_wise_operator_has_its_c():
    header = (resources.files("rlens_tvm.native") / "model/elementwise.h").read_text()
    in_c = set(re.findall(r"(?:ARY\(|FROM_LIBC\(|INLINE \w+ (?:op_|int_)?)(\w+)", header))
    defined = [*vars(ops).values(), *vars(quantized).values()]
    names = {op.name for op in defined if isinstance(op, Elementwise)}
    assert names - in_c == {"cast"}  # which is C's own
