# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12", "filelock", "gymnasium>=1.2", "opencv-python-headless", "pydantic", "tensorboard", "torch>=2.10",
#     "tqdm", "tyro>=1",
# ]
# ///
"""DQN with prioritized experience replay from pixels: Atari, MinAtar, or any image, alone or beside other parts.

    python algos/dqn_per_atari.py --env-id MinAtar/Breakout-v1     needs the minatar extra
    python algos/dqn_per_atari.py --env-id ALE/Pong-v5             needs the atari extra; *NoFrameskip-v4 works too

How it differs from dqn_per.py: convolutions come before the MLP, the replay keeps each frame once (7 GB for a
million Atari steps), and Atari games are preprocessed. On those, Q learns from clipped rewards and takes a lost life
for an ending; every score that is reported is the raw one of a whole game. The update has one more term:

    y        = r + discount * Q'(s', argmax_a Q(s', a))       double DQN; with --no-double Q' chooses too
               - 0.7 * min(1, max_b Q(s, b) - Q(s, a))        worse actions sink further, out of the reach of noise
    Q(s, a)  = V(s) + A(s, a) - mean_a A(s, a)                dueling; with --no-dueling a plain head
    Q        minimises the mean of w * loss(Q(s, a) - y)
    priority comes from |Q(s, a) - y|, and halves with each half-life of newer rows, down to a tenth

The loss is squared by default, so Q learns the mean return. Huber's leans to the median, and misses a rare jackpot.
A MultiDiscrete or MultiBinary action is one joint choice, so the network has an output for every combination.

DQN: Mnih et al. 2015, Nature 518. Double: van Hasselt et al. 2016, arXiv:1509.06461.
Dueling: Wang et al. 2016, arXiv:1511.06581. PER: Schaul et al. 2016, arXiv:1511.05952.
Advantage learning: Bellemare et al. 2016, arXiv:1512.04860. MinAtar: Young and Tian 2019, arXiv:1903.03176.
Unlike the papers: centred images, LayerNorm, Adam with a falling step size, fewer and larger updates, and mild
priorities as in Beyond the Rainbow, arXiv:2411.03820; V and A share all hidden layers; FIRE begins each life; the
gap is Q's own, and capped. The n-step returns are not corrected for the policy having changed. A step is four frames.
--resume restarts the episodes in flight. With --num-envs 1 and a saved replay it is exact on a CPU, except on MinAtar,
whose sticky action outlives a reset.
"""

