"""Killing, interrupting, resuming and extending a run."""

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
    REPLAYING,
    RESUMING,
    ROOT,
    SMALL,
    SQUASHING,
    args_of,
    assert_same_model,
    checkpoint,
    contents,
    events,
    learned_weights,
    logged,
    refused,
    script,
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
    [(name, "rank") for name in REPLAYING] + [("ddpg_per", "lap"), ("dqn_per", "proportional")],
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


@pytest.mark.parametrize("name", ["apex_dqn", "dqn_per_atari"])
def test_a_replay_that_is_not_saved_is_refilled_before_learning_goes_on(name, tmp_path):
    train(name, tmp_path, f"{short(name)} --no-save-replay")
    before = checkpoint(tmp_path)
    assert "replay" not in before
    train(name, tmp_path, "--resume --total-timesteps 390")
    weights = learned_weights(tmp_path)
    torch.testing.assert_close(weights, {key: before["model"][key] for key in weights}, rtol=0, atol=0)
    train(name, tmp_path, "--resume --total-timesteps 700")
    assert checkpoint(tmp_path)["adam"]["state"][0]["step"] > before["adam"]["state"][0]["step"]


@pytest.mark.parametrize(("name", "own"), [("apex_dqn", ""), ("ddpg_per", ""), ("ppo", "--subprocess-envs")])
def test_ctrl_c_says_how_to_go_on(name, own, tmp_path):
    folder = tmp_path / "my run"
    process = start(name, folder, f"{short(name)} {own} --total-timesteps 1e7 --checkpoint-every 200")
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "Traceback" not in output
    assert shlex.split(output.splitlines()[-1])[-3:] == ["--run-dir", str(folder), "--resume"]
    assert checkpoint(folder)["result"]["steps"] >= 200


@pytest.mark.parametrize("name", [*RESUMING, "apex_dqn"])
def test_a_run_can_be_extended(name, tmp_path):
    first = train(name, tmp_path, short(name))
    with refused(name, "--total-timesteps 200"):
        train(name, tmp_path, "--resume --total-timesteps 200")
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    longer = train(name, tmp_path, "--resume --total-timesteps 500")
    assert longer["curve"][:3] == first["curve"] and longer["steps"] == 500 and longer["seconds"] > first["seconds"]
    assert [event.step for event in events(tmp_path).Scalars("eval/return")] == [100, 200, 300, 400, 500]
    assert sorted(path.name for path in tmp_path.glob("*.py")) == [f"{name}.from-step-300.py", f"{name}.py"]
    assert name == "apex_dqn" or train(name, tmp_path, "--resume") == longer


@pytest.mark.parametrize(
    ("name", "optimizer", "flag"),
    [
        ("ppo", "adam", "--actor-lr"),
        ("ppo_lstm", "adam", "--lr"),
        ("ppo_pixels", "adam", "--lr"),
        ("dqn_per_atari", "adam", "--lr"),
        ("ddpg_per", "critic_adam", "--critic-lr"),
        ("ddpg_her", "actor_adam", "--actor-lr"),
    ],
)
@pytest.mark.parametrize(("named", "share"), [("", 0.6), ("--anneal-steps 300", 0.2)])
def test_a_schedule_spans_the_new_total_unless_its_length_was_named(name, optimizer, flag, named, share, tmp_path):
    train(name, tmp_path, f"{short(name)} {flag} 0.01 --final-lr-scale 0.2 {named}")
    script(name).train(
        args_of(name, tmp_path, "--resume --total-timesteps 1000"), on_eval=lambda steps, _: steps == 500
    )
    assert checkpoint(tmp_path)[optimizer]["param_groups"][0]["lr"] == pytest.approx(0.01 * share)


def test_a_short_ppo_run_that_is_extended_learns_cartpole(tmp_path):
    train("ppo", tmp_path, "--total-timesteps 2048 --eval-episodes 1")
    assert train("ppo", tmp_path, "--resume --total-timesteps 20480 --eval-episodes 5")["eval_return"] > 400


@pytest.mark.parametrize("name", RESUMING)
def test_with_no_checkpoint_yet_resume_starts_from_step_0_and_keeps_a_better_best(name, tmp_path):
    whole, early = tmp_path / "whole", tmp_path / "early"
    train(name, whole, short(name))
    shutil.copytree(whole, early, ignore=shutil.ignore_patterns("checkpoint.pt", "result.json"))
    torch.save(torch.load(early / "best.pt") | {"eval_return": 500}, early / "best.pt")
    train(name, early, "--resume")
    assert_same_model(whole, early)
    assert torch.load(early / "best.pt")["eval_return"] == 500


@pytest.mark.parametrize("name", RESUMING)
def test_a_save_cut_short_leaves_the_last_checkpoint_whole(name, tmp_path, monkeypatch):
    def half_save(_, file):
        file.write(b"half")
        raise OSError(28, "No space left")

    train(name, tmp_path, short(name))
    monkeypatch.setattr(torch, "save", half_save)
    with refused(name, "cannot write .*No space"):
        train(name, tmp_path, "--resume --total-timesteps 400")
    assert checkpoint(tmp_path)["result"]["steps"] == 300


@pytest.mark.parametrize("name", ["ddpg_per", "dqn_per", "sac_per"])
def test_auto_chooses_its_precision_afresh_and_a_typed_one_holds(name, tmp_path, monkeypatch):
    used = []
    forward = script(name).Bf16Linear.forward
    monkeypatch.setattr(script(name).Bf16Linear, "forward", lambda *given: used.append(1) or forward(*given))
    stages = [
        (True, f"{short(name)} --hidden 256 8", True),
        (False, "--resume", False),
        (True, "--resume --precision fp32", False),
    ]
    for total, (native, flags, expected) in enumerate(stages, 11):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        used.clear()
        train(name, tmp_path, f"{flags} --total-timesteps {10 * total}")
        assert bool(used) == expected
