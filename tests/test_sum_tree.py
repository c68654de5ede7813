import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.sum_tree import SumTree

CAPACITIES = [500, 1024, 1025, 70_000, 1_100_000]  # from one level to four


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_the_descent_never_ends_on_an_empty_slot(capacity):
    tree = SumTree(capacity)
    for size in (100, capacity):
        tree.set(np.arange(size), np.random.default_rng(0).random(size) + 0.01)
        assert tree.find(np.array([0, np.nextafter(1, 0), 1]), size).tolist() == [0, size - 1, size - 1]


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_sums_do_not_drift(capacity):
    tree = SumTree(capacity)
    tree.set(np.arange(4), np.ones(4))
    for mass in (1e17, 1.0):
        tree.set(np.array([1]), np.array([mass]))
    assert tree.total() == 4


@given(capacity=st.sampled_from([1, 17, 1025, 70_000]), fill=st.floats(0, 1), seed=st.integers(0, 2**32))
def test_the_tree_matches_a_cumulative_sum(capacity, fill, seed):
    rng, size = np.random.default_rng(seed), max(1, int(fill * capacity))
    tree, masses = SumTree(capacity), rng.lognormal(sigma=3, size=size)
    tree.set(np.arange(size), masses)
    for _ in range(5):
        slots = np.append(rng.integers(size, size=8), rng.choice([masses.argmax(), masses.argmin(), 0]))
        new = rng.lognormal(sigma=4, size=9)
        tree.set(slots, new)
        for slot, mass in zip(slots, new, strict=True):
            masses[slot] = mass
        fractions = rng.random(50)
        assert (
            tree.find(fractions, size).tolist() == np.searchsorted(masses.cumsum(), fractions * masses.sum()).tolist()
        )
        assert (tree.largest(size), tree.smallest(size)) == (masses.max(), masses.min())
