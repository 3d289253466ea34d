"""The C++ header and the CMake package file of an export."""

import itertools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.models.codegen.class_name import ClassName
from rlens_tvm.models.codegen.driver import Library, Port, literal
from rlens_tvm.models.codegen.memory import ALIGNMENT
from rlens_tvm.models.graph import sizes

_CPP_TYPES = {"bool": "bool", "int16": "std::int16_t", "int64": "std::int64_t"}  # no kernel's


def cpu_header(name: ClassName, library: Library) -> str:
    numbers = itertools.count(len(library.dims))  # of the ports' sizes, among an instance's values

    def described(port: Port) -> dict[str, Any]:
        own = [(size, next(numbers)) for size in port.shape]
        tensor = Tensor(port.name, tuple(map(sizes.largest, port.shape)), DType.UINT8)
        return _ports([tensor])[0] | {
            "dtype": port.dtype,
            "type": _CPP_TYPES.get(port.dtype) or DType(port.dtype).cpp,
            "shown": map(sizes.text, port.shape),
            "now": [f"size_now({n})" if sizes.varies(size) else size for size, n in own],
        }

    sides = {"arg": library.arguments, "result": library.results}
    ports = {side: list(map(described, own)) for side, own in sides.items()}
    dims = [{"literal": literal(d.name), "low": d.low, "high": d.high} for d in library.dims]
    return _render(
        "class.h.in", name=name, library=library, ports=ports, dims=dims, alignment=ALIGNMENT
    )


def cuda_header(name: ClassName, layout: Layout, tensors: Sequence[Tensor], target: Target) -> str:
    return _render(
        "cuda_class.h.in", name=name, layout=layout, target=target, ports=_ports(tensors)
    )


def cmake_package(name: ClassName) -> str:
    return _render("package.cmake.in", name=name)


def _ports(tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [
        {
            "literal": literal(t.name),
            "type": t.dtype.cpp,
            "dtype": t.dtype,
            "shape": t.shape,
            "size": t.size,
        }
        for t in tensors
    ]


def _render(template: str, **values: Any) -> str:
    text = (resources.files("rlens_tvm.models.codegen") / "templates" / template).read_text("utf-8")
    style: dict[str, Any] = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    return str(jinja2.Template(text, undefined=jinja2.StrictUndefined, **style).render(values))
