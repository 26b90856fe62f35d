"""GRPO (Group Relative Policy Optimization) on a language model, in one file.

    python grpo_language.py
    python grpo_language.py --env-id calculator

It is grpo_cartpole.py in an env that speaks text: an observation is the next message, and an action is the model's
reply. A task with one question and one answer is an episode of one step.

Each iteration:
  1. Draw `n_groups` problems, and play `group_size` episodes of each.
  2. In a group where none is right, put a demonstration in place of the last episode, if it earns more than all.
  3. An episode's advantage is its return's z-score within its group.
  4. Make the tokens of the better episodes likelier, within a clip range.

Paper: Shao et al. 2024 (DeepSeekMath), arXiv 2402.03300. Departures: step 2 is an addition, as in LUFFY (arXiv
2504.14945), which --no-demonstrations leaves out. The loss is a mean over all tokens and has no KL term, unless you
give `--loss-mean episode` and `--kl-coef`. The embeddings are frozen.

Shapes: G groups of K episodes, N turns in a piece, P tokens in a prompt, T in a completion, V in the vocabulary.

Read from `train` to the end of Update, which is the whole algorithm. Until Networks, know that `policy.sample(turns)`
writes each turn's completion, and that `policy(turns)` gives the log-probabilities of those completions' tokens.
"""

import asyncio
import importlib
import inspect
import json
import math
import operator
import os
import pkgutil
import random
import re
import runpy
import shlex
import signal
import sys
import threading
import time
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as distributed
import tyro
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

# ====================================================== Settings ======================================================

SCRIPT = "grpo_language"
MAX_ENTROPY = 0.5  # a token earns no more bonus past this, or rambling would pay better than the task
SAMPLING_ROOM = 32  # sampling keeps only keys and values, so its pieces hold this many times the tokens

Tokens = tuple[int, ...]
Message = dict[str, Any]  # its "role" and its "content"
Row = dict[str, Any]  # a problem: its "prompt", and perhaps its "answer" and other columns


@dataclass(kw_only=True, init=False)
class Args:
    """Teach a language model a task with GRPO."""

    iterations: int = 30
    """rounds of sampling and updating; 0 only scores the model"""
    n_groups: int = 6
    """problems in each iteration, over all processes"""
    group_size: int = 8
    """episodes of each problem; more are less likely to tie"""
    demonstrations: bool = True
    """let a group in which nothing is right learn from a known good reply; textbook GRPO does not"""
    temperature: float = 1.0
    """divides the logits, in sampling and in the loss alike; higher explores more"""
    norm_adv: bool = True
    """divide advantages by their group's standard deviation; Dr. GRPO does not"""
    loss_mean: Literal["step", "episode"] = "step"
    """step: all tokens weigh the same; episode: all episodes do, so the tokens of long ones weigh less"""
    clip_coef: float = 0.2
    """how far a token's probability ratio may move from 1 and still be rewarded; it acts from the second epoch on"""
    clip_coef_high: float | None = None
    """replaces --clip-coef for ratios above 1; DAPO's 0.28 lets unlikely tokens grow faster"""
    kl_coef: float = 0.0
    """weight of the KL from the model that the run started with; higher stays nearer to it"""
    ent_coef: float = 0.0
    """weight of the bonus for a token's entropy, up to half a nat; 0.08 keeps a group's completions different"""
    update_epochs: int = 1
    """gradient steps on each iteration's episodes"""
    learning_rate: float | None = None
    """Adam's step size, which falls linearly to 0 over the run; by default 5e-5, or ten times that with LoRA"""
    task: str = "sort"
    """sort, larger, count, a .jsonl, .csv or .parquet file, or a module with problem(rng)"""
    test_file: str | None = None
    """evaluate on all of this file, instead of on the one prompt in five that is otherwise held out"""
    rewards: tuple[str, ...] = ()
    """functions with TRL's signature, each as module:function; their sum replaces a task's reward, or joins an env's"""
    reward_weights: tuple[float, ...] = ()
    """a factor in that sum for each of --rewards; by default 1"""
    env_id: str | None = None
    """in place of --task: calculator, or module:Id for an env whose observations and actions are text"""
    env_kwargs: str = "{}"
    """a JSON object for the env's constructor"""
    max_new_tokens: int = 20
    """a completion is cut after this many tokens"""
    max_turns: int = 10
    """an episode is cut after this many completions"""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a causal language model or a LoRA adapter: its hub name, or a folder; for a saved run, where it has moved to"""
    system_prompt: str | None = ""
    """opens each chat that has no system message; None leaves that to the chat template"""
    template_kwargs: str = "{}"
    """a JSON object for the chat template, such as '{"enable_thinking": false}'"""
    lora_rank: int = 0
    """train only a LoRA adapter of this rank on every linear layer; 0 trains the model itself"""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """what the model computes in; the weights that are trained stay in float32"""
    piece_tokens: int = 512
    """about how many tokens a backward pass holds; higher takes more memory, and is faster"""
    seed: int = 1
    """the same seed gives the same run"""
    cuda: bool = False
    """put the model on the GPU"""
    exp_name: str = SCRIPT
    """names the experiment in the run folder, reports and wandb"""
    run_dir: str | None = None
    """where to write the run; by default a new folder under runs/"""
    resume: str | None = None
    """continue the run in this folder with its saved settings; --iterations may change its length"""
    evaluate: str | None = None
    """evaluate this run folder, perhaps on another --test-file, with no training"""
    eval_episodes: int = 100
    """problems in each evaluation of an env, a module or a built-in task; a file's test set is scored whole"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "single-file-rl"
    """the wandb project for --track"""
    wandb_entity: str | None = None
    """the wandb team for --track; by default your own"""

    def __init__(self, **given: Any) -> None:
        vars(self).update(completed(given))  # from the defaults, and from any saved run


# ====================================================== Training ======================================================


def train(args: Args, callback: Callable[[dict[str, float]], bool | None] | None = None) -> "Summary":
    """Train, resume or only evaluate a model. `callback` gets each metrics row, and ends the run with False."""
    args = settled(args)  # refuses flags that cannot work
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes Linux's huge pages, and faults far less
    with joined_processes(args), closing(make_task(args)) as task:
        seed_global_generators(args.seed)  # so that every process starts with the same adapter
        policy = Policy(args)
        if args.evaluate or args.iterations == 0:
            return evaluate_only(policy, task, args)
        check_problems(task, policy, args)
        reference = policy.snapshot() if args.kl_coef else None
        learning_rate = args.learning_rate or (5e-4 if args.lora_rank else 5e-5)
        optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)

        with Run(args, callback, agent=policy, optimizer=optimizer) as run:  # what is named here is saved and resumed
            run.score_before(task)
            while not run.is_over():
                remaining = 1 - run.iteration / args.iterations
                optimizer.param_groups[0]["lr"] = remaining * learning_rate

                episodes = sample_episodes(policy, task, run.iteration, args)
                groups = in_groups(episodes, args.group_size)
                if args.demonstrations:
                    add_demonstrations(groups, policy, task, run.iteration, args)
                metrics = update(policy, reference, optimizer, groups, args)
                run.record(episodes, metrics)  # only what the model itself wrote
            return run.finish(task)


# ===================================================== Experience =====================================================


@dataclass(eq=False)
class Turn:
    """A completion, with the very tokens that it was sampled after. So nothing in the loss needs a mask."""

    prompt: Tokens  # the whole conversation so far, as the chat template writes it
    noise: random.Random | None  # its episode's own, so that batching changes no sample; None takes the likeliest token
    completion: Tokens = ()  # with its end token, unless it was cut
    entropy: float = 0.0  # summed over the completion's tokens
    advantage: float = 0.0
    weight: float = 0.0  # of each of its tokens in the loss


class Episode:
    """One conversation between the model and an env."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        seed_global_generators(seed)  # for envs that draw from these instead of from `self.np_random`
        observation, self.info = env.reset(seed=seed)
        self.env, self.seed = env, seed
        self.noise: random.Random | None = None
        self.columns: Row = self.info | {"prompt": observation}  # what the reward functions get
        self.messages = as_messages(observation)
        self.turns: list[Turn] = []
        self.earned, self.final = 0.0, ""  # from the env and the reward functions; the last reply without its thoughts
        self.rewards: dict[str, float] = {}  # from each reward function, before its weight
        self.notes: dict[str, Any] = {}  # what those functions ask to have logged
        self.ended = self.cut = False
        self.is_scored = True

    def step(self, turn: Turn, text: str, final: str) -> None:
        observation, reward, terminated, truncated, self.info = self.env.step(final)
        self.turns.append(turn)
        self.messages.append({"role": "assistant", "content": text})
        self.earned, self.final = self.earned + float(reward), final
        self.ended = bool(terminated or truncated)
        self.cut |= bool(truncated and not terminated)
        if not self.ended:
            self.messages += as_messages(observation)

    @property
    def total_reward(self) -> float:
        return self.earned if self.is_scored else math.nan

    @property
    def tokens(self) -> list[int]:
        return [token for turn in self.turns for token in turn.completion]

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def is_right(self) -> bool:
        """The env says so, and no reward does. What was cut is never right."""
        return bool(self.info.get("is_success")) and not self.cut


def play(episodes: list[Episode], policy: "Policy", args: Args, demonstrate: bool = False) -> None:
    """Take turns until every episode has ended or is cut. To `demonstrate` is to say what the env's info suggests."""
    going = episodes
    for _ in range(args.max_turns):
        prompts = {episode: policy.encode(episode.messages, set(episode.tokens)) for episode in going}
        turns = {episode: Turn(prompt, episode.noise) for episode, prompt in prompts.items() if policy.has_room(prompt)}
        for episode, turn in turns.items() if demonstrate else ():
            shown = episode.info.get("demonstration")
            if shown is not None and len(policy.as_completion(shown)) <= args.max_new_tokens:
                turn.completion = policy.as_completion(shown)
            else:
                policy.withhold("the env gives none for a turn, or one past --max-new-tokens, so the model plays it")
        unwritten = [turn for turn in turns.values() if not turn.completion]
        for piece in pieces(unwritten, policy.sampling_size, SAMPLING_ROOM * args.piece_tokens):
            policy.sample(piece)
        for episode, turn in turns.items():
            episode.cut |= turn.completion[-1] not in policy.end_tokens
            text = policy.decode(turn.completion)
            episode.step(turn, text, policy.final_part(text))
        going = [episode for episode in turns if not episode.ended]
    for episode in episodes:
        episode.cut |= not episode.ended  # it ran out of turns or of context


