"""Variants of the scorecard's tasks, between which `benchmarks/fine_tuning.py` carries an agent."""

from typing import Any

import gymnasium as gym
import numpy as np

from .goals import Salary
from .machines import Drone, Heater
from .operations import Shop


class OneGoal(Salary):
    """The goal is always the same, so two inputs are constant."""

    def start(self) -> None:
        super().start()
        self.goal = np.array([0.5, 0.5])


class Pillar(Salary):
    """A step within 0.4 m of the origin costs 2."""

    def move(self, action: Any) -> Any:
        return super().move(action) - 2 * (np.linalg.norm(self.place) < 0.4)


class WeakDrone(Drone):
    """The left rotor has lost a quarter of its thrust."""

    def move(self, action: Any) -> Any:
        return super().move(action * [0.75, 1])


class DearShop(Shop):
    """A unit costs 4 a night to keep, where it cost 1."""

    def move(self, action: Any) -> Any:
        arriving = self.coming[0]
        reward = super().move(action)
        return reward - 3 * (self.stock - arriving)


class HeaterInCents(Heater):
    """Every reward is a hundred times as large."""

    def move(self, action: Any) -> Any:
        return 100 * super().move(action)


for task in OneGoal, Pillar, WeakDrone, DearShop, HeaterInCents:
    gym.register(f"{task.__name__}-v0", f"{__name__}:{task.__name__}", max_episode_steps=task.limit)
