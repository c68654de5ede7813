# /// script
# requires-python = ">=3.11"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.2", "pydantic", "tensorboard", "torch>=2.10", "tqdm", "tyro>=1"]
# ///
"""An ensemble of DDPG actors and critics with prioritized experience replay, from vectors or images.

    python algos/ensemble_ddpg.py --env-id InvertedPendulum-v4

How it differs from ddpg_per.py: K actor heads and K critic heads share one preprocessing trunk, an MLP or a
conv net, and each layer of the heads is one batched product. Each episode follows one actor. In evaluation every
actor proposes an action, and the one that the critics value most on average is taken. With z = trunk(s):

    y_k      = r / scale + discount * Q_k'(z', mu_k'(z'))      the scale is ddpg_per.py's
    critic k minimises the mean of w * loss(Q_k(z, a) - y_k); the trunk gets 1/K of the critics' gradients
    actor k  maximises the mean of Q_k(z, mu_k(z)), and leaves the trunk alone
    priority comes from the mean over k of |Q_k(z, a) - y_k|, over the recent mean of that;
             it halves with each half-life of newer rows, down to a tenth

DDPG: Lillicrap et al. 2016, arXiv:1509.02971. A head per episode: Osband et al. 2016, arXiv:1602.04621.
Critics choosing among actors: Huang et al. 2017, arXiv:1712.08987. Unlike there, the networks share a trunk.
All heads learn from all rows, and differ by how they start. No minimum is taken over critics, as TD3 would.
--resume is exact on a CPU if a seeded reset determines the env.
"""

import copy
import json
import math
import os
import random
import shlex
import signal
import sys
import time
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import field, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Dict, Tuple, flatdim, flatten
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, dataclasses
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # in a clone, `common` is one folder up
from common import DEFAULT_ALPHA, DEFAULT_BETA, Batch, FrameReplay, NStepWindow, Replay

