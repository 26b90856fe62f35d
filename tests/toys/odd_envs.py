"""Envs with the habits of real simulators. In each, naming the side that is shown pays 1, five times an episode."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


class Sides(gym.Env):
    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def show(self):
        return np.float32([0.25 + 0.5 * self.side, 0.125])

    def pay(self, action):
        return float(action == self.side)

    def describe(self):
        return {}

    def draw(self):
        self.side = int(self.np_random.integers(2))
        return self.show(), self.describe()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.total = 0
        return self.draw()

    def step(self, action):
        reward = self.pay(action)
        self.t, self.total = self.t + 1, self.total + reward
        observation, info = self.draw()
        return observation, reward, self.t == 5, False, info


class CSeed(Sides):
    def reset(self, *, seed=None, options=None):
        if seed is not None and seed >= 2**31:
            raise OverflowError("the backend takes a C int")
        return super().reset(seed=seed)


class Licensed(Sides):
    copies = 0

    def __init__(self):
        assert not Licensed.copies, "only one copy may be open"
        Licensed.copies += 1

    def close(self):
        Licensed.copies = 0


class Tiny(Sides):
    def show(self):
        return 1e-9 * super().show()

    def pay(self, action):
        return 1e-11 * super().pay(action)


class InArrays(Sides):
    def step(self, action):
        observation, *scalars, info = super().step(action)
        return observation, *(np.array([scalar]) for scalar in scalars), info


class Fractions(Sides):
    observation_space = Dict(pixels=Box(0, 1, (2, 1), np.uint8))

    def show(self):
        return {"pixels": super().show()[:, None]}


class Unbounded(Sides):
    def __init__(self, bound="inf", dtype="float32"):
        bound = np.inf if bound == "inf" else np.finfo(dtype).max
        self.action_space = Box(-bound, bound, (1,), np.dtype(dtype))

    def pay(self, action):
        return -abs(float(action[0]) - self.side)


class Objectives(Sides):
    def pay(self, action):
        return np.ones(3)


class Misshapen(Sides):
    def show(self):
        return np.zeros(5, np.float32)


class NotADict(Sides):
    observation_space = Dict(cue=Discrete(2))


class NotAnArray(Sides):
    def show(self):
        return {"cue": 1}


class Chatty(Sides):
    """Its `info` changes type and shape, and from one copy to the next."""

    def describe(self):
        info = {"share": self.total / 5 if self.total else 0, "trail": np.zeros(1 + self.side), "t": self.t}
        return info | {"note": [None, 1, "text", {"a": 1}][self.np_random.integers(4)], "is_success": self.total >= 3}


class Legal(Sides):
    """The first choice has one illegal option that moves about. A second choice, if any, has just one legal option."""

    def __init__(self, kind="discrete", fault=None):
        spaces = {"discrete": Discrete(4), "multi": MultiDiscrete([4, 2], start=[0, 7]), "binary": MultiBinary(2)}
        self.action_space, self.kind, self.fault = spaces[kind], kind, fault

    def describe(self):
        self.banned, self.only = int(self.np_random.integers(2, 4)), int(self.np_random.integers(2))
        first, second = np.int8(np.arange(4) != self.banned), np.int8(np.arange(2) == self.only)
        mask = {"discrete": first, "multi": (first, second), "binary": [1, 1, *second]}[self.kind]
        if self.t == 5 or (self.fault == "empty" and self.t == 4):
            mask = np.zeros(6 if self.kind == "multi" else 4)
        return {} if self.fault == "missing" else {"action_mask": mask[:3] if self.fault == "short" else mask}

    def pay(self, action):
        first, *second = np.ravel(action)
        assert first != self.banned and second in ([], [self.only + 7 * (self.kind == "multi")]), "an illegal move"
        return super().pay(first)


class Large(gym.Env):
    def __init__(self, shape=(2,), actions=2):
        self.observation_space, self.action_space = Box(0, 255, tuple(shape), np.uint8), Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        observation = self.np_random.integers(0, 255, self.observation_space.shape, np.uint8)
        return observation, float(action % 2), False, False, {}


def tenfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 10 * reward)


def negated(env):
    return gym.wrappers.TransformReward(env, lambda reward: -reward)


def unpaid(env):
    return gym.wrappers.TransformReward(env, lambda reward: 0.0)


def plus_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


for kind in *Sides.__subclasses__(), Large:
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=32)
