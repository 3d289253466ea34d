"""rlens-cc with -flto."""

import shutil
from dataclasses import replace

import link_time
import pytest
from test_cc import CC, CXX, call, succeed
from test_programs import DEMO, _any_speed_will_do  # noqa: F401

from rlens_tvm.cc.hints_file import format_hints
from rlens_tvm.programs.drafts import Drafts
from rlens_tvm.programs.project import Project
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.support.toolchain import HOST, clang

CALLERS = """#include <stdio.h>
int small(int), large(int); extern int (*chosen)(int);
int main(int n, char **v) {
  int s = 0; for (int i = 0; i < 99999; i++) s += small(i + n) + chosen(s ^ i);
  printf("%d", s + large(s)); }"""
CALLEES = f"""static int calls; int small(int x) {{ return x * 3 + calls++; }}
static int usual(int x) {{ return x >> 2; }} static int rare(int x) {{ return x % 7; }}
int (*chosen)(int) = usual;
int large(int x) {{ chosen = rare; {"x = x * 5 % (x | 1) + calls;" * 60} return x; }}"""


def write(folder, **sources):
    for name, text in sources.items():
        (folder / name.replace("_", ".")).write_text(text)


def build(folder, *words, compiler=CC):
    """With a hints file, a link that is not ours would say so."""
    (folder / "none.hints").write_text("format = 1")
    return succeed(folder, compiler, "-O2", *words, RLENS_HINTS="none.hints").stderr


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.long)])
def test_generated_programs_agree_with_and_without_it_and_advice(tmp_path, seed):
    assert link_time.compare(seed, tmp_path) > 1


def test_calls_cross_files_and_a_trial_compiles_only_what_it_reaches(pool, tmp_path):
    (sources := tmp_path / "sources").mkdir()
    write(sources, main_c=CALLERS, callees_c=CALLEES)
    command = "$CC -O2 -flto=thin -fwrapv main.c callees.c -o p"
    program = replace(DEMO, folder=str(sources), build=command, run="./p", other_run="")
    runner = ProgramRunner(program, Project(program, tmp_path, [], []), pool, 1, 30)
    drafts, units = Drafts(runner), runner.project.units
    functions = {f.name: f for f in drafts.profile.hints.function}
    assert functions["main"].targets == [{"site": 0, "callee": "usual", "share": 100}]
    assert (functions["small"].file, functions["small"].counts) == ("callees.c", "100000")

    def reached(name, **advice):
        hints = drafts.profile.hints
        changed = hints.replacing(functions[name]._replace(**advice))
        old, new = drafts.requests(hints), drafts.requests(changed)
        return {units[unit].file for unit in new if new[unit] != old[unit]}

    assert reached("main", skip=["gvn"]) == {"main.c"}
    assert reached("small", align_loops=32) == {"callees.c"}
    assert reached("small", skip=["gvn"]) == {"main.c", "callees.c"}

    asked = runner.requests(drafts.profile.hints)
    (unit,) = (unit for unit in asked if units[unit].file == "main.c")
    code = runner.compile({unit: asked[unit] | {"assembly": True}})[unit].code.decode()
    calls = [
        line.split()[1] for line in code.splitlines() if line.split()[:1] in (["callq"], ["bl"])
    ]
    assert "usual" in code
    assert not any(name.startswith(("small", "usual")) for name in calls)
    assert any(name.startswith("large") for name in calls)

    # A clean build with the hints file is the program that the trial ran.
    (hints := tmp_path / "p.hints").write_text(format_hints(drafts.profile.hints, []))
    assert not succeed(sources, "sh", "-c", command, CC=CC, RLENS_HINTS=str(hints)).stderr
    assert succeed(sources, "./p").stdout
    tuned = runner.project.link({u: each.code for u, each in runner.compile(asked).items()})
    assert (sources / "p").read_bytes() == tuned["p"]