AS_JSON = PrimitiveConstructorSpec(1, "JSON", lambda words: json.loads(words[0]), lambda _: True, lambda x: [str(x)])
AS_NUMBER = replace(AS_JSON, metavar="N", instance_from_str=lambda words: float(words[0]))  # so that 1e6 is a count
Whole = Annotated[int, Field(ge=0, le=10**15), AS_NUMBER]
Count = Annotated[Whole, Field(ge=1)]
Size = Annotated[Count, Field(le=10**6)]
Few = Annotated[Count, Field(le=20_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Switch = tyro.conf.DisallowNone[bool | None]  # --x or --no-x; with neither, it follows another flag
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Json = Annotated[dict[str, Any], AS_JSON]


@dataclasses.dataclass(config={"allow_inf_nan": False, "extra": "forbid"})
class Args:
    """An ensemble of DDPG actors and critics with prioritized experience replay. Counts of steps accept 1e6."""

    env_id: str = "InvertedPendulum-v4"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 50k, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count = 50_000  # save at the first episode end after each this many steps, or five minutes
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the networks run, such as cuda
    threads: Few = 1  # CPU threads for torch

    # The networks
    hidden: tuple[Few, ...] = (128,)  # layer sizes of the shared trunk, after any convolutions
    head_hidden: tuple[Few, ...] = (64, 64)  # layer sizes of each actor and each critic
    num_heads: Few = 5  # K: how many actors, and how many critics
    layer_norm: bool = True  # LayerNorm in the trunk and the critics, which keeps Q from running away
    actor_norm: bool = True  # LayerNorm in the actors, for a surer start
    small_heads: bool = True  # the last layers start at a tenth, so chance sets no early habit
    normalize_obs: bool = True  # standardise vector observations by their running mean and variance
    normalize_rewards: bool = True  # divide rewards by the size of the returns, in any units

    # DDPG
    gamma: Fraction = 0.99  # discount per step
    n_step: Size = 3  # rewards summed before the target bootstraps
    actor_lr: PositiveFloat = 3e-4  # Adam's step size for the actors
    critic_lr: PositiveFloat = 1e-3  # Adam's step size for the critics and the trunk
    final_lr_scale: Fraction = 0.1  # they fall linearly to this share, so that what is learned stays; 1 keeps them
    anneal_steps: Count | None = None  # when they get there, and beta to 1; None is --total-timesteps
    saturation_penalty: NonNegativeFloat | None = None  # against a flat tanh; None is 0.001, or 0.1 on raw rewards
    max_grad_norm: NonNegativeFloat = 0.0  # clip each optimizer's gradient to this norm; 0 is off
    tau: Fraction = 0.02  # how far the targets move towards the networks at each actor update
    batch_size: Size = 128  # rows in each update
    learning_starts: Whole = 1_000  # steps of random actions before the first update
    train_every: Count = 2  # steps between rounds of updates
    updates_per_train: Size = 1  # updates in each round
    policy_delay: Count = 2  # critic updates per actor update; 1 is off
    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration noise; ou is Ornstein-Uhlenbeck
    noise_sigma: NonNegativeFloat = 0.1  # its scale, where each action runs from -1 to 1
    noise_theta: Fraction = 0.15  # ou: how strongly the noise is pulled back to 0
    slow_episodes: Fraction = 0.25  # the share in which the noise drifts far instead, and so finds sparse rewards

    # PER and LAP
    replay: Literal["uniform", "proportional", "rank", "lap"] = "lap"  # how rows are drawn
    buffer_size: Count = 100_000  # rows kept
    alpha: Fraction | None = None  # strength of prioritizing; None is 0.6 for proportional, 0.7 rank, 0.4 lap
    beta: Fraction | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    loss: Literal["mse", "huber"] | None = None  # of the TD errors; None is huber for lap, otherwise mse
    priority_eps: NonNegativeFloat = 1e-6  # proportional: added to each |error|
    min_priority: PositiveFloat | None = None  # lap's floor and the Huber threshold; None is the recent mean error
    relative_errors: Switch = None  # that is in mean errors, not the env's units; None is on unless it is given
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay
    half_life: Whole | None = None  # newer rows that halve a row's chance; 0 is off, None is 7000 for lap; not rank


def with_defaults(args: Args) -> Any:
    """The same, with a value for each default that follows another flag."""
    defaults: dict[str, Any] = {
        "total_timesteps": 50_000,
        "saturation_penalty": 0.001 if args.normalize_rewards else 0.1,
        "alpha": DEFAULT_ALPHA[args.replay],
        "beta": DEFAULT_BETA[args.replay],
        "loss": "huber" if args.replay == "lap" else "mse",
        "min_priority": 1.0,
        "relative_errors": args.min_priority is None,
        "half_life": 7_000 if args.replay == "lap" else 0,
    }
    return replace(args, **{name: value for name, value in defaults.items() if vars(args)[name] is None})


# ---- The networks, and the units that they work in


class ConvNet(nn.Module):
    """From images (batch, channels, height, width) to `size` features: the Nature DQN's layers, or MinAtar's one."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        _, channels, height, width = as_images(space, space.low).shape
        if min(height, width) >= 36:
            layers = [nn.Conv2d(channels, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
        else:
            layers = [nn.Conv2d(channels, 16, min(3, height, width))]
        self.layers = nn.ModuleList(layers)
        brightest = float(space.high.max())
        self.scale = 1 / brightest if 1 < brightest < 1e5 else 1.0  # a larger limit means none
        self.size = self(torch.zeros(1, channels, height, width)).numel()

    def forward(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=torch.channels_last) * self.scale  # from 0 to 1
        for layer in self.layers:
            x = layer(x).relu()
        return x.flatten(1)


class Trunk(nn.Module):
    """From a batch of observations to `size` features: convolutions for an image, then hidden layers."""

    def __init__(self, space: gym.Space, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        conv = ConvNet(space) if is_image(space) else None
        self.layers = nn.Sequential(conv or nn.Identity())
        self.size = conv.size if conv else flatdim(space)
        for size in hidden:
            norm = [nn.LayerNorm(size)] if layer_norm else []
            self.layers.extend([nn.Linear(self.size, size), *norm, nn.ReLU()])
            self.size = size

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs)


class Heads(nn.Module):
    """K separate MLPs in one batched product a layer: from (batch, inputs) or (K, batch, inputs) to (K, batch, ...)."""

    def __init__(self, count: int, sizes: list[int], layer_norm: bool) -> None:
        super().__init__()
        self.count = count
        self.layer_norm = layer_norm
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for inputs, outputs in pairwise(sizes):
            bound = inputs**-0.5  # as nn.Linear starts
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(self.count, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth:
                x = (F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x).relu()
            x = torch.baddbmm(bias, x, weight)
        return x


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """The value of x, through which only `scale` times the gradient flows back."""
    return x.detach().lerp(x, scale) if x.requires_grad else x


class Networks(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        actions = flatdim(env.action_space)
        self.trunk = Trunk(env.observation_space, args.hidden, args.layer_norm)
        self.actors = Heads(args.num_heads, [self.trunk.size, *args.head_hidden, actions], args.actor_norm)
        self.critics = Heads(args.num_heads, [self.trunk.size + actions, *args.head_hidden, 1], args.layer_norm)
        for heads in (self.actors, self.critics) if args.small_heads else ():
            heads.weights[-1].data *= 0.1
            heads.biases[-1].data *= 0.1


def q_values(critics: Heads, latent: Tensor, action: Tensor) -> Tensor:
    """Q_k(z, a) of shape (K, batch). `action` is (batch, actions) for all critics, or (K, batch, actions)."""
    return critics(torch.cat([latent.expand(*action.shape[:-1], -1), action], dim=-1)).squeeze(-1)


def best_proposal(nets: Networks, latent: Tensor) -> Tensor:
    """For each row, the actors' proposal that the critics value most on average: (batch, actions)."""
    proposals = nets.actors(latent).tanh()  # (K, batch, actions)
    values = q_values(nets.critics, latent.repeat(proposals.shape[0], 1), proposals.flatten(0, 1)).mean(dim=0)
    best = values.view(proposals.shape[:2]).argmax(dim=0)  # (batch,)
    return proposals.gather(0, best[None, :, None].expand(1, -1, proposals.shape[2]))[0]


@torch.inference_mode()
def mu(nets: Networks, obs: np.ndarray, head: int, device: str) -> np.ndarray:
    """One actor's action, for one observation."""
    return nets.actors(nets.trunk(torch.from_numpy(obs[None]).to(device))).tanh()[head, 0].cpu().numpy()


class Normalizer(nn.Module):
    """Standardises each number by its running mean and spread. One that has never varied reads as 0.

    One that varies only in rare spikes, as a contact force does, is turned down, or its spikes would drown the rest.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(5, size, dtype=torch.float64))
        self.units = nn.Buffer(torch.tensor([[0.0], [1.0]]).repeat(1, size))

    def observe(self, rows: np.ndarray) -> None:
        count, mean, variance, was_far, distance = self.moments.numpy()  # views, changed in place
        reach = np.where(variance > 0, 10 * np.sqrt(variance), np.inf)  # a wild reading counts as only this far off
        deviation = (rows - mean).clip(-reach, reach)
        far = (np.abs(deviation) == reach).all(axis=0)
        count /= 1 + far * was_far  # far off twice running: the env has changed, so the past loses weight
        count[(variance == 0) & (count > 1)] = 1  # and a constant past says nothing of the spread
        was_far[:] = far
        count += len(rows)
        move = deviation.sum(axis=0) / count
        mean += move
        variance += ((deviation * (deviation - move)).sum(axis=0) - len(rows) * variance) / count
        distance += (np.abs(deviation - move).sum(axis=0) - len(rows) * distance) / count  # the mean one
        spread = np.sqrt(variance) + 1e-8
        evenness = np.minimum(1, distance / (0.8 * spread))  # 1 for a Gaussian, and near 0 for rare spikes
        self.units.numpy()[:] = mean, (variance > 0) * evenness**2 / spread

    def forward(self, x: Any) -> Any:
        mean, gain = self.units.to(x.device) if isinstance(x, Tensor) else self.units.numpy()
        return ((x - mean) * gain).clip(-10, 10)


class Scales(nn.Module):
    """What rewards and TD errors are measured in, so that neither depends on the env's units.

    An episode's peak is the largest size of its running return, G = gamma G + r. Rewards are divided by a quarter of
    the third highest recent peak, which keeps values within about -4 to 4 and is not moved by a lone glitch.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.under_way: dict[int, tuple[float, float, int]] = {}  # by env: G, its peak and the steps so far
        self.of_returns = nn.Buffer(torch.zeros(4, dtype=torch.float64))  # count, the three highest peaks
        self.of_errors = nn.Buffer(torch.zeros(2, dtype=torch.float64))  # count, recent mean |error|

    def observe(self, reward: float, done: bool, env: int = 0) -> None:
        total, peak, steps = self.under_way.pop(env, (0.0, 0.0, 1))
        total = self.args.gamma * total + reward
        peak = max(peak, abs(total))
        if not done and steps < 1000:  # a longer episode counts as several
            self.under_way[env] = total, peak, steps + 1
        elif peak:
            count, *peaks = self.of_returns.tolist()
            fade = 1 - 4 / (count + 100)  # to a sixteenth, each time that the run doubles in length
            self.of_returns.numpy()[:] = count + 1, *sorted([peak, *(fade * old for old in peaks)])[1:]

    def peak(self) -> float:
        so_far = max((peak for _, peak, _ in self.under_way.values()), default=0.0)  # until an episode has ended
        return min(filter(None, self.of_returns.tolist()[1:]), default=so_far)

    def reward(self) -> float:
        return (self.peak() / 4 or 1.0) if self.args.normalize_rewards else 1.0

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        """Not shifted, as a shift would reward or punish surviving. Only what is ten times that peak is clipped."""
        return (rewards / self.reward()).clip(-40, 40) if self.args.normalize_rewards else rewards

    def observe_error(self, error: float) -> None:
        count, mean = self.of_errors.tolist()
        self.of_errors.numpy()[:] = count + 1, mean + (error - mean) / min(count + 1, 100)

    def error(self) -> float:
        """The unit of LAP's floor and of the Huber threshold: a recent mean error, or else the env's own unit."""
        return (self.of_errors[1].item() or 1.0) if self.args.relative_errors else 1 / self.reward()


# ---- The learning rule


def td_target(reward: Tensor, discount: Tensor, next_values: Tensor) -> Tensor:
    """y_k = r + discount * Q_k'(z', a'), for `next_values` of shape (K, batch) and the rest (batch,).

    `discount` is gamma^k for a k-step transition and 0 past a terminal state. A time limit
    is not terminal: the task would have gone on, so its value still counts.
    """
    return reward + discount * next_values


def td_loss(values: Tensor, target: Tensor, weights: Tensor, loss: str, threshold: float) -> Tensor:
    """The mean of w * loss(Q - y) over the last axis. Weights of (batch, 1) would broadcast, and act as equal."""
    if loss == "huber":
        losses = F.huber_loss(values, target.expand_as(values), reduction="none", delta=threshold)
    else:
        losses = (values - target).square()
    return (weights * losses).mean(dim=-1)


def critic_loss(nets: Networks, target_nets: Networks, rows: dict, threshold: float, args: Any) -> tuple:
    """The critics' summed loss, each row's error for its priority, and the rows' z for the actors to use."""
    with torch.no_grad():
        next_latent = target_nets.trunk(rows["next_obs"])
        next_values = q_values(target_nets.critics, next_latent, target_nets.actors(next_latent).tanh())
        target = td_target(rows["reward"], rows["discount"], next_values)
    latent = nets.trunk(rows["obs"])
    values = q_values(nets.critics, scale_gradient(latent, 1 / args.num_heads), rows["action"])
    if args.relative_errors:  # Huber's loss would take a rare reward for an outlier, so there it nears the squared one
        threshold *= len(rows["reward"]) / max(1, int(rows["reward"].count_nonzero()))
    loss = td_loss(values, target, rows["weights"], args.loss, threshold).sum()
    return loss, (values.detach() - target).abs().mean(dim=0), latent.detach()


def actor_loss(nets: Networks, latent: Tensor, saturation_penalty: float) -> Tensor:
    """The sum over k of -Q_k(z, mu_k(z)). What goes into the tanh beyond +-1.5, where it is flat, is penalised."""
    unsquashed = nets.actors(latent)
    saturation = F.softshrink(unsquashed, 1.5).square().sum(dim=-1)
    return (saturation_penalty * saturation - q_values(nets.critics, latent, unsquashed.tanh())).mean(dim=1).sum()


def next_noise(noise: np.ndarray, slow: bool, args: Args, rng: np.random.Generator) -> np.ndarray:
    """Gaussian noise forgets its last value, so it jitters in place. Noise that remembers it keeps pushing one way."""
    if slow:
        return 0.95 * noise + 2 * args.noise_sigma * rng.standard_normal(noise.shape)
    memory = 1 - args.noise_theta if args.noise == "ou" else 0
    return memory * noise + args.noise_sigma * rng.standard_normal(noise.shape)


def to_rows(batch: Batch, normalizer: nn.Module, scales: Scales, device: str) -> dict[str, Tensor]:
    """The replay holds raw observations and rewards, so each batch gets the latest units."""
    data = batch.data | {"weights": batch.weights, "reward": scales.scaled(batch.data["reward"])}
    data["obs"] = normalizer(data["obs"])
    data["next_obs"] = normalizer(data["next_obs"])
    return {name: torch.from_numpy(array).to(device) for name, array in data.items()}


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, lr: float, max_grad_norm: float) -> float:
    """Take one step down `loss`, working out gradients for this optimizer's parameters alone."""
    value = finite(loss.item(), "a loss")
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.step()
    return value


def weights_of(*networks: nn.Module) -> list[Tensor]:
    """What a target network follows: the weights, and the statistics of any batch norm. They share their memory."""
    return [x for network in networks for x in network.state_dict().values() if x.is_floating_point()]


def soft_update(targets: list[Tensor], online: list[Tensor], tau: float) -> None:
    for target, new in zip(targets, online, strict=True):
        target.lerp_(new, tau)  # target += tau * (new - target)


def rescale(critics: list[Heads], ratio: float) -> None:
    """Keep the values as they are in the env's units when the rewards' scale moves (PopArt, arXiv:1602.07714).

    Otherwise a rising scale inflates them, and the actor seeks out the states that are slowest to be corrected.
    """
    ratio = min(ratio, 2)  # a scale that falls faster was a glitch's, and what was learned under it is noise
    for heads in critics:
        heads.weights[-1].data *= ratio
        heads.biases[-1].data *= ratio


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1.0, progress)


