# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock", "gymnasium>=1.2,<2", "imageio", "mujoco>=3.3,<5", "numpy>=2.2", "pydantic>=2.7", "tensorboard",
#     "torch>=2.10", "tqdm", "tyro>=1",
# ]
# ///
"""DDPG with prioritized experience replay, for any bounded Box of actions. By default it is nearer to TD3.

    python algos/ddpg_per.py --env-id Walker2d-v4

The actor mu(s) picks an action and each critic Q_i(s, a) values it. For a batch of n-step transitions,
drawn by priority with importance weights w, and with ' marking a slowly following target network:

    y        = r / scale + discount * min_i Q_i'(s', mu'(s') + noise)
    scale    = max(std G, max |G| / 5), over every step's running return G = gamma G + r
    critics  minimise the mean of w * loss(Q_i(s, a) - y)
    actor    maximises the mean of Q_1(s, mu(s)); an average of its recent weights is what gets evaluated
    priority comes from max_i |Q_i(s, a) - y|, the worse critic's error, over the recent mean of that;
             it halves with each half-life of newer rows, down to a tenth

DDPG: Lillicrap et al. 2016, arXiv:1509.02971. TD3: Fujimoto et al. 2018, arXiv:1802.09477.
PER: Schaul et al. 2016, arXiv:1511.05952. LAP: Fujimoto et al. 2020, arXiv:2007.06049.
Each addition has a flag, and the papers' own settings are at the end of this file. With no flag to undo it: the action
enters a critic at its first layer, there is no batch norm, hidden layers start as PyTorch makes them, and n-step
returns are not corrected for a changed policy. --resume is exact on a CPU if a seeded reset determines the env.
"""

from __future__ import annotations

import copy
import inspect
import json
import math
import os
import random
import re
import shlex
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
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

if Path(__file__).resolve().parent.name == "algos":  # in a clone, `common` is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from common import DEFAULT_ALPHA, DEFAULT_BETA, Batch, NStepWindow, Replay


@dataclass
class Args:
    """DDPG with prioritized experience replay. Counts of steps accept 1e6.

    With both --no-layer-norm and --no-normalize-obs, the half-life and each switch that defaults to None are off
    unless they are named, and a run is 200k steps long. Otherwise a run of under 500k steps lowers its step sizes only
    as far as the default run has by then, and keeps them there if --resume extends it. To plan for that, name
    --anneal-steps. The fall is linear, and --final-lr-scale 1 turns it off.
    """

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 500k, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Whole = 10  # noise-free episodes in each evaluation; 0 scores the latest training episodes
    stop_at_return: Real | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count = 50_000  # save at the first episode end after each this many steps, or five minutes
    device: Device = "cpu"  # where the networks run, such as cuda
    threads: Count = 1  # CPU threads for torch

    # The networks
    hidden: Layers = (256, 256)  # layer sizes of the actor and of each critic
    layer_norm: bool = True  # LayerNorm in the critics, which keeps Q from running away
    normalize_obs: bool = True  # standardise observations by their running mean and variance
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 for hidden layers of 256 up, on CPUs with it

    # DDPG
    gamma: Fraction | None = None  # discount per step; None is 0.995, or 0.99 with --no-layer-norm --no-normalize-obs
    n_step: Count = 3  # rewards summed before the target bootstraps
    actor_lr: Positive = 1e-3  # Adam's step size for the actor
    critic_lr: Positive = 1e-3  # Adam's step size for the critics
    final_lr_scale: Fraction | None = None  # the step sizes fall to this share; None is 0.1, more in a short run
    anneal_steps: Count | None = None  # when they get there, and beta to 1; None is the first --total-timesteps
    saturation_penalty: NonNegative | None = None  # against a flat tanh; None is 0.001, or 0.1 on raw rewards
    weight_decay: NonNegative = 0.0  # L2 penalty on the critics, added to the gradient (not AdamW's kind)
    max_grad_norm: NonNegative = 0.0  # clip each optimizer's gradient to this norm; 0 is off
    tau: Fraction = 0.05  # how far the targets move towards the networks at each actor update
    batch_size: Count = 128  # rows in each update
    learning_starts: Whole = 3_000  # steps of random actions before the first update
    pretrain_updates: Whole = field(default=0, kw_only=True)  # extra updates on those steps, before the actor acts
    train_every: Count = 4  # steps between rounds of updates
    updates_per_train: Count = 1  # updates in each round

    # TD3
    num_critics: Count = 2  # the target takes the lowest value: 1 is DDPG, 2 is TD3
    policy_delay: Count = 2  # critic updates per actor update; 1 is off
    target_noise: NonNegative = 0.1  # standard deviation of the noise on the target's action; 0 is off
    target_noise_clip: NonNegative = 0.5  # the limit of that noise

    # Exploration
    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration noise; ou is Ornstein-Uhlenbeck
    noise_sigma: NonNegative = 0.2  # its scale, where each action runs from -1 to 1
    noise_theta: Fraction = 0.15  # ou: how strongly the noise is pulled back to 0

    # PER and LAP
    replay: Literal["uniform", "proportional", "rank", "lap"] = "lap"  # how rows are drawn
    buffer_size: Count = 1_000_000  # rows kept
    alpha: Fraction | None = None  # strength of prioritizing; None is 0.6 for proportional, 0.7 rank, 0.4 lap
    beta: Fraction | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    loss: Literal["mse", "huber"] | None = None  # of the TD errors; None is huber for lap, otherwise mse
    priority_eps: NonNegative = 1e-6  # proportional: added to each |error|
    min_priority: Positive | None = None  # lap's floor and Huber threshold, in env units; None is the mean error
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay
    half_life: Whole | None = None  # newer rows that halve a row's chance; 0 is off, None is 7000 for lap; not rank

    # In none of those papers
    normalize_rewards: Switch = None  # divide rewards by the size of the returns, in any units; None is on
    relative_errors: Switch = None  # lap's floor is the mean error, not 1; None is on unless --min-priority is given
    actor_norm: Switch = None  # LayerNorm in the actor too, for a surer start; None follows --layer-norm
    small_heads: Switch = None  # the last layers start at a tenth, so chance sets no early habit; None is on
    average_actor: Switch = None  # evaluate and play with the actor's recent average, which falls less; None is on

    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned

    def __post_init__(self) -> None:
        settle(self)


