"""Training on a GPU, and taking the run to a machine without one. Skipped where there is no CUDA device."""

import pytest
import torch
from helpers import (
    CHILD_ENV,
    ROOT,
    SQUASHING,
    WITH_NETWORK,
    checkpoint,
    python,
    script,
    short,
    toy,
    train,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NO_GPU = CHILD_ENV | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_what_a_gpu_learns_plays_without_one(name, tmp_path):
    env = toy(name, actions="far" if name in SQUASHING else "multi" if "apex" in name else "offset")
    flags = f"{env} --total-timesteps 30000 --eval-every 1000 --stop-at-return 10 --device cuda"
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    assert train(name, tmp_path, flags)["eval_return"] == 10
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before + 100
    played = python(ROOT / "tools" / "play.py", tmp_path, flags="--env-id toy_envs:Cue-v0", env=NO_GPU)
    assert played.stdout.endswith("mean return: 10.0\n"), played.stderr


@pytest.mark.parametrize("name", [name for name in WITH_NETWORK if hasattr(script(name).Args, "resume")])
def test_a_run_moves_between_devices(name, tmp_path):
    train(name, tmp_path, f"{short(name)} --device cuda")
    for total, device in [(900, "cuda"), (1500, "cpu"), (2100, "cuda")]:
        before = checkpoint(tmp_path)["model"]
        flags = f"{toy(name)} --resume --total-timesteps {total} --device {device}"
        env = NO_GPU if device == "cpu" else CHILD_ENV
        resumed = python(ROOT / "algos" / f"{name}.py", "--run-dir", tmp_path, flags=flags, env=env)
        assert resumed.returncode == 0, resumed.stderr
        after = checkpoint(tmp_path)
        assert after["result"]["steps"] >= total
        assert any(not torch.equal(before[key], after["model"][key]) for key in before)
