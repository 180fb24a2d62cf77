"""Robust calibration on a sample of scenarios, with adjoint derivatives: for many unknowns."""

import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.maps import Linearization, Stack, Stacked, Sum
from fem_inverse.optimize.descent import Descent, Iterate, descend
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.problem.priors.prior import Penalties
from fem_inverse.problem.problem import Problem
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Block, Seed, Space, Vector

from . import criteria
from .conditions import EXCHANGES, Conditions, Distributions
from .criteria import Criterion
from .estimates import ParetoFront, RobustFit, mode, undominated
from .smoothing import Statistic


class Costs(Stack):
    """The Map from the controls to the cost in each scenario. Groups share the scenarios out."""

    def __init__(self, conditions: Conditions, scenarios: Array, ensemble: Ensemble) -> None:
        self.conditions, self.scenarios = conditions, scenarios
        super().__init__([conditions.fix(scenario).cost for scenario in scenarios], ensemble)

    def _layout(self) -> tuple[Space, list[slice]]:
        count = len(self.maps)
        space = Space(self.domain.comm, {"costs": Block(count)})
        return space, [slice(i, i + 1) for i in range(count)]

    def at(self, x: Array) -> Stacked:
        def solve(index: int) -> Linearization:
            try:
                return self.maps[index].at(x)
            except SolveError as error:
                where = self.conditions.describe(self.scenarios[index])
                raise SolveError(f"In the scenario {where}: {error}") from None

        return Stacked(self, self.ensemble.share(solve, range(len(self.maps))))


@dataclass(frozen=True, eq=False)
class ScenarioMinimum:
    """The best controls in one scenario."""

    x: Vector
    cost: float
    converged: bool


def scenario_minimum(
    conditions: Conditions, scenario: Array, start: Array, **options: Any
) -> ScenarioMinimum:
    """Fit the controls to one scenario. Collective."""
    descent = descend(conditions.fix(scenario), start, **options)
    return ScenarioMinimum(descent.point.x, descent.point.value, descent.converged)


