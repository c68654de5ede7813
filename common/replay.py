"""A ring of rows, and four ways to draw from it.

    sampler        row i is drawn in proportion to       importance weight
    uniform        1                                     1
    proportional   (|error| + priority_eps)^alpha        (N P(i))^-beta, scaled to at most 1
    rank           rank(|error|)^-alpha                  the same
    lap            max(|error|, min_priority)^alpha      1

Proportional and rank: Schaul et al. 2016, arXiv:1511.05952. LAP: Fujimoto et al. 2020, arXiv:2007.06049.
"""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .rank_heap import RankHeap
from .sum_tree import SumTree

DEFAULT_ALPHA = {"uniform": 0.0, "proportional": 0.6, "rank": 0.7, "lap": 0.4}
DEFAULT_BETA = {"uniform": 0.0, "proportional": 0.4, "rank": 0.5, "lap": 0.0}
TINY = 1e-150  # the least mass of a filled slot, so that a replay of zero errors can still be sampled


class Batch(NamedTuple):
    data: dict[str, np.ndarray]  # each array has one row per sample
    ids: np.ndarray  # (batch,) int64, to hand back to `Replay.update`
    weights: np.ndarray  # (batch,) float32


class Replay:
    """The last `capacity` rows of any named arrays.

    A row's id is its number in order of arrival, from 0, and it lives in slot `id % capacity`.

    alpha: how strongly to prioritize, 0 being not at all. The default is the sampler's paper's.
    resort_every: calls of `update` between sorts of the rank heap. The default is one call per 1,000 rows.
    weight_norm: divide the weights by the largest in the "batch", or in the whole "replay".
    row_bytes: the size of a row, if known. A replay larger than memory is then refused here
        and not at the first `add`.
    """

    def __init__(
        self,
        capacity: int,
        sampler: str = "proportional",
        alpha: float | None = None,
        seed: int | None = None,
        *,
        priority_eps: float = 1e-6,
        min_priority: float = 1.0,
        resort_every: int | None = None,
        weight_norm: str = "batch",
        row_bytes: int = 0,
    ) -> None:
        if sampler not in DEFAULT_ALPHA:
            raise ValueError(f"sampler must be one of {list(DEFAULT_ALPHA)}, not {sampler!r}")
        if weight_norm not in ("batch", "replay"):
            raise ValueError(f"weight_norm must be 'batch' or 'replay', not {weight_norm!r}")
        alpha = DEFAULT_ALPHA[sampler] if alpha is None else alpha
        for name, value in {"alpha": alpha, "priority_eps": priority_eps, "min_priority": min_priority}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
        for name, value in {"capacity": capacity, "resort_every": 1 if resort_every is None else resort_every}.items():
            if value < 1 or value % 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {value}")
        self.capacity, self.sampler, self.alpha = int(capacity), sampler, alpha
        self.priority_eps, self.min_priority = priority_eps, min_priority
        self.resort_every, self.weight_norm = resort_every, weight_norm
        self._check_memory(row_bytes)

        self.added = 0  # rows ever added, and so the next id
        self._rng = np.random.default_rng(seed)
        self._data: dict[str, np.ndarray] = {}  # allocated by the first `add`
        self._counts = np.zeros(self.capacity, np.int32)
        self._updates_since_sort = 0
        if sampler == "rank":
            self._heap = RankHeap(self.capacity)
            self._rank_ends = np.cumsum(np.arange(1.0, self.capacity + 1) ** -alpha)
        elif sampler != "uniform":
            self._tree = SumTree(self.capacity)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, errors: ArrayLike | None = None, **arrays: ArrayLike) -> None:
        """Copy in rows, which run along the first axis of each array, over the oldest if the ring is full.

        They enter at the largest priority now held, or at the priorities of `errors`.
        The first call fixes the names, shapes and dtypes.
        """
        rows = {name: np.asarray(array) for name, array in arrays.items()}
        count = self._count_rows(rows)
        priorities = np.full(count, self._largest()) if errors is None else self._to_priorities(errors, count)
        if count == 0:
            return
        self._data = self._data or self._allocate(rows)
        kept = slice(max(0, count - self.capacity), count)
        start = self.added % self.capacity
        slots = np.arange(start, start + count) % self.capacity
        where = slots[kept] if start + count > self.capacity else slice(start, start + count)  # a slice is quicker
        for name, array in rows.items():
            self._data[name][where] = array[kept]
        self._counts[where] = 0
        self.added += count
        self._set(slots, priorities)
        if self.sampler == "rank":
            self._sort_if_due()

    def sample(self, batch_size: int, beta: float | None = None) -> Batch:
        """Draw one row from each of `batch_size` equal slices of the probability. Rows may repeat.

        Beta 1 undoes the bias of prioritizing and 0 leaves it. The default is the paper's first value.
        """
        size, beta = len(self), DEFAULT_BETA[self.sampler] if beta is None else beta
        if size == 0:
            raise ValueError("cannot sample from an empty replay")
        if batch_size < 1 or not 0 <= beta <= 1:
            raise ValueError(f"batch_size must be at least 1 and beta in [0, 1], not {batch_size} and {beta}")
        fractions = (np.arange(batch_size) + self._rng.random(batch_size)) / batch_size

        # (N P(i))^-beta over its largest value is (least mass / mass(i))^beta: N and the total cancel.
        weights = np.ones(batch_size)
        if self.sampler == "uniform":
            slots = np.minimum((fractions * size).astype(np.int64), size - 1)
        elif self.sampler == "rank":
            ranks = 1 + self._rank_ends[: size - 1].searchsorted(fractions * self._rank_ends[size - 1], side="right")
            slots = self._heap.slots.take(ranks - 1)
            weights = (ranks / (ranks.max() if self.weight_norm == "batch" else size)) ** (self.alpha * beta)
        else:
            slots = self._tree.find(fractions, size)
            if self.sampler == "proportional":
                masses = self._tree.masses.take(slots)
                least = masses.min() if self.weight_norm == "batch" else self._tree.smallest(size)
                weights = (least / masses) ** beta

        np.add.at(self._counts, slots, np.int32(1))
        oldest = self.added - size
        ids = slots + (oldest - oldest % self.capacity)
        ids[ids < oldest] += self.capacity  # the slots that the ring has already come round to again
        data = {name: array.take(slots, axis=0) for name, array in self._data.items()}
        return Batch(data, ids, weights.astype(np.float32))

    def update(self, ids: ArrayLike, errors: ArrayLike) -> None:
        """Give rows new TD errors. For a repeated id the last wins; a row since overwritten is skipped."""
        ids = np.asarray(ids)
        priorities = self._to_priorities(errors, ids.size)
        if ids.size == 0:
            return
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or (first := ids.min()) < 0 or ids.max() >= self.added:
            raise ValueError(f"ids must be a vector of integers from 0 to {self.added - 1}, not {ids}")
        if first < self.added - self.capacity:
            held = ids >= self.added - self.capacity
            ids, priorities = ids[held], priorities[held]
        if ids.size:
            self._set(ids.astype(np.int64, copy=False) % self.capacity, priorities)
        if self.sampler == "rank":
            self._updates_since_sort += 1
            self._sort_if_due()

    def priorities(self) -> np.ndarray:
        """By slot, what each row is drawn in proportion to; for rank, the |error| that it is ranked by."""
        if self.sampler == "rank":
            return self._heap.priorities[self._heap.positions[: len(self)]]
        return np.ones(len(self)) if self.sampler == "uniform" else self._tree.masses[: len(self)].copy()

    def replay_counts(self) -> np.ndarray:
        """By slot, how many times each row has been drawn."""
        return self._counts[: len(self)].copy()

    def state_dict(self) -> dict[str, Any]:
        """A flat dict of plain values and arrays. The rows are views, not copies: save them before going on."""
        size = len(self)
        state = {
            "settings": self._settings(),
            "added": self.added,
            "updates_since_sort": self._updates_since_sort,
            "rng": self._rng.bit_generator.state,
            "counts": self.replay_counts(),
            "priorities": self.priorities(),
        }
        if self.sampler == "rank":
            state["heap_order"] = self._heap.slots[:size].copy()
        return state | {f"data/{name}": array[:size] for name, array in self._data.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in a state saved under the same settings. Its arrays may be anything array-like, such as tensors."""
        if state["settings"] != self._settings():
            raise ValueError(f"the state was saved with {state['settings']}, but this replay has {self._settings()}")
        added, updates_since_sort = int(state["added"]), int(state["updates_since_sort"])
        size = min(added, self.capacity)
        rows = {key.removeprefix("data/"): np.asarray(state[key]) for key in state if key.startswith("data/")}
        counts, priorities = np.asarray(state["counts"]), np.asarray(state["priorities"])
        order = np.asarray(state["heap_order"]) if self.sampler == "rank" else np.arange(size)
        if any(len(array) != size for array in [*rows.values(), counts, priorities, order]):
            raise ValueError(f"the state is damaged: every array should have {size} rows")
        data = self._allocate(rows)
        self._rng.bit_generator.state = state["rng"]

        self._data, self.added, self._updates_since_sort = data, added, updates_since_sort
        for name, array in rows.items():
            self._data[name][:size] = array
        self._counts[:size] = counts
        if self.sampler == "rank":
            self._heap.arrange(order, priorities[order])
        elif self.sampler != "uniform":
            self._tree = SumTree(self.capacity)
            for start in range(0, size, 65536):  # in pieces, as `set` needs 16 floats of scratch per slot
                self._tree.set(order[start : start + 65536], priorities[start : start + 65536])

    def _to_priorities(self, errors: ArrayLike, count: int) -> np.ndarray:
        """The only place where alpha meets an error."""
        sizes = np.abs(np.asarray(errors, np.float64))
        if sizes.shape != (count,):
            raise ValueError(f"expected one error per row, shape ({count},), not {sizes.shape}")
        if not np.isfinite(sizes).all():
            raise ValueError("errors must be finite, but hold NaN or inf")
        if self.sampler == "proportional":
            return np.maximum((sizes + self.priority_eps) ** self.alpha, TINY)
        if self.sampler == "lap":
            return np.maximum(np.maximum(sizes, self.min_priority) ** self.alpha, TINY)
        return sizes

    def _largest(self) -> float:
        if self.sampler == "uniform":
            return 1.0
        if self.added == 0:
            return float(self._to_priorities([1.0], 1)[0])
        return float(self._heap.priorities[0]) if self.sampler == "rank" else self._tree.largest(len(self))

    def _set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        if self.sampler == "rank":
            self._heap.set(slots, priorities)
        elif self.sampler != "uniform":
            self._tree.set(slots, priorities)

    def _sort_if_due(self) -> None:
        if self._updates_since_sort >= (self.resort_every or len(self) // 1000):
            self._heap.sort()
            self._updates_since_sort = 0

    def _count_rows(self, rows: dict[str, np.ndarray]) -> int:
        """Check everything about new rows before any of them is written."""
        lengths = {array.shape[:1] for array in rows.values()}
        if len(lengths) != 1 or () in lengths:
            shapes = {name: array.shape for name, array in rows.items()}
            raise ValueError(f"add needs arrays with the same number of rows on their first axis, not {shapes}")
        if self._data and rows.keys() != self._data.keys():
            raise ValueError(f"this replay holds {sorted(self._data)}, not {sorted(rows)}")
        for name, held in self._data.items():
            new = rows[name]
            fits = new.dtype == held.dtype or np.can_cast(new.dtype, held.dtype, "same_kind")
            if new.shape[1:] != held.shape[1:] or not fits:
                raise ValueError(f"rows of {name} are {held.dtype} {held.shape[1:]}, not {new.dtype} {new.shape[1:]}")
        return int(lengths.pop()[0])

    def _allocate(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._check_memory(sum(array[:1].nbytes for array in rows.values()))
        return {name: np.zeros((self.capacity, *array.shape[1:]), array.dtype) for name, array in rows.items()}

    def _check_memory(self, row_bytes: int) -> None:
        """Pages are handed out as they are touched, so too large a replay would otherwise die hours in."""
        needed = self.capacity * (row_bytes + {"uniform": 4, "rank": 36}.get(self.sampler, 13))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
        if needed > memory:
            raise MemoryError(f"the replay needs {needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} GB")

    def _settings(self) -> dict[str, Any]:
        """What gives saved priorities their meaning."""
        numbers = {"alpha": self.alpha, "priority_eps": self.priority_eps, "min_priority": self.min_priority}
        return {"capacity": self.capacity, "sampler": self.sampler} | {k: float(v) for k, v in numbers.items()}
