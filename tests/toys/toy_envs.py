"""Small envs whose right answers are known, written the way users write theirs."""

import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

# name -> (space, the observation that shows a cue of 0 or 1)
OBSERVATIONS = {
    "box": (Box(-1, 1, (2,)), lambda cue: np.float32([cue, -cue])),
    "dict": (Dict(cue=Discrete(2), pad=Box(0, 1, (2,))), lambda cue: {"cue": cue, "pad": np.float32([0, 1])}),
    "tuple": (Tuple([Discrete(3, start=5), MultiBinary(2)]), lambda cue: (5 + cue, np.int8([0, 1]))),
    "discrete": (Discrete(4), lambda cue: 3 * cue),
    "matrix": (Box(0, 1, (2, 3)), lambda cue: np.full((2, 3), cue, np.float32)),
    "integer": (Box(0, 255, (2,), np.uint8), lambda cue: np.uint8([200 * cue, 7])),
    "bool": (Box(0, 1, (2,), bool), lambda cue: np.array([cue, 1], bool)),
    "float64": (Box(-1, 1, (1,), np.float64), lambda cue: np.float64([cue])),
    "offset": (Box(990, 1010, (2,)), lambda cue: np.float32([1000 + cue, 1000])),
    "sequence": (Sequence(Discrete(2)), lambda cue: (cue,)),
}
# name -> (space, the value that splits its actions into a low and a high answer)
ACTIONS = {
    "discrete": (Discrete(2), 0.5),
    "start": (Discrete(4, start=10), 11.5),
    "box": (Box(-1, 1, (1,)), 0),
    "matrix": (Box(-1, 1, (3, 2)), 0),
    "scalar": (Box(-1, 1, ()), 0),
    "lopsided": (Box(-50, 20, (2,)), -10),
    "infinite": (Box(-np.inf, np.inf, (2,)), 0),
    "half-infinite": (Box(5, np.inf, (1,)), 5.2),
    "float64": (Box(-0.1, 0.3, (2,), np.float64), 0.1),
    "multi": (MultiDiscrete([2, 3]), 0.5),
    "multi-start": (MultiDiscrete([[4, 1], [3, 7]], np.int32, start=[[-5, 2], [0, 9]]), -3.5),
    "binary": (MultiBinary(3), 0.5),
    "binary-matrix": (MultiBinary((2, 2)), 0.5),
    "dict": (Dict(move=Discrete(2)), 0),
    "integer": (Box(0, 5, (2,), np.int64), 0),
}


def assert_in_space(action, space):
    assert np.shape(action) == space.shape
    assert action.dtype == space.dtype
    assert space.contains(np.asarray(action) if isinstance(space, Box) else action)


class Match(gym.Env):
    """Each step shows a cue and pays 1 for the matching answer: chance earns half of `length`."""

    def __init__(self, observations="box", actions="discrete", length=4, in_place=False, flat_reward=False, bonus=0):
        self.observation_space = OBSERVATIONS[observations][0]
        self.action_space, self.split = ACTIONS[actions]
        self.kind, self.length, self.flat_reward = observations, length, flat_reward
        self.bonus = bonus
        self.array = np.zeros(2, np.float32) if in_place else None

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        observation = OBSERVATIONS[self.kind][1](self.cue)
        if self.array is None:
            return observation
        self.array[:] = observation
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert_in_space(action, self.action_space)
        reward = float(self.flat_reward or (np.ravel(action)[0] > self.split) == self.cue)
        self.t += 1
        return self.observe(), reward + self.bonus, self.t == self.length, False, {}


class Counter(gym.Env):
    """Observes (episode, step) in one reused array and pays 10 * episode + step, whatever the action.

    Episode 0 terminates at step 2, episode 1 is truncated at step 3, episode 2 does both at step 1, and so on.
    """

    def __init__(self, actions="box"):
        self.observation_space, self.action_space = Box(0, np.inf, (2,)), ACTIONS[actions][0]
        self.state = np.float32([-1, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        episode, step = map(int, self.state)
        over = step == (2, 3, 1)[episode % 3]
        return self.state, 10.0 * episode + step, over and episode % 3 != 1, over and episode % 3 != 0, {}


class Constant(gym.Env):
    """Reward 1 for ever, in any spaces. It can be told to go wrong after a number of steps."""

    def __init__(self, actions="box", fault=None, after=0, spaces=None):
        self.observation_space, self.action_space = (
            SPACES[spaces] if spaces else (Box(-1, 1, (1,)), ACTIONS[actions][0])
        )
        self.fault, self.after, self.steps, self.drawn = fault, after, 0, bool(spaces)
        if fault == "constructor":
            len(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.fault == "reset":
            int("a bug in the user's env")
        if self.drawn:
            self.observation_space.seed(0)
            self.first = self.observation_space.sample()
        return self.first if self.drawn else np.ones(1, np.float32), {}

    def step(self, action):
        assert_in_space(action, self.action_space)
        self.steps += 1
        fault = self.fault if self.steps > self.after else None
        if fault == "raise":
            raise ZeroDivisionError("a bug in the user's env")
        observation = self.first if self.drawn else np.float32([np.nan if fault == "observation" else 1])
        return observation, np.inf if fault == "reward" else 1.0, False, False, {}


SPACES = {}  # name -> (observation space, action space), filled by the property test


class Body:
    def __init__(self, env):
        self.env, self.position, self.trail = env, np.zeros(2), {"visits": []}

    def move(self, push):
        self.position += push + 0.1 * self.env.np_random.standard_normal(2)
        self.trail["visits"].append(float(self.position[0]))


class Nested(gym.Env):
    """Keeps its state in a nested object that points back at the env, or in a place that no copy can reach."""

    def __init__(self, noise="own", hidden_after=None):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (2,), np.float64), Box(-1, 1, (2,))
        self.noise, self.hidden_after, self.steps, self.name = noise, hidden_after, 0, id(self)
        HIDDEN[self.name] = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.body = Body(self)
        self.bodies = [self.body]
        return self.body.position, {}

    def step(self, action):
        self.steps += 1
        action *= 0.5  # in place
        draws = self.noise == "global" or (self.noise == "rare" and self.steps == 7)
        self.bodies[0].move(action + (np.random.normal() + random.random() if draws else 0))
        if self.hidden_after is not None and self.steps > self.hidden_after:
            HIDDEN[self.name] += 1
        return self.body.position, HIDDEN[self.name] - sum(self.body.trail["visits"]), False, False, {}


HIDDEN = {}


def wrapped():
    """Stateful wrappers that change what rewards and observations mean."""
    env = gym.wrappers.NormalizeReward(gym.make("Pendulum-v1"))
    return gym.wrappers.FrameStackObservation(env, 3)


gym.register("lab/Match-v0", Match, max_episode_steps=100)
gym.register("Counter-v0", Counter, max_episode_steps=100, disable_env_checker=True)
gym.register("Constant-v0", Constant, max_episode_steps=5, disable_env_checker=True)
gym.register("Nested-v0", Nested, max_episode_steps=20, disable_env_checker=True)
gym.register("Wrapped-v0", wrapped)
gym.register("NeedsPackage-v0", "no_such_simulator:Env")
