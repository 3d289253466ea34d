"""Why a model cannot be compiled: each node's reason, and one message for them all."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from rlens_tvm.support.errors import InputError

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


class Mismatch(Unsupported):
    """Of sizes that vary, which a tie between them may mend."""

    def __str__(self) -> str:
        tying = "--dim can narrow a range, or define one size by others, as in total=past+new"
        return f"{super().__str__()}; {tying}"


class UntiedSizes(InputError):
    """A model was refused, and a Mismatch was among the causes."""


class Refusal(InputError):
    """Of one node. `what` names it, and `operator` is its kind as its framework spells it."""

    def __init__(self, what: str, operator: str, cause: Unsupported | None = None) -> None:
        if not cause or not cause.args:
            cause = Unsupported(f"there is no kernel for {_in_words(operator)}")
        super().__init__(f"cannot import {what}: {cause}")
        self.what, self.cause = what, cause
        self.ends: list[str] = []  # computed tensors that it reads, at which an export could stop
        # Nodes of its results' shapes, if those are known, so that the rest can be tried too.
        self.stand_ins: dict[int, Any] = {}


def _in_words(operator: str) -> str:
    name = operator.rpartition(".")[2]
    spelt = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower().strip()
    return _WORDS.get(spelt.replace(" ", ""), spelt)


def all_at_once(refusals: Sequence[Refusal]) -> InputError:
    """Nodes with one reason are named once."""
    by_reason: dict[str, list[Refusal]] = {}
    for refusal in refusals:
        by_reason.setdefault(str(refusal.cause), []).append(refusal)
    parts = [
        f"{same[0].what}{f' and {len(same) - 1} more' * (len(same) > 1)}: {reason}"
        for reason, same in by_reason.items()
    ]
    if len(parts) > _SHOWN:
        parts[_SHOWN:] = [f"and {len(parts) - _SHOWN} other kinds"]
    ends = refusals[0].ends
    advice = f". The rest exports with --output {shlex.quote(ends[0])}" if ends else ""
    error = UntiedSizes if any(isinstance(r.cause, Mismatch) for r in refusals) else InputError
    return error(f"cannot import {'; '.join(parts)}{advice}")
