"""--init-from."""

import shutil

import pytest
import torch
from helpers import ROOT, brief, checkpoint, contents, grpo, hybrid, name_of, ppo, rows, toy, train, trpo


@pytest.mark.parametrize("actions", ["start", "lopsided"])
@pytest.mark.parametrize(("first", "second"), [(ppo, grpo), (grpo, trpo), (trpo, hybrid), (ppo, ppo)], ids=name_of)
def test_a_new_run_starts_from_the_saved_agent(first, second, actions):
    train(
        first,
        **brief(first, **toy(first, actions=actions, observations="offset"), total_timesteps=2400),
        hidden_dim=24,
        run_dir="first",
    )
    before, saved = contents("first"), checkpoint("first")["agent"]
    longer = toy(second, actions=actions, observations="offset", length=8)["env_kwargs"]
    args = second.Args(init_from="first", env_kwargs=longer, total_timesteps=1, learning_rate=1e-5, run_dir="run")

    started = second.make_agent(second.settled(args)).state_dict()
    shared = {name for name in saved.keys() & started.keys() if not name.startswith(("return_", "advantage_"))}
    assert {"actor.network.0.weight", "observation_moments.mean"} <= shared
    assert ("critic.0.weight" in shared) == (grpo not in (first, second))
    assert all(torch.equal(saved[name], started[name]) for name in shared)

    assert second.train(args)["eval_return_mean"] == 8
    assert (len(rows()), checkpoint()["settings"]["hidden_dim"], checkpoint()["settings"]["gamma"]) == (
        1,
        24,
        args.gamma,
    )
    assert contents("first") == before


def test_an_old_critic_is_taken_over_as_it_is_and_a_new_one_gets_layer_norm(cli):
    brief_run = "--total-timesteps", 1, "--eval-episodes", 1, "--run-dir"
    for source, layer_norm in (trpo, False), (grpo, True):
        assert (
            cli(ppo, "--init-from", ROOT / "tests/released/format_1" / source.SCRIPT, *brief_run, source.SCRIPT)[0] == 0
        )
        assert ("critic.1.0.weight" in checkpoint(source.SCRIPT)["agent"]) == layer_norm


def test_from_format_1_and_settings_that_the_saved_agent_fixes(cli):
    shutil.copytree(ROOT / "tests/released/format_1/ppo_continuous", "old")
    assert cli(grpo, "--init-from", "old", "--total-timesteps", 1, "--eval-episodes", 1, "--run-dir", "run")[0] == 0
    assert checkpoint()["settings"]["env_id"] == "Pendulum-v1"
    status, _, error = cli(grpo, "--init-from", "old", "--hidden-dim", 64)
    assert (status, "--hidden-dim 64 conflicts with the saved run, which has 4" in error) == (2, True)
    assert "nowhere is missing" in cli(grpo, "--init-from", "nowhere")[2]
