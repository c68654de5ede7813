# /// script
# requires-python = ">=3.11"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.2", "pydantic", "tensorboard", "torch>=2.10", "tqdm", "tyro>=1"]
# ///
"""Q-learning with a table, which holds one value for each state and action. For discrete actions.

    python algos/tabular_q.py --env-id CliffWalking-v1

Take the action with the highest value, or with probability epsilon a random one. After each step:

    Q(s, a) += lr * (r + gamma * max_a' Q(s', a') - Q(s, a))

The target takes the best next action and not the one that exploration goes on to choose. So the table learns the
values of the greedy policy while following another. Watkins and Dayan 1992, "Q-learning". Their proof needs a
shrinking step size and true states. Here the step size is fixed, and each bin of a Box passes for a state.
"""

import json
import math
import os
import random
import signal
import sys
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import field, replace
from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim
from pydantic import AfterValidator, Field, NonNegativeFloat, dataclasses
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

AS_JSON = PrimitiveConstructorSpec(1, "JSON", lambda words: json.loads(words[0]), lambda _: True, lambda x: [str(x)])
AS_NUMBER = replace(AS_JSON, metavar="N", instance_from_str=lambda words: float(words[0]))  # so that 1e6 is a count
Whole = Annotated[int, Field(ge=0, le=10**15), AS_NUMBER]
Count = Annotated[Whole, Field(ge=1)]
Few = Annotated[Count, Field(le=20_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Json = Annotated[dict[str, Any], AS_JSON]


@dataclasses.dataclass(config={"allow_inf_nan": False, "extra": "forbid"})
class Args:
    """Tabular Q-learning. Counts of steps accept 1e6."""

    env_id: str = "CliffWalking-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count = 500_000  # env steps to train for
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned

    bins: Few = 8  # equal bins in each dimension of a Box; one of up to 100 integers has a bin for each
    obs_low: tuple[float, ...] = ()  # where the bins start: one number, or one per dimension; else the Box's, or -3
    obs_high: tuple[float, ...] = ()  # where they end; else the Box's, or 3. What lies outside joins the nearest bin
    action_masks: bool = True  # never take an action that the env's mask rules out
    gamma: Fraction = 0.99  # discount per step
    lr: Annotated[Fraction, Field(gt=0)] = 0.1  # how far a value moves towards its target
    termination_penalty: NonNegativeFloat = 0.0  # taken from the reward of a step that terminates, for learning only
    epsilon_start: Fraction | None = None  # the chance of a random action at first; None is 1; 0.1 with --init-from
    epsilon_end: Fraction = 0.05  # and in the end
    epsilon_steps: Count = 100_000  # steps from one to the other


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random, where `argmax` would always take the first. An illegal action has the value -inf."""
    candidates = values > -np.inf if rng.random() < epsilon else values == values[values.argmax()]
    actions = candidates.nonzero()[0]
    return int(actions[rng.integers(len(actions)) if len(actions) > 1 else 0])


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    with make_env(args, env_fn) as env, ExitStack() as closing:  # leaving the block saves the run
        rng = np.random.default_rng(args.seed)
        policy = Policy(args, env)
        q = policy.q  # (states, actions)
        run = Run(policy, env_fn, on_eval, closing)
        start = max(0.1, args.epsilon_end) if args.init_from else 1.0
        start = start if args.epsilon_start is None else args.epsilon_start
        done = True
        while run.steps < run.total:
            if done:
                obs, info = env.reset(seed=int(rng.integers(2**31)))
                state = policy.state_of(obs)
                mask = find_mask(args, env, obs, info)

            # Act.
            epsilon = start + (args.epsilon_end - start) * min(1.0, (run.steps + 1) / args.epsilon_steps)
            action = epsilon_greedy(policy.values(state, mask), epsilon, rng)
            obs, reward, terminated, truncated, info = env.step(to_env_action(env.action_space, action))
            next_state = policy.state_of(obs)
            done = terminated or truncated

            # Learn. A time limit is not terminal: the task would have gone on, so its value still counts.
            if terminated:
                target = reward - args.termination_penalty
            else:
                mask = find_mask(args, env, obs, info)
                target = reward + args.gamma * policy.values(next_state, mask, done).max()
            if not math.isfinite(error := target - q[state, action]):
                raise Refusal(f"the reward {reward} makes a value NaN or infinite")
            q[state, action] += args.lr * error
            state = next_state

            # Log, evaluate and save.
            run.count_step(reward, done, info)
            if run.steps % 1000 == 0:
                run.log({"loss/critic": error**2})
            if run.steps % args.eval_every == 0 or run.steps == run.total:
                run.evaluate()
            if time.monotonic() > run.save_by:
                run.save()
    return run.result


# ======== The algorithm ends here. Below: the env, evaluation, the run's folder and the command line. ========

SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["bins", "obs_low", "obs_high"]
notice = cache(lambda text: tqdm.write(f"note: {text}", sys.stderr))  # gives each one once


class Refusal(Exception):
    """Bad input. The command line shows it without a traceback."""


@contextmanager
def refusing(culprit: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Refusal(f"{culprit}: {type(error).__name__}: {error!s:.500}") from error


def make_env(args: Args, env_fn: Callable | None = None) -> Any:
    """The user's env, with plain numbers for rewards, and a time limit of 10,000 steps if it has none."""
    kwargs = dict(args.env_kwargs)
    limit = kwargs.pop("max_episode_steps", None)
    with refusing(env_fn or args.env_id):
        env = env_fn(**kwargs) if env_fn else gym.make(args.env_id, limit and -1, disable_env_checker=True, **kwargs)
        if limit:  # it replaces the env's own
            env.set_wrapper_attr("_max_episode_steps", math.inf, force=False)
        if limit != -1 and (limit or "TimeLimit" not in str(env)):
            env = gym.wrappers.TimeLimit(env, int(limit or 10_000))
        if isinstance(seen := env.observation_space, Dict) and (text := [x for x in seen if seen[x].dtype == "U"]):
            env = gym.wrappers.FilterObservation(env, [x for x in seen if x not in text])
            notice(f"the text in the observation is left out: {text}")
    return gym.wrappers.TransformReward(env, lambda x: x.item() if hasattr(x, "item") else x)


def choices(space: Any) -> list[int]:
    """How many options each part of a discrete action has. The algorithm numbers their combinations from 0."""
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        raise Refusal(f"{SCRIPT} needs Discrete, MultiDiscrete or MultiBinary actions, not {space}")
    sizes = space.n if isinstance(space, Discrete) else getattr(space, "nvec", np.full(space.shape, 2))
    if space.shape and np.log10(sizes).sum() > 5:
        raise Refusal(f"{space} has over 100,000 combinations; ppo.py chooses each part on its own")
    return np.ravel(sizes).tolist()


def to_env_action(space: Any, action: Any) -> Any:
    if isinstance(space, Discrete):
        return int(space.start) + int(action)
    parts = np.reshape(np.unravel_index(action, choices(space)), space.shape)
    return (parts + getattr(space, "start", 0)).astype(space.dtype)


def find_mask(args: Args, env: Any, obs: Any, info: dict[str, Any]) -> Any:
    """The action mask, from any of the three places where envs keep one; or None."""
    if args.action_masks and "action_mask" not in info and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
    return info.get("action_mask", in_obs) if args.action_masks else None


def number_states(space: Any, args: Args) -> tuple[int, Callable]:
    """How many states the space has, and a function from an observation to its state's number."""
    combine: Any = np.ravel_multi_index  # 4 and 2 make 42 where both sizes are 10; it refuses what is out of range
    if isinstance(space, Discrete):
        states = range(space.start, space.start + space.n)
        return len(states), lambda obs: states.index(int(obs))
    if isinstance(space, Dict | Tuple):
        keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
        parts = {key: number_states(space[key], args) for key in keys}
        sizes = [size for size, _ in parts.values()]
        return math.prod(sizes), lambda obs: combine([parts[key][1](obs[key]) for key in keys], sizes)
    if isinstance(space, Box) and (space.dtype.kind == "f" or np.any(1.0 * space.high - space.low >= 100)):
        edges = bin_edges(space, args)
        size = space.low.size
        sizes = [args.bins] * size
        return math.prod(sizes), lambda obs: combine((np.asarray_chkfinite(obs).reshape(size) >= edges).sum(0), sizes)
    if isinstance(space, Box):
        space = MultiDiscrete(space.high.astype(int) - space.low + 1, start=space.low)
    first = np.ravel(getattr(space, "start", 0))
    sizes = space.nvec.ravel().tolist() if isinstance(space, MultiDiscrete) else [2] * flatdim(space)
    return math.prod(sizes), lambda obs: combine(np.asarray(obs, int).reshape(len(sizes)) - first, sizes)


def bin_edges(space: Box, args: Args) -> np.ndarray:
    """The borders between bins, of shape (bins - 1, dimensions)."""
    low = space.low.astype(float).ravel()
    high = space.high.astype(float).ravel()
    low = np.where(low > -1e8, low, np.minimum(-3, high - 3))
    high = np.where(high < 1e8, high, np.maximum(3, low + 3))
    low[:] = args.obs_low or low
    high[:] = args.obs_high or high
    if (low > high).any():
        raise ValueError(f"the bins would start at {low} and end at {high}")
    return np.linspace(low, high, args.bins + 1)[1:-1]


class Policy:
    """The table. Called, it gives the env's greedy action for the env's observation, and its mask if it has one."""

    def __init__(self, args: Args, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        self.choices = choices(env.action_space)
        with refusing(f"no table for {env.observation_space} with these --bins, --obs-low and --obs-high"):
            states, self.number = number_states(env.observation_space, args)
            if states * math.prod(self.choices) > 1e9:
                raise ValueError(f"about 10^{math.log10(states):.0f} states would not fit in memory")
        self.q = np.zeros((states, math.prod(self.choices)))
        self.parts: dict = {"model": nn.ParameterDict({"q": torch.from_numpy(self.q)})}  # which shares its memory

    def state_of(self, obs: Any) -> int:
        try:
            return self.number(obs)
        except ValueError as error:
            raise Refusal(f"the env gave {obs}, which does not fit {self.env.observation_space}") from error

    def values(self, state: int, mask: Any, ended: bool = False) -> np.ndarray:
        """A state's row, with -inf for each action that the mask rules out. At an episode's end it may allow none."""
        if mask is None:
            return self.q[state]
        notice("actions that the env's mask rules out are never taken; --no-action-masks ignores it")
        flags = np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)
        legal = reduce(np.outer, np.split(flags != 0, np.cumsum(self.choices)[:-1])) if self.choices[1:] else flags != 0
        if flags.shape != (sum(self.choices),) or flags.min() < 0 or not (legal.any() or ended):
            raise Refusal(f"the mask {mask} needs a 0 or a 1 for each of {self.choices} choices, and one that is legal")
        return np.where(legal.ravel(), self.q[state], -np.inf) if legal.any() else self.q[state]

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        mask = obs.get("action_mask") if mask is None and isinstance(obs, dict) and self.args.action_masks else mask
        return to_env_action(self.env.action_space, self.values(self.state_of(obs), mask).argmax())


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info."""
    obs, info = env.reset(seed=seed)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs, find_mask(policy.args, env, obs, info)))
        total += reward
        if terminated or truncated:
            return total, info


class Run:
    """The step count, the scores and the files."""

    def __init__(self, policy: Policy, env_fn: Any, on_eval: Any, closing: ExitStack) -> None:
        self.policy = policy
        args = policy.args
        self.args = args
        self.env_fn = env_fn
        self.on_eval = on_eval
        self.shape = {name: str(vars(args)[name]) for name in SHAPING} | {"actions": str(policy.env.action_space)}
        self.shape["observations"] = str(policy.env.observation_space)
        self.folder = args.run_dir or Path(f"runs/{SCRIPT}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(3).hex()}")
        self.result: dict[str, Any] = {"curve": []}
        self.recent: deque[tuple[float, dict]] = deque(maxlen=10)  # training episodes' returns and last infos
        self.rewards: list[float] = []  # of the episode under way
        self.steps = 0
        self.total = args.total_timesteps
        if policy.env.has_wrapper_attr("update_running_mean") and policy.env.get_wrapper_attr("update_running_mean"):
            raise Refusal("remove NormalizeObservation and NormalizeReward, whose statistics drift and are not saved")
        if path := args.init_from:
            restore(path if path.suffix == ".pt" else path / "checkpoint.pt", policy.parts, self.shape)
        if any((self.folder / name).exists() for name in ("checkpoint.pt", "best.pt", "result.json")):
            raise Refusal(f"--run-dir {self.folder} holds a run already")
        with refusing(f"--run-dir {self.folder}"):
            closing.enter_context(filelock.FileLock(self.folder / "lock", timeout=0))  # which also makes the folder
            versions = {library.__name__: library.__version__ for library in (gym, np, torch)}
            env_name = env_fn and f"{env_fn.__module__}:{getattr(env_fn, '__qualname__', 'function')}"
            config = {"script": SCRIPT, "args": vars(args), "versions": versions, "env_fn": env_name}
            text = json.dumps(config, default=lambda x: str(x) if isinstance(x, Path) else x.tolist())
            (self.folder / "config.json").write_text(text)
        (self.folder / f"{SCRIPT}.py").write_bytes(Path(__file__).read_bytes())
        print(f"saving to {self.folder}", flush=True)
        self.writer = closing.enter_context(SummaryWriter(self.folder))
        self.bar = closing.enter_context(tqdm(total=self.total, disable=None))
        self.started = time.monotonic()
        self.save_by = time.monotonic() + 300
        with suppress(ValueError):  # SIGTERM then saves, as Ctrl-C does; only the main thread can take signals
            closing.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        closing.push(lambda _, error, __: self.save() if error and self.steps else None)

    def log(self, readings: dict[str, Any]) -> None:
        for tag, value in readings.items():
            if isinstance(value, int | float | np.number | np.bool_):
                self.writer.add_scalar(tag, float(value), self.steps)

    def count_step(self, reward: float, done: bool, info: dict[str, Any]) -> None:
        self.steps += 1
        self.bar.update()
        self.rewards.append(reward)
        if done and len(self.rewards) == 10_000:
            notice("an episode was cut at 10,000 steps; max_episode_steps in --env-kwargs sets the limit")
        if done:
            self.recent.append((total := sum(self.rewards), info))
            self.log({"train/return": total, "train/length": len(self.rewards)} | {f"info/{x}": info[x] for x in info})
            self.bar.set_postfix_str(f"return {total:.4g}", refresh=False)
            self.rewards.clear()

    def evaluate(self) -> None:
        """On a fresh env, from the same starts every time, and with the clock stopped. The last one ends the run."""
        args = self.args
        seconds = time.monotonic() - self.started
        episodes = list(self.recent) or [(sum(self.rewards), {})]
        if args.eval_episodes:
            with make_env(replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs), self.env_fn) as env:
                episodes = [play(self.policy, env, 1_000_000 + episode) for episode in range(args.eval_episodes)]
        returns = [total for total, _ in episodes]
        mean = float(np.mean(returns))
        curve = [*self.result["curve"], [self.steps, seconds, mean]]
        self.result = dict(steps=self.steps, seconds=seconds, eval_return=mean, eval_returns=returns, curve=curve)
        self.result |= {} if args.eval_episodes else {"scored_on": "training episodes"}
        if told := [x for _, info in episodes if (x := info.get("is_success", info.get("success"))) is not None]:
            self.result["eval_success"] = float(np.mean(told))
        self.log({"eval/return": mean, "eval/success": self.result.get("eval_success")})
        self.log({"time/steps_per_second": self.steps / seconds})
        with tqdm.external_write_mode():
            print(f"step {self.steps}  {seconds:.0f} s  return {mean:.6g}", flush=True)
        if mean >= (best := max(score for _, _, score in curve)):
            self.save("best.pt")
        solved = args.stop_at_return is not None and mean >= args.stop_at_return
        if (self.on_eval and self.on_eval(self.steps, mean)) or solved or self.steps >= self.total:
            self.save()
            (self.folder / "result.json").write_text(json.dumps(self.result))
            tqdm.write(f"done: the best return was {best:.6g}, and the last {mean:.6g}")
            self.total = self.steps
        self.started = time.monotonic() - seconds

    def save(self, name: str = "checkpoint.pt") -> None:
        """Write beside the file and then rename, so that a kill or a full disk leaves the old one whole."""
        saved = {key: part.state_dict() for key, part in self.policy.parts.items()}
        about = {"format": FORMAT, "script": SCRIPT, "shape": self.shape, "steps": self.steps}
        with refusing(f"cannot write {self.folder / name}"), open(self.folder / "partial", "wb") as file:
            torch.save(saved | about, file)  # which flushes
            os.fsync(file.fileno())
        os.replace(file.name, self.folder / name)
        self.save_by = time.monotonic() + 300 if name == "checkpoint.pt" else self.save_by


def restore(file: Path, parts: dict[str, Any], shape: dict[str, str]) -> None:
    """Load those parts that a checkpoint has, unless it has another `shape`. No code in the file can run."""
    with refusing(f"cannot load {file}"), zipfile.ZipFile(file) as archive:
        saved = torch.load(file, "cpu", weights_only=True)
        if archive.testzip() or saved["format"] != FORMAT:  # torch.load does not look at the checksums
            raise ValueError("it is damaged" if archive.testzip() else "its format needs python tools/upgrade.py RUN")
        if differing := [name for name in shape if saved["shape"].get(name, shape[name]) != shape[name]]:
            raise ValueError("; ".join(f"{x} is {saved['shape'][x]} there and {shape[x]} here" for x in differing))
        for name in parts.keys() & saved.keys():
            parts[name].load_state_dict(saved[name])


def load_args(run_dir: Path, env_fn: Callable | None = None) -> Any:
    with refusing(f"cannot load {run_dir} in {SCRIPT}"):
        config = json.loads((run_dir / "config.json").read_text())
        if config.get("env_fn") and not env_fn:
            raise ValueError(f"its env came from {config['env_fn']}; give that again, as env_fn or --env-fn")
        return Args(**config["args"])


def load_policy(run_dir: str | Path, best: bool = False, env_fn: Callable | None = None) -> Policy:
    """A saved run's last or best policy, from the env's observation to the env's action."""
    folder = Path(run_dir).expanduser()
    args = load_args(folder, env_fn)
    with make_env(args, env_fn) as env:
        policy = Policy(args, env)
    restore(folder / ("best.pt" if best else "checkpoint.pt"), policy.parts, {})
    return policy


if __name__ == "__main__":
    args = tyro.cli(Args)
    sys.path.append("")  # look for an env's module in the working directory too
    random.seed(args.seed)  # for envs that draw from the global generators
    np.random.seed(args.seed % 2**32)
    try:
        train(args)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)
