# /// script
# requires-python = ">=3.11"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.2", "pydantic", "tensorboard", "torch>=2.10", "tqdm", "tyro>=1"]
# ///
r"""Ape-X DQN: many actors feed one learner's prioritized replay, across processes or machines.

    python algos/apex_dqn.py --num-actors 2
    python algos/apex_dqn.py --env-id ALE/Pong-v5 --clip-rewards --num-actors 14 --device cuda

How it differs from dqn_per.py and dqn_per_atari.py, whose update and envs it shares: the work is split by rank.

    0      the learner owns the replay and the run folder, and trains a double dueling DQN while the others work
    1      the tester is sent weights, and answers with the returns of greedy episodes
    2 ...  actor i of N is sent weights, and answers with n-step transitions and their first priorities,
           having explored with epsilon_i = epsilon_base^(1 + epsilon_power * i / (N - 1))

A worker has one job at a time, which bounds what is in flight. The commands above start their own workers and
listen on loopback only. Across machines, run this on each, with its own address and network interface, and
with is_host=1 on the machine at FIRST_ADDRESS and is_host=0 on the others:

    export GLOO_SOCKET_IFNAME=eth0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    torchrun --nnodes 2 --nproc-per-node 4 --max-restarts 5 --rdzv-backend c10d --rdzv-id apex \
        --rdzv-endpoint FIRST_ADDRESS:29400 --rdzv-conf is_host=1 --local-addr OWN_ADDRESS \
        algos/apex_dqn.py --run-dir runs/apex

Every process after the first two is then an actor. The learner, whose flags count for all, is on the machine
whose address sorts first. When a process dies, torchrun restarts them all and the run resumes from its checkpoint,
with its saved flags. A used --run-dir is thus refused once and then resumed: give each new run a new one.
torchrun may not count a first death on another machine as a restart; that too is refused once and then resumed.
For such restarts on one machine, use --nnodes 1, lo and 127.0.0.1.
torch.distributed has no authentication or encryption, and torchrun's own rendezvous unpickles what it is sent:
use it only on a trusted network. This script's messages are plain arrays, and are never unpickled.

Ape-X: Horgan et al. 2018, arXiv:1803.00933. Unlike the paper: dqn_per.py's Adam and mild priorities; the learner holds
the replay, a ring; actors get weights after every rollout, and by default wait for a learner that falls behind. Timing
decides the order of events, so a seed does not fix the run. --resume restarts the episodes in flight. Each worker makes
its own envs, so name yours as my_module:MyEnv-v0, or give an env_fn that can be pickled. It does not run on Windows.
"""