def sample_episodes(policy: "Policy", task: "Task", iteration: int, args: Args) -> list[Episode]:
    """This process's groups, one after another. A group's episodes share a seed, and so start alike."""
    groups = own_share(range(iteration * args.n_groups, (iteration + 1) * args.n_groups))
    places = [(group, member) for group in groups for member in range(args.group_size)]
    episodes = task.start([task.training_seeds[group] for group, _ in places])
    for episode, place in zip(episodes, places, strict=True):
        episode.noise = random.Random(f"{args.seed} {place}")
    play(episodes, policy, args)
    add_rewards(episodes, task, iteration, args)
    return episodes


def in_groups(episodes: list[Episode], size: int) -> list[list[Episode]]:
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def add_demonstrations(groups: list[list[Episode]], policy: "Policy", task: "Task", iteration: int, args: Args) -> None:
    """GRPO can only prefer one sample to another, so a model that is never right settles on its best wrong answer.

    A demonstration ends that. It is rewarded and trained on like any sample, and stops coming once samples succeed.
    """
    failed = [group for group in groups if not any(episode.is_right for episode in group)]
    failed = [group for group in failed if demonstration_for(group, policy, task, args) is not None]
    shown = task.start([group[0].seed for group in failed])
    for group, episode in zip(failed, shown, strict=True):
        episode.info = episode.info | {"demonstration": demonstration_for(group, policy, task, args)}
    play(shown, policy, args, demonstrate=True)
    add_rewards(shown, task, iteration, args)
    for group, demonstration in zip(failed, shown, strict=True):
        best = max((episode.total_reward for episode in group if episode.is_scored), default=math.inf)
        if demonstration.total_reward > best:
            group[-1] = demonstration


def demonstration_for(group: list[Episode], policy: "Policy", task: "Task", args: Args) -> str | None:
    """A bare answer would teach a model that reasons to skip its reasoning, so such a model is never shown one."""
    given = group[0].columns.get("demonstration")
    said = " ".join([args.system_prompt or "", *(each["content"] for episode in group for each in episode.messages)])
    if args.env_id:
        if given is None or policy.final_part(given) != given or not (policy.thinks or "<think>" in said):
            return given
        policy.withhold("the model thinks, and the env's have no thoughts. Turn thinking off with --template-kwargs")
    elif given or not task.wants_bare_answers:
        if not given:
            policy.withhold('a problem has no "demonstration", and a bare answer suits no other reward or working')
        return given
    elif policy.thinks or FINAL_MARK.search(said):
        policy.withhold('a bare answer would train reasoning away. Add a "demonstration" column, or turn thinking off')
    else:
        return answer_text(group[0].columns["answer"])
    return None


# ===================================================== Advantages =====================================================


def zscore_advantages(returns: np.ndarray, divide: bool) -> np.ndarray:
    """A = (return - mean) / standard deviation, within one group (K,). A group that ties, up to rounding, gets 0.

    An episode that no reward scored has NaN as its return. It gets 0, and has no part in the others' advantages.
    """
    scored = returns[~np.isnan(returns)]
    if len(scored) == 0 or scored.std() <= 1e-10 * np.abs(scored).max():
        return np.zeros_like(returns)
    centred = np.nan_to_num(returns - scored.mean())
    return centred / scored.std() if divide else centred


def weighted_turns(groups: list[list[Episode]], args: Args) -> list[Turn]:
    """Give each turn its episode's advantage. The tokens' weights add up to 1 over all processes."""
    all_lengths = gathered([episode.length for group in groups for episode in group])
    turns = []
    for group in groups:
        advantages = zscore_advantages(np.array([episode.total_reward for episode in group]), args.norm_adv)
        for episode, advantage in zip(group, advantages, strict=True):
            divisor = sum(all_lengths) if args.loss_mean == "step" else len(all_lengths) * episode.length
            for turn in episode.turns:
                turns.append(replace(turn, advantage=float(advantage), weight=1 / divisor))
    return turns


# ======================================================= Update =======================================================


def pieces(turns: list[Turn], size: Callable[[list[Turn]], float], limit: int) -> Iterator[list[Turn]]:
    """Split turns so that memory does not grow with the batch, and no prompt is padded to a much longer one."""
    piece: list[Turn] = []
    for turn in sorted(turns, key=lambda turn: (len(turn.prompt), turn.prompt, len(turn.completion), turn.completion)):
        is_much_longer = piece and len(turn.prompt) > 1.25 * len(piece[0].prompt) + 8
        if is_much_longer or (piece and size([*piece, turn]) > limit):
            yield piece
            piece = []
        piece.append(turn)
    if piece:
        yield piece


def clipped_policy_terms(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> dict[str, Tensor]:
    """For each token, -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A), and how far the policy has moved."""
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - low, 1 + high)
    return {
        "policy_loss": -torch.min(ratio * advantages, clipped * advantages),
        "approx_kl": log_ratio.expm1() - log_ratio,
        "clipfrac": (ratio != clipped).float(),
    }


def piece_loss(
    piece: list[Turn], new: "Scores", old: Tensor, anchor: Tensor | None, args: Args
) -> tuple[Tensor, dict[str, float]]:
    """This piece's part of the loss, and of each metric. `old` and `anchor` are log-probabilities (N, T)."""
    advantages = old.new_tensor([[turn.advantage] for turn in piece])
    weights = old.new_tensor([[turn.weight] for turn in piece]) * new.real
    terms = clipped_policy_terms(new.log_probs - old, advantages, args.clip_coef, args.clip_coef_high or args.clip_coef)
    loss = terms["policy_loss"]
    if anchor is not None:  # q - 1 - log q, with q = reference / new, estimates the KL and is never negative
        log_q = anchor - new.log_probs
        terms["reference_kl"] = log_q.expm1() - log_q
        loss = loss + args.kl_coef * terms["reference_kl"]
    if new.entropy is not None:
        loss = loss - args.ent_coef * new.entropy.clamp(max=MAX_ENTROPY)
    return (weights * loss).sum(), {name: (weights * term).sum().item() for name, term in terms.items()}


def update(
    policy: "Policy",
    reference: dict[str, Tensor] | None,
    optimizer: torch.optim.Optimizer,
    groups: list[list[Episode]],
    args: Args,
) -> dict[str, float]:
    """One step per epoch. Its gradient is summed over pieces and processes, and is the same however they are cut."""
    turns = weighted_turns(groups, args)
    if not (args.kl_coef or args.ent_coef):  # then a turn with no advantage has no gradient
        turns = [turn for turn in turns if turn.advantage]
    batch = list(pieces(turns, policy.scoring_size, args.piece_tokens))
    with torch.no_grad():
        anchors = [policy.with_weights(reference, piece).log_probs if reference else None for piece in batch]

    old = []
    for epoch in range(args.update_epochs):
        parts = []
        for index, piece in enumerate(batch):
            new = policy(piece)
            if epoch == 0:  # the policy has not moved since it sampled, so every ratio is 1
                old.append(new.log_probs.detach())
            loss, part = piece_loss(piece, new, old[index], anchors[index], args)
            loss.backward()
            parts.append(part)
            del new, loss  # or what is left of this piece's graph would outlive the next one's forward pass
        parameters = list(policy.trained().values())
        sum_gradients(parameters)
        if not nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
            raise RunError("NaN or infinite gradient: lower --learning-rate")
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    parts = gathered(parts)
    names = ["policy_loss", "approx_kl", "clipfrac"]
    if reference:
        names.append("reference_kl")
    metrics = {f"losses/{name}": sum(part[name] for part in parts) for name in names}
    return metrics | averages(gathered([group_metrics(group) for group in groups]))


def group_metrics(group: list[Episode]) -> dict[str, float]:
    advantages = zscore_advantages(np.array([episode.total_reward for episode in group]), divide=False)
    return {"charts/tied_groups": not advantages.any(), "charts/demonstrated_groups": group[-1].noise is None}


# ====================================================== Networks ======================================================


BASE_CHECKSUM = "base_checksum.txt"  # in an adapter's folder


class Scores(NamedTuple):
    """Of the tokens of N completions. Past a completion's end, all three are 0."""

    log_probs: Tensor  # (N, T)
    entropy: Tensor | None  # (N, T), only with --ent-coef
    real: Tensor  # (N, T)


