"""Search for better settings with Optuna, ending poor trials early. Needs: pip install optuna

    python benchmarks/search.py runs/first --trials 20 --out runs/search

Each trial repeats the given run with other values of the settings in `suggest`. Run it again to add trials.
"""

import importlib.util
import json
import statistics
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import optuna
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

STAGES = 5  # a trial may be ended after each fifth of its steps
FIRST_SEED = 1000  # far from the seeds that results are reported on


@dataclass
class Args:
    """Tune a run's settings for the highest final return."""

    run: tyro.conf.Positional[Path]
    """a run folder, which gives the script, the env, the length and every setting that is not searched"""
    trials: int = 20
    """how many more to run"""
    out: Path = Path("runs/search")
    """holds each trial's run folder, and the study as study.db; one folder serves one search"""
    script: Path | None = None
    """the script to tune; by default the file that trained the run"""


def suggest(trial: optuna.Trial) -> dict[str, Any]:
    """The search space. Any field of the script's Args may be added."""
    return {
        "learning_rate": trial.suggest_float("learning_rate", 3e-4, 1e-2, log=True),
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.99, 0.995]),
        "update_epochs": trial.suggest_int("update_epochs", 2, 10),
    }


def changed(base: Any, **changes: Any) -> Any:
    """Unlike `replace`, this names each setting, so a fine-tuned run does not take back those of its source."""
    settings = {each.name: getattr(base, each.name) for each in fields(base) if each.name != "resume"}
    return type(base)(**settings | changes)


def objective(trial: optuna.Trial, script: Any, base: Any, out: Path) -> float:
    returns: list[float] = []
    reported, pruned = 0, False

    def watch(row: dict[str, float]) -> bool:
        """Report the mean training return of each stage. Returning False ends the run."""
        nonlocal reported, pruned
        if "charts/episodic_return" in row:
            returns.append(row["charts/episodic_return"])
        stage = int(STAGES * row["global_step"] / base.total_timesteps)
        if returns and reported < stage < STAGES:
            trial.report(statistics.fmean(returns), stage)
            returns.clear()
            reported, pruned = stage, trial.should_prune()
        return not pruned

    run_dir = str(out / f"trial-{trial.number}")
    summary = script.train(changed(base, **suggest(trial), seed=FIRST_SEED + trial.number, run_dir=run_dir), watch)
    if pruned:
        raise optuna.TrialPruned
    return summary["eval_return_mean"]


def load_script(args: Args) -> Any:
    """The file that trained the run, which may be an edited copy."""
    try:
        config = json.loads((args.run / "config.json").read_bytes())
        stock = Path(__file__).resolve().parents[1] / f"{config['script']}.py"
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"Error: {args.run} is not a run folder: {error!r}")
    file = Path(args.script or config.get("versions", {}).get("file", stock)).resolve()
    spec = importlib.util.spec_from_file_location("tuned_script", file)
    if not (file.is_file() and spec and spec.loader):
        sys.exit(f"Error: there is no script {file}. Name the one that trained {args.run} with --script")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    print(f"Tuning {file}; --script names another")
    return script


def main(args: Args) -> optuna.Study:
    script = load_script(args)
    base = changed(script.load_args(args.run), eval_every=0, capture_video=False, render=False)
    args.out.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        storage=f"sqlite:///{args.out / 'study.db'}",
        study_name="search",
        load_if_exists=True,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    searched = script.plain_settings(base) | {"script": script.__file__, "seed": None}
    if study.trials and study.user_attrs.get("searched", searched) != searched:
        sys.exit(f"Error: {args.out} holds a search of another task, script or settings: choose another --out")
    study.set_user_attr("searched", searched)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    # A trial that diverges counts as failed, and the search goes on.
    study.optimize(lambda trial: objective(trial, script, base, args.out), args.trials, catch=script.RunError)
    flags = " ".join(f"{script.flag(name)} {value:.3g}" for name, value in study.best_params.items())
    print(f"Best of {len(study.trials)} trials, with a return of {study.best_value:.4g}: {flags}")
    return study


if __name__ == "__main__":
    main(tyro.cli(Args))
