"""The scorecard's tasks and references, its scores, and a user's own rules."""

import importlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import report
import scores
from helpers import ROOT, edited, grpo, hybrid, name_of, parse, ppo, train, trpo
from scipy.linalg import solve_discrete_are
from scipy.stats import gamma

scorecard = importlib.import_module(scores.PACKAGE)
every_task = pytest.mark.parametrize("task", scorecard.HALF_OF, ids=scores.short)


def task_id(name):
    return f"{scores.PACKAGE}:{name}-v0"


def mean_return(env, rule, seeds):
    total = 0
    for seed in seeds:
        env.action_space.seed(seed)
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            assert observation in env.observation_space
            observation, reward, terminated, truncated, _ = env.step(rule(observation, env))
            total, ended = total + reward, terminated or truncated
    return total / len(seeds)


@every_task
def test_the_controller_beats_both_poor_rules_and_the_same_seed_gives_the_same_episode(task):
    env = gym.make(task)
    seeds = range(max(2, 1000 // env.spec.max_episode_steps))
    best, *poor = (
        mean_return(env, rule, seeds) for rule in (scorecard.controller, scorecard.constant, scorecard.random)
    )
    assert best > max(poor)
    assert mean_return(gym.make(task), scorecard.controller, seeds) == best


@pytest.mark.slow
@every_task
def test_no_other_constant_action_gains_a_tenth_of_the_way_to_the_controller(task):
    env, rng = gym.make(task), np.random.default_rng(0)
    space, seeds = env.action_space, range(max(6, 4000 // env.spec.max_episode_steps))
    space.seed(0)
    others = [space.sample() for _ in range(8)]
    if isinstance(space, gym.spaces.Box):
        nearby = env.unwrapped.constant + (space.high - space.low) * rng.normal(0, 0.02, (4, *space.shape))
        others = [scorecard.allowed(action, space) for action in [*nearby, *others[:4]]]
    best, *poor = (
        mean_return(env, rule, seeds) for rule in (scorecard.controller, scorecard.constant, scorecard.random)
    )
    found = max(mean_return(env, lambda *_, action=action: action, seeds) for action in others)
    assert found < max(poor) + 0.1 * (best - max(poor))


@pytest.mark.parametrize(("name", "costs", "effort"), [("Carts", [1, 0], 0.02), ("Crane", [1, 0, 200, 0], 0.5)])
def test_the_regulators_gains_solve_riccatis_equation(name, costs, effort):
    task = getattr(scorecard, name)
    a, b = task.dynamics, task.inputs
    to_go = solve_discrete_are(a, b, np.diag(costs), [[effort]])
    assert task.gains == pytest.approx(np.linalg.solve(effort + b.T @ to_go @ b, b.T @ to_go @ a))


def test_known_optima():
    depot, seats = (gym.make(task_id(name)).unwrapped for name in ("Depot", "Seats"))
    depot.reset(seed=0)
    assert depot.control()[0] + 800 == pytest.approx(gamma.ppf(2 / 2.2, 4 * 8, scale=25), abs=1)
    assert seats.best_prices()[0][60].tolist() == (seats.tops / 2).tolist()  # on the last day, with seats to spare
    assert mean_return(gym.make(task_id("Maze")), scorecard.controller, [0]) == -20


def dry_run(*words):
    lines = subprocess.check_output([ROOT / "benchmark.sh", "--dry-run", "--seeds", "1", *words], text=True)
    return [(file, words) for _, _, file, *words in map(shlex.split, lines.splitlines())]


def test_benchmark_sh_has_the_same_halves():
    for half in "tuning", "checking", "scorecard":
        found = [parse(*command).env_id for command in dry_run("--set", half, "--rows", "^ppo/")]
        assert found == [task for task, its_half in scorecard.HALF_OF.items() if half in (its_half, "scorecard")]


def test_a_copy_runs_beside_its_original_and_alone_gets_the_flags():
    shutil.copy(ROOT / "trpo.py", "my trpo.py")
    own = "--script", "my trpo.py", "--name", "mine", "--rows", "Heater"
    (first, theirs), (second, ours) = dry_run("--set", "tuning", *own, "--", "--gamma", "0.5")
    assert (Path(first).resolve(), second) == (ROOT / "trpo.py", "my trpo.py")
    theirs, ours = vars(trpo.parse_args(theirs)), vars(trpo.parse_args(ours))
    assert {name for name in ours if ours[name] != theirs[name]} == {"exp_name", "run_dir", "gamma"}


@pytest.mark.slow
def test_one_command_compares_a_copy_with_its_original(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    shutil.copy(ROOT / "ppo_continuous.py", "my_ppo.py")
    words = "--set", "tuning", "--rows", "Salary", "--script", "my_ppo.py", "--name", "mine", "--steps", "500"
    output = subprocess.check_output([ROOT / "benchmark.sh", *words, "--seeds", "1"], text=True)
    assert "| Lead over ppo |" in output
    assert "| mine | tuning | 1 |" in output
    assert imageio.imread("runs/benchmark/mine-scorecard.png").std() > 0


def test_a_score_by_hand_and_again_from_its_record():
    summary = train(ppo, env_id=task_id("Salary"), env_kwargs="{}", seed=3)
    env, seeds = gym.make(task_id("Salary")), ppo.make_seeds("scoring", 2, 3)
    best, *poor = (
        mean_return(env, rule, seeds) for rule in (scorecard.controller, scorecard.constant, scorecard.random)
    )
    report.main(report.Args([Path("run")], axes=(), record=Path("kept.jsonl")))
    record = json.loads(Path("kept.jsonl").read_text())
    assert record["score"] == pytest.approx((summary["eval_return_mean"] - max(poor)) / (best - max(poor)))
    assert "file" not in record
    report.main(report.Args([Path("kept.jsonl")], axes=(), out=Path("again")))
    assert Path("again.md").read_text() == Path("report.md").read_text()


def test_means_clip_each_run_and_the_worst_run_is_not_clipped():
    def runs(*values):
        return [{"settings": {"seed": seed}, "score": score} for seed, score in enumerate(values)]

    groups = {(task_id("Carts"), "x"): runs(-3, 0.5), (task_id("Shop"), "x"): runs(1.4, 0.5)}
    assert report.scorecard_table(groups).splitlines()[2:] == ["| x | tuning | 2 | 0.500 ± 0.000 | -3.00, Carts | 2 |"]


@pytest.fixture
def rules(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "my_rules", raising=False)
    text = (
        "def lean(observation, env):\n    return int(observation[2] > 0)\ndef wild(observation, env):\n    return 7\n"
    )
    Path("my_rules.py").write_text(text)


@pytest.mark.usefixtures("rules")
def test_a_users_rule_is_scored_on_the_agents_episodes_in_the_env_of_the_copy_that_trained_it():
    wrap = "        env = wrapper(env)\n"
    copy = edited(ppo, (wrap, wrap + "    env = gym.wrappers.TransformReward(env, lambda reward: 3 * reward)\n"))
    for seed, name in (1, "a"), (2, "a"), (2, "b"):
        train(copy, env_id="CartPole-v1", env_kwargs="{}", seed=seed, exp_name=name, run_dir=f"runs/{name}{seed}")
    report.main(report.Args([Path("runs")], axes=("steps",), rules=("my_rules:lean",), compare=("my_rules:lean",)))
    env = gym.make("CartPole-v1")
    each = [3 * mean_return(env, lambda seen, _: int(seen[2] > 0), ppo.make_seeds("scoring", 2, s)) for s in (1, 2)]
    (row,) = [line for line in Path("report.md").read_text().splitlines() if "| my_rules:lean |" in line]
    assert f"| {each[0]:.0f}, {each[1]:.0f} |  | 2 | 0 |" in row


@pytest.mark.usefixtures("rules")
@pytest.mark.parametrize(("rule", "words"), [("wild", "7 is not in the action space"), ("nope", "cannot load")])
def test_a_rule_that_cannot_be_played_is_refused(rule, words):
    train(ppo, env_id="CartPole-v1", env_kwargs="{}")
    with pytest.raises(SystemExit, match=words):
        report.main(report.Args([Path("run")], rules=(f"my_rules:{rule}",)))
    assert not Path("report.md").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "name", "floor"),
    [
        (ppo, "Carts", 0.9),
        (ppo, "Salary", 0.95),
        (ppo, "Gripper", 0.95),
        (ppo, "Shop", 0.7),
        (ppo, "Docking", 0.9),
        (trpo, "Heater", 0.95),
        (trpo, "Gripper", 0.95),
        (trpo, "Depot", 0.9),
        (hybrid, "Battery", 0.9),
        (grpo, "Shop", 0.75),
    ],
    ids=name_of,
)
def test_the_defaults_score_near_their_records(script, name, floor):
    steps = 300_000 if script is grpo else 100_000
    script.train(script.Args(env_id=task_id(name), total_timesteps=steps, run_dir="run"))
    (run,) = report.read_source(Path("run"))
    scores.add_score(run)
    assert run["score"] >= floor
