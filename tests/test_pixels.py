"""ppo_pixels.py."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pixel_race
import pytest
import records
import torch
from helpers import ROOT, checkpoint, contents, flags, ppo, rows, tiny, untimed_rows
from image_envs import Lamp
from torch.testing import assert_close
from wandb_log import as_dict, read_log

import ppo_pixels as pixels

SMALL = {"num_envs": 4, "num_steps": 16, "image_size": 24, "channels": 4, "total_timesteps": 150, "run_dir": "run"}


@pytest.fixture(autouse=True)
def own_path_and_one_thread(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.set_num_threads(1)


def lamp(settings=(), **kwargs):
    return SMALL | {"env_id": "image_envs:Lamp-v0", "env_kwargs": json.dumps(kwargs)} | dict(settings)


def first_rollout(**settings):
    args = pixels.Args(**settings)
    torch.manual_seed(0)
    envs = pixels.make_envs(args, args.num_envs)
    agent = pixels.Agent(envs, args)
    return args, agent, next(pixels.collect_rollouts(envs, agent, args))


@pytest.mark.parametrize("name", ["normalize_rewards", "td_errors", "gae", "clipped_policy_loss"])
def test_the_maths_is_ppos_to_the_letter(name):
    assert inspect.getsource(getattr(pixels, name)) == inspect.getsource(getattr(ppo, name))


@pytest.mark.parametrize("box", [False, True])
def test_a_batch_and_its_gradient_equal_ppos_with_the_same_networks(box):
    """The rollout has terminations, time limits and resets."""
    args, agent, rollout = first_rollout(**lamp({"update_epochs": 1, "num_minibatches": 1}, box=box, length=3))
    rollout.truncated[:, :2], rollout.terminated[:, :2] = rollout.terminated[:, :2], False
    assert rollout.observations.dtype == torch.uint8

    class AsPPO(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.normalize, self.return_moments = agent, agent.normalize, agent.return_moments

        def actor(self, inputs):
            policy = agent(inputs)[0]
            return ppo.Gaussian(policy.mean, agent.log_std) if box else ppo.Categorical(policy.logits)

        def critic(self, inputs):
            return agent(inputs)[1][..., None]

    shared = {name: value for name, value in vars(args).items() if hasattr(ppo.Settings, name)}
    theirs = ppo.make_batch(AsPPO(), ppo.Rollout(*rollout[:6], None, []), ppo.Settings(**shared))
    ours = pixels.make_batch(agent, rollout, args)
    assert_close(ours._asdict(), {name: getattr(theirs, name) for name in ours._fields})

    still = torch.optim.SGD(agent.parameters(), 0)
    metrics = pixels.update(agent, [still], ours, args)
    gradient = [weight.grad for weight in agent.parameters()]
    expected = ppo.update(AsPPO(), still, theirs, ppo.Settings(**shared))
    assert_close(gradient, [weight.grad for weight in agent.parameters()], atol=1e-6, rtol=1e-3)
    assert metrics == pytest.approx({name: expected[name] for name in metrics}, abs=1e-5)


def test_a_time_limit_bootstraps_from_the_final_frame():
    args, agent, rollout = first_rollout(**lamp({"gae_lambda": 0}, length=9, max_episode_steps=2, flat_reward=True))
    assert rollout.real[:4, 0].tolist() == [1, 1, 0, 1] and rollout.truncated[1].all() and not rollout.terminated.any()
    final_values = agent(agent.normalize(rollout.observations[2]))[1]
    assert_close(pixels.make_batch(agent, rollout, args).returns[4:8], 1 + 0.99 * final_values.detach())


def test_running_moments_against_numpy():
    values, moments = (
        np.random.default_rng(0).integers(256, size=(50, 3, 2), dtype=np.uint8),
        pixels.RunningMoments(3, 2),
    )
    for part in np.split(values, [1, 20]):
        moments.update(torch.tensor(part))
    np.testing.assert_allclose([moments.mean, moments.std], [values.mean(0), values.std(0)], rtol=1e-5)


def test_muon_steps_along_the_gradients_singular_vectors_as_torchs_does():
    torch.manual_seed(0)
    ours, theirs = torch.zeros(8, 3, 2, 2, requires_grad=True), torch.zeros(8, 12, requires_grad=True)
    optimizers = pixels.Muon([ours], {"lr": 1.0}), torch.optim.Muon([theirs], 1.0, weight_decay=0, momentum=0.9)
    for _ in range(3):
        theirs.grad = torch.randn(8, 12)
        ours.grad = theirs.grad.view_as(ours).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours.flatten(1), theirs, atol=0.06, rtol=0)  # torch's works in bfloat16


@pytest.mark.parametrize("box", [False, True])
def test_a_task_that_needs_colour_is_learned(box):
    settings = lamp({"total_timesteps": 3000, "gamma": 0, "learning_rate": 1e-2}, box=box)
    assert pixels.train(pixels.Args(**settings))["eval_return_mean"] >= 3.7


@pytest.mark.parametrize("layout", ["last", "first", "alpha", "float", "grey", "single"])
def test_every_layout_gives_the_same_picture(layout):
    def seen(layout, **settings):
        return pixels.Frames(Lamp(layout=layout), pixels.Args(**settings)).reset(seed=1)[0]

    colour = seen("last")
    assert colour.shape == (42, 42, 3) and colour[..., 0].max() == 255 and not colour[..., 1:].any()
    np.testing.assert_array_equal(seen(layout), colour[..., :1] if layout in ("grey", "single") else colour)
    assert seen(layout, color=False).shape == (42, 42, 1)


def test_in_an_atari_game_a_life_ends_the_advantages_but_returns_are_whole_games():
    _, _, rollout = first_rollout(env_id="ALE/Breakout-v5", num_envs=1, num_steps=700, channels=1)
    end = rollout.real[:, 0].tolist().index(False)
    assert rollout.terminated[:end].sum() == 5
    assert rollout.episodes[0] == (rollout.rewards[:end].sum(), end)
    assert first_rollout(env_id="ALE/SpaceInvaders-v5", num_envs=1, num_steps=200, channels=1)[2].rewards.max() >= 5


def test_actions_are_sticky_only_on_request():
    def frames(**settings):
        envs = pixels.make_envs(pixels.Args(env_kwargs='{"noop_max": 0}', **settings), 2)
        envs.reset(seed=0)
        return np.array([envs.step(np.full(2, 2 + step % 2))[0] for step in range(40)])

    plain, sticky = frames(), frames(sticky_actions=True)
    assert (plain[:, 0] == plain[:, 1]).all() and (sticky[:, 0] != sticky[:, 1]).any()


def test_resume_evaluate_and_video(cli):
    summary = pixels.train(pixels.Args(**lamp()))
    before, steps = untimed_rows(), checkpoint()["states"][1]["state"][1]["step"]
    assert pixels.train(pixels.Args(evaluate="run", capture_video=True)).items() <= summary.items()
    assert imageio.imread("run/video.gif").shape[1:] == (30, 50, 3)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"global_step": 9999}\n{"glo')
    assert cli(pixels, "--resume", "run", "--total-timesteps", 300, "--gamma", 0.5)[0] == 0
    assert untimed_rows()[: len(before)] == before
    assert [row["global_step"] for row in rows()] == sorted({row["global_step"] for row in rows()})
    assert checkpoint()["states"][1]["state"][1]["step"] == steps * len(rows()) / len(before)
    assert cli(pixels, "--resume", "run", "--total-timesteps", 400, "--gamma", 0.99)[0] == 0  # a typed default
    assert checkpoint()["settings"]["gamma"] == 0.99
    assert "is not empty" in cli(pixels, *flags(lamp()))[2]


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_nan_is_named_and_the_checkpoint_stands(cli, fault):
    status, _, error = cli(pixels, *flags(lamp({"total_timesteps": 1000}, fault=fault)))
    assert (status, error) == (1, f"Error: NaN or infinite {fault}\n")
    assert all(tensor.isfinite().all() for tensor in checkpoint()["states"][0].values())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env_id": "CartPole-v1"}, "use ppo_continuous.py"),
        ({"env_id": "Blackjack-v1"}, "use ppo_continuous.py"),
        ({"env_id": "ALE/Pongg-v5"}, "Did you mean"),
        ({"env_kwargs": '{"colour": 1}'}, "'colour'"),
        ({"env_kwargs": "[1]"}, "--env-kwargs [1]"),
        ({"image_size": 8}, "--image-size is 8"),
        ({"gamma": "nan"}, "--gamma is nan"),
        ({"evaluate": "nowhere"}, "cannot open nowhere"),
    ],
)
def test_bad_usage_writes_nothing(cli, settings, words):
    status, _, error = cli(pixels, *flags(SMALL | settings))
    assert (status, words in " ".join(error.replace("│", "").split()), os.listdir()) == (2, True, []), error


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert ".[atari]" in cli(pixels)[2]


def test_a_main_script_points_here(script, cli):
    settings = tiny(script, env_id="odd_envs:Large-v0", env_kwargs='{"shape": [210, 160, 3]}', num_envs=64)
    assert "ppo_pixels.py" in cli(script, *flags(settings))[2]


def test_wandb_gets_the_rows_and_an_atari_video(monkeypatch, tmp_path):
    import wandb

    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    pixels.train(pixels.Args(**SMALL, env_kwargs='{"max_num_frames_per_episode": 200}', track=True, capture_video=True))
    wandb.teardown()
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    *history, last = [as_dict(record.history.item) for record in read_log(log) if record.HasField("history")]
    assert [{key: value for key, value in row.items() if key[0] != "_"} for row in history] == rows()
    assert last["eval/episodic_return"] == json.loads(contents()["summary.json"])["eval_return_mean"]
    assert imageio.imread(next(Path("wandb").glob("*/files/media/videos/*.gif"))).shape[1:] == (210, 160, 3)


@pytest.mark.slow
def test_benchmark_sh_and_the_report_take_its_runs():
    shutil.copy(ROOT / "tests/image_envs.py", ".")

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


@pytest.mark.slow
def test_the_race_times_our_tenth_good_game_and_stops_the_peer():
    Path("run").mkdir()
    games = [{"global_step": n, "charts/SPS": 100, "charts/episodic_return": 18 * (n > 3)} for n in range(1, 20)]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in games))
    Path("run/config.json").write_text('{"seed": 1}')
    result = pixel_race.main(pixel_race.Args(Path("run"), patience=2))
    assert result["ours"] == {"seconds": 0.13, "steps": 13, "score": 18}
    assert result["peer"]["seconds"] >= 0.26 and result["peer"]["score"] < 18
