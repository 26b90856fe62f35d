"""TRPO (Trust Region Policy Optimization), in one file.

    python trpo.py
    python trpo.py --env-id CartPole-v1 --total-timesteps 200000

Each iteration:
  1. Play `num_steps` steps in each of `num_envs` envs.
  2. Estimate how much better each action did than the critic expected (GAE).
  3. Take the longest natural-gradient step that a limit on the policy's KL divergence allows, and fit the critic.

Paper: Schulman et al. 2015, arXiv 1502.05477. Added to it: advantages come from GAE, observations and rewards are
normalised, time limits bootstrap, the trust region shrinks over the run and the observation statistics freeze early
(--anneal-kl), the critic has LayerNorm (--critic-norm) and takes its mean error straight into its last bias, the more
joints a body has, the less noise each starts with (--init-log-std), and some noise lasts for several steps
(--noise-steps).

Shapes: T steps, N envs, B real steps in a batch (at most T * N), obs_dim and act_dim flat sizes.
Discrete actions have no act_dim axis.
P is the number of the actor's parameters.

Part 1 is a whole program: cut the file at the Part 2 banner, and call `train_plainly(Settings())`. Start at `learn`.
Until Networks, know that `agent.normalize` standardises observations, and that `agent.actor` maps the result to a
policy, which has sample(), log_prob(actions) and entropy(). Part 2 adds run folders, resuming and wandb to `learn`.
"""

import ast
import itertools
import json
import math
import pkgutil
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

# ====================================================== Settings ======================================================

DEFAULT_EPISODE_STEPS = 1000  # where the episodes of an env with no time limit are cut
EXPLORING_SHARE = 0.25  # of a run, in which some noise lasts for several steps
RELU_GAIN = math.sqrt(2)  # makes up for the half of a signal that ReLU drops


@dataclass
class Settings:
    """Train a TRPO agent."""

    target_kl: float = 0.03
    """the trust region: the most that a step may change the policy, as a mean KL divergence"""
    anneal_kl: bool = True
    """shrink the trust region linearly to 0, and freeze the observation statistics after a quarter of the run"""
    cg_iters: int = 10
    """conjugate-gradient steps; more gets closer to the natural gradient and takes longer"""
    cg_damping: float = 0.1
    """added to the Fisher matrix's diagonal; higher leans towards the plain gradient"""
    cg_stride: int = 4
    """estimate the Fisher matrix from one in this many states; higher is faster and noisier"""
    backtrack_coef: float = 0.8
    """a rejected step is multiplied by this and tried again"""
    backtrack_iters: int = 10
    """step lengths to try before leaving the policy as it was"""
    norm_adv: bool = True
    """scale each batch's advantages to mean 0 and standard deviation 1"""
    update_epochs: int = 5
    """the critic's passes over each batch; more fits it better and takes longer"""
    num_minibatches: int = 4
    """gradient steps per pass"""
    learning_rate: float = 1e-3
    """Adam's step size, for the critic"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the run"""
    gamma: float = 0.995
    """discount per step; nearer 1 looks further ahead"""
    gae_lambda: float = 0.97
    """0 trusts the critic (less noise), 1 trusts the rewards that followed (less bias)"""
    num_envs: int = 16
    """envs played side by side"""
    num_steps: int = 128
    """steps per env in each iteration"""
    stagger: bool = field(default=False, kw_only=True)
    """restart the envs in turn, so that every rollout holds all stages of an episode, but fewer of its last rewards"""
    noise_steps: int = field(default=8, kw_only=True, metadata={"if_absent": 1})
    """early in a run, a quarter of the envs keep their noise for this many steps, to find rare rewards; 1 for none"""
    hidden_dim: int = 128
    """width of each of the two hidden layers"""
    critic_norm: bool = field(default=True, kw_only=True, metadata={"if_absent": False})
    """put LayerNorm in the critic, which then keeps up better with targets that move"""
    init_gain: float = field(default=0.5, metadata={"if_absent": RELU_GAIN})
    """scale of the hidden layers' initial weights; lower helps where most inputs are noise, as on Ant"""
    init_log_std: float | None = None
    """log of the initial noise in Box actions, whose bounds count as -1 and 1; None gives less to more joints"""
    norm_reward: bool = True
    """divide rewards by the running spread of the discounted return"""
    norm_obs: bool = True
    """standardise observations by their running mean and spread"""
    env_id: str = "HalfCheetah-v5"
    """a Gymnasium id, or module:Id for an env that a module in the working directory registers"""
    total_timesteps: float = 1_000_000
    """real env steps to train for, rounded up to whole iterations"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make, such as '{"max_episode_steps": 300}'"""
    wrappers: tuple[str, ...] = field(default=(), kw_only=True)
    """classes or functions, each as module:name, to wrap the env in, in order"""
    action_mask: bool = field(default=False, kw_only=True)
    """choose only among the discrete actions that the env's info["action_mask"] allows"""
    seed: int = 1
    """the same seed gives the same run"""


# ====================================================== Training ======================================================


def learn(
    envs: gym.vector.VectorEnv,
    agent: "Agent",
    optimizer: torch.optim.Optimizer,
    args: Settings,
    global_step: int = 0,
    keep: Callable[..., None] = lambda **parts: None,
) -> Iterator[tuple[int, "Rollout", dict[str, float]]]:
    """Yield after each iteration. `keep(name=thing)` lets Part 2 save and resume any other network or optimiser."""
    rollouts = collect_rollouts(envs, agent, args, global_step)
    while global_step < args.total_timesteps:
        remaining = 1 - global_step / args.total_timesteps
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = remaining * args.learning_rate

        rollout = next(rollouts)
        global_step += int(rollout.real.sum())
        batch = make_batch(agent, rollout, args)
        metrics = update_actor(agent.actor, batch, args.target_kl * (remaining if args.anneal_kl else 1), args)
        metrics |= update_critic(agent.critic, optimizer, batch, args)

        # The normaliser moves last, so that the update saw the same inputs as the policy that acted.
        # It moves the policy too, which a shrinking trust region soon has no room to undo.
        # So it stops part of the way, except to learn the scale of an input that has been constant until now.
        moments, observed = agent.observation_moments, rollout.observations[:-1][rollout.real]
        first_varied = (observed.std(0) > 1e-6 * abs(observed.mean(0))) & ~moments.varies().numpy(force=True)
        if remaining > 0.75 or not args.anneal_kl or first_varied.any():
            moments.update(observed)
        yield global_step, rollout, metrics


def make_optimizer(agent: "Agent", args: Settings) -> torch.optim.Optimizer:
    return torch.optim.Adam(agent.critic.parameters(), args.learning_rate, eps=1e-5, fused=True)


def train_plainly(settings: Settings) -> "Agent":
    """Build everything, learn, and score the agent. When the whole file runs, Part 2's `train` takes this place."""
    torch.set_num_threads(1)  # more threads slow networks this small, and change the order of their sums
    seed_global_generators(settings.seed)
    env = make_env(settings)
    agent = Agent(env, settings)
    optimizer = make_optimizer(agent, settings)
    envs = gym.vector.SyncVectorEnv([lambda: make_training_env(settings)] * settings.num_envs)
    for global_step, rollout, metrics in learn(envs, agent, optimizer, settings):
        check_finite(global_step, **metrics)
        if rollout.episodes:
            episode_return, length = np.mean(rollout.episodes, 0)
            entropy = metrics["losses/entropy"]
            print(f"step {global_step:>9,}  return {episode_return:9.2f}  length {length:6.1f}  entropy {entropy:.3f}")
    envs.close()

    agent.eval()  # `play` takes the likeliest actions, where training samples them
    returns = [sum(reward for reward, _ in play(agent, env, seed)) for seed in evaluation_seeds(settings.seed, 20)]
    print(f"Evaluation: mean return {np.mean(returns):.2f} ± {np.std(returns):.2f} over {len(returns)} episodes")
    env.close()
    return agent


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
    actions: Tensor  # (T, N, act_dim), as sampled, before `to_env` scales and clips them
    rewards: np.ndarray  # (T, N)
    terminated: np.ndarray  # (T, N), the episode is over and nothing follows
    truncated: np.ndarray  # (T, N), the episode was cut short by a time limit
    real: np.ndarray  # (T, N), False on a reset, which is neither trained on nor counted
    discounted_returns: np.ndarray  # (T, N), of the episode's past rewards; only for scaling, not the critic's target
    episodes: list[tuple[float, int]]  # return and length of each episode that ended
    infos: list[dict] = field(default_factory=list)  # T dicts, in which each key holds the N envs' values

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    # The rest only lets earlier programs use a rollout as a named tuple, with no `infos`. A copy can drop it.
    _replace = replace
    _fields = property(lambda self: tuple(each.name for each in fields(self) if each.name != "infos"))

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def __getitem__(self, index: Any) -> Any:
        return tuple(self._asdict().values())[index]

    def __len__(self) -> int:
        return len(self._fields)


class Explorer:
    """Samples actions. Early in a run, every fourth env repeats its own random numbers for `noise_steps` steps.

    Fresh noise at every step cancels itself out, and seldom carries a body as far as a distant reward. The update
    treats lasting noise as if it were fresh. That biases the gradient, which is why it stops.
    """

    def __init__(self, args: Settings) -> None:
        self.hold, self.until, self.steps = args.noise_steps, EXPLORING_SHARE * args.total_timesteps, 0

    def sample(self, policy: Any, global_step: int) -> Tensor:
        actions: Tensor = policy.sample()
        if self.hold > 1 and global_step < self.until:
            if self.steps % self.hold == 0:
                self.seed = int(torch.randint(2**31, ()))
            self.steps += 1
            with torch.random.fork_rng(devices=[]):  # leaves the generator as it was
                torch.default_generator.manual_seed(self.seed)
                actions[3::4] = policy.sample()[3::4]
        return actions


