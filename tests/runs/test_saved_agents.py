"""A saved agent acts as it was trained to, or is refused. Training it further does not undo it."""

import shutil
from pathlib import Path

import numpy as np
import pixel_helpers
import pytest
import torch
from helpers import ROOT, checkpoint, edited, grpo, name_of, ppo, rows, tiny, toy, train, trap, unsteered
from torch import nn

import ppo_pixels as pixels

FLAT = {"wrappers": "mixed_actions:Flat"}
PIXELS = pixel_helpers.SMALL | {"total_timesteps": 64}


def refusal(cli, script, verb, *words):
    status, _, error = cli(script, verb, "run", *words)
    assert (status, Path("runs").exists()) == (2, False), error
    return error


@pytest.mark.parametrize(
    ("first", "changed", "words"),
    [
        (trap("Tap"), {"most": 20}, "action_bounds [[0.0], [10.0]], and this env has [[0.0], [20.0]]"),
        (trap("Tap", switch="open") | FLAT, {"switch": "active"}, "action_bounds"),
        (trap("Switches") | FLAT, {"first": "warmer"}, "action_parts [('heater', 2), ('lamp', 2)]"),
        (trap("Shelf"), {"floats": True}, "in 0..255'], and this env has ['(24, 24, 3) in 0..1']"),
    ],
    ids=["bounds", "swapped parts", "renamed choice", "floats"],
)
def test_an_env_in_which_the_numbers_mean_something_else_is_refused(script, cli, first, changed, words):
    train(script, **first, total_timesteps=1, hidden_dim=4, eval_episodes=1)
    for verb in "--evaluate", "--init-from":
        assert words in refusal(cli, script, verb, "--env-kwargs", trap("", **changed)["env_kwargs"])


def test_the_pixel_script_refuses_floats_for_bytes(cli):
    pixel_helpers.train(PIXELS | trap("Shelf"))
    assert "pictures" in refusal(cli, pixels, "--evaluate", "--env-kwargs", '{"floats": true}')


def test_a_released_run_is_checked_against_the_env_that_it_names(script, cli):
    """Pendulum's torque is from -2 to 2."""
    shutil.copytree(ROOT / "tests/released/release_604f6c5" / script.SCRIPT, "run")
    assert "action_bounds [[-2.0], [2.0]]" in refusal(cli, script, "--evaluate", "--wrappers", "trap_envs:unit_actions")


def test_other_bounds_for_the_observations_are_a_changed_task_and_no_fault(script):
    train(script, **trap("Tap"), total_timesteps=1)
    assert train(script, **trap("Tap", asks_up_to=9), init_from="run", run_dir="next")["global_step"] >= 90


@pytest.mark.parametrize(
    ("actions", "old", "new"),
    [
        ("box", "    return nn.Sequential(\n", "    return tanh_for_relu(\n"),
        ("discrete", "    return nn.Sequential(\n", "    return tanh_for_relu(\n"),
        ("discrete", "logits = self.network(observations)", "logits = 3 * self.network(observations)"),
        ("box", "self.radius * actions.reshape", "self.radius * (2 * actions).tanh().reshape"),
    ],
)
def test_the_run_of_an_edited_copy_opens_only_in_that_copy(script, cli, actions, old, new):
    copy = edited(script, (old, new))
    copy.tanh_for_relu = lambda *layers: nn.Sequential(*(nn.Tanh() if type(x) is nn.ReLU else x for x in layers))
    score = train(copy, **toy(script, actions=actions), total_timesteps=300, learning_rate=0.01)["eval_return_mean"]
    assert copy.train(copy.Args(evaluate="run"))["eval_return_mean"] == score
    for verb in "--evaluate", "--resume", "--init-from":
        assert "another network or policy" in refusal(cli, script, verb)


def test_the_run_of_an_edited_pixel_script_is_refused(cli):
    copy = edited(pixels, ("nn.LayerNorm(hidden_dim), nn.ReLU()", "nn.LayerNorm(hidden_dim), nn.Tanh()"))
    copy.Run.draw_curve = lambda run: ""
    copy.train(copy.Args(**PIXELS | trap("Shelf") | {"total_timesteps": 200}, run_dir="run"))
    assert "another network or policy" in refusal(cli, pixels, "--evaluate")


