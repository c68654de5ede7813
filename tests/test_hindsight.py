"""ddpg_her.py."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    SMALL,
    args_of,
    checkpoint,
    logged,
    refused,
    short,
    train,
)

from algos import ddpg_her as her


def watch_batches(monkeypatch):
    batches, relabel = [], her.Hindsight.relabel
    monkeypatch.setattr(her.Hindsight, "relabel", lambda *given: batches.append(given[1]) or relabel(*given))
    return batches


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
    batches = watch_batches(monkeypatch)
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


def test_a_goals_trembling_coordinate_is_not_blown_up():
    """The first two are a goal's. The third trembles as little, but is an input of its own."""
    normalizer = her.Normalizer(3)
    normalizer.observe(np.array([[3, 1e-4, 1e-4], [-3, -1e-4, -1e-4]]), np.array([True, True, False]))
    assert normalizer(np.array([3, 1e-4, 1e-4])) == pytest.approx([1, 1e-3, 1], rel=1e-3)


class Sleeper(Clock):
    """Only every third episode gets anywhere. As in the Fetch tasks, no goal ends an episode."""

    def step(self, action):
        obs, *rest = super().step(action)
        return obs | {"achieved_goal": [self.time if self.episode % 3 == 0 else 0]}, *rest

    def compute_terminated(self, achieved, desired, info):
        return False


@pytest.mark.parametrize(("flags", "rows"), [("--keep-still 0", 70), ("--keep-still 1", 210), ("--relabel 0", 210)])
def test_episodes_that_stayed_put_are_left_out(flags, rows, tmp_path):
    flags = f"{short('ddpg_her')} --env-kwargs {{}} --relabel 0.8 --total-timesteps 210 {flags}"
    her.train(args_of("ddpg_her", tmp_path, flags), Sleeper)
    assert checkpoint(tmp_path)["replay"]["added"] == rows


def test_the_action_penalty_is_the_mean_squared_action():
    nets = her.Networks(9, 3, her.Args(hidden=(4,)))
    nets.actor.layers[-1].weight.data.zero_()
    nets.actor.layers[-1].bias.data = torch.tensor([0.5, -0.5, 0.0]).atanh()
    plain, penalised = (her.actor_loss(nets, torch.ones(2, 9), 0.0, penalty).item() for penalty in (0.0, 3.0))
    assert penalised - plain == pytest.approx(0.5)


@pytest.mark.parametrize(("value", "limits", "error"), [(10, None, 6), (10, [-2, 0], 10), (-10, [-2, 0], 8)])
def test_a_target_is_clipped_to_the_limits(value, limits, error):
    """Q is `value` everywhere, so y is -1 + value / 2 before the clip."""
    args = her.Args(hidden=(4,), clip_targets=bool(limits))
    nets = her.Networks(9, 3, args)
    for critic in (*nets.critics, *nets.target_critics):
        critic.layers[-1].weight.data.zero_()
        critic.layers[-1].bias.data.fill_(value)
    rows = dict.fromkeys(("obs", "next_obs"), torch.ones(1, 9)) | dict.fromkeys(("action", "noise"), torch.ones(1, 3))
    rows |= {"reward": -torch.ones(1), "discount": torch.tensor([0.5]), "weights": torch.ones(1)}
    assert her.critic_loss(nets, rows, 1.0, limits, args)[1].item() == error


@pytest.mark.parametrize(("gamma", "rewards", "limits"), [(0.5, [-1, -3], [-3, 0]), (0.75, [2, -1, 1], [-2, 4])])
def test_returns_range_over_the_rewards_so_far(gamma, rewards, limits):
    hindsight = her.Hindsight(her.ReachPoint())
    assert [hindsight.limits(np.float32([reward]), 2.0, gamma) for reward in rewards][-1] == limits


def test_any_other_env_is_refused(tmp_path):
    with refused("ddpg_her", "needs compute_reward"):
        train("ddpg_her", tmp_path / "run", "--env-id Pendulum-v1")
    assert not (tmp_path / "run").exists()


def point(kind=her.ReachPoint, **kwargs):
    return gym.wrappers.TimeLimit(kind(**kwargs), 50)


class Stretched(gym.ObservationWrapper):
    """Shows everything `by` times as large, and has no compute_reward of its own."""

    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def observation(self, obs):
        return {key: self.by * x for key, x in obs.items()}


class StretchedRight(Stretched):
    def compute_reward(self, achieved, desired, info):
        return self.unwrapped.compute_reward(achieved / self.by, desired / self.by, info)


class Bare(gym.Env):
    """ReachPoint as a plain env, which shows the point and the goal as one vector."""

    action_space = her.ReachPoint.action_space
    observation_space = gym.spaces.Box(-1, 1, (6,))

    def __init__(self):
        self.inner = her.ReachPoint()

    def reset(self, *, seed=None, options=None):
        self.inner.reset(seed=seed)
        return self.step(np.zeros(3))[0], {}

    def step(self, action):
        return np.r_[self.inner.step(action)[0]["observation"], self.inner.goal], *self.inner.step(np.zeros(3))[1:]


class WithGoals(gym.ObservationWrapper):
    observation_space = her.ReachPoint.observation_space
    compute_reward = her.ReachPoint.compute_reward

    def observation(self, obs):
        return {"observation": obs[:3], "achieved_goal": obs[:3], "desired_goal": obs[3:]}


