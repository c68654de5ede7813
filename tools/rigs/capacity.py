"""Measure how far Ape-X, subprocess envs and the frame replay scale, on an idle machine.

    python tools/rigs/capacity.py --only actors intake backlog --save results/apex_capacity.json
    python tools/rigs/capacity.py --only frames        takes 8 GB of memory, and as much disk for a moment

actors    steps a second with 1, 2, 4 and 8 actors on an env that sleeps in `step`, learning as usual
intake    steps a second that the learner takes in, making no updates, from two actors whose envs cost nothing
backlog   memory while actors that never wait send a slow learner ten times its replay's capacity
frames    peak memory of dqn_per_atari.py training and saving with a full replay of frames that never repeat
workers   steps a second of ddpg_per.py and sac_per.py on an env that sleeps, alone and in eight subprocesses

It needs the bench, atari and minatar extras.
"""

import contextlib
import importlib.util
import io
import itertools
import json
import shlex
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
from algos import apex_dqn, ddpg_per, dqn_per_atari, sac_per
from tools.parts.provenance import commit, cpu

Tables = dict[str, list[list[Any]]]  # rows under their header, whose columns are split by |
Measurement = Literal["actors", "intake", "backlog", "frames", "workers"]


@dataclass
class Args:
    """Measure how far Ape-X, subprocess envs and the frame replay scale."""

    only: tuple[Measurement, ...] = ("actors", "intake", "backlog")  # which
    rows: int = 1_000_000  # in the full replay of `frames`; the other measurements' lengths are in proportion
    save: Path | None = None  # write the measurements here, for tools/report.py

    def __post_init__(self) -> None:
        if self.rows < 1000:
            raise ValueError(f"--rows {self.rows} must be at least 1000")


class Sleepy(gym.Wrapper):
    """Slow steps that take hardly any CPU, like those of a simulator on another machine."""

    def __init__(self, env: gym.Env, seconds: float = 0.01) -> None:
        super().__init__(env)
        self.seconds = seconds

    def step(self, action: Any) -> tuple:
        time.sleep(self.seconds)
        return super().step(action)


if "SleepyCartPole-v0" not in gym.registry:  # this file is imported again for its env's sake
    gym.register("SleepyCartPole-v0", lambda **kwargs: Sleepy(gym.make("CartPole-v1", **kwargs)), max_episode_steps=20)


