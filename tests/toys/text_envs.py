"""Envs that speak text, and reward functions with TRL's signature."""

import os
import signal
from pathlib import Path

import gymnasium as gym


class Chat(gym.Env):
    """Lasts one to three turns, by its seed, and pays for each different character. A mute seed pays nothing."""

    def __init__(self, turns=None, mute=()):
        self.turns, self.mute = turns, mute

    def reset(self, *, seed=None, options=None):
        self.seed, self.left = seed, self.turns or 1 + seed % 3
        return str(seed % 10 ** (1 + seed % 4)), {}

    def step(self, action):
        self.left -= 1
        reward = 0 if self.seed in self.mute else len(set(action))
        return f"{self.left} to", reward, not self.left, False, {"is_success": True}


class Fragile(Chat):
    """Once the run has a checkpoint, it does what the file `trouble` says."""

    def step(self, action):
        if Path("trouble").exists() and Path("run/config.json").exists():
            trouble = Path("trouble").read_text()
            if trouble == "raise":
                raise ZeroDivisionError("a bug in the env")
            if os.environ.get("RANK", "1") == "1":
                os.kill(os.getpid(), getattr(signal, trouble))
        return super().step(action)


gym.register("Chat-v0", Chat)
gym.register("Fragile-v0", Fragile)
gym.register("LimitedChat-v0", Chat, max_episode_steps=2, kwargs={"turns": 3})


def variety(completions, **kwargs):
    return [len(set(completion)) for completion in completions]


def always_two(completions, **kwargs):
    return [2.0] * len(completions)


def too_few(completions, **kwargs):
    return [1.0]


def not_a_number(completions, **kwargs):
    return [float("nan")] * len(completions)
