"""Limits on memory and CPU time, read from made-up cgroups."""

import json
import os
import subprocess

import pytest
from farms import mock_harness
from support import ROOT

from rlens_tvm.bench.doctor import _problems
from rlens_tvm.farm import binaries

MIB, NO_LIMIT = 1 << 20, 9223372036854771712
V1 = "4:memory:/a/b\n3:cpu,cpuacct:/a/b\n2:cpuset:/other\n0::/\n"
CASES = {
    "v2": ("0::/a/b\n", {"a/b/memory.max": 300 * MIB, "a/b/cpu.max": "25000 50000"}),
    "v2, a parent's": (
        "0::/a/b\n",
        {"a/b/memory.max": "max", "a/memory.max": 300 * MIB, "memory.max": 400 * MIB}
        | {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000", "c/cpu.max": "1 100"},
    ),
    "v2, in a namespace": ("0::/\n", {"memory.max": 300 * MIB, "cpu.max": "50000 100000"}),
    "v1, a parent's": (
        V1,
        {"memory/a/b/memory.limit_in_bytes": NO_LIMIT, "memory/a/memory.limit_in_bytes": 300 * MIB}
        | {"cpu/a/b/cpu.cfs_quota_us": -1, "cpu/a/b/cpu.cfs_period_us": 100000}
        | {"cpu/a/cpu.cfs_quota_us": 10000, "cpu/a/cpu.cfs_period_us": 20000},
    ),
    "v1, in a container whose root is /a": (
        V1,
        {"memory/b/memory.limit_in_bytes": 300 * MIB}
        | {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000},
    ),
}


def plant(folder, own, files):
    (folder / "own").write_text(own)
    for name, value in files.items():
        (path := folder / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    """The memory and the cores that are seen in the current folder's cgroups."""
    source = """#include "quotas.h"
    int main(void) { printf("[%llu, %f]", usable_memory(), usable_cpus()); }"""
    program = tmp_path_factory.mktemp("quotas") / "limits"
    flags = "-D_GNU_SOURCE", '-DSYSFS="."', '-DOWN_CGROUPS="own"', f"-I{ROOT}/rlens_tvm/native"
    subprocess.run(["cc", *flags, "-xc", "-", "-o", program], input=source.encode(), check=True)
    return lambda folder: json.loads(subprocess.check_output([program], cwd=folder))


@pytest.mark.parametrize("case", CASES)
def test_a_cgroups_limits_are_seen(limits, tmp_path, case):
    memory, cores = limits(tmp_path)
    assert (memory > 400 * MIB, cores) == (True, len(os.sched_getaffinity(0)))
    plant(tmp_path, *CASES[case])
    assert limits(tmp_path) == [300 * MIB, 0.5]


def test_a_device_and_the_host_keep_to_them(farm, tmp_path, monkeypatch):
    plant(tmp_path, *CASES["v1, a parent's"])
    paths = f'#define SYSFS "{tmp_path}"\n#define OWN_CGROUPS "{tmp_path}/own"'
    mock_harness(monkeypatch, before=paths)
    farm.serve("k")
    device = farm.pool("k").device
    assert (device.memory_bytes, device.cores) == (300 * MIB, 1)
    assert any("time of 0.5 cores" in said for said, _ in _problems(device, None, "", "rlens"))
    library = tmp_path / f"rlens-harness-{device.arch}.so"
    library.write_bytes(binaries.harness_library(device.arch))
    monkeypatch.setattr(binaries, "_BUILT", tmp_path)
    assert binaries.usable_cores() == 1
