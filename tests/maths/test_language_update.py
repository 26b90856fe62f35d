"""grpo_language.py's sampling, advantages and gradients, on tiny models with random weights."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import zscore
from tiny_models import (
    END,
    KINDS,
    TEMPLATE,
    gradients,
    groups_of,
    plain_log_probs,
    rows,
    save_model,
    script_replies,
    small_args,
    weights,
    write_lines,
    write_task,
)
from torch.testing import assert_close

import grpo_language as language


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_and_scoring_against_a_plain_pass_on_unpadded_text(kind):
    save_model(kind=kind)
    policy = language.Policy(small_args(temperature=1.7, max_new_tokens=14, ent_coef=0.1))
    prompts = [tuple(policy.tokenizer.encode(text)) for text in ("1", "Sort: 4 2 7", "3 4 5")] * 3
    turns = [language.Turn(prompt, random.Random(n)) for n, prompt in enumerate(prompts)]
    policy.sample(turns)
    assert len({len(turn.completion) for turn in turns}) > 1
    scores = policy(turns + turns)
    for n, turn in enumerate(turns):
        length, noise = len(turn.completion), random.Random(n)
        assert END not in turn.completion[:-1] and (turn.completion[-1] == END or length == 14)
        expected = plain_log_probs(policy.model, turn.prompt, turn.completion, 1.7).detach()
        drawn = [int((row.exp().cumsum(0) < 1 - noise.random()).sum()) for row in expected]
        assert list(turn.completion) == drawn
        entropy = torch.distributions.Categorical(logits=expected).entropy()
        assert turn.entropy == pytest.approx(entropy.sum().item(), abs=1e-3)
        for row in n, n + len(turns):
            assert scores.real[row].sum() == length
            assert_close(scores.log_probs[row, :length], expected[range(length), drawn], atol=1e-4, rtol=0)
            assert_close(scores.entropy[row, :length], entropy, atol=1e-4, rtol=0)


def test_advantages_against_scipy_and_ties_despite_rounding():
    returns = np.array([0.0, 1, 0.5])
    assert language.zscore_advantages(returns, True) == pytest.approx(zscore(returns))
    assert language.zscore_advantages(returns, False).tolist() == [-0.5, 0.5, 0]
    for tied in [0.1 + 0.2, 0.3, 0.3], [0.0, 0, 0]:
        assert not language.zscore_advantages(np.array(tied), True).any()


def plain_gradients(policy, reference, groups, args):
    """One unpadded turn at a time, with the conversation so far written out by hand."""
    episodes = [episode for group in groups for episode in group]
    advantages = np.nan_to_num(zscore([[episode.total_reward for episode in group] for group in groups], 1)).flat
    losses = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        text, terms = "s:;", []
        for n, turn in enumerate(episode.turns):
            text += f"u:{episode.messages[2 * n]['content']};a:"
            prompt = tuple(policy.tokenizer.encode(text, split_special_tokens=True))
            text += f"{episode.messages[2 * n + 1]['content']};"
            new, anchor = (plain_log_probs(model, prompt, turn.completion) for model in (policy.model, reference))
            entropy = torch.distributions.Categorical(logits=new).entropy().clamp(max=language.MAX_ENTROPY)
            new, anchor = (each[range(len(each)), turn.completion] for each in (new, anchor.detach()))
            kl = (anchor - new).exp() - (anchor - new) - 1
            terms.append(-advantage * new + args.kl_coef * kl - args.ent_coef * entropy)
        losses.append(torch.cat(terms))
    loss = torch.cat(losses).mean() if args.loss_mean == "step" else sum(x.mean() for x in losses) / len(losses)
    found = torch.autograd.grad(loss, list(policy.trained().values()))
    norm = torch.cat([each.flatten() for each in found]).norm()
    return {name: each / max(1, norm) for name, each in zip(policy.trained(), found, strict=True)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"loss_mean": "episode", "kl_coef": 0.3, "ent_coef": 0.2}),
        ("llama", {"lora_rank": 2, "kl_coef": 0.3}),
        *(pytest.param(kind, {}, marks=pytest.mark.slow) for kind in KINDS if kind != "llama"),
    ],
)
def test_the_gradient_of_several_turns_is_the_plain_one_however_it_is_cut(kind, settings, monkeypatch):
    monkeypatch.setattr(language, "MAX_ENTROPY", 2.6)  # which some of this model's tokens pass
    save_model(kind=kind, template=TEMPLATE)
    args = small_args(env_id="text_envs:Chat-v0", n_groups=4, group_size=3, **settings)
    args.env_kwargs = f'{{"mute": [{language.make_task(args).training_seeds[0]}]}}'  # so one group ties
    policy = language.Policy(args)
    snapshot, reference = policy.snapshot(), copy.deepcopy(policy.model)
    for parameter in policy.trained().values():
        parameter.data += 0.02 * torch.randn_like(parameter)
    groups = groups_of(policy, args)
    assert len({len(group[0].turns) for group in groups}) > 1
    expected = plain_gradients(policy, reference, groups, args)
    for size in 1, 40, 10**6:
        found, metrics = gradients(policy, groups, replace(args, piece_tokens=size), snapshot if args.kl_coef else None)
        assert_close(found, expected, atol=2e-5, rtol=1e-3)
        assert metrics["charts/tied_groups"] >= 0.25


def test_no_pass_grows_with_the_batch_and_a_long_prompt_pads_no_other(monkeypatch):
    shapes, predict = [], language.Policy.predict

    def noting(policy, tokens, mask, cache, keep):
        shapes.append((torch.is_grad_enabled(), len(mask), mask.shape[1], keep))
        return predict(policy, tokens, mask, cache, keep)

    monkeypatch.setattr(language.Policy, "predict", noting)
    problems = [{"prompt": prompt} for prompt in ("1" * 300, "2", "34")]
    files = {"task": write_lines("a.jsonl", problems), "test_file": write_lines("b.jsonl", [{"prompt": "5"}])}
    args = small_args(**files, rewards=("text_envs:variety",), group_size=60, piece_tokens=48, max_new_tokens=4)
    policy = language.Policy(args)
    gradients(policy, groups_of(policy, args), args)
    assert max(count * keep for scoring, count, _, keep in shapes if scoring) <= 48
    assert max(count * width for scoring, count, width, _ in shapes if not scoring) <= language.SAMPLING_ROOM * 48
    assert max(count for _, count, width, _ in shapes if width >= 300) <= 5 < max(count for _, count, *_ in shapes)


def test_batching_changes_no_sample():
    args = small_args(task=write_task("len(completion)"))
    policy = language.Policy(args)
    whole, split = (groups_of(policy, replace(args, piece_tokens=size)) for size in (10**6, 1))
    assert [[each.messages for each in group] for group in whole] == [[e.messages for e in group] for group in split]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loss_mean", "loss_type"), [("step", "dapo"), ("episode", "grpo")])
def test_two_epochs_losses_and_gradients_against_trl_on_the_same_completions(loss_mean, loss_type):
    import datasets
    import trl

    task = write_task("len(set(completion))", "'7' * rng.randint(1, 30), None")
    settings = {"kl_coef": 0.3, "clip_coef": 0.02, "clip_coef_high": 0.04, "update_epochs": 2, "temperature": 1.3}
    args = small_args(task=task, loss_mean=loss_mean, piece_tokens=20, **settings)
    policy, reference = language.Policy(args), language.Policy(args)
    reference.model.lm_head.weight.data *= 0.8
    groups, steps = groups_of(policy, args), []
    optimizer = torch.optim.SGD(policy.parameters(), 0.02)

    def note(*_):
        found = {name: each.grad.clone() for name, each in policy.model.named_parameters() if each.requires_grad}
        steps.append((copy.deepcopy(policy.model), found))

    optimizer.register_step_pre_hook(note)
    metrics = language.update(policy, reference.snapshot(), optimizer, groups, args)
    assert 0 < metrics["losses/clipfrac"] < 1

    config = {"loss_type": loss_type, "beta": 0.3, "epsilon": 0.02, "epsilon_high": 0.04, "temperature": 1.3}
    config |= {"use_bias_correction_kl": False, "use_cpu": True, "bf16": False}
    data = datasets.Dataset.from_dict({"prompt": ["7"]})
    trainer = trl.GRPOTrainer("tiny", len, trl.GRPOConfig("out", **config), data, processing_class=policy.tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    turns = [episode.turns[0] for group in groups for episode in group]
    prompts, mask = policy.padded([turn.prompt for turn in turns], "left")
    completions, real = policy.padded([turn.completion for turn in turns], "right")
    whole = torch.cat([prompts, completions], 1), torch.cat([mask, real], 1)
    model = trainer.model

    def their_log_probs(source):
        model.load_state_dict(source.state_dict())
        return trainer._get_per_token_logps_and_entropies(model, *whole, completions.shape[1])[0].detach()

    rewards = [[len(set(episode.messages[-1]["content"])) for episode in group] for group in groups]
    inputs = {"prompt_ids": prompts, "prompt_mask": mask, "completion_ids": completions, "completion_mask": real}
    inputs["num_items_in_batch"] = real.sum()
    inputs["advantages"] = torch.tensor(zscore(rewards, 1)).nan_to_num().flatten().float()
    inputs["old_per_token_logps"] = their_log_probs(steps[0][0])
    inputs["ref_per_token_logps"] = their_log_probs(reference.model)
    model.get_input_embeddings().requires_grad_(False)
    for ours, found in steps:
        model.load_state_dict(ours.state_dict())
        model.zero_grad()
        loss = trainer._compute_loss(model, inputs)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert_close(found, {name: model.get_parameter(name).grad for name in found}, atol=1e-5, rtol=1e-3)
    assert metrics["losses/policy_loss"] + 0.3 * metrics["losses/reference_kl"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_step_that_bfloat16_would_round_away_is_kept(lora_rank):
    settings = {"task": write_task("len(set(completion))"), "dtype": "bfloat16", "lora_rank": lora_rank}
    args = small_args(**settings, learning_rate=1e-6, iterations=2)
    language.seed_global_generators(args.seed)
    policy, seen = language.Policy(args), set()
    policy.model.get_output_embeddings().register_forward_hook(lambda *given: seen.add(given[2].dtype))
    groups_of(policy, args)
    assert seen == {torch.bfloat16}
    language.train(args)
    after = weights()
    moves = torch.cat([(after[name] - before).abs().flatten() for name, before in policy.snapshot().items()])
    assert (moves > 0).float().mean() > 0.9 and moves.max() < 3e-6


@pytest.mark.parametrize(
    ("replies", "reward", "last"),
    [
        (["1", "2", "3"], "completion == answer", "42"),
        (["1", "42", "3"], "completion == answer", "3"),  # one is right already
        (["1", "2", "3"], "completion == '2'", "3"),  # the reward does not like the known answer
    ],
)
def test_the_known_answer_joins_only_a_group_that_it_beats(replies, reward, last, monkeypatch):
    replies = iter(replies)
    script_replies(monkeypatch, lambda _: next(replies) + "<end>")
    args = small_args(task=write_task(reward, "str(rng.randrange(99)), '42', '42'"), n_groups=1, group_size=3)
    policy = language.Policy(args)
    (group,) = groups_of(policy, args)
    language.add_demonstrations([group], policy, language.make_task(args), 0, args)
    assert (len(group), group[0].messages[-1]["content"]) == (3, "1")
    assert group[-1].turns[0].prompt == group[0].turns[0].prompt
    assert policy.tokenizer.decode(group[-1].turns[0].completion) == f"{last}<end>"


@pytest.mark.parametrize("demonstrations", [True, False])
def test_demonstrations_teach_what_sampling_never_finds_and_stay_out_of_the_log(demonstrations):
    task = write_task("completion == answer", "f'{rng.randrange(1000)}:', 'Sort', 'Sort'")
    save_model(initializer_range=0.02)  # whose first samples are nearly uniform
    summary = language.train(small_args(task=task, iterations=25, learning_rate=1e-2, demonstrations=demonstrations))
    first = rows()[0]
    assert (first["charts/episodic_return"], first["charts/exact"]) == (0, 0)
    assert first["charts/demonstrated_groups"] == summary["eval_exact_mean"] == demonstrations


@pytest.mark.parametrize(
    ("text", "answer", "credit"),
    [
        ("1, 2, 3", [1, 2, 3], 1),
        ("[1, 2, 3]", [1, 2, 3], 1),
        ("1 3 2", [1, 2, 3], 1 / 3),
        ("So 1 2 3", [1, 2, 3], 0.75),
        ("1 2 3 so", [1, 2, 3], 0.75),
        ("1 2 3 4 5 6", [1, 2, 3], 0.5),
        ("", [1, 2, 3], 0),
        ("61.", [61], 1),
        ("-61", [61], 0),
        ("600.5", [600, 5], 0),
        ("61.5", [61], 0),
        (".5", [5], 0),
        ("\N{MINUS SIGN}600", [600], 0),
        ("\N{MINUS SIGN}600 5", [-600, 5], 1),
        ("1,200", [1200], 1),
        ("100,200", [100, 200], 1),
        ("1,200", 1200.0, 1),
        ("1200.0", "1,200", 1),
        ("12,00", 1200, 0),
        ("3.50", 3.5, 1),
        ("0.0000001", 1e-7, 1),
        ("12345678901234567891", 12345678901234567890, 0),
        ("true", True, 1),
        ("café", "cafe\N{COMBINING ACUTE ACCENT}", 1),
        ("1", True, 0),
        ("<think>3? No.</think>\n\n4", 4, 1),
        ("<think>\\boxed{4}</think>5", 4, 0),
        ("<think>so</think> 1 2", [1, 2], 1),
        ("Not \\boxed{3} but $\\boxed{\\frac{1}{2}}$, I {say}.", "\\frac{1}{2}", 1),
        ("\\boxed{4", 4, 0),
        ("So \\boxed{4}.\n#### Why", 4, 1),
        ("#### Step 1\nSo \\boxed{4}.", 4, 1),
        ("So \\boxed{1200}.", "600 * 2 = <<600*2=1200>>1200\n#### 1,200", 1),
        ("2 * 2 = 4\n#### 5", "It is \\boxed{4}", 0),
        (" New  York.\n", "New York", 1),
        ("new york", "New York", 0),
        ("7", "007", 0),
    ],
)
def test_credit_by_hand(text, answer, credit):
    assert language.credit(text, answer) == credit
