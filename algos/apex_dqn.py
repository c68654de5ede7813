# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock", "gymnasium>=1.2,<2", "imageio", "mujoco>=3.3,<5", "numpy>=2.2", "pydantic>=2.7", "tensorboard",
#     "torch>=2.10", "tqdm", "tyro>=1",
# ]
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

Ape-X: Horgan et al. 2018, arXiv:1803.00933. Unlike the paper: Adam; the learner holds the replay, which is a ring;
actors get weights after every rollout, and by default wait for a learner that falls behind. Timing decides the order
of events, so a seed does not fix the run. --resume restarts the episodes in flight. Each worker makes its
own envs, so name one of yours as my_module:MyEnv-v0, or give an env_fn that can be pickled. It does not run on Windows.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import io
import json
import math
import os
import pickle
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import pydantic
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

if Path(__file__).resolve().parent.name == "algos":  # in a clone, `common` is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from common import DEFAULT_ALPHA, DEFAULT_BETA, Batch, FrameReplay, NStepWindow, Replay

LEARNER = 0
TESTER = 1
FIRST_ACTOR = 2


@dataclass
class Args:
    """Ape-X DQN. Counts of steps are summed over all the actors' envs, and accept 1e6.

    Three defaults in a row are for a vector, an image under 36 pixels a side, and a larger image.
    """

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: Whole = 1  # seeds the networks, the replay and each actor; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps; None is 100k, 500k or 10M, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs; torchrun needs one
    eval_every: Count | None = None  # steps between evaluations; None is 10k, 10k or 250k
    eval_episodes: Whole = 10  # episodes in each evaluation; 0 scores the latest training episodes
    eval_epsilon: Fraction | None = None  # the chance of a random action in them; None is 0.001 on Atari, otherwise 0
    stop_at_return: Real | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count | None = None  # steps, or five minutes, between saves; None is 100k, 100k or 500k
    save_replay: bool = True  # in checkpoints; without it a resumed run first plays --learning-starts steps again
    device: Device = "cpu"  # where the learner's networks run, such as cuda; the workers use the CPU
    threads: Count = 1  # CPU threads for the learner's torch

    # Ape-X
    num_actors: Count = 2  # actor processes; under torchrun it is the number of processes less two
    num_envs: Count = 1  # envs that each actor steps together
    rollout_steps: Count = 100  # steps that an actor takes, over all its envs, before it reports
    epsilon_base: Fraction | None = None  # the first actor's epsilon; None is 0.4, or 0.1 with --init-from
    epsilon_power: NonNegative = 7.0  # the last actor's is epsilon_base^(1 + this)

    # The network
    hidden: Layers | None = None  # layer sizes, after any convolutions; None is 128 128, 128 or 512
    dueling: bool = True  # split Q into the state's value and each action's advantage
    layer_norm: bool = True  # LayerNorm in the hidden layers, which keeps Q from running away

    # DQN and double DQN
    clip_rewards: bool = False  # learn from rewards clipped to -1..1, as is usual for Atari
    life_loss: bool = True  # Atari: learn as if a lost life ended the episode
    gamma: Fraction = 0.99  # discount per step
    n_step: Count = 3  # rewards summed before the target bootstraps
    double: bool = True  # the online network chooses the next action, and the target network values it
    lr: Positive | None = None  # Adam's step size; None is 5e-4, 5e-4 or 2e-4
    max_grad_norm: NonNegative = 10.0  # clip each optimizer's gradient to this norm; 0 is off
    target_every: Count | None = None  # steps between moves of the target network; None is 250, 1000 or 4000
    tau: Fraction = 1.0  # how far it moves: 1 is a copy; for soft updates try --target-every 1 --tau 0.005
    batch_size: Count | None = None  # rows in each update; None is 128, 64 or 32
    learning_starts: Whole = 1_000  # steps before the first update
    train_every: Count = 4  # bounds the ratio of updates to steps: at most one round for each this many steps
    updates_per_train: Count = 1  # updates in each round
    wait_for_learner: bool = True  # hold the actors back so that the learner keeps up with that ratio

    # PER and LAP
    replay: Literal["uniform", "proportional", "rank", "lap"] = "proportional"  # how rows are drawn
    buffer_size: Count = 1_000_000  # rows kept
    alpha: Fraction | None = None  # strength of prioritizing; None is 0.6 for proportional, 0.7 rank, 0.4 lap
    beta: Fraction | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    anneal_steps: Count | None = None  # beta reaches 1 at this step; None is the run's first --total-timesteps
    loss: Literal["mse", "huber"] | None = None  # of the TD errors; None is huber for lap, otherwise mse
    priority_eps: NonNegative = 1e-6  # proportional: added to each |error|
    min_priority: Positive = 1.0  # lap: the floor under each |error| of scaled rewards; also the Huber threshold
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay
    half_life: Count | None = None  # a row's chance halves with each this many newer rows, down to a tenth; not rank

    # In none of those papers
    normalize_obs: bool = True  # standardise vector observations by their running mean and variance
    normalize_rewards: bool = True  # divide rewards by the root mean square of those that are not 0
    atari_preprocessing: Switch = None  # skip, shrink and stack the emulator's frames; None is on for Atari ids
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned

    def __post_init__(self) -> None:
        settle(self)


