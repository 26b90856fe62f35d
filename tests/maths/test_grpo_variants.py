"""Each of GRPO's variants against its formula."""

import copy
import shutil

import numpy as np
import pytest
import torch
from helpers import brief, checkpoint, grpo, rows, same_agent, tiny, toy, train
from numpy.testing import assert_allclose
from scipy.stats import zscore
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

LENGTHS = np.array([2, 5, 4, 5, 1, 3, 3, 6])  # two groups of four


def problem(**settings):
    args = grpo.Args(**tiny(grpo, num_envs=8, n_groups=2, update_epochs=1, num_minibatches=1, **settings))
    rng, real = np.random.default_rng(0), np.arange(6)[:, None] < LENGTHS
    actions = torch.tensor(rng.integers(0, 2, (6, 8, 1)))
    return (
        args,
        grpo.make_agent(args),
        grpo.Rollout(rng.normal(size=(6, 8, 2)), actions, rng.normal(size=(6, 8)) * real, real, [], []),
    )


def advantages(**settings):
    args, agent, rollout = problem(**settings)
    found = np.zeros((6, 8))
    found[rollout.real] = grpo.make_batch(agent, agent, rollout, args).advantages
    return found, rollout


def test_without_the_division_it_is_rloo_times_a_constant():
    found, rollout = advantages(advantage="zscore", norm_adv=False)
    returns = rollout.rewards.sum(0).reshape(2, 4)
    leave_one_out = [value - np.delete(group, i).mean() for group in returns for i, value in enumerate(group)]
    assert_allclose(found, 3 / 4 * np.array(leave_one_out) * rollout.real, rtol=1e-5)


def test_rank_without_the_division():
    (raw, rollout), (scaled, _) = advantages(norm_adv=False), advantages()
    assert_allclose(raw / raw[rollout.real].std(), scaled, rtol=1e-5)
    assert raw[rollout.real].std() != pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("norm_adv", [True, False])
def test_stepwise_by_brute_force(norm_adv):
    found, rollout = advantages(advantage="stepwise", gamma=0.8, max_zscore=1.2, norm_adv=norm_adv)
    expected = np.zeros((6, 8))
    for t, first in np.ndindex(6, 2):
        running = [n for n in range(4 * first, 4 * first + 4) if t < LENGTHS[n]]
        to_go = [sum(0.8 ** (k - t) * rollout.rewards[k, n] for k in range(t, LENGTHS[n])) for n in running]
        if len(running) > 1:
            expected[t, running] = zscore(to_go).clip(-1.2, 1.2) * (1 if norm_adv else np.std(to_go))
    assert not norm_adv or (np.abs(expected) == 1.2).any()
    assert_allclose(found, expected, rtol=1e-5)


def test_stepwise_ties_give_zero_despite_rounding():
    assert not grpo.stepwise_advantages(np.full((4, 3), 0.1), np.ones((4, 3), bool), np.zeros(3), 0.9, 2).any()


def gradient_of_update(agent, batch, args):
    moved = copy.deepcopy(agent)
    metrics = grpo.update(
        moved, torch.optim.SGD(moved.parameters(), 1), batch, 0, args
    )  # a pace of 0 has no entropy bonus
    return parameters_to_vector(agent.parameters()) - parameters_to_vector(moved.parameters()), metrics


def gradient_of(loss, agent):
    return parameters_to_vector(torch.autograd.grad(loss, list(agent.parameters())))


def log_probs(agent, rollout):
    logits = agent.actor.network(agent.normalize(rollout.observations))
    return torch.distributions.Categorical(logits=logits).log_prob(rollout.actions[..., 0])  # (T, N)


def test_episode_mean_averages_within_each_episode_first():
    args, agent, rollout = problem(advantage="zscore", loss_mean="episode")
    scores, logs = zscore(rollout.rewards.sum(0).reshape(2, 4), axis=1).flatten(), log_probs(agent, rollout)
    loss = -sum(scores[n] * logs[:length, n].mean() for n, length in enumerate(LENGTHS)) / 8
    found, _ = gradient_of_update(agent, grpo.make_batch(agent, agent, rollout, args), args)
    assert_close(found, gradient_of(loss, agent))


def test_the_higher_clip_moves_only_the_upper_edge():
    ratio = torch.tensor([1.25, 1.3, 0.75, 0.85], requires_grad=True)
    grpo.clipped_policy_loss(ratio, torch.tensor([1.0, 1, -1, -1]), 0.2, 0.28).backward()
    assert_close(4 * ratio.grad, torch.tensor([-1.0, 0, 0, 1]))
    assert grpo.ratio_metrics(ratio.log(), 0.2, 0.28)["losses/clipfrac"] == 0.5


def test_the_kl_penalty_has_the_papers_gradient_and_uses_the_references_own_normaliser():
    args, agent, rollout = problem(kl_coef=0.3)
    reference = copy.deepcopy(agent)
    torch.nn.init.normal_(reference.actor.network[-1].weight, std=0.2)
    agent.observation_moments.update(np.array([[3.0, 0], [4, 9]]))
    rollout.rewards *= 0
    logs, anchor = log_probs(agent, rollout)[rollout.real], log_probs(reference, rollout)[rollout.real].detach()
    found, metrics = gradient_of_update(agent, grpo.make_batch(agent, reference, rollout, args), args)
    ratio = (anchor - logs).exp().detach()
    assert_close(found, gradient_of((0.3 * (1 - ratio) * logs).mean(), agent))
    assert metrics["losses/reference_kl"] == pytest.approx((ratio - 1 - ratio.log()).mean().item(), rel=1e-4)


def test_under_episode_means_the_kl_is_averaged_within_each_episode_too():
    args, agent, rollout = problem(kl_coef=1, loss_mean="episode")
    logs = log_probs(agent, rollout).detach()
    anchor = logs + torch.linspace(-1, 1, 48).view(6, 8)
    estimates = (anchor - logs).exp() - (anchor - logs) - 1
    expected = np.mean([estimates[:length, n].mean() for n, length in enumerate(LENGTHS)])
    batch = grpo.make_batch(agent, agent, rollout, args)._replace(reference_log_probs=anchor[rollout.real])
    _, metrics = gradient_of_update(agent, batch, args)
    assert metrics["losses/reference_kl"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_the_penalty_holds_a_fine_tuned_agent_near_its_start_and_survives_a_resume():
    train(grpo, **brief(grpo), ent_coef=0.3, run_dir="first")  # a policy that never errs could not be turned round
    opposite = brief(grpo, init_from="first", wrappers=["odd_envs:negated"], total_timesteps=3000)
    assert train(grpo, **opposite, run_dir="free")["eval_return_mean"] == 0
    assert train(grpo, **opposite, kl_coef=10, run_dir="held")["eval_return_mean"] == -4

    grpo.train(grpo.Args(**tiny(grpo, **opposite, kl_coef=10)), callback=lambda row: row["global_step"] < 1000)
    start = checkpoint("first")["agent"] | {"advantage_moments.count": torch.tensor(0)}
    shutil.rmtree("first")
    grpo.train(grpo.Args(resume="run"))
    assert same_agent("run", "held")
    assert_close(checkpoint()["reference"], start, atol=0, rtol=0)


def test_the_share_of_tied_groups():
    assert grpo.tied_share(np.array([[1, 1, 2, 3, 0, 0, 5, 5]]), grpo.Args(advantage="zscore", n_groups=4)) == 0.75
    for advantage in "rank", "zscore":
        train(grpo, **toy(grpo, flat_reward=True), advantage=advantage, run_dir=advantage)
        assert {row["charts/tied_groups"] for row in rows(advantage)} == {1}
