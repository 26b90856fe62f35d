"""The clipped update, which PPO, GRPO and Hybrid GRPO share."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    batch_of,
    checkpoint,
    first_rollout,
    grpo,
    hybrid,
    name_of,
    ppo,
    rows,
    tiny,
    toy,
    train,
    unsteered,
    update,
)
from torch.testing import assert_close


def test_clipped_loss_has_no_gradient_on_its_clipped_side():
    ratio = torch.tensor([1.3, 0.7, 1.1, 1.3, 0.7, 0.9], requires_grad=True)
    loss = ppo.clipped_policy_loss(ratio, torch.tensor([1.0, 1, 1, -1, -1, -1]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 + 0.7 + 1.1 - 1.3 - 0.8 - 0.9) / 6, abs=1e-6)
    assert_close(ratio.grad * 6, torch.tensor([0.0, -1, -1, 1, 0, 1]))


def test_critic_loss_by_hand():
    values, old, returns = torch.tensor([1.0, -1.0]), torch.zeros(2), torch.tensor([2.0, 2.0])
    assert ppo.critic_loss(values, old, returns, None).item() == pytest.approx((1 + 9) / 4)
    assert ppo.critic_loss(values, old, returns, 0.5).item() == pytest.approx((1.5**2 + 9) / 4)


def test_metrics_by_hand():
    metrics = ppo.ratio_metrics(torch.tensor([2.0, 1.1]).log(), 0.2)
    assert metrics["losses/old_approx_kl"] == pytest.approx(-math.log(2.2) / 2)
    assert metrics["losses/approx_kl"] == pytest.approx((1.1 - math.log(2.2)) / 2)
    assert metrics["losses/clipfrac"] == 0.5
    assert ppo.explained_variance(torch.tensor([0.0, 1.0]), torch.tensor([0.0, 2.0])) == pytest.approx(0.75)
    assert ppo.explained_variance(torch.tensor([0.0, 1.0]), torch.ones(2)) == 0


@pytest.mark.parametrize(("count", "sizes"), [(1, [5]), (2, [3, 2]), (9, [1] * 5)])
def test_minibatches_use_each_row_once_and_keep_it_together(count, sizes):
    parts = list(ppo.minibatches(ppo.Batch(*(torch.arange(5) + 10 * column for column in range(6))), count))
    assert [len(part.actions) for part in parts] == sizes
    assert sorted(torch.cat([part.observations for part in parts]).tolist()) == [0, 1, 2, 3, 4]
    assert all(torch.equal(part.returns, part.observations + 50) for part in parts)


@pytest.mark.parametrize("script", [ppo, hybrid], ids=name_of)
@pytest.mark.parametrize(("epochs", "target_kl", "steps"), [(3, None, 12), (3, 1e-12, 1), (1, 1e-12, 1), (1, 1.0, 4)])
def test_target_kl_ends_an_update_at_the_first_step_past_it(script, epochs, target_kl, steps):
    train(script, total_timesteps=1, update_epochs=epochs, target_kl=target_kl)
    assert checkpoint()["optimizer"]["state"][0]["step"] == steps


def test_learning_rate_falls_linearly(script):
    train(script, learning_rate=0.01, total_timesteps=100, **unsteered(script))
    starts = [0] + [row["global_step"] for row in rows()[:-1]]
    assert [row["charts/learning_rate"] for row in rows()] == pytest.approx([0.01 * (1 - s / 100) for s in starts])


def gradients(script, **settings):
    """Of one update's whole loss, found by giving `update` plain gradient descent with a rate of 1."""
    one_step = {"update_epochs": 1, "num_minibatches": 1}
    args = script.Args(**tiny(script, **toy(script, actions="lopsided")) | one_step | settings)
    torch.manual_seed(0)
    agent = script.make_agent(args)
    rollout, before = first_rollout(script, agent, args), copy.deepcopy(agent)
    batch = batch_of(script, agent, rollout, args)
    update(script, agent, torch.optim.SGD(agent.parameters(), 1), batch, args)
    return {name: before.get_parameter(name) - value for name, value in agent.named_parameters()}, batch


@pytest.mark.parametrize("script", [grpo, ppo, hybrid], ids=name_of)
def test_ent_coef_rewards_entropy_by_its_weight(script):
    """A Gaussian's entropy rises by 1 with each log_std, so the loss falls by ent_coef."""
    plain, with_bonus = (gradients(script, ent_coef=weight)[0]["actor.log_std"] for weight in (0, 0.3))
    assert_close(with_bonus - plain, torch.full((2,), -0.3))


@pytest.mark.parametrize("script", [ppo, hybrid], ids=name_of)
def test_vf_coef_weighs_half_the_squared_error(script):
    steps, batch = gradients(script, vf_coef=0.7)
    assert_close(steps["critic.4.bias"][0], 0.7 * (batch.values - batch.returns).mean())


@pytest.mark.parametrize("script", [ppo, hybrid], ids=name_of)
def test_advantages_are_divided_by_their_running_spread_and_not_by_the_batchs(script):
    args = script.Args(
        **tiny(script, env_id="Pendulum-v1", env_kwargs="{}", **{"num_samples": 1} if script is hybrid else {})
    )
    agent = script.make_agent(args)
    rollout = first_rollout(script, agent, args)
    raw = batch_of(script, copy.deepcopy(agent), rollout, replace(args, norm_adv=False)).advantages
    centred = (raw - raw.mean()).double()
    agent.advantage_moments.update(np.tile([-30.0, 30.0], 50_000))  # of which 80,000 are remembered
    spread = math.sqrt((80_000 * 30**2 + centred.square().sum()) / (80_000 + len(raw)))
    own = batch_of(script, copy.deepcopy(agent), rollout, replace(args, running_spread=False)).advantages
    assert_close(own, (centred / centred.std(correction=0)).float())
    assert_close(batch_of(script, agent, rollout, args).advantages, (centred / spread).float())
