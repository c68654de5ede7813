"""The README's code and commands run, cut short."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import CHILD_ENV, ROOT, checkpoint, logged, python, train

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
SHORT = "--total-timesteps 1100 --eval-episodes 1"


def test_every_block_runs_in_order(tmp_path, monkeypatch):
    for folder in ("algos", "common", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for language, text in BLOCKS[1:]:  # .ci/run runs the first
        if text.startswith("# my_env.py"):
            (tmp_path / "my_env.py").write_text(text)
        elif language == "python":
            exec(re.sub(r"total_timesteps=[\d_]+", "total_timesteps=1100", text), names)
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                line = line.split("  #")[0].replace("python", shlex.quote(sys.executable), 1)
                line += f" {SHORT}" * bool(re.search(r"python\S* (algos/|mine/|tools/sweep)", line))
                line += " --episodes 1" * ("play.py" in line)
                done = subprocess.run(line, shell=True, capture_output=True, text=True, env=CHILD_ENV, timeout=300)
                assert done.returncode == 0, (line, done.stderr)
    assert names["result"]["steps"] == 1100 and (tmp_path / "policy.onnx").exists()


def test_the_reducible_loss_example_applies_and_learns(tmp_path):
    source = (ROOT / "algos" / "dqn_per.py").read_text()
    (diff,) = (text for language, text in BLOCKS if language == "diff")
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] == sign) for sign in "-+")
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "my_dqn.py").write_text(source)
    shutil.copytree(ROOT / "common", tmp_path / "common")
    done = python("my_dqn.py", flags="--env-id toy_envs:Cue-v0 --total-timesteps 2000 --run-dir run", cwd=tmp_path)
    assert float(done.stdout.split()[-1]) == 10, done.stderr
    masses = checkpoint(tmp_path / "run")["replay"]["priorities"]
    assert (
        checkpoint(tmp_path / "run")["tally"]["reducible"] == logged(tmp_path / "run", "replay/reducible_rows")[-1] > 0
    )
    assert masses.min() == pytest.approx(0.01**0.2) and masses.max() > masses.min()


@pytest.mark.parametrize(("name", "flags"), re.findall(r"^\| \[`(\w+)\.py`.*`(--.*)` \|$", README, re.MULTILINE))
def test_the_table_of_scripts_has_commands_that_run(name, flags, tmp_path):
    assert train(name, tmp_path, f"{flags} --total-timesteps 20 --eval-episodes 0")["steps"] >= 20
