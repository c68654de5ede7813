# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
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
own envs, so name one of yours as my_module:MyEnv-v0.
"""

import copy
import importlib
import io
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import gymnasium as gym
import numpy as np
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

SCRIPT, CHECKPOINT_FORMAT = Path(__file__).stem, 1


def parsed(metavar: str, parse: Callable[[str], Any]) -> Any:
    """Has tyro read a flag's value with `parse`."""
    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(1, metavar, lambda words: parse(words[0]), lambda _: True, lambda value: [json.dumps(value)])


Count = Annotated[int, parsed("N", lambda text: int(f"{float(text):.15g}"))]  # takes 1e6, but not 1.5
Json = Annotated[dict[str, Any], parsed("JSON", json.loads)]
Arrays = dict[str, np.ndarray]
LEARNER, TESTER, FIRST_ACTOR = 0, 1, 2

# The settings that follow the observation: a vector, an image under 36 pixels a side, or one as large as Atari's.
BY_OBSERVATION: dict[str, tuple] = {
    "total_timesteps": (100_000, 500_000, 10_000_000),
    "eval_every": (10_000, 10_000, 250_000),
    "checkpoint_every": (100_000, 100_000, 500_000),
    "hidden": ((128, 128), (128,), (512,)),
    "lr": (5e-4, 5e-4, 2e-4),
    "target_every": (250, 1_000, 4_000),
    "batch_size": (128, 64, 32),
}


@dataclass
class Args:
    """Ape-X DQN. Counts of steps are summed over all the actors' envs, and accept 1e6.

    Three defaults in a row are for a vector, an image under 36 pixels a side, and a larger image.
    """

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the networks, the replay and each actor; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps; None is 100k, 500k or 10M, or with --resume the run's own
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs; torchrun needs one
    eval_every: Count | None = None  # steps between evaluations; None is 10k, 10k or 250k
    eval_episodes: int = 10  # episodes in each evaluation, greedy but for --eval-epsilon
    eval_epsilon: float | None = None  # the chance of a random action in them; None is 0.001 on Atari, otherwise 0
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting its settings; only --total-timesteps can be raised
    checkpoint_every: Count | None = None  # steps between checkpoints; None is 100k, 100k or 500k
    save_replay: bool = True  # in checkpoints; without it a resumed run first plays --learning-starts steps again
    device: str = "cpu"  # where the learner's networks run, such as cuda; the workers use the CPU
    threads: int = 1  # CPU threads for the learner's torch

    num_actors: int = 2  # actor processes; under torchrun it is the number of processes less two
    num_envs: int = 1  # envs that each actor steps together
    rollout_steps: Count = 100  # steps that an actor takes, over all its envs, before it reports
    epsilon_base: float = 0.4  # the first actor's chance of a random action
    epsilon_power: float = 7.0  # the last actor's is epsilon_base^(1 + this)

    hidden: tuple[int, ...] | None = None  # layer sizes, after any convolutions; None is 128 128, 128 or 512
    dueling: bool = True  # split Q into the state's value and each action's advantage
    layer_norm: bool = True  # LayerNorm in the hidden layers, which keeps Q from running away

    clip_rewards: bool = False  # learn from rewards clipped to -1..1, as is usual for Atari
    life_loss: bool = True  # Atari: learn as if a lost life ended the episode
    gamma: float = 0.99  # discount per step
    n_step: int = 3  # rewards summed before the target bootstraps
    double: bool = True  # the online network chooses the next action, and the target network values it
    lr: float | None = None  # Adam's step size; None is 5e-4, 5e-4 or 2e-4
    max_grad_norm: float = 10.0  # clip each optimizer's gradient to this norm; 0 is off
    target_every: Count | None = None  # steps between moves of the target network; None is 250, 1000 or 4000
    tau: float = 1.0  # how far it moves: 1 is a copy; for soft updates try --target-every 1 --tau 0.005
    batch_size: int | None = None  # rows in each update; None is 128, 64 or 32
    learning_starts: Count = 1_000  # steps before the first update
    train_every: Count = 4  # bounds the ratio of updates to steps: at most one round for each this many steps
    updates_per_train: int = 1  # updates in each round
    wait_for_learner: bool = True  # hold the actors back so that the learner keeps up with that ratio

    replay: Literal["uniform", "proportional", "rank", "lap"] = "proportional"  # how rows are drawn
    buffer_size: Count = 1_000_000  # rows kept
    alpha: float | None = None  # strength of prioritizing; None is 0.6 for proportional, 0.7 rank, 0.4 lap
    beta: float | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    anneal_steps: Count | None = None  # beta reaches 1 at this step; None is the run's first --total-timesteps
    loss: Literal["mse", "huber"] = "huber"  # of the TD errors
    priority_eps: float = 1e-6  # proportional: added to each |error|
    min_priority: float = 1.0  # lap: the floor under each |error|; also the Huber loss's threshold
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes checkpoint_every threads hidden n_step": (1, 1e15),
            "batch_size train_every updates_per_train num_envs target_every rollout_steps": (1, 1e15),
            "buffer_size anneal_steps resort_every num_actors": (1, 1e15),
            "seed learning_starts max_grad_norm priority_eps epsilon_power": (0, 1e15),
            "lr min_priority": (1e-15, 1e15),
            "gamma tau epsilon_base eval_epsilon alpha beta": (0, 1),
            "stop_at_return": (-math.inf, math.inf),
        }
        for names, (low, high) in ranges.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not all(low <= x <= high for x in np.ravel(value)):
                    raise ValueError(f"--{name.replace('_', '-')} {value} must be from {low:g} to {high:g}")
                if isinstance(value, np.generic):  # as from np.arange: neither JSON nor a safe load takes it
                    setattr(self, name, value.item())
        self.anneal_steps = self.anneal_steps or self.total_timesteps
        self.alpha = DEFAULT_ALPHA[self.replay] if self.alpha is None else self.alpha
        self.beta = DEFAULT_BETA[self.replay] if self.beta is None else self.beta
        self.eval_epsilon = 0.001 * is_atari(self.env_id) if self.eval_epsilon is None else self.eval_epsilon


