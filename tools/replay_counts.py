"""How evenly a replay's rows were drawn, from the checkpoints of runs.

    python tools/replay_counts.py runs/study
    python tools/replay_counts.py runs/study --save results/counts.json

A row's count grows with its age whatever the sampler, so only the oldest tenth of each replay is used. If the
replay is full, those rows are about to be overwritten, and their counts are nearly final. Runs are pooled as in
tools/report.py: those that differ only in their seed make one row.
"""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.provenance import commit, cpu
from tools.parts.reading import grouped, runs_by_folder
from tools.parts.tables import table

HEADER = "Task|Script|Variant|Rows|Mean times drawn|Least|5%|Median|95%|Most|Share of draws to the top tenth"


@dataclass
class Args:
    """Print how many times the oldest rows of each run's replay were drawn."""

    folders: tyro.conf.Positional[tuple[Path, ...]]  # run folders, or folders to search for them
    save: Path | None = None  # write the table here, for tools/report.py

    def __post_init__(self) -> None:
        self.folders = tuple(folder.expanduser() for folder in self.folders)
        self.save = self.save and self.save.expanduser()


def oldest_tenth(counts: np.ndarray, added: int) -> np.ndarray:
    """`counts` is by slot. The oldest row is in the slot that will be written next, or in the first."""
    return np.roll(counts, -(added % len(counts)))[: max(1, len(counts) // 10)]


def read_counts(folder: Path) -> np.ndarray:
    try:
        checkpoint = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True, mmap=True)
        if "replay" not in checkpoint or not checkpoint["replay"]["added"]:
            raise ValueError("its checkpoint holds no replay")
        return oldest_tenth(checkpoint["replay"]["counts"].numpy(), checkpoint["replay"]["added"])
    except Exception as error:
        sys.exit(f"error: cannot read the run in {folder}: {error!s:.500}")


def spread(counts: np.ndarray) -> list[str]:
    percentiles = np.percentile(counts, [0, 5, 50, 95, 100], method="inverted_cdf")
    share = np.sort(counts)[-max(1, len(counts) // 10) :].sum() / max(1, counts.sum())
    return [f"{len(counts):,}", f"{counts.mean():,.1f}", *(f"{x:,}" for x in percentiles), f"{share:.0%}"]


def main(args: Args) -> None:
    found = runs_by_folder(args.folders)
    if not found:
        sys.exit(f"error: there is no finished run under {' '.join(map(str, args.folders))}")
    groups = grouped([run | {"counts": read_counts(folder)} for folder, run in found.items()])
    rows = [[*key, *spread(np.concatenate([run["counts"] for run in group]))] for key, group in groups.items()]
    print(table(HEADER, rows))
    if args.save:
        command = shlex.join(["python", "tools/replay_counts.py", *(f"runs/{x.resolve().name}" for x in args.folders)])
        made = {"command": command, "commit": commit(), "cpu": cpu(), "versions": {"numpy": np.__version__}}
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps(made | {"tables": {HEADER: rows}}) + "\n")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except OSError as error:
        sys.exit(f"error: {error}")
