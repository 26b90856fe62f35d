"""What a run writes and prints, and who may write to its folder."""

import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import (
    CONSTANT,
    checkpoint,
    contents,
    flags,
    grpo,
    hybrid,
    ppo,
    rows,
    tiny,
    toy,
    train,
    trpo,
)
from matplotlib.figure import Figure
from PIL import Image

CHARTS = {"global_step", "charts/episodic_return", "charts/episodic_length", "charts/SPS", "charts/learning_rate"}
CHARTS |= {"charts/reward_per_step"}
CLIPPED, CRITIC = "approx_kl old_approx_kl clipfrac ", "value_loss explained_variance kl "
LOSSES = {grpo: CLIPPED, ppo: CLIPPED + CRITIC, hybrid: CLIPPED + CRITIC, trpo: CRITIC + "backtracks step_accepted"}


@pytest.mark.draws
def test_files_and_output(script, cli):
    status, output, error = cli(script, *flags(tiny(script, eval_episodes=3)))
    assert (status, error) == (0, "")  # no progress bar in a log
    *notes, last = output.splitlines()
    advantage = ["Advantage: rank (the paper has zscore)"] * (script is grpo)
    assert notes[: len(advantage) + 2] == [*advantage, "Run folder: run", "Learning curve: run/curve.png"]
    assert notes[-1] == "Evaluation: mean length 4.00 steps, 100% terminated, 0% cut by a time limit"
    assert re.fullmatch(r"Evaluation: mean return \d\.\d+ ± \d\.\d+ over 3 episodes", last)
    files = "config.json metrics.jsonl checkpoint.pt summary.json evaluations.jsonl curve.png"
    assert set(contents()) == set(files.split())
    assert Image.open("run/curve.png").size == (1600, 900)
    config, summary = (json.loads(contents()[name]) for name in ("config.json", "summary.json"))
    assert set(config) == {field.name for field in fields(script.Args)} | {"script", "versions"}
    assert set(summary) == {"global_step", "train_seconds", "eval_return_std"} | {
        f"eval_{name}_mean" for name in ("return", "length", "terminated")
    }
    assert summary["global_step"] == checkpoint()["global_step"] == rows()[-1]["global_step"]
    losses = {f"losses/{name}" for name in f"policy_loss entropy {LOSSES[script]}".split()}
    own = {hybrid: {"charts/simulator_steps"}, grpo: {"charts/tied_groups"}}.get(script, set())
    assert set(rows()[0]) == CHARTS | losses | own


@pytest.mark.draws
@pytest.mark.parametrize(("length", "key"), [(4, "charts/episodic_return"), (100, "charts/reward_per_step")])
def test_the_curve_shows_the_whole_run_even_if_no_episode_has_ended(length, key, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: figures.append(figure))
    train(ppo, **toy(ppo, length=length), exp_name="$a_b^$")
    ppo.train(ppo.Args(resume="run", total_timesteps=150))
    assert figures[-1].axes[0].lines[0].get_xydata().tolist() == [[row["global_step"], row[key]] for row in rows()]


@pytest.mark.draws
def test_a_long_curve_is_averaged(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: figures.append(figure))
    train(
        ppo,
        env_id="Pendulum-v1",
        env_kwargs="{}",
        num_steps=1,
        num_minibatches=1,
        total_timesteps=400,
        eval_episodes=1,
    )
    points = [[row["global_step"], row["charts/reward_per_step"]] for row in rows()]
    pairs = [[(a + b) / 2 for a, b in zip(*points[i : i + 2], strict=True)] for i in range(0, 200, 2)]
    assert figures[-1].axes[0].lines[0].get_xydata().tolist() == pairs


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
    assert re.search(r"return \d.*100%.*90/90.*step/s", capsys.readouterr().err)


def test_a_run_that_fails_in_its_first_iteration_leaves_its_folder_free(script, cli):
    broken = toy(script, CONSTANT, fault="reward", after=3) | ({"num_samples": 1} if script is hybrid else {})
    assert cli(script, *flags(tiny(script, **broken)))[0] == 1
    assert not contents()
    assert cli(script, *flags(tiny(script)))[0] == 0


def test_a_users_own_file_is_not_overwritten(cli):
    Path("run").mkdir()
    Path("run/config.json").write_text("mine")
    assert cli(ppo, *flags(tiny(ppo)))[0] == 2
    assert contents() == {"config.json": b"mine"}
