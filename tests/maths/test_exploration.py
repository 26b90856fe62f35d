"""Noise that lasts, envs that are out of step, and what saved runs keep of them."""

from itertools import islice

import numpy as np
import pytest
import torch
from helpers import checkpoint, first_rollout, grpo, hybrid, name_of, ppo, train, trpo
from numpy.testing import assert_allclose, assert_array_equal


def draws(policy, steps, global_step=0, **settings):
    torch.manual_seed(0)
    explorer = ppo.Explorer(ppo.Args(total_timesteps=100, **{"noise_steps": 8} | settings))
    return torch.stack([explorer.sample(policy, global_step) for _ in range(steps)])


def standard_normal(envs):
    return ppo.Gaussian(torch.zeros(envs, 1), torch.zeros(1))


def test_every_fourth_env_keeps_its_noise_for_noise_steps():
    changed = draws(standard_normal(8), 10, noise_steps=3)[..., 0].diff(dim=0) != 0
    assert changed[:, [0, 1, 2, 4, 5, 6]].all()
    assert changed[:, 3].tolist() == changed[:, 7].tolist() == [0, 0, 1] * 3


@pytest.mark.parametrize("settings", [{"global_step": 25}, {"noise_steps": 1}])
def test_late_in_a_run_or_switched_off_it_is_plain_sampling(settings):
    policy = standard_normal(8)
    torch.manual_seed(0)
    expected = torch.stack([policy.sample() for _ in range(5)])
    assert torch.equal(draws(policy, 5, **settings), expected)


def test_each_action_still_has_the_policys_distribution():
    odds = torch.tensor([0.7, 0.0, 0.3])
    choices = draws(ppo.Categorical(odds.log().expand(400, 3)), 800)[:, 3::4]
    assert_allclose(choices.flatten().bincount() / choices.numel(), odds, atol=0.02)
    noise = draws(standard_normal(400), 800)[::8, 3::4, 0]
    assert_allclose([noise.mean(), noise.std(0).mean(), noise.std(1).mean()], [0, 1, 1], atol=0.03)


def test_the_noise_lasts_and_not_the_action():
    torch.manual_seed(0)
    explorer = ppo.Explorer(ppo.Args(noise_steps=8))
    first, second = (explorer.sample(ppo.Gaussian(torch.full((4, 1), mean), torch.zeros(1)), 0) for mean in (0.0, 5.0))
    assert (second - first)[3].item() == pytest.approx(5)


@pytest.mark.parametrize("script", [grpo, ppo, trpo], ids=name_of)
@pytest.mark.parametrize("noise_steps", [1, 4, 8])
def test_rollouts_have_the_noise_that_the_flag_asks_for(script, noise_steps):
    args = script.Args(env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 16}', noise_steps=noise_steps)
    agent = script.make_agent(args)
    torch.nn.init.zeros_(agent.actor.network[-1].weight)
    actions = first_rollout(script, agent, args).actions[:16]
    assert [len(actions[:, n].unique()) for n in range(16)] == [16, 16, 16, 16 // noise_steps] * 4


@pytest.mark.parametrize("vectorization", ["sync", "async", "envpool"])
@pytest.mark.parametrize("stagger", [True, False])
def test_staggered_envs_reach_their_limit_at_different_times(vectorization, stagger):
    if vectorization == "envpool":
        pytest.importorskip("envpool")
    shape = {"num_envs": 3, "num_steps": 2, "window": 2, "vectorization": vectorization, "stagger": stagger}
    args = ppo.Args(env_id="MountainCarContinuous-v0", env_kwargs='{"max_episode_steps": 10}', **shape)
    envs = ppo.make_envs(args)
    rollouts = list(islice(ppo.collect_rollouts(envs, ppo.make_agent(args), args, 0), 10))
    envs.close()
    truncated = np.concatenate([rollout.truncated for rollout in rollouts])
    starts = [0, 4, 8] if stagger else [0, 0, 0]
    assert_array_equal(truncated.argmax(0), np.add(starts, 9))
    speeds = np.concatenate([rollout.observations[:-1, :, 1] for rollout in rollouts])
    assert not speeds[starts, range(3)].any()  # an episode starts at rest

    # The part of an episode that a restart drops is not added to the next one.
    rewards = np.concatenate([rollout.rewards for rollout in rollouts])
    expected = [(rewards[start : start + 10, n].sum(), 10) for n, start in enumerate(starts)]
    episodes = [(each["episodic_return"], each["episodic_length"]) for r in rollouts for each in r.episodes]
    assert_allclose(episodes[:3], expected)


@pytest.mark.parametrize(("freeze_norm", "count"), [(True, 64), (False, 128)])
def test_hybrids_statistics_stop_halfway(freeze_norm, count):
    train(hybrid, env_id="Pendulum-v1", env_kwargs="{}", freeze_norm=freeze_norm, total_timesteps=128)
    assert checkpoint()["agent"]["observation_moments.count"] == count


@pytest.mark.slow
@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
def test_the_defaults_find_the_mountain_top(script):
    args = script.Args(env_id="MountainCarContinuous-v0", total_timesteps=100_000)
    assert script.train(args)["eval_return_mean"] >= 90
