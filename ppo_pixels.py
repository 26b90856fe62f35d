"""PPO on images, in one file.

    python ppo_pixels.py
    python ppo_pixels.py --env-id CarRacing-v3 --total-timesteps 100000

The loop and the maths are those of ppo_continuous.py (Schulman et al. 2017, arXiv 1707.06347). Pixels change this:
  1. Frames are shrunk, and the last four are stacked, which shows what moves.
  2. Each pixel's running mean is subtracted, which removes the background. One spread then scales them all.
  3. The actor and the critic share a small convolutional trunk, whose weights Muon trains (Jordan et al. 2024).
  4. In an Atari game, a lost life ends the episode for the advantages. Logged returns are whole games.

Shapes: T steps, N envs, B real steps in a batch. An observation is K frames of S x S pixels in C colours.
"""

import json
import math
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image
from torch import Tensor, distributions, nn
from tqdm import tqdm

__all__ = ["Args", "RunError", "UsageError", "main", "train"]
SCRIPT = "ppo_pixels"
CHECKPOINT_SECONDS = 10
SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False}  # an Atari game as it is shown


@dataclass
class Args:
    """Train a PPO agent on images."""

    clip_coef: float = 0.2
    """how far an action's probability ratio may move from 1 and still be rewarded; higher takes bolder steps"""
    ent_coef: float = 0.01
    """weight of the entropy bonus; higher keeps the policy exploring"""
    vf_coef: float = 4.0
    """weight of the critic's loss; higher lets it, and not the noisier policy loss, shape the shared trunk"""
    max_grad_norm: float = 0.5
    """longer gradients are shortened to this length"""
    update_epochs: int = 3
    """passes over each batch; more learns more per step and takes longer"""
    num_minibatches: int = 4
    """gradient steps per pass"""
    learning_rate: float = 1e-3
    """Adam's step size, for the heads and the biases; it falls linearly to 0 over the run"""
    muon_rate: float = 0.02
    """Muon's step size, for the trunk's weights; it falls in the same way"""
    gamma: float = 0.99
    """discount per step; nearer 1 looks further ahead"""
    gae_lambda: float = 0.9
    """0 trusts the critic (less noise), 1 trusts the rewards that followed (less bias)"""
    num_envs: int = 16
    """envs played side by side"""
    num_steps: int = 64
    """steps per env in each iteration"""
    image_size: int = 42
    """frames are resized to this many pixels square, at least 24; the standard is 84"""
    color: bool | None = None
    """True keeps colour and False makes frames grey; None is grey for Atari games only"""
    channels: int = 16
    """the network's width: its layers have 1, 2, 2 and 8 times this many channels; the standard is 32"""
    env_id: str = "ALE/Pong-v5"
    """a Gymnasium id, or module:Id for an env that a module in the working directory registers"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make, or in an Atari game for ALE's vector env"""
    sticky_actions: bool = False
    """in an Atari game, repeat the last action on a quarter of the frames"""
    total_timesteps: float = 600_000
    """real env steps to train for, rounded up to whole iterations"""
    seed: int = 1
    """the same seed gives the same run, with the same number of threads"""
    cuda: bool = False
    """put the network on the GPU; this is untested"""
    exp_name: str = SCRIPT
    """names the experiment in the run folder, reports and wandb"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder; flags that you give replace its saved settings"""
    evaluate: str | None = None
    """evaluate the run in this folder, with no training"""
    eval_episodes: int = 10
    """episodes in the evaluation, played with sampled actions"""
    capture_video: bool = False
    """save the first 1,000 steps of an episode as video.gif in the run folder"""
    track: bool = False
    """log to Weights & Biases"""

    def __post_init__(self) -> None:
        lowest = {"gamma": 0, "gae_lambda": 0, "ent_coef": 0, "seed": 0, "num_steps": 2, "image_size": 24}
        for name, value in vars(self).items():
            low, high = lowest.get(name, 1e-30), 1 if name in ("gamma", "gae_lambda") else 2**32
            if type(value) in (int, float) and not low <= value <= high:
                raise UsageError(f"--{name.replace('_', '-')} is {value}, but must be from {low:g} to {high:g}")
        if self.cuda and not torch.cuda.is_available():
            raise UsageError("--cuda was given, but torch finds no CUDA device")


