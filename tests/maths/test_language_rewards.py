"""Which demonstrations grpo_language.py shows, and what it does with rewards that are missing or async."""

import asyncio
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import zscore
from tiny_models import (
    flags,
    groups_of,
    read_lines,
    rows,
    save_with_template,
    script_replies,
    small,
    small_args,
    write_lines,
    write_task,
)

import grpo_language as language

WORKED = "2+2 #### 4"
NO_THINKING = {"template_kwargs": '{"enable_thinking": false}'}


def ends_in_four(completions, **kwargs):
    return [float(completion.endswith("4")) for completion in completions]


def brief(completion_ids, **kwargs):
    return [-0.01 * len(tokens) for tokens in completion_ids]


def last_reply(args):
    """Of a group, once it has been offered a demonstration."""
    policy = language.Policy(args)
    (group,) = groups_of(policy, args)
    language.add_demonstrations([group], policy, language.make_task(args), 0, args)
    return group[-1].messages[-1]["content"]


@pytest.mark.parametrize(
    ("template", "columns", "settings", "reply", "last"),
    [
        ("qwen2_5", {}, {}, "5", "4"),
        ("qwen3", {}, NO_THINKING, "5", "4"),
        ("qwen3", {}, {}, "5", "5"),
        ("deepseek_r1_distill", {}, {}, "5", "5"),
        ("gptoss", {}, {}, "5", "5"),
        ("qwen2_5", {}, {"rewards": (ends_in_four,)}, "so 5", "so 5"),
        ("qwen2_5", {}, {"rewards": (ends_in_four, brief)}, "so 4", "so 4"),
        ("qwen2_5", {}, {}, "2+2 #### 5", "2+2 #### 5"),
        ("qwen2_5", {}, {"system_prompt": "Use \\boxed{}."}, "5", "5"),
        ("qwen2_5", {"prompt": "End with ####."}, {}, "5", "5"),
        ("qwen2_5", {"answer": WORKED}, {}, "5", "5"),
        ("qwen3", {"demonstration": WORKED}, {}, "5", WORKED),
        ("qwen2_5", {"demonstration": "so 4"}, {"rewards": (ends_in_four,)}, "5", "so 4"),
        ("qwen2_5", {"demonstration": "4"}, {"rewards": (brief,)}, "so \\boxed{4}", "so \\boxed{4}"),
    ],
)
def test_a_bare_answer_is_shown_only_where_nothing_else_is_wanted(
    template, columns, settings, reply, last, monkeypatch
):
    save_with_template(template)
    script_replies(monkeypatch, lambda _: f"{reply}<end>")
    task = write_lines("a.jsonl", [{"prompt": "2+2", "answer": 4} | columns])
    test = write_lines("b.jsonl", [{"prompt": "1+1", "answer": 2}])
    assert last_reply(small_args(task=task, test_file=test, n_groups=1, max_new_tokens=20, **settings)) == last


def test_nor_is_one_shown_for_a_modules_own_reward(monkeypatch):
    script_replies(monkeypatch, lambda _: "5<end>")
    task = write_task("completion.endswith(answer)", "str(rng.randrange(99)), '4'")
    assert last_reply(small_args(task=task, n_groups=1)) == "5"


@pytest.mark.parametrize(("settings", "is_shown"), [({}, False), (NO_THINKING, True)])
def test_nor_an_envs_bare_action_to_a_model_that_thinks(settings, is_shown, monkeypatch):
    save_with_template("qwen3")
    script_replies(monkeypatch, lambda _: "no<end>")
    assert last_reply(small_args(env_id="calculator", n_groups=1, max_new_tokens=20, **settings)).isdigit() == is_shown


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_an_unscored_completion_has_no_advantage_and_is_in_no_mean(missing, monkeypatch):
    def cost(completions, **kwargs):
        return [missing if completion == "a" else -int(completion) for completion in completions]

    replies = itertools.cycle("1a26")
    script_replies(monkeypatch, lambda _: next(replies) + "<end>")
    args = small_args(task=write_task("0"), rewards=(cost,), iterations=1, n_groups=1, eval_episodes=4)
    (group,) = groups_of(language.Policy(args), args)
    found = [turn.advantage for turn in language.weighted_turns([group], args)]
    assert found == pytest.approx(np.insert(zscore([-1, -2, -6]), 1, 0))
    summary = language.train(args)
    assert (summary["eval_return_mean"], summary["eval_return_std"]) == pytest.approx((-3, np.std([1, 2, 6])))
    assert rows()[0].items() >= {"charts/episodic_return": -3, "rewards/cost": -3, "charts/unscored": 0.25}.items()


def test_a_run_in_which_nothing_is_scored_says_so_and_writes_strict_json(cli):
    status, output, _ = cli(language, *flags(small(rewards="text_envs:not_a_number", iterations=1)))
    assert (status, "Scored by no reward, and left out: 100.0%" in output) == (0, True)
    assert "charts/episodic_return" not in rows()[0]
    json.dumps([read_lines("run/evaluations.jsonl"), json.loads(Path("run/summary.json").read_text())], allow_nan=False)


def test_async_rewards_keep_one_loop_even_inside_a_notebooks():
    loops = []

    async def judge(completions, **kwargs):
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [3.0] * len(completions)

    async def cell():
        return language.train(small_args(rewards=(judge,), iterations=1))

    assert asyncio.run(cell())["eval_return_mean"] == 3
    assert len(loops) == 3 and len(set(loops)) == 1 and not loops[0].is_closed()


def test_rewards_take_weights_and_are_logged_without_them(cli, monkeypatch):
    save_with_template("qwen2_5")
    script_replies(monkeypatch, lambda _: "4<end>")
    summary = language.train(small_args(rewards=(ends_in_four, brief), reward_weights=(3, 50), iterations=0))
    assert (summary["eval_return_mean"], summary["eval_rewards/ends_in_four_mean"]) == (3 - 50 * 0.02, 1)
    assert "for each of the 0 --rewards" in cli(language, "--reward-weights", 2)[2]
