"""GRPO (Group Relative Policy Optimization), in one file.

    python grpo_cartpole.py --n-groups 3
    python grpo_cartpole.py --paper

There is no critic: episodes are judged against each other. Each iteration:
  1. Play `num_envs` whole episodes side by side. Those of a *group* share a start, as completions share a prompt.
  2. Give every step an advantage, by comparing its episode with the others.
  3. For a few epochs, make the better actions likelier, within a clip range.

Paper: Shao et al. 2024 (DeepSeekMath), arXiv 2402.03300. A step is its token, and an episode its output. --paper gives
its `--advantage zscore` and its loss, and turns off the lines marked "addition", which call the Additions section.
THE DEFAULT, `--advantage rank`, IS NOT THE PAPER'S, but it learns control tasks far sooner. It compares a step with
other episodes' steps in the nearest states, and weighs it by its episode's *tier*, from 1 to M, by the rewards so far.

Symbols: episode i has the rewards r_t, the return R_i, the returns-to-go G_t, the advantages A_t, the tier m_i, and the
weight w_i in the loss. A step is *real* unless its episode has already ended. A *spread* is a standard deviation.
Shapes: T steps of the longest episode, N episodes, M groups or tiers, B real steps, obs_dim and act_dim flat sizes.

Until Networks, know that `agent.normalize` standardises observations, and that `agent.actor` maps the result to a
policy: sample(), log_prob(actions), entropy(). To change the file, copy it, and name your runs with --exp-name. Each
leaves a folder with its agent, metrics.jsonl and curve.png. Training samples actions; the score takes the likeliest.
"""

import ast
import copy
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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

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

SCRIPT = "grpo_cartpole"


@dataclass(kw_only=True, init=False)
class Args:
    """Train a GRPO agent."""

    paper: bool = False
    """take the paper's advantage and loss, and none of the additions, for every flag that is not given"""
    advantage: Literal["zscore", "stepwise", "rank"] = "rank"
    """zscore: compare a group's returns; stepwise: compare them at every step; rank: compare steps in like states"""
    n_groups: int = 3
    """M: the groups that each iteration's episodes are split into, or under rank the tiers"""
    num_envs: int = 8
    """N: episodes played side by side in each iteration"""
    gamma: float = 0.995
    """stepwise and rank: discount per step in the return-to-go; nearer 1 looks further ahead"""
    norm_adv: bool = True
    """divide advantages by their standard deviation; Dr. GRPO does not"""
    loss_mean: Literal["step", "episode"] = "step"
    """step: all steps weigh the same; episode: all episodes do, so the steps of long ones weigh less"""
    clip_coef: float = 0.2
    """how far an action's probability ratio may move from 1 and still be rewarded; higher takes bolder steps"""
    clip_coef_high: float | None = None
    """replaces --clip-coef for ratios above 1; DAPO's 0.28 lets unlikely actions grow faster"""
    kl_coef: float = 0.0
    """weight of the KL from the run's first policy, which is the agent of --init-from or else a random one"""
    ent_coef: float = 0.0
    """weight of the entropy bonus; higher keeps the policy exploring"""
    update_epochs: int = 2
    """passes over each batch; more learns more per step and takes longer"""
    num_minibatches: int | None = None
    """gradient steps per pass; by default one for every 256 steps in the batch, from 4 to 16"""
    learning_rate: float = 3e-3
    """the optimiser's step size; --steer-kl moves it between 1/16 and 3 times this"""
    anneal_lr: bool = True
    """lower the learning rate, and the KL that --steer-kl aims at, linearly to 0 over the run"""
    hidden_dim: int = 64
    """width of each of the two hidden layers"""
    init_gain: float = 0.5
    """scale of the hidden layers' initial weights; lower helps where most inputs are noise, as on Ant"""
    init_log_std: float | None = -0.4
    """log of the initial noise in Box actions, whose bounds count as -1 and 1; None gives less to more joints"""
    norm_obs: bool = True
    """standardise observations by their running mean and spread"""

    baseline: bool = True
    """rank only: subtract what the others went on to earn; without it, every action with a positive G_t is favoured"""
    gae_lambda: float = 0.97
    """rank only: 0 judges a step by the baseline of the next one (less noise), 1 by the rewards that followed"""
    group_size: int = 2
    """rank only: episodes that share each start, and with it the env's luck; more leaves fewer different starts"""
    max_zscore: float = 2.0
    """stepwise only: advantages are clipped at this many standard deviations"""
    refocus: bool = True
    """let the statistics of observations forget, in a way that changes no action"""
    steer_kl: float = 0.03
    """steer the learning rate so that an update has this KL; 0 for never"""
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

    env_id: str = "CartPole-v1"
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
    vectorization: Literal["sync", "async", "native", "envpool"] = "sync"
    """sync: one env after another; async: a process per env; native: the env's own batched form; envpool: C++"""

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
        vars(self).update(completed(given))  # from the defaults, --paper and any saved run