class UsageError(ValueError):
    """The command cannot work as given. Raised before anything is written; exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on. Its last checkpoint stands; exit status 1."""


# ======================================================= Training =====================================================
def learn(envs: Any, agent: "Agent", optimizers: list, args: Args, global_step: int = 0) -> Iterator[tuple]:
    """Yield the step, the rollout and the metrics after each iteration."""
    rollouts = collect_rollouts(envs, agent, args)
    while global_step < args.total_timesteps:
        remaining = 1 - global_step / args.total_timesteps
        for optimizer, rate in zip(optimizers, [args.learning_rate, args.muon_rate], strict=True):
            optimizer.param_groups[0]["lr"] = remaining * rate

        rollout = next(rollouts)
        global_step += int(rollout.real.sum())
        metrics = update(agent, optimizers, make_batch(agent, rollout, args), args)
        check_finite(**metrics, weight=nn.utils.parameters_to_vector(agent.parameters()).numpy(force=True))
        # The normaliser moves last, so that the update saw the same inputs as the policy that acted.
        agent.observation_moments.update(rollout.observations[::8].flatten(0, 1))
        yield global_step, rollout, metrics | {"charts/learning_rate": remaining * args.learning_rate}


class Rollout(NamedTuple):
    """Row t holds an action together with the reward and the end flags that it caused."""

    observations: Tensor  # (T + 1, N, S, S, K * C) in uint8; step t leads to row t + 1
    actions: Tensor  # (T, N) or (T, N, act_dim), as sampled
    rewards: np.ndarray  # (T, N)
    terminated: np.ndarray  # (T, N), the episode or a life is over
    truncated: np.ndarray  # (T, N), the episode was cut short by a time limit
    real: np.ndarray  # (T, N), False on the step after an episode's last, which only resets the env
    episodes: list[tuple[float, int]]  # return and length of each episode that ended


@torch.no_grad()
def collect_rollouts(envs: Any, agent: "Agent", args: Args) -> Iterator[Rollout]:
    """Yield one rollout after another. Episodes carry on from each into the next."""
    observation, info = envs.reset(seed=int(torch.randint(2**30, ())))
    if agent.observation_moments.count == 0:  # a new run has no statistics yet
        agent.observation_moments.mean.copy_(stack(observation).float().mean(0))
    ended = np.zeros(args.num_envs, bool)
    episode_return, discounted_return, length = np.zeros((3, args.num_envs))
    while True:
        frames, actions, episodes = [stack(observation)], [], []
        rewards, discounted_returns = np.zeros((2, args.num_steps, args.num_envs))
        terminated, truncated, real = np.zeros((3, args.num_steps, args.num_envs), bool)
        for t in range(args.num_steps):
            actions.append(agent(agent.normalize(frames[t]))[0].sample())
            lives = info.get("lives")
            observation, rewards[t], terminated[t], truncated[t], info = envs.step(agent.to_env(actions[t]))
            frames.append(stack(observation))
            check_finite(reward=rewards[t])
            real[t] = ~ended  # as of the step before
            ended = terminated[t] | truncated[t]
            terminated[t] |= hasattr(envs, "ale") and info["lives"] < lives

            episode_return += rewards[t]
            length += real[t]
            discounted_returns[t] = discounted_return = args.gamma * discounted_return + rewards[t]
            for n in ended.nonzero()[0]:
                episodes.append((episode_return[n], int(length[n])))
                episode_return[n] = discounted_return[n] = length[n] = 0
        agent.return_moments.update(torch.tensor(discounted_returns[real]))
        yield Rollout(torch.stack(frames), torch.stack(actions), rewards, terminated, truncated, real, episodes)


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

    observations: Tensor  # (B, S, S, K * C), normalised
    actions: Tensor  # (B,) or (B, act_dim)
    log_probs: Tensor  # (B,), under the policy that acted
    advantages: Tensor  # (B,)
    returns: Tensor  # (B,), the critic's targets


