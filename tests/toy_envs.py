"""Tiny envs with known answers. Use them as `--env-id toy_envs:Cue-v0`."""

import random
import subprocess
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

# Each action space, and the right action for either cue.
ACTIONS = {
    "discrete": (Discrete(2), [0, 1]),
    "offset": (Discrete(3, start=-1), [1, -1]),
    "multi": (MultiDiscrete([2, 3], start=[5, -1]), [[5, 1], [6, -1]]),
    "box": (Box(-1, 1, (1,)), [[-0.5], [0.5]]),
    "far": (Box(1000, 1010, (1,)), [[1008], [1002]]),
    "lopsided": (Box(np.array([0.0, -5]), np.array([10.0, 1]), dtype=np.float64), [[3, -1], [7, -3]]),
    "matrix": (Box(-0.1, 0.3, (2, 2)), [np.zeros((2, 2)), np.full((2, 2), 0.2)]),
    "integer": (Box(0, 4, (1,), np.int32), [[1], [3]]),
    "unbounded": (Box(-np.inf, np.inf, (1,)), [[-0.5], [0.5]]),
    "huge": (Box(-3e38, 3e38, (1,)), [[-0.5], [0.5]]),
    "text": (gym.spaces.Text(3), ["a", "b"]),
    "binary": (MultiBinary(2), [[0, 1], [1, 0]]),
}
# Each observation space, and how it shows a cue.
OBSERVATIONS = {
    "vector": (Box(0, 1, (2,)), lambda cue: np.eye(2, dtype=np.float32)[cue]),
    "distant": (Box(999, 1002, (1,), np.float64), lambda cue: np.array([1000.0 + cue])),
    "discrete": (Discrete(2, start=3), lambda cue: 3 + cue),
    "tuple": (Tuple([Discrete(2), Discrete(3)]), lambda cue: (cue, 1)),
    "grid": (Box(0, 255, (5, 5), np.uint8), lambda cue: np.full((5, 5), cue, np.uint8)),
    "image": (Box(0, 255, (6, 6, 3), np.uint8), lambda cue: picture(cue)),
    "nested": (
        Dict(a=Dict(b=MultiBinary(1), c=MultiDiscrete([2, 2])), d=Box(-1, 1, (1,), np.float64)),
        lambda cue: {"a": {"b": np.array([cue], np.int8), "c": np.array([0, cue])}, "d": np.zeros(1)},
    ),
    "sequence": (Sequence(Discrete(2)), lambda cue: (cue,)),
}


