"""Programs written against each release keep working. released_COMMIT.json records what it offered."""

import inspect
import json
from contextlib import closing
from operator import attrgetter

import numpy as np
import pytest
import torch
from helpers import ROOT, checkpoint, grpo, hybrid, rows, tiny, train, trpo
from numpy.testing import assert_allclose

RELEASES = [json.loads((ROOT / f"tests/released_{commit}.json").read_text()) for commit in ("8f65c9a", "6014283")]
every_release = pytest.mark.parametrize("version", [1, 2])
pytestmark = pytest.mark.every_script


@every_release
def test_names_and_signatures(script, version):
    """A released parameter keeps its name, place and default. A new one must be optional. Args' defaults may move."""
    for name, signature in RELEASES[version - 1][script.SCRIPT]["names"].items():
        value = attrgetter(name)(script)
        if signature is None:
            continue
        parameters = list(inspect.signature(value).parameters.values())
        released, _, keywords = (part.split(", ") if part else [] for part in signature.partition(", *, "))
        by_name = {parameter.name: parameter for parameter in parameters}
        for word, _, default in (text.partition("=") for text in keywords):
            assert word in by_name, name
            assert not default or repr(by_name[word].default) == default, name
        assert len(parameters) >= len(released), name
        for parameter, text in zip(parameters, released, strict=False):
            word, _, default = text.partition("=")
            assert parameter.name == word.lstrip("*"), name
            assert parameter.kind is not parameter.KEYWORD_ONLY or name.endswith(".reset"), name  # as in Gymnasium
            assert not default or repr(parameter.default) == default, name
        for parameter in parameters[len(released) :]:
            assert parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD, name


@every_release
def test_metric_names(script, version):
    summary = train(script)
    assert set(summary) == {"global_step", "train_seconds", "eval_return_mean", "eval_return_std"}
    if version == 2:
        extras = {"eval_every": 1, "log_info": "share"} | ({"kl_coef": 0.1} if script is grpo else {})
        train(script, env_id="odd_envs:Chatty-v0", env_kwargs="{}", **extras, run_dir="more")
    assert set(rows("run" if version == 1 else "more")[0]) >= set(
        RELEASES[version - 1][script.SCRIPT]["metrics"].split()
    )


def test_the_second_releases_own_loop_learns(script):
    args = script.Args(**tiny(script, total_timesteps=1200, gamma=0.5, learning_rate=3e-3, eval_episodes=5))
    agent, extra = script.make_agent(args), torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam((agent.critic if script is trpo else agent).parameters(), args.learning_rate)
    with closing(script.make_envs(args)) as envs, script.Run(args, agent, optimizer, None, extra=extra) as run:
        rollouts = None if script is grpo else script.collect_rollouts(envs, agent, args, run.global_step)
        while run.global_step < args.total_timesteps and not run.ended_early:
            rollout = script.collect_rollout(envs, agent, args, run.global_step) if script is grpo else next(rollouts)
            run.global_step += int(rollout.real.sum())
            batch = script.make_batch(agent, rollout, *([np.tanh] if script is hybrid else []), args)
            if script is trpo:
                metrics = script.update_actor(agent.actor, batch, args.target_kl, args)
            else:
                metrics = script.update(agent, optimizer, batch, args)
            run.record(rollout, metrics)
        assert run.finish()["eval_return_mean"] == 4
    assert torch.equal(checkpoint()["extra"]["weight"], extra.weight)
    assert script is grpo or agent.return_moments.count == run.global_step


def test_a_users_own_loop_learns(script):
    args = script.Args(**tiny(script, total_timesteps=1200, gamma=0.5, learning_rate=3e-3, eval_episodes=5))
    agent = script.make_agent(args)
    optimizer = script.Adam((agent.critic if script is trpo else agent).parameters(), args.learning_rate, eps=1e-5)
    with closing(script.make_envs(args)) as envs, script.Run(args, agent, optimizer) as run:
        rollouts = None if script is grpo else script.collect_rollouts(envs, agent, args, run.global_step)
        while run.global_step < args.total_timesteps:
            if script is grpo:
                observations, _, rewards, real = rollout = script.collect_rollout(envs, agent, args, run.global_step)
                episodes = list(zip(rewards.sum(0), real.sum(0), strict=True))
            else:
                observations, *_, real, _, episodes = rollout = next(rollouts)
            assert len(rollout) == len(rollout._fields) == len(tuple(rollout))
            rollout = rollout._replace(rewards=rollout.rewards.copy())
            batch = script.make_batch(agent, rollout, *([np.tanh] if script is hybrid else []), args)
            assert sum(len(part.actions) for part in script.minibatches(batch, 3)) == real.sum()
            if script is trpo:
                metrics = script.update_actor(agent.actor, batch, args.target_kl, args)
                metrics |= script.update_critic(agent.critic, optimizer, batch, args)
            else:
                metrics = script.update(agent, optimizer, batch, args)
            agent.observation_moments.update(observations[: len(real)][real])
            run.log(len(batch.actions), episodes, metrics)
        assert run.finish()["eval_return_mean"] == 4
    assert checkpoint()["global_step"] == rows()[-1]["global_step"] == run.global_step
    optimizer.load_state_dict(saved=checkpoint()["optimizer"])
    assert sum(script.play_episode(script.load_agent("run"), script.make_env(args), 0, True)) == 4


def test_acting_on_arrays(script):
    agent = script.make_agent(script.Args(**tiny(script)))
    observations = np.random.default_rng(0).normal(3, 2, (16, 2))
    agent.observation_moments.update(observations)
    inputs = agent.normalizer()(observations)
    assert_allclose(inputs, (observations - observations.mean(0)) / observations.std(0), rtol=1e-5)
    outputs = script.as_array(agent.actor.network(torch.as_tensor(inputs)))
    assert_allclose(script.in_numpy(agent.actor.network, agent.device)(inputs), outputs, atol=1e-6)
    script.check_sampler(agent, inputs)

    torch.manual_seed(0)
    expected = script.as_array(agent.actor(agent.normalize(observations)).sample())
    torch.manual_seed(0)
    assert_allclose(agent.sampler(observations, steps=1)(observations), expected, atol=1e-5)
    torch.manual_seed(0)
    assert_allclose(agent.actor.sampler(agent.device, 1, 16)(inputs), expected, atol=1e-5)
    assert isinstance(agent.actor.to_env(expected), np.ndarray)
    assert next(script.drawn_ahead(lambda: np.arange(5, 8))) == 5


@every_release
def test_saved_agents_act_as_they_did(script, version):
    agent = script.load_agent(ROOT / f"tests/format_{version}" / script.SCRIPT)
    observations = np.random.default_rng(0).normal(size=(8, *agent.observation_space.shape)).astype(np.float32)
    recorded = list(map(float, RELEASES[version - 1][script.SCRIPT][f"format_{version}_actions"].split()))
    assert [agent.act(observation).item() for observation in observations] == pytest.approx(recorded, abs=1e-5)
