# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
"""A2C: REINFORCE with a critic, so that it learns every few steps. For Discrete and Box actions.

    python algos/a2c.py --env-id Acrobot-v1

Several envs each take n steps. The critic V(s) stands in for the rewards after those, and is the baseline:

    G_t    = r_t + gamma r_(t+1) + ... + gamma^k V(s_(t+k))     k runs to the end of the n steps or of the episode
    actor  maximises the mean of (G_t - V(s_t)) * log pi(a_t | s_t) + entropy_coef * entropy
    critic minimises the mean of (G_t - V(s_t))^2

Mnih et al. 2016, arXiv:1602.01783. Their envs ran in threads that each updated the networks;
here they step together and make one batch. The actor and the critic share no layers.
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
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.optim import RMSprop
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
    """Advantage actor-critic over parallel envs. Counts of steps are summed over envs, and accept 1e6."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count = 300_000  # env steps to train for
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each evaluation
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    device: str = "cpu"  # where the networks run, such as cuda
    threads: int = 1  # CPU threads for torch

    hidden: tuple[int, ...] = (64, 64)  # layer sizes of the actor and of the critic
    num_envs: int = 8  # envs stepped together
    gamma: float = 0.99  # discount per step
    n_step: int = 8  # most rewards summed before the target bootstraps; each env takes this many steps per update
    entropy_coef: float = 0.01  # weight of the bonus for staying random
    actor_lr: float = 7e-4  # RMSprop's step size for the actor
    critic_lr: float = 2e-3  # RMSprop's step size for the critic
    weight_decay: float = 0.0  # L2 penalty, added to the gradient (not AdamW's kind)
    max_grad_norm: float = 0.5  # clip each optimizer's gradient to this norm; 0 is off

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes threads hidden num_envs n_step": (1, 1e15),
            "seed entropy_coef weight_decay max_grad_norm": (0, 1e15),
            "actor_lr critic_lr": (1e-15, 1e15),
            "gamma": (0, 1),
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


def reset(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """Each episode is seeded from the run's generator, so nothing of the env need be saved between episodes."""
    return to_vector(env.observation_space, env.reset(seed=int(rng.integers(2**31)))[0])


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


# ---- The networks


def mlp(sizes: list[int], last_gain: float) -> nn.Sequential:
    """Tanh layers with orthogonal weights. A small `last_gain` starts a policy off with no preference."""
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in layers[:-1] for module in (layer, nn.Tanh())), layers[-1])


class Actor(nn.Module):
    """pi(a | s): a softmax over Discrete actions, or a Gaussian over a Box."""

    def __init__(self, env: gym.Env, hidden: tuple[int, ...]) -> None:
        super().__init__()
        inputs, outputs = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.net = mlp([inputs, *hidden, outputs], last_gain=0.01)
        continuous = isinstance(env.action_space, gym.spaces.Box)
        self.log_std = nn.Parameter(torch.full([outputs], -0.5)) if continuous else None

    def forward(self, obs: Tensor) -> Distribution:
        if self.log_std is None:
            return Categorical(logits=self.net(obs), validate_args=False)
        # Independent sums over the action's dimensions, so that there is one log-probability per sample.
        return Independent(Normal(self.net(obs), self.log_std.exp(), validate_args=False), 1, validate_args=False)


# ---- The algorithm


def n_step_returns(
    reward: np.ndarray, next_value: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, gamma: float
) -> np.ndarray:
    """G_t for a rollout, every argument of shape (steps, envs).

    A time limit cuts the sum, as the next step belongs to another episode. But it is not terminal:
    the task would have gone on, so the value of the last observation still counts.
    """
    returns, future = np.zeros_like(reward), next_value[-1]
    for t in reversed(range(len(reward))):
        future = np.where(terminated[t], 0, np.where(truncated[t], next_value[t], future))
        returns[t] = future = reward[t] + gamma * future
    return returns


