import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT

from rlens_tvm import InputError
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.targets import choose_target, parse_target


@pytest.fixture
def choose(shop):
    """Chooses for a mock Zen 4, or for one whose hypervisor hides some features."""
    full = shop.builder.llc.describe(replace(shop.isa("avx2"), mcpu="znver4")).features

    def choose(text, hidden=None):
        features = frozenset(name for name in full if not (hidden and name.startswith(hidden)))
        names = ("znver4", "znver3", "x86-64")
        device = replace(shop.device, arch="x86_64", features=features, llvm_names=names)
        return choose_target(parse_target(text), device, shop.builder)

    return choose


@pytest.mark.parametrize(
    ("text", "mcpu", "isa"),
    [
        ("llvm", "znver4", "avx512"),
        ("llvm -mcpu=native", "znver4", "avx512"),
        (" LLVM  -mcpu=Skylake-AVX512 ", "skylake-avx512", "avx512"),
        ('{"kind": "llvm", "mcpu": "haswell", "num-cores": 4}', "haswell", "avx2"),
        ("llvm -mcpu=x86-64 -mattr=+avx2,+fma", "x86-64", "avx2"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64", "x86-64", "generic"),
        ("x86-avx2", "x86-64-v3", "avx2"),
    ],
)
def test_spellings_of_a_target(choose, text, mcpu, isa):
    target = choose(text)
    assert (target.mcpu, target.isa) == (mcpu, isa)


def test_hidden_features_are_not_used(choose):
    assert choose("llvm", hidden="avx512").mcpu == "znver3"
    with pytest.raises(InputError, match=r"x86-64-v4 needs avx512bw.*which 'local'"):
        choose("x86-avx512", hidden="avx512")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("llvm -mcpu=skylak", r"did you mean skylake\?"),
        ("llvm -mattr=+avx3", "unknown feature"),
        ("llvm -cpu=haswell", "did you mean mcpu"),
        ("llvm -mcpu=i386", "not a 64-bit CPU"),
        ("llvm -mtriple=riscv64-linux-gnu", "cannot build for 'riscv64'"),
        ("arm-neon", "target is aarch64, but 'local' is x86_64"),
        ("x86-avx", "did you mean x86-avx2"),
        ("{kind: llvm}", "not valid JSON"),
        ("", "unknown target"),
    ],
)
def test_a_bad_target_names_its_cause(choose, text, cause):
    with pytest.raises(InputError, match=cause):
        choose(text)


def test_the_probe_agrees_with_the_kernel(device):
    flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    shared = {"avx", "avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "bmi2", "fma4"}
    assert device.features & shared == flags & shared
    assert device.is_this_machine
    assert not device.emulated


@pytest.mark.parametrize(
    "profile", sorted((ROOT / "rpc_devices").glob("*.toml")), ids=lambda p: p.stem
)
def test_every_profile_names_a_cpu_that_llvm_knows(shop, profile):
    target = offline_target(parse_target(profile.stem.upper()), shop.builder.llc)
    assert target.isa in ("neon", "avx2", "avx512")


def test_an_arm_core_is_used_without_the_features_that_its_system_hides(shop):
    """A Graviton 3 whose kernel has SVE switched off."""
    llc = shop.builder.llc
    features = frozenset(offline_target(parse_target("graviton3"), llc).features) - {"sve"}
    device = replace(shop.device, arch="aarch64", features=features, llvm_names=("neoverse-v1",))
    target = choose_target(parse_target("llvm"), device, shop.builder)
    assert (target.mcpu, target.mattr, set(target.features)) == ("neoverse-v1", ("-sve",), features)
    with pytest.raises(InputError, match="neoverse-v1 needs sve"):
        choose_target(parse_target("graviton3"), device, shop.builder)
