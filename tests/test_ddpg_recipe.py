"""What ddpg_per's defaults add to TD3 does what its flag says, and can be turned off."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, settings, short, train
from torch.nn.utils import parameters_to_vector

from algos import ddpg_per


def networks(**flags):
    torch.manual_seed(0)
    return ddpg_per.Networks(ddpg_per.Args(hidden=(8,), **flags), gym.make("Pendulum-v1"))


def test_small_heads_change_the_last_layers_alone():
    plain, small = networks(small_heads=False).state_dict(), networks().state_dict()
    for key in plain:
        torch.testing.assert_close(small[key], plain[key] * (0.1 if ".layers.1." in key else 1))


@pytest.mark.parametrize(
    ("flags", "normed"),
    [({}, True), ({"actor_norm": False}, False), ({"layer_norm": False}, False)],
)
def test_the_actors_norm_follows_the_critics(flags, normed):
    assert isinstance(networks(**flags).actor.norms[0], torch.nn.LayerNorm) == normed


def test_the_average_weighs_late_actors_most(tmp_path, monkeypatch):
    """Of T updates, the t-th has a share of C(t - 1, 49) / C(T, 50)."""
    actors, follow = [], ddpg_per.follow

    def watch(average, actor, rate):
        actors.append(parameters_to_vector(actor.parameters()).detach().numpy())
        follow(average, actor, rate)

    monkeypatch.setattr(ddpg_per, "follow", watch)
    train("ddpg_per", tmp_path, f"{short('ddpg_per')} --train-every 1 --policy-delay 1")
    shares = [math.comb(t, 49) / math.comb(len(actors), 50) for t in range(len(actors))]
    saved = [x.flatten() for key, x in checkpoint(tmp_path)["model"].items() if key.startswith("average_actor.")]
    assert len(actors) == 201
    np.testing.assert_allclose(torch.cat(saved), np.dot(shares, actors), atol=1e-5)


@pytest.mark.parametrize(("average", "action"), [(True, 2), (False, -2)])
def test_the_average_is_what_plays(average, action):
    nets = networks(average_actor=average)
    for name, bias in nets.named_parameters():
        if name.endswith("layers.1.bias"):
            bias.data[:] = 50 if name.startswith("average_actor.") else -50
    policy = ddpg_per.make_policy(nets, ddpg_per.Normalizer(3), gym.make("Pendulum-v1"), "cpu")
    assert policy(np.zeros(3)) == action


@pytest.mark.parametrize(
    ("flags", "half_life"),
    [("", 7000), ("--half-life 0", None), ("--replay rank", None), ("--replay uniform --half-life 50", 50)],
)
def test_only_lap_has_a_half_life_unasked(flags, half_life, tmp_path):
    train("ddpg_per", tmp_path, f"{short('ddpg_per')} {flags}")
    assert checkpoint(tmp_path)["replay"].get("settings", {}).get("half_life") == half_life


def test_a_warm_start_adds_no_layers_to_its_source(tmp_path):
    train("ddpg_per", tmp_path / "first", f"{short('ddpg_per')} --no-actor-norm --no-average-actor")
    train("ddpg_per", tmp_path / "second", f"{short('ddpg_per')} --init-from {tmp_path}/first")
    used = settings(tmp_path / "second")
    assert not used["actor_norm"] and not used["average_actor"]
