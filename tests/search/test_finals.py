import math

import numpy as np
import pytest
from scipy import stats

from rlens_tvm.farm.statistics import gain, sign_interval
from rlens_tvm.ir.decisions import Advice, Hints, RangeHint, Schedule
from rlens_tvm.ir.timing import Clock, Failure, Fault, Round, Timing
from rlens_tvm.search import finals
from rlens_tvm.search.runner import Candidate

STOCK = Candidate(Schedule("gemm", ()))
HINTED = [Candidate(STOCK.schedule, Hints.of(Advice("f", (), (RangeHint(n),)))) for n in range(50)]


def noisy_device(cost, seed, noise=0.05):
    random = np.random.default_rng(seed)

    def time(candidate, baseline, effort):
        pairs = [cost(candidate), cost(baseline)] * np.exp(random.normal(0, noise, (15, 2)))
        return Timing(tuple(Round(a, a, b, b) for a, b in pairs), Clock.PMU_CYCLES)

    return time


def search_and_decide(time):
    leaders = sorted(HINTED, key=lambda candidate: -time(candidate, STOCK, None).speedup)
    return finals.decide([*leaders[:3], STOCK], STOCK, time)


@pytest.mark.parametrize("count", [6, 9, 20, 101])
def test_the_interval_is_the_sign_tests(count):
    ratios = list(np.random.default_rng(count).random(count))
    assert sign_interval(ratios) == tuple(stats.quantile_test(ratios).confidence_interval(0.95))


def test_too_few_rounds_claim_nothing():
    assert gain([2.0] * 5) == (1.0, None)
    assert gain([2.0] * 6) == (2.0, (2.0, 2.0))


def test_equal_candidates_seldom_give_a_claim():
    def claims(seeds):
        verdicts = [search_and_decide(noisy_device(lambda _: 1.0, seed)) for seed in range(seeds)]
        return sum(verdict.hints.ratio != 1 for verdict in verdicts)

    assert claims(20) <= 2
    assert claims(200) <= 10  # a two-sided 95% interval allows 5 on average


def test_a_real_gain_is_found_and_not_flattered():
    def cost(candidate):
        return 1 / 1.2 if candidate == HINTED[7] else 1.0

    verdicts = [search_and_decide(noisy_device(cost, seed)) for seed in range(20)]
    assert {verdict.winner for verdict in verdicts} == {HINTED[7]}
    assert math.isclose(np.mean([verdict.hints.ratio for verdict in verdicts]), 1.2, rel_tol=0.015)


def test_a_schedules_gain_is_never_a_hints():
    better = Candidate(Schedule("gemm", (("mr", 6),)))
    hinted = Candidate(better.schedule, HINTED[0].hints)
    costs = {STOCK: 1.0, better: 1 / 1.5, hinted: 1 / 1.5 / 1.1}
    verdict = finals.decide([hinted, better], STOCK, noisy_device(costs.get, 0, noise=0.001))
    assert verdict.winner == hinted
    assert (round(verdict.schedule.ratio, 2), round(verdict.hints.ratio, 2)) == (1.5, 1.1)


def test_a_finalist_that_fails_drops_out():
    crash, time = Failure(Fault.CRASH, "it crashed"), noisy_device(lambda _: 1.0, 0)
    verdict = finals.decide(
        [HINTED[0], STOCK], STOCK, lambda c, *rest: crash if c.hints else time(c, *rest)
    )
    assert verdict.winner == STOCK
    assert finals.decide([STOCK], STOCK, lambda *_: crash) == crash


def test_a_winner_that_proves_slower_gives_way_to_the_default():
    lucky, seen = Candidate(Schedule("gemm", (("mr", 6),))), []

    def cost(candidate):
        seen.append(candidate)
        return 1.0 if candidate == STOCK else 0.8 if seen.count(lucky) == 1 else 1.2

    verdict = finals.decide([lucky, STOCK], STOCK, noisy_device(cost, 0, noise=0.001))
    assert (verdict.winner, verdict.schedule.ratio) == (STOCK, 1.0)


def test_an_interval_holds_what_a_new_run_would_see():
    """Each process has luck of its own, which its many rounds all share."""
    random = np.random.default_rng(0)

    def time(*_):
        luck = random.choice([1.0, 1.5], p=[0.7, 0.3]) * np.exp(random.normal(0, 0.02))
        costs = luck * np.exp(random.normal(0, 0.002, 40))
        return Timing(tuple(Round(cost, cost, 1, 1) for cost in costs), Clock.PMU_CYCLES)

    runs = [finals.retime(HINTED[0], STOCK, time) for _ in range(400)]
    pairs = zip((sign_interval(run.ratios) for run in runs), runs[1:], strict=False)
    assert np.mean([low <= later.speedup <= high for (low, high), later in pairs]) > 0.92


def test_a_default_that_wins_is_not_raced_against_itself():
    slower, device, asked = Candidate(Schedule("gemm", (("mr", 6),))), {STOCK: 1.0}, []
    time = noisy_device(lambda candidate: device.get(candidate, 1.2), 0, noise=0.001)
    verdict = finals.decide(
        [slower, STOCK], STOCK, lambda *given: asked.append(given) or time(*given)
    )
    assert (verdict.winner, verdict.schedule.ratio) == (STOCK, 1.0)
    assert [candidate for candidate, *_ in asked] == [slower, STOCK, STOCK]
