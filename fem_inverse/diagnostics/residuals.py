"""Statistical tests on the residuals of one set of measurements.

They take quantile residuals, which are independent and standard normal if the model and the noise
are right. A fit shrinks the residuals by their leverages. Those would cost solves, so each test
allows for the fit in the direction that makes a false alarm rarer.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fem_inverse.spaces import Array, Indices, Mask

MOST_OUTLIERS = 0.1
"""The largest share of readings that can be outliers. More than that are the noise itself."""
LEAST_FOR_SPREAD = 20
"""The fewest readings from which a standard deviation is taken, which is then right to 16%."""
UNEVEN = 1.5
"""The spread is said to grow with the prediction only if it grows by at least this factor."""
SPREAD_BINS = 10
"""The most groups into which the readings are split by the size of their predictions."""


class Means(NamedTuple):
    """The mean residual of each group of readings.

    Attributes:
        first: The row of one reading in each group.
        scores: Each mean over its standard error.
        biased: Which of them chance does not explain.
    """

    first: Indices
    counts: Indices
    means: Array
    scores: Array
    biased: Mask


def spread_by_size(
    z: Array, predicted: Array, least: float, drag: float, chance: float
) -> Array | None:
    """The standard deviation of each residual if that grows with the prediction, and else None.

    The test is Spearman's rank correlation of their magnitudes, which outliers hardly move.

    Args:
        least: A spread that stays below this everywhere does no harm.
        drag: What `drag_of` gives for the outliers that were taken out.
    """
    count = len(z)
    if count < 2 * LEAST_FOR_SPREAD:
        return None
    by_prediction, by_residual = _ranks(np.abs(predicted)), _ranks(np.abs(z))
    score = by_prediction @ by_residual * 12 / count**2.5
    if special.ndtr(-score) > chance:
        return None
    number = min(count // LEAST_FOR_SPREAD, SPREAD_BINS)
    bins = np.unique((number * (by_prediction / count + 0.5)).astype(int), return_inverse=True)[1]
    spreads = np.sqrt(np.pi / 2) * np.bincount(bins, np.abs(z)) / np.bincount(bins)
    if spreads.max() ** 2 - drag**2 * number / count <= max(UNEVEN * spreads.min(), least) ** 2:
        return None
    return np.maximum(spreads, np.finfo(float).eps * spreads.max())[bins]


def _ranks(values: Array) -> Array:
    """Ranks less their mean. Equal values share one, so the order of the rows does not matter."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2 - len(values) / 2)[inverse]


def outliers(z: Array, spent: float, is_known: bool, chance: float) -> Indices:
    """The rows of the outliers, the worst first.

    Each residual is judged by the scatter of the smaller ones, so that outliers cannot hide each
    other. See Rosner, Percentage points for a generalized ESD many-outlier procedure,
    Technometrics 25, 1983.

    Args:
        spent: The degrees of freedom that the fit has taken from these readings.
        is_known: Whether the noise level was given. It then counts, unless the scatter belies it.
    """
    count, squares = len(z), z**2
    most = min(int(np.ceil(MOST_OUTLIERS * count)), int(count - spent - 1))
    if most < 1:
        return np.zeros(0, int)
    order = np.argpartition(-squares, most - 1)
    worst, others = order[:most][np.argsort(-squares[order[:most]], kind="stable")], order[most:]
    smaller = squares[others].sum() + np.append(np.cumsum(squares[worst][:0:-1])[::-1], 0.0)
    freedom, tail = count - spent - 1 - np.arange(most), chance / (2 * count)
    normal = special.ndtri(tail) ** 2
    # Student's quantile is dear, and is above the normal one, so most readings do without it.
    limits = normal * np.maximum(smaller / freedom, 1.0 * is_known)
    rows = np.flatnonzero(squares[worst] > limits)
    student = special.stdtrit(freedom[rows], tail) ** 2 * smaller[rows] / freedom[rows]
    is_as_given = is_known & (special.chdtrc(freedom[rows], smaller[rows]) > 0.05)
    found = rows[is_as_given | (squares[worst[rows]] > student)]
    return worst[: found.max(initial=-1) + 1]


def drag_of(outlying: Array, share: float) -> float:
    """The norm of what outliers may have added to the other residuals, by moving the fit.

    Args:
        share: The mean leverage. Twice that is the usual limit for an ordinary reading's.
    """
    return float(np.sqrt(2 * share) * np.abs(outlying).sum())


def group_means(
    z: Array, groups: Indices, spent: float, least: float, drag: float, chance: float
) -> Means:
    """Student's test of each group's mean against the scatter within the groups.

    Args:
        least: The least that this scatter counts as.
        drag: What `drag_of` gives for the outliers that were taken out.
    """
    _, first, groups, counts = np.unique(groups, True, True, True)
    means, freedom = np.bincount(groups, z) / counts, len(z) - len(counts) - spent
    if freedom < 1:
        return Means(first, counts, means, 0 * means, counts < 0)
    scatter = max(np.sqrt(np.square(z - means[groups]).sum() / freedom), least, 1e-300)
    scores = np.maximum(np.abs(means) * np.sqrt(counts) - drag, 0) / scatter
    limit = -special.stdtrit(freedom, chance / (2 * np.sum(counts > 1)))
    return Means(first, counts, means, scores, (scores > limit) & (counts > 1))


def successive(series: Indices, times: Array) -> tuple[Indices, Indices]:
    """The rows of each reading that has a next one in its series, and the rows of those."""
    order = np.lexsort((times, series))
    follows = (np.diff(series[order]) == 0) & (np.diff(times[order]) > 0)
    return order[:-1][follows], order[1:][follows]


def mean_inflation(correlation: float, length: float) -> float:
    """How many times AR(1) correlation raises the standard error of the mean of a series."""
    lags = np.arange(1, int(length))
    return float(np.sqrt(1 + 2 * np.sum((1 - lags / length) * correlation**lags)))
