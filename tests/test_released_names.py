"""Every name and signature of the release still binds.

In the fixture, `*` and `**` are as in Python, `:` marks a keyword-only parameter and `=` one with a default.
"""

import functools
import importlib
import inspect
import json

import numpy as np
import pytest
import torch
from helpers import ROOT

from algos import ppo

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "released_names.json").read_text())


@pytest.mark.parametrize("module", RELEASED)
def test_released_calls_bind_as_they_did(module):
    for name, released in RELEASED[module].items():
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if released is None:
            continue
        signature, words = inspect.signature(found), released.split()
        positional = [word.rstrip("=") for word in words if word[0] not in "*:"]
        keywords = {word.strip(":="): None for word in words if word[0] == ":"}
        bound = signature.bind(*positional, **keywords).arguments
        assert all(bound[word] == word for word in positional), name
        signature.bind(**dict.fromkeys(word.strip(":") for word in words if word[0] != "*" and word[-1] != "="))


def test_judge_scores_a_rollout_under_the_statistics_that_it_acted_with():
    args = ppo.Args(gamma=0.5, normalize_rewards=False)
    with ppo.parallel_envs(args) as envs:
        obs = envs.reset(seed=0)[0]
    no, normalizer = np.zeros(8, bool), ppo.Normalizer(4)
    rollout = [(obs, np.zeros((8, 1), int), np.ones(8), obs, no, no, np.ones(8))]
    critic = lambda x: torch.full((len(x), 1), 4.0)  # noqa: E731
    rows = ppo.judge(rollout, ppo.Actor(ppo.make_env(args), ()), critic, normalizer, ppo.Normalizer(1), args)
    assert (rows[0].numpy() == obs).all() and rows[-1].tolist() == [3] * 8 and normalizer.moments[0, 0] == 8
