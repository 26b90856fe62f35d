"""grpo_language.py's problems, rewards and scores."""

import csv
import re
from pathlib import Path

import pytest
from tiny_models import (
    flags,
    read_lines,
    rows,
    save_chat_model,
    save_model,
    script_replies,
    small,
    small_args,
    write_lines,
    write_task,
)

import grpo_language as language

PROBLEMS = [{"prompt": f"{n:03}", "answer": f"{n:03}"} for n in range(40)]


def write_problems(name, problems):
    if name.endswith(".jsonl"):
        return write_lines(name, problems)
    if name.endswith(".parquet"):
        import datasets

        datasets.Dataset.from_list(problems).to_parquet(name)
        return name
    with open(name, "w", newline="", encoding="utf-8-sig") as file:
        table = csv.DictWriter(file, problems[0])
        table.writeheader()
        table.writerows(problems)
    return name


def prompts_of(task, seeds):
    return [episode.messages[0]["content"] for episode in task.start(seeds)]


@pytest.mark.parametrize("name", ["sort", "larger", "count"])
def test_built_in_answers_are_right_and_held_out_prompts_are_never_trained_on(name):
    task = language.make_task(language.Args(task=name, iterations=200))
    trained, held_out = set(prompts_of(task, task.training_seeds)), prompts_of(task, task.test_seeds)
    assert len(set(held_out)) == len(held_out) > 40 and not trained & set(held_out)
    for episode in task.start(task.test_seeds):
        given = [int(number) for number in re.findall(r"\d+", episode.columns["prompt"])]
        answers = {"sort": sorted(given), "larger": [max(given)], "count": list(range(given[0], given[1] + 1))}
        assert episode.columns["answer"] == answers[name]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_answers_stay_text(name):
    for answers in ["007", "1.50", "1e3"], ["2020-01-01", "2021-02-03"], ["NA", "None", "true", 'é, "a"\nb']:
        problems = [{"prompt": answer, "answer": answer, "level": 2} for answer in answers]
        assert [problem.row for problem in language.read_problems(write_problems(name, problems))] == problems


def test_a_file_is_trained_on_in_whole_passes_without_its_test_prompts():
    files = {"task": write_lines("a.jsonl", PROBLEMS[:12]), "test_file": write_lines("b.jsonl", PROBLEMS[9:])}
    task = language.make_task(language.Args(**files, iterations=6, n_groups=3))
    trained, everything = prompts_of(task, task.training_seeds), [problem["prompt"] for problem in PROBLEMS]
    assert sorted(trained[:9]) == sorted(trained[9:]) == everything[:9] != trained[:9]
    assert prompts_of(task, task.test_seeds) == everything[9:]


def test_a_test_file_is_scored_whole_and_only_finished_right_answers_count(cli, monkeypatch):
    def reply(prompt):
        return [f"{prompt}<end>", f"{prompt}      ", "9<end>", f"{prompt}<end>"][int(prompt) % 4]

    script_replies(monkeypatch, reply)
    settings = small(iterations=0, test_file=write_lines("test.jsonl", PROBLEMS))
    status, output, _ = cli(language, *flags(settings))
    last = ["Cut: 25.0%", "Exactly right: 50.0%", "Evaluation: mean return 0.625 ± 0.415 over 40 episodes"]
    assert (status, output.splitlines()[-3:], Path("run").exists()) == (0, last, False)
    generous = language.train(language.Args(**settings, rewards=("text_envs:always_two",)))
    assert (generous["eval_return_mean"], generous["eval_exact_mean"]) == (2, 0.5)


def test_with_no_answers_nothing_is_called_right(cli):
    task = write_lines("a.jsonl", [{"prompt": str(n)} for n in range(40)])
    status, output, _ = cli(language, *flags(small(task=task, iterations=1, rewards="text_envs:always_two")))
    assert (status, "Exactly right" in output, "charts/exact" in rows()[0]) == (0, False, False)


@pytest.mark.parametrize("chat", [False, True])
def test_rewards_get_what_trl_gives_them_and_are_logged_by_name(chat, monkeypatch):
    save_chat_model()
    script_replies(monkeypatch, lambda _: "ab<end>")
    calls = []

    def first(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **kwargs):
        calls.append((prompts, completions, completion_ids, level, trainer_state.global_step))
        log_metric("mine", 7)
        log_extra("level", level)
        return level

    async def second(level, **kwargs):
        return [None if each else 10 for each in level]

    prompts = [[{"role": "user", "content": text}] if chat else text for text in "xyz"]
    problems = [{"prompt": prompt, "level": level} for level, prompt in enumerate(prompts)]
    files = {"task": write_lines("a.jsonl", problems[:2]), "test_file": write_lines("b.jsonl", problems[2:])}
    summary = language.train(small_args(**files, rewards=(first, second, first), iterations=2, n_groups=2))
    given, completions, ids, levels, step = calls[4]
    assert (given, sorted(levels), step) == ([prompts[level] for level in levels], [0] * 4 + [1] * 4, 1)
    assert (completions, ids) == ([[{"role": "assistant", "content": "ab"}] if chat else "ab"] * 8, [[12, 13, 1]] * 8)
    logged = {"rewards/first": 0.5, "rewards/second": 10, "rewards/first_": 0.5, "metrics/mine": 7}
    assert rows()[0].items() >= (logged | {"charts/episodic_return": 6}).items()
    assert summary["eval_rewards/first_mean"] == 2


