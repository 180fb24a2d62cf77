"""Choosing a weight by a rule, sweeping over weights, and the results."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.optimize.descent import Descent, Iterate
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.runtime.counters import Counts, count
from fem_inverse.runtime.doubts import ConvergenceWarning, Doubt
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Vector

from .linear import fits_of
from .rules import Rule, Search
from .tikhonov import On, Tikhonov, scaled, weighable

COARSEST = 0.1
"""The first mesh size, and the greatest."""
SAME_MESH = 1.1
"""A mesh is kept while the size that the weight asks for is within this factor of its own."""


@dataclass(frozen=True, eq=False, repr=False)
class WeightChoice:
    """The result of `choose_weight`. Printing is not collective; all else is.

    Attributes:
        problem: The problem as it was declared, or as it was last built.
        weight: λ in `‖residual‖ₙ² + λ ‖x‖²`. If not `converged`, only where the search stopped.
        factor: What multiplies the penalties of the unknowns `on` in the problem's cost.
        x: The fit at that weight.
        residual, norm: Its root-mean-square residual, and the root of twice its declared penalty.
        path: A DataFrame with a row for each weight that was tried, in order.
    """

    problem: Problem
    rule: str
    on: list[str]
    weight: float
    factor: float
    x: Vector
    residual: float
    norm: float
    converged: bool
    reason: str
    path: Any
    counts: Counts

    @cached_property
    def fit(self) -> Fit:
        """The Fit of the problem with its penalties at the chosen weight."""
        problem = scaled(self.problem, self.on, self.factor)
        point = problem.at(self.x)
        history = [Iterate(point.value, problem.space.dual_norm(point.gradient), 0.0)]
        doubts = () if self.converged else (Doubt("weight", self.reason),)
        return Fit.of(problem, Descent(point, history, doubts, self.reason), self.counts)

    @cached_property
    def values(self) -> Any:
        """The estimates by name: numbers, arrays and DOLFINx Functions."""
        return self.problem.unpack(self.x)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __repr__(self) -> str:
        head = f"Weight {self.weight:.4g}" if self.converged else "NO WEIGHT FOUND"
        where = "" if self.converged else f"  stopped at  {self.weight:.4g}\n"
        return (
            f"{head} by the rule {self.rule}: {self.reason}\n{where}"
            f"  residual  {self.residual:.5g}\n  norm  {self.norm:.5g}\n"
            f"  factor on the penalty of {', '.join(self.on)}  {self.factor:.5g}"
        )

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the fields, the search and the L-curve. The Figure is on rank 0."""
        panels: list[plot.Panel] = []
        for name, entries in self.problem.entries(self.x).items():
            for title, picture in self.problem.parameters[name].pictures(entries, name).items():
                panels.append(partial(plot.field, picture=picture, title=title))
        if len(self.path):
            panels.append(self._search)
        if len(self.path) and self.rule != "self_consistent":
            mark = (self.residual, self.norm)
            panels.append(partial(_l_curve, table=self.path, mark=mark))
        title = f"weight {self.weight:.3g}" if self.converged else "NO WEIGHT FOUND"
        panels = panels or [lambda axes: axes.set_axis_off()]
        return plot.figure(self.problem.everyone, panels, path, f"{title} ({self.rule})")

    def _search(self, axes: Any) -> None:
        if self.rule == "self_consistent":
            plot.convergence(axes, list(self.path["weight"]), "weight")
            return
        column = {"gcv": "gcv", "l_curve": "curvature"}.get(self.rule, "residual")
        table = self.path.sort_values("weight")
        axes.loglog(table["weight"], table[column], ".-")
        axes.axvline(self.weight, color="C1" if self.converged else "C3", linestyle="--")
        axes.set(
            xlabel="weight", ylabel=column, yscale="linear" if column == "curvature" else "log"
        )


def _l_curve(axes: Any, table: Any, mark: tuple[float, float] | None = None) -> None:
    table = table.sort_values("weight")
    axes.loglog(table["residual"], table["norm"], ".-")
    if mark is not None:
        axes.plot(*mark, "o", color="C1")
    axes.set(title="L-curve", xlabel="residual", ylabel="norm")


def _estimates(
    problem: Problem, family: Tikhonov, x: Array, residual: float
) -> tuple[Array, float]:
    """`x` with the noise levels that were held, scaled to fit the residual; and that scale."""
    if family.problem.space.blocks.keys() == problem.space.blocks.keys():
        return x, 1.0
    unknown = all(noise.unknown in problem.parameters for noise in problem.noise.values())
    scale = residual / family.sigma if unknown and residual else 1.0
    parts = family.problem.space.split(x)
    for name, start in problem.space.split(problem.initial).items():
        if name not in parts:
            parts[name] = start + np.log(scale) if problem.parameters[name].log else start * scale
    return problem.space.join(parts), scale


def with_weight(problem: Problem, weight: float, *, on: On = None) -> Problem:
    """The problem with the cost `‖residual‖ₙ² + weight ‖x‖²`, up to a factor. Collective.

    Unknown noise levels are fixed at their starting values. See `choose_weight`.
    """
    return Tikhonov(weighable(problem), on).weighted(weight)


