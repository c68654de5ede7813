"""Time plainrl beside Stable-Baselines3, cpprb and, where it is installed, SBX. Run it on an idle machine.

    python tools/rigs/speed.py
    python tools/rigs/speed.py --only ddpg replay --save results/speed.json

The sides of a comparison take turns, round after round, on one core, with the same layer sizes, batch size
and number of updates. Warm-up is not timed. A ratio is the median over rounds, with the lowest and highest.
"""

import os

os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

import contextlib
import importlib.metadata
import importlib.util
import io
import json
import shlex
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
from algos import ddpg_per, dqn_per, dqn_per_atari, ppo, ppo_lstm, ppo_pixels
from common import Replay
from tools.parts.provenance import commit, cpu

Side = Callable[[], float]  # does one round's work and returns its steps per second
Comparison = Literal["ddpg", "td3", "dqn", "ppo", "lstm", "dqn-atari", "ppo-atari", "replay", "scaling"]
SAMPLERS = ("proportional", "lap", "rank")
ROW = {"obs": 17, "action": 6, "reward": 1, "discount": 1, "next_obs": 17}  # float32 widths, as for Walker2d


@dataclass
class Args:
    """Time plainrl beside its peers. Needs the bench extra."""

    only: tuple[Comparison, ...] = ("ddpg", "td3", "dqn", "ppo", "replay", "scaling")  # what to measure
    rounds: int = 5  # turns that each side takes
    rows: int = 1_000_000  # in the replay comparison; scaling takes a tenth of this, this, and ten times this
    save: Path | None = None  # write the measurements here, for tools/report.py

    def __post_init__(self) -> None:
        if self.rounds < 1 or self.rows < 10:
            raise ValueError(f"--rounds {self.rounds} must be at least 1, and --rows {self.rows} at least 10")


def ours(script: Any, warm_up: int, steps: int, **settings: Any) -> Side:
    """The script as users run it, with its logging. Its own clock leaves evaluation out."""

    def side() -> float:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            schedule = {"total_timesteps": warm_up + steps, "eval_every": warm_up, "eval_episodes": 1}
            with contextlib.redirect_stderr(io.StringIO()):
                curve = script.train(script.Args(run_dir=Path(folder), **schedule, **settings))["curve"]
        return (curve[-1][0] - curve[0][0]) / (curve[-1][1] - curve[0][1])

    return side


def peer(library: str, name: str, env_id: str, warm_up: int, steps: int, hidden: list[int], **settings: Any) -> Side:
    def side() -> float:
        from stable_baselines3.common.env_util import make_vec_env

        env = make_vec_env(env_id, n_envs=8 if name == "PPO" else 1)
        # A fresh dict each time: DDPG writes n_critics=1 into the one that it is given.
        model = getattr(importlib.import_module(library), name)(
            "MlpPolicy", env, policy_kwargs={"net_arch": hidden}, device="cpu", seed=1, **settings
        )
        model.learn(warm_up)
        before, started = model.num_timesteps, time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        return (model.num_timesteps - before) / (time.perf_counter() - started)

    return side


def actor_critic_sides(name: str) -> dict[str, Side]:
    """Walker2d, 256-256, batches of 256, an update a step. Ours alone prioritizes."""
    shared: dict[str, Any] = {"env_id": "Walker2d-v4", "warm_up": 600, "steps": 600, "learning_starts": 300}
    shared |= {"hidden": [256, 256], "batch_size": 256}
    plain: dict[str, Any] = {"replay": "proportional", "n_step": 1, "saturation_penalty": 0.0, "train_every": 1}
    plain |= {"num_envs": 1, "horizon_growth": 1.0, "optimism": 0.0, "shrink": 0.0}
    plain |= dict.fromkeys(["layer_norm", "actor_norm", "average_actor", "normalize_obs", "normalize_rewards"], False)
    plain |= {"num_critics": 1, "policy_delay": 1, "target_noise": 0.0} if name == "DDPG" else {}
    sides = {"Stable-Baselines3": peer("stable_baselines3", name, **shared)}
    sides |= in_each_precision(ddpg_per, **shared, **plain)
    if name == "DDPG" and importlib.util.find_spec("sbx"):
        sides["SBX"] = peer("sbx", name, **shared)
    if name == "TD3":  # not like for like: this is the rate that the time to a good score rests on
        sides["plainrl, its defaults"] = ours(ddpg_per, 800, 3200, env_id="Walker2d-v4", learning_starts=400)
    return sides


