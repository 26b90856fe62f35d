"""Time the scripts as they ship beside their peers. Linux only; run it on an idle machine.

    python benchmarks/speed.py --record benchmarks/results/speed.json

Every measurement is a fresh process with one torch thread, held to one core unless it says otherwise. The two
sides of a pair take short turns, except in a race to a score, where a peer runs until it arrives, or for 15 minutes.
A comparison's figure is the median of its pairs' ratios. Imports and evaluations are not timed.
"""

import contextlib
import importlib
import json
import math
import multiprocessing
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tyro
from races.turns import Turns, in_turns
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

Result = dict[str, float]
CHEETAH = "HalfCheetah-v5"
SOLVED = 475
GOALS = {CHEETAH: (4000, 1_000_000), "LunarLanderContinuous-v3": (200, 500_000)}  # the score, and our run's length
RACE_EPISODES = 5
RACE_STEPS = 10_000  # between one scoring and the next, on both sides
FIRST_SEED = 601  # tuning used lower ones
PEERS = "RL Zoo's PPO", "SBX's PPO", "SBX's SAC", "rl-games", "SB3's SAC"
PATIENCE = 15 * 60  # seconds of training, after which a peer that has not arrived is stopped
RACE_HEAD = """| Race | Times sooner, median | Worst pair | Our seconds | Our steps | Their seconds | Their steps |
|---|--:|--:|---|---|---|---|"""
RATIO_HEAD = """| Comparison | Speed ratio (range) | Steps/s, or time | In the env | Peak MB |
|---|--:|--:|--:|--:|"""


@dataclass
class Args:
    """Print Markdown tables of speed ratios."""

    pairs: int = 3
    """how often each comparison is repeated, each time with a new seed"""
    only: str = ""
    """run only the comparisons whose name matches this regular expression"""
    scale: float = 1.0
    """multiplies the length of the runs that measure steps per second"""
    record: Path | None = None
    """save each pair in this JSON file as it ends, and run only those that the file lacks"""


@contextlib.contextmanager
def silence() -> Iterator[None]:
    with (
        open(os.devnull, "w", encoding="utf-8") as void,
        contextlib.redirect_stdout(void),
        contextlib.redirect_stderr(void),
    ):
        yield


def ours(script: str, turns: Turns, seed: int, **settings: Any) -> Result:
    """The script's own `train`, with a stopwatch around its vector env's `step`."""
    module: Any = importlib.import_module(script)
    make_envs, in_env = module.make_envs, 0.0

    def timed(step: Callable, actions: Any) -> Any:
        nonlocal in_env
        started, result = time.perf_counter(), step(actions)
        in_env += time.perf_counter() - started
        return result

    def make_timed_envs(args: Any) -> Any:
        envs = make_envs(args)
        envs.step = partial(timed, envs.step)
        turns.during(envs, args.total_timesteps)
        return envs

    module.make_envs, module.time = make_timed_envs, SimpleNamespace(monotonic=turns.clock, strftime=time.strftime)
    with tempfile.TemporaryDirectory() as folder, silence():
        summary = module.train(module.Args(seed=seed, run_dir=folder, eval_episodes=1, **settings))
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    solved = (row["global_step"] / row["charts/SPS"] for row in rows if row.get("charts/episodic_return", 0) >= SOLVED)
    seconds = summary["train_seconds"]
    result = {"steps/s": summary["global_step"] / seconds, "in env": in_env / seconds}
    return result | {"solves/s": 1 / next(solved, float("inf"))}


def theirs(algorithm: str, turns: Turns, seed: int, steps: int, matched: bool = False) -> Result:
    """A peer on HalfCheetah, with its own defaults or with our PPO's networks and the batches of `comparisons`."""
    import torch
    from peers import make_peer

    settings: dict[str, Any] = {}
    if matched:
        our = importlib.import_module("ppo_continuous").Args()
        network = {"net_arch": [our.hidden_dim] * 2, "activation_fn": torch.nn.ReLU}
        settings = {"num_envs": 16, "n_steps": 128, "batch_size": 512, "policy_kwargs": network}
        settings |= {"learning_rate": our.learning_rate, "gae_lambda": our.gae_lambda, "n_epochs": 4}
    peer = make_peer(algorithm, CHEETAH, seed, **settings)
    turns.during(peer.env, steps)
    started = turns.clock()
    peer.learn(steps)
    return {"steps/s": peer.num_timesteps / (turns.clock() - started)}


