"""Hybrid GRPO for discrete and continuous actions, in one file: PPO that tries several actions in every state.

    python hybrid_grpo.py
    python hybrid_grpo.py --env-id CartPole-v1 --total-timesteps 150000

Each iteration:
  1. Play `num_steps` steps in each of `num_envs` envs. In every state draw `num_samples` actions: take the first,
     and try each of the others for one step on a copy of the simulator.
  2. Judge each action against the others from its state, and the taken one also by what followed it (GAE).
  3. For a few epochs, make the better actions likelier, within a clip range, and fit the critic.

Paper: Sane 2025, arXiv 2502.01652. Departures: rewards come from the simulator itself, tanh is applied after
dividing by the rewards' running scale, and the advantages keep PPO's expected gradient (see `group_advantages`).

Shapes: T steps, N envs, B real steps in a batch (at most T * N), obs_dim and act_dim flat sizes.
Discrete actions have no act_dim axis. K is the number of actions per state, and index 0 is the one taken.
"""

import copy
import io
import json
import math
import os
import pickle
import pkgutil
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
from functools import cache, reduce
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer
from PIL import Image
from torch import Tensor, nn
from torch.optim.adam import adam
from tqdm import tqdm

# ======================================================= Settings =====================================================

SCRIPT = "hybrid_grpo"
DEFAULT_EPISODE_STEPS = 1000  # where the episodes of an env with no time limit are cut
RELU_GAIN = math.sqrt(2)  # makes up for the half of a signal that ReLU drops
ArrayFunction = Callable[[np.ndarray], np.ndarray]


@dataclass
class Args:
    """Train a Hybrid GRPO agent on an env with discrete or continuous actions, whose simulator can be copied."""

    num_samples: int = 4
    """actions per state, one taken and the rest only tried; more is less noisy and costs more simulator steps"""
    reward_scaling: Annotated[str | Callable[[float], float], tyro.conf.arg(constructor=str)] = "tanh"
    """tanh, none, or your own module:function of one reward; applied after --norm-reward"""
    clip_coef: float = 0.2
    """how far an action's probability ratio may move from 1 and still be rewarded; higher takes bolder steps"""
    clip_vloss: bool = False
    """hold the critic's predictions within the same distance of their old values"""
    norm_adv: bool = True
    """scale each batch's advantages to mean 0 and standard deviation 1"""
    ent_coef: float = 0.0
    """weight of the entropy bonus; higher keeps the policy exploring"""
    vf_coef: float = 0.5
    """weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """longer gradients are shortened to this length"""
    target_kl: float | None = None
    """skip the remaining epochs once an epoch's KL from the old policy passes this"""
    update_epochs: int = 6
    """passes over each batch; more learns more per step and takes longer"""
    num_minibatches: int = 2
    """gradient steps per pass"""
    learning_rate: float = 3e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the run"""
    gamma: float = 0.99
    """discount per step; nearer 1 looks further ahead"""
    gae_lambda: float = 0.9
    """0 trusts the critic (less noise), 1 trusts the rewards that followed (less bias)"""
    num_envs: int = 4
    """envs played side by side"""
    num_steps: int = 64
    """steps per env in each iteration"""
    hidden_dim: int = 64
    """width of each of the two hidden layers"""
    init_gain: float = RELU_GAIN
    """scale of the hidden layers' initial weights; lower helps where most inputs are noise, as on Ant"""
    init_log_std: float = -0.7
    """log of the initial action noise, where an action's bounds are -1 and 1; higher explores more"""
    norm_reward: bool = True
    """divide rewards by the running spread of the discounted return"""
    norm_obs: bool = True
    """standardise observations by their running mean and spread"""

    env_id: str = "Reacher-v5"
    """a Gymnasium id, or module:Id for an env that a module in the working directory registers"""
    total_timesteps: float = 100_000
    """real env steps to train for, rounded up to whole iterations"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make, such as '{"max_episode_steps": 300}'"""
    seed: int = 1
    """the same seed gives the same run"""
    vectorization: Literal["auto", "sync", "async", "envpool"] = "auto"
    """auto: sync; async: a process per env; envpool is refused, since its simulators cannot be copied"""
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
        require(self, "above 0", lambda x: x > 0, "clip_coef max_grad_norm target_kl")
        require(self, "at least 0", lambda x: x >= 0, "ent_coef vf_coef")
        require(self, "at least 1", lambda x: x >= 1, "num_steps num_samples")
        require(self, "from 0 to 1", lambda x: 0 <= x <= 1, "gae_lambda")
        require(self, "from -10 to 10", lambda x: -10 <= x <= 10, "init_log_std")
        check_common_settings(self)
        if self.vectorization == "envpool":
            raise UsageError("EnvPool's simulators cannot be copied to try actions on: use --vectorization sync")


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


