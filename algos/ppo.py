# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
"""PPO: A2C that reuses each rollout for many updates. For Discrete, MultiDiscrete and Box actions.

    python algos/ppo.py --env-id Walker2d-v4 --total-timesteps 1e6

Collect a rollout with the policy pi_old, then go over it several times in small batches:

    delta_t = r_t + gamma V(s_(t+1)) - V(s_t)
    A_t     = delta_t + gamma * lambda * A_(t+1)                 generalised advantage estimation (GAE)
    ratio   = pi(a_t | s_t) / pi_old(a_t | s_t)
    actor   maximises the mean of min(ratio * A_t, clip(ratio, 1 - c, 1 + c) * A_t) + entropy_coef * entropy
    critic  minimises the mean of (V(s_t) - (A_t + V_old(s_t)))^2

PPO: Schulman et al. 2017, arXiv:1707.06347. GAE: Schulman et al. 2016, arXiv:1506.02438.
Beyond the papers: advantages are standardised over the rollout, observations and rewards are normalised by
statistics that are brought up to date once a rollout, and the actor and the critic share no layers.
--resume restarts the episodes in flight and drops the unfinished rollout.
"""

import copy
import json
import math
import os
import random
import re
import shlex
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self, cast

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim import Adam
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
    """Proximal policy optimization. Counts of steps are summed over envs, and accept 1e6."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 200k, or with --resume the run's own
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each evaluation
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting its settings; only --total-timesteps can be raised
    checkpoint_every: Count = 500_000  # save at the first episode end after each this many steps
    device: str = "cpu"  # where the networks run, such as cuda
    threads: int = 1  # CPU threads for torch

    num_envs: int = 8  # envs stepped together
    subprocess_envs: bool = False  # give each env a worker process, which pays when a step is slow
    rollout_steps: Count = 2048  # steps in each rollout, rounded up to a multiple of --num-envs
    normalize_obs: bool = True  # standardise observations by their running mean and variance
    normalize_rewards: bool = True  # divide rewards by the running standard deviation of the discounted return

    hidden: tuple[int, ...] = (64, 64)  # layer sizes of the actor
    critic_hidden: tuple[int, ...] | None = None  # layer sizes of the critic; None is the same as --hidden
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic after one step, 1 only at the end of the rollout
    clip_range: float = 0.2  # how far the probability ratio can move from 1 and still gain
    entropy_coef: float = 0.0  # weight of the bonus for staying random

    epochs: int = 10  # passes over each rollout
    batch_size: int = 256  # rows in each update
    actor_lr: float = 5e-4  # Adam's step size for the actor
    critic_lr: float = 1e-3  # Adam's step size for the critic
    max_grad_norm: float = 0.5  # clip each optimizer's gradient to this norm; 0 is off
    final_lr_scale: float = 0.05  # the step sizes fall linearly to this fraction; 1 keeps them
    final_clip_scale: float = 1.0  # the clip range falls linearly to this fraction; 1 keeps it
    anneal_steps: Count | None = None  # both get there at this step; None is the run's first --total-timesteps

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes checkpoint_every threads hidden critic_hidden": (1, 1e15),
            "num_envs rollout_steps epochs batch_size anneal_steps": (1, 1e15),
            "seed entropy_coef max_grad_norm": (0, 1e15),
            "actor_lr critic_lr clip_range": (1e-15, 1e15),
            "gamma gae_lambda final_lr_scale final_clip_scale": (0, 1),
            "stop_at_return": (-math.inf, math.inf),
        }
        for names, (low, high) in ranges.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not all(low <= x <= high for x in np.ravel(value)):
                    raise ValueError(f"--{name.replace('_', '-')} {value} must be from {low:g} to {high:g}")
                if isinstance(value, np.generic):  # as from np.arange: neither JSON nor a safe load takes it
                    setattr(self, name, value.item())
        if not self.resume:
            self.total_timesteps = self.total_timesteps or 200_000
        self.anneal_steps = self.anneal_steps or self.total_timesteps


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
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.Box):
        raise ValueError(f"{SCRIPT} needs Discrete, MultiDiscrete or Box actions, not {space}")


def to_env_action(space: Any, action: np.ndarray) -> Any:
    """The policy counts its choices from 0, and sees a bounded Box as running from -1 to 1."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + action.item()
    action = finite(action, "an action").reshape(space.shape)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return (action + space.start).astype(space.dtype)
    low, high = space.low.astype(float), space.high.astype(float)
    bounded = (radius := high / 2 - low / 2) < 1e8
    scale = np.where(bounded, radius, 1)
    action = np.where(bounded, low + scale, np.minimum(np.maximum(0, low), high)) + scale * action
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(low, high), space.dtype)


