"""Random advice for every pass against stock, on generated programs.

python tests/random_advice.py FIRST COUNT tries that many seeds. Three in four are csmith's integer
programs, and the rest are floating-point loops.
"""

import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from rlens_tvm.backends.llc import Llc
from rlens_tvm.backends.llc_protocol import compile_once, encode
from rlens_tvm.cc.clang_jobs import as_ours, list_jobs
from rlens_tvm.cc.hints_file import ProgramHints
from rlens_tvm.ir.report import Report
from rlens_tvm.ir.target import Target
from rlens_tvm.policy.actions import SWITCHES
from rlens_tvm.programs.moves import for_whole_files
from rlens_tvm.support.toolchain import HOST, clang

PASSES = "slp", "vectorize", "unroll", "hoist", "unswitch", "gvn", "thread", "reassociate"
MORE_SWITCHES = "tail-dup-placement=false", "enable-ext-tsp-block-placement=true"
MORE_SWITCHES += ("x86-cmov-converter=false",) * (HOST == "x86_64")


def float_program(draw):
    """Sums, a * b + c and libm, with constants that inlining and unrolling bring to light."""
    kind = draw.choice(["float", "double"])
    f = "f" * (kind == "float")

    def term(names, depth):
        if depth == 0:
            return draw.choice([*names, *names, f"{draw.uniform(-2, 2):.3f}{f}"])
        a, b, c = (term(names, draw.randrange(depth)) for _ in range(3))
        forms = [f"({a} * {b} + {c})"] * 4 + [f"({a} - {b})", f"({a} < {b} ? {c} : {a})"]
        return draw.choice([*forms, f"sin{f}({a})"])

    lines = ["#include <math.h>", "#include <stdio.h>", f"{kind} x[400], y[400];"]
    lines += [f"static {kind} g({kind} a, {kind} b, {kind} c) {{ return {term('abc', 3)}; }}"]
    names = ["x[i]", "y[i]", "x[i + 3]", f"(({kind})i / 7)", "k"]
    for n in range(3):
        lines += [
            f"static {kind} f{n}(int n, {kind} k) {{ {kind} s = 0, t = 1;",
            f"  for (int i = 0; i < n; i++) s += {term(names, 2)};",
            f"  for (int i = 0; i < {draw.randrange(3, 40)}; i++)",
            f"    t += g({', '.join(term(names, 0) for _ in range(3))}),",
            f"    y[i] = {term(names, 2)} / 9;",
            "  return s + t; }",
        ]
    calls = (f"f{n % 3}({draw.randrange(300)}, {draw.random():.3f})" for n in range(6))
    lines += ["int main(int c) { for (int i = 0; i < 400; i++) x[i] = y[399 - i] = c / (i + 3.);"]
    return "\n".join([*lines, *(f'printf("%a\\n", (double){call});' for call in calls), "}"])


def crowded_program(draw):
    """Loops with more live values of each width than registers, and loads among stores."""
    kinds = {"c": "uint8_t", "h": "uint16_t", "w": "uint32_t", "q": "uint64_t", "v": "vec"}
    names = [f"{k}{n}" for k in kinds for n in range(draw.randrange(2, 40 if k == "v" else 9))]
    scalars = [name for name in names if name[0] != "v"]

    def statement():
        own = draw.choice(names)
        peers = [name for name in names if (name[0] == "v") == (own[0] == "v")]
        a, b = draw.choices(peers, k=2)
        place = f"{'vs' if own[0] == 'v' else 'qs'}[(i + {draw.randrange(64)})]"
        forms = [f"{own} += {a} ^ {b}", f"{own} = {a} * {b} + 1", f"{own} ^= {a} >> 3"]
        forms += [f"{own} += {place} * {a}", f"{own} = {place}", f"{place} += {a}"]
        if draw.random() < 0.03:
            return f"if ({draw.choice(scalars)} & 4) {{ {draw.choice(forms)}; {place} ^= {b}; }}"
        return f"{draw.choice(forms)};"

    lines = ["#include <stdint.h>", "#include <stdio.h>"]
    lines += [f"typedef uint32_t vec __attribute__((vector_size({draw.choice([16, 32])})));"]
    lines += ["vec vs[128]; uint64_t qs[128];", "int main(int n) {"]
    lines += ["for (int i = 0; i < 128; i++) qs[i] = i * n * 0x9e3779b97f4a7c15u >> 7,"]
    lines += ["  vs[i] = (vec){i, n, 3, qs[i]} * 2654435761u;"]
    for number, name in enumerate(names):
        lines += [f"{kinds[name[0]]} {name} = {'vs' if name[0] == 'v' else 'qs'}[{number}];"]
    lines += ["for (int i = 0; i < 3 * n; i++) {"]
    for _ in range(draw.randint(1, 3)):
        body = (statement() for _ in range(draw.randrange(10, 90)))
        lines += ["for (int i = 0; i < 50 + n; i++) {", *body, "}", statement()]
    lines += ["}", *(f'printf("%lx ", (uint64_t){n}{"[3]" * (n[0] == "v")});' for n in names)]
    return "\n".join([*lines, 'for (int i = 0; i < 128; i++) printf("%lx%x", qs[i], vs[i][0]); }'])


