"""Repeat a run's final evaluation, and print the mean return last.

    python tools/play.py runs/NAME
    python tools/play.py runs/NAME --best
    python tools/play.py runs/NAME --video walk.mp4
    python tools/play.py runs/NAME --window

A run folder is treated as data. It can choose among the scripts in algos/, and any other code that it
needs has to be named here, with --script, --env-id or --env-fn. Its copy of the script is never run unasked.
A folder from an earlier release is read as it is, and not changed.
"""

import importlib.util
import inspect
import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import tyro

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tools.parts.loading import exiting
from tools.parts.playing import evaluate, obeys_masks, open_run

INSTALL_VIDEO = 'needs the video extra: in the plainrl folder, pip install ".[video]"'
INSTALL_GL = "MuJoCo needs OpenGL for this; on Debian or Ubuntu, apt install libegl1 libgl1 libgl1-mesa-dri"


@dataclass
class Args:
    """Repeat a run's final evaluation, and print the mean return last."""

    run: tyro.conf.Positional[Path]  # the run's folder
    script: Path | None = None  # the script that made the run, if it is your own copy
    env_id: str | None = None  # the run's env id again, if it imports a module, as my_module:MyEnv-v0 does
    episodes: int | None = None  # how many to play; None is as many as the run's evaluations had, or 10
    video: Path | None = None  # record to this .mp4 or .gif file; needs no display
    video_episodes: int = 1  # how many of the episodes to record
    window: bool = False  # show the episodes live
    best: bool = False  # play the policy of the best evaluation, and not the last
    env_fn: str | None = None  # module:function, if the run's env came from one; it is given render_mode if it takes it

    def __post_init__(self) -> None:
        for flag, value in (("--episodes", self.episodes), ("--video-episodes", self.video_episodes)):
            if value is not None and value < 1:
                raise ValueError(f"{flag} {value} must be at least 1")
        if self.video and self.video.suffix not in (".mp4", ".gif"):
            raise ValueError(f"--video {self.video} must end in .mp4 or .gif")
        if self.video and self.window:
            raise ValueError("choose one of --video and --window")


class Recorder(gym.Wrapper):
    """Films the first episodes in real time, skipping frames that would take it above about 30 a second."""

    def __init__(self, env: gym.Env, path: Path, episodes: int) -> None:
        super().__init__(env)
        rate = env.metadata.get("render_fps") or 30
        self.path = path
        self.episodes_left = episodes + 1
        self.steps = 0
        self.stride = max(1, round(rate / 30))
        self.rate = rate / self.stride
        self.file: Any = None

    def film(self) -> None:
        if self.episodes_left <= 0 or self.steps % self.stride:
            return
        try:
            frame = np.asarray(self.env.render())
            if frame.ndim != 3:
                raise ValueError("the env gave no picture; its render_mode must be rgb_array")
            if (side := max(frame.shape[:2])) < 100:  # such as MinAtar's 10 x 10, which a codec would smear
                frame = frame.repeat(320 // side, axis=0).repeat(320 // side, axis=1)
        except gym.error.DependencyNotInstalled:
            sys.exit(f"error: --video {INSTALL_VIDEO}")
        except Exception as error:
            sys.exit(f"error: --video: cannot render: {error!s:.200}" + ("mujoco" in sys.modules) * f". {INSTALL_GL}")
        try:
            if self.file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                gif: dict[str, Any] = {"duration": 1000 / self.rate, "loop": 0}
                mp4: dict[str, Any] = {"fps": self.rate, "macro_block_size": 2}
                self.file = imageio.get_writer(self.path, **gif if self.path.suffix == ".gif" else mp4)
            self.file.append_data(frame if frame.dtype == np.uint8 else (255 * frame.clip(0, 1)).astype(np.uint8))
        except (OSError, ValueError, TypeError) as error:
            sys.exit(f"error: --video {self.path}: {error!s:.200}")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        result = super().reset(seed=seed, options=options)
        self.episodes_left -= 1
        self.steps = 0
        self.film()
        return result

    def step(self, action: Any) -> tuple:
        result = super().step(action)
        self.steps += 1
        self.film()
        return result

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        super().close()


def follow_the_body(env: Any) -> None:
    """Use a MuJoCo model's tracking camera, unless one was chosen. Gymnasium's default stands still."""
    renderer, mujoco = getattr(env, "mujoco_renderer", None), sys.modules.get("mujoco")
    if mujoco and renderer and all(getattr(env, name, None) is None for name in ("camera_id", "camera_name")):
        camera = mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        if camera >= 0:
            renderer.camera_id = camera  # for a video; a window reads the next line
            renderer.default_cam_config = {"type": mujoco.mjtCamera.mjCAMERA_FIXED, "fixedcamid": camera}


def takes_render_mode(env_fn: Any) -> bool:
    parameters = inspect.signature(env_fn).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)


