"""Train a team in a PettingZoo parallel env, with one policy that all its agents share.

    python examples/several_agents.py --env mpe2.simple_spread_v4:parallel_env --capture-video

PPO runs unchanged, on two views of the env. It trains on `Seats`, a batched env in which each agent is one copy, and it
is scored on `Turns`, a single env in which the agents choose one after another. Both pay the sum of all the agents'
rewards. An agent that finishes early is still paid until the team's episode ends, so it learns what its leaving costs.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

import ppo_continuous as ppo


@dataclass(kw_only=True)
class Args:
    """Train one PPO policy for all the agents of a cooperative task."""

    env: str
    """module:function, which makes a PettingZoo parallel env"""
    env_kwargs: str = "{}"
    """a JSON object for that function"""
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


class Team:
    """One copy of the parallel env. An agent sees its own observation, its number, and whether it is still playing."""

    def __init__(self, make: str, **keywords: Any) -> None:
        self.env = ppo.load_function("--env", make)(**keywords)
        if hasattr(self.env, "agent_iter") or not hasattr(self.env, "possible_agents"):
            raise ppo.UsageError(f"{make} does not make a PettingZoo parallel env: try its module's parallel_env")
        self.names = list(self.env.possible_agents)
        first = self.names[0]
        for kind, space in ("observation", self.env.observation_space), ("action", self.env.action_space):
            for name in self.names:
                if space(name) != space(first):
                    unlike = f"{first} has {space(first)}, and {name} has {space(name)}"
                    raise ppo.UsageError(f"agents that share a policy need the same {kind} space, but {unlike}")
        own, self.action_space = self.env.observation_space(first), self.env.action_space(first)
        self.observation_space = Dict(observation=own, agent=Discrete(len(self.names)), playing=Discrete(2))

    def reset(self, seed: int) -> None:
        observations, _ = self.env.reset(seed=seed)
        stand_in = observations[self.env.agents[0]]  # for an agent that joins later
        self.latest = dict.fromkeys(self.names, stand_in) | observations
        self.playing = set(self.env.agents)

    def observe(self, name: Any) -> dict[str, Any]:
        playing = int(name in self.playing)
        return {"observation": self.latest[name], "agent": self.names.index(name), "playing": playing}

    def step(self, actions: dict[Any, Any]) -> tuple[float, bool, bool]:
        """The team's reward, and whether its episode has terminated or been truncated."""
        taken = {name: actions[name] for name in self.env.agents}
        observations, rewards, terminations, truncations, _ = self.env.step(taken)
        self.latest |= observations
        ended = not self.env.agents
        cut = {name for name in truncations if truncations[name] and not terminations[name]}
        self.playing = cut if ended else set(self.env.agents)  # the critic values the play that would have gone on
        return float(sum(rewards.values())), ended and not cut, ended and bool(cut)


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

    def observe(self) -> Any:
        seen = [team.observe(name) for team in self.teams for name in team.names]
        batch: Any = create_empty_array(self.single_observation_space, self.num_envs)
        return concatenate(self.single_observation_space, seen, batch)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        for team in self.teams:
            team.reset(int(self.np_random.integers(2**30)))  # evaluation's seeds are higher
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict]:
        outcomes = []
        for team, its_actions in zip(self.teams, np.split(actions, len(self.teams)), strict=True):
            if team.env.agents:
                outcomes.append(team.step(dict(zip(team.names, its_actions, strict=True))))
            else:  # the step after an episode's last one is spent on a reset
                team.reset(int(self.np_random.integers(2**30)))
                outcomes.append((0.0, False, False))
        rewards, terminated, truncated = (np.repeat(column, self.size) for column in zip(*outcomes, strict=True))
        return self.observe(), rewards, terminated, truncated, {}

    def close_extras(self, **_: Any) -> None:
        for team in self.teams:
            team.env.close()


class Turns(gym.Env):
    """For evaluation. The env moves once every playing agent has chosen, so none of them sees another's choice."""

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(self, **keywords: Any) -> None:
        self.team, self.render_mode = Team(**keywords), keywords.get("render_mode")
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        fps = self.team.env.metadata.get("render_fps", 10) * len(self.team.names)
        self.metadata = self.metadata | {"render_fps": fps}

    def observe(self) -> dict[str, Any]:
        waiting = self.team.env.agents or self.team.names
        return self.team.observe(waiting[len(self.chosen)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.team.reset(int(self.np_random.integers(2**30)) if seed is None else seed)
        self.chosen: dict[Any, Any] = {}
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.chosen[self.team.env.agents[len(self.chosen)]] = action
        if len(self.chosen) < len(self.team.env.agents):
            return self.observe(), 0.0, False, False, {}
        reward, terminated, truncated = self.team.step(self.chosen)
        self.chosen = {}
        return self.observe(), reward, terminated, truncated, {}

    def render(self) -> Any:
        return self.team.env.render()

    def close(self) -> None:
        self.team.env.close()


def train(args: Args) -> ppo.Summary:
    shared = {name: value for name, value in vars(args).items() if hasattr(ppo.Args, name)}
    shared |= {"env_id": "several_agents:Team-v0", "vectorization": "native", "exp_name": "several_agents"}
    settings = ppo.settled(ppo.Args(**shared))
    try:
        settings.env_kwargs = json.dumps({"make": args.env, **json.loads(args.env_kwargs)})
    except (ValueError, TypeError):
        raise ppo.UsageError(f"--env-kwargs must be a JSON object, not {args.env_kwargs}") from None
    with ppo.make_env(settings) as env:
        settings.num_envs = args.num_teams * len(env.get_wrapper_attr("team").names)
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
    gym.register("Team-v0", "several_agents:Turns", vector_entry_point="several_agents:Seats", disable_env_checker=True)
