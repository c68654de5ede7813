"""`train` as notebooks and tuners call it."""

import copy
import dataclasses
import json
import os
import pickle
import random
import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch
import toy_envs
from helpers import (
    REPLAYING,
    ROOT,
    SCRIPTS,
    args_of,
    assert_same_model,
    checkpoint,
    faulty,
    logged,
    script,
    settings,
    short,
    toy_kwargs,
    train,
)

from algos import apex_dqn, cem, ddpg_per, dqn_per, ppo
from tools import play


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_refusal_is_an_exception_with_its_cause(name, tmp_path):
    with pytest.raises(Exception, match=r"KeyError: 'mass'\n  at .*faulty_envs.py, line \d+") as caught:
        train(name, tmp_path / "run", faulty(name, habit="no mass"))
    assert isinstance(caught.value, SystemExit) and isinstance(caught.value.__cause__, KeyError)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", REPLAYING)
def test_defaults_follow_their_fields_through_replace(name):
    uniform = script(name).Args(replay="uniform", total_timesteps=100)
    rank = dataclasses.replace(pickle.loads(pickle.dumps(uniform)), replay="rank", total_timesteps=500)
    assert (uniform.alpha, rank.alpha, rank.beta, rank.anneal_steps) == (0, 0.7, 0.5, 500)
    assert dataclasses.replace(rank, replay="lap").loss == ("mse" if name == "ddpg_her" else "huber")
    chosen = dataclasses.replace(rank, alpha=0.7, loss="mse")
    assert (
        dataclasses.asdict(dataclasses.replace(chosen, replay="lap")).items() >= {"alpha": 0.7, "loss": "mse"}.items()
    )
    assert type(dataclasses.asdict(rank)["alpha"]) is float and copy.copy(rank) == rank


def test_a_misspelt_choice_is_refused():
    with pytest.raises(ValueError, match=r"--noise OU: .*'gaussian' or 'ou'"):
        ddpg_per.Args(noise="OU")


def test_arrays_and_paths_in_env_kwargs_reach_the_env_again(tmp_path):
    given = []
    kwargs = {"goal": np.float32([1, 2]), "map": Path("a b"), "size": np.int64(3)}
    cem.train(cem.Args(env_kwargs=kwargs, total_timesteps=5, run_dir=tmp_path), lambda **_: toy_envs.Cue())
    cem.load_policy(tmp_path, env_fn=lambda **kwargs: given.append(kwargs) or toy_envs.Cue())
    assert repr(given) == repr([kwargs | {"size": 3}])
    with pytest.raises(SystemExit, match=r"--env-kwargs.*env_fn"):
        cem.train(cem.Args(env_kwargs={"reward": len}, run_dir=tmp_path / "other"))


@pytest.mark.parametrize("name", ["apex_dqn", "a2c", "cem", "ddpg_per", "ppo"])
def test_the_callers_global_state_is_left_alone(name, tmp_path):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), threading.excepthook
        return generators, handlers, torch.get_num_threads(), os.environ.get("GLOO_SOCKET_IFNAME")

    args = args_of(name, tmp_path, f"{short(name)} --total-timesteps 20" + " --threads 2" * (name != "cem"))
    before = state()
    script(name).train(args)
    script(name).load_policy(tmp_path)
    assert state() == before


def test_an_optuna_study_outlives_a_failing_trial_and_prunes_in_threads(tmp_path):
    def objective(trial):
        def on_eval(steps, score):
            if trial.number == 2:
                raise optuna.TrialPruned

        flags = short("dqn_per") + " --env-id Nowhere-v0" * (trial.number == 1)
        return dqn_per.train(args_of("dqn_per", tmp_path / str(trial.number), flags), on_eval=on_eval)["eval_return"]

    study = optuna.create_study()
    study.optimize(objective, n_trials=3, n_jobs=2, catch=(Exception,))
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL", "PRUNED"]
    assert checkpoint(tmp_path / "2")["result"]["steps"] == 100


