"""The power by which an error falls, with its confidence interval."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.runtime.arguments import check_between
from fem_inverse.runtime.records import stored


@stored("Rate")
class Rate(NamedTuple):
    """The power p in `error ≈ C valueᵖ`, and its confidence interval."""

    rate: float
    low: float
    high: float


def fit_rate(values: ArrayLike, errors: ArrayLike, level: float = 0.95) -> Rate:
    """Fit a power law to errors, by least squares in logarithms.

    The interval covers the scatter about the line and the sampling error. It needs three values.

    Args:
        errors: One for each value, or a row of samples for each, whose root mean square is fitted.
            Samples in one column may be correlated. NaN marks a missing one.
    """
    from scipy.stats import t

    x = np.array(values, dtype=float).ravel()
    squares = np.square(np.array(errors, dtype=float))
    if len(np.unique(x)) < 2 or not (x > 0).all() or squares.shape[:1] != x.shape:
        raise ValueError("A rate needs two or more positive values that differ, each with errors.")
    check_between("level", level, 0, 1)
    squares = squares.reshape(len(x), -1)
    if not (np.nansum(squares, axis=1) > 0).all():
        return Rate(np.nan, np.nan, np.nan)
    means = np.nanmean(squares, axis=1)
    x, y = np.log(x) - np.log(x).mean(), np.log(means) / 2
    slope, quantile, samples = x @ y / (x @ x), (1 + level) / 2, squares.shape[1]
    scatter = np.sum((y - y.mean() - slope * x) ** 2) / max(len(x) - 2, 1) / (x @ x)
    variance = t.ppf(quantile, len(x) - 2) ** 2 * scatter
    if samples > 1:  # by the delta method, from what each column adds to the slope
        shares = x / (x @ x) @ np.nan_to_num(squares / means[:, None] - 1) / 2
        variance += t.ppf(quantile, samples - 1) ** 2 * shares.var(ddof=1) / samples
    width = np.sqrt(variance)
    return Rate(float(slope), float(slope - width), float(slope + width))
