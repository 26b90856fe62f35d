"""docs/examples.md is true of the code."""

import importlib
import os
import re
from pathlib import Path

import pytest
from helpers import ROOT, blocks, commands, parse, python, rows

PAGE = (ROOT / "docs/examples.md").read_text("utf-8").partition("## A whole project")[0]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def program(word):
    (found,) = [block for block in blocks(PAGE, "python") if word in block]
    return found


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_examples_commands_parse_and_the_names_that_it_uses_are_documented(path):
    module = importlib.import_module(path.stem)
    start = f"python examples/{path.name}"
    lines = [line for line in (PAGE + module.__doc__).splitlines() if line.strip().startswith(start)]
    assert len(lines) > 1
    for _, file, *words in commands("\n".join(lines)):
        assert isinstance(parse(file, words), module.Args)
    used = set(re.findall(r"\bppo\.(\w+)", path.read_text("utf-8"))) - {"Args", "train", "Summary"}
    assert used <= set(re.findall(r"`(\w+)", PAGE.partition("## The names")[2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words", "old", "new"),
    [
        ("several_agents", "--env example_envs:Relay", "rewards.sum(), terminated", "7.0, terminated"),
        (
            "cost_limit",
            "--env-id example_envs:examples/Toll-v0 --cost-limit 99",
            "reward, terminated, truncated, info |",
            "8.4, terminated, truncated, info |",
        ),
    ],
)
def test_a_renamed_copy_runs_its_own_edit(name, words, old, new):
    source = (ROOT / f"examples/{name}.py").read_text()
    assert source.count(old) == 1
    Path("my_copy.py").write_text(source.replace(old, new))
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/toys'}"}
    result = python("my_copy.py", *words.split(), "--total-timesteps", 1, "--run-dir", "run", env=env)
    assert "Evaluation: mean return 42.0 " in result.stdout, result.stderr
    assert "my_copy:" in Path("run/config.json").read_text()


def test_tensorboard_gets_every_row():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    exec(program("SummaryWriter").replace("50_000", "1000, eval_episodes=1"), {})
    logged, written = events.EventAccumulator("runs/watched").Reload().Scalars("losses/entropy"), rows("runs/watched")
    assert [event.step for event in logged] == [row["global_step"] for row in written]
    assert [event.value for event in logged] == pytest.approx([row["losses/entropy"] for row in written])


@pytest.mark.slow
def test_random_play_scores_as_the_page_says():
    env, total = pytest.importorskip("mpe2.simple_spread_v4").parallel_env(), 0.0
    for number, name in enumerate(env.possible_agents):
        env.action_space(name).seed(number)
    for seed in range(100):
        env.reset(seed=seed)
        while env.agents:
            total += sum(env.step({name: env.action_space(name).sample() for name in env.agents})[1].values())
    assert f"random play \N{MINUS SIGN}{-total / 100:.1f}" in PAGE


@pytest.mark.slow
def test_the_exported_student_heads_for_the_goal(cli):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    for name, shorter in ("imitate", ["--rounds", 1, "--eval-episodes", 1]), ("export", []):
        (words,) = commands(next(line for line in PAGE.splitlines() if line.startswith(f"python examples/{name}")))
        assert cli(importlib.import_module(name), *words[2:], *shorter)[0] == 0
    assert Path("reach.onnx").exists()
    found = {}
    exec(program("InferenceSession"), found)
    assert found["actions"][0] == pytest.approx([1, -1, 0], abs=0.3)