import argparse
import copy
import importlib
import json
import math
import os
import random
import shlex
import signal
import sys
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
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
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim, flatten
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
    """DQN with prioritized experience replay from pixels. Counts of steps are summed over envs, and accept 1e6.

    "Small" is for images under 36 pixels a side, such as MinAtar's.
    --recipe nature starts from the Nature paper's settings, which other flags override.
    """

    env_id: str = "MinAtar/Breakout-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 1M, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 50_000  # steps between evaluations
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    eval_epsilon: Fraction | None = None  # the chance of a random action in them; None is 0.001 on Atari, otherwise 0
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count | None = None  # steps, or five minutes, between saves; None is 50k, or 200k if small
    save_replay: bool = True  # in checkpoints; without it a resumed run first plays --learning-starts steps again
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the networks run, such as cuda
    threads: Few = 1  # CPU threads for torch
    num_envs: Few = 16  # envs stepped together, which makes acting cheap; 1 for one simulator, or an exact --resume
    atari_preprocessing: Switch = None  # skip, shrink and stack the emulator's frames; None is on for Atari ids
    clip_rewards: Switch = None  # learn from rewards clipped to -1..1; None is on for Atari alone
    life_loss: bool = True  # Atari: learn as if a lost life ended the episode

    # The network
    hidden: tuple[Few, ...] | None = None  # layer sizes after the convolutions; None is 512, or 128 if small
    dueling: bool = True  # split Q into the state's value and each action's advantage
    layer_norm: bool = True  # LayerNorm in those layers, which keeps Q from running away
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of all layers but the last; auto is bf16 on CPUs with it
    normalize_images: bool = True  # take away the mean image and scale the rest; otherwise divide by the space's limit
    normalize_rewards: bool = True  # divide rewards by the root mean square of those that are not 0

    # DQN and double DQN
    gamma: Fraction = 0.99  # discount per step
    n_step: Size = 3  # rewards summed before the target bootstraps
    double: bool = True  # the online network chooses the next action, and the target network values it
    widen_gaps: Fraction = 0.7  # advantage learning: the share of its gap that an action's target loses; 0 is off
    lr: PositiveFloat | None = None  # Adam's step size; None is 3e-4, or 1e-3 if small
    final_lr_scale: Fraction = 0.1  # it falls linearly to this share, which settles the policy; 1 keeps it
    max_grad_norm: NonNegativeFloat = 10.0  # clip the gradient to this norm; 0 is off
    target_every: Count = 1_000  # steps between moves of the target network
    tau: Fraction = 1.0  # how far it moves: 1 is a copy; for soft updates try --target-every 1 --tau 0.005
    batch_size: Size | None = None  # rows in each update; None is 64, or 128 if small
    learning_starts: Whole = 5_000  # steps of random actions before the first update
    train_every: Count = 16  # steps between rounds of updates
    updates_per_train: Size = 1  # updates in each round
    epsilon_start: Fraction | None = None  # the chance of a random action at first; None is 1; 0.1 with --init-from
    epsilon_end: Fraction = 0.01  # and in the end
    epsilon_steps: Count = 50_000  # steps from one to the other

    # PER and LAP
    replay: Literal["uniform", "proportional", "rank", "lap"] = "proportional"  # how rows are drawn
    buffer_size: Count = 1_000_000  # rows kept
    alpha: Fraction | None = None  # strength of prioritizing; None is 0.2 for proportional, 0.7 rank, 0.4 lap
    beta: Fraction | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    anneal_steps: Count | None = None  # when the step size has fallen, and beta is 1; None is --total-timesteps
    loss: Literal["mse", "huber"] | None = None  # of the TD errors; None is huber for lap, otherwise mse
    priority_eps: NonNegativeFloat = 1e-6  # proportional: added to each |error|
    min_priority: PositiveFloat = 1.0  # lap: the floor under each |error| of scaled rewards; also the Huber threshold
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay
    half_life: Whole | None = None  # newer rows that halve a row's chance; 0 is off, None is 30k for proportional


def with_defaults(args: Args, space: Any) -> Any:
    """The same, with a value for each default that follows another flag, or the space of observations."""
    atari = is_atari(args.env_id) if args.atari_preprocessing is None else args.atari_preprocessing
    small = min(to_arrays(space, space.sample())["image"].shape[1:]) < 36
    defaults: dict[str, Any] = {
        "total_timesteps": 1_000_000,
        "checkpoint_every": 200_000 if small else 50_000,
        "hidden": (128,) if small else (512,),
        "lr": 1e-3 if small else 3e-4,
        "batch_size": 128 if small else 64,
        "atari_preprocessing": atari,
        "eval_epsilon": 0.001 if atari else 0.0,
        "clip_rewards": atari,
        "epsilon_start": max(0.1, args.epsilon_end) if args.init_from else 1.0,
        "loss": "huber" if args.replay == "lap" else "mse",
        "alpha": 0.2 if args.replay == "proportional" else DEFAULT_ALPHA[args.replay],
        "beta": DEFAULT_BETA[args.replay],
        "half_life": 30_000 if args.replay == "proportional" else 0,
    }
    return replace(args, **{name: value for name, value in defaults.items() if vars(args)[name] is None})


# ---- The network, and the units that it works in


