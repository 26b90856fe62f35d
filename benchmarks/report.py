"""Turn runs into Markdown tables and pictures.

    python benchmarks/report.py runs --out report
    python benchmarks/report.py runs --metric charts/is_success --compare baseline my-idea
    python benchmarks/report.py runs --rules my_rules:base_stock
    python benchmarks/report.py benchmarks/results/scorecard.jsonl --out report

Runs are averaged together only if their settings differ in nothing that matters but the seed, and the same code
trained them.
"""

import html
import json
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import intervals
import matplotlib
import numpy as np
import scores
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from records import RETURN, X_LABELS, Groups, Record, group, is_finished, read_source
from rules import rule_record
from scipy import stats

Pairs = dict[tuple[str, str], list[tuple[Record, Record]]]  # (task, label) -> (its run, the baseline's) for each seed

STYLE: Any = {"font.size": 18, "lines.linewidth": 3, "lines.markersize": 12, "savefig.dpi": 125}  # for a projector


@dataclass
class Args:
    """Summarise runs over their seeds."""

    sources: tyro.conf.Positional[list[Path]]
    """run folders, folders that hold them at any depth, or files written by --record"""
    out: Path = Path("report")
    """writes OUT.md, OUT-steps.png and the like for each axis, OUT-compare.png and OUT-scorecard.png"""
    axes: tuple[Literal["steps", "seconds", "simulator_steps"], ...] = ("steps", "seconds")
    """what to draw the curves against"""
    record: Path | None = None
    """also save the runs in this one small file, a line each"""
    metric: str = RETURN
    """what to draw and to average over training: any name in metrics.jsonl"""
    compare: tuple[str, ...] = ()
    """a baseline experiment, then those to compare with it seed by seed; by default all the others"""
    rules: tuple[str, ...] = ()
    """each a module:function, called as function(observation, env), to score on the runs' evaluation episodes"""
    any_code: bool = False
    """average runs even if the script was edited between them"""


def half_interval(values: Any) -> Any:
    """Half the width of Student's 95% interval for the mean over axis 0, which needs two values."""
    return stats.t.ppf(0.975, len(values) - 1) * np.std(values, 0, ddof=1) / np.sqrt(len(values))


def decimals(size: float) -> int:
    """Enough for three significant digits."""
    return 0 if size >= 1000 else 1 if size >= 20 else max(2, 2 - math.floor(math.log10(size or 1)))


def estimate(values: list[float]) -> str:
    if not values or np.isnan(values).any():
        return ""
    mean, half = np.mean(values), half_interval(values) if len(values) > 1 else 0
    digits = decimals(max(abs(float(mean)), half))
    return f"{mean:,.{digits}f}" + (f" ± {half:,.{digits}f}" if len(values) > 1 else "")


def final_name(run: Record) -> str:
    """What the final columns show: the drawn metric if the final evaluation has it too, and else the return."""
    name = run.get("metric", RETURN).partition("/")[2]
    return name if f"eval_{name}_mean" in run else "return"


def final_score(run: Record) -> float:
    return run.get(f"eval_{final_name(run)}_mean", math.nan)


def training_mean(run: Record) -> float:
    """The mean height of the learning curve: higher means that the run learned sooner."""
    curve = run["curve"]
    if not curve["steps"]:
        return math.nan
    return np.interp(np.linspace(0, run["global_step"], 200), curve["steps"], curve["return"]).mean()


def final_heading(groups: Groups) -> str:
    names = {final_name(run) for runs in groups.values() for run in runs if is_finished(run)} or {"return"}
    if len(names) > 1:
        sys.exit(f"Error: only some of these runs have a final {(names - {'return'}).pop()}: report them apart")
    return f"Final {names.pop()}"


