"""Replay against the papers' formulas, against a brute-force model, and on the faults that others have had."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import Replay

SAMPLERS = ["uniform", "proportional", "rank", "lap"]
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS)


def filled(errors, sampler="proportional", capacity=None, **settings):
    """A replay whose row i holds x = i and has errors[i]."""
    replay = Replay(capacity or len(errors), sampler, seed=0, **settings)
    replay.add(x=np.arange(len(errors)), errors=errors)
    return replay


def frequencies(replay, batches=200, batch_size=256):
    ids = np.concatenate([replay.sample(batch_size).ids for _ in range(batches)])
    return np.bincount(ids, minlength=replay.added) / len(ids)


ERRORS = np.array([0.5, -4.0, 2.0, 0.0, 9.0])
LAWS = {
    "uniform": np.ones(5),
    "proportional": (np.array([0.5, 4, 2, 0, 9]) + 1e-6) ** 0.6,
    "rank": np.array([4, 2, 3, 5, 1]) ** -0.7,
    "lap": np.array([1, 4, 2, 1, 9]) ** 0.4,
}


@every_sampler
@pytest.mark.parametrize("capacity", [5, 100_000])
def test_frequencies_follow_the_papers(sampler, capacity):
    law = LAWS[sampler] / LAWS[sampler].sum()
    np.testing.assert_allclose(frequencies(filled(ERRORS, sampler, capacity)), law, atol=1e-3)


@every_sampler
@pytest.mark.parametrize("weight_norm", ["batch", "replay"])
def test_weights_follow_the_papers(sampler, weight_norm):
    replay = filled(ERRORS, sampler, capacity=8, weight_norm=weight_norm)
    law = LAWS[sampler] / LAWS[sampler].sum()
    raw = (5 * law) ** -0.7 if sampler in ("proportional", "rank") else np.ones(5)
    for _ in range(20):
        batch = replay.sample(3, beta=0.7)
        largest = raw[batch.ids].max() if weight_norm == "batch" else raw.max()
        np.testing.assert_allclose(batch.weights, raw[batch.ids] / largest, rtol=1e-6)


@every_sampler
def test_sampling_is_stratified(sampler):
    replay = filled(np.ones(64), sampler, alpha=0.0)
    assert sorted(replay.sample(64).ids) == list(range(64))


@every_sampler
@pytest.mark.parametrize("added", [1, 2, 3, 4, 7])
def test_edges_of_the_ring(sampler, added):
    replay = Replay(3, sampler, seed=0)
    for i in range(added):
        replay.add(x=[i])
    batch = replay.sample(100)
    assert len(replay) == min(added, 3)
    assert set(batch.ids) == set(range(max(0, added - 3), added))
    assert (batch.data["x"] == batch.ids).all()


@every_sampler
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_error_is_refused_and_changes_nothing(sampler, bad):
    replay = filled(ERRORS, sampler)
    before = copy.deepcopy(replay.state_dict())
    with pytest.raises(ValueError, match="finite"):
        replay.update([0, 1], [7.0, bad])
    with pytest.raises(ValueError, match="finite"):
        replay.add(x=[8, 9], errors=[7.0, bad])
    np.testing.assert_equal(replay.state_dict(), before)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda replay: replay.add(x=[1], y=[2]),
        lambda replay: replay.add(x=[[1, 2]]),
        lambda replay: replay.add(x=[0.5]),
        lambda replay: replay.add(x=3),
        lambda replay: replay.add(),
        lambda replay: replay.add(x=[1, 2], errors=[1.0]),
        lambda replay: replay.update([5], [1.0]),
        lambda replay: replay.update([-1], [1.0]),
        lambda replay: replay.update([0.0], [1.0]),
        lambda replay: replay.update([0, 1], [[1.0], [2.0]]),
        lambda replay: replay.sample(0),
        lambda replay: replay.sample(4, beta=np.nan),
        lambda replay: replay.load_state_dict(filled(ERRORS, "lap").state_dict()),
        lambda replay: replay.load_state_dict(replay.state_dict() | {"data/x": np.arange(2)}),
    ],
)
def test_misuse_is_refused_and_changes_nothing(misuse):
    replay = filled(ERRORS)
    before = copy.deepcopy(replay.state_dict())
    with pytest.raises(ValueError):
        misuse(replay)
    np.testing.assert_equal(replay.state_dict(), before)


@pytest.mark.parametrize(
    "settings", [{"capacity": 0}, {"sampler": "best"}, {"alpha": -1}, {"resort_every": 0}, {"weight_norm": "none"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Replay(**{"capacity": 4} | settings)


def test_an_empty_replay_cannot_be_sampled():
    with pytest.raises(ValueError, match="empty"):
        Replay(4).sample(1)


def test_a_replay_larger_than_memory_is_refused():
    with pytest.raises(MemoryError, match="GB"):
        Replay(10**6, row_bytes=10**9)
    with pytest.raises(MemoryError, match="GB"):
        Replay(10**7).add(x=np.zeros((1, 10**7), np.uint8))


def test_a_row_with_no_error_can_still_be_drawn():
    assert frequencies(filled([0.0, 1.0]))[0] > 0
    assert sorted(filled([0.0, 0.0], priority_eps=0).sample(2).ids) == [0, 1]


def test_empty_slots_stay_out_of_the_weights():
    assert filled([2.0, 2.0], capacity=8, weight_norm="replay").sample(2, beta=1).weights.tolist() == [1, 1]


@pytest.mark.parametrize("sampler", ["proportional", "rank", "lap"])
def test_the_last_of_a_repeated_id_wins(sampler):
    replay = filled(np.ones(4), sampler, alpha=1, priority_eps=0)
    replay.update([2, 2], [3, 5])
    assert replay.priorities().tolist() == [1, 1, 5, 1]


@pytest.mark.parametrize("sampler", ["proportional", "rank", "lap"])
def test_an_update_to_an_overwritten_row_is_dropped(sampler):
    replay = filled([2.0, 3.0], sampler, alpha=1, priority_eps=0)
    replay.add(x=[2], errors=[4.0])
    replay.update([0], [100.0])
    assert replay.priorities().tolist() == [4, 3]


@pytest.mark.parametrize("sampler", ["proportional", "rank"])
def test_an_old_outlier_is_forgotten(sampler):
    replay = filled([0.01, 1000, 0.01], sampler, capacity=8, alpha=1, priority_eps=0)
    replay.update([1], [0.01])
    replay.add(x=[3])
    assert replay.priorities()[3] == 0.01


def test_alpha_is_applied_once():
    replay = filled([4.0, 1.0], capacity=8, alpha=0.5, priority_eps=0)
    replay.add(x=[2])
    assert replay.priorities()[2] == 2


@pytest.mark.parametrize("batch_size", [32, 500])
def test_rank_has_no_empty_strata(batch_size):
    ids = filled(np.arange(140.0), "rank", capacity=1000).sample(batch_size).ids
    assert len(ids) == batch_size and ids.min() >= 0 and ids.max() == 139


def test_rows_are_copied_in_and_out():
    replay, x = Replay(1), np.ones((1, 2))
    replay.add(x=x)
    x[:] = 5
    replay.sample(1).data["x"][:] = 7
    assert replay.sample(1).data["x"].tolist() == [[1, 1]]


def distance_from_rank_law(replay):
    """Total variation between the heap's probabilities and those of the true ranks."""
    law = np.arange(1.0, len(replay) + 1) ** -0.7
    held, exact = np.empty_like(law), np.empty_like(law)
    order = replay.state_dict()["heap_order"]
    held[order] = law
    exact[order[np.argsort(-replay.priorities()[order], kind="stable")]] = law
    return np.abs(held - exact).sum() / law.sum() / 2


