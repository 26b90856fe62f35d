"""Envs and teachers for the examples' tests."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

ACTIONS = {
    "box": Box(np.float32([10, -4]), np.float32([30, 0])),
    "discrete": Discrete(3, start=-1),
    "multi-discrete": MultiDiscrete([2, 3], start=[5, -1]),
    "multi-binary": MultiBinary(2),
}


class Dial(gym.Env):
    """Shows a number near 100, always in the same array. `secret` is what it stands for, from -1 to 1."""

    observation_space = Box(99, 101, (1,), np.float64)

    def __init__(self, actions="box"):
        self.action_space, self.actions, self.shown = ACTIONS[actions], actions, np.zeros(1)

    def observe(self):
        self.secret = self.np_random.uniform(-1, 1)
        self.shown[0] = 100 + self.secret
        return self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observe(), 0.0, False, False, {}


def answer(actions, secret):
    return {
        "box": [20 + 8 * secret, -2 - secret],
        "discrete": round(1.4 * secret),
        "multi-discrete": [5 + (secret > 0), round(1.4 * secret)],
        "multi-binary": [secret > 0, secret < 0],
    }[actions]


def knows_the_secret(observation, env):
    return answer(env.unwrapped.actions, env.unwrapped.secret)


class Walk(gym.Env):
    """Starts at 0, and moves by its action."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(1)
        return self.position, {}

    def step(self, action):
        self.position = self.position + action
        return self.position, float(action[0]), False, False, {}


class Throttle(Walk):
    """Pays its action, and costs `unit` times the square of it."""

    def __init__(self, unit=1.0):
        self.unit = unit

    def step(self, action):
        return np.zeros(1), float(action[0]), False, False, {"cost": self.unit * float(action[0]) ** 2}


class Valve(Dial):
    """Wants `level` plus `size` times the secret, from a Box of plus or minus `bound`."""

    def __init__(self, level=500.0, size=50.0, bound=np.inf):
        super().__init__()
        self.level, self.size, self.action_space = level, size, Box(-bound, bound, (1,))

    def step(self, action):
        miss = abs(action[0] - wanted(None, self)) / self.size
        return self.observe(), -miss, False, False, {}


def wanted(observation, env):
    return env.unwrapped.level + env.unwrapped.size * env.unwrapped.secret


class Toll(Walk):
    """Whatever the agent does, step t pays 1 and costs t."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        return np.full(1, float(self.steps)), 1.0, False, False, {"cost": self.steps}


class Relay:
    """A parallel env. Agent i plays i + 1 steps, and is paid i + 1 for each action that is its cue plus i."""

    possible_agents = ("first", "second", "third")

    def __init__(self, cut=False, unlike=None, keeps_agents=False, render_mode=None):
        self.cut, self.unlike, self.keeps_agents, self.render_mode = cut, unlike, keeps_agents, render_mode

    def observation_space(self, name):
        return Discrete(3 if (name, self.unlike) == ("third", "observation") else 2)

    def action_space(self, name):
        return Discrete(3 if (name, self.unlike) == ("third", "action") else 2)

    def observe(self):
        self.cues = {name: int(self.random.integers(2)) for name in self.agents}
        return self.cues.copy()

    def reset(self, seed=None, options=None):
        self.random, self.agents, self.steps = np.random.default_rng(seed), list(self.possible_agents), 0
        return self.observe(), {name: {} for name in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.possible_agents[self.steps :])
        self.steps += 1
        numbers = {name: self.possible_agents.index(name) for name in actions}
        rewards = {name: (i + 1) * (actions[name] == (self.cues[name] + i) % 2) for name, i in numbers.items()}
        ended, never = {name: self.steps > i for name, i in numbers.items()}, dict.fromkeys(numbers, False)
        observations = self.observe()
        self.agents = [name for name in self.agents if self.keeps_agents or not ended[name]]
        return observations, rewards, *((never, ended) if self.cut else (ended, never)), {name: {} for name in numbers}

    def render(self):
        return np.full((8, 8, 3), 50 * self.steps, np.uint8)

    def close(self):
        pass


class Duel:
    """A parallel env of one step. Action 1 earns 1 and takes 3 from the other. Action 2 pays 100, but is masked."""

    possible_agents = ("left", "right")

    def __init__(self, mask_in="info"):
        self.mask_in = mask_in

    def observation_space(self, name):
        return Dict(action_mask=MultiBinary(3)) if self.mask_in == "observation" else Discrete(1)

    def action_space(self, name):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, mask = list(self.possible_agents), {"action_mask": np.int8([1, 1, 0])}
        seen, info = (mask, {}) if self.mask_in == "observation" else (0, mask)
        return dict.fromkeys(self.agents, seen), dict.fromkeys(self.agents, info)

    def step(self, actions):
        observations, infos = self.reset()
        left, right = actions["left"], actions["right"]
        rewards = {"left": [0, 1, 100][left] - 3 * (right == 1), "right": [0, 1, 100][right] - 3 * (left == 1)}
        self.agents = []
        return observations, rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), infos

    def close(self):
        pass


OBSERVATIONS = {
    "plain": Box(5, 9, (2, 3)),
    "discrete": Discrete(6, start=-2),
    "unsorted": Dict([("zone", Discrete(4, start=1)), ("angle", Box(5, 9, (2,))), ("cat", Box(-1, 1, ()))]),
    "nested": Tuple(
        [
            Dict([("lamps", MultiBinary([2, 2])), ("gears", MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]))]),
            Box(0, 255, (2,), np.uint8),
        ]
    ),
    "clashing": Dict([("actions", Box(0, 1, (2,))), ("action_mask", MultiBinary(3))]),
    "cameras": Dict([("gear", Discrete(3)), ("front", Box(0, 255, (3, 20, 24), np.uint8)), ("angle", Box(5, 9, (2,)))]),
}


class Readings(gym.Env):
    """Random observations, with a mask that forbids one of three options."""

    def __init__(self, observations="plain", actions="box"):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]

    def observe(self):
        return self.observation_space.sample(), {"action_mask": self.np_random.permutation(np.int8([0, 1, 1]))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observe()

    def step(self, action):
        observation, info = self.observe()
        return observation, self.np_random.normal(), False, False, info


for env in Dial, Valve, Walk, Throttle, Toll, Readings:
    gym.register(f"examples/{env.__name__}-v0", env, max_episode_steps=5, disable_env_checker=True)
