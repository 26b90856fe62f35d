"""Tasks for grpo_language.py that were written after its defaults were fixed.

python benchmarks/language_tasks.py    # writes tickets.jsonl, tickets_test.jsonl and words.csv
"""

import csv
import json
import random
from pathlib import Path
from typing import Any

import gymnasium as gym

COMPLAINTS = {
    "billing": ["I was charged twice for order {}.", "The invoice for {} is wrong.", "Why did order {} cost so much?"],
    "shipping": ["Order {} has not arrived.", "Where is my parcel, number {}?", "The delivery of {} is a week late."],
    "repairs": ["The lamp in order {} is broken.", "Item {} stopped working.", "Order {} has a cracked screen."],
}
GREETINGS = ["", "Hello. ", "Hi there! ", "Please help. ", "Good morning. "]
WORDS = "apple bird chair door egg fish green horse ice jump king lamp moon night ocean paper queen river stone tree"
WORDS += " under voice water yellow zero bread cloud dance earth fire glass house iron key lemon milk north open rain"


def write_files(folder: Path) -> None:
    rng = random.Random(0)
    lines = []
    for number in rng.sample(range(1000), 300):
        team = rng.choice(list(COMPLAINTS))
        text = rng.choice(GREETINGS) + rng.choice(COMPLAINTS[team]).format(f"{number:03}")
        row = {"prompt": [{"role": "user", "content": text}], "answer": f"{team} {number:03}"}
        lines.append(json.dumps(row) + "\n")
    (folder / "tickets.jsonl").write_text("".join(lines[:200]))
    (folder / "tickets_test.jsonl").write_text("".join(lines[200:]))

    with open(folder / "words.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["prompt", "answer"])
        for _ in range(500):
            words = rng.sample(WORDS.split(), 3)
            table.writerow([f"Reverse: {' '.join(words)}", " ".join(reversed(words))])


class Lift(gym.Env):
    """Ride to a floor up to two away, and open the door there. Any wrong word ends the episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.floor = int(self.np_random.integers(12, 98))
        self.goal = self.floor + int(self.np_random.integers(-2, 3))
        return f"Go to floor {self.goal}. Say up, down or open. Floor {self.floor}.", {"demonstration": self.best()}

    def best(self) -> str:
        return "open" if self.floor == self.goal else "up" if self.floor < self.goal else "down"

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_best = action.strip() == self.best()
        if not is_best or self.floor == self.goal:
            return "", float(is_best), True, False, {"is_success": is_best}
        self.floor += 1 if self.floor < self.goal else -1
        return f"Floor {self.floor}.", 0.0, False, False, {"demonstration": self.best()}


class Reasoning(gym.Env):
    def __init__(self, name: str, **config: Any) -> None:
        import reasoning_gym

        self.data = reasoning_gym.create_dataset(name, seed=0, size=2**31, **config)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.entry = self.data[seed]
        return self.entry["question"], {"demonstration": self.entry["answer"]}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        score = self.data.score_answer(action.strip(), self.entry)
        return "", score, True, False, {"is_success": score == 1}


gym.register("Lift-v0", "language_tasks:Lift")
gym.register("Reasoning-v0", "language_tasks:Reasoning")

if __name__ == "__main__":
    write_files(Path())
