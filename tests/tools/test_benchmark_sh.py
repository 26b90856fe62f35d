"""benchmark.sh, run as a user runs it."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import records
from helpers import CONSTANT, MATCH, ROOT, background, checkpoint, has_rows, parse, rows, session_processes, wait_until
from wandb_log import read_log

RUNNER = ROOT / "benchmark.sh"


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)


def benchmark(*words):
    return subprocess.run([RUNNER, *words], capture_output=True, text=True, timeout=200)


def test_every_row_is_a_valid_command_with_a_folder_of_its_own():
    lines = benchmark("--set", "all", "--seeds=4,5", "--steps", "1e3", "--out", "my $runs", "--dry-run").stdout
    folders = set()
    for number, (index, _, file, *words) in enumerate(map(shlex.split, lines.splitlines())):
        args = parse(file, words)
        assert (int(index), args.total_timesteps, args.seed in (4, 5)) == (number, 1000, True)
        assert str(args.run_dir).startswith("my $runs/")
        folders.add(args.run_dir)
    assert len(folders) == len(lines.splitlines()) > 40
    assert not list(Path().iterdir())


RECORDS = sorted([*ROOT.glob("benchmarks/results/*.jsonl"), *ROOT.glob("benchmarks/results/partial/*.jsonl")])


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_recorded_results_have_the_settings_that_their_rows_give_today(path):
    """So a changed default cannot leave the docs with scores that their commands no longer give.

    Every one of these tasks ends its episodes within 1,000 steps, or has a limit, so --fallback-limit has no effect.
    None observes two matrices, so nor has --min-image-side.
    """
    unused = {"seed": None, "code": None, "fallback_limit": None, "min_image_side": None}
    today = {}
    for line in benchmark("--set", path.stem, "--seeds", "1", "--dry-run").stdout.splitlines():
        _, _, file, *words = shlex.split(line)
        args = parse(file, words)
        settings = json.loads(json.dumps(asdict(args), default=str)) | {"script": Path(file).stem}
        today[args.env_id, args.exp_name] = records.comparable(settings) | unused
    groups = records.group(records.read_source(path))
    recorded = {row: runs[0]["settings"] | unused for row, runs in groups.items()}
    assert recorded == ({row: today[row] for row in recorded} if path.parent.name == "partial" else today)


@pytest.mark.parametrize(
    "words",
    ["--jobs 0", "--seeds a", "--rows nothing", "--steps", "--nope", "--out=", "--name x --script", "-- --seed"],
)
def test_bad_usage(words):
    result = benchmark(*words.split())
    assert (result.returncode, words.split()[-1].strip("=") in result.stderr) == (2, True)


@pytest.mark.slow
def test_an_experiment_of_your_own_and_a_folder_whose_settings_differ():
    shutil.copy(ROOT / "tests/toys/toy_envs.py", ".")
    shutil.copy(ROOT / "ppo_continuous.py", "my ppo.py")
    own = "--script", "my ppo.py", "--name", "my $idea", "--env-ids", f"{MATCH},{CONSTANT}", "--seeds", "4", "--"
    kwargs = '{"actions": "start", "max_episode_steps": 3}'
    words = *own, "--total-timesteps", "9", "--num-envs", "2", "--env-kwargs", kwargs
    assert benchmark(*words, "--gamma", "0.5").returncode == 0
    for task in MATCH, CONSTANT:
        config = json.loads(Path(f"runs/benchmark/my $idea/{task}/seed-4/config.json").read_text())
        assert [config[name] for name in ("env_id", "exp_name", "seed", "env_kwargs")] == [task, "my $idea", 4, kwargs]

    changed = benchmark(*words)  # a flag that is left out differs too
    assert (changed.returncode, changed.stdout) == (2, "")
    assert changed.stderr.count("seed-4 has --gamma 0.5, but the command has 0.99") == 2

    with open("my ppo.py", "a") as file:
        file.write("# an edit\n")
    edited = benchmark(*words, "--gamma", "0.5")
    assert (edited.returncode, edited.stderr.count("my ppo.py has changed since")) == (2, 2)
    assert benchmark("--any-code", *words, "--gamma", "0.5").stdout.count("finished") == 2


def test_a_slurm_task_takes_one_run_of_your_own_experiment(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    line = benchmark("--script", "trpo", "--name", "x", "--env-ids", "A-v0", "B-v0", "--dry-run", "--", "--no-norm-obs")
    index, _, file, *words = shlex.split(line.stdout)
    args = parse(file, words)
    assert (index, args.env_id, args.seed, args.norm_obs) == ("3", "B-v0", 2, False)


@pytest.mark.slow
def test_a_failed_run_is_named_and_stops_no_other_and_finished_ones_are_skipped(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    broken, good = (Path(f"runs/benchmark/grpo/CartPole-v1-100-steps/seed-{seed}") for seed in (1, 2))
    broken.mkdir(parents=True)
    (broken / "checkpoint.pt").write_text("broken")
    options = "--rows", "grpo/Cart", "--steps", "100", "--track"
    result = benchmark(*options, "--seeds", "1 2")
    assert (result.returncode, result.stderr) == (1, f"FAILED: {broken}; see {broken}.log\n")
    assert "damaged" in Path(f"{broken}.log").read_text()
    assert json.loads((good / "summary.json").read_text())["global_step"] >= 100

    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    run = next(record.run for record in read_log(log) if record.HasField("run"))
    commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty || echo no-commit")
    assert list(run.tags) == commit.splitlines()[-1:]
    assert run.run_group == f"grpo-CartPole-v1-{run.tags[0]}"

    again = benchmark(*options, "--seeds", "2")
    assert (again.returncode, again.stdout) == (0, f"0 finished: {good}\n")


@pytest.mark.slow
def test_ctrl_c_leaves_nothing_running_and_the_next_call_resumes():
    command = RUNNER, "--rows", "grpo/Cart", "--steps", "1e9", "--seeds", "1 2 3", "--jobs", "2"
    folders, steps = [f"runs/benchmark/grpo/CartPole-v1-1e9-steps/seed-{seed}" for seed in (1, 2, 3)], 0
    for _ in range(2):
        with background(*command) as process:
            wait_until(lambda steps=steps: has_rows(folders[1]) and has_rows(folders[0]) and last_step(folders) > steps)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(timeout=60) == 130
            assert not session_processes(process.pid)
        assert 0 < checkpoint(folders[0])["global_step"] <= rows(folders[0])[-1]["global_step"] > steps
        steps = max(rows(folder)[-1]["global_step"] for folder in folders[:2])
    assert Path(f"{folders[0]}.log").read_text().count("Continue from the last checkpoint") == 2
    assert not Path(folders[2]).exists()


def last_step(folders):
    return min(rows(folder)[-1]["global_step"] for folder in folders[:2])
