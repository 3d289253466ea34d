"""The headers and the CMake package file of an export."""

import itertools
from collections.abc import Sequence
from typing import Any

import jinja2

from rlens_tvm.backends.arena import ALIGNMENT
from rlens_tvm.backends.linker import literal
from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.models.codegen.class_name import ClassName
from rlens_tvm.models.codegen.driver import Library, Port
from rlens_tvm.models.graph import sizes

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rlens_tvm.models.codegen"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["literal"] = literal


def cpu_headers(name: ClassName, library: Library) -> list[str]:
    """For C++ and for C."""
    every = *library.arguments, *library.results
    # Where each port's sizes are, among an instance's values.
    starts = itertools.accumulate((len(port.shape) for port in every), initial=len(library.dims))

    def described(port: Port) -> dict[str, Any]:
        own = zip(port.shape, itertools.count(start := next(starts)))
        return port._asdict() | {
            "shape": (shape := list(map(sizes.largest, port.shape))),
            "size": sizes.product(shape),
            "shown": list(map(sizes.text, port.shape)),
            "start": start,
            "now": [f"size_now({n})" if sizes.varies(size) else size for size, n in own],
        }

    sides = {"arg": library.arguments, "result": library.results}
    ports = {side: list(map(described, own)) for side, own in sides.items()}
    values = {"ports": ports, "dims": library.dims, "alignment": ALIGNMENT}
    return [
        _render(f"{kind}.h.in", name=name, library=library, **values) for kind in ("class", "c")
    ]


def cuda_header(name: ClassName, layout: Layout, tensors: Sequence[Tensor], target: Target) -> str:
    return _render("cuda_class.h.in", name=name, layout=layout, target=target, ports=tensors)


def cmake_package(name: ClassName) -> str:
    return _render("package.cmake.in", name=name)


def _render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
