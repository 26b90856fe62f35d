"""`--cuda` against the CPU, which the other tests check. Skipped where torch finds no GPU, real or simulated."""

import os
import shutil

import pytest
import torch
from helpers import (
    POLICIES,
    ROOT,
    checkpoint,
    edited_mlp,
    grpo,
    hybrid,
    name_of,
    ppo,
    python,
    rows,
    same_agent,
    toy,
    train,
    trpo,
    untimed_rows,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def repeatable(script):
    """SOAP's basis is not unique, and a GPU finds another. `test_learns_on_a_gpu` uses it."""
    return {"soap_dim": 0} if hasattr(script, "Soap") else {}


def devices(folder):
    return {tensor.device.type for tensor in checkpoint(folder)["agent"].values()}


def assert_close_runs(on_gpu, on_cpu):
    assert (devices(on_gpu), devices(on_cpu)) == ({"cpu"}, {"cpu"})  # so that any machine opens them
    assert untimed_rows(on_gpu) == [pytest.approx(row, rel=1e-2, abs=1e-3) for row in untimed_rows(on_cpu)]
    weights = [checkpoint(folder)["agent"] for folder in (on_gpu, on_cpu)]
    torch.testing.assert_close(*weights, rtol=1e-2, atol=1e-3, check_device=False)


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize(("script", "actions"), POLICIES, ids=name_of)
def test_a_short_run_follows_the_cpus(script, actions, edited, monkeypatch):
    if edited:
        monkeypatch.setattr(script, "mlp", edited_mlp)
    train(script, **toy(script, actions=actions), **repeatable(script), run_dir="cpu")
    train(script, **toy(script, actions=actions), **repeatable(script), run_dir="gpu", cuda=True)
    assert_close_runs("gpu", "cpu")


@pytest.mark.parametrize(("script", "actions"), POLICIES, ids=name_of)
def test_the_same_seed_gives_the_same_run_in_sync_and_async_mode(script, actions):
    for mode in "sync", "async":
        train(script, **toy(script, actions=actions), total_timesteps=500, vectorization=mode, run_dir=mode, cuda=True)
    assert untimed_rows("sync") == untimed_rows("async")
    assert same_agent("sync", "async")


@pytest.mark.parametrize("began_on_gpu", [False, True])
def test_a_run_resumes_on_either_device(script, began_on_gpu):
    steps = train(script, **repeatable(script), run_dir="cpu", cuda=began_on_gpu)["global_step"]
    shutil.copytree("cpu", "gpu")
    script.train(script.Args(resume="cpu", total_timesteps=2 * steps))
    script.train(script.Args(resume="gpu", total_timesteps=2 * steps, cuda=True))
    assert rows("gpu")[-1]["global_step"] >= 2 * steps
    assert_close_runs("gpu", "cpu")


@pytest.mark.simulated
@pytest.mark.parametrize(("script", "actions"), POLICIES, ids=name_of)
def test_one_iteration_a_resume_and_a_fine_tune_follow_the_cpus(script, actions):
    for folder, cuda in ("cpu", False), ("gpu", True):
        settings = toy(script, actions=actions) | {
            "hidden_dim": 8,
            "eval_episodes": 1,
            "total_timesteps": 1,
            "cuda": cuda,
        }
        settings |= repeatable(script) if torch.version.cuda else {}  # the simulated device has the CPU's numbers
        steps = train(script, **settings, run_dir=folder)["global_step"]
        script.train(script.Args(resume=folder, total_timesteps=steps + 1, cuda=cuda))
        train(script, **settings, init_from=folder, run_dir=f"{folder}-tuned")
    assert len(rows("gpu")) == 2
    assert_close_runs("gpu", "cpu")
    assert_close_runs("gpu-tuned", "cpu-tuned")


def test_a_run_from_a_gpu_opens_on_a_machine_with_none(script):
    score = train(script, cuda=True)["eval_return_mean"]
    no_gpu = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{ROOT / 'tests/toys'}:{os.getenv('PYTHONPATH', '')}",
    }
    assert f"mean return {script.digits(score)} " in python(script.__file__, "--evaluate", "run", env=no_gpu).stdout


def test_format_1_run_folders_open_on_a_gpu(script):
    shutil.copytree(ROOT / "tests/released/format_1" / script.SCRIPT, "run")
    on_cpu = script.train(script.Args(evaluate="run"))
    assert script.train(script.Args(evaluate="run", cuda=True)) == pytest.approx(on_cpu, rel=1e-3)
    assert script.train(script.Args(resume="run", total_timesteps=400, cuda=True))["global_step"] >= 400


@pytest.mark.parametrize(
    ("script", "command", "goal"),
    [
        (grpo, "--n-groups 3", 475),
        (ppo, "--env-id InvertedPendulum-v5 --total-timesteps 100000", 950),
        (trpo, "--env-id CartPole-v1 --total-timesteps 100000", 475),
        (hybrid, "--env-id CartPole-v1 --total-timesteps 50000", 475),
    ],
    ids=name_of,
)
def test_learns_on_a_gpu(script, command, goal):
    assert script.train(script.parse_args([*command.split(), "--cuda"]))["eval_return_mean"] >= goal
