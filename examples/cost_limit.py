"""Earn as much as possible while an episode's summed info["cost"] stays, on average, under a limit.

    python examples/cost_limit.py --env-id my_envs:Motor-v0 --cost-limit 25

PPO trains on reward - multiplier * cost. The limit binds the likeliest actions, which `act` and an export take, so a
second set of envs plays those beside training. The multiplier rises while their episodes cost more than the limit, and
falls while they cost less. It also answers the present excess at once, which damps its swings (Stooke et al. 2020,
arXiv 2007.03964). The returns that are logged and scored are the env's own.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import ppo_continuous as ppo


@dataclass(kw_only=True)
class Args:
    """Train a PPO agent under a limit on its cost."""

    env_id: str
    """a Gymnasium id, or module:Id"""
    cost_limit: float
    """the most that an episode may cost on average"""
    multiplier: float | None = None
    """the reward that a unit of cost takes away at the start; by default the ratio of their spreads"""
    multiplier_rate: float | None = None
    """how far the multiplier's log drifts in an iteration at twice the limit, by default 0.05; 0 keeps it fixed"""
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

    __module__ = Path(__file__).stem  # the name under which a saved run finds it, even in a renamed copy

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


@torch.no_grad()
def deployed_costs(envs: Any, agent: ppo.Agent, settings: ppo.Args, global_step: int) -> Iterator[list[float]]:
    """Play the likeliest actions for as long as a rollout, and yield the costs of the episodes that have ended."""
    observations, _ = envs.reset(seed=ppo.make_seeds("choosing", settings.num_envs, settings.seed, global_step))
    while True:
        costs = []
        for _ in range(settings.num_steps):
            actions = agent.to_env(agent.actor(agent.normalize(observations)).mode())
            observations, _, terminated, truncated, info = envs.step(actions)
            costs += info["episode_cost"][terminated | truncated].tolist()
        yield costs


def standard_error(costs: list[float]) -> float:
    return float(np.std(costs) / math.sqrt(len(costs)))


class Multiplier:
    """log(multiplier / its start) = rate * sum(excess) + excess / 4, where excess = cost / limit - 1, and at most 3.

    That cost is the mean of the latest episodes plus its standard error. They are enough to expect three incidents at
    the limit, since over fewer a rare cost would mostly look like none.
    """

    def __init__(self, args: Args) -> None:
        self.flags: list[Any] = [args.cost_limit, args.multiplier, args.multiplier_rate]
        self.start, self.drift = args.multiplier, 0.0
        self.rate = 0.05 if args.multiplier_rate is None else args.multiplier_rate
        self.costs: list[float] = []  # of the latest episodes
        self.incident = 0.0  # about what an episode costs, if it costs anything
        self.episodes = 0

    def start_from(self, rewards: np.ndarray, costs: np.ndarray) -> None:
        """Once there is a cost, let it weigh about as much as the rewards, whatever their units."""
        if self.start is None and costs.any():
            reward, cost = (x.std() if np.ptp(x) else abs(x.mean()) for x in (rewards, costs))
            self.start = float((reward or 1) / cost)

    def episodes_needed(self) -> int:
        return math.ceil(3 * self.incident / self.flags[0])

    def update(self, costs: list[float], keep: int) -> float:
        """Take the costs of the episodes that have just ended, and return the multiplier."""
        limit, rate = self.flags[0], self.rate
        for cost in filter(None, costs):
            self.incident += (cost - self.incident) / 2 if self.incident else cost
        self.episodes += len(costs)
        is_rare = 0 in self.costs
        self.costs = (self.costs + costs)[-max(keep, len(costs), is_rare * self.episodes_needed()) :]
        if not (self.start and rate and self.costs):
            return self.start or 0.0
        excess = float(np.clip((np.mean(self.costs) + standard_error(self.costs)) / limit - 1, -1, 3))
        step = rate * excess * min(1, 10 * keep / len(self.costs))  # a long memory tells the same old news many times
        self.drift = float(np.clip(self.drift + step, -7, 12))  # from further out, the way back would be long
        return self.start * math.exp(self.drift + excess / 4)

    def state_dict(self) -> dict[str, Any]:
        return vars(self).copy()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        limit, start, rate = state["flags"]
        if any(given not in (None, saved) for given, saved in zip(self.flags, state["flags"], strict=True)):
            flags = f"--cost-limit {limit} --multiplier {start} --multiplier-rate {rate}"
            raise ppo.UsageError(f"to resume this run, give its own {flags}")
        vars(self).update(state, start=start or state["start"], rate=self.rate if rate is None else rate)


