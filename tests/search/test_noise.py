"""Timings that are too noisy to mean anything. Every sample here is planted."""

import itertools
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from accuracy import assert_computes
from support import stored
from test_finals import HINTED, STOCK

import rlens_tvm
from rlens_tvm.bench.standings import steady_samples
from rlens_tvm.cc.hints_file import read_hints
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import Options
from rlens_tvm.farm.harness import Harness
from rlens_tvm.ir import noise
from rlens_tvm.ir.decisions import Schedule
from rlens_tvm.ir.noise import TAKES, TOO_NOISY, WIDEST
from rlens_tvm.ir.timing import Clock, Round, Timing
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy.policies import Policies
from rlens_tvm.programs import verdicts
from rlens_tvm.programs.runner import ProgramRunner
from rlens_tvm.search import finals
from rlens_tvm.search.comparison import LibraryComparison
from rlens_tvm.search.job import Task, TuningContext
from rlens_tvm.search.kernel_job import KernelJob
from rlens_tvm.search.records import best_known
from rlens_tvm.search.runner import Candidate
from rlens_tvm.store.database import Store
from rlens_tvm.views.pages import report_page
from rlens_tvm.views.tables import print_results

SPEC = "matmul:M=8,N=16,K=8"
OTHER = Candidate(Schedule("gemm", (("mr", 6),)))
NOISE = 0.08, 9.56


@pytest.fixture(autouse=True)
def _the_real_limit(monkeypatch):
    monkeypatch.setattr(noise, "WIDEST", WIDEST)


def samples(*ratios):
    return Timing(tuple(Round(1e-3, None, 1e-3 * r, None) for r in ratios), Clock.ELAPSED)


def device(first, then=None, rounds=1):
    """A timer that gives the `first` ratios in turn, and after them `then`, or those again."""
    ratios = itertools.cycle(first) if then is None else itertools.chain(first, [then] * 999)
    drift = itertools.count()  # real samples never repeat

    def time(*_):
        return samples(*(next(ratios) * (1 - 1e-12 * next(drift)) for _ in range(rounds)))

    return time


@pytest.fixture
def tune(shop, tmp_path, monkeypatch):
    def tune(time, trials=2, compare=None):
        monkeypatch.setattr(Harness, "time", time)
        options = Options(out=tmp_path, trials=trials)
        with closing(Store(options.store)) as store:
            parts = shop.builder, shop.pool, shop.device, Policies("stock"), compare
            task = Task(entry := Entry(parse_workload(SPEC)), entry.workload, shop.target)
            return KernelJob(TuningContext(options, store, *parts), task).run()

    return tune


def test_a_noisy_final_is_taken_again():
    verdict = finals.decide([OTHER], STOCK, device([1.3, *NOISE * 4], then=1.3))
    assert verdict.winner == OTHER
    assert [verdict.schedule.ratio, *verdict.schedule.interval] == pytest.approx([1.3] * 3)


@pytest.mark.parametrize(
    ("finalists", "ratios"),
    [
        ([STOCK], [0.085]),  # of itself
        ([OTHER, STOCK], NOISE),
        ([HINTED[0], STOCK], [2, 1, *NOISE * 4 * TAKES, *[1] * 8]),  # the hints' timing alone
    ],
)
def test_what_stays_noisy_has_no_figure_and_does_not_win(finalists, ratios):
    assert finals.decide(finalists, STOCK, device(ratios)) == finals.Verdict(STOCK)


def test_a_gain_that_shows_through_the_noise_wins_with_no_figure():
    verdict = finals.decide([OTHER, STOCK], STOCK, device([2, 1, *[1.5, 9] * 4 * TAKES]))
    assert verdict == finals.Verdict(OTHER)


def test_a_packs_samples_gain_no_weight_by_being_read_again():
    record = itertools.cycle(map(samples, [0.08, 1, 1, 1, 1, 1, 1, 9.56]))
    assert finals.retime(OTHER, STOCK, lambda *_: next(record)).reason == TOO_NOISY


def test_a_noisy_run_writes_its_kernel_keeps_no_figure_and_is_timed_again(tune, tmp_path, capsys):
    result = tune(device(NOISE, rounds=3), compare=pytest.fail)
    assert (result.status, result.measured, result.notes) == ("ok", False, [TOO_NOISY])
    assert {result.seconds, result.gflops, result.library, *result.speedup.values()} == {None}
    assert_computes(SPEC, rlens_tvm.load(result.artifact))
    assert stored(tmp_path / "trials.db") == stored(tmp_path / "trials.db", table="results") == []
    print_results([result])
    said = capsys.readouterr().out
    assert ("no gain" in said, "×" in said) == (False, False)
    again = tune(device([1]))
    assert (again.seconds, again.speedup["schedule"], again.notes) == (1e-3, 1, [])


