"""Another name for tools/rigs/speed.py."""

import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.rigs.speed import *  # noqa: F403
from tools.rigs.speed import Args, main

if __name__ == "__main__":
    import tyro

    main(tyro.cli(Args))