# ---- The networks


class ConvNet(nn.Module):
    """From images (batch, channels, height, width) to `size` features: the Nature DQN's layers, or MinAtar's one."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        channels, height, width = image_shape(space)
        if min(height, width) >= 36:
            layers = [nn.Conv2d(channels, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
        else:
            layers = [nn.Conv2d(channels, 16, min(3, height, width))]
        self.layers = nn.ModuleList(layers)
        self.scale = pixel_scale(space)
        self.size = self(torch.zeros(1, channels, height, width)).numel()

    def forward(self, images: Tensor) -> Tensor:
        x = to_float(images, self.scale)  # from 0 to 1
        for layer in self.layers:
            x = layer(x).relu()
        return x.flatten(1)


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


class QNetwork(nn.Module):
    """From a batch of observations to Q(s, a), of shape (batch, actions)."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.dueling = args.dueling
        outputs = count_actions(env.action_space) + args.dueling  # V is the extra one
        self.conv = ConvNet(env.observation_space) if is_image(env.observation_space) else None
        self.normalizer = InputNorm(env.observation_space, args.normalize_obs and not self.conv)
        inputs = self.conv.size if self.conv else gym.spaces.flatdim(env.observation_space)
        self.net = FeedForward(
            [inputs, *(args.hidden or ()), outputs], nn.LayerNorm if args.layer_norm else nn.Identity
        )

    def forward(self, obs: Tensor) -> Tensor:
        output = self.net(self.conv(obs) if self.conv else self.normalizer(obs))
        return dueling_q(output[..., :1], output[..., 1:]) if self.dueling else output


def dueling_q(value: Tensor, advantages: Tensor) -> Tensor:
    """Q from V (batch, 1) and A (batch, actions). The mean is over a state's actions, never over the batch."""
    return value + advantages - advantages.mean(dim=-1, keepdim=True)


@torch.inference_mode()
def action_values(q: QNetwork, obs: np.ndarray, device: str) -> np.ndarray:
    return to_numpy(q(torch.from_numpy(obs).to(device)))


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


def td_loss(values: Tensor, target: Tensor, weights: Tensor, loss: str | None, threshold: float) -> Tensor:
    """The mean of w * loss(Q - y) over the last axis. Weights of (batch, 1) would broadcast, and act as equal."""
    if loss == "huber":
        losses = F.huber_loss(values, target.expand_as(values), reduction="none", delta=threshold)
    else:
        losses = (values - target).square()
    return (weights * losses).mean(dim=-1)


def q_loss(q: QNetwork, target_q: QNetwork, rows: dict[str, Tensor], args: Args) -> tuple[Tensor, Tensor]:
    """The loss, and each row's error for its priority."""
    with torch.no_grad():
        valuing = target_q(rows["next_obs"])
        choosing = q(rows["next_obs"]) if args.double else valuing
        target = td_target(rows["reward"], rows["discount"], choosing, valuing)
    values = q(rows["obs"]).gather(1, rows["action"][:, None]).squeeze(1)  # (batch,)
    return td_loss(values, target, rows["weights"], args.loss, args.min_priority), values.detach() - target


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random, where `argmax` would always take the first. An illegal action has the value -inf."""
    exploring = rng.random() < epsilon
    candidates = values > -np.inf if exploring else values == values[values.argmax()]
    actions = candidates.nonzero()[0]
    return int(actions[rng.integers(len(actions)) if len(actions) > 1 else 0])


def actor_epsilon(actor: int, args: Any) -> float:
    """The ladder: some actors explore boldly, and others hardly at all."""
    return args.epsilon_base ** (1 + args.epsilon_power * actor / max(1, args.num_actors - 1))


def target_moves(updates: int, args: Args) -> int:
    """How often the target has moved by now. Steps arrive in bursts, so they count as they are learned from."""
    return updates * args.train_every // (args.updates_per_train * (args.target_every or 1))


@torch.no_grad()
def first_errors(q: QNetwork, arrays: Arrays, reward_scale: float = 1.0) -> np.ndarray:
    """TD errors by an actor's own network. At the top priority, the flood of new rows would crowd out all others."""
    rows = {name: torch.from_numpy(array) for name, array in arrays.items()}
    next_values = q(rows["next_obs"])
    target = td_target(rows["reward"] / reward_scale, rows["discount"], next_values, next_values)
    return to_numpy(q(rows["obs"]).gather(1, rows["action"][:, None]).squeeze(1) - target)


# ---- An actor's loop