@pytest.mark.slow
def test_trls_own_rewards_run_unchanged(monkeypatch):
    save_chat_model(special=["<think>", "</think>"])
    script_replies(monkeypatch, lambda prompt: "<think>so</think>4<end>" if "x" in prompt else "so 4<end>")
    problems = [{"prompt": [{"role": "user", "content": text}], "solution": "4"} for text in "xy"]
    settings = {"test_file": write_lines("a.jsonl", problems), "rewards": ("trl.rewards:think_format_reward",)}
    assert language.train(small_args(**settings, iterations=0))["eval_rewards/think_format_reward_mean"] == 0.5


def test_a_blank_cell_leaves_a_column_of_numbers_as_it_is():
    Path("a.csv").write_text("prompt,level\n1,\n2,3\n")
    assert [problem.row["level"] for problem in language.read_problems("a.csv")] == [None, 3]


def test_a_files_name_is_no_pattern_and_a_columns_type_may_change_late():
    problems = [{"prompt": str(n), "answer": "1", "level": "1"} for n in range(12_001)]
    problems[-1]["level"] = "hard"
    for suffix in "csv", "parquet":
        write_problems(f"set1.{suffix}", PROBLEMS)
        assert [each.row for each in language.read_problems(write_problems(f"set[1].{suffix}", problems))] == problems


def test_gsm8ks_rows_are_scored_as_they_are_published(monkeypatch):
    save_chat_model()
    script_replies(monkeypatch, lambda prompt: "2 * 600 is \\boxed{1200}<end>")
    problems = [
        {"question": f"Twice {n}?", "answer": f"It is <<2*{n}={2 * n}>>{2 * n}.\n#### {2 * n:,}"} for n in (600, 7)
    ]
    args = small_args(test_file=write_lines("a.jsonl", problems), iterations=0, max_new_tokens=30)
    assert language.train(args)["eval_exact_mean"] == 0.5


def test_a_row_with_no_answer_is_neither_right_nor_wrong(monkeypatch):
    script_replies(monkeypatch, lambda _: "1<end>")
    file = write_lines("a.jsonl", [{"prompt": "1", "answer": 1}, {"prompt": "2", "answer": float("nan")}])
    args = small_args(test_file=file, iterations=0, rewards=("text_envs:always_two",))
    assert language.train(args)["eval_exact_mean"] == 1


def chat(*texts):
    roles = ["system", "user"][-len(texts) :]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def test_a_test_prompt_in_another_form_is_not_trained_on():
    tested = ["a", "b\n", chat("Be brief.", "c"), chat("One text", "d")]
    leaks = ["a\n", chat("Be brief.", "a"), "b", "c", chat("Be brief.\n", "c ")]
    others = ["e", chat("Another text", "d")]
    task = write_lines("a.jsonl", [{"prompt": prompt, "answer": 1} for prompt in leaks + others])
    test = write_lines("b.jsonl", [{"prompt": prompt, "answer": 1} for prompt in tested])
    task = language.make_task(language.Args(task=task, test_file=test))
    assert {str(episode.columns["prompt"]) for episode in task.start(task.training_seeds)} == set(map(str, others))


def test_nor_is_one_that_was_held_out_of_a_file_or_a_module():
    file = write_lines("a.jsonl", [{"prompt": f"{n}{end}", "answer": 1} for n in range(50) for end in ("", "\n")])
    for name in file, write_task("1", "str(rng.randrange(50)) + rng.choice(['', chr(10)]), 1"):
        task = language.make_task(language.Args(task=name))
        trained, tested = (set(map(int, prompts_of(task, seeds))) for seeds in (task.training_seeds, task.test_seeds))
        assert trained and tested and not trained & tested