@torch.no_grad()
def make_batch(agent: "Agent", rollout: Rollout, args: Args) -> Batch:
    rewards, real = normalize_rewards(rollout.rewards, rollout, agent.return_moments), rollout.real
    inputs = agent.normalize(rollout.observations)
    policy, all_values = agent(inputs)
    values = all_values.cpu().numpy()  # (T + 1, N)
    deltas = td_errors(rewards, values[:-1], values[1:], rollout.terminated, args.gamma)
    advantages = gae(deltas, rollout.terminated | rollout.truncated, args.gamma, args.gae_lambda)[real]
    returns = values[:-1][real] + advantages
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_probs = policy.log_prob(torch.cat([rollout.actions, rollout.actions[:1]]))[:-1]  # the last row has no action
    tensor = inputs.new_tensor  # float32, on the network's device
    return Batch(inputs[:-1][real], rollout.actions[real], log_probs[real], tensor(advantages), tensor(returns))


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """-mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A)): moving past the clip range earns nothing more."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages).mean()


def update(agent: "Agent", optimizers: list, batch: Batch, args: Args) -> dict[str, float]:
    """Train the network on one batch. Returns the last minibatch's metrics."""
    size, parameters = len(batch.actions), list(agent.parameters())
    for _ in range(args.update_epochs):
        for rows in torch.randperm(size).to(agent.device).tensor_split(min(args.num_minibatches, size)):
            part = Batch(*(column.index_select(0, rows) for column in batch))
            policy, values = agent(part.observations)
            log_ratio = policy.log_prob(part.actions) - part.log_probs
            policy_loss = clipped_policy_loss(log_ratio.exp(), part.advantages, args.clip_coef)
            value_loss, entropy = 0.5 * (values - part.returns).square().mean(), policy.entropy().mean()

            agent.zero_grad()
            (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            for optimizer in optimizers:
                optimizer.step()
    losses = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    losses |= {"approx_kl": log_ratio.expm1() - log_ratio, "clipfrac": log_ratio.expm1().abs() > args.clip_coef}
    return {f"losses/{name}": value.float().mean().item() for name, value in losses.items()}


class Muon(torch.optim.Optimizer):
    """Momentum with every singular value moved near 1. torch's own takes no convolutions, and is slow on most CPUs."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
            matrix = weight.grad.lerp(momentum, 0.9).flatten(1)
            matrix = matrix / (matrix.norm() + 1e-12)
            for _ in range(5):  # Newton-Schulz: each singular value s becomes 3.4445 s - 4.775 s^3 + 2.0315 s^5
                gram = matrix @ matrix.T
                matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
            weight -= self.param_groups[0]["lr"] * matrix.view(weight.shape)


def make_optimizers(agent: "Agent", args: Args) -> list[Any]:
    matrices = [weight for weight in agent.trunk.parameters() if weight.ndim > 1]
    rest = [weight for weight in agent.parameters() if weight not in set(matrices)]
    return [torch.optim.Adam(rest, args.learning_rate, eps=1e-5, fused=True), Muon(matrices, {"lr": args.muon_rate})]


# ======================================================= Networks =====================================================
class Agent(nn.Module):
    """Everything that is learned: the trunk, the actor's and the critic's heads, and the normalisers."""

    def __init__(self, envs: Any, args: Args) -> None:
        super().__init__()
        self.space, self.device = envs.single_action_space, torch.device("cuda" if args.cuda else "cpu")
        example, width = stack(np.zeros((1, *envs.single_observation_space.shape), np.float32)), args.channels
        self.trunk, hidden_dim = nn.Sequential(), 8 * width
        for sizes in (example.shape[-1], width, 4), (width, 2 * width, 4), (2 * width, 2 * width, 3):
            self.trunk.extend([nn.Conv2d(*sizes, stride=2), nn.ReLU(inplace=True)])  # channels in and out, kernel
        flat = self.trunk(example.movedim(-1, 1)).numel()
        self.trunk.extend([nn.Flatten(), nn.Linear(flat, hidden_dim), nn.LayerNorm(hidden_dim), nn.ReLU()])
        self.actor, self.critic = nn.Linear(hidden_dim, gym.spaces.flatdim(self.space)), nn.Linear(hidden_dim, 1)
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.bias)
        self.log_std = nn.Parameter(torch.zeros(self.actor.out_features))  # Box actions start wide, to try their bounds
        self.observation_moments, self.return_moments = RunningMoments(*example.shape[1:]), RunningMoments()
        self.to(self.device)

    def normalize(self, observations: Tensor) -> Tensor:
        """A spread for each pixel would magnify those that hardly vary. The 1 is a grey level, for a still picture."""
        scale = (self.observation_moments.std.square().mean() + 1).rsqrt()
        return observations.to(scale).sub_(self.observation_moments.mean).mul_(scale)

    def forward(self, inputs: Tensor) -> tuple[distributions.Distribution, Tensor]:
        """The policy and V(s), for inputs (..., S, S, K * C)."""
        hidden = self.trunk(inputs.flatten(0, -4).movedim(-1, 1)).unflatten(0, inputs.shape[:-3])
        outputs, values = self.actor(hidden), self.critic(hidden).squeeze(-1)
        if isinstance(self.space, gym.spaces.Discrete):
            return distributions.Categorical(logits=outputs, validate_args=False), values
        return distributions.Independent(distributions.Normal(outputs, self.log_std.exp(), False), 1, False), values

    def to_env(self, actions: Tensor) -> np.ndarray:
        """Box actions are stretched from [-1, 1] over the env's bounds, and clipped."""
        array, space = actions.cpu().numpy(), self.space
        if isinstance(self.space, gym.spaces.Discrete):
            return array + space.start
        share = (array.reshape(-1, *space.shape) + 1) / 2
        return (space.low + share * (space.high - space.low)).clip(space.low, space.high).astype(space.dtype)


def stack(observation: np.ndarray) -> Tensor:
    """A copy as (N, S, S, K * C). Convolutions are fastest with the channels last."""
    return torch.from_numpy(np.stack(list(observation.swapaxes(0, 1)), 3)).flatten(3)


class RunningMoments(nn.Module):
    """Mean and standard deviation of everything seen so far, held in buffers so that they are saved with the agent."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.tensor(0))
        self.mean: Tensor = nn.Buffer(torch.zeros(shape))
        self.std: Tensor = nn.Buffer(torch.full(shape, 10.0))

    def update(self, values: Tensor) -> None:
        """Pooled variance = the weighted mean of the two variances + the variance between the two means."""
        self.count += len(values)
        values = values.to(self.mean)
        share, mean = len(values) / int(self.count), values.mean(0)
        shift, variance = mean - self.mean, (values - mean).square().mean(0)
        self.mean += share * shift
        self.std.copy_(((1 - share) * self.std**2 + share * variance + share * (1 - share) * shift**2).sqrt() + 1e-30)


# ===================================================== Environment ====================================================
class Frames(gym.ObservationWrapper):
    """Any image, with its channels first, last or absent, as (S, S, C) in uint8."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self.size, self.channel_axis = args.image_size, 0 if len(space.shape) == 3 and space.shape[-1] > 4 else 2
        self.low, self.high = map(float, [space.low.min(), space.high.max()] if space.is_bounded() else [0, 1])
        self.mode = "RGB" if args.color is not False and np.atleast_3d(space.low).shape[self.channel_axis] > 1 else "L"
        self.observation_space = gym.spaces.Box(0, 255, (self.size, self.size, len(self.mode)), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        pixels = np.moveaxis(np.atleast_3d(observation), self.channel_axis, 2)
        check_finite(observation=pixels)
        levels = ((pixels.astype(np.float32) - self.low) * (255 / (self.high - self.low))).round()
        self.image = Image.fromarray(levels.clip(0, 255).astype(np.uint8).squeeze())
        return np.atleast_3d(np.array(self.image.convert(self.mode).resize((self.size,) * 2, Image.Resampling.BOX)))


def make_envs(args: Args, count: int, **atari: Any) -> Any:
    """`count` copies side by side. In both kinds, the step after an episode's last one resets that copy."""
    sys.path.append(str(Path.cwd()))
    try:
        keywords = {**json.loads(args.env_kwargs)}
        env_id = f"ale_py:{args.env_id}" if args.env_id.startswith("ALE/") else args.env_id
        env: Any = gym.make(env_id, **({} if "ale_py:" in env_id else keywords))
        env.close()
        if hasattr(env.unwrapped, "ale"):  # ALE's own vector env skips, shrinks and stacks the frames in C++
            keywords |= {"img_height": args.image_size, "img_width": args.image_size, "grayscale": not args.color}
            keywords |= {"repeat_action_probability": 0.25 * args.sticky_actions, "reward_clipping": False}
            keywords |= {"num_threads": min(count, torch.get_num_threads())}
            return sys.modules["ale_py"].AtariVectorEnv(env.spec.kwargs["game"], count, **keywords | atari)
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        advice = '. Install the extra: pip install ".[atari]"' if "ale_py" in str(error) else ""
        raise UsageError(f"cannot make {args.env_id} with --env-kwargs {args.env_kwargs}: {error}{advice}") from None
    seen, actions, shape = env.observation_space, env.action_space, sorted(env.observation_space.shape or ())
    image = len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3, 4))
    bounded = isinstance(actions, gym.spaces.Box) and actions.is_bounded()
    if not (isinstance(seen, gym.spaces.Box) and image and (bounded or isinstance(actions, gym.spaces.Discrete))):
        needs = "This script needs an image, and Discrete or bounded Box actions: use ppo_continuous.py"
        raise UsageError(f"{args.env_id} observes {seen} and takes {actions}. {needs}")
    if args.sticky_actions:
        raise UsageError("--sticky-actions is for Atari games only")
    keywords.setdefault("max_episode_steps", env.spec.max_episode_steps or 27_000)  # the length of an Atari game
    copies = [lambda: gym.wrappers.FrameStackObservation(Frames(gym.make(env_id, **keywords), args), 4)] * count
    return gym.vector.SyncVectorEnv(copies)


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise RunError(f"NaN or infinite {name}")


