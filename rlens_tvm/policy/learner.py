"""The updates: PPO for the policy, and regressions for the baseline and the reward model."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy import network
from rlens_tvm.policy.choices import Step

CLIP = 0.25
ENTROPY_BONUS = 0.02  # a search needs a policy that still has more than one idea
IMITATION = 0.25
_THREAD_COUNT = threading.RLock()  # each key learns in a thread, and must put back the user's
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}


@contextmanager
def _own_torch_state() -> Iterator[None]:
    """We run in the user's process, and idle OpenMP threads would spin on the cores being timed."""
    with _THREAD_COUNT:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
                yield
        finally:
            torch.set_num_threads(threads)


class Learner:
    """Updates `weights` in place: its tensors share their memory with those arrays."""

    @_own_torch_state()
    def __init__(self, weights: Mapping[str, Array], state: Mapping[str, Array]) -> None:
        self.weights = {name: array.copy() for name, array in weights.items()}
        self.state = {
            f"{kind}.{name}": state.get(f"{kind}.{name}", blank).copy()
            for name, array in weights.items()
            for kind, blank in zip(
                ("mean", "square", "steps"),
                map(np.zeros_like, (array, array, np.float32(0))),
                strict=True,
            )
        }
        self._w = {k: torch.from_numpy(v).requires_grad_() for k, v in self.weights.items()}

    @_own_torch_state()
    def improve_policy(
        self,
        steps: Sequence[Step],
        advantages: Array,
        examples: Sequence[Step] = (),
        *,
        epochs: int,
        rate: float,
    ) -> float:
        """Returns the mean entropy of a step. One epoch with no examples is plain gradient."""
        batch, count = _batch([*steps, *examples]), len(steps)
        advantage = torch.tensor(advantages, dtype=torch.float32)[:, None]
        before = None
        for _ in range(epochs):
            table, chosen = self._log_probabilities(*batch)
            before = chosen[:count].detach() if before is None else before
            # A choice stops counting once the policy has moved far enough from where it was made.
            ratio = (chosen[:count] - before).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            entropy = -(table.exp() * table)[:count].sum() / count
            likeness = chosen[count:].sum() / max(1, len(examples))
            objective = gain.sum() / count + ENTROPY_BONUS * entropy + IMITATION * likeness
            self._descend("policy", -objective, rate)
        return float(entropy.item())

    @_own_torch_state()
    def imitate(self, examples: Sequence[Step]) -> None:
        table, chosen = self._log_probabilities(*_batch(examples))
        objective = IMITATION * chosen.sum() - ENTROPY_BONUS * (table.exp() * table).sum()
        self._descend("policy", -objective / len(examples), 2e-3)

    @_own_torch_state()
    def fit_baseline(self, steps: Sequence[Step], returns: Array, *, epochs: int) -> float:
        function, groups, _, _ = _batch(steps)
        wanted = torch.tensor(returns, dtype=torch.float32)
        for _ in range(epochs):
            loss = (network.value(self._w, function, groups) - wanted).square().mean()
            self._descend("value", loss, 2e-3)
        return float(loss.item())

    @_own_torch_state()
    def fit_reward_model(self, code: Array, rewards: Array, *, epochs: int) -> float:
        """Returns its mean error. Laplace's likelihood lets no wild timing pull it far."""
        x, wanted = torch.tensor(code), torch.tensor(rewards)
        for _ in range(epochs):
            guess, doubt = network.predict_reward(self._w, x)
            error = (guess - wanted).abs()
            likelihood = (error.detach() / doubt + doubt.log()).mean()
            self._descend("judge", 10 * error.mean() + likelihood, 0.03)
        return float(error.mean().item())

    def _log_probabilities(
        self, function: Tensor, groups: Tensor, legal: Tensor, choices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of every option of every choice in each step, and of the options that were taken."""
        switches, hints = network.logits(self._w, function, groups)
        illegal = torch.arange(network.OPTIONS) >= legal[..., None]
        table = torch.cat([switches, hints.flatten(1, 2)], 1).masked_fill(illegal, -1e4)
        table = table.log_softmax(-1)
        return table, table.gather(-1, choices[..., None])[..., 0]

    def _descend(self, part: str, loss: Tensor, rate: float) -> None:
        # Not torch.optim.Adam, which imports torch's compiler: that takes seconds.
        names = [name for name in self._w if name.startswith(part)]
        weights = [self._w[name] for name in names]
        gradients = list(torch.autograd.grad(loss, weights))
        mean, square, steps = (
            [torch.from_numpy(self.state[f"{kind}.{name}"]) for name in names]
            for kind in ("mean", "square", "steps")
        )
        with torch.no_grad():
            options = {"lr": rate, "weight_decay": 0.0, "maximize": False, **_ADAM}
            adam(weights, gradients, mean, square, [], steps, **options)


def _batch(steps: Sequence[Step]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*steps, strict=True)]
