"""GRPO (Group Relative Policy Optimization) for discrete actions, in one file.

    python grpo_cartpole.py --n-groups 3
    python grpo_cartpole.py --env-id Acrobot-v1 --n-groups 4 --total-timesteps 400000

There is no critic: episodes are judged against each other. Each iteration:
  1. Play `num_envs` whole episodes side by side.
  2. Give every step an advantage, by comparing its episode with the others.
  3. For a few epochs, make the better actions likelier, within a clip range.

Two algorithms go by this name, and `--advantage` picks one:
  rank    The form met in control tasks. Episodes are grouped by their return, and better groups weigh more.
  zscore  The form of DeepSeekMath (Shao et al. 2024, arXiv 2402.03300). A group shares a start state, as completions
          share a prompt, and an episode's advantage is its return's z-score within the group.

Departures from that paper: the loss is a mean over all steps, not over episodes first, and it has no KL term. That
term holds a language model near its pretrained reference. Here the first policy is random, and not worth staying near.

Shapes: T steps of the longest episode, N episodes, G groups, B real steps in a batch, obs_dim flat observation size.
"""

import io
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import reduce
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.optim.adam import adam
from tqdm import tqdm

# ======================================================= Settings =====================================================

SCRIPT = "grpo_cartpole"
DEFAULT_EPISODE_STEPS = 1000  # where the episodes of an env with no time limit are cut
RELU_GAIN = math.sqrt(2)  # makes up for the half of a signal that ReLU drops
ArrayFunction = Callable[[np.ndarray], np.ndarray]


@dataclass
class Args:
    """Train a GRPO agent on an env with discrete actions."""

    advantage: Literal["rank", "zscore"] = "rank"
    """rank: group episodes by return and weight the better groups more; zscore: compare episodes that share a start"""
    n_groups: int = 3
    """groups that each iteration's episodes are split into"""
    baseline: bool = True
    """rank only: subtract the mean return-to-go; without it, negative rewards push hardest against the best episodes"""
    gamma: float = 0.995
    """rank only: discount per step in the return-to-go; nearer 1 looks further ahead"""
    num_envs: int = 16
    """episodes played side by side in each iteration"""
    clip_coef: float = 0.2
    """how far an action's probability ratio may move from 1 and still be rewarded; higher takes bolder steps"""
    ent_coef: float = 0.0
    """weight of the entropy bonus; higher keeps the policy exploring"""
    update_epochs: int = 4
    """passes over each batch; more learns more per step and takes longer"""
    num_minibatches: int = 4
    """gradient steps per pass"""
    learning_rate: float = 1e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the run"""
    hidden_dim: int = 64
    """width of each of the two hidden layers"""
    init_gain: float = RELU_GAIN
    """scale of the hidden layers' initial weights; lower helps where most inputs are noise, as on Ant"""
    norm_obs: bool = True
    """standardise observations by their running mean and spread"""

    env_id: str = "CartPole-v1"
    """a Gymnasium id, or module:Id for an env that a module in the working directory registers"""
    total_timesteps: float = 200_000
    """real env steps to train for, rounded up to whole iterations"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make, such as '{"max_episode_steps": 300}'"""
    seed: int = 1
    """the same seed gives the same run"""
    vectorization: Literal["auto", "sync", "async", "envpool"] = "auto"
    """auto: an env's NumPy-batched form if usable, else sync; async: a process per env; envpool: C++ on all cores"""
    cuda: bool = False
    """put the networks on the GPU; small ones are faster on the CPU"""
    exp_name: str = SCRIPT
    """names the experiment in the run folder, reports and wandb"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder with its saved settings; --total-timesteps may extend it"""
    evaluate: str | None = None
    """evaluate the run in this folder, with no training"""
    eval_episodes: int = 20
    """episodes in the final evaluation"""
    eval_deterministic: bool = True
    """evaluate with the most likely action instead of a sampled one"""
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

    def __post_init__(self) -> None:
        require(self, "above 0", lambda x: x > 0, "clip_coef")
        require(self, "at least 0", lambda x: x >= 0, "ent_coef")
        require(self, "at least 1", lambda x: x >= 1, "n_groups")
        check_common_settings(self)
        fewest = self.n_groups * (2 if self.advantage == "zscore" else 1)  # a z-score needs two episodes to compare
        if self.num_envs < fewest and not (self.resume or self.evaluate):
            raise UsageError(
                f"--n-groups {self.n_groups} with --advantage {self.advantage} needs at least {fewest} episodes, but"
                f" --num-envs is {self.num_envs}: lower --n-groups or raise --num-envs"
            )
        if self.advantage == "zscore" and not self.baseline:
            raise UsageError("--no-baseline applies to --advantage rank only: drop one of them")


# ======================================================= Networks =====================================================


