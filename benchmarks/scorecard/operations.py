"""Stocks, queues and prices, under chance."""

import math
from functools import cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from .task import Task, clip, readings


class Shop(Task):
    """Order 0 to 20 units, which come four days later. A unit costs 1 a night to keep, and 9 if a buyer finds none."""

    observation_space, action_space = readings(4), Discrete(21)  # units in stock, and on the way
    limit, constant = 100, 4

    def start(self) -> None:
        self.stock, self.coming = 10.0, [5.0, 5.0, 5.0]

    def observe(self) -> Any:
        return self.stock, *self.coming

    def move(self, action: Any) -> Any:
        left = self.stock - self.np_random.poisson(5)
        self.coming.append(float(action))
        self.stock = max(left, 0) + self.coming.pop(0)
        return -left if left > 0 else 9 * left

    def control(self) -> Any:
        """A base stock, with a cap on each order, which is close to optimal when unmet demand is lost."""
        return int(clip(29 - self.stock - sum(self.coming), 0, 5))


class Depot(Task):
    """Order up to 500 kg, which come three days later. A kilo costs $0.20 a night, or $2 while a buyer waits for it."""

    observation_space, action_space = readings(3), Box(0, 500, (1,))  # kg in stock or owed, and on the way; kg
    limit, constant = 100, (210,)

    def start(self) -> None:
        self.stock, self.coming = 400.0, [200.0, 200.0]

    def observe(self) -> Any:
        return self.stock, *self.coming

    def move(self, action: Any) -> Any:
        left = self.stock - self.np_random.gamma(8, 25)
        self.coming.append(float(action[0]))
        self.stock = left + self.coming.pop(0)
        return -0.2 * left if left > 0 else 2 * left

    def control(self) -> Any:
        """A base stock is optimal: the 10/11 quantile of four days' demand."""
        return [994 - self.stock - sum(self.coming)]


class Battery(Task):
    """Buy and sell power, hour by hour for a week, with a 10 MWh battery that loses a tenth of what it is given."""

    observation_space, action_space = readings(4), Box(-2.5, 2.5, (1,))  # MWh, $/MWh and the clock's hand; MW bought
    limit, constant = 168, (0,)
    surprises = np.arange(-24, 25)

    def start(self) -> None:
        self.charge, self.hour, self.surprise = 0.0, int(self.np_random.integers(24)), 0.0

    def price(self) -> float:
        return 50 + 20 * math.sin(math.pi * self.hour / 12) + self.surprise

    def observe(self) -> Any:
        return self.charge, self.price(), math.sin(math.pi * self.hour / 12), math.cos(math.pi * self.hour / 12)

    def move(self, action: Any) -> Any:
        bought = clip(action[0], -self.charge, (10 - self.charge) / 0.9)
        self.charge += 0.9 * bought if bought > 0 else bought
        cost = bought * self.price()
        self.hour += 1
        self.surprise = 0.7 * self.surprise + self.np_random.normal(0, 5)
        return -cost

    def control(self) -> Any:
        surprise = np.abs(self.surprises - self.surprise).argmin()
        return [self.best_trades()[self.hour % 24][round(4 * self.charge), surprise]]

    @classmethod
    @cache
    def best_trades(cls) -> dict[int, np.ndarray]:
        """The long-run optimum, by dynamic programming on a grid: for each hour, a table of charges by surprises."""
        chances = np.exp(-np.square(cls.surprises - 0.7 * cls.surprises[:, None]) / 50)
        chances /= chances.sum(1, keepdims=True)
        changes = (np.arange(41) - np.arange(41)[:, None]) / 4  # from each charge to each
        bought = np.where(changes > 0, changes / 0.9, changes)
        worth, tables = np.zeros((41, len(cls.surprises))), {}
        for hour in reversed(range(96)):
            prices = 50 + 20 * math.sin(math.pi * hour / 12) + cls.surprises
            gains = worth @ chances.T - bought[..., None] * prices
            gains[np.abs(bought) > 2.501] = -np.inf
            worth, tables[hour % 24] = gains.max(1), np.take_along_axis(bought, gains.argmax(1), 1)
        return tables


class Dispatch(Task):
    """Send each new job to one of four servers, of unequal speed. Every job in the system costs 1 a step."""

    observation_space, action_space = readings(4), Discrete(4)  # the queues' lengths
    limit, constant = 200, 0
    speeds = np.array([0.45, 0.35, 0.25, 0.15])  # the chance of finishing a job in a step

    def start(self) -> None:
        self.queues = self.np_random.integers(0, 4, 4)

    def observe(self) -> Any:
        return self.queues

    def move(self, action: Any) -> Any:
        self.queues[action] += 1
        self.queues = np.maximum(0, self.queues - (self.np_random.random(4) < self.speeds))
        return -self.queues.sum()

    def control(self) -> Any:
        """The shortest expected wait."""
        return np.argmin((self.queues + 1) / self.speeds)


class Seats(Task):
    """Price 60 seats over 50 days. Four people ask each day, and each would pay anything from 0 to the day's top."""

    observation_space, action_space = readings(3), Box(0, 400, (1,))  # seats, days left and the top in $; $
    limit, constant = 50, (171,)
    tops, prices = np.arange(100, 401, 50), np.arange(0, 401, 5)

    def start(self) -> None:
        self.seats, self.day_kind = 60, int(self.np_random.integers(len(self.tops)))

    def observe(self) -> Any:
        return self.seats, self.limit - self.steps, self.tops[self.day_kind]

    def move(self, action: Any) -> Any:
        offers = self.tops[self.day_kind] * self.np_random.random(4)
        sold = min(self.seats, int((offers > action[0]).sum()))
        self.seats -= sold
        self.day_kind = int(self.np_random.integers(len(self.tops)))
        self.over = self.steps == self.limit or self.seats == 0
        return sold * action[0]

    def control(self) -> Any:
        return [self.best_prices()[self.limit - self.steps - 1][self.seats, self.day_kind]]

    @classmethod
    @cache
    def best_prices(cls) -> list[np.ndarray]:
        """The optimum, by dynamic programming: a table of seats by tops for each number of days left."""
        seats, buys = np.arange(61)[:, None, None], np.maximum(0, 1 - cls.prices / cls.tops[:, None])
        worth, tables = np.zeros(61), []
        for _ in range(cls.limit):
            revenue = np.zeros((61, *buys.shape))
            for buyers in range(5):
                chance, sold = math.comb(4, buyers) * buys**buyers * (1 - buys) ** (4 - buyers), seats.clip(max=buyers)
                revenue += chance * (sold * cls.prices + worth[seats - sold])
            tables.append(cls.prices[revenue.argmax(-1)])
            worth = revenue.max(-1).mean(-1)
        return tables


class Fishery(Task):
    """Set a year's catch from a stock that grows back, and earn the tonnes caught. A stock under 100 t is lost."""

    observation_space, action_space = readings(1), Box(0, 3000, (1,))  # tonnes
    limit, constant = 100, (760,)

    def start(self) -> None:
        self.stock = self.np_random.uniform(2000, 10_000)

    def observe(self) -> Any:
        return [self.stock]

    def move(self, action: Any) -> Any:
        caught = min(self.stock, float(action[0]))
        left = self.stock - caught
        self.stock = (left + 0.4 * left * (1 - left / 10_000)) * self.np_random.uniform(0.8, 1.2)
        self.over = self.stock < 100
        return caught

    def control(self) -> Any:
        """Leaving the stock that grows fastest is optimal in the long run."""
        return [self.stock - 5000]