class PolicyView(gym.Wrapper):
    """The env in the policy's terms, and without its infos, which a vector env may be unable to stack."""

    def __init__(self, args: Args) -> None:
        super().__init__(make_env(args))
        self.seen, self.taken = self.env.observation_space, self.env.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, [gym.spaces.flatdim(self.seen)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return to_vector(self.seen, self.env.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, _ = self.env.step(to_env_action(self.taken, action))
        return to_vector(self.seen, obs), reward, terminated, truncated, {}


@contextmanager
def parallel_envs(args: Args) -> Iterator[gym.vector.VectorEnv]:
    """Envs that never reset themselves, so that `step` always returns the true next observation."""
    warnings.filterwarnings("ignore", "(?s).*(FloatingPointError|Shutting it down|back to the main)")  # Run reports it
    vector_env = gym.vector.AsyncVectorEnv if args.subprocess_envs else gym.vector.SyncVectorEnv
    envs = vector_env([partial(PolicyView, args)] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
    try:
        yield envs
    finally:
        if args.subprocess_envs and sys.exception():  # `close` would wait on the workers and print their tracebacks
            for worker in cast(Any, envs).processes:
                worker.terminate()
            envs.closed = True
        envs.close()


# ---- The networks


LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def mlp(sizes: list[int], last_gain: float) -> nn.Sequential:
    """Tanh layers with orthogonal weights. A small `last_gain` starts a policy off with no preference."""
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in layers[:-1] for module in (layer, nn.Tanh())), layers[-1])


class Actor(nn.Module):
    """pi(a | s): a Gaussian over a Box, or a softmax for each part of a discrete action.

    The formulas are written out because torch.distributions costs more than networks of this size do.
    """

    def __init__(self, env: gym.Env, hidden: tuple[int, ...]) -> None:
        super().__init__()
        space: Any = env.action_space
        self.continuous = isinstance(space, gym.spaces.Box)
        if self.continuous:
            outputs = gym.spaces.flatdim(space)
            self.log_std = nn.Parameter(torch.full([outputs], -0.5))
        else:  # the logits are (parts, most choices), with those that a part lacks masked out
            choices = torch.tensor(space.nvec if hasattr(space, "nvec") else space.n).long().reshape(-1, 1)
            self.mask = nn.Buffer(-1e9 * (torch.arange(int(choices.max())) >= choices))
            outputs = self.mask.numel()
        self.net = mlp([gym.spaces.flatdim(env.observation_space), *hidden, outputs], last_gain=0.01)

    def forward(self, obs: Tensor) -> Tensor:
        """The Gaussian's mean (..., dimensions), or log-probabilities (..., parts, most choices)."""
        output = self.net(obs)
        return output if self.continuous else (output.unflatten(-1, self.mask.shape) + self.mask).log_softmax(-1)

    def log_prob(self, pi: Tensor, action: Tensor) -> Tensor:
        """Summed over the action's dimensions, so that there is one for each sample. `pi` is from `forward`."""
        if self.continuous:
            return -(((action - pi) / self.log_std.exp()).square() / 2 + (self.log_std + LOG_SQRT_2PI)).sum(-1)
        return pi.gather(-1, action.unsqueeze(-1)).sum((-2, -1))

    def mean_entropy(self, pi: Tensor) -> Tensor:
        return (self.log_std + LOG_SQRT_2PI + 0.5).sum() if self.continuous else -(pi.exp() * pi).sum((-2, -1)).mean()


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that it has observed. Until then it changes nothing."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))

    def observe(self, rows: np.ndarray) -> None:
        count, mean, variance = self.moments.numpy()  # views, changed in place
        count += len(rows)
        deviation = rows - mean
        mean += deviation.sum(0) / count
        variance += ((deviation * (rows - mean)).sum(0) - len(rows) * variance) / count

    def forward(self, x: np.ndarray) -> np.ndarray:
        count, mean, variance = self.moments.numpy()
        return ((x - mean) / np.sqrt(variance + 1e-8)).clip(-10, 10).astype(np.float32) if count[0] else x


# ---- The algorithm


def gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """A_t for a rollout, every array of shape (steps, envs).

    A time limit cuts the sum, as the next step belongs to another episode. But it is not terminal:
    the task would have gone on, so the value of the last observation still counts.
    """
    advantage = reward + gamma * next_value * ~terminated - value
    carry = gamma * gae_lambda * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std(correction=0) + 1e-8)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """A ratio that has left the range gains nothing more, but is still pulled back if it went the wrong way."""
    return torch.min(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage).mean()


