"""The commands and programs of the whole project in docs/examples.md, at a small size."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tyro
from helpers import ROOT, SCRIPTS, blocks, commands, rows, section

SMALL = {"--total-timesteps": "600", "--eval-every": "500", "--trials": "2"}
SHORT = ["--eval-episodes", "1", "--env-kwargs", '{"max_steps": 12}']


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_walkthrough(cli, monkeypatch):
    page = section("examples.md", "A whole project")
    wrappers, export = blocks(page, "python")
    Path("my_wrappers.py").write_text(wrappers)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for program, *words in commands("".join(blocks(page, "sh")[1:])):
        words = [SMALL.get(before, word) for before, word in zip(["", *words], words, strict=False)]
        if program == "./benchmark.sh":
            command = ROOT / program, "--seeds", "1,2", *words, *SHORT
            subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, check=True, timeout=200)
        elif (module := importlib.import_module(Path(words[0]).stem)) in SCRIPTS:
            status, _, error = cli(module, *words[1:], *SHORT)
            assert status == 0, error
        elif module.__name__ == "export":
            assert cli(module, *words[1:])[0] == 0
        else:
            module.main(tyro.cli(module.Args, args=words[1:]))
    exec(export, {})

    assert {"charts/is_success", "eval/is_success"} <= set(rows("runs/door/first")[-1])
    assert "| Lead over default | Final is_success |" in Path("runs/door/seeds.md").read_text()
    assert "eval_is_success_mean" in json.loads(Path("runs/door/larger/summary.json").read_text())
    assert Path("door.onnx").stat().st_size > 4 * 147 * 64  # the weights are in that one file
