import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import several_agents
from helpers import ppo, rows
from numpy.testing import assert_array_equal
from PIL import Image

RELAY = "example_envs:Relay"
BEST = 1 * 1 + 2 * 2 + 3 * 3  # each agent's steps times its pay


def best_actions(seen):
    return (seen["observation"] + seen["agent"]) % 2


@pytest.mark.parametrize("cut", [False, True])
def test_under_a_team_reward_every_seat_is_paid_for_its_team_until_the_last_agent_finishes(cut):
    envs = several_agents.Seats(6, make=RELAY, cut=cut)
    seen, _ = envs.reset(seed=0)
    assert_array_equal(seen["agent"], [0, 1, 2, 0, 1, 2])
    # The team's pay, whether its episode ends, and who plays afterwards. The fourth step is the reset.
    steps = [(6, False, [0, 1, 1]), (5, False, [0, 0, 1]), (3, True, [0, 0, cut]), (0, False, [1, 1, 1])]
    for pay, ends, playing in 2 * steps:
        actions = best_actions(seen)
        actions[3:] = 1 - actions[3:]  # the second team is always wrong
        seen, rewards, terminated, truncated, _ = envs.step(actions)
        assert_array_equal(rewards, [pay] * 3 + [0] * 3)
        assert_array_equal(terminated, [ends and not cut] * 6)
        assert_array_equal(truncated, [ends and cut] * 6)
        assert_array_equal(seen["playing"], 2 * playing)


def test_each_agent_is_paid_its_own_reward_in_units_that_average_the_total():
    envs = several_agents.Seats(3, make=RELAY, own_rewards=True)
    seen, _ = envs.reset(seed=0)
    for pay in [1, 2, 3], [0, 2, 3], [0, 0, 3]:
        seen, rewards, *_, info = envs.step(best_actions(seen))
        assert_array_equal(rewards, 3 * np.array(pay))
    assert [info[f"return_{name}"][0] for name in ("first", "second", "third")] == [1, 4, 9]


@pytest.mark.parametrize(
    ("flags", "each"), [([], "-2.00"), (["--team-reward", "--env-kwargs", '{"mask_in": "observation"}'], "0.0")]
)
def test_agents_play_for_themselves_or_for_the_team_and_within_their_masks(cli, flags, each):
    status, output, error = cli(several_agents, "--env", "example_envs:Duel", "--total-timesteps", 2500, *flags)
    assert status == 0, error
    assert output.splitlines()[-3:-1] == [f"Evaluation: mean return_{name} {each}" for name in ("left", "right")]


@pytest.mark.parametrize("keywords", ['{"keeps_agents": true}', '{"unlike": "observation"}'])
def test_an_env_that_keeps_its_finished_agents_or_has_unlike_observations_is_played_to_its_end(keywords):
    args = several_agents.Args(env=RELAY, env_kwargs=keywords, total_timesteps=1, num_teams=1)
    assert several_agents.train(args)["eval_length_mean"] == 3 + 2 + 1


def test_only_playing_agents_take_turns():
    env, turns, ended = gym.make("Team-v0", make=RELAY), [], [False]
    seen, _ = env.reset(seed=0)
    while not any(ended):
        agent = seen["agent"]
        seen, reward, *ended, _ = env.step(best_actions(seen))
        turns.append((agent, reward))
    assert turns == [(0, 0), (1, 0), (2, 6), (1, 0), (2, 5), (2, 3)]


def test_ppo_opens_a_teams_run():
    settings = {"total_timesteps": 100, "num_teams": 1, "capture_video": True, "run_dir": "run"}
    summary = several_agents.train(several_agents.Args(env=RELAY, **settings))
    assert Image.open("run/video.gif").n_frames == 4
    assert ppo.train(ppo.Args(evaluate="run"))["eval_return_mean"] == summary["eval_return_mean"]
    assert ppo.train(ppo.Args(resume="run", total_timesteps=300))["global_step"] >= 300


@pytest.mark.slow
def test_one_policy_learns_each_agents_part():
    summary = several_agents.train(several_agents.Args(env=RELAY, total_timesteps=15_000, run_dir="run"))
    assert summary["eval_return_mean"] > 0.85 * BEST  # chance gives half
    assert 0.6 * BEST < rows()[-1]["charts/episodic_return"] <= BEST


@pytest.mark.parametrize(
    ("env", "keywords", "cause"),
    [
        ("mpe/no_such-v1", "{}", "nor a PettingZoo id"),
        (RELAY, '{"unlike": "action"}', "same action space"),
        (RELAY, '{"speed": 1}', "speed"),
        (RELAY, "[1]", "JSON object"),
        ("example_envs:Walk", "{}", "not make a PettingZoo parallel env"),
        ("example_envs:Absent", "{}", "cannot load"),
    ],
)
def test_refusals(cli, env, keywords, cause):
    status, _, error = cli(several_agents, "--env", env, "--env-kwargs", keywords)
    assert status == 2
    assert cause in error
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_the_score_is_what_the_team_earns_in_pettingzoos_own_loop(continuous):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    keywords = {"N": 2, "continuous_actions": continuous}
    settings = {"env_kwargs": json.dumps(keywords), "total_timesteps": 500, "eval_episodes": 1, "run_dir": "run"}
    summary = several_agents.train(several_agents.Args(env="mpe2:mpe/simple_spread-v4", **settings))

    agent, env, total = ppo.load_agent("run"), spread.parallel_env(**keywords), 0.0
    observations, _ = env.reset(seed=ppo.make_seeds("scoring", 1, 1)[0])
    while env.agents:
        seen = {
            name: {"observation": observations[name], "agent": i, "playing": 1} for i, name in enumerate(env.agents)
        }
        observations, rewards, *_ = env.step({name: np.array(agent.act(seen[name])) for name in seen})
        total += sum(rewards.values())
    assert summary["eval_return_mean"] == pytest.approx(total)