def play(q: QNetwork, envs: list[PlainEnv], epsilon: float, scales: RewardScale, args: Args) -> Iterator[Arrays]:
    """Transitions with their errors, one rollout after another. Between rollouts `q` gets the learner's weights."""
    windows = [NStepWindow(args.n_step, args.gamma) for _ in envs]
    while True:
        for _ in range(math.ceil(args.rollout_steps / len(envs))):
            latest = latest_observations(envs)  # which begins a new episode where one has ended
            all_values = action_values(q, latest, "cpu")  # (envs, actions)
            for env, window, obs, values in zip(envs, windows, latest, all_values, strict=True):
                action = epsilon_greedy(values, epsilon, env.rng)
                next_obs, reward, terminated, truncated = env.step(action)
                reward, terminated = as_learned(reward, terminated, env.info, args)
                scales.observe(reward)
                window.push(obs, action, reward, next_obs, terminated, truncated)
        rows: Arrays = {}
        if parts := [window.take() for window in windows if window.ready()]:
            rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            rows["errors"] = first_errors(q, rows, scales.reward)
        yield rows


# ---- The learner's loop


def train(args: Args, env_fn: EnvFn | None = None, on_eval: OnEval | None = None) -> dict[str, Any]:
    if own_rank(args) != LEARNER:
        return join_and_work(own_rank(args), env_fn)
    with Learner(args, env_fn, on_eval) as run:
        args = run.args  # with --resume, the run's own
        q = QNetwork(args, run.env).to(args.device).eval()
        target_q = copy.deepcopy(q)
        target_q.normalizer = q.normalizer
        adam = Adam(q.parameters(), args.lr, eps=1e-5, fused=True)
        replay = make_replay_for(run.env, args, run.rng)
        scales = RewardScale(args.normalize_rewards)
        run.keep(model=q, target=target_q, adam=adam, scales=scales, replay=replay)

        learning_starts = args.learning_starts + (0 if args.save_replay else run.steps)  # an unsaved replay refills
        leeway = args.num_actors * args.rollout_steps * args.updates_per_train / args.train_every  # a rollout each
        owed = made = 0  # of the updates that the steps so far allow
        with workers(args, run):
            for _ in run.loop():  # between rounds it logs, has the tester evaluate, and saves
                # Send idle actors off with fresh weights, unless the learner is too far behind.
                if owed <= leeway or not args.wait_for_learner:
                    run.send_idle_actors()

                # Take in the rollouts that have arrived. Wait for one only if there is no learning to do.
                for transitions in run.arrivals(waiting=not owed):
                    q.normalizer.observe(transitions["obs"])
                    replay.add(**transitions)

                # Learn.
                if run.steps >= learning_starts and len(replay):
                    owed += run.due(args.train_every) * args.updates_per_train
                if owed:
                    batch = replay.sample(args.batch_size, beta_at(run.steps, args))
                    rows = to_rows(batch, args.device)
                    rows["reward"] = rows["reward"] / scales.reward
                    with train_mode(q):
                        loss, errors = q_loss(q, target_q, rows, args)
                    run.note(
                        {"loss/critic": descend(adam, loss, args.max_grad_norm), "replay/updates_owed": owed - 1}, batch
                    )
                    replay.update(batch.ids, errors.cpu().numpy())
                    owed -= 1
                    made += 1
                    for _ in range(target_moves(made, args) - target_moves(made - 1, args)):
                        soft_update(weights_and_statistics(target_q), weights_and_statistics(q), args.tau)
    return run.result


# ======== The algorithm ends here. Below: small helpers, env adapters, flags, the run folder and bad input. ========

# ---- Particular to this script


def derived_defaults(args: Args) -> Iterator[tuple[str, Any]]:
    """The value of each field that is left as None."""
    yield "epsilon_base", 0.1 if args.init_from else 0.4
    yield "atari_preprocessing", is_atari(args.env_id)
    yield "eval_epsilon", 0.001 if args.atari_preprocessing else 0.0
    yield "anneal_steps", args.total_timesteps
    yield "alpha", DEFAULT_ALPHA[args.replay]
    yield "beta", DEFAULT_BETA[args.replay]
    yield "loss", "huber" if args.replay == "lap" else "mse"


def unrecorded_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    """What a run had, if its config.json is older than these flags."""
    return {"normalize_obs": False, "normalize_rewards": False, "atari_preprocessing": atari_by_name(recorded)}


BY_OBSERVATION: dict[str, tuple] = {
    "total_timesteps": (100_000, 500_000, 10_000_000),
    "eval_every": (10_000, 10_000, 250_000),
    "checkpoint_every": (100_000, 100_000, 500_000),
    "hidden": ((128, 128), (128,), (512,)),
    "lr": (5e-4, 5e-4, 2e-4),
    "target_every": (250, 1_000, 4_000),
    "batch_size": (128, 64, 32),
}


def with_defaults(args: Args, env: gym.Env) -> Args:
    """Fill in the settings that were left to follow the env."""
    sides = blank_input(env).shape[1:]
    kind = 0 if not sides else 1 if min(sides) < 36 else 2
    defaults: dict[str, Any] = {name: values[kind] for name, values in BY_OBSERVATION.items()}
    return replace(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})


