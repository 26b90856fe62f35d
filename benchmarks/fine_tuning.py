"""Measure how a trained agent goes on learning: on a changed task against a new run, and on its own against its start.

    python benchmarks/fine_tuning.py --script ppo_continuous.py --seeds 601 602 603

Every run has the script's defaults. Finished runs under --out are read, and not repeated.
"""

import json
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from report import markdown
from rules import load_script

TASK = "benchmarks.scorecard.changes:{}-v0"
# What changes, the task before and after, and the steps that train the first agent.
CHANGES = {
    "an input that was constant": ("OneGoal", "Salary", 50_000),
    "an obstacle": ("Salary", "Pillar", 50_000),
    "other physics": ("Drone", "WeakDrone", 100_000),
    "other costs": ("Shop", "DearShop", 100_000),
    "rewards in other units": ("Heater", "HeaterInCents", 50_000),
}
UNCHANGED = {"Pendulum-v1": 100_000, "InvertedDoublePendulum-v5": 100_000, "Hopper-v5": 200_000}


@dataclass
class Args:
    """Fine-tune and extend agents, and print their returns."""

    script: Path = Path("ppo_continuous.py")
    """one of the four main scripts, or an edited copy"""
    seeds: tuple[int, ...] = (601, 602, 603)
    """a row's runs are repeated on each"""
    steps: int = 30_000
    """the length of a run on a changed task"""
    lengths: tuple[int, ...] = (10_000, 30_000, 100_000)
    """those of the fine-tunes and extensions on an unchanged task; with none, that table is left out"""
    out: Path = Path("runs/fine-tuning")
    """holds the run folders"""


class Runs:
    """Trains a row's runs, one for each seed, and gives their final returns as a table's cell."""

    def __init__(self, args: Args) -> None:
        self.script = load_script(str(args.script), args.script.stem)
        self.out, self.seeds = args.out / args.script.stem, args.seeds

    def train(self, name: str, steps: int, init_from: str = "", extend: str = "", **settings: Any) -> str:
        returns = []
        for seed in self.seeds:
            folder, unfinished = self.out / name / f"seed-{seed}", self.out / name / f"unfinished-{seed}"
            if not folder.exists():
                shutil.rmtree(unfinished, ignore_errors=True)
                if init_from:
                    settings["init_from"] = str(self.out / init_from / folder.name)
                if extend:
                    settings["resume"] = str(shutil.copytree(self.out / extend / folder.name, unfinished))
                with redirect_stdout(sys.stderr):
                    self.script.train(
                        self.script.Args(total_timesteps=steps, seed=seed, run_dir=unfinished, **settings)
                    )
                unfinished.rename(folder)
            returns.append(json.loads((folder / "summary.json").read_bytes())["eval_return_mean"])
        return ", ".join(f"{x:.{0 if abs(x) >= 100 else 1}f}" for x in returns)


def main(args: Args) -> None:
    runs, rows = Runs(args), []
    for change, (before, after, steps) in CHANGES.items():
        runs.train(f"{before}/first", steps, env_id=TASK.format(before))
        new = runs.train(f"{after}/new-{args.steps}", args.steps, env_id=TASK.format(after))
        tuned = runs.train(f"{after}/tuned-{args.steps}", args.steps, f"{before}/first", env_id=TASK.format(after))
        rows.append([change, f"{before} to {after}", new, tuned])
    print(markdown(["Change", "Task", "A new run", "A fine-tune"], "|---|---|---|---|", rows))

    rows = []
    for task, steps in UNCHANGED.items() if args.lengths else ():
        start = runs.train(f"{task}/first", steps, env_id=task)
        for more in args.lengths:
            tuned = runs.train(f"{task}/tuned-{more}", more, init_from=f"{task}/first")
            longer = runs.train(f"{task}/longer-{more}", steps + more, extend=f"{task}/first")
            rows.append([task, start, f"{more:,}", tuned, longer])
    if rows:
        print(markdown(["Task", "At the start", "Steps", "A fine-tune", "An extension"], "|---|---|--:|---|---|", rows))


if __name__ == "__main__":
    main(tyro.cli(Args))