@torch.no_grad()
def evaluate(agent: Agent, args: Args, folder: Path) -> dict[str, float]:
    """One whole episode in each of `eval_episodes` envs, from seeds that training never uses."""
    torch.manual_seed(args.seed)
    seed, count, frames = int(torch.randint(2**30, 3 * 2**29, ())), args.eval_episodes, list[Image.Image]()
    with closing(make_envs(args, count)) as envs:
        observation, returns, playing = envs.reset(seed=seed)[0], np.zeros(count), np.ones(count, bool)
        twin = args.capture_video and hasattr(envs, "ale") and make_envs(args, 1, **SCREEN)
        if twin:  # ALE's vector env cannot render, so one with the full screen plays along
            twin.reset(seed=seed)
        while playing.any():
            actions = agent.to_env(agent(agent.normalize(stack(observation)))[0].sample())
            observation, reward, terminated, truncated, _ = envs.step(actions)
            if args.capture_video and playing[0] and len(frames) < 1000:
                frames.append(Image.fromarray(twin.step(actions[:1])[0][0, -1]) if twin else envs.get_attr("image")[0])
            returns += reward * playing
            playing &= ~(terminated | truncated)
    check_finite(reward=returns)
    if frames:
        frames[0].save(folder / "video.gif", save_all=True, append_images=frames[1:], duration=50, loop=0)
    print(f"Evaluation: mean return {returns.mean():.2f} ± {returns.std():.2f} over {count} episodes")
    return {"eval_return_mean": returns.mean(), "eval_return_std": returns.std()}


