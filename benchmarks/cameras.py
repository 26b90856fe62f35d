"""Small camera tasks for ppo_pixels.py. An episode has ten steps that each pay at most 1, so the best return is 10.

PYTHONPATH=benchmarks python ppo_pixels.py --env-id cameras:Dots-v0 --total-timesteps 40000
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

SIZE, DOT, GREEN_DOTS = 64, 6, 5
ACTIONS: dict[str, gym.Space] = {
    "discrete": Discrete(2),
    "box": Box(-1, 1, (1,)),
    "multi-discrete": MultiDiscrete([2, 2]),
    "multi-binary": MultiBinary(2),
}


class Dots(gym.Env):
    """Name the side of a red dot among green ones. An action with two parts names its column and its row.

    With `state`, the observation also has a joint's angle, and when that is negative the row is asked for first.
    Without `ends`, a time limit ends the episode.
    """

    def __init__(self, action: str = "discrete", state: bool = False, ends: bool = True) -> None:
        self.action_space, self.state, self.ends = ACTIONS[action], state, ends
        camera = Box(0, 255, (SIZE, SIZE, 3), np.uint8)
        self.observation_space = Dict(camera=camera, angle=Box(-np.pi, np.pi, (1,))) if state else camera

    def observe(self) -> Any:
        image = np.zeros((SIZE, SIZE, 3), np.uint8)
        for colour in [(0, 255, 0)] * GREEN_DOTS + [(255, 0, 0)]:
            self.sides = self.np_random.integers(2, size=2)  # the last dot's are kept
            x, y = self.sides * SIZE // 2 + self.np_random.integers(SIZE // 2 - DOT + 1, size=2)
            image[y : y + DOT, x : x + DOT] = colour
        if not self.state:
            return image
        angle = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 3, 1).astype(np.float32)
        self.sides = self.sides if angle > 0 else self.sides[::-1]
        return {"camera": image, "angle": angle.astype(np.float32)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        named = np.ravel(action) > 0
        reward = float((named == self.sides[: len(named)]).all())
        self.steps += 1
        return self.observe(), reward, self.ends and self.steps == 10, False, {}


gym.register("Dots-v0", f"{__name__}:Dots", max_episode_steps=10)
