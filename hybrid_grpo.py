"""Hybrid GRPO, in one file: PPO that tries several actions in every state.

    python hybrid_grpo.py
    python hybrid_grpo.py --env-id CartPole-v1 --total-timesteps 150000

Each iteration:
  1. Play `num_steps` steps in each of `num_envs` envs. In every state draw `num_samples` actions: take the first,
     and try each of the others for one step on a copy of the simulator.
  2. Judge each action against the others from its state, and the taken one also by what followed it (GAE).
  3. Make the better actions likelier, within a clip range, and fit the critic.

Paper: Sane 2025, arXiv 2502.01652. Departures: rewards come from the simulator itself, tanh is stretched to fit them
(see `scale_rewards`), and the advantages keep PPO's expected gradient (see `group_advantages`). The rest is the text of
ppo_continuous.py: from `train` to the end of Update is the algorithm, and the lines marked "addition" call the next
section's.

Shapes: T steps, N envs, B real steps in a batch, obs_dim and act_dim flat sizes.
K is the number of actions per state, and index 0 is the one taken.

Until Networks, know that `agent.normalize` standardises observations, and that `agent.actor` maps the result to a
policy: sample(), log_prob(actions), entropy(). To change the file, copy it, and name your runs with --exp-name. Each
leaves a folder with its agent, metrics.jsonl and curve.png. Training samples actions; the score takes the likeliest.
"""

import ast
import copy
import gc
import itertools
import json
import math
import os
import pkgutil
import random
import re
import shlex
import signal
import sys
import time
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from types import BuiltinMethodType, CellType, FunctionType
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

# ====================================================== Settings ======================================================

SCRIPT = "hybrid_grpo"


@dataclass(kw_only=True, init=False)
class Args:
    """Train a Hybrid GRPO agent, on an env whose simulator can be copied."""

    num_samples: int = 4
    """actions per state, one taken and the rest only tried; more is less noisy and costs more simulator steps"""
    reward_scaling: Annotated[str | Callable[[float], float], tyro.conf.arg(constructor=str)] = "tanh"
    """tanh, none, or your own module:function of one reward; applied after --norm-reward"""
    clip_coef: float = 0.15
    """how far an action's probability ratio may move from 1 and still be rewarded; higher takes bolder steps"""
    gamma: float = 0.99
    """discount per step; nearer 1 looks further ahead"""
    gae_lambda: float = 0.95
    """0 trusts the critic (less noise), 1 trusts the rewards that followed (less bias)"""
    num_envs: int = 4
    """envs played side by side"""
    num_steps: int = 32
    """steps per env in each iteration"""
    update_epochs: int = 1
    """passes over each batch; more learns more per step and takes longer"""
    num_minibatches: int | None = None
    """gradient steps per pass; by default one for every 512 steps in the batch, and at least 4"""
    learning_rate: float = 3e-3
    """the optimiser's step size; --steer-kl moves the actor's between 1/16 and 3 times this"""
    anneal_lr: bool = True
    """lower the learning rate, and the KL that --steer-kl aims at, linearly to 0 over the run"""
    ent_coef: float = 0.0
    """weight of the entropy bonus; higher keeps the policy exploring"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    clip_vloss: bool = False
    """hold the critic's predictions within --clip-coef of their old values"""
    max_grad_norm: float | None = None
    """shorten longer gradients to this length, which also plays down rare, large rewards"""
    target_kl: float | None = None
    """skip an update's remaining gradient steps once the KL from the old policy passes this"""
    norm_adv: bool = True
    """centre each batch's advantages, and divide them by their spread"""
    hidden_dim: int = 64
    """width of each of the two hidden layers"""
    critic_norm: bool = True
    """put LayerNorm in the critic, which then keeps up better with targets that move"""
    init_gain: float = 0.5
    """scale of the hidden layers' initial weights; lower helps where most inputs are noise, as on Ant"""
    init_log_std: float | None = None
    """log of the initial noise in Box actions, whose bounds count as -1 and 1; None gives less to more joints"""
    norm_reward: bool = True
    """let the critic work in units of the running spread of its targets"""
    norm_obs: bool = True
    """standardise observations by their running mean and spread"""

    window: int = 4
    """how many of the latest rollouts each update trains on; 1 is on-policy"""
    centre_values: bool = True
    """add to the critic's values the constant that makes their mean error 0"""
    critic_first: bool = True
    """give the critic a pass over each batch before the advantages are taken from it"""
    refocus: bool = True
    """let the statistics of observations and returns forget, in a way that changes no action and no value"""
    running_spread: bool = True
    """--norm-adv divides by the spread of many batches, which keeps the weight of a rare, large reward"""
    steer_kl: float = 0.04
    """steer the actor's learning rate so that an update has this KL; 0 for never"""
    noise_steps: int = 8
    """at first, a quarter of the envs keep their noise for this many steps, to find rare rewards; 1 for none"""
    hold_noise: bool = True
    """let the noise in Box actions fall no lower than its initial size times the share of the run left"""
    bound_coef: float = 0.1
    """weight of the penalty on Box actions whose mean is out of bounds; 0 for none"""
    explore_coef: float = 0.1
    """weight of an entropy bonus for discrete actions, which falls to 0 over the run; 0 for none"""
    soap_dim: int = 256
    """the SOAP optimiser preconditions the sides of weight matrices up to this length; 0 is plain Adam"""

    env_id: str = "Reacher-v5"
    """a Gymnasium id, or module:Id for an env that a module in the working directory registers"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make, such as '{"max_episode_steps": 300}'"""
    wrappers: tuple[str, ...] = ()
    """classes or functions, each as module:name, to wrap the env in, in order"""
    fallback_limit: int | None = None
    """cut episodes at this many steps if the env has no time limit; by default they run to their end"""
    action_mask: bool = False
    """choose only among the discrete actions that the env's info["action_mask"] allows"""
    check_env: bool = True
    """refuse an env whose observations would be misread, or whose score would mean nothing"""
    vectorization: Literal["sync", "async"] = "sync"
    """sync: one env after another; async: a process per env"""

    total_timesteps: float = 100_000
    """real env steps to train for, rounded up to whole iterations"""
    seed: int = 1
    """the same seed gives the same run"""
    cuda: bool = False
    """put the networks on the GPU"""
    max_memory_gb: float = 2.0
    """refuse a run whose rollouts and networks would need more memory than this"""
    exp_name: str = SCRIPT
    """names the experiment in the run folder, reports and wandb"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder with its saved settings; --total-timesteps may change its length"""
    evaluate: str | None = None
    """evaluate this run folder or .pt file, perhaps on another env, with no training"""
    init_from: str | None = None
    """start a new run from the agent in this run folder or .pt file, which any of the main scripts may have trained"""
    eval_every: float = 0
    """also evaluate after every so many steps, and keep the best agent as best.pt; 0 for never"""
    eval_episodes: int = 20
    """episodes in each evaluation"""
    eval_deterministic: bool = True
    """evaluate with the most likely action instead of a sampled one"""
    log_info: tuple[str, ...] = ()
    """keys of the env's info, such as is_success, whose mean at the episodes' ends is logged"""
    capture_video: bool = False
    """save one evaluation episode as video.gif in the run folder"""
    render: bool = False
    """show one evaluation episode in a window"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "single-file-rl"
    """the wandb project for --track"""
    wandb_entity: str | None = None
    """the wandb team for --track; by default your own"""

    def __init__(self, **given: Any) -> None:
        vars(self).update(completed(given))  # from the defaults, and from any saved run


# ====================================================== Training ======================================================


def train(args: Args, callback: Callable[[dict[str, float]], bool | None] | None = None) -> "Summary":
    """Train, resume or only evaluate an agent. `callback` gets each metrics row, and ends the run with False."""
    args = settled(args)  # refuses flags that cannot work
    with seeded(args.seed):
        if args.evaluate:
            return evaluate_saved(args)
        agent = make_agent(args)
        groups = [{"params": agent.actor.parameters()}, {"params": agent.critic.parameters()}]  # a rate for each
        optimizer = Soap(groups, args.learning_rate, args.soap_dim)  # addition: plain Adam if --soap-dim is 0
        saved = {"agent": agent, "optimizer": optimizer}  # what a checkpoint holds
        window = Window(args)  # addition

        with closing(make_envs(args)) as envs, Run(args, callback, **saved) as run:
            rollouts = collect_rollouts(envs, agent, args, run.global_step)
            kl = 0.0  # how far the last update moved the policy
            while not run.is_over():
                if args.anneal_lr:
                    for group in optimizer.param_groups:
                        group["lr"] = run.pace() * args.learning_rate  # the pace falls from 1 to 0
                steer_rate(optimizer, kl, run.pace(), args)  # addition
                hold_noise(agent.actor, run.pace(), args)  # addition

                rollout = newest = next(rollouts)
                rollout = window.extend(rollout)  # addition
                fit_critic_first(agent, optimizer, rollout, args)  # addition
                batch = make_batch(agent, rollout, args)
                batch = window.reweigh(batch)  # addition
                metrics = update(agent, optimizer, batch, run.pace(), args)
                kl = metrics["losses/kl"]

                # The normaliser moves last, so that the update saw the same inputs as the policy that acted.
                with refocusing(agent, args):  # addition
                    agent.observation_moments.update(newest.observations[:-1][newest.real])
                metrics["charts/reward_per_step"] = newest.rewards[newest.real].mean()
                metrics["charts/simulator_steps"] = args.num_samples * (run.global_step + newest.real.sum())
                run.record(int(newest.real.sum()), newest.episodes, metrics)
            envs.close()  # before the evaluation, since some simulators allow only one open copy
            return run.finish()


# ===================================================== Experience =====================================================


@dataclass
class Rollout:
    """Row t holds an action together with the reward and the end flags that it caused.

    An env whose episode has ended spends its next step on a reset, and ignores the action. That row is not `real`:
        row t      an episode's last step             real, ended
        row t + 1  from its final observation: reset  not real, reward 0
        row t + 2  the next episode's first step      real
    """

    observations: np.ndarray  # (T + 1, N, obs_dim); step t leads to row t + 1, even when it ends an episode
    actions: Tensor  # (T, N, K, act_dim), as sampled, before `to_env` scales and clips them
    outcomes: np.ndarray  # (T, N, K, obs_dim + 2), each action's next observation, reward and termination
    rewards: np.ndarray  # (T, N), of the taken actions
    terminated: np.ndarray  # (T, N), the episode is over and nothing follows
    truncated: np.ndarray  # (T, N), the episode was cut short by a time limit
    real: np.ndarray  # (T, N), False on a reset, which is neither trained on nor counted
    infos: list[dict]  # T dicts, in which each --log-info key holds the N envs' values
    episodes: list[dict[str, float]]  # the return, length and --log-info values of each episode that ended


def collect_rollouts(envs: Any, agent: "Agent", args: Args, global_step: int) -> Iterator[Rollout]:
    """Yield one rollout after another. Episodes carry on from each into the next."""
    observation, _ = envs.reset(seed=make_seeds("training", args.num_envs, args.seed, global_step))
    agent.observation_moments.centre_on_first(observation)  # a new run has no statistics yet
    ended = np.zeros(args.num_envs, bool)
    episode_return, length = np.zeros((2, args.num_envs))
    while True:
        actions, infos, episodes = [], [], []
        observations = np.empty((args.num_steps + 1, *observation.shape))
        outcomes = np.zeros((args.num_steps, args.num_envs, args.num_samples, observation.shape[1] + 2))
        rewards = np.zeros((args.num_steps, args.num_envs))
        terminated, truncated, real = np.zeros((3, args.num_steps, args.num_envs), bool)
        observations[0] = observation
        first_step = global_step
        for t in range(args.num_steps):
            repeated = observations[t, :, None].repeat(args.num_samples, 1)  # (N, K, obs_dim)
            with torch.inference_mode():
                policy = agent.actor(agent.normalize(repeated))
                action = policy.sample()
                repeat_noise(action, policy, t, first_step, args)  # addition
            observation, rewards[t], terminated[t], truncated[t], info = envs.step(agent.to_env(action))
            observations[t + 1] = observation
            outcomes[t] = info.pop("outcomes", 0)  # from TryActions; absent when every env only reset
            actions.append(action)
            infos.append(info)
            real[t] = ~ended  # as of the step before
            ended = terminated[t] | truncated[t]
            global_step += int(real[t].sum())  # only to say where a NaN arose
            check_finite(global_step, reward=outcomes[t, ..., -2], observation=outcomes[t])

            episode_return += rewards[t]
            length += real[t]
            for n in ended.nonzero()[0]:
                episode = {"episodic_return": episode_return[n], "episodic_length": length[n]}
                episodes.append(episode | {key: info[key][n] for key in args.log_info})
                episode_return[n] = length[n] = 0

        if real.any():  # a very short rollout may hold only resets
            drawn = torch.stack(actions)
            yield Rollout(observations, drawn, outcomes, rewards, terminated, truncated, real, infos, episodes)


class TryActions(gym.Wrapper):
    """`step` is given K actions. It takes the first, tries the others, and reports all K in its `info`.

    Every `check_every` steps it tries the first action too, and stops the run if the try got that step wrong.
    """

    def __init__(self, env: gym.Env, num_samples: int, check_every: int = 100) -> None:
        super().__init__(env)
        self.action_space = gym.vector.utils.batch_space(env.action_space, num_samples)
        self.check_every, self.steps = check_every, 0
        self.spares: dict[tuple, Any] = {}

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, dict]:
        checking = len(actions) > 1 and self.steps % self.check_every == 0
        self.steps += 1
        tried = try_actions(self.env, actions if checking else actions[1:], self.spares, checking)
        observation, reward, terminated, truncated, info = self.env.step(actions[0])
        taken = pack_outcome(observation, reward, terminated)
        if checking and not np.array_equal(tried.pop(0), taken, equal_nan=True):
            raise RunError(f"a copy of {self.unwrapped} gave a different step from the env itself")
        return observation, reward, terminated, truncated, info | {"outcomes": np.array([taken, *tried])}


def pack_outcome(observation: np.ndarray, reward: Any, terminated: bool) -> np.ndarray:
    return np.concatenate([observation, [reward, terminated]])


def unpack_outcomes(outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Next observations (..., obs_dim), rewards (...) and terminations (...)."""
    return outcomes[..., :-2], outcomes[..., -2], outcomes[..., -1] == 1


