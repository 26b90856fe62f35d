"""Run folders that earlier releases of ppo_pixels.py wrote open, act as they did, and resume.

Each expected.json holds what the code that wrote the run gave along the `played` actions, from a reset with seed 5.
"""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from pixel_helpers import ROOT, checkpoint, rows, train

import ppo_pixels as pixels

RUNS = {
    folder / name: expected
    for folder in sorted(ROOT.glob("tests/released/*/ppo_pixels"))
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
}
PONG = ROOT / "tests/released/release_1fb647e/ppo_pixels/pong"
every_run = pytest.mark.parametrize("folder", RUNS, ids=lambda folder: f"{folder.parts[-3]}-{folder.name}")


@every_run
def test_it_acts_as_it_did(folder):
    """The release rounded to whole levels after each of Pillow's two passes, and today's code rounds at most once."""
    agent, env = pixels.load_agent(folder), pixels.make_env(replace(pixels.load_args(folder), noop_max=0))
    observation, found = env.reset(seed=5)[0], {"actions": [], "outputs": [], "values": []}
    for played in RUNS[folder]["played"]:
        for _ in range(agent.reader.skip):
            action = agent.act(observation)
            observation = env.step(np.array(played, env.action_space.dtype)[()])[0]
        with torch.inference_mode():
            features = agent.features(agent.stacks)[0]
            policy = agent.actor(features)
            found["outputs"].append(
                policy.mean if isinstance(policy, pixels.Gaussian) else policy.log_probs.exp().squeeze(0)
            )
            found["values"].append(agent.critic(features).item())
        found["actions"].append(action)
    for name, tolerance in ("outputs", 0.005), ("values", 0.005), ("actions", 0.05):
        np.testing.assert_allclose(np.array(found[name]), RUNS[folder][name], atol=tolerance, rtol=0.01, err_msg=name)


@every_run
def test_it_resumes(folder, monkeypatch):
    monkeypatch.setattr(pixels.Run, "pace", lambda run: 1e-4)
    shutil.copytree(folder, "run")
    before, saved = rows(), pixels.read_checkpoint("run")
    assert pixels.load_args("run/config.json") == pixels.load_args("run")
    train({"resume": "run", "total_timesteps": saved["global_step"] + 1, "eval_episodes": 1})
    assert rows()[:-1] == before
    now = checkpoint()
    for name, weight in pixels.load_agent("run").named_parameters():  # the learning rate has all but run out
        assert name == "critic.bias" or (weight - saved["agent"][name]).abs().max() < 1e-3  # centring moves that one
    assert now["settings"]["env_id"] == saved["settings"]["env_id"]
    for index, state in now["optimizer"]["state"].items():
        assert state["step"] == saved["optimizer"]["state"][index]["step"] * len(rows()) / len(before)
    names = [
        name for name, weight in pixels.load_agent("run").named_parameters() if weight.ndim < 2 or "trunk" not in name
    ]
    assert [state["exp_avg"].shape for state in now["optimizer"]["state"].values()] == [
        now["agent"][x].shape for x in names
    ]


def test_a_run_that_muon_trained_keeps_its_settings_for_the_update():
    args = pixels.load_args(ROOT / "tests/released/release_604f6c5/ppo_pixels/table")
    assert (args.window, args.update_epochs, args.max_grad_norm, args.trunk_rate) == (1, 2, 0.5, 0.02 / 5)


@pytest.mark.parametrize(
    ("changes", "game", "sticky", "frames"),
    [
        ({}, "pong", 0, 4),
        ({"sticky_actions": True}, "pong", 0.25, 4),
        ({"env_id": "ALE/Tetris-v5", "env_kwargs": '{"frameskip": 2, "noop_max": 5, "img_width": 9}'}, "tetris", 0, 2),
        ({"env_id": "image_envs:OwnBreakout-v0"}, "breakout", 0, 4),
    ],
)
def test_an_atari_run_keeps_the_game_that_it_had(changes, game, sticky, frames, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads((PONG / "config.json").read_text()) | changes))
    args = pixels.load_args(config)
    env = pixels.PartsEnv(pixels.make_env(args), args)
    assert (env.spec.kwargs["game"], env.spec.kwargs.get("mode"), env.spec.max_episode_steps) == (game, None, None)
    assert (env.ale.getFloat("repeat_action_probability"), env.reader.skip) == (sticky, frames)


def test_a_run_with_keywords_of_ales_vector_env_resumes_with_them():
    shutil.copytree(PONG, "run")
    saved = checkpoint()
    flags = {"maxpool": False, "use_fire_reset": False, "episodic_life": True}
    of_game = {"max_num_frames_per_episode": 400}
    saved["settings"]["env_kwargs"] = json.dumps(flags | of_game | {"life_loss_info": True, "batch_size": 0})
    torch.save(saved, "run/checkpoint.pt")
    train({"resume": "run", "total_timesteps": saved["global_step"] + 1, "eval_episodes": 1})
    now = checkpoint()
    assert now["global_step"] > saved["global_step"]
    assert now["settings"].items() >= (flags | {"env_kwargs": json.dumps(of_game)}).items()