def with_defaults(args: Args, env: gym.Env) -> Args:
    """Fill in the settings that were left to follow the env."""
    sides = blank_input(env).shape[1:]
    kind = 0 if not sides else 1 if min(sides) < 36 else 2
    defaults: dict[str, Any] = {name: values[kind] for name, values in BY_OBSERVATION.items()}
    return replace(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})


# ---- The environment


def make_env(args: Args) -> gym.Env:
    warnings.filterwarnings("ignore", ".*is out of date")
    if ":" in args.env_id and "" not in sys.path:
        sys.path.append("")  # look for the env's module in the working directory too
    with refusing(f"--env-id {args.env_id} --env-kwargs {json.dumps(args.env_kwargs)}"):
        if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
            from_extra("minatar", "minatar.gym").register_envs()
        env = (make_atari if is_atari(args.env_id) else gym.make)(args.env_id, **args.env_kwargs)
        if not env.observation_space.is_np_flattenable:
            raise ValueError(f"observations of {env.observation_space} do not fit in a vector")
        check_actions(env.action_space)
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, 10_000)
    return gym.wrappers.TransformReward(env, lambda reward: finite(np.asarray(reward, float).item(), "a reward"))


def from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ValueError(f'it needs the {extra} extra: in the plainrl folder, pip install ".[{extra}]"') from None


def is_atari(env_id: str) -> bool:
    return "ALE/" in env_id or "NoFrameskip" in env_id