import copy
import importlib
import io
import json
import math
import os
import pickle
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import field, replace
from datetime import timedelta
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest import mock

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim, flatten
from gymnasium.vector.utils import CloudpickleWrapper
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
    """Ape-X DQN. Counts of steps are summed over all the actors' envs, and accept 1e6.

    Three defaults in a row are for a vector, an image under 36 pixels a side, and a larger image.
    """

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps; None is 100k, 500k or 10M, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count | None = None  # steps between evaluations; None is 10k, 10k or 250k
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    eval_epsilon: Fraction | None = None  # the chance of a random action in them; None is 0.001 on Atari, otherwise 0
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count | None = None  # steps, or five minutes, between saves; None is 100k, 100k or 500k
    save_replay: bool = True  # in checkpoints; without it a resumed run first plays --learning-starts steps again
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the learner's networks run; workers use the CPU
    threads: Few = 1  # CPU threads for the learner's torch
    atari_preprocessing: Switch = None  # skip, shrink and stack the emulator's frames; None is on for Atari ids
    clip_rewards: bool = False  # learn from rewards clipped to -1..1, as is usual for Atari
    life_loss: bool = True  # Atari: learn as if a lost life ended the episode

    # Ape-X
    num_actors: Few = 2  # actor processes; under torchrun it is the number of processes less two
    num_envs: Few = 1  # envs that each actor steps together
    rollout_steps: Size = 100  # steps that an actor takes, over all its envs, before it reports
    epsilon_base: Fraction | None = None  # the first actor's epsilon; None is 0.4, or 0.1 with --init-from
    epsilon_power: NonNegativeFloat = 7.0  # the last actor's is epsilon_base^(1 + this)

    # The network
    hidden: tuple[Few, ...] | None = None  # layer sizes, after any convolutions; None is 128 128, 128 or 512
    dueling: bool = True  # split Q into the state's value and each action's advantage
    layer_norm: bool = True  # LayerNorm in the hidden layers, which keeps Q from running away
    normalize_obs: bool = True  # standardise vector observations by their running mean and variance
    normalize_rewards: bool = True  # divide rewards by the root mean square of those that are not 0

    # DQN and double DQN
    gamma: Fraction = 0.99  # discount per step
    n_step: Size = 3  # rewards summed before the target bootstraps
    double: bool = True  # the online network chooses the next action, and the target network values it
    lr: PositiveFloat | None = None  # Adam's step size; None is 5e-4, 5e-4 or 2e-4
    final_lr_scale: Fraction = 0.1  # it falls linearly to this share, which settles the policy; 1 keeps it
    max_grad_norm: NonNegativeFloat = 10.0  # clip the gradient to this norm; 0 is off
    target_every: Count | None = None  # steps between moves of the target network; None is 250, 1000 or 4000
    tau: Fraction = 1.0  # how far it moves: 1 is a copy; for soft updates try --target-every 1 --tau 0.005
    batch_size: Size | None = None  # rows in each update; None is 128, 64 or 32
    learning_starts: Whole = 1_000  # steps before the first update
    train_every: Count = 4  # bounds the ratio of updates to steps: at most one round for each this many steps
    updates_per_train: Size = 1  # updates in each round
    wait_for_learner: bool = True  # hold the actors back so that the learner keeps up with that ratio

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
    kind = 0 if not is_image(space) else 1 if min(as_images(space, space.low).shape[2:]) < 36 else 2
    defaults: dict[str, Any] = {
        "total_timesteps": (100_000, 500_000, 10_000_000)[kind],
        "eval_every": (10_000, 10_000, 250_000)[kind],
        "checkpoint_every": (100_000, 100_000, 500_000)[kind],
        "hidden": ((128, 128), (128,), (512,))[kind],
        "lr": (5e-4, 5e-4, 2e-4)[kind],
        "target_every": (250, 1_000, 4_000)[kind],
        "batch_size": (128, 64, 32)[kind],
        "epsilon_base": 0.1 if args.init_from else 0.4,
        "atari_preprocessing": atari,
        "eval_epsilon": 0.001 if atari else 0.0,
        "alpha": 0.2 if args.replay == "proportional" else DEFAULT_ALPHA[args.replay],
        "beta": DEFAULT_BETA[args.replay],
        "loss": "huber" if args.replay == "lap" else "mse",
        "half_life": 30_000 if args.replay == "proportional" else 0,
    }
    return replace(args, **{name: value for name, value in defaults.items() if vars(args)[name] is None})


# ---- The network, and the units that it works in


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


class FeedForward(nn.Module):
    """Linear, a norm and ReLU for each hidden layer, and then a linear head."""

    def __init__(self, inputs: int, outputs: int, layer_norm: bool, args: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise([inputs, *args.hidden, outputs]))
        self.norms = nn.ModuleList(nn.LayerNorm(size) if layer_norm else nn.Identity() for size in args.hidden)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, head = self.layers
        for layer, norm in zip(hidden, self.norms, strict=True):
            x = norm(layer(x)).relu()
        return head(x)


class QNetwork(nn.Module):
    """From a batch of observations to Q(s, a), of shape (batch, actions)."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.dueling = args.dueling
        outputs = math.prod(choices(env.action_space)) + args.dueling  # V is the extra one
        self.conv = ConvNet(env.observation_space) if is_image(env.observation_space) else None
        inputs = self.conv.size if self.conv else flatdim(env.observation_space)
        self.net = FeedForward(inputs, outputs, args.layer_norm, args)

    def forward(self, obs: Tensor) -> Tensor:
        output = self.net(self.conv(obs) if self.conv else obs)
        return dueling_q(output[..., :1], output[..., 1:]) if self.dueling else output


def dueling_q(value: Tensor, advantages: Tensor) -> Tensor:
    """Q from V (batch, 1) and A (batch, actions). The mean is over a state's actions, never over the batch."""
    return value + advantages - advantages.mean(dim=-1, keepdim=True)


