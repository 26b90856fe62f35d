"""benchmarks/search.py."""

from pathlib import Path

import numpy as np
import pytest
import search
from helpers import RECORD, checkpoint, edited, grpo, rows, train


@pytest.mark.slow
def test_the_search_prunes_poor_trials_and_goes_on_where_it_stopped():
    train(grpo, total_timesteps=400)
    assert len(search.main(search.Args(Path("run"), 3, out=Path("search"))).trials) == 3
    study = search.main(search.Args(Path("run"), 7, out=Path("search")))
    assert len({trial.params["learning_rate"] for trial in study.trials}) == 10
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    for trial in study.trials:
        folder = f"search/trial-{trial.number}"
        assert checkpoint(folder)["settings"].items() >= trial.params.items()
        assert (checkpoint(folder)["global_step"] < 400) == (trial.state.name == "PRUNED")
    assert (
        checkpoint(f"search/confirm-trial-{study.best_trial.number}/seed-999")["settings"].items()
        >= study.best_params.items()
    )
    assert checkpoint("search/confirm-own/seed-997")["settings"]["gamma"] == grpo.Args.gamma


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        ([0, 1, 2], "No trial has beaten"),
        ([9, 1, 5], "Ahead, but within the noise, by 2"),
        ([8, 9, 9], "Best, by 5.67"),
    ],
)
def test_the_winner_must_beat_the_runs_own_settings_on_fresh_seeds(found, verdict, monkeypatch, capsys):
    train(grpo)
    scores = iter([np.array([3, 3, 3]), np.array(found)])
    monkeypatch.setattr(search, "fresh_returns", lambda *_: next(scores))
    study = search.main(search.Args(Path("run"), 1))
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith(verdict)
    if verdict[0] != "N":
        best = grpo.parse_args(last.split(": ")[1].split())
        assert best.learning_rate == pytest.approx(study.best_params["learning_rate"], rel=0.01)


@pytest.mark.slow
def test_a_folder_serves_one_search():
    train(grpo)
    train(grpo, env_id="CartPole-v1", env_kwargs="{}", run_dir="other")
    search.main(search.Args(Path("run"), 1))
    with pytest.raises(SystemExit, match="another task"):
        search.main(search.Args(Path("other"), 1))
    assert not Path("runs/search/trial-1").exists()


@pytest.mark.slow
def test_an_edited_copy_is_the_one_that_is_tuned():
    train(edited(grpo, (RECORD, '                metrics["edited"] = 1\n' + RECORD)))
    search.main(search.Args(Path("run"), 1))
    assert rows("runs/search/trial-0")[0]["edited"] == 1
    Path("edited.py").unlink()
    with pytest.raises(SystemExit, match="--script"):
        search.main(search.Args(Path("run"), 1))


@pytest.mark.slow
def test_a_fine_tuned_run_keeps_its_own_env_kwargs():
    train(grpo, env_kwargs='{"length": 2}', run_dir="source")
    train(grpo, env_kwargs="{}", init_from="source")
    search.main(search.Args(Path("run"), 1))
    for folder in "runs/search/trial-0", grpo.train(grpo.load_args("run")).run_dir:
        assert rows(folder)[0]["charts/episodic_length"] == 4
