"""A program as its build made it: the files that rlens-cc compiled, and its links."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rlens_tvm.backends.linker import archive
from rlens_tvm.backends.llc_protocol import Source, compile_once, encode
from rlens_tvm.cc.build_log import SETTINGS, digest
from rlens_tvm.cc.link_inputs import ARCHIVE, ELF, is_lto, members
from rlens_tvm.cc.objects import NO_ADVICE
from rlens_tvm.farm.commands import Files
from rlens_tvm.ops.program import Program
from rlens_tvm.programs.own_build import build_copy, needed_files, our_compilers
from rlens_tvm.support.errors import InputError, WorkerError, quote

LIBRARIES = ".rlens-lib"  # where the build's shared libraries go on a device


class Unit(NamedTuple):
    """One source file, as the front end left it, or as a part of a link-time build."""

    file: str
    request: dict[str, Any]
    sources: list[Source]  # each with its file

    def key(self, source: Source) -> tuple[str, str, str]:
        return source.file or self.file, source.name, source.hash


class Unadvised(NamedTuple):
    """An object that is part of the program and takes no advice."""

    file: str
    request: dict[str, Any] | None  # with its IR, if it is C or C++ that $CC or $CXX compiled


class Link(NamedTuple):
    command: list[str]
    folder: str
    inputs: dict[str, str]  # the hash of the file at each place in the command
    output: int  # its place
    made: str

    @property
    def path(self) -> str:
        return os.path.realpath(os.path.join(self.folder, self.command[self.output]))

    @property
    def soname(self) -> str:
        words = " ".join(self.command).replace("-soname=", "-soname ").replace(",", " ").split()
        given = (b for a, b in pairwise(words) if a.lstrip("-") in ("soname", "h"))
        return os.path.basename(next(given, self.path))


class Project:
    """Runs the build in `folder`. `first` flags go before its own, and `native` for native."""

    def __init__(self, program: Program, folder: Path, first: list[str], native: list[str]) -> None:
        self._record, copy = folder / "record", folder / "copy"
        self._record.mkdir()
        (self._record / SETTINGS).write_text(json.dumps({"first": first, "native": native}))
        variables = {"RLENS_RECORD": str(self._record), "RLENS_POLICY": "stock"}
        build_copy(program, copy, our_compilers(folder / "bin") | variables)

        links = [Link(**json.loads(p.read_text())) for p in sorted(self._record.glob("*.link"))]
        self._links = {link.made: link for link in links}
        by_path, files = {link.path: link for link in links}, needed_files(program, copy)
        self._products: dict[str, Link] = {}
        for name, content in files.items():
            # A build may strip what it has linked.
            made = self._links.get(digest(content)) or by_path.get(os.path.realpath(copy / name))
            if made and content.startswith(ELF):
                self._products[name] = made
        parts = {part for link in self._products.values() for part in self._parts(link.made)}
        for link in (self._links[part] for part in sorted(parts & self._links.keys())):
            if "-shared" in link.command:
                self._products[name := f"{LIBRARIES}/{link.soname}"] = link
                files[name] = self._content(link.made)
        self.units = {
            p: self._unit(p) for p in sorted(parts) if (self._record / f"{p}.unit").exists()
        }
        if not self.units:
            raise InputError(f"nothing in {quote(program.name)} can be tuned: {self._why_not()}")
        self.unadvised = dict(self._unadvised(parts))
        self.data = Files({name: c for name, c in files.items() if name not in self._products})
        self.as_built = {name: files[name] for name in self._products}
        # Not the objects, which may hold the name of this copy's folder.
        code = sorted(
            str((u.file, u.request | {"bitcode": ""}, u.sources)) for u in self.units.values()
        )
        self.fingerprint = digest(str((program.build, program.run, self.data.name, code)).encode())

    @property
    def is_link_time(self) -> bool:
        return any(is_lto(link.command) for link in self._links.values())

    def link(self, objects: Mapping[str, bytes], padding: int = 0) -> dict[str, bytes]:
        """The products with those units' objects changed, and all code moved by `padding` bytes."""

        @cache
        def remade(part: str) -> bytes:
            if part in self._links:
                inputs = self._links[part].inputs.items()
                return self._run(self._links[part], {int(n): remade(p) for n, p in inputs}, padding)
            content = objects.get(part) or self._content(part)
            if content.startswith(ARCHIVE) and objects.keys() & self._parts(part):
                return archive([objects.get(digest(m), m) for m in members(content)])
            return content

        return {name: remade(link.made) for name, link in self._products.items()}

    def _run(self, link: Link, inputs: dict[int, bytes], padding: int) -> bytes:
        command = list(link.command)
        with tempfile.TemporaryDirectory(dir=self._record) as folder:
            for place, content in inputs.items():
                name, maker = f"{place}.o", self._links.get(link.inputs[str(place)])
                command[place] = f"{folder}/{name}"
                if maker and "-shared" in maker.command:  # a path would be kept in the program
                    name, command[place] = maker.soname, f"-l:{maker.soname}"
                Path(folder, name).write_bytes(content)
            command[link.output] = f"{folder}/out"
            if padding and inputs and "-r" not in command:
                arch = next(iter(self.units.values())).request["triple"]
                Path(folder, "padding.o").write_bytes(_padding(arch, padding))
                command.insert(min(inputs), f"{folder}/padding.o")
            at = next((n for n, word in enumerate(command) if word.startswith("-L")), len(command))
            command.insert(at, f"-L{folder}")
            os.makedirs(link.folder, exist_ok=True)
            done = subprocess.run(command, cwd=link.folder, capture_output=True, check=False)
            if done.returncode:
                said = done.stderr.decode(errors="replace").strip().splitlines() or ["no reason"]
                raise WorkerError(f"linking again failed: {said[-1]}")
            return Path(folder, "out").read_bytes()

    def _parts(self, part: str) -> Iterator[str]:
        """Its own hash, and those of all that went into it."""
        yield part
        if part in self._links:
            for inner in set(self._links[part].inputs.values()) - {part}:
                yield from self._parts(inner)
        elif (content := self._content(part)).startswith(ARCHIVE):
            yield from map(digest, members(content))

    def _unit(self, part: str) -> Unit:
        facts = json.loads(self._content(f"{part}.unit"))
        request = facts["request"] | {"bitcode": encode(self._content(f"{part}.bc"))}
        return Unit(facts["file"], request, [Source(*source) for source in facts["sources"]])

    def _unadvised(self, parts: set[str]) -> Iterator[tuple[str, Unadvised]]:
        for link in (self._links[part] for part in sorted(parts & self._links.keys())):
            for place, whole in link.inputs.items():
                own = set() if whole in self._links else set(self._parts(whole))
                for part in sorted((own - {whole} or own) - self.units.keys()):
                    facts = {"file": os.path.basename(link.command[int(place)]), "request": None}
                    if (self._record / f"{part}.unadvised").exists():
                        facts = json.loads(self._content(f"{part}.unadvised"))
                    if (found := Unadvised(**facts)).request:  # type: ignore[arg-type]
                        found.request["bitcode"] = encode(self._content(f"{part}.bc"))
                    yield part, found

    def _why_not(self) -> str:
        if not self._links:
            return "its build linked nothing with $CC or $CXX; pass them on, as in make CC=$CC"
        if not self._products:
            return "`run` names nothing that the build linked; list the program in `files`"
        return f"clang compiled all of it, and {NO_ADVICE}"

    def _content(self, name: str) -> bytes:
        return (self._record / name).read_bytes()


@cache
def _padding(triple: str, size: int) -> bytes:
    """Linkers put this section before all other code, and keep it though nothing uses it."""
    text = rf'module asm ".section .text.unlikely,\22axR\22\0A.skip {size}"'
    cpu = "x86-64" if triple.startswith("x86") else "generic"
    return compile_once({"triple": triple, "cpu": cpu, "ir": text}).code
