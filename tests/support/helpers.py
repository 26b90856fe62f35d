import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import tyro
from torch import nn

import grpo_cartpole as grpo
import hybrid_grpo as hybrid
import ppo_continuous as ppo
import trpo

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = [grpo, ppo, trpo, hybrid]
WITH_CRITIC = [ppo, trpo, hybrid]
POLICIES = [(script, actions) for script in SCRIPTS for actions in ("discrete", "box")]
MATCH = "toy_envs:lab/Match-v0"
CONSTANT = "toy_envs:Constant-v0"
RECORD = "                run.record("  # edits go before it
needs_box2d = pytest.mark.skipif(not importlib.util.find_spec("Box2D"), reason="Box2D has no wheel for this system")


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def edited_mlp(inputs, hidden_dim, outputs, last_gain, init_gain, layer_norm=False):
    block = Residual(nn.Linear(hidden_dim, hidden_dim), nn.ReLU())
    first = nn.Sequential(nn.Linear(inputs, hidden_dim, bias=False), nn.LayerNorm(hidden_dim), nn.GELU())
    return nn.Sequential(first, block, nn.Linear(hidden_dim, outputs))


def name_of(value):
    return getattr(value, "SCRIPT", None)


def toy(script, env_id=MATCH, **kwargs):
    """Settings for a toy env, with actions that the script handles."""
    kwargs.setdefault("actions", "discrete" if name_of(script) == grpo.SCRIPT else "box")
    return {"env_id": env_id, "env_kwargs": json.dumps(kwargs)}


def misleading(name, **kwargs):
    return {"env_id": f"misleading_envs:{name}-v0", "env_kwargs": json.dumps(kwargs)}


def trap(name, **kwargs):
    return {"env_id": f"trap_envs:Trap{name}-v0", "env_kwargs": json.dumps(kwargs)}


def odd(name, **kwargs):
    return {"env_id": f"odd_envs:{name}-v0", "env_kwargs": json.dumps(kwargs)}


def tiny(script, **settings):
    """Settings for a run of a few iterations."""
    shape = {"num_envs": 6} if name_of(script) == grpo.SCRIPT else {"num_envs": 2, "num_steps": 16}
    return toy(script) | shape | {"total_timesteps": 90, "eval_episodes": 2, "run_dir": "run"} | settings


def unsteered(script):
    return {"steer_kl": 0} if hasattr(script.Args, "steer_kl") else {}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


def train(script, **settings):
    return script.train(script.Args(**tiny(script, **settings)))


def parse(file, words):
    """A script's or a tool's settings, from its command line."""
    module = importlib.import_module(Path(file).stem)
    return module.parse_args(words) if hasattr(module, "parse_args") else tyro.cli(module.Args, args=words)


def brief(script, **settings):
    """Settings that are enough to learn a toy env."""
    shape = {"num_envs": 16} if name_of(script) == grpo.SCRIPT else {"num_envs": 4, "num_steps": 32}
    shape |= {"num_minibatches": 1} if name_of(script) == trpo.SCRIPT else {}
    return shape | {"total_timesteps": 1200, "eval_episodes": 5, "gamma": 0.5, "learning_rate": 3e-3} | settings


def refused(cli, script, settings, *words):
    """The command is refused with all these words, and writes nothing."""
    before = set(Path().rglob("*"))
    status, _, error = cli(script, *flags(tiny(script) | settings))
    message = " ".join(error.replace("│", " ").split())
    assert status == 2, settings
    assert all(word in message for word in words), message
    assert "Traceback" not in error
    assert set(Path().rglob("*")) == before


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(part, comments=True) for line in lines for part in line.split("&&") if part.strip()]


def edited(script, *replacements):
    """A copy of the script, imported, in which each (old, new) text is replaced."""
    source = Path(script.__file__).read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("edited.py").write_text(source)
    spec = importlib.util.spec_from_file_location("edited", "edited.py")
    module = sys.modules["edited"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.Run.draw_curve = script.Run.draw_curve  # see `no_curve`
    return module


def first_rollout(script, agent, args):
    envs = script.make_envs(args)
    if name_of(script) == grpo.SCRIPT:
        return script.collect_rollout(envs, agent, args, 0)
    return next(script.collect_rollouts(envs, agent, args, 0))


def batch_of(script, agent, rollout, args):
    """For the policy as it is now."""
    if name_of(script) == grpo.SCRIPT:
        return script.make_batch(agent, agent, rollout, args)
    return script.make_batch(agent, rollout, args)


def update(script, agent, optimizer, batch, args):
    """At the start of a run."""
    return script.update(agent, optimizer, batch, 1, args)


def rows(folder="run"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def untimed_rows(folder="run"):
    return [{key: value for key, value in row.items() if key != "charts/SPS"} for row in rows(folder)]


def checkpoint(folder="run"):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def same_agent(first, second):
    first, second = checkpoint(first)["agent"], checkpoint(second)["agent"]
    return all(torch.equal(first[name], second[name]) for name in first)


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def has_rows(folder="run"):
    return (path := Path(folder, "metrics.jsonl")).exists() and path.stat().st_size > 0


def python(*words, **kwargs):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=240, **kwargs)


def session_processes(leader):
    """The live processes that a command started with `background` has led to."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(session) == leader and state != "Z":
                found.append(int(stat.parent.name))
    return found


@contextmanager
def background(*words, **kwargs):
    """Start a command in a session of its own, as a terminal would, and leave nothing of it running."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, words)), start_new_session=True, **pipes | kwargs) as process:
        try:
            yield process
        finally:
            for pid in session_processes(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, 9)
