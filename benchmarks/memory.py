"""Compare memory_traces.py with a frame stack and with sb3-contrib's RecurrentPPO. Needs: pip install popgym

    python benchmarks/memory.py --out runs/memory
    python benchmarks/report.py runs/memory

Our side is PPO with its defaults. The peer has RL Zoo's settings for CartPole and Pendulum, and on POPGym, for which
RL Zoo has none, those for Pendulum's batches and network. Finished runs are skipped.
"""

import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from peers import Recorder, make_peer, write_run
from records import RETURN, read_json

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import ppo_continuous as ppo

# From hyperparams/ppo_lstm.yml of RL Baselines3 Zoo 2.9.2.
NETWORK = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
LONG_ROLLOUTS = {"num_envs": 4, "n_steps": 1024, "learning_rate": 1e-3}
CARTPOLE: dict[str, Any] = {
    "num_envs": 8,
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
}
CARTPOLE |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
PEER: dict[str, dict[str, Any]] = {
    "CartPoleNoVel-v1": CARTPOLE,
    "PendulumNoVel-v1": LONG_ROLLOUTS | {"gamma": 0.9, "use_sde": True, "sde_sample_freq": 4},
    "popgym-RepeatFirstEasy-v0": LONG_ROLLOUTS,
    "popgym-RepeatPreviousEasy-v0": LONG_ROLLOUTS,
    "popgym-NoisyPositionOnlyCartPoleEasy-v0": LONG_ROLLOUTS,
}
OURS = {"memory": "memory_traces:Memory", "frame-stack": "hidden_state:four_frames"}


@dataclass
class Args:
    """Train every side on every task, then print how much sooner the memory reaches the peer's training score."""

    out: Path = Path("runs/memory")
    """holds the run folders"""
    seeds: tuple[int, ...] = (501, 502, 503)
    """each is one run of every side"""
    tasks: tuple[str, ...] = tuple(PEER)
    """which tasks"""
    steps: int = 100_000
    """the length of every run"""


def train_peer(task: str, seed: int, steps: int, folder: Path) -> None:
    peer = make_peer("lstm", f"hidden_state:{task}", seed, policy_kwargs=NETWORK, **PEER[task])
    peer.learn(steps, callback=(recorder := Recorder()))
    write_run(peer, recorder, {"env_id": f"hidden_state:{task}", "exp_name": "recurrent-ppo", "seed": seed}, folder)


def curve(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The time at the end of each twentieth of the run in which episodes ended, and their mean return."""
    rows = [row for row in read_json(folder / "metrics.jsonl", lines=True) if RETURN in row]
    steps, speeds, returns = (np.array([row[key] for row in rows]) for key in ("global_step", "charts/SPS", RETURN))
    spans = (steps - 1) * 20 // steps[-1]
    points = [((steps / speeds)[spans == span].max(), returns[spans == span].mean()) for span in np.unique(spans)]
    return np.array(points)[:, 0], np.array(points)[:, 1]


def sooner(ours: Path, theirs: Path) -> float:
    """The peer's time over ours, to 95% of the way from the peer's first training score to its best. 0 for never."""
    (our_times, our_scores), (their_times, their_scores) = curve(ours), curve(theirs)
    goal = their_scores[0] + 0.95 * (their_scores.max() - their_scores[0])
    return their_times[their_scores >= goal][0] / our_times[our_scores >= goal].min(initial=np.inf)


def main(args: Args) -> None:
    for seed, task, side in product(args.seeds, args.tasks, [*OURS, "recurrent-ppo"]):
        if ((folder := args.out / side / task / f"seed-{seed}") / "summary.json").exists():
            continue
        if side in OURS:
            settings: Any = {"wrappers": [OURS[side]], "exp_name": side, "seed": seed, "run_dir": str(folder)}
            ppo.train(ppo.Args(env_id=f"hidden_state:{task}", total_timesteps=args.steps, **settings))
        else:
            train_peer(task, seed, args.steps, folder)
    for task in args.tasks:
        folders = [
            [args.out / side / task / f"seed-{seed}" for side in ("memory", "recurrent-ppo")] for seed in args.seeds
        ]
        ratios = [sooner(*pair) for pair in folders]
        print(f"| {task} | {np.median(ratios):.1f} | {', '.join(f'{ratio:.1f}' for ratio in ratios)} |")


if __name__ == "__main__":
    main(tyro.cli(Args))
