"""Each script finds the known optimum of tiny envs, whatever their spaces."""

import numpy as np
import pytest
import toy_envs
from helpers import (
    NEEDS_IMAGE,
    REPLAYING,
    SCRIPTS,
    SINGLE,
    SMALL,
    SQUASHING,
    assert_same_model,
    checkpoint,
    logged,
    replay_rows,
    script,
    short,
    toy,
    toy_kwargs,
    train,
    train_on,
)

GRADIENT = ["offset", "far", "lopsided"]
SOLVES = {
    "a2c": GRADIENT,
    "apex_dqn": ["multi"],
    "bootstrapped_dqn": ["offset", "multi"],
    "cem": GRADIENT,
    "ddpg_her": ["far"],
    "ddpg_per": ["far", "lopsided"],
    "dqn_per": ["offset", "multi"],
    "dqn_per_atari": ["offset", "multi"],
    "ensemble_ddpg": ["far", "lopsided"],
    "ppo": [*GRADIENT, "multi"],
    "ppo_lstm": ["offset", "far"],
    "ppo_pixels": ["offset", "lopsided", "multi"],
    "reinforce": GRADIENT,
    "sac_per": ["far", "lopsided"],
    "tabular_q": ["offset"],
}


@pytest.mark.parametrize(("name", "actions"), [(name, actions) for name in SCRIPTS for actions in SOLVES[name]])
def test_the_defaults_solve_a_trivial_env(name, actions, tmp_path):
    flags = f"{toy(name, actions=actions)} --total-timesteps 30000 --eval-every 1000 --stop-at-return 10"
    assert train(name, tmp_path, flags)["eval_return"] == 10


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a2c", "--total-timesteps 20000 --critic-lr 0.01"),
        ("ddpg_per", "--total-timesteps 4000 --learning-starts 500 --hidden 32 32 --tau 0.1 --noise-sigma 0.5"),
        ("dqn_per", "--total-timesteps 4000 --hidden 32 --lr 0.01 --target-every 50"),
        ("apex_dqn", "--total-timesteps 4000 --hidden 32 --lr 0.01 --target-every 50"),
        ("bootstrapped_dqn", "--total-timesteps 3000 --hidden 32 --num-heads 3 --lr 0.01 --target-every 20"),
        (
            "dqn_per_atari",
            "--total-timesteps 3000 --learning-starts 500 --lr 0.01 --target-every 50 --no-clip-rewards",
        ),
        ("ensemble_ddpg", "--total-timesteps 2000 --hidden 16 --num-heads 2 --tau 0.1 --noise-sigma 0.5"),
        ("sac_per", "--total-timesteps 2500 --learning-starts 500 --hidden 32 32 --tau 0.2 --critic-lr 0.01"),
        ("ppo", "--total-timesteps 20000 --rollout-steps 256 --entropy-coef 0.2 --critic-lr 0.01"),
        ("ppo_pixels", "--total-timesteps 20000 --rollout-steps 256 --entropy-coef 0.2 --value-coef 1 --lr 0.01"),
        ("tabular_q", "--total-timesteps 2000"),
    ],
)
def test_a_time_limit_is_not_an_ending(name, flags, tmp_path):
    assert train(name, tmp_path, f"{toy(name, 'StayOrQuit-v0')} --gamma 0.9 {flags}")["eval_return"] == 2


def test_tabular_q_walks_the_edge_of_the_cliff(tmp_path):
    """SARSA, which values the exploring policy, would take a longer and safer path."""
    flags = "--env-id CliffWalking-v1 --total-timesteps 6e4 --eval-every 6e4 --eval-episodes 1 --epsilon-steps 1e4"
    assert train("tabular_q", tmp_path, f"{flags} --epsilon-end 0.2")["eval_return"] == -13


@pytest.mark.parametrize(("flags", "found"), [("", True), ("--slow-steps 0", False)])
def test_ppos_held_noise_reaches_the_top_of_the_mountain(flags, found, tmp_path):
    flags += " --env-id MountainCarContinuous-v0 --total-timesteps 24000 --eval-every 1e5 --eval-episodes 1"
    assert (train("ppo", tmp_path, flags)["eval_return"] > 80) == found


def test_the_termination_penalty_is_learned_but_not_reported(tmp_path):
    flags = f"{toy('tabular_q', 'StayOrQuit-v0')} --total-timesteps 2000 --gamma 0.9 --termination-penalty 5"
    train("tabular_q", tmp_path, flags)
    assert checkpoint(tmp_path)["model"]["q"][-1].tolist() == pytest.approx([10, 3 - 5], abs=0.01)
    assert set(logged(tmp_path, "train/return")) == {2, 3, 4}


