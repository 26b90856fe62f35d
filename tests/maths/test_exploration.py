"""The noise that lasts, in every main script."""

import pytest
import torch
from helpers import first_rollout, grpo, name_of, ppo, trpo
from numpy.testing import assert_allclose


def explore(policy, t, seed, noise_steps):
    actions = policy.sample()
    trpo.repeat_noise(actions, policy, t, 0, trpo.Args(seed=seed, noise_steps=noise_steps))
    return actions


def draws(policy, steps, noise_steps=8):
    torch.manual_seed(0)
    return torch.stack([explore(policy, t, 77, noise_steps) for t in range(steps)])


def standard_normal(envs):
    return ppo.Gaussian(torch.zeros(envs, 1), torch.zeros(1))


def test_every_fourth_env_keeps_its_noise_for_noise_steps():
    changed = draws(standard_normal(8), 10, noise_steps=3)[..., 0].diff(dim=0) != 0
    assert changed[:, [0, 1, 2, 4, 5, 6]].all()
    assert changed[:, 3].tolist() == changed[:, 7].tolist() == [0, 0, 1] * 3


def test_switched_off_it_is_plain_sampling():
    policy = standard_normal(8)
    torch.manual_seed(0)
    expected = torch.stack([policy.sample() for _ in range(5)])
    assert torch.equal(draws(policy, 5, noise_steps=1), expected)


def test_each_action_still_has_the_policys_distribution():
    odds = torch.tensor([0.7, 0.0, 0.3])
    choices = draws(ppo.Categorical(odds.log().expand(400, 3)), 800)[:, 3::4]
    assert_allclose(choices.flatten().bincount() / choices.numel(), odds, atol=0.02)
    noise = draws(standard_normal(400), 800)[::8, 3::4, 0]
    assert_allclose([noise.mean(), noise.std(0).mean(), noise.std(1).mean()], [0, 1, 1], atol=0.03)


def test_the_noise_lasts_and_not_the_action():
    first, second = (explore(ppo.Gaussian(torch.full((4, 1), t * 5.0), torch.zeros(1)), t, 0, 8) for t in (0, 1))
    assert (second - first)[3].item() == pytest.approx(5)


@pytest.mark.parametrize("script", [grpo, ppo, trpo], ids=name_of)
@pytest.mark.parametrize("noise_steps", [1, 4, 8])
def test_rollouts_have_the_noise_that_the_flag_asks_for(script, noise_steps):
    args = script.Args(
        env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 16}', noise_steps=noise_steps, num_envs=16
    )
    agent = script.make_agent(args)
    torch.nn.init.zeros_(agent.actor.network[-1].weight)
    actions = first_rollout(script, agent, args).actions[:16]
    assert [len(actions[:, n].unique()) for n in range(16)] == [16, 16, 16, 16 // noise_steps] * 4


def test_it_ends_after_25000_steps():
    for script in grpo, trpo:
        args = script.Args(env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 16}', total_timesteps=1e6)
        agent, envs = script.make_agent(args), script.make_envs(args)
        torch.nn.init.zeros_(agent.actor.network[-1].weight)
        if script is grpo:
            rollout = grpo.collect_rollout(envs, agent, args, 25_000)
        else:
            rollout = next(trpo.collect_rollouts(envs, agent, args, 25_000))
        assert len(rollout.actions[:16, 3].unique()) == 16


@pytest.mark.slow
@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
def test_the_defaults_find_the_mountain_top(script):
    args = script.Args(env_id="MountainCarContinuous-v0", total_timesteps=200_000)
    assert script.train(args)["eval_return_mean"] >= 90