def zoo_cartpole(turns: Turns, seed: int) -> Result:
    """SB3's PPO with RL Zoo's CartPole settings, until its last 16 episodes (one GRPO batch) average SOLVED."""
    from peers import Recorder, make_peer

    settings: dict[str, Any] = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    settings |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    peer = make_peer("ppo", "CartPole-v1", seed, num_envs=8, normalize=False, **settings)
    turns.during(peer.env, 100_000)
    started = turns.clock()
    peer.learn(100_000, callback=Recorder(goal=SOLVED))
    return {"solves/s": 1 / (turns.clock() - started)}  # if it never got there, this flatters it


def ours_to_score(task: str, goal: float, steps: int, seed: int) -> Result:
    """PPO with its defaults, scored as it trains."""
    from ppo_continuous import Args, train

    scores = []

    def keep_going(row: dict[str, float]) -> bool:
        scores.append(row.get("eval/episodic_return", -math.inf))
        return scores[-1] < goal

    with tempfile.TemporaryDirectory() as folder, silence():
        args = Args(env_id=task, total_timesteps=steps, seed=seed, run_dir=folder)
        summary = train(replace(args, eval_every=RACE_STEPS, eval_episodes=RACE_EPISODES), keep_going)
    return {"seconds": summary["train_seconds"], "steps": summary["global_step"], "stopped": scores[-1] < goal}


def theirs_to_score(peer: str, task: str, goal: float, limit: float, seed: int) -> Result:
    from races.racers import Arrival, make_racer

    arrival = Arrival(task, goal, RACE_EPISODES, every=RACE_STEPS, limit=limit)
    with silence():
        racer = make_racer(peer, task, seed)
        arrival.start()
        racer.learn(10**9, callback=lambda *_: arrival.goes_on(racer))
    result = {"seconds": arrival.seconds, "steps": racer.num_timesteps}
    return result | {"stopped": arrival.score < goal, "score": arrival.score}


def alone(side: Callable[..., Result], seed: int) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(measure, side, seed, 1).result()


@cache  # one run of ours races every peer
def our_race(task: str, seed: int) -> Result:
    return alone(partial(ours_to_score, task, *GOALS[task]), seed)


def race(peer: str, task: str, seed: int) -> list[Result]:
    return [our_race(task, seed), alone(partial(theirs_to_score, peer, task, GOALS[task][0], PATIENCE), seed)]


def take_turns(sides: tuple[Callable[..., Result], ...], cores: int, seed: int) -> list[Result]:
    return in_turns(*(partial(measure, side, seed, cores) for side in sides))