def collect_rollouts(envs: gym.vector.VectorEnv, agent: "Agent", args: Settings, global_step: int) -> Iterator[Rollout]:
    """Yield one rollout after another. Episodes carry on from each into the next."""
    if envs.metadata.get("autoreset_mode") in (gym.vector.AutoresetMode.SAME_STEP, gym.vector.AutoresetMode.DISABLED):
        raise UsageError(f"the vector env has {envs.metadata['autoreset_mode']}, but must reset on the next step")
    observation = reset_envs(envs, training_seeds(args.seed, global_step, args.num_envs))
    agent.observation_moments.centre_on_first(observation)  # a new run has no statistics yet
    ended = np.zeros(args.num_envs, bool)
    episode_return, discounted_return, length = np.zeros((3, args.num_envs))
    explorer = Explorer(args)
    for iteration in itertools.count():
        # Envs that start together reach their time limit together, and each rollout would show one stage of an episode.
        # So they restart once, in 16 groups: group n before iteration n, while group 0 just carries on.
        restart = np.arange(args.num_envs) % 16 == iteration
        if args.stagger and iteration > 0 and restart.any() and _are_separate(envs):
            observation = observation.copy()  # the vector env reuses its array
            observation[restart] = envs.reset(options={"reset_mask": restart})[0][restart]
            ended[restart] = episode_return[restart] = discounted_return[restart] = length[restart] = 0

        actions, episodes, infos = [], [], []
        observations = np.empty((args.num_steps + 1, *observation.shape))
        rewards, discounted_returns = np.zeros((2, args.num_steps, args.num_envs))
        terminated, truncated, real = np.zeros((3, args.num_steps, args.num_envs), bool)
        observations[0] = observation
        for t in range(args.num_steps):
            with torch.inference_mode():
                action = explorer.sample(agent.actor(agent.normalize(observations[t])), global_step)
            observation, rewards[t], terminated[t], truncated[t], info = envs.step(agent.actor.to_env(action))
            observations[t + 1] = observation
            actions.append(action)
            infos.append(info)
            real[t] = ~ended  # as of the step before
            ended = terminated[t] | truncated[t]
            global_step += int(real[t].sum())  # ends the lasting noise, and says where a NaN arose
            check_finite(global_step, observation=observation, reward=rewards[t])

            episode_return += rewards[t]
            length += real[t]
            discounted_return = args.gamma * discounted_return + rewards[t]
            discounted_returns[t] = discounted_return
            for n in ended.nonzero()[0]:
                episodes.append((episode_return[n], int(length[n])))
                episode_return[n] = discounted_return[n] = length[n] = 0

        if real.any():  # a very short rollout may hold only resets
            agent.return_moments.update(discounted_returns[real])
            results = rewards, terminated, truncated, real, discounted_returns, episodes, infos
            yield Rollout(observations, torch.stack(actions), *results)


# ===================================================== Advantages =====================================================


def normalize_rewards(rewards: np.ndarray, rollout: Rollout, moments: "RunningMoments") -> np.ndarray:
    """r / std(discounted return), which keeps the critic's targets near 1 in any task. A clip would make rewards equal.

    If returns barely vary, or rewards are rare, the size of a typical reward stands in for their spread.
    """
    sizes = np.abs(rewards[rollout.real])
    return rewards / max(float(moments.std), sizes.sum() / max(1, np.count_nonzero(sizes)))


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


class Batch(NamedTuple):
    """The real steps of a rollout, ready for the update."""

    observations: Tensor  # (B, obs_dim), normalised
    actions: Tensor  # (B, act_dim)
    log_probs: Tensor  # (B,), under the policy that acted
    advantages: Tensor  # (B,)
    values: Tensor  # (B,)
    returns: Tensor  # (B,), the critic's targets


@torch.no_grad()
def make_batch(agent: "Agent", rollout: Rollout, args: Settings) -> Batch:
    """Judge a rollout by the networks as they are now."""
    rewards, real = rollout.rewards, rollout.real
    if args.norm_reward:
        rewards = normalize_rewards(rewards, rollout, agent.return_moments)
    inputs = agent.normalize(rollout.observations)
    values = agent.critic(inputs).squeeze(-1).cpu().numpy()  # (T + 1, N)
    deltas = td_errors(rewards, values[:-1], values[1:], rollout.terminated, args.gamma)
    advantages = gae(deltas, rollout.ended, args.gamma, args.gae_lambda)

    # Indexing by `real` drops the resets, and turns (T, N) into (B,).
    observations, actions = inputs[:-1][real], rollout.actions[real]
    values, advantages = values[:-1][real], advantages[real]
    returns = values + advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_probs = agent.actor(observations).log_prob(actions)
    tensor = inputs.new_tensor  # float32, on the networks' device
    return Batch(observations, actions, log_probs, tensor(advantages), tensor(values), tensor(returns))


# ======================================================== Update ======================================================


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Shuffle, and split into `count` near-equal parts, none of them empty."""
    size = len(batch.actions)
    for rows in torch.randperm(size).to(batch.actions.device).tensor_split(min(count, size)):
        yield Batch(*(column.index_select(0, rows) for column in batch))


def mean_kl(old: "Policy", new: "Policy") -> Tensor:
    """KL(old || new) in closed form, summed over an action's parts and averaged over states."""
    if isinstance(old, Gaussian) and isinstance(new, Gaussian):
        log_ratio, shift = old.log_std - new.log_std, (old.mean - new.mean) * (-new.log_std).exp()
        return (0.5 * (2 * log_ratio).expm1() - log_ratio + 0.5 * shift.square()).sum(-1).mean()
    assert isinstance(old, Categorical) and isinstance(new, Categorical), "mean_kl needs a formula for this policy"
    kl = (old.log_probs.exp() * (old.log_probs - new.log_probs)).sum(-1)
    return (kl.sum(-1) if isinstance(old, MultiCategorical) else kl).mean()


def frozen(policy: "Policy") -> "Policy":
    """A copy with no gradient. Detaching is not enough: log_std is a parameter, and would move with the actor."""
    return type(policy)(*(tensor.detach().clone() for tensor in policy))


def flat_gradient(output: Tensor, actor: nn.Module, create_graph: bool = False) -> Tensor:
    """(P,), with 0 for any parameter that `output` does not depend on."""
    parameters = list(actor.parameters())
    parts = torch.autograd.grad(
        output, parameters, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])


@torch.no_grad()
def set_parameters(actor: nn.Module, flat: Tensor) -> None:
    parameters = list(actor.parameters())
    for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(part.view_as(parameter))


def fisher_product(actor: nn.Module, observations: Tensor, damping: float) -> Callable[[Tensor], Tensor]:
    """v -> (F + damping * I) v, where the Fisher matrix F is the KL's Hessian. F, which is (P, P), is never built.

    The KL is smallest at the old policy, so its gradient there is 0. What counts is that gradient's graph:
    differentiating (gradient . v) once more gives F v. The graph is built once and serves every v.
    """
    policy = actor(observations)
    gradient = flat_gradient(mean_kl(frozen(policy), policy), actor, create_graph=True)
    return lambda vector: flat_gradient(gradient @ vector, actor) + damping * vector


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Solve A x = target for x, given only `product`: v -> A v. Stops where A has no positive curvature."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = initial_error = residual @ residual
    for _ in range(iterations):
        mapped = product(direction)
        curvature = direction @ mapped
        if not curvature > 0 or error <= 1e-12 * initial_error:
            break
        solution, residual = solution + error / curvature * direction, residual - error / curvature * mapped
        error, previous_error = residual @ residual, error
        direction = residual + error / previous_error * direction
    return solution


@torch.no_grad()
def line_search(actor: nn.Module, step: Tensor, is_good: Callable[[], bool], shrink: float, tries: int) -> int:
    """Move the actor by the longest good step * shrink^k, and return k. Failing that, restore it and return `tries`."""
    start = nn.utils.parameters_to_vector(actor.parameters())
    for backtracks in range(tries):
        set_parameters(actor, start + shrink**backtracks * step)
        if is_good():
            return backtracks
    set_parameters(actor, start)
    return tries


def update_actor(actor: nn.Module, batch: Batch, target_kl: float, args: Settings) -> dict[str, float]:
    """Maximise the surrogate, mean(ratio * advantage), subject to KL(old || new) <= target_kl."""

    def current() -> "Policy":
        with torch.random.fork_rng(devices=[]):  # under Dropout, the same mask each time, so that only the step shows
            return actor(batch.observations)

    def surrogate(policy: "Policy") -> Tensor:
        return ((policy.log_prob(batch.actions) - batch.log_probs).exp() * batch.advantages).mean()

    def is_good() -> bool:
        policy = current()
        return bool(old_surrogate < surrogate(policy) < math.inf and mean_kl(old, policy) <= target_kl)  # NaN fails

    # Drawn at random, because a fixed stride through (T, N) rows would see only some of the envs.
    subsample = torch.randperm(len(batch.actions))[:: args.cg_stride]
    product = fisher_product(actor, batch.observations[subsample], args.cg_damping)
    start = current()
    old, old_surrogate = frozen(start), surrogate(start)
    gradient = flat_gradient(old_surrogate, actor)
    direction = conjugate_gradient(product, gradient, args.cg_iters)  # the natural gradient, F^-1 g
    curvature = (direction @ product(direction)).item()
    backtracks, accepted = 0, False
    if 0 < curvature < math.inf:  # a zero gradient gives 0 too
        step = math.sqrt(2 * target_kl / curvature) * direction  # KL is about step . F step / 2
        backtracks = line_search(actor, step, is_good, args.backtrack_coef, args.backtrack_iters)
        accepted = backtracks < args.backtrack_iters

    new = frozen(current())
    return {
        "losses/policy_loss": -surrogate(new).item(),
        "losses/entropy": new.entropy().item(),
        "losses/kl": mean_kl(old, new).item(),
        "losses/backtracks": backtracks,
        "losses/step_accepted": int(accepted),
    }


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 - Var(return - V) / Var(return): 1 for a perfect critic, 0 for a constant one or constant returns."""
    variance = returns.var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance > 0 else 0.0


def update_critic(
    critic: nn.Sequential, optimizer: torch.optim.Optimizer, batch: Batch, args: Settings
) -> dict[str, float]:
    """Minimise mean((V - return)^2) / 2."""
    # The mean error goes straight into the last bias. Left to Adam it would bend V, and where rewards say little the
    # actor, whose steps are always full length, would follow that bend and stop exploring.
    critic[-1].get_parameter("bias").data += (batch.returns - batch.values).mean()
    for _ in range(args.update_epochs):
        for part in minibatches(batch, args.num_minibatches):
            value_loss = 0.5 * nn.functional.mse_loss(critic(part.observations).squeeze(-1), part.returns)
            optimizer.zero_grad()
            value_loss.backward()
            optimizer.step()
    return {
        "losses/value_loss": value_loss.item(),
        "losses/explained_variance": explained_variance(batch.values, batch.returns),
    }


# ====================================================== Networks ======================================================


class Agent(nn.Module):
    """Everything that is learned: the actor, the critic and the normalisers."""

    def __init__(self, env: gym.Env, args: Settings) -> None:
        super().__init__()
        self.observation_space, self.norm_obs = env.observation_space, args.norm_obs
        space = env.action_space
        self.mask_dim = int(choice_sizes(space).sum()) if args.action_mask else 0
        obs_dim = gym.spaces.flatdim(env.observation_space) + self.mask_dim  # a mask travels at an observation's end
        self.actor: GaussianActor | CategoricalActor
        if isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
            self.actor = GaussianActor(obs_dim, space, args.hidden_dim, args.init_log_std, args.init_gain)
        else:
            self.actor = CategoricalActor(obs_dim, space, args.hidden_dim, args.init_gain, args.action_mask)
        # The critic starts almost flat, for the reason in `update_critic`.
        self.critic = mlp(
            obs_dim, args.hidden_dim, 1, last_gain=0.01, init_gain=args.init_gain, layer_norm=args.critic_norm
        )
        self.return_moments = RunningMoments()
        self.observation_moments = RunningMoments(obs_dim)

    @property
    def device(self) -> torch.device:
        return self.observation_moments.mean.device

    def normalize(self, observations: np.ndarray | Tensor) -> Tensor:
        """From flat observations (..., obs_dim) to the networks' inputs. The clip keeps a rare outlier harmless."""
        raw, moments = torch.as_tensor(observations, dtype=torch.float64, device=self.device), self.observation_moments
        inputs = ((raw - moments.mean) / moments.std * moments.varies()).clamp(-10, 10) if self.norm_obs else raw
        if self.mask_dim:  # a mask stays 0 and 1
            inputs = torch.cat([inputs[..., : -self.mask_dim], raw[..., -self.mask_dim :]], -1)
        return inputs.float()

    def forward(self, observations: Tensor) -> Tensor:
        """From raw flat observations to the most likely actions in the env's units. Pure torch, so that it exports."""
        return self.actor.in_env_units(self.actor(self.normalize(observations)).mode())

    @torch.inference_mode()
    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """One observation as the env gives it, to one action as the env takes it."""
        flat = _flatten(self.observation_space, observation)
        if self.mask_dim:
            flat = np.append(flat, _flat_mask(self.actor.space, action_mask))
        elif action_mask is not None:
            gym.logger.warn("the mask is ignored, since this agent was trained without --action-mask")
        policy = self.actor(self.normalize(flat[None]))
        action = self.actor.to_env(policy.mode() if deterministic else policy.sample())
        return action[0, ...] if isinstance(self.actor.space, gym.spaces.Box) else action[0]  # a Box takes only arrays

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) and hasattr(type(self), name):  # torch would say nothing
            raise TypeError(f"the method Agent.{name} would hide your layer self.{name}: give the layer another name")
        super().__setattr__(name, value)

    def normalizer(self) -> Callable:  # this and every `sampler` serve only earlier programs; a copy can drop them
        return lambda observations: self.normalize(observations).numpy(force=True)

    def sampler(self, observations: np.ndarray, steps: int) -> Callable:
        return lambda observations: self.actor(self.normalize(observations)).sample().numpy(force=True)


