"""The advantages, the window and the loss of ppo_pixels.py."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
from pixel_helpers import first_rollout, small
from torch import distributions
from torch.testing import assert_close

import ppo_pixels as pixels

ONE_STEP = {"update_epochs": 1, "num_minibatches": 1}


def values_of(agent, rollout):
    rows = zip(*rollout.stacks, strict=True)
    return torch.stack([agent.critic(agent.features(list(row)))[:, 0] for row in rows]).detach().numpy()


@torch.no_grad()
def batch_of(agent, rollout, args):
    features = torch.stack([agent.features(row) for row in zip(*rollout.stacks, strict=True)])
    return pixels.make_batch(agent, rollout, features, args.gae_lambda, args)


def collected(count, settings):
    args = pixels.Args(**settings)
    with pixels.seeded(0):
        agent = pixels.make_agent(args)
        return args, agent, list(islice(pixels.collect_rollouts(pixels.make_envs(args), agent, args, 0), count))


def test_advantages_against_a_sum_over_each_episode():
    """The rollout has terminations, time limits and resets."""
    args, agent, rollout = first_rollout(small("Lamp", length=3))
    rollout.truncated[:, :2], rollout.terminated[:, :2] = rollout.terminated[:, :2], False
    values, rewards = values_of(agent, rollout), rollout.rewards / max(1, agent.return_moments.std.item())
    expected = []
    for start, n in np.argwhere(rollout.real):
        total = 0
        for t in range(start, args.num_steps):
            future = 0 if rollout.terminated[t, n] else args.gamma * values[t + 1, n]
            total += (args.gamma * args.gae_lambda) ** (t - start) * (rewards[t, n] + future - values[t, n])
            if rollout.terminated[t, n] or rollout.truncated[t, n]:
                break
        expected.append(total)
    batch = batch_of(agent, rollout, args)
    np.testing.assert_allclose(batch.returns - batch.values, expected, atol=1e-4)
    np.testing.assert_allclose(batch.advantages, (expected - np.mean(expected)) / np.std(expected), atol=1e-4)


def test_a_time_limit_bootstraps_from_the_final_frame():
    args, agent, rollout = first_rollout(small("Lamp", {"gae_lambda": 0}, max_episode_steps=2, flat_reward=True))
    assert rollout.real[:4, 0].tolist() == [1, 1, 0, 1]
    assert rollout.truncated[1].all() and not rollout.terminated.any()
    returns = batch_of(agent, rollout, args).returns[4:8]
    np.testing.assert_allclose(returns, 1 + args.gamma * values_of(agent, rollout)[2], atol=1e-5)


def test_a_batch_with_a_rare_large_reward_is_not_shrunk_to_the_size_of_the_others():
    args, agent, rollout = first_rollout(small("Lamp"))
    agent.return_moments.std.fill_(1000)  # so that both batches have their rewards scaled alike
    for _ in range(24):
        usual = batch_of(agent, rollout, args)
    rollout.rewards[0, 0] = -30_000
    rare = batch_of(agent, rollout, args)
    quiet, loud = ((each.returns - each.values).var(correction=0) for each in (usual, rare))
    assert_close(rare.advantages.var(correction=0), loud / ((24 * quiet + loud) / 25))
    assert rare.advantages.std() > 4


def test_joined_rollouts_are_the_long_rollout():
    args, _, rollouts = collected(3, small("Robot", {"num_steps": 4, "window": 3}))
    window = pixels.Window(args)
    window.rollouts.extend(rollouts)
    short, (long,) = window.joined(), collected(1, small("Robot", {"num_steps": 12}))[2]
    for name in "stacks", "actions", "log_probs", "rewards", "terminated", "truncated", "real":
        assert_close(vars(short)[name], vars(long)[name])


def test_an_older_policys_steps_are_weighted_and_the_critics_targets_are_vtrace():
    settings = {"gamma": 0.9, "gae_lambda": 0.8, "num_envs": 1, "num_steps": 7}
    args, agent, (rollout,) = collected(1, small("Lamp", settings, length=9))
    agent.update_moments(rollout)
    odds, values = np.array([1, 0.5, 3, 1.5, 0.2, 1, 0.7]), values_of(agent, rollout)[:, 0]
    now = agent.actor(agent.features([rollout.stacks[0][:-1, 0]])).log_prob(rollout.actions[:, 0]).detach()
    rollout.log_probs[:, 0] = now - torch.tensor(np.log(odds))
    rewards, capped = rollout.rewards[:, 0] / max(1, agent.return_moments.std.item()), np.minimum(odds, 1)
    deltas = rewards + 0.9 * values[1:] - values[:-1]
    sums = [sum(0.72 ** (k - t) * capped[t + 1 : k + 1].prod() * deltas[k] for k in range(t, 7)) for t in range(7)]
    batch = pixels.Window(args).batch(agent, rollout)
    np.testing.assert_allclose(batch.advantages, np.minimum(odds, 2) * (sums - np.mean(sums)) / np.std(sums), atol=1e-4)
    np.testing.assert_allclose(batch.returns, values[:-1] + capped * sums, atol=1e-4)
    assert_close(batch.log_probs, now)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("box", [False, True])
def test_the_gradient_against_torch_distributions(box, balanced):
    args, agent, rollout = first_rollout(
        small("Lamp", ONE_STEP | {"balance_gradients": balanced, "vf_coef": 3}, box=box)
    )
    batch = batch_of(agent, rollout, args)
    agent.actor.network.weight.data *= 30  # so that some ratios are clipped
    twin = copy.deepcopy(agent)
    metrics = pixels.update(agent, [], batch, 0.3, args)
    assert 0 < metrics["losses/clipfrac"] < 1

    features = twin.features(batch.stacks)
    outputs = twin.actor.network(features)
    if box:
        policy = distributions.Independent(distributions.Normal(outputs, twin.actor.log_std.exp()), 1)
    else:
        policy = distributions.Independent(distributions.Categorical(logits=outputs[:, None]), 1)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
    held = torch.where(batch.advantages > 0, ratio.clamp(max=1 + args.clip_coef), ratio.clamp(min=1 - args.clip_coef))
    actor_loss = -(held * batch.advantages).mean() - 0.3 * policy.entropy().mean()
    errors, weight = twin.critic(features)[:, 0] - batch.returns, 3
    if balanced:
        errors = errors - errors.mean().detach()
        actor_pull = torch.autograd.grad(actor_loss, outputs, retain_graph=True)[0] @ twin.actor.network.weight
        critic_pull = errors[:, None] * twin.critic.weight / len(errors)
        weight = 3 * (actor_pull.norm() / critic_pull.norm()).item()
    (actor_loss + weight * errors.square().mean() / 2).backward()
    assert_close(
        *({name: x.grad for name, x in each.named_parameters()} for each in (agent, twin)), atol=1e-5, rtol=1e-3
    )


def test_the_log_probabilities_are_those_of_the_policy_that_acted():
    """The normaliser moves before the update, so they cannot be computed afterwards."""
    _, agent, _ = first_rollout(small("Lamp"))
    agent.actor.network.weight.data *= 100
    acting = copy.deepcopy(agent)
    _, _, rollout = first_rollout(small("Lamp", {"seed": 2}), agent)
    logits = acting.actor.network(acting.features([rollout.stacks[0][:-1].flatten(0, 1)]))
    expected = distributions.Categorical(logits=logits).log_prob(rollout.actions.flatten())
    assert_close(rollout.log_probs.flatten(), expected, atol=1e-4, rtol=0)


def test_the_inputs_lose_each_pixels_mean_and_each_channels_spread():
    _, agent, rollout = first_rollout(small("Lamp"))
    encoder, stacks = agent.trunk.encoders[0], rollout.stacks[0][:-1][rollout.real]
    encoder.network = torch.nn.Identity()
    centred = stacks.numpy() - stacks.numpy().mean(0)
    spread = centred.std((0, 1, 2))
    assert (spread[2::3] == 0).all()  # the lamp is never blue
    np.testing.assert_allclose(encoder(stacks).permute(0, 2, 3, 1), centred / np.where(spread, spread, 1), atol=1e-5)
