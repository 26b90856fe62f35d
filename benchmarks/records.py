"""Read run folders into small records, and sort the records into experiments."""

import importlib
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

Record = dict[str, Any]  # one run: its settings, its summary if it has finished, and a short curve
Groups = dict[tuple[str, str], list[Record]]  # (task, label) -> one record per seed

RETURN = "charts/episodic_return"
CURVE_POINTS = 40
X_LABELS = {"steps": "env steps", "seconds": "training seconds", "simulator_steps": "simulator steps"}
SCRIPTS = "grpo_cartpole", "ppo_continuous", "trpo", "hybrid_grpo"
# These do not change what a run learns.
NOT_SETTINGS = {"run_dir", "resume", "evaluate", "capture_video", "render", "track", "versions"}
NOT_SETTINGS |= {"wandb_project_name", "wandb_entity", "eval_every", "log_info", "max_memory_gb", "check_env"}


def read_json(path: Path, lines: bool = False) -> Any:
    """A file's JSON, or its list of rows. A last row that is still being written is left out."""
    try:
        text = path.read_text("utf-8-sig")
        if not lines:
            return json.loads(text)
        *whole, last = text.split("\n")
        return [json.loads(line) for line in whole + [last] * last.endswith("}") if line.strip()]
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def read_run(folder: Path, metric: str = RETURN) -> Record:
    """The curve holds, under "return", the metric's mean in each of CURVE_POINTS equal spans of steps."""
    config, rows = read_json(folder / "config.json"), read_json(folder / "metrics.jsonl", lines=True)
    if (folder / "summary.json").exists():
        summary = read_json(folder / "summary.json")
    else:
        step = rows[-1]["global_step"]
        summary = {"global_step": step, "train_seconds": step / rows[-1]["charts/SPS"]}
    spans = defaultdict(list)
    for row in rows:
        if metric in row:
            step = row["global_step"]
            point = step, step / row["charts/SPS"], row.get("charts/simulator_steps", step), row[metric]
            spans[(step - 1) * CURVE_POINTS // summary["global_step"]].append(point)
    points = [[float(f"{x:.5g}") for x in np.mean(span, 0)] for span in spans.values()]
    curve = {name: [point[i] for point in points] for i, name in enumerate([*X_LABELS, "return"])}
    settings = {name: value for name, value in config.items() if name not in NOT_SETTINGS - {"check_env"}}
    if "checksum" in (versions := config.get("versions", {})):
        settings["code"] = f"{Path(versions['file']).name}@{versions['checksum'][:4]}"
    record = {"settings": settings, **summary, "curve": curve} | ({} if metric == RETURN else {"metric": metric})
    if "file" in versions:
        record["file"] = versions["file"]  # whose `make_env` a rule is scored on
    group([record])  # fails here, where the folder can be named, if the settings are not a run's
    return record


def read_source(source: Path, metric: str = RETURN) -> list[Record]:
    """A file of records, or every run under a folder. A run that cannot be read is named and left out."""
    if source.is_file():
        records = read_json(source, lines=True)
        if any(record.get("metric", RETURN) != metric for record in records):
            raise ValueError(f"it does not record {metric}")
        return records
    if not source.is_dir():
        raise ValueError("no such file or folder")
    records = []
    for folder in sorted(path.parent for path in source.rglob("metrics.jsonl")):
        try:
            records.append(read_run(folder, metric))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            print(f"Left out {folder}: {error!r}", file=sys.stderr)
    return records


def is_finished(run: Record) -> bool:
    return "eval_return_mean" in run


def ended_early(run: Record) -> bool:
    """As a callback can end it. A peer's run has no set length."""
    return run["global_step"] < run.get("planned_steps", 0)


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that matter. A script fills in what an earlier release of it did not save."""
    # An unnumbered folder of ppo_pixels.py, which lacks check_env, is left as it is: converting it would open its env.
    if settings.get("script") in SCRIPTS or (settings.get("script") == "ppo_pixels" and "check_env" in settings):
        script = importlib.import_module(settings["script"])
        saved = script.upgraded({"script": script.SCRIPT, "settings": dict(settings)})["settings"]
        settings = script.plain_settings(script.Args()) | saved
    kept = {name: value for name, value in settings.items() if name not in NOT_SETTINGS}
    if kept.get("init_from"):  # seeds that each continue their own seed of one experiment are one experiment too
        kept["init_from"] = re.sub(r"seed-\d+", "seed-N", kept["init_from"])
    return kept


def group(records: list[Record]) -> Groups:
    """Label by experiment name, plus any setting in which runs of that name and task differ."""
    namesakes: Groups = defaultdict(list)
    for record in records:
        task, name = record["settings"]["env_id"], record["settings"]["exp_name"]
        planned = record["settings"].get("total_timesteps") or 0
        namesakes[task, name].append(record | {"settings": comparable(record["settings"]), "planned_steps": planned})
    groups: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
    for (task, name), runs in namesakes.items():
        keys = sorted({key for run in runs for key in run["settings"]} - {"seed"})
        varied = [key for key in keys if any(run["settings"].get(key) != runs[0]["settings"].get(key) for run in runs)]
        for run in runs:
            label = " ".join([name, *(f"{key}={run['settings'].get(key)}" for key in varied)])
            label += " (unfinished)" if not is_finished(run) else " (ended early)" if ended_early(run) else ""
            seed = run["settings"]["seed"]
            if groups[task, label].get(seed, run) != run:  # a repeat of a seed is no new evidence
                print(f"{task}: two runs of {label} have the seed {seed}, and only the last counts", file=sys.stderr)
            groups[task, label][seed] = run
    return {key: [runs[seed] for seed in sorted(runs)] for key, runs in sorted(groups.items())}