def annealed(final_scale: float, steps: int, anneal_steps: int) -> float:
    return 1 + (final_scale - 1) * min(1.0, steps / anneal_steps)


def diagnostics(log_ratio: Tensor, value: Tensor, returns: Tensor, clip_range: float) -> dict[str, Tensor]:
    """How far the updates moved the policy, and how much of the returns' variance the critic foresaw."""
    return {
        "loss/approx_kl": (log_ratio.exp() - 1 - log_ratio).mean(),
        "loss/clip_fraction": ((log_ratio.exp() - 1).abs() > clip_range).float().mean(),
        "loss/explained_variance": 1 - (returns - value).var(correction=0) / (returns.var(correction=0) + 1e-8),
    }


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


@torch.no_grad()
def judge(
    rollout: list[tuple], actor: Actor, critic: nn.Module, normalizer: Normalizer, return_stats: Normalizer, args: Args
) -> list[Tensor]:
    """For each step of each env: observation, action, log pi_old, standardised advantage, V_old and V's target."""
    columns = map(np.stack, zip(*rollout, strict=True))  # each is (steps, num_envs, ...)
    obs, action, reward, next_obs, terminated, truncated, discounted = columns
    tensor = partial(torch.as_tensor, device=args.device)
    old_log_prob = actor.log_prob(actor(tensor(normalizer(obs))), tensor(action))
    if args.normalize_obs:  # only now: pi_old is the policy that acted, statistics and all
        normalizer.observe(np.concatenate(obs))
    if args.normalize_rewards:  # scaled but not shifted, as a shift would reward or punish surviving
        return_stats.observe(discounted.reshape(-1, 1))
        reward = (reward / math.sqrt(return_stats.moments[2].item() + 1e-8)).clip(-10, 10)
    obs, next_obs = normalizer(obs), normalizer(next_obs)
    value, next_value = (critic(tensor(x)).squeeze(-1).cpu().numpy() for x in (obs, next_obs))
    advantage = gae(reward, value, next_value, terminated, truncated, args.gamma, args.gae_lambda).astype(np.float32)
    rows = obs, action, old_log_prob, standardize(tensor(advantage)), value, advantage + value
    return [tensor(x).flatten(0, 1) for x in rows]


def act(actor: Actor, obs: np.ndarray, device: str, rng: np.random.Generator | None) -> np.ndarray:
    """Draw from the policy, or with no `rng` take its likeliest action."""
    with torch.inference_mode():
        pi = actor(torch.from_numpy(obs).to(device)).cpu().numpy()
        if actor.continuous:
            return pi + actor.log_std.exp().cpu().numpy() * rng.standard_normal(pi.shape, np.float32) if rng else pi
    return (pi + rng.gumbel(size=pi.shape) if rng else pi).argmax(-1)  # the Gumbel trick: a draw from the softmax


def make_policy(actor: Actor, normalizer: Normalizer, env: gym.Env, device: str) -> Callable[[Any], Any]:
    """From the env's observation to the env's action, without noise."""
    seen, taken = env.observation_space, env.action_space
    return lambda obs: to_env_action(taken, act(actor, normalizer(to_vector(seen, obs)), device, rng=None))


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
        actor, normalizer = Actor(env, args.hidden), Normalizer(gym.spaces.flatdim(env.observation_space))
    load_checkpoint(Path(run_dir), model=actor, normalizer=normalizer)
    return make_policy(actor, normalizer, env, "cpu")


# ---- Training