class ImageNormalizer(nn.Module):
    """Takes away the mean image, and divides by the spread of what is left. A ball is otherwise lost on its court."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.background = nn.Buffer(torch.zeros(1, *shape).to(memory_format=torch.channels_last))
        self.moments = nn.Buffer(torch.zeros(2))  # count, variance

    def observe(self, image: np.ndarray) -> None:
        count, variance = self.moments.tolist()
        deviation = torch.from_numpy(image).to(self.background) - self.background
        square = deviation.square().mean().item()
        counted = min(square, 100 * variance or math.inf)  # a wild image counts as only ten spreads off
        self.background.add_(deviation * math.sqrt(counted / (square or 1)) / (count + 1))
        self.moments[0] += 1
        self.moments[1] += (counted * count / (count + 1) - variance) / (count + 1)

    def forward(self, images: Tensor) -> Tensor:
        gain = self.moments[1].rsqrt().where(self.moments[1] > 0, 0)
        return images.sub_(self.background.to(images.dtype)).mul_(gain)


class ConvNet(nn.Module):
    """From images (batch, channels, height, width) to `size` features: the Nature DQN's layers, or MinAtar's one."""

    def __init__(self, space: Any, normalize: bool) -> None:
        super().__init__()
        _, channels, height, width = as_images(space, space.low).shape
        if min(height, width) >= 36:
            layers = [nn.Conv2d(channels, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
        else:
            layers = [nn.Conv2d(channels, 16, min(3, height, width))]
        self.layers = nn.ModuleList(layers)
        self.limit = float(space.high.max()) if 1 < space.high.max() < 1e5 else 1.0  # a larger one means none
        self.normalizer: Any = ImageNormalizer((channels, height, width)) if normalize else None
        self.size = self(torch.zeros(1, channels, height, width), torch.float32).numel()

    def forward(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        x = images.contiguous(memory_format=torch.channels_last).to(dtype, copy=True)  # in one call it is half as fast
        x = self.normalizer(x) if self.normalizer else x.div_(self.limit)
        for layer in self.layers:
            x = layer(x).relu_()
        return x.flatten(1)


class QNetwork(nn.Module):
    """From a batch of images and one of vectors, which may be empty, to Q(s, a), of shape (batch, actions)."""

    def __init__(self, args: Any, env: gym.Env) -> None:
        super().__init__()
        native = args.device == "cpu" and torch.cpu._is_avx512_bf16_supported()  # elsewhere bfloat16 is slower
        self.bf16 = args.precision == "bf16" or (args.precision == "auto" and native)
        self.dueling = args.dueling
        self.conv = ConvNet(image := image_space(env.observation_space), args.normalize_images)
        self.vector_size = flatdim(env.observation_space) - flatdim(image)
        outputs = math.prod(choices(env.action_space)) + args.dueling  # V is the extra one
        sizes = [self.conv.size + self.vector_size, *args.hidden, outputs]
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(sizes))
        self.norms = nn.ModuleList(nn.LayerNorm(size) if args.layer_norm else nn.Identity() for size in args.hidden)

    def forward(self, images: Tensor, vectors: Tensor) -> Tensor:
        *hidden, head = self.layers
        bf16 = self.bf16 and not torch.is_inference_mode_enabled()  # on float32 weights; it is no quicker for acting
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
            x = self.conv(images, torch.bfloat16 if bf16 else torch.float32)
            x = torch.cat([x, vectors.to(x.dtype)], dim=1) if self.vector_size else x
            for layer, norm in zip(hidden, self.norms, strict=True):
                x = norm(layer(x).float()).relu()
        output = head(x.float())
        return dueling_q(output[..., :1], output[..., 1:]) if self.dueling else output


def dueling_q(value: Tensor, advantages: Tensor) -> Tensor:
    """Q from V (batch, 1) and A (batch, actions). The mean is over a state's actions, never over the batch."""
    return value + advantages - advantages.mean(dim=-1, keepdim=True)


