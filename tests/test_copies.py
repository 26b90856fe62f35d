"""The scripts share code by copying it. These tests keep the copies identical to the letter."""

import ast
import difflib
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import SCRIPTS, grpo, hybrid, ppo, trpo

# Which top-level names must match, in which scripts.
SHARED = {
    (ppo, grpo, trpo, hybrid): """
        DEFAULT_EPISODE_STEPS mlp RunningMoments FlatEnv minibatches play_episode evaluate FORMAT_VERSION
        CHECKPOINT_SECONDS MAX_ROLLOUT_NUMBERS UsageError RunError flag require check_common_settings check_finite
        unsupported_actions training_seeds evaluation_seeds seed_global_generators is_flat time_limit open_env
        make_agent EnvPool vectorize reset_envs read_checkpoint with_saved_settings load_agent score show
        evaluate_saved Run parse_args main RELU_GAIN ArrayFunction in_numpy drawn_ahead as_array check_sampler Adam
        Agent.device Agent.normalizer Agent.normalize Agent.sampler Agent.act""",
    (ppo, trpo, hybrid): "Gaussian GaussianActor make_env td_errors gae explained_variance show_mujoco_warning "
    "normalize_rewards",
    (ppo, grpo, hybrid): "clipped_policy_loss ratio_metrics",
    (ppo, grpo, trpo): "plain_settings",
    (grpo, trpo, hybrid): "Categorical CategoricalActor",
    (ppo, trpo): "Rollout make_envs collect_rollouts Batch make_batch",
    (ppo, hybrid): "critic_loss update",
}
# Names that a script defines in its own way.
DIFFERENT = {
    grpo: "SCRIPT Args train Agent Rollout make_env make_envs Batch make_batch update",
    ppo: "SCRIPT Args train Agent",
    trpo: "SCRIPT Args train Agent",
    hybrid: "SCRIPT Args train Agent Rollout make_envs collect_rollouts Batch make_batch plain_settings",
}


def definitions(script):
    """Name -> source text, for top-level names and for methods as Class.method."""
    source = Path(script.__file__).read_text()
    lines, found = source.splitlines(keepends=True), {}

    def text(node):
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        return "".join(lines[first - 1 : node.end_lineno])

    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = text(node)
        if isinstance(node, ast.ClassDef):
            found |= {f"{node.name}.{part.name}": text(part) for part in node.body if isinstance(part, ast.FunctionDef)}
        if isinstance(node, ast.Assign | ast.AnnAssign):
            found[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = text(node)
    return found


DEFINED = {script: definitions(script) for script in SCRIPTS}


def test_shared_code_is_identical():
    diff = []
    for (first, *others), names in SHARED.items():
        for name in names.split():
            for other in others:
                texts = (DEFINED[script][name].splitlines(keepends=True) for script in (first, other))
                diff += difflib.unified_diff(*texts, f"{first.SCRIPT}.{name}", f"{other.SCRIPT}.{name}")
    if diff:
        pytest.fail("".join(diff))


def test_every_repeated_name_is_listed(script):
    counts = Counter(name for names in DEFINED.values() for name in names if "." not in name)
    shared = {name for scripts, names in SHARED.items() if script in scripts for name in names.split()}
    assert {name for name in DEFINED[script] if counts[name] > 1} - shared == set(DIFFERENT[script].split())


def test_imports_only_declared_packages(script):
    imported = set()
    for node in ast.walk(ast.parse(Path(script.__file__).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {getattr(node, "module", alias.name).split(".")[0] for alias in node.names}
    declared = {"torch", "gymnasium", "mujoco", "PIL", "numpy", "tyro", "tqdm", "wandb", "envpool"}
    assert imported - sys.stdlib_module_names <= declared
