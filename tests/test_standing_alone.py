"""Each script stands alone."""

import ast
import re
import shutil
import sys
import tomllib

import pytest
from helpers import (
    CHILD_ENV,
    REPLAYING,
    ROOT,
    SCRIPTS,
    python,
    short,
)

from tools import play

SOURCES = {name: (ROOT / "algos" / f"{name}.py").read_text() for name in SCRIPTS}


def definitions(source):
    lines, nodes = source.splitlines(), [node for node in ast.parse(source).body if hasattr(node, "name")]
    return {node.name: lines[node.lineno - 1 - len(node.decorator_list) : node.end_lineno] for node in nodes}


def imported(source):
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_names_what_it_imports(name):
    block = re.match(r"# /// script\n(.*?)# ///\n", SOURCES[name], re.DOTALL)[1]
    named = {re.match("[a-z]+", each)[0] for each in tomllib.loads(block.replace("# ", ""))["dependencies"]}
    assert imported(SOURCES[name]) - {"common", "numpy"} <= named and "tensorboard" in named  # gymnasium brings numpy
    ours = ["common"] * (name in [*REPLAYING, "apex_dqn"])
    assert imported(SOURCES[name]) <= {"filelock", "gymnasium", "numpy", "pydantic", "torch", "tqdm", "tyro", *ours}


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_flag_has_a_help_line(name):
    fields = [line for line in definitions(SOURCES[name])["Args"] if re.match(r"    \w+: ", line)]
    assert len(fields) > 8 and all("  # " in line for line in fields)


def test_common_is_numpy_only():
    assert set().union(*(imported(path.read_text()) for path in (ROOT / "common").glob("*.py"))) == {"numpy"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_copy_runs_in_an_empty_folder_on_an_env_in_the_working_directory(name, tmp_path):
    shutil.copy(ROOT / "algos" / f"{name}.py", tmp_path / "mine.py")
    if name in [*REPLAYING, "apex_dqn"]:
        shutil.copytree(ROOT / "common", tmp_path / "common")
    work = tmp_path / "work"
    work.mkdir()
    shutil.copy(ROOT / "tests" / "toy_envs.py", work)
    options = {"cwd": work, "env": CHILD_ENV | {"PYTHONPATH": ""}}
    trained = python(tmp_path / "mine.py", flags=f"{short(name)} --run-dir run", **options)
    assert trained.returncode == 0, trained.stderr
    played = play.play(play.Args(work / "run", tmp_path / "mine.py", "toy_envs:Cue-v0"))
    assert sum(played) / 2 == float(trained.stdout.split()[-1])


def test_a_script_runs_under_the_profiler(tmp_path):
    flags = f"{short('ddpg_per')} --run-dir run"
    done = python("-m", "cProfile", "-o", "profile", ROOT / "algos" / "ddpg_per.py", flags=flags, cwd=tmp_path)
    assert (tmp_path / "run" / "result.json").exists(), done.stderr


def test_the_scripts_run_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    installed = python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source
    )
    assert installed.returncode == 0, installed.stderr
    assert sorted(path.stem for path in (site / "algos").glob("[a-z]*.py")) == SCRIPTS
    options = {"cwd": tmp_path, "env": CHILD_ENV | {"PYTHONPATH": f"{site}:{ROOT / 'tests'}"}}
    trained = python("-m", "algos.ddpg_per", flags=f"{short('ddpg_per')} --run-dir run", **options)
    played = python("-m", "tools.play", flags="run --env-id toy_envs:Cue-v0", **options)
    assert float(played.stdout.split()[-1]) == float(trained.stdout.split()[-1])
    assert python("-m", "tools.upgrade", "run", **options).stdout == "run is up to date\n"
    assert python("-m", "tools.check_env", flags="--env-id CartPole-v1", **options).returncode == 0

    for folder in ("common", "tools"):  # the user's own, with no __init__.py
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text("")
    both = python("-c", "import common.mine, tools.mine, tools.rigs.cliffwalk; from common import Replay", **options)
    assert both.returncode == 0, both.stderr
