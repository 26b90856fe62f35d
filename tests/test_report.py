"""The tools in benchmarks/."""

import json
from pathlib import Path

import imageio.v3 as imageio
import peers
import pytest
import report
import speed
from helpers import grpo, train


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
    report.main(report.Args([Path("kept.jsonl")], out=Path("again")))
    assert Path("again.md").read_text() == Path("report.md").read_text()


def test_curves_show_the_mean_inside_the_seeds_range():
    write_run("runs/a", 1, 10)
    write_run("runs/b", 2, 30)
    (panel,) = report.draw(report.group(report.read_source(Path("runs"))), "seconds").axes
    x, y = panel.lines[0].get_data()
    assert (x[0], x[-1], set(y)) == (1, 2, {20})
    assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {10, 30}


def test_unlike_runs_are_not_averaged_and_unfinished_ones_are_named(capsys):
    for folder, gamma in ("a", 0.9), ("b", 0.99), ("c", 0.5):
        write_run(f"runs/{folder}", 1, 5, gamma=gamma)
    Path("runs/c/summary.json").unlink()
    assert [label for _, label in report.group(report.read_source(Path("runs")))] == [
        "a|$b gamma=0.9",
        "a|$b gamma=0.99",
    ]
    assert "runs/c" in capsys.readouterr().err


def test_a_run_that_states_no_init_gain_had_the_default():
    write_run("runs/a", 1, 5)
    write_run("runs/b", 2, 5, init_gain=grpo.Args.init_gain)
    assert [len(runs) for runs in report.group(report.read_source(Path("runs"))).values()] == [2]


@pytest.mark.parametrize("source", ["missing", "empty", "notes.txt"])
def test_sources_without_runs(source):
    Path("empty").mkdir()
    Path("notes.txt").write_text("not JSON")
    with pytest.raises(SystemExit, match="Error: "):
        report.main(report.Args([Path(source)]))


def test_our_runs_and_a_peers_go_in_one_report():
    train(grpo, run_dir="runs/ours")
    peers.main(peers.Args("trpo", "InvertedPendulum-v5", 0.3, Path("runs/theirs")))
    report.main(report.Args([Path("runs")]))
    assert [line.split(" | ")[1] for line in Path("report.md").read_text().splitlines()[2:]] == [
        "sb3-trpo",
        "grpo_cartpole",
    ]


def test_speed_reports_the_median_of_the_pairs_ratios():
    pairs = [[{"steps/s": a, "peak MB": 1}, {"steps/s": b, "peak MB": 2}] for a, b in [(10, 1), (40, 10), (30, 20)]]
    assert speed.table_row("x", pairs) == "| x | **4.00** (10.00, 4.00, 1.50) | 30 / 10 |  | 1 / 2 |"
