"""A learner's edits, each made to a copy of a script, have their effect. Most are the recipes in the docs."""

import math
import signal
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import (
    RECORD,
    ROOT,
    blocks,
    brief,
    checkpoint,
    edited,
    edited_mlp,
    first_rollout,
    grpo,
    hybrid,
    name_of,
    ppo,
    refused,
    rows,
    same_agent,
    tiny,
    toy,
    train,
    trpo,
    unsteered,
)
from torch import distributions
from torch.testing import assert_close

CARTPOLE = {"env_id": "CartPole-v1", "env_kwargs": "{}"}
WRAP = "        env = wrapper(env)\n"
LOOP = "            while not run.is_over():\n"
INDENT = 16 * " "
PAGE = (ROOT / "docs/changing-a-script.md").read_text()


def recipe(script, heading):
    diff = blocks(PAGE.split(f"## {heading}\n")[1], "diff")[0]
    if script in (grpo, trpo):
        diff = diff.replace("newest", "rollout")
    hunks = [hunk.splitlines(keepends=True) for hunk in diff.split("@@\n")]
    changes = (["".join(line[1:] for line in hunk if line[0] != sign) for sign in "+-"] for hunk in hunks)
    return edited(script, *changes)


def test_a_reward_wrapper_trains(script):
    copy = edited(script, (WRAP, WRAP + "    env = gym.wrappers.TransformReward(env, lambda reward: -reward)\n"))
    train(copy, **CARTPOLE, total_timesteps=200)
    episodes = [row for row in rows() if "charts/episodic_return" in row]
    assert episodes
    assert all(row["charts/episodic_return"] == -row["charts/episodic_length"] for row in episodes)


@pytest.mark.parametrize(
    ("env_id", "line"),
    [
        ("CartPole-v1", "env = gym.wrappers.ClipReward(env, 0, 1)"),
        ("CartPole-v1", "env.unwrapped.gravity = 20.0"),
        ("Hopper-v5", "env.unwrapped.model.opt.gravity[2] = -1"),
    ],
)
def test_a_batched_env_stands_in_only_for_an_unchanged_one(env_id, line, cli):
    copy, settings = edited(ppo, (WRAP, f"{WRAP}    {line}\n")), {"env_id": env_id, "env_kwargs": "{}"}
    for mode in ["envpool", "native"] if env_id == "CartPole-v1" else ["envpool"]:
        refused(cli, copy, settings | {"vectorization": mode}, "would skip what `make_env`")


def test_an_edit_inside_flat_env_counts_by_default(script):
    train(edited(script, ("return flat, np.asarray(reward).item()", "return flat, -1.0")), **CARTPOLE)
    assert {row["charts/reward_per_step"] for row in rows()} == {-1}


def test_frame_stacking(script):
    copy = recipe(script, "Wrap the env")
    train(copy, **CARTPOLE)
    moments = copy.load_agent("run").observation_moments
    assert moments.mean.shape == (12,)
    assert not torch.equal(moments.mean[:4], moments.mean[8:])


def test_a_softmax_temperature(script):
    copy = recipe(script, "Give the softmax a temperature")
    settings = brief(script, **toy(script, actions="discrete"))
    assert train(copy, **settings)["eval_return_mean"] == 4
    actor, inputs = copy.load_agent("run").actor, torch.randn(5, 2)
    assert_close(actor(inputs).log_probs[:, 0], (actor.network(inputs) / 2).log_softmax(-1))
    train(script, **settings, run_dir="plain")
    assert not same_agent("run", "plain")


def test_a_state_dependent_sigma(script):
    copy = recipe(script, "Let the noise depend on the state")
    assert (
        train(copy, **brief(script, **toy(script, actions="lopsided"), total_timesteps=2400))["eval_return_mean"] == 4
    )
    policy = copy.load_agent("run").actor(torch.randn(5, 2))
    assert policy.log_std.std(0).min() > 0.01
    reference = distributions.Independent(distributions.Normal(policy.mean, policy.log_std.exp()), 1)
    assert_close(policy.log_prob(torch.ones(5, 2)), reference.log_prob(torch.ones(5, 2)))


@pytest.mark.parametrize(
    ("script", "heading"),
    [(script, "Use a Beta policy") for script in (grpo, ppo, hybrid)]
    + [(script, "Squash with tanh") for script in (grpo, ppo, trpo, hybrid)],
    ids=name_of,
)
def test_a_bounded_policy_spans_the_bounds_and_is_never_clipped(script, heading):
    copy = recipe(script, heading)
    settings = brief(script, **toy(script, actions="lopsided"), total_timesteps=2000)
    assert train(copy, **settings, init_log_std=0)["eval_return_mean"] == 4
    agent = copy.load_agent("run")
    actions = [agent.act(np.float32([cue, -cue]), deterministic=False)[0] for cue in [0, 1] * 100]
    assert -50 < min(actions) < -40
    assert 10 < max(actions) < 20


