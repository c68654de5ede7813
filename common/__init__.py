"""Replay structures, in NumPy alone. Start reading at replay.py."""

from pkgutil import extend_path

from .frame_replay import FrameReplay
from .n_step import NStepWindow
from .replay import DEFAULT_ALPHA, DEFAULT_BETA, Batch, Replay

__all__ = ["DEFAULT_ALPHA", "DEFAULT_BETA", "Batch", "FrameReplay", "NStepWindow", "Replay"]
__path__ = extend_path(__path__, __name__)  # once installed, it must not hide a user's own common/ folder
