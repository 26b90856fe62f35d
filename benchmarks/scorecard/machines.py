"""Machines and processes to regulate."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from .task import Task, clip, lqr_gains, readings


class Carts(Task):
    """Bring four carts of 1 kg, on tracks with no ends, to rest at 0. The cost has no bound. The controller is LQR."""

    observation_space, action_space = readings(8), Box(-5, 5, (4,))  # metres and m/s; newtons
    limit, constant = 120, (0, 0, 0, 0)
    dynamics, inputs = np.array([[1, 0.05], [0, 1]]), np.array([[0.0025], [0.05]])
    gains = lqr_gains(dynamics, inputs, [1, 0], 0.02)

    def start(self) -> None:
        self.state = np.array([self.np_random.uniform(-1, 1, 4), np.zeros(4)])

    def observe(self) -> Any:
        return self.state.ravel()

    def move(self, action: Any) -> Any:
        self.state = self.dynamics @ self.state + self.inputs * action
        return -(self.state[0] @ self.state[0] + 0.02 * action @ action)

    def control(self) -> Any:
        return -(self.gains @ self.state)[0]


class Crane(Task):
    """Carry a load on a 5 m rope to its place, and stop its swing. The cost has no bound. The controller is LQR."""

    observation_space, action_space = readings(4), Box(-2, 2, (1,))  # metres, m/s, radians and rad/s; m/s²
    limit, constant = 100, (0,)
    dynamics = np.array([[1, 0.2, 0, 0], [0, 1, 0, 0], [0, 0, 0.9216, 0.2], [0, 0, -0.392, 1]])
    inputs = np.array([[0.04], [0.2], [-0.008], [-0.04]])
    gains = lqr_gains(dynamics, inputs, [1, 0, 200, 0], 0.5)

    def start(self) -> None:
        self.state = self.np_random.uniform(-1, 1, 4) * [4, 0, 0.15, 0]

    def observe(self) -> Any:
        return self.state

    def move(self, action: Any) -> Any:
        self.state = self.dynamics @ self.state + self.inputs @ action
        return -(self.state[0] ** 2 + 200 * self.state[2] ** 2 + 0.5 * action[0] ** 2)

    def control(self) -> Any:
        return -self.gains @ self.state


class Heater(Task):
    """Hold a room at its set temperature, through a radiator that is slow to warm. A step is five minutes."""

    observation_space, action_space = readings(4), Box(0, 4, (1,))  # °C; kW
    limit, constant = 200, (2,)

    def start(self) -> None:
        self.room, self.wanted, self.outside = self.np_random.uniform([14, 18, -5], [22, 23, 12]).tolist()
        self.radiator = self.room

    def observe(self) -> Any:
        return self.room, self.radiator, self.wanted, self.outside

    def move(self, action: Any) -> Any:
        power, given = float(action[0]), 0.1 * (self.radiator - self.room)
        self.radiator += power - given
        self.room += 0.15 * (given - 0.1 * (self.room - self.outside))
        self.outside += self.np_random.normal(0, 0.1)
        return -abs(self.room - self.wanted) - 0.05 * power

    def control(self) -> Any:
        loss, given = 0.1 * (self.wanted - self.outside), 0.1 * (self.radiator - self.room)
        return [loss + 6 * (self.wanted - self.room) + 4 * (loss - given)]


class Dosing(Task):
    """Hold a tank's chlorine at 2 mg/l against a drifting demand. A dose takes five steps to come down its pipe."""

    observation_space, action_space = readings(7), Box(0, 100, (1,))  # mg/l, and g/h for the rest; g/h
    limit, constant = 150, (41,)

    def start(self) -> None:
        self.level, self.demand = self.np_random.uniform([1, 5], [3, 35]).tolist()
        self.pipe = [40.0] * 5

    def observe(self) -> Any:
        return self.level, self.demand, *self.pipe

    def move(self, action: Any) -> Any:
        self.pipe.append(float(action[0]))
        self.level = max(0, 0.95 * self.level + 0.005 * (self.pipe.pop(0) - self.demand))
        self.demand = clip(self.demand + self.np_random.normal(0, 1), 0, 40)
        return -((self.level - 2) ** 2)

    def control(self) -> Any:
        """The dose that would be exactly right when it arrives, if the demand stayed as it is."""
        level = self.level
        for dose in self.pipe:
            level = 0.95 * level + 0.005 * (dose - self.demand)
        return [(2 - 0.95 * level) / 0.005 + self.demand]


