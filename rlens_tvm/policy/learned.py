"""The learned policy in a search: it starts from a checkpoint and adapts to one kernel."""

from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np

from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.policy import one_pass
from rlens_tvm.policy.base import Hintable, Policy
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.learner import Learner
from rlens_tvm.policy.observation import code_features
from rlens_tvm.policy.one_pass import Proposal, Proposer
from rlens_tvm.policy.orders import OrderSearch, waste
from rlens_tvm.policy.reward_model import RewardModel

DRAWS = 5  # for each trial; the reward model picks which of their results is timed
MAX_DRAWS = 16
SELDOM = 4  # one trial in so many goes to the less promising of orders and other hints
OPTIMISM = 0.3  # the share of the reward model's doubt that counts in a proposal's favour
HEAT, MAX_HEAT = 0.12, 2.5  # each trial raises the temperature, so a long search strays further
BATCH = 16  # the latest trials; each is reused, because a trial costs far more than an update
WARM_UP = 4
LEARNING_RATE = 5e-4
NOISE = 0.01  # reward differences below this are mostly the machine's
NEAR = 0.15  # in shares of the stock instructions: codes this alike are misjudged alike


class LearnedPolicy(Policy):
    def __init__(self, kernel: Hintable, seed: int, start: Checkpoint) -> None:
        self._kernel, self._random = kernel, np.random.default_rng(seed)
        self._learner, self._reward_model = Learner(start.weights, {}), RewardModel(start)
        self._start = start
        stock = kernel.stock.hot
        self._proposer = Proposer(self._learner.weights, kernel.function, stock, kernel.look)
        self._untried: list[Proposal] = []
        self._tried = {stock.weighted}
        self._history: deque[tuple[Proposal, float]] = deque(maxlen=BATCH)
        self._unrewarded: dict[Hints, Proposal] = {}
        self._misses: list[tuple[Array, float]] = []  # of the reward model, on this kernel
        self._orders = OrderSearch(Advice(kernel.function), kernel.look, self._random)
        self._trials = 0

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"learned:{replace(self._start, weights=self._learner.weights).fingerprint}"

    def act(self) -> Hints:
        self._trials += 1
        if self._trials == 1:
            return self._kernel.consult(partial(one_pass.advise, self._start))
        # Once the best code wastes nothing, its order is nearly all that is left to choose.
        leader = self._kernel.look(self._orders.leaders[0])
        if (self._trials % SELDOM == 0) == bool(leader and waste(leader)):
            return Hints.of(self._orders.draw())
        for draw in range(MAX_DRAWS):
            temperature = 1 + min(HEAT * self._trials, MAX_HEAT) + draw // DRAWS
            self._untried += filter(None, self._proposer.draw(self._random, temperature))
            # Code that counts the same as code that was timed is seldom any faster.
            self._untried = [p for p in self._untried if p.report.weighted not in self._tried]
            if self._untried and draw + 1 >= DRAWS:
                break
        if not self._untried:
            return Hints.of(self._orders.draw())
        best = max(self._untried, key=self._promise)
        self._tried.add(best.report.weighted)
        self._unrewarded[hints := Hints.of(best.advice)] = best
        return hints

    def reward(self, hints: Hints, log_speedup: float) -> None:
        for advice in hints.functions:
            if advice.function == self._kernel.function:
                self._orders.reward(advice, log_speedup)
        if hints not in self._unrewarded:
            return
        proposal, stock = self._unrewarded.pop(hints), self._proposer.stock
        self._history.append((proposal, log_speedup))
        missed = log_speedup - self._reward_model.predict(stock, proposal.report).reward
        self._misses.append((code_features(stock, proposal.report), missed))
        if len(self._history) < WARM_UP:
            return
        proposals = [proposal for proposal, _ in self._history]
        rewards = np.array([reward for _, reward in self._history], np.float32)
        advantages = (rewards - rewards.mean()) / (rewards.std() + NOISE)
        self._learner.improve_policy(
            [step for proposal in proposals for step in proposal.steps],
            advantages.repeat([len(proposal.steps) for proposal in proposals]),
            epochs=1,
            rate=LEARNING_RATE,
        )

    def _promise(self, proposal: Proposal) -> float:
        guess = self._reward_model.predict(self._proposer.stock, proposal.report)
        own = code_features(self._proposer.stock, proposal.report)
        likeness = np.exp([-(((own - other) / NEAR) ** 2).sum() for other, _ in self._misses])
        correction = likeness @ [missed for _, missed in self._misses] / (likeness.sum() + 1)
        return float(guess.reward + correction + OPTIMISM * guess.error)
