"""The tools in benchmarks/."""

import importlib.util
import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import imageio.v3 as imageio
import intervals
import numpy as np
import peers
import pytest
import report
import speed
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import ROOT, edited, grpo, needs_box2d, python, rows, train
from scipy import stats


def write_run(folder, seed, score, **settings):
    Path(folder).mkdir(parents=True)
    config = {"env_id": "Maze-v0", "exp_name": "a|$b", "seed": seed, "gamma": 0.99, "run_dir": folder} | settings
    rows = [{"global_step": step, "charts/SPS": 50, "charts/episodic_return": score} for step in (50, 100)]
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder, "summary.json").write_text(
        json.dumps({"global_step": 100, "train_seconds": 2, "eval_return_mean": score})
    )


def test_table_by_hand_and_again_from_its_record():
    for seed, score in enumerate([100, 110, 120]):
        write_run(f"runs/{seed}", seed, score)
    report.main(report.Args([Path("runs"), Path("runs/0")], record=Path("kept.jsonl")))
    # t(0.975, 2 degrees of freedom) = 4.303, and 4.303 * 10 / sqrt(3) = 24.8
    row = "| Maze-v0 | a\\|$b | 110.0 ± 24.8 | 100, 110, 120 | 110.0 ± 24.8 | 3 | 100 | 2.0 |"
    assert Path("report.md").read_text().splitlines()[2:] == [row]
    assert imageio.imread("report-steps.png").std() > 0
    assert imageio.imread("report-steps.png").shape[:2] == (900, 1600)
    report.main(report.Args([Path("kept.jsonl")], out=Path("again")))
    assert Path("again.md").read_text() == Path("report.md").read_text()


def test_curves_show_the_mean_inside_the_seeds_range():
    write_run("runs/a", 1, 10)
    write_run("runs/b", 2, 30)
    (panel,) = report.draw(report.group(report.read_source(Path("runs"))), "seconds").axes
    x, y = panel.lines[0].get_data()
    assert "worst seed to the best" in panel.get_legend().get_title().get_text()
    assert (x[0], x[-1], set(y)) == (1, 2, {20})
    assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {10, 30}


def labels(source="runs"):
    return {label: len(runs) for (_, label), runs in report.group(report.read_source(Path(source))).items()}


def test_unlike_runs_are_not_averaged_and_unfinished_ones_are_marked():
    for folder, gamma in ("a", 0.9), ("b", 0.99), ("c", 0.5):
        write_run(f"runs/{folder}", 1, 5, gamma=gamma)
    Path("runs/c/summary.json").unlink()
    with open("runs/c/metrics.jsonl", "a") as file:
        file.write('{"global_st')
    assert list(labels()) == ["a|$b gamma=0.5 (unfinished)", "a|$b gamma=0.9", "a|$b gamma=0.99"]
    groups = report.group(report.read_source(Path("runs")))
    assert "(unfinished) |  |  | 5.00 | 1 | 100 | 2.0 |" in report.table(groups)
    assert [line.get_linestyle() for line in report.draw(groups, "steps").axes[0].lines] == ["--", "-", "-"]


def test_a_repeated_seed_is_named_and_a_run_that_a_callback_ended_stands_apart(capsys):
    write_run("runs/a", 1, 5, total_timesteps=100)
    write_run("runs/b", 1, 7, total_timesteps=100)
    assert labels() == {"a|$b": 1}
    assert "two runs of a|$b have the seed 1" in capsys.readouterr().err
    train(grpo, run_dir="more/whole")
    grpo.train(replace(grpo.load_args("more/whole"), seed=2, run_dir="more/short"), lambda row: False)
    assert labels("more") == {"grpo_cartpole": 1, "grpo_cartpole (ended early)": 1}


def test_an_old_run_and_a_new_one_of_one_experiment_differ_only_in_their_code(script):
    shutil.copytree(ROOT / "tests/released/format_1" / script.SCRIPT, "runs/old")
    script.train(replace(script.load_args("runs/old"), seed=2, run_dir="runs/new", max_memory_gb=2))
    assert len(labels()) == 2
    report.main(report.Args([Path("runs")], axes=(), any_code=True))
    (row,) = Path("report.md").read_text().splitlines()[2:]
    assert row.split(" | ")[1::4] == [script.SCRIPT, "2"]


def test_runs_from_before_and_after_an_edit_stand_apart():
    for seed, gain in (1, 0.01), (2, 0.01), (3, 0.5):
        copy = edited(grpo, ("sum(self.sizes), last_gain=0.01", f"sum(self.sizes), last_gain={gain}"))
        train(copy, seed=seed, run_dir=f"runs/{seed}")
    assert sorted(labels().values()) == [1, 2]
    assert all(label.startswith("grpo_cartpole code=edited.py@") for label in labels())


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "summary.json"])
def test_a_bad_file_is_named_and_the_other_runs_are_reported(name, capsys):
    write_run("runs/good", 1, 5)
    write_run("runs/bad", 2, 5)
    Path("runs/bad", name).write_text("{oops\n")
    assert labels() == {"a|$b": 1}
    assert f"runs/bad/{name}" in capsys.readouterr().err


