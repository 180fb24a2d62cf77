"""Gaussian noise with a given covariance."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from fem_inverse.maps import Linear
from fem_inverse.problem.covariance import covariance_factor
from fem_inverse.problem.identity import digest
from fem_inverse.runtime.arguments import real_array
from fem_inverse.spaces import Array

from .gaussian import with_level
from .noise import LOG_ROOT_TWO_PI, Argument, LocalCost, Noise


class Correlated(Noise):
    """Gaussian noise with a full covariance, as `Measurements(..., covariance=C)` has it.

    Args:
        covariance: A row and a column for each reading. Factorising it takes a time that is cubic
            in their number, so take `AR1` or `Exponential` for long series.
        sigma: A factor on all deviations, which may be estimated.
    """

    gaussian, normalized, scale_argument = True, True, "sigma"

    def __init__(self, covariance: ArrayLike, sigma: Argument = 1.0) -> None:
        super().__init__(sigma=sigma)
        self.require_positive("sigma")
        if np.size(self.known.get("sigma", 1.0)) != 1:
            raise ValueError("With a covariance, sigma is one factor for all readings.")
        self.covariance = real_array(covariance, "The covariance")
        self._factor = covariance_factor(self.covariance, "The covariance of the readings")

    def check(self, name: str) -> None:
        super().check(name)
        if not self.space.replicated or len(self.covariance) != self.space.size:
            raise ValueError(
                f"The covariance has {len(self.covariance)} rows, and {name!r} has "
                f"{self.space.dimension} readings. Give a row for each; a WholeField takes none."
            )

    def on(self, *readings: Any, **options: Any) -> Self:
        noise = super().on(*readings, **options)
        kept = np.ix_(noise.present, noise.present)
        factor = noise._factor
        if not noise.present.all():
            factor = linalg.cholesky(noise.covariance[kept], lower=True)
        noise._inverse = np.zeros_like(noise.covariance)
        noise._inverse[kept] = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
        noise._constant = np.log(factor.diagonal()).sum() + noise.count * LOG_ROOT_TWO_PI
        return noise

    _inverse: Array
    _constant: float

    def subset(self, rows: Any) -> Self:
        noise = super().subset(rows)
        noise.covariance = self.covariance[np.ix_(rows, rows)]
        noise._factor = linalg.cholesky(noise.covariance, lower=True)
        return noise

    def costs(self, predicted: Array, **arguments: Array) -> Array:
        sigma = arguments["sigma"][..., 0]
        squares = np.square((predicted - self.values) @ self._inverse.T).sum(axis=-1)
        return squares / (2 * sigma**2) + self.count * np.log(sigma) + self._constant

    def expand(self, predicted: Array, **arguments: Array) -> LocalCost:
        sigma = float(arguments["sigma"][0])
        precision = lambda rows: rows @ self._inverse.T @ self._inverse / sigma**2
        slope = precision(predicted - self.values)
        value, chi2 = float(self.costs(predicted, **arguments)), slope @ (predicted - self.values)
        return with_level(self, value, chi2, slope, precision, sigma)

    def residuals(self, predicted: Array) -> Array:
        return self.whitening(predicted).push(predicted - self.values)

    def precisions(self, predicted: Array) -> Array:
        return np.square(self._inverse / self.known["sigma"]).sum(axis=0)

    def whitening(self, predicted: Array) -> Linear:
        W, sigma = self._inverse, self.known["sigma"]
        return Linear(self.space, self.space, lambda y: y @ W.T / sigma, lambda w: w @ W / sigma)

    def draw(self, predicted: Array, normal: Array) -> Array:
        return predicted + self.known["sigma"] * (normal @ self._factor.T)

    def identity(self) -> Any:
        std = np.sqrt(self.covariance.diagonal())
        return [
            *super().identity(),
            digest(np.log(std)),
            digest(self.covariance / std / std[:, None]),
        ]
