"""95% intervals."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

Z = 1.96


def share_interval(found: ArrayLike) -> tuple[float, float]:
    """Wilson's interval for the share of successes in found [depths, haystacks].

    Trials in one haystack may succeed or fail together. They then count as fewer, by the design effect: how much more
    the haystacks vary than independent trials would make them.
    """
    found = np.asarray(found, float)
    share, count = float(found.mean()), float(found.size)
    if between := float(found.mean(0).var(ddof=1)) / found.shape[1]:
        count = min(count, share * (1 - share) / between)
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    half = Z * (share * (1 - share) / count + Z**2 / (4 * count**2)) ** 0.5
    return min(share, max(0, (centre - half) / scale)), max(share, min(1, (centre + half) / scale))


def mean_margin(values: ArrayLike, weights: ArrayLike) -> float | None:
    """Half the width of Student's interval for a weighted mean. None for a single value."""
    values, shares = np.asarray(values), np.asarray(weights) / np.sum(weights)
    if (count := len(values)) < 2:
        return None
    variance = ((shares * (values - shares @ values)) ** 2).sum() * count / (count - 1)
    return float(stdtrit(count - 1, 0.975) * variance**0.5)
