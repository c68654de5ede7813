"""Another name for tools/rigs/capacity.py."""

import sys
from pathlib import Path

import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.rigs.capacity import *  # noqa: F403
from tools.rigs.capacity import Args, main

if __name__ == "__main__":
    main(tyro.cli(Args))
