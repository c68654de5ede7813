# /// script
# requires-python = ">=3.11"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.2", "pydantic", "tensorboard", "torch>=2.10", "tqdm", "tyro>=1"]
# ///
"""Soft actor-critic with prioritized experience replay, from vectors, images, or a Dict of both.

    python algos/sac_per.py --env-id Walker2d-v4
    python algos/sac_per.py --env-id Pendulum-v1 --num-envs 20

How it differs from ddpg_per.py: the actor pi is a distribution, the tanh of a Gaussian, and is paid for its
entropy at a learned temperature T. That replaces the Gaussian noise and the target actor. Images stay bytes in
the replay, and go through convolutions that only the critics train.

    y        = r / scale + discount * (min_i Q_i'(s', a') - T log pi(a'|s'))      a' drawn from pi
    scale    is the size of recent returns; the discount rises over a long run, as in ddpg_per.py
    critics  minimise the mean of w * loss(Q_i(s, a) - y)
    actor    minimises the mean of T log pi(a|s) - min_i Q_i(s, a)                a = tanh(mean + std * noise)
    T        rises while the entropy is below its target, and falls while it is above
    priority comes from max_i |Q_i(s, a) - y|, the worse critic's error, over the recent mean of that;
             it halves with each half-life of newer rows, down to a tenth

SAC: Haarnoja et al. 2018, arXiv:1812.05905, whose settings are at the end of this file. Keeping the actor's gradient
out of the encoder: Yarats et al. 2019, arXiv:1910.01741; here there is no decoder.
An n-step return leaves out the entropy of the steps inside it, and is not corrected for the policy having changed.
--resume is exact on a CPU with one env, if a seeded reset determines it. Otherwise the episodes in flight restart.
"""