@pytest.mark.parametrize("name", [name for name in SINGLE if name not in NEEDS_IMAGE])
@pytest.mark.parametrize("observations", ["discrete", "tuple", "grid", "nested"])
def test_observations_need_not_be_vectors(name, observations, tmp_path):
    flags = "--bins 1" if (name, observations) == ("tabular_q", "grid") else ""
    assert train(name, tmp_path, f"{short(name)} {toy(name, observations=observations)} {flags}")["steps"] == 300


@pytest.mark.parametrize("name", ["a2c", "cem", "ppo", "reinforce", *SQUASHING])
@pytest.mark.parametrize("actions", ["matrix", "integer", "unbounded", "huge"])
def test_any_box_gets_only_actions_inside_it(name, actions, tmp_path):
    if name in SQUASHING and actions in ("unbounded", "huge"):
        pytest.skip("refused, as it squashes")
    assert train(name, tmp_path, f"{short(name)} {toy(name, actions=actions)}")["steps"] == 300  # the env checks


@pytest.mark.parametrize("name", SINGLE)
def test_how_an_env_handles_its_arrays_makes_no_difference(name, tmp_path):
    for rude in (False, True):
        train(name, tmp_path / str(rude), f"{short(name)} {toy(name, actions=SOLVES[name][-1], rude=rude)}")
    assert_same_model(tmp_path / "False", tmp_path / "True")


@pytest.mark.parametrize("name", ["ddpg_per", "ensemble_ddpg", "ppo", "sac_per"])
def test_the_normaliser_is_saved_and_frozen(name, tmp_path):
    flags = f"{toy(name, actions='box', observations='distant')} --total-timesteps 3e4 --eval-every 1e3"
    assert train(name, tmp_path, f"{flags} --stop-at-return 10")["eval_return"] == 10
    policy = script(name).load_policy(tmp_path)
    actions = [policy([seen]).item() for seen in [1000.0, 1001.0] + [5.0] * 50 + [1000.0, 1001.0]]
    assert actions[:2] == actions[-2:] == pytest.approx([-0.5, 0.5], abs=0.4)


def with_many_envs(count):
    """Each replaying script with one env, and those that can have more with `count`."""
    many = [(name, f"--num-envs {count}") for name in REPLAYING if hasattr(script(name).Args, "num_envs")]
    return pytest.mark.parametrize(("name", "flags"), [(name, "") for name in REPLAYING] + many)


@with_many_envs(4)
def test_the_replay_holds_true_steps_only(name, flags, tmp_path):
    if name == "ddpg_her":
        pytest.skip("its rows span one step; test_hindsight.py reads them")
    flags += " --n-step 2 --gamma 0.5 --learning-starts 0" + " --slow-episodes 0" * hasattr(
        script(name).Args, "slow_episodes"
    )
    train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')} {flags}")
    rows = replay_rows(tmp_path)
    assert len(rows) == 300 and set(rows) == {(0, 2, 1.5, 0.25), (1, 3, 1.5, 0.25), (2, 3, 1, 0.5)}


@pytest.mark.parametrize("name", ["ddpg_per", "ensemble_ddpg", "sac_per"])
def test_random_steps_make_one_step_rows(name, tmp_path):
    flags = "--n-step 2 --gamma 0.5 --learning-starts 4 --total-timesteps 9 --slow-episodes 0"
    train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')} {flags}")
    random = [(0, 1, 1, 0.5), (1, 2, 1, 0.5), (2, 3, 1, 0.5), (0, 1, 1, 0.5)]
    chosen = [(1, 3, 1.5, 0.25), (2, 3, 1, 0.5), (0, 2, 1.5, 0.25), (1, 3, 1.5, 0.25), (2, 3, 1, 0.5)]
    assert replay_rows(tmp_path) == random + chosen


