"""Another name for tools/rigs/cliffwalk.py."""

import sys
from pathlib import Path

import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.rigs.cliffwalk import *  # noqa: F403
from tools.rigs.cliffwalk import Args, main

if __name__ == "__main__":
    main(tyro.cli(Args))
