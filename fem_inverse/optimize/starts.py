"""Where fits start that look for other minima: all over the prior, and where the cost is low.

A narrow valley has a small basin, which few starts meet. The cost's value takes one solve where a
fit takes dozens, so many more points can be scanned. Those that are lower than their neighbours are
then worth a fit. See Törn and Viitanen, "Topographical global optimization", in Recent Advances in
Global Optimization, 1992.
"""

import numpy as np
import scipy

from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Indices, Space

LOG_REACH, REACH = np.log(100), 3.0
"""Without a prior or bounds, starts lie within a factor of 100 of the fit where `log=True`, and
otherwise within three times its size, which takes in the value of the opposite sign."""
NEIGHBOURS = 3
"""A hollow is lower than so many of its nearest points for each dimension."""


def strata(count: int, dimension: int) -> Array:
    """Points in the unit cube, of which the first 2ᵏ have one in each 2ᵏ-th part of each side."""
    rng = np.random.default_rng(0)
    points = rng.random((1, dimension))
    while (n := len(points)) < count:
        # Each point has a part to itself, and a new one goes into the other half of that part.
        halves = rng.permuted(np.floor(2 * n * points).astype(int) ^ 1, axis=0)
        points = np.vstack([points, (halves + rng.random((n, dimension))) / (2 * n)])
    return points[:count]


def hollows(places: Array, costs: Array) -> Indices:
    """The rows of `places` whose cost is below that of their nearest neighbours, lowest first."""
    distances = np.linalg.norm(places[:, None] - places, axis=-1)
    nearest = np.argsort(distances, axis=1)[:, 1 : 1 + NEIGHBOURS * places.shape[1]]
    found = np.flatnonzero(np.isfinite(costs) & ~(costs[:, None] >= costs[nearest]).any(axis=1))
    return found[np.argsort(costs[found])]


def search_region(problem: Problem, space: Space, x: Array) -> Space:
    """The space within the bounds, the priors' supports and the models' regions, widened to `x`."""
    laws = {name: problem.distribution(name) for name in space.blocks}
    lower = space.join({name: law.lower for name, law in laws.items()})
    upper = space.join({name: law.upper for name, law in laws.items()})
    for model in problem.models.values():
        for name, ends in model.region().items():
            with np.errstate(divide="ignore"):
                low, high = np.log(np.maximum(ends, 0)) if problem.parameters[name].log else ends
            part = space.slices[name]
            lower[part], upper[part] = np.maximum(lower[part], low), np.minimum(upper[part], high)
    return space.with_bounds(np.minimum(lower, x), np.maximum(upper, x))


def scattered(problem: Problem, region: Space, x: Array, std: Array, shares: Array) -> Array:
    """For rows of shares between 0 and 1, the points at those quantiles of the prior.

    An unknown without one is spread evenly between its bounds, or else around the known minimum
    `x`, whose standard deviations are `std`. The unknowns of the noise start where `x` has them.
    """
    logs = region.ones(name for name, p in problem.parameters.items() if p.log) > 0
    reach = np.where(logs, LOG_REACH, REACH * np.maximum(abs(x), std))
    reach[np.isfinite(region.upper - region.lower)] = np.inf
    low, high = region.clip(x - reach), region.clip(x + reach)
    points = quantiles(problem, region, shares)
    points = np.where(np.isnan(points), low + shares * (high - low), points)
    is_noise = region.ones(name for name in region.blocks if name in problem.noise_unknowns) > 0
    return np.where(np.isfinite(points) & ~is_noise, points, x)


def quantiles(problem: Problem, region: Space, shares: Array) -> Array:
    """For rows of shares, the points at those quantiles of the prior; NaN where there is none."""
    points = np.full(shares.shape, np.nan)
    for name, part in region.slices.items():
        law = problem.distribution(name)
        if law.prior and (marginal := law.prior.marginal()) is not None:
            ends = np.array([region.lower[part], region.upper[part]])
            first, last = marginal.cdf(np.exp(ends) if law.jacobian else ends)
            values = marginal.ppf(first + shares[:, part] * (last - first))
            points[:, part] = np.log(values) if law.jacobian else values
        elif law.gaussian and law.gaussian.prior.factored:
            noise = scipy.special.ndtri(shares[:, part])
            points[:, part] = law.gaussian.mean + law.gaussian.correlate(noise)
    return points
