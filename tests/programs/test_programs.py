"""Whole programs: their builds, their counts, the search, and the hints file."""

import math
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import ROOT, json_lines, run_command, stored, wait_until
from test_cc import CC, succeed

import rlens_tvm
from rlens_tvm import InputError
from rlens_tvm.bench import programs as bench
from rlens_tvm.cc.hints_file import read_hints
from rlens_tvm.config.options import Options
from rlens_tvm.config.suites import read_entries
from rlens_tvm.farm.commands import Files
from rlens_tvm.farm.commands import run_command as run_on_device
from rlens_tvm.ir.timing import Clock, Fault, Round, Timing
from rlens_tvm.learn import scores
from rlens_tvm.learn.evaluation import evaluate_each
from rlens_tvm.programs import verdicts
from rlens_tvm.programs.copies import build_folder
from rlens_tvm.programs.counts import take_profile
from rlens_tvm.programs.drafts import Drafts
from rlens_tvm.programs.own_build import build_copy, needed_files
from rlens_tvm.programs.project import Project
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.views.study import summarise

(DEMO,) = (entry.workload for entry in read_entries([ROOT / "tests/demo/demo.toml"]))
LEVEL = Timing((Round(1, None, 1, None),), Clock.ELAPSED)


@pytest.fixture(autouse=True)
def _any_speed_will_do(monkeypatch):
    monkeypatch.setattr("rlens_tvm.programs.runner.SHORTEST_SECONDS", 0)


@pytest.fixture
def opened(pool, tmp_path):
    def opened(**changes):
        (folder := tmp_path / "work").mkdir()
        program = replace(DEMO, **changes)
        return ProgramRunner(program, Project(program, folder, [], []), pool, 1, 30)

    return opened


def plant(monkeypatch, gains):
    """Runs are real and checked, but a build's time is what the decisions in its hints say."""
    speeds, link = {}, ProgramRunner.link
    compile_ = ProgramRunner.compile

    def compile(runner, fields):
        done = compile_(runner, fields)
        for unit, own in fields.items():
            speeds[done[unit].code] = [gain for text, gain in gains.items() if text in str(own)]
        return done

    def linked(runner, compiled, padding=0):
        files = link(runner, compiled, padding)
        files.speed = math.prod(g for each in compiled.values() for g in speeds.get(each.code, ()))
        return files

    def timed(runner, own, baseline, pairs, command="", any_output=False):
        assert runner.run([own, baseline]).runs
        own, baseline = (getattr(files, "speed", 1) for files in (own, baseline))
        pair = Round(1 / own, None, 1 / baseline, None)
        return Timing((pair,) * max(pairs, 6), Clock.ELAPSED)

    monkeypatch.setattr(ProgramRunner, "compile", compile)
    monkeypatch.setattr(ProgramRunner, "link", linked)
    monkeypatch.setattr(ProgramRunner, "time", timed)


