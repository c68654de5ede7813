"""tools/check_env.py."""

import contextlib
import json
import re

import gymnasium as gym
import pytest
import toy_envs
from helpers import (
    ROOT,
    SINGLE,
    SMALL,
    faulty,
    python,
    refused,
    train_on,
)

from algos.ddpg_her import ReachPoint
from tools import check_env
from tools.parts.spaces import fitting_scripts


class Drifting(gym.RewardWrapper):
    """Takes away the mean of all rewards so far."""

    count = total = 0

    def reward(self, reward):
        self.count += 1
        self.total += reward**2 + 1
        return reward - self.total / self.count**2


SHARED = gym.make("CartPole-v1")
MADE = {
    "normalised": lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")),
    "drifting": lambda: Drifting(gym.make("CartPole-v1")),
    "shared": lambda: SHARED,
    "vector": lambda: gym.make_vec("CartPole-v1"),
    "old": object,
    "mixed": lambda: gym.wrappers.TransformReward(gym.wrappers.TimeLimit(ReachPoint(), 9), lambda reward: 9 * reward),
    "narrow": lambda: gym.wrappers.TransformObservation(toy_envs.Cue(), lambda obs: 7 * obs, None),
}


def made(kind):
    return MADE[kind]()


def checked(capsys, env_id=None, **kwargs):
    status = check_env.main(check_env.Args(env_id, None if env_id else "test_check_env:made", json.dumps(kwargs)))
    return status, capsys.readouterr().out


@pytest.mark.parametrize(
    ("env_id", "kwargs", "named"),
    [
        ("faulty_envs:Faulty-v0", {"habit": "no info"}, "old Gym API.*GymV21CompatibilityV0"),
        ("faulty_envs:Faulty-v0", {"habit": "four values"}, "got 4.*GymV21CompatibilityV0"),
        ("faulty_envs:Faulty-v0", {"habit": "two rewards"}, "a reward is .*one finite number"),
        ("faulty_envs:Faulty-v0", {"habit": "three numbers"}, r"shape \(3,\).*\(2,\)"),
        ("faulty_envs:Faulty-v0", {"habit": "minus one"}, r"-1.*Discrete\(5\)"),
        ("faulty_envs:Faulty-v0", {"habit": "floats"}, "fractions.*uint8"),
        ("faulty_envs:Faulty-v0", {"habit": "no mass"}, r"KeyError: 'mass' \(.*faulty_envs.py, line \d+"),
        ("faulty_envs:Faulty-v0", {"event": "raise", "at": 4}, "step raised RuntimeError"),
        ("faulty_envs:Masked-v0", {"spoil": "additive"}, "mask is .*-inf"),
        ("toy_envs:Careless-v0", {}, "same seed.*self.np_random"),
        ("toy_envs:Endless-v0", {}, "no time limit.*max_episode_steps"),
        ("toy_envs:Cue-v0", {"actions": "text"}, "no script takes"),
        ("Nowhere-v0", {}, "Nowhere"),
        (None, {"kind": "normalised"}, "NormalizeObservation keeps statistics.*remove it"),
        (None, {"kind": "drifting"}, "a wrapper carries.*remove it"),
        (None, {"kind": "shared"}, "same instance.*--eval-episodes 0"),
        (None, {"kind": "vector"}, "single env"),
        (None, {"kind": "old"}, "not a gymnasium.Env"),
        (None, {"kind": "mixed"}, "paid -9.0, but compute_reward gives -1.0"),
        (None, {"kind": "narrow"}, "holds 7, which is not in Box"),
    ],
)
def test_each_fault_is_named_with_its_cure(env_id, kwargs, named, capsys):
    status, output = checked(capsys, env_id, **kwargs)
    assert status == 1 and re.search(f"fault: .*{named}", output, re.DOTALL) and "cure: " in output


def test_a_second_instance_that_cannot_open(tmp_path, capsys):
    status, output = checked(capsys, "faulty_envs:Faulty-v0", lock=str(tmp_path / "licence"))
    assert status == 1 and re.search("second instance cannot open.*--eval-episodes 0", output, re.DOTALL)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        *(
            (env_id, {})
            for env_id in (
                "CartPole-v1",
                "Taxi-v4",
                "Hopper-v5",
                "Blackjack-v1",
                "MinAtar/Breakout-v1",
                "ReachPoint-v0",
            )
        ),
        ("ALE/Pong-v5", {"max_episode_steps": 20}),
        ("toy_envs:Endless-v0", {"max_episode_steps": 20}),
        ("toy_envs:Cue-v0", {"rude": True}),
        ("faulty_envs:Masked-v0", {"actions": "multi"}),
    ],
)
def test_a_sound_env_passes(env_id, kwargs, capsys):
    status, output = checked(capsys, env_id, **kwargs)
    assert status == 0 and "ppo.py" in output and "steps a second" in output, output


@pytest.mark.parametrize(
    ("actions", "observations"), [("multi", "image"), ("far", "nested"), ("unbounded", "tuple"), ("binary", "discrete")]
)
def test_the_scripts_that_are_said_to_fit_are_those_that_train(actions, observations, tmp_path):
    fits = fitting_scripts(toy_envs.Cue(actions, observations))
    for name in SINGLE:
        flags = f"{SMALL[name]} --total-timesteps 4 --eval-episodes 0" + " --bins 8" * (name == "tabular_q")
        with contextlib.nullcontext() if name in fits else refused(name):
            train_on(name, tmp_path / name, lambda: toy_envs.Cue(actions, observations), flags)


def test_a_fault_as_the_user_sees_it():
    done = python(ROOT / "tools" / "check_env.py", flags=faulty("ppo", habit="four values"))
    assert done.returncode == 1 and done.stderr == "" and "cure:" in done.stdout
