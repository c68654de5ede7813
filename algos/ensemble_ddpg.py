# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
"""An ensemble of DDPG actors and critics with prioritized experience replay, from vectors or images.

    python algos/ensemble_ddpg.py --env-id InvertedPendulum-v4

How it differs from ddpg_per.py: K actor heads and K critic heads share one preprocessing trunk, an MLP or a
conv net, and each layer of the heads is one batched product. Each episode follows one actor. In evaluation every
actor proposes an action, and the one that the critics value most on average is taken. With z = trunk(s):

    y_k      = r + discount * Q_k'(z', mu_k'(z'))
    critic k minimises the mean of w * loss(Q_k(z, a) - y_k); the trunk gets 1/K of the critics' gradients
    actor k  maximises the mean of Q_k(z, mu_k(z)), and leaves the trunk alone
    priority comes from the mean over k of |Q_k(z, a) - y_k|

DDPG: Lillicrap et al. 2016, arXiv:1509.02971. A head per episode: Osband et al. 2016, arXiv:1602.04621.
Critics choosing among actors: Huang et al. 2017, arXiv:1712.08987. Unlike there, the networks share a trunk.
All heads learn from all rows, and differ by how they start. No minimum is taken over critics, as TD3 would.
--resume is exact on a CPU if a seeded reset determines the env. Extending a finished run restarts its last episode.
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

if Path(__file__).resolve().parent.name == "algos":  # in a clone, `common` is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from common import DEFAULT_ALPHA, DEFAULT_BETA, Batch, FrameReplay, NStepWindow, Replay

SCRIPT, CHECKPOINT_FORMAT = Path(__file__).stem, 1


def parsed(metavar: str, parse: Callable[[str], Any]) -> Any:
    """Has tyro read a flag's value with `parse`."""
    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(1, metavar, lambda words: parse(words[0]), lambda _: True, lambda value: [json.dumps(value)])


Count = Annotated[int, parsed("N", lambda text: int(f"{float(text):.15g}"))]  # takes 1e6, but not 1.5
Json = Annotated[dict[str, Any], parsed("JSON", json.loads)]


