"""What PPO and Hybrid GRPO add to the paper's update, and the flags that take it away again."""

import copy
import math
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import batch_of, checkpoint, hybrid, name_of, ppo, rows, tiny, toy, train, update
from numpy.testing import assert_allclose, assert_array_equal
from torch.distributions import Normal
from torch.testing import assert_close

PENDULUM = {"env_id": "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 7}'}
both = pytest.mark.parametrize("script", [ppo, hybrid], ids=name_of)


def collected(script, count, **settings):
    args = script.Args(**tiny(script, **PENDULUM) | settings)
    torch.manual_seed(0)
    agent = script.make_agent(args)
    return args, agent, list(islice(script.collect_rollouts(script.make_envs(args), agent, args, 0), count))


def test_paper_gives_the_papers_settings_except_those_that_are_given():
    table_3 = {"num_envs": 1, "num_steps": 2048, "update_epochs": 10, "num_minibatches": 2048 // 64, "clip_coef": 0.2}
    table_3 |= {"learning_rate": 3e-4, "anneal_lr": False, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0}
    assert vars(ppo.settled(ppo.parse_args(["--paper"]))).items() >= table_3.items()
    for args in ppo.parse_args(["--gamma", "0.993", "--paper"]), ppo.Args(paper=True, gamma=0.993):  # the usual default
        assert vars(ppo.settled(args)).items() >= (table_3 | {"gamma": 0.993}).items()


def test_paper_gives_the_papers_update(monkeypatch):
    """Three iterations of `train`, repeated with loops, torch.distributions and torch's Adam."""
    small = "--env-id Pendulum-v1 --num-steps 128 --num-minibatches 1 --total-timesteps 380 --eval-episodes 1"
    args = ppo.parse_args(f"--paper {small} --no-norm-obs --no-norm-reward --no-norm-adv --run-dir run".split())
    make_batch, seen = ppo.make_batch, []
    monkeypatch.setattr(ppo, "make_batch", lambda *given: seen.append(copy.deepcopy(given[:2])) or make_batch(*given))
    ppo.train(args)

    agent = seen[0][0]
    adam = torch.optim.Adam(agent.parameters(), 3e-4, eps=1e-5)
    for _, rollout in seen:
        states, real = torch.tensor(rollout.observations[:, 0]).float(), rollout.real[:, 0]
        values, advantages, ahead = agent.critic(states)[:, 0].detach(), torch.zeros(128), 0
        for t in reversed(range(128)):
            ahead = 0 if rollout.truncated[t, 0] else 0.99 * 0.95 * ahead
            advantages[t] = ahead = ahead + rollout.rewards[t, 0] + 0.99 * values[t + 1] - values[t]
        states, actions, advantages = states[:-1][real], rollout.actions[real, 0], advantages[real]
        returns = values[:-1][real] + advantages
        old = None
        for _ in range(10):
            log_probs = Normal(agent.actor.network(states), agent.actor.log_std.exp()).log_prob(actions)[:, 0]
            old = log_probs.detach() if old is None else old
            ratio = (log_probs - old).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            adam.zero_grad()
            (0.25 * (agent.critic(states)[:, 0] - returns).square().mean() - gain).backward()
            adam.step()
    assert len(seen) == 3
    for name, weight in agent.named_parameters():
        assert_close(checkpoint()["agent"][name], weight.detach(), atol=2e-5, rtol=0)


def test_joined_rollouts_are_the_long_rollout():
    args, _, rollouts = collected(ppo, 3, num_steps=4)
    *_, short = map(ppo.Window(args).extend, rollouts)
    (long,) = collected(ppo, 1, num_steps=12)[2]
    for name in "observations", "actions", "rewards", "terminated", "truncated", "real":
        assert_allclose(vars(short)[name], vars(long)[name], atol=1e-6)
    assert (len(short.infos), list(short.episodes)) == (12, long.episodes)


@both
def test_an_older_policys_steps_are_weighted_by_how_much_likelier_they_have_become(script):
    args, agent, (older, newer) = collected(script, 2)
    window, played = script.Window(args), copy.deepcopy(agent.actor)
    window.reweigh(batch_of(script, agent, window.extend(older), args))
    agent.actor.network[-1].bias.data += 0.7
    batch = batch_of(script, agent, window.extend(newer), args)
    then, now = (Normal(actor.network(batch.observations), 1) for actor in (played, agent.actor))
    odds = (now.log_prob(batch.actions) - then.log_prob(batch.actions)).exp()[..., 0].detach()
    odds[older.real.sum() :] = 1
    assert odds.min() < 0.5 < 2 < odds.max()
    assert_close(window.reweigh(batch).advantages, odds.clamp(max=2) * batch.advantages)


@both
def test_a_policy_that_returns_to_an_action_it_had_left_far_behind_stays_finite(script):
    args, agent, (older, newer) = collected(script, 2)
    window, bias = script.Window(args), agent.actor.network[-1].bias.data
    window.reweigh(batch_of(script, agent, window.extend(older), args))
    bias += 20  # the older actions now have a probability of e^-200
    batch = window.reweigh(batch_of(script, agent, window.extend(newer), args))
    bias -= 20
    rows = slice(older.real.sum())
    metrics = update(
        script, agent, torch.optim.SGD(agent.parameters(), 0), script.Batch(*(x[rows] for x in batch)), args
    )
    assert np.isfinite(list(metrics.values())).all()


@both
def test_each_update_sees_the_last_rollouts(script, monkeypatch):
    make_batch, seen = script.make_batch, []
    monkeypatch.setattr(script, "make_batch", lambda *given: seen.append(given[1].rewards) or make_batch(*given))
    train(script, **PENDULUM, window=3, total_timesteps=130, critic_first=False)
    assert [len(rewards) for rewards in seen] == [16, 32, 48, 48, 48]
    assert_array_equal(seen[4][:32], seen[3][16:])


@pytest.mark.parametrize(("num_steps", "expected"), [(16, 4), (1600, 6)])
def test_a_larger_batch_gets_more_gradient_steps(num_steps, expected):
    train(ppo, env_id="Pendulum-v1", env_kwargs="{}", num_steps=num_steps, total_timesteps=1, eval_episodes=1)
    assert checkpoint()["optimizer"]["state"][0]["step"] == expected


@both
@pytest.mark.parametrize("anneal_lr", [True, False])
def test_the_actors_rate_follows_the_kl_within_its_limits(script, anneal_lr):
    """Without annealing, neither the rate nor the KL that it aims at falls."""
    train(script, learning_rate=0.01, steer_kl=0.01, total_timesteps=600, anneal_lr=anneal_lr)
    gain, kl, start, moves = 1, 0, 0, set()
    for row in rows():
        left = 1 - start / 600 if anneal_lr else 1
        moves.add(move := 1.1 if kl < 0.01 * left else 1 / 1.1)
        gain = np.clip(gain * move, 1 / 16, 3)
        assert row["charts/learning_rate"] == pytest.approx(gain * 0.01 * left)
        kl, start = row["losses/kl"], row["global_step"]
    assert len(moves) == 2
    assert checkpoint()["optimizer"]["param_groups"][1]["lr"] == pytest.approx(0.01 * left)


@pytest.mark.parametrize(
    ("settings", "remaining", "expected"),
    [
        ({}, 1, [0.5, 1]),
        ({}, 0.5, [0.25, 0.5]),
        ({}, 0.01, [0.1, 0.2]),
        ({"hold_noise": False}, 1, [0.1, 0.2]),
        ({"init_log_std": math.log(8) / 2}, 0.5, [1, 2]),
    ],
)
def test_noise_is_held_up_in_proportion(settings, remaining, expected):
    args = ppo.Args(**settings)
    actor = ppo.GaussianActor(1, gym.spaces.Box(-1, 1, (2,)), 4, args.init_log_std, 1)
    actor.log_std.data = torch.tensor([0.1, 0.2]).log()
    ppo.hold_noise(actor, remaining, args)
    assert actor.log_std.exp().tolist() == pytest.approx(expected)


@both
def test_training_holds_the_noise(script, monkeypatch):
    original, seen = script.update, []

    def silencing_update(agent, *others):
        seen.append(agent.actor.log_std.item())
        metrics = original(agent, *others)
        agent.actor.log_std.data -= 5
        return metrics

    monkeypatch.setattr(script, "update", silencing_update)
    train(script, env_id="Pendulum-v1", env_kwargs="{}", total_timesteps=128)
    assert_allclose(np.exp(seen), [1, 0.75, 0.5, 0.25], rtol=1e-5)


def test_only_a_mean_past_a_real_bound_is_penalised():
    space = gym.spaces.Box(np.float32([-5, 0, -np.inf]), np.float32([5, 1, np.inf]))
    policy = ppo.Gaussian(torch.tensor([[0.9, -3, 9], [1.5, 1, -9]]), torch.zeros(3))
    actor = ppo.GaussianActor(1, space, 4, 0, 1)
    assert ppo.exploration_loss(actor, policy, 0.5, ppo.Args(bound_coef=3)) == 3 * (2**2 + 0.5**2) / 2


def test_discrete_actions_get_an_entropy_bonus_that_falls_with_the_pace():
    policy = ppo.Categorical(torch.tensor([[[math.log(0.5), math.log(0.5), ppo.NEVER]]]))
    assert ppo.exploration_loss(None, policy, 0.25, ppo.Args(explore_coef=2)) == pytest.approx(-0.5 * math.log(2))


@both
def test_bound_coef_pulls_a_saturated_mean_back(script):
    def mean_after(bound_coef):
        args, agent, (rollout,) = collected(script, 1, **toy(script, "toy_envs:Constant-v0"), bound_coef=bound_coef)
        agent.actor.network[-1].bias.data += 5
        batch = batch_of(script, agent, rollout, args)
        batch.advantages.zero_()  # as when every sample is clipped to the same action
        update(script, agent, torch.optim.SGD(agent.actor.parameters(), 0.1), batch, args)
        return agent.actor.network[-1].bias.mean()

    assert mean_after(0.1) < mean_after(0) - 0.01
