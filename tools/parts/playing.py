"""Open a saved policy and play it, through a script's public names: load_args, load_policy and make_env."""

import copy
import inspect
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from tools.parts.loading import exiting, find_script, import_script, trusted_env
from tools.upgrade import is_old, upgrade_into


class Opened(NamedTuple):
    script: Any
    settings: Any  # the run's Args
    policy: Any
    own_env: dict[str, Callable]  # {"env_fn": function}, or nothing


class Step(NamedTuple):
    obs: Any
    mask: Any  # what the policy was given beside obs, or None
    state: Any  # a recurrent policy's memory before it acted, or None
    action: Any
    reward: float
    info: dict[str, Any]


def open_run(run: Path, path: Path | None, env_id: str | None, env_fn: str | None, best: bool) -> Opened:
    """An older folder is upgraded in a temporary copy, unless `path` is a script as old as it is."""
    script = import_script(path.expanduser() if path else find_script(run))
    own_env = trusted_env(run, env_id, env_fn)
    with tempfile.TemporaryDirectory() as folder, exiting():
        if hasattr(script, "FORMAT") and is_old(run):
            upgrade_into(Path(folder), run, policy_only=True)
            run = Path(folder)
        settings = script.load_args(run, **own_env)
        return Opened(script, settings, script.load_policy(run, best=best, **own_env), own_env)


def find_mask(env: gym.Env, obs: Any, info: dict[str, Any]) -> Any:
    """The action mask, from any of the three places where envs keep one; or None."""
    if "action_mask" in info:
        return info["action_mask"]
    if env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    return obs.get("action_mask") if isinstance(obs, dict) else None


def obeys_masks(opened: Opened) -> bool:
    return "mask" in inspect.signature(opened.policy).parameters and opened.settings.action_masks


def episode(policy: Any, env: gym.Env, seed: int, masks: bool = False) -> Iterator[Step]:
    """The steps of one episode."""
    obs, info = env.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        mask = find_mask(env, obs, info) if masks else None
        state = getattr(policy, "state", None)
        action = policy(obs) if mask is None else policy(obs, mask)
        seen = copy.deepcopy((obs, mask, state, action))
        obs, reward, terminated, truncated, info = env.step(action)
        yield Step(*seen, float(reward), info)


def evaluate(policy: Any, env: gym.Env, episodes: int, masks: bool = False) -> list[tuple[float, dict[str, Any]]]:
    """Each episode's return and last info, from the starts that the scripts evaluate on. Closes the env."""
    found = []
    with env:
        for index in range(episodes):
            total = 0.0
            for step in episode(policy, env, 1_000_000 + index, masks):
                total += step.reward
            found.append((total, step.info))
    return found