def measure(side: Callable[..., Result], seed: int, cores: int, *turns: Turns) -> Result:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
    return side(*turns, seed=seed) | {"peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def comparisons(scale: float) -> dict[str, tuple[Callable[..., Result], Callable[..., Result]]]:
    def steps(rollouts: int) -> int:
        return max(1, round(rollouts * scale)) * 2048

    ppo = partial(ours, "ppo_continuous", env_id=CHEETAH, total_timesteps=steps(50))
    trpo = partial(ours, "trpo", env_id=CHEETAH, total_timesteps=steps(50))
    hopper = partial(ppo, env_id="Hopper-v5", total_timesteps=steps(15))
    shape: dict[str, Any] = {"num_steps": 128, "num_minibatches": 4, "update_epochs": 4, "total_timesteps": steps(15)}
    shape |= {"window": 1, "soap_dim": 0, "steer_kl": 0, "max_grad_norm": 0.5}  # the paper's PPO, which is what SB3 has
    return {
        "PPO / SB3, defaults": (ppo, partial(theirs, "ppo", steps=steps(6))),
        "TRPO / sb3-contrib, defaults": (trpo, partial(theirs, "trpo", steps=steps(6))),
        "GRPO / SB3 PPO, solving CartPole": (partial(ours, "grpo_cartpole"), zoo_cartpole),
        "PPO / SB3, same settings": (partial(ppo, **shape), partial(theirs, "ppo", steps=steps(15), matched=True)),
        "EnvPool / sync, PPO on Hopper, two cores": (partial(hopper, vectorization="envpool"), hopper),
        "PPO, ten times as long / short": (
            partial(ppo, total_timesteps=10 * steps(5)),
            partial(ppo, total_timesteps=steps(5)),
        ),
    }


def table_row(name: str, pairs: list[list[Result]]) -> str:
    def both(key: str, show: Callable[[float], str]) -> str:
        sides = [[result[key] for result in side if key in result] for side in zip(*pairs, strict=True)]
        return " / ".join(show(statistics.median(values)) for values in sides if values)

    key = "steps/s" if "steps/s" in pairs[0][1] else "solves/s"
    ratios = [first[key] / second[key] for first, second in pairs]
    rates = both(key, lambda x: f"{x:,.0f}" if key == "steps/s" else f"{1 / x:.2f} s" if x else "never")
    ratio = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {name} | {ratio} | {rates} | {both('in env', '{:.0%}'.format)} | {both('peak MB', '{:.0f}'.format)} |"


def leads(pairs: list[list[Result]]) -> tuple[str, str]:
    """How many times sooner we arrived: the median and the worst pair. A stopped peer gives only a lower bound."""
    ratios = [0 if ours["stopped"] else theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]
    unbounded = [x * math.inf if x and theirs["stopped"] else x for x, (_, theirs) in zip(ratios, pairs, strict=True)]
    median, worst = (f"{'over ' * (of(unbounded) > of(ratios))}{of(ratios):.1f}" for of in (statistics.median, min))
    return median, worst


def race_row(name: str, pairs: list[list[Result]]) -> str:
    cells = [name, *leads(pairs)]
    for side in zip(*pairs, strict=True):
        cells.append(", ".join(f"{'over ' * bool(run['stopped'])}{run['seconds']:.0f}" for run in side))
        cells.append(", ".join(f"{run['steps'] / 1000:.0f}k" for run in side))
    return f"| {' | '.join(cells)} |"


def tables(results: dict[str, list[list[Result]]]) -> list[str]:
    races = [race_row(name, pairs) for name, pairs in results.items() if "stopped" in pairs[0][0]]
    others = [table_row(name, pairs) for name, pairs in results.items() if "stopped" not in pairs[0][0]]
    return ["\n".join([head, *rows]) for head, rows in ((RACE_HEAD, races), (RATIO_HEAD, others)) if rows]


def main(args: Args) -> None:
    jobs = {
        f"PPO / {peer}, to {GOALS[task][0]:,} on {task}": partial(race, peer, task)
        for task, peer in product(GOALS, PEERS)
    }
    for name, sides in comparisons(args.scale).items():
        jobs[name] = partial(take_turns, sides, 2 if "two cores" in name else 1)
    chosen = {name: job for name, job in jobs.items() if re.search(args.only, name)}
    results = json.loads(args.record.read_text()) if args.record and args.record.exists() else {}
    # Ratios shift a little with the machine's speed, so each comparison's pairs are spread over the whole run.
    missing = [(pair, name) for pair, name in product(range(args.pairs), chosen) if pair >= len(results.get(name, ()))]
    for pair, name in tqdm(missing, unit="pair", disable=None):
        measured = chosen[name](FIRST_SEED + pair)
        results.setdefault(name, []).append(measured)
        if args.record:
            args.record.write_text(json.dumps(results) + "\n", "utf-8")
    print("\n\n".join(tables({name: results[name] for name in chosen})))


if __name__ == "__main__":
    main(tyro.cli(Args))
