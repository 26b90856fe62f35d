"""grpo_language.py, on tiny models with random weights."""

import copy
import json
import random
import re
import sys
from pathlib import Path

import pytest
import records
import torch
import transformers
from helpers import ROOT, blocks, contents, flags, rows, untimed_rows
from scipy.stats import zscore
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.testing import assert_close
from wandb_log import as_dict, read_log

import grpo_language as language

PROMPTS, GROUPS = ["1", "Sort: 4 2 7", "3 4 5"], torch.tensor([0, 0, 1, 1, 2, 2])
END = 1
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def save_model(folder, kind="llama", template=None):
    """One token per character. GPT-2's positions are absolute, so it shows any mistake in them."""
    vocabulary = {token: number for number, token in enumerate(["<unk>", "<end>", *"0123456789 Sortsua:;"])}
    characters = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>")
    tokenizer.chat_template = template
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": max(vocabulary.values()) + 1,
    }
    sizes |= {"eos_token_id": END, "bos_token_id": END, "initializer_range": 0.2}
    config = (
        transformers.GPT2Config(**sizes) if kind == "gpt2" else transformers.LlamaConfig(**sizes, intermediate_size=64)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=1)  # the model's own sampling settings must not count
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def small():
    return {
        "model": save_model("tiny"),
        "iterations": 4,
        "n_groups": 3,
        "group_size": 4,
        "run_dir": "run",
        "eval_episodes": 9,
    }


def write_task(reward, problem="str(rng.randrange(1000)), 7"):
    Path("my_task.py").write_text(
        f"def problem(rng):\n    return {problem}\ndef reward(completion, answer):\n    return {reward}\n"
    )


def plain_log_probs(policy, text, tokens):
    """(len(tokens), V), from one forward pass over one unpadded text."""
    prompt = policy.tokenizer(text).input_ids
    logits = policy.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / policy.temperature).log_softmax(-1)


@pytest.mark.parametrize(("kind", "template"), [("llama", None), ("llama", TEMPLATE), ("gpt2", None)])
def test_sampling_and_scoring_against_a_plain_pass_on_unpadded_text(kind, template, monkeypatch):
    policy, drawn_from = language.Policy(save_model("tiny", kind, template), temperature=1.7), []
    multinomial = torch.Tensor.multinomial
    monkeypatch.setattr(torch.Tensor, "multinomial", lambda odds, n: drawn_from.append(odds) or multinomial(odds, n))
    tokens, texts = policy.sample(PROMPTS, GROUPS, limit=40)
    real = tokens != language.ENDED
    assert len(set(real.sum(1).tolist())) > 2
    found, entropy = policy.log_probs(PROMPTS, GROUPS.repeat(2), tokens.repeat(2, 1))  # each one twice
    for n, group in enumerate(GROUPS):
        own = tokens[n, real[n]].tolist()
        assert END not in own[:-1] and (own[-1] == END or len(own) == 40) and "<end>" not in texts[n]
        expected = plain_log_probs(policy, f"s:;u:{PROMPTS[group]};a:" if template else PROMPTS[group], own)
        for row in n, n + 6:
            assert_close(found[row, real[n]], expected[range(len(own)), own], atol=1e-4, rtol=0)
            assert_close(entropy[row, real[n]], torch.distributions.Categorical(logits=expected).entropy())
        sampled_from = [drawn_from[t][real[:n, t].sum()] for t in range(len(own))]
        assert_close(torch.stack(sampled_from), expected.exp(), atol=1e-5, rtol=1e-4)