@with_many_envs(10)
def test_updates_keep_their_period(name, flags, tmp_path):
    train(name, tmp_path, f"{short(name)} --learning-starts 101 --train-every 4 --updates-per-train 3 {flags}")
    assert checkpoint(tmp_path)["replay"]["counts"].sum() == (200 // 4) * 3 * 16


@pytest.mark.parametrize("name", ["ddpg_per", "ppo", "sac_per"])
def test_the_step_size_falls(name, tmp_path):
    optimizer = "adam" if name == "ppo" else "critic_adam"
    train(name, tmp_path, f"{short(name)} --actor-lr 0.01 --critic-lr 0.01 --final-lr-scale 0.2 --anneal-steps 600")
    assert checkpoint(tmp_path)[optimizer]["param_groups"][0]["lr"] == pytest.approx(0.006)


@pytest.mark.parametrize("name", ["bootstrapped_dqn", "dqn_per", "dqn_per_atari"])
def test_a_dqns_step_size_falls(name, tmp_path):
    train(name, tmp_path, f"{short(name)} --lr 0.01 --final-lr-scale 0.2 --anneal-steps 600")
    assert checkpoint(tmp_path)["adam"]["param_groups"][0]["lr"] == pytest.approx(0.006)


@pytest.mark.parametrize("name", SQUASHING)
def test_the_actor_is_delayed(name, tmp_path):
    train(name, tmp_path, f"{short(name)} --learning-starts 101 --train-every 2 --policy-delay 4")
    assert [checkpoint(tmp_path)[adam]["state"][0]["step"] for adam in ("critic_adam", "actor_adam")] == [100, 25]


def test_pretraining_draws_random_steps_only_and_is_not_repeated_on_resuming(tmp_path):
    flags = "--learning-starts 100 --total-timesteps 101 --train-every 2 --pretrain-updates 39"
    train("ddpg_per", tmp_path, f"{short('ddpg_per')} {flags}")
    assert checkpoint(tmp_path)["replay"]["counts"][:100].sum() == (39 + 1) * 16
    train("ddpg_per", tmp_path, "--resume --total-timesteps 300")
    assert [checkpoint(tmp_path)[adam]["state"][0]["step"] for adam in ("critic_adam", "actor_adam")] == [140, 70]


@pytest.mark.parametrize("name", REPLAYING)
def test_beta_rises_to_1(name, tmp_path, monkeypatch):
    betas, sample = [], script(name).Replay.sample
    monkeypatch.setattr(
        script(name).Replay, "sample", lambda self, n, beta: betas.append(beta) or sample(self, n, beta)
    )
    train(name, tmp_path, f"{short(name)} --replay rank")
    assert (betas[0], betas[-1]) == pytest.approx((0.5 + 0.5 / 3, 1))


@pytest.mark.parametrize("name", ["ddpg_per", "dqn_per", "sac_per"])
def test_bfloat16_learns_and_keeps_weights_in_float32(name, tmp_path):
    flags = f"{toy(name)} --precision bf16 --hidden 32 32 --learning-starts 300 --eval-every 200 --stop-at-return 10"
    assert train(name, tmp_path, f"{flags} --total-timesteps 5000")["eval_return"] == 10
    assert {str(weight.dtype) for weight in checkpoint(tmp_path)["model"].values()} == {"torch.float32"}


@pytest.mark.parametrize("name", ["apex_dqn", "bootstrapped_dqn", "dqn_per_atari", "ensemble_ddpg", "sac_per"])
def test_learning_from_an_image_that_stays_bytes(name, tmp_path):
    flags = f"{toy(name, observations='image')} --hidden 32 --batch-size 32 --learning-starts 300 --eval-every 200"
    assert train(name, tmp_path, f"{flags} --total-timesteps 1e4 --stop-at-return 10")["eval_return"] == 10
    images = checkpoint(tmp_path)["replay"]["data/obs.image0" if name == "sac_per" else "frames"]
    assert str(images.dtype) == "torch.uint8" and images.shape[1:] == (3, 6, 6)


def test_sac_joins_an_image_and_a_vector(tmp_path):
    """No action affects a later reward. Bootstrapping would only add noise, which holds these small layers near 8."""
    flags = "--env-id toy_envs:TwoCues-v0 --gamma 0 --hidden 64 --batch-size 64 --learning-starts 300 --eval-every 500"
    assert train("sac_per", tmp_path, f"{flags} --total-timesteps 1e4 --stop-at-return 9")["eval_return"] >= 9


def test_bootstrapped_heads_explore_deeper_than_epsilon_greedy(tmp_path):
    """A short chain, to be quick."""
    flags = (
        """--env-id toy_envs:Chain-v0 --env-kwargs '{"length": 18}' --gamma 0.9 --eval-every 1000 --stop-at-return 10"""
    )
    assert (
        train("bootstrapped_dqn", tmp_path / "deep", f"{flags} --total-timesteps 3e4 --prior-scale 10")["eval_return"]
        >= 10
    )
    steps = checkpoint(tmp_path / "deep")["result"]["steps"]
    assert train("dqn_per", tmp_path / "dithering", f"{flags} --total-timesteps {steps}")["eval_return"] < 2


def test_each_head_gets_its_share_of_rows_and_the_model_learns(tmp_path):
    flags = f"{toy('bootstrapped_dqn', 'Count-v0')} --total-timesteps 2000 --mask-prob 0.25 --model-coef 1"
    train("bootstrapped_dqn", tmp_path, f"{short('bootstrapped_dqn')} {flags}")
    assert checkpoint(tmp_path)["replay"]["data/mask"].float().mean(0).tolist() == pytest.approx([0.25] * 3, abs=0.05)
    train("bootstrapped_dqn", tmp_path / "untrained", f"{short('bootstrapped_dqn')} {flags} --total-timesteps 104")
    assert logged(tmp_path, "loss/model")[-1] < logged(tmp_path / "untrained", "loss/model")[0] / 10
    assert min(logged(tmp_path, "heads/spread")) > 0


@pytest.mark.parametrize("name", ["ddpg_per", "ppo", "ppo_pixels", "sac_per"])
def test_worker_processes_change_nothing(name, tmp_path):
    for folder, flag in {"here": "", "workers": "--subprocess-envs"}.items():
        train(name, tmp_path / folder, f"{short(name)} --num-envs 2 {flag}")
    assert_same_model(tmp_path / "here", tmp_path / "workers")


@pytest.mark.parametrize("name", SQUASHING)
@pytest.mark.parametrize("ends", [False, True])
def test_the_real_value_has_a_tail_only_past_a_time_limit(name, ends, tmp_path):
    """Each step pays 1 and looks the same, so the tail is worth what the first step was predicted to be."""

    class Steady(toy_envs.Count):
        def step(self, action):
            last = super().step(action)[0] == 3
            return np.zeros(1), 1.0, last and ends, last and not ends, {}

    flags = f"{SMALL[name]} --gamma 0.5 --total-timesteps 200"
    train_on(name, tmp_path, lambda: toy_envs.fitted(Steady("box"), **toy_kwargs(name)), flags)
    (predicted,) = logged(tmp_path, "value/predicted")
    assert predicted and logged(tmp_path, "value/real") == pytest.approx([1.75 + (0 if ends else predicted / 8)])


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per", "ensemble_ddpg"])
def test_the_values_keep_their_worth_when_the_rewards_scale_moves(name, tmp_path):
    """The step sizes are too small to teach anything, so only the scale could change what is predicted."""

    class Raise(toy_envs.Count):
        served = 0

        def step(self, action):
            self.served += 1
            return np.zeros(1), 100.0 if self.served > 210 else 1.0, super().step(action)[0] == 3, False, {}

    flags = f"{SMALL[name]} --total-timesteps 400 --eval-every 200 --learning-starts 50"
    flags += " --actor-lr 1e-20 --critic-lr 1e-20" + " --num-envs 1" * (name != "ensemble_ddpg")
    train_on(name, tmp_path, lambda: toy_envs.fitted(Raise("box"), **toy_kwargs(name)), flags)
    before, after = logged(tmp_path, "value/predicted")
    assert before and after == pytest.approx(before, rel=1e-4)
    assert checkpoint(tmp_path)["scales"]["of_returns"][1] > 200


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per", "ensemble_ddpg"])
def test_a_glitch_that_sets_the_first_scale_does_not_blow_the_values_up(name, tmp_path):
    """Episodes of 100 steps pay 1 a step, so no value is above 2. The first has a reward of a billion."""

    class Glitch(toy_envs.Count):
        served = 0

        def step(self, action):
            self.served += 1
            return np.zeros(1), 1e9 if self.served == 5 else 1.0, self.served % 100 == 0, False, {}

    flags = f"{SMALL[name]} --gamma 0.5 --total-timesteps 400 --learning-starts 50 --eval-episodes 1"
    flags += " --num-envs 1" * (name != "ensemble_ddpg")
    train_on(name, tmp_path, lambda: toy_envs.fitted(Glitch("box"), **toy_kwargs(name)), flags)
    assert abs(logged(tmp_path, "value/predicted")[-1]) < 10


@pytest.mark.parametrize("name", ["ddpg_per", "sac_per"])
def test_the_real_value_has_the_discount_that_the_critics_are_learning(name, tmp_path):
    """The power on gamma halves in each quarter of the run, from 4. Three rewards of 1 are worth 1 + d + d^2."""

    class Three(toy_envs.Count):
        def step(self, action):
            return np.zeros(1), 1.0, super().step(action)[0] == 3, False, {}

    flags = f"{SMALL[name]} --gamma 0.5 --horizon-growth 16 --num-envs 1 --total-timesteps 200 --eval-every 50"
    train_on(name, tmp_path, lambda: toy_envs.fitted(Three("box"), **toy_kwargs(name)), flags)
    assert logged(tmp_path, "value/real") == pytest.approx([1 + d + d**2 for d in (0.25, 0.5, 0.5**0.5, 0.5**0.25)])
