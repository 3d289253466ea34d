"""Compiles a template's functions one by one, and keeps each for the kernels that follow.

Two schedules of a workload share half of their functions or more, and hints change only one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from rlens_tvm.backends.built import UNNAMED, Lowered, short_hash
from rlens_tvm.backends.llc import Llc
from rlens_tvm.backends.llc_protocol import Compilation
from rlens_tvm.ir.decisions import Hints
from rlens_tvm.ir.report import Report
from rlens_tvm.support.errors import WorkerError

_MOST_KEPT = 512
_CALL = re.compile(r"@(\w+)\(")  # or a definition, but none of LLVM's intrinsics


class _Module(NamedTuple):
    """One function's IR. Nothing in it depends on the kernel's name or its other functions."""

    symbol: str
    text: str


class FunctionCache:
    def __init__(self, llc: Llc) -> None:
        self._llc = llc
        self._kept: dict[str, Compilation] = {}

    def emit(
        self, lowered: Lowered, hints: Hints, ranges_of: str, **fields: Any
    ) -> tuple[list[bytes], dict[str, Report]]:
        """An object and a report for each function. They are the same whatever was kept."""
        kernel = lowered.layout.stem
        modules = _split(lowered.ir, kernel)
        advice = {own.function: own for own in hints.functions}
        for name in advice.keys() - modules.keys():
            raise WorkerError(f"the hints name the function {name}, which the kernel lacks")
        if len(self._kept) > _MOST_KEPT:
            self._kept = {}
        kept, keys, missing = self._kept, {}, defaultdict[Hints, list[str]](list)
        fields["ranges_of"] = modules[ranges_of].symbol
        for name, (symbol, text) in modules.items():
            given = (replace(advice[name], function=symbol),) if name in advice else ()
            own, asked = replace(hints, functions=given), fields | {"ranges_of": name == ranges_of}
            keys[name] = short_hash(f"{lowered.target}{own}{asked}{text}")
            if keys[name] not in kept:
                missing[own].append(name)
        for own, names in missing.items():
            texts = [modules[name].text for name in names]
            compiled = self._llc.emit_each(texts, lowered.target, own, **fields)
            kept |= zip((keys[name] for name in names), compiled, strict=True)
        objects = [
            kept[key].code.replace(UNNAMED.encode(), kernel.encode()) for key in keys.values()
        ]
        return objects, {n: kept[key].functions[modules[n].symbol] for n, key in keys.items()}


def definitions(ir: str) -> dict[str, str]:
    """By name, each function's text after the word `define`."""
    texts = (text[: text.index("\n}") + 2] for text in ir.split("\ndefine ")[1:])
    return {text[text.index("@") + 1 :].partition("(")[0]: text for text in texts}


def callees(definition: str, among: Iterable[str]) -> set[str]:
    return set(_CALL.findall(definition)[1:]).intersection(among)


def _split(ir: str, kernel: str) -> dict[str, _Module]:
    """By name. Internal functions get hidden symbols, under the kernel's name."""
    defined = definitions(ir.replace(kernel, UNNAMED))
    hidden = {name: f"{UNNAMED}_{name}" for name in defined if not name.startswith(UNNAMED)}

    def module(name: str, text: str) -> _Module:
        heads = (f"declare hidden void @{own}()\n" for own in sorted(callees(text, hidden)))
        text = f"{''.join(heads)}define {text.replace('internal', 'hidden', name in hidden)}"
        text = _CALL.sub(lambda found: f"@{hidden.get(found[1], found[1])}(", text)
        return _Module(hidden.get(name, name), text)

    return {name.replace(UNNAMED, kernel): module(name, text) for name, text in defined.items()}
