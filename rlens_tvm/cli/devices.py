"""python -m rlens_tvm.devices"""

import ipaddress
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.command import FARM_FAILURE, Commands, Json, print_json, show_results, with_flags
from rlens_tvm.config.options import DoctorOptions, Options
from rlens_tvm.support.errors import InputError

_Tracker = Annotated[str, Option(metavar="HOST:PORT", help="The tracker.")]
_Key = Annotated[str, Option("--key", metavar="KEY", help="The name for this kind of device.")]
_Host = Annotated[str, Option(metavar="H", help="The address to listen on.")]
_Port = Annotated[int | None, Option(metavar="P", help="By default the first free from 9090.")]
_Advertise = Annotated[
    str | None, Option(metavar="H[:P]", help="Where clients reach it, if not at that address.")
]
_Cores = Annotated[str | None, Option(metavar="LIST", help="The cores to keep to: 2,4-7.")]
_Idle = Annotated[int, Option(metavar="SECONDS", help="How long a silent client keeps it.")]
_SecretFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Holds the farm's secret; RLENS_SECRET_FILE, or else your own."),
]
_NoSecret = Annotated[
    bool, Option("--no-secret", help="Let in anyone who reaches it, such as TVM's own client.")
]


def _tracker(
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 takes any.")] = 9190,
    host: _Host = "127.0.0.1",
    secret_file: _SecretFile = None,
    no_secret: _NoSecret = False,
) -> int:
    """Run TVM's RPC tracker."""
    from rlens_tvm.farm.rpc import tracker_server
    from rlens_tvm.farm.rpc.secret import own_secret, read_secret
    from rlens_tvm.farm.rpc.wire import Address

    if no_secret and secret_file:
        raise InputError("give --secret-file or --no-secret, and not both")
    secret = None if no_secret else read_secret(secret_file) or own_secret()
    listener = tracker_server.listen(host.strip("[] "), port)
    address = Address(*listener.getsockname()[:2])
    if not (secret or ipaddress.ip_address(address.host).is_loopback):
        print(
            f"warning: RPC access is code execution: whoever reaches {address} can run anything "
            "on every device, or pose as one, because of --no-secret",
            file=sys.stderr,
        )
    tracker_server.run_tracker(
        listener, lambda: print(f"tracking on {address}", file=sys.stderr), secret
    )
    return 0


def _serve(
    tracker: _Tracker,
    key: _Key,
    host: _Host = "127.0.0.1",
    port: _Port = None,
    advertise: _Advertise = None,
    cores: _Cores = None,
    idle: _Idle = 30,
    secret_file: _SecretFile = None,
    no_secret: _NoSecret = False,
) -> int:
    """Offer this machine to a tracker."""
    words = _server_flags(dict(locals()))
    from rlens_tvm.farm import binaries

    program = str(binaries.server_program())
    os.execve(program, [program, *words], binaries.server_environment())


def _emulate(
    tracker: _Tracker,
    key: _Key,
    host: _Host = "127.0.0.1",
    port: _Port = None,
    advertise: _Advertise = None,
    cores: _Cores = None,
    idle: _Idle = 30,
    secret_file: _SecretFile = None,
    no_secret: _NoSecret = False,
    cpu: Annotated[str, Option(metavar="NAME", help="One of qemu's CPUs.")] = "cortex-a76",
    bundle: Annotated[Path, Option(metavar="DIR", help="Built if it is not there.")] = Path(
        "rlens-out/bundle-aarch64"
    ),
) -> int:
    """Offer an AArch64 device under qemu-user. It checks kernels, and times none."""
    words = _server_flags({k: v for k, v in locals().items() if k not in ("cpu", "bundle")})
    from rlens_tvm.farm.bundle import emulator_command

    command = emulator_command(bundle, cpu)
    os.execv(command[0], [*command, *words])


def _server_flags(given: dict[str, object]) -> list[str]:
    """The server itself has no secret unless it is given one."""
    from rlens_tvm.farm.rpc.secret import VARIABLE, own_secret_file

    is_open = bool(given.pop("no_secret"))
    if not (is_open or given["secret_file"] or os.environ.get(VARIABLE)):
        given["secret_file"] = own_secret_file()
    words = [f"--{name.replace('_', '-')}={v}" for name, v in given.items() if v is not None]
    return words + ["--no-secret"] * is_open


