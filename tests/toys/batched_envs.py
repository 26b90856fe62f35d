"""A NumPy-batched env with a single form, and the ways in which users get it wrong."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from odd_envs import Sides


class One(Sides):
    def __init__(self, pay=1, fault=None, discrete=False):
        self.scale, self.discrete, self.unseeded = pay, discrete, np.random.default_rng()
        self.observation_space = Discrete(2) if discrete else Sides.observation_space

    def show(self):
        return self.side if self.discrete else super().show()

    def pay(self, action):
        return self.scale * super().pay(action)


class Many(gym.vector.VectorEnv):
    """It reuses its arrays, and registers no time limit."""

    def __init__(self, num_envs, pay=1, fault=None, discrete=False):
        self.num_envs, self.pay, self.fault, self.discrete = num_envs, pay, fault, discrete
        self.single_observation_space = (
            Box(-1, 1, (3,)) if fault == "space" else One(discrete=discrete).observation_space
        )
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.single_action_space, self.rewards, self.totals = Discrete(2), np.zeros(num_envs), np.zeros(num_envs)
        self.length = -1 if fault == "endless" else 5
        modes = gym.vector.AutoresetMode
        self.metadata = {"autoreset_mode": modes.SAME_STEP if fault == "same step" else modes.NEXT_STEP}

    def draw(self):
        self.sides = self.np_random.integers(2, size=self.num_envs)
        return self.sides if self.discrete else np.float32([0.25 + 0.5 * self.sides, 0.125 + 0 * self.sides]).T

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.totals[:] = np.zeros(self.num_envs), 0
        return self.draw(), {}

    def step(self, actions):
        resets = self.t == self.length
        self.rewards[:] = self.pay * (actions == self.sides) * (~resets | (self.fault == "pays"))
        self.t, self.totals[:] = np.where(resets, 0, self.t + 1), np.where(resets, 0, self.totals + self.rewards)
        return self.draw(), self.rewards, self.t == self.length, np.zeros(self.num_envs, bool), {"total": self.totals}


gym.register("Sides-v0", One, vector_entry_point=Many)