def markdown(headings: list[str], alignment: str, rows: list[list[str]]) -> str:
    """Names stay text, whatever marks they hold."""

    def line(cells: list[str]) -> str:
        texts = (html.escape(" ".join(cell.split()), quote=False) for cell in cells)
        return "| " + " | ".join(re.sub(r"([\\|`*\[\]])", r"\\\1", text) for text in texts) + " |\n"

    return line(headings) + alignment + "\n" + "".join(map(line, rows))


def table(groups: Groups, timed: bool = True) -> str:
    rows = []
    for (task, label), runs in groups.items():
        finals = [final_score(run) for run in runs if is_finished(run)]
        all_large = all(abs(x) >= 20 for x in finals)
        each = ", ".join(f"{x:.{0 if all_large else decimals(abs(x))}f}" for x in finals)
        training = estimate([training_mean(run) for run in runs])
        steps, seconds = (np.mean([run[key] for run in runs]) for key in ("global_step", "train_seconds"))
        rows.append([task, label, estimate(finals), each, training, str(len(runs)), f"{steps:,.0f}", f"{seconds:.1f}"])
    headings = ["Task", "Experiment", final_heading(groups), "Each seed", "Mean in training", "Seeds", "Steps"]
    if not timed:
        return markdown(headings, "|---|---|--:|---|--:|--:|--:|", [row[:-1] for row in rows])
    return markdown([*headings, "Seconds"], "|---|---|--:|---|--:|--:|--:|--:|", rows)


def pair_by_seed(groups: Groups, baseline: str, *others: str) -> Pairs:
    labels = sorted({label for (_, label), runs in groups.items() if is_finished(runs[0])})
    if unknown := {baseline, *others} - set(labels):
        sys.exit(f"Error: --compare names {min(unknown)!r}, but the finished experiments are {labels}")
    pairs = {}
    for (task, label), runs in groups.items():
        partners = {run["settings"]["seed"]: run for run in groups.get((task, baseline), [])}
        both = [(run, partners[run["settings"]["seed"]]) for run in runs if run["settings"]["seed"] in partners]
        if both and label != baseline and label in (others or labels):
            pairs[task, label] = both
    if not pairs:
        sys.exit(f"Error: no experiment shares a task and a seed with {baseline!r}")
    return pairs


def leads(pairs: list[tuple[Record, Record]], measure: Callable[[Record], float]) -> list[float]:
    return [measure(run) - measure(partner) for run, partner in pairs]


def paired_table(groups: Groups, baseline: str, *others: str) -> str:
    """Each experiment's lead over the baseline. An interval that includes 0 shows no difference."""
    rows = []
    for (task, label), pairs in pair_by_seed(groups, baseline, *others).items():
        final, training = leads(pairs, final_score), leads(pairs, training_mean)
        ahead = "" if np.isnan(training).any() else f"{sum(lead > 0 for lead in training)} of {len(pairs)}"
        rows.append([task, label, estimate(final), estimate(training), ahead])
    headings = ["Task", f"Lead over {baseline}", final_heading(groups), "Mean in training", "Seeds ahead in training"]
    return markdown(headings, "|---|---|--:|--:|--:|", rows)


def scaled_finals(groups: Groups) -> dict[tuple[str, str], dict[int, float]]:
    """Each finished seed's final score, scaled so that a task's worst run is 0 and its best is 1."""
    finished = {key: runs for key, runs in groups.items() if is_finished(runs[0])}
    scaled = {}
    for (task, label), runs in finished.items():
        pooled = [final_score(run) for key, others in finished.items() if key[0] == task for run in others]
        scores = {run["settings"]["seed"]: final_score(run) - min(pooled) for run in runs}
        scaled[task, label] = {seed: score / (np.ptp(pooled) or 1) for seed, score in scores.items()}
    return scaled