@dataclass
class Args:
    """An ensemble of DDPG actors and critics with prioritized experience replay. Counts of steps accept 1e6."""

    env_id: str = "InvertedPendulum-v4"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 50k, or with --resume the run's own
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each evaluation
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting its settings; only --total-timesteps can be raised
    checkpoint_every: Count = 50_000  # save at the first episode end after each this many steps
    device: str = "cpu"  # where the networks run, such as cuda
    threads: int = 1  # CPU threads for torch

    hidden: tuple[int, ...] = (128,)  # layer sizes of the shared trunk, after any convolutions
    head_hidden: tuple[int, ...] = (64, 64)  # layer sizes of each actor and each critic
    num_heads: int = 5  # K: how many actors, and how many critics
    layer_norm: bool = True  # LayerNorm in the trunk and the critics, which keeps Q from running away
    normalize_obs: bool = True  # standardise vector observations by their running mean and variance

    gamma: float = 0.99  # discount per step
    n_step: int = 3  # rewards summed before the target bootstraps
    actor_lr: float = 3e-4  # Adam's step size for the actors
    critic_lr: float = 1e-3  # Adam's step size for the critics and the trunk
    saturation_penalty: float = 0.1  # keeps the actors off the flat ends of their tanh; 0 is off
    max_grad_norm: float = 0.0  # clip each optimizer's gradient to this norm; 0 is off
    tau: float = 0.02  # how far the targets move towards the networks at each actor update
    batch_size: int = 128  # rows in each update
    learning_starts: Count = 1_000  # steps of random actions before the first update
    train_every: Count = 2  # steps between rounds of updates
    updates_per_train: int = 1  # updates in each round
    policy_delay: int = 2  # critic updates per actor update; 1 is off

    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration noise; ou is Ornstein-Uhlenbeck
    noise_sigma: float = 0.1  # its scale, where each action runs from -1 to 1
    noise_theta: float = 0.15  # ou: how strongly the noise is pulled back to 0

    replay: Literal["uniform", "proportional", "rank", "lap"] = "lap"  # how rows are drawn
    buffer_size: Count = 100_000  # rows kept
    alpha: float | None = None  # strength of prioritizing; None is 0.6 for proportional, 0.7 rank, 0.4 lap
    beta: float | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    anneal_steps: Count | None = None  # beta reaches 1 at this step; None is the run's first --total-timesteps
    loss: Literal["mse", "huber"] | None = None  # of the TD errors; None is huber for lap, otherwise mse
    priority_eps: float = 1e-6  # proportional: added to each |error|
    min_priority: float = 1.0  # lap: the floor under each |error|; also the Huber loss's threshold
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes checkpoint_every threads hidden n_step": (1, 1e15),
            "batch_size train_every updates_per_train head_hidden num_heads policy_delay": (1, 1e15),
            "buffer_size anneal_steps resort_every": (1, 1e15),
            "seed learning_starts max_grad_norm priority_eps noise_sigma saturation_penalty": (0, 1e15),
            "actor_lr critic_lr min_priority": (1e-15, 1e15),
            "gamma tau noise_theta alpha beta": (0, 1),
            "stop_at_return": (-math.inf, math.inf),
        }
        for names, (low, high) in ranges.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not all(low <= x <= high for x in np.ravel(value)):
                    raise ValueError(f"--{name.replace('_', '-')} {value} must be from {low:g} to {high:g}")
                if isinstance(value, np.generic):  # as from np.arange: neither JSON nor a safe load takes it
                    setattr(self, name, value.item())
        if not self.resume:
            self.total_timesteps = self.total_timesteps or 50_000
        self.anneal_steps = self.anneal_steps or self.total_timesteps
        self.alpha = DEFAULT_ALPHA[self.replay] if self.alpha is None else self.alpha
        self.beta = DEFAULT_BETA[self.replay] if self.beta is None else self.beta
        self.loss = self.loss or ("huber" if self.replay == "lap" else "mse")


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


def is_image(space: Any) -> bool:
    """A Box with three axes, or with two and made of bytes."""
    return isinstance(space, gym.spaces.Box) and len(space.shape) in ((2, 3) if space.dtype == np.uint8 else (3,))


def to_input(space: Any, obs: Any) -> np.ndarray:
    """An image as a new (channels, height, width) array, still bytes if it was; anything else as a vector."""
    if not is_image(space):
        return to_vector(space, obs)
    image = np.atleast_3d(np.array(obs, space.dtype if space.dtype in (np.uint8, bool) else np.float32))
    channels_first = image.shape[0] < min(image.shape[1:])
    return finite(image if channels_first else image.transpose(2, 0, 1), "an observation")


def blank_input(env: gym.Env) -> np.ndarray:
    """Zeros of the shape and dtype that `to_input` gives."""
    space: Any = env.observation_space
    return to_input(space, np.zeros(space.shape)) if is_image(space) else np.zeros(gym.spaces.flatdim(space), "f")


def reset(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """Each episode is seeded from the run's generator, so nothing of the env need be saved between episodes."""
    return to_input(env.observation_space, env.reset(seed=int(rng.integers(2**31)))[0])


def check_actions(space: gym.Space) -> None:
    if not isinstance(space, gym.spaces.Box) or not np.all(space.high / 2 - space.low / 2 < 1e8):
        raise ValueError(f"{SCRIPT} needs a bounded Box of actions, not {space}")


def to_env_action(space: Any, action: np.ndarray) -> np.ndarray:
    """The networks and the replay see each action from -1 to 1. The env sees it inside its own box."""
    low, high = space.low.astype(float), space.high.astype(float)
    action = low + (finite(action, "an action").reshape(space.shape) + 1.0) / 2 * (high - low)
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(low, high), space.dtype)


# ---- The networks


