"""Small camera tasks, and Atari ids of a user's own."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple


class Lamp(gym.Env):
    """A lamp somewhere in the picture is red or green, and naming it pays 1. In grey the two look alike."""

    def __init__(self, box=False, layout="last", length=4, fault=None, flat_reward=False):
        self.action_space = Box(10, 30, (2,)) if box else Discrete(2, start=19)
        self.layout, self.length, self.fault, self.flat_reward, self.steps = layout, length, fault, flat_reward, 0
        shape = self.arrange(np.zeros((30, 50, 3), np.uint8)).shape
        self.observation_space = Box(-1, 1, shape) if layout == "float" else Box(0, 255, shape, np.uint8)

    def arrange(self, image):
        return {
            "last": image,
            "first": np.moveaxis(image, 2, 0),
            "alpha": np.dstack([image, np.full_like(image[..., 0], 255)]),
            "float": np.float32(image / 127.5 - 1),
            "grey": image[..., 0],
            "single": image[None, ..., 0],
        }[self.layout]

    def show(self):
        self.green, (row, column) = self.np_random.integers(2), self.np_random.integers(15, size=2)
        image = np.zeros((30, 50, 3), np.uint8)
        image[row : row + 15, column : column + 25] = (0, 130, 0) if self.green else (255, 0, 0)
        broken = self.fault == "observation" and self.steps > 40
        return self.arrange(image) * np.nan if broken else self.arrange(image)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        assert action in self.action_space
        reward = float(self.flat_reward or (np.ravel(action)[0] >= 20) == self.green)
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = np.nan if self.fault == "reward" and self.steps > 40 else reward
        return self.show(), reward, self.t == self.length, False, {}


BYTES = Box(0, 255, (24, 24), np.uint8)
FORMS = {
    "plain": (BYTES, lambda patch: 255 * patch),
    "depth": (Box(0, np.inf, (24, 24)), lambda patch: 5 - 3 * patch),
    "huge bound": (Box(0, np.finfo(np.float32).max, (24, 24)), lambda patch: 5 - 3 * patch),
    "huge values": (Box(0, np.inf, (24, 24)), lambda patch: 1e25 * patch),
    "tiny values": (Box(0, 1, (24, 24)), lambda patch: 1e-20 * patch),
    "far from 0": (Box(0, np.inf, (24, 24), np.float64), lambda patch: 1e8 + patch),
    "fractions": (Box(0, 255, (24, 24)), lambda patch: 0.1 + 0.3 * patch),
    "uint16": (Box(0, 65535, (24, 24), np.uint16), lambda patch: 100 * patch),
    "mask": (BYTES, lambda patch: patch),
    "bool": (Box(0, 1, (24, 24), bool), lambda patch: patch),
    "rgbd": (Box(0, 1, (24, 24, 4)), lambda patch: np.dstack([0 * patch, 0 * patch, 0 * patch, patch])),
}


class Patch(gym.Env):
    """Name the half of the picture that holds a patch. The best return is 10, and chance is 5."""

    action_space = Discrete(2)

    def __init__(self, form="plain", length=10):
        self.observation_space, self.paint = FORMS[form]
        self.length = length

    def observe(self):
        self.side, patch = int(self.np_random.integers(2)), np.zeros((24, 24))
        patch[6:18, 12 * self.side : 12 * self.side + 12] = 1
        return self.paint(patch).astype(self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        right = bool(action == self.side)
        return self.observe(), float(right), self.steps == self.length, False, {"is_success": right}


class Robot(Patch):
    """Two cameras of different kinds beside other readings. One of the four shows the side, and the rest are noise."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, tells="front", unit=1.0, render_mode=None):
        super().__init__()
        self.tells, self.unit, self.render_mode = tells, unit, render_mode
        arm = Tuple([Box(0, np.inf, (1, 12, 24)), Box(-np.inf, np.inf, (3, 3))])
        self.observation_space = Dict(front=BYTES, arm=arm, gear=Discrete(2))

    def observe(self):
        views = {}
        for name in "front", "wrist", "pose", "gear":
            views[name] = super().observe(), self.side
        self.side = views[self.tells][1]
        wrist = np.float32(self.unit * views["wrist"][0][None, ::2].astype(float))
        pose = np.float32(self.unit * (100 + views["pose"][1] * np.eye(3)))
        return {"front": views["front"][0], "arm": (wrist, pose), "gear": views["gear"][1]}

    def render(self):
        return np.full((40, 60, 3), 20 * self.steps, np.uint8)


class Ticker(gym.Env):
    """Shows a level that rises by 1 at each step, and always draws into the same array."""

    observation_space, action_space = BYTES, Discrete(2)

    def __init__(self, length=3):
        self.length, self.image = length, np.zeros((24, 24), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.image[:] = 10
        return self.image, {}

    def step(self, action):
        self.steps += 1
        self.image += 1
        return self.image, 1.0, self.steps == self.length, False, {}


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100


def negative(env):
    return gym.wrappers.TransformObservation(env, lambda image: 255 - image, None)


def as_fractions(env):
    """Its images no longer fit the space that it declares."""
    return gym.wrappers.TransformObservation(env, lambda image: image / 1000, None)


def preprocessed(env):
    return gym.wrappers.AtariPreprocessing(env, noop_max=0)


for env in Lamp, Patch, Robot, Ticker:
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
gym.register("StackedPatch-v0", lambda: gym.wrappers.FrameStackObservation(Patch(), 4))
gym.register(
    "OwnBreakout-v0",
    "ale_py.env:AtariEnv",
    kwargs={"game": "breakout", "mode": 4, "difficulty": 1, "frameskip": 2, "repeat_action_probability": 0.1},
    max_episode_steps=5,
    additional_wrappers=(gym.envs.registration.WrapperSpec("Bonus", "image_envs:Bonus", {}),),
)
