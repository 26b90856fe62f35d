"""GRPO's rollouts and advantages."""

import numpy as np
import pytest
import torch
from helpers import MATCH, checkpoint, grpo, rows, toy, train
from numpy.testing import assert_allclose, assert_array_equal


def ranked(rewards, real, states=None, agent=None, **settings):
    """The real steps' advantages under --advantage rank."""
    args = grpo.Args(**toy(grpo), num_envs=real.shape[1], **settings)
    agent, states = agent or grpo.make_agent(args), np.zeros((*real.shape, 2)) if states is None else states
    rollout = grpo.Rollout(states, torch.zeros(*real.shape, 1, dtype=int), rewards, real, [], [])
    return grpo.make_batch(agent, agent, rollout, args).advantages.numpy()


def random_episodes(rng, episodes):
    lengths = rng.integers(1, 7, episodes)
    real = np.arange(lengths.max())[:, None] < lengths
    return rng.normal(size=real.shape) * real, real, lengths


@pytest.mark.parametrize(
    ("returns", "count", "tiers"),
    [
        ([30, 10, 60, 20, 50, 40], 3, [2, 1, 3, 1, 3, 2]),
        ([-1, -5, -3, -2, -4], 2, [2, 1, 1, 2, 1]),
        ([3, 1, 2], 1, [1, 1, 1]),
        ([3, 1, 2], 3, [3, 1, 2]),
        ([1, 5, 5, 5, 8, 9], 3, [1, 2, 2, 2, 3, 3]),
        ([9, 9, 9, 1, 2, 3], 3, [3, 3, 3, 1, 1, 2]),
    ],
)
def test_tiers_by_hand(returns, count, tiers):
    assert_array_equal(grpo.tiers(np.array(returns), count), tiers)


def test_groups_and_tiers_are_even_ordered_and_keep_ties_together():
    rng = np.random.default_rng(0)
    for episodes in range(1, 20):
        for n_groups in range(1, episodes + 1):
            distinct, tied = rng.permutation(episodes), rng.integers(0, 4, episodes)
            args = grpo.Args(advantage="zscore", num_envs=episodes, n_groups=n_groups)
            for groups in grpo.tiers(distinct, n_groups), grpo.start_groups(args):
                sizes = np.unique(groups, return_counts=True)[1]
                assert len(sizes) == n_groups
                assert np.ptp(sizes) <= 1
            weights = grpo.tiers(tied, n_groups)
            assert (weights[:, None] <= weights)[tied[:, None] <= tied].all()


