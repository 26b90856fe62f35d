"""The time and memory of grpo_language.py's iterations, and of TRL's GRPOTrainer. Linux only. Needs: pip install trl

    python benchmarks/language_speed.py --cases "64 tokens" "64 tokens, TRL"

Each case is a fresh process with one thread. The learning rate is too small to change the model, so it keeps sampling
long, varied completions, which is the dearest case. Of four iterations, the first counts only for the memory.
"""

import json
import math
import os
import random
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import tyro
from language_learning import HERE, read, write

sys.path.insert(0, str(HERE.parent))
import grpo_language as language

COMMON = "--learning-rate 1e-12 --iterations 4 --eval-episodes 2 --rewards __main__:variety --run-dir run"
CASES = {
    "20 tokens": "",
    "20 tokens, two processes": "",
    "20 tokens, TRL": "",
    "64 tokens": "--max-new-tokens 64",
    "64 tokens, TRL": "--max-new-tokens 64",
    "256 tokens": "--max-new-tokens 256",
    "one group of 8": "--n-groups 1",
    "one group of 80": "--n-groups 1 --group-size 80",
    "one long prompt": "--task long.jsonl --test-file test.jsonl",
    "0.5B, LoRA": "--model large --lora-rank 8",
    "0.5B, LoRA, bfloat16": "--model large --lora-rank 8 --dtype bfloat16",
}


@dataclass
class Args:
    """Run each case, add that to the results, and print their table."""

    cases: tuple[str, ...] = tuple(CASES)
    """names from CASES; with none, only the table is printed"""
    results: Path = HERE / "results/language/speed.json"
    """a case replaces its earlier record"""


def variety(completion_ids: list[list[int]], **_: Any) -> list[Any]:
    """No group ties under this reward, so no work is skipped."""
    return [float(sum(tokens) % 1000) for tokens in completion_ids]


def write_inputs(folder: Path, flags: str) -> None:
    """Six prompts, of which the last has ten times the tokens, and a random model shaped as Qwen2.5-0.5B."""
    prompts = [language.sort_problem(random.Random(n))[0] for n in range(7)]
    prompts[5] += " 7" * 100
    lines = [json.dumps({"prompt": prompt}) + "\n" for prompt in prompts]
    (folder / "long.jsonl").write_text("".join(lines[:6]), "utf-8")
    (folder / "test.jsonl").write_text(lines[6], "utf-8")
    if "--model large" in flags:
        subprocess.run([sys.executable, __file__, "write large"], cwd=folder, check=True)


def write_large() -> None:
    import transformers

    sizes: dict[str, Any] = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
    config = transformers.Qwen2Config(**sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained("large")
    transformers.AutoTokenizer.from_pretrained(language.Args.model).save_pretrained("large")


def trl_train(args: language.Args, after_step: Callable[[dict[str, float]], None]) -> None:
    """The same model, prompts and sizes, in float32 with frozen embeddings, a group in each micro-batch."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    class Stopwatch(TrainerCallback):
        def on_log(self, *_: Any, **given: Any) -> None:
            if "completions/mean_length" in given["logs"]:
                after_step({"charts/episodic_length": given["logs"]["completions/mean_length"]})

    task, policy = language.make_task(args), language.Policy(args)
    data = Dataset.from_dict({"prompt": [episode.messages for episode in task.start(task.training_seeds)]})
    config = GRPOConfig(
        "out",
        max_steps=args.iterations,
        per_device_train_batch_size=args.group_size,
        gradient_accumulation_steps=args.n_groups,
        num_generations=args.group_size,
        max_completion_length=args.max_new_tokens,
        learning_rate=1e-12,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(policy.model, variety, config, data, processing_class=policy.tokenizer, callbacks=[Stopwatch()]).train()


def measure(case: str) -> None:
    """In the case's own process, or in each of them."""
    marks = []
    language.CHECKPOINT_SECONDS = math.inf  # type: ignore[assignment]
    train = trl_train if "TRL" in case else language.train
    args = language.parse_args(shlex.split(f"{COMMON} {CASES[case]}"))
    train(args, lambda row: marks.append((time.process_time(), time.monotonic(), row["charts/episodic_length"])))
    record = {
        "cpu_seconds": [round(end[0] - start[0], 1) for start, end in pairwise(marks)],
        "seconds": [round(end[1] - start[1], 1) for start, end in pairwise(marks)],
        "tokens": [round(mark[2] * args.n_groups * args.group_size) for mark in marks[1:]],
        "gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
    }
    Path(f"process{os.environ.get('RANK', 0)}.json").write_text(json.dumps(record), "utf-8")


def run(case: str) -> dict[str, Any]:
    launcher = [str(HERE / "language_torchrun.py"), "--nproc-per-node=2"] if "two processes" in case else []
    variables = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), CASES[case])
        subprocess.run([sys.executable, *launcher, __file__, "measure", case], cwd=folder, env=variables, check=True)
        processes = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("process*.json"))]
    return {"case": case, "flags": CASES[case], "processes": processes}


def table_row(record: dict[str, Any]) -> str:
    """Means over the iterations, for the busiest process."""
    tokens, seconds = (max(statistics.mean(p[key]) for p in record["processes"]) for key in ("tokens", "cpu_seconds"))
    return f"| {record['case']} | {tokens:,.0f} | {seconds:.0f} | {max(p['gb'] for p in record['processes']):.1f} |"


def main(args: Args) -> None:
    for case in args.cases:
        record = run(case)
        write(args.results, [*(each for each in read(args.results) if each["case"] != case), record])
    for record in read(args.results):
        print(table_row(record))


if __name__ == "__main__":
    if sys.argv[1:] == ["write large"]:
        write_large()
    elif sys.argv[1:2] == ["measure"]:
        measure(sys.argv[2])
    else:
        main(tyro.cli(Args))
