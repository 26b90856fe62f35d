"""Trying actions on a copy of the simulator, and the estimator that uses them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    batch_of,
    brief,
    checkpoint,
    edited,
    first_rollout,
    flags,
    hybrid,
    misleading,
    needs_box2d,
    ppo,
    refused,
    rows,
    same_agent,
    tiny,
    toy,
    train,
    trap,
)
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

CLASSIC = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCarContinuous-v0"]
TOY_TEXT = ["FrozenLake-v1", "Blackjack-v1", "Taxi-v4", "CliffWalking-v1"]
MUJOCO = ["Reacher-v5", "HalfCheetah-v5", "Hopper-v5", "Ant-v5", "Humanoid-v5"]
USERS = ["toy_envs:Nested-v0", "toy_envs:Wrapped-v0"]


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [(env_id, {}) for env_id in CLASSIC + TOY_TEXT + MUJOCO + USERS] + [("toy_envs:Nested-v0", {"noise": "global"})],
)
def test_trying_gives_what_taking_gives_and_changes_nothing(env_id, kwargs):
    """The reference is no copy: it is an env that replays the episode from its seed and then takes the action."""
    args = hybrid.Args(env_id=env_id, env_kwargs=json.dumps(kwargs))

    def play(env, actions):
        env.reset(seed=3)
        for action in actions:
            observation, reward, terminated, truncated, info = env.step(action.copy())
            yield [*observation, reward, terminated], info
            if terminated or truncated:
                env.reset()

    def replay(actions):
        return [outcome for outcome, _ in play(hybrid.FlatEnv(hybrid.make_env(args), args), actions)]

    trier = hybrid.TryActions(hybrid.FlatEnv(hybrid.make_env(args), args), 3)
    trier.action_space.seed(0)
    samples = [trier.action_space.sample() for _ in range(30)]
    taken = [sample[0] for sample in samples]
    outcomes, infos = zip(*play(trier, samples), strict=True)
    assert_array_equal(outcomes, replay(taken))
    assert_array_equal([info["outcomes"][0] for info in infos], outcomes)
    for t, k in (0, 1), (17, 2), (29, 1):
        assert_array_equal(infos[t]["outcomes"][k], replay([*taken[:t], samples[t][k]])[-1])
    hybrid.check_copying(args, steps=30)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        pytest.param(
            {"env_id": "LunarLander-v3", "env_kwargs": "{}"},
            ["LunarLander-v3 cannot be copied", "pickle"],
            marks=needs_box2d,
        ),
        ({"env_id": "toy_envs:Nested-v0", "env_kwargs": '{"hidden_after": 0}'}, ["Nested-v0", "different step"]),
        ({"vectorization": "envpool"}, ["envpool", "sync"]),
        ({"reward_scaling": "tahn"}, ["tahn", "module:function"]),
        ({"reward_scaling": "math:nope"}, ["math:nope", "module:function"]),
        ({"reward_scaling": "math:pi"}, ["math:pi", "not a function"]),
    ],
)
def test_refusals(cli, settings, words):
    status, _, error = cli(hybrid, *flags(tiny(hybrid, **settings)))
    assert status == 2
    assert all(word in " ".join(error.replace("│", " ").split()) for word in words)
    assert not Path("run").exists()


def test_a_rare_draw_from_a_global_generator_leaves_the_real_stream_alone():
    rewards = []
    for num_samples in 1, 4:
        args = hybrid.Args(
            env_id="toy_envs:Nested-v0", env_kwargs='{"noise": "rare"}', num_samples=num_samples, num_envs=1
        )
        envs = hybrid.make_envs(args)
        envs.reset(seed=0)
        rewards.append([envs.step(np.zeros((1, num_samples, 2), np.float32))[1].item() for _ in range(10)])
    assert rewards[0] == rewards[1]


def test_a_callback_that_is_bound_to_the_env_leaves_the_real_one_alone():
    """At cell 11, every tried action would collect the reward before the taken one."""
    envs = hybrid.make_envs(hybrid.Args(**trap("Doorbell"), num_envs=1))
    envs.reset(seed=0)
    *_, (_, reward, terminated, _, info) = (envs.step(np.ones((1, 4), int)) for _ in range(12))
    assert (reward.item(), terminated.item(), info["outcomes"][0, :, -2].tolist()) == (1, True, [1, 1, 1, 1])


def test_a_callback_that_would_reach_a_part_of_the_real_env_is_refused(cli):
    refused(cli, hybrid, trap("Doorbell", nested=True), "Purse.__init__.<locals>.<lambda>", "make it a method")


def test_state_that_escapes_only_later_stops_the_run():
    with pytest.raises(hybrid.RunError, match="different step"):
        train(hybrid, env_id="toy_envs:Nested-v0", env_kwargs='{"hidden_after": 150}', total_timesteps=1000)


def test_one_sample_without_scaling_is_ppo():
    names = "learning_rate", "gae_lambda", "gamma", "update_epochs", "num_minibatches", "hidden_dim", "norm_adv"
    settings = {name: getattr(ppo.Args, name) for name in names} | {"env_id": "Hopper-v5", "env_kwargs": "{}"}
    settings["soap_dim"] = 0  # an eigenbasis magnifies the last digit's rounding
    train(ppo, **settings, run_dir="ppo")
    train(hybrid, **settings, num_samples=1, reward_scaling="none")
    assert_close(checkpoint()["agent"], checkpoint("ppo")["agent"], atol=1e-5, rtol=1e-4)
    for ours, theirs in zip(rows(), rows("ppo"), strict=True):
        assert ours["losses/policy_loss"] == pytest.approx(theirs["losses/policy_loss"], abs=1e-4)


def test_advantages_by_hand():
    advantages = hybrid.group_advantages(np.array([[1.0, 2, 6], [4, 0, 2]]), taken=np.array([1.5, 4]))
    assert_allclose(advantages, [[1 - 4 + 3 * 0.5, 2 - 3.5, 6 - 1.5], [4 - 1, 0 - 3, 2 - 2]])


def test_estimator_has_the_known_mean_and_less_variance():
    """Two steps with a ~ N(m, 1). The first pays a and leads to state s = a; the second pays 2 s + a.

    The return is 3 a_0 + a_1, so its gradient is 3 for the first step's m and 1 for the second's. The critic is
    wrong on purpose, which must not matter at lambda = 1.
    """
    rng, episodes, spreads = np.random.default_rng(0), 200_000, []
    for samples in 1, 2, 8:
        actions = rng.normal(size=(2, episodes, samples))  # with m = 0, also the gradient of the log-density
        state = actions[0, :, :1]
        deltas = np.array([actions[0] + (1.5 * actions[0] + 1) - 0.7, 2 * state + actions[1] - (1.5 * state + 1)])
        taken = hybrid.gae(deltas[..., 0], np.array([[False], [True]]), gamma=1, gae_lambda=1)
        advantages = np.array([hybrid.group_advantages(deltas[t], taken[t]) for t in (0, 1)])
        gradients = (advantages * actions).mean(-1)
        assert_allclose(gradients.mean(1), [3, 1], atol=0.04)
        spreads.append(gradients.var(1))
    assert (np.diff(spreads, axis=0) < 0).all()
    assert (spreads[2] < spreads[0] / 2).all()


def test_tried_actions_train_the_actor_but_set_no_target_for_the_critic():
    args = hybrid.Args(**tiny(hybrid, norm_reward=False, reward_scaling="numpy:tanh"))
    agent = hybrid.make_agent(args)
    rollout = next(hybrid.collect_rollouts(hybrid.make_envs(args), agent, args, 0))
    before = batch_of(hybrid, agent, rollout, args)
    rollout.outcomes[:, :, 1, -2] += 1
    after = batch_of(hybrid, agent, rollout, args)
    assert torch.equal(before.returns, after.returns)
    assert (after.advantages[:, 1] > before.advantages[:, 1]).all()


def test_default_scaling_is_tanh_in_units_of_the_spread_of_returns():
    settings = toy(hybrid, "toy_envs:Counter-v0") | {"num_envs": 1, "num_steps": 5, "gamma": 0, "centre_values": False}
    args = hybrid.Args(**tiny(hybrid, **settings))
    agent = hybrid.make_agent(args)
    rollout = first_rollout(hybrid, agent, args)
    agent.return_moments.update(np.array([-20.0, 20.0]))
    scaled = 20 * np.tanh(np.array([1, 2, 11, 12]) / 20)
    expected = scaled / np.std([-20, 20, *scaled])
    assert_allclose(batch_of(hybrid, agent, rollout, args).returns.flatten(), expected, rtol=1e-5)


def test_an_edit_to_the_rollouts_rewards_decides_what_is_learned():
    """The tried actions keep the env's rewards, and three of every four actions are only tried."""
    before = "                batch = make_batch("
    copy = edited(hybrid, (before, "                rollout.rewards = -rollout.rewards\n" + before))
    settings = brief(hybrid, critic_first=False)
    assert train(hybrid, **settings, run_dir="plain")["eval_return_mean"] == 4
    assert train(copy, **settings)["eval_return_mean"] == 0


