"""Generated programs of several files, with and without link-time optimisation and advice.

python tests/link_time.py FIRST COUNT tries that many seeds, each in four builds.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from random_advice import advice_for

from rlens_tvm.backends.llc_protocol import compile_once
from rlens_tvm.cc.hints_file import FunctionHints, ProgramHints, format_hints
from rlens_tvm.ops.program import Program
from rlens_tvm.programs.project import Project

CC = str(Path(sys.executable).with_name("rlens-cc"))
FILES, EACH = 4, 4
HEAD = "#include <stdio.h>\ntypedef unsigned U; typedef U Fn(U, U);\n"


def source(draw, file):
    """Every file's statics have the same names. A function calls only earlier ones, so it ends."""
    shared = [f"f{own}_{n}" for own in range(file) for n in range(EACH)]
    lines = [HEAD, *(f"Fn {name};" for name in shared), "extern U total, order; U tentative;"]
    lines += ["extern Fn *chosen; extern __thread U own_thread; Fn overridden, first_weak;"]
    lines += [f"static U state = {file}, index[8]; static const U table[] = {{3, {file}, 7, 1}};"]
    lines += [f"__attribute__((constructor)) static void start(void) {{ order += {file + 1}; }}"]
    lines += [f"__attribute__((weak)) U first_weak(U a, U b) {{ return a * {file + 2} + b; }}"]
    if file < FILES - 1:  # clang may inline a library's strong function, whatever interposes it
        weak = "__attribute__((weak)) " * (file != 1)
        lines += [f"{weak}U overridden(U a, U b) {{ return {file}; }}"]
    known = ["overridden", "first_weak"]

    def statement():
        a, b, call = *draw.choices(["a", "b", "state", "total", "5"], k=2), draw.choice(known)
        other = draw.choice([*known, *shared])
        return draw.choice(
            [
                f"a = {call}({a}, {b});",
                f"b = {other}({a}, {b});",
                f"state = state * 3 + {a}; total ^= {b};",
                f"index[{a} & 7] += table[{b} & 3]; a += index[b & 7];",
                f"for (U i = 0; i < (a & 15); i++) b = b * 33 + index[i & 7] + {a};",
                f"a = ({a} & 1 ? {call} : {other})(a, b);",
                f"b += chosen == {other}; chosen = {call};",
                f"{{ static U calls; a += ++calls; }} own_thread += {a}; tentative += own_thread;",
                f"{{ static void *const to[] = {{&&x, &&y}}; goto *to[{a} & 1]; x: a++; y:; }}",
                f'a += "text {file}"[b % 6]; double d = a * 0.1 + b; b ^= (U)(d / 3);',
            ]
        )

    for name in (name for n in range(EACH) for name in (f"helper{n}", f"f{file}_{n}")):
        labels = "__label__ x, y; "
        body = " ".join(f"{{ {labels * ('goto' in s)}{s} }}" for s in (statement() for _ in "abc"))
        kind = "static " * name.startswith("helper")
        lines += [f"{kind}U {name}(U a, U b) {{ {body} return a ^ b >> 1; }}"]
        known.append(name)
    if file == FILES - 1:
        calls = (f"total = {name}(n, n * 7) + total * 0;" for name in (*known[2:], *shared))
        calls = (f'{call} printf("%x\\n", total);' for call in calls)
        lines += ["U total, order; __thread U own_thread; Fn *chosen = overridden;"]
        lines += ["int main(int n) {", *calls, 'printf("%x %x", order, tentative); }']
    return "\n".join(lines)


def build_command(draw, lto):
    """Its draws do not depend on `lto`."""
    steps, objects = [], [f"{file}.o" for file in range(FILES)]
    for file in range(FILES):
        flags = draw.choice(["-O2", "-O3", "-O3 -g", "-Os", "-O1"]) + " -w -fPIC -fcommon"
        compiler = "gcc -O2" if draw.random() < 0.1 and file < FILES - 1 else f"$CC {lto}"
        steps.append(f"{compiler} {flags} -ffp-contract=off -c {file}.c")
    link, library, kind = f"$CC {lto}", " ".join(objects[:-1]), draw.randrange(4)
    if kind == 1:
        steps, library = [*steps, f"rlens-llvm-ar rcs libl.a {library}"], "-L. -ll"
    elif kind == 2:
        steps.append(f"rlens-llvm-ar rcsT libl.a {library}")
        library = "-Wl,--whole-archive libl.a -Wl,--no-whole-archive"
    elif kind == 3:
        steps, library = [*steps, f"{link} -shared {library} -o libl.so"], "./libl.so"
    return " && ".join([*steps, f"{link} {objects[-1]} {library} -o p"])


def random_hints(project, draw):
    functions = {}
    for unit in project.units.values():
        counts = [
            {"name": s.name, "hash": s.hash, "file": s.file}
            | {"counts": draw.choices([0, 1, 9, 10**6], k=s.counters)}
            for s in unit.sources
        ]
        survey = {"sources": counts, "optimize": True, "quick": True, "ask": ["sources"]}
        found = compile_once(unit.request | survey | {"hot_count": 1}).sources
        for given, each in zip(counts, found, strict=True):
            targets = [
                {"site": site, "callee": draw.choice(found).name, "share": draw.randint(1, 100)}
                for site in range(each.indirect)
            ]
            own = {"counts": " ".join(map(str, given["counts"])), "targets": targets}
            key = unit.key(each)
            functions[key] = FunctionHints(*key, **own, **advice_for(each, draw))
    return ProgramHints(10**5, function=list(functions.values()))


def compare(seed, folder):
    """How many parts the link-time build had."""
    draw, tools = random.Random(seed), Path(CC).parent
    (sources := folder / "sources").mkdir()
    for file in range(FILES):
        (sources / f"{file}.c").write_text(source(draw, file))
    lto = draw.choice(["-flto", "-flto=thin"])
    plain, whole = (build_command(random.Random(seed), flag) for flag in ("", lto))
    project = Project(Program("p", str(sources), whole, "./p"), folder, [], [])
    (hints := folder / "p.hints").write_text(format_hints(random_hints(project, draw), []))
    outputs, codes = set(), set()
    for command in (plain, whole):
        for advice in ("", str(hints)):
            variables = {"CC": CC, "RLENS_HINTS": advice, "PATH": f"{tools}:{os.environ['PATH']}"}
            done = subprocess.run(
                f"rm -f libl.*; {command} && ./p",
                shell=True,
                cwd=sources,
                env=os.environ | variables,
                capture_output=True,
                check=True,
            )
            assert b"was not taken" not in done.stderr
            outputs.add(done.stdout)
            codes.add(b"".join(p.read_bytes() for p in (sources / "p", *sources.glob("*.so"))))
    assert (len(outputs), len(codes)) == (1, 4)
    return len(project.units)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = 0
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as name:
            try:
                compare(seed, Path(name))
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {error!r} {getattr(error, 'stderr', '')}"[-900:], flush=True)
    print(f"{count - failed} of {count} seeds agreed")
    sys.exit(bool(failed))