def judge(costs: list[float], multiplier: Multiplier) -> None:
    """Fail a run whose evaluation is clearly over the limit, and name one with too few episodes to tell."""
    limit, mean, error = multiplier.flags[0], np.mean(costs), standard_error(costs)
    if mean > max(1.2 * limit, limit + 2 * error):
        raise ppo.RunError(f"the agent's cost, {mean:.4g}, is over the limit of {limit:g}: train it for longer")
    needed = multiplier.episodes_needed()  # with no incident in these, the limit holds at 95%
    if multiplier.episodes < needed:
        counts = f"{multiplier.episodes:,} of {needed:,}"
        print(f"Training had too few episodes to tell this limit: {counts}", file=sys.stderr)
    if len(costs) < needed or mean > 1.2 * limit:
        advice = f"give --eval-episodes {max(needed, 4 * len(costs))}"
        print(f"The evaluation has too few episodes to tell whether the limit holds: {advice}", file=sys.stderr)


class Run(ppo.Run):
    def say_how_to_resume(self, _: Any, error: BaseException | None, __: Any) -> None:
        """PPO's own advice would go on without the multiplier."""
        if isinstance(error, KeyboardInterrupt) and (self.folder / "checkpoint.pt").exists():
            print(f"Stopped. To continue, give the same command with --resume {self.folder}")


def ppo_settings(args: Args, others: dict[str, Any]) -> ppo.Args:
    start = 1 if args.multiplier is None else args.multiplier
    if not (0 < args.cost_limit < math.inf and 0 < start < math.inf and 0 <= (args.multiplier_rate or 0) <= 1):
        raise ppo.UsageError("--cost-limit and --multiplier must be above 0, and --multiplier-rate from 0 to 1")
    given = {name: value for name, value in vars(args).items() if hasattr(ppo.Args, name) and value is not None}
    given |= {"wrappers": (*args.wrappers, EpisodeCost), "log_info": ("episode_cost",)}
    given["eval_deterministic"] = True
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

        run = Run(settings, None, **saved)
        run.config |= {name: getattr(args, name) for name in ("cost_limit", "multiplier", "multiplier_rate")}  # cost
        with closing(ppo.make_envs(settings)) as envs, closing(ppo.make_envs(settings)) as probes, run:
            rollouts = ppo.collect_rollouts(envs, agent, settings, run.global_step)
            deployed = deployed_costs(probes, agent, settings, run.global_step)  # cost
            while not run.is_over():
                if settings.anneal_lr:
                    for group in optimizer.param_groups:
                        group["lr"] = run.pace() * settings.learning_rate
                ppo.steer_rate(optimizer, metrics.get("losses/kl", 0), run.pace(), settings)

                rollout = next(rollouts)
                earned = rollout.rewards[rollout.real].mean()
                totals = np.array([spent, *(info["episode_cost"] for info in rollout.infos)])  # cost: (T + 1, N)
                costs, spent = np.diff(totals, axis=0) * rollout.real, totals[-1]  # cost
                multiplier.start_from(rollout.rewards[rollout.real], costs[rollout.real])  # cost
                price = multiplier.update(next(deployed), settings.num_envs)  # cost
                rollout.rewards -= price * costs  # cost: the episodes' returns have been summed already
                recent = window.extend(rollout)
                ppo.fit_critic_first(agent, optimizer, recent, settings)
                batch = window.reweigh(ppo.make_batch(agent, recent, settings))
                metrics = ppo.update(agent, optimizer, batch, run.pace(), settings)

                with ppo.refocusing(agent, settings):
                    agent.observation_moments.update(rollout.observations[:-1][rollout.real])
                metrics |= {"charts/reward_per_step": earned, "charts/multiplier": price}
                run.record(int(rollout.real.sum()), rollout.episodes, metrics)
            summary = run.finish()
        judge([episode["episode_cost"] for episode in ppo.evaluate(agent, settings)], multiplier)  # cost
        return summary


def main() -> None:
    try:
        train(tyro.cli(Args))
    except (ppo.UsageError, ppo.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ppo.UsageError) else 1)


if __name__ == "__main__":
    main()
