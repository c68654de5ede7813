"""Blind Cliffwalk (Schaul et al. 2016, arXiv:1511.05952): what prioritizing gains when nearly all rows are failures.

    python tools/rigs/cliffwalk.py --sizes 4 8 --seeds 3
    python tools/rigs/cliffwalk.py --save results/cliffwalk.json

There are n states in a line and two actions. The right one, which alternates from state to state, moves on; the
wrong one ends the episode. The only reward is 1 for leaving the last state, and gamma is 1 - 1/n. The replay holds
the transitions of all 2^n action sequences, shuffled, so one row in 2^(n+1) - 2 has the reward.

Tabular Q-learning, from small random values and with a step size of 1/4, replays one row at a time until the mean
squared error of Q is under 0.001. The prioritized samplers have alpha 1 and no importance weights.
"""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
from common import Replay
from tools.parts.provenance import commit, cpu

SAMPLERS = ("uniform", "proportional", "rank")


@dataclass
class Args:
    """Count the updates that each sampler needs to solve Blind Cliffwalk."""

    sizes: tuple[int, ...] = (2, 4, 6, 8, 10, 12)  # numbers of states; each one more doubles the time or so
    seeds: int = 10  # runs at each size, seeded from 1 up
    save: Path | None = None  # write the counts here, for tools/report.py

    def __post_init__(self) -> None:
        if self.seeds < 1:
            raise ValueError(f"--seeds {self.seeds} must be at least 1")
        if not self.sizes or not all(2 <= size <= 20 for size in self.sizes):
            raise ValueError(f"--sizes {' '.join(map(str, self.sizes))} must be from 2 to 20")


def transitions(size: int) -> dict[str, np.ndarray]:
    """Half of the sequences that reach a state leave it by each action."""
    state, action = np.divmod(np.arange(2 * size), 2)
    right, last = action == state % 2, state == size - 1
    rows = {"state": state, "action": action, "reward": 1.0 * (right & last), "next_state": (state + 1) % size}
    rows["discount"] = (1 - 1 / size) * (right & ~last)
    return {name: column.repeat(2 ** (size - 1 - state)) for name, column in rows.items()}


def true_values(size: int) -> np.ndarray:
    q, states = np.zeros((size, 2)), np.arange(size)
    q[states, states % 2] = (1 - 1 / size) ** (size - 1 - states)
    return q


def updates_needed(size: int, sampler: str, seed: int) -> int:
    rng, rows, truth = np.random.default_rng(seed), transitions(size), true_values(size)
    order = rng.permutation(len(rows["state"]))
    replay = Replay(len(order), sampler, alpha=1.0, seed=int(rng.integers(2**31)))
    replay.add(**{name: column[order] for name, column in rows.items()})
    q, updates = rng.normal(0, 0.1, (size, 2)), 0
    while np.square(q - truth).mean() >= 1e-3:
        batch = replay.sample(1)
        row = {name: column.item() for name, column in batch.data.items()}
        error = row["reward"] + row["discount"] * q[row["next_state"]].max() - q[row["state"], row["action"]]
        q[row["state"], row["action"]] += error / 4
        replay.update(batch.ids, [error])
        updates += 1
    return updates


def main(args: Args) -> None:
    points = []
    for size in args.sizes:
        counts = {name: [updates_needed(size, name, seed + 1) for seed in range(args.seeds)] for name in SAMPLERS}
        points.append({"states": size, "rows": len(transitions(size)["state"]), "updates": counts})
        medians = "  ".join(f"{name} {np.median(counts[name]):,.0f}" for name in SAMPLERS)
        print(f"{size} states, median updates: {medians}", flush=True)
    if args.save:
        flags = ["--sizes", *map(str, args.sizes), "--seeds", str(args.seeds)]
        found = {"command": shlex.join(["python", "tools/rigs/cliffwalk.py", *flags]), "commit": commit(), "cpu": cpu()}
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps(found | {"versions": {"numpy": np.__version__}, "points": points}) + "\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
