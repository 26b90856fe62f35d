"""--evaluate, --eval-every and --log-info."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CONSTANT,
    brief,
    checkpoint,
    contents,
    flags,
    grpo,
    misleading,
    ppo,
    python,
    rows,
    same_agent,
    tiny,
    toy,
    train,
    untimed_rows,
)


@pytest.mark.slow
def test_a_lone_copy_in_a_new_process_scores_exactly_what_training_scored(script):
    env = {"env_id": "CartPole-v1" if script is grpo else "Hopper-v5", "env_kwargs": "{}", "total_timesteps": 500}
    summary, before = train(script, **env, eval_deterministic=False), contents()
    shutil.copy(script.__file__, "alone.py")
    result = python("-c", "import alone; print(alone.train(alone.Args(evaluate='run'))['eval_return_mean'])")
    assert float(result.stdout.splitlines()[-1]) == summary["eval_return_mean"], result.stderr
    assert contents() | {"evaluations.jsonl": 0} == before | {"evaluations.jsonl": 0}


def test_evaluation_flags_work_and_the_normalisers_stay_frozen(script, cli):
    train(script, total_timesteps=1, env_id="CartPole-v1" if script is grpo else "Pendulum-v1", env_kwargs="{}")
    extras = [], ["--no-eval-deterministic"], ["--eval-episodes", 3], ["--seed", 5]
    assert len({cli(script, "--evaluate", "run", *extra)[1].splitlines()[-1] for extra in extras}) == 4
    agent = script.load_agent("run")
    script.evaluate(agent, script.settled(script.Args(evaluate="run")))
    torch.testing.assert_close(agent.state_dict(), checkpoint()["agent"], atol=0, rtol=0)


def evaluations():
    return [json.loads(line) for line in Path("run/evaluations.jsonl").read_text().splitlines()]


def test_another_env_measures_robustness_and_is_recorded_beside_the_summary(script, cli):
    train(script, **brief(script))
    summary = contents()["summary.json"]
    longer = toy(script, length=7)["env_kwargs"]
    assert "mean return 7.00 " in cli(script, "--evaluate", "run", "--env-kwargs", longer)[1]
    assert "mean return 40.0 " in cli(script, "--evaluate", "run", "--wrappers", "odd_envs:tenfold")[1]
    assert [entry["returns"] for entry in evaluations()] == [[4] * 5, [7] * 5, [40] * 5]
    assert [entry["settings"]["wrappers"] for entry in evaluations()] == [[], [], ["odd_envs:tenfold"]]
    assert contents()["summary.json"] == summary


def test_one_keyword_keeps_the_runs_others_and_an_empty_object_drops_them(cli):
    train(ppo, **toy(ppo, bonus=10, flat_reward=True))
    for given, kept in ('{"length": 7}', {"bonus": 10, "flat_reward": True, "actions": "box", "length": 7}), ("{}", {}):
        assert json.loads(ppo.settled(ppo.parse_args(["--evaluate", "run", "--env-kwargs", given])).env_kwargs) == kept
    other = ppo.Args(evaluate="run", env_id="Pendulum-v1", env_kwargs={"g": 1})
    assert json.loads(ppo.settled(other).env_kwargs) == {"g": 1}


def test_a_folder_that_cannot_be_written_can_still_be_evaluated(cli):
    train(ppo)
    Path("run/evaluations.jsonl").unlink()
    Path("run/evaluations.jsonl").symlink_to("/dev/full")  # root ignores permissions
    assert cli(ppo, "--evaluate", "run")[0] == 0


@pytest.mark.parametrize("verb", ["--evaluate", "--init-from"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"observations": "matrix"}, "does not fit this env's spaces"),
        ({"actions": "binary"}, "nvec=[2, 3], start=[0, 0]), and this one takes MultiBinary"),
        ({"actions": "box"}, "nvec=[2, 3], start=[0, 0]), and this one takes Box"),
    ],
)
def test_an_env_with_other_spaces_is_refused(cli, verb, change, words):
    train(ppo, **toy(ppo, actions="multi"))
    status, _, error = cli(ppo, verb, "run", "--env-kwargs", json.dumps({"actions": "multi"} | change))
    assert (status, words in error) == (2, True), error


def test_periodic_evaluation_leaves_training_bit_identical(script):
    env = {"env_id": "toy_envs:Nested-v0", "env_kwargs": '{"noise": "global"}', "total_timesteps": 300}
    plain = train(script, **env, eval_deterministic=False, run_dir="plain")
    watched = train(script, **env, eval_deterministic=False, eval_every=100)
    assert same_agent("run", "plain")
    assert watched["eval_return_mean"] == plain["eval_return_mean"]
    assert [{k: v for k, v in row.items() if k[:5] != "eval/"} for row in untimed_rows()] == untimed_rows("plain")
    assert [row["global_step"] // 100 for row in rows() if "eval/episodic_return" in row] == [1, 2, 3]
    assert rows()[-1]["eval/episodic_return"] != watched["eval_return_mean"]  # the same agent, on other episodes
    assert "best.pt" not in contents("plain")


def test_the_best_agent_is_kept_across_resumes_and_its_time_is_not_training_time(script, cli, monkeypatch):
    scores, clock, evaluate = iter([0]), [0.0], script.evaluate

    def scripted(*_):
        clock[0] += 1000
        return [{"episodic_return": next(scores), "episodic_length": 1, "terminated": 1}]

    monkeypatch.setattr(script, "evaluate", scripted)
    monkeypatch.setattr(time, "monotonic", lambda: time.perf_counter() + clock[0])
    step = train(script, total_timesteps=1, run_dir="one")["global_step"]
    scores = iter(
        [1, 5, 2, 0, 5, 3, 4, 0, 0]
    )  # a resume scores the best again, and at its end the agent that it extended
    assert train(script, eval_every=1, total_timesteps=2.5 * step)["eval_return_mean"] == 0
    assert script.train(script.Args(resume="run", total_timesteps=4.5 * step))["train_seconds"] < 1000
    assert [row["eval/episodic_return"] for row in rows()] == [1, 5, 2, 3, 4]
    best = torch.load("run/best.pt", weights_only=True)
    assert best["global_step"] == rows()[1]["global_step"]

    monkeypatch.setattr(script, "evaluate", evaluate)
    torch.testing.assert_close(script.load_agent("run/best.pt").state_dict(), best["agent"], atol=0, rtol=0)
    assert cli(script, "--evaluate", "run/best.pt")[0] == 0
    assert cli(script, "--init-from", "run/best.pt", "--total-timesteps", 1, "--eval-episodes", 1)[0] == 0
    assert "use --init-from" in cli(script, "--resume", "run/best.pt")[2]


def best():
    return torch.load("run/best.pt", weights_only=True)


def test_the_agent_at_a_callbacks_end_can_be_the_best():
    summary = ppo.train(ppo.Args(**tiny(ppo, eval_every=1000)), callback=lambda row: row["global_step"] < 40)
    assert best()["global_step"] == summary["global_step"]


def test_the_best_agent_is_scored_anew_when_the_evaluation_changes(monkeypatch):
    """An episode's score here is 10 over the number of episodes, so the old bar of 5 is out of reach."""
    episode = {"episodic_length": 1, "terminated": 1}
    monkeypatch.setattr(
        ppo, "evaluate", lambda agent, args, *_: [episode | {"episodic_return": 10 / args.eval_episodes}]
    )
    train(ppo, eval_every=1)
    summary = ppo.train(ppo.Args(resume="run", total_timesteps=150, eval_episodes=10))
    assert best()["global_step"] == summary["global_step"]


