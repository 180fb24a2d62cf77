"""The fits of a linear model with quadratic penalties, and how to tell that it is one."""

import copy
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.linalg.projection import dots
from fem_inverse.problem.objective import FEW
from fem_inverse.problem.priors.prior import Quadratic
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array

from .subspace import USUAL, Data, Modes, Subspace
from .tikhonov import Chooser, Fits, On, Solution, Tikhonov, hessian_action, scaled


def fits_of(problem: Problem, on: On = None) -> Tikhonov:
    """The fastest kind of `Tikhonov` that suits the problem. Collective."""
    general = Tikhonov(problem, on)
    return LinearTikhonov(problem, on) if _is_linear(general) else general


def _is_linear(family: Tikhonov) -> bool:
    """Whether the cost is quadratic and unbounded, by two long steps in the model."""
    problem, space, readings = family.problem, family.problem.space, family.readings
    others = [block for name, block in space.blocks.items() if name not in family.names]
    if (
        space.bounded
        or not family.names
        or len(family.names) < len(problem.prior)
        or any(p.log for p in problem.parameters.values())
        or any(n.unknown in space.blocks for n in problem.noise.values())
        or any(block.distributed is not None or block.size > FEW for block in others)
        or not all(isinstance(penalty, Quadratic) for penalty in problem.prior.values())
    ):
        return False
    size = lambda y: np.sqrt(readings.pair(y, y))
    start = family.whitening * family.start.value
    reach = size(family.whitening * family.values) + size(start) + np.sqrt(family.count)
    for step in (family.smooth(readings.normal(0))[0], space.normal(0) / np.sqrt(space.weights)):
        image = family.whitening * family.start.tangent(step)
        if not size(image) > 0:
            return False
        length = reach / size(image)
        try:
            there = family.whitening * problem.forward.at(problem.initial + length * step).value
        except SolveError:
            return False
        if not size(there - start - length * image) <= 1e-8 * reach:
            return False
    return True


class LinearTikhonov(Tikhonov):
    """A linear model with quadratic penalties: one subspace serves all weights and data sets."""

    linear = True
    exact_up_to = 400  # one decomposition serves all weights

    def __init__(self, problem: Problem, on: On = None) -> None:
        super().__init__(problem, on)
        prior: Any = problem.prior
        names = self.names
        starts = problem.space.split(problem.initial)
        self.origin = problem.space.join(starts | {name: prior[name].mean for name in names})
        self.offset = self.start.value + self.start.tangent(self.origin - problem.initial)
        penalty = self.penalty.at(self.origin)
        self.subspace = Subspace(
            self._jacobian(self.start),
            lambda dx: hessian_action(penalty, dx),
            lambda factor: self._preconditioner(scaled(problem, names, factor), self.origin),
        )
        self.data = self._data(self.values[None])
        self.modes: Modes | None = None
        self._kept: dict[int, Data] = {}

    def _data(self, values: Array) -> Data:
        return Data(self.whitening * (values - self.offset))

    def with_values(self, values: Array) -> "LinearTikhonov":
        other = copy.copy(self)
        other.values, other.solutions, other.data = values, {}, self._data(values[None])
        return other

    def _modes(self, factor: float) -> Modes | None:
        return self.modes if self.modes and factor >= self.modes.least else None

    def _solve(self, weight: float, rough: bool) -> Solution:
        factor, y = self.factor(weight), self.data.y[0]
        if modes := self._modes(factor):
            found = modes.solve(self.data, factor)
        else:
            found = self.subspace.solve(self.data, factor, limit=20 if rough else USUAL)
            found = found._replace(coefficients=np.eye(1), basis=found.x)  # the basis will change
        total = self.readings.pair(y, y)
        chi2 = total - found.explained[0] - factor * found.penalty[0]
        if chi2 < 1e-8 * total:  # too few digits are left
            misfit = self.subspace.J.push(found.x)[0] - y
            chi2 = self.readings.pair(misfit, misfit)
        residual, norm = self.rms(chi2), np.sqrt(found.penalty[0])
        vector = lambda: self.origin + found.x[0]
        return Solution(weight, residual, norm, residual**2, found.converged, vector)

    def trace(self, weight: float, seed: int) -> float:
        factor = self.factor(weight)
        if self.rank <= self.exact_up_to and not self._modes(factor):
            self._decompose(factor / 100)
        if modes := self._modes(factor):
            return modes.trace(factor)
        probes = self._kept[seed] = self._kept.get(seed) or self._probes(seed)
        return self._estimate(self.subspace, probes, factor)

    def _decompose(self, factor: float) -> None:
        self.modes, self.data = self.subspace.modes(factor), Data(self.data.y, self.data.loads)

    def expect(self, count: int, weight: float) -> None:
        # A data set takes some tens of vectors, so these would fill the space anyway.
        if 20 * count >= self.rank and not self._modes(self.factor(weight)):
            self._decompose(self.factor(weight))

    def fit_all(self, values: Array, weight: float | Chooser, exact: Array) -> Fits:
        data, clean = self._data(values), self._data(exact).y
        if not callable(weight):
            weights, sound = np.full(len(values), weight), np.ones(len(values), bool)
        else:
            others = [self.with_values(row) for row in values]
            if self.modes:  # one product of matrices is much faster than one for each row
                data.modal = self.readings.pair(data.y, self.modes.images)
                for other, row in zip(others, data.modal, strict=True):
                    other.data.modal = row[None]
            weights, sound = map(np.array, zip(*map(weight, others), strict=True))
        factors = self.factor(weights)
        if modes := self._modes(factors.min()):
            found = modes.solve(data, factors)
            x, squares = found.x, modes.distances(found.coefficients, clean)
        else:
            x, size = np.empty((len(values), len(self.origin))), 1 if callable(weight) else 8
            for i in range(0, len(values), size):
                found = self.subspace.solve(Data(data.y[i : i + size]), factors[i])
                x[i : i + size] = found.x
                sound[i : i + size] &= found.converged
            errors = self.subspace.in_blocks(self.subspace.J.push, x) - clean
            squares = dots(self.readings, errors, errors)
        return Fits(weights, self.origin + x, self.rms(squares), sound)
