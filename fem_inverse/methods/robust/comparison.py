"""Estimates side by side, judged on fresh scenarios."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.optimize.fit import ConvergenceWarning
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Seed

from . import criteria as kinds
from .averages import scenario_minimum
from .conditions import Conditions, Distributions
from .criteria import Criterion

RESAMPLES, BATCHES = 400, 8
USUAL = (kinds.Mean(), kinds.Variance(), kinds.ConditionalValueAtRisk(), kinds.WorstCase())


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. Its DataFrames have a row for each estimate.

    Attributes:
        values: A column for each criterion, and "misfit": the mean cost without penalties.
        errors: Their Monte Carlo standard errors. Extremes and tiny samples have none.
        gaps, gap_errors: The differences from the first row. All rows share their scenarios, so
            these errors are mostly far smaller.
        costs: For each estimate the cost in each scenario; infinite where the model failed.
        notes: What did not converge or failed.
    """

    problem: Problem
    values: Any
    errors: Any
    gaps: Any
    gap_errors: Any
    costs: Array
    notes: list[str]

    def __repr__(self) -> str:
        def table(values: Any, errors: Any) -> str:
            plus = errors.map(lambda e: f" ± {e:.2g}" if np.isfinite(e) else "")
            return (values.map("{:.5g}".format) + plus).to_string()

        parts = [f"On {self.costs.shape[1]} fresh scenarios:", table(self.values, self.errors)]
        if len(self.values) > 1:
            parts += [f"Less {self.values.index[0]}:", table(self.gaps[1:], self.gap_errors[1:])]
        return "\n".join(parts + self.notes)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw each criterion with two standard errors of its gap to the first row. Collective."""
        names = [plot.plain(name) for name in self.values.index]

        def column(axes: Any, title: str) -> None:
            for i, (v, e) in enumerate(
                zip(self.values[title], self.gap_errors[title], strict=True)
            ):
                axes.errorbar(v, i, xerr=2 * e, fmt="o", color=f"C{i}")
            axes.set_yticks(range(len(names)), names)
            axes.set(title=title, ylim=(len(names) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=4)

        def distributions(axes: Any) -> None:
            shares = np.arange(1, self.costs.shape[1] + 1) / self.costs.shape[1]
            for costs in self.costs:
                axes.step(np.sort(costs), shares, where="post")
            axes.set(xlabel="cost", ylabel="share of scenarios below", title="distributions")

        panels: list[plot.Panel] = [distributions, *(partial(column, title=t) for t in self.values)]
        return plot.figure(self.problem.everyone, panels, path, "; ".join(self.notes))


def compare(
    problem: Problem,
    conditions: Distributions,
    estimates: Mapping[str, Any],
    criteria: Sequence[Criterion] = USUAL,
    *,
    scenarios: int | Mapping[str, Any] = 128,
    design: str = "random",
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    checkpoint: str | Path | None = None,
    progress: bool = True,
) -> Comparison:
    """Run the model at each estimate in the same fresh scenarios. Collective.

    They differ from those of `calibrate` and `explore`, even for the same seed. Errors come from
    the bootstrap. Other arguments are those of `calibrate`.

    Args:
        estimates: By name: results of `calibrate`, `Runs.estimate` or `minimize`, or values.
        criteria: The columns. Relative regret costs one fit for each scenario.
        design: With "sobol" or "lhs" the scenarios are eight independent designs, which are
            resampled whole. That gives far smaller errors where the conditions are few.
    """
    import pandas as pd

    if not isinstance(estimates, Mapping) or not estimates:
        raise TypeError('Give estimates by name, as in {"classical": fit, "robust": robust_fit}.')
    for criterion in criteria:
        kinds.check_criterion(criterion)
        if isinstance(criterion, kinds.MeanConditions | kinds.MostLikelyMinimizer):
            raise ValueError(f"{criterion} is no statistic of the costs. Leave it out.")
    split, groups = Conditions(problem, conditions), problem.tasks(ensemble)
    count = split.count(scenarios)
    held = 8.0 * count * (2 * RESAMPLES + 8 * len(estimates))
    check_memory(problem.comm, held, f"Resampling {count} scenarios", 'Take fewer, with "sobol".')
    rng = np.random.default_rng([int(np.random.default_rng(seed).integers(2**32)), 1])
    if design == "random" or isinstance(scenarios, Mapping) or count < 2:
        sample = split.draw(scenarios, "random", rng)
        batches = np.arange(len(sample))[:, None]
    else:
        size = max(2, -(-count // BATCHES))
        sample = np.vstack([split.draw(size, design, rng) for _ in range(BATCHES)])
        batches = np.arange(len(sample)).reshape(BATCHES, size)
    controls = [split.controls(estimate) for estimate in estimates.values()]
    relative = any(criterion.relative for criterion in criteria)
    settings = {f"estimate {i}": split.nominal.digest(x) for i, x in enumerate(controls)}
    with (
        Checkpoint(
            checkpoint, problem, "compare", settings | {"in": (sample.tolist(), relative)}
        ) as saved,
        progress_bar(groups.everyone, "compare", progress, len(sample)) as bar,
    ):

        def judge(scenario: Array) -> tuple[Array, float, bool]:
            fixed = split.fix(scenario)
            costs = np.array([_cost(fixed, x) for x in controls])
            bar.update(groups.groups)
            if not relative or np.isinf(costs).all():
                return costs, 1.0, True
            least = scenario_minimum(split, scenario, controls[costs.argmin()], tolerance=1e-4)
            return costs, least.cost, least.converged

        rows, least, converged = map(np.array, zip(*saved.map(groups, judge, sample), strict=True))
    costs, units = rows.T, kinds.check_positive(least)
    penalties = np.array([split.nominal.penalty.at(x).value for x in controls])
    columns = {str(c): (c, costs / units if c.relative else costs) for c in criteria}
    if split.nominal.prior:
        columns["misfit"] = (kinds.Mean(), costs - penalties)
    # Resampling one batch fewer than there are makes the variance of a mean unbiased.
    resamples = rng.choice(batches, (RESAMPLES, len(batches) - 1)).reshape(RESAMPLES, -1)
    tables: list[dict] = [{}, {}, {}, {}]
    for title, (criterion, seen) in columns.items():
        with np.errstate(invalid="ignore"):
            value = criterion.value(seen)
            again = np.array([criterion.value(seen[:, chosen]) for chosen in resamples])
            again = again * (np.nan if criterion.over == "box" or len(batches) < 5 else 1.0)
            found = value, again.std(axis=0), value - value[0], (again - again[:, :1]).std(axis=0)
        for table, column in zip(tables, found, strict=True):
            table[title] = column
    notes = [
        f"{n}: NOT CONVERGED" for n, e in estimates.items() if not getattr(e, "converged", True)
    ]
    failed = zip(estimates, np.isinf(costs).sum(axis=1), strict=True)
    trouble = [f"{name}: the model FAILED in {count} scenarios" for name, count in failed if count]
    if not converged.all():
        trouble.append(f"NOT CONVERGED: the least costs of {np.sum(~converged)} scenarios")
    if trouble:
        warnings.warn("; ".join(trouble), ConvergenceWarning, 2)
    values, errors, gaps, gap_errors = (pd.DataFrame(t, index=list(estimates)) for t in tables)
    return Comparison(problem, values, errors, gaps, gap_errors, costs, notes + trouble)


def _cost(problem: Problem, x: Array) -> float:
    try:
        return problem.at(x).value
    except SolveError:
        return np.inf
