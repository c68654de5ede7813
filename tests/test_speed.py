"""That tools/rigs/speed.py runs and does its sums. How fast anything is belongs in benchmarks.md."""

import json

import pytest
from helpers import ROOT, python

from tools.parts import reading, tables


def test_ratios_are_taken_within_a_round():
    speed = {"command": "", "commit": "", "cpu": "", "versions": {}}
    table = tables.ratios_table(speed | {"rates": {"x": {"peer": [10, 20, 40], "ours": [30, 40, 40]}}})
    assert "| x | ours | 40.0 | 2.00 (1.00 to 3.00) |" in table


def test_the_peers_sac_runs_in_a_sweep_and_is_reported_like_a_script(tmp_path):
    pytest.importorskip("stable_baselines3")
    flags = f"--out {tmp_path} --scripts {ROOT}/tools/rigs/sb3_sac.py --env-ids Pendulum-v1 --seeds 3 --"
    flags += " --total-timesteps 50 --eval-every 20 --eval-episodes 1 --learning-starts 40"
    done = python(ROOT / "tools" / "sweep.py", flags=flags)
    assert done.returncode == 0, done.stderr
    (run,) = reading.read_runs([tmp_path])
    assert (run["script"], run["seed"], [point[0] for point in run["curve"]]) == ("sb3_sac", 3, [20, 40, 50])
    scores = [point[2] for point in run["curve"]]
    assert scores[0] == scores[1] != scores[2]  # the starts are fixed, and only the last ten steps had updates


def test_the_peer_stops_at_a_return(tmp_path):
    pytest.importorskip("stable_baselines3")
    flags = f"--run-dir {tmp_path} --env-id Pendulum-v1 --eval-every 20 --eval-episodes 1 --stop-at-return -9999"
    done = python(ROOT / "tools" / "rigs" / "sb3_sac.py", flags=flags)
    assert done.returncode == 0, done.stderr
    (run,) = reading.read_runs([tmp_path])
    assert (run["stop_at_return"], [point[0] for point in run["curve"]]) == (-9999, [20])


def test_every_side_is_measured_in_every_round(tmp_path):
    pytest.importorskip("cpprb")
    pytest.importorskip("stable_baselines3")
    flags = f"--only ppo replay scaling --rounds 1 --rows 2000 --save {tmp_path}/speed.json"
    done = python(ROOT / "tools" / "rigs" / "speed.py", flags=flags)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "speed.json").read_text())
    assert [len(rates) for sides in found["rates"].values() for rates in sides.values()] == [1] * 7
    assert [point["rows"] for point in found["scaling"]] == [200, 2000, 20_000] * 2
    assert 1 < found["scaling"][2]["memory"] < 1.3