class ConvNet(nn.Module):
    """From images (batch, channels, height, width) to `size` features: the Nature DQN's layers, or MinAtar's one."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        blank = torch.from_numpy(to_input(space, np.zeros(space.shape)))
        channels, side = len(blank), min(blank.shape[1:])
        if side >= 36:
            layers = [nn.Conv2d(channels, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
        else:
            layers = [nn.Conv2d(channels, 16, min(3, side))]
        self.layers, brightest = nn.ModuleList(layers), float(space.high.max())
        self.scale = 1 / brightest if 1 < brightest < 1e5 else 1.0  # a larger limit means none
        self.size = self(blank[None]).numel()

    def forward(self, images: Tensor) -> Tensor:
        x = images.to(torch.float32, copy=True, memory_format=torch.channels_last)  # the quicker layout on a CPU
        x *= self.scale
        for layer in self.layers:
            x = layer(x).relu_()
        return x.flatten(1)


class Trunk(nn.Module):
    """From a batch of observations to `size` features: convolutions for an image, then hidden layers."""

    def __init__(self, space: gym.Space, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        conv = ConvNet(space) if is_image(space) else None
        self.layers, self.size = nn.Sequential(conv or nn.Identity()), conv.size if conv else gym.spaces.flatdim(space)
        for size in hidden:
            norm = [nn.LayerNorm(size)] if layer_norm else []
            self.layers.extend([nn.Linear(self.size, size), *norm, nn.ReLU()])
            self.size = size

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs)


class Heads(nn.Module):
    """K separate MLPs, with one batched product for each layer.

    Takes (batch, inputs), which all of them see, or (K, batch, inputs). Gives (K, batch, outputs).
    """

    def __init__(self, count: int, sizes: list[int], layer_norm: bool) -> None:
        super().__init__()
        self.count, self.layer_norm = count, layer_norm
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise(sizes):
            bound = inputs**-0.5  # as nn.Linear starts
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(self.count, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights.parameters(), self.biases.parameters(), strict=True)):
            if depth:
                x = (torch.layer_norm(x, x.shape[-1:]) if self.layer_norm else x).relu()
            x = torch.baddbmm(bias, x, weight)
        return x


class Networks(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        actions = gym.spaces.flatdim(env.action_space)
        self.trunk = Trunk(env.observation_space, args.hidden, args.layer_norm)
        self.actors = Heads(args.num_heads, [self.trunk.size, *args.head_hidden, actions], False)  # mu is their tanh
        self.critics = Heads(args.num_heads, [self.trunk.size + actions, *args.head_hidden, 1], args.layer_norm)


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


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """The value of x, through which only `scale` times the gradient flows back."""
    return x.detach().lerp(x, scale) if x.requires_grad else x


def q_values(critics: Heads, latent: Tensor, action: Tensor) -> Tensor:
    """Q_k(z, a) of shape (K, batch). `action` is (batch, actions) for all critics, or (K, batch, actions)."""
    return critics(torch.cat([latent.expand(*action.shape[:-1], -1), action], dim=-1)).squeeze(-1)


def td_target(reward: Tensor, discount: Tensor, next_values: Tensor) -> Tensor:
    """y_k = r + discount * Q_k'(z', a'), for `next_values` of shape (K, batch) and the rest (batch,).

    `discount` is gamma^k for a k-step transition and 0 past a terminal state. A time limit
    is not terminal: the task would have gone on, so its value still counts.
    """
    return reward + discount * next_values


def td_loss(values: Tensor, target: Tensor, weights: Tensor, loss: str | None, threshold: float) -> Tensor:
    """The mean of w * loss(Q - y) over the batch, which is the last axis.

    A row is weighted before the mean, by a weight of the same shape: (batch, 1) would broadcast
    to (batch, batch), and quietly give every row the same weight.
    """
    target = target.expand_as(values)
    if loss == "huber":
        losses = F.huber_loss(values, target, reduction="none", delta=threshold)
    else:
        losses = (values - target).square()
    return (weights * losses).mean(dim=-1)


def critic_loss(nets: Networks, target_nets: Networks, rows: dict[str, Tensor], args: Args) -> tuple[Tensor, ...]:
    """The critics' summed loss, each row's error for its priority, and the rows' z for the actors to use."""
    with torch.no_grad():
        next_latent = target_nets.trunk(rows["next_obs"])
        next_values = q_values(target_nets.critics, next_latent, target_nets.actors(next_latent).tanh())
        target = td_target(rows["reward"], rows["discount"], next_values)
    latent = nets.trunk(rows["obs"])
    values = q_values(nets.critics, scale_gradient(latent, 1 / args.num_heads), rows["action"])
    loss = td_loss(values, target, rows["weights"], args.loss, args.min_priority).sum()
    return loss, (values.detach() - target).abs().mean(dim=0), latent.detach()