@torch.inference_mode()
def action_values(q: nn.Module, normalizer: nn.Module, latest: list[dict], device: str) -> np.ndarray:
    images = torch.from_numpy(np.array([obs["image"] for obs in latest]))
    vectors = torch.from_numpy(normalizer(np.array([obs["vector"] for obs in latest])))
    return finite(q(images.to(device), vectors.to(device)).cpu().numpy(), "a Q value")


class Normalizer(nn.Module):
    """Standardises each number by its running mean and spread. One that has never varied reads as 0."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(4, size, dtype=torch.float64))
        self.units = nn.Buffer(torch.tensor([[0.0], [1.0]]).repeat(1, size))

    def observe(self, rows: np.ndarray) -> None:
        count, mean, variance, was_far = self.moments.numpy()  # views, changed in place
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
        self.units.numpy()[:] = mean, (variance > 0) / (np.sqrt(variance) + 1e-8)

    def forward(self, x: Any) -> Any:
        mean, gain = self.units.to(x.device) if isinstance(x, Tensor) else self.units.numpy()
        return ((x - mean) * gain).clip(-10, 10)


class Scales(nn.Module):
    """Rewards are divided by the root mean square of those that are not 0. It is 1 where they are all 1 or -1.

    A size is trusted once it has come three times lately. Until then a reward counts as at most ten times the
    largest trusted size, so that a glitch does no harm and a jackpot that recurs counts in full.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.of_rewards = nn.Buffer(torch.zeros(5, dtype=torch.float64))  # count, mean square, the three largest

    def observe(self, reward: float) -> None:
        if reward and self.args.normalize_rewards:
            statistics = self.of_rewards.numpy()
            count, square, *largest = statistics.tolist()
            fade = 1 - 4 / (count + 100)  # to a sixteenth, each time that the run doubles in length
            largest = sorted([abs(reward), *(fade * size for size in largest)])[1:]
            trusted = min(filter(None, largest))
            square += (min(abs(reward), 10 * trusted) ** 2 - square) / (count + 1)
            statistics[:] = count + 1, min(square, (2 * trusted) ** 2), *largest

    def reward(self) -> float:
        return math.sqrt(self.of_rewards[1].item()) or 1.0

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        limit = 10 * self.args.n_step * min(filter(None, self.of_rewards.tolist()[2:]), default=math.inf)
        return rewards.clip(-limit, limit) / self.reward()


# ---- The learning rule


def as_learned(reward: float, terminated: bool, info: dict[str, Any], args: Args) -> tuple[float, bool]:
    """The reward and the ending that go into the replay. The game plays on, and its score stays raw."""
    life_lost = args.life_loss and info.get("life_lost", False)
    reward = min(1.0, max(-1.0, reward)) if args.clip_rewards else reward
    return reward, terminated or life_lost


def td_target(reward: Tensor, discount: Tensor, choosing: Tensor, valuing: Tensor) -> Tensor:
    """y = r + discount * valuing[argmax choosing], those two being next values of shape (batch, actions).

    One network doing both would pick its own lucky errors, and overestimate. `discount` is gamma^k for
    a k-step transition and 0 past a terminal state. A time limit is not terminal: its value still counts.
    """
    return reward + discount * valuing.gather(1, choosing.argmax(dim=1, keepdim=True)).squeeze(1)


def td_loss(values: Tensor, target: Tensor, weights: Tensor, loss: str, threshold: float) -> Tensor:
    """The mean of w * loss(Q - y) over the last axis. Weights of (batch, 1) would broadcast, and act as equal."""
    if loss == "huber":
        losses = F.huber_loss(values, target.expand_as(values), reduction="none", delta=threshold)
    else:
        losses = (values - target).square()
    return (weights * losses).mean(dim=-1)