GOOD = '{"prompt": "1", "answer": "2"}\n'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "3", "answer"\n', "a.jsonl: line 3 is not JSON"),
        ("a.jsonl", GOOD + '{"query": "3", "answer": "4"}', 'a.jsonl, line 2 needs a "prompt"'),
        ("a.jsonl", GOOD + '{"prompt": "3", "answer": null}', 'a.jsonl, line 2 needs text as its "answer"'),
        ("a.jsonl", GOOD + '{"prompt": "3", "answer": NaN}', 'a.jsonl, line 2 needs text as its "answer"'),
        ("a.csv", "prompt,answer\n1,nan\n", 'a.csv, row 1 needs text as its "answer"'),
        ("a.csv", "prompt;answer\n1;2\n", "not semicolons or tabs"),
        ("a.csv", "prompt\tanswer\n1,5\t2\n", "not semicolons or tabs"),
        ("a.csv", "prompt,answer\n\"[{'role': 'user', 'content': '1'}]\",2\n", "row 1 has chat messages"),
        ("a.csv", "prompt,answer,demonstration\n1,2,so 2\n", "row 1 has a demonstration that is not right"),
        ("a.csv", "prompt,answer,demonstration\n1,2,1 1 #### 2\n", "demonstration that needs --max-new-tokens 11"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": null}], "answer": "4"}', 'line 1 needs a "prompt"'),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "1"}], "answer": "4"}', "await a reply"),
        ("a.jsonl", '{"prompt": [{"role": "User", "content": "1"}], "answer": "4"}', 'a "role" from'),
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.csv", "prompt,solution\n1,2\n", 'a.csv, row 1 needs text as its "answer"'),
        ("a.csv", "prompt,answer\n1,2\n3\n", 'a.csv, row 2 needs text as its "answer"'),
        ("a.csv", "prompt,answer\n1,2\n3,4,5\n", "Expected 2 fields in line 3"),
        ("a.csv", "prompt,answer\n3,4,5\n1,2\n", "does not match length of data"),
        (
            "a.csv",
            "prompt,answer\n1,1234567890\n2,123456789012\n",
            "row 2 has an answer that needs --max-new-tokens 13",
        ),
        ("a.csv", f"prompt,answer\n1,2\n{'3' * 60},4\n", "a.csv, row 2 does not fit the model's context of 64"),
        ("a.parquet", GOOD, "cannot read a.parquet"),
        ("a.txt", GOOD, "a.txt is not a file that ends in"),
    ],
)
def test_a_broken_file_is_named_before_anything_is_written(name, text, words, cli):
    save_model(max_position_embeddings=64)
    Path(name).write_text(text)
    status, _, error = cli(language, *flags(small(test_file=name)))
    assert (status, words in error, Path("run").exists()) == (2, True, False), error


@pytest.mark.parametrize(
    ("task", "settings", "status", "words"),
    [
        (["1 +"], {}, 2, "SyntaxError"),
        (["float('inf')"], {}, 1, "NaN or infinite reward"),
        (["1", "'only a prompt'"], {}, 2, "must return (prompt, answer)"),
        (["1", "'always', 1"], {}, 2, "too few different prompts"),
        (["1"], {"task": "srot"}, 2, "['sort', 'larger', 'count']"),
        (["1"], {"task": "missing.csv"}, 2, "missing.csv is not a file"),
        (["1"], {"rewards": "text_envs:missing"}, 2, "--rewards cannot load text_envs:missing"),
        (["1"], {"rewards": "text_envs:too_few"}, 1, "too_few must return a list of 9 numbers"),
        (["1"], {"rewards": "text_envs:infinite"}, 1, "'infinite': inf"),
    ],
)
def test_a_mistake_in_a_task_or_a_reward_is_named(task, settings, status, words, cli):
    found, _, error = cli(language, *flags(small(task=write_task(*task)) | settings))
    assert (found, words in error, list(Path().glob("run/[!.]*"))) == (status, True, []), error


def test_a_saved_run_is_scored_on_its_own_test_set_or_another(cli):
    files = {"task": write_lines("a.jsonl", PROBLEMS[:9]), "test_file": write_lines("b.jsonl", PROBLEMS[9:20])}
    output = cli(language, *flags(small(**files, rewards="text_envs:variety", learning_rate=0.03)))[1]
    summary = Path("run/summary.json").read_text()
    Path("a.jsonl").unlink()
    assert cli(language, "--evaluate", "run")[1].splitlines()[-4:] == output.splitlines()[-4:]
    assert (
        "over 20 episodes"
        in cli(language, "--evaluate", "run", "--test-file", write_lines("c.jsonl", PROBLEMS[20:]))[1]
    )
    assert "that the run trained on" in cli(language, "--evaluate", "run", "--test-file", "None")[2]
    assert "would be scored instead" in cli(language, "--evaluate", "run", "--task", "c.jsonl")[2]
    assert [len(row["conversations"]) for row in read_lines("run/evaluations.jsonl")] == [11, 11, 20]
    assert Path("run/summary.json").read_text() == summary
