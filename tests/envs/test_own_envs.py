"""Envs as users write them are learned and truly scored, or refused with the cause. Their faults lose no work."""

import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import (
    CONSTANT,
    brief,
    checkpoint,
    flags,
    grpo,
    hybrid,
    misleading,
    name_of,
    odd,
    ppo,
    refused,
    rows,
    same_agent,
    tiny,
    toy,
    train,
    trpo,
    untimed_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


def learns(script, best=4, **kwargs):
    return train(script, **toy(script, **kwargs), **brief(script))["eval_return_mean"] == best


@pytest.mark.parametrize(
    "observations", ["dict", "tuple", "discrete", "matrix", "integer", "bool", "float64", "offset"]
)
def test_observation_spaces_are_learned(script, observations):
    assert learns(script, observations=observations)


@pytest.mark.parametrize("actions", sorted(toy_envs.ACTIONS.keys() - {"integer", "dict"}))
def test_action_spaces_are_respected_and_learned(script, actions):
    assert learns(script, actions=actions)  # the env asserts each action's range, shape and dtype


def test_an_observation_changed_in_place_trains_like_a_fresh_one(script):
    train(script)
    train(script, **toy(script, in_place=True), run_dir="in_place")
    assert untimed_rows("in_place") == untimed_rows()


def test_one_step_episodes_with_a_large_constant_reward_are_learned(script):
    assert learns(script, best=21, length=1, bonus=20)


def test_async_workers_seed_their_global_generators():
    args = ppo.Args(env_id="toy_envs:Nested-v0", env_kwargs='{"noise": "global"}', num_envs=3, vectorization="async")
    envs = ppo.make_envs(args)
    envs.reset(seed=[1, 1, 2])
    rewards = envs.step(np.zeros((3, 2), np.float32))[1]
    envs.reset(seed=[2, 3, 1])
    assert rewards[0] == rewards[1] == envs.step(np.zeros((3, 2), np.float32))[1][2] != rewards[2]
    envs.close()


def test_async_trains_like_sync(script):
    train(script, vectorization="sync")
    train(script, vectorization="async", run_dir="async")
    assert untimed_rows("async") == untimed_rows()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("kwargs", [{"length": 1}, {"length": 100}, {"flat_reward": True}], ids=str)
def test_odd_episodes_log_no_nan(script, kwargs):
    summary = train(script, **toy(script, **kwargs))
    assert summary["global_step"] == rows()[-1]["global_step"] >= 90  # `rows` refuses NaN
    assert ("charts/episodic_return" in rows()[0]) == (script is grpo or kwargs != {"length": 100})


def test_smallest_shapes_train(script):
    shape = {"n_groups": 1} if script is grpo else {"num_steps": 5}
    train(script, **toy(script, length=5), **shape, num_envs=1, num_minibatches=2, total_timesteps=1)
    assert [row["global_step"] for row in rows()] == [5]
    passes = 2 if script is trpo else 1  # its optimiser is the critic's, which also goes first
    assert checkpoint()["optimizer"]["state"][0]["step"] == 2 * passes * script.Args.update_epochs


@pytest.mark.parametrize("name", ["CSeed", "InArrays", "Fractions", "Chatty"])
def test_the_habits_of_real_simulators_are_learned(script, name):
    assert train(script, **odd(name), **brief(script))["eval_return_mean"] == 5


@pytest.mark.parametrize("script", [ppo, trpo, hybrid], ids=name_of)
def test_an_env_that_allows_one_open_copy(script):
    assert train(script, **odd("Licensed"), **brief(script, num_envs=1))["eval_return_mean"] == 5


def test_units_do_not_matter_and_a_small_score_prints_in_full(script, cli):
    output = cli(script, *flags(tiny(script, **odd("Tiny"), **brief(script))))[1]
    assert output.splitlines()[-1] == "Evaluation: mean return 0.0000000000500 ± 0.0 over 5 episodes"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_largest_float_as_a_bound_means_no_bound(script, dtype):
    train(script, **odd("Unbounded", bound="inf", dtype=dtype), run_dir="infinite")
    assert train(script, **odd("Unbounded", bound="max", dtype=dtype))["eval_return_mean"] > -10
    assert same_agent("run", "infinite")


@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_an_env_is_given_no_options(script, vectorization):
    summary = train(script, **misleading("Told"), **brief(script), vectorization=vectorization)
    assert summary["eval_return_mean"] == 5


@pytest.mark.parametrize("memory", [{}, {"wrappers": "memory_traces:Memory"}], ids=["plain", "memory"])
@pytest.mark.parametrize(("name", "space"), [("Wordy", "Text("), ("Either", "OneOf(")])
def test_observations_that_would_be_misread_are_refused(script, cli, name, space, memory):
    refused(cli, script, misleading(name) | memory, space, "read as magnitudes")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (odd("NotAnArray"), ["{'cue': 1}", "Box("]),
        (odd("Misshapen"), ["does not fit its space"]),
        (misleading("Strays", at=0), ["-1, outside Discrete(3)"]),
        ({"env_id": "minigrid:MiniGrid-Empty-5x5-v0", "env_kwargs": "{}"}, ["MissionSpace", "--wrappers"]),
    ],
)
def test_observations_that_do_not_fit_are_refused(script, cli, settings, words):
    refused(cli, script, settings, *words)


