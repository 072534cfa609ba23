"""95% confidence intervals, from a bootstrap over clips."""

import math

import numpy as np
from scipy import special

LEVEL, RESAMPLES, SEED = 0.95, 5000, 0
FEWEST_CLIPS = 5
"""With fewer, even the whole range of the clips' values misses the true mean too often."""
_AT_ONCE = 250

Interval = tuple[float, float]


def bootstrap(values: np.ndarray, weights: np.ndarray) -> Interval | None:
    """The interval of the weighted mean of one value a clip. A single clip has none.

    For a paired difference, give the clips' differences.
    """
    count = len(values)
    if count < 2:
        return None
    random, weighted, means = np.random.default_rng(SEED), values * weights, []
    for _ in range(RESAMPLES // _AT_ONCE):
        drawn = random.integers(count, size=(_AT_ONCE, count))
        means.append(weighted[drawn].sum(1) / weights[drawn].sum(1))
    # The plain 2.5% tails are too narrow for few clips. These are the tails at which a normal distribution of means
    # would give Student's interval, which is known as the expanded percentile interval.
    tail = special.ndtr(math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, (1 - LEVEL) / 2))
    low, high = np.quantile(np.concatenate(means), [tail, 1 - tail])
    return float(low), float(high)
