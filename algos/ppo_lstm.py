# /// script
# requires-python = ">=3.11"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.2", "pydantic", "tensorboard", "torch>=2.10", "tqdm", "tyro>=1"]
# ///
"""PPO with memory, for envs whose observation hides part of the state. For discrete and Box actions.

    python algos/ppo_lstm.py --env-id CartPole-v1

How it differs from ppo.py: an LSTM sums up the episode so far in a state h, which the actor and the critic both
read. h is zeroed as each episode starts. A rollout is cut at those starts into sequences, and a batch is a few
whole sequences, each run through the LSTM in one call from the h that it began with.

    h_t     = LSTM(h_(t-1), s_t)
    delta_t = r_t + gamma V(h_(t+1)) - V(h_t)       at a time limit, h_(t+1) goes on from the episode's own last h
    A_t     = delta_t + gamma * lambda * A_(t+1)
    ratio   = pi(a_t | h_t) / pi_old(a_t | h_t)
    actor   maximises the mean of min(ratio * A_t, clip(ratio, 1 - c, 1 + c) * A_t) + entropy_coef * entropy
    critic  minimises the mean of (V(h_t) - (A_t + V_old(h_t)))^2

PPO: Schulman et al. 2017, arXiv:1707.06347. GAE: Schulman et al. 2016, arXiv:1506.02438.
Gradients reach back to the start of a sequence, and so at most --rollout-steps / --num-envs steps.
A loaded policy remembers: call its `reset()` as each episode starts. --resume restarts the episodes in flight.
"""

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
from functools import cache, reduce
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim, flatten
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, dataclasses
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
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
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Json = Annotated[dict[str, Any], AS_JSON]


@dataclasses.dataclass(config={"allow_inf_nan": False, "extra": "forbid"})
class Args:
    """Proximal policy optimization with an LSTM. Counts of steps are summed over envs, and accept 1e6."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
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
    checkpoint_every: Count = 500_000  # steps between saves; there is also one every five minutes
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the networks run, such as cuda
    threads: Few = 1  # CPU threads for torch

    # The rollout
    num_envs: Few = 16  # envs stepped together
    rollout_steps: Count = 2048  # steps in each rollout, rounded up to a multiple of --num-envs
    normalize_obs: bool = True  # standardise observations by their running mean and variance
    normalize_rewards: bool = True  # divide rewards by the size of the returns, in any units
    action_masks: bool = True  # never take an action that the env's mask rules out

    # PPO and GAE
    lstm_size: Few = 64  # units of memory
    hidden: tuple[Few, ...] = (64,)  # layer sizes of the actor and of the critic, after the LSTM
    gamma: Fraction = 0.99  # discount per step
    gae_lambda: Fraction = 0.95  # 0 trusts the critic after one step, 1 only at the end of the rollout
    clip_range: PositiveFloat = 0.2  # how far the probability ratio can move from 1 and still gain
    entropy_coef: NonNegativeFloat = 0.0  # weight of the bonus for staying random
    epochs: Few = 8  # passes over each rollout
    batch_size: Size = 256  # steps in each update, on average: sequences are not split
    lr: PositiveFloat = 1e-3  # Adam's step size
    max_grad_norm: NonNegativeFloat = 0.5  # clip the gradient to this norm; 0 is off
    final_lr_scale: Fraction = 0.05  # the step size falls linearly to this fraction; 1 keeps it
    anneal_steps: Count | None = None  # it gets there at this step; None is --total-timesteps


# ---- The networks, and the units that they work in


def mlp(sizes: list[int], last_gain: float) -> nn.Sequential:
    """Tanh layers with orthogonal weights. A small `last_gain` starts a policy off with no preference."""
    *hidden, head = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in (*hidden, head):
        nn.init.orthogonal_(layer.weight, last_gain if layer is head else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in hidden for module in (layer, nn.Tanh())), head)


class Networks(nn.Module):
    """An LSTM, and an actor and a critic that read its output beside the observation."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        inputs = flatdim(env.observation_space)
        outputs = count_outputs(env.action_space)
        self.lstm = nn.LSTM(inputs, args.lstm_size)
        self.actor = mlp([args.lstm_size + inputs, *args.hidden, outputs], last_gain=0.01)
        self.critic = mlp([args.lstm_size + inputs, *args.hidden, 1], last_gain=1.0)
        self.log_std = nn.Parameter(torch.full([outputs], -0.5)) if isinstance(env.action_space, Box) else None

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features (steps, batch, size) and the last state, from obs (steps, batch, obs_dim) and the first state.

        A state is (batch, 2 * lstm_size): the LSTM's output and its cell, end to end.
        """
        first = tuple(half.contiguous() for half in state[None].chunk(2, dim=-1))
        memory, last = self.lstm(obs, first)
        return torch.cat([memory, obs], dim=-1), torch.cat(last, dim=-1)[0]

    def pi(self, features: Tensor, legal: Tensor) -> Distribution:
        output = self.actor(features)
        if self.log_std is None:
            return Categorical(logits=output.where(legal, -1e9), validate_args=False)
        # Independent sums over the action's dimensions, so that there is one log-probability per sample.
        return Independent(Normal(output, self.log_std.exp(), validate_args=False), 1, validate_args=False)


@torch.inference_mode()
def act(nets: Networks, obs: np.ndarray, legal: np.ndarray, state: np.ndarray, device: str, explore: bool) -> tuple:
    """A batch of actions, and the states that follow."""
    features, next_state = nets(torch.from_numpy(obs[None]).to(device), torch.from_numpy(state).to(device))
    pi = nets.pi(features[0], torch.from_numpy(legal).to(device))
    return (pi.sample() if explore else pi.mode).cpu().numpy(), next_state.cpu().numpy()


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


def gae(delta: np.ndarray, done: np.ndarray, decay: float) -> np.ndarray:
    """A_t = delta_t + gamma * lambda * A_(t+1), within each episode. The arrays are (steps, envs)."""
    advantage = delta.copy()
    carry = decay * ~done
    for t in reversed(range(len(delta) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std(correction=0) + 1e-8)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """A ratio that has left the range gains nothing more, but is still pulled back if it went the wrong way."""
    return torch.min(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage).mean()


def sequences(done: np.ndarray) -> list[Tensor]:
    """The row numbers of each stretch of one env's steps with no reset inside it. `done` is (steps, envs)."""
    rows = torch.arange(done.size).view(done.shape)
    stretches: list[Tensor] = []
    for env in range(done.shape[1]):
        starts = done[:-1, env].nonzero()[0] + 1
        stretches += rows[:, env].tensor_split(starts.tolist())
    return stretches


