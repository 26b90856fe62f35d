"""GRPO (Group Relative Policy Optimization) on a language model, in one file.

    python grpo_language.py
    python grpo_language.py --task larger

Each iteration:
  1. Draw `n_groups` problems, and sample `group_size` completions of each one's prompt.
  2. Reward each completion. Its advantage is its reward's z-score within its group.
  3. Make the tokens of the better completions likelier, within a clip range.

Paper: Shao et al. 2024 (DeepSeekMath), arXiv 2402.03300. Departures: the loss is a mean over all tokens and has no KL
term, unless you give `--loss-mean episode` and `--kl-coef`. It adds a capped entropy bonus, and freezes the embeddings.

Shapes: G prompts, N completions of up to T tokens, V tokens in the vocabulary. Start at `iterate`.
"""

import copy
import json
import math
import random
import re
import runpy
import sys
import time
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor
from tqdm import tqdm

__all__ = ["Args", "RunError", "UsageError", "main", "train"]
SCRIPT = "grpo_language"
ENDED = -1  # stands in for the tokens after a completion's end-of-sequence token
MAX_ENTROPY = 0.5  # a token earns no more bonus past this, or rambling would pay better than the task
TIED = """Every group has tied for 10 iterations, so nothing can be learned: GRPO needs rewards that differ.
Unless the task is solved, give partial credit in `reward`, or raise --temperature, --ent-coef or --max-new-tokens."""


@dataclass
class Args:
    """Teach a language model a task with GRPO."""

    task: str = "sort"
    """sort, larger, count (with --max-new-tokens 20), or a module with problem(rng) and reward(completion, answer)"""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a causal language model: its name on the Hugging Face hub, or a folder"""
    iterations: int = 50
    """rounds of sampling and updating"""
    n_groups: int = 6
    """prompts in each iteration"""
    group_size: int = 8
    """completions of each prompt; more are less likely to tie"""
    max_new_tokens: int = 8
    """a completion is cut after this many tokens"""
    temperature: float = 1.0
    """divides the logits, in sampling and in the loss alike; higher explores more"""
    norm_adv: bool = True
    """divide advantages by their group's standard deviation; Dr. GRPO does not"""
    loss_mean: Literal["step", "episode"] = "step"
    """step: all tokens weigh the same; episode: all completions do, so the tokens of long ones weigh less"""
    clip_coef: float = 0.2
    """how far a token's probability ratio may move from 1 and still be rewarded; it acts from the second epoch on"""
    clip_coef_high: float | None = None
    """replaces --clip-coef for ratios above 1; DAPO's 0.28 lets unlikely tokens grow faster"""
    kl_coef: float = 0.0
    """weight of the KL from the model that the run started with; higher stays nearer to it"""
    ent_coef: float = 0.08
    """weight of the bonus for a token's entropy, up to half a nat; higher keeps a group's completions different"""
    update_epochs: int = 1
    """gradient steps on each iteration's completions"""
    learning_rate: float = 2e-5
    """Adam's step size, which falls linearly to 0 over the run"""
    seed: int = 1
    """the same seed gives the same run"""
    eval_episodes: int = 100
    """held-out problems in each evaluation, if the task has that many"""
    cuda: bool = False
    """put the model on the GPU; this is untested"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder with its saved settings, which a flag that is not at its default replaces"""
    track: bool = False
    """log to Weights & Biases"""

    def __post_init__(self) -> None:
        lowest = {"group_size": 2, "kl_coef": 0, "ent_coef": 0, "seed": 0}  # every other number must be above 0
        for name, value in vars(self).items():
            if type(value) in (int, float) and not lowest.get(name, 1e-30) <= value < 2**32:
                raise UsageError(f"--{name.replace('_', '-')} cannot be {value}: it is too small, or not finite")


class UsageError(ValueError):
    """The command cannot work as given; exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on. Its last checkpoint stands; exit status 1."""


# ======================================================== Tasks =======================================================
def sort_problem(rng: random.Random) -> tuple[str, list[int]]:
    digits = rng.sample(range(10), 3)
    return "Sort: {} {} {}".format(*digits), sorted(digits)


def larger_problem(rng: random.Random) -> tuple[str, list[int]]:
    first, second = rng.sample(range(10, 100), 2)
    return f"{first} or {second}? Write the larger number.", [max(first, second)]


def count_problem(rng: random.Random) -> tuple[str, list[int]]:
    first, length = rng.randint(10, 95), rng.randint(3, 5)
    return f"Count from {first} to {first + length - 1}.", list(range(first, first + length))


