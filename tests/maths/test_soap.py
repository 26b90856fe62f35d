"""The optimiser, against pytorch_optimizer's SOAP and against torch's Adam."""

import pytest
import torch
from helpers import checkpoint, ppo, train
from torch.testing import assert_close

LIKE_OURS = {"betas": (0.9, 0.99), "shampoo_beta": 0.99, "eps": 1e-5, "weight_decay": 0}


def soap(weight, soap_dim=256):
    return ppo.Soap([{"params": [weight]}], 0.05, soap_dim)


def feed(optimizer, gradients):
    (weight,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def zeros(*shape):
    torch.manual_seed(0)
    return torch.zeros(shape, requires_grad=True)


@pytest.mark.slow
def test_in_one_basis_its_steps_are_the_librarys():
    """The library spends its first gradient on finding the basis, and refreshes that on another schedule."""
    from pytorch_optimizer import SOAP

    ours, theirs = soap(zeros(5, 5)), SOAP([zeros(5, 5)], 0.05, precondition_frequency=1000, **LIKE_OURS)
    first, *gradients = torch.randn(21, 5, 5)
    feed(theirs, [first])
    feed(ours, [first]).zero_()
    (state,) = ours.state.values()
    for name in "step", "exp_avg", "exp_avg_sq":
        state[name].zero_()
    ours.follow = lambda *_: None
    assert_close(feed(ours, gradients), feed(theirs, gradients), atol=1e-3, rtol=0)


def test_it_descends_a_slanted_valley_sooner_than_adam():
    def error_left(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        mixing, target = torch.linalg.qr(torch.randn(12, 12)).Q * torch.logspace(0, -2, 12), torch.randn(8, 12)
        for step in range(600):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 600)
            optimizer.zero_grad()
            ((weight - target) @ mixing @ torch.randn(12, 32) + 0.1 * torch.randn(8, 32)).square().mean().backward()
            optimizer.step()
        return (weight - target).square().mean().item()

    assert error_left(soap(zeros(8, 12))) < error_left(torch.optim.Adam([zeros(8, 12)])) / 2


def test_a_new_basis_decorrelates_the_gradients_and_keeps_the_momentum():
    optimizer, gradients = soap(zeros(4, 6)), torch.randn(64, 4, 6)
    feed(optimizer, gradients)
    (state,) = optimizer.state.values()
    left, right, age = state["bases"][0], state["bases"][1], torch.arange(63.0, -1, -1)
    assert_close(left @ state["exp_avg"] @ right.T, torch.einsum("t,tij->ij", 0.1 * 0.9**age, gradients))
    rotated = left.T @ gradients @ right
    for sums in "t,tik,tjk->ij", "t,tki,tkj->ij":
        covariance = torch.einsum(sums, 0.99**age, rotated, rotated)
        assert_close(covariance, covariance.diag().diag(), atol=1e-3, rtol=0)


def test_a_convolution_is_a_matrix_with_a_row_for_each_filter():
    filters, matrix = soap(zeros(4, 3, 2, 2)), soap(zeros(4, 12))
    gradients = torch.randn(40, 4, 3, 2, 2)
    assert_close(feed(filters, gradients).flatten(1), feed(matrix, gradients.flatten(2)))


def test_with_no_side_to_turn_it_is_adam():
    ours, adam, gradients = soap(zeros(3, 4), 0), torch.optim.Adam([zeros(3, 4)], 0.05, eps=1e-5), torch.randn(9, 3, 4)
    assert_close(feed(ours, gradients), feed(adam, gradients))


def test_a_long_side_is_left_and_a_zero_gradient_moves_nothing():
    optimizer = soap(zeros(3, 9), soap_dim=8)
    assert not feed(optimizer, torch.zeros(4, 3, 9)).any()
    assert [list(state["bases"]) for state in optimizer.state.values()] == [[0]]


@pytest.mark.parametrize("decoupled", [False, True])
def test_weight_decay_acts_as_it_does_in_adam(decoupled):
    """Coupled decay is a term of the gradient. Decoupled decay shrinks the weight beside the step."""
    start, gradients = zeros(3, 4).detach() + torch.randn(3, 4), torch.randn(9, 3, 4)
    group = {"params": [start.clone().requires_grad_()], "weight_decay": 0.3, "decoupled_weight_decay": decoupled}
    ours, plain = ppo.Soap([group], 0.05, 256), soap(start.clone().requires_grad_())
    for optimizer in ours, plain:
        optimizer.follow = lambda *_: None
        (weight,) = optimizer.sides
        weight.grad = torch.zeros(3, 4)
        torch.optim.Adam.step(optimizer)  # which makes its state
        weight.data.copy_(start)
        for name in "exp_avg", "exp_avg_sq":
            optimizer.state[weight][name].zero_()
        optimizer.state[weight]["bases"] = {0: torch.linalg.qr(gradients[0, :, :3]).Q}
    for gradient in gradients:
        before = weight.detach().clone()
        feed(plain, [gradient if decoupled else gradient + 0.3 * before])
        weight.data -= decoupled * 0.05 * 0.3 * before
    assert_close(feed(ours, gradients), weight.detach())


def test_its_state_survives_a_resume():
    train(ppo)
    before = checkpoint()["optimizer"]["state"]
    ppo.train(ppo.Args(resume="run"))
    assert any("bases" in state for state in before.values())
    assert_close(checkpoint()["optimizer"]["state"], before, atol=0, rtol=0)
