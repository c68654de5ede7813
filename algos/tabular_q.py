# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock", "gymnasium>=1.2,<2", "imageio", "mujoco>=3.3,<5", "numpy>=2.2", "pydantic>=2.7", "tensorboard",
#     "torch>=2.10", "tqdm", "tyro>=1",
# ]
# ///
"""Q-learning with a table, which holds one value for each state and action. For discrete actions.

    python algos/tabular_q.py --env-id CliffWalking-v1

Take the action with the highest value, or with probability epsilon a random one. After each step:

    Q(s, a) += lr * (r + gamma * max_a' Q(s', a') - Q(s, a))

The target takes the best next action and not the one that exploration goes on to choose. So the table
learns the values of the greedy policy while following another. Watkins and Dayan 1992, "Q-learning".
Their proof needs a shrinking step size and true states. Here the step size is fixed, and a Box of
observations is cut into bins, each of which passes for a state.
"""

from __future__ import annotations

import copy
import inspect
import json
import math
import os
import random
import re
import signal
import sys
import threading
import time
import traceback
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Tabular Q-learning. Counts of steps accept 1e6."""

    env_id: str = "CliffWalking-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count = 500_000  # env steps to train for
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Whole = 10  # noise-free episodes in each evaluation; 0 scores the latest training episodes
    stop_at_return: Real | None = None  # stop at the first evaluation that reaches this mean return

    bins: Count = 8  # equal bins in each dimension of a Box; one of up to 100 integers has a bin for each
    obs_low: Limits = ()  # where the bins start: one number, or one per dimension; else the Box's, or -3
    obs_high: Limits = ()  # where they end; else the Box's, or 3. What lies outside joins the nearest bin

    gamma: Fraction = 0.99  # discount per step
    lr: Share = 0.1  # how far a value moves towards its target
    termination_penalty: NonNegative = 0.0  # taken from the reward of a step that terminates, for learning only
    epsilon_start: Fraction | None = None  # the chance of a random action at first; None is 1; 0.1 with --init-from
    epsilon_end: Fraction = 0.05  # and in the end
    epsilon_steps: Count = 100_000  # steps from one to the other

    action_masks: bool = True  # if the env gives info["action_mask"], never take an action that it rules out
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned

    def __post_init__(self) -> None:
        settle(self)


# ---- The learning rule


def epsilon_at(steps: int, args: Any) -> float:
    return args.epsilon_start + (args.epsilon_end - args.epsilon_start) * min(1.0, steps / args.epsilon_steps)


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random, where `argmax` would always take the first. An illegal action has the value -inf."""
    exploring = rng.random() < epsilon
    candidates = values > -np.inf if exploring else values == values[values.argmax()]
    actions = candidates.nonzero()[0]
    return int(actions[rng.integers(len(actions)) if len(actions) > 1 else 0])


def q_target(reward: float, next_values: np.ndarray, terminated: bool, gamma: float) -> float:
    """A time limit is not terminal: the task would have gone on, so its value still counts."""
    return reward if terminated else reward + gamma * next_values.item(next_values.argmax())


# ---- The loop


def train(args: Args, env_fn: EnvFn | None = None, on_eval: OnEval | None = None) -> dict[str, Any]:
    with Training(args, env_fn, on_eval) as run:
        args = run.args
        (env,) = open_envs(run, 1)
        table, state_of = make_table(run.env, args)  # zeros, and a function from an observation to its row
        run.keep(model=table)

        q = table.get_parameter("q").numpy()  # (states, actions), sharing the table's memory
        for step in run.loop():  # between steps it logs, evaluates and saves
            if env.done:
                env.reset()
                state = state_of(env.obs)

            action = epsilon_greedy(legal(q[state], env.mask), epsilon_at(step, args), run.rng)
            next_obs, reward, terminated, _ = env.step(action)
            next_state = state_of(next_obs)

            reward -= args.termination_penalty * terminated
            target = q_target(reward, legal(q[next_state], env.mask), terminated, args.gamma)
            error = target - q.item(state, action)
            q[state, action] += args.lr * error
            run.note({"loss/critic": error**2})
            state = next_state
    return run.result


# ======== The algorithm ends here. Below: small helpers, env adapters, flags, the run folder and bad input. ========

# ---- Particular to this script


def derived_defaults(args: Args) -> Iterator[tuple[str, Any]]:
    """The value of each field that is left as None."""
    yield "epsilon_start", max(0.1, args.epsilon_end) if args.init_from else 1.0


def unrecorded_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    """What a run had, if its config.json is older than these flags."""
    return {"action_masks": False}


Limits = tuple[Annotated[float, pydantic.Field(ge=-1e15, le=1e15)], ...]


def make_policy(q: np.ndarray, state_of: Callable[[Any], int], space: Any) -> Policy:
    """From the env's observation, and its mask if it has one, to the env's action, without noise."""

    def policy(obs: Any, mask: Any = None) -> Any:
        return to_env_action(space, int(legal(q[state_of(obs)], joint_mask(space, mask)).argmax()))

    return policy


def policy_parts(args: Args, env: gym.Env) -> dict[str, Any]:
    """The parts of a checkpoint that acting needs, untrained."""
    return {"model": make_table(env, args)[0]}


def policy_from(parts: dict[str, Any], env: gym.Env, args: Args, device: str) -> Policy:
    _, state_of = number_states(env.observation_space, args)
    return make_policy(parts["model"].get_parameter("q").numpy(), state_of, env.action_space)


def readings(run: Training, evaluating: bool) -> dict[str, Any]:
    """What is logged beside the losses."""
    return {}


def to_observation(space: gym.Space, obs: Any) -> Any:
    """The loop numbers the env's own observations."""
    return obs


