"""Noise for counts, whose mean is the prediction."""

# Each noise names the arguments that its base takes as keywords.
# mypy: disable-error-code="override"

from abc import abstractmethod
from typing import Any

import numpy as np
import scipy
from scipy import special

from fem_inverse.spaces import Array

from .independent import IndependentNoise
from .jets import Table
from .noise import Argument

LEAST_MEAN = 1e-9
"""A count is expected at least this often. Finite elements undershoot where the solution is zero,
and a count of zero must remain possible there."""

LEAST_EXCESS = 1e-8
"""SciPy's negative binomial has at least this share more variance than Poisson's. It is given by a
probability that is so far below 1, and that would lose the mean to rounding if it were nearer."""

NODES = 40
"""So many nodes of the trapezoidal rule give the information on `size` to about four digits."""


class CountNoise(IndependentNoise):
    """A base for noise whose readings are whole numbers."""

    normalized = unitless = True

    @abstractmethod
    def variance(self, mu: Array, **arguments: Array) -> Array:
        """The variance of a count with this mean."""

    def impossible(self, y: Array) -> tuple[Any, str]:
        # Counts that were computed back from densities may be off in their last digits.
        fractional = ~np.isclose(y, np.round(y), rtol=1e-12, atol=0)
        return (y < 0) | fractional, "counts. Give the sum of replicates, not a mean or a density"

    def log_cdf(self, y: Array, mu: Array, **arguments: Array) -> Array:
        total = -self.cost(np.zeros(1), mu, **arguments)
        for count in np.arange(1.0, np.floor(np.max(y, initial=0)) + 1):
            more = np.logaddexp(total, -self.cost(count, mu, **arguments))
            total = np.where((count <= y) & (mu > 0), more, total)
        return total

    def tails(self, y: Array, mu: Array, **arguments: Array) -> Any:
        distribution, y = self.distribution(mu, **arguments), np.round(y)
        return distribution.cdf(y - 1), distribution.pmf(y), distribution.sf(y)

    def residuals(self, predicted: Array) -> Array:
        """Pearson's residuals."""
        variance = self.variance(_floored(predicted), **self.known)
        return np.where(self.present, (predicted - self.values) / np.sqrt(variance), 0.0)


def _floored(mu: Array) -> Array:
    return np.where(mu < LEAST_MEAN, LEAST_MEAN, mu)


def _mean(y: Array, mu: Array) -> Array:
    """The mean for the cost. A count above zero needs a positive prediction to be fitted from."""
    return np.where(y > 0, mu, _floored(mu))


class Poisson(CountNoise):
    """Counts whose variance is their mean."""

    def __init__(self) -> None:
        super().__init__()

    def cost(self, y: Array, mu: Array) -> Array:
        """Half the deviance, in which no large terms cancel, plus what depends on `y` alone."""
        mu, constant = _mean(y, mu), special.gammaln(y + 1) - special.xlogy(y, y) + y
        return mu - y - y * np.log(mu / np.maximum(y, 1)) + constant

    def variance(self, mu: Array) -> Array:
        return mu

    def information(self, mu: Array) -> Table:
        return [[(mu >= LEAST_MEAN) / _floored(mu)]]

    def distribution(self, mu: Array) -> Any:
        return scipy.stats.poisson(_floored(mu))


class NegativeBinomial(CountNoise):
    """Overdispersed counts, with the variance `mean + mean² / size`.

    Args:
        size: The mean of each count varies by the share `1 / √size`. As `size` grows, this becomes
            Poisson noise.
    """

    def __init__(self, size: Argument) -> None:
        super().__init__(size=size)
        self.require_positive("size")

    def cost(self, y: Array, mu: Array, size: Array) -> Array:
        mu = np.where((mu > 0) | (y == 0), _mean(y, mu), np.nan)
        ways = special.betaln(size, y + 1) + np.log(size + y) + 0 * np.log(size)
        return ways + size * np.log1p(mu / size) + y * np.log1p(size / mu)

    def variance(self, mu: Array, size: Array) -> Array:
        return mu + mu**2 / size

    def information(self, mu: Array, size: Array) -> Table:
        own = _size_information(_floored(mu), size) if self.unknown_names else 0.0
        return [[(mu >= LEAST_MEAN) / self.variance(_floored(mu), size), 0.0], [0.0, own]]

    def distribution(self, mu: Array, size: Array) -> Any:
        size = np.minimum(size, _floored(mu) / LEAST_EXCESS)
        return scipy.stats.nbinom(size, size / (size + _floored(mu)))


def _size_information(mu: Array, size: Array) -> Array:
    """The mean of `ψ′(size) - ψ′(size + count) - mu / (size (size + mu))`.

    With the integral that defines ψ′, the mean over the counts becomes their generating function.
    The integral is taken in log t, between ends at which the integrand is negligible.
    """
    start, total = np.log(0.003 / (size + mu + 1)), np.zeros_like(mu)
    step = (np.log(25 / size) - start) / NODES
    for node in range(NODES):
        t = np.exp(start + node * step)
        w = -np.expm1(-t)
        generating = -np.expm1(-size * np.log1p(mu * w / size))
        total += t * np.exp(-size * t) * (t * generating / w + np.expm1(-mu * t))
    return np.maximum(step * total, 0.0)
