"""ONNX files as people have them: older opsets, defaults written out, and weights behind links."""

import numpy as np
import onnx
import pytest
import torch
from models import loaded, node, onnx_answer, onnx_file, weights

from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.graph.nodes import evaluate

X = torch.from_numpy(weights(2, 3, 4, 3))
CHANNELS = torch.tensor([0.5, 1.0, 2.0])
BY_CHANNEL = CHANNELS.view(3, 1, 1)


@pytest.fixture
def write(tmp_path):
    """A file of one node, from x and the constants to y."""

    def write(opset, op, x, *constants, outputs="y", **attributes):
        named = {f"c{n}": np.asarray(value) for n, value in enumerate(constants)}
        named = {k: v.astype(np.float32) if v.dtype == float else v for k, v in named.items()}
        only = node(op, ",".join(["x", *named]), outputs, **attributes)
        return onnx_file(tmp_path / "m.onnx", [only], {"x": x.shape}, named, opset, ["y"])

    return write


def read(path, **flags):
    return read_model(path, Options.checked(**flags))


def ours(path, x):
    graph = read(path)
    return evaluate(list(graph.outputs.values()), {graph.inputs["x"]: x})[0]


def test_a_library_shrinks_as_opset_10_did(shop, write):
    x = torch.arange(5.0)
    (got,) = loaded(shop, read(write(10, "Resize", x, [0.6], mode="nearest")))([x])
    assert got.tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("opset", "op", "constants", "attributes"),
    [
        (6, "Upsample", [], {"mode": "bilinear", "height_scale": 1.0, "width_scale": 2.0}),
        (7, "Upsample", [], {"mode": "linear", "scales": [1.0, 1.0, 1.0, 2.0]}),
        (9, "Upsample", [[1.0, 1, 1, 2]], {"mode": "linear"}),
        (10, "Upsample", [[1.0, 1, 1, 2]], {"mode": "linear"}),
        (10, "Resize", [[1.0, 1, 1, 2]], {"mode": "linear"}),
    ],
)
def test_linear_upsampling_counts_from_the_first_pixel(write, opset, op, constants, attributes):
    x = torch.tensor([[[[0.0, 4]]]])
    assert ours(write(opset, op, x, *constants, **attributes), x).tolist() == [[[[0, 2, 4, 4]]]]


def test_hardmax_takes_all_later_axes_as_one(write):
    x = torch.tensor([[[1.0, 2], [4, 3]]])
    assert ours(write(11, "Hardmax", x), x).tolist() == [[[0, 0], [1, 0]]]


def test_prelu_has_a_slope_for_each_channel(write):
    x = -torch.ones(1, 2, 2, 2)
    got = ours(write(6, "PRelu", x, [0.1, 0.5]), x)
    assert got.flatten().tolist() == pytest.approx([-0.1] * 4 + [-0.5] * 4)


NORMAL = (X - BY_CHANNEL) / (BY_CHANNEL + 1e-5).sqrt() * BY_CHANNEL + BY_CHANNEL
# ONNX Runtime has none of these, so each has the value that its opset's text gives.
BEFORE_7 = [
    (6, "Add", [CHANNELS], {"broadcast": 1, "axis": 1}, X + BY_CHANNEL),
    (6, "Sub", [CHANNELS], {"broadcast": 1}, X - CHANNELS),
    (1, "Mul", [X[:, :, 0, 0]], {"broadcast": 1, "axis": 0}, X * X[:, :, :1, :1]),
    (6, "Div", [[2.0]], {"broadcast": 1, "axis": 3}, X / 2),
    (6, "Greater", [CHANNELS], {"broadcast": 1, "axis": 1}, X.gt(BY_CHANNEL)),
    (6, "PRelu", [[0.5]], {}, X.where(X > 0, X / 2)),
    (6, "BatchNormalization", [CHANNELS] * 4, {"is_test": 1, "spatial": 0}, NORMAL),
    (3, "BatchNormalization", [CHANNELS] * 4, {"is_test": 1, "consumed_inputs": [0]}, NORMAL),
    (6, "Dropout", [], {"is_test": 1, "ratio": 0.3}, X),
    (3, "Relu", [], {"consumed_inputs": [0]}, X.relu()),
    (3, "Selu", [], {}, 1.0507 * X.where(X > 0, 1.6732 * X.expm1())),
    (3, "Clip", [], {"min": 0.5}, X.clip(0.5)),
    (3, "Reshape", [], {"shape": [0, -1]}, X.flatten(1)),
    (3, "Concat", [X], {}, torch.cat([X, X], 1)),
    (3, "Cast", [], {"to": "INT32"}, X.int()),
    (6, "AveragePool", [], {"kernel_shape": [1, 1], "strides": [2, 2]}, X[..., ::2, ::2]),
]


