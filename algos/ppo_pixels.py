# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12", "filelock", "gymnasium>=1.2", "opencv-python-headless", "pydantic", "tensorboard", "torch>=2.10",
#     "tqdm", "tyro>=1",
# ]
# ///
"""PPO from pixels: an image, or a Dict or Tuple of images and other parts. For discrete and Box actions.

    python algos/ppo_pixels.py --env-id MinAtar/Breakout-v1             needs the minatar extra
    python algos/ppo_pixels.py --env-id ALE/Pong-v5                     needs the atari extra
    python algos/ppo_pixels.py --env-id CarRacing-v3 --frame-stack 4    needs Gymnasium's box2d extra

How it differs from ppo.py: the actor and the critic read one encoder, which convolves each image and adds the rest
of the observation. That is dear, so V and log pi_old are kept from acting, and the rollout holds bytes. Atari games
are prepared as in dqn_per_atari.py, and every score that is reported is the raw one of a whole game.

    delta_t = r_t + gamma V(s_(t+1)) - V(s_t)
    A_t     = delta_t + gamma * lambda * A_(t+1)                 generalised advantage estimation (GAE)
    ratio   = pi(a_t | s_t) / pi_old(a_t | s_t)
    actor   maximises the mean of min(ratio * A_t, clip(ratio, 1 - c, 1 + c) * A_t) + entropy_coef * entropy
    critic  minimises the mean of value_coef * (V(s_t) - (A_t + V_old(s_t)))^2

PPO: Schulman et al. 2017, arXiv:1707.06347. Beyond the paper: ppo.py's additions, centred images and LayerNorm.
The policy takes observations as `make_env` gives them, stacked, and in a Box it plays the mean of its clipped draws.
--resume restarts the episodes and the rollout in flight.
"""

import importlib
import json
import math
import multiprocessing
import os
import random
import shlex
import signal
import sys
import time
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
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim, flatten
from gymnasium.vector.utils import CloudpickleWrapper
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, dataclasses
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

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
    """PPO from pixels. Counts of steps are summed over envs, and accept 1e6. "Small" is under 36 pixels a side."""

    env_id: str = "MinAtar/Breakout-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count | None = None  # env steps to train for; None is 2M, or with --resume the run's own
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 100_000  # steps between evaluations
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned
    resume: bool = False  # go on with --run-dir, trusting it for every setting that changes what is learned
    checkpoint_every: Count = 500_000  # steps between saves; there is also one every five minutes
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the networks run, such as cuda
    threads: Few = 1  # CPU threads for torch

    # The rollout
    num_envs: Few = 16  # envs stepped together
    subprocess_envs: bool = False  # give each env a worker process, which pays when a step is slow
    frame_stack: Annotated[Count, Field(le=100)] | None = None  # observations shown at once; None is 1, or 4 on Atari
    rollout_steps: Count = 1024  # steps in each rollout, rounded up to a multiple of --num-envs
    normalize_obs: bool = True  # standardise what is not an image by its running mean and variance
    normalize_rewards: bool = True  # divide rewards by the size of the returns, in any units
    clip_rewards: Switch = None  # learn from rewards clipped to -1..1; None is on for Atari alone
    life_loss: bool = True  # Atari: learn as if a lost life ended the episode
    action_masks: bool = True  # never take an action that the env's mask rules out

    # PPO and GAE
    image_features: Few | None = None  # what each image is reduced to; None is 512, or 128 if small
    hidden: tuple[Few, ...] = (64,)  # layer sizes of the actor and of the critic, after the encoder
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the encoder; auto is bf16 on CPUs with it
    gamma: Fraction = 0.99  # discount per step
    gae_lambda: Fraction = 0.95  # 0 trusts the critic after one step, 1 only at the end of the rollout
    clip_range: PositiveFloat = 0.2  # how far the probability ratio can move from 1 and still gain
    entropy_coef: NonNegativeFloat = 0.01  # weight of the bonus for staying random
    value_coef: NonNegativeFloat = 0.25  # weight of the critic's loss, which competes for the encoder
    epochs: Few = 3  # passes over each rollout
    batch_size: Size = 256  # rows in each update
    lr: PositiveFloat | None = None  # Adam's step size; None is 3e-4, or 1e-3 if small
    max_grad_norm: NonNegativeFloat = 0.5  # clip the gradient to this norm; 0 is off
    final_lr_scale: Fraction = 0.05  # the step size falls linearly to this fraction; 1 keeps it
    anneal_steps: Count | None = None  # it gets there at this step; None is --total-timesteps