def dqn_sides() -> dict[str, Side]:
    """CartPole, 128-128, batches of 128, an update every 4 steps, epsilon 0.05. Ours alone prioritizes."""
    shared: dict[str, Any] = {"env_id": "CartPole-v1", "warm_up": 2000, "steps": 4000, "learning_starts": 1000}
    shared |= {"hidden": [128, 128], "batch_size": 128}
    plain = {"double": False, "dueling": False, "layer_norm": False, "n_step": 1, "train_every": 4, "epsilon_steps": 1}
    plain |= {"normalize_obs": False, "normalize_rewards": False}
    theirs: dict[str, Any] = {"train_freq": 4, "target_update_interval": 250, "exploration_initial_eps": 0.05}
    return {
        "Stable-Baselines3": peer("stable_baselines3", "DQN", **shared, **theirs),
        "plainrl, float32": ours(dqn_per, precision="fp32", **shared, **plain),
    }


def ppo_sides() -> dict[str, Side]:
    """CartPole, 8 envs, 64-64, rollouts of 2,048, 10 epochs of batches of 256. Neither normalises."""
    shared: dict[str, Any] = {"env_id": "CartPole-v1", "warm_up": 4096, "steps": 12_288}
    shared |= {"hidden": [64, 64], "batch_size": 256}
    plain = {"normalize_obs": False, "normalize_rewards": False}
    return {
        "Stable-Baselines3": peer("stable_baselines3", "PPO", n_steps=256, n_epochs=10, **shared),
        "plainrl, float32": ours(ppo, num_envs=8, rollout_steps=2048, epochs=10, **shared, **plain),
    }


