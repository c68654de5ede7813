"""What is particular to apex_dqn.py: its processes, their messages, and how they end."""

import ast
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import pytest
from helpers import CHILD_ENV, ROOT, checkpoint, logged, replay_rows, short, toy, train

from algos import apex_dqn as apex
from tools import play

NAME, SCRIPT = "apex_dqn", ROOT / "algos" / "apex_dqn.py"


def test_the_ladder_of_epsilons():
    args = apex.Args(num_actors=8, epsilon_base=0.4)
    assert [apex.actor_epsilon(i, args) for i in range(8)] == pytest.approx(0.4 ** np.arange(1, 9))
    assert apex.actor_epsilon(0, apex.Args(num_actors=1, epsilon_base=0.4)) == 0.4


@pytest.mark.parametrize(("target_every", "expected"), [(1, [2, 4, 6, 8]), (4, [0, 1, 1, 2])])
def test_the_target_moves_as_steps_are_learned_from(target_every, expected):
    args = apex.Args(train_every=4, updates_per_train=2, target_every=target_every)
    assert [apex.target_moves(updates, args) for updates in (1, 2, 3, 4)] == expected


def test_an_actor_sends_its_own_errors():
    args = apex.Args(hidden=(), dueling=False, normalize_obs=False, n_step=2, gamma=0.5, rollout_steps=6)
    envs = [gym.make("toy_envs:Count-v0") for _ in range(2)]
    policy = apex.Policy(args, envs[0])
    policy.q.net.layers[0].weight.data[:], policy.q.net.layers[0].bias.data[:] = 4, 0  # Q(s, a) = 4s
    rollout = next(apex.rollouts(policy, envs, 1.0, np.random.default_rng(0)))
    by_state = [0 - (1.5 + 8 / 4), 4 - (1.5 + 12 / 4), 8 - (1 + 12 / 2)]
    assert rollout["obs"][:, 0].tolist() == [0, 0, 1, 2, 1, 2]
    assert rollout["errors"].tolist() == [by_state[int(state)] for state in rollout["obs"][:, 0]]
    assert json.loads(rollout["news"]) == {"rewards": [1] * 6, "episodes": [[3, 3, {}]] * 2, "masked": False}


def test_a_pickle_on_the_wire_is_refused(monkeypatch, tmp_path):
    np.savez(tmp_path / "message.npz", rows=np.array([{}], object))
    content = np.fromfile(tmp_path / "message.npz", np.uint8)
    parts = iter([len(content), content])
    monkeypatch.setattr(apex, "complete", lambda _, tensor, rank: np.copyto(tensor.numpy(), next(parts)))
    with pytest.raises(ValueError, match="allow_pickle"):
        apex.receive(1)


def test_messages_that_arrive_together_are_parsed_one_at_a_time(monkeypatch, tmp_path):
    """NumPy reads a header with `ast`, which on Python 3.11.7 can raise SystemError if two threads are in it."""
    np.savez(tmp_path / "message.npz", rows=np.arange(3))
    content = np.fromfile(tmp_path / "message.npz", np.uint8)
    parts = {rank: iter([len(content), content]) for rank in range(4)}
    monkeypatch.setattr(apex, "complete", lambda _, tensor, rank: np.copyto(tensor.numpy(), next(parts[rank])))
    parse, events = ast.literal_eval, []

    def slow_parse(header):
        events.append("in")
        time.sleep(0.05)
        events.append("out")
        return parse(header)

    monkeypatch.setattr(ast, "literal_eval", slow_parse)
    with ThreadPoolExecutor(4) as pool:
        assert [message["rows"].tolist() for message in pool.map(apex.receive, parts)] == [[0, 1, 2]] * 4
    assert events == ["in", "out"] * 4


