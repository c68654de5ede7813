"""Play a few episodes of an env, and say what is wrong with it, which scripts fit it, and how fast it steps.

    python tools/check_env.py --env-id my_env:MyEnv-v0
    python tools/check_env.py --env-fn my_env:make_env --env-kwargs '{"size": 5}'

A fault would stop a script or falsify its results: each is named with its cure, and the exit status is then 1.
A note is something to know that needs no cure. Actions are random, and legal if the env gives a mask.

What the scripts make of an env:

    actions    "Discrete" is Discrete, MultiDiscrete or MultiBinary. ppo.py and ppo_pixels.py choose each part on its
               own, and the others choose among at most 100,000 combinations.
    inputs     "Flat" is any observation of a fixed size. Text in a Dict, such as MiniGrid's mission, is left out.
    images     Channels may come first or last, or be absent. ppo_pixels.py and dqn_per_atari.py also take a stack, and
               take away the mean image, so the background does not matter. ppo_pixels.py --frame-stack 4 stacks.
    units      Rewards and observations are scaled as they come. A lone glitch, such as one reward of -10,000, is
               clipped; a reward that recurs counts in full. NormalizeObservation and NormalizeReward are refused,
               since their statistics would not be saved.
    masks      tabular_q.py, dqn_per.py and the PPO scripts obey 0s and 1s in info["action_mask"], from action_masks(),
               or in obs["action_mask"], and their policies take a mask as a second argument. For MultiDiscrete, give a
               tuple with an array for each part, or those end to end.
    limits     An env with no time limit is cut at 10,000 steps. max_episode_steps in --env-kwargs replaces any limit,
               and -1 is none.
    goals      ddpg_her.py asks the outermost compute_reward, and refuses an env whose steps pay something else.
    seeds      Draw randomness from self.np_random, or evaluations will not repeat.
    env_kwargs They are saved as JSON, so arrays and paths come back as lists and text. Put those in an env_fn.
    processes  --subprocess-envs pickles env_fn where it cannot fork, as apex_dqn.py always does.
"""

import copy
import json
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.utils.env_checker import data_equivalence

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.loading import find_env_fn
from tools.parts.playing import find_mask
from tools.parts.spaces import choices, fitting_scripts, misfit

OLD_GYM = (
    "subclass gymnasium.Env, with reset(*, seed=None, options=None) returning (obs, info) and step returning "
    "(obs, reward, terminated, truncated, info); or convert it with Shimmy's GymV21CompatibilityV0"
)
ONE_ENV = "give each instance a simulator of its own; or pass --eval-episodes 0, and --num-envs 1 where it is a flag"
UNWRAP = "remove it: the scripts scale observations and rewards themselves, and save the statistics"
LONGEST = 10_000  # the scripts' time limit, for an env that has none


@dataclass
class Args:
    """Name an env's faults and their cures, the scripts that fit it, and its speed. Exits 1 on a fault."""

    env_id: str | None = None  # a Gymnasium id, or my_module:MyEnv-v0
    env_fn: str | None = None  # module:function, for a function that returns the env
    env_kwargs: str = "{}"  # for the env, as JSON; max_episode_steps sets its time limit, and -1 is none
    episodes: int = 3  # how many to play
    seconds: float = 30.0  # stop playing after this long, if the env is slow

    def __post_init__(self) -> None:
        if (self.env_id is None) == (self.env_fn is None):
            raise ValueError("give one of --env-id and --env-fn")
        if self.episodes < 1 or not self.seconds > 0:
            raise ValueError("--episodes and --seconds must be above 0")
        if not isinstance(json.loads(self.env_kwargs), dict):
            raise ValueError(f"--env-kwargs {self.env_kwargs} must be a JSON object")


class Fatal(Exception):
    """A fault after which nothing more can be checked. Its arguments are the fault and the cure."""


@dataclass
class Findings:
    faults: dict[str, str] = field(default_factory=dict)  # by cure, the first fault that it would mend
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0  # spent inside the env's step

    def fault(self, what: str, cure: str) -> None:
        self.faults.setdefault(cure, what)


