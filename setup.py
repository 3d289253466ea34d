"""Builds the package's native parts: the kernel launcher, rlens-llc, and what devices run."""

import os
import shlex
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NATIVE = ROOT / "rlens_tvm/native"
BUILD = ROOT / "build/programs"  # pip's own folder would not outlast an editable install


class BuildPrograms(build_ext):
    """Puts our programs beside the extension module, in a wheel and an editable install alike."""

    def run(self) -> None:
        super().run()
        self._build_llc()
        for arch in ("x86_64", "aarch64"):
            self._build_for_devices(arch)

    def _build_llc(self) -> None:
        import mlc_llvm_static

        folder = BUILD / "rlens-llc"
        # A cache would keep its old values after an edit of cmake/config.cmake.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        options = [f"-DRLENS_PACKAGED_LLVM={mlc_llvm_static.get_prefix()}"]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        self.spawn(["cmake", "-G", "Ninja", "-S", str(ROOT / "cmake"), "-B", str(folder), *options])
        self.spawn(["cmake", "--build", str(folder)])
        self._install(folder / "rlens-llc")

    def _build_for_devices(self, arch: str) -> None:
        os.environ["ZIG_GLOBAL_CACHE_DIR"] = os.environ["ZIG_LOCAL_CACHE_DIR"] = str(BUILD / "zig")
        # glibc 2.27 is that of TVM's own wheels, and of Ubuntu 18.04.
        zig, target = [sys.executable, "-m", "ziglang"], ["-target", f"{arch}-linux-gnu.2.27"]
        compiler = *zig, "cc", *target, "-O2", "-s", "-rtlib=none", "-D_GNU_SOURCE="
        hmac = BUILD / f"hmac-{arch}.o"
        flags = "-OReleaseSmall", "-fPIC", f"-femit-bin={hmac}"
        self.spawn([*zig, "build-obj", *target, *flags, str(NATIVE / "server/hmac.zig")])
        server = [*sorted(NATIVE.glob("server/*.c")), hmac]
        harness = [*sorted(NATIVE.glob("harness/*.c")), NATIVE / "pool.c", NATIVE / "memory.c"]
        programs = {
            f"rlens-harness-{arch}.so": [*harness, "-shared", "-fPIC", "-fvisibility=hidden"],
            f"rlens-server-{arch}": [*server, "-Wl,-rpath,$ORIGIN/lib"],
        }
        for name, words in programs.items():
            self.spawn([*compiler, *map(str, words), "-o", str(BUILD / name)])
            self._install(BUILD / name)

    def _install(self, built: Path) -> None:
        installed = Path(self.get_ext_fullpath("rlens_tvm._native")).with_name(built.name)
        installed.unlink(missing_ok=True)
        self.copy_file(str(built), str(installed))


setup(
    ext_modules=[
        Extension(
            "rlens_tvm._native",
            [f"rlens_tvm/native/{name}.c" for name in ("python", "pool", "memory")],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O2", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildPrograms},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