def overall_table(groups: Groups) -> str:
    """Only experiments with two finished seeds or more on every task take part."""
    finals, rows = scaled_finals(groups), []
    tasks, labels = (sorted({key[i] for key in finals}) for i in (0, 1))
    for label in labels:
        samples = [np.array(list(finals.get((task, label), {}).values())) for task in tasks]
        if len(tasks) > 1 and min(map(len, samples)) > 1:
            mean, half = intervals.interquartile_mean(samples)
            rows.append([label, f"{mean:.2f}", f"{max(0, mean - half):.2f} to {min(1, mean + half):.2f}"])
    headings = ["Experiment", f"Interquartile mean over {len(tasks)} tasks", "95% interval"]
    return markdown(headings, "|---|--:|--:|", rows) if rows else ""


def overall_leads_table(groups: Groups, baseline: str, *others: str) -> str:
    """Each experiment's lead in scaled scores, and its chance to beat the baseline, over the tasks that they share."""
    finals, pairs, rows = scaled_finals(groups), pair_by_seed(groups, baseline, *others), []
    for label in sorted({label for _, label in pairs}):
        sides = [(finals[task, label], finals[task, baseline]) for task, name in pairs if name == label]
        samples = [np.array([ours[seed] - theirs[seed] for seed in ours.keys() & theirs]) for ours, theirs in sides]
        lead = f"{np.mean([sample.mean() for sample in samples]):.2f}"
        if min(map(len, samples)) > 1:
            lead += f" ± {intervals.half_width(samples):.2f}"
        chance = np.mean([intervals.chance_to_beat([*ours.values()], [*theirs.values()]) for ours, theirs in sides])
        rows.append([label, str(len(sides)), lead, f"{chance:.0%}"])
    headings = [f"Lead over {baseline}, on all tasks", "Tasks", "Scaled final score", "Probability of improvement"]
    return markdown(headings, "|---|--:|--:|--:|", rows)


def scorecard_table(groups: Groups) -> str:
    """Each experiment's mean score and its worst run, on each half."""
    rows = []
    for label, found in scores.collect(groups).items():
        for half in "tuning", "checking":
            if tasks := {task: runs for task, runs in found.items() if scores.HALF_OF[task] == half}:
                worst, task = min((score, task) for task, runs in tasks.items() for score in runs.values())
                means, worst_run = scores.seed_means(tasks), f"{worst:.2f}, {scores.short(task)}"
                rows.append([label, half, str(len(tasks)), estimate(means), worst_run, str(len(means))])
    headings = ["Experiment", "Half", "Tasks", "Mean score", "Worst run", "Seeds"]
    return markdown(headings, "|---|---|--:|--:|---|--:|", rows) if rows else ""


def task_panels(tasks: list[str]) -> tuple[Figure, dict[str, Any]]:
    columns = 2 if len(tasks) == 4 else min(len(tasks), 3)
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(max(12.8, 7 * columns), max(7.2, 5.5 * rows)), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, i + 1) for i, task in enumerate(tasks)}
    for task, panel in panels.items():
        panel.set_title(task, parse_math=False)
    return figure, panels


def plain(label: str) -> str:
    """Matplotlib reads $ as maths, and hides a legend entry that starts with an underscore."""
    return " " + " ".join(label.split()).replace("$", r"\$")


def draw(groups: Groups, axis: str, metric: str = RETURN) -> Figure:
    """One panel per task: the mean over seeds, in a band from the worst to the best. Unfinished runs are dashed."""
    tasks, labels = (sorted({key[i] for key in groups}) for i in (0, 1))
    figure, panels = task_panels(tasks)
    for (task, label), runs in groups.items():
        panel, colour = panels[task], f"C{labels.index(label)}"
        panel.set(xlabel=X_LABELS[axis], ylabel="training return" if metric == RETURN else plain(metric))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        curves = [run["curve"] for run in runs if run["curve"][axis]]
        if curves and is_finished(runs[0]):
            x = np.linspace(max(curve[axis][0] for curve in curves), min(curve[axis][-1] for curve in curves), 100)
            y = np.array([np.interp(x, curve[axis], curve["return"]) for curve in curves])
            panel.plot(x, y.mean(0), color=colour, label=plain(label))
            panel.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
        elif runs[0]["global_step"] == 0:  # a rule
            if metric == RETURN or final_name(runs[0]) != "return":
                panel.axhline(np.mean(list(map(final_score, runs))), color=colour, linestyle=":", label=plain(label))
        else:  # each as far as it has come
            for i, curve in enumerate(curves):
                panel.plot(curve[axis], curve["return"], "--", color=colour, label=None if i else plain(label))
        if panel.lines:
            panel.legend(fontsize="small", title="mean, in a band from\nthe worst seed to the best", title_fontsize=13)
    return figure