# ===================================================== Advantages =====================================================


def reward_unit(rewards: np.ndarray, return_moments: "RunningMoments") -> float:
    """The unit in which --reward-scaling sees rewards: the spread of returns, or a typical reward if that is larger."""
    typical = np.abs(rewards).sum() / max(1, np.count_nonzero(rewards))
    return max(float(return_moments.std), typical)


def scale_rewards(rewards: np.ndarray, scaling: str | Callable[[float], float]) -> np.ndarray:
    """--reward-scaling. tanh is s * tanh(r / s), where s is at least the largest reward: past that, tanh is flat."""
    if scaling == "tanh":
        stretch = max(1.0, np.abs(rewards).max())
        return stretch * np.tanh(rewards / stretch)
    if scaling == "none":
        return rewards
    function = load_function("--reward-scaling", scaling)
    return np.reshape([function(reward) for reward in rewards.flat], rewards.shape)


def td_errors(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, gamma: float
) -> np.ndarray:
    """delta = r + gamma * V(s') - V(s). Only a termination drops V(s'): past a time limit, rewards would go on."""
    return rewards + gamma * next_values * ~terminated - values


def gae(deltas: np.ndarray, ended: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """A_t = delta_t + gamma * lambda * A_(t+1), within one episode. All arrays are (T, N)."""
    advantages = deltas.copy()
    carry = gamma * gae_lambda * ~ended
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages


def group_advantages(deltas: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Advantages (B, K) whose gradient, averaged over K, has the same mean as PPO's and less noise.

    `taken` (B,) is the taken action's GAE: a first step, delta_t, plus a tail, gamma * lambda * A_(t+1).
    The first step is known for all K actions, and each is measured against the mean of the others.
    The tail is known for the taken action alone, and counts K times because the loss averages over K.
    """
    num_samples = deltas.shape[-1]
    others = (deltas.sum(-1, keepdims=True) - deltas) / max(num_samples - 1, 1)
    advantages = deltas - others
    advantages[:, 0] += num_samples * (taken - deltas[:, 0])
    return advantages


def critic_unit(agent: "Agent", returns: np.ndarray, rewards: np.ndarray, args: Args) -> float:
    """The reward that the critic calls 1: the running spread of its targets, which keeps them near 1 in any task."""
    if args.norm_reward:
        with refocusing_critic(agent, args):  # addition
            agent.return_moments.update(returns)
            agent.return_moments.std.clamp_(min=1e-4 * np.abs(rewards).mean())  # if returns tie, it is only rounding
    return float(agent.return_moments.std)


class Batch(NamedTuple):
    """The real steps of a rollout, in `critic_unit`s. An axis of 1 broadcasts, so one pass serves all K."""

    observations: Tensor  # (B, 1, obs_dim), normalised
    actions: Tensor  # (B, K, act_dim)
    log_probs: Tensor  # (B, K), under the old policy: the one that the update starts from
    advantages: Tensor  # (B, K)
    values: Tensor  # (B, 1)
    returns: Tensor  # (B, 1), the critic's targets


@torch.no_grad()
def make_batch(agent: "Agent", rollout: Rollout, args: Args) -> Batch:
    """Judge a rollout by the networks as they are now. Each call also moves the running spreads."""
    inputs, real = agent.normalize(rollout.observations), rollout.real
    values = agent.value(inputs)[..., None]  # (T + 1, N, 1)
    next_observations, rewards, terminated = unpack_outcomes(rollout.outcomes)
    next_values = agent.value(agent.normalize(next_observations))  # (T, N, K)

    # Column 0 is the step as the rollout has it, with any edit to its reward. The K outcomes follow.
    rewards, terminated = np.dstack([rollout.rewards, rewards]), np.dstack([rollout.terminated, terminated])
    unit = reward_unit(rewards[real], agent.return_moments) if args.norm_reward else 1.0
    rewards[real] = unit * scale_rewards(rewards[real] / unit, args.reward_scaling)
    deltas = td_errors(rewards, values[:-1], np.dstack([values[1:], next_values]), terminated, args.gamma)
    deltas = centred(deltas, terminated, real, args)  # addition
    taken = gae(deltas[..., 0], rollout.terminated | rollout.truncated, args.gamma, args.gae_lambda)

    # Indexing by `real` drops the resets, and turns (T, N) into (B,).
    observations, actions = inputs[:-1, :, None][real], rollout.actions[real]
    values, taken = values[:-1][real], taken[real]
    returns = values + taken[:, None]
    unit = critic_unit(agent, returns[:, 0], rollout.rewards, args)
    values, taken, returns = values / unit, taken / unit, returns / unit
    advantages = group_advantages(deltas[real][:, 1:] / unit, taken)  # (B, K)
    if args.norm_adv:
        advantages[:, 0] -= advantages[:, 0].mean()  # the others are centred by their group
        spread = taken.std()
        spread = running_spread(spread, taken - taken.mean(), agent.advantage_moments, args)  # addition
        advantages /= spread + 1e-8
    log_probs = agent.actor(observations).log_prob(actions)
    tensor = inputs.new_tensor  # float32, on the networks' device
    return Batch(observations, actions, log_probs, tensor(advantages), tensor(values), tensor(returns))


# ======================================================= Update =======================================================


def minibatch_count(batch: Batch, args: Args) -> int:
    return args.num_minibatches or max(4, len(batch.actions) // 512)


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Shuffle, and split into `count` near-equal parts, none of them empty."""
    size = len(batch.actions)
    for rows in torch.randperm(size).to(batch.actions.device).tensor_split(min(count, size)):
        yield Batch(*(column.index_select(0, rows) for column in batch))


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """-mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A)): moving past the clip range earns nothing more."""
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    return -torch.min(ratio * advantages, clipped * advantages).mean()


def critic_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_coef: float | None) -> Tensor:
    """mean((V - return)^2) / 2. With a clip, V earns nothing for moving further than that from its old value."""
    errors = nn.functional.mse_loss(values, returns, reduction="none")
    if clip_coef is not None:
        clipped = values.clamp(old_values - clip_coef, old_values + clip_coef)
        errors = torch.max(errors, (clipped - returns).square())
    return 0.5 * errors.mean()


def approx_kl(log_ratio: Tensor) -> float:
    """mean(ratio - 1 - log ratio): an estimate of KL(old || new), as a plain number with no gradient."""
    return (log_ratio.expm1() - log_ratio).mean().item()


def ratio_metrics(log_ratio: Tensor, clip_coef: float) -> dict[str, float]:
    return {
        "losses/approx_kl": approx_kl(log_ratio),
        "losses/old_approx_kl": -log_ratio.mean().item(),  # the same, but noisier
        "losses/clipfrac": (log_ratio.expm1().abs() > clip_coef).float().mean().item(),
    }


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 - Var(return - V) / Var(return): 1 for a perfect critic, 0 for a constant one or constant returns."""
    variance = returns.var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance > 0 else 0.0


def update(agent: "Agent", optimizer: torch.optim.Optimizer, batch: Batch, pace: float, args: Args) -> dict[str, float]:
    """Train the actor and the critic on one batch. `approx_kl` is measured during the update, and `kl` after it."""
    count = minibatch_count(batch, args)
    epochs = [minibatches(batch, count) for _ in range(args.update_epochs)]
    log_ratios: deque[Tensor] = deque(maxlen=count)
    for part in itertools.chain(*epochs):
        policy = agent.actor(part.observations)
        log_ratio = policy.log_prob(part.actions) - part.log_probs
        log_ratios.append(log_ratio.detach())
        policy_loss = clipped_policy_loss(log_ratio.exp(), part.advantages, args.clip_coef)  # PPO's equation 7
        values = agent.critic(part.observations).squeeze(-1)
        value_loss = critic_loss(values, part.values, part.returns, args.clip_coef if args.clip_vloss else None)
        entropy = policy.entropy()  # the mean over the minibatch
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy  # and its equation 9, negated
        loss += exploration_loss(agent.actor, policy, pace, args)  # addition
        if args.target_kl and approx_kl(log_ratio) > args.target_kl:
            break

        optimizer.zero_grad()
        loss.backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
        optimizer.step()
    return ratio_metrics(torch.cat(list(log_ratios)), args.clip_coef) | {
        "losses/kl": approx_kl(agent.actor(part.observations).log_prob(part.actions) - part.log_probs),
        "losses/policy_loss": policy_loss.item(),  # these are the last minibatch's
        "losses/value_loss": value_loss.item(),
        "losses/entropy": entropy.item(),
        "losses/explained_variance": explained_variance(batch.values, batch.returns),
    }


# ===================================================== Additions ======================================================


class Window:
    """Trains on the last few rollouts. They can then be short, so the policy moves often, and on no less data."""

    def __init__(self, args: Args) -> None:
        self.rollouts: deque[Rollout] = deque(maxlen=args.window)
        self.acted: deque[Tensor] = deque(maxlen=args.window)  # each one's log-probabilities, as it was played

    def extend(self, newest: Rollout) -> Rollout:
        """The rollouts one after another, as one long one."""
        self.rollouts.append(newest)
        columns: dict[str, Any] = {}
        for name in vars(newest):
            parts = [getattr(rollout, name) for rollout in self.rollouts]
            if name == "observations":  # each rollout's last row is the next one's first
                parts = [part[:-1] for part in parts[:-1]] + parts[-1:]
            columns[name] = torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)
        return Rollout(**columns)

    def reweigh(self, batch: Batch) -> Batch:
        """An older policy may have acted. So a step counts by how much likelier its action has become, up to twice."""
        self.acted.append(batch.log_probs[-self.rollouts[-1].real.sum() :])
        acted = torch.cat(list(self.acted))
        log_probs = batch.log_probs.maximum(acted - 20)  # from far lower, the update's ratio could overflow
        weights = (log_probs - acted).exp().clamp(max=2)
        return batch._replace(log_probs=log_probs, advantages=weights * batch.advantages)


def centred(deltas: np.ndarray, terminated: np.ndarray, real: np.ndarray, args: Args) -> np.ndarray:
    """The TD errors of V + c, for the constant c that makes their mean 0. The critic then need only learn differences.

    V's level is about r / (1 - gamma), which is slow to learn. Adding c lowers a TD error by (1 - gamma) * c, and
    by all of c at a termination. So c does not change whether it pays to end an episode.
    """
    if not args.centre_values:
        return deltas
    leaks = 1 - args.gamma * ~terminated + 1e-9  # what a TD error loses when c rises by 1
    level = deltas[real, 0].mean() / leaks[real, 0].mean()
    return deltas - level * leaks


def fit_critic_first(agent: "Agent", optimizer: torch.optim.Optimizer, rollout: Rollout, args: Args) -> None:
    """Fit the critic to this rollout before advantages are taken from it, or it would judge by an earlier policy."""
    if args.critic_first:
        batch = make_batch(agent, rollout, args)
        for part in minibatches(batch, minibatch_count(batch, args)):
            values = agent.critic(part.observations).squeeze(-1)
            loss = args.vf_coef * critic_loss(values, part.values, part.returns, None)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@contextmanager
def refocusing(agent: "Agent", args: Args) -> Iterator[None]:
    """Lets the observations' statistics forget. The first layers make up for their move, so that no output changes.

    Early play strays far. Scaled for ever by that, all the states that a good policy meets would look alike.
    """
    moments, layers = agent.observation_moments, {linear_layers(agent.actor)[0], linear_layers(agent.critic)[0]}
    fits = all(layer.in_features == len(moments.mean) and layer.bias is not None for layer in layers)
    if not (args.refocus and args.norm_obs and fits and moments.count > 0):  # an edited network may not fit
        yield
        return
    old = copy.deepcopy(moments)
    moments.count.clamp_(max=5000)  # the past counts for this many steps at most
    yield

    size = len(moments.mean) - agent.mask_dim  # a mask is not standardised
    low, high = (old.standardize(moments.mean + sign * moments.std)[:size].float() for sign in (-1, 1))
    stretch = ((high - low) / 2).where(old.varies()[:size], 1)  # a constant keeps its untrained weights
    for layer in layers:  # what now reads -1 and 1 used to read `low` and `high`
        layer.bias.data += layer.weight.data[:, :size] @ (high + low) / 2
        layer.weight.data[:, :size] *= stretch


@contextmanager
def refocusing_critic(agent: "Agent", args: Args) -> Iterator[None]:
    """Likewise, lets the critic's unit forget early play. Its last layer is rescaled so that no value changes."""
    old_unit = float(agent.return_moments.std)
    if args.refocus:
        agent.return_moments.count.clamp_(max=40_000)
    yield
    if args.refocus:
        for parameter in linear_layers(agent.critic)[-1].parameters():
            parameter.data *= old_unit / float(agent.return_moments.std)


def linear_layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)]


