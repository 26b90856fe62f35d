"""PPO on images, in one file.

    python ppo_pixels.py
    python ppo_pixels.py --env-id CarRacing-v3 --total-timesteps 300000

Each iteration:
  1. Play `num_steps` steps in each of `num_envs` envs.
  2. Estimate how much better each action did than the critic expected (GAE).
  3. Make the better actions likelier, within a clip range, and fit the critic.

Paper: Schulman et al. 2017, arXiv 1707.06347. The maths is that of ppo_continuous.py, with two of its additions, the
window and SOAP. Pixels change this:
  - Images are shrunk, and the last few observations are stacked, which shows what moves.
  - Each pixel's running mean is subtracted, which removes the background. Each channel is divided by one spread.
  - The actor and the critic share a small convolutional trunk. The critic's pull on it is held to a multiple of the
    actor's (--balance-gradients).
  - In an Atari game, a lost life ends the episode for the advantages. Logged returns are whole games.

Shapes: T steps, N envs, B real steps in a batch (at most T * N), act_dim an action's flat size.
An observation has parts: each of its images (H, W, C), then one vector (D,) of all its other numbers, if any. A
stack holds the last K of each part: (S, S, K * C) for an image, shrunk to S x S, and (K * D,) for the vector.

Read from `train` to the end of Update, which is the algorithm. Until Networks, know that `agent.push` adds an
observation to the stacks, and that `agent.features` maps stacks to what `agent.actor` and `agent.critic` take.
To change it, copy the file, and name your runs with --exp-name. Each leaves a folder with its agent, curve.png, and
metrics.jsonl for your own plots.
"""

import ast
import copy
import importlib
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
from collections.abc import Callable, Iterator, Sequence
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

SCRIPT = "ppo_pixels"


@dataclass(kw_only=True, init=False)
class Args:
    """Train a PPO agent on images."""

    clip_coef: float = 0.2
    """how far an action's probability ratio may move from 1 and still be rewarded; higher takes bolder steps"""
    ent_coef: float = 0.01
    """weight of the entropy bonus, which keeps the policy exploring; it falls as the learning rates do"""
    vf_coef: float = 2.0
    """the length of the critic's gradient in the shared trunk, relative to the actor's"""
    balance_gradients: bool = True
    """hold that ratio and centre the critic's errors; without this, --vf-coef just weighs the critic's loss"""
    max_grad_norm: float | None = None
    """shorten longer gradients to this length, which also plays down rare, large rewards"""
    update_epochs: int = 1
    """passes over each batch; more learns more per step and takes longer"""
    num_minibatches: int = 8
    """gradient steps per pass"""
    learning_rate: float = 1e-3
    """Adam's step size, for the heads and the biases; it falls linearly to 0 over the run"""
    trunk_rate: float = 4e-3
    """SOAP's step size, for the trunk's weights; it falls in the same way"""
    window: int = 4
    """how many of the latest rollouts each update trains on; 1 is on-policy"""
    soap_dim: int = 128
    """the SOAP optimiser preconditions the sides of weight matrices up to this length; 0 is plain Adam"""
    gamma: float = 0.99
    """discount per step; nearer 1 looks further ahead"""
    gae_lambda: float = 0.8
    """0 trusts the critic (less noise), 1 trusts the rewards that followed (less bias)"""
    num_envs: int = 16
    """envs played side by side"""
    num_steps: int = 32
    """steps per env in each iteration"""
    image_size: int = 42
    """images are resized to this many pixels square, at least 24; the standard is 84"""
    min_image_side: int = 24
    """beside a larger image, a matrix with a side under this is a table of readings, unless it has 256 levels"""
    color: bool | None = None
    """True keeps colour and False makes RGB images grey; None is grey for Atari games only"""
    frame_stack: int = 4
    """observations that the agent sees at once; 1 is enough if the env stacks its own"""
    stack_padding: Literal["first", "zero"] = "first"
    """what stands for the observations from before an episode's start: its first one, or black"""
    frame_skip: int | None = None
    """the agent repeats each action for this many of the env's steps; None is 1, or 4 in a game that skips no frames"""
    channels: int = 16
    """the network's width: its layers have 1, 2, 2 and 8 times this many channels; the standard is 32"""

    env_id: str = "PongNoFrameskip-v4"
    """a Gymnasium id, or module:Id for an env that a module in the working directory registers"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make, such as '{"max_episode_steps": 300}'"""
    wrappers: tuple[str, ...] = ()
    """classes or functions, each as module:name, to wrap the env in, in order"""
    sticky_actions: bool = False
    """make an Atari game repeat the last action on a quarter of the frames, even if its id does not"""
    noop_max: int = 30
    """an Atari game that skips no frames starts with fewer than this many idle frames"""
    use_fire_reset: bool = True
    """such a game also starts with FIRE"""
    maxpool: bool = True
    """in such a game, a pixel takes the larger of its last two values"""
    episodic_life: bool = False
    """start an Atari game anew when a life is lost, so that returns are those of its first life"""
    fallback_limit: int | None = None
    """cut episodes at this many steps if the env has no time limit; by default they run to their end"""
    check_env: bool = True
    """refuse an env whose observations would be misread, or whose score would mean nothing"""
    vectorization: Literal["sync", "async"] = "sync"
    """sync: one env after another; async: a process per env, for a slow renderer on many cores"""

    total_timesteps: float = 600_000
    """real steps of the agent to train for, rounded up to whole iterations"""
    seed: int = 1
    """the same seed gives the same run, on a CPU with the same number of threads"""
    cuda: bool = False
    """put the networks on the GPU"""
    max_memory_gb: float = 4.0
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
    """start a new run from the agent in this run folder or .pt file"""
    eval_every: float = 0
    """also evaluate after every so many steps, and keep the best agent as best.pt; 0 for never"""
    eval_episodes: int = 10
    """episodes in each evaluation"""
    eval_deterministic: bool = False
    """evaluate with the most likely action instead of a sampled one; a game may then wait for ever on one button"""
    log_info: tuple[str, ...] = ()
    """keys of the env's info, such as is_success, whose mean at the episodes' ends is logged"""
    capture_video: bool = False
    """save one evaluation episode as video.gif in the run folder, up to 1,000 frames of it"""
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
        matrices = [weight for weight in agent.trunk.parameters() if weight.ndim > 1]
        others = [weight for weight in agent.parameters() if weight not in set(matrices)]
        optimizer = torch.optim.Adam(others, args.learning_rate, eps=1e-5, fused=True)
        soap = Soap([{"params": matrices}], args.trunk_rate, args.soap_dim)  # addition
        saved = {"agent": agent, "optimizer": optimizer, "soap": soap}  # what a checkpoint holds
        window = Window(args)  # addition

        with closing(make_envs(args)) as envs, Run(args, callback, **saved) as run:
            rollouts = collect_rollouts(envs, agent, args, run.global_step)
            while not run.is_over():
                optimizer.param_groups[0]["lr"] = run.pace() * args.learning_rate  # the pace falls from 1 to 0
                soap.param_groups[0]["lr"] = run.pace() * args.trunk_rate
                ent_coef = run.pace() * args.ent_coef

                rollout = next(rollouts)
                agent.update_moments(rollout)  # first, so that no update depends on the env's units
                batch = window.batch(agent, rollout)  # addition, around make_batch
                metrics = update(agent, [optimizer, soap], batch, ent_coef, args)
                metrics["charts/reward_per_step"] = rollout.rewards[rollout.real].mean()
                run.record(int(rollout.real.sum()), rollout.episodes, metrics)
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

    stacks: list[Tensor]  # (T + 1, N, ...) for each part; step t leads to row t + 1, even when it ends an episode
    actions: Tensor  # (T, N, act_dim), as sampled, before `to_env` scales and clips them
    log_probs: Tensor  # (T, N), under the policy that acted
    rewards: np.ndarray  # (T, N)
    terminated: np.ndarray  # (T, N), the episode or a life is over
    truncated: np.ndarray  # (T, N), the episode was cut short by a time limit
    real: np.ndarray  # (T, N), False on a reset, which is neither trained on nor counted
    episodes: list[dict[str, float]]  # the return, length and --log-info values of each episode that ended


