"""Draws choices from a policy's weights."""

from typing import NamedTuple

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy import network
from rlens_tvm.policy.actions import GROUP_CHOICES, SWITCH_CHOICES
from rlens_tvm.policy.names import CURRENT, Actions, Names, shared_choices
from rlens_tvm.policy.observation import MAX_GROUPS, Observation

_SWITCHES = len(SWITCH_CHOICES)
_NO_HINTS = np.ones((MAX_GROUPS, len(GROUP_CHOICES)), np.int64)


class Step(NamedTuple):
    """One decision, as an update needs it. Choices are the switches and then each group's hints."""

    function: Array
    groups: Array
    legal: Array  # how many of each choice's first options there were
    choices: Array

    @property
    def switches(self) -> Array:
        return self.choices[:_SWITCHES]

    @property
    def hints(self) -> Array:
        return self.choices[_SWITCHES:].reshape(_NO_HINTS.shape)


def unchosen(function: Array, groups: Array, legal: Array) -> Step:
    """A step that leaves all to LLVM. `legal` is for the switches, or else for the groups."""
    parts = (legal, _NO_HINTS) if legal.ndim == 1 else (np.ones_like(SWITCH_CHOICES), legal)
    return Step(function, groups, legal := np.append(*parts), np.zeros_like(legal))


def offered(names: Names) -> Array:
    """For each of a step's choices and options, whether a policy with those names knows it."""

    def known(theirs: Actions, ours: Actions) -> Array:
        table = np.zeros((len(ours), network.OPTIONS), bool)
        for _, place in shared_choices(theirs, ours):
            table[place] = True
        return table

    hints = known(names.hints, CURRENT.hints)
    return np.vstack([known(names.switches, CURRENT.switches), *[hints] * MAX_GROUPS])


EVERYTHING = offered(CURRENT)


def choose(
    weights: network.Weights,
    seen: Observation,
    legal: Array,
    random: np.random.Generator | None,
    temperature: float = 1.0,
    among: Array = EVERYTHING,
) -> Step:
    """Switches or hints, whichever `legal` is for. With no `random`, the likeliest."""
    step = unchosen(seen.function, seen.groups, legal)
    switches, hints = network.logits(weights, seen.function, seen.groups)
    scores = np.vstack([switches, hints.reshape(-1, network.OPTIONS)], dtype=np.float64)
    if random is not None:
        # An action that is left out takes no random numbers, and so shifts no other's draw.
        drawn = np.outer(among.any(1), among.any(0))
        scores[drawn] += random.gumbel(0, temperature, drawn.sum())
    scores[~among | (np.arange(network.OPTIONS) >= step.legal[:, None])] = -np.inf
    return step._replace(choices=scores.argmax(1))  # the first, in a row with none to choose
