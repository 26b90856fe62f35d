"""Set the recorded results beside published ones: a picture, and tables for docs/results.md.

python benchmarks/published.py --out docs/published.png
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from records import Record, group, read_source
from report import estimate, final_score, half_interval, markdown
from scores import collect, seed_means

Scores = dict[str, dict[str, list[float]]]  # who -> task -> each seed's score, or the one published figure

RESULTS = Path(__file__).parent / "results"
HOPPER = "Hopper-v5"
NAMES = {"ppo": "PPO", "trpo": "TRPO"}
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"PPO": "#0072B2", "TRPO": "#D55E00", "Tianshou's PPO": "#009E73", "RL Zoo's PPO": "#CC79A7"}
COLOURS |= {"RL Zoo's TRPO": "#F0E442", "CleanRL's PPO": "#999999", "CleanRL's PPO, 8M steps": "#999999"}
# docs/results.md gives each source, and says how it scores.
PUBLISHED: dict[str, dict[str, dict[str, float]]] = {
    "full": {
        "CleanRL's PPO": {"HalfCheetah": 1443, "Hopper": 2383, "Humanoid": 716, "Walker2d": 2288},
        "Tianshou's PPO": {"Ant": 3258, "HalfCheetah": 5784, "Hopper": 2609, "Humanoid": 787, "Walker2d": 3589},
        "RL Zoo's PPO": {"Ant": 1327, "HalfCheetah": 5819, "Hopper": 2410, "Walker2d": 3479},
        "RL Zoo's TRPO": {"Ant": 4982, "HalfCheetah": 1785, "Hopper": 3618, "Walker2d": 4933},
    },
    "control": {
        "CleanRL's PPO, 8M steps": {
            "ball_in_cup-catch": 935,
            "cartpole-swingup": 590,
            "cheetah-run": 472,
            "finger-spin": 630,
            "pendulum-swingup": 472,
            "reacher-hard": 638,
            "walker-walk": 306,
        },
    },
}


@dataclass
class Args:
    """Print the tables, and draw the picture."""

    results: Path = RESULTS
    """holds any of full.jsonl, control.jsonl and ablation.jsonl, at any depth, as report.py's --record writes them"""
    out: Path = Path("published.png")
    """the picture"""


def last_tenth(run: Record) -> float:
    """The mean training return over the last tenth of the run."""
    steps, returns = np.array(run["curve"]["steps"]), np.array(run["curve"]["return"])
    return returns[steps > 0.9 * run["global_step"]].mean()


def recorded(results: Path) -> dict[str, Path]:
    """The file of each set that has both published figures and a record."""
    return {name: path for name in PUBLISHED for path in results.rglob(f"{name}.jsonl")}


def scores(results: Path, name: str) -> Scores:
    """Ours, then the published ones. On DeepMind Control those are returns in training, and so ours are too."""
    found: Scores = {}
    score = last_tenth if name == "control" else final_score
    for (env_id, label), runs in group(read_source(recorded(results)[name])).items():
        task = env_id.rpartition("/")[2].rpartition("-v")[0]
        found.setdefault(NAMES[label], {})[task] = list(map(score, runs))
    for who, row in PUBLISHED[name].items():
        found[who] = {task: [row[task]] for task in found["PPO"] if task in row}
    return found


def tables(results: Path) -> list[str]:
    texts = []
    for name in recorded(results):
        found = scores(results, name)
        rows = [
            [task, *(f"{np.mean(row[task]):,.0f}" if task in row else "" for row in found.values())]
            for task in found["PPO"]
        ]
        texts.append(markdown(["Task", *found], "|---|" + "--:|" * len(found), rows))
    return texts


def ablation(results: Path) -> str:
    """What PPO loses without each addition, paired by seed: on the scorecard's mean, and in Hopper's return."""
    paths = (path for name in ("ablation", "scorecard", "early") for path in results.rglob(f"{name}.jsonl"))
    without, scorecard, early = (group(read_source(path)) for path in paths)
    cards, whole_card = collect(without), collect(scorecard)["ppo"]
    whole_hopper = {run["settings"]["seed"]: final_score(run) for run in early[HOPPER, "ppo-200k"]}
    rows = []
    for label in sorted({label for _, label in without}):
        card, hopper = cards.get(label, {}), without.get((HOPPER, label), [])
        seeds = set.intersection(*(set(card.get(task, ())) for task in whole_card))
        paired = {task: {seed: runs[seed] for seed in seeds} for task, runs in whole_card.items()}
        on_card = np.subtract(seed_means(paired), seed_means(card)).tolist() if seeds else []
        on_hopper = [whole_hopper[run["settings"]["seed"]] - final_score(run) for run in hopper]
        losses = {"scorecard": on_card, "Hopper": on_hopper}
        shown = [name for name, loss in losses.items() if len(loss) > 1 and np.mean(loss) > half_interval(loss)]
        rows.append([label, estimate(on_card), estimate(on_hopper), ", ".join(shown) or "none"])
    headings = ["Experiment", "Loss on the scorecard", "Loss on Hopper", "The addition's gain is shown on"]
    return markdown(headings, "|---|--:|--:|---|", rows)


def draw(results: Path) -> Figure:
    """A group of bars for each task. Ours are solid, with a dot for each seed, and published ones hatched."""
    names = list(recorded(results))
    figure = Figure(figsize=(7 * len(names), 4), layout="constrained")
    titles = {"full": "MuJoCo: final return", "control": "DeepMind Control: return in training"}
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        found = scores(results, name)
        tasks, height = list(found["PPO"]), 0.8 / len(found)
        for i, (who, row) in enumerate(found.items()):
            places, is_published = (
                [tasks.index(task) - 0.4 + (i + 0.5) * height for task in row],
                who in PUBLISHED[name],
            )
            means, label = list(map(np.mean, row.values())), who if is_published else f"our {who}, 1M steps"
            panel.barh(places, means, height, color=COLOURS[who], hatch="///" * is_published, ec="white", label=label)
            for place, seeds in zip(places, () if is_published else row.values(), strict=False):
                panel.plot(seeds, [place] * len(seeds), "k.", markersize=4, clip_on=False)
        panel.set_yticks(range(len(tasks)), tasks)
        panel.set(title=titles[name], ylim=(len(tasks) - 0.5, -0.5))
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=3, fontsize=8, frameon=False)
    return figure


def main(args: Args) -> None:
    print("\n".join(tables(args.results)), end="")
    if any(args.results.rglob("ablation.jsonl")):
        print("\n" + ablation(args.results), end="")
    draw(args.results).savefig(args.out, dpi=90)


if __name__ == "__main__":
    main(tyro.cli(Args))
