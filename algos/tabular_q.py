# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
"""Q-learning with a table, which holds one value for each state and action. For Discrete actions.

    python algos/tabular_q.py --env-id CliffWalking-v1

Take the action with the highest value, or with probability epsilon a random one. After each step:

    Q(s, a) += lr * (r + gamma * max_a' Q(s', a') - Q(s, a))

The target takes the best next action and not the one that exploration goes on to choose. So the table
learns the values of the greedy policy while following another. Watkins and Dayan 1992, "Q-learning".
Their proof needs a shrinking step size and true states. Here the step size is fixed, and a Box of
observations is cut into bins, each of which passes for a state.
"""

import json
import math
import os
import random
import re
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, CHECKPOINT_FORMAT = Path(__file__).stem, 1


def parsed(metavar: str, parse: Callable[[str], Any]) -> Any:
    """Has tyro read a flag's value with `parse`."""
    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(1, metavar, lambda words: parse(words[0]), lambda _: True, lambda value: [json.dumps(value)])


Count = Annotated[int, parsed("N", lambda text: int(f"{float(text):.15g}"))]  # takes 1e6, but not 1.5
Json = Annotated[dict[str, Any], parsed("JSON", json.loads)]


@dataclass
class Args:
    """Tabular Q-learning. Counts of steps accept 1e6."""

    env_id: str = "CliffWalking-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count = 500_000  # env steps to train for
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each evaluation
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return

    bins: int = 8  # equal bins in each dimension of a Box; one of up to 100 integers has a bin for each
    obs_low: tuple[float, ...] = ()  # where the bins start: one number, or one per dimension; else the Box's, or -3
    obs_high: tuple[float, ...] = ()  # where they end; else the Box's, or 3. What lies outside joins the nearest bin

    gamma: float = 0.99  # discount per step
    lr: float = 0.1  # how far a value moves towards its target
    termination_penalty: float = 0.0  # taken from the last reward of an episode that terminates, for learning only
    epsilon_start: float = 1.0  # the chance of a random action at first
    epsilon_end: float = 0.05  # and in the end
    epsilon_steps: Count = 100_000  # steps from one to the other

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes bins epsilon_steps": (1, 1e15),
            "seed termination_penalty": (0, 1e15),
            "obs_low obs_high": (-1e15, 1e15),
            "lr": (1e-15, 1),
            "gamma epsilon_start epsilon_end": (0, 1),
            "stop_at_return": (-math.inf, math.inf),
        }
        for names, (low, high) in ranges.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not all(low <= x <= high for x in np.ravel(value)):
                    raise ValueError(f"--{name.replace('_', '-')} {value} must be from {low:g} to {high:g}")
                if isinstance(value, np.generic):  # as from np.arange: neither JSON nor a safe load takes it
                    setattr(self, name, value.item())


# ---- The environment


def make_env(args: Args) -> gym.Env:
    warnings.filterwarnings("ignore", ".*is out of date")
    if ":" in args.env_id and "" not in sys.path:
        sys.path.append("")  # look for the env's module in the working directory too
    with refusing(f"--env-id {args.env_id} --env-kwargs {json.dumps(args.env_kwargs)}"):
        env = gym.make(args.env_id, **args.env_kwargs)
        if not env.observation_space.is_np_flattenable:
            raise ValueError(f"observations of {env.observation_space} do not fit in a vector")
        check_actions(env.action_space)
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, 10_000)
    return gym.wrappers.TransformReward(env, lambda reward: finite(np.asarray(reward, float).item(), "a reward"))


def check_actions(space: gym.Space) -> None:
    if not isinstance(space, gym.spaces.Discrete):
        raise ValueError(f"{SCRIPT} needs Discrete actions, not {space}")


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


# ---- The algorithm


def make_table(env: gym.Env, args: Args) -> tuple[nn.Module, Callable[[Any], int]]:
    """Zeros of shape (states, actions), held by a module for the checkpoint, and the states' numbering."""
    with refusing(f"--bins {args.bins} --obs-low {args.obs_low} --obs-high {args.obs_high}, {env.observation_space}"):
        (states, state_of), actions = number_states(env.observation_space, args), gym.spaces.flatdim(env.action_space)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
        if 8 * states * actions > memory:
            raise MemoryError(f"a table of about 10^{math.log10(states):.0f} states does not fit in memory")
        table = torch.from_numpy(np.zeros((states, actions)))
    return nn.ParameterDict({"q": table}).requires_grad_(False), state_of