# ======================================================= The run ======================================================
def train(args: Args, typed: Collection[str] = ()) -> dict[str, float]:
    """Train, resume or evaluate. A setting replaces the saved one if it is not the default, or is among `typed`."""
    folder = Path(args.resume or args.evaluate or args.run_dir or f"runs/{SCRIPT}__{time.time_ns()}").expanduser()
    saved: dict[str, Any] = {"global_step": 0, "train_seconds": 0.0, "wandb_id": None, "logged": 0, "states": []}
    if args.resume or args.evaluate:
        try:
            saved = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)
            given = {key: value for key, value in asdict(args).items() if value != getattr(Args, key) or key in typed}
            args = Args(**saved["settings"] | {"resume": None, "cuda": False, "capture_video": False} | given)
        except Exception as error:
            raise UsageError(f"cannot open {folder} as a run of {SCRIPT}.py: {error!r}") from None
    elif any(folder.glob("*")):
        raise UsageError(f"--run-dir {folder} is not empty: --resume it, or choose another folder")
    torch.manual_seed(args.seed + saved["global_step"])
    with closing(make_envs(args, args.num_envs)) as envs:
        agent = Agent(envs, args)
        for part, state in zip([agent, *(optimizers := make_optimizers(agent, args))], saved["states"], strict=False):
            part.load_state_dict(state)
        print(f"Run folder: {folder}")
        if args.evaluate:
            return evaluate(agent, args, folder)
        saved["settings"], run = asdict(args), None
        if args.track:
            import wandb

            run = wandb.init(None, "single-file-rl", id=saved["wandb_id"], resume="allow", reinit="create_new")
            run.config.update(asdict(args), allow_val_change=True)
            run.define_metric("*", step_metric="global_step")
            saved["wandb_id"] = run.id
        record(learn(envs, agent, optimizers, args, saved["global_step"]), [agent, *optimizers], saved, folder, run)
    summary = evaluate(agent, args, folder) | {key: saved[key] for key in ("global_step", "train_seconds")}
    (folder / "summary.json").write_text(json.dumps(summary, indent=2))
    if run:
        video = {"video": wandb.Video(str(folder / "video.gif"), format="gif")} if args.capture_video else {}
        run.log({"global_step": saved["global_step"], "eval/episodic_return": summary["eval_return_mean"]} | video)
        run.finish()
    return summary


