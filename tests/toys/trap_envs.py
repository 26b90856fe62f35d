"""Envs on which a trained agent is easily spoiled or misread, or whose score hides what the agent does."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Plain(gym.Env):
    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay(action), False, False, {}

    def pay(self, action):
        return 0.0


class Gamble(Plain):
    """Action 1 pays `usual`, and once in a thousand times `rare` as well. Action 0 pays nothing."""

    def __init__(self, usual=1.0, rare=-3000.0):
        self.usual, self.rare = usual, rare

    def pay(self, action):
        return action * (self.usual + self.rare * (self.np_random.random() < 1e-3))


class Shift(Plain):
    """Every step pays `wage`, and action 1 ends the episode."""

    def __init__(self, wage=1.0):
        self.wage = wage

    def step(self, action):
        return np.zeros(1, np.float32), self.wage, action == 1, False, {}


class Terrain(Plain):
    """Pays a number that it drew from NumPy's global generator when it was built."""

    def __init__(self):
        self.height = np.random.random()

    def pay(self, action):
        return self.height


class Fuse(Plain):
    """Every step costs 1, and action 1 blows a fuse, which ends the episode."""

    def step(self, action):
        return np.zeros(1, np.float32), -1.0, bool(action), False, {"return": 7.0}


class Tap(gym.Env):
    """Give the flow that is asked for. With `switch`, a Dict action holds the flow and a choice under that name."""

    observation_space = Box(0, 10, (1,))

    def __init__(self, most=10, switch=None, asks_up_to=8):
        self.observation_space = Box(0, asks_up_to, (1,))
        self.action_space = Dict({"flow": Box(0, most, (1,)), switch: Discrete(2)}) if switch else Box(0, most, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = np.float32(self.np_random.uniform(2, 8, 1))
        return self.asked, {}

    def step(self, action):
        cost = abs((action["flow"] if isinstance(action, dict) else action) - self.asked).item()
        return self.reset()[0], -cost, False, False, {}


class Switches(Plain):
    """Two choices that look alike, so that only their names tell them apart."""

    def __init__(self, first="heater"):
        self.action_space = Dict({first: Discrete(2), "lamp": Discrete(2)})


class Purse:
    def __init__(self):
        self.coins = 1.0
        self.on_open = lambda: self.empty()

    def empty(self):
        coins, self.coins = self.coins, 0.0
        return coins


class Doorbell(gym.Env):
    """Pays once, at cell 12, through a callback that is bound to the env, or with `nested` to a part of it."""

    observation_space, action_space = Discrete(13), Discrete(2)

    def __init__(self, nested=False):
        self.nested, self.listeners = nested, [lambda: self.collect()]

    def collect(self):
        coins, self.coins = self.coins, 0.0
        return self.purse.on_open() if self.nested else coins

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.coins, self.purse = 0, 1.0, Purse() if self.nested else None
        return 0, {}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if action else -1))
        return self.cell, self.listeners[0]() if self.cell == 12 else 0.0, self.cell == 12, False, {}


class Shelf(Plain):
    """A camera whose left or right half is lit. With `table` it stays dark, and one column of a table says which."""

    def __init__(self, floats=False, table=False):
        self.camera, self.table = Box(0, 1, (24, 24, 3)) if floats else Box(0, 255, (24, 24, 3), np.uint8), table
        self.observation_space = Dict(camera=self.camera, items=Box(0, 5000, (6, 6))) if table else self.camera

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.side, picture = int(self.np_random.integers(2)), np.zeros(self.camera.shape, self.camera.dtype)
        if not self.table:
            picture[:, 12 * self.side : 12 * self.side + 12] = self.camera.high.max()
            return picture, {}
        items = np.float32(self.np_random.uniform(0, 5000, (6, 6)))
        items[:, 0] = self.side
        return {"camera": picture, "items": items}, {}

    def step(self, action):
        reward = float(action == self.side)
        return self.reset()[0], reward, False, False, {}


def hundredth(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward / 100)


def unit_actions(env):
    return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def with_noise(env):
    """Thirty inputs that say nothing, and one that never changes."""
    space = Box(-np.inf, np.inf, (env.observation_space.shape[0] + 31,), np.float64)
    return gym.wrappers.TransformObservation(env, lambda x: np.r_[x, env.unwrapped.np_random.normal(size=30), 5], space)


gym.register("TrapGamble-v0", Gamble, max_episode_steps=50)
gym.register("TrapShift-v0", Shift, max_episode_steps=10)
gym.register("TrapDoorbell-v0", Doorbell, max_episode_steps=40)
for env in Plain, Terrain, Fuse, Tap, Switches, Shelf:
    gym.register(f"Trap{env.__name__}-v0", env, max_episode_steps=10, disable_env_checker=True)
