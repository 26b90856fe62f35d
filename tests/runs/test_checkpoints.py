"""Damaged checkpoints, and writing them safely."""

import os
from pathlib import Path

import pytest
import torch
from helpers import (
    checkpoint,
    contents,
    ppo,
    train,
    trpo,
)


@pytest.mark.parametrize("verb", ["--resume", "--evaluate"])
@pytest.mark.parametrize("fault", ["missing", "cut short", "damaged", "zeroed", "newer format", "written by"])
def test_unreadable_checkpoints(script, cli, verb, fault):
    train((trpo if script is not trpo else ppo) if fault == "written by" else script, total_timesteps=1)
    path = Path("run/checkpoint.pt")
    if fault == "missing":
        path.unlink()
    elif fault == "newer format":
        torch.save(checkpoint() | {"format_version": script.FORMAT_VERSION + 1}, path)
    elif fault == "zeroed":
        data = bytearray(path.read_bytes())
        weights = checkpoint()["agent"]["actor.network.2.weight"].numpy().tobytes()
        start = data.index(weights)
        data[start : start + 4096] = bytes(4096)
        path.write_bytes(data)
        assert checkpoint()  # torch sees nothing wrong
        fault = "damaged"
    elif fault != "written by":
        path.write_bytes(path.read_bytes()[:5000] if fault == "cut short" else b"")
    before = contents()
    status, _, error = cli(script, verb, "run")
    assert (status, fault in error, contents()) == (2, True, before)


def test_a_full_disk_keeps_the_previous_checkpoint(script, cli):
    train(script)
    before = contents()["checkpoint.pt"]
    Path("run/checkpoint.pt.tmp").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        cli(script, "--resume", "run", "--total-timesteps", 500)
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_a_checkpoint_reaches_the_disk_before_it_is_renamed_and_the_metrics_never_are(monkeypatch):
    events, rename = [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(Path(os.readlink(f"/proc/self/fd/{fd}")).name))
    monkeypatch.setattr(Path, "replace", lambda path, to: events.append(path.name) or rename(path, to))
    train(ppo)
    assert events[::2] == events[1::2]
    assert set(events) == {"checkpoint.pt.tmp", "config.json.tmp", "summary.json.tmp"}