@pytest.mark.parametrize(("rows", "bound"), [(500, 0.0), (20_000, 0.1)])
def test_rank_stays_near_the_exact_law(rows, bound):
    rng = np.random.default_rng(0)
    errors = rng.lognormal(size=rows)
    replay, distances = filled(errors, "rank"), []
    for _ in range(200):
        ids = replay.sample(256).ids
        errors[ids] *= rng.lognormal(sigma=np.log(2), size=256)
        replay.update(ids, errors[ids])
        distances.append(distance_from_rank_law(replay))
    assert np.mean(distances) <= bound


def test_resort_every_counts_updates():
    rng = np.random.default_rng(0)
    replay, exact = filled(rng.random(100), "rank", resort_every=3), []
    for _ in range(6):
        replay.update(np.arange(100), rng.random(100))
        exact.append(distance_from_rank_law(replay) == 0)
    assert exact == [False, False, True] * 2


errors = st.floats(-1e6, 1e6)
operations = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 12)),
    st.tuples(st.just("add with errors"), st.lists(errors, max_size=12)),
    st.tuples(st.just("update"), st.lists(st.tuples(st.integers(0, 1000), errors), max_size=6)),
    st.tuples(st.just("sample"), st.integers(1, 20)),
    st.tuples(st.just("save and load"), st.none()),
)