import argparse
import copy
import json
import math
import multiprocessing
import os
import random
import shlex
import signal
import sys
import time
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
from gymnasium.vector.utils import CloudpickleWrapper
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, dataclasses
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # in a clone, `common` is one folder up
from common import DEFAULT_ALPHA, DEFAULT_BETA, Batch, NStepWindow, Replay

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
    """Soft actor-critic with prioritized experience replay. Counts of steps are summed over envs, and accept 1e6.

    --recipe sac starts from the paper's own settings, which other flags override.
    """

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 300k, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count = 50_000  # save at the first episode end after each this many steps, or five minutes
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the networks run, such as cuda
    threads: Few = 1  # CPU threads for torch
    num_envs: Few = 1  # envs stepped together
    subprocess_envs: bool = False  # give each env a worker process, which pays when a step is slow

    # The networks
    hidden: tuple[Few, ...] = (256, 256)  # layer sizes of the actor and of each critic
    image_features: Few = 64  # what each image is reduced to, before it joins the vector
    layer_norm: bool = True  # LayerNorm in the critics, which keeps Q from running away
    actor_norm: bool = True  # LayerNorm in the actor, for a surer start
    small_heads: bool = True  # the last layers start at a tenth, so chance sets no early habit
    normalize_obs: bool = True  # standardise the vector by its running mean and variance
    normalize_rewards: Switch = None  # divide rewards by the returns' size; None is on, unless --temperature is given
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 for hidden layers of 256 up, on CPUs with it

    # SAC
    gamma: Fraction | None = None  # discount per step, or the one at half way if the horizon grows; None is 0.995
    horizon_growth: PositiveFloat | None = None  # of 1 / (1 - discount); None is 1 with --gamma or in short runs, or 9
    n_step: Size = 3  # rewards summed before the target bootstraps
    actor_lr: PositiveFloat = 1e-3  # Adam's step size for the actor
    critic_lr: PositiveFloat = 1e-3  # Adam's step size for the critics and the encoder
    final_lr_scale: Fraction = 0.1  # they fall linearly to this share, so that what is learned stays; 1 keeps them
    anneal_steps: Count | None = None  # when they get there, and beta to 1; None is --total-timesteps
    shrink: NonNegativeFloat = 0.1  # AdamW's decay, of every weight matrix; large weights are slow to change a habit
    max_grad_norm: NonNegativeFloat = 0.0  # clip each optimizer's gradient to this norm; 0 is off
    tau: Fraction = 0.05  # how far the targets move towards the networks at each actor update
    batch_size: Size = 128  # rows in each update
    learning_starts: Whole = 3_000  # steps of random actions before the first update
    train_every: Count = 4  # steps between rounds of updates
    updates_per_train: Size = 1  # updates in each round
    policy_delay: Count = 2  # critic updates per actor update; 1 is off
    temperature: PositiveFloat | None = None  # the first T, for raw rewards; None is 0.1, or 0.01 on scaled ones
    temperature_lr: NonNegativeFloat = 1e-3  # Adam's step size for its logarithm; 0 keeps it fixed
    target_entropy: Annotated[float, Field(le=0.68)] = -1.0  # per action dimension, where each runs from -1 to 1
    slow_episodes: Fraction = 0.25  # the share, falling to 0, in which a drift is added that finds sparse rewards

    # PER and LAP
    replay: Literal["uniform", "proportional", "rank", "lap"] = "lap"  # how rows are drawn
    buffer_size: Count = 300_000  # rows kept; each holds two observations, images included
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
    total = args.total_timesteps or 300_000
    long = total >= 50_000  # in a shorter run, the critics could not follow a growing horizon
    defaults: dict[str, Any] = {
        "total_timesteps": total,
        "normalize_rewards": args.temperature is None,
        "temperature": 0.1 if args.normalize_rewards is False else 0.01,
        "gamma": 0.995,
        "horizon_growth": 9.0 if long and args.gamma is None else 1.0,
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


class Bf16Linear(nn.Linear):
    """Learns in bfloat16, on float32 weights. It is too coarse for inputs and outputs, and no quicker for acting."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():
            return super().forward(x)
        return F.linear(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()).float()


class FeedForward(nn.Module):
    """Linear, a norm and ReLU for each hidden layer, and then a linear head."""

    def __init__(self, inputs: int, outputs: int, layer_norm: bool, args: Any) -> None:
        super().__init__()
        native = args.device == "cpu" and torch.cpu._is_avx512_bf16_supported()  # elsewhere bfloat16 is slower
        pays = native and max(args.hidden, default=0) >= 256
        bf16 = args.precision == "bf16" or (args.precision == "auto" and pays)
        self.layers = nn.ModuleList()
        for index, shape in enumerate(pairwise([inputs, *args.hidden, outputs])):
            self.layers.append(Bf16Linear(*shape) if bf16 and 0 < index < len(args.hidden) else nn.Linear(*shape))
        self.norms = nn.ModuleList(nn.LayerNorm(size) if layer_norm else nn.Identity() for size in args.hidden)
        for parameter in self.layers[-1].parameters():
            parameter.data *= 0.1 if args.small_heads else 1

    def forward(self, x: Tensor) -> Tensor:
        *hidden, head = self.layers
        for layer, norm in zip(hidden, self.norms, strict=True):
            x = norm(layer(x)).relu()
        return head(x)


class Encoder(nn.Module):
    """Joins each image's features to the vector, for the MLPs to read. With no images it has no weights."""

    def __init__(self, space: gym.Space, features: int) -> None:
        super().__init__()
        spaces = [part for part, _ in leaves(space, space)]  # a space can be indexed as its observations are
        self.images = nn.ModuleList(
            nn.Sequential(conv, nn.Linear(conv.size, features), nn.LayerNorm(features), nn.Tanh())
            for conv in map(ConvNet, filter(is_image, spaces))
        )
        self.vector_size = sum(flatdim(part) for part in spaces if not is_image(part))
        self.size = len(self.images) * features + self.vector_size

    def forward(self, rows: dict[str, Tensor], name: str) -> Tensor:
        """Of the observations in the columns NAME.image0, NAME.image1 and so on, and NAME.vector."""
        parts = [net(rows[f"{name}.image{i}"]) for i, net in enumerate(self.images)]
        return torch.cat([*parts, rows[f"{name}.vector"]] if self.vector_size else parts, dim=-1)


class Networks(nn.Module):
    def __init__(self, args: Any, env: gym.Env) -> None:
        super().__init__()
        self.encoder = Encoder(env.observation_space, args.image_features)
        inputs = self.encoder.size
        actions = flatdim(env.action_space)
        self.actor = FeedForward(inputs, 2 * actions, args.actor_norm, args)  # the means, then the raw log stds
        self.critics = nn.ModuleList(FeedForward(inputs + actions, 1, args.layer_norm, args) for _ in range(2))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(args.temperature)))
        self.target_encoder = copy.deepcopy(self.encoder)
        self.target_critics = copy.deepcopy(self.critics)