def step_sizes(step: int, args: Any) -> tuple[float, float]:
    """The actor's and the critics'. After a warm start they rise from 0, as full ones would undo the policy."""
    length = args.anneal_steps or args.total_timesteps
    span = max(1, min(10_000, (length - args.learning_starts) / 2))
    rise = linear(0, 1, max(1, step - args.learning_starts) / span) if args.init_from else 1
    fall = linear(1, args.final_lr_scale, step / length)
    return args.actor_lr * fall * rise**2, args.critic_lr * fall * rise


# ---- The loop


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    args = with_defaults(resumed(args, env_fn) if args.resume else args)
    with torch.random.fork_rng(devices=[]), make_env(args, env_fn) as env, ExitStack() as closing:  # which saves
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        actions = flatdim(env.action_space)
        policy = Policy(args, env)
        nets = policy.nets
        scales = policy.scales
        target_nets = copy.deepcopy(nets)
        trunk_and_critics = nn.ModuleList([nets.trunk, nets.critics])
        actor_adam = torch.optim.Adam(nets.actors.parameters(), fused=True)
        critic_adam = torch.optim.Adam(trunk_and_critics.parameters(), fused=True)
        replay = make_replay(args, env, rng)
        parts = {"target": target_nets, "actor_adam": actor_adam, "critic_adam": critic_adam, "replay": replay}
        run = Run(policy, env_fn, on_eval, rng, parts, closing)  # a checkpoint holds the policy and those parts

        online = weights_of(nets)
        targets = weights_of(target_nets)
        window = NStepWindow(args.n_step, args.gamma)
        done = True
        readings: dict[str, Any] = {}
        while run.steps < run.total:
            step = run.steps + 1
            if done:  # each episode is seeded, so a resumed run can repeat it
                obs = to_input(env.observation_space, env.reset(seed=int(rng.integers(2**31)))[0])
                head = int(rng.integers(args.num_heads))
                noise = np.zeros(actions)
                slow = rng.random() < args.slow_episodes

            # Act: at random to begin with, then by the episode's actor with noise.
            if policy.normalizing:
                policy.normalizer.observe(obs[None])
            noise = next_noise(noise, slow, args, rng)
            if warming_up := step <= args.learning_starts and not args.init_from:
                action = (noise.clip(-1, 1) if slow else rng.uniform(-1, 1, actions)).astype(np.float32)
            else:
                action = (mu(nets, policy.normalizer(obs), head, args.device) + noise).clip(-1, 1).astype(np.float32)
            seen, reward, terminated, truncated, info = env.step(to_env_action(env.action_space, action))
            next_obs = to_input(env.observation_space, seen)
            done = bool(terminated or truncated)

            # Remember. Random and slow steps make 1-step rows: a longer return would value them, and not the actor.
            old_peak = scales.peak()
            scales.observe(reward, done)
            if args.normalize_rewards and critic_adam.state and old_peak not in (0, scales.peak()):
                rescale([nets.critics, target_nets.critics], old_peak / scales.peak())
            window.push(obs, action, reward, next_obs, terminated, truncated or warming_up or slow)
            if window.ready() and (done or step % args.train_every == 0):
                replay.add(**window.take())
            obs = next_obs
            run.count_step(reward, done, info)

            # Learn: the critics at every update; the actors and the targets at every `policy_delay`-th.
            if step >= args.learning_starts and step % args.train_every == 0 and len(replay):
                actor_lr, critic_lr = step_sizes(step, args)
                beta = linear(args.beta, 1, step / (args.anneal_steps or run.total))
                first = step // args.train_every * args.updates_per_train
                for update in range(first, first + args.updates_per_train):
                    batch = replay.sample(args.batch_size, beta)
                    rows = to_rows(batch, policy.normalizer, scales, args.device)
                    trunk_and_critics.train()  # dropout or batch norm, if you add them, applies only in learning
                    loss, errors, latent = critic_loss(
                        nets, target_nets, rows, args.min_priority * scales.error(), args
                    )
                    trunk_and_critics.eval()
                    readings["loss/critic"] = descend(critic_adam, loss, critic_lr, args.max_grad_norm)
                    scales.observe_error(errors.mean().item())
                    replay.update(batch.ids, errors.cpu().numpy() / scales.error())

                    if update % args.policy_delay == 0:
                        nets.actors.train()
                        loss = actor_loss(nets, latent, args.saturation_penalty)
                        nets.actors.eval()
                        readings["loss/actor"] = descend(actor_adam, loss, actor_lr, args.max_grad_norm)
                        soft_update(targets, online, args.tau)

            # Log, evaluate and save.
            if readings and (step % 1000 == 0 or step == run.total):
                run.log({"replay/sampled_age": replay.added - batch.ids.mean(), "replay/weight": batch.weights.mean()})
                run.log(readings)
            if run.steps % args.eval_every == 0:
                run.evaluate()
            if run.save_due(done):
                run.save()
        run.evaluate()
        if not critic_adam.state:
            notice(f"no update was made in {run.steps} steps, so the policy is untrained")
    return run.result


