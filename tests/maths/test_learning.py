"""With default settings, each script learns a real task. docs/results.md has the same over many seeds."""

import pytest
from helpers import grpo, hybrid, name_of, ppo, trpo


@pytest.mark.every_script
@pytest.mark.parametrize(
    ("script", "command", "goal"),
    [
        (grpo, "--n-groups 3", 475),
        pytest.param(grpo, "--paper", 475, marks=pytest.mark.slow),
        pytest.param(grpo, "--advantage zscore", 475, marks=pytest.mark.slow),
        pytest.param(grpo, "--env-id Acrobot-v1 --n-groups 4 --total-timesteps 400000", -100, marks=pytest.mark.slow),
        pytest.param(grpo, "--env-id Pendulum-v1", -350, marks=pytest.mark.slow),
        pytest.param(grpo, "--wrappers trap_envs:with_noise --total-timesteps 30000", 200, marks=pytest.mark.slow),
        pytest.param(ppo, "--env-id InvertedPendulum-v5 --total-timesteps 100000", 950, marks=pytest.mark.slow),
        pytest.param(ppo, "--env-id CartPole-v1 --total-timesteps 50000", 475, marks=pytest.mark.slow),
        pytest.param(trpo, "--env-id CartPole-v1 --total-timesteps 50000", 475, marks=pytest.mark.slow),
        pytest.param(trpo, "--env-id InvertedPendulum-v5 --total-timesteps 100000", 950, marks=pytest.mark.slow),
        pytest.param(hybrid, "--env-id CartPole-v1 --total-timesteps 50000", 475, marks=pytest.mark.slow),
    ],
    ids=name_of,
)
def test_learns(script, command, goal):
    assert script.train(script.parse_args(command.split()))["eval_return_mean"] >= goal
