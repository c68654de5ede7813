import os
import sys

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # or tests that run side by side starve each other

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_notices():
    """A script gives each notice once in a process."""
    for name, module in list(sys.modules.items()):
        if name.startswith("algos."):
            module.notice.cache_clear()
