"""Rollouts, GAE and the critic in the three scripts that have one."""

import numpy as np
import pytest
import torch
from helpers import CONSTANT, SCRIPTS, WITH_CRITIC, batch_of, grpo, hybrid, name_of, ppo, rows, toy, train
from numpy.testing import assert_allclose, assert_array_equal

with_critic = pytest.mark.parametrize("script", WITH_CRITIC, ids=name_of)


@pytest.mark.parametrize("seed", range(10))
def test_gae_against_a_brute_force_sum(seed):
    rng = np.random.default_rng(seed)
    rewards, values, (gamma, lam) = rng.normal(size=(12, 3)), rng.normal(size=(13, 3)), rng.random(2)
    terminated, truncated = rng.random((2, 12, 3)) < 0.25
    expected = np.zeros((12, 3))
    for start, n in np.ndindex(12, 3):
        for t in range(start, 12):
            future = 0 if terminated[t, n] else gamma * values[t + 1, n]
            expected[start, n] += (gamma * lam) ** (t - start) * (rewards[t, n] + future - values[t, n])
            if terminated[t, n] or truncated[t, n]:
                break
    deltas = ppo.td_errors(rewards, values[:-1], values[1:], terminated, gamma)
    assert_allclose(ppo.gae(deltas, terminated | truncated, gamma, lam), expected)


def counter(script, **settings):
    settings |= {"reward_scaling": "none"} if script is hybrid else {}
    settings["centre_values"] = False  # see test_critic.py
    args = script.Args(**toy(script, "toy_envs:Counter-v0"), num_envs=1, num_minibatches=1, gamma=0.5, **settings)
    agent = script.make_agent(args)
    return args, agent, script.collect_rollouts(script.make_envs(args), agent, args, 0)


@with_critic
def test_every_stored_row_of_a_scripted_env(script):
    _, _, rollouts = counter(script, num_steps=5, init_log_std=3)
    first, second = next(rollouts), next(rollouts)

    def joined(field):
        return np.concatenate([getattr(rollout, field)[:5, 0] for rollout in (first, second)]).tolist()

    assert joined("observations") == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2], [1, 3], [2, 0], [2, 1], [3, 0]]
    assert_array_equal(first.observations[-1], second.observations[0])
    assert joined("rewards") == [1, 2, 0, 11, 12, 13, 0, 21, 0, 31]
    assert joined("terminated") == [0, 1, 0, 0, 0, 0, 0, 1, 0, 0]
    assert joined("truncated") == [0, 0, 0, 0, 0, 1, 0, 1, 0, 0]
    assert joined("real") == [1, 1, 0, 1, 1, 1, 0, 1, 0, 1]
    episodes = [[(each["episodic_return"], each["episodic_length"]) for each in r.episodes] for r in (first, second)]
    assert episodes == [[(3, 2)], [(36, 3), (21, 1)]]
    assert first.actions.abs().max() > 1  # stored as sampled, not clipped


@with_critic
def test_targets_bootstrap_from_the_final_observation_only_at_a_time_limit(script):
    args, agent, rollouts = counter(script, num_steps=9, gae_lambda=1, norm_obs=False, norm_reward=False)
    agent.critic = torch.nn.Linear(2, 1)
    agent.critic.load_state_dict({"weight": torch.tensor([[100.0, 100.0]]), "bias": torch.zeros(1)})
    batch = batch_of(script, agent, next(rollouts), args)
    cut = 13 + 0.5 * 400  # V of the final observation (1, 3)
    assert_allclose(batch.returns.flatten(), [2, 2, 11 + 0.5 * (12 + 0.5 * cut), 12 + 0.5 * cut, cut, 21])


@with_critic
def test_the_critics_unit_is_the_running_spread_of_its_targets(script):
    args, agent, rollouts = counter(script, num_steps=7, gae_lambda=0)
    agent.return_moments.update(np.array([-9.0, 9.0]))
    rewards = [1, 2, 11, 12, 13]  # a new critic says 0, so these are its targets
    returns = batch_of(script, agent, next(rollouts), args).returns.flatten()
    assert_allclose(returns, rewards / np.std([-9, 9, *rewards]), rtol=1e-5)


@with_critic
def test_targets_that_tie_take_their_unit_from_the_rewards(script):
    args, agent, rollouts = counter(script, num_steps=2, gae_lambda=1)
    assert_allclose(batch_of(script, agent, next(rollouts), args).returns.flatten(), 2 / 1.5e-4, rtol=1e-5)


@with_critic
def test_reset_steps_are_not_counted(script):
    train(script, **toy(script, length=1), num_envs=1, num_steps=1, num_minibatches=1, total_timesteps=4)
    assert [row["global_step"] for row in rows()] == [1, 2, 3, 4]


@with_critic
def test_critic_sees_past_the_time_limit(script):
    """Reward 1 for ever is worth 1 / (1 - 0.9) = 10. Treating the 5-step limit as the end would give under 4.1."""
    settings = {"gamma": 0.9, "norm_reward": False, "norm_obs": False, "total_timesteps": 1500}
    settings["centre_values"] = False  # so that the critic must hold the level itself
    settings |= {"reward_scaling": "none", "update_epochs": 3} if script is hybrid else {}
    train(script, **toy(script, CONSTANT), **settings)
    agent = script.load_agent("run")
    assert agent.critic(agent.normalize(np.ones(1))).item() == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_each_update_starts_from_the_policy_that_acted(script, monkeypatch):
    """The ratio is 1, measured against the distributions that the actions were really drawn from."""
    kind = script.Categorical if script is grpo else script.Gaussian
    sample, make_batch, drawn, checked = kind.sample, script.make_batch, [], []

    def recording_sample(policy):
        actions = sample(policy)
        drawn.extend(policy.log_prob(actions).flatten().tolist())
        return actions

    def checking_make_batch(agent, *arguments):
        batch = make_batch(agent, *arguments)
        if drawn:  # the first batch since the rollout
            assert_allclose(
                agent.actor(batch.observations).log_prob(batch.actions).detach(), batch.log_probs, atol=1e-6
            )
            assert (batch.log_probs.reshape(-1, 1) - torch.tensor(drawn)).abs().min(1).values.max() < 1e-5
            drawn.clear()
            checked.append(True)
        return batch

    monkeypatch.setattr(kind, "sample", recording_sample)
    monkeypatch.setattr(script, "make_batch", checking_make_batch)
    train(script, **{"window": 1} if script in (ppo, hybrid) else {})
    assert len(checked) >= 3
