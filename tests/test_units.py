"""The defaults learn alike in any units, and the DQN scripts go for the highest mean."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SCRIPTS, SINGLE, checkpoint, faulty, script, short, train

from algos import ddpg_per, dqn_per


@pytest.mark.parametrize("name", sorted(set(SINGLE) - {"tabular_q"}))
def test_the_size_of_the_rewards_changes_no_weight(name, tmp_path):
    """Powers of two scale without rounding. PPO's and REINFORCE's small epsilons leave a trace."""
    for pay in (2**-13, 2**13):
        train(name, tmp_path / str(pay), f"{short(name)} {faulty(name, 'Units-v0', pay=pay)}")
    small, large = (checkpoint(tmp_path / str(pay))["model"] for pay in (2**-13, 2**13))
    torch.testing.assert_close(small, large, rtol=0, atol=5e-3 if "ppo" in name else 1e-5)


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


def test_the_input_layer_matches_numpy_and_spares_one_hots():
    space = gym.spaces.Tuple([gym.spaces.Box(0, 9999, (2,)), gym.spaces.Discrete(2)])
    layer, rows = dqn_per.InputNorm(space, True), np.random.default_rng(0).normal(1000, 2, (100, 4))
    rows[:, 2:] = rows[:, 2:] > 1000
    for piece in np.split(rows, [1, 2, 40]):
        layer.observe(piece)
    expected = np.hstack([((rows - rows.mean(0)) / rows.std(0))[:, :2], rows[:, 2:]])
    np.testing.assert_allclose(layer(torch.from_numpy(rows)), expected, atol=1e-3)


def test_a_gentle_input_layer_moves_only_what_is_out_of_range():
    layer = dqn_per.InputNorm(gym.spaces.Box(0, 9999, (3,)), True, gentle=True)
    rows = np.array([[-1.5, 5000, -1e-4], [2.5, 9000, 1e-4]])
    layer.observe(rows)
    np.testing.assert_allclose(layer(torch.from_numpy(rows)), [[-1.5, 1 - 3, -0.1], [2.5, 1 + 3, 0.1]], atol=1e-5)


def test_the_reward_scale_leaves_out_zeros():
    scales = dqn_per.RewardScale(True)
    for reward in (0, 1, 0, -7, 0):
        scales.observe(reward)
    assert scales.reward == 5


@pytest.mark.parametrize(("rewards", "expected"), [([4, 2, -4], np.std([4, 4, -4])), ([10, 5, 10], 10 / 5)])
def test_the_return_scale(rewards, expected):
    scales = ddpg_per.Scales(ddpg_per.Args(gamma=0.5))
    for reward, done in zip(rewards, [False, True, False], strict=True):
        scales.observe(reward, done)
    assert scales.reward == pytest.approx(expected)


@pytest.mark.parametrize(("floor", "unit"), [(None, 3), (7, 1 / 2)])
def test_a_typed_floor_stays_in_the_envs_units(floor, unit):
    scales = ddpg_per.Scales(ddpg_per.Args(min_priority=floor))
    scales.observe(10, True)
    for errors in ([1.0, 3], [4.0]):
        scales.observe_errors(torch.tensor(errors))
    assert scales.error == unit