def test_hindsight_reaches_a_sparse_goal_by_the_wrappers_own_reward(tmp_path):
    flags = "--hidden 64 64 --total-timesteps 15000 --eval-every 1000 --stop-at-return -15"
    result = her.train(args_of("ddpg_her", tmp_path, flags), lambda: StretchedRight(point(), 50))
    assert result["eval_success"] >= 0.8


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Trains briefly, and gives the rows as they were learned from, with each one's distance from its goal."""

    def rows(env_fn, flags=""):
        batches = watch_batches(monkeypatch)
        flags = f"{SMALL['ddpg_her']} --batch-size 64 --total-timesteps 600 --eval-episodes 0 {flags}"
        her.train(args_of("ddpg_her", tmp_path, flags), env_fn)
        found = {name: np.concatenate([batch.data[name] for batch in batches]) for name in batches[0].data}
        achieved, goal, _ = np.split(found["next_obs"], 3, axis=1)
        return found | {"distance": np.linalg.norm(achieved - goal, axis=1), "achieved": achieved}

    return rows


@pytest.mark.parametrize(
    ("env_fn", "by"), [(lambda: WithGoals(point(Bare)), 1), (lambda: StretchedRight(point(), 0.01), 0.01)]
)
def test_the_env_that_the_user_gave_is_asked(env_fn, by, drawn):
    rows = drawn(env_fn)
    assert np.mean(rows["reward"] == -1.0 * (rows["distance"] > 0.15 * by)) > 0.999 and set(rows["reward"]) == {0, -1}


@pytest.mark.parametrize(
    ("env_fn", "named"),
    [
        (lambda: gym.wrappers.TransformReward(point(), lambda reward: 100 * reward), "paid -100.0.* gives -1.0"),
        (lambda: gym.wrappers.TransformReward(point(), lambda reward: reward + 1), "paid 0.0.* gives -1.0"),
        (lambda: Stretched(point(), 0.01), "paid -1.0.* gives -?0.0"),
    ],
)
def test_a_reward_that_compute_reward_does_not_give_is_refused(env_fn, named, drawn):
    with refused("ddpg_her", named):
        drawn(env_fn)


class Costly(her.ReachPoint):
    """A step to the right of the middle costs 6 more, which only its info tells."""

    def __init__(self, style):
        self.style = style

    def step(self, action):
        self.point = (self.point + 0.1 * action).clip(-1, 1)
        cost = 6.0 * (self.point[0] > 0)
        info = {"cost": np.array([cost / 2] * 2) if self.style == "array" else cost, "phase": object()}
        info = {} if self.style in ("get", "batch") and not cost else info
        obs = {"observation": self.point, "achieved_goal": self.point, "desired_goal": self.goal}
        return obs, float(self.compute_reward(self.point, self.goal, info)), False, False, info

    def compute_reward(self, achieved, desired, info):
        if self.style == "batch" and not isinstance(info, dict):
            cost = np.array([each.get("cost", 0) for each in info])
        else:
            cost = np.sum(info.get("cost", 0) if self.style in ("get", "batch") else info["cost"])
        return super().compute_reward(achieved, desired, info) - cost


@pytest.mark.parametrize("style", ["index", "get", "batch", "array"])
def test_compute_reward_gets_the_steps_own_info(style, drawn, tmp_path):
    for flags in ("--buffer-size 170", "--resume --total-timesteps 700"):
        rows = drawn(lambda: point(Costly, style=style), flags)
        expected = -1.0 * (rows["distance"] > 0.15) - 6 * (rows["achieved"][:, 0] > 0)
        assert np.mean(rows["reward"] == expected) > 0.999 and -7 in rows["reward"]


class Ending(her.ReachPoint):
    """A goal is within 0.5, and pays 1. It `ends` the episode or not, and there may be `falls` off the right."""

    def __init__(self, ends=True, falls=False, tells=None, miss=0.0):
        self.ends, self.falls, self.miss = ends, falls, miss
        if tells:
            self.compute_terminated = getattr(self, tells)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, (self.ends and reward == 1) or (self.falls and self.point[0] > 0.3), False, {}

    def compute_reward(self, achieved, desired, info):
        return np.where(np.linalg.norm(achieved - desired, axis=-1) <= 0.5, 1.0, self.miss)

    def truly(self, achieved, desired, info):
        return self.ends & (self.compute_reward(achieved, desired, info) == 1)

    def unwritten(self, achieved, desired, info):
        raise NotImplementedError


@pytest.mark.parametrize("tells", [None, "truly", "unwritten"])
@pytest.mark.parametrize("miss", [0.0, -0.1])
def test_a_goal_that_ends_the_episode_ends_a_relabelled_one(tells, miss, drawn):
    rows = drawn(lambda: point(Ending, tells=tells, miss=miss), "--learning-starts 2900 --total-timesteps 3000")
    assert ((rows["discount"] == 0) == (rows["reward"] == 1)).all()


def test_values_then_stay_at_about_1(tmp_path):
    flags = "--hidden 32 32 --batch-size 64 --total-timesteps 4000 --eval-every 500 --tau 0.1"
    her.train(args_of("ddpg_her", tmp_path, flags), lambda: point(Ending))
    assert 0.3 < max(logged(tmp_path, "value/predicted")) < 1.3


@pytest.mark.parametrize("tells", [None, "truly"])
def test_a_fall_stays_an_ending_and_a_goal_that_ends_nothing_does_not_become_one(tells, drawn):
    rows = drawn(
        lambda: point(Ending, ends=False, falls=True, tells=tells), "--learning-starts 900 --total-timesteps 1000"
    )
    fell = rows["achieved"][:, 0] > 0.3
    assert fell.any() and ((rows["discount"] == 0) == fell).all()
