"""ppo_pixels.py sees all of what a camera shows, in any units and layout, and the numbers beside it."""

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from image_envs import FORMS, Lamp
from pixel_helpers import first_rollout, small, train
from torch.testing import assert_close

import ppo_pixels as pixels

LEARNS = {"total_timesteps": 2000, "gamma": 0, "learning_rate": 1e-2, "eval_episodes": 5, "eval_deterministic": True}


def agent_for(space, **settings):
    env = gym.Wrapper(Lamp())
    env.observation_space = space
    return pixels.Agent(env, pixels.Args(channels=4, **settings))


def seen(space, image, **settings):
    agent = agent_for(space, frame_stack=1, **settings)
    agent.act(image)
    return agent.stacks[0][0].numpy()


def features(settings):
    _, agent, rollout = first_rollout(settings)
    return agent.features([part.flatten(0, 1) for part in rollout.stacks])


@pytest.mark.parametrize("form", ["huge values", "tiny values", "far from 0", "fractions", "uint16", "mask", "bool"])
def test_the_network_gets_the_same_in_any_units(form):
    plain, other = (features(small("Patch", {"image_size": 24}, form=each)) for each in ("plain", form))
    assert plain.std(0).max() > 0.1
    assert_close(other, plain, atol=1e-3, rtol=0)


def test_each_part_of_a_dict_has_its_own_units():
    assert_close(features(small("Robot", unit=2.0**-30)), features(small("Robot")), atol=1e-3, rtol=0)


def test_each_channel_has_its_own_units():
    def rescaled(env):
        return gym.wrappers.TransformObservation(env, lambda image: image * np.float32([1e6, 1e-6, 1]), None)

    settings = small("Lamp", layout="float")
    assert_close(features(settings | {"wrappers": (rescaled,)}), features(settings), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "form", [form if form == "rgbd" else pytest.param(form, marks=pytest.mark.slow) for form in FORMS]
)
def test_every_kind_of_camera_is_learned(form):
    assert train(small("Patch", LEARNS, form=form))["eval_return_mean"] >= 9.5


@pytest.mark.slow
def test_gymnasiums_own_stack_is_learned():
    assert (
        train(
            small(
                "StackedPatch",
                LEARNS,
            ),
            total_timesteps=4000,
        )["eval_return_mean"]
        >= 9.5
    )


@pytest.mark.slow
@pytest.mark.parametrize("tells", ["front", "wrist", "pose", "gear"])
def test_every_part_of_a_dict_is_learned_from(tells):
    assert train(small("Robot", LEARNS, tells=tells), frame_stack=1)["eval_return_mean"] >= 9.5


@pytest.mark.slow
@pytest.mark.parametrize("box", [False, True])
def test_a_task_that_needs_colour_is_learned(box):
    assert train(small("Lamp", LEARNS, box=box), total_timesteps=3000)["eval_return_mean"] >= 3.7


@pytest.mark.parametrize("size", [24, 26, 42, 45, 84])
def test_every_pixel_and_channel_reaches_the_trunk(size):
    encoder = agent_for(Box(0, 1, (50, 31, 5)), image_size=size, frame_stack=1).trunk.encoders[0]
    encoder.moments.std.fill_(1)
    for weight in encoder.parameters():
        weight.data.abs_()  # so that no ReLU is shut
    image = torch.ones(1, 50, 31, 5, requires_grad=True)
    encoder(encoder.shrink(image)).sum().backward()
    assert image.grad.all()


def test_shrinking_averages_areas_as_opencv_does():
    image = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
    ours = seen(Box(0, 255, image.shape, np.uint8), image)
    assert ours.dtype == np.uint8
    assert np.abs(ours - cv2.resize(np.float32(image), (42, 42), interpolation=cv2.INTER_AREA)).max() < 0.501


@pytest.mark.parametrize(("high", "background"), [(255, 0), (5, 3)])
def test_one_marked_pixel_of_a_large_mask_survives(high, background):
    image = np.full((210, 210), background, np.uint8)
    image[102, 7] += 1
    shrunk = seen(Box(0, high, image.shape, np.uint8), image)
    assert np.argwhere(shrunk > background + 1e-3).tolist() == [[20, 1, 0]]


