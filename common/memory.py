"""How much memory a replay may count on."""

import math
import os
from pathlib import Path


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes: the machine's memory, or less if a container or a cluster's job confines this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    groups = root / "proc/self/cgroup"
    lines = groups.read_text().splitlines() if groups.exists() else []
    for group in (Path(line.split(":", 2)[2].lstrip("/")) for line in lines):
        for level in (group, *group.parents):
            for name in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):  # cgroups 2 and 1
                file = root / "sys/fs/cgroup" / name
                if file.exists() and file.read_text().strip().isdigit():
                    limits.append(int(file.read_text()))
    return min(limits)