@pytest.mark.long
def test_planted_gains_add_up_and_a_clean_build_elsewhere_has_them(demo, tmp_path, monkeypatch):
    plant(monkeypatch, {"['unroll']": 1.2, "'align_loops': 32": 1.1, "ext-tsp": 0.8})
    moves, kinds = Drafts.moves, ("skip unroll", "align_loops 32", "enable-ext-tsp", "policy")

    def few(drafts):
        own = (move for move in moves(drafts) if [key[1] for key in move.keys] == ["distance"])
        return [move for move in own if move.kind.startswith(kinds)]

    monkeypatch.setattr(Drafts, "moves", few)
    succeed(demo, "make", "CC=gcc")  # what an earlier build left must not stand in for ours
    before = {path: path.read_bytes() for path in demo.iterdir()}
    options = {"trials": 16, "out": tmp_path / "out", "quiet": True}
    (result,) = rlens_tvm.autotune(demo / "demo.toml", **options)
    assert {path: path.read_bytes() for path in demo.iterdir()} == before
    assert result.speedup["hints"] == pytest.approx(1.2 * 1.1)
    (row,) = (row for row in result.functions if row["name"] == "distance")
    decided = {each["text"]: round(each["gain"], 3) for each in row["decisions"]}
    assert decided == {"skip unroll": 1.2, "align_loops 32": 1.1}
    assert "unused" not in Path(result.hints_file).read_text()

    other = shutil.copytree(ROOT / "tests/demo", tmp_path / "elsewhere")
    assert not succeed(other, "make", f"CC={CC}", RLENS_HINTS=result.hints_file).stderr
    assert (
        succeed(other, "./bench", "sample.txt").stdout
        == succeed(demo, "./bench", "sample.txt").stdout
    )
    tuned = (other / "words.o").read_bytes()
    succeed(other, "make", "-B", f"CC={CC}")
    assert tuned != (other / "words.o").read_bytes()

    trials = stored(tmp_path / "out/trials.db")
    (again,) = rlens_tvm.autotune(demo / "demo.toml", **options)
    assert (again.functions, stored(tmp_path / "out/trials.db")) == (result.functions, trials)
    page = again._repr_html_()
    assert "skip unroll 1.200×" in page
    assert not any(word in page for word in ("Schedule", "schedule gain", "GFLOP", "library"))

    Path(result.hints_file).write_text("my notes")
    with pytest.raises(InputError, match="is in the way"):
        rlens_tvm.autotune(demo / "demo.toml", **options)
    assert Path(result.hints_file).read_text() == "my notes"


@pytest.mark.long
def test_a_gain_that_placement_alone_explains_is_not_kept(demo, tmp_path, monkeypatch):
    plant(monkeypatch, {"'counts'": 1.05})
    link = ProgramRunner.link

    def lucky_once(runner, compiled, padding=0):
        files = link(runner, compiled, padding)
        files.speed = files.speed if padding % 64 == 0 else 1
        return files

    monkeypatch.setattr(ProgramRunner, "link", lucky_once)
    (result,) = rlens_tvm.autotune(demo / "demo.toml", trials=1, out=tmp_path, quiet=True)
    assert (result.speedup["hints"], read_hints(result.hints_file).function) == (1, [])


def test_the_command_tunes_a_program(demo):
    (row,) = json_lines(run_command("tune", demo, "demo.toml", "--trials", "2", "--json"))
    assert (row["workload"], row["measured"], row["clock"]) == ("demo", True, "elapsed")
    labels = [label for (label,) in stored(demo / "rlens-out/trials.db", "policy")]
    assert labels[0] == "(whole program) counts"
    assert row["trials"] == len(labels) == sum(each["trials"] for each in row["functions"]) == 2
    # Whatever the timings were, hints are written if and only if their gain is beyond doubt.
    gain, (low, high) = row["speedup"]["hints"], row["speedup"]["hints_interval"]
    assert low <= gain <= high
    assert bool(read_hints(row["hints_file"]).function) == (low > 1) == (gain != 1)


@pytest.mark.long
def test_hints_that_lose_when_timed_afresh_give_way_to_stock(demo, tmp_path, monkeypatch):
    plant(monkeypatch, {"'counts'": 0.8})
    won = Timing((Round(1, None, 1.3, None),) * 6, Clock.ELAPSED)
    monkeypatch.setattr(verdicts, "race", lambda *_: won)
    monkeypatch.setattr(verdicts, "PADDINGS", verdicts.PADDINGS[:6])
    (result,) = rlens_tvm.autotune(demo / "demo.toml", trials=1, out=tmp_path, quiet=True)
    assert (result.speedup["hints"], result.seconds) == (1, 1)  # stock's time, and not 1.25
    assert read_hints(result.hints_file).function == []
    assert "the stock build is kept" in " ".join(result.notes)


