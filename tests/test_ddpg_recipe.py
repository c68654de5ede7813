"""What the defaults add to TD3 and SAC does what its flag says, and can be turned off."""

import math
import re
import runpy
import sys
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SMALL,
    SQUASHING,
    checkpoint,
    logged,
    replay_rows,
    script,
    settings,
    short,
    toy,
    train,
    train_on,
)
from torch.nn.utils import parameters_to_vector
from toy_envs import Track

from algos import ddpg_per

LAST_LAYERS = {"ddpg_per": r"\.layers\.1\.", "ensemble_ddpg": r"\.2$", "sac_per": r"\.layers\.1\."}  # by their names
each_script = pytest.mark.parametrize("name", LAST_LAYERS)


def networks(name="ddpg_per", **flags):
    torch.manual_seed(0)
    args = script(name).with_defaults(script(name).Args(hidden=(8,), **flags))
    return script(name).Policy(args, gym.make("Pendulum-v1")).nets


@each_script
def test_small_heads_change_the_last_layers_alone(name):
    plain, small = networks(name, small_heads=False).state_dict(), networks(name).state_dict()
    assert any(re.search(LAST_LAYERS[name], key) for key in plain)
    for key in plain:
        torch.testing.assert_close(small[key], plain[key] * (0.1 if re.search(LAST_LAYERS[name], key) else 1))


@each_script
@pytest.mark.parametrize(
    ("flags", "normed"),
    [({}, True), ({"actor_norm": False}, False), ({"layer_norm": False}, True)],
)
def test_the_actors_norm_has_a_switch_of_its_own(name, flags, normed):
    """Under LayerNorm, an input a hundred times as large makes hardly any difference."""
    nets = networks(name, **flags)
    actor, x = (nets.actors, torch.randn(5, 8)) if name == "ensemble_ddpg" else (nets.actor, torch.randn(5, 3))
    assert torch.allclose(actor(1e3 * x), actor(1e5 * x), atol=0.01) == normed


def test_the_average_weighs_late_actors_most(tmp_path, monkeypatch):
    """Of T updates, the t-th has a share of C(t - 1, 49) / C(T, 50)."""
    actors, soft_update = [], ddpg_per.soft_update

    def watch(targets, online, tau):
        if len(online) == 6:  # the actor's tensors alone
            actors.append(parameters_to_vector(online).numpy())
        soft_update(targets, online, tau)

    monkeypatch.setattr(ddpg_per, "soft_update", watch)
    train("ddpg_per", tmp_path, f"{short('ddpg_per')} --train-every 1 --policy-delay 1")
    shares = [math.comb(t, 49) / math.comb(len(actors), 50) for t in range(len(actors))]
    saved = [x.flatten() for key, x in checkpoint(tmp_path)["model"].items() if key.startswith("average_actor.")]
    assert len(actors) == 201
    np.testing.assert_allclose(torch.cat(saved), np.dot(shares, actors), atol=1e-5)


@pytest.mark.parametrize(("average", "action"), [(True, 2), (False, -2)])
def test_the_average_is_what_plays(average, action):
    policy = ddpg_per.Policy(ddpg_per.Args(hidden=(8,), average_actor=average), gym.make("Pendulum-v1"))
    for name, bias in policy.nets.named_parameters():
        if name.endswith("layers.1.bias"):
            bias.data[:] = 50 if name.startswith("average_actor.") else -50
    assert policy(np.zeros(3)) == action


@each_script
@pytest.mark.parametrize(
    ("flags", "half_life"),
    [("", 7000), ("--half-life 0", None), ("--replay rank", None), ("--replay uniform --half-life 50", 50)],
)
def test_only_lap_has_a_half_life_unasked(name, flags, half_life, tmp_path):
    train(name, tmp_path, f"{short(name)} --total-timesteps 100 {flags}")
    assert checkpoint(tmp_path)["replay"].get("settings", {}).get("half_life") == half_life


@pytest.mark.parametrize("name", SQUASHING)
def test_turning_ingredients_off_changes_no_other(name):
    usual, ablated = (
        vars(script(name).with_defaults(script(name).Args(layer_norm=on, normalize_obs=on))) for on in (True, False)
    )
    assert [key for key in usual if usual[key] != ablated[key]] == ["layer_norm", "normalize_obs"]


