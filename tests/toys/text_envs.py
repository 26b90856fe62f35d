"""Envs that speak text, and reward functions with TRL's signature."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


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
            if trouble == "launcher":  # Ctrl-C reaches only torchrun, which passes it on
                if os.environ["RANK"] == "1":
                    Path("trouble").write_text("over")
                    time.sleep(0.5)  # until the other process waits for this one
                    os.kill(os.getppid(), signal.SIGINT)
                    time.sleep(60)
            elif trouble.startswith("SIG") and os.environ.get("RANK", "1") == "1":
                os.kill(os.getpid(), getattr(signal, trouble))
        return super().step(action)


class Lookup(gym.Env):
    """Its second observation is a tool's message. With `once`, only its reset has a demonstration."""

    def __init__(self, once=False):
        self.once = once

    def reset(self, *, seed=None, options=None):
        self.asked = False
        return "Ask for the code.", {"demonstration": "code?"}

    def step(self, reply):
        ended, self.asked = self.asked, True
        info = {"is_success": ended and "7391" in reply}
        if not self.once:
            info["demonstration"] = "It is 7391, I am told"
        return [{"role": "tool", "content": "code 7391"}], float(info["is_success"]), ended, False, info


class Unseeded(Chat):
    def reset(self, *, seed=None, options=None):
        return str(np.random.default_rng().integers(10**9)), {}


class Layout(Chat):
    """Draws its layout once, from a global generator."""

    def __init__(self):
        self.layout = np.random.randint(10**9)

    def reset(self, *, seed=None, options=None):
        return str(self.layout), {}


for env in Lookup, Unseeded, Layout:
    gym.register(f"{env.__name__}-v0", env)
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


def infinite(completions, **kwargs):
    return [float("inf")] * len(completions)
