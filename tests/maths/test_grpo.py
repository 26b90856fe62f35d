"""GRPO's rollouts and advantages."""

import numpy as np
import pytest
from helpers import MATCH, grpo, toy
from numpy.testing import assert_allclose, assert_array_equal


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
    for baseline, unscaled in (True, [-0.25, 0.5, 1]), (False, [0.5, 2, 2]):
        assert_allclose(grpo.rank_advantages(rewards, real, 2, 0.5, baseline)[real], unscaled / np.std(unscaled))
    assert_allclose(grpo.zscore_advantages(rewards, real, np.array([0, 0])), [[-1, 1], [0, 1]])


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_rank_advantages_by_brute_force(seed, baseline):
    rewards, real, lengths = random_episodes(np.random.default_rng(seed), 6)
    worst_first = sorted(range(6), key=lambda n: sum(rewards[:, n]))

    def to_go(t, n):
        return sum(0.9 ** (later - t) * rewards[later, n] for later in range(t, lengths[n]))

    expected = [
        (worst_first.index(n) // 2 + 1) / 3 * (to_go(t, n) - baseline * sum(to_go(t, m) for m in range(6)) / 6)
        for t, n in np.argwhere(real)
    ]
    assert_allclose(grpo.rank_advantages(rewards, real, 3, 0.9, baseline)[real], expected / np.std(expected))


@pytest.mark.parametrize("seed", range(5))
def test_zscore_advantages_against_scipy(seed):
    from scipy.stats import zscore

    rewards, real, _ = random_episodes(np.random.default_rng(seed), 6)
    expected = np.concatenate([zscore(rewards[:, :3].sum(0)), zscore(rewards[:, 3:].sum(0))])
    assert_allclose(grpo.zscore_advantages(rewards, real, np.array([0, 0, 0, 1, 1, 1])), expected * real)


def test_tied_returns_give_zero_advantages():
    rewards, real = np.array([[0.1, 0.0, 0.1], [0.0, 0.1, 0.0]]), np.ones((2, 3), bool)
    for baseline in True, False:
        assert_array_equal(grpo.rank_advantages(rewards, real, 3, 0.9, baseline), 0)
    assert_array_equal(grpo.zscore_advantages(rewards, real, np.zeros(3, int)), 0)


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
    assert len({tuple(actions) for actions in rollouts[0].actions[:8].T.tolist()}) > 3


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
