"""`compile` in place of `clang -c` and `llc`."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import ROOT, json_lines, refusal, run_command

from rlens_tvm import InputError
from rlens_tvm.backends.cpu.clang import read_source
from rlens_tvm.cc.command_line import read_command_line
from rlens_tvm.cc.compile_command import compile_each

THREAD_LOCAL = "extern __thread int t; int seen; int *f(void) { return t++, &seen; }"
PRODUCT = "product.c", "-Iinclude", "-D", "ROWS=16"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "tests/project", tmp_path / "my project")


@pytest.fixture
def compiled(project):
    return partial(run_command, "compile", project)


def test_a_project_builds_and_passes_its_own_checks(project):
    make = ["make", f"COMPILE={shlex.quote(sys.executable)} -m rlens_tvm.compile"]
    subprocess.run(make, cwd=project, check=True)
    output = subprocess.check_output([project / "check"], text=True)
    assert output == "512 sums are right, and the names give 31\n"
    assert b".debug_line" in (project / "product.o").read_bytes()
    assert subprocess.run([*make, "-q"], cwd=project).returncode == 0
    os.utime(project / "include/product.h")
    again = subprocess.check_output([*make, "-n"], cwd=project, text=True)
    assert again.count("rlens_tvm.compile") == 3


@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512"])
def test_only_the_spilling_function_is_hinted_and_always_alike(project, compiled, target):
    rows = {}
    for name, more in {"a": [], "b": [], "stock": ["--policy", "stock"]}.items():
        (rows[name],) = json_lines(
            compiled(*PRODUCT, "--target", target, "--json", "-o", name, *more)
        )
    assert [f["name"] for f in rows["a"]["functions"] if f["hinted"]] == ["tile"]
    assert rows["a"]["measured"] is False
    a, b, stock = ((project / name).read_bytes() for name in rows)
    assert a == b != stock


def test_it_gives_the_code_of_rlens_cc(project, compiled):
    words = *PRODUCT, "-O3", "-fPIC", "-fno-addrsig", "-march=x86-64-v3", "-S", "-o"
    ours = compiled(*words, "-", "--target=x86-avx2").stdout
    rlens_cc = Path(sys.executable).with_name("rlens-cc")
    subprocess.run([rlens_cc, "--target=x86_64-linux-gnu", *words, "cc.s"], cwd=project, check=True)
    assert ours == (project / "cc.s").read_text()


@pytest.mark.parametrize("form", ["c", "ll"])
def test_the_advice_removes_spills_in_the_manuals_example(tmp_path, form):
    run, target = partial(run_command, "compile", tmp_path), "--target=x86-avx512"
    shutil.copytree(ROOT / "schedules/corpus", tmp_path, dirs_exist_ok=True)
    words = f"sgemm.{form}", "-DMR=16", "-DNV=2", target
    assert run("sgemm.c", *words[1:], "-S", "-emit-llvm").returncode == 0
    hinted, stock = (
        json_lines(run(*words, "--json", "--policy", policy))[0]["functions"][0]
        for policy in ("learned", "stock")
    )
    assert hinted["hot_spills"] < stock["hot_spills"]
    assert hinted["policy_seconds"] > stock["policy_seconds"] == 0


@pytest.mark.parametrize(
    ("words", "policy", "made"),
    [
        ("f.c -MD", "stock", "f.d"),
        ("f.c -MJ f.json", "clang", "f.json"),
        ("f.c -frounding-math", "clang", "f.o"),
        ("f.ll -O0", "stock", "f.o"),
    ],
)
def test_a_row_says_who_made_the_code(in_process, tmp_path, words, policy, made):
    (row,) = in_process(f"{words} --target=x86-avx2")
    assert (row["policy"], bool(row["functions"])) == (policy, policy != "clang")
    assert (tmp_path / made).exists()


def test_it_stands_in_for_llc_and_cross_compiles(project, compiled):
    (project / "f.c").write_text("#include <stdio.h>\nint f(int x) { return puts(0) * x; }")
    assert compiled("f.c", "--target=aarch64-linux-gnu", "-S", "-emit-llvm").returncode == 0
    done = compiled("f.ll", "-mtriple=aarch64-linux-gnu", "-O2", "-filetype=asm", "-o", "-")
    assert "bl\tputs" in done.stdout
    assert "is for aarch64" in refusal(compiled("f.ll", "--target=x86-avx2"))


def test_it_needs_neither_torch_nor_tvm(project):
    command = [sys.executable, "-X", "importtime", "-m", "rlens_tvm.compile", *PRODUCT]
    lines = subprocess.run(command, cwd=project, capture_output=True, text=True).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert (project / "product.o").exists()
    assert modules & {"numpy", "torch", "tvm", "xgboost", "scipy", "gymnasium"} == {"numpy"}


def test_clangs_errors_are_shown_and_no_object_is_left(project, compiled):
    done = compiled("product.c")
    assert done.returncode == 2
    assert "'product.h' file not found" in done.stderr
    assert not (project / "product.o").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a source"),
        (["absent.c"], "no source file"),
        (["main.c", "product.c", "-o", "x"], "does not link"),
        (["main.c", "-o", "main.c"], "overwrite"),
        (["main.c", "-o"], "needs a value"),
        (["main.c", "-m32"], "not supported"),
        (["main.c", "--policy", "Makefile"], "not a policy"),
        ([*PRODUCT, "-o", "absent/x.o"], "cannot write"),
    ],
)
def test_bad_input_is_one_line_and_status_2(compiled, arguments, cause):
    assert cause in refusal(compiled(*arguments))


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    def in_process(words):
        return list(compile_each(read_command_line([*words.split(), "--policy=stock"])))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.c").write_text(THREAD_LOCAL)
    in_process("f.c -S -emit-llvm --target=x86-avx2")
    return in_process


@pytest.mark.parametrize(
    ("words", "present", "absent"),
    [
        ("f.c", "@TLSGD", "@tlsdesc"),
        ("f.c -mtls-dialect=gnu2", "@tlsdesc", "@TLSGD"),
        ("f.ll -mtls-dialect=gnu2", "@tlsdesc", "@TLSGD"),
        ("f.c -fno-pic", "$seen", "@TLSGD"),
        ("f.ll -relocation-model static", "@GOTTPOFF", "@TLSGD"),
        ("f.c -ffunction-sections", ".text.f", ".bss.seen"),
        ("f.c -fdata-sections -ffunction-sections -fno-function-sections", ".bss.seen", ".text.f"),
    ],
)
def test_code_generation_flags_are_honoured(in_process, tmp_path, words, present, absent):
    in_process(f"{words} -S --target=x86-avx2")
    text = (tmp_path / "f.s").read_text().lower()
    assert (present.lower() in text, absent.lower() in text) == (True, False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("f.c -o hard.c", "overwrite"),
        ("f.c --output=./f.c", "overwrite"),
        ("f.c -MD -MF f.c", "overwrite"),
        ("f.ll -S -emit-llvm", "overwrite"),
        ("f.ll -fstack-protector", "is IR already"),
        ("f.ll -march=znver3", "is IR already"),
        ("f.ll -frame-pointer=all", "clang failed"),
        ("f.ll -relocation-model=ropi", "pic or static"),
    ],
)
def test_what_would_be_lost_or_dropped_is_refused(in_process, tmp_path, words, cause):
    (tmp_path / "hard.c").hardlink_to(tmp_path / "f.c")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=cause):
        in_process(f"{words} --target=x86-avx2")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_function_to_tune_refuses_the_flags_of_clangs_back_end(shop):
    with pytest.raises(InputError, match="'-mtls-dialect=gnu2' cannot be honoured"):
        read_source(ROOT / "tests/demo/words.c", ["-mtls-dialect=gnu2"], shop.target, 30)
