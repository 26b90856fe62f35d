"""Other start methods, file systems with no locks, and memory."""

import errno
import fcntl
import multiprocessing
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from gymnasium.spaces import Box, MultiDiscrete
from helpers import CONSTANT, ROOT, background, flags, misleading, ppo, python, refused, same_agent, tiny, toy, train

SPAWN = """
import multiprocessing
if multiprocessing.get_start_method(allow_none=True) is None:
    multiprocessing.set_start_method("spawn")
"""


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        (misleading("Parent"), 0, "Evaluation: mean return"),
        (
            {"env_id": "odd_envs:Legal-v0", "env_kwargs": '{"fault": "empty"}', "action_mask": True},
            1,
            "action_mask",
        ),
    ],
)
@pytest.mark.slow
def test_async_under_spawn(settings, status, words):
    Path("sitecustomize.py").write_text(SPAWN)
    env = os.environ | {"PYTHONPATH": f"{Path.cwd()}:{ROOT / 'tests/toys'}"}
    command = sys.executable, ppo.__file__, *flags(tiny(ppo, **settings, vectorization="async", num_envs=1))
    with background(*command, env=env) as process:
        output, error = process.communicate(timeout=120)
    assert (process.returncode, words in (error or output).splitlines()[-1]) == (status, True), error


def test_an_env_may_start_a_process_under_async():
    train(ppo, **misleading("Parent"), vectorization="async")
    train(ppo, **misleading("Parent"), run_dir="sync")
    assert same_agent("run", "sync")
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_no_locks_warns_and_runs(code, cli, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    status, _, error = cli(ppo, *flags(tiny(ppo)))
    assert (status, "cannot be locked" in error) == (0, True)
    Path("run/.lock").write_text("12345\nanother-host\n")
    assert cli(ppo, "--resume", "run", "--total-timesteps", 150)[0] == 0


def test_the_memory_estimate_counts_the_padding_of_uneven_choices(cli, monkeypatch):
    import toy_envs

    monkeypatch.setitem(toy_envs.SPACES, "uneven", (Box(0, 1, (2,)), MultiDiscrete([1000] + [2] * 50)))
    settings = toy(ppo, CONSTANT, spaces="uneven") | {"num_envs": 16, "num_steps": 128, "max_memory_gb": 1.6}
    refused(cli, ppo, settings, "limit of 1.6 GB")


ALONE = """
import sys
sys.modules["mujoco"] = None
import ppo_continuous as ppo
ppo.train(ppo.Args(env_id="CartPole-v1", total_timesteps=1, eval_episodes=1, run_dir="run"))
ppo.train(ppo.Args(resume="run", total_timesteps=600))
for settings in {"env_id": "CartPole-v1", "vectorization": "async"}, {"evaluate": sys.argv[1]}:
    try:
        ppo.train(ppo.Args(**settings))
    except ppo.UsageError as error:
        print(error, file=sys.stderr)
"""


@pytest.mark.slow
def test_a_script_alone_needs_no_mujoco_and_names_a_companion_that_it_lacks():
    shutil.copy(ppo.__file__, ".")
    result = python("-E", "-c", ALONE, ROOT / "tests/released/format_4/ppo_continuous")
    assert (result.returncode, result.stdout.count("Evaluation: mean return")) == (0, 2), result.stderr
    assert re.findall(r"needs (\w+\.py)", result.stderr) == ["vector_envs.py", "old_runs.py"]
