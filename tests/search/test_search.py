"""The tuning loop on the real compiler and device, with faults planted in between."""

import gc
import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from accuracy import assert_computes, random_inputs
from support import spilling_tile, stored

import rlens_tvm
from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.catalog import parse_schedule
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.config.suites import read_entries
from rlens_tvm.farm.harness import Harness
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.timing import Clock, Round, Timing, Trial
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy.baselines import RandomSearch
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search.job import Task, TuningContext
from rlens_tvm.search.kernel_job import KernelJob
from rlens_tvm.search.loop import Search
from rlens_tvm.search.records import best_known
from rlens_tvm.search.runner import Candidate, Runner
from rlens_tvm.search.tuner import tune_each
from rlens_tvm.store.database import Store
from rlens_tvm.support.errors import FarmError
from rlens_tvm.views.tables import print_results

SPEC = "matmul:M=48,N=96,K=64"
TINY = "splat (float 0x3EB0000000000000)"  # 2**-20


@pytest.fixture
def tune(shop, tmp_path):
    def tune(spec=SPEC, *, device=shop.device, target=shop.target, trials=8, **flags):
        options = Options(out=tmp_path, trials=trials, **flags)
        fixed = options.schedule and parse_schedule(options.schedule)
        with closing(Store(options.store)) as store:
            parts = shop.builder, shop.pool, device, Policies(flags.get("policy", "random"))
            context = TuningContext(options, store, *parts, None)
            entry = Entry(parse_workload(spec))
            return KernelJob(context, Task(entry, entry.workload, target, fixed)).run()

    return tune


def test_when_every_hint_is_slower_stock_is_kept(shop, tune, monkeypatch, capsys):
    def prepare(_, candidate, baseline, effort):
        a, b = (1.05 if side.hints else 1.0 for side in (candidate, baseline))
        return lambda: Timing((Round(a * 1e-4, a * 1e5, b * 1e-4, b * 1e5),) * 9, Clock.PMU_CYCLES)

    monkeypatch.setattr(Runner, "prepare", prepare)
    spec, schedule = spilling_tile(shop.target)
    result = tune(spec, schedule=schedule)
    assert result.hints == {"allocator": "greedy", "functions": {}}
    assert result.speedup["hints"] == 1.0
    print_results([result])
    assert "hints gained nothing" in capsys.readouterr().out


@pytest.mark.parametrize(("trials", "gets_hints"), [(12, False), (30, True)])
def test_a_short_budget_spends_nothing_on_hints_for_a_clean_loop(
    tune, monkeypatch, trials, gets_hints
):
    def prepare(_, candidate, baseline, effort):  # the default stays far ahead
        a = 1.0 if candidate.stock == baseline else 2.0
        return lambda: Timing((Round(a * 1e-4, a * 1e5, 1e-4, 1e5),) * 9, Clock.PMU_CYCLES)

    monkeypatch.setattr(Runner, "prepare", prepare)
    monkeypatch.setattr(Search, "progress", property(lambda own: len(own.trials) / trials))
    result = tune(trials=None, budget=600)
    assert ("hints" not in result.untried) == gets_hints


def test_hints_that_give_known_code_use_no_trial(shop, tune, tmp_path, monkeypatch):
    monkeypatch.setattr(RandomSearch, "act", lambda _: Hints())
    spec, schedule = spilling_tile(shop.target)
    result = tune(spec, schedule=schedule, trials=20)
    assert (result.trials, result.untried) == (2, [])


def test_a_default_that_spills_gets_the_policys_one_compile(shop, tune, monkeypatch):
    def prepare(_, candidate, baseline, effort):
        a, b = (0.8 if side.hints else 1.0 for side in (candidate, baseline))
        return lambda: Timing((Round(a * 1e-4, a * 1e5, b * 1e-4, b * 1e5),) * 9, Clock.PMU_CYCLES)

    monkeypatch.setattr(Runner, "prepare", prepare)
    spec, target = "matmul:M=48,N=96,K=64,const=1", shop.isa("avx2")
    only = catalog.instantiate(parse_workload(spec), target, parse_schedule("gemm:mr=8,nv=2"))
    monkeypatch.setattr(catalog, "templates", lambda *_: [only])
    result = tune(spec, target=target, trials=1, policy="learned")
    assert (result.trials, result.speedup["hints"]) == (1, pytest.approx(1.25))