@torch.inference_mode()
def action_values(q: nn.Module, obs: np.ndarray, device: str) -> np.ndarray:
    return finite(q(torch.from_numpy(obs).to(device)).cpu().numpy(), "a Q value")


class Normalizer(nn.Module):
    """Standardises each `measured` number by its running mean and spread. One that has never varied reads as 0."""

    def __init__(self, measured: np.ndarray) -> None:
        super().__init__()
        self.measured = measured
        self.moments = nn.Buffer(torch.zeros(4, len(measured), dtype=torch.float64))
        self.units = nn.Buffer(torch.tensor([[0.0], [1.0]]).repeat(1, len(measured)))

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
        np.copyto(self.units.numpy(), [mean, (variance > 0) / (np.sqrt(variance) + 1e-8)], where=self.measured)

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
        valuing = target_q(rows["next_obs"])
        choosing = q(rows["next_obs"]) if args.double else valuing
        target = td_target(rows["reward"], rows["discount"], choosing, valuing)
    values = q(rows["obs"]).gather(1, rows["action"][:, None]).squeeze(1)  # (batch,)
    return td_loss(values, target, rows["weights"], args.loss, args.min_priority), values.detach() - target


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random, where `argmax` would always take the first."""
    candidates = values > -np.inf if rng.random() < epsilon else values == values[values.argmax()]
    actions = candidates.nonzero()[0]
    return int(actions[rng.integers(len(actions)) if len(actions) > 1 else 0])


def to_rows(batch: Batch, normalizer: nn.Module, scales: Scales, device: str) -> dict[str, Tensor]:
    """The replay holds raw observations and rewards, so each batch gets the latest units."""
    data = batch.data | {"weights": batch.weights, "reward": scales.scaled(batch.data["reward"])}
    data["obs"] = normalizer(data["obs"])
    data["next_obs"] = normalizer(data["next_obs"])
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


def target_moves(updates: int, args: Any) -> int:
    """How often the target has moved by now. Steps arrive in bursts, so they count as they are learned from."""
    return updates * args.train_every // (args.updates_per_train * args.target_every)


# ---- The actors


def actor_epsilon(actor: int, args: Any) -> float:
    """The ladder: some actors explore boldly, and others hardly at all."""
    return args.epsilon_base ** (1 + args.epsilon_power * actor / max(1, args.num_actors - 1))


@torch.inference_mode()
def first_errors(policy: "Policy", data: dict[str, np.ndarray]) -> np.ndarray:
    """TD errors by an actor's own network. At the top priority, the flood of new rows would crowd out all others."""
    unweighted = np.ones(len(data["reward"]))
    rows = to_rows(Batch(data, unweighted, unweighted), policy.normalizer, policy.scales, "cpu")
    next_values = policy.q(rows["next_obs"])
    target = td_target(rows["reward"], rows["discount"], next_values, next_values)
    return (policy.q(rows["obs"]).gather(1, rows["action"][:, None]).squeeze(1) - target).numpy()


