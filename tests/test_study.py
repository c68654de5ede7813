"""The design of tools/rigs/study.py. Its results belong in benchmarks.md."""

import json

import pytest
import tyro
from helpers import ROOT

from algos import ddpg_per
from tools import sweep
from tools.rigs import study


def settings(flags):
    return vars(ddpg_per.with_defaults(tyro.cli(ddpg_per.Args, args=flags)))


def test_the_arms_differ_only_in_how_rows_are_drawn_and_one_is_the_default(tmp_path):
    _, jobs = sweep.parse(study.sweep_words(study.Args(tmp_path), 7, "Hopper-v4"))
    arms = {job.variant: settings(job.flags) for job in jobs}
    args = ddpg_per.Args(env_id="Hopper-v4", seed=7, total_timesteps=300_000, eval_every=30_000, eval_episodes=5)
    default = vars(ddpg_per.with_defaults(args))
    assert arms["lap-recency"] == default
    differing = {key for arm in arms.values() for key in arm if arm[key] != default[key]}
    assert differing == {"replay", "alpha", "beta", "half_life"}
    assert [name for name, arm in arms.items() if arm["half_life"]] == ["recency", "lap-recency"]


def test_every_task_has_a_scale_and_no_other_is_taken(tmp_path):
    assert study.STEPS.keys() <= json.loads((ROOT / "results" / "scales.json").read_text()).keys()
    with pytest.raises(ValueError, match="Ant-v5 is not among"):
        study.Args(tmp_path, env_ids=("Ant-v5",))