@pytest.mark.long
def test_the_counts_come_first_and_then_the_most_promising_whatever_the_policy(
    demo, tmp_path, monkeypatch
):
    monkeypatch.setattr(verdicts, "PADDINGS", (0,))
    monkeypatch.setattr(ProgramRunner, "time", lambda *_: LEVEL)
    moves, listed = Drafts.moves, []

    def without_the_policys(drafts):
        listed[:] = [move for move in moves(drafts) if move.change]
        listed[-1] = listed[-1]._replace(promise=1000)
        return listed

    def tried(policy):
        out = tmp_path / policy
        rlens_tvm.autotune(demo / "demo.toml", policy=policy, trials=2, out=out, quiet=True)
        return [label for (label,) in stored(out / "trials.db", "policy")]

    monkeypatch.setattr(Drafts, "moves", without_the_policys)
    first, second = tried("learned")
    assert tried("random") == [first, second]
    assert first == "(whole program) counts"
    assert second.endswith(listed[-1].text)


def test_counts_are_exact_and_padding_moves_the_code(opened):
    runner = opened()
    profile = take_profile(runner)
    counts = {f.name: f.counts.split() for f in profile.hints.function}
    assert next(iter(counts)) == "distance"
    assert (counts["distance"][0], counts["least"][0]) == ("5000", str(2 * 5000 * 40 * 60))
    assert len({runner.link({}, padding).name for padding in verdicts.PADDINGS[:3]}) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    "build",
    [
        "$CC -O2 main.c words.c -o bench && strip bench",
        "$CC -O2 -c *.c && ar rcsT thin.a words.o && $CC main.o thin.a -o bench",
        "$CC -O2 -c *.c && $CC -r words.o -o all.o && $CC main.o all.o -o b"
        " && mv b bench && rm *.o",
        "$CC -O2 -fPIC -shared words.c -Wl,-soname,libw.so.1 -o libw.so.1"
        " && ln -s libw.so.1 libw.so && $CC -O2 main.c -L. -lw -Wl,-rpath,$PWD -o bench",
    ],
)
def test_a_trial_reaches_the_code_however_it_was_linked(opened, build):
    runner = opened(build=build)
    assert take_profile(runner).hints.function[0].name == "distance"
    wrong = {unit: {"optimize": True, "only": ["main"]} for unit in runner.project.units}
    assert runner.run([runner.link(runner.compile(wrong))]).fault == Fault.WRONG


def test_a_library_with_fast_math_shows_its_hot_functions_and_keeps_hints(demo, monkeypatch):
    plant(monkeypatch, {"'counts'": 1.1})
    monkeypatch.setattr(verdicts, "PADDINGS", verdicts.PADDINGS[:6])
    build = "$CC -O2 -ffast-math -c words.c && $CC -O2 main.c words.o -o bench"
    config = demo / "demo.toml"
    config.write_text(config.read_text().replace("make bench", build))
    (result,) = rlens_tvm.autotune(config, trials=1, out=demo.parent / "out", quiet=True)
    assert (result.functions[1]["name"], result.notes[1:]) == ("distance", [])
    assert "weight" in {f.name for f in read_hints(result.hints_file).function}


def test_other_output_fails_a_trial(opened):
    runner = opened()
    assert "output differs" in runner.time(Files({"bench": b"echo 1"}), runner.stock, 2).reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"build": "$CC -O2 absent.c"}, "failed with status 1: .*absent.c"),
        ({"build": "make CC=gcc"}, r"linked nothing with \$CC"),
        ({"build": "make CFLAGS="}, "needs -O1 to -O3"),
        ({"files": ("bench", "../record")}, "leaves no '../record'"),
        ({"run": "./bench sample.txt; echo $$"}, "differs from run to run"),
        ({"run": "./bench sample.txt; ./absent"}, "status 127: .*absent"),
        ({"run": "./bench absent"}, "too short to time: it ended with status 1 .*No such file"),
    ],
)
def test_what_cannot_be_tuned_says_why(opened, monkeypatch, changes, cause):
    monkeypatch.setattr("rlens_tvm.programs.runner.SHORTEST_SECONDS", 1e3 * ("short" in cause))
    with pytest.raises(InputError, match=cause):
        opened(**changes)


@pytest.mark.parametrize("ending", ["", "wait"])
def test_nothing_that_a_run_starts_outlives_it(pool, tmp_path, ending):
    command = f"sleep 600 & echo $! > {tmp_path}/pid; {ending}"
    done = run_on_device(pool, command, [[]], rounds=1, threads=1, timeout=3 if ending else 60)
    assert done.fault == Fault.TIMEOUT if ending else done.runs
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


