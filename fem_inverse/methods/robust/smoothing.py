"""Statistics of the scenarios' costs with two derivatives; kinks and steps are rounded off."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp, softmax

from fem_inverse.maps import Linearization, Map, loss_at, real_line
from fem_inverse.spaces import Array, Space

STAGES = 3
"""Rounded statistics are minimised so many times, each time sharper."""
TINY = 1e-100
"""Stands in for a width or a standard deviation of zero. Even its cube does not underflow."""


class Smooth(NamedTuple):
    """A value, its gradient, and its Hessian `Pᵀ diag(bends) P` with `P = I - 1 centreᵀ`."""

    value: float
    gradient: Array
    bends: Array
    centre: Array


class Statistic(Map):
    """A statistic of the costs divided by `units`, as a loss."""

    def __init__(self, space: Space, smooth: Callable[[Array], Smooth], units: Array) -> None:
        self.domain, self.codomain, self.smooth, self.units = space, real_line(space), smooth, units

    def at(self, x: Array) -> Linearization:
        value, gradient, bends, centre = self.smooth(x / self.units)

        def hessian(dx: Array, exact: bool) -> Array:
            dx = dx / self.units
            y = (bends if exact else np.maximum(bends, 0)) * (dx - (dx @ centre)[:, None])
            return (y - y.sum(axis=1, keepdims=True) * centre) / self.units

        return loss_at(value, gradient / self.units, self.domain, hessian)


def kink_width(costs: Array, stage: int) -> float:
    """The width over which a maximum is rounded off: a tenth of the costs' spread at first, and a
    thousandth at last. Costs that agree to four digits count as spread that far, so that the
    width stays above the error of the solves.
    """
    return max(costs.std(), 1e-4 * abs(costs.mean()), TINY) * 0.1 ** (stage + 1)


def step_width(costs: Array, step: float, stage: int) -> float:
    """The width over which a step is rounded off. It spans all N costs at first, and √N at last.

    Any narrower, and the minimiser would follow single scenarios rather than their distribution.
    The logistic function rises from 5% to 95% within three widths to either side. The width stays
    above 1e-8 of the threshold, which is about the error of the solves.
    """
    spanned = round(len(costs) ** (1 - stage / (2 * STAGES - 2)))
    distance = np.sort(np.abs(costs - step))[max(spanned, 2) - 1]
    return max(distance / 3, 1e-8 * abs(step), TINY)


def moments(costs: Array, of_mean: float, of_variance: float) -> Smooth:
    """A weighted sum of mean and variance."""
    even = np.full(len(costs), 1 / len(costs))
    gradient = even * (of_mean + 2 * of_variance * (costs - costs.mean()))
    value = of_mean * costs.mean() + of_variance * costs.var()
    return Smooth(value, gradient, 2 * of_variance * even, even)


def maximum(costs: Array, width: float) -> Smooth:
    """The greatest cost, rounded off by the log-sum-exp function."""
    weights = softmax(costs / width)
    return Smooth(width * logsumexp(costs / width), weights, weights / width, weights)


def exceedance(costs: Array, threshold: float, width: float) -> Smooth:
    """The share of the costs above a threshold."""
    above, slopes, bends = _steps(costs, threshold, width)
    return Smooth(above.mean(), slopes / len(costs), bends / len(costs), 0 * costs)


def quantile(costs: Array, level: float, width: float) -> Smooth:
    """The threshold whose exceedance is `1 - level`."""
    from scipy.optimize import brentq

    ends = costs.min() - 40 * width, costs.max() + 40 * width  # where the steps round to 0 and 1
    excess = lambda t: expit((t - costs) / width).mean() - level
    value = brentq(excess, *ends, xtol=1e-14 * width, maxiter=500)
    _, slopes, bends = _steps(costs, value, width)
    total = max(slopes.sum(), 1e-300)
    return Smooth(value, slopes / total, bends / total, slopes / total)


def tail_mean(costs: Array, level: float, width: float) -> Smooth:
    """The mean above a quantile, as `min over t of t + E (J - t)⁺/(1 - level)` with a softplus.

    R. T. Rockafellar and S. Uryasev, "Optimization of conditional value-at-risk", Journal of Risk 2
    (2000), 21-41.
    """
    t, _, _, centre = quantile(costs, level, width)
    above, slopes, _ = _steps(costs, t, width)
    tail = len(costs) * (1 - level)
    value = t + width * np.logaddexp(0, (costs - t) / width).sum() / tail
    return Smooth(value, above / tail, slopes / tail, centre)


def _steps(costs: Array, threshold: float, width: float) -> tuple[Array, Array, Array]:
    """Logistic steps, with their first and second derivatives."""
    above, below = expit((costs - threshold) / width), expit((threshold - costs) / width)
    return above, above * below / width, above * below * (below - above) / width**2
