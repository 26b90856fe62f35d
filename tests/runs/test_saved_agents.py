"""A saved agent acts as it was trained to, or is refused."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pixel_helpers
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import ROOT, edited, ppo, toy, train, trap
from torch import nn

import ppo_pixels as pixels

FLAT = {"wrappers": "mixed_actions:Flat"}
PIXELS = pixel_helpers.SMALL | {"total_timesteps": 64}


def refusal(cli, script, verb, *words):
    status, _, error = cli(script, verb, "run", *words)
    assert (status, Path("runs").exists()) == (2, False), error
    return error


@pytest.mark.parametrize(
    ("first", "changed", "words"),
    [
        (trap("Tap"), {"most": 20}, "high=[10.0]), and this one takes Box(shape=[1], low=[0.0], high=[20.0])"),
        (trap("Tap", switch="open") | FLAT, {"switch": "active"}, "made of {active: "),
        (trap("Switches") | FLAT, {"first": "warmer"}, "made of {heater: "),
        (trap("Shelf"), {"floats": True}, "brightest=255), and this one observes Box(shape=[24, 24, 3], brightest=1)"),
    ],
    ids=["bounds", "swapped parts", "renamed choice", "floats"],
)
def test_an_env_in_which_the_numbers_mean_something_else_is_refused(script, cli, first, changed, words):
    train(script, **first, total_timesteps=1, hidden_dim=4, eval_episodes=1)
    for verb in "--evaluate", "--init-from":
        assert words in refusal(cli, script, verb, "--env-kwargs", trap("", **changed)["env_kwargs"])


def test_the_pixel_script_refuses_floats_for_bytes(cli):
    pixel_helpers.train(PIXELS | trap("Shelf"))
    assert "brightest=1" in refusal(cli, pixels, "--evaluate", "--env-kwargs", '{"floats": true}')


def test_a_released_run_is_checked_against_the_env_that_it_names(script, cli):
    """Pendulum's torque is from -2 to 2."""
    shutil.copytree(ROOT / "tests/released/release_604f6c5" / script.SCRIPT, "run")
    assert "low=[-2.0], high=[2.0]" in refusal(cli, script, "--evaluate", "--wrappers", "trap_envs:unit_actions")


class Spaces(gym.Env):
    def __init__(self, observations):
        self.observation_space, self.action_space = observations, Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def opens(first, second, monkeypatch):
    monkeypatch.setattr(ppo, "open_env", lambda _: Spaces(first))
    train(ppo, total_timesteps=1, hidden_dim=4)
    monkeypatch.setattr(ppo, "open_env", lambda _: Spaces(second))
    return ppo.load_agent("run")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Dict(a=Box(0, 1, (2,)), b=Box(0, 1, (3,))), Dict(a=Box(0, 1, (3,)), b=Box(0, 1, (2,)))),
        (MultiDiscrete([3, 4]), MultiDiscrete([4, 3])),
        (Tuple([Discrete(3), Discrete(4)]), Tuple([Discrete(4), Discrete(3)])),
        (Discrete(3), Discrete(3, start=1)),
        (Discrete(3), Box(0, 1, (3,))),
        (Box(-9, 9, (2, 6)), Box(-9, 9, (3, 4))),
        (Box(-9, 9, (8, 8, 3)), Box(-9, 9, (3, 8, 8))),
    ],
    ids=str,
)
def test_observations_of_the_same_size_and_another_meaning_are_refused(first, second, monkeypatch):
    with pytest.raises(ppo.UsageError, match="its own observes"):
        opens(first, second, monkeypatch)


def test_a_small_table_is_no_picture(monkeypatch):
    assert opens(Box(-1, 1, (4, 2)), Box(-2, 2, (4, 2)), monkeypatch).act(np.zeros((4, 2))) in (0, 1)


def test_other_bounds_for_the_observations_are_a_changed_task_and_no_fault(script):
    train(script, **trap("Tap"), total_timesteps=1)
    assert train(script, **trap("Tap", asks_up_to=9), init_from="run", run_dir="next")["global_step"] >= 90


@pytest.mark.parametrize(
    ("actions", "old", "new"),
    [
        ("box", "    return nn.Sequential(\n", "    return tanh_for_relu(\n"),
        ("discrete", "    return nn.Sequential(\n", "    return tanh_for_relu(\n"),
        ("discrete", "logits = self.network(observations)", "logits = 3 * self.network(observations)"),
        ("box", "self.radius * actions.reshape", "self.radius * (2 * actions).tanh().reshape"),
    ],
)
def test_the_run_of_an_edited_copy_opens_only_in_that_copy(script, cli, actions, old, new):
    copy = edited(script, (old, new))
    copy.tanh_for_relu = lambda *layers: nn.Sequential(*(nn.Tanh() if type(x) is nn.ReLU else x for x in layers))
    score = train(copy, **toy(script, actions=actions), total_timesteps=300, learning_rate=0.01)["eval_return_mean"]
    assert copy.train(copy.Args(evaluate="run"))["eval_return_mean"] == score
    for verb in "--evaluate", "--resume", "--init-from":
        assert "another network or policy" in refusal(cli, script, verb)


def test_the_run_of_an_edited_pixel_script_is_refused(cli):
    copy = edited(pixels, ("nn.LayerNorm(hidden_dim), nn.ReLU()", "nn.LayerNorm(hidden_dim), nn.Tanh()"))
    copy.Run.draw_curve = lambda run: ""
    copy.train(copy.Args(**PIXELS | trap("Shelf") | {"total_timesteps": 200}, run_dir="run"))
    assert "another network or policy" in refusal(cli, pixels, "--evaluate")


def test_a_resume_that_would_lose_a_saved_part_is_refused(script, cli):
    train(
        edited(
            script,
            (
                "        with closing(make_envs",
                '        saved["extra"] = nn.Linear(1, 1)\n        with closing(make_envs',
            ),
        )
    )
    assert "would lose the run's extra" in refusal(cli, script, "--resume")
