"""The natural gradient and the line search."""

import copy

import pytest
import torch
from helpers import checkpoint, rows, toy, train, trpo
from torch import distributions
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

both_kinds = pytest.mark.parametrize("actions", ["discrete", "lopsided"])


def setup_problem(actions, **settings):
    """A small float64 actor away from its initial weights, and a batch drawn from it."""
    args = trpo.Args(
        **toy(trpo, actions=actions), hidden_dim=4, target_kl=0.01, bound_coef=0, explore_coef=0, **settings
    )
    actor = trpo.make_agent(args).actor.double()
    trpo.set_parameters(actor, 0.5 * torch.randn_like(flat(actor)))
    observations, advantages = torch.randn(40, 2).double(), torch.randn(40).double()
    with torch.no_grad():
        taken = actor(observations).sample()
        batch = trpo.Batch(observations, taken, actor(observations).log_prob(taken), advantages, None, None)
    return args, actor, batch


def flat(actor):
    return parameters_to_vector(actor.parameters()).detach()


def torch_policy(actor, vector, observations):
    names, parameters = zip(*actor.named_parameters(), strict=True)
    parts = [part.view_as(p) for part, p in zip(vector.split([p.numel() for p in parameters]), parameters, strict=True)]
    policy = torch.func.functional_call(actor, dict(zip(names, parts, strict=True)), observations)
    if isinstance(policy, trpo.Categorical):
        return distributions.Independent(distributions.Categorical(logits=policy.log_probs), 1)
    return distributions.Independent(distributions.Normal(policy.mean, policy.log_std.exp()), 1)


def torch_kl(actor, old, new, observations):
    return distributions.kl_divergence(*(torch_policy(actor, v, observations) for v in (old, new))).mean()


def explicit_fisher(actor, observations):
    return torch.autograd.functional.hessian(lambda v: torch_kl(actor, flat(actor), v, observations), flat(actor))


def test_conjugate_gradient_against_a_direct_solve():
    torch.manual_seed(0)
    root, target = torch.randn(8, 8).double(), torch.randn(8).double()
    matrix = root @ root.T + 0.1 * torch.eye(8)
    for scale in 1, 1e-9:
        found = trpo.conjugate_gradient(lambda v: matrix @ v, scale * target, 50)
        assert_close(found / scale, torch.linalg.solve(matrix, target), atol=1e-5, rtol=1e-5)
    assert not trpo.conjugate_gradient(lambda v: -v, target, 5).any()


@both_kinds
def test_fisher_product_against_an_explicit_hessian(actions):
    _, actor, batch = setup_problem(actions)
    fisher, product = explicit_fisher(actor, batch.observations), trpo.fisher_product(actor, batch.observations, 0.3)
    for vector in torch.randn(3, len(fisher)).double():
        assert_close(product(vector), fisher @ vector + 0.3 * vector)


@both_kinds
@pytest.mark.parametrize(("earlier", "share"), [([], 1), ([0.5], 1), ([7], 0.5)])
def test_step_is_the_natural_gradient_scaled_to_the_trust_region(actions, earlier, share):
    """After a gradient with 7 times its curvature, the usual one has 4 times, and this step half the full length."""
    args, actor, batch = setup_problem(actions, cg_iters=200, cg_stride=1, cg_damping=0.05)
    start = flat(actor).requires_grad_()
    objective = (torch_policy(actor, start, batch.observations).log_prob(batch.actions) * batch.advantages).mean()
    (gradient,) = torch.autograd.grad(objective, start)
    direction = torch.linalg.solve(explicit_fisher(actor, batch.observations) + 0.05 * torch.eye(len(start)), gradient)
    metrics = trpo.update_actor(actor, batch, 1, [x * (gradient @ direction).item() for x in earlier], args)
    step = (
        share * args.backtrack_coef ** metrics["losses/backtracks"] * (0.02 / (gradient @ direction)).sqrt() * direction
    )
    assert_close(flat(actor) - start, step, atol=1e-5, rtol=1e-4)
    assert metrics["losses/step_accepted"] == 1
    assert metrics["losses/kl"] == pytest.approx(torch_kl(actor, start, flat(actor), batch.observations).item())
    assert 0 < metrics["losses/kl"] <= 0.01


@both_kinds
@pytest.mark.parametrize("fault", ["zero gradient", "NaN gradient", "negative curvature", "downhill", "too far"])
def test_a_bad_step_leaves_the_parameters_bit_identical(actions, fault, monkeypatch):
    args, actor, batch = setup_problem(actions, backtrack_iters=3)
    solve, before = trpo.conjugate_gradient, copy.deepcopy(actor)
    if "gradient" in fault:
        batch.advantages.fill_(0 if fault == "zero gradient" else torch.nan)
    elif fault == "downhill":
        monkeypatch.setattr(trpo, "conjugate_gradient", lambda *arguments: -solve(*arguments))
    else:
        factor = -1 if fault == "negative curvature" else 1e-4
        monkeypatch.setattr(trpo, "fisher_product", lambda *_: lambda vector: factor * vector)
    metrics = trpo.update_actor(actor, batch, 1, [], args)
    assert torch.equal(flat(actor), flat(before))
    assert (metrics["losses/step_accepted"], metrics["losses/kl"]) == (0, 0)
    assert metrics["losses/backtracks"] == (3 if fault in ("downhill", "too far") else 0)


def test_with_no_advantage_the_bonus_alone_raises_the_entropy():
    args, actor, batch = setup_problem("discrete")
    args.explore_coef, before = 0.03, actor(batch.observations).entropy().item()
    batch.advantages.zero_()
    assert trpo.update_actor(actor, batch, 1, [], args)["losses/entropy"] > before


def test_line_search_takes_the_longest_good_step_and_survives_nan():
    actor = torch.nn.Linear(1, 1)
    trpo.set_parameters(actor, torch.zeros(2))
    assert trpo.line_search(actor, torch.ones(2), lambda: actor.bias.item() < 0.3, 0.5, 10) == 2
    assert trpo.line_search(actor, torch.full((2,), torch.nan), lambda: actor.bias.item() < 0.3, 0.5, 4) == 4
    assert flat(actor).tolist() == [0.25, 0.25]


@both_kinds
def test_training_stays_inside_the_trust_region(actions):
    train(trpo, **toy(trpo, actions=actions), target_kl=0.005, total_timesteps=400)
    assert 0.002 < max(row["losses/kl"] for row in rows()) <= 0.005


def test_paper_takes_full_steps_in_a_fixed_trust_region():
    train(trpo, paper=True, total_timesteps=400, backtrack_coef=0.95, backtrack_iters=50, cg_damping=1e-3, cg_stride=1)
    assert 0.007 < min(row["losses/kl"] for row in rows()[:5]) <= max(row["losses/kl"] for row in rows()) <= 0.01
    assert checkpoint()["agent"]["observation_moments.count"] == rows()[-1]["global_step"]