def test_only_a_steady_gain_passes():
    def verdict(*ratios):
        return verdicts.verdict(
            Timing(tuple(Round(1, None, r, None) for r in ratios), Clock.ELAPSED)
        )

    assert verdict(1.02, 1.03, 1.02, 1.025, 0.7, 1.03) is True
    assert verdict(1.0, 1.001, 1.4, 0.99) is False
    assert verdict(1.1, 1.1) is verdict(0.9, 1.1, 0.95, 1.12, 1.0, 1.06) is None


@pytest.mark.long
def test_train_and_evaluate_take_a_program(demo, monkeypatch):
    monkeypatch.setattr(verdicts, "PADDINGS", (0,))
    faster = Timing((Round(1, None, 1.25, None),) * 6, Clock.ELAPSED)
    monkeypatch.setattr(ProgramRunner, "time", lambda *_: faster)
    (policy,) = rlens_tvm.train_policy(demo / "demo.toml", n=1, b=4, out=demo.parent, quiet=True)
    assert stored(demo.parent / "trials.db", "workload", "runs") == [("demo:distance",)]
    assert set(stored(demo.parent / "trials.db", "speedup")) == {(1.25,)}

    # One compile leaves a program that does not spill as it is.
    changed = {"options": {"inline-threshold": "-100"}}
    real = scores.compile_with_policy
    monkeypatch.setattr(scores, "compile_with_policy", lambda name, own: real(name, own | changed))
    entries = read_entries([demo / "demo.toml"])
    rows = list(
        evaluate_each(entries, Options(trials=1, out=demo.parent), [str(policy), "stock"], 1)
    )
    assert [(row["workload"], row["speedup"]) for row in rows] == [("demo", 1.25), ("demo", 1)]
    means = [(group["group"], group["mean"]) for group in summarise(rows)]
    assert means == [("whole programs", pytest.approx(1.25)), ("whole programs", 1)]


@pytest.mark.long
def test_bench_times_each_part_and_each_peer(demo, monkeypatch):
    for name, value in {
        "_PAIRS": 2,
        "_CHOOSING_PAIRS": 1,
        "_FLAGS": [],
        "_X86_FLAGS": ["-O1"],
    }.items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr(verdicts, "PADDINGS", (0,))
    plant(monkeypatch, {"'counts'": 1.1})
    options = Options(trials=1, out=demo.parent / "out")
    (row,) = bench.bench_programs(read_entries([demo / "demo.toml"]), options)
    absent = {"no_lto", *["clang_pgo"] * (not all(map(shutil.which, bench._PROFILING)))}
    builds = [name for name in bench.BUILDS if name not in absent]
    assert (list(row["builds"]), row["best_flags"]) == (builds, "-O1")
    # Only the builds that this process compiles have the planted gain, once for each file.
    ratios = {name: round(figure["ratio"], 6) for name, figure in row["builds"].items()}
    assert ratios == dict.fromkeys(builds, 1) | {"counts": 1.21}
    other = {"builds": {"counts": {"ratio": 4}, "gcc": {"ratio": None}}}
    means = bench.means([row, other])["builds"]
    assert (means["counts"]["ratio"], means["gcc"]["ratio"]) == (pytest.approx(2.2), None)