def running_spread(own: float, advantages: np.ndarray, moments: "RunningMoments", args: Args) -> float:
    """Dividing by each batch's `own` spread would shrink just those batches that hold a rare, large reward."""
    if not args.running_spread:
        return own
    moments.update(advantages)
    return float(moments.std)


def steer_rate(optimizer: torch.optim.Optimizer, kl: float, pace: float, args: Args) -> None:
    """Saves tuning the learning rate, which moves one task's policy a hundred times as far as another's.

    The actor's rate is the critic's times a gain, which rises or falls by a tenth towards the KL that is wanted.
    """
    if args.steer_kl:
        actor, critic = optimizer.param_groups
        wanted = args.steer_kl * pace if args.anneal_lr else args.steer_kl
        factor = 1.1 if kl < min(wanted, args.target_kl or math.inf) else 1 / 1.1
        gain = factor * actor.get("gain", 1.0)
        actor["gain"] = min(max(gain, 1 / 16), 3)  # in the optimiser, so that it is saved
        actor["lr"] = actor["gain"] * critic["lr"]


def hold_noise(actor: nn.Module, pace: float, args: Args) -> None:
    """Keeps up the search for something better, which less noise would end, although less noise pays at once.

    The noise in Box actions is kept at or above its initial size times the pace, as a geometric mean over their parts.
    """
    log_std = getattr(actor, "log_std", None)
    if args.hold_noise and isinstance(log_std, Tensor):
        initial = -0.5 * math.log(len(log_std)) if args.init_log_std is None else args.init_log_std
        log_std.data += max(0, initial + math.log(pace) - log_std.mean().item())