class Gaussian(NamedTuple):
    """Independent normal distributions, written out to spare the overhead of torch.distributions."""

    mean: Tensor  # (..., act_dim)
    log_std: Tensor  # (act_dim,)

    def sample(self) -> Tensor:
        noise = torch.randn(self.mean.shape).to(self.mean.device)  # the CPU's generator is the one that is saved
        return self.mean + self.log_std.exp() * noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        distance = ((actions - self.mean) * (-self.log_std).exp()).square().sum(-1)
        return -0.5 * distance - (self.log_std + 0.5 * math.log(2 * math.pi)).sum()

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


class GaussianActor(nn.Module):
    """The network gives the mean action. The noise around it is learned too, and is the same in every state."""

    def __init__(
        self, obs_dim: int, space: gym.spaces.Box, hidden_dim: int, init_log_std: float, init_gain: float = RELU_GAIN
    ) -> None:
        super().__init__()
        self.space = space
        self.network = mlp(obs_dim, hidden_dim, space.low.size, last_gain=0.01, init_gain=init_gain)
        self.log_std = nn.Parameter(torch.full((space.low.size,), float(init_log_std)))
        # -1 and 1 stand for the bounds. Where a bound is infinite, 0 stands for the allowed value nearest to 0.
        bounded, nearest = space.bounded_below & space.bounded_above, np.clip(np.float64(0), space.low, space.high)
        low, high = np.where(bounded, space.low, nearest - 1), np.where(bounded, space.high, nearest + 1)
        self.centre, self.radius = high / 2 + low / 2, high / 2 - low / 2

    def forward(self, observations: Tensor) -> Gaussian:
        return Gaussian(self.network(observations), self.log_std)

    def sampler(self, device: torch.device, steps: int, count: int) -> ArrayFunction:
        """`forward(inputs).sample()` in NumPy, for `count` inputs a step, with noise drawn `steps` steps at a time."""
        network, std = in_numpy(self.network, device), self.log_std.exp().numpy(force=True)
        noise = drawn_ahead(lambda: std * torch.randn(steps, count, len(std)).numpy())
        return lambda inputs: network(inputs) + next(noise)

    def to_env(self, actions: Tensor | np.ndarray) -> np.ndarray:
        """Only the env sees clipped actions: the update needs the density of what was really sampled."""
        scaled = self.centre + self.radius * as_array(actions).reshape(actions.shape[:-1] + self.space.shape)
        return np.asarray(np.minimum(np.maximum(scaled, self.space.low), self.space.high), self.space.dtype)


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
    """Everything that is learned: the actor, the critic and the normalisers."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.observation_space, self.norm_obs = env.observation_space, args.norm_obs
        obs_dim, space = gym.spaces.flatdim(env.observation_space), env.action_space
        self.actor: GaussianActor | CategoricalActor
        if isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
            self.actor = GaussianActor(obs_dim, space, args.hidden_dim, args.init_log_std, args.init_gain)
        elif isinstance(space, gym.spaces.Discrete):
            self.actor = CategoricalActor(obs_dim, space, args.hidden_dim, args.init_gain)
        else:
            raise unsupported_actions(space)
        self.critic = mlp(obs_dim, args.hidden_dim, 1, last_gain=1.0, init_gain=args.init_gain)
        self.return_moments = RunningMoments()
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
    """Row t holds an action together with the reward and the end flags that it caused."""

    observations: np.ndarray  # (T + 1, N, obs_dim); step t leads to row t + 1, even when it ends an episode
    actions: Tensor  # (T, N, K, act_dim), as sampled
    outcomes: np.ndarray  # (T, N, K, obs_dim + 2), each action's next observation, reward and termination
    rewards: np.ndarray  # (T, N)
    terminated: np.ndarray  # (T, N), the episode is over and nothing follows
    truncated: np.ndarray  # (T, N), the episode was cut short by a time limit
    real: np.ndarray  # (T, N), False on the step after an ending, which only resets the env and ignores the action
    discounted_returns: np.ndarray  # (T, N), of the episode so far, for scaling rewards
    episodes: list[tuple[float, int]]  # return and length of each episode that ended


def make_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """One env as the user registered it, with a time limit if it has none."""
    mujoco.set_mju_user_warning(show_mujoco_warning)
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


class TryActions(gym.Wrapper):
    """`step` is given K actions. It takes the first, tries the others on copies, and reports all K in its `info`.

    Every `check_every` steps it tries the first action too, and stops the run if the copy got that step wrong.
    """

    def __init__(self, env: gym.Env, num_samples: int, draws_globally: bool = False, check_every: int = 100) -> None:
        super().__init__(env)
        self.action_space = gym.vector.utils.batch_space(env.action_space, num_samples)
        self.check_every, self.steps, self.draws_globally = check_every, 0, draws_globally
        self.spares: dict[tuple, Any] = {}
        while type(env) in (FlatEnv, gym.wrappers.TimeLimit):
            env = vars(env)["env"]  # these two change no outcome, so they need no copying
        self.simulator = env

    def try_action(self, action: Any, checking: bool) -> np.ndarray:
        # Saving Python's and NumPy's global generators is slow, so the checks find out whether the env draws from them.
        before = (random.getstate(), np.random.get_state()) if checking or self.draws_globally else None
        outcome = pack_outcome(*copy_env(self.simulator, {}, self.spares).step(action.copy())[:3])
        if before:
            self.draws_globally |= pickle.dumps(before) != pickle.dumps((random.getstate(), np.random.get_state()))
            random.setstate(before[0])
            np.random.set_state(before[1])
        return outcome

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, dict]:
        checking, self.steps = self.steps % self.check_every == 0, self.steps + 1
        predicted = self.try_action(actions[0], checking) if checking else None
        tried = [self.try_action(action, checking) for action in actions[1:]]
        observation, reward, terminated, truncated, _ = self.env.step(actions[0])
        actual = pack_outcome(observation, reward, terminated)
        if predicted is not None and not np.array_equal(predicted, actual, equal_nan=True):
            raise RunError(f"a copy of {self.unwrapped} gave a different step from the env itself")
        return observation, reward, terminated, truncated, {"outcomes": np.array([actual, *tried])}


def pack_outcome(observation: np.ndarray, reward: Any, terminated: bool) -> np.ndarray:
    outcome = np.empty(len(observation) + 2)
    outcome[:-2], outcome[-2], outcome[-1] = observation, reward, terminated
    return outcome


def unpack_outcomes(outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Next observations (..., obs_dim), rewards (...) and terminations (...)."""
    return outcomes[..., :-2], outcomes[..., -2].copy(), outcomes[..., -1] == 1


