"""Search for better settings with Optuna, ending poor trials early. Needs: pip install optuna

    python benchmarks/search.py runs/first --trials 20 --out runs/search

Each trial repeats the given run with other values of the settings in `suggest`. Run it again to add trials.
The best trial is partly the luckiest, so it then meets the run's own settings on fresh seeds.
"""

import importlib.util
import json
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import intervals
import numpy as np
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
    confirm_seeds: int = 3
    """fresh seeds on which the best trial is compared with the run's own settings; at least 2"""


def suggest(trial: optuna.Trial) -> dict[str, Any]:
    """The search space. Any field of the script's Args may be added."""
    return {
        "learning_rate": trial.suggest_float("learning_rate", 3e-4, 1e-2, log=True),
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.99, 0.995]),
        "update_epochs": trial.suggest_int("update_epochs", 1, 10),
    }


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
    summary = script.train(replace(base, **suggest(trial), seed=FIRST_SEED + trial.number, run_dir=run_dir), watch)
    if pruned:
        raise optuna.TrialPruned
    return summary["eval_return_mean"]


def fresh_returns(script: Any, settings: Any, folder: Path, count: int) -> np.ndarray:
    """On seeds that no trial had. What an earlier call has finished is read, and what it has begun is resumed."""
    returns = []
    for seed in range(FIRST_SEED - count, FIRST_SEED):
        run = folder / f"seed-{seed}"
        if not (run / "summary.json").exists():
            resume = str(run) if (run / "checkpoint.pt").exists() else None
            script.train(replace(settings, seed=seed, run_dir=str(run), resume=resume))
        returns.append(json.loads((run / "summary.json").read_bytes())["eval_return_mean"])
    return np.array(returns)


def confirm(study: optuna.Study, script: Any, base: Any, args: Args) -> None:
    best = study.best_trial
    own = fresh_returns(script, base, args.out / "confirm-own", args.confirm_seeds)
    tuned = replace(base, **best.params)
    found = fresh_returns(script, tuned, args.out / f"confirm-trial-{best.number}", args.confirm_seeds)
    lead, half = (found - own).mean(), intervals.half_width([found - own])
    print(f"Trial {best.number} was the best of {len(study.trials)}, with a return of {best.value:.4g}.")
    print(f"On {len(own)} fresh seeds it has {found.mean():.4g}, and the run's own settings {own.mean():.4g}.")
    flags = " ".join(f"{script.flag(name)} {value:.3g}" for name, value in best.params.items())
    if lead <= 0:
        print("No trial has beaten the run's own settings")
    else:
        print(f"{'Best' if lead > half else 'Ahead, but within the noise'}, by {lead:.3g} ± {half:.3g}: {flags}")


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
    if args.confirm_seeds < 2:
        sys.exit("Error: --confirm-seeds must be at least 2")
    script = load_script(args)
    base = replace(script.load_args(args.run), eval_every=0, capture_video=False, render=False)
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
    confirm(study, script, base, args)
    return study


if __name__ == "__main__":
    main(tyro.cli(Args))
