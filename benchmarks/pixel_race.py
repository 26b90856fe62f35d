"""Race ppo_pixels.py on Pong against Stable-Baselines3's PPO with RL Zoo's Atari settings.

    OMP_NUM_THREADS=1 python benchmarks/pixel_race.py --side ours --seeds 601
    OMP_NUM_THREADS=1 python benchmarks/pixel_race.py --side peer --seeds 601

A side arrives when its last ten training games average the goal. Its time is the CPU time of this process, so a busy
machine counts for less. The peer needs OpenCV.
"""

import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ppo_pixels

GAMES = 10


@dataclass
class Args:
    """Run one side, and record each seed's seconds, steps and score."""

    side: Literal["ours", "peer"] = "ours"
    """ppo_pixels.py with its defaults, or Stable-Baselines3"""
    seeds: tuple[int, ...] = (601,)
    """one run for each"""
    goal: float = 18
    """the score to reach"""
    limit: float = 3600
    """a run that has not arrived is stopped after this many seconds"""
    out: Path = Path("runs/race")
    """where our side's run folders go"""
    results: Path = Path(__file__).parent / "results/pixel_race.json"
    """the record, in which each seed of this side is added or replaced"""


class Referee:
    def __init__(self, goal: float, limit: float) -> None:
        self.goal, self.limit, self.started = goal, limit, time.process_time()
        self.games: list[float] = []
        self.result: dict[str, Any] = {}

    def goes_on(self, steps: int, games: list[float]) -> bool:
        self.games += games
        seconds, score = time.process_time() - self.started, statistics.fmean(self.games[-GAMES:] or [-21])
        arrived = len(self.games) >= GAMES and score >= self.goal
        self.result = {"seconds": round(seconds, 1), "steps": steps, "score": round(score, 2), "arrived": arrived}
        return not arrived and seconds < self.limit

    def on_row(self, row: dict[str, float]) -> bool:
        """A row holds the mean of the games that ended in one iteration, which is nearly always a single game."""
        games = [row["charts/episodic_return"]] if "charts/episodic_return" in row else []
        return self.goes_on(int(row["global_step"]), games)


def run_peer(seed: int, referee: Referee) -> None:
    """The `atari` entry in hyperparams/ppo.yml of RL Baselines3 Zoo, whose schedules span 10M steps."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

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

    def on_step(variables: dict[str, Any], _: Any) -> bool:
        games = [float(info["episode"]["r"]) for info in variables["infos"] if "episode" in info]
        return referee.goes_on(peer.num_timesteps, games)

    peer.learn(10**7, callback=on_step)


def table(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    lines = ["| Side | Seed | Seconds | Steps | Score |", "|---|--:|--:|--:|--:|"]
    for side, name in ("ours", "`ppo_pixels.py`"), ("peer", "Stable-Baselines3"):
        for seed, run in results.get(side, {}).items():
            label = name if run["arrived"] else f"{name}, when stopped"
            lines.append(f"| {label} | {seed} | {run['seconds']:,.0f} | {run['steps']:,} | {run['score']:.1f} |")
    return "\n".join(lines)


def main(args: Args) -> None:
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for seed in args.seeds:
        referee = Referee(args.goal, args.limit)
        if args.side == "ours":
            folder = str(args.out / f"seed-{seed}")
            ppo_pixels.train(
                ppo_pixels.Args(seed=seed, exp_name="pixels", run_dir=folder, eval_episodes=1), referee.on_row
            )
        else:
            run_peer(seed, referee)
        results.setdefault(args.side, {})[str(seed)] = referee.result | {"goal": args.goal, "clock": "CPU"}
        args.results.write_text(json.dumps(results, indent=2) + "\n", "utf-8")
    print(table(results))


if __name__ == "__main__":
    main(tyro.cli(Args))