def make_policy(q: QNetwork, env: gym.Env, device: str, epsilon: float | None) -> Policy:
    """From the env's observation to the env's action. Its few random actions, which break loops, have a fixed seed."""
    q.eval()
    rng = np.random.default_rng(0)

    def policy(obs: Any) -> Any:
        values = action_values(q, to_input(env.observation_space, obs)[None], device)[0]
        return to_env_action(env.action_space, epsilon_greedy(values, epsilon or 0.0, rng))

    return policy


def policy_parts(args: Args, env: gym.Env) -> dict[str, Any]:
    """The parts of a checkpoint that acting needs, untrained."""
    return {"model": QNetwork(args, env)}


def policy_from(parts: dict[str, Any], env: gym.Env, args: Args, device: str) -> Policy:
    return make_policy(parts["model"], env, device, args.eval_epsilon)


def readings(run: Training, evaluating: bool) -> dict[str, Any]:
    """What is logged beside the losses."""
    log_replay(run, run.replay, run.batch, histograms=evaluating)
    return {}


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


# ---- A replay of vectors or frames


def make_replay_for(env: gym.Env, args: Args, rng: np.random.Generator) -> Replay:
    """A plain replay for vectors, and for images one that keeps each frame once."""
    blank = blank_input(env)
    if blank.ndim == 1:
        return new_replay(Replay, args, rng, row_bytes=2 * blank.nbytes + 16)
    stack = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 1
    # Frames are shared between rows only if the stack is the image's first axis.
    stack = stack if blank.shape == env.observation_space.shape and len(blank) % stack == 0 else 1
    return new_replay(FrameReplay, args, rng, stack=stack, row_bytes=blank.nbytes // stack + 250)


# ---- Values for acting


def to_numpy(values: Tensor) -> np.ndarray:
    return finite(values.cpu().numpy(), "a Q value")


# ---- A layer that standardises observations


class InputNorm(nn.Module):
    """Standardises each number from a Box by all that it has observed. One-hots and images pass as they are.

    If `gentle`, a number is moved only as far as a mean within -1 to 1 and a spread of 0.1 to 3. Where an env's
    units are sensible already they carry a hint of what matters, and a plain policy gradient explores by it.
    """

    def __init__(self, space: gym.Space, active: bool, gentle: bool = False) -> None:
        super().__init__()
        self.gentle = gentle
        self.measured = from_a_box(space)
        self.active = active and bool(self.measured.any())
        if self.active:
            self.count = nn.Buffer(torch.zeros(()))
            self.moments = nn.Buffer(torch.zeros(2, len(self.measured)))  # the mean and the standard deviation
            self.shift = nn.Buffer(torch.zeros(len(self.measured)))
            self.scale = nn.Buffer(torch.ones(len(self.measured)))

    def observe(self, rows: Any) -> None:
        if not self.active:
            return
        rows = np.asarray(rows, float)
        mean, std = self.moments.cpu().numpy().astype(float)
        share = len(rows) / int(self.count.add_(len(rows)))
        gap = rows.mean(axis=0) - mean
        mean += share * gap
        std = np.sqrt((1 - share) * std**2 + share * rows.var(axis=0) + share * (1 - share) * gap**2).clip(1e-8)
        scale = std / std.clip(0.1, 3) if self.gentle else std
        shift = mean - scale * mean.clip(-1, 1) if self.gentle else mean
        self.moments.copy_(torch.from_numpy(np.array([mean, std])))
        self.shift.copy_(torch.from_numpy(np.where(self.measured, shift, 0)))
        self.scale.copy_(torch.from_numpy(np.where(self.measured, scale, 1)))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.shift) / self.scale).clamp(-10, 10) if self.active else obs


def from_a_box(space: Any) -> np.ndarray:
    """Which numbers of a flattened observation come from a Box."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return np.concatenate([from_a_box(part) for part in parts])
    return np.full(gym.spaces.flatdim(space), isinstance(space, gym.spaces.Box))


# ---- The size of a reward


class RewardScale(nn.Module):
    """The root mean square of the rewards that are not 0. It is 1 where they are all 1 or -1, however rare."""

    def __init__(self, active: bool) -> None:
        super().__init__()
        self.active = active
        self.sums = nn.Buffer(torch.zeros(2, dtype=torch.float64))  # of 1, and of the square

    def observe(self, reward: float) -> None:
        if reward and self.active:
            self.sums.numpy()[:] += (1, reward**2)

    @property
    def reward(self) -> float:
        count, squares = self.sums.tolist()
        return math.sqrt(squares / count) if self.active and squares else 1.0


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


# ---- Images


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


def image_shape(space: Any) -> tuple[int, ...]:
    return to_input(space, np.zeros(space.shape)).shape


def pixel_scale(space: Any) -> float:
    brightest = float(space.high.max())
    return 1 / brightest if 1 < brightest < 1e5 else 1.0  # a larger limit means none


def to_float(images: Tensor, scale: float) -> Tensor:
    return images.to(torch.float32, copy=True, memory_format=torch.channels_last).mul_(scale)  # quicker on a CPU


# ---- An observation is an image or a vector

to_observation = to_input


def blank_input(env: gym.Env) -> np.ndarray:
    """Zeros of the shape and dtype that `to_input` gives."""
    space: Any = env.observation_space
    return to_input(space, np.zeros(space.shape)) if is_image(space) else np.zeros(gym.spaces.flatdim(space), "f")


def reset(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """A seeded episode's first observation, for a loop of your own."""
    return to_input(env.observation_space, env.reset(seed=int(rng.integers(2**31)))[0])


