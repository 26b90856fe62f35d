"""The normalisers keep what matters, and magnify nothing that does not."""

import copy

import numpy as np
import pytest
import torch
from helpers import WITH_CRITIC, batch_of, brief, first_rollout, grpo, misleading, name_of, ppo, rows, tiny, train, trpo


def test_a_constant_that_is_rounded_or_drifts_changes_nothing(script):
    assert train(script, **misleading("Gauges"), **brief(script))["eval_return_mean"] == 5
    agent, exact = script.load_agent("run"), np.array([[0, 0, 9.81, 0.3], [1, 0, 9.81, 0.3]])
    for observations in exact.astype(np.float32), exact + np.array([0, 1e-6, 1e-6, 1e-6]):
        assert torch.equal(agent.normalize(observations), agent.normalize(exact))
    assert script.train(script.Args(evaluate="run", env_kwargs={"drift": 1e-6}))["eval_return_mean"] == 5

    tuned = brief(grpo, **misleading("Gauges", drift=1e-7), init_from="run", total_timesteps=300, kl_coef=1)
    assert train(grpo, **tuned, run_dir="tuned")["eval_return_mean"] == 5
    assert grpo.load_agent("tuned").observation_moments.varies().tolist() == [True, False, False, False]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_export_fed_float32_acts_as_the_agent_fed_float64():
    import onnxruntime

    train(ppo, env_id="Pusher-v5", env_kwargs="{}", total_timesteps=400, num_steps=100, learning_rate=0.01)
    agent, env = ppo.load_agent("run"), ppo.make_env(ppo.load_args("run"))
    observations = np.array([env.reset(seed=5)[0], *(env.step(np.ones(7))[0] for _ in range(30))])
    torch.onnx.export(agent, (torch.zeros(2, 23),), "agent.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
    (found,) = onnxruntime.InferenceSession("agent.onnx").run(None, {"observations": observations.astype(np.float32)})
    np.testing.assert_allclose(found, [agent.act(observation) for observation in observations], atol=1e-3)


@pytest.mark.parametrize("script", WITH_CRITIC, ids=name_of)
def test_an_input_that_first_varies_late_is_still_seen(script):
    train(script, **misleading("Awakes"), **brief(script, total_timesteps=1600))
    assert script.train(script.Args(evaluate="run", env_kwargs={"shown": 150}))["eval_return_mean"] == 5


@pytest.mark.parametrize("script", WITH_CRITIC, ids=name_of)
def test_a_late_rare_reward_keeps_its_order_and_make_batch_leaves_the_rollout_alone(script):
    args = script.Args(**tiny(script, **misleading("Payday"), num_envs=8, num_steps=200, gamma=0, norm_adv=False))
    agent = script.make_agent(args)
    rollout = next(script.collect_rollouts(script.make_envs(args), agent, args, 0))
    before = copy.deepcopy(rollout)
    batch = batch_of(script, agent, rollout, args)
    targets, paid = batch.returns.flatten()[-8:], rollout.rewards[-1]
    assert targets[paid == 1].min() > 1.1 * targets[paid < 1].max() > 0
    np.testing.assert_equal(vars(rollout) | {"actions": None}, vars(before) | {"actions": None})


@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
def test_one_huge_reward_among_many_small_ones_is_not_clipped(script):
    args = script.Args(**tiny(script, num_steps=1000, gamma=0))
    agent = script.make_agent(args)
    rollout = first_rollout(script, agent, args)
    rollout.rewards[:] = 1e-3
    rollout.rewards[0] = 80, 100
    first, second, small = batch_of(script, agent, rollout, args).advantages[:3]
    assert (first - small) / (second - small) == pytest.approx(0.8, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
def test_a_late_rare_reward_is_learned(script):
    summary = script.train(script.Args(**misleading("Payday"), total_timesteps=80_000))
    assert summary["eval_return_mean"] == pytest.approx(1)


@pytest.mark.parametrize("advantage", ["rank", "zscore"])
def test_returns_that_differ_only_by_rounding_tie(advantage):
    settings = {"action_mask": True, "advantage": advantage, "baseline": advantage != "rank"}
    train(grpo, **misleading("Errands"), **settings, num_envs=24, total_timesteps=400)
    assert {(row["charts/tied_groups"], row["losses/policy_loss"]) for row in rows()} == {(1, 0)}


def test_stepwise_returns_tie_despite_rounding_and_small_real_differences_do_not():
    rewards, real = np.array([[0.1, 0.3], [0.2, 0.2], [0.3, 0.1]]), np.ones((3, 2), bool)
    assert rewards[:, 0].sum() != rewards[:, 1].sum()
    assert not grpo.stepwise_advantages(rewards, real, np.zeros(2), 1, 2)[0].any()
    rewards[0, 1] += 1e-8
    assert grpo.zscore_advantages(rewards, real, np.zeros(2))[0] == pytest.approx([-1, 1])
