"""Several choices in one action, and --action-mask."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from helpers import brief, flags, ppo, refused, tiny, toy, train, trpo
from torch import distributions, nn
from torch.testing import assert_close

SIZES = [2, 4, 3]


def legal(**kwargs):
    return {"env_id": "odd_envs:Legal-v0", "env_kwargs": json.dumps(kwargs), "action_mask": True}


def random_actor(masked):
    actor = trpo.CategoricalActor(3 + 9, MultiDiscrete(SIZES), 8, 1, masked=masked)
    for parameter in actor.parameters():
        nn.init.normal_(parameter, std=0.4)
    return actor


@pytest.mark.parametrize("masked", [False, True])
def test_independent_choices_against_torch_on_the_allowed_options_alone(masked):
    torch.manual_seed(0)
    allowed = torch.tensor([1, 1, 0, 1, 1, 0, 0, 0, 1]).bool() | (not masked)
    inputs = torch.cat([torch.randn(500, 3), allowed.expand(500, 9)], -1)
    actors = random_actor(masked), random_actor(masked)
    old, new = (actor(inputs) for actor in actors)
    actions, log_prob, entropy, kl = old.sample(), 0, 0, 0
    for choice, columns in enumerate(torch.arange(9).split(SIZES)):
        kept = columns[allowed[columns]]
        p, q = (distributions.Categorical(logits=actor.network(inputs)[:, kept]) for actor in actors)
        options = kept - columns[0]
        assert set(actions[:, choice].tolist()) == set(options.tolist())
        assert_close(old.mode()[:, choice], options[p.mode])
        log_prob += p.log_prob(torch.searchsorted(options, actions[:, choice].contiguous()))
        entropy += p.entropy().mean()
        kl += distributions.kl_divergence(p, q).mean()
    assert_close((old.log_prob(actions), old.entropy(), trpo.mean_kl(old, new)), (log_prob, entropy, kl))

    # The last parameters are the biases of the nine logits. A masked one, or a lone option, has no curvature.
    product = trpo.fisher_product(actors[0], inputs, damping=0)
    curvature = product(torch.randn(sum(p.numel() for p in actors[0].parameters())))[-9:]
    assert (curvature != 0).tolist() == ([1, 1, 0, 1, 1, 0, 0, 0, 0] if masked else [1] * 9)


@pytest.mark.parametrize("kind", ["discrete", "multi", "binary"])
def test_a_masked_action_is_never_taken_or_tried(script, kind):
    """The env asserts that, and allows nothing on an episode's last step."""
    assert train(script, **legal(kind=kind), **brief(script, total_timesteps=2000))["eval_return_mean"] == 5


def test_act_and_forward_obey_the_mask_and_act_demands_it(script):
    train(script, **legal())
    agent, observation = script.load_agent("run"), np.float32([0.25, 0.125])
    for only, mask in enumerate(np.eye(4, dtype=np.int8)):
        assert {agent.act(observation, greedy, action_mask=mask) for greedy in [True] + [False] * 10} == {only}
        assert agent(torch.tensor(np.append(observation, mask))[None]).tolist() == [only]
    with pytest.raises(script.RunError, match="is None"):
        agent.act(observation)


def test_masks_that_cannot_work(script, cli):
    refused(cli, script, legal(fault="missing"), 'info["action_mask"]', "is None")
    refused(cli, script, legal(fault="short"), "needs 4")
    refused(cli, script, toy(script, actions="box") | {"action_mask": True}, "needs discrete actions")


def test_a_mask_that_allows_nothing_in_a_running_episode(cli):
    status, _, error = cli(ppo, *flags(tiny(ppo, **legal(fault="empty"))))
    assert (status, "flags that allow an action" in error) == (1, True)
