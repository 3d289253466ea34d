"""A convnet in ncnn, in float32, with each of its ways to compute a convolution."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from rlens_tvm.bench.convnet import Step
from rlens_tvm.ir.dtypes import Array

_PATCHES = {f"F({m}×{m})": f"use_winograd{m}3_convolution" for m in (2, 4, 6)}
_NARROW = "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"


def forms(steps: Sequence[Step], x: Array, threads: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    settings: dict[str, dict[str, bool]] = {"default": {}}
    if any((s.taps, s.stride, s.groups) == ((3, 3), (1, 1), 1) for s in steps):
        for name, own in _PATCHES.items():
            settings[name] = {option: option == own for option in _PATCHES.values()}
    if steps[1].kind == "conv":
        settings["no sgemm"] = {"use_sgemm_convolution": False}
    for name, options in settings.items():
        yield name, _call(steps, x, options | {"num_threads": threads})


def _call(steps: Sequence[Step], x: Array, options: dict[str, Any]) -> Callable[[], Any]:
    net = ncnn.Net()
    for name, value in (options | {f"use_{kind}": False for kind in _NARROW}).items():
        setattr(net.opt, name, value)
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        (text := Path(folder, "param")).write_text(_param(steps))
        (weights := Path(folder, "bin")).write_bytes(b"".join(map(_weights, steps)))
        if net.load_param(str(text)) or net.load_model(str(weights)):
            raise RuntimeError("ncnn cannot load the network")
    plain, packer = np.array(x[0] if x.ndim == 4 else x, order="C"), net.create_extractor()
    packer.input("plain", ncnn.Mat(plain).clone())
    data, output = packer.extract("b0", 1)[1].clone(), f"b{len(steps) - 1}"  # 1: as it is packed

    def call() -> Any:
        extractor = net.create_extractor()
        extractor.input("b0", data)
        return partial(read, extractor.extract(output, 1)[1])

    def read(packed: Any) -> Array:
        return np.array(ncnn.convert_packing(packed, 1, net.opt)).reshape(steps[-1].shape)

    return call


def _param(steps: Sequence[Step]) -> str:
    """A blob has one reader, so a result with more is split."""
    lines: list[tuple[str, list[str], list[str], str]] = [("Input", [], ["plain"], "")]
    blobs, uses = dict[int, list[str]](), [source for step in steps for source in step.sources]
    for number, step in enumerate(steps):
        (kind, keys), own = _layer(step), f"b{number}"
        sources, settings = [blobs[n].pop() for n in step.sources] or ["plain"], keys.items()
        if kind == "BinaryOp" and step.act != "none":
            lines.append((kind, sources, [f"{own}_sum"], ""))
            kind, sources = "ReLU" if step.act == "relu" else "Clip", [f"{own}_sum"]
            settings = ({} if step.act == "relu" else {0: "0.0", 1: "6.0"}).items()
        lines.append((kind, sources, [own], " ".join(f"{key}={value}" for key, value in settings)))
        blobs[number] = [own]
        if uses.count(number) > 1:
            blobs[number] = [f"{own}_{n}" for n in range(uses.count(number))]
            lines.append(("Split", [own], list(blobs[number]), ""))
    rows = (
        " ".join(map(str, (kind, f"l{n}", len(sources), len(made), *sources, *made, settings)))
        for n, (kind, sources, made, settings) in enumerate(lines)
    )
    return "\n".join(["7767517", f"{len(lines)} {sum(len(line[2]) for line in lines)}", *rows, ""])


def _layer(step: Step) -> tuple[str, dict[int, Any]]:
    """ncnn numbers a layer's settings. One for the height has the width's number plus 10."""

    def pairs(**numbers: int) -> dict[int, Any]:
        sides = ((n, getattr(step, name)) for name, n in numbers.items())
        return {n + 10 * (1 - axis): pair[axis] for n, pair in sides for axis in (0, 1)}

    acts: dict[str, dict[int, Any]] = {"relu": {9: 1}, "relu6": {9: 3, -23310: "2,0.0,6.0"}}
    act, has_bias = acts.get(step.act, {}), int(step.bias is not None)
    if step.kind == "conv":
        keys = {0: step.shape[1], 5: has_bias, 6: step.weights.size, 7: step.groups} | act
        kind = "ConvolutionDepthWise" if step.groups > 1 else "Convolution"
        return kind, keys | pairs(taps=1, dilation=2, stride=3, pad=4)
    layers: dict[str, tuple[str, dict[int, Any]]] = {
        "input": ("Noop", {}),  # which packs the channels in blocks
        "add": ("BinaryOp", {0: 0}),
        "dense": ("InnerProduct", {0: step.shape[1], 1: has_bias, 2: step.weights.size} | act),
        "mean": ("Pooling", {0: 1, 4: 1}),
        "max_pool": ("Pooling", {0: 0, 5: 1} | pairs(taps=1, stride=2, pad=3)),
    }
    return layers[step.kind]


def _weights(step: Step) -> bytes:
    bias = b"" if step.bias is None else step.bias.tobytes()
    return bytes(4) + step.weights.tobytes() + bias if step.weights.size else b""
