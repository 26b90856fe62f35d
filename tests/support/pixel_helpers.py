"""What the tests of ppo_pixels.py share."""

import json
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import torch

import ppo_pixels as pixels

ROOT = Path(__file__).parents[2]
SMALL = {"num_envs": 4, "num_steps": 16, "image_size": 26, "channels": 4, "total_timesteps": 100, "eval_episodes": 2}


def small(env, settings=(), **kwargs):
    """The settings of a short run on one of image_envs.py's envs."""
    return SMALL | {"env_id": f"image_envs:{env}-v0", "env_kwargs": json.dumps(kwargs)} | dict(settings)


def train(settings, **more):
    """With no curve, which takes longer to draw than a short run to train."""
    with patch.object(pixels.Run, "draw_curve"):
        return pixels.train(pixels.Args(**{"run_dir": "run"} | settings | more))


def flags(settings):
    return [word for name, value in settings.items() for word in (pixels.flag(name), value)]


def first_rollout(settings, agent=None):
    args = pixels.settled(pixels.Args(**settings))
    with pixels.seeded(0), closing(pixels.make_envs(args)) as envs:
        agent = agent or pixels.make_agent(args)
        rollout = next(pixels.collect_rollouts(envs, agent, args, 0))
        agent.update_moments(rollout)
    return args, agent, rollout


def rows(folder="run"):
    """The metrics, without the one that is timed."""
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name != "charts/SPS"} for line in lines]


def checkpoint(folder="run"):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
