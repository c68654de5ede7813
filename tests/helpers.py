"""Ways to run any script from a test."""

import importlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("[a-z]*.py"))
# One process, and so repeatable: all but apex_dqn, which test_apex.py covers where it differs.
SINGLE = [name for name in SCRIPTS if name != "apex_dqn"]
REPLAYING = ["bootstrapped_dqn", "ddpg_her", "ddpg_per", "dqn_per", "dqn_per_atari", "ensemble_ddpg", "sac_per"]
RESUMING = [*REPLAYING, "ppo", "ppo_lstm", "ppo_pixels"]
NEEDS_IMAGE = ["dqn_per_atari", "ppo_pixels"]
SQUASHING = ["ddpg_her", "ddpg_per", "ensemble_ddpg", "sac_per"]
WITH_NETWORK = [name for name in SCRIPTS if name not in ("cem", "tabular_q")]
# Settings under which a few hundred steps include some updates.
SMALL_REPLAY = "--hidden 16 --batch-size 16 --learning-starts 100 --buffer-size 1000"
SMALL = {
    "a2c": "--hidden 16 --num-envs 2",
    "apex_dqn": f"{SMALL_REPLAY} --target-every 50 --num-actors 1 --rollout-steps 10",
    "bootstrapped_dqn": f"{SMALL_REPLAY} --target-every 50 --head-hidden 8 --num-heads 3",
    "cem": "--population 5",
    "ddpg_her": SMALL_REPLAY,
    "ddpg_per": f"{SMALL_REPLAY} --num-envs 1",
    "dqn_per": f"{SMALL_REPLAY} --target-every 50",
    "dqn_per_atari": f"{SMALL_REPLAY} --target-every 50 --train-every 4 --num-envs 1",
    "ensemble_ddpg": f"{SMALL_REPLAY} --head-hidden 8 --num-heads 3",
    "ppo": "--hidden 16 --num-envs 2 --rollout-steps 100 --epochs 2",
    "ppo_lstm": "--hidden 16 --lstm-size 8 --num-envs 2 --rollout-steps 100 --epochs 2",
    "ppo_pixels": "--hidden 16 --image-features 16 --num-envs 2 --rollout-steps 100 --epochs 2",
    "reinforce": "--hidden 16",
    "sac_per": SMALL_REPLAY,
    "tabular_q": "--bins 2",
}
CHILD_ENV = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}


def script(name):
    return importlib.import_module(f"algos.{name}")


def toy_kwargs(name):
    """What makes a toy env fit the script."""
    own = {"pixels": True} if name in NEEDS_IMAGE else {"goal": True} if name == "ddpg_her" else {}
    return {"actions": "box" if name in SQUASHING else "discrete"} | own


def toy(name, env="Cue-v0", **kwargs):
    """Flags for a toy env, with spaces that the script takes unless they are given."""
    kwargs = toy_kwargs(name) | kwargs | ({"pixels": False} if "observations" in kwargs else {})
    return f"--env-id toy_envs:{env} --env-kwargs {shlex.quote(json.dumps(kwargs))}" + " --relabel 0" * (
        "goal" in kwargs
    )


def short(name):
    return f"{SMALL[name]} {toy(name)} --total-timesteps 300 --eval-every 1e2 --eval-episodes 2"


def train(name, run_dir, flags):
    """In this process, through the script's own command line. Of a repeated flag the last counts."""
    return script(name).train(args_of(name, run_dir, flags))


def python(*words, flags="", **options):
    command = [sys.executable, *map(str, words), *shlex.split(flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **{"env": CHILD_ENV} | options)


def checkpoint(run_dir):
    return torch.load(run_dir / "checkpoint.pt", "cpu", weights_only=True)


def assert_same_model(a, b):
    torch.testing.assert_close(checkpoint(a)["model"], checkpoint(b)["model"], rtol=0, atol=0)


def events(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def logged(run_dir, tag):
    return [event.value for event in events(run_dir).Scalars(tag)]


def replay_rows(run_dir):
    """(obs, next_obs, reward, discount) for each row of a run whose observations are one number."""
    replay = checkpoint(run_dir)["replay"]
    obs = [replay.get(f"data/{key}", replay.get(f"data/{key}.vector")) for key in ("obs", "next_obs")]
    obs = [replay["frames"][slots] for slots in obs] if "frames" in replay else obs
    return list(
        zip(*(x.flatten().tolist() for x in [*obs, replay["data/reward"], replay["data/discount"]]), strict=True)
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def faulty(name, env="Faulty-v0", **kwargs):
    """As `toy`, for an env of faulty_envs.py."""
    return toy(name, env, **kwargs).replace("toy_envs", "faulty_envs")


def args_of(name, run_dir, flags):
    return tyro.cli(script(name).Args, args=[*shlex.split(flags), "--run-dir", str(run_dir)])


def learned_weights(run_dir):
    """The model without the mean image, which follows the env whether or not an update is made."""
    return {key: x for key, x in checkpoint(run_dir)["model"].items() if ".normalizer." not in key}


def settings(run_dir):
    return json.loads((run_dir / "config.json").read_text())["args"]


def refused(name, match=None):
    return pytest.raises(script(name).Refusal, match=match)


def train_on(name, run_dir, env_fn, flags="", **options):
    """With the script's own defaults, on an env from a function. That function makes the spaces fit the script."""
    flags += " --relabel 0" * (name == "ddpg_her")
    return script(name).train(args_of(name, run_dir, flags), env_fn, **options)