def squashed_gaussian(output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action (batch, actions) and its log-probability (batch,), from the actor's output and standard normal noise.

    The action is a function of the output, so gradients flow through it. The tanh squeezes probability together,
    by log(1 - tanh(u)^2). That is written as 2 (log 2 - u - softplus(-2u)), which stays finite for large u.
    """
    mean, raw = output.chunk(2, dim=-1)
    log_std = -1.5 + 3.5 * raw.tanh()  # from -5 to 2, and unlike a clamp it never cuts the gradient
    u = mean + log_std.exp() * noise
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    return u.tanh(), (gaussian - 2 * (math.log(2) - u - F.softplus(-2 * u))).sum(dim=-1)


@torch.inference_mode()
def act(nets: Networks, normalizer: nn.Module, latest: list[dict], noise: np.ndarray, device: str) -> np.ndarray:
    """An action for each observation, drawn with the given standard normal noise."""
    stacked = {key: np.array([obs[key] for obs in latest]) for key in latest[0]}
    rows = {
        f"obs.{key}": torch.from_numpy(normalizer(x) if key == "vector" else x).to(device) for key, x in stacked.items()
    }
    return squashed_gaussian(nets.actor(nets.encoder(rows, "obs")), torch.from_numpy(noise).to(device))[0].cpu().numpy()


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

    def __init__(self, args: Any) -> None:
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


def q_values(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
    """Q_i(s, a), of shape (critics, batch)."""
    pair = torch.cat([obs, action], dim=-1)
    return torch.stack([critic(pair) for critic in critics]).squeeze(-1)


def td_target(reward: Tensor, discount: Tensor, next_values: Tensor, log_prob: Tensor, temperature: Tensor) -> Tensor:
    """y = r + discount * (min_i Q_i' - T log pi), for `next_values` of shape (critics, batch) and the rest (batch,).

    `discount` is gamma^k for a k-step transition and 0 past a terminal state. A time limit
    is not terminal: the task would have gone on, so its value still counts.
    """
    return reward + discount * (next_values.amin(dim=0) - temperature * log_prob)


def td_loss(values: Tensor, target: Tensor, weights: Tensor, loss: str, threshold: float) -> Tensor:
    """The mean of w * loss(Q - y) over the last axis. Weights of (batch, 1) would broadcast, and act as equal."""
    if loss == "huber":
        losses = F.huber_loss(values, target.expand_as(values), reduction="none", delta=threshold)
    else:
        losses = (values - target).square()
    return (weights * losses).mean(dim=-1)


def critic_loss(nets: Networks, rows: dict[str, Tensor], threshold: float, args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The critics' summed loss, each row's error for its priority, and the encoded observations for the actor."""
    state = nets.encoder(rows, "obs")
    with torch.no_grad():
        next_action, log_prob = squashed_gaussian(nets.actor(nets.encoder(rows, "next_obs")), rows["next_noise"])
        next_values = q_values(nets.target_critics, nets.target_encoder(rows, "next_obs"), next_action)
        target = td_target(rows["reward"], rows["discount"], next_values, log_prob, nets.log_temperature.exp())
    values = q_values(nets.critics, state, rows["action"])
    if args.relative_errors:  # Huber's loss would take a rare reward for an outlier, so there it nears the squared one
        threshold *= len(rows["reward"]) / max(1, int(rows["reward"].count_nonzero()))
    loss = td_loss(values, target, rows["weights"], args.loss, threshold).sum()
    return loss, (values.detach() - target).abs().amax(dim=0), state.detach()


def actor_loss(nets: Networks, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and an estimate of the policy's entropy per action dimension."""
    action, log_prob = squashed_gaussian(nets.actor(state), noise)
    value = q_values(nets.critics, state, action).amin(dim=0)
    return (nets.log_temperature.detach().exp() * log_prob - value).mean(), -log_prob.detach().mean() / noise.shape[-1]


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Descending it lowers T while the entropy is above its target, and raises T while it is below."""
    return log_temperature * (entropy - target_entropy)


def to_rows(batch: Batch, normalizer: nn.Module, scales: Scales, device: str) -> dict[str, Tensor]:
    """The replay holds raw observations and rewards, so each batch gets the latest units."""
    data = batch.data | {"weights": batch.weights, "reward": scales.scaled(batch.data["reward"])}
    for name in data.keys() & {"obs.vector", "next_obs.vector"}:
        data[name] = normalizer(data[name])
    return {name: torch.from_numpy(array).to(device) for name, array in data.items()}


def descend(
    optimizer: torch.optim.Optimizer, loss: Tensor, lr: float, max_grad_norm: float, shrink: float = 0
) -> float:
    """Take one step down `loss`, working out gradients for this optimizer's parameters alone."""
    value = finite(loss.item(), "a loss")
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.step()
    for matrix in (x for x in parameters if x.ndim > 1):
        matrix.data *= 1 - lr * shrink
    return value


def weights_of(*networks: nn.Module) -> list[Tensor]:
    """What a target network follows: the weights, and the statistics of any batch norm. They share their memory."""
    return [x for network in networks for x in network.state_dict().values() if x.is_floating_point()]


def soft_update(targets: list[Tensor], online: list[Tensor], tau: float) -> None:
    for target, new in zip(targets, online, strict=True):
        target.lerp_(new, tau)  # target += tau * (new - target)


def rescale(nets: Networks, ratio: float) -> None:
    """Keep the values as they are in the env's units when the rewards' scale moves (PopArt, arXiv:1602.07714).

    Otherwise a rising scale inflates them, and the actor seeks out the states that are slowest to be corrected.
    """
    ratio = min(ratio, 2)  # a scale that falls faster was a glitch's, and what was learned under it is noise
    for critic in [*nets.critics, *nets.target_critics]:
        for parameter in critic.layers[-1].parameters():
            parameter.data *= ratio


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1.0, progress)


def myopia(progress: float, terminal_share: float, args: Any) -> float:
    """The power on gamma. It starts above 1, but not where most episodes end in a fall: that would reward a dive."""
    return args.horizon_growth ** min(linear(0.5, -0.5, progress), (1 - terminal_share) / 2)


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
    with torch.random.fork_rng(devices=[]), ExitStack() as closing:  # leaving the block saves the run
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        make = Worker if args.subprocess_envs else make_env
        envs = [closing.enter_context(make(args, env_fn)) for _ in range(args.num_envs)]
        map_envs: Any = closing.enter_context(ThreadPoolExecutor(len(envs))).map if args.subprocess_envs else map
        space = envs[0].observation_space
        actions = flatdim(envs[0].action_space)
        policy = Policy(args, envs[0])
        nets = policy.nets
        scales = policy.scales
        encoder_and_critics = nn.ModuleList([nets.encoder, nets.critics])
        actor_adam = torch.optim.Adam(nets.actor.parameters(), fused=True)
        critic_adam = torch.optim.Adam(encoder_and_critics.parameters(), fused=True)
        temperature_adam = torch.optim.Adam([nets.log_temperature], fused=True)
        latest = [to_arrays(space, space.sample())] * len(envs)  # each env's observation
        replay = make_replay(args, 2 * sum(x.nbytes for x in latest[0].values()) + 4 * (actions + 2), rng)
        ends = {"terminal": 0.0}  # the share of recent episodes that ended before their time limit
        adams = {"actor_adam": actor_adam, "critic_adam": critic_adam, "temperature_adam": temperature_adam}
        parts = adams | {"replay": replay, "ends": ends}
        run = Run(policy, env_fn, on_eval, rng, parts, closing)  # a checkpoint holds the policy and those parts

        online = weights_of(nets.encoder, nets.critics)
        targets = weights_of(nets.target_encoder, nets.target_critics)
        window = NStepWindow(args.n_step, args.gamma)
        drift = np.zeros((len(envs), actions), np.float32)
        slow = np.zeros((len(envs), 1), bool)
        done = np.ones(len(envs), bool)
        readings: dict[str, Any] = {}
        while run.steps < run.total:
            step = run.steps + len(envs)
            progress = step / (args.anneal_steps or run.total)
            policy.myopia = myopia(progress, ends["terminal"], args)
            rounds = step // args.train_every - run.steps // args.train_every  # of updates, after this step

            # Act in every env: at random to begin with, then by drawing from the actor.
            for index in np.flatnonzero(done).tolist():  # each episode is seeded, so a resumed run can repeat it
                latest[index] = to_arrays(space, envs[index].reset(seed=int(rng.integers(2**31)))[0])
                drift[index] = 0
                slow[index] = rng.random() < linear(args.slow_episodes, 0, progress)
            if policy.normalizing:
                policy.normalizer.observe(np.array([obs["vector"] for obs in latest]))
            if warming_up := step <= args.learning_starts and not args.init_from:
                chosen = rng.uniform(-1, 1, (len(envs), actions)).astype(np.float32)
            else:
                noise = rng.standard_normal((len(envs), actions), np.float32)
                chosen = act(nets, policy.normalizer, latest, noise, args.device)
            drift = 0.95 * drift + 0.2 * rng.standard_normal(drift.shape, np.float32) * slow
            chosen = (chosen + drift).clip(-1, 1)
            old_peak = scales.peak()
            outcomes = map_envs(lambda env, each: env.step(to_env_action(env.action_space, each)), envs, chosen)
            for index, (seen, reward, terminated, truncated, info) in enumerate(outcomes):
                next_obs = to_arrays(space, seen)
                done[index] = bool(terminated or truncated)
                if done[index]:
                    ends["terminal"] += (bool(terminated) - ends["terminal"]) / 100
                scales.observe(reward, done[index], index)
                cut = truncated or warming_up or slow[index, 0]  # a longer return would value the noise, not the actor
                window.push(latest[index], chosen[index], reward, next_obs, terminated, cut, env_index=index)
                latest[index] = next_obs
                run.count_step(reward, done[index], info, index)

            # Remember, in the latest units.
            if args.normalize_rewards and critic_adam.state and old_peak not in (0, scales.peak()):
                rescale(nets, old_peak / scales.peak())
            if window.ready() and (rounds or any(done)):
                replay.add(**window.take())

            # Learn: the critics at every update; the actor, T and the targets at every `policy_delay`-th.
            if rounds and step >= args.learning_starts and len(replay):
                actor_lr, critic_lr = step_sizes(step, args)
                first = (step // args.train_every - rounds) * args.updates_per_train
                for update in range(first, first + rounds * args.updates_per_train):
                    batch = replay.sample(args.batch_size, beta=linear(args.beta, 1, progress))
                    batch.data["discount"] **= policy.myopia
                    for name in ("noise", "next_noise"):
                        batch.data[name] = rng.standard_normal((args.batch_size, actions), np.float32)
                    rows = to_rows(batch, policy.normalizer, scales, args.device)
                    encoder_and_critics.train()  # dropout or batch norm, if you add them, applies only in learning
                    loss, errors, state = critic_loss(nets, rows, args.min_priority * scales.error(), args)
                    encoder_and_critics.eval()
                    readings["loss/critic"] = descend(critic_adam, loss, critic_lr, args.max_grad_norm, args.shrink)
                    scales.observe_error(errors.mean().item())
                    replay.update(batch.ids, errors.cpu().numpy() / scales.error())

                    if update % args.policy_delay == 0:
                        nets.actor.train()
                        loss, entropy = actor_loss(nets, state, rows["noise"])
                        nets.actor.eval()
                        readings["loss/actor"] = descend(actor_adam, loss, actor_lr, args.max_grad_norm, args.shrink)
                        readings["train/entropy"] = entropy.item()
                        loss = temperature_loss(nets.log_temperature, entropy, args.target_entropy)
                        descend(temperature_adam, loss, args.temperature_lr, 0)
                        soft_update(targets, online, args.tau)

            # Log, evaluate and save.
            if readings and (step % 1000 < len(envs) or step >= run.total):
                run.log({"replay/sampled_age": replay.added - batch.ids.mean(), "replay/weight": batch.weights.mean()})
                run.log(readings | {"train/temperature": nets.log_temperature.exp().item()})
            if run.steps % args.eval_every < len(envs):
                run.evaluate()
            if run.save_due(any(done)):
                run.save()
        run.evaluate()
        if not critic_adam.state:
            notice(f"no update was made in {run.steps} steps, so the policy is untrained")
    return run.result


# ======== The algorithm ends here. Below: the env, evaluation, the run's folder and the command line. ========

SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["hidden", "image_features", "layer_norm", "actor_norm", "normalize_obs", "normalize_rewards"]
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


def make_replay(args: Any, row_bytes: int, rng: np.random.Generator) -> Replay:
    settings = {name: vars(args)[name] for name in ("priority_eps", "min_priority", "resort_every", "weight_norm")}
    settings |= {"half_life": args.half_life or None, "seed": int(rng.integers(2**31))}
    with refusing(f"--buffer-size {args.buffer_size} --half-life {args.half_life}"):
        return Replay(args.buffer_size, args.replay, args.alpha, row_bytes=row_bytes, **settings)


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


def leaves(space: gym.Space, obs: Any) -> list[tuple[gym.Space, Any]]:
    """The parts of an observation with their spaces, from any depth of Dict and Tuple."""
    if not isinstance(space, Dict | Tuple):
        return [(space, obs)]
    keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
    return [leaf for key in keys for leaf in leaves(space[key], obs[key])]


def to_arrays(space: gym.Space, obs: Any) -> dict[str, np.ndarray]:
    """An observation's images as image0, image1 and so on, and all the rest of it as one vector."""
    parts = [to_input(*leaf) for leaf in leaves(space, obs)]
    images = {f"image{i}": x for i, x in enumerate(part for part in parts if part.ndim == 3)}
    vectors = [part for part in parts if part.ndim == 1]
    return images | ({"vector": np.concatenate(vectors)} if vectors else {})


def to_env_action(space: Any, action: np.ndarray) -> np.ndarray:
    """The networks and the replay see each action from -1 to 1. The env sees it inside its own box."""
    width = space.high.astype(float) - space.low
    action = space.low + (finite(action, "an action").reshape(space.shape) + 1.0) / 2 * width
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(space.low, space.high), space.dtype)


class Worker(gym.Wrapper):
    """An env in a process of its own. The one that it wraps is a closed copy, which only shows the spaces."""

    def __init__(self, args: Args, env_fn: Any) -> None:
        with make_env(args, env_fn) as env:
            super().__init__(env)
        self.pipe, theirs = multiprocessing.Pipe()
        given = (theirs, self.pipe, vars(args), CloudpickleWrapper(lambda: env_fn))
        self.process = multiprocessing.Process(target=serve, args=given)
        self.process.start()
        theirs.close()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.step(None, seed)

    def step(self, action: Any, seed: int | None = None) -> Any:
        with refusing("an env's process has ended, with any error shown above"):
            self.pipe.send((action, seed))
            return self.pipe.recv()

    def close(self) -> None:
        self.pipe.close()
        self.process.join(timeout=5)
        self.process.kill()


def serve(pipe: Any, other_end: Any, settings: dict[str, Any], get_env_fn: Callable) -> None:
    """A worker's life. It leaves Ctrl-C to the run, and ends when the run's end of the pipe closes."""
    other_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    args = Args(**settings)
    with make_env(args, get_env_fn()) as env:
        while True:
            try:
                action, seed = pipe.recv()
            except (EOFError, ConnectionError):
                return
            if seed is not None:  # or forked workers would all draw the same numbers from the global generators
                random.seed(seed)
                np.random.seed(seed)
            obs, *rest, info = env.reset(seed=seed) if action is None else env.step(action)
            numbers = {name: x for name, x in info.items() if np.isscalar(x)}  # the rest may not survive pickling
            with suppress(ConnectionError):
                pipe.send((obs, *rest, numbers))


class Policy:
    """The modules that acting needs. Called, it gives the env's action for the env's observation, without noise."""

    def __init__(self, args: Any, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        with refusing(f"--device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.scales = Scales(args)
        self.myopia = 1.0  # the power on the discount that the critics are learning with
        self.nets = Networks(args, env).to(args.device).eval()
        self.normalizing = args.normalize_obs and self.nets.encoder.vector_size
        self.normalizer: Any = Normalizer(self.nets.encoder.vector_size) if self.normalizing else nn.Identity()
        self.parts: dict = {"model": self.nets, "normalizer": self.normalizer, "scales": self.scales}

    def encode(self, flat: Tensor) -> Tensor:
        spaces = [part for part, _ in leaves(self.env.observation_space, self.env.observation_space)]
        pieces = list(zip(spaces, flat.split([flatdim(part) for part in spaces], dim=1), strict=True))
        images = [as_images(part, x) for part, x in pieces if is_image(part)]
        vector = torch.cat([flat[:, :0], *(x for part, x in pieces if not is_image(part))], dim=1)
        rows = {f"obs.image{i}": x for i, x in enumerate(images)} | {"obs.vector": self.normalizer(vector)}
        return self.nets.encoder(rows, "obs")

    def outputs(self, obs: Tensor) -> Tensor:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        return self.nets.actor(self.encode(obs)).chunk(2, dim=-1)[0].tanh()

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
        values = q_values(self.nets.critics, self.encode(flat), self.outputs(flat)).amin(dim=0)
        predicted, rest = (self.scales.reward() * values).tolist()
        discounts = self.args.gamma ** (self.myopia * np.arange(len(rewards) + 1))
        real = np.dot([*rewards, 0 if terminated else rest], discounts)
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
FREE_ON_RESUME |= {"resume", "checkpoint_every", "device", "threads", "precision", "subprocess_envs"}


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
        self.rewards: list[list[float]] = [[] for _ in range(args.num_envs)]  # of the episodes under way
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

    def count_step(self, reward: float, done: bool, info: dict[str, Any], env: int) -> None:
        self.steps += 1
        self.bar.update()
        rewards = self.rewards[env]
        rewards.append(reward)
        if done and len(rewards) == 10_000:
            notice("an episode was cut at 10,000 steps; max_episode_steps in --env-kwargs sets the limit")
        if done:
            self.recent.append((total := sum(rewards), info))
            self.log({"train/return": total, "train/length": len(rewards)} | {f"info/{x}": info[x] for x in info})
            self.bar.set_postfix_str(f"return {total:.4g}", refresh=False)
            rewards.clear()

    def evaluate(self) -> None:
        """Once for any step: on a fresh env, from the same starts every time, and with the clock stopped."""
        if any(steps == self.steps for steps, _, _ in self.result["curve"]):
            return
        args = self.args
        seconds = time.monotonic() - self.started
        episodes = list(self.recent) or [(sum(rewards), {}) for rewards in self.rewards]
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
    args = replace(load_args(folder, env_fn), device="cpu", precision="fp32")
    with torch.random.fork_rng(devices=[]), make_env(args, env_fn) as env:
        policy = Policy(args, env)
    restore(folder / ("best.pt" if best else "checkpoint.pt"), policy.parts, {})
    return policy


# ---- The paper's own settings

RECIPES = {
    "sac": """--replay uniform --n-step 1 --train-every 1 --policy-delay 1 --tau 0.005 --actor-lr 3e-4 --critic-lr 3e-4
        --temperature-lr 3e-4 --temperature 1 --no-layer-norm --no-actor-norm --no-small-heads --no-normalize-obs
        --no-normalize-rewards --no-relative-errors --half-life 0 --precision fp32 --shrink 0
        --slow-episodes 0 --gamma 0.99 --batch-size 256 --final-lr-scale 1""",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", choices=RECIPES)
    chosen, rest = parser.parse_known_args()
    args = tyro.cli(Args, args=RECIPES.get(chosen.recipe, "").split() + rest)  # of a repeated flag, the last counts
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
