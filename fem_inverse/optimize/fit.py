"""Fitting a problem, and the result."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.counters import Counts, count
from fem_inverse.runtime.doubts import ConvergenceWarning
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Readings, Vector, allsum

from .descent import Descent, Iterate
from .merit import descender
from .primal_dual import primal_dual


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `minimize`. Printing is not collective; all else is.

    Attributes:
        x: Where it ended, as the problem's flat vector.
        cost: The cost there.
        reason: Why it stopped.
        history: The cost, gradient norm and step fraction of each iterate, from the start.
        predictions: The model's readings, by the name of their measurements.
        chi2: The sum of squared residuals in units of σ.
        counts: The work done.
    """

    problem: Problem
    x: Vector
    cost: float
    converged: bool
    reason: str
    history: list[Iterate]
    predictions: Readings
    chi2: float
    counts: Counts
    _estimates: list[str]

    @classmethod
    def of(cls, problem: Problem, descent: Descent, counts: Counts) -> "Fit":
        descent = _vetted(problem, descent)
        point, predictions = descent.point, problem.predictions(descent.point)
        levels = problem.noise_levels(point.x)
        chi2 = sum(
            n.sum_of_squares(predictions[k]) / levels[k] ** 2 for k, n in problem.noise.items()
        )
        outcome = (point.x, point.value, descent.converged, descent.reason, descent.history)
        return cls(
            problem, *outcome, predictions, chi2, counts, describe(problem, point.x, point.gradient)
        )

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @cached_property
    def values(self) -> Named:
        """The estimates by name: numbers, arrays and DOLFINx Functions."""
        return self.problem.unpack(self.x)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def solve(self, experiment: str | None = None) -> Any:
        """The state of the fitted model, as `model.solve` gives it."""
        model: Any = self.problem.model(experiment)
        entries = self.problem.entries(self.x)
        return model.solve(**{name: entries[name] for name in model.parameters})

    def __repr__(self) -> str:
        verdict = "Converged" if self.converged else "NOT CONVERGED"
        lines = [f"{verdict} after {self.iterations} iterations: {self.reason}"]
        lines += [f"  cost  {self.cost:.10g}", *self._estimates]
        if noise := self.problem.noise.values():
            readings, missing = sum(n.count for n in noise), sum(n.missing for n in noise)
            ratio = np.sqrt(self.chi2 / max(readings, 1))
            misfit = f"  misfit  χ² = {self.chi2:.6g} for {readings} readings"
            misfit += f": {ratio:.3g} times the noise"
            misfit += " (σ is estimated)" if any(n.unknown for n in noise) else ""
            lines.append(misfit + (f"; {missing} without a value skipped" if missing else ""))
            if self.chi2 > readings + 5 * np.sqrt(2 * readings):
                lines.append("  The model misses the data by more than their noise explains.")
        return "\n".join(lines)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the fields, the fit to the data and the convergence. The Figure is on rank 0."""
        return plot.fit(self, path)

    def write(self, path: str | Path) -> Path:
        """Write the estimated fields and the final states into one file for ParaView."""
        fields = {n: v for n, v in self.values.items() if hasattr(v, "function_space")}
        for experiment in self.problem.models:
            fields[f"state {experiment}".strip()] = self.solve(experiment).final
        model: Any = next(iter(self.problem.models.values()))
        if not self.converged:
            fields = {f"{name} (not converged)": field for name, field in fields.items()}
        return self.problem.once(lambda: model.write(path, fields))


def _vetted(problem: Problem, descent: Descent) -> Descent:
    """Withdraw the verdict where the cost has no minimum, or no derivative. Collective."""
    if name := _collapsed(problem, descent.point.x):
        reason = f"the model meets the data exactly, so {name!r} falls to zero. Fix it or bound it"
        return replace(descent, converged=False, reason=reason)
    entries = problem.entries(descent.point.x)
    models: list[Any] = [m for m in problem.models.values() if hasattr(m, "on_kink")]
    if not any(m.on_kink({name: entries[name] for name in m.parameters}) for m in models):
        return descent
    reason = (
        "the state lies on a kink of the model (ReLU, max or min), where a smooth method cannot "
        f"tell whether it is optimal. Use nonsmooth_descent. It stopped as {descent.reason}"
    )
    return replace(descent, converged=False, reason=reason)


def describe(problem: Problem, x: Array, gradient: Array | None = None) -> list[str]:
    """One line for each unknown."""
    lines, comm = [], problem.comm
    for name, entries in problem.entries(x).items():
        block, variable = problem.space.blocks[name], x[problem.space.slices[name]]
        bound = int(np.sum((variable <= block.lower) | (variable >= block.upper)))
        if block.distributed is None:
            text = np.array2string(entries, threshold=12, formatter={"all": "{:.6g}".format})
            text = text.strip("[]") if block.size == 1 else text
        else:
            bound = int(allsum(comm, bound))
            ends = np.array(
                comm.allgather([entries.min(initial=np.inf), entries.max(initial=-np.inf)])
            )
            low, high = ends[:, 0].min(), ends[:, 1].max()
            text = f"field of {block.dimension} values from {low:.4g} to {high:.4g}"
        note = (
            ""
            if not bound
            else " (at a bound)"
            if block.dimension == 1
            else f" ({bound} at a bound)"
        )
        part = problem.space.slices[name]
        felt = gradient is None or gradient[part].any() or (x[part] != problem.initial[part]).any()
        if not comm.allreduce(bool(felt)) and name not in problem.prior:
            note += " (still its start: the cost has no slope in it)"
        lines.append(f"  {name}  {text}{note}")
    return lines


def _collapsed(problem: Problem, x: Array) -> str | None:
    """An estimated σ that has fallen to rounding. The cost has no minimum then."""
    for name, sigma in problem.noise_levels(x).items():
        noise = problem.noise[name]
        if noise.unknown in problem.parameters and noise.count:
            free = sigma > problem.parameters[noise.unknown].limits[0][0]
            if free and noise.count * sigma**2 < 1e-22 * noise.sum_of_squares(0 * noise.values):
                return noise.unknown
    return None


def minimize(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    method: str = "newton",
    formulation: str = "reduced",
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    callback: Callable[[Point, Iterate], None] | None = None,
    progress: bool = True,
    checkpoint: str | Path | None = None,
) -> Fit:
    """Find the least cost within the bounds. Collective.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations.
        method: "newton" starts as Gauss-Newton and goes over to the full Hessian when that slows
            down; "gauss_newton" never does; "lbfgs" needs gradients only.
        formulation: "reduced" solves the model at every iterate. "all_at_once" keeps the states as
            unknowns too, and so never solves a nonlinear state equation.
        tolerance: Stop when the gradient has fallen by this factor and the next step promises no
            change worth making.
        max_iterations: By default 200, or 2000 for "lbfgs".
        callback: Called on every rank with each accepted point and its record.
        progress: Show progress once the fit has taken a few seconds.
        checkpoint: A folder to keep the progress in. The same call then resumes from it.
    """
    if not problem.parameters:
        raise ValueError("The problem has no unknowns. Declare a Scalar or a Field in the model.")
    x = problem.vector(start)
    settings = {"the solver": method, "the tolerance": tolerance, "the start": problem.digest(x)}
    with (
        Checkpoint(checkpoint, problem, "minimize", settings) as saved,
        count() as counts,
        progress_bar(problem.everyone, "fit", progress) as bar,
    ):

        def report(point: Point, iterate: Iterate) -> None:
            bar.set_postfix(cost=iterate.cost, gradient=iterate.gradient_norm, refresh=False)
            bar.update()
            if callback is not None:
                callback(point, iterate)

        solved, advance = primal_dual(problem, report)
        descent = descender(formulation)(
            solved, x, method, tolerance, max_iterations, advance, saved
        )
    fit = Fit.of(problem, descent, counts)
    if not fit.converged:
        warnings.warn(f"The fit did not converge: {fit.reason}", ConvergenceWarning, 2)
    return fit
