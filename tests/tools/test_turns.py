"""The speed benchmark's two sides alternate, and neither is charged for the other's time."""

from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from races import turns as module
from races.turns import TURNS, in_turns


def play(letter, calls, turns):
    """Each step of 4 envs writes a letter to a shared file, whose length stands in for the machine's clock."""
    log = Path("log")

    def step(actions):
        log.write_text(log.read_text() + letter)

    module.time = SimpleNamespace(perf_counter=lambda: len(log.read_text()))
    turns.during(envs := SimpleNamespace(step=step, num_envs=4), steps=4 * calls)
    started = turns.clock()
    for _ in range(calls):
        envs.step(None)
    return turns.clock() - started


def fail(turns):
    raise ZeroDivisionError


def test_a_short_and_a_long_measurement_alternate_to_the_end_and_each_counts_its_own_time():
    Path("log").touch()
    assert in_turns(partial(play, "a", 2 * TURNS), partial(play, "b", 5 * TURNS)) == [2 * TURNS, 5 * TURNS]
    assert ["".join(run) for _, run in groupby(Path("log").read_text())] == ["aa", "bbbbb"] * TURNS


@pytest.mark.parametrize("order", [1, -1])
def test_a_side_that_fails_does_not_leave_the_other_waiting(order):
    Path("log").touch()
    with pytest.raises(ZeroDivisionError):
        in_turns(*[fail, partial(play, "a", TURNS)][::order])
    assert Path("log").read_text() == "a" * TURNS
