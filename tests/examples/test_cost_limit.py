import json
import math
from contextlib import suppress
from pathlib import Path

import cost_limit
import numpy as np
import pytest
import records
from helpers import contents, ppo, rows
from numpy.testing import assert_allclose
from scipy.stats import norm

TOLL, THROTTLE = "example_envs:examples/Toll-v0", "example_envs:examples/Throttle-v0"


def train(**settings):
    """An episode of Toll earns 5 and costs 15, and spans two or three of these rollouts."""
    usual = {"env_id": TOLL, "cost_limit": 10, "total_timesteps": 40, "eval_episodes": 1, "run_dir": "run"}
    with suppress(ppo.RunError):  # it ends over its limit
        cost_limit.train(cost_limit.Args(**usual | settings), num_envs=2, num_steps=4)
    return json.loads(Path(settings.get("run_dir", "run"), "summary.json").read_text())


def test_ppo_trains_on_the_penalised_reward_and_reports_the_envs_own(monkeypatch):
    rollouts, extend = [], ppo.Window.extend
    monkeypatch.setattr(ppo.Window, "extend", lambda *given: rollouts.append(given[-1]) or extend(*given))
    summary = train()
    for rollout, row in zip(rollouts, rows(), strict=True):
        costs = rollout.observations[1:, :, 0]  # Toll shows what its last step cost
        assert_allclose(rollout.rewards, (1 - row["charts/multiplier"] * costs) * rollout.real)
        assert row["charts/reward_per_step"] == 1
    assert {row["charts/episodic_return"] for row in rows() if "charts/episodic_return" in row} == {5}
    assert (summary["eval_return_mean"], summary["eval_episode_cost_mean"]) == (5, 15)
    assert ppo.train(ppo.Args(evaluate="run"))["eval_episode_cost_mean"] == 15


@pytest.mark.parametrize(("limit", "excess"), [(10, 0.5), (20, -0.25), (1, 3)])
def test_the_multiplier_follows_the_excess_through_a_resume(limit, excess):
    settings = {"cost_limit": limit, "multiplier": 3, "multiplier_rate": 0.1}
    train(**settings)
    before = len(rows())
    train(**settings, resume="run", total_timesteps=80)
    assert len(rows()) > before
    expected = [3 * math.exp(0.1 * excess * n + excess / 4) for n in range(1, len(rows()))]
    assert_allclose([row["charts/multiplier"] for row in rows()], [3, *expected])  # no episode ends in the first


def test_a_rate_of_0_is_a_fixed_penalty():
    train(multiplier=3, multiplier_rate=0)
    assert {row["charts/multiplier"] for row in rows()} == {3}


def test_a_resume_with_another_limit_is_refused():
    train()
    before = contents()
    with pytest.raises(ppo.UsageError, match="its own --cost-limit 10"):
        cost_limit.train(cost_limit.Args(env_id=TOLL, cost_limit=11, resume="run", total_timesteps=80))
    assert contents() == before


def test_a_stop_names_a_command_that_keeps_the_multiplier(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ppo.Run, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert capsys.readouterr().out.endswith("give the same command with --resume run\n")


@pytest.mark.parametrize(
    ("limit", "episodes", "status", "words"),
    [(10, 20, 1, "cost, 15, is over the limit"), (15, 20, 0, ""), (15, 2, 0, "too few episodes")],
)
def test_a_missed_limit_fails_the_run_and_too_few_episodes_are_named(cli, limit, episodes, status, words):
    found = cli(
        cost_limit, "--env-id", TOLL, "--cost-limit", limit, "--total-timesteps", 1, "--eval-episodes", episodes
    )
    assert (found[0], words in found[2], bool(found[2])) == (status, True, bool(words))


def test_the_multiplier_answers_the_likeliest_actions_which_a_new_agent_takes_at_no_cost():
    """Its samples cost about 2.5 an episode."""
    train(env_id=THROTTLE, cost_limit=0.5, multiplier=1)
    assert rows()[-1]["charts/multiplier"] < 1


def test_the_first_multiplier_follows_the_costs_unit():
    for unit in 1, 10_000:
        train(env_id=THROTTLE, env_kwargs=json.dumps({"unit": unit}), cost_limit=unit, run_dir=str(unit))
    assert rows("1")[1]["charts/multiplier"] == pytest.approx(10_000 * rows("10000")[1]["charts/multiplier"], rel=1e-3)


def test_runs_with_other_limits_are_other_experiments():
    for limit in 20, 30:
        train(cost_limit=limit, run_dir=f"runs/{limit}")
    labels = [label for _, label in records.group(records.read_source(Path("runs")))]
    assert labels == ["cost_limit cost_limit=20", "cost_limit cost_limit=30"]


@pytest.mark.slow
def test_a_rare_incident_is_held_under_its_limit_and_a_tighter_one_gives_a_safer_agent():
    costs, returns = [], []
    for limit in 0.02, 0.001:
        args = cost_limit.Args(env_id="example_tasks:Gusty-v0", cost_limit=limit, total_timesteps=100_000)
        agent = ppo.load_agent(cost_limit.train(args).run_dir)
        speeds = np.array([agent.act([step / 40])[0] for step in range(40)])
        costs.append(norm.sf(1 - speeds, scale=0.1).sum())
        returns.append(speeds.mean())
    assert costs[1] < costs[0] < 1.2 * 0.02
    assert returns[0] > 0.9 * 0.67  # the best within that limit


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--env-id", "CartPole-v1", "--cost-limit", 1], 'info["cost"] is None'),
        (["--env-id", THROTTLE, "--cost-limit", 1, "--env-kwargs", '{"unit": NaN}'], 'info["cost"] is nan'),
        (["--env-id", TOLL, "--cost-limit", 0], "above 0"),
    ],
)
def test_refusals(cli, words, cause):
    status, _, error = cli(cost_limit, *words)
    assert status == 2
    assert cause in error
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_agent_spends_its_limit_well():
    """The first multiplier would hold the speed at 0.25, and with none it would be 1. The limit allows sqrt(0.5)."""
    settings = {"cost_limit": 5 * 0.5, "multiplier": 2, "multiplier_rate": 0.1, "total_timesteps": 50_000}
    summary = cost_limit.train(cost_limit.Args(env_id=THROTTLE, eval_episodes=100, **settings))
    assert summary["eval_episode_cost_mean"] == pytest.approx(5 * 0.5, rel=0.3)
    assert summary["eval_return_mean"] > 5 * 0.45
