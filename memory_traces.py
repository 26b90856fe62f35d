"""A fixed memory for tasks that hide part of their state. It gives any of the main scripts a past, with no recurrence.

    python ppo_continuous.py --env-id my_envs:Maze-v0 --wrappers memory_traces:Memory

The present is the flat observation followed by the last action. The agent sees it, its difference from each of the last
few presents, and its difference from some slowly moving averages: the memory traces of Eberhard et al. 2025,
arXiv 2503.15200. Differences matter, because the agent's normaliser then scales a small change up.
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

__all__ = ["Memory"]


class Memory(gym.Wrapper):
    """Keeps the last `lags` presents, and an average for each of `rates`, which moves by that share at each step."""

    strict_observations = True  # the scripts set this to --check-env, since they see only what this wrapper returns

    def __init__(self, env: gym.Env, lags: int = 3, rates: tuple[float, ...] = (0.2, 0.05, 0.01)) -> None:
        super().__init__(env)
        if not env.observation_space.is_np_flattenable:
            raise gym.error.Error(f"Memory needs observations of a fixed size, not {env.observation_space}")
        self.lags, self.rates = lags, np.reshape(rates, (-1, 1))
        size = gym.spaces.flatdim(env.observation_space) + gym.spaces.flatdim(env.action_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, ((1 + lags + len(rates)) * size,), np.float64)

    def start(self, observation: Any) -> np.ndarray:
        """Forget everything. Returns what the agent sees at an episode's first observation."""
        no_action = np.zeros(gym.spaces.flatdim(self.action_space))
        present = np.append(_flatten(self.env.observation_space, observation, self.strict_observations), no_action)
        self.recent, self.traces = np.tile(present, (self.lags, 1)), np.tile(present, (len(self.rates), 1))
        return self._see(present)

    def remember(self, action: Any, observation: Any, terminated: bool = False) -> np.ndarray:
        """Returns what the agent sees once `action` has led to `observation`."""
        strict = self.strict_observations and not terminated  # nothing reads a terminal observation
        flat_observation = _flatten(self.env.observation_space, observation, strict)
        return self._see(np.append(flat_observation, _flatten(self.action_space, action, strict=False)))

    def _see(self, present: np.ndarray) -> np.ndarray:
        seen = np.vstack([present, present - self.recent, present - self.traces])
        self.recent = np.vstack([present, self.recent])[: self.lags]
        self.traces = self.traces + self.rates * (present - self.traces)
        return seen.ravel()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.start(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict]:
        taken = copy.deepcopy(action)  # the env may change it in place
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.remember(taken, observation, terminated), reward, terminated, truncated, info


def _flatten(space: gym.Space, value: Any, strict: bool) -> np.ndarray:
    """As `gym.spaces.flatten`, but a Box's values are not cast to its type, and a Dict's order does not matter."""
    if isinstance(space, gym.spaces.Box):
        return np.asarray(value, np.float64).reshape(space.low.size)
    if isinstance(space, gym.spaces.Dict):
        return np.concatenate([_flatten(space[key], value[key], strict) for key in sorted(space, key=str)])
    if isinstance(space, gym.spaces.Tuple):
        return np.concatenate([_flatten(*pair, strict) for pair in zip(space, value, strict=True)])
    if strict and isinstance(space, gym.spaces.Text | gym.spaces.OneOf):
        raise gym.error.Error(f"{space} would be read as magnitudes: make it Discrete in a wrapper")
    if strict and np.reshape(value, space.shape or ()).astype(space.dtype) not in space:
        raise ValueError(f"the env observed {value}, outside {space}: widen that space")
    return np.asarray(gym.spaces.flatten(space, value), np.float64)
