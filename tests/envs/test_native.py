"""--vectorization native."""

import json
import sys
from pathlib import Path

import batched_envs
import numpy as np
import pytest
from helpers import ROOT, blocks, brief, commands, grpo, hybrid, name_of, ppo, refused, rows, train, trpo

import vector_envs


def native(**kwargs):
    return {"env_id": "batched_envs:Sides-v0", "env_kwargs": json.dumps(kwargs), "vectorization": "native"}


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("script", [grpo, ppo, trpo], ids=name_of)
def test_the_batched_form_trains_and_the_single_form_scores(script, discrete, monkeypatch):
    calls, step = [], batched_envs.One.step
    monkeypatch.setattr(batched_envs.One, "step", lambda env, action: calls.append(1) or step(env, action))
    settings = brief(script, log_info="total") | ({"num_steps": 16} if script is ppo else {})  # its steps are smaller
    assert train(script, **native(pay=3, discrete=discrete), **settings)["eval_return_mean"] == 15
    assert len(calls) < 500  # the checks and the evaluation, beside 1,200 steps of training
    assert rows()[-1]["charts/episodic_return"] > 12
    assert all(row["charts/total"] == pytest.approx(row["charts/episodic_return"]) for row in rows())


@pytest.mark.parametrize(
    ("script", "settings", "words"),
    [
        (ppo, native(fault="same step"), "must reset on the next step"),
        (ppo, native(fault="space"), "the same spaces as its single form"),
        (ppo, native() | {"wrappers": "odd_envs:tenfold"}, "would skip what `make_env`, --wrappers"),
        (ppo, {"vectorization": "native"}, "doesn't have a vector entry point"),
        (grpo, native() | {"advantage": "zscore"}, "for --advantage rank only"),
        (hybrid, native(), "invalid choice"),
    ],
    ids=name_of,
)
def test_refusals(script, settings, words, cli):
    refused(cli, script, settings, words)


def test_infos_hold_only_the_logged_keys_with_nan_for_a_copy_that_has_none():
    info = {"won": np.array([True, True, False]), "_won": np.array([True, False, True]), "other": np.ones(3)}
    found = vector_envs.logged(info, ppo.Args(num_envs=3, log_info=["won", "absent"]))
    np.testing.assert_equal(found, {"won": [1, np.nan, 0], "absent": [np.nan] * 3})


def test_a_reset_step_that_pays_stops_the_run():
    with pytest.raises(ppo.RunError, match="step after an ending"):
        train(ppo, **native(fault="pays"))


@pytest.mark.slow
def test_the_docs_example_learns(monkeypatch):
    section = (ROOT / "docs/your-own-env.md").read_text().split("## A batched simulator")[1]
    Path("boats.py").write_text(blocks(section, "python")[0])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    summary = ppo.train(ppo.parse_args(commands(blocks(section, "sh")[0])[0][2:]))
    first = next(row for row in rows(summary.run_dir) if "charts/episodic_return" in row)
    assert summary["eval_return_mean"] > -8 > 0.5 * first["charts/episodic_return"]