def make_envs(args: Args) -> gym.vector.VectorEnv:
    globally = check_copying(args)
    return vectorize(args, lambda: TryActions(FlatEnv(make_env(args)), args.num_samples, globally), allow_native=False)


def collect_rollouts(envs: gym.vector.VectorEnv, agent: Agent, args: Args, global_step: int) -> Iterator[Rollout]:
    """Yield one rollout after another. Episodes carry on from each into the next."""
    observation = reset_envs(envs, training_seeds(args.seed, global_step, args.num_envs))
    agent.observation_moments.centre_on_first(observation)
    ended = np.zeros(args.num_envs, bool)
    episode_return, discounted_return, length = np.zeros((3, args.num_envs))
    while True:
        observations, actions, episodes = np.empty((args.num_steps + 1, *observation.shape)), [], []
        rewards, discounted_returns = np.zeros((2, args.num_steps, args.num_envs))
        terminated, truncated, real = np.zeros((3, args.num_steps, args.num_envs), bool)
        outcomes = np.zeros((args.num_steps, args.num_envs, args.num_samples, observation.shape[1] + 2))
        observations[0], sample = observation, agent.sampler(observation.repeat(args.num_samples, 0), args.num_steps)
        for t in range(args.num_steps):
            drawn = sample(observations[t].repeat(args.num_samples, 0))  # (N * K, act_dim)
            actions.append(drawn.reshape(args.num_envs, args.num_samples, *drawn.shape[1:]))
            observation, rewards[t], terminated[t], truncated[t], info = envs.step(agent.actor.to_env(actions[t]))
            outcomes[t] = info.get("outcomes", 0)  # absent when every env only reset
            observations[t + 1], real[t] = observation, ~ended
            ended = terminated[t] | truncated[t]
            global_step += int(np.count_nonzero(real[t]))
            next_observations, all_rewards, _ = unpack_outcomes(outcomes[t])
            check_finite(global_step, observation=np.append(observation, next_observations), reward=all_rewards)

            episode_return += rewards[t]
            length += real[t]
            discounted_returns[t] = discounted_return = args.gamma * discounted_return + rewards[t]
            for n in ended.nonzero()[0]:
                episodes.append((episode_return[n], int(length[n])))
                episode_return[n] = discounted_return[n] = length[n] = 0
        if real.any():
            path = rewards, terminated, truncated, real, discounted_returns, episodes
            yield Rollout(observations, torch.as_tensor(np.array(actions), device=agent.device), outcomes, *path)


