"""The advantages, the loss and the optimiser of ppo_pixels.py."""

import copy

import numpy as np
import pytest
import torch
from pixel_helpers import first_rollout, small
from torch import distributions
from torch.testing import assert_close

import ppo_pixels as pixels

ONE_STEP = {"update_epochs": 1, "num_minibatches": 1, "max_grad_norm": 1e9}


def values_of(agent, rollout):
    rows = zip(*rollout.stacks, strict=True)
    return torch.stack([agent.critic(agent.features(list(row)))[:, 0] for row in rows]).detach().numpy()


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
    batch = pixels.make_batch(agent, rollout, args)
    np.testing.assert_allclose(batch.returns - batch.values, expected, atol=1e-4)
    np.testing.assert_allclose(batch.advantages, (expected - np.mean(expected)) / np.std(expected), atol=1e-4)


def test_a_time_limit_bootstraps_from_the_final_frame():
    args, agent, rollout = first_rollout(small("Lamp", {"gae_lambda": 0}, max_episode_steps=2, flat_reward=True))
    assert rollout.real[:4, 0].tolist() == [1, 1, 0, 1]
    assert rollout.truncated[1].all() and not rollout.terminated.any()
    returns = pixels.make_batch(agent, rollout, args).returns[4:8]
    np.testing.assert_allclose(returns, 1 + args.gamma * values_of(agent, rollout)[2], atol=1e-5)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("box", [False, True])
def test_the_gradient_against_torch_distributions(box, balanced):
    args, agent, rollout = first_rollout(
        small("Lamp", ONE_STEP | {"balance_gradients": balanced, "vf_coef": 3}, box=box)
    )
    agent.actor.network.weight.data *= 30  # so that some ratios are clipped
    twin, batch = copy.deepcopy(agent), pixels.make_batch(agent, rollout, args)
    metrics = pixels.update(agent, [], rollout, args)
    assert 0 < metrics["losses/clipfrac"] < 1

    features = twin.features(batch.stacks)
    outputs = twin.actor.network(features)
    if box:
        policy = distributions.Independent(distributions.Normal(outputs, twin.actor.log_std.exp()), 1)
    else:
        policy = distributions.Independent(distributions.Categorical(logits=outputs[:, None]), 1)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
    held = torch.where(batch.advantages > 0, ratio.clamp(max=1 + args.clip_coef), ratio.clamp(min=1 - args.clip_coef))
    actor_loss = -(held * batch.advantages).mean() - args.ent_coef * policy.entropy().mean()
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


def test_muon_steps_along_the_gradients_singular_vectors_as_torchs_does():
    torch.manual_seed(0)
    ours, theirs = torch.zeros(8, 3, 2, 2, requires_grad=True), torch.zeros(8, 12, requires_grad=True)
    optimizers = pixels.Muon([ours], {"lr": 1.0}), torch.optim.Muon([theirs], 1.0, weight_decay=0, momentum=0.9)
    for _ in range(3):
        theirs.grad = torch.randn(8, 12)
        ours.grad = theirs.grad.view_as(ours).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours.flatten(1), theirs, atol=0.06, rtol=0)  # torch's works in bfloat16
