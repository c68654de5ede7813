"""Signals, failing envs and second writers."""

import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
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
    refused,
    script,
    settings,
    short,
    train,
)
from test_apex import wait_for

from algos import dqn_per


def steps_saved(run_dir):
    saved = checkpoint(run_dir)
    return saved.get("result", saved)["steps"]


def hurry_the_clock(monkeypatch, seconds):
    """Each look at the clock finds it this much later."""
    readings = iter(range(0, 10**12, seconds))
    monkeypatch.setattr(time, "monotonic", lambda: next(readings))


@pytest.mark.parametrize(("name", "event"), [(name, "SIGTERM") for name in REPLAYING] + [("dqn_per", "SIGINT")])
def test_after_a_signal_the_episode_is_finished_and_resuming_is_exact(name, event, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt) as stop:
        train(name, tmp_path / "stopped", f"{short(name)} {faulty(name, event=event, at=214)}")
    assert stop.value.args == (getattr(signal, event),) and steps_saved(tmp_path / "stopped") == 220
    resumed = train(name, tmp_path / "stopped", "--resume")
    assert "going on from step 220" in capsys.readouterr().out
    assert resumed["eval_returns"] == train(name, tmp_path / "alone", f"{short(name)} {faulty(name)}")["eval_returns"]
    assert_same_model(tmp_path / "stopped", tmp_path / "alone")


@pytest.mark.parametrize("name", sorted(set(SINGLE) - set(REPLAYING)))
def test_the_other_scripts_save_on_a_signal_too(name, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(name, tmp_path, f"{short(name)} {faulty(name, event='SIGTERM', at=30)} --eval-every 1e6")
    assert steps_saved(tmp_path) in (29, 58) and script(name).load_policy(tmp_path)([1, 0]) in (0, 1)


def test_an_episode_that_will_not_end_is_saved_where_it_is(tmp_path, monkeypatch):
    hurry_the_clock(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        train("dqn_per", tmp_path, f"{short('dqn_per')} {faulty('dqn_per', 'Interrupted-v0')} --eval-episodes 0")
    assert 150 <= steps_saved(tmp_path) <= 156


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train("dqn_per", tmp_path, f"{short('dqn_per')} {faulty('dqn_per', event='SIGINT SIGINT hang', at=155)}")
    assert not (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize("name", SINGLE)
def test_an_error_from_the_env_passes_through_after_a_save(name, tmp_path):
    with pytest.raises(RuntimeError, match="the simulator died"):
        train(name, tmp_path, f"{short(name)} {faulty(name, event='raise', at=55)}")
    assert steps_saved(tmp_path) in (54, 108)


@pytest.mark.parametrize("name", SINGLE)
def test_a_command_that_failed_at_its_first_step_can_be_typed_again(name, tmp_path):
    with pytest.raises(RuntimeError, match="the simulator died"):
        train(name, tmp_path, f"{short(name)} {faulty(name, event='raise', at=1)}")
    assert train(name, tmp_path, f"{short(name)} --total-timesteps 10")["steps"] == 10


WITH_WORKERS = """
import multiprocessing, runpy, sys
if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv.pop(1))
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@pytest.mark.parametrize(
    ("name", "method"), [("ppo", "spawn"), ("ppo_pixels", "fork"), ("ddpg_per", "forkserver"), ("sac_per", "fork")]
)
def test_an_error_in_a_worker_is_shown_and_the_run_saved(name, method, tmp_path):
    flags = f"{short(name)} {faulty(name, event='raise', at=55)} --num-envs 2 --subprocess-envs --run-dir {tmp_path}"
    done = python("-c", WITH_WORKERS, method, f"algos.{name}", flags=flags, cwd=ROOT)
    assert done.returncode == 1 and steps_saved(tmp_path) == 108
    assert "RuntimeError: the simulator died" in done.stderr and 'faulty_envs.py", line' in done.stderr


def test_an_error_in_an_actor_is_shown_and_the_run_saved(tmp_path, capfd):
    with refused("apex_dqn", "rank 2"):
        train("apex_dqn", tmp_path, f"{short('apex_dqn')} {faulty('apex_dqn', event='raise', at=55)}")
    assert steps_saved(tmp_path) == 50 and "RuntimeError: the simulator died" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["cem", "dqn_per", "ppo"])
@pytest.mark.parametrize("event", ["evaluation", "close"])
def test_the_model_is_saved_if_the_last_evaluation_fails(name, event, tmp_path):
    with pytest.raises(RuntimeError, match=r"no (evaluation|closing)"):
        train(name, tmp_path, f"{short(name)} {faulty(name, event=event)} --eval-every 1e6")
    assert steps_saved(tmp_path) == 300


def test_a_last_evaluation_that_was_missed_is_made_on_resuming(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train("dqn_per", tmp_path, f"{short('dqn_per')} {faulty('dqn_per', event='SIGINT', at=245)}")
    result = train("dqn_per", tmp_path, "--resume --total-timesteps 250")
    assert [point[0] for point in result["curve"]] == [100, 200, 250]


@pytest.mark.parametrize("name", ["dqn_per", "ppo", "tabular_q"])
def test_the_clock_saves_too(name, tmp_path, monkeypatch):
    hurry_the_clock(monkeypatch, 301)
    seen = []
    args = args_of(name, tmp_path, f"{short(name)} --total-timesteps 6 --eval-every 6")
    script(name).train(args, on_eval=lambda *_: seen.append(steps_saved(tmp_path)))
    assert seen == [4 if name == "ppo" else 5]


def test_a_second_writer_is_refused(tmp_path):
    def intrude(*_):
        with refused("dqn_per", "lock"):
            train("dqn_per", tmp_path, "--resume --total-timesteps 999")

    dqn_per.train(args_of("dqn_per", tmp_path, short("dqn_per")), on_eval=intrude)
    assert settings(tmp_path)["total_timesteps"] == 300


def test_a_mistyped_total_can_be_put_right(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        flags = f"{short('dqn_per')} {faulty('dqn_per', event='SIGTERM', at=200)} --total-timesteps 1e9"
        train("dqn_per", tmp_path, flags)
    assert train("dqn_per", tmp_path, "--resume --total-timesteps 300")["steps"] == 300


def test_resuming_honours_what_does_not_change_learning_and_names_the_rest(tmp_path):
    train("dqn_per", tmp_path, f"{short('dqn_per')} --stop-at-return 0 --device cpu:0 --lr 0.1")
    flags = f"--run-dir {tmp_path} --resume --lr 5e-4 --no-double --device cpu --stop-at-return 11 --eval_every=150"
    done = python(ROOT / "algos" / "dqn_per.py", flags=flags)
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["--double", "--lr"], done.stderr
    used = [settings(tmp_path)[key] for key in ("lr", "device", "stop_at_return", "eval_episodes")]
    assert used == [0.1, "cpu", 11, 2]
    assert [point[0] for point in checkpoint(tmp_path)["result"]["curve"]] == [100, 150, 300]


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