class Policy(nn.Module):
    """The language model. Sampling and scoring both go through `predict`, so they are the same policy."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.temperature, self.max_new_tokens, self.ent_coef = args.temperature, args.max_new_tokens, args.ent_coef
        self.device = torch.device("cuda" if args.cuda else "cpu")
        self.autocast = partial(torch.autocast, self.device.type, torch.bfloat16, enabled=args.dtype == "bfloat16")
        try:
            model, self.tokenizer, self.checksums = load_model(args)
        except Exception as error:
            advice = (
                ". Install what it needs: pip install transformers peft pandas pyarrow"
                if isinstance(error, ImportError)
                else ""
            )
            raise UsageError(f"cannot load --model {args.model}: {error}{advice}") from None
        self.model = model.to(self.device).eval()  # with no dropout, which would make two passes differ
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)
        self.recurrent_layers = recurrent_layers(model)
        self.controls = control_tokens(self.tokenizer)
        self.marks = final_marks(self.tokenizer, self.controls)
        self.end_tokens = end_tokens(model, self.tokenizer, self.controls)
        ending = rendered(self.tokenizer, {"content": "My reply"}).partition("My reply")[2]
        self.closing = ending.rpartition(str(self.tokenizer.decode(self.end_tokens[0])))[0]  # what comes before its end
        model.generation_config.eos_token_id = self.end_tokens  # for whoever uses the saved model
        set_chat_template(self.tokenizer, args)
        self.thinks = thinks(self.tokenizer, self.marks)
        self.said: set[str] = set()

    def encode(self, messages: list[Message], written: Collection[int] = ()) -> Tokens:
        """Control tokens that were typed into a message stay text. Those that the model has `written` stay tokens."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        options, start = {}, []
        if not self.tokenizer.chat_template:
            options, start = {"chat_template": PLAIN_TEXT}, self.tokenizer.encode("")
        elif fault := template_fault(self.tokenizer, messages):
            raise UsageError(f"a chat does not suit the model's chat template: {fault}")
        chat = []
        for message in messages:
            own = written if message["role"] == "assistant" else ()
            typed = [pattern for token, pattern in self.controls.items() if token not in own]
            chat.append(mark_control_tokens(message, re.compile("|".join(typed) or "(?!)")))
        text = self.tokenizer.apply_chat_template(chat, **options, add_generation_prompt=True, tokenize=False)
        return *start, *self.tokenizer.encode(text, add_special_tokens=False, sanitize_control_tokens=True)

    def decode(self, completion: Tokens) -> str:
        """Without the end token, but with any other special one, such as </think>."""
        return str(self.tokenizer.decode([token for token in completion if token not in self.end_tokens]))

    def withhold(self, reason: str) -> None:
        if reason not in self.said and is_first_process():
            say(f"Demonstrations are withheld: {reason}")
        self.said.add(reason)

    def final_part(self, reply: str) -> str:
        """What follows any thoughts. It is all that an env, the default reward and "Exactly right" look at."""
        final = re.split("|".join(rf"{re.escape(mark)}\s*" for mark in self.marks), reply)[-1]
        return final.removesuffix(self.closing)

    def as_completion(self, text: str) -> Tokens:
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return *(token for token in tokens if token not in self.end_tokens), self.end_tokens[0]

    def has_room(self, prompt: Tokens) -> bool:
        return bool(len(prompt) + self.max_new_tokens <= self.context)

    def predict(self, tokens: Tensor, mask: Tensor, cache: Any, keep: int) -> tuple[Tensor, Any]:
        """Log-probabilities (N, keep, V) of the next token. `mask` spans the cache too, and is 0 on left padding."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if all(self.recurrent_layers):  # nothing looks back at earlier tokens
            mask = mask[:, -tokens.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": positions, "cache": cache}
        with self.autocast():
            output = self.model(input_ids=tokens, **inputs, use_cache=True, logits_to_keep=keep)
        logits = output.logits[:, -keep:].float()
        if self.temperature != 1:  # each pass over the vocabulary is dear
            logits = logits / self.temperature
        return logits.log_softmax(-1), output.cache

    def padded(self, sequences: Sequence[Tokens], side: str) -> tuple[Tensor, Tensor]:
        """Tokens, and a mask that is 0 on the padding."""
        rows = [torch.tensor(sequence) for sequence in sequences]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side).to(self.device)
        return tokens.clamp(min=0), (tokens >= 0).long()

    @torch.no_grad()
    def sample(self, turns: list[Turn]) -> None:
        """Write each turn's completion. Turns that agree so far share a row, and those that have ended leave."""
        prompts, rows = distinct([turn.prompt for turn in turns])
        tokens, mask = self.padded(prompts, "left")
        cache = None
        for _ in range(self.max_new_tokens):
            log_probs, cache = self.predict(tokens, mask, cache, keep=1)
            probabilities = log_probs[:, 0].exp()  # (rows, V)
            entropies = torch.special.entr(probabilities).sum(-1).tolist()
            if not np.isfinite(entropies).all():
                raise RunError("the model's probabilities are NaN: lower --learning-rate")
            chosen = choose(probabilities[rows], [turn.noise for turn in turns])
            branches = {}
            for turn, row, token in zip(turns, rows, chosen, strict=True):
                turn.completion += (token,)
                turn.entropy += entropies[row]
                if token not in self.end_tokens:
                    branches[turn] = row, token
            if not branches:
                break
            turns = list(branches)
            pairs, rows = distinct(list(branches.values()))
            parents, tokens = torch.tensor(pairs, device=self.device).split(1, dim=1)
            if parents[:, 0].tolist() != list(range(len(mask))):  # this copies the whole cache
                cache.reorder_cache(parents[:, 0])
            mask = nn.functional.pad(mask[parents[:, 0]], (0, 1), value=1)

    def forward(self, turns: list[Turn]) -> Scores:
        """Score each turn's completion. Each prompt is read once, and identical turns are scored once."""
        pairs, copies = distinct([(turn.prompt, turn.completion) for turn in turns])
        prompts, rows = distinct([prompt for prompt, _ in pairs])
        tokens, mask = self.padded(prompts, "left")
        completions, real = self.padded([completion for _, completion in pairs], "right")
        later = completions.shape[1] - 1  # the prompt predicts the first token, and each token the next
        whole_mask = nn.functional.pad(mask[rows], (0, later), value=1)
        if any(self.recurrent_layers) or not later:  # a recurrent state is overwritten in place, so cannot be shared
            whole = torch.cat([tokens[rows], completions[:, :-1]], 1)
            parts = [self.predict(whole, whole_mask, None, keep=later + 1)[0]]
        else:
            first, cache = self.predict(tokens, mask, None, keep=1)
            cache.reorder_cache(torch.tensor(rows, device=self.device))
            parts = [first[rows], self.predict(completions[:, :-1], whole_mask, cache, keep=later)[0]]
        targets = completions[..., None].split([part.shape[1] for part in parts], dim=1)
        chosen = torch.cat([part.gather(-1, target)[..., 0] for part, target in zip(parts, targets, strict=True)], 1)
        entropy = None
        if self.ent_coef:
            entropy = torch.cat([-(part.exp() * part).sum(-1) for part in parts], 1)
            entropy = (entropy * real)[copies]
        return Scores((chosen * real)[copies], entropy, real[copies])

    def sampling_size(self, turns: list[Turn]) -> float:
        return len(turns) * (len(turns[-1].prompt) + self.max_new_tokens)

    def scoring_size(self, turns: list[Turn]) -> float:
        """In tokens. The first prompt is free, or a long one would be read again for each of its completions."""
        prompt, completion = len(turns[-1].prompt), max(len(turn.completion) for turn in turns)
        rows = len({(turn.prompt, turn.completion) for turn in turns})
        prompts = rows if any(self.recurrent_layers) else len({turn.prompt for turn in turns})
        return (prompts - 1) * prompt + rows * (completion + prompt / 8)  # each row copies its prompt's keys and values

    def trained(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def snapshot(self) -> dict[str, Tensor]:
        """Only what is trained is copied, which with LoRA is only the adapter."""
        return {name: parameter.detach().clone() for name, parameter in self.trained().items()}

    def with_weights(self, snapshot: dict[str, Tensor], turns: list[Turn]) -> Scores:
        return torch.func.functional_call(self, snapshot, (turns,))

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        """A checkpoint leaves out what is frozen, which --model still has."""
        weights = {name: parameter.detach() for name, parameter in self.trained().items()}
        return weights | {"chat_template": self.tokenizer.chat_template, "checksums": self.checksums}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        if state.get("checksums", self.checksums) != self.checksums:
            raise UsageError("--model has other weights than the run started from: give the place of those as --model")
        for name, table in self.named_parameters():  # an earlier release trained some embeddings
            if name in state and not table.requires_grad:
                table.requires_grad_(not table.cpu().equal(state[name]))
        for name, parameter in self.trained().items():
            if name not in state or state[name].shape != parameter.shape:
                raise UsageError(f"the saved run does not fit this --model or --lora-rank, at {name}")
            parameter.detach().copy_(state[name])
        self.tokenizer.chat_template = state.get("chat_template", self.tokenizer.chat_template)

    def export(self, folder: Path) -> None:
        """model/ is a whole model even with LoRA, since `pipeline` would give an adapter its base's chat template."""
        if hasattr(self.model, "merge_and_unload"):
            self.model.save_pretrained(folder / "adapter")
            self.tokenizer.save_pretrained(folder / "adapter")
            (folder / "adapter" / BASE_CHECKSUM).write_text(self.checksums[0], "utf-8")
            self.model = merged(self.model.to("cpu", torch.float32))
        generation = self.model.generation_config
        self.model.generation_config = type(generation)()  # `save_pretrained` refuses many that load and work
        self.model.save_pretrained(folder / "model")
        generation.to_json_file(folder / "model/generation_config.json")
        self.tokenizer.save_pretrained(folder / "model")


def distinct(items: list[Any]) -> tuple[list[Any], list[int]]:
    """The different items, and where among them each item is."""
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    return list(places), [places[item] for item in items]


def choose(probabilities: Tensor, noises: list[Any]) -> list[int]:
    """A token from each row (N, V): the first whose cumulative probability reaches a uniform draw."""
    if noises[0] is None:
        return probabilities.argmax(-1).tolist()
    cumulative = probabilities.cumsum(-1)
    draws = cumulative.new_tensor([[1 - noise.random()] for noise in noises])
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0].tolist()


def load_model(args: Args) -> tuple[Any, Any, list[str]]:
    """The model, its tokenizer, and the checksums of the base and of any adapter that was loaded.

    What is trained is in float32, since bfloat16 would round small updates away.
    """
    import peft
    import transformers

    is_adapter = transformers.utils.find_adapter_config_file(args.model)
    base = str(peft.PeftConfig.from_pretrained(args.model).base_model_name_or_path) if is_adapter else args.model
    if Path(base).exists():  # an adapter names its base, and must find it from any working directory
        base = str(Path(base).resolve())
    dtype = args.dtype if args.lora_rank else "float32"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    model.config.use_cache = model.generation_config.use_cache = True  # Trainer saves these as false
    checksums = [checksum(model)]
    if is_adapter:
        noted = Path(args.model, BASE_CHECKSUM)
        if noted.exists() and noted.read_text("utf-8") != checksums[0]:
            raise ValueError(f"it was trained on other weights than {base} has: name those in its adapter_config.json")
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.clone())  # or a merge into it would change tied embeddings too
        model = peft.PeftModel.from_pretrained(model, args.model, is_trainable=True, strict_adapter_check="error")
        checksums.append(checksum(model))
        if not args.lora_rank:
            model = merged(model).requires_grad_(True)
        elif args.lora_rank != model.peft_config["default"].r:
            raise ValueError(f"to go on training this adapter, give --lora-rank {model.peft_config['default'].r}")
    elif args.lora_rank:
        lora = peft.LoraConfig(r=args.lora_rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        if all(recurrent_layers(model)):  # a state-space kernel reads this layer's weight, and would skip its adapter
            lora.exclude_modules = ["mixer.out_proj"]
        try:
            model = peft.get_peft_model(model, lora)
        except ValueError as error:
            raise ValueError(f"LoRA does not suit it, so give --lora-rank 0. {error}") from None
    for table in model.get_input_embeddings(), *(each for each in model.modules() if isinstance(each, nn.Embedding)):
        table.requires_grad_(False)

    has_tokenizer = not is_adapter or transformers.utils.has_file(args.model, "tokenizer_config.json")
    source = args.model if has_tokenizer else base
    return model, transformers.AutoTokenizer.from_pretrained(source, sanitize_control_tokens=True), checksums


def checksum(model: nn.Module) -> str:
    """Of the weights as bfloat16 rounds them, so that it is the same under either --dtype."""
    rounded = (parameter.detach().bfloat16().flatten().view(torch.uint8) for parameter in model.parameters())
    return f"{sum(zlib.crc32(each.numpy().data) for each in rounded):x}"


def merged(adapted: Any) -> Any:
    """The model with its adapter added in. Its head and embeddings are tied again if they are still the same."""
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        model = adapted.merge_and_unload()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied and torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
        model.config.tie_word_embeddings = True
    return model


def recurrent_layers(model: Any) -> list[bool]:
    """For each layer, whether it keeps a state that every token overwrites, as in Mamba and Qwen3.5."""
    from transformers import DynamicCache

    return [hasattr(layer, "recurrent_states") for layer in DynamicCache(config=model.config).layers]


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """A pattern for each special token, and for each other added one that the template writes, such as <think>."""
    template = str(tokenizer.chat_template or "")
    added = {token: each for token, each in tokenizer.added_tokens_decoder.items() if each.content.strip()}
    return {token: re.escape(each.content) for token, each in added.items() if each.special or each.content in template}


def end_tokens(model: Any, tokenizer: Any, controls: Collection[int]) -> list[int]:
    """The token that the template ends a reply with, then those of the tokenizer and of the generation config."""
    tokens = []
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "My reply"}]
        for later in [], chat[:1]:  # in some templates, only the next message's role ends a reply
            ending = tokenizer.apply_chat_template(chat + later, tokenize=False).partition("My reply")[2]
            tokens += tokenizer.encode(ending, add_special_tokens=False)
    passed = tokenizer.encode(after_thoughts(tokenizer), add_special_tokens=False)  # these end a thought too
    tokens = [token for token in tokens if token in controls and token not in passed][:1]
    tokens += [tokenizer.eos_token_id, *np.atleast_1d(model.generation_config.eos_token_id).tolist()]
    tokens = [token for token in tokens if token is not None]
    if not tokens:
        raise UsageError("neither the model's chat template, tokenizer nor generation config has an end token")
    return distinct(tokens)[0]


