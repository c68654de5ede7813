"""A sum tree that leans on recent rows, with no pass over them as they age."""

import math

import numpy as np

from .sum_tree import FANOUT, TOP, SumTree

FLOOR = 0.1  # the least that age multiplies a mass by


class AgingTree(SumTree):
    """Draws the slots of a ring in proportion to mass * max(0.5^(age / half_life), FLOOR).

    Ageing changes neither the ratios among young rows nor those among rows on the floor. So a slot has two
    leaves, one in the tree's old half and one in its young half, and uses one of them. Each half is scaled as a
    whole when drawing, and a row is moved just once, when it reaches the floor. `masses` stays as it was written.
    """

    def __init__(self, capacity: int, half_life: float) -> None:
        span = 1  # the leaves under one node of the top level, which must not straddle the halves
        while 2 * math.ceil(capacity / span) > TOP:
            span *= FANOUT
        self.half = math.ceil(capacity / span) * span
        super().__init__(2 * self.half)
        self.masses = np.zeros(capacity)
        self.half_life = half_life
        self.youth = min(capacity, math.ceil(-math.log2(FLOOR) * half_life))  # rows below this age are young
        self.newest = -1  # the id of the last row added
        self.origin = 0  # a young row's leaf holds mass * 2^((id - origin) / half_life)
        self._scales = np.full(len(self.levels[-1]), FLOOR)

    def advance(self, added: int) -> None:
        """Let the ring reach this many rows added. Call it before `set` gives the new ones their masses."""
        capacity = len(self.masses)
        before = self.newest
        self.newest = added - 1
        origin = self.newest - self.newest % math.ceil(64 * self.half_life)  # moves on before a leaf overflows
        moved = self.newest if origin != self.origin else self.newest - self.youth
        self.origin = origin
        self._scales[len(self._scales) // 2 :] = 0.5 ** ((self.newest - origin) / self.half_life)

        overwritten = np.arange(max(before + 1, capacity, added - capacity), added) % capacity
        self._write(overwritten, 0.0)
        aged = np.arange(max(before - self.youth + 1, 0), min(moved, before) + 1) % capacity
        self._write(aged + self.half, 0.0)
        self._place(aged)

    def _place(self, slots: np.ndarray) -> None:
        ages = (self.newest - slots) % len(self.masses)
        young = ages < self.youth
        growth = np.exp2(young * (self.newest - self.origin - ages) / self.half_life)
        self._write(slots + self.half * young, self.masses.take(slots) * growth)

    def _write(self, leaves: np.ndarray, values: np.ndarray | float) -> None:
        self.levels[0][leaves] = values
        super()._place(leaves)

    def find(self, fractions: np.ndarray, size: int) -> np.ndarray:
        return np.minimum(self._descend(fractions, self._scales) % self.half, size - 1)
