"""The clipped update, which PPO, GRPO and Hybrid GRPO share."""

import copy
import math

import pytest
import torch
from helpers import batch_of, checkpoint, first_rollout, grpo, hybrid, name_of, ppo, rows, tiny, toy, train, unsteered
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


def test_target_kl_ends_the_epochs():
    for target_kl, steps in (None, 6), (1e-12, 2):
        train(ppo, total_timesteps=1, update_epochs=3, num_minibatches=2, target_kl=target_kl, run_dir=str(steps))
        assert checkpoint(str(steps))["optimizer"]["state"][0]["step"] == steps


def test_learning_rate_falls_linearly(script):
    train(script, learning_rate=0.01, total_timesteps=100, **unsteered(script))
    starts = [0] + [row["global_step"] for row in rows()[:-1]]
    assert [row["charts/learning_rate"] for row in rows()] == pytest.approx([0.01 * (1 - s / 100) for s in starts])


def gradients(script, **settings):
    """Of one update's whole loss, found by giving `update` plain gradient descent with a rate of 1."""
    one_step = {"update_epochs": 1, "num_minibatches": 1} | ({} if script is grpo else {"max_grad_norm": 1e9})
    args = script.Args(**tiny(script, **toy(script, actions="lopsided")) | one_step | settings)
    torch.manual_seed(0)
    agent = script.make_agent(args)
    rollout, before = first_rollout(script, agent, args), copy.deepcopy(agent)
    batch = batch_of(script, agent, rollout, args)
    script.update(agent, torch.optim.SGD(agent.parameters(), 1), batch if script is grpo else rollout, args)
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


@pytest.mark.parametrize("recompute", [False, True])
def test_later_epochs_use_the_new_critic_and_the_old_policy(monkeypatch, recompute):
    """With lambda = 0 and no scaling, an advantage is r + gamma * V(s') - V(s), by the critic of that moment."""
    plain = {"gae_lambda": 0, "norm_adv": False, "norm_reward": False, "update_epochs": 3, "recompute_adv": recompute}
    args = ppo.Args(**tiny(ppo, env_id="Pendulum-v1", env_kwargs="{}"), **plain)
    agent, minibatches, seen, expected = ppo.make_agent(args), ppo.minibatches, [], []
    rollout = next(ppo.collect_rollouts(ppo.make_envs(args), agent, args, 0))

    def watch(batch, count):
        values = agent.critic(agent.normalize(rollout.observations))[..., 0].detach()
        expected.append((torch.tensor(rollout.rewards).float() + args.gamma * values[1:] - values[:-1]).flatten())
        seen.append(batch)
        return minibatches(batch, count)

    monkeypatch.setattr(ppo, "minibatches", watch)
    first, optimizer = batch_of(ppo, agent, rollout, args), torch.optim.Adam(agent.parameters(), 0.01)
    ppo.update(agent, optimizer, rollout, args)
    assert not torch.allclose(expected[0], expected[2], atol=1e-3)
    for epoch, batch in enumerate(seen):
        assert_close(batch.advantages, expected[epoch if recompute else 0])
        assert torch.equal(batch.log_probs, first.log_probs)
        assert torch.equal(batch.values, first.values)
