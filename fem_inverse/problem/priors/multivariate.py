"""Gaussian priors that couple the entries of an array of scalars, such as a history in time."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from fem_inverse.problem.covariance import covariance_factor
from fem_inverse.problem.identity import digest, entrywise
from fem_inverse.problem.unknowns import Parameter
from fem_inverse.runtime.arguments import real_array
from fem_inverse.spaces import Action, Array, Mask, Space

from .prior import Normal, Quadratic

NUGGET = 1e-10
"""This share of the variance is independent from time to time. It keeps the covariance positive
definite in floating point where many times lie within one correlation time."""


class MultivariateNormal(Quadratic):
    """A normal distribution with a full covariance, for a `Scalar` that is an array.

    With `log=True` it is that of the logarithms.

    Args:
        mean: One number, or one for each entry.
        covariance: A row and a column for each entry of the flattened array.
    """

    factored = True

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.covariance = real_array(covariance, "The covariance of a prior")
        self._factor = covariance_factor(self.covariance, "The covariance of a prior")
        self._marginals = Normal(mean, np.sqrt(self.covariance.diagonal()))
        self.mean = self._marginals.mean

    def check(self, name: str, parameter: Parameter) -> None:
        block, size = parameter.block, len(self.covariance)
        if block.distributed is not None or size != block.size or len(self.mean) not in (1, size):
            raise ValueError(
                f"This {type(self).__name__} has {size} entries and {len(self.mean)} means, and "
                f"does not fit {name!r}. It is for a Scalar that is an array of that size."
            )
        self._marginals.check(name, parameter)

    def precision(self, x: Array) -> Array:
        return linalg.cho_solve((self._factor, True), x.T, check_finite=False).T

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        """The covariance, given the entries that are not free."""
        C = self.covariance
        if free is not None and not free.all():
            C = C - C[:, ~free] @ np.linalg.solve(C[np.ix_(~free, ~free)], C[~free])
        return lambda dual: dual @ C

    def correlate(self, noise: Array) -> Array:
        return noise @ self._factor.T

    def variance(self) -> Array:
        return self.covariance.diagonal()

    def identity(self, start: Array, space: Space) -> object:
        std = self._marginals.std
        return [entrywise(self.mean), entrywise(std), digest(self.covariance / std / std[:, None])]


class SmoothInTime(MultivariateNormal):
    """A smoothness prior for the values of a `time_series`: a Matérn process of order 3/2.

    It is a prior for the history itself, so more times refine it and do not change it. Values that
    are `d` apart have the correlation `(1 + s) exp(-s)`, with `s = √12 d / length`.

    Args:
        times: Those of the series.
        std: The standard deviation of each value.
        length: The time over which the correlation falls to 0.14, as for `Matern`.
        stepwise: As for the series: there is a value for each interval between the times.
    """

    def __init__(
        self,
        times: ArrayLike,
        std: ArrayLike,
        length: float,
        mean: ArrayLike = 0.0,
        *,
        stepwise: bool = False,
    ) -> None:
        t = real_array(times, "times").ravel()
        if not (np.isfinite(t).all() and (np.diff(t) > 0).all() and 0 < length < np.inf):
            raise ValueError("SmoothInTime needs increasing times and a positive length.")
        t, stds = (t[1:] + t[:-1]) / 2 if stepwise else t, Normal(mean, std).std
        if len(stds) not in (1, len(t)):
            raise ValueError(f"There are {len(t)} values but {len(stds)} standard deviations.")
        s = np.sqrt(12) * np.abs(np.subtract.outer(t, t)) / length
        correlation = (1 - NUGGET) * (1 + s) * np.exp(-s) + NUGGET * np.eye(len(t))
        super().__init__(mean, stds * correlation * stds[:, None])
