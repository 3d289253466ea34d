"""What the `devices` commands write: never over another's file, and whole when two run at once."""

import os
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support import ROOT, stored

from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.config.suites import read_entries
from rlens_tvm.farm import binaries, bundle, pack_runner
from rlens_tvm.search.packs import pack as packing
from rlens_tvm.search.packs.results import import_results
from rlens_tvm.store.database import Store

RESULTS = ROOT / "tests/formats/pack-results-1.json"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def at_once(function, *arguments):
    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(function, arguments))


@pytest.fixture
def fetched(monkeypatch):
    """In place of pip's download, which test_arm.py makes."""

    def runtime_files(arch):
        calls.append(arch)
        return dict.fromkeys(binaries.RUNTIME.values(), b"\x7fELF" + arch.encode())

    calls = []
    monkeypatch.setattr(bundle, "_runtime_files", runtime_files)
    return calls


@pytest.mark.parametrize("name", ["serve", "secret.conf", "rlens-server", "lib/libtvm_ffi.so"])
def test_a_bundle_replaces_no_file_of_the_users(tmp_path, fetched, name):
    bundle.build_bundle("aarch64", tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name}' is in the way"):
        bundle.build_bundle("x86_64", tmp_path)
    assert (contents(tmp_path), fetched) == (before, ["aarch64"])


def test_a_bundle_replaces_an_earlier_one_but_not_an_edited_unit(tmp_path, fetched):
    bundle.build_bundle("aarch64", tmp_path)
    unit = tmp_path / "rlens-server.service"
    unit.write_bytes((ROOT / "rpc_devices" / unit.name).read_bytes())  # as the first ones had it
    (tmp_path / "notes").write_text("mine")
    bundle.build_bundle("x86_64", tmp_path)
    assert (tmp_path / "notes").read_text() == "mine"
    assert all(os.access(tmp_path / name, os.X_OK) for name in ("serve", "rlens-server"))
    unit.write_text(unit.read_text().replace("RestartSec=2", "RestartSec=9"))
    with pytest.raises(InputError, match="has changed since"):
        bundle.build_bundle("x86_64", tmp_path)


def test_two_bundles_at_once_leave_one(tmp_path, fetched):
    at_once(lambda arch: bundle.build_bundle(arch, tmp_path / "both"), "aarch64", "x86_64")
    bundle.build_bundle(fetched[-1], tmp_path / "last")
    assert contents(tmp_path / "both") == contents(tmp_path / "last")


def test_a_pack_replaces_only_a_pack(tmp_path, monkeypatch):
    def pack(spec):
        packing.write_pack(read_entries([spec]), Options(target="cuda", trials=1), path)

    with zipfile.ZipFile(path := tmp_path / "p.pyz", "w") as mine:
        mine.writestr("__main__.py", "print('mine')")
    for content in (path.read_bytes(), b"notes"):
        path.write_bytes(content)
        with monkeypatch.context() as patch:
            patch.delattr(packing, "shortlist")  # nothing is compiled first
            with pytest.raises(InputError, match="in the way"):
                pack("softmax:M=2,N=9")
        assert path.read_bytes() == content
    path.unlink()
    at_once(pack, "softmax:M=2,N=9", "softmax:M=3,N=9")
    assert (zipfile.ZipFile(path).testzip(), [*contents(tmp_path)]) == (None, ["p.pyz"])


def test_a_packs_runner_has_its_file_to_itself_and_touches_no_other(tmp_path):
    (tmp_path / "r.json.partial").write_text("mine")
    with pack_runner.claimed(str(tmp_path / "unused.json")):
        pass
    with pack_runner.claimed(out := str(tmp_path / "r.json")):
        with pytest.raises(SystemExit, match="2"):
            pack_runner.main("another.pyz", out)
        pack_runner.save([1], out)
    assert contents(tmp_path) == {"r.json.partial": b"mine", "r.json": b"[1]"}


def test_two_imports_at_once_store_each_trial_once(tmp_path, monkeypatch):
    def trials(*given):  # unless one has to wait, both find none
        found = real(*given)
        with suppress(threading.BrokenBarrierError):
            both.wait()
        return found

    real, both = Store.trials, threading.Barrier(2, timeout=1)
    monkeypatch.setattr(Store, "trials", trials)
    first, second = at_once(lambda _: next(import_results(RESULTS, Options(out=tmp_path))), 0, 1)
    assert (first.status, second.status, len(stored(tmp_path / "trials.db"))) == ("ok", "ok", 3)

    with open(f"{first.artifact}/manifest.json", "w") as manifest:
        manifest.write("mine")
    with pytest.raises(InputError, match="in the way"):
        next(import_results(RESULTS, Options(out=tmp_path, db=tmp_path / "new.db")))
    assert not (tmp_path / "new.db").exists()
