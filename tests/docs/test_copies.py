"""The scripts share code by copying it. These tests keep the copies identical to the letter."""

import ast
import difflib
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, grpo, hybrid, name_of, ppo, trpo

import grpo_language
import ppo_pixels

# A name that several scripts define must be identical in all of them, except that each group here has its own form.
APART = {
    "SCRIPT Args train check_args PAPER POSITIVE check_env": [(grpo,), (ppo,), (trpo,), (hybrid,)],
    "Rollout Batch make_batch collect_rollouts": [(grpo,), (ppo,), (trpo,), (hybrid,)],
    "make_envs": [(grpo,), (ppo, trpo), (hybrid,)],
    "Agent Agent.__init__ mlp update clipped_policy_loss ratio_metrics": [(grpo,), (ppo, trpo, hybrid)],
    "refocusing running_spread inherited": [(grpo,), (ppo, trpo, hybrid)],
    "Args.__init__ completed": [(grpo, ppo, trpo), (hybrid,)],
    "centred": [(ppo, trpo), (hybrid,)],
    "fit_critic_first NOT_NEGATIVE": [(ppo, hybrid), (trpo,)],
}
LENGTHS = {grpo: 1693, ppo: 1679, trpo: 1644, hybrid: 1859, ppo_pixels: 1802, grpo_language: 1958}
GROUPS = {name: groups for names, groups in APART.items() for name in names.split()}
# Where the other two scripts have a name of PPO's, they have its text too, except for these.
OWN = {
    ppo_pixels: """SCRIPT Args train Rollout collect_rollouts Batch make_batch minibatches update Agent
        Agent.__init__ Agent.device Agent.forward Agent.act GaussianActor GaussianActor.__init__ GaussianActor.forward
        CategoricalActor CategoricalActor.__init__ CategoricalActor.forward RunningMoments RunningMoments.__init__
        make_env open_env make_envs seeded play film answers make_agent load_agent check_env check_args
        Args.__init__ completed inherited Window Window.__init__ gae POSITIVE NOT_NEGATIVE RANGES""",
    grpo_language: """SCRIPT Args train play update make_env evaluate show CHECKPOINT_SECONDS Run Run.__init__
        Run.__enter__ Run.restore Run.save Run.is_over Run.record Run.finish Run.draw_curve config_of load_args
        Args.__init__ completed check_args inherited settled read_checkpoint POSITIVE NOT_NEGATIVE RANGES""",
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


pytestmark = pytest.mark.every_script


def test_shared_code_is_identical():
    diff = []
    for name in sorted({name for names in DEFINED.values() for name in names}):
        for group in GROUPS.get(name, [SCRIPTS]):
            for first, other in pairwise(script for script in group if name in DEFINED[script]):
                texts = (DEFINED[script][name].splitlines(keepends=True) for script in (first, other))
                diff += difflib.unified_diff(*texts, f"{first.SCRIPT}.{name}", f"{other.SCRIPT}.{name}")
    if diff:
        pytest.fail("".join(diff))


@pytest.mark.parametrize("other", OWN, ids=name_of)
def test_the_other_two_scripts_share_what_they_can(other):
    shared = {name: text for name, text in definitions(other).items() if name in DEFINED[ppo]}
    assert {name for name, text in shared.items() if text != DEFINED[ppo][name]} == set(OWN[other].split())
    assert {"Run.lock", "Run.write", "upgraded", "parse_args", "main"} <= shared.keys()


def test_every_script_has_all_of_the_shared_sections(script):
    source = Path(ppo.__file__).read_text()
    shared = {name for name, text in DEFINED[ppo].items() if text in source[source.index("= Networks =") :]}
    shared -= {"Agent.value"} if script is grpo else set()
    assert len(shared) > 100
    assert shared <= DEFINED[script].keys()


def test_the_algorithm_comes_first(script):
    order = "Settings Training Experience Advantages Update Additions Networks Environment Evaluation The Saved Checks"
    assert re.findall(r"^# =+ (\w+)", Path(script.__file__).read_text(), re.MULTILINE) == order.split()


def test_imports_only_declared_packages(script):
    imported = set()
    for node in ast.walk(ast.parse(Path(script.__file__).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {getattr(node, "module", alias.name).split(".")[0] for alias in node.names}
    declared = {"torch", "gymnasium", "mujoco", "PIL", "numpy", "tyro", "tqdm", "wandb", "filelock"}
    declared |= {"matplotlib", "old_runs", "vector_envs"}
    assert imported - sys.stdlib_module_names <= declared


def test_no_test_file_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) test_", path.read_text(), re.MULTILINE), path.name


@pytest.mark.parametrize(("script", "most"), LENGTHS.items(), ids=name_of)
def test_growth_is_a_decision(script, most):
    assert len(Path(script.__file__).read_text().splitlines()) <= most
