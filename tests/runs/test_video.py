"""--capture-video and --render."""

import imageio.v3 as imageio
import numpy as np
import pytest
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer
from helpers import contents, flags, grpo, tiny, train


def classic(script):
    return {"env_id": "CartPole-v1" if script is grpo else "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 8}'}


def test_video_shows_motion(script):
    train(script, **classic(script), capture_video=True)
    frames = imageio.imread("run/video.gif")
    assert len(frames) > 1
    assert (frames[0] != frames[-1]).any()


@pytest.mark.parametrize(("env_id", "camera"), [("Hopper-v5", "track"), ("Reacher-v5", None)])
def test_the_camera_follows_a_body_that_travels(script, monkeypatch, env_id, camera):
    used = set()

    def render(view, mode):
        used.add(view.model.camera(view.camera_id).name if view.camera_id >= 0 else None)
        return np.zeros((4, 4, 3), np.uint8)

    monkeypatch.setattr(MujocoRenderer, "render", render)  # drawing needs OpenGL
    train(script, **classic(script) | {"env_id": env_id}, capture_video=True)
    assert used == {camera}


def test_render_draws_each_step_in_a_window(script, cli, monkeypatch):
    import pygame

    train(script, **classic(script))
    flips = []
    monkeypatch.setattr(pygame.display, "flip", lambda: flips.append(1))
    assert cli(script, "--evaluate", "run", "--render")[0] == 0
    assert len(flips) == 9


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_video_that_fails_costs_nothing_else(script, cli):
    status, output, error = cli(script, *flags(tiny(script, capture_video=True)))  # the toy env cannot render
    assert (status, "Could not render" in error) == (0, True)
    assert output.splitlines()[-1].startswith("Evaluation")
    assert {"checkpoint.pt", "summary.json"} <= set(contents())