@pytest.mark.parametrize(
    ("flags", "periods", "rest"),
    [
        ({}, [4, 8, 16], (256, 28_000, 10_000, 2000, 20_000)),
        ({"num_envs": 1}, [4, 4, 4], (128, 7000, 3000, 0, 20_000)),
        ({"num_envs": 8}, [4, 8, 8], (128, 7000, 3000, 0, 20_000)),
        ({"num_envs": 64, "total_timesteps": 20_000}, [4, 8, 16], (256, 28_000, 6666, 1333, 10_000)),
        ({"total_timesteps": 6000}, [4, 8, 16], (256, 28_000, 3000, 600, 10_000)),
        ({"train_every": 3, "learning_starts": 500}, [3, 3, 3], (256, 28_000, 500, 100, 20_000)),
    ],
)
def test_the_pace_of_updates_follows_the_envs_and_the_step_unless_it_is_given(flags, periods, rest):
    args = ddpg_per.with_defaults(ddpg_per.Args(**flags))
    assert [ddpg_per.update_period(step, args) for step in (40_000, 40_001, 160_001)] == periods
    assert (args.batch_size, args.half_life, args.learning_starts, args.pretrain_updates, args.eval_every) == rest


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (0.995, 9)),
        ({"total_timesteps": 49_999}, (0.995, 1)),
        ({"gamma": 0.9}, (0.9, 1)),
        ({"gamma": 0.9, "total_timesteps": 100, "horizon_growth": 4}, (0.9, 4)),
    ],
)
def test_unless_asked_the_horizon_grows_only_in_a_long_run_with_no_gamma_given(name, flags, expected):
    args = script(name).with_defaults(script(name).Args(**flags))
    assert (args.gamma, args.horizon_growth) == expected


@pytest.mark.parametrize(("scale", "late"), [(0.25, 0.05), (1, 0.2)])
def test_the_noise_fades(scale, late, tmp_path):
    """No reward comes, so the actor stays near 0 and the actions are the noise."""
    flags = f"--total-timesteps 1000 --anneal-steps 500 --final-noise-scale {scale} --slow-episodes 0 --eval-episodes 0"
    train_on("ddpg_per", tmp_path, lambda: Track(0), f"{SMALL['ddpg_per']} {flags} --hidden")
    assert checkpoint(tmp_path)["replay"]["data/action"][500:].std() == pytest.approx(late, abs=0.03)


@pytest.mark.parametrize(("paid", "relative", "threshold"), [(4, True, 0.1), (1, True, 0.4), (1, False, 0.1)])
def test_hubers_threshold_widens_where_rewards_are_rare(paid, relative, threshold):
    """Every value is 0, so each of the two critics is off by 1 on a row that paid, and right on the others."""
    args = ddpg_per.with_defaults(ddpg_per.Args(hidden=(), relative_errors=relative))
    nets = ddpg_per.Networks(1, 1, args)
    for weight in nets.parameters():
        weight.data.zero_()
    rows = dict.fromkeys(["obs", "next_obs", "action", "noise"], torch.zeros(4, 1))
    rows |= {"reward": (torch.arange(4) < paid).float(), "discount": torch.ones(4), "weights": torch.ones(4)}
    loss, _ = ddpg_per.critic_loss(nets, rows, 0.1, args)
    assert loss.item() == pytest.approx(2 * paid / 4 * threshold * (1 - threshold / 2))


@pytest.mark.parametrize(("paid", "optimism", "value"), [(4, 1, 2), (1, 1, 3.5), (1, 0.5, 2.75), (1, 0, 2)])
def test_the_target_leans_to_the_critics_mean_where_rewards_are_rare(paid, optimism, value):
    """The target critics say 2 and 6, and the others 0, so a row's error is its target."""
    args = ddpg_per.with_defaults(ddpg_per.Args(hidden=(), optimism=optimism))
    nets = ddpg_per.Networks(1, 1, args)
    for weight in nets.parameters():
        weight.data.zero_()
    for critic, bias in zip(nets.target_critics, (2, 6), strict=True):
        critic.layers[0].bias.data[:] = bias
    rows = dict.fromkeys(["obs", "next_obs", "action", "noise"], torch.zeros(4, 1))
    rows |= {"reward": (torch.arange(4) < paid).float(), "discount": torch.ones(4), "weights": torch.ones(4)}
    _, errors = ddpg_per.critic_loss(nets, rows, 0.1, args)
    assert (errors - rows["reward"]).tolist() == [value] * 4


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per"])
def test_the_discount_rises_through_gamma_at_half_way(name, tmp_path, monkeypatch):
    largest, critic_loss = [], script(name).critic_loss

    def watch(nets, rows, *rest):
        largest.append(rows["discount"].max().item())
        return critic_loss(nets, rows, *rest)

    monkeypatch.setattr(script(name), "critic_loss", watch)
    flags = f"{toy(name, 'Count-v0')} --gamma 0.5 --n-step 1 --train-every 100 --total-timesteps 400"
    train(name, tmp_path, f"{short(name)} {flags} --horizon-growth 16")
    assert largest == pytest.approx([0.5**2, 0.5, 0.5**0.5, 0.5**0.25])  # the power halves in each quarter of the run


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per"])
@pytest.mark.parametrize(("limit", "power"), [(30, 4 ** (0.99**20)), (10, 4)])
def test_the_first_horizon_is_short_only_while_episodes_reach_their_time_limit(name, limit, power, tmp_path):
    """Track terminates after 20 steps, so 20 times here, unless a time limit comes first."""
    flags = f"{SMALL[name]} --num-envs 1 --total-timesteps 401 --learning-starts 401 --anneal-steps 1e9 --gamma 0.5"
    flags += f""" --horizon-growth 16 --env-kwargs '{{"max_episode_steps": {limit}}}' --eval-episodes 0"""
    module = script(name)
    with mock.patch.object(module, "to_rows", wraps=module.to_rows) as to_rows:
        train_on(name, tmp_path, Track, f"{flags} --n-step 1 --train-every 1")
    assert to_rows.call_args.args[0].data["discount"].max() == pytest.approx(0.5**power, rel=1e-4)


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per"])
def test_matrices_shrink_by_the_step_size_and_biases_do_not(name):
    layer = torch.nn.Linear(1, 1)
    layer.weight.data[:], layer.bias.data[:] = 2, 2
    script(name).descend(torch.optim.Adam(layer.parameters()), 0 * layer(torch.ones(1)).sum(), 0.5, 0, shrink=0.25)
    assert (layer.weight.item(), layer.bias.item()) == (1.75, 2)


