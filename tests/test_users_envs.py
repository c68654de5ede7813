"""Envs and flags as users really write them: the same result as clean ones, or a message that names the cause."""

import json

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import (
    SCRIPTS,
    SQUASHING,
    assert_same_model,
    checkpoint,
    events,
    faulty,
    logged,
    replay_rows,
    settings,
    short,
    toy,
    train,
)

from algos import apex_dqn, cem, dqn_per, dqn_per_atari

SOME = ["apex_dqn", "cem", "dqn_per", "ppo"]  # one for each way of stepping envs


@pytest.mark.parametrize("name", SOME)
def test_an_env_that_allows_one_instance(name, tmp_path, capsys):
    flags = f"{short(name)} {faulty(name, lock=str(tmp_path / 'licence'))}" + " --num-envs 1" * (name != "cem")
    with pytest.raises(SystemExit, match="--eval-episodes 0"):
        train(name, tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()
    result = train(name, tmp_path / "run", f"{flags} --eval-episodes 0")
    assert result["eval_returns"] == logged(tmp_path / "run", "train/return")[-10:]
    assert result["scored_on"] == "training episodes" and "recent training return" in capsys.readouterr().out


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


@pytest.mark.parametrize("name", SOME[1:])
def test_tensors_and_arrays_of_one_are_as_good_as_numbers(name, tmp_path):
    for habit in (None, "tensors"):
        train(name, tmp_path / str(habit), f"{short(name)} {faulty(name, habit=habit)}")
    assert_same_model(tmp_path / "None", tmp_path / "tensors")


FAULTS = {
    "two rewards": r"reward must be one number, not \[",
    "no info": "no info.*GymV21CompatibilityV0",
    "four values": "got 4.*GymV21CompatibilityV0",
    "three numbers": r"shape \(3,\).*\(2,\)",
    "minus one": r"-1.*Discrete\(5\)",
    "floats": "float64.*uint8",
    "wordless": r"NotImplementedError: \n  at .*faulty_envs.py",
}


@pytest.mark.parametrize(
    ("name", "habit"), [(name, habit) for name in SOME[1:] for habit in FAULTS] + [("apex_dqn", "no info")]
)
def test_what_is_ambiguous_is_named_and_leaves_no_folder(name, habit, tmp_path):
    with pytest.raises(SystemExit, match=FAULTS[habit]):
        train(name, tmp_path / "run", f"{short(name)} {faulty(name, habit=habit)}")
    assert not (tmp_path / "run").exists()


def test_a_stack_of_colour_images_is_named(tmp_path):
    with pytest.raises(SystemExit, match="drop the stack"):
        train("dqn_per_atari", tmp_path, faulty("dqn_per", habit="stacked"))


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("dqn_per", toy("dqn_per", observations="image"), "dqn_per_atari.py"),
        ("dqn_per", "--learning-starts 1000", "no update was made"),
        ("ppo", "--rollout-steps 1000", "no update was made"),
        (
            "cem",
            toy("cem", "Endless-v0") + " --eval-episodes 0 --total-timesteps 20001 --population 1",
            "max_episode_steps",
        ),
        ("dqn_per_atari", "--clip-rewards", "--no-clip-rewards"),
        ("a2c", faulty("a2c", "Masked-v0", strict=False), "ignored"),
    ],
)
def test_what_changes_the_task_gets_one_line(name, flags, said, tmp_path, capsys):
    train(name, tmp_path, f"{short(name)} {flags}")
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


@pytest.mark.parametrize(("limit", "trained", "evaluated"), [(-1, [], 10_000), (10_500, [10_500], 10_500)])
@pytest.mark.parametrize("env_fn", [None, toy_envs.Count])
def test_a_limit_of_ones_own_or_none(limit, trained, evaluated, env_fn, tmp_path):
    args = cem.Args("toy_envs:Endless-v0", {"max_episode_steps": limit}, 1, 11_000, tmp_path, 11_000, 1)
    assert cem.train(args, env_fn)["eval_returns"] == [evaluated]
    assert (logged(tmp_path, "train/return") if "train/return" in events(tmp_path).Tags()["scalars"] else []) == trained


def test_flags_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train("dqn_per", "~/x", f"{short('dqn_per')} --batch-size 1e2 --hidden 1e1 8 --half-life 1e2")
    assert (settings(tmp_path / "x")["batch_size"], settings(tmp_path / "x")["hidden"]) == (100, [10, 8])
    assert checkpoint(tmp_path / "x")["replay"]["settings"]["half_life"] == 100
    with pytest.raises(ValueError, match="--hidden 1000000 1000000"):
        dqn_per.Args(hidden=(10**6, 10**6))


@pytest.mark.parametrize("name", ["a2c", "apex_dqn", "ppo"])
def test_episodes_that_end_together_each_get_a_step_in_the_log(name, tmp_path):
    train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')} --num-envs 10")
    assert len({event.step for event in events(tmp_path).Scalars("train/return")}) == 100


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


@pytest.mark.parametrize("env_id", ["ale_py:Pong-v4", "ALE/Backgammon-v5"])
def test_every_spelling_of_an_atari_id_is_preprocessed(env_id):
    args = dqn_per_atari.Args(env_id=env_id)
    assert args.clip_rewards and dqn_per_atari.make_env(args).reset(seed=0)[0].shape == (4, 84, 84)


def test_a_run_from_before_that_keeps_its_raw_frames(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"script": "dqn_per_atari", "args": {"env_id": "ale_py:Pong-v4"}}))
    assert dqn_per_atari.make_env(dqn_per_atari.load_args(tmp_path)).observation_space.shape == (210, 160, 3)


def test_a_script_without_games_names_the_one_with_them(tmp_path):
    with pytest.raises(SystemExit, match=r"dqn_per_atari\.py"):
        train("ppo", tmp_path, "--env-id ALE/NoSuchGame-v5")


def test_apex_refuses_windows(monkeypatch):
    args = apex_dqn.Args()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Windows"):
        patch.setattr("sys.platform", "win32")
        apex_dqn.train(args)