def mlp(
    inputs: int, hidden_dim: int, outputs: int, last_gain: float, init_gain: float = RELU_GAIN, layer_norm: bool = False
) -> nn.Sequential:
    """Two ReLU layers. A small `last_gain` starts a policy with almost no preference between actions."""

    def activation() -> nn.Module:
        return nn.Sequential(nn.LayerNorm(hidden_dim), nn.ReLU()) if layer_norm else nn.ReLU()

    return nn.Sequential(
        linear(inputs, hidden_dim, init_gain),
        activation(),
        linear(hidden_dim, hidden_dim, init_gain),
        activation(),
        linear(hidden_dim, outputs, last_gain),
    )


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Gaussian(NamedTuple):
    """Independent normal distributions, one for each part of an action."""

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

    def __init__(
        self, obs_dim: int, space: Any, hidden_dim: int, init_log_std: float | None, init_gain: float = RELU_GAIN
    ) -> None:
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
        self.centre = nn.Buffer(torch.tensor((high + low) / 2), persistent=False)  # these are the env's, so not saved
        self.radius = nn.Buffer(torch.tensor((high - low) / 2), persistent=False)
        self.low = nn.Buffer(torch.tensor(space.low), persistent=False)
        self.high = nn.Buffer(torch.tensor(space.high), persistent=False)

    def forward(self, observations: Tensor) -> Gaussian:
        return Gaussian(self.network(observations), self.log_std)

    def in_env_units(self, actions: Tensor) -> Tensor:
        """Stretch [-1, 1] over the env's bounds, and clip. The update needs the action as sampled, not this one."""
        scaled = self.centre + self.radius * actions.reshape(actions.shape[:-1] + self.space.shape)
        return scaled.to(self.low.dtype).clamp(self.low, self.high)

    def to_env(self, actions: Tensor | np.ndarray) -> np.ndarray:
        """Actions in which -1 and 1 stand for the bounds, as the array that the env takes."""
        return self.in_env_units(torch.as_tensor(actions, device=self.low.device)).numpy(force=True)

    def sampler(self, device: torch.device, steps: int, count: int) -> Callable:
        return lambda inputs: self(torch.as_tensor(inputs, device=device)).sample().numpy(force=True)


class Categorical(NamedTuple):
    """A choice of one among several options."""

    log_probs: Tensor  # (..., options)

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


class MultiCategorical(Categorical):
    """Independent choices, whose log-probabilities and entropies add up. `log_probs` is (..., act_dim, options)."""

    def log_prob(self, actions: Tensor) -> Tensor:
        return super().log_prob(actions).sum(-1)

    def entropy(self) -> Tensor:
        return super().entropy() * self.log_probs.shape[-2]


Policy = Gaussian | Categorical
NEVER = -1e8  # a logit whose probability is exactly 0; with -inf, entropy and KL would be 0 * inf = NaN


def choice_sizes(space: gym.Space) -> np.ndarray:
    """The number of options in each of the choices that make up a discrete action."""
    if isinstance(space, gym.spaces.Discrete):
        return np.array([space.n])
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.nvec.flatten()
    if isinstance(space, gym.spaces.MultiBinary):
        return np.full(math.prod(space.shape), 2)
    raise UsageError(f"No script takes the actions {space}: wrap the env to take discrete ones or a Box of floats")


