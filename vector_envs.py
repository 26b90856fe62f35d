"""The async, native and EnvPool back ends. A script imports this file only when --vectorization asks for one of them.

In each, the step after an episode's last one resets that copy. `script` is the module of the script that calls, so that
an edited copy's own `make_env`, `FlatEnv` and errors are the ones that count.
"""

import copy
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np


def make_envs(script: Any, args: Any, copies: Sequence[Callable[[], gym.Env]]) -> gym.vector.VectorEnv:
    """`copies` make the single envs, which only async uses."""
    if args.vectorization == "async":
        return AsyncEnvs(copies, script.RunError)
    check_unchanged(script, args)
    return NativeEnvs(script, args) if args.vectorization == "native" else EnvPool(script, args)


class AsyncEnvs(gym.vector.AsyncVectorEnv):
    """A process for each env. They are no daemons, so that an env may start processes of its own."""

    def __init__(self, copies: Sequence[Callable[[], gym.Env]], run_error: type[Exception]) -> None:
        self.run_error = run_error
        super().__init__([partial(make_in_worker, make, run_error, os.getpid()) for make in copies], daemon=False)

    def close_extras(self, *_: Any, **__: Any) -> None:
        """Gymnasium's own waits for every worker's answer, and so for ever if one has died."""
        for pipe in filter(None, self.parent_pipes):
            with suppress(OSError):
                pipe.send(("close", None))
        deadline, self.closed = time.monotonic() + 10, True
        for worker in self.processes:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
        statuses = [worker.exitcode for worker in self.processes if worker.exitcode]
        if statuses and isinstance(sys.exception(), EOFError | ConnectionError):
            raise self.run_error(f"an env's worker process died, with status {statuses[0]}")


def make_in_worker(make: Callable[[], gym.Env], run_error: type[Exception], trainer: int) -> gym.Env:
    """A worker leaves a signal to the whole job for the trainer to answer. The trainer also makes one env itself."""
    worker = os.getpid()

    def on_signal(*_: Any) -> None:
        if os.getpid() != worker:  # a process that the env has started inherits this handler, and must still end
            os._exit(1)

    if worker != trainer:
        # Under spawn the class arrives as a copy, which pickle would not find by its name when the worker raises it.
        setattr(sys.modules[run_error.__module__], run_error.__name__, run_error)
        signal.signal(signal.SIGINT, on_signal)
        signal.signal(signal.SIGTERM, on_signal)
    return make()


class NativeEnvs(gym.vector.VectorWrapper):
    """The env's own `vector_entry_point`, held to what its single form promises."""

    def __init__(self, script: Any, args: Any) -> None:
        super().__init__(gym.make_vec(args.env_id, args.num_envs, "vector_entry_point", **script.env_keywords(args)))
        if self.env.metadata.get("autoreset_mode") != gym.vector.AutoresetMode.NEXT_STEP:
            where = 'metadata["autoreset_mode"]'
            raise script.UsageError(f"the batched env must reset on the next step, and say so in {where}")
        with script.open_env(args) as env:
            if (env.observation_space, env.action_space) != (self.single_observation_space, self.single_action_space):
                raise script.UsageError("the batched env must have the same spaces as its single form")
        self.script, self.args, self.ended = script, args, np.zeros(args.num_envs, bool)

    def flat(self, batch: Any, info: dict) -> np.ndarray:
        """(N, obs_dim), with any masks at the end."""
        space = self.single_observation_space
        if isinstance(space, gym.spaces.Box):
            flat = np.array(batch).reshape(self.num_envs, -1)
        else:
            observations = gym.vector.utils.iterate(self.observation_space, batch)
            flat = np.array([self.script.flatten(space, each, self.args.check_env) for each in observations])
        if not self.args.action_mask:
            return flat
        rows = zip(info.get("action_mask", [None] * self.num_envs), self.ended, strict=True)
        return np.hstack([flat, [self.script.flatten_mask(self.single_action_space, *row) for row in rows]])

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        self.ended[:] = False
        return self.flat(*self.env.reset(seed=seed[0])), {}  # it has one generator for all copies

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, terminated, truncated, info = copy.deepcopy(self.env.step(actions))  # it may reuse them
        if rewards[self.ended].any():
            fault = "the batched env paid a reward on the step after an ending, which must only reset that copy"
            raise self.script.RunError(fault)
        self.ended = terminated | truncated
        return self.flat(observations, info), rewards, terminated, truncated, logged(info, self.args)


