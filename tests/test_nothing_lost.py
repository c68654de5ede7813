"""Signals, failing envs, full disks and second writers. The plumbing is shared, so some scripts stand for all."""

import json
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import (
    CHILD_ENV,
    REPLAYING,
    ROOT,
    SINGLE,
    args_of,
    assert_same_model,
    checkpoint,
    faulty,
    python,
    script,
    settings,
    short,
    train,
)
from test_apex import wait_for

from algos import apex_dqn, dqn_per


@pytest.mark.parametrize(("name", "event"), [(name, "SIGTERM") for name in REPLAYING] + [("dqn_per", "SIGINT")])
def test_after_a_signal_the_episode_is_finished_and_resuming_is_exact(name, event, tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_:
        train(name, tmp_path / "stopped", f"{short(name)} {faulty(name, event=event, at=214)}")
    assert exit_.value.code == 128 + getattr(signal, event) and "restart" not in capsys.readouterr().out
    assert checkpoint(tmp_path / "stopped")["result"]["steps"] == 220
    resumed = train(name, tmp_path / "stopped", "--resume")
    assert "going on from step 220" in capsys.readouterr().out
    assert resumed["eval_returns"] == train(name, tmp_path / "alone", f"{short(name)} {faulty(name)}")["eval_returns"]
    assert_same_model(tmp_path / "stopped", tmp_path / "alone")


@pytest.mark.parametrize("name", sorted(set(SINGLE) - set(REPLAYING)))
def test_the_other_scripts_save_on_a_signal_too(name, tmp_path):
    with pytest.raises(SystemExit, match="143"):
        train(name, tmp_path, f"{short(name)} {faulty(name, event='SIGTERM', at=30)} --eval-every 1e6")
    assert checkpoint(tmp_path)["result"]["steps"] in (30, 60) and script(name).load_policy(tmp_path)([1, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("env", "steps"), [({"env": "Interrupted-v0"}, 150), ({"event": "SIGTERM hang", "at": 155}, 154)]
)
def test_an_episode_that_will_not_end_is_saved_where_it_is(env, steps, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dqn_per, "GRACE_SECONDS", 0)
    with pytest.raises(SystemExit, match="143"):
        train("dqn_per", tmp_path, f"{short('dqn_per')} {faulty('dqn_per', **env)} --eval-episodes 0")
    assert checkpoint(tmp_path)["result"]["steps"] == steps and "will restart" in capsys.readouterr().out


def test_a_second_ctrl_c_leaves_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit, match="130"):
        train("dqn_per", tmp_path, f"{short('dqn_per')} {faulty('dqn_per', event='SIGINT SIGINT hang', at=155)}")
    assert not (tmp_path / "checkpoint.pt").exists() and "there is no checkpoint" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags", "steps"),
    [
        ("dqn_per", "", 54),
        ("reinforce", "", 54),
        ("ppo", "", 108),
        ("ppo", "--subprocess-envs", 108),
        ("apex_dqn", "", 50),
    ],
)
def test_an_error_from_the_env_is_saved_and_shown_with_its_line(name, flags, steps, tmp_path):
    flags += f" {short(name)} {faulty(name, event='raise', at=55)} --run-dir {tmp_path}"
    done = python(ROOT / "algos" / f"{name}.py", flags=flags)
    assert done.returncode == 1 and checkpoint(tmp_path)["result"]["steps"] == steps
    assert len(done.stderr.splitlines()) == 2, done.stderr
    assert "RuntimeError: the simulator died" in done.stderr and "faulty_envs.py, line" in done.stderr


@pytest.mark.parametrize("name", ["apex_dqn", "cem", "dqn_per", "ppo"])
@pytest.mark.parametrize("event", ["evaluation", "close"])
def test_the_model_is_saved_before_the_last_evaluation(name, event, tmp_path):
    with pytest.raises(Exception, match=r"no (evaluation|closing)"):
        train(name, tmp_path, f"{short(name)} {faulty(name, event=event)} --eval-every 1e6")
    assert checkpoint(tmp_path)["result"]["steps"] == 300


def test_a_last_evaluation_that_was_missed_is_made_on_resuming(tmp_path):
    with pytest.raises(SystemExit, match="130"):
        train("dqn_per", tmp_path, f"{short('dqn_per')} {faulty('dqn_per', event='SIGINT', at=245)}")
    result = train("dqn_per", tmp_path, "--resume --total-timesteps 250")
    assert [point[0] for point in result["curve"]] == [100, 200, 250]


@pytest.mark.parametrize("name", ["dqn_per", "tabular_q"])
def test_the_clock_saves_too(name, tmp_path, monkeypatch):
    monkeypatch.setattr(script(name), "SAVE_SECONDS", -1)
    seen = []
    args = args_of(name, tmp_path, f"{short(name)} --total-timesteps 8 --eval-every 5")
    script(name).train(args, on_eval=lambda *_: seen.append(checkpoint(tmp_path)["result"]["steps"]))
    assert seen == [4, 8]