@torch.no_grad()
def collect_rollouts(envs: Any, agent: "Agent", args: Args, global_step: int) -> Iterator[Rollout]:
    """Yield one rollout after another. Episodes carry on from each into the next."""
    observation, _ = envs.reset(seed=make_seeds("training", args.num_envs, args.seed, global_step))
    stacks = agent.push(agent.empty_stacks(args.num_envs), observation, starts=np.ones(args.num_envs, bool))
    ended = np.zeros(args.num_envs, bool)
    episode_return, discounted_return, length = np.zeros((3, args.num_envs))
    while True:
        history, actions, log_probs, episodes = [stacks], [], [], []
        rewards, discounted_returns = np.zeros((2, args.num_steps, args.num_envs))
        terminated, truncated, real = np.zeros((3, args.num_steps, args.num_envs), bool)
        for t in range(args.num_steps):
            policy = agent.actor(agent.features(stacks))
            action = policy.sample()
            observation, rewards[t], terminated[t], truncated[t], info = envs.step(agent.to_env(action))
            stacks = agent.push(stacks, observation, starts=ended)
            history.append(stacks)
            actions.append(action)
            log_probs.append(policy.log_prob(action))
            real[t] = ~ended  # as of the step before
            ended = terminated[t] | truncated[t]
            terminated[t] |= info.get("life_lost", False)
            global_step += int(real[t].sum())  # says where a NaN arose
            check_finite(global_step, reward=rewards[t])

            episode_return += rewards[t]
            length += real[t]
            discounted_return = args.gamma * discounted_return + rewards[t]
            discounted_returns[t] = discounted_return
            for n in ended.nonzero()[0]:
                episode = {"episodic_return": episode_return[n], "episodic_length": length[n]}
                episodes.append(episode | {key: info[key][n] for key in args.log_info})
                episode_return[n] = discounted_return[n] = length[n] = 0

        if real.any():  # a very short rollout may hold only resets
            agent.return_moments.update(discounted_returns[real])
            seen = [torch.stack(part) for part in zip(*history, strict=True)]
            acted = torch.stack(actions), torch.stack(log_probs)
            yield Rollout(seen, *acted, rewards, terminated, truncated, real, episodes)


# ===================================================== Advantages =====================================================


def normalize_rewards(rewards: np.ndarray, rollout: Rollout, moments: "RunningMoments") -> np.ndarray:
    """r / std(discounted return), which keeps the critic's targets near 1 in any task. A clip would make rewards equal.

    If returns barely vary, or rewards are rare, the size of a typical reward stands in for their spread.
    """
    sizes = np.abs(rewards[rollout.real])
    typical = sizes.sum() / max(1, np.count_nonzero(sizes))
    return rewards / max(float(moments.std), typical)


def td_errors(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, gamma: float
) -> np.ndarray:
    """delta = r + gamma * V(s') - V(s). Only a termination drops V(s'): past a time limit, rewards would go on."""
    return rewards + gamma * next_values * ~terminated - values


def gae(deltas: np.ndarray, ended: np.ndarray, gamma: float, gae_lambda: float | np.ndarray) -> np.ndarray:
    """A_t = delta_t + gamma * lambda * A_(t+1), within one episode. All arrays are (T, N)."""
    advantages = deltas.copy()
    carry = gamma * gae_lambda * ~ended
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages


class Batch(NamedTuple):
    """The real steps of a rollout, ready for the update."""

    stacks: list[Tensor]  # (B, ...) for each part
    actions: Tensor  # (B, act_dim)
    log_probs: Tensor  # (B,), under the old policy: the one that the update starts from
    advantages: Tensor  # (B,)
    values: Tensor  # (B,)
    returns: Tensor  # (B,), the critic's targets