def test_slow_noise_remembers_most_of_itself_and_other_noise_none():
    args = ddpg_per.Args(noise_sigma=0)
    noise = ddpg_per.next_noise(np.ones((2, 1)), np.array([[True], [False]]), args, np.random.default_rng(0))
    assert noise.tolist() == [[0.95], [0]]


@each_script
def test_slow_episodes_make_one_step_rows(name, tmp_path):
    flags = f"{toy(name, 'Count-v0')} --slow-episodes 1 --anneal-steps 1e12 --gamma 0.5"
    train(name, tmp_path, f"{short(name)} {flags}")
    assert set(replay_rows(tmp_path)) == {(0, 1, 1, 0.5), (1, 2, 1, 0.5), (2, 3, 1, 0.5)}


@pytest.mark.parametrize("pay", [0, 1e-6])
def test_nothing_is_learned_until_a_reward_has_come(pay, tmp_path):
    train_on("ddpg_per", tmp_path, lambda: Track(pay), f"{SMALL['ddpg_per']} --total-timesteps 200")
    assert bool(checkpoint(tmp_path)["actor_adam"]["state"]) == bool(pay)


@each_script
@pytest.mark.parametrize(("flags", "found"), [("--anneal-steps 1e6", True), ("--slow-episodes 0", False)])
def test_slow_episodes_reach_the_top_of_the_mountain(name, flags, found, tmp_path):
    flags += " --env-id MountainCarContinuous-v0 --total-timesteps 16000 --learning-starts 1e6 --eval-episodes 0"
    train(name, tmp_path, flags)
    assert (max(logged(tmp_path, "train/return")) > 0) == found


@pytest.mark.parametrize(
    ("name", "recipe", "expected"),
    [
        ("ddpg_per", "ddpg", {"hidden": [400, 300], "batch_size": 64, "num_critics": 1, "noise": "ou", "tau": 0.001}),
        ("ddpg_per", "td3", {"hidden": [256, 256], "batch_size": 256, "num_critics": 2, "target_noise": 0.2}),
        ("ddpg_per", "ddpg-per", {"replay": "rank", "alpha": 0.7, "beta": 0.5, "batch_size": 32, "loss": "mse"}),
        ("sac_per", "sac", {"replay": "uniform", "temperature": 1, "tau": 0.005, "policy_delay": 1}),
        ("sac_per", "sac", {"gamma": 0.99, "batch_size": 256, "final_lr_scale": 1}),
        ("dqn_per_atari", "nature", {"double": False, "dueling": False, "loss": "huber", "target_every": 40_000}),
    ],
)
def test_a_recipe_sets_defaults_that_flags_override(name, recipe, expected, tmp_path, monkeypatch):
    flags = f"""--learning-starts 60 --total-timesteps 64 --recipe {recipe} --buffer-size 100 --eval-episodes 0"""
    monkeypatch.setattr(sys, "argv", [name, *flags.split(), "--run-dir", str(tmp_path)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(str(ROOT / "algos" / f"{name}.py"), run_name="__main__")
    used = settings(tmp_path)
    assert used.items() >= (expected | {"total_timesteps": 64, "n_step": 1, "gamma": 0.99}).items()
    assert logged(tmp_path, "loss/critic")
    if name != "dqn_per_atari":
        later = "layer_norm normalize_obs normalize_rewards relative_errors actor_norm small_heads half_life"
        assert not any(used[flag] for flag in later.split()) and used["precision"] == "fp32"
