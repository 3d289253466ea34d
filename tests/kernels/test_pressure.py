import subprocess
import sys

import numpy as np
import pytest
from support import json_lines

from rlens_tvm.backends import catalog
from rlens_tvm.backends.cpu import pressure
from rlens_tvm.ir.timing import Tie, Trial
from rlens_tvm.learn import cpu_fit
from rlens_tvm.learn.corpus import TRAINED_FAMILIES
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.search.ranking import Ranking


def test_the_ranking_learns_what_the_estimates_miss(shop):
    """On this mock device two knobs matter, in a way that no estimate foresees."""
    workload = parse_workload("matmul:M=256,N=256,K=256")
    templates = catalog.templates(workload, shop.isa("avx2"), 1)

    def speed(schedule):
        knobs = dict(schedule.knobs)
        return 1 + 0.2 * (knobs.get("unroll") == 2) + 0.2 * (knobs.get("copy_a") == 1)

    late = []
    for seed in range(8):
        ranking, trials = Ranking(templates, 1, seed), []
        for _ in range(70):
            schedule = ranking.propose(trials)
            trials.append(Trial(schedule, None, Tie(speed(schedule))))
        assert len({trial.schedule for trial in trials}) == 70
        late += (trial.speedup for trial in trials[-15:])
    assert np.mean(late) > 1.33  # a blind draw averages 1.17


def test_a_small_space_runs_out(shop):
    templates = catalog.templates(parse_workload("matmul:M=1,N=1,K=1"), shop.isa("avx2"), 1)
    ranking, trials = Ranking(templates, 1, 0), []
    while schedule := ranking.propose(trials):
        trials.append(Trial(schedule, None, Tie()))
    assert {trial.schedule for trial in trials} == {template.schedule for template in templates}


@pytest.mark.long
def test_the_shipped_model_beats_counting_registers(shop):
    workload, drawn = parse_workload("matmul:M=210,N=288,K=96,const=1"), []
    for target in map(shop.isa, ("avx512", "avx2", "neon")):
        space = catalog.templates(workload, target, 1, winograd=False)
        near = [t for t in space if abs(t.hot_loop.registers - target.registers) <= 4]
        drawn += [near[number] for number in np.random.default_rng(0).choice(len(near), 25)]
    built = [shop.builder.emit(shop.builder.lower(workload, t.target, t.schedule)) for t in drawn]
    spills = np.array([b.registers.hot_spills > 0 for b in built])
    excess = np.array([b.registers.hot_pressure - b.lowered.target.registers for b in built])
    loops = pressure.loop_features(drawn)
    predicted, spilling = pressure.predict_registers(
        pressure.shipped_model().registers, drawn, loops
    )
    assert np.mean((spilling > 0) == spills) > max(0.85, np.mean((loops[:, 0] > 0) == spills))
    assert np.abs(predicted - excess).mean() < np.abs(loops[:, 0] - excess).mean()


def test_the_speed_model_knows_a_family_by_name(shop):
    """Only the planted speeds tell the two families apart."""
    workload = parse_workload("conv2d:N=1,C=32,H=8,W=8,K=32,R=1,S=1,layout=nhwc")
    pair = [catalog.instantiate(workload, shop.target, catalog.parse_schedule("direct"))] * 2
    pair[0] = type("Newer", (type(pair[0]),), {"family": "newer"})(workload, shop.target)
    measured = pressure.Measured(pair * 9, np.zeros(18), np.tile([0, -0.4], 9))
    model = pressure.PressureModel.fit(pressure.shipped_model().registers, [measured])
    slow, fast = model.predict(pair[::-1], np.zeros(2)).speed
    assert fast - slow == pytest.approx(0.4, abs=0.02)


def test_strained_proposals_are_at_or_over_the_limit(shop):
    workload, target = parse_workload("matmul:M=210,N=288,K=96,const=1"), shop.isa("avx2")
    schedule = Ranking(catalog.templates(workload, target, 1), 1, 0).propose([], strained=True)
    built = shop.builder.emit(shop.builder.lower(workload, target, schedule))
    assert target.registers <= built.registers.hot_pressure <= target.registers + 6


@pytest.mark.parametrize(("learnable", "low", "high"), [(True, 0.95, 1), (False, 0.4, 0.6)])
def test_fitting_finds_a_planted_rule_and_scores_noise_as_chance(learnable, low, high):
    """Here unrolling spills, which the formula in the first feature cannot know."""
    random, count = np.random.default_rng(0), 600
    loops = random.integers(1, 9, (count, len(pressure.LOOP_FEATURES))).astype(np.float32)
    loops[:, 0] -= 5
    excess = loops[:, 0] + 6 * (loops[:, 1] > 4) - 3 if learnable else random.normal(0, 3, count)
    families = np.resize(TRAINED_FAMILIES, count)
    data = cpu_fit.CompiledSchedules(families, loops, excess, excess > 0)
    scores = cpu_fit._score_registers(data, [(family,) for family in TRAINED_FAMILIES])
    assert low <= scores["model accuracy"] <= high
    assert scores["formula accuracy"] < 0.8


def test_fit_rebuilds_the_model(shop, tmp_path):
    command = [sys.executable, "-m", "rlens_tvm.fit", "--compiles=48", "--workloads=2"]
    (scores,) = json_lines(
        subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    )
    assert scores["one family left out"]["schedules"] == 48
    unseen = scores["one family left out"]
    assert unseen["model accuracy"] > 0.65  # from only 40 compiles a fold
    assert unseen["model pressure error"] < 1.25 * unseen["formula pressure error"]
    files = ["excess.json", f"speed-{shop.target.mcpu}.json", "spilling.json"]
    assert sorted(p.name for p in tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    ("spec", "knobs"),
    [
        ("matmul:M=1,N=1000,K=2048,tb=1", {"prefetch": 0}),
        ("matmul:M=3072,N=1,K=128", {"prefetch": 1}),
        ("matmul:M=4,N=4096,K=1024", {"kc": 8, "pack_b": 0}),  # its rows share cache sets
        ("matmul:M=3,N=1500,K=700", {"kc": 16, "pack_b": 0}),
        ("matmul:M=32,N=2048,K=1024", {"kc": 256}),
        ("matmul:M=1,N=1024,K=1024,const=1", {"prefetch": 0}),
        ("matmul:M=1,N=1024,K=1024,const=1,cold=1", {"prefetch": 1}),
        ("conv2d:N=1,C=256,H=28,W=28,K=256,R=3,S=3,stride=2,groups=256,layout=nhwc", {"nv": 3}),
        ("conv2d:N=1,C=240,H=28,W=28,K=240,R=3,S=3,stride=2,groups=240,layout=nhwc", {"nv": 1}),
        ("conv2d:N=1,C=80,H=75,W=75,K=80,R=3,S=3,stride=2,groups=80,layout=nhwc", {"mr": 4}),
        ("conv2d:N=1,C=768,H=8,W=8,K=768,R=3,S=3,pad=1,const=1", {"m": 2, "n": 4, "mr": 4}),
        ("matmul:M=3000,N=10,K=900", {"kc": 912}),  # its rows are read whole
    ],
)
def test_a_default_reads_memory_in_a_way_that_the_cache_can_follow(shop, spec, knobs):
    space = catalog.templates(parse_workload(spec), shop.cpu("znver3"), 1)
    assert dict(Ranking(space, 1, 0).default.knobs).items() >= knobs.items()
