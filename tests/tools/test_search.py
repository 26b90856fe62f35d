"""benchmarks/search.py."""

from pathlib import Path

import pytest
import search
from helpers import RECORD, checkpoint, edited, grpo, rows, train


@pytest.mark.slow
def test_the_search_prunes_poor_trials_and_goes_on_where_it_stopped(capsys):
    train(grpo, total_timesteps=400)
    assert len(search.main(search.Args(Path("run"), 3, Path("search"))).trials) == 3
    study = search.main(search.Args(Path("run"), 7, Path("search")))
    assert len({trial.params["learning_rate"] for trial in study.trials}) == 10
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    for trial in study.trials:
        folder = f"search/trial-{trial.number}"
        assert checkpoint(folder)["settings"].items() >= trial.params.items()
        assert (checkpoint(folder)["global_step"] < 400) == (trial.state.name == "PRUNED")
    best = grpo.parse_args(capsys.readouterr().out.splitlines()[-1].split(": ")[1].split())
    assert best.learning_rate == pytest.approx(study.best_params["learning_rate"], rel=0.01)


def test_a_folder_serves_one_search():
    train(grpo)
    train(grpo, env_id="CartPole-v1", env_kwargs="{}", run_dir="other")
    search.main(search.Args(Path("run"), 1))
    with pytest.raises(SystemExit, match="another task"):
        search.main(search.Args(Path("other"), 1))
    assert not Path("runs/search/trial-1").exists()


def test_an_edited_copy_is_the_one_that_is_tuned():
    train(edited(grpo, (RECORD, '                metrics["edited"] = 1\n' + RECORD)))
    search.main(search.Args(Path("run"), 1))
    assert rows("runs/search/trial-0")[0]["edited"] == 1
    Path("edited.py").unlink()
    with pytest.raises(SystemExit, match="--script"):
        search.main(search.Args(Path("run"), 1))


def test_a_fine_tuned_run_keeps_its_own_env_kwargs():
    train(grpo, env_kwargs='{"length": 2}', run_dir="source")
    train(grpo, env_kwargs="{}", init_from="source")
    search.main(search.Args(Path("run"), 1))
    for folder in "runs/search/trial-0", grpo.train(grpo.load_args("run")).run_dir:
        assert rows(folder)[0]["charts/episodic_length"] == 4