@torch.no_grad()
def make_batch(agent: "Agent", rollout: Rollout, features: Tensor, gae_lambda: float | np.ndarray, args: Args) -> Batch:
    """Judge a rollout by the networks as they are now. `features` (T + 1, N, hidden_dim) are those of its stacks."""
    rewards, real = normalize_rewards(rollout.rewards, rollout, agent.return_moments), rollout.real
    values = agent.critic(features).squeeze(-1).cpu().numpy()  # (T + 1, N)
    deltas = td_errors(rewards, values[:-1], values[1:], rollout.terminated, args.gamma)
    advantages = gae(deltas, rollout.terminated | rollout.truncated, args.gamma, gae_lambda)

    # Indexing by `real` drops the resets, and turns (T, N) into (B,).
    stacks, actions = [part[:-1][real] for part in rollout.stacks], rollout.actions[real]
    values, advantages = values[:-1][real], advantages[real]
    returns = values + advantages
    advantages -= advantages.mean()
    agent.advantage_moments.update(advantages)
    advantages /= float(agent.advantage_moments.std) + 1e-8  # the batch's own spread would shrink a rare, large reward
    log_probs = agent.actor(features[:-1][real]).log_prob(actions)
    tensor = features.new_tensor  # float32, on the networks' device
    return Batch(stacks, actions, log_probs, tensor(advantages), tensor(values), tensor(returns))


# ======================================================= Update =======================================================


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Shuffle, and split into `count` near-equal parts, none of them empty."""
    size = len(batch.actions)
    for rows in torch.randperm(size).to(batch.actions.device).tensor_split(min(count, size)):
        yield tree_map_only(Tensor, partial(torch.index_select, dim=0, index=rows), batch)


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """-mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A)): moving past the clip range earns nothing more."""
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    return -torch.min(ratio * advantages, clipped * advantages).mean()


def gradient_ratio(actor_loss: Tensor, value_loss: Tensor, features: Tensor) -> Tensor:
    """|d actor_loss / d features| / |d value_loss / d features|: the weight that gives both the same pull on the trunk.

    Under a fixed weight, a critic that cannot predict the returns drowns the actor's gradient in noise.
    """
    (actor,) = torch.autograd.grad(actor_loss, features, retain_graph=True)
    (critic,) = torch.autograd.grad(value_loss, features, retain_graph=True)
    return actor.norm() / (critic.norm() + 1e-12)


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


def update(agent: "Agent", optimizers: list, batch: Batch, ent_coef: float, args: Args) -> dict[str, float]:
    """Train the actor and the critic on one batch. Of the metrics, the losses are the last minibatch's."""
    if args.balance_gradients:
        # Past a time limit, values climb for a long time. An error that all states share must not reshape the trunk.
        agent.critic.bias.data += (batch.returns - batch.values).mean()
    for _ in range(args.update_epochs):
        log_ratios = []
        for part in minibatches(batch, args.num_minibatches):
            features = agent.features(part.stacks)
            policy = agent.actor(features)
            log_ratio = policy.log_prob(part.actions) - part.log_probs
            policy_loss = clipped_policy_loss(log_ratio.exp(), part.advantages, args.clip_coef)
            value_loss = 0.5 * nn.functional.mse_loss(agent.critic(features).squeeze(-1), part.returns)
            entropy = policy.entropy()  # the mean over the minibatch
            actor_loss = policy_loss - ent_coef * entropy
            balance = gradient_ratio(actor_loss, value_loss, features) if args.balance_gradients else 1
            loss = actor_loss + args.vf_coef * balance * value_loss

            agent.zero_grad()
            loss.backward()
            if args.max_grad_norm:
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            for optimizer in optimizers:
                optimizer.step()
            log_ratios.append(log_ratio.detach())
    return ratio_metrics(torch.cat(log_ratios), args.clip_coef) | {
        "losses/policy_loss": policy_loss.item(),
        "losses/value_loss": value_loss.item(),
        "losses/entropy": entropy.item(),
        "losses/explained_variance": explained_variance(batch.values, batch.returns),
    }


# ===================================================== Additions ======================================================


