import json
from pathlib import Path

import export
import gymnasium as gym
import numpy as np
import pixel_helpers
import pytest
import torch
from example_envs import OBSERVATIONS
from helpers import grpo, hybrid, ppo, train, trpo
from numpy.testing import assert_allclose, assert_array_equal

import ppo_pixels

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
READINGS = "example_envs:examples/Readings-v0"
# For each kind of observation, the inputs as a user would write them, in no particular order.
FEEDS = {
    "plain": lambda seen: {"observations": seen},
    "discrete": lambda seen: {"observations": seen},
    "unsorted": lambda seen: {key: seen[key] for key in sorted(seen)},
    "nested": lambda seen: {"1": seen[1], "0/gears": seen[0]["gears"], "0/lamps": seen[0]["lamps"]},
    "clashing": lambda seen: {f"observations/{key}": seen[key] for key in seen},
}


def samples(observations, count=30):
    env = gym.make(READINGS, observations=observations)
    return [env.reset(seed=seed) for seed in range(count)]


def batched(feeds):
    return {name: np.array([feed[name] for feed in feeds]) for name in feeds[0]}


@pytest.mark.parametrize("observations", FEEDS)
def test_the_graph_flattens_as_gymnasium_does(observations):
    space = OBSERVATIONS[observations]
    for seen, _ in samples(observations, 5):
        parts = []
        for keys, part in export.leaves(space):
            values = seen
            for key in keys:
                values = values[key]
            parts.append(export.flatten(part, torch.tensor(np.array([values]))))
        assert_array_equal(torch.cat(parts, 1)[0], gym.spaces.flatten(space, seen))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "observations", "actions", "masked"),
    [
        (ppo, "unsorted", "box", False),
        (grpo, "clashing", "discrete", True),
        (trpo, "nested", "multi-discrete", False),
        (hybrid, "plain", "multi-binary", False),
        (ppo, "discrete", "box", False),
    ],
)
def test_the_exported_agent_acts_as_the_agent_does(cli, script, observations, actions, masked):
    keywords = json.dumps({"observations": observations, "actions": actions})
    # The rewards are noise, from which full steps can learn to take one action everywhere.
    more = {hybrid: {"num_samples": 1, "learning_rate": 1e-6}, trpo: {"target_kl": 1e-9}}.get(script, {})
    train(script, env_id=READINGS, env_kwargs=keywords, action_mask=masked, **more)
    status, output, _ = cli(export, "--source", "run")
    assert status == 0

    agent, feeds, expected = script.load_agent("run"), [], []
    for seen, info in samples(observations):
        mask = info if masked else {}
        feeds.append(FEEDS[observations](seen) | mask)
        expected.append(agent.act(seen, **mask))
    assert len(np.unique(expected, axis=0)) > 1
    assert all(f"Input {name}:" in output for name in feeds[0])
    session = onnxruntime.InferenceSession(Path("agent.onnx").read_bytes())  # the weights are in that one file
    assert_allclose(session.run(["actions"], batched(feeds))[0], expected, atol=1e-4)
    assert_allclose(session.run(["actions"], batched(feeds[:1]))[0], expected[:1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("color", [True, False])
def test_an_exported_pixel_agent_acts_as_the_agent_does(color):
    env = {"env_id": READINGS, "env_kwargs": '{"observations": "cameras"}'}
    pixel_helpers.train(pixel_helpers.SMALL | env, color=color, frame_stack=2)
    agent = ppo_pixels.load_agent("run")
    export.export(agent, "agent.onnx")

    session, found, expected = onnxruntime.InferenceSession("agent.onnx"), [], []
    shapes = {each.name: [1, *each.shape[1:]] for each in session.get_inputs()}
    stacks = {"stack_0": np.zeros(shapes["stack_0"], np.uint8), "stack_1": np.zeros(shapes["stack_1"])}
    for step, (seen, _) in enumerate(samples("cameras", 8)):
        starts = step % 4 == 0
        if starts:
            agent.reset()
        expected.append(agent.act(seen))
        action, *pushed = session.run(
            ["actions", "next_stack_0", "next_stack_1"], batched([seen | {"starts": starts}]) | stacks
        )
        stacks = dict(zip(stacks, pushed, strict=True))
        found.append(action[0])
        assert_allclose(
            pushed[0].astype(int), agent.stacks[0], atol=1
        )  # a pixel that lies halfway may round either way
        assert_array_equal(pushed[1], agent.stacks[1])
    assert_allclose(found, expected, atol=0.05 * np.ptp(expected, 0).max())


def test_what_cannot_be_exported_is_refused(cli):
    status, _, error = cli(export, "--source", "absent")
    assert status == 2
    assert "cannot open absent" in error
    pixel_helpers.train(pixel_helpers.small("Patch"), frame_skip=2)
    status, _, error = cli(export, "--source", "run")
    assert status == 2
    assert "holds each action for 2 steps" in error
    assert not Path("agent.onnx").exists()
