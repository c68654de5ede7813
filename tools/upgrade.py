"""Rewrite a run's folder from an earlier release in today's format, so that a script can resume or load it.

    python tools/upgrade.py runs/NAME

The old files stay beside the new ones, as checkpoint.format1.pt and so on, and a folder that is up to date is left
alone. The policy then takes the same actions as before, and the run goes on with its own networks, optimisers, replay
and flags. play.py and export.py need no upgrade: they read an older folder as it is.

Format 1 is from releases 0d490f2 and d72a444; the first wrote fewer keys. In format 2 the normaliser always stands
beside the model, the statistics have other fields, and a schedule that spans the run has no length of its own.
"""

import dataclasses
import json
import math
import os
import shutil
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import tyro
from filelock import FileLock
from torch import Tensor

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.loading import ALGOS, SCRIPTS, exiting, import_script, read_config

FORMAT = 2
CHECKPOINTS = ("best.pt", "checkpoint.pt")


@dataclasses.dataclass
class Args:
    """Rewrite an older run's folder in today's format, keeping the old files beside the new."""

    run: tyro.conf.Positional[Path]  # the run's folder
    like: str | None = None  # for a run of your own copy: the script in algos/ that it was copied from, as dqn_per


# ---- Flags

RAW = {"normalize_obs": False, "normalize_rewards": False}
PLAIN = dict.fromkeys(["normalize_rewards", "relative_errors", "actor_norm", "small_heads"], False) | {"half_life": 0}
LACKED: dict[str, dict[str, Any]] = {  # what a run did, if it has no such flag and today's default does otherwise
    "a2c": RAW,
    "apex_dqn": RAW | {"final_lr_scale": 1.0},
    "bootstrapped_dqn": RAW | {"final_lr_scale": 1.0},
    "cem": {"normalize_obs": False},
    "ddpg_her": {"actor_norm": False, "small_heads": False, "keep_still": 1.0},
    "ddpg_per": {
        **PLAIN,
        "average_actor": False,
        "num_envs": 1,
        "slow_episodes": 0.0,
        "final_noise_scale": 1.0,
        "horizon_growth": 1.0,
        "optimism": 0.0,
        "shrink": 0.0,
    },
    "dqn_per": RAW | {"action_masks": False, "final_lr_scale": 1.0},
    "dqn_per_atari": {
        "normalize_images": False,
        "normalize_rewards": False,
        "final_lr_scale": 1.0,
        "precision": "fp32",
        "widen_gaps": 0.0,
    },
    "ensemble_ddpg": PLAIN | {"final_lr_scale": 1.0, "slow_episodes": 0.0},
    "ppo": {"action_masks": False, "slow_steps": 0},
    "ppo_lstm": {"action_masks": False},
    "reinforce": {"normalize_obs": False},
    "sac_per": PLAIN | {"final_lr_scale": 1.0, "horizon_growth": 1.0, "shrink": 0.0, "slow_episodes": 0.0},
    "tabular_q": {"action_masks": False},
}


def untagged(value: Any) -> Any:
    """Format 1 tagged the arrays and paths in env_kwargs. They are now recorded as lists and text."""
    if isinstance(value, dict) and value.keys() & {"__array__", "__path__"}:
        print("note: an array or a path in env_kwargs now reaches the env as a list or as text", file=sys.stderr)
        return value.get("__array__", value.get("__path__"))
    if isinstance(value, dict):
        return {key: untagged(each) for key, each in value.items()}
    return [*map(untagged, value)] if isinstance(value, list) else value


def new_settings(name: str, old: dict[str, Any]) -> dict[str, Any]:
    args = LACKED.get(name, {}) | old
    args.update(env_kwargs=untagged(old["env_kwargs"]), eval_env_kwargs={})
    if name in ("apex_dqn", "bootstrapped_dqn", "dqn_per_atari"):
        args.setdefault("atari_preprocessing", "ALE/" in args["env_id"] or "NoFrameskip" in args["env_id"])
    if name in ("apex_dqn", "dqn_per", "dqn_per_atari"):  # None was no half-life
        args["half_life"] = args.get("half_life") or 0
    if args.get("anneal_steps") == args["total_timesteps"]:
        args["anneal_steps"] = None
    if args.get("precision") == "bf16" and args["device"] == "cpu" and max(args["hidden"], default=0) >= 256:
        args["precision"] = "auto"  # format 1 recorded what auto had chosen
    return args