class EnvPool(gym.vector.VectorEnv):
    """EnvPool takes seeds only when a pool is built, so a seeded reset builds one."""

    def __init__(self, script: Any, args: Any) -> None:
        try:
            import envpool
        except ImportError:
            raise script.UsageError("--vectorization envpool needs EnvPool: pip install envpool") from None

        self.args, name = args, args.env_id
        if name not in envpool.list_all_envs() or script.env_keywords(args).keys() - {"max_episode_steps"}:
            raise script.UsageError(f"EnvPool has no {name}, or --env-kwargs sets more than max_episode_steps")
        with script.make_env(args) as env, script.seeded(0):
            if not script.time_limit(env):
                raise script.UsageError(f"EnvPool needs a time limit, and {name} has none: give --fallback-limit")
            self.build = partial(envpool.make_gymnasium, name, max_episode_steps=script.time_limit(env))
            single = gym.vector.SyncVectorEnv([lambda: script.FlatEnv(env, args)])
            ours = np.ptp(random_play(single), (0, 1)) > 0  # the numbers that vary
        theirs = np.ptp(random_play(self.build(num_envs=16, seed=0), seed=None), (0, 1)) > 0
        if ours.shape != theirs.shape or (ours & ~theirs)[:-2].mean() > 0.05:
            raise script.UsageError(f"EnvPool's {name} does not observe what Gymnasium's does: use another mode")

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        self.pool: Any = self.build(num_envs=len(seed), seed=seed)
        return self.pool.reset()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, terminated, truncated, info = self.pool.step(actions)
        return observations, rewards, terminated, truncated, logged(info, self.args)


def logged(info: dict, args: Any) -> dict[str, np.ndarray]:
    """The --log-info numbers, as `FlatEnv` gives them: NaN for a copy that leaves a key out."""
    absent = np.full(args.num_envs, np.nan)
    found = {key: np.reshape(info.get(key, absent), args.num_envs).astype(np.float64) for key in args.log_info}
    return {key: np.where(info.get(f"_{key}", True), values, np.nan) for key, values in found.items()}


def random_play(envs: gym.vector.VectorEnv, seed: int | None = 0) -> np.ndarray:
    """(200, N, obs_dim + 2), the observations, rewards and terminations that random actions give."""
    actions = gym.vector.utils.batch_space(envs.single_action_space, envs.num_envs)
    actions.seed(0)
    envs.reset(seed=seed)
    return np.array([np.column_stack(envs.step(actions.sample())[:3]) for _ in range(200)], np.float32)


def check_unchanged(script: Any, args: Any) -> None:
    """A batched env does without `make_env` and `FlatEnv`, so it stands in only if those leave the env as it is."""

    def behaviour(make: Callable[[Any], gym.Env], flat: Callable[[gym.Env], gym.Env]) -> tuple:
        with script.seeded(0), closing(make(args)) as env, script.seeded(0):
            layers = re.findall(r"<(?!TimeLimit)(\w+)", str(env))  # --fallback-limit is for the single form
            constants = [value for value in vars(env.unwrapped).values() if type(value) in (int, float)]
            if args.action_mask:  # random actions would break the env's rules
                return layers, constants
            return layers, constants, random_play(gym.vector.SyncVectorEnv([lambda: flat(env)])).tobytes()

    ours = behaviour(script.make_env, partial(script.FlatEnv, args=args))
    loses_masks = args.action_mask and args.vectorization == "envpool"
    if loses_masks or ours != behaviour(script.open_env, gym.wrappers.FlattenObservation):
        added = "what `make_env`, --wrappers, --action-mask or `FlatEnv` adds, unless the env merely ignores its seed"
        raise script.UsageError(f"--vectorization {args.vectorization} would skip {added}: use --vectorization sync")
