"""The gymnasium environment, and training on it."""

import json
import math

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import json_lines, refusal, run_command, spilling_tile, stored

import rlens_tvm
from rlens_tvm.ir.decisions import STOCK, Advice, Hints, RangeHint
from rlens_tvm.ir.timing import Clock, Failure, Fault, Round, Timing
from rlens_tvm.learn.environment import FAILURE, HintEnv
from rlens_tvm.learn.policy_gradient import Method, train
from rlens_tvm.policy.actions import FUNCTION_ACTIONS
from rlens_tvm.policy.checkpoint import Checkpoint, read_checkpoint
from rlens_tvm.policy.network import initial_weights
from rlens_tvm.policy.rewards import Reward, find_reward

STATIC = {"reward": "spills", "b": 6, "quiet": True}


@pytest.fixture
def config(shop, tmp_path):
    spec, schedule = map(json.dumps, spilling_tile(shop.target))
    (tmp_path / "k.toml").write_text(f"[[kernel]]\nworkload = {spec}\nschedule = {schedule}")
    return tmp_path / "k.toml"


def untimed(subject, reward):
    return HintEnv([subject], reward, None, lambda: None)


def weights(path):
    return read_checkpoint(path).fingerprint


def test_the_environment_passes_gymnasiums_checks(config, tmp_path):
    with rlens_tvm.make_env([config, "matmul:M=8,N=16,K=8"], db=tmp_path / "t.db") as env:
        check_env(env, skip_render_check=True)
        env.reset(options={"kernel": 0})
        env.action_space.seed(0)
        steps = [env.step(env.action_space.sample()) for _ in range(2)]
    assert [step[2] for step in steps] == [False, True]
    trial = steps[1][4]["trial"]
    assert trial.interval[0] <= trial.speedup <= trial.interval[1]
    assert steps[0][1] + steps[1][1] == pytest.approx(math.log(trial.speedup))
    codes = stored(tmp_path / "t.db", "run, code_hash")
    assert len(codes) == len(set(codes)) >= 2


def test_a_trial_has_the_timers_figures(shop):
    timing = Timing((Round(2e-4, 6e5, 3e-4, 9e5),) * 6, Clock.PMU_CYCLES)
    env = HintEnv([shop.tile()], find_reward("cycles"), lambda *_: timing, lambda: None)
    action = np.zeros_like(env.reset()[0]["legal"])
    action[[*FUNCTION_ACTIONS].index("spilling")] = 3
    _, reward, _, _, info = env.step(action)
    trial = info["trial"]
    assert (trial.status, trial.seconds, trial.cycles) == ("timed", 2e-4, 6e5)
    assert [trial.speedup, math.exp(reward)] == pytest.approx([1.5, 1.5])


def test_illegal_choices_are_masked_and_do_nothing(shop):
    env = untimed(shop.tile(), find_reward("spills"))
    seen, _ = env.reset()
    assert env.action_masks().sum() == seen["legal"].sum()
    for _ in range(2):
        seen, reward, _, _, info = env.step(seen["legal"])
        assert (reward, info["trial"].hints["functions"]) == (0, {})


@pytest.mark.parametrize("name", ["spills", "ilp"])
def test_static_rewards_punish_worse_code(shop, name):
    subject = shop.tile(shop.isa("avx2"))
    ranges = [RangeHint(live.id, evict=32) for live in subject.stock.hot.ranges]
    ruined = Hints.of(Advice(subject.function, (), tuple(ranges)))
    scores = [find_reward(name).score(subject.describe(hints, None)) for hints in (STOCK, ruined)]
    assert scores[0] == 0 > scores[1]


def test_a_crash_ends_the_episode_and_a_lost_device_is_no_reward(shop):
    outcomes = [Failure(Fault.CRASH, "it crashed")]

    def time(*_):
        if not outcomes:
            raise rlens_tvm.FarmError("lost the device")
        return outcomes.pop()

    env = HintEnv([shop.tile()], find_reward("cycles"), time, lambda: None)
    nothing = np.zeros_like(env.reset()[0]["legal"])
    assert env.step(nothing)[1:3] == (FAILURE, True)
    env.reset()
    with pytest.raises(rlens_tvm.FarmError):
        env.step(nothing)