PLAIN_TEXT = "{{ messages | map(attribute='content') | join('\\n') }}"  # for a model with no chat template
MARK = "{#- settings of grpo_language.py -#}"
ADD_SYSTEM = """{%- if messages[0].role != 'system' -%}
{%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages -%}
{%- endif -%}"""
FOLD_ROLES = """{%- set folded = namespace(chat=messages[:1]) -%}
{%- for message in messages[1:] -%}
{%- set folds = message.role in LACKING or (message.role == 'user' and messages[loop.index0].role in LACKING) -%}
{%- if folds and folded.chat[-1].role == 'user' -%}
{%- set content = folded.chat[-1].content ~ '\\n\\n' ~ message.content -%}
{%- set folded.chat = folded.chat[:-1] + [{'role': 'user', 'content': content}] -%}
{%- else -%}
{%- set folded.chat = folded.chat + [{'role': 'user', 'content': message.content} if folds else message] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages = messages if messages | selectattr('tool_calls') | list else folded.chat -%}"""
FOLD_SYSTEM = """{%- if messages[0].role == 'system' -%}
{%- set opening = messages[0].content ~ '\\n\\n' if messages[0].content else '' -%}
{%- set messages = [{'role': 'user', 'content': opening ~ messages[1].content}] + messages[2:] -%}
{%- endif -%}"""


def set_chat_template(tokenizer: Any, args: Args) -> None:
    """Write the system prompt, --template-kwargs and any date into the template, which is saved with the model.

    A message whose role the template lacks becomes the user's, and joins any user's message beside it.
    """
    keywords = json_object(args.template_kwargs, "--template-kwargs")
    if not tokenizer.chat_template:
        if args.system_prompt or keywords:
            raise UsageError(f"--system-prompt and --template-kwargs need a chat template, and {args.model} has none")
        return
    template = tokenizer.get_chat_template()
    template = re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(time.strftime(call[2])), template)
    lines = [MARK]
    for name, value in keywords.items():
        if not re.search(rf"\b{re.escape(name)}\b", template):
            raise UsageError(f"--template-kwargs: the chat template of {args.model} does not use {name}")
        lines.append(f"{{%- set {name} = {name} | default({value!r}) -%}}")
    if args.system_prompt or (args.system_prompt == "" and MARK not in template):  # a trained model keeps its own
        lines.append(ADD_SYSTEM.replace("SYSTEM", repr(args.system_prompt)))
    has_system = takes_roles(tokenizer, "system", "user")
    opening = ["system", "user", "assistant"] if has_system else ["user", "assistant"]
    lacking = [role for role in ("system", "developer", "tool") if not takes_roles(tokenizer, *opening, role, role)]
    if lacking:
        lines.append(FOLD_ROLES.replace("LACKING", repr(lacking)))
    if not has_system:
        lines.append(FOLD_SYSTEM)
    tokenizer.chat_template = "\n".join([*lines, template])


def takes_roles(tokenizer: Any, *roles: str) -> bool:
    return not template_fault(tokenizer, [{"role": role} for role in roles])


def template_fault(tokenizer: Any, messages: list[Message]) -> str | None:
    """Why the model would not see all of a chat. A template may rewrite only the model's own earlier replies."""
    from jinja2 import TemplateError

    numbered = [message | {"content": f"Message {place}."} for place, message in enumerate(messages)]
    try:
        text = tokenizer.apply_chat_template(numbered, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        return repr(error)
    lost = [each["role"] for each in numbered if each["role"] != "assistant" and each["content"] not in text]
    return f"it drops a {lost[0]} message" if lost else None


def rendered(tokenizer: Any, reply: Message | None = None, /, **settings: Any) -> str:
    """A chat of one question, up to where the reply begins or with the reply. Empty if the template refuses that."""
    from jinja2 import TemplateError

    chat = [{"role": "user", "content": "1"}, *([reply | {"role": "assistant"}] if reply else [])]
    with suppress(TemplateError, ValueError):
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=not reply, **settings)
    return ""


def after_thoughts(tokenizer: Any) -> str:
    """What the template writes between a reply's thoughts and its answer, if it keeps thoughts."""
    thoughts = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "My thoughts")
    text = rendered(tokenizer, thoughts | {"content": "My reply"})
    return text.partition("My thoughts")[2].partition("My reply")[0].strip()


def final_marks(tokenizer: Any, controls: Collection[int]) -> list[str]:
    """The texts after which a reply's final part begins, as the template shows by how it writes a reply."""
    between, reply = after_thoughts(tokenizer), rendered(tokenizer, {"content": "My reply"})
    lead = reply.removeprefix(rendered(tokenizer)).partition("My reply")[0].strip()  # such as the name of a channel
    marks = ["</think>", lead if lead and between.endswith(lead) else between]
    for token in tokenizer.convert_ids_to_tokens(list(controls)):
        if token in str(tokenizer.chat_template):  # one that ends thoughts may be cut out of a past reply
            text = rendered(tokenizer, {"content": f"My thoughts{token}My reply"})
            if "My reply" in text and f"{token}My reply" not in text:
                marks.append(token)
    return list(filter(None, marks))


def thinks(tokenizer: Any, marks: list[str]) -> bool:
    """By how the prompt ends, or else by whether it differs from the one that has thinking switched off."""
    prompt = rendered(tokenizer)
    if prompt.rstrip().endswith(("<think>", *marks)):
        return prompt.rstrip().endswith("<think>")
    for switch, on, off in ("enable_thinking", True, False), ("reasoning_effort", "high", "none"):
        if rendered(tokenizer, **{switch: on}) != rendered(tokenizer, **{switch: off}):
            return prompt != rendered(tokenizer, **{switch: off})
    reply = rendered(tokenizer, {"content": "My reply"})
    return any(reply.startswith(prompt) and reply[len(prompt) :].lstrip().startswith(mark) for mark in marks)


# ===================================================== Processes ======================================================


@contextmanager
def joined_processes(args: Args) -> Iterator[None]:
    """torchrun starts one process for each GPU, or for each share of a CPU, and ends them all if one fails."""
    joins = "WORLD_SIZE" in os.environ and not distributed.is_initialized()
    if joins:
        if args.cuda:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("nccl" if args.cuda else "gloo")
    yield
    if joins:  # not after a failure, when it would wait for the others
        distributed.barrier()  # gloo can abort a process that exits right after a gather, which would end the first
        distributed.destroy_process_group()