def test_a_second_writer_is_refused(tmp_path):
    def intrude(*_):
        with pytest.raises(SystemExit, match="another process is writing"):
            train("dqn_per", tmp_path, "--resume --total-timesteps 999")

    dqn_per.train(args_of("dqn_per", tmp_path, short("dqn_per")), on_eval=intrude)
    assert settings(tmp_path)["total_timesteps"] == 300


def test_a_mistyped_total_can_be_put_right(tmp_path):
    with pytest.raises(SystemExit):
        flags = f"{short('dqn_per')} {faulty('dqn_per', event='SIGTERM', at=200)} --total-timesteps 1e9"
        train("dqn_per", tmp_path, flags)
    assert train("dqn_per", tmp_path, "--resume --total-timesteps 300")["steps"] == 300
    assert settings(tmp_path)["anneal_steps"] == 300


def test_resuming_honours_what_does_not_change_learning_and_names_the_rest(tmp_path):
    train("dqn_per", tmp_path, f"{short('dqn_per')} --stop-at-return 0 --device cpu:0 --lr 0.1")
    flags = f"--run-dir {tmp_path} --resume --lr 5e-4 --no-double --device cpu --stop-at-return 11 --eval_every=150"
    done = python(ROOT / "algos" / "dqn_per.py", flags=flags)
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["--double", "--lr"], done.stderr
    used = [settings(tmp_path)[key] for key in ("lr", "device", "stop_at_return", "eval_episodes", "precision")]
    assert used == [0.1, "cpu", 11, 2, "fp32"]
    assert [point[0] for point in checkpoint(tmp_path)["result"]["curve"]] == [100, 150, 300]


FULL_DISK = """
import resource, signal, sys
from algos import reinforce
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # which only the event file will reach
reinforce.train(reinforce.Args("toy_envs:Count-v0", {}, 1, 9000, sys.argv[1], hidden=(), episodes_per_update=99))
"""


def test_a_full_disk_under_the_log_does_not_end_the_run(tmp_path):
    done = python("-c", FULL_DISK, tmp_path, cwd=ROOT)
    assert len(done.stderr.splitlines()) == 1 and "training goes on" in done.stderr, done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 9000


def test_a_checkpoint_that_fails_in_mid_run_is_a_warning(tmp_path, monkeypatch, capsys):
    def full(*_):
        monkeypatch.undo()
        raise OSError(28, "No space left")

    monkeypatch.setattr(torch, "save", full)
    assert train("dqn_per", tmp_path, f"{short('dqn_per')} --checkpoint-every 50")["steps"] == 300
    assert capsys.readouterr().err.startswith("warning: cannot write")


def test_sigterm_to_a_sweep_saves_and_ends_its_runs(tmp_path):
    flags = (
        f"--out {tmp_path} --scripts dqn_per --env-ids CartPole-v1 --seeds 1 2 -- --total-timesteps 1e7 --eval-every 99"
    )
    sweep = psutil.Popen(
        [sys.executable, ROOT / "tools" / "sweep.py", *shlex.split(flags)], env=CHILD_ENV, stderr=subprocess.PIPE
    )
    folder = tmp_path / "dqn_per_CartPole-v1_default_seed1"
    wait_for((folder / "best.pt").exists)
    (run,) = sweep.children()
    sweep.terminate()
    sweep.communicate(timeout=60)
    assert sweep.returncode == 143 and not run.is_running() and checkpoint(folder)["result"]["steps"] >= 99
    assert (tmp_path / "dqn_per_CartPole-v1_default_seed2" / "sweep.json").exists()


@pytest.mark.parametrize(
    ("rank", "sent", "named"), [("1", signal.SIGSTOP, "tester.*silent"), ("2", signal.SIGKILL, "rank 2")]
)
def test_a_frozen_tester_or_a_lost_actor_gives_a_checkpoint_and_an_error(rank, sent, named, tmp_path, monkeypatch):
    def strike(steps, _):
        if steps == 100:
            monkeypatch.setattr(apex_dqn, "TESTER_PATIENCE", 3 if rank == "1" else 300)
            next(child for child in psutil.Process().children() if child.environ().get("RANK") == rank).send_signal(
                sent
            )
            time.sleep(0.1)

    with pytest.raises(SystemExit, match=named):
        apex_dqn.train(args_of("apex_dqn", tmp_path, f"{short('apex_dqn')} --total-timesteps 1e6"), on_eval=strike)
    assert checkpoint(tmp_path)["result"]["steps"] >= 100
