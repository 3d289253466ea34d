"""What the `devices` commands print."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table

from rlens_tvm.farm.pool import Pool
from rlens_tvm.farm.rpc.tracker import Listing
from rlens_tvm.ir import cpu
from rlens_tvm.ir.gpu import COMPUTE_MODES
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.views.tables import console_for_results, plain_table

Row = Mapping[str, Any]


def listing_rows(listings: Mapping[str, Listing]) -> Iterator[Row]:
    for key, listing in sorted(listings.items()):
        servers = [
            {"address": str(address), "server": kind, "device": _device(listing.told.get(address))}
            for address, kind in listing.servers.items()
        ]
        queue = {"free": listing.free, "waiting": listing.waiting}
        yield {"schema": SCHEMA, "key": key, **queue, "servers": servers}


def _device(told: Any) -> Row | None:
    """What a server says of itself, which nothing has checked. A stock one says nothing."""
    try:
        names = {name: str(told[name]) or None for name in ("arch", "board", "gpu")}
        counts = {name: int(told[name]) for name in ("cores", "memory_bytes")}
        named = cpu.brand(told["arch"], told["cpu_words"])
        return {"cpu": named, **names, **counts, "secret": bool(told["secret"])}
    except (TypeError, LookupError, ValueError, struct.error):
        return None


def _described(server: Row) -> str:
    if not (d := server["device"]):
        return f"{server['address']} ({server['server']}; `devices doctor` says what it is)"
    memory = f"{d['memory_bytes'] / 2**30:.0f} GiB"
    parts = d["board"], f"{d['cores']} × {d['cpu']}", d["arch"], memory
    what = ", ".join(filter(None, (*parts, d["gpu"], "wants a secret" * d["secret"])))
    return f"{server['address']} ({server['server']}): {what}"


def activity_table(pools: Sequence[Pool]) -> Table:
    rows = (
        [pool.key, str(address), a.name, a.doing or "idle", f"{a.trials_per_second:.1f}", a.faults]
        for pool in pools
        for address, a in sorted(pool.servers.copy().items())
    )
    headings = ["key", "address", "device", "now", "trials a second", "faults"]
    table = plain_table(headings, ([_printable(str(cell)) for cell in row] for row in rows))
    table.expand, now = True, table.columns[3]
    now.justify, now.no_wrap, now.overflow, now.ratio = "left", True, "ellipsis", 1
    return table


def print_listings(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[str]:
        counts = len(row["servers"]), row["free"], row["waiting"]
        servers = sorted(map(_described, row["servers"]))
        return [_printable(row["key"]), *map(str, counts), "\n".join(map(_printable, servers))]

    table = plain_table(["key", "servers", "free", "waiting", "devices"], map(cells, rows))
    table.columns[-1].justify = "left"
    console_for_results().print(table if rows else "the tracker has no devices")


def print_checkup(row: Row) -> None:
    lines = [*_facts(row).items()] if "self_check" in row else []
    for problem in row["problems"]:
        lines += problem.items()
    print(_printable(f"{row['key']} at {row['address']}"))
    for name, text in lines:
        print(f"  {name:<14}{_printable(text)}")


def _facts(row: Row) -> dict[str, str]:
    gpu, noise, target = row["gpu"], row["noise"], row["target"]
    return {
        "CPU": f"{row['arch']}, {row['cpu']}",
        "features": " ".join(row["features"]) or "the architecture's basic ones",
        "target": " ".join([target["mcpu"], *target.get("mattr", [])]),
        "cores": ",".join(map(str, row["core_ids"])),
        "caches": f"L1 {row['l1_bytes'] >> 10} KiB, L2 {row['l2_bytes'] >> 10} KiB",
        "memory": f"{row['memory_bytes'] / 2**30:.1f} GiB",
        "glibc": row["glibc"],
        "runtime": f"{row['runtime']}, {row['server']} server",
        "cycle counter": "yes" if row["cycle_counter"] else "no",
        "governor": ", ".join(row["governors"]) or "none",
        "GPU": f"{gpu['name']}, {gpu['arch']}, CUDA {gpu['cuda']}" if gpu else "none",
        **(_gpu_facts(row["gpu_state"]) if row["gpu_state"] else {}),
        "emulated": "yes" if row["emulated"] else "no",
        "softmax": _self_check(row["self_check"]),
        "noise": "not timed" if noise is None else f"{noise:.2%} a round, a kernel against itself",
    }


def _gpu_facts(state: Row) -> dict[str, str]:
    told = {name: "unknown" if value is None else value for name, value in state.items()}
    return {
        "GPU driver": told["driver"],
        "compute mode": COMPUTE_MODES.get(state["compute_mode"], "exclusive"),
        "GPU clocks": "{mhz} of {max_mhz} MHz, memory {memory_mhz} MHz".format_map(told),
        "other users": str(told["other_users"]),
    }


def _self_check(found: Row) -> str:
    agreeing = ", ".join(name for name, row in found.items() if not row["error"])
    return f"forward and backward agree on {agreeing}" if "," in agreeing else "failed"


def _printable(text: str) -> str:
    """Keys and names come from the network, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def print_farm_figures(figures: Row) -> None:
    line = (
        "RPC overhead: {overhead_ms:.2f} ms of a {trial_ms:.0f} ms trial "
        "(the median of {trials}; at most {worst_overhead_ms:.2f} ms)\n"
        "The tuner's own processor time: {host_ms:.2f} ms a trial\n"
    )
    rows = (
        [str(r["servers"]), f"{r['trials_per_second']:.1f}", f"{r['share_of_linear']:.0%}"]
        for r in figures["scaling"]
    )
    print(line.format_map(figures))
    console_for_results().print(plain_table(["servers", "trials a second", "of linear"], rows))
    print("\n{keys} keys took {ratio:.2f} times as long as one".format_map(figures["keys"]))