def is_first_process() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def own_share(items: Sequence[int]) -> Sequence[int]:
    if not distributed.is_initialized():
        return items
    rank, count = distributed.get_rank(), distributed.get_world_size()
    return items[len(items) * rank // count : len(items) * (rank + 1) // count]


def gathered(items: list[Any]) -> list[Any]:
    """The items of all processes, in order."""
    if not distributed.is_initialized():
        return items
    lists: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(lists, items)
    return [item for each in lists for item in each]


def sum_gradients(parameters: list[Tensor]) -> None:
    """A process whose groups all tied has no gradient, and must still take part."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if distributed.is_initialized():
            distributed.all_reduce(parameter.grad)


# ==================================================== Environment =====================================================

ROLES = "system", "developer", "user", "assistant", "tool"  # a chat template may silently drop any other


@dataclass
class Task:
    """An env, the seeds to train and to test it on, and the reward functions by name."""

    make_env: Callable[[], gym.Env]
    training_seeds: list[int]  # one for each group of the run
    test_seeds: list[int]
    rewards: dict[str, Callable]
    wants_bare_answers: bool = False
    envs: list[gym.Env] = field(default_factory=list)

    def start(self, seeds: Sequence[int]) -> list[Episode]:
        while len(self.envs) < len(seeds):
            self.envs.append(self.make_env())
        episodes = list(map(Episode, self.envs, seeds))
        starts = {episode.seed: episode.messages for episode in episodes}
        if any(episode.messages != starts[episode.seed] for episode in episodes):
            raise UsageError("a group's episodes must share a start, but this env ignores its seed: use self.np_random")
        return episodes

    def close(self) -> None:
        for env in self.envs:
            if hasattr(env, "close"):  # gem's envs have none
                env.close()


def make_task(args: Args) -> Task:
    seed_global_generators(args.seed)  # for a module that draws from these
    rewards: dict[str, Any] = load_rewards(args)
    iterations = 0 if args.evaluate else args.iterations
    if args.env_id:
        training_seeds = make_seeds("training", iterations * args.n_groups, args.seed)
        test_seeds = make_seeds("scoring", args.eval_episodes, args.seed)
        return Task(partial(make_env, args), training_seeds, test_seeds, rewards)

    test = read_problems(args.test_file) if args.test_file else None
    if Path(args.task).suffix.lower() in READERS:
        training, test = split_file(iterations, test, args)
    else:
        module = load_task_module(args.task)
        training, test = draw_problems(module["problem"], iterations, test, args)
        if "reward" in module and not rewards:
            rewards = {"task": partial(module_reward, module["reward"])}
    problems = training + test
    wants_bare_answers = False
    if not rewards:
        rewards = {"answer": answer_reward}
        for place, row in problems:
            if not final_answer(answer_text(row.get("answer")) or ""):
                raise UsageError(f'{place} needs text as its "answer", unless you give --rewards. It has {row!r:.300}')
        worked = [row for _, row in problems if row.get("demonstration") or FINAL_MARK.search(str(row["answer"]))]
        wants_bare_answers = not worked
    seeds = list(range(len(problems)))
    training_seeds, test_seeds = seeds[: len(training)], seeds[len(training) :]
    return Task(partial(Questions, problems), training_seeds, test_seeds, rewards, wants_bare_answers)


def make_env(args: Args) -> gym.Env:
    """The env of --env-id. Add your own wrappers here."""
    env_id, keywords = str(args.env_id), json_object(args.env_kwargs, "--env-kwargs")
    module_name, _, name = env_id.partition(":")
    seed_global_generators(args.seed)  # what a constructor draws from these differs between runs, and not within one
    try:
        if env_id == "calculator":
            return Calculator(**keywords)
        if module_name == "gem":  # it has a registry of its own
            return importlib.import_module("gem").make(name, **keywords)
        return gym.make(env_id, disable_env_checker=True, **keywords)  # which would ask for spaces
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        if isinstance(error, TypeError | ValueError) and not re.search("keyword|no arguments|registry", str(error)):
            raise  # a bug in the env keeps its traceback
        raise UsageError(f"cannot make {env_id}: {error}\nAn env from a module is named module:Id") from None


def as_messages(observation: Any) -> list[Message]:
    """Text is the user's next message. A list holds whole messages, which may have other roles."""
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if not is_chat(observation):
        raise UsageError(f"an observation must be text or chat messages, and the env gave {observation!r}")
    return [dict(message) for message in observation]


def is_chat(messages: Any) -> bool:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        return False
    return all(message.get("role") in ROLES and isinstance(message.get("content"), str) for message in messages)


def check_problems(task: Task, policy: Policy, args: Args) -> None:
    """Before any training, refuse a problem that the model cannot read, or has no room to get right."""
    lengths = {}
    for seed in task.test_seeds[:1] if args.env_id else task.training_seeds + task.test_seeds:  # a reset may be slow
        episode, _ = task.start([seed, seed])  # which must start alike
        place = episode.env.problems[seed].place if isinstance(episode.env, Questions) else f"--env-id {args.env_id}"
        with refusing(place, UsageError):
            prompt = policy.encode(episode.messages)
        if not prompt or not policy.has_room(prompt):
            sizes = f"its prompt has {len(prompt)} tokens, and --max-new-tokens is {args.max_new_tokens}"
            raise UsageError(f"{place} does not fit the model's context of {policy.context}: {sizes}")
        is_default = answer_reward in task.rewards.values()
        if is_default:
            answer = final_answer(str(answer_text(episode.columns["answer"])))
            lengths[f"{place} has an answer"] = len(policy.as_completion(answer))
        trains_on_them = args.demonstrations and task.training_seeds
        if trains_on_them and (demonstration := demonstration_for([episode], policy, task, args)):
            lengths[f"{place} has a demonstration"] = len(policy.as_completion(demonstration))
            if is_default and credit(policy.final_part(demonstration), episode.columns["answer"]) < 1:
                raise UsageError(f"{place} has a demonstration that is not right: end it with #### and the answer")
    what, length = max(lengths.items(), key=lambda item: item[1], default=("", 0))
    if length > args.max_new_tokens:
        raise UsageError(f"{what} that needs --max-new-tokens {length} or more")


def make_seeds(use: str, count: int, *entropy: int) -> list[int]:
    """Each use has its own range. They are hashed, so that runs with neighbouring seeds share no env stream."""
    low, size = {"training": (0, 2**30), "scoring": (2**30, 2**29), "choosing": (3 * 2**29, 2**29)}[use]
    return (low + np.random.SeedSequence(entropy, spawn_key=[low]).generate_state(count) % size).tolist()


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


# ====================================================== Problems ======================================================


TEXT_COLUMNS = "prompt", "answer", "demonstration"


class Problem(NamedTuple):
    place: str  # where it comes from, for messages
    row: Row


class Questions(gym.Env):
    """Episodes of one step, whose seed is a problem's number. Their rewards come from `add_rewards`."""

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        row = self.problems[seed].row
        self.answer = row.get("answer")
        return row["prompt"], row | {"demonstration": answer_text(row.get("demonstration"))}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_known = answer_text(self.answer) is not None
        return "", 0.0, True, False, {"is_success": credit(action, self.answer) == 1} if is_known else {}


def is_held_out(row: Row) -> bool:
    """One prompt in five, chosen by its checksum."""
    return zlib.crc32(prompt_key(row).encode()) % 5 == 0


def prompt_key(row: Row) -> str:
    prompt = row["prompt"]
    return prompt if isinstance(prompt, str) else "\n".join(str(message["content"]) for message in prompt)


def untested(test: list[Problem]) -> Callable[[Row], bool]:
    """Whether a row's prompt is none of the test set's, even with other spacing, or with a system message left out."""
    tested = {system_and_rest(problem.row) for problem in test}
    rests = {rest for _, rest in tested}

    def is_untested(row: Row) -> bool:
        system, rest = system_and_rest(row)
        return not tested & {(system, rest), ("", rest)} if system else rest not in rests

    return is_untested


def system_and_rest(row: Row) -> tuple[str, str]:
    messages = as_messages(row["prompt"])
    texts = [" ".join(message["content"].split()) for message in messages]
    system = texts.pop(0) if messages[0]["role"] == "system" else ""
    return system, "\n".join(texts)


def split_file(iterations: int, test: list[Problem] | None, args: Args) -> tuple[list[Problem], list[Problem]]:
    """A problem for each group of the run, in shuffled passes over the file, and the test set."""
    needed = iterations * args.n_groups
    problems = read_problems(args.task) if needed or test is None else []
    test = test or [problem for problem in problems if is_held_out(problem.row)]
    is_untested = untested(test)
    problems = [problem for problem in problems if is_untested(problem.row)]
    if not test or (needed and not problems):
        raise UsageError(
            f"{args.task} needs more prompts, or another --test-file: no prompt is both trained and tested"
        )
    rng = random.Random(args.seed)
    training: list[Problem] = []
    while len(training) < needed:
        training += rng.sample(problems, len(problems))
    return training[:needed], test


def draw_problems(
    draw: Callable, iterations: int, test: list[Problem] | None, args: Args
) -> tuple[list[Problem], list[Problem]]:
    """A problem for each group of the run, and the test set, which is the same for every seed."""

    def next_problem(rng: random.Random, is_wanted: Callable[[Row], bool]) -> Problem:
        for _ in range(1000):
            drawn = draw(rng)
            if not (isinstance(drawn, tuple | list) and len(drawn) in (2, 3)):
                forms = "(prompt, answer) or (prompt, answer, demonstration)"
                raise UsageError(f"{args.task}: problem(rng) must return {forms}, and gave {drawn!r}")
            row = dict(zip(TEXT_COLUMNS, drawn, strict=False))
            problem = checked(f"{args.task}'s problem {drawn[0]!r:.60}", row)
            if is_wanted(row):
                return problem
        raise UsageError(f"{args.task} has too few different prompts to train on some and hold out others")

    if test is None:
        rng = random.Random(0)
        held_out = [next_problem(rng, is_held_out) for _ in range(20 * args.eval_episodes)]
        different = {prompt_key(problem.row): problem for problem in held_out}
        test = list(different.values())[: args.eval_episodes]
    is_untested = untested(test)

    def is_for_training(row: Row) -> bool:
        return is_untested(row) and bool(args.test_file or not is_held_out(row))

    training = []
    for iteration in range(iterations):
        rng = random.Random(f"{args.seed} {iteration}")
        training += [next_problem(rng, is_for_training) for _ in range(args.n_groups)]
    return training, test


def load_task_module(name: str) -> dict[str, Any]:
    if name in BUILT_IN_TASKS:
        return {"problem": BUILT_IN_TASKS[name]}
    try:
        module = runpy.run_path(name) if name.endswith(".py") else runpy.run_module(name)
    except (ImportError, OSError, SyntaxError) as error:
        kinds = f"one of {list(BUILT_IN_TASKS)}, a file of {list(READERS)}, or a module that loads"
        raise UsageError(f"--task {name} must be {kinds}: {error!r}") from None
    if "problem" not in module:
        raise UsageError(f"--task {name} has no function problem(rng)")
    return module


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Not through `datasets`, which turns "2020-01-01" into a date, and "007" into 7 if another row has a number."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON: {error.msg}") from None


def read_csv(path: Path) -> Iterator[tuple[str, Any]]:
    import pandas

    as_text = dict.fromkeys([*TEXT_COLUMNS, "question"], "string")
    blanks = {"keep_default_na": False, "na_values": [""], "dtype_backend": "numpy_nullable"}  # only they become None
    with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):  # of fields that it would drop
        table = pandas.read_csv(path, dtype=as_text, index_col=False, low_memory=False, **blanks)
    for number, row in enumerate(table.to_dict("records"), 1):
        if re.match(r"""\[\{.*["']role["']: """, str(row.get("prompt")), re.DOTALL):
            raise ValueError(f"row {number} has chat messages, which a CSV turns into mere text")
        yield f"row {number}", row


def read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

    for number, row in enumerate(ParquetFile(path).read().to_pylist(), 1):
        yield f"row {number}", row


READERS = {".jsonl": read_json_lines, ".json": read_json_lines, ".csv": read_csv, ".parquet": read_parquet}
FORMATS = """A .csv file is UTF-8, with its header on the first line, and commas between fields, not semicolons or tabs.
A .jsonl file is UTF-8, with one object on each line. It can hold chat messages, as can a .parquet file."""


def read_problems(name: str) -> list[Problem]:
    path = Path(name).expanduser()
    if not path.is_file() or path.suffix.lower() not in READERS:
        raise UsageError(f"{name} is not a file that ends in one of {list(READERS)}")
    try:
        rows = list(READERS[path.suffix.lower()](path))
    except Exception as error:
        raise UsageError(f"cannot read {name}: {str(error).strip()}\n{FORMATS}") from None
    if not rows:
        raise UsageError(f"{name} has no rows")
    return [checked(f"{name}, {place}", row) for place, row in rows]