def _bundle(
    arch: Annotated[str, Option(metavar="A", help="aarch64 or x86_64.")] = "aarch64",
    out: Annotated[Path | None, Option(metavar="DIR", help="rlens-out/bundle-ARCH.")] = None,
) -> int:
    """Build a folder with all that a device needs: no Python, torch or compiler."""
    from rlens_tvm.farm.bundle import build_bundle, parse_arch

    arch = parse_arch(arch)
    build_bundle(arch, out := out or Path(f"rlens-out/bundle-{arch}"))
    print(out)
    return 0


def _list(tracker: _Tracker, secret_file: _SecretFile = None, as_json: Json = False) -> int:
    """Show a tracker's keys, and what each device is."""
    from rlens_tvm.farm.rpc.secret import read_secret
    from rlens_tvm.farm.rpc.tracker import Tracker
    from rlens_tvm.farm.rpc.wire import parse_address
    from rlens_tvm.views.devices import listing_rows, print_listings

    with closing(Tracker(parse_address(tracker, read_secret(secret_file)))) as client:
        rows = list(listing_rows(client.listings()))
    if as_json:
        for row in rows:
            print_json(row)
    else:
        print_listings(rows)
    return 0


@with_flags(DoctorOptions, "tracker key wait secret_file", wait=5.0)
def _doctor(*, as_json: Json = False, options: Options) -> int:
    """Examine every device of a tracker, or this machine, and say how to mend each problem."""
    from rlens_tvm.bench.doctor import examine
    from rlens_tvm.farm.rpc.secret import read_secret
    from rlens_tvm.views.devices import print_checkup

    usable, secret = True, read_secret(options.secret_file)
    for checkup in examine(options.tracker, options.key, options.wait, secret):
        (print_json if as_json else print_checkup)(checkup)
        usable &= checkup["usable"]
    return 0 if usable else FARM_FAILURE


def _bench(
    seconds: Annotated[float, Option(min=0.1, max=600, help="For each figure, in each turn.")] = 3,
    trial: Annotated[float, Option(min=0.007, max=10, help="Seconds that a trial sleeps.")] = 0.07,
    as_json: Json = False,
) -> int:
    """Measure the farm's own cost, with servers on loopback and kernels that sleep."""
    from rlens_tvm.bench.farm import measure_farm
    from rlens_tvm.views.devices import print_farm_figures

    (print_json if as_json else print_farm_figures)(measure_farm(seconds, trial))
    return 0


@with_flags(
    Options, "arch target trials policy schedule seed timeout fast_math", target="cuda", trials=30
)
def _pack(
    workloads: Annotated[
        list[str] | None, Argument(help="Specs or suites; the default set if none.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="Run it there with python3.")] = Path(
        "rlens-pack.pyz"
    ),
    report: Annotated[
        bool, Option("--report", help="With no workloads, take bench's, which cover every family.")
    ] = False,
    *,
    options: Options,
) -> int:
    """Pack CUDA candidates with a runner, for a GPU host that the tuner cannot reach."""
    from rlens_tvm.api import read_workloads
    from rlens_tvm.backends.catalog import BACKENDS
    from rlens_tvm.search.packs.pack import write_pack

    suites = [BACKENDS["cuda"].suites] * report
    write_pack(read_workloads(workloads or [], options, *suites), options, out)
    print(out)
    return 0


@with_flags(Options, "out db")
def _import(
    results: Annotated[Path, Argument(help="The file that a pack's runner wrote.")],
    as_json: Json = False,
    *,
    options: Options,
) -> int:
    """Store what a pack's runner measured, and write each winner as an artifact."""
    from rlens_tvm.search.packs.results import import_results

    return show_results(import_results(results, options), as_json)


COMMANDS: Commands = {
    "tracker": _tracker,
    "serve": _serve,
    "list": _list,
    "doctor": _doctor,
    "bundle": _bundle,
    "emulate": _emulate,
    "bench": _bench,
    "pack": _pack,
    "import": _import,
}