class Noise(gym.Env):
    """Shows numbers that never repeat, at almost no cost."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, space: Any) -> None:
        self.observation_space = space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: Any) -> tuple:
        space: Any = self.observation_space
        obs = np.frombuffer(self.np_random.bytes(space.low.size), np.uint8).reshape(space.shape)
        return (obs % 2 if space.dtype == bool else obs).astype(space.dtype), 0.0, False, False, {}


def noise_like(space: Any) -> gym.Env:
    """With the observations of a real task: for Atari, a stack of four frames."""
    if space.shape != (4, 84, 84):
        return gym.wrappers.TimeLimit(Noise(space), 500)
    return gym.wrappers.FrameStackObservation(noise_like(gym.spaces.Box(0, 255, (84, 84), np.uint8)), 4)


def train(script: Any, env_fn: Any = None, on_eval: Any = None, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return script.train(script.Args(run_dir=Path(folder), **{"eval_episodes": 1} | settings), env_fn, on_eval)


def apex_rate(steps: int, **settings: Any) -> float:
    """Over the last two thirds of a run."""
    rare = {"eval_every": steps // 3, "checkpoint_every": 10**9, "save_replay": False}
    first, *_, last = train(apex_dqn, total_timesteps=steps, **rare, **settings)["curve"]
    return (last[0] - first[0]) / (last[1] - first[1])


def actors(rows: int) -> Tables:
    env_id = "tools.rigs.capacity:SleepyCartPole-v0"
    rates = {
        n: apex_rate(n * max(300, rows * 3 // 2000), env_id=env_id, num_actors=n, learning_starts=100)
        for n in (1, 2, 4, 8)
    }
    return {
        "Actors|Steps a second|Times one actor": [
            [n, round(rate), f"{rate / rates[1]:.2f}"] for n, rate in rates.items()
        ]
    }


def intake(rows: int) -> Tables:
    found = []
    lengths = {"CartPole-v1": rows * 3 // 10, "MinAtar/Breakout-v1": rows // 6, "ALE/Pong-v5": rows // 40}
    for env_id, steps in lengths.items():
        args = apex_dqn.Args(env_id=env_id, env_kwargs={"max_episode_steps": 200})
        with apex_dqn.make_env(args) as env:
            args = apex_dqn.with_defaults(args, env.observation_space)
            acting = apex_dqn.rollouts(apex_dqn.Policy(args, env), [env], 0.1, np.random.default_rng(0))
            next(acting)
            started = time.perf_counter()
            actor = len(list(itertools.islice(acting, 10))) * args.rollout_steps / (time.perf_counter() - started)
        free = {"env_fn": partial(noise_like, env.observation_space), "num_envs": 50, "hidden": (), "eval_episodes": 0}
        limit = apex_rate(max(900, steps), learning_starts=10**9, buffer_size=1000, **free)
        found.append([env_id, round(limit), round(actor), f"{limit / actor:.1f}"])
    return {"Task|Learner's intake, steps a second|One real actor's steps a second|Such actors to fill it": found}


def backlog(rows: int) -> Tables:
    import psutil

    capacity, found = max(100, rows // 50), []

    def note(steps: int, _: float) -> None:
        learner, *workers = (x.memory_info().rss / 1e6 for x in [psutil.Process(), *psutil.Process().children()])
        found.append([steps // capacity, round(learner), round(sum(workers))])

    lengths = {"buffer_size": capacity, "eval_every": capacity, "total_timesteps": 10 * capacity}
    slow = {"wait_for_learner": False, "train_every": 1, "learning_starts": 1}
    train(apex_dqn, on_eval=note, env_id="MinAtar/Breakout-v1", checkpoint_every=10**9, **lengths, **slow)
    return {f"Steps, in capacities of {capacity:,} rows|Learner, MB|Two actors and the tester, MB": found}


def frames(rows: int) -> Tables:
    import resource

    def peak() -> str:
        unit = 1 if sys.platform == "darwin" else 1024
        return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f}"

    before = peak()
    screen = partial(noise_like, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8))
    lengths = {"buffer_size": rows, "learning_starts": rows, "total_timesteps": rows + 100}
    train(dqn_per_atari, screen, num_envs=10, eval_episodes=0, checkpoint_every=10**9, **lengths)
    return {"Rows|Peak before the run, GB|Peak after filling, training and saving, GB": [[rows, before, peak()]]}


def slow_pendulum() -> gym.Env:
    return Sleepy(gym.make("Pendulum-v1"), 0.02)


def worker_rate(script: Any, envs: int, steps: int) -> float:
    """Over the last two thirds of a run of `steps` in each env, all of which is spent learning."""
    third = envs * (steps // 3)
    settings = {"total_timesteps": 3 * third, "eval_every": third, "eval_episodes": 0, "learning_starts": 0}
    first, _, last = train(script, slow_pendulum, num_envs=envs, subprocess_envs=envs > 1, **settings)["curve"]
    return (last[0] - first[0]) / (last[1] - first[1])


def workers(rows: int) -> Tables:
    found = []
    for script in (ddpg_per, sac_per):
        one, eight = (worker_rate(script, envs, max(9, rows // 2000)) for envs in (1, 8))
        found.append([script.SCRIPT, round(one), round(eight), f"{eight / one:.2f}"])
    return {"Script|One env, steps a second|Eight subprocess envs|Ratio": found}


def main(args: Args) -> None:
    if "backlog" in args.only and not importlib.util.find_spec("psutil"):
        sys.exit('error: this needs the bench extra: in the plainrl folder, pip install ".[bench]"')
    torch.set_num_threads(1)
    measurements = {"actors": actors, "intake": intake, "backlog": backlog, "frames": frames, "workers": workers}
    tables: Tables = {}
    for name in args.only:
        for header, rows in measurements[name](args.rows).items():
            tables[header] = rows
            print(header.replace("|", " | "), *(" | ".join(map(str, row)) for row in rows), sep="\n", flush=True)
    if args.save:
        command = shlex.join(["python", "tools/rigs/capacity.py", "--only", *args.only, "--rows", str(args.rows)])
        found = {"command": command, "commit": commit(), "cpu": cpu(), "versions": {"torch": torch.__version__}}
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps(found | {"tables": tables}) + "\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