def test_advantages_against_scipy_and_ties_despite_rounding():
    rewards = torch.tensor([[0.0, 1, 0.5], [0.1 + 0.2, 0.3, 0.3]], dtype=torch.float64)
    assert language.zscore_advantages(rewards, True).tolist() == [pytest.approx(zscore([0, 1, 0.5])), [0, 0, 0]]
    assert language.zscore_advantages(rewards, False).tolist() == [[-0.5, 0.5, 0], [0, 0, 0]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loss_mean", "loss_type"), [("step", "dapo"), ("episode", "grpo")])
def test_two_epochs_losses_and_gradients_against_trl_on_the_same_completions(small, loss_mean, loss_type, monkeypatch):
    import datasets
    import trl

    args = language.Args(
        **small, loss_mean=loss_mean, kl_coef=0.3, clip_coef=0.02, clip_coef_high=0.04, update_epochs=2
    )
    policy, reference = language.Policy("tiny", 1.3), language.Policy("tiny", 1.3).requires_grad_(False)
    reference.model.lm_head.weight *= 0.8
    monkeypatch.setattr(language, "MAX_ENTROPY", 2.73)  # which about half of this model's tokens pass
    write_task("len(set(completion))", "'7' * rng.randint(1, 30), 0")
    sample, drawn, steps = policy.sample, [], []
    policy.sample = lambda *given: drawn.extend([*given[:2], *sample(*given)]) or drawn[2:]
    optimizer = torch.optim.SGD(policy.parameters(), 0.02)
    optimizer.register_step_pre_hook(
        lambda *_: steps.append(
            (
                copy.deepcopy(policy.model),
                policy.model.lm_head.weight.grad.clone(),
                policy.model.model.layers[0].self_attn.k_proj.weight.grad.clone(),
            )
        )
    )
    metrics, _ = language.iterate(policy, reference, optimizer, language.Task("my_task"), random.Random(0), args)
    assert 0 < metrics["losses/clipfrac"] < 1

    prompts, groups, tokens, texts = drawn
    config = {"loss_type": loss_type, "beta": 0.3, "epsilon": 0.02, "epsilon_high": 0.04, "temperature": 1.3}
    config |= {"use_bias_correction_kl": False, "use_cpu": True, "bf16": False}
    data = datasets.Dataset.from_dict({"prompt": prompts})
    trainer = trl.GRPOTrainer("tiny", len, trl.GRPOConfig("out", **config), data, processing_class=policy.tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    batch, real = policy.tokenizer([prompts[g] for g in groups], padding=True, return_tensors="pt"), tokens >= 0
    whole = torch.cat([batch.input_ids, tokens.clamp(min=0)], 1), torch.cat([batch.attention_mask, real], 1)

    def their_log_probs(model):
        trainer.model.load_state_dict(model.state_dict())
        return trainer._get_per_token_logps_and_entropies(trainer.model, *whole, tokens.shape[1])[0].detach()

    def plain_entropy(model):
        logits = model(*whole, position_ids=(whole[1].cumsum(1) - 1).clamp(min=0)).logits[:, -tokens.shape[1] - 1 : -1]
        return torch.distributions.Categorical(logits=logits / 1.3).entropy()

    rewards = torch.tensor([len(set(text)) for text in texts]).view(3, 4)
    inputs = {"prompt_ids": batch.input_ids, "prompt_mask": batch.attention_mask, "completion_ids": tokens.clamp(min=0)}
    inputs |= {"completion_mask": real.long(), "num_items_in_batch": real.sum()}
    inputs |= {"advantages": torch.tensor(zscore(rewards, 1)).nan_to_num().flatten().float()}
    inputs |= {
        "old_per_token_logps": their_log_probs(steps[0][0]),
        "ref_per_token_logps": their_log_probs(reference.model),
    }
    model = trainer.model
    model.get_input_embeddings().requires_grad_(False)
    for ours, head, key in steps:
        model.load_state_dict(ours.state_dict())
        model.zero_grad()
        loss = trainer._compute_loss(model, inputs)
        entropy = trainer._get_per_token_logps_and_entropies(model, *whole, tokens.shape[1], compute_entropy=True)[1]
        bonus = plain_entropy(model)[real].clamp(max=language.MAX_ENTROPY).mean()
        assert_close(plain_entropy(model)[real], entropy[real])
        assert 0.1 < (entropy[real] > language.MAX_ENTROPY).float().mean() < 0.9
        (loss - args.ent_coef * bonus).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert_close(head, model.lm_head.weight.grad, atol=1e-5, rtol=1e-3)
        assert_close(key, model.model.layers[0].self_attn.k_proj.weight.grad, atol=1e-5, rtol=1e-3)
    assert metrics["losses/policy_loss"] + 0.3 * metrics["losses/reference_kl"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["sort", "larger", "count"])
def test_built_in_answers_are_right_and_held_out_prompts_are_never_trained_on(name):
    task, rng = language.Task(name), random.Random(0)
    trained, held_out = (
        {prompt: answer for prompt, answer in (task.draw(rng, side) for _ in range(2000))} for side in (False, True)
    )
    assert len(held_out) > 40 and not trained.keys() & held_out.keys()
    for prompt, answer in held_out.items():
        given = [int(number) for number in re.findall(r"\d+", prompt)]
        assert (
            answer
            == {"sort": sorted(given), "larger": [max(given)], "count": list(range(given[0], given[1] + 1))}[name]
        )


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("1, 2, 3", 1),
        (" 1 2 3", 1),
        ("1 3 2", 1 / 3),
        ("So 1 2 3", 1),
        ("1 2 3 so", 0.75),
        ("1 2 3 4 5 6", 0.5),
        ("", 0),
    ],
)
def test_rewards_by_hand(text, reward):
    assert language.numbers_reward(text, [1, 2, 3]) == reward


