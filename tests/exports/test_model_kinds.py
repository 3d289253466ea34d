"""A small model of each kind, from both formats, at several sizes from one library."""

import warnings

import numpy as np
import pytest
import small_models as kinds
import torch
from models import Lambda, block, loaded, onnx_answer, small_cnn
from onnxruntime import quantization
from torch.export import Dim

from rlens_tvm.bench import convnet
from rlens_tvm.config.options import Options
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.dynamo import backend
from rlens_tvm.models.passes import bands
from rlens_tvm.models.passes.planner import plan

FORMATS = pytest.mark.parametrize("form", ["onnx", "pt2"])
PAST = Dim("past")
TOKENS = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "length"}}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


def saved(folder, form, model, inputs, axes, opset=17):
    """`axes` has each input's name, and the names of its axes that vary."""
    path, model = folder / f"m.{form}", model.eval()
    if form == "onnx":
        names = {"input_names": list(axes), "dynamic_axes": axes}
        torch.onnx.export(model, inputs, path, **names, opset_version=opset, dynamo=False)
        return path
    shapes = torch.export.ShapesCollection()
    for x, own in zip(inputs, axes.values(), strict=True):
        shapes[x] = {axis: PAST if name == "past" else Dim.DYNAMIC for axis, name in own.items()}
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), path)
    return path


def read(path, *dims):
    return read_model(path, Options.checked(dim=list(dims)))


def kinds_of(graph, precision="float32"):
    return [layer.workload for layer in plan(graph, precision).layers]


def assert_same(got, want, **tolerance):
    want = list(want) if isinstance(want, tuple | list) else [want]
    torch.testing.assert_close(got, want, **{"atol": 3e-5, "rtol": 1e-4, **tolerance})


def sentence(batch, length):
    keep = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return torch.randint(kinds.WORDS, (batch, length)), keep.long()


@pytest.mark.parametrize(
    ("form", "attend", "opset"),
    [
        ("onnx", kinds.added_mask, 11),
        ("onnx", kinds.filled_mask, 17),
        ("onnx", kinds.torchs_own, 17),
        ("pt2", kinds.torchs_own, None),
        ("pt2", kinds.filled_mask, None),
    ],
)
def test_an_encoder_takes_any_sentence(shop, tmp_path, form, attend, opset):
    path = saved(tmp_path, form, model := kinds.Encoder(attend), sentence(2, 7), TOKENS, opset)
    graph = read(path, "batch=1..3", "length=1..200")
    assert [w.kind for w in kinds_of(graph)].count("attention") == 1
    assert [getattr(step, "name", "") for step in plan(graph).steps].count("layer norm") == 2
    assert not any(layer.kind.plain for layer in plan(graph).layers if layer.workload.const)
    library = loaded(shop, graph, threads=3)
    for sizes in [(1, 1), (3, 200), (2, 131), *((1, length) for length in range(2, 35))]:
        assert_same(library(inputs := sentence(*sizes)), model(*inputs))


@FORMATS
def test_a_decoder_with_its_cache_writes_torchs_tokens(shop, tmp_path, form):
    model, axes = (
        kinds.Decoder(),
        {"input_ids": {1: "new"}, "keys": {2: "past"}, "values": {2: "past"}},
    )
    example = sentence(1, 3)[0], torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    graph = read(saved(tmp_path, form, model, example, axes), "new=1..48", "past=0..64")
    assert [w.G for w in kinds_of(graph) if w.kind == "attention"] == [2, 2]  # few queries, many
    assert all(layer.kind.plain for layer in plan(graph).layers)
    library, empty = loaded(shop, graph), torch.empty(1, 2, 0, 8)
    ours = theirs = [sentence(1, 9)[0], empty, empty]
    for _ in range(20):
        ours, theirs = library(ours), list(model(*theirs))
        assert_same(ours, theirs)
        ours[0], theirs[0] = (logits[:, -1:].argmax(-1) for logits in (ours[0], theirs[0]))
        assert ours[0] == theirs[0]


@pytest.mark.long
@FORMATS
@pytest.mark.parametrize("name", kinds.IMAGE_MODELS)
def test_an_image_model_takes_any_batch(shop, tmp_path, form, name):
    model, example = kinds.IMAGE_MODELS[name](), (torch.randn(2, 3, 16, 24),)
    library = loaded(
        shop, read(saved(tmp_path, form, model, example, {"x": {0: "n"}}), "n=1..4"), 2
    )
    for images in (torch.randn(1, 3, 16, 24), torch.randn(3, 3, 16, 24)):
        assert_same(library([images]), model(images))


@pytest.mark.long
@FORMATS
def test_a_speech_model_takes_any_length(shop, tmp_path, form):
    model = kinds.speech_encoder()
    path = saved(tmp_path, form, model, (torch.randn(1, 400),), {"x": {1: "samples"}})
    graph = read(path, "samples=100..2000")
    assert "attention" in [w.kind for w in kinds_of(graph)]
    library = loaded(shop, graph, 2)
    for sound in (torch.randn(1, 100), torch.randn(1, 777), torch.randn(1, 2000)):
        assert_same(library([sound]), model(sound))


