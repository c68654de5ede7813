"""The replay study: six ways to draw rows in ddpg_per.py, on seven MuJoCo tasks and three with sparse rewards.

    MUJOCO_GL=disable python tools/rigs/study.py --out runs/replay --cores 2
    python tools/report.py runs/replay --save study

It needs `pip install shimmy dm_control`, and from 12 to 20 core-hours. The same command goes on after a stop.

The arms share the Huber loss, their seeds and every other default. A run's measure is the mean of its ten evaluations,
scaled by results/scales.json. An arm's score is the interquartile mean of its runs, over all tasks, and its interval
is a bootstrap that redraws seeds within each task. No run is left out. Each arm is compared with `uniform`, and with
the default, `lap-recency`. One that beats the default, with 0 outside its interval, takes its place if full-length
runs on the tuning seeds agree.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
from tools import sweep

ARMS = {
    "uniform": "--replay uniform",
    "recency": "--replay uniform --half-life 28000",
    "lap": "--replay lap --half-life 0",
    "lap-recency": "--replay lap --half-life 28000",
    "proportional": "--replay proportional",
    "rank": "--replay rank",
}
STEPS = {  # about where the default's curve begins to flatten
    "Walker2d-v4": 300_000,
    "Hopper-v4": 300_000,
    "HalfCheetah-v4": 200_000,
    "Swimmer-v4": 150_000,
    "Reacher-v4": 60_000,
    "InvertedPendulum-v4": 24_000,
    "InvertedDoublePendulum-v4": 40_000,
    "shimmy:dm_control/cartpole-swingup_sparse-v0": 300_000,
    "shimmy:dm_control/pendulum-swingup-v0": 240_000,
    "shimmy:dm_control/reacher-hard-v0": 160_000,
}


@dataclass
class Args:
    """Run the replay study, a seed at a time."""

    out: Path  # the folder that holds the runs' folders
    seeds: tuple[int, ...] = (221, 222, 223, 224, 225)  # each is run on every task and arm
    env_ids: tuple[str, ...] = tuple(STEPS)  # some of the study's tasks
    cores: int = 1  # runs at a time, with one thread each

    def __post_init__(self) -> None:
        if unknown := set(self.env_ids) - STEPS.keys():
            raise ValueError(f"--env-ids {min(unknown)} is not among the study's tasks, {list(STEPS)}")


def sweep_words(args: Args, seed: int, env_id: str) -> list[str]:
    """The arguments of a sweep over the arms, so that a task's arms run at the same time and on the same machine."""
    words = ["--out", str(args.out), "--scripts", "ddpg_per", "--env-ids", env_id, "--seeds", str(seed)]
    words += ["--cores", str(args.cores), "--variants", *(f"{name}={flags}" for name, flags in ARMS.items())]
    words += ["--", "--total-timesteps", str(STEPS[env_id]), "--eval-every", str(STEPS[env_id] // 10)]
    words += ["--eval-episodes", "5", "--loss", "huber"]
    return words + ["--gamma", "0.9999"] * (env_id == "Swimmer-v4")


def main(args: Args) -> int:
    for seed in args.seeds:
        for env_id in args.env_ids:
            if status := sweep.main(sweep_words(args, seed, env_id)):
                return status
    return 0


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args)))
