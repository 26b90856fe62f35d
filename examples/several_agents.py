"""Train the agents of a PettingZoo parallel env, with one policy that they all share.

    python examples/several_agents.py --env mpe2:mpe/simple_spread-v4 --capture-video

PPO runs unchanged, on two views of the env. It trains on `Seats`, a batched env in which each agent is one copy, and it
is scored on `Turns`, a single env in which the agents choose one after another. Each agent learns from its own reward,
or under --team-reward from the sum of all. The score is that sum, and each agent's own return is reported above it.
"""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

import ppo_continuous as ppo

MODULE = Path(__file__).stem  # so that a renamed copy runs its own classes


@dataclass(kw_only=True)
class Args:
    """Train one PPO policy for all the agents of an env."""

    env: str
    """a PettingZoo id, module:Id for one that a module registers, or module:function, which makes a parallel env"""
    env_kwargs: str = "{}"
    """a JSON object for the env"""
    team_reward: bool = False
    """pay every agent the sum of all the rewards, even after it has finished; only for agents on one side"""
    num_teams: int = 8
    """copies of the env played side by side"""
    gamma: float = 0.95
    """discount per step of the env; nearer 1 looks further ahead"""
    total_timesteps: float = 1_000_000
    """steps to train for, where a step of the env counts once for each agent"""
    seed: int = 1
    """the same seed gives the same run"""
    eval_episodes: int = 20
    """episodes in the evaluation"""
    capture_video: bool = False
    """save one evaluation episode as video.gif in the run folder"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""


def make_parallel_env(name: str, keywords: dict[str, Any]) -> Any:
    module, _, env_id = name.rpartition(":")
    if module and env_id.replace(".", "_").isidentifier():
        return ppo.load_function("--env", name)(**keywords)
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    if module:
        importlib.import_module(module)  # which registers its envs
    try:
        return pettingzoo.make("parallel", env_id, **keywords)
    except PettingZooRegistryError as error:
        advice = "An id that a module registers is named module:Id, as in mpe2:mpe/simple_tag-v4"
        raise ppo.UsageError(f"{name} is neither module:function nor a PettingZoo id: {error}\n{advice}") from None


class Team:
    """One copy of the parallel env. An agent sees its own observation, its number, and whether it is still playing."""

    def __init__(self, make: str, own_rewards: bool = False, **keywords: Any) -> None:
        self.env, self.own_rewards = make_parallel_env(make, keywords), own_rewards
        if hasattr(self.env, "agent_iter") or not hasattr(self.env, "possible_agents"):
            raise ppo.UsageError(f"{make} does not make a PettingZoo parallel env: try its module's parallel_env")
        self.names = list(self.env.possible_agents)
        self.action_space = self.env.action_space(self.names[0])
        for name in self.names:
            if self.env.action_space(name) != self.action_space:
                unlike = f"{self.names[0]} has {self.action_space}, and {name} has {self.env.action_space(name)}"
                raise ppo.UsageError(f"agents that share a policy need the same action space, but {unlike}")
        self.spaces = {name: self.env.observation_space(name) for name in self.names}
        own = self.spaces[self.names[0]]
        self.pads = any(space != own for space in self.spaces.values())
        if self.pads:
            self.width = max(map(gym.spaces.flatdim, self.spaces.values()))
            own = Box(-np.inf, np.inf, (self.width,), np.float64)
        self.observation_space = Dict(observation=own, agent=Discrete(len(self.names)), playing=Discrete(2))

    def reset(self, seed: int) -> None:
        observations, infos = self.env.reset(seed=seed)
        self.latest: dict[Any, Any] = {}
        self.masks: dict[Any, Any] = {}
        self.read(observations, infos)
        self.live = list(self.env.agents)
        self.latest = dict.fromkeys(self.names, self.latest[self.live[0]]) | self.latest  # for one that joins later
        self.playing, self.finished = set(self.live), set[Any]()
        self.returns = np.zeros(len(self.names))

    def read(self, observations: dict, infos: dict) -> None:
        for name in observations.keys() & self.spaces.keys():
            seen = self.latest[name] = observations[name]
            in_observation = seen.get("action_mask") if isinstance(seen, dict) else None
            self.masks[name] = infos.get(name, {}).get("action_mask", in_observation)
            if self.pads:
                flat = ppo.flatten(self.spaces[name], seen, strict=False)
                self.latest[name] = np.pad(flat, (0, self.width - len(flat)))

    def observe(self, name: Any) -> dict[str, Any]:
        playing = int(name in self.playing)
        return {"observation": self.latest[name], "agent": self.names.index(name), "playing": playing}

    def mask(self, name: Any) -> Any:
        """An agent that has no mask, has finished or must wait may choose anything."""
        mask = self.masks.get(name) if name in self.live else None
        if mask is None or not np.concatenate(list(mask), axis=None).any():
            return np.ones(0 if isinstance(self.action_space, Box) else sum(ppo.choice_sizes(self.action_space)))
        return mask

    def step(self, actions: dict[Any, Any]) -> tuple[np.ndarray, bool, bool]:
        """Each agent's reward, and whether the whole episode has terminated or been truncated."""
        observations, paid, terminations, truncations, infos = self.env.step({x: actions[x] for x in self.live})
        self.read(observations, infos)
        self.finished |= {name for name in self.live if terminations.get(name) or truncations.get(name)}
        self.live = [name for name in self.env.agents if name not in self.finished]  # some envs never take one out
        cut = {name for name in truncations if truncations[name] and not terminations.get(name)}
        self.playing = set(self.live) or cut  # at a time limit, the critic values the play that would have gone on
        rewards = np.array([float(paid.get(name, 0)) for name in self.names])
        self.returns += rewards
        return rewards, not (self.live or cut), bool(cut and not self.live)

    def each_return(self) -> dict[str, float]:
        return {f"return_{name}": total for name, total in zip(self.names, self.returns, strict=True)}

    def has_masks(self) -> bool:
        """Whether the env gives one within 200 steps of random play."""
        self.reset(seed=0)
        for _ in range(200):
            if any(mask is not None for mask in self.masks.values()):
                return True
            if self.live:
                self.step({name: self.action_space.sample() for name in self.live})
        return False