def numbers_reward(completion: str, answer: list[int]) -> float:
    """The share of numbers in their right place. Text before the first number is free, and any more after it costs."""
    words = re.split(r"\W+", re.sub(r"^\D+", "", completion))
    return sum(word == str(number) for word, number in zip(words, answer, strict=False)) / max(len(words), len(answer))


class Task:
    """Two plain functions. One prompt in five, chosen by its checksum, is held out from training."""

    def __init__(self, name: str) -> None:
        built_in = {"sort": sort_problem, "larger": larger_problem, "count": count_problem}
        self.name, self.functions = name, dict[str, Any](problem=built_in.get(name), reward=numbers_reward)
        if name not in built_in:
            sys.path.append(str(Path.cwd()))
            try:
                self.functions = runpy.run_path(name) if name.endswith(".py") else runpy.run_module(name)
            except Exception as error:
                raise UsageError(f"--task {name} is not in {list(built_in)}, and fails to load: {error!r}") from None

    def draw(self, rng: random.Random, held_out: bool) -> tuple[str, Any]:
        for _ in range(1000):
            try:
                prompt, answer = self.functions["problem"](rng)
                if (zlib.crc32(prompt.encode()) % 5 == 0) == held_out:
                    return prompt, answer
            except Exception as error:
                raise RunError(f"{self.name}: problem(rng) must return (prompt text, answer): {error!r}") from None
        raise RunError(f"{self.name} has too few different prompts to train on some and hold out others")

    def reward(self, completion: str, answer: Any) -> float:
        try:
            if math.isfinite(reward := self.functions["reward"](completion, answer)):
                return float(reward)
            raise ValueError(f"it is {reward}")
        except Exception as error:
            raise RunError(f"{self.name}: reward({completion!r}, {answer!r}) is no finite number: {error!r}") from None


