"""What each speed technique in the scripts is worth: the shipped code against the plain way, on one thread.

python benchmarks/techniques.py
"""

import copy
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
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

Work = Callable[[], Any]
Row = tuple[str, float, float]  # what is timed, the plain way's microseconds, and the shipped way's


def compare(name: str, plain: Work, shipped: Work, calls: int = 20, per: int = 1, rounds: int = 15) -> Row:
    """The median over `rounds`. The two ways take turns, so that a change in the machine's speed hits both."""
    seconds = [[timeit.timeit(work, number=calls) for work in (plain, shipped)] for _ in range(rounds)]
    first, second = np.median(seconds, 0) / calls / per * 1e6
    return name, first, second


def starting(agent: ppo.Agent) -> Iterator[Row]:
    plain, shipped = (partial(kind, agent.parameters(), 1e-3, eps=1e-5) for kind in (torch.optim.Adam, ppo.Adam))
    yield compare("Adam from its functional form (building the first optimiser)", plain, shipped, calls=1, rounds=1)


def acting(agent: ppo.Agent, observations: np.ndarray) -> Iterator[Row]:
    ahead, each_step = agent.sampler(observations, 64), agent.sampler(observations, 1)
    single, count = agent.sampler(observations[:1], 64), len(observations)

    def in_numpy(sample: ppo.ArrayFunction = ahead) -> None:
        agent.actor.to_env(sample(observations))

    def one_by_one() -> None:
        for row in observations[:, None]:
            agent.actor.to_env(single(row))

    def in_torch(scoring: bool = False) -> None:
        policy = agent.actor(inputs := agent.normalize(observations))
        agent.actor.to_env(actions := policy.sample())
        if scoring:
            policy.log_prob(actions)
            agent.critic(inputs)

    with torch.inference_mode():
        yield compare(f"Act for {count} envs at once, not one by one (per env step)", one_by_one, in_numpy, per=count)
        yield compare("Score actions after the rollout, not in it (per call)", partial(in_torch, True), in_torch)
        yield compare("Act in NumPy, not torch (per call)", in_torch, partial(in_numpy, each_step))
        yield compare("Draw noise for 64 steps at once (per call)", partial(in_numpy, each_step), in_numpy, calls=64)

    def with_all(global_step: int, /, **values: np.ndarray) -> None:
        for value in values.values():
            assert np.isfinite(value).all()

    step = {"observation": observations, "reward": np.zeros(count)}
    plain, shipped = (partial(check, 0, **step) for check in (with_all, ppo.check_finite))
    yield compare("`count_nonzero`, not `all` (per check of a step)", plain, shipped, calls=200)


def updating(agent: ppo.Agent, batch: ppo.Batch, args: ppo.Args) -> Iterator[Row]:
    def update(network: ppo.Agent, fused: bool = True, **changes: Any) -> Work:
        optimizer = ppo.Adam(network.parameters(), 1e-9, eps=1e-5)
        optimizer.param_groups[0]["fused"] = fused
        return partial(ppo.update, network, optimizer, batch, replace(args, **changes))

    with_tanh = copy.deepcopy(agent)
    for network in with_tanh.actor.network, with_tanh.critic:
        network[1] = network[3] = nn.Tanh()
    for name, plain in {
        "Minibatches of 512, not 64": update(agent, num_minibatches=32),
        "Fused Adam": update(agent, fused=False),
        "ReLU, not tanh": update(with_tanh),
    }.items():
        yield compare(f"{name} (update, per env step)", plain, update(agent), calls=1, per=len(batch.actions))

    actions, log_std = batch.actions[:512], agent.actor.log_std
    mean = torch.zeros_like(actions, requires_grad=True)
    yield compare(
        "Write out the log-density (per minibatch)",
        lambda: torch.distributions.Normal(mean, log_std.exp()).log_prob(actions).sum(-1).sum().backward(),
        lambda: ppo.Gaussian(mean, log_std).log_prob(actions).sum().backward(),
    )


def fisher(observations: torch.Tensor) -> Iterator[Row]:
    args = trpo.Args()
    actor, few = trpo.make_agent(args).actor, observations[:: args.cg_stride]
    vector = torch.randn_like(nn.utils.parameters_to_vector(actor.parameters()))
    whole, shipped = (partial(trpo.fisher_product(actor, states, 0.1), vector) for states in (observations, few))

    def rebuilt() -> None:
        trpo.fisher_product(actor, few, 0.1)(vector)

    yield compare("Keep the KL gradient's graph (per Fisher product)", rebuilt, shipped, calls=3)
    yield compare(f"Use one state in {args.cg_stride} (per Fisher product)", whole, shipped, calls=3)


def stepping(envs: gym.vector.VectorEnv, idle: bool = False) -> Work:
    envs.reset(seed=0)
    if idle:
        envs.reset()
    envs.action_space.seed(0)
    return partial(envs.step, envs.action_space.sample())


def simulating(args: ppo.Args) -> Iterator[Row]:
    with_info, without = stepping(gym.make_vec(args.env_id, args.num_envs, "sync")), stepping(ppo.make_envs(args))
    yield compare("Drop `info` (per HalfCheetah step)", with_info, without, per=args.num_envs)
    sync, native = stepping(gym.make_vec("CartPole-v1", 16, "sync")), stepping(grpo.make_envs(grpo.Args()))
    yield compare("NumPy-batched CartPole (per step of 16 envs)", sync, native)
    acrobot = grpo.Args(env_id="Acrobot-v1")
    playing, idle = stepping(grpo.make_envs(acrobot)), stepping(grpo.make_envs(acrobot), idle=True)
    yield compare("Let an ended env idle in GRPO (per Acrobot step)", playing, idle, per=acrobot.num_envs)

    env = gym.make("Pendulum-v1")
    env.reset(seed=0)
    spares: dict[tuple, Any] = {}
    name = "`copy_env`, not `deepcopy` (per Pendulum copy)"
    yield compare(name, lambda: copy.deepcopy(env), lambda: hybrid.copy_env(env, {}, spares))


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
        starting(agent),
    ):
        for name, plain, shipped in rows:
            print(f"| {name} | {plain:,.1f} | {shipped:,.1f} |")


if __name__ == "__main__":
    main()
