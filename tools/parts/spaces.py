"""What the scripts make of an env's spaces."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def choices(space: Any) -> list[int]:
    """How many options each part of a discrete space has; none for any other space."""
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return []
    sizes = space.n if isinstance(space, Discrete) else getattr(space, "nvec", np.full(space.shape, 2))
    return np.ravel(sizes).tolist()


def keys_of(space: Any) -> Any:
    return space.keys() if isinstance(space, Dict) else range(len(space))


def leaves(space: Any) -> list[Any]:
    return [x for key in keys_of(space) for x in leaves(space[key])] if isinstance(space, Dict | Tuple) else [space]


def is_image(space: Any) -> bool:
    return isinstance(space, Box) and len(space.shape) in ((2, 3) if space.dtype == np.uint8 else (3,))


def is_picture(space: Any) -> bool:
    """What dqn_per_atari.py and ppo_pixels.py convolve: also a stack of images, and a large grid of any numbers."""
    shape = space.shape if isinstance(space, Box) else ()
    return is_image(space) or len(shape) == 4 or (len(shape) == 2 and min(shape) >= 10)


def misfit(space: Any, obs: Any, name: str = "obs") -> str | None:
    """How an observation does not fit its space, if it does not. Like the scripts, this takes any dtype."""
    if isinstance(space, Dict | Tuple):
        for key in keys_of(space):
            try:
                part = obs[key]
            except (LookupError, TypeError):
                return f"{name} has no part {key!r}"
            if wrong := misfit(space[key], part, f"{name}[{key!r}]"):
                return wrong
        return None
    if not (isinstance(space, Box) or choices(space)):
        return None
    try:
        array = np.asarray(obs, float)
    except (TypeError, ValueError):
        return f"{name} is {obs!r:.100}, which is no array of numbers"
    if array.size != math.prod(space.shape) or (is_image(space) and array.squeeze().shape != space.low.squeeze().shape):
        return f"{name} has shape {array.shape}, and {space} has {space.shape}"
    if not np.isfinite(array).all():
        return f"{name} holds a NaN or an infinity"
    if space.dtype.kind != "f" and (array % 1).any():
        return f"{name} holds fractions up to {array.max():.6g}, but {space} is of {space.dtype}"
    low = space.low if isinstance(space, Box) else getattr(space, "start", 0)
    high = space.high if isinstance(space, Box) else low + np.reshape(choices(space), space.shape) - 1
    array = array.reshape(space.shape)
    outside = ((array < low) & ~np.isclose(array, low)) | ((array > high) & ~np.isclose(array, high))
    return f"{name} holds {array[outside][0]:.6g}, which is not in {space}" if outside.any() else None


def count_states(space: Any) -> float:
    """In tabular_q.py's table, with its default of 8 bins."""
    if isinstance(space, Box):
        values = space.high.astype(float) - space.low + 1
        whole = space.dtype.kind != "f" and (values <= 100).all()
        return 10 ** min(99, np.log10(values if whole else np.full(space.shape, 8)).sum())
    return min(1e99, math.prod(choices(space))) if choices(space) else 1e99


def fitting_scripts(env: gym.Env) -> dict[str, str]:
    """The scripts that take the env's spaces, each with a remark if it is a poor fit."""
    seen: Any = env.observation_space
    taken: Any = env.action_space
    try:
        seen = Dict({key: seen[key] for key in seen if seen[key].dtype != "U"}) if isinstance(seen, Dict) else seen
        gym.spaces.flatdim(seen)
    except (ValueError, NotImplementedError):
        return {}
    box = isinstance(taken, Box)
    joint = isinstance(taken, Discrete) or (bool(choices(taken)) and math.prod(choices(taken)) <= 100_000)
    bounded = box and bool(np.all(taken.high / 2 - taken.low / 2 < 1e8))
    goals = isinstance(seen, Dict) and all(isinstance(seen.get(key), Box) for key in ("achieved_goal", "desired_goal"))
    pictures = sum(map(is_picture, leaves(seen)))
    fits = {
        "tabular_q": joint and math.prod(map(count_states, leaves(seen))) * math.prod(choices(taken)) <= 1e9,
        **dict.fromkeys(["cem", "reinforce", "a2c", "ppo_lstm"], joint or box),
        "ppo": box or bool(choices(taken)),
        **dict.fromkeys(["dqn_per", "bootstrapped_dqn", "apex_dqn"], joint),
        "ppo_pixels": (box or bool(choices(taken))) and pictures > 0,
        "dqn_per_atari": joint and pictures == 1,
        **dict.fromkeys(["ddpg_per", "sac_per", "ensemble_ddpg"], bounded),
        "ddpg_her": bounded and goals and env.has_wrapper_attr("compute_reward"),
    }
    convolving = ["dqn_per_atari", "ppo_pixels", "sac_per"]
    convolving += ["bootstrapped_dqn", "apex_dqn", "ensemble_ddpg"] * is_image(seen)
    flattening = any(map(is_image, leaves(seen)))
    return {name: "flattens the image" * (flattening and name not in convolving) for name in fits if fits[name]}
