"""A small camera task that needs colour."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Lamp(gym.Env):
    """A lamp somewhere in the picture is red or green, and naming it pays 1. In grey the two look alike."""

    def __init__(self, box=False, layout="last", length=4, fault=None, flat_reward=False):
        self.action_space = Box(10, 30, (2,)) if box else Discrete(2, start=19)
        self.layout, self.length, self.fault, self.flat_reward, self.steps = layout, length, fault, flat_reward, 0
        shape = self.arrange(np.zeros((30, 50, 3), np.uint8)).shape
        self.observation_space = Box(-1, 1, shape) if layout == "float" else Box(0, 255, shape, np.uint8)

    def arrange(self, image):
        return {
            "last": image,
            "first": np.moveaxis(image, 2, 0),
            "alpha": np.dstack([image, np.full_like(image[..., 0], 255)]),
            "float": np.float32(image / 127.5 - 1),
            "grey": image[..., 0],
            "single": image[None, ..., 0],
        }[self.layout]

    def show(self):
        self.green, (row, column) = self.np_random.integers(2), self.np_random.integers(15, size=2)
        image = np.zeros((30, 50, 3), np.uint8)
        image[row : row + 15, column : column + 25] = (0, 130, 0) if self.green else (255, 0, 0)
        broken = self.fault == "observation" and self.steps > 40
        return self.arrange(image) * np.nan if broken else self.arrange(image)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        assert action in self.action_space
        reward = float(self.flat_reward or (np.ravel(action)[0] >= 20) == self.green)
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = np.nan if self.fault == "reward" and self.steps > 40 else reward
        return self.show(), reward, self.t == self.length, False, {}


gym.register("Lamp-v0", Lamp, disable_env_checker=True)
