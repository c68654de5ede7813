"""--init-from."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    REPLAYING,
    SCRIPTS,
    SINGLE,
    SMALL,
    SQUASHING,
    checkpoint,
    faulty,
    logged,
    refused,
    script,
    settings,
    short,
    toy_kwargs,
    train,
    train_on,
)
from toy_envs import Track, fitted

QUICK = "--hidden 32 --learning-starts 300 --batch-size 32 --gamma 0.5"


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_warm_start_acts_well_at_once_and_does_not_forget(name, tmp_path):
    flags = f"{faulty(name, 'Units-v0')} --eval-episodes 20" + f" {QUICK}" * (name in [*REPLAYING, "apex_dqn"])
    first = f"{flags} --total-timesteps 3e4 --eval-every 1500 --stop-at-return 10"
    assert train(name, tmp_path / "first", first)["eval_return"] == 10
    flags += f" {faulty(name, 'Units-v0', pay=2)} --init-from {tmp_path}/first --total-timesteps 2200 --eval-every 400"
    result = train(name, tmp_path / "second", flags + " --total-timesteps 900" * (name in REPLAYING))
    assert min(point[2] for point in result["curve"]) >= 19
    if name not in (
        "a2c",
        "ppo",
        "ppo_lstm",
        "ppo_pixels",
        "reinforce",
        "sac_per",
    ):  # which explore by drawing from the policy
        assert np.mean(logged(tmp_path / "second", "train/return")[:10]) > 15


@pytest.mark.parametrize(("name", "pay"), [("ddpg_per", 0.01), ("sac_per", 0.01), ("ddpg_per", 1000), ("ppo", 0.01)])
def test_a_warm_start_learns_another_task_with_rewards_of_another_size(name, pay, tmp_path):
    flags = "--total-timesteps 5e4 --eval-every 500 " + (
        "--rollout-steps 512" if name == "ppo" else f"{QUICK} --hidden 32 32"
    )
    assert train_on(name, tmp_path / "first", Track, f"{flags} --stop-at-return -2")["eval_return"] >= -2
    flags += f" --init-from {tmp_path}/first --stop-at-return {-2 * pay}"
    assert train_on(name, tmp_path / "second", lambda: Track(pay, target=-1), flags)["eval_return"] >= -2 * pay


@pytest.mark.parametrize("name", [name for name in SINGLE if "Scales" in vars(script(name))])
def test_the_size_of_the_sources_rewards_is_not_carried_over(name, tmp_path):
    train(name, tmp_path / "first", f"{short(name)} {faulty(name, 'Units-v0', pay=1e6)}")
    train(name, tmp_path / "second", f"{short(name)} {faulty(name, 'Units-v0')} --init-from {tmp_path}/first")
    assert max(x[1:].max() for x in checkpoint(tmp_path / "second")["scales"].values()) <= 10


def cartpole_with(reading):
    space = gym.spaces.Box(-np.inf, np.inf, (5,))
    return lambda: gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: np.append(x, reading), space)


@pytest.mark.parametrize("name", ["ppo", "cem"])
def test_a_constant_observation_that_has_changed_does_not_upset_the_policy(name, tmp_path):
    flags = "--eval-every 4096 --eval-episodes 3"
    first = train_on(name, tmp_path / "first", cartpole_with(1.0), f"{flags} --stop-at-return 500 --eval-episodes 5")
    assert first["eval_return"] == 500
    for folder, reading in {"near": 1.01, "far": -40.0}.items():
        more = f"{flags} --init-from {tmp_path}/first --total-timesteps 4096 --anneal-steps 1e5"
        assert train_on(name, tmp_path / folder, cartpole_with(reading), more)["eval_return"] == 500


@pytest.mark.parametrize("name", ["a2c", "cem", "ppo", "ppo_lstm", "reinforce", *SQUASHING])
@pytest.mark.parametrize(("low", "high"), [(-3, 3), (0, 1)])
def test_a_warm_start_into_another_box_of_actions_is_refused(name, low, high, tmp_path):
    flags = f"{SMALL[name]} --total-timesteps 10 --eval-episodes 0"
    train_on(name, tmp_path / "first", lambda: fitted(Track(), **toy_kwargs(name)), flags)
    with refused(name, rf"Box\(-1.0, 1.0.* there and Box\({low}.0, {high}.0.* here"):
        wider = lambda: fitted(Track(low=low, high=high), **toy_kwargs(name))  # noqa: E731
        train_on(name, tmp_path / "second", wider, f"{flags} --init-from {tmp_path}/first")
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("dqn_per", "--hidden 8", r"hidden is \(16,\) there and \(8,\) here"),
        ("dqn_per", "--env-id CartPole-v1 --env-kwargs {}", "size mismatch"),
        ("ensemble_ddpg", "--no-actor-norm", "actor_norm is True there and False here"),
        ("tabular_q", "--obs-high 5", "obs_high"),
    ],
)
def test_a_warm_start_of_another_shape_is_refused(name, flags, named, tmp_path):
    train(name, tmp_path / "first", short(name))
    with refused(name, named):
        train(name, tmp_path / "second", f"{short(name)} {flags} --init-from {tmp_path}/first/best.pt")
    assert not (tmp_path / "second").exists()


def test_a_warm_start_runs_nothing_that_the_folder_names(tmp_path, monkeypatch):
    train("cem", tmp_path, short("cem"))
    monkeypatch.syspath_prepend(tmp_path)
    for file in ("planted.py", "cem.py"):
        (tmp_path / file).write_text("raise AssertionError")
    config = {"script": "cem", "env_fn": "planted:make", "args": settings(tmp_path) | {"env_id": "planted:Env-v0"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert train("cem", tmp_path / "second", f"{short('cem')} --init-from {tmp_path}")["steps"] == 300
