"""What a run writes, and reading it back with --resume and --evaluate."""

import json
import re
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import imageio.v3 as imageio
import pytest
import torch
from helpers import ROOT, checkpoint, contents, flags, grpo, hybrid, ppo, python, rows, tiny, train, trpo, untimed_rows

CHARTS = {"global_step", "charts/episodic_return", "charts/episodic_length", "charts/SPS", "charts/learning_rate"}
CLIPPED, CRITIC = "approx_kl old_approx_kl clipfrac ", "value_loss explained_variance "
LOSSES = {grpo: CLIPPED, ppo: CLIPPED + CRITIC, hybrid: CLIPPED + CRITIC, trpo: CRITIC + "kl backtracks step_accepted"}


def test_files_and_output(script, cli):
    status, output, error = cli(script, *flags(tiny(script, eval_episodes=3)))
    assert (status, error) == (0, "")  # no progress bar in a log
    assert re.fullmatch(r"Run folder: run\nEvaluation: mean return \d\.\d ± \d\.\d over 3 episodes\n", output)
    assert set(contents()) == {"config.json", "metrics.jsonl", "checkpoint.pt", "summary.json"}
    config, summary = (json.loads(contents()[name]) for name in ("config.json", "summary.json"))
    assert set(config) == {field.name for field in fields(script.Args)} | {"script", "versions"}
    assert set(summary) == {"global_step", "train_seconds", "eval_return_mean", "eval_return_std"}
    assert summary["global_step"] == checkpoint()["global_step"] == rows()[-1]["global_step"]
    losses = {f"losses/{name}" for name in f"policy_loss entropy {LOSSES[script]}".split()}
    assert set(rows()[0]) == CHARTS | losses | ({"charts/simulator_steps"} if script is hybrid else set())


def test_a_lone_copy_in_a_new_process_scores_exactly_what_training_scored(script):
    env = {"env_id": "CartPole-v1" if script is grpo else "Hopper-v5", "env_kwargs": "{}", "total_timesteps": 500}
    summary, before = train(script, **env, eval_deterministic=False), contents()
    shutil.copy(script.__file__, "alone.py")
    result = python("-c", "import alone; print(alone.train(alone.Args(evaluate='run'))['eval_return_mean'])")
    assert float(result.stdout.splitlines()[-1]) == summary["eval_return_mean"], result.stderr
    assert contents() == before


def test_evaluation_flags_work_and_the_normalisers_stay_frozen(script, cli):
    train(script, total_timesteps=1, env_id="CartPole-v1" if script is grpo else "Pendulum-v1", env_kwargs="{}")
    extras = [], ["--no-eval-deterministic"], ["--eval-episodes", 3], ["--seed", 5]
    assert len({cli(script, "--evaluate", "run", *extra)[1].splitlines()[-1] for extra in extras}) == 4
    agent = script.load_agent("run")
    script.evaluate(agent, script.with_saved_settings(script.Args(evaluate="run")))
    torch.testing.assert_close(agent.state_dict(), checkpoint()["agent"], atol=0, rtol=0)


def test_resume_extends_a_moved_run_and_drops_rows_past_the_checkpoint(script, cli):
    train(script)
    before, saved = untimed_rows(), checkpoint()
    Path("run").rename("moved")
    with open("moved/metrics.jsonl", "a") as file:
        file.write('{"global_step": 9999}\n{"global_st')
    assert cli(script, "--resume", "moved", "--total-timesteps", 200)[0] == 0
    steps, now = [row["global_step"] for row in rows("moved")], checkpoint("moved")
    assert untimed_rows("moved")[: len(before)] == before
    assert steps == sorted(set(steps))
    assert 200 <= steps[-1] == now["agent"]["observation_moments.count" if script is grpo else "return_moments.count"]
    assert now["optimizer"]["state"][0]["step"] > 1.5 * saved["optimizer"]["state"][0]["step"]
    assert json.loads(contents("moved")["config.json"])["total_timesteps"] == 200


def test_resuming_a_finished_run_trains_no_further(script):
    assert train(script) == script.train(script.Args(resume=Path("run")))


