"""Race a Pong run of ppo_pixels.py against Stable-Baselines3's PPO with RL Zoo's Atari settings.

    python ppo_pixels.py --run-dir runs/pong
    python benchmarks/pixel_race.py runs/pong

Give both commands the same cores. A side arrives when its last ten training games average the goal. Needs OpenCV.
"""

import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import tyro
from records import RETURN, read_json
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

GAMES = 10


@dataclass
class Args:
    """Print both sides' seconds, steps and score as JSON."""

    run: tyro.conf.Positional[Path]
    """our run's folder, which also gives the seed"""
    goal: float = 18
    """the score to reach"""
    patience: float = 10
    """the peer is stopped at this many times our time"""


def arrival(rows: list[dict[str, float]], goal: float) -> dict[str, float] | None:
    """A row holds the mean of the games that ended in one iteration, which is nearly always a single game."""
    games = [row for row in rows if RETURN in row]
    for end in range(GAMES, len(games) + 1):
        score, last = statistics.fmean(row[RETURN] for row in games[end - GAMES : end]), games[end - 1]
        if score >= goal:
            return {"seconds": last["global_step"] / last["charts/SPS"], "steps": last["global_step"], "score": score}
    return None


class Referee(BaseCallback):
    def __init__(self, goal: float, limit: float) -> None:
        super().__init__()
        self.goal, self.limit, self.started = goal, limit, time.monotonic()
        self.games: list[float] = []

    def _on_step(self) -> bool:
        self.games += [float(info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info]
        self.seconds, self.score = time.monotonic() - self.started, statistics.fmean(self.games[-GAMES:] or [-21])
        return self.seconds < self.limit and (len(self.games) < GAMES or self.score < self.goal)


def main(args: Args) -> dict[str, dict[str, float]]:
    ours = arrival(read_json(args.run / "metrics.jsonl", lines=True), args.goal)
    if not ours:
        sys.exit(f"Error: {args.run} never averaged {args.goal} over {GAMES} games")
    seed = read_json(args.run / "config.json")["seed"]
    # The `atari` entry in hyperparams/ppo.yml of RL Baselines3 Zoo, whose schedules span 10M steps.
    envs = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", n_envs=8, seed=seed), 4)
    peer = PPO(
        "CnnPolicy",
        envs,
        lambda left: 2.5e-4 * left,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        clip_range=lambda left: 0.1 * left,
        ent_coef=0.01,
        seed=seed,
        device="cpu",
    )
    peer.learn(10**7, callback=(referee := Referee(args.goal, args.patience * ours["seconds"])))
    result = {"ours": ours, "peer": {"seconds": referee.seconds, "steps": peer.num_timesteps, "score": referee.score}}
    print(json.dumps(result))
    return result


if __name__ == "__main__":
    main(tyro.cli(Args))
