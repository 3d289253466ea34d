"""The C++ header and the CMake package file of an export."""

import itertools
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple, Self

import jinja2

from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.models import sizes
from rlens_tvm.models.driver import Library, Port, literal
from rlens_tvm.models.memory import ALIGNMENT
from rlens_tvm.support.errors import InputError, quote

_TAKEN = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t
char8_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires return short signed
sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename union unsigned using virtual void volatile wchar_t while xor xor_eq std Run
PackWeights ParallelFor
"""
_CPP_TYPES = {"bool": "bool", "int16": "std::int16_t", "int64": "std::int64_t"}  # no kernel's


class ClassName(NamedTuple):
    namespaces: tuple[str, ...]
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = [part.strip() for part in text.strip().removeprefix("::").split("::")]
        for part in parts:
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", part) or part in _TAKEN.split():
                raise InputError(
                    f"--cpp-class must be like demo::Net; {quote(part)} cannot be a name in it"
                )
        return cls(tuple(parts[:-1]), parts[-1])

    @classmethod
    def after(cls, file: str) -> Self:
        """As in ModelQuantized for model_quantized."""
        name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", file))[:90]
        return cls(
            (), name if name[:1].isalpha() and name not in _TAKEN.split() else f"Model{name}"
        )

    def __str__(self) -> str:
        return "::".join((*self.namespaces, self.name))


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
    text = (resources.files("rlens_tvm.models") / "templates" / template).read_text("utf-8")
    style: dict[str, Any] = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    return str(jinja2.Template(text, undefined=jinja2.StrictUndefined, **style).render(values))
