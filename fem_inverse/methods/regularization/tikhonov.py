"""The fits of one problem at any weight, which share their work.

A weight λ stands for `min ‖residual‖ₙ² + λ ‖x‖²`, where `‖·‖ₙ` is the root mean square over the n
readings and `‖x‖²` is twice the penalty as it was declared.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Linear, Linearization
from fem_inverse.optimize.active_set import held
from fem_inverse.optimize.descent import descend
from fem_inverse.problem.objective import Objective
from fem_inverse.problem.priors.prior import Action, Penalties, Quadratic
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.spaces import Array

from .subspace import Data, Subspace

PROBES = 16
On = str | Sequence[str] | None
"""The unknowns whose penalties are weighed; by default the fields, or all if no field has one."""


@dataclass(frozen=True, eq=False)
class Solution:
    """The fit at one weight.

    Attributes:
        residual, norm: `‖residual‖ₙ` and `‖x‖`.
        rest: All of the cost but the weighted penalty, scaled like `residual²`.
        vector: Gives x.
    """

    weight: float
    residual: float
    norm: float
    rest: float
    converged: bool
    vector: Callable[[], Array]


class Fits(NamedTuple):
    """Fits to several data sets. `errors` is how far their readings are from the true ones."""

    weights: Array
    x: Array
    errors: Array
    converged: Array


Chooser = Callable[["Tikhonov"], tuple[float, bool]]
"""Gives a weight, and whether it is sound."""


class Tikhonov:
    """Any problem, fitted by Newton's method from the fit at the nearest weight. Collective.

    Attributes:
        names: The unknowns whose penalties the weight multiplies.
        count, sigma: The number of readings and their noise level. Where levels differ, means over
            the readings are weighted by 1/σ², and `sigma²` is the harmonic mean.
        whitening, values: 1/σ and the value of each reading.
    """

    linear = False
    exact_up_to = 100
    """Traces are exact up to this `rank`, and beyond it estimated from random probes."""

    def __init__(self, problem: Problem, on: On = None) -> None:
        if problem.experiments.keys() - problem.data.keys():
            raise ValueError("This needs a problem of measurements alone. Leave out its cost=.")
        fields = [n for n in problem.prior if problem.space.blocks[n].distributed is not None]
        names = [on] if isinstance(on, str) else list(on or fields or problem.prior)
        check_names(names, problem.prior)
        self.problem, self.names, self.readings = problem, names, problem.forward.codomain
        noise, levels = problem.noise, problem.noise_levels(problem.initial)
        self.whitening = self.readings.join({k: n.weights / levels[k] for k, n in noise.items()})
        self.values = self.readings.join({k: n.values for k, n in noise.items()})
        self.count = sum(n.count for n in noise.values())
        if not self.count:
            raise ValueError("No reading has a value, so there is nothing to weigh. Give data=.")
        self.sigma = float(np.sqrt(self.count / self.readings.pair(self.whitening, self.whitening)))
        self.penalty = Penalties(problem.space, {name: problem.prior[name] for name in names})
        self.rank = min(problem.space.dimension, self.readings.dimension)  # at most
        self.solutions: dict[float, Solution] = {}

    def factor(self, weight: Any) -> Any:
        """What multiplies the penalty in the library's cost, `χ²/2 + factor × penalty`."""
        return weight * self.count / self.sigma**2

    def weighted(self, weight: float) -> Problem:
        """The problem with its penalties at this weight."""
        return scaled(self.problem, self.names, self.factor(weight))

    def rms(self, chi2: Any) -> Any:
        """The empirical norm of what has this sum of squares in units of the noise."""
        return self.sigma * np.sqrt(chi2 / self.count)

    def norm(self, x: Array) -> float:
        return float(np.sqrt(2 * max(self.penalty.at(x).value[0], 0)))

    def _jacobian(self, forward: Linearization, mask: Any = 1.0) -> Linear:
        push = lambda dx: self.whitening * forward.push(dx)
        pull = lambda w: mask * forward.pull(self.whitening * w)
        return Linear(self.problem.space, self.readings, push, pull)

    @cached_property
    def start(self) -> Linearization:
        """The model at the starting values."""
        return self.problem.forward.at(self.problem.initial)

    def smooth(self, y: Array) -> tuple[Array, Array, float]:
        """The direction that `y` asks for under the penalty, its readings, and its penalty."""
        problem, J = self.problem, self._jacobian(self.start)
        load = problem.space.join(dict.fromkeys(self.names, 1.0)) * J.pull(y[None])[0]
        inverse = Objective(self.penalty, self.penalty.penalties).preconditioner(
            problem.initial, {}
        )
        direction = inverse(load)
        return direction, J.push(direction[None])[0], problem.space.pair(load, direction)

    @cached_property
    def scales(self) -> tuple[float, float]:
        """Two estimates, low and high, of the weight at which the penalty swamps all data."""
        x, y = self.problem.initial, self.whitening * (self.values - self.start.value)
        direction, image, size = self.smooth(y)
        if not size > 0:  # the start fits exactly
            direction, image, size = self.smooth(y := self.readings.normal(0))
        if not size > 0:
            raise ValueError(
                f"At the start the readings do not depend on {self.names}. Start elsewhere."
            )
        seen = self.readings.pair(image, image)
        low = high = seen / size / self.factor(1.0)
        if not all(isinstance(penalty, Quadratic) for penalty in self.penalty.penalties.values()):
            rise = self.norm(x + size / seen * direction) ** 2 - self.norm(x) ** 2
            high = max(low, size**2 / seen / rise / self.factor(1.0)) if rise > 0 else low
        return low, high

    def with_values(self, values: Array) -> "Tikhonov":
        """The same for other measured values."""
        other = copy.copy(self)
        other.values, other.solutions = values, {}
        other.problem = self.problem.with_readings(values)
        return other

    def solve(self, weight: float, rough: bool = False) -> Solution:
        """The fit at a weight. If `rough`, it may stop early, to go on when it is asked again."""
        if weight in self.solutions:
            return self.solutions[weight]
        solution = self._solve(weight, rough)
        if solution.converged or not (rough and self.linear):
            self.solutions[weight] = solution
        return solution

    def _solve(self, weight: float, rough: bool) -> Solution:
        known = [solution for solution in self.solutions.values() if solution.converged]
        nearest = min(known, key=lambda s: abs(np.log(s.weight / weight)), default=None)
        problem = self.weighted(weight)
        start = problem.initial if nearest is None else nearest.vector()
        descent = descend(problem, start, tolerance=1e-7)
        x, norm = descent.point.x, self.norm(descent.point.x)
        misfit = self.whitening * (
            self.readings.join(problem.predictions(descent.point)) - self.values
        )
        chi2 = self.readings.pair(misfit, misfit)
        others = {name: p for name, p in problem.prior.items() if name not in self.names}
        rest = chi2 + 2 * Penalties(problem.space, others).at(x).value[0]
        return Solution(
            weight, self.rms(chi2), norm, self.rms(rest) ** 2, descent.converged, lambda: x
        )

    def _preconditioner(self, problem: Problem, x: Array, free: Any = None) -> Action:
        diagonals = {}
        if len(problem.prior) < len(problem.parameters):
            curvatures = problem.scalar_curvatures(problem.at(x))
            diagonals = {n: d for n, d in curvatures.items() if n not in problem.prior}
        return problem.preconditioner(x, diagonals, free)

    def trace(self, weight: float, seed: int) -> float:
        """The degrees of freedom: the trace of the fitted readings' derivative by the measured."""
        problem, x = self.weighted(weight), self.solve(weight).vector()
        free = None
        if problem.space.bounded:
            free = ~held(problem.space, x, problem.at(x).gradient)
        mask, penalty = 1.0 if free is None else free, problem.penalty.at(x)
        J = self._jacobian(problem.forward.at(x), mask)
        inverse = self._preconditioner(problem, x, free)
        R = lambda dx: mask * hessian_action(penalty, dx)
        subspace = Subspace(J, R, lambda factor: inverse)
        if self.rank <= self.exact_up_to and (modes := subspace.modes(1.0)):
            return modes.trace(1.0)
        return self._estimate(subspace, self._probes(seed), 1.0)

    def _probes(self, seed: int) -> Data:
        return Data(np.sign(self.readings.normal(seed, PROBES)))

    def _estimate(self, subspace: Subspace, probes: Data, factor: float) -> float:
        """Hutchinson's estimate. Its error is of second order in that of the minimisers."""
        found = subspace.solve(probes, factor, 1e-2)
        return float(found.explained.mean()) if found.converged else np.nan

    def expect(self, count: int, weight: float) -> None:
        """Prepare for so many data sets, at this weight or above."""

    def fit_all(self, values: Array, weight: float | Chooser, exact: Array) -> Fits:
        """Fit each row of measured values. A fit that fails gives NaN."""
        rows = []
        for row in values:
            other = self.with_values(row)
            try:
                chosen, sound = weight(other) if callable(weight) else (weight, True)
                solution = other.solve(chosen)
                error = self.whitening * (self.problem.forward.at(solution.vector()).value - exact)
            except SolveError:
                rows.append((np.nan, np.nan * self.problem.initial, np.nan, False))
                continue
            size = self.rms(self.readings.pair(error, error))
            rows.append((chosen, solution.vector(), size, sound and solution.converged))
        return Fits(*map(np.array, zip(*rows, strict=True)))


def hessian_action(penalty: Linearization, dx: Array) -> Array:
    """The Hessian of a loss times each row."""
    return np.broadcast_to(penalty.curvature(np.ones(1), dx, False), dx.shape)


def hold_noise(problem: Problem, x: Array) -> Problem:
    """The problem with its unknown noise levels fixed as they are in `x`."""
    levels = {noise.unknown for noise in problem.noise.values()}
    known = {name: value for name, value in problem.entries(x).items() if name in levels}
    return problem.fix(**known) if known else problem


def weighable(problem: Problem) -> Problem:
    """The problem with its noise levels as declared, provided that it has a penalty to weigh."""
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, got {problem!r}.")
    problem = hold_noise(problem, problem.initial)
    if not problem.prior:
        raise ValueError('There is no penalty to weigh. Give one, as in prior={"m": H1(M, 1)}.')
    return problem


def scaled(problem: Problem, names: Sequence[str], factor: float) -> Problem:
    """The problem with some of its penalties multiplied by a factor."""
    return problem.replace(prior=problem.prior | {n: factor * problem.prior[n] for n in names})