@every_sampler
@given(capacity=st.integers(1, 9), history=st.lists(operations, max_size=30))
def test_any_history_matches_a_list(sampler, capacity, history):
    priority_of = {
        "uniform": lambda error: 1.0,
        "proportional": lambda error: (abs(error) + 1e-6) ** 0.6,
        "rank": abs,
        "lap": lambda error: max(abs(error), 1) ** 0.4,
    }[sampler]
    replay, priorities, counts = Replay(capacity, sampler, seed=0, weight_norm="replay"), [], []  # by id
    for operation, detail in history:
        if operation.startswith("add"):
            largest = max(priorities[-capacity:], default=priority_of(1))
            new = [largest] * detail if operation == "add" else [priority_of(error) for error in detail]
            replay.add(x=len(priorities) + np.arange(len(new)), errors=None if operation == "add" else detail)
            priorities, counts = priorities + new, counts + [0] * len(new)
        elif operation == "update" and priorities:
            replay.update([i % len(priorities) for i, _ in detail], [error for _, error in detail])
            for i, error in detail:
                priorities[i % len(priorities)] = priority_of(error)
        elif operation == "sample" and priorities:
            batch = replay.sample(detail, beta=1)
            assert (batch.data["x"] == batch.ids).all() and batch.ids.min() >= len(priorities) - capacity
            for i, weight in zip(batch.ids, batch.weights, strict=True):
                counts[i] += 1
                if sampler == "proportional":
                    assert weight == pytest.approx(min(priorities[-capacity:]) / priorities[i], rel=1e-5)
        elif operation == "save and load":
            state, replay = replay.state_dict(), Replay(capacity, sampler, weight_norm="replay")
            replay.load_state_dict(state)
        held = range(max(0, len(priorities) - capacity), len(priorities))
        assert len(replay) == len(held)
        assert [replay.priorities()[i % capacity] for i in held] == pytest.approx([priorities[i] for i in held])
        assert [replay.replay_counts()[i % capacity] for i in held] == [counts[i] for i in held]


@every_sampler
def test_a_loaded_replay_goes_on_exactly(sampler):
    def work(replay, rng):
        for _ in range(30):
            replay.add(x=[replay.added])
            batch = replay.sample(64)
            replay.update(batch.ids, rng.lognormal(size=64))
        return batch

    original = filled(np.random.default_rng(0).lognormal(size=80_000), sampler, capacity=70_000)
    work(original, np.random.default_rng(1))
    loaded = Replay(70_000, sampler)
    loaded.load_state_dict(original.state_dict())
    np.testing.assert_equal(*(tuple(work(replay, np.random.default_rng(2))) for replay in (original, loaded)))
    np.testing.assert_equal(original.state_dict(), loaded.state_dict())
