"""Estimates side by side, judged on fresh scenarios."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Seed

from . import criteria as kinds
from .averages import missed_minima, scenario_minimum
from .conditions import Conditions, Distributions
from .criteria import Criterion

RESAMPLES = 400
"""So many bootstrap resamples give a standard error to about 4%."""
BATCHES = 8
"""The points of a design depend on each other, so this many whole designs are resampled instead."""
FEWEST_BATCHES = 5
"""From fewer independent scenarios or designs, the bootstrap gives no standard error."""
FIT_TOLERANCE = 1e-4
"""For each scenario's least cost, whose relative error is then far below the sampling error."""

USUAL = (kinds.Mean(), kinds.Variance(), kinds.ConditionalValueAtRisk(), kinds.WorstCase())


@record("Comparison", lambda old: old | {"doubts": tuple(Doubt("stored", n) for n in old["notes"])})
class Comparison(Result):
    """The result of `compare`. Its DataFrames have a row for each estimate.

    Attributes:
        values: A column for each criterion, and "misfit": the mean cost without penalties.
        errors: Their Monte Carlo standard errors. Extremes and tiny samples have none.
        gaps, gap_errors: The differences from the first row. All rows share their scenarios, so
            these errors are mostly far smaller.
        costs: For each estimate the cost in each scenario; infinite where the model failed.
    """

    problem: Problem
    values: Any
    errors: Any
    gaps: Any
    gap_errors: Any
    costs: Array

    @property
    def notes(self) -> list[str]:
        """What did not converge or failed."""
        return list(map(str, self.doubts))

    def lines(self) -> list[str]:
        def table(values: Any, errors: Any) -> str:
            plus = errors.map(lambda e: f" ± {e:.2g}" if np.isfinite(e) else "")
            return (values.map("{:.5g}".format) + plus).to_string()

        headline = f"comparison on {self.costs.shape[1]} fresh scenarios"
        parts = [headline, table(self.values, self.errors)]
        if len(self.values) > 1:
            parts += [f"Less {self.values.index[0]}:", table(self.gaps[1:], self.gap_errors[1:])]
        return "\n".join(parts).splitlines()

    def to_frame(self) -> Any:
        """The `values`."""
        return self.values

    def panels(self) -> list[plot.Panel]:
        """The costs' distributions, and each criterion with two standard errors of its gap."""
        names = [plot.plain(name) for name in self.values.index]

        def column(axes: Any, title: str) -> None:
            for i, (value, error) in enumerate(np.c_[self.values[title], self.gap_errors[title]]):
                axes.errorbar(value, i, xerr=2 * error, fmt="o", color=f"C{i}")
            axes.set_yticks(range(len(names)), names)
            axes.set(title=title, ylim=(len(names) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=4)

        def distributions(axes: Any) -> None:
            shares = np.arange(1, self.costs.shape[1] + 1) / self.costs.shape[1]
            for costs in self.costs:
                axes.step(np.sort(costs), shares, where="post")
            axes.set(xlabel="cost", ylabel="share of scenarios below", title="distributions")

        return [distributions, *(partial(column, title=title) for title in self.values)]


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
    checkpoint: Folder = None,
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
    if not isinstance(estimates, Mapping) or not estimates:
        raise TypeError('Give estimates by name, as in {"classical": fit, "robust": robust_fit}.')
    split, groups = Conditions(problem, conditions), problem.tasks(ensemble)
    for criterion in criteria:
        kinds.check_criterion(criterion, split.nominal)
        if criterion.modal or criterion.over == "mean":
            raise ValueError(f"{criterion} is no statistic of the costs. Leave it out.")
    count = split.count(scenarios)
    held = 8.0 * count * (2 * RESAMPLES + 8 * len(estimates))
    check_memory(problem.comm, held, f"Resampling {count} scenarios", 'Take fewer, with "sobol".')
    rng = np.random.default_rng([int(np.random.default_rng(seed).integers(2**32)), 1])
    batches = _fresh_scenarios(split, scenarios, design, rng)
    sample, controls = np.concatenate(batches), list(map(split.controls, estimates.values()))
    split = split.refined(controls)
    relative = any(criterion.relative for criterion in criteria)
    settings: Any = {f"estimate {i}": split.nominal.digest(x) for i, x in enumerate(controls)}

    def judge(scenario: Array) -> tuple[Array, float, bool]:
        """Each estimate's cost and, if it is needed, the least cost and whether that converged."""
        fixed = split.fix(scenario)
        costs = fixed.cost.values(np.array(controls))[:, 0]
        costs[~np.isfinite(costs)] = np.inf
        if not relative or np.isinf(costs).all():
            return costs, 1.0, True
        least = scenario_minimum(fixed, controls[costs.argmin()], tolerance=FIT_TOLERANCE)
        return costs, least.cost, least.converged

    settings |= {"in": (sample.tolist(), relative)}
    with Run("compare", problem, settings, checkpoint, progress, groups, len(sample)) as run:
        rows, least, converged = map(np.array, zip(*run.map(judge, sample), strict=True))
        costs, units = rows.T, kinds.check_least_costs(least)
        columns = {str(c): (c, costs / units if c.relative else costs) for c in criteria}
        if split.nominal.prior:
            penalties = np.array([split.nominal.penalty.at(x).value for x in controls])
            columns["misfit"] = (kinds.Mean(), costs - penalties)
        tables = _bootstrap(columns, list(estimates), len(batches), rng)
        doubts = (*_doubts(estimates, costs), *split.surrogate_doubts(controls[0]))
        doubts += tuple(missed_minima(converged.tolist()))
        return run.finish(Comparison(problem, *tables, costs, doubts=doubts))


def _fresh_scenarios(split: Conditions, scenarios: Any, design: str, rng: Seed) -> Array:
    """Independent batches of scenarios, with the axes (batch, scenario, entry)."""
    count = split.count(scenarios)
    if design == "random" or isinstance(scenarios, Mapping) or count < 2:
        return split.draw(scenarios, "random", rng)[:, None]
    return np.array([split.draw(max(2, -(-count // BATCHES)), design, rng) for _ in range(BATCHES)])


def _bootstrap(
    columns: Mapping[str, tuple[Criterion, Array]], names: list[str], batches: int, rng: Any
) -> tuple[Any, Any, Any, Any]:
    """Tables of each criterion of its costs and of its gaps to the first row, each with errors."""
    # Resampling one batch fewer than there are makes the variance of a mean unbiased.
    resamples, found = rng.choice(batches, (RESAMPLES, batches - 1)), {}
    for title, (criterion, costs) in columns.items():
        parts = costs.reshape(len(names), batches, -1)
        with np.errstate(invalid="ignore"):
            value = criterion.value(costs)
            resampled = (parts[:, chosen].reshape(len(names), -1) for chosen in resamples)
            again = np.array([criterion.value(sample) for sample in resampled])
            # The bootstrap does not work for extremes.
            again = again * (np.nan if criterion.extreme or batches < FEWEST_BATCHES else 1.0)
            found[title] = value, again.std(0), value - value[0], (again - again[:, :1]).std(0)
    table = lambda i: data_frame({title: four[i] for title, four in found.items()}, index=names)
    return table(0), table(1), table(2), table(3)


def _doubts(estimates: Mapping[str, Any], costs: Array) -> Iterator[Doubt]:
    """The estimates' own doubts, and their failures in the fresh scenarios, under their names."""
    for (name, estimate), failures in zip(estimates.items(), np.isinf(costs).sum(1), strict=True):
        if isinstance(estimate, Result):
            yield from (replace(doubt, source=str(name)) for doubt in estimate.doubts)
        if failures:
            yield Doubt("failed_solves", f"the model FAILED in {failures} scenarios", str(name))