def with_defaults(args: Args, space: Any) -> Any:
    """The same, with a value for each default that follows another flag, or the space of observations."""
    small = all(min(image.shape[1:]) < 36 for image in to_arrays(space, space.sample())[:-1])
    defaults: dict[str, Any] = {
        "total_timesteps": 2_000_000,
        "clip_rewards": is_atari(args.env_id),
        "image_features": 128 if small else 512,
        "lr": 1e-3 if small else 3e-4,
    }
    return replace(args, **{name: value for name, value in defaults.items() if vars(args)[name] is None})


# ---- The networks, and the units that they work in

LOG_SQRT_2PI = math.log(2 * math.pi) / 2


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
    """From images (batch, channels, height, width) to features: the Nature DQN's layers, or MinAtar's one."""

    def __init__(self, shape: tuple[int, ...], args: Any) -> None:
        super().__init__()
        channels, height, width = shape
        if min(height, width) >= 36:
            layers = [nn.Conv2d(channels, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3)]
        else:
            layers = [nn.Conv2d(channels, 16, min(3, height, width))]
        self.layers = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())), nn.Flatten())
        self.layers.append(nn.Linear(self.layers(torch.zeros(1, *shape)).numel(), args.image_features))
        self.norm = nn.LayerNorm(args.image_features)
        self.normalizer = ImageNormalizer(shape)
        native = args.device == "cpu" and torch.cpu._is_avx512_bf16_supported()  # elsewhere bfloat16 is slower
        self.bf16 = args.precision == "bf16" or (args.precision == "auto" and native)

    def forward(self, images: Tensor) -> Tensor:
        """It learns in bfloat16, on float32 weights, and acts in float32."""
        bf16 = self.bf16 and not torch.is_inference_mode_enabled()
        x = images.contiguous(memory_format=torch.channels_last)
        x = x.to(torch.bfloat16 if bf16 else torch.float32, copy=True)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            x = self.layers(self.normalizer(x))
        return self.norm(x.float()).relu()


def mlp(sizes: list[int], last_gain: float) -> nn.Sequential:
    """Tanh layers with orthogonal weights. A small `last_gain` starts a policy off with no preference."""
    *hidden, head = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in (*hidden, head):
        nn.init.orthogonal_(layer.weight, last_gain if layer is head else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in hidden for module in (layer, nn.Tanh())), head)