@torch.no_grad()
def to_samples(rollout: list[tuple], nets: Networks, scales: Scales, args: Args) -> tuple[list, list]:
    """The sequences, and for each row: observation, legal actions, state, action, log pi_old, advantage, V's target."""
    columns = list(map(np.stack, zip(*rollout, strict=True)))  # each is (steps, envs, ...)
    obs, legal, state, action, next_obs = (torch.from_numpy(x).to(args.device).flatten(0, 1) for x in columns[:5])
    reward, terminated, done = columns[5:]
    features, next_state = nets(obs[None], state)  # every row takes one step, from its own state
    next_features, _ = nets(next_obs[None], next_state)  # not zeroed, so a time limit is valued with its own memory
    value = nets.critic(features[0]).view(reward.shape).cpu().numpy()
    next_value = nets.critic(next_features[0]).view(reward.shape).cpu().numpy()
    if args.normalize_rewards:
        reward = scales.scaled(reward, returns=gae(reward, done, args.gamma))
    delta = reward + args.gamma * next_value * ~terminated - value  # past a time limit, V still counts
    advantage = gae(delta, done, args.gamma * args.gae_lambda)
    advantages, returns = (obs.new_tensor(x).flatten() for x in (advantage, advantage + value))
    old_log_prob = nets.pi(features[0], legal).log_prob(action)
    samples = [obs, legal, state, action, old_log_prob, standardize(advantages), returns]
    return sequences(done), samples


def ppo_losses(nets: Networks, samples: list[Tensor], batch: list[Tensor], args: Args) -> tuple[Tensor, Tensor]:
    """The actor's and the critic's, over a batch of sequences."""
    obs, legal, state, action, old_log_prob, advantage, returns = samples
    padded = nn.utils.rnn.pad_sequence(batch, padding_value=-1).to(args.device)  # (longest, sequences) of row numbers
    features, _ = nets(obs[padded], state[padded[0]])
    features = features[padded >= 0]  # the padding comes last in a sequence, so it has changed nothing
    rows = padded[padded >= 0]
    pi = nets.pi(features, legal[rows])
    ratio = (pi.log_prob(action[rows]) - old_log_prob[rows]).exp()
    objective = clipped_objective(ratio, advantage[rows], args.clip_range)
    if args.entropy_coef:
        objective = objective + args.entropy_coef * pi.entropy().mean()
    return -objective, F.mse_loss(nets.critic(features).view(-1), returns[rows])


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


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1.0, progress)