def train(args: Args) -> dict[str, Any]:
    args = resumed(args) if args.resume else args
    assert args.anneal_steps  # filled in by Args
    set_up_torch(args)
    with make_env(args) as env:  # only for its spaces
        rng, inputs = np.random.default_rng(args.seed), gym.spaces.flatdim(env.observation_space)
    actor = Actor(env, args.hidden).to(args.device)
    critic = mlp([inputs, *(args.critic_hidden or args.hidden), 1], last_gain=1.0).to(args.device)
    adam = Adam([{"params": actor.parameters()}, {"params": critic.parameters()}], eps=1e-5, fused=True)
    normalizer, return_stats = Normalizer(inputs), Normalizer(1)
    parts = {"critic": critic, "adam": adam, "normalizer": normalizer, "return_stats": return_stats}

    with parallel_envs(args) as envs, Run(args, rng, model=actor, **parts) as run:
        latest = envs.reset(seed=int(rng.integers(2**30)))[0]
        rollout, totals, discounted = [], np.zeros(args.num_envs), np.zeros(args.num_envs)
        while not run.finished():
            run.advance(args.num_envs)

            # Act in every env.
            actions = act(actor, normalizer(latest), args.device, rng)
            following, paid, ended, cut, _ = envs.step(actions)
            totals, discounted, done = totals + paid, args.gamma * discounted + paid, ended | cut
            rollout.append((latest, actions, paid, following, ended, cut, discounted))
            latest = following
            if done.any():
                for total in totals[done]:
                    run.log({"train/return": total})
                latest = envs.reset(options={"reset_mask": done})[0]
                totals, discounted = totals * ~done, discounted * ~done

            # Learn from the rollout, several times over.
            if len(rollout) * args.num_envs >= args.rollout_steps:
                rows, rollout = judge(rollout, actor, critic, normalizer, return_stats, args), []
                obs, action, old, advantage, value, returns = rows
                clip_range = args.clip_range * annealed(args.final_clip_scale, run.steps, args.anneal_steps)
                for group, lr in zip(adam.param_groups, (args.actor_lr, args.critic_lr), strict=True):
                    group["lr"] = lr * annealed(args.final_lr_scale, run.steps, args.anneal_steps)
                for _ in range(args.epochs):
                    for picked in torch.from_numpy(rng.permutation(len(obs))).to(args.device).split(args.batch_size):
                        pi = actor(seen := obs.index_select(0, picked))
                        ratio = (actor.log_prob(pi, action.index_select(0, picked)) - old.take(picked)).exp()
                        objective = clipped_objective(ratio, advantage.take(picked), clip_range)
                        if args.entropy_coef:
                            objective = objective + args.entropy_coef * actor.mean_entropy(pi)
                        critic_loss = F.mse_loss(critic(seen).view(-1), returns.take(picked))
                        descend(adam, critic_loss - objective, args.max_grad_norm)
                with torch.no_grad():
                    run.log(diagnostics(actor.log_prob(actor(obs), action) - old, value, returns, clip_range))
                    entropy = actor.mean_entropy(pi)
                    run.log({"loss/actor": -objective, "loss/critic": critic_loss, "loss/entropy": entropy})

            if run.due(args.eval_every) or run.finished():
                run.score(make_policy(actor, normalizer, env, args.device))
            if run.finished() or (done.any() and run.unsaved(args.checkpoint_every)):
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


def load_checkpoint(run_dir: Path, **parts: Any) -> dict[str, Any]:
    with refusing(f"--run-dir {run_dir}: cannot load checkpoint.pt"):
        if zipfile.ZipFile(run_dir / "checkpoint.pt").testzip():  # torch.load does not look at the checksums
            raise ValueError("it is damaged")
        checkpoint = torch.load(run_dir / "checkpoint.pt", "cpu", weights_only=True, mmap=True)
        if (checkpoint["script"], checkpoint["format"]) != (SCRIPT, CHECKPOINT_FORMAT):
            raise ValueError(f"it is from {checkpoint['script']}, in format {checkpoint['format']}")
        for name, part in parts.items():  # an optimizer would keep the mapped file's tensors; a replay copies its own
            part.load_state_dict(checkpoint[name] if name == "replay" else copy.deepcopy(checkpoint[name]))
        return checkpoint


