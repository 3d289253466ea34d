"""The name of an exported class, which must mean nothing else to a C++ compiler."""

import re
import subprocess
from functools import cache
from importlib import resources
from typing import NamedTuple, Self

from rlens_tvm.support.errors import FarmError, InputError, quote
from rlens_tvm.support.toolchain import HOST, clang, foreign_headers

# The standard C++ headers bring these in, and with them every macro and global name that they have.
_HEADERS = """assert ctype errno limits locale math pthread stdarg stddef stdint stdio stdlib string
time unistd wchar wctype"""
_RESERVED = "std", "contract_assert"  # in any scope, though clang may allow them there
_OF_A_PORT = r"(set_)?(arg|result)(\d+(_\w+)?|_index|_data)|k(Arg|Result)(Names|\d+\w+)"


class ClassName(NamedTuple):
    namespaces: tuple[str, ...]
    name: str

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str):
            raise InputError(f"cpp_class must be text like demo::Net, not {quote(text)}")
        *namespaces, name = (part.strip() for part in text.strip().removeprefix("::").split("::"))
        if objection := _objection(parsed := cls(tuple(namespaces), name)):
            raise InputError(f"--cpp-class must be like demo::Net; {objection}")
        return parsed

    @classmethod
    def after(cls, file: str) -> Self:
        """As in ModelQuantized for model_quantized."""
        name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", file))[:90]
        return cls((), f"Model{name}" if _objection(cls((), name)) else name)

    def __str__(self) -> str:
        return "::".join((*self.namespaces, self.name))


@cache
def _objection(name: ClassName) -> str | None:
    for part in (*name.namespaces, name.name):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", part) or part in _RESERVED:
            return f"{quote(part)} cannot be a name in it"
    if name.name in _members() or re.fullmatch(_OF_A_PORT, name.name):
        return f"{quote(name.name)} cannot be a name in it, as the class itself uses that"
    if taken := _taken_part(name):
        return f"{quote(taken)} cannot be a name in it, as C++ or the C library uses that"
    return None


def _members() -> set[str]:
    """The functions, constants, fields and types in the templates, so that none can be missed."""
    templates = resources.files("rlens_tvm.models.codegen") / "templates"
    text = "".join((templates / t).read_text("utf-8") for t in ("class.h.in", "cuda_class.h.in"))
    code = re.sub(r"//.*|\{\{.*?\}\}|\{%.*?%\}", " ", text)
    return set(re.findall(r"\b(?:\w+(?=\()|k[A-Z]\w+|\w+_\b|(?<=using )\w+)", code))


def _taken_part(name: ClassName) -> str | None:
    """Asks clang, which is told to give each part's errors under that part's name."""
    lines = [f"#include <{header}.h>" for header in _HEADERS.split()]
    lines += ["int main(); using nullptr_t = decltype(nullptr);"]
    for number, part in enumerate((*name.namespaces, name.name)):
        is_class = number == len(name.namespaces)
        # The class's header, once its folder is searched, would hide a system header of that name.
        taken = f"defined {part}" + f" || __has_include(<{part}.h>)" * is_class
        own = f"class {part} {{}}; {part} *_pointer;" if is_class else f"namespace {part} {{"
        lines += [f'#line 1 "@{part}"', f"#if {taken}", "#error", "#endif", own]
    flags = "-xc++", "-std=gnu++23", "-fsyntax-only", "-w", "-"
    done = subprocess.run(
        [*clang(HOST), *foreign_headers(HOST), *flags],
        input="\n".join([*lines, "}" * len(name.namespaces)]),
        capture_output=True,
        text=True,
        check=False,
    )
    if found := re.search(r"^@(\w+):", done.stderr, re.MULTILINE):
        return found[1]
    if done.returncode:
        raise FarmError(f"clang cannot check the class's name: {done.stderr.strip()}")
    return None