def calibrate(
    problem: Problem,
    conditions: Distributions,
    criterion: Criterion | None = None,
    *,
    scenarios: int | Mapping[str, Any] = 32,
    design: str = "sobol",
    start: Any = None,
    method: str = "newton",
    tolerance: float = 1e-6,
    max_iterations: int | None = None,
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    checkpoint: str | Path | None = None,
    callback: Callable[[Point, Iterate], None] | None = None,
    progress: bool = True,
) -> RobustFit:
    """Find the controls that are best by a criterion, on a sample of scenarios. Collective.

    The search is local. `method`, `tolerance`, `max_iterations` and `callback` are those of
    `minimize`, and apply to each descent that the criterion takes.

    Args:
        conditions: A frozen SciPy distribution for each uncertain `Scalar`, or one for each of its
            entries. Their priors and bounds are dropped. Other unknowns are the controls.
        criterion: One from `fi.criteria`; by default the mean.
        scenarios: How many to draw, or their values by name.
        design: "sobol", "lhs" (a Latin hypercube) or "random".
        start: A fit, or values by name; by default the fit at mean conditions.
        ensemble: Shares the scenarios out between its groups.
        checkpoint: A folder in which to keep the progress, and to resume from.
    """
    criterion = criteria.Mean() if criterion is None else criterion
    criteria.check_criterion(criterion)
    split, groups = Conditions(problem, conditions), problem.tasks(ensemble)
    nominal, drawn = split.nominal, not isinstance(scenarios, Mapping)
    x = split.controls(start)
    if criterion.over != "mean":
        _check_room(split, criterion, x, split.count(scenarios), groups)
    if criterion.over == "mean":
        sample = split.mean[None]
    elif criterion.over == "box" and drawn:
        sample = split.spanning(scenarios, design, seed)  # type: ignore[arg-type]
    else:
        sample = split.draw(scenarios, design, seed)
    settings = {"criterion": criterion, "scenarios": sample, "the start": nominal.digest(x)}
    settings |= {"method": method, "tolerance": tolerance}
    options: Any = {"method": method, "tolerance": tolerance, "max_iterations": max_iterations}
    # The groups take each step together, so they must also save, and stop, together.
    shared = nominal if groups.groups == 1 else nominal.replace(ensemble=groups)
    together = Checkpoint(checkpoint, shared, "calibrate", settings)
    with progress_bar(groups.everyone, "calibrate", progress) as bar:

        def report(point: Point, iterate: Iterate) -> None:
            bar.set_postfix(cost=iterate.cost, refresh=False)
            bar.update()
            if callback is not None:
                callback(point, iterate)

        def run(objective: Objective, x: Array, key: str) -> Descent:
            with together:
                return descend(objective, x, callback=report, saved=together, key=key, **options)

        if start is None and criterion.over != "mean":
            x = run(nominal, x, "mean conditions").point.x
        units, minimizers, missed = np.ones(1), None, 0
        if criterion.relative or isinstance(criterion, criteria.MostLikelyMinimizer):
            with Checkpoint(checkpoint, nominal, "calibrate", settings) as apart:
                fit = lambda u: (scenario_minimum(split, u, x, **options), bar.update())[0]
                minima = apart.map(groups, fit, sample)
            minimizers, missed = (
                np.array([m.x for m in minima]),
                sum(not m.converged for m in minima),
            )
            if criterion.relative:
                units = criteria.check_positive(np.array([m.cost for m in minima]))
        costs = Costs(split, sample, groups)
        if isinstance(criterion, criteria.MostLikelyMinimizer):
            assert minimizers is not None
            x, verdict = mode(minimizers, nominal.space), (True, "the mode of the scenarios' fits")
        elif isinstance(criterion, criteria.GlobalMinimum):
            x, best, verdict = _jointly(split, x, sample[costs.at(x).value.argmin()], options)
            costs = Costs(split, best[None], groups)
        else:
            x, costs, verdict = _sharpen(costs, criterion, units, x, run, drawn)
    if missed:
        verdict = (False, f"the fits of {missed} scenarios did not converge")
    found = costs.at(x).value
    outcome = (float(criterion.value(found / units)), *verdict)
    if isinstance(criterion, criteria.Probability | criteria.RelativeRegret) and not outcome[0]:
        outcome = (0.0, False, "no scenario meets the threshold. Raise it")
    if len(sample) * (tail := 1 - (getattr(criterion, "level", None) or 0)) < 0.5:
        reason = f"{len(sample)} scenarios do not reach that level. Give {10 / tail:.0f} or more"
        outcome = (outcome[0], False, reason)
    return RobustFit.of(split, criterion, x, outcome, costs.scenarios, found, minimizers)


def _check_room(
    split: Conditions, criterion: Criterion, x: Array, count: int, groups: Ensemble
) -> None:
    """All scenarios keep their states at once, so measure the arrays that one holds."""
    held, tracing = 0, tracemalloc.is_tracing()
    with suppress(SolveError), ExitStack() as cleanup:
        split.nominal.at(x)  # the first solve also fills caches
        if not tracing:
            tracemalloc.start()
            cleanup.callback(tracemalloc.stop)
        before = tracemalloc.get_traced_memory()[0]
        _point = split.fix(split.mean).at(x)
        held = tracemalloc.get_traced_memory()[0] - before
    size = held * count / groups.groups
    if isinstance(criterion, criteria.MostLikelyMinimizer):
        size += 40.0 * count**2
    remedy = "Take fewer, share them over more machines with ensemble=, or give the model a Budget."
    check_memory(groups.everyone, size, f"Keeping {count} scenarios", remedy)