class Actor(nn.Module):
    """pi(a | s): a Gaussian over a Box, or a softmax for each part of a discrete action.

    The formulas are written out because torch.distributions costs more than networks of this size do.
    """

    def __init__(self, env: gym.Env, inputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.continuous = isinstance(env.action_space, Box)
        self.shape = legal_actions(env.action_space, None).shape  # (parts, most choices)
        outputs = flatdim(env.action_space) if self.continuous else math.prod(self.shape)
        if isinstance(space := env.action_space, Box):
            self.log_std = nn.Parameter(torch.full([outputs], -0.5))
            self.bounded = nn.Buffer(torch.tensor(np.ravel(space.high / 2 - space.low / 2 < 1e8)), persistent=False)
        self.net = mlp([inputs, *hidden, outputs], last_gain=0.01)

    def forward(self, features: Tensor, legal: Tensor) -> Tensor:
        """The Gaussian's mean (batch, dimensions), or log-probabilities (batch, parts, most choices)."""
        if self.continuous:
            return self.net(features)
        return self.net(features).unflatten(-1, self.shape).where(legal, -1e9).log_softmax(-1)

    def log_prob(self, pi: Tensor, action: Tensor) -> Tensor:
        """Summed over the action's dimensions, so that there is one for each sample. `pi` is from `forward`."""
        if self.continuous:
            return -(((action - pi) / self.log_std.exp()).square() / 2 + (self.log_std + LOG_SQRT_2PI)).sum(-1)
        return pi.gather(-1, action.unsqueeze(-1)).sum((-2, -1))

    def mean_action(self, pi: Tensor) -> Tensor:
        """The mean of the Gaussian's draws once they are clipped to -1..1, which is what the env was given in training.

        The Gaussian's own mean would not do: beyond a limit it never brakes, though the draws that were rated did.
        """
        std = self.log_std.exp()
        z = torch.stack([pi + 1, pi - 1]) / std
        above = std * (z * (1 + (z / math.sqrt(2)).erf()) / 2 + (-z.square() / 2 - LOG_SQRT_2PI).exp())  # each limit
        return (above[0] - above[1] - 1).where(self.bounded, pi)

    def mean_entropy(self, pi: Tensor) -> Tensor:
        return (self.log_std + LOG_SQRT_2PI + 0.5).sum() if self.continuous else -(pi.exp() * pi).sum((-2, -1)).mean()


class Networks(nn.Module):
    def __init__(self, env: gym.Env, args: Any) -> None:
        super().__init__()
        *images, vector = to_arrays(env.observation_space, env.observation_space.sample())
        self.convs: Any = nn.ModuleList(ConvNet(image.shape, args) for image in images)
        self.vector_size = len(vector)
        inputs = len(images) * args.image_features + len(vector)
        self.actor = Actor(env, inputs, args.hidden)
        self.critic = mlp([inputs, *args.hidden, 1], last_gain=1.0)

    def forward(self, obs: list[Tensor], legal: Tensor) -> tuple[Tensor, Tensor]:
        """pi and V, from a batch of each image and then one of vectors."""
        *images, vector = obs
        features = torch.cat([*(conv(x) for conv, x in zip(self.convs, images, strict=True)), vector], dim=1)
        return self.actor(features, legal), self.critic(features).view(-1)


@torch.inference_mode()
def act(nets: Networks, obs: list[np.ndarray], legal: np.ndarray, device: str, rng: Any) -> list[np.ndarray]:
    """A draw from the policy, or with no `rng` its mean or likeliest action; the log-probability of that; and V."""
    output, value = nets([torch.from_numpy(x).to(device) for x in obs], torch.from_numpy(legal).to(device))
    pi = output.cpu().numpy()
    if nets.actor.continuous and rng:
        action = pi + nets.actor.log_std.exp().cpu().numpy() * rng.standard_normal(pi.shape, np.float32)
    elif nets.actor.continuous:
        action = nets.actor.mean_action(output).cpu().numpy()
    else:
        action = (pi + rng.gumbel(size=pi.shape) if rng else pi).argmax(-1)  # the Gumbel trick: a draw from the softmax
    return [action, nets.actor.log_prob(output, torch.from_numpy(action).to(device)).cpu().numpy(), value.cpu().numpy()]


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
    """Rewards are divided by a quarter of the returns' peak, which keeps values within about -4 to 4 in any units.

    That peak is the third highest of recent rollouts, so a glitch does not move it, and a jackpot that recurs does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.of_returns = nn.Buffer(torch.zeros(4, dtype=torch.float64))  # count, the three highest peaks

    def scaled(self, rewards: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """Not shifted, as a shift would reward or punish surviving. Only what is ten times the peak is clipped."""
        count, *peaks = self.of_returns.tolist()
        if returns.any():  # a peak fades to a sixteenth each time that the run doubles in length
            peaks = sorted([np.abs(returns).max(), *(peak * (1 - 4 / (count + 50)) for peak in peaks)])[1:]
            self.of_returns.numpy()[:] = count + 1, *peaks
        return (4 * rewards / min(filter(None, peaks), default=1)).clip(-40, 40)


# ---- The learning rule


def as_learned(reward: float, terminated: bool, info: dict[str, Any], args: Args) -> tuple[float, bool]:
    """The reward and the ending that are learned from. The game plays on, and its score stays raw."""
    life_lost = args.life_loss and info.get("life_lost", False)
    reward = min(1.0, max(-1.0, reward)) if args.clip_rewards else reward
    return reward, terminated or life_lost


def gae(delta: np.ndarray, done: np.ndarray, decay: float) -> np.ndarray:
    """A_t = delta_t + gamma * lambda * A_(t+1), within each episode. The arrays are (steps, envs)."""
    advantage = delta.copy()
    carry = decay * ~done
    for t in reversed(range(len(delta) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def standardize(x: np.ndarray) -> np.ndarray:
    return (x - x.mean()) / (x.std() + 1e-8)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """A ratio that has left the range gains nothing more, but is still pulled back if it went the wrong way."""
    return torch.min(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage).mean()


def to_samples(rollout: list[tuple], scales: Scales, args: Args) -> list[Tensor]:
    """For each step of each env: the observation's parts, legal actions, action, log pi_old, advantage, V's target."""
    *taken, value, last_value, reward, terminated, done = map(np.stack, zip(*rollout, strict=True))  # (steps, envs)
    next_value = np.where(done, last_value, np.concatenate([value[1:], last_value[-1:]]))
    if args.normalize_rewards:
        reward = scales.scaled(reward, returns=gae(reward, done, args.gamma))
    delta = reward + args.gamma * next_value * ~terminated - value  # past a time limit, V still counts
    advantage = gae(delta, done, args.gamma * args.gae_lambda).astype(np.float32)
    columns = [*taken, standardize(advantage), advantage + value]
    return [torch.from_numpy(x).to(args.device).flatten(0, 1) for x in columns]


def ppo_loss(nets: Networks, batch: list[Tensor], args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and readings of its parts and of how far the policy has moved."""
    *obs, legal, action, old_log_prob, advantage, returns = batch
    pi, value = nets(obs, legal)
    ratio = (nets.actor.log_prob(pi, action) - old_log_prob).exp()
    actor = -clipped_objective(ratio, advantage, args.clip_range)
    critic = F.mse_loss(value, returns)
    entropy = nets.actor.mean_entropy(pi)
    readings = {"actor": actor, "critic": critic, "entropy": entropy, "approx_kl": (ratio - 1 - ratio.log()).mean()}
    return actor - args.entropy_coef * entropy + args.value_coef * critic, readings


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float) -> float:
    value = finite(loss.item(), "a loss")
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.step()
    return value


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1.0, progress)


