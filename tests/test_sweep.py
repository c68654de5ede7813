"""tools/sweep.py, on a stand-in script that starts at once, and on a real one."""

import json
import shlex
import subprocess

import pytest
from helpers import ROOT

from tools import sweep
from tools.parts import reading

# Notes each call, fails on seed 13, and otherwise leaves what a finished run does.
STAND_IN = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[-1])
folder.mkdir(parents=True, exist_ok=True)
with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
    print(*sys.argv[1:-2], file=calls)
if "13" in sys.argv:
    sys.exit("unlucky")
(folder / "config.json").write_text(json.dumps({"args": {"resume": False} if "resumes" in sys.argv else {}}))
(folder / "result.json").write_text(json.dumps({"eval_return": 1}))
"""


@pytest.fixture
def run(tmp_path):
    """Sweeps the stand-in, and returns the exit code and the calls that it got."""
    (tmp_path / "mine.py").write_text(STAND_IN)

    def run(flags):
        (tmp_path / "calls").write_text("")
        code = sweep.main(shlex.split(f"--out {tmp_path}/out --scripts {tmp_path}/mine.py --env-ids A/B {flags}"))
        return code, sorted((tmp_path / "calls").read_text().splitlines())

    return run


def test_every_combination_runs_once(run):
    flags = "--seeds 1 2 --variants a=--x 'b=--y 3' --cores 2 -- --z"
    calls = [f"--env-id A/B --z {own} --seed {seed}" for own in ("--x", "--y 3") for seed in (1, 2)]
    assert run(flags) == (0, calls)
    assert run(flags) == (0, [])


def test_a_failure_is_reported_and_the_rest_carry_on(run, capsys):
    code, calls = run("--seeds 13 14")
    assert code == 1 and len(calls) == 2
    output = capsys.readouterr()
    assert "seed13" in output.err and "unlucky" in output.err and "1 of 2 runs finished" in output.out


def test_interrupted_runs_resume_or_are_set_aside(run, tmp_path):
    run("--variants can=resumes cannot=")
    for result in tmp_path.rglob("result.json"):
        result.unlink()
    assert run("--variants can=resumes cannot=") == (0, ["--env-id A/B --seed 1", "--resume"])
    assert (tmp_path / "out" / "mine_A-B_cannot_seed1.interrupted-1" / "config.json").exists()


def test_a_run_with_other_flags_is_not_taken_for_this_one(run):
    run("-- --x 1")
    with pytest.raises(SystemExit, match="other flags"):
        run("-- --x 2")


def test_finished_runs_of_a_changed_script_are_named(run, tmp_path, capsys):
    run("-- --total_timesteps 1")
    assert run("-- --total-timesteps 1") == (0, []) and "changed" not in "".join(capsys.readouterr())
    (tmp_path / "mine.py").write_text(STAND_IN + "# edited")
    assert run("-- --total-timesteps 1") == (0, [])
    assert all("has changed since" in stream for stream in capsys.readouterr())


def test_printed_commands_do_the_unfinished_work(run, tmp_path, capsys):
    run("--seeds 1")
    capsys.readouterr()
    assert run("--seeds 1 2 3 --print-commands") == (0, [])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and len(list((tmp_path / "out").iterdir())) == 1
    for line in lines:
        subprocess.run(line, shell=True, check=True)
    assert run("--seeds 1 2 3") == (0, [])
    with pytest.raises(SystemExit, match="other flags"):
        run("--seeds 3 -- --x")


@pytest.mark.parametrize(
    "flags", ["--cores 0", "--variants nameless", "--seeds 1 1", "--scripts nope", "-- --seed 4", "-- --env_id=B"]
)
def test_bad_input_starts_nothing(run, flags, tmp_path):
    with pytest.raises(SystemExit):
        run(flags)
    assert not (tmp_path / "out").exists()


def test_a_real_sweep_records_where_it_came_from(tmp_path):
    flags = f"--out {tmp_path} --scripts cem --env-ids CartPole-v1 --seeds 5 -- --total-timesteps 50"
    assert sweep.main(flags.split()) == 0
    (found,) = reading.read_runs([tmp_path])
    assert found["command"] == "python algos/cem.py --env-id CartPole-v1 --total-timesteps 50 --seed 5"
    assert found["seed"] == 5 and found["cpu"] and str(ROOT) not in json.dumps(found)
    assert found["commit"] != "unknown" or not (ROOT / ".git").exists()


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.py").touch()
    _, (job,) = sweep.parse(["--out=~/study", "--scripts=~/mine.py", "--env-ids", "CartPole-v1"])
    assert (job.folder.parent, job.script) == (tmp_path / "study", tmp_path / "mine.py")