def make_atari(env_id: str, max_episode_steps: int = 27_000, **kwargs: Any) -> gym.Env:
    """Up to 30 no-ops, 4 emulator frames a step, 84x84 grey, the last 4 stacked, and at most half an hour a game."""
    ale = from_extra("atari", "ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    from_extra("atari", "cv2").setNumThreads(1)
    kwargs.setdefault("frameskip", 1)  # v5 would skip 4 frames by itself, making 16
    env = gym.make(env_id, **kwargs)
    env = gym.wrappers.FrameStackObservation(Serve(gym.wrappers.AtariPreprocessing(env)), 4)
    env.metadata = env.metadata | {"render_fps": 15}
    return gym.wrappers.TimeLimit(env, max_episode_steps)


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
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete) or count_actions(space) > 100_000:
        raise ValueError(f"{SCRIPT} needs Discrete or MultiDiscrete actions, at most 100,000 in all, not {space}")


def count_actions(space: Any) -> int:
    return int(space.n) if isinstance(space, gym.spaces.Discrete) else math.prod(space.nvec.ravel().tolist())


def to_env_action(space: Any, action: int) -> Any:
    """The network and the replay number the joint actions from 0."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + action
    return (np.reshape(np.unravel_index(action, space.nvec.ravel()), space.shape) + space.start).astype(space.dtype)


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


class MLP(nn.Module):
    """Linear, then LayerNorm if asked for, then ReLU, for each hidden layer; and a linear head."""

    def __init__(self, sizes: list[int], layer_norm: bool, bf16: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.norms = nn.ModuleList(nn.LayerNorm(size) if layer_norm else nn.Identity() for size in sizes[1:-1])
        # Looked up once: at these sizes, calling each module can cost as much as its arithmetic.
        *self.hidden, self.head = [list[Tensor](layer.parameters()) for layer in self.layers]
        self.scales, self.bf16 = [list[Tensor](norm.parameters()) for norm in self.norms], bf16

    def forward(self, x: Tensor) -> Tensor:
        for depth, ((weight, bias), scale) in enumerate(zip(self.hidden, self.scales, strict=True)):
            # bfloat16 rounds 300 to the nearest 2, so it is kept from the inputs and outputs. Acting has no use for it.
            if self.bf16 and depth and not torch.is_inference_mode_enabled():
                x = F.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()).float()
            else:
                x = F.linear(x, weight, bias)
            x = (torch.layer_norm(x, x.shape[-1:], scale[0], scale[1]) if scale else x).relu_()
        return F.linear(x, *self.head)


class QNetwork(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.conv = ConvNet(env.observation_space) if is_image(env.observation_space) else None
        inputs = self.conv.size if self.conv else gym.spaces.flatdim(env.observation_space)
        sizes = [inputs, *(args.hidden or ()), count_actions(env.action_space) + args.dueling]
        self.net, self.dueling = MLP(sizes, args.layer_norm, bf16=False), args.dueling

    def forward(self, obs: Tensor) -> Tensor:
        output = self.net(self.conv(obs) if self.conv else obs)
        return dueling_q(output[..., :1], output[..., 1:]) if self.dueling else output  # V is the extra output


# ---- The algorithm


def as_learned(reward: float, terminated: bool, info: dict[str, Any], args: Args) -> tuple[float, bool]:
    """The reward and the ending that go into the replay. The game plays on, and its score stays raw."""
    life_lost = args.life_loss and info.get("life_lost", False)
    reward = min(1.0, max(-1.0, reward)) if args.clip_rewards else reward
    return reward, terminated or life_lost


def dueling_q(value: Tensor, advantages: Tensor) -> Tensor:
    """Q from V (batch, 1) and A (batch, actions). The mean is over a state's actions, never over the batch."""
    return value + advantages - advantages.mean(dim=-1, keepdim=True)


def td_target(reward: Tensor, discount: Tensor, choosing: Tensor, valuing: Tensor) -> Tensor:
    """y = r + discount * valuing[argmax choosing], those two being next values of shape (batch, actions).

    One network doing both would pick its own lucky errors, and overestimate. `discount` is gamma^k for
    a k-step transition and 0 past a terminal state. A time limit is not terminal: its value still counts.
    """
    return reward + discount * valuing.gather(1, choosing.argmax(dim=1, keepdim=True)).squeeze(1)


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


