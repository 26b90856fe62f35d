"""Tasks and a wrapper for the memory benchmark. Importing this registers them, and POPGym's too."""

from functools import partial

import gymnasium as gym
import numpy as np
import popgym  # noqa: F401


def without_velocity(task: str, kept: list[int]) -> gym.Env:
    env = gym.make(task).unwrapped
    return gym.wrappers.TransformObservation(
        env, lambda seen: seen[kept], gym.spaces.Box(-np.inf, np.inf, (len(kept),))
    )


def four_frames(env: gym.Env) -> gym.Env:
    return gym.wrappers.FrameStackObservation(gym.wrappers.FlattenObservation(env), 4)


gym.register("CartPoleNoVel-v1", partial(without_velocity, "CartPole-v1", [0, 2]), max_episode_steps=500)
gym.register("PendulumNoVel-v1", partial(without_velocity, "Pendulum-v1", [0, 1]), max_episode_steps=200)
