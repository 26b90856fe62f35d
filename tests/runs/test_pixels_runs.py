"""The run folder, the flags and the saved agent of ppo_pixels.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
from pixel_helpers import ROOT, SMALL, checkpoint, contents, first_rollout, flags, rows, small, train
from torch.testing import assert_close
from wandb_log import as_dict, read_log

import ppo_continuous as ppo
import ppo_pixels as pixels

LAMP = small("Lamp")


@pytest.mark.slow
def test_the_same_seed_gives_the_same_run_and_evaluations_do_not_disturb_it():
    settings = small("Robot", {"log_info": ("is_success",)})
    summary = train(settings)
    assert train(settings, run_dir="again", eval_every=50)["eval_return_mean"] == summary["eval_return_mean"]
    assert [{key: x for key, x in row.items() if not key.startswith("eval/")} for row in rows("again")] == rows()
    assert {"eval/episodic_return", "eval/is_success", "charts/is_success"} <= rows("again")[-1].keys()
    assert "eval_is_success_mean" in summary
    pixels.load_agent("again/best.pt")


def test_a_moved_and_resaved_run_resumes_with_both_optimisers(cli):
    train(LAMP, run_dir="before")
    before, saved = rows("before"), checkpoint("before")
    Path("before").rename("run")
    text = Path("run/metrics.jsonl").read_text() + '{"global_step": 9999}\n{"glo'
    Path("run/metrics.jsonl").write_text(text, "utf-8-sig", newline="\r\n")
    assert cli(pixels, "--resume", "run")[0] == 0
    assert_close(checkpoint()["soap"]["state"], saved["soap"]["state"])
    assert cli(pixels, "--resume", "run", "--total-timesteps", 200)[0] == 0
    assert rows()[: len(before)] == before
    assert np.diff([row["global_step"] for row in rows()]).min() > 0
    steps = [each["optimizer"]["state"][0]["step"] for each in (saved, checkpoint())]
    assert steps[1] == steps[0] * len(rows()) / len(before)


def test_a_saved_run_is_protected(cli):
    train(LAMP)
    before = contents()
    for words, cause in [
        (["--resume", "run", "--env-kwargs", '{"length": 9}'], "--env-kwargs {'length': 9} conflicts"),
        (["--evaluate", "run", "--channels", 8], "--channels 8 conflicts"),
        (["--init-from", "run", "--image-size", 42], "--image-size 42 conflicts"),
        (["--evaluate", "run", "--env-kwargs", '{"box": true}'], "start=19), and this one takes Box"),
        (["--init-from", "run", "--stack-padding", "zero"], "--stack-padding zero conflicts"),
        (flags(LAMP | {"run_dir": "run"}), "already holds a run"),
    ]:
        status, _, error = cli(pixels, *words)
        assert (status, cause in error, contents()) == (2, True, before), error

    middle = len(before["checkpoint.pt"]) // 2
    with open("run/checkpoint.pt", "r+b") as file:
        file.seek(middle)
        file.write(b"damage" * 200)
    assert "damaged" in cli(pixels, "--evaluate", "run")[2]


def test_a_second_run_in_a_folder_is_refused():
    def second_run(_):
        with pytest.raises(pixels.UsageError, match="in use by another process"):
            pixels.train(pixels.Args(resume="run"))
        return False

    pixels.train(pixels.Args(**LAMP, run_dir="run"), second_run)
    assert len(rows()) == 1


def test_each_script_names_the_one_that_wrote_a_run(cli):
    train(LAMP)
    assert "ppo_pixels.py" in cli(ppo, "--evaluate", "run")[2]
    assert "ppo_continuous.py" in cli(pixels, "--evaluate", ROOT / "tests/released/format_2/ppo_continuous")[2]


def test_a_no_flag_counts_on_a_saved_run(cli):
    train(LAMP, eval_deterministic=True)
    cli(pixels, "--evaluate", "run")
    cli(pixels, "--evaluate", "run", "--no-eval-deterministic")
    evaluations = [json.loads(line) for line in Path("run/evaluations.jsonl").read_text().splitlines()]
    assert [each["settings"]["eval_deterministic"] for each in evaluations] == [True, True, False]
    assert evaluations[0]["returns"] == evaluations[1]["returns"]


@pytest.mark.slow
def test_init_from_takes_the_agent_and_its_env_but_starts_at_step_0():
    train(small("Robot", {"frame_stack": 2}))
    settings = {"init_from": "run", "num_envs": 2, "num_steps": 4, "total_timesteps": 1, "eval_episodes": 1}
    summary = train(settings, run_dir="next", learning_rate=1e-12, trunk_rate=1e-12, balance_gradients=False)
    assert summary["global_step"] == 8
    assert_close(*(dict(pixels.load_agent(folder).named_parameters()) for folder in ("run", "next")))


def test_act_stacks_as_training_does_and_forgets_at_a_reset():
    train(small("Robot"))
    args, agent, rollout = first_rollout(small("Robot"), pixels.load_agent("run"))
    env = gym.make("Robot-v0")
    seed = pixels.make_seeds("training", args.num_envs, args.seed, 0)[0]
    for first_row, start in (0, seed), (11, None):
        agent.reset()
        observation, _ = env.reset(seed=start)
        for t in range(first_row, first_row + 5):
            action = agent.act(observation)
            assert action in env.action_space
            assert_close(agent.stacks, [part[t, :1] for part in rollout.stacks])
            observation = env.step(action)[0]
        for _ in range(5):
            env.step(0)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [(small("Robot"), (10, 40, 60)), (LAMP, (4, 30, 50)), (small("Patch", form="rgbd", length=1), (1, 24, 96))],
    ids=["its render", "its camera", "four channels"],
)
def test_the_video(settings, shape):
    train(settings, capture_video=True, total_timesteps=1)
    video = imageio.imread("run/video.gif")
    assert video.shape[:3] == shape
    assert np.ptp(video) > 100


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_nan_is_named_and_the_checkpoint_stands(cli, fault):
    status, _, error = cli(pixels, *flags(small("Lamp", {"total_timesteps": 1000, "run_dir": "run"}, fault=fault)))
    assert (status, error.startswith(f"Error: NaN or infinite {fault}")) == (1, True), error
    assert all(tensor.isfinite().all() for tensor in checkpoint()["agent"].values())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env_id": "CartPole-v1"}, "use ppo_continuous.py"),
        ({"env_id": "Blackjack-v1"}, "use ppo_continuous.py"),
        ({"env_id": "ALE/Pongg-v5"}, "Did you mean"),
        ({"env_kwargs": '{"colour": 1}'}, "'colour'"),
        ({"env_kwargs": "[1]"}, "--env-kwargs must be a JSON object"),
        ({"env_kwargs": '{"repeat_action_probability": 0}', "sticky_actions": True}, "--sticky-actions conflicts"),
        (LAMP | {"sticky_actions": True}, "--sticky-actions is for Atari"),
        (LAMP | {"episodic_life": True}, "so is --episodic-life"),
        (LAMP | {"wrappers": "image_envs:as_fractions"}, "declare its true type"),
        (LAMP | {"wrappers": "gymnasium.wrappers:NormalizeReward"}, "drop NormalizeObservation"),
        (LAMP | {"num_steps": 100_000}, "raise --max-memory-gb"),
        ({"image_size": 8}, "--image-size is 8"),
        ({"frame_stack": 0}, "--frame-stack is 0"),
        ({"gamma": "nan"}, "--gamma is nan"),
        ({"evaluate": "nowhere"}, "nowhere is missing"),
    ],
)
def test_bad_usage_writes_nothing(cli, settings, words):
    status, _, error = cli(pixels, *flags(SMALL | settings))
    assert (status, words in error, os.listdir()) == (2, True, []), error


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gym.registry, "PongNoFrameskip-v4", raising=False)
    assert "pip install ale-py" in cli(pixels)[2]


@pytest.mark.slow
def test_wandb_gets_the_rows_and_an_atari_video(monkeypatch, tmp_path):
    import wandb

    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    short = '{"max_num_frames_per_episode": 200}'
    summary = train(SMALL, env_kwargs=short, track=True, capture_video=True, wandb_project_name="games")
    wandb.teardown()
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    records = list(read_log(log))
    *history, last = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [{key: x for key, x in row.items() if key[0] != "_" and key != "charts/SPS"} for row in history] == rows()
    assert last["eval/episodic_return"] == summary["eval_return_mean"]
    assert {record.run.project for record in records if record.HasField("run")} == {"games"}
    assert imageio.imread(next(Path("wandb").glob("*/files/media/videos/*.gif"))).shape[1:] == (210, 160, 3)


@pytest.mark.slow
def test_benchmark_sh_and_the_report_take_its_runs():
    import records

    shutil.copy(ROOT / "tests/toys/image_envs.py", ".")

    def benchmark(*more):
        own = "--script", "ppo_pixels.py", "--name", "x", "--env-ids", "image_envs:Lamp-v0", "--seeds", "1,2"
        command = ROOT / "benchmark.sh", *own, "--steps", "100", "--", *more
        return subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)

    assert benchmark().returncode == 0
    next(Path("runs").rglob("summary.json")).unlink()
    assert benchmark().stdout.count("running") == 1
    assert "has --gamma 0.99, but the command has 0.5" in benchmark("--gamma", "0.5").stderr
    (runs,) = records.group(records.read_source(Path("runs"))).values()
    assert [records.is_finished(run) for run in runs] == [True, True]


def test_both_rates_and_the_entropy_bonus_fall_over_the_run(monkeypatch):
    update, seen = pixels.update, []

    def watched(agent, optimizers, batch, ent_coef, args):
        seen.append([*(each.param_groups[0]["lr"] for each in optimizers), ent_coef, len(batch.actions)])
        return update(agent, optimizers, batch, ent_coef, args)

    monkeypatch.setattr(pixels, "update", watched)
    train(small("Lamp", length=99), total_timesteps=256, learning_rate=1e-4, trunk_rate=1e-3, ent_coef=0.5, window=3)
    lefts, sizes = (1, 0.75, 0.5, 0.25), (64, 128, 192, 192)
    np.testing.assert_allclose(seen, [[1e-4 * x, 1e-3 * x, 0.5 * x, n] for x, n in zip(lefts, sizes, strict=True)])