# ======================================================== Policy ======================================================
class Policy(torch.nn.Module):
    """The language model. `sample` and `log_probs` both go through `forward`, so they are the same policy."""

    def __init__(self, name: str, temperature: float, device: str = "cpu") -> None:
        super().__init__()
        self.temperature = temperature
        try:
            from transformers import AutoModelForCausalLM, AutoTokenizer

            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
            self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
        except Exception as error:
            advice = '. Install the extra: pip install ".[language]"' if isinstance(error, ImportError) else ""
            raise UsageError(f"cannot load --model {name}: {error}{advice}") from None
        self.model.get_input_embeddings().requires_grad_(False)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.end_tokens = torch.tensor(self.model.generation_config.eos_token_id or self.tokenizer.eos_token_id)

    def forward(self, tokens: Tensor, mask: Tensor, cache: Any, keep: int) -> tuple[Tensor, Any]:
        """Log-probabilities (N, keep, V) of the next token. `mask` spans the cache too, and is 0 on left padding."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self.model(tokens, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=keep)
        return (output.logits / self.temperature).log_softmax(-1), output.cache

    def read(self, prompts: list[str], groups: Tensor) -> tuple[Tensor, Tensor, Any]:
        """One pass over each prompt, shared by its whole group. `groups` (N,) gives each completion's prompt."""
        if chat := bool(self.tokenizer.chat_template):  # an empty system message replaces the template's long one
            chats = [[{"role": "system", "content": ""}, {"role": "user", "content": text}] for text in prompts]
            prompts = self.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        batch = self.tokenizer(prompts, padding=True, add_special_tokens=not chat, return_tensors="pt")
        batch = batch.to(groups.device)
        log_probs, cache = self(batch.input_ids, batch.attention_mask, None, keep=1)
        cache.reorder_cache(groups)
        return log_probs[groups], batch.attention_mask[groups], cache

    @torch.no_grad()
    def sample(self, prompts: list[str], groups: Tensor, limit: int, greedy: bool = False) -> tuple[Tensor, list]:
        """Completions, as tokens (N, T) and as texts. Those that have ended leave the batch."""
        log_probs, mask, cache = self.read(prompts, groups)
        tokens, rows = groups.new_full((len(groups), limit), ENDED), torch.arange(len(groups), device=groups.device)
        for t in range(limit):
            chosen = log_probs[:, 0].argmax(-1) if greedy else log_probs[:, 0].exp().multinomial(1)[:, 0]
            tokens[rows, t] = chosen
            going = torch.isin(chosen, self.end_tokens.to(chosen), invert=True).nonzero()[:, 0]
            if t == limit - 1 or not len(going):
                break
            cache.reorder_cache(going)
            rows, mask = rows[going], torch.nn.functional.pad(mask[going], (0, 1), value=1)
            log_probs, cache = self(chosen[going, None], mask, cache, keep=1)
        return tokens[:, : t + 1], [self.tokenizer.decode(row[row != ENDED], True) for row in tokens]

    def log_probs(self, prompts: list[str], groups: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's log-probability and the entropy there, both (N, T). Identical completions are scored once."""
        distinct, copies = torch.column_stack([groups, tokens.clamp(min=0)]).unique(dim=0, return_inverse=True)
        groups, tokens = distinct[:, 0], distinct[:, 1:]
        log_probs, mask, cache = self.read(prompts, groups)
        if later := tokens.shape[1] - 1:  # the prompt predicts the first token, and each token the next
            mask = torch.nn.functional.pad(mask, (0, later), value=1)
            log_probs = torch.cat([log_probs, self(tokens[:, :-1], mask, cache, keep=later)[0]], 1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return log_probs.gather(-1, tokens[..., None])[copies, :, 0], entropy[copies]


# ======================================================= Training =====================================================
def zscore_advantages(rewards: Tensor, divide: bool) -> Tensor:
    """A = (reward - group mean) / group standard deviation, with a group in each row. A group that ties gets 0."""
    centred, spread = rewards - rewards.mean(1, keepdim=True), rewards.std(1, correction=0, keepdim=True)
    return torch.where(spread > 1e-10 * rewards.abs().max(), centred / spread if divide else centred, 0)


def grpo_losses(new: Tensor, old: Tensor, reference: Tensor, advantages: Tensor, real: Tensor, args: Args) -> dict:
    """-mean(min(ratio * A, clip(ratio) * A)), and mean(q - 1 - log q) with q = reference / new, over real tokens."""
    lengths = real.sum(1, keepdim=True).float()
    weights = lengths.mean() / lengths if args.loss_mean == "episode" else 1
    ratio, log_q = ((new - old) * real).exp(), (reference - new) * real
    clipped = ratio.clamp(1 - args.clip_coef, 1 + (args.clip_coef_high or args.clip_coef))
    terms = {"policy_loss": -weights * torch.min(ratio * advantages, clipped * advantages)}
    terms |= {"reference_kl": weights * (log_q.expm1() - log_q)} if args.kl_coef else {}
    terms |= {"approx_kl": ratio - 1 - ratio.log(), "clipfrac": (ratio != clipped).float()}
    return {name: term[real].mean() for name, term in terms.items()}


def iterate(policy: Policy, reference: Policy, optimizer: Any, task: Task, rng: random.Random, args: Args) -> tuple:
    """One iteration. Returns its metrics, and a (prompt, completion, reward) for each sample."""
    torch.manual_seed(rng.getrandbits(32))
    prompts, answers = map(list, zip(*(task.draw(rng, held_out=False) for _ in range(args.n_groups)), strict=True))
    groups = torch.arange(args.n_groups, device=policy.model.device).repeat_interleave(args.group_size)
    tokens, texts = policy.sample(prompts, groups, args.max_new_tokens)
    samples = [(prompts[g], text, task.reward(text, answers[g])) for g, text in zip(groups, texts, strict=True)]
    rewards = torch.tensor([reward for *_, reward in samples], dtype=torch.float64).view(args.n_groups, -1)
    advantages, real = zscore_advantages(rewards, args.norm_adv), tokens != ENDED
    for epoch in range(args.update_epochs):
        new, entropy = policy.log_probs(prompts, groups, tokens)
        if epoch == 0:  # the policy has not moved since it sampled, so every ratio is 1
            old = new.detach()
            anchor = reference.log_probs(prompts, groups, tokens)[0] if args.kl_coef else old
        losses = grpo_losses(new, old, anchor, advantages.view(-1, 1).to(new), real, args)
        losses["entropy"], bonus = entropy[real].mean(), entropy[real].clamp(max=MAX_ENTROPY).mean()
        (losses["policy_loss"] + args.kl_coef * losses.get("reference_kl", 0) - args.ent_coef * bonus).backward()
        if not torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0, foreach=True).isfinite():
            raise RunError("NaN or infinite gradient: lower --learning-rate")
        optimizer.step()
        optimizer.zero_grad()
    charts = {"episodic_return": rewards, "episodic_length": real.sum(1), "tied_groups": (advantages == 0).all(1)}
    metrics = {f"charts/{name}": values.double().mean().item() for name, values in charts.items()}
    return metrics | {f"losses/{name}": value.item() for name, value in losses.items()}, samples


def evaluate(policy: Policy, task: Task, args: Args, title: str) -> dict[str, float]:
    """The likeliest completions of held-out prompts, which are the same for every seed."""
    rng = random.Random(0)
    answers = dict(task.draw(rng, held_out=True) for _ in range(20 * args.eval_episodes))  # repeats count once
    prompts = list(answers)[: args.eval_episodes]
    texts = policy.sample(prompts, torch.arange(len(prompts)).to(policy.model.device), args.max_new_tokens, True)[1]
    rewards = torch.tensor([task.reward(text, answers[prompt]) for prompt, text in zip(prompts, texts, strict=True)])
    print(*(f"  {prompt!r} -> {text!r}" for prompt, text in zip(prompts[:4], texts, strict=False)), sep="\n")
    mean, std, exact = rewards.mean().item(), rewards.std(correction=0).item(), (rewards >= 1).double().mean().item()
    print(f"Exactly right: {exact:.0%}\n{title}: mean return {mean:.3f} ± {std:.3f} over {len(rewards)} episodes")
    return {"eval_return_mean": mean, "eval_return_std": std, "eval_exact_mean": exact}


def train(args: Args) -> dict[str, float]:
    """Train or resume a run, and return the entries of its summary.json. The model goes to the folder's `model`."""
    folder = Path(args.resume or args.run_dir or f"runs/{SCRIPT}__{args.seed}__{time.time_ns()}").expanduser()
    saved: dict[str, Any] = {"rows": [], "id": None}
    if args.resume:
        try:
            saved = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)
            given = {name: value for name, value in asdict(args).items() if value != getattr(Args, name)}
            args = Args(**saved["settings"] | {"cuda": False} | given)  # a flag that is given replaces the saved one
        except Exception as error:
            raise UsageError(f"cannot resume {folder}: {error!r}") from None
    elif any(folder.glob("*")):
        raise UsageError(f"--run-dir {folder} is not empty: --resume it, or choose another folder")
    task, policy = Task(args.task), Policy(args.model, args.temperature, "cuda" if args.cuda else "cpu")
    reference = copy.deepcopy(policy).requires_grad_(False) if args.kl_coef else policy
    optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, fused=True)
    if args.resume:
        policy.load_state_dict(saved.pop("agent"))
        optimizer.load_state_dict(saved.pop("optimizer"))
    evaluate(policy, task, args, "Before")
    config, rows = asdict(args) | {"script": SCRIPT, "env_id": args.task, "exp_name": SCRIPT}, saved["rows"]
    if args.track:
        import wandb

        run = wandb.init(project="single-file-rl", config=config, id=saved["id"], resume="allow", reinit="create_new")
        run.define_metric("*", step_metric="global_step")
        saved["id"] = run.id
    print(f"Run folder: {folder}, at iteration {len(rows)} of {args.iterations}")
    step, seconds = (rows[-1]["global_step"], rows[-1]["global_step"] / rows[-1]["charts/SPS"]) if rows else (0, 0)
    started, saved_at = time.monotonic() - seconds, -math.inf
    for iteration in tqdm(range(len(rows), args.iterations), disable=None):
        optimizer.param_groups[0]["lr"] = rate = args.learning_rate * (1 - iteration / args.iterations)
        metrics, samples = iterate(policy, reference, optimizer, task, random.Random(f"{args.seed} {iteration}"), args)
        step, seconds = step + round(metrics["charts/episodic_length"] * len(samples)), time.monotonic() - started
        rows.append({"global_step": step, "charts/SPS": step / seconds, "charts/learning_rate": rate} | metrics)
        if args.track:
            run.log(rows[-1] | {"completions": wandb.Table(["prompt", "completion", "reward"], samples)})
        if iteration % 5 == 0:
            tqdm.write("  {!r} -> {!r} earns {:.2f}".format(*samples[0]))
        if iteration % 10 == 9 and all(row["charts/tied_groups"] == 1 for row in rows[-10:]):
            tqdm.write(TIED)
        if seconds - saved_at > 60 or len(rows) == args.iterations:
            folder.mkdir(parents=True, exist_ok=True)
            state = {"settings": asdict(args), "agent": policy.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | state, folder / "checkpoint.tmp")
            (folder / "checkpoint.tmp").replace(folder / "checkpoint.pt")
            (folder / "config.json").write_text(json.dumps(config, indent=2))
            saved_at = seconds
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    policy.model.save_pretrained(folder / "model")
    policy.tokenizer.save_pretrained(folder / "model")
    summary = evaluate(policy, task, args, "Evaluation") | {"global_step": step, "train_seconds": seconds}
    (folder / "summary.json").write_text(json.dumps(summary, indent=2))
    if args.track:
        run.log({"global_step": step, "eval/episodic_return": summary["eval_return_mean"]})
        run.finish()
    return summary


def main() -> None:
    try:
        train(tyro.cli(Args))
    except (UsageError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
