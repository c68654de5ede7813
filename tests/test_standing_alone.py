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
    events,
    logged,
    python,
    settings,
    short,
    train,
)

from algos import ddpg_per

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
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = project["optional-dependencies"]["atari"] * (name == "dqn_per_atari")
    assert tomllib.loads(block.replace("# ", ""))["dependencies"] == project["dependencies"] + extra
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
    played = python(ROOT / "tools" / "play.py", flags="run --script ../mine.py --env-id toy_envs:Cue-v0", **options)
    assert float(played.stdout.split()[-1]) == float(trained.stdout.split()[-1])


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

    for folder in ("common", "tools"):  # the user's own, with no __init__.py
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text("")
    both = python("-c", "import common.mine, tools.mine, tools.rigs.cliffwalk; from common import Replay", **options)
    assert both.returncode == 0, both.stderr


@pytest.mark.parametrize(("name", "recipe"), [("dqn_per_atari", "Nature DQN"), ("sac_per", "Textbook SAC")])
def test_the_plain_recipes_run(name, recipe, tmp_path):
    flags = re.search(rf"\n{recipe}:\n((?:    .+\n)+)", SOURCES[name])[1].replace("\\", "")
    flags = flags[flags.index("--") :] + """ --env-kwargs '{"max_episode_steps": 30}' --buffer-size 100"""
    train(name, tmp_path, f"{flags} --learning-starts 90 --total-timesteps 100 --eval-episodes 1")
    assert logged(tmp_path, "replay/weight") == [1]


def test_the_recipes_of_ddpg_keep_their_length_and_the_default_is_longer():
    for args, steps in (ddpg_per.Args(), 500_000), (ddpg_per.Args(layer_norm=False, normalize_obs=False), 200_000):
        assert args.total_timesteps == args.anneal_steps == steps


@pytest.mark.parametrize(
    ("flags", "scale"),
    [
        ({"total_timesteps": 100_000}, 0.82),
        ({"total_timesteps": 500_000}, 0.1),
        ({"total_timesteps": 2_000_000}, 0.1),
        ({"total_timesteps": 100_000, "anneal_steps": 50_000}, 0.1),
        ({"total_timesteps": 100_000, "final_lr_scale": 0.3}, 0.3),
        ({"total_timesteps": 100_000, "layer_norm": False, "normalize_obs": False}, 0.1),
    ],
)
def test_a_short_run_of_ddpg_has_the_step_sizes_of_a_whole_one(flags, scale):
    assert ddpg_per.Args(**flags).final_lr_scale == pytest.approx(scale)


@pytest.mark.parametrize("recipe", ["Textbook DDPG", "TD3", "Classic DDPG+PER"])
def test_the_recipes_of_ddpg_run(recipe, tmp_path, capsys):
    flags = re.search(rf"\n{re.escape(recipe)}:\n((?:    .+\n)+)", SOURCES["ddpg_per"])[1].replace("\\", "")
    flags = flags[flags.index("--") :]
    train("ddpg_per", tmp_path, f"{flags} --learning-starts 190 --total-timesteps 210 --eval-episodes 1")
    used = settings(tmp_path)
    later = "normalize_rewards relative_errors actor_norm small_heads average_actor half_life"
    assert not any(used[name] for name in later.split()) and used["gamma"] == 0.99
    sizes = {"Textbook DDPG": ([400, 300], 64), "TD3": ([256, 256], 256), "Classic DDPG+PER": ([400, 300], 32)}
    assert (used["hidden"], used["batch_size"]) == sizes[recipe] and used["min_priority"] == used["train_every"] == 1
    assert "unless they are named" in capsys.readouterr().err
    assert ddpg_per.Args(layer_norm=False, normalize_obs=False, normalize_rewards=True).normalize_rewards
    tags = events(tmp_path).Tags()
    assert {"loss/actor", "loss/critic", "value/predicted", "replay/sampled_age", "replay/weight"} <= set(
        tags["scalars"]
    )
    assert set(tags["histograms"]) == {"replay/priorities", "replay/counts"}