# ---- Discrete actions as one joint choice


def check_discrete(space: gym.Space, otherwise: str = "") -> None:
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        raise ValueError(f"{SCRIPT} needs {otherwise}Discrete, MultiDiscrete or MultiBinary actions, not {space}")
    if not isinstance(space, gym.spaces.Discrete) and count_actions(space) > 100_000:
        raise ValueError(f"{space} has over 100,000 combinations; ppo.py chooses each part on its own")


def count_actions(space: Any) -> int:
    return math.prod(choices(space).tolist())


def to_discrete_action(space: Any, action: int) -> Any:
    """The algorithm numbers the combinations from 0."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + action
    parts = np.reshape(np.unravel_index(action, choices(space)), space.shape)
    return (parts + getattr(space, "start", 0)).astype(space.dtype)


# ---- Discrete actions only


def check_actions(space: gym.Space) -> None:
    check_discrete(space)


to_env_action = to_discrete_action

# ---- Registered envs, Atari and MinAtar


def make_registered(args: Args) -> gym.Env:
    if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        from_extra("minatar", "minatar.gym").register_envs()
    make: Any = make_atari if args.atari_preprocessing else gym.make
    return make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs)  # CheckedEnv does that job


def from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ValueError(f'it needs the {extra} extra: in the plainrl folder, pip install ".[{extra}]"') from None


def is_atari(env_id: str) -> bool:
    maker = str(gym.registry[env_id].entry_point) if env_id in gym.registry else env_id
    return "ALE/" in env_id or "NoFrameskip" in env_id or maker.startswith("ale_py")


def make_atari(env_id: str, max_episode_steps: int = 27_000, **kwargs: Any) -> gym.Env:
    """Up to 30 no-ops, 4 emulator frames a step, 84x84 grey, the last 4 stacked, and at most half an hour a game."""
    ale = from_extra("atari", "ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    from_extra("atari", "cv2").setNumThreads(1)
    kwargs.setdefault("frameskip", 1)  # v5 would skip 4 frames by itself, making 16
    env = gym.make(env_id, **kwargs)
    can_wait = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"  # Backgammon cannot
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30 if can_wait else 0)
    env = gym.wrappers.FrameStackObservation(Serve(env), 4)
    env.metadata = env.metadata | {"render_fps": 15}
    return env if max_episode_steps == -1 else gym.wrappers.TimeLimit(env, max_episode_steps)


class Serve(gym.Wrapper):
    """Presses FIRE as each life begins, since some games wait for it for ever. Sets info["life_lost"]."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        obs, info = super().reset(seed=seed, options=options)
        self.can_fire = self.get_wrapper_attr("get_action_meanings")()[1] == "FIRE"
        self.lives, self.serving = info["lives"], self.can_fire
        if self.serving:
            obs, *_, info = self.step(1)
        return obs, info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = super().step(1 if self.serving else action)
        lost, self.lives = info["lives"] < self.lives, info["lives"]
        self.serving = lost and self.can_fire
        return obs, reward, terminated, truncated, info | {"life_lost": lost}


def atari_by_name(settings: dict[str, Any]) -> bool:
    """Whether a run that does not record --atari-preprocessing had it."""
    return "ALE/" in settings["env_id"] or "NoFrameskip" in settings["env_id"]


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


# ---- Messages

Arrays = dict[str, np.ndarray]
TESTER_PATIENCE = 300  # seconds without a sign of life
PARSING = threading.Lock()  # np.load reads headers with `ast`, which some Pythons cannot do on two threads at once


class Lost(Exception):
    """Another process has died, or has been silent for too long."""


def send(rank: int, arrays: Arrays) -> None:
    """Named arrays, in NumPy's own file format: first the length, then the bytes."""
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    for tensor in (torch.tensor([file.getbuffer().nbytes]), torch.frombuffer(file.getbuffer(), dtype=torch.uint8)):
        complete(dist.isend, tensor, rank)


def receive(rank: int) -> Arrays:
    complete(dist.irecv, length := torch.zeros(1, dtype=torch.int64), rank)
    complete(dist.irecv, content := torch.empty(int(length), dtype=torch.uint8), rank)
    with PARSING:
        return dict(np.load(io.BytesIO(content.numpy().data), allow_pickle=False))


