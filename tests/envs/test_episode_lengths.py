"""No episode is cut unless the user asks, and an endless one neither hangs nor loses training."""

import json
import signal

import batched_envs
import pytest
from helpers import checkpoint, flags, grpo, misleading, ppo, rows, tiny, train


def long(script, frames, **settings):
    shape = {"num_envs": 3} if script is grpo else {"num_envs": 1, "num_steps": 650, "update_epochs": 1}
    return tiny(script, **misleading("Frames", frames=frames), **shape, eval_episodes=1) | settings


def test_an_episode_with_no_time_limit_runs_to_its_own_end(script):
    assert train(script, **long(script, 1200, total_timesteps=1200))["eval_return_mean"] == 1200
    assert rows()[-1]["charts/episodic_return"] == 1200
    assert {row["charts/reward_per_step"] for row in rows()} == {1}
    assert script is grpo or "charts/episodic_return" not in rows()[0]


def test_a_limit_that_is_asked_for_counts_the_agents_steps_and_yields_to_the_envs_own(script):
    settings = long(script, 1200, wrappers="misleading_envs:skip_frames", fallback_limit=10, total_timesteps=1)
    assert train(script, **settings)["eval_return_mean"] == 40
    own_limit = {"frames": 1200, "max_episode_steps": 100}
    assert script.train(script.Args(evaluate="run", env_kwargs=own_limit))["eval_return_mean"] == 100


@pytest.mark.parametrize("eval_every", [0, 1])
def test_an_endless_evaluation_stops_with_the_remedy_and_loses_no_training(cli, monkeypatch, eval_every):
    monkeypatch.setattr(ppo, "MAX_EPISODE_STEPS", 300)
    status, _, error = cli(ppo, *flags(tiny(ppo, **misleading("Frames", frames=10**9), eval_every=eval_every)))
    assert (status, "not ended in 300 steps" in error, "--fallback-limit 1000" in error) == (1, True, True)
    assert checkpoint()["global_step"] == rows()[-1]["global_step"] == (32 if eval_every else 96)
    assert "mean return 1000.0 " in cli(ppo, "--resume", "run", "--fallback-limit", 1000)[1]


def test_a_time_limit_may_be_longer_than_that(monkeypatch):
    monkeypatch.setattr(ppo, "MAX_EPISODE_STEPS", 300)
    assert train(ppo, **misleading("Frames", frames=10**9, max_episode_steps=400))["eval_return_mean"] == 400


ENDLESS_BATCH = {"env_id": "batched_envs:Sides-v0", "env_kwargs": json.dumps({"fault": "endless"})}
ENDLESS_BATCH |= {"vectorization": "native"}


@pytest.mark.parametrize("settings", [misleading("Frames", frames=10**9), ENDLESS_BATCH], ids=["sync", "native"])
def test_grpo_stops_an_endless_episode_at_the_memory_limit(cli, settings):
    status, _, error = cli(grpo, *flags(tiny(grpo, **settings, max_memory_gb=0.003)))
    assert (status, "has not ended" in error, "--max-memory-gb" in error) == (1, True, True)


def test_grpo_answers_sigterm_inside_an_endless_episode(cli, monkeypatch):
    def step(envs, actions, step=batched_envs.Many.step):
        if envs.t[0] == 500:
            signal.raise_signal(signal.SIGTERM)
        return step(envs, actions)

    monkeypatch.setattr(batched_envs.Many, "step", step)
    assert cli(grpo, *flags(tiny(grpo, **ENDLESS_BATCH)))[0] == 143