class Window:
    """Trains on the last few rollouts. They can then be short, so the policy moves often, and on no less data.

    An older policy may have acted. So each step is weighted by how much likelier its action has become, up to 2 times,
    and GAE's sum fades at an action that has become less likely (V-trace).
    """

    def __init__(self, args: Args) -> None:
        self.args = args
        self.rollouts: deque[Rollout] = deque(maxlen=args.window)

    @torch.no_grad()
    def batch(self, agent: "Agent", newest: Rollout) -> Batch:
        self.rollouts.append(newest)
        rollout = self.joined()
        pieces = [part.flatten(0, 1).split(128) for part in rollout.stacks]  # 128 stacks at a time fit the cache
        features = torch.cat([agent.features(piece) for piece in zip(*pieces, strict=True)])
        features = features.unflatten(0, (-1, self.args.num_envs))  # (T + 1, N, hidden_dim)
        log_probs = agent.actor(features[:-1]).log_prob(rollout.actions)  # (T, N)
        weights = (log_probs - rollout.log_probs).exp().clamp(max=2)
        traces = weights.clamp(max=1)
        next_traces = traces.roll(-1, 0).cpu().numpy()  # row t looks ahead through the action of row t + 1

        batch = make_batch(agent, rollout, features, self.args.gae_lambda * next_traces, self.args)
        returns = batch.values + traces[rollout.real] * (batch.returns - batch.values)  # V-trace's targets
        return batch._replace(advantages=weights[rollout.real] * batch.advantages, returns=returns)

    def joined(self) -> Rollout:
        """The rollouts one after another, as one long one."""
        columns: dict[str, Any] = {}
        for name in vars(self.rollouts[0]):
            parts = [getattr(rollout, name) for rollout in self.rollouts]
            if name == "stacks":  # each rollout's last row is the next one's first
                by_part = zip(*parts, strict=True)  # each camera's stacks, and then the vector's
                columns[name] = [torch.cat([x[:-1] for x in older] + [last]) for *older, last in by_part]
            else:
                columns[name] = torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)
        return Rollout(**columns)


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
    """Everything that is learned: the trunk, the actor's and the critic's heads, and the normalisers."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.spaces = describe_spaces(env)
        self.reader, self.pads_with_first = Reader(env, args), args.stack_padding == "first"
        encoders: list[Any] = [ImageEncoder(image, args) for image in self.reader.images.values()]
        if self.reader.vector_dim:
            encoders.append(VectorEncoder(self.reader.vector_dim, args))
        hidden_dim = 8 * args.channels
        joint = linear(sum(encoder.outputs for encoder in encoders), hidden_dim, 2**0.5)
        self.trunk: Any = nn.ModuleDict()
        self.trunk.encoders = nn.ModuleList(encoders)
        self.trunk.joint = nn.Sequential(joint, nn.LayerNorm(hidden_dim), nn.ReLU())
        self.actor: GaussianActor | CategoricalActor
        if isinstance(env.action_space, gym.spaces.Box):
            self.actor = GaussianActor(hidden_dim, env.action_space)
        else:
            self.actor = CategoricalActor(hidden_dim, env.action_space)
        self.critic = linear(hidden_dim, 1, 1.0)
        self.return_moments, self.advantage_moments = RunningMoments(), RunningMoments(memory=40_000)
        self.reset()

    @property
    def device(self) -> torch.device:
        return self.return_moments.mean.device

    def empty_stacks(self, count: int) -> list[Tensor]:
        encoders = self.trunk.encoders
        return [torch.zeros(count, *each.moments.mean.shape, dtype=each.dtype, device=self.device) for each in encoders]

    def push(self, stacks: list[Tensor], parts: Any, starts: np.ndarray | Tensor) -> list[Tensor]:
        """Add N observations to their stacks, and drop the oldest. Where an episode starts, drop all the others."""
        pushed, starts = [], torch.as_tensor(starts, device=self.device)
        for encoder, stack, part in zip(self.trunk.encoders, stacks, parts, strict=True):
            newest = encoder.shrink(torch.as_tensor(part, device=self.device))
            padding = newest if self.pads_with_first else torch.zeros_like(newest)
            fresh = starts.view(-1, *[1] * (stack.ndim - 1))
            older = [torch.where(fresh, padding, frame) for frame in stack.split(newest.shape[-1], -1)[1:]]
            pushed.append(torch.cat([*older, newest], -1))
        return pushed

    def features(self, stacks: Sequence[Tensor]) -> Tensor:
        """From (B, ...) for each part to (B, hidden_dim)."""
        encoded = [encoder(stack) for encoder, stack in zip(self.trunk.encoders, stacks, strict=True)]
        return self.trunk.joint(torch.cat(encoded, -1))

    def update_moments(self, rollout: Rollout) -> None:
        """From a sample of the steps, since each has thousands of numbers."""
        steps = torch.tensor(rollout.real).nonzero()
        t, n = steps[torch.randperm(len(steps))[:128]].T
        for encoder, stack in zip(self.trunk.encoders, rollout.stacks, strict=True):
            encoder.moments.update(stack[t, n].cpu().double().numpy())

    def forward(self, parts: list[Tensor], stacks: list[Tensor], starts: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The most likely actions in the env's units, and the next call's stacks. Pure torch, so that it exports."""
        stacks = self.push(stacks, parts, starts)
        return self.actor.in_env_units(self.actor(self.features(stacks)).mode()), stacks

    def reset(self) -> None:
        """Tell `act` that the next observation is an episode's first."""
        self.steps, self.stacks = 0, self.empty_stacks(1)
        self.previous: list[np.ndarray] | None = None

    @torch.inference_mode()
    def act(self, observation: Any, deterministic: bool = True) -> Any:
        """One observation as the env gives it, to one action as the env takes it. Call it at every step, in order."""
        if self.steps % self.reader.skip == 0:
            parts = [part[None] for part in self.reader.pooled(self.reader.read(observation), self.previous)]
            stacks = [stack.to(self.device) for stack in self.stacks]
            self.stacks = self.push(stacks, parts, starts=np.array([self.steps == 0]))
            policy = self.actor(self.features(self.stacks))
            self.action = self.to_env(policy.mode() if deterministic else policy.sample())
        self.steps += 1
        if self.steps % self.reader.skip == 0:
            self.previous = self.reader.read(observation)
        action = self.action.copy()
        return action[0, ...] if isinstance(self.action_space, gym.spaces.Box) else action[0]  # a Box takes only arrays

    def to_env(self, actions: Tensor) -> np.ndarray:
        return self.actor.in_env_units(actions).numpy(force=True).astype(self.action_space.dtype)


