"""Start from a teacher: a Python function, such as an existing controller, or recorded episodes.

    python examples/imitate.py --env-id my_envs:Arm-v0 --teacher my_envs:controller --run-dir runs/student
    python ppo_continuous.py --init-from runs/student

Each round fits PPO's actor to all the teacher's actions so far. A function drives the env in the first round. After
that the student drives, and the function says what it would have done, so that the student also learns to recover from
its own mistakes (DAgger: Ross et al. 2011, arXiv 1011.0686). Nothing is written until the last round is over.
"""

import itertools
import sys
import zipfile
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import ppo_continuous as ppo


@dataclass(kw_only=True)
class Args:
    """Teach a new PPO agent to act as a teacher does."""

    env_id: str
    """a Gymnasium id, or module:Id"""
    teacher: str | None = None
    """module:function, which is called as function(observation, env) and returns an action"""
    data: str | None = None
    """in place of --teacher: an .npz file, or the id of a Minari data set that has been downloaded"""
    rounds: int = 10
    """rounds of fitting; --teacher labels new steps before each"""
    num_steps: int = 2000
    """steps that --teacher labels in each round"""
    updates: int = 300
    """gradient steps in each round"""
    critic_steps: int = 20_000
    """steps that the finished student plays, so that PPO starts with a critic; 0 leaves that to PPO"""
    init_log_std: float = -1.0
    """log of the noise in Box actions with which PPO will explore, where the teacher's range counts as -1 to 1"""
    env_kwargs: str = "{}"
    """a JSON object for gym.make"""
    wrappers: tuple[str, ...] = ()
    """classes or functions, each as module:name, to wrap the env in; the teacher sees and acts on the result"""
    seed: int = 1
    """the same seed gives the same student"""
    eval_episodes: int = 20
    """episodes in the student's evaluation"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""


Lesson = tuple[np.ndarray, np.ndarray]  # a flat observation, and the teacher's action


def imitate(args: Args) -> ppo.Summary:
    if (args.teacher is None) == (args.data is None):
        raise ppo.UsageError("give either --teacher or --data")
    if min(args.rounds, args.num_steps, args.updates) < 1:
        raise ppo.UsageError("--rounds, --num-steps and --updates must be at least 1")
    if args.run_dir and Path(args.run_dir, "config.json").expanduser().exists():
        raise ppo.UsageError(f"--run-dir {args.run_dir} already holds a run: choose another folder")
    shared = {name: value for name, value in vars(args).items() if hasattr(ppo.Args, name) and name != "num_steps"}
    settings = ppo.settled(ppo.Args(**shared, exp_name="imitate"))

    with ppo.seeded(args.seed):
        agent = ppo.make_agent(settings)
        optimizer = torch.optim.Adam(agent.actor.network.parameters(), fused=True)  # which leaves the noise alone
        lessons = read_data(args.data, agent, args.env_id) if args.data else []
        for number in range(args.rounds):
            if args.teacher:
                with ppo.make_env(settings) as env:
                    teacher = ppo.load_function("--teacher", args.teacher)
                    lessons += label(env, teacher, agent, args.num_steps, student_drives=number > 0)
            if number == 0:
                take_scale(agent.actor, lessons)
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - number / args.rounds)
            loss = fit(agent, optimizer, lessons, args.updates)
            print(f"Round {number + 1}: loss {loss:.4f} on {len(lessons):,} steps")
        fit_critic(agent, replace(settings, noise_steps=1), args.critic_steps)

    # Saved as a finished run, which --resume would extend as --init-from starts one.
    with redirect_stdout(None), ppo.Run(replace(settings, total_timesteps=len(lessons)), None, agent=agent) as run:
        run.global_step = len(lessons)
        run.save()
    return ppo.train(ppo.Args(evaluate=str(run.folder)))


def label(env: gym.Env, teacher: Callable, agent: ppo.Agent, steps: int, student_drives: bool) -> list[Lesson]:
    """Play, and ask the teacher at every step."""
    lessons, returns, total = [], [], 0.0
    observation, _ = env.reset(seed=np.random.randint(2**30))  # evaluation's seeds are higher
    for _ in range(steps):
        flat = flat_observation(agent, observation)
        advice = legal_action(agent, teacher(observation, env))
        lessons.append((flat, np.ravel(advice).copy()))
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation) if student_drives else advice)
        total += np.asarray(reward).item()
        if terminated or truncated:
            returns.append(total)
            total = 0.0
            observation, _ = env.reset()
    if returns:
        driver = "Student" if student_drives else "Teacher"
        print(f"{driver}: mean return {np.mean(returns):.4g} over {len(returns)} episodes")
    return lessons


def read_data(source: str, agent: ppo.Agent, env_id: str) -> list[Lesson]:
    try:
        steps = read_npz(source, agent) if source.endswith(".npz") else read_minari(source, agent, env_id)
        if not steps:
            raise ValueError("it has no steps")
        return [(flat_observation(agent, seen), np.ravel(legal_action(agent, action))) for seen, action in steps]
    except (OSError, EOFError, zipfile.BadZipFile, ImportError, LookupError, TypeError, ValueError) as error:
        raise ppo.UsageError(f"cannot use --data {source}: {error}") from None


def read_npz(path: str, agent: ppo.Agent) -> list[tuple[Any, Any]]:
    """The file has `actions` and `observations`, with a row for each step, or an array for each part of those."""
    space = agent.observation_space
    with np.load(path) as file:
        arrays = dict(file)
    if isinstance(space, gym.spaces.Tuple) and "observations" in arrays:  # a column for each part
        arrays |= {str(index): part for index, part in enumerate(np.moveaxis(arrays["observations"], 1, 0))}
        if arrays["observations"].shape[1] != len(space):
            raise ValueError(f"its observations have the shape {arrays['observations'].shape}, and the env {space}")
    observations, actions = rows_of(arrays, space, ""), rows_of(arrays, agent.action_space, "actions")
    if len(observations) != len(actions):
        raise ValueError(f"it has {len(observations)} observations, but {len(actions)} actions")
    return list(zip(observations, actions, strict=True))


def rows_of(arrays: dict[str, np.ndarray], space: Any, name: str) -> list[Any]:
    """A part of a Dict or a Tuple is named by its key or its index, and a nested one as in arm/angle."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: dict[Any, Any] = dict(space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space))
        parts = [rows_of(arrays, part, f"{name}/{key}" if name else str(key)) for key, part in keys.items()]
        rows = list(zip(*parts, strict=True))
        return rows if isinstance(space, gym.spaces.Tuple) else [dict(zip(keys, row, strict=True)) for row in rows]
    name = name or "observations"
    if name not in arrays:
        raise ValueError(f"it has no array {name}, but only {list(arrays)}")
    array = arrays[name]
    if [side for side in array.shape[1:] if side != 1] != [side for side in space.shape if side != 1]:
        raise ValueError(f"each row of its {name} has the shape {array.shape[1:]}, and the env's have {space.shape}")
    if not isinstance(space, gym.spaces.Box) and (array == array.round()).all():  # whole numbers, saved as floats
        array = array.astype(np.int64)
    return list(array.reshape(len(array), *space.shape))


