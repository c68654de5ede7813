# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
"""Bootstrapped DQN with prioritized experience replay: exploration that holds a course for a whole episode.

    python algos/bootstrapped_dqn.py --env-id CartPole-v1

How it differs from dqn_per.py: there are K Q heads on one trunk, and they disagree where data is scarce. Each
episode follows one head greedily, so it can travel far on a hunch, where epsilon-greedy would dither. Evaluation
takes a vote of the heads. Images go through convolutions, and Atari games are prepared as in dqn_per_atari.py.

With z = trunk(s), a fixed random network P, and a mask m_k drawn once for each row and head:

    Q_k(s, a) = head_k(z)[a] + prior_scale * P_k(s, a)
    y_k       = r + discount * Q_k'(s', argmax_a Q_k(s', a))
    head k    minimises the mean of w * m_k * loss(Q_k(s, a) - y_k); the trunk gets 1/K of the heads' gradients
    priority  comes from the mean of |Q_k(s, a) - y_k| over the heads that have the row
    model     if --model-coef is above 0, it and the trunk minimise the mean of w * (model(z, a) - trunk'(s'))^2

Bootstrapped DQN: Osband et al. 2016, arXiv:1602.04621. Random priors: Osband et al. 2018, arXiv:1806.03335.
Unlike the papers: Adam, PER, LayerNorm and the latent model. With --n-step n the model looks n steps ahead.
--resume is exact on a CPU with one env, if a seeded reset determines it. Otherwise the episodes in flight restart.
"""

import copy
import importlib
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
from contextlib import ExitStack, contextmanager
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
    """Bootstrapped DQN with prioritized experience replay. Counts of steps are summed over envs, and accept 1e6."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 100k, or with --resume the run's own
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # episodes in each evaluation, greedy but for --eval-epsilon
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting its settings; only --total-timesteps can be raised
    checkpoint_every: Count = 100_000  # save at the first episode end after each this many steps
    device: str = "cpu"  # where the networks run, such as cuda
    threads: int = 1  # CPU threads for torch
    num_envs: int = 1  # envs stepped together, each following a head of its own

    hidden: tuple[int, ...] = (128,)  # layer sizes of the shared trunk, after any convolutions
    head_hidden: tuple[int, ...] = (64,)  # layer sizes of each head
    layer_norm: bool = True  # LayerNorm in the hidden layers, which keeps Q from running away
    num_heads: int = 10  # K
    mask_prob: float = 0.5  # the chance that a head learns from a row; 1 leaves them only their different starts
    prior_scale: float = 3.0  # size of the fixed random function added to each head; 0 is off
    model_coef: float = 0.0  # weight of the loss for predicting the next latent state; 0 is off

    clip_rewards: bool = False  # learn from rewards clipped to -1..1, as is usual for Atari
    life_loss: bool = True  # Atari: learn as if a lost life ended the episode
    gamma: float = 0.99  # discount per step
    n_step: int = 1  # rewards summed before the target bootstraps
    double: bool = True  # the online network chooses the next action, and the target network values it
    lr: float = 1e-3  # Adam's step size
    max_grad_norm: float = 10.0  # clip each optimizer's gradient to this norm; 0 is off
    target_every: Count = 20  # steps between moves of the target network
    tau: float = 1.0  # how far it moves: 1 is a copy; for soft updates try --target-every 1 --tau 0.005
    batch_size: int = 64  # rows in each update
    learning_starts: Count = 1_000  # steps of random actions before the first update
    train_every: Count = 4  # steps between rounds of updates
    updates_per_train: int = 1  # updates in each round

    epsilon_start: float = 0.0  # the chance of a random action at first; the heads explore without any
    epsilon_end: float = 0.0  # and in the end
    epsilon_steps: Count = 10_000  # steps from one to the other
    eval_epsilon: float | None = None  # that chance in evaluation; None is 0.001 on Atari, otherwise 0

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
            "batch_size train_every updates_per_train num_envs target_every epsilon_steps": (1, 1e15),
            "buffer_size anneal_steps resort_every head_hidden num_heads": (1, 1e15),
            "seed learning_starts max_grad_norm priority_eps prior_scale model_coef": (0, 1e15),
            "lr min_priority": (1e-15, 1e15),
            "mask_prob": (1e-15, 1),
            "gamma tau epsilon_start epsilon_end eval_epsilon alpha beta": (0, 1),
            "stop_at_return": (-math.inf, math.inf),
        }
        for names, (low, high) in ranges.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not all(low <= x <= high for x in np.ravel(value)):
                    raise ValueError(f"--{name.replace('_', '-')} {value} must be from {low:g} to {high:g}")
                if isinstance(value, np.generic):  # as from np.arange: neither JSON nor a safe load takes it
                    setattr(self, name, value.item())
        if not self.resume:
            self.total_timesteps = self.total_timesteps or 100_000
        self.anneal_steps = self.anneal_steps or self.total_timesteps
        self.alpha = DEFAULT_ALPHA[self.replay] if self.alpha is None else self.alpha
        self.beta = DEFAULT_BETA[self.replay] if self.beta is None else self.beta
        self.eval_epsilon = 0.001 * is_atari(self.env_id) if self.eval_epsilon is None else self.eval_epsilon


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


class Ensemble(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.actions, self.prior_scale = count_actions(env.action_space), args.prior_scale
        self.trunk = Trunk(env.observation_space, args.hidden, args.layer_norm)
        sizes = [self.trunk.size, *args.head_hidden, self.actions]
        self.heads = Heads(args.num_heads, sizes, args.layer_norm)
        if args.prior_scale:  # never trained: the heads must cancel it, and can do so only where they have data
            trunk = Trunk(env.observation_space, args.hidden, args.layer_norm)
            self.prior = nn.Sequential(trunk, Heads(args.num_heads, sizes, args.layer_norm)).requires_grad_(False)
        if args.model_coef:
            self.model = Heads(1, [sizes[0] + self.actions, *args.head_hidden, sizes[0]], args.layer_norm)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Q_k(s, a) of shape (K, batch, actions), and the latent state z."""
        latent = self.trunk(obs)
        values = self.heads(scale_gradient(latent, 1 / self.heads.count))
        if self.prior_scale:
            values = values + self.prior_scale * self.prior(obs)
        return values, latent


