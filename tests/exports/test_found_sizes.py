"""Sizes that depend on values, and the other operators of detectors and speech models."""

import numpy as np
import pytest
import torch
from models import loaded, node, onnx_answer, onnx_file, weights

from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.models import checks
from rlens_tvm.models.compiler import read_model

RANGE = [node("Range", "zero,end,two", "places"), node("Mul", "places,places", "y")]
ENDS = {"zero": np.int64(0), "two": np.int64(2)}


def built(shop, path, *dims):
    graph = read_model(path, Options.checked(dim=list(dims)))
    checks.compare(graph, model := loaded(shop, graph, threads=2), "float32")
    return model


def assert_agree(model, path, *inputs):
    torch.testing.assert_close(model(inputs), onnx_answer(path, inputs), atol=1e-4, rtol=1e-4)


def test_what_a_mask_picks_has_its_true_size(shop, tmp_path):
    nodes = [
        node("Greater", "x,bar", "keeps"),
        node("NonZero", "keeps", "places"),
        node("Transpose", "places", "pairs"),
        node("GatherND", "x,pairs", "picked"),
        node("Reshape", "keeps,flat", "line"),
        node("Compress", "x,line", "kept"),
        node("Shape", "kept", "count"),
        node("ConstantOfShape", "count", "zeros"),
    ]
    constants, outputs = (
        {"bar": np.float32(0.5), "flat": [-1]},
        ["places", "picked", "kept", "zeros"],
    )
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": ["n", 5]}, constants, outputs=outputs)
    model = built(shop, path, "n=1..6")
    for x in (torch.randn(6, 5), torch.zeros(2, 5), torch.ones(6, 5), torch.randn(1, 5)):
        assert_agree(model, path, x)


def test_a_range_needs_a_bound_and_keeps_to_it(shop, tmp_path):
    path = onnx_file(tmp_path / "m.onnx", RANGE, {"end": (np.int64, [])}, ENDS)
    with pytest.raises(InputError, match=r"--dim places=1\.\.1024"):
        read_model(path, Options())
    model = built(shop, path, "places=0..5")
    with pytest.raises(ValueError, match=r"'places' left its range of 0\.\.5"):
        model([torch.tensor(11)])
    for end in (10, 3, -4):
        assert_agree(model, path, torch.tensor(end))


@pytest.mark.parametrize(("centred", "mode", "ratio"), [(0, "avg", 0), (1, "max", 2)])
def test_a_detector_pools_the_boxes_that_it_keeps(shop, tmp_path, centred, mode, ratio):
    grid = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "spatial_scale": 0.9}
    nodes = [
        node(
            "NonMaxSuppression", "boxes,scores,most,overlap,floor", "kept", center_point_box=centred
        ),
        node("Gather", "kept,ends", "pairs", axis=1),
        node("GatherND", "boxes,pairs", "regions"),
        node("Gather", "kept,zero", "images", axis=1),
        node("RoiAlign", "x,regions,images", "y", mode=mode, **grid),
    ]
    limits = {"most": [7], "overlap": np.float32([0.3]), "floor": np.float32([0.2])}
    inputs = {"boxes": [2, 40, 4], "scores": [2, 3, 40], "x": [2, 5, 9, 8]}
    constants = limits | {"ends": [0, 2], "zero": np.int64(0)}
    path = onnx_file(tmp_path / "m.onnx", nodes, inputs, constants, outputs=["kept", "y"])
    model, generator = built(shop, path), torch.Generator().manual_seed(0)
    for shift in (0, -0.7, -5):
        boxes, scores, x = (torch.rand(shape, generator=generator) for shape in inputs.values())
        assert_agree(model, path, (boxes * 11).sort().values, (scores + shift).round(decimals=1), x)


def test_fourier_transforms(shop, tmp_path):
    nodes = [
        node("STFT", "x,step,window", "frames"),
        node("DFT", "frames,length,axis", "y", inverse=1),
    ]
    constants = {
        "step": np.int64(3),
        "window": weights(10),
        "length": np.int64(8),
        "axis": np.int64(2),
    }
    path = onnx_file(
        tmp_path / "m.onnx", nodes, {"x": [2, "n", 1]}, constants, outputs=["frames", "y"]
    )
    model = built(shop, path, "n=10..60")
    for length in (10, 47):
        assert_agree(model, path, torch.randn(2, length, 1))


def test_noise_follows_the_callers_seed(shop, tmp_path):
    nodes = [
        node("RandomNormalLike", "x", "a", mean=1.0, scale=2.0),
        node("RandomUniformLike", "x", "b"),
    ]
    model = built(shop, onnx_file(tmp_path / "m.onnx", nodes, {"x": [9000]}, outputs=["a", "b"]))
    runs = []
    for seed in (5, 5, 6):
        model.seed(seed)
        runs += [torch.stack(model([torch.zeros(9000)])) for _ in range(2)]
    assert torch.stack(runs[:2]).equal(torch.stack(runs[2:4]))
    apart = torch.cat([*runs[:2], runs[4]])
    assert (apart.corrcoef() - torch.eye(6)).abs().max() < 0.05
    moments = torch.stack(torch.std_mean(runs[0], 1)).flatten().tolist()
    assert moments == pytest.approx([2, 12**-0.5, 1, 0.5], rel=0.05)


@pytest.mark.parametrize(
    ("kind", "gates", "settings"),
    [
        ("RNN", 1, {"activations": ["Elu", "Softsign"], "activation_alpha": [0.7]}),
        ("GRU", 3, {"clip": 0.8}),
        ("LSTM", 4, {"activations": ["HardSigmoid", "Tanh", "Softplus"] * 2, "input_forget": 1}),
    ],
)
def test_a_recurrent_layer_takes_any_length(shop, tmp_path, kind, gates, settings):
    if kind == "LSTM":
        settings = settings | {"activation_alpha": [0.3] * 2, "activation_beta": [0.4] * 2}
    made = node(kind, "x,w,r,b,n", "y,h", hidden_size=20, direction="bidirectional", **settings)
    constants = {
        "w": weights(2, gates * 20, 3),
        "r": weights(2, gates * 20, 20) / 20,
        "b": weights(2, gates * 40),
    }
    path = onnx_file(
        tmp_path / "m.onnx", [made], {"x": ["t", 3, 3], "n": (np.int32, [3])}, constants
    )
    model = built(shop, path, "t=1..400")
    for steps in (1, 300):
        assert_agree(
            model, path, torch.randn(steps, 3, 3), torch.tensor([steps, steps // 2, 1]).int()
        )


def test_a_refusal_names_everything_and_only_a_cut_that_leaves_something(tmp_path):
    nodes = [
        node("Relu", "x", "a"),
        node("Tanh", "a", "b"),
        node("Det", "b", "c"),
        node("Neg", "c", "d"),
    ]
    with pytest.raises(InputError, match=r"determinant. The rest exports with --output b$"):
        read_model(onnx_file(tmp_path / "m.onnx", nodes, {"x": [3, 3]}), Options())
    nodes += [node("Cast", "z", "e", to=1), node("Unique", "e", "f"), node("Add", "d,f", "y")]
    path = onnx_file(tmp_path / "m.onnx", nodes, {"x": [3, 3], "z": (np.float64, [3])})
    with pytest.raises(InputError, match=r"input 'z': it is float64.*determinant.*unique$"):
        read_model(path, Options())
