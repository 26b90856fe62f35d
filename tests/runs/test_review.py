"""What a run says about how it went."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import brief, flags, ppo, refused, rows, tiny, train, trap
from matplotlib.figure import Figure

NOT_RISEN, FAR_BELOW, FALLEN = "has not risen beyond its noise", "far below the return in training", "has fallen from"


def test_an_agent_that_quits_shows_in_the_episodes_length(script, cli):
    output = cli(script, *flags(tiny(script, **trap("Fuse"), **brief(script))))[1]
    assert output.splitlines()[-2:] == [
        "Evaluation: mean length 1.00 steps, 100% terminated, 0% cut by a time limit",
        "Evaluation: mean return -1.00 ± 0.0 over 5 episodes",
    ]
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["eval_length_mean"], summary["eval_terminated_mean"]) == (1, 1)


def test_a_run_that_finds_no_reward_says_so(script, cli):
    output = cli(script, *flags(tiny(script, **trap("Plain"), total_timesteps=400)))[1]
    assert "Training: return 0.0 at the start, 0.0 at the end\n" in output
    assert f"{NOT_RISEN}: if it is poor, shape the reward" in output
    assert "mean length 10.0 steps, 0% terminated, 100% cut" in output


def test_a_run_that_learns_gets_its_start_and_end_and_no_notice(script, cli):
    output = cli(script, *flags(tiny(script, **brief(script, total_timesteps=3000))))[1]
    returns = [row["charts/episodic_return"] for row in rows()]
    size = max(2, len(returns) // 10)
    start, end = (script.digits(np.mean(part)) for part in (returns[:size], returns[-size:]))
    assert f"Training: return {start} at the start, {end} at the end\nEvaluation" in output


def test_noise_alone_is_seldom_taken_for_a_rise_and_a_rise_is_not_taken_for_noise():
    noise = np.random.default_rng(0).normal(size=(200, 100))
    assert np.mean([NOT_RISEN in ppo.review(list(run), 0, 0) for run in noise]) > 0.9
    assert not any("\n" in ppo.review(list(run + np.linspace(0, 8, 100)), 8, 0) for run in noise)


@pytest.mark.parametrize(("score", "flagged"), [(-152, True), (60, False), (200, False)])
def test_a_score_far_below_trainings_is_named(score, flagged):
    assert (FAR_BELOW in ppo.review(list(np.linspace(-180, 80, 50)), score, 0)) == flagged


def test_an_evaluations_own_noise_raises_no_alarm():
    """As in Blackjack, where a hand wins or loses 1."""
    rng, alarms = np.random.default_rng(0), 0
    returns = list(np.linspace(-0.4, -0.05, 200) + rng.normal(0, 0.05, 200))
    for hands in rng.choice([1, -1], (400, 20), p=[0.475, 0.525]):
        alarms += FAR_BELOW in ppo.review(returns, hands.mean(), hands.std() / 20**0.5)
    assert alarms < 400 / 20


@pytest.mark.parametrize(
    ("levels", "score", "words"),
    [
        ([20, 500, 500, 100, 100], 100, f"{FALLEN} 50"),
        ([500, 500, 9, 9, 9], 9, f"{FALLEN} 50"),
        ([-25_000, -100, -100, -100, -100], -300, FAR_BELOW),
        ([4950, 4995, 4995, 4960, 4960], 4960, FALLEN),
    ],
)
def test_a_collapse_is_named(levels, score, words):
    returns = np.repeat(levels, 20) + np.random.default_rng(0).normal(0, 3, 100)
    assert words in ppo.review(list(returns), score, 5)


@pytest.mark.draws
@pytest.mark.parametrize(("first", "scale"), [(-25_000, "symlog"), (-1500, "linear")])
def test_a_very_poor_start_does_not_flatten_the_curve(first, scale, monkeypatch):
    figures, returns = [], [first, *np.linspace(-1000, -100, 30)]
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: figures.append(figure))
    found = [{"global_step": n, "charts/episodic_return": x} for n, x in enumerate(returns)]
    monkeypatch.setattr(ppo.Run, "read_rows", lambda run: found)
    train(ppo)
    assert figures[0].axes[0].get_yscale() == scale


@pytest.mark.draws
def test_the_curve_has_a_panel_for_the_length_and_for_each_info_key(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: figures.append(figure))
    train(ppo, env_id="odd_envs:Chatty-v0", env_kwargs="{}", log_info=["share", "is_success"])
    keys = "episodic_return", "episodic_length", "share", "is_success"
    for axes, key in zip(figures[0].axes, keys, strict=True):
        assert axes.lines[0].get_ydata().tolist() == [row[f"charts/{key}"] for row in rows()]


def test_returns_that_differ_only_by_rounding_have_no_spread(cli, monkeypatch):
    episodes = [
        {"episodic_return": x, "episodic_length": 3, "terminated": 1} for x in (0.1 + 0.2 + 0.3, 0.3 + 0.2 + 0.1)
    ]
    monkeypatch.setattr(ppo, "evaluate", lambda *_: episodes)
    assert "mean return 0.600 ± 0.0 over" in cli(ppo, *flags(tiny(ppo)))[1]


@pytest.mark.parametrize("key", ["return", "episodic_return", "length"])
def test_an_info_key_may_not_replace_the_score(script, cli, key):
    refused(cli, script, trap("Fuse") | {"log_info": key}, f"--log-info {key} would replace")