@pytest.mark.slow
def test_names_stay_text_in_any_locale():
    write_run("runs/a", 1, 1.234e-10)
    config = {"env_id": "Maze-v0", "exp_name": "é\n<b>*x*", "seed": 1}
    Path("runs/a/config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8-sig")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = python(report.__file__, "runs", "--axes", "steps", env=os.environ | ascii_only)
    assert result.returncode == 0, result.stderr
    (row,) = Path("report.md").read_text("utf-8").splitlines()[2:]
    assert row.startswith(r"| Maze-v0 | é &lt;b&gt;\*x\* | 0.000000000123 |")


def test_any_logged_metric():
    train(grpo, env_id="odd_envs:Chatty-v0", env_kwargs="{}", log_info=["share"], run_dir="runs/a")
    (record,) = report.read_source(Path("runs"), "losses/entropy")
    assert record["curve"]["return"] == pytest.approx([row["losses/entropy"] for row in rows("runs/a")], rel=1e-4)
    report.main(report.Args([Path("runs")], metric="charts/share", axes=()))
    assert "| Final share |" in Path("report.md").read_text()
    with pytest.raises(SystemExit, match="no run logged entropy"):
        report.main(report.Args([Path("runs")], metric="entropy"))


def test_two_experiments_are_compared_seed_by_seed():
    base, idea = [100, 300, 200, 900], [104, 306, 199]  # the last seed has no partner
    for name, scores in ("base", base), ("idea", idea):
        for seed, score in enumerate(scores):
            write_run(f"runs/{name}/{seed}", seed, score, exp_name=name)
    report.main(report.Args([Path("runs")], compare=("base", "idea"), axes=()))
    low, high = stats.ttest_rel(idea, base[:3]).confidence_interval()
    lead = f"3.00 ± {(high - low) / 2:.2f}"
    assert f"| Maze-v0 | idea | {lead} | {lead} | 2 of 3 |" in Path("report.md").read_text()
    assert imageio.imread("report-compare.png").std() > 0
    with pytest.raises(SystemExit, match="names 'ideas'"):
        report.main(report.Args([Path("runs")], compare=("base", "ideas")))


def test_the_interquartile_mean_over_tasks_and_its_stratified_interval():
    scores = {"flat": ([0] * 4, [-5] * 4), "mixed": ([1, 2, 7, 10], [-5, -4.7, -4.4, -4]), "split": ([0] * 4, [-4] * 4)}
    for name, by_task in scores.items():
        for task, values in enumerate(by_task):
            for seed, score in enumerate(values):
                write_run(f"runs/{name}/{task}/{seed}", seed, score, exp_name=name, env_id=f"Task{task}")
    _, _, flat, mixed, split = report.overall_table(report.group(report.read_source(Path("runs")))).splitlines()
    assert flat == "| flat | 0.00 | 0.00 to 0.00 |"
    assert split == "| split | 0.50 | 0.50 to 0.50 |"  # redrawing across tasks would give a wide interval
    assert mixed.startswith(f"| mixed | {(0.2 + 0.3 + 0.6 + 0.7) / 4:.2f} | ")


@pytest.mark.parametrize("seeds", [2, 3])
@pytest.mark.parametrize("spreads", [[0.15] * 4, [1, 0.05, 0.05, 0.05]], ids=["alike", "one noisy task"])
def test_the_intervals_keep_their_level(seeds, spreads):
    rng, means, spreads = np.random.default_rng(0), np.linspace(0, 1, 4)[:, None], np.array(spreads)[:, None]
    truth, held = stats.trim_mean(rng.normal(means, spreads, (4, 50_000)).ravel(), 0.25), []
    for samples in rng.normal(means, spreads, (400, 4, seeds)):
        middle, half = intervals.interquartile_mean(list(samples))
        held.append([abs(middle - truth) <= half, abs(samples.mean() - 0.5) <= intervals.half_width(list(samples))])
    assert np.mean(held, 0).min() >= 0.92  # 95%, less the error of 400 draws


