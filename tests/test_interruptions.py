"""Ctrl-C, SIGTERM and kill -9, sent to real processes. The bookkeeping is identical, so each script takes one case."""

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


@pytest.mark.parametrize(
    ("script", "number"),
    [(grpo, signal.SIGINT), (ppo, signal.SIGTERM), (trpo, signal.SIGINT), (hybrid, signal.SIGTERM)],
    ids=name_of,
)
def test_a_signal_saves_and_prints_a_resume_command(script, number, monkeypatch):
    for path in script.__file__, ROOT / "tests/toy_envs.py":
        shutil.copy(path, ".")
    settings = tiny(script, total_timesteps=10**9, vectorization="async", run_dir="my run")
    with background(sys.executable, f"{script.SCRIPT}.py", *flags(settings)) as process:
        wait_until(lambda: has_rows("my run"))
        os.killpg(process.pid, number)  # as a terminal or `timeout` sends it
        output, error = process.communicate(timeout=60)
        assert (process.returncode, error, session_processes(process.pid)) == (128 + number, "", [])
    step = checkpoint("my run")["global_step"]
    assert step == rows("my run")[-1]["global_step"]

    _, file, *words = shlex.split(output.splitlines()[-1])
    assert Path(file).samefile(f"{script.SCRIPT}.py")
    log = script.Run.log
    monkeypatch.setattr(script.Run, "log", lambda *arguments: signal.raise_signal(signal.SIGTERM) or log(*arguments))
    with pytest.raises(SystemExit):
        script.train(script.parse_args(words))
    assert checkpoint("my run")["global_step"] > step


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
def test_grpo_resumed_after_kill_9_equals_the_unbroken_run(settings, cli):
    settings = tiny(grpo, env_id="CartPole-v1", env_kwargs="{}", total_timesteps=2000, **settings)
    shutil.copy(grpo.__file__, ".")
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
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
