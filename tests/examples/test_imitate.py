import json
import re
from dataclasses import replace
from pathlib import Path

import example_envs
import example_tasks
import gymnasium as gym
import imitate
import numpy as np
import pytest
from helpers import checkpoint, contents, ppo, same_agent
from numpy.testing import assert_allclose

DIAL, WALK = "example_envs:examples/Dial-v0", "example_envs:examples/Walk-v0"
SECRETS = [-0.9, -0.6, -0.15, 0.15, 0.6, 0.9]


def teach(**settings):
    usual = {"env_id": DIAL, "rounds": 2, "num_steps": 100, "updates": 40, "eval_episodes": 1, "run_dir": "run"}
    return imitate.imitate(imitate.Args(**usual | {"critic_steps": 0} | settings))


def assert_has_learned(actions):
    agent = ppo.load_agent("run")
    for secret in SECRETS:
        assert_allclose(agent.act([100 + secret]), example_envs.answer(actions, secret), atol=0.7)


def recording():
    secrets = np.linspace(-1, 1, 100)
    return {"observations": 100 + secrets[:, None], "actions": [example_envs.answer("box", x) for x in secrets]}


def refused(cli, *words):
    before = set(Path().rglob("*"))
    status, _, error = cli(imitate, "--run-dir", "run", "--updates", 1, "--num-steps", 10, *words)
    assert status == 2
    assert set(Path().rglob("*")) == before
    return error


@pytest.mark.parametrize("actions", example_envs.ACTIONS)
def test_the_student_learns_from_a_teacher_that_reads_the_env(actions):
    teach(teacher="example_envs:knows_the_secret", env_kwargs=f'{{"actions": "{actions}"}}')
    assert_has_learned(actions)


def test_the_teacher_drives_first_and_then_labels_the_students_states(monkeypatch):
    asked = []

    def teacher(observation, env):
        asked.append(observation[0])
        return 1.0 if observation[0] < 2 else 0.5

    monkeypatch.setattr(example_envs, "teacher", teacher, raising=False)
    teach(env_id=WALK, teacher="example_envs:teacher", num_steps=5, updates=1)
    assert asked[:5] == [0, 1, 2, 2.5, 3]
    assert len(asked) == 10
    assert_allclose(asked[5:], 0.75 * np.arange(5), atol=0.2)  # after one update, it is midway in the teacher's range


def test_ppo_takes_the_run_with_its_noise_and_without_critic_steps_a_flat_critic():
    for folder in "run", "again":
        teach(teacher="example_envs:knows_the_secret", updates=2, init_log_std=-2, run_dir=folder)
    assert same_agent("run", "again")
    agent = ppo.load_agent("run")
    assert not agent.critic(agent.normalize(np.array([[99.0], [101.0]]))).any()
    ppo.train(ppo.Args(init_from="run", total_timesteps=100, eval_episodes=1, run_dir="tuned"))
    assert_allclose(checkpoint("tuned")["agent"]["actor.log_std"], -2, atol=0.05)


@pytest.mark.parametrize("keywords", [{}, {"level": 0, "size": 0.01, "bound": 1}], ids=["near 500", "a sliver"])
def test_the_student_takes_the_teachers_scale_and_its_first_noise_does_not_ruin_it(keywords):
    """A miss by the whole of the teacher's reach costs 1 a step, for five steps."""
    env = {"env_id": "example_envs:examples/Valve-v0", "env_kwargs": json.dumps(keywords)}
    assert teach(**env, teacher="example_envs:wanted", updates=100)["eval_return_mean"] > -0.25
    assert ppo.train(ppo.Args(evaluate="run", eval_deterministic=False, eval_episodes=20))["eval_return_mean"] > -2.5
    assert ppo.train(ppo.Args(init_from="run", total_timesteps=3000))["eval_return_mean"] > -0.5


def test_a_tuple_is_read_from_columns_or_from_an_array_for_each_part():
    hands, agent = np.array([[20, 5, 0], [12, 10, 1]]), ppo.make_agent(ppo.Args(env_id="Blackjack-v1"))
    np.savez("columns.npz", observations=hands, actions=[0, 1])
    np.savez("parts.npz", **dict(zip("012", hands.T, strict=True)), actions=[0, 1])
    for name in "columns.npz", "parts.npz":
        lessons = imitate.read_data(name, agent, "")
        assert [flat.nonzero()[0].tolist() for flat, _ in lessons] == [[20, 32 + 5, 43], [12, 32 + 10, 44]]


def test_channels_in_another_place_are_refused(cli):
    np.savez("steps.npz", observations=np.zeros((2, 3, 24, 24)), actions=[0, 1])
    error = refused(cli, "--env-id", "trap_envs:TrapShelf-v0", "--data", "steps.npz")
    assert "(3, 24, 24), and the env's have (24, 24, 3)" in error


def test_the_students_critic_knows_what_a_state_is_worth():
    """A student that stands still misses by the secret's size, at once, and the next secret is a new draw."""
    settings = ppo.Args(env_id="example_envs:examples/Valve-v0", env_kwargs='{"level": 0}', init_log_std=-5)
    with ppo.seeded(1):
        agent = ppo.make_agent(settings)
        agent.observation_moments.update(np.linspace(99, 101, 50)[:, None])
        imitate.fit_critic(agent, settings, 10_000)
    values = agent.value(agent.normalize(np.array([[99.1], [100.0], [100.9]])))
    assert_allclose(values - values[1], [-0.9, 0, -0.9], atol=0.2)


def test_the_student_learns_from_an_npz_file():
    np.savez("steps.npz", **recording())
    teach(data="steps.npz")
    assert_has_learned("box")