def rollouts(policy: "Policy", envs: list, epsilon: float, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Transitions with their errors, and news for the learner. Between rollouts the policy gets fresh weights."""
    args = policy.args
    space = envs[0].observation_space
    window = NStepWindow(args.n_step, args.gamma)
    latest = np.array([to_input(space, space.sample())] * len(envs))  # each env's observation
    done = np.ones(len(envs), bool)
    so_far: list[list[float]] = [[] for _ in envs]  # the rewards of each env's episode
    while True:
        news: dict[str, Any] = {"rewards": [], "episodes": [], "masked": False}
        for _ in range(math.ceil(args.rollout_steps / len(envs))):
            for index in np.flatnonzero(done).tolist():
                latest[index] = to_input(space, envs[index].reset(seed=int(rng.integers(2**31)))[0])
                so_far[index] = []
            values = action_values(policy.q, policy.normalizer(latest), "cpu")  # (envs, actions)
            for index, env in enumerate(envs):
                action = epsilon_greedy(values[index], epsilon, rng)
                seen, reward, terminated, truncated, info = env.step(to_env_action(env.action_space, action))
                next_obs = to_input(space, seen)
                done[index] = bool(terminated or truncated)
                so_far[index].append(reward)
                news["masked"] |= "action_mask" in info
                if done[index]:
                    news["episodes"].append((sum(so_far[index]), len(so_far[index]), numbers_in(info)))
                reward, terminated = as_learned(reward, terminated, info, args)
                news["rewards"].append(reward)
                policy.scales.observe(reward)
                window.push(latest[index], action, reward, next_obs, terminated, truncated, env_index=index)
                latest[index] = next_obs
        if rows := window.take() if window.ready() else {}:
            rows["errors"] = first_errors(policy, rows)
        yield rows | {"news": json.dumps(news)}


# ---- The learner


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    if own_rank(args) != LEARNER:
        return join_and_work(own_rank(args), env_fn)
    args = learner_settings(args, env_fn)
    with torch.random.fork_rng(devices=[]), ExitStack() as closing:  # leaving the block saves the run
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        with make_env(args, env_fn) as env:  # only for its spaces
            args = with_defaults(args, env.observation_space)
        policy = Policy(args, env)
        q = policy.q
        target_q = copy.deepcopy(q)
        adam = torch.optim.Adam(q.parameters(), eps=1e-5, fused=True)
        replay = make_replay(args, env, rng)
        parts = {"target": target_q, "adam": adam, "replay": replay}  # a checkpoint holds these, and the policy
        run = Run(policy, env_fn, on_eval, rng, parts, closing)
        workers = Workers(run, closing)

        learning_starts = args.learning_starts + (0 if args.save_replay else run.steps)  # an unsaved replay refills
        leeway = args.num_actors * args.rollout_steps * args.updates_per_train / args.train_every  # a rollout each
        owed = 0  # of the updates that the steps so far allow
        made = 0
        readings: dict[str, Any] = {}
        while run.steps < run.total:
            # Send idle actors off with fresh weights, unless the learner is too far behind.
            if owed <= leeway or not args.wait_for_learner:
                workers.send_idle_actors()

            # Take in the rollouts that have arrived. Wait for one only if there is no learning to do.
            before = run.steps
            for transitions in workers.arrivals(waiting=not owed):
                news = json.loads(transitions.pop("news").item())
                run.count_steps(news)
                for reward in news["rewards"]:
                    policy.scales.observe(reward)
                if transitions:
                    replay.add(**transitions)
                if transitions and policy.normalizing:
                    policy.normalizer.observe(transitions["obs"])

            # Learn.
            if run.steps >= learning_starts and len(replay):
                owed += (run.steps // args.train_every - before // args.train_every) * args.updates_per_train
            if owed:
                beta = linear(args.beta, 1, run.steps / (args.anneal_steps or run.total))
                batch = replay.sample(args.batch_size, beta)
                rows = to_rows(batch, policy.normalizer, policy.scales, args.device)
                q.train()  # dropout or batch norm, if you add them, applies only in learning
                loss, errors = q_loss(q, target_q, rows, args)
                q.eval()
                readings["loss/critic"] = descend(adam, loss, step_size(run.steps, args), args.max_grad_norm)
                replay.update(batch.ids, errors.cpu().numpy())
                owed -= 1
                made += 1
                for _ in range(target_moves(made, args) - target_moves(made - 1, args)):
                    soft_update(target_q, q, args.tau)

            # Log, have the tester evaluate, and save.
            if readings and (run.steps // 1000 > before // 1000 or run.steps >= run.total):
                run.log({"replay/sampled_age": replay.added - batch.ids.mean(), "replay/weight": batch.weights.mean()})
                run.log(readings | {"replay/updates_owed": owed})
            workers.hear_tester(waiting=False)
            if run.steps // args.eval_every > before // args.eval_every:
                workers.evaluate()
            if run.steps // args.checkpoint_every > before // args.checkpoint_every or time.monotonic() > run.save_by:
                workers.hear_tester(waiting=not run.signal)
                run.save()
        workers.evaluate()
        workers.finish()
        if not adam.state:
            notice(f"no update was made in {run.steps} steps, so the policy is untrained")
    return run.result


# ======== The algorithm ends here. Below: the processes, the env, the run's folder and the command line. ========

LEARNER = 0
TESTER = 1
FIRST_ACTOR = 2
PARSING = threading.Lock()  # np.load reads headers with `ast`, which some Pythons cannot do on two threads at once
SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["hidden", "layer_norm", "dueling", "normalize_obs", "normalize_rewards"]
notice = cache(lambda text: os.getenv("RANK", "0") == "0" and tqdm.write(f"note: {text}", sys.stderr))  # each once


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
        env = env_fn(**kwargs) if env_fn else make_game(args, limit, kwargs)
        if limit:  # it replaces the env's own
            env.set_wrapper_attr("_max_episode_steps", math.inf, force=False)
        if limit != -1 and (limit or "TimeLimit" not in str(env)):
            env = gym.wrappers.TimeLimit(env, int(limit or 10_000))
        if isinstance(seen := env.observation_space, Dict) and (text := [x for x in seen if seen[x].dtype == "U"]):
            env = gym.wrappers.FilterObservation(env, [x for x in seen if x not in text])
            notice(f"the text in the observation is left out: {text}")
        flatdim(env.observation_space)  # which fails if an observation has no fixed size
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
    """Any observation as a new float32 vector, with discrete parts one-hot. A Box's bounds are not relied on."""
    if isinstance(space, Dict | Tuple):
        keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
        return np.concatenate([to_vector(space[key], obs[key]) for key in keys])
    fits = space.shape is None or np.size(obs) == math.prod(space.shape)
    if not fits or (hasattr(space, "start") and np.asarray(obs, space.dtype).reshape(space.shape) not in space):
        raise Refusal(f"the env gave the observation {obs!r:.200}, which does not fit {space}")
    flat = obs if isinstance(space, Box) else flatten(space, obs)
    return finite(np.array(flat, np.float32).ravel(), "an observation")


def from_a_box(space: Any) -> np.ndarray:
    """Which numbers of that vector come from a Box. One-hots are better left as they are."""
    if isinstance(space, Dict | Tuple):
        return np.concatenate([from_a_box(part) for part in (space.values() if isinstance(space, Dict) else space)])
    return np.full(flatdim(space), isinstance(space, Box))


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
        self.scales = Scales(args)
        self.q = QNetwork(args, env).to(args.device).eval()
        self.normalizing = args.normalize_obs and not is_image(env.observation_space)
        self.normalizer: Any = Normalizer(from_a_box(env.observation_space)) if self.normalizing else nn.Identity()
        self.parts: dict = {"model": self.q, "normalizer": self.normalizer, "scales": self.scales}

    def outputs(self, obs: Tensor) -> Tensor:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        space = self.env.observation_space
        return self.q(as_images(space, obs) if is_image(space) else self.normalizer(obs))

    @torch.inference_mode()
    def __call__(self, obs: Any) -> Any:
        batch = torch.from_numpy(to_vector(self.env.observation_space, obs)[None])
        output = self.outputs(batch.to(self.args.device))[0].cpu().numpy()
        action = epsilon_greedy(output, self.args.eval_epsilon, self.rng)
        return to_env_action(self.env.action_space, action)

    def message(self) -> dict[str, np.ndarray]:
        tensors = nn.ModuleDict(self.parts).state_dict().values()
        return {"weights": torch.cat([x.flatten().float().cpu() for x in tensors]).numpy()}

    def take(self, message: dict[str, np.ndarray]) -> None:
        tensors = nn.ModuleDict(self.parts).state_dict().values()
        pieces = torch.from_numpy(message["weights"]).split([x.numel() for x in tensors])
        for x, piece in zip(tensors, pieces, strict=True):
            x.copy_(piece.view(x.shape))


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info."""
    obs, info = env.reset(seed=seed)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        total += reward
        if terminated or truncated:
            return total, info


def send(rank: int, arrays: dict[str, Any]) -> None:
    """Named arrays, in NumPy's own file format: first the length, then the bytes."""
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    for tensor in (torch.tensor([file.getbuffer().nbytes]), torch.frombuffer(file.getbuffer(), dtype=torch.uint8)):
        complete(dist.isend, tensor, rank)


def receive(rank: int) -> dict[str, np.ndarray]:
    complete(dist.irecv, length := torch.zeros(1, dtype=torch.int64), rank)
    complete(dist.irecv, content := torch.empty(int(length), dtype=torch.uint8), rank)
    with PARSING:
        return dict(np.load(io.BytesIO(content.numpy().data), allow_pickle=False))


def complete(transfer: Callable, tensor: Tensor, rank: int) -> None:
    try:
        transfer(tensor, rank).wait(timedelta(days=20) if rank == LEARNER else timedelta(hours=2))
    except RuntimeError as error:
        raise Refusal(f"lost the process of rank {rank}") from error


def ask(rank: int, job: dict[str, Any]) -> dict[str, np.ndarray]:
    """Give a worker a job and wait for its answer. The learner does this on a thread, and goes on learning."""
    send(rank, job)
    return receive(rank)


def numbers_in(info: dict[str, Any]) -> dict[str, float]:
    return {str(name): float(x) for name, x in info.items() if isinstance(x, int | float | np.number | np.bool_)}


# ---- A worker's side


def work(rank: int, env_fn: Callable | None) -> None:
    """Learn the settings, then answer jobs until an empty one comes. An error ends the process, and so the run."""
    settings = receive(LEARNER)
    args = replace(Args(**json.loads(settings["config"].item())["args"]), device="cpu")
    held_out = replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs)
    rng = np.random.default_rng([args.seed, rank, int(settings["steps"])])  # new episodes after each resume too
    random.seed(int(rng.integers(2**31)))  # for envs that draw from the global generators
    np.random.seed(rng.integers(2**31))
    torch.set_num_threads(1)
    with ExitStack() as closing:
        if rank != TESTER:
            envs = [closing.enter_context(make_env(args, env_fn)) for _ in range(args.num_envs)]
            policy = Policy(args, envs[0])
            acting = rollouts(policy, envs, actor_epsilon(rank - FIRST_ACTOR, args), rng)
        send(LEARNER, {})
        while job := receive(LEARNER):
            if rank == TESTER:
                with make_env(held_out, env_fn) as env:
                    policy = Policy(args, env)
                    policy.take(job)
                    episodes = [play(policy, env, 1_000_000 + episode) for episode in range(args.eval_episodes)]
                send(LEARNER, {"episodes": json.dumps([(total, numbers_in(info)) for total, info in episodes])})
            else:
                policy.take(job)
                send(LEARNER, next(acting))


