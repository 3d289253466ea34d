"""Measurements that add up, and the models that are fitted to them."""

import json
import lzma
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, spilling_tile

import rlens_tvm
from rlens_tvm.ir.cores import properties_of
from rlens_tvm.ir.cpu import core_of
from rlens_tvm.ir.report import Core, Counts
from rlens_tvm.learn.time_fit import fit_time_model
from rlens_tvm.policy.checkpoint import SHIPPED, read_checkpoint
from rlens_tvm.policy.measurements import (
    HintTrial,
    KernelRecord,
    Measurements,
    joined,
    read_measurements,
)
from rlens_tvm.policy.reward_model import RewardModel
from rlens_tvm.policy.time_model import TimeModel

SAMPLE = ROOT / "tests/formats/measurements-1.json.xz"
SKYLAKE, ZEN_4 = Core("skylake-avx512", 6, 224, 5), Core("znver4", 6, 320, 4)


def tile(copies=0, spills=0, chain=4, **others):
    """One turn of a loop of 16 multiply-adds."""
    size = 28 + copies + 2 * spills
    counts = {"instructions": size, "vector": size - 2, "work": 8, "branches": 1, "latency": chain}
    counts |= dict.fromkeys(("copies", "vector_copies"), copies)
    counts |= dict.fromkeys(("spills", "reloads", "stores", "vector_stores"), spills)
    counts |= dict.fromkeys(("loads", "vector_loads"), 10 + spills)
    counts |= {"throughput": max(8, size / 6), "cycles": max(8, size / 6, chain)}
    return Counts(**dict.fromkeys(Counts._fields, 0) | counts | others)


def predicted(model, stock, now, core=SKYLAKE):
    return [
        float(x[0]) for x in model.predict(np.array([stock]), np.array([now]), properties_of(core))
    ]


@pytest.fixture(scope="module")
def shipped():
    return TimeModel.from_json(read_checkpoint(SHIPPED).models["time"]["skylake-avx512"])


def test_a_spill_on_a_carried_chain_is_a_loss_though_the_counts_fall(shipped):
    stock = tile(copies=6, spills=2)
    assert predicted(shipped, stock, tile(spills=2))[0] > 0
    assert predicted(shipped, stock, tile(spills=2, chain=30))[0] < 0


def test_a_shorter_chain_is_trusted_only_if_the_code_is_shorter_too():
    def report(counts):
        return SimpleNamespace(weighted=counts, core=Core("znver3", 6, 256, 4))

    model, stock = RewardModel(read_checkpoint(SHIPPED)), report(tile(4, 3, chain=24))
    moved, removed = (model.predict(stock, report(tile(n, 3, chain=14))) for n in (4, 0))
    assert moved.reward > 3 * moved.error
    assert moved.assured == 0 < removed.assured


def test_advice_for_a_baseline_gains_on_some_core_and_loses_on_none():
    def assured(stock, now, name):
        reports = (SimpleNamespace(weighted=c, core=Core(name, 4, 192, 5)) for c in (stock, now))
        return RewardModel(read_checkpoint(SHIPPED)).predict(*reports).assured

    fewer_copies = tile(copies=14, spills=1), tile(spills=1)
    assert assured(*fewer_copies, "x86-64-v3") >= assured(*fewer_copies, "skylake") > 0
    assert assured(*fewer_copies, "skylake") > assured(*fewer_copies, "znver5")
    traded = tile(copies=30), tile(work=9.5)  # which only a narrow core is glad of
    assert assured(*traded, "skylake") > 0 > assured(*traded, "x86-64-v3")


def test_doubt_grows_on_another_core_and_on_strange_code(shipped):
    both = tile(copies=20, spills=4), tile(spills=4)
    gain, error = predicted(shipped, *both)
    assert gain > 2 * error
    unchanged = [predicted(shipped, both[0], both[0], core)[1] for core in (SKYLAKE, ZEN_4)]
    assert unchanged[1] > unchanged[0]
    gain, error = predicted(shipped, *(each._replace(calls=5, branches=12) for each in both))
    assert error > gain > 0


