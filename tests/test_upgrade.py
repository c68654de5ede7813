"""Folders saved by each release. Each has the actions that its own release took, in actions.json."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_model,
    checkpoint,
    contents,
    refused,
    script,
    settings,
    train,
)

from tools import export, play, upgrade
from tools.parts.playing import episode

FIXTURES = ROOT / "tests" / "fixtures"
OLD = sorted(
    f"{path.parent.name}/{path.name}" for release in ("0d490f2", "d72a444") for path in (FIXTURES / release).iterdir()
)


def copied(fixture, tmp_path):
    return shutil.copytree(FIXTURES / fixture, tmp_path / "run"), fixture.split("/")[1]


def actions_taken(name, folder):
    policy = script(name).load_policy(folder)
    env = script(name).make_env(script(name).load_args(folder))
    steps = (step for seed in range(3) for step, _ in zip(episode(policy, env, seed), range(8), strict=False))
    return [np.asarray(step.action, float).tolist() for step in steps]


@pytest.mark.parametrize("fixture", OLD)
def test_an_older_folder_plays_as_it_is_and_acts_the_same_once_upgraded(fixture, tmp_path, capsys):
    folder, name = copied(fixture, tmp_path)
    before = contents(folder)
    saved = json.loads(before["result.json"])
    assert play.play(play.Args(folder, env_id=settings(folder)["env_id"])) == pytest.approx(
        saved["eval_returns"], rel=1e-5
    )
    with refused(name, r"tools/upgrade\.py"):
        script(name).load_policy(folder)
    assert contents(folder) == before

    upgrade.upgrade(upgrade.Args(folder))
    np.testing.assert_allclose(actions_taken(name, folder), json.loads(before["actions.json"]), atol=1e-4)
    after = contents(folder)
    assert all(data == after.get(file.replace(".", ".format1."), after[file]) for file, data in before.items())
    upgrade.upgrade(upgrade.Args(folder))
    assert contents(folder) == after and "is up to date" in capsys.readouterr().out
    if "best.pt" in before:
        assert script(name).load_policy(folder, best=True)


@pytest.mark.parametrize("fixture", [each for each in OLD if hasattr(script(each.split("/")[1]).Args, "resume")])
def test_an_upgraded_run_goes_on_with_its_own_state(fixture, tmp_path):
    folder, name = copied(fixture, tmp_path)
    old, flags = checkpoint(folder), settings(folder)
    with refused(name, r"tools/upgrade\.py"):
        train(name, folder, "--resume --total-timesteps 400")
    upgrade.upgrade(upgrade.Args(folder))
    assert train(name, folder, "--resume --total-timesteps 400")["curve"][:-1] == old["result"]["curve"]
    new = checkpoint(folder)
    optimizer = "adam" if "adam" in old else "critic_adam"
    assert new[optimizer]["state"][0]["step"] > old[optimizer]["state"][0]["step"]
    assert "replay" not in old or new["replay"]["added"] > old["replay"]["added"] + 90
    changed = {key for key in flags if flags[key] != settings(folder)[key]}
    assert changed <= {"total_timesteps", "anneal_steps", "half_life", "resume", "run_dir"}
    assert (settings(folder).get("half_life") or None) == (flags.get("half_life") or None)
    added = {key: value for key, value in settings(folder).items() if key not in flags}
    off = {
        "num_envs": 1,
        "final_lr_scale": 1,
        "final_noise_scale": 1,
        "horizon_growth": 1,
        "keep_still": 1,
        "precision": "fp32",
    }
    assert all(value == off[key] if key in off else not value for key, value in added.items())  # as it was


@pytest.mark.parametrize("name", sorted(path.name for path in (FIXTURES / "0.2.0").iterdir()))
def test_a_folder_in_todays_format_acts_the_same_and_goes_on(name, tmp_path):
    folder, _ = copied(f"0.2.0/{name}", tmp_path)
    assert not upgrade.is_old(folder)
    expected = json.loads((folder / "actions.json").read_text())
    np.testing.assert_allclose(actions_taken(name, folder), expected, atol=1e-4)
    if hasattr(script(name).Args, "resume"):
        assert train(name, folder, "--resume --total-timesteps 400")["steps"] >= 400


@pytest.mark.parametrize("name", ["ddpg_per", "dqn_per", "ppo"])
def test_rewards_are_divided_by_what_they_were(name, tmp_path):
    folder, _ = copied(f"d72a444/{name}", tmp_path)
    old = checkpoint(folder)
    upgrade.upgrade(upgrade.Args(folder))
    new = checkpoint(folder)["scales"]
    if name == "ddpg_per":
        _, _, variance, largest = old["scales"]["of_returns"].tolist()
        assert script(name).load_policy(folder).scales.reward() == pytest.approx(max(variance**0.5, largest / 5))
    elif name == "ppo":
        assert new["of_returns"][1] / 4 == pytest.approx(old["return_stats"]["moments"][2].sqrt().item())
    else:
        assert new["of_rewards"][:2].tolist() == [300, 1]


@pytest.mark.parametrize("fixture", ["0d490f2/cem", "d72a444/a2c", "d72a444/ddpg_per"])
def test_an_upgraded_run_is_a_warm_start(fixture, tmp_path):
    folder, name = copied(fixture, tmp_path)
    upgrade.upgrade(upgrade.Args(folder))
    own = {key: settings(folder)[key] for key in ("env_id", "env_kwargs", *script(name).SHAPING)}
    script(name).train(script(name).Args(**own, init_from=folder, total_timesteps=4, run_dir=tmp_path / "next"))
    assert_same_model(folder, tmp_path / "next")


def test_export_reads_an_older_folder_as_it_is(tmp_path):
    folder, _ = copied("d72a444/ppo", tmp_path)
    before = contents(folder)
    export.export(export.Args(folder, tmp_path / "policy.onnx", best=True))
    assert (tmp_path / "policy.onnx").exists() and contents(folder) == before


def test_a_flag_that_is_gone_is_dropped_with_a_notice_and_a_copy_names_its_original(tmp_path, capsys):
    folder, _ = copied("d72a444/cem", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["args"] |= {"bonus": 3}
    (folder / "config.json").write_text(json.dumps(config))
    mine = shutil.copytree(folder, tmp_path / "mine")
    upgrade.upgrade(upgrade.Args(folder))
    assert "--bonus is gone" in capsys.readouterr().err and "bonus" not in settings(folder)
    (mine / "config.json").write_text(json.dumps(config | {"script": "my_cem"}))
    with pytest.raises(SystemExit, match="--like"):
        upgrade.upgrade(upgrade.Args(mine))
    upgrade.upgrade(upgrade.Args(mine, like="cem"))
    assert settings(mine)["bonus"] == 3 and checkpoint(mine)["format"] == 2


def test_a_failed_upgrade_changes_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left")

    folder, _ = copied("d72a444/dqn_per", tmp_path)
    before = contents(folder)
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(SystemExit, match="No space"):
        upgrade.upgrade(upgrade.Args(folder))
    assert {file: data for file, data in contents(folder).items() if file != "lock"} == before