def test_a_cosine_schedule():
    copy = recipe(ppo, "Schedule the learning rate")
    train(copy, **toy(ppo, length=100), total_timesteps=160, learning_rate=0.01)
    expected = [0.005 * (1 + math.cos(math.pi * iteration / 5)) for iteration in range(1, 6)]
    assert [row["charts/learning_rate"] for row in rows()] == pytest.approx(expected)
    assert checkpoint()["scheduler"]["last_epoch"] == 5
    copy.train(copy.Args(resume="run", total_timesteps=190))
    assert checkpoint()["scheduler"]["last_epoch"] == 6


def test_a_scheduler_is_left_alone_without_annealing(script):
    built = "            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)\n"
    copy = edited(script, (LOOP, built + LOOP), (RECORD, f"{INDENT}scheduler.step()\n{RECORD}"))
    train(copy, anneal_lr=False, learning_rate=0.01, **unsteered(script))
    assert rows()[2]["charts/learning_rate"] == pytest.approx(0.005 * (1 + math.cos(math.pi / 3)))


def test_another_optimiser_is_saved_and_resumed():
    copy = edited(ppo, ("Soap(groups, args.learning_rate, args.soap_dim)", "torch.optim.RMSprop(groups)"))
    train(copy)
    before = checkpoint()["optimizer"]["state"][0]
    copy.train(copy.Args(resume="run", total_timesteps=150))
    assert "square_avg" in before
    assert checkpoint()["optimizer"]["state"][0]["step"] > before["step"]


