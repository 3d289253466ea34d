"""Why a model cannot be compiled: each node's reason, and one message for them all."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from rlens_tvm.support.errors import InputError

TYING = "--dim can narrow a range, or define one size by others, as in total=past+new"
_SHOWN = 12
# By a name in lower case, without underscores. Any other is spelt out.
_WORDS = {
    "nonzero": "the positions of non-zero values",
    "nonmaxsuppression": "non-maximum suppression",
    "compress": "selection by a mask",
    "maskedselect": "selection by a mask",
    "if": "a branch",
    "cond": "a branch",
    "scan": "a loop",
    "det": "a determinant",
    "dft": "a Fourier transform",
    "fftr2c": "a Fourier transform",
    "stft": "a short-time Fourier transform",
    "deformconv": "deformable convolution",
    "convtranspose": "transposed convolution",
    "roialign": "region-of-interest alignment",
    "maxroipool": "region-of-interest pooling",
}


class Unsupported(Exception):
    """Its message says what we cannot do. The importer adds which node asked for it."""


class Refusal(InputError):
    """Of one node. `what` names it, and `operator` is its kind as its framework spells it."""

    def __init__(self, what: str, operator: str, reason: str | None) -> None:
        self.what = what
        # Nodes of its results' shapes, if those are known, so that the rest can be tried too.
        self.stand_ins: dict[int, Any] = {}
        self.reason = reason or f"there is no kernel for {_in_words(operator)}"
        super().__init__(f"cannot import {what}: {self.reason}")


def _in_words(operator: str) -> str:
    name = operator.rpartition(".")[2]
    spelt = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower().strip()
    return _WORDS.get(spelt.replace(" ", ""), spelt)


def all_at_once(refusals: Sequence[Refusal], way_round: Sequence[str]) -> InputError:
    """Nodes with one reason are named once. `way_round` are flags that leave them all out."""
    by_reason: dict[str, list[Refusal]] = {}
    for refusal in refusals:
        by_reason.setdefault(refusal.reason, []).append(refusal)
    parts = [
        f"{same[0].what}{f' and {len(same) - 1} more' * (len(same) > 1)}: {reason}"
        for reason, same in by_reason.items()
    ]
    if len(parts) > _SHOWN:
        parts[_SHOWN:] = [f"and {len(parts) - _SHOWN} other kinds"]
    advice = f". The rest exports with {shlex.join(way_round)}" if way_round else ""
    return InputError(f"cannot import {'; '.join(parts)}{advice}")
