"""A sum tree: draws slots in proportion to their masses, a whole batch at a time."""

from itertools import pairwise

import numpy as np

TINY = 1e-150  # the least mass of a filled slot, so that a replay of zero errors can still be sampled
FANOUT = 16  # a NumPy call costs more than the arithmetic in it, so the tree is wide and shallow
TOP = 1024  # a level this short is searched directly, with no parents above it
SUMS_BEFORE = np.triu(np.ones((FANOUT, FANOUT)), k=1)  # (row @ SUMS_BEFORE)[j] is row[:j].sum()
BEFORE = np.roll(np.arange(FANOUT), 1)  # the child before j; for 0, which stands for "none found", the last


def drawable(masses: np.ndarray) -> np.ndarray:
    """With infinity for each mass that stands for 0."""
    return np.where(masses > TINY, masses, np.inf)


class SumTree:
    """Slots 0 to capacity - 1, each with a mass that is positive, or 0 while the slot is empty.

    `levels[0]` holds the masses, and node i of each later level is the sum of nodes
    16i to 16i + 15 of the level before.
    """

    def __init__(self, capacity: int) -> None:
        self.levels: list[np.ndarray] = []
        while capacity > TOP:
            capacity = -(-capacity // FANOUT)
            self.levels.append(np.zeros(capacity * FANOUT))
        self.levels.append(np.zeros(capacity))
        self.masses = self.levels[0]
        self._stale: list[np.ndarray] = []  # slots written since their sums were
        # The slots that hold the extremes, or None when a scan must find them. Only a write to that
        # very slot forces a scan, which is rare just when the tree is large enough for it to cost.
        self._largest: int | None = None
        self._smallest: int | None = None

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Write the masses. Where a slot is repeated, the last one wins."""
        largest = None if self._largest is None else self.masses[self._largest]
        smallest = None if self._smallest is None else self.masses[self._smallest]
        self.masses[slots] = masses
        self._largest = self._track(self._largest, largest, slots, sign=1)
        self._smallest = self._track(self._smallest, smallest, slots, sign=-1)
        self._place(slots)

    def _place(self, slots: np.ndarray) -> None:
        """Note that these leaves have changed."""
        self._stale.append(slots.copy())
        if len(self._stale) > 8 or len(slots) > 1024:
            self._refresh()

    def _refresh(self) -> None:
        """Bring the sums up to date. It is put off until they are needed, so that several writes share one climb."""
        if not self._stale:
            return
        nodes = np.concatenate(self._stale)
        self._stale = []
        for children, parents in pairwise(self.levels):
            nodes //= FANOUT
            # Sum afresh. Adding the change instead would leave its rounding error there for good.
            parents[nodes] = np.einsum("ij->i", children.reshape(-1, FANOUT).take(nodes, axis=0))

    def _track(self, holder: int | None, record: float | None, slots: np.ndarray, sign: int) -> int | None:
        """Who holds the largest (sign 1) or smallest (sign -1) mass, now that `slots` were written."""
        if holder is None or record is None:
            return None
        written = self.masses.take(slots)
        best = slots[written.argmax() if sign > 0 else drawable(written).argmin()]
        if self.masses[best] > TINY and (sign * self.masses[best] >= sign * record or record == TINY):
            return int(best)
        return holder if self.masses[holder] == record else None

    def largest(self, size: int) -> float:
        """The largest of the first `size` masses, the filled ones. It is not the largest ever written."""
        if self._largest is None:
            self._largest = int(self.masses[:size].argmax())
        return float(self.masses[self._largest])

    def smallest(self, size: int) -> float:
        """The smallest of the first `size` masses, among those that can be drawn."""
        if self._smallest is None:
            self._smallest = int(drawable(self.masses[:size]).argmin())
        return float(self.masses[self._smallest])

    def total(self) -> float:
        self._refresh()
        return float(self.levels[-1].sum())

    def find(self, fractions: np.ndarray, size: int) -> np.ndarray:
        """Lay the first `size` masses end to end; return the slot at each fraction of that length."""
        return np.minimum(self._descend(fractions), size - 1)  # rounding can step past the last filled slot

    def _descend(self, fractions: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
        """The leaf at each fraction. `scales` multiplies all that lies under each node of the top level."""
        self._refresh()
        top = self.levels[-1] if scales is None else self.levels[-1] * scales
        ends = top.cumsum()
        rest = fractions * ends[-1]
        nodes = ends[:-1].searchsorted(rest, side="right")
        rest -= ends.take(nodes) - top.take(nodes)
        if scales is not None:
            rest /= scales.take(nodes)
        rows = np.arange(len(nodes)) * FANOUT
        for level in reversed(self.levels[:-1]):
            starts = level.reshape(-1, FANOUT).take(nodes, axis=0, mode="clip") @ SUMS_BEFORE  # (batch, 16)
            beyond = starts > rest[:, None]
            beyond[:, 0] = False
            child = BEFORE.take(beyond.argmax(axis=1))
            rest -= starts.take(rows + child)
            nodes = nodes * FANOUT + child
        return nodes
