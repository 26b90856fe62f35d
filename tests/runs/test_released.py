"""The run folders of every release open whole, act as they did, and go on as they were trained.

released/actions.json holds the actions that the code which wrote each folder gave.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, checkpoint, contents, grpo, hybrid, ppo, rows

ACTIONS = json.loads((ROOT / "tests/released/actions.json").read_text())
every_release = pytest.mark.parametrize(
    "release", ["format_1", "format_2", "release_1fb647e", "format_3", "release_604f6c5", "format_4", "format_5"]
)
pytestmark = pytest.mark.every_script


def recorded_score():
    return json.loads(contents()["summary.json"])["eval_return_mean"]


@every_release
def test_agents_act_and_score_as_they_did(script, release):
    shutil.copytree(ROOT / "tests/released" / release / script.SCRIPT, "run")
    agent, args = script.load_agent("run"), script.load_args("run")
    observations = np.random.default_rng(0).normal(size=(8, *agent.observation_space.shape)).astype(np.float32)
    actions = [agent.act(observation).item() for observation in observations]
    assert actions == pytest.approx(ACTIONS[f"{release}/{script.SCRIPT}"], abs=1e-5)

    score = script.train(script.Args(evaluate="run"))["eval_return_mean"]
    if release == "format_1":  # whose evaluation seeds were 2^31 + a hash
        seed = 2**31 + int(np.random.SeedSequence([1, 0]).generate_state(1)[0] // 2)
        score = script.play(agent, script.make_env(args), seed, args)["episodic_return"]
    else:
        assert script.load_agent("run/best.pt").observation_moments.count > 0
    assert score == pytest.approx(recorded_score(), rel=1e-3)


@every_release
def test_runs_resume_whole_with_their_settings_and_metric_names(script, release, cli):
    shutil.copytree(ROOT / "tests/released" / release / script.SCRIPT, "run")
    saved, before = checkpoint(), rows()
    assert cli(script, "--resume", "run", "--no-action-mask")[0] == 0
    torch.testing.assert_close(checkpoint()["agent"] | saved["agent"], checkpoint()["agent"], atol=0, rtol=0)
    assert saved["agent"].keys() <= checkpoint()["agent"].keys()
    torch.testing.assert_close(checkpoint()["optimizer"]["state"], saved["optimizer"]["state"], atol=0, rtol=0)
    assert cli(script, "--resume", "run", "--total-timesteps", 400)[0] == 0
    assert rows()[: len(before)] == before
    assert rows()[-1]["global_step"] >= 400
    assert set().union(*rows()[len(before) :]) >= set().union(*before)

    now = checkpoint()["settings"]
    changed = {name for name, value in saved["settings"].items() if now.get(name, value) != value}
    assert changed <= {"total_timesteps", "resume", "run_dir", "vectorization", "reward_scaling"}
    assert saved["settings"].keys() - now.keys() <= {"stagger", "recompute_adv", "noise_steps", "freeze_norm"}
    if script in (ppo, hybrid) and "window" not in saved["settings"]:
        assert [now[name] for name in ("window", "soap_dim", "steer_kl", "hold_noise", "bound_coef")] == [1, 0, 0, 0, 0]
        actor, critic = checkpoint()["optimizer"]["param_groups"]
        (single,) = saved["optimizer"]["param_groups"]
        assert actor["params"] + critic["params"] == single["params"]
        assert (actor["lr"], actor["betas"]) == (critic["lr"], single["betas"])
    if release in ("format_1", "format_2"):
        assert now.get("noise_steps", 1) == 1


@pytest.mark.parametrize("release", ["format_1", "format_2", "release_1fb647e"])
def test_hybrids_earlier_runs_keep_their_plain_tanh_and_their_normalised_advantages(release):
    args = hybrid.load_args(ROOT / "tests/released" / release / hybrid.SCRIPT)
    assert hybrid.scale_rewards(np.array([0.5, 9]), args.reward_scaling) == pytest.approx(np.tanh([0.5, 9]))
    assert args.norm_adv


@pytest.mark.parametrize("name", ["cut_episodes", "text_and_statistics"])
def test_runs_that_would_now_be_refused_or_left_uncut_go_on_as_they_were(name):
    """The first env ends after 1,200 steps. The second observes Text, under Memory and NormalizeObservation."""
    shutil.copytree(ROOT / "tests/released/release_1fb647e" / name, "run")
    assert ppo.train(ppo.Args(evaluate="run"))["eval_return_mean"] == recorded_score()
    assert ppo.train(ppo.Args(resume="run", total_timesteps=200))["global_step"] >= 200


def test_an_earlier_run_can_be_scored_on_whole_episodes(cli):
    shutil.copytree(ROOT / "tests/released/release_1fb647e/cut_episodes", "run")
    assert "mean return 1200.0 " in cli(ppo, "--evaluate", "run", "--fallback-limit", "None")[1]


def test_grpos_reference_comes_back(cli):
    shutil.copytree(ROOT / "tests/released/release_1fb647e" / grpo.SCRIPT, "run")
    saved = checkpoint()["reference"]
    assert cli(grpo, "--resume", "run", "--total-timesteps", 400)[0] == 0
    torch.testing.assert_close({name: checkpoint()["reference"][name] for name in saved}, saved, atol=0, rtol=0)
