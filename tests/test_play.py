"""tools/play.py: what it trusts, and its video and window."""

import ctypes.util
import json
import shutil
import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from helpers import CHILD_ENV, ROOT, python, short, train

from tools.play import Args, play

HEADLESS = {key: value for key, value in CHILD_ENV.items() if key not in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")}
PLAY = ROOT / "tools" / "play.py"


def edit_config(run, change):
    config = json.loads((run / "config.json").read_text())
    change(config)
    (run / "config.json").write_text(json.dumps(config))


@pytest.fixture
def run(tmp_path):
    train("cem", tmp_path, f"{short('cem')} --env-id CartPole-v1 --env-kwargs {{}}")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    return tmp_path


@pytest.mark.parametrize("name", ["{run}/planted", "../tools/play", "__init__", ["cem"]])
def test_only_scripts_in_algos_are_loaded(run, name):
    edit_config(run, lambda config: config.update(script=name.format(run=run) if isinstance(name, str) else name))
    with pytest.raises(SystemExit, match="--script"):
        play(Args(run))
    assert not (run / "ran").exists()


@pytest.mark.parametrize("typed", [None, "CartPole-v1"])
def test_an_env_that_imports_a_module_must_be_typed_again(run, typed, monkeypatch):
    monkeypatch.syspath_prepend(run)
    edit_config(run, lambda config: config["args"].update(env_id="planted:CartPole-v1"))
    with pytest.raises(SystemExit, match="--env-id"):
        play(Args(run, env_id=typed))
    assert not (run / "ran").exists()


def test_a_checkpoint_cannot_run_code(run):
    class Planted:
        def __reduce__(self):
            return open, (str(run / "ran"), "w")

    torch.save(Planted(), run / "checkpoint.pt")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt"):
        play(Args(run))
    assert not (run / "ran").exists()


def test_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(SystemExit, match="not a run folder"):
        play(Args(tmp_path))


def test_a_missing_extra_says_how_to_install_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(SystemExit, match=r"pip install .*\[video\]"):
        play(Args(run, video=run / "a.mp4"))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v4"])
def test_video_needs_no_display(env_id, tmp_path):
    result = train("cem", tmp_path, f"{short('cem')} --env-id {env_id} --env-kwargs '{{\"max_episode_steps\": 20}}'")
    for video in (tmp_path / "first.mp4", tmp_path / "second.gif"):
        done = python(PLAY, tmp_path, "--video", video, env=HEADLESS)
        if env_id == "Hopper-v4" and sys.platform == "linux" and not ctypes.util.find_library("EGL"):
            assert "apt install" in done.stderr and "Traceback" not in done.stderr
            continue
        assert float(done.stdout.split()[-1]) == result["eval_return"], done.stderr
        assert "error" not in done.stderr
        frames = np.array(imageio.mimread(video))
        assert len(frames) >= 3 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


FAR_AWAY = """
import gymnasium, sys
from tools.play import follow_the_body
env = gymnasium.make("Walker2d-v5", render_mode=sys.argv[1]).unwrapped
follow_the_body(env)
env.reset(seed=0)
env.set_state(env.init_qpos + [30, *[0] * 8], env.init_qvel)
env.render()
print(env.mujoco_renderer.viewer.scn.camera[0].pos[0])
env.close()
"""


@pytest.mark.skipif(not (shutil.which("xvfb-run") and ctypes.util.find_library("EGL")), reason="needs Xvfb and EGL")
@pytest.mark.parametrize(("mode", "library"), [("rgb_array", "egl"), ("human", "glfw")])
def test_the_camera_follows_a_walker_that_is_30_metres_away(mode, library):
    command = ["xvfb-run", "-a", sys.executable, "-c", FAR_AWAY, mode]
    options = {"env": HEADLESS | {"MUJOCO_GL": library}, "cwd": PLAY.parents[1], "timeout": 300}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0 and float(done.stdout) == pytest.approx(30, abs=1), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_a_window_without_a_display_is_refused(run):
    done = python(PLAY, run, "--window", env=HEADLESS)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "--video" in done.stderr


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v4"])
def test_a_window_shows_the_same_episodes(env_id, tmp_path):
    result = train("cem", tmp_path, f"{short('cem')} --env-id {env_id} --env-kwargs '{{\"max_episode_steps\": 5}}'")
    command = ["xvfb-run", "-a", sys.executable, PLAY, tmp_path, "--window"]
    done = subprocess.run(command, env=HEADLESS, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and float(done.stdout.split()[-1]) == result["eval_return"], done.stderr
