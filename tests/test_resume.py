"""Killing, interrupting, resuming and extending a run."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    CHILD_ENV,
    RELEASED,
    REPLAYING,
    RESUMING,
    ROOT,
    SMALL,
    SQUASHING,
    assert_same_model,
    checkpoint,
    contents,
    events,
    logged,
    settings,
    short,
    train,
)


def start(name, run_dir, flags):
    """Start a run in a process group of its own, and return once it has a checkpoint."""
    command = [sys.executable, ROOT / "algos" / f"{name}.py", *shlex.split(flags), "--run-dir", run_dir]
    process = subprocess.Popen(
        command,
        env=CHILD_ENV,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores it
    )
    while not (run_dir / "checkpoint.pt").exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)
    return process


@pytest.mark.parametrize(
    ("name", "sampler"),
    [(name, "rank") for name in REPLAYING]
    + [(name, sampler) for name in ("ddpg_per", "dqn_per") for sampler in ("uniform", "proportional", "lap")],
)
def test_kill_and_resume_ends_as_if_left_alone(name, sampler, tmp_path):
    own = "--env-id Hopper-v4 --train-every 2" if name in SQUASHING else "--env-id CartPole-v1 --train-every 1"
    own += " --noise ou" * ("ddpg" in name)
    own = own.replace("Hopper-v4", "ReachPoint-v0") if name == "ddpg_her" else own
    own = "--env-id toy_envs:Sketch-v0 --train-every 1" if name == "dqn_per_atari" else own
    flags = f"{SMALL[name]} {own} --replay {sampler} --buffer-size 150 --resort-every 7 --min-priority 0.1"
    flags += " --total-timesteps 900 --checkpoint-every 300 --eval-every 200 --eval-episodes 2"
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    process = start(name, killed, flags)
    time.sleep(0.05)
    process.kill()
    process.communicate()
    assert 150 < checkpoint(killed)["replay"]["added"] < 900
    earlier = {file: data for file, data in contents(killed).items() if "tfevents" in file}

    undisturbed = train(name, alone, flags)
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    resumed = train(name, killed, "--resume")
    assert_same_model(killed, alone)
    assert resumed["eval_returns"] == undisturbed["eval_returns"]
    assert [point[::2] for point in resumed["curve"]] == [point[::2] for point in undisturbed["curve"]]
    assert torch.equal(*(checkpoint(folder)["replay"]["priorities"] for folder in (killed, alone)))
    assert logged(killed, "train/return") == logged(alone, "train/return")
    assert earlier.items() <= contents(killed).items()


@pytest.mark.parametrize(("name", "own"), [("apex_dqn", ""), ("ddpg_per", ""), ("ppo", "--subprocess-envs")])
def test_ctrl_c_prints_the_command_to_go_on(name, own, tmp_path):
    process = start(name, tmp_path, f"{short(name)} {own} --total-timesteps 1e7 --checkpoint-every 200")
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "Traceback" not in output
    assert shlex.split(output.splitlines()[-1])[1:] == [
        str(ROOT / "algos" / f"{name}.py"),
        "--run-dir",
        str(tmp_path),
        "--resume",
    ]
    assert checkpoint(tmp_path)["result"]["steps"] >= 200


@pytest.mark.parametrize("name", [*RESUMING, "apex_dqn"])
def test_a_run_can_be_extended_and_no_schedule_moves_back(name, tmp_path):
    first = train(name, tmp_path, short(name))
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    assert train(name, tmp_path, "--resume") == first
    with pytest.raises(SystemExit, match="--total-timesteps 200"):
        train(name, tmp_path, "--resume --total-timesteps 200")
    time.sleep(1)
    longer = train(name, tmp_path, "--resume --total-timesteps 500")
    assert longer["curve"][:3] == first["curve"] and longer["steps"] == 500 and longer["seconds"] > first["seconds"]
    args = json.loads((tmp_path / "config.json").read_text())["args"]
    assert (args["total_timesteps"], args["anneal_steps"], args["hidden"]) == (500, 300, [16])
    assert [event.step for event in events(tmp_path).Scalars("eval/return")] == [100, 200, 300, 400, 500]


@pytest.mark.parametrize("name", RESUMING)
def test_resuming_a_finished_run_says_so(name, tmp_path, capsys):
    result = train(name, tmp_path, f"{short(name)} --total-timesteps 110")
    assert "finished already" not in capsys.readouterr().out
    assert train(name, tmp_path, "--resume") == result
    assert capsys.readouterr().out == f"{tmp_path} has finished already\n"


@pytest.mark.parametrize("name", RESUMING)
def test_with_no_checkpoint_yet_resume_starts_from_step_0(name, tmp_path):
    train(name, tmp_path / "whole", short(name))
    shutil.copytree(tmp_path / "whole", tmp_path / "early", ignore=shutil.ignore_patterns("*.pt", "result.json"))
    train(name, tmp_path / "early", "--resume")
    assert_same_model(tmp_path / "whole", tmp_path / "early")


@pytest.mark.parametrize("name", ["apex_dqn", "dqn_per_atari"])
def test_a_replay_that_is_not_saved_is_refilled_before_learning_goes_on(name, tmp_path):
    train(name, tmp_path, f"{short(name)} --no-save-replay")
    before = checkpoint(tmp_path)
    assert "replay" not in before
    train(name, tmp_path, "--resume --total-timesteps 390")
    weights = {key: x for key, x in checkpoint(tmp_path)["model"].items() if "normalizer" not in key}
    torch.testing.assert_close(weights, {key: before["model"][key] for key in weights}, rtol=0, atol=0)
    train(name, tmp_path, "--resume --total-timesteps 700")
    assert checkpoint(tmp_path)["adam"]["state"][0]["step"] > before["adam"]["state"][0]["step"]


@pytest.mark.parametrize("name", RESUMING)
@pytest.mark.parametrize(
    ("trouble", "exit_"), [(OSError(28, "No space left"), "No space"), (KeyboardInterrupt(), "130")]
)
def test_a_save_cut_short_leaves_the_last_checkpoint_whole(name, trouble, exit_, tmp_path, monkeypatch):
    def half_save(_, file):
        file.write(b"half")
        try:
            raise trouble
        finally:
            raise RuntimeError("unexpected pos")  # as torch.save does, on closing its archive

    train(name, tmp_path, short(name))
    monkeypatch.setattr(torch, "save", half_save)
    with pytest.raises(SystemExit, match=exit_):
        train(name, tmp_path, "--resume --total-timesteps 400")
    assert checkpoint(tmp_path)["result"]["steps"] == 300 and not (tmp_path / "checkpoint.partial").exists()


@pytest.mark.parametrize("name", sorted({*RESUMING, "apex_dqn"} & set(RELEASED)))
def test_a_run_saved_in_format_1_still_resumes(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format1" / name, tmp_path / name)
    saved = json.loads((folder / "result.json").read_text())
    assert train(name, folder, f"--resume --total-timesteps {saved['steps'] + 100}")["curve"][:-1] == saved["curve"]
    before, after = settings(ROOT / "tests" / "fixtures" / "format1" / name), settings(folder)
    assert not any(after[key] for key in after.keys() - before.keys())  # every later addition is off
