"""What each speed technique in the scripts is worth: the shipped code against the plain way, on one thread.

python benchmarks/techniques.py
"""

import copy
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_cartpole as grpo
import hybrid_grpo as hybrid
import ppo_continuous as ppo
import trpo

Row = tuple[str, float, float]  # what is timed, the plain way's microseconds, and the shipped way's


def microseconds(work: Callable[[], Any], calls: int = 20) -> float:
    return min(timeit.repeat(work, number=calls, repeat=5)) / calls * 1e6


def env_step(envs: gym.vector.VectorEnv) -> float:
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = envs.action_space.sample()
    return microseconds(lambda: envs.step(actions)) / envs.num_envs


def acting(agent: ppo.Agent, observations: np.ndarray) -> Iterator[Row]:
    def act(rows: np.ndarray) -> None:
        agent.actor.to_env(agent.actor(agent.normalize(rows)).sample())

    def act_and_score(rows: np.ndarray) -> None:
        policy = agent.actor(inputs := agent.normalize(rows))
        agent.actor.to_env(actions := policy.sample())
        policy.log_prob(actions)
        agent.critic(inputs)

    with torch.inference_mode():
        one, many, scoring = (
            microseconds(lambda: act(observations[:1])),
            microseconds(lambda: act(observations)),
            microseconds(lambda: act_and_score(observations)),
        )
    yield "Act for 32 envs at once, not 1 (per env step)", one, many / len(observations)
    yield "Leave values and log-probabilities until after the rollout (per call)", scoring, many


def updating(agent: ppo.Agent, batch: ppo.Batch, args: ppo.Args) -> Iterator[Row]:
    def update(network: ppo.Agent, fused: bool = True, **changes: Any) -> float:
        optimizer, settings = ppo.Adam(network.parameters(), 1e-9, eps=1e-5), replace(args, **changes)
        optimizer.param_groups[0]["fused"] = fused
        return microseconds(lambda: ppo.update(network, optimizer, batch, settings), 1) / len(batch.actions)

    shipped, with_tanh = update(agent), copy.deepcopy(agent)
    for network in with_tanh.actor.network, with_tanh.critic:
        network[1] = network[3] = nn.Tanh()
    yield "Minibatches of 512, not 64 (update, per env step)", update(agent, num_minibatches=32), shipped
    yield "Fused Adam (update, per env step)", update(agent, fused=False), shipped
    yield "ReLU, not tanh (update, per env step)", update(with_tanh), shipped

    actions, log_std = batch.actions[:512], agent.actor.log_std
    mean = torch.zeros_like(actions, requires_grad=True)
    library = microseconds(
        lambda: torch.distributions.Normal(mean, log_std.exp()).log_prob(actions).sum(-1).sum().backward()
    )
    ours = microseconds(lambda: ppo.Gaussian(mean, log_std).log_prob(actions).sum().backward())
    yield "Write out the log-density (per minibatch)", library, ours


def fisher(observations: torch.Tensor) -> Iterator[Row]:
    actor = trpo.make_agent(trpo.Args()).actor
    vector = torch.randn_like(nn.utils.parameters_to_vector(actor.parameters()))
    whole, quarter = trpo.fisher_product(actor, observations, 0.1), trpo.fisher_product(actor, observations[::4], 0.1)
    rebuilt, kept = (
        microseconds(lambda: trpo.fisher_product(actor, observations, 0.1)(vector), 3),
        microseconds(lambda: whole(vector), 3),
    )
    yield "Keep the KL gradient's graph (per Fisher product)", rebuilt, kept
    yield "Use a quarter of the states (per Fisher product)", kept, microseconds(lambda: quarter(vector), 3)


def simulating(args: ppo.Args) -> Iterator[Row]:
    plain = gym.make_vec(args.env_id, args.num_envs, "sync")
    yield "Drop `info` (per HalfCheetah step)", env_step(plain), env_step(ppo.make_envs(args))
    sync, native = gym.make_vec("CartPole-v1", 16, "sync"), grpo.make_envs(grpo.Args())
    yield "NumPy-batched CartPole (per step of 16 envs)", 16 * env_step(sync), 16 * env_step(native)

    settings = grpo.Args(env_id="Acrobot-v1")
    playing, idle = grpo.make_envs(settings), grpo.make_envs(settings)
    actions = np.zeros(settings.num_envs, int)
    idle.reset(seed=0)
    idle.reset()
    yield (
        "Let an ended env idle in GRPO (per Acrobot step)",
        env_step(playing),
        microseconds(lambda: idle.step(actions)) / len(actions),
    )

    env, spares = gym.make("Pendulum-v1"), dict[tuple, Any]()
    env.reset(seed=0)
    yield (
        "`copy_env`, not `deepcopy` (per Pendulum copy)",
        microseconds(lambda: copy.deepcopy(env)),
        microseconds(lambda: hybrid.copy_env(env, {}, spares)),
    )


def main() -> None:
    args = ppo.Args()
    agent = ppo.make_agent(args, args.num_steps)
    rollout = next(ppo.collect_rollouts(ppo.make_envs(args), agent, args, 0))
    batch = ppo.make_batch(agent, rollout, args)
    print("| Technique | Plain, µs | Shipped, µs |\n|---|--:|--:|")
    for rows in (
        acting(agent, rollout.observations[0]),
        updating(agent, batch, args),
        fisher(batch.observations),
        simulating(args),
    ):
        for name, plain, shipped in rows:
            print(f"| {name} | {plain:,.1f} | {shipped:,.1f} |")


if __name__ == "__main__":
    main()
