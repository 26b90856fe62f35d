"""Rollouts act through NumPy, and must draw exactly what the torch policy that is trained would."""

import numpy as np
import pytest
import torch
from helpers import POLICIES, edited_mlp, flags, name_of, tiny, toy, train
from numpy.testing import assert_allclose
from torch import nn


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("norm_obs", [True, False])
@pytest.mark.parametrize(("script", "actions"), POLICIES, ids=name_of)
def test_the_sampler_draws_what_torch_draws(script, actions, norm_obs, edited, monkeypatch):
    if edited:
        monkeypatch.setattr(script, "mlp", edited_mlp)
    agent = script.make_agent(script.Args(**toy(script, actions=actions), norm_obs=norm_obs))
    for parameter in agent.parameters():
        nn.init.normal_(parameter, std=0.2)
    # torch draws normals 16 at a time, so only in multiples of 16 is one large draw the same as several small ones.
    seen, observations = np.random.default_rng(0).normal([3, -1], [[[0.1, 5]], [[1, 5]]], (2, 13 * 16, 2))
    agent.observation_moments.update(seen)
    inputs = ((observations - seen.mean(0)) / seen.std(0)).clip(-10, 10) if norm_obs else observations

    torch.manual_seed(1)
    expected = [agent.actor(torch.tensor(inputs, dtype=torch.float32)).sample().detach() for _ in range(5)]
    torch.manual_seed(1)
    sample = agent.sampler(observations, steps=2)  # so that five steps outlast two draws of noise
    assert_allclose([sample(observations) for _ in expected], torch.stack(expected), atol=1e-4)


def test_an_edited_network_just_works(script, monkeypatch):
    monkeypatch.setattr(script, "mlp", edited_mlp)
    assert train(script, total_timesteps=1500, eval_episodes=10)["eval_return_mean"] == pytest.approx(4, abs=0.5)


@pytest.mark.parametrize("edit", ["forward", "sample"])
@pytest.mark.parametrize(("script", "actions"), POLICIES, ids=name_of)
def test_an_edit_that_the_sampler_lacks_stops_the_run(script, actions, edit, cli, monkeypatch):
    kind = script.Gaussian if actions == "box" else script.Categorical
    actor = getattr(script, f"{kind.__name__}Actor")
    forward = actor.forward
    if edit == "forward":
        monkeypatch.setattr(actor, "forward", lambda self, inputs: forward(self, 100 * inputs + 100))
    else:
        monkeypatch.setattr(kind, "sample", kind.mode)
    status, _, error = cli(script, *flags(tiny(script, **toy(script, actions=actions))))
    assert status == 1
    assert "`sampler` does not draw what" in error