@pytest.mark.parametrize(("opset", "op", "constants", "attributes", "want"), BEFORE_7)
def test_before_opset_7(write, opset, op, constants, attributes, want):
    got = ours(write(opset, op, X, *constants, **attributes), X)
    torch.testing.assert_close(got, want, atol=1e-6, rtol=1e-5)


def test_gemm_broadcasts_its_bias_by_a_flag(write):
    a, b = X[0, 0], X[1, 0, :3]
    got = ours(write(6, "Gemm", a, b, CHANNELS, broadcast=1, transB=1), a)
    torch.testing.assert_close(got, a @ b.T + CHANNELS)


NOTHING, PLACES = np.zeros(0, np.float32), np.array([[[[2, 0]]]])
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 0, 1]}
FROM_7 = [
    *((opset, op, [], {}) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 12, 13)),
    (11, "Softmax", [], {"axis": -2}),
    (11, "LogSoftmax", [], {"axis": 0}),
    (10, "Resize", [[1, 1, 0.6, 1.7]], {}),
    (10, "Resize", [[1, 1, 0.6, 1.7]], {"mode": "linear"}),
    (9, "Upsample", [[1, 1, 1.5, 2.6]], {}),
    (11, "Resize", [NOTHING, [1, 1, 0.6, 1.7]], {}),
    (
        11,
        "Resize",
        [NOTHING, NOTHING, [2, 3, 3, 7]],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
    ),
    (7, "BatchNormalization", [X[0].abs()] * 4, {"spatial": 0}),
    (7, "BatchNormalization", [CHANNELS] * 4, {"spatial": 1}),
    (7, "PRelu", [CHANNELS], {}),
    (7, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 1.5}),
    (10, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "mode": "reflect"}),
    (10, "Clip", [], {"max": 0.5}),
    (9, "Slice", [], {"starts": [1, -2], "ends": [9, 3], "axes": [1, 3]}),
    (11, "Unsqueeze", [], {"axes": [1, -1]}),
    (11, "Split", [], {"split": [1, 3], "axis": 2, "outputs": "rest,y"}),
    (11, "ReduceSum", [], {"axes": [1], "keepdims": 0}),
    (9, "TopK", [], {"k": 2, "outputs": "y,places"}),
    (10, "TopK", [[2]], {"axis": 2, "outputs": "places,y"}),
    (7, "ArgMax", [], {"axis": 2}),
    (9, "Scatter", [PLACES, PLACES * 1.5], {"axis": 3}),
    (11, "GatherND", [[[1, 2]]], {}),
    (7, "Dropout", [], {"ratio": 0.2}),
    (7, "SpaceToDepth", [], {"blocksize": 1}),
    (7, "DepthToSpace", [], {"blocksize": 1}),
    (7, "MaxPool", [], WINDOW),
    (7, "AveragePool", [], WINDOW),
    (10, "AveragePool", [], WINDOW | {"ceil_mode": 1, "count_include_pad": 1}),
    (7, "LpPool", [], WINDOW),
    (7, "ConvTranspose", [weights(3, 2, 3, 3)], {"strides": [2, 2], "output_shape": [8, 6]}),
    (10, "QuantizeLinear", [0.1, np.uint8(100)], {}),
    # Attributes that are written out at their defaults.
    (11, "LayerNormalization", [CHANNELS, CHANNELS], {"stash_type": 1}),
    (11, "LayerNormalization", [CHANNELS, CHANNELS], {"axis": -1, "epsilon": 1e-3}),
    (9, "ThresholdedRelu", [], {}),
    (13, "Conv", [weights(2, 3, 1, 1)], {"auto_pad": ""}),
    (23, "QuantizeLinear", [0.1], {"precision": 1, "saturate": 1}),
]


@pytest.mark.parametrize(("opset", "op", "constants", "attributes"), FROM_7)
def test_a_node_means_what_onnx_runtime_makes_of_the_file(write, opset, op, constants, attributes):
    path = write(opset, op, X, *constants, **attributes)
    torch.testing.assert_close([ours(path, X)], onnx_answer(path, [X]))


