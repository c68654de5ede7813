"""The defaults learn alike in any units, no glitch misleads them, and they go for the highest mean."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    SCRIPTS,
    SINGLE,
    SMALL,
    SQUASHING,
    checkpoint,
    faulty,
    logged,
    script,
    short,
    train,
    train_on,
)


@pytest.mark.parametrize("name", sorted(set(SINGLE) - {"tabular_q"}))
def test_the_size_of_the_rewards_changes_no_weight(name, tmp_path):
    """Powers of two scale without rounding. REINFORCE's small epsilon leaves a trace."""
    for pay in (2**-13, 2**13):
        train(name, tmp_path / str(pay), f"{short(name)} {faulty(name, 'Units-v0', pay=pay)}")
    small, large = (checkpoint(tmp_path / str(pay))["model"] for pay in (2**-13, 2**13))
    torch.testing.assert_close(small, large, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["a2c", "apex_dqn", "bootstrapped_dqn", "cem", "dqn_per", "ppo", "reinforce"])
def test_a_large_reading_does_not_drown_the_cue(name, tmp_path):
    flags = f"{faulty(name, 'Units-v0', reading=True, pay=2**-13)} --total-timesteps 3e4 --eval-every 1000"
    assert train(name, tmp_path, f"{flags} --stop-at-return {10 * 2**-13}")["eval_return"] == 10 * 2**-13


@pytest.mark.parametrize(
    ("name", "prize", "odds"), [(name, 60, 12) for name in SCRIPTS if "dqn" in name] + [("dqn_per_atari", 5, 1)]
)
def test_the_higher_mean_wins_even_if_it_is_a_rare_jackpot(name, prize, odds, tmp_path):
    flags = f"{faulty(name, 'Gamble-v0', prize=prize, odds=odds)} --total-timesteps 2500 --learning-starts 1000"
    train(name, tmp_path, flags)
    assert script(name).load_policy(tmp_path)(np.zeros((1, 1, 1))) == 1


def test_weight_decay_keeps_its_strength_beside_a_scaled_loss(tmp_path):
    flags = "--hidden 32 32 --learning-starts 300 --eval-every 200 --total-timesteps 3000 --stop-at-return 10"
    assert (
        train("ddpg_per", tmp_path, f"{faulty('ddpg_per', 'Units-v0')} {flags} --weight-decay 0.01")["eval_return"]
        == 10
    )
    saved = checkpoint(tmp_path)
    decay = saved["critic_adam"]["param_groups"][0]["weight_decay"]
    assert decay == pytest.approx(0.01 * saved["scales"]["of_errors"][1].item() ** 2, rel=0.1)


@pytest.mark.parametrize(
    ("name", "base"), [("ppo", 10), ("ppo", -1000), ("ppo_lstm", 10), ("a2c", 10), ("reinforce", 10), ("dqn_per", 10)]
)
def test_a_small_difference_between_large_rewards_is_learned(name, base, tmp_path):
    flags = f"--total-timesteps 6e4 --eval-every 1024 --eval-episodes 30 --stop-at-return {base + 1}"
    assert train_on(name, tmp_path, lambda: toy_envs.Quiz(1, base), flags)["eval_return"] == base + 1


class Glitch(gym.Wrapper):
    """Once in a training run, at its step `at`, the env pays `reward`, or shows `reading` in every number."""

    def __init__(self, env, clock, at, reward=None, reading=None):
        super().__init__(env)
        self.clock, self.at, self.reward, self.reading = clock, at, reward, reading

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if next(self.clock) == self.at:
            return obs if self.reading is None else np.full_like(obs, self.reading), self.reward or reward, *rest
        return obs, reward, *rest


SMALLER = "--hidden 32 32 --batch-size 64 --learning-starts 1000"


@pytest.mark.parametrize(
    ("name", "flags", "glitch"),
    [
        ("ddpg_per", SMALLER, {"at": 500, "reward": -1e4}),
        ("ddpg_per", SMALLER, {"at": 3, "reward": 1e7}),
        ("ddpg_per", SMALLER, {"at": 500, "reading": 1e6}),
        ("sac_per", SMALLER, {"at": 500, "reward": -1e4}),
        ("ensemble_ddpg", "--hidden 32 --num-heads 2", {"at": 500, "reward": -1e4}),
        ("ppo", "--rollout-steps 512", {"at": 500, "reward": -1e4}),
        ("ppo", "--rollout-steps 512", {"at": 500, "reading": -1e6}),
        ("ppo_lstm", "--rollout-steps 512", {"at": 500, "reward": 1e6}),
        ("a2c", "", {"at": 500, "reward": -1e4}),
        ("dqn_per", "--hidden 32", {"at": 500, "reward": -1e4}),
        ("dqn_per", "--hidden 32", {"at": 0, "reward": 1e6}),
    ],
)
def test_one_glitch_costs_at_most_three_times_the_steps(name, flags, glitch, tmp_path):
    task, goal = (toy_envs.Track, -2) if name in SQUASHING else (toy_envs.Quiz, 20)
    flags += f" --gamma 0.9 --eval-every 1024 --eval-episodes 5 --stop-at-return {goal}"
    flags += " --anneal-steps 1e5" * (name != "a2c")
    steps = train_on(name, tmp_path / "clean", task, f"{flags} --total-timesteps 3e4")["steps"]
    clock = itertools.count()
    flags += f" --total-timesteps {3 * steps}"
    assert train_on(name, tmp_path / "spoiled", lambda: Glitch(task(), clock, **glitch), flags)["eval_return"] >= goal


def test_a_jackpot_that_recurs_counts_in_ppo_too(tmp_path):
    train(
        "ppo", tmp_path, f"{faulty('ppo', 'Gamble-v0', prize=1000, odds=200)} --total-timesteps 2e4 --eval-episodes 0"
    )
    assert script("ppo").load_policy(tmp_path)(np.zeros(1)) == 1


class Lottery(gym.Env):
    """One step. It pays 1 with a chance that rises with the action, from never to one time in ten."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), float(self.np_random.random() < (action[0] + 1) / 20), True, False, {}


@pytest.mark.parametrize("name", ["ddpg_per", "ensemble_ddpg", "sac_per"])
def test_a_rare_reward_is_not_taken_for_an_outlier(name, tmp_path):
    """The median reward is 0 whatever the action. The best action's mean is 0.1, and priorities add to that."""
    train_on(name, tmp_path, Lottery, f"{SMALL[name]} --batch-size 128 --learning-starts 1000 --total-timesteps 2200")
    assert 0.05 < logged(tmp_path, "value/predicted")[-1] < 0.2
