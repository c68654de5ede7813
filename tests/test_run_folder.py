"""What every script promises of a run."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    RELEASED,
    ROOT,
    SCRIPTS,
    SINGLE,
    WITH_NETWORK,
    assert_same_model,
    checkpoint,
    events,
    logged,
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
def test_a_run_leaves_its_four_files(name, tmp_path, capsys):
    result = train(name, tmp_path, f"{short(name)} --total-timesteps 2.5e2")
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert set(result) == {"steps", "seconds", "eval_return", "eval_returns", "curve"}
    assert [point[0] for point in result["curve"]] == [100, 200, 250]
    assert result["curve"][-1] == [250, result["seconds"], np.mean(result["eval_returns"])]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["script"], config["args"]["total_timesteps"]) == (name, 250)
    assert config["versions"]["torch"] == torch.__version__
    assert checkpoint(tmp_path)["format"] == 1
    tags = events(tmp_path).Tags()["scalars"]
    assert {"train/return", "eval/return", "time/steps_per_second"} <= set(tags)
    assert name == "cem" or any(tag.startswith("loss/") for tag in tags)
    piped = capsys.readouterr()
    assert len(piped.out.splitlines()) == 4 and piped.err == ""


@every_script
def test_play_repeats_the_final_evaluation(name, tmp_path, capsys):
    result = train(name, tmp_path, f"{short(name)} --eval-episodes 5")
    assert play.play(play.Args(tmp_path, env_id="toy_envs:Cue-v0")) == result["eval_returns"]
    assert float(capsys.readouterr().out.split()[-1]) == result["eval_return"]


@every_single_process
def test_the_seed_decides_the_run_and_evaluation_does_not(name, tmp_path):
    for folder, flags in {"a": "--seed 0", "b": "--seed 0 --eval-every 7 --eval-episodes 1", "c": "--seed 1"}.items():
        train(name, tmp_path / folder, f"{short(name)} {flags}")
    assert_same_model(tmp_path / "a", tmp_path / "b")
    with pytest.raises(AssertionError):
        assert_same_model(tmp_path / "a", tmp_path / "c")


@every_single_process
def test_the_seed_reaches_an_env_that_uses_the_global_generators(name, tmp_path):
    first, second = (train(name, tmp_path / folder, f"{short(name)} {toy(name, 'Careless-v0')}") for folder in "ab")
    assert first["eval_returns"] == second["eval_returns"]


@every_script
def test_stop_at_return_ends_at_the_first_evaluation_that_reaches_it(name, tmp_path):
    result = train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')} --stop-at-return 3")
    assert result["steps"] == 100 and (tmp_path / "checkpoint.pt").exists()


@every_script
def test_episode_returns_lose_no_step(name, tmp_path):
    train(name, tmp_path, f"{short(name)} {toy(name, 'Count-v0')}")
    assert logged(tmp_path, "train/return") == [3] * 100


@every_script
def test_an_env_with_no_time_limit_is_given_one(name, tmp_path):
    result = train(name, tmp_path, f"{short(name)} {toy(name, 'Endless-v0')} --total-timesteps 10 --eval-episodes 1")
    assert result["eval_returns"] == [10_000]


@pytest.mark.parametrize("name", ["a2c", "bootstrapped_dqn", "dqn_per", "dqn_per_atari", "ppo", "sac_per"])
def test_periods_hold_with_many_envs(name, tmp_path):
    result = train(name, tmp_path, f"{short(name)} --num-envs 7")
    assert [point[0] for point in result["curve"]] == [105, 203, 301]


@every_single_process
def test_default_folders_are_new_and_portable(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kwargs = toy_kwargs(name)
    args = script(name).Args(env_id="toy_envs:Cue-v0", env_kwargs=kwargs, total_timesteps=10, seed=np.int64(3))
    for _ in range(2):
        script(name).train(args)
    folders = list((tmp_path / "runs").iterdir())
    assert len(folders) == 2 and all(folder.name.startswith(f"{name}_toy_envs-Cue-v0_") for folder in folders)


@every_script
@pytest.mark.parametrize("spoiled", ["obs", "reward"])
def test_a_nan_from_the_env_names_its_step(name, spoiled, tmp_path):
    step = "500" if name in ("a2c", "ppo", "ppo_lstm") else "25[01]"  # some look at an observation only to act on it
    step = "240" if name == "apex_dqn" else step  # the learner's count, which is a rollout behind the actor's
    with pytest.raises(SystemExit, match=f"step {step}: .* is NaN"):
        train(name, tmp_path, f"{short(name)} {toy(name, nan=spoiled)} --total-timesteps 600")
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_a_nan_loss_stops_before_the_weights_change(name):
    weight = torch.ones(1, requires_grad=True)
    with pytest.raises(FloatingPointError, match="loss"):
        script(name).descend(torch.optim.SGD([weight], 1.0), weight.sum() * torch.nan, 0)
    assert weight.item() == 1


@pytest.mark.parametrize("name", ["reinforce", "ppo"])  # one of each kind of Run
def test_a_nan_weight_never_reaches_a_checkpoint(name, tmp_path):
    model, rng = torch.nn.Linear(1, 1), [np.random.default_rng(0)] * (name == "ppo")
    with (
        pytest.raises(SystemExit, match="a weight is NaN"),
        script(name).Run(script(name).Args(run_dir=tmp_path), *rng, model=model) as run,
    ):
        run.save()
        model.bias.data[:] = torch.nan
        run.save()
    assert checkpoint(tmp_path)["model"]["bias"].isfinite().all()


@pytest.mark.parametrize("name", RELEASED)
def test_a_run_saved_in_format_1_still_plays(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format1" / name, tmp_path / name)
    saved = json.loads((folder / "result.json").read_text())
    assert play.play(play.Args(folder, env_id="toy_envs:Cue-v0")) == saved["eval_returns"]