def number_states(space: Any, args: Args) -> tuple[int, Callable[[Any], int]]:
    """How many states the space has, and a function from an observation to its state's number."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.n), lambda obs: int(obs) - int(space.start)
    if isinstance(space, gym.spaces.Box) and space.dtype.kind != "f" and np.all(1.0 * space.high - space.low < 100):
        space = gym.spaces.MultiDiscrete(space.high.astype(int) - space.low + 1, start=space.low)
    if isinstance(space, gym.spaces.Box):
        edges = bin_edges(space, args)
        bins = [args.bins] * space.low.size
        return math.prod(bins), lambda obs: combine((finite(np.ravel(obs), "an observation") >= edges).sum(0), bins)
    if isinstance(space, gym.spaces.MultiBinary):
        space = gym.spaces.MultiDiscrete(np.full(space.shape, 2))
    if isinstance(space, gym.spaces.Tuple | gym.spaces.Dict | gym.spaces.MultiDiscrete):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        sizes, numbers = zip(*(number_states(space[key], args) for key in keys), strict=True)
        return math.prod(sizes), lambda obs: combine([f(obs[key]) for key, f in zip(keys, numbers, strict=True)], sizes)
    raise ValueError(f"{SCRIPT} cannot number the observations of {space}")


def bin_edges(space: gym.spaces.Box, args: Args) -> np.ndarray:
    """The borders between bins, of shape (bins - 1, dimensions)."""
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    low = np.where(low > -1e8, low, np.minimum(-3, high - 3))
    high = np.where(high < 1e8, high, np.maximum(3, low + 3))
    if {len(args.obs_low), len(args.obs_high)} - {0, 1, len(low)}:
        raise ValueError(f"give one limit, or {len(low)}")
    low[:], high[:] = args.obs_low or low, args.obs_high or high
    if (low > high).any():
        raise ValueError(f"the bins would start at {low} and end at {high}")
    return np.linspace(low, high, args.bins + 1)[1:-1]


def combine(digits: Any, sizes: Sequence[int]) -> int:
    """One number from several, as 4 and 2 make 42 where both sizes are 10."""
    number = 0
    for digit, size in zip(digits, sizes, strict=True):
        number = number * size + int(digit)
    return number


def make_table(env: gym.Env, args: Args) -> tuple[nn.Module, Callable[[Any], int]]:
    """Zeros of shape (states, actions), held by a module for the checkpoint, and the states' numbering."""
    with refusing(f"--bins {args.bins} --obs-low {args.obs_low} --obs-high {args.obs_high}, {env.observation_space}"):
        states, state_of = number_states(env.observation_space, args)
        actions = count_actions(env.action_space)
        if 8 * states * actions > memory_limit():
            raise MemoryError(f"a table of about 10^{math.log10(states):.0f} states does not fit in memory")
        table = torch.from_numpy(np.zeros((states, actions)))
    return nn.ParameterDict({"q": table}).requires_grad_(False), state_of


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes: the machine's memory, or less if a container or a cluster's job confines this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    groups = root / "proc/self/cgroup"
    lines = groups.read_text().splitlines() if groups.exists() else []
    for group in (Path(line.split(":", 2)[2].lstrip("/")) for line in lines):
        for level in (group, *group.parents):
            for name in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):  # cgroups 2 and 1
                file = root / "sys/fs/cgroup" / name
                if file.exists() and file.read_text().strip().isdigit():
                    limits.append(int(file.read_text()))
    return min(limits)


# ---- Illegal actions


def legal(values: Any, mask: Any) -> Any:
    """An array or a tensor of values, with -inf wherever the mask rules the action out."""
    if mask is None:
        return values
    return values.masked_fill(~mask, -math.inf) if isinstance(values, Tensor) else np.where(mask, values, -np.inf)


# ---- Discrete actions as one joint choice


def check_discrete(space: gym.Space, otherwise: str = "") -> None:
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        raise ValueError(f"{SCRIPT} needs {otherwise}Discrete, MultiDiscrete or MultiBinary actions, not {space}")
    if not isinstance(space, gym.spaces.Discrete) and count_actions(space) > 100_000:
        raise ValueError(f"{space} has over 100,000 combinations; ppo.py chooses each part on its own")


def count_actions(space: Any) -> int:
    return math.prod(choices(space).tolist())


def to_discrete_action(space: Any, action: int) -> Any:
    """The algorithm numbers the combinations from 0."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + action
    parts = np.reshape(np.unravel_index(action, choices(space)), space.shape)
    return (parts + getattr(space, "start", 0)).astype(space.dtype)


# ---- Discrete actions only


def check_actions(space: gym.Space) -> None:
    check_discrete(space)


to_env_action = to_discrete_action

# ---- Registered envs


def make_registered(args: Args) -> gym.Env:
    try:
        return gym.make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs)  # CheckedEnv does that job
    except gym.error.UnregisteredEnv as error:
        if re.search("ALE/|NoFrameskip|MinAtar/", args.env_id):
            raise ValueError("for Atari and MinAtar games, use dqn_per_atari.py") from error
        raise


# ---- The env as the loop sees it


class Episode(NamedTuple):
    obs: Any  # the first
    action: Any  # the first
    rewards: list[float]


class PlainEnv:
    """Gives and takes what the algorithm works with, and keeps the latest observation as `obs`.

    Each episode is seeded from the run's generator, so nothing of the env need be saved between episodes.
    """

    def __init__(self, env: CheckedEnv, rng: np.random.Generator, on_episode: Callable[..., None]) -> None:
        self.env = env
        self.rng = rng
        self.on_episode = on_episode  # is given the return, and the success if the env tells of it
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.done = True
        self.obs: Any = None
        self.mask: np.ndarray | None = None  # true for each legal action; None if all are
        self.info: dict[str, Any] = {}
        self.episode = Episode(None, None, [])
        self.last_episode: Episode | None = None

    def reset(self) -> None:
        obs, self.info = self.env.reset(seed=int(self.rng.integers(2**31)))
        self.obs = to_observation(self.observation_space, obs)
        self.mask = joint_mask(self.action_space, self.env.mask)
        self.done = False
        self.episode = Episode(self.obs, None, [])

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        """The next observation, the reward, and whether the episode terminated or was truncated."""
        obs, reward, terminated, truncated, self.info = self.env.step(to_env_action(self.action_space, action))
        self.obs = to_observation(self.observation_space, obs)
        if self.mask is not None:
            self.mask = joint_mask(self.action_space, self.env.mask)
        self.done = terminated or truncated
        if not self.episode.rewards:
            self.episode = Episode(self.episode.obs, action, [])
        self.episode.rewards.append(reward)
        if self.done:
            self.last_episode = self.episode
            self.on_episode(sum(self.episode.rewards), self.env.successes.pop() if self.env.successes else None)
        return self.obs, reward, terminated, truncated


def joint_mask(space: gym.Space, mask: Any) -> np.ndarray | None:
    """From a mask as the env gives it to one over every combination of the action's parts."""
    if mask is None:
        return None
    legal = np.ones(1, bool)
    for part in np.split(read_mask(space, {"action_mask": mask}), choices(space).cumsum()[:-1]):
        legal = np.outer(legal, part).ravel()
    return legal


def latest_observations(envs: list[PlainEnv]) -> np.ndarray:
    """One row for each env, after resetting those whose episode has ended."""
    for env in envs:
        if env.done:
            env.reset()
    return np.array([env.obs for env in envs])


# ---- Envs in this process


def open_envs(run: Training, count: int) -> list[PlainEnv]:
    envs = [PlainEnv(run.open_env(), run.rng, run.end_episode) for _ in range(count)]
    run.envs += envs
    run.try_a_second_env()
    return envs


# ---- Any Gymnasium env