def checked(place: str, row: Any) -> Problem:
    if isinstance(row, dict) and "question" in row:  # as GSM8K names it
        row.setdefault("prompt", row["question"])
    if not (isinstance(row, dict) and "prompt" in row):
        raise UsageError(f'{place} needs a "prompt" column, named just so. It has {row!r:.300}\n{FORMATS}')
    prompt = row["prompt"]
    is_text = isinstance(prompt, str) and prompt.strip()
    if not (is_text or (is_chat(prompt) and prompt[-1]["role"] != "assistant")):
        kinds = f'text, or messages that await a reply, each with text as its "content" and a "role" from {ROLES}'
        raise UsageError(f'{place} needs a "prompt": {kinds}. It has {row!r:.300}')
    return Problem(place, row)


# ====================================================== Rewards =======================================================


FINAL_MARK = re.compile(r"</?think>|\\boxed|####")  # a sign that working comes before the answer
NUMBER = re.compile(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")  # so 007 is text


def add_rewards(episodes: list[Episode], task: Task, iteration: int, args: Args) -> None:
    """Call each reward function once for all episodes, as TRL does. None or NaN means that it does not apply."""
    keywords = reward_keywords(episodes, iteration, args)
    weights = dict(zip(task.rewards, args.reward_weights, strict=False))
    for name, function in task.rewards.items() if episodes else ():
        values = function(**keywords)
        if inspect.iscoroutine(values):
            values = asyncio.run_coroutine_threadsafe(values, event_loop()).result()
        if not hasattr(values, "__len__") or len(values) != len(episodes):
            raise RunError(f"the reward {name} must return a list of {len(episodes)} numbers, and gave {values!r}")
        for episode, value in zip(episodes, values, strict=True):
            if value is not None and not math.isnan(float(value)):
                episode.rewards[name] = float(value)
                episode.earned += weights.get(name, 1) * float(value)
    for episode in episodes:
        episode.is_scored = bool(args.env_id or episode.rewards)
        if episode.is_scored and not math.isfinite(episode.total_reward):
            raise RunError(f"NaN or infinite reward from the env or in {episode.rewards}, for {episode.messages}")


@lru_cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client is bound to it, and in a thread, since a notebook runs a loop of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def reward_keywords(episodes: list[Episode], iteration: int, args: Args) -> dict[str, Any]:
    """A list for each column. A completion is text if its prompt was and it has one turn, and otherwise messages."""
    from transformers import TrainerState

    def log_metric(name: str, value: float) -> None:
        for episode in episodes:
            episode.notes[f"metrics/{name}"] = float(value)

    def log_extra(name: str, values: list[Any]) -> None:
        for episode, value in zip(episodes, values, strict=True):
            episode.notes[f"columns/{name}"] = str(value)

    names = {name for episode in episodes for name in episode.columns}
    keywords: dict[str, Any] = {name: [episode.columns.get(name) for episode in episodes] for name in names}
    keywords["prompts"] = keywords.pop("prompt", [])
    keywords["completions"] = []
    for episode, prompt in zip(episodes, keywords["prompts"], strict=True):
        replies = episode.messages[len(as_messages(prompt)) :]
        is_text = isinstance(prompt, str) and not args.env_id
        keywords["completions"].append(replies[0]["content"] if is_text else replies)
    keywords["completion_ids"] = [episode.tokens for episode in episodes]
    keywords["completion_final"] = [episode.final for episode in episodes]
    keywords["completion_cut"] = [episode.cut for episode in episodes]
    keywords["trainer_state"] = TrainerState(global_step=iteration, max_steps=args.iterations)
    return keywords | {"log_metric": log_metric, "log_extra": log_extra}


def load_rewards(args: Args) -> dict[str, Callable]:
    """Each goes by its function's name."""
    rewards: dict[str, Callable] = {}
    for given, text in zip(args.rewards, plain_settings(args)["rewards"], strict=True):
        name = text.rpartition(":")[2]
        while name in rewards:
            name += "_"
        rewards[name] = load_function("--rewards", given)
    return rewards


def module_reward(reward: Callable, completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return list(map(reward, texts, answer))


def answer_reward(completion_final: list[str], answer: list[Any], completion_cut: list[bool], **_: Any) -> list[float]:
    """The default reward. What was cut earns half, so that the model learns to stop."""
    cases = zip(completion_final, answer, completion_cut, strict=True)
    return [credit(final, right) * (0.5 if cut else 1) for final, right, cut in cases]


def credit(completion: str, answer: Any) -> float:
    """1 for the same final answer, and otherwise 0.

    Whole numbers in a list may have any punctuation, and earn the share of the words that are in their right place.
    """
    written = final_answer(completion)
    if comparable(written) == comparable(final_answer(str(answer_text(answer)))):
        return 1.0
    if not isinstance(answer, list):
        return 0.0
    words = re.findall(r"(?:(?<![\w.])-?\.?)?\w+(?:\.\d+)*", written)
    preamble = len(re.findall(r"\w+", re.split(r"\w*\d", written)[0]))
    in_place = sum(comparable(word) == [number] for word, number in zip(words[preamble:], answer, strict=False))
    return in_place / max(len(words), len(answer))


def final_answer(text: str) -> str:
    """Of what follows </think>: what the last \\boxed{} holds, or else what follows ####, or else all of it."""
    text = text.rpartition("</think>")[2]
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    _, box, inside = text.rpartition("\\boxed{")
    depths = list(accumulate((character == "{") - (character == "}") for character in inside))
    if box and -1 in depths:
        return inside[: depths.index(-1)].strip()
    return text.rpartition("####")[2].strip()


def comparable(text: str) -> list[Any]:
    """Its words, without a last full stop, and with numbers and truth values however they are spelled."""
    words = unicodedata.normalize("NFC", text).removesuffix(".").split()
    words = [word.lower() if word.lower() in ("true", "false") else word for word in words]
    return [Decimal(word.replace(",", "")) if NUMBER.fullmatch(word) else word for word in words]


def answer_text(answer: Any) -> str | None:
    """How an answer is written, or None if there is none that `credit` can check."""
    if isinstance(answer, list) and all(type(number) is int for number in answer):
        return " ".join(map(str, answer)) or None
    if not isinstance(answer, str | int | float) or str(answer).strip().lower() in ("", "nan"):
        return None
    return np.format_float_positional(answer, trim="-") if isinstance(answer, float) else str(answer).strip()


# =================================================== Built-in tasks ===================================================


def sort_problem(rng: random.Random) -> tuple[str, list[int]]:
    digits = rng.sample(range(10), 3)
    return "Sort: {} {} {}".format(*digits), sorted(digits)


def larger_problem(rng: random.Random) -> tuple[str, list[int]]:
    first, second = rng.sample(range(10, 100), 2)
    return f"{first} or {second}? Write the larger number.", [max(first, second)]


def count_problem(rng: random.Random) -> tuple[str, list[int]]:
    first, length = rng.randint(10, 95), rng.randint(3, 5)
    return f"Count from {first} to {first + length - 1}.", list(range(first, first + length))


class Calculator(gym.Env):
    """A product too hard to guess. A message such as calc(12 * 34) gets its result, and any other is the answer."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        first, second = self.np_random.integers(100, 1000, 2).tolist()
        self.product = first * second
        return f"What is {first} * {second}? You may use calc().", {"demonstration": f"calc({first} * {second})"}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        call = re.fullmatch(r"calc\((\d{1,18}) *([-+*]) *(\d{1,18})\)", final_answer(action))
        if call:
            operation = {"+": operator.add, "-": operator.sub, "*": operator.mul}[call[2]]
            result = operation(int(call[1]), int(call[3]))
            return f"Result: {result}", 0.0, False, False, {"demonstration": str(result)}
        is_right = credit(action, self.product) == 1
        return "", float(is_right), True, False, {"is_success": is_right}


BUILT_IN_TASKS = {"sort": sort_problem, "larger": larger_problem, "count": count_problem}


# ===================================================== Evaluation =====================================================


class Record(NamedTuple):
    """What is kept of an episode."""

    messages: list[Message]
    numbers: dict[str, float]  # under their metrics' names
    columns: dict[str, str]  # from a reward function's log_extra

    @property
    def total_reward(self) -> float:
        return self.numbers.get("charts/episodic_return", math.nan)


def records_of(episodes: list[Episode], args: Args) -> list[Record]:
    """Of every process's episodes."""
    records = []
    for episode in episodes:
        numbers = {
            "charts/episodic_length": episode.length,
            "charts/turns": len(episode.turns),
            "charts/cut": episode.cut,
            "charts/unscored": not episode.is_scored,
            "losses/entropy": sum(turn.entropy for turn in episode.turns) / max(1, episode.length),
        }
        if episode.is_scored:
            numbers["charts/episodic_return"] = episode.total_reward
        if "is_success" in episode.info:
            numbers["charts/exact"] = episode.is_right
        numbers |= {f"rewards/{name}": value for name, value in episode.rewards.items()}
        numbers |= {name: value for name, value in episode.notes.items() if name.startswith("metrics/")}
        columns = {name: value for name, value in episode.notes.items() if name.startswith("columns/")}
        records.append(Record(episode.messages, numbers, columns))
    records = gathered(records)
    if args.env_id and any("charts/exact" in record.numbers for record in records):
        for record in records:  # an episode that never came to a verdict is not right
            record.numbers.setdefault("charts/exact", False)
    return records


def averages(rows: list[dict[str, float]]) -> dict[str, float]:
    """Each key's mean over the rows that have it."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: float(np.mean([row[key] for row in rows if key in row])) for key in keys}


def conversation(record: Record) -> str:
    return " -> ".join(repr(message["content"]) for message in record.messages)


def evaluate(policy: Policy, task: Task, args: Args) -> list[Record]:
    """Play the test set, which training never sees, with the likeliest tokens."""
    episodes = task.start(own_share(task.test_seeds))
    play(episodes, policy, args)
    add_rewards(episodes, task, args.iterations, args)
    return records_of(episodes, args)


class Summary(dict[str, float]):
    """What `train` returns: the entries of summary.json, and the run's folder as `run_dir`."""

    run_dir: Path


def score(records: list[Record], args: Args, folder: Path | None) -> Summary:
    """Sum up an evaluation, and add its settings and every conversation to the folder's evaluations.jsonl."""
    returns = [record.numbers.get("charts/episodic_return") for record in records]
    scored = [each for each in returns if each is not None]
    summary = Summary(eval_return_std=float(np.std(scored))) if scored else Summary()
    for key, mean in averages([record.numbers for record in records]).items():
        name = re.sub(r"^(charts|losses)/(episodic_)?", "", key)
        summary[f"eval_{name}_mean"] = mean
    if folder and is_first_process():
        summary.run_dir = folder
        row = {"settings": plain_settings(args), **summary, "returns": returns}
        row["conversations"] = [record.messages for record in records]
        with suppress(OSError), open(folder / "evaluations.jsonl", "a", encoding="utf-8") as file:  # may be read-only
            print(json.dumps(row, default=str), file=file)
    return summary


def show(records: list[Record], title: str) -> None:
    found = averages([record.numbers for record in records])
    lines = [f"  {conversation(record)}" for record in records[:4]]
    lines += [f"Mean of {key}: {mean:.3f}" for key, mean in found.items() if key.startswith("rewards/")]
    lines.append(f"Cut: {found['charts/cut']:.1%}")
    if "charts/exact" in found:
        lines.append(f"Exactly right: {found['charts/exact']:.1%}")
    if found["charts/unscored"]:
        lines.append(f"Scored by no reward, and left out: {found['charts/unscored']:.1%}")
    returns = [record.total_reward for record in records if not record.numbers["charts/unscored"]]
    mean, spread = (np.mean(returns), np.std(returns)) if returns else (math.nan, math.nan)
    lines.append(f"{title}: mean return {mean:.3f} ± {spread:.3f} over {len(returns)} episodes")
    if is_first_process():
        say("\n".join(lines))


def say(text: str) -> None:
    try:
        with tqdm.external_write_mode():  # above the progress bar
            print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has had enough, which is no reason to stop the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def digits(number: float) -> str:
    """At least one decimal and three significant digits, and no exponent."""
    decimals = 2 - math.floor(math.log10(abs(number))) if number else 1
    return f"{number:.{max(1, decimals)}f}"


def evaluate_only(policy: Policy, task: Task, args: Args) -> Summary:
    """A saved run, or with --iterations 0 the model as it is."""
    if args.evaluate:
        policy.load_state_dict(read_checkpoint(args.evaluate)["agent"])
    check_problems(task, policy, args)
    records = evaluate(policy, task, args)
    show(records, "Evaluation")
    return score(records, args, saved_path(args.evaluate).parent if args.evaluate else None)


# =================================================== The run folder ===================================================

FORMAT_VERSION = 5
CHECKPOINT_SECONDS = 60
TIED = """Every group has tied for 10 iterations, so nothing can be learned: GRPO needs rewards that differ.
Unless the task is solved, give answers or partial credit, or raise --temperature, --ent-coef or --max-new-tokens."""


class Run(ExitStack):
    """The run folder, the progress bar and wandb. However a run stops, it resumes from its last checkpoint.

    Every process keeps count, and only the first one writes.
    """

    def __init__(self, args: Args, callback: Callable | None, **parts: Any) -> None:
        super().__init__()
        self.args, self.on_row, self.parts, self.agent = args, callback, parts, parts["agent"]
        self.task_name = args.env_id or args.task
        name = re.sub(r"[^\w.-]", "-", f"{self.task_name[-80:]}__{args.exp_name[:30]}__{args.seed}")
        new_folder = f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.folder = saved_path(args.resume).parent if args.resume else Path(args.run_dir or new_folder).expanduser()
        self.iteration, self.global_step, self.seconds, self.next_save = 0, 0, 0.0, 0.0
        self.ended_early, self.wandb_id, self.tied_for = False, None, 0
        self.wandb: Any = None

    def __enter__(self) -> "Run":
        self.config = config_of(self.args) | {"env_id": self.task_name}
        if is_first_process():
            self.open_folder()
        elif self.args.resume:
            self.restore()
        hidden = None if is_first_process() else True
        bar = tqdm(initial=self.iteration, total=self.args.iterations, unit="iteration", disable=hidden)
        self.bar, self.started = self.enter_context(bar), time.monotonic() - self.seconds
        return self

    def open_folder(self) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.lock()
            if self.args.resume:
                self.restore()
                self.drop_later_rows()
            elif any(
                (self.folder / name).exists() for name in ("checkpoint.pt", "config.json", "metrics.jsonl", "model")
            ):
                raise UsageError(f"--run-dir {self.folder} already holds a run: --resume it, or choose another folder")
            if self.args.track:
                self.open_wandb()
            on_failure.pop_all()
        say(f"Run folder: {self.folder}")
        self.push(self.say_how_to_resume)

    def lock(self) -> None:
        """The system drops this lock when the process ends, however it ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False))
        except filelock.Timeout:
            raise UsageError(f"{self.folder} is in use by another process: wait for it, or stop it") from None
        except OSError as error:  # some file systems have no locks
            print(f"{self.folder} cannot be locked ({error}), so start no second run in it", file=sys.stderr)

    def restore(self) -> None:
        """No generator is saved, since every random number follows from the seed and the iteration."""
        saved = read_checkpoint(self.folder)
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
        self.iteration, self.global_step = saved["iteration"], saved["global_step"]
        self.seconds, self.wandb_id = saved["train_seconds"], saved["wandb_id"]

    def drop_later_rows(self) -> None:
        kept = [row for row in self.read_rows() if row["global_step"] <= self.global_step]  # later ones will come again
        self.write("metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in kept))
        if not self.is_over():
            (self.folder / "summary.json").unlink(missing_ok=True)

    def read_rows(self) -> Iterator[dict[str, float]]:
        path = self.folder / "metrics.jsonl"
        for line in path.read_text("utf-8-sig").splitlines() if path.exists() else ():
            with suppress(ValueError):  # a killed run may have left half a row
                yield json.loads(line)

    def write(self, name: str, content: str | dict[str, Any]) -> None:
        """Text or a checkpoint. Write, then rename, so that a crash or a full disk leaves the old file whole."""
        with open(self.folder / f"{name}.tmp", "wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                torch.save(tree_map_only(Tensor, Tensor.cpu, content), file)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(self.folder / name)

    def save(self) -> None:
        """The next one waits twenty times as long as this took, so that a large model or a slow disk still trains."""
        began = time.monotonic()
        if not all(tensor.isfinite().all() for tensor in self.agent.trained().values()):
            raise RunError(f"NaN or infinite weight at step {self.global_step}")
        state = {"format_version": FORMAT_VERSION, "script": SCRIPT, "settings": plain_settings(self.args)}
        state |= {"iteration": self.iteration, "global_step": self.global_step, "train_seconds": self.seconds}
        state |= {"wandb_id": self.wandb_id}
        state |= {key: part.state_dict() for key, part in self.parts.items()}
        self.write("checkpoint.pt", state)
        self.write("config.json", json.dumps(self.config, indent=2))
        self.next_save = time.monotonic() + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - began))

    def is_over(self) -> bool:
        return self.ended_early or self.iteration >= self.args.iterations

    def score_before(self, task: Task) -> None:
        if self.iteration == 0:
            show(evaluate(self.agent, task, self.args), "Before")
            self.started = time.monotonic()  # this was not training time

    def record(self, episodes: list[Episode], metrics: dict[str, float]) -> None:
        """Close an iteration: log it, and save if it is time to."""
        records = records_of(episodes, self.args)
        self.iteration += 1
        self.global_step += int(sum(record.numbers["charts/episodic_length"] for record in records))
        self.seconds = time.monotonic() - self.started
        row = {"global_step": self.global_step, "charts/SPS": self.global_step / self.seconds}
        row["charts/learning_rate"] = self.parts["optimizer"].param_groups[0]["lr"]
        row |= averages([record.numbers for record in records]) | metrics
        check_finite(self.global_step, **row)
        if is_first_process():
            self.append(row)
            self.report(row, records)
        wants_to_end = self.on_row is not None and self.on_row(row) in (False,)
        self.ended_early = any(gathered([wants_to_end]))

    def append(self, row: dict[str, float]) -> None:
        if not (self.next_save or self.args.resume):  # before the first row, so that any folder in use can be resumed
            self.save()
        with open(self.folder / "metrics.jsonl", "a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)
        if time.monotonic() > self.next_save:
            self.save()

    def report(self, row: dict[str, float], records: list[Record]) -> None:
        if self.wandb:
            names = list(records[0].columns)
            cells = [[conversation(each), each.total_reward, *map(each.columns.get, names)] for each in records]
            table = sys.modules["wandb"].Table(["conversation", "reward", *names], cells)
            self.wandb.log(row | {"completions": table})
        if self.iteration % 5 == 1:
            say(f"  {conversation(records[0])} earns {records[0].total_reward:.2f}")
        is_stuck = row["charts/tied_groups"] == 1 and row.get("charts/exact") != 1
        self.tied_for = self.tied_for + 1 if is_stuck else 0
        if self.tied_for == 10:
            say(TIED)
        if "charts/episodic_return" in row:
            self.bar.set_description_str(f"return {digits(row['charts/episodic_return'])}", refresh=False)
        self.bar.update()

    def finish(self, task: Task) -> Summary:
        self.bar.close()
        if is_first_process():
            self.save()
        records = evaluate(self.agent, task, self.args)
        summary = score(records, self.args, self.folder)
        summary |= {"global_step": self.global_step, "train_seconds": self.seconds}
        if is_first_process():
            self.write("summary.json", json.dumps(summary, indent=2))
            self.agent.export(self.folder)  # last, since merging an adapter may run out of memory
            say(f"Model: {self.folder / 'model'}\nLearning curve: {self.draw_curve()}")
        show(records, "Evaluation")
        if self.wandb:
            self.wandb.log({"global_step": self.global_step, "eval/episodic_return": summary.get("eval_return_mean")})
        return summary

    def draw_curve(self) -> Path:
        """The return in training."""
        import matplotlib.figure
        import matplotlib.ticker

        rows = [row for row in self.read_rows() if "charts/episodic_return" in row]
        with matplotlib.rc_context({"font.size": 20, "text.parse_math": False, "axes.grid": True}):
            figure = matplotlib.figure.Figure((12.8, 7.2), dpi=125, layout="constrained")
            axes = figure.subplots()
            steps, returns = ([row[key] for row in rows] for key in ("global_step", "charts/episodic_return"))
            axes.plot(steps, returns, ".-", linewidth=3)
            axes.set(title=f"{self.args.exp_name} on {self.task_name}", xlabel="tokens", ylabel="return in training")
            axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
            figure.savefig(self.folder / "curve.png")
        return self.folder / "curve.png"

    def say_how_to_resume(self, _: Any, error: BaseException | None, __: Any) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit) and (self.folder / "checkpoint.pt").exists():
            command = f"train(Args(resume={str(self.folder)!r}))"  # in a notebook, where there is no file
            if "__file__" in globals():
                command = shlex.join([sys.executable, __file__, "--resume", str(self.folder)])
                command += " --cuda" if self.args.cuda else ""
            say(f"Learning curve: {self.draw_curve()}\nStopped. Continue from the last checkpoint with:\n{command}")

    def open_wandb(self) -> None:
        import wandb

        entity, project, name = self.args.wandb_entity, self.args.wandb_project_name, self.folder.name
        with refusing("--track cannot start wandb. WANDB_MODE=offline logs locally", wandb.Error):
            self.wandb = wandb.init(entity, project, name=name, id=self.wandb_id, resume="allow", reinit="create_new")
        self.wandb_id = self.wandb.id
        self.wandb.config.update(self.config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")
        self.push(self.close_wandb)

    def close_wandb(self, _: Any, error: BaseException | None, __: Any) -> None:
        status = getattr(error, "code", int(error is not None))
        try:
            if status == 143:  # SIGTERM
                self.wandb.mark_preempting()
            self.wandb.finish(status)
        except Exception:  # a signal to the whole job has stopped wandb's own process too
            with suppress(Exception):
                sys.modules["wandb"].teardown()  # or it would fail again at exit, with a traceback


# ===================================================== Saved runs =====================================================


def saved_path(source: Any) -> Path:
    """A run's folder stands for its checkpoint."""
    path = Path(source).expanduser()
    return path / "checkpoint.pt" if path.is_dir() else path


def read_checkpoint(source: str | Path, glance: bool = False) -> dict[str, Any]:
    """From a run folder or its .pt file, in today's format. A `glance` neither reads the weights nor checks them."""
    path = saved_path(source)
    with refusing(f"{path} is missing, cut short or damaged", Exception), zipfile.ZipFile(path) as archive:
        if not glance and archive.testzip():  # torch.load would not notice
            raise zipfile.BadZipFile("a checksum is wrong")
        saved = torch.load(path, "cpu", weights_only=True, mmap=glance)
    return upgraded(saved)


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    return saved if saved.get("format_version") == FORMAT_VERSION else companion("old_runs:upgraded", saved)


def plain_settings(args: Args) -> dict[str, Any]:
    """As they are saved: in JSON's types, with each wrapper as its name."""

    def plain(value: Any) -> Any:
        if callable(value):
            return f"{value.__module__}:{getattr(value, '__name__', type(value).__name__)}"
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(vars(args), default=plain))


def config_of(args: Args) -> dict[str, Any]:
    """For config.json and wandb. By the checksum, a report keeps an edited script's runs apart from the original's."""
    packages = "torch", "gymnasium", "transformers", "peft"
    versions = {name: str(sys.modules[name].__version__) for name in packages if sys.modules.get(name)}
    if "__file__" in globals():
        versions |= {"file": __file__, "checksum": f"{zlib.crc32(Path(__file__).read_bytes()):08x}"}
    return plain_settings(args) | {"script": SCRIPT, "versions": versions | {"format": FORMAT_VERSION}}


def load_args(source: str | Path) -> Args:
    """The settings of a run's folder, config.json or .pt file, ready to train the same run again in a new folder."""
    if str(source).endswith(".json"):
        config = json.loads(Path(source).expanduser().read_bytes())
        if config["env_id"] == config.get("task"):  # reports and wandb find a task's name there
            config["env_id"] = None
        script, version = config.pop("script"), config.pop("versions", {}).get("format", 0)
        saved = upgraded({"format_version": version, "script": script, "settings": config})
    else:
        saved = read_checkpoint(source, glance=True)
    defaults = vars(Args())
    settings = defaults | saved["settings"] | {"run_dir": None, "resume": None, "cuda": False}
    if saved["script"] != SCRIPT or len(settings) > len(defaults):
        raise UsageError(f"{source} was written by {saved['script']}.py or an edited copy: open it with that file")
    return Args(**settings)


# ============================================ Checks and the command line =============================================

POSITIVE = """n_groups temperature clip_coef clip_coef_high update_epochs learning_rate max_new_tokens max_turns
    piece_tokens eval_episodes"""
NOT_NEGATIVE = "iterations kl_coef ent_coef lora_rank"
RANGES = {"group_size": (2, math.inf), "seed": (0, 2**32 - 1)}


class UsageError(ValueError):
    """The command cannot work as given. Raised before anything is written; exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on. Its last checkpoint stands; exit status 1."""


@contextmanager
def refusing(problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Where these errors come from a mistake in the command, they get a message in place of a traceback."""
    try:
        yield
    except errors as error:
        raise UsageError(f"{problem}: {error}") from None


def check_finite(step: int, /, **values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise RunError(f"NaN or infinite {name} at step {step}")


def companion(name: str, *arguments: Any) -> Any:
    """Call a function of vector_envs.py or old_runs.py, which gets this script as its first argument."""
    with refusing(f"this command needs {name.split(':')[0]}.py from single-file-rl beside the script", ImportError):
        function = pkgutil.resolve_name(name)
    return function(sys.modules[__name__], *arguments)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UsageError(otherwise)


def check_args(args: Args) -> None:
    for name in *POSITIVE.split(), *NOT_NEGATIVE.split(), *RANGES:
        low, high = RANGES.get(name, (0, math.inf))
        if (value := getattr(args, name)) is not None:
            problem = f"{flag(name)} is {value}, but must be"
            require(value > 0 or name not in POSITIVE.split(), f"{problem} above 0")
            require(low <= value <= high and value < math.inf, f"{problem} a finite number from {low} to {high}")
    if args.env_id and (args.task != Args.task or args.test_file):
        raise UsageError(f"--env-id {args.env_id} takes the place of --task and --test-file: give one or the other")
    if args.reward_weights and np.isfinite(args.reward_weights).sum() != len(args.rewards):
        raise UsageError(f"--reward-weights needs a finite number for each of the {len(args.rewards)} --rewards")
    if not args.env_id and json_object(args.env_kwargs, "--env-kwargs"):
        raise UsageError("--env-kwargs needs --env-id")
    paths = args.run_dir, args.resume, args.evaluate, args.task, args.test_file, args.env_id
    require("" not in paths, "a path is empty")
    require(not args.cuda or torch.cuda.is_available(), "--cuda was given, but torch finds no CUDA device")


def load_function(option: str, name: Any) -> Callable:
    with refusing(f"{option} cannot load {name} as module:function", ImportError, AttributeError, ValueError):
        function = name if callable(name) else pkgutil.resolve_name(name)
        require(callable(function) and function is not partial, "not a function. Give a run's lambda or partial again")
    return function


def json_object(text: str, setting: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise UsageError(f'{setting} must be a JSON object like {{"name": false}}, not {text}') from None


def same_path(first: str | Path, second: str | Path) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def inherited(given: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The settings that --resume or --evaluate brings, and the names of those that must not change."""
    free = {"cuda", "piece_tokens", "run_dir", "eval_episodes", "model"}  # the model is known by its weights
    if given.get("resume"):
        saved = vars(load_args(given["resume"]))
        return saved, saved.keys() - free - {"resume", "iterations", "track", "wandb_project_name", "wandb_entity"}
    if given.get("evaluate"):
        saved = vars(load_args(given["evaluate"]))
        free |= {"evaluate", "task", "test_file", "rewards", "env_id", "env_kwargs", "seed"}
        return saved, saved.keys() - free - {"max_new_tokens", "max_turns", "dtype"}
    return {}, set()


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """Every setting: as given, or else as in a saved run, or else its default."""
    if os.getcwd() not in sys.path:  # where a user's own modules are
        sys.path.append(os.getcwd())
    defaults = {x.name: x.default_factory() if callable(x.default_factory) else x.default for x in fields(Args)}
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"Args has no setting {', '.join(unknown)}")
    saved = inherited(given)[0] if len(given) < len(defaults) else {}  # a whole set must outlive any run that it names
    settings = defaults | saved | given
    for name, value in settings.items():
        kind: Any = type(defaults[name])
        if issubclass(kind, tuple | Path):  # JSON has neither, and a program may give a single item
            settings[name] = (value,) if kind is tuple and (isinstance(value, str) or callable(value)) else kind(value)
    return settings


def settled(args: Args) -> Args:
    """A checked copy of the settings, with each in the form in which it is saved."""
    args = replace(args)
    check_args(args)
    brought, fixed = inherited(vars(args))
    defaults = replace(args, **brought)
    ours, saved = plain_settings(args), plain_settings(defaults)
    for name in sorted(fixed & ours.keys()):
        if ours[name] != saved[name]:
            raise UsageError(f"{flag(name)} {ours[name]} conflicts with the saved run, which has {saved[name]}")
    if args.evaluate and args.task != defaults.task and args.test_file and args.test_file == defaults.test_file:
        raise UsageError(f"the run's --test-file would be scored instead of --task {args.task}: give another, or None")
    if args.evaluate and defaults.test_file and not args.test_file and same_path(args.task, defaults.task):
        raise UsageError("--test-file None would score prompts that the run trained on, since it held none out")
    if args.evaluate and args.run_dir:
        raise UsageError("--evaluate writes to the evaluated run's folder, so it takes no --run-dir")
    source = args.resume or args.evaluate
    if source and ours["model"] != saved["model"] and "checksums" not in read_checkpoint(source, True)["agent"]:
        raise UsageError(f"--model must stay {saved['model']}, since this run was saved with no checksum of it")
    if args.resume:
        if args.run_dir and not same_path(args.run_dir, saved_path(args.resume).parent):
            raise UsageError("--resume goes on in the run's folder. For a new run, give its model/ as --model")
        taken = read_checkpoint(args.resume, glance=True)["iteration"]
        if args.iterations < taken:
            raise UsageError(f"--iterations {args.iterations} conflicts with the run's {taken} iterations so far")
    return args


def parse_args(argv: list[str]) -> Args:
    """tyro, twice, since a flag may bring other defaults. A switch may also take True or False, as sweeps give it."""
    line = "\0".join(argv)  # no word can hold this character
    for name in (each.name for each in fields(Args) if isinstance(each.default, bool)):
        spelling = "(?i)--" + name.replace("_", "[-_]") + "[=\0]"
        line = re.sub(spelling + "true", flag(name), line)
        line = re.sub(spelling + "false", flag(f"no_{name}"), line)
    words = line.split("\0") if argv else []
    typed = vars(tyro.cli(Args, args=words))
    defaults = Args(**{name: typed[name] for name in ("paper", "resume", "evaluate", "init_from") if typed.get(name)})
    return tyro.cli(Args, args=words, default=defaults)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # which leaves through the `with` blocks, as Ctrl-C does
    try:
        train(parse_args(sys.argv[1:]))
    except (UsageError, RunError, gym.error.Error) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RunError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook cell, it only defines things
    main()
