"""Fetches a source package of Debian's by name, from the mirror that the machine already uses."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from rlens_tvm.support.errors import InputError, quote


def source_package(name: str) -> Path:
    """Its unpacked folder, in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rlens_tvm/debian")
    if (cache / name).is_dir():
        return cache / name
    if not (shutil.which("apt-get") and shutil.which("dpkg-source")):
        raise InputError(f"fetching {quote(name)} needs Debian's apt-get and dpkg-dev")
    (lists := cache / ".lists").joinpath("partial").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        fields = "deb-src $(REPO_URI) $(RELEASE) main"
        entries = _apt(folder, "indextargets", "--format", fields, "Label: Debian").splitlines()
        if not entries:
            raise InputError(f"fetching {quote(name)} needs a Debian mirror; run apt-get update")
        # The release itself, without its updates, so that figures stay comparable.
        Path(folder, "sources.list").write_text(min(entries, key=len))
        own = {"Etc::sourcelist": f"{folder}/sources.list", "Etc::sourceparts": "-"}
        own |= {"State::lists": str(lists), "Cache::pkgcache": "", "Cache::srcpkgcache": ""}
        options = [f"-oDir::{key}={value}" for key, value in own.items()]
        _apt(folder, *options, "update")
        _apt(folder, *options, "source", "--only-source", name)
        next(path for path in Path(folder).iterdir() if path.is_dir()).rename(cache / name)
    return cache / name


def _apt(folder: str, *words: str) -> str:
    done = subprocess.run(
        ["apt-get", *words], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("E:")]
        raise InputError(f"apt-get failed: {(errors or [done.stderr])[0]}")
    return done.stdout
