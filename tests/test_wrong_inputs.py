"""The agent gets the inputs that it trained on, and the score is the task's, or else the user is told."""

import json
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import brief, flags, grpo, misleading, ppo, refused, rows, tiny, train


def test_the_fallback_limit_counts_the_agents_steps(script):
    settings = misleading("Frames", frames=1200) | {"wrappers": "misleading_envs:skip_frames", "eval_episodes": 1}
    with warnings.catch_warnings(action="error"):
        assert train(script, **settings)["eval_return_mean"] == 1200


def test_a_cut_is_announced_in_evaluation_too_but_not_an_envs_own_end():
    with warnings.catch_warnings(action="error"):
        assert train(ppo, **misleading("Frames", frames=1000, truncates=True))["eval_return_mean"] == 1000
    with pytest.warns(UserWarning, match="cut at 1000 steps.*max_episode_steps"):
        assert ppo.train(ppo.Args(evaluate="run", env_kwargs={"frames": 1001}))["eval_return_mean"] == 1000


def test_log_info_is_not_fooled_by_a_reused_array():
    summary = train(ppo, **misleading("Wins", reuses_array=True), log_info="is_success", eval_episodes=100)
    assert summary["eval_is_success_mean"] == summary["eval_return_mean"] == pytest.approx(0.25, abs=0.15)
    assert all(row["charts/is_success"] == row["charts/episodic_return"] for row in rows())


def test_log_info_says_how_many_episodes_lacked_the_key(capsys):
    summary = train(ppo, **misleading("Wins", reuses_array=False), log_info="is_success", eval_episodes=100)
    lacking = round(100 - 100 * summary["eval_return_mean"])
    assert f"{lacking} of 100 episodes ended with no number in info['is_success']" in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["--evaluate", "--init-from"])
def test_dict_keys_in_another_order_are_refused(script, cli, verb):
    train(script, **misleading("Ordered"))
    status, _, error = cli(script, verb, "run", "--env-kwargs", '{"order": "yx"}')
    assert (status, "order ['x', 'y'], not ['y', 'x']" in error) == (2, True)


@pytest.mark.parametrize("multi", [False, True])
def test_a_discrete_observation_outside_its_space(script, cli, multi):
    """It stops a new run, is harmless once the episode has ended, and only warns for an agent that is saved."""
    refused(cli, script, misleading("Strays", at=1, multi=multi), "outside", "Discrete(")
    status, _, error = cli(script, *flags(tiny(script, **misleading("Strays", at=3, multi=multi))))
    assert (status, "outside" in error) == (1, True)
    assert train(script, **misleading("Strays", at=5, multi=multi), **brief(script))["eval_return_mean"] == 5
    with pytest.warns(UserWarning, match="outside"):
        script.train(script.Args(evaluate="run", env_kwargs={"at": 3, "multi": multi}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (misleading("Wordy"), "Text .* read as magnitudes"),
        ({"wrappers": "gymnasium.wrappers:NormalizeObservation"}, "NormalizeObservation: its statistics are not saved"),
        ({"env_kwargs": {"bonus": np.array(0)}}, "saved as text"),
    ],
)
def test_what_works_poorly_trains_with_a_warning(settings, words):
    with pytest.warns(UserWarning, match=words):
        train(ppo, **settings)


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_wrapper_with_statistics_is_named_when_it_breaks_shared_starts():
    with pytest.raises(grpo.RunError, match="NormalizeObservation"):
        train(
            grpo,
            wrappers="gymnasium.wrappers:NormalizeObservation",
            advantage="zscore",
            env_id="CartPole-v1",
            env_kwargs="{}",
            total_timesteps=400,
        )


def test_a_mask_for_an_agent_without_masks_warns_but_an_env_that_offers_one_does_not():
    with warnings.catch_warnings(action="error"):
        train(ppo, env_id="Taxi-v4", env_kwargs="{}")
    with pytest.warns(UserWarning, match="trained without --action-mask"):
        ppo.load_agent("run").act(0, action_mask=np.ones(6))


def test_a_tuple_in_env_kwargs_stays_a_tuple(script):
    assert (
        train(script, env_id="misleading_envs:Goal-v0", env_kwargs={"goal": (np.int64(1), 2)})["eval_return_mean"] == 5
    )
    assert script.train(script.Args(evaluate="run"))["eval_return_mean"] == 5
    assert json.loads(script.Args(env_kwargs={"goal": [1, None]}).env_kwargs) == {"goal": [1, None]}


@pytest.mark.parametrize("wrapper", [lambda env: env, partial(gym.wrappers.FrameStackObservation, stack_size=2)])
def test_a_wrapper_with_no_name_warns_and_its_run_opens_when_it_is_given_again(wrapper):
    with pytest.warns(UserWarning, match="give `wrappers` again"):
        train(ppo, wrappers=[wrapper])
        assert ppo.train(ppo.Args(resume="run", total_timesteps=150, wrappers=[wrapper]))["global_step"] >= 150
    assert ppo.load_agent("run", wrappers=[wrapper]).observation_moments.count >= 150
