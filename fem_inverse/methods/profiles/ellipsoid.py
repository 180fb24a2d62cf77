"""Confidence ellipsoids and intervals from the curvature at the optimum."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.constrained.program import Node
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array

from . import pictures
from .quantities import Wanted, caveats, natural, optimum_of, program_of, quantities, threshold


@dataclass(frozen=True, eq=False, repr=False)
class Ellipsoid:
    """The result of `ellipsoid`. Only `plot` is collective.

    Attributes:
        logs: For each quantity, whether `centre` and `covariance` hold its logarithm.
        covariance: A quantity that the data do not determine has an infinite variance.
        matrix: Which curvature was used.
    """

    problem: Problem
    names: list[str]
    logs: list[bool]
    centre: Array
    covariance: Array
    level: float
    matrix: str
    notes: list[str]

    def intervals(self, level: float | None = None) -> dict[str, tuple[float, float]]:
        """The interval of each quantity on its own, on the natural scale."""
        rise = threshold(self.level if level is None else level)
        half = np.sqrt(2 * rise * self.covariance.diagonal())
        ends = map(natural, np.column_stack([self.centre - half, self.centre + half]), self.logs)
        return {
            n: (float(low), float(high)) for n, (low, high) in zip(self.names, ends, strict=True)
        }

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
        if np.linalg.eigvalsh(correlation).min(initial=1) < 1e-12:
            raise ValueError(
                f"One of {list(values)} is constant or fixed by the others, so their joint region "
                "has no inside. Leave it out."
            )
        offset = (given - self.centre[rows]) / std
        rise = threshold(self.level if level is None else level, max(len(rows), 1))
        return bool(offset @ np.linalg.solve(correlation, offset) <= 2 * rise)

    def __repr__(self) -> str:
        lines = [f"{100 * self.level:g}% intervals by the {self.matrix}"]
        width, estimates = max(map(len, self.names)), map(natural, self.centre, self.logs)
        for (name, (low, high)), value in zip(self.intervals().items(), estimates, strict=True):
            note = "" if np.isfinite(high) else "  not determined"
            lines.append(f"  {name:{width}}  {value:<11.6g}  [{low:.6g}, {high:.6g}]{note}")
        return "\n".join(lines + [f"  {note}" for note in self.notes])

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the joint region of each pair of the first seven quantities."""
        return pictures.ellipsoid(self, path)


def covariance(node: Node, rows: Array, exact: bool) -> Array:
    """`rows H⁻¹ rowsᵀ`, or NaN if the Hessian is not positive. Collective."""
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

    Args:
        of: The quantities, as for `profile`. They are linearised at the optimum.
        fisher: Use the Fisher matrix, which leaves out the model's second derivatives, in place of
            the full Hessian.
    """
    threshold(level)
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
    matrix = covariance(optimum_of(fit, program), rows, exact=not fisher)
    if np.isnan(matrix.diagonal()).any():
        raise ValueError(
            "The Hessian is not positive here, as on a bound or a saddle, or could not be "
            "inverted. Use fisher=True, or profile."
        )
    notes = caveats(fit)
    if problem.space.any((fit.x <= problem.space.lower) | (fit.x >= problem.space.upper)):
        notes.append("The optimum lies on a bound, which these intervals ignore. Use profile.")
    names, logs = [q.name for q in wanted], [q.log for q in wanted]
    used = "Fisher matrix" if fisher else "full Hessian"
    return Ellipsoid(problem, names, logs, centre, matrix, level, used, notes)
