"""docs/pixels.md, and the race that it describes."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pixel_race
import pytest
import torch
from pixel_helpers import ROOT, small, train

import ppo_pixels as pixels

PAGE = (ROOT / "docs/pixels.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_every_flag_that_it_names_exists():
    named = set(re.findall(r"`(--[a-z-]+)", PAGE.partition("## Results")[0]))
    assert len(named) > 10
    assert named <= {pixels.flag(name) for name in vars(pixels.Args())}


@pytest.mark.slow
def test_the_worked_example_trains_acts_and_exports(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copy(ROOT / "benchmarks/cameras.py", ".")
    assert cli(pixels, *shlex.split(blocks("sh")[1])[2:], "--total-timesteps", 3000)[0] == 0
    found = {}
    exec("\n".join(blocks("python")), found)  # which compares the exported actions with `act`
    assert found["step"] == 9
    assert len(set(found["actions"])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["first", "float"])
def test_an_exported_box_agent_gives_the_same_actions_across_episodes(layout):
    train(small("Lamp", {"image_size": 24, "total_timesteps": 500}, box=True, layout=layout))
    agent, env = pixels.load_agent("run"), pixels.make_env(pixels.load_args("run"))
    stacks, ours, theirs = agent.empty_stacks(1), [], []
    parts = [torch.tensor(part[None]) for part in agent.reader.read(env.reset()[0])]
    torch.onnx.export(agent, (parts, stacks, torch.tensor([True])), "a.onnx", input_names=["image", "stack", "starts"])
    session, stack = onnxruntime.InferenceSession("a.onnx"), stacks[0].numpy()
    for seed in range(3):
        observation, _ = env.reset(seed=seed)
        agent.reset()
        for step in range(4):
            image = np.moveaxis(observation, 0, 2) if layout == "first" else observation
            action, stack = session.run(None, {"image": image[None], "stack": stack, "starts": np.array([step == 0])})
            ours.append(agent.act(observation))
            theirs.append(action[0])
            observation = env.step(ours[-1])[0]
    assert np.ptp(ours, 0).max() > 1
    np.testing.assert_allclose(theirs, ours, atol=0.02)  # a pixel that lies halfway may round the other way


def test_the_race_and_its_bound_come_from_the_record():
    results = json.loads(pixel_race.Args.results.read_text())
    assert pixel_race.table(results) in PAGE
    (ours,), (peer,) = results["ours"].values(), results["peer"].values()
    assert (ours["arrived"], peer["arrived"]) == (True, False)
    assert f"more than {peer['seconds'] // ours['seconds']:.0f} times sooner" in PAGE


def test_the_race_table_marks_a_side_that_was_stopped():
    result = {"seconds": 1234.4, "steps": 5000, "score": 9.3, "arrived": False, "goal": 18}
    assert "| `ppo_pixels.py`, when stopped | 7 | 1,234 | 5,000 | 9.3 |" in pixel_race.table({"ours": {"7": result}})


def test_a_side_arrives_with_its_tenth_good_game():
    referee = pixel_race.Referee(goal=18, limit=np.inf)
    rows = [{"global_step": n} | ({"charts/episodic_return": 18 * (n > 6)} if n % 2 else {}) for n in range(1, 40)]
    assert next(row["global_step"] for row in rows if not referee.on_row(row)) == 25
    assert (referee.result["score"], referee.result["arrived"]) == (18, True)


@pytest.mark.slow
def test_the_race_stops_and_records_both_sides():
    for side in "ours", "peer":
        pixel_race.main(pixel_race.Args(side, seeds=(1,), limit=0, results=Path("race.json")))
    results = json.loads(Path("race.json").read_text())
    assert [(run["1"]["steps"], run["1"]["arrived"]) for run in results.values()] == [(512, False), (8, False)]