# ---- The loop


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    args = resumed(args, env_fn) if args.resume else args
    with torch.random.fork_rng(devices=[]), ExitStack() as closing:  # leaving the block saves the run
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        make = Worker if args.subprocess_envs else make_env
        envs = [closing.enter_context(make(args, env_fn)) for _ in range(args.num_envs)]
        map_envs: Any = closing.enter_context(ThreadPoolExecutor(len(envs))).map if args.subprocess_envs else map
        space = envs[0].observation_space
        args = with_defaults(args, space)
        if args.clip_rewards:
            notice("it learns from rewards clipped to -1..1, and scores stay raw; --no-clip-rewards turns that off")
        policy = Policy(args, envs[0])
        nets = policy.nets
        adam = torch.optim.Adam(nets.parameters(), eps=1e-5, fused=True)
        scales = Scales()
        run = Run(policy, env_fn, on_eval, rng, {"adam": adam, "scales": scales}, closing)

        seeds = dict(enumerate((rng.integers(2**30) + np.arange(len(envs))).tolist()))
        latest: list[list[np.ndarray]] = [[] for _ in envs]  # each env's observation
        legal = np.array([legal_actions(policy.env.action_space, None)] * len(envs))
        done = np.ones(len(envs), bool)
        rollout: list[tuple] = []
        while run.steps < run.total:
            # Act in every env.
            for index in np.flatnonzero(done).tolist():
                seen, info = envs[index].reset(seed=seeds.pop(index, None))  # later episodes go on from the first seed
                latest[index] = to_arrays(space, seen)
                legal[index] = legal_actions(policy.env.action_space, find_mask(args, envs[index], seen, info))
            obs = policy.to_batch(latest, observing=True)
            action, log_prob, value = act(nets, obs, legal, args.device, rng)
            taken = (*obs, legal.copy(), action, log_prob, value)
            outcomes = map_envs(lambda env, each: env.step(to_env_action(env.action_space, each)), envs, action)
            rewards = np.zeros(len(envs))
            terminal = np.zeros(len(envs), bool)
            for index, (seen, reward, terminated, truncated, info) in enumerate(outcomes):
                rewards[index], terminal[index] = as_learned(reward, bool(terminated), info, args)
                done[index] = bool(terminated or truncated)
                latest[index] = to_arrays(space, seen)
                mask = find_mask(args, envs[index], seen, info)
                legal[index] = legal_actions(policy.env.action_space, mask, done[index])
                run.count_step(reward, done[index], info, index)

            # The next step will give V of what follows, unless an episode or the rollout is cut off here.
            full = (len(rollout) + 1) * len(envs) >= args.rollout_steps
            if full or any(done & ~terminal):
                *_, value = act(nets, policy.to_batch(latest), legal, args.device, None)
            rollout.append((*taken, value, rewards, terminal, done | terminal))

            # Learn from the rollout, several times over.
            if full:
                samples = to_samples(rollout, scales, args)
                rollout.clear()
                length = args.anneal_steps or run.total
                rise = min(1, run.steps / min(10_000, length / 2)) if args.init_from else 1  # spares a warm start
                adam.param_groups[0]["lr"] = args.lr * linear(1, args.final_lr_scale, run.steps / length) * rise
                nets.train()  # dropout or batch norm, if you add them, applies only in learning
                for _ in range(args.epochs):
                    order = torch.from_numpy(rng.permutation(len(samples[0]))).to(args.device)
                    for rows in order.split(args.batch_size):
                        loss, readings = ppo_loss(nets, [x.index_select(0, rows) for x in samples], args)
                        descend(adam, loss, args.max_grad_norm)
                nets.eval()
                run.log({f"loss/{name}": x.item() for name, x in readings.items()})

            # Evaluate and save.
            if run.steps % args.eval_every < len(envs):
                run.evaluate()
            if run.steps % args.checkpoint_every < len(envs) or time.monotonic() > run.save_by:
                run.save()
        run.evaluate()
        if not adam.state:
            notice(f"no update was made in {run.steps} steps, so the policy is untrained")
    return run.result


