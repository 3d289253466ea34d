"""AArch64 code, run under qemu-user from the device bundle."""

import json
import os
import re
import shlex
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import te_differential
from farms import DEVICES, HOST, Farm, kernel
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import FAMILY_CASES, word_cases
from support import (
    ROOT,
    assert_right_and_in_bounds,
    corpus,
    json_lines,
    refusal,
    run_command,
    run_tune,
    stored,
)

import rlens_tvm
from rlens_tvm import InputError
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.built import Built
from rlens_tvm.backends.cpu.targets import describe
from rlens_tvm.backends.targets import choose_target
from rlens_tvm.cc.hints_file import read_hints
from rlens_tvm.ir.binary import Binary
from rlens_tvm.ir.target import Target
from rlens_tvm.ops.function import Function
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect
from rlens_tvm.policy.policies import Policies
from rlens_tvm.runtime.artifact import open_artifact
from rlens_tvm.search.runner import Candidate
from rlens_tvm.support import toolchain


@pytest.fixture(scope="module")
def bundle(qemu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    done = run_command("devices", folder, "bundle", "--arch", " ARM64", "--out", "my bundle")
    assert done.returncode == 0, done.stderr
    return folder / "my bundle"


def emulate(farm, key, bundle, *flags):
    return farm.serve(key, "--bundle", bundle, *flags, program=(*DEVICES, "emulate"))


@pytest.fixture(scope="module")
def arm(shop, bundle, tmp_path_factory):
    """The workshop, with an emulated Cortex-A76 as its device."""
    with closing(Farm(tmp_path_factory.mktemp("arm"))) as farm:
        emulate(farm, "arm", bundle)
        pool = farm.pool("arm")
        target = choose_target(TargetRequest(), pool.device, shop.builder)
        yield replace(shop, pool=pool, device=pool.device, target=target)
        farm.reset()


@pytest.mark.long
def test_one_run_tunes_for_x86_and_emulated_arm(arm, farm, bundle, tmp_path):
    farm.serve("x86")
    emulate(farm, "arm", bundle)
    flags = *farm.flags, "--key", "x86", "--key", "arm", "--trials", 3, "--policy", "stock"
    specs = "matmul:M=48,N=64,K=64", "matmul:M=48,N=64,K=64,dtype=float16"
    specs += ("conv2d:N=1,C=16,H=12,W=12,K=16,R=3,S=3",)
    rows = json_lines(run_tune(tmp_path, *specs, *flags, "--json"))
    assert [(row["status"], row["device"]["arch"], row["measured"]) for row in rows] == [
        *[("ok", "x86_64", True)] * 3,
        *[("ok", "aarch64", False)] * 3,
    ]
    assert len(stored(tmp_path / "rlens-out/trials.db")) == 9
    for row in rows[3:]:
        assert (row["device"]["emulated"], row["target"]["mcpu"]) == (True, "cortex-a76")
        assert {row["seconds"], row["cycles"], row["gflops"], row["speedup"]["hints"]} == {None}
        lowered = arm.lower(row["workload"], row["schedule"])
        (shipped,) = Path(row["artifact"]).glob("*.o")
        assert arm.builder.emit(lowered, apart=True).code == shipped.read_bytes()
        loop = arm.hot_assembly(lowered)
        assert len(re.findall(r"fmla\s+v\d+\.4s", loop)) >= 16
        assert not re.search(r"Spill|Reload|\[sp|\[x29", loop)
        with pytest.raises(InputError, match="is for aarch64"):
            rlens_tvm.load(row["artifact"])


def test_a_kernel_that_was_built_with_no_device_is_right_and_spills_less(arm, tmp_path):
    spec, schedule = "matmul:M=36,N=16,K=64,const=1", "gemm:mr=18,nv=2"
    given = {"schedule": schedule, "target": "raspberry-pi-5", "budget": 0, "out": tmp_path}
    stock, hinted = (rlens_tvm.autotune(spec, policy=own, **given) for own in ("stock", "learned"))
    assert hinted.registers["hot_spills"] < stock.registers["hot_spills"]
    with open_artifact(Path(hinted.artifact)) as (manifest, library):
        binary = Binary(library.read_bytes(), manifest.layout)
    assert isinstance(arm.harness(spec).check(binary, expect(parse_workload(spec), 0)), str)


def test_the_spill_pattern_finds_spills(arm):
    loop = arm.hot_assembly(arm.tile().stock.lowered)
    assert re.search(r"Spill|Reload|\[sp|\[x29", loop)


@pytest.mark.parametrize("family", FAMILY_CASES)
@settings(max_examples=6)
@given(data=st.data(), threads=st.integers(1, 3))
def test_every_family_computes_on_arm(arm, family, data, threads):
    spec, schedule = data.draw(FAMILY_CASES[family])
    assert_right_and_in_bounds(arm, spec, arm.build(spec, schedule), threads)


@pytest.fixture(scope="module")
def newest_arm(shop, bundle, tmp_path_factory):
    with closing(Farm(tmp_path_factory.mktemp("max"))) as farm:
        emulate(farm, "max", bundle, "--cpu", "max")
        pool = farm.pool("max")
        yield replace(shop, pool=pool, device=pool.device)
        farm.reset()


@pytest.mark.parametrize(
    ("dtype", "features"), [("int8", ()), ("int8", ("+dotprod", "+i8mm")), ("bfloat16", ("+bf16",))]
)
@settings(max_examples=12)
@given(data=st.data())
def test_each_dot_product_computes_on_arm(newest_arm, dtype, features, data):
    spec, schedule = data.draw(word_cases(dtype))
    target = describe(Target("aarch64", "generic", features), newest_arm.builder.llc)
    assert_right_and_in_bounds(newest_arm, spec, newest_arm.build(spec, schedule, target))


def test_the_check_on_arm_can_fail(arm):
    spec = "matmul:M=4,N=4,K=4"
    wrong = kernel("for (int i = 0; i < 16; i++) tensors[2][i] = 1", "aarch64")
    assert "are wrong" in arm.harness(spec).check(wrong, expect(parse_workload(spec), 0)).reason
    crash = kernel("*(volatile int *)8 = 0", "aarch64")
    assert "Segmentation fault" in arm.harness(spec).check(crash, None).reason


def test_hinted_arm_code_gives_stocks_output(arm):
    function = next(entry for entry in corpus("test") if isinstance(entry.workload, Function))
    for subject in (arm.tile(), arm.subject(function)):
        policy, codes = Policies("random").make(subject, 0), set()
        for _ in range(5):
            built = subject.runner.checked(Candidate(subject.schedule, policy.act()))
            assert isinstance(built, Built), built
            codes.add(built.code_hash)
        assert len(codes) > 1


@pytest.mark.long
def test_a_newer_cores_code_is_refused_on_an_older_one(farm, bundle, tmp_path):
    emulate(farm, "pi4", bundle, "--cpu", "Cortex-A72")
    options = farm.options("pi4", tmp_path)
    with pytest.raises(InputError, match=r"cortex-a76 needs dotprod.*'pi4' \(cortex-a72\)"):
        rlens_tvm.autotune("softmax:M=3,N=9", target="raspberry-pi-5", **options)
    assert rlens_tvm.autotune("softmax:M=3,N=9", target="raspberry-pi-4", **options).status == "ok"
    (row,) = json_lines(run_command("devices", tmp_path, "doctor", *farm.flags, "--json"))
    assert (row["emulated"], row["noise"], row["features"]) == (True, None, [])


@pytest.mark.long
def test_a_key_with_two_architectures_gives_each_target_its_own(farm, bundle, tmp_path):
    farm.serve("k")
    emulate(farm, "k", bundle)
    for target, arch in (("llvm", "x86_64"), ("arm-neon", "aarch64")):
        options = farm.options("k", tmp_path)
        result = rlens_tvm.autotune("softmax:M=3,N=9", target=target, trials=1, **options)
        assert (result.status, result.device["arch"]) == ("ok", arch)


def test_the_bundle_is_small_and_needs_no_more_than_ubuntu_18_04(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 10 << 20
    programs = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    harness = Path(rlens_tvm._native.__file__).with_name("rlens-harness-aarch64.so")
    headers = subprocess.check_output(["readelf", "-hdVW", harness, *programs], text=True)
    assert headers.count("AArch64") == 4
    newest = {"GLIBC": (2, 27), "GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
    versions = re.findall(r"Name: ([A-Z]+)_([\d.]+)", headers)
    assert len(versions) > 10
    assert all(tuple(map(int, number.split("."))) <= newest[name] for name, number in versions)
    needed = set(re.findall(r"Shared library: \[(?:lib)?([a-z_+]+)", headers))
    assert needed <= {"c", "m", "dl", "pthread", "stdc++", "gcc_s", "ld", "tvm_ffi"}


@pytest.mark.parametrize(("bits", "cause"), [(32, "64-bit edition"), (64, "is for aarch64")])
def test_the_bundles_launcher_names_what_is_wrong_with_a_system(bundle, tmp_path, bits, cause):
    (tmp_path / "getconf").write_text(f"#!/bin/sh\necho {bits}\n")
    (tmp_path / "getconf").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run([bundle / "serve"], env=path, capture_output=True, text=True)
    assert (done.returncode, cause in done.stderr) == (3, True)


def test_a_bundle_never_overwrites_other_files(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps([]))
    assert "other files" in refusal(run_command("devices", tmp_path, "bundle", "--out", "."))
    assert [path.name for path in tmp_path.iterdir()] == ["mine.json"]


@pytest.mark.long
def test_a_program_is_cross_compiled_counted_and_checked(farm, bundle, tmp_path):
    emulate(farm, "arm", bundle)
    options = farm.options("arm", tmp_path) | {"policy": "learned"}
    (result,) = rlens_tvm.autotune(ROOT / "tests/demo/demo.toml", **options)
    assert (result.status, result.measured, result.speedup["hints"]) == ("ok", False, None)
    assert read_hints(result.hints_file).function[0].counts.startswith("5000 ")
    assert any("--target=aarch64-linux-gnu" in note for note in result.notes)


@pytest.mark.parametrize("seed", range(0, 60, 11))
def test_a_drawn_te_program_is_right(arm, seed):
    _, compute, schedule = te_differential.drawn(arm.builder, seed, arm.target)
    built = arm.builder.emit(arm.builder.lower(compute, arm.target, schedule))
    te_differential.check_on_device(arm.builder, arm.pool, compute, built, seed)


def test_tvms_client_runs_a_module_and_a_relax_library_on_a_board(open_farm, bundle, tmp_path):
    import tvm.rpc
    from tvm import relax, te, topi

    emulate(open_farm, "board", bundle, "--no-secret")
    x, w = (np.random.default_rng(0).standard_normal(s, np.float32) for s in ((24, 40), (40, 32)))
    a, b = (te.placeholder(array.shape, name=name) for array, name in ((x, "x"), (w, "w")))
    keys = {"tracker": str(open_farm.address), "key": "board", "out": tmp_path, "quiet": True}
    result = rlens_tvm.autotune([a, b, topi.tanh(topi.matmul(a, b))], **keys)
    with pytest.raises(InputError, match=r"is for aarch64.*here=False"):
        rlens_tvm.load(result.artifact)
    rlens_tvm.load(result.artifact, threads=2, here=False).tvm_module().export_library(
        tmp_path / "op.so"
    )

    blocks, given = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "float32"))
    with blocks.function("main", [given]):
        with blocks.dataflow():
            y = blocks.emit_output(relax.op.tanh(relax.op.matmul(given, relax.const(w))))
        blocks.emit_func_output(y)
    pipeline = rlens_tvm.relax_pipeline(budget=0, out=tmp_path)
    built = tvm.compile(blocks.get(), tvm.target.Target(result.target), relax_pipeline=pipeline)
    built.export_library(
        tmp_path / "net.so", fcompile=tvm.support.cc.cross_compiler(str(zig_cc(tmp_path)))
    )

    remote = tvm.rpc.connect_tracker(HOST, open_farm.address.port).request(
        "board", session_timeout=60
    )
    for name in ("op.so", "net.so"):
        remote.upload(str(tmp_path / name))
    there = [tvm.runtime.tensor(array, remote.cpu()) for array in (x, w, x @ w)]
    remote.load_module("op.so")["main"](*there)
    np.testing.assert_allclose(there[2].numpy(), np.tanh(x @ w), atol=1e-5)
    machine = relax.VirtualMachine(remote.load_module("net.so"), remote.cpu())
    machine.set_input("main", there[0])
    machine.invoke_stateful("main")
    np.testing.assert_allclose(machine.get_outputs("main").numpy(), np.tanh(x @ w), atol=1e-5)


def zig_cc(folder):
    """A cross compiler for TVM to link with."""
    words = shlex.join(map(str, toolchain.zig_cc("aarch64")))
    (path := folder / "cc").write_text(
        f'#!/bin/sh\nZIG_GLOBAL_CACHE_DIR="{folder}" exec {words} -nostdlib "$@"\n'
    )
    path.chmod(0o755)
    return path
