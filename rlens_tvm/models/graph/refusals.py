"""Why a model cannot be compiled: each node's reason, and one message for them all."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlens_tvm.support.errors import InputError

_SHOWN, _MOST_ENDS = 12, 8
# By a name in lower case, without underscores. Any other is spelt out.
_WORDS = {
    "nonzero": "the positions of non-zero values",
    "maskedselect": "selection by a mask",
    "if": "a branch",
    "cond": "a branch",
    "scan": "a loop",
    "det": "a determinant",
    "fftr2c": "a Fourier transform",
    "deformconv": "deformable convolution",
    "convtranspose": "transposed convolution",
    "maxroipool": "region-of-interest pooling",
}


class Unsupported(Exception):
    """Its message says what we cannot do. The importer adds which node asked for it."""


class Mismatch(Unsupported):
    """Of sizes that vary, which a tie between them may mend."""

    def __str__(self) -> str:
        tying = "--dim can narrow a range, or define one size by others, as in total=past+new"
        return f"{super().__str__()}; {tying}"


class OutOfBounds(IndexError):
    """A size that depends on values has left its range."""


class UntiedSizes(InputError):
    """A model was refused, and a Mismatch was among the causes."""


class Refusal(InputError):
    """Of one node. `what` names it, and `operator` is its kind as its framework spells it."""

    def __init__(self, what: str, operator: str, cause: Unsupported | None = None) -> None:
        if not cause or not cause.args:
            cause = Unsupported(f"there is no kernel for {_in_words(operator)}")
        super().__init__(f"cannot import {what}: {cause}")
        self.what, self.cause = what, cause
        # Nodes of its results' shapes, if those are known, so that the rest can be tried too.
        self.stand_ins: dict[int, Any] = {}


def _in_words(operator: str) -> str:
    name = operator.rpartition(".")[2]
    spelt = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower().strip()
    return _WORDS.get(spelt.replace(" ", ""), spelt)


class Cut:
    """Follows a model's nodes in order, to find where an export could stop before all refusals."""

    def __init__(self, lacking: Iterable[str] = ()) -> None:
        self._spoilt, self._ends, self._lead = set(lacking), dict[str, None](), 0

    def note(self, reads: Mapping[str, bool], makes: Iterable[str], is_refused: bool) -> None:
        """`reads` says of each tensor whether the model computes it."""
        is_spoilt = is_refused or not self._spoilt.isdisjoint(reads)
        self._lead += -1 if is_spoilt else 1
        if is_spoilt:
            self._ends |= {
                k: None for k, is_made in reads.items() if is_made and k not in self._spoilt
            }
            self._spoilt.update(makes)

    @property
    def ends(self) -> list[str]:
        """None, unless they are few and at least half of the model lies before them."""
        return list(self._ends) if len(self._ends) <= _MOST_ENDS and self._lead >= 0 else []


def all_at_once(refusals: Sequence[Refusal], cut: Cut) -> InputError:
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
    flags = shlex.join(word for end in cut.ends for word in ("--output", end))
    advice = f". The rest exports with {flags}" if flags else ""
    error = UntiedSizes if any(isinstance(r.cause, Mismatch) for r in refusals) else InputError
    return error(f"cannot import {'; '.join(parts)}{advice}")
