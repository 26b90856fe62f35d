"""The examples and tables of the page on language models."""

import json
import re
import shlex
import sys
from pathlib import Path

import language_learning
import language_speed
import language_tasks
import pytest
from tiny_models import ROOT, read_lines, rows, save_chat_model

import grpo_language as language

FIRST, SECOND = (ROOT / "docs/language.md").read_text("utf-8").split("## Tools and turns")


def block(page, kind, containing):
    (found,) = (text for text in re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) if containing in text)
    return found


@pytest.fixture
def run(cli, monkeypatch):
    """Run a block's commands for grpo_language.py, briefly and on a tiny model. Returns their outputs."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    save_chat_model()

    def run_block(text):
        outputs = []
        for line in re.findall(r"python grpo_language.py (.*)", text.replace("\\\n", "")):
            brief = "--model tiny --iterations 1 --n-groups 2 --group-size 2 --eval-episodes 3"
            status, output, error = cli(language, *shlex.split(f"{brief} {line}"))
            assert status == 0, error
            outputs.append(output)
        return outputs

    return run_block


def test_the_worked_example(run, capsys):
    language_tasks.write_files(Path())
    assert json.loads(block(FIRST, "json", "shipping")).keys() == read_lines("tickets.jsonl")[0].keys()
    before, trained, again = run(block(FIRST, "sh", "--evaluate"))
    assert before.replace("Evaluation", "Before") in trained and trained.endswith(again)
    assert again.endswith("over 100 episodes\n")
    exec(block(FIRST, "python", "pipeline"))
    assert capsys.readouterr().out


def test_the_rewards(run):
    language_tasks.write_files(Path())
    Path("my_rewards.py").write_text(block(FIRST, "python", "right_team"))
    run(block(FIRST, "sh", "--rewards"))
    (row,) = rows(*Path("runs").iterdir())
    assert row["rewards/brief"] == pytest.approx(-0.01 * row["charts/episodic_length"])
    replies = [[{"content": text}] for text in ("billing 1", "repairs 2", "")]
    assert sys.modules["my_rewards"].right_team(replies, ["billing 2"] * 3) == [1, 0, 0]


def test_the_worked_steps(run):
    language_tasks.write_files(Path())
    assert json.loads(block(FIRST, "json", "demonstration")) in read_lines("steps.jsonl")
    command = block(FIRST, "sh", "steps.jsonl").strip()
    assert command.endswith(language_learning.EXPERIMENTS["steps"])
    run(f"{command} --iterations 1 --max-new-tokens 32")  # this model has a token for each character
    assert rows(*Path("runs").iterdir())[0]["charts/demonstrated_groups"] == 1


def test_the_math_verify_reward():
    names = {}
    exec(block(FIRST, "python", "math_verify"), names)
    replies = ["So it is 0.5", [{"content": "$\\boxed{\\frac{2}{4}}$"}], "So it is 2"]
    assert names["same_maths"](replies, ["\\frac{1}{2}"] * 3) == [1, 1, 0]


def test_the_task_module(run):
    Path("doubling.py").write_text(block(FIRST, "python", "def problem"))
    assert "Mean of rewards/task" in run("python grpo_language.py --task doubling --max-new-tokens 16")[0]


@pytest.mark.slow
def test_reasoning_gym_and_gem(run):
    pytest.importorskip("gem")
    run(block(SECOND, "sh", "gem:"))
    Path("my_reasoning.py").write_text(block(SECOND, "python", "reasoning_gym"))
    assert "Greatest Common Divisor" in run(block(SECOND, "sh", "my_reasoning"))[0]
    env = sys.modules["my_reasoning"].Reasoning("chain_sum", min_terms=2, max_terms=2)
    question, info = env.reset(seed=2**30)
    first, sign, second = re.search(r"(\d+) ([-+]) (\d+) =", question).groups()
    assert info["demonstration"] == str(int(first) + int(sign + second))
    assert (env.step(info["demonstration"])[1:], env.step("no")[1]) == ((1, True, False, {"is_success": True}), 0)


def test_the_tables_and_the_conversation_come_from_the_recorded_results():
    records = language_learning.read(language_learning.RESULTS)
    assert records
    for experiment in {record["experiment"] for record in records}:
        assert language_learning.table_row(experiment, records) in FIRST + SECOND
    for record in language_learning.read(language_speed.Args.results):
        assert language_speed.table_row(record) in FIRST + SECOND
    said = str([record["conversations"] for record in records if record["experiment"] == "calculator"])
    for message in re.findall(r"(?:env|model): +(.*)", block(SECOND, "text", "calc(")):
        assert message in said
