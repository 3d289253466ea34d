"""Files hold actions and features by name, so a release with others can still use them."""

import json
import lzma
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support import ROOT

import rlens_tvm
from rlens_tvm.policy import checkpoint
from rlens_tvm.policy.checkpoint import read_checkpoint
from rlens_tvm.policy.measurements import read_measurements
from rlens_tvm.policy.names import CURRENT

FORMATS = ROOT / "tests/formats"
POLICIES = [FORMATS / f"policy-{n}.safetensors" for n in (1, 2, 3)] + [checkpoint.SHIPPED]
MEASUREMENTS = [FORMATS / f"measurements-{n}.json.xz" for n in (1, 2)]
# A later release: each line of it goes in before the text that it is paired with.
PLANTED = {
    "policy/actions.py": [
        ('"planted": ("", "switch=on"),', '"hoisting":'),
        ('"planted=true",', '*("next-use-spills=tight"'),
        ('"planted": (0, 1),', '"weight_scale":'),
    ],
    "policy/observation.py": [
        ('"planted": 1.0,', '"loop.copies":'),
        ('"planted": 1.0,', '"size_share":'),
    ],
}
# What a release makes of the files that it is given, in words that mean the same in every one.
PROBE = """
import json, sys
from pathlib import Path
import numpy as np
from rlens_tvm.policy import actions, choices, observation as o
from rlens_tvm.policy.checkpoint import read_checkpoint
from rlens_tvm.policy.measurements import read_measurements

assert Path(actions.__file__).is_relative_to(Path.cwd())

def named(table, row):
    return {name: own[n] for (name, own), n in zip(table.items(), row, strict=True) if n}

def features(names, values):
    return np.float32([1 if name == "planted" else x for name, x in zip(names, values)])

def draws(policy, among):
    sight = read_measurements(Path(sys.argv[1])).kernels[0].sights[0]
    ranges = np.array([features(o.RANGE_FEATURES, row) for row in sight.groups])
    function = features(o.FUNCTION_FEATURES, sight.function)
    seen = o.Observation(function, ranges, np.arange(len(ranges)))
    random, legal = np.random.default_rng(0), np.tile(actions.GROUP_CHOICES, (o.MAX_GROUPS, 1))
    for source in [None, *[random] * 300]:
        first, second = (
            choices.choose(policy.weights, seen, each, source, 2.0, among)
            for each in (actions.SWITCH_CHOICES, legal)
        )
        yield [
            named(actions.FUNCTION_ACTIONS, first.switches),
            named(actions.GROUP_ACTIONS, second.hints[0]),
        ]

def trials(record):
    for trial in record.trials:
        sight = record.sights[trial.sight]
        yield {
            "switches": named(actions.FUNCTION_ACTIONS, sight.switches),
            "hints": [named(actions.GROUP_ACTIONS, row) for row in trial.hints],
            "function": {n: x for n, x in zip(o.FUNCTION_FEATURES, sight.function) if x},
            "groups": [{n: x for n, x in zip(o.GROUP_FEATURES, g) if x} for g in sight.groups],
            "legal": named(actions.FUNCTION_ACTIONS, np.subtract(record.legal_switches, 1)),
            "gain": trial.gain,
        }

for path in map(Path, sys.argv[2:]):
    if path.suffix == ".xz":
        print(json.dumps([[*trials(record)] for record in read_measurements(path).kernels]))
    else:
        policy = read_checkpoint(path)
        both = choices.offered(policy.names), choices.EVERYTHING
        print(json.dumps([[*draws(policy, among)] for among in both]))
"""