EnvFn = Callable[..., gym.Env]
TIME_LIMIT = 10_000
NUMBERS = {bool, int, float, np.bool_, np.float32, np.float64}
CUT_SHORT = (
    f"note: the env has no time limit, and an episode was cut at {TIME_LIMIT:,} steps. "
    """Set another with --env-kwargs '{"max_episode_steps": N}'; -1 is none in training"""
)
OLD_GYM = (
    "That is the old Gym API: reset(*, seed=None, options=None) must return (obs, info), and step "
    "(obs, reward, terminated, truncated, info). Shimmy's GymV21CompatibilityV0 converts such an env"
)
FROM_ENV = "raised by the env"


def make_env(args: Args, env_fn: EnvFn | None = None, training: bool = False) -> CheckedEnv:
    """The user's env, in its own terms. Only in training may it go without a time limit."""
    if ":" in args.env_id and "" not in sys.path:
        sys.path.append("")  # look for the env's module in the working directory too
    with refusing("--env-kwargs"):
        culprit = f"env_fn {name_of(env_fn)}" if env_fn else f"--env-id {args.env_id}"
        culprit += f" --env-kwargs {to_json(args.env_kwargs):.200}"
    kwargs = dict(args.env_kwargs)
    limit = kwargs.pop("max_episode_steps", None)
    with refusing(culprit), warnings.catch_warnings(), ExitStack() as unless_usable:
        warnings.filterwarnings("ignore", ".*is out of date")
        env = env_fn(**kwargs) if env_fn else make_registered(args)
        if not isinstance(env, gym.Env):
            raise ValueError(f"it gave a {type(env).__name__}, and not a single gymnasium.Env")
        unless_usable.callback(env.close)
        if env_fn and limit not in (None, -1):
            env = gym.wrappers.TimeLimit(env, limit)
        if not env.observation_space.is_np_flattenable:
            raise ValueError(f"observations of {env.observation_space} do not fit in a vector")
        check_actions(env.action_space)
        unless_usable.pop_all()
    unlimited = has_time_limit(env) or (training and limit == -1)
    return CheckedEnv(env, math.inf if unlimited else TIME_LIMIT, getattr(args, "action_masks", None))


def name_of(env_fn: EnvFn | None) -> str | None:
    named: Any = getattr(env_fn, "func", env_fn)  # a functools.partial has no name of its own
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}" if env_fn else None


def has_time_limit(env: gym.Env) -> bool:
    return isinstance(env, gym.wrappers.TimeLimit) or (isinstance(env, gym.Wrapper) and has_time_limit(env.env))


class CheckedEnv(gym.Wrapper):
    """Holds an env to its spaces, and gives plain floats and bools whatever types it returns.

    `use_masks` is None in a script that has no use for info["action_mask"].
    """

    def __init__(self, env: gym.Env, limit: float, use_masks: bool | None) -> None:
        super().__init__(env)
        self.check = observation_check(env.observation_space)
        self.limit = limit
        self.use_masks = use_masks
        self.elapsed = 0
        self.mask: np.ndarray | None = None  # of the latest observation
        self.successes: list[float] = []  # of the episodes that ended with info["is_success"]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        result = self.call(self.env.reset, seed=seed, options=options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise BadEnv(f"error: the env's reset returned no info. {OLD_GYM}")
        obs, info = result[0], result[1] or {}
        self.check(obs)
        self.elapsed = 0
        self.mask = self.first_mask(info)
        return obs, info

    def step(self, action: Any) -> tuple:
        try:
            result = self.env.step(action)
        except Exception as error:
            blame(error)
            raise
        if len(result) != 5:
            raise BadEnv(f"error: the env's step returned {len(result)} values. {OLD_GYM}")
        obs, reward, terminated, truncated, info = result
        self.check(obs)
        reward = finite(float(reward if type(reward) in NUMBERS else single(reward, "reward")), "a reward")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = bool(single(terminated, "terminated"))
            truncated = bool(single(truncated, "truncated"))
        info = info or {}
        self.elapsed += 1
        if self.elapsed >= self.limit and not (terminated or truncated):
            notice(CUT_SHORT)
            truncated = True
        if self.mask is not None:
            self.mask = np.ones_like(self.mask) if terminated else read_mask(self.action_space, info)
        if (terminated or truncated) and "is_success" in info:
            self.successes.append(float(single(info["is_success"], 'info["is_success"]')))
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self.call(self.env.close)

    def call(self, method: Callable, *values: Any, **named: Any) -> Any:
        try:
            return method(*values, **named)
        except Exception as error:
            blame(error)
            raise

    def first_mask(self, info: dict[str, Any]) -> np.ndarray | None:
        if "action_mask" not in info or self.use_masks is False:
            return None
        if not self.use_masks or isinstance(self.action_space, gym.spaces.Box):
            notice(IGNORED_MASK)
            return None
        notice(USED_MASK)
        return read_mask(self.action_space, info)


USED_MASK = 'note: actions that info["action_mask"] rules out are never taken; --no-action-masks ignores it'
IGNORED_MASK = 'note: info["action_mask"] is ignored; tabular_q.py, dqn_per.py and ppo.py obey it, for discrete actions'


def blame(error: Exception) -> None:
    """Mark an error as the env's, or refuse the env if the error shows that it has the old API."""
    if re.search(r"expected 5, got 4|reset\(\) got an unexpected keyword", str(error)):
        raise BadEnv(f"error: the env failed with: {error}. {OLD_GYM}") from error
    error.add_note(FROM_ENV)


def single(value: Any, what: str) -> Any:
    """The one number in a number, an array or a tensor."""
    if type(value) in NUMBERS:
        return value
    array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise BadEnv(f"error: the env's {what} must be one number, not {value!r:.200}")
    return array.item()


