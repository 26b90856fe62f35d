"""Language models with random weights and one token per character, small enough to train in a test, and their runs."""

import importlib.util
import json
import os
import string
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import grpo_language as language

ROOT = Path(__file__).parents[2]
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROL = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<start_of_turn>", "<end_of_turn>"]
END = 1
CHARACTERS = "0123456789 Sortua:;s"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
KINDS = {
    "llama": {"intermediate_size": 64},
    "gpt2": {},  # its positions are absolute, so it shows any mistake in them
    "mistral": {"intermediate_size": 64, "num_key_value_heads": 1, "sliding_window": 5},
    "mamba": {"state_size": 4},
    "qwen3_5_text": {
        "intermediate_size": 64,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def tiny_tokenizer(template, special, characters):
    vocabulary = {token: number for number, token in enumerate(["<unk>", "<end>", *characters])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<end>", eos_token="<end>")
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.chat_template = template
    return tokenizer


def save_model(folder="tiny", kind="llama", template=None, special=(), characters=CHARACTERS, **config):
    tokenizer = tiny_tokenizer(template, special, characters)
    settings = SIZES | KINDS[kind] | {"vocab_size": len(tokenizer), "eos_token_id": END, "bos_token_id": END} | config
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    model.generation_config.update(do_sample=True, top_k=1)  # the model's own sampling settings must not count
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def save_with_template(name):
    return save_chat_model(real_template(name), CONTROL)


def save_chat_model(template=TEMPLATE, special=(), **config):
    """One that can spell any English text."""
    return save_model(template=template, special=special, characters=string.printable, **config)


def small(**changes):
    """Settings for a run of a few iterations, on the model in the folder `tiny`."""
    if not Path("tiny").exists():
        save_model()
    sizes = {"iterations": 3, "n_groups": 3, "group_size": 4, "max_new_tokens": 8, "eval_episodes": 9}
    return sizes | {"model": "tiny", "run_dir": "run", "learning_rate": 1e-3} | changes


def small_args(**changes):
    return language.Args(**small(**changes))


def write_task(reward, problem="str(rng.randrange(1000)), None"):
    source = f"def problem(rng):\n    return {problem}\ndef reward(completion, answer):\n    return {reward}\n"
    Path("my_task.py").write_text(source)
    return "my_task.py"


def plain_log_probs(model, prompt, completion, temperature=1.0):
    """(len(completion), V), from one pass over one unpadded sequence, with no cache."""
    logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def groups_of(policy, args):
    return language.in_groups(language.sample_episodes(policy, language.make_task(args), 0, args), args.group_size)


def gradients(policy, groups, args, reference=None):
    """What `update` hands its optimiser, by name, and its metrics. The policy stays as it is."""
    found = {}
    optimizer = torch.optim.SGD(policy.parameters(), 0.0)
    optimizer.register_step_pre_hook(lambda *_: found.update({n: p.grad.clone() for n, p in policy.trained().items()}))
    return found, language.update(policy, reference, optimizer, groups, args)


def script_replies(monkeypatch, reply):
    """Have the model write reply(prompt), in which <end> is its end token."""

    def sample(policy, turns):
        for turn in turns:
            text = reply(policy.tokenizer.decode(turn.prompt))
            turn.completion = tuple(policy.tokenizer.encode(text))[: policy.max_new_tokens]

    monkeypatch.setattr(language.Policy, "sample", sample)


def flags(settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def torchrun(count, script, *words):
    command = [sys.executable, ROOT / "benchmarks/language_torchrun.py", f"--nproc-per-node={count}", script, *words]
    variables = os.environ | {
        "PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support'}:{ROOT / 'tests/toys'}",
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows(folder="run"):
    """Without the one metric that depends on the clock."""
    return [row | {"charts/SPS": 0} for row in read_lines(f"{folder}/metrics.jsonl")]


def weights(folder="run"):
    return language.read_checkpoint(folder)["agent"]


def trained_weights(folder="run"):
    return {name: each for name, each in weights(folder).items() if isinstance(each, torch.Tensor)}


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}
