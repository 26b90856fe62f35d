"""Tasks for grpo_language.py beside its built-in ones.

python benchmarks/language_tasks.py    # writes tickets.jsonl, tickets_test.jsonl, steps.jsonl and bare.jsonl
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

COMPLAINTS = {
    "billing": ["I was charged twice for order {}.", "The invoice for {} is wrong.", "Why did order {} cost so much?"],
    "shipping": ["Order {} has not arrived.", "Where is my parcel, number {}?", "The delivery of {} is a week late."],
    "repairs": ["The lamp in order {} is broken.", "Item {} stopped working.", "Order {} has a cracked screen."],
}
GREETINGS = ["", "Hello. ", "Hi there! ", "Please help. ", "Good morning. "]


def write_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def write_files(folder: Path) -> None:
    rng = random.Random(0)
    tickets = []
    for number in rng.sample(range(1000), 300):
        team = rng.choice(list(COMPLAINTS))
        text = rng.choice(GREETINGS) + rng.choice(COMPLAINTS[team]).format(f"{number:03}")
        tickets.append({"prompt": [{"role": "user", "content": text}], "answer": f"{team} {number:03}"})
    write_lines(folder / "tickets.jsonl", tickets[:200])
    write_lines(folder / "tickets_test.jsonl", tickets[200:])

    bare, worked = [], []
    for a, b, c in itertools.product(range(2, 10), repeat=3):
        row = {"prompt": f"What is {a} * {b} + {c}?", "answer": a * b + c}
        bare.append(row)
        worked.append(row | {"demonstration": f"{a} * {b} = {a * b}\n{a * b} + {c} = {a * b + c}\n#### {a * b + c}"})
    write_lines(folder / "bare.jsonl", bare)
    write_lines(folder / "steps.jsonl", worked)


if __name__ == "__main__":
    write_files(Path())