def resumed(args: Args) -> Args:
    """The settings of the run that is to go on."""
    saved = load_args(Path(args.run_dir or sys.exit("error: --resume needs --run-dir")))
    if args.total_timesteps and args.total_timesteps < (saved.total_timesteps or 0):
        sys.exit(f"error: --total-timesteps {args.total_timesteps} is below the run's own {saved.total_timesteps}")
    return replace(saved, resume=True, total_timesteps=args.total_timesteps or saved.total_timesteps)


class Run:
    """The run's folder, step count, log and progress bar. A checkpoint holds `rng` and each part's state_dict."""

    def __init__(self, args: Args, rng: np.random.Generator, **parts: Any) -> None:
        name = re.sub(r"[^A-Za-z0-9_-]", "-", f"{SCRIPT}_{args.env_id:.60}_{time.strftime('%Y%m%d-%H%M%S')}")
        self.folder = Path(args.run_dir or f"runs/{name}_{os.urandom(3).hex()}")
        self.args, self.rng, self.parts, self.total = args, rng, parts, args.total_timesteps or 0
        self.result: dict[str, Any] = {"steps": 0, "seconds": 0.0, "eval_return": -math.inf, "curve": []}
        random.seed(args.seed)  # for envs that draw from the global generators
        np.random.seed(args.seed % 2**32)
        with refusing(f"--run-dir {self.folder}"):
            if not args.resume:
                if any((self.folder / file).exists() for file in ("config.json", "checkpoint.pt", "result.json")):
                    raise ValueError("it holds a run already; --resume goes on with it")
                self.folder.mkdir(parents=True, exist_ok=True)
            elif (self.folder / "checkpoint.pt").exists() or (self.folder / "result.json").exists():
                checkpoint = load_checkpoint(self.folder, **parts)
                self.result, rng.bit_generator.state = checkpoint["result"], checkpoint["rng"]
        used = [sys.modules[name] for name in ("gymnasium", "mujoco", "numpy", "torch") if name in sys.modules]
        versions = {library.__name__: library.__version__ for library in used}
        write(self.folder / "config.json", {"script": SCRIPT, "args": asdict(args), "versions": versions})
        (self.folder / "result.json").unlink(missing_ok=True)  # a run being extended is no longer finished
        self.steps = self.before = self.saved_at = self.result["steps"]
        print(f"{self.folder} has finished already" if self.finished() else f"saving to {self.folder}", flush=True)
        self.writer = SummaryWriter(str(self.folder), purge_step=self.steps and self.steps + 1)
        self.bar = tqdm(initial=self.steps, total=self.total, unit="step", disable=None)
        self.started = time.perf_counter() - self.result["seconds"]

    def finished(self) -> bool:
        solved = self.args.stop_at_return is not None and self.result["eval_return"] >= self.args.stop_at_return
        return solved or self.steps >= self.total

    def advance(self, steps: int) -> None:
        self.before, self.steps = self.steps, self.steps + steps
        self.bar.update(steps)

    def due(self, period: int) -> int:
        """How many multiples of `period` the last `advance` reached."""
        return self.steps // period - self.before // period

    def unsaved(self, period: int) -> bool:
        """Whether a multiple of `period` has gone by since the last checkpoint."""
        return self.steps // period > self.saved_at // period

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
        if not self.finished():
            self.result |= {"steps": self.steps, "seconds": time.perf_counter() - self.started}
        saved = {"format": CHECKPOINT_FORMAT, "script": SCRIPT, "result": self.result}
        for name, part in self.parts.items():  # a safe load takes tensors, but not arrays
            state = part.state_dict()
            saved[name] = {key: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for key, x in state.items()}
        for tensor in self.parts["model"].state_dict().values():
            finite(tensor.cpu().numpy(), "a weight")
        self.writer.flush()
        write(self.folder / "checkpoint.pt", saved | {"rng": self.rng.bit_generator.state})
        self.saved_at = self.steps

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
            again = shlex.join([sys.executable, __file__, "--run-dir", str(self.folder), "--resume"])
            print(f"stopped at step {self.steps}; go on with\n{again}")
            sys.exit(130)


def set_up_torch(args: Args) -> None:
    with refusing(f"--device {args.device}"):
        torch.zeros(1, device=args.device).item()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)


if __name__ == "__main__":
    train(tyro.cli(Args))
