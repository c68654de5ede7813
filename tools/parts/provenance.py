"""What code and what machine a measurement came from."""

import platform
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def commit() -> str:
    """The clone's commit, marked -dirty if tracked files differ from it."""
    if not (ROOT / ".git").exists():
        return "unknown"
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def cpu() -> str:
    """The processor, with the instruction sets that decide how fast a matrix product is."""
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", info)
    features = [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in info.split()]
    return (model[1] if model else platform.processor() or platform.machine()) + "".join(f", {x}" for x in features)
