"""tools/rigs/capacity.py runs, and its results make tables. Its figures belong in benchmarks.md."""

import json

from tools.parts import tables
from tools.rigs import capacity


def test_a_small_measurement_becomes_a_table(tmp_path):
    capacity.main(capacity.Args(("backlog", "frames", "workers"), rows=1000, save=tmp_path / "found.json"))
    found = json.loads((tmp_path / "found.json").read_text())
    backlog, frames, workers = found["tables"].values()
    assert backlog[-1][0] >= 10 and frames[0][0] == 1000
    assert [row[0] for row in workers] == ["ddpg_per", "sac_per"]
    assert "| 1,000 |" in tables.capacity_tables(found)