@pytest.mark.parametrize(
    ("op", "gates", "activations"),
    [
        ("RNN", 1, ["Tanh"]),
        ("RNN", 1, ["Tanh", "Relu"]),
        ("GRU", 3, ["Sigmoid", "Tanh"]),
        ("LSTM", 4, ["Sigmoid", "Tanh", "Tanh"] * 2),
        ("LSTM", 4, ["Tanh", "Relu", "Sigmoid"]),
    ],
)
def test_a_recurrent_layer_has_the_activations_that_it_names(write, op, gates, activations):
    sides = len(activations) // {"RNN": 1, "GRU": 2, "LSTM": 3}[op]
    learned, x = (weights(sides, gates * 2, size) for size in (3, 2)), X[0]
    direction = "bidirectional" if sides == 2 else "forward"
    path = write(11, op, x, *learned, hidden_size=2, activations=activations, direction=direction)
    torch.testing.assert_close([ours(path, x)], onnx_answer(path, [x]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("opset", "op", "constants", "attributes", "reason"),
    [
        (6, "Add", [X[0]], {"broadcast": 1, "axis": 2}, r"does not fit \[2, 3, 4, 3\] at axis 2"),
        (6, "PRelu", [X[0, 0]], {}, "one slope, or one for each channel"),
        (6, "Dropout", [], {}, "training mode"),
        (6, "BatchNormalization", [CHANNELS] * 4, {}, "training mode"),
        (9, "BatchNormalization", [CHANNELS] * 4, {"outputs": "y,a,b,c,d"}, "updates its stat"),
        (1, "Pad", [], {"paddings": [1] * 8}, "its form in opset 1 is not supported"),
        (6, "Upsample", [], {}, "not those of opset 6"),
        (11, "LayerNormalization", [CHANNELS], {"stash_type": 11}, "stash_type=11 is not"),
    ],
)
def test_the_rest_is_refused_in_plain_words(write, opset, op, constants, attributes, reason):
    with pytest.raises(InputError, match=f"node '{op}_1'.*{reason}"):
        read(write(opset, op, X, *constants, **attributes))


def test_the_original_is_the_users_file_or_the_chosen_part(tmp_path):
    def save(last):
        nodes = [node("Mul", "x,c", "m"), node("Softmax", "m", "s"), node(last, "s", "y")]
        return onnx_file(tmp_path / "m.onnx", nodes, {"x": X.shape}, {"c": CHANNELS}, 9)

    whole, part = read(save("Sin")), read(tmp_path / "m.onnx", input="m", output=["y", "s"])
    save("Cos")  # which our graphs know nothing of
    scaled, plain = (x.flatten(1).softmax(1).view_as(X) for x in (X * CHANNELS, X))
    torch.testing.assert_close(whole.open_original()([X]), [scaled.cos()])
    torch.testing.assert_close(part.open_original()([X]), [plain.cos(), plain])


def test_the_originals_integer_sums_are_exact(tmp_path):
    nodes, b = [node("MatMulInteger", "x,b", "y")], np.full((64, 16), 127, np.int8)
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": (np.uint8, [4, 64])}, {"b": b}, 10)
    (got,) = read(path).open_original()([torch.full((4, 64), 255, dtype=torch.uint8)])
    assert got.unique().tolist() == [64 * 127 * 255]


def test_a_file_that_no_runtime_takes_has_no_original(write):
    assert read(write(6, "PRelu", X, CHANNELS)).open_original()([X]) is None


@pytest.fixture
def model(write, tmp_path):
    """In a folder of its own, with its weights in w.bin."""
    (folder := tmp_path / "snapshots/main").mkdir(parents=True)
    apart = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(onnx.load(write(13, "Sum", X, X * 2, CHANNELS)), folder / "m.onnx", **apart)
    return folder / "m.onnx"


def move_and_link(file, to):
    to.parent.mkdir(exist_ok=True)
    file.rename(to)
    file.symlink_to(to)


@pytest.mark.parametrize(("store", "both"), [("blobs", True), ("blobs", False), ("store", True)])
def test_weights_may_be_links_as_in_a_cache(model, tmp_path, store, both):
    for number, file in enumerate([model.with_name("w.bin"), *[model] * both]):
        move_and_link(file, tmp_path / store / f"{number}f0c")
    torch.testing.assert_close(ours(model, X), 3 * X + CHANNELS)
    torch.testing.assert_close(read(model).open_original()([X]), [3 * X + CHANNELS])


def test_weights_do_not_come_from_just_anywhere(model, tmp_path):
    move_and_link(model.with_name("w.bin"), tmp_path / "private/key")
    with pytest.raises(InputError, match=r"'w\.bin' lie outside its folder"):
        read(model)
    (tmp_path / "private").rename(tmp_path / "blobs")
    with pytest.raises(InputError, match="No such file"):
        read(model)
    model.write_bytes(relocated(model, "../../blobs/key"))
    with pytest.raises(InputError, match="lie outside its folder"):
        read(model)


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(e for e in tensor.external_data if e.key == "location").value = location
    return model.SerializeToString()
