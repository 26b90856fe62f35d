"""What an env draws as it is built follows the run's seed, and a resumed GRPO run is the unbroken one."""

import pytest
from helpers import grpo, same_agent, tiny, train, trap, untimed_rows


def layouts(script, **settings):
    args = script.Args(**tiny(script, **trap("Terrain"), **settings))
    with script.seeded(args.seed):
        script.make_agent(args)
        envs = script.make_envs(args)
    found = envs.get_attr("height")
    envs.close()
    return found


def test_each_seed_and_each_copy_has_a_layout_of_its_own_in_either_mode(script):
    alone = {"group_size": 1} if script is grpo else {}
    first, second = layouts(script, seed=1, **alone), layouts(script, seed=2, **alone)
    assert len({*first, *second}) == 2 * len(first)
    assert layouts(script, seed=1, **alone, vectorization="async") == first


def test_the_episodes_of_a_grpo_group_share_their_layout():
    found = layouts(grpo, advantage="zscore")
    assert [found.index(height) for height in found] == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize("eval_every", [0, 100])
def test_a_resumed_grpo_run_is_the_unbroken_one(eval_every):
    settings = tiny(grpo, env_id="CartPole-v1", env_kwargs="{}", total_timesteps=900, eval_every=eval_every)
    grpo.train(grpo.Args(**settings), callback=lambda row: row["global_step"] < 300)
    grpo.train(grpo.Args(resume="run"))
    train(grpo, **settings | {"run_dir": "unbroken"})
    assert same_agent("run", "unbroken")
    assert untimed_rows() == untimed_rows("unbroken")
