import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from common.rank_heap import RankHeap


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from([0.0, 1.0]) | st.floats(0, 100)), min_size=1))
def test_the_heap_stays_a_heap_of_what_was_written(writes):
    heap, model = RankHeap(41), {}
    for slot, priority in writes:
        slot = min(slot, len(model))
        heap.set(np.array([slot]), np.array([priority]))
        model[slot] = priority
        assert all(heap.priorities[(child - 1) // 2] >= heap.priorities[child] for child in range(1, len(model)))
        assert {slot: heap.priorities[heap.positions[slot]] for slot in model} == model
        assert all(heap.slots[heap.positions[slot]] == slot for slot in model)
    heap.sort()
    assert [model[slot] for slot in heap.slots[: heap.size]] == sorted(model.values(), reverse=True)


def test_a_new_row_at_the_largest_priority_takes_rank_one():
    heap = RankHeap(10)
    heap.set(np.arange(10), np.ones(10))
    assert heap.slots[0] == 9
