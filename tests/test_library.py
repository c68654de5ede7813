"""`train` as notebooks and tuners call it."""

import dataclasses
import os
import pickle
import random
import signal
import threading
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
import toy_envs
from helpers import (
    REPLAYING,
    SCRIPTS,
    WITH_NETWORK,
    args_of,
    checkpoint,
    faulty,
    refused,
    script,
    settings,
    short,
    train,
)

from algos import apex_dqn, ddpg_per, dqn_per, ppo


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_callers_global_state_is_left_alone(name, tmp_path):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), threading.excepthook
        return generators, handlers, torch.get_num_threads(), os.environ.get("GLOO_SOCKET_IFNAME")

    args = args_of(name, tmp_path, f"{short(name)} --total-timesteps 20" + " --threads 2" * (name in WITH_NETWORK))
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


def test_a_run_with_its_function_resumes(tmp_path):
    ppo.train(args_of("ppo", tmp_path, f"{short('ppo')} --subprocess-envs"), lambda **_: toy_envs.Cue())
    assert ppo.train(ppo.Args(run_dir=tmp_path, resume=True, total_timesteps=400), toy_envs.Cue)["steps"] == 400


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_refusal_is_an_ordinary_exception_with_its_cause(name, tmp_path):
    with pytest.raises(Exception, match="KeyError: 'mass'") as caught:
        train(name, tmp_path / "run", faulty(name, habit="no mass"))
    assert not isinstance(caught.value, SystemExit) and isinstance(caught.value.__cause__, KeyError)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", REPLAYING)
def test_defaults_follow_their_fields_through_replace(name, tmp_path):
    uniform = pickle.loads(pickle.dumps(args_of(name, tmp_path, f"{short(name)} --replay uniform --beta 0.25")))
    script(name).train(dataclasses.replace(uniform, replay="rank", total_timesteps=np.int64(10)))
    assert [settings(tmp_path)[key] for key in ("alpha", "beta", "total_timesteps")] == [0.7, 0.25, 10]


def test_a_misspelt_choice_or_keyword_is_refused():
    with pytest.raises(ValueError, match="'gaussian' or 'ou'"):
        ddpg_per.Args(noise="OU")
    with pytest.raises(ValueError, match="gama"):
        ddpg_per.Args(gama=0.5)


@pytest.mark.parametrize("name", ["cem", "ppo"])
def test_any_env_kwargs_reach_the_env_as_they_are_and_are_recorded_as_json(name, tmp_path):
    given = []
    kwargs = {"goal": np.float32([1, 2]), "map": Path("a b"), "size": np.int64(3), "limits": (0, 1)}
    args = script(name).Args(env_kwargs=kwargs, total_timesteps=5, run_dir=tmp_path)
    script(name).train(args, lambda **kwargs: given.append(kwargs) or toy_envs.Cue())
    assert repr(given[0]) == repr(kwargs)
    assert settings(tmp_path)["env_kwargs"] == {"goal": [1, 2], "map": "a b", "size": 3, "limits": [0, 1]}


def test_a_function_that_cannot_reach_the_workers_is_refused(tmp_path):
    lock = threading.Lock()
    with refused("apex_dqn", "env_fn must be pickled"):
        apex_dqn.train(apex_dqn.Args(run_dir=tmp_path), lambda: lock and toy_envs.Cue())