# ---- The algorithm


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """The value of x, through which only `scale` times the gradient flows back."""
    return x.detach().lerp(x, scale) if x.requires_grad else x


def as_learned(reward: float, terminated: bool, info: dict[str, Any], args: Args) -> tuple[float, bool]:
    """The reward and the ending that go into the replay. The game plays on, and its score stays raw."""
    life_lost = args.life_loss and info.get("life_lost", False)
    reward = min(1.0, max(-1.0, reward)) if args.clip_rewards else reward
    return reward, terminated or life_lost


def td_target(reward: Tensor, discount: Tensor, choosing: Tensor, valuing: Tensor) -> Tensor:
    """y_k = r + discount * valuing_k[argmax choosing_k], those two being next values of shape (K, batch, actions).

    Each head bootstraps from its own target. That carries its hunch about a far state back to the start.
    """
    return reward + discount * valuing.gather(2, choosing.argmax(dim=2, keepdim=True)).squeeze(2)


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


def ensemble_loss(q: Ensemble, target_q: Ensemble, rows: dict[str, Tensor], args: Args) -> tuple[dict, Tensor]:
    """The losses by their names in the log, and each row's error for its priority."""
    with torch.no_grad():
        valuing, next_latent = target_q(rows["next_obs"])
        choosing = q(rows["next_obs"])[0] if args.double else valuing
        target = td_target(rows["reward"], rows["discount"], choosing, valuing)
    all_values, latent = q(rows["obs"])
    action, mask = F.one_hot(rows["action"], q.actions).float(), rows["mask"].T  # (batch, actions) and (K, batch)
    values = (all_values * action).sum(dim=2)
    losses = {"loss/critic": td_loss(values, target, rows["weights"] * mask, args.loss, args.min_priority).sum()}
    if args.model_coef:  # aiming at the lagging trunk keeps z from collapsing into an easily predicted constant
        misses = (q.model(torch.cat([latent, action], dim=1))[0] - next_latent).square().mean(dim=1)
        losses["loss/model"] = args.model_coef * (rows["weights"] * misses).mean()
    return losses, ((values.detach() - target).abs() * mask).sum(dim=0) / mask.sum(dim=0).clamp(min=1)


def vote(values: np.ndarray) -> int:
    """The action that most heads prefer, from values (K, actions). The higher mean value settles a tie."""
    votes = np.bincount(values.argmax(axis=1), minlength=values.shape[1])
    return int(np.where(votes == votes.max(), values.mean(axis=0), -np.inf).argmax())


def disagreement(values: np.ndarray) -> dict[str, float]:
    """From values (K, batch, actions): their spread over heads, and the share of heads that the vote overrules."""
    winners = [vote(state) for state in values.swapaxes(0, 1)]
    return {"heads/spread": values.std(axis=0).mean(), "heads/disagreement": (values.argmax(axis=2) != winners).mean()}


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


