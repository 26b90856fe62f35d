"""Whether a model thinks, and where its answer begins, under every chat template that TRL ships."""

import json
import re
import string
from functools import cache

import pytest
from tiny_models import (
    TEMPLATES,
    flags,
    real_template,
    save_chat_model,
    script_replies,
    small,
    small_args,
    tiny_tokenizer,
    write_lines,
)

import grpo_language as language

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
NAMES = [name for name in NAMES if not name.startswith(("idefics", "llava", "smolvlm"))]  # these want images
# Model-labelled, from reading what each template renders. A model whose template is silent counts as not thinking.
THINKING = r"deepseek_r1_distill|deepseekv3|lfm2_2_5_v3|laguna_v4|qwen3|qwen3_v2|qwen3_5_think|qwen3_thinking_2507"
THINKING += r"|(deepseekv4|glm|gptoss|inkling|mistral_large|muse|nemotron|olmo3_think|qwen3_6|qwen3_8).*"
REPLIES = {
    "gemma4|diffusion_gemma": ["<|channel>thought\n3?<channel|>4"],
    "mistral_(large|medium)": ["[THINK]3?[/THINK]4"],
    "gptoss": [
        "<|channel|>analysis<|message|>3?<|end|><|start|>assistant<|channel|>final<|message|>4",
        "<|channel|>final<|message|>4",
    ],
    "inkling": ["<|content_thinking|>3?<|end_message|><|message_model|><|content_text|>4<|end_message|>"],
    "muse": [" to=self<|message|>3?<|eom|><|start|>assistant to=user<|message|>4"],
    "": ["<think>3?</think>\n\n4", "4"],
}


@cache
def control_tokens(name):
    return sorted(set(re.findall(r"</?\|?\w+\|?>|\[/?[A-Z_]+\]", real_template(name))) - {"<end>"})


def save(name):
    save_chat_model(real_template(name), control_tokens(name))


def judged(name, **keywords):
    tokenizer = tiny_tokenizer(real_template(name), control_tokens(name), string.printable)
    marks = language.final_marks(tokenizer, language.control_tokens(tokenizer))
    language.set_chat_template(tokenizer, language.Args(template_kwargs=json.dumps(keywords)))
    return language.thinks(tokenizer, marks)


@pytest.mark.slow
def test_every_template_is_judged_rightly_by_default_and_under_an_explicit_setting():
    assert {name for name in NAMES if judged(name)} == {name for name in NAMES if re.fullmatch(THINKING, name)}
    for name in NAMES:
        if re.match(r"gemma4|diffusion|deepseekv4|glm(4|5$|5_[12])|laguna|nemotron|qwen3($|_v2|_[568])", name):
            assert [judged(name, enable_thinking=on) for on in (True, False)] == [True, False], name
        if name.startswith("mistral_medium"):
            assert [judged(name, reasoning_effort=effort) for effort in ("high", "none")] == [True, False], name


@pytest.mark.slow
def test_every_templates_final_part_is_found_and_no_token_before_it_ends_the_turn():
    for name in NAMES:
        save(name)
        policy = language.Policy(small_args())
        for reply in (reply for names, replies in REPLIES.items() if re.match(names, name) for reply in replies):
            assert policy.final_part(reply) == "4", name
            assert not set(policy.tokenizer.encode(reply)) & set(policy.end_tokens), name
        assert policy.final_part("<tool_call>f()</tool_call>") == "<tool_call>f()</tool_call>", name


@pytest.mark.parametrize(("name", "thought"), [("gemma4", "<|channel>3?<channel|>"), ("mistral_large_4", "3?[/THINK]")])
def test_the_reward_the_verdict_and_the_tool_all_take_the_final_part(name, thought, monkeypatch):
    def reply(prompt):
        if result := re.search(r"Result: (\d+)", prompt):
            return f"{thought}{result[1]}<end>"
        product = re.search(r"What is (.*)\?", prompt)
        return f"{thought}calc({product[1]})<end>" if product else f"{thought}4<end>"

    save(name)
    script_replies(monkeypatch, reply)
    for task in {"test_file": write_lines("a.jsonl", [{"prompt": "2 + 2", "answer": 4}])}, {"env_id": "calculator"}:
        summary = language.train(small_args(**task, iterations=0, max_new_tokens=30, eval_episodes=1))
        assert (summary["eval_return_mean"], summary["eval_exact_mean"]) == (1, 1)


@pytest.mark.parametrize(("name", "notices"), [("olmo3_think", 1), ("gemma4", 0)])
def test_a_run_says_once_why_demonstrations_are_withheld(name, notices, cli):
    save(name)
    output = cli(language, *flags(small(iterations=2, n_groups=2, group_size=2, eval_episodes=2)))[1]
    assert output.count("Demonstrations are withheld: a bare answer would train reasoning away") == notices
