"""The jobs that clang makes of a command line, and which of them rlens-llc can do exactly.

clang reads the flags. A job is ours only if each of its own flags is known either to act on the IR
alone or to have a counterpart in rlens-llc, so a flag that we have never heard of is never lost.
"""

import json
import os
import re
import subprocess
from itertools import pairwise
from typing import Any, NamedTuple

_WORD = r'"((?:[^"\\]|\\.)*)"'
_JOB = re.compile(rf"^(?: {_WORD})+\n", re.MULTILINE | re.DOTALL)
_BANNER = re.compile(
    r"^(\S*clang version|Target:|Thread model:|InstalledDir:|Build config:| \(in-process\)).*\n",
    re.MULTILINE,
)
_WITH_VALUE = """
    -triple -dumpdir -main-file-name -mrelocation-model -pic-level -target-cpu -target-feature
    -tune-cpu -target-abi -resource-dir -dependency-file -MT -D -U -I -include -imacros -isystem
    -iquote -idirafter -isysroot -internal-isystem -internal-externc-isystem -c-isystem
    -cxx-isystem -objc-isystem -objcxx-isystem -ferror-limit -stack-protector -function-alignment
    -stack-protector-buffer-size -o -x
""".split()  # noqa: SIM905
_PLAIN = """
    -cc1 -emit-obj -S -disable-free -clear-ast-before-backend -disable-llvm-verifier
    -discard-value-names -pic-is-pie -fhalf-no-semantic-interposition -fmath-errno -ffp-contract=on
    -ffp-contract=off -fno-rounding-math -mconstructor-aliases -enable-tlsdesc -gkey-instructions
    -debugger-tuning=gdb -gno-column-info -sys-header-deps -module-file-deps -MP -nostdsysteminc
    -nobuiltininc -nostdinc++ -pedantic -pedantic-errors -w -pthread -fskip-odr-check-in-gmf
    -fdeprecated-macro -fcxx-exceptions -fexceptions -fno-rtti -fno-signed-char -fwrapv
    -fwrapv-pointer -relaxed-aliasing -fcommon -fno-plt -ffreestanding -fgnu89-inline
    -fvisibility-inlines-hidden -fstack-clash-protection -fno-delete-null-pointer-checks
    -fno-threadsafe-statics -fno-implicit-modules -fcolor-diagnostics -fno-inline -fms-extensions
    -fno-inline-functions -fno-caret-diagnostics -fno-show-column -fconst-strings -ftrigraphs
    -fshort-enums -disable-red-zone -fdwarf2-cfi-asm -faddrsig -ffunction-sections -fdata-sections
    -vectorize-loops -vectorize-slp -funroll-loops -fno-unroll-loops -emit-llvm-bc
    -O1 -O2 -O3 -Ofast -Os -Oz -flto=full -flto=thin -flto-unit
    -ffast-math -ffinite-math-only -funsafe-math-optimizations -menable-no-infs
    -menable-no-nans -fapprox-func -fno-signed-zeros -mreassociate -freciprocal-math
    -ffp-contract=fast -fopenmp -fopenmp-simd
""".split()  # noqa: SIM905
_STARTS = tuple(
    """
    -W -I -D -U -std= -mframe-pointer= -funwind-tables= -debug-info-kind= -dwarf-version=
    -fdebug-compilation-dir= -fcoverage-compilation-dir= -fdebug-prefix-map= -fmacro-prefix-map=
    -fcoverage-prefix-map= -fgnuc-version= -fvisibility= -fno-builtin -fcf-protection= -ftls-model=
    -fmessage-length= -fdiagnostics- -fno-diagnostics- -mprefer-vector-width= -ftemplate-depth=
    -fconstexpr- -fstrict-flex-arrays= -ftrivial-auto-var-init= -complex-range= -fcx-
    -fdenormal-fp-math -fopenmp-version=
    """.split()  # noqa: SIM905
)
_LANGUAGES = "c", "c++", "cpp-output", "c++-cpp-output"
_LEVELS = {"-O1": 1, "-O2": 2, "-O3": 3, "-Ofast": 3, "-Os": 2, "-Oz": 2}  # the IR has the rest
_LINK_TIME = {"-flto=full", "-flto=thin"}
OTHERS = "(other bitcode)"  # stands for the source of what rlens-cc did not mark


class Compile(NamedTuple):
    """A job of ours."""

    front_end: list[str]  # a command that writes unoptimised bitcode to stdout
    source: str
    output: str
    request: dict[str, Any]  # the fields that tell rlens-llc what clang's flags say
    waits_for_link: bool = False  # then that bitcode is its whole output


def list_jobs(command: list[str], folder: str = "") -> tuple[list[list[str]], str]:
    """Each job's command, and clang's warnings; neither after an error. Jobs meet in `folder`."""
    environment = os.environ | {"TMPDIR": folder} if folder else None
    done = subprocess.run([*command, "-###"], capture_output=True, env=environment, check=False)
    said = os.fsdecode(done.stderr)
    jobs = [
        [re.sub(r"\\(.)", r"\1", word) for word in re.findall(_WORD, job[0], re.DOTALL)]
        for job in _JOB.finditer(said)
    ]
    rest = _BANNER.sub("", _JOB.sub("", said))
    return ([], "") if done.returncode or done.stdout or "error:" in rest else (jobs, rest)