class Succeeding(gym.Wrapper):
    """An episode is a success if its seed is even."""

    def reset(self, *, seed=None, options=None):
        self.even = seed is None or seed % 2 == 0
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"is_success": np.float32(self.even)}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_unregistered_env_with_a_callback_and_a_best_policy(name, tmp_path):
    def env_fn():
        return Succeeding(toy_envs.with_pixels(toy_envs.Cue)(**toy_kwargs(name)))

    calls = []
    args = args_of(
        name, tmp_path, f"{short(name)} --env-id Unused-v0 --env-kwargs {{}} --eval-episodes 4 --total-timesteps 900"
    )
    result = script(name).train(args, env_fn=env_fn, on_eval=lambda *call: calls.append(call) or len(calls) == 3)
    assert calls == [tuple(point[::2]) for point in result["curve"]] and result["steps"] == 300
    assert result["eval_success"] == 0.5 == logged(tmp_path, "eval/success")[-1] and logged(tmp_path, "train/success")

    best = script(name).load_policy(tmp_path, best=True, env_fn=env_fn)
    assert np.mean(script(name).evaluate(best, env_fn(), 4)) == max(score for _, score in calls)
    assert "replay" not in torch.load(tmp_path / "best.pt")
    assert (tmp_path / f"{name}.py").read_bytes() == Path(script(name).__file__).read_bytes()
    with pytest.raises(SystemExit, match="--env-fn"):
        play.play(play.Args(tmp_path))
    if hasattr(args, "resume"):
        with pytest.raises(SystemExit, match="env_fn"):
            train(name, tmp_path, "--resume")


def test_a_run_with_its_function_resumes(tmp_path):
    ppo.train(args_of("ppo", tmp_path, f"{short('ppo')} --subprocess-envs"), lambda **_: toy_envs.Cue())
    assert ppo.train(ppo.Args(run_dir=tmp_path, resume=True, total_timesteps=400), toy_envs.Cue)["steps"] == 400


def test_a_function_that_cannot_reach_the_workers_is_refused(tmp_path):
    lock = threading.Lock()
    with pytest.raises(SystemExit, match="env_fn must be pickled"):
        apex_dqn.train(apex_dqn.Args(run_dir=tmp_path / "run"), lambda: lock and toy_envs.Cue())
    assert not (tmp_path / "run").exists()


def test_a_changed_script_is_kept_beside_the_first(tmp_path, monkeypatch):
    train("dqn_per", tmp_path, short("dqn_per"))
    monkeypatch.setattr(dqn_per, "SOURCE", b"changed")
    train("dqn_per", tmp_path, "--resume --total-timesteps 310")
    assert sorted(path.name for path in tmp_path.glob("*.py")) == ["dqn_per.from-step-300.py", "dqn_per.py"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_warm_start_acts_well_at_once_and_does_not_forget(name, tmp_path):
    flags = f"{faulty(name, 'Units-v0')} --eval-episodes 30"
    flags += " --hidden 32 --learning-starts 300 --batch-size 32 --gamma 0.5" * (name in [*REPLAYING, "apex_dqn"])
    first = f"{flags} --total-timesteps 3e4 --eval-every 1500 --stop-at-return 10"
    assert train(name, tmp_path / "first", first)["eval_return"] == 10
    flags += f" {faulty(name, 'Units-v0', pay=2)} --init-from {tmp_path}/first --total-timesteps 2200 --eval-every 400"
    result = train(name, tmp_path / "second", flags + " --total-timesteps 900" * (name in REPLAYING))
    assert min(point[2] for point in result["curve"]) >= 19
    if name not in ("a2c", "ppo", "ppo_lstm", "reinforce", "sac_per"):  # which explore by drawing from the policy
        assert np.mean(logged(tmp_path / "second", "train/return")[:10]) > 15


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--hidden 8", r"--hidden is \(16,\) there and \(8,\) here"),
        ("--env-id CartPole-v1 --env-kwargs {}", r"\(2, 2\) there and \(2, 4\) here"),
    ],
)
def test_a_warm_start_of_another_shape_is_refused(flags, named, tmp_path):
    train("dqn_per", tmp_path / "first", short("dqn_per"))
    with pytest.raises(SystemExit, match=f"--init-from .*{named}"):
        train("dqn_per", tmp_path / "second", f"{short('dqn_per')} {flags} --init-from {tmp_path}/first/best.pt")
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize("name", ["a2c", "cem", "ddpg_per", "dqn_per"])
def test_a_warm_start_from_format_1_keeps_its_units(name, tmp_path):
    source = ROOT / "tests" / "fixtures" / "format1" / name
    own = {key: value for key, value in settings(source).items() if key in ("env_id", "env_kwargs", "hidden")}
    script(name).train(script(name).Args(**own, init_from=source, total_timesteps=4, run_dir=tmp_path))
    assert_same_model(source, tmp_path)
    assert not settings(tmp_path).get("normalize_rewards")


def test_a_warm_start_runs_nothing_that_the_folder_names(tmp_path, monkeypatch):
    train("cem", tmp_path, short("cem"))
    monkeypatch.syspath_prepend(tmp_path)
    for file in ("planted.py", "cem.py"):
        (tmp_path / file).write_text("raise AssertionError")
    config = {"script": "cem", "env_fn": "planted:make", "args": settings(tmp_path) | {"env_id": "planted:Env-v0"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert train("cem", tmp_path / "second", f"{short('cem')} --init-from {tmp_path}")["steps"] == 300