@pytest.mark.parametrize("unit", [1, 30, 1e6])
def test_under_tanh_a_better_reward_stays_better(unit):
    """Between -s and s, the slope of s * tanh(r / s) is at least 1 / cosh(1)^2."""
    rewards = unit * np.array([-100, -80, 0, 1e-3, 1, 80, 100])
    assert (np.diff(hybrid.scale_rewards(rewards, "tanh")) / np.diff(rewards) > 1 / np.cosh(1) ** 2).all()


def test_a_batch_that_misses_the_rare_prize_is_not_magnified():
    """Scaled to a spread of 1, such a batch would argue for the small reward as loudly as another for the prize."""
    args = hybrid.Args(**misleading("Raffle", chance=0), gamma=0)
    agent = hybrid.make_agent(args)
    agent.return_moments.update(np.tile([-100.0, 100.0], 10**5))  # as if earlier batches had seen prizes
    agent.advantage_moments.update(np.tile([-1.0, 1.0], 10**5))
    advantages = batch_of(hybrid, agent, first_rollout(hybrid, agent, args), args).advantages
    assert advantages[:, 1:].abs().max().item() == pytest.approx(1 / 100, rel=0.02)  # the small reward in that unit
    assert advantages[:, 0].std() < 1 / 100  # the taken action's are centred too


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_rare_large_reward_is_preferred_to_a_sure_small_one(seed):
    """The prize is worth 200 / 50 = 4 a step."""
    hybrid.train(hybrid.Args(**misleading("Raffle"), total_timesteps=20_000, seed=seed, run_dir="run"))
    assert hybrid.load_agent("run").act(0) == 1