# What --paper gives: its advantage, its mean over each episode and its KL weight, plain Adam, and no additions.
PAPER: dict[str, Any] = {"advantage": "zscore", "loss_mean": "episode", "kl_coef": 0.04, "num_envs": 16}
PAPER |= {"learning_rate": 1.5e-3, "update_epochs": 4, "init_gain": math.sqrt(2), "init_log_std": -0.7, "soap_dim": 0}
PAPER |= {"refocus": False, "steer_kl": 0.0, "noise_steps": 1, "hold_noise": False, "bound_coef": 0.0}
PAPER |= {"explore_coef": 0.0}


# ====================================================== Training ======================================================


def train(args: Args, callback: Callable[[dict[str, float]], bool | None] | None = None) -> "Summary":
    """Train, resume or only evaluate an agent. `callback` gets each metrics row, and ends the run with False."""
    args = settled(args)  # refuses flags that cannot work
    with seeded(args.seed):
        if args.evaluate:
            return evaluate_saved(args)
        agent = make_agent(args)
        say(f"Advantage: {args.advantage}{'' if args.advantage == 'zscore' else ' (the paper has zscore)'}")
        groups = [{"params": agent.parameters()}]
        optimizer = Soap(groups, args.learning_rate, args.soap_dim)  # addition: plain Adam if --soap-dim is 0
        reference = copy.deepcopy(agent).eval()  # the policy that the run starts with, for --kl-coef
        saved = {"agent": agent, "optimizer": optimizer, "reference": reference}  # what a checkpoint holds

        with closing(make_envs(args)) as envs, Run(args, callback, **saved) as run:
            while not run.is_over():
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = run.pace() * args.learning_rate  # the pace falls from 1 to 0
                hold_noise(agent.actor, run.pace(), args)  # addition

                rollout = collect_rollout(envs, agent, args, run.global_step)
                batch = make_batch(agent, reference, rollout, args)
                with steering(optimizer, agent.actor, batch, run.pace(), args):  # addition
                    metrics = update(agent, optimizer, batch, run.pace(), args)

                # The normaliser moves last, so that the update saw the same inputs as the policy that acted.
                with refocusing(agent, args):  # addition
                    agent.observation_moments.update(rollout.observations[rollout.real])
                metrics["charts/tied_groups"] = tied_share(rollout.rewards, args)  # addition, only for the log
                metrics["charts/reward_per_step"] = rollout.rewards[rollout.real].mean()
                run.record(int(rollout.real.sum()), rollout.episodes, metrics)
            envs.close()  # before the evaluation, since some simulators allow only one open copy
            return run.finish()


# ===================================================== Experience =====================================================


@dataclass
class Rollout:
    """One whole episode per column. Row t holds an action together with the reward that it caused."""

    observations: np.ndarray  # (T, N, obs_dim)
    actions: Tensor  # (T, N, act_dim), as sampled, before `to_env` scales and clips them
    rewards: np.ndarray  # (T, N), 0 once the episode has ended
    real: np.ndarray  # (T, N), False once the episode has ended
    infos: list[dict]  # T dicts, in which each --log-info key holds the N envs' values
    episodes: list[dict[str, float]]  # each one's return, length and --log-info values