def read_minari(name: str, agent: ppo.Agent, env_id: str) -> list[tuple[Any, Any]]:
    import minari

    data = minari.load_dataset(name)
    declared = ppo.describe(data.observation_space), ppo.describe(data.action_space, with_bounds=True)
    ours = ppo.describe(agent.observation_space), ppo.describe(agent.action_space, with_bounds=True)
    for kind, theirs, own in zip(("observations", "actions"), declared, ours, strict=True):
        if theirs != own:
            raise ValueError(f"its {kind} are {theirs}, and the env's are {own}")
    if data.env_spec and data.env_spec.name != gym.envs.registration.parse_env_id(env_id.rpartition(":")[2])[1]:
        raise ValueError(f"it was recorded on {data.env_spec.id}, not {env_id}. If that is meant, save it as .npz")
    steps: list[tuple[Any, Any]] = []
    for episode in data:
        observations = gym.vector.utils.iterate(
            gym.vector.utils.batch_space(data.observation_space), episode.observations
        )
        steps += zip(list(observations)[:-1], episode.actions, strict=True)  # no action follows the last
    return steps


def flat_observation(agent: ppo.Agent, observation: Any) -> np.ndarray:
    try:
        flat = ppo.flatten(agent.observation_space, observation, strict=True)
    except ppo.RunError as error:
        raise ppo.UsageError(error) from None
    if not np.isfinite(flat).all():
        raise ppo.UsageError(f"an observation is NaN or infinite: {observation}")
    return flat.copy()  # the env may reuse its array


