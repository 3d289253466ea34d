"""The folder that a device serves from, and an emulated device that serves from it."""

import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, resources
from pathlib import Path
from zipfile import ZipFile

from rlens_tvm.farm import programs
from rlens_tvm.ir.target import ARCHITECTURES
from rlens_tvm.support.errors import FarmError, InputError, quote, suggest

SERVER = "rlens-server"
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_DISTRIBUTIONS = ("apache-tvm", "apache-tvm-ffi")


def parse_arch(text: str) -> str:
    arch = text.strip().lower().replace("-", "_")
    arch = {"arm64": "aarch64", "amd64": "x86_64"}.get(arch, arch)
    if arch not in ARCHITECTURES:
        raise InputError(f"cannot build for {quote(text)}{suggest(arch, ARCHITECTURES)}")
    return arch


def build_bundle(arch: str, out: Path) -> None:
    """Writes into a new or empty folder, or over an earlier bundle, which may be running."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()) and not (out / "serve").is_file():
            raise InputError(f"{quote(out)} holds other files; give the bundle a folder of its own")
        own = resources.files("rlens_tvm.rpc_devices")
        files = {
            "serve": (own / "serve.sh").read_bytes().replace(b"@ARCH@", arch.encode()),
            "rlens-server.service": (own / "rlens-server.service").read_bytes(),
            "secret.conf": (own / "secret.conf").read_bytes(),
            **_runtime_files(arch),
            SERVER: programs.server_program(arch).read_bytes(),  # last: it marks a whole bundle
        }
        for name, content in files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).unlink(missing_ok=True)
            (out / name).write_bytes(content)
            (out / name).chmod(0o755 if name in ("serve", SERVER) else 0o644)
    except OSError as error:
        raise InputError(f"cannot write the bundle {quote(out)}: {error.strerror}") from None


def _runtime_files(arch: str) -> dict[str, bytes]:
    """TVM's two runtime libraries and their licences, from its wheels for that architecture."""
    wanted = {f"{package}/{library}": library for package, library in programs.RUNTIME.items()}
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
