"""ddpg_her.py."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import args_of, checkpoint, short, train

from algos import ddpg_her as her


class Clock(gym.Env):
    """Achieves 100 * episode + step, and wants -1. Its functions take one row at a time, as many users' do."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), action_space))
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.time = 100 * self.episode - 1
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        obs = {"observation": [0], "achieved_goal": [self.time], "desired_goal": [-1]}
        return obs, -1.0, False, self.time % 100 == 7, {}

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)

    def compute_reward(self, achieved, desired, info):
        return 5.0 if achieved == desired else -1.0


@pytest.mark.parametrize(("sampler", "capacity"), [("uniform", 5), ("proportional", 17), ("rank", 17), ("lap", 17)])
def test_goals_come_from_later_in_the_episode_across_the_wrap(sampler, capacity, tmp_path, monkeypatch):
    batches, relabelled = [], her.relabelled
    monkeypatch.setattr(her, "relabelled", lambda *values: batches.append(relabelled(*values)) or batches[-1])
    flags = (
        f"{short('ddpg_her')} --env-kwargs {{}} --relabel 0.8 --replay {sampler} --buffer-size {capacity} --gamma 0.5"
    )
    her.train(args_of("ddpg_her", tmp_path, flags), Clock)
    rows = {name: np.concatenate([batch.data[name] for batch in batches]) for name in batches[0].data}
    achieved, goal, _ = rows["next_obs"].T  # a Dict's keys are sorted
    new = goal != -1
    assert new.mean() == pytest.approx(0.8, abs=0.05) and (rows["obs"][:, 1] == goal).all()
    assert (goal // 100 == achieved // 100)[new].all() and set((goal - achieved)[new]) == set(range(min(7, capacity)))
    assert (rows["reward"] == np.where(goal == achieved, 5, -1)).all()
    assert (rows["discount"] == np.where(goal == achieved, 0, 0.5)).all()


def test_both_goals_are_standardised_alike(tmp_path):
    """Clock's own goal never varies, so by its spread alone every relabelled goal would be clipped."""
    her.train(args_of("ddpg_her", tmp_path, f"{short('ddpg_her')} --env-kwargs {{}}"), Clock)
    normalizer = her.Normalizer(3)
    normalizer.load_state_dict(checkpoint(tmp_path)["normalizer"])
    achieved, desired, _ = normalizer(np.array([2000.0, 2000.0, 0.0]))
    assert 0 < achieved < 2 and desired == pytest.approx(achieved)


def test_the_action_penalty_is_the_mean_squared_action():
    nets = her.Networks(her.Args(hidden=(4,)), her.ReachPoint())
    nets.actor.layers[-1].weight.data.zero_()
    nets.actor.layers[-1].bias.data = torch.tensor([0.5, -0.5, 0.0]).atanh()
    plain, penalised = (her.actor_loss(nets, torch.ones(2, 9), 0.0, penalty).item() for penalty in (0.0, 3.0))
    assert penalised - plain == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("gamma", "rewards", "limits"),
    [(0.5, [-1, -3], [-3, 0]), (0.75, [2, -1, 1], [-2, 4]), (1.0, [-1, 0], [-np.inf, 0]), (1.0, [1], [0, np.inf])],
)
def test_returns_range_over_the_rewards_so_far(gamma, rewards, limits):
    returns = her.ReturnRange(gamma)
    for reward in rewards:
        returns.observe(np.float32([reward]))
    assert returns.over(2.0) == limits


@pytest.mark.parametrize(("value", "limits", "error"), [(10, None, 6), (10, [-2, 0], 10), (-10, [-2, 0], 8)])
def test_a_target_is_clipped_to_the_limits(value, limits, error):
    """Q is `value` everywhere, so y is -1 + value / 2 before the clip."""
    args = her.Args(hidden=(4,))
    nets = her.Networks(args, her.ReachPoint())
    for critic in (*nets.critics, *nets.target_critics):
        critic.layers[-1].weight.data.zero_()
        critic.layers[-1].bias.data.fill_(value)
    rows = dict.fromkeys(("obs", "next_obs"), torch.ones(1, 9)) | dict.fromkeys(("action", "noise"), torch.ones(1, 3))
    rows |= {"reward": -torch.ones(1), "discount": torch.tensor([0.5]), "weights": torch.ones(1)}
    assert her.critic_loss(nets, rows, args, 1.0, limits)[1].item() == error


def test_hindsight_reaches_a_sparse_goal(tmp_path):
    flags = "--hidden 64 64 --total-timesteps 15000 --eval-every 1000 --stop-at-return -15"
    assert train("ddpg_her", tmp_path, flags)["eval_success"] >= 0.8


def test_any_other_env_is_sent_to_ddpg_per(tmp_path):
    with pytest.raises(SystemExit, match=r"ddpg_per\.py"):
        train("ddpg_her", tmp_path / "run", "--env-id Pendulum-v1")
    assert not (tmp_path / "run").exists()
