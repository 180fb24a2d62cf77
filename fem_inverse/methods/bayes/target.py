"""The posterior density in the variable that methods work on."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Sum, total
from fem_inverse.problem.objective import Objective
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Space, allsum


class TargetDensity(Objective):
    """The potential: the problem's cost, less the logarithm of the Jacobian. Collective.

    The Jacobian is that of `log=True`, where the prior is a density of the natural value.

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
        laws, blocks = {name: problem.distribution(name) for name in problem.parameters}, {}
        for name, law in laws.items():
            if law.prior is None and not law.space.replicated:
                raise ValueError(
                    f"The field {name!r} has no prior, so there is no posterior. Give it one, as "
                    f"in prior={{{name!r}: Matern(M, std=1, length=0.3)}}."
                )
            blocks[name] = replace(law.parameter.block, lower=law.lower, upper=law.upper)
        space = Space(problem.comm, blocks)
        if space.any(space.lower >= space.upper):
            raise ValueError("An unknown has no room between its bounds. Use problem.fix for it.")
        self._jacobian = -space.ones(name for name, law in laws.items() if law.jacobian)
        super().__init__(Sum([total(space, self._jacobian), problem.cost]), problem.prior)
        self._priors = [(space.slices[n], p, laws[n].space) for n, p in problem.prior.items()]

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
        for part, prior, block in self._priors:
            found += prior.costs(points[:, part], block)
        found[found == -np.inf] = np.inf  # a pole of a prior has no mass, but would hold the chain
        return found

    def gradient(self, x: Array) -> tuple[float, Array]:
        """The potential and its gradient, or NaN where a solve fails."""
        self.poll()
        self.work.update(self.label + kind for kind in ("evaluations", "gradients"))
        try:
            point = self.at(x)
            return point.value, point.gradient
        except SolveError:
            return np.nan, np.zeros_like(x)
