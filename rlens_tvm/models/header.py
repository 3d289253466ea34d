"""The C++ header and the CMake package file of an export."""

import re
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple, Self

import jinja2

from rlens_tvm.ir.binary import Layout
from rlens_tvm.ir.target import Target
from rlens_tvm.ir.tensor import Tensor
from rlens_tvm.models.driver import Library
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

    def __str__(self) -> str:
        return "::".join((*self.namespaces, self.name))


def cpu_header(name: ClassName, library: Library, target: Target) -> str:
    ports = {"arg": _ports(library.arguments), "result": _ports(library.results)}
    return _render(
        "class.h.in", name=name, library=library, target=target, ports=ports, alignment=ALIGNMENT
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
            "literal": _literal(t.name),
            "type": t.dtype.cpp,
            "dtype": t.dtype,
            "shape": t.shape,
            "size": t.size,
        }
        for t in tensors
    ]


def _literal(text: str) -> str:
    """A name from a model appears only as this: a string in which no character means anything."""
    plain = re.compile(rb"[A-Za-z0-9_. :-]")
    each = (bytes([byte]) for byte in text.encode())
    return '"' + "".join(c.decode() if plain.match(c) else f"\\{c[0]:03o}" for c in each) + '"'


def _render(template: str, **values: Any) -> str:
    text = (resources.files("rlens_tvm.models") / "templates" / template).read_text("utf-8")
    style: dict[str, Any] = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    return str(jinja2.Template(text, undefined=jinja2.StrictUndefined, **style).render(values))
