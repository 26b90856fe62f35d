"""What the scorecard's tasks have in common."""

from typing import Any

import gymnasium as gym
import numpy as np


class Task(gym.Env):
    """A task draws the same random numbers whatever the action, so an agent and the controller meet the same luck."""

    limit: int  # the steps in an episode, at most
    constant: Any  # the best action for one who must always take the same

    def start(self) -> None:
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def move(self, action: Any) -> Any:
        """Take a step, and return its reward. Setting `over` terminates the episode."""
        raise NotImplementedError

    def control(self) -> Any:
        """The action of a sound controller. It reads only what `observe` shows, and the task's constants."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.steps, self.over = 0, False
        self.start()
        return self.observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.steps += 1
        reward = float(self.move(action))
        return self.observation(), reward, bool(self.over), False, {}

    def observation(self) -> Any:
        return np.array(self.observe(), self.observation_space.dtype)[()]


def readings(count: int) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, (count,))


def clip(value: float, low: float, high: float) -> float:
    return min(max(float(value), low), high)


def lqr_gains(dynamics: np.ndarray, inputs: np.ndarray, state_costs: list[float], input_cost: float) -> np.ndarray:
    """K, such that u = -K x is optimal for x' = A x + B u under a quadratic cost. It iterates Riccati's equation."""
    to_go = costs = np.diag(state_costs)
    for _ in range(500):
        curvature = input_cost * np.eye(inputs.shape[1]) + inputs.T @ to_go @ inputs
        gains = np.linalg.solve(curvature, inputs.T @ to_go @ dynamics)
        to_go = costs + dynamics.T @ to_go @ (dynamics - inputs @ gains)
    return gains