def mlp(inputs: int, hidden_dim: int, outputs: int, last_gain: float, init_gain: float = RELU_GAIN) -> nn.Sequential:
    """Two ReLU layers. A small `last_gain` starts a policy with almost no preference between actions."""
    layers = nn.Linear(inputs, hidden_dim), nn.Linear(hidden_dim, hidden_dim), nn.Linear(hidden_dim, outputs)
    for layer, gain in zip(layers, (init_gain, init_gain, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def in_numpy(network: nn.Module, device: torch.device) -> ArrayFunction:
    """A network as a function on arrays, for acting: on so few inputs, torch's overhead outweighs the arithmetic."""
    if type(network) is nn.Sequential:
        layers = [in_numpy(layer, device) for layer in network]
        return lambda inputs: reduce(lambda x, layer: layer(x), layers, inputs)  # each layer in turn
    if type(network) is nn.Linear and network.bias is not None:
        weight, bias = network.weight.numpy(force=True).T.copy(), network.bias.numpy(force=True)
        return lambda x: x.dot(weight) + bias
    if type(network) is nn.ReLU:
        return lambda x: np.maximum(x, 0)
    return lambda x: network(torch.as_tensor(x, device=device)).numpy(force=True)  # any other layer stays in torch


def drawn_ahead(draw: Callable[[], np.ndarray]) -> Iterator[np.ndarray]:
    """The rows of one `draw()` after another. Noise for many steps costs little more to draw than noise for one."""
    while True:
        yield from draw()


class Categorical(NamedTuple):
    """A choice among actions, written out to spare the overhead of torch.distributions."""

    log_probs: Tensor  # (..., number of actions)

    def sample(self) -> Tensor:
        """The Gumbel-max trick: add -log(exponential noise) to each log-probability, and take the largest."""
        noise = torch.empty(self.log_probs.shape).exponential_()  # the CPU's generator is the one that is saved
        return (self.log_probs - noise.log().to(self.log_probs.device)).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.take_along_dim(actions.unsqueeze(-1), -1).squeeze(-1)

    def entropy(self) -> Tensor:
        """The mean over states."""
        return -(self.log_probs.exp() * self.log_probs).sum(-1).mean()


class CategoricalActor(nn.Module):
    """The network gives one logit per action."""

    def __init__(self, obs_dim: int, space: gym.spaces.Discrete, hidden_dim: int, init_gain: float = RELU_GAIN) -> None:
        super().__init__()
        self.space = space
        self.network = mlp(obs_dim, hidden_dim, int(space.n), last_gain=0.01, init_gain=init_gain)

    def forward(self, observations: Tensor) -> Categorical:
        return Categorical(self.network(observations).log_softmax(-1))

    def sampler(self, device: torch.device, steps: int, count: int) -> ArrayFunction:
        """`forward(inputs).sample()` in NumPy, for `count` inputs a step, with noise drawn `steps` steps at a time."""
        network = in_numpy(self.network, device)  # no softmax, which would only shift all logits alike
        noise = drawn_ahead(lambda: np.log(torch.empty(steps, count, int(self.space.n)).exponential_().numpy()))
        return lambda inputs: (network(inputs) - next(noise)).argmax(-1)

    def to_env(self, actions: Tensor | np.ndarray) -> np.ndarray:
        return (as_array(actions) + self.space.start).astype(self.space.dtype)


class RunningMoments(nn.Module):
    """Mean and standard deviation of everything seen so far, held in buffers so that they are saved with the agent."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("std", torch.ones(shape, dtype=torch.float64))

    def update(self, values: np.ndarray) -> None:
        """Pooled variance = the weighted mean of the two variances + the variance between the two means."""
        self.count += len(values)
        share = len(values) / int(self.count)
        shift, variance = self.mean.new_tensor(values.mean(0)) - self.mean, self.mean.new_tensor(values.var(0))
        self.mean += share * shift
        pooled = (1 - share) * self.std**2 + share * variance + share * (1 - share) * shift**2
        self.std = pooled.sqrt().clamp(min=1e-4)  # a constant must not be divided by 0

    def centre_on_first(self, values: np.ndarray) -> None:
        """Until there are statistics, a rough mean keeps observations far from 0 from saturating the network."""
        if self.count == 0:
            self.mean = self.mean.new_tensor(values.mean(0, dtype=np.float64))


class Agent(nn.Module):
    """Everything that is learned: the actor and the normaliser."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.observation_space, self.norm_obs = env.observation_space, args.norm_obs
        obs_dim, space = gym.spaces.flatdim(env.observation_space), env.action_space
        if not isinstance(space, gym.spaces.Discrete):
            raise unsupported_actions(space)
        self.actor = CategoricalActor(obs_dim, space, args.hidden_dim, args.init_gain)
        self.observation_moments = RunningMoments(obs_dim)

    @property
    def device(self) -> torch.device:
        return self.observation_moments.mean.device

    def normalizer(self) -> ArrayFunction:
        """From flat observations (..., obs_dim) to a network's inputs. The clip keeps a rare outlier harmless."""
        if not self.norm_obs:
            return lambda x: x.astype(np.float32)
        mean, std = as_array(self.observation_moments.mean), as_array(self.observation_moments.std)
        return lambda x: np.minimum(np.maximum((x - mean) / std, -10), 10).astype(np.float32)  # np.clip costs more

    def normalize(self, observations: np.ndarray) -> Tensor:
        return torch.as_tensor(self.normalizer()(np.asarray(observations)), device=self.device)

    def sampler(self, observations: np.ndarray, steps: int) -> ArrayFunction:
        """From observations (N, obs_dim) to sampled actions, until the next update.

        The observations given here set N and test the sampler. Noise is drawn `steps` steps at a time.
        """
        normalize, sample = self.normalizer(), self.actor.sampler(self.device, steps, len(observations))
        check_sampler(self, normalize(observations))
        return lambda x: sample(normalize(x))

    @torch.inference_mode()
    def act(self, observation: Any, deterministic: bool = True) -> Any:
        """One observation as the env gives it, to one action as the env takes it."""
        flat = np.asarray(gym.spaces.flatten(self.observation_space, observation), np.float64)
        policy = self.actor(self.normalize(flat))
        return self.actor.to_env(policy.mode() if deterministic else policy.sample())


# ====================================================== Experience ====================================================


class Rollout(NamedTuple):
    """One whole episode per column. Row t holds an action together with the reward that it caused."""

    observations: np.ndarray  # (T, N, obs_dim)
    actions: Tensor  # (T, N)
    rewards: np.ndarray  # (T, N), 0 once the episode has ended
    real: np.ndarray  # (T, N), False once the episode has ended


def make_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """One env as the user registered it, with a time limit if it has none."""
    env = open_env(args, render_mode)
    return env if time_limit(env) else gym.wrappers.TimeLimit(env, DEFAULT_EPISODE_STEPS)


class FlatEnv(gym.Wrapper):
    """Flat observations of any space, and no `info`, which is never read and which a vector env is slow to merge."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env if is_flat(env.observation_space) else gym.wrappers.FlattenObservation(env))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # for envs that draw from the global generators instead of from `self.np_random`
            random.seed(seed)
            np.random.seed(seed)
        return self.env.reset(seed=seed, options=options)[0], {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        return *self.env.step(action)[:4], {}


class OneEpisode(gym.Wrapper):
    """After its episode, stand idle until the next seeded reset, instead of simulating steps that nobody reads."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.idle = seed is None  # the vector env's own reset after an ending carries no seed
        if not self.idle:
            self.start = self.env.reset(seed=seed, options=options)
        return self.start

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        return (self.start[0], 0.0, False, False, {}) if self.idle else self.env.step(action)


def make_envs(args: Args) -> gym.vector.VectorEnv:
    # A NumPy-batched env takes one seed for all copies, so it cannot give a group the same start.
    return vectorize(args, lambda: OneEpisode(FlatEnv(make_env(args))), allow_native=args.advantage == "rank")


def start_groups(num_envs: int, n_groups: int) -> np.ndarray:
    """The group of each episode under zscore: near-equal runs of neighbours, such as 0 0 0 1 1 2 2."""
    return np.arange(num_envs) * n_groups // num_envs


def collect_rollout(envs: gym.vector.VectorEnv, agent: Agent, args: Args, global_step: int) -> Rollout:
    """Reset every env and play each one's episode to its end."""
    seeds = training_seeds(args.seed, global_step, args.num_envs)
    if args.advantage == "zscore":
        groups = start_groups(args.num_envs, args.n_groups)
        observation = reset_envs(envs, [seeds[group] for group in groups])
        if (observation != observation[np.searchsorted(groups, groups)]).any():
            raise RunError("zscore needs one seed to give one start: have reset(seed=...) draw from self.np_random")
    else:
        observation = reset_envs(envs, seeds)
    agent.observation_moments.centre_on_first(observation)

    rows, playing = [], np.ones(args.num_envs, bool)
    sample = agent.sampler(observation, steps=64)  # no limit on an episode: more noise is drawn when this runs out
    while still_playing := int(np.count_nonzero(playing)):
        state = observation.astype(np.float64)  # a copy, since the vector env reuses its array
        action = sample(state)
        observation, reward, terminated, truncated, _ = envs.step(agent.actor.to_env(action))
        global_step += still_playing
        check_finite(global_step, observation=observation, reward=reward)
        rows.append((state, action, reward, playing))
        playing = playing & ~(terminated | truncated)
    observations, actions, rewards, real = map(np.array, zip(*rows, strict=True))
    rewards = rewards.astype(np.float64) * real  # an env that has ended may have played on, which must not count
    return Rollout(observations, torch.as_tensor(actions, device=agent.device), rewards, real)


# ====================================================== Advantages ====================================================


def returns_to_go(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """R_t = r_t + gamma * R_(t+1), for rewards (T, N)."""
    to_go = rewards.copy()
    for t in reversed(range(len(rewards) - 1)):
        to_go[t] += gamma * to_go[t + 1]
    return to_go


def rank_weights(returns: np.ndarray, n_groups: int) -> np.ndarray:
    """g / G for each episode, where g counts its group from 1 at the worst. Ties all take their middle rank."""
    ordered = np.sort(returns)
    rank = (np.searchsorted(ordered, returns, "left") + np.searchsorted(ordered, returns, "right") - 1) // 2
    return (rank * n_groups // len(returns) + 1) / n_groups


def rank_advantages(rewards: np.ndarray, real: np.ndarray, n_groups: int, gamma: float, baseline: bool) -> np.ndarray:
    """A_t = weight * (R_t - mean of R_t over all N episodes), scaled to unit spread over the real steps. (T, N)."""
    returns = rewards.sum(0)
    if returns.min() == returns.max():
        return np.zeros_like(rewards)  # no episode is better than another
    to_go = returns_to_go(rewards, gamma)
    if baseline:
        to_go -= to_go.mean(1, keepdims=True)  # ended episodes count as 0, so that outlasting them shows
    advantages = rank_weights(returns, n_groups) * to_go * real
    return advantages / (advantages[real].std() or 1.0)


def zscore_advantages(rewards: np.ndarray, real: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A = (return - group mean) / group standard deviation, at every step of an episode. (T, N)."""
    returns, scores = rewards.sum(0), np.zeros(len(groups))
    for group in np.unique(groups):
        peers = returns[groups == group]
        if peers.min() < peers.max():  # a group that ties keeps 0
            scores[groups == group] = (peers - peers.mean()) / peers.std()
    return scores * real


class Batch(NamedTuple):
    """The real steps of a rollout, ready for the update."""

    observations: Tensor  # (B, obs_dim), normalised
    actions: Tensor  # (B,)
    log_probs: Tensor  # (B,), under the policy that acted
    advantages: Tensor  # (B,)


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Log-probabilities take one pass here, instead of one per step while acting."""
    rewards, real = rollout.rewards, rollout.real
    if args.advantage == "rank":
        advantages = rank_advantages(rewards, real, args.n_groups, args.gamma, args.baseline)
    else:
        advantages = zscore_advantages(rewards, real, start_groups(args.num_envs, args.n_groups))
    observations, actions = agent.normalize(rollout.observations[real]), rollout.actions[real]
    log_probs = agent.actor(observations).log_prob(actions)
    return Batch(observations, actions, log_probs, observations.new_tensor(advantages[real]))


# ======================================================== Update ======================================================


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Shuffle, and split into `count` near-equal parts, none of them empty."""
    order = torch.randperm(len(batch.actions)).to(batch.actions.device)
    parts = [column.index_select(0, order).tensor_split(min(count, len(order))) for column in batch]
    return (Batch(*columns) for columns in zip(*parts, strict=True))


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """-mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A)): moving past the clip range earns nothing more."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages).mean()


def ratio_metrics(log_ratio: Tensor, clip_coef: float) -> dict[str, float]:
    """Two estimates of KL(old || new), of which `approx_kl` is the less noisy, and the share of clipped ratios."""
    return {
        "losses/approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "losses/old_approx_kl": -log_ratio.mean().item(),
        "losses/clipfrac": (log_ratio.expm1().abs() > clip_coef).float().mean().item(),
    }


def update(agent: Agent, optimizer: "Adam", batch: Batch, args: Args) -> dict[str, float]:
    """Train the actor on one batch. Returns the metrics to log."""
    for _ in range(args.update_epochs):
        log_ratios = []
        for part in minibatches(batch, args.num_minibatches):
            policy = agent.actor(part.observations)
            log_ratio = policy.log_prob(part.actions) - part.log_probs
            policy_loss = clipped_policy_loss(log_ratio.exp(), part.advantages, args.clip_coef)
            entropy = policy.entropy()

            optimizer.zero_grad()
            (policy_loss - args.ent_coef * entropy).backward()
            optimizer.step()
            log_ratios.append(log_ratio.detach())
    metrics = ratio_metrics(torch.cat(log_ratios), args.clip_coef)
    return metrics | {"losses/policy_loss": policy_loss.item(), "losses/entropy": entropy.item()}


# ======================================================= Training =====================================================


def train(args: Args) -> dict[str, float]:
    """Train (or resume, or only evaluate) an agent, and return the run's summary."""
    args = with_saved_settings(args)
    if args.evaluate:
        return evaluate_saved(args, Path(args.evaluate))
    agent = make_agent(args)
    optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    with closing(make_envs(args)) as envs, Run(args, agent, optimizer) as run:
        while run.global_step < args.total_timesteps:
            remaining = 1 - run.global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1)
            rollout = collect_rollout(envs, agent, args, run.global_step)
            batch = make_batch(agent, rollout, args)
            metrics = update(agent, optimizer, batch, args)
            # Only now, so that the update saw the same inputs as the policy that acted, and its ratios started at 1.
            agent.observation_moments.update(rollout.observations[rollout.real])
            episodes = list(zip(rollout.rewards.sum(0), rollout.real.sum(0), strict=True))
            run.log(len(batch.actions), episodes, metrics)
        return run.finish()


def play_episode(agent: Agent, env: gym.Env, seed: int, deterministic: bool) -> Iterator[float]:
    """Yield the rewards of one episode. Nothing is learned, and the normalisers stay as they are."""
    seed_global_generators(seed)
    observation, _ = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation, deterministic))
        yield float(reward)


