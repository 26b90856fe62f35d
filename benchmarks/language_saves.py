"""Measure grpo_language.py's peak memory, and its saves, on a random model of about 0.5B parameters. Linux only.

python benchmarks/language_saves.py
python benchmarks/language_saves.py --lora-rank 8 --dtype bfloat16
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import grpo_language as language

SMALL = "--iterations 2 --n-groups 2 --group-size 2 --max-new-tokens 8 --eval-episodes 2"


def write_model(folder: str) -> None:
    sizes = {"hidden_size": 1280, "intermediate_size": 4352, "num_hidden_layers": 22, "head_dim": 64}
    config = transformers.AutoConfig.from_pretrained(language.Args.model, **sizes)
    config.update({"num_attention_heads": 20, "num_key_value_heads": 5})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(language.Args.model).save_pretrained(folder)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters")


def main() -> None:
    save = language.Run.save

    def timed_save(run: Any) -> None:
        began = time.monotonic()
        save(run)
        ended, size = time.monotonic(), (run.folder / "checkpoint.pt").stat().st_size
        share = (ended - began) / (run.next_save - began)
        print(f"Saved {size / 1e9:.2f} GB in {ended - began:.1f} s: {share:.1%} of the time until the next save")

    language.Run.save = timed_save  # type: ignore[assignment]
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_model, args=[folder])  # whose memory then does not count
        writer.start()
        writer.join()
        words = *SMALL.split(), "--model", folder, "--run-dir", f"{folder}/run", *sys.argv[1:]
        language.train(language.parse_args(list(words)))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
