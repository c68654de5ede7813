"""The pure functions of sac_per.py, against torch.distributions and arithmetic."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import tensor
from torch.distributions import Independent, Normal, TanhTransform, TransformedDistribution

from algos import sac_per as sac


def test_the_log_probability_is_that_of_a_squashed_gaussian():
    torch.manual_seed(0)
    output, noise = torch.randn(50, 12, dtype=torch.float64) / 2, torch.randn(50, 6, dtype=torch.float64)
    action, log_prob = sac.squashed_gaussian(output, noise)
    gaussian = Normal(output[:, :6], (-5 + 7 * (output[:, 6:].tanh() + 1) / 2).exp())
    torch.testing.assert_close(
        log_prob, Independent(TransformedDistribution(gaussian, TanhTransform()), 1).log_prob(action)
    )
    assert log_prob.shape == (50,)


@pytest.mark.parametrize(("raw", "log_std"), [(-1e6, -5), (1e6, 2)])
def test_the_log_std_is_bounded(raw, log_std):
    action, _ = sac.squashed_gaussian(tensor([[0.0, raw]]), tensor([[0.1]]))
    assert action.item() == pytest.approx(math.tanh(0.1 * math.exp(log_std)))


def test_a_saturated_action_has_a_finite_log_probability_and_gradient():
    output = tensor([[50.0, 0]], requires_grad=True)
    sac.squashed_gaussian(output, torch.zeros(1, 1))[1].backward()
    assert output.grad[0].tolist() == pytest.approx([2, -3.5])


def test_the_target_takes_the_lower_critic_and_pays_for_entropy():
    target = sac.td_target(torch.ones(2), tensor([0.5, 0]), tensor([[10.0, 3], [8, 3]]), tensor([-4.0, 1]), tensor(0.5))
    assert target.tolist() == [1 + 0.5 * (8 + 2), 1]


def test_the_actor_climbs_the_lower_critic_through_its_action():
    nets = sac.Networks(sac.Args(hidden=(), temperature=0.5), gym.make("toy_envs:Cue-v0", actions="box"))
    for parameter in [*nets.actor.parameters(), *nets.critics.parameters()]:
        parameter.data.zero_()
    for critic, slope, bias in zip(nets.critics, [7, 2], [5, 1], strict=True):
        critic.layers[0].weight.data[0, -1], critic.layers[0].bias.data[0] = slope, bias
    loss, entropy = sac.actor_loss(nets, torch.zeros(3, 2), torch.zeros(3, 1))
    log_prob = 1.5 - math.log(2 * math.pi) / 2  # at the mean, with a std of e^-1.5
    assert (loss.item(), entropy.item()) == pytest.approx((0.5 * log_prob - 1, -log_prob))
    loss.backward()
    assert nets.actor.layers[0].bias.grad.tolist() == pytest.approx([-2, 0.5 * -3.5])
    assert nets.log_temperature.grad is None


@pytest.mark.parametrize(("entropy", "expected"), [(-3.0, 0.2), (0.0, -0.1)])
def test_the_temperature_rises_when_entropy_is_short(entropy, expected):
    log_temperature = torch.zeros((), requires_grad=True)
    sac.descend(
        torch.optim.SGD([log_temperature], 0.1), sac.temperature_loss(log_temperature, tensor(entropy), -1), 0.1, 0
    )
    assert log_temperature.item() == pytest.approx(expected)


def test_images_are_picked_out_of_any_depth():
    space = Dict(a=Tuple([Discrete(2), Box(0, 255, (4, 5, 3), np.uint8)]), b=Box(0, 9, (1,)))
    arrays = sac.to_arrays(space, {"b": [7.0], "a": (1, np.full((4, 5, 3), 200))})
    assert arrays["vector"].tolist() == [0, 1, 7]
    assert (arrays["image0"].shape, arrays["image0"].dtype) == ((3, 4, 5), np.uint8)
    assert sac.Encoder(space, 10).size == 13
