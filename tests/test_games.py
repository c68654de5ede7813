"""Atari and MinAtar, as the scripts prepare them."""

import sys

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    ROOT,
    checkpoint,
    logged,
    python,
    refused,
    train,
)

from algos import dqn_per_atari as atari
from tools import play

BRIEF = "--total-timesteps 200 --learning-starts 190 --buffer-size 1000 --eval-episodes 1"


def make(env_id, **kwargs):
    return atari.make_env(atari.Args(env_id=env_id, env_kwargs=kwargs))


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_a_step_is_four_emulator_frames(env_id):
    env = make(env_id, max_episode_steps=3)
    obs, info = env.reset(seed=0)
    assert (obs.shape, obs.dtype) == ((4, 84, 84), np.uint8) and 5 <= info["episode_frame_number"] <= 34
    steps = [env.step(0) for _ in range(3)]
    assert [step[4]["episode_frame_number"] - info["episode_frame_number"] for step in steps] == [4, 8, 12]
    assert [step[3] for step in steps] == [False, False, True]


def test_an_agent_that_never_fires_still_plays_all_its_lives():
    env, lost = make("BreakoutNoFrameskip-v4"), 0
    env.reset(seed=0)
    for _ in range(1000):
        *_, terminated, _, info = env.step(0)
        lost += info["life_lost"]
        if terminated:
            break
    assert terminated and lost == 5


@pytest.mark.parametrize("learning", [True, False])
def test_clipping_and_lost_lives_are_for_learning_only(learning, tmp_path):
    flags = "--env-id ALE/SpaceInvaders-v5 --total-timesteps 900 --hidden 8 --n-step 1 --buffer-size 1000 --num-envs 1"
    train(
        "dqn_per_atari", tmp_path, f"{flags} --eval-episodes 1" + " --no-clip-rewards --no-life-loss" * (not learning)
    )
    replay, score = checkpoint(tmp_path)["replay"], logged(tmp_path, "train/return")[0]
    game = slice(0, (replay["data/discount"] == 0).nonzero()[2 if learning else 0].item() + 1)  # it has three lives
    hits = replay["data/reward"][game][replay["data/reward"][game] > 0]
    if learning:
        assert set(hits.tolist()) == {1} and score >= 5 * len(hits) > 0  # the least alien is worth 5
    else:
        assert hits.sum() == score
    assert replay["frames"].shape[1:] == (1, 84, 84) and len(replay["frames"]) <= 900 + 5


def test_the_network_is_the_nature_one():
    q = atari.QNetwork(atari.Args(hidden=(512,), dueling=False, layer_norm=False), make("PongNoFrameskip-v4"))
    weights = [4 * 32 * 8 * 8 + 32, 32 * 64 * 4 * 4 + 64, 64 * 64 * 3 * 3 + 64, 3136 * 512 + 512, 512 * 6 + 6]
    assert sum(map(torch.numel, q.parameters())) == sum(weights)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((84, 84, 3), (3, 84, 84)), ((4, 84, 84), (4, 84, 84)), ((10, 10, 10), (10, 10, 10)), ((5, 7), (1, 5, 7))],
)
def test_channels_come_first(shape, expected):
    assert atari.to_input(Box(0, 255, shape, np.uint8), np.zeros(shape, np.uint8)).shape == expected


def test_images_that_are_not_normalised_are_divided_by_their_limit():
    net = atari.ConvNet(Box(0, 200, (1, 1, 1), np.uint8), normalize=False)
    torch.nn.init.ones_(net.layers[0].weight)
    torch.nn.init.zeros_(net.layers[0].bias)
    assert net(torch.full((1, 1, 1, 1), 50, dtype=torch.uint8), torch.float32)[0, 0].item() == 0.25


@pytest.mark.parametrize("env_id", ["ALE/Breakout-v5", "MinAtar/Breakout-v1"])
def test_video_of_play(env_id, tmp_path):
    result = train(
        "dqn_per_atari", tmp_path, f"""{BRIEF} --env-id {env_id} --env-kwargs '{{"max_episode_steps": 30}}'"""
    )
    assert play.play(play.Args(tmp_path, video=tmp_path / "game.mp4")) == result["eval_returns"]
    frames = np.array(imageio.mimread(tmp_path / "game.mp4"))
    assert frames.shape[1] >= 200 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


@pytest.mark.parametrize("name", ["apex_dqn", "bootstrapped_dqn"])
def test_the_other_dqns_take_atari_and_keep_each_frame_once(name, tmp_path):
    flags = """--env-id ALE/Pong-v5 --env-kwargs '{"max_episode_steps": 100}' --hidden 8 --batch-size 4"""
    train(name, tmp_path, f"{BRIEF} {flags}")
    replay = checkpoint(tmp_path)["replay"]
    assert replay["frames"].shape[1:] == (1, 84, 84) and len(replay["frames"]) <= replay["added"] + 5


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [("ALE/Pong-v5", "ale_py", "atari"), ("MinAtar/Asterix-v1", "minatar.gym", "minatar")],
)
def test_a_missing_extra_says_how_to_install_it(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(gym.registry, "MinAtar/Breakout-v1", raising=False)
    with refused("dqn_per_atari", rf"pip install .*\[{extra}\]"):
        make(env_id)


@pytest.mark.parametrize("env_id", ["ale_py:Pong-v4", "ALE/Backgammon-v5"])
def test_every_spelling_of_an_atari_id_is_preprocessed(env_id):
    assert make(env_id).reset(seed=0)[0].shape == (4, 84, 84)


@pytest.mark.parametrize("limit", [40_000, -1])
def test_a_longer_time_limit_lifts_the_emulators_too(limit):
    env = make("ALE/Pong-v5", max_episode_steps=limit)
    assert env.unwrapped.ale.getInt("max_num_frames_per_episode") == 0
    assert env.get_wrapper_attr("_max_episode_steps") == (limit if limit > 0 else float("inf"))
    assert limit < 0 or env.env.env.get_wrapper_attr("_max_episode_steps") == float("inf")


@pytest.mark.parametrize("name", ["dqn_per_atari", "bootstrapped_dqn"])
def test_atari_without_preprocessing(name, tmp_path):
    flags = f"--env-id ALE/Pong-v5 --no-atari-preprocessing --hidden 4 --buffer-size 100 --run-dir {tmp_path}"
    done = python(ROOT / "algos" / f"{name}.py", flags=f"{flags} --num-envs 1 --total-timesteps 16 --eval-episodes 0")
    assert checkpoint(tmp_path)["replay"]["frames"].shape[1:] == (3, 210, 160), done.stderr
