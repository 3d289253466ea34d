"""rlens-cc and rlens-c++: clang, with rlens-llc as its optimiser and back end."""

import os
import signal
import sys
from itertools import pairwise
from typing import NoReturn

from rlens_tvm.cc.overwrites import may_overwrite, overwritten_input
from rlens_tvm.support.toolchain import HOST, ZIG, clang, foreign_headers

# clang acts on these outside its jobs.
_DRIVER_ONLY = ("-MJ", "-gen-", "-fproc-stat", "-ccc-", "-print-", "--print-", "-save-", "--save-")
_DRIVER_WORDS = {"-v", "--verbose", "-###", "--version", "-time", "--help", "-help"}


def main_c() -> NoReturn:
    _main([])


def main_cxx() -> NoReturn:
    _main(["--driver-mode=g++"])


def main_ar() -> NoReturn:
    """LLVM's archiver, which can index bitcode."""
    os.execv(ZIG, [ZIG, "ar", *sys.argv[1:]])


def main_ranlib() -> NoReturn:
    os.execv(ZIG, [ZIG, "ranlib", *sys.argv[1:]])


def _main(mode: list[str]) -> NoReturn:
    words, record = sys.argv[1:], os.environ.get("RLENS_RECORD")
    if record:
        from rlens_tvm.cc.build_log import for_device

        words = for_device(words, record)
    arch = _bare_architecture(words)
    colour = ["-fcolor-diagnostics"] * (os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb")
    command = [*clang(HOST), *mode, *colour, *words, *(foreign_headers(arch) if arch else ())]
    name, hints = os.path.basename(sys.argv[0]), os.environ.get("RLENS_HINTS", "")
    if may_overwrite(words) and (source := overwritten_input(command)):
        sys.exit(f"{name}: error: input file {source!r} is the same as the output file")
    may_be_ours = record or arch or {"-c", "-E", "-S"}.isdisjoint(words)  # a link may have bitcode
    may_be_ours = may_be_ours or any(w.startswith(("-O", "--opt", "@")) for w in words)
    if hints or (may_be_ours and not is_clangs(words)):
        from rlens_tvm.cc.clang_jobs import list_jobs
        from rlens_tvm.cc.driver import Driver
        from rlens_tvm.cc.objects import Objects
        from rlens_tvm.cc.one_compile import compile_with_policy
        from rlens_tvm.support.errors import InputError

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        try:
            policy = _policy(hints)
            objects = Objects(lambda r: compile_with_policy(policy, r).compiled, hints, record)
            if is_clangs(words):
                objects.warn_of_jobs(list_jobs(command)[0])
            elif (status := Driver(objects, arch).run(command, words)) is not None:
                os._exit(status)  # nothing is buffered, and Python's own shutdown is slow
        except (InputError, OSError) as error:
            sys.exit(f"{name}: error: {error}")
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and clang would inherit
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


def is_clangs(words: list[str]) -> bool:
    return any(word.startswith(_DRIVER_ONLY) or word in _DRIVER_WORDS for word in words)


def _policy(hints: str) -> str:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a build has its own use for other cores
    # A hints file holds what was measured, which a policy would change.
    name = os.environ.get("RLENS_POLICY", "").strip() or ("stock" if hints else "learned")
    if name.lower() not in ("learned", "stock"):
        from rlens_tvm.policy.checkpoint import find_checkpoint

        find_checkpoint(name, ["stock"], "RLENS_POLICY")
    return name


def _bare_architecture(words: list[str]) -> str | None:
    """The other architecture that is asked for, if there is no toolchain for it but Zig's."""
    triples = [w[9:] for w in words if w.startswith("--target=")]
    triples += [b for a, b in pairwise(words) if a == "-target"]
    arch, _, system = (triples or [HOST])[-1].partition("-")
    if arch == HOST or arch not in ("x86_64", "aarch64") or not system.endswith("linux-gnu"):
        return None
    has_own = any(word.startswith(("--sysroot", "--gcc-")) for word in words)
    return None if has_own or os.path.isdir(f"/usr/lib/gcc-cross/{arch}-linux-gnu") else arch