def test_a_best_agent_that_was_deleted_sets_no_bar(monkeypatch):
    episode = {"episodic_return": 5, "episodic_length": 1, "terminated": 1}
    monkeypatch.setattr(ppo, "evaluate", lambda *_: [episode])
    train(ppo, eval_every=1)
    Path("run/best.pt").unlink()
    episode["episodic_return"] = 1
    summary = ppo.train(ppo.Args(resume="run", total_timesteps=150))
    assert best()["global_step"] == summary["global_step"]


def test_an_observation_that_is_nan_gives_no_score_and_no_action(script, cli):
    train(script, **toy(script, CONSTANT))
    status, output, error = cli(script, "--evaluate", "run", "--env-kwargs", '{"fault": "observation", "after": 2}')
    assert (status, output, "NaN or infinite observation" in error) == (1, "", True)


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_log_info_takes_the_mean_at_episode_ends(script, vectorization, cli):
    settings = tiny(script, env_id="odd_envs:Chatty-v0", env_kwargs="{}", vectorization=vectorization, eval_every=50)
    status, output, error = cli(script, *flags(settings), "--log-info", "share", "is_success", "sucess")
    assert status == 0
    for row in rows():
        assert row["charts/share"] == pytest.approx(row["charts/episodic_return"] / 5)
    assert rows()[-1]["eval/share"] == pytest.approx(rows()[-1]["eval/episodic_return"] / 5)
    summary = json.loads(contents()["summary.json"])
    assert summary["eval_share_mean"] == pytest.approx(summary["eval_return_mean"] / 5)
    assert summary["eval_is_success_mean"] == np.mean(np.array(evaluations()[0]["returns"]) >= 3)
    assert "mean is_success" in output
    assert output.splitlines()[-1].startswith("Evaluation: mean return")
    assert ("no episode ended with sucess" in output, "mean sucess" in output, error) == (True, False, "")


@pytest.mark.parametrize("reuses_array", [False, True], ids=["left out", "reused array"])
@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_success_rate_is_the_share_of_all_episodes(script, reuses_array, vectorization):
    """One episode in four succeeds, and pays 1."""
    settings = misleading("Wins", reuses_array=reuses_array) | {"vectorization": vectorization, "eval_every": 50}
    summary = train(script, **settings, log_info="is_success", eval_episodes=100)
    assert summary["eval_is_success_mean"] == summary["eval_return_mean"] == pytest.approx(0.25, abs=0.15)
    assert all(row["charts/is_success"] == row["charts/episodic_return"] for row in rows())
    assert rows()[-1]["eval/is_success"] == rows()[-1]["eval/episodic_return"]


def test_an_amount_is_averaged_over_the_episodes_that_have_it():
    amounts, absent = set(), {"seconds": np.nan, "won": np.nan}
    assert ppo.means([{"seconds": 4, "won": 1}, absent], amounts) == {"seconds": 4, "won": 0.5}
    assert ppo.means([absent], amounts) == {"won": 0}


@pytest.mark.parametrize(
    ("number", "text"),
    [(500, "500.0"), (0, "0.0"), (-7.126, "-7.13"), (1.234e-10, "0.000000000123"), (1e20, f"{10**20}.0")],
)
def test_scores_print_three_digits_and_no_exponent(number, text):
    assert ppo.digits(number) == text
