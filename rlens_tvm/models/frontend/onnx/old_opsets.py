"""What ONNX's operators meant in earlier opsets.

ONNX's version converter changes some results, so it is not used. From opset 7 on, a node has a
translator for its own opset, and ONNX Runtime judges it as the file has it. ONNX Runtime lacks
most operators from before that, so such a node is first written as opset 7 would have it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from onnx import TensorProto, helper

from rlens_tvm.models import operators as ops
from rlens_tvm.models.frontend.onnx import files, fused, operators, resize
from rlens_tvm.models.frontend.onnx.indexing import listed
from rlens_tvm.models.frontend.translation import Translator
from rlens_tvm.models.graph.nodes import Node, constant
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import product

_NEWEST = operators.TRANSLATORS | fused.TRANSLATORS


def _over_rows(kind: str) -> Translator:
    """All the axes from `axis` on count as one."""

    def translator(x: Node, axis: int) -> Node:
        rows = ops.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
        return ops.reshape(_NEWEST[kind](rows, -1), x.shape)

    return translator


def _resize(x: Node, scales: Node | Sequence[float], mode: str) -> Node:
    """Places count from the first pixel. The nearest rounds up where an axis shrinks."""
    for limit, rounding in ((min, "ceil"), (max, "floor")):
        x = resize.resize(
            x,
            scales=constant([limit(scale, 1.0) for scale in listed(scales)]),
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,
            cubic_coeff_a=-0.75,
            exclude_outside=0,
            extrapolation_value=0,
        )
    return x


def _pad(x: Node, pads: Sequence[int], value: float, mode: str) -> Any:
    return _NEWEST["Pad"](x, constant(pads), Node.of(value), mode=mode)


def _align_regions(
    *inputs: Node,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Any:
    """Places count from the first pixel's corner."""
    grid = {"output_height": output_height, "output_width": output_width}
    more = {"sampling_ratio": sampling_ratio, "spatial_scale": spatial_scale, "mode": mode}
    return _NEWEST["RoiAlign"](*inputs, **grid, **more, coordinate_transformation_mode="")


# By operator, the opset that changed it, and its translator before that.
_EARLIER: dict[str, tuple[int, Translator]] = {
    **{kind: (13, _over_rows(kind)) for kind in ("Softmax", "LogSoftmax", "Hardmax")},
    "RoiAlign": (16, _align_regions),
    "Pad": (11, _pad),
    "Resize": (11, _resize),
    "Scatter": (11, _NEWEST["ScatterElements"]),
    "Upsample": (10, _resize),
}
# The last opsets of operators that ONNX withdrew, which exporters went on writing.
_WITHDRAWN = {"Upsample": 9, "Scatter": 10}


def translator_of(kind: str, opsets: Any) -> Translator | None:
    changed, earlier = _EARLIER.get(kind, (0, None))
    version = min(files.version_of(opsets), _WITHDRAWN.get(kind, changed))
    return earlier if version < changed else _NEWEST.get(kind)


# Each of these changes a node's settings and inputs, from before opset 7, in place.
_Settings = dict[str, Any]


def _align(settings: _Settings, inputs: list[Node]) -> None:
    """The second operand's axes match the first one's from `axis` on, or else its last ones."""
    (a, b), axis = inputs, settings.pop("axis", None)
    if settings.pop("broadcast") and axis is not None and b.elements != 1:
        if not 0 <= axis <= a.rank - b.rank:
            raise Unsupported(f"{list(b.shape)} does not fit {list(a.shape)} at axis {axis}")
        inputs[1] = ops.reshape(b, [*b.shape, *[1] * (a.rank - b.rank - axis)])


def _slopes_by_channel(settings: _Settings, inputs: list[Node]) -> None:
    x, slopes = inputs
    if slopes.elements != 1 and slopes.shape != x.shape:
        if [size for size in slopes.shape if size != 1] != list(x.shape[1:2]):
            raise Unsupported("before opset 7 it takes one slope, or one for each channel")
        inputs[1] = ops.by_channel(slopes, x)


def _not_training(settings: _Settings, inputs: list[Node]) -> None:
    if not settings.pop("is_test") and settings.get("ratio") != 0:
        raise Unsupported("it is in training mode, since is_test is not set")
    if all(x.rank == 1 for x in inputs[1:]):  # it only said how the statistics were gathered
        settings.pop("spatial", None)


def _type_by_number(settings: _Settings, inputs: list[Node]) -> None:
    if isinstance(name := settings["to"], str):
        settings["to"] = TensorProto.DataType.Value(name.upper())


def _shape_as_input(settings: _Settings, inputs: list[Node]) -> None:
    if "shape" in settings:
        inputs.append(constant(torch.tensor(settings.pop("shape"), dtype=torch.int64)))


def _scales_as_list(settings: _Settings, inputs: list[Node]) -> None:
    settings["scales"] = [1.0, 1.0, settings.pop("height_scale"), settings.pop("width_scale")]
    settings["mode"] = settings["mode"].removeprefix("bi")


_TO_OPSET_7: dict[str, Callable[[_Settings, list[Node]], object]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor"), _align),
    **dict.fromkeys(("Equal", "Greater", "Less"), _align),
    **dict.fromkeys(("BatchNormalization", "Dropout"), _not_training),
    "Cast": _type_by_number,
    "Concat": lambda settings, _: settings.setdefault("axis", 1),
    "Gemm": lambda settings, _: settings.pop("broadcast"),
    "PRelu": _slopes_by_channel,
    "Reshape": _shape_as_input,
    "Upsample": _scales_as_list,
}
# Before these opsets, an operator had a form that was loosely defined and that nothing now runs.
_FIRST_TAKEN = {
    **dict.fromkeys(("Pad", "Split", "LpPool", "GlobalLpPool"), 2),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "If", "Loop"), 7),
    "Tile": 6,
}


def runnable(
    node: Any, operands: Mapping[str, Node], opsets: Any
) -> tuple[Any, Mapping[str, Node], Any]:
    """The same three, in an opset that ONNX Runtime has. Nearly always they are unchanged."""
    kind, version = node.op_type, files.version_of(opsets)
    usable = min(max(version, 7), _WITHDRAWN.get(kind, max(version, 7)))
    if node.domain not in ("", "ai.onnx") or usable == version:
        return node, operands, opsets
    if version < _FIRST_TAKEN.get(kind, 0):
        raise Unsupported(
            f"its form in opset {version} is not supported; save the model in opset 7 or later"
        )
    if version < 7:
        inputs = [operands[name] for name in node.input if name]
        settings = files.defaults_of(files.schema_of(node, opsets))
        settings |= files.attributes_of(node)
        settings.pop("consumed_inputs", None)  # a hint about memory
        try:
            _TO_OPSET_7.get(kind, lambda *_: None)(settings, inputs)
            operands = {f"{node.output[0]}/{n}": x for n, x in enumerate(inputs)}
            node = helper.make_node(kind, list(operands), node.output, **settings)
        except (KeyError, ValueError, TypeError):
            raise Unsupported(
                f"its inputs or attributes are not those of opset {version}"
            ) from None
    return node, operands, [helper.make_opsetid("", usable)]
