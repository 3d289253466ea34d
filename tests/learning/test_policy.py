"""The hint policies: the shipped one, its file, and the baselines."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import ROOT, corpus, json_lines, run_command, spilling_tile

from rlens_tvm import InputError
from rlens_tvm.backends.built import Built
from rlens_tvm.config.entries import Entry
from rlens_tvm.ir.decisions import STOCK, Advice, Hints
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.checkpoint import SHIPPED, Checkpoint, read_checkpoint
from rlens_tvm.policy.observation import visible_ranges
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.runner import Candidate, CandidateBuilder
from rlens_tvm.views.study import summarise

CASES = {entry.family: entry for entry in corpus("cases")}


def one_compile(subject, path=SHIPPED):
    return subject.consult(partial(one_pass.advise, read_checkpoint(path)))


def on_core(subject, core="skylake-avx512"):
    """What the policy decides depends on the CPU that will run the code."""
    runner = subject.runner
    return FixedKernel(
        CandidateBuilder(runner.tools, runner.workload, runner.target, core), subject.schedule
    )


def waste(built):
    return built.registers.hot_spills + built.registers.hot_copies


def test_the_corpus_is_split_by_family():
    parts = [corpus(name) for name in ("train", "validation", "test")]
    families = [{entry.family for entry in part} for part in parts]
    assert sum(map(len, families)) == len(set.union(*families))
    sources = [{getattr(entry.workload, "path", None) for entry in part} - {None} for part in parts]
    assert sum(map(len, sources)) == len(set.union(*sources))
    on_avx2 = Counter(e.family for e in parts[2] if e.target in ("x86-avx2", "llvm -mcpu=znver3"))
    assert len(on_avx2) >= 6
    assert on_avx2.total() >= 30


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_the_shipped_policy_tidies_an_over_full_tile(shop, isa):
    subject = on_core(shop.tile(shop.isa(isa)))
    assert waste(subject.build(one_compile(subject))) < waste(subject.stock)


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_the_shipped_policy_leaves_a_tile_that_fits_alone(shop, isa):
    entry = Entry(parse_workload("matmul:M=48,N=96,K=64,const=1"), "gemm:mr=6,nv=2,unroll=1")
    assert one_compile(shop.subject(entry, shop.isa(isa))) == STOCK


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_policy_in_each_format_opens_and_acts(shop, version):
    assert SHIPPED.stat().st_size < 2_000_000
    sample = ROOT / f"tests/formats/policy-{version}.safetensors"
    assert one_compile(on_core(shop.tile(shop.isa("avx2"))), sample)


def test_copies_that_a_core_hides_are_no_gain(shop):
    subject = shop.subject(CASES["direct"], shop.isa("avx512"))
    assert one_compile(on_core(subject))
    assert one_compile(on_core(subject, "znver4")) == STOCK


@pytest.mark.parametrize(("family", "bank"), [("masks", "mask"), ("arx", "vector")])
def test_the_policy_tries_masks_and_long_functions(shop, family, bank):
    subject, tried = on_core(shop.subject(CASES[family], shop.isa("avx512"))), []

    def advisor(function, size, look):
        policy = read_checkpoint(SHIPPED)
        return one_pass.advise(policy, function, size, lambda a: tried.append(look(a)) or tried[-1])

    subject.consult(advisor)
    assert bank in {live.bank for live in visible_ranges(subject.stock.hot)}
    assert min(report.hot_spills for report in tried) < subject.stock.hot.hot_spills


@pytest.mark.parametrize("mode", ["tight", "loose", "clean"])
def test_spilling_by_next_use_leaves_a_tile_no_copies(shop, mode):
    subject = shop.tile(shop.isa("avx2"))
    hints = Hints.of(Advice(subject.function, (("next-use-spills", mode),)))
    hot = shop.builder.emit(subject.stock.lowered, hints, verify=True).hot
    assert hot.hot_loop.copies == 0 < subject.stock.hot.hot_loop.copies
    assert hot.hot_spills < subject.stock.hot.hot_spills


def test_the_policy_adapts_and_leaves_the_users_torch_alone(shop):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    policies = Policies("learned")
    with torch.no_grad():
        policy = policies.make(shop.tile(), 0)
        assert policy.name == policies.name
        for turn in range(7):
            policy.reward(policy.act(), turn % 2)
    assert policy.name != policies.name == policies.make(shop.tile(), 0).name
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("name", ["basic", "pbqp", "rule", "switches", "random", "climb"])
def test_each_baseline_gives_hints_that_run(shop, name):
    subject = shop.tile()
    policy = Policies(name).make(subject, 0)
    tried = [hints for _ in range(4) if (hints := policy.act())]
    assert len(set(tried)) > 1 if name in ("random", "climb") else len(tried) == 1
    for hints in tried:
        assert isinstance(subject.runner.checked(Candidate(subject.schedule, hints)), Built)


def test_hill_climbing_keeps_what_paid(shop):
    policy, kept = Policies("climb").make(shop.tile(), 0), []
    for _ in range(50):
        hints = policy.act()
        switches = [switch for advice in hints.functions for switch in advice.switches]
        kept.append(("disable-machine-licm", "true") in switches)
        policy.reward(hints, 0.2 if kept[-1] else -0.01)
    assert np.mean(kept[kept.index(True) :]) > 0.7  # unrewarded, it tries that one time in eight


def flipped(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "damaged"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (flipped, "not those that were saved"),
        (lambda content: content.replace(b'format\\": 3', b'format\\": 9'), "format 9.*upgrade"),
        (lambda content: content.replace(b"members", b"numbers"), "not those that were saved"),
        (lambda content: content.replace(b"sinking", b"linking"), "not those that were saved"),
        (lambda content: content.replace(b"judge.cost", b"judge.lost"), "damaged"),
    ],
)
def test_a_damaged_policy_is_refused(tmp_path, damage, cause):
    (tmp_path / "p.safetensors").write_bytes(damage(SHIPPED.read_bytes()))
    with pytest.raises(InputError, match=cause):
        Policies(tmp_path / "p.safetensors")


def test_other_weights_are_refused(tmp_path):
    save_file({"w": np.zeros(3)}, tmp_path / "theirs.safetensors")
    with pytest.raises(InputError, match="not a policy from `train`"):
        Policies(tmp_path / "theirs.safetensors")


def test_a_policy_for_one_cpu_is_refused_for_another(shop, tmp_path):
    policy = Checkpoint(read_checkpoint(SHIPPED).weights, {"mcpu": "x86-64-v3"})
    (tmp_path / "p").write_bytes(policy.to_bytes())
    Policies(tmp_path / "p").require_fit(shop.isa("avx2"))
    with pytest.raises(InputError, match="trained for 'x86-64-v3' only, not cortex-a76"):
        Policies(tmp_path / "p").require_fit(shop.isa("neon"))


def test_kernels_that_all_tie_have_an_interval():
    row = {"policy": "stock", "trials": 1, "speedup": 1.0, "schedule": "", "mcpu": ""}
    row |= {"hot_spills": 0, "origin": "C", "tile": False}
    groups = summarise([row | {"workload": name} for name in "ab"])
    assert {g["group"]: g["interval"] for g in groups} == {
        "not spilling": [1, 1],
        "not tiles": [1, 1],
    }


@pytest.fixture
def _tile_config(shop, tmp_path):
    spec, schedule = map(json.dumps, spilling_tile(shop.target))
    config = f"[[kernel]]\nworkload = {spec}\nschedule = {schedule}\ntile = true"
    (tmp_path / "k.toml").write_text(config)


@pytest.mark.long
@pytest.mark.usefixtures("_tile_config")
def test_evaluate_scores_policies_on_fresh_samples(tmp_path):
    flags = "--policy=learned", "--policy=stock", "--trials=8", "--json"
    rows = json_lines(run_command("evaluate", tmp_path, "k.toml", *flags))
    kernels = {(row["policy"], row["trials"]): row for row in rows if "workload" in row}
    assert list(kernels) == [("learned", 1), ("learned", 2), ("learned", 8), ("stock", 1)]
    assert kernels["stock", 1]["speedup"] == 1
    means = [row for row in rows if row.get("group") == "over-full tiles"]
    assert [row["mean"] for row in means] == pytest.approx([k["speedup"] for k in kernels.values()])


@pytest.mark.usefixtures("_tile_config")
def test_evaluate_prints_a_table(tmp_path):
    _, _, row = run_command("evaluate", tmp_path, "k.toml", "--policy=rule").stdout.splitlines()
    assert row.split()[:4] == ["rule", "1", "spilling", "1"]