def actor_loss(nets: Networks, latent: Tensor, saturation_penalty: float) -> Tensor:
    """The sum over k of -Q_k(z, mu_k(z)). What goes into the tanh beyond +-1.5, where it is flat, is penalised."""
    unsquashed = nets.actors(latent)
    saturation = F.softshrink(unsquashed, 1.5).square().sum(dim=-1)
    return (saturation_penalty * saturation - q_values(nets.critics, latent, unsquashed.tanh())).mean(dim=1).sum()


def next_noise(noise: np.ndarray, theta: float, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """One Ornstein-Uhlenbeck step. With theta 1 nothing is remembered, which is plain Gaussian noise."""
    return (1 - theta) * noise + sigma * rng.standard_normal(noise.shape)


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
def soft_update(targets: Sequence[Tensor], online: Sequence[Tensor], tau: float) -> None:
    """target += tau * (online - target), for every parameter in one call."""
    torch._foreach_lerp_(list(targets), list(online), tau)


def act(nets: Networks, obs: np.ndarray, device: str, head: int | None) -> np.ndarray:
    """One actor's action; or with no head named, the proposal that the critics value most."""
    with torch.inference_mode():
        latent = nets.trunk(torch.from_numpy(obs[None]).to(device))
        proposals = nets.actors(latent).tanh()[:, 0]  # (K, actions), and so a batch of K for every critic
        best = q_values(nets.critics, latent, proposals).mean(dim=0).argmax() if head is None else head
        return proposals[best].cpu().numpy()


def make_policy(nets: Networks, normalizer: Normalizer, env: gym.Env, device: str) -> Callable[[Any], Any]:
    """From the env's observation to the env's action, without noise."""
    seen, taken = env.observation_space, env.action_space
    return lambda obs: to_env_action(taken, act(nets, normalizer(to_input(seen, obs)), device, head=None))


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
        nets, normalizer = Networks(args, env), Normalizer(len(blank_input(env)))
    load_checkpoint(Path(run_dir), model=nets, normalizer=normalizer)
    return make_policy(nets, normalizer, env, "cpu")


# ---- Training


def train(args: Args) -> dict[str, Any]:
    args = resumed(args) if args.resume else args
    assert args.beta is not None and args.anneal_steps  # filled in by Args
    set_up_torch(args)
    rng, env = np.random.default_rng(args.seed), make_env(args)
    seen, actions = env.observation_space, gym.spaces.flatdim(env.action_space)
    nets, normalizer = Networks(args, env).to(args.device), Normalizer(len(blank_input(env)))
    target_nets = copy.deepcopy(nets)
    online, targets = list(nets.parameters()), list(target_nets.parameters())
    actor_adam = Adam(nets.actors.parameters(), args.actor_lr, fused=True)
    critic_adam = Adam([*nets.trunk.parameters(), *nets.critics.parameters()], args.critic_lr, fused=True)
    replay, window = make_replay_for(env, args, rng), NStepWindow(args.n_step, args.gamma)
    parts = {"normalizer": normalizer, "actor_adam": actor_adam, "critic_adam": critic_adam, "replay": replay}

    with env, Run(args, rng, model=nets, target=target_nets, **parts) as run:
        done, losses = True, {}
        while not run.finished():
            run.advance(1)
            if done:
                obs, head, noise, total = reset(env, rng), int(rng.integers(args.num_heads)), np.zeros(actions), 0.0

            # Act: at random to begin with, then by the episode's actor with noise.
            if args.normalize_obs and not is_image(seen):
                normalizer.observe(obs[None])
            if run.steps <= args.learning_starts:
                action = rng.uniform(-1, 1, actions).astype(np.float32)
            else:
                noise = next_noise(noise, args.noise_theta if args.noise == "ou" else 1.0, args.noise_sigma, rng)
                action = (act(nets, normalizer(obs), args.device, head) + noise).clip(-1, 1).astype(np.float32)
            observed, reward, terminated, truncated, _ = env.step(to_env_action(env.action_space, action))
            next_obs = to_input(seen, observed)
            # Random steps make 1-step rows: a longer return would value what random actions earn, not the actor.
            cut = truncated or run.steps <= args.learning_starts
            window.push(obs, action, float(reward), next_obs, terminated, cut)
            obs, done, total = next_obs, terminated or truncated, total + float(reward)
            if window.ready() and (done or run.due(args.train_every) or run.finished()):
                replay.add(**window.take())

            # Learn: the critics at every update; the actors and the targets at every `policy_delay`-th.
            if run.steps >= args.learning_starts and run.due(args.train_every) and len(replay):
                beta = min(1.0, args.beta + (1 - args.beta) * run.steps / args.anneal_steps)
                for update in range(args.updates_per_train):
                    batch = replay.sample(args.batch_size, beta)
                    arrays = batch.data | {name: normalizer(batch.data[name]) for name in ("obs", "next_obs")}
                    arrays |= {"weights": batch.weights}
                    rows = {name: torch.from_numpy(array).to(args.device) for name, array in arrays.items()}
                    loss, errors, latent = critic_loss(nets, target_nets, rows, args)
                    losses["loss/critic"] = descend(critic_adam, loss, args.max_grad_norm)
                    replay.update(batch.ids, errors.cpu().numpy())
                    if (run.steps // args.train_every * args.updates_per_train + update) % args.policy_delay == 0:
                        loss = actor_loss(nets, latent, args.saturation_penalty)
                        losses["loss/actor"] = descend(actor_adam, loss, args.max_grad_norm)
                        soft_update(targets, online, args.tau)

            # Log, evaluate and save.
            if done:
                run.log({"train/return": total})
            evaluating = bool(run.due(args.eval_every)) or run.finished()
            if losses and (evaluating or run.due(1000)):
                run.log(losses)
                log_replay(run, replay, batch, histograms=evaluating)
            if evaluating:
                run.score(make_policy(nets, normalizer, env, args.device))
            if run.finished() or (done and run.unsaved(args.checkpoint_every)):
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


def log_replay(run: Run, replay: Replay, batch: Batch, histograms: bool) -> None:
    run.log({"replay/sampled_age": (replay.added - 1 - batch.ids).mean(), "replay/weight": batch.weights.mean()})
    if histograms:
        run.writer.add_histogram("replay/priorities", replay.priorities(), run.steps)
        run.writer.add_histogram("replay/counts", replay.replay_counts(), run.steps)


def make_replay_for(env: gym.Env, args: Args, rng: np.random.Generator) -> Replay:
    """A plain replay for vectors, and for images one that keeps each frame once."""
    finer = {name: getattr(args, name) for name in ("priority_eps", "min_priority", "resort_every", "weight_norm")}
    settings, blank = (args.buffer_size, args.replay, args.alpha, int(rng.integers(2**31))), blank_input(env)
    with refusing(f"--buffer-size {args.buffer_size}"):
        if blank.ndim == 1:
            return Replay(*settings, row_bytes=2 * blank.nbytes + 16, **finer)
        stack = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 1
        # Frames are shared between rows only if the stack is the image's first axis.
        stack = stack if blank.shape == env.observation_space.shape and len(blank) % stack == 0 else 1
        return FrameReplay(*settings, stack=stack, row_bytes=blank.nbytes // stack + 250, **finer)


def set_up_torch(args: Args) -> None:
    with refusing(f"--device {args.device}"):
        torch.zeros(1, device=args.device).item()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)


if __name__ == "__main__":
    train(tyro.cli(Args))