def advice_for(source, draw):
    def some(items, share=0.4):
        return [item for item in items if draw.random() < share]

    def loop_hint(loop):
        choices = {"unroll": (1, 2, 3, 8), "width": (1, 2, 4, 16), "interleave": (1, 2, 4)}
        return {"loop": loop.loop} | {
            name: draw.choice(choices[name]) for name in some(choices, 0.6)
        }

    switches = some([*(draw.choice(values[1:]) for values in SWITCHES), *MORE_SWITCHES], 0.15)
    calls = (c for c in some(source.calls, 0.6) if c.size < 400)
    return {
        "skip": some(PASSES, 0.15),
        "calls": [
            {"callee": c.callee, "site": c.site, "inline": draw.random() < 0.5} for c in calls
        ],
        "loops": [
            loop_hint(loop) for loop in some(source.loops, 0.9) if loop.innermost or loop.size < 40
        ],
        "vector_bits": draw.choice([0, 128, 512]),
        "align_loops": draw.choice([0, 32, 64]),
        "switches": dict(s.split("=") for s in switches if HOST == "x86_64" or "list-ilp" not in s),
    }


def range_hints(report, draw):
    return [
        {"live_range": live.id, "weight_scale": draw.choice([0.01, 1, 100])}
        | {"priority": draw.choice([-127, 0, 127]), "evict": draw.choice([None, 0, 32])}
        for live in report.ranges
        if draw.random() < (0.7 if live.loaded else 0.2)
    ]


def output_of(code, folder, seconds):
    (folder / "p.o").write_bytes(code)
    subprocess.run([*clang(HOST), "p.o", "-lm", "-o", "p"], cwd=folder, check=True)
    return subprocess.check_output(folder / "p", timeout=seconds).replace(b"-nan", b"nan")


def compare(seed, folder, llc, cpu="native", patience=1):
    """How many loads reload.cc rewrote, or None for a program that does not end."""
    draw = random.Random(seed)
    if seed % 4 == 3:
        (folder / "p.c").write_text(float_program(draw))
    elif seed % 4 == 2:
        (folder / "p.c").write_text(crowded_program(draw))
    else:
        small = "--max-funcs", "4", "--max-block-depth", "3", "--no-volatiles"
        subprocess.run(["csmith", "-s", str(seed), *small, "-o", "p.c"], cwd=folder, check=True)
    # Later standards let LLVM delete an endless loop, and csmith writes some.
    flags = ["-std=gnu99", "-w", "-Wno-main", "-I/usr/include/csmith", draw.choice(["-O2", "-O3"])]
    flags += ["-fwrapv"] * (seed % 4 == 2)
    flags += [f"-march={cpu}"] * (draw.random() < 0.8 and HOST == "x86_64")
    (job,), _ = list_jobs([*clang(HOST), *flags, "-c", str(folder / "p.c")])
    ours = as_ours(job)
    bitcode = encode(subprocess.check_output(ours.front_end))
    request = ours.request | {"bitcode": bitcode, "optimize": True}
    stock = compile_once(request)
    try:
        expected = output_of(stock.code, folder, patience)
    except subprocess.TimeoutExpired:
        return None

    # Counts are advice too, so any must be safe.
    sources = [
        {"name": s.name, "hash": s.hash, "counts": draw.choices([0, 1, 9, 10**6], k=s.counters)}
        for s in stock.sources
    ]
    request |= {"sources": sources, "hot_count": 10**5, "align_branches": draw.random() < 0.5}
    survey = compile_once(request | {"quick": True, "only": [], "ask": ["sources"]})
    for given, source in zip(sources, survey.sources, strict=True):
        given |= advice_for(source, draw) | ({"counts": []} if draw.random() < 0.5 else {})
        if seed % 4 == 2:
            given["switches"]["next-use-spills"] = draw.choice(["tight", "loose", "clean"])
    if draw.random() < 0.5:
        move = draw.choice(list(for_whole_files(x86=False)))
        request["options"] = move.applied(ProgramHints()).options
    target = Target(HOST, request["cpu"])
    optimized = compile_once(request | {"ask": ["bitcode"]})
    back_end = ours.request | {"bitcode": optimized.bitcode, "ask": ["regalloc"]}
    back_end["options"] = request.get("options", {})
    named = {f.name: f.hash for f in optimized.emitted}
    switches = {s["name"]: {"switches": s["switches"]} for s in sources if s["name"] in named}
    reports = llc._call("compile", target, functions=switches, **back_end)["functions"]
    for given in (s for s in sources if s["name"] in named):
        ranges = range_hints(Report.from_json(reports[given["name"]]), draw)
        given |= {"regalloc": ranges, "optimized": named[given["name"]]}
    advised = llc.emit("", target, verify=True, **request)
    assert advised.code != stock.code
    assert output_of(advised.code, folder, 60) == expected
    return sum(report.reloaded for report in advised.functions.values())


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    tally = Counter()
    with tempfile.TemporaryDirectory() as name, closing(Llc(600)) as llc:
        for seed in range(first, first + count):
            try:
                rewrites = compare(seed, Path(name), llc)
            except Exception as error:
                print(f"seed {seed}: {error!r}"[:400], flush=True)
                tally["failed"] += 1
                continue
            tally["endless" if rewrites is None else "agreed"] += 1
            tally["with rewritten loads"] += bool(rewrites)
    print(dict(tally))
    sys.exit(bool(tally["failed"]))