def q_loss(q: QNetwork, target_q: QNetwork, rows: dict[str, Tensor], args: Args) -> tuple[Tensor, Tensor]:
    """The loss, and each row's error for its priority."""
    with torch.no_grad():
        valuing = target_q(rows["next_obs"])
        choosing = q(rows["next_obs"]) if args.double else valuing
        target = td_target(rows["reward"], rows["discount"], choosing, valuing)
    values = q(rows["obs"]).gather(1, rows["action"][:, None]).squeeze(1)
    return td_loss(values, target, rows["weights"], args.loss, args.min_priority), values.detach() - target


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


def actor_epsilon(actor: int, args: Args) -> float:
    """The ladder: some actors explore boldly, and others hardly at all."""
    return args.epsilon_base ** (1 + args.epsilon_power * actor / max(1, args.num_actors - 1))


def target_moves(updates: int, args: Args) -> int:
    """How often the target has moved by now. Steps arrive in bursts, so they count as they are learned from."""
    return updates * args.train_every // (args.updates_per_train * (args.target_every or 1))


@torch.no_grad()
def first_errors(q: QNetwork, arrays: Arrays) -> np.ndarray:
    """TD errors by an actor's own network. At the top priority, the flood of new rows would crowd out all others."""
    rows = {name: torch.from_numpy(array) for name, array in arrays.items()}
    next_values, values = q(rows["next_obs"]), q(rows["obs"]).gather(1, rows["action"][:, None]).squeeze(1)
    return finite((values - td_target(rows["reward"], rows["discount"], next_values, next_values)).numpy(), "an error")


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random: `argmax` would give the first action every time that values are equal."""
    if rng.random() < epsilon:
        return int(rng.integers(len(values)))
    best = (values == values[values.argmax()]).nonzero()[0]
    return int(best[0] if len(best) == 1 else rng.choice(best))


def action_values(q: QNetwork, obs: np.ndarray, device: str) -> np.ndarray:
    with torch.inference_mode():
        return finite(q(torch.from_numpy(obs).to(device)).cpu().numpy(), "a Q value")


def make_policy(q: QNetwork, env: gym.Env, device: str, epsilon: float | None) -> Callable[[Any], Any]:
    """From the env's observation to the env's action. Its few random actions, which break loops, have a fixed seed."""
    seen, taken, rng = env.observation_space, env.action_space, np.random.default_rng(0)

    def policy(obs: Any) -> Any:
        values = action_values(q, to_input(seen, obs)[None], device)[0]
        return to_env_action(taken, epsilon_greedy(values, epsilon or 0.0, rng))

    return policy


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
    """A saved run's policy, from the env's observation to the env's action. For Atari the env is `make_env`'s."""
    args = load_args(Path(run_dir))
    with make_env(args) as env:
        q = QNetwork(args, env)
    load_checkpoint(Path(run_dir), model=q)
    return make_policy(q, env, "cpu", args.eval_epsilon)


# ---- Messages


class Lost(Exception):
    """Another process has died, or an actor has been silent for half an hour."""


def send(rank: int, arrays: Arrays) -> None:
    """Named arrays, in NumPy's own file format: first the length, then the bytes."""
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    for tensor in (torch.tensor([file.getbuffer().nbytes]), torch.frombuffer(file.getbuffer(), dtype=torch.uint8)):
        complete(dist.isend, tensor, rank)


def receive(rank: int) -> Arrays:
    complete(dist.irecv, length := torch.zeros(1, dtype=torch.int64), rank)
    complete(dist.irecv, content := torch.empty(int(length), dtype=torch.uint8), rank)
    return dict(np.load(io.BytesIO(content.numpy().data), allow_pickle=False))


