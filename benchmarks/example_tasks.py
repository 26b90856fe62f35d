"""The tasks and teachers behind the results in docs/examples.md."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Reach(gym.Env):
    """Move a point to within 0.05 of a goal in a cube of side 2. Only that pays, so the return is the success rate."""

    def __init__(self) -> None:
        cube = Box(-1, 1, (3,), np.float64)
        self.observation_space = Dict({"position": cube, "goal": cube})
        self.action_space = Box(-1, 1, (3,))

    def observe(self) -> dict[str, np.ndarray]:
        return {"position": self.position.copy(), "goal": self.goal.copy()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 3))
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.position = np.clip(self.position + 0.1 * action, -1, 1)
        arrived = bool(np.linalg.norm(self.goal - self.position) < 0.05)
        return self.observe(), float(arrived), arrived, False, {}


def brisk(observation: dict, env: gym.Env) -> np.ndarray:
    """A proportional controller for Reach."""
    return np.clip(3 * (observation["goal"] - observation["position"]), -1, 1)


def sluggish(observation: dict, env: gym.Env) -> np.ndarray:
    """The same with too low a gain, so that time runs out on the way to a far goal."""
    return np.clip(0.6 * (observation["goal"] - observation["position"]), -1, 1)


class SpeedCost(gym.Wrapper):
    """A step costs the square of the speed, so a limit of 1 a step allows a steady 1 m/s."""

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"cost": info["x_velocity"] ** 2}


def speed_limited_cheetah(**keywords: Any) -> gym.Env:
    return SpeedCost(gym.make("HalfCheetah-v5", **keywords).unwrapped)


class Gusty(gym.Env):
    """Speed pays, and a gust that takes it past 1 is an incident, which costs `unit`.

    A steady 0.67 has 0.02 incidents an episode, and a steady 0.59 has 0.001. Each is also its own return.
    """

    observation_space, action_space = Box(0, 1, (1,), np.float64), Box(0, 1, (1,))

    def __init__(self, unit: float = 1) -> None:
        self.unit = unit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.steps += 1
        is_incident = action[0] + self.np_random.normal(0, 0.1) > 1
        return np.array([self.steps / 40]), float(action[0]) / 40, False, False, {"cost": self.unit * is_incident}


gym.register("Reach-v0", f"{__name__}:Reach", max_episode_steps=50)
gym.register("SpeedLimit-v0", speed_limited_cheetah, max_episode_steps=200)
gym.register("Gusty-v0", f"{__name__}:Gusty", max_episode_steps=40)
