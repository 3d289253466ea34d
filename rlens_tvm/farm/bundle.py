"""The folder that a device serves from, and an emulated device that serves from it."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib import metadata, resources
from pathlib import Path
from zipfile import ZipFile

from rlens_tvm.farm import binaries
from rlens_tvm.ir.target import ARCHITECTURES
from rlens_tvm.support.errors import FarmError, InputError, as_bad_input, quote, suggest
from rlens_tvm.support.files import locked, marked, replace_files, require_ours

SERVER = "rlens-server"
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_DISTRIBUTIONS = ("apache-tvm", "apache-tvm-ffi")
_TEXTS = {  # the source of each, and how it starts
    "serve": ("serve.sh", b"#!/bin/sh\n# Starts the bundle's server"),
    "rlens-server.service": ("rlens-server.service", b"# Serves from a bundle"),
    "secret.conf": ("secret.conf", b"# Makes rlens-server.service"),
}
_SEAL = b"# `devices bundle` replaces this file only while it has this digest: "
_IS_ELF = marked(b"\x7fELF")


def parse_arch(text: str) -> str:
    arch = text.strip().lower().replace("-", "_")
    arch = {"arm64": "aarch64", "amd64": "x86_64"}.get(arch, arch)
    if arch not in ARCHITECTURES:
        raise InputError(f"cannot build for {quote(text)}{suggest(arch, ARCHITECTURES)}")
    return arch


def build_bundle(arch: str, out: Path) -> None:
    """Writes into a new or empty folder, or over an earlier bundle, which may be running."""
    with as_bad_input(f"cannot write the bundle {quote(out)}"):
        out.mkdir(parents=True, exist_ok=True)
        with locked(out):
            _require_bundle(out)
            own, files = resources.files("rlens_tvm.rpc_devices"), dict[str, bytes]()
            for name, (source, _) in _TEXTS.items():
                files[name] = _sealed((own / source).read_bytes().replace(b"@ARCH@", arch.encode()))
            files |= _runtime_files(arch)
            files[SERVER] = binaries.server_program(arch).read_bytes()  # last: it marks a whole one
            writers = {n: partial(_write, c, n in ("serve", SERVER)) for n, c in files.items()}
            replace_files(out, writers)


def _require_bundle(out: Path) -> None:
    if not (out / "serve").exists() and any(not p.name.startswith(".") for p in out.iterdir()):
        raise InputError(f"{quote(out)} holds other files; give the bundle a folder of its own")
    for name, (_, start) in _TEXTS.items():
        require_ours(out / name, partial(_is_unedited, start))
    require_ours(out / SERVER, marked(b"usage: serve --tracker", within=1 << 20))
    for name in binaries.RUNTIME.values():
        require_ours(out / name, lambda path: not path.parent.is_symlink() and _IS_ELF(path))


def _sealed(text: bytes) -> bytes:
    return text + _SEAL + hashlib.sha256(text).hexdigest().encode() + b"\n"


def _is_unedited(start: bytes, path: Path) -> bool:
    """The first bundles had no seals."""
    text, seal, _ = (content := path.read_bytes()).partition(_SEAL)
    return text.startswith(start) and (not seal or content == _sealed(text))


def _write(content: bytes, is_program: bool, path: Path) -> None:
    path.write_bytes(content)
    path.chmod(0o755 if is_program else 0o644)  # the unit's user must read it, whatever the umask


def _runtime_files(arch: str) -> dict[str, bytes]:
    """TVM's two runtime libraries and their licences, from its wheels for that architecture."""
    wanted = {f"{package}/{library}": library for package, library in binaries.RUNTIME.items()}
    files = {}
    with tempfile.TemporaryDirectory(prefix="rlens-") as folder:
        command = [
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
            *(f"--platform=manylinux_2_{glibc}_{arch}" for glibc in (24, 27)),
            *(f"{name}=={metadata.version(name)}" for name in _DISTRIBUTIONS),
            f"--dest={folder}",
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2]
            raise FarmError(f"pip could not fetch TVM's wheels for {arch}: {said}")
        for path in Path(folder).glob("*.whl"):
            with ZipFile(path) as wheel:
                for name in wheel.namelist():
                    project, is_licence, rest = name.partition(".dist-info/licenses/")
                    if name in wanted:
                        files[wanted[name]] = wheel.read(name)
                    elif is_licence and rest and not rest.endswith("/"):
                        files[f"licenses/{project}/{rest}"] = wheel.read(name)
    return files


def missing_for_emulation() -> str | None:
    if shutil.which("qemu-aarch64") and (ARM_LIBRARIES / "lib/libstdc++.so.6").exists():
        return None
    return (
        "emulation needs qemu-aarch64 and AArch64's C and C++ libraries; on Debian or Ubuntu: "
        "apt-get install qemu-user libc6-arm64-cross libstdc++6-arm64-cross"
    )


def emulator_command(bundle: Path, cpu: str) -> list[str]:
    if missing := missing_for_emulation():
        raise FarmError(missing)
    qemu = str(shutil.which("qemu-aarch64"))
    listed = subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True, check=False)
    cpus = [line.split()[0] for line in listed.stdout.splitlines() if line.startswith("  ")]
    if (cpu := cpu.strip().lower()) not in cpus:
        raise InputError(f"qemu has no CPU named {quote(cpu)}{suggest(cpu, cpus)}")
    if not (bundle / SERVER).is_file():
        build_bundle("aarch64", bundle)
    return [qemu, "-L", str(ARM_LIBRARIES), "-cpu", cpu, str(bundle.absolute() / SERVER)]