def complete(transfer: Callable, tensor: Tensor, rank: int) -> None:
    try:
        transfer(tensor, rank).wait(timedelta(days=20) if rank == LEARNER else timedelta(minutes=30))
    except RuntimeError as error:
        raise Lost(f"lost the process of rank {rank}") from error


def ask(rank: int, job: Arrays, on_sign_of_life: Callable[[], None] = lambda: None) -> Arrays:
    """Give a worker a job and wait for its answer. The learner does this on a thread, and goes on learning."""
    send(rank, job)
    while "alive" in (answer := receive(rank)):
        on_sign_of_life()
    for name, kind in {"error": FloatingPointError, "bad_env": BadEnv, "refusal": Refusal}.items():
        if name in answer:
            raise kind(answer[name].item())
    return answer


def weights_of(q: QNetwork) -> Arrays:
    buffers = {f"buffer/{name}": buffer.cpu().numpy().copy() for name, buffer in q.named_buffers()}
    return {"weights": parameters_to_vector(q.parameters()).detach().cpu().numpy()} | buffers


def load_weights(q: QNetwork, job: Arrays) -> None:
    vector_to_parameters(torch.from_numpy(job["weights"]).to(next(q.parameters()).device), q.parameters())
    for name, buffer in q.named_buffers():
        buffer.copy_(torch.from_numpy(job[f"buffer/{name}"]))


# ---- A worker


def rollouts(
    q: QNetwork,
    envs: list[Any],
    epsilon: float,
    rng: np.random.Generator,
    args: Args,
    scales: RewardScale | None = None,
) -> Iterator[Arrays]:
    """An actor's rollouts, each with its count of steps and the returns of the episodes that ended in it."""
    ended: list[tuple[float, float | None]] = []
    checked = [env if isinstance(env, CheckedEnv) else CheckedEnv(env, math.inf, None) for env in envs]
    plain = [PlainEnv(env, rng, lambda *episode: ended.append(episode)) for env in checked]
    steps = math.ceil(args.rollout_steps / len(envs)) * len(envs)
    for rows in play(q.eval(), plain, epsilon, scales or RewardScale(False), args):
        returns, successes = np.array(ended, float).reshape(-1, 2).T  # a success that is not told of is NaN
        ended.clear()
        told = {"successes": successes} if np.isfinite(successes).any() else {}
        yield rows | {"steps": np.array(steps), "returns": returns} | told


def work(rank: int, env_fn: EnvFn | None = None) -> None:
    """A worker's life: learn the settings, then answer jobs until an empty one comes."""
    settings = receive(LEARNER)
    args = Args(**from_json(settings["args"].item()))
    rng = np.random.default_rng([args.seed, rank, int(settings["steps"])])  # new episodes after each resume too
    seed_globals(int(rng.integers(2**31)))
    torch.set_num_threads(1)
    NOTICES.update([CUT_SHORT, IGNORED_MASK] if rank != FIRST_ACTOR else [])
    with ExitStack() as closing:
        try:
            answer = as_tester(args, env_fn) if rank == TESTER else as_actor(rank, args, env_fn, rng, closing)
        except Refusal as refusal:
            advice = f"That was in the process of rank {rank}. {SECOND_ENV}, and --num-actors 1"
            send(LEARNER, {"refusal": np.array(f"{refusal}\n{advice}")})
        else:
            send(LEARNER, {})
        while job := receive(LEARNER):
            try:
                reply = answer(job)
            except FloatingPointError as error:
                reply = {"error": np.array(str(error))}
            except Refusal as refusal:
                reply = {"bad_env" if isinstance(refusal, BadEnv) else "refusal": np.array(str(refusal))}
            except Exception as error:
                if FROM_ENV not in getattr(error, "__notes__", ()):
                    raise
                reply = {"refusal": np.array(f"error: the env raised {describe(error)}")}
            send(LEARNER, reply)


def as_actor(
    rank: int, args: Args, env_fn: EnvFn | None, rng: np.random.Generator, closing: ExitStack
) -> Callable[[Arrays], Arrays]:
    envs = [closing.enter_context(make_env(args, env_fn, training=True)) for _ in range(args.num_envs)]
    q = QNetwork(args, envs[0])
    scales = RewardScale(args.normalize_rewards)
    acting = rollouts(q, envs, actor_epsilon(rank - FIRST_ACTOR, args), rng, args, scales)

    def answer(job: Arrays) -> Arrays:
        load_weights(q, job)
        scales.sums.copy_(torch.from_numpy(job["reward_sums"]))
        return next(acting) | {"reward_sums": scales.sums.numpy() - job["reward_sums"]}

    return answer