def complete(transfer: Callable, tensor: Tensor, rank: int) -> None:
    try:
        transfer(tensor, rank).wait(timedelta(minutes=30) if rank >= FIRST_ACTOR else timedelta(days=20))
    except RuntimeError as error:
        raise Lost(f"lost the process of rank {rank}") from error


def ask(rank: int, job: Arrays) -> Arrays:
    """Give a worker a job and wait for its answer. The learner does this on a thread, and goes on learning."""
    send(rank, job)
    if "error" in (answer := receive(rank)):
        raise FloatingPointError(answer["error"].item())
    return answer


def weights_of(q: QNetwork) -> Arrays:
    return {"weights": parameters_to_vector(q.parameters()).detach().cpu().numpy()}


def load_weights(q: QNetwork, job: Arrays) -> None:
    vector_to_parameters(torch.from_numpy(job["weights"]).to(next(q.parameters()).device), q.parameters())


# ---- The workers


def rollouts(
    q: QNetwork, envs: list[gym.Env], epsilon: float, rng: np.random.Generator, args: Args
) -> Iterator[Arrays]:
    """An actor: transitions with their errors, and the returns of finished episodes, one rollout after another."""
    seen, taken = envs[0].observation_space, envs[0].action_space
    windows = [NStepWindow(args.n_step, args.gamma) for _ in envs]
    obs, totals = np.stack([reset(env, rng) for env in envs]), [0.0] * len(envs)
    while True:
        returns, rounds = [], math.ceil(args.rollout_steps / len(envs))
        for _ in range(rounds):
            for i, (env, values) in enumerate(zip(envs, action_values(q, obs, "cpu"), strict=True)):
                action = epsilon_greedy(values, epsilon, rng)
                observed, reward, terminated, truncated, info = env.step(to_env_action(taken, action))
                next_obs, (clipped, ended) = to_input(seen, observed), as_learned(float(reward), terminated, info, args)
                windows[i].push(obs[i], action, clipped, next_obs, ended, truncated)
                obs[i], totals[i] = next_obs, totals[i] + float(reward)
                if terminated or truncated:
                    returns.append(totals[i])
                    obs[i], totals[i] = reset(env, rng), 0.0
        rows: Arrays = {}
        if parts := [window.take() for window in windows if window.ready()]:
            rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            rows["errors"] = first_errors(q, rows)
        yield rows | {"steps": np.array(rounds * len(envs)), "returns": np.array(returns)}


def work(rank: int) -> None:
    """A worker's life: learn the settings, then answer jobs until an empty one comes."""
    settings = receive(LEARNER)
    args = Args(**json.loads(settings["args"].item()))
    rng = np.random.default_rng([args.seed, rank, int(settings["steps"])])  # new episodes after each resume too
    random.seed(seed := int(rng.integers(2**31)))  # for envs that draw from the global generators
    np.random.seed(seed)
    torch.set_num_threads(1)
    with ExitStack() as closing:
        envs = [closing.enter_context(make_env(args)) for _ in range(1 if rank == TESTER else args.num_envs)]
        q = QNetwork(args, envs[0])
        acting = rollouts(q, envs, actor_epsilon(max(0, rank - FIRST_ACTOR), args), rng, args)
        send(LEARNER, {})
        while job := receive(LEARNER):
            load_weights(q, job)
            try:
                if rank == TESTER:
                    policy = make_policy(q, envs[0], "cpu", args.eval_epsilon)
                    send(LEARNER, {"returns": np.array(evaluate(policy, make_env(args), args.eval_episodes))})
                else:
                    send(LEARNER, next(acting))
            except FloatingPointError as error:
                send(LEARNER, {"error": np.array(str(error))})


# ---- The learner