class Seats(gym.vector.VectorEnv):
    """For training. Each team fills as many neighbouring copies as it has agents."""

    def __init__(self, num_envs: int, **keywords: Any) -> None:
        self.teams = [Team(**keywords)]
        self.size = len(self.teams[0].names)
        if num_envs % self.size:
            raise ppo.UsageError(f"--num-envs {num_envs} must be a multiple of the team's {self.size} agents")
        self.teams += [Team(**keywords) for _ in range(num_envs // self.size - 1)]
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = self.teams[0].observation_space
        self.single_action_space = self.teams[0].action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def observe(self) -> tuple[Any, dict]:
        seats = [(team, name) for team in self.teams for name in team.names]
        batch: Any = create_empty_array(self.single_observation_space, self.num_envs)
        returns = [team.each_return() for team in self.teams]
        info: dict[str, Any] = {key: np.repeat([each[key] for each in returns], self.size) for key in returns[0]}
        info["action_mask"] = [team.mask(name) for team, name in seats]
        return concatenate(self.single_observation_space, [team.observe(name) for team, name in seats], batch), info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        for team in self.teams:
            team.reset(int(self.np_random.integers(2**30)))  # evaluation's seeds are higher
        return self.observe()

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict]:
        rewards = np.zeros((len(self.teams), self.size))
        terminated, truncated = np.zeros((2, *rewards.shape), bool)
        for n, (team, its_actions) in enumerate(zip(self.teams, np.split(actions, len(self.teams)), strict=True)):
            if team.live:
                paid, terminated[n], truncated[n] = team.step(dict(zip(team.names, its_actions, strict=True)))
                rewards[n] = self.size * paid if team.own_rewards else paid.sum()  # either averages the team's total
            else:  # the step after an episode's last one is spent on a reset
                team.reset(int(self.np_random.integers(2**30)))
        observations, info = self.observe()
        return observations, rewards.ravel(), terminated.ravel(), truncated.ravel(), info

    def close_extras(self, **_: Any) -> None:
        for team in self.teams:
            team.env.close()


class Turns(gym.Env):
    """For evaluation. The env moves once every playing agent has chosen, so none of them sees another's choice."""

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(self, **keywords: Any) -> None:
        self.team, self.render_mode = Team(**keywords), keywords.get("render_mode")
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        fps = getattr(self.team.env, "metadata", {}).get("render_fps", 10) * len(self.team.names)
        self.metadata = self.metadata | {"render_fps": fps}

    def observe(self) -> tuple[dict[str, Any], dict]:
        name = (self.team.live or self.team.names)[len(self.chosen)]
        return self.team.observe(name), self.team.each_return() | {"action_mask": self.team.mask(name)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.team.reset(int(self.np_random.integers(2**30)) if seed is None else seed)
        self.chosen: dict[Any, Any] = {}
        return self.observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.chosen[self.team.live[len(self.chosen)]] = action
        rewards, terminated, truncated = np.zeros(1), False, False
        if len(self.chosen) == len(self.team.live):
            rewards, terminated, truncated = self.team.step(self.chosen)
            self.chosen = {}
        observation, info = self.observe()
        return observation, rewards.sum(), terminated, truncated, info

    def render(self) -> Any:
        return self.team.env.render()

    def close(self) -> None:
        self.team.env.close()


def train(args: Args) -> ppo.Summary:
    shared = {name: value for name, value in vars(args).items() if hasattr(ppo.Args, name)}
    settings = ppo.settled(ppo.Args(**shared, env_id=f"{MODULE}:Team-v0", vectorization="native", exp_name=MODULE))
    own = {"make": args.env, "own_rewards": not args.team_reward}
    settings.env_kwargs = repr(own | ppo.env_keywords(settings))
    with ppo.seeded(args.seed), ppo.make_env(settings) as env:
        team = env.get_wrapper_attr("team")
        settings.num_envs, settings.action_mask = args.num_teams * len(team.names), team.has_masks()
        settings.log_info = tuple(team.each_return())
    return ppo.train(settings)


def main() -> None:
    try:
        train(tyro.cli(Args))
    except (ppo.UsageError, ppo.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ppo.UsageError) else 1)


if __name__ == "__main__":
    main()
else:  # the env's id imports this file by its name
    gym.register("Team-v0", f"{MODULE}:Turns", vector_entry_point=f"{MODULE}:Seats", disable_env_checker=True)
