"""Envs and flags as users really write them: the same result as clean ones, or a message that names the cause."""

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import (
    NEEDS_IMAGE,
    SCRIPTS,
    SINGLE,
    SMALL,
    SQUASHING,
    assert_same_model,
    checkpoint,
    faulty,
    logged,
    refused,
    replay_rows,
    script,
    settings,
    short,
    toy,
    toy_kwargs,
    train,
    train_on,
)

from algos import apex_dqn, dqn_per


def test_instances_that_share_a_simulator_are_safe_without_evaluations(tmp_path):
    shared = gym.make("toy_envs:Count-v0")
    dqn_per.train(
        dqn_per.Args(total_timesteps=30, eval_every=4, eval_episodes=0, n_step=1, run_dir=tmp_path), lambda: shared
    )
    assert {row[:2] for row in replay_rows(tmp_path)} == {(0, 1), (1, 2), (2, 3)}


@pytest.mark.parametrize("name", sorted(set(SCRIPTS) - set(SQUASHING)))
@pytest.mark.parametrize("actions", ["binary", "multi"])
def test_several_choices_at_once(name, actions, tmp_path):
    assert train(name, tmp_path, f"{short(name)} {toy(name, actions=actions)}")["steps"] == 300  # the env checks


@pytest.mark.parametrize("name", SINGLE)
def test_tensors_and_arrays_of_one_are_as_good_as_numbers(name, tmp_path):
    for habit in (None, "tensors"):
        train(name, tmp_path / str(habit), f"{short(name)} {faulty(name, habit=habit)}")
    assert_same_model(tmp_path / "None", tmp_path / "tensors")


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("dqn_per", toy("dqn_per", observations="image"), "flattened"),
        ("dqn_per", "--learning-starts 1000", "no update was made"),
        ("ppo", "--rollout-steps 1000", "no update was made"),
        (
            "cem",
            toy("cem", "Endless-v0") + " --eval-episodes 0 --total-timesteps 20001 --population 1",
            "max_episode_steps",
        ),
        ("dqn_per_atari", "--clip-rewards", "--no-clip-rewards"),
    ],
)
def test_what_changes_the_task_gets_one_line(name, flags, said, tmp_path, capsys):
    train(name, tmp_path, f"{short(name)} {flags}")
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_subprocess_envs_follow_the_seed(tmp_path):
    for folder in "ab":
        np.random.seed(ord(folder))
        train("ppo", tmp_path / folder, f"{short('ppo')} {toy('ppo', 'Careless-v0')} --subprocess-envs")
    returns = logged(tmp_path / "a", "train/return")
    assert returns == logged(tmp_path / "b", "train/return") and returns[0] != returns[1]


def test_a_subprocess_env_can_start_a_simulator(tmp_path):
    assert (
        train("ppo", tmp_path, f"{short('ppo')} {faulty('ppo', habit='simulator')} --subprocess-envs")["steps"] == 300
    )


def test_apex_refuses_windows(monkeypatch):
    args = apex_dqn.Args()
    with monkeypatch.context() as patch, refused("apex_dqn", "Windows"):
        patch.setattr("sys.platform", "win32")
        apex_dqn.train(args)


@pytest.mark.parametrize("name", SINGLE)
def test_an_env_that_allows_one_instance(name, tmp_path):
    flags = f"{short(name)} {faulty(name, lock=str(tmp_path / 'licence'))}"
    flags += " --num-envs 1" * hasattr(script(name).Args, "num_envs")
    with refused(name, "licence"):
        train(name, tmp_path / "two", flags)
    assert (tmp_path / "two" / "checkpoint.pt").exists()
    result = train(name, tmp_path / "one", f"{flags} --eval-episodes 0")
    assert result["eval_returns"] == logged(tmp_path / "one", "train/return")[-10:]
    assert result["scored_on"] == "training episodes"


@pytest.mark.parametrize("name", [name for name in SINGLE if name not in NEEDS_IMAGE])
@pytest.mark.parametrize(("habit", "named"), [("three numbers", r"0\..*Box"), ("minus one", r"-1.*Discrete\(5\)")])
def test_an_observation_outside_its_space_is_named(name, habit, named, tmp_path):
    with refused(name, named):
        train(name, tmp_path, f"{short(name)} {faulty(name, habit=habit)}")


@pytest.mark.parametrize("name", ["bootstrapped_dqn", "ensemble_ddpg", "sac_per", *NEEDS_IMAGE])
def test_floats_declared_as_bytes_are_refused(name, tmp_path):
    with refused(name, "float64.*uint8"):
        train(name, tmp_path, f"{short(name)} {faulty(name, habit='floats', pixels=False)}")


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_a_wrapper_that_keeps_statistics_is_refused(name, wrapper, tmp_path):
    def make():
        return toy_envs.fitted(wrapper(toy_envs.Cue(toy_kwargs(name)["actions"])), **toy_kwargs(name))

    with refused(name, f"remove .*{wrapper.__name__}"):
        train_on(name, tmp_path / "run", make, SMALL[name].replace("--bins 2", "--bins 3"))
    assert not (tmp_path / "run").exists()


def test_such_a_wrapper_may_be_frozen_and_a_run_that_had_one_goes_on(tmp_path):
    def make(drifting):
        env = gym.wrappers.NormalizeObservation(toy_envs.Cue())
        env.update_running_mean = drifting
        return env

    train_on("ppo", tmp_path, lambda: make(False), "--total-timesteps 16")
    assert train_on("ppo", tmp_path, lambda: make(True), "--resume --total-timesteps 32")["steps"] == 32


def length_of_an_episode(env):
    env.reset(seed=0)
    action = env.action_space.sample()
    return next((steps for steps in range(1, 12_001) if env.step(action)[3]), None)


@pytest.mark.parametrize("name", SCRIPTS)
def test_time_limits(name):
    def make(limit, env_id="Count-v0", env_fn=None):
        kwargs = toy_kwargs(name) | ({"max_episode_steps": limit} if limit else {})
        return script(name).make_env(script(name).Args(env_id=f"toy_envs:{env_id}", env_kwargs=kwargs), env_fn)

    def own(**kwargs):
        return gym.wrappers.RecordEpisodeStatistics(gym.make("toy_envs:Count-v0", **kwargs))

    assert [length_of_an_episode(make(limit, "Endless-v0")) for limit in (None, 10_500, -1)] == [10_000, 10_500, None]
    for env_fn in (None, own):
        assert [length_of_an_episode(make(limit, env_fn=env_fn)) for limit in (None, 2, 7.0, -1)] == [3, 2, 7, None]


@pytest.mark.parametrize("name", ["cem", "tabular_q"])
def test_with_no_limit_evaluation_has_none_either(name, tmp_path):
    class Patient(toy_envs.Count):
        def step(self, action):
            obs, *_ = super().step(action)
            return obs, float(self.steps == 12_000), self.steps == 12_000, False, {}

    flags = """--env-kwargs '{"max_episode_steps": -1}' --total-timesteps 10 --eval-episodes 1"""
    assert train_on(name, tmp_path, Patient, flags)["eval_returns"] == [1]


def test_flags_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train("dqn_per", "~/x", f"{short('dqn_per')} --batch-size 1e2 --hidden 1e1 8 --half-life 1_00")
    assert (settings(tmp_path / "x")["batch_size"], settings(tmp_path / "x")["hidden"]) == (100, [10, 8])
    assert checkpoint(tmp_path / "x")["replay"]["settings"]["half_life"] == 100