def join_and_work(rank: int, env_fn: Callable | None) -> dict[str, Any]:
    if folder := os.environ.get("APEX_FOLDER"):
        env_fn = pickle.loads(Path(folder, "env_fn").read_bytes())()  # from the learner's private folder
        threading.Thread(target=end_with_learner, daemon=True).start()
        print("started", flush=True)
        os.dup2(2, 1)  # nobody reads that pipe again
    meet(folder, rank, int(os.environ["WORLD_SIZE"]))
    work(rank, env_fn)
    dist.destroy_process_group()
    return {}


def end_with_learner() -> None:
    os.read(0, 1)  # stdin ends when the learner does, even if it is killed
    kill_group(os.getpid())


# ---- The learner's side


class Workers:
    """Meets the other processes, starting them if torchrun has not, and talks to each on a thread."""

    def __init__(self, run: "Run", closing: ExitStack) -> None:
        self.run = run
        self.size = FIRST_ACTOR + run.args.num_actors
        self.idle = list(range(FIRST_ACTOR, self.size))
        self.acting: dict[Future, int] = {}
        self.testing: tuple[Future, int, float, Policy] | None = None  # the answer, and what it will be about
        # `closing` unwinds from last to first: processes, threads, the group, its folder.
        folder = Path(closing.enter_context(tempfile.TemporaryDirectory()))
        closing.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        self.pool = closing.enter_context(ThreadPoolExecutor(self.size))
        self.children = [] if dist.is_torchelastic_launched() else start_workers(folder, self.size, run.env_fn, closing)
        meet(folder if self.children else None, LEARNER, self.size)
        settings = {"config": (run.folder / "config.json").read_text(), "steps": run.steps}
        list(self.pool.map(ask, range(1, self.size), [settings] * self.size))
        run.started = time.monotonic() - run.result["seconds"]

    def send_idle_actors(self) -> None:
        if self.idle:
            job = self.run.policy.message()
            self.acting |= {self.pool.submit(ask, rank, job): rank for rank in self.idle}
            self.idle = []

    def arrivals(self, waiting: bool) -> list[dict[str, np.ndarray]]:
        arrived = wait(self.acting, timeout=1 if waiting else 0, return_when=FIRST_COMPLETED).done
        self.idle += [self.acting.pop(future) for future in arrived]
        return [future.result() for future in arrived]

    def evaluate(self) -> None:
        """Give the tester the present weights, once for any step. It has to finish its last job first."""
        self.hear_tester(waiting=True)
        run = self.run
        if not any(steps == run.steps for steps, _, _ in run.result["curve"]):
            policy = copy.deepcopy(run.policy, {id(run.policy.env): run.policy.env})  # all but the env
            job = (ask, TESTER, policy.message()) if run.args.eval_episodes else (dict,)
            self.testing = self.pool.submit(*job), run.steps, time.monotonic() - run.started, policy
            self.hear_tester(waiting=not run.args.eval_episodes)

    def hear_tester(self, waiting: bool) -> None:
        """Take the tester's answer if it has come. The clock stops while waiting for it."""
        if self.testing and (waiting or self.testing[0].done()):
            answer, steps, seconds, policy = self.testing
            self.testing = None
            paused = time.monotonic()
            self.run.record(json.loads(str(answer.result().get("episodes", []))), steps, seconds, policy)
            self.run.started += time.monotonic() - paused

    def finish(self) -> None:
        self.hear_tester(waiting=True)
        self.pool.shutdown()  # once the jobs in flight are done
        for rank in range(1, self.size):
            send(rank, {})
        for child in self.children:
            child.wait()


