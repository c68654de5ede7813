"""Action masks."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    SMALL,
    checkpoint,
    faulty,
    refused,
    script,
    short,
    train,
    train_on,
)
from torch import tensor

from algos import dqn_per, ppo
from tools import play

MASKING = ["dqn_per", "ppo", "ppo_lstm", "tabular_q"]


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
@pytest.mark.parametrize(
    ("spoil", "named"),
    [("short", r"mask \[\d\]"), ("empty", "0, 0, 0"), ("additive", "-inf"), ("large", "-1e.?09|-1000000000")],
)
def test_a_bad_mask_is_named(name, spoil, named, tmp_path):
    with refused(name, named):
        train(name, tmp_path, f"{short(name)} {faulty(name, 'Masked-v0', spoil=spoil)}")


@pytest.mark.parametrize("double", [True, False])
def test_the_target_takes_the_best_legal_action(double):
    rows = {"obs": None, "next_obs": None, "action": tensor([0]), "weights": tensor([1.0]), "reward": tensor([1.0])}
    rows |= {"discount": tensor([0.5]), "next_mask": tensor([[True, False, True]])}
    q, target_q = (lambda _: tensor([[0.0, 9, 2]])), (lambda _: tensor([[10.0, 90, 20]]))
    assert dqn_per.q_loss(q, target_q, rows, dqn_per.Args(double=double, loss="mse"))[1].tolist() == [-11]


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


@pytest.mark.parametrize(("name", "env"), [("ppo", "Masked-v0"), ("ppo", "Units-v0"), ("ppo_lstm", "Masked-v0")])
def test_the_first_ratio_is_1_under_the_policy_that_acted(name, env, tmp_path, monkeypatch):
    ratios, objective = [], script(name).clipped_objective
    monkeypatch.setattr(
        script(name), "clipped_objective", lambda *values: ratios.append(values[0]) or objective(*values)
    )
    train(name, tmp_path, f"{short(name)} {faulty(name, env)} --epochs 1 --rollout-steps 74 --total-timesteps 740")
    torch.testing.assert_close(torch.cat(ratios), torch.ones(740))


class Sparse(gym.Env):
    """Two of twelve actions are legal, for ten steps. One of them pays 1, and the observation says which.

    The mask is told in one `place`. At the time limit it allows nothing.
    """

    action_space = gym.spaces.Discrete(12)

    def __init__(self, place, strict=True):
        self.place, self.strict = place, strict
        self.observation_space = gym.spaces.Discrete(6)
        if place == "obs":
            self.observation_space = gym.spaces.Dict(cue=gym.spaces.Discrete(6), action_mask=gym.spaces.MultiBinary(12))
        if place == "method":
            self.action_masks = lambda: self.mask

    def observe(self, first=False):
        self.cue = int(self.np_random.integers(6))
        free = first and self.place == "steps"
        self.mask = np.int8((np.arange(12) // 2 == self.cue) * (self.steps < 10) + 0) | free
        obs = {"cue": self.cue, "action_mask": self.mask} if self.place == "obs" else self.cue
        return obs, {"action_mask": self.mask} if self.place in ("info", "steps") and not free else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(first=True)

    def step(self, action):
        assert self.mask[action] or not self.strict
        reward = float(action == 2 * self.cue + 1)
        self.steps += 1
        obs, info = self.observe()
        return obs, reward, False, self.steps == 10, info


class Telling(gym.Wrapper):
    def action_masks(self):
        return list(self.unwrapped.mask.astype(bool))


def sparse(place, strict=True):
    return (
        gym.wrappers.RecordEpisodeStatistics(Telling(Sparse(None, strict)))
        if place == "wrapper"
        else Sparse(place, strict)
    )


@pytest.mark.parametrize("name", MASKING)
@pytest.mark.parametrize("place", ["info", "steps", "method", "wrapper", "obs"])
def test_a_mask_is_obeyed_wherever_it_is_given(name, place, tmp_path):
    flags = f"""--env-kwargs '{{"place": "{place}"}}' --gamma 0.5 --eval-every 1024 --stop-at-return 10"""
    flags += {"dqn_per": " --hidden 32 --learning-starts 300", "tabular_q": ""}.get(name, " --rollout-steps 512")
    assert train_on(name, tmp_path, sparse, f"{flags} --total-timesteps 3e4")["eval_return"] == 10  # the env checks
    assert play.play(play.Args(tmp_path, env_fn="test_masks:sparse")) == [10] * 10
    if place == "obs":
        policy = script(name).load_policy(tmp_path, env_fn=sparse)
        assert policy({"cue": 0, "action_mask": np.eye(12, dtype=np.int8)[7]}) == 7


@pytest.mark.parametrize("place", ["wrapper", "obs"])
def test_masks_reach_the_run_from_a_worker(place, tmp_path):
    flags = f"{SMALL['ppo']} --total-timesteps 100 --subprocess-envs"
    assert train_on("ppo", tmp_path, lambda: sparse(place), flags)["steps"] == 100  # the env checks


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, place) for name in ("a2c", "bootstrapped_dqn", "cem", "reinforce") for place in ("steps", "wrapper", "obs")]
    + [("apex_dqn", "steps")],
)
def test_a_script_that_cannot_obey_a_mask_says_so(name, place, tmp_path, capsys):
    train_on(name, tmp_path, lambda: sparse(place, strict=False), f"{SMALL[name]} --total-timesteps 20")
    assert capsys.readouterr().err.count("mask is ignored") == 1