def test_advantages_by_hand():
    rewards = np.array([[1.0, 1.0], [0.0, 2.0]])
    real = rewards > 0
    assert_allclose(grpo.returns_to_go(rewards, 0.5), [[1, 2], [0, 2]])
    assert_allclose(
        ranked(rewards, real, n_groups=2, gamma=0.5, baseline=False), [0.5, 2, 2] / np.std([0.5, 2, 2]), 1e-6
    )
    assert_allclose(grpo.zscore_advantages(rewards, real, np.array([0, 0])), [[-1, 1], [0, 1]])


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_rank_advantages_by_brute_force(seed, baseline):
    rewards, real, lengths = random_episodes(rng := np.random.default_rng(seed), 6)
    states = np.dstack([rewards, rng.normal(size=real.shape)])
    worst_first = sorted(range(6), key=lambda n: sum(rewards[:, n]))
    to_go = np.array(
        [[sum(0.9**k * r for k, r in enumerate(rewards[t:, n])) for n in range(6)] for t in range(len(real))]
    )
    gains = to_go
    if baseline:
        by_time, by_state = grpo.baselines(states, to_go, real)
        trust = np.clip(np.linalg.lstsq(by_state[real, None], (to_go - by_time)[real])[0].item(), 0, 1)
        means, fade = np.vstack([(by_time + trust * by_state) * real, np.zeros(6)]), 0.9 * (1 - 0.4 * trust)
        gains = np.zeros_like(to_go)
        for t, n in np.argwhere(real):
            for k in range(t, lengths[n]):
                gains[t, n] += fade ** (k - t) * (rewards[k, n] + 0.9 * means[k + 1, n] - means[k, n])

    def tier(t, n):
        if not baseline:
            return worst_first.index(n) // 2 + 1
        return sum(rewards[:t].sum(0) < rewards[:t, n].sum()) // 2 + 1 if t else 2  # at first, all tie

    expected = [tier(t, n) / 3 * gains[t, n] for t, n in np.argwhere(real)]
    found = ranked(rewards, real, states, gamma=0.9, gae_lambda=0.6, baseline=baseline)
    assert_allclose(found, expected / np.std(expected), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_baseline_against_a_brute_force_search(seed):
    to_go, real, _ = random_episodes(rng := np.random.default_rng(seed), 9)
    states, steps = rng.normal([5, 0], [100, 0.01], (*real.shape, 2)), np.argwhere(real)
    points = np.column_stack([states[real], steps[:, 0]])
    points = (points - points.mean(0)) / points.std(0) * [1, 1, 0.3]

    def others_mean(t, n):
        return np.mean([to_go[t, m] for m in range(9) if m != n and real[t, m]] or 0)

    by_time, by_state = grpo.baselines(np.dstack([states, np.full(real.shape, 0.1)]), to_go, real)  # and a constant
    for point, (t, n) in zip(points, steps, strict=True):
        others = [(np.square(point - other).sum(), k, m) for other, (k, m) in zip(points, steps, strict=True) if m != n]
        nearest = sorted(others)[:16]
        surplus = [to_go[k, m] - others_mean(k, n) for _, k, m in nearest]
        assert by_time[t, n] == pytest.approx(others_mean(t, n))
        assert by_state[t, n] == pytest.approx(
            np.average(surplus, weights=[1 / (d + 0.01) for d, *_ in nearest]), abs=1e-3
        )


@pytest.mark.parametrize("length", [5, 400], ids=["all steps", "a sample of them"])
def test_a_steps_own_episode_never_enters_its_baseline(length):
    rng, real = np.random.default_rng(0), np.ones((length, 4), bool)
    states, to_go, found = rng.normal(size=(length, 4, 2)), rng.normal(size=(length, 4)), []
    for change in 0, 1000 * rng.normal(size=length):
        to_go[:, 2] += change
        torch.manual_seed(0)
        found.append(np.array(grpo.baselines(states, to_go, real)))
    assert_allclose(found[0][..., 2], found[1][..., 2], atol=1e-9)
    assert not np.allclose(found[0][..., 1], found[1][..., 1])


def test_states_that_are_noise_leave_the_comparison_at_the_same_step():
    rng, real = np.random.default_rng(0), np.ones((100, 8), bool)
    rewards = rng.normal(size=real.shape)
    to_go = grpo.returns_to_go(rewards, 0.9)
    same_step = to_go - (to_go.sum(1, keepdims=True) - to_go) / 7
    found = grpo.gains(rng.normal(size=(100, 8, 30)), rewards, real, 0.9, 0.5)
    assert np.corrcoef(found.ravel(), same_step.ravel())[0, 1] > 0.99


def test_a_quiet_batch_is_not_magnified_after_a_loud_one():
    rewards, real, _ = random_episodes(np.random.default_rng(0), 6)
    agent = grpo.make_agent(grpo.Args(**toy(grpo)))
    loud, quiet = (ranked(size * rewards, real, agent=agent) for size in (1000, 1))
    assert (loud.std(), quiet.std()) == pytest.approx((1, 0.001 * 2**0.5), rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_zscore_advantages_against_scipy(seed):
    from scipy.stats import zscore

    rewards, real, _ = random_episodes(np.random.default_rng(seed), 6)
    expected = np.concatenate([zscore(rewards[:, :3].sum(0)), zscore(rewards[:, 3:].sum(0))])
    assert_allclose(grpo.zscore_advantages(rewards, real, np.array([0, 0, 0, 1, 1, 1])), expected * real)


def test_tied_returns_give_zero_advantages():
    rewards, real = np.array([[0.1, 0.0, 0.1], [0.0, 0.1, 0.0]]), np.ones((2, 3), bool)
    assert_array_equal(ranked(rewards, real, baseline=False), 0)
    assert_array_equal(ranked(np.full((9, 3), 0.1), np.ones((9, 3), bool)), 0)
    assert_array_equal(grpo.zscore_advantages(rewards, real, np.zeros(3, int)), 0)


def test_a_rare_crash_counts_at_its_full_size():
    """Action 1 pays 1, and once in ten times -14 as well: -0.4 on average. Tiers by the return would make that +0.5."""
    rng, pull = np.random.default_rng(0), 0
    agent, real = grpo.make_agent(grpo.Args(**toy(grpo))), np.ones((2, 60), bool)
    for _ in range(30):
        risky = rng.random(60) < 0.5
        rewards = np.array([rng.normal(0, 0.01, 60), risky * (1 - 14 * (rng.random(60) < 0.1))])
        advantages = ranked(rewards, real, agent=agent, norm_adv=False).reshape(2, 60)[1]
        pull += (advantages[risky].mean() - advantages[~risky].mean()) / 30
    assert pull == pytest.approx(-0.4 * 2 / 3, abs=0.2)  # 2 / 3 is the tiers' mean weight


def test_the_rate_is_steered_towards_the_kl_and_the_gain_is_saved():
    for steer_kl, factor in (1e9, 1.1), (1e-12, 1 / 1.1):
        train(grpo, steer_kl=steer_kl, anneal_lr=False, run_dir=str(factor))
        rates = [row["charts/learning_rate"] for row in rows(str(factor))]
        assert rates == pytest.approx([grpo.Args.learning_rate * factor**n for n in range(4)])
        assert checkpoint(str(factor))["optimizer"]["param_groups"][0]["gain"] == pytest.approx(factor**4)


def test_under_rank_pairs_share_a_start():
    starts = [tuple(start) for start in collect()[0].observations[0]]
    assert [starts.index(start) for start in starts] == [0, 0, 2, 2, 4, 4, 6, 6]


def collect(**settings):
    args = grpo.Args(**settings)
    envs, agent = grpo.make_envs(args), grpo.make_agent(args)
    rollouts = [grpo.collect_rollout(envs, agent, args, step) for step in (0, 100)]
    envs.close()
    return rollouts


@pytest.mark.parametrize("vectorization", ["sync", "async", "envpool"])
def test_zscore_groups_share_a_start_and_nothing_else(vectorization):
    rollouts = collect(advantage="zscore", num_envs=7, n_groups=3, vectorization=vectorization)
    starts = [tuple(start) for rollout in rollouts for start in rollout.observations[0]]
    assert [starts.index(start) for start in starts] == [0, 0, 0, 3, 3, 5, 5, 7, 7, 7, 10, 10, 12, 12]
    assert len({tuple(actions) for actions in rollouts[0].actions[:8, :, 0].T.tolist()}) > 3


@pytest.mark.parametrize("vectorization", ["native", "sync", "envpool"])
def test_rollout_holds_exactly_one_episode_per_env(vectorization):
    for rollout in collect(vectorization=vectorization):
        assert_array_equal(rollout.rewards, rollout.real)  # CartPole pays 1 a step
        assert (np.diff(rollout.real.astype(int), axis=0) <= 0).all()
        assert rollout.real[-1].any()
        assert np.abs(rollout.observations[rollout.real][:, 2]).max() < 0.21  # never acts on a fallen pole


def test_rows_of_a_scripted_env():
    first, second = collect(**toy(grpo, "toy_envs:Counter-v0"), num_envs=3)
    assert_array_equal(first.observations[:, 0], [[0, 0], [0, 1]])
    assert_array_equal(first.rewards[:, 0], [1, 2])
    assert_array_equal(second.observations[:, 2], [[1, 0], [1, 1], [1, 2]])
    assert_array_equal(second.rewards[:, 2], [11, 12, 13])


def test_ended_envs_are_not_simulated(monkeypatch):
    from gymnasium.envs.classic_control import CartPoleEnv

    calls, step = [], CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda env, action: calls.append(1) or step(env, action))
    assert sum(rollout.real.sum() for rollout in collect(vectorization="sync")) == len(calls)


def test_zscore_refuses_an_env_that_ignores_its_seed(monkeypatch):
    import toy_envs

    monkeypatch.setattr(toy_envs.Match, "observe", lambda env: np.random.default_rng().random(2).astype(np.float32))
    monkeypatch.setattr(toy_envs.Match, "cue", 0, raising=False)
    with pytest.raises(grpo.RunError, match=r"self\.np_random"):
        collect(env_id=MATCH, advantage="zscore")