def test_hinted_code_with_another_output_is_rejected_and_never_rewarded(
    shop, tune, tmp_path, monkeypatch
):
    real = Builder.emit

    def emit(self, lowered, hints, **flags):
        if hints:  # still within tolerance, but no longer the same bits
            ir = lowered.ir.replace("[ zeroinitializer,", f"[ {TINY},")
            return real(self, replace(lowered, ir=ir), **flags)
        return real(self, lowered, hints, **flags)

    monkeypatch.setattr(Builder, "emit", emit)
    rewards, (spec, schedule) = [], spilling_tile(shop.target)
    monkeypatch.setattr(RandomSearch, "reward", lambda *given: rewards.append(given))
    result = tune(spec, schedule=schedule, trials=4)
    rows = stored(tmp_path / "trials.db", "status, reason")[1:]
    assert rows == [("wrong_result", "its output differs from that of stock allocation")] * 3
    assert rewards == []
    assert result.status == "ok"
    assert_computes(spec, rlens_tvm.load(result.artifact))


def test_identical_code_is_timed_once(tune, tmp_path, monkeypatch):
    level = Timing((Round(1e-4, 1e5, 1e-4, 1e5),), Clock.PMU_CYCLES)
    monkeypatch.setattr(Harness, "time", lambda *_: level)
    tune("matmul:M=2,N=4,K=1", trials=30)
    rows = stored(tmp_path / "trials.db", "status, code_hash")
    timed = [code for status, code in rows if status == "timed"]
    assert len(timed) == len(set(timed))
    assert {code for status, code in rows if status == "tie"} <= set(timed)
    assert len(timed) < len(rows)


