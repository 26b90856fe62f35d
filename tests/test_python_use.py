"""Calling a script from a program: callbacks, random generators, settings, and exporting the agent."""

import json
import random
from dataclasses import replace
from pathlib import Path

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
    script.seed_global_generators(7)
    expected = draws()
    script.seed_global_generators(7)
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
    args = script.Args(**tiny(script, seed=4, wrappers=["odd_envs:tenfold"], log_info="t"))
    script.train(args)
    assert script.load_args("run/config.json") == script.load_args(Path("run")) == replace(args, run_dir=None)
    assert same_agent("run", script.train(script.load_args("run")).run_dir)


def test_wrappers_apply_in_order_and_are_saved(script):
    flat = toy(script, flat_reward=True)
    assert train(script, **flat, wrappers=["odd_envs:plus_one", odd_envs.tenfold])["eval_return_mean"] == 4 * 20
    assert rows()[0]["charts/episodic_return"] == 4 * 20
    assert script.train(script.Args(resume="run", total_timesteps=200))["eval_return_mean"] == 4 * 20


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "actions"), [(ppo, "lopsided"), (grpo, "start"), (trpo, "multi-start"), (hybrid, "float64")], ids=name_of
)
@pytest.mark.slow
def test_exported_agents_act_as_the_agent_does(script, actions):
    import onnxruntime

    train(script, **toy(script, observations="offset", actions=actions), total_timesteps=400)
    agent = script.load_agent("run")
    observations = np.random.default_rng(0).uniform(999, 1002, (40, 2)).astype(np.float32)
    expected = np.array([agent.act(observation) for observation in observations])
    assert len(np.unique(expected, axis=0)) > 1
    batch = torch.tensor(np.array([flatten(agent.observation_space, observation) for observation in observations]))
    assert_allclose(torch.export.export(agent, (batch,)).module()(batch).detach(), expected, atol=1e-4)
    torch.onnx.export(agent, (batch[:2],), "agent.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
    (found,) = onnxruntime.InferenceSession("agent.onnx").run(None, {"observations": batch.numpy()})
    assert_allclose(found, expected, atol=1e-4)
