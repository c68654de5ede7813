"""FrameReplay against a plain Replay, which stores every stack whole."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import FrameReplay, NStepWindow, Replay


def play(replay, steps, limit, envs=1, n=3, side=2):
    """Envs that take turns. Each frame is filled with a number of its own, and stacks are 4 deep."""
    numbers, windows, stacks = iter(range(10**9)), [NStepWindow(n, 1.0) for _ in range(envs)], [None] * envs
    for step in range(steps):
        i, age = step % envs, step // envs % limit
        if age == 0:
            stacks[i] = np.full((4, side, side), next(numbers), np.int32)
        following = np.concatenate([stacks[i][1:], np.full((1, side, side), next(numbers), np.int32)])
        windows[i].push(stacks[i], 0, 1.0, following, False, age == limit - 1)
        stacks[i] = following
        if windows[i].ready():
            replay.add(**windows[i].take())
    return replay


def assert_same_batch(a, b):
    first, second = a.sample(64), b.sample(64)
    np.testing.assert_equal(first.data, second.data)
    assert first.ids.tolist() == second.ids.tolist() and first.data["obs"].dtype == second.data["obs"].dtype


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(1, 30), st.integers(12, 120), st.integers(1, 9), st.integers(1, 3), st.integers(1, 4))
def test_stacks_come_back_as_they_went_in(capacity, steps, limit, envs, n):
    ours = play(FrameReplay(capacity, seed=0, stack=4), steps, limit, envs, n)
    whole = play(Replay(capacity, seed=0), steps, limit, envs, n)
    assert_same_batch(ours, whole)
    state = whole.state_dict()
    assert ours.frames_held() == len(np.unique([state["data/obs"], state["data/next_obs"]]))

    loaded = FrameReplay(capacity, stack=4)
    loaded.load_state_dict(ours.state_dict())
    assert_same_batch(play(loaded, 20, limit, envs, n), play(whole, 20, limit, envs, n))


def test_the_last_transition_ends_on_the_last_frame_and_no_stack_crosses_a_reset():
    data = play(FrameReplay(6, "uniform", stack=4), steps=6, limit=3, n=1).sample(6).data
    assert data["obs"][:, :, 0, 0].tolist()[2:4] == [[0, 0, 1, 2], [4, 4, 4, 4]]
    assert data["next_obs"][:, :, 0, 0].tolist()[2:4] == [[0, 1, 2, 3], [4, 4, 4, 5]]


def test_a_row_costs_about_one_frame_and_saving_copies_none():
    tracemalloc.start()
    replay = play(FrameReplay(1000, stack=4), steps=3000, limit=100, side=42)  # 7,056 bytes a frame, as on Atari
    replay.state_dict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1010 <= replay.frames_held() <= 1015 and peak < 1.3 * 1000 * 7056


def test_frames_with_the_same_hash_stay_apart(monkeypatch):
    monkeypatch.setattr("common.frame_replay.hash", lambda _: 0, raising=False)
    assert_same_batch(play(FrameReplay(9, seed=0, stack=4), 40, 5), play(Replay(9, seed=0), 40, 5))


@pytest.mark.parametrize(
    "change",
    [
        {"obs": np.zeros((1, 3, 2, 2), np.int32)},
        {"obs": np.zeros((1, 4, 2, 2), np.float32)},
        {"next_obs": np.zeros((2, 4, 2, 2), np.int32)},
        {"errors": [np.nan]},
    ],
)
def test_a_refused_row_changes_nothing(change):
    replay, twin = (play(FrameReplay(5, seed=0, stack=4), 12, 4) for _ in range(2))
    with pytest.raises(ValueError):
        replay.add(**play(Replay(1), 4, 4).sample(1).data | change)
    assert_same_batch(replay, twin)
    assert replay.frames_held() == twin.frames_held()


def test_an_empty_replay_can_be_saved_and_loaded():
    loaded = FrameReplay(5, seed=0, stack=4)
    loaded.load_state_dict(FrameReplay(5, seed=0, stack=4).state_dict())
    assert_same_batch(play(loaded, 12, 4), play(Replay(5, seed=0), 12, 4))


def test_frames_larger_than_memory_are_refused_at_the_first_add():
    replay, frame = FrameReplay(10**6, "uniform"), np.zeros((1, 1, 10**7), np.uint8)
    with pytest.raises(MemoryError, match="10,000"):
        replay.add(obs=frame, next_obs=frame)
    assert len(replay) == 0
