# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
"""The cross-entropy method: search for a linear policy, with no gradients. For Discrete and Box actions.

    python algos/cem.py --env-id CartPole-v1

A policy is a matrix W. Its output W [s, 1] is the action, or for Discrete actions a score for each. Keep a
Gaussian over W. In each generation, draw a population from it, play one episode with each member, and refit:

    mean     = the mean of the elite, who are the members with the highest returns
    variance = their variance + extra noise, which fades to 0

The extra noise keeps the Gaussian from shrinking before it has found anything: Szita and Lorincz 2006,
"Learning Tetris using the noisy cross-entropy method". The policy that is evaluated and saved is the mean.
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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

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
    """The cross-entropy method over a linear policy. Counts of steps accept 1e6."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count = 300_000  # env steps to train for
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each evaluation
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return

    population: int = 40  # policies tried in each generation, one episode each
    elite_fraction: float = 0.2  # the share of them that the Gaussian is refitted to
    initial_std: float = 1.0  # of each weight in the first generation
    extra_std: float = 0.25  # its square is added to the refitted variance
    anneal_steps: Count | None = None  # the extra noise reaches 0 at this step; None is --total-timesteps

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes population anneal_steps": (1, 1e15),
            "seed initial_std extra_std": (0, 1e15),
            "elite_fraction": (1e-15, 1),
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


def to_vector(space: gym.Space, obs: Any) -> np.ndarray:
    """Any observation as a new float32 vector, with discrete parts one-hot."""
    flat = obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs)
    return finite(np.array(flat, np.float32).ravel(), "an observation")


def check_actions(space: gym.Space) -> None:
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.Box):
        raise ValueError(f"{SCRIPT} needs Discrete or Box actions, not {space}")


def to_env_action(space: Any, action: np.ndarray) -> Any:
    """The policy counts its choices from 0, and sees a bounded Box as running from -1 to 1."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + action.item()
    action = finite(action, "an action").reshape(space.shape)
    low, high = space.low.astype(float), space.high.astype(float)
    bounded = (radius := high / 2 - low / 2) < 1e8
    scale = np.where(bounded, radius, 1)
    action = np.where(bounded, low + scale, np.minimum(np.maximum(0, low), high)) + scale * action
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(low, high), space.dtype)


# ---- The algorithm


def make_model(env: gym.Env) -> nn.Module:
    """Holds the mean for the checkpoint: a row for each output, with the bias in the last column."""
    shape = gym.spaces.flatdim(env.action_space), gym.spaces.flatdim(env.observation_space) + 1
    return nn.ParameterDict({"mean": torch.zeros(shape, dtype=torch.float64)}).requires_grad_(False)


def make_policy(weights: np.ndarray, env: gym.Env) -> Callable[[Any], Any]:
    """From the env's observation to the env's action, without noise."""
    seen, taken = env.observation_space, env.action_space

    def policy(obs: Any) -> Any:
        output = weights[:, :-1] @ to_vector(seen, obs) + weights[:, -1]
        return to_env_action(taken, output if isinstance(taken, gym.spaces.Box) else output.argmax())

    return policy


def refit(members: np.ndarray, returns: list[float], elite_fraction: float, extra_std: float) -> tuple[Any, Any]:
    """The next generation's mean and standard deviation, from `members` of shape (population, ...)."""
    elite = members[np.argsort(returns, kind="stable")[-max(1, round(elite_fraction * len(members))) :]]
    return elite.mean(axis=0), np.sqrt(elite.var(axis=0) + extra_std**2)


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
    with make_env(load_args(Path(run_dir))) as env:
        model = make_model(env)
    load_checkpoint(Path(run_dir), model)
    return make_policy(model.get_parameter("mean").numpy(), env)


# ---- Training


def train(args: Args) -> dict[str, Any]:
    rng, env = np.random.default_rng(args.seed), make_env(args)
    model = make_model(env)
    mean, std = model.get_parameter("mean").numpy(), args.initial_std  # `mean` shares the model's memory

    with env, Run(args, model) as run:
        done, members, returns = True, [], []  # this generation so far
        while not run.finished():
            run.advance(1)

            # Each episode tries a new member.
            if done:
                members.append(rng.normal(mean, std))
                returns.append(0.0)
                obs, policy = env.reset(seed=int(rng.integers(2**31)))[0], make_policy(members[-1], env)
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            returns[-1] += float(reward)
            if done := terminated or truncated:
                run.log({"train/return": returns[-1]})

            # Move the Gaussian to the best of the generation.
            if done and len(members) == args.population:
                extra_std = args.extra_std * max(0.0, 1 - run.steps / (args.anneal_steps or args.total_timesteps))
                mean[:], std = refit(np.stack(members), returns, args.elite_fraction, extra_std)
                run.log({"search/std": np.mean(std)})
                members, returns = [], []

            if run.due(args.eval_every) or run.finished():
                run.score(make_policy(mean, env))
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
