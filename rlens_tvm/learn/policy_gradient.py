"""Policy gradient with a learned baseline, from top to bottom."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlens_tvm.ir.dtypes import Array
from rlens_tvm.learn.environment import HintEnv, range_part, unpadded
from rlens_tvm.learn.examples import Examples, worth_of
from rlens_tvm.policy import actions, network
from rlens_tvm.policy.checkpoint import Checkpoint
from rlens_tvm.policy.choices import Step, choose
from rlens_tvm.policy.learner import Learner
from rlens_tvm.policy.observation import CODE_FEATURES

LEARNING_RATE = 1.5e-3
OUTCOMES_KEPT = 50_000


@dataclass(frozen=True)
class Method:
    batch: int  # steps
    epochs: int
    reward_to_go: bool
    normalize_advantages: bool
    imitate: bool


@dataclass(frozen=True)
class Episode:
    kernel: int
    steps: list[Step]
    rewards: list[float]
    outcomes: list[Array]  # the code's features after each step that did not fail


def train(
    env: HintEnv, start: Checkpoint, method: Method, seed: int
) -> Iterator[tuple[dict[str, Any], Checkpoint]]:
    """Yields each iteration's figures, and a checkpoint from which it can go on."""
    learner, examples = Learner(start.weights, start.state), Examples(start.state)
    outcomes = start.state.get("outcomes", np.zeros((0, 2 * CODE_FEATURES + 1), np.float32))
    for iteration in itertools.count(start.about.get("iteration", 0) + 1):
        began, random = time.monotonic(), np.random.default_rng([seed, iteration])

        # 1. Act, on each kernel in turn, until the batch is full.
        kernels = itertools.cycle(random.permutation(len(env.kernels)))
        episodes: list[Episode] = []
        while sum(len(episode.steps) for episode in episodes) < method.batch:
            episodes.append(_play(env, next(kernels), learner.weights, random))
        steps = [step for episode in episodes for step in episode.steps]

        # 2. Credit each step with its episode's rewards, or only with those from it onwards.
        credits = [np.diff(worth_of(np.cumsum(e.rewards)), prepend=0) for e in episodes]
        returns = np.concatenate(
            [
                np.cumsum(c[::-1])[::-1] if method.reward_to_go else [sum(c)] * len(c)
                for c in credits
            ]
        )

        # 3. What counts is how much better that was than the baseline expected.
        expected = [network.value(learner.weights, step.function, step.groups) for step in steps]
        advantages = returns - expected
        if method.normalize_advantages:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        # 4. Remember the steps that led to each kernel's best code.
        for episode, credit in zip(episodes, credits, strict=True):
            scores = np.cumsum([0, *credit])
            for turn, step in enumerate(episode.steps):
                if method.imitate and (reached := scores[turn + 1 :].max()) > scores[turn]:
                    examples.offer(episode.kernel, turn, step, reached)

        # 5. Update the policy and the baseline, and teach the reward model all outcomes so far.
        best = examples.draw(len(steps), random)
        entropy = learner.improve_policy(
            steps, advantages, best, epochs=method.epochs, rate=LEARNING_RATE
        )
        baseline_loss = learner.fit_baseline(steps, returns, epochs=20)
        fresh = [
            np.append(features, score)
            for e in episodes
            for features, score in zip(e.outcomes, np.cumsum(e.rewards), strict=False)
        ]
        outcomes = np.vstack([outcomes, *fresh], dtype=np.float32)[-OUTCOMES_KEPT:]
        judge_error = None
        if len(outcomes):
            judge_error = learner.fit_reward_model(outcomes[:, :-1], outcomes[:, -1], epochs=30)

        totals = np.array([sum(episode.rewards) for episode in episodes])
        figures = {
            "iteration": iteration,
            "steps": len(steps),
            "failures": len(steps) - len(fresh),
            **{f"{f.__name__}_return": float(f(totals)) for f in (np.mean, np.std, np.min, np.max)},
            "mean_kept": float(np.mean([np.cumsum([0, *e.rewards]).max() for e in episodes])),
            "entropy": entropy,
            "baseline_loss": baseline_loss,
            "judge_error": judge_error,
            "seconds": time.monotonic() - began,
        }
        about = {**start.about, "iteration": iteration}
        state = {**learner.state, **examples.state, "outcomes": outcomes}
        yield figures, Checkpoint(learner.weights, about, state, start.models)


def _play(
    env: HintEnv, kernel: int, weights: network.Weights, random: np.random.Generator
) -> Episode:
    episode, done = Episode(int(kernel), [], [], []), False
    arrays, _ = env.reset(options={"kernel": kernel})
    while not done:
        seen, action = unpadded(arrays), np.zeros_like(arrays["legal"])
        if not episode.steps:
            step = choose(weights, seen, arrays["legal"][: len(actions.SWITCHES)], random)
            action[: len(step.switches)] = step.switches
        else:
            legal = range_part(arrays["legal"])[: len(seen.group)]
            step = choose(weights, seen, actions.legal_for_groups(seen, legal), random)
            range_part(action)[: len(legal)] = actions.spread(seen, legal, step.hints)
        arrays, reward, done, _, info = env.step(action)
        episode.steps.append(step)
        episode.rewards.append(reward)
        if info["trial"].reason is None:
            episode.outcomes.append(arrays["function"][: 2 * CODE_FEATURES])
    return episode
