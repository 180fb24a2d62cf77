"""Confidence ellipsoids and intervals from the curvature at the optimum."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import scipy

from fem_inverse.methods.discretization.far_ends import Interval, doubts_about_ends
from fem_inverse.methods.discretization.shift import Shift, shift_of
from fem_inverse.methods.discretization.widening import (
    moves,
    numerical_share,
    share_in_words,
    widened,
)
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.constrained.program import Node
from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.parabola import (
    doubts_about_predictions,
    doubts_about_shape,
    model_entries,
    widest_predictions,
)
from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.results.plot import Panel
from fem_inverse.results.result import Result, data_frame, digits, ends_in_words
from fem_inverse.results.run import Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import Fields, record
from fem_inverse.spaces import Array

from . import pictures
from .optimum import caveats, optimum_of, program_of, require_fit
from .quantities import Wanted, natural, quantities
from .thresholds import Pivot, pivots

DEPENDENT = 1e-12
"""Quantities are fixed by each other if their correlation matrix has an eigenvalue below this."""


def _known_noise(old: Fields) -> Fields:
    """Format 1 took every interval from χ², and did not widen it."""
    count = len(old["names"])
    return old | {"pivots": [Pivot()] * count, "shifts": np.zeros(count)}


@record("Ellipsoid", _known_noise)
class Ellipsoid(Result):
    """The result of `ellipsoid`. Only `plot` is collective.

    Attributes:
        logs: For each quantity, whether `centre` and `covariance` hold its logarithm.
        covariance: A quantity that the data do not determine has an infinite variance.
        matrix: Which curvature was used.
        pivots: For each quantity, the distribution of its interval: normal, or Student's if σ is
            estimated. `covariance` is then the unbiased one.
        shifts: How far the discretisation error moves `centre`. Intervals and regions take that in.
        shift: The same for the unknowns; see `discretization_shift`.
        slacks: The least sure part of `shifts`, for which they allow on both sides.
    """

    problem: Problem
    names: list[str]
    logs: list[bool]
    centre: Array
    covariance: Array
    level: float
    matrix: str
    notes: list[str]
    pivots: list[Pivot]
    shifts: Array
    shift: Shift | None = None
    slacks: Array | float = 0.0

    @property
    def _slacks(self) -> Array:
        return np.broadcast_to(self.slacks, self.shifts.shape)

    def centres(self, rows: list[int]) -> Array:
        """The points, as rows, between which the centre of some quantities may really lie."""
        return self.centre[rows] + moves(self.shifts[rows], self._slacks[rows])

    def joint_quantile(self, rows: list[int], level: float | None = None) -> float:
        """The squared radius of the joint region of the quantities with these numbers."""
        freedom = min((self.pivots[row].freedom for row in rows), default=np.inf)
        level = self.level if level is None else level
        return Pivot(1.0, freedom).quantile(level, max(len(rows), 1))

    def intervals(self, level: float | None = None) -> dict[str, tuple[float, float]]:
        """The interval of each quantity on its own, on the natural scale."""
        level = self.level if level is None else level
        found = {name: self._ends(row, level)[1] for row, name in enumerate(self.names)}
        return {name: (float(low), float(high)) for name, (low, high) in found.items()}

    def _interval(self, row: int) -> Interval:
        half = np.sqrt(self.pivots[row].quantile(0.95) * self.covariance[row, row])
        reach = np.array([-half, half])
        return Interval(self.names[row], self.logs[row], self.centre[row], reach, self.shifts[row])

    def _ends(self, row: int, level: float) -> tuple[Array, Array]:
        """The interval of one quantity, before and after it is widened."""
        pivot, log = self.pivots[row], self.logs[row]
        half = np.sqrt(pivot.quantile(level) * self.covariance[row, row])
        ends = natural(self.centre[row] + np.array([-half, half]), log)
        if pivot.is_noise_level:
            ends = natural(self.centre[row], log) * pivot.noise_factors(level)
        return ends, widened(ends, self.shifts[row], self._slacks[row], log)

    def contains(self, values: Mapping[str, float], level: float | None = None) -> bool:
        """Whether values of some or all quantities lie in their joint confidence region.

        None of them may be fixed by the others, and at most one may be undetermined.
        """
        check_names(values, self.names)
        rows = [self.names.index(name) for name in values]
        if any(self.logs[row] and not values[self.names[row]] > 0 for row in rows):
            return False
        rows = [row for row in rows if np.isfinite(self.covariance[row, row])]
        if len(values) - len(rows) > 1:
            raise ValueError(
                "Several of these are not determined, though a combination of them may be. Ask "
                "for the ellipsoid of that combination."
            )
        given = [(np.log if self.logs[row] else float)(values[self.names[row]]) for row in rows]
        covariance = self.covariance[np.ix_(rows, rows)]
        std = np.sqrt(covariance.diagonal())
        correlation = covariance / np.maximum(np.outer(std, std), np.finfo(float).tiny)
        if np.linalg.eigvalsh(correlation).min(initial=1) < DEPENDENT:
            raise ValueError(
                f"One of {list(values)} is constant or fixed by the others, so their joint region "
                "has no inside. Leave it out."
            )
        # The region is swept over the hull of the centres, so the nearest point of that counts. For
        # its weights see Lawson and Hanson, Solving Least Squares Problems (1974), chapter 23.
        root = np.linalg.cholesky(correlation)
        offsets = np.linalg.solve(root, ((given - self.centres(rows)) / std).T)
        system = np.vstack([offsets / max(abs(offsets).max(initial=0.0), 1.0), np.ones(4)])
        weights = scipy.optimize.nnls(system, np.eye(len(system))[-1])[0]
        nearest = offsets @ weights / weights.sum()
        return bool(nearest @ nearest <= self.joint_quantile(rows, level))

    def lines(self) -> list[str]:
        lines = [f"{100 * self.level:g}% intervals by the {self.matrix}"]
        width = max(map(len, self.names))
        for row, (name, value, low, high) in enumerate(self.to_frame().itertuples()):
            share = float(numerical_share(*self._ends(row, self.level)))
            note = share_in_words(share) if np.isfinite(high) else "  not determined"
            estimate = f"{value:<11.{digits(value, high - low)}g}"
            lines.append(f"{name:{width}}  {estimate}  {ends_in_words(low, high)}{note}")
        return lines + self.notes

    def to_frame(self) -> Any:
        """A row for each quantity, with its estimate and its interval."""
        table = data_frame(self.intervals(), ["low", "high"]).T
        table.insert(0, "estimate", list(map(float, map(natural, self.centre, self.logs))))
        return table

    def panels(self) -> list[Panel]:
        """The joint region of each pair of the first seven quantities."""
        return pictures.ellipsoid(self)


def covariance(node: Node, rows: Array, exact: bool) -> Array:
    """`rows H⁻¹ rowsᵀ`, with the full Hessian if `exact`, and else with the Fisher matrix.

    It is NaN if H is not positive. An undetermined quantity has an infinite variance. Collective.
    """
    if (found := node.inverse_hessian(rows, exact)) is None:
        return np.full((len(rows), len(rows)), np.nan)
    matrix, loose = node.space.pair(rows, found[0]), found[1]
    matrix = np.where(np.logical_or.outer(loose, loose), np.nan, (matrix + matrix.T) / 2)
    matrix[loose, loose] = np.inf
    return matrix


def ellipsoid(
    fit: Fit, of: Wanted = None, *, level: float = 0.95, fisher: bool = False
) -> Ellipsoid:
    """The confidence region of a quadratic approximation to the cost. Collective.

    It is exact for a linear model with Gaussian noise, and ignores bounds. Otherwise see `profile`.
    It is widened to take in the discretisation error; see `discretization_shift`.

    Args:
        of: The quantities, as for `profile`. They are linearised at the optimum.
        fisher: Use the Fisher matrix, which leaves out the model's second derivatives, in place of
            the full Hessian. Noise whose density has a kink always takes it.
    """
    require_fit(fit)
    with Run("ellipsoid", fit.problem) as run:
        result, check_shape = quadratic_region(fit, of, level, fisher)
        return run.finish(replace(result, doubts=result.doubts or check_shape()))


def quadratic_region(
    fit: Fit, of: Wanted, level: float, fisher: bool
) -> tuple[Ellipsoid, Callable[[], tuple[Doubt, ...]]]:
    """The ellipsoid with all doubts but that about the cost's shape, and the check for that one."""
    Pivot().quantile(level)  # This refuses a bad level before any work is done.
    if isinstance(fit, IvanovFit):
        raise ValueError("An ellipsoid cannot respect an Ivanov constraint. Use profile.")
    program = program_of(fit, 1e-7)
    problem, wanted = fit.problem, quantities(fit.problem, of)
    needed = 32 * len(wanted) * (len(wanted) + problem.space.size)
    what = f"The covariance of {len(wanted)} quantities"
    check_memory(problem.everyone, needed, what, "Ask for fewer, or use laplace.")
    # One at a time, as each point of a prediction holds a solution and its factorisation.
    points = (Point(quantity.map, fit.x, counted=False) for quantity in wanted)
    centre, rows = map(np.array, zip(*((p.value, p.gradient) for p in points), strict=True))
    optimum, fisher = optimum_of(fit, program), fisher or not problem.has_smooth_noise
    matrix = covariance(optimum, rows, exact=not fisher)
    if np.isnan(matrix.diagonal()).any():
        raise ValueError(
            "The Hessian is not positive here, as on a bound or a saddle, or could not be "
            "inverted. Use fisher=True, or profile."
        )
    distributions, doubts = pivots(optimum, problem, wanted), fit.doubts
    growth = np.sqrt([pivot.inflation for pivot in distributions])
    if problem.space.any((fit.x <= problem.space.lower) | (fit.x >= problem.space.upper)):
        message = "the optimum lies on a bound, which these intervals ignore. Use profile"
        doubts += (Doubt("bounds", message),)
    names, logs = [q.name for q in wanted], [q.log for q in wanted]
    region = (names, logs, centre, growth * matrix * growth[:, None], level)
    used = "Fisher matrix" if fisher else "full Hessian"
    shift = shift_of(fit)
    deviations = growth * np.sqrt(matrix.diagonal().clip(0.0))
    shifts, slacks, unchecked, unsettled = shift.of([q.map for q in wanted], deviations)
    notes, doubts = [*caveats(fit, shift), *unchecked], doubts + shift.doubts + unsettled
    rest = (used, notes, distributions, shifts, shift)
    result = Ellipsoid(problem, *region, *rest, slacks=slacks)

    def spread(duals: Array) -> Array:
        return (optimum.inverse_hessian(duals, not fisher) or [0 * duals])[0]

    intervals = [result._interval(i)._replace(entry=q.entry) for i, q in enumerate(wanted)]
    finite = np.isfinite(matrix.diagonal())
    entries = {q.name: q.entry for q in compress(wanted, finite) if q.entry is not None}
    doubts = doubts or doubts_about_ends(shift, intervals, rows.__getitem__, spread)

    def check_shape() -> tuple[Doubt, ...]:
        found = doubts_about_shape(
            problem, fit.x, model_entries(problem, entries), spread, "ellipsoid"
        )
        is_predicted = finite & [q.entry is None for q in wanted]
        plain = np.sqrt(np.where(is_predicted, matrix.diagonal().clip(0.0), 0.0))
        for i in () if found else widest_predictions(problem, centre, plain):
            lines, name = {0: spread(rows[[i]])[0] / plain[i]}, lambda _, own=names[i]: own
            arguments = wanted[i].map, plain[[i]], lines, spread, name
            if found := doubts_about_predictions(problem, fit.x, *arguments):
                break
        return found

    return replace(result, doubts=doubts), check_shape
