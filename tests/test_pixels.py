"""Images as users give them, alone and beside other parts; and what is particular to ppo_pixels.py."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.spaces import Box, Dict, Text, Tuple
from helpers import (
    NEEDS_IMAGE,
    SCRIPTS,
    SMALL,
    assert_same_model,
    checkpoint,
    faulty,
    logged,
    refused,
    script,
    short,
    toy,
    toy_kwargs,
    train,
    train_on,
)

from algos import ppo_pixels
from tools import check_env, play

each_script = pytest.mark.parametrize("name", NEEDS_IMAGE)
QUICK = {
    "dqn_per_atari": "--learning-starts 300 --train-every 4 --batch-size 32 --epsilon-steps 1000",
    "ppo_pixels": "--rollout-steps 256 --batch-size 64",
}


def shown_as(change, space):
    """The cue env with a picture of 12 x 12 x 3 bytes, changed."""
    env = toy_envs.Cue()
    return gym.wrappers.TransformObservation(env, lambda obs: change(toy_envs.picture(obs.argmax(), 12)), space)


def solves(name, tmp_path, env_fn, flags=""):
    flags += f" {QUICK[name]} --gamma 0 --total-timesteps 2e4 --eval-every 512 --stop-at-return 10"
    return train_on(name, tmp_path, env_fn, flags)["eval_return"] == 10


FORMS = {
    "channels first": (lambda x: x.transpose(2, 0, 1), Box(0, 255, (3, 12, 12), np.uint8)),
    "grey": (lambda x: x[..., 0], Box(0, 255, (12, 12), np.uint8)),
    "grey floats": (lambda x: x[..., 0] / 255, Box(0, 1, (12, 12))),
    "floats to 255": (lambda x: x * 1.0, Box(0, 255, (12, 12, 3))),
    "stacked": (lambda x: np.stack([0 * x, x]), Box(0, 255, (2, 12, 12, 3), np.uint8)),
    "small codes": (lambda x: x // 100, Box(0, 255, (12, 12, 3), np.uint8)),
    "in a tuple": (lambda x: (1, x), Tuple([gym.spaces.Discrete(2), Box(0, 255, (12, 12, 3), np.uint8)])),
}


@each_script
@pytest.mark.parametrize("form", FORMS)
def test_an_image_is_learned_from_as_it_comes(name, form, tmp_path):
    assert solves(name, tmp_path, lambda: shown_as(*FORMS[form]))
    assert any(x.ndim == 4 for x in checkpoint(tmp_path)["model"].values())


@each_script
@pytest.mark.parametrize("form", ["channels first", "small codes"])
def test_neither_layout_nor_brightness_changes_what_is_learned(name, form, tmp_path):
    flags = f"{SMALL[name]} --total-timesteps 300 --eval-episodes 0 --precision fp32"
    train_on(name, tmp_path / "plain", lambda: shown_as(lambda x: x, Box(0, 255, (12, 12, 3), np.uint8)), flags)
    train_on(name, tmp_path / "other", lambda: shown_as(*FORMS[form]), flags)
    plain, other = (
        {key: x for key, x in checkpoint(tmp_path / each)["model"].items() if "normalizer" not in key}
        for each in ("plain", "other")
    )
    torch.testing.assert_close(plain, other, atol=1e-3, rtol=0)


@each_script
@pytest.mark.parametrize("last", [True, False])
def test_a_stack_becomes_channels_frame_by_frame(name, last):
    frames = np.arange(2 * 3 * 5 * 6, dtype=np.uint8).reshape(2, 3, 5, 6)
    given = frames.transpose(0, 2, 3, 1) if last else frames
    assert (script(name).to_input(Box(0, 255, given.shape, np.uint8), given) == np.concatenate(frames)).all()


@each_script
def test_a_task_that_needs_both_the_image_and_the_vector(name, tmp_path):
    assert solves(name, tmp_path, lambda: toy_envs.TwoCues("discrete"))


class Late(toy_envs.Cue):
    """Shows the next step's cue, so the one to answer is in the frame before."""

    def __init__(self):
        super().__init__(observations="image")
        self.coming = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.coming
        return self.show(self.cue), {}

    def observe(self):
        self.cue, self.coming = self.coming, int(self.np_random.integers(2))
        return self.show(self.coming)


def test_a_frame_stack_shows_the_past(tmp_path):
    assert solves("ppo_pixels", tmp_path, Late, "--frame-stack 2")


def test_values_come_from_the_next_step_unless_it_is_cut_off():
    """One env. Its second step meets a time limit, its third terminates, and the rollout ends after its fourth."""
    steps = [(1, 99, 1, False, False), (2, 10, 1, False, True), (3, 99, 1, True, True), (4, 20, 1, False, False)]
    rollout = [(np.float32([v]), np.float32([last]), *(np.array([x]) for x in rest)) for v, last, *rest in steps]
    args = ppo_pixels.Args(gamma=0.5, gae_lambda=1, normalize_rewards=False)
    assert ppo_pixels.to_samples(rollout, None, args)[-1].tolist() == [1 + 6 / 2, 1 + 10 / 2, 1, 1 + 20 / 2]


def test_the_noise_free_action_is_the_mean_of_the_clipped_draws():
    """The last dimension has no bounds, so nothing is clipped there."""
    env = toy_envs.Cue()
    env.action_space = Box(np.float32([0, 0, 0, -np.inf]), np.float32([1, 1, 1, np.inf]))
    actor = ppo_pixels.Actor(env, 1, ())
    means = np.float32([0, 0.7, -1.2, 3])
    draws = means + np.exp(-0.5) * np.random.default_rng(0).standard_normal((200_000, 1))
    expected = [*draws.clip(-1, 1).mean(axis=0)[:3], 3]
    assert actor.mean_action(torch.tensor(means)).tolist() == pytest.approx(expected, abs=0.005)


