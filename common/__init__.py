"""Replay structures, in NumPy alone. Start reading at replay.py."""

from .frame_replay import FrameReplay
from .n_step import NStepWindow
from .replay import DEFAULT_ALPHA, DEFAULT_BETA, Batch, Replay

__all__ = ["DEFAULT_ALPHA", "DEFAULT_BETA", "Batch", "FrameReplay", "NStepWindow", "Replay"]