class Cruise(Task):
    """Keep a car at the speed limit, over hills, for a thousand steps of half a second."""

    observation_space, action_space = readings(3), Box(-4000, 4000, (1,))  # km/h, km/h and per cent; newtons
    limit, constant = 1000, (480,)

    def start(self) -> None:
        self.speed, self.wanted, self.slope = self.np_random.uniform(50, 110), 80.0, 0.0

    def observe(self) -> Any:
        return self.speed, self.wanted, self.slope

    def resistance(self) -> float:
        return 150 + 0.03 * self.speed**2 + 147 * self.slope

    def move(self, action: Any) -> Any:
        force = float(action[0])
        self.speed = max(0, self.speed + 0.0012 * (force - self.resistance()))
        reward = -abs(self.speed - self.wanted) - (force / 4000) ** 2
        self.slope = 0.99 * self.slope + self.np_random.normal(0, 0.4)
        if self.np_random.random() < 0.01:
            self.wanted = self.np_random.choice([50, 80, 100, 120])
        return reward

    def control(self) -> Any:
        return [self.resistance() + 800 * (self.wanted - self.speed)]


class Drone(Task):
    """Hover a drone with two rotors in gusts. It earns up to 1 for every step until it tips over or strays 3 m."""

    observation_space, action_space = readings(6), Box(0, 10, (2,))  # metres, radians and their rates; newtons
    limit, constant = 200, (4.9, 4.9)

    def start(self) -> None:
        self.x, self.height, self.tilt = self.np_random.uniform([-1, -1, -0.2], [1, 1, 0.2]).tolist()
        self.drift = self.climb = self.spin = 0.0

    def observe(self) -> Any:
        return self.x, self.height, self.tilt, self.drift, self.climb, self.spin

    def move(self, action: Any) -> Any:
        left, right = action.tolist()
        self.drift += 0.05 * ((left + right) * math.sin(self.tilt) + self.np_random.normal())
        self.climb += 0.05 * ((left + right) * math.cos(self.tilt) - 9.8)
        self.spin += 0.1 * (left - right)
        self.x += 0.05 * self.drift
        self.height += 0.05 * self.climb
        self.tilt += 0.05 * self.spin
        distance = math.hypot(self.x, self.height)
        self.over = distance > 3 or abs(self.tilt) > 1
        return 1 - 0.2 * distance

    def control(self) -> Any:
        lift = 9.8 - 10 * self.height - 5 * self.climb
        lean = clip(-0.6 * self.x - 0.45 * self.drift, -0.5, 0.5)
        turn = 25 * (lean - self.tilt) - 5 * self.spin
        return [(lift + turn) / 2, (lift - turn) / 2]


class Convoy(Task):
    """Follow 25 m behind a car that keeps changing its pace. It pays up to 1 a step, until a crash or losing sight."""

    observation_space, action_space = readings(3), Box(-6, 3, (1,))  # metres and m/s; m/s²
    limit, constant = 200, (0.18,)

    def start(self) -> None:
        self.gap, self.speed, self.leader = self.np_random.uniform([15, 15, 15], [40, 25, 25]).tolist()

    def observe(self) -> Any:
        return self.gap, self.speed, self.leader

    def move(self, action: Any) -> Any:
        push = float(action[0])
        self.speed = max(0, self.speed + 0.25 * push)
        self.leader = clip(self.leader + self.np_random.normal(0, 0.4), 5, 35)
        self.gap += 0.25 * (self.leader - self.speed)
        self.over = not 0 < self.gap < 80
        return 1 - abs(self.gap - 25) / 55 - 0.01 * push**2

    def control(self) -> Any:
        return [0.5 * (self.gap - 25) + (self.leader - self.speed)]
