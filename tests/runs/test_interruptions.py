"""Ctrl-C, SIGTERM and kill -9, sent to real processes. The bookkeeping is identical, so each script takes one case."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    background,
    checkpoint,
    flags,
    grpo,
    has_rows,
    hybrid,
    name_of,
    ppo,
    rows,
    same_agent,
    session_processes,
    tiny,
    train,
    trpo,
    untimed_rows,
    wait_until,
)
from wandb_log import read_log


def signal_all(process, number):
    """As Slurm does, to the trainer, its workers and wandb's service alike."""
    for pid in sorted(session_processes(process.pid), reverse=True):
        os.kill(pid, number)


def endless(script, *words, **settings):
    shutil.copy(ROOT / "tests/toys/toy_envs.py", ".")
    return sys.executable, script.__file__, *flags(tiny(script, total_timesteps=10**9) | settings), *words


@pytest.mark.parametrize(
    ("script", "number"),
    [(grpo, signal.SIGINT), (ppo, signal.SIGTERM)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in [(trpo, signal.SIGINT), (hybrid, signal.SIGTERM)]],
    ids=name_of,
)
def test_a_signal_to_the_whole_job_prints_a_resume_command(script, number):
    for path in script.__file__, ROOT / "vector_envs.py", ROOT / "tests/toys/toy_envs.py":
        shutil.copy(path, ".")
    settings = tiny(script, total_timesteps=10**9, vectorization="async", run_dir="my run")
    with background(sys.executable, f"{script.SCRIPT}.py", *flags(settings)) as process:
        wait_until(lambda: has_rows("my run"))
        signal_all(process, number)
        output, error = process.communicate(timeout=60)
        assert (process.returncode, error, session_processes(process.pid)) == (128 + number, "", [])
    step = checkpoint("my run")["global_step"]
    assert 0 < step <= rows("my run")[-1]["global_step"]
    assert Path("my run/curve.png").exists()

    _, file, *words = shlex.split(output.splitlines()[-1])
    assert Path(file).samefile(f"{script.SCRIPT}.py")
    assert script.train(script.parse_args(words), callback=lambda row: False)["global_step"] > step
    assert rows("my run")[-2]["global_step"] == step


# Saves every iteration, and dies halfway through writing its fourth checkpoint.
KILLED_IN_A_WRITE = """
import os, sys, grpo_cartpole as grpo
grpo.CHECKPOINT_SECONDS, fourth, replace = 0, iter([0, 0, 0, 1]), grpo.Path.replace
def dying_replace(path, target):
    if target.name == "checkpoint.pt" and next(fourth):
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), 9)
    return replace(path, target)
grpo.Path.replace = dying_replace
grpo.main()
"""


@pytest.mark.parametrize(
    "settings", [{}, {"advantage": "zscore", "vectorization": "async"}, {"vectorization": "envpool"}], ids=str
)
@pytest.mark.slow
def test_grpo_resumed_after_kill_9_equals_the_unbroken_run(settings, cli):
    settings = tiny(grpo, env_id="CartPole-v1", env_kwargs="{}", total_timesteps=2000, **settings)
    for path in grpo.__file__, ROOT / "vector_envs.py":
        shutil.copy(path, ".")
    with background(sys.executable, "-c", KILLED_IN_A_WRITE, *flags(settings)) as process:
        assert process.wait(timeout=90) == -9
        wait_until(lambda: not session_processes(process.pid), seconds=30)
    assert 0 < checkpoint()["global_step"] < rows()[-1]["global_step"]
    assert cli(grpo, "--resume", "run")[0] == 0
    train(grpo, **settings | {"run_dir": "unbroken"})
    assert untimed_rows() == untimed_rows("unbroken")
    assert same_agent("run", "unbroken")


def test_a_signal_during_evaluation_stops_at_once(script, cli, monkeypatch):
    monkeypatch.setattr(script, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))
    status, output, _ = cli(script, *flags(tiny(script)))
    assert (status, "--resume run" in output) == (143, True)
    assert checkpoint()["global_step"] >= 90


def test_the_resume_command_of_a_gpu_run_keeps_the_gpu(capsys):
    train(ppo)
    run = ppo.Run(ppo.Args(resume="run", cuda=True), None, agent=None)
    run.say_how_to_resume(None, KeyboardInterrupt(), None)
    assert capsys.readouterr().out.endswith(" --resume run --cuda\n")


@pytest.fixture
def wandb_here(monkeypatch, tmp_path):
    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


@pytest.mark.usefixtures("wandb_here")
@pytest.mark.slow
def test_a_signal_that_stops_wandbs_process_too_costs_nothing():
    with background(*endless(ppo, "--track")) as process:
        wait_until(has_rows)
        (service,) = map(int, children(process))
        os.kill(service, signal.SIGTERM)
        process.terminate()
        output, error = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in error, "--resume run" in output) == (143, False, True), error
    assert 0 < checkpoint()["global_step"] <= rows()[-1]["global_step"]


@pytest.mark.usefixtures("wandb_here")
def test_a_preempted_run_shows_as_preempted_in_wandb(cli, monkeypatch):
    import wandb

    monkeypatch.setattr(ppo, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli(ppo, *flags(tiny(ppo, track=True)))[0] == 143
    wandb.teardown()
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert [record.exit.exit_code for record in read_log(log) if record.HasField("exit")] == [143]
    assert any(record.HasField("preempting") for record in read_log(log))


@pytest.mark.slow
def test_a_reader_that_has_gone_costs_no_training():
    with background(*endless(trpo, total_timesteps=500)) as process:
        assert process.stdout.readline() == "Run folder: run\n"
        process.stdout.close()
        assert (process.wait(timeout=60), process.stderr.read()) == (0, "")
    assert json.loads(Path("run/summary.json").read_text())["global_step"] == checkpoint()["global_step"] >= 500


@pytest.mark.slow
def test_a_killed_worker_ends_the_run_and_a_rival_is_refused_until_then(cli):
    with background(*endless(ppo, vectorization="async", num_envs=3)) as process:
        wait_until(has_rows)
        status, _, error = cli(ppo, "--resume", "run")
        assert (status, "in use by another process" in error) == (2, True)
        os.kill(int(children(process)[1]), signal.SIGKILL)
        _, error = process.communicate(timeout=60)
        assert (process.returncode, session_processes(process.pid)) == (1, [])
    assert error == "Error: an env's worker process died, with status -9\n"
    assert cli(ppo, "--resume", "run", "--total-timesteps", checkpoint()["global_step"])[0] == 0