def policy_loss(pi: Distribution, action: Tensor, advantage: Tensor, entropy_coef: float) -> Tensor:
    """Its gradient is minus the policy gradient. Its value says nothing about how good the policy is."""
    return -(advantage * pi.log_prob(action) + entropy_coef * pi.entropy()).mean()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float) -> float:
    """Take one step down `loss`, working out gradients for this optimizer's parameters alone."""
    value = finite(loss.item(), "a loss")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    if max_grad_norm:  # as clip_grad_norm_ does, with less overhead
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if (norm := math.hypot(*map(float, torch._foreach_norm(gradients)))) > max_grad_norm:
            torch._foreach_mul_(gradients, max_grad_norm / norm)
    optimizer.step()
    return value


def act(actor: Actor, obs: np.ndarray, device: str, explore: bool) -> np.ndarray:
    with torch.inference_mode():
        pi = actor(torch.from_numpy(obs).to(device))
        return (pi.sample() if explore else pi.mode).cpu().numpy()


def make_policy(actor: Actor, env: gym.Env, device: str) -> Callable[[Any], Any]:
    """From the env's observation to the env's action, without noise."""
    seen, taken = env.observation_space, env.action_space
    return lambda obs: to_env_action(taken, act(actor, to_vector(seen, obs), device, explore=False))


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
        actor = Actor(env, args.hidden)
    load_checkpoint(Path(run_dir), actor)
    return make_policy(actor, env, "cpu")


# ---- Training


def train(args: Args) -> dict[str, Any]:
    set_up_torch(args)
    rng, envs = np.random.default_rng(args.seed), [make_env(args) for _ in range(args.num_envs)]
    seen, taken = envs[0].observation_space, envs[0].action_space
    actor = Actor(envs[0], args.hidden).to(args.device)
    critic = mlp([gym.spaces.flatdim(seen), *args.hidden, 1], last_gain=1.0).to(args.device)
    actor_rms = RMSprop(actor.parameters(), args.actor_lr, eps=1e-5, weight_decay=args.weight_decay, foreach=True)
    critic_rms = RMSprop(critic.parameters(), args.critic_lr, eps=1e-5, weight_decay=args.weight_decay, foreach=True)
    tensor = partial(torch.as_tensor, device=args.device)

    with ExitStack() as closing, Run(args, actor) as run:
        latest, totals = [reset(closing.enter_context(env), rng) for env in envs], [0.0] * args.num_envs
        rollout, losses = [], {}
        while not run.finished():
            run.advance(args.num_envs)

            # Act in every env.
            actions = act(actor, np.stack(latest), args.device, explore=True)
            for i, env in enumerate(envs):
                observed, paid, ended, cut, _ = env.step(to_env_action(taken, actions[i]))
                following = to_vector(seen, observed)
                rollout.append((latest[i], actions[i], np.float32(float(paid)), following, ended, cut))
                latest[i], totals[i] = following, totals[i] + float(paid)
                if ended or cut:
                    run.log({"train/return": totals[i]})
                    latest[i], totals[i] = reset(env, rng), 0.0

            # Learn from the rollout once. Each array is (n_step, num_envs, ...).
            if len(rollout) == args.n_step * args.num_envs:
                columns = (np.stack(column) for column in zip(*rollout, strict=True))
                obs, action, reward, next_obs, terminated, truncated = (
                    x.reshape(args.n_step, args.num_envs, *x.shape[1:]) for x in columns
                )
                with torch.no_grad():
                    next_value = critic(tensor(next_obs)).squeeze(-1).cpu().numpy()
                returns = n_step_returns(reward, next_value, terminated, truncated, args.gamma)
                advantage = tensor(returns) - critic(tensor(obs)).squeeze(-1)
                # Detached for the actor: it is to choose better actions, not to move the baseline.
                loss = policy_loss(actor(tensor(obs)), tensor(action), advantage.detach(), args.entropy_coef)
                losses["loss/actor"] = descend(actor_rms, loss, args.max_grad_norm)
                losses["loss/critic"] = descend(critic_rms, advantage.square().mean(), args.max_grad_norm)
                rollout = []

            if run.due(1000) or run.finished():
                run.log(losses)
            if run.due(args.eval_every) or run.finished():
                run.score(make_policy(actor, envs[0], args.device))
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


def set_up_torch(args: Args) -> None:
    with refusing(f"--device {args.device}"):
        torch.zeros(1, device=args.device).item()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)


if __name__ == "__main__":
    train(tyro.cli(Args))
