"""Link-time optimisation. lld resolves the symbols, and rlens-llc compiles what it chose.

A first link stops once lld has merged the bitcode. rlens-llc cuts that into a part for each source,
and the parts' objects take the bitcode's place in the second link.
"""

import binascii
import os
import re
import subprocess
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rlens_tvm.backends.llc_protocol import ask_once
from rlens_tvm.cc.clang_jobs import OTHERS, marked_unit
from rlens_tvm.cc.link_inputs import BITCODE, files_in, inputs_of, output_place
from rlens_tvm.support.errors import WorkerError
from rlens_tvm.support.toolchain import ZIG

_OPTION = re.compile(r"--?(plugin-opt|(thin)?lto|fat-lto|save-temps|mllvm)")
_KNOWN = re.compile(
    r"--?(plugin-opt=(mcpu=.*|O\d|thinlto|jobs=.*|-(function|data)-sections=1"
    r"|-(debugger-tune=gdb|enable-tlsdesc))|thinlto-(jobs|cache-\w+)=.*)"
)
_ARCHITECTURES = {"elf_x86_64": ("x86_64", "x86-64"), "aarch64linux": ("aarch64", "generic")}
_START_FILES = re.compile(r"[gMrS]?crt(1|i|begin\w?)\.o")
_DEPENDENCIES = "--dependency-file"
_NO_OPTIMISING = "--lto-O0", "--lto-newpm-passes=no-op-module"
_NO_THIN_MODULE = "--thinlto-single-module=//"  # other compilers' are left to the second link


class Part(NamedTuple):
    file: str
    request: dict[str, Any]
    bitcode: bytes
    functions: set[tuple[str, str]]  # its own and its copies, each by its source and its name


class SplitLink:
    """Raises WorkerError for a link that lld must do alone."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self._command, self._folder, self._inputs = command, folder, inputs_of(command)
        self._numbers = count()
        if unknown := [w for w in command if _OPTION.match(w) and not _KNOWN.fullmatch(w)]:
            raise WorkerError(f"the link has {unknown[0]}")
        if not (machine := _ARCHITECTURES.get(self._value("-m") or "")):
            raise WorkerError("the link is for another architecture")
        self._held = {path: files_in(path) for path in self._merge()}
        self._held = {path: own for path, own in self._held.items() if any(map(_is_bitcode, own))}
        for path in self._held.keys() - self._inputs.values():
            raise WorkerError(f"the link reaches {path} through another file")
        if not self._held:
            raise WorkerError  # nothing is missed
        bitcode = list(filter(_is_bitcode, (x for own in self._held.values() for x in own)))
        paths = [folder / "merged.bc", *(self._write(each) for each in bitcode)]
        base = {"triple": f"{machine[0]}-unknown-linux-gnu", "cpu": machine[1]}
        reply = ask_once("split", {**base, "paths": list(map(str, paths))})
        if not any(part["unit"] for part in reply["parts"]):
            raise WorkerError  # it is all another compiler's
        self._merged = {own for own, thin in zip(bitcode, reply["thin"], strict=True) if not thin}
        self.parts = [self._part(base, **part) for part in reply["parts"]]

    @property
    def jobs(self) -> int:
        given = self._option("jobs=") or self._value("--thinlto-jobs") or ""
        return (given.isdecimal() and int(given)) or len(os.sched_getaffinity(0))

    def command(self, objects: list[bytes]) -> list[str]:
        """They lead the other inputs, so a weak definition that prevailed does so again."""
        words, left = [[word] for word in self._command], dict[str, list[str]]()
        for place, path in self._inputs.items():
            if path in self._held:
                words[place] = left[path] = left.get(path) or self._without_merged(path)
        last = max((n for n, p in self._inputs.items() if _is_start_file(p)), default=0)
        at = last + 1 if last else next(n for n, p in self._inputs.items() if p in self._held)
        words[at:at] = [[*(str(self._write(code)) for code in objects), *self._extracted()]]
        return [word for own in words for word in own]

    def mend_dependencies(self) -> None:
        """The second link listed our temporary files, in place of the bitcode."""
        if path := self._value(_DEPENDENCIES):
            names = (self._command[output_place(self._command)], *self._inputs.values())
            made, *inputs = (re.sub(r"([ #])", r"\\\1", name).replace("$", "$$") for name in names)
            rules = [f"{made}: {' '.join(inputs)}", *(f"{name}:" for name in inputs)]
            Path(path).write_bytes(os.fsencode("".join(f"{rule}\n" for rule in rules)))

    def _value(self, flag: str) -> str | None:
        words = (part for word in self._command for part in word.split("=", 1))
        return next((value for name, value in pairwise(words) if name == flag), None)

    def _merge(self) -> set[str]:
        """The real paths of the files that the link takes anything from."""
        command = [*self._command, "--lto-emit-llvm", *_NO_OPTIMISING, _NO_THIN_MODULE, "--trace"]
        command += [
            "--no-demangle",
            f"--why-extract={self._folder}/why",
            "-o",
            f"{self._folder}/merged.bc",
        ]
        done = subprocess.run(command, capture_output=True, check=False)
        if done.returncode:
            raise WorkerError("the first link failed")
        return set(map(_container, os.fsdecode(done.stdout).splitlines()))

    def _part(self, base: dict[str, str], unit: str, bitcode: str, functions: Any) -> Part:
        level = max(1, int((self._option("O") or "2")[0]))
        usual = {**base, "cpu": self._option("mcpu=") or base["cpu"], "flags": {"level": level}}
        file, request = marked_unit(unit) if unit else (OTHERS, usual)
        flags: Any = request["flags"]
        flags["pic"] = flags.get("pic", True) or not {"-shared", "-pie"}.isdisjoint(self._command)
        flags["function_sections"] = flags["data_sections"] = True  # as lld has them
        names = {(own or OTHERS, name) for own, name in functions}
        return Part(file, request, binascii.a2b_base64(bitcode), names)

    def _option(self, name: str) -> str | None:
        given = (word.partition(f"-plugin-opt={name}")[2] for word in self._command[::-1])
        return next(filter(None, given), None)

    def _without_merged(self, path: str) -> list[str]:
        left = [own for own in self._held[path] if own not in self._merged]
        if len(left) == len(self._held[path]):
            return [path]
        if not left:
            return []
        files = [str(self._write(own)) for own in left]
        subprocess.run([ZIG, "ar", "qcs", made := f"{files[0]}.a", *files], check=True)
        return [made]

    def _extracted(self) -> list[str]:
        """Bitcode may have drawn in an archive's member by a call that is now optimised away."""
        rows = [os.fsdecode(row) for row in (self._folder / "why").read_bytes().splitlines()[1:]]
        fields = [row.split("\t") for row in rows]
        wanted = (name for by, _, name in fields if _container(by) in self._held)
        return [f"--undefined={name}" for name in wanted]

    def _write(self, content: bytes) -> Path:
        (path := self._folder / f"{next(self._numbers)}.o").write_bytes(content)
        return path


def _is_bitcode(content: bytes) -> bool:
    return content.startswith(BITCODE)


def _is_start_file(path: str) -> bool:
    return bool(_START_FILES.fullmatch(os.path.basename(path)))


def _container(name: str) -> str:
    """lld writes an archive's member as `library.a(member.o)`."""
    return os.path.realpath(name if os.path.isfile(name) else name.rpartition("(")[0])