def probe(release, paths):
    command = [sys.executable, "-c", PROBE, MEASUREMENTS[0], *paths]
    path = os.environ | {"PYTHONPATH": str(release)}
    done = subprocess.run(command, cwd=release, env=path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def later_release(folder, planted):
    """A copy of the source, with those lines added."""
    shutil.copytree(ROOT / "rlens_tvm", folder / "rlens_tvm", ignore=only_python)
    for name, changes in planted.items():
        text = (path := folder / "rlens_tvm" / name).read_text()
        for line, before in changes:
            assert text.count(before) == 1
            text = text.replace(before, f"{line} {before}")
        path.write_text(text)
    return folder


def only_python(_, names):
    return [name for name in names if name == "__pycache__" or "." in name.removesuffix(".py")]


@pytest.fixture(scope="module")
def ours():
    return dict(zip(POLICIES + MEASUREMENTS, probe(ROOT, POLICIES + MEASUREMENTS), strict=True))


def test_a_new_action_or_feature_changes_nothing_that_one_compile_decides(ours, tmp_path):
    switch, _, hint = PLANTED["policy/actions.py"]
    later = later_release(tmp_path, PLANTED | {"policy/actions.py": [switch, hint]})
    for path, (in_one_compile, _) in zip(POLICIES, probe(later, POLICIES), strict=True):
        assert in_one_compile == ours[path][0]


def test_new_choices_are_drawn_only_in_a_search_and_measurements_keep_their_sense(ours, tmp_path):
    found = probe(later_release(tmp_path, PLANTED), POLICIES + MEASUREMENTS)
    for path, (in_one_compile, in_a_search) in zip(POLICIES, found, strict=False):
        assert in_one_compile[0] == in_a_search[0] == ours[path][0][0]  # the likeliest
        for new in ("switch=on", "planted=true", "'planted': 1"):
            assert (new in str(in_one_compile), new in str(in_a_search)) == (False, True)
    assert found[len(POLICIES) :] == [ours[path] for path in MEASUREMENTS]


def renamed_policy(folder, old, new):
    with safe_open(POLICIES[2], "np") as file:
        header = json.loads(file.metadata()[checkpoint.KEY].replace(old, new))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    header["digest"] = checkpoint._digest(tensors, [header["models"], header["names"]])
    save_file(tensors, folder / "p", {checkpoint.KEY: json.dumps(header)})
    return folder / "p"


def test_a_policy_is_used_without_a_choice_that_this_release_lacks(tmp_path):
    name, path = "next-use-spills=tight", renamed_policy(tmp_path, "spills=tight", "spills=later")
    (whole, _), (without, _) = probe(ROOT, [POLICIES[2], path])
    assert (name in str(whole), name in str(without)) == (True, False)
    others = [(a, b) for a, b in zip(whole, without, strict=True) if name not in str(a)]
    assert len(others) > 100
    assert all(a == b for a, b in others)


def test_a_policy_that_needs_another_feature_is_refused(tmp_path):
    with pytest.raises(rlens_tvm.InputError, match=r"needs the feature 'loop\.later'.*upgrade"):
        read_checkpoint(renamed_policy(tmp_path, "loop.copies", "loop.later"))


def test_measurements_are_used_without_what_this_release_lacks_and_not_rewritten(tmp_path):
    sample = read_measurements(MEASUREMENTS[1])
    text = lzma.decompress(MEASUREMENTS[1].read_bytes())
    text = text.replace(b"loop.copies", b"loop.later").replace(b"disable-machine-licm", b"later")
    (path := tmp_path / "m.json.xz").write_bytes(before := lzma.compress(text))

    hoisting, copies = [*CURRENT.switches].index("hoisting"), CURRENT.function.index("loop.copies")
    trials = [(k.sights[t.sight], t.gain) for k in sample.kernels for t in k.trials]
    wanted = [(sight, gain) for sight, gain in trials if not sight.switches[hoisting]]
    kept = [(k.sights[t.sight], t.gain) for k in read_measurements(path).kernels for t in k.trials]
    assert 0 < len(wanted) < len(trials)
    for (own, gain), (sight, same_gain) in zip(kept, wanted, strict=True):
        function = np.where(np.arange(len(sight.function)) == copies, 0, sight.function).tolist()
        assert (own, gain) == (sight.model_copy(update={"function": function}), same_gain)

    with pytest.raises(rlens_tvm.InputError, match="is in the way"):
        sample.add_to(path)
    assert path.read_bytes() == before


def test_a_feature_that_no_measurement_has_gets_no_weight(tmp_path):
    text = lzma.decompress(MEASUREMENTS[1].read_bytes()).replace(b"loop.copies", b"loop.later")
    (tmp_path / "m.json.xz").write_bytes(lzma.compress(text))
    (path,) = rlens_tvm.train_policy(learn_from=tmp_path / "m.json.xz", out=tmp_path)
    weights = read_checkpoint(path).weights["policy.function.weight"]
    rows = dict(zip(CURRENT.function, weights, strict=True))
    assert (rows["loop.copies"].any(), rows["loop.size"].all()) == (False, True)
