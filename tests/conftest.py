import os
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import closing
from functools import partial

import pytest
from farms import Farm
from gpus import MockGpu
from hypothesis import HealthCheck, Phase, settings
from support import ROOT, Workshop
from timings import _no_timing_is_too_noisy  # noqa: F401
from torch_mock import pretend

from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.targets import choose_target
from rlens_tvm.farm import loopback
from rlens_tvm.farm.bundle import missing_for_emulation
from rlens_tvm.farm.pool import Pool
from rlens_tvm.search import finals, loop
from rlens_tvm.support.process import Worker

# Test processes outnumber the cores, so an idle thread of theirs must not spin.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class SharedHelper:
    """It outlives its users, and answers them in turn."""

    def __init__(self, worker):
        self.worker, self.start, self._lock = worker, worker.start, threading.Lock()

    def call(self, *request):
        with self._lock:
            return self.worker.call(*request)

    def close(self):
        pass


@pytest.fixture(scope="session", autouse=True)
def _own_config_folder(tmp_path_factory):
    """The user's secret is neither made nor read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("RLENS_SECRET_FILE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _shared_helpers():
    """TVM and torch take seconds to load, so runs in this process share the helpers that hold them.

    Commands that a test starts have their own, and test_stopping.py sees that those end.
    """
    real, shared = Worker.for_module, {}

    def for_module(name, module):
        if module.endswith("loopback"):  # its servers take on the test's environment
            return real(name, module)
        return shared.get(module) or shared.setdefault(module, SharedHelper(real(name, module)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "for_module", for_module)
        yield
    for helper in shared.values():
        helper.worker.close()


@pytest.fixture(scope="session", autouse=True)
def _brief_timings():
    """No test depends on how exact a time is, so runs in this process take few samples."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((finals, "RUN_OFF"), (finals, "RETIMING"), (loop, "SEARCH")):
            patch.setattr(module, name, getattr(module, name)._replace(seconds=0.004))
        yield


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="fail where a tool is missing")


@pytest.fixture(scope="session")
def builder():
    with closing(Builder()) as builder:
        builder.start()
        yield builder


@pytest.fixture(scope="session")
def pool():
    with (
        loopback.local_farm() as tracker,
        closing(Pool(tracker, loopback.KEY, longest=60, wait=60)) as pool,
    ):
        yield pool


@pytest.fixture(scope="session")
def device(pool):
    return pool.device


@pytest.fixture(scope="session")
def shop(builder, pool, device, tmp_path_factory):
    target = choose_target(TargetRequest(), device, builder)
    return Workshop(builder, pool, device, target, tmp_path_factory.mktemp("libraries"))


@pytest.fixture(scope="session")
def _shared_farm(tmp_path_factory):
    with closing(Farm(tmp_path_factory.mktemp("farm"))) as farm:
        yield farm


@pytest.fixture
def farm(_shared_farm):
    """A tracker with no servers yet."""
    yield _shared_farm
    _shared_farm.reset()


@pytest.fixture(scope="session")
def _shared_open_farm(tmp_path_factory):
    with closing(Farm(tmp_path_factory.mktemp("open"), "--no-secret")) as farm:
        yield farm


@pytest.fixture
def open_farm(_shared_open_farm):
    """Its tracker takes any server and any client, as TVM's own does."""
    yield _shared_open_farm
    _shared_open_farm.reset()


@pytest.fixture(scope="session")
def mock_gpu(tmp_path_factory):
    return MockGpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def torch_cuda(mock_gpu, monkeypatch):
    mock_gpu.plug_in(monkeypatch)
    monkeypatch.setattr("rlens_tvm.runtime.cuda.ON_GPU", "is_cpu")
    monkeypatch.setattr("rlens_tvm.bench.cuda.DEVICE", "cpu")
    return pretend(mock_gpu.driver, partial(monkeypatch.setattr, raising=False))


@pytest.fixture
def demo(tmp_path):
    return shutil.copytree(ROOT / "tests/demo", tmp_path / "my demo")


def require(request, missing):
    if missing:
        (pytest.fail if request.config.getoption("require_tools") else pytest.skip)(missing)


@pytest.fixture(scope="session")
def qemu(request):
    require(request, missing_for_emulation())


@pytest.fixture
def csmith(request):
    found = os.path.exists("/usr/include/csmith/csmith.h") and shutil.which("csmith")
    require(request, not found and "this needs Debian's csmith and libcsmith-dev")


@pytest.fixture
def browser(request, tmp_path):
    """Gives the values of some JavaScript about a `page`, which is shown at that width."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(request, not chromium and "this needs chromium")

    def look(page, facts, width=1280):
        # The page allows no script, so one outside it looks in.
        (frame := tmp_path / "frame.html").write_text(
            f'<iframe src="{page.as_uri()}" width="{width}" onload="const page = '
            f'this.contentDocument; document.body.textContent = [{facts}].join()"></iframe>'
        )
        flags = [
            *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
            *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files"),
            *["--no-sandbox"] * (os.geteuid() == 0),
            *(f"--user-data-dir={tmp_path}/profile", "--dump-dom", frame.as_uri()),
        ]
        done = subprocess.run([chromium, *flags], capture_output=True, text=True, timeout=120)
        return done.stdout.partition("<body>")[2].partition("<")[0].strip()

    return look


def pytest_collection_modifyitems(items):
    """Files with long tests start first, so that no worker is left alone with one at the end."""
    counts = Counter(item.path for item in items)
    slow = {item.path for item in items if item.get_closest_marker("long")}
    items.sort(key=lambda item: (item.path not in slow, -counts[item.path], item.path))