# ---- The loop


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    args = resumed(args, env_fn) if args.resume else replace(args, total_timesteps=args.total_timesteps or 300_000)
    with torch.random.fork_rng(devices=[]), ExitStack() as closing:  # leaving the block saves the run
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        envs = [closing.enter_context(make_env(args, env_fn)) for _ in range(args.num_envs)]
        space = envs[0].observation_space
        policy = Policy(args, envs[0])
        nets = policy.nets
        adam = torch.optim.Adam(nets.parameters(), eps=1e-5, fused=True)
        scales = Scales()
        run = Run(policy, env_fn, on_eval, rng, {"adam": adam, "scales": scales}, closing)

        latest = np.zeros((len(envs), flatdim(space)), np.float32)  # each env's observation
        legal = np.ones((len(envs), count_outputs(policy.env.action_space)), bool)
        state = np.zeros((len(envs), 2 * args.lstm_size), np.float32)
        done = np.ones(len(envs), bool)
        rollout = []
        while run.steps < run.total:
            # Act in every env. The rollout keeps observations as the policy saw them, so the first ratio is 1.
            for index in np.flatnonzero(done).tolist():
                seen, info = envs[index].reset(seed=int(rng.integers(2**31)))
                latest[index] = to_vector(space, seen)
                legal[index] = legal_actions(policy.env.action_space, find_mask(args, envs[index], seen, info))
            if args.normalize_obs:
                policy.normalizer.observe(latest)
            state = state * ~done[:, None]  # a new episode remembers nothing
            before = policy.normalizer(latest.copy()), legal.copy(), state
            action, state = act(nets, *before, args.device, explore=True)
            outcomes = [env.step(to_env_action(env.action_space, each)) for env, each in zip(envs, action, strict=True)]
            rewards = np.zeros(len(envs))
            terminal = np.zeros(len(envs), bool)
            for index, (seen, reward, terminated, truncated, info) in enumerate(outcomes):
                rewards[index] = reward
                terminal[index] = bool(terminated)
                done[index] = bool(terminated or truncated)
                latest[index] = to_vector(space, seen)
                mask = find_mask(args, envs[index], seen, info)
                legal[index] = legal_actions(policy.env.action_space, mask, done[index])
                run.count_step(reward, done[index], info, index)
            rollout.append((*before, action, policy.normalizer(latest.copy()), rewards, terminal, done.copy()))

            # Learn from the rollout, several times over.
            if len(rollout) * args.num_envs >= args.rollout_steps:
                stretches, samples = to_samples(rollout, nets, scales, args)
                rollout.clear()
                length = args.anneal_steps or run.total
                rise = min(1, run.steps / min(10_000, length / 2)) if args.init_from else 1  # spares a warm start
                lr = args.lr * linear(1, args.final_lr_scale, run.steps / length) * rise
                batches = min(len(stretches), math.ceil(args.rollout_steps / args.batch_size))
                nets.train()  # dropout or batch norm, if you add them, applies only in learning
                for _ in range(args.epochs):
                    for picked in np.array_split(rng.permutation(len(stretches)), batches):
                        actor_loss, critic_loss = ppo_losses(nets, samples, [stretches[i] for i in picked], args)
                        descend(adam, actor_loss + critic_loss, lr, args.max_grad_norm)
                nets.eval()
                run.log({"loss/actor": actor_loss.item(), "loss/critic": critic_loss.item()})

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
SHAPING = ["hidden", "lstm_size", "normalize_obs", "normalize_rewards"]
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
        env = env_fn(**kwargs) if env_fn else gym.make(args.env_id, limit and -1, disable_env_checker=True, **kwargs)
        if limit:  # it replaces the env's own
            env.set_wrapper_attr("_max_episode_steps", math.inf, force=False)
        if limit != -1 and (limit or "TimeLimit" not in str(env)):
            env = gym.wrappers.TimeLimit(env, int(limit or 10_000))
        if isinstance(seen := env.observation_space, Dict) and (text := [x for x in seen if seen[x].dtype == "U"]):
            env = gym.wrappers.FilterObservation(env, [x for x in seen if x not in text])
            notice(f"the text in the observation is left out: {text}")
        flatdim(env.observation_space)  # which fails if an observation has no fixed size
    if len(env.observation_space.shape or ()) > 2:
        notice("the image is flattened; tools/check_env.py names the scripts that would convolve it")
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