def _known_flags(job: list[str]) -> dict[str, list[str]] | None:
    """The values of each flag of a compiler's job, or None if any is beyond rlens-llc."""
    found: dict[str, list[str]] = {}
    words = iter(job[1:-1])
    for word in words:
        if word in _WITH_VALUE:
            found.setdefault(word, []).append(next(words, ""))
        elif word in _PLAIN or word.startswith(_STARTS):
            found[word] = []
        else:
            return None
    arch, _, system = found.get("-triple", [""])[-1].partition("-")
    is_linux = arch in ("x86_64", "aarch64") and system.endswith("linux-gnu")
    # Both are AArch64's defaults, and are options of the back end elsewhere.
    is_usual = found.get("-target-abi", ["aapcs"]) == ["aapcs"] and (
        "-enable-tlsdesc" not in found or arch == "aarch64"
    )
    is_placed = found.get("-mrelocation-model") in (["pic"], ["static"])
    return found if "-cc1" in found and is_linux and is_usual and is_placed else None


def output_of(job: list[str]) -> str:
    return job[len(job) - job[::-1].index("-o")]


def source_name(job: list[str]) -> str:
    """Without its folder. The job's own input may be an earlier job's temporary file."""
    return next((b for a, b in pairwise(job) if a == "-main-file-name"), os.path.basename(job[-1]))


def makes_code(job: list[str]) -> bool:
    """Whether it compiles or assembles one source. An object for -flto counts as code."""
    is_code = {"-emit-obj", "-S", "-cc1as", *_LINK_TIME}.intersection(job)
    return job[1].startswith("-cc1") and bool(is_code) and not {"-E", "-fsyntax-only"} & {*job}


def as_ours(job: list[str], languages: tuple[str, ...] = _LANGUAGES) -> Compile | None:
    flags, source = _known_flags(job), job[-1]
    # clang may yet have to do the job itself, and a pipe can be read only once.
    if not flags or not os.path.isfile(source) or flags.get("-x", [""])[-1] not in languages:
        return None
    levels = [level for flag, level in _LEVELS.items() if flag in flags]
    is_link_time = not _LINK_TIME.isdisjoint(flags)
    actions = {"-emit-llvm-bc"} if is_link_time else {"-emit-obj", "-S"}
    action, *others = flags.keys() & {"-emit-obj", "-S", "-emit-llvm-bc"} or [""]
    if len(levels) != 1 or action not in actions or others:
        return None
    if flags.get("-dependency-file") == ["-"]:
        return None
    request = {
        **_machine(job),
        "assembly": action == "-S",
        "flags": {
            "level": levels[0],
            "unroll": "-funroll-loops" in flags
            or (levels[0] > 1 and "-fno-unroll-loops" not in flags),
            "vectorize": "-vectorize-loops" in flags,
            "slp": "-vectorize-slp" in flags,
            "pic": flags["-mrelocation-model"] == ["pic"],
            "function_sections": "-ffunction-sections" in flags,
            "data_sections": "-fdata-sections" in flags,
            "addrsig": "-faddrsig" in flags,
            "call_sites": any(flag.startswith("-debug-info-kind=") for flag in flags),
        },
    }
    # Every function carries this to the link, which may be of many files with many flags.
    mark = f"rlens-unit={_printable(os.path.basename(source))}/{json.dumps(request)}"
    front_end = _front_end(job, *["-default-function-attr", mark] * is_link_time)
    return Compile(front_end, source, flags["-o"][-1], request, is_link_time)


def marked_unit(mark: str) -> tuple[str, dict[str, Any]]:
    """A source's name and its request."""
    file, _, request = mark.partition("/")
    return file, json.loads(request)


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def as_counted(job: list[str]) -> Compile | None:
    """Any job on C or C++, near enough to count its work. That code is never timed or kept."""
    is_c = any(flag == "-x" and value in _LANGUAGES for flag, value in pairwise(job))
    if not (is_c and os.path.isfile(job[-1])):
        return None
    return Compile(_front_end(job), job[-1], output_of(job), _machine(job))


def _machine(job: list[str]) -> dict[str, Any]:
    names = {"triple": "-triple", "cpu": "-target-cpu", "features": "-target-feature"}
    given = {key: [b for a, b in pairwise(job) if a == flag] for key, flag in names.items()}
    return {key: ",".join(each if key == "features" else each[-1:]) for key, each in given.items()}


def _front_end(job: list[str], *more: str) -> list[str]:
    """With no summary in its bitcode, a linker merges it with the rest."""
    dropped = {"-emit-obj", "-S", "-emit-llvm-bc", "-flto-unit", *_LINK_TIME}
    flags = (word for word in job[:-1] if word not in dropped)
    return [*flags, *more, "-emit-llvm-bc", "-disable-llvm-passes", "-o", "-", job[-1]]