def test_a_dynamically_quantized_encoder_runs_on_integers(shop, tmp_path):
    path = saved(tmp_path, "onnx", kinds.Encoder(), sentence(2, 7), TOKENS)
    # With 7-bit weights, ONNX Runtime's own sums cannot saturate.
    quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=True)
    graph = read(path, "batch=1..2", "length=1..40")
    products = [w for w in kinds_of(graph) if w.kind == "matmul"]
    assert all(w.clip_b and w.zero_a and w.bias and w.out == "float32" for w in products)
    assert (len(products), sum(w.residual for w in products), products[4].act) == (6, 2, "gelu")
    library = loaded(shop, graph, 2)
    for inputs in (sentence(1, 5), sentence(2, 33)):
        (got,), (want,) = library(inputs), onnx_answer(path, inputs)
        assert (got - want).abs().median() < 1e-5
        assert_same([got], want, atol=0.05)


@pytest.mark.parametrize("data", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_a_qdq_model_runs_on_integers(shop, tmp_path, data):
    images = torch.randn(9, 1, 3, 24, 24)
    path = saved(tmp_path, "onnx", small_cnn(), (images[0],), {"x": {}})

    class Samples(quantization.CalibrationDataReader):
        left = iter(images)

        def get_next(self):
            return next(({"x": image.numpy()} for image in self.left), None)

    settings = {"per_channel": True, "reduce_range": True, "activation_type": data}
    quantization.quantize_static(path, path, Samples(), **settings)
    graph = read(path)
    assert all(w.is_quantized for w in kinds_of(graph))
    assert sum(w.requantizes for w in kinds_of(graph)) >= 7
    library = loaded(shop, graph, 2)
    got, want = (
        np.stack([run([x])[0] for x in images]) for run in (library, lambda x: onnx_answer(path, x))
    )
    assert np.mean(np.isclose(got, want, atol=1e-6)) > 0.9
    assert np.abs(got - want).max() < 0.02 * np.ptp(want)


def test_bfloat16_rounds_the_operands_of_products_and_nothing_else(shop):
    first, second, x = torch.nn.Linear(40, 24), torch.nn.Conv1d(7, 5, 1), torch.randn(2, 7, 40)
    model = Lambda(lambda first, second, x: (first(x).sin(), second(x)), first, second)
    graph = read_model(model, Options(), [x])
    assert {w.dtype for w in kinds_of(graph, "bfloat16")} == {"bfloat16"}
    got = loaded(shop, graph, precision="bfloat16")([x])
    assert_same(got, model.bfloat16().float()(x.bfloat16().float()))


@pytest.mark.long
@pytest.mark.parametrize("freeze", [False, True])
def test_torch_compile_builds_nothing_for_a_third_length(shop, monkeypatch, freeze):
    built = []

    def load(options, tune_all, graph):
        built.append(plan(graph))
        return loaded(shop, graph)

    monkeypatch.setattr(backend, "_load", load)
    torch.compiler.reset()
    model = kinds.Encoder(kinds.torchs_own).eval()
    fast = torch.compile(model, backend="rlens_tvm", options={"freeze": freeze})
    for length in (12, 40, 7, 199, 13):
        assert_same([fast(*(inputs := sentence(1, length)))], model(*inputs))
    assert [len(program.dims) for program in built] == [0, 1]
    assert "attention" in [layer.workload.kind for layer in built[1].layers]
    with pytest.raises(IndexError):
        fast(inputs[0] + kinds.WORDS, inputs[1])


@pytest.mark.long
def test_torch_compile_keeps_only_the_latest_shapes_of_an_image(shop, monkeypatch):
    built = []
    monkeypatch.setattr(backend, "_load", lambda *given: built.append(given[-1]))
    monkeypatch.setattr(backend, "MOST_SHAPES", 2)
    torch.compiler.reset()
    fast = torch.compile(torch.nn.Conv2d(2, 3, 3), backend="rlens_tvm", dynamic=True)
    for side in (5, 6, 5, 7, 5, 6):
        fast(torch.randn(1, 2, side, side))
    assert [next(iter(graph.outputs.values())).shape[-1] + 2 for graph in built] == [5, 6, 7, 6]


def test_depthwise_blocks_run_depth_first(shop, monkeypatch):
    def inverted(size, *last, **options):
        middle = block(24, 24, size, torch.nn.ReLU6(), groups=24, **options)
        return torch.nn.Sequential(block(8, 24, 1, torch.nn.ReLU6()), middle, *last)

    model = torch.nn.Sequential(
        Lambda(lambda own, x: x + own(x), inverted(5, block(24, 8, 1))),
        inverted(3, block(24, 8, 1), stride=2),
        inverted(3, dilation=2),
    ).eval()
    graph = read_model(model, Options(), [x := torch.randn(1, 8, 36, 10)])
    assert len(kinds_of(graph)) == 8
    monkeypatch.setattr(bands, "_LEAST_BYTES", 0)
    assert len(kinds_of(graph)) == 4 * 3 + 6 * 3 + 4 * 2
    assert_same(loaded(shop, graph, threads=2)([x]), model(x))


def test_the_peers_that_cannot_read_onnx_compute_a_convnet(tmp_path):
    path = saved(
        tmp_path, "onnx", model := small_cnn(), (x := torch.randn(1, 3, 24, 24),), {"x": {}}
    )
    peers = list(convnet.peers(convnet.of_model(str(path)), x.numpy(), 1))
    assert {peer.library for peer in peers} == {"ncnn", "XNNPACK"}
    for peer in peers:
        assert_same([torch.as_tensor(peer.result())], model(x))
    with pytest.raises(convnet.NoConvnet):
        convnet.of_model(str(saved(tmp_path, "onnx", torch.nn.Tanh(), (x,), {"x": {}})))