@pytest.mark.parametrize("script", [grpo, ppo, pixels], ids=name_of)
def test_extending_a_finished_run_keeps_the_finished_agent(script, monkeypatch):
    monkeypatch.setattr(pixels.Run, "draw_curve", lambda run: "")
    settings = PIXELS | trap("Shelf") | {"run_dir": "run"} if script is pixels else tiny(script)
    steps, finished = script.train(script.Args(**settings))["global_step"], checkpoint()["agent"]
    script.train(script.Args(resume="run", total_timesteps=400))
    torch.testing.assert_close(script.load_agent(f"run/finished-{steps}.pt").state_dict(), finished, atol=0, rtol=0)
    assert not all(torch.equal(checkpoint()["agent"][name], finished[name]) for name in finished if "actor" in name)


@pytest.mark.parametrize("how", ["init_from", "resume"])
def test_a_trained_agents_rate_rises_from_0_before_it_falls_even_across_a_stop(script, how):
    start = train(script, learning_rate=0.01, run_dir="first", **unsteered(script))["global_step"]
    if how == "resume":
        args, known = script.Args(resume=shutil.copytree("first", "run"), total_timesteps=400), len(rows("first"))
        wait = start
    else:
        settings = tiny(script, init_from="first", learning_rate=0.01, total_timesteps=400, **unsteered(script))
        args, known = script.Args(**settings, gamma=0.751), 0
        wait = 8 * args.num_envs  # two horizons of 4 steps
    script.train(args, callback=lambda row: row["global_step"] < 150)
    script.train(script.Args(resume="run"))
    steps = np.array([start if known else 0] + [row["global_step"] for row in rows()[known:-1]])
    expected = 0.01 * np.clip((steps - wait + 1) / (400 - wait), 0, 1 - steps / 400)
    assert [row["charts/learning_rate"] for row in rows()[known:]] == pytest.approx(expected)


def test_a_critic_that_is_added_to_a_trained_actor_starts_flat():
    train(grpo, run_dir="first")
    agent = ppo.make_agent(ppo.settled(ppo.Args(init_from="first")))
    assert not agent.critic(torch.randn(5, 2)).any()


def test_a_resume_that_would_lose_a_saved_part_is_refused(script, cli):
    train(
        edited(
            script,
            (
                "        with closing(make_envs",
                '        saved["extra"] = nn.Linear(1, 1)\n        with closing(make_envs',
            ),
        )
    )
    assert "would lose the run's extra" in refusal(cli, script, "--resume")


def test_a_fine_tune_keeps_the_noise_and_the_critics_values():
    pendulum = {"env_id": "Pendulum-v1", "env_kwargs": "{}"}
    train(ppo, **pendulum, run_dir="first")
    first = checkpoint("first")
    first["agent"]["actor.log_std"] -= 3
    torch.save({name: value for name, value in first.items() if name != "answers"}, "first/checkpoint.pt")
    train(ppo, **pendulum, init_from="first", wrappers="trap_envs:hundredth")
    then, now = first["agent"], checkpoint()["agent"]
    assert now["actor.log_std"].item() == pytest.approx(then["actor.log_std"].item(), abs=0.05)
    inputs = torch.randn(5, 3)
    with torch.no_grad():
        started = ppo.make_agent(ppo.settled(ppo.Args(init_from="first"))).value(inputs)
        assert started == pytest.approx(ppo.load_agent("first").value(inputs))


@pytest.mark.slow
def test_a_good_agent_survives_a_fine_tune_and_an_extension():
    task = {"env_id": "Pendulum-v1", "env_kwargs": "{}"}
    trained = ppo.train(ppo.Args(**task, total_timesteps=70_000, run_dir="run"))
    tuned = ppo.train(ppo.Args(init_from="run", total_timesteps=10_000, wrappers=["trap_envs:hundredth"]))
    longer = ppo.train(ppo.Args(resume="run", total_timesteps=700_000), lambda row: row["global_step"] < 80_000)
    assert trained["eval_return_mean"] > -300
    assert min(100 * tuned["eval_return_mean"], longer["eval_return_mean"]) > 1.1 * trained["eval_return_mean"]