class CategoricalActor(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary actions. The network gives one logit per option."""

    def __init__(
        self, obs_dim: int, space: Any, hidden_dim: int, init_gain: float = RELU_GAIN, masked: bool = False
    ) -> None:
        super().__init__()
        self.space, self.masked = space, masked
        self.sizes = choice_sizes(space).tolist()
        self.start = np.asarray(getattr(space, "start", 0), np.int64)
        self.network = mlp(obs_dim, hidden_dim, sum(self.sizes), last_gain=0.01, init_gain=init_gain)

    def forward(self, observations: Tensor) -> Categorical:
        logits = self.network(observations)
        if self.masked:
            logits = logits.masked_fill(observations[..., -sum(self.sizes) :] == 0, NEVER)
        if isinstance(self.space, gym.spaces.Discrete):
            return Categorical(logits.log_softmax(-1))
        widest, choices = max(self.sizes), logits.split(self.sizes, -1)
        rows = [nn.functional.pad(row, (0, widest - row.shape[-1]), value=NEVER) for row in choices]
        return MultiCategorical(torch.stack(rows, -2).log_softmax(-1))

    def in_env_units(self, actions: Tensor) -> Tensor:
        """The policy counts options from 0, and a space may start anywhere."""
        if not isinstance(self.space, gym.spaces.Discrete):
            actions = actions.reshape(actions.shape[:-1] + self.space.shape)
        return actions + torch.as_tensor(self.start, device=actions.device)

    def to_env(self, actions: Tensor | np.ndarray) -> np.ndarray:
        return self.in_env_units(torch.as_tensor(actions)).numpy(force=True).astype(self.space.dtype)

    def sampler(self, device: torch.device, steps: int, count: int) -> Callable:
        return lambda inputs: self(torch.as_tensor(inputs, device=device)).sample().numpy(force=True)


class RunningMoments(nn.Module):
    """Mean and standard deviation of everything seen so far, held in buffers so that they are saved with the agent."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.tensor(0))
        self.mean: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.std: Tensor = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    def update(self, values: np.ndarray) -> None:
        """Pooled variance = the weighted mean of the two variances + the variance between the two means."""
        self.count += len(values)
        share = len(values) / int(self.count)
        shift, variance = self.mean.new_tensor(values.mean(0)) - self.mean, self.mean.new_tensor(values.var(0))
        self.mean += share * shift
        pooled = (1 - share) * self.std**2 + share * variance + share * (1 - share) * shift**2
        # A constant must not be divided by 0. The floor is relative to the mean, so that units do not matter.
        self.std = pooled.sqrt().maximum(1e-10 * self.mean.abs() + 1e-30)

    def varies(self) -> Tensor:
        """False for an input that has stayed at that floor. It says nothing, and its rounding must not be magnified."""
        return self.std > 2e-10 * self.mean.abs() + 2e-30

    def centre_on_first(self, values: np.ndarray) -> None:
        """Until there are statistics, a rough mean keeps observations far from 0 from saturating the network."""
        if self.count == 0:
            self.mean = self.mean.new_tensor(values.mean(0, dtype=np.float64))


# ==================================================== Environment =====================================================


def make_env(args: Settings, render_mode: str | None = None) -> gym.Env:
    """The env that trains and is evaluated. Add your own wrappers here."""
    wrappers = [name if callable(name) else pkgutil.resolve_name(name) for name in args.wrappers]  # may register it
    keywords: Any = env_keywords(args.env_kwargs) | ({"render_mode": render_mode} if render_mode else {})
    env = gym.make(args.env_id, **keywords)
    for wrapper in wrappers:
        env = wrapper(env)
    return env if time_limit(env) else FallbackLimit(env, DEFAULT_EPISODE_STEPS)  # last, to count the agent's steps


def make_training_env(args: Settings) -> gym.Env:
    """One of the `num_envs` copies that a vector env steps side by side."""
    return FlatEnv(make_env(args), args.action_mask)


def env_keywords(text: str) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError:  # a Python dict, which can hold tuples
        return ast.literal_eval(text)


def time_limit(env: gym.Env) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


class FallbackLimit(gym.wrappers.TimeLimit):
    """A time limit that speaks up when it cuts an episode that the env would have gone on with."""

    _elapsed_steps: Any

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._elapsed_steps += 1
        if self._elapsed_steps >= self._max_episode_steps and not (terminated or truncated):
            advice = """Set a limit of your own with --env-kwargs '{"max_episode_steps": 5000}'"""
            gym.logger.warn(
                f"the env has no time limit, so an episode was cut at {self._elapsed_steps} steps. {advice}"
            )
            truncated = True
        return observation, reward, terminated, truncated, info


def play(agent: Agent, env: gym.Env, seed: int, deterministic: bool = True) -> Iterator[tuple[float, dict]]:
    """Yield each step's reward and info for one episode. Nothing is learned, and the normalisers stay as they are."""
    seed_global_generators(seed)
    observation, info = env.reset(seed=seed)  # an agent with state of its own should forget it here
    terminated = truncated = False
    while not (terminated or truncated):
        action = agent.act(observation, deterministic, info.get("action_mask") if agent.mask_dim else None)
        observation, reward, terminated, truncated, info = env.step(action)
        reward, terminated, truncated = _scalars(reward, terminated, truncated)
        yield reward, info


def _are_separate(envs: gym.vector.VectorEnv) -> bool:
    """Whether each copy can be seeded and reset by itself."""
    one_by_one = isinstance(envs.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return one_by_one or hasattr(envs, "takes_seed_list")


def reset_envs(envs: gym.vector.VectorEnv, seeds: list[int]) -> np.ndarray:
    """Start every copy from its own seed. A NumPy-batched env has one generator for all, and takes one seed."""
    seed: Any = seeds if _are_separate(envs) else seeds[0]
    observations: np.ndarray = envs.reset(seed=seed)[0]
    if not np.isfinite(observations).all():
        raise RunError("NaN or infinite observation at step 0 of an episode, from the env's reset")
    return observations


class FlatEnv(gym.Wrapper):
    """Flat observations, then the action mask if `masked`. Batched envs skip this class: edit `make_env` instead."""

    def __init__(self, env: gym.Env, masked: bool = False) -> None:
        super().__init__(env)
        self.space, self.masked = env.observation_space, masked
        mask_dim = int(choice_sizes(env.action_space).sum()) if masked else 0
        obs_dim = gym.spaces.flatdim(self.space) + mask_dim
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (obs_dim,), np.float64)

    def _observe(self, observation: Any, info: dict, ended: bool) -> np.ndarray:
        flat = _flatten(self.space, observation, used=not ended)
        return np.append(flat, _flat_mask(self.action_space, info.get("action_mask"), ended)) if self.masked else flat

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # for envs that draw from the global generators instead of from `self.np_random`
            random.seed(seed)
            np.random.seed(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return self._observe(observation, info, ended=False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward, terminated, truncated = _scalars(reward, terminated, truncated)
        return self._observe(observation, info, terminated or truncated), reward, terminated, truncated, info


def _flatten(space: gym.Space, observation: Any, used: bool = True) -> np.ndarray:
    """`gym.spaces.flatten`, except that a Box's values are not cast to its type, which could round them away."""
    try:
        if isinstance(space, gym.spaces.Box):
            return np.asarray(observation, np.float64).reshape(space.low.size)
        if isinstance(space, gym.spaces.Dict):
            return np.concatenate([_flatten(part, observation[key], used) for key, part in space.items()])
        if isinstance(space, gym.spaces.Tuple):
            return np.concatenate([_flatten(*pair, used) for pair in zip(space, observation, strict=True)])
        one_hot = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
        if used and one_hot and np.reshape(observation, space.shape or ()).astype(space.dtype) not in space:
            warnings.warn(f"the env observed {observation}, outside {space}: widen that space", Misread, stacklevel=1)
        return np.asarray(gym.spaces.flatten(space, observation), np.float64).reshape(gym.spaces.flatdim(space))
    except (ValueError, TypeError, LookupError):
        found = f"an array of shape {observation.shape}" if isinstance(observation, np.ndarray) else repr(observation)
        raise RunError(f"the env observed {found:.200}, but its space is {space}: change one to match") from None


def _flat_mask(space: gym.Space, mask: Any, ended: bool = False) -> np.ndarray:
    """One flag per option, choice after choice. Once the episode has ended, nothing need be allowed."""
    sizes = choice_sizes(space)
    if mask is None and ended:
        return np.zeros(sizes.sum(), bool)
    if mask is None:
        raise RunError('--action-mask needs info["action_mask"] from every reset and step, but it is missing')
    flat = (mask.ravel() if isinstance(mask, np.ndarray) else np.concatenate(mask, axis=None)) != 0
    if len(flat) != sizes.sum():
        raise RunError(f"the action mask has {len(flat)} entries, but {space} needs {sizes.sum()}, one per option")
    if not (ended or np.logical_or.reduceat(flat, sizes.cumsum() - sizes).all()):
        raise RunError("the action mask allows nothing in a running episode: allow an action, or end the episode")
    return flat


def _scalars(reward: Any, terminated: Any, truncated: Any) -> tuple[float, bool, bool]:
    """Plain numbers, even from arrays of shape (1,)."""
    try:
        return float(np.asarray(reward).item()), bool(terminated), bool(truncated)
    except (ValueError, TypeError):
        found = f"reward {reward!r} of shape {np.shape(reward)}, with the end flags {terminated!r} and {truncated!r}"
        raise RunError(f"the env gave the {found}. Each must be one number: combine them in a wrapper") from None


# -------------------------------------------------- Seeds and errors --------------------------------------------------


def _seeds(entropy: list[int], count: int, low: int, high: int) -> list[int]:
    """Hashed, so that runs with neighbouring seeds share no env stream. All are below 2^31, and so fit a C int."""
    return (low + np.random.SeedSequence(entropy, spawn_key=[low]).generate_state(count) % (high - low)).tolist()


def training_seeds(seed: int, global_step: int, count: int) -> list[int]:
    return _seeds([seed, global_step], count, 0, 2**30)


def evaluation_seeds(seed: int, count: int) -> list[int]:
    return _seeds([seed], count, 2**30, 3 * 2**29)


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class UsageError(ValueError):
    """The command cannot work as given. Raised before anything is written; exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on. Its last checkpoint stands; exit status 1."""


class Misread(RunError, UserWarning):
    """An observation would be taken for another. It is a warning, which Part 2 raises as an error in a new run."""


def check_finite(global_step: int, /, **values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise RunError(f"NaN or infinite {name} at step {global_step}")


# =========================== Part 2: running experiments. Nothing above uses anything below ===========================

import copy
import io
import multiprocessing
import os
import pickle
import re
import shlex
import signal
import statistics
import sys
import threading
import time
import traceback
import uuid
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import MISSING, Field
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Literal

import filelock
import mujoco
import tyro
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

SCRIPT = "trpo"
FORMAT_VERSION = 2
CHECKPOINT_SECONDS = 5
_RUN_FILES = "config.json", "checkpoint.pt", "summary.json", "metrics.jsonl"


class _Named:
    def __new__(cls, *_: Any, **keywords: Any) -> Any:
        """Note the fields that a program names, even at their defaults, unless it names all, as `replace` does."""
        args = super().__new__(cls)
        vars(args)["named"] = set(keywords) if len(keywords) < len(fields(Args)) else set()
        return args


@dataclass
class Args(Settings, _Named):
    """Train a TRPO agent."""

    vectorization: Literal["auto", "sync", "async", "native", "envpool"] = "auto"
    """auto: sync, or Gymnasium's batched CartPole; async: a process per env; native: your batched env; envpool: C++"""
    cuda: bool = False
    """put the networks on the GPU"""
    exp_name: str = SCRIPT
    """names the experiment in the run folder, reports and wandb"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder with its saved settings; --total-timesteps may change its length"""
    evaluate: str | None = None
    """evaluate this run folder or .pt file, perhaps on another env, with no training"""
    init_from: str | None = field(default=None, kw_only=True)
    """start a new run from the agent in this run folder or .pt file, which any of the scripts may have trained"""
    eval_every: float = field(default=0, kw_only=True)
    """also evaluate after every so many steps, and keep the best agent as best.pt; 0 for never"""
    eval_episodes: int = 20
    """episodes in each evaluation"""
    eval_deterministic: bool = True
    """evaluate with the most likely action instead of a sampled one"""
    log_info: tuple[str, ...] = field(default=(), kw_only=True)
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
    max_memory_gb: float = field(default=2.0, kw_only=True, metadata={"if_absent": 1024.0})
    """refuse a run whose rollouts and networks would need more memory than this"""

    def __post_init__(self) -> None:
        check_common_settings(self)


def train(args: Args, callback: Callable[[dict[str, float]], bool | None] | None = None) -> "Summary":
    """Train (or resume, or only evaluate) an agent. `callback` gets each metrics row, and ends the run with False."""
    args = with_saved_settings(args)
    if args.evaluate:
        return evaluate_saved(args, Path(args.evaluate))
    with _own_random_state(), warnings.catch_warnings(action="default" if args.resume else "error", category=Misread):
        agent = make_agent(args, args.num_steps)
        optimizer = make_optimizer(agent, args)
        with closing(make_envs(args)) as envs, Run(args, agent, optimizer, callback) as run:
            for global_step, rollout, metrics in learn(envs, agent, optimizer, args, run.global_step, run.keep):
                run.global_step = global_step
                run.record(rollout, metrics)
                if run.ended_early:
                    break
            envs.close()  # before the final evaluation, since some simulators allow only one open copy
            return run.finish()


# ------------------------------------------------------- Checks -------------------------------------------------------


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(args: Args, valid: str, is_valid: Callable[[float], bool], names: str) -> None:
    for name in names.split():
        value = getattr(args, name, None)  # no script has all of the flags
        if value is not None and not (abs(value) < math.inf and is_valid(value)):
            raise UsageError(f"{flag(name)} is {value}, but must be a finite number {valid}")


def check_common_settings(args: Args) -> None:
    """Refuse what cannot work, and bring each setting into the one form in which it is saved."""
    require(args, "at least 0", lambda x: x >= 0, "eval_every ent_coef vf_coef kl_coef cg_damping")
    require(args, "at least 1", lambda x: x >= 1, "total_timesteps update_epochs num_minibatches num_steps")
    require(args, "at least 1", lambda x: x >= 1, "n_groups num_samples cg_iters cg_stride backtrack_iters noise_steps")
    require(args, "from 1 to 65,536", lambda x: 1 <= x <= 65_536, "num_envs eval_episodes")
    require(args, "from 1 to 4,096", lambda x: 1 <= x <= 4096, "hidden_dim")
    require(args, "from 0 to 4,294,967,295", lambda x: 0 <= x < 2**32, "seed")
    require(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma gae_lambda")
    require(args, "from -10 to 10", lambda x: -10 <= x <= 10, "init_log_std")
    require(args, "above 0", lambda x: x > 0, "learning_rate init_gain max_memory_gb max_grad_norm")
    require(args, "above 0", lambda x: x > 0, "clip_coef clip_coef_high max_zscore target_kl")
    require(args, "above 0 and below 1", lambda x: 0 < x < 1, "backtrack_coef")
    args.total_timesteps = math.ceil(args.total_timesteps)  # floats only so that 1e6 parses
    args.eval_every = math.ceil(args.eval_every)
    if isinstance(args.env_kwargs, dict):
        args.env_kwargs = _keywords_text(args.env_kwargs)
    for name in "wrappers", "log_info":
        value = getattr(args, name)
        setattr(args, name, tuple(value) if isinstance(value, list | tuple) else (value,))
    for name in "run_dir", "resume", "evaluate", "init_from":
        if getattr(args, name) == "":
            raise UsageError(f"{flag(name)} is empty, but must be a path. Is a shell variable unset?")
        if getattr(args, name):
            setattr(args, name, os.path.expanduser(getattr(args, name)))
    if not (isinstance(args.env_id, str) and re.fullmatch(r"(\w[\w.-]*:)?[^:]+", args.env_id)):
        raise UsageError(f"--env-id is {args.env_id}, but must be Id or module:Id, as given to gym.register")
    if args.resume and args.evaluate:
        raise UsageError("--resume and --evaluate conflict: give one of them")
    if args.cuda and not torch.cuda.is_available():
        raise UsageError("--cuda was given, but torch finds no CUDA device")
    _prepare_process()  # so that Part 1's `make_env` works with these settings


def _keywords_text(keywords: dict[str, Any]) -> str:
    """JSON, unless that would change a value, as it turns a tuple into a list."""
    with np.printoptions(legacy="1.25"):  # a NumPy number then prints as a plain one
        text, literal = json.dumps(keywords, default=_plain), repr(keywords)
    try:
        return text if ast.literal_eval(literal) == json.loads(text) else literal
    except (ValueError, SyntaxError):
        gym.logger.warn("env_kwargs is saved as text, so the env gets %s", text)
        return text


def _checked_env(args: Args) -> gym.Env:
    """`make_env`, refused with the reason if no agent can work in it."""
    with _explaining_mistakes(args):
        env = make_env(args)
    try:
        gym.spaces.flatdim(env.observation_space)
    except (ValueError, NotImplementedError):
        advice = "drop that part with --wrappers, as minigrid.wrappers:ImgObsWrapper drops MiniGrid's text"
        raise UsageError(f"the observation space {env.observation_space} has no fixed size: {advice}") from None
    if args.action_mask and isinstance(env.action_space, gym.spaces.Box):
        raise UsageError(f"--action-mask needs discrete actions, not {env.action_space}")
    if re.search(r"\b(Text|OneOf)\(", str(env.observation_space)):
        gym.logger.warn("Text and OneOf observations are read as magnitudes: make them Discrete in a wrapper")
    if env.has_wrapper_attr("obs_rms"):
        gym.logger.warn("drop NormalizeObservation: its statistics are not saved, and --norm-obs does the same job")
    return env


def _memory_gb(env: gym.Env, args: Args, samples: int) -> float:
    """About the most that training adds to the process. The factors are bytes per number, over all its copies."""
    space = env.action_space
    sizes = np.ones(space.low.size) if isinstance(space, gym.spaces.Box) else choice_sizes(space)
    outputs, padded = int(sizes.sum()), len(sizes) * int(sizes.max())  # every choice is padded to the widest
    inputs = gym.spaces.flatdim(env.observation_space) + outputs * args.action_mask
    weights = args.hidden_dim * (inputs + args.hidden_dim + outputs)
    return (samples * (48 * inputs + 20 * args.hidden_dim + 30 * padded) + 96 * weights) / 1e9


def _try_env(agent: Agent, env: gym.Env) -> None:
    """A reset and a step or two, so that an env that cannot train is refused before anything is written."""
    try:
        list(islice(play(agent, env, seed=0, deterministic=False), 2))
    except Exception as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, RunError) or raised_in.endswith("passive_env_checker.py"):
            raise UsageError(str(error)) from None
        raise  # the env's own bug keeps its traceback


def make_agent(args: Args, num_steps: int | None = None, samples_per_step: int = 1) -> Agent:
    """The agent that a run starts with, once the settings fit the env. `num_steps` defaults to a whole episode."""
    torch.set_num_threads(1)
    seed_global_generators(args.seed)
    with closing(_checked_env(args)) as env:
        rows = args.num_envs * (num_steps or time_limit(env) or DEFAULT_EPISODE_STEPS)
        require(args, f"from 1 to {rows}, the samples in a rollout", lambda x: x <= rows, "num_minibatches")
        if len(shape := env.observation_space.shape or ()) > 1 and sorted(shape)[-2] >= 32:
            _say(f"Observations of shape {shape} look like images, which ppo_pixels.py learns far better", sys.stderr)
        if (needed := _memory_gb(env, args, rows * samples_per_step)) > args.max_memory_gb:
            raise UsageError(
                f"training on rollouts of {rows * samples_per_step:,} samples needs about {needed:,.1f} GB, past the"
                f" limit of {args.max_memory_gb:g} GB: use fewer samples or smaller spaces, or raise --max-memory-gb"
            )
        agent = Agent(env, args)
        with _evaluating(agent):
            _try_env(agent, env)
            first = torch.tensor(FlatEnv(env, args.action_mask).reset(seed=0)[0])
    if args.init_from and not args.resume:
        _load_weights(agent, read_checkpoint(args.init_from, any_script=True))
        moments = agent.observation_moments
        moved = ~moments.varies() & (moments.mean != first)  # a constant's new value must not pass for variation
        moments.mean[moved], moments.std[moved] = first[moved], 1e-30
    for wrapper in filter(callable, args.wrappers):
        if not getattr(wrapper, "__qualname__", "").isidentifier():  # a lambda, a partial or a local function
            gym.logger.warn("%s cannot be imported by name, so give `wrappers` again to open this run", _plain(wrapper))
    return agent.to("cuda" if args.cuda else "cpu")


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Leave Python's, NumPy's and torch's global generators, and torch's thread count, as they were found."""
    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        yield


# -------------------------------------------------------- Envs --------------------------------------------------------


def show_mujoco_warning(message: str) -> None:
    if "settotalmass" not in message:  # a deprecation in Gymnasium's own model file, repeated for every copy
        _say(f"MuJoCo: {message}", sys.stderr)


def is_flat(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def _prepare_process() -> None:
    mujoco.set_mju_user_warning(show_mujoco_warning)
    if os.getcwd() not in sys.path:  # where a user's own modules are
        sys.path.append(os.getcwd())


def _check_function(setting: str, name: str | Callable) -> None:
    try:
        if not (callable(name) or callable(pkgutil.resolve_name(name))):
            raise ValueError("that is not a function")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{setting} cannot load {name} as module:function or module:Class: {error}") from None


@contextmanager
def _explaining_mistakes(args: Args) -> Iterator[Any]:
    """Around `gym.make`, whose keywords it yields: a mistake in the command gets a message, and a bug its traceback."""
    _prepare_process()
    for name in args.wrappers:
        _check_function("--wrappers", name)
    try:
        keywords = {**env_keywords(args.env_kwargs)}
    except (ValueError, TypeError, SyntaxError):
        raise UsageError(f'--env-kwargs must be a JSON object like {{"g": 9.8}}, not {args.env_kwargs}') from None
    if not isinstance(steps := keywords.get("max_episode_steps", 1), int) or steps < 1:
        raise UsageError(f"max_episode_steps in --env-kwargs is {steps!r}, but must be a whole number, at least 1")
    try:
        yield keywords
    except (gym.error.Error, ImportError, TypeError) as error:
        advice = ""
        if isinstance(error, ModuleNotFoundError):
            advice = ". Install it with pip, or if it is your own, run from the folder that holds it"
        elif isinstance(error, gym.error.UnregisteredEnv):
            advice = f"\nPut the module that registers it first, as in ale_py:ALE/Pong-v5 or my_envs:{args.env_id}."
            advice += ' For your own class, add gym.register("Maze-v0", Maze) to its module'
        elif isinstance(error, TypeError) and not any(f"keyword argument '{key}'" in str(error) for key in keywords):
            raise
        raise UsageError(f"cannot make {args.env_id}: {error}{advice}") from None


def open_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """The env as it is registered, with none of what `make_env` adds."""
    with _explaining_mistakes(args) as keywords:
        return gym.make(args.env_id, **keywords | ({"render_mode": render_mode} if render_mode else {}))


def make_envs(args: Args) -> gym.vector.VectorEnv:
    return vectorize(args, lambda: make_training_env(args), allow_native=True)


def vectorize(args: Args, make_one: Callable[[], gym.Env], allow_native: bool) -> gym.vector.VectorEnv:
    """`num_envs` copies of the env. In every mode, the step after an episode's last one resets that copy."""
    mode = args.vectorization
    with closing(make_one()) as env:
        batched_form = getattr(env.unwrapped.spec, "vector_entry_point", None)
    if mode == "native" and not allow_native:
        raise UsageError("a batched env cannot share a start or try an action: use --vectorization sync")
    if mode in ("native", "envpool") and not _is_as_registered(args, make_one):
        ignored = "what `make_env`, --wrappers or --action-mask adds to the env"
        raise UsageError(f"{'EnvPool' if mode == 'envpool' else 'A batched env'} would ignore {ignored}: use sync mode")
    if mode == "auto" and allow_native and batched_form and _is_as_registered(args, make_one):
        # Only Gymnasium's own are sure to match their single form.
        if str(batched_form).startswith("gymnasium.envs.classic_control") and args.env_kwargs == "{}":
            mode = "native"
        else:
            _say(f"{args.env_id} has a batched form, which --vectorization native would use", sys.stderr)
    if mode in ("native", "envpool"):
        with closing(open_env(args)) as env:
            return _Native(args, env) if mode == "native" else EnvPool(args, env)
    if mode == "async":
        return _AsyncEnvs([partial(_as_worker, make_one, os.getpid())] * args.num_envs)
    return _SyncEnvs([make_one] * args.num_envs, copy=False)


def _is_as_registered(args: Args, make_one: Callable[[], gym.Env]) -> bool:
    """Whether `make_env` leaves the env as it finds it, apart from what differs between any two fresh ones."""
    prints = []
    for make in make_one, partial(open_env, args), partial(open_env, args):
        with closing(make()) as env:
            prints.append(_fingerprint(env))
    same = all(made == first or first != second for made, first, second in zip(*prints, strict=False))
    return same and len(prints[0]) == len(prints[1])


def _fingerprint(env: gym.Env) -> list[Any]:
    """The class and attributes of a fresh env and of each wrapper on it, less the plumbing that this file adds."""
    while type(env) is FallbackLimit or (type(env) is FlatEnv and not env.masked):
        env = env.env
    parts: list[Any] = [type(env)]
    for name, value in vars(env).items():
        if name == "env":
            parts += _fingerprint(value)
        elif name not in ("_cached_spec", "data", "mujoco_renderer"):  # a cache, and MuJoCo's working memory
            try:
                parts.append((name, pickle.dumps(value)))
            except Exception:  # a handle to a simulator in C, or a closure
                parts.append((name, type(value)))
    return parts


class _AnyInfo(gym.vector.VectorEnv):
    """Gymnasium merges the envs' infos into arrays typed by the first value, so that 0 then 0.5 would give 0 and 0."""

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        for key, value in env_info.items():
            entry = {key: float(value) if isinstance(value, (int, np.number, np.bool_)) else value}
            with suppress(ValueError, TypeError, AttributeError, IndexError):  # unlike the other envs', so left out
                super()._add_info(vector_infos, entry, env_num)
        return vector_infos


class _SyncEnvs(_AnyInfo, gym.vector.SyncVectorEnv):
    pass


class _AsyncEnvs(_AnyInfo, gym.vector.AsyncVectorEnv):
    def close_extras(self, *_: Any, **__: Any) -> None:
        """Gymnasium's own waits for every worker's answer, and so for ever if one has died."""
        for pipe in filter(None, self.parent_pipes):
            with suppress(OSError):
                pipe.send(("close", None))
        deadline = time.monotonic() + 10
        for worker in self.processes:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
            worker.join()
        self.closed = True
        statuses = [worker.exitcode for worker in self.processes if worker.exitcode]
        if statuses and isinstance(sys.exception(), EOFError | ConnectionError):
            raise RunError(f"an env's worker process died, with status {statuses[0]}")


def _as_worker(make_one: Callable[[], gym.Env], trainer: int) -> gym.Env:
    """A worker outlasts a signal to the whole job, so that the trainer can finish and save, but never the trainer."""
    parent, worker = multiprocessing.parent_process(), os.getpid()
    if parent and worker != trainer:
        _prepare_process()
        multiprocessing.current_process().daemon = False  # or the env could start no process of its own
        vars(sys.modules[RunError.__module__])["RunError"] = RunError  # under spawn, it could not be pickled otherwise
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: os.getpid() == worker or os._exit(1))  # the env's processes do end

        def follow_trainer() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=follow_trainer, daemon=True).start()
    return make_one()


class _Batched(gym.vector.VectorWrapper):
    """One simulator for all copies, and so with no single envs to reach into."""

    def call(self, *_: Any, **__: Any) -> None:
        raise UsageError("set_attr, get_attr and call need separate envs, not a batched one: use --vectorization sync")

    set_attr = get_attr = call


class _Native(_Batched):
    """The env's own `vector_entry_point`, held to what its single form promises."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        with _explaining_mistakes(args) as keywords:
            envs = gym.make_vec(args.env_id, args.num_envs, "vector_entry_point", **keywords)
        if envs.metadata.get("autoreset_mode") != gym.vector.AutoresetMode.NEXT_STEP:
            raise UsageError('the batched env must reset on the next step, and say so in metadata["autoreset_mode"]')
        spaces = envs.single_observation_space, envs.single_action_space
        if spaces != (single := (env.observation_space, env.action_space)):
            raise UsageError(f"the batched env has the spaces {spaces}, but its single form has {single}")
        super().__init__(envs if is_flat(env.observation_space) else gym.wrappers.vector.FlattenObservation(envs))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        self.ended = np.zeros(self.num_envs, bool)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if rewards[self.ended].any():
            raise RunError("the batched env paid a reward on the step after an ending, which must only reset that copy")
        self.ended = terminated | truncated
        return observations, rewards.copy(), terminated, truncated, copy.deepcopy(info)  # it may reuse its arrays


class EnvPool(_Batched):
    """EnvPool takes seeds only when a pool is built, so a seeded reset builds a new one."""

    takes_seed_list = True

    def __init__(self, args: Args, env: gym.Env) -> None:
        try:
            import envpool
        except ImportError:
            raise UsageError("--vectorization envpool needs EnvPool: pip install envpool") from None
        if args.env_id not in envpool.list_all_envs() or not is_flat(env.observation_space):
            raise UsageError(f"EnvPool has no {args.env_id} with flat observations: use --vectorization sync")
        if env_keywords(args.env_kwargs).keys() - {"max_episode_steps"}:
            raise UsageError("EnvPool's keywords differ from Gymnasium's: --env-kwargs may set only max_episode_steps")
        limit = time_limit(env) or DEFAULT_EPISODE_STEPS
        self.build = partial(envpool.make_gymnasium, args.env_id, max_episode_steps=limit)
        env.reset(seed=0)
        ours, theirs = map(_varying_inputs, [gym.vector.SyncVectorEnv([lambda: env]), self.build(num_envs=16, seed=0)])
        if ours.shape != theirs.shape or (ours & ~theirs).mean() > 0.05:
            raise UsageError(f"EnvPool's {args.env_id} does not observe what Gymnasium's does: use another mode")
        super().__init__(self.build(num_envs=args.num_envs))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        if options:  # a reset_mask; the other copies' rows are left 0
            pool: Any = self.env
            fresh, info = pool.reset(options["reset_mask"].nonzero()[0].astype(np.int32))
            observations = np.zeros((self.num_envs, fresh.shape[1]))
            observations[info["env_id"]] = fresh
            return observations, info
        self.env = self.build(num_envs=self.num_envs, seed=seed)
        return self.env.reset()


def _varying_inputs(envs: gym.vector.VectorEnv) -> np.ndarray:
    """Which numbers of an observation change in 100 random steps."""
    actions = gym.vector.utils.batch_space(envs.single_action_space, envs.num_envs)
    actions.seed(0)
    envs.reset()
    return np.ptp([envs.step(actions.sample())[0] for _ in range(100)], (0, 1)) > 0


# ----------------------------------------------------- Saved runs -----------------------------------------------------


def read_checkpoint(run_dir: str | Path, any_script: bool = False) -> dict[str, Any]:
    """From a run folder or one of its .pt files."""
    path = Path(run_dir) if os.path.isfile(run_dir) else Path(run_dir) / "checkpoint.pt"
    if not os.path.isfile(path):
        raise UsageError(f"{path if os.path.isdir(run_dir) else run_dir} is missing: give a run's folder or .pt file")
    try:
        data = io.BytesIO(path.read_bytes())
        if zipfile.ZipFile(data).testzip():  # torch.load would not notice
            raise zipfile.BadZipFile
        checkpoint = torch.load(io.BytesIO(data.getvalue()), map_location="cpu", weights_only=True)
        format_version = checkpoint["format_version"]
    except Exception as error:  # a damaged file fails in many ways, from OSError to KeyError
        raise UsageError(f"{path} is cut short, damaged or not a checkpoint ({type(error).__name__})") from None
    if format_version > FORMAT_VERSION:
        raise UsageError(f"{path} has the newer format {format_version}; this script reads up to {FORMAT_VERSION}")
    if checkpoint["script"] != SCRIPT and not any_script:
        raise UsageError(f"{run_dir} was written by {checkpoint['script']}.py: open it with that script")
    return checkpoint


def _load_weights(agent: Agent, checkpoint: dict[str, Any]) -> None:
    """Take over a saved agent. From another script, only the parts that both have: GRPO has no critic."""
    own, saved = agent.state_dict(), checkpoint["agent"]
    if checkpoint["script"] != SCRIPT:
        shared = tuple({name.split(".")[0] for name in own} & {name.split(".")[0] for name in saved})
        saved = {name: value for name, value in saved.items() if name.startswith(shared)}
        saved |= {name: value for name, value in own.items() if not name.startswith(shared)}
    had, needs = _sizes(saved, checkpoint.get("choices")), _sizes(own, getattr(agent.actor, "sizes", None))
    try:
        if checkpoint.get("choices") not in (None, getattr(agent.actor, "sizes", None)):
            raise RuntimeError("its choices differ")
        agent.load_state_dict(saved)
    except RuntimeError as error:
        advice = "Use an env with the spaces that it was trained on" if had != needs else f"Was it edited? {error}"
        raise UsageError(f"the saved agent has {had}, and this env and script need {needs}. {advice}") from None
    keys = _keys(agent.observation_space)
    if (trained_on := checkpoint.get("keys", keys)) != keys and sorted(trained_on) == sorted(keys):
        raise UsageError(f"the saved agent reads the observation's keys in the order {trained_on}, not {keys}")


def _keys(space: gym.Space) -> list[str]:
    """The names of a nested observation's parts, in the order in which they are flattened."""
    parts: Any = enumerate(space) if isinstance(space, gym.spaces.Tuple) else getattr(space, "items", tuple)()
    return [f"{key}/{name}".rstrip("/") for key, part in parts for name in _keys(part) or [""]]


def _sizes(weights: dict[str, Tensor], choices: list[int] | None) -> str:
    last_layer = [value for name, value in weights.items() if name.startswith("actor.")][-1]
    sizes = f"{len(weights['observation_moments.mean'])} inputs and {len(last_layer)} outputs"
    return f"{sizes} for choices among {choices}" if choices else sizes


def _plain(value: Any) -> Any:
    """What JSON lacks: NumPy values become numbers, functions module:name, and paths text."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if callable(value):
        return f"{getattr(value, '__module__', None) or '__main__'}:{getattr(value, '__name__', type(value).__name__)}"
    return str(value)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_plain))


def plain_settings(args: Args) -> dict[str, Any]:
    """The settings as JSON values, even if a Python caller gave paths, NumPy numbers or functions."""
    return _as_json({each.name: getattr(args, each.name) for each in fields(args)})


def _default(each: Field) -> Any:
    return each.default if each.default_factory is MISSING else each.default_factory()


def _fill_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """A setting that a saved run lacks takes the value it was trained with: the default, or else `if_absent`."""
    implied = {each.name: each.metadata.get("if_absent", _default(each)) for each in fields(Args)}
    return _as_json(implied) | saved


def _saved_args(saved: dict[str, Any]) -> Args:
    kinds = {each.name: str(each.type) for each in fields(Args)}
    settings = _fill_settings(saved | {"run_dir": None, "evaluate": None, "cuda": False})
    del settings["resume"]  # the rest then count as named, so that --init-from does not replace them
    for name, value in sorted(settings.items()):
        if name not in kinds:
            raise UsageError(f"the saved run has {flag(name)}, which {SCRIPT}.py lacks: use the script that wrote it")
        if isinstance(value, list) and "tuple" in kinds[name]:  # JSON has no tuples and no paths
            settings[name] = tuple(value)
        if isinstance(value, str) and "Path" in kinds[name]:
            settings[name] = Path(value)
    return Args(**settings)


def load_args(config: str | Path) -> Args:
    """The settings in a run's config.json or folder, ready to train the same run again in a new folder."""
    path = Path(config).expanduser()
    saved = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    return _saved_args({name: value for name, value in saved.items() if name not in ("script", "versions")})


def with_saved_settings(args: Args) -> Args:
    """Settle the given flags with those of the run that --resume, --evaluate or --init-from names."""
    if not (source := args.resume or args.evaluate or args.init_from):
        return args
    free = {"resume", "evaluate", "cuda", "eval_episodes", "eval_deterministic", "log_info", "capture_video", "render"}
    if args.resume or args.evaluate:
        checkpoint = read_checkpoint(source)
        saved = vars(_saved_args(checkpoint["settings"]))
        saved["run_dir"] = os.path.dirname(source) or "." if os.path.isfile(source) else source
        if args.run_dir and Path(args.run_dir).resolve() == Path(saved["run_dir"]).resolve():
            free.add("run_dir")
    else:
        checkpoint = read_checkpoint(source, any_script=True)
        inherited = {"env_id", "env_kwargs", "wrappers", "hidden_dim", "init_log_std", "norm_obs", "action_mask"}
        if checkpoint["script"] != "grpo_cartpole":  # it has a critic
            inherited.add("critic_norm")
        saved = {name: value for name, value in _fill_settings(checkpoint["settings"]).items() if name in inherited}
    if args.resume:
        if os.path.isfile(source) and Path(source).name != "checkpoint.pt":
            raise UsageError(f"--resume takes a run's folder or checkpoint.pt. To train from {source}, use --init-from")
        free |= {"total_timesteps", "eval_every", "max_memory_gb", "track", "wandb_project_name", "wandb_entity"}
    else:
        free |= {"env_id", "env_kwargs", "wrappers"}
    if args.evaluate:
        saved |= {"capture_video": False, "render": False, "track": False}
        free.add("seed")

    typed, settled = vars(args).get("typed_flags", vars(args)["named"] & free), {}
    for each in fields(args):
        name, value = each.name, getattr(args, each.name)
        given = name in typed or value != _default(each)
        settled[name] = value if given else saved.get(name, value)
        if name in saved.keys() - free and _as_json(settled[name]) != _as_json(saved[name]):
            raise UsageError(f"{flag(name)} {value} conflicts with the saved run, which has {saved[name]}")
    if args.resume and settled["total_timesteps"] < min(saved["total_timesteps"], checkpoint["global_step"]):
        taken = f"which has taken {checkpoint['global_step']} steps"
        raise UsageError(f"--total-timesteps {args.total_timesteps} conflicts with the saved run, {taken}")
    return replace(args, **settled)


def _saved_agent(args: Args, source: str | Path) -> Agent:
    with _own_random_state(), closing(_checked_env(args)) as env:
        agent = Agent(env, args)
    _load_weights(agent, read_checkpoint(source))
    return agent.eval()


def load_agent(run_dir: str | Path, **settings: Any) -> Agent:
    """The trained agent of a run folder or of a .pt file in it, on the CPU. Call `agent.act(observation)` to use it."""
    args = with_saved_settings(Args(evaluate=str(run_dir), **settings))
    return _saved_agent(args, str(args.evaluate))


# ----------------------------------------------------- Evaluation -----------------------------------------------------


@contextmanager
def _evaluating(agent: Agent) -> Iterator[None]:
    """Switch off Dropout and its like, and leave no trace on training's random numbers."""
    was_training = agent.training
    try:
        with _own_random_state():
            torch.set_num_threads(1)
            agent.eval()
            yield
    finally:
        agent.train(was_training)


def _play_episodes(agent: Agent, args: Args, seeds: list[int]) -> tuple[list[float], list[dict]]:
    """Each episode's return and last info, in the env that `make_env` returns."""
    returns, last_infos = [], []
    with _evaluating(agent), closing(make_env(args)) as env:
        for seed in seeds:
            rewards, infos = zip(*play(agent, env, seed, args.eval_deterministic), strict=True)
            returns.append(float(sum(rewards)))
            last_infos.append({key: copy.copy(x) if key in args.log_info else x for key, x in infos[-1].items()})
    if not np.isfinite(returns).all():
        raise RunError("NaN or infinite reward in the evaluation")
    return returns, last_infos


def evaluate(agent: Agent, args: Args) -> np.ndarray:
    """The returns of `eval_episodes` episodes, from starts that training never saw."""
    return np.array(_play_episodes(agent, args, evaluation_seeds(args.seed, args.eval_episodes))[0])


def _info_means(last_infos: list[dict], keys: Iterable[str], reported: set[str]) -> dict[str, float]:
    """--log-info: each key's mean over the episodes that ended with it. A key that some lacked is `reported`, once."""
    means = {}
    for key in keys:
        values = [np.asarray(info.get(key)) for info in last_infos]
        numbers = [float(x.item()) for x in values if x.size == 1 and x.dtype.kind in "biuf" and np.isfinite(x)]
        if numbers:
            means[key] = statistics.fmean(numbers)
        if len(numbers) < len(values) and key not in reported:
            lacking = f"{len(values) - len(numbers)} of {len(values)} episodes ended with no number in info[{key!r}]"
            found = ", ".join(sorted({str(name) for info in last_infos for name in info})) or "none"
            _say(f"--log-info: {lacking}, and are left out of its mean. The keys there: {found}", sys.stderr)
            reported.add(key)
    return means


class Summary(dict[str, float]):
    """What `train` returns: the entries of summary.json, and the run's folder as `run_dir`."""

    run_dir: Path


def _summarise(agent: Agent, args: Args, folder: Path | None) -> Summary:
    """Evaluate, print the score, and add the settings and every episode's return to the folder's evaluations.jsonl."""
    returns, last_infos = _play_episodes(agent, args, evaluation_seeds(args.seed, args.eval_episodes))
    summary = Summary(eval_return_mean=statistics.fmean(returns), eval_return_std=statistics.pstdev(returns))
    for key, mean in _info_means(last_infos, args.log_info, set()).items():
        summary.setdefault(f"eval_{key}_mean", mean)
        _say(f"Evaluation: mean {key} {_digits(mean)}")
    spread = _digits(summary["eval_return_std"])
    _say(f"Evaluation: mean return {_digits(summary['eval_return_mean'])} ± {spread} over {len(returns)} episodes")
    if folder:
        summary.run_dir = folder
        with suppress(OSError), open(folder / "evaluations.jsonl", "a") as file:  # the folder may be read-only
            file.write(json.dumps({"settings": plain_settings(args), **summary, "returns": returns}) + "\n")
    return summary


def _digits(number: float) -> str:
    """At least one decimal and three significant digits, and no exponent."""
    decimals = 2 - math.floor(math.log10(abs(number))) if number else 1
    return f"{number:.{max(1, decimals)}f}"


def _say(text: str, stream: Any = None) -> None:
    """Print. If the reader has gone, as after `| head` or Ctrl-C on `| tee`, carry on in silence."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(agent: Agent, args: Args, video: Path) -> None:
    """--capture-video and --render. The agent and its score are safe by now, so a failure only warns."""
    seed = evaluation_seeds(args.seed, 1)[0]
    try:
        if args.capture_video:
            with _evaluating(agent), closing(make_env(args, "rgb_array")) as env:
                view = getattr(env.unwrapped, "mujoco_renderer", None)
                if view and view.camera_id == -1:  # the default camera stands still, and a walker soon leaves it
                    view.camera_id = mujoco.mj_name2id(view.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
                fps = env.metadata.get("render_fps", 30)
                stride, steps = max(1, round(fps / 25)), play(agent, env, seed, args.eval_deterministic)
                frames = [Image.fromarray(np.asarray(env.render())).reduce(2) for _ in islice(steps, 0, None, stride)]
            frames[0].save(video, save_all=True, append_images=frames[1:], duration=1000 * stride / fps, loop=0)
            _say(f"Video: {video}", sys.stderr)
        if args.render:
            with _evaluating(agent), closing(make_env(args, "human")) as env:
                list(play(agent, env, seed, args.eval_deterministic))
    except Exception as error:
        _say(f"Could not render: {error!r}. With no screen, MuJoCo needs MUJOCO_GL=egl or osmesa", sys.stderr)


def evaluate_saved(args: Args, run_dir: Path) -> Summary:
    folder = run_dir.parent if run_dir.is_file() else run_dir
    agent = _saved_agent(args, run_dir).to("cuda" if args.cuda else "cpu")
    _say(f"Run folder: {folder}")
    summary = _summarise(agent, args, folder)
    show(agent, args, folder / "video.gif")
    return summary


# ------------------------------------------------------ The run -------------------------------------------------------


class Run(ExitStack):
    """The run folder, the progress bar, wandb and stopping on a signal, for the length of a `with` block."""

    def __init__(
        self, args: Args, agent: Agent, optimizer: Any, callback: Callable | None = None, **also_saved: Any
    ) -> None:
        super().__init__()
        self.args, self.agent, self.optimizer, self.on_row = args, agent, optimizer, callback
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id[:80]}__{args.exp_name[:30]}__{args.seed}")
        self.folder = Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        self.global_step, self.seconds, self.started, self.best_return = 0, 0.0, 0.0, -math.inf
        self.parts: dict[str, Any] = {}
        self.resumed: dict[str, Any] = {}  # the checkpoint that --resume read
        self.saved_step: int | None = None
        self.wandb: Any = None
        self.wandb_id: str | None = None
        self.stop_signal, self.finishing, self.ended_early, self.evaluation_due = 0, False, False, False
        self.reported_keys: set[str] = set()
        try:
            self._open(also_saved)
        except BaseException:
            self.close()
            raise

    def _open(self, also_saved: dict[str, Any]) -> None:
        self._lock_folder()
        if self.args.resume:
            self._restore()
        elif any(path.exists() and path.stat().st_size for path in map(self.folder.joinpath, _RUN_FILES)):
            raise UsageError(f"--run-dir {self.folder} already holds a run: --resume it, or choose another folder")
        self.keep(optimizer=self.optimizer, **also_saved)
        self.enter_context(register_optimizer_step_post_hook(self._check_kept))
        versions = {package: version(package) for package in ("torch", "gymnasium", "mujoco", "numpy")}
        versions["file"] = globals().get("__file__", "a notebook")  # which may be an edited copy
        self.config = plain_settings(self.args) | {"script": SCRIPT, "versions": versions}
        if self.args.track:
            self.wandb = self.start_wandb(self.config)
        if self.args.resume:  # a new run writes nothing until its first iteration has worked
            self._mend_metrics()
            self.save()
            if self.global_step < self.args.total_timesteps:
                (self.folder / "summary.json").unlink(missing_ok=True)
        for number in signal.SIGINT, signal.SIGTERM:
            with suppress(ValueError):  # only the main thread may handle signals
                self.callback(signal.signal, number, signal.signal(number, self.request_stop))
        _say(f"Run folder: {self.folder}")
        self.bar = tqdm(initial=self.global_step, total=self.args.total_timesteps, unit="step", disable=None)
        self.callback(self.bar.close)
        # A signal to the whole job may also end an env's helper process. That is still a stop, not a failure.
        self.push(lambda _, error, __: self.stop() if self.stop_signal and isinstance(error, Exception) else None)
        self.recorded_step, self.started = self.global_step, time.monotonic() - self.seconds

    def _lock_folder(self) -> None:
        """The system drops this lock when the process ends, however it ends."""
        created = [path for path in (self.folder, *self.folder.parents) if not os.path.exists(path)]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False))
        except filelock.Timeout:
            raise UsageError(f"{self.folder} is in use by another process: wait for it, or stop it") from None
        except OSError as error:
            if not (self.folder.is_dir() and os.access(self.folder, os.W_OK)):
                raise UsageError(f"cannot use {self.folder} as the run folder: {error}") from None
            _say(f"{self.folder} cannot be locked ({error}), so start no second run in it", sys.stderr)

        @self.callback
        def remove_if_unused() -> None:
            with suppress(OSError):
                if created and os.listdir(self.folder) in ([], [".lock"]):
                    (self.folder / ".lock").unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()

    def _restore(self) -> None:
        self.resumed = saved = read_checkpoint(self.folder)
        _load_weights(self.agent, saved)
        torch.set_rng_state(saved["random_state"])  # the envs' seeds follow from the run's seed and step
        self.global_step, self.seconds, self.wandb_id = saved["global_step"], saved["train_seconds"], saved["wandb_id"]
        self.evaluation_due = saved.get("due", False)
        if self.args.eval_every and (path := self.folder / "best.pt").exists():
            best = read_checkpoint(path)
            self.best_return = best["best_return"]
            if any(best["settings"][name] != vars(self.args)[name] for name in ("eval_episodes", "eval_deterministic")):
                self.best_return = self._choosing_scores(_saved_agent(self.args, path))["eval/episodic_return"]

    def keep(self, **parts: Any) -> None:
        """Save each one's `state_dict` with the agent's from now on. In a resumed run, load it first."""
        self.parts |= parts
        for name in parts.keys() & self.resumed.keys():
            parts[name].load_state_dict(self.resumed[name])

    def _check_kept(self, optimizer: Any, *_: Any) -> None:
        if optimizer not in self.parts.values():
            gym.logger.warn("--resume would reset an optimiser: in `learn`, hand it and its network to `keep`")

    def _mend_metrics(self) -> None:
        """Keep the whole rows up to this step, since later ones will come again. Add an evaluation that is due."""
        path, kept = self.folder / "metrics.jsonl", []
        try:
            lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8: save it as UTF-8, and resume again") from None
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["global_step"] <= self.global_step:
                    kept.append(line + "\n")
        if kept and self.evaluation_due and self.args.eval_every:
            kept[-1] = json.dumps(json.loads(kept[-1]) | self._keep_if_best()) + "\n"
        self.write(path.name, "".join(kept).encode())

    def start_wandb(self, config: dict[str, Any]) -> Any:
        import wandb

        project, entity, name = self.args.wandb_project_name, self.args.wandb_entity, self.folder.name
        try:
            run = wandb.init(entity, project, name=name, id=self.wandb_id, resume="allow", reinit="create_new")
        except wandb.Error as error:
            advice = "Run `wandb login`, or set" if "API key" in str(error) else "Set"
            raise UsageError(f"--track: {error}\n{advice} WANDB_MODE=offline to log locally") from None
        self.push(lambda _, error, __: self._tell_wandb(lambda: run.finish(getattr(error, "code", int(bool(error))))))
        run.config.update(config, allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        self.wandb_id = run.id
        return run

    def _tell_wandb(self, call: Callable[[], Any]) -> None:
        """Everything is in the run folder too, so losing wandb only warns."""
        try:
            if self.wandb:
                call()
        except Exception as error:
            self.wandb = None
            _say(f"Lost wandb ({error!r}). The run folder still gets everything", sys.stderr)
            with suppress(Exception):
                sys.modules["wandb"].teardown()  # or it would fail again at exit, with a traceback

    def request_stop(self, number: int, frame: object) -> None:
        """Training stops at the end of the iteration, when its state is whole. A second Ctrl-C does not wait."""
        self.stop_signal = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        if self.finishing:
            self.stop()

    def stop(self) -> None:
        self.bar.close()
        if self.stop_signal == signal.SIGTERM:
            self._tell_wandb(lambda: self.wandb.mark_preempting())
        command = f"train(Args(resume={str(self.folder)!r}))"  # in a notebook, where there is no file
        if "__file__" in globals():
            command = shlex.join([sys.executable, __file__, "--resume", str(self.folder)])
        if self.saved_step is not None:
            _say(f"Stopped with a checkpoint at step {self.saved_step}. Continue with:\n{command}")
        raise SystemExit(128 + self.stop_signal)

    def write(self, name: str, data: bytes, append: bool = False) -> None:
        """Append, or replace by write-then-rename so that a crash or a full disk leaves the old file whole."""
        path = self.folder / (name if append else f"{name}.tmp")
        try:
            with open(path, "ab" if append else "wb") as file:
                file.write(data)
                if not append:
                    file.flush()
                    os.fsync(file.fileno())
            if not append:
                path.replace(self.folder / name)
        except OSError as error:
            raise RunError(f"cannot write {self.folder / name}: {error.strerror}") from None

    def _checkpoint(self) -> bytes:
        state = {"format_version": FORMAT_VERSION, "script": SCRIPT, "settings": plain_settings(self.args)}
        state |= {name: part.state_dict() for name, part in (self.parts | {"agent": self.agent}).items()}
        state |= {"choices": getattr(self.agent.actor, "sizes", None), "keys": _keys(self.agent.observation_space)}
        state |= {"global_step": self.global_step, "train_seconds": self.seconds, "wandb_id": self.wandb_id}
        state |= {"random_state": torch.get_rng_state(), "best_return": self.best_return, "due": self.evaluation_due}
        buffer = io.BytesIO()
        torch.save(tree_map_only(Tensor, Tensor.cpu, self.resumed | state), buffer)  # `learn` may not have kept all yet
        return buffer.getvalue()

    def save(self) -> None:
        self.write("checkpoint.pt", self._checkpoint())
        if self.saved_step is None:
            self.write("config.json", json.dumps(self.config, indent=2).encode())
        self.saved_step, self.saved_at = self.global_step, self.seconds

    def record(self, rollout: Rollout, metrics: dict[str, Any]) -> None:
        """Close an iteration: check it, log it, and evaluate, save or stop if it is time to."""
        ends = zip(*rollout.ended.nonzero(), strict=True) if self.args.log_info else ()
        last_infos = [_one_envs_info(rollout.infos[t], n) for t, n in ends]
        means = _info_means(last_infos, self.args.log_info, self.reported_keys)
        self._close_iteration(rollout.episodes, metrics | {f"charts/{key}": mean for key, mean in means.items()})

    def _close_iteration(self, episodes: list[tuple[float, int]], metrics: dict[str, Any]) -> None:
        args, self.seconds = self.args, time.monotonic() - self.started
        row = {"global_step": self.global_step, "charts/SPS": self.global_step / self.seconds}
        for name, value in metrics.items():
            if math.prod(np.shape(value)) != 1:
                raise RunError(f"the metric {name} has the shape {np.shape(value)}: log one number, such as its mean")
            row[name] = value.item() if hasattr(value, "item") else value
        row["charts/learning_rate"] = float(self.optimizer.param_groups[0]["lr"])
        if episodes:
            row["charts/episodic_return"], row["charts/episodic_length"] = np.mean(episodes, 0).tolist()
            self.bar.set_postfix_str(f"return {_digits(row['charts/episodic_return'])}", refresh=False)
        weights = torch.cat([tensor.flatten() for tensor in self.agent.state_dict().values()])
        check_finite(self.global_step, **row, weight=weights.cpu().numpy())
        if self.saved_step is None:
            self.save()

        finished = self.global_step >= args.total_timesteps
        passed = args.eval_every and self.global_step // args.eval_every > self.recorded_step // args.eval_every
        self.evaluation_due = due = bool(args.eval_every and (finished or passed))
        if due and not self.stop_signal:
            row |= self._keep_if_best()
        self.write("metrics.jsonl", f"{json.dumps(row)}\n".encode(), append=True)
        self.recorded_step = self.global_step
        stopping = self.stop_signal
        if stopping or finished or due or self.seconds - self.saved_at > CHECKPOINT_SECONDS:
            self.save()

        self._tell_wandb(lambda: self.wandb.log(row))
        self.bar.update(min(self.global_step, args.total_timesteps) - self.bar.n)
        if stopping:
            self.stop()
        answer = self.on_row(row) if self.on_row else None
        self.ended_early = answer is not None and not answer
        if self.ended_early and args.eval_every and not due:
            self.evaluation_due = True
            self._mend_metrics()

    def _choosing_scores(self, agent: Agent) -> dict[str, float]:
        """On episodes of their own: those of the final score would flatter an agent that was chosen on them."""
        seeds = _seeds([self.args.seed], self.args.eval_episodes, 3 * 2**29, 2**31)
        returns, last_infos = _play_episodes(agent, self.args, seeds)
        means = _info_means(last_infos, self.args.log_info, self.reported_keys)
        return {f"eval/{key}": mean for key, mean in (means | {"episodic_return": statistics.fmean(returns)}).items()}

    def _keep_if_best(self) -> dict[str, float]:
        """--eval-every: the metrics of one evaluation, whose time is not training time."""
        started, row, self.evaluation_due = time.monotonic(), self._choosing_scores(self.agent), False
        if row["eval/episodic_return"] >= self.best_return:
            self.best_return = row["eval/episodic_return"]
            self.write("best.pt", self._checkpoint())
        self.started += time.monotonic() - started
        return row

    def finish(self) -> Summary:
        if self.saved_step != self.global_step:
            self.save()
        self.finishing = True
        if self.stop_signal:
            self.stop()
        self.bar.close()
        summary, video = _summarise(self.agent, self.args, self.folder), self.folder / "video.gif"
        row = {f"eval/{name[5:-5]}": mean for name, mean in summary.items() if name.endswith("_mean")}
        row |= {"eval/episodic_return": row.pop("eval/return"), "global_step": self.global_step}
        summary |= {"global_step": self.global_step, "train_seconds": self.seconds}
        self.write("summary.json", json.dumps(summary, indent=2).encode())
        show(self.agent, self.args, video)
        if self.wandb and video.exists():
            row["video"] = sys.modules["wandb"].Video(str(video), format="gif")
        self._tell_wandb(lambda: self.wandb.log(row))
        return summary

    def log(self, steps: int, episodes: list[tuple[float, int]], metrics: dict[str, float]) -> None:
        """`record` for a loop of your own that has no Rollout. It also advances `global_step`."""
        self.global_step += int(steps)
        self._close_iteration(episodes, metrics)


def _one_envs_info(info: dict[str, Any], n: int) -> dict[str, Any]:
    """Env n's entries in a vector env's info, where `_key` marks the envs that gave `key`."""
    arrays = {key: values for key, values in info.items() if isinstance(values, np.ndarray) and str(key)[:1] != "_"}
    return {key: values[n] for key, values in arrays.items() if f"_{key}" not in info or info[f"_{key}"][n]}


# ---------------------------------------------------- Command line ----------------------------------------------------


def parse_args(argv: list[str]) -> Args:
    """tyro, but a switch may also take True or False, as wandb sweeps and CleanRL's users give it."""
    switches = {flag(each.name) for each in fields(Args) if each.type is bool}
    words: list[str] = []
    for word in argv:
        if words and words[-1].replace("_", "-") in switches and word.lower() in ("true", "false"):
            word = f"{words.pop()}={word}"
        name, _, value = word.replace("_", "-").partition("=")
        if name in switches and value.lower() in ("true", "false"):
            word = name if value.lower() == "true" else f"--no-{name[2:]}"
        words.append(word)
    args = tyro.cli(Args, args=words)
    names = {word.replace("_", "-").partition("=")[0].replace("--no-", "--") for word in words}
    # This lets --resume tell a typed default from a flag that was left out.
    vars(args)["typed_flags"] = {each.name for each in fields(Args) if flag(each.name) in names}
    return args


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except (UsageError, RunError) as error:
        _say(f"Error: {error}", sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


# --------------------------- Names that only programs written against earlier releases use ----------------------------

ArrayFunction = Callable[[np.ndarray], np.ndarray]
MAX_ROLLOUT_NUMBERS = 2**28


class Adam(torch.optim.Adam):
    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        super().__init__(parameters, lr, eps=eps, fused=True)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)


def as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def in_numpy(network: nn.Module, device: torch.device) -> ArrayFunction:
    return lambda inputs: as_array(network(torch.as_tensor(inputs, device=device)))


def drawn_ahead(draw: Callable[[], np.ndarray]) -> Iterator[np.ndarray]:
    while True:
        yield from draw()


def check_sampler(agent: Agent, inputs: np.ndarray) -> None:
    """A sampler is now the policy itself, so the two agree whenever the policy accepts the inputs."""
    agent.actor(torch.as_tensor(inputs, device=agent.device))


def score(agent: Agent, args: Args) -> dict[str, float]:
    return _summarise(agent, args, folder=None)


def play_episode(agent: Agent, env: gym.Env, seed: int, deterministic: bool) -> Iterator[float]:
    return (reward for reward, _ in play(agent, env, seed, deterministic))


def unsupported_actions(space: gym.Space) -> UsageError:
    return UsageError(f"No script here handles the action space {space}")


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook cell, it only defines things
    main()
