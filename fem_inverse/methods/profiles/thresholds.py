"""How far the cost may rise within a confidence region.

With known noise, twice the rise follows χ². An estimated noise level is too small, because the fit
has absorbed part of the noise, and it is uncertain too. The thresholds here allow for both. They
give Student's exact interval in a linear model with one unknown σ. Several noise levels, priors and
readings of known σ are combined as by F. E. Satterthwaite, "An approximate distribution of
estimates of variance components", Biometrics Bulletin 2 (1946).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fem_inverse.diagnostics.leverage import HatMatrix
from fem_inverse.optimize.constrained.program import Node
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array

from .quantities import Quantity

LEAST_FREEDOM = 0.5
"""Fewer degrees of freedom count as this many, for which an interval is already 84 times wider."""


@stored("Pivot")
class Pivot(NamedTuple):
    """The distribution that turns a confidence level into the ends of one quantity's interval.

    Attributes:
        inflation: The unbiased variance of the quantity, over the variance that the fit suggests.
        freedom: The degrees of freedom of that variance. They are infinite if the noise is known.
        is_noise_level: Whether the quantity is an estimated σ, whose interval comes from χ².
    """

    inflation: float = 1.0
    freedom: float = np.inf
    is_noise_level: bool = False

    def quantile(self, level: float, dimensions: int = 1) -> float:
        """The squared radius of the region, in unbiased standard deviations."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        if np.isinf(self.freedom):
            return float(special.chdtri(dimensions, 1 - level))
        return dimensions * float(special.fdtri(dimensions, self.freedom, level))

    def noise_factors(self, level: float) -> Array:
        """The ends of a noise level's interval, as multiples of its estimate."""
        tails = np.array([1 - level, 1 + level]) / 2
        return np.sqrt(self.inflation * self.freedom / special.chdtri(self.freedom, tails))

    def roots(self, level: float) -> Array:
        """At the two ends, the root of twice the rise of the cost, negative below the estimate.

        Both ends of a noise level's interval may lie above its estimate.
        """
        squared, readings = self.quantile(level), self.inflation * self.freedom
        if self.is_noise_level:
            factors = self.noise_factors(level)
            twice = readings * np.maximum(2 * np.log(factors) + factors**-2 - 1, 0)
            return np.sign(factors - 1) * np.sqrt(twice)
        if np.isfinite(self.freedom):  # The profile of n readings is n/2 times the log of χ².
            squared = readings * np.log1p(squared / self.freedom)
        return np.sqrt(squared) * np.array([-1.0, 1.0])


def pivots(optimum: Node, problem: Problem, wanted: list[Quantity]) -> list[Pivot]:
    """The Pivot of each quantity. It costs nothing if the noise is known. Collective."""
    if not problem.noise_unknowns:
        return [Pivot()] * len(wanted)
    x, readings = optimum.x, problem.forward.codomain
    hat = HatMatrix(problem, x, optimum.inverse_hessian)
    leverage = hat.leverages(for_sums=True)
    names, members = _noise_groups(problem)
    counts = readings.pair(members, np.ones(readings.size))
    freedoms = np.maximum(counts - readings.pair(members, leverage), LEAST_FREEDOM)

    def pivot(quantity: Quantity) -> Pivot:
        for name, count, freedom in zip(names, counts, freedoms, strict=True):
            # Only the σ of Gaussian noise that has no other unknown follows χ².
            own = [noise for noise in problem.noise.values() if noise.level == name]
            is_level = own and all(noise.gaussian and len(noise.parameters) == 1 for noise in own)
            if is_level and quantity.entry == problem.space.slices[name].start:
                return Pivot(count / freedom, freedom, True)
        row = quantity.map.at(x).adjoint(np.ones(1))
        (step,) = hat.solve(row[None])
        variance = problem.space.pair(row, step) or 1.0
        shares = readings.pair(members, hat.tangent(step[None])[0] ** 2) / variance
        unbiased = shares * counts / freedoms
        inflation, spread = 1 + np.sum(unbiased - shares), np.sum(unbiased**2 / freedoms)
        # Beyond 1e8 degrees of freedom, F and χ² agree to more digits than a profile has.
        return Pivot(inflation, inflation**2 / spread if spread > 1e-8 else np.inf)

    return [pivot(quantity) for quantity in wanted]


def _noise_groups(problem: Problem) -> tuple[list[str], Array]:
    """The unknown that sets the size of each estimated noise, and a row that marks its readings."""
    groups: dict[str, dict[str, np.ndarray]] = {}
    for name, noise in problem.noise.items():
        if noise.parameters:
            groups.setdefault(noise.level or min(noise.parameters), {})[name] = 1.0 * noise.present
    return list(groups), np.array([problem.forward.codomain.join(g) for g in groups.values()])
