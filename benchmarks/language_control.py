"""grpo_language.py with no reward-driven update: each problem's demonstration is made likelier, and nothing is sampled.

    python benchmarks/language_control.py --env-id calculator

It takes the script's flags. The problems, the optimiser, its schedule and the evaluation are the script's own.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import grpo_language as language


def demonstrations(policy: Any, task: Any, iteration: int, args: Any) -> list[language.Episode]:
    episodes = task.start(task.training_seeds[iteration * args.n_groups : (iteration + 1) * args.n_groups])
    language.play(episodes, policy, args, demonstrate=True)
    language.add_rewards(episodes, task, iteration, args)  # only for the log
    return episodes


if __name__ == "__main__":
    vars(language).update(
        sample_episodes=demonstrations,
        in_groups=lambda episodes, size: [[episode] for episode in episodes],
        add_demonstrations=lambda *_: None,
        zscore_advantages=lambda returns, divide: np.ones_like(returns),
    )
    language.main()
