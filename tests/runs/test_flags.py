"""Every flag is documented, has an effect, and is checked."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from helpers import (
    SCRIPTS,
    grpo,
    hybrid,
    name_of,
    ppo,
    refused,
    same_agent,
    tiny,
    toy,
    train,
    trpo,
    untimed_rows,
)

# Other test files show the effect of these.
RUN_FLAGS = {"env_id", "env_kwargs", "vectorization", "cuda", "exp_name", "run_dir", "resume", "evaluate", "render"}
RUN_FLAGS |= {"eval_episodes", "eval_deterministic", "capture_video", "track", "wandb_project_name", "wandb_entity"}
RUN_FLAGS |= {
    "wrappers",
    "action_mask",
    "init_from",
    "eval_every",
    "log_info",
    "max_memory_gb",
    "fallback_limit",
    "check_env",
}
OTHER_VALUES = {"advantage": "zscore", "reward_scaling": "none", "target_kl": 1e-6, "ent_coef": 0.1, "clip_coef": 0.01}
OTHER_VALUES |= {"max_grad_norm": 0.01, "backtrack_iters": 1, "cg_iters": 1, "total_timesteps": 200, "n_groups": 1}
OTHER_VALUES |= {
    "cg_stride": 1,
    "init_log_std": -2.0,
    "soap_dim": 2,
    "steer_kl": 1e-9,
    "num_minibatches": 3,
}
TESTED_IN_MATHS = {
    "max_zscore",
    "noise_steps",
    "hold_noise",
    "bound_coef",
    "explore_coef",
    "weigh_steps",
    "paper",
}  # these act only in special cases
OTHER_VALUES |= {"loss_mean": "episode", "clip_coef_high": 1e-4, "kl_coef": 1.0}


@pytest.mark.slow
def test_each_flag_changes_the_result(script):
    base = tiny(script, **({"cg_damping": 1e-3, "cg_stride": 16} if script is trpo else {}))  # so that it backtracks
    if script is grpo:  # episodes of several lengths, and Box actions
        base |= {"env_id": "InvertedPendulum-v5", "env_kwargs": "{}"}
    if script is hybrid:  # rewards whose scale is not 1 already
        base |= toy(script, bonus=2)
    if script in (ppo, hybrid):  # some flags act between epochs, or after a whole window
        base |= {"update_epochs": 2, "window": 2}
    train(script, **base)
    for field in fields(script.Args):
        if field.name not in RUN_FLAGS | TESTED_IN_MATHS:
            value = base.get(field.name, field.default)
            other = OTHER_VALUES.get(field.name) or (not value if field.type is bool else None)
            if other is None:
                other = value + 1 if field.type is int else value / 2
            train(script, **base | {field.name: other, "run_dir": field.name})
            assert untimed_rows(field.name) != untimed_rows(), field.name


def test_the_same_seed_gives_the_same_run(script):
    env = {"env_id": "CartPole-v1" if script is grpo else "Hopper-v5", "env_kwargs": "{}", "total_timesteps": 200}
    first, second = train(script, **env), train(script, **env, run_dir="again")
    assert first["eval_return_mean"] == second["eval_return_mean"]
    assert untimed_rows() == untimed_rows("again")
    assert same_agent("run", "again")


def test_seeds_share_no_env_stream():
    seeds = [s for seed in range(20) for step in (0, 100) for s in ppo.make_seeds("training", 16, seed, step)]
    evaluation = [s for seed in range(20) for use in ("scoring", "choosing") for s in ppo.make_seeds(use, 20, seed)]
    assert len({*seeds, *evaluation}) == 20 * (32 + 40)
    assert 0 <= min(seeds) <= max(seeds) < 2**30 <= min(evaluation) <= max(evaluation) < 2**31
    assert not {seed % 2**30 for seed in evaluation} & set(seeds)  # not even for an env that masks its seed


def test_every_flag_has_help(script, cli):
    source = Path(script.__file__).read_text()
    status, output, _ = cli(script, "--help")
    assert status == 0
    for field in fields(script.Args):
        assert re.search(rf'\n    {field.name}: .*\n    """.+"""\n', source), field.name
        assert script.flag(field.name) in output


def test_spellings_that_people_and_sweeps_use(script):
    args = script.parse_args(["--anneal_lr=False", "--learning_rate=1e-05", "--total-timesteps", "1e6", "--track=True"])
    assert (args.anneal_lr, args.learning_rate, args.track) == (False, 1e-5, True)
    assert json.dumps(script.settled(args).total_timesteps) == "1000000"
    args = script.parse_args(["--no-anneal-lr", "--track", "--exp_name=False", "--run_dir=my_run"])
    assert (args.anneal_lr, args.track, args.exp_name, args.run_dir) == (False, True, "False", "my_run")
    args = script.parse_args(["--anneal-lr", "False", "--track", "true", "--exp-name", "False"])
    assert (args.anneal_lr, args.track, args.exp_name) == (False, True, "False")


def test_a_tilde_is_the_home_folder(script, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert train(script, run_dir="~/x").run_dir == tmp_path / "home/x"
    assert script.train(script.Args(resume="~/x")).run_dir == tmp_path / "home/x"


def test_numbers_out_of_range(script, cli):
    for field in fields(script.Args):
        if field.type is int:
            for value in [-1] if field.name in ("seed", "soap_dim") else [0, -3]:
                refused(cli, script, {field.name: value}, f"{script.flag(field.name)} is {value}", "must be")
        elif field.type in (float, float | None):
            for value in "nan", "inf", "-20.0":
                refused(cli, script, {field.name: value}, f"{script.flag(field.name)} is {value}", "must be")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gamma": 1.5}, ["--gamma is 1.5", "from 0 to 1"]),
        ({"num_envs": 65_536, "hidden_dim": 4096}, ["limit of 2 GB", "--max-memory-gb"]),
        ({"env_id": "CartPol-v1"}, ["CartPol", "Did you mean: `CartPole`"]),
        ({"env_id": "no_module:Maze-v0"}, ["no_module"]),
        ({"env_id": "toy_envs:NeedsPackage-v0"}, ["no_such_simulator"]),
        ({"env_kwargs": '{"colour": 1}'}, ["unexpected keyword argument 'colour'"]),
        ({"env_kwargs": "{g: 9.8}"}, ["JSON object", "{g: 9.8}"]),
        ({"env_kwargs": "[1]"}, ["JSON object"]),
        ({"env_id": "toy_envs:Match"}, ["Match", "module:Id"]),
        ({"env_id": "ALE/Pongg-v5"}, ["ALE/Pongg-v5", "module:Id"]),
        ({"wrappers": "toy_envs:nothing"}, ["--wrappers", "toy_envs:nothing"]),
        ({"resume": ""}, ["is empty"]),
        ({"evaluate": ""}, ["is empty"]),
        ({"init_from": ""}, ["is empty"]),
        ({"run_dir": ""}, ["is empty"]),
        ({"env_kwargs": '{"actions": "integer"}'}, ["int64", "mixed_actions:Flat"]),
        ({"env_kwargs": '{"observations": "sequence"}'}, ["Sequence"]),
    ],
)
def test_bad_usage(script, cli, settings, words):
    refused(cli, script, settings, *words)


@pytest.mark.parametrize(
    ("script", "settings", "words"),
    [
        (grpo, {"n_groups": 7}, ["--n-groups 7", "raise --num-envs"]),
        (grpo, {"n_groups": 4, "advantage": "zscore"}, ["at least 8", "lower it"]),
        (grpo, {"baseline": False, "advantage": "zscore"}, ["--no-baseline", "rank only"]),
        (grpo, toy(grpo, max_episode_steps=10**9), ["limit of 2 GB", "--max-memory-gb"]),
        (ppo, {"num_steps": 10**9}, ["limit of 2 GB", "--max-memory-gb"]),
        (hybrid, {"num_samples": 10**9}, ["limit of 2 GB", "--max-memory-gb"]),
    ],
    ids=name_of,
)
def test_settings_that_one_algorithm_cannot_use(script, cli, settings, words):
    refused(cli, script, settings, *words)


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_cuda_asked_for_and_absent(script, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    refused(cli, script, {"cuda": True}, "--cuda", "no CUDA device")