# ======== The algorithm ends here. Below: the env, evaluation, the run's folder and the command line. ========

SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["hidden", "head_hidden", "num_heads", "layer_norm", "actor_norm", "normalize_obs", "normalize_rewards"]
notice = cache(lambda text: tqdm.write(f"note: {text}", sys.stderr))  # gives each one once


class Refusal(Exception):
    """Bad input. The command line shows it without a traceback."""


@contextmanager
def refusing(culprit: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Refusal(f"{culprit}: {type(error).__name__}: {error!s:.500}") from error


def finite(value: Any, what: str) -> Any:
    if not (math.isfinite(value) if isinstance(value, float) else np.isfinite(value).all()):
        raise Refusal(f"{what} is NaN or infinite")
    return value


def make_replay(args: Any, env: gym.Env, rng: np.random.Generator) -> Replay:
    """For images, one that keeps each frame once. Rows share frames only if the stack is the image's first axis."""
    space: Any = env.observation_space
    settings = {name: vars(args)[name] for name in ("priority_eps", "min_priority", "resort_every", "weight_norm")}
    settings |= {"half_life": args.half_life or None, "seed": int(rng.integers(2**31))}
    with refusing(f"--buffer-size {args.buffer_size} --half-life {args.half_life}"):
        if not is_image(space):
            return Replay(args.buffer_size, args.replay, args.alpha, row_bytes=8 * flatdim(space) + 16, **settings)
        image = to_input(space, np.zeros(space.shape))
        stack = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 1
        stack = stack if image.shape == space.shape and len(image) % stack == 0 else 1
        settings |= {"stack": stack, "row_bytes": image.nbytes // stack + 250}
        return FrameReplay(args.buffer_size, args.replay, args.alpha, **settings)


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
        flatdim(env.observation_space)  # which fails if an observation has no fixed size
    if not isinstance(space := env.action_space, Box) or not np.all(space.high / 2 - space.low / 2 < 1e8):
        raise Refusal(f"{SCRIPT} needs a bounded Box of actions, not {space}")
    return gym.wrappers.TransformReward(env, lambda x: finite(float(x.item() if hasattr(x, "item") else x), "a reward"))


def to_vector(space: Any, obs: Any) -> np.ndarray:
    """Any observation as a new float32 vector, with discrete parts one-hot. A Box's bounds are not relied on."""
    if isinstance(space, Dict | Tuple):
        keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
        return np.concatenate([to_vector(space[key], obs[key]) for key in keys])
    fits = space.shape is None or np.size(obs) == math.prod(space.shape)
    if not fits or (hasattr(space, "start") and np.asarray(obs, space.dtype).reshape(space.shape) not in space):
        raise Refusal(f"the env gave the observation {obs!r:.200}, which does not fit {space}")
    flat = obs if isinstance(space, Box) else flatten(space, obs)
    return finite(np.array(flat, np.float32).ravel(), "an observation")


def is_image(space: Any) -> bool:
    """A Box with three axes, or with two and made of bytes."""
    return isinstance(space, Box) and len(space.shape) in ((2, 3) if space.dtype == np.uint8 else (3,))


def as_images(space: Any, x: Any) -> Any:
    """An array or a tensor of the space's observations, as (batch, channels, height, width)."""
    shape = np.atleast_3d(space.low).shape
    x = x.reshape(-1, *shape)
    return x if shape[0] < min(shape[1:]) else x.swapaxes(1, 3).swapaxes(2, 3)


def to_input(space: Any, obs: Any) -> np.ndarray:
    """An image as a new (channels, height, width) array, still bytes if it was; anything else as a vector."""
    if not is_image(space):
        return to_vector(space, obs)
    image = np.asarray(obs)
    mislabelled = space.dtype == np.uint8 and image.dtype.kind == "f" and image.max() <= 1 and (image % 1).any()
    if mislabelled or image.squeeze().shape != space.low.squeeze().shape:
        raise Refusal(f"the env gave an observation of {image.dtype} {image.shape}, which does not fit {space}")
    image = image.astype(space.dtype if space.dtype in (np.uint8, bool) else np.float32)
    return as_images(space, finite(image, "an observation"))[0]


def to_env_action(space: Any, action: np.ndarray) -> np.ndarray:
    """The networks and the replay see each action from -1 to 1. The env sees it inside its own box."""
    width = space.high.astype(float) - space.low
    action = space.low + (finite(action, "an action").reshape(space.shape) + 1.0) / 2 * width
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(space.low, space.high), space.dtype)


class Policy:
    """The modules that acting needs. Called, it gives the env's action for the env's observation, without noise."""

    def __init__(self, args: Any, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        with refusing(f"--device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.scales = Scales(args)
        self.nets = Networks(args, env).to(args.device).eval()
        self.normalizing = args.normalize_obs and not is_image(env.observation_space)
        self.normalizer: Any = Normalizer(flatdim(env.observation_space)) if self.normalizing else nn.Identity()
        self.parts: dict = {"model": self.nets, "normalizer": self.normalizer, "scales": self.scales}

    def encode(self, flat: Tensor) -> Tensor:
        space = self.env.observation_space
        return self.nets.trunk(as_images(space, flat) if is_image(space) else self.normalizer(flat))

    def outputs(self, obs: Tensor) -> Tensor:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        return best_proposal(self.nets, self.encode(obs))

    @torch.inference_mode()
    def __call__(self, obs: Any) -> Any:
        batch = torch.from_numpy(to_vector(self.env.observation_space, obs)[None])
        output = self.outputs(batch.to(self.args.device))[0].cpu().numpy()
        return to_env_action(self.env.action_space, output)

    @torch.inference_mode()
    def value_readings(self, first: Any, rewards: list[float], last: Any, terminated: bool) -> dict[str, float]:
        """What was expected of an episode, and what it brought. Past a time limit, a value stands in for the rest."""
        flat = torch.tensor(np.array([to_vector(self.env.observation_space, x) for x in (first, last)]))
        flat = flat.to(self.args.device)
        values = q_values(self.nets.critics, self.encode(flat), self.outputs(flat)).mean(dim=0)
        predicted, rest = (self.scales.reward() * values).tolist()
        real = np.dot([*rewards, 0 if terminated else rest], self.args.gamma ** np.arange(len(rewards) + 1))
        return {"value/predicted": predicted, "value/real": real}


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info with the readings of its value."""
    first, info = env.reset(seed=seed)
    first = copy.deepcopy(first)
    obs = first
    rewards = []
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        rewards.append(reward)
        if terminated or truncated:
            return sum(rewards), info | policy.value_readings(first, rewards, obs, terminated)


FREE_ON_RESUME = {"total_timesteps", "eval_every", "eval_episodes", "eval_env_kwargs", "stop_at_return", "run_dir"}
FREE_ON_RESUME |= {"resume", "checkpoint_every", "device", "threads"}


class Run:
    """The step count, the scores and the files. `parts` have a `state_dict`, or are dicts of numbers and arrays."""

    def __init__(self, policy: Policy, env_fn: Any, on_eval: Any, rng: Any, parts: dict, closing: ExitStack) -> None:
        self.policy = policy
        args = policy.args
        self.args = args
        self.env_fn = env_fn
        self.on_eval = on_eval
        self.rng = rng
        self.parts = policy.parts | parts
        self.modules = {name: part for name, part in self.parts.items() if isinstance(part, nn.Module)}
        self.shape = {name: str(vars(args)[name]) for name in SHAPING} | {"actions": str(policy.env.action_space)}
        self.folder = args.run_dir or Path(f"runs/{SCRIPT}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(3).hex()}")
        self.result: dict[str, Any] = {"steps": 0, "seconds": 0.0, "eval_return": -math.inf, "curve": []}
        self.recent: deque[tuple[float, dict]] = deque(maxlen=10)  # training episodes' returns and last infos
        self.rewards: list[float] = []  # of the episode under way
        self.signal = 0
        normalized = policy.env.has_wrapper_attr("update_running_mean")
        if normalized and policy.env.get_wrapper_attr("update_running_mean") and not args.resume:
            raise Refusal(f"remove NormalizeObservation and NormalizeReward: {SCRIPT} does that itself, and saves it")
        self.take_folder(closing)
        self.steps = self.result["steps"]
        self.saved_at = self.steps
        self.total = self.steps if self.solved() else args.total_timesteps
        print(f"saving to {self.folder}" + f", going on from step {self.steps}" * args.resume, flush=True)
        self.writer = closing.enter_context(SummaryWriter(self.folder, purge_step=self.steps and self.steps + 1))
        self.bar = closing.enter_context(tqdm(initial=self.steps, total=self.total, disable=None))
        self.started = time.monotonic() - self.result["seconds"]
        self.save_by = time.monotonic() + 300
        closing.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)
        with suppress(ValueError):  # only the main thread can take signals
            for kind in (signal.SIGINT, signal.SIGTERM):
                closing.callback(signal.signal, kind, signal.signal(kind, self.take_signal))
        closing.push(self.close)

    def take_folder(self, closing: ExitStack) -> None:
        """Lock it, load the run that it holds or the warm start, and write the settings and a copy of this script."""
        args = self.args
        self.states({name: part for name, part in self.parts.items() if name != "replay"})  # better refused now
        held = {name for name in ("checkpoint.pt", "best.pt", "result.json") if (self.folder / name).exists()}
        if held and not args.resume:
            raise Refusal(f"--run-dir {self.folder} holds a run already; --resume goes on with it")
        if (path := args.init_from) and "checkpoint.pt" not in held:
            learned = {name: part for name, part in self.modules.items() if name != "scales"}  # rewards may differ
            restore(path if path.suffix == ".pt" else path / "checkpoint.pt", learned, self.shape)
        with refusing(f"--run-dir {self.folder}"):
            closing.enter_context(filelock.FileLock(self.folder / "lock", timeout=0))  # which also makes the folder
        if held - {"best.pt"}:
            checkpoint = restore(self.folder / "checkpoint.pt", self.parts, {})
            self.result = checkpoint["result"]
            self.rng.bit_generator.state = checkpoint["rng"]
            torch.set_rng_state(checkpoint["torch_rng"])
            if args.total_timesteps < min(self.result["steps"], load_args(self.folder, self.env_fn).total_timesteps):
                raise Refusal(f"--total-timesteps {args.total_timesteps} is below the {self.result['steps']} done")
        versions = {library.__name__: library.__version__ for library in (gym, np, torch)}
        env_name = self.env_fn and f"{self.env_fn.__module__}:{getattr(self.env_fn, '__qualname__', 'function')}"
        config = {"script": SCRIPT, "args": vars(args), "versions": versions, "env_fn": env_name}
        write(self.folder / "config.json", config)
        (self.folder / "result.json").unlink(missing_ok=True)  # a run being extended is no longer finished
        name = SCRIPT + f".from-step-{self.result['steps']}" * args.resume
        (self.folder / f"{name}.py").write_bytes(Path(__file__).read_bytes())

    def solved(self) -> bool:
        return self.args.stop_at_return is not None and self.result["eval_return"] >= self.args.stop_at_return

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
        """Once for any step: on a fresh env, from the same starts every time, and with the clock stopped."""
        if any(steps == self.steps for steps, _, _ in self.result["curve"]):
            return
        args = self.args
        seconds = time.monotonic() - self.started
        episodes = list(self.recent) or [(sum(self.rewards), {})]
        if args.eval_episodes:
            with make_env(replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs), self.env_fn) as env:
                episodes = [play(self.policy, env, 1_000_000 + episode) for episode in range(args.eval_episodes)]
            self.log({tag: np.mean([info[tag] for _, info in episodes]) for tag in ("value/predicted", "value/real")})
        returns = [total for total, _ in episodes]
        mean = float(np.mean(returns))
        curve = [*self.result["curve"], [self.steps, seconds, mean]]
        self.result = dict(steps=self.steps, seconds=seconds, eval_return=mean, eval_returns=returns, curve=curve)
        self.result |= {} if args.eval_episodes else {"scored_on": "training episodes"}
        if told := [x for _, info in episodes if (x := info.get("is_success", info.get("success"))) is not None]:
            self.result["eval_success"] = float(np.mean(told))
        self.log({"eval/return": mean, "eval/success": self.result.get("eval_success")})
        self.log({"time/steps_per_second": self.steps / seconds})
        if len(replay := self.parts["replay"]):
            self.writer.add_histogram("replay/priorities", replay.priorities(), self.steps)
            self.writer.add_histogram("replay/counts", replay.replay_counts(), self.steps)
        with tqdm.external_write_mode():
            print(f"step {self.steps}  {seconds:.0f} s  return {mean:.6g}", flush=True)
        if not (best := self.folder / "best.pt").exists() or mean >= restore(best, {}, {})["eval_return"]:
            write(best, self.states(self.modules) | {"steps": self.steps, "eval_return": mean})
        if (self.on_eval and self.on_eval(self.steps, mean)) or self.solved():
            self.total = self.steps
        self.started = time.monotonic() - seconds

    def states(self, parts: dict[str, Any]) -> dict[str, Any]:
        saved = {name: storable(part if isinstance(part, dict) else part.state_dict()) for name, part in parts.items()}
        finite([x.sum().item() for name in self.modules for x in saved[name].values()], "a weight")
        return saved | {"format": FORMAT, "script": SCRIPT, "shape": self.shape}

    def save_due(self, episode_ended: bool) -> bool:
        """At an episode's end if one comes in time, since a run resumed from there is exactly an undisturbed one."""
        seconds_left = self.save_by - time.monotonic()
        passed = self.steps // self.args.checkpoint_every > self.saved_at // self.args.checkpoint_every
        return seconds_left < 0 or (episode_ended and (passed or seconds_left < 60))

    def take_signal(self, kind: int, _: object) -> None:
        """Ctrl-C or SIGTERM gives the episode five seconds to end. A second Ctrl-C leaves at once, unsaved."""
        self.signal = kind
        self.save_by = time.monotonic() + 5
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def save(self) -> None:
        self.save_by = time.monotonic() + 300
        if self.result["steps"] != self.steps:
            self.result |= {"steps": self.steps, "seconds": time.monotonic() - self.started}
        self.writer.flush()
        rest = {"result": self.result, "rng": self.rng.bit_generator.state, "torch_rng": torch.get_rng_state()}
        write(self.folder / "checkpoint.pt", self.states(self.parts) | rest)
        self.saved_at = self.steps
        if self.signal:
            raise KeyboardInterrupt(self.signal)

    def close(self, _: object, error: BaseException | None, __: object) -> None:
        if self.steps and not (self.signal and isinstance(error, KeyboardInterrupt)):
            self.save()
        if error is None:
            write(self.folder / "result.json", self.result)
            best = max(score for _, _, score in self.result["curve"])
            tqdm.write(f"done: the best return was {best:.6g}, and the last {self.result['eval_return']:.6g}")
        elif self.steps:
            tqdm.write(f"saved at step {self.saved_at}; go on with --run-dir {shlex.quote(str(self.folder))} --resume")


def storable(x: Any) -> Any:
    """The same in the types that a safe load accepts. torch.save takes others too, and the file then never loads."""
    if isinstance(x, dict):
        return {storable(key): storable(value) for key, value in x.items()}
    if isinstance(x, list | tuple | deque):
        return (tuple if isinstance(x, tuple) else list)(map(storable, x))
    if isinstance(x, np.ndarray | np.generic):
        return torch.from_numpy(np.ascontiguousarray(x)) if x.ndim else x.item()
    if not isinstance(x, Tensor | int | float | str | bytes | None):
        raise Refusal(f"a checkpoint cannot hold a {type(x).__name__}; use numbers, lists, dicts and arrays")
    return x.cpu() if isinstance(x, Tensor) else x


def write(path: Path, data: dict[str, Any]) -> None:
    """Write beside `path` and then rename, so that a kill or a full disk leaves the old file whole."""
    with refusing(f"cannot write {path}"), open(path.with_suffix(".partial"), "wb") as file:
        if path.suffix == ".pt":
            torch.save(data, file)
        else:
            file.write(json.dumps(data, default=lambda x: str(x) if isinstance(x, Path) else x.tolist()).encode())
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def restore(file: Path, parts: dict[str, Any], shape: dict[str, str]) -> dict[str, Any]:
    """Load those parts that a checkpoint has, unless it has another `shape`. No code in the file can run."""
    with refusing(f"cannot load {file}"), zipfile.ZipFile(file) as archive:
        saved = torch.load(file, "cpu", weights_only=True, mmap=True)
        if archive.testzip() or saved["format"] != FORMAT:  # torch.load does not look at the checksums
            raise ValueError("it is damaged" if archive.testzip() else "its format needs python tools/upgrade.py RUN")
        if differing := [name for name in shape if saved["shape"].get(name, shape[name]) != shape[name]]:
            raise ValueError("; ".join(f"{x} is {saved['shape'][x]} there and {shape[x]} here" for x in differing))
        for name in parts.keys() & saved.keys():
            state = saved[name] if name == "replay" else copy.deepcopy(saved[name])  # or Adam would keep the file open
            if isinstance(parts[name], dict):
                parts[name] |= {key: x.numpy() if isinstance(x, Tensor) else x for key, x in state.items()}
            else:
                parts[name].load_state_dict(state)
    return saved


def load_args(run_dir: Path, env_fn: Callable | None = None) -> Any:
    with refusing(f"cannot load {run_dir} in {SCRIPT}"):
        config = json.loads((run_dir / "config.json").read_text())
        if config.get("env_fn") and not env_fn:
            raise ValueError(f"its env came from {config['env_fn']}; give that again, as env_fn or --env-fn")
        return Args(**config["args"])


def resumed(args: Args, env_fn: Callable | None) -> Any:
    """The run's own settings, with those of the given flags that do not change what is learned."""
    if args.run_dir is None:
        raise Refusal("--resume needs --run-dir")
    own = load_args(args.run_dir, env_fn)
    words = sys.argv if __name__ == "__main__" else []
    typed = {word.split("=")[0].replace("-", "_").removeprefix("__").removeprefix("no_") for word in words}
    given = {name: value for name, value in vars(args).items() if name in typed or value != vars(Args())[name]}
    for name in sorted(given.keys() - FREE_ON_RESUME):
        if str(given[name]) != str(vars(own)[name]):
            notice(f"--{name.replace('_', '-')} is ignored; the run goes on with its own, {vars(own)[name]}")
    return replace(own, **{name: given[name] for name in given.keys() & FREE_ON_RESUME})


def load_policy(run_dir: str | Path, best: bool = False, env_fn: Callable | None = None) -> Policy:
    """A saved run's last or best policy, from the env's observation to the env's action."""
    folder = Path(run_dir).expanduser()
    args = replace(load_args(folder, env_fn), device="cpu")
    with torch.random.fork_rng(devices=[]), make_env(args, env_fn) as env:
        policy = Policy(args, env)
    restore(folder / ("best.pt" if best else "checkpoint.pt"), policy.parts, {})
    return policy


if __name__ == "__main__":
    args = tyro.cli(Args)
    sys.path.append("")  # look for an env's module in the working directory too
    warnings.filterwarnings("ignore", ".*is out of date")  # as Gymnasium says of MuJoCo's v4 ids
    random.seed(args.seed)  # for envs that draw from the global generators
    np.random.seed(args.seed % 2**32)
    try:
        train(args)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
