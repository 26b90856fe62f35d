"""Distributions, normalisers and the way from a sampled action to the env."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import ppo, toy, trpo
from numpy.testing import assert_allclose
from scipy import stats
from torch import distributions
from torch.testing import assert_close


def test_gaussian_against_torch():
    torch.manual_seed(0)
    old, new = (trpo.Gaussian(torch.randn(9, 3), torch.randn(3)) for _ in range(2))
    p, q = (distributions.Independent(distributions.Normal(d.mean, d.log_std.exp()), 1) for d in (old, new))
    actions = torch.randn(9, 3)
    assert_close(old.log_prob(actions), p.log_prob(actions))
    assert_close(old.entropy(), p.entropy().mean())
    assert_close(old.mode(), p.mode)
    assert_close(trpo.mean_kl(old, new), distributions.kl_divergence(p, q).mean())


def test_categorical_against_torch():
    torch.manual_seed(0)
    p, q = (distributions.Categorical(logits=torch.randn(9, 4)) for _ in range(2))
    old, new = trpo.Categorical(p.logits[:, None]), trpo.Categorical(q.logits[:, None])
    actions = torch.randint(4, (9,))
    assert_close(old.log_prob(actions[:, None]), p.log_prob(actions))
    assert_close(old.entropy(), p.entropy().mean())
    assert_close(old.mode(), p.mode[:, None])
    assert_close(trpo.mean_kl(old, new), distributions.kl_divergence(p, q).mean())


def test_samples_follow_their_distribution():
    torch.manual_seed(0)
    odds = torch.tensor([0.1, 0.6, 0.3])
    assert_allclose(trpo.Categorical(odds.log().expand(40_000, 3)).sample().bincount() / 40_000, odds, atol=0.01)
    samples = trpo.Gaussian(torch.tensor([1.0, -2.0]).expand(40_000, 2), torch.tensor([0.5, 2.0]).log()).sample()
    assert_allclose(samples.mean(0), [1, -2], atol=0.03)
    assert_allclose(samples.std(0), [0.5, 2], atol=0.03)


def test_running_moments_against_numpy():
    values = np.random.default_rng(0).normal([0, 1000, -5], [1, 0.01, 30], (200, 3))
    moments = ppo.RunningMoments(3)
    moments.centre_on_first(values[:5])
    for end, part in zip([1, 8, 150, 200], np.split(values, [1, 8, 150]), strict=True):
        moments.update(part)
        moments.centre_on_first(part)
        assert_allclose(moments.mean, values[:end].mean(0))
        assert_allclose(moments.std, values[:end].std(0), atol=1e-4, rtol=0)


def test_actions_are_rescaled_then_clipped():
    space = Box(np.float32([-50, -np.inf, 5, -np.inf]), np.float32([20, np.inf, np.inf, -3]))
    actor = ppo.GaussianActor(1, space, 8, 0, 1)
    sampled = torch.tensor([[0.0] * 4, [1.0] * 4, [-9.0] * 4])
    assert_allclose(actor.in_env_units(sampled), [[-15, 0, 5, -3], [20, 1, 6, -3], [-50, -9, 5, -12]])


def test_initial_policy_is_nearly_indifferent(script):
    agent = script.make_agent(script.Args(**toy(script)))
    outputs = agent.actor.network(torch.randn(100, 2))
    assert 0 < outputs.abs().max() < 0.05
    weight = agent.actor.network[2].weight
    assert_close(weight @ weight.T, script.Args.init_gain**2 * torch.eye(len(weight)))


def test_init_gain_scales_every_hidden_layer(script):
    agent = script.make_agent(script.Args(**toy(script), init_gain=0.3))
    for network in agent.actor.network, getattr(agent, "critic", agent.actor.network):
        for layer in network[0], network[2]:
            assert_allclose(torch.linalg.svdvals(layer.weight.detach()), 0.3, rtol=1e-5)


def test_a_state_dependent_sigma_against_torch():
    torch.manual_seed(0)
    old, new = (trpo.Gaussian(torch.randn(9, 3), torch.randn(9, 3)) for _ in range(2))
    p, q = (distributions.Independent(distributions.Normal(d.mean, d.log_std.exp()), 1) for d in (old, new))
    assert_close(old.log_prob(new.mean), p.log_prob(new.mean))
    assert_close(old.entropy(), p.entropy().mean())
    assert_close(trpo.mean_kl(old, new), distributions.kl_divergence(p, q).mean())


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_normalised_values_do_not_depend_on_their_unit(unit):
    values = np.random.default_rng(0).normal([0, 50, 3, 0], [1, 0.01, 0, 0], (100, 4))  # the last two are constant
    agent = ppo.make_agent(ppo.Args(env_id="CartPole-v1"))
    agent.observation_moments.update(unit * values)
    expected = np.pad(stats.zscore(values[:, :2]), [(0, 0), (0, 2)])
    assert_allclose(agent.normalize(unit * values), expected, atol=1e-4)


@pytest.mark.parametrize(("shape", "std"), [((1,), 1.0), ((4,), 0.5), ((9,), 1 / 3), ((5, 5), 0.2)])
def test_more_joints_start_with_less_noise(shape, std):
    assert_allclose(ppo.GaussianActor(2, Box(-3, 3, shape), 8, None, 1).log_std.exp().detach(), std, rtol=1e-6)
    assert_allclose(ppo.GaussianActor(2, Box(-3, 3, shape), 8, 0.0, 1).log_std.detach(), 0)


def test_layer_norm_makes_a_network_ignore_the_scale_of_its_first_layer():
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    for layer_norm in False, True:
        network = ppo.mlp(3, 16, 1, last_gain=1, layer_norm=layer_norm)
        assert_close(network(10 * inputs), network(inputs) * (1 if layer_norm else 10), atol=1e-2, rtol=1e-2)
