"""Play a rule, function(observation, env), on the very episodes that scored a run."""

import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from records import SCRIPTS, Record
from torch import nn

# The settings that decide which episodes a run is scored on, and what is noted about them.
OF_EPISODES = "env_id", "env_kwargs", "wrappers", "fallback_limit", "check_env", "seed", "eval_episodes"


class RuleAgent(nn.Module):
    """Stands in for an agent in a script's `play`."""

    def __init__(self, rule: Callable, env: Any) -> None:
        super().__init__()
        self.rule, self.env = rule, env

    def act(self, observation: Any, *_: Any) -> Any:
        """An action is never clipped, which would hide a rule's wrong units."""
        action, space = self.rule(observation, self.env), self.env.action_space
        given = np.asarray(action)
        if given.dtype.kind in "biuf" and given.size == np.prod(space.shape) and np.isfinite(given).all():
            cast = given.astype(space.dtype).reshape(space.shape)
            if cast in space and (cast.dtype.kind == "f" or (cast.ravel() == given.ravel()).all()):
                return cast if cast.dtype.kind == "f" else cast[()]
        raise ValueError(f"its action {action!r} is not in the action space, {space}")


@cache
def load_script(file: str | None, name: str) -> Any:
    """The file that trained a run, whose `make_env` may be edited. For a record or a peer's run, one of ours."""
    if not file or not Path(file).exists():
        return importlib.import_module(name if name in SCRIPTS else "ppo_continuous")
    spec: Any = importlib.util.spec_from_file_location(f"script {file}", file)
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


@cache
def play_rule(rule: str, script: Any, settings: str) -> dict[str, float]:
    """The entries of a summary.json. Experiments with the same env and seed share their episodes, hence the cache."""
    args = script.settled(script.Args(**json.loads(settings)))
    function, episodes = script.load_function("--rules", rule), []
    with script.seeded(args.seed), closing(script.make_env(args)) as env:
        for seed in script.make_seeds("scoring", args.eval_episodes, args.seed):
            env.action_space.seed(seed)
            episodes.append(script.play(RuleAgent(function, env), env, seed, args))
    return {f"eval_{key.removeprefix('episodic_')}_mean": x for key, x in script.means(episodes, set()).items()}


def rule_record(rule: str, run: Record) -> Record:
    """The rule as a run of no steps, with the env and the seed of `run`."""
    name = run["settings"].get("script")
    if name == "ppo_pixels":
        raise ValueError("a run of ppo_pixels.py skips and stacks frames, which a rule cannot share")
    script = load_script(run.get("file"), name)
    added = vars(script.Args()).keys() - vars(load_script(None, name).Args()).keys()  # an edit may pass them to its env
    settings = {key: value for key, value in run["settings"].items() if key in OF_EPISODES or key in added}
    logged = {"log_info": [key[5:-5] for key in run if key.startswith("eval_") and key.endswith("_mean")]}
    logged["log_info"] = [key for key in logged["log_info"] if key not in script.OWN_NAMES]
    record = {"settings": settings | {"exp_name": rule}, **play_rule(rule, script, json.dumps(settings | logged))}
    record |= {"global_step": 0, "train_seconds": 0, "curve": {axis: [] for axis in run["curve"]}}
    return record | {key: run[key] for key in ("file", "metric") if key in run}
