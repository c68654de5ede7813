"""Envs as users really write them, and envs that fail. Use them as `--env-id faulty_envs:Faulty-v0`."""

import multiprocessing
import os
import signal
import time

import filelock
import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from toy_envs import Count, Cue, with_pixels

SCREEN = Box(0, 255, (8, 8, 3), np.uint8)
# By name: what becomes of the five values of a step.
HABITS = {
    "tensors": lambda obs, r, done, cut, info: (obs, torch.tensor(r, requires_grad=True), np.array([done]), cut, info),
    "two rewards": lambda obs, r, *rest: (obs, [r, r], *rest),
    "four values": lambda obs, r, done, _, info: (obs, r, done, info),
    "three numbers": lambda obs, *rest: (np.zeros(3), *rest),
    "minus one": lambda obs, *rest: (-1, *rest),
    "floats": lambda obs, *rest: (np.full(SCREEN.shape, 0.5), *rest),
}


class Faulty(Cue):
    """The cue env with a `habit`, or with an `event` at one step of its life."""

    def __init__(self, habit=None, event=None, at=0, lock=None, **kwargs):
        super().__init__(**kwargs)
        self.habit, self.event, self.at = habit, event, at
        if habit == "minus one":
            self.observation_space, self.show = Discrete(5), int
        if habit in ("floats", "stacked"):
            self.observation_space = SCREEN if habit == "floats" else Box(0, 255, (4, 8, 8, 3), np.uint8)
            self.show = lambda cue: self.observation_space.low
        if habit == "no mass":
            raise KeyError("mass")
        if habit == "wordless":
            raise NotImplementedError
        if habit == "simulator":
            (simulator := multiprocessing.Process(target=int)).start()
            simulator.join()
        self.licence = lock and filelock.FileLock(lock, timeout=0).acquire().lock

    def reset(self, *, seed=None, options=None):
        if self.event == "evaluation" and seed == 1_000_000:
            raise RuntimeError("no evaluation")
        obs, info = super().reset(seed=seed)
        return obs if self.habit == "no info" else (obs, info)

    def step(self, action):
        result = super().step(action)
        for word in self.event.split() if self.lifetime == self.at else ():
            if word.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, word))
            elif word == "hang":
                time.sleep(100)
            elif word == "raise":
                raise RuntimeError("the simulator died")
        return HABITS.get(self.habit, lambda *result: result)(*result)

    def close(self):
        if self.licence:
            self.licence.release()
        if self.event == "close" and self.lifetime:
            raise RuntimeError("no closing")


class Interrupted(Count):
    """Never ends an episode, and is sent SIGTERM at its 150th step."""

    def step(self, action):
        if self.steps == 149:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)


class Units(Cue):
    """Pays `pay` in place of 1. A `reading` of 5,000 to 15,000 that does not matter can follow the cue."""

    def __init__(self, pay=1.0, reading=False, **kwargs):
        super().__init__(**kwargs)
        self.pay = pay
        if reading:
            self.observation_space = Box(0, 15_000, (2,))
            self.show = lambda cue: np.float32([cue, self.np_random.uniform(5000, 15_000)])

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.pay * reward, *rest


class Gamble(Count):
    """One step. Action 0 pays a sure 1, and action 1 pays `prize` one time in `odds`."""

    def __init__(self, prize, odds, **kwargs):
        super().__init__(**kwargs)
        self.prize, self.odds = prize, odds

    def step(self, action):
        reward = self.prize * (self.np_random.random() < 1 / self.odds) if action else 1.0
        return np.zeros(1, np.float32), reward, True, False, {}


class Masked(Cue):
    """Each cue has one illegal action, which the observation does not show. Taking it is an error."""

    def __init__(self, spoil=None, strict=True, actions="offset", **kwargs):
        super().__init__("offset" if actions == "discrete" else actions, **kwargs)
        self.spoil, self.strict = spoil, strict

    def mask(self):
        sizes = np.ravel(getattr(self.action_space, "nvec", 3))
        self.illegal = int(self.np_random.integers(3))
        parts = [np.ones(size, np.int8) for size in sizes]
        parts[-1][self.illegal] = 0
        mask = tuple(parts) if len(parts) > 1 else parts[0]
        spoiled = {"short": mask[:1], "empty": [0, 0, 0], "additive": [0, -np.inf, 0], "large": [0, 0, -1e9]}
        return {"action_mask": spoiled.get(self.spoil, mask)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.mask()

    def step(self, action):
        assert not self.strict or np.ravel(action)[-1] + 1 != self.illegal
        *result, _ = super().step(action)
        return *result, {"action_mask": [0, 0, 0]} if result[2] else self.mask()


gym.register("Faulty-v0", with_pixels(Faulty), max_episode_steps=100)
gym.register("Gamble-v0", with_pixels(Gamble))
gym.register("Interrupted-v0", with_pixels(Interrupted))
gym.register("Masked-v0", with_pixels(Masked))
gym.register("Units-v0", with_pixels(Units))