def evaluate(agent: Agent, args: Args) -> np.ndarray:
    """The returns of `eval_episodes` episodes in Gymnasium's own env, from starts that training never saw."""
    with closing(make_env(args)) as env:
        seeds = evaluation_seeds(args.seed, args.eval_episodes)
        return np.array([sum(play_episode(agent, env, seed, args.eval_deterministic)) for seed in seeds])


# ================================ Bookkeeping: no reinforcement learning below this line ==============================

FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 5
MAX_ROLLOUT_NUMBERS = 2**28


class UsageError(ValueError):
    """The command cannot work as given. Raised before anything is written; exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on. Its last checkpoint stands; exit status 1."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(args: Args, valid: str, is_valid: Callable[[float], bool], names: str) -> None:
    for name in names.split():
        value = getattr(args, name)
        if value is not None and not (abs(value) < math.inf and is_valid(value)):
            raise UsageError(f"{flag(name)} is {value}, but must be a finite number {valid}")


def check_common_settings(args: Args) -> None:
    require(args, "at least 1", lambda x: x >= 1, "total_timesteps update_epochs num_minibatches")
    require(args, "from 1 to 65,536", lambda x: 1 <= x <= 65_536, "num_envs eval_episodes")
    require(args, "from 1 to 4,096", lambda x: 1 <= x <= 4096, "hidden_dim")
    require(args, "from 0 to 4,294,967,295", lambda x: 0 <= x < 2**32, "seed")
    require(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma")
    require(args, "above 0", lambda x: x > 0, "learning_rate init_gain")
    args.total_timesteps = math.ceil(args.total_timesteps)  # a float only so that 1e6 parses
    if not re.fullmatch(r"(\w[\w.-]*:)?[^:]+", args.env_id):
        raise UsageError(f"--env-id is {args.env_id}, but must be Id or module:Id, such as my_envs:Maze-v0")
    if args.resume and args.evaluate:
        raise UsageError("--resume and --evaluate conflict: give one of them")
    if args.cuda and not torch.cuda.is_available():
        raise UsageError("--cuda was given, but torch finds no CUDA device")


def check_finite(global_step: int, /, **values: Any) -> None:
    for name, value in values.items():
        if np.count_nonzero(finite := np.isfinite(value)) < finite.size:  # `all` is slower, and this runs every step
            raise RunError(f"NaN or infinite {name} at step {global_step}")


def as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def check_sampler(agent: Agent, inputs: np.ndarray) -> None:
    """From the same random numbers, the policy that acts must draw the same actions as the one that is trained."""
    inputs = np.resize(inputs, (256, inputs.shape[1]))
    with torch.random.fork_rng(devices=[]):
        expected = as_array(agent.actor(torch.as_tensor(inputs, device=agent.device)).sample())
    with torch.random.fork_rng(devices=[]):
        differences = np.abs(agent.actor.sampler(agent.device, 1, len(inputs))(inputs) - expected)
    if (differences > 1e-4 * (1 + np.abs(expected).max())).mean() > 0.01:  # rounding may tip a near tie
        raise RunError("the actor's `sampler` does not draw what its `forward` and `sample` do: change it to match")


class Adam:
    """torch.optim.Adam(fused=True), from its functional form. The class loads torch's compiler: 1 s and 60 MB."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        self.parameters = dict(enumerate(parameters))
        group = {"lr": lr, "betas": (0.9, 0.999), "eps": eps, "weight_decay": 0, "fused": True}
        self.param_groups: list[dict[str, Any]] = [group | {"params": list(self.parameters)}]
        self.state = {
            index: {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p), "step": p.new_zeros(())}
            for index, p in self.parameters.items()
        }

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        rows = [(p, p.grad, *self.state[index].values()) for index, p in self.parameters.items() if p.grad is not None]
        parameters, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
        group = self.param_groups[0]
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "fused")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adam(parameters, gradients, means, squares, [], steps, **settings)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state, "param_groups": self.param_groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for index, state in saved["state"].items():
            for name, value in state.items():
                self.state[index][name].copy_(value)


