"""rlens-cc and rlens-c++, in place of clang."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import random_advice
from support import ROOT, run_command

from rlens_tvm.backends.llc_protocol import compile_once, encode
from rlens_tvm.cc.clang_jobs import as_ours, list_jobs
from rlens_tvm.cc.hints_file import FunctionHints, ProgramHints, format_hints, read_hints
from rlens_tvm.cc.one_compile import compile_with_policy
from rlens_tvm.support.toolchain import HOST, clang

CC, CXX = (str(Path(sys.executable).with_name(name)) for name in ("rlens-cc", "rlens-c++"))
BIG_FRAME = "void use(char *); void f(void) { char frame[9000]; use(frame); }"
WARNS = '__attribute__((warning("think again"))) void g(void); void f(void) { g(); }'


def call(folder, *command, **variables):
    options = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run(command, **options)


def succeed(folder, *command, **variables):
    done = call(folder, *command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def job_for(path, *flags):
    (job,), _ = list_jobs([*clang(HOST), "-c", *flags, str(path)])
    return as_ours(job)


def request_for(path, *flags):
    ours = job_for(path, "-O2", *flags)
    bitcode = encode(subprocess.check_output(ours.front_end))
    return ours.request | {"bitcode": bitcode, "optimize": True}


def advised(path, name, *flags, **advice):
    """The assembly of a file, with that advice for one function."""
    request = request_for(path, *flags) | {"assembly": True}
    (source,) = (s for s in compile_once(request).sources if s.name == name)
    sources = [{"name": name, "hash": source.hash, **advice}]
    return compile_once(request | {"sources": sources}).code.decode()


def write_hints(demo, *flags, **advice):
    sources = compile_once(request_for(demo / "words.c", *flags)).sources
    functions = [FunctionHints("words.c", s.name, s.hash, **advice) for s in sources]
    (path := demo.parent / "demo.hints").write_text(
        format_hints(ProgramHints(function=functions), [])
    )
    return str(path)


def test_make_builds_in_parallel_and_the_program_agrees_with_clangs(demo):
    succeed(demo, *clang(HOST), "-O2", "main.c", "words.c", "-o", "plain")
    succeed(demo, "make", "-j2", f"CC={CC}", "CFLAGS=-O2 -g -MD -Wall -Werror")
    succeed(demo, CC, "-O3", "main.c", "words.c")
    outputs = {succeed(demo, f"./{n}", "sample.txt").stdout for n in ("plain", "bench", "a.out")}
    assert len(outputs) == 1
    assert (demo / "words.d").read_text().startswith("words.o: words.c ")


@pytest.mark.long
def test_cmake_accepts_both_compilers(demo):
    (demo / "throw.cc").write_text(
        "#include <iostream>\n#include <vector>\nint main() { try { std::vector<int>().at(1); }\n"
        'catch (std::exception &) { std::cout << "caught"; } }'
    )
    (demo / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(demo C CXX)\n"
        "add_library(words SHARED words.c)\nadd_executable(throw throw.cc)\n"
    )
    succeed(demo, "cmake", "-GNinja", "-Bout", "-DCMAKE_BUILD_TYPE=Release", CC=CC, CXX=CXX)
    succeed(demo, "cmake", "--build", "out")
    assert succeed(demo, "out/throw").stdout == "caught"


@pytest.mark.parametrize("front", ["rlens-cc", "compile"])
@pytest.mark.parametrize(
    ("source", "flags", "made", "said"),
    [
        (BIG_FRAME, "--coverage", "f.gcno", ""),
        (BIG_FRAME, "-fstack-usage", "f.su", ""),
        (BIG_FRAME, "-Wframe-larger-than=100 -Werror", None, "error: stack frame size"),
        (WARNS, "", "f.o", "think again"),
        (WARNS, "-Werror", None, "think again"),
    ],
)
def test_side_outputs_and_warnings_are_clangs(tmp_path, front, source, flags, made, said):
    (tmp_path / "f.c").write_text(source)
    words = "-O2", "-c", "f.c", *flags.split()
    done = (
        run_command(front, tmp_path, *words) if front == "compile" else call(tmp_path, CC, *words)
    )
    assert (done.returncode == 0) == (tmp_path / "f.o").exists() == bool(made)
    assert not made or (tmp_path / made).exists()
    assert said in done.stderr


def test_assembly_is_in_the_syntax_asked_for(demo):
    assert run_command("compile", demo, "-masm=intel", "-S", "main.c").returncode == 0
    succeed(demo, CC, "-O2", "-masm=intel", "-S", "words.c")
    assert all(".intel_syntax" in (demo / name).read_text() for name in ("main.s", "words.s"))


@pytest.mark.parametrize("flags", ["-O0", "-O2 -frounding-math", "-O2 -mcmodel=large", "-O2 -pg"])
def test_what_is_not_ours_goes_to_clang_whole(demo, flags):
    succeed(demo, CC, *flags.split(), "-c", "words.c", "-o", "ours.o")
    succeed(demo, *clang(HOST), *flags.split(), "-c", "words.c")
    assert (demo / "ours.o").read_bytes() == (demo / "words.o").read_bytes()


def test_the_flags_of_real_builds_are_ours(demo):
    flags = "-O2 -g -std=gnu11 -pthread -pipe -fPIC -fvisibility=hidden -fstack-protector-strong"
    flags += " -D_FORTIFY_SOURCE=2 -Wall -pedantic -fno-strict-aliasing -fwrapv"
    flags += " -MMD -MP -Ia -ffile-prefix-map=/a=."
    assert job_for(demo / "words.c", *flags.split()).request["flags"]["level"] == 2


def test_it_links_with_lto_and_reads_stdin_and_response_files(demo):
    (demo / "flags").write_text("-O2 main.c 'words.c'")
    succeed(demo, CC, "@flags", "-flto", "-o", "a")
    succeed(demo, "sh", "-c", f"{CC} -O2 main.c -x c - -o b < words.c")
    assert succeed(demo, "./a", "sample.txt").stdout == succeed(demo, "./b", "sample.txt").stdout


def test_an_error_or_a_warning_is_said_once(tmp_path):
    (tmp_path / "f.c").write_text(f"#warning mind\n{WARNS}")
    assert succeed(tmp_path, CC, "-O2", "-c", "f.c").stderr.count("warning: mind") == 1
    (tmp_path / "g.c").write_text("int g(void) { return absent; }")
    done = call(tmp_path, CC, "-O2", "g.c")
    assert (done.returncode, done.stderr.count("error:")) == (1, 1)


def test_the_policy_hints_a_spilling_tile_unless_it_is_switched_off(tmp_path):
    shutil.copytree(ROOT / "tests/project", tmp_path, dirs_exist_ok=True)
    words = CC, "-O3", "-march=x86-64-v3", "-Iinclude", "-DROWS=16", "-c", "product.c", "-o"
    for policy in ("learned", " Stock"):
        succeed(tmp_path, *words, policy.strip(), RLENS_POLICY=policy)
    assert (tmp_path / "learned").read_bytes() != (tmp_path / "Stock").read_bytes()
    assert "RLENS_POLICY 'lerned'" in call(tmp_path, *words, "x", RLENS_POLICY="lerned").stderr


def test_with_no_hints_file_code_that_does_not_spill_is_stock(demo):
    for cpu in ("cascadelake", "znver5"):
        request = request_for(demo / "words.c", f"-march={cpu}")
        assert compile_with_policy("learned", request).compiled.code == compile_once(request).code


@pytest.mark.parametrize(
    "flags",
    ["-ffast-math", "-Ofast", "-ffp-contract=fast", "-ffinite-math-only", "-fopenmp", "-Os"],
)
def test_release_builds_take_advice(demo, flags):
    hints, words = write_hints(demo, flags, align_loops=64), ("-O2", flags, "-w", "-S", "words.c")
    assert not succeed(demo, CC, *words, "-o", "advised.s", RLENS_HINTS=hints).stderr
    succeed(demo, CC, *words)
    advised, stock = ((demo / name).read_text() for name in ("advised.s", "words.s"))
    assert advised.count(".p2align\t6") > stock.count(".p2align\t6")
    assert ("addps" in stock) == ("fast-" in flags or flags == "-Ofast")


def test_a_function_that_asks_for_no_optimising_gets_none(tmp_path):
    (path := tmp_path / "f.c").write_text("__attribute__((optnone)) int f(int x) { return x * 2; }")
    assert re.search(r"\(%rsp\)|\[sp", advised(path, "f"))


def test_with_no_advice_the_code_is_stock_llvms(demo):
    request = request_for(demo / "words.c", "-ffp-contract=off")
    assert compile_once(request).code == compile_once(request | {"advisor": False}).code


def test_each_kind_of_advice_takes_effect(tmp_path):
    (path := tmp_path / "f.c").write_text(
        "static int twice(int x) { return 2 * x + 1; }\n"
        "void loop(int *restrict a, int n) { for (int i = 0; i < n; i++) a[i] = twice(a[i]); }\n"
        "void four(int *restrict a, int *b) {"
        "a[0] ^= b[0]; a[1] ^= b[1]; a[2] ^= b[2]; a[3] ^= b[3]; }"
    )

    def code(name="loop", **advice):
        text = advised(path, name, "-march=x86-64-v4", **advice)
        return text.split(f"\n{name}:")[1].split(".Lfunc_end")[0]

    def with_loop(**hint):
        return code(loops=[{"loop": 0, **hint}])

    assert ("twice" in code(), "%ymm" in code(), "zmm" in code()) == (False, True, False)
    assert "twice" in code(calls=[{"callee": "twice", "site": 0, "inline": False}])
    assert "%ymm" not in with_loop(width=1) + code(skip=["vectorize"])
    assert "zmm" in code(vector_bits=512)
    assert len(with_loop(width=4, interleave=1)) < len(with_loop(width=4, interleave=8))
    assert len(with_loop(width=1, unroll=1)) < len(with_loop(width=1, unroll=16))
    assert code().count(".p2align\t6") < code(align_loops=64).count(".p2align\t6")
    assert ("xmm" in code("four"), "xmm" in code("four", skip=["slp"])) == (True, False)


def test_a_width_never_reorders_a_sum_that_no_pragma_lets_go(demo):
    hint = {"loops": [{"loop": 0, "width": 8}]}
    assert "addps" not in advised(demo / "words.c", "weight", **hint)
    loose = (
        (demo / "words.c")
        .read_text()
        .replace(
            "  for (int i = 0; i < size",
            "#pragma clang loop vectorize(enable)\n  for (int i = 0; i < size",
        )
    )
    (demo / "words.c").write_text(loose)
    assert "addps" in (stock := advised(demo / "words.c", "weight"))
    assert advised(demo / "words.c", "weight", skip=["vectorize"]) != stock
    (demo / "words.c").write_text(
        f"{loose} float sum(float *x) {{ float s = 0; for (int i = 0; i < 999; i++) s += x[i];"
        "return s; }"
    )
    assert "addps" not in advised(demo / "words.c", "sum", **hint).split("\nsum:")[1]


def test_inlining_a_constant_does_not_change_how_a_product_rounds(tmp_path):
    (path := tmp_path / "f.c").write_text(
        "static double g(double a, double b, double c) { return a * b + c; }\n"
        "double f(double c) { return g(0.1, 10, c) + g(0.3, 7, c); }"
    )
    assert advised(path, "f", "-march=x86-64-v3").count("vfmadd") == 2


@pytest.mark.parametrize("seeds", [(22, 23), pytest.param(range(24, 32), marks=pytest.mark.long)])
def test_random_advice_never_changes_a_result(builder, csmith, tmp_path, seeds):
    rewrites = [random_advice.compare(n, tmp_path, builder.llc, "x86-64-v2", 60) for n in seeds]
    assert sum(rewrites) > 0  # by reload.cc


def test_hints_survive_other_edits_and_a_changed_function_gets_one_warning(demo):
    hints, words = write_hints(demo, align_loops=64), demo / "words.c"

    def aligned_loops():
        done = succeed(demo, CC, "-O2", "-g", "-S", str(words), "-o", "out.s", RLENS_HINTS=hints)
        text = (demo / "out.s").read_text()
        parts = (text.split(f"\n{n}:")[1].split(".Lfunc_end")[0] for n in ("distance", "weight"))
        return [".p2align\t6" in part for part in parts], done.stderr.splitlines()

    words.write_text('const char *added(void) { return "text"; }\n\n' + words.read_text())
    assert aligned_loops() == ([True, True], [])
    words.write_text(words.read_text().replace("0.37f", "0.38f"))
    aligned, (warning,) = aligned_loops()
    assert aligned == [True, False]
    assert warning.endswith("has changed since it was tuned: weight")


def test_a_hints_file_reads_back_whatever_its_names_and_heading_hold(tmp_path):
    advice = {"loops": [{"loop": 0, "unroll": 2}], "switches": {"pre-RA-sched": "list-burr"}}
    functions = [FunctionHints('a"\x7f.c', "é", "1", counts="5 0", **advice), FunctionHints(*"abc")]
    hints = ProgramHints(7, True, functions, {"tail-dup-size": "6"})
    (path := tmp_path / "h").write_text(format_hints(hints, ["Hints for\nformat = 2\x7f", "é"]))
    assert read_hints(str(path)) == hints
    assert path.read_text().startswith("# Hints for")


def test_a_plain_compile_loads_nothing_slow(demo):
    said = succeed(demo, sys.executable, "-X", "importtime", CC, "-O2", "-c", "main.c").stderr
    modules = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "rlens_tvm.backends.llc_protocol" in modules
    assert not modules & {"numpy", "dataclasses", "asyncio", "tempfile", "tomllib", "tomli_w"}


def test_a_hints_file_as_people_save_it_and_as_it_was_first_written(demo):
    def code(path):
        assert not succeed(demo, CC, "-O2", "-c", "words.c", RLENS_HINTS=str(path)).stderr
        return (demo / "words.o").read_bytes()

    text = (sample := ROOT / "tests/formats/hints-1.hints").read_text()
    messy = "\ufeff" + text.replace("\n", " \r\n\r\n").replace("hash =", "  HASH=")
    (demo / "messy").write_bytes(messy.encode())
    (demo / "none").write_text("format = 1")
    assert code(sample) == code(demo / "messy") != code(demo / "none")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: text.rindex("hash") + 10], "is damaged: Unterminated string"),
        (lambda text: "", "is damaged: it has no line `format"),
        (lambda text: text.replace("skip", "skp"), "unknown key 'skp'; did you mean skip"),
        (lambda text: text.replace('"slp"', '"spl"'), "cannot be used for words.c: unknown pass"),
        (lambda text: text.replace("format = 1", "format = 9"), "is in hints format 9"),
    ],
)
def test_a_damaged_hints_file_is_named(demo, damage, cause):
    path = Path(write_hints(demo, skip=["slp"]))
    path.write_text(damage(path.read_text()))
    done = call(demo, CC, "-O2", "-c", "words.c", RLENS_HINTS=str(path))
    assert (done.returncode, (demo / "words.o").exists()) == (1, False)
    assert done.stderr.replace("the hints file ", "").startswith(f"rlens-cc: error: '{path}'")
    assert cause in done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "-O2 -c a.c -o a.c",
        "-O2 a.c -o a.c",
        "-c a.c -o./sub/../a.c",
        "-O2 -S symbolic.c --output=a.c",
        "-E a.c -o hard.c",
        "-O2 -c a.c -MD -MF a.c",
        "-O2 @flags",
    ],
)
def test_an_output_that_is_an_input_is_refused(tmp_path, words):
    (tmp_path / "sub").mkdir()
    for name, text in {"a.c": "int main(void) {}", "flags": "a.c -o a.c"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "symbolic.c").symlink_to("a.c")
    (tmp_path / "hard.c").hardlink_to(tmp_path / "a.c")
    done = call(tmp_path, CC, *words.split())
    assert (done.returncode, "is the same as the output file" in done.stderr) == (1, True)
    assert (tmp_path / "a.c").read_text() == "int main(void) {}"


def test_an_output_may_be_named_twice_and_be_there_already(demo):
    (demo / "libw.so").write_text("old")
    succeed(demo, CC, *"-shared words.c -Xlinker -soname -Xlinker libw.so -o libw.so".split())  # noqa: SIM905
    succeed(demo, CC, "-O2", "-x", "c", "-c", "/dev/null", "-o", "/dev/null")


@pytest.mark.parametrize("flags", ["-flto -c", "-O2 -frounding-math", "-c", "-O2 -c -save-temps"])
def test_hints_that_cannot_be_taken_get_one_warning(demo, flags):
    hints = write_hints(demo, align_loops=64)
    done = succeed(demo, CC, *flags.split(), "main.c", "words.c", RLENS_HINTS=hints)
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("words.c: warning: the advice of RLENS_HINTS")


def test_there_is_no_warning_where_no_advice_is_missed(demo):
    hints = write_hints(demo, align_loops=64)
    for words in ("-O0 -c main.c", "-Os -E words.c", "-fsyntax-only words.c"):
        assert not succeed(demo, CC, *words.split(), RLENS_HINTS=hints).stderr
