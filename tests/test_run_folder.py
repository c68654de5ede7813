"""What every script promises of a run."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    REPLAYING,
    ROOT,
    SCRIPTS,
    SINGLE,
    WITH_NETWORK,
    args_of,
    assert_same_model,
    checkpoint,
    contents,
    events,
    logged,
    refused,
    script,
    short,
    toy,
    toy_kwargs,
    train,
)

from tools import play

every_script = pytest.mark.parametrize("name", SCRIPTS)
every_single_process = pytest.mark.parametrize("name", SINGLE)


@every_script
def test_a_run_leaves_its_four_files_and_play_repeats_it(name, tmp_path, capsys):
    result = train(name, tmp_path, f"{short(name)} --total-timesteps 2.5e2 --eval-episodes 5")
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert set(result) == {"steps", "seconds", "eval_return", "eval_returns", "curve"}
    assert [point[0] for point in result["curve"]] == [100, 200, 250]
    assert result["curve"][-1] == [250, result["seconds"], np.mean(result["eval_returns"])]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["script"], config["args"]["total_timesteps"]) == (name, 250)
    assert config["versions"]["torch"] == torch.__version__
    assert checkpoint(tmp_path)["format"] == 2 and "replay" not in torch.load(tmp_path / "best.pt")
    assert (tmp_path / f"{name}.py").read_bytes() == (ROOT / "algos" / f"{name}.py").read_bytes()
    tags = events(tmp_path).Tags()
    assert {"train/return", "eval/return", "time/steps_per_second"} <= set(tags["scalars"])
    assert name in ("cem", "tabular_q") or any(tag.startswith("loss/") for tag in tags["scalars"])
    if name in [*REPLAYING, "apex_dqn"]:
        assert {"replay/sampled_age", "replay/weight"} <= set(tags["scalars"]) and len(tags["histograms"]) == 2
    piped = capsys.readouterr()
    best = max(point[2] for point in result["curve"])
    assert piped.out.splitlines()[4:] == [f"done: the best return was {best:g}, and the last {result['eval_return']:g}"]
    assert piped.err == ""

    assert play.play(play.Args(tmp_path, env_id="toy_envs:Cue-v0")) == result["eval_returns"]
    played = capsys.readouterr()
    assert float(played.out.split()[-1]) == result["eval_return"] and played.err == ""
    assert np.mean(play.play(play.Args(tmp_path, env_id="toy_envs:Cue-v0", best=True))) == best

    before = contents(tmp_path)
    with refused(name, "--run-dir .* holds a run"):
        train(name, tmp_path, short(name))
    assert contents(tmp_path) == before


@every_single_process
def test_the_seed_decides_the_run_and_evaluation_does_not(name, tmp_path):
    for folder, flags in {"a": "--seed 0", "b": "--seed 0 --eval-every 37 --eval-episodes 1", "c": "--seed 1"}.items():
        train(name, tmp_path / folder, f"{short(name)} {flags}")
    assert_same_model(tmp_path / "a", tmp_path / "b")
    with pytest.raises(AssertionError):
        assert_same_model(tmp_path / "a", tmp_path / "c")


class Reporting(gym.Wrapper):
    """Pays `pay` a step. Its info has a number and a word, and an episode is a success if its seed is even."""

    def __init__(self, key="is_success", pay=1.0, **kwargs):
        super().__init__(gym.make("toy_envs:Count-v0", **kwargs))
        self.key = key
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.even = seed is None or seed % 2 == 0
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        self.steps += 1
        info = {self.key: np.float32(self.even), "distance": 2 * self.steps, "phase": "late"}
        return obs, self.pay, terminated, truncated, info


@every_script
def test_episodes_are_logged_and_scored_on_held_out_data(name, tmp_path, capsys):
    key = ["is_success", "success"][SCRIPTS.index(name) % 2]
    args = args_of(name, tmp_path, f"{short(name)} --eval-episodes 4 --total-timesteps 900")
    args.env_kwargs |= {"key": key}
    args.eval_env_kwargs = {"pay": 0.0005}
    calls = []
    result = script(name).train(args, Reporting, on_eval=lambda *call: calls.append(call) or len(calls) == 3)
    assert calls == [(100, 0.0015), (200, 0.0015), (300, 0.0015)] and result["steps"] == 300
    assert "return 0.0015\n" in capsys.readouterr().out
    assert result["eval_success"] == 0.5 == logged(tmp_path, "eval/success")[-1]
    for tag, value in {"train/return": 3, "train/length": 3, "info/distance": 6}.items():
        assert logged(tmp_path, tag)[:100] == [value] * 100
    assert play.play(play.Args(tmp_path, env_fn="test_run_folder:Reporting")) == [0.0015] * 4
    with pytest.raises(SystemExit, match="--env-fn"):
        play.play(play.Args(tmp_path))
    if hasattr(args, "resume"):
        with refused(name, "env_fn"):
            train(name, tmp_path, "--resume")


@every_script
def test_stop_at_return_ends_at_the_first_evaluation_that_reaches_it(name, tmp_path):
    result = train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')} --stop-at-return 3")
    assert result["steps"] == 100 and (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize("name", [name for name in SINGLE if hasattr(script(name).Args, "num_envs")])
def test_periods_hold_with_many_envs(name, tmp_path):
    result = train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')} --num-envs 7")
    assert [point[0] for point in result["curve"]] == [105, 203, 301]
    assert len({event.step for event in events(tmp_path).Scalars("train/return")}) == 98  # ending together


@every_single_process
def test_default_folders_are_new(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {"relabel": 0} if name == "ddpg_her" else {}
    args = script(name).Args(env_id="toy_envs:Cue-v0", env_kwargs=toy_kwargs(name), total_timesteps=10, **own)
    for _ in range(2):
        script(name).train(args)
    folders = list((tmp_path / "runs").iterdir())
    assert len(folders) == 2 and all(folder.name.startswith(f"{name}_2") for folder in folders)


@every_single_process
@pytest.mark.parametrize("spoiled", ["obs", "reward"])
def test_a_nan_from_the_env_stops_the_run_and_reaches_no_checkpoint(name, spoiled, tmp_path):
    with refused(name, "NaN|nan"):
        train(name, tmp_path, f"{short(name)} {toy(name, nan=spoiled)} --total-timesteps 600")
    assert not (tmp_path / "result.json").exists()
    assert all(x.isfinite().all() for x in checkpoint(tmp_path)["model"].values())


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_a_nan_loss_stops_before_the_weights_change(name):
    weight = torch.ones(1, requires_grad=True)
    with refused(name, "loss"):
        script(name).descend(
            torch.optim.SGD([weight], 1.0), weight.sum() * torch.nan, *[0] * (1 if name in ("ppo", "ppo_pixels") else 2)
        )
    assert weight.item() == 1


@pytest.mark.parametrize("name", ["reinforce", "ppo", "dqn_per"])  # one of each kind of Run
def test_a_nan_weight_never_reaches_a_checkpoint(name, tmp_path, monkeypatch):
    def spoil(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data[:] = torch.nan
        return 0.0

    monkeypatch.setattr(script(name), "descend", spoil)
    with refused(name, "a weight is NaN"):
        train(name, tmp_path, f"{short(name)} --eval-episodes 0")
    assert not (tmp_path / "checkpoint.pt").exists()