# ====================================================== Advantages ====================================================


def normalize_rewards(rewards: np.ndarray, rollout: Rollout, moments: RunningMoments) -> np.ndarray:
    """r / std(discounted return), which keeps the critic's targets near 1 in any task. Outliers are clipped.

    This rollout counts too, since the policy that acted never saw these statistics. If returns barely vary, the size
    of a typical reward stands in for their spread; otherwise every reward would be clipped to the same value.
    """
    moments.update(rollout.discounted_returns[rollout.real])
    return (rewards / max(float(moments.std), np.abs(rollout.rewards[rollout.real]).mean())).clip(-10, 10)


def td_errors(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, gamma: float
) -> np.ndarray:
    """delta = r + gamma * V(s') - V(s). Only a termination drops V(s'): past a time limit, rewards would go on."""
    return rewards + gamma * next_values * ~terminated - values


def gae(deltas: np.ndarray, ended: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """A_t = delta_t + gamma * lambda * A_(t+1), within one episode. All arrays are (T, N)."""
    advantages, carry = deltas.copy(), gamma * gae_lambda * ~ended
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


class Batch(NamedTuple):
    """The real steps of a rollout, ready for the update. An axis of 1 broadcasts, so one pass serves all K."""

    observations: Tensor  # (B, 1, obs_dim), normalised
    actions: Tensor  # (B, K, act_dim)
    log_probs: Tensor  # (B, K), under the policy that acted
    advantages: Tensor  # (B, K)
    values: Tensor  # (B, 1)
    returns: Tensor  # (B, 1), the critic's targets


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, scale: ArrayFunction, args: Args) -> Batch:
    """Values and log-probabilities take one pass here, instead of one per step while acting."""
    (next_observations, rewards, terminated), real = unpack_outcomes(rollout.outcomes), rollout.real
    if args.norm_reward:
        rewards = normalize_rewards(rewards, rollout, agent.return_moments)
    rewards[real] = scale(rewards[real])
    inputs = agent.normalize(rollout.observations[:-1, :, None])
    values = agent.critic(inputs).squeeze(-1).cpu().numpy()  # (T, N, 1)
    next_values = agent.critic(agent.normalize(next_observations)).squeeze(-1).cpu().numpy()  # (T, N, K)
    deltas = td_errors(rewards, values, next_values, terminated, args.gamma)
    taken = gae(deltas[..., 0], rollout.terminated | rollout.truncated, args.gamma, args.gae_lambda)[real]  # (B,)
    advantages = group_advantages(deltas[real], taken)  # (B, K)
    values = values[real]
    returns = values + taken[:, None]
    if args.norm_adv:
        advantages[:, 0] -= advantages[:, 0].mean()  # the others are centred already, by their group
        advantages /= taken.std() + 1e-8
    observations, actions = inputs[real], rollout.actions[real]
    log_probs = agent.actor(observations).log_prob(actions)
    tensor = inputs.new_tensor  # float32, on the networks' device
    return Batch(observations, actions, log_probs, tensor(advantages), tensor(values), tensor(returns))