def observation_check(space: Any) -> Callable[[Any], None]:
    """Refuses what would be misread in silence. A Box's bounds are often wrong, and nothing relies on them."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return partial(check_parts, space, {key: observation_check(space[key]) for key in keys})
    if isinstance(space, gym.spaces.Discrete):  # the usual cases are let through at a glance, as steps can be cheap
        states = range(space.start, space.start + space.n)
        return lambda obs: None if type(obs) is int and obs in states else check_array(space, obs)
    if isinstance(space, gym.spaces.Box) and space.dtype != np.uint8:
        shape = space.shape
        return lambda obs: None if getattr(obs, "shape", None) == shape else check_array(space, obs)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return partial(check_array, space)
    return lambda _: None


def check_parts(space: gym.Space, checks: dict[Any, Callable[[Any], None]], obs: Any) -> None:
    for key, check in checks.items():
        try:
            part = obs[key]
        except (LookupError, TypeError) as error:
            raise BadEnv(f"error: the env gave an observation with no part {key!r}, unlike {space}") from error
        check(part)


def check_array(space: Any, obs: Any) -> None:
    array, shape = np.asarray(obs), space.shape
    if array.shape != shape and (array.size != math.prod(shape) or min(array.squeeze().ndim, len(shape)) > 2):
        raise BadEnv(f"error: the env gave an observation of shape {array.shape}, but its space says {shape}")
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        offsets = array.ravel() - np.ravel(space.start)
        if ((offsets < 0) | (offsets >= choices(space))).any():
            raise BadEnv(f"error: the env gave the observation {obs}, which is not in {space}")
    elif space.dtype == np.uint8 and array.dtype.kind == "f" and array.max() <= 1 and (array % 1).any():
        raise BadEnv(f"error: the env gave {array.dtype} observations up to 1, but its space says uint8: {space}")


def choices(space: Any) -> np.ndarray:
    """How many options each part of a discrete action has."""
    if isinstance(space, gym.spaces.MultiBinary):
        return np.full(math.prod(space.shape), 2)
    return np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)


def read_mask(space: gym.Space, info: dict[str, Any]) -> np.ndarray:
    """True for each legal option, with the parts of a MultiDiscrete action end to end."""
    if "action_mask" not in info:
        raise BadEnv('error: the env gave info["action_mask"] at its reset, but not at every step')
    given, sizes = info["action_mask"], choices(space)
    mask = np.asarray(np.hstack(given) if isinstance(given, tuple) else given) != 0
    if mask.shape != (sizes.sum(),):
        raise BadEnv(f'error: info["action_mask"] has shape {mask.shape}, but {space} needs ({sizes.sum()},)')
    if not np.logical_or.reduceat(mask, sizes.cumsum() - sizes).all():
        raise BadEnv('error: info["action_mask"] leaves no legal action, in a state that is not terminal')
    return mask


def has_image(space: Any) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(has_image, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return isinstance(space, gym.spaces.Box) and len(space.shape) >= (2 if space.dtype == np.uint8 else 3)


# ---- Flags


def parsed(metavar: str, parse: Callable[[str], Any]) -> Any:
    """Has tyro read a flag's value with `parse`."""
    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(1, metavar, lambda words: parse(words[0]), lambda _: True, lambda value: [to_json(value)])


def parse_count(text: str) -> int:
    """Takes 1e6, but not 1.5."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not a whole number")
    return int(float(text))


def to_json(value: Any) -> str:
    """JSON in which arrays and paths are tagged, for `from_json` to restore."""

    def tagged(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return {"__array__": x.tolist(), "dtype": str(x.dtype)}
        if isinstance(x, np.generic):
            return x.item()
        if isinstance(x, os.PathLike):
            return {"__path__": os.fspath(x)}
        raise ValueError(f"a {type(x).__name__} cannot be saved with the run; make the env in a function, as env_fn")

    return json.dumps(value, default=tagged)


def from_json(text: str) -> Any:
    def untagged(x: dict[str, Any]) -> Any:
        if "__array__" in x:
            return np.array(x["__array__"], x["dtype"])
        return Path(x["__path__"]) if "__path__" in x else x

    return json.loads(text, object_hook=untagged)


def holdable(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if (weights := sum(inputs * outputs for inputs, outputs in pairwise(sizes))) > 4e9:
        raise ValueError(f"{weights:.0e} weights are too many to hold in memory")
    return sizes


Count = Annotated[int, pydantic.Field(ge=1, le=10**15), parsed("N", parse_count)]
Whole = Annotated[int, pydantic.Field(ge=0, le=10**15), parsed("N", parse_count)]
Layers = Annotated[tuple[Count, ...], pydantic.AfterValidator(holdable)]
Real = Annotated[float, pydantic.Field(ge=-math.inf)]
Positive = Annotated[float, pydantic.Field(gt=0, le=1e15)]
NonNegative = Annotated[float, pydantic.Field(ge=0, le=1e15)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Switch = Annotated[bool | None, tyro.conf.DisallowNone]  # --x or --no-x; with neither, it follows other flags
Device = Annotated[str, pydantic.BeforeValidator(str)]
Folder = Annotated[Path, pydantic.AfterValidator(Path.expanduser)]
Json = Annotated[dict[str, Any], parsed("JSON", from_json)]


class Derived:
    """Marks a default that follows other fields, so that `dataclasses.replace` works it out again."""

    plain: Any

    def __deepcopy__(self, _: object) -> Any:  # which `dataclasses.asdict` calls
        return self.plain

    def __repr__(self) -> str:
        return repr(self.plain)


class DerivedInt(Derived, int): ...


class DerivedFloat(Derived, float): ...


class DerivedStr(Derived, str): ...


@cache
def field_types() -> dict[str, pydantic.TypeAdapter]:
    hints = get_type_hints(Args, globals(), include_extras=True)
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return {name: pydantic.TypeAdapter(hint, config=config) for name, hint in hints.items()}


def settle(args: Args) -> None:
    """Hold each field to its type, and fill in the defaults that follow other fields."""
    for name, kind in field_types().items():
        value = getattr(args, name)
        value = value.item() if isinstance(value, np.generic) else value
        try:
            setattr(args, name, None if isinstance(value, Derived) else kind.validate_python(value))
        except pydantic.ValidationError as error:
            typed = " ".join(map(str, value)) if isinstance(value, tuple) else value
            raise ValueError(f"{flag(name)} {typed}: {error.errors()[0]['msg']}") from None
    for name, value in derived_defaults(args):
        if getattr(args, name) is None and value is not None:
            marked = {float: DerivedFloat, str: DerivedStr}.get(type(value), DerivedInt)(value)
            marked.plain = value.plain if isinstance(value, Derived) else value
            setattr(args, name, marked)


def values_of(args: Args) -> dict[str, Any]:
    """Each field, with the derived ones as plain values."""
    values = {each.name: getattr(args, each.name) for each in fields(args)}
    return {name: value.plain if isinstance(value, Derived) else value for name, value in values.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# ---- Bad input


class Refusal(SystemExit, Exception):
    """A few lines and no traceback on the command line; an ordinary exception to a caller of `train`."""


class BadEnv(Refusal):
    """The env does not keep to Gymnasium's interface, or to its own spaces."""


