"""The ablation's table."""

import json
from pathlib import Path

import published
import scores
from helpers import ppo

TASKS = list(scores.HALF_OF)[:2]


def record(name, task, seed, score):
    settings = ppo.plain_settings(ppo.Args(env_id=task, exp_name=name, seed=seed, total_timesteps=1))
    run = {"settings": settings, "global_step": 1, "eval_return_mean": score}
    return run | ({"score": score} if task in TASKS else {})


def test_the_ablation_pairs_seeds_and_names_only_a_gain_beyond_its_interval():
    """Student's 95% factor for two seeds is 12.706, so losses of 0.20 and 0.22 give 0.21 ± 0.127."""
    files = {
        "scorecard": [record("ppo", task, seed, 0.9) for task in TASKS for seed in (1, 2, 3)],
        "early": [record("ppo-200k", "Hopper-v5", seed, 1000 * seed) for seed in (1, 2, 3)],
        "ablation": [record("no-x", task, seed, score) for task in TASKS for seed, score in ((2, 0.7), (3, 0.68))],
    }
    files["ablation"] += [record(name, "Hopper-v5", seed, 2000) for name in ("no-x", "no-y") for seed in (2, 3)]
    files["ablation"].append(record("no-y", TASKS[0], 1, 0))  # a seed that lacks a task does not count
    for name, runs in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
    assert published.ablation(Path()).splitlines()[2:] == [
        "| no-x | 0.210 ± 0.127 | 500 ± 6,353 | scorecard |",
        "| no-y |  | 500 ± 6,353 | none |",
    ]
