"""Reads a command line that was written for `clang -c` or `llc`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlens_tvm.ops.function import IR_SUFFIXES
from rlens_tvm.support.errors import InputError, quote

_C_SUFFIXES = (".c", ".i", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".ii")
_LLC = "mtriple", "mcpu", "mattr", "relocation-model", "filetype"
_OURS = {"-o", "--output", "--policy", "--target", "-target"}
_OURS |= {dashes + name for dashes in ("-", "--") for name in _LLC}
_CHOICES = {"relocation-model": ("pic", "static"), "filetype": ("asm", "obj")}
# clang's flags whose value is the next word, which must not be taken for a source.
_WITH_VALUE = re.compile(
    r"-([DIUxBFL]|M[FTQJ]|include(-pch)?|imacros|i(system|quote|dirafter|prefix|sysroot)|mllvm"
    r"|X\w+|-(param|sysroot))"
)
# With these clang makes no machine code, so there is nothing to hint.
_NO_CODE = re.compile(r"-(E|MM?|fsyntax-only|emit-llvm|flto(=.*)?|-version|dump\w+|-?print-.*|###)")
_UNSUPPORTED = re.compile(r"-(m32|m16|mx32|gsplit-dwarf(=.*)?|mcmodel=(?!small).*|mllvm|shared)")

# Code-generation flags that reach the back end only as marks in the IR.
_FOR_THE_FRONT_END = re.compile(
    r"-m(?!tls-dialect|asm=|cmodel|branches-within|align-branch).*|-pg|--coverage"
    r"|-f(stack-(protector|clash)|cf-protection|(no-)?omit-frame|visibility|tls-model|sanitize="
    r"|no-plt|fast-math|fp-|common|profile-|instrument-|patchable-|zero-call|split-stack).*"
)


@dataclass
class CommandLine:
    sources: list[Path] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # for clang
    output: str | None = None
    target: str = "llvm"
    policy: str = "learned"
    json: bool = False
    assembly: bool = False

    def needs_only_clang(self, source: Path | None) -> bool:
        is_assembly = source is not None and source.suffix.lower() == ".s"
        return is_assembly or any(map(_NO_CODE.fullmatch, self.flags))

    @property
    def optimizes(self) -> bool:
        return [flag for flag in self.flags if flag.startswith("-O")][-1:] != ["-O0"]

    def output_for(self, source: Path) -> Path:
        return Path(self.output or source.stem + (".s" if self.assembly else ".o"))


def read_command_line(arguments: Sequence[str]) -> CommandLine:
    line, words, machine = CommandLine(), iter(arguments), []

    def value_of(flag: str) -> str:
        if (value := next(words, None)) is None:
            raise InputError(f"{flag} needs a value")
        return value

    for word in words:
        name, equals, value = ("-filetype=asm" if word == "-S" else word).partition("=")
        if name in _OURS:
            key, value = name.lstrip("-"), value if equals else value_of(name)
            if key in _CHOICES and value not in _CHOICES[key]:
                raise InputError(f"{name} is {' or '.join(_CHOICES[key])}, not {quote(value)}")
            if key == "relocation-model":
                line.flags.append("-fPIC" if value == "pic" else "-fno-pic")
            elif key == "filetype":
                line.assembly = value == "asm"
            elif key in _LLC:
                machine.append(f"{name}={value}")
            else:
                setattr(line, "output" if key == "o" else key, value)
        elif word.startswith("-o") and not word.startswith("-objc"):
            line.output = word[2:]
        elif word == "--json":
            line.json = True
        elif _UNSUPPORTED.fullmatch(word):
            raise InputError(f"{quote(word)} is not supported; use clang for that file")
        elif _WITH_VALUE.fullmatch(word):
            line.flags += [word, value_of(word)]
        elif word == "-" or not word.startswith(("-", "@")):
            line.sources.append(Path(word))
        elif word != "-c":
            line.flags.append(word)

    if re.fullmatch(r"\w+(-\w+)*-linux(-\w+)?", line.target):  # clang's meaning of --target
        line.target = f"llvm -mtriple={line.target}"
    if machine and line.target.split()[:1] != ["llvm"]:
        raise InputError(f"give either --target {quote(line.target)} or {machine[0]}")
    line.target = " ".join([line.target, *machine])
    _require_sources(line)
    return line


def _require_sources(line: CommandLine) -> None:
    if not line.sources and not line.needs_only_clang(None):
        raise InputError("name a source file: .c, .cc, .ll or .bc")
    if line.output and len(line.sources) > 1:
        raise InputError("-o takes one source file; compile makes objects and does not link them")
    named = any(flag.startswith("-x") for flag in line.flags)
    for source in line.sources:
        if not named and source.suffix.lower() not in (*_C_SUFFIXES, *IR_SUFFIXES, ".s"):
            raise InputError(f"{quote(source)} is not C, C++ or LLVM IR; compile does not link")
        if str(source) != "-" and not source.exists():
            raise InputError(f"there is no source file {quote(source)}")
        if source.suffix.lower() in IR_SUFFIXES and not line.needs_only_clang(source):
            for flag in filter(_FOR_THE_FRONT_END.fullmatch, line.flags):
                raise InputError(
                    f"{quote(flag)} acts when IR is made, and {quote(source)} is IR already; "
                    "-mcpu and -mattr choose its CPU"
                )