def own_rank(args: Args) -> int:
    if sys.platform == "win32":
        raise Refusal(f"{SCRIPT} does not run on Windows, whose processes it cannot end as a group; try WSL")
    if dist.is_torchelastic_launched() and (args.run_dir is None or int(os.environ["WORLD_SIZE"]) <= FIRST_ACTOR):
        raise Refusal("torchrun must start at least 3 processes, and give --run-dir so that a restart finds the run")
    return int(os.environ["RANK"]) if dist.is_torchelastic_launched() or "APEX_FOLDER" in os.environ else LEARNER


def learner_settings(args: Any, env_fn: Callable | None) -> Any:
    """torchrun decides how many actors there are, and each of its restarts resumes."""
    if not dist.is_torchelastic_launched():
        return resumed(args, env_fn) if args.resume else args
    if args.resume or (int(os.environ["TORCHELASTIC_RESTART_COUNT"]) and (args.run_dir / "config.json").exists()):
        args = resumed(replace(args, resume=True), env_fn)
    return replace(args, num_actors=int(os.environ["WORLD_SIZE"]) - FIRST_ACTOR)


def start_workers(folder: Path, size: int, env_fn: Any, closing: ExitStack) -> list[subprocess.Popen]:
    """Run this file once more for each rank, out of reach of the terminal's Ctrl-C."""
    with refusing("env_fn must be pickled for the workers"):
        (folder / "env_fn").write_bytes(pickle.dumps(CloudpickleWrapper(lambda: env_fn)))
    shared = {"APEX_FOLDER": str(folder), "WORLD_SIZE": str(size), "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    children = []
    for rank in range(1, size):
        child = subprocess.Popen([sys.executable, __file__], env=os.environ | shared | {"RANK": str(rank)}, **pipes)
        children.append(closing.enter_context(child))
        closing.callback(kill_group, child.pid)
    if not all(child.stdout and child.stdout.readline() for child in children):  # `meet` would wait for the dead
        raise Refusal("a worker did not start")
    return children


def kill_group(worker: int) -> None:
    """End a worker, and any process that its envs started."""
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)


