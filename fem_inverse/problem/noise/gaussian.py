"""The likelihood of readings with independent Gaussian noise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import exprel

from fem_inverse.errors import SolveError, collectively
from fem_inverse.maps import Linearization, Map, loss_at, real_line
from fem_inverse.problem.measurements import Measurements
from fem_inverse.spaces import Array, Space


class Gaussian:
    """The readings of one block, checked against what the model gives. Collective.

    Attributes:
        values: The readings; zero where one is missing.
        weights: `1/σ`, or 1 if σ is estimated; zero where a reading is missing.
        unknown: The name of the estimated σ, if any.
        count: The number of readings that are present, on all ranks together.
    """

    def __init__(self, name: str, data: Measurements, values: Array, readings: Space) -> None:
        self.space = Space(readings.comm, {name: readings.blocks[name]})
        self.unknown = next(iter(data.sigma)) if isinstance(data.sigma, Mapping) else None
        with collectively(readings.comm):
            sigma = _check(name, values, 1.0 if self.unknown else data.sigma, self.space.size)
        present = ~np.isnan(values)
        self.values = np.where(present, values, 0.0)
        self.weights = np.where(present, 1 / sigma, 0.0)
        self._precisions = self.weights**2
        self.count = round(self.space.pair(1.0 * present, np.ones(len(values))))
        self.missing = self.space.dimension - self.count + data.skipped

    def sum_of_squares(self, predicted: Array) -> Any:
        """χ², or the plain sum of squares if σ is estimated; for a block, that of each row."""
        return self.space.pair(np.square(predicted - self.values), self._precisions)


def _check(name: str, values: Array, sigma: Array | float | None, size: int) -> Array:
    if len(values) != size:
        raise ValueError(
            f"{name!r} has {len(values)} values, but its observation makes {size} readings."
        )
    if sigma is None:
        raise ValueError(
            f"{name!r} has no noise level: there is no sigma column or argument. Give sigma=0.01, "
            "say, or sigma=Scalar(0.01, log=True) to estimate it."
        )
    if np.size(sigma) not in (1, size):
        raise ValueError(f"{name!r} has {np.size(sigma)} values of sigma for {size} readings.")
    sigmas = np.where(np.isnan(values), 1.0, np.ravel(sigma))
    for row in np.flatnonzero(~(sigmas > 0) | np.isinf(sigmas))[:1]:
        raise ValueError(f"sigma is {sigmas[row]:g} in row {row} of {name!r}. It must be positive.")
    for row in np.flatnonzero(np.isinf(values))[:1]:
        raise ValueError(
            f"The value in row {row} of {name!r} is infinite. Use NaN for a missing one."
        )
    return sigmas


class NegativeLogLikelihood(Map):
    """`χ²/2`, plus `n log σ` where σ is estimated, plus the blocks that are costs.

    Gauss-Newton takes the Fisher information for its curvature, which is never negative.

    Args:
        domain: The blocks of readings and of costs, and the unknown noise levels.
        known: The values of noise levels that are unknown by declaration but have been fixed.
    """

    vectorized = True

    def __init__(
        self,
        domain: Space,
        noise: Mapping[str, Gaussian],
        costs: list[str],
        known: Mapping[str, Array],
    ) -> None:
        self.domain, self.codomain = domain, real_line(domain)
        self.noise, self.known = noise, known
        self._costs = domain.join(dict.fromkeys(costs, 1.0)) if costs else None

    def values(self, points: Array) -> Array:
        parts = self.domain.split(points) | dict(self.known)
        total: Any = 0.0 if self._costs is None else self.domain.pair(points, self._costs)
        with np.errstate(all="ignore"):  # a noise level that is not positive gives NaN
            for name, noise in self.noise.items():
                squares = noise.sum_of_squares(parts[name])
                if noise.unknown is None:
                    total = total + squares / 2
                else:
                    sigma = parts[noise.unknown][..., 0]
                    total = total + squares / (2 * sigma**2) + noise.count * np.log(sigma)
        return total[:, None]

    def at(self, x: Array) -> Linearization:
        space, parts = self.domain, self.domain.split(x)
        gradient = np.zeros(space.size) if self._costs is None else self._costs.copy()
        value = 0.0 if self._costs is None else float(space.pair(self._costs, x))
        fisher, estimated = np.zeros(space.size), []
        for name, noise in self.noise.items():
            rows, unknown = space.slices[name], noise.unknown
            sigma = 1.0 if unknown is None else float((parts | dict(self.known))[unknown][0])
            if not sigma > 0:
                raise SolveError(f"The noise level {unknown!r} is not positive. Give it log=True.")
            chi2 = noise.sum_of_squares(parts[name]) / sigma**2
            value += chi2 / 2 + noise.count * np.log(sigma)
            fisher[rows] = (noise.weights / sigma) ** 2
            gradient[rows] = fisher[rows] * (parts[name] - noise.values)
            if unknown in parts:
                level = space.slices[unknown]
                gradient[level] += (noise.count - chi2) / sigma
                # The logarithmic mean of χ² and n is n at a fit, and elsewhere makes the step in
                # log σ exact; n itself would overshoot by far.
                mean = noise.count * exprel(np.log(max(chi2 / max(noise.count, 1), 1e-12)))
                fisher[level] += 2 * mean / sigma**2
                excess = (3 * chi2 - noise.count - 2 * mean) / sigma**2
                estimated.append((noise.space, rows, level, -2 * gradient[rows] / sigma, excess))

        def hessian(dx: Array, exact: bool) -> Array:
            action = fisher * dx
            for readings, rows, level, coupling, excess in estimated if exact else ():
                action[:, rows] += dx[:, level] * coupling
                action[:, level] += (
                    readings.pair(dx[:, rows], coupling[None]) + excess * dx[:, level]
                )
            return action

        return loss_at(value, gradient, space, hessian)
