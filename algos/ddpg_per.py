# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "imageio", "mujoco>=4.2,<5", "numpy>=2", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1",
# ]
# ///
r"""DDPG with prioritized experience replay, for any bounded Box of actions.

    python algos/ddpg_per.py --env-id Walker2d-v4

The actor mu(s) picks an action and each critic Q_i(s, a) values it. For a batch of n-step transitions,
drawn by priority with importance weights w, and with ' marking a slowly following target network:

    y        = r + discount * min_i Q_i'(s', mu'(s') + noise)
    critics  minimise the mean of w * loss(Q_i(s, a) - y)
    actor    maximises the mean of Q_1(s, mu(s))
    priority comes from max_i |Q_i(s, a) - y|: the worse critic's error

The defaults add to DDPG: LAP replay with its Huber loss, n-step returns, normalised observations, LayerNorm
in the critics, a penalty on a saturated actor, and TD3's two critics, delayed actor and target noise.
They also update only every fourth step, with falling step sizes. Each of these has a flag.

Textbook DDPG:
    python algos/ddpg_per.py --n-step 1 --no-normalize-obs --no-layer-norm --saturation-penalty 0 --train-every 1 \
        --replay uniform --num-critics 1 --policy-delay 1 --target-noise 0 --hidden 400 300 --batch-size 64 \
        --actor-lr 1e-4 --final-lr-scale 1 --tau 0.001 --weight-decay 0.01 --noise ou --noise-sigma 0.2
TD3:
    python algos/ddpg_per.py --n-step 1 --no-normalize-obs --no-layer-norm --saturation-penalty 0 --train-every 1 \
        --replay uniform --target-noise 0.2 --actor-lr 3e-4 --critic-lr 3e-4 --final-lr-scale 1 --tau 0.005 \
        --noise-sigma 0.1 --learning-starts 25000
Classic DDPG+PER:
    python algos/ddpg_per.py --n-step 1 --no-normalize-obs --no-layer-norm --saturation-penalty 0 --train-every 1 \
        --replay rank --alpha 0.7 --beta 0.5 --resort-every 100 --loss mse --buffer-size 10000 --batch-size 32 \
        --num-critics 1 --policy-delay 1 --target-noise 0 --hidden 400 300 --actor-lr 1e-4 --critic-lr 1e-4 \
        --tau 0.01 --weight-decay 0.02 --max-grad-norm 5 --noise ou --noise-sigma 0.2 --noise-theta 0.15 \
        --final-lr-scale 1 --learning-starts 640

DDPG: Lillicrap et al. 2016, arXiv:1509.02971. TD3: Fujimoto et al. 2018, arXiv:1802.09477.
PER: Schaul et al. 2016, arXiv:1511.05952. LAP: Fujimoto et al. 2020, arXiv:2007.06049.
Unlike the DDPG paper, the action enters a critic at its first layer, there is no batch norm, and layers
start as PyTorch makes them. The n-step returns are not corrected for the policy having changed.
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
from common import DEFAULT_ALPHA, DEFAULT_BETA, Batch, NStepWindow, Replay

SCRIPT, CHECKPOINT_FORMAT = Path(__file__).stem, 1


def parsed(metavar: str, parse: Callable[[str], Any]) -> Any:
    """Has tyro read a flag's value with `parse`."""
    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(1, metavar, lambda words: parse(words[0]), lambda _: True, lambda value: [json.dumps(value)])


Count = Annotated[int, parsed("N", lambda text: int(f"{float(text):.15g}"))]  # takes 1e6, but not 1.5
Json = Annotated[dict[str, Any], parsed("JSON", json.loads)]


