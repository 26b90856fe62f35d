"""Choices that are hard for their number, or for the noise in what they pay."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary

from .task import Task, readings


class Signal(Task):
    """Hold a position, long or short. Two of five indicators predict the next return, with 2% of its variance."""

    observation_space, action_space = readings(5), Box(-1, 1, (1,))
    limit, constant = 100, (0,)

    def start(self) -> None:
        self.indicators = self.np_random.normal(size=5)

    def observe(self) -> Any:
        return self.indicators

    def expected(self) -> float:
        return 0.12 * self.indicators[0] - 0.08 * self.indicators[3]

    def move(self, action: Any) -> Any:
        reward = action[0] * (self.expected() + self.np_random.normal())  # per cent
        self.start()
        return reward

    def control(self) -> Any:
        return [np.sign(self.expected())]


class Catalogue(Task):
    """Offer each customer one of 200 products. The nearer it is to their taste, the likelier they are to buy it."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(200)
    limit, constant = 50, 132
    styles = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    margins = np.random.default_rng(1).uniform(5, 20, 200)  # $

    def start(self) -> None:
        self.taste = self.np_random.uniform(-1, 1, 2)

    def observe(self) -> Any:
        return self.taste

    def chance(self, products: Any) -> Any:
        return np.exp(-2 * np.square(self.styles[products] - self.taste).sum(-1))

    def move(self, action: Any) -> Any:
        reward = self.margins[action] * (self.np_random.random() < self.chance(action))
        self.start()
        return reward

    def control(self) -> Any:
        return np.argmax(self.margins * self.chance(slice(None)))


class Generators(Task):
    """Switch twelve generators. Each earns or loses its own drifting margin while it runs, and costs $10 to start."""

    observation_space, action_space = readings(24), MultiBinary(12)  # $ an hour, and which are running
    limit, constant = 100, (0,) * 12

    def start(self) -> None:
        self.margins, self.running = self.np_random.normal(0, 20, 12), np.zeros(12)

    def observe(self) -> Any:
        return np.concatenate([self.margins, self.running])

    def move(self, action: Any) -> Any:
        reward = self.margins @ action - 10 * (action > self.running).sum()
        self.running = np.array(action, float)
        self.margins = 0.9 * self.margins + self.np_random.normal(0, 8.7, 12)
        return reward

    def control(self) -> Any:
        return self.margins > np.where(self.running, -4, 4)


class Press(Task):
    """Run a press gently for $100 an hour, or hard for $200 and a risk of $20,000. It is 2% at the greatest load."""

    observation_space, action_space = Box(0, 50, (1,)), Discrete(2)  # tonnes
    limit, constant = 100, 0

    def start(self) -> None:
        self.load = self.np_random.uniform(0, 50)

    def observe(self) -> Any:
        return [self.load]

    def risk(self) -> float:
        return 0.02 * (self.load / 50) ** 2

    def move(self, action: Any) -> Any:
        breaks = self.np_random.random() < self.risk()
        self.start()
        return 200 - 20_000 * breaks if action else 100

    def control(self) -> Any:
        return int(20_000 * self.risk() < 100)


class House(Task):
    """Take this week's offer for a house, which ends the episode, or pay $1,000 and wait for the next."""

    observation_space, action_space = readings(1), Discrete(2)  # $
    limit, constant = 100, 1

    def start(self) -> None:
        self.offer = self.np_random.uniform(250_000, 350_000)

    def observe(self) -> Any:
        return [self.offer]

    def move(self, action: Any) -> Any:
        reward, self.over = (self.offer, True) if action else (-1000, False)
        self.start()
        return reward

    def control(self) -> Any:
        """The optimum: at this threshold, the gain to expect from one more offer is the cost of a week."""
        return int(self.offer > 350_000 - (2 * 1000 * 100_000) ** 0.5)