@contextmanager
def refusing(culprit: str) -> Iterator[None]:
    """Turn an error in the block into a short message that names the input at fault."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"error: {culprit}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """An error's type and text, and the line of the user's code that it came from."""
    libraries = {"common", "filelock", "gymnasium", "numpy", "torch", *sys.stdlib_module_names}
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is not globals() and frame.f_globals.get("__name__", "").split(".")[0] not in libraries
    ]
    if not places:
        return f"{error!s:.500}" if type(error) is ValueError else f"{type(error).__name__}: {error!s:.500}"
    file, line = ([place for place in places if "site-packages" not in place[0]] or places)[-1]
    return f"{type(error).__name__}: {error!s:.500}\n  at {file}, line {line}"


def finite(value: Any, what: str) -> Any:
    """Pass a number or an array through. A NaN stops the run, and `Run` names the step."""
    if not (math.isfinite(value) if isinstance(value, float) else np.isfinite(value).all()):
        raise FloatingPointError(f"{what} is NaN or infinite")
    return value


NOTICES: set[str] = set()


def notice(text: str) -> None:
    """Say it once in a run."""
    if text not in NOTICES:
        NOTICES.add(text)
        tqdm.write(text, sys.stderr)


# ---- Evaluation

Policy = Callable[..., Any]  # from the env's observation to the env's action
OnEval = Callable[[int, float], Any]  # is given the steps and the score; a true result ends the run


def evaluate(policy: Policy, env: gym.Env, episodes: int) -> list[float]:
    """The return of each episode, from the same starts every time. Closes the env."""
    takes_mask = "mask" in inspect.signature(policy).parameters
    returns = [0.0] * episodes
    with env:
        for episode in range(episodes):
            obs, _ = env.reset(seed=1_000_000 + episode)
            if hasattr(policy, "reset"):
                policy.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                masked = takes_mask and env.has_wrapper_attr("use_masks")
                action = policy(obs, env.get_wrapper_attr("mask")) if masked else policy(obs)
                obs, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += float(reward)
    return returns


def load_policy(run_dir: str | Path, best: bool = False, env_fn: EnvFn | None = None) -> Policy:
    """A saved run's last or best policy, from the env's observation to the env's action."""
    return policy_from(*load_parts(run_dir, best, env_fn), device="cpu")


def load_parts(run_dir: str | Path, best: bool, env_fn: EnvFn | None) -> tuple[dict[str, Any], gym.Env, Args]:
    """The modules that a saved policy is made of, a closed env for its spaces, and the run's settings."""
    folder = Path(run_dir).expanduser()
    args = load_args(folder)
    check_env_fn(folder, env_fn)
    with borrowed_globals(), make_env(args, env_fn) as env:
        parts = policy_parts(args, env)
    restore(folder / ("best.pt" if best else "checkpoint.pt"), parts)
    return parts, env, args


# ---- The run folder, in a script that does not resume

SCRIPT = Path(__file__).stem
SOURCE = Path(__file__).read_bytes()
CHECKPOINT_FORMAT = 1
OPTIONAL_PARTS = ("normalizer", "scales")  # a checkpoint may lack them if its run has no use for them


