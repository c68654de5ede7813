"""The networks are ordinary modules, so what people do to a copy takes effect."""

import gymnasium as gym
import pytest
import torch
from helpers import REPLAYING, SINGLE, WITH_NETWORK, checkpoint, script, short, train
from torch import nn

from algos import ddpg_per, dqn_per


def test_a_replaced_head_a_hook_and_functional_call_take_effect():
    nets, x = ddpg_per.Networks(ddpg_per.Args(hidden=(4,)), gym.make("Pendulum-v1")), torch.ones(1, 3)
    nets.actor.layers[-1] = head = nn.Linear(4, 2)
    assert nets.actor(x).shape == (1, 2) and any(weight is head.weight for weight in nets.online)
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
    assert (
        script(name).evaluate(
            script(name).load_policy(tmp_path), script(name).make_env(script(name).load_args(tmp_path)), 2
        )
        == result["eval_returns"]
    )
    if name in REPLAYING:  # a target network follows the statistics too
        saved = checkpoint(tmp_path)
        targets = saved.get("target") or {key: x for key, x in saved["model"].items() if "target" in key}
        assert all(x.any() for key, x in targets.items() if "running_mean" in key and "prior" not in key)


def test_bfloat16_spares_a_layer_that_has_been_replaced():
    q = dqn_per.QNetwork(args := dqn_per.Args(hidden=(4, 4, 4), precision="bf16"), gym.make("CartPole-v1"))
    q.net.layers[1] = nn.Identity()
    kinds = [type(layer) for layer in dqn_per.place(q, args).net.layers]
    assert kinds == [nn.Linear, nn.Identity, dqn_per.Bf16Linear, nn.Linear]
