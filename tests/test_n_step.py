import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import NStepWindow


def play(window, rewards, terminated):
    """One episode whose observations count its steps. Returns its transitions, by column."""
    for t, reward in enumerate(rewards):
        last = t == len(rewards) - 1
        window.push(t, -t, reward, t + 1, last and terminated, last and not terminated)
        assert window.ready() == (t + 1 if last else max(0, t + 2 - window.n))
    return window.take()


def test_a_short_window_has_its_own_discount():
    rows = play(NStepWindow(3, 0.5), [1, 1], terminated=False)
    assert (rows["reward"] + rows["discount"] * 10).tolist() == [4, 6]


def test_the_last_steps_are_kept_and_not_bootstrapped():
    rows = play(NStepWindow(3, 0.5), [0, 1], terminated=True)
    assert rows["reward"].tolist() == [0.5, 1] and rows["discount"].tolist() == [0, 0]


def test_the_next_episode_never_counts():
    window = NStepWindow(3, 0.5)
    assert play(window, [0, 1], terminated=False)["reward"].tolist() == [0.5, 1]
    assert play(window, [100], terminated=False)["reward"].tolist() == [100]


def test_arrays_are_copied():
    window, shared = NStepWindow(2, 1.0), np.zeros(1)
    window.push(shared, shared, 0, shared, False, False)
    shared += 1
    window.push(shared, shared, 0, shared, False, False)
    shared += 1
    rows = window.take()
    assert [rows[name].item() for name in ("obs", "action", "next_obs")] == [0, 0, 1]


@given(
    n=st.integers(1, 6),
    gamma=st.floats(0, 1),
    episodes=st.lists(st.tuples(st.lists(st.integers(-9, 9), min_size=1, max_size=9), st.booleans()), max_size=3),
)
def test_every_step_becomes_the_transition_that_the_formula_gives(n, gamma, episodes):
    window = NStepWindow(n, gamma)
    for rewards, terminated in episodes:
        rows = play(window, rewards, terminated)
        assert rows["obs"].tolist() == (-rows["action"]).tolist() == list(range(len(rewards)))
        for t in range(len(rewards)):
            end = min(t + n, len(rewards))
            assert rows["next_obs"][t] == end
            assert rows["reward"][t] == pytest.approx(np.polyval(rewards[t:end][::-1], gamma), abs=1e-4)
            assert rows["discount"][t] == pytest.approx(0 if terminated and end == len(rewards) else gamma ** (end - t))


def test_a_dict_observation_comes_out_part_by_part():
    window, obs = NStepWindow(1, 0.5), {"image": np.zeros((2, 2), np.uint8), "vector": np.zeros(3, np.float32)}
    window.push(obs, 0, 1.0, {key: part + 1 for key, part in obs.items()}, False, False)
    obs["image"] += 9
    rows = window.take()
    assert set(rows) == {"obs.image", "obs.vector", "next_obs.image", "next_obs.vector", "action", "reward", "discount"}
    assert (rows["obs.image"].sum(), rows["next_obs.image"].sum(), rows["next_obs.image"].dtype) == (0, 4, np.uint8)


def test_a_named_array_comes_out_with_the_value_of_the_rows_first_step():
    window, cost = NStepWindow(2, 0.5), np.zeros(2)
    for step in range(3):
        cost[:] = step  # the same array, changed in place
        window.push([step], 0, 1.0, [step + 1], step == 2, False, cost=cost, late=step > 0)
    rows = window.take()
    assert rows["cost"].tolist() == [[0, 0], [1, 1], [2, 2]] and rows["late"].tolist() == [False, True, True]


def test_envs_that_share_a_window_keep_their_returns_apart():
    window = NStepWindow(2, 0.5)
    window.push(0, 0, 1.0, 1, False, False, env_index=0)
    window.push(10, 0, 100.0, 11, True, False, env_index=1)
    window.push(1, 0, 2.0, 2, False, False, env_index=0)
    window.push(20, 0, 400.0, 21, False, False, env_index=1)
    rows = window.take()
    assert rows["obs"].tolist() == [10, 0]
    assert rows["next_obs"].tolist() == [11, 2]
    assert rows["reward"].tolist() == [100, 2]
    assert rows["discount"].tolist() == [0, 0.25]