def record(iterations: Iterator[tuple], parts: list, saved: dict[str, Any], folder: Path, run: Any) -> None:
    """Log each iteration, and replace the checkpoint every so often."""
    started, saved_at = time.monotonic() - saved["train_seconds"], -math.inf
    bar = tqdm(initial=saved["global_step"], total=int(saved["settings"]["total_timesteps"]), disable=None)
    for step, rollout, metrics in iterations:
        saved |= {"global_step": step, "train_seconds": time.monotonic() - started}
        row = {"global_step": step, "charts/SPS": step / saved["train_seconds"]} | metrics
        if rollout.episodes:
            row["charts/episodic_return"], row["charts/episodic_length"] = np.mean(rollout.episodes, 0).tolist()
            bar.set_postfix_str(f"return {row['charts/episodic_return']:.1f}", refresh=False)
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "metrics.jsonl", "ab") as file:
            file.truncate(saved["logged"])  # a stopped run may have logged past its checkpoint
            saved["logged"] += file.write(f"{json.dumps(row)}\n".encode())
        if saved["train_seconds"] - saved_at > CHECKPOINT_SECONDS or step >= bar.total:
            torch.save(saved | {"states": [part.state_dict() for part in parts]}, folder / "checkpoint.tmp")
            (folder / "checkpoint.tmp").replace(folder / "checkpoint.pt")
            (folder / "config.json").write_text(json.dumps(saved["settings"] | {"script": SCRIPT}, indent=2))
            (folder / "summary.json").unlink(missing_ok=True)
            saved_at = saved["train_seconds"]
        bar.update(min(step, bar.total) - bar.n)
        if run:
            run.log(row)
    bar.close()


def main() -> None:
    try:
        train(tyro.cli(Args), typed={word[2:].partition("=")[0].replace("-", "_") for word in sys.argv[1:]})
    except (UsageError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