def q_loss(q: nn.Module, target_q: nn.Module, rows: dict[str, Tensor], args: Any) -> tuple[Tensor, Tensor]:
    """The loss, and each row's error for its priority."""
    with torch.no_grad():
        valuing = target_q(rows["next_obs"], rows["next_obs.vector"])
        choosing = q(rows["next_obs"], rows["next_obs.vector"]) if args.double else valuing
        target = td_target(rows["reward"], rows["discount"], choosing, valuing)
    every_value = q(rows["obs"], rows["obs.vector"])  # (batch, actions)
    values = every_value.gather(1, rows["action"][:, None]).squeeze(1)  # (batch,)
    target -= args.widen_gaps * (every_value.amax(dim=1) - values).detach().clamp(max=1)
    return td_loss(values, target, rows["weights"], args.loss, args.min_priority), values.detach() - target


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random, where `argmax` would always take the first."""
    candidates = values > -np.inf if rng.random() < epsilon else values == values[values.argmax()]
    actions = candidates.nonzero()[0]
    return int(actions[rng.integers(len(actions)) if len(actions) > 1 else 0])


def to_rows(batch: Batch, normalizer: nn.Module, scales: Scales, device: str) -> dict[str, Tensor]:
    """The replay holds raw vectors and rewards, so each batch gets the latest units."""
    data = batch.data | {"weights": batch.weights, "reward": scales.scaled(batch.data["reward"])}
    data |= {name: normalizer(data[name]) for name in ("obs.vector", "next_obs.vector")}
    return {name: torch.from_numpy(array).to(device) for name, array in data.items()}


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, lr: float, max_grad_norm: float) -> float:
    value = finite(loss.item(), "a loss")
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.step()
    return value


def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target += tau * (online - target), for the weights and for the statistics of any batch norm."""
    for old, new in zip(target.state_dict().values(), online.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, tau)


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1.0, progress)


def step_size(step: int, args: Any) -> float:
    """After a warm start it rises from 0, as a full one would undo the policy."""
    length = args.anneal_steps or args.total_timesteps
    span = max(1, min(10_000, (length - args.learning_starts) / 2))
    rise = linear(0, 1, max(1, step - args.learning_starts) / span) if args.init_from else 1
    return args.lr * linear(1, args.final_lr_scale, step / length) * rise


