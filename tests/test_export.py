"""tools/export.py, and a researcher's whole job from a first env to a deployed policy."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import test_masks
import toy_envs
from helpers import (
    SMALL,
    checkpoint,
    contents,
    faulty,
    script,
    settings,
    short,
    toy,
    train,
    train_on,
)

from algos import dqn_per
from tools import export, play

CASES = [
    ("a2c", {"actions": "multi", "observations": "nested"}),
    ("apex_dqn", {"actions": "binary", "observations": "distant"}),
    ("bootstrapped_dqn", {"actions": "offset", "observations": "image"}),
    ("cem", {"actions": "integer", "observations": "tuple"}),
    ("ddpg_her", {"actions": "matrix"}),
    ("ddpg_per", {"actions": "lopsided", "observations": "distant"}),
    ("dqn_per_atari", {"observations": "grid"}),
    ("ensemble_ddpg", {"actions": "far"}),
    ("ppo_lstm", {"actions": "lopsided"}),
    ("ppo_pixels", {"actions": "multi", "observations": "image"}),
    ("ppo_pixels", {"actions": "lopsided", "observations": "image"}),
    ("ppo_pixels", {"env": "TwoCues-v0"}),
    ("reinforce", {"actions": "unbounded"}),
    ("sac_per", {"env": "TwoCues-v0"}),
]


def exported(run, **options):
    export.export(export.Args(run, run / "policy.onnx", **options))
    return onnxruntime.InferenceSession(run / "policy.onnx")


@pytest.mark.parametrize(("name", "spaces"), CASES)
def test_the_graph_acts_as_the_policy_does(name, spaces, tmp_path):
    env_flags = "--env-id toy_envs:TwoCues-v0 --env-kwargs {}" if "env" in spaces else toy(name, **spaces)
    train(name, tmp_path, f"{short(name)} {env_flags}")
    graph, policy = exported(tmp_path, env_id=settings(tmp_path)["env_id"]), script(name).load_policy(tmp_path)
    env = script(name).make_env(script(name).load_args(tmp_path))
    obs, state = env.reset(seed=5)[0], {"state": np.zeros((1, 16), np.float32)} if name == "ppo_lstm" else {}
    for _ in range(9):
        flat = np.float32([gym.spaces.flatten(env.observation_space, obs)])
        action, *memory = graph.run(None, {"obs": flat} | state)
        state = dict(zip(state, memory, strict=True))
        np.testing.assert_allclose(action[0], policy(obs), rtol=1e-5, atol=1e-3)
        obs = env.step(action[0].astype(env.action_space.dtype))[0]
    assert (
        str(tmp_path.parent).encode() not in (content := (tmp_path / "policy.onnx").read_bytes())
        and b".py" not in content
    )


@pytest.mark.parametrize("name", ["dqn_per", "ppo"])
def test_the_mask_is_an_optional_input(name, tmp_path):
    train(name, tmp_path, f"{short(name)} {faulty(name, 'Masked-v0', actions='multi')}")
    graph, obs = exported(tmp_path, env_id="faulty_envs:Masked-v0"), np.eye(2, dtype=np.float32)
    assert graph.run(None, {"obs": obs, "mask": np.bool([[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]])})[0].tolist() == [
        [5, 1],
        [6, -1],
    ]
    assert graph.run(None, {"obs": obs})[0].tolist() == [
        script(name).load_policy(tmp_path)(row).tolist() for row in obs
    ]


def test_a_graph_that_disagrees_is_not_written(tmp_path, monkeypatch):
    train("ddpg_per", tmp_path, short("ddpg_per"))
    monkeypatch.setattr(export.Graph, "to_env", lambda _, outputs, mask: -outputs)
    with pytest.raises(SystemExit, match="not the policy's"):
        exported(tmp_path, env_id="toy_envs:Cue-v0")
    assert not (tmp_path / "policy.onnx").exists()


def test_a_table_is_refused(tmp_path):
    train("tabular_q", tmp_path, short("tabular_q"))
    with pytest.raises(SystemExit, match="no network"):
        exported(tmp_path, env_id="toy_envs:Cue-v0")


def my_env():
    return toy_envs.Cue("offset", "distant")


def my_changed_env():
    return gym.wrappers.TransformReward(my_env(), lambda reward: 3 * reward - 1)


def test_the_whole_job_on_an_unregistered_env(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    pruned = dqn_per.train(dqn_per.Args(eval_every=500, run_dir=first), my_env, lambda _, score: score == 10)
    assert pruned["steps"] == checkpoint(first)["result"]["steps"] < 10_000
    assert play.play(play.Args(first, best=True, env_fn="test_export:my_env")) == [10] * 10

    args = dqn_per.Args(total_timesteps=2000, eval_every=500, run_dir=second, init_from=first / "best.pt")
    result = dqn_per.train(args, my_changed_env)
    assert [point[2] for point in result["curve"]] == [20] * 4

    graph = exported(second, best=True, env_fn="test_export:my_changed_env")
    env, total = my_changed_env(), 0
    obs, done = env.reset(seed=1_000_000)[0], False
    while not done:
        obs, reward, done, _, _ = env.step(graph.run(None, {"obs": np.float32([obs])})[0][0])
        total += reward
    assert total == result["eval_returns"][0]


@pytest.mark.parametrize(("name", "place", "inputs"), [("dqn_per", "obs", 1), ("ppo_lstm", "method", 2)])
def test_a_mask_from_elsewhere_is_obeyed_too(name, place, inputs, tmp_path):
    flags = f"""{SMALL[name]} --env-kwargs '{{"place": "{place}"}}' --total-timesteps 20"""
    train_on(name, tmp_path, test_masks.sparse, flags)
    graph = exported(tmp_path, env_fn="test_masks:sparse")
    only_7 = np.eye(12, dtype=np.float32)[[7]]
    fed = {"obs": np.c_[np.eye(6, dtype=np.float32)[:1], only_7]}
    if name == "ppo_lstm":
        fed = {"obs": np.eye(6, dtype=np.float32)[:1], "state": np.zeros((1, 16), np.float32), "mask": only_7 > 0}
    assert len(graph.get_inputs()) == inputs and graph.run(["action"], fed)[0].tolist() == [7]


def test_a_full_disk_leaves_an_earlier_export_whole(tmp_path, monkeypatch):
    def half(path, data):
        path.write_text("half")
        raise OSError(28, "No space left")

    train("cem", tmp_path, short("cem"))
    (tmp_path / "policy.onnx").write_text("good")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(SystemExit, match="No space"):
        exported(tmp_path, env_id="toy_envs:Cue-v0")
    assert contents(tmp_path) == before
