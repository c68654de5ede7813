"""info["action_mask"]."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, faulty, script, short, train
from torch import tensor

from algos import dqn_per, ppo
from tools import play

MASKING = ["dqn_per", "ppo", "tabular_q"]


@pytest.mark.parametrize(("name", "flags"), [(name, "") for name in MASKING] + [("ppo", "--subprocess-envs")])
@pytest.mark.parametrize("actions", ["offset", "multi"])
def test_no_illegal_action_is_ever_taken(name, flags, actions, tmp_path):
    result = train(name, tmp_path, f"{short(name)} {faulty(name, 'Masked-v0', actions=actions)} {flags}")  # it checks
    assert play.play(play.Args(tmp_path, env_id="faulty_envs:Masked-v0")) == result["eval_returns"]
    if actions == "offset":
        policy = script(name).load_policy(tmp_path)
        assert [policy([1, 0], mask) for mask in np.eye(3)] == [-1, 0, 1] and policy([1, 0]) in (-1, 0, 1)


@pytest.mark.parametrize("name", MASKING)
def test_masks_can_be_turned_off(name, tmp_path, capsys):
    train(name, tmp_path / "on", f"{short(name)} {faulty(name, 'Masked-v0')}")
    assert capsys.readouterr().err.count("--no-action-masks") == 1
    with pytest.raises(AssertionError):
        train(name, tmp_path / "off", f"{short(name)} {faulty(name, 'Masked-v0')} --no-action-masks")


@pytest.mark.parametrize("name", MASKING)
@pytest.mark.parametrize(("spoil", "named"), [("short", r"shape \(1,\).*\(3,\)"), ("empty", "no legal action")])
def test_a_bad_mask_is_named(name, spoil, named, tmp_path):
    with pytest.raises(SystemExit, match=named):
        train(name, tmp_path, f"{short(name)} {faulty(name, 'Masked-v0', spoil=spoil)}")


@pytest.mark.parametrize("double", [True, False])
def test_the_target_takes_the_best_legal_action(double):
    rows = {"obs": None, "next_obs": None, "action": tensor([0]), "weights": tensor([1.0]), "reward": tensor([1.0])}
    rows |= {"discount": tensor([0.5]), "next_mask": tensor([[True, False, True]])}
    q, target_q = (lambda _: tensor([[0.0, 9, 2]])), (lambda _: tensor([[10.0, 90, 20]]))
    assert dqn_per.q_loss(q, target_q, rows, dqn_per.Args(double=double))[1].tolist() == [-11]


def test_the_table_bootstraps_from_legal_actions_only(tmp_path):
    class Toll(gym.Env):
        """Action 0 costs 1. Action 1 is never legal, so its value stays at a tempting 0."""

        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": [1, 0]}

        def step(self, action):
            return 0, -1, False, True, {"action_mask": [1, 0]}

    script("tabular_q").train(script("tabular_q").Args(total_timesteps=500, gamma=0.5, run_dir=tmp_path), Toll)
    assert checkpoint(tmp_path)["model"]["q"][0].tolist() == pytest.approx([-2, 0])


def test_ppos_probabilities_and_entropy_are_over_legal_actions():
    actor = ppo.Actor(gym.make("toy_envs:Cue-v0", actions="offset"), ())
    pi = actor(torch.zeros(1, 2), tensor([[[True, False, True]]]))
    assert (actor.log_prob(pi, tensor([[2]])).item(), actor.mean_entropy(pi).item()) == pytest.approx(
        (-math.log(2), math.log(2))
    )


@pytest.mark.parametrize(("name", "env"), [("ppo", "Masked-v0"), ("ppo", "Units-v0"), ("ppo_lstm", "Units-v0")])
def test_the_first_ratio_is_1_under_the_policy_that_acted(name, env, tmp_path, monkeypatch):
    ratios, objective = [], script(name).clipped_objective
    monkeypatch.setattr(
        script(name), "clipped_objective", lambda *values: ratios.append(values[0]) or objective(*values)
    )
    train(name, tmp_path, f"{short(name)} {faulty(name, env)} --epochs 1 --rollout-steps 74 --total-timesteps 740")
    torch.testing.assert_close(torch.cat(ratios), torch.ones(740))
