"""Bad input gets a few lines that name it, and loses nothing."""

import dataclasses
import re

import pytest
import torch
from helpers import (
    REPLAYING,
    RESUMING,
    ROOT,
    SCRIPTS,
    SQUASHING,
    WITH_NETWORK,
    contents,
    python,
    refused,
    script,
    short,
    toy,
    train,
)

SIZES = ["num_envs", "batch_size", "eval_episodes", "hidden", "num_heads", "num_critics", "num_actors", "population"]
every_script = pytest.mark.parametrize("name", SCRIPTS)


@pytest.fixture
def refusal(tmp_path, capsys):
    def message(name, flags):
        with pytest.raises((SystemExit, script(name).Refusal)) as caught:  # the first is from the flags' parser
            train(name, tmp_path / "run", f"{short(name)} {flags}")
        assert str(caught.value) != "0" and not (tmp_path / "run").exists()
        return f"{caught.value} {capsys.readouterr().err}".replace("_", "-")

    return message


@every_script
def test_an_unusable_space_is_printed(name, refusal):
    assert "Text(1, 3" in refusal(name, toy(name, actions="text"))
    assert "Sequence(Discrete(2)" in refusal(name, toy(name, observations="sequence"))


@pytest.mark.parametrize("name", SQUASHING)
@pytest.mark.parametrize("actions", ["unbounded", "huge", "discrete"])
def test_a_squashing_script_needs_bounds(name, actions, refusal):
    assert re.search(r"not (Box|Discrete)\(", refusal(name, toy(name, actions=actions)))


def test_the_pixel_script_needs_an_image(refusal):
    assert re.search(
        "needs one image, not Box.*dqn.per.py", refusal("dqn_per_atari", "--env-id CartPole-v1 --env-kwargs {}")
    )


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_an_unknown_device_is_named(name, refusal):
    assert "--device cuda:99" in refusal(name, "--device cuda:99")


@pytest.mark.parametrize("name", [*REPLAYING, "apex_dqn"])
def test_a_replay_larger_than_memory(name, refusal):
    assert re.search("--buffer-size 10000000000000[: ].* GB", refusal(name, "--buffer-size 1e13"))


def test_a_table_larger_than_memory(refusal):
    assert re.search("--bins.* memory", refusal("tabular_q", f"{toy('tabular_q', observations='grid')} --bins 8"))


@pytest.mark.parametrize("limits", ["--obs-low 1 2 3", "--obs-low 2 --obs-high 1"])
def test_limits_that_do_not_fit_the_box(limits, refusal):
    assert "--obs-low" in refusal("tabular_q", limits)


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weights = max(torch.load(path)["model"].values(), key=torch.numel).numpy().tobytes()
    data[data.index(weights)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["ddpg_per", "ppo"])
@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        lambda path: path.unlink(),  # of a finished run, whose result must not be lost
        lambda path: path.write_bytes(path.read_bytes()[:2000]),
        lambda path: torch.save(torch.load(path) | {"format": 99}, path),
        lambda path: torch.save([1], path),
    ],
)
def test_a_bad_checkpoint_is_refused_and_left_alone(name, damage, tmp_path):
    train(name, tmp_path, f"{short(name)} --total-timesteps 110")
    damage(tmp_path / "checkpoint.pt")
    before = contents(tmp_path)
    with refused(name, r"cannot load .*checkpoint\.pt"):
        train(name, tmp_path, "--resume --total-timesteps 500")
    assert contents(tmp_path) == before


def test_a_refusal_as_the_user_sees_it(tmp_path):
    done = python(ROOT / "algos" / "ddpg_per.py", flags="--env-id CartPole-v1", cwd=tmp_path)
    assert done.returncode == 1 and done.stdout == "" and list(tmp_path.iterdir()) == []
    assert len(done.stderr.splitlines()) == 1 and "Discrete(2)" in done.stderr


BAD_FLAGS = {
    "--env-id Nowhere-v0": "Nowhere-v0",
    "--env-id nowhere:Env-v0": "nowhere:Env-v0",
    "--env-id Walker2d-v2": "Walker2d-v2",
    """--env-kwargs '{"colour": 1}'""": "colour",
    "--env-kwargs [1]": "env-kwargs",
    "--env-kwargs {": "env-kwargs",
    "--total-timesteps 0": "total-timesteps",
    "--total-timesteps 1.5": "total-timesteps",
    "--eval-every inf": "eval-every",
    "--stop-at-return nan": "stop-at-return",
    "--eval-episodes 1e12": "eval-episodes",
}


@every_script
def test_bad_flags_are_named(name, refusal):
    for flags, named in BAD_FLAGS.items():
        assert named in refusal(name, flags)


@every_script
def test_every_number_has_a_range(name):
    for field in dataclasses.fields(script(name).Args):
        for bad in [float("nan")] * (field.name != "device") + [10**9] * (field.name in SIZES):
            with pytest.raises(ValueError, match=field.name):
                script(name).Args(**{field.name: (bad,) if "hidden" in field.name else bad})


@pytest.mark.parametrize("name", RESUMING)
def test_resume_needs_a_run_of_its_own(name, tmp_path, refusal):
    assert "config.json" in refusal(name, "--resume")
    with refused(name, "--resume needs --run-dir"):
        script(name).train(script(name).Args(resume=True))
    train("cem", tmp_path / "other", short("cem"))
    with refused(name, f"cannot load .* in {name}"):
        train(name, tmp_path / "other", "--resume")
