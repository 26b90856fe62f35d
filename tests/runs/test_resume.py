"""--resume."""

import json
from pathlib import Path

import pytest
from helpers import (
    checkpoint,
    contents,
    edited,
    flags,
    ppo,
    rows,
    tiny,
    train,
    untimed_rows,
)


def test_resume_extends_a_moved_run_and_drops_rows_past_the_checkpoint(script, cli):
    train(script)
    before, saved = untimed_rows(), checkpoint()
    Path("run").rename("moved")
    with open("moved/metrics.jsonl", "a") as file:
        file.write('{"global_step": 9999}\n{"global_st')
    assert cli(script, "--resume", "moved", "--total-timesteps", 200)[0] == 0
    steps, now = [row["global_step"] for row in rows("moved")], checkpoint("moved")
    assert untimed_rows("moved")[: len(before)] == before
    assert steps == sorted(set(steps))
    counted = now["agent"]["observation_moments.count"]
    assert 200 <= steps[-1] == counted
    assert now["optimizer"]["state"][0]["step"] > 1.5 * saved["optimizer"]["state"][0]["step"]
    assert json.loads(contents("moved")["config.json"])["total_timesteps"] == 200


def test_resuming_a_finished_run_trains_no_further(script):
    assert train(script) == script.train(script.Args(resume=Path("run")))


def test_from_python_a_length_that_equals_the_default_counts_as_given(script):
    train(script)
    args = script.Args(resume="run", total_timesteps=script.Args.total_timesteps)
    assert script.train(args, callback=lambda row: False)["global_step"] > 100
    assert checkpoint()["settings"]["total_timesteps"] == script.Args.total_timesteps


def test_conflicts_are_named_and_overwrite_nothing(script, cli):
    train(script, seed=5)
    before = contents()
    for words, message in [
        (["--resume", "run", "--gamma", 0.5], "--gamma 0.5 conflicts"),
        (["--resume", "run", "--seed", 1], "--seed 1 conflicts with the saved run, which has 5"),  # a typed default
        (["--resume", "run", "--no-anneal-lr"], "--anneal-lr False conflicts"),
        (["--resume", "run", "--total-timesteps", 10], "--total-timesteps 10 conflicts"),
        (["--resume", "run", "--run-dir", "other"], "write to the run's own folder"),
        (["--evaluate", "run", "--run-dir", "other"], "write to the run's own folder"),
        (["--evaluate", "run", "--hidden-dim", 8], "--hidden-dim 8 conflicts"),
        (["--resume", "run", "--evaluate", "run"], "--evaluate run conflicts"),
        (flags(tiny(script)), "already holds a run"),
    ]:
        status, _, error = cli(script, *words)
        assert (status, message in error) == (2, True), error
        assert contents() == before
    assert cli(script, *flags(tiny(script, seed=5)), "--resume", "run/")[0] == 0  # the same command again


def test_a_mistyped_budget_can_be_taken_back(script, cli):
    taken = train(script)["global_step"]
    taken = script.train(script.Args(resume="run", total_timesteps=1e9), callback=lambda row: False)["global_step"]
    assert f"{taken} steps so far" in cli(script, "--resume", "run", "--total-timesteps", taken - 1)[2]
    assert cli(script, "--resume", "run/checkpoint.pt", "--total-timesteps", taken)[0] == 0
    assert json.loads(contents()["summary.json"])["global_step"] == checkpoint()["settings"]["total_timesteps"] == taken


@pytest.mark.parametrize(
    "resave",
    [lambda text: text.replace("\n", "\r\n"), str.rstrip, lambda text: "\ufeff" + text.replace(": ", ":") + "\n"],
    ids=["crlf", "no last newline", "bom and reformatted"],
)
def test_metrics_that_were_saved_again_keep_their_rows(resave):
    train(ppo)
    before, path = rows(), Path("run/metrics.jsonl")
    path.write_bytes(resave(path.read_text()).encode())
    ppo.train(ppo.Args(resume="run", total_timesteps=200))
    assert rows()[: len(before)] == before
    assert rows()[len(before)]["global_step"] > before[-1]["global_step"]


def test_a_setting_that_a_copy_adds_is_read_as_its_default_in_older_runs(script, cli):
    train(script)
    later = edited(script, ("    seed: int = 1\n", "    knob: int = 3\n    seed: int = 1\n"))
    assert "--knob 2 conflicts with the saved run, which has 3" in cli(later, "--resume", "run", "--knob", 2)[2]
    assert cli(later, "--resume", "run", "--knob", 3)[0] == 0
    assert checkpoint()["settings"]["knob"] == 3
    assert "an edited copy: open it with that file" in cli(script, "--resume", "run")[2]
