"""Independent Gaussian noise, whose standard deviation is known or estimated."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import exprel

from fem_inverse.errors import SolveError
from fem_inverse.problem.identity import digest
from fem_inverse.spaces import Array

from .noise import LOG_ROOT_TWO_PI, Argument, LocalCost, Noise
from .normal import Heteroscedastic

LEAST_CHI2 = 1e-12
"""χ² for each reading counts as at least this in the curvature, which an exact fit would zero."""


class GaussianNoise(Heteroscedastic):
    """The noise of `Measurements(..., sigma=)`.

    Its cost is `χ²/2`. If σ is declared as unknown it has the term `n log σ` too, and keeps that
    when σ is fixed, so that the costs of the two problems can be compared.

    Attributes:
        weights: `1/σ`, or 1 if σ was declared as unknown; zero where a reading is missing.
    """

    gaussian = True
    scale_argument = "sigma"

    def __init__(self, sigma: Argument) -> None:
        super().__init__(sigma=sigma)
        self._declared_as = self.level  # it stays when σ is fixed
        self.unitless = self.level is None

    def std(self, mu: Array, **arguments: Array) -> Array:
        return arguments["sigma"]

    def check(self, name: str) -> None:
        super().check(name)
        sigmas = np.where(self.present, self.known.get("sigma", 1.0), 1.0)
        for row in np.flatnonzero(~(sigmas > 0) | np.isinf(sigmas))[:1]:
            raise ValueError(
                f"sigma is {sigmas[row]:g} in row {row} of {name!r}. It must be positive."
            )

    def on(self, *readings: Any, **options: Any) -> Self:
        noise = super().on(*readings, **options)
        sigmas = self.known["sigma"] if self._declared_as is None else 1.0
        noise.weights = noise.present / np.where(noise.present, sigmas, 1.0)
        noise._squared_weights = noise.weights**2
        return noise

    weights: Array
    _squared_weights: Array

    def _level(self, sigma: Array) -> Any:
        """The part of σ that is not in the weights."""
        return 1.0 if self._declared_as is None else sigma[..., 0]

    def _sum_of_squares(self, predicted: Array) -> Any:
        """The sum of the squared, weighted residuals; for a block, that of each row."""
        return self.space.pair(np.square(predicted - self.values), self._squared_weights)

    def costs(self, predicted: Array, **arguments: Array) -> Array:
        squares, sigma = self._sum_of_squares(predicted), self._level(arguments["sigma"])
        return squares / (2 * sigma**2) + self.count * np.log(sigma)

    def expand(self, predicted: Array, **arguments: Array) -> LocalCost:
        sigma, count = float(self._level(arguments["sigma"])), self.count
        if not sigma > 0:
            raise SolveError(
                f"The noise level {self._declared_as!r} is not positive. Give it log=True."
            )
        chi2, fisher = self._sum_of_squares(predicted) / sigma**2, self._squared_weights / sigma**2
        value, slope = chi2 / 2 + count * np.log(sigma), fisher * (predicted - self.values)
        return with_level(self, value, chi2, slope, lambda rows: fisher * rows, sigma)

    def residuals(self, predicted: Array) -> Array:
        return self.weights / self._level(self.known["sigma"]) * (predicted - self.values)

    def precisions(self, predicted: Array) -> Array:
        return self._squared_weights / self._level(self.known["sigma"]) ** 2

    def log_likelihood(self, predicted: Array) -> float:
        logs = np.log(np.where(self.present, self.known["sigma"], 1.0)).sum()
        return -self.chi2(predicted) / 2 - float(self.total(logs)) - self.count * LOG_ROOT_TWO_PI

    def identity(self) -> Any:
        # Readings may have different units. Weighted, the large ones do not hide the small.
        weights = digest(self.weights, self.space, field=False)
        return [*Noise.identity(self), weights, digest(self.weights * self.values, self.space)]


def level_information(chi2: float, count: int) -> float:
    """What stands for the number of readings n in the Fisher information on σ, which is 2n/σ².

    The logarithmic mean of χ² and n is n at a fit, and elsewhere makes the Gauss-Newton step in
    log σ exact; n itself would overshoot by far.
    """
    return count * exprel(np.log(max(chi2 / count, LEAST_CHI2)))


def with_level(
    noise: Noise,
    value: float,
    chi2: float,
    slope: Array,
    precision: Callable[[Array], Array],
    sigma: float,
) -> LocalCost:
    """The cost `χ²/2 + n log σ` of any Gaussian noise, with derivatives in σ if that is unknown.

    Args:
        slope, precision: Its gradient in the predictions, and its Hessian's action on rows of them.
    """
    if noise.level is None:
        return LocalCost(value, [slope], lambda directions, exact: [precision(directions[0])])
    count = noise.count

    def hessian(directions: Sequence[Array], exact: bool) -> list[Array]:
        dy, dsigma = directions
        if not exact:
            return [precision(dy), 2 * level_information(chi2, count) / sigma**2 * dsigma]
        coupling = -2 * slope / sigma
        along = noise.space.pair(dy, coupling[None]) + (3 * chi2 - count) / sigma**2 * dsigma
        return [precision(dy) + coupling * dsigma, along]

    return LocalCost(value, [slope, (count - chi2) / sigma], hessian)