def test_conflicts_are_named_and_overwrite_nothing(script, cli):
    train(script, seed=5)
    before = contents()
    for words, message in [
        (["--resume", "run", "--gamma", 0.5], "--gamma 0.5 conflicts"),
        (["--resume", "run", "--seed", 1], "--seed 1 conflicts with the saved run, which has 5"),  # a typed default
        (["--resume", "run", "--no-anneal-lr"], "--anneal-lr False conflicts"),
        (["--resume", "run", "--total-timesteps", 10], "--total-timesteps 10 conflicts"),
        (["--resume", "run", "--run-dir", "other"], "--run-dir other conflicts"),
        (["--evaluate", "run", "--hidden-dim", 8], "--hidden-dim 8 conflicts"),
        (flags(tiny(script)), "already holds a run"),
    ]:
        status, _, error = cli(script, *words)
        assert (status, message in error) == (2, True), error
        assert contents() == before
    assert cli(script, *flags(tiny(script, seed=5)), "--resume", "run/")[0] == 0  # the same command again


@pytest.mark.parametrize("verb", ["--resume", "--evaluate"])
@pytest.mark.parametrize("fault", ["missing", "cut short", "damaged", "newer format", "written by"])
def test_unreadable_checkpoints(script, cli, verb, fault):
    train((trpo if script is not trpo else ppo) if fault == "written by" else script, total_timesteps=1)
    path = Path("run/checkpoint.pt")
    if fault == "missing":
        path.unlink()
    elif fault == "newer format":
        torch.save(checkpoint() | {"format_version": script.FORMAT_VERSION + 1}, path)
    elif fault != "written by":
        path.write_bytes(path.read_bytes()[:5000] if fault == "cut short" else b"")
    before = contents()
    status, _, error = cli(script, verb, "run")
    assert (status, fault in error, contents()) == (2, True, before)


def test_a_full_disk_keeps_the_previous_checkpoint(script, cli):
    train(script)
    before = contents()["checkpoint.pt"]
    Path("run/checkpoint.pt.tmp").symlink_to("/dev/full")
    status, _, error = cli(script, "--resume", "run", "--total-timesteps", 500)
    assert (status, "No space left" in error) == (1, True)
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_format_1_run_folders_still_open(script, cli):
    shutil.copytree(ROOT / "tests/format_1" / script.SCRIPT, "run")
    recorded = json.loads(contents()["summary.json"])["eval_return_mean"]
    assert script.train(script.Args(evaluate="run"))["eval_return_mean"] == pytest.approx(recorded, rel=1e-3)
    assert cli(script, "--resume", "run", "--total-timesteps", 400, "--init-gain", script.Args.init_gain)[0] == 0


def classic(script):
    return {"env_id": "CartPole-v1" if script is grpo else "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 8}'}


def test_video_shows_motion(script):
    train(script, **classic(script), capture_video=True)
    frames = imageio.imread("run/video.gif")
    assert len(frames) > 1
    assert (frames[0] != frames[-1]).any()


def test_render_draws_each_step_in_a_window(script, cli, monkeypatch):
    import pygame

    train(script, **classic(script))
    flips = []
    monkeypatch.setattr(pygame.display, "flip", lambda: flips.append(1))
    assert cli(script, "--evaluate", "run", "--render")[0] == 0
    assert len(flips) == 9


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_video_that_fails_costs_nothing_else(script, cli):
    status, output, error = cli(script, *flags(tiny(script, capture_video=True)))  # the toy env cannot render
    assert (status, "Could not render" in error) == (0, True)
    assert output.splitlines()[-1].startswith("Evaluation")
    assert {"checkpoint.pt", "summary.json"} <= set(contents())


def test_mujoco_is_quiet_about_its_own_model_but_not_about_instability(capfd):
    env = ppo.make_env(ppo.Args(env_id="HalfCheetah-v5"))
    env.reset()
    assert capfd.readouterr() == ("", "")
    env.unwrapped.data.qvel[:] = 1e30
    env.step(env.action_space.sample())
    assert "unstable" in capfd.readouterr().err
    assert not list(Path().iterdir())


def test_progress_bar_shows_on_a_terminal(script, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train(script)
    assert re.search(r"100%.*90/90.*step/s, return \d", capsys.readouterr().err)
