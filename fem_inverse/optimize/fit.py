"""Fitting a problem, and the result."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from mpi4py import MPI

from fem_inverse.diagnostics.findings import Finding, examine, too_narrow
from fem_inverse.diagnostics.leverage import HatMatrix, SingularFisherMatrix
from fem_inverse.diagnostics.table import residual_panels, residual_table
from fem_inverse.diagnostics.vanishing import doubts_if_vanishing
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.results import plot
from fem_inverse.results.result import PointEstimate, Result, data_frame
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.counters import Counts
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Readings, Vector, allsum

from .all_at_once import AllAtOnce
from .constrained.program import Node, Program
from .descent import Callback, Descent, Iterate, descend
from .head_start import head_start
from .runaways import Runaway, runaways
from .time_grids import on_checked_grids


@record("Fit")
class Fit(PointEstimate, Result):
    """The result of `minimize`. Printing is not collective; all else is.

    Attributes:
        x: Where it ended, as the problem's flat vector.
        cost: The cost there.
        history: The cost, gradient norm and step fraction of each iterate, from the start.
        predictions: The model's readings, by the name of their measurements.
        chi2: The sum of squared residuals in units of σ.
        counts: The work done.
        runaways: The scalars that ran towards zero or infinity. Each has a doubt of the kind
            "runaway".
    """

    problem: Problem
    x: Vector
    cost: float
    history: list[Iterate]
    predictions: Readings
    chi2: float
    counts: Counts
    _estimates: list[str]
    runaways: tuple[Runaway, ...] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, problem: Problem, descent: Descent, counts: Counts, **more: Any) -> Self:
        """The result of a descent, with the doubts about its end. `more` sets further fields."""
        point, predictions = descent.point, problem.predictions(descent.point)
        chi2 = sum(noise.chi2(predictions[n]) for n, noise in problem.noise_at(point.x).items())
        ran = runaways(problem, point, descent.diagonal)
        lines = describe(problem, point.x, point.gradient)
        doubts = (*(r.doubt(problem) for r in ran), *problem.doubts_at(point.x), *descent.doubts)
        doubts += () if ran else doubts_if_vanishing(problem, point.x, predictions)
        fields = {"cost": point.value, "doubts": doubts, "checked": descent.checked} | more
        fields |= {"history": descent.history, "predictions": predictions, "chi2": chi2}
        return cls(problem, point.x, counts=counts, _estimates=lines, runaways=ran, **fields)

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    def solve(self, experiment: str | None = None) -> Any:
        """The state of the fitted model, as `model.solve` gives it."""
        model = self.problem.model(experiment)
        entries = self.problem.entries(self.x)
        return model.solve(**{name: entries[name] for name in model.parameters})

    def lines(self) -> list[str]:
        lines = [f"a fit in {self.iterations} iterations", f"cost  {self.cost:.10g}"]
        lines += [line.strip() for line in self._estimates]
        if noise := self.problem.noise.values():
            readings, missing = sum(n.count for n in noise), sum(n.missing for n in noise)
            misfit = f"misfit  χ² = {self.chi2:.6g} for {readings} readings"
            # Noise that was fitted to the residuals matches their size whatever the model is.
            if self.problem.noise_unknowns:
                misfit = (
                    f"misfit  {readings} readings, whose noise was estimated from the residuals"
                )
            else:
                misfit += f": {np.sqrt(self.chi2 / max(readings, 1)):.3g} times the noise"
            lines.append(misfit + (f"; {missing} without a value skipped" if missing else ""))
        lines += [line for finding in self.findings for line in finding.lines()]
        return lines + too_narrow(self.findings)

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """What the residuals say against the model and its noise. It is not collective.

        Findings are no doubts: a fit that has reached its minimum is `converged` in spite of them.
        """
        return examine(self.problem, self.x, self.predictions, self.chi2)

    def program(self, tolerance: float, all_at_once: bool = False) -> Program:
        """For the library's methods: what the fit has minimised."""
        problem = self.problem.with_duals()
        cost = AllAtOnce(problem.cost, problem.everyone, all_at_once)
        return Program(problem, problem.space, cost, tolerance)

    def require_cost(self, cost: float) -> None:
        """For the library's methods: refuse to build on the fit if its cost has since changed."""
        # These limits are far above the error of any solve, and far below any threshold.
        if abs(cost - self.cost) > 0.01 + 1e-4 * abs(self.cost):
            raise ValueError(
                f"The fit's cost is {self.cost:.6g}, but the model now gives {cost:.6g} there. "
                "If it has several solutions, as an all-at-once fit may find, give it a guess= "
                "near the fitted one. If it has been changed, fit again."
            )

    def node(self, program: Program) -> Node:
        """For the library's methods: the fit as an iterate of its program."""
        return Node(program, program.pack(self.x))

    def hat_matrix(self) -> HatMatrix:
        """For the library's methods: the matrix whose diagonal holds the leverages."""
        self._check_readings()
        return HatMatrix(self.problem, self.x, self.node(self.program(1e-7)).inverse_hessian)

    def _check_readings(self) -> None:
        if not self.problem.noise:
            raise ValueError(
                "This fit has only a cost and no measurements, so it has no residuals."
            )

    def residual_table(self) -> Any:
        """A DataFrame with a row for each reading, indexed by its measurements and its row in them.

        The columns are experiment, sensor, time, the coordinates, value, prediction, residual,
        leverage, and file and line if there are any. The residual is the value less the prediction,
        standardised by the noise. The leverages of a field take solves, and are NaN if neither the
        readings nor a prior hold it.
        """
        try:
            leverages = self.hat_matrix().leverages()
        except SingularFisherMatrix:
            leverages = np.full(self.problem.forward.codomain.size, np.nan)
        return residual_table(self.problem, self.x, self.predictions, leverages)

    def plot_residuals(self, path: str | Path | None = None) -> Any:
        """Draw the residuals in time or in space, against the predictions, and as a normal plot."""
        self._check_readings()
        panels = residual_panels(self.problem, self.x, self.predictions, self.findings)
        return plot.figure(self.everyone, panels, path, "" if self.converged else "NOT CONVERGED")

    def to_frame(self) -> Any:
        """A row for each entry of the scalars, with its estimate and whether it is at a bound."""
        space, estimates = self.problem.space, self.problem.entries(self.x)
        at_bound = (self.x <= space.lower) | (self.x >= space.upper)
        columns = {"estimate": space.join(estimates), "at a bound": at_bound}
        table = data_frame(columns)[space.ones(space.scalars) > 0]
        return table.set_axis(entry_labels(self.problem.parameters))

    def panels(self) -> list[plot.Panel]:
        """The fields, the fit to the data and the convergence."""
        panels = self._field_panels()
        panels += plot.reading_panels(self.problem, self.predictions)
        if self.iterations or not panels:  # The fit of a chosen weight has no history.
            norms = [iterate.gradient_norm for iterate in self.history]
            panels.append(partial(plot.convergence, norms=norms))
        return panels

    def write(self, path: str | Path) -> Path:
        """Write the estimated fields and the final states into one file for ParaView."""
        fields = {n: self[n] for n, block in self.problem.space.blocks.items() if block.distributed}
        for experiment in self.problem.models:
            fields[f"state {experiment}".strip()] = self.solve(experiment).final
        model = next(iter(self.problem.models.values()))
        if not self.converged:
            fields = {f"{name} (not converged)": field for name, field in fields.items()}
        return self.problem.once(lambda: model.write(path, fields))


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
            low = comm.allreduce(entries.min(initial=np.inf), MPI.MIN)
            high = comm.allreduce(entries.max(initial=-np.inf), MPI.MAX)
            text = f"field of {block.dimension} values from {low:.4g} to {high:.4g}"
        note = " (at a bound)" if block.dimension == 1 else f" ({bound} at a bound)"
        note = note if bound else ""
        part = problem.space.slices[name]
        felt = gradient is None or gradient[part].any() or (x[part] != problem.initial[part]).any()
        if not comm.allreduce(bool(felt)) and name not in problem.prior:
            note += " (still its start: the cost has no slope in it)"
        lines.append(f"  {name}  {text}{note}")
    return lines


