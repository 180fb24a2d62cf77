"""The distribution of one unknown: its prior, put together with its bounds and its transform."""

from functools import cached_property
from typing import Any

import numpy as np

from fem_inverse.problem.unknowns import Parameter
from fem_inverse.spaces import Array, Space

from .gaussian import GaussianMeasure
from .prior import Prior, Quadratic


class Law:
    """What is known of one unknown before the data; see `Problem.distribution`. Collective.

    Bounds truncate the prior. Without a prior the natural value is uniform within its bounds. All
    values here are of the variable that methods work on, unless they are called natural.

    Attributes:
        prior: The unknown's prior, or None.
        space: Has the unknown's block alone.
        lower, upper: The bounds, narrowed to the support of the prior.
        jacobian: Whether the density of the variable has the factor `exp(x)`, because the unknown
            has `log=True` and the prior is a density of its natural value.
    """

    def __init__(self, space: Space, parameter: Parameter, prior: Prior | None) -> None:
        self.space, self.parameter, self.prior = space, parameter, prior
        low, high = (-np.inf, np.inf) if prior is None else prior.support(space)
        self.lower, self.upper = np.maximum(space.lower, low), np.minimum(space.upper, high)
        self.jacobian = parameter.log and (prior is None or prior.natural)

    def costs(self, points: Array) -> Array:
        """The negative log density at each row within the bounds, with the Jacobian if any."""
        costs = self.prior.costs(points, self.space) if self.prior else np.zeros(len(points))
        return costs - self.space.pair(points, np.ones(self.space.size)) if self.jacobian else costs

    @cached_property
    def gaussian(self) -> GaussianMeasure | None:
        """The mean, covariance, samples and variances of a Gaussian prior, without the bounds."""
        prior = self.prior
        return GaussianMeasure(prior, self.space) if isinstance(prior, Quadratic) else None

    @cached_property
    def marginal(self) -> Any:
        """The SciPy distribution of the natural values, if they are independent; otherwise None.

        It is that of the prior without the bounds, or without a prior the uniform one.
        """
        from scipy import stats

        low, high = self.parameter.limits
        if self.prior is None:
            low = np.maximum(low, 0.0) if self.parameter.log else low
            finite = self.space.replicated and np.isfinite([low, high]).all()
            return stats.uniform(low, high - low) if finite else None
        marginal = self.prior.marginal()
        if marginal is None or self.jacobian or not self.parameter.log:
            return marginal
        normal = self.prior.quadratic
        return stats.lognorm(marginal.std(), scale=np.exp(marginal.mean())) if normal else None

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        """Independent samples within the bounds, as rows. A ValueError says if there are none."""
        (name,) = self.space.blocks
        if not self.space.bounded and self.gaussian:
            return self.gaussian.mean + self.gaussian.correlate(self.space.normal(rng, count))
        marginal = self.marginal if self.prior is None else self.prior.marginal()
        if marginal is None:
            raise ValueError(
                f"The prior of {name!r} cannot be sampled. A Scalar needs Normal, Distribution or "
                "two bounds, and a Field needs a Gaussian prior and no bounds."
            )
        ends = np.exp([self.lower, self.upper]) if self.jacobian else (self.lower, self.upper)
        low, high = map(marginal.cdf, ends)
        values = marginal.ppf(rng.uniform(low, high, (count, self.space.size)))
        if not np.isfinite(values).all():
            raise ValueError(f"The prior of {name!r} has no mass within its bounds. Widen them.")
        return np.log(values) if self.jacobian else values
