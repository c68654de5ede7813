"""A copy takes ordinary edits."""

import pytest
import torch
from helpers import (
    REPLAYING,
    RESUMING,
    ROOT,
    SINGLE,
    WITH_NETWORK,
    args_of,
    checkpoint,
    learned_weights,
    script,
    short,
    toy,
    train,
)
from torch import nn

from algos import ddpg_per
from tools import play
from tools.parts.loading import import_script
from tools.parts.playing import evaluate


def test_a_replaced_head_a_hook_and_functional_call_take_effect():
    nets, x = ddpg_per.Networks(3, 1, ddpg_per.Args(hidden=(4,))), torch.ones(1, 3)
    nets.actor.layers[-1] = head = nn.Linear(4, 2)
    assert nets.actor(x).shape == (1, 2)
    zeroed = {"layers.1.weight": torch.zeros(2, 4), "layers.1.bias": torch.ones(2)}
    assert torch.func.functional_call(nets.actor, zeroed, x).tolist() == [[1, 1]]
    head.register_forward_hook(lambda *_: torch.tensor([[7.0]]))
    assert nets.actor(x).item() == 7


@pytest.mark.parametrize("name", sorted(set(SINGLE) & set(WITH_NETWORK)))
def test_added_dropout_and_batch_norm_apply_in_learning_and_never_in_acting(name, tmp_path, monkeypatch):
    modes = set()

    class Edited(nn.Linear):
        def __init__(self, inputs, outputs):
            super().__init__(inputs, outputs)
            self.added = nn.Sequential(nn.BatchNorm1d(outputs), nn.Dropout(0.5))

        def forward(self, x):
            modes.add((torch.is_inference_mode_enabled(), self.training))
            return self.added(super().forward(x))

    script(name)  # imported first, or its own layers would inherit from Edited for good
    monkeypatch.setattr(nn, "Linear", Edited)
    result = train(name, tmp_path, short(name))
    assert (True, True) not in modes and {(True, False), (False, True)} <= modes
    env = script(name).make_env(script(name).load_args(tmp_path))
    assert [total for total, _ in evaluate(script(name).load_policy(tmp_path), env, 2)] == result["eval_returns"]
    if name in REPLAYING:  # a target network follows the statistics too
        saved = checkpoint(tmp_path)
        targets = saved.get("target") or {key: x for key, x in saved["model"].items() if "target" in key}
        assert all(x.any() for key, x in targets.items() if "running_mean" in key and "prior" not in key)


def edited(name, folder, *edits):
    """A copy of a script, imported, with each (old, new) pair applied at its first place."""
    source = (ROOT / "algos" / f"{name}.py").read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new, 1)
    (folder / "mine.py").write_text(source)
    return import_script(folder / "mine.py")


def train_copy(copy, name, run_dir, flags=""):
    return copy.train(copy.Args(**vars(args_of(name, run_dir, f"{short(name)} {flags}"))))


@pytest.mark.parametrize("name", sorted(set(SINGLE) & set(WITH_NETWORK)))
def test_a_frozen_layer_stays_as_it_was(name, tmp_path):
    freeze = (
        "        frozen = next(x for x in policy.parts['model'].parameters() if x.ndim > 1).requires_grad_(False)\n"
    )
    freeze += "        torch.nn.init.constant_(frozen, 0.125)\n"
    copy = edited(name, tmp_path, ("        run = Run(", f"{freeze}        run = Run("))
    train_copy(copy, name, tmp_path / "run")
    assert any(x.numel() > 1 and (x == 0.125).all() for x in checkpoint(tmp_path / "run")["model"].values())


