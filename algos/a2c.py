# /// script
# requires-python = ">=3.11"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.2", "pydantic", "tensorboard", "torch>=2.10", "tqdm", "tyro>=1"]
# ///
"""A2C: REINFORCE with a critic, so that it learns every few steps. For discrete and Box actions.

    python algos/a2c.py --env-id Acrobot-v1

Several envs each take n steps. The critic V(s) stands in for the rewards after those, and is the baseline:

    G_t    = r_t + gamma r_(t+1) + ... + gamma^k V(s_(t+k))     k runs to the end of the n steps or of the episode
    actor  maximises the mean of (G_t - V(s_t)) * log pi(a_t | s_t) + entropy_coef * entropy
    critic minimises the mean of (G_t - V(s_t))^2

Mnih et al. 2016, arXiv:1602.01783. Their envs ran in threads that each updated the networks;
here they step together and make one batch. The actor and the critic share no layers.
"""

import json
import math
import os
import random
import signal
import sys
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import field, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import filelock
import gymnasium as gym
import numpy as np
import torch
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
Few = Annotated[Count, Field(le=20_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Json = Annotated[dict[str, Any], AS_JSON]


@dataclasses.dataclass(config={"allow_inf_nan": False, "extra": "forbid"})
class Args:
    """Advantage actor-critic over parallel envs. Counts of steps are summed over envs, and accept 1e6."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # for the env; max_episode_steps sets its time limit, and -1 is none
    eval_env_kwargs: Json = field(default_factory=dict)  # laid over those in evaluation, for held-out data
    seed: Whole = 1  # seeds the training run; evaluation has fixed seeds of its own
    total_timesteps: Count = 300_000  # env steps to train for
    run_dir: Folder | None = None  # where the run is saved; None is a new folder under ./runs
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Annotated[Whole, Field(le=10**6)] = 10  # in each; 0 scores the latest training episodes
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return
    init_from: Folder | None = None  # a run's folder, or its best.pt: begin with what it learned
    device: Annotated[str, BeforeValidator(str)] = "cpu"  # where the networks run, such as cuda
    threads: Few = 1  # CPU threads for torch

    hidden: tuple[Few, ...] = (64, 64)  # layer sizes of the actor and of the critic
    normalize_obs: bool = True  # bring observations that are far off centre, huge or tiny into a usable range
    normalize_rewards: bool = True  # divide rewards by the root mean square of those that are not 0
    num_envs: Few = 8  # envs stepped together
    gamma: Fraction = 0.99  # discount per step
    n_step: Few = 8  # most rewards summed before the target bootstraps; each env takes this many steps per update
    entropy_coef: NonNegativeFloat = 0.01  # weight of the bonus for staying random
    actor_lr: PositiveFloat = 7e-4  # RMSprop's step size for the actor
    critic_lr: PositiveFloat = 2e-3  # RMSprop's step size for the critic
    weight_decay: NonNegativeFloat = 0.0  # L2 penalty, added to the gradient (not AdamW's kind)
    max_grad_norm: NonNegativeFloat = 0.5  # clip each optimizer's gradient to this norm; 0 is off


def mlp(sizes: list[int], last_gain: float) -> nn.Sequential:
    """Tanh layers with orthogonal weights. A small `last_gain` starts a policy off with no preference."""
    *hidden, head = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in (*hidden, head):
        nn.init.orthogonal_(layer.weight, last_gain if layer is head else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in hidden for module in (layer, nn.Tanh())), head)


class Actor(nn.Module):
    """pi(a | s): a softmax over discrete actions, or a Gaussian over a Box."""

    def __init__(self, env: gym.Env, hidden: tuple[int, ...]) -> None:
        super().__init__()
        continuous = isinstance(env.action_space, Box)
        outputs = flatdim(env.action_space) if continuous else math.prod(choices(env.action_space))
        self.net = mlp([flatdim(env.observation_space), *hidden, outputs], last_gain=0.01)
        self.log_std = nn.Parameter(torch.full([outputs], -0.5)) if continuous else None

    def forward(self, obs: Tensor) -> Distribution:
        output = self.net(obs)  # (batch, outputs)
        if self.log_std is None:
            return Categorical(logits=output, validate_args=False)
        # Independent sums over the action's dimensions, so that there is one log-probability per sample.
        return Independent(Normal(output, self.log_std.exp(), validate_args=False), 1, validate_args=False)


class Normalizer(nn.Module):
    """Brings each number to a mean within -1 to 1 and a spread of 0.1 to 3. Sensible units hint at what matters."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(4, size, dtype=torch.float64))
        self.units = nn.Buffer(torch.tensor([[0.0], [1.0], [0.0]]).repeat(1, size))

    def observe(self, rows: np.ndarray) -> None:
        count, mean, variance, was_far = self.moments.numpy()  # views, changed in place
        usual = np.sqrt(variance) if count.any() else np.quantile(np.abs(rows), 0.9, axis=0)
        reach = np.where(usual > 0, 10 * usual, np.inf)  # a wild reading counts as only this far off
        deviation = (rows - mean).clip(-reach, reach)
        far = (np.abs(deviation) == reach).all(axis=0)
        count /= 1 + far * was_far  # far off twice running: the env has changed, so the past loses weight
        count[(variance == 0) & (count > 1)] = 1  # and a constant past says nothing of the spread
        was_far[:] = far
        count += len(rows)
        move = deviation.sum(axis=0) / count
        mean += move
        variance += ((deviation * (deviation - move)).sum(axis=0) - len(rows) * variance) / count
        spread = np.sqrt(variance) + 1e-8
        self.units.numpy()[:] = mean, (variance > 0) * spread.clip(0.1, 3) / spread, mean.clip(-1, 1)

    def forward(self, x: Any) -> Any:
        mean, gain, centre = self.units.to(x.device) if isinstance(x, Tensor) else self.units.numpy()
        return ((x - mean) * gain + centre).clip(-10, 10)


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
        limit = 10 * min(filter(None, self.of_rewards.tolist()[2:]), default=math.inf)
        return rewards.clip(-limit, limit) / self.reward()


def n_step_returns(reward: Any, next_value: Any, terminated: Any, truncated: Any, gamma: float) -> np.ndarray:
    """G_t, from arrays of shape (steps, envs). A time limit cuts the sum, but the last state's value still counts."""
    returns = np.zeros_like(reward)
    future = next_value[-1]
    for t in reversed(range(len(reward))):
        future = np.where(truncated[t], next_value[t], future)
        future = np.where(terminated[t], 0, future)
        future = reward[t] + gamma * future
        returns[t] = future
    return returns


def policy_loss(pi: Distribution, action: Tensor, advantage: Tensor, entropy_coef: float) -> Tensor:
    """Its gradient is minus the policy gradient. Its value says nothing about how good the policy is."""
    return -(advantage * pi.log_prob(action) + entropy_coef * pi.entropy()).mean()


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


def train(args: Args, env_fn: Callable | None = None, on_eval: Callable | None = None) -> dict[str, Any]:
    """`on_eval` is given the steps and the score after each evaluation; a true result ends the run."""
    with torch.random.fork_rng(devices=[]), ExitStack() as closing:  # leaving the block saves the run
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        envs = [closing.enter_context(make_env(args, env_fn)) for _ in range(args.num_envs)]
        space = envs[0].observation_space
        policy = Policy(args, envs[0])
        actor = policy.actor
        normalizer = policy.normalizer
        critic = mlp([flatdim(space), *args.hidden, 1], last_gain=1.0).to(args.device).eval()
        actor_rms = torch.optim.RMSprop(actor.parameters(), eps=1e-5, weight_decay=args.weight_decay, foreach=True)
        critic_rms = torch.optim.RMSprop(critic.parameters(), eps=1e-5, weight_decay=args.weight_decay, foreach=True)
        scales = Scales(args)
        policy.parts |= {"critic": critic, "scales": scales}
        run = Run(policy, env_fn, on_eval, closing)
        tensor = partial(torch.as_tensor, device=args.device)
        latest = np.zeros((len(envs), flatdim(space)), np.float32)  # each env's observation
        done = np.ones(len(envs), bool)
        rollout = []
        while run.steps < run.total:
            # Act by drawing from the policy, in every env.
            for index in np.flatnonzero(done).tolist():
                latest[index] = to_vector(space, envs[index].reset(seed=int(rng.integers(2**31)))[0])
            with torch.inference_mode():
                chosen = actor(tensor(normalizer(latest))).sample().cpu().numpy()
            for index, (env, obs, action) in enumerate(zip(envs, latest.copy(), chosen, strict=True)):
                seen, reward, terminated, truncated, info = env.step(to_env_action(env.action_space, action))
                next_obs = to_vector(space, seen)
                latest[index] = next_obs
                done[index] = bool(terminated or truncated)
                rollout.append((obs, action, next_obs, np.float32(reward), bool(terminated), bool(truncated)))
                scales.observe(reward)
                run.count_step(reward, done[index], info, index)

            # Learn from the rollout once.
            if len(rollout) == args.n_step * args.num_envs:
                columns = list(map(np.array, zip(*rollout, strict=True)))
                obs, action, next_obs = columns[:3]  # each is (n_step * num_envs, ...)
                rewards, terminations, truncations = (x.reshape(args.n_step, args.num_envs) for x in columns[3:])
                next_value = critic(tensor(normalizer(next_obs))).detach().cpu().numpy().reshape(rewards.shape)
                returns = n_step_returns(scales.scaled(rewards), next_value, terminations, truncations, args.gamma)
                both = nn.ModuleList([actor, critic]).train()  # for dropout or batch norm, if you add them
                inputs = tensor(normalizer(obs))
                advantage = tensor(returns.ravel()) - critic(inputs).flatten()
                # Detached for the actor: it is to choose better actions, not to move the baseline.
                loss = policy_loss(actor(inputs), tensor(action), advantage.detach(), args.entropy_coef)
                both.eval()
                rise = min(1, run.steps / min(10_000, run.total / 2)) if args.init_from else 1  # spares a warm start
                actor_loss = descend(actor_rms, loss, args.actor_lr * rise**2, args.max_grad_norm)
                critic_loss = descend(critic_rms, advantage.square().mean(), args.critic_lr * rise, args.max_grad_norm)
                if args.normalize_obs:  # only now: the policy that learns must be the one that acted
                    normalizer.observe(obs)
                if (run.steps - len(rollout)) % 1000 < len(rollout):
                    run.log({"loss/actor": actor_loss, "loss/critic": critic_loss})
                rollout.clear()

            # Evaluate and save.
            if run.steps % args.eval_every < len(envs) or run.steps >= run.total:
                run.evaluate()
            if time.monotonic() > run.save_by:
                run.save()
    return run.result


# ======== The algorithm ends here. Below: the env, evaluation, the run's folder and the command line. ========

SCRIPT = Path(__file__).stem
FORMAT = 2  # of the run's folder
SHAPING = ["hidden", "normalize_obs", "normalize_rewards"]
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


class Policy:
    """The modules that acting needs. Called, it gives the env's action for the env's observation, without noise."""

    def __init__(self, args: Any, env: Any) -> None:
        self.args = args
        self.env = env  # only for its spaces
        with refusing(f"--device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.actor = Actor(env, args.hidden).to(args.device).eval()
        self.normalizer: Any = Normalizer(flatdim(env.observation_space)) if args.normalize_obs else nn.Identity()
        self.parts: dict = {"model": self.actor, "normalizer": self.normalizer}

    def outputs(self, obs: Tensor) -> Tensor:
        """For a batch of flat observations, in torch alone: the part that tools/export.py writes."""
        return self.actor.net(self.normalizer(obs))

    @torch.inference_mode()
    def __call__(self, obs: Any) -> Any:
        batch = torch.from_numpy(to_vector(self.env.observation_space, obs)[None])
        output = self.outputs(batch.to(self.args.device))[0].cpu().numpy()
        space = self.env.action_space
        return to_env_action(space, output if isinstance(space, Box) else output.argmax())


def play(policy: Policy, env: Any, seed: int) -> tuple[float, dict[str, Any]]:
    """One episode's return, and its last info."""
    obs, info = env.reset(seed=seed)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        total += reward
        if terminated or truncated:
            return total, info


class Run:
    """The step count, the scores and the files."""

    def __init__(self, policy: Policy, env_fn: Any, on_eval: Any, closing: ExitStack) -> None:
        self.policy = policy
        args = policy.args
        self.args = args
        self.env_fn = env_fn
        self.on_eval = on_eval
        self.shape = {name: str(vars(args)[name]) for name in SHAPING} | {"actions": str(policy.env.action_space)}
        self.folder = args.run_dir or Path(f"runs/{SCRIPT}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(3).hex()}")
        self.result: dict[str, Any] = {"curve": []}
        self.recent: deque[tuple[float, dict]] = deque(maxlen=10)  # training episodes' returns and last infos
        self.rewards: list[list[float]] = [[] for _ in range(args.num_envs)]  # of the episodes under way
        self.steps = 0
        self.total = args.total_timesteps
        if policy.env.has_wrapper_attr("update_running_mean") and policy.env.get_wrapper_attr("update_running_mean"):
            raise Refusal(f"remove NormalizeObservation and NormalizeReward: {SCRIPT} does that itself, and saves it")
        self.masked = policy.env.has_wrapper_attr("action_masks") or "action_mask" in str(policy.env.observation_space)
        if path := args.init_from:
            restore(path if path.suffix == ".pt" else path / "checkpoint.pt", policy.parts, self.shape)
        if any((self.folder / name).exists() for name in ("checkpoint.pt", "best.pt", "result.json")):
            raise Refusal(f"--run-dir {self.folder} holds a run already")
        with refusing(f"--run-dir {self.folder}"):
            closing.enter_context(filelock.FileLock(self.folder / "lock", timeout=0))  # which also makes the folder
            versions = {library.__name__: library.__version__ for library in (gym, np, torch)}
            env_name = env_fn and f"{env_fn.__module__}:{getattr(env_fn, '__qualname__', 'function')}"
            config = {"script": SCRIPT, "args": vars(args), "versions": versions, "env_fn": env_name}
            text = json.dumps(config, default=lambda x: str(x) if isinstance(x, Path) else x.tolist())
            (self.folder / "config.json").write_text(text)
        (self.folder / f"{SCRIPT}.py").write_bytes(Path(__file__).read_bytes())
        print(f"saving to {self.folder}", flush=True)
        self.writer = closing.enter_context(SummaryWriter(self.folder))
        self.bar = closing.enter_context(tqdm(total=self.total, disable=None))
        self.started = time.monotonic()
        self.save_by = time.monotonic() + 300
        closing.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)
        with suppress(ValueError):  # SIGTERM then saves, as Ctrl-C does; only the main thread can take signals
            closing.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        closing.push(lambda _, error, __: self.save() if error and self.steps else None)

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
        """On a fresh env, from the same starts every time, and with the clock stopped. The last one ends the run."""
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
        if mean >= (best := max(score for _, _, score in curve)):
            self.save("best.pt")
        solved = args.stop_at_return is not None and mean >= args.stop_at_return
        if (self.on_eval and self.on_eval(self.steps, mean)) or solved or self.steps >= self.total:
            self.save()
            (self.folder / "result.json").write_text(json.dumps(self.result))
            tqdm.write(f"done: the best return was {best:.6g}, and the last {mean:.6g}")
            self.total = self.steps
        self.started = time.monotonic() - seconds

    def save(self, name: str = "checkpoint.pt") -> None:
        """Write beside the file and then rename, so that a kill or a full disk leaves the old one whole."""
        saved = {key: {x: y.cpu() for x, y in part.state_dict().items()} for key, part in self.policy.parts.items()}
        finite([x.sum().item() for x in saved["model"].values()], "a weight")
        about = {"format": FORMAT, "script": SCRIPT, "shape": self.shape, "steps": self.steps}
        with refusing(f"cannot write {self.folder / name}"), open(self.folder / "partial", "wb") as file:
            torch.save(saved | about, file)  # which flushes
            os.fsync(file.fileno())
        os.replace(file.name, self.folder / name)
        self.save_by = time.monotonic() + 300 if name == "checkpoint.pt" else self.save_by


def restore(file: Path, parts: dict[str, Any], shape: dict[str, str]) -> None:
    """Load those parts that a checkpoint has, unless it has another `shape`. No code in the file can run."""
    with refusing(f"cannot load {file}"), zipfile.ZipFile(file) as archive:
        saved = torch.load(file, "cpu", weights_only=True)
        if archive.testzip() or saved["format"] != FORMAT:  # torch.load does not look at the checksums
            raise ValueError("it is damaged" if archive.testzip() else "its format needs python tools/upgrade.py RUN")
        if differing := [name for name in shape if saved["shape"].get(name, shape[name]) != shape[name]]:
            raise ValueError("; ".join(f"{x} is {saved['shape'][x]} there and {shape[x]} here" for x in differing))
        for name in parts.keys() & saved.keys() - {"scales"}:  # a new run's rewards may be of another size
            parts[name].load_state_dict(saved[name])


def load_args(run_dir: Path, env_fn: Callable | None = None) -> Any:
    with refusing(f"cannot load {run_dir} in {SCRIPT}"):
        config = json.loads((run_dir / "config.json").read_text())
        if config.get("env_fn") and not env_fn:
            raise ValueError(f"its env came from {config['env_fn']}; give that again, as env_fn or --env-fn")
        return Args(**config["args"])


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