def test_true_steps_reach_the_replay_and_the_ratio_holds(tmp_path):
    flags = f"{toy(NAME, 'Count-v0')} --num-actors 2 --num-envs 2 --rollout-steps 12 --n-step 2 --gamma 0.5"
    steps = train(NAME, tmp_path, f"{short(NAME)} {flags} --total-timesteps 900 --train-every 2")["steps"]
    rows = replay_rows(tmp_path)
    assert len(rows) == steps and set(rows) == {(0, 2, 1.5, 0.25), (1, 3, 1.5, 0.25), (2, 3, 1, 0.5)}
    in_flight = 2 * 12
    updates = checkpoint(tmp_path)["adam"]["state"][0]["step"]
    assert (steps - 100 - 2 * in_flight) / 2 <= updates <= (steps - 100 + in_flight) / 2
    assert not psutil.Process().children()


def test_actors_that_do_not_wait_leave_a_slow_learner_behind(tmp_path):
    train(NAME, tmp_path, f"{short(NAME)} --no-wait-for-learner --updates-per-train 1000 --buffer-size 30")
    assert logged(tmp_path, "replay/updates_owed")[-1] > 40_000 and len(checkpoint(tmp_path)["replay"]["counts"]) == 30


def test_the_last_checkpoint_holds_the_weights_that_were_scored(tmp_path):
    flags = "--env-id CartPole-v1 --lr 0.01 --eval-every 300 --eval-episodes 30 --stop-at-return 30"
    result = train(NAME, tmp_path, f"{flags} --hidden 32 --learning-starts 300")
    assert play.play(play.Args(tmp_path)) == result["eval_returns"]


@pytest.fixture
def launch(tmp_path):
    """Starts a run, and gives it with its descendants once there is a checkpoint. Ends whatever is left of them."""
    started = []

    def start(launcher, flags, env=CHILD_ENV):
        flags = f"{short(NAME)} --checkpoint-every 200 {flags} --run-dir {tmp_path}"
        command = [sys.executable, *launcher, str(SCRIPT), *shlex.split(flags)]
        started.append(psutil.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        wait_for(lambda: (tmp_path / "checkpoint.pt").exists())
        started.extend(started[0].children(recursive=True))
        return started[0], started[1:]

    yield start
    for process in filter(running, started):
        for doomed in [*process.children(recursive=True), process]:
            doomed.kill()


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("victim", ["learner", "actor"])
def test_it_listens_on_loopback_and_a_death_leaves_no_process(victim, launch):
    learner, descendants = launch([], f"{toy(NAME, 'Spawning-v0')} --total-timesteps 1e7")
    simulators = [process for process in descendants if process.ppid() != learner.pid]
    workers = [process for process in descendants if process not in simulators]
    sockets = [socket for process in [learner, *workers] for socket in process.net_connections("inet")]
    assert len(workers) == 2 and sockets and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    {"learner": learner, "actor": workers[1]}[victim].kill()
    output = learner.communicate(timeout=100)[0]
    assert simulators
    wait_for(lambda: not any(map(running, descendants)))
    assert learner.returncode != 0 and "Traceback" not in output
    assert victim == "learner" or "lost the process of rank" in output
    assert victim == "learner" or "saved at step" in output


def test_torchrun_outlives_a_killed_actor_and_a_killed_learner(launch, tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 3 --max-restarts 2 --rdzv-backend c10d"
    torchrun += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    env = CHILD_ENV | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    agent, _ = launch(torchrun.split(), f"{toy(NAME, 'Sleepy-v0')} --total-timesteps 800 --eval-episodes 1", env)
    for rank, steps in (("2", 200), ("0", 400)):
        wait_for(lambda steps=steps: checkpoint(tmp_path)["result"]["steps"] >= steps)
        os.kill(next(child.pid for child in agent.children() if child.environ()["RANK"] == rank), signal.SIGKILL)
    output = agent.communicate(timeout=200)[0]
    assert agent.returncode == 0 and output.count("saving to") == 3, output
    assert [point[0] for point in json.loads((tmp_path / "result.json").read_text())["curve"]] == [
        *range(100, 900, 100)
    ]
    assert checkpoint(tmp_path)["replay"]["added"] == 800


@pytest.mark.parametrize(("run_dir", "size", "named"), [(None, "3", "--run-dir"), ("run", "2", "at least 3")])
def test_what_torchrun_needs(run_dir, size, named, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", size)
    with pytest.raises(apex.Refusal, match=named):
        apex.train(apex.Args(run_dir=run_dir))
