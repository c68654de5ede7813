"""ppo_lstm.py."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs

from algos import ppo_lstm


class Recall(toy_envs.Cue):
    """The cue is shown at the first step alone, and answered at the third."""

    def step(self, action):
        self.steps += 1
        return np.zeros(2, np.float32), float(self.steps == 3 and action == self.cue), self.steps == 3, False, {}


def test_it_remembers_a_cue_until_it_is_reset(tmp_path):
    args = ppo_lstm.Args(total_timesteps=30_000, eval_every=1000, eval_episodes=30, stop_at_return=1, run_dir=tmp_path)
    assert ppo_lstm.train(args, Recall)["eval_return"] == 1
    policy = ppo_lstm.load_policy(tmp_path, env_fn=Recall)
    for cue in (0, 1, 1, 0):
        policy.reset()
        assert not policy.state.any() and [policy(obs) for obs in (np.eye(2)[cue], [0, 0], [0, 0])][-1] == cue


def test_a_rollout_is_cut_at_each_reset():
    done = np.array([[0, 1], [1, 0], [0, 0], [0, 1]], bool)
    assert [rows.tolist() for rows in ppo_lstm.sequences(done)] == [[0, 2], [4, 6], [1], [3, 5, 7]]


def test_a_time_limit_is_valued_with_the_memory_that_the_episode_ended_in():
    args = ppo_lstm.Args(lstm_size=3, gamma=0.5, normalize_rewards=False)
    nets = ppo_lstm.Networks(args, gym.make("toy_envs:Cue-v0"))
    film, yes = np.float32([[[1, 2]], [[3, 4]]]), np.ones(1, bool)
    step = film[0], yes[None], np.zeros((1, 6), np.float32), np.zeros(1, int), film[1], np.ones(1), ~yes, yes
    _, samples = ppo_lstm.to_samples([step, step], nets, ppo_lstm.Scales(), args)
    last = nets.critic(nets(torch.from_numpy(film), torch.zeros(1, 6))[0][-1]).item()
    assert samples[-1].tolist() == pytest.approx([1 + 0.5 * last] * 2, abs=1e-6)