def picture(cue, side=6):
    """The top half lit, or the bottom."""
    return np.kron(np.eye(2)[cue][:, None, None], np.full((side // 2, side, 3), 255)).astype(np.uint8)


class Cue(gym.Env):
    """Ten steps. Each shows one of two cues and pays 1 for the action that goes with it, so the best return is 10.

    It fails on any action outside its space. `rude` makes it scribble on actions, reuse its
    observation array and return odd types. `nan` spoils its "obs" or "reward" from its 250th step on.
    """

    def __init__(self, actions="discrete", observations="vector", rude=False, nan=None):
        self.action_space, self.answers = ACTIONS[actions]
        self.observation_space, self.show = OBSERVATIONS[observations]
        self.rude, self.nan, self.lifetime, self.shared = rude, nan, 0, np.zeros(2, np.float32)

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        if self.nan == "obs" and self.lifetime >= 250:
            return np.full(2, np.nan, np.float32)
        if self.rude:
            self.shared[:] = self.show(self.cue)
            return self.shared
        return self.show(self.cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps, self.lifetime = self.steps + 1, self.lifetime + 1
        miss = np.abs(np.subtract(action, self.answers[self.cue]))
        if isinstance(self.action_space, Box):
            reward = float((miss < 0.4 * np.minimum(self.action_space.high / 2 - self.action_space.low / 2, 5)).all())
        else:
            reward = float(not miss.any())
        if self.nan == "reward" and self.lifetime >= 250:
            reward = np.nan
        if not self.rude:
            return self.observe(), reward, self.steps == 10, False, {}
        if isinstance(action, np.ndarray):
            action[...] = 0
        return self.observe(), np.array([reward]), np.bool_(self.steps == 10), False, {"ragged": np.zeros(self.cue + 1)}


class StayOrQuit(gym.Env):
    """Action 0 (or a negative one) pays 1 and goes on; the other pays 3 and terminates. The time limit is 2 steps.

    With gamma 0.9, staying is worth 10 to a learner that bootstraps the limit, and so it scores 2.
    One that takes the limit for an ending values staying below 3, quits at once and scores 3.
    """

    observation_space = Box(0, 1, (1,))

    def __init__(self, actions="discrete"):
        self.action_space = ACTIONS[actions][0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        quits = bool(np.sum(action) > 0)
        return np.ones(1, np.float32), 3.0 if quits else 1.0, quits, False, {}


class Count(gym.Env):
    """Shows how many steps the episode has had, pays 1 a step, and never ends by itself."""

    observation_space = Box(0, 10_000, (1,))

    def __init__(self, actions="discrete"):
        self.action_space = ACTIONS[actions][0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), 1.0, False, False, {}


class Careless(Count):
    """Draws from the global generators, as home-made envs often do."""

    def step(self, action):
        return super().step(action)[0], np.random.rand() + random.random(), False, False, {}


class Sleepy(Count):
    """Takes 10 ms a step but no CPU, like a simulator on another machine."""

    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


class Spawning(Count):
    """Starts a process at its first step, as a simulator's client might, and ends it only in `close`."""

    simulator = None

    def step(self, action):
        self.simulator = self.simulator or subprocess.Popen(["sleep", "300"])
        return super().step(action)

    def close(self):
        if self.simulator:
            self.simulator.kill()
            self.simulator.wait()


class TwoCues(Cue):
    """The cue is whether a picture and a number agree, so either alone says nothing.

    A step pays 1 less the distance to the right action: the best return is 10, or about 5 on one part alone.
    """

    def __init__(self, actions="box"):
        super().__init__(actions)
        self.observation_space = Dict(camera=Box(0, 255, (12, 12, 3), np.uint8), sensor=Box(0, 1, (1,)))

    def observe(self):
        shown, number = self.np_random.integers(2, size=2)
        self.cue = int(shown == number)
        return {"camera": picture(shown, 12), "sensor": np.array([number], np.float32)}

    def step(self, action):
        reward = 1 - np.abs(np.subtract(action, self.answers[self.cue])).item()
        obs, _, *rest = super().step(action)
        return obs, reward, *rest


class Chain(gym.Env):
    """A row of states, and ten more steps than it takes to walk it. Only the far end pays 10.

    A step back pays 0.05, as a lure. Which action leads on differs from state to state, so no
    constant policy gets there, and a random one hardly ever does. After Osband et al. 2016.
    """

    action_space = Discrete(2)

    def __init__(self, length=30):
        self.observation_space, self.length = Discrete(length), length
        self.onward = np.random.default_rng(0).integers(2, size=length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.steps = 0
        return 0, {}

    def step(self, action):
        onward = action == self.onward[self.state]
        self.state, self.steps = self.state + 1 if onward else max(0, self.state - 1), self.steps + 1
        arrived = self.state == self.length - 1
        reward = 10.0 if arrived else 0.0 if onward else 0.05
        return self.state, reward, arrived, not arrived and self.steps == self.length + 9, {}


class Track(gym.Env):
    """Shows x from -1 to 1 and pays -|a - target x| for 20 steps: the best is 0, and doing nothing about -10."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, pay=1.0, target=1, low=-1, high=1):
        self.action_space = Box(low, high, (1,))
        self.pay = pay
        self.target = target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, {}

    def step(self, action):
        reward = -self.pay * abs(action[0] - self.target * self.x[0])
        self.steps += 1
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, reward, self.steps == 20, False, {}


class Quiz(gym.Env):
    """Shows one of four cues, `length` times. It pays `base`, and 1 more for answering with the cue."""

    observation_space = Box(0, 1, (4,))
    action_space = Discrete(4)

    def __init__(self, length=20, base=0.0):
        self.length = length
        self.base = base

    def observe(self):
        self.cue = self.np_random.integers(4)
        return np.eye(4, dtype=np.float32)[self.cue]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.base + (action == self.cue)
        self.steps += 1
        return self.observe(), reward, self.steps == self.length, False, {}


def sketch():
    """CartPole as a stack of three 4 x 4 frames of bytes."""

    def draw(obs):
        return np.tile((128 + 40 * obs).clip(0, 255).astype(np.uint8), (4, 1))

    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), draw, Box(0, 255, (4, 4), np.uint8))
    return gym.wrappers.FrameStackObservation(env, 3)


def fitted(env, pixels=False, goal=False, actions=None):
    """With `pixels`, its vector of n numbers as a 1 x 1 image with n channels. With `goal`, in the goal interface."""
    env = AsGoal(env) if goal else env
    return gym.wrappers.ReshapeObservation(env, (1, 1, *env.observation_space.shape)) if pixels else env


def with_pixels(kind):
    """Gives an env the arguments of `fitted`."""
    return lambda pixels=False, goal=False, **kwargs: fitted(kind(**kwargs), pixels, goal)


def hidden(env_id, shown):
    """A classic task without its velocities."""

    def make(**kwargs):
        env = gym.make(env_id, **kwargs)
        space = Box(env.observation_space.low[shown], env.observation_space.high[shown])
        return gym.wrappers.TransformObservation(env, lambda obs: obs[shown], space)

    return make


class AsGoal(gym.ObservationWrapper):
    """Any toy env in the goal interface. Its goals mean nothing, so it is for use with --relabel 0."""

    def __init__(self, env):
        super().__init__(env)
        goal = Box(0, 1, (0,))
        self.observation_space = Dict(observation=env.observation_space, achieved_goal=goal, desired_goal=goal)
        env.unwrapped.compute_reward = lambda achieved, desired, info: np.zeros(len(achieved))

    def observation(self, obs):
        return {"observation": obs, "achieved_goal": np.zeros(0), "desired_goal": np.zeros(0)}


gym.register("HiddenCartPole-v0", hidden("CartPole-v1", [0, 2]))
gym.register("HiddenPendulum-v0", hidden("Pendulum-v1", [0, 1]))
gym.register("Careless-v0", with_pixels(Careless), max_episode_steps=3)
gym.register("Chain-v0", Chain)
gym.register("Count-v0", with_pixels(Count), max_episode_steps=3)
gym.register("Cue-v0", with_pixels(Cue), disable_env_checker=True)
gym.register("Endless-v0", with_pixels(Count))
gym.register("Sketch-v0", sketch)
gym.register("Sleepy-v0", Sleepy, max_episode_steps=10)
gym.register("Spawning-v0", Spawning, max_episode_steps=3)
gym.register("StayOrQuit-v0", with_pixels(StayOrQuit), max_episode_steps=2)
gym.register("TwoCues-v0", TwoCues)