def start_groups(args: Args) -> np.ndarray:
    """(N,), such as 0 0 0 1 1 2 2: the episodes of a group begin in the same state."""
    count = math.ceil(args.num_envs / args.group_size) if args.advantage == "rank" else args.n_groups
    return np.arange(args.num_envs) * count // args.num_envs


def collect_rollout(envs: Any, agent: "Agent", args: Args, global_step: int) -> Rollout:
    """Reset every env and play each one's episode to its end."""
    seeds, groups = make_seeds("training", args.num_envs, args.seed, global_step), start_groups(args)
    observation, _ = envs.reset(seed=[seeds[group] for group in groups])
    first_in_group = np.searchsorted(groups, groups)
    if args.advantage != "rank" and not np.array_equal(observation, observation[first_in_group], equal_nan=True):
        raise RunError("a group's episodes must share a start, but this env ignores its seed: use self.np_random")
    agent.observation_moments.centre_on_first(observation)  # a new run has no statistics yet

    steps: list[tuple] = []
    playing, most_steps, first_step = np.ones(args.num_envs, bool), longest_rollout(agent, args), global_step
    while playing.any():
        if len(steps) == most_steps:
            advice = "If none does, add --fallback-limit 1000"
            raise RunError(f"an episode has not ended in the {most_steps:,} steps that fit --max-memory-gb. {advice}")
        with torch.inference_mode():
            policy = agent.actor(agent.normalize(observation))
            action = policy.sample()
            repeat_noise(action, policy, len(steps), first_step, args)  # addition
        next_observation, reward, terminated, truncated, info = envs.step(agent.to_env(action))
        global_step += int(playing.sum())  # only to say where a NaN arose
        check_finite(global_step, observation=next_observation, reward=reward)
        steps.append((observation, action, reward, playing, info))
        observation, playing = next_observation, playing & ~(terminated | truncated)

    observations, actions, earned, were_playing, infos = zip(*steps, strict=True)
    real = np.array(were_playing)
    rewards = np.where(real, np.array(earned, float), 0)  # an env that has ended may have played on
    episodes = []
    for n, length in enumerate(real.sum(0)):
        episode = {"episodic_return": rewards[:, n].sum(), "episodic_length": length}
        episodes.append(episode | {key: infos[length - 1][key][n] for key in args.log_info})
    return Rollout(np.array(observations, float), torch.stack(actions), rewards, real, list(infos), episodes)


# ===================================================== Advantages =====================================================


def zscore_advantages(rewards: np.ndarray, real: np.ndarray, groups: np.ndarray, divide: bool = True) -> np.ndarray:
    """The paper's outcome supervision (4.1.2): A_t = (R_i - its group's mean) / its group's spread. (T, N)."""
    returns, scores = rounded(rewards.sum(0), rewards), np.zeros(len(groups))
    for group in np.unique(groups):
        peers = returns[groups == group]
        if peers.min() < peers.max():  # a group that ties keeps 0
            scores[groups == group] = (peers - peers.mean()) / (peers.std() if divide else 1)
    return scores * real  # these average 0 over episodes, but not over steps, since episodes differ in length


