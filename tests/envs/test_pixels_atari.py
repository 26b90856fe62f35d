"""An Atari id means what it is registered as."""

from contextlib import closing

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from pixel_helpers import SMALL, first_rollout

import ppo_pixels as pixels

ONE = SMALL | {"num_envs": 1}


@pytest.mark.parametrize(
    ("settings", "sticky", "frames"),
    [
        ({}, 0, 4),
        ({"sticky_actions": True}, 0.25, 4),
        ({"env_id": "ALE/Pong-v5"}, 0.25, 4),
        ({"env_id": "ALE/Pong-v5", "env_kwargs": '{"repeat_action_probability": 0.5, "frameskip": 3}'}, 0.5, 3),
        ({"wrappers": ("image_envs:preprocessed",)}, 0, 4),
    ],
)
def test_stickiness_and_frames_per_step(settings, sticky, frames):
    with closing(pixels.make_envs(pixels.Args(**ONE | settings))) as envs:
        envs.reset()
        ale = envs.envs[0].unwrapped.ale
        before = ale.getFrameNumber()
        envs.step([0])
        assert (ale.getFloat("repeat_action_probability"), ale.getFrameNumber() - before) == (sticky, frames)


@pytest.mark.parametrize("env_id", ["ALE/Breakout-v5", "Breakout-v4", "image_envs:OwnBreakout-v0"])
def test_a_game_that_skips_frames_itself_plays_exactly_as_gymnasium_makes_it(env_id):
    ours, theirs = pixels.make_envs(pixels.Args(env_id=env_id, num_envs=1, color=True)), gym.make(env_id)
    np.testing.assert_array_equal(ours.reset(seed=[3])[0][0][0], theirs.reset(seed=3)[0])
    for step in range(5 if "Own" in env_id else 40):
        ((image,), *outcome, _), expected = ours.step([1 + step % 3]), theirs.step(1 + step % 3)
        np.testing.assert_array_equal(image[0], expected[0])
        assert tuple(np.ravel(outcome)) == expected[1:4]
    assert ("Own" in env_id) == (expected[1:4] == (100, False, True))


def test_a_wrapper_sees_the_screen_in_colour_and_the_agent_sees_its_result():
    settings = ONE | {"num_steps": 2}
    plain = first_rollout(settings)[2].stacks[0][0]
    negative = first_rollout(settings | {"wrappers": ("image_envs:negative",)})[2].stacks[0][0]
    assert (negative.int() + plain - 255).abs().max() <= 1


@pytest.mark.parametrize("keywords", [{}, {"maxpool": False}, {"use_fire_reset": False}], ids=str)
def test_the_frames_are_those_of_ales_vector_env(keywords):
    """Space Invaders draws its shots on every other frame, and so shows a missing maximum."""
    settings = ONE | {"env_id": "SpaceInvadersNoFrameskip-v4", "noop_max": 0, "image_size": 42, "num_steps": 80}
    _, _, rollout = first_rollout(settings | keywords)
    sizes = {"img_height": 42, "img_width": 42}
    theirs = ale_py.AtariVectorEnv("space_invaders", 1, noop_max=0, num_threads=1, **sizes, **keywords)
    theirs.reset(seed=0)
    frames = np.array([theirs.step(action[:, 0].numpy())[0][0, -1] for action in rollout.actions])
    assert np.abs(rollout.stacks[0][1:, 0, ..., -1].int().numpy() - frames).max() <= 1


def test_episodic_life_ends_and_restarts_a_game_where_ales_vector_env_does():
    keywords = {"noop_max": 0, "episodic_life": True}
    ours = pixels.make_envs(pixels.Args(env_id="BreakoutNoFrameskip-v4", num_envs=1, **keywords))
    theirs = ale_py.AtariVectorEnv("breakout", 1, num_threads=1, **keywords)
    ends = []
    for envs in ours, theirs:
        envs.reset(seed=0)
        ends.append([step for step in range(80) if envs.step(np.array([1]))[2][0]])
    assert ends[0] == ends[1] != []
    assert ours.envs[0].unwrapped.ale.lives() == 5


def test_act_on_the_plain_game_sees_what_training_saw():
    """It is called at every frame, with the screen in colour."""
    settings = ONE | {"env_id": "SpaceInvadersNoFrameskip-v4", "num_steps": 60}
    args, agent, rollout = first_rollout(settings)
    env = pixels.make_env(args)
    observation, _ = env.reset(seed=pixels.make_seeds("training", 1, args.seed, 0)[0])
    for stack, action in zip(rollout.stacks[0], rollout.actions, strict=False):
        chosen = set()
        for _ in range(4):
            chosen.add(agent.act(observation, deterministic=False))
            observation = env.step(action.item())[0]
        assert len(chosen) == 1
        assert torch.equal(agent.stacks[0], stack)


def test_games_start_differently_and_with_no_black_frames():
    _, agent, rollout = first_rollout(SMALL | {"image_size": 42, "num_steps": 64})
    assert len(rollout.stacks[0][15].unique(dim=0)) > 1
    assert rollout.stacks[0].float().mean((2, 3)).min() > 50
    assert agent.trunk.encoders[0].moments.std.square().mean().sqrt() < 6  # black frames made it 32


@pytest.mark.slow
def test_a_life_ends_the_advantages_but_returns_are_whole_games():
    _, _, rollout = first_rollout(ONE | {"env_id": "BreakoutNoFrameskip-v4", "num_steps": 500, "channels": 1})
    end = rollout.real[:, 0].tolist().index(False)
    assert rollout.terminated[:end].sum() == 5
    assert rollout.episodes[0] == {"episodic_return": rollout.rewards[:end].sum(), "episodic_length": end}


def test_rewards_are_the_games_own_points():
    assert first_rollout(ONE | {"env_id": "ALE/MsPacman-v5", "num_steps": 120})[2].rewards.max() >= 10