# ======================================================== Update ======================================================


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Shuffle, and split into `count` near-equal parts, none of them empty."""
    order = torch.randperm(len(batch.actions)).to(batch.actions.device)
    parts = [column.index_select(0, order).tensor_split(min(count, len(order))) for column in batch]
    return (Batch(*columns) for columns in zip(*parts, strict=True))


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """-mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A)): moving past the clip range earns nothing more."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages).mean()


def critic_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_coef: float | None) -> Tensor:
    """mean((V - return)^2) / 2. With a clip, V earns nothing for moving further than that from its old value."""
    errors = nn.functional.mse_loss(values, returns, reduction="none")
    if clip_coef is not None:
        errors = torch.max(errors, (values.clamp(old_values - clip_coef, old_values + clip_coef) - returns).square())
    return 0.5 * errors.mean()


def ratio_metrics(log_ratio: Tensor, clip_coef: float) -> dict[str, float]:
    """Two estimates of KL(old || new), of which `approx_kl` is the less noisy, and the share of clipped ratios."""
    return {
        "losses/approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "losses/old_approx_kl": -log_ratio.mean().item(),
        "losses/clipfrac": (log_ratio.expm1().abs() > clip_coef).float().mean().item(),
    }


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 - Var(return - V) / Var(return): 1 for a perfect critic, 0 for a constant one or constant returns."""
    variance = returns.var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance > 0 else 0.0


def update(agent: Agent, optimizer: "Adam", batch: Batch, args: Args) -> dict[str, float]:
    """Train the actor and the critic on one batch. Returns the metrics to log."""
    parameters, value_clip = list(agent.parameters()), args.clip_coef if args.clip_vloss else None
    for _ in range(args.update_epochs):
        log_ratios = []
        for part in minibatches(batch, args.num_minibatches):
            policy = agent.actor(part.observations)
            log_ratio = policy.log_prob(part.actions) - part.log_probs
            policy_loss = clipped_policy_loss(log_ratio.exp(), part.advantages, args.clip_coef)
            value_loss = critic_loss(agent.critic(part.observations).squeeze(-1), part.values, part.returns, value_clip)
            entropy = policy.entropy()

            optimizer.zero_grad()
            (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            log_ratios.append(log_ratio.detach())
        metrics = ratio_metrics(torch.cat(log_ratios), args.clip_coef)
        if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
            break
    return metrics | {
        "losses/policy_loss": policy_loss.item(),
        "losses/value_loss": value_loss.item(),
        "losses/entropy": entropy.item(),
        "losses/explained_variance": explained_variance(batch.values, batch.returns),
    }


# ======================================================= Training =====================================================


def train(args: Args) -> dict[str, float]:
    """Train (or resume, or only evaluate) an agent, and return the run's summary."""
    args = with_saved_settings(args)
    if args.evaluate:
        return evaluate_saved(args, Path(args.evaluate))
    scale = load_reward_scaling(args.reward_scaling)
    agent = make_agent(args, args.num_steps, args.num_samples)
    optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    with closing(make_envs(args)) as envs, Run(args, agent, optimizer) as run:
        rollouts = collect_rollouts(envs, agent, args, run.global_step)
        while run.global_step < args.total_timesteps:
            remaining = 1 - run.global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1)
            rollout = next(rollouts)
            batch = make_batch(agent, rollout, scale, args)
            metrics = update(agent, optimizer, batch, args)
            # Only now, so that the update saw the same inputs as the policy that acted, and its ratios started at 1.
            agent.observation_moments.update(rollout.observations[:-1][rollout.real])
            metrics["charts/simulator_steps"] = args.num_samples * (run.global_step + len(batch.actions))
            run.log(len(batch.actions), rollout.episodes, metrics)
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


def show_mujoco_warning(message: str) -> None:
    if "settotalmass" not in message:  # a deprecation in Gymnasium's own model file, repeated for every copy
        print(f"MuJoCo: {message}", file=sys.stderr)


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


# What a copy of the simulator shares with the original, because a step leaves it alone. P is toy text's transitions.
IMMUTABLE = {type(None), bool, int, float, str, np.float32, np.float64, np.int64}
DESCRIPTIONS = gym.Space, gym.envs.registration.EnvSpec, mujoco.MjModel, MujocoRenderer
TABLES = {"P", "metadata", "observation_structure", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}


