"""A ring of rows, and ways to draw from it.

    sampler        row i is drawn in proportion to       importance weight
    uniform        1                                     1
    proportional   (|error| + priority_eps)^alpha        (N P(i))^-beta, scaled to at most 1
    rank           rank(|error|)^-alpha                  the same
    lap            max(|error|, min_priority)^alpha      1
    a function     sampler(error), from the signed error  as for proportional; beta is 0 unless given

Ranks come from a heap that is re-sorted now and then. Where errors stay below min_priority, LAP is uniform replay, so
the actor-critic scripts measure errors against their recent mean. LAP is meant for a Huber loss with that threshold.

Proportional and rank: Schaul et al. 2016, arXiv:1511.05952. LAP: Fujimoto et al. 2020, arXiv:2007.06049.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .aging_tree import AgingTree
from .memory import memory_limit
from .rank_heap import RankHeap
from .sum_tree import TINY, SumTree

DEFAULT_ALPHA = {"uniform": 0.0, "proportional": 0.6, "rank": 0.7, "lap": 0.4}
DEFAULT_BETA = {"uniform": 0.0, "proportional": 0.4, "rank": 0.5, "lap": 0.0}

Rule = Callable[[np.ndarray], ArrayLike]  # from signed errors to masses, both of shape (rows,)
RULES: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {  # the built-in ones, which read the settings
    "uniform": lambda errors, replay: np.ones(len(errors)),
    "proportional": lambda errors, replay: (np.abs(errors) + replay.priority_eps) ** replay.alpha,
    "lap": lambda errors, replay: np.maximum(np.abs(errors), replay.min_priority) ** replay.alpha,
}
UNWEIGHTED = ("uniform", "lap")


class Batch(NamedTuple):
    data: dict[str, np.ndarray]  # each array has one row per sample
    ids: np.ndarray  # (batch,) int64, to hand back to `Replay.update`
    weights: np.ndarray  # (batch,) float32


class Replay:
    """The last `capacity` rows of any named arrays.

    A row's id is its number in order of arrival, from 0, and it lives in slot `id % capacity`.

    sampler: "rank", a name in RULES, or a rule of your own, which may be called with any number of errors.
    alpha: how strongly to prioritize, 0 being not at all. The default is the paper's. Your own rule gets none.
    half_life: multiply each mass by max(0.5^(age / half_life), 0.1), where age is the rows added since.
        The importance weights do not undo this. Rank replay has no masses, and refuses it.
    resort_every: calls of `update` between sorts of the rank heap. The default is one call per 1,000 rows.
    weight_norm: divide the weights by the largest in the "batch", or in the whole "replay".
    row_bytes: the size of a row, if known. A replay larger than memory is then refused here
        and not at the first `add`.
    """

    def __init__(
        self,
        capacity: int,
        sampler: str | Rule = "proportional",
        alpha: float | None = None,
        seed: int | None = None,
        *,
        priority_eps: float = 1e-6,
        min_priority: float = 1.0,
        resort_every: int | None = None,
        weight_norm: str = "batch",
        row_bytes: int = 0,
        half_life: float | None = None,
    ) -> None:
        if not callable(sampler) and sampler not in (*RULES, "rank"):
            raise ValueError(f"sampler must be one of {[*RULES, 'rank']} or a function, not {sampler!r}")
        if half_life is not None and not 0 < half_life <= 1e15:
            raise ValueError(f"half_life must be above 0 and at most 1e15, not {half_life}")
        if half_life and sampler == "rank":
            raise ValueError("rank replay takes no half_life")
        if weight_norm not in ("batch", "replay"):
            raise ValueError(f"weight_norm must be 'batch' or 'replay', not {weight_norm!r}")
        self._name = "custom" if callable(sampler) else sampler
        alpha = DEFAULT_ALPHA.get(self._name, 1.0) if alpha is None or callable(sampler) else alpha
        for name, value in {"alpha": alpha, "priority_eps": priority_eps, "min_priority": min_priority}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
        for name, value in {"capacity": capacity, "resort_every": 1 if resort_every is None else resort_every}.items():
            if value < 1 or value % 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {value}")
        self.capacity = int(capacity)
        self.sampler = sampler
        self.alpha = alpha
        self.priority_eps = priority_eps
        self.min_priority = min_priority
        self.resort_every = resort_every
        self.weight_norm = weight_norm
        self.half_life = half_life
        self._even = sampler == "uniform" and not half_life  # then there is nothing to keep of the errors
        self._check_memory(row_bytes)

        self.added = 0  # rows ever added, and so the next id
        self._rng = np.random.default_rng(seed)
        self._data: dict[str, np.ndarray] = {}  # allocated by the first `add`
        self._counts = np.zeros(self.capacity, np.int32)
        self._updates_since_sort = 0
        if sampler == "rank":
            self._heap = RankHeap(self.capacity)
            self._rank_ends = np.cumsum(np.arange(1.0, self.capacity + 1) ** -alpha)
        elif not self._even:
            self._tree = self._new_tree()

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
        self._age()
        self._set(slots, priorities)
        if self.sampler == "rank":
            self._sort_if_due()

    def sample(self, batch_size: int, beta: float | None = None) -> Batch:
        """Draw one row from each of `batch_size` equal slices of the probability. Rows may repeat.

        Beta 1 undoes the bias of prioritizing and 0 leaves it. The default is the paper's first value.
        """
        size = len(self)
        beta = DEFAULT_BETA.get(self._name, 0.0) if beta is None else beta
        if size == 0:
            raise ValueError("cannot sample from an empty replay")
        if batch_size < 1 or not 0 <= beta <= 1:
            raise ValueError(f"batch_size must be at least 1 and beta in [0, 1], not {batch_size} and {beta}")
        fractions = (np.arange(batch_size) + self._rng.random(batch_size)) / batch_size

        # (N P(i))^-beta over its largest value is (least mass / mass(i))^beta: N and the total cancel.
        weights = np.ones(batch_size)
        if self._even:
            slots = np.minimum((fractions * size).astype(np.int64), size - 1)
        elif self.sampler == "rank":
            ranks = 1 + self._rank_ends[: size - 1].searchsorted(fractions * self._rank_ends[size - 1], side="right")
            slots = self._heap.slots.take(ranks - 1)
            weights = (ranks / (ranks.max() if self.weight_norm == "batch" else size)) ** (self.alpha * beta)
        else:
            slots = self._tree.find(fractions, size)
            if self._name not in UNWEIGHTED:
                masses = self._tree.masses.take(slots)
                least = masses.min() if self.weight_norm == "batch" else self._tree.smallest(size)
                weights = np.minimum(least / masses, 1) ** beta

        np.add.at(self._counts, slots, np.int32(1))
        oldest = self.added - size
        ids = slots + (oldest - oldest % self.capacity)
        ids[ids < oldest] += self.capacity  # the slots that the ring has already come round to again
        return Batch(self._take(slots), ids, weights.astype(np.float32))

    def rows(self, ids: ArrayLike) -> dict[str, np.ndarray]:
        """Copies of the rows with these ids, as in `Batch.data`. This does not count as drawing them."""
        ids = np.asarray(ids)
        oldest = self.added - len(self)
        if ids.size and ids.dtype.kind not in "iu":
            raise ValueError(f"ids must be integers, not {ids.dtype}")
        if (missing := ids[(ids < oldest) | (ids >= self.added)]).size:
            fate = "overwritten" if 0 <= missing[0] < oldest else "not written"
            raise ValueError(f"row {missing[0]} is {fate}: the ids held are in range({oldest}, {self.added})")
        return self._take(ids.astype(np.int64) % self.capacity)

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
            ids = ids[held]
            priorities = priorities[held]
        if ids.size:
            self._set(ids.astype(np.int64, copy=False) % self.capacity, priorities)
        if self.sampler == "rank":
            self._updates_since_sort += 1
            self._sort_if_due()

    def priorities(self) -> np.ndarray:
        """By slot, each row's mass, whatever its age; for rank, the |error| that it is ranked by."""
        if self.sampler == "rank":
            return self._heap.priorities[self._heap.positions[: len(self)]]
        return np.ones(len(self)) if self._even else self._tree.masses[: len(self)].copy()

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
        added = int(state["added"])
        updates_since_sort = int(state["updates_since_sort"])
        size = min(added, self.capacity)
        rows = {key.removeprefix("data/"): np.asarray(state[key]) for key in state if key.startswith("data/")}
        counts = np.asarray(state["counts"])
        priorities = np.asarray(state["priorities"])
        order = np.asarray(state["heap_order"]) if self.sampler == "rank" else np.arange(size)
        if any(len(array) != size for array in [*rows.values(), counts, priorities, order]):
            raise ValueError(f"the state is damaged: every array should have {size} rows")
        data = self._allocate(rows)
        self._rng.bit_generator.state = state["rng"]

        self._data = data
        self.added = added
        self._updates_since_sort = updates_since_sort
        for name, array in rows.items():
            self._data[name][:size] = array
        self._counts[:size] = counts
        if self.sampler == "rank":
            self._heap.arrange(order, priorities[order])
        elif not self._even:
            self._tree = self._new_tree()
            self._age()
            for start in range(0, size, 65536):  # in pieces, as `set` needs 16 floats of scratch per slot
                self._tree.set(order[start : start + 65536], priorities[start : start + 65536])

    def _to_priorities(self, errors: ArrayLike, count: int) -> np.ndarray:
        """The only place where a rule meets an error."""
        errors = np.array(errors, np.float64)
        if errors.shape != (count,):
            raise ValueError(f"expected one error per row, shape ({count},), not {errors.shape}")
        if not np.isfinite(errors).all():
            raise ValueError("errors must be finite, but hold NaN or inf")
        if self.sampler == "rank" or count == 0:
            return np.abs(errors)
        if not callable(self.sampler):
            return np.maximum(RULES[self.sampler](errors, self), TINY)
        masses = np.asarray(self.sampler(errors), np.float64)
        if masses.shape != (count,):
            raise ValueError(f"the sampler must give one mass per error, shape ({count},), not {masses.shape}")
        if (bad := masses[~((masses >= 0) & (masses < 1 / TINY))]).size:
            raise ValueError(f"the sampler must give masses that are finite and not negative, not {bad[0]}")
        return np.maximum(masses, TINY)

    def _take(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array.take(slots, axis=0) for name, array in self._data.items()}

    def _new_tree(self) -> SumTree:
        return AgingTree(self.capacity, self.half_life) if self.half_life else SumTree(self.capacity)

    def _age(self) -> None:
        if self.half_life and isinstance(self._tree, AgingTree):
            self._tree.advance(self.added)

    def _largest(self) -> float:
        if self._even:
            return 1.0
        if self.added == 0:
            return float(self._to_priorities([1.0], 1)[0])
        return float(self._heap.priorities[0]) if self.sampler == "rank" else self._tree.largest(len(self))

    def _set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        if self.sampler == "rank":
            self._heap.set(slots, priorities)
        elif not self._even:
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
            if new.dtype != held.dtype and (lost := new[spoiled(new, held.dtype)]).size:
                raise ValueError(f"rows of {name} are {held.dtype}, which cannot hold {lost[0]}")
        return int(lengths.pop()[0])

    def _allocate(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._check_memory(sum(array[:1].nbytes for array in rows.values()))
        return {name: np.zeros((self.capacity, *array.shape[1:]), array.dtype) for name, array in rows.items()}

    def _check_memory(self, row_bytes: int) -> None:
        """Pages are handed out as they are touched, so too large a replay would otherwise die hours in."""
        index_bytes = 30 if self.half_life else {"uniform": 4, "rank": 36}.get(self._name, 13)
        needed = self.capacity * (row_bytes + index_bytes)
        memory = memory_limit()
        if needed > memory:
            raise MemoryError(f"the replay needs {needed / 1e9:,.1f} GB, and the limit here is {memory / 1e9:,.1f} GB")

    def _settings(self) -> dict[str, Any]:
        """What gives saved priorities their meaning."""
        numbers = {"alpha": self.alpha, "priority_eps": self.priority_eps, "min_priority": self.min_priority}
        numbers |= {"half_life": self.half_life} if self.half_life else {}
        return {"capacity": self.capacity, "sampler": self._name} | {k: float(v) for k, v in numbers.items()}


def spoiled(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Where storing as `dtype` would wrap, cut or overflow. Rounding a float does not count."""
    with np.errstate(over="ignore"):
        stored = array.astype(dtype)
    if dtype.kind in "fc":
        return np.isfinite(array) & ~np.isfinite(stored)
    return stored != (array.astype(dtype.kind) if dtype.kind in "SU" else array)