def legal_action(agent: ppo.Agent, action: Any) -> Any:
    """The action in its space's shape and type. It is never clipped, which would hide a teacher's wrong units."""
    space: Any = agent.action_space
    given = np.asarray(action)
    if given.dtype.kind in "biuf" and given.size == np.prod(space.shape) and np.isfinite(given).all():
        cast = given.astype(space.dtype).reshape(space.shape)
        if cast in space and np.allclose(cast.ravel(), given.ravel()):
            return cast if isinstance(space, gym.spaces.Box) else cast[()]
    raise ppo.UsageError(f"the teacher's action {action!r} is not in the action space, {space}")


def take_scale(actor: Any, lessons: list[Lesson]) -> None:
    """Let the policy's -1 to 1 span the teacher's Box actions, which may be far from 0, or a sliver of their range."""
    if isinstance(actor, ppo.GaussianActor):
        actions = torch.tensor(np.array([action for _, action in lessons])).double().view(-1, *actor.centre.shape)
        low, high = actions.quantile(0.005, 0), actions.quantile(0.995, 0)
        actor.centre.copy_((high + low) / 2)
        actor.radius.copy_(((high - low) / 2).where(high > low, actor.radius))  # a constant gives no scale


def in_policy_units(actor: Any, actions: torch.Tensor) -> torch.Tensor:
    """(B, act_dim). The policy counts options from 0."""
    if isinstance(actor, ppo.GaussianActor):
        return ((actions - actor.centre.flatten()) / actor.radius.flatten().clamp(min=1e-300)).float()
    return actions.long() - actor.start.flatten()


def fit(agent: ppo.Agent, optimizer: torch.optim.Optimizer, lessons: list[Lesson], updates: int) -> float:
    """Make the teacher's actions likely. The entropy leaves PPO about 2% for trying each other discrete option."""
    observations, actions = map(np.array, zip(*lessons, strict=True))
    agent.observation_moments.update(observations)
    inputs, targets = agent.normalize(observations), in_policy_units(agent.actor, torch.tensor(actions))
    for rows in torch.randint(len(lessons), (updates, 256)):
        policy = agent.actor(inputs[rows])
        loss = -policy.log_prob(targets[rows]).mean()
        optimizer.zero_grad()
        (loss - 0.25 * policy.entropy()).backward()
        optimizer.step()
    return loss.item()


def fit_critic(agent: ppo.Agent, settings: ppo.Args, steps: int) -> None:
    """PPO's first updates would otherwise follow a critic that knows nothing, and undo the lessons."""
    optimizer, window = ppo.Soap([{"params": agent.critic.parameters()}], 3e-3, settings.soap_dim), ppo.Window(settings)
    with closing(ppo.make_envs(settings)) as envs:
        rollouts = ppo.collect_rollouts(envs, agent, settings, 0)
        for rollout in itertools.islice(rollouts, max(0, steps) // (settings.num_envs * settings.num_steps)):
            ppo.fit_critic_first(agent, optimizer, window.extend(rollout), settings)


def main() -> None:
    try:
        imitate(tyro.cli(Args))
    except (ppo.UsageError, ppo.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ppo.UsageError) else 1)


if __name__ == "__main__":
    main()
