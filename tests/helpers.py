"""Ways to run any script from a test."""

import importlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("[a-z]*.py"))
REPLAYING = ["ddpg_per", "dqn_per"]
RESUMING = [*REPLAYING, "ppo"]
WITH_NETWORK = [name for name in SCRIPTS if name not in ("cem", "tabular_q")]
# Settings under which a few hundred steps include some updates.
SMALL = {
    "a2c": "--hidden 16 --num-envs 2",
    "cem": "--population 5",
    "ddpg_per": "--hidden 16 --batch-size 16 --learning-starts 100 --buffer-size 1000",
    "dqn_per": "--hidden 16 --batch-size 16 --learning-starts 100 --buffer-size 1000 --target-every 50",
    "ppo": "--hidden 16 --num-envs 2 --rollout-steps 100 --epochs 2",
    "reinforce": "--hidden 16",
    "tabular_q": "--bins 2",
}
CHILD_ENV = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}


def script(name):
    return importlib.import_module(f"algos.{name}")


def toy(name, env="Cue-v0", **kwargs):
    """Flags for a toy env, with actions that the script takes unless they are given."""
    kwargs = {"actions": "box" if name == "ddpg_per" else "discrete"} | kwargs
    return f"--env-id toy_envs:{env} --env-kwargs {shlex.quote(json.dumps(kwargs))}"


def short(name):
    return f"{SMALL[name]} {toy(name)} --total-timesteps 300 --eval-every 1e2 --eval-episodes 2"


def train(name, run_dir, flags):
    """In this process, through the script's own command line. Of a repeated flag the last counts."""
    return script(name).train(tyro.cli(script(name).Args, args=[*shlex.split(flags), "--run-dir", str(run_dir)]))


def python(*words, flags="", **options):
    command = [sys.executable, *map(str, words), *shlex.split(flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **{"env": CHILD_ENV} | options)


def checkpoint(run_dir):
    return torch.load(run_dir / "checkpoint.pt", weights_only=True)


def assert_same_model(a, b):
    torch.testing.assert_close(checkpoint(a)["model"], checkpoint(b)["model"], rtol=0, atol=0)


def events(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def logged(run_dir, tag):
    return [event.value for event in events(run_dir).Scalars(tag)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