def repeat_noise(actions: Tensor, policy: Any, t: int, first_step: int, args: Args) -> None:
    """Early in a run, draws every fourth env's action again, from random numbers that last for `noise_steps` steps.

    Fresh draws at every step, such as left, right, left, cancel out, and seldom lead as far as a distant reward. The
    update treats this lasting noise as if it were fresh. That biases the gradient, which is why it soon stops.
    """
    if args.noise_steps > 1 and first_step < min(25_000, args.total_timesteps / 4):
        (seed,) = make_seeds("training", 1, args.seed, first_step, 1)
        with torch.random.fork_rng(devices=[]):  # leaves the other envs' random numbers as they were
            torch.default_generator.manual_seed(seed + t // args.noise_steps)
            actions[3::4] = policy.sample()[3::4]


def exploration_loss(actor: Any, policy: Any, pace: float, args: Args) -> Tensor | float:
    """Keeps a policy from a mistake that no advantage would undo, because no sample would try anything else."""
    if isinstance(policy, Gaussian):  # far past a bound, every sample is clipped to the same action
        low, high = (actor.in_policy_units(bound) for bound in (actor.low, actor.high))
        excess = policy.mean - policy.mean.clamp(low, high)
        return args.bound_coef * excess.square().sum(-1).mean()
    if isinstance(policy, Categorical):  # an option that was poor at first may become the best
        return -args.explore_coef * pace * policy.entropy()
    return 0.0


class Soap(torch.optim.Adam):
    """Adam, with each weight matrix turned into the basis in which its gradient's rows and columns are uncorrelated.

    It gets further on the same data. Adam scales each coordinate alone, so it crawls along a valley between the axes.
    Here the axes follow the valleys (Vyas et al. 2024, arXiv 2409.11321). A side longer than `soap_dim` is not turned.
    """

    def __init__(self, groups: list[dict[str, Any]], learning_rate: float, soap_dim: int) -> None:
        super().__init__(groups, learning_rate, betas=(0.9, 0.99 if soap_dim else 0.999), eps=1e-5, fused=True)
        matrices = [weight for group in self.param_groups for weight in group["params"] if weight.ndim > 1]
        self.sides = {weight: [i for i in (0, 1) if 1 < weight.flatten(1).shape[i] <= soap_dim] for weight in matrices}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Turn the gradient, let Adam take its step in the weight's place, and turn that step back."""
        decays = any(group["weight_decay"] for group in self.param_groups)
        before = {}
        for weight in self.sides:
            if self.sides[weight] and weight.grad is not None:
                bases = self.state[weight].get("bases", {})
                origin = turned(weight, bases).clone() if decays else 0.0  # Adam reads a weight only to decay it
                before[weight] = weight.clone(), weight.grad, origin
                weight.grad = turned(weight.grad, bases)
                weight[:] = origin
        super().step()
        for weight, (start, gradient, origin) in before.items():
            back = {side: basis.T for side, basis in self.state[weight].get("bases", {}).items()}
            weight.copy_(start + turned(weight - origin, back))
            self.follow(self.state[weight], gradient, self.sides[weight])

    def follow(self, state: dict[str, Any], gradient: Tensor, sides: list[int]) -> None:
        """Track each side's covariance. Its eigenvectors become the basis at steps 1, 2, 4, ... 32, 64, 96, ..."""
        covariances, bases = state.setdefault("covariances", {}), state.setdefault("bases", {})
        step = int(state["step"])
        for side in sides:
            rows = gradient.flatten(1).movedim(side, 0)
            covariances[side] = covariance = rows @ rows.T + 0.99 * covariances.get(side, 0)
            if step % 32 == 0 or 32 % step == 0:
                identity = torch.eye(len(rows), device=rows.device)
                scaled = covariance / (covariance.trace() + 1e-30) + 1e-7 * identity
                basis = torch.linalg.eigh(scaled.double()).eigenvectors.float()  # in float32 it may not converge
                change = bases.get(side, identity).T @ basis
                bases[side] = basis
                state["exp_avg"] = turned(state["exp_avg"], {side: change})  # Adam's averages move to the new basis
                state["exp_avg_sq"] = turned(state["exp_avg_sq"], {side: change.square()})


def turned(weight: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """bases[0]^T @ weight @ bases[1], or as much of that as there are bases for. A convolution has a row per filter."""
    matrix = weight.flatten(1)
    for side, basis in bases.items():
        matrix = basis.T @ matrix if side == 0 else matrix @ basis
    return matrix.view_as(weight)


# ====================================================== Networks ======================================================


class Agent(nn.Module):
    """Everything that is learned: the actor, the critic and the normalisers."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.spaces = describe_spaces(env)
        self.norm_obs, self.strict = args.norm_obs, args.check_env
        self.mask_dim = mask_size(env.action_space, args)
        obs_dim = gym.spaces.flatdim(env.observation_space) + self.mask_dim  # a mask travels at an observation's end
        self.actor: GaussianActor | CategoricalActor
        if isinstance(env.action_space, gym.spaces.Box):
            self.actor = GaussianActor(obs_dim, env.action_space, args.hidden_dim, args.init_log_std, args.init_gain)
        else:
            self.actor = CategoricalActor(obs_dim, env.action_space, args.hidden_dim, args.init_gain, args.action_mask)
        self.critic = mlp(obs_dim, args.hidden_dim, 1, 0.0, args.init_gain, layer_norm=args.critic_norm)
        self.return_moments, self.advantage_moments = RunningMoments(), RunningMoments(memory=80_000)
        self.observation_moments = RunningMoments(obs_dim)

    @property
    def device(self) -> torch.device:
        return self.observation_moments.mean.device

    def normalize(self, observations: np.ndarray | Tensor) -> Tensor:
        """From flat observations (..., obs_dim) to the networks' inputs."""
        raw = torch.as_tensor(observations, dtype=torch.float64, device=self.device)
        inputs = self.observation_moments.standardize(raw) if self.norm_obs else raw
        if self.mask_dim:  # a mask stays 0 and 1
            inputs = torch.cat([inputs[..., : -self.mask_dim], raw[..., -self.mask_dim :]], -1)
        return inputs.float()

    def value(self, inputs: Tensor) -> np.ndarray:
        """The critic's values in the env's units. A new critic says 0, which is right in any unit."""
        return float(self.return_moments.std) * self.critic(inputs).squeeze(-1).double().numpy(force=True)

    def forward(self, observations: Tensor) -> Tensor:
        """From raw flat observations to the most likely actions in the env's units. Pure torch, so that it exports."""
        return self.actor.in_env_units(self.actor(self.normalize(observations)).mode())

    @torch.inference_mode()
    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """One observation as the env gives it, to one action as the env takes it."""
        flat = flatten(self.observation_space, observation, self.strict)
        if not np.isfinite(flat).all():  # a discrete policy would still choose an action
            raise RunError(f"NaN or infinite observation: {observation!r:.200}")
        if self.mask_dim:
            flat = np.append(flat, flatten_mask(self.action_space, action_mask))
        elif action_mask is not None:
            raise UsageError("this agent cannot obey a mask, since it was trained without --action-mask")
        policy = self.actor(self.normalize(flat[None]))
        action = self.to_env(policy.mode() if deterministic else policy.sample())
        return action[0, ...] if isinstance(self.action_space, gym.spaces.Box) else action[0]  # a Box takes only arrays

    def to_env(self, actions: Tensor) -> np.ndarray:
        return self.actor.in_env_units(actions).numpy(force=True).astype(self.action_space.dtype)


def mlp(
    inputs: int, hidden_dim: int, outputs: int, last_gain: float, init_gain: float = 2**0.5, layer_norm: bool = False
) -> nn.Sequential:
    """Two ReLU layers. A small `last_gain` starts a policy with almost no preference between actions."""
    return nn.Sequential(
        linear(inputs, hidden_dim, init_gain),
        nn.Sequential(nn.LayerNorm(hidden_dim), nn.ReLU()) if layer_norm else nn.ReLU(),
        linear(hidden_dim, hidden_dim, init_gain),
        nn.Sequential(nn.LayerNorm(hidden_dim), nn.ReLU()) if layer_norm else nn.ReLU(),
        linear(hidden_dim, outputs, last_gain),
    )


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Gaussian(NamedTuple):
    """Independent normals, one for each part of an action. torch's own would check its arguments at every step."""

    mean: Tensor  # (..., act_dim)
    log_std: Tensor  # (act_dim,), or (..., act_dim) if it depends on the state

    def sample(self) -> Tensor:
        noise = torch.randn(self.mean.shape).to(self.mean.device)  # the CPU's generator is the one that is saved
        return self.mean + self.log_std.exp() * noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        distance = ((actions - self.mean) * (-self.log_std).exp()).square().sum(-1)
        return -0.5 * distance - (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        """The mean over states."""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()


class GaussianActor(nn.Module):
    """For Box actions. The network gives the mean. The noise is learned too, and is the same in every state."""

    def __init__(self, obs_dim: int, space: Any, hidden_dim: int, init_log_std: float | None, init_gain: float) -> None:
        super().__init__()
        self.space = space
        self.network = mlp(obs_dim, hidden_dim, space.low.size, last_gain=0.01, init_gain=init_gain)
        if init_log_std is None:  # the variances of an action's parts add up to 1
            init_log_std = -0.5 * math.log(space.low.size)
        self.log_std = nn.Parameter(torch.full((space.low.size,), float(init_log_std)))
        # An action with an infinite or huge bound is not scaled, and 0 stands for its allowed value nearest to 0.
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (low > -1e18) & (high < 1e18)
        nearest = np.clip(0, low, high)
        low, high = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
        self.centre = nn.Buffer(torch.tensor((high + low) / 2))  # saved, since imitation sets a scale of its own
        self.radius = nn.Buffer(torch.tensor((high - low) / 2))
        self.low = nn.Buffer(torch.tensor(space.low), persistent=False)
        self.high = nn.Buffer(torch.tensor(space.high), persistent=False)

    def forward(self, observations: Tensor) -> Gaussian:
        return Gaussian(self.network(observations), self.log_std)

    def in_env_units(self, actions: Tensor) -> Tensor:
        """Stretch [-1, 1] over the env's bounds, and clip. The update needs the action as sampled, not this one."""
        scaled = self.centre + self.radius * actions.reshape(actions.shape[:-1] + self.space.shape)
        return scaled.to(self.low.dtype).clamp(self.low, self.high)

    def in_policy_units(self, action: Tensor) -> Tensor:
        return ((action - self.centre) / self.radius.clamp(min=1e-300)).flatten().float()


class Categorical(NamedTuple):
    """Independent choices, each of one among several options. A Discrete action is a single choice."""

    log_probs: Tensor  # (..., act_dim, options)

    def sample(self) -> Tensor:
        """The Gumbel-max trick: add -log(exponential noise) to each log-probability, and take the largest."""
        noise = torch.empty(self.log_probs.shape).exponential_()  # the CPU's generator is the one that is saved
        return (self.log_probs - noise.log().to(self.log_probs.device)).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.take_along_dim(actions.unsqueeze(-1), -1).sum((-2, -1))

    def entropy(self) -> Tensor:
        """The mean over states."""
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1)).mean()


NEVER = -1e8  # a logit whose probability is exactly 0; with -inf, entropy and KL would be 0 * inf = NaN


def choice_sizes(space: Any) -> list[int]:
    """The number of options in each of the choices that make up a discrete action."""
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return [int(space.n)] if isinstance(space, gym.spaces.Discrete) else space.nvec.flatten().tolist()


class CategoricalActor(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary actions. The network gives one logit per option."""

    def __init__(self, obs_dim: int, space: Any, hidden_dim: int, init_gain: float, masked: bool) -> None:
        super().__init__()
        self.space, self.sizes, self.masked = space, choice_sizes(space), masked
        self.start = nn.Buffer(torch.tensor(getattr(space, "start", 0), dtype=torch.int64), persistent=False)
        self.network = mlp(obs_dim, hidden_dim, sum(self.sizes), last_gain=0.01, init_gain=init_gain)

    def forward(self, observations: Tensor) -> Categorical:
        logits = self.network(observations)
        if self.masked:
            logits = logits.masked_fill(observations[..., -sum(self.sizes) :] == 0, NEVER)
        widest, choices = max(self.sizes), logits.split(self.sizes, -1)
        rows = [nn.functional.pad(row, (0, widest - row.shape[-1]), value=NEVER) for row in choices]
        return Categorical(torch.stack(rows, -2).log_softmax(-1))

    def in_env_units(self, actions: Tensor) -> Tensor:
        """The policy counts options from 0, and a space may start anywhere."""
        return actions.reshape(actions.shape[:-1] + self.space.shape) + self.start


class RunningMoments(nn.Module):
    """Mean and standard deviation of everything seen so far, held in buffers so that they are saved with the agent."""

    def __init__(self, *shape: int, memory: int = 2**62) -> None:
        super().__init__()
        self.memory = memory  # the past counts for at most this many values
        self.count: Tensor = nn.Buffer(torch.tensor(0))
        self.mean: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.std: Tensor = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    def update(self, values: np.ndarray) -> None:
        """Pooled variance = the weighted mean of the two variances + the variance between the two means."""
        self.count = self.count.clamp(max=self.memory) + len(values)
        share = len(values) / int(self.count)
        shift, variance = self.mean.new_tensor(values.mean(0)) - self.mean, self.mean.new_tensor(values.var(0))
        self.mean += share * shift
        pooled = (1 - share) * self.std**2 + share * variance + share * (1 - share) * shift**2
        # A constant must not be divided by 0. The floor is relative to the mean, so that units do not matter.
        self.std = pooled.sqrt().maximum(1e-10 * self.mean.abs() + 1e-30)

    def varies(self) -> Tensor:
        """False for an input that has stayed at that floor. It says nothing, and its rounding must not be magnified."""
        return self.std > 2e-10 * self.mean.abs() + 2e-30

    def standardize(self, values: Tensor) -> Tensor:
        scores = (values - self.mean) / self.std * self.varies()
        return scores.clamp(-10, 10)  # which keeps a rare outlier harmless

    def centre_on_first(self, values: np.ndarray) -> None:
        """Until there are statistics, a rough mean keeps observations far from 0 from saturating the network."""
        if self.count == 0:
            self.mean = self.mean.new_tensor(values.mean(0, dtype=np.float64))


# ==================================================== Environment =====================================================


def make_env(args: Args, **keywords: Any) -> gym.Env:
    """The env that trains and is evaluated. Add your own wrappers here."""
    wrappers = [load_function("--wrappers", name) for name in args.wrappers]  # first, since they may register the env
    env = open_env(args, **keywords)
    for wrapper in wrappers:
        env = wrapper(env)
    env.set_wrapper_attr("strict_observations", args.check_env)  # for wrappers that flatten, as memory_traces does
    if args.fallback_limit and not time_limit(env):
        env = gym.wrappers.TimeLimit(env, args.fallback_limit)  # last, to count the agent's steps
    return env


def open_env(args: Args, **keywords: Any) -> gym.Env:
    """The env as it is registered. A mistake in the command gets a message, and a bug in the env its traceback."""
    with suppress(ImportError):
        import mujoco  # which would repeat, for every copy, that Gymnasium's models use the deprecated `settotalmass`

        mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print("MuJoCo:", text, file=sys.stderr))
    try:
        return gym.make(args.env_id, **env_keywords(args) | keywords)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise
        raise UsageError(f"cannot make {args.env_id}: {error}\nAn env from a module is named module:Id") from None


def time_limit(env: gym.Env) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


def make_envs(args: Args) -> gym.vector.VectorEnv:
    """`num_envs` copies. In every mode, the step after an episode's last one resets that copy."""
    if args.num_samples > 1:
        check_copying(args)

    def make_copy(seed: int) -> gym.Env:
        with seeded(seed):  # for an env that draws something, such as its layout, as it is built
            return TryActions(FlatEnv(make_env(args), args), args.num_samples)

    copies = [partial(make_copy, seed) for seed in make_seeds("training", args.num_envs, args.seed)]
    if args.vectorization == "sync":
        return gym.vector.SyncVectorEnv(copies)
    return companion("vector_envs:make_envs", args, copies)


class FlatEnv(gym.Wrapper):
    """Flat observations with any action mask at their end, and of the info only the --log-info numbers."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args, obs_dim = args, gym.spaces.flatdim(env.observation_space) + mask_size(env.action_space, args)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (obs_dim,), np.float64)

    def observe(self, observation: Any, info: dict, terminated: bool = False, truncated: bool = False) -> np.ndarray:
        strict = self.args.check_env and not terminated  # nothing reads a terminal observation
        flat = flatten(self.env.observation_space, observation, strict)
        if self.args.action_mask:
            flat = np.append(flat, flatten_mask(self.action_space, info.get("action_mask"), terminated or truncated))
        return flat

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # for envs that draw from the global generators instead of from `self.np_random`
            random.seed(seed)
            np.random.seed(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return self.observe(observation, info), logged(info, self.args)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        flat = self.observe(observation, info, terminated, truncated)
        return flat, np.asarray(reward).item(), bool(terminated), bool(truncated), logged(info, self.args)


def flatten(space: gym.Space, observation: Any, strict: bool) -> np.ndarray:
    """`gym.spaces.flatten`, except that a Box's values are not cast to its type, which could round them away."""
    try:
        if isinstance(space, gym.spaces.Box):
            return np.asarray(observation, np.float64).reshape(space.low.size)
        if isinstance(space, gym.spaces.Dict):
            return np.concatenate([flatten(part, observation[key], strict) for key, part in space.items()])
        if isinstance(space, gym.spaces.Tuple):
            return np.concatenate([flatten(*pair, strict) for pair in zip(space, observation, strict=True)])
        if strict and isinstance(space, gym.spaces.Text | gym.spaces.OneOf):
            raise RunError(f"{space} would be read as magnitudes: make it Discrete in a wrapper")
        if strict and np.reshape(observation, space.shape or ()).astype(space.dtype) not in space:
            raise RunError(f"the env observed {observation}, outside {space}: widen that space")
        return np.asarray(gym.spaces.flatten(space, observation), np.float64)
    except (ValueError, TypeError, LookupError):
        raise RunError(f"the env observed {observation!r:.200}, which does not fit its space, {space}") from None


def mask_size(space: gym.Space, args: Args) -> int:
    return sum(choice_sizes(space)) if args.action_mask else 0


def flatten_mask(space: gym.Space, mask: Any, ended: bool = False) -> np.ndarray:
    """One flag per option, choice after choice. Once the episode has ended, nothing need be allowed."""
    sizes = np.array(choice_sizes(space))
    flat = np.zeros(sizes.sum(), bool) if mask is None else np.concatenate(list(mask), axis=None) != 0
    if len(flat) != sizes.sum() or not (ended or np.logical_or.reduceat(flat, sizes.cumsum() - sizes).all()):
        raise RunError(f'info["action_mask"] is {mask}, but needs {sizes.sum()} flags that allow an action')
    return flat


def logged(info: dict, args: Args) -> dict[str, float]:
    return {key: np.asarray(info.get(key), np.float64).item() for key in args.log_info}  # NaN if it is left out


def make_seeds(use: str, count: int, *entropy: int) -> list[int]:
    """Each use has its own range. They are hashed, so that runs with neighbouring seeds share no env stream."""
    low, size = {"training": (0, 2**30), "scoring": (2**30, 2**29), "choosing": (3 * 2**29, 2**29)}[use]
    return (low + np.random.SeedSequence(entropy, spawn_key=[low]).generate_state(count) % size).tolist()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators and use one thread. Afterwards, the caller has them back as they were."""
    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        torch.set_num_threads(1)  # more threads slow networks this small, and change the order of their sums
        yield


# What a copy of the simulator shares with the original, because a step leaves it alone. P is toy text's transitions.
IMMUTABLE = {type(None), bool, int, float, str, np.float32, np.float64, np.int64}
TABLES = {"P", "metadata", "observation_structure", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}


@cache
def is_description(kind: type) -> bool:
    """Cached, since every copy asks."""
    return any(base.__name__ in ("MujocoRenderer", "MjModel", "EnvSpec") or base is gym.Space for base in kind.__mro__)


def swap_in_copies(env: gym.Env, memo: dict[int, Any], spares: dict[tuple, Any], restore: ExitStack) -> None:
    """Give an env, and those that it wraps, copies of their attributes until `restore` closes.

    `copy.deepcopy(env)` would silently give a fresh MuJoCo env, so attributes are copied one by one. `memo` is
    deepcopy's: it keeps two references to one object that way. What is slow to build is kept in `spares`.
    """
    real, state = vars(env), vars(env).copy()
    restore.callback(setattr, env, "__dict__", real)
    env.__dict__, memo[id(env)] = state, env
    memo.setdefault(id(memo), []).append(real)
    for name, value in real.items():
        kind: type = type(value)
        if kind in IMMUTABLE or is_description(kind) or (name in TABLES and kind in (dict, tuple)):
            continue
        if id(value) in memo:
            state[name] = memo[id(value)]
        elif kind is np.ndarray and value.dtype != object:
            state[name] = memo[id(value)] = value.copy()
        elif isinstance(value, gym.Env):
            while type(value) in (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing):
                state[name] = value = vars(value)["env"]  # these two only check, and the real env has passed them
            swap_in_copies(value, memo, spares, restore)
        elif kind is np.random.Generator or kind.__name__ == "MjData":
            key = len(memo), name, id(getattr(value, "model", None))
            if key not in spares:
                spares[key] = copy.deepcopy(value) if kind is np.random.Generator else copy.copy(value)
            state[name] = memo[id(value)] = spare = spares[key]
            if kind is np.random.Generator:
                spare.bit_generator.state = value.bit_generator.state  # all K actions meet the same luck
            else:
                sys.modules["mujoco"].mj_copyData(spare, value.model, value)  # qpos and qvel alone are not exact on Ant
        else:
            state[name] = copy.deepcopy(value, memo)


def try_actions(env: gym.Env, actions: Any, spares: dict[tuple, Any], checking: bool) -> list[np.ndarray]:
    """Step the env on copies of its attributes, and then give it its own back, and the global generators their state.

    The env itself stays the same object, so a callback that is bound to it works on the copies too.
    """
    outcomes, generators = [], (random.getstate(), np.random.get_state())
    for action in actions:
        memo: dict[int, Any] = {}
        with ExitStack() as restore:
            swap_in_copies(env, memo, spares, restore)
            if checking:
                check_callbacks(memo)
            outcomes.append(pack_outcome(*env.step(action.copy())[:3]))
        random.setstate(generators[0])
        np.random.set_state(generators[1])
    return outcomes


def check_callbacks(memo: dict[int, Any]) -> None:
    """A function is never copied, so one that holds a copied part of the env would reach the real part."""
    for function in gc.get_referents(*memo.get(id(memo), ())):  # deepcopy lists there what it has copied
        if isinstance(function, FunctionType | BuiltinMethodType):
            parts = gc.get_referents(function)  # its object, or the tuples that hold its closure and its defaults
            parts += gc.get_referents(*(part for part in parts if isinstance(part, tuple)))
            for held in parts + gc.get_referents(*(part for part in parts if isinstance(part, CellType))):
                if memo.get(id(held), held) is not held:
                    raise RunError(f"{function} holds a part of the env that a try would change: make it a method")


def check_copying(args: Args, steps: int = 100) -> None:
    """Refuse an env unless trying actions on it matches taking them, and leaves it playing like an untouched twin."""

    def history(env: gym.Env, take: Callable[[np.ndarray], Any]) -> np.ndarray:
        outcomes, observation = [], env.reset(seed=0)[0]
        for _ in range(steps):
            pair = agent.to_env(agent.actor(agent.normalize(np.array([observation] * 2))).sample())
            observation, reward, terminated, truncated, _ = env.step(take(pair))
            outcomes.append(pack_outcome(observation, reward, terminated))
            if terminated or truncated:
                observation = env.reset()[0]
        return np.array(outcomes)

    with seeded(0), make_env(args) as twin:
        agent = Agent(twin, args).eval()
        with seeded(0):
            expected = history(FlatEnv(twin, args), lambda pair: pair[0])
    with seeded(0), closing(TryActions(FlatEnv(make_env(args), args), 2, check_every=1)) as trier:
        try:
            if not np.array_equal(history(trier, lambda pair: pair), expected, equal_nan=True):
                raise RunError("it strayed from a twin with the same seed")
        except Exception as error:
            raise UsageError(f"{args.env_id} cannot be copied to try actions on: {error}") from None


# ===================================================== Evaluation =====================================================

MAX_EPISODE_STEPS = 200_000  # an episode with no time limit that lasts this long is taken for endless


def play(agent: Agent, env: gym.Env, seed: int, args: Args, watch: Callable = lambda: None) -> dict[str, float]:
    """One episode, in which nothing is learned. `watch` is called after each step."""
    total, length, terminated, truncated = 0.0, 0, False, False
    with seeded(seed):
        observation, info = env.reset(seed=seed)  # an agent with state of its own should forget it here
        while not (terminated or truncated):
            if length == MAX_EPISODE_STEPS and not time_limit(env):
                raise RunError(f"an episode has not ended in {length:,} steps. If none does, add --fallback-limit 1000")
            mask = info.get("action_mask") if args.action_mask else None
            action = agent.act(observation, args.eval_deterministic, mask)
            observation, reward, terminated, truncated, info = env.step(action)
            total, length = total + np.asarray(reward).item(), length + 1
            watch()
    check_finite(length, evaluation_reward=total)
    return {"episodic_return": total, "episodic_length": length, "terminated": bool(terminated)} | logged(info, args)


def evaluate(agent: Agent, args: Args, use: str = "scoring") -> list[dict[str, float]]:
    """`eval_episodes` episodes, from starts that training never saw. A copy plays, with Dropout and its like off."""
    agent = copy.deepcopy(agent).eval()
    with seeded(args.seed), closing(make_env(args)) as env:
        return [play(agent, env, seed, args) for seed in make_seeds(use, args.eval_episodes, args.seed)]


def means(episodes: list[dict[str, float]], amounts: set[str]) -> dict[str, float]:
    """A missing flag counts as 0. A key that has shown any other number joins `amounts`, and counts only if given."""
    result = {}
    for key in episodes[0] if episodes else ():
        given = [episode[key] for episode in episodes if math.isfinite(episode[key])]
        if set(given) - {0, 1}:
            amounts.add(key)
        if count := len(given if key in amounts else episodes):
            result[key] = math.fsum(given) / count
    return result


class Summary(dict[str, float]):
    """What `train` returns: the entries of summary.json, and the run's folder as `run_dir`."""

    run_dir: Path


def report(episodes: list[dict[str, float]], args: Args, folder: Path, amounts: set[str]) -> Summary:
    """Print an evaluation, and add it to evaluations.jsonl."""
    returns, mean = [episode["episodic_return"] for episode in episodes], means(episodes, amounts)
    spread = 0.0 if math.isclose(min(returns), max(returns)) else float(np.std(returns))
    summary = Summary({f"eval_{key.removeprefix('episodic_')}_mean": value for key, value in mean.items()})
    summary["eval_return_std"], summary.run_dir = spread, folder
    endings = f"{mean['terminated']:.0%} terminated, {1 - mean['terminated']:.0%} cut by a time limit"
    say(f"Evaluation: mean length {digits(mean['episodic_length'])} steps, {endings}")
    for key in args.log_info:
        is_given = any(math.isfinite(episode[key]) for episode in episodes)
        say(f"Evaluation: mean {key} {digits(mean[key])}" if is_given else f"Evaluation: no episode ended with {key}")
    say(f"Evaluation: mean return {digits(mean['episodic_return'])} ± {digits(spread)} over {len(returns)} episodes")
    with suppress(OSError), open(folder / "evaluations.jsonl", "a") as file:  # the folder may be read-only
        print(json.dumps({"settings": plain_settings(args), **summary, "returns": returns}), file=file)
    return summary


def show(agent: Agent, args: Args, folder: Path) -> Path | None:
    """--render, and --capture-video's file. The run's result stands even if they fail."""
    (seed,) = make_seeds("scoring", 1, args.seed)
    try:
        video = film(agent, args, seed, folder / "video.gif") if args.capture_video else None
        if args.render:
            with make_env(args, render_mode="human") as env:
                play(agent, env, seed, args)
        return video
    except Exception as error:
        print(f"Could not render: {error!r}. With no screen, MuJoCo needs MUJOCO_GL=egl or osmesa", file=sys.stderr)
        return None


def film(agent: Agent, args: Args, seed: int, path: Path) -> Path:
    with make_env(args, render_mode="rgb_array") as env:
        view = getattr(env.unwrapped, "mujoco_renderer", None)
        if view and view.camera_id == -1:  # the default camera stands still, and a walker soon leaves it
            with suppress(KeyError):
                view.camera_id = view.model.camera("track").id
        fps = env.metadata.get("render_fps", 30)
        frames, steps, stride = [], itertools.count(), max(1, round(fps / 25))

        def shoot() -> None:
            if next(steps) % stride == 0:
                frames.append(Image.fromarray(np.asarray(env.render())).reduce(2))

        play(agent, env, seed, args, shoot)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=1000 * stride / fps, loop=0)
    return path


def evaluate_saved(args: Args) -> Summary:
    agent, folder = make_agent(args).eval(), saved_path(args.evaluate).parent
    summary = report(evaluate(agent, args), args, folder, set())
    show(agent, args, folder)
    return summary


def review(returns: list[float], score: float, score_error: float) -> str:
    """The return over the first and the last tenth of training, and any cause for doubt."""
    if len(returns) < 4:
        return "Training: too few episodes ended to show a trend"
    size = max(2, len(returns) // 10)
    stretches = np.convolve(returns, np.ones(size) / size, "valid")  # the means of `size` neighbours
    start, best, end = stretches[0], stretches.max(), stretches[-1]
    error = np.std(np.diff(returns[len(returns) // 2 :])) / math.sqrt(size)  # of a difference between two stretches
    margin = min(abs(best), np.ptp(stretches)) / 4  # a smaller gap does not matter, however sure it is
    text = f"Training: return {digits(start)} at the start, {digits(end)} at the end"
    if best - end > max(margin, 4 * error):
        return f"{text}\nThe return has fallen from {digits(best)}: lower --learning-rate, or use --eval-every"
    if end - score > max(margin, 3 * math.hypot(error, score_error)):
        return f"{text}\nThe evaluation is far below the return in training: compare with --no-eval-deterministic"
    if end - start <= 2 * error:
        return f"{text}\nThe return has not risen beyond its noise: if it is poor, shape the reward or train longer"
    return text


# =================================================== The run folder ===================================================

FORMAT_VERSION = 5
CHECKPOINT_SECONDS = 5
PROGRESS = "global_step", "train_seconds", "first_step", "rise", "wandb_id"  # what is saved of a Run


class Run(ExitStack):
    """The run folder, the progress bar and wandb. However a run stops, it resumes from its last checkpoint."""

    def __init__(self, args: Args, callback: Callable | None, **parts: Any) -> None:
        super().__init__()
        self.args, self.on_row, self.parts, self.agent = args, callback, parts, parts["agent"]
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id[:80]}__{args.exp_name[:30]}__{args.seed}")
        new_folder = f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.folder = saved_path(args.resume).parent if args.resume else Path(args.run_dir or new_folder).expanduser()
        self.global_step, self.train_seconds, self.saved_at, self.best_return = 0, 0.0, -math.inf, -math.inf
        self.first_step, self.rise = 0, 0.0 if args.init_from else 1.0  # see `pace`
        self.ended_early, self.wandb_id, self.config = False, None, config_of(args)
        self.amounts: set[str] = set()  # see `means`
        self.wandb: Any = None

    def __enter__(self) -> "Run":
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.lock()
            if self.args.resume:
                self.restore()
            elif any((self.folder / name).exists() for name in ("checkpoint.pt", "config.json", "metrics.jsonl")):
                raise UsageError(f"--run-dir {self.folder} already holds a run: --resume it, or choose another folder")
            if self.args.track:
                self.open_wandb()
            on_failure.pop_all()
        say(f"Run folder: {self.folder}")
        self.push(self.say_how_to_resume)
        bar = tqdm(initial=self.global_step, total=self.args.total_timesteps, unit="step", disable=None)
        self.bar, self.started = self.enter_context(bar), time.monotonic() - self.train_seconds
        return self

    def lock(self) -> None:
        """The system drops this lock when the process ends, however it ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False))
        except filelock.Timeout:
            raise UsageError(f"{self.folder} is in use by another process: wait for it, or stop it") from None
        except OSError as error:  # some file systems have no locks
            print(f"{self.folder} cannot be locked ({error}), so start no second run in it", file=sys.stderr)

    def restore(self) -> None:
        saved = read_checkpoint(self.folder)
        total, planned, taken = self.args.total_timesteps, saved["settings"]["total_timesteps"], saved["global_step"]
        require(total >= min(planned, taken), f"--total-timesteps {total} conflicts with the {taken} steps so far")
        lost = {name for name in saved if isinstance(saved[name], dict)} - {"settings", *self.parts}
        require(not lost, f"resuming here would lose the run's {', '.join(lost)}: use the program that began it")
        for name in self.parts.keys() & saved.keys():
            self.parts[name].load_state_dict(self.parts[name].state_dict() | saved[name])  # it may have gained entries
        vars(self).update({name: saved[name] for name in PROGRESS})
        if self.args.eval_every and (self.folder / "best.pt").exists():  # scored anew, as the flags may have changed
            best = make_agent(replace(self.args, evaluate=str(self.folder / "best.pt")))
            self.best_return = means(evaluate(best, self.args, "choosing"), self.amounts)["episodic_return"]
        torch.set_rng_state(saved["random_state"])  # the envs' seeds follow from the run's seed and step
        kept = [row for row in self.read_rows() if row["global_step"] <= taken]  # later ones will come again
        self.write("metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in kept))
        if not self.is_over():
            if total > planned:
                self.first_step, self.rise = taken, 0.0
            if total > planned or (self.folder / "summary.json").exists():
                self.save(f"finished-{taken}.pt")
            self.save()  # with any new length, which a stop in the first seconds would lose
            (self.folder / "summary.json").unlink(missing_ok=True)

    def open_wandb(self) -> None:
        import wandb

        entity, project, name = self.args.wandb_entity, self.args.wandb_project_name, self.folder.name
        with refusing("--track cannot start wandb. WANDB_MODE=offline logs locally", wandb.Error):
            self.wandb = wandb.init(entity, project, name=name, id=self.wandb_id, resume="allow", reinit="create_new")
        self.wandb_id = self.wandb.id
        self.wandb.config.update(self.config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")
        self.push(self.close_wandb)

    def close_wandb(self, _: Any, error: BaseException | None, __: Any) -> None:
        status = getattr(error, "code", int(error is not None))
        try:
            if status == 143:  # SIGTERM
                self.wandb.mark_preempting()
            self.wandb.finish(status)
        except Exception:  # a signal to the whole job has stopped wandb's own process too
            with suppress(Exception):
                sys.modules["wandb"].teardown()  # or it would fail again at exit, with a traceback

    def say_how_to_resume(self, _: Any, error: BaseException | None, __: Any) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit) and (self.folder / "checkpoint.pt").exists():
            command = f"train(Args(resume={str(self.folder)!r}))"  # in a notebook, where there is no file
            if "__file__" in globals():
                command = shlex.join([sys.executable, __file__, "--resume", str(self.folder)])
                command += " --cuda" if self.args.cuda else ""
            say(f"Learning curve: {self.draw_curve()}\nStopped. Continue from the last checkpoint with:\n{command}")

    def read_rows(self) -> Iterator[dict[str, float]]:
        path = self.folder / "metrics.jsonl"
        for line in path.read_text("utf-8-sig").splitlines() if path.exists() else ():
            with suppress(ValueError):  # a killed run may have left half a row
                yield json.loads(line)

    def write(self, name: str, content: str | dict[str, Any]) -> None:
        """Text or a checkpoint. Write, then rename, so that a crash or a full disk leaves the old file whole."""
        with open(self.folder / f"{name}.tmp", "wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                torch.save(tree_map_only(Tensor, Tensor.cpu, content), file)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(self.folder / name)

    def save(self, name: str = "checkpoint.pt") -> None:
        if not all(tensor.isfinite().all() for tensor in self.agent.state_dict().values()):
            raise RunError(f"NaN or infinite weight at step {self.global_step}")
        state = {"format_version": FORMAT_VERSION, "script": SCRIPT, "settings": plain_settings(self.args)}
        state |= {"spaces": self.agent.spaces, "answers": answers(self.agent), "random_state": torch.get_rng_state()}
        state |= {key: getattr(self, key) for key in PROGRESS}
        state |= {key: part.state_dict() for key, part in self.parts.items()}
        self.write(name, state)
        self.write("config.json", json.dumps(self.config, indent=2))
        self.saved_at = self.train_seconds

    def is_over(self) -> bool:
        return self.ended_early or self.global_step >= self.args.total_timesteps

    def pace(self) -> float:
        """Falls from 1 to 0 over the run, or over its extension. It scales the learning rate and the exploration.

        Full steps would undo a trained agent, so its pace is also held under `rise`, which grows as it plays.
        """
        left = 1 - (self.global_step - self.first_step) / (self.args.total_timesteps - self.first_step)
        return min(left, 0.01 + self.rise)

    def record(self, steps: int, episodes: list[dict[str, float]], metrics: dict[str, Any]) -> None:
        """Close an iteration: log it, and evaluate or save if it is time to."""
        self.global_step += steps
        self.rise += len(episodes) / 200 + steps / 20_000
        if self.rise < 1:  # the first surprises of a changed task would make all later advantages look small
            self.agent.advantage_moments.count.zero_()
        self.train_seconds = time.monotonic() - self.started
        row = {"global_step": self.global_step, "charts/SPS": self.global_step / self.train_seconds}
        row["charts/learning_rate"] = self.parts["optimizer"].param_groups[0]["lr"]
        row |= {f"charts/{key}": mean for key, mean in means(episodes, self.amounts).items()}
        row = {name: value.item() if hasattr(value, "item") else value for name, value in (row | metrics).items()}
        check_finite(self.global_step, **row)
        if self.saved_at < 0:  # before the first row, so that a folder with anything in it can be resumed
            self.save()
        every = self.args.eval_every
        evaluates = every and (self.is_over() or self.global_step // every > (self.global_step - steps) // every)
        try:
            row |= self.keep_if_best() if evaluates else {}
        finally:  # an evaluation that fails or is stopped costs no training
            with open(self.folder / "metrics.jsonl", "a") as file:
                print(json.dumps(row), file=file)
            if evaluates or self.train_seconds - self.saved_at > CHECKPOINT_SECONDS:
                self.save()
        if self.wandb:
            self.wandb.log(row)
        if episodes:
            self.bar.set_description_str(f"return {digits(row['charts/episodic_return'])}", refresh=False)
        self.bar.update(min(self.global_step, self.bar.total) - self.bar.n)
        answer = self.on_row(row) if self.on_row else None
        self.ended_early = answer is not None and not answer

    def keep_if_best(self) -> dict[str, float]:
        """On episodes of their own: those of the final score would flatter an agent that was chosen on them."""
        scores = means(evaluate(self.agent, self.args, "choosing"), self.amounts)
        if scores["episodic_return"] >= self.best_return:
            self.best_return = scores["episodic_return"]
            self.save("best.pt")
        self.started = time.monotonic() - self.train_seconds  # this was not training time
        return {f"eval/{key}": mean for key, mean in scores.items()}

    def finish(self) -> Summary:
        self.save()
        self.bar.close()
        if self.ended_early and self.args.eval_every:
            self.keep_if_best()
        say(f"Learning curve: {self.draw_curve()}")
        episodes = evaluate(self.agent, self.args)
        scores = np.array([episode["episodic_return"] for episode in episodes])
        returns = [row["charts/episodic_return"] for row in self.read_rows() if "charts/episodic_return" in row]
        say(review(returns, scores.mean(), scores.std() / math.sqrt(len(scores))))
        if self.first_step or self.args.init_from:
            with suppress(UsageError, RunError):  # that agent may have been deleted since, or never end an episode here
                self.compare_with_start(scores)
        summary = report(episodes, self.args, self.folder, self.amounts)
        summary |= {"global_step": self.global_step, "train_seconds": self.train_seconds}
        self.write("summary.json", json.dumps(summary, indent=2))
        video = show(self.agent.eval(), self.args, self.folder)
        if self.wandb:
            row = {f"eval/{key}": summary.get(f"eval_{key}_mean") for key in self.args.log_info}
            row |= {"video": sys.modules["wandb"].Video(str(video), format="gif")} if video else {}
            self.wandb.log(row | {"global_step": self.global_step, "eval/episodic_return": summary["eval_return_mean"]})
        return summary

    def compare_with_start(self, scores: np.ndarray) -> None:
        """Score the trained agent that this run started from on the same episodes. Name it if it is clearly better."""
        start = self.folder / f"finished-{self.first_step}.pt" if self.first_step else self.args.init_from
        agent = make_agent(replace(self.args, init_from=str(start), resume=None))
        before = np.array([episode["episodic_return"] for episode in evaluate(agent, self.args)])
        mean, error = before.mean(), math.hypot(before.std(), scores.std()) / math.sqrt(len(scores))
        if mean - scores.mean() > 2 * error + 1e-6 * abs(mean):
            say(f"The run has ended below its start. The better agent, which scores {digits(mean)}, is {start}")

    def draw_curve(self) -> Path:
        """The episodes' return, length and --log-info values. If too few have ended, the reward per step."""
        from matplotlib.figure import Figure

        rows = list(self.read_rows())
        has_returns = sum("charts/episodic_return" in row for row in rows) >= min(5, len(rows))
        keys = ["episodic_return" if has_returns else "reward_per_step", "episodic_length", *self.args.log_info]
        figure = Figure((8, 2.25 * len(keys)), dpi=200, layout="constrained")
        for axes, key in zip(figure.subplots(len(keys), sharex=True), keys, strict=True):
            points = [(row["global_step"], row[f"charts/{key}"]) for row in rows if f"charts/{key}" in row]
            if points:  # averaged into 100 at most, since each row may hold a single episode
                steps, values = np.transpose([part.mean(0) for part in np.array_split(points, min(100, len(points)))])
                axes.plot(steps, values, marker=".")
                if values.min() < -10 * np.median(abs(values)) < 0:  # a very poor start would flatten the rest
                    axes.set_yscale("symlog", linthresh=np.median(abs(values)))
                    axes.yaxis.set_major_formatter("{x:,g}")
            axes.set_ylabel(key.replace("_", " "), parse_math=False)
        figure.supxlabel(f"steps of {self.args.exp_name} on {self.args.env_id}", parse_math=False)
        figure.savefig(self.folder / "curve.png")
        return self.folder / "curve.png"


# ===================================================== Saved runs =====================================================


def saved_path(source: Any) -> Path:
    """A run's folder stands for its checkpoint."""
    path = Path(source).expanduser()
    return path / "checkpoint.pt" if path.is_dir() else path


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """From a run folder or one of its .pt files, in today's format."""
    path = saved_path(source)
    with refusing(f"{path} is missing, cut short or damaged", Exception), zipfile.ZipFile(path) as archive:
        require(not archive.testzip(), "a checksum is wrong")  # torch.load would not notice
        saved = torch.load(path, "cpu", weights_only=True)
    return upgraded(saved)


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    return saved if saved.get("format_version") == FORMAT_VERSION else companion("old_runs:upgraded", saved)


def config_of(args: Args) -> dict[str, Any]:
    """For config.json and wandb. By the checksum, a report keeps an edited script's runs apart from the original's."""
    packages = "torch", "gymnasium", "numpy", "mujoco"
    versions = {name: str(sys.modules[name].__version__) for name in packages if sys.modules.get(name)}
    if "__file__" in globals():
        versions |= {"file": __file__, "checksum": f"{zlib.crc32(Path(__file__).read_bytes()):08x}"}
    return plain_settings(args) | {"script": SCRIPT, "versions": versions | {"format": FORMAT_VERSION}}


def load_args(source: str | Path) -> Args:
    """The settings of a run's folder, config.json or .pt file, ready to train the same run again in a new folder."""
    if str(source).endswith(".json"):
        config = json.loads(saved_path(source).read_bytes())
        script, version = config.pop("script"), config.pop("versions", {}).get("format", 0)
        saved = upgraded({"format_version": version, "script": script, "settings": config})
    else:
        saved = read_checkpoint(source)
    is_ours = saved["script"] == SCRIPT and saved["settings"].keys() <= vars(Args()).keys()
    require(is_ours, f"{source} was written by {saved['script']}.py or an edited copy: open it with that file")
    return Args(**vars(Args()) | saved["settings"] | {"run_dir": None, "resume": None, "cuda": False})


def load_agent(source: str | Path, **given: Any) -> Agent:
    """The trained agent of a run folder or of a .pt file in it. Call `agent.act(observation)` to use it."""
    with seeded(0):
        return make_agent(settled(Args(evaluate=str(source), **given))).eval()


def make_agent(args: Args) -> Agent:
    """A new agent, or the saved one that --evaluate, --resume or --init-from names."""
    with make_env(args) as env:
        first = torch.tensor(check_env(env, args))
        agent = Agent(env, args)
    if source := args.evaluate or args.resume:
        load_weights(agent, env, read_checkpoint(source), strict=True)
    elif args.init_from:
        load_weights(agent, env, read_checkpoint(args.init_from), strict=False)  # it may add a critic, or drop one
        for name, count in agent.named_buffers():
            if name in ("return_moments.count", "advantage_moments.count"):
                count.zero_()  # the new task's rewards may have another size
        moments = agent.observation_moments
        moved = ~moments.varies() & (moments.mean != first)  # a constant's new value must not pass for variation
        moments.mean[moved], moments.std[moved] = first[moved], 1e-30
    return agent.to("cuda" if args.cuda else "cpu")


def load_weights(agent: Agent, env: gym.Env, saved: dict[str, Any], strict: bool) -> None:
    """Refuses an agent that would not act as it was trained to."""
    saved = saved if "spaces" in saved else companion("old_runs:fitted", saved, agent, env)
    for own, here in zip(saved["spaces"], agent.spaces, strict=True):
        require(own == here, f"the saved agent does not fit this env's spaces: its own {own}, and this one {here}")
    with refusing("the saved agent does not fit this env's spaces, or this file's networks", RuntimeError):
        agent.load_state_dict(saved["agent"], strict)
    for then, now in zip(saved["answers"], answers(agent), strict=False):  # the earliest formats have none
        agrees = then.shape == now.shape and (then - now).norm() <= 0.01 * then.norm() + 1e-3
        require(agrees, "that agent has another network or policy: open it with the file that trained it")


def describe_spaces(env: gym.Env) -> list[str]:
    """An agent's output is a share of the actions' range. A wrapper may have flattened actions that have names."""
    named = isinstance(env.unwrapped.action_space, gym.spaces.Dict | gym.spaces.Tuple)
    parts = f", made of {describe(env.unwrapped.action_space)}" if named else ""
    return [f"observes {describe(env.observation_space)}", f"takes {describe(env.action_space, True)}{parts}"]


def describe(space: Any, with_bounds: bool = False) -> str:
    """What gives a space's numbers their meaning. Of the bounds of observations, only a picture's brightest does."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return "{" + ", ".join(f"{key}: {describe(part)}" for key, part in parts) + "}"
    names = ("shape", "n", "nvec", "start", "low", "high") if with_bounds else ("shape", "n", "nvec", "start")
    facts = {name: np.array(getattr(space, name)).tolist() for name in names if np.size(getattr(space, name, ()))}
    is_wide = isinstance(space, gym.spaces.Box) and sum(side >= 5 for side in space.shape) >= 2
    if is_wide and space.low.min() == 0 and space.high.max() in (1, 255):
        facts["brightest"] = int(space.high.max())
    return f"{type(space).__name__}({', '.join(f'{name}={value}' for name, value in facts.items())})"


@torch.no_grad()
def answers(agent: Agent) -> list[Tensor]:
    """The policy's outputs for some made-up observations. A file with other layers or another policy gives others."""
    moments = agent.observation_moments
    observations = moments.mean + moments.std * torch.arange(8 * len(moments.mean)).sin().view(8, -1).to(agent.device)
    with seeded(0):
        policy = agent.eval().actor(agent.normalize(observations))
        outputs = policy.mode(), policy.log_prob(policy.mode()), agent(observations)
    agent.train()
    return [output for output in outputs if output.is_floating_point()]  # rounding could tip a discrete choice


# ============================================ Checks and the command line =============================================

OWN_NAMES = {"return", "length", "episodic_return", "episodic_length", "terminated"}  # no key of --log-info may be one
OWN_NAMES |= {"SPS", "learning_rate", "reward_per_step", "tied_groups", "simulator_steps"}
POSITIVE = """total_timesteps num_envs eval_episodes fallback_limit max_memory_gb update_epochs num_minibatches
    learning_rate hidden_dim init_gain noise_steps num_steps clip_coef max_grad_norm target_kl window num_samples"""
NOT_NEGATIVE = "eval_every ent_coef vf_coef steer_kl soap_dim bound_coef explore_coef"
RANGES = {"gamma": (0, 1), "gae_lambda": (0, 1), "init_log_std": (-10, 10), "seed": (0, 2**32 - 1)}


class UsageError(ValueError):
    """The command cannot work as given. Raised before anything is written; exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on. Its last checkpoint stands; exit status 1."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UsageError(otherwise)


@contextmanager
def refusing(problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Where these errors come from a mistake in the command, they get a message in place of a traceback."""
    try:
        yield
    except errors as error:
        raise UsageError(f"{problem}: {error}") from None


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """Every setting: as given, or else as in a saved run, or else its default."""
    if os.getcwd() not in sys.path:  # where a user's own modules are
        sys.path.append(os.getcwd())
    defaults = {x.name: x.default_factory() if callable(x.default_factory) else x.default for x in fields(Args)}
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"Args has no setting {', '.join(unknown)}")
    saved = inherited(given)[0] if len(given) < len(defaults) else {}  # a whole set must outlive any run that it names
    settings = defaults | saved | given
    for name, value in settings.items():
        kind: Any = type(defaults[name])
        if issubclass(kind, tuple | Path):  # JSON has neither, and a program may give a single item
            settings[name] = (value,) if kind is tuple and (isinstance(value, str) or callable(value)) else kind(value)
    return settings


def inherited(given: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The settings that --resume, --evaluate or --init-from brings, and the names of those that must not change."""
    free = {"cuda", "fallback_limit", "eval_episodes", "eval_deterministic", "log_info", "capture_video", "render"}
    if given.get("resume"):
        saved = vars(load_args(given["resume"]))
        free |= {"resume", "run_dir", "total_timesteps", "eval_every", "max_memory_gb"}
        return saved, saved.keys() - free - {"track", "wandb_project_name", "wandb_entity"}
    if given.get("evaluate"):
        saved = vars(load_args(given["evaluate"])) | {"capture_video": False, "render": False}
        free |= {"evaluate", "run_dir", "env_id", "env_kwargs", "wrappers", "check_env", "seed"}
        return saved, saved.keys() - free
    if given.get("init_from"):
        saved = read_checkpoint(given["init_from"])["settings"]
        fixed = saved.keys() & {"hidden_dim", "init_log_std", "norm_obs", "action_mask", "critic_norm"}
        of_task = saved.keys() & {"env_id", "env_kwargs", "wrappers", "fallback_limit", "gamma"}
        return {name: saved[name] for name in fixed | of_task}, fixed
    return {}, set()


def env_keywords(args: Args) -> dict[str, Any]:
    """--env-kwargs is JSON, or a Python dict, which can hold tuples."""
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, TypeError, SyntaxError), np.printoptions(legacy="1.25"):  # as plain numbers
            return {**parse(str(args.env_kwargs))}
    raise UsageError(f'--env-kwargs must be a JSON object like {{"g": 9.8}}, or plain literals, not {args.env_kwargs}')


def plain_settings(args: Args) -> dict[str, Any]:
    """As they are saved: in JSON's types, with each wrapper as its name."""

    def plain(value: Any) -> Any:
        if callable(value):
            return f"{value.__module__}:{getattr(value, '__name__', type(value).__name__)}"
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(vars(args), default=plain))


def settled(args: Args) -> Args:
    """A checked copy, with each setting in the form in which it is saved."""
    check_args(args)
    args = replace(args, total_timesteps=math.ceil(args.total_timesteps))  # a float only so that 1e6 parses
    saved, fixed = inherited(vars(args))
    before, keywords = replace(args, **saved), env_keywords(args)
    if keywords and args.evaluate and args.env_id == before.env_id:
        keywords = env_keywords(before) | keywords
    text = json.dumps(keywords, default=str)
    args.env_kwargs = text if json.loads(text) == keywords else repr(keywords)  # JSON has no tuples
    ours, theirs = (plain_settings(each) | {"env_kwargs": env_keywords(each)} for each in (args, before))
    for name in sorted(fixed):
        conflict = f"{flag(name)} {ours[name]} conflicts with the saved run, which has {theirs[name]}"
        require(ours[name] == theirs[name], conflict)
    source = args.resume or args.evaluate
    if source and args.run_dir and Path(args.run_dir).expanduser().resolve() != saved_path(source).parent.resolve():
        raise UsageError("--resume and --evaluate write to the run's own folder: leave out --run-dir")
    if args.resume and saved_path(args.resume).name != "checkpoint.pt":
        raise UsageError(f"--resume goes on from a run's checkpoint.pt: for {args.resume}, use --init-from")
    return args


def check_args(args: Args) -> None:
    for name in *POSITIVE.split(), *NOT_NEGATIVE.split(), *RANGES:
        low, high = RANGES.get(name, (0, math.inf))
        if (value := getattr(args, name)) is not None:
            problem = f"{flag(name)} is {value}, but must be"
            require(value > 0 or name not in POSITIVE.split(), f"{problem} above 0")
            require(low <= value <= high and value < math.inf, f"{problem} a finite number from {low} to {high}")
    require("" not in (args.run_dir, args.resume, args.evaluate, args.init_from), "a path is empty")
    require(not args.cuda or torch.cuda.is_available(), "--cuda was given, but torch finds no CUDA device")
    for key in args.log_info:
        require(key not in OWN_NAMES, f"--log-info {key} would replace a metric of that name: rename it in a wrapper")
    if args.reward_scaling not in ("tanh", "none") and not args.evaluate:
        load_function("--reward-scaling, which may also be tanh or none,", args.reward_scaling)
    if args.vectorization not in ("sync", "async"):
        raise UsageError("a batched env cannot be copied to try actions on: use --vectorization sync")


def check_env(env: gym.Env, args: Args) -> np.ndarray:
    """Refuses an env that cannot be read, acted in or held in memory. Returns a first flat observation."""
    space: Any = env.action_space
    is_box = isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating)
    is_discrete = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary)
    require(is_box or is_discrete, f"cannot act in {space}: try --wrappers mixed_actions:Flat")
    require(is_discrete or not args.action_mask, f"--action-mask needs discrete actions, not {space}")
    if args.check_env and (env.has_wrapper_attr("obs_rms") or env.has_wrapper_attr("return_rms")):
        raise UsageError("drop NormalizeObservation and NormalizeReward: their statistics would not be saved")
    if args.evaluate:  # opening a saved agent must not move a real machine
        return np.zeros(0)
    unreadable = f"cannot read {env.observation_space}, but --wrappers can change it"
    with refusing(unreadable, NotImplementedError, ValueError):
        wrapped = FlatEnv(env, args)
    with refusing(unreadable, RunError):  # a bug in the env's own reset keeps its traceback
        first = wrapped.reset(seed=args.seed % 2**30)[0]
    sizes = [1] * space.low.size if is_box else choice_sizes(space)
    weight_bytes = 96 * args.hidden_dim * (len(first) + args.hidden_dim + sum(sizes))  # over all copies of a number
    step_bytes = 48 * len(first) + 20 * args.hidden_dim + 30 * len(sizes) * max(sizes)  # padded to the widest choice
    gigabytes = (weight_bytes + step_bytes * args.window * args.num_steps * args.num_envs * args.num_samples) / 1e9
    problem = f"this run may need {gigabytes:.3g} GB, over the limit of {args.max_memory_gb:g} GB"
    advice = "lower --num-envs or --num-steps, or raise --max-memory-gb. For images, use ppo_pixels.py"
    require(gigabytes <= args.max_memory_gb, f"{problem}: {advice}")
    return first


def check_finite(step: int, /, **values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise RunError(f"NaN or infinite {name} at step {step}")


def load_function(option: str, name: Any) -> Callable:
    with refusing(f"{option} cannot load {name} as module:function", ImportError, AttributeError, ValueError):
        function = name if callable(name) else pkgutil.resolve_name(name)
        require(callable(function) and function is not partial, "not a function. Give a run's lambda or partial again")
    return function


def companion(name: str, *arguments: Any) -> Any:
    """Call a function of vector_envs.py or old_runs.py, which gets this script as its first argument."""
    with refusing(f"this command needs {name.split(':')[0]}.py from single-file-rl beside the script", ImportError):
        function = pkgutil.resolve_name(name)
    return function(sys.modules[__name__], *arguments)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def digits(number: float) -> str:
    """At least one decimal and three significant digits, and no exponent."""
    decimals = 2 - math.floor(math.log10(abs(number))) if number else 1
    return f"{number:.{max(1, decimals)}f}"


def say(text: str) -> None:
    try:
        with tqdm.external_write_mode():  # above the progress bar
            print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has had enough, which is no reason to stop the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def parse_args(argv: list[str]) -> Args:
    """tyro, twice, since a flag may bring other defaults. A switch may also take True or False, as sweeps give it."""
    line = "\0".join(argv)  # no word can hold this character
    for name in (each.name for each in fields(Args) if isinstance(each.default, bool)):
        spelling = "(?i)--" + name.replace("_", "[-_]") + "[=\0]"
        line = re.sub(spelling + "true", flag(name), line)
        line = re.sub(spelling + "false", flag(f"no_{name}"), line)
    words = line.split("\0") if argv else []
    typed = vars(tyro.cli(Args, args=words))
    defaults = Args(**{name: typed[name] for name in ("paper", "resume", "evaluate", "init_from") if typed.get(name)})
    return tyro.cli(Args, args=words, default=defaults)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # which leaves through the `with` blocks, as Ctrl-C does
    try:
        train(parse_args(sys.argv[1:]))
    except (UsageError, RunError, gym.error.Error) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RunError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook cell, it only defines things
    main()