def epsilon_at(steps: int, args: Args) -> float:
    return args.epsilon_start + (args.epsilon_end - args.epsilon_start) * min(1.0, steps / args.epsilon_steps)


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random: `argmax` would give the first action every time that values are equal."""
    if rng.random() < epsilon:
        return int(rng.integers(len(values)))
    best = (values == values[values.argmax()]).nonzero()[0]
    return int(best[0] if len(best) == 1 else rng.choice(best))


def q_target(reward: float, next_values: np.ndarray, terminated: bool, gamma: float) -> float:
    """A time limit is not terminal: the task would have gone on, so its value still counts."""
    return reward if terminated else reward + gamma * float(next_values.max())


def make_policy(q: np.ndarray, state_of: Callable[[Any], int], space: Any) -> Callable[[Any], Any]:
    """From the env's observation to the env's action, without noise."""
    return lambda obs: int(space.start) + int(q[state_of(obs)].argmax())


# ---- Evaluation


def evaluate(policy: Callable[[Any], Any], env: gym.Env, episodes: int) -> list[float]:
    """The return of each episode, from the same starts every time. Closes the env."""
    returns = [0.0] * episodes
    with env:
        for episode in range(episodes):
            obs, done = env.reset(seed=1_000_000 + episode)[0], False
            while not done:
                obs, reward, terminated, truncated, _ = env.step(policy(obs))
                returns[episode] += float(reward)
                done = terminated or truncated
    return returns


def load_policy(run_dir: str | Path) -> Callable[[Any], Any]:
    """A saved run's policy, from the env's observation to the env's action."""
    args = load_args(Path(run_dir))
    with make_env(args) as env:
        table, state_of = make_table(env, args)
    load_checkpoint(Path(run_dir), table)
    return make_policy(table.get_parameter("q").numpy(), state_of, env.action_space)


# ---- Training


def train(args: Args) -> dict[str, Any]:
    rng, env = np.random.default_rng(args.seed), make_env(args)
    table, state_of = make_table(env, args)
    q = table.get_parameter("q").numpy()  # shares the table's memory
    first_action = int(cast(gym.spaces.Discrete, env.action_space).start)

    with env, Run(args, table) as run:
        done = True
        while not run.finished():
            run.advance(1)
            if done:
                state, total = state_of(env.reset(seed=int(rng.integers(2**31)))[0]), 0.0

            action = epsilon_greedy(q[state], epsilon_at(run.steps, args), rng)
            obs, reward, terminated, truncated, _ = env.step(first_action + action)
            next_state = state_of(obs)
            shaped = float(reward) - args.termination_penalty * terminated
            target = q_target(shaped, q[next_state], terminated, args.gamma)
            error = finite(target - q[state, action], "a TD error")
            q[state, action] += args.lr * error
            state, total, done = next_state, total + float(reward), terminated or truncated

            if done:
                run.log({"train/return": total, "loss/critic": error**2})
            if run.due(args.eval_every) or run.finished():
                run.score(make_policy(q, state_of, env.action_space))
                run.save()
    return run.result


# ---- Bookkeeping: nothing below is part of the algorithm


@contextmanager
def refusing(culprit: str) -> Iterator[None]:
    """Turn an error in the block into a short message that names the input at fault."""
    try:
        yield
    except Exception as error:
        sys.exit(f"error: {culprit}: {error!s:.500}")


def finite(value: Any, what: str) -> Any:
    """Pass a number or an array through. A NaN stops the run, and `Run` names the step."""
    if not (math.isfinite(value) if isinstance(value, float) else np.isfinite(value).all()):
        raise FloatingPointError(f"{what} is NaN or infinite")
    return value


def write(path: Path, data: dict[str, Any]) -> None:
    """Write beside `path` and then rename, so that a kill or a full disk leaves the old file whole."""
    try:
        with open(path.with_suffix(".partial"), "wb") as file:
            torch.save(data, file) if path.suffix == ".pt" else file.write(json.dumps(data, default=str).encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    except (OSError, RuntimeError) as error:
        path.with_suffix(".partial").unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error, RuntimeError) else None  # torch.save hides what stopped it
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        sys.exit(f"error: cannot write {path}: {cause or error}")


def load_args(run_dir: Path) -> Args:
    with refusing(f"--run-dir {run_dir}: cannot load config.json"):
        config = json.loads((run_dir / "config.json").read_text())
        if config["script"] != SCRIPT:
            raise ValueError(f"it is from {config['script']}, not {SCRIPT}")
        return Args(**config["args"] | {"run_dir": run_dir})


