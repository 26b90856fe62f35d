"""The peers that speed.py races to a score, each with its published settings for the task."""

import tempfile
import time
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from peers import evaluate, make_peer

# From hyperparams/ppo.yml and sac.yml of RL Baselines3 Zoo 2.9.2, whose HalfCheetah is v4.
ZOO_PPO: dict[str, dict[str, Any]] = {
    "HalfCheetah-v5": {
        "n_steps": 512,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.92,
        "learning_rate": 2.0633e-5,
        "ent_coef": 0.000401762,
        "clip_range": 0.1,
        "max_grad_norm": 0.8,
        "vf_coef": 0.58096,
        "policy_kwargs": {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "net_arch": [256, 256],
        },
    },
    "LunarLanderContinuous-v3": {
        "num_envs": 16,
        "normalize": False,
        "n_steps": 1024,
        "n_epochs": 4,
        "gamma": 0.999,
        "gae_lambda": 0.98,
        "ent_coef": 0.01,
    },
}
ZOO_SAC: dict[str, dict[str, Any]] = {
    "HalfCheetah-v5": {"normalize": False, "learning_starts": 10_000},
    "LunarLanderContinuous-v3": {
        "normalize": False,
        "learning_starts": 10_000,
        "learning_rate": 7.3e-4,  # there it falls to 0 over 500,000 steps, far more than a race lasts
        "tau": 0.01,
        "policy_kwargs": {"net_arch": [400, 300]},
    },
}
RL_GAMES = {"HalfCheetah-v5": "mujoco/halfcheetah_envpool.yaml", "LunarLanderContinuous-v3": "ppo_lunar.yaml"}


class Arrival:
    """Scores a peer after every `every` steps, off the clock, until it reaches `goal` or `limit` seconds."""

    def __init__(self, env_id: str, goal: float, episodes: int, every: float, limit: float) -> None:
        self.env_id, self.goal, self.episodes, self.every, self.limit = env_id, goal, episodes, every, limit
        self.seconds, self.score, self.due = 0.0, -np.inf, every

    def start(self) -> None:
        self.resumed = time.monotonic()

    def goes_on(self, peer: Any) -> bool:
        trained = time.monotonic() - self.resumed
        if peer.num_timesteps < self.due and self.seconds + trained < self.limit:
            return True
        self.due = (peer.num_timesteps // self.every + 1) * self.every
        self.seconds += trained
        self.score = float(evaluate(peer, self.env_id, self.episodes).mean())
        self.start()
        return self.score < self.goal and self.seconds < self.limit


class RlGames:
    """rl-games' PPO in EnvPool, with as much of Stable-Baselines3's interface as a race uses."""

    def __init__(self, env_id: str, seed: int) -> None:
        import yaml
        from rl_games.torch_runner import Runner

        self.seed, self.num_timesteps, self.logs = seed, 0, tempfile.TemporaryDirectory()
        text = (files("rl_games") / "configs" / RL_GAMES[env_id]).read_text()
        settings = yaml.safe_load(text.replace(" value: 0", " val: 0"))  # the lander's file has an outdated key
        settings["params"] |= {"seed": seed, "torch_threads": 1}
        envs = {"env_name": "envpool", "env_config": {"env_name": env_id, "env_type": "gymnasium", "num_threads": 1}}
        settings["params"]["config"] |= envs | {"device": "cpu", "train_dir": self.logs.name}
        runner = Runner()
        runner.load(settings)
        # Without the runner's torch.compile, which on a CPU takes seconds to start and makes no step faster.
        self.agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)

    def learn(self, total_timesteps: int, callback: Any) -> None:
        self.agent.init_tensors()
        self.agent.obs = self.agent.env_reset()
        while callback() and self.num_timesteps < total_timesteps:
            self.agent.update_epoch()
            self.agent.train_epoch()
            self.num_timesteps += self.agent.batch_size_envs

    def get_vec_normalize_env(self) -> None:
        """Its model normalises for itself."""

    def predict(self, observation: np.ndarray, memory: None, deterministic: bool) -> tuple[np.ndarray, None]:
        outputs = self.agent.get_action_values({"obs": torch.tensor(observation[None], dtype=torch.float32)})
        return self.agent.preprocess_actions(outputs["mus" if deterministic else "actions"])[0], memory


def make_racer(name: str, task: str, seed: int) -> Any:
    if name == "rl-games":
        return RlGames(task, seed)
    settings = (ZOO_SAC if "SAC" in name else ZOO_PPO)[task]
    if name == "SBX's SAC":  # as its README runs HalfCheetah: four updates in one compiled call
        settings = settings | {"train_freq": 4, "gradient_steps": 4}
    if name == "SBX's PPO" and (network := settings.get("policy_kwargs")):
        import flax.linen

        settings = settings | {"policy_kwargs": network | {"activation_fn": flax.linen.relu}}
    algorithm = {"RL Zoo's PPO": "ppo", "SB3's SAC": "sac", "SBX's PPO": "sbx-ppo", "SBX's SAC": "sbx-sac"}[name]
    return make_peer(algorithm, task, seed, **settings)
