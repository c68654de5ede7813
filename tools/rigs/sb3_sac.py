"""Stable-Baselines3's SAC, scored as our scripts are, so that tools/sweep.py and tools/report.py take it for one.

    python tools/sweep.py --out runs/peer --scripts tools/rigs/sb3_sac.py --env-ids Walker2d-v4 --seeds 1 2 3

It has its own defaults, and the 10,000 random steps that RL Zoo gives it on MuJoCo. It saves no policy.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
from tools.parts.playing import evaluate


@dataclass
class Args:
    """Train Stable-Baselines3's SAC on one thread. Needs the bench extra."""

    run_dir: Path  # where config.json and result.json are written
    env_id: str = "Walker2d-v4"  # a Gymnasium id
    seed: int = 1  # seeds the training run
    total_timesteps: int = 60_000  # env steps to train for
    learning_starts: int = 10_000  # steps of random actions before the first update
    eval_every: int = 10_000  # steps between evaluations
    eval_episodes: int = 10  # noise-free episodes in each
    stop_at_return: float | None = None  # stop at the first evaluation that reaches this mean return

    def __post_init__(self) -> None:
        if min(self.total_timesteps, self.eval_every, self.eval_episodes) < 1:
            raise ValueError("--total-timesteps, --eval-every and --eval-episodes must each be at least 1")


def make_env(args: Args) -> gym.Env:
    """With flat observations, as our scripts see them: DeepMind Control gives a Dict."""
    return gym.wrappers.FlattenObservation(gym.make(args.env_id))


def main(args: Args) -> None:
    try:
        from stable_baselines3 import SAC
    except ImportError:
        sys.exit('error: this needs the bench extra: in the plainrl folder, pip install ".[bench]"')
    if (args.run_dir / "config.json").exists():
        sys.exit(f"error: --run-dir {args.run_dir} already holds a run")
    torch.set_num_threads(1)
    model = SAC("MlpPolicy", make_env(args), learning_starts=args.learning_starts, seed=args.seed, device="cpu")
    args.run_dir.mkdir(parents=True, exist_ok=True)
    config = {"script": "sb3_sac", "args": asdict(args)}
    (args.run_dir / "config.json").write_text(json.dumps(config, default=str))

    curve, seconds = [], 0.0
    while left := args.total_timesteps - model.num_timesteps:
        started = time.perf_counter()
        model.learn(min(left, args.eval_every), reset_num_timesteps=False)
        seconds += time.perf_counter() - started
        episodes = evaluate(lambda obs: model.predict(obs, deterministic=True)[0], make_env(args), args.eval_episodes)
        score = float(np.mean([total for total, _ in episodes]))
        curve.append([model.num_timesteps, seconds, score])
        print(f"step {model.num_timesteps}  {seconds:.0f} s  return {score:.6g}", flush=True)
        if args.stop_at_return is not None and score >= args.stop_at_return:
            break
    (args.run_dir / "result.json").write_text(json.dumps({"eval_return": curve[-1][2], "curve": curve}))


if __name__ == "__main__":
    main(tyro.cli(Args))
