"""Figures over several tasks, with 95% intervals that keep their level on two or three seeds.

`samples` holds an array for each task, with a score for each seed. The figures follow Agarwal et al. 2021, arXiv
2108.13264, but not their percentile bootstrap, which is too narrow on so few seeds.
"""

import numpy as np
from scipy import stats


def half_width(samples: list[np.ndarray], least_error: float = 0) -> float:
    """For the mean of the tasks' means: Student's interval, with Welch's degrees of freedom."""
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes / len(samples) ** 2
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    freedom = 1 / (shares**2 / (sizes - 1)).sum()
    return float(stats.t.ppf(0.975, freedom) * max(least_error, variances.sum() ** 0.5))


def interquartile_mean(samples: list[np.ndarray]) -> tuple[float, float]:
    """The mean of the middle half of all runs, and half its interval's width.

    Its error is from a bootstrap within each task, which on n seeds finds only (n - 1) / n of the variance.
    """
    rng, fewest = np.random.default_rng(0), min(map(len, samples))
    redrawn = np.hstack([rng.choice(sample, (1000, len(sample))) for sample in samples])
    error = stats.trim_mean(redrawn, 0.25, axis=1).std() * (fewest / (fewest - 1)) ** 0.5
    return float(stats.trim_mean(np.concatenate(samples), 0.25)), half_width(samples, error)


def chance_to_beat(ours: list[float], theirs: list[float]) -> float:
    """That a random run of ours scores above a random one of theirs. A tie counts half."""
    return float((np.sign(np.subtract.outer(ours, theirs)).mean() + 1) / 2)
