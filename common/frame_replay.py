"""A replay for images, which keeps each frame once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .replay import Batch as Batch
from .replay import Replay

STACKED = ("obs", "next_obs")


class FrameReplay(Replay):
    """A `Replay` whose rows have an `obs` and a `next_obs`, each being `stack` frames along its first axis.

    Whole observations go in and come out. Inside, a row holds only the slots of its frames, and equal frames
    share a slot. Neighbouring steps differ by one frame, so a row costs about one, not 2 * stack. Frames are
    matched by content and kept while any row uses them, so a stack comes back exactly as it went in: across
    episode starts, interleaved envs and the end of the ring alike.

    There is room for 1.1 frames a row. Episodes shorter than ten steps can need more. The room then grows,
    and for a moment the frames are held twice.
    """

    def __init__(self, *args: Any, stack: int = 1, **kwargs: Any) -> None:
        if stack < 1:
            raise ValueError(f"stack must be at least 1, not {stack}")
        super().__init__(*args, **kwargs)
        self.stack = stack
        self._frames = np.zeros(0)  # allocated by the first `add`
        self._uses: list[int] = []  # by slot, how often the rows name it
        self._free: list[int] = []  # the slots with no uses
        self._by_hash: dict[int, int] = {}

    def add(self, errors: ArrayLike | None = None, **arrays: ArrayLike) -> None:
        stacks = {name: self._split(name, arrays) for name in STACKED}
        if len(kinds := {(x.shape[2:], x.dtype) for x in stacks.values()}) > 1:
            raise ValueError(f"obs and next_obs must be made of the same kind of frame, not {kinds}")
        if not self._uses:
            self._check_memory(stacks["obs"][:1, 0].nbytes)
        first = self.added
        count = len(stacks["obs"])
        ids = np.arange(first, first + count)[-self.capacity :]
        overwritten = np.arange(first - len(self), min(first, first + count - self.capacity))
        released = [self._data[name][overwritten % self.capacity] for name in STACKED if first]
        super().add(errors, **arrays | {name: np.zeros(x.shape[:2], np.int64) for name, x in stacks.items()})
        for name, x in stacks.items() if count else ():
            self._data[name][ids % self.capacity] = [[self._keep(frame) for frame in row] for row in x[ids - first]]
        for slot in np.ravel(released).tolist():
            self._release(slot)

    def frames_held(self) -> int:
        return len(self._uses) - len(self._free)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"frames": self._frames[: len(self._uses)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        frames = np.asarray(state["frames"])
        named = np.array([np.asarray(state.get(f"data/{name}", [])) for name in STACKED], np.int64).ravel()
        if len(uses := np.bincount(named, minlength=len(frames))) > len(frames):
            raise ValueError("the state is damaged: a row names a frame that is not there")
        super().load_state_dict(state)
        self._make_room(frames)
        self._uses = uses.tolist()
        self._free = np.flatnonzero(uses == 0).tolist()
        self._by_hash = {hash(self._frames[slot].tobytes()): slot for slot in np.flatnonzero(uses).tolist()}

    def _take(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        data = super()._take(slots)
        for name in data.keys() & STACKED:
            frames = self._frames.take(data[name], axis=0)
            channels, *sides = frames.shape[slots.ndim + 1 :]
            data[name] = frames.reshape(*slots.shape, self.stack * channels, *sides)
        return data

    def _split(self, name: str, arrays: Mapping[str, ArrayLike]) -> np.ndarray:
        """From (rows, stack * c, ...) to (rows, stack, c, ...)."""
        x = np.asarray(arrays.get(name, ()))
        if x.ndim < 2 or x.shape[1] % self.stack:
            raise ValueError(f"add needs {name}, with rows of {self.stack} frames, not of shape {x.shape[1:]}")
        x = x.reshape(len(x), self.stack, x.shape[1] // self.stack, *x.shape[2:])
        if self._uses and (x.shape[2:], x.dtype) != (held := (self._frames.shape[1:], self._frames.dtype)):
            raise ValueError(f"frames are {held[1]} {held[0]}, but those of {name} are {x.dtype} {x.shape[2:]}")
        return x

    def _keep(self, frame: np.ndarray) -> int:
        content = frame.tobytes()
        slot = self._by_hash.get(hash(content))
        if slot is None or self._frames[slot].tobytes() != content:
            if not self._free:
                if not self._uses or len(self._uses) == len(self._frames):
                    self._make_room(self._frames if self._uses else frame[None][:0])
                self._free.append(len(self._uses))
                self._uses.append(0)
            slot = self._free.pop()
            self._by_hash[hash(content)] = slot
            self._frames[slot] = frame
        self._uses[slot] += 1
        return slot

    def _release(self, slot: int) -> None:
        self._uses[slot] -= 1
        if self._uses[slot] == 0:
            self._by_hash.pop(hash(self._frames[slot].tobytes()), None)
            self._free.append(slot)

    def _make_room(self, held: np.ndarray) -> None:
        """Pages are handed out as they are touched, so room that is never used costs nothing."""
        usual = self.capacity + self.capacity // 10 + 2 * self.stack
        self._frames = np.zeros((usual if len(held) < usual else len(held) * 3 // 2, *held.shape[1:]), held.dtype)
        self._frames[: len(held)] = held

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"stack": self.stack}