def test_the_corpus_is_split_by_package_and_each_program_has_a_driver():
    parts = [
        read_entries([ROOT / f"schedules/programs/{p}.toml"])
        for p in ("test", "train", "validation")
    ]
    programs = [entry.workload for part in parts for entry in part]
    drivers = {path.stem for path in Path(programs[0].folder).glob("drivers/*.c*")}
    assert len({p.debian for p in programs}) == len(programs) >= 24
    assert len(parts[0]) >= 8
    assert {program.name for program in programs} == drivers


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize(
    ("generator", "build", "through_a_link"),
    [
        ("Unix Makefiles", "cmake --build build", True),
        pytest.param(
            "Ninja", "cmake -B build && cmake --build build", False, marks=pytest.mark.long
        ),
    ],
)
def test_a_configured_build_tree_is_tuned_and_left_as_it_is(
    demo, opened, tmp_path, generator, build, through_a_link
):
    (demo / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(demo C)\n"
        "add_executable(bench main.c words.c)\n"
    )
    (seen := tmp_path / "link").symlink_to(demo)
    seen = seen if through_a_link else demo
    flags = f"-G{generator}", f"-S{seen}", f"-B{seen}/build", "-DCMAKE_BUILD_TYPE=Release"
    succeed(tmp_path, "cmake", *flags, CC="gcc")
    before = contents(demo)
    runner = opened(folder=str(demo), build=build, run="build/bench sample.txt")
    assert contents(demo) == before
    assert {unit.file for unit in runner.project.units.values()} == {"main.c", "words.c"}


def test_no_link_or_path_leads_a_build_out_of_its_copy(demo, tmp_path):
    for folder in (demo / "inc", demo / "configs", outside := tmp_path / "outside"):
        folder.mkdir()
    (demo / "configs/release.h").write_text("release\n")
    (outside / "shared.h").write_text("shared\n")
    links = {
        demo / "inc/config.h": "../configs/release.h",
        demo / "inc/later.h": demo / "configs/generated.h",
        demo / "inc/top": "..",
        demo / "vendor": outside,
        outside / "back": demo,
    }
    for link, target in links.items():
        link.symlink_to(target)
    (demo / "paths.sh").write_text(f"echo new > '{demo}/a'; echo 'lib{demo} {demo}2' > kept")
    before = contents(tmp_path)
    build = "cat inc/config.h vendor/shared.h > read; sh paths.sh; echo new | tee inc/later.h"
    build += f" inc/config.h vendor/shared.h vendor/back/b inc/top/c '{demo}/d'"
    (work := tmp_path / "work").mkdir()
    program = replace(DEMO, folder=str(demo), build=build, files=("inc",))
    build_copy(program, copy := work / "copy", {})
    assert (copy / "read").read_text() == "release\nshared\n"
    assert (copy / "kept").read_text() == f"lib{demo} {demo}2\n"
    written = (*"abcd", "configs/release.h", "configs/generated.h")
    assert {(copy / name).read_text() for name in written} == {"new\n"}
    assert needed_files(program, copy)["inc/config.h"] == b"new\n"
    shutil.rmtree(work)
    assert contents(tmp_path) == before


def test_a_tmpdir_with_a_space_will_do(demo, tmp_path, monkeypatch):
    (spaced := tmp_path / "my tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(spaced))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with build_folder() as folder:
        assert " " not in folder
    monkeypatch.setattr(ProgramRunner, "time", lambda *_: LEVEL)
    (result,) = rlens_tvm.autotune(demo / "demo.toml", policy="stock", out=tmp_path, quiet=True)
    assert (result.status, result.untried) == ("ok", ["hints"])


@pytest.mark.parametrize(
    ("library", "said"),
    [
        ("$CC -O0", r"100% of the work is in files that took no advice: words.c \(100"),
        pytest.param("gcc -O2", "could not be counted.*: words.o", marks=pytest.mark.long),
    ],
)
def test_files_that_take_no_advice_are_named_and_shares_are_of_the_whole(
    demo, tmp_path, monkeypatch, library, said
):
    build = f"{library} -c words.c && $CC -O2 -c main.c && $CC -flto main.o words.o -o bench"
    config = demo / "demo.toml"
    config.write_text(config.read_text().replace("make bench", build))
    monkeypatch.setattr(verdicts, "PADDINGS", (0,))
    monkeypatch.setattr(ProgramRunner, "time", lambda *_: LEVEL)
    (result,) = rlens_tvm.autotune(config, trials=1, out=tmp_path, quiet=True)
    assert re.search(said, " ".join(result.notes))
    (share,) = (row["share"] for row in result.functions if row["name"] == "main")
    assert share == 1 if "gcc" in library else 0 < share < 0.005
