"""Places to get to, under rewards that make it awkward."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from .task import Task, readings


class Salary(Task):
    """Move a point to a goal. Every step pays `wage`, less the distance: a constant that dwarfs what can be earned."""

    observation_space, action_space = readings(4), Box(-1, 1, (2,))  # metres; m/s
    limit, constant = 50, (0, 0)

    def __init__(self, wage: float = 100) -> None:
        self.wage = wage

    def start(self) -> None:
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2))

    def observe(self) -> Any:
        return *self.place, *self.goal

    def move(self, action: Any) -> Any:
        self.place = self.place + 0.1 * action
        return self.wage - np.linalg.norm(self.place - self.goal)

    def control(self) -> Any:
        return 10 * (self.goal - self.place)


class Gripper(Task):
    """Hold a gripper within 5 cm of a goal, which is at most 15 cm away along each axis. Every other step costs 1."""

    observation_space, action_space = readings(6), Box(-3, 3, (3,))  # cm; cm a step
    limit, constant = 50, (0, 0, 0)

    def start(self) -> None:
        self.place, self.goal = np.zeros(3), self.np_random.uniform(-15, 15, 3)

    def observe(self) -> Any:
        return *self.place, *self.goal

    def move(self, action: Any) -> Any:
        self.place = (self.place + action).clip(-40, 40)
        return -float(np.linalg.norm(self.place - self.goal) > 5)

    def control(self) -> Any:
        return self.goal - self.place


class Docking(Task):
    """Be at the dock, and at rest, after exactly 40 seconds. Only the last step pays anything."""

    observation_space, action_space = readings(5), Box(-0.5, 0.5, (2,))  # metres, m/s and seconds left; m/s²
    limit, constant = 40, (0, 0)

    def start(self) -> None:
        self.place, self.velocity = self.np_random.uniform(-30, 30, 2), self.np_random.uniform(-0.5, 0.5, 2)

    def observe(self) -> Any:
        return *self.place, *self.velocity, self.limit - self.steps

    def move(self, action: Any) -> Any:
        self.velocity = self.velocity + action
        self.place = self.place + self.velocity
        self.over = self.steps == self.limit
        return 100 - np.linalg.norm(self.place) - 5 * np.linalg.norm(self.velocity) if self.over else 0

    def control(self) -> Any:
        return -0.06 * self.place - 0.45 * self.velocity


class Maze(Task):
    """Walk from S to G, which takes 20 steps at best. Each costs 1, and nothing hints at the way."""

    plan = (
        "###########",
        "#S..#.....#",
        "#.#.#.###.#",
        "#.#...#...#",
        "#.#####.#.#",
        "#...#...#.#",
        "###.#.###.#",
        "#.....#G..#",
        "###########",
    )
    cells, moves = "".join(plan), (-11, 1, 11, -1)  # up, right, down and left
    observation_space, action_space = Discrete(len(cells)), Discrete(4)
    limit, constant = 200, 0

    def start(self) -> None:
        self.cell = self.cells.index("S")

    def observe(self) -> Any:
        return self.cell

    def move(self, action: Any) -> Any:
        if self.cells[self.cell + self.moves[action]] != "#":
            self.cell += self.moves[action]
        self.over = self.cells[self.cell] == "G"
        return -1

    def control(self) -> Any:
        """A search outwards from the goal meets first the neighbour that is nearest to it."""
        found = [self.cells.index("G")]
        for cell in found:
            if cell - self.cell in self.moves:
                return self.moves.index(cell - self.cell)
            found += [cell + move for move in self.moves if self.cells[cell + move] != "#" and cell + move not in found]