def returns_to_go(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """G_t = r_t + gamma * G_(t+1), for rewards (T, N)."""
    to_go = rewards.copy()
    for t in reversed(range(len(rewards) - 1)):
        to_go[t] += gamma * to_go[t + 1]
    return to_go


def tiers(returns: np.ndarray, count: int) -> np.ndarray:
    """m_i, each episode's tier, from 1 for the worst returns to M for the best. Ties all take their middle rank."""
    ordered = np.sort(returns)
    rank = (np.searchsorted(ordered, returns, "left") + np.searchsorted(ordered, returns, "right") - 1) // 2
    return rank * count // len(returns) + 1


def rounded(sums: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Sums of rewards to ten digits, so that those which differ only by the order of their terms tie."""
    unit = 1e-10 * (np.abs(rewards).sum(0).max() or 1)
    return np.round(sums / unit) * unit


def step_weights(real: np.ndarray, loss_mean: str) -> np.ndarray:
    """Each real step's w_i, (B,). "episode" is equation 3's 1 / |o_i|: it gives a mean of the episodes' means."""
    lengths = real.sum(0)  # (N,)
    weights = lengths.mean() / lengths if loss_mean == "episode" else np.ones(len(lengths))
    return (weights * real)[real]


class Batch(NamedTuple):
    """The real steps of a rollout, ready for the update."""

    observations: Tensor  # (B, obs_dim), normalised
    actions: Tensor  # (B, act_dim)
    log_probs: Tensor  # (B,), under the policy that acted
    reference_log_probs: Tensor  # (B,), under the policy that the run started with
    weights: Tensor  # (B,), w_i
    advantages: Tensor  # (B,), w_i * A_t: a positive factor can go inside the loss's min


@torch.no_grad()
def make_batch(agent: "Agent", reference: "Agent", rollout: Rollout, args: Args) -> Batch:
    rewards, real, groups = rollout.rewards, rollout.real, start_groups(args)
    if args.advantage == "zscore":
        advantages = zscore_advantages(rewards, real, groups, args.norm_adv)
    elif args.advantage == "stepwise":  # not the paper's, and so among the Additions
        advantages = stepwise_advantages(rewards, real, groups, args.gamma, args.max_zscore, args.norm_adv)
    elif args.advantage == "rank":  # plainly A_t = m_i / M * G_t, which the addition replaces unless --no-baseline
        returns = rounded(rewards.sum(0), rewards)
        advantages = tiers(returns, args.n_groups) / args.n_groups * returns_to_go(rewards, args.gamma)
        advantages *= returns.min() < returns.max()  # if all tie, no episode is better than another
        advantages = against_neighbours(advantages, rollout, args)  # addition
        if args.norm_adv and advantages.any():
            spread = advantages[real].std()
            spread = running_spread(spread, advantages[real], agent.advantage_moments, args)  # addition
            advantages /= spread or 1

    # Indexing by `real` drops the steps after each episode's end, and turns (T, N) into (B,).
    observations, actions, advantages = rollout.observations[real], rollout.actions[real], advantages[real]
    inputs, weights = agent.normalize(observations), step_weights(real, args.loss_mean)
    log_probs = agent.actor(inputs).log_prob(actions)
    reference_log_probs = reference.actor(reference.normalize(observations)).log_prob(actions)
    tensor = inputs.new_tensor  # float32, on the networks' device
    return Batch(inputs, actions, log_probs, reference_log_probs, tensor(weights), tensor(weights * advantages))


# ======================================================= Update =======================================================


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Shuffle, and split into `count` near-equal parts, none of them empty."""
    size = len(batch.actions)
    for rows in torch.randperm(size).to(batch.actions.device).tensor_split(min(count, size)):
        yield Batch(*(column.index_select(0, rows) for column in batch))


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_coef: float, high: float) -> Tensor:
    """-mean(min(ratio * A, clip(ratio, 1 - c, 1 + high) * A)): moving past the clip range earns nothing more."""
    clipped = ratio.clamp(1 - clip_coef, 1 + high)
    return -torch.min(ratio * advantages, clipped * advantages).mean()


def reference_kl(log_probs: Tensor, reference_log_probs: Tensor, weights: Tensor) -> Tensor:
    """mean(w * (q - 1 - log q)) with q = reference / policy, which estimates KL(policy || reference): equation 4."""
    log_q = reference_log_probs - log_probs
    return (weights * (log_q.expm1() - log_q)).mean()


def ratio_metrics(log_ratio: Tensor, clip_coef: float, high: float) -> dict[str, float]:
    """Two estimates of KL(old || new), of which `approx_kl` is the less noisy, and the share of ratios out of range."""
    change = log_ratio.expm1()
    return {
        "losses/approx_kl": (change - log_ratio).mean().item(),
        "losses/old_approx_kl": -log_ratio.mean().item(),
        "losses/clipfrac": ((change < -clip_coef) | (change > high)).float().mean().item(),
    }


def update(agent: "Agent", optimizer: torch.optim.Optimizer, batch: Batch, pace: float, args: Args) -> dict[str, float]:
    """Minimise the paper's equation 3, negated, on one batch. Of the metrics, the losses are the last minibatch's."""
    high, metrics = args.clip_coef_high or args.clip_coef, {}
    count = args.num_minibatches or min(max(len(batch.actions) // 256, 4), 16)
    for _ in range(args.update_epochs):
        log_ratios = []
        for part in minibatches(batch, count):
            policy = agent.actor(part.observations)
            log_probs = policy.log_prob(part.actions)
            log_ratio = log_probs - part.log_probs
            policy_loss = clipped_policy_loss(log_ratio.exp(), part.advantages, args.clip_coef, high)
            entropy = policy.entropy()  # the mean over the minibatch
            loss = policy_loss - args.ent_coef * entropy
            loss += exploration_loss(agent.actor, policy, pace, args)  # addition
            if args.kl_coef:
                kl = reference_kl(log_probs, part.reference_log_probs, part.weights)
                loss = loss + args.kl_coef * kl
                metrics["losses/reference_kl"] = kl.item()

            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log_ratios.append(log_ratio.detach())
    metrics |= ratio_metrics(torch.cat(log_ratios), args.clip_coef, high)
    return metrics | {"losses/policy_loss": policy_loss.item(), "losses/entropy": entropy.item()}


# ===================================================== Additions ======================================================


def against_neighbours(plain: np.ndarray, rollout: Rollout, args: Args) -> np.ndarray:
    """The default's advantages, in place of the `plain` ones: A_t = m_t / M * the step's gain over its baseline.

    The tier m_t goes by the rewards *before* step t. A tier by the whole return would depend on what the action led
    to: it would count a lucky win in full and a crash by 1 / M, and so teach the agent to gamble.
    """
    if not args.baseline:
        return plain
    rewards = rollout.rewards
    so_far = rounded(rewards.cumsum(0) - rewards, rewards)
    weights = np.array([tiers(earned, args.n_groups) for earned in so_far]) / args.n_groups
    step_gains = gains(rollout.observations, rewards, rollout.real, args.gamma, args.gae_lambda)
    return weights * rounded(step_gains, rewards)  # between episodes that are all alike, it would be only rounding


def baselines(states: np.ndarray, to_go: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the *other* episodes went on to earn, in two parts, each (T, N). A step's own would give its action away.

    by_time is their mean G_t. by_state is how far above it their 16 nearest steps lay, the nearest weighing most.
    """
    others = real.sum(1, keepdims=True) - real  # how many are still running
    by_time = (to_go.sum(1, keepdims=True) - to_go) / np.maximum(others, 1)
    by_state = np.zeros_like(to_go)

    times, episodes = real.nonzero()  # (B,)
    numbers = np.column_stack([states[real], times])
    moments = RunningMoments(numbers.shape[1])
    moments.update(numbers)
    points = moments.standardize(torch.tensor(numbers)).float()
    points[:, -1] *= 0.3  # the step's number counts for less than a part of the state
    pool = torch.randperm(len(points))[:1024].numpy()  # so that the search's cost grows only as the batch does
    for n in range(real.shape[1]):
        peers = pool[episodes[pool] != n]
        surplus = to_go[times[peers], episodes[peers]] - by_time[times[peers], n]  # column n leaves out n's own G
        nearest = torch.cdist(points[episodes == n], points[peers]).topk(min(16, len(peers)), largest=False)
        weights = nn.functional.normalize(1 / (nearest.values.square() + 0.01), p=1).numpy()
        by_state[real[:, n], n] = (weights * surplus[nearest.indices.numpy()]).sum(1)
    return by_time, by_state


def gains(states: np.ndarray, rewards: np.ndarray, real: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """G_t less a baseline b_t from the other episodes, smoothed as GAE does with a critic in b_t's place. (T, N).

    The nearest states are trusted as far as they predict G_t. With no trust, as under noise, this is G_t - by_time.
    """
    to_go = returns_to_go(rewards, gamma)
    by_time, by_state = baselines(states, to_go, real)
    slope = (by_state * (to_go - by_time)).sum() / (np.square(by_state).sum() + 1e-300)  # by least squares
    trust = np.clip(slope, 0, 1)
    baseline = (by_time + trust * by_state) * real
    deltas = rewards - baseline  # delta_t = r_t + gamma * b_(t+1) - b_t
    deltas[:-1] += gamma * baseline[1:]
    trusted_lambda = 1 - trust * (1 - gae_lambda)  # at 1, the later baselines cancel out of the sum
    return returns_to_go(deltas, gamma * trusted_lambda)


def running_spread(own: float, advantages: np.ndarray, moments: "RunningMoments", args: Args) -> float:
    """Dividing by each batch's `own` spread would shrink just those batches that hold a rare, large reward."""
    if not args.baseline:
        return own
    moments.update(advantages)
    return float(moments.std)


def stepwise_advantages(
    rewards: np.ndarray, real: np.ndarray, groups: np.ndarray, gamma: float, limit: float, divide: bool = True
) -> np.ndarray:
    """--advantage stepwise: A_t = the z-score of G_t among the group's running episodes, within ±limit. (T, N)."""
    to_go, advantages = rounded(returns_to_go(rewards, gamma), rewards), np.zeros_like(rewards)
    for t, group in itertools.product(range(len(rewards)), np.unique(groups)):
        running = real[t] & (groups == group)
        peers = to_go[t, running]
        if len(set(peers)) > 1:  # a tie keeps 0
            scores = np.clip((peers - peers.mean()) / peers.std(), -limit, limit)
            advantages[t, running] = scores if divide else scores * peers.std()
    return advantages


def tied_share(rewards: np.ndarray, args: Args) -> float:
    """The share of groups whose returns are all the same, so that no episode stands out. Under rank, 0 or 1."""
    returns = rounded(rewards.sum(0), rewards)
    groups = np.zeros(len(returns)) if args.advantage == "rank" else start_groups(args)
    return float(np.mean([np.ptp(returns[groups == group]) == 0 for group in np.unique(groups)]))


@contextmanager
def steering(optimizer: torch.optim.Optimizer, actor: nn.Module, batch: Batch, pace: float, args: Args) -> Iterator:
    """Saves tuning the learning rate, which moves one task's policy a hundred times as far as another's.

    The update in the block has its rate times a gain, which then rises or falls by a tenth towards the wanted KL.
    """
    if not args.steer_kl:
        yield
        return
    (group,), share = optimizer.param_groups, pace if args.anneal_lr else 1
    gain = group.get("gain", 1.0)
    group["lr"] = gain * share * args.learning_rate
    yield
    with torch.no_grad():
        log_ratio = actor(batch.observations).log_prob(batch.actions) - batch.log_probs
    kl = (log_ratio.expm1() - log_ratio).mean()
    gain *= 1.1 if kl < share * args.steer_kl else 1 / 1.1
    group["gain"] = min(max(gain, 1 / 16), 3)  # in the optimiser, so that it is saved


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


@contextmanager
def refocusing(agent: "Agent", args: Args) -> Iterator[None]:
    """Lets the observations' statistics forget. The first layers make up for their move, so that no output changes.

    Early play strays far. Scaled for ever by that, all the states that a good policy meets would look alike.
    """
    moments, layers = agent.observation_moments, linear_layers(agent.actor)[:1]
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


def linear_layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)]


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
    """Everything that is learned: the actor and the normalisers."""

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
        self.observation_moments, self.advantage_moments = RunningMoments(obs_dim), RunningMoments(memory=20_000)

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


def mlp(inputs: int, hidden_dim: int, outputs: int, last_gain: float, init_gain: float = math.sqrt(2)) -> nn.Sequential:
    """Two ReLU layers. A small `last_gain` starts a policy with almost no preference between actions."""
    return nn.Sequential(
        linear(inputs, hidden_dim, init_gain),
        nn.ReLU(),
        linear(hidden_dim, hidden_dim, init_gain),
        nn.ReLU(),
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

    def make_copy(seed: int) -> gym.Env:
        with seeded(seed):  # for an env that draws something, such as its layout, as it is built
            return OneEpisode(FlatEnv(make_env(args), args))

    seeds = make_seeds("training", args.num_envs, args.seed)
    copies = [partial(make_copy, seeds[group]) for group in start_groups(args)]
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


class OneEpisode(gym.Wrapper):
    """After its episode, stand idle until the next seeded reset, instead of simulating steps that nobody reads."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.idle = seed is None  # the vector env's own reset after an ending carries no seed
        if not self.idle:
            self.start = self.env.reset(seed=seed, options=options)
        return self.start

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        return (self.start[0], 0.0, False, False, {}) if self.idle else self.env.step(action)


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
    learning_rate hidden_dim init_gain noise_steps n_groups group_size max_zscore clip_coef clip_coef_high"""
NOT_NEGATIVE = "eval_every ent_coef kl_coef steer_kl soap_dim bound_coef explore_coef"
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
    """Every setting: as given, or else as in a saved run, or else from --paper, or else its default."""
    if os.getcwd() not in sys.path:  # where a user's own modules are
        sys.path.append(os.getcwd())
    defaults = {x.name: x.default_factory() if callable(x.default_factory) else x.default for x in fields(Args)}
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"Args has no setting {', '.join(unknown)}")
    saved = inherited(given)[0] if len(given) < len(defaults) else {}  # a whole set must outlive any run that it names
    settings = defaults | (PAPER if given.get("paper") else {}) | saved | given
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
        fixed = saved.keys() & {"hidden_dim", "init_log_std", "norm_obs", "action_mask"}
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
    if args.paper and all(getattr(args, name) == getattr(Args, name) for name in PAPER):
        raise UsageError("paper=True has had no effect, since it was set later: give it as the Args is made")
    fewest = args.n_groups * (1 if args.advantage == "rank" else 2)  # a z-score needs two episodes to compare
    if args.num_envs < fewest and not (args.resume or args.evaluate):
        raise UsageError(f"--n-groups {args.n_groups} needs at least {fewest} episodes: lower it, or raise --num-envs")
    if args.advantage != "rank" and (args.vectorization == "native" or not args.baseline):
        raise UsageError("--no-baseline, and --vectorization native with its one seed, are for --advantage rank only")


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
    steps = time_limit(env) or 1
    problem = f"episodes of {steps:,} steps pass the limit of {args.max_memory_gb:g} GB"
    require(steps <= longest_rollout(env, args), f"{problem}: raise --max-memory-gb, or for images use ppo_pixels.py")
    return first


def longest_rollout(spaces: gym.Env | Agent, args: Args) -> int:
    """The steps per env that fit --max-memory-gb. The factors are bytes per number, over all its copies."""
    space = spaces.action_space
    sizes = [1] * space.low.size if isinstance(space, gym.spaces.Box) else choice_sizes(space)
    inputs = gym.spaces.flatdim(spaces.observation_space) + mask_size(space, args)
    weights = args.hidden_dim * (inputs + args.hidden_dim + sum(sizes))
    sample = 48 * inputs + 20 * args.hidden_dim + 30 * len(sizes) * max(sizes)  # every choice is padded to the widest
    return max(0, int(1e9 * args.max_memory_gb - 96 * weights) // (sample * args.num_envs))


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
