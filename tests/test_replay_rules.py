"""Rules of one's own, rows by id and the half-life, against a brute-force model of the ring."""

import numpy as np
import pytest

from common import FrameReplay, NStepWindow, Replay
from common.memory import memory_limit


def optimism(errors):
    return np.maximum(errors, 0) + 0.1


LAWS = [
    ("uniform", lambda errors: np.ones(len(errors))),
    ("proportional", lambda errors: (np.abs(errors) + 1e-6) ** 0.6),
    ("lap", lambda errors: np.maximum(np.abs(errors), 1) ** 0.4),
    (optimism, optimism),
]


@pytest.mark.parametrize(("sampler", "law"), LAWS)
@pytest.mark.parametrize(("capacity", "half_life"), [(7, None), (7, 0.3), (50, 4), (50, 1000), (9000, 25), (1, 2)])
def test_frequencies_match_the_law_across_the_wrap_and_a_resume(sampler, law, capacity, half_life):
    rng, errors = np.random.default_rng(0), np.zeros(0)
    replay = Replay(capacity, sampler, seed=0, half_life=half_life)
    for count in [1, 3, capacity // 2, 1, capacity, 2, 1, 2 * capacity + 5, *[1] * 8, capacity // 3]:
        new = rng.normal(0, 3, count)
        replay.add(errors=new, id=np.arange(count) + len(errors))
        errors = np.append(errors, new)
        ids = rng.choice(len(errors), min(5, len(errors)), replace=False)
        errors[ids] = rng.normal(0, 3, len(ids))
        replay.update(ids, errors[ids])

        resumed = Replay(capacity, sampler, half_life=half_life)
        resumed.load_state_dict(replay.state_dict())
        batch = replay.sample(50_000)
        assert (resumed.sample(50_000).ids == batch.ids).all() and (batch.data["id"] == batch.ids).all()
        held = np.arange(len(errors))[-capacity:]
        masses = law(errors[held]) * np.maximum(0.5 ** ((held[-1] - held) / (half_life or np.inf)), 0.1)
        drawn = np.bincount(batch.ids - held[0], minlength=len(held))
        assert np.abs(drawn - 50_000 * masses / masses.sum()).max() < 2  # strata leave each count this close


@pytest.mark.parametrize("half_life", [None, 1])
def test_weights_undo_the_rule_when_asked_and_never_the_half_life(half_life):
    replay = Replay(4, optimism, seed=0, half_life=half_life)
    replay.add(errors=[-5, 0.3], x=np.zeros(2))
    assert set(replay.sample(100).weights) == {1}
    batch = replay.sample(100, beta=1)
    assert dict(zip(batch.ids, batch.weights, strict=True)) == {0: 1, 1: 0.25}


@pytest.mark.parametrize("masses", [[1, -1], [1, np.nan], [np.inf, 1], [1], 1, [[1, 1]]])
def test_bad_masses_change_nothing(masses):
    replay = Replay(3, lambda errors: masses if errors[0] < 0 else errors)
    replay.add(errors=[2, 3], x=[7, 8])
    for call in (lambda: replay.update([0, 1], [-1, -1]), lambda: replay.add(errors=[-1, -1], x=[0, 0])):
        with pytest.raises(ValueError, match="the sampler must give"):
            call()
    assert replay.priorities().tolist() == [2, 3] and replay.rows([0, 1])["x"].tolist() == [7, 8]


@pytest.mark.parametrize(("sampler", "half_life"), [("rank", 10), ("lap", 0), ("lap", np.nan)])
def test_a_half_life_that_cannot_be_is_refused(sampler, half_life):
    with pytest.raises(ValueError, match="half_life"):
        Replay(4, sampler, half_life=half_life)


@pytest.mark.parametrize("kind", [Replay, FrameReplay])
def test_rows_by_id(kind):
    replay, frames = kind(4), np.arange(6).reshape(6, 1, 1)
    replay.add(obs=frames, next_obs=frames + 1)
    assert replay.rows([5, 2])["next_obs"].tolist() == [[[6]], [[3]]] and not replay.replay_counts().any()
    assert replay.rows([])["obs"].shape == (0, 1, 1)
    for ids, named in [([2, 1], "1 is overwritten"), ([6], "6 is not written"), ([-1], "not written"), ([2.0], "int")]:
        with pytest.raises(ValueError, match=named):
            replay.rows(ids)


@pytest.mark.parametrize(
    ("first", "fits", "spoiled"), [(np.int8(1), 127, 300), ("abc", "a", "abcd"), (np.float32(1), 0.1, 1e300)]
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(first, fits, spoiled):
    replay = Replay(4)
    replay.add(x=[first])
    replay.add(x=[fits])
    with pytest.raises(ValueError, match="cannot hold"):
        replay.add(x=[spoiled])
    assert len(replay) == 2


def test_a_transition_carries_the_mask_of_its_last_step():
    window = NStepWindow(2, 1.0)
    for step in range(3):
        window.push(step, 0, 0, step + 1, False, step == 2, next_mask=[step + 1])
    rows = window.take()
    assert rows["next_mask"].ravel().tolist() == rows["next_obs"].tolist() == [2, 3, 3]


@pytest.mark.parametrize("file", ["memory.max", "job/memory.max", "memory/job/step/memory.limit_in_bytes"])
def test_the_memory_limit_is_the_containers(file, tmp_path):
    for name, text in {"proc/self/cgroup": "0::/job/step\n", f"sys/fs/cgroup/{file}": "1000\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 1000


@pytest.mark.parametrize("half_life", [None, 1e9])
def test_a_row_with_no_mass_does_not_count_in_the_weights(half_life):
    replay = Replay(8, lambda errors: np.maximum(errors, 0), weight_norm="replay", half_life=half_life, seed=0)
    replay.add(errors=[0, 0, 0], x=np.arange(3))
    assert set(replay.sample(16, beta=1).weights) == {1}
    for errors, weights in [([-1, 1, 4], {1, 0.25}), ([2, 0, 4], {1, 0.5}), ([0, 0, 4], {1}), ([1, 8, 0], {1, 0.125})]:
        replay.update([0, 1, 2], errors)
        assert set(replay.sample(16, beta=1).weights) == weights