def test_a_rollout_holds_bytes_and_its_first_ratio_is_1(tmp_path, monkeypatch):
    batches, ratios = [], []
    loss, objective = ppo_pixels.ppo_loss, ppo_pixels.clipped_objective
    monkeypatch.setattr(ppo_pixels, "ppo_loss", lambda *given: batches.append(given[1]) or loss(*given))
    monkeypatch.setattr(ppo_pixels, "clipped_objective", lambda *given: ratios.append(given[0]) or objective(*given))
    flags = f"{short('ppo_pixels')} {toy('ppo_pixels', observations='image')} --epochs 1 --precision fp32"
    train("ppo_pixels", tmp_path, flags)
    assert {(batch[0].dtype, batch[0].shape) for batch in batches} == {(torch.uint8, (100, 3, 6, 6))}
    torch.testing.assert_close(torch.cat(ratios), torch.ones(300), atol=0.02, rtol=0)  # the units move a little


@each_script
def test_images_lose_their_mean_and_are_divided_by_one_spread(name):
    images = np.random.default_rng(0).integers(80, 120, (50, 2, 3, 4), np.uint8)
    normalizer = script(name).ImageNormalizer((2, 3, 4))
    normalizer.observe(images[0])
    assert not normalizer(torch.tensor(images).float()).any()  # nothing has varied yet
    for image in images[1:]:
        normalizer.observe(image)
    centred = images - images.mean(axis=0)
    np.testing.assert_allclose(normalizer(torch.tensor(images).float()), centred / centred.std(), atol=1e-4)


@each_script
def test_one_wild_image_hardly_moves_the_units(name):
    normalizer = script(name).ImageNormalizer((1, 1, 1))
    for value in [4, 6] * 1000 + [1e9]:
        normalizer.observe(np.full((1, 1, 1), value))
    assert normalizer(torch.full((1, 1, 1, 1), 6.0)).item() == pytest.approx(1, abs=0.05)


@each_script
def test_a_faint_mark_on_a_bright_background_is_seen(name, tmp_path):
    background = np.random.default_rng(0).integers(100, 250, (12, 12, 3), np.uint8)
    assert solves(name, tmp_path, lambda: shown_as(lambda x: background + (x > 0), Box(0, 255, (12, 12, 3), np.uint8)))


@pytest.mark.parametrize("flags", ["", "--subprocess-envs --frame-stack 2"])
def test_ppo_pixels_obeys_a_mask(flags, tmp_path):
    result = train("ppo_pixels", tmp_path, f"{short('ppo_pixels')} {faulty('ppo_pixels', 'Masked-v0')} {flags}")
    assert play.play(play.Args(tmp_path, env_id="faulty_envs:Masked-v0")) == result["eval_returns"]  # the env checks


def test_ppo_pixels_prepares_atari_and_reports_raw_scores(tmp_path):
    flags = "--env-id ALE/SpaceInvaders-v5 --num-envs 1 --image-features 8 --epochs 1 --eval-episodes 0"
    train("ppo_pixels", tmp_path, f"{flags} --total-timesteps 900 --rollout-steps 900")
    assert checkpoint(tmp_path)["model"]["convs.0.layers.0.weight"].shape == (32, 4, 8, 8)
    score = logged(tmp_path, "train/return")[0]
    assert score > 0 and score % 5 == 0 and logged(tmp_path, "info/lives")[0] == 0


def test_a_refusal_names_a_script_that_would_take_the_env(tmp_path):
    def two_cameras():
        camera = Box(0, 255, (12, 12, 3), np.uint8)
        return shown_as(lambda x: {"left": x, "right": x}, Dict(left=camera, right=camera))

    with refused("dqn_per_atari", "ppo_pixels.py takes that"):
        train_on("dqn_per_atari", tmp_path, two_cameras)
    assert solves("ppo_pixels", tmp_path, two_cameras)
    with refused("ppo_pixels", "ppo.py takes that"):
        train_on("ppo_pixels", tmp_path, toy_envs.Cue)


class Mission(gym.Space):
    """As MiniGrid's, which Gymnasium cannot flatten."""

    def __init__(self):
        super().__init__(dtype=str)


def told(name, text=None):
    env = toy_envs.fitted(toy_envs.Cue(toy_kwargs(name)["actions"]), **toy_kwargs(name))
    goal = name == "ddpg_her"
    parts = dict(env.observation_space) if goal else {"cue": env.observation_space}
    space = Dict(parts | ({} if text is None else {"mission": text}))
    return gym.wrappers.TransformObservation(env, lambda x: (x if goal else {"cue": x}) | {"mission": "go"}, space)


@pytest.mark.parametrize("name", SCRIPTS)
def test_text_is_left_out_with_one_line(name, tmp_path, capfd):
    flags = f"{SMALL[name]} --total-timesteps 200 --eval-episodes 1"
    train_on(name, tmp_path / "text", lambda: told(name, Mission()), flags)
    assert capfd.readouterr().err.count("left out: ['mission']") == 1
    policy = script(name).load_policy(tmp_path / "text", env_fn=lambda: told(name, Text(5)))
    assert policy(told(name).reset(seed=0)[0]) in told(name).action_space
    if name != "apex_dqn":
        train_on(name, tmp_path / "none", lambda: told(name), flags)
        assert_same_model(tmp_path / "text", tmp_path / "none")


def with_a_mission():
    return told("ppo_pixels", Mission())


def test_check_env_finds_the_scripts_for_it(capsys):
    assert check_env.main(check_env.Args(env_fn="test_pixels:with_a_mission", seconds=1)) == 0
    assert "ppo_pixels.py, dqn_per_atari.py\n" in capsys.readouterr().out