@pytest.mark.parametrize("axes", ["hwc", "chw", "khwc", "kchw", "khw", "hw"])
def test_every_layout_gives_the_same_picture(axes):
    image = np.random.default_rng(0).random((2, 3, 42, 42), np.float32)
    image = image[: 1 + ("k" in axes), : 1 + 2 * ("c" in axes)]
    given = np.einsum(f"kchw->{axes}", image)
    expected = np.dstack([channel for frame in image for channel in frame])
    np.testing.assert_allclose(seen(Box(0, 1, given.shape), given), expected, atol=1e-6)


def test_grey_is_opencvs_and_takes_nothing_from_other_channels():
    image = np.random.default_rng(0).random((42, 42, 4), np.float32)
    grey = seen(Box(0, 1, (42, 42, 3)), image[..., :3], color=False)
    np.testing.assert_allclose(grey[..., 0], cv2.cvtColor(image, cv2.COLOR_RGBA2GRAY), atol=1e-3)
    np.testing.assert_allclose(seen(Box(0, 1, image.shape), image, color=False), image, atol=1e-6)


def test_a_small_matrix_beside_a_camera_is_numbers():
    reader = agent_for(Dict(eye=Box(0, 1, (7, 7, 20)), pose=Box(0, 1, (4, 4)), joints=Box(0, 1, (60,)))).reader
    assert [image.shape for image in reader.images.values()] == [(7, 7, 20)]
    assert reader.vector_dim == 76


@pytest.mark.parametrize(
    ("padding", "levels"),
    [
        ("first", [[10, 10, 10], [10, 10, 11], [10, 11, 12], [11, 12, 13], [10, 10, 10], [10, 10, 11]]),
        ("zero", [[0, 0, 10], [0, 10, 11], [10, 11, 12], [11, 12, 13], [0, 0, 10], [0, 10, 11]]),
    ],
)
def test_a_stack_holds_its_own_episode_only(padding, levels):
    _, _, rollout = first_rollout(small("Ticker", {"frame_stack": 3, "stack_padding": padding}))
    assert rollout.stacks[0].dtype == torch.uint8
    assert rollout.stacks[0][:6, 0, 0, 0].tolist() == levels


def test_a_repeated_action_earns_every_reward_and_stops_at_the_end():
    _, _, rollout = first_rollout(small("Ticker", {"frame_skip": 2}, length=5))
    assert rollout.rewards[:4, 0].tolist() == [2, 2, 1, 0]
    assert rollout.stacks[0][3, 0, 0, 0].tolist() == [10, 12, 14, 15]


def test_an_episode_that_ends_by_itself_is_never_cut():
    settings = small("Ticker", {"frame_skip": 1000, "num_envs": 1, "num_steps": 30, "eval_episodes": 1}, length=28_000)
    assert train(settings, total_timesteps=1)["eval_return_mean"] == 28_000
    assert pixels.train(pixels.Args(evaluate="run", fallback_limit=7))["eval_return_mean"] == 7


def test_worker_processes_give_the_same_rollout():
    sync, workers = (first_rollout(small("Robot", {"num_envs": 2, "vectorization": x}))[2] for x in ("sync", "async"))
    assert_close(workers.stacks, sync.stacks)
    assert workers.episodes == sync.episodes


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"camera": (32, 32, 3), "table": (6, 6)}, ["camera"]),
        ({"camera": (32, 32, 3), "table": (64, 10)}, ["camera"]),
        ({"camera": (64, 64, 3), "depth": (24, 24)}, ["camera", "depth"]),
        ({"camera": (8, 8, 3), "pose": (4, 4)}, ["camera"]),
        ({"camera": (7, 7, 3), "depth": (32, 32)}, ["camera", "depth"]),
        ({"grid": (6, 6), "speed": (3,)}, ["grid"]),
    ],
)
def test_a_small_matrix_beside_a_camera_is_a_table(parts, expected):
    spaces = {(key,): Box(0, 255, shape, np.uint8 if key == "camera" else np.float32) for key, shape in parts.items()}
    assert [key for (key,) in pixels.images(spaces, pixels.Args.min_image_side)] == expected


@pytest.mark.slow
def test_a_table_whose_columns_have_their_own_units_is_learned():
    settings = small("", LEARNS | {"env_id": "trap_envs:TrapShelf-v0", "frame_stack": 1}, table=True)
    assert train(settings)["eval_return_mean"] >= 9
