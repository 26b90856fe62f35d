"""grpo_language.py in envs that take several turns."""

from pathlib import Path

import pytest
from tiny_models import (
    END,
    TEMPLATE,
    flags,
    groups_of,
    rows,
    save_chat_model,
    save_model,
    save_with_template,
    script_replies,
    small,
    small_args,
)

import grpo_language as language

CHAT = "text_envs:Chat-v0"


def played(**settings):
    args = small_args(**{"env_id": CHAT} | settings)
    policy = language.Policy(args)
    return policy, groups_of(policy, args)


def test_a_group_shares_a_seed_and_each_turn_has_its_episodes_advantage():
    save_model(template=TEMPLATE)
    _, groups = played(n_groups=5)
    assert [len({episode.seed for episode in group}) for group in groups] == [1] * 5
    assert len({group[0].seed for group in groups}) == 5
    turns = iter(language.weighted_turns(groups, small_args(norm_adv=False)))
    for group in groups:
        returns = [sum(len(set(reply["content"])) for reply in episode.messages[1::2]) for episode in group]
        for episode, total in zip(group, returns, strict=True):
            assert len(episode.turns) == 1 + episode.seed % 3
            assert {next(turns).advantage for _ in episode.turns} == {total - sum(returns) / 4}


def test_a_turn_keeps_the_context_that_it_was_sampled_in_when_the_template_rewrites_the_past(monkeypatch):
    forgetful = "{% for m in messages %}{{ 'a' if m.role == 'assistant' else m.content }};{% endfor %}"
    save_chat_model(forgetful)
    script_replies(monkeypatch, lambda _: "hm<end>")
    policy, groups = played(env_kwargs='{"turns": 3}', system_prompt=None)
    episode = groups[0][0]
    contexts = [policy.tokenizer.decode(turn.prompt) for turn in episode.turns]
    first = episode.messages[0]["content"]
    assert contexts == [f"{first};", f"{first};a;2 to;", f"{first};a;2 to;a;1 to;"]


@pytest.mark.parametrize(
    ("settings", "reply", "context", "turns", "cut"),
    [
        ({}, "1<end>", 99, 3, 0),
        ({"max_turns": 2}, "1<end>", 99, 2, 1),
        ({}, "1<end>", 32, 2, 1),
        ({}, "1" * 8, 99, 3, 1),
        ({"env_id": "text_envs:LimitedChat-v0"}, "1<end>", 99, 2, 1),
    ],
)
def test_an_episode_that_outgrows_a_limit_is_cut_and_not_right(settings, reply, context, turns, cut, monkeypatch):
    save_model(template=TEMPLATE, max_position_embeddings=context)
    script_replies(monkeypatch, lambda _: reply)
    summary = language.train(small_args(**{"env_id": CHAT, "env_kwargs": '{"turns": 3}', "iterations": 0} | settings))
    assert [summary[f"eval_{name}_mean"] for name in ("turns", "cut", "exact")] == [turns, cut, 1 - cut]


def test_evaluation_has_seeds_of_its_own():
    tasks = [language.make_task(language.Args(env_id=CHAT, iterations=500, seed=seed)) for seed in (1, 2)]
    assert max(tasks[0].training_seeds + tasks[1].training_seeds) < min(tasks[0].test_seeds + tasks[1].test_seeds)
    assert not set(tasks[0].training_seeds) & set(tasks[1].training_seeds)


def test_a_layout_from_a_global_generator_follows_the_runs_seed():
    def layouts(seed):
        task = language.make_task(language.Args(env_id="text_envs:Layout-v0", seed=seed))
        return {episode.messages[0]["content"] for seeds in ([1], [2, 3, 4]) for episode in task.start(seeds)}

    assert layouts(1) == layouts(1) != layouts(2) and len(layouts(2)) == 1


@pytest.mark.parametrize("name", ["phi3", "phi4", "gemma3", "qwen2_5"])
def test_the_model_sees_its_tools_result(name, monkeypatch):
    save_with_template(name)
    script_replies(monkeypatch, lambda prompt: "7391<end>" if "code 7391" in prompt else "code?<end>")
    assert language.train(small_args(env_id="text_envs:Lookup-v0", iterations=0))["eval_exact_mean"] == 1


def test_a_template_that_drops_a_message_all_the_same_is_refused(cli):
    save_chat_model("{{ messages[-1].content }}")
    status, _, error = cli(language, *flags(small(env_id=CHAT, env_kwargs='{"turns": 2}')))
    assert (status, "it drops a user message" in error, Path("run/checkpoint.pt").exists()) == (2, True, False)


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("is_spelled", [False, True])
def test_the_models_reply_comes_back_as_the_tokens_that_it_wrote(template, is_spelled, monkeypatch):
    def sample(policy, turns):
        for turn in turns:
            turn.completion = (*policy.tokenizer.encode("<call>x", split_special_tokens=is_spelled), END)

    save_chat_model(template, ["<call>"])
    monkeypatch.setattr(language.Policy, "sample", sample)
    first, second = played(env_kwargs='{"turns": 2}')[1][0][0].turns
    assert len(first.completion) == (8 if is_spelled else 3)
    assert str(first.completion[:-1])[1:-1] in str(second.prompt)


