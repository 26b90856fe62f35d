"""A trained agent goes on learning, under --init-from or a longer --resume, and is not undone by it."""

import shutil

import pixel_helpers
import pytest
import torch
from helpers import brief, checkpoint, flags, grpo, misleading, name_of, ppo, rows, tiny, train, trap, unsteered

import ppo_pixels as pixels

PIXELS = pixel_helpers.SMALL | {"total_timesteps": 64}


@pytest.mark.parametrize("length", [600, 10**9])
@pytest.mark.parametrize("how", ["init_from", "resume"])
def test_the_rate_rises_with_the_play_whatever_the_planned_length_even_across_a_stop(script, how, length):
    """An episode has 4 steps."""
    start = train(script, learning_rate=0.01, run_dir="first", **unsteered(script))["global_step"]
    known = len(rows("first"))
    if how == "resume":
        args = script.Args(resume=shutil.copytree("first", "run"), total_timesteps=start + length)
    else:
        args = script.Args(**tiny(script, init_from="first", learning_rate=0.01, **unsteered(script)))
        args.total_timesteps, start, known = length, 0, 0
    script.train(args, callback=lambda row: row["global_step"] < start + 150)
    script.train(script.Args(resume="run"), callback=lambda row: row["global_step"] < start + 550)
    played = [0] + [row["global_step"] - start for row in rows()[known:-1]]
    expected = [0.01 * min(0.01 + steps / 4 / 200 + steps / 20_000, 1 - steps / length) for steps in played]
    assert [row["charts/learning_rate"] for row in rows()[known:]] == pytest.approx(expected, abs=2e-4)


def test_the_noise_comes_back_as_the_pace_rises():
    train(ppo, init_log_std=0, run_dir="first")
    first = checkpoint("first")
    first["agent"]["actor.log_std"] -= 9
    torch.save(first | {"answers": []}, "first/checkpoint.pt")
    args = ppo.Args(**tiny(ppo, init_from="first", total_timesteps=1e9))
    ppo.train(args, callback=lambda row: row["global_step"] < 1000)
    assert checkpoint()["agent"]["actor.log_std"].item() == pytest.approx(0, abs=0.2)


def test_a_stop_in_an_extensions_first_moment_keeps_its_length(script, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    train(script)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script, "make_batch", interrupt)
        script.train(script.Args(resume="run", total_timesteps=300))
    assert script.train(script.Args(resume="run"))["global_step"] >= 300


def test_a_stopped_fine_tune_can_be_shortened(script):
    train(script, run_dir="first")
    script.train(script.Args(**tiny(script, init_from="first", total_timesteps=400)), callback=lambda row: False)
    assert 200 <= script.train(script.Args(resume="run", total_timesteps=200))["global_step"] < 250


def test_what_belongs_to_the_task_is_kept():
    train(ppo, **misleading("Frames", frames=10**9), fallback_limit=7, gamma=0.5, run_dir="first")
    summary = grpo.train(grpo.Args(init_from="first", total_timesteps=1, run_dir="run"))
    assert (summary["eval_length_mean"], checkpoint()["settings"]["gamma"]) == (7, 0.5)


@pytest.mark.parametrize(("how", "start"), [("init_from", "first"), ("resume", "first/finished-{}.pt")])
@pytest.mark.parametrize("ruined", [False, True])
def test_a_run_that_ends_below_its_start_names_the_better_agent(cli, monkeypatch, how, start, ruined):
    def negate(agent, *_):
        for parameter in agent.actor.network[-1].parameters():
            parameter.data *= -1
        return {"losses/kl": 0}

    steps = train(ppo, **brief(ppo), run_dir="first")["global_step"]
    if ruined:
        monkeypatch.setattr(ppo, "update", negate)
    output = cli(ppo, *flags({how: "first", "total_timesteps": steps + 1 if how == "resume" else 1}))[1]
    assert (f"The better agent, which scores 4.00, is {start.format(steps)}\n" in output) == ruined


@pytest.mark.parametrize("script", [grpo, ppo, pixels], ids=name_of)
def test_extending_a_finished_run_keeps_the_finished_agent(script, monkeypatch):
    monkeypatch.setattr(pixels.Run, "draw_curve", lambda run: "")
    settings = PIXELS | trap("Shelf") | {"run_dir": "run"} if script is pixels else tiny(script)
    steps, finished = script.train(script.Args(**settings))["global_step"], checkpoint()["agent"]
    script.train(script.Args(resume="run", total_timesteps=400))
    torch.testing.assert_close(script.load_agent(f"run/finished-{steps}.pt").state_dict(), finished, atol=0, rtol=0)
    assert not all(torch.equal(checkpoint()["agent"][name], finished[name]) for name in finished if "actor" in name)


def test_a_critic_that_is_added_to_a_trained_actor_starts_flat():
    train(grpo, run_dir="first")
    agent = ppo.make_agent(ppo.settled(ppo.Args(init_from="first")))
    assert not agent.critic(torch.randn(5, 2)).any()


def test_a_fine_tune_starts_with_the_noise_and_the_critics_values():
    pendulum = {"env_id": "Pendulum-v1", "env_kwargs": "{}"}
    train(ppo, **pendulum, run_dir="first")
    first = checkpoint("first")
    first["agent"]["actor.log_std"] -= 2
    torch.save(first | {"answers": []}, "first/checkpoint.pt")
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
