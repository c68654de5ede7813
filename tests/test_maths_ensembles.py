"""The pure functions of bootstrapped_dqn.py and ensemble_ddpg.py, on values worked out independently."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import tensor

from algos import bootstrapped_dqn as boot
from algos import ensemble_ddpg as ensemble


def zeroed(net):
    for parameter in net.parameters():
        parameter.data.zero_()
    return net


def rows_of(**given):
    ones = torch.ones(2)
    return {
        "obs": torch.eye(2),
        "next_obs": torch.eye(2),
        "reward": ones,
        "discount": ones / 2,
        "weights": ones,
    } | given


def test_batched_heads_are_separate_mlps():
    heads, x = boot.Heads(3, [4, 5, 2], layer_norm=False), torch.randn(3, 7, 4)
    (w1, w2), (b1, b2) = heads.weights, heads.biases
    for k in range(3):
        torch.testing.assert_close(heads(x)[k], (x[k] @ w1[k] + b1[k]).relu() @ w2[k] + b2[k])
        torch.testing.assert_close(heads(x[k])[k], heads(x)[k])


def test_each_head_has_its_own_double_target():
    choosing, valuing = tensor([[[1.0, 0]], [[0, 1]]]), tensor([[[10.0, 20]], [[30, 40]]])
    assert boot.td_target(tensor([1.0]), tensor([0.5]), choosing, valuing).tolist() == [[6], [21]]


def test_a_mask_hides_a_row_from_a_head_and_from_its_priority():
    args = boot.Args(hidden=(), head_hidden=(), num_heads=2, prior_scale=0, loss="mse")
    q = zeroed(boot.Ensemble(args, gym.make("toy_envs:Cue-v0")))
    target_q = copy.deepcopy(q)
    q.heads.biases[0].data[:, 0, 0] = tensor([3.0, 5])  # y is 1, so the heads' errors are 2 and 4
    mask = tensor([[True, True], [True, False]])
    losses, errors = boot.ensemble_loss(q, target_q, rows_of(action=tensor([0, 0]), mask=mask), args)
    assert losses["loss/critic"].item() == (4 + 4) / 2 + (16 + 0) / 2 and errors.tolist() == [3, 2]


def test_the_trunk_gets_one_kth_of_the_gradient():
    q = boot.Ensemble(boot.Args(num_heads=4, prior_scale=0), gym.make("toy_envs:Cue-v0"))
    parameters = [q.trunk.layers[1].weight, q.heads.weights[0]]
    scaled = torch.autograd.grad(q(torch.eye(2))[0].sum(), parameters)
    plain = torch.autograd.grad(q.heads(q.trunk(torch.eye(2))).sum(), parameters)
    torch.testing.assert_close(scaled, (plain[0] / 4, plain[1]))


def test_the_prior_is_added_and_never_trained():
    q = boot.Ensemble(boot.Args(prior_scale=2), gym.make("toy_envs:Cue-v0"))
    zeroed(q.heads)
    torch.testing.assert_close(q(torch.eye(2))[0], 2 * q.prior(torch.eye(2)))
    assert not any(parameter.requires_grad for parameter in q.prior.parameters())


def test_the_model_aims_at_the_next_latent_state():
    args = boot.Args(hidden=(), head_hidden=(), num_heads=1, model_coef=0.5)  # with no trunk, z is the observation
    q = zeroed(boot.Ensemble(args, gym.make("toy_envs:Cue-v0")))
    q.model.weights[0].data[0, 3, 0] = 1  # it predicts [1, 0] after action 1, and otherwise [0, 0]
    rows = rows_of(action=tensor([1, 0]), mask=torch.ones(2, 1, dtype=bool), next_obs=tensor([[1.0, 0], [0, 2]]))
    assert boot.ensemble_loss(q, q, rows, args)[0]["loss/model"].item() == 0.5 * (0 + 4 / 2) / 2


def test_the_vote_counts_heads_and_not_values():
    values = tensor([[1.0, 0], [1, 0], [0, 100]])[:, None]
    assert boot.vote(values).argmax() == 0 and boot.vote(values[1:]).argmax() == 1
    assert boot.disagreement(lambda _: (values, None), None)["heads/disagreement"] == pytest.approx(1 / 3)


def linear_ensemble():
    """Q_0 = 1 + a and Q_1 = 5 - 3a; the actors' outputs before the tanh are 0."""
    args = ensemble.Args(hidden=(), head_hidden=(), num_heads=2, loss="mse")
    nets = zeroed(ensemble.Networks(args, gym.make("toy_envs:Cue-v0", actions="box")))
    nets.critics.weights[0].data[:, -1, 0], nets.critics.biases[0].data[:, 0, 0] = tensor([1.0, -3]), tensor([1.0, 5])
    return args, nets


def test_each_critic_has_its_own_target():
    args, nets = linear_ensemble()
    loss, errors, _ = ensemble.critic_loss(nets, nets, rows_of(action=tensor([[0.0], [1]])), 1.0, args)
    # y is 1.5 and 3.5. Q_0 is 1 and 2 for the two rows, and Q_1 is 5 and 2.
    assert errors.tolist() == [1, 1] and loss.item() == 0.25 + 2.25


def test_each_actor_climbs_its_own_critic():
    _, nets = linear_ensemble()
    ensemble.descend(
        torch.optim.SGD(nets.actors.parameters(), 0.1), ensemble.actor_loss(nets, torch.zeros(3, 2), 0), 0.1, 0
    )
    assert nets.actors.biases[0].flatten().tolist() == pytest.approx([0.1, -0.3])


def test_evaluation_takes_the_proposal_that_the_critics_like_on_average():
    _, nets = linear_ensemble()  # the mean of Q is 3 - a
    nets.actors.biases[0].data[:, 0, 0] = tensor([0.5, -0.2]).atanh()
    chosen = [ensemble.mu(nets, np.zeros(2, np.float32), head, "cpu").item() for head in (0, 1)]
    chosen.append(ensemble.best_proposal(nets, torch.zeros(1, 2)).item())
    assert chosen == pytest.approx([0.5, -0.2, -0.2])