@pytest.mark.parametrize(
    ("name", "old", "outputs"),
    [
        ("ddpg_per", "FeedForward(inputs, actions, args.actor_norm, args)", "actions"),
        ("ddpg_her", "FeedForward(inputs, actions, args.actor_norm, args)", "actions"),
        ("sac_per", "FeedForward(inputs, 2 * actions, args.actor_norm, args)", "2 * actions"),
    ],
)
def test_the_actor_can_be_a_sequential(name, old, outputs, tmp_path):
    copy = edited(name, tmp_path, (old, f"nn.Sequential(nn.Linear(inputs, 7), nn.ELU(), nn.Linear(7, {outputs}))"))
    result = train_copy(copy, name, tmp_path / "run")
    assert play.play(play.Args(tmp_path / "run", tmp_path / "mine.py", "toy_envs:Cue-v0")) == result["eval_returns"]


def test_a_field_of_ones_own_reaches_the_replay(tmp_path):
    copy = edited("ddpg_per", tmp_path, ("env_index=index)", "env_index=index, cost=10 * latest[index][0])"))
    train_copy(copy, "ddpg_per", tmp_path / "run", toy("ddpg_per", "Count-v0"))
    replay = checkpoint(tmp_path / "run")["replay"]
    assert replay["data/cost"].tolist() == (10 * replay["data/obs"][:, 0]).tolist() and replay["data/cost"].any()


@pytest.mark.parametrize("name", RESUMING)
def test_state_of_ones_own_is_saved_and_restored(name, tmp_path):
    state = (
        "        mine = {'best': np.float32(0), 'visits': np.zeros(2), 'by_state': {np.int64(1): [np.float64(2)]}}\n"
    )
    change = "            mine['visits'] += 1\n            mine['best'] += np.float32(0.5)\n"
    loop = "        while run.steps < run.total:\n"
    copy = edited(
        name,
        tmp_path,
        (
            "        run = Run(policy, env_fn, on_eval, rng, ",
            f"{state}        run = Run(policy, env_fn, on_eval, rng, {{'mine': mine}} | ",
        ),
        (loop, loop + change),
    )
    train_copy(copy, name, tmp_path / "run")
    copy.train(copy.Args(run_dir=tmp_path / "run", resume=True, total_timesteps=400))
    mine = checkpoint(tmp_path / "run")["mine"]
    rounds = 200 if "ppo" in name else 400
    assert (mine["best"], mine["visits"].tolist(), mine["by_state"]) == (rounds / 2, [rounds] * 2, {1: [2]})


def test_state_that_would_never_load_is_refused_before_the_run(tmp_path):
    copy = edited("dqn_per", tmp_path, ('parts = {"target"', 'parts = {"mine": {"path": Path()}, "target"'))
    with pytest.raises(copy.Refusal, match="cannot hold a PosixPath"):
        train_copy(copy, "dqn_per", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", SINGLE)
def test_a_copy_starts_from_a_run_of_its_original(name, tmp_path):
    train(name, tmp_path / "first", short(name))
    copy = edited(
        name, tmp_path, ("    seed: Whole = 1", "    bonus: float = 0.0  # one more flag\n    seed: Whole = 1")
    )
    train_copy(
        copy,
        name,
        tmp_path / "second",
        f"--init-from {tmp_path}/first --total-timesteps 2 --eval-episodes 0" + " --lr 1e-300" * (name == "tabular_q"),
    )
    torch.testing.assert_close(*(learned_weights(tmp_path / run) for run in ("first", "second")))


@pytest.mark.parametrize(
    ("name", "edit"),
    [("cem", ("output.argmax()", "output.argmin()")), ("dqn_per", ("-np.inf).argmax()", "-np.inf).argmin()"))],
)
def test_play_says_when_an_edited_copy_does_not_repeat_the_run(name, edit, tmp_path, capsys):
    train_copy(edited(name, tmp_path), name, tmp_path / "run", "--eval-episodes 9")
    edited(name, tmp_path, edit)
    for path, warned in {tmp_path / "mine.py": True, tmp_path / "run" / "mine.py": False}.items():
        play.play(play.Args(tmp_path / "run", path, "toy_envs:Cue-v0"))
        assert (f"the run's own copy is {tmp_path / 'run' / 'mine.py'}" in capsys.readouterr().err) == warned