def as_tester(args: Args, env_fn: EnvFn | None) -> Callable[[Arrays], Arrays]:
    if args.eval_episodes:  # as a trial
        make_env(args, env_fn).close()
    said = time.monotonic()

    def show_life() -> None:
        nonlocal said
        if time.monotonic() > said + 1:
            send(LEARNER, {"alive": np.array(True)})
            said = time.monotonic()

    def answer(job: Arrays) -> Arrays:
        env = make_env(args, env_fn)
        load_weights(q := QNetwork(args, env), job)
        policy = Interruptible(make_policy(q, env, "cpu", args.eval_epsilon), show_life)
        return {"returns": np.array(evaluate(policy, env, args.eval_episodes)), "successes": np.array(env.successes)}

    return answer


def own_rank(args: Args) -> int:
    if sys.platform == "win32":
        raise Refusal(f"error: {SCRIPT} does not run on Windows, whose processes it cannot end as a group; try WSL")
    if dist.is_torchelastic_launched():
        if args.run_dir is None:
            raise Refusal("error: under torchrun give --run-dir, so that a restart finds the run")
        if int(os.environ["WORLD_SIZE"]) <= FIRST_ACTOR:
            raise Refusal(f"error: torchrun must start at least 3 processes, not {os.environ['WORLD_SIZE']}")
    return int(os.environ["RANK"]) if dist.is_torchelastic_launched() or "APEX_RENDEZVOUS" in os.environ else LEARNER


def join_and_work(rank: int, env_fn: EnvFn | None = None) -> dict[str, Any]:
    if rendezvous := os.environ.get("APEX_RENDEZVOUS"):
        if (pickled := Path(rendezvous.removeprefix("file://")).with_name("env_fn")).exists():
            with refusing("a worker cannot unpickle env_fn"):  # from the learner's private folder, not the network
                env_fn = pickle.loads(pickled.read_bytes())
        threading.Thread(target=end_with_learner, daemon=True).start()
        print("started", flush=True)
        os.dup2(2, 1)  # nobody reads that pipe again
    meet(rendezvous or "env://", rank, int(os.environ["WORLD_SIZE"]))
    try:
        work(rank, env_fn)
    except (Lost, KeyboardInterrupt):
        sys.exit(1)  # the learner says why
    dist.destroy_process_group()
    return {}


def end_with_learner() -> None:
    os.read(0, 1)  # stdin ends when the learner does, even if it is killed
    kill_group(os.getpid())


# ---- The learner's side


class Learner(Training):
    """A `Training` whose steps and evaluations are made by other processes."""

    pool: ThreadPoolExecutor  # a thread for talking to each worker

    def __init__(self, args: Args, env_fn: EnvFn | None = None, on_eval: OnEval | None = None) -> None:
        if dist.is_torchelastic_launched() and int(os.environ["TORCHELASTIC_RESTART_COUNT"]):
            args = replace(args, resume=args.resume or (cast(Path, args.run_dir) / "config.json").exists())
        super().__init__(args, env_fn, on_eval)
        if dist.is_torchelastic_launched():
            self.args.num_actors = int(os.environ["WORLD_SIZE"]) - FIRST_ACTOR
        with borrowed_globals(), make_env(self.args, env_fn) as self.env:  # only for its spaces
            args = with_defaults(self.args, self.env)
        self.args = replace(args, **values_of(args))
        if args.clip_rewards:
            notice("note: Q learns from rewards clipped to -1..1, and scores stay raw")
        self.idle = list(range(FIRST_ACTOR, FIRST_ACTOR + args.num_actors))
        self.acting: dict[Future, int] = {}
        self.pending: Future | None = None  # the tester's answer
        self.tested: QNetwork | None = None  # what it was last given
        self.tested_at = (0, 0.0)  # the steps and seconds of that
        self.heard_at = 0.0

    def send_idle_actors(self) -> None:
        if self.idle:
            job = weights_of(self.parts["model"]) | {"reward_sums": self.parts["scales"].sums.numpy().copy()}
            self.acting |= {self.pool.submit(ask, rank, job): rank for rank in self.idle}
            self.idle = []

    def arrivals(self, waiting: bool) -> list[Arrays]:
        """The transitions of the rollouts that have come in. Their steps and episodes are counted here."""
        arrived = wait(self.acting, timeout=1 if waiting else 0, return_when=FIRST_COMPLETED).done
        answers = [future.result() for future in arrived]
        self.idle += [self.acting.pop(future) for future in arrived]
        self.advance(sum(int(answer.pop("steps")) for answer in answers))
        for answer in answers:
            self.parts["scales"].sums += torch.from_numpy(answer.pop("reward_sums"))
            returns = answer.pop("returns")
            for total, success in zip(returns.tolist(), answer.pop("successes", returns * np.nan), strict=True):
                self.end_episode(total, None if np.isnan(success) else success)
        return [answer for answer in answers if answer]

    def loop(self) -> Iterator[int]:
        """The tester has to finish before its next job, or a checkpoint."""
        self.episode_ended = True  # the actors' episodes are never saved, so no moment is better than another
        while not self.finished():
            yield self.steps
            self.log_learning()
            evaluating = self.due(self.args.eval_every) and not self.finished()
            saving = self.save_due() and not self.finished()
            self.hear(waiting=bool(evaluating or saving or self.signal))
            if evaluating and not self.solved():
                self.test()
                self.hear(waiting=saving)
            if self.signal and not self.finished():
                raise Stopped(self.signal)
            if saving and not self.finished():
                self.if_possible(self.save)
        if not (self.solved() or self.scored()):
            self.save()  # before the evaluation, which may fail
            self.hear(waiting=True)
        if not (self.solved() or self.scored()):
            self.test()
            self.hear(waiting=True)
        if self.tested:  # learning has gone on since: keep the weights that earned the score
            self.parts["model"].load_state_dict(self.tested.state_dict())
            self.save()

    def test(self) -> None:
        self.tested = copy.deepcopy(self.parts["model"])
        self.tested_at = self.steps, self.seconds()
        self.take_sign_of_life()
        if self.args.eval_episodes:
            self.pending = self.pool.submit(ask, TESTER, weights_of(self.parts["model"]), self.take_sign_of_life)
        else:
            self.record(*self.tested_at, *self.recent_scores())
            self.follow_up(self.parts)

    def take_sign_of_life(self) -> None:
        self.heard_at = time.monotonic()

    def hear(self, waiting: bool) -> None:
        """Take the tester's answer if it has come. The clock stops while waiting for it."""
        while self.pending and not self.pending.done():
            if time.monotonic() > self.heard_at + TESTER_PATIENCE:
                raise Lost(f"the tester, rank {TESTER}, has been silent for {TESTER_PATIENCE} seconds")
            if not waiting:
                return
            self.check_deadline()
            with self.clock_stopped():
                wait([self.pending], timeout=0.2)
        if self.pending:
            hear_tester(self, self.pending, *self.tested_at)
            self.pending = None
            self.follow_up(self.parts | {"model": self.tested})


