"""Turn runs into a Markdown table and learning curves.

    python benchmarks/report.py runs --out report
    python benchmarks/report.py benchmarks/results/full.jsonl --out report

Runs are averaged together only if their settings differ in nothing that matters but the seed.
"""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

Record = dict[str, Any]  # one run: its settings, its summary and a short curve
Groups = dict[tuple[str, str], list[Record]]  # (task, label) -> one record per seed

CURVE_POINTS = 40
NOT_SETTINGS = {"run_dir", "resume", "evaluate", "capture_video", "render", "track", "versions"}
NOT_SETTINGS |= {"wandb_project_name", "wandb_entity"}
IMPLIED_SETTINGS = {"init_gain": 2**0.5}  # for run folders that were written without them
X_LABELS = {"steps": "env steps", "seconds": "training seconds", "simulator_steps": "simulator steps"}


@dataclass
class Args:
    """Summarise finished runs over their seeds."""

    sources: tyro.conf.Positional[list[Path]]
    """run folders, folders that hold them at any depth, or files written by --record"""
    out: Path = Path("report")
    """writes OUT.md, and OUT-steps.png and the like for each axis"""
    axes: tuple[Literal["steps", "seconds", "simulator_steps"], ...] = ("steps", "seconds")
    """what to draw the curves against"""
    record: Path | None = None
    """also save the runs in this one small file, a line each"""


def read_run(folder: Path) -> Record:
    """The curve is the mean training return in each of CURVE_POINTS equal spans of steps."""
    config, summary = (json.loads((folder / name).read_text()) for name in ("config.json", "summary.json"))
    spans = defaultdict(list)
    for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        if "charts/episodic_return" in row:
            step = row["global_step"]
            point = step, step / row["charts/SPS"], row.get("charts/simulator_steps", step)
            spans[(step - 1) * CURVE_POINTS // summary["global_step"]].append((*point, row["charts/episodic_return"]))
    points = [[float(f"{x:.5g}") for x in np.mean(span, 0)] for span in spans.values()]
    curve = {name: [point[i] for point in points] for i, name in enumerate([*X_LABELS, "return"])}
    return {"settings": {k: v for k, v in config.items() if k not in NOT_SETTINGS}, **summary, "curve": curve}


def read_source(source: Path) -> list[Record]:
    if source.is_file():
        return [json.loads(line) for line in source.read_text().splitlines() if line.strip()]
    if not source.is_dir():
        raise ValueError("no such file or folder")
    records = []
    for folder in sorted(path.parent for path in source.rglob("metrics.jsonl")):
        if (folder / "summary.json").exists():
            records.append(read_run(folder))
        else:
            print(f"Left out, because it has not finished: {folder}", file=sys.stderr)
    return records


def group(records: list[Record]) -> Groups:
    """Label by experiment name, plus any setting in which runs of that name and task differ."""
    namesakes = defaultdict(list)
    for record in records:
        settings = IMPLIED_SETTINGS | record["settings"]
        namesakes[settings["env_id"], settings["exp_name"]].append(record | {"settings": settings})
    groups: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
    for (task, name), runs in namesakes.items():
        keys = sorted({key for run in runs for key in run["settings"]} - {"seed"})
        varied = [key for key in keys if len({str(run["settings"].get(key)) for run in runs}) > 1]
        for run in runs:
            label = " ".join([name, *(f"{key}={run['settings'].get(key)}" for key in varied)])
            groups[task, label][run["settings"]["seed"]] = run  # a repeat of a seed is no new evidence
    return {key: [runs[seed] for seed in sorted(runs)] for key, runs in sorted(groups.items())}


def half_interval(values: Any) -> Any:
    """Half the width of Student's 95% interval for the mean over axis 0, which needs two values."""
    return stats.t.ppf(0.975, len(values) - 1) * np.std(values, 0, ddof=1) / np.sqrt(len(values))


def estimate(values: list[float]) -> str:
    digits = 0 if abs(np.mean(values)) >= 1000 else 1 if abs(np.mean(values)) >= 20 else 2
    return f"{np.mean(values):,.{digits}f}" + (f" ± {half_interval(values):,.{digits}f}" if len(values) > 1 else "")


def training_mean(run: Record) -> float:
    """The mean height of the learning curve: higher means that the run learned sooner."""
    curve = run["curve"]
    return np.interp(np.linspace(0, run["global_step"], 200), curve["steps"], curve["return"]).mean()


def table(groups: Groups) -> str:
    lines = ["| Task | Experiment | Final return | Each seed | Mean in training | Seeds | Steps | Seconds |"]
    lines.append("|---|---|--:|---|--:|--:|--:|--:|")
    for (task, label), runs in groups.items():
        returns = [run["eval_return_mean"] for run in runs]
        training = estimate([training_mean(run) for run in runs]) if all(r["curve"]["steps"] for r in runs) else ""
        steps, seconds = (np.mean([run[key] for run in runs]) for key in ("global_step", "train_seconds"))
        each = ", ".join(f"{x:.0f}" if abs(x) >= 20 else f"{x:.2f}" for x in returns)
        cells = task, label, estimate(returns), each, training, str(len(runs)), f"{steps:,.0f}", f"{seconds:.1f}"
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def draw(groups: Groups, axis: str) -> Figure:
    """One panel per task: the mean over seeds, in a band from the worst seed to the best."""
    tasks, labels = (sorted({key[i] for key in groups}) for i in (0, 1))
    columns = 2 if len(tasks) == 4 else min(len(tasks), 3)
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.1 * rows), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, i + 1) for i, task in enumerate(tasks)}
    for (task, label), runs in groups.items():
        panel, colour = panels[task], f"C{labels.index(label)}"
        panel.set_title(task, parse_math=False)
        panel.set(xlabel=X_LABELS[axis], ylabel="training return")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        if curves := [run["curve"] for run in runs if run["curve"][axis]]:
            x = np.linspace(max(curve[axis][0] for curve in curves), min(curve[axis][-1] for curve in curves), 100)
            y = np.array([np.interp(x, curve[axis], curve["return"]) for curve in curves])
            panel.plot(x, y.mean(0), color=colour, label=label.replace("$", r"\$"))
            panel.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
            panel.legend(fontsize=8, loc="lower right")
    return figure


def main(args: Args) -> None:
    records = []
    for source in args.sources:
        try:
            group(found := read_source(source))
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"Error: cannot read runs from {source}: {error!r}")
        records += found
    if not records:
        sys.exit("Error: no finished runs there")
    groups = group(records)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{args.out}.md").write_text(table(groups), encoding="utf-8")
    for axis in args.axes:
        draw(groups, axis).savefig(f"{args.out}-{axis}.png", dpi=90)
    if args.record:
        args.record.parent.mkdir(parents=True, exist_ok=True)
        args.record.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    print(table(groups), end="")


if __name__ == "__main__":
    main(tyro.cli(Args))
