import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from support import ROOT, refusal, run_command, stored

from rlens_tvm import InputError
from rlens_tvm.ir.decisions import Advice, Hints, RangeHint, Schedule, UnrollHint
from rlens_tvm.ir.records import RunKey
from rlens_tvm.ir.timing import Clock, Failure, Fault, Registers, Round, Tie, Timing, Trial
from rlens_tvm.store.database import Store

KEY = RunKey("w", "t", "cpu", "x'); DROP TABLE trials; --", 1, "23", "r", "learned", 0, "{}")


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_trials_come_back_as_they_went_in(tmp_path):
    schedule = Schedule("gemm", (("mr", 6), ("nv", 4)))
    ranges = RangeHint(3, 0.01, -127, "ymm1"), RangeHint(4, evict=0)
    hints = Hints.of(Advice("f", (("enable-misched", "false"),), ranges, (UnrollHint(0, 2),)))
    timing = Timing((Round(1e-4, 3e5, 2e-4, 6e5),), Clock.PMU_CYCLES, "10.0.0.2:9090")
    trials = [
        Trial(schedule, None, timing, Registers(1, 2, 3, 4, 5), "abc", "stock", 0.25),
        Trial(schedule, hints, Failure(Fault.WRONG, "it's wrong"), policy="learned:1"),
        Trial(schedule, Hints(), Tie(1.5)),
    ]
    with closing(Store(tmp_path / "new/t.db")) as store:
        for trial in trials:
            store.add_trial(store.run(KEY), trial)
    with closing(Store(tmp_path / "new/t.db")) as store:
        assert store.trials(store.run(KEY)) == trials


def test_a_store_in_format_1_opens_whole(tmp_path):
    run_sql(tmp_path / "t.db", (ROOT / "tests/formats/store-1.sql").read_text())
    with closing(Store(tmp_path / "t.db")) as store:
        trials, result = store.trials(1), store.last_result(1)
    assert len(trials) == result.trials == 6
    for trial, (text,) in zip(trials, stored(tmp_path / "t.db", "rounds"), strict=True):
        rounds = json.loads(text)
        assert list(map(list, trial.outcome.rounds)) == rounds
        ratios = [baseline / cycles for _, cycles, _, baseline in rounds]
        assert min(ratios) <= trial.speedup <= max(ratios)
    assert any(trial.hints for trial in trials)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE mine (x)", "another program's database"),
        ("PRAGMA application_id = 1380732499; PRAGMA user_version = 99", "format 99.*upgrade"),
        (b"my notes\n" * 100, "not a database"),
        (b"7", "not a database"),
    ],
)
def test_other_files_are_refused_and_left_as_they_are(tmp_path, script, cause):
    path = tmp_path / "t.db"
    if isinstance(script, str):
        run_sql(path, script)
    else:
        path.write_bytes(script)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        Store(path)
    assert path.read_bytes() == before


def test_stores_from_several_hosts_merge_and_merging_again_adds_nothing(tmp_path):
    run_sql(tmp_path / "a?.db", (ROOT / "tests/formats/store-1.sql").read_text())
    trials = [Trial(Schedule("gemm", ()), None, Tie(speedup)) for speedup in (1.1, 1.2, 1.3)]
    other = replace(KEY, cpu="cortex-a72")
    for name, rows in {"b.db": [(other, 0), (KEY, 1)], "all.db": [(KEY, 2)]}.items():
        with closing(Store(tmp_path / name)) as store:
            for key, number in rows:
                store.add_trial(store.run(key), trials[number])
    source = (tmp_path / "a?.db").read_bytes()
    for said in ("added 8 trials and 2 results", "added 0 trials and 0 results"):
        done = run_command("merge", tmp_path, "a?.db", "b.db", "all.db", "--db", "all.db")
        assert said in done.stdout
    assert (tmp_path / "a?.db").read_bytes() == source
    with closing(Store(tmp_path / "all.db")) as merged, closing(Store(tmp_path / "a?.db")) as a:
        assert merged.trials(merged.run(KEY)) == [trials[2], trials[1]]
        assert merged.trials(merged.run(other)) == [trials[0]]
        assert (merged.trials(2), merged.last_result(2)) == (a.trials(1), a.last_result(1))


@pytest.mark.parametrize("bad", ["absent.db", "empty.db", "notes.txt", "."])
def test_a_merge_with_a_bad_source_changes_nothing(tmp_path, bad):
    run_sql(tmp_path / "a.db", (ROOT / "tests/formats/store-1.sql").read_text())
    (tmp_path / "empty.db").touch()
    (tmp_path / "notes.txt").write_text("my notes\n" * 100)
    assert repr(bad) in refusal(run_command("merge", tmp_path, "a.db", bad, "--db", "all.db"))
    assert stored(tmp_path / "all.db") == []
    assert not (tmp_path / "absent.db").exists()