def write(path: Path, data: dict[str, Any]) -> None:
    """Write beside `path` and then rename, so that a kill or a full disk leaves the old file whole."""
    try:
        with open(path.with_suffix(".partial"), "wb") as file:
            if path.suffix == ".pt":
                torch.save(data, file)
            else:
                file.write(json.dumps(data, default=str).encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else None  # torch.save hides what stopped it
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise Refusal(f"error: cannot write {path}: {cause or error}") from error
    finally:
        path.with_suffix(".partial").unlink(missing_ok=True)


def settings_of(args: Args) -> dict[str, Any]:
    """The arguments as config.json holds them."""
    values = {name: str(value) if isinstance(value, Path) else value for name, value in values_of(args).items()}
    return json.loads(to_json(values))


def load_args(run_dir: Path) -> Args:
    with refusing(f"--run-dir {run_dir}: cannot load config.json"):
        config = from_json((run_dir / "config.json").read_text())
        if config["script"] != SCRIPT:
            raise ValueError(f"it is from {config['script']}, not {SCRIPT}")
        return Args(**unrecorded_settings(config["args"]) | config["args"] | {"run_dir": run_dir})


def check_env_fn(run_dir: Path, env_fn: EnvFn | None) -> None:
    recorded = json.loads((run_dir / "config.json").read_text()).get("env_fn")
    if recorded and not env_fn:
        raise Refusal(
            f"error: {run_dir} was trained on an env from the function {recorded!r}. Give it again: "
            "as env_fn in Python, or to a tool as --env-fn module:function"
        )


def restore(file: Path, parts: dict[str, Any]) -> dict[str, Any]:
    """Load each part's state from a checkpoint, and return the whole of it. No code in the file can run."""
    with refusing(f"--run-dir {file.parent}: cannot load {file.name}"):
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError("it is damaged")
        checkpoint = torch.load(file, "cpu", weights_only=True, mmap=True)
        if (checkpoint["script"], checkpoint["format"]) != (SCRIPT, CHECKPOINT_FORMAT):
            raise ValueError(f"it is from {checkpoint['script']}, in format {checkpoint['format']}")
        for name, part in parts.items():  # an optimizer would keep the mapped file's tensors; a replay copies its own
            if name in checkpoint or name not in OPTIONAL_PARTS:
                part.load_state_dict(checkpoint[name] if name == "replay" else copy.deepcopy(checkpoint[name]))
        return checkpoint


def load_checkpoint(run_dir: Path, model: nn.Module) -> None:
    restore(run_dir / "checkpoint.pt", {"model": model})


class Run:
    """The run's folder, step count, log and progress bar. A checkpoint holds each part's state_dict."""

    env_fn: EnvFn | None = None

    def __init__(self, args: Args, model: nn.Module, **parts: Any) -> None:
        self.model = model
        self.parts: dict[str, Any] = {"model": model} | parts
        self.args = args
        self.total = args.total_timesteps or 0
        self.result: dict[str, Any] = {"steps": 0, "seconds": 0.0, "eval_return": -math.inf, "curve": []}
        self.best = -math.inf  # the score of best.pt
        self.called_off = False
        task = name_of(self.env_fn) or args.env_id
        name = re.sub(r"[^A-Za-z0-9_-]", "-", f"{SCRIPT}_{task:.60}_{time.strftime('%Y%m%d-%H%M%S')}")
        self.folder = Path(args.run_dir or f"runs/{name}_{os.urandom(3).hex()}")
        seed_globals(args.seed)
        with ExitStack() as opening, refusing(f"--run-dir {self.folder}"):
            self.found = set(self.folder.iterdir()) if self.folder.is_dir() else None  # what is not this run's
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                opening.enter_context(filelock.FileLock(self.folder / "lock", timeout=0))
            except filelock.Timeout:
                raise ValueError("another process is writing to it") from None
            self.take_over()
            self.write_config()
            self.steps = self.before = self.saved_at = self.returns_logged_at = self.result["steps"]
            self.announce()
            self.open_log(opening)
            self.bar = opening.enter_context(tqdm(initial=self.steps, total=self.total, unit="step", disable=None))
            self.opened = opening.pop_all()
        self.started = time.perf_counter() - self.result["seconds"]

    def take_over(self) -> None:
        if any((self.folder / file).exists() for file in ("config.json", "checkpoint.pt", "result.json")):
            raise ValueError("it holds a run already")

    def write_config(self) -> None:
        """Write the settings, and a copy of the script: one more if it has changed since the run began."""
        used = [sys.modules[name] for name in ("gymnasium", "mujoco", "numpy", "torch") if name in sys.modules]
        versions = {library.__name__: library.__version__ for library in used}
        config = {
            "script": SCRIPT,
            "args": settings_of(self.args),
            "versions": versions,
            "env_fn": name_of(self.env_fn),
        }
        write(self.folder / "config.json", config)
        (self.folder / "result.json").unlink(missing_ok=True)  # a run being extended is no longer finished
        copies = [path for path in self.folder.glob("*.py") if path.name.startswith(f"{SCRIPT}.")]
        if not any(path.read_bytes() == SOURCE for path in copies):
            later = f".from-step-{self.result['steps']}" if copies or self.result["steps"] else ""
            (self.folder / f"{SCRIPT}{later}.py").write_bytes(SOURCE)

    def announce(self) -> None:
        print(f"saving to {self.folder}", flush=True)

    def open_log(self, opening: ExitStack) -> None:
        """The event file is written by a thread of TensorBoard's, which must not print a traceback if it fails."""
        usual = threading.excepthook
        threading.excepthook = lambda hook: None if "tensorboard" in type(hook.thread).__module__ else usual(hook)
        opening.callback(setattr, threading, "excepthook", usual)
        self.logging = True
        with self.sparing_the_run():
            self.writer = SummaryWriter(str(self.folder), purge_step=self.steps and self.steps + 1)
        opening.callback(self.to_log, "close")

    @contextmanager
    def sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.logging = False
            notice(f"warning: the TensorBoard log has stopped, and training goes on: {error}")

    def to_log(self, method: str, *values: Any) -> None:
        if self.logging:
            with self.sparing_the_run():
                getattr(self.writer, method)(*values)

    def log(self, scalars: dict[str, Any]) -> None:
        for tag, value in scalars.items():
            step = self.steps
            if tag == "train/return":  # TensorBoard keeps one value a step, so each episode gets a step of its own
                step = self.returns_logged_at = max(self.returns_logged_at, self.before) + 1
                self.bar.set_postfix_str(f"return {value:.1f}", refresh=False)
            self.to_log("add_scalar", tag, value, step)

    def solved(self) -> bool:
        goal = self.args.stop_at_return
        return self.called_off or (goal is not None and self.result["eval_return"] >= goal)

    def finished(self) -> bool:
        return self.solved() or self.steps >= self.total

    def scored(self) -> bool:
        """Whether the latest evaluation was of this very step."""
        return bool(self.result["curve"]) and self.result["curve"][-1][0] == self.steps

    def advance(self, steps: int) -> None:
        self.before = self.steps
        self.steps += steps
        self.bar.update(steps)

    def due(self, period: int) -> int:
        """How many multiples of `period` the last `advance` reached."""
        return self.steps // period - self.before // period

    def unsaved(self, period: int) -> bool:
        """Whether a multiple of `period` has gone by since the last checkpoint."""
        return self.steps // period > self.saved_at // period

    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def clock_stopped(self) -> Iterator[float]:
        seconds = self.seconds()
        try:
            yield seconds
        finally:
            self.started = time.perf_counter() - seconds

    def score(self, policy: Policy) -> None:
        """Evaluate on a fresh env."""
        with self.clock_stopped() as seconds:
            with borrowed_globals():
                env = make_env(self.args, self.env_fn)
                returns = evaluate(policy, env, self.args.eval_episodes)
            self.record(self.steps, seconds, returns, env.successes)

    def record(self, steps: int, seconds: float, returns: list[float], successes: Sequence[float] = ()) -> None:
        """Take the scores of the policy as it was at `steps`."""
        mean = float(np.mean(returns))
        self.result |= {"steps": steps, "seconds": seconds, "eval_return": mean, "eval_returns": returns}
        self.result["curve"].append([steps, seconds, mean])
        self.result.pop("scored_on", None)
        kind = "eval" if self.args.eval_episodes else "recent training"
        line = f"step {steps}  {seconds:.0f} s  "
        if len(successes):
            self.result["eval_success"] = float(np.mean(successes))
            line += f"success {self.result['eval_success']:.0%}  "
        if self.args.eval_episodes:
            self.to_log("add_scalar", "eval/return", mean, steps)
            if len(successes):
                self.to_log("add_scalar", "eval/success", self.result["eval_success"], steps)
        else:
            self.result["scored_on"] = "training episodes"
        self.to_log("add_scalar", "time/steps_per_second", steps / seconds, steps)
        with tqdm.external_write_mode():
            print(f"{line}{kind} return {mean:.1f}", flush=True)

    def states(self, parts: dict[str, Any]) -> dict[str, Any]:
        saved: dict[str, Any] = {"format": CHECKPOINT_FORMAT, "script": SCRIPT}
        for name, part in parts.items():  # a safe load takes tensors, but not arrays
            state = part.state_dict()
            saved[name] = {key: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for key, x in state.items()}
            for tensor in state.values() if isinstance(part, nn.Module) else ():
                finite(tensor.cpu().numpy(), "a weight")
        return saved

    def save(self) -> None:
        if not (self.scored() or self.solved()):
            self.result |= {"steps": self.steps, "seconds": self.seconds()}
        saved = self.states(self.parts) | {"result": self.result}
        self.to_log("flush")
        write(self.folder / "checkpoint.pt", saved)
        self.saved_at = self.steps

    def farewell(self) -> str:
        """What a stopped run prints last."""
        saved = f"the policy of step {self.saved_at} is in {self.folder}" if self.saved_at else "nothing is saved"
        return f"stopped at step {self.steps}; {saved}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self.opened:
            if error is None:
                write(self.folder / "result.json", self.result)
        if isinstance(error, FloatingPointError):
            raise Refusal(f"error: step {self.steps}: {error}") from error
        if isinstance(error, KeyboardInterrupt):
            print(self.farewell(), flush=True)
            sys.exit(128 + error.signal if isinstance(error, Stopped) else 130)


class Stopped(KeyboardInterrupt):
    """A signal asked the run to end."""

    def __init__(self, number: int) -> None:
        self.signal = number


def seed_globals(seed: int) -> None:
    """For envs that draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Put the global generators and torch's thread count back as they were."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), ExitStack() as back:
        back.callback(random.setstate, random.getstate())
        back.callback(np.random.set_state, np.random.get_state())
        back.callback(torch.set_num_threads, torch.get_num_threads())
        yield


# ---- Around the loop, in a script that does not resume

SAVE_SECONDS = 300  # the most that a kill can cost
GRACE_SECONDS = 5  # after a signal, for the episode or the evaluation to end
SHAPING = ["hidden", "critic_hidden", "head_hidden", "num_heads", "num_critics", "lstm_size", "dueling", "bins"]
SHAPING += ["layer_norm", "normalize_obs", "actor_norm", "average_actor"]  # a warm start shares these with its source
SECOND_ENV = "If only one can be open at a time, pass --eval-episodes 0, and --num-envs 1 where there is such a flag"


class Training(Run):
    """One call of `train`. It opens the envs, and between steps it logs, evaluates, saves and answers signals.

    The folder is not touched until `keep`, so whatever is refused before that leaves none.
    """

    def __init__(self, args: Args, env_fn: EnvFn | None = None, on_eval: OnEval | None = None) -> None:
        NOTICES.clear()
        args = replace(args)  # checked again, as it may have been changed since it was made
        if args.init_from:
            args = in_the_units_of_its_source(args)
        self.args: Any = replace(args, **values_of(args))  # with every default filled in
        self.env_fn = env_fn
        self.on_eval = on_eval
        self.rng = np.random.default_rng(args.seed)
        self.closing = ExitStack()
        self.envs: list[Any] = []
        self.env: Any = None  # the first one opened, for its spaces
        self.returns_so_far = lambda: [float(sum(env.episode.rewards)) for env in self.envs]
        self.notes: dict[str, Any] = {}
        self.batch: Any = None
        self.recent: deque[tuple[float, float | None]] = deque(maxlen=10)  # training episodes' returns and successes
        self.keeping = self.in_step = self.episode_ended = self.impatient = False
        self.signal = self.tried_at = 0
        self.deadline = math.inf

    def __enter__(self) -> Self:
        with ExitStack() as opening:
            opening.enter_context(borrowed_globals())
            set_up_torch(self.args)
            seed_globals(self.args.seed)
            self.closing = opening.pop_all()
        return self

    # What the loop calls

    def keep(self, **parts: Any) -> None:
        """Name what a checkpoint holds, and open the run's folder."""
        args = self.args
        if args.init_from:
            warm_start(args, parts)
        convolves = any(isinstance(layer, nn.Conv2d) for layer in parts["model"].modules())
        if has_image(self.env.observation_space) and not convolves:
            notice(
                f"note: the image in {self.env.observation_space} is flattened. dqn_per_atari.py and, for Box actions, "
                "sac_per.py use convolutions, on an image of up to three axes"
            )
        super().__init__(args, **parts)
        self.keeping = True
        self.save_by = time.monotonic() + SAVE_SECONDS
        for name, part in parts.items():
            if args.init_from and isinstance(part, torch.optim.Optimizer):
                self.ease_in(part, power=2 if "actor" in name else 1)
        with suppress(ValueError):  # only the main thread can take signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self.closing.callback(signal.signal, number, signal.signal(number, self.take_signal) or signal.SIG_DFL)

    def loop(self) -> Iterator[int]:
        """The count of steps, as it will be after each round of them."""
        stride = getattr(self.args, "num_envs", 1)
        while not self.finished():
            until = min(self.total, *(period * (self.steps // period + 1) for period in (self.args.eval_every, 1000)))
            self.episode_ended = False
            self.in_step = True
            while True:  # most steps leave nothing to do here
                self.advance(stride)
                yield self.steps
                if self.steps >= until or self.episode_ended or self.signal or time.monotonic() > self.save_by:
                    break
            self.in_step = False
            self.log_learning()
            if self.due(self.args.eval_every) and not self.finished():
                try:
                    self.test()
                except Stopped:  # skip this evaluation, and still try for the episode's end
                    self.deadline = time.monotonic() + GRACE_SECONDS
            if self.signal and not self.finished():
                raise Stopped(self.signal)
            if self.save_due() and not self.finished():
                self.if_possible(self.save)
        if not self.scored():
            self.save()  # before the evaluation, which may fail
            self.test()
            self.save()
        elif self.saved_at != self.steps:
            self.save()

    def note(self, scalars: dict[str, Any], batch: Any = None) -> None:
        """What the latest update gave, and the batch that it drew. They are logged now and then."""
        self.notes.update(scalars)
        if batch is not None:
            self.batch = batch

    # Envs and scores

    def open_env(self) -> CheckedEnv:
        env = self.closing.enter_context(self.another_env() if self.env else make_env(self.args, self.env_fn, True))
        self.env = self.env or env
        return env

    def another_env(self) -> CheckedEnv:
        try:
            return make_env(self.args, self.env_fn, training=True)
        except Refusal as refusal:
            raise Refusal(f"{refusal}\nThat was a second instance of the env. {SECOND_ENV}") from refusal.__cause__

    def try_a_second_env(self) -> None:
        """Each evaluation will need one."""
        if self.args.eval_episodes:
            with borrowed_globals():
                self.another_env().close()

    def end_episode(self, episode_return: float, success: float | None) -> None:
        self.episode_ended = True
        self.recent.append((episode_return, success))
        self.log({"train/return": episode_return})
        if success is not None:
            self.to_log("add_scalar", "train/success", success, self.returns_logged_at)

    def log_learning(self) -> None:
        evaluating = bool(self.due(self.args.eval_every)) or self.steps >= self.total
        if self.notes and (evaluating or self.due(1000)):
            with torch.no_grad():
                self.log(self.notes | readings(self, evaluating))

    def test(self) -> None:
        if self.args.eval_episodes:
            self.score(Interruptible(policy_from(self.parts, self.env, self.args, self.device()), self.check_deadline))
        else:
            self.record(self.steps, self.seconds(), *self.recent_scores())
        with self.clock_stopped():
            self.follow_up(self.parts)

    def device(self) -> str:
        return getattr(self.args, "device", "cpu")

    def recent_scores(self) -> tuple[list[float], list[float]]:
        """The returns and successes of the latest training episodes; or if none has ended, the returns so far."""
        returns = [episode_return for episode_return, _ in self.recent] or self.returns_so_far() or [math.nan]
        return returns, [success for _, success in self.recent if success is not None]

    def follow_up(self, parts: dict[str, Any]) -> None:
        """After an evaluation of these parts: keep them if they are the best so far, and tell the caller."""
        steps, _, score = self.result["curve"][-1]
        if score >= self.best:
            self.best = score
            modules = self.states({name: part for name, part in parts.items() if isinstance(part, nn.Module)})
            self.if_possible(write, self.folder / "best.pt", modules | {"steps": steps, "eval_return": score})
        if self.on_eval:
            with borrowed_globals():
                self.called_off = bool(self.on_eval(steps, score))

    def ease_in(self, optimizer: torch.optim.Optimizer, power: int) -> None:
        """After a warm start the step sizes rise from 0, an actor's last. Full ones would undo the policy."""
        first = getattr(self.args, "learning_starts", 0)
        span = max(1, min(10_000, (getattr(self.args, "anneal_steps", self.total) - first) / 2))

        def scale(sign: int, *_: object) -> None:
            for group in optimizer.param_groups:
                group["lr"] *= min(1.0, max(1, self.steps - first) / span) ** (sign * power)

        optimizer.register_step_pre_hook(partial(scale, 1))
        optimizer.register_step_post_hook(partial(scale, -1))

    # Saving and stopping

    def save_due(self) -> bool:
        return self.scored() or time.monotonic() > self.save_by

    def save(self) -> None:
        self.save_by = time.monotonic() + SAVE_SECONDS
        self.tried_at = self.steps
        super().save()

    def if_possible(self, save: Callable[..., None], *values: Any) -> None:
        """Only the last save must succeed: by then a full disk may have been cleared."""
        try:
            save(*values)
        except Refusal as refusal:
            notice(str(refusal).replace("error", "warning", 1))

    def unsaved(self, period: int) -> bool:
        """A save that failed is not tried again at every episode's end."""
        return self.steps // period > max(self.saved_at, self.tried_at) // period

    def take_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.signal:
            self.impatient = True
            raise KeyboardInterrupt
        if not self.signal:
            self.signal = number
            self.deadline = time.monotonic() + GRACE_SECONDS
            if hasattr(signal, "pthread_kill"):  # come back here, in case the env hangs
                alarm = threading.Timer(GRACE_SECONDS + 1, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
                self.closing.callback(alarm.cancel)
                alarm.start()
            return
        callers = {caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame)}
        if callers & {
            "CheckedEnv.step",
            "CheckedEnv.call",
            "AsyncVectorEnv.step_wait",
        }:  # and so not half way through an update
            self.check_deadline()

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise Stopped(self.signal)

    def rescue(self, error: BaseException) -> None:
        """Save what the run has learned. After a NaN in a loss, the last checkpoint is worth more."""
        from_env = str(error).startswith(("an observation", "a reward"))
        if self.impatient or (isinstance(error, FloatingPointError) and not from_env):
            return
        reached = self.steps
        self.steps = self.before if self.in_step else reached
        with suppress(KeyboardInterrupt, FloatingPointError):
            self.if_possible(self.save)
        self.steps = reached

    def discard(self) -> None:
        """Leave the folder as it was found."""
        with suppress(OSError):
            for path in set(self.folder.iterdir()) - (self.found or set()):
                if path.name in ("config.json", "lock", f"{SCRIPT}.py") or "tfevents" in path.name:
                    path.unlink()
            if self.found is None:
                self.folder.rmdir()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            with self.closing:
                if self.keeping:
                    self.conclude(kind, error, trace)
                elif isinstance(error, RuntimeError) and "allocate" in str(error):
                    raise Refusal(f"error: --hidden: the networks do not fit in memory: {error!s:.300}") from error
        except Exception as later:
            self.shorten(later)
            raise
        self.shorten(error)

    def conclude(self, kind: object, error: BaseException | None, trace: object) -> None:
        """A new run that fails at its first step, or whose env is refused before any update, leaves no folder."""
        steps_done = self.before if self.in_step else self.steps
        too_early = not steps_done or (isinstance(error, BadEnv) and not self.notes)
        worthless = isinstance(error, Exception) and too_early and not (self.saved_at or self.result["curve"])
        if worthless:
            self.closing.callback(self.discard)
        elif error:
            self.rescue(error)
        elif not self.notes:
            notice(f"warning: no update was made in {self.steps} steps, so the policy is untrained")
        if isinstance(error, Exception) and self.saved_at:
            print(self.farewell(), flush=True)
        super().__exit__(kind, error, trace)
        if self.signal and not error:
            sys.exit(128 + self.signal)

    def shorten(self, error: BaseException | None) -> None:
        """On the command line, an error from the env needs no traceback. A caller gets it as it is."""
        if error and __name__ == "__main__" and FROM_ENV in getattr(error, "__notes__", ()):
            raise Refusal(f"error: the env raised {describe(error)}") from error


class Interruptible:
    """A policy that calls `check` before each action."""

    def __init__(self, policy: Policy, check: Callable[[], None]) -> None:
        self.__wrapped__ = policy  # so that it has the policy's signature
        self.check = check
        self.reset = getattr(policy, "reset", lambda: None)

    def __call__(self, *seen: Any) -> Any:
        self.check()
        return self.__wrapped__(*seen)


def set_up_torch(args: Args) -> None:
    device = getattr(args, "device", "cpu")
    with refusing(f"--device {device}"):
        torch.zeros(1, device=device).item()
    torch.set_num_threads(getattr(args, "threads", 1))
    torch.manual_seed(args.seed)


@contextmanager
def source_of(args: Any) -> Iterator[Path]:
    """The file that a warm start reads. Its env is never made, so nothing that the folder names is run."""
    try:
        yield args.init_from if args.init_from.suffix == ".pt" else args.init_from / "checkpoint.pt"
    except Refusal as refusal:
        raise Refusal(str(refusal).replace("--run-dir", "--init-from", 1)) from refusal.__cause__


def in_the_units_of_its_source(args: Args) -> Args:
    """Networks that learned from raw observations or rewards would misread scaled ones, and cannot gain layers."""
    with source_of(args) as file:
        source = load_args(file.parent)
    switches = ("normalize_obs", "normalize_rewards", "actor_norm", "average_actor")
    on = [name for name in switches if getattr(args, name, False)]
    raw: dict[str, Any] = {name: False for name in on if not getattr(source, name)}
    for name in raw:
        notice(f"note: {flag(name)} is off, as it was in the run that --init-from names")
    return replace(args, **raw)


def warm_start(args: Any, parts: dict[str, Any]) -> None:
    """Load the networks and normalisers of another run."""
    with source_of(args) as file:
        theirs = values_of(load_args(file.parent))
        checkpoint = restore(file, {})
    with refusing(f"--init-from {args.init_from}"):
        ours = values_of(args)
        if differing := [name for name in SHAPING if theirs.get(name) != ours.get(name)]:
            shapes = ", ".join(f"{flag(name)} is {theirs[name]} there and {ours[name]} here" for name in differing)
            raise ValueError(f"the networks differ in shape: {shapes}")
        for name, part in parts.items():
            if isinstance(part, nn.Module) and name in checkpoint:
                for key, tensor in part.state_dict().items():
                    if (shape := tuple(getattr(checkpoint[name].get(key), "shape", ()))) != tensor.shape:
                        raise ValueError(f"{name}.{key} has shape {shape} there and {tuple(tensor.shape)} here")
                part.load_state_dict(checkpoint[name])


if __name__ == "__main__":
    Args.__annotations__ = get_type_hints(Args, globals(), include_extras=True)  # tyro cannot, under cProfile
    train(tyro.cli(Args))
