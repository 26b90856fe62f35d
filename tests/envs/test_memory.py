"""memory_traces.py."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import blocks, brief, commands, grpo, hybrid, misleading, ppo, section, toy, train
from numpy.testing import assert_allclose, assert_array_equal

from memory_traces import Memory

MEMORY = {"wrappers": ["memory_traces:Memory"]}


def test_what_the_agent_sees_against_closed_form_sums_and_after_a_reset():
    env, rng = Memory(gym.make("CartPole-v1")), np.random.default_rng(0)
    first = env.reset(seed=0)[0]
    presents = [np.append(np.float32(env.unwrapped.state), [0, 0])]
    for t in range(1, 9):
        action = rng.integers(2)
        seen = env.step(action)[0].reshape(7, 6)
        presents.append(np.append(np.float32(env.unwrapped.state), np.eye(2)[action]))
        past = [presents[max(0, t - lag)] for lag in (1, 2, 3)]
        for rate in 0.2, 0.05, 0.01:
            weights = [(1 - rate) ** (t - 1)] + [rate * (1 - rate) ** (t - 1 - k) for k in range(1, t)]
            past.append(np.dot(weights, presents[:t]))
        assert_allclose(seen, [presents[t], *(presents[t] - each for each in past)], atol=1e-12)
    assert_array_equal(env.reset(seed=0)[0], first)
    assert not first[4:].any()


@pytest.mark.parametrize(
    "spaces",
    [{"observations": name} for name in toy_envs.OBSERVATIONS if name != "sequence"]
    + [{"actions": name} for name in toy_envs.ACTIONS if name not in ("dict", "integer")],
    ids=str,
)
def test_every_space_that_the_scripts_take(spaces):
    assert train(ppo, **toy(ppo, **spaces, flat_reward=True), **MEMORY, total_timesteps=1)["eval_return_mean"] == 4


@pytest.mark.every_script
def test_a_cue_that_has_gone_is_remembered(script):
    settings = brief(script, **misleading("Fleeting"), **MEMORY, total_timesteps=2400)
    assert train(script, **settings)["eval_return_mean"] == 5


def test_without_memory_it_is_not():
    assert train(ppo, **misleading("Fleeting"), **brief(ppo, eval_episodes=20))["eval_return_mean"] < 4.5


def test_masks_pass_through(script):
    settings = {"env_id": "odd_envs:Legal-v0", "env_kwargs": "{}", "action_mask": True}  # it asserts each move is legal
    assert train(script, **settings, **brief(script), **MEMORY)["eval_return_mean"] > 4


def test_tried_actions_leave_no_trace():
    args = hybrid.Args(env_id="Pendulum-v1", num_envs=1, **MEMORY)
    trier, plain = hybrid.make_envs(args).envs[0], hybrid.make_env(args)
    trier.reset(seed=0), plain.reset(seed=0)
    for actions in np.random.default_rng(0).uniform(-2, 2, (9, 4, 1)).astype(np.float32):
        assert_array_equal(trier.step(actions)[0], plain.step(actions[0])[0])


def test_groups_share_their_starts():
    args = grpo.Args(advantage="zscore", num_envs=4, n_groups=2, **MEMORY)
    envs, agent = grpo.make_envs(args), grpo.make_agent(args)
    for step in 0, 100:
        starts = list(map(tuple, grpo.collect_rollout(envs, agent, args, step).observations[0]))
        assert [starts.index(start) for start in starts] == [0, 0, 2, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_docs_train_act_and_export(cli, monkeypatch):
    page, names = section("wrappers.md", "Memory"), {}
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert cli(ppo, *commands(blocks(page, "sh")[0])[1][2:])[0] == 0
    exec("".join(blocks(page, "python")), names)
    assert names["total"] > 0.9
    assert names["actions"][0] == names["agent"].act(names["seen"])