def _sharpen(
    costs: Costs, criterion: Criterion, units: Array, x: Array, run: Callable, exchange: bool
) -> tuple[Array, Costs, tuple[bool, str]]:
    """Minimise ever sharper statistics. For the worst case, add worse scenarios while found."""
    split, last = costs.conditions, criterion.stages - 1
    values = costs.at(x).value if last else np.zeros(0)
    for number in range(criterion.stages + EXCHANGES):
        smooth = criterion.smooth(values / units, min(number, last))
        statistic = Statistic(costs.codomain, smooth, units) @ costs
        descent = run(Objective(statistic, split.nominal.prior), x, f"stage {number}")
        x, values = descent.point.x, descent.point.linearization.inner.value
        verdict = descent.converged, descent.reason
        del descent  # its trajectories would double the memory
        if number < last:
            continue
        if not (exchange and isinstance(criterion, criteria.WorstCase)):
            return x, costs, verdict
        starts = costs.scenarios[np.argsort(-values, kind="stable")[:4]]
        peaks = costs.ensemble.map(lambda u, x=x: _climb(split, x, u), starts)  # type: ignore[misc]
        worse = [
            u for u, cost in peaks if cost > values.max() + 1e-3 * values.std() + 1e-9 * abs(cost)
        ]
        if not worse:
            return x, costs, verdict
        costs = Costs(split, np.vstack([costs.scenarios, *worse]), costs.ensemble)
        values = costs.at(x).value
    return x, costs, (False, f"worse scenarios were still found after {EXCHANGES} rounds")


def _climb(split: Conditions, x: Array, scenario: Array) -> tuple[Array, float]:
    """The nearest peak of the cost in the box of conditions, and its height."""
    held = split.problem.fix(**split.nominal.entries(x))
    objective = Objective(split.confine(held.likelihood, -1.0))
    top = descend(objective, held.pack(split.space.split(scenario)), "lbfgs", 1e-4, 50).point
    return split.space.join(held.entries(top.x)), split.nominal.penalty.at(x).value[0] - top.value


def _jointly(
    split: Conditions, x: Array, scenario: Array, options: Any
) -> tuple[Array, Array, tuple[bool, str]]:
    """Fit controls and conditions together."""
    problem, prior = split.problem, split.nominal.prior
    cost = split.confine(Sum([problem.likelihood, Penalties(problem.space, prior)]))
    descent = descend(Objective(cost, prior), split.join(x, scenario), **options)
    entries = problem.entries(descent.point.x)
    best = split.space.join({name: entries[name] for name in split.space.blocks})
    return split.controls(descent.point.x), best, (descent.converged, descent.reason)


def pareto_front(
    problem: Problem,
    conditions: Distributions,
    weights: Sequence[float] | None = None,
    *,
    checkpoint: str | Path | None = None,
    **options: Any,
) -> ParetoFront:
    """Trade the mean cost against its variance, by `calibrate` with `options`. Collective.

    Args:
        weights: Those of `MeanVariance`. By default seven, from 0.1 to 100 over the standard
            deviation at the least mean. Weighted sums find only the front's convex parts.
    """

    def fit(criterion: Criterion, number: int) -> RobustFit:
        folder = None if checkpoint is None else Path(checkpoint) / f"point {number}"
        return calibrate(problem, conditions, criterion, checkpoint=folder, **options)

    fits = [fit(criteria.Mean(), 0)]
    options["scenarios"] = fits[0].scenarios
    default = np.geomspace(0.1, 100, 7) / (fits[0].costs.std() or 1.0)
    for weight in np.sort(default if weights is None else weights):
        options["start"] = fits[-1]
        fits.append(fit(criteria.MeanVariance(float(f"{weight:.6g}")), len(fits)))
    means, variances = np.array([(f.costs.mean(), f.costs.var()) for f in fits]).T
    kept, missed = undominated(means, variances), sum(not f.converged for f in fits)
    reason = f"{len(fits) - missed} of {len(fits)} weighted sums converged"
    x = np.array([f.x for f in fits])
    return ParetoFront(problem, x[kept], means[kept], variances[kept], not missed, reason)
