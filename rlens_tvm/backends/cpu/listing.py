"""Compiles a candidate again, to assembly, to show people its hot loop."""

import logging
import re
from collections import Counter
from typing import Any

from rlens_tvm.backends.built import Lowered
from rlens_tvm.backends.llc import Llc
from rlens_tvm.ir.decisions import STOCK, Hints
from rlens_tvm.ir.loop_code import Line, LoopCode, is_slot
from rlens_tvm.ir.report import Listing, Pressure
from rlens_tvm.support.errors import WorkerError

MAX_LINES = 3000


def hot_loops(llc: Llc, lowered: Lowered, hints: Hints) -> dict[str, Any]:
    """The `stock` loop as JSON, and the `hinted` one if there are hints.

    There is none for a loop too long to read. A kernel is not lost for want of them.
    """
    variants = {"stock": STOCK, "hinted": hints} if hints else {"stock": STOCK}
    only = [lowered.hot_function, *(advice.function for advice in hints.functions)]
    try:
        emitted = [
            llc.emit(lowered.ir, lowered.target, each, ask=["listing"], assembly=True, only=only)
            for each in variants.values()
        ]
    except WorkerError as error:
        logging.getLogger(__name__).warning("cannot list the hot loop: %s", error)
        return {}
    reports = [each.functions[lowered.hot_function] for each in emitted]
    if not all(0 < len(report.listing.lines) <= MAX_LINES for report in reports):
        return {}
    bank = _strained_bank(reports[0].listing)
    limit = reports[0].pressure.get(bank, Pressure(0, 0, 0)).limit
    return {
        name: _read(report.listing, each.code.decode(errors="replace"), bank, limit).to_json()
        for name, report, each in zip(variants, reports, emitted, strict=True)
    }


def _strained_bank(listing: Listing) -> str:
    """The register file that goes to the stack most, or else the vectors if there are any."""
    used = [place for line in listing.lines for place in line.reads + line.writes]
    spilled = Counter(listing.banks[place] for place in used if is_slot(place))
    banks = {listing.banks[place] for place in used} or {"general"}
    return str(max(banks, key=lambda bank: (spilled[bank], bank == "vector")))


def _read(listing: Listing, assembly: str, bank: str, limit: int) -> LoopCode:
    def own(places: list[str]) -> list[str]:
        return [place for place in places if listing.banks[place] == bank]

    texts = _texts(assembly)
    lines = [
        Line(
            texts.get(line.label, ""),
            [kind for kind in ("spill", "reload", "copy") if getattr(line, kind)],
            own(line.reads),
            own(line.writes),
        )
        for line in listing.lines
    ]
    return LoopCode(bank, limit, own(listing.live_in), lines)


def _texts(assembly: str) -> dict[str, str]:
    """The instruction after each label, without its comment."""
    texts: dict[str, str] = {}
    labels: list[str] = []
    for line in assembly.splitlines():
        text = " ".join(re.split(r"# |//", line)[0].split())
        if text.endswith(":"):
            labels.append(text.removesuffix(":"))
        elif text and text[0] not in ".#":
            texts |= dict.fromkeys(labels, text)
            labels = []
    return texts
