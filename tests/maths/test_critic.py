"""What keeps the critic up with the actor: centring, its pass before the advantages, and refocusing."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    WITH_CRITIC,
    batch_of,
    brief,
    checkpoint,
    edited_mlp,
    first_rollout,
    hybrid,
    name_of,
    ppo,
    tiny,
    toy,
    train,
    trap,
    trpo,
)
from numpy.testing import assert_allclose
from torch.testing import assert_close

with_critic = pytest.mark.parametrize("script", WITH_CRITIC, ids=name_of)
PENDULUM = {"env_id": "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 7}'}


def trained_agent(script, **settings):
    args = script.Args(**tiny(script, **settings))
    script.train(args)
    return args, script.load_agent("run")


@pytest.mark.parametrize("seed", range(5))
def test_centring_is_a_constant_added_to_the_values_so_a_termination_forfeits_it(seed):
    rng = np.random.default_rng(seed)
    rewards, values = 50 + rng.normal(size=(12, 3)), rng.normal(size=(13, 3))
    terminated, real = rng.random((12, 3)) < 0.2, rng.random((12, 3)) < 0.9

    def errors(level):
        return rewards + np.where(terminated, 0, 0.9 * (values[1:] + level)) - (values[:-1] + level)

    level = errors(0)[real].mean() / (errors(0) - errors(1))[real].mean()
    assert errors(level)[real].mean() == pytest.approx(0, abs=1e-9)
    assert_allclose(ppo.centred(errors(0), terminated, real, ppo.Args(gamma=0.9)), errors(level), atol=1e-5)


def test_with_no_discount_and_no_termination_centring_takes_away_the_mean():
    deltas, never = np.array([[1.0], [5.0]]), np.zeros((2, 1), bool)
    assert_allclose(ppo.centred(deltas, never, ~never, ppo.Args(gamma=1)), [[-2], [2]])


@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
@pytest.mark.parametrize(("factor", "shift"), [(1, 100), (1e-4, 0), (1e6, -1e8)])
def test_a_batch_is_the_same_whatever_the_rewards_unit_and_zero(script, factor, shift):
    args = script.Args(**tiny(script, **PENDULUM))
    agent = script.make_agent(args)
    rollout = first_rollout(script, agent, args)
    expected = batch_of(script, copy.deepcopy(agent), rollout, args)
    rollout.rewards = (factor * rollout.rewards + shift) * rollout.real
    assert_close(batch_of(script, agent, rollout, args), expected, atol=1e-4, rtol=1e-4)


@with_critic
@pytest.mark.parametrize(("wage", "length"), [(1, 10), (-1, 1), (100, 10), (-100, 1)])
def test_staying_is_learned_if_it_pays_and_leaving_if_it_costs(script, wage, length):
    """Less their mean, every step of these tasks pays the same: 0."""
    assert train(script, **trap("Shift", wage=wage), **brief(script, gamma=0.99))["eval_length_mean"] == length


@with_critic
@pytest.mark.parametrize("critic_first", [True, False])
def test_the_critic_alone_takes_a_pass_before_the_advantages(script, critic_first, monkeypatch):
    make_batch, seen = script.make_batch, []
    monkeypatch.setattr(script, "make_batch", lambda *given: seen.append(copy.deepcopy(given[0])) or make_batch(*given))
    train(script, total_timesteps=1, critic_first=critic_first)
    assert_close(seen[-1].actor.state_dict(), seen[0].actor.state_dict(), atol=0, rtol=0)
    assert seen[-1].critic[-1].weight.any() == critic_first


@with_critic
@pytest.mark.parametrize("settings", [PENDULUM, {"env_id": "Taxi-v4", "env_kwargs": "{}", "action_mask": True}])
@torch.no_grad()
def test_refocusing_changes_no_action_and_no_value(script, settings):
    with torch.enable_grad():
        args, agent = trained_agent(script, **settings)
    moments, rng = agent.observation_moments, np.random.default_rng(0)
    mean, std = moments.mean.numpy().copy(), moments.std.numpy() * moments.varies().numpy()
    observations = mean + std * rng.normal(size=(50, len(mean)))

    def outputs():
        inputs = agent.normalize(observations)
        return agent.actor.network(inputs), torch.tensor(agent.value(inputs))

    before, inputs, unit = outputs(), agent.normalize(observations), float(agent.return_moments.std)
    with script.refocusing(agent, args), script.refocusing_critic(agent, args):
        moments.update(mean + std * rng.normal(1, 0.5, (200, len(mean))))
        agent.return_moments.update(unit * rng.normal(0, 9, 1000))
    assert (agent.normalize(observations) - inputs).abs().max() > 0.5
    assert agent.return_moments.std > 2 * unit
    assert_close(outputs(), before, atol=1e-4, rtol=1e-4)


@with_critic
def test_refocusing_forgets_and_an_outlier_does_not_blow_up_the_weights(script):
    args, agent = trained_agent(script, **PENDULUM)
    moments, layer = agent.observation_moments, agent.actor.network[0]
    before = layer.weight.abs().max().item()
    with script.refocusing(agent, args):
        moments.update(np.tile([[-1e9], [1e9]], (50_000, 3)))
    assert layer.weight.abs().max() <= 10 * before  # the inputs were clipped at 10
    with script.refocusing(agent, args):
        moments.update(np.zeros((15_000, 3)))
    assert_allclose(moments.std, 1e9 * np.sqrt(5000 / 20_000), rtol=1e-3)


@with_critic
def test_under_a_first_layer_that_cannot_make_up_for_it_nothing_is_forgotten(script, monkeypatch):
    monkeypatch.setattr(script, "mlp", edited_mlp)  # which has no first bias
    shape = {"num_steps": 1000, "num_samples": 1} if script is hybrid else {"num_steps": 1000}
    steps = train(script, **toy(script, length=100), **shape, hidden_dim=4, total_timesteps=7000)["global_step"]
    assert checkpoint()["agent"]["observation_moments.count"] == steps