def minimize(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    method: str = "newton",
    formulation: str = "reduced",
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    checkpoint: Folder = None,
) -> Fit:
    """Find the least cost within the bounds. Collective.

    Where a model chooses its time steps, they are checked at the optimum and refined as needed. The
    result's `problem` has the final ones.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations.
        method: "newton" starts as Gauss-Newton and goes over to the full Hessian when that slows
            down; "gauss_newton" never does; "lbfgs" needs gradients only.
        formulation: "reduced" solves the model at every iterate. "all_at_once" keeps the states as
            unknowns too, and so never solves a nonlinear state equation.
        tolerance: Stop when the Newton decrement has fallen by this factor and the next step
            promises no change worth making.
        max_iterations: By default 200, or 2000 for "lbfgs", on each time grid.
        callback: Called on every rank with each accepted point and its record.
        progress: Show progress once the fit has taken a few seconds.
        checkpoint: A folder to keep the progress in. The same call then resumes from it.
    """
    x = first_vector(problem, start)
    settings = {"the solver": method, "the tolerance": tolerance, "the start": problem.digest(x)}
    # A given start may be close already, and whoever counts or watches steps means true ones.
    is_plain = start is None and callback is None and max_iterations is None
    is_plain &= method != "lbfgs" and formulation == "reduced"
    with Run("minimize", problem, settings, checkpoint, progress) as run:

        def solve(problem: Problem, x: Array, key: str, **rule: Any) -> Descent:
            rule |= {"max_iterations": max_iterations, "formulation": formulation}
            first = head_start(problem, x, method, run) if is_plain and not run.load(key) else x
            return descend(problem, first, method, callback=callback, run=run, key=key, **rule)

        problem, descent = on_checked_grids(problem, x, solve, tolerance, run)
        return run.finish(Fit.of(problem, descent, run.counts))


def first_vector(problem: Problem, start: Mapping[str, Any] | Array | None) -> Array:
    """The `x` that a solver starts from."""
    if not problem.parameters:
        raise ValueError("The problem has no unknowns. Declare a Scalar or a Field in the model.")
    return problem.vector(start)
