"""Turns steps into n-step transitions."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Obs = ArrayLike | Mapping[str, ArrayLike]


def _copy(obs: Obs) -> Any:
    return {key: np.array(part) for key, part in obs.items()} if isinstance(obs, Mapping) else np.array(obs)


def _stack(name: str, rows: tuple) -> dict[str, np.ndarray]:
    if isinstance(rows[0], dict):
        return {f"{name}.{key}": np.array([row[key] for row in rows]) for key in rows[0]}
    return {name: np.array(rows)}


class NStepWindow:
    """The last n steps of an episode; with several envs, of each one's, as told apart by `env_index`.

    Each step becomes exactly one transition. It spans k = n steps, or fewer at the episode's end:

        reward   = r_0 + gamma r_1 + ... + gamma^(k-1) r_(k-1)
        discount = gamma^k, or 0 if the episode terminated; a time limit keeps its gamma^k

    so the target is always `reward + discount * value(next_obs)`.

    An observation is an array, or a dict of arrays, whose parts come out as `obs.KEY` and `next_obs.KEY`.
    If the steps come with `next_mask`, the legal actions at their `next_obs`, so do the transitions.
    Any other named array, such as `cost=c`, comes out with the value that it had at the transition's first step.
    """

    def __init__(self, n: int, gamma: float) -> None:
        if n < 1 or not 0 <= gamma <= 1:
            raise ValueError(f"n must be at least 1 and gamma in [0, 1], not {n} and {gamma}")
        self.n = n
        self.gamma = gamma
        self._open: dict[int, deque] = defaultdict(deque)  # by env, the steps still waiting for rewards
        self._complete: list[tuple] = []

    def push(
        self,
        obs: Obs,
        action: ArrayLike,
        reward: float,
        next_obs: Obs,
        terminated: bool,
        truncated: bool,
        next_mask: ArrayLike | None = None,
        env_index: int = 0,
        **extras: ArrayLike,
    ) -> None:
        """Copy in a step. It completes the transition that began n steps ago, or at an episode's end all of them."""
        steps = self._open[env_index]
        steps.append((_copy(obs), np.array(action), _copy(extras), float(reward)))
        while len(steps) >= (1 if terminated or truncated else self.n):
            total = sum(self.gamma**k * step[-1] for k, step in enumerate(steps))
            discount = 0.0 if terminated else self.gamma ** len(steps)
            mask = None if next_mask is None else np.array(next_mask)
            self._complete.append((*steps.popleft()[:-1], total, discount, _copy(next_obs), mask))

    def ready(self) -> int:
        """How many transitions `take` would return."""
        return len(self._complete)

    def take(self) -> dict[str, np.ndarray]:
        """Hand over the complete transitions, for `replay.add(**window.take())`. Many cost little more than one."""
        if not self._complete:
            raise ValueError("no transition is complete; check `ready` first")
        obs, action, extras, reward, discount, next_obs, masks = zip(*self._complete, strict=True)
        if any(row.keys() != extras[0].keys() for row in extras):
            raise ValueError("every step must be pushed with the same named arrays")
        self._complete = []
        return {
            **_stack("obs", obs),
            "action": np.array(action),
            "reward": np.array(reward, np.float32),
            "discount": np.array(discount, np.float32),
            **_stack("next_obs", next_obs),
            **({} if masks[0] is None else _stack("next_mask", masks)),
            **{name: np.array([row[name] for row in extras]) for name in extras[0]},
        }