def test_a_users_task_is_learned_saved_for_transformers_and_reported(small, cli):
    write_task("completion.count('7') / 3")
    status, output, _ = cli(
        language, *flags(small | {"task": "my_task.py", "iterations": 80, "learning_rate": 1e-2, "max_new_tokens": 3})
    )
    assert (status, output.splitlines()[-2:]) == (
        0,
        ["Exactly right: 100%", "Evaluation: mean return 1.000 ± 0.000 over 9 episodes"],
    )
    assert rows()[0]["charts/episodic_return"] < 0.3
    model, tokenizer = (
        kind.from_pretrained("run/model") for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    assert tokenizer.decode(model.generate(**tokenizer("12", return_tensors="pt"), max_new_tokens=3)[0]) == "12777"
    assert list(records.group(records.read_source(Path("run")))) == [("my_task.py", "grpo_language")]


def test_a_run_that_its_reward_stopped_resumes_as_if_unbroken(small, cli):
    settings = small | {"task": "my_task", "kl_coef": 0.1, "learning_rate": 1e-3}
    write_task("len(completion)")
    language.train(language.Args(**settings | {"run_dir": "unbroken"}))
    write_task("float('nan') if __import__('os').path.exists('run/metrics.jsonl') else len(completion)")
    status, _, error = cli(language, *flags(settings))
    assert (status, "is no finite number" in error, len(rows())) == (1, True, 1)
    write_task("len(completion)")
    assert cli(language, "--resume", "run")[0] == 0
    assert [row | {"charts/SPS": 0} for row in untimed_rows()] == [
        row | {"charts/SPS": 0} for row in untimed_rows("unbroken")
    ]
    assert contents("run/model")["model.safetensors"] == contents("unbroken/model")["model.safetensors"]
    assert "is not empty" in cli(language, *flags(settings))[2]


def test_groups_that_keep_tying_are_explained(small, cli):
    write_task("0")
    assert "nothing can be learned" in cli(language, *flags(small | {"task": "my_task", "iterations": 10}))[1]
    assert {row["charts/tied_groups"] for row in rows()} == {1}


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (["1 +"], {}, "SyntaxError"),
        (["None"], {}, "no finite number"),
        (["1", "'only a prompt'"], {}, "must return (prompt text, answer)"),
        (["1", "'always', 1"], {}, "too few different prompts"),
        (["1"], {"task": "srot"}, "['sort', 'larger', 'count']"),
        (["1"], {"model": "./no/such/folder"}, "cannot load --model"),
        (["1"], {"group_size": 1}, "--group-size cannot be 1"),
        (["1"], {"temperature": "nan"}, "--temperature cannot be nan"),
        (["1"], {"resume": "nowhere"}, "cannot resume nowhere"),
    ],
)
def test_mistakes_are_named_and_write_nothing(small, cli, task, settings, words):
    write_task(*task)
    status, _, error = cli(language, *flags(small | {"task": "my_task"} | settings))
    assert (status in (1, 2), words in error, Path("run").exists()) == (True, True, False), error


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, error = cli(language)
    assert (status, ".[language]" in error) == (2, True)


def test_wandb_gets_the_rows_and_a_table(small, monkeypatch, tmp_path):
    import wandb

    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    language.train(language.Args(**small | {"iterations": 1, "track": True}))
    wandb.teardown()
    (log,), (table,) = (
        Path("wandb").glob("offline-run-*/*.wandb"),
        Path("wandb").glob("offline-run-*/files/media/table/*"),
    )
    first = next(as_dict(record.history.item) for record in read_log(log) if record.HasField("history"))
    assert first.items() >= rows()[0].items()
    assert len(json.loads(table.read_text())["data"]) == 12


def test_the_docs_task_reads_a_json_lines_file(small):
    Path("my_task.py").write_text(blocks((ROOT / "docs/language.md").read_text(), "python")[0])
    Path("problems.jsonl").write_text(
        "".join(json.dumps({"prompt": str(n), "answer": n}) + "\r\n" for n in range(50)) + "\n", "utf-8-sig"
    )
    task = language.Task("my_task")
    prompt, answer = task.draw(random.Random(0), held_out=False)
    assert task.reward(f" {prompt}", answer) == 1 > task.reward(f"{prompt} it is", answer) > task.reward("no", answer)
    assert language.train(language.Args(**small, task="my_task"))["global_step"] == rows()[-1]["global_step"]


@pytest.mark.slow
def test_the_real_model_moves_towards_the_reward():
    summary = language.train(language.Args(iterations=8, eval_episodes=50, run_dir="run"))
    assert summary["eval_return_mean"] > rows()[0]["charts/episodic_return"] + 0.1