def hear_tester(run: Run, test: Future, steps: int, seconds: float) -> None:
    with run.clock_stopped():
        answer = test.result()
        run.record(steps, seconds, answer["returns"].tolist(), answer.get("successes", ()))


@contextmanager
def workers(args: Args, run: Any) -> Iterator[ThreadPoolExecutor]:
    """Meet the workers, starting them if torchrun has not, and give a thread for talking to each."""
    size = FIRST_ACTOR + args.num_actors
    with ExitStack() as closing:  # which unwinds from last to first: processes, threads, the group, its folder
        folder = Path(closing.enter_context(tempfile.TemporaryDirectory()))
        meeting = f"file://{folder}/meet"  # a file opens no port
        if run.env_fn and not dist.is_torchelastic_launched():
            with refusing("env_fn must be pickled for the workers, and cannot be"):
                (folder / "env_fn").write_bytes(pickle.dumps(gym.vector.utils.CloudpickleWrapper(run.env_fn)))
        closing.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        run.pool = pool = closing.enter_context(ThreadPoolExecutor(size))
        try:
            children = [] if dist.is_torchelastic_launched() else start_workers(meeting, size, closing)
            meet(meeting if children else "env://", LEARNER, size)
            settings = {"args": np.array(json.dumps(settings_of(args))), "steps": np.array(run.steps)}
            list(pool.map(ask, range(FIRST_ACTOR, size), [settings] * size))
            ask(TESTER, settings)  # last, so that its trial env is opened beside the actors'
            run.started = time.perf_counter() - run.result["seconds"]
            yield pool
            pool.shutdown()  # once the jobs in flight are done
            for rank in range(1, size):
                send(rank, {})
            for child in children:
                child.wait()
        except Lost as error:
            raise Refusal(f"error: step {run.steps}: {error}; --resume goes on from the last checkpoint") from error


def start_workers(rendezvous: str, size: int, closing: ExitStack) -> list[subprocess.Popen]:
    """Run this file once more for each rank, out of reach of the terminal's Ctrl-C."""
    shared = {"APEX_RENDEZVOUS": rendezvous, "WORLD_SIZE": str(size), "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    children = []
    for rank in range(1, size):
        child = subprocess.Popen([sys.executable, __file__], env=os.environ | shared | {"RANK": str(rank)}, **pipes)
        children.append(closing.enter_context(child))
        closing.callback(kill_group, child.pid)
    if not all(child.stdout and child.stdout.readline() for child in children):  # `meet` would wait for the dead
        raise Lost("a worker did not start")
    return children


def kill_group(worker: int) -> None:
    """End a worker, and any process that its envs started."""
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)


def meet(rendezvous: str, rank: int, size: int) -> None:
    with ExitStack() as back:
        if rendezvous != "env://":
            if "GLOO_SOCKET_IFNAME" in os.environ:
                back.callback(os.environ.update, GLOO_SOCKET_IFNAME=os.environ["GLOO_SOCKET_IFNAME"])
            back.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)


if __name__ == "__main__":
    Args.__annotations__ = get_type_hints(Args, globals(), include_extras=True)  # tyro cannot, under cProfile
    train(tyro.cli(Args))
