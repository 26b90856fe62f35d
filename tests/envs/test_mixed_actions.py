"""mixed_actions.py."""

import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from helpers import CONSTANT, blocks, commands, grpo, name_of, ppo, refused, section, toy, train

from mixed_actions import Flat, unflatten


def wrapped(space):
    env = gym.Env()
    env.action_space = space
    return Flat(env)


def test_a_mixed_action_by_hand_whatever_the_order_of_its_keys():
    parts = [("valve", Discrete(3, start=1)), ("pumps", Tuple([Box(0, 50, (2,)), MultiBinary(1)]))]
    for space in Dict(parts), Dict(parts[::-1]):
        flat = wrapped(space).action_space
        assert (flat.low.tolist(), flat.high.tolist()) == ([0, 0] + [-np.inf] * 5, [50, 50] + [np.inf] * 5)
        expected = {"valve": np.int64(2), "pumps": (np.float32([12.5, 50]), np.int8([0]))}
        assert data_equivalence(unflatten(space, [12.5, 51, 0.3, -2, -1, 4, 3]), expected)


def test_discrete_parts_alone_stay_discrete():
    space = Dict(b=MultiDiscrete([[2, 3]], start=[[5, -1]]), a=Tuple([Discrete(4), MultiBinary(2)]))
    assert wrapped(space).action_space == MultiDiscrete([4, 2, 2, 2, 3])
    expected = {"a": (np.int64(3), np.int8([0, 1])), "b": np.array([[6, 1]])}
    assert data_equivalence(unflatten(space, [3, 0, 1, 1, 2]), expected)


def test_an_integer_box_is_rounded():
    assert data_equivalence(unflatten(Box(-3, 5, (3,), np.int32), [-1.6, 0.7, 9]), np.int32([-2, 1, 5]))


def draw_space(rng, depth=0):
    kind = rng.integers(2 if depth == 0 else 4) if depth < 3 else 2
    if kind > 1:
        return toy_envs.ACTIONS[rng.choice(list(toy_envs.ACTIONS))][0]
    parts = [draw_space(rng, depth + 1) for _ in range(rng.integers(1, 4))]
    return Tuple(parts) if kind else Dict(list(zip(rng.permutation(list("abc")).tolist(), parts, strict=False)))


@pytest.mark.parametrize("seed", range(30))
def test_any_nesting_gives_actions_in_its_space(seed):
    space = draw_space(np.random.default_rng(seed))
    env = wrapped(space)
    env.action_space.seed(seed)
    assert all(env.action(env.action_space.sample()) in space for _ in range(5))


def test_mistakes_are_named(cli):
    refused(cli, ppo, toy(ppo, actions="dict"), "Dict(", "--wrappers mixed_actions:Flat")
    with pytest.raises(gym.error.Error, match="cannot take the actions Text"):
        wrapped(Dict(say=Text(3)))
    with pytest.raises(ValueError, match=r"shape \(3,\), not \(1, 3\)"):
        unflatten(Tuple([Discrete(2), Box(0, 1, ())]), np.zeros((1, 3)))


@pytest.mark.every_script
@pytest.mark.parametrize("order", [1, -1])
def test_every_script_trains_through_it_and_the_memory_in_either_order(script, order, monkeypatch):
    space = draw_space(np.random.default_rng(1))
    monkeypatch.setitem(toy_envs.SPACES, "nested", (Discrete(2), space))
    monkeypatch.setattr(toy_envs, "assert_in_space", lambda action, _: action in space or pytest.fail(str(action)))
    wrappers = ["mixed_actions:Flat", "memory_traces:Memory"][::order]
    assert train(script, **toy(script, CONSTANT, spaces="nested"), wrappers=wrappers)["eval_return_mean"] == 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", [ppo, grpo], ids=name_of)
def test_the_docs_pump_is_learned_and_exported(script, monkeypatch):
    """The best return is 0. Choosing a valve at random costs 6.7, and ignoring the flow 2."""
    page = section("wrappers.md", "Dict and Tuple actions")
    env_module, program = blocks(page, "python")
    Path("pumps.py").write_text(env_module)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (words,) = (words[2:] for words in commands(blocks(page, "sh")[0]) if script.SCRIPT in words[1])
    assert script.train(script.parse_args(words))["eval_return_mean"] > -0.5
    if script is ppo:
        exec(program, names := {})
        found = SimpleNamespace(**names)
        assert found.exported["valve"] == found.action["valve"] == found.observation["valve"]
        assert found.exported["flow"] == pytest.approx(found.action["flow"], abs=1e-3)
        assert found.action["flow"] == pytest.approx(found.observation["flow"], abs=3)
