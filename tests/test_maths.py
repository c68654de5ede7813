"""The scripts' pure functions, on values worked out by hand."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from torch import tensor

from algos import a2c, cem, ddpg_per, dqn_per, dqn_per_atari, ppo, reinforce, tabular_q


def column(*values):
    return np.array(values)[:, None]


def cue(actions):
    return gym.make("toy_envs:Cue-v0", actions=actions)


def test_the_ddpg_target_takes_the_lower_critic():
    next_values = tensor([[10.0, 4, 7], [12, 2, 7]])
    assert ddpg_per.td_target(torch.ones(3), tensor([0.5, 0.25, 0]), next_values).tolist() == [6, 1.5, 1]


def test_weights_apply_row_by_row():
    values = tensor([1, math.sqrt(3)])
    assert ddpg_per.td_loss(values, torch.zeros(2), tensor([1, 0.5]), "mse", 1).item() == pytest.approx(1.25)
    assert ddpg_per.td_loss(values.expand(2, 2), torch.zeros(2), tensor([1, 0.5]), "mse", 1).tolist() == pytest.approx(
        [1.25] * 2
    )


def test_huber_turns_linear_at_its_threshold():
    assert ddpg_per.td_loss(tensor([1.0, -5]), torch.zeros(2), torch.ones(2), "huber", 2).item() == (0.5 + 8) / 2


def linear_networks(args):
    """Q_i(s, a) = bias_i + a, with biases 1 and 5; the targets have 10 and 20; the actors give 0."""
    nets = ddpg_per.Networks(2, 1, args)
    with torch.no_grad():
        for parameter in nets.parameters():
            parameter.zero_()
        for critic, bias in zip([*nets.critics, *nets.target_critics], [1, 5, 10, 20], strict=True):
            critic.layers[0].weight[0, -1], critic.layers[0].bias[0] = 1, bias
    return nets


def test_the_critic_loss_smooths_the_target_and_reports_the_worse_error():
    args = ddpg_per.Args(hidden=(), loss="mse", target_noise=0.2, target_noise_clip=0.5, precision="fp32")
    rows = {"obs": torch.zeros(2, 2), "next_obs": torch.zeros(2, 2), "action": torch.zeros(2, 1)}
    rows |= {"reward": tensor([1.0, -5]), "discount": tensor([0.5, 0.5]), "weights": tensor([1, 0.5])}
    loss, errors = ddpg_per.critic_loss(linear_networks(args), rows | {"noise": tensor([[1.0], [-9]])}, 1.0, args)
    # y = 1 + (10 + 0.2) / 2 = 6.1, and -5 + (10 - 0.5) / 2 = -0.25
    assert errors.tolist() == pytest.approx([5.1, 5.25])
    assert loss.item() == pytest.approx((5.1**2 + 1.1**2 + 0.5 * (1.25**2 + 5.25**2)) / 2)


def test_the_actor_climbs_q_and_leaves_the_critics_alone():
    nets = linear_networks(ddpg_per.Args(hidden=(), precision="fp32"))
    loss = ddpg_per.actor_loss(nets, torch.zeros(3, 2), 0.1)
    assert ddpg_per.descend(torch.optim.SGD(nets.actor.parameters(), 0.1), loss, 0.1, 0) == -1
    assert nets.actor(torch.zeros(2)).item() == pytest.approx(0.1)
    assert all(parameter.grad is None for parameter in nets.critics.parameters())


@pytest.mark.parametrize(("output", "weight", "penalty"), [(1.5, 0.1, 0), (-3.5, 0.1, 0.4), (3.5, 0, 0)])
def test_only_a_saturated_actor_is_penalised(output, weight, penalty):
    nets = linear_networks(ddpg_per.Args(hidden=()))
    nets.actor.layers[0].bias.data[:] = output
    loss = ddpg_per.actor_loss(nets, torch.zeros(3, 2), weight)
    assert loss.item() == pytest.approx(penalty - 1 - math.tanh(output), abs=1e-6)


def test_a_soft_update_moves_every_target():
    nets = linear_networks(ddpg_per.Args(hidden=(), average_actor=False))
    targets = ddpg_per.weights_of(nets.target_actor, nets.target_critics)
    ddpg_per.soft_update(targets, ddpg_per.weights_of(nets.actor, nets.critics), 0.25)
    assert [critic.layers[0].bias.item() for critic in nets.target_critics] == [7.75, 16.25]
    assert 2 * len(targets) == len(list(nets.parameters()))


@pytest.mark.parametrize(("limit", "expected"), [(0, [-3, -4]), (10, [-3, -4]), (1, [-0.6, -0.8])])
def test_gradients_are_clipped_by_their_joint_norm(limit, expected):
    weights = [torch.zeros((), requires_grad=True) for _ in range(2)]
    ddpg_per.descend(torch.optim.SGD(weights, 1.0), 3 * weights[0] + 4 * weights[1], 1.0, limit)
    assert [weight.item() for weight in weights] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("theta", [0.15, 1.0])
def test_noise_has_the_spread_and_memory_of_its_formula(theta):
    rng, noise = np.random.default_rng(0), np.zeros((20_000, 2))
    args = ddpg_per.Args(noise="ou" if theta < 1 else "gaussian")
    for _ in range(50):
        last, noise = noise, ddpg_per.next_noise(noise, False, args, rng)
    assert noise.std() == pytest.approx(0.2 / math.sqrt(1 - (1 - theta) ** 2), rel=0.02)
    assert np.corrcoef(last[:, 0], noise[:, 0])[0, 1] == pytest.approx(1 - theta, abs=0.03)
    assert np.corrcoef(*noise.T)[0, 1] == pytest.approx(0, abs=0.03)


def test_bfloat16_is_for_hidden_layers_in_updates_only():
    torch.manual_seed(0)
    net, x = ddpg_per.FeedForward(4, 1, True, ddpg_per.Args(hidden=(32, 32), precision="bf16")), torch.randn(8, 4)
    net.layers[-1].bias.data += 300
    with torch.inference_mode():
        single = net(x[0])
    rounded = net(x)
    net.layers[1].__class__ = torch.nn.Linear
    assert rounded.dtype == torch.float32 and 0 < (rounded - net(x)).abs().max() < 0.05
    assert torch.equal(single, net(x[0]))


def test_bfloat16_does_not_round_the_inputs():
    net = ddpg_per.FeedForward(1, 1, False, ddpg_per.Args(hidden=(1, 1), precision="bf16"))
    for layer, bias in zip(net.layers, [-1000, 0, 0], strict=True):
        layer.weight.data[:], layer.bias.data[:] = 1, bias
    assert net(tensor([[1001.0]])).item() == 1


@pytest.mark.parametrize("module", [ddpg_per, ppo, reinforce])
def test_a_lopsided_box_is_scaled_by_dimension(module):
    box = Box(np.float32([0, -5]), np.float32([10, 1]))
    actions = [module.to_env_action(box, np.float32(a)).tolist() for a in ([0, 0], [0.5, 0.5], [-1, 7])]
    assert actions == [[5, -2], [7.5, -0.5], [0, 1]]


def test_a_box_without_bounds_is_shifted_into_reach_but_not_scaled():
    box = Box(np.float32([-np.inf, 100, -np.inf]), np.float32([np.inf, np.inf, -7]))
    assert reinforce.to_env_action(box, np.float32([5, 2, 1])).tolist() == [5, 102, -7]


def test_joint_actions_cover_a_multidiscrete_space_once():
    space = MultiDiscrete([2, 3], start=[5, -1])
    actions = [dqn_per.to_env_action(space, i).tolist() for i in range(6)]
    assert actions == [[5, -1], [5, 0], [5, 1], [6, -1], [6, 0], [6, 1]]


def test_the_dueling_mean_is_over_actions():
    assert dqn_per.dueling_q(torch.zeros(2, 1), tensor([[1.0, 3], [10, 30]])).tolist() == [[-1, 1], [-10, 10]]


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.5 * 10), (False, 1 + 0.5 * 20)])
def test_double_dqn_chooses_with_one_network_and_values_with_the_other(double, target):
    rows = {"obs": None, "next_obs": None, "action": tensor([1]), "weights": tensor([0.5])}
    rows |= {"reward": tensor([1.0]), "discount": tensor([0.5]), "next_mask": tensor(True)}
    args = dqn_per.Args(double=double, loss="mse")
    loss, errors = dqn_per.q_loss(lambda _: tensor([[3.0, 2]]), lambda _: tensor([[10.0, 20]]), rows, args)
    assert (loss.item(), errors.tolist()) == (0.5 * (2 - target) ** 2, [2 - target])


@pytest.mark.parametrize(("epsilon", "shares"), [(0, [0, 0.5, 0.5, 0]), (0.4, [0.1, 0.4, 0.4, 0.1])])
def test_ties_are_broken_at_random(epsilon, shares):
    rng = np.random.default_rng(0)
    actions = [tabular_q.epsilon_greedy(np.array([0, 1, 1, 0]), epsilon, rng) for _ in range(4000)]
    assert np.bincount(actions, minlength=4) / 4000 == pytest.approx(shares, abs=0.03)


def test_states_are_numbered_once_each():
    states, number = tabular_q.number_states(Tuple([Discrete(2, start=5), Discrete(3)]), tabular_q.Args())
    assert states == 6 and [number((a, b)) for a in (5, 6) for b in range(3)] == list(range(6))


@pytest.mark.parametrize(
    ("limits", "expected"), [({}, [0, 1, 2, 2, 3]), ({"obs_low": (0,), "obs_high": (1,)}, [0, 0, 1, 3, 3])]
)
def test_bins_of_an_unbounded_box(limits, expected):
    _, number = tabular_q.number_states(Box(-np.inf, np.inf, (1,)), tabular_q.Args(bins=4, **limits))
    assert [number(np.array([x])) for x in (-99, -1, 0.3, 1, 99)] == expected


def test_a_small_integer_box_has_a_state_for_each_value():
    states, number = tabular_q.number_states(Box(-1, 8, (2,), np.int8), tabular_q.Args())
    assert states == 100 and [number(np.array([a, b])) for a in range(-1, 9) for b in range(-1, 9)] == list(range(100))


def test_rewards_to_go():
    assert reinforce.rewards_to_go([1, 2, 4], 0.5) == [3, 4, 4]


def test_the_policy_gradient_of_a_coin():
    logits = torch.zeros(2, requires_grad=True)
    loss = reinforce.policy_loss(torch.distributions.Categorical(logits=logits), tensor([0]), tensor([2.0]), 0.1)
    loss.backward()
    assert loss.item() == pytest.approx(1.9 * math.log(2)) and logits.grad.tolist() == pytest.approx([-1, 1])


def test_standardising_one_value_gives_zero():
    assert reinforce.standardize(tensor([5.0])).tolist() == [0]
    assert reinforce.standardize(tensor([1.0, 5])).tolist() == [-1, 1]


def test_there_is_one_log_probability_per_sample():
    pi = reinforce.Actor(cue("matrix"), (8,))(torch.zeros(5, 2))
    at_the_mean = 4 * (0.5 - math.log(2 * math.pi) / 2)  # four dimensions, each with a log std of -0.5
    assert pi.log_prob(torch.zeros(5, 4)).tolist() == pytest.approx([at_the_mean] * 5)


def test_the_gaussian_of_ppo_matches_torch_distributions():
    actor, obs = ppo.Actor(cue("matrix"), ()), np.zeros((5000, 2), np.float32)
    actor.net[0].bias.data, actor.log_std.data = tensor([0.0, 1, 2, 3]), tensor([-1.0, 0, 0.5, -2])
    reference = torch.distributions.Normal(tensor([0.0, 1, 2, 3]), tensor([-1.0, 0, 0.5, -2]).exp())
    pi, action = actor(tensor(obs), None), tensor(ppo.act(actor, obs, np.ones(1), "cpu", np.random.default_rng(0)))
    torch.testing.assert_close(actor.log_prob(pi, action), reference.log_prob(action).sum(-1))
    torch.testing.assert_close(actor.mean_entropy(pi), reference.entropy().sum())
    torch.testing.assert_close((action.mean(0), action.std(0)), (reference.mean, reference.stddev), atol=0.06, rtol=0)


def test_each_part_of_a_multidiscrete_action_has_its_own_softmax():
    actor, obs = ppo.Actor(cue("multi"), ()), np.zeros((5000, 2), np.float32)
    actor.net[0].bias.data = tensor([1.0, 3, 99, 2, 1, 1]).log()  # the first part has no third choice
    legal = ppo.legal_actions(cue("multi").action_space, None)
    pi, action = actor(tensor(obs), tensor(legal)), ppo.act(actor, obs, legal, "cpu", np.random.default_rng(0))
    shares = [*np.bincount(action[:, 0]) / 5000, *np.bincount(action[:, 1]) / 5000]
    assert shares == pytest.approx(expected := [0.25, 0.75, 0.5, 0.25, 0.25], abs=0.02)
    assert actor.log_prob(pi[:1], tensor([[1, 0]])).item() == pytest.approx(math.log(0.75 * 0.5))
    assert actor.mean_entropy(pi).item() == pytest.approx(-sum(p * math.log(p) for p in expected))


# Four steps: an episode cut off at the second, one that terminates at once, and one left unfinished.
REWARD, NEXT_VALUE = column(1.0, 1, 100, 2), column(4.0, 10, 50, 8)
TERMINATED, TRUNCATED = column(False, False, True, False), column(False, True, False, False)


def test_n_step_returns_bootstrap_a_time_limit_and_stop_there():
    assert a2c.n_step_returns(REWARD, NEXT_VALUE, TERMINATED, TRUNCATED, 0.5).ravel().tolist() == [4, 6, 100, 6]


@pytest.mark.parametrize(
    ("ratio", "advantage", "objective", "slope"),
    [(1.5, 2, 2.4, 0), (0.5, 2, 1, 2), (1.5, -2, -3, -2), (0.5, -2, -1.6, 0), (1.1, 2, 2.2, 2)],
)
def test_the_clipped_objective(ratio, advantage, objective, slope):
    ratio = tensor([ratio], requires_grad=True)
    value = ppo.clipped_objective(ratio, tensor([advantage]), 0.2)
    value.backward()
    assert (value.item(), ratio.grad.item()) == pytest.approx((objective, slope))


def test_cem_refits_to_the_elite():
    mean, std = cem.refit(column(100.0, 1, -100, 7), [0, 9, 1, 8], elite_fraction=0.5, extra_std=4)
    assert (mean.item(), std.item()) == (4, 5)


def test_gae_bootstraps_a_time_limit_and_stops_there():
    """The critic is the identity, so an observation is its own value."""
    obs, next_obs = (np.float32(x)[..., None] for x in (column(2, 4, 30, 1), NEXT_VALUE))
    blank = np.zeros((4, 1, 1), np.float32)
    rollout = list(zip(obs, blank, blank, next_obs, REWARD, TERMINATED, TERMINATED | TRUNCATED, strict=True))
    actor = ppo.Actor(gym.make("toy_envs:Count-v0", actions="box"), ())
    args = ppo.Args(gamma=0.5, gae_lambda=0.5, normalize_rewards=False)
    *_, value, returns = ppo.to_samples(rollout, actor, torch.nn.Identity(), ppo.Scales(), args)
    assert (returns - value).tolist() == [1 + 0.25 * 2, 2, 70, 5]


def test_ppo_diagnostics():
    actor = ppo.Actor(cue("discrete"), ())  # which gives each action a half
    samples = [torch.zeros(2, 2), tensor(True), tensor([[0], [1]]), tensor([0.25, 0.5]).log(), None]
    found = ppo.diagnostics(actor, [*samples, tensor([1.0, 3]), tensor([0.0, 4])], 0.2)
    assert list(found.values()) == pytest.approx([(1 - math.log(2)) / 2, 0.5, 0.75, math.log(2)])


def test_a_schedule_stops_at_its_end():
    assert [ppo.linear(1, 0.2, step / 100) for step in (0, 50, 100, 999)] == pytest.approx([1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(("action", "value", "lost"), [(0, 3, 0), (1, 2.5, 0.6 * 0.5), (2, -4, 0.6 * 1)])
def test_advantage_learning_lowers_a_target_by_a_share_of_its_capped_gap(action, value, lost):
    rows = dict.fromkeys(["obs", "obs.vector", "next_obs", "next_obs.vector"])
    rows |= {"action": tensor([action]), "weights": tensor([1.0]), "reward": tensor([1.0]), "discount": tensor([0.5])}
    online = tensor([[3.0, 2.5, -4]], requires_grad=True)
    args = dqn_per_atari.Args(widen_gaps=0.6, loss="mse")
    loss, errors = dqn_per_atari.q_loss(lambda *_: online, lambda *_: tensor([[10.0, 20, 30]]), rows, args)
    assert errors.item() == pytest.approx(error := value - (1 + 0.5 * 10 - lost))
    loss.backward()
    assert online.grad[0].tolist() == pytest.approx([2 * error * (each == action) for each in range(3)])