def describe(error: BaseException) -> str:
    """An error's type and text, and the last line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "site-packages" not in frame.filename and frame.filename != __file__]
    return f"{type(error).__name__}: {error!s:.300}" + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")


@contextmanager
def calling(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        old = any(sign in str(error) for sign in ("expected 5, got 4", "reset() got an unexpected keyword"))
        raise Fatal(f"{what} raised {describe(error)}", OLD_GYM if old else "mend that error first") from error


def maker(args: Args, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Makes the env with no wrapper but its own. Atari and MinAtar ids are registered as the scripts do it."""
    if args.env_fn:
        return partial(find_env_fn(args.env_fn), **kwargs)
    sys.path.append("")  # look for its module in the working directory too
    from algos import dqn_per_atari as games

    env_id = str(args.env_id)
    if env_id.startswith("MinAtar/") or games.is_atari(env_id):
        return partial(games.make_env, games.Args(env_id=env_id, env_kwargs=kwargs))
    return partial(gym.make, env_id, disable_env_checker=True, **kwargs)


def layers(env: gym.Env) -> list[Any]:
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def one_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, RuntimeError):
        return float(value.item() if hasattr(value, "item") else value)
    return None


def reset(env: gym.Env, seed: int) -> tuple:
    with calling("reset"):
        result = env.reset(seed=seed)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise Fatal(f"reset returned {result!r:.100}, and not (obs, info): that is the old Gym API", OLD_GYM)
    return tuple(result)


def legal_action(env: gym.Env, obs: Any, info: dict[str, Any], found: Findings) -> Any:
    space: Any = env.action_space
    with calling("action_masks"):
        mask = find_mask(env, obs, info) if (sizes := choices(space)) else None
    if mask is None:
        return space.sample()
    flags = np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)
    parts = np.split(flags.ravel(), np.cumsum(sizes)[:-1])
    if flags.shape != (sum(sizes),) or flags.min() < 0 or not all(part.any() for part in parts):
        cure = f"give {sum(sizes)} flags, 1 for legal and 0 for illegal, with a legal choice until the episode ends"
        raise Fatal(f"the action mask is {mask}", cure)
    picked = np.reshape([space.np_random.choice(np.flatnonzero(part)) for part in parts], space.shape)
    return (picked + getattr(space, "start", 0)).astype(space.dtype)[()]


def check_goal(env: gym.Env, goals: list, achieved: Any, reward: float, info: dict, found: Findings) -> None:
    """`goals` are the desired one before the step and after it, since some envs move it on arrival."""
    with calling("compute_reward"):
        answers = [one_number(env.get_wrapper_attr("compute_reward")(achieved, goal, info)) for goal in goals]
    if not any(answer is not None and np.isclose(answer, reward, rtol=1e-4, atol=0) for answer in answers):
        cure = "a wrapper that changes rewards or goals needs a compute_reward to match, or hindsight mixes two tasks"
        found.fault(f"a step paid {reward}, but compute_reward gives {answers[-1]}", cure)


def play(env: gym.Env, seed: int, most: int, deadline: float, found: Findings) -> tuple[list, bool]:
    """Check each step of one episode. Returns what the env showed and paid, and whether the episode ended."""
    env.action_space.seed(seed)
    obs, info = reset(env, seed)
    shown: list = []
    reward = 0.0
    ended = False
    while True:
        if wrong := misfit(env.observation_space, obs):
            found.fault(f"an observation is outside its space: {wrong}", "declare the space that the env really gives")
        shown.append((copy.deepcopy(obs), reward) if len(shown) < 200 else None)
        if ended or len(shown) > most or time.monotonic() > deadline:
            return shown, ended
        action = legal_action(env, obs, info, found)
        goal = copy.deepcopy(obs.get("desired_goal")) if isinstance(obs, dict) else None
        started = time.perf_counter()
        with calling("step"):
            result = env.step(action)
        found.seconds += time.perf_counter() - started
        found.steps += 1
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise Fatal("step did not return five values: that is the old Gym API", OLD_GYM)
        obs, paid, terminated, truncated, info = result
        number = one_number(paid)
        if number is None or not np.isfinite(number):
            raise Fatal(f"a reward is {paid!r:.100}", "return one finite number; weigh several into one in a wrapper")
        if one_number(terminated) is None or one_number(truncated) is None or not isinstance(info, dict):
            raise Fatal(f"step ended with {result[2:]!r:.200}", "return two bools and then a dict, even if it is empty")
        reward = number
        ended = bool(terminated or truncated)
        if goal is not None and env.has_wrapper_attr("compute_reward"):
            check_goal(env, [goal, obs["desired_goal"]], obs["achieved_goal"], reward, info, found)