@pytest.mark.slow
def test_a_users_scaling_function_is_used(cli):
    Path("my_scaling.py").write_text("def flip(reward):\n    return -min(reward, 5)\n")
    settings = tiny(hybrid, total_timesteps=600, eval_episodes=10)
    _, output, _ = cli(hybrid, *flags(settings), "--reward-scaling", "my_scaling:flip")
    assert "mean return 0.0 " in output  # it learned to answer wrongly
    train(hybrid, **settings | {"run_dir": "callable"}, reward_scaling=lambda reward: -min(reward, 5))
    assert same_agent("run", "callable")
    assert cli(hybrid, "--evaluate", "callable")[0] == 0
    assert cli(hybrid, "--resume", "run", "--total-timesteps", 700)[0] == 0


def test_steps_are_real_and_simulator_steps_count_the_tried_ones(monkeypatch):
    import toy_envs

    calls, step = [], toy_envs.Match.step
    monkeypatch.setattr(toy_envs.Match, "step", lambda env, action: calls.append(1) or step(env, action))
    monkeypatch.setattr(hybrid, "check_copying", lambda args: None)
    train(hybrid, num_samples=5, num_steps=10, total_timesteps=48)
    assert [(row["global_step"], row["charts/simulator_steps"]) for row in rows()] == [(16, 80), (32, 160), (48, 240)]
    assert len(calls) == 240 + 2 + 2 * 4  # a spot check per env, and two evaluation episodes


@needs_box2d
def test_one_sample_needs_no_copy():
    summary = train(hybrid, env_id="LunarLander-v3", env_kwargs="{}", num_samples=1, eval_episodes=1)
    assert summary["global_step"] == rows()[-1]["charts/simulator_steps"] >= 90