# ======== The algorithm ends here. Below: the env, evaluation, the run's folder and the command line. ========

SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["image_features", "hidden", "frame_stack", "normalize_obs", "normalize_rewards"]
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
    if not any(is_image(part) for part, _ in leaves(env.observation_space, env.observation_space)):
        raise Refusal(f"{SCRIPT} needs an image, and {env.observation_space} has none; ppo.py takes that")
    if (frames := args.frame_stack or (4 if is_atari(args.env_id) else 1)) > 1:
        env = gym.wrappers.FrameStackObservation(env, frames)
    return gym.wrappers.TransformReward(env, lambda x: finite(float(x.item() if hasattr(x, "item") else x), "a reward"))


def is_atari(env_id: str) -> bool:
    maker = str(gym.registry[env_id].entry_point) if env_id in gym.registry else env_id
    return "ALE/" in env_id or "NoFrameskip" in env_id or maker.startswith("ale_py")


def from_extra(extra: str, module: str) -> Any:
    with refusing(f'this needs the {extra} extra: in the plainrl folder, pip install ".[{extra}]"'):
        return importlib.import_module(module)


def make_game(args: Args, limit: Any, kwargs: Any) -> gym.Env:
    """On Atari: up to 30 no-ops, 4 emulator frames a step, 84x84 grey, and half an hour a game."""
    if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        from_extra("minatar", "minatar.gym").register_envs()
    if not is_atari(args.env_id):
        return gym.make(args.env_id, limit and -1, disable_env_checker=True, **kwargs)
    ale = from_extra("atari", "ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    if limit:
        kwargs.setdefault("max_num_frames_per_episode", 0)  # or the emulator's own limit would still hold
    from_extra("atari", "cv2").setNumThreads(1)
    env = gym.make(args.env_id, disable_env_checker=True, **{"frameskip": 1} | kwargs)  # or v5 would skip too
    can_wait = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"  # Backgammon cannot
    env = Serve(gym.wrappers.AtariPreprocessing(env, noop_max=30 if can_wait else 0))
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


def to_arrays(space: gym.Space, obs: Any) -> list[np.ndarray]:
    """Each of an observation's images, and then all the rest of it as one vector, which may be empty."""
    parts = leaves(space, obs)
    vector = np.concatenate([np.zeros(0, np.float32), *(to_vector(part, x) for part, x in parts if not is_image(part))])
    return [*(to_input(part, x) for part, x in parts if is_image(part)), vector]


def choices(space: Any) -> list[int]:
    """How many options each part of an action has. A Box counts as one part with a single option."""
    if isinstance(space, Box):
        return [1]
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        raise Refusal(f"{SCRIPT} needs Box, Discrete, MultiDiscrete or MultiBinary actions, not {space}")
    sizes = space.n if isinstance(space, Discrete) else getattr(space, "nvec", np.full(space.shape, 2))
    return np.ravel(sizes).tolist()


def to_env_action(space: Any, action: Any) -> Any:
    """A bounded dimension of a Box runs from -1 to 1 for the policy. One without bounds is shifted, but not scaled."""
    if isinstance(space, Discrete):
        return int(space.start) + action.item()
    if not isinstance(space, Box):
        return (action.reshape(space.shape) + getattr(space, "start", 0)).astype(space.dtype)
    radius = space.high.astype(float) / 2 - space.low / 2
    scale = np.where(radius < 1e8, radius, 1)
    centre = np.where(radius < 1e8, space.low + scale, np.minimum(np.maximum(0, space.low), space.high))
    action = centre + scale * finite(action, "an action").reshape(space.shape)
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(space.low, space.high), space.dtype)