@dataclass
class Args:
    """DDPG with prioritized experience replay. Counts of steps accept 1e6."""

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for gym.make; max_episode_steps is 10000 if the env has none
    seed: int = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 200k, or with --resume the run's own
    run_dir: Path | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each evaluation
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    resume: bool = False  # go on with --run-dir, trusting its settings; only --total-timesteps can be raised
    checkpoint_every: Count = 50_000  # save at the first episode end after each this many steps
    device: str = "cpu"  # where the networks run, such as cuda
    threads: int = 1  # CPU threads for torch

    hidden: tuple[int, ...] = (256, 256)  # layer sizes of the actor and of each critic
    layer_norm: bool = True  # LayerNorm in the critics, which keeps Q from running away
    normalize_obs: bool = True  # standardise observations by their running mean and variance
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 for hidden layers of 256 up, on CPUs with it

    gamma: float = 0.99  # discount per step
    n_step: int = 3  # rewards summed before the target bootstraps
    actor_lr: float = 5e-4  # Adam's step size for the actor
    critic_lr: float = 1e-3  # Adam's step size for the critics
    final_lr_scale: float = 0.1  # the step sizes fall linearly to this fraction; 1 keeps them
    anneal_steps: Count | None = None  # when they get there, and beta to 1; None is the first --total-timesteps
    saturation_penalty: float = 0.1  # keeps the actor off the flat ends of its tanh; 0 is off
    weight_decay: float = 0.0  # L2 penalty on the critics, added to the gradient (not AdamW's kind)
    max_grad_norm: float = 0.0  # clip each optimizer's gradient to this norm; 0 is off
    tau: float = 0.02  # how far the targets move towards the networks at each actor update
    batch_size: int = 256  # rows in each update
    learning_starts: Count = 3_000  # steps of random actions before the first update
    pretrain_updates: Count = field(default=0, kw_only=True)  # extra updates on those steps, before the actor acts
    train_every: Count = 4  # steps between rounds of updates
    updates_per_train: int = 1  # updates in each round

    num_critics: int = 2  # the target takes the lowest value: 1 is DDPG, 2 is TD3
    policy_delay: int = 2  # critic updates per actor update; 1 is off
    target_noise: float = 0.1  # standard deviation of the noise on the target's action; 0 is off
    target_noise_clip: float = 0.5  # the limit of that noise

    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration noise; ou is Ornstein-Uhlenbeck
    noise_sigma: float = 0.2  # its scale, where each action runs from -1 to 1
    noise_theta: float = 0.15  # ou: how strongly the noise is pulled back to 0

    replay: Literal["uniform", "proportional", "rank", "lap"] = "lap"  # how rows are drawn
    buffer_size: Count = 1_000_000  # rows kept
    alpha: float | None = None  # strength of prioritizing; None is 0.6 for proportional, 0.7 rank, 0.4 lap
    beta: float | None = None  # first exponent of the importance weights; None is 0.4 for proportional, 0.5 rank
    loss: Literal["mse", "huber"] | None = None  # of the TD errors; None is huber for lap, otherwise mse
    priority_eps: float = 1e-6  # proportional: added to each |error|
    min_priority: float = 1.0  # lap: the floor under each |error|; also the Huber loss's threshold
    resort_every: Count | None = None  # rank: updates between sorts of the heap; None is one per 1000 rows
    weight_norm: Literal["batch", "replay"] = "batch"  # divide the weights by the largest in the batch or the replay

    def __post_init__(self) -> None:
        ranges = {
            "total_timesteps eval_every eval_episodes checkpoint_every threads hidden n_step": (1, 1e15),
            "batch_size train_every updates_per_train num_critics policy_delay": (1, 1e15),
            "buffer_size anneal_steps resort_every": (1, 1e15),
            "seed learning_starts pretrain_updates weight_decay max_grad_norm priority_eps": (0, 1e15),
            "target_noise target_noise_clip noise_sigma saturation_penalty": (0, 1e15),
            "actor_lr critic_lr min_priority": (1e-15, 1e15),
            "gamma tau final_lr_scale noise_theta alpha beta": (0, 1),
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


def reset(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """Each episode is seeded from the run's generator, so nothing of the env need be saved between episodes."""
    return to_vector(env.observation_space, env.reset(seed=int(rng.integers(2**31)))[0])


def check_actions(space: gym.Space) -> None:
    if not isinstance(space, gym.spaces.Box) or not np.all(space.high / 2 - space.low / 2 < 1e8):
        raise ValueError(f"{SCRIPT} needs a bounded Box of actions, not {space}")


def to_env_action(space: Any, action: np.ndarray) -> np.ndarray:
    """The networks and the replay see each action from -1 to 1. The env sees it inside its own box."""
    low, high = space.low.astype(float), space.high.astype(float)
    action = low + (finite(action, "an action").reshape(space.shape) + 1.0) / 2 * (high - low)
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(low, high), space.dtype)


# ---- The networks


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


def use_bf16(args: Args) -> bool:
    """Without the processor's own instructions bfloat16 is slower, and small layers do not repay the conversions."""
    native = args.device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return args.precision == "bf16" or (args.precision == "auto" and native and max(args.hidden, default=0) >= 256)


class Networks(nn.Module):
    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        inputs, actions = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        bf16 = use_bf16(args)
        self.actor = MLP([inputs, *args.hidden, actions], False, bf16)  # mu is the tanh of this
        self.critics = nn.ModuleList(
            MLP([inputs + actions, *args.hidden, 1], args.layer_norm, bf16) for _ in range(args.num_critics)
        )
        self.online = [*self.actor.parameters(), *self.critics.parameters()]
        self.target_actor, self.target_critics = copy.deepcopy(self.actor), copy.deepcopy(self.critics)
        self.targets = [*self.target_actor.parameters(), *self.target_critics.parameters()]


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


def annealed(final_scale: float, steps: int, anneal_steps: int) -> float:
    return 1 + (final_scale - 1) * min(1.0, steps / anneal_steps)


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


def critic_loss(nets: Networks, rows: dict[str, Tensor], args: Args) -> tuple[Tensor, Tensor]:
    """The critics' summed loss, and each row's error for its priority. rows["noise"] is standard normal."""
    with torch.no_grad():
        # Noise on the next action keeps the actor from exploiting a narrow, false peak in Q.
        noise = (args.target_noise * rows["noise"]).clamp(-args.target_noise_clip, args.target_noise_clip)
        next_action = (nets.target_actor(rows["next_obs"]).tanh() + noise).clamp(-1, 1)
        next_values = q_values(nets.target_critics, rows["next_obs"], next_action)
        target = td_target(rows["reward"], rows["discount"], next_values)
    values = q_values(nets.critics, rows["obs"], rows["action"])
    loss = td_loss(values, target, rows["weights"], args.loss, args.min_priority).sum()
    return loss, (values.detach() - target).abs().amax(dim=0)


def actor_loss(nets: Networks, obs: Tensor, saturation_penalty: float) -> Tensor:
    """-Q_1(s, mu(s)). The gradient flows through the critic's action input into the actor.

    Far out on the tanh that gradient vanishes, and an action pinned at its limit would stay there.
    So whatever goes into the tanh beyond +-1.5, an action of +-0.9, is penalised by its square.
    """
    unsquashed = nets.actor(obs)
    value = nets.critics[0](torch.cat([obs, unsquashed.tanh()], dim=-1)).mean()
    if not saturation_penalty:
        return -value
    return -value + F.softshrink(unsquashed, 1.5).square().sum(dim=-1).mean() * saturation_penalty


@torch.no_grad()
def soft_update(targets: Sequence[Tensor], online: Sequence[Tensor], tau: float) -> None:
    """target += tau * (online - target), for every parameter in one call."""
    torch._foreach_lerp_(list(targets), list(online), tau)


def act(nets: Networks, obs: np.ndarray, device: str) -> np.ndarray:
    with torch.inference_mode():
        return nets.actor(torch.from_numpy(obs).to(device)).tanh().cpu().numpy()


def make_policy(nets: Networks, normalizer: Normalizer, env: gym.Env, device: str) -> Callable[[Any], Any]:
    """From the env's observation to the env's action, without noise."""
    seen, taken = env.observation_space, env.action_space
    return lambda obs: to_env_action(taken, act(nets, normalizer(to_vector(seen, obs)), device))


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
        nets, normalizer = Networks(args, env), Normalizer(gym.spaces.flatdim(env.observation_space))
    load_checkpoint(Path(run_dir), model=nets, normalizer=normalizer)
    return make_policy(nets, normalizer, env, "cpu")


# ---- Training


def train(args: Args) -> dict[str, Any]:
    args = resumed(args) if args.resume else args
    assert args.beta is not None and args.anneal_steps  # filled in by Args
    set_up_torch(args)
    rng, env = np.random.default_rng(args.seed), make_env(args)
    inputs, actions = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
    nets, normalizer = Networks(args, env).to(args.device), Normalizer(inputs)
    actor_adam = Adam(nets.actor.parameters(), args.actor_lr, fused=True)
    critic_adam = Adam(nets.critics.parameters(), args.critic_lr, weight_decay=args.weight_decay, fused=True)
    replay = make_replay(args, rng, row_bytes=4 * (2 * inputs + actions + 2))
    window = NStepWindow(args.n_step, args.gamma)
    parts = {"normalizer": normalizer, "actor_adam": actor_adam, "critic_adam": critic_adam, "replay": replay}

    with env, Run(args, rng, model=nets, **parts) as run:
        done, losses = True, {}
        while not run.finished():
            run.advance(1)
            if done:
                obs, noise, rewards = reset(env, rng), np.zeros(actions), list[float]()

            # Act: at random to begin with, then by the actor with noise.
            if args.normalize_obs:
                normalizer.observe(obs[None])
            if run.steps <= args.learning_starts:
                action = rng.uniform(-1, 1, actions).astype(np.float32)
            else:
                noise = next_noise(noise, args.noise_theta if args.noise == "ou" else 1.0, args.noise_sigma, rng)
                action = (act(nets, normalizer(obs), args.device) + noise).clip(-1, 1).astype(np.float32)
            if not rewards:  # note what the critics expect of this episode, to log beside what it brings
                first = [torch.from_numpy(x).to(args.device) for x in (normalizer(obs), action)]
                predicted = q_values(nets.critics, *first).min().item()
            observed, reward, terminated, truncated, _ = env.step(to_env_action(env.action_space, action))
            next_obs = to_vector(env.observation_space, observed)
            # Random steps make 1-step rows: a longer return would value what random actions earn, not the actor.
            cut = truncated or run.steps <= args.learning_starts
            window.push(obs, action, float(reward), next_obs, terminated, cut)
            obs, done = next_obs, terminated or truncated
            rewards.append(float(reward))
            if window.ready() and (done or run.due(args.train_every) or run.finished()):
                replay.add(**window.take())

            # Learn: the critics at every update; the actor and the targets at every `policy_delay`-th.
            if run.steps >= args.learning_starts and run.due(args.train_every) and len(replay):
                beta = min(1.0, args.beta + (1 - args.beta) * run.steps / args.anneal_steps)
                for adam, lr in ((actor_adam, args.actor_lr), (critic_adam, args.critic_lr)):
                    adam.param_groups[0]["lr"] = lr * annealed(args.final_lr_scale, run.steps, args.anneal_steps)
                extra = 0 if critic_adam.state else args.pretrain_updates  # Adam has no state until its first step
                for update in range(args.updates_per_train + extra):
                    batch = replay.sample(args.batch_size, beta)
                    arrays = batch.data | {name: normalizer(batch.data[name]) for name in ("obs", "next_obs")}
                    arrays["weights"] = batch.weights
                    arrays["noise"] = rng.standard_normal(arrays["action"].shape, np.float32)
                    rows = {name: torch.from_numpy(array).to(args.device) for name, array in arrays.items()}
                    loss, errors = critic_loss(nets, rows, args)
                    losses["loss/critic"] = descend(critic_adam, loss, args.max_grad_norm)
                    replay.update(batch.ids, errors.cpu().numpy())
                    if (run.steps // args.train_every * args.updates_per_train + update) % args.policy_delay == 0:
                        loss = actor_loss(nets, rows["obs"], args.saturation_penalty)
                        losses["loss/actor"] = descend(actor_adam, loss, args.max_grad_norm)
                        soft_update(nets.targets, nets.online, args.tau)

            # Log, evaluate and save.
            if done:
                real = np.dot(rewards, args.gamma ** np.arange(len(rewards)))
                run.log({"train/return": sum(rewards), "value/predicted": predicted, "value/real": real})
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


def make_replay(args: Args, rng: np.random.Generator, row_bytes: int) -> Replay:
    finer = {name: getattr(args, name) for name in ("priority_eps", "min_priority", "resort_every", "weight_norm")}
    with refusing(f"--buffer-size {args.buffer_size}"):
        return Replay(args.buffer_size, args.replay, args.alpha, int(rng.integers(2**31)), row_bytes=row_bytes, **finer)


def set_up_torch(args: Args) -> None:
    with refusing(f"--device {args.device}"):
        torch.zeros(1, device=args.device).item()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)


if __name__ == "__main__":
    train(tyro.cli(Args))