# ---- Checkpoints


def as_normalizer(count: Tensor, mean: Tensor, variance: Tensor, units: list[Tensor]) -> dict[str, Tensor]:
    moments = torch.stack([count.expand_as(mean), mean, variance, torch.zeros_like(mean)])
    return {"moments": moments.double(), "units": torch.stack(units).float()}


def new_normalizer(name: str, saved: dict[str, Any]) -> dict[str, Tensor] | None:
    """None if the run had none, or if it had observed nothing and so changed nothing."""
    model = saved["model"]
    if "normalizer.shift" in model:  # it was the network's first layer
        mean, spread = model["normalizer.moments"].double()
        units = [model["normalizer.shift"], 1 / model["normalizer.scale"]]
        units += [torch.zeros_like(mean)] * (name in ("a2c", "reinforce"))
        return as_normalizer(model["normalizer.count"].double(), mean, spread.square() * (spread > 2e-8), units)
    if "normalizer" in saved and saved["normalizer"]["moments"][0].any():
        count, mean, variance = saved["normalizer"]["moments"]
        return as_normalizer(count, mean, (variance + 1e-8) * (variance > 0), [mean, (variance + 1e-8).rsqrt()])
    return None


def new_scales(saved: dict[str, Any], args: dict[str, Any]) -> dict[str, Tensor] | None:
    """Statistics under which rewards are divided by what they were."""
    old = saved.get("scales", {})
    if "of_returns" in old:
        steps, _, variance, largest = old["of_returns"].tolist()
        peak = 4 * max(math.sqrt(max(variance, 0)), largest / 5)
        return old | {"of_returns": torch.tensor([steps // 1000, peak, peak, peak], dtype=torch.float64)}
    if "sums" in old:
        count, squares = old["sums"].tolist()
        square = squares / max(count, 1)
        rewards = saved.get("replay", {}).get("data/reward", torch.zeros(1))
        largest = max(math.sqrt(square), rewards.abs().max().item()) if count else 0
        return {"of_rewards": torch.tensor([count, square, largest, largest, largest], dtype=torch.float64)}
    if "return_stats" in saved:
        steps, _, variance = saved["return_stats"]["moments"].flatten().tolist()
        peak = 4 * math.sqrt(variance)
        return {"of_returns": torch.tensor([steps // args["rollout_steps"], peak, peak, peak], dtype=torch.float64)}
    return None


def new_checkpoint(name: str, old: dict[str, Any], args: dict[str, Any], spaces: dict[str, str]) -> dict[str, Any]:
    new: dict[str, Any] = dict(old, format=FORMAT, normalizer=new_normalizer(name, old), scales=new_scales(old, args))
    new["shape"] = {key: str(tuple(x) if isinstance(x, list) else x) for key, x in args.items()} | spaces
    for part in new.keys() & {"model", "target"}:
        new[part] = {key: x for key, x in new[part].items() if key != "mask" and not key.startswith("normalizer.")}
    if name in ("ddpg_per", "sac_per", "ensemble_ddpg") and new["normalizer"]:
        moments = new["normalizer"]["moments"]  # with a Gaussian's mean distance, no input is turned down
        new["normalizer"]["moments"] = torch.cat([moments, 0.8 * moments[2:3].sqrt()])
    if name == "a2c" and "critic" in old:  # it stood behind the normaliser, in a Sequential
        new["critic"] = {key.removeprefix("1."): x for key, x in old["critic"].items() if key.startswith("1.")}
    if name == "dqn_per_atari":  # it had no vectors
        for part in new.keys() & {"model", "target"}:
            new[part] = {key.removeprefix("net."): x for key, x in new[part].items()}
        if "data/obs" in old.get("replay", {}):
            empty = torch.zeros(len(old["replay"]["counts"]), 0)
            new["replay"] = old["replay"] | {"data/obs.vector": empty, "data/next_obs.vector": empty}
    if "returns" in old:
        new["hindsight"] = dict(zip(("worst", "best"), new.pop("returns")["rewards"].tolist(), strict=True))
    if name == "dqn_per" and "data/obs" in old.get("replay", {}) and "data/next_mask" not in old["replay"]:
        actions = len(old["model"][f"net.layers.{len(args['hidden'])}.bias"]) - args["dueling"]
        new["replay"] = old["replay"] | {
            "data/next_mask": torch.ones(len(old["replay"]["counts"]), actions, dtype=torch.bool)
        }
    if "rng" in old:
        new.setdefault("torch_rng", torch.Generator().manual_seed(args["seed"]).get_state())
    return {key: value for key, value in new.items() if value is not None and key != "return_stats"}


def spaces_of(script: Any, config: dict[str, Any]) -> dict[str, str]:
    """What a warm start compares. They stay unknown if making the env would run code that the folder names."""
    if not config.get("env_fn") and ":" not in config["args"]["env_id"]:
        with suppress(Exception), script.make_env(script.Args(**config["args"])) as env:
            return {"actions": str(env.action_space), "observations": str(env.observation_space)}
    return {}


def load(file: Path) -> dict[str, Any]:
    with exiting(f"cannot load {file}"):
        saved = torch.load(file, "cpu", weights_only=True, mmap=True)
        if saved["format"] not in (1, FORMAT):
            raise ValueError(f"it is in format {saved['format']}, from a later release")
    return saved


# ---- Folders


def is_old(run: Path) -> bool:
    formats = [load(run / name)["format"] for name in CHECKPOINTS if (run / name).exists()]
    return 1 in formats or "eval_env_kwargs" not in read_config(run)["args"]


def upgrade_into(folder: Path, run: Path, like: str | None = None, policy_only: bool = False) -> list[str]:
    """Write today's form of each of the run's older files in `folder`, and return their names."""
    config = read_config(run)
    if (name := like or config["script"]) not in SCRIPTS:
        sys.exit(f"error: {name!r} is not in algos/. For a copy of one, run tools/upgrade.py {run} --like NAME")
    script = import_script(ALGOS / f"{name}.py")
    config["args"] = args = new_settings(name, config["args"])
    for gone in [] if like else sorted(args.keys() - {field.name for field in dataclasses.fields(script.Args)}):
        print(f"note: --{gone.replace('_', '-')} is gone, and its {args.pop(gone)!r} is dropped", file=sys.stderr)
    written = []
    for file in filter(Path.exists, (run / each for each in CHECKPOINTS)):
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():  # or the new file would carry the damage under sound checksums
                sys.exit(f"error: cannot load {file}: it is damaged")
        saved = load(file)
        saved = new_checkpoint(name, saved, args, spaces_of(script, config)) if saved["format"] == 1 else saved
        with open(folder / file.name, "wb") as new:
            torch.save({key: x for key, x in saved.items() if key != "replay" or not policy_only}, new)
            os.fsync(new.fileno())
        written.append(file.name)
    (folder / "config.json").write_text(json.dumps(config))
    return [*written, "config.json"]


def upgrade(args: Args) -> None:
    """Nothing is replaced until every new file is whole and every old one has its copy, so it can be run again."""
    run = args.run.expanduser()
    if not is_old(run):
        print(f"{run} is up to date")
        return
    with exiting(f"cannot upgrade {run}"), FileLock(run / "lock", timeout=0), TemporaryDirectory(dir=run) as folder:
        names = upgrade_into(Path(folder), run, args.like)
        for name in names:
            if not (kept := run / name.replace(".", ".format1.")).exists():
                os.replace(shutil.copy2(run / name, Path(folder, "kept")), kept)
        for name in names:
            os.replace(Path(folder, name), run / name)
    print(f"{run} is now in format {FORMAT}; the old files are beside the new, as *.format1.*")


if __name__ == "__main__":
    upgrade(tyro.cli(Args))