def choose_weight(
    problem: Problem | Callable[[float], Problem],
    rule: str | None = None,
    *,
    on: On = None,
    bounds: tuple[float, float] | None = None,
    start: float | None = None,
    sigma: float | None = None,
    norm: float | None = None,
    decay: float | None = None,
    safety: float = 1.0,
    seed: int = 0,
    progress: bool = True,
) -> WeightChoice:
    """Choose λ in `‖residual‖ₙ² + λ ‖x‖²`, and fit at it. Collective.

    `‖·‖ₙ` is the root mean square over the readings, and `‖x‖²` twice the penalty: declare that
    with the weight 1. A rule that finds no answer warns, and its result is not `converged`.

    Args:
        problem: A problem, or a function that builds it for a mesh size h. The mesh then follows
            the weight as `h = λ^(1/4)`, up to 0.1.
        rule: By default "evidence", or "self_consistent" where the mesh follows the weight.
            "discrepancy" and "a_priori" need the noise level, and "evidence" uses it if it is
            known; "self_consistent", "gcv" and "l_curve" do not depend on its size.
        on: The unknowns whose penalties are weighed; by default the fields.
        bounds: The least and the greatest weight to try.
        start: The first weight of "evidence", "self_consistent" and "discrepancy".
        sigma: The noise level, in place of that of the measurements.
        norm: For "a_priori": `‖x‖` of the true solution, or a guess.
        decay: For that and "self_consistent": α, where the squared singular values fall like
            k^-α. By default 4/d, as for the thin plate and the parabolic source in d dimensions.
        safety: For "discrepancy": the residual to reach, in units of the noise level.
        seed: For "evidence" and "gcv", which estimate a large problem's trace from random probes.
    """
    import pandas as pd

    rule = rule or ("self_consistent" if callable(problem) else "evidence")
    options = Rule(rule, bounds, start, sigma, norm, decay, safety, seed)
    build, size, path = problem if callable(problem) else None, COARSEST, []
    with count() as counts:
        for _ in range(10):
            current: Any = problem if build is None else build(size)
            family = fits_of(weighable(current), on)
            unknown = len(family.problem.parameters) < len(current.parameters)
            if unknown and sigma is None and rule in ("discrepancy", "a_priori"):
                raise ValueError(f"The rule {rule} needs a known noise level. Give sigma=.")
            options = replace(options, estimated=unknown and sigma is None)
            with progress_bar(current.everyone, "weights", progress) as bar:
                search = Search(options, family, bar.update)
                weight, converged, reason = search.run()
            path += [row if build is None else row | {"h": size} for row in search.path]
            # A coarse mesh may hide the answer, but a failed search does not say how fine to go.
            wanted = min(weight**0.25, COARSEST) if converged else min(size, COARSEST / 3)
            if build is None or 1 / SAME_MESH < wanted / size < SAME_MESH:
                break
            size, options = wanted, replace(options, start=weight if converged else start)
        else:
            converged, reason = False, "the weight and the mesh size do not settle"
        solution = family.solve(weight)
        if converged and not solution.converged:
            converged, reason = False, f"the fit at the weight {weight:.3g} did not converge"
        x, scale = _estimates(current, family, solution.vector(), solution.residual)
    if not converged:
        warnings.warn(f"The rule {rule} found no weight: {reason}", ConvergenceWarning, 2)
    chosen = weight, family.factor(weight) / scale**2, x, solution.residual, solution.norm
    table = pd.DataFrame(path).drop_duplicates(ignore_index=True)
    return WeightChoice(current, rule, family.names, *chosen, converged, reason, table, counts)


@dataclass(frozen=True, eq=False, repr=False)
class WeightSweep:
    """The result of `sweep_weights`. `sweep[i]` has the estimates at the i-th weight, by name.

    Attributes:
        table: A DataFrame of weight, factor, residual, norm and converged; see `WeightChoice`.
        x: The fits, one a row.
    """

    problem: Problem
    table: Any
    x: Vector
    counts: Counts

    @property
    def converged(self) -> bool:
        return bool(self.table["converged"].all())

    def __getitem__(self, row: int) -> Any:
        return self.problem.unpack(self.x[row])

    def __repr__(self) -> str:
        verdict = "All converged" if self.converged else "NOT ALL CONVERGED"
        return f"{verdict}\n{self.table.to_string(float_format='{:.5g}'.format)}"

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the L-curve. Collective; the Figure is on rank 0."""
        title = "" if self.converged else "NOT ALL CONVERGED"
        return plot.figure(
            self.problem.everyone, [partial(_l_curve, table=self.table)], path, title
        )


def sweep_weights(
    problem: Problem,
    weights: ArrayLike,
    *,
    on: On = None,
    progress: bool = True,
) -> WeightSweep:
    """Fit at each of several weights, sharing the work; see `choose_weight`. Collective."""
    import pandas as pd

    wanted = np.array(weights, dtype=float).ravel()
    if not (len(wanted) and ((wanted > 0) & np.isfinite(wanted)).all()):
        raise ValueError(f"weights must be positive numbers, not {weights!r}.")
    with count() as counts, progress_bar(problem.everyone, "weights", progress, len(wanted)) as bar:
        family = fits_of(weighable(problem), on)
        for weight in np.sort(wanted)[::-1]:  # each fit is a good start for a rougher one
            family.solve(weight)
            bar.update()
    solutions = [family.solve(weight) for weight in wanted]
    x, scales = zip(
        *(_estimates(problem, family, s.vector(), s.residual) for s in solutions), strict=True
    )
    table = pd.DataFrame({"weight": wanted, "factor": family.factor(wanted) / np.square(scales)})
    for column in ("residual", "norm", "converged"):
        table[column] = [getattr(solution, column) for solution in solutions]
    if failed := list(wanted[~table["converged"]]):
        warnings.warn(f"The fits at the weights {failed} did not converge.", ConvergenceWarning, 2)
    return WeightSweep(problem, table, np.array(x), counts)