# ---- The loop


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    args = resumed(args, env_fn) if args.resume else args
    with torch.random.fork_rng(devices=[]), ExitStack() as closing:  # leaving the block saves the run
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        envs = [closing.enter_context(make_env(args, env_fn)) for _ in range(args.num_envs)]
        space = envs[0].observation_space
        args = with_defaults(args, space)
        if args.clip_rewards:
            notice("Q learns from rewards clipped to -1..1, and scores stay raw; --no-clip-rewards turns that off")
        policy = Policy(args, envs[0])
        q = policy.q
        target_q = copy.deepcopy(q)
        target_q.conv.normalizer = q.conv.normalizer  # one unit for both
        adam = torch.optim.Adam(q.parameters(), eps=1e-5, fused=True)
        replay = make_replay(args, envs[0], rng)
        scales = Scales(args)
        parts = {"target": target_q, "adam": adam, "scales": scales, "replay": replay}
        run = Run(policy, env_fn, on_eval, rng, parts, closing)  # a checkpoint holds the policy and those parts

        learning_starts = args.learning_starts + (0 if args.save_replay else run.steps)  # an unsaved replay refills
        window = NStepWindow(args.n_step, args.gamma)
        latest = [to_arrays(space, space.sample())] * len(envs)  # each env's observation
        done = np.ones(len(envs), bool)
        readings: dict[str, Any] = {}
        while run.steps < run.total:
            step = run.steps + len(envs)
            rounds = step // args.train_every - run.steps // args.train_every  # of updates, after this step

            # Act in every env: at random to begin with, then epsilon-greedily.
            for index in np.flatnonzero(done).tolist():  # each episode is seeded, so a resumed run can repeat it
                latest[index] = to_arrays(space, envs[index].reset(seed=int(rng.integers(2**31)))[0])
            warming_up = step <= args.learning_starts and not args.init_from
            epsilon = 1.0 if warming_up else linear(args.epsilon_start, args.epsilon_end, step / args.epsilon_steps)
            values = action_values(q, policy.normalizer, latest, args.device)  # (envs, actions)
            for index, env in enumerate(envs):
                action = epsilon_greedy(values[index], epsilon, rng)
                seen, reward, terminated, truncated, info = env.step(to_env_action(env.action_space, action))
                next_obs = to_arrays(space, seen)
                done[index] = bool(terminated or truncated)
                run.count_step(reward, done[index], info, index)
                reward, terminated = as_learned(reward, terminated, info, args)
                scales.observe(reward)
                window.push(latest[index], action, reward, next_obs, terminated, truncated, env_index=index)
                latest[index] = next_obs

            # Remember.
            if window.ready() and (rounds or any(done)):
                transitions = {name.removesuffix(".image"): x for name, x in window.take().items()}
                replay.add(**transitions)
                policy.normalizer.observe(transitions["obs.vector"])
                if args.normalize_images:
                    q.conv.normalizer.observe(transitions["obs"][-1])

            # Learn. One step of many envs can pass several periods, and each is owed its updates.
            if step >= learning_starts and len(replay):
                for _ in range(rounds * args.updates_per_train):
                    beta = linear(args.beta, 1, step / (args.anneal_steps or run.total))
                    batch = replay.sample(args.batch_size, beta)
                    rows = to_rows(batch, policy.normalizer, scales, args.device)
                    q.train()  # dropout or batch norm, if you add them, applies only in learning
                    loss, errors = q_loss(q, target_q, rows, args)
                    q.eval()
                    readings["loss/critic"] = descend(adam, loss, step_size(step, args), args.max_grad_norm)
                    replay.update(batch.ids, errors.cpu().numpy())
                for _ in range(step // args.target_every - (step - len(envs)) // args.target_every):
                    soft_update(target_q, q, args.tau)

            # Log, evaluate and save.
            if readings and (step % 1000 < len(envs) or step >= run.total):
                run.log({"replay/sampled_age": replay.added - batch.ids.mean(), "replay/weight": batch.weights.mean()})
                run.log(readings | {"train/epsilon": epsilon})
            if run.steps % args.eval_every < len(envs):
                run.evaluate()
            if run.save_due(any(done)):
                run.save()
        run.evaluate()
        if not adam.state:
            notice(f"no update was made in {run.steps} steps, so the policy is untrained")
    return run.result


# ======== The algorithm ends here. Below: the env, evaluation, the run's folder and the command line. ========

SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["hidden", "layer_norm", "dueling", "normalize_images", "normalize_rewards"]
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
    """One that keeps each frame once. Rows share frames only if the stack is the image's first axis."""
    space = image_space(env.observation_space)
    settings = {name: vars(args)[name] for name in ("priority_eps", "min_priority", "resort_every", "weight_norm")}
    settings |= {"half_life": args.half_life or None, "seed": int(rng.integers(2**31))}
    with refusing(f"--buffer-size {args.buffer_size} --half-life {args.half_life}"):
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
        env = env_fn(**kwargs) if env_fn else make_game(args, limit, kwargs)
        if limit:  # it replaces the env's own
            env.set_wrapper_attr("_max_episode_steps", math.inf, force=False)
        if limit != -1 and (limit or "TimeLimit" not in str(env)):
            env = gym.wrappers.TimeLimit(env, int(limit or 10_000))
        if isinstance(seen := env.observation_space, Dict) and (text := [x for x in seen if seen[x].dtype == "U"]):
            env = gym.wrappers.FilterObservation(env, [x for x in seen if x not in text])
            notice(f"the text in the observation is left out: {text}")
        flatdim(env.observation_space)  # which fails if an observation has no fixed size
    image_space(env.observation_space)
    return gym.wrappers.TransformReward(env, lambda x: finite(float(x.item() if hasattr(x, "item") else x), "a reward"))


def is_atari(env_id: str) -> bool:
    maker = str(gym.registry[env_id].entry_point) if env_id in gym.registry else env_id
    return "ALE/" in env_id or "NoFrameskip" in env_id or maker.startswith("ale_py")


def from_extra(extra: str, module: str) -> Any:
    with refusing(f'this needs the {extra} extra: in the plainrl folder, pip install ".[{extra}]"'):
        return importlib.import_module(module)


def make_game(args: Args, limit: Any, kwargs: Any) -> gym.Env:
    """On Atari: up to 30 no-ops, 4 emulator frames a step, 84x84 grey, the last 4 stacked, and half an hour a game."""
    if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        from_extra("minatar", "minatar.gym").register_envs()
    if atari := is_atari(args.env_id):
        ale = from_extra("atari", "ale_py")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        if limit:
            kwargs.setdefault("max_num_frames_per_episode", 0)  # or the emulator's own limit would still hold
    if not (atari if args.atari_preprocessing is None else args.atari_preprocessing):
        return gym.make(args.env_id, limit and -1, disable_env_checker=True, **kwargs)
    from_extra("atari", "cv2").setNumThreads(1)
    env = gym.make(args.env_id, disable_env_checker=True, **{"frameskip": 1} | kwargs)  # or v5 would skip too
    can_wait = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"  # Backgammon cannot
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30 if can_wait else 0)
    env = gym.wrappers.FrameStackObservation(Serve(env), 4)
    env.metadata = env.metadata | {"render_fps": 15}
    return gym.wrappers.TimeLimit(env, 27_000)


