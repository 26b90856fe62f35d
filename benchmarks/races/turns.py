"""Run two measurements in two processes that take short turns, so that a change in the machine's speed hits both."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

TURNS = 40  # per measurement: each lasts a fraction of a second, which is still long enough to refill the caches


class Turns:
    """One process's side of the arrangement. Its clock stands still while the other process runs."""

    def __init__(self, other: Connection) -> None:
        self.other, self.alone, self.waited = other, False, 0.0

    def clock(self) -> float:
        return time.perf_counter() - self.waited

    def wait(self) -> None:
        self.alone = self.other.recv() == "finished"

    def hand_over(self) -> None:
        if not self.alone:
            started = time.perf_counter()
            self.other.send("your turn")
            self.wait()
            self.waited += time.perf_counter() - started

    def during(self, envs: Any, steps: float) -> None:
        """Have a vector env hand over before its first step, and then TURNS times in every `steps` env steps."""
        step, left = envs.step, 0.0

        def step_in_turn(actions: Any) -> Any:
            nonlocal left
            if left <= 0:
                self.hand_over()
                left += steps / TURNS
            left -= envs.num_envs
            return step(actions)

        envs.step = step_in_turn


def take_turns(work: Callable[[Turns], Any], other: Connection, first: bool) -> Any:
    turns = Turns(other)
    try:
        if not first:
            turns.wait()
        return work(turns)
    finally:
        if not turns.alone:
            other.send("finished")


def in_turns(first: Callable[[Turns], Any], second: Callable[[Turns], Any]) -> list[Any]:
    """The results of both, each from a fresh process. Only one of them runs at any time."""
    left, right = multiprocessing.Pipe()
    with left, right, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        futures = processes.submit(take_turns, first, left, True), processes.submit(take_turns, second, right, False)
        return [future.result() for future in futures]