class ImageEncoder(nn.Module):
    """One camera. `shrink` is applied as images arrive, and `forward` to their stacks."""

    def __init__(self, image: "ImageLayout", args: Args) -> None:
        super().__init__()
        height, width, channels = image.shape
        size, wide, depth = args.image_size, args.channels, args.frame_stack * channels
        self.dtype = torch.from_numpy(np.zeros(0, image.dtype)).dtype
        precision = torch.promote_types(self.dtype, torch.float32)
        self.rows = nn.Buffer(torch.tensor(area_weights(height, size), dtype=precision))  # (S, H)
        self.columns = nn.Buffer(torch.tensor(area_weights(width, size), dtype=precision))  # (S, W)
        self.moments = RunningMoments(size, size, depth)

        self.margin = -(size - 18) % 8  # the convolutions would miss the edges of a side that is not 18 + 8 n
        self.outputs = 2 * wide * (1 + (size + self.margin - 18) // 8) ** 2
        self.network = nn.Sequential(
            convolution(depth, wide, 4),
            nn.ReLU(inplace=True),
            convolution(wide, 2 * wide, 4),
            nn.ReLU(inplace=True),
            convolution(2 * wide, 2 * wide, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )

    def shrink(self, images: Tensor) -> Tensor:
        """From (N, H, W, C) to (N, S, S, C), in the same type and units."""
        shrunk = self.rows @ images.to(self.rows.dtype).flatten(2)  # (N, S, W * C)
        shrunk = torch.einsum("nywc,xw->nyxc", shrunk.unflatten(2, images.shape[2:]), self.columns)
        if self.dtype == torch.uint8:  # a small mark in a mask of 0 and 1 must not be rounded to nothing
            shrunk = shrunk.round().maximum(shrunk.sign())
        return shrunk.to(self.dtype).contiguous()

    def forward(self, stacks: Tensor) -> Tensor:
        """Each channel has one spread, since one for each pixel would magnify those that hardly vary."""
        mean, precision = self.moments.mean, self.rows.dtype
        spread = self.moments.std.square().mean((0, 1)).sqrt()
        varies = spread > 4 * torch.finfo(precision).eps * mean.abs().mean((0, 1)) + 2e-30  # by more than rounding
        scale = (varies / spread).expand_as(mean).to(precision).contiguous()
        inputs = stacks.to(precision, copy=True).sub_(mean.to(precision)).mul_(scale).clamp_(-100, 100).float()
        if self.margin:
            inputs = nn.functional.pad(inputs, (0, 0, 0, self.margin, 0, self.margin))
        return self.network(inputs.permute(0, 3, 1, 2))  # still channels last in memory, which is fastest


def area_weights(length: int, size: int) -> np.ndarray:
    """(size, length): the share of each new pixel that each old one covers. Every old pixel counts equally."""
    edges = np.linspace(0, length, size + 1)
    covered = np.clip(edges[:, None] - np.arange(length), 0, 1)  # how much of each old pixel lies before each edge
    return np.diff(covered, axis=0) * size / length


class VectorEncoder(nn.Module):
    """The numbers beside the images, such as joint angles. Each is standardised by its own mean and spread."""

    def __init__(self, vector_dim: int, args: Args) -> None:
        super().__init__()
        self.dtype, self.outputs = torch.float64, 8 * args.channels
        self.moments = RunningMoments(args.frame_stack * vector_dim)
        self.network = nn.Sequential(linear(args.frame_stack * vector_dim, self.outputs, 2**0.5), nn.ReLU())

    def shrink(self, vectors: Tensor) -> Tensor:
        return vectors

    def forward(self, stacks: Tensor) -> Tensor:
        return self.network(self.moments.standardize(stacks).float())


def convolution(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    layer: Any = nn.Conv2d(inputs, outputs, kernel, stride=2)
    nn.init.orthogonal_(layer.weight, 2**0.5)
    nn.init.zeros_(layer.bias)
    return layer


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

    def __init__(self, hidden_dim: int, space: Any) -> None:
        super().__init__()
        self.space = space
        self.network = linear(hidden_dim, space.low.size, gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(space.low.size))  # wide, so that a car tries releasing its brake
        # An action with an infinite or huge bound is not scaled, and 0 stands for its allowed value nearest to 0.
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (low > -1e18) & (high < 1e18)
        nearest = np.clip(0, low, high)
        low, high = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
        self.centre = nn.Buffer(torch.tensor((high + low) / 2), persistent=False)  # these are the env's, so not saved
        self.radius = nn.Buffer(torch.tensor((high - low) / 2), persistent=False)
        self.low = nn.Buffer(torch.tensor(space.low), persistent=False)
        self.high = nn.Buffer(torch.tensor(space.high), persistent=False)

    def forward(self, features: Tensor) -> Gaussian:
        return Gaussian(self.network(features), self.log_std)

    def in_env_units(self, actions: Tensor) -> Tensor:
        """Stretch [-1, 1] over the env's bounds, and clip. The update needs the action as sampled, not this one."""
        scaled = self.centre + self.radius * actions.reshape(actions.shape[:-1] + self.space.shape)
        return scaled.to(self.low.dtype).clamp(self.low, self.high)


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

    def __init__(self, hidden_dim: int, space: Any) -> None:
        super().__init__()
        self.space, self.sizes = space, choice_sizes(space)
        self.start = nn.Buffer(torch.tensor(getattr(space, "start", 0), dtype=torch.int64), persistent=False)
        self.network = linear(hidden_dim, sum(self.sizes), gain=0.01)

    def forward(self, features: Tensor) -> Categorical:
        logits = self.network(features)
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
        self.std: Tensor = nn.Buffer(torch.full(shape, 1e-30, dtype=torch.float64))  # so the first rollout is blind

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


# ==================================================== Environment =====================================================


def make_env(args: Args, **keywords: Any) -> gym.Env:
    """The env that trains and is evaluated. Add your own wrappers here."""
    wrappers = [load_function("--wrappers", name) for name in args.wrappers]  # first, since they may register the env
    env = open_env(args, **keywords)
    if args.sticky_actions and emulator(env):
        emulator(env).setFloat("repeat_action_probability", 0.25)
        env.get_wrapper_attr("load_game")()  # which is when the emulator reads its settings
    for wrapper in wrappers:
        env = wrapper(env)
    env.set_wrapper_attr("strict_observations", args.check_env)  # for wrappers that flatten, as memory_traces does
    if shows_every_frame(env):
        env = RandomStart(env, args.noop_max, args.use_fire_reset)
    if args.episodic_life and emulator(env):
        env = OneLife(env)
    if args.fallback_limit and not time_limit(env):
        env = gym.wrappers.TimeLimit(env, args.fallback_limit)
    return env


def open_env(args: Args, **keywords: Any) -> gym.Env:
    """The env as it is registered. A mistake in the command gets a message, and a bug in the env its traceback."""
    with suppress(ImportError):
        import mujoco  # which would repeat, for every copy, that Gymnasium's models use the deprecated `settotalmass`

        mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print("MuJoCo:", text, file=sys.stderr))
    advice = "An env from a module is named module:Id"
    try:
        importlib.import_module("ale_py")  # which registers the Atari games
    except ImportError:
        advice += ". An Atari game needs ALE: pip install ale-py"
    try:
        return gym.make(args.env_id, **env_keywords(args) | keywords)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise
        raise UsageError(f"cannot make {args.env_id}: {error}\n{advice}") from None


def time_limit(env: gym.Env) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


def emulator(env: gym.Env) -> Any:
    """The console that an Atari game runs on, or None for any other env."""
    return getattr(env.unwrapped, "ale", None)


def shows_every_frame(env: gym.Env) -> bool:
    """True for an Atari game in which a step is one frame. It is tried, since a wrapper may do the skipping."""
    if emulator(env) is None:
        return False
    env.reset()
    start = emulator(env).getFrameNumber()
    for steps in range(1, 21):  # the number of frames may be random
        _, _, terminated, truncated, _ = env.step(idle_action(env))
        if terminated or truncated or emulator(env).getFrameNumber() != start + steps:
            break
    return emulator(env).getFrameNumber() == start + steps


def idle_action(env: gym.Env) -> Any:
    return np.zeros(env.action_space.shape or (), env.action_space.dtype)[()]


class RandomStart(gym.Wrapper):
    """A game with no sticky actions or random skips would always play alike, and the agent could learn it by heart."""

    def __init__(self, env: gym.Env, noop_max: int, fires: bool) -> None:
        super().__init__(env)
        self.noop_max, self.fires = noop_max, fires
        self.shows_every_frame = True  # tells `Reader` to skip frames

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        fire = sys.modules["ale_py"].Action.FIRE
        if self.fires and fire in emulator(self).getMinimalActionSet():
            emulator(self).act(fire)
        for _ in range(self.np_random.integers(max(1, self.noop_max))):
            observation, _, terminated, truncated, info = self.env.step(idle_action(self))
            if terminated or truncated:
                return self.env.reset(options=options)
        return observation, info


class OneLife(gym.Wrapper):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        lives = emulator(self).lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or emulator(self).lives() < lives, truncated, info


def make_envs(args: Args) -> gym.vector.VectorEnv:
    """`num_envs` copies. In both modes, the step after an episode's last one resets that copy."""
    with make_env(args) as env:  # the emulator makes a screen grey much faster, which is right if no wrapper sees it
        layers = set(re.findall(r"<(\w+)<", str(env))) - {"RandomStart", "OneLife", "TimeLimit", "OrderEnforcing"}
        is_bare = layers <= {"PassiveEnvChecker", "AtariEnv"} and env.spec and "game" in env.spec.kwargs
    keywords = {"obs_type": "grayscale"} if is_bare and not args.color else {}

    def make_copy(seed: int) -> gym.Env:
        with seeded(seed):  # for an env that draws something, such as its layout, as it is built
            return PartsEnv(make_env(args, **keywords), args)

    copies = [partial(make_copy, seed) for seed in make_seeds("training", args.num_envs, args.seed)]
    if args.vectorization == "sync":
        return gym.vector.SyncVectorEnv(copies, copy=False)  # `push` copies what it keeps
    return companion("vector_envs:make_envs", args, copies)


class PartsEnv(gym.Wrapper):
    """The env as training sees it: observations in parts, actions repeated, and of the info only what is used."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args, self.reader, self.ale = args, Reader(env, args), emulator(env)
        self.observation_space = self.reader.parts_space()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # for envs that draw from the global generators instead of from `self.np_random`
            random.seed(seed)
            np.random.seed(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return self.reader.read(observation), logged(info, self.args)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        total, previous, lives = 0.0, None, self.ale and self.ale.lives()
        for left in reversed(range(self.reader.skip)):
            observation, reward, terminated, truncated, info = self.env.step(copy.copy(action))
            total += np.asarray(reward).item()
            if terminated or truncated:
                break
            if left == 1:
                previous = self.reader.read(observation)
        parts = self.reader.pooled(self.reader.read(observation, terminated), previous)
        info = logged(info, self.args)
        if self.ale:
            info["life_lost"] = self.ale.lives() < lives
        return parts, total, bool(terminated), bool(truncated), info


LUMA = np.array([0.2989, 0.587, 0.114], np.float32)  # the shares of red, green and blue in grey


class ImageLayout:
    """How a Box is read as (H, W, C). Its picture is the largest pair of neighbouring axes. All others are channels."""

    def __init__(self, space: gym.spaces.Box, grey: bool = False) -> None:
        pairs = list(itertools.pairwise(space.shape))
        sides = max(pairs, key=lambda pair: (min(pair), pair[0] == pair[1]))
        self.space, self.axis = space, pairs.index(sides)
        others = space.shape[: self.axis] + space.shape[self.axis + 2 :]
        self.to_grey = grey and others[-1:] == (3,)
        self.shape = (*sides, math.prod(others[:-1] if self.to_grey else others))
        # Bounds are never used as a scale. Only 256 levels are worth rounding to, so a mask of 0 and 1 becomes float.
        is_photo = space.dtype == np.uint8 and space.high.max() == 255
        self.dtype = np.dtype(np.uint8) if is_photo else np.promote_types(space.low.dtype, np.float32)

    def read(self, observation: Any) -> np.ndarray:
        """A copy, since an env may draw its next image into the same array."""
        pixels = np.asarray(observation)
        if pixels.shape != self.space.shape:
            raise RunError(f"the env gave an image of shape {pixels.shape}, which does not fit {self.space}")
        if pixels.dtype != np.uint8 and not np.isfinite(pixels).all():
            raise RunError("NaN or infinite observation. If the camera means 'no reading', replace it in a wrapper")
        if pixels.dtype != np.uint8 and self.dtype == np.uint8 and (pixels != pixels.astype(np.uint8)).any():
            raise RunError(f"the env gave a {pixels.dtype} image that {self.space} cannot hold: declare its true type")
        pixels = np.moveaxis(pixels, (self.axis, self.axis + 1), (0, 1))
        if self.to_grey:
            pixels = np.dot(pixels.reshape(-1, 3), LUMA)
            pixels = pixels.round() if self.dtype == np.uint8 else pixels
        return pixels.reshape(self.shape).astype(self.dtype, "C")


class Reader:
    """Splits an observation into its parts, and knows how many of the env's steps make one of the agent's."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        self.strict, spaces = args.check_env, dict(leaves(env.observation_space))
        grey = emulator(env) is not None if args.color is None else not args.color
        self.images = {path: ImageLayout(box, grey) for path, box in images(spaces, args.min_image_side).items()}
        self.vectors = {path: space for path, space in spaces.items() if path not in self.images}
        self.vector_dim = sum(gym.spaces.flatdim(space) for space in self.vectors.values())
        self.flickers = env.has_wrapper_attr("shows_every_frame")
        self.skip = args.frame_skip or (4 if self.flickers else 1)
        self.pools = args.maxpool and self.flickers and self.skip > 1

    def parts_space(self) -> gym.spaces.Tuple:
        boxes = [gym.spaces.Box(0, 1, image.shape, image.dtype) for image in self.images.values()]  # bounds are unused
        if self.vector_dim:
            boxes.append(gym.spaces.Box(0, 1, (self.vector_dim,), np.float64))
        return gym.spaces.Tuple(boxes)

    def read(self, observation: Any, terminated: bool = False) -> list[np.ndarray]:
        parts = [image.read(part_at(observation, path)) for path, image in self.images.items()]
        if self.vector_dim:
            strict = self.strict and not terminated  # nothing reads a terminal observation
            flat = [flatten(space, part_at(observation, path), strict) for path, space in self.vectors.items()]
            parts.append(np.concatenate(flat))
            if not np.isfinite(parts[-1]).all():
                raise RunError(f"NaN or infinite observation beside the images: {parts[-1]}")
        return parts

    def pooled(self, parts: list[np.ndarray], previous: list[np.ndarray] | None) -> list[np.ndarray]:
        """Atari draws some things only on every other frame, so a pixel takes the larger of its last two values."""
        if self.pools and previous is not None:
            for index in range(len(self.images)):
                parts[index] = np.maximum(parts[index], previous[index])
        return parts


def leaves(space: gym.Space, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Every space inside Dicts and Tuples, with the keys that lead to it."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def part_at(observation: Any, path: tuple) -> Any:
    try:
        for key in path:
            observation = observation[key]
    except (TypeError, LookupError):
        raise RunError(f"the env observed {observation!r:.200}, which lacks the {key!r} of its space") from None
    return observation


def images(spaces: dict[tuple, Any], min_side: int) -> dict[tuple, Any]:
    """The parts that are pictures. The others, such as a pose or a table, are numbers, each with its own scale."""
    boxes = {path: ImageLayout(x) for path, x in spaces.items() if isinstance(x, gym.spaces.Box) and x.low.ndim > 1}
    sides = {path: min(box.shape[:2]) for path, box in boxes.items() if min(box.shape[:2]) >= 5 or not path}
    least = min(min_side, max(sides.values(), default=0))
    return {path: spaces[path] for path, side in sides.items() if side >= least or boxes[path].dtype == np.uint8}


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


def logged(info: dict, args: Args) -> dict[str, float]:
    return {key: np.asarray(info.get(key), np.float64).item() for key in args.log_info}  # NaN if it is left out


def make_seeds(use: str, count: int, *entropy: int) -> list[int]:
    """Each use has its own range. They are hashed, so that runs with neighbouring seeds share no env stream."""
    low, size = {"training": (0, 2**30), "scoring": (2**30, 2**29), "choosing": (3 * 2**29, 2**29)}[use]
    return (low + np.random.SeedSequence(entropy, spawn_key=[low]).generate_state(count) % size).tolist()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators. Afterwards, the caller has them back as they were."""
    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


# ===================================================== Evaluation =====================================================

MAX_EPISODE_STEPS = 200_000  # an episode with no time limit that lasts this long is taken for endless
MAX_VIDEO_FRAMES = 1000


def play(agent: Agent, env: gym.Env, seed: int, args: Args, watch: Callable = lambda _: None) -> dict[str, float]:
    """One episode, in which nothing is learned. `watch` gets each step's observation."""
    total, length, terminated, truncated = 0.0, 0, False, False
    with seeded(seed):
        agent.reset()
        observation, info = env.reset(seed=seed)
        while not (terminated or truncated):
            if length == MAX_EPISODE_STEPS and not time_limit(env):
                raise RunError(f"an episode has not ended in {length:,} steps. If none does, add --fallback-limit 1000")
            observation, reward, terminated, truncated, info = env.step(agent.act(observation, args.eval_deterministic))
            total, length = total + np.asarray(reward).item(), length + 1
            watch(observation)
    check_finite(length, evaluation_reward=total)
    length = math.ceil(length / agent.reader.skip)  # in the agent's steps, as in training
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
    """Film the env's own `render`, or if it has none, its first camera."""
    with make_env(args) as env:
        can_ask = "rgb_array" in env.metadata.get("render_modes", ()) and env.render_mode != "rgb_array"
    with make_env(args, **{"render_mode": "rgb_array"} if can_ask else {}) as env:
        fps = 60 if agent.reader.flickers else env.metadata.get("render_fps") or 20  # ALE's 30 is not its true rate
        frames: list[Image.Image] = []
        steps, stride = itertools.count(), math.ceil(fps / 25)

        def shoot(observation: Any) -> None:
            if next(steps) % stride == 0 and len(frames) < MAX_VIDEO_FRAMES:
                view = env.render() if env.render_mode == "rgb_array" else visible(agent.reader.read(observation)[0])
                frames.append(Image.fromarray(np.array(view)))

        play(agent, env, seed, args, shoot)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=1000 * stride / fps, loop=0)
    return path


def visible(image: np.ndarray) -> np.ndarray:
    """(H, W, C) as a picture: RGB if it has three channels, or else all of them side by side in grey."""
    if image.dtype != np.uint8:
        axes = None if image.shape[2] == 3 else (0, 1)  # a depth channel has units of its own
        image = image - image.min(axes)
        image = (255 * image / (image.max(axes) + 1e-30)).round().astype(np.uint8)
    return image if image.shape[2] == 3 else np.hstack(list(np.moveaxis(image, 2, 0)))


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


def load_agent(source: str | Path, **settings: Any) -> Agent:
    """The trained agent of a run folder or .pt file. Call `agent.reset()` as an episode starts, then `agent.act`."""
    with seeded(0):
        return make_agent(settled(Args(evaluate=str(source), **settings))).eval()


def make_agent(args: Args) -> Agent:
    """A new agent, or the saved one that --evaluate, --resume or --init-from names."""
    with make_env(args) as env:
        check_env(env, args)
        first = [] if args.evaluate else try_env(env, args)
        agent = Agent(env, args)
    if source := args.evaluate or args.resume:
        load_weights(agent, env, read_checkpoint(source), strict=True)
    elif args.init_from:
        load_weights(agent, env, read_checkpoint(args.init_from), strict=True)
        agent.return_moments.count.zero_()  # the new task's rewards may have another size
        agent.advantage_moments.count.zero_()
        if agent.reader.vector_dim:
            moments, vector = agent.trunk.encoders[-1].moments, torch.tensor(first[-1]).tile(args.frame_stack)
            moved = ~moments.varies() & (moments.mean != vector)  # a constant's new value must not pass for variation
            moments.mean[moved], moments.std[moved] = vector[moved], 1e-30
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
    """The policy's outputs for some made-up stacks. A file with other layers or another policy gives others."""
    stacks = []
    for encoder in agent.trunk.encoders:
        mean, std = encoder.moments.mean, encoder.moments.std
        stacks.append(mean + std * torch.arange(8 * mean.numel()).sin().view(8, *mean.shape).to(agent.device))
    with seeded(0):
        features = agent.eval().features(stacks)  # these tell two trunks apart even under a policy with no preference
        policy = agent.actor(features)
        outputs = policy.mode(), policy.log_prob(policy.mode()), agent.actor.in_env_units(policy.mode()), features
    agent.train()
    return [output for output in outputs if output.is_floating_point()]  # rounding could tip a discrete choice


# ============================================ Checks and the command line =============================================

OWN_NAMES = {"return", "length", "episodic_return", "episodic_length", "terminated"}  # no key of --log-info may be one
OWN_NAMES |= {"SPS", "learning_rate", "reward_per_step", "tied_groups", "simulator_steps"}
POSITIVE = """total_timesteps num_envs eval_episodes fallback_limit max_memory_gb update_epochs num_minibatches
    learning_rate num_steps clip_coef max_grad_norm frame_stack frame_skip min_image_side trunk_rate channels window"""
NOT_NEGATIVE = "eval_every ent_coef vf_coef soap_dim noop_max"
RANGES = {"gamma": (0, 1), "gae_lambda": (0, 1), "image_size": (24, math.inf), "seed": (0, 2**32 - 1)}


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
    of_env = {"env_id", "env_kwargs", "wrappers", "sticky_actions", "noop_max", "frame_skip"}
    of_env |= {"use_fire_reset", "maxpool", "episodic_life"}
    if given.get("resume"):
        saved = vars(load_args(given["resume"]))
        free |= {"resume", "run_dir", "total_timesteps", "eval_every", "max_memory_gb"}
        return saved, saved.keys() - free - {"track", "wandb_project_name", "wandb_entity"}
    if given.get("evaluate"):
        saved = vars(load_args(given["evaluate"])) | {"capture_video": False, "render": False}
        free |= {"evaluate", "run_dir", "check_env", "seed"} | of_env
        return saved, saved.keys() - free
    if given.get("init_from"):
        saved = vars(load_args(given["init_from"]))
        fixed = {"image_size", "min_image_side", "color", "frame_stack", "stack_padding", "channels"}
        return {name: saved[name] for name in fixed | of_env | {"fallback_limit", "gamma"}}, fixed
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


def check_env(env: gym.Env, args: Args) -> None:
    space = env.action_space
    is_box = isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating)
    is_discrete = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary)
    require(is_box or is_discrete, f"cannot act in {space}: try --wrappers mixed_actions:Flat")
    if not images(dict(leaves(env.observation_space)), args.min_image_side):
        raise UsageError(f"{args.env_id} observes {env.observation_space}, which has no image: use ppo_continuous.py")
    if (args.sticky_actions or args.episodic_life) and emulator(env) is None:
        raise UsageError("--sticky-actions is for Atari games only, and so is --episodic-life")
    if args.sticky_actions and env_keywords(args).get("repeat_action_probability", 0.25) != 0.25:
        raise UsageError("--sticky-actions conflicts with the repeat_action_probability in --env-kwargs")
    if args.check_env and (env.has_wrapper_attr("obs_rms") or env.has_wrapper_attr("return_rms")):
        raise UsageError("drop NormalizeObservation and NormalizeReward: their statistics would be lost after training")