def compare_with_result(run: Path, returns: list[float], script: Path | None) -> None:
    """Say so if these are not the episodes of the run's last evaluation."""
    result = json.loads((run / "result.json").read_text()) if (run / "result.json").exists() else {}
    recorded = [] if "scored_on" in result else result.get("eval_returns", [])[: len(returns)]
    if np.allclose(returns[: len(recorded)], recorded, rtol=1e-3, atol=0):
        return
    cause = "the env, a library or the CPU is not the run's, or a seed does not fix the env"
    copies = sorted(run.glob("*.py"), key=lambda file: file.stat().st_mtime)
    if script and copies and copies[-1].read_bytes() != script.expanduser().read_bytes():
        cause = f"{script} has changed since; the run's own copy is {copies[-1]}"
    print(f"note: this does not repeat result.json, whose mean is {np.mean(recorded):.6g}: {cause}", file=sys.stderr)


def play(args: Args) -> list[float]:
    if args.video and not importlib.util.find_spec("imageio_ffmpeg"):
        sys.exit(f"error: --video {INSTALL_VIDEO}")
    if sys.platform == "linux":
        if args.window and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            sys.exit("error: --window needs a display, and there is none. --video FILE works without one")
        if args.video:
            os.environ.setdefault("MUJOCO_GL", "egl")  # read once, when mujoco is imported
            os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame looks for a display, and prints an error

    run = args.run.expanduser()
    torch.set_num_threads(1)
    try:
        opened = script, settings, policy, own_env = open_run(run, args.script, args.env_id, args.env_fn, args.best)
    except SystemExit as refusal:  # with MUJOCO_GL set, a missing library already stops mujoco's import
        sys.exit(f"{refusal}\n{INSTALL_GL}" if args.video and "OpenGL" in sys.modules else refusal.code)
    kwargs = settings.env_kwargs | getattr(settings, "eval_env_kwargs", {})
    if (args.video or args.window) and (not own_env or takes_render_mode(own_env["env_fn"])):
        kwargs["render_mode"] = "human" if args.window else "rgb_array"
    with exiting():
        env = script.make_env(replace(settings, env_kwargs=kwargs), **own_env)
    if "default_camera_config" not in kwargs:
        follow_the_body(env.unwrapped)
    if args.video:
        env = Recorder(env, args.video.expanduser(), args.video_episodes)
    try:
        episodes = evaluate(policy, env, args.episodes or settings.eval_episodes or 10, obeys_masks(opened))
    except gym.error.DependencyNotInstalled:
        sys.exit(f"error: --window {INSTALL_VIDEO}")
    except script.Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)
    returns = [total for total, _ in episodes]
    if not args.best:
        compare_with_result(run, returns, args.script)
    print("returns:", *(f"{value:.6g}" for value in returns))
    if told := [x for _, info in episodes if (x := info.get("is_success", info.get("success"))) is not None]:
        print(f"success: {np.mean(told):.0%}")
    print("mean return:", float(np.mean(returns)))
    return returns


if __name__ == "__main__":
    play(tyro.cli(Args))