@pytest.mark.parametrize("width", [3, 12], ids=["copies cost", "copies are hidden"])
def test_the_time_model_learns_which_limit_binds(width):
    def cycles(counts):
        return max(counts.work, counts.instructions / width)

    def record(family):
        stock = tile(copies=8 + family)
        trials = [
            HintTrial(
                sight=0, hints=[], counts=tile(n), gain=np.log(cycles(stock) / cycles(tile(n)))
            )
            for n in range(16)
        ]
        names = {"name": "", "family": str(family), "cpu": "", "core": SKYLAKE, "hot_spills": 0}
        return KernelRecord.model_construct(**names, stock=stock, trials=trials * 8)

    model = fit_time_model([record(family) for family in range(3)], 0)
    wanted = np.log(cycles(tile(10)) / cycles(tile(2)))
    assert predicted(model, tile(10), tile(2))[0] == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize(
    ("cpu", "core"),
    [
        ("Intel(R) Xeon(R) Processor @ 2.00GHz (50654)", "skylake-avx512"),
        ("AMD EPYC (a00f11)", "znver3"),
        ("AMD EPYC (a10f11)", "znver4"),
        ("AMD EPYC (b00f21)", "znver5"),
        ("cortex-a76", "cortex-a76"),
        ("QEMU Virtual CPU (60fb1)", ""),
    ],
)
def test_a_cpu_is_known_by_its_signature(cpu, core):
    assert core_of(cpu) == core


@pytest.mark.long
def test_two_keys_and_an_earlier_store_add_up(farm, shop, tmp_path):
    spec, schedule = map(json.dumps, spilling_tile(shop.target))
    (config := tmp_path / "k.toml").write_text(f"[[kernel]]\nworkload={spec}\nschedule={schedule}")
    for key in "ab":
        farm.serve(key)
    there = {"tracker": str(farm.address), "key": ["a", "b"], "out": tmp_path, "quiet": True}
    rlens_tvm.train_policy(config, n=1, b=8, **there)
    assert set(rlens_tvm.load_trials(tmp_path / "trials.db").device_key) == {"a", "b"}
    (record,) = read_measurements(written := tmp_path / "policy/measurements.json.xz").kernels
    assert record.cpu == shop.device.cpu

    sources = {
        "store": [tmp_path / "trials.db"],
        "twice": [written, written],
        "more": [written, SAMPLE],
    }
    learned = {
        name: read_checkpoint(*rlens_tvm.train_policy(learn_from=own, out=tmp_path, exp_name=name))
        for name, own in sources.items()
    }
    assert (
        learned["store"].fingerprint == learned["twice"].fingerprint != learned["more"].fingerprint
    )
    assert {record.core.name, "skylake-avx512"} == learned["more"].models["time"].keys()


def test_measurements_in_format_1_open_and_count_once():
    sample = read_measurements(SAMPLE)
    assert (len(sample.kernels), len(sample.programs)) == (2, 1)
    assert joined([sample, Measurements(kernels=sample.kernels[:1])]) == sample
    assert read_measurements(SAMPLE.with_name("measurements-2.json.xz")).kernels == sample.kernels


def test_surveys_of_programs_open_and_teach_nothing(tmp_path):
    Measurements(programs=read_measurements(SAMPLE).programs).add_to(only := tmp_path / "p.json.xz")
    with pytest.raises(rlens_tvm.InputError, match="unless --from has measurements of kernels"):
        rlens_tvm.train_policy(learn_from=only, out=tmp_path)


def test_the_shipped_policy_starts_from_no_other():
    assert read_checkpoint(SHIPPED).about["start"] is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.read_bytes()[:-40], "damaged"),
        (lzma.compress(b'{"format": 9, "kernels": 1}'), "format 9.*upgrade"),
        (lzma.compress(b'{"format": 2, "names": {}}'), "damaged"),
        (lzma.compress(b'{"format": 1}'), "holds no timed hints"),
        (
            lzma.compress(lzma.decompress(SAMPLE.read_bytes()).replace(b'"sight":', b'"sight":99')),
            "damaged",
        ),
    ],
    ids=["cut", "newer", "unnamed", "empty", "edited"],
)
def test_bad_measurements_are_refused(tmp_path, content, cause):
    (tmp_path / "m.json.xz").write_bytes(content)
    with pytest.raises(rlens_tvm.InputError, match=cause):
        rlens_tvm.train_policy(learn_from=tmp_path / "m.json.xz", out=tmp_path)