@pytest.mark.parametrize(("name", "words"), [("Objectives", "array of size 1"), ("NotADict", "must be a dict")])
def test_rare_mistakes_get_the_plain_error_and_no_score(script, name, words):
    with pytest.raises((ValueError, AssertionError), match=words):
        train(script, **odd(name))


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize("outer", [[], ["memory_traces:Memory"]], ids=["plain", "memory"])
def test_wrappers_whose_statistics_would_be_lost_are_refused(script, wrapper, outer):
    with pytest.raises(script.UsageError, match=wrapper):
        train(script, wrappers=[f"gymnasium.wrappers:{wrapper}", *outer])


@pytest.mark.parametrize("wrappers", [[], ["memory_traces:Memory"]], ids=["plain", "memory"])
@pytest.mark.parametrize("multi", [False, True])
def test_a_stray_discrete_observation_stops_a_run_or_a_score_unless_it_is_terminal(script, multi, wrappers):
    stops = pytest.raises(ValueError if wrappers else script.RunError, match="outside")
    with stops:
        train(script, **misleading("Strays", at=3, multi=multi), wrappers=wrappers)
    train(script, **misleading("Strays", at=5, multi=multi), wrappers=wrappers)
    with stops:
        script.train(script.Args(evaluate="run", env_kwargs={"at": 3, "multi": multi}))


def test_those_checks_can_be_turned_off():
    settings = misleading("Wordy") | {"wrappers": ["memory_traces:Memory", "gymnasium.wrappers:NormalizeObservation"]}
    assert train(ppo, **settings, check_env=False)["global_step"] >= 90


def test_a_mask_is_refused_by_an_agent_that_has_none():
    train(ppo, env_id="Taxi-v4", env_kwargs="{}")  # an env may offer one
    with pytest.raises(ppo.UsageError, match="trained without --action-mask"):
        ppo.load_agent("run").act(0, action_mask=np.ones(6))


@pytest.mark.parametrize("verb", ["--evaluate", "--init-from"])
def test_dict_keys_in_another_order_are_refused(script, cli, verb):
    train(script, **misleading("Ordered"))
    status, _, error = cli(script, verb, "run", "--env-kwargs", '{"order": "yx"}')
    assert (status, "own observes {x: " in error, "this one observes {y: " in error) == (2, True, True)


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (ppo, odd("Large", shape=[210, 160, 3]) | {"num_envs": 32, "num_steps": 64}),
        (grpo, odd("Large", actions=1_000_000)),
    ],
    ids=name_of,
)
def test_the_memory_limit_counts_observations_and_actions(script, settings, cli):
    refused(cli, script, settings, "limit of 2 GB")


def test_the_memory_limit_can_be_moved(cli):
    refused(cli, ppo, {"max_memory_gb": 1e-5}, "limit of 1e-05 GB")