@pytest.mark.parametrize(("planted", "epochs"), [("switch", 1), ("switch", 8), ("range", 8)])
@pytest.mark.long
def test_training_finds_a_planted_action(shop, planted, epochs):
    subject = shop.tile(shop.isa("avx2"))

    def score(trial):
        advice = trial.hints["functions"].get(subject.function, {"switches": {}, "regalloc": []})
        if planted == "switch":
            return float(advice["switches"].get("split-spill-mode") == "size")
        return float(sum(hint.get("priority") == 127 for hint in advice["regalloc"]) >= 16)

    env, start = untimed(subject, Reward("planted", score, False)), Checkpoint(initial_weights(0))
    returns = []
    for figures, _ in train(env, start, Method(32, epochs, True, True, epochs > 1), 0):
        returns.append(figures["mean_return"])
        if returns[-1] > 0.75 or len(returns) == 40:
            break
    assert returns[0] < 0.3
    assert returns[-1] > 0.75


@pytest.mark.long
def test_a_resumed_run_equals_one_that_never_stopped(config, tmp_path):
    run = {**STATIC, "out": tmp_path}
    (whole,) = rlens_tvm.train_policy(config, n=3, exp_name="whole", **run)
    (parts,) = rlens_tvm.train_policy(config, n=2, exp_name="parts", **run)
    assert weights(parts) != weights(whole)
    rlens_tvm.train_policy(config, n=3, exp_name="parts", **run)
    assert weights(parts) == weights(whole)
    log = map(json.loads, parts.with_name("log.jsonl").read_text().splitlines())
    assert [row["iteration"] for row in log] == [1, 2, 3]

    with pytest.raises(rlens_tvm.InputError, match="other reward to go settings"):
        rlens_tvm.train_policy(config, n=4, exp_name="parts", rtg=True, **run)
    parts.with_name("checkpoint.safetensors").write_bytes(b"cut")
    with pytest.raises(rlens_tvm.InputError, match="damaged"):
        rlens_tvm.train_policy(config, n=4, exp_name="parts", **run)
    assert weights(parts) == weights(whole)


@pytest.mark.long
def test_each_flag_changes_what_is_learned(shop):
    switches = Reward("switches", lambda trial: str(trial.hints).count("true") / 10, False)
    env = untimed(shop.tile(), switches)
    flags = [(1, 1, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0)]
    methods = [Method(24, 2, *map(bool, each)) for each in flags]
    learned = [next(train(env, Checkpoint(initial_weights(0)), m, 0))[1] for m in methods]
    assert len({checkpoint.fingerprint for checkpoint in learned}) == 4


def test_the_command_takes_rlens_flags_and_a_users_reward(config, tmp_path):
    (tmp_path / "mine.py").write_text("def gain(trial):\n    return trial.speedup - 1\n")
    flags = "-n 2 -b 4 -e 2 -rtg -dna --exp_name first --reward mine.py:gain --one-target --json"
    rows = json_lines(run_command("train", tmp_path, config, *flags.split()))
    assert [(r["seed"], r["iteration"], r["steps"]) for r in rows] == [
        (seed, iteration, 4) for seed in (0, 1) for iteration in (1, 2)
    ]
    first, second = (tmp_path / rows[n]["policy"] for n in (0, -1))
    assert weights(first) != weights(second)
    result = rlens_tvm.autotune(config, policy=second, trials=2, out=tmp_path / "t", quiet=True)
    assert result[0].status == "ok"
    assert stored(tmp_path / "t/trials.db", "policy")[-1] == (f"learned:{weights(second)}",)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-n", "0"], "-n should be"),
        (["--reward", "cycle"], "cycles"),
        (["--reward", "absent.py:f"], "absent.py"),
        (["--exp_name", "../up"], "--exp_name"),
    ],
)
def test_bad_flags_are_refused(config, tmp_path, flags, cause):
    assert cause in refusal(run_command("train", tmp_path, config, *flags))


@pytest.mark.parametrize(("score", "cause"), [(lambda _: math.nan, "nan"), (len, "TypeError")])
def test_a_broken_reward_is_named(shop, score, cause):
    env = untimed(shop.tile(), Reward("mine", score, False))
    with pytest.raises(rlens_tvm.InputError, match=f"the reward mine .*{cause}"):
        env.step(np.zeros_like(env.reset()[0]["legal"]))