class Serve(gym.Wrapper):
    """Presses FIRE as each life begins, since some games wait for it for ever. Sets info["life_lost"]."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        obs, info = super().reset(seed=seed, options=options)
        self.can_fire = self.get_wrapper_attr("get_action_meanings")()[1] == "FIRE"
        self.lives = info["lives"]
        self.serving = self.can_fire
        if self.serving:
            obs, *_, info = self.step(1)
        return obs, info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = super().step(1 if self.serving else action)
        lost = info["lives"] < self.lives
        self.lives = info["lives"]
        self.serving = lost and self.can_fire
        return obs, reward, terminated, truncated, info | {"life_lost": lost}


def to_vector(space: Any, obs: Any) -> np.ndarray:
    """A part of an observation as a new float32 vector, one-hot if discrete. A Box's bounds are not relied on."""
    fits = space.shape is None or np.size(obs) == math.prod(space.shape)
    if not fits or (hasattr(space, "start") and np.asarray(obs, space.dtype).reshape(space.shape) not in space):
        raise Refusal(f"the env gave the observation {obs!r:.200}, which does not fit {space}")
    flat = obs if isinstance(space, Box) else flatten(space, obs)
    return finite(np.array(flat, np.float32).ravel(), "an observation")


def is_image(space: Any) -> bool:
    """A Box with three axes, or a stack of those; or with two, if it is made of bytes or is 10 or more a side."""
    axes = len(space.shape) if isinstance(space, Box) else 0
    return axes in (3, 4) or (axes == 2 and (space.dtype == np.uint8 or min(space.shape) >= 10))


