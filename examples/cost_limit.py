"""Earn as much as possible while an episode's summed info["cost"] stays, on average, under a limit.

    python examples/cost_limit.py --env-id my_envs:Motor-v0 --cost-limit 25

PPO trains on reward - multiplier * cost. The multiplier rises while recent episodes cost more than the limit, and falls
while they cost less. It also answers the present excess at once, which damps its swings (Stooke et al. 2020, arXiv
2007.03964). The returns that are logged and scored are the env's own.
"""

import math
import sys
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

import ppo_continuous as ppo


@dataclass(kw_only=True)
class Args:
    """Train a PPO agent under a limit on its cost."""

    env_id: str
    """a Gymnasium id, or module:Id"""
    cost_limit: float
    """the most that an episode may cost on average"""
    multiplier: float = 1.0
    """the reward that a unit of cost takes away at the start"""
    multiplier_rate: float = 0.02
    """the most that the multiplier's log drifts in an iteration; 0 keeps it fixed, as a plain penalty"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make"""
    wrappers: tuple[str, ...] = ()
    """classes or functions, each as module:name, to wrap the env in, such as one that adds the cost"""
    total_timesteps: float | None = None
    """env steps to train for; by default as many as PPO takes, or as the resumed run planned"""
    seed: int = 1
    """the same seed gives the same run"""
    eval_episodes: int = 20
    """episodes in the evaluation"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder; give its other flags again"""


class EpisodeCost(gym.Wrapper):
    """Adds the episode's cost so far to the info."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.total = 0.0
        return observation, info | {"episode_cost": self.total}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        cost = np.asarray(info.get("cost"), np.float64)
        if cost.size != 1 or not np.isfinite(cost):
            raise ppo.RunError(f'info["cost"] is {info.get("cost")}, but must be one finite number at every step')
        self.total += cost.item()
        return observation, reward, terminated, truncated, info | {"episode_cost": self.total}


class Multiplier:
    """log(multiplier / its start) = rate * sum(excess) + excess / 4, where excess = cost / limit - 1, within -1 and 1.

    In logs and shares, one rate suits rewards and costs of any size.
    """

    def __init__(self, args: Args) -> None:
        self.flags = [args.cost_limit, args.multiplier, args.multiplier_rate]
        self.drift = 0.0
        self.costs: list[float] = []  # of the latest episodes

    def update(self, costs: list[float], keep: int) -> float:
        """Take the costs of the episodes that have just ended, and return the multiplier."""
        limit, start, rate = self.flags
        self.costs = (self.costs + costs)[-max(keep, len(costs)) :]
        if not (self.costs and rate):
            return start
        excess = float(np.clip(np.mean(self.costs) / limit - 1, -1, 1))
        self.drift = float(np.clip(self.drift + rate * excess, -7, 7))  # from further out, the way back would be long
        return start * math.exp(self.drift + excess / 4)

    def state_dict(self) -> dict[str, Any]:
        return vars(self).copy()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["flags"] != self.flags:
            flags = "--cost-limit {} --multiplier {} --multiplier-rate {}".format(*state["flags"])
            raise ppo.UsageError(f"to resume this run, give its own {flags}")
        vars(self).update(state)


class Run(ppo.Run):
    def say_how_to_resume(self, _: Any, error: BaseException | None, __: Any) -> None:
        """PPO's own advice would go on without the multiplier."""
        if isinstance(error, KeyboardInterrupt) and (self.folder / "checkpoint.pt").exists():
            print(f"Stopped. To continue, give the same command with --resume {self.folder}")


def ppo_settings(args: Args, others: dict[str, Any]) -> ppo.Args:
    if not (0 < args.cost_limit < math.inf and 0 < args.multiplier < math.inf and 0 <= args.multiplier_rate <= 1):
        raise ppo.UsageError("--cost-limit and --multiplier must be above 0, and --multiplier-rate from 0 to 1")
    given = {name: value for name, value in vars(args).items() if hasattr(ppo.Args, name) and value is not None}
    given |= {"wrappers": (*args.wrappers, "cost_limit:EpisodeCost"), "log_info": ("episode_cost",)}
    given["eval_deterministic"] = False  # the limit binds the policy as it samples
    given["hold_noise"] = False  # noise may cost too, so the agent must be free to lower it
    settings = ppo.settled(ppo.Args(**given, **others, exp_name="cost_limit"))
    with ppo.make_env(settings) as env:
        env.reset(seed=0)
        try:
            env.step(env.action_space.sample())
        except ppo.RunError as error:
            raise ppo.UsageError(error) from None
    return settings


def train(args: Args, **others: Any) -> ppo.Summary:
    """`ppo.train`, without held noise, and with the lines marked "cost". `others` go to `ppo.Args`."""
    settings = ppo_settings(args, others)
    with ppo.seeded(settings.seed):
        agent = ppo.make_agent(settings)
        groups = [{"params": agent.actor.parameters()}, {"params": agent.critic.parameters()}]
        optimizer = ppo.Soap(groups, settings.learning_rate, settings.soap_dim)
        multiplier, spent = Multiplier(args), np.zeros(settings.num_envs)  # cost
        saved = {"agent": agent, "optimizer": optimizer, "multiplier": multiplier}
        window = ppo.Window(settings)
        metrics: dict[str, Any] = {}

        with closing(ppo.make_envs(settings)) as envs, Run(settings, None, **saved) as run:
            rollouts = ppo.collect_rollouts(envs, agent, settings, run.global_step)
            while not run.is_over():
                if settings.anneal_lr:
                    for group in optimizer.param_groups:
                        group["lr"] = run.pace() * settings.learning_rate
                ppo.steer_rate(optimizer, metrics.get("losses/kl", 0), run.pace(), settings)

                rollout = next(rollouts)
                earned = rollout.rewards[rollout.real].mean()
                totals = np.array([spent, *(info["episode_cost"] for info in rollout.infos)])  # cost: (T + 1, N)
                costs, spent = np.diff(totals, axis=0) * rollout.real, totals[-1]  # cost
                episode_costs = [episode["episode_cost"] for episode in rollout.episodes]  # cost
                price = multiplier.update(episode_costs, keep=settings.num_envs)  # cost
                rollout.rewards -= price * costs  # cost: the episodes' returns have been summed already
                recent = window.extend(rollout)
                ppo.fit_critic_first(agent, optimizer, recent, settings)
                batch = window.reweigh(ppo.make_batch(agent, recent, settings))
                metrics = ppo.update(agent, optimizer, batch, run.pace(), settings)

                with ppo.refocusing(agent, settings):
                    agent.observation_moments.update(rollout.observations[:-1][rollout.real])
                metrics |= {"charts/reward_per_step": earned, "charts/multiplier": price}
                run.record(int(rollout.real.sum()), rollout.episodes, metrics)
            envs.close()
            return run.finish()


def main() -> None:
    args = tyro.cli(Args)
    try:
        cost = train(args)["eval_episode_cost_mean"]
    except (ppo.UsageError, ppo.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ppo.UsageError) else 1)
    if cost > 1.1 * args.cost_limit:
        print(f"The cost {cost:.4g} is over the limit of {args.cost_limit:g}: see docs/examples.md", file=sys.stderr)


if __name__ == "__main__":
    main()
