"""The study: its command, its report, and the environment that others' agents learn on."""

import subprocess
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from support import run_command

import rlens_tvm  # noqa: F401
from rlens_tvm.ir.records import ITERATION, SCORE
from rlens_tvm.policy import actions
from rlens_tvm.store.database import Store
from rlens_tvm.views import study

TILE = {"workload": "matmul:M=18,N=32,K=16,const=1", "schedule": "gemm:mr=18,nv=2,unroll=1"}
ID = "rlens_tvm/Hints-v0"


def score(policy, workload, speedup, *taken, **more):
    facts = {"schedule": "", "mcpu": "", "origin": "TVM", "tile": True, "hot_spills": 3}
    facts |= {"trials": 1, "identity": policy, "interval": [speedup - 0.01, speedup + 0.01]}
    named = {"policy": policy, "workload": workload, "speedup": speedup, "actions": list(taken)}
    return facts | named | more


def test_one_result_has_one_label():
    rows = [score("a", "x", 1.1), score("a", "y", 1.2, tile=False)]
    groups = [group["group"] for group in study.summarise(rows, distinct=True)]
    assert groups == ["spilling", "over-full tiles", "not tiles"]


def test_habits_pool_the_seeds_and_set_gains_beside_the_rest():
    path = "out/run/seed-{}/policy.safetensors".format
    rows = [score(path(0), "x", 1.21, "a", "b"), score(path(1), "x", 1.44, "a")]
    rows += [score(path(0), "y", 1.0, "b"), score(path(1), "y", 0.9), score("stock", "x", 1.0)]
    assert study.habits(study.labelled(rows)) == {
        "run": (2, 4, [("a", 1, 0, pytest.approx(1.32)), ("b", 0.5, 0.5, pytest.approx(1.21))])
    }
    retrained = [rows[0], rows[0] | {"identity": "learned:123456"}]
    assert len({row["policy"] for row in study.labelled(retrained)}) == 2


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    table = "\n".join(f'{key} = "{value}"' for key, value in TILE.items())
    (folder / "tile.toml").write_text(f"[[kernel]]\n{table}")
    flags = "-e2 -n2 -b2 --trials=2 --reward=spills --test=tile.toml --exp_name=a=b"
    done = run_command("study", folder, "tile.toml", *flags.split())
    assert done.returncode == 0, done.stderr
    return folder / "rlens-out", done.stdout


@pytest.mark.long
def test_a_study_is_kept_in_the_store_and_survives_a_merge(studied, tmp_path):
    out, said = studied
    assert said.count("a=b, seed 1") == 2  # for one trial and for two, and for no other group
    assert run_command("merge", tmp_path, out / "trials.db", "--db", "all.db").returncode == 0
    with closing(Store(tmp_path / "all.db", read_only=True)) as store:
        steps = [(row["seed"], row["iteration"], row["reward"]) for row in store.notes(ITERATION)]
        policies = {row["policy"] for row in study.labelled(store.notes(SCORE))}
    assert steps == [(seed, step, "spills") for seed in (0, 1) for step in (1, 2)]
    assert policies == {"a=b, seed 0", "a=b, seed 1", "random", "stock"}


@pytest.mark.long
@pytest.mark.parametrize(("width", "columns"), [(375, 1), (1280, 2)])
def test_its_report_fits_a_phone_and_a_laptop(studied, browser, width, columns):
    page = studied[0] / "a=b/report.html"
    assert "holds 2 training runs and 7 scores" in page.read_text()
    facts = f"page.documentElement.scrollWidth <= {width}, page.images.length"
    facts += ", new Set([...page.images].map(image => image.x)).size"
    facts += ", [...page.images].every(image => image.width > 0.75 * image.naturalWidth)"
    assert browser(page, facts, width) == f"true,3,{columns},true"


@pytest.mark.parametrize("order", ["gymnasium, rlens_tvm", "rlens_tvm, gymnasium"])
def test_it_is_registered_whichever_is_imported_first(order):
    subprocess.run([sys.executable, "-c", f"import {order}; gymnasium.spec('{ID}')"], check=True)


def test_vectors_of_environments_have_named_features_and_that_schedule():
    with closing(gymnasium.make_vec(ID, num_envs=2, reward="spills", **TILE)) as envs:
        seen, _ = envs.reset(seed=0)
        names = envs.envs[0].unwrapped.feature_names
        assert {k: seen[k].shape[-1] for k in names} == {k: len(own) for k, own in names.items()}
        _, rewards, _, _, info = envs.step(np.zeros(envs.action_space.shape, int))
    assert list(rewards) == [0, 0]
    assert all(trial.schedule.startswith("gemm:mr=18,nv=2") for trial in info["trial"])


@pytest.mark.long
def test_stable_baselines_ppo_learns_to_spill_less():
    """It chooses the switches, and leaves the ranges' 2,048 choices to LLVM."""
    from stable_baselines3 import PPO

    env = gymnasium.make(ID, reward="spills", **TILE)
    whole, switches = (
        env.action_space.shape[0],
        gymnasium.spaces.MultiDiscrete(actions.SWITCH_CHOICES),
    )
    env = gymnasium.wrappers.FilterObservation(env, ["function"])
    env = gymnasium.wrappers.TransformAction(
        env, lambda a: np.pad(a, (0, whole - len(a))), switches
    )
    with closing(env := gymnasium.wrappers.RecordEpisodeStatistics(env, 1000)):
        settings = {"n_steps": 48, "batch_size": 48, "learning_rate": 0.01, "seed": 0}
        PPO("MultiInputPolicy", env, **settings).learn(48 * 6)
    returns = np.array(env.return_queue)
    assert returns[-24:].mean() > returns[:24].mean() + returns[:24].std() / 2
    assert returns[-24:].mean() > 0