def try_env(env: gym.Env, args: Args) -> list[np.ndarray]:
    """Refuse an env that cannot be read, or whose rollouts would be too large. Returns a first observation's parts."""
    unreadable = "cannot read this env as it is, but --wrappers can change it"
    with refusing(unreadable, NotImplementedError, ValueError):
        wrapped = PartsEnv(env, args)
    with refusing(unreadable, RunError):  # a bug in the env's own reset keeps its traceback
        first = wrapped.reset(seed=args.seed % 2**30)[0]
    needed = gigabytes_needed(first, args)
    if needed > args.max_memory_gb:
        advice = "lower --num-envs, --num-steps or --image-size, or raise --max-memory-gb"
        raise UsageError(f"this run needs about {needed:.3g} GB, and the limit is {args.max_memory_gb:g}: {advice}")
    return first


def gigabytes_needed(parts: list[np.ndarray], args: Args) -> float:
    """The factors are bytes per number, over all its copies."""
    total, pixels, steps = 0, args.image_size**2, (args.window * args.num_steps + 1) * args.num_envs
    for part in parts:
        stack = args.frame_stack * (pixels * part.shape[2] if part.ndim == 3 else part.size)
        encoded = args.channels * (pixels // 32 if part.ndim == 3 else 8)
        total += args.num_envs * part.size * (8 + 6 * part.itemsize)  # at full size, as it arrives
        total += steps * stack * 4 * part.itemsize  # the window, and its batch
        total += max(128, steps // args.num_minibatches) * (stack * 16 + 100 * encoded)  # the layers' outputs
        total += 32 * 8 * args.channels * (encoded + 5 * args.channels)  # the weights
    return total / 1e9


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
