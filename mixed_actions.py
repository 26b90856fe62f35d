"""Dict and Tuple actions, such as a switch with a flow rate, for any of the main scripts.

    python ppo_continuous.py --env-id my_envs:Pump-v0 --wrappers mixed_actions:Flat

The agent gives one flat action, and the wrapper deals it out to the parts: a Tuple's in order, and a Dict's in the
alphabetical order of its keys. If every part is discrete, the flat action is a MultiDiscrete of all their choices.
Otherwise it is a Box, in which a discrete choice has one score for each option, and the highest score wins.
"""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

__all__ = ["Flat", "unflatten"]


class Flat(gym.ActionWrapper):
    """Takes any nesting of Box, Discrete, MultiDiscrete and MultiBinary actions."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        parts = _parts(env.action_space)
        if any(isinstance(part, Box) for part in parts):
            low, high = np.concatenate([_bounds(part) for part in parts], axis=1)
            self.action_space = Box(low, high, dtype=np.float64)
        else:
            self.action_space = MultiDiscrete([size for part in parts for size in _sizes(part)])

    def action(self, action: Any) -> Any:
        return unflatten(self.env.action_space, action)


def unflatten(space: gym.Space, flat: Any) -> Any:
    """From one output of a loaded or exported agent to an action in `space`, the action space of the unwrapped env."""
    parts = _parts(space)
    has_scores = any(isinstance(part, Box) for part in parts)
    widths = [_bounds(part).shape[1] if has_scores else len(_sizes(part)) for part in parts]
    if np.shape(flat) != (sum(widths),):
        raise ValueError(f"one flat action for {space} has the shape ({sum(widths)},), not {np.shape(flat)}")
    pieces = np.split(np.asarray(flat), np.cumsum(widths)[:-1])
    return _nest(space, (_value(part, piece, has_scores) for part, piece in zip(parts, pieces, strict=True)))


def _parts(space: gym.Space) -> list[Any]:
    if isinstance(space, Dict):
        return [part for key in sorted(space, key=str) for part in _parts(space[key])]
    if isinstance(space, Tuple):
        return [part for inner in space for part in _parts(inner)]
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise gym.error.Error(f"Flat cannot take the actions {space}: map them with a gym.ActionWrapper of your own")
    return [space]


def _nest(space: gym.Space, values: Iterator[Any]) -> Any:
    """The reverse of `_parts`, for their values."""
    if isinstance(space, Dict):
        found = {key: _nest(space[key], values) for key in sorted(space, key=str)}
        return {key: found[key] for key in space}
    if isinstance(space, Tuple):
        return tuple(_nest(inner, values) for inner in space)
    return next(values)


def _sizes(part: Any) -> list[int]:
    """The number of options in each of a discrete part's choices."""
    if isinstance(part, MultiBinary):
        return [2] * math.prod(part.shape)
    return [int(part.n)] if isinstance(part, Discrete) else part.nvec.flatten().tolist()


def _bounds(part: Any) -> np.ndarray:
    """(2, numbers). Scores have no bounds, so that the best can outgrow the agent's noise."""
    if isinstance(part, Box):
        return np.array([part.low.ravel(), part.high.ravel()], np.float64)
    return np.tile([[-np.inf], [np.inf]], sum(_sizes(part)))


def _value(part: Any, piece: np.ndarray, has_scores: bool) -> Any:
    if isinstance(part, Box):
        numbers = piece if np.issubdtype(part.low.dtype, np.floating) else piece.round()
        return numbers.clip(*_bounds(part)).astype(part.dtype).reshape(part.shape)
    if has_scores:
        piece = np.array([scores.argmax() for scores in np.split(piece, np.cumsum(_sizes(part))[:-1])])
    return (piece.reshape(part.shape) + getattr(part, "start", 0)).astype(part.dtype)