def train(args: Args) -> dict[str, Any]:
    if dist.is_torchelastic_launched():
        if args.run_dir is None:
            sys.exit("error: under torchrun give --run-dir, so that a restart finds the run")
        if int(os.environ["WORLD_SIZE"]) <= FIRST_ACTOR:
            sys.exit(f"error: torchrun must start at least 3 processes, not {os.environ['WORLD_SIZE']}")
        restarted = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) > 0 and Path(args.run_dir, "config.json").exists()
        args = replace(args, resume=args.resume or restarted)
    if (dist.is_torchelastic_launched() or "APEX_RENDEZVOUS" in os.environ) and int(os.environ["RANK"]) != LEARNER:
        return join_and_work(int(os.environ["RANK"]))

    args = resumed(args) if args.resume else args
    if dist.is_torchelastic_launched():
        args = replace(args, num_actors=int(os.environ["WORLD_SIZE"]) - FIRST_ACTOR)
    set_up_torch(args)
    with make_env(args) as env:
        args, rng = with_defaults(args, env), np.random.default_rng(args.seed)
        q, replay = QNetwork(args, env).to(args.device), make_replay_for(env, args, rng)
    assert args.lr and args.batch_size and args.eval_every and args.checkpoint_every  # filled in by with_defaults
    assert args.beta is not None and args.anneal_steps  # and by Args
    target_q = copy.deepcopy(q)
    online, targets = list(q.parameters()), list(target_q.parameters())
    adam = Adam(online, args.lr, eps=1e-5, fused=True)
    parts = {"target": target_q, "adam": adam} | ({"replay": replay} if args.save_replay else {})

    with Run(args, rng, model=q, **parts) as run, workers(args, run) as pool:
        idle, acting = list(range(FIRST_ACTOR, FIRST_ACTOR + args.num_actors)), dict[Future, int]()
        owed, made, losses = 0, 0, dict[str, float]()  # of the updates that the steps so far allow
        # The learner may fall behind by one rollout from each actor.
        leeway = args.num_actors * args.rollout_steps * args.updates_per_train / args.train_every
        learn_from = args.learning_starts + (0 if args.save_replay else run.steps)
        test: Future | None = None
        tested, tested_at = weights_of(q), (0, 0.0)  # what the tester was last given, and its steps and seconds
        while not run.finished():
            # Send idle actors off with fresh weights, unless the learner is too far behind.
            if idle and (owed <= leeway or not args.wait_for_learner):
                job = weights_of(q)
                acting, idle = acting | {pool.submit(ask, rank, job): rank for rank in idle}, []

            # Take in the rollouts that have arrived. Wait for one only if there is no learning to do.
            arrived = wait(acting, timeout=0 if owed else None, return_when=FIRST_COMPLETED).done
            rollouts_in = [future.result() for future in arrived]
            idle += [acting.pop(future) for future in arrived]
            run.advance(sum(int(rollout.pop("steps")) for rollout in rollouts_in))
            for rollout in rollouts_in:
                for episode_return in rollout.pop("returns"):
                    run.log({"train/return": episode_return})
                if rollout:
                    replay.add(**rollout)

            # Learn.
            if run.steps >= learn_from and len(replay):
                owed += run.due(args.train_every) * args.updates_per_train
            if owed:
                beta = min(1.0, args.beta + (1 - args.beta) * run.steps / args.anneal_steps)
                batch = replay.sample(args.batch_size, beta)
                arrays = batch.data | {"weights": batch.weights}
                rows = {name: torch.from_numpy(array).to(args.device) for name, array in arrays.items()}
                loss, errors = q_loss(q, target_q, rows, args)
                losses["loss/critic"] = descend(adam, loss, args.max_grad_norm)
                replay.update(batch.ids, errors.cpu().numpy())
                owed, made = owed - 1, made + 1
                for _ in range(target_moves(made, args) - target_moves(made - 1, args)):
                    soft_update(targets, online, args.tau)

            # Log, evaluate and save. The tester has to finish before its next job, or a checkpoint.
            evaluating, saving = bool(run.due(args.eval_every)) or run.finished(), run.unsaved(args.checkpoint_every)
            if losses and (evaluating or run.due(1000)):
                run.log(losses | {"replay/updates_owed": owed})
                log_replay(run, replay, batch, histograms=evaluating)
            if test and (test.done() or evaluating or saving):
                hear_tester(run, test, *tested_at)
                test = None
            if evaluating and not run.solved():
                tested, tested_at = weights_of(q), (run.steps, time.perf_counter() - run.started)
                test = pool.submit(ask, TESTER, tested)
                if saving or run.finished():
                    hear_tester(run, test, *tested_at)
                    test = None
            if run.finished():
                load_weights(q, tested)  # learning has gone on since: keep the weights that earned the score
            if saving or run.finished():
                run.save()
    return run.result


