"""What ONNX Runtime's own tools write, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from models import RANDOM, loaded, node, onnx_answer, onnx_file, weights

from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.ir.dtypes import FLOAT16
from rlens_tvm.models import checks
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.frontend import probes
from rlens_tvm.models.graph.nodes import evaluate
from rlens_tvm.models.passes.planner import plan

X, IDS = {"x": [2, 5, 16]}, {"ids": (np.int32, [2, 5])}
BYTES, LENGTHS = {"x": (np.uint8, [1, 4, 6, 6])}, {"n": (np.int32, [2])}
STEP, ZERO = np.float32(0.05), np.uint8(9)
CODING = {"s": STEP, "z": ZERO, "t": np.float32(0.0713), "u": np.uint8(100)}
QKV = {"w": weights(16, 48) / 4, "b": weights(48)}
NORM = {"g": weights(16), "h": weights(16)}
TURNS = {"cos": np.cos(weights(40, 4)), "sin": np.sin(weights(40, 4))}


def integers(*shape, dtype=np.int8, low=-100, high=100):
    return RANDOM.integers(low, high, shape).astype(dtype)


def own(kind, inputs, outputs="y", **attributes):
    return node(kind, inputs, outputs, domain="com.microsoft", **attributes)


def nibbles(*shape):
    return integers(*shape, dtype=np.uint8, low=0, high=256)


def grouped(**attributes):
    past, names = [1, 2, 3, 16], "q,k,v,pk,pv,n,total,cos,sin"
    inputs = {"q": [1, 4, 64], "k": [1, 4, 32], "v": [1, 4, 32], "pk": past, "pv": past}
    inputs |= {"n": (np.int32, [1]), "total": (np.int32, [])}
    tables = {name: np.tile(x, 2) for name, x in TURNS.items()}
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return own("GroupQueryAttention", names, "y,yk,yv", **heads, **attributes), inputs, tables


CASES = {
    "attention": (own("Attention", "x,w,b,n", num_heads=2), X | LENGTHS, QKV),
    "causal attention with a past": (
        own("Attention", "x,w,b,,past", "y,present", num_heads=2, unidirectional=1, scale=0.3),
        X | {"past": [2, 2, 2, 3, 8]},
        QKV,
    ),
    "quantized attention": (
        own("QAttention", "x,w,b,s,t,mask,z", num_heads=2),
        {"x": (np.uint8, [2, 5, 16]), "mask": (np.int32, [2, 5])},
        {"w": integers(16, 48), "b": weights(48), "s": STEP, "t": abs(weights(48)) / 99, "z": ZERO},
    ),
    "multi-head": (
        own("MultiHeadAttention", "x,k,v,b,mask", num_heads=4),
        X | {"k": [2, 7, 16], "v": [2, 7, 16], "mask": (np.int32, [2, 7])},
        {"b": QKV["b"]},
    ),
    "grouped": grouped(do_rotary=1),
    "grouped, in a window": grouped(
        do_rotary=1, rotary_interleaved=1, local_window_size=2, softcap=2.0
    ),
    "rotary": (own("RotaryEmbedding", "x,at,cos,sin"), X | {"at": (np.int64, [2, 5])}, TURNS),
    "embedding": (
        own("EmbedLayerNormalization", "ids,,words,places,,g,h,mask", "y,lengths"),
        IDS | {"mask": IDS["ids"]},
        NORM | {"words": weights(40, 16), "places": weights(9, 16)},
    ),
    "skip norm": (own("SkipLayerNormalization", "x,x,g,h,h", "y,,,sum"), X, NORM),
    "skip RMS norm": (own("SkipSimplifiedLayerNormalization", "x,x,g", "y,,,sum"), X, NORM),
    "RMS norm": (node("SimplifiedLayerNormalization", "x,g", "y"), X, NORM),
    "quick GELU": (own("QuickGelu", "x"), X, {}),
    "product": (own("FusedMatMul", "x,x", alpha=0.5, transB=1), X, {}),
    "gemm": (
        own("FusedGemm", "x,w,b", activation="LeakyRelu", activation_alpha=0.2),
        {"x": [3, 16]},
        QKV,
    ),
    "convolution": (
        own("FusedConv", "x,w,b,x", activation="Clip", activation_params=[0.0, 2.0], pads=[1] * 4),
        {"x": [1, 4, 5, 5]},
        {"w": weights(4, 4, 3, 3), "b": weights(4)},
    ),
    "dynamic product": (
        own("DynamicQuantizeMatMul", "x,w,t,,b"),
        X,
        {"w": integers(16, 48) // 2, "t": weights(48), "b": weights(48)},
    ),
    "quantized gemm": (
        own("QGemm", "x,s,z,w,t,v,b,o,u", transB=1),
        {"x": (np.uint8, [3, 16])},
        CODING
        | {"w": integers(6, 16), "v": np.int8(0), "b": integers(6, dtype=np.int32), "o": STEP * 9},
    ),
    "quantized sum": (
        own("QLinearAdd", "x,s,z,x,t,u,t,u"),
        BYTES,
        CODING,
    ),
    "quantized sigmoid": (own("QLinearSigmoid", "x,s,z,s,z"), BYTES, CODING),
    "quantized mean": (
        own("QLinearGlobalAveragePool", "x,s,z,t,u", channels_last=1),
        BYTES,
        CODING,
    ),
    "quantized concat": (own("QLinearConcat", "t,u,x,t,z,x,t,u", axis=1), BYTES, CODING),
    "4 bits, with zero points and a short block": (
        own("MatMulNBits", "x,q,s,z,,b", K=40, N=6, block_size=16),
        {"x": [2, 3, 40]},
        {"q": nibbles(6, 3, 8), "s": weights(6, 3), "z": nibbles(6, 2), "b": weights(6)},
    ),
    "8 bits": (
        own("MatMulNBits", "x,q,s", K=32, N=9, block_size=32, bits=8),
        {"x": [7, 32]},
        {"q": nibbles(9, 1, 32), "s": weights(9, 1)},
    ),
    "rows of 4 bits": (
        own("GatherBlockQuantized", "q,ids,s", block_size=16),
        IDS,
        {"q": integers(40, 40, dtype=ml_dtypes.int4, low=-8, high=8), "s": weights(40, 3)},
    ),
}


def saved(path, nodes, inputs, constants, opset=21):
    outputs = list(filter(None, nodes[-1].output))
    model = onnx.load(onnx_file(path, nodes, inputs, constants, opset, outputs))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("name", CASES)
def test_each_is_what_onnx_runtime_makes_of_it(tmp_path, name):
    made, inputs, constants = CASES[name]
    graph = read_model(path := saved(tmp_path / "m.onnx", [made], inputs, constants), Options())
    probe = next(probes.for_model(graph, {}))
    if "total" in inputs:
        probe |= {
            graph.inputs["n"]: torch.tensor([6]).int(),
            graph.inputs["total"]: torch.tensor(7).int(),
        }
    got, wanted = evaluate(graph.ends, probe), onnx_answer(path, probe.values())
    assert all(probes.agrees(*pair, 0.02) for pair in zip(got, wanted, strict=True))


def test_grouped_attention_refuses_a_run_with_padding(shop, tmp_path):
    made, inputs, constants = CASES["grouped"]
    path = saved(tmp_path / "m.onnx", [made], inputs, constants)
    model = loaded(shop, read_model(path, Options()))
    given = [torch.randn(shape) for shape in list(inputs.values())[:5]]
    given += [torch.tensor([6]).int(), torch.tensor(7).int()]
    torch.testing.assert_close(model(given), onnx_answer(path, given), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="a mask of all ones"):
        model([*given[:5], given[5] - 1, given[6]])


def test_narrow_weights_stay_narrow(shop, tmp_path):
    nodes = [
        own("GatherBlockQuantized", "table,ids,steps", "x", block_size=32),
        own("MatMulNBits", "x,q,s", "a", K=64, N=64, block_size=32, accuracy_level=4),
        node("DequantizeLinear", "w,t", "wide", axis=0, block_size=32),
        node("MatMul", "a,wide", "y"),
    ]
    constants = {"table": nibbles(40, 32), "steps": weights(40, 2), "q": nibbles(64, 2, 16)}
    constants |= {"s": weights(64, 2), "t": weights(2, 24)}
    constants["w"] = integers(64, 24, dtype=ml_dtypes.uint4, low=0, high=16)
    path = saved(tmp_path / "m.onnx", nodes, {"ids": (np.int64, ["n"])}, constants)
    graph = read_model(path, Options.checked(dim="n=1..40"))
    kinds = [(w.kind, w.bits, w.round_a) for w in (layer.workload for layer in plan(graph).layers)]
    assert kinds == [("blocked", 4, True), ("blocked", 4, False)]
    model = loaded(shop, graph, threads=2)
    for count in (1, 3, 37):
        ids = [torch.arange(count)]
        assert probes.agrees(model(ids)[0], onnx_answer(path, ids)[0], 0.02)


def test_a_float16_model_keeps_its_types_and_sums_in_float32(shop, tmp_path):
    constants = {"table": np.float16(weights(40, 32)), "w": np.float16(weights(32, 24))}
    nodes = [
        node("Gather", "table,ids", "rows"),
        node("Add", "rows,x", "a"),
        node("MatMul", "a,w", "y"),
    ]
    inputs = {"ids": (np.int64, [5]), "x": (np.float16, [5, 32])}
    file = onnx.load(path := onnx_file(tmp_path / "m.onnx", nodes, inputs, constants))
    onnx.save(onnx.shape_inference.infer_shapes(file), path)
    graph = read_model(path, Options())
    assert [layer.workload.b for layer in plan(graph).layers] == [FLOAT16]
    model, given = loaded(shop, graph), [torch.arange(5), torch.randn(5, 32).half()]
    table, w = (torch.tensor(x).float() for x in constants.values())
    torch.testing.assert_close(model(given), [((table[:5] + given[1]) @ w).half()])
    assert checks.compare(graph, model, "float32")["y"] < 0.05


@pytest.mark.parametrize(
    ("kind", "share", "error"), [("float16", 0.6, 1e-3), ("int8", 0.35, 0.02), ("int4", 0.25, 0.3)]
)
def test_weights_are_stored_as_asked(shop, kind, share, error):
    layers = torch.nn.Embedding(50, 64), torch.nn.Linear(64, 120), torch.nn.Linear(120, 96)
    source, ids = torch.nn.Sequential(*layers).eval().requires_grad_(False), torch.arange(6)
    graph = read_model(source, Options.checked(weights=kind), [ids])
    model = loaded(shop, graph)
    assert probes.agrees(model([ids])[0], source(ids), error)
    assert checks.compare(graph, model, "float32")
    assert model._weights.nbytes < share * 4 * sum(x.numel() for x in source.parameters())
    with pytest.raises(InputError, match="no fixed float weights"):
        read_model(torch.nn.Tanh(), Options.checked(weights=kind), [torch.ones(3)])
