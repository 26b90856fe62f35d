"""Train grpo_language.py on each task, and record the score before and after. Linux only.

python benchmarks/language_learning.py --experiments sort calculator --seeds 21
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from language_tasks import write_files

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results/language/learning.json"


SUMS = "--max-new-tokens 26 --group-size 4 --iterations 20"
EXPERIMENTS = {
    "steps": f"--task steps.jsonl {SUMS}",
    "bare": f"--task bare.jsonl {SUMS}",
    "larger, plain GRPO": "--task larger --no-demonstrations --max-new-tokens 10",
    "sort": "--task sort",
    "tickets": "--task tickets.jsonl --test-file tickets_test.jsonl --system-prompt 'Name the team and the order.'",
    "calculator": "--env-id calculator",
}
CONTROL = ", demonstrations alone"  # these run language_control.py
EXPERIMENTS |= {name + CONTROL: EXPERIMENTS[name] for name in ("steps", "calculator")}


@dataclass
class Args:
    """Run each experiment on each seed, add that to the results, and print their table."""

    experiments: tuple[str, ...] = tuple(EXPERIMENTS)
    """names from EXPERIMENTS; with none, only the table is printed"""
    seeds: tuple[int, ...] = (21, 22, 23)
    """a run for each"""
    threads: int = 1
    """for torch"""
    results: Path = RESULTS
    """a run replaces an earlier one of its experiment and seed"""


def measured(command: list[str], folder: str, threads: int) -> tuple[str, dict[str, float]]:
    """A command's output and what it cost, from the start of Python to its end."""
    variables = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    started = time.monotonic()
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{shlex.join(command)} failed:\n{output}")
    cost = {"seconds": time.monotonic() - started, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return output, {name: round(value, 2) for name, value in (cost | {"gb": usage.ru_maxrss * 1024 / 1e9}).items()}


def run(experiment: str, seed: int, threads: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        flags = [*shlex.split(EXPERIMENTS[experiment]), f"--seed={seed}", "--run-dir=run"]
        script = HERE / "language_control.py" if experiment.endswith(CONTROL) else HERE.parent / "grpo_language.py"
        output, cost = measured([sys.executable, str(script), *flags], folder, threads)
        summary = json.loads(Path(folder, "run/summary.json").read_text())
        rows = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    print(output)
    record = {"experiment": experiment, "flags": EXPERIMENTS[experiment], "seed": seed, "threads": threads}
    record["before"] = round(float(re.findall(r"Exactly right: (.*)%", output)[0]) / 100, 3)
    record["episodes"] = int(re.findall(r"over (\d+) episodes", output)[0])
    record["conversations"] = [line.strip() for line in output.splitlines() if re.match(r"  ['\"].*['\"]$", line)]
    for key in "exact", "demonstrated_groups":
        record[key] = [round(row[f"charts/{key}"], 2) for row in rows]
    return record | summary | cost


def read(path: Path) -> list[dict[str, Any]]:
    return json.loads(path.read_text()) if path.exists() else []


def write(path: Path, records: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[\n" + ",\n".join(json.dumps(record) for record in records) + "\n]\n", "utf-8")


def table_row(experiment: str, records: list[dict[str, Any]]) -> str:
    """The worst case of each cost, and of the score before training."""
    runs = sorted((each for each in records if each["experiment"] == experiment), key=lambda each: each["seed"])
    cells = [f"`{experiment}`", str(runs[0]["episodes"]), f"{max(each['before'] for each in runs):.0%}"]
    cells.append(", ".join(str(each["seed"]) for each in runs))
    cells.append(", ".join(f"{each['eval_exact_mean']:.1%}" for each in runs))
    cells.append(f"{max(each['cpu_seconds'] for each in runs) / 60:.1f}")
    return f"| {' | '.join(cells)} | {max(each['gb'] for each in runs):.1f} |"


def main(args: Args) -> None:
    for experiment in args.experiments:
        for seed in args.seeds:
            record = run(experiment, seed, args.threads)
            kept = [each for each in read(args.results) if (each["experiment"], each["seed"]) != (experiment, seed)]
            write(args.results, [*kept, record])
    records = read(args.results)
    for experiment in dict.fromkeys(record["experiment"] for record in records):
        print(table_row(experiment, records))


if __name__ == "__main__":
    main(tyro.cli(Args))
