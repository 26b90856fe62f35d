"""--vectorization envpool, with the real package."""

from pathlib import Path

import numpy as np
import pytest
from helpers import flags, grpo, name_of, needs_box2d, ppo, refused, rows, tiny, train, trpo, untimed_rows

import vector_envs

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
supported = pytest.mark.parametrize("script", [grpo, ppo, trpo], ids=name_of)


def pooled(script, **settings):
    env = {"env_id": "Acrobot-v1" if script is grpo else "HalfCheetah-v5", "env_kwargs": '{"max_episode_steps": 7}'}
    return env | {"vectorization": "envpool"} | settings


@supported
def test_seeds_time_limits_and_resume(script, cli):
    for folder, seed in ("run", 1), ("again", 1), ("other", 2):
        train(script, **pooled(script), seed=seed, run_dir=folder)
    assert untimed_rows() == untimed_rows("again") != untimed_rows("other")
    assert cli(script, "--resume", "run", "--total-timesteps", 200)[0] == 0
    assert {row["charts/episodic_length"] for row in rows()} == {7}
    assert rows()[-1]["global_step"] >= 200


def test_rollouts_mean_what_gymnasiums_do():
    args = ppo.Args(env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 3}', vectorization="envpool", num_steps=8)
    rollout = next(ppo.collect_rollouts(ppo.make_envs(args), ppo.make_agent(args), args, 0))
    assert rollout.real[:, 0].tolist() == [1, 1, 1, 0] * 2
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0] * 2
    assert not rollout.terminated.any()
    assert not rollout.rewards[~rollout.real].any()
    assert len(np.unique(rollout.observations[0, :, 2])) == args.num_envs

    env = ppo.make_env(args).unwrapped  # the last step before the limit must show the true final observation
    cos, sin, speed = rollout.observations[2, 0]
    env.state = np.array([np.arctan2(sin, cos), speed])
    observation, reward, *_ = env.step((2 * rollout.actions[2, 0]).numpy())
    np.testing.assert_allclose([*rollout.observations[3, 0], rollout.rewards[2, 0]], [*observation, reward], atol=1e-4)


@supported
def test_refusals(script, cli):
    def refusal(**settings):
        status, _, error = cli(script, *flags(tiny(script, **settings)))
        assert status == 2
        assert not Path("run").exists()
        return error

    assert "EnvPool has no toy_envs" in refusal(vectorization="envpool")
    assert "needs a time limit" in refusal(**pooled(script, env_kwargs='{"max_episode_steps": -1}'))
    assert "more than max_episode_steps" in refusal(**pooled(script, env_kwargs='{"render_mode": null}'))


def test_a_task_whose_observations_differ_from_gymnasiums_is_refused(cli):
    """EnvPool's Humanoid-v4 reports every contact force as 0."""
    refused(cli, ppo, pooled(ppo, env_id="Humanoid-v4", env_kwargs="{}"), "does not observe what Gymnasium's does")


@pytest.mark.parametrize(
    "env_id", ["Humanoid-v5", "Ant-v5", "Hopper-v5", "Reacher-v5", pytest.param("LunarLander-v3", marks=needs_box2d)]
)
def test_tasks_that_match_are_accepted(env_id):
    assert isinstance(ppo.make_envs(ppo.Args(env_id=env_id, vectorization="envpool", num_envs=2)), vector_envs.EnvPool)