def as_images(space: Any, x: Any) -> Any:
    """An array or a tensor of the space's observations, as (batch, channels, height, width). A stack adds channels."""
    shape = np.atleast_3d(space.low).shape[-3:]
    x = x.reshape(-1, space.low.size // math.prod(shape), *shape)
    x = x if shape[0] < min(shape[1:]) else x.swapaxes(2, 4).swapaxes(3, 4)
    return x.reshape(-1, x.shape[1] * x.shape[2], *x.shape[3:])


def to_input(space: Any, obs: Any) -> np.ndarray:
    """An image as a new (channels, height, width) array, still bytes if it was."""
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


def image_space(space: Any) -> Any:
    images = [part for part, _ in leaves(space, space) if is_image(part)]  # a space is indexed as its observations are
    if len(images) != 1:
        raise Refusal(f"{SCRIPT} needs one image, not {space}; {'ppo_pixels' if images else 'dqn_per'}.py takes that")
    return images[0]


def to_arrays(space: gym.Space, obs: Any) -> dict[str, np.ndarray]:
    """An observation's image, and all the rest of it as one vector, which may be empty."""
    parts = leaves(space, obs)
    vector = np.concatenate([np.zeros(0, np.float32), *(to_vector(part, x) for part, x in parts if not is_image(part))])
    return {"image": next(to_input(part, x) for part, x in parts if is_image(part)), "vector": vector}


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


class Policy:
    """The modules that acting needs. Called, it gives the env's action for the env's observation."""

    def __init__(self, args: Any, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        with refusing(f"--device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.rng = np.random.default_rng(0)  # for the few random actions that break loops
        self.q = QNetwork(args, env).to(args.device).eval()
        self.normalizer = Normalizer(self.q.vector_size)
        self.parts: dict = {"model": self.q, "normalizer": self.normalizer}

    def outputs(self, obs: Tensor) -> Tensor:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        spaces = [part for part, _ in leaves(self.env.observation_space, self.env.observation_space)]
        parts = list(zip(spaces, obs.split([flatdim(part) for part in spaces], dim=1), strict=True))
        images = [as_images(part, x) for part, x in parts if is_image(part)]
        vector = torch.cat([obs[:, :0], *(x for part, x in parts if not is_image(part))], dim=1)
        return self.q(*images, self.normalizer(vector))

    def __call__(self, obs: Any) -> Any:
        values = action_values(self.q, self.normalizer, [to_arrays(self.env.observation_space, obs)], self.args.device)
        return to_env_action(self.env.action_space, epsilon_greedy(values[0], self.args.eval_epsilon, self.rng))


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info."""
    obs, info = env.reset(seed=seed)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        total += reward
        if terminated or truncated:
            return total, info


FREE_ON_RESUME = {"total_timesteps", "eval_every", "eval_episodes", "eval_env_kwargs", "stop_at_return", "run_dir"}
FREE_ON_RESUME |= {"resume", "checkpoint_every", "device", "threads", "eval_epsilon", "precision"}


class Run:
    """The step count, the scores and the files. `parts` have a `state_dict`, or are dicts of numbers and arrays."""

    def __init__(self, policy: Policy, env_fn: Any, on_eval: Any, rng: Any, parts: dict, closing: ExitStack) -> None:
        self.policy = policy
        args = policy.args
        self.args = args
        self.env_fn = env_fn
        self.on_eval = on_eval
        self.rng = rng
        self.replay = parts["replay"] if args.save_replay else parts.pop("replay")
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
        self.masked = policy.env.has_wrapper_attr("action_masks") or "action_mask" in str(policy.env.observation_space)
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
        if self.masked or "action_mask" in info:
            notice("the env's action mask is ignored; tabular_q.py, dqn_per.py and the PPO scripts obey it")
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
            self.policy.rng = np.random.default_rng(0)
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
        if len(replay := self.replay):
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
    "nature": """--env-id BreakoutNoFrameskip-v4 --total-timesteps 5e7 --no-double --no-dueling --n-step 1 --lr 1e-4
        --replay uniform --target-every 4e4 --learning-starts 5e4 --epsilon-end 0.1 --epsilon-steps 1e6
        --eval-epsilon 0.05 --no-layer-norm --final-lr-scale 1 --train-every 4 --batch-size 32 --loss huber
        --no-normalize-images --precision fp32 --num-envs 1 --widen-gaps 0""",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", choices=RECIPES)
    chosen, rest = parser.parse_known_args()
    args = tyro.cli(Args, args=RECIPES.get(chosen.recipe, "").split() + rest)  # of a repeated flag, the last counts
    sys.path.append("")  # look for an env's module in the working directory too
    random.seed(args.seed)  # for envs that draw from the global generators
    np.random.seed(args.seed % 2**32)
    try:
        train(args)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