def test_a_noisy_trial_is_taken_again(tune, tmp_path):
    tune(device([0.085], then=1), trials=1)
    assert stored(tmp_path / "trials.db", "speedup") == [(pytest.approx(1),)]


@pytest.mark.parametrize(
    ("ratios", "trials"), [([1.0, 1.1, 1.1, 1.0, *NOISE * 4], 2), ([0.085], 1)]
)
def test_noise_that_an_earlier_release_stored_is_not_replayed(
    shop, tune, tmp_path, monkeypatch, ratios, trials
):
    with monkeypatch.context() as earlier:
        earlier.setattr(noise, "WIDEST", 1e9)
        old = tune(device(ratios), trials)
    if trials > 1:
        assert old.speedup["schedule_interval"] == pytest.approx(NOISE)
        with closing(Store(tmp_path / "trials.db")) as store:
            page = report_page("trials.db", store.runs(samples=False))
        assert ("no gain" in page, "too noisy" in page) == (False, True)
        workload, options = parse_workload(SPEC), Options(out=tmp_path)
        assert not best_known(shop.builder, workload, shop.target, options).tuned
    new = tune(lambda *_: Timing((Round(2e-3, None, 2e-3, None),), Clock.ELAPSED), trials)
    assert (old.seconds, new.seconds) == (1e-3, 2e-3)
    assert tune(pytest.fail, trials) == new


def test_a_noisy_ratio_to_a_library_is_neither_given_nor_replayed(tune):
    def library(*interval):
        found = {"name": "NumPy", "ratio": 0.53, "interval": list(interval)}
        return lambda result: replace(result, library=found)

    comparison = LibraryComparison()
    comparison._worker = SimpleNamespace(call=lambda *_: {})
    tune(device([1]), compare=library(*NOISE))  # as an earlier release stored it
    result = tune(pytest.fail, compare=comparison.add_library)
    assert (result.library, result.notes) == (None, [f"not compared with libraries: {TOO_NOISY}"])
    assert tune(pytest.fail, compare=library(0.5, 0.6)).library["interval"] == [0.5, 0.6]


def test_a_noisy_race_is_run_again():
    noisy, steady = ({"ours": [1] * 6, "NumPy": each * 3} for each in ([*NOISE], [1.1, 1.2]))
    assert steady_samples(iter([noisy, steady]).__next__) == steady
    assert steady_samples(lambda: noisy) is None


@pytest.mark.parametrize(("fastest", "kept"), [(3, {"ours", "steady"}), (1.5, set())])
def test_an_erratic_library_voids_a_race_only_if_it_may_be_the_best(fastest, kept):
    samples = {"ours": [1] * 6, "steady": [2] * 6, "erratic": [fastest, 30] * 3}
    assert set(steady_samples(lambda: samples, ["steady", "erratic"]) or ()) == kept


def test_measure_gives_no_noisy_figure(monkeypatch):
    monkeypatch.setattr(Harness, "time", device(NOISE))
    found = rlens_tvm.measure(SPEC)
    assert (found.status, found.speedup, found.seconds) == ("too_noisy", None, None)


def test_a_budget_too_short_for_a_second_schedule_says_so(tune, capsys):
    print_results([result := tune(device([1]), trials=1)])
    said = capsys.readouterr().out
    assert ("nothing else was tried" in said, "not tried" in said) == (True, True)
    assert ("no gain" in said, result.untried) == (False, ["schedule", "hints"])
    print_results([tune(lambda *_: samples(1), trials=2)])
    said = capsys.readouterr().out
    assert ("nothing else was tried" in said, "no gain" in said) == (False, True)


def test_a_programs_noisy_timings_are_neither_given_nor_kept(demo, tmp_path, monkeypatch):
    monkeypatch.setattr("rlens_tvm.programs.runner.SHORTEST_SECONDS", 0)
    monkeypatch.setattr(verdicts, "PADDINGS", (0, 336))
    monkeypatch.setattr(ProgramRunner, "time", device(NOISE))
    monkeypatch.setattr(verdicts, "race", lambda *_: samples(*NOISE * 3))
    (result,) = rlens_tvm.autotune(demo / "demo.toml", trials=1, out=tmp_path, quiet=True)
    assert (result.status, result.measured, result.speedup["hints"]) == ("ok", False, None)
    assert TOO_NOISY in result.notes
    assert read_hints(result.hints_file).function == []
    assert stored(tmp_path / "trials.db") == stored(tmp_path / "trials.db", table="results") == []
