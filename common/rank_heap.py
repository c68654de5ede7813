"""Approximate ranks from a binary heap (Schaul et al. 2016, appendix B.2.1)."""

import numpy as np


class RankHeap:
    """A max-heap of slots by priority. Position p in the heap's array stands in for rank p + 1.

    That is exact after `sort`, since a sorted array is a heap too, and drifts with each `set`.
    """

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self.priorities = np.zeros(capacity)  # by position
        self.slots = np.zeros(capacity, np.int64)  # by position
        self.positions = np.zeros(capacity, np.int64)  # by slot

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Write the priorities in order. New slots must arrive as 0, 1, 2, ..."""
        # A memoryview reads one element several times faster than its array does.
        priority_at = self.priorities.data
        slot_at = self.slots.data
        position_of = self.positions.data
        size = self.size
        for slot, priority in zip(slots.tolist(), priorities.tolist(), strict=True):
            if slot == size:
                position_of[slot] = size
                size += 1
            here = position_of[slot]
            # Rise past equals too: a new row at the largest priority then takes rank 1.
            while here and priority_at[parent := (here - 1) >> 1] <= priority:
                priority_at[here] = priority_at[parent]
                moved = slot_at[parent]
                slot_at[here] = moved
                position_of[moved] = here
                here = parent
            while (child := 2 * here + 1) < size:
                if child + 1 < size and priority_at[child + 1] > priority_at[child]:
                    child += 1
                if priority_at[child] <= priority:
                    break
                priority_at[here] = priority_at[child]
                moved = slot_at[child]
                slot_at[here] = moved
                position_of[moved] = here
                here = child
            priority_at[here] = priority
            slot_at[here] = slot
            position_of[slot] = here
        self.size = size

    def sort(self) -> None:
        order = np.argsort(-self.priorities[: self.size], kind="stable")
        self.arrange(self.slots[order], self.priorities[order])

    def arrange(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Replace the contents by these, which are already in heap order."""
        self.size = len(slots)
        self.slots[: self.size] = slots
        self.priorities[: self.size] = priorities
        self.positions[slots] = np.arange(self.size)