def draw_box(rng, dtypes):
    shape, dtype = tuple(rng.integers(1, 4, rng.integers(3)).tolist()), dtypes[rng.integers(len(dtypes))]
    low = rng.integers(-1000, 1000, shape).astype(float)
    high = low + rng.integers(1, 50, shape)
    if np.issubdtype(dtype, np.floating):
        low, high = np.where(rng.random(shape) < 0.3, -np.inf, low), np.where(rng.random(shape) < 0.3, np.inf, high)
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)


def draw_discrete(rng):
    return spaces.Discrete(int(rng.integers(1, 6)), start=int(rng.integers(-20, 20)))


def draw_observations(rng, depth=0):
    return [
        lambda: draw_box(rng, [np.float32, np.float64, np.int32]),
        lambda: draw_discrete(rng),
        lambda: spaces.MultiDiscrete(rng.integers(2, 5, 2)),
        lambda: spaces.MultiBinary(3),
        lambda: spaces.Tuple([draw_observations(rng, depth + 1) for _ in range(2)]),
        lambda: spaces.Dict({key: draw_observations(rng, depth + 1) for key in "ab"}),
    ][rng.integers(6 if depth < 2 else 4)]()


@pytest.mark.parametrize("seed", range(12))
def test_drawn_spaces_train_and_act(script, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    observations, discrete = draw_observations(rng), rng.random() < 0.4
    actions = draw_discrete(rng) if discrete else draw_box(rng, [np.float32, np.float64])
    monkeypatch.setitem(toy_envs.SPACES, "drawn", (observations, actions))
    assert train(script, **toy(script, CONSTANT, spaces="drawn"), total_timesteps=40)["eval_return_mean"] == 5
    toy_envs.assert_in_space(script.load_agent("run").act(observations.sample(), deterministic=False), actions)


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_value_that_is_not_finite_is_named_with_its_step(script, fault, cli, monkeypatch):
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    settings = tiny(script, **toy(script, CONSTANT, fault=fault, after=120), total_timesteps=5000)
    status, _, error = cli(script, *flags(settings))
    assert (status, error) == (1, f"Error: NaN or infinite {fault} at step {121 * settings['num_envs']}\n")
    assert checkpoint()["global_step"] == rows()[-1]["global_step"]
    assert all(tensor.isfinite().all() for tensor in checkpoint()["agent"].values())


def test_a_loss_that_is_not_finite_is_named(script, cli):
    status, _, error = cli(script, *flags(tiny(script, learning_rate=1e30)))
    assert status == 1
    assert error.startswith("Error: NaN or infinite losses/")
    if Path("run/checkpoint.pt").exists():  # nothing is written if the very first iteration fails
        assert all(tensor.isfinite().all() for tensor in checkpoint()["agent"].values())


@pytest.mark.filterwarnings("ignore:.*(ERROR|WARN)")
@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_bug_in_the_env_keeps_its_exception_and_the_checkpoint(script, vectorization, monkeypatch):
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(ZeroDivisionError, match="user's env"):
        train(
            script, **toy(script, CONSTANT, fault="raise", after=120), total_timesteps=5000, vectorization=vectorization
        )
    assert checkpoint()["global_step"] > 0
    assert not multiprocessing.active_children()


def test_a_bug_in_the_constructor_is_not_taken_for_a_bad_keyword(script):
    with pytest.raises(TypeError, match="has no len"):
        train(script, **toy(script, CONSTANT, fault="constructor"))


def test_a_bug_in_reset_is_not_taken_for_an_unreadable_observation(script):
    with pytest.raises(ValueError, match=r"^invalid literal"):
        train(script, **toy(script, CONSTANT, fault="reset"))


def test_an_early_bug_is_not_taken_for_a_failure_to_copy():
    with pytest.raises(ZeroDivisionError):
        train(hybrid, **toy(hybrid, CONSTANT, fault="raise", after=9))


def test_odd_names_stay_inside_runs_and_simultaneous_starts_differ(script, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "the-same-second")
    for _ in range(2):
        train(script, run_dir=None, exp_name="../my run: é")
    folders = list(Path("runs").iterdir())
    assert len(folders) == 2
    assert json.loads((folders[0] / "config.json").read_text())["exp_name"] == "../my run: é"
