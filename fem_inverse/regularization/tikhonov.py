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

from ..errors import SolveError
from ..maps import Linear, Linearization
from ..objective import FEW, Objective
from ..optimize.active_set import held
from ..optimize.descent import descend
from ..optimize.primal_dual import primal_dual
from ..parameters import check_names
from ..priors import Action, Penalties, Quadratic
from ..problem import Problem
from ..spaces import Array
from .subspace import USUAL, Data, Modes, Subspace, dots

EXACT, PROBES = 400, 16
"""Traces are exact up to so many unknowns or readings, and beyond that from so many probes."""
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
        self.solutions: dict[float, Solution] = {}

    @staticmethod
    def of(problem: Problem, on: On = None) -> "Tikhonov":
        """The fastest kind that suits the problem."""
        general = Tikhonov(problem, on)
        return LinearTikhonov(problem, on) if general._is_linear() else general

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
    def _start(self) -> Linearization:
        return self.problem.forward.at(self.problem.initial)

    def _smooth(self, y: Array) -> tuple[Array, Array, float]:
        """The direction that `y` asks for under the penalty, its readings, and its penalty."""
        problem, J = self.problem, self._jacobian(self._start)
        load = problem.space.join(dict.fromkeys(self.names, 1.0)) * J.pull(y[None])[0]
        inverse = Objective(self.penalty, self.penalty.penalties).preconditioner(
            problem.initial, {}
        )
        direction = inverse(load)
        return direction, J.push(direction[None])[0], problem.space.pair(load, direction)

    @cached_property
    def scales(self) -> tuple[float, float]:
        """Two estimates, low and high, of the weight at which the penalty swamps all data."""
        x, y = self.problem.initial, self.whitening * (self.values - self._start.value)
        direction, image, size = self._smooth(y)
        if not size > 0:  # the start fits exactly
            direction, image, size = self._smooth(y := self.readings.normal(0))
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

    def _is_linear(self) -> bool:
        """Whether the cost is quadratic and unbounded, by two long steps in the model."""
        problem, space, readings = self.problem, self.problem.space, self.readings
        others = [block for name, block in space.blocks.items() if name not in self.names]
        if (
            space.bounded
            or not self.names
            or len(self.names) < len(problem.prior)
            or any(p.log for p in problem.parameters.values())
            or any(n.unknown in space.blocks for n in problem.noise.values())
            or any(block.distributed is not None or block.size > FEW for block in others)
            or not all(isinstance(penalty, Quadratic) for penalty in problem.prior.values())
        ):
            return False
        size = lambda y: np.sqrt(readings.pair(y, y))
        start = self.whitening * self._start.value
        reach = size(self.whitening * self.values) + size(start) + np.sqrt(self.count)
        for step in (self._smooth(readings.normal(0))[0], space.normal(0) / np.sqrt(space.weights)):
            image = self.whitening * self._start.tangent(step)
            if not size(image) > 0:
                return False
            length = reach / size(image)
            try:
                there = self.whitening * problem.forward.at(problem.initial + length * step).value
            except SolveError:
                return False
            if not size(there - start - length * image) <= 1e-8 * reach:
                return False
        return True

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
        problem, advance = primal_dual(self.weighted(weight))
        start = problem.initial if nearest is None else nearest.vector()
        descent = descend(problem, start, tolerance=1e-7, callback=advance)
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
        R = lambda dx: mask * _hessian(penalty, dx)
        subspace = Subspace(J, R, lambda factor: inverse)
        small = min(problem.space.dimension, self.readings.dimension) <= EXACT / 4
        if small and (modes := subspace.modes(1.0)):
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


class LinearTikhonov(Tikhonov):
    """A linear model with quadratic penalties: one subspace serves all weights and data sets."""

    linear = True

    def __init__(self, problem: Problem, on: On = None) -> None:
        super().__init__(problem, on)
        prior: Any = problem.prior
        names = self.names
        starts = problem.space.split(problem.initial)
        self.origin = problem.space.join(starts | {name: prior[name].mean for name in names})
        self.offset = self._start.value + self._start.tangent(self.origin - problem.initial)
        penalty = self.penalty.at(self.origin)
        self.subspace = Subspace(
            self._jacobian(self._start),
            lambda dx: _hessian(penalty, dx),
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
        small = min(self.problem.space.dimension, self.readings.dimension) <= EXACT
        if small and not self._modes(factor):
            self._decompose(factor / 100)
        if modes := self._modes(factor):
            return modes.trace(factor)
        probes = self._kept[seed] = self._kept.get(seed) or self._probes(seed)
        return self._estimate(self.subspace, probes, factor)

    def _decompose(self, factor: float) -> None:
        self.modes, self.data = self.subspace.modes(factor), Data(self.data.y, self.data.loads)

    def expect(self, count: int, weight: float) -> None:
        # A data set takes some tens of vectors, so these would fill the space anyway.
        filling = 20 * count >= min(self.problem.space.dimension, self.readings.dimension)
        if filling and not self._modes(self.factor(weight)):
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


def _hessian(penalty: Linearization, dx: Array) -> Array:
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
