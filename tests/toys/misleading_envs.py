"""Envs on which a careless trainer gives a plausible, wrong result."""

import multiprocessing
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text
from odd_envs import Sides


class Gauges(Sides):
    """Beside the cue stand three readings that never change."""

    observation_space = Box(-20, 20, (4,), np.float64)

    def __init__(self, drift=0.0):
        self.readings = np.array([0.0, 9.81, 0.3]) + drift

    def show(self):
        return np.append(self.side, self.readings)


class Awakes(Sides):
    """The cue stays at 0 for each copy's first 150 steps."""

    def __init__(self, shown=0):
        self.shown = shown

    def show(self):
        self.shown += 1
        return np.float32([self.side * (self.shown > 150), 1])


class Fleeting(Sides):
    """The side is drawn once an episode, and shown only at its start."""

    def draw(self):
        if self.t == 0:
            return super().draw()
        return np.zeros(2, np.float32), {}


class Payday(Sides):
    """Only step 200 pays: 1 for the side that it shows, else 0.8."""

    def show(self):
        return np.float32([(2 * self.side - 1) * (self.t == 199), 0])

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, (0.8 + 0.2 * reward) * (self.t == 200), self.t == 200, False, {}


class Errands(gym.Env):
    """Every order pays the same, up to rounding."""

    observation_space, action_space = MultiBinary(4), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.ones(4, np.int8)
        return self.open, {"action_mask": self.open}

    def step(self, action):
        self.open = self.open * np.int8(np.arange(4) != action)
        return self.open, [0.1, 0.2, 0.3, 0.7][action], not self.open.any(), False, {"action_mask": self.open}


class Ordered(Sides):
    def __init__(self, order="xy"):
        self.observation_space = Dict([(key, Box(0, 1, (1,))) for key in order])

    def show(self):
        return {"x": np.float32([self.side]), "y": np.float32([1 - self.side])}


class Strays(Sides):
    """Shows a value outside its space at step `at`."""

    def __init__(self, at=3, multi=False):
        self.at, self.multi = at, multi
        self.observation_space = MultiDiscrete([2, 2]) if multi else Discrete(3)

    def show(self):
        if self.multi:
            return np.array([2 if self.t == self.at else self.side, 1])
        return -1 if self.t == self.at else self.side


class Wordy(Sides):
    observation_space = Dict(word=Text(4))

    def show(self):
        return {"word": ["left", "rite"][self.side]}


class Either(Sides):
    observation_space = OneOf([Discrete(2), Discrete(3)])

    def show(self):
        return self.side, 1


class Wins(Sides):
    """One episode in four succeeds, whatever the agent does."""

    def __init__(self, reuses_array):
        self.flag = np.zeros(1) if reuses_array else None

    def pay(self, action):
        return float(self.t == 4 and self.np_random.random() < 0.25)

    def describe(self):
        if self.flag is None:
            return {"is_success": True} if self.total else {}
        self.flag[0] = self.total
        return {"is_success": self.flag}


class Goal(Sides):
    def __init__(self, goal):
        self.goal = goal

    def pay(self, action):
        return float(self.goal == (1, 2))


class Told(Sides):
    """Reads its options unless they are None."""

    def reset(self, *, seed=None, options=None):
        self.target = None if options is None else options["target"]
        return super().reset(seed=seed)


class Raffle(gym.Env):
    """Action 0 pays 1. Action 1 pays `prize` with the given chance."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def __init__(self, prize=200, chance=0.02):
        self.prize, self.chance = prize, chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        wins = self.np_random.random() < self.chance
        return 0, float(self.prize * wins if action else 1), False, False, {}


class Parent(Sides):
    """Starts a process of its own, as many simulators do."""

    def __init__(self):
        ready = multiprocessing.Event()
        self.child = multiprocessing.Process(target=self.serve, args=[ready], daemon=True)
        self.child.start()
        ready.wait()  # Python drops a signal that arrives while it is still forking

    @staticmethod
    def serve(ready):
        ready.set()
        time.sleep(100)

    def close(self):
        self.child.terminate()
        self.child.join()


class Frames(Sides):
    """Pays 1 a frame, and ends itself after `frames`."""

    def __init__(self, frames, truncates=False):
        self.frames, self.truncates = frames, truncates

    def step(self, action):
        self.t += 1
        over = self.t >= self.frames
        return self.show(), 1.0, over and not self.truncates, over and self.truncates, {}


def skip_frames(env):
    return gym.wrappers.MaxAndSkipObservation(env, 4)


for kind in Gauges, Awakes, Fleeting, Payday, Errands, Ordered, Strays, Wordy, Either, Wins, Goal, Told, Parent:
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=200, disable_env_checker=True)
gym.register("Frames-v0", Frames)
gym.register("Raffle-v0", Raffle, max_episode_steps=50)
