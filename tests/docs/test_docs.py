"""The docs' commands, examples, links and tables are true of the code and the recorded results."""

import importlib
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import published
import pytest
import report
import scores
import speed
import tyro
from helpers import ROOT, SCRIPTS, blocks, commands, grpo

import grpo_language
import ppo_pixels

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_commands_are_valid():
    texts = [block for page in PAGES for block in blocks(page.read_text(), "sh")]
    texts += [
        line
        for script in [*SCRIPTS, grpo_language, ppo_pixels]
        for line in script.__doc__.replace("\\\n", " ").splitlines()
        if line.startswith("    python ")
    ]
    checked = 0
    for program, *words in filter(None, commands("\n".join(texts))):
        if program == "python" and words[0].endswith(".py"):
            assert (ROOT / words[0]).exists()
            module = importlib.import_module(Path(words[0]).stem)
            if words[1:] and hasattr(module, "Args"):
                tyro.cli(module.Args, args=words[1:])
        elif "benchmark.sh" in " ".join([program, *words[:2]]):
            options = words[1 + words.index("benchmark.sh") :] if program == "sbatch" else words
            runs = subprocess.check_output([ROOT / "benchmark.sh", "--dry-run", *options], text=True).splitlines()
            assert program != "sbatch" or words[0] == f"--array=0-{len(runs) - 1}"
        elif "-r" in words:
            assert (ROOT / words[words.index("-r") + 1]).exists()
        else:
            continue
        checked += 1
    assert checked > 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_pseudocode_names_real_functions(script):
    page = ROOT / "docs" / f"{script.SCRIPT.replace('_cartpole', '').replace('_continuous', '').replace('_', '-')}.md"
    names, source = set(re.findall(r"\w+_\w+", blocks(page.read_text(), "text")[0])), Path(script.__file__).read_text()
    assert names
    assert names <= set(re.findall(r"\w+", source))


@pytest.mark.slow
def test_the_worked_example(cli, capsys, monkeypatch):
    page = ROOT / "docs/your-own-env.md"
    env_module, program, *_ = blocks(page.read_text(), "python")
    Path("my_envs.py").write_text(env_module)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert cli(grpo, *commands(blocks(page.read_text(), "sh")[0])[0][2:])[0] == 0
    exec(program)
    assert capsys.readouterr().out == "Finished in 4 steps\n"


def test_tables_come_from_the_recorded_results():
    docs, results = "".join(page.read_text() for page in PAGES), ROOT / "benchmarks/results"
    records = list(results.rglob("*.jsonl"))
    assert records
    for path in records:
        table = report.table(report.group(report.read_source(path)), timed=False)
        if path.stem == "scorecard":
            table = report.scorecard_table(report.group(report.read_source(path)))
        assert (published.ablation(results) if path.stem == "ablation" else table) in docs, path.name
    assert all(table in docs for table in published.tables(results))
    assert all(table in docs for table in speed.tables(json.loads((results / "speed.json").read_text())))


def test_the_readmes_figures_come_from_the_recorded_results():
    readme = " ".join((ROOT / "README.md").read_text().split())
    found = scores.collect(report.group(report.read_source(published.RESULTS / "scorecard.jsonl")))
    names = {"ppo": "PPO averages", "sb3-ppo": "Stable-Baselines3's PPO", "trpo": "TRPO", "hybrid": "Hybrid GRPO"}
    for label, name in (names | {"grpo": "GRPO has"}).items():
        assert f"{name} {np.mean(scores.seed_means(found[label])):.2f}" in readme

    races = json.loads((published.RESULTS / "speed.json").read_text())
    pairs = races["PPO / RL Zoo's PPO, to 4,000 on HalfCheetah-v5"]
    leads = [theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]
    assert f"{np.median(leads):.1f} times sooner" in readme
    assert f"the worst is {min(leads):.1f}" in readme


def test_installed_commands(script):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["scripts"][script.SCRIPT.replace("_", "-")] == f"{script.SCRIPT}:main"
    assert script.SCRIPT in project["tool"]["setuptools"]["py-modules"]