def draw_leads(pairs: Pairs, baseline: str) -> Figure:
    """One panel per task: every seed's lead in the mean over training, and their mean with its 95% interval."""
    tasks, labels = (sorted({key[i] for key in pairs}) for i in (0, 1))
    figure, panels = task_panels(tasks)
    for (task, label), both in pairs.items():
        values, row = leads(both, training_mean), labels.index(label)
        half = half_interval(values) if len(values) > 1 else None
        panels[task].plot(values, [row + 0.2] * len(values), ".", color="C0", alpha=0.3)
        panels[task].errorbar(np.mean(values), row, xerr=half, fmt="o", color="C0", capsize=3)
    for panel in panels.values():
        panel.axvline(0, color="grey", linewidth=1)
        panel.set_yticks(range(len(labels)), map(plain, labels))
        panel.set(xlabel=f"lead over{plain(baseline)}, mean in training", ylim=(len(labels) - 0.4, -0.6))
    return figure


def rule_records(rule: str, runs: list[Record]) -> list[Record]:
    """One for each set of evaluation episodes."""
    found = {}
    for run in filter(is_finished, runs):
        try:
            record = rule_record(rule, run)
        except ValueError as error:
            sys.exit(f"Error: cannot score {rule} on {run['settings']['env_id']}: {error}")
        found[json.dumps(record["settings"], sort_keys=True)] = record
    return list(found.values())


def main(args: Args) -> None:
    records = []
    for source in args.sources:
        try:
            found = read_source(source.expanduser(), args.metric)
            for record in found:  # fails here, where the source can be named, if one is not a run's
                group([record])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            sys.exit(f"Error: cannot read runs from {source}: {error!r}")
        records += found
    if not records:
        sys.exit("Error: no runs there")
    if args.metric != RETURN and not any(record["curve"]["steps"] for record in records):
        sys.exit(f"Error: no run logged {args.metric}. Give a name from metrics.jsonl in full, such as losses/entropy")
    records += [record for rule in args.rules for record in rule_records(rule, records)]
    for record in records:
        scores.add_score(record)
        record.pop("file", None)
        if args.any_code:
            record["settings"].pop("code", None)
    groups = group(records)
    tables = [table(groups)]
    if args.compare:
        tables += [paired_table(groups, *args.compare), overall_leads_table(groups, *args.compare)]
    tables.append(scorecard_table(groups) or overall_table(groups))
    text, out = "\n".join(filter(None, tables)), args.out.expanduser()
    out.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{out}.md").write_text(text, encoding="utf-8")
    with matplotlib.rc_context(STYLE):
        for axis in args.axes:
            draw(groups, axis, args.metric).savefig(f"{out}-{axis}.png")
        if args.compare:
            draw_leads(pair_by_seed(groups, *args.compare), args.compare[0]).savefig(f"{out}-compare.png")
        if scores.collect(groups):
            scores.draw(scores.collect(groups)).savefig(f"{out}-scorecard.png", dpi=80)
    if args.record:
        args.record.parent.mkdir(parents=True, exist_ok=True)
        args.record.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records), "utf-8")
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), end="")


if __name__ == "__main__":
    main(tyro.cli(Args))