def find_mask(args: Args, env: Any, obs: Any, info: dict[str, Any]) -> Any:
    """The action mask, from any of the three places where envs keep one; or None."""
    if args.action_masks and "action_mask" not in info and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
    return info.get("action_mask", in_obs) if args.action_masks else None


def legal_actions(space: Any, mask: Any, ended: bool = False) -> np.ndarray:
    """Of shape (parts, most choices): true for each choice that a part of the action has, and that the mask allows."""
    sizes = np.array(choices(space))
    legal = np.arange(sizes.max()) < sizes[:, None]
    if mask is not None and not (ended or isinstance(space, Box)):
        notice("actions that the env's mask rules out are never taken; --no-action-masks ignores it")
        flags = np.hstack(mask) if isinstance(mask, tuple) else np.atleast_2d(mask)[-1]  # of a stack, the newest
        legal[legal.copy()] = flags != 0 if flags.shape == (sizes.sum(),) and flags.min() >= 0 else False
        if not legal.any(axis=1).all():
            raise Refusal(f"the mask {mask} needs a 0 or a 1 for each choice in {space}, and must leave a legal action")
    return legal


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
                pipe.send((obs, *rest, numbers | {"action_mask": find_mask(args, env, obs, info)}))


class Policy:
    """The modules that acting needs. Called, it gives the env's action for its observation and mask, without noise."""

    def __init__(self, args: Any, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        with refusing(f"--device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.nets = Networks(env, args).to(args.device).eval()
        self.normalizer: Any = Normalizer(self.nets.vector_size) if args.normalize_obs else nn.Identity()
        self.parts: dict = {"model": self.nets, "normalizer": self.normalizer}

    def to_batch(self, latest: list[list[np.ndarray]], observing: bool = False) -> list[np.ndarray]:
        """Observations as the networks take them. In training, the units follow what is observed."""
        *images, vector = map(np.stack, zip(*latest, strict=True))
        if observing:
            for conv, x in zip(self.nets.convs, images, strict=True):
                conv.normalizer.observe(x[0])  # one env's are enough
        if observing and self.args.normalize_obs:
            self.normalizer.observe(vector)
        return [*images, self.normalizer(vector)]

    def outputs(self, obs: Tensor) -> Tensor:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        spaces = [part for part, _ in leaves(self.env.observation_space, self.env.observation_space)]
        parts = list(zip(spaces, obs.split([flatdim(part) for part in spaces], dim=1), strict=True))
        images = [as_images(part, x) for part, x in parts if is_image(part)]
        vector = torch.cat([obs[:, :0], *(x for part, x in parts if not is_image(part))], dim=1)
        pi, _ = self.nets([*images, self.normalizer(vector)], torch.tensor(True))
        return self.nets.actor.mean_action(pi) if self.nets.actor.continuous else pi

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        mask = obs.get("action_mask") if mask is None and isinstance(obs, dict) and self.args.action_masks else mask
        batch = self.to_batch([to_arrays(self.env.observation_space, obs)])
        action, *_ = act(self.nets, batch, legal_actions(self.env.action_space, mask)[None], self.args.device, None)
        return to_env_action(self.env.action_space, action[0])


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info."""
    obs, info = env.reset(seed=seed)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs, find_mask(policy.args, env, obs, info)))
        total += reward
        if terminated or truncated:
            return total, info


FREE_ON_RESUME = {"total_timesteps", "eval_every", "eval_episodes", "eval_env_kwargs", "stop_at_return", "run_dir"}
FREE_ON_RESUME |= {"resume", "checkpoint_every", "device", "threads", "subprocess_envs", "precision"}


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
        normalized = policy.env.has_wrapper_attr("update_running_mean")
        if normalized and policy.env.get_wrapper_attr("update_running_mean") and not args.resume:
            raise Refusal(f"remove NormalizeObservation and NormalizeReward: {SCRIPT} does that itself, and saves it")
        self.take_folder(closing)
        self.steps = self.result["steps"]
        self.total = self.steps if self.solved() else args.total_timesteps
        print(f"saving to {self.folder}" + f", going on from step {self.steps}" * args.resume, flush=True)
        self.writer = closing.enter_context(SummaryWriter(self.folder, purge_step=self.steps and self.steps + 1))
        self.bar = closing.enter_context(tqdm(initial=self.steps, total=self.total, disable=None))
        self.started = time.monotonic() - self.result["seconds"]
        self.save_by = time.monotonic() + 300
        closing.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)
        with suppress(ValueError):  # SIGTERM then saves, as Ctrl-C does; only the main thread can take signals
            closing.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        closing.push(self.close)

    def take_folder(self, closing: ExitStack) -> None:
        """Lock it, load the run that it holds or the warm start, and write the settings and a copy of this script."""
        args = self.args
        self.states(self.parts)  # what cannot be saved is better refused now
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
        returns = [total for total, _ in episodes]
        mean = float(np.mean(returns))
        curve = [*self.result["curve"], [self.steps, seconds, mean]]
        self.result = dict(steps=self.steps, seconds=seconds, eval_return=mean, eval_returns=returns, curve=curve)
        self.result |= {} if args.eval_episodes else {"scored_on": "training episodes"}
        if told := [x for _, info in episodes if (x := info.get("is_success", info.get("success"))) is not None]:
            self.result["eval_success"] = float(np.mean(told))
        self.log({"eval/return": mean, "eval/success": self.result.get("eval_success")})
        self.log({"time/steps_per_second": self.steps / seconds})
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

    def save(self) -> None:
        self.save_by = time.monotonic() + 300
        if self.result["steps"] != self.steps:
            self.result |= {"steps": self.steps, "seconds": time.monotonic() - self.started}
        self.writer.flush()
        rest = {"result": self.result, "rng": self.rng.bit_generator.state, "torch_rng": torch.get_rng_state()}
        write(self.folder / "checkpoint.pt", self.states(self.parts) | rest)

    def close(self, _: object, error: BaseException | None, __: object) -> None:
        if self.steps:
            self.save()
        if error is None:
            write(self.folder / "result.json", self.result)
            best = max(score for _, _, score in self.result["curve"])
            tqdm.write(f"done: the best return was {best:.6g}, and the last {self.result['eval_return']:.6g}")
        elif self.steps:
            tqdm.write(f"saved at step {self.steps}; go on with --run-dir {shlex.quote(str(self.folder))} --resume")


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
        saved = torch.load(file, "cpu", weights_only=True)
        if archive.testzip() or saved["format"] != FORMAT:  # torch.load does not look at the checksums
            raise ValueError("it is damaged" if archive.testzip() else "its format needs python tools/upgrade.py RUN")
        if differing := [name for name in shape if saved["shape"].get(name, shape[name]) != shape[name]]:
            raise ValueError("; ".join(f"{x} is {saved['shape'][x]} there and {shape[x]} here" for x in differing))
        for name in parts.keys() & saved.keys():
            if isinstance(parts[name], dict):
                parts[name] |= {key: x.numpy() if isinstance(x, Tensor) else x for key, x in saved[name].items()}
            else:
                parts[name].load_state_dict(saved[name])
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


if __name__ == "__main__":
    args = tyro.cli(Args)
    sys.path.append("")  # look for an env's module in the working directory too
    random.seed(args.seed)  # for envs that draw from the global generators
    np.random.seed(args.seed % 2**32)
    try:
        train(args)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)
