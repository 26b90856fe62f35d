"""Part 1 of each script is a whole program, and means the same with or without Part 2."""

import ast
import re
import shutil
import subprocess
import sys
import types
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import ROOT, assert_the_cut_learns_the_same, blocks, edited, part_1, python, toy, train

pytestmark = pytest.mark.every_script


@pytest.mark.parametrize("task", ["CartPole-v1", "InvertedPendulum-v5", "odd_envs:Legal-v0"])
def test_the_cut_and_the_whole_learn_identical_weights_and_print_one_score(script, task, capsys):
    settings = {"env_id": task, "env_kwargs": "{}", "action_mask": "Legal" in task, "vectorization": "sync"}
    summary = train(script, **settings, total_timesteps=200, eval_episodes=20)
    capsys.readouterr()
    assert_the_cut_learns_the_same(edited(script, cut=True))
    *progress, last = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"step +\d+ +return +[\d.]+ +length +[\d.]+ +entropy -?[\d.]+", progress[-1])
    assert last.startswith(f"Evaluation: mean return {summary['eval_return_mean']:.2f} ± ")


def test_part_2_changes_nothing_of_part_1(script):
    cut, source = edited(script, cut=True), Path(script.__file__).read_text()
    for node in ast.parse(source.removeprefix(part_1(script))).body:
        targets = [getattr(node, "name", None), *map(ast.unparse, getattr(node, "targets", []))]
        assert not {name.split(".")[0] for name in targets if name} & vars(cut).keys()
        assert not isinstance(node, ast.Expr | ast.For)
    for name, value in vars(cut).items():
        if isinstance(value, type):
            assert vars(value).keys() - {"__slotnames__"} == vars(getattr(script, name)).keys() - {"__slotnames__"}
    assert not {field.name for field in fields(cut.Settings)} & script.Args.__annotations__.keys()


def test_part_1_names_nothing_of_part_2_and_imports_little(script):
    Path("cut.py").write_text(part_1(script))
    result = python("-m", "ruff", "check", "--isolated", "--select", "F", "cut.py")  # undefined or unused names
    assert result.returncode == 0, result.stdout
    imported = set(re.findall(r"(?m)^\s*(?:import|from) (\w+)", part_1(script)))
    assert imported - sys.stdlib_module_names <= {"gymnasium", "numpy", "torch", "tyro"}


def test_pasted_into_a_notebook_cell(script, monkeypatch, capsys):
    cell = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", cell)
    exec(part_1(script), vars(cell))
    assert not capsys.readouterr().out
    agent = cell.train_plainly(cell.Settings(**toy(script), total_timesteps=1))
    assert agent.act(agent.observation_space.sample()) in agent.actor.space


def test_the_readmes_command_writes_a_copy_that_learns():
    (command,) = (block for block in blocks((ROOT / "README.md").read_text(), "sh") if "my_grpo.py" in block)
    shutil.copy(ROOT / "grpo_cartpole.py", ".")
    subprocess.run(["sh", "-c", command], check=True)
    Path("grpo_cartpole.py").unlink()
    result = python("my_grpo.py", "--n-groups", 3, "--total-timesteps", 20_000)
    assert float(result.stdout.splitlines()[-1].split()[3]) > 100, result.stderr
