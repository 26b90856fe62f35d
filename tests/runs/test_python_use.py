"""Calling a script from a program: callbacks, random generators, settings, and exporting the agent."""

import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
import torch
from gymnasium.spaces import flatten
from helpers import checkpoint, grpo, hybrid, name_of, ppo, rows, same_agent, tiny, toy, train, trpo
from numpy.testing import assert_allclose


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_callers_generators_are_left_as_they_were(script):
    random.seed(7), np.random.seed(7), torch.manual_seed(7)
    expected = draws()
    random.seed(7), np.random.seed(7), torch.manual_seed(7)
    train(script, eval_deterministic=False, capture_video=True)
    script.evaluate(script.load_agent("run"), script.load_args("run"))
    script.train(script.Args(evaluate="run"))
    with pytest.raises(script.UsageError):
        train(script)
    assert draws() == expected


def test_the_callers_thread_count_is_left_as_it_was():
    torch.set_num_threads(3)
    train(ppo)
    ppo.train(ppo.Args(evaluate="run"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert threads == 3


def test_the_callback_gets_every_row_and_false_ends_the_run_cleanly(script):
    seen = []
    train_to_the_end = script.train(script.Args(**tiny(script, run_dir=None)), callback=seen.append)
    assert seen == rows(train_to_the_end.run_dir)
    summary = script.train(script.Args(**tiny(script)), callback=lambda row: np.int64(row["global_step"]) < 40)
    assert len(rows()) == 2
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert summary["global_step"] == checkpoint()["global_step"] == rows()[-1]["global_step"]
    assert script.train(script.Args(resume="run"))["global_step"] >= 90


def test_args_rebuilt_from_a_config_repeat_the_run(script):
    args = script.Args(**tiny(script, seed=4, wrappers=("odd_envs:tenfold",), log_info=("t",)))
    script.train(args)
    assert script.load_args("run/config.json") == script.load_args(Path("run")) == replace(args, run_dir=None)
    assert same_agent("run", script.train(script.load_args("run")).run_dir)


def test_an_args_holds_the_values_that_will_be_used():
    paper = ppo.Args(paper=True)
    assert (paper.clip_coef, paper.num_envs) == (0.2, 1)
    paper.num_envs = 16
    used = ppo.settled(replace(paper, clip_coef=0.15))
    assert (used.clip_coef, used.num_envs, used.num_steps) == (0.15, 16, 2048)
    train(ppo, seed=9)
    assert (ppo.Args(resume="run").seed, ppo.Args(evaluate="run", seed=1).seed) == (9, 1)
    with pytest.raises(ppo.UsageError, match="paper=True has had no effect"):
        ppo.settled(replace(ppo.Args(), paper=True))
    with pytest.raises(TypeError, match="no setting sede"):
        ppo.Args(sede=1)


def test_wrappers_apply_in_order_and_are_saved(script):
    flat = toy(script, flat_reward=True)
    assert train(script, **flat, wrappers=["odd_envs:plus_one", odd_envs.tenfold])["eval_return_mean"] == 4 * 20
    assert rows()[0]["charts/episodic_return"] == 4 * 20
    assert script.train(script.Args(resume="run", total_timesteps=200))["eval_return_mean"] == 4 * 20


def test_env_kwargs_keep_their_types_or_are_refused(script):
    summary = train(script, env_id="misleading_envs:Goal-v0", env_kwargs={"goal": (np.int64(1), 2)})
    assert summary["eval_return_mean"] == script.train(script.Args(evaluate="run"))["eval_return_mean"] == 5
    assert json.loads(script.settled(script.Args(env_kwargs={"goal": [1, None]})).env_kwargs) == {"goal": [1, None]}
    with pytest.raises(script.UsageError, match="plain literals"):
        train(script, env_kwargs={"bonus": np.array([0])})


@pytest.mark.parametrize("wrapper", [lambda env: env, partial(gym.wrappers.FrameStackObservation, stack_size=2)])
def test_a_run_whose_wrapper_has_no_name_opens_when_that_is_given_again(wrapper):
    train(ppo, wrappers=[wrapper])
    with pytest.raises(ppo.UsageError, match="--wrappers cannot load"):
        ppo.load_agent("run")
    assert ppo.train(ppo.Args(resume="run", total_timesteps=150, wrappers=[wrapper]))["global_step"] >= 150
    assert ppo.load_agent("run", wrappers=[wrapper]).observation_moments.count >= 150


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "actions"), [(ppo, "lopsided"), (grpo, "start"), (trpo, "multi-start"), (hybrid, "float64")], ids=name_of
)
@pytest.mark.slow
def test_exported_agents_act_as_the_agent_does(script, actions):
    import onnxruntime

    train(script, **toy(script, observations="offset", actions=actions), total_timesteps=1200)
    agent = script.load_agent("run")
    observations = np.random.default_rng(0).uniform(999, 1002, (40, 2)).astype(np.float32)
    expected = np.array([agent.act(observation) for observation in observations])
    assert len(np.unique(expected, axis=0)) > 1
    batch = torch.tensor(np.array([flatten(agent.observation_space, observation) for observation in observations]))
    assert_allclose(torch.export.export(agent, (batch,)).module()(batch).detach(), expected, atol=1e-4)
    torch.onnx.export(agent, (batch[:2],), "agent.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
    (found,) = onnxruntime.InferenceSession("agent.onnx").run(None, {"observations": batch.numpy()})
    assert_allclose(found, expected, atol=1e-4)