def choices(space: Any) -> list[int]:
    """How many options each part of a discrete action has. The algorithm numbers their combinations from 0."""
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        raise Refusal(f"{SCRIPT} needs Box, Discrete, MultiDiscrete or MultiBinary actions, not {space}")
    sizes = space.n if isinstance(space, Discrete) else getattr(space, "nvec", np.full(space.shape, 2))
    if space.shape and np.log10(sizes).sum() > 5:
        raise Refusal(f"{space} has over 100,000 combinations; ppo.py chooses each part on its own")
    return np.ravel(sizes).tolist()


def to_env_action(space: Any, action: Any) -> Any:
    """A bounded dimension of a Box runs from -1 to 1 for the policy. One without bounds is shifted, but not scaled."""
    if isinstance(space, Discrete):
        return int(space.start) + int(action)
    if not isinstance(space, Box):
        parts = np.reshape(np.unravel_index(action, choices(space)), space.shape)
        return (parts + getattr(space, "start", 0)).astype(space.dtype)
    radius = space.high.astype(float) / 2 - space.low / 2
    scale = np.where(radius < 1e8, radius, 1)
    centre = np.where(radius < 1e8, space.low + scale, np.minimum(np.maximum(0, space.low), space.high))
    action = centre + scale * finite(action, "an action").reshape(space.shape)
    return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(space.low, space.high), space.dtype)


def count_outputs(space: gym.Space) -> int:
    return flatdim(space) if isinstance(space, Box) else math.prod(choices(space))


def find_mask(args: Args, env: Any, obs: Any, info: dict[str, Any]) -> Any:
    """The action mask, from any of the three places where envs keep one; or None."""
    if args.action_masks and "action_mask" not in info and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
    return info.get("action_mask", in_obs) if args.action_masks else None


def legal_actions(space: Any, mask: Any, ended: bool = False) -> np.ndarray:
    """True for each combination that the mask allows. It is of no account where the episode has `ended`."""
    if mask is None or ended or isinstance(space, Box):
        return np.ones(1, bool)  # which broadcasts over all actions
    notice("actions that the env's mask rules out are never taken; --no-action-masks ignores it")
    sizes = choices(space)
    flags = np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)
    legal = reduce(np.outer, np.split(flags != 0, np.cumsum(sizes)[:-1])).ravel() if sizes[1:] else flags != 0
    if flags.shape != (sum(sizes),) or flags.min() < 0 or not legal.any():
        raise Refusal(f"the mask {mask} needs a 0 or a 1 for each choice in {space}, and must leave a legal action")
    return legal


class Policy:
    """The modules that acting needs. Called, it gives the env's action for its observation and mask, without noise."""

    def __init__(self, args: Any, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        with refusing(f"--device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.nets = Networks(args, env).to(args.device).eval()
        self.normalizer: Any = Normalizer(flatdim(env.observation_space)) if args.normalize_obs else nn.Identity()
        self.parts: dict = {"model": self.nets, "normalizer": self.normalizer}
        self.reset()

    def reset(self) -> None:
        """Call it as each episode starts."""
        self.state = np.zeros((1, 2 * self.args.lstm_size), np.float32)

    def outputs(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        features, next_state = self.nets(self.normalizer(obs)[None], state)
        return self.nets.actor(features[0]), next_state

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        mask = obs.get("action_mask") if mask is None and isinstance(obs, dict) and self.args.action_masks else mask
        vector = self.normalizer(to_vector(self.env.observation_space, obs))
        legal = legal_actions(self.env.action_space, mask)
        action, self.state = act(self.nets, vector[None], legal[None], self.state, self.args.device, explore=False)
        return to_env_action(self.env.action_space, action[0])


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info."""
    obs, info = env.reset(seed=seed)
    policy.reset()
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs, find_mask(policy.args, env, obs, info)))
        total += reward
        if terminated or truncated:
            return total, info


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
    except KeyboardInterrupt:
        sys.exit(130)