@pytest.mark.parametrize("keywords", ["{}", '{"once": true}'], ids=["too long", "missing"])
def test_the_model_itself_plays_a_later_turn_that_has_no_demonstration_to_show(cli, keywords, monkeypatch):
    save_chat_model()
    script_replies(monkeypatch, lambda prompt: "7391<end>" if "code?" in prompt else "no<end>")
    status, output, _ = cli(language, *flags(small(env_id="text_envs:Lookup-v0", env_kwargs=keywords)))
    assert (status, output.count("so the model plays it"), rows()[0]["charts/demonstrated_groups"]) == (0, 1, 1)


def test_a_bug_in_the_env_keeps_its_traceback_and_the_checkpoint_stands(cli):
    Path("trouble").write_text("raise")
    with pytest.raises(ZeroDivisionError):
        cli(language, *flags(small(env_id="text_envs:Fragile-v0")))
    Path("trouble").unlink()
    assert (cli(language, "--resume", "run")[0], len(rows())) == (0, 3)


def test_the_calculator_is_called_and_quoted_and_the_conversation_printed(cli, monkeypatch):
    def reply(prompt):
        if "Result: " in prompt:
            return prompt.split("Result: ")[1].split(";")[0] + "<end>"
        return f"calc({prompt.split('is ')[1].split('?')[0]})<end>"

    save_chat_model()
    script_replies(monkeypatch, reply)
    output = cli(language, *flags(small(env_id="calculator", iterations=1, max_new_tokens=20)))[1]
    first, second = map(int, output.split("What is ")[1].split("?")[0].split(" * "))
    whole = f"calc().' -> 'calc({first} * {second})' -> 'Result: {first * second}' -> '{first * second}'\n"
    assert output.count(whole) == output.count("Exactly right: 100.0%") == 2


def test_the_calculators_demonstration_takes_two_turns_and_is_right():
    save_chat_model()
    args = small_args(env_id="calculator", max_new_tokens=20, n_groups=1)
    policy = language.Policy(args)
    groups = groups_of(policy, args)
    language.add_demonstrations(groups, policy, language.make_task(args), 0, args)
    assert [(len(episode.turns), episode.is_right) for episode in groups[0]] == [(1, False)] * 3 + [(2, True)]


@pytest.mark.parametrize(
    ("action", "observation"),
    [
        ("calc(12*34)", "Result: 408"),
        (" calc(12 - 34)\n", "Result: -22"),
        ("calc(9 ** 9)", ""),
        ("calc(len('ab'))", ""),
        (f"calc({'9' * 5000} + 1)", ""),
    ],
    ids=range(5),
)
def test_the_calculator_takes_only_two_numbers_and_an_operator(action, observation):
    env = language.Calculator()
    env.reset(seed=0)
    assert env.step(action)[:3] == (observation, 0, not observation)


@pytest.mark.slow
def test_a_gem_env_runs_as_it_is(monkeypatch):
    pytest.importorskip("gem")
    save_chat_model()
    script_replies(monkeypatch, lambda prompt: f"\\boxed{{{prompt.count(';a:')}}}<end>")  # 1, then 2, then 3
    _, groups = played(env_id="gem:game:GuessTheNumber-v0", env_kwargs='{"max_number": 3}', max_new_tokens=12)
    for group in groups:
        assert len({len(episode.turns) for episode in group}) == 1
        assert all(episode.ended and episode.total_reward >= 1 for episode in group)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env_id": "text_envs:Unseeded-v0"}, "this env ignores its seed"),
        ({"env_id": "text_envs:Lookup-v0", "max_new_tokens": 5}, "a demonstration that needs --max-new-tokens 6"),
        ({"env_id": "CartPole-v1"}, "must be text or chat messages"),
        ({"env_id": "text_envs:Missing-v0"}, "cannot make text_envs:Missing-v0"),
        ({"env_id": "missing:Chat-v0"}, "No module named 'missing'"),
        ({"env_id": CHAT, "env_kwargs": '{"colour": 1}'}, "unexpected keyword argument 'colour'"),
        ({"env_id": "calculator", "env_kwargs": '{"colour": 1}'}, "takes no arguments"),
        ({"env_id": CHAT, "env_kwargs": "turns=2"}, "must be a JSON object"),
        ({"env_id": CHAT, "task": "count"}, "give one or the other"),
        ({"env_kwargs": '{"turns": 2}'}, "needs --env-id"),
    ],
)
def test_a_wrong_env_is_named(settings, words, cli):
    status, _, error = cli(language, *flags(small(**settings)))
    assert (status, words in error, Path("run").exists()) == (2, True, False), error