def load_checkpoint(run_dir: Path, model: nn.Module) -> None:
    with refusing(f"--run-dir {run_dir}: cannot load checkpoint.pt"):
        if zipfile.ZipFile(run_dir / "checkpoint.pt").testzip():  # torch.load does not look at the checksums
            raise ValueError("it is damaged")
        checkpoint = torch.load(run_dir / "checkpoint.pt", "cpu", weights_only=True, mmap=True)
        if (checkpoint["script"], checkpoint["format"]) != (SCRIPT, CHECKPOINT_FORMAT):
            raise ValueError(f"it is from {checkpoint['script']}, in format {checkpoint['format']}")
        model.load_state_dict(checkpoint["model"])


class Run:
    """The run's folder, step count, log and progress bar. A checkpoint holds the model."""

    def __init__(self, args: Args, model: nn.Module) -> None:
        name = re.sub(r"[^A-Za-z0-9_-]", "-", f"{SCRIPT}_{args.env_id:.60}_{time.strftime('%Y%m%d-%H%M%S')}")
        self.folder = Path(args.run_dir or f"runs/{name}_{os.urandom(3).hex()}")
        self.args, self.model, self.steps, self.before = args, model, 0, 0
        self.result: dict[str, Any] = {"steps": 0, "seconds": 0.0, "eval_return": -math.inf, "curve": []}
        random.seed(args.seed)  # for envs that draw from the global generators
        np.random.seed(args.seed % 2**32)
        with refusing(f"--run-dir {self.folder}"):
            if any((self.folder / file).exists() for file in ("config.json", "checkpoint.pt", "result.json")):
                raise ValueError("it holds a run already")
            self.folder.mkdir(parents=True, exist_ok=True)
        used = [sys.modules[name] for name in ("gymnasium", "mujoco", "numpy", "torch") if name in sys.modules]
        versions = {library.__name__: library.__version__ for library in used}
        write(self.folder / "config.json", {"script": SCRIPT, "args": asdict(args), "versions": versions})
        print(f"saving to {self.folder}", flush=True)
        self.writer = SummaryWriter(str(self.folder), purge_step=0)
        self.bar, self.started = tqdm(total=args.total_timesteps, unit="step", disable=None), time.perf_counter()

    def finished(self) -> bool:
        solved = self.args.stop_at_return is not None and self.result["eval_return"] >= self.args.stop_at_return
        return solved or self.steps >= self.args.total_timesteps

    def advance(self, steps: int) -> None:
        self.before, self.steps = self.steps, self.steps + steps
        self.bar.update(steps)

    def due(self, period: int) -> int:
        """How many multiples of `period` the last `advance` reached."""
        return self.steps // period - self.before // period

    def log(self, scalars: dict[str, Any]) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.steps)
            if tag == "train/return":
                self.bar.set_postfix_str(f"return {value:.1f}", refresh=False)

    def score(self, policy: Callable[[Any], Any]) -> None:
        """Evaluate on an env of its own, with the clock stopped."""
        seconds = time.perf_counter() - self.started
        returns = evaluate(policy, make_env(self.args), self.args.eval_episodes)
        mean, self.started = float(np.mean(returns)), time.perf_counter() - seconds
        self.result |= {"steps": self.steps, "seconds": seconds, "eval_return": mean, "eval_returns": returns}
        self.result["curve"].append([self.steps, seconds, mean])
        self.log({"eval/return": mean, "time/steps_per_second": self.steps / seconds})
        with tqdm.external_write_mode():
            print(f"step {self.steps}  {seconds:.0f} s  eval return {mean:.1f}", flush=True)

    def save(self) -> None:
        for tensor in (weights := self.model.state_dict()).values():
            finite(tensor.cpu().numpy(), "a weight")
        write(self.folder / "checkpoint.pt", {"format": CHECKPOINT_FORMAT, "script": SCRIPT, "model": weights})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.bar.close()
        self.writer.close()
        if error is None:
            write(self.folder / "result.json", self.result)
        elif isinstance(error, FloatingPointError):
            sys.exit(f"error: step {self.steps}: {error}")
        elif isinstance(error, KeyboardInterrupt):
            print(f"stopped at step {self.steps}")
            sys.exit(130)


if __name__ == "__main__":
    train(tyro.cli(Args))