def test_the_lead_over_all_tasks_and_the_probability_of_improvement():
    scores = {"base": ([0, 2], [10, 30]), "idea": ([1, 4], [20, 30])}
    for name, by_task in scores.items():
        for task, values in enumerate(by_task):
            for seed, score in enumerate(values):
                write_run(f"runs/{name}/{task}/{seed}", seed, score, exp_name=name, env_id=f"Task{task}")
    row = report.overall_leads_table(report.group(report.read_source(Path("runs"))), "base").splitlines()[-1]
    # The scaled leads are 1/4, 2/4 and 1/2, 0. Of the pairs of runs, the idea wins 3 of 4, and 2 with a tie.
    assert row.startswith("| idea | 2 | 0.31 ± ") and row.endswith(" | 69% |")


def test_a_peer_is_evaluated_on_our_seeds(monkeypatch):
    peer, seeds = peers.make_peer("ppo", "CartPole-v1", 3), []
    reset = CartPoleEnv.reset
    monkeypatch.setattr(CartPoleEnv, "reset", lambda env, seed, options: seeds.append(seed) or reset(env, seed=seed))
    peers.evaluate(peer, "CartPole-v1", 4)
    assert seeds == grpo.make_seeds("scoring", 4, 3)


@pytest.mark.parametrize("source", ["missing", "empty", "notes.txt"])
def test_sources_without_runs(source):
    Path("empty").mkdir()
    Path("notes.txt").write_text("not JSON")
    with pytest.raises(SystemExit, match="Error: "):
        report.main(report.Args([Path(source)]))


def test_our_runs_and_a_peers_go_in_one_report():
    train(grpo, run_dir="runs/ours")
    peers.main(peers.Args("trpo", "InvertedPendulum-v5", Path("runs/theirs"), seconds=0.3))
    report.main(report.Args([Path("runs")]))
    assert [line.split(" | ")[1] for line in Path("report.md").read_text().splitlines()[2:]] == [
        "sb3-trpo",
        "grpo_cartpole",
    ]


def test_speed_reports_the_median_of_the_pairs_ratios():
    pairs = [[{"steps/s": a, "peak MB": 1}, {"steps/s": b, "peak MB": 2}] for a, b in [(10, 1), (40, 10), (30, 20)]]
    assert speed.table_row("x", pairs) == "| x | **4.00** (1.50 to 10.00) | 30 / 10 |  | 1 / 2 |"


@pytest.mark.parametrize(
    ("seconds", "cells"),
    [
        ((16, 31, 32), "over 15.5 | 8.0 | 2, 2, 2 | 5k, 5k, 5k | 16, over 31, over 32 | 9k, 9k, 9k |"),
        ((16, 18, 32), "9.0 | 8.0 | "),
        ((31, 32, 34), "over 16.0 | over 15.5 | "),
    ],
)
def test_a_race_gives_its_median_and_worst_pair_and_a_stopped_peer_only_a_bound(seconds, cells):
    ours = {"seconds": 2, "steps": 5000, "stopped": False}
    pairs = [[ours, {"seconds": each, "steps": 9000, "stopped": each > 30}] for each in seconds]
    assert speed.race_row("x", pairs).startswith(f"| x | {cells}")
    pairs[0][0] = ours | {"stopped": True}
    assert speed.leads(pairs)[1] == "0.0"


def test_a_record_keeps_its_pairs_and_only_the_missing_ones_are_run(monkeypatch, capsys):
    def race(peer, task, seed):
        seeds.append(seed)
        return [{"seconds": seconds, "steps": 1000, "stopped": False} for seconds in (1, seed)]

    seeds = []
    monkeypatch.setattr(speed, "race", race)
    for pairs in 2, 3:
        speed.main(speed.Args(pairs, "Zoo.*Cheetah", record=Path("speed.json")))
    assert seeds == [601, 602, 603]
    assert "| 602.0 | 601.0 |" in capsys.readouterr().out.splitlines()[-1]


@needs_box2d
@pytest.mark.parametrize("peer", speed.PEERS)
@pytest.mark.slow
def test_a_race_ends_at_the_goal_or_at_the_limit(peer):
    pytest.importorskip("rl_games" if peer == "rl-games" else "stable_baselines3")
    if "SBX" in peer and not importlib.util.find_spec("sbx"):
        pytest.skip("needs sbx-rl")

    def race(goal):  # in a process of its own, since JAX's threads would hang the forks of later tests
        return speed.alone(partial(speed.theirs_to_score, peer, "LunarLanderContinuous-v3", goal, 1e-9), seed=1)

    assert not race(goal=-1e9)["stopped"]
    stopped = race(goal=1e9)
    assert stopped["stopped"]
    assert stopped["seconds"] >= 1e-9


def test_our_side_of_a_race_counts_only_if_it_arrives():
    arrived = speed.ours_to_score("CartPole-v1", goal=1, steps=2000, seed=1)
    assert (arrived["stopped"], arrived["steps"] >= 2000) == (False, True)
    assert speed.ours_to_score("CartPole-v1", goal=501, steps=2000, seed=1)["stopped"]