def check_seeds(env: gym.Env, make: Callable, first: list, seconds: float, found: Findings) -> None:
    """Replay the start of the first episode: on a second instance, then on the used one, then under its wrappers."""

    def replay(each: gym.Env) -> list:
        return play(each, 0, min(len(first), 200) - 1, time.monotonic() + seconds, Findings())[0]

    def same(a: list, b: list) -> bool:
        return all(data_equivalence(x, y, exact=True) for x, y in zip(a, b, strict=False))

    try:
        second = make()
    except Exception as error:
        found.fault(f"a second instance cannot open, and each evaluation needs one: {describe(error)}", ONE_ENV)
        second = env
    else:
        if second.unwrapped is env.unwrapped:
            found.fault("each call gives the same instance, so an evaluation would cut into training", ONE_ENV)
    try:
        if not same(first, replay(second)):
            cure = "call super().reset(seed=seed), and draw all randomness from self.np_random"
            found.fault("the same seed and actions gave another episode, so no score can be repeated", cure)
            return
    finally:
        if second.unwrapped is not env.unwrapped:
            with calling("close"):
                second.close()
    if not same(first, replay(env)):
        bare = env.unwrapped
        if env is not bare and bare.action_space == env.action_space and same(replay(bare), replay(bare)):
            found.fault("a wrapper carries something, such as statistics, from one episode to the next", UNWRAP)
        else:
            found.notes.append("the env carries something over a reset, so a resumed run will not be an exact one")


def check(env: gym.Env, make: Callable, limit: Any, args: Args, found: Findings) -> None:
    for layer in layers(env):
        if getattr(layer, "update_running_mean", False):
            found.fault(f"{type(layer).__name__} keeps statistics that evaluation and load_policy would lack", UNWRAP)
    deadline = time.monotonic() + args.seconds
    limited = limit or any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(env))
    most = int(limit) if limit and limit > 0 else LONGEST
    played = [play(env, seed, most, deadline, found) for seed in range(args.episodes)]
    cure = """give it one: gym.wrappers.TimeLimit, or --env-kwargs '{"max_episode_steps": N}'"""
    if not limited and not any(ended for _, ended in played) and len(played[0][0]) > LONGEST:
        found.fault(f"it has no time limit, and no episode ended in {LONGEST:,} steps", cure)
    elif not limited:
        found.notes.append(f"it has no time limit, so the scripts cut an episode that reaches {LONGEST:,} steps")
    check_seeds(env, make, played[0][0], args.seconds / 4, found)


def main(args: Args) -> int:
    kwargs = json.loads(args.env_kwargs)
    limit = kwargs.pop("max_episode_steps", None)
    found = Findings()
    make = maker(args, kwargs)
    fits = None
    try:
        with calling("making the env"):
            env = make()
        if not isinstance(env, gym.Env):
            cure = "return a single env" if isinstance(env, gym.vector.VectorEnv | None) else OLD_GYM
            raise Fatal(f"it is a {type(env).__name__}, and not a gymnasium.Env", cure)
        try:
            with calling("reading the spaces"):
                print(f"observations: {env.observation_space}\nactions: {env.action_space}")
                fits = fitting_scripts(env)
            check(env, make, limit, args, found)
        finally:
            with calling("close"):
                env.close()
    except Fatal as fatal:
        found.fault(*fatal.args)
    if fits == {}:
        found.fault("no script takes these spaces", "wrap it, to give Box, Discrete, MultiDiscrete or MultiBinary")
    if fits:
        names = [f"{name}.py ({remark})" if remark else f"{name}.py" for name, remark in fits.items()]
        print("scripts that fit:", ", ".join(names))
    if found.seconds:
        print(f"speed: {found.steps / found.seconds:,.0f} steps a second, over {found.steps:,} steps")
    for note in found.notes:
        print(f"note: {note}")
    for cure, what in found.faults.items():
        print(f"fault: {what}\n  cure: {cure}")
    print(f"faults found: {len(found.faults)}")
    return int(bool(found.faults))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*is out of date")
    sys.exit(main(tyro.cli(Args)))