def test_dropout_trains_and_is_off_in_evaluation(script):
    copy = recipe(script, "Add Dropout")
    assert train(copy, **brief(script, **toy(script, actions="box")), eval_every=300)["eval_return_mean"] == 4
    assert script is not trpo or all(row["losses/step_accepted"] for row in rows())
    agent = copy.load_agent("run")
    assert len({agent.act(np.float32([0.5, -0.5])).item() for _ in range(9)}) == 1

    args = copy.Args(**tiny(script, env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 20}'))
    agent = copy.make_agent(args)
    in_training = copy.evaluate(agent, args)
    assert agent.training
    assert in_training == copy.evaluate(agent.eval(), args)


@pytest.mark.slow
def test_other_layers(script, monkeypatch):
    monkeypatch.setattr(script, "mlp", edited_mlp)
    assert train(script, total_timesteps=1500, eval_episodes=10)["eval_return_mean"] == pytest.approx(4, abs=0.5)


def test_logging_numpy_and_tensor_scalars(script):
    values = "np.float32(0.5), torch.tensor(2.0, requires_grad=True) * 2, np.int64(3), torch.ones(1)"
    train(edited(script, (RECORD, f"{INDENT}metrics |= zip('abcd', [{values}])\n{RECORD}")))
    assert [rows()[0][name] for name in "abcd"] == [0.5, 4, 3, 1]


def test_logging_a_value_from_info(script):
    """With no control cost, HalfCheetah's reward is its speed."""
    kwargs = '{"max_episode_steps": 16, "ctrl_cost_weight": 0}'
    copy = recipe(script, "Log something")
    train(copy, env_id="HalfCheetah-v5", env_kwargs=kwargs, total_timesteps=1, log_info=["x_velocity"])
    assert rows()[0]["charts/speed"] == pytest.approx(rows()[0]["charts/episodic_return"] / 16)


def test_a_new_advantage_keeps_the_shared_starts():
    copy = recipe(grpo, "Add an advantage to GRPO")
    args = copy.parse_args(["--advantage", "sign", "--num-envs", "6"])
    agent = copy.make_agent(args)
    rollout = first_rollout(copy, agent, args)
    starts = list(map(tuple, rollout.observations[0]))
    assert [starts.index(start) for start in starts] == [0, 0, 2, 2, 4, 4]
    assert set(copy.make_batch(agent, agent, rollout, args).advantages.tolist()) - {0} == {-1, 1}
    assert train(copy, **brief(grpo), advantage="sign")["eval_return_mean"] == 4


def test_curiosity_teaches_where_nothing_pays_and_survives_a_resume():
    copy, seen = recipe(ppo, "Add a curiosity bonus"), []
    update = copy.update
    copy.update = lambda *given: seen.append(given[2].returns) or update(*given)
    with warnings.catch_warnings(action="error"):
        train(copy, wrappers="odd_envs:unpaid")
    assert all(0.1 < returns.std() < 10 for returns in seen)
    before = checkpoint()
    copy.train(copy.Args(resume="run"))
    assert_close(checkpoint()["predictor"], before["predictor"], atol=0, rtol=0)
    copy.train(copy.Args(resume="run", total_timesteps=150))
    assert checkpoint()["predictor_optimizer"]["state"][0]["step"] == len(rows()) > 4


def test_settings_with_a_factory_a_tuple_or_a_path_come_back_as_they_were(script, cli):
    added = """    seed: int = 1
    sizes: list[int] = field(default_factory=lambda: [1, 2])
    pair: tuple[int, int] = (3, 4)
    table: Path = Path("a/b")
"""
    copy = edited(script, ("    seed: int = 1\n", added), ("dataclass, fields", "dataclass, field, fields"))
    train(copy, sizes=[5], pair=(6, 7))
    for args in copy.load_args("run"), copy.settled(copy.Args(resume="run")):
        assert (args.sizes, args.pair, args.table) == ([5], (6, 7), Path("a/b"))
    assert cli(copy, "--resume", "run", "--total-timesteps", 150)[0] == cli(copy, "--evaluate", "run")[0] == 0
    assert copy.load_agent("run").observation_moments.count > 0


def test_a_new_field_of_the_batch_passes_through_the_window():
    field, built = "    returns: Tensor  # (B,), the critic's targets\n", "tensor(values), tensor(returns)"
    copy = edited(ppo, (field, field + "    second: Tensor\n"), (built, built + ", tensor(2 * values)"))
    minibatches, seen = copy.minibatches, []
    copy.minibatches = lambda batch, count: seen.append(batch) or minibatches(batch, count)
    train(copy)
    assert_close(seen[-1].second, 2 * seen[-1].values)


@pytest.mark.every_script
def test_each_addition_is_deleted_with_one_line_and_what_is_left_is_the_flags_update(script):
    lines = [line for line in Path(script.__file__).read_text().splitlines(keepends=True) if "  # addition" in line]
    plain = {
        "Soap(": "        optimizer = torch.optim.Adam(groups, args.learning_rate, eps=1e-5, fused=True)\n",
        f"{INDENT}with ": f"{INDENT}if True:\n",
        "        with ": "        if True:\n",
    }
    changes = [("\n" + line, "\n" + next((new for old, new in plain.items() if old in line), "")) for line in lines]
    train(edited(script, *changes), num_envs=4)
    off = {"refocus": False, "hold_noise": False, "bound_coef": 0, "explore_coef": 0, "noise_steps": 1}
    off |= {"weigh_steps": False} if script is trpo else {"steer_kl": 0, "soap_dim": 0}
    off |= {} if script is grpo else {"centre_values": False, "critic_first": False, "running_spread": False}
    off |= {"window": 1} if script in (ppo, hybrid) else {}
    assert off.items() <= getattr(script, "PAPER", ppo.PAPER).items()
    train(script, **off, **{"baseline": False} if script is grpo else {}, num_envs=4, run_dir="flags")
    assert_close(checkpoint()["agent"], checkpoint("flags")["agent"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("mode", ["native", "envpool"])
@pytest.mark.parametrize(
    "change", ["flat, -1.0, bool(terminated)", "2 * flat, reward, terminated", "flat, reward, False"]
)
def test_a_batched_env_is_refused_after_an_edit_inside_flat_env(mode, change, cli):
    copy = edited(ppo, ("flat, np.asarray(reward).item(), bool(terminated)", change))
    refused(cli, copy, CARTPOLE | {"vectorization": mode}, "would skip", "`FlatEnv`")


def test_a_curriculum(monkeypatch):
    forces, step = set(), CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda env, action: forces.add(env.force_mag) or step(env, action))
    train(recipe(grpo, "Change the envs during training"), **CARTPOLE, total_timesteps=500)
    assert forces == {10} | {10 + row["global_step"] / 10 for row in rows()[:-2]}


def test_the_textbook_formula_is_live_under_zscore():
    copy = edited(grpo, ("(peers - peers.mean()) / (", "(peers.mean() - peers) / ("))
    assert train(copy, **brief(grpo), advantage="zscore")["eval_return_mean"] == 0


def test_pasted_into_a_notebook_cell_and_interrupted(script, monkeypatch, capsys):
    """A cell runs as __main__ with no __file__, under the kernel's own arguments."""
    cell = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", cell)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec(Path(script.__file__).read_text(), vars(cell))
    with pytest.raises(KeyboardInterrupt):
        cell.train(cell.Args(**tiny(script)), callback=lambda row: signal.default_int_handler(0, None))
    assert checkpoint()["global_step"] < 90
    assert eval(capsys.readouterr().out.splitlines()[-1], vars(cell))["global_step"] >= 90
