"""The running statistics of observations, rewards and errors, on values worked out by hand."""

import numpy as np
import pytest
import torch
from helpers import (
    SCRIPTS,
    SQUASHING,
    script,
)

from algos import a2c, ddpg_per, dqn_per, ppo

STANDARDISING = [name for name in SCRIPTS if "Normalizer" in vars(script(name)) and name not in ("a2c", "reinforce")]


def normalizer_of(name, size):
    return script(name).Normalizer(np.ones(size, bool) if "from_a_box" in vars(script(name)) else size)


def feed(normalizer, values):
    for value in values:
        normalizer.observe(np.float32([[value]]))


@pytest.mark.parametrize("name", STANDARDISING)
@pytest.mark.parametrize(("mean", "spread"), [(1000, 2), (0, 1e-5)])
def test_observations_are_standardised_as_numpy_would(name, mean, spread):
    rows = mean + spread * np.random.default_rng(0).uniform(-1, 1, (100, 3))
    normalizer = normalizer_of(name, 3)
    for piece in np.split(rows, [1, 20, 21, 60]):
        normalizer.observe(piece)
    expected = (rows - rows.mean(0)) / rows.std(0)
    np.testing.assert_allclose(normalizer(rows), expected, atol=5e-3)
    np.testing.assert_allclose(normalizer(torch.from_numpy(rows)), expected, atol=5e-3)


@pytest.mark.parametrize("name", STANDARDISING)
@pytest.mark.parametrize(("old", "new"), [(1.0, 1.01), (0.0, -500.0)])
def test_a_constant_is_not_magnified_when_it_changes(name, old, new):
    normalizer = normalizer_of(name, 1)
    feed(normalizer, [old] * 2000)
    assert normalizer(np.float32([new])) == 0
    feed(normalizer, [new] * 100)
    assert 0 < abs(normalizer(np.float32([new]))) < 0.101  # as if after one step of the old value


@pytest.mark.parametrize("name", STANDARDISING)
def test_a_wild_reading_is_shrugged_off_and_a_lasting_change_followed(name):
    noise = np.random.default_rng(0).normal(0, 1e-4, 2000)
    normalizer = normalizer_of(name, 1)
    feed(normalizer, [*1 + noise, 1e9, 1])
    assert normalizer(np.float32([1 + 1e-4])) == pytest.approx(1, abs=0.1)
    feed(normalizer, 1.01 + noise[:500])
    assert abs(normalizer(np.float32([1.01]))) < 0.5


@pytest.mark.parametrize("name", ["a2c", "cem", "reinforce"])
def test_a_wild_reading_in_the_first_batch_is_shrugged_off_too(name):
    """These scripts observe many steps at once, with no spread yet to judge by."""
    normalizer = normalizer_of(name, 1)
    normalizer.observe(np.float32([-1, 1] * 1000 + [1e9])[:, None])
    assert normalizer(np.float32([1])) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per", "ensemble_ddpg"])
def test_a_number_that_only_spikes_is_turned_down(name):
    """A 1 that comes with chance p has a variance of p(1 - p), and a mean distance of twice that."""
    rows = np.tile([[1.0, 1], [0, 0], [1, 0], [0, 0], *[[1, 0], [0, 0]] * 8], (5, 1))
    normalizer = script(name).Normalizer(2)
    for _ in range(200):
        normalizer.observe(rows)
    spread = (0.05 * 0.95) ** 0.5
    assert normalizer(rows[0]) == pytest.approx([1, 0.95 / spread * (2 * spread / 0.8) ** 2], rel=0.01)


def test_one_hots_are_spared():
    space = dqn_per.Tuple([dqn_per.Box(0, 9, (1,)), dqn_per.Discrete(2)])
    normalizer = dqn_per.Normalizer(dqn_per.from_a_box(space))
    normalizer.observe(rows := np.float32([[5, 1, 0], [9, 0, 1]]))
    np.testing.assert_allclose(normalizer(rows), [[-1, 1, 0], [1, 0, 1]])


def test_the_gentle_normaliser_moves_only_what_is_out_of_range():
    normalizer = a2c.Normalizer(4)
    normalizer.observe(rows := np.array([[-1.5, 5000, -1e-4, 7], [2.5, 9000, 1e-4, 7]]))
    np.testing.assert_allclose(normalizer(rows), [[-1.5, 1 - 3, -0.1, 1], [2.5, 1 + 3, 0.1, 1]], atol=1e-4)


def reward_scale(name, rewards):
    scales = script(name).Scales(script(name).Args())
    for reward in rewards:
        scales.observe(reward)
    return scales


@pytest.mark.parametrize("name", ["a2c", "apex_dqn", "dqn_per", "dqn_per_atari"])
def test_the_root_mean_square_leaves_out_zeros_and_glitches(name):
    assert reward_scale(name, [0, 1, 0, -1, 1, 0] * 50).reward() == 1
    assert reward_scale(name, [7, -7, 0, 7, 1, 1, 0, -1]).reward() == pytest.approx(5)
    for rewards in ([1e9] + [1] * 2000, [1] * 1000 + [-1e4, 1e4] + [1] * 1000):
        scales = reward_scale(name, rewards)
        assert scales.reward() == pytest.approx(1, abs=0.06) and scales.scaled(np.array([1e4])) < 31
    scales = reward_scale(name, ([1] * 200 + [1000]) * 30)  # a jackpot that recurs
    assert scales.scaled(np.array([1000.0])) == 1000 / scales.reward()
    assert reward_scale(name, [100] * 200 + [1] * 3000).reward() <= 2


@pytest.mark.parametrize("name", SQUASHING)
def test_the_return_scale_is_a_quarter_of_the_third_highest_peak(name):
    scales = script(name).Scales(script(name).Args(gamma=0.5, normalize_rewards=True))
    scales.observe(4, False)
    assert scales.reward() == 1  # before any episode has ended
    scales.observe(6, True)  # G is 8
    assert scales.reward() == 2
    for reward in (-1e6, 0, 0, 1e5):
        scales.observe(reward, True)
    assert scales.reward() == pytest.approx(2 * (1 - 4 / 101) * (1 - 4 / 102))
    assert scales.scaled(np.array([-1e6, 8])) == pytest.approx(
        [-12 if name == "ddpg_per" else -40, 8 / scales.reward()]
    )
    for _ in range(10_000):
        scales.observe(0.5, True)
    assert scales.reward() == pytest.approx(0.5 / 4, rel=0.01)


def test_an_endless_episode_and_several_envs_have_peaks_too():
    scales = ddpg_per.Scales(ddpg_per.Args(gamma=0.5))
    for step in range(3000):
        for env in range(2):
            scales.observe(1e6 if (step, env) == (5, 0) else 2, False, env)
    assert scales.reward() == pytest.approx(1, rel=0.1)


def test_ppos_scale_keeps_large_rewards_apart():
    rewards = np.array([10.0, 11])
    assert ppo.Scales().scaled(rewards, returns=rewards) == pytest.approx([40 / 11, 4])
    assert not ppo.Scales().scaled(0 * rewards, returns=0 * rewards).any()


@pytest.mark.parametrize(("floor", "unit"), [(None, 3), (7, 1 / 2)])
def test_a_typed_floor_stays_in_the_envs_units(floor, unit):
    scales = ddpg_per.Scales(ddpg_per.with_defaults(ddpg_per.Args(min_priority=floor)))
    scales.observe(8, True)
    for error in (2.0, 4.0):
        scales.observe_error(error)
    assert scales.error() == unit
