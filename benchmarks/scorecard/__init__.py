"""The scorecard: small tasks of the kinds that users bring, each with a controller to measure an agent by.

    python ppo_continuous.py --env-id benchmarks.scorecard:Heater-v0 --total-timesteps 100000

Choose settings on the tuning half alone. The checking half is for a finished candidate.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from .choices import Catalogue, Generators, House, Press, Signal
from .goals import Docking, Gripper, Maze, Salary
from .machines import Carts, Convoy, Crane, Cruise, Dosing, Drone, Heater
from .operations import Battery, Depot, Dispatch, Fishery, Seats, Shop
from .task import Task

HALVES: dict[str, list[type[Task]]] = {
    "tuning": [Carts, Heater, Cruise, Drone, Salary, Gripper, Shop, Battery, Signal, Catalogue, Press],
    "checking": [Crane, Dosing, Convoy, Docking, Maze, Depot, Dispatch, Seats, Fishery, Generators, House],
}
HALF_OF = {f"{__name__}:{task.__name__}-v0": half for half, tasks in HALVES.items() for task in tasks}

for task in HALVES["tuning"] + HALVES["checking"]:
    gym.register(f"{task.__name__}-v0", f"{task.__module__}:{task.__name__}", max_episode_steps=task.limit)


def allowed(action: Any, space: Any) -> Any:
    action = np.array(action, space.dtype)
    return action.clip(space.low, space.high) if isinstance(space, gym.spaces.Box) else action[()]


def controller(observation: Any, env: Any) -> Any:
    """Scores 1."""
    return allowed(env.unwrapped.control(), env.action_space)


def constant(observation: Any, env: Any) -> Any:
    """The better of this and `random` scores 0."""
    return allowed(env.unwrapped.constant, env.action_space)


def random(observation: Any, env: Any) -> Any:
    return env.action_space.sample()
