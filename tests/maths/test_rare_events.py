"""With the defaults, an action is preferred for its mean reward, and not for its usual one."""

import pytest
from helpers import name_of, ppo, trap, trpo


@pytest.mark.slow
@pytest.mark.parametrize("script", [ppo, trpo], ids=name_of)
@pytest.mark.parametrize(("usual", "rare", "better"), [(1, -3000, 0), (-1, 3000, 1)])
def test_the_action_with_the_better_mean_is_preferred_on_most_seeds(script, usual, rare, better):
    """In 150,000 steps the rare reward comes about 75 times, which leaves the advantages two standard errors apart."""
    wins = 0
    for seed in 1, 2, 3:
        args = script.Args(**trap("Gamble", usual=usual, rare=rare), total_timesteps=150_000, seed=seed)
        wins += script.load_agent(script.train(args).run_dir).act([0.0]) == better
        if wins == 2:
            break
    assert wins == 2