def test_a_lost_device_is_no_trial_and_the_best_so_far_is_kept(tune, tmp_path, monkeypatch):
    real, calls = Harness.time, []

    def time(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise FarmError("lost the device")
        return real(*arguments)

    monkeypatch.setattr(Harness, "time", time)
    result = tune()
    assert (result.status, result.error) == ("device_lost", "lost the device")
    assert [row for row in stored(tmp_path / "trials.db", "status") if row != ("tie",)] == [
        ("timed",)
    ] * 3
    assert_computes(SPEC, rlens_tvm.load(result.artifact))


def test_the_store_answers_a_repeat_and_more_trials_go_on(tune, tmp_path, monkeypatch):
    first, rows = tune(), stored(tmp_path / "trials.db")
    with monkeypatch.context() as patch:
        patch.delattr(Harness, "time")
        assert tune() == first
    assert tune(trials=11).trials == 11
    assert stored(tmp_path / "trials.db")[:8] == rows


def upgrade(monkeypatch, changed=lambda schedule: False):
    """A release with other sources, which makes other IR of the `changed` schedules."""
    real = Builder.lower

    def lower(builder, workload, target, schedule, **more):
        lowered = real(builder, workload, target, schedule, **more)
        more_ir = "\ndefine internal void @added() {\nret void\n}" * changed(schedule)
        return replace(lowered, ir=lowered.ir + more_ir)

    monkeypatch.setattr(catalog, "revision", lambda kind: "newer")
    monkeypatch.setattr(Builder, "lower", lower)


@pytest.mark.long
def test_an_upgrade_that_changes_no_code_costs_no_timing(tune, monkeypatch):
    first = tune()
    upgrade(monkeypatch)
    monkeypatch.delattr(Harness, "time")
    assert tune() == first


def test_an_upgrade_discards_only_the_trials_whose_code_changed(tune, tmp_path, monkeypatch):
    tune(trials=3, policy="stock")
    before = stored(tmp_path / "trials.db", "schedule, rounds")
    upgrade(monkeypatch, lambda schedule: str(schedule) == before[1][0])
    tune(trials=3, policy="stock")
    after = stored(tmp_path / "trials.db", "schedule, rounds")[3:]
    assert (after[:2], after[2] in before) == ([before[0], before[2]], False)


def test_a_store_opens_after_its_winners_family_is_gone(shop, tune, tmp_path, monkeypatch):
    tune(trials=2, policy="stock")
    with closing(sqlite3.connect(tmp_path / "trials.db")) as store, store:
        store.execute("UPDATE trials SET schedule = 'strassen:mr=6' WHERE id = 2")
        store.execute("UPDATE results SET result = json_set(result, '$.schedule', 'strassen:mr=6')")
    upgrade(monkeypatch)
    choice = best_known(shop.builder, parse_workload(SPEC), shop.target, Options(out=tmp_path))
    assert (choice.candidate.schedule.family, choice.tuned) == ("gemm", False)
    assert tune(trials=2, policy="stock").schedule.startswith("gemm")
    assert "strassen:mr=6" in set(rlens_tvm.load_trials(tmp_path / "trials.db")["schedule"])


@pytest.mark.long
def test_when_all_code_changes_the_old_best_is_tried_first_and_exported(
    shop, tune, tmp_path, monkeypatch
):
    def time(_, candidate, baseline, effort):  # hints pay, and so does every newer schedule
        a, b = (
            0.5 ** (seen.setdefault(c.schedule, len(seen)) + 0.5 * bool(c.hints))
            for c in (candidate, baseline)
        )
        return lambda: Timing((Round(a, a, b, b),), Clock.PMU_CYCLES)

    def exported():
        return best_known(shop.builder, parse_workload(SPEC), shop.target, Options(out=tmp_path))

    seen = {}
    monkeypatch.setattr(Runner, "prepare", time)
    best = tune(trials=12)
    assert best.hints["functions"]
    upgrade(monkeypatch)
    assert exported().candidate.hints.to_json() == best.hints
    relative = replace(shop.target, mattr=(*shop.target.mattr, "-fast-lzcnt"))  # the same vectors
    guess = best_known(shop.builder, parse_workload(SPEC), relative, Options(out=tmp_path))
    assert guess == (relative, Candidate(parse_schedule(best.schedule)), False)
    upgrade(monkeypatch, lambda _: True)
    assert exported()[1:] == (Candidate(parse_schedule(best.schedule)), True)
    tune(trials=4)
    old, new = (rows := stored(tmp_path / "trials.db", "schedule"))[:12], rows[12:]
    assert new[:2] == [old[0], (best.schedule,)] != old[:2]


def test_a_run_opens_with_the_winner_of_a_nearby_shape(tune, tmp_path, monkeypatch):
    def time(_, candidate, baseline, effort):  # the newer a schedule, the faster
        a, b = (0.5 ** seen.setdefault(c.schedule, len(seen)) for c in (candidate, baseline))
        return lambda: Timing((Round(a, a, b, b),), Clock.PMU_CYCLES)

    def tile(schedule):
        knobs = dict(parse_schedule(schedule).knobs)
        return [knobs[name] for name in ("mr", "nv", "unroll", "copy_a", "pack_b", "prefetch")]

    def second_trial(spec):
        tune(spec, trials=2, policy="stock")
        return tile(stored(tmp_path / "trials.db", "schedule")[-1][0])

    seen = {}
    monkeypatch.setattr(Runner, "prepare", time)
    winner = tile(tune(policy="stock").schedule)
    assert second_trial("matmul:M=48,N=96,K=4000") != winner
    assert second_trial("matmul:M=48,N=96,K=80") == winner


def test_only_a_back_ends_own_code_changes_its_revision(monkeypatch):
    def revisions(file, added):
        monkeypatch.setattr(Path, "read_bytes", lambda p: real(p) + added * p.match(file))
        return [catalog.revision.__wrapped__(kind) != catalog.revision(kind) for kind in kinds]

    real, kinds = Path.read_bytes, ("llvm", "cuda")
    list(map(catalog.revision, kinds))
    assert revisions("cuda/templates/tiled.py", b"# a comment\n") == [False, False]
    assert revisions("cuda/templates/tiled.py", b"LIMIT = 2\n") == [False, True]
    assert revisions("cpu/backend.py", b"LIMIT = 2\n") == [True, False]
    assert revisions("rlens-llc", b"\0")[0]


@pytest.mark.long
@pytest.mark.parametrize("change", ["cpu", "target", "dtype", "threads", "llvm"])
def test_a_record_for_something_else_is_a_miss(shop, tune, tmp_path, monkeypatch, change):
    tune(trials=2)
    if change == "llvm":
        monkeypatch.setattr(type(shop.builder.llc), "llvm_version", "23.9.9")
    changes = {
        "cpu": {"device": replace(shop.device, cpu="another")},
        "target": {"target": replace(shop.runnable[-1], l1_bytes=1 << 14)},
        "dtype": {"spec": f"{SPEC},dtype=float16"},
        "threads": {"threads": 2},
    }
    tune(trials=2, **changes.get(change, {}))
    assert stored(tmp_path / "trials.db", "run") == [(1,), (1,), (2,), (2,)]


def test_an_emulated_device_is_checked_but_never_timed(shop, tune, tmp_path):
    result = tune(device=replace(shop.device, emulated=True))
    assert (result.status, result.measured, result.seconds) == ("ok", False, None)
    assert stored(tmp_path / "trials.db") == []
    assert len(stored(tmp_path / "trials.db", table="results")) == 1
    assert_computes(SPEC, rlens_tvm.load(result.artifact))


def test_the_output_says_when_float16_is_converted_in_software(shop, tune):
    result = tune("matmul:M=17,N=19,K=23,dtype=float16", trials=1, target=shop.runnable[-1])
    said = any("converted in software" in note for note in result.notes)
    assert said == (shop.device.arch == "x86_64")


def test_tuning_again_into_a_folder_loads_the_new_kernel(tune, tmp_path):
    first = tune(schedule="gemm:mr=2,nv=1,kc=64", trials=1)
    old = rlens_tvm.load(tmp_path)
    second = tune(schedule="gemm:mr=3,nv=2,kc=16", trials=1)
    new, inputs = rlens_tvm.load(tmp_path), random_inputs(SPEC)
    for result, kernel in ((first, old), (second, new)):
        assert rlens_tvm.load(result.artifact)(*inputs).tobytes() == kernel(*inputs).tobytes()
    # Summing in four slices rounds differently, which shows whose code ran.
    assert old(*inputs).tobytes() != new(*inputs).tobytes()
    assert_computes(SPEC, old)
    assert_computes(SPEC, new)


@pytest.mark.long
@pytest.mark.parametrize("winograd", [True, False])
def test_winograd_can_be_turned_off(tune, tmp_path, winograd):
    tune("conv2d:N=1,C=32,H=16,W=16,K=32,R=3,S=3,const=1", winograd=winograd)
    families = {name.partition(":")[0] for (name,) in stored(tmp_path / "trials.db", "schedule")}
    assert ("winograd" in families) == winograd


@pytest.mark.long
def test_each_result_keeps_its_own_kernel_until_its_run_goes_on(tune):
    spec = "conv2d:N=1,C=32,H=16,W=16,K=32,R=3,S=3,const=1"
    results = [tune(spec, trials=1, **flags) for flags in ({"winograd": False}, {}, {"seed": 1})]
    assert len({result.artifact for result in results}) == 3
    assert [result.schedule.startswith("winograd") for result in results] == [False, True, True]
    for result in results:
        manifest = json.loads(Path(result.artifact, "manifest.json").read_text())
        assert manifest["result"]["schedule"] == result.schedule
    assert tune(spec, trials=2).artifact == results[1].artifact


@pytest.mark.long
def test_a_commands_results_do_not_keep_their_trials_in_memory(tmp_path):
    def trials_alive():
        gc.collect()
        return sum(type(value) is Trial for value in gc.get_objects())

    before, options = trials_alive(), Options(out=tmp_path, trials=2, policy="stock")
    (result,) = tune_each(read_entries([SPEC]), options, quiet=True)
    assert result.trials == 2
    assert trials_alive() <= before
