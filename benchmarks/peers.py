"""Train Stable-Baselines3's PPO or sb3-contrib's TRPO for a set time or length, into a run folder that report.py reads.

python benchmarks/peers.py --algorithm ppo --env-id Hopper-v5 --seconds 100 --run-dir runs/peers/ppo-hopper-1
"""

import json
import pkgutil
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

PEERS = {
    "ppo": "stable_baselines3:PPO",
    "sac": "stable_baselines3:SAC",
    "trpo": "sb3_contrib:TRPO",
    "lstm": "sb3_contrib:RecurrentPPO",
    "sbx-ppo": "sbx:PPO",
    "sbx-sac": "sbx:SAC",
}


@dataclass
class Args:
    """Train a peer with its defaults and the wrappers that its docs advise, and evaluate it as the scripts are."""

    algorithm: Literal["ppo", "trpo"]
    """which peer"""
    env_id: str
    """a Gymnasium id"""
    run_dir: Path
    """a new folder for the results"""
    seconds: float | None = None
    """how long to train"""
    total_timesteps: float | None = None
    """or for how many steps"""
    exp_name: str | None = None
    """names the experiment in reports; by default sb3-ppo or sb3-trpo"""
    eval_episodes: int = 20
    """episodes in the evaluation"""
    seed: int = 1
    """seeds the peer and its env"""


class Recorder(BaseCallback):
    """Notes each episode's return, and stops at a time limit or once the last 16 episodes average `goal`."""

    def __init__(self, seconds: float = np.inf, goal: float = np.inf) -> None:
        super().__init__()
        self.limit, self.goal, self.started = seconds, goal, time.monotonic()
        self.rows: list[dict[str, float]] = []
        self.reached = False

    def _on_step(self) -> bool:
        self.seconds = time.monotonic() - self.started
        for info in self.locals["infos"]:
            if "episode" in info:
                row = {"global_step": self.num_timesteps, "charts/SPS": self.num_timesteps / self.seconds}
                self.rows.append(row | {"charts/episodic_return": float(info["episode"]["r"])})
                self.reached = sum(row["charts/episodic_return"] for row in self.rows[-16:]) / 16 >= self.goal
        return self.seconds < self.limit and not self.reached


def make_env(env_id: str) -> gym.Env:
    """With Box actions from -1 to 1, which the peers expect."""
    env = gym.make(env_id)
    space = env.action_space
    if isinstance(space, gym.spaces.Box) and space.is_bounded() and (np.abs([space.low, space.high]) != 1).any():
        return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return env


def make_peer(algorithm: str, env_id: str, seed: int, num_envs: int = 1, normalize: bool = True, **kwargs: Any) -> Any:
    torch.set_num_threads(1)
    mujoco.set_mju_user_warning(lambda message: "settotalmass" in message or print(message))
    envs = make_vec_env(lambda: make_env(env_id), num_envs, seed)
    boxed = isinstance(envs.observation_space, gym.spaces.Box)
    envs = VecNormalize(envs, norm_obs=boxed, gamma=kwargs.get("gamma", 0.99)) if normalize else envs
    kind = pkgutil.resolve_name(PEERS[algorithm])
    return kind("MlpLstmPolicy" if algorithm == "lstm" else "MlpPolicy", envs, seed=seed, device="cpu", **kwargs)


def evaluate(peer: Any, env_id: str, episodes: int = 20) -> np.ndarray:
    """From the same starts as a run of ours with the peer's seed."""
    from ppo_continuous import make_seeds  # not at the top, where it would count in speed.py's memory figures

    returns, env = np.zeros(episodes), make_env(env_id)
    normalizer = peer.get_vec_normalize_env()
    for episode, seed in enumerate(make_seeds("scoring", episodes, peer.seed)):
        observation, _ = env.reset(seed=seed)
        terminated, truncated, memory = False, False, None
        while not (terminated or truncated):
            inputs = normalizer.normalize_obs(observation) if normalizer else observation
            action, memory = peer.predict(inputs, memory, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action[()])
            returns[episode] += float(reward)
    return returns


def write_run(peer: Any, recorder: Recorder, config: dict[str, Any], folder: Path) -> None:
    """Evaluate the peer, and write what report.py reads."""
    returns = evaluate(peer, config["env_id"], config.get("eval_episodes", 20))
    summary = {"global_step": peer.num_timesteps, "train_seconds": recorder.seconds}
    summary |= {"eval_return_mean": returns.mean(), "eval_return_std": returns.std()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, default=str), "utf-8")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in recorder.rows), "utf-8")
    (folder / "summary.json").write_text(json.dumps(summary), "utf-8")
    print(f"Evaluation: mean return {returns.mean():.1f} ± {returns.std():.1f} over {len(returns)} episodes")


def main(args: Args) -> None:
    if not (args.seconds or args.total_timesteps):
        sys.exit("Error: give --seconds or --total-timesteps")
    if (args.run_dir / "config.json").exists():
        sys.exit(f"Error: --run-dir {args.run_dir} already holds a run")
    args.run_dir.mkdir(parents=True, exist_ok=True)
    peer = make_peer(args.algorithm, args.env_id, args.seed)
    recorder = Recorder(args.seconds or np.inf)
    peer.learn(int(args.total_timesteps or 10**9), callback=recorder)
    config = asdict(args) | {"exp_name": args.exp_name or f"sb3-{args.algorithm}", "script": "peers"}
    write_run(peer, recorder, config, args.run_dir)


if __name__ == "__main__":
    main(tyro.cli(Args))
