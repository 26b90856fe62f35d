"""Time a step of grpo_language.py beside one of TRL's GRPOTrainer. Linux only. Needs: pip install trl

    python benchmarks/language_speed.py

Both sides have grpo_language.py's default model, prompts, sizes and entropy bonus, in float32 on one core, with frozen
embeddings. They take turns, a step each. The learning rate is too small to change the model, so both keep sampling
long, varied completions, which is our slowest case. The first step warms up and is left out.
"""

import os
import random
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import tyro
from turns import Turns, in_turns

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import grpo_language as language

SETTINGS = language.Args(learning_rate=1e-12)


@dataclass
class Args:
    """Print the seconds per step and the peak memory of both sides."""

    steps: int = 4
    """timed steps"""


def ours(policy: language.Policy, steps: int, after_step: Callable[[], None]) -> None:
    optimizer = torch.optim.Adam(policy.parameters(), SETTINGS.learning_rate, fused=True)
    for step in range(steps):
        language.iterate(policy, policy, optimizer, language.Task(SETTINGS.task), random.Random(step), SETTINGS)
        after_step()


def theirs(policy: language.Policy, steps: int, after_step: Callable[[], None]) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    def reward(completions: list, answer: list, **_: Any) -> list[Any]:
        return [
            language.numbers_reward(chat[0]["content"], right) for chat, right in zip(completions, answer, strict=True)
        ]

    problems = [language.sort_problem(random.Random(n)) for n in range(steps * SETTINGS.n_groups)]
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": prompt}] for prompt, _ in problems]
    data = Dataset.from_dict({"prompt": chats, "answer": [answer for _, answer in problems]})
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=SETTINGS.n_groups * SETTINGS.group_size,
            num_generations=SETTINGS.group_size,
            max_completion_length=SETTINGS.max_new_tokens,
            learning_rate=SETTINGS.learning_rate,
            entropy_coef=SETTINGS.ent_coef,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
        )
        GRPOTrainer(
            policy.model, reward, config, data, processing_class=policy.tokenizer, callbacks=[Stopwatch()]
        ).train()


def measure(side: Callable, steps: int, turns: Turns) -> tuple[list[float], float]:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    ends = []

    def after_step() -> None:
        ends.append(turns.clock())
        turns.hand_over()

    side(language.Policy(SETTINGS.model, SETTINGS.temperature), steps + 1, after_step)
    return [end - start for start, end in pairwise(ends)], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(args: Args) -> None:
    results = in_turns(partial(measure, ours, args.steps), partial(measure, theirs, args.steps))
    for name, (seconds, memory) in zip(["grpo_language.py", "TRL"], results, strict=True):
        print(
            f"| {name} | {statistics.median(seconds):.1f} | {', '.join(f'{x:.1f}' for x in seconds)} | {memory:.1f} |"
        )


if __name__ == "__main__":
    main(tyro.cli(Args))