def hear_tester(run: "Run", test: Future, steps: int, seconds: float) -> None:
    """Wait for the tester's returns, with the clock stopped."""
    since = time.perf_counter()
    run.record(steps, seconds, test.result()["returns"].tolist())
    run.started += time.perf_counter() - since


# ---- Starting and stopping the processes


@contextmanager
def workers(args: Args, run: "Run") -> Iterator[ThreadPoolExecutor]:
    """Meet the workers, starting them if torchrun has not, and give a thread for talking to each."""
    size = FIRST_ACTOR + args.num_actors
    with ExitStack() as closing:  # which unwinds from last to first: processes, threads, the group, its folder
        meeting = f"file://{closing.enter_context(tempfile.TemporaryDirectory())}/meet"  # a file opens no port
        closing.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        pool = closing.enter_context(ThreadPoolExecutor(size))
        try:
            children = [] if dist.is_torchelastic_launched() else start_workers(meeting, size, closing)
            meet(meeting if children else "env://", LEARNER, size)
            settings = {"args": np.array(json.dumps(asdict(args), default=str)), "steps": np.array(run.steps)}
            list(pool.map(ask, range(1, size), [settings] * size))
            run.started = time.perf_counter() - run.result["seconds"]
            yield pool
            pool.shutdown()  # once the jobs in flight are done
            for rank in range(1, size):
                send(rank, {})
            for child in children:
                child.wait()
        except Lost as error:
            sys.exit(f"error: step {run.steps}: {error}; --resume goes on from the last checkpoint")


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
    if rendezvous != "env://":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)


def end_with_learner() -> None:
    os.read(0, 1)  # stdin ends when the learner does, even if it is killed
    kill_group(os.getpid())


def join_and_work(rank: int) -> dict[str, Any]:
    if rendezvous := os.environ.get("APEX_RENDEZVOUS"):
        threading.Thread(target=end_with_learner, daemon=True).start()
        print("started", flush=True)
        os.dup2(2, 1)  # nobody reads that pipe again
    meet(rendezvous or "env://", rank, int(os.environ["WORLD_SIZE"]))
    try:
        work(rank)
    except (Lost, KeyboardInterrupt):
        sys.exit(1)  # the learner says why
    dist.destroy_process_group()
    return {}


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

    def solved(self) -> bool:
        return self.args.stop_at_return is not None and self.result["eval_return"] >= self.args.stop_at_return

    def finished(self) -> bool:
        return self.solved() or self.steps >= self.total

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

    def record(self, steps: int, seconds: float, returns: list[float]) -> None:
        """Take the tester's scores for the weights of an earlier step."""
        mean = float(np.mean(returns))
        self.result |= {"steps": steps, "seconds": seconds, "eval_return": mean, "eval_returns": returns}
        self.result["curve"].append([steps, seconds, mean])
        self.writer.add_scalar("eval/return", mean, steps)
        self.writer.add_scalar("time/steps_per_second", steps / seconds, steps)
        with tqdm.external_write_mode():
            print(f"step {steps}  {seconds:.0f} s  eval return {mean:.1f}", flush=True)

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