def meet(folder: Path | str | None, rank: int, size: int) -> None:
    """Through torchrun; or on this machine through a file, which opens no port, and then on loopback only."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with mock.patch.dict(os.environ, loopback if folder else {}):
        dist.init_process_group("gloo", f"file://{folder}/meet" if folder else "env://", rank=rank, world_size=size)


FREE_ON_RESUME = {"total_timesteps", "eval_every", "eval_episodes", "eval_env_kwargs", "stop_at_return", "run_dir"}
FREE_ON_RESUME |= {"resume", "checkpoint_every", "device", "threads", "eval_epsilon"}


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

    def count_steps(self, news: dict[str, Any]) -> None:
        self.bar.update(len(news["rewards"]))
        if self.masked or news["masked"]:
            notice("the env's action mask is ignored; tabular_q.py, dqn_per.py and the PPO scripts obey it")
        for total, length, info in news["episodes"]:
            self.steps += 1  # TensorBoard keeps one value for each step
            self.recent.append((total, info))
            if length == 10_000:
                notice("an episode was cut at 10,000 steps; max_episode_steps in --env-kwargs sets the limit")
            self.log({"train/return": total, "train/length": length} | {f"info/{x}": info[x] for x in info})
            self.bar.set_postfix_str(f"return {total:.4g}", refresh=False)
        self.steps += len(news["rewards"]) - len(news["episodes"])

    def record(self, episodes: list, steps: int, seconds: float, policy: Policy) -> None:
        """Take the scores of a policy, which has the networks as they were at `steps`."""
        episodes = episodes or list(self.recent) or [(0.0, {})]
        returns = [total for total, _ in episodes]
        mean = float(np.mean(returns))
        self.result = {"steps": steps, "seconds": seconds, "curve": [*self.result["curve"], [steps, seconds, mean]]}
        self.result |= {"eval_return": mean, "eval_returns": returns}
        self.result |= {} if self.args.eval_episodes else {"scored_on": "training episodes"}
        if told := [x for _, info in episodes if (x := info.get("is_success", info.get("success"))) is not None]:
            self.result["eval_success"] = float(np.mean(told))
            self.writer.add_scalar("eval/success", self.result["eval_success"], steps)
        self.writer.add_scalar("eval/return", mean, steps)
        self.writer.add_scalar("time/steps_per_second", steps / seconds, steps)
        if len(self.replay):
            self.writer.add_histogram("replay/priorities", self.replay.priorities(), steps)
            self.writer.add_histogram("replay/counts", self.replay.replay_counts(), steps)
        with tqdm.external_write_mode():
            print(f"step {steps}  {seconds:.0f} s  return {mean:.6g}", flush=True)
        if not (best := self.folder / "best.pt").exists() or mean >= restore(best, {}, {})["eval_return"]:
            write(best, self.states(self.modules | policy.parts) | {"steps": steps, "eval_return": mean})
        if (self.on_eval and self.on_eval(steps, mean)) or self.solved():
            self.steps = steps  # learning has gone on since: keep the weights that earned the score
            self.total = steps
            for name, part in policy.parts.items():
                self.parts[name].load_state_dict(part.state_dict())

    def states(self, parts: dict[str, Any]) -> dict[str, Any]:
        saved = {name: storable(part if isinstance(part, dict) else part.state_dict()) for name, part in parts.items()}
        finite([x.sum().item() for name in self.modules for x in saved[name].values()], "a weight")
        return saved | {"format": FORMAT, "script": SCRIPT, "shape": self.shape}

    def take_signal(self, kind: int, _: object) -> None:
        """Ctrl-C or SIGTERM stops the run between two updates. A second Ctrl-C leaves at once, unsaved."""
        self.signal = kind
        self.save_by = 0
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
    random.seed(args.seed)  # for envs that draw from the global generators
    np.random.seed(args.seed % 2**32)
    try:
        train(args)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