def epsilon_at(steps: int, args: Args) -> float:
    return args.epsilon_start + (args.epsilon_end - args.epsilon_start) * min(1.0, steps / args.epsilon_steps)


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Ties are broken at random: `argmax` would give the first action every time that values are equal."""
    if rng.random() < epsilon:
        return int(rng.integers(len(values)))
    best = (values == values[values.argmax()]).nonzero()[0]
    return int(best[0] if len(best) == 1 else rng.choice(best))


def head_values(q: Ensemble, obs: np.ndarray, device: str) -> np.ndarray:
    with torch.inference_mode():
        return finite(q(torch.from_numpy(obs).to(device))[0].cpu().numpy(), "a Q value")


def make_policy(q: Ensemble, env: gym.Env, device: str, epsilon: float | None) -> Callable[[Any], Any]:
    """From the env's observation to the env's action. Its few random actions, which break loops, have a fixed seed."""
    seen, taken, rng = env.observation_space, env.action_space, np.random.default_rng(0)

    def policy(obs: Any) -> Any:
        action = vote(head_values(q, to_input(seen, obs)[None], device)[:, 0])
        return to_env_action(taken, int(rng.integers(q.actions)) if rng.random() < (epsilon or 0) else action)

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
        q = Ensemble(args, env)
    load_checkpoint(Path(run_dir), model=q)
    return make_policy(q, env, "cpu", args.eval_epsilon)


# ---- Training


def train(args: Args) -> dict[str, Any]:
    args = resumed(args) if args.resume else args
    assert args.beta is not None and args.anneal_steps  # filled in by Args
    set_up_torch(args)
    rng, envs = np.random.default_rng(args.seed), [make_env(args) for _ in range(args.num_envs)]
    seen, taken = envs[0].observation_space, envs[0].action_space
    q = Ensemble(args, envs[0]).to(args.device)
    target_q = copy.deepcopy(q)
    online, targets = ([x for x in net.parameters() if x.requires_grad] for net in (q, target_q))
    adam = Adam(online, args.lr, fused=True)
    replay = make_replay_for(envs[0], args, rng)
    windows = [NStepWindow(args.n_step, args.gamma) for _ in envs]

    with ExitStack() as closing, Run(args, rng, model=q, target=target_q, adam=adam, replay=replay) as run:
        envs = [closing.enter_context(env) for env in envs]
        rewards: list[list[float]] = [[] for _ in envs]  # of each env's episode so far
        obs, following, losses = np.stack([blank_input(env) for env in envs]), [0] * len(envs), dict[str, Tensor]()
        while not run.finished():
            run.advance(args.num_envs)
            for i, env in enumerate(envs):
                if not rewards[i]:
                    obs[i], following[i] = reset(env, rng), int(rng.integers(args.num_heads))

            # Act in every env: at random to begin with, then by the episode's head.
            epsilon = 1.0 if run.steps <= args.learning_starts else epsilon_at(run.steps, args)
            values = head_values(q, obs, args.device)
            for i, env in enumerate(envs):
                action = epsilon_greedy(values[following[i], i], epsilon, rng)
                observed, reward, terminated, truncated, info = env.step(to_env_action(taken, action))
                next_obs, (clipped, ended) = to_input(seen, observed), as_learned(float(reward), terminated, info, args)
                windows[i].push(obs[i], action, clipped, next_obs, ended, truncated)
                obs[i] = next_obs
                rewards[i].append(float(reward))
                if terminated or truncated:
                    run.log({"train/return": sum(rewards[i])})
                    rewards[i] = []
                if windows[i].ready() and (not rewards[i] or run.due(args.train_every) or run.finished()):
                    mask = rng.random((windows[i].ready(), args.num_heads)) < args.mask_prob
                    replay.add(mask=mask, **windows[i].take())

            # Learn. One step of many envs can pass several periods, and each is owed its updates.
            if run.steps >= args.learning_starts and len(replay):
                beta = min(1.0, args.beta + (1 - args.beta) * run.steps / args.anneal_steps)
                for _ in range(run.due(args.train_every) * args.updates_per_train):
                    batch = replay.sample(args.batch_size, beta)
                    arrays = batch.data | {"weights": batch.weights}
                    rows = {name: torch.from_numpy(array).to(args.device) for name, array in arrays.items()}
                    losses, errors = ensemble_loss(q, target_q, rows, args)
                    descend(adam, torch.stack([*losses.values()]).sum(), args.max_grad_norm)
                    replay.update(batch.ids, errors.cpu().numpy())
                for _ in range(run.due(args.target_every)):
                    soft_update(targets, online, args.tau)

            # Log, evaluate and save.
            evaluating = bool(run.due(args.eval_every)) or run.finished()
            if losses and (evaluating or run.due(1000)):
                run.log({name: loss.item() for name, loss in losses.items()})
                run.log(disagreement(head_values(q, batch.data["obs"], args.device)))
                log_replay(run, replay, batch, histograms=evaluating)
            if evaluating:
                run.score(make_policy(q, envs[0], args.device, args.eval_epsilon))
            if run.finished() or (not all(rewards) and run.unsaved(args.checkpoint_every)):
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