# ---- The networks


class FeedForward(nn.Module):
    """Linear, a norm and ReLU for each hidden layer, and then a linear head."""

    def __init__(self, sizes: list[int], norm: type[nn.Module] = nn.Identity) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.norms = nn.ModuleList(norm(size) for size in sizes[1:-1])

    def forward(self, x: Tensor) -> Tensor:
        *hidden, head = self.layers
        for layer, norm in zip(hidden, self.norms, strict=True):
            x = norm(layer(x)).relu()
        return head(x)


class Networks(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        inputs = gym.spaces.flatdim(env.observation_space)
        actions = gym.spaces.flatdim(env.action_space)
        norm = nn.LayerNorm if args.layer_norm else nn.Identity
        actor_norm = nn.LayerNorm if args.actor_norm else nn.Identity
        self.actor = FeedForward([inputs, *args.hidden, actions], actor_norm)  # mu is the tanh of this
        sizes = [inputs + actions, *args.hidden, 1]
        self.critics = nn.ModuleList(FeedForward(sizes, norm) for _ in range(args.num_critics))
        if args.small_heads:
            shrink_heads(self.actor, *self.critics, by=0.1)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.average_actor = copy.deepcopy(self.actor) if args.average_actor else None

    @property
    def online(self) -> list[Tensor]:
        return weights_and_statistics(self.actor, self.critics)

    @property
    def targets(self) -> list[Tensor]:
        return weights_and_statistics(self.target_actor, self.target_critics)


@torch.inference_mode()
def mu(actor: nn.Module, obs: np.ndarray, device: str) -> np.ndarray:
    return actor(torch.from_numpy(obs[None]).to(device))[0].tanh().cpu().numpy()


# ---- The learning rule


def q_values(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
    """Q_i(s, a), of shape (critics, batch)."""
    pair = torch.cat([obs, action], dim=-1)
    return torch.stack([critic(pair) for critic in critics]).squeeze(-1)


def td_target(reward: Tensor, discount: Tensor, next_values: Tensor) -> Tensor:
    """y = r + discount * min_i Q_i'(s', a'), for `next_values` of shape (critics, batch) and the rest (batch,).

    `discount` is gamma^k for a k-step transition and 0 past a terminal state. A time limit
    is not terminal: the task would have gone on, so its value still counts.
    """
    return reward + discount * next_values.amin(dim=0)


def td_loss(values: Tensor, target: Tensor, weights: Tensor, loss: str | None, threshold: float) -> Tensor:
    """The mean of w * loss(Q - y) over the last axis. Weights of (batch, 1) would broadcast, and act as equal."""
    if loss == "huber":
        losses = F.huber_loss(values, target.expand_as(values), reduction="none", delta=threshold)
    else:
        losses = (values - target).square()
    return (weights * losses).mean(dim=-1)


def critic_loss(nets: Networks, rows: dict[str, Tensor], args: Any, error_unit: float = 1.0) -> tuple[Tensor, Tensor]:
    """The critics' summed loss, and each row's error for its priority. rows["noise"] is standard normal."""
    with torch.no_grad():
        # Noise on the next action keeps the actor from exploiting a narrow, false peak in Q.
        noise = (args.target_noise * rows["noise"]).clamp(-args.target_noise_clip, args.target_noise_clip)
        next_action = (nets.target_actor(rows["next_obs"]).tanh() + noise).clamp(-1, 1)
        next_values = q_values(nets.target_critics, rows["next_obs"], next_action)
        target = td_target(rows["reward"], rows["discount"], next_values)
    values = q_values(nets.critics, rows["obs"], rows["action"])
    loss = td_loss(values, target, rows["weights"], args.loss, args.min_priority * error_unit).sum()
    return loss, (values.detach() - target).abs().amax(dim=0)


def actor_loss(nets: Networks, obs: Tensor, saturation_penalty: float) -> Tensor:
    """-Q_1(s, mu(s)). The gradient flows through the critic's action input into the actor."""
    unsquashed = nets.actor(obs)
    value = nets.critics[0](torch.cat([obs, unsquashed.tanh()], dim=-1)).mean()
    # Beyond +-1.5 the tanh is flat, and an action pinned at its limit would stay there.
    return -value + F.softshrink(unsquashed, 1.5).square().sum(dim=-1).mean() * saturation_penalty


def next_noise(noise: np.ndarray, theta: float, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """One Ornstein-Uhlenbeck step. With theta 1 nothing is remembered, which is plain Gaussian noise."""
    return (1 - theta) * noise + sigma * rng.standard_normal(noise.shape)


# ---- The loop


def train(args: Args, env_fn: EnvFn | None = None, on_eval: OnEval | None = None) -> dict[str, Any]:
    with Training(args, env_fn, on_eval) as run:
        args = run.args  # with --resume, the run's own
        (env,) = open_envs(run, 1)
        inputs = gym.spaces.flatdim(env.observation_space)
        actions = gym.spaces.flatdim(env.action_space)
        nets = place(Networks(args, run.env), args)
        actor_adam = Adam(nets.actor.parameters(), args.actor_lr, fused=True)
        critic_adam = Adam(nets.critics.parameters(), args.critic_lr, weight_decay=args.weight_decay, fused=True)
        replay = make_replay(args, run.rng, row_bytes=4 * (2 * inputs + actions + 2))
        normalizer = Normalizer(inputs)
        scales = Scales(args)
        adams = {"actor_adam": actor_adam, "critic_adam": critic_adam}
        run.keep(model=nets, normalizer=normalizer, scales=scales, replay=replay, **adams)

        window = NStepWindow(args.n_step, args.gamma)
        online = nets.online
        targets = nets.targets
        for step in run.loop():  # between steps it logs, evaluates and saves
            if env.done:
                env.reset()
                noise = np.zeros(actions)

            # Act: at random to begin with, then by the actor with noise.
            obs = env.obs
            if args.normalize_obs:
                normalizer.observe(obs[None])
            warming_up = step <= args.learning_starts and not args.init_from
            if warming_up:
                action = run.rng.uniform(-1, 1, actions).astype(np.float32)
            else:
                noise = next_noise(noise, args.noise_theta if args.noise == "ou" else 1.0, args.noise_sigma, run.rng)
                action = (mu(nets.actor, normalizer(obs), args.device) + noise).clip(-1, 1).astype(np.float32)
            next_obs, reward, terminated, truncated = env.step(action)

            # Remember. Random steps make 1-step rows: a longer return would value them, and not the actor.
            scales.observe(reward, env.done)
            window.push(obs, action, reward, next_obs, terminated, truncated or warming_up)
            if window.ready() and (env.done or run.due(args.train_every)):
                replay.add(**window.take())

            # Learn: the critics at every update; the actor and the targets at every `policy_delay`-th.
            if step < args.learning_starts or not run.due(args.train_every) or not len(replay):
                continue
            set_lr(actor_adam, args.actor_lr * annealed(args.final_lr_scale, step, args.anneal_steps))
            set_lr(critic_adam, args.critic_lr * annealed(args.final_lr_scale, step, args.anneal_steps))
            critic_adam.param_groups[0]["weight_decay"] = args.weight_decay * scales.error**2  # in the loss's units
            first = step // args.train_every * args.updates_per_train
            extra = 0 if critic_adam.state else args.pretrain_updates  # Adam has no state until its first step
            for update in range(first, first + args.updates_per_train + extra):
                batch = replay.sample(args.batch_size, beta_at(step, args))
                rows = normalized_rows(batch, normalizer, scales, args.device)
                rows["noise"] = standard_normal(rows["action"], run.rng)
                with train_mode(nets.critics):
                    loss, errors = critic_loss(nets, rows, args, scales.error)
                run.note({"loss/critic": descend(critic_adam, loss, args.max_grad_norm)}, batch)
                scales.observe_errors(errors)
                replay.update(batch.ids, errors.cpu().numpy() / scales.error)

                if update % args.policy_delay == 0:
                    with train_mode(nets.actor):
                        loss = actor_loss(nets, rows["obs"], args.saturation_penalty)
                    run.note({"loss/actor": descend(actor_adam, loss, args.max_grad_norm)})
                    soft_update(targets, online, args.tau)
                    if nets.average_actor:  # over about the last fiftieth of the actor's updates
                        follow(nets.average_actor, nets.actor, min(1, 50 / steps_taken(actor_adam)))
    return run.result


# ======== The algorithm ends here. Below: small helpers, env adapters, flags, the run folder and bad input. ========

# ---- Particular to this script


def derived_defaults(args: Args) -> Iterator[tuple[str, Any]]:
    """The value of each field that is left as None."""
    modern = args.layer_norm or args.normalize_obs
    yield "total_timesteps", None if args.resume else 500_000 if modern else 200_000
    yield "normalize_rewards", modern
    yield "relative_errors", modern and args.min_priority is None
    yield "min_priority", 1.0
    yield "saturation_penalty", 0.001 if args.normalize_rewards else 0.1
    yield "actor_norm", args.layer_norm
    yield "small_heads", modern
    yield "average_actor", modern
    yield "gamma", 0.995 if modern else 0.99
    yield "half_life", 7_000 if modern and args.replay == "lap" else 0
    if modern and args.anneal_steps is None and args.total_timesteps:  # a short run is the start of a whole one
        yield "final_lr_scale", round(annealed(0.1, args.total_timesteps, 500_000), 9)
    yield "final_lr_scale", 0.1
    yield "anneal_steps", args.total_timesteps
    yield "alpha", DEFAULT_ALPHA[args.replay]
    yield "beta", DEFAULT_BETA[args.replay]
    yield "loss", "huber" if args.replay == "lap" else "mse"


def unrecorded_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    """What a run had, if its config.json is older than these flags."""
    switches = ("normalize_rewards", "relative_errors", "actor_norm", "small_heads", "average_actor")
    return dict.fromkeys(switches, False) | {"half_life": 0}


@torch.no_grad()
def shrink_heads(*networks: Any, by: float) -> None:
    for network in networks:
        for parameter in network.layers[-1].parameters():
            parameter.mul_(by)


def steps_taken(optimizer: Adam) -> int:
    return int(next(iter(optimizer.state.values()))["step"])


def follow(average: nn.Module, network: nn.Module, rate: float) -> None:
    soft_update(weights_and_statistics(average), weights_and_statistics(network), rate)


def evaluated_actor(nets: Networks) -> nn.Module:
    return nets.average_actor or nets.actor


def make_policy(nets: Networks, normalizer: Normalizer, env: gym.Env, device: str) -> Policy:
    """From the env's observation to the env's action, without noise."""
    actor = evaluated_actor(nets).eval()
    return lambda obs: to_env_action(
        env.action_space, mu(actor, normalizer(to_vector(env.observation_space, obs)), device)
    )


def policy_parts(args: Args, env: gym.Env) -> dict[str, Any]:
    """The parts of a checkpoint that acting needs, untrained."""
    return {"model": Networks(args, env), "normalizer": Normalizer(gym.spaces.flatdim(env.observation_space))}


def policy_from(parts: dict[str, Any], env: gym.Env, args: Args, device: str) -> Policy:
    return make_policy(parts["model"], parts["normalizer"], env, device)


def readings(run: Training, evaluating: bool) -> dict[str, Any]:
    """What is logged beside the losses."""
    log_replay(run, run.replay, run.batch, histograms=evaluating)
    if not (episode := run.envs[0].last_episode):
        return {}
    first = (
        torch.from_numpy(x[None]).to(run.args.device) for x in (run.parts["normalizer"](episode.obs), episode.action)
    )
    value = q_values(run.parts["model"].critics, *first).min().item()
    return value_readings(episode, value * run.parts["scales"].reward, run.args.gamma)


def value_readings(episode: Episode, predicted: float, gamma: float) -> dict[str, float]:
    """What the critic expects of an episode's first step, beside what the episode brought."""
    real = np.dot(episode.rewards, gamma ** np.arange(len(episode.rewards)))
    return {"value/predicted": predicted, "value/real": real}


# ---- Gradient steps


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float) -> float:
    """Take one step down `loss`, working out gradients for this optimizer's parameters alone."""
    value = finite(loss.item(), "a loss")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    if max_grad_norm and loss.is_cpu:  # as clip_grad_norm_ does, whose overhead is a tenth of a small update
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if (norm := math.hypot(*map(float, torch._foreach_norm(gradients)))) > max_grad_norm:
            torch._foreach_mul_(gradients, max_grad_norm / norm)
    elif max_grad_norm:  # on a GPU, each float() above would wait for the device
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    optimizer.step()
    return value


@contextmanager
def train_mode(*networks: nn.Module) -> Iterator[None]:
    """Networks rest in eval mode, so dropout and batch statistics apply inside this block only."""
    for network in networks:
        network.train()
    try:
        yield
    finally:
        for network in networks:
            network.eval()


def annealed(final_scale: float, steps: int, anneal_steps: int) -> float:
    return 1 + (final_scale - 1) * min(1.0, steps / anneal_steps)


# ---- Target networks and the replay


def weights_and_statistics(*networks: nn.Module) -> list[Tensor]:
    """What a target network follows: the trained weights, and the statistics of any batch norm."""
    weights = [x for network in networks for x in network.parameters() if x.requires_grad]
    return weights + [x for network in networks for name, x in network.named_buffers() if "running_" in name]


@torch.no_grad()
def soft_update(targets: Sequence[Tensor], online: Sequence[Tensor], tau: float) -> None:
    """target += tau * (online - target)"""
    torch._foreach_lerp_(list(targets), list(online), tau)


def beta_at(steps: int, args: Any) -> float:
    return min(1.0, args.beta + (1 - args.beta) * steps / args.anneal_steps)


def to_rows(batch: Batch, device: str) -> dict[str, Tensor]:
    arrays = batch.data | {"weights": batch.weights}
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def new_replay(kind: Any, args: Args, rng: np.random.Generator, **sizes: int) -> Replay:
    finer = ("priority_eps", "min_priority", "resort_every", "weight_norm")
    settings = {name: getattr(args, name) for name in finer} | {"half_life": args.half_life or None} | sizes
    with refusing(f"--buffer-size {args.buffer_size}" + f" --half-life {args.half_life}" * bool(args.half_life)):
        return kind(args.buffer_size, args.replay, args.alpha, int(rng.integers(2**31)), **settings)


def log_replay(run: Run, replay: Replay, batch: Batch, histograms: bool) -> None:
    run.log({"replay/sampled_age": (replay.added - 1 - batch.ids).mean(), "replay/weight": batch.weights.mean()})
    if histograms:
        run.to_log("add_histogram", "replay/priorities", replay.priorities(), run.steps)
        run.to_log("add_histogram", "replay/counts", replay.replay_counts(), run.steps)


# ---- Batches


def normalized_rows(batch: Batch, normalizer: Normalizer, scales: Scales, device: str) -> dict[str, Tensor]:
    """The replay holds raw observations and rewards, so each batch gets the latest statistics."""
    data = batch.data | {"reward": batch.data["reward"] / scales.reward}
    for name in data.keys() & {"obs", "next_obs", "obs.vector", "next_obs.vector"}:
        data[name] = normalizer(data[name])
    return to_rows(batch._replace(data=data), device)


def standard_normal(like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like.device)


def set_lr(optimizer: Adam, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr


# ---- A replay of whole rows


def make_replay(args: Args, rng: np.random.Generator, row_bytes: int) -> Replay:
    return new_replay(Replay, args, rng, row_bytes=row_bytes)


# ---- Running statistics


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


# ---- The sizes of returns and of errors


class Scales(nn.Module):
    """What rewards and TD errors are measured in, so that neither depends on the env's units."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.args = args
        if not (args.layer_norm or args.normalize_obs or args.resume):
            notice(
                "note: with --no-layer-norm and --no-normalize-obs, the later additions are off unless they are named"
            )
        self.returns: dict[int, float] = {}  # G = gamma G + r, for each env's episode so far
        self.of_returns = nn.Buffer(torch.zeros(4, dtype=torch.float64))  # count, mean, variance, largest |G|
        self.of_errors = nn.Buffer(torch.zeros(2, dtype=torch.float64))  # count, recent mean |error|

    def observe(self, reward: float, done: bool, env: int = 0) -> None:
        total = self.args.gamma * self.returns.get(env, 0.0) + reward
        self.returns[env] = 0.0 if done else total
        count, mean, variance, largest = self.of_returns.tolist()
        shift = (total - mean) / (count + 1)
        variance += ((total - mean) * (total - mean - shift) - variance) / (count + 1)
        self.of_returns.numpy()[:] = count + 1, mean + shift, variance, max(largest, abs(total))

    def observe_errors(self, errors: Tensor) -> None:
        count, mean = self.of_errors.tolist()
        self.of_errors.numpy()[:] = count + 1, mean + (errors.mean().item() - mean) / min(count + 1, 100)

    @property
    def reward(self) -> float:
        """Rewards are divided by this, which keeps values within about -5 to 5."""
        _, _, variance, largest = self.of_returns.tolist()
        return max(math.sqrt(max(variance, 0)), largest / 5) if self.args.normalize_rewards and largest else 1.0

    @property
    def error(self) -> float:
        """The unit of LAP's floor and of the Huber threshold: a recent mean error, or else the env's own unit."""
        return (self.of_errors[1].item() or 1.0) if self.args.relative_errors else 1 / self.reward


# ---- Precision


def use_bf16(args: Args) -> bool:
    """Without the processor's own instructions bfloat16 is slower, and small layers do not repay the conversions."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older versions of torch cannot tell
    native = args.device == "cpu" and bool(capabilities.get("avx512_bf16"))
    return args.precision == "bf16" or (args.precision == "auto" and native and max(args.hidden, default=0) >= 256)


def place(networks: Any, args: Args) -> Any:
    """Put networks on the run's device, in its precision and in eval mode. `args` is told what auto chose."""
    args.precision = "bf16" if use_bf16(args) else "fp32"
    for network in networks.modules():
        if isinstance(network, FeedForward) and args.precision == "bf16":
            use_bf16_between_hidden_layers(network)
    return networks.to(args.device).eval()


# ---- bfloat16


class Bf16Linear(nn.Linear):
    """Learns in bfloat16, on float32 weights. Acting would not repay the conversions."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():
            return super().forward(x)
        bias = None if self.bias is None else self.bias.bfloat16()
        return F.linear(x.bfloat16(), self.weight.bfloat16(), bias).float()


def use_bf16_between_hidden_layers(network: FeedForward, use: bool = True) -> None:
    """bfloat16 rounds 300 to the nearest 2, so it is kept from the inputs and the outputs."""
    for layer in network.layers[1:-1]:
        if type(layer) in (nn.Linear, Bf16Linear):
            layer.__class__ = Bf16Linear if use else nn.Linear


class MLP(FeedForward):
    """`FeedForward` under its other name and signature."""

    def __init__(self, sizes: list[int], layer_norm: bool, bf16: bool) -> None:
        super().__init__(sizes, nn.LayerNorm if layer_norm else nn.Identity)
        self.bf16 = bf16

    @property
    def bf16(self) -> bool:
        return any(isinstance(layer, Bf16Linear) for layer in self.layers)

    @bf16.setter
    def bf16(self, use: bool) -> None:
        use_bf16_between_hidden_layers(self, use)


# ---- Observations as vectors


def to_vector(space: gym.Space, obs: Any) -> np.ndarray:
    """Any observation as a new float32 vector, with discrete parts one-hot."""
    flat = obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs)
    return finite(np.array(flat, np.float32).ravel(), "an observation")


# ---- Every observation is flattened

to_observation = to_vector


def reset(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """A seeded episode's first observation, for a loop of your own."""
    return to_vector(env.observation_space, env.reset(seed=int(rng.integers(2**31)))[0])


# ---- Actions in a bounded Box


def check_actions(space: gym.Space) -> None:
    if not isinstance(space, gym.spaces.Box) or not np.all(space.high / 2 - space.low / 2 < 1e8):
        raise ValueError(f"{SCRIPT} needs a bounded Box of actions, not {space}")


def to_env_action(space: Any, action: np.ndarray) -> np.ndarray:
    """The networks and the replay see each action from -1 to 1. The env sees it inside its own box."""
    low = space.low.astype(float)
    high = space.high.astype(float)
    action = low + (finite(action, "an action").reshape(space.shape) + 1.0) / 2 * (high - low)
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(low, high), space.dtype)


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


# ---- The run folder, in a script that resumes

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


def load_checkpoint(run_dir: Path, **parts: Any) -> dict[str, Any]:
    return restore(run_dir / "checkpoint.pt", parts)


FREE_ON_RESUME = {"total_timesteps", "device", "threads", "subprocess_envs", "checkpoint_every", "stop_at_return"}
FREE_ON_RESUME |= {"eval_every", "eval_episodes", "eval_epsilon"}


def resumed(args: Args) -> Args:
    """The settings of the run that is to go on, with those typed flags that do not change what is learned."""
    if args.run_dir is None:
        raise Refusal("error: --resume needs --run-dir")
    saved = load_args(Path(args.run_dir))
    typed = typed_fields(args) - {"run_dir", "resume"}
    given, own = settings_of(args), settings_of(saved)
    for name in sorted(typed - FREE_ON_RESUME):
        if given[name] != own[name]:
            notice(f"note: {flag(name)} {given[name]} is ignored; the run goes on with its own, {own[name]}")
    changes = {
        name: given[name] for name in typed & FREE_ON_RESUME if name == "stop_at_return" or given[name] is not None
    }
    if saved.anneal_steps == saved.total_timesteps:  # a schedule that spans the run shortens with it, but never grows
        changes["anneal_steps"] = min(own["anneal_steps"], changes.get("total_timesteps", math.inf))
    return replace(saved, resume=True, **changes)


def typed_fields(args: Args) -> set[str]:
    """Those on this script's command line, and any that differ from their defaults."""
    words = sys.argv[1:] if __name__ == "__main__" else []
    named = {re.sub("^--(no[-_])?|=.*", "", word).replace("-", "_") for word in words if word.startswith("--")}
    given = settings_of(args)
    usual: dict[str, Any] = {each.name: each.default for each in fields(args)} | {"env_kwargs": {}}
    differing = {name for name in given if given[name] != json.loads(json.dumps(usual[name], default=str))}
    return {name for name in given if name in named | differing and not isinstance(getattr(args, name), Derived)}


class Run:
    """The run's folder, step count, log and progress bar. A checkpoint holds each part's state_dict."""

    env_fn: EnvFn | None = None

    def __init__(self, args: Args, rng: np.random.Generator, **parts: Any) -> None:
        self.rng = rng
        self.parts = parts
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
        """Load the run that the folder holds, or make sure that it holds none."""
        held = {file for file in ("config.json", "checkpoint.pt", "result.json") if (self.folder / file).exists()}
        if held and not self.args.resume:
            raise ValueError("it holds a run already; --resume goes on with it")
        if held - {"config.json"}:
            checkpoint = load_checkpoint(self.folder, **self.parts)
            self.result = checkpoint["result"]
            self.rng.bit_generator.state = checkpoint["rng"]
            torch.set_rng_state(checkpoint.get("torch_rng", torch.get_rng_state()))
            if self.total < self.result["steps"] and self.total != load_args(self.folder).total_timesteps:
                raise Refusal(f"error: --total-timesteps {self.total} is below the {self.result['steps']} steps done")
            with suppress(Refusal):  # a missing or damaged one is replaced at the next evaluation
                self.best = restore(self.folder / "best.pt", {})["eval_return"]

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
        if self.finished() and self.scored():
            print(f"{self.folder} has finished already", flush=True)
        else:
            print(f"saving to {self.folder}" + f", going on from step {self.steps}" * self.args.resume, flush=True)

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
        saved |= {"rng": self.rng.bit_generator.state, "torch_rng": torch.get_rng_state()}
        self.to_log("flush")
        write(self.folder / "checkpoint.pt", saved)
        self.saved_at = self.steps

    def farewell(self) -> str:
        """What a stopped run prints last."""
        saved = f"the checkpoint is of step {self.saved_at}" if self.saved_at else "there is no checkpoint"
        again = shlex.join([sys.executable, __file__, "--run-dir", str(self.folder), "--resume"])
        if self.env_fn:
            again = f"train(Args(run_dir={str(self.folder)!r}, resume=True), env_fn=...)"
        return f"stopped at step {self.steps}; {saved}; go on with\n{again}"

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


# ---- Around the loop, in a script that resumes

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
        if args.resume:
            args = resumed(args)
            check_env_fn(cast(Path, args.run_dir), env_fn)
        elif args.init_from:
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
        self.replay: Any = parts.get("replay") if getattr(args, "save_replay", True) else parts.pop("replay")
        going_on = args.resume and (args.run_dir / "checkpoint.pt").exists()
        if args.init_from and not going_on:
            warm_start(args, parts)
        convolves = any(isinstance(layer, nn.Conv2d) for layer in parts["model"].modules())
        if has_image(self.env.observation_space) and not convolves:
            notice(
                f"note: the image in {self.env.observation_space} is flattened. dqn_per_atari.py and, for Box actions, "
                "sac_per.py use convolutions, on an image of up to three axes"
            )
        super().__init__(args, self.rng, **parts)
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
            if self.signal and not self.finished() and (self.episode_ended or time.monotonic() > self.deadline):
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
        """Between episodes if it can be, since the env then holds nothing that a resumed run would miss."""
        left = self.save_by - time.monotonic()
        wanted = left < SAVE_SECONDS / 5 or self.unsaved(self.args.checkpoint_every)
        return left < 0 or (wanted and self.episode_ended)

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
        if not self.finished() and (self.in_step or not self.envs or not all(env.done for env in self.envs)):
            print("the episodes in flight will restart", flush=True)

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
        worthless = worthless and not self.args.resume
        if worthless:
            self.closing.callback(self.discard)
        elif error:
            self.rescue(error)
        elif not self.notes and not self.args.resume:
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


# ---- Other names


def act(nets: Networks, obs: np.ndarray, device: str) -> np.ndarray:
    """`mu` of the actor, for one observation or a batch."""
    with torch.inference_mode():
        return nets.actor(torch.from_numpy(obs).to(device)).tanh().cpu().numpy()


# ---- The papers' own settings

RECIPES = r"""
Textbook DDPG:
    python algos/ddpg_per.py --n-step 1 --no-normalize-obs --no-layer-norm --saturation-penalty 0 --train-every 1 \
        --replay uniform --num-critics 1 --policy-delay 1 --target-noise 0 --hidden 400 300 --batch-size 64 \
        --actor-lr 1e-4 --final-lr-scale 1 --tau 0.001 --weight-decay 0.01 --noise ou --noise-sigma 0.2
TD3:
    python algos/ddpg_per.py --n-step 1 --no-normalize-obs --no-layer-norm --saturation-penalty 0 --train-every 1 \
        --replay uniform --target-noise 0.2 --actor-lr 3e-4 --critic-lr 3e-4 --final-lr-scale 1 --tau 0.005 \
        --noise-sigma 0.1 --learning-starts 25000 --batch-size 256
Classic DDPG+PER:
    python algos/ddpg_per.py --n-step 1 --no-normalize-obs --no-layer-norm --saturation-penalty 0 --train-every 1 \
        --replay rank --alpha 0.7 --beta 0.5 --resort-every 100 --loss mse --buffer-size 10000 --batch-size 32 \
        --num-critics 1 --policy-delay 1 --target-noise 0 --hidden 400 300 --actor-lr 1e-4 --critic-lr 1e-4 \
        --tau 0.01 --weight-decay 0.02 --max-grad-norm 5 --noise ou --noise-sigma 0.2 --noise-theta 0.15 \
        --final-lr-scale 1 --learning-starts 640
"""

if __name__ == "__main__":
    Args.__annotations__ = get_type_hints(Args, globals(), include_extras=True)  # tyro cannot, under cProfile
    train(tyro.cli(Args))
