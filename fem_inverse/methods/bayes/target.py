"""The posterior density in the variable that methods work on."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Linear, Sum, real_line
from fem_inverse.problem.objective import Objective
from fem_inverse.problem.priors.distributions import Distribution
from fem_inverse.problem.priors.gaussian import row_pairs
from fem_inverse.problem.priors.prior import Penalty, Quadratic, Scaled
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Space, allsum


class TargetDensity(Objective):
    """The potential: the problem's cost, less the logarithm of the Jacobian. Collective.

    A `Distribution`, or no prior at all, is a density of the natural value, and so has a Jacobian
    where `log=True`. The other priors are densities of the logarithm itself.

    Attributes:
        space: That of the problem, with its bounds narrowed to the support of the priors.
        vectorized: Whether a dozen potentials take little longer than one.
        label: The prefix of its entries in `work`, such as "coarse ".
        work: The numbers of evaluations and gradients that this group has computed.
        poll: It is called before each evaluation, and may raise to interrupt the chains.
    """

    def __init__(
        self, problem: Problem, label: str = "", poll: Callable[[], None] = lambda: None
    ) -> None:
        self.problem, self.vectorized = problem, problem.likelihood.vectorized
        self.label, self.work, self.poll = label, Counter[str](), poll
        blocks, natural = dict(problem.space.blocks), {}
        for name, block in problem.space.blocks.items():
            prior = problem.prior.get(name)
            prior = prior.base if isinstance(prior, Scaled) else prior
            if prior is None and block.distributed is not None:
                raise ValueError(
                    f"The field {name!r} has no prior, so there is no posterior. Give it one, as "
                    f"in prior={{{name!r}: Matern(M, std=1, length=0.3)}}."
                )
            if isinstance(prior, Distribution):
                low, high = prior.bounds(block)
                low, high = np.maximum(block.lower, low), np.minimum(block.upper, high)
                blocks[name] = replace(block, lower=low, upper=high)
            if problem.parameters[name].log and isinstance(prior, Distribution | None):
                natural[name] = -1.0
        space = Space(problem.comm, blocks)
        if space.any(space.lower >= space.upper):
            raise ValueError("An unknown has no room between its bounds. Use problem.fix for it.")
        self._jacobian = slope = space.join(natural)
        jacobian = Linear(
            space, real_line(space), lambda x: space.pair(x, slope[None]), lambda w: w * slope
        )
        super().__init__(Sum([jacobian, problem.cost]), problem.prior)
        self._priors = {
            name: _costs(prior, Space(space.comm, {name: blocks[name]}))
            for name, prior in problem.prior.items()
        }

    def prior_costs(self, name: str, values: Array) -> Array:
        """What a Scalar's prior and Jacobian add to the potential, for each row of its entries."""
        own = self._priors[name](values) if name in self._priors else 0.0
        return own + values @ self._jacobian[self.space.slices[name]]

    def potentials(self, points: Array) -> Array:
        """The potential at each row: infinite outside the support, and NaN where a solve fails."""
        space = self.space
        outside = ((points < space.lower) | (points > space.upper)).any(axis=1)
        if not space.replicated:
            outside = allsum(space.comm, outside) > 0
        if outside.any():
            found = np.full(len(points), np.inf)
            if not outside.all():
                found[~outside] = self.potentials(points[~outside])
            return found
        self.poll()
        self.work[self.label + "evaluations"] += len(points)
        found = self.problem.likelihood.values(points)[:, 0] + space.pair(points, self._jacobian)
        found[np.isinf(found)] = np.nan
        for name, costs in self._priors.items():
            found += costs(points[:, space.slices[name]])
        found[found == -np.inf] = np.inf  # a pole of a prior has no mass, but would hold the chain
        return found

    def gradient(self, x: Array) -> tuple[float, Array]:
        """The potential and its gradient, or NaN where a solve fails."""
        self.poll()
        self.work[self.label + "evaluations"] += 1
        self.work[self.label + "gradients"] += 1
        try:
            point = self.at(x)
            return point.value, point.gradient
        except SolveError:
            return np.nan, np.zeros_like(x)


def _costs(prior: Penalty, space: Space) -> Callable[[Array], Any]:
    """The value of a prior at each row of a block."""
    (block,) = space.blocks.values()
    if isinstance(prior, Distribution):
        return lambda points: prior.costs(points, block)
    if isinstance(prior, Quadratic):
        mean, precision = prior.mean, prior.precision
        return lambda points: row_pairs(space, precision(points - mean), points - mean) / 2
    return lambda points: [prior.at(x, space).value[0] for x in points]