def unsupported_actions(space: gym.Space) -> UsageError:
    advice = "No script here does: wrap the env so that it takes Discrete or floating-point Box actions"
    if isinstance(space, gym.spaces.Discrete):
        advice = "Use grpo_cartpole.py, trpo.py or hybrid_grpo.py"
    elif isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        advice = "Use ppo_continuous.py, trpo.py or hybrid_grpo.py"
    return UsageError(f"{SCRIPT}.py does not handle the action space {space}. {advice}")


def training_seeds(seed: int, global_step: int, count: int) -> list[int]:
    """Hashed, so that runs with neighbouring seeds share no env stream. Always below 2^31."""
    return (np.random.SeedSequence([seed, global_step]).generate_state(count) // 2).tolist()


def evaluation_seeds(seed: int, count: int) -> list[int]:
    return [2**31 + low_seed for low_seed in training_seeds(seed, 0, count)]


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def is_flat(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def time_limit(env: gym.Env) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


def open_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """`gym.make`, with a plain message for a mistake in the command. A bug in the env keeps its traceback."""
    try:
        kwargs = {**json.loads(args.env_kwargs), **({"render_mode": render_mode} if render_mode else {})}
    except (ValueError, TypeError):
        raise UsageError(f'--env-kwargs must be a JSON object like {{"g": 9.8}}, not {args.env_kwargs}') from None
    if not isinstance(steps := kwargs.get("max_episode_steps", 1), int) or steps < 1:
        raise UsageError(f"max_episode_steps in --env-kwargs is {steps!r}, but must be a whole number, at least 1")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for module:Id
    try:
        return gym.make(args.env_id, **kwargs)
    except ModuleNotFoundError as error:
        advice = "Install it with pip, or if it is your own, run from the folder that holds it"
        raise UsageError(f"cannot make {args.env_id}: {error}. {advice}") from None
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and not any(f"keyword argument '{key}'" in str(error) for key in kwargs):
            raise
        raise UsageError(f"cannot make {args.env_id}: {error}") from None


def make_agent(args: Args, num_steps: int | None = None, samples_per_step: int = 1) -> Agent:
    """A fresh agent, once the settings are known to fit the env. `num_steps` defaults to a whole episode."""
    torch.set_num_threads(1)  # more threads slow networks this small, and change the order of their sums
    with closing(make_env(args)) as env:
        if not env.observation_space.is_np_flattenable:
            raise UsageError(f"the observation space {env.observation_space} has no fixed size to flatten to")
        rows = args.num_envs * (num_steps or time_limit(env) or DEFAULT_EPISODE_STEPS)
        obs_dim = gym.spaces.flatdim(env.observation_space)
        if (samples := rows * samples_per_step) * (obs_dim + args.hidden_dim) > MAX_ROLLOUT_NUMBERS:
            size = f"{samples:,} samples x ({obs_dim:,} inputs + {args.hidden_dim} hidden units)"
            raise UsageError(f"a rollout of {size} passes the limit of {MAX_ROLLOUT_NUMBERS:,}: use fewer samples")
        require(args, f"from 1 to {rows}, the samples in a rollout", lambda x: x <= rows, "num_minibatches")
        seed_global_generators(args.seed)
        return Agent(env, args).to("cuda" if args.cuda else "cpu")


class EnvPool(gym.vector.VectorWrapper):
    """EnvPool takes seeds only when a pool is built, so a seeded reset builds a new one."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        try:
            import envpool
        except ImportError:
            raise UsageError("--vectorization envpool needs EnvPool: pip install envpool") from None
        if args.env_id not in envpool.list_all_envs() or not is_flat(env.observation_space):
            raise UsageError(f"EnvPool has no {args.env_id} with flat observations: use --vectorization sync")
        if json.loads(args.env_kwargs).keys() - {"max_episode_steps"}:
            raise UsageError("EnvPool's keywords differ from Gymnasium's: --env-kwargs may set only max_episode_steps")
        settings = {"num_envs": args.num_envs, "max_episode_steps": time_limit(env) or DEFAULT_EPISODE_STEPS}
        self.build = lambda seed: envpool.make_gymnasium(args.env_id, seed=seed, **settings)
        super().__init__(self.build(0))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        self.env = self.build(seed)
        return self.env.reset()


def vectorize(args: Args, make_one: Callable[[], gym.Env], allow_native: bool) -> gym.vector.VectorEnv:
    """`num_envs` copies of the env. In every mode, the step after an episode's last one resets that copy."""
    with closing(open_env(args)) as env:
        if not time_limit(env):
            advice = "change that with --env-kwargs '{\"max_episode_steps\": 5000}'"
            print(f"{args.env_id} has no time limit, so episodes are cut at {DEFAULT_EPISODE_STEPS} steps; {advice}")
        if args.vectorization == "envpool":
            return EnvPool(args, env)
        unchanged = time_limit(env) and is_flat(env.observation_space) and not json.loads(args.env_kwargs)
        # Only Gymnasium's own batched envs are sure to match their single form and to reset on the next step.
        native = env.spec and str(env.spec.vector_entry_point).startswith("gymnasium.envs.classic_control")
    if args.vectorization == "auto" and allow_native and native and unchanged:
        return gym.make_vec(args.env_id, args.num_envs, "vector_entry_point")
    if args.vectorization != "async":
        return gym.vector.SyncVectorEnv([make_one] * args.num_envs, copy=False)
    trainer = os.getpid()

    def make_worker() -> gym.Env:
        if os.getpid() != trainer and sys.platform != "win32":
            os.setpgrp()  # Ctrl-C must reach the trainer alone, which needs its workers to finish the iteration
        return make_one()

    return gym.vector.AsyncVectorEnv([make_worker] * args.num_envs)


def reset_envs(envs: gym.vector.VectorEnv, seeds: list[int]) -> np.ndarray:
    """Start every copy from its own seed. A NumPy-batched env has one generator for all, and takes one seed."""
    seed: Any = seeds if isinstance(envs, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv | EnvPool) else seeds[0]
    observations: np.ndarray = envs.reset(seed=seed)[0]
    if not np.isfinite(observations).all():
        raise RunError("NaN or infinite observation at step 0 of an episode, from the env's reset")
    return observations


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir) / "checkpoint.pt"
    if not path.is_file():
        raise UsageError(f"{path} is missing: give the folder of a run")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        format_version, script = checkpoint["format_version"], checkpoint.get("script")
    except Exception as error:  # a damaged file fails in many ways, from OSError to KeyError
        raise UsageError(f"{path} is cut short, damaged or not a checkpoint ({type(error).__name__})") from None
    if format_version > FORMAT_VERSION:
        raise UsageError(f"{path} has the newer format {format_version}; this script reads up to {FORMAT_VERSION}")
    if script != SCRIPT:
        raise UsageError(f"{path} was written by {script}.py: open it with that script")
    return checkpoint


def plain_settings(args: Args) -> dict[str, Any]:
    """The settings as JSON values, even if a Python caller gave paths or NumPy numbers."""
    return json.loads(json.dumps(asdict(args), default=lambda x: x.item() if isinstance(x, np.generic) else str(x)))


def with_saved_settings(args: Args) -> Args:
    """Under --resume or --evaluate, the run's own settings plus those of the given ones that may differ from them."""
    if not (run_dir := args.resume or args.evaluate):
        return args
    asked = plain_settings(args)
    saved = {"init_gain": RELU_GAIN} | read_checkpoint(run_dir)["settings"]  # not every format 1 file has it
    saved |= {"run_dir": str(run_dir), "resume": None, "evaluate": None, "cuda": False}
    free = ["resume", "evaluate", "cuda", "eval_episodes", "eval_deterministic", "capture_video", "render"]
    saved |= {"capture_video": False, "render": False, "track": False} if args.evaluate else {}
    free += ["seed"] if args.evaluate else ["track", "wandb_project_name", "wandb_entity"]
    if args.resume and args.total_timesteps > saved["total_timesteps"]:
        free.append("total_timesteps")
    if args.run_dir and Path(args.run_dir).resolve() == Path(run_dir).resolve():
        free.append("run_dir")
    typed = getattr(args, "typed_flags", ())  # from Python, only a value that is not the default counts as given
    given = [field.name for field in fields(args) if field.name in typed or getattr(args, field.name) != field.default]
    for name in given:
        if name not in free and asked[name] != saved.get(name):
            raise UsageError(f"{flag(name)} {asked[name]} conflicts with the saved run, which has {saved.get(name)}")
    return replace(args, **saved | {name: getattr(args, name) for name in given})


def load_agent(run_dir: str | Path) -> Agent:
    """The trained agent of a run folder, on the CPU. Call `agent.act(observation)` to use it."""
    args = with_saved_settings(Args(evaluate=str(run_dir)))
    with closing(make_env(args)) as env:
        agent = Agent(env, args)
    agent.load_state_dict(read_checkpoint(run_dir)["agent"])
    return agent


def score(agent: Agent, args: Args) -> dict[str, float]:
    returns = evaluate(agent, args)
    if not np.isfinite(returns).all():
        raise RunError("NaN or infinite reward in the evaluation")
    mean, std = float(returns.mean()), float(returns.std())
    print(f"Evaluation: mean return {mean:.1f} ± {std:.1f} over {len(returns)} episodes", flush=True)
    return {"eval_return_mean": mean, "eval_return_std": std}


def show(agent: Agent, args: Args, video: Path) -> None:
    """--capture-video and --render. The agent and its score are safe by now, so a failure only warns."""
    seed = evaluation_seeds(args.seed, 1)[0]
    try:
        if args.capture_video:
            with closing(make_env(args, "rgb_array")) as env:
                fps = env.metadata.get("render_fps", 30)
                stride, steps = max(1, round(fps / 25)), play_episode(agent, env, seed, args.eval_deterministic)
                frames = [Image.fromarray(np.asarray(env.render())).reduce(2) for _ in islice(steps, 0, None, stride)]
            frames[0].save(video, save_all=True, append_images=frames[1:], duration=1000 * stride / fps, loop=0)
            print(f"Video: {video}", file=sys.stderr)
        if args.render:
            with closing(make_env(args, "human")) as env:
                sum(play_episode(agent, env, seed, args.eval_deterministic))
    except Exception as error:
        print(f"Could not render: {error!r}. With no screen, MuJoCo needs MUJOCO_GL=egl or osmesa", file=sys.stderr)


def evaluate_saved(args: Args, run_dir: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    agent = load_agent(run_dir).to("cuda" if args.cuda else "cpu")
    print(f"Run folder: {run_dir}")
    summary = score(agent, args)
    show(agent, args, run_dir / "video.gif")
    return summary


class Run(ExitStack):
    """The run folder, the progress bar, wandb and stopping on a signal, for the length of a `with` block."""

    def __init__(self, args: Args, agent: Agent, optimizer: Adam) -> None:
        super().__init__()
        self.args, self.agent, self.optimizer = args, agent, optimizer
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id[:80]}__{args.exp_name[:30]}__{args.seed}")
        self.folder = Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        saved = read_checkpoint(self.folder) if args.resume else {}
        if saved:
            agent.load_state_dict(saved["agent"])
            optimizer.load_state_dict(saved["optimizer"])
            torch.set_rng_state(saved["random_state"])  # the envs' seeds follow from the run's seed and step
        elif any(os.path.exists(self.folder / file) for file in ("config.json", "checkpoint.pt", "summary.json")):
            raise UsageError(f"--run-dir {self.folder} already holds a run: --resume it, or choose another folder")
        self.global_step, self.seconds = saved.get("global_step", 0), saved.get("train_seconds", 0.0)
        self.metrics_bytes, self.wandb_id = saved.get("metrics_bytes", 0), saved.get("wandb_id")
        self.stop_signal, self.finishing = 0, False

        versions = {package: version(package) for package in ("torch", "gymnasium", "mujoco", "numpy")}
        config = plain_settings(args) | {"script": SCRIPT, "versions": versions}
        self.wandb = self.start_wandb(config) if args.track else None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.folder / "metrics.jsonl", "a" if saved else "x") as rows:  # x: one of two rivals fails
                rows.truncate(min(rows.tell(), self.metrics_bytes))  # rows after the checkpoint will come again
        except OSError as error:
            raise UsageError(f"cannot use {self.folder} as the run folder: {error}") from None
        self.save()
        self.write("config.json", json.dumps(config, indent=2).encode())
        if self.global_step < args.total_timesteps:
            (self.folder / "summary.json").unlink(missing_ok=True)
        for number in signal.SIGINT, signal.SIGTERM:
            with suppress(ValueError):  # only the main thread may handle signals
                self.callback(signal.signal, number, signal.signal(number, self.request_stop))
        print(f"Run folder: {self.folder}", flush=True)
        self.bar = tqdm(initial=self.global_step, total=args.total_timesteps, unit="step", disable=None)
        self.callback(self.bar.close)
        self.started = time.monotonic() - self.seconds

    def start_wandb(self, config: dict[str, Any]) -> Any:
        import wandb

        project, entity = self.args.wandb_project_name, self.args.wandb_entity
        try:
            run = wandb.init(project=project, entity=entity, name=self.folder.name, id=self.wandb_id, resume="allow")
        except wandb.Error as error:
            raise UsageError(f"--track: {error}\nRun `wandb login`, or set WANDB_MODE=offline to log locally") from None
        self.push(lambda failure, _, __: run.finish(exit_code=int(failure is not None)))
        run.config.update(config, allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        self.wandb_id = run.id
        return run

    def request_stop(self, number: int, frame: object) -> None:
        """Training stops at the end of the iteration, when its state is whole. A second Ctrl-C does not wait."""
        self.stop_signal = number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        if self.finishing:
            self.stop()

    def stop(self) -> None:
        self.bar.close()
        command = shlex.join([sys.executable, __file__, "--resume", str(self.folder)])
        print(f"Stopped with a checkpoint at step {self.global_step}. Continue with:\n{command}", flush=True)
        raise SystemExit(128 + self.stop_signal)

    def write(self, name: str, data: bytes, append: bool = False) -> None:
        """Append, or replace by write-then-rename so that a crash or a full disk leaves the old file whole."""
        path = self.folder / (name if append else f"{name}.tmp")
        try:
            with open(path, "ab" if append else "wb") as file:
                file.write(data)
            path.replace(self.folder / name)
        except OSError as error:
            raise RunError(f"cannot write {self.folder / name}: {error.strerror}") from None

    def save(self) -> None:
        state = {"format_version": FORMAT_VERSION, "script": SCRIPT, "settings": plain_settings(self.args)}
        state |= {"agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict(), "wandb_id": self.wandb_id}
        state |= {"global_step": self.global_step, "train_seconds": self.seconds, "metrics_bytes": self.metrics_bytes}
        torch.save(state | {"random_state": torch.get_rng_state()}, buffer := io.BytesIO())
        self.write("checkpoint.pt", buffer.getvalue())
        self.saved_at = self.seconds

    def log(self, steps: int, episodes: list[tuple[float, int]], metrics: dict[str, float]) -> None:
        """Close an iteration: check it, record it, and save or stop if it is time to."""
        self.global_step, self.seconds = self.global_step + steps, time.monotonic() - self.started
        row = {"global_step": self.global_step, "charts/SPS": self.global_step / self.seconds, **metrics}
        row["charts/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        if episodes:
            row["charts/episodic_return"], row["charts/episodic_length"] = np.mean(episodes, 0).tolist()
            self.bar.set_postfix_str(f"return {row['charts/episodic_return']:.1f}", refresh=False)
        weights = torch.cat([tensor.flatten() for tensor in self.agent.state_dict().values()])
        check_finite(self.global_step, **row, weight=weights.cpu().numpy())
        self.write("metrics.jsonl", line := f"{json.dumps(row)}\n".encode(), append=True)
        self.metrics_bytes += len(line)
        if self.wandb:
            self.wandb.log(row)
        self.bar.update(min(steps, self.args.total_timesteps - self.bar.n))
        stopping, finished = self.stop_signal, self.global_step >= self.args.total_timesteps
        if stopping or finished or self.seconds - self.saved_at > CHECKPOINT_SECONDS:
            self.save()
        if stopping:
            self.stop()

    def finish(self) -> dict[str, float]:
        self.finishing = True
        self.bar.close()
        summary = {"global_step": self.global_step, "train_seconds": self.seconds} | score(self.agent, self.args)
        self.write("summary.json", json.dumps(summary, indent=2).encode())
        show(self.agent, self.args, video := self.folder / "video.gif")
        if self.wandb:
            import wandb

            row = {"global_step": self.global_step, "eval/episodic_return": summary["eval_return_mean"]}
            self.wandb.log(row | ({"video": wandb.Video(str(video), format="gif")} if video.exists() else {}))
        return summary


def parse_args(argv: list[str]) -> Args:
    switches = {flag(field.name) for field in fields(Args) if field.type is bool}
    words, typed = [], set()
    for word in argv:
        name, _, value = word.replace("_", "-").partition("=")
        if name in switches and value.lower() in ("true", "false"):  # --anneal_lr=False, as a wandb sweep sends it
            word = name if value.lower() == "true" else f"--no-{name[2:]}"
        words.append(word)
        typed |= {field.name for field in fields(Args) if flag(field.name) == name.replace("--no-", "--")}
    args = tyro.cli(Args, args=words)
    vars(args)["typed_flags"] = typed  # lets --resume tell a typed default from a flag that was left out
    return args


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except (UsageError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