def test_an_npz_file_has_an_array_for_each_key_of_a_dict():
    position, goal = np.random.default_rng(0).uniform(-1, 1, (2, 4, 3))
    np.savez("steps.npz", position=position, goal=goal, actions=goal)
    agent = ppo.make_agent(ppo.Args(env_id="example_tasks:Reach-v0"))
    observations, actions = zip(*imitate.read_data("steps.npz", agent, ""), strict=True)
    assert_allclose(observations, np.hstack([goal, position]))
    assert_allclose(actions, goal, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like
def test_a_minari_data_set_pairs_each_action_with_the_observation_before_it(cli, monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env, episodes = gym.make("Reach-v0"), []
    for length in 3, 4:
        position, goal = np.random.default_rng(length).uniform(-1, 1, (2, length + 1, 3))
        ends = {"rewards": [0.0] * length, "terminations": [False] * length, "truncations": [False] * length}
        steps = {"observations": {"position": position, "goal": goal}, "actions": np.float32(position[:-1])}
        episodes.append(minari.data_collector.EpisodeBuffer(**steps, **ends))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("reach/echo-v0", episodes, **spaces)

    lessons = imitate.read_data("reach/echo-v0", ppo.make_agent(ppo.Args(env_id="Reach-v0")), "Reach-v0")
    assert len(lessons) == 7
    for observation, action in lessons:
        assert_allclose(action, observation[3:], atol=1e-6)
    assert "not found" in refused(cli, "--env-id", "Reach-v0", "--data", "reach/absent-v0")
    assert "its observations are {goal: " in refused(cli, "--env-id", DIAL, "--data", "reach/echo-v0")
    wider = spaces | {"action_space": gym.spaces.Box(-10, 10, (3,))}
    minari.create_dataset_from_buffers("reach/wider-v0", episodes, **wider)
    error = refused(cli, "--env-id", "Reach-v0", "--data", "reach/wider-v0")
    assert re.search(r"its actions are .*high=\[10.* env's are .*high=\[1\.", error)
    minari.create_dataset_from_buffers("reach/other-v0", episodes, env=replace(env.spec, id="Other-v0"), **spaces)
    assert "on Other-v0, not Reach-v0" in refused(cli, "--env-id", "Reach-v0", "--data", "reach/other-v0")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actions": None}, "no array actions"),
        ({"actions": np.zeros((99, 2))}, "100 observations, but 99 actions"),
        ({"actions": np.zeros((100, 2))}, "is not in the action space"),
        ({"observations": np.zeros((100, 3))}, "has the shape (3,), and the env's have (1,)"),
        ({"observations": np.full((100, 1), np.nan)}, "NaN"),
        ({"observations": np.zeros((0, 1)), "actions": np.zeros((0, 2))}, "no steps"),
    ],
)
def test_bad_data_is_refused(cli, change, cause):
    np.savez("steps.npz", **{name: rows for name, rows in (recording() | change).items() if rows is not None})
    assert cause in refused(cli, "--env-id", DIAL, "--data", "steps.npz")


@pytest.mark.parametrize(
    ("actions", "action"),
    [("box", [31, 0]), ("box", [20, np.nan]), ("box", 20), ("box", None), ("discrete", 2), ("discrete", 0.5)],
)
def test_an_illegal_action_is_refused(cli, monkeypatch, actions, action):
    monkeypatch.setattr(example_envs, "teacher", lambda *_: action, raising=False)
    env = "--env-id", DIAL, "--env-kwargs", f'{{"actions": "{actions}"}}'
    assert f"action {action} is not in" in refused(cli, *env, "--teacher", "example_envs:teacher")


def test_an_illegal_action_in_a_later_round_leaves_nothing_either(cli, monkeypatch):
    actions = iter([0.0] * 15 + [7.0])
    monkeypatch.setattr(example_envs, "teacher", lambda *_: next(actions), raising=False)
    assert "action 7.0" in refused(cli, "--env-id", WALK, "--teacher", "example_envs:teacher")


def test_bad_usage_is_refused(cli):
    teacher = "--env-id", DIAL, "--teacher", "example_envs:knows_the_secret"
    assert "either" in refused(cli, "--env-id", DIAL)
    assert "either" in refused(cli, *teacher, "--data", "steps.npz")
    assert "No such file" in refused(cli, "--env-id", DIAL, "--data", "steps.npz")
    assert "cannot load" in refused(cli, "--env-id", DIAL, "--teacher", "example_envs:absent")
    assert "at least 1" in refused(cli, *teacher, "--rounds", 0)
    teach(teacher=teacher[-1], updates=1)
    before = contents()
    assert "already holds a run" in refused(cli, *teacher)
    assert contents() == before


@pytest.mark.slow
def test_ppo_ends_above_a_mediocre_teacher():
    env, arrivals = gym.make("Reach-v0"), 0
    for seed in range(100):
        observation, ended = env.reset(seed=seed)[0], [False]
        while not any(ended):
            observation, reward, *ended, _ = env.step(example_tasks.sluggish(observation, env))
        arrivals += reward
    settings = {"env_id": "example_tasks:Reach-v0", "teacher": "example_tasks:sluggish", "eval_episodes": 100}
    student = teach(**settings, num_steps=2000, updates=300, critic_steps=imitate.Args.critic_steps)
    assert student["eval_return_mean"] == pytest.approx(arrivals / 100, abs=0.2)
    tuned = ppo.train(ppo.Args(init_from="run", total_timesteps=40_000, eval_episodes=100))
    assert tuned["eval_return_mean"] > arrivals / 100 + 0.2