def lstm_sides() -> dict[str, Side]:
    """CartPole, 16 envs, a shared LSTM of 64 and heads of 64, rollouts of 2,048, 8 epochs of batches of 256."""

    def theirs() -> float:
        from sb3_contrib import RecurrentPPO
        from stable_baselines3.common.env_util import make_vec_env

        sizes = {"net_arch": [64], "lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        env = make_vec_env("CartPole-v1", n_envs=16)
        model = RecurrentPPO("MlpLstmPolicy", env, n_steps=128, batch_size=256, n_epochs=8, policy_kwargs=sizes)
        model.learn(2048)
        started = time.perf_counter()
        model.learn(8192, reset_num_timesteps=False)
        return 8192 / (time.perf_counter() - started)

    return {"sb3-contrib": theirs, "plainrl, float32": ours(ppo_lstm, 2048, 8192, env_id="CartPole-v1")}


def atari_peer(name: str, envs: int, warm_up: int, steps: int, **settings: Any) -> Side:
    def side() -> float:
        import stable_baselines3
        from stable_baselines3.common.env_util import make_atari_env
        from stable_baselines3.common.vec_env import VecFrameStack

        importlib.import_module("ale_py")  # which registers its games
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", envs), 4)
        model = getattr(stable_baselines3, name)("CnnPolicy", env, device="cpu", seed=1, **settings)
        model.learn(warm_up)
        started = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        return steps / (time.perf_counter() - started)

    return side


def in_each_precision(script: Any, **settings: Any) -> dict[str, Side]:
    names = {"fp32": "float32"} | ({"bf16": "bfloat16"} if torch.cpu._is_avx512_bf16_supported() else {})
    return {f"plainrl, {name}": ours(script, precision=flag, **settings) for flag, name in names.items()}


def dqn_atari_sides() -> dict[str, Side]:
    """Pong, the Nature network, plain DQN, batches of 32, an update every 4 steps. Ours alone prioritizes."""
    shared: dict[str, Any] = {"warm_up": 200, "steps": 800, "learning_starts": 100, "batch_size": 32}
    shared |= {"buffer_size": 10_000}
    plain = {"double": False, "dueling": False, "layer_norm": False, "n_step": 1, "train_every": 4, "epsilon_steps": 1}
    theirs = atari_peer("DQN", 1, train_freq=4, exploration_initial_eps=0.05, **shared)
    own = in_each_precision(dqn_per_atari, env_id="PongNoFrameskip-v4", num_envs=1, **shared, **plain)
    return {"Stable-Baselines3": theirs} | own


def ppo_atari_sides() -> dict[str, Side]:
    """Pong, 8 envs, the Nature network with linear heads, rollouts of 1,024, 4 epochs of batches of 256."""
    shared: dict[str, Any] = {"warm_up": 1024, "steps": 1024, "batch_size": 256}
    theirs = atari_peer("PPO", 8, n_steps=128, n_epochs=4, **shared)
    own = in_each_precision(ppo_pixels, env_id="PongNoFrameskip-v4", num_envs=8, epochs=4, hidden=(), **shared)
    return {"Stable-Baselines3": theirs} | own


def rows_of(count: int) -> dict[str, Any]:
    return {name: np.ones((count, width), np.float32) for name, width in ROW.items()}


def full_replay(sampler: str, rows: int, half_life: int | None = None) -> Replay:
    replay, rng = Replay(rows, sampler, seed=0, half_life=half_life), np.random.default_rng(0)
    while len(replay) < rows:
        replay.add(errors=rng.lognormal(size=min(rows, 10_000)), **rows_of(min(rows, 10_000)))
    return replay


def replay_rate(step: Callable[[np.ndarray], Any], steps: int) -> float:
    errors = np.random.default_rng().lognormal(size=(1000, 256))
    started = time.perf_counter()
    for i in range(steps):
        step(errors[i % 1000])
    return steps / (time.perf_counter() - started)


def our_replay(replay: Replay) -> Side:
    """A step adds a row, samples 256 and updates them. A round is a whole number of rank's re-sorting periods."""
    row, period = rows_of(1), max(1, len(replay) // 1000)

    def step(errors: np.ndarray) -> None:
        replay.add(**row)
        replay.update(replay.sample(256, beta=0.5).ids, errors)

    return partial(replay_rate, step, period * -(-1000 // period) if replay.sampler == "rank" else 2000)


def cpprb_replay(rows: int) -> Side:
    import cpprb

    theirs, row = cpprb.PrioritizedReplayBuffer(rows, {name: {"shape": n} for name, n in ROW.items()}), rows_of(1)
    theirs.add(priorities=np.random.default_rng(0).lognormal(size=rows), **rows_of(rows))

    def step(errors: np.ndarray) -> None:
        theirs.add(**row)
        theirs.update_priorities(theirs.sample(256, beta=0.5)["indexes"], errors)

    return partial(replay_rate, step, 2000)


def scaling(sampler: str, rows: int) -> dict[str, Any]:
    """A step's cost, the memory held over that of the rows alone, and the time to write a checkpoint."""
    tracemalloc.start()
    replay = Replay(rows, sampler, seed=0)
    replay.add(**rows_of(1))  # which allocates everything
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    replay = full_replay(sampler, rows)
    step = 1e6 / our_replay(replay)()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        state = {key: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for key, x in replay.state_dict().items()}
        ddpg_per.write(Path(folder, "checkpoint.pt"), state)
        seconds = time.perf_counter() - started
    memory = held / (rows * 4 * sum(ROW.values()))
    return {"sampler": sampler, "rows": rows, "microseconds": step, "memory": memory, "save_seconds": seconds}


def compare(name: str, sides: dict[str, Side], rounds: int) -> dict[str, list[float]]:
    """Each side's rate in each round. The first side is the one that the others are measured against."""
    turns = [{label: side() for label, side in sides.items()} for _ in range(rounds)]
    rates = {label: [turn[label] for turn in turns] for label in sides}
    for label, own in rates.items():
        ratio = np.divide(own, next(iter(rates.values())))
        spread = f"{np.median(ratio):.2f}x ({ratio.min():.2f} to {ratio.max():.2f})"
        print(f"{name:10}{label:30}{np.median(own):8.0f} steps/s  {spread}", flush=True)
    return rates


def main(args: Args) -> None:
    peers = {"replay": "cpprb", "lstm": "sb3_contrib"}
    needs = {peers.get(name, "stable_baselines3") for name in args.only if name != "scaling"}
    if not all(importlib.util.find_spec(library) for library in needs):
        sys.exit('error: this needs the bench extra: in the plainrl folder, pip install ".[bench]"')
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for one thread
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    comparisons: dict[str, Callable[[], dict[str, Side]]] = {
        "ddpg": partial(actor_critic_sides, "DDPG"),
        "td3": partial(actor_critic_sides, "TD3"),
        "dqn": dqn_sides,
        "ppo": ppo_sides,
        "lstm": lstm_sides,
        "dqn-atari": dqn_atari_sides,
        "ppo-atari": ppo_atari_sides,
        "replay": lambda: (
            {"cpprb": cpprb_replay(args.rows)}
            | {f"plainrl, {sampler}": our_replay(full_replay(sampler, args.rows)) for sampler in SAMPLERS}
            | {"plainrl, lap with a half-life": our_replay(full_replay("lap", args.rows, half_life=7_000))}
        ),
    }
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    versions = {
        name: installed[name]
        for name in ("torch", "stable-baselines3", "sb3-contrib", "sbx-rl", "cpprb")
        if name in installed
    }
    command = shlex.join(["python", "tools/rigs/speed.py", "--only", *args.only])
    command += f" --rounds {args.rounds} --rows {args.rows}"
    found: dict[str, Any] = {"command": command, "commit": commit(), "cpu": cpu(), "versions": versions, "scaling": []}
    found["rates"] = {name: compare(name, comparisons[name](), args.rounds) for name in args.only if name != "scaling"}
    for sampler in ("proportional", "rank") * ("scaling" in args.only):
        for rows in (args.rows // 10, args.rows, args.rows * 10):
            found["scaling"].append(point := scaling(sampler, rows))
            line = "{sampler:13}{rows:11,} rows {microseconds:6.0f} us  memory {memory:.2f}x  save {save_seconds:.1f} s"
            print(line.format(**point), flush=True)
    if args.save:
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
