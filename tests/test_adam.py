"""The scripts' Adam is torch's, without the import of torch's compiler."""

import copy
import sys

import pytest
import torch
from helpers import checkpoint, ppo, python, tiny, train
from torch import nn
from torch.testing import assert_close


def descend(network, optimizer, rates):
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        network(torch.linspace(-1, 1, 12).view(4, 3)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("first", "second"), [(ppo.Adam, torch.optim.Adam), (torch.optim.Adam, ppo.Adam)])
def test_either_adam_carries_on_from_the_other_as_torchs_would(first, second):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    network[0].bias.requires_grad_(False)
    reference, rates = copy.deepcopy(network), [0.1, 0.08, 0.06, 0.04, 0.02, 0.01]
    descend(reference, torch.optim.Adam(reference.parameters(), 1, eps=1e-2), rates)

    before, after = (kind(network.parameters(), 1, eps=1e-2) for kind in (first, second))
    descend(network, before, rates[:3])
    after.load_state_dict(before.state_dict())
    descend(network, after, rates[3:])
    assert_close(network.state_dict(), reference.state_dict())


def test_another_optimiser_can_take_its_place(script, monkeypatch):
    monkeypatch.setattr(script, "Adam", torch.optim.RMSprop)
    train(script)
    before = checkpoint()["optimizer"]["state"][0]
    script.train(script.Args(resume="run", total_timesteps=150, eval_episodes=1))
    after = checkpoint()["optimizer"]["state"][0]
    assert "square_avg" in after
    assert after["step"] > before["step"]


def test_training_leaves_the_compiler_unloaded(script):
    name = script.SCRIPT
    code = f"import sys, {name}; {name}.train({name}.Args(**{tiny(script)})); print('torch._dynamo' in sys.modules)"
    result = python("-c", f"import sys; sys.path[:0] = {sys.path}; {code}")
    assert result.stdout.splitlines()[-1:] == ["False"], result.stderr