@cache
def is_description(kind: type) -> bool:
    """Cached, because asking MuJoCo's classes about every attribute would be much of a copy's cost."""
    return issubclass(kind, DESCRIPTIONS)


def copy_env(env: gym.Env, memo: dict[int, Any], spares: dict[tuple, Any]) -> gym.Env:
    """An independent copy of an env and its wrappers, valid until the next copy made with the same `spares`.

    `copy.deepcopy` would silently give a fresh MuJoCo env, so attributes are copied one by one. `memo` is deepcopy's:
    it keeps two references to one object that way. What is slow to build is kept in `spares` and overwritten.
    """
    while type(env) in (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing):
        env = vars(env)["env"]  # these two only check, and the real env has passed them
    twin = memo[id(env)] = object.__new__(type(env))
    state = twin.__dict__ = vars(env).copy()
    for name, value in vars(env).items():
        kind: type = type(value)
        if kind in IMMUTABLE or is_description(kind) or (name in TABLES and kind in (dict, tuple)):
            continue
        if id(value) in memo:
            state[name] = memo[id(value)]
        elif kind is np.ndarray and value.dtype != object:
            state[name] = memo[id(value)] = value.copy()
        elif isinstance(value, gym.Env):
            state[name] = copy_env(value, memo, spares)
        elif isinstance(value, (mujoco.MjData, np.random.Generator)):
            if (key := (len(memo), name, id(getattr(value, "model", None)))) not in spares:
                spares[key] = copy.copy(value) if isinstance(value, mujoco.MjData) else copy.deepcopy(value)
            state[name] = memo[id(value)] = spare = spares[key]
            if isinstance(value, mujoco.MjData):
                mujoco.mj_copyData(spare, value.model, value)  # qpos and qvel alone are not exact on Ant
            else:
                spare.bit_generator.state = value.bit_generator.state  # all K actions meet the same luck
        else:
            state[name] = copy.deepcopy(value, memo)
    return twin


def check_copying(args: Args, steps: int = 100) -> bool:
    """Refuse an env unless trying actions on it matches taking them, and leaves it playing like an untouched twin.

    Returns whether the env drew from a global random generator.
    """
    with closing(FlatEnv(make_env(args))) as twin, closing(FlatEnv(make_env(args))) as env:
        trier, histories = TryActions(env, 2, check_every=1), []
        trier.action_space.seed(0)
        samples = [trier.action_space.sample() for _ in range(steps)]
        for player, actions in (twin, [pair[0].copy() for pair in samples]), (trier, samples):
            player.reset(seed=0)
            histories.append(history := list[np.ndarray]())
            for action in actions:
                try:
                    observation, reward, terminated, truncated, _ = player.step(action)
                except Exception as error:
                    if player is twin:
                        raise  # the env's own bug, with its traceback
                    raise UsageError(f"{args.env_id} cannot be copied to try actions on: {error}") from None
                history.append(pack_outcome(observation, reward, terminated))
                if terminated or truncated:
                    player.reset()
    if not np.array_equal(histories[0], histories[1], equal_nan=True):
        raise UsageError(f"{args.env_id} cannot be copied to try actions on: it strayed from a twin with the same seed")
    return trier.draws_globally


def load_reward_scaling(scaling: str | Callable[[float], float]) -> ArrayFunction:
    """--reward-scaling as a function on arrays. A user's function is given one reward at a time."""
    if scaling in ("tanh", "none"):
        return np.tanh if scaling == "tanh" else np.asarray
    sys.path.append(os.getcwd())
    try:
        function = scaling if callable(scaling) else pkgutil.resolve_name(scaling)
        if not callable(function):
            raise ValueError("that is not a function")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--reward-scaling is {scaling}, but must be tanh, none or module:function: {error}") from None
    return lambda rewards: np.reshape([function(reward) for reward in rewards.flat], rewards.shape)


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
    """The settings as JSON values, even if a Python caller gave paths, NumPy numbers or a function."""
    if callable(function := args.reward_scaling):
        name = getattr(function, "__name__", type(function).__name__)
        args = replace(args, reward_scaling=f"{getattr(function, '__module__', None) or '__main__'}:{name}")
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
