"""What the defaults add to TD3 and SAC does what its flag says, and can be turned off."""

import math
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, script, settings, short, train
from torch.nn.utils import parameters_to_vector

from algos import ddpg_per

LAST_LAYERS = {"ddpg_per": r"\.layers\.1\.", "ensemble_ddpg": r"\.2$", "sac_per": r"\.layers\.1\."}  # by their names
each_script = pytest.mark.parametrize("name", LAST_LAYERS)


def networks(name="ddpg_per", **flags):
    torch.manual_seed(0)
    return script(name).Networks(script(name).Args(hidden=(8,), **flags), gym.make("Pendulum-v1"))


@each_script
def test_small_heads_change_the_last_layers_alone(name):
    plain, small = networks(name, small_heads=False).state_dict(), networks(name).state_dict()
    assert any(re.search(LAST_LAYERS[name], key) for key in plain)
    for key in plain:
        torch.testing.assert_close(small[key], plain[key] * (0.1 if re.search(LAST_LAYERS[name], key) else 1))


@each_script
@pytest.mark.parametrize(
    ("flags", "normed"),
    [({}, True), ({"actor_norm": False}, False), ({"layer_norm": False}, False)],
)
def test_the_actors_norm_follows_the_critics(name, flags, normed):
    """Under LayerNorm, an input a hundred times as large makes hardly any difference."""
    nets = networks(name, **flags)
    actor, x = (nets.actors, torch.randn(5, 8)) if name == "ensemble_ddpg" else (nets.actor, torch.randn(5, 3))
    assert torch.allclose(actor(1e3 * x), actor(1e5 * x), atol=0.01) == normed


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


@each_script
@pytest.mark.parametrize(
    ("flags", "half_life"),
    [("", 7000), ("--half-life 0", None), ("--replay rank", None), ("--replay uniform --half-life 50", 50)],
)
def test_only_lap_has_a_half_life_unasked(name, flags, half_life, tmp_path):
    train(name, tmp_path, f"{short(name)} --total-timesteps 100 {flags}")
    assert checkpoint(tmp_path)["replay"].get("settings", {}).get("half_life") == half_life


@each_script
def test_the_pair_of_plain_flags_turns_the_additions_off(name):
    args = script(name).Args(layer_norm=False, normalize_obs=False)
    assert not (args.normalize_rewards or args.relative_errors or args.actor_norm or args.small_heads or args.half_life)


def test_a_warm_start_adds_no_layers_to_its_source(tmp_path):
    train("ddpg_per", tmp_path / "first", f"{short('ddpg_per')} --no-actor-norm --no-average-actor")
    train("ddpg_per", tmp_path / "second", f"{short('ddpg_per')} --init-from {tmp_path}/first")
    used = settings(tmp_path / "second")
    assert not used["actor_norm"] and not used["average_actor"]
