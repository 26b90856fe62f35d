"""Scores on the scorecard: 0 for the better of random play and a constant action, and 1 for the task's controller."""

import importlib
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from records import Groups, Record, is_finished
from rules import rule_record

Scores = dict[str, dict[str, dict[int, float]]]  # experiment -> task -> seed -> score

PACKAGE = "benchmarks.scorecard"  # as the tasks' ids name it
HALF_OF: dict[str, str] = importlib.import_module(PACKAGE).HALF_OF


def add_score(run: Record) -> None:
    """From the three rules' returns on the run's own evaluation episodes."""
    if run["settings"]["env_id"] in HALF_OF and is_finished(run) and "score" not in run:
        rules = "controller", "constant", "random"
        best, *poor = (rule_record(f"{PACKAGE}:{rule}", run)["eval_return_mean"] for rule in rules)
        run["score"] = (run["eval_return_mean"] - max(poor)) / (best - max(poor)) if best > max(poor) else np.nan


def collect(groups: Groups) -> Scores:
    found: Scores = defaultdict(dict)
    for task in HALF_OF:
        for (its_task, label), runs in groups.items():
            if its_task == task and "score" in runs[0]:
                found[label][task] = {run["settings"]["seed"]: run["score"] for run in runs}
    return dict(sorted(found.items()))


def short(task: str) -> str:
    return task.partition(":")[2].removesuffix("-v0")


def seed_means(tasks: dict[str, dict[int, float]]) -> list[float]:
    """Each seed's mean over the tasks, with every run clipped to 0 and 1. A seed that lacks a task is left out."""
    seeds = sorted(set.intersection(*map(set, tasks.values())))
    return [float(np.mean([np.clip(runs[seed], 0, 1) for runs in tasks.values()])) for seed in seeds]


def draw(scores: Scores) -> Figure:
    """A row for each task and a column for each experiment. A cell's colour is the mean of its clipped scores."""
    tasks = [task for task in HALF_OF if any(task in found for found in scores.values())]
    figure = Figure(figsize=(3 + 2.4 * len(scores), 1.5 + 0.4 * len(tasks)), layout="constrained")
    panel, means = figure.add_subplot(), np.full((len(tasks), len(scores)), np.nan)
    for column, found in enumerate(scores.values()):
        for task, runs in found.items():
            row, values = tasks.index(task), np.clip(list(runs.values()), 0, 1)
            means[row, column] = mean = values.mean()
            text = f"{mean:.2f}" + (f"  ({values.min():.2f})" if len(values) > 1 else "")
            panel.text(column, row, text, ha="center", va="center", size=14, color="white" if mean < 0.55 else "black")
    panel.imshow(means, cmap="viridis", vmin=0, vmax=1, aspect="auto")
    panel.axhline(sum(HALF_OF[task] == "tuning" for task in tasks) - 0.5, color="white", linewidth=5)
    panel.set_yticks(range(len(tasks)), map(short, tasks), size=14)
    panel.set_xticks(range(len(scores)), [label.replace(" ", "\n") for label in scores], size=14, parse_math=False)
    panel.xaxis.tick_top()
    panel.set_xlabel("mean score (worst seed)\nThe tuning half is above the line", size=14)
    return figure