def test_symbols_resolve_as_in_a_plain_link(tmp_path):
    write(
        tmp_path,
        main_c="""#include <stdio.h>
        #include <strings.h>
        int wrapped(void), thin(void), full(void), own(void), native(void);
        int unused(void) { return native(); }
        int __real_wrapped(void); int __wrap_wrapped(void) { return 10 + __real_wrapped(); }
        int main(int n, char **v) { printf("%d %d %d %d %s", wrapped(), thin(), full(), own(),
          index(v[0], 'p')); }""",
        own_c="static int index = 3; int wrapped(void) { return 1; }"
        "int own(void) { return index++; }",
        thin_c="int own(void); int thin(void) { return 2; } int more(void) { return own(); }",
        full_c="int full(void) { return 4; }",
        native_c="""int puts(const char *); int native(void) { return 0; }
        __attribute__((constructor)) static void start(void) { puts("drawn in"); }""",
        idle_c="void abort(void); __attribute__((constructor)) static void f(void) { abort(); }",
    )
    build(tmp_path, "-flto", "-c", "main.c", "own.c", "idle.c")
    for kind in ("thin", "full"):
        succeed(tmp_path, *clang(HOST), "-O2", f"-flto={kind}", "-c", f"{kind}.c")
    succeed(tmp_path, "gcc", "-c", "native.c")
    members = (f"{name}.o" for name in ("own", "thin", "full", "native", "idle"))
    succeed(tmp_path, f"{CC[:-2]}llvm-ar", "rcs", "libl.a", *members)
    words = "main.o", "-L.", "-ll", "-Wl,--wrap=wrapped,--dependency-file=p.d", "-o", "p"
    assert not build(tmp_path, *words)
    assert succeed(tmp_path, "./p").stdout == "drawn in\n11 2 4 3 p"
    needed = (tmp_path / "p.d").read_text().splitlines()[0].split()[1:]
    assert {str(tmp_path / "main.o"), str(tmp_path / "libl.a")} <= set(needed)
    assert all((tmp_path / name).exists() for name in needed)


def test_cxx_keeps_one_of_each_inline_thing_and_its_order_of_starting(tmp_path):
    head = """#include <cstdio>
    #include <stdexcept>
    inline int &count() { static int n = std::puts("once"); return n; }
    template <class T> struct Box { static inline int made = std::puts("box"); virtual ~Box() {} };
    """
    write(
        tmp_path,
        a_cc=f'{head} static int a = std::puts("a"); int *one() {{ return &count(); }}'
        'void fail() { throw std::runtime_error(Box<int>::made ? "thrown" : ""); }',
        b_cc=f'{head} static int b = std::puts("b"); int *one(), *other(); void fail();'
        "int main() { try { fail(); } catch (std::exception &e) { std::puts(e.what()); }"
        "return one() != &count() || other() != one() || !Box<int>::made; }",
        c_cc=f"{head} int *other() {{ return &count() + !Box<int>::made; }}",
    )
    build(tmp_path, "-c", "c.cc", compiler=CXX)
    outputs = set()
    for flags in ([], ["-flto", "-g"]):
        assert not build(tmp_path, *flags, "a.cc", "b.cc", "c.o", compiler=CXX)
        outputs.add(succeed(tmp_path, "./a.out").stdout)
    assert outputs == {"box\na\nb\nthrown\nonce\n"}


@pytest.mark.parametrize(
    "definition",
    [
        'static __attribute__((used)) int own(void) { return 7; }asm(".globl seven; seven = own");',
        "static int own(void) { return 7; } static void *pick(void) { return own; }"
        'int seven(void) __attribute__((ifunc("pick")));',
        'static int own(void) { return 7; } int seven(void) __attribute__((alias("own")));',
    ],
)
def test_a_function_may_be_defined_by_assembly_an_ifunc_or_an_alias(tmp_path, definition):
    write(tmp_path, a_c=definition, b_c="int seven(void); int main(void) { return seven() - 7; }")
    assert not build(tmp_path, "-flto", "a.c", "b.c")
    succeed(tmp_path, "./a.out")


def test_what_we_cannot_link_is_llds_and_so_are_errors(tmp_path):
    write(tmp_path, main_c=CALLERS, callees_c=CALLEES)
    words = "-flto", "-fwrapv", "main.c", "callees.c"
    said = build(tmp_path, *words, "-Wl,-mllvm,-inline-threshold=5")
    assert said.endswith("was not taken: the link has -mllvm\n")
    assert succeed(tmp_path, "./a.out").stdout
    done = call(tmp_path, CC, "-O2", *words[:-1])
    assert (done.returncode, done.stderr.count("undefined symbol: large")) == (1, 1)


@pytest.mark.long
def test_cmake_finds_it_supported_and_builds_a_static_library(demo):
    (demo / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(demo C)\ninclude(CheckIPOSupported)\n"
        "check_ipo_supported()\nset(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)\n"
        "add_library(words STATIC words.c)\nadd_executable(bench main.c)\n"
        "target_link_libraries(bench words)\n"
    )
    succeed(demo, "cmake", "-GNinja", "-Bout", "-DCMAKE_BUILD_TYPE=Release", CC=CC)
    succeed(demo, "cmake", "--build", "out")
    assert "rlens-llvm-ar" in (demo / "out/CMakeFiles/rules.ninja").read_text()
    assert ".lto." in succeed(demo, shutil.which("nm"), "out/bench").stdout
    assert succeed(demo, "out/bench", "sample.txt").stdout
