"""Robust calibration on a sample of scenarios, with adjoint derivatives: for many unknowns."""

import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.maps import Linearization, Stack, Stacked, Sum
from fem_inverse.optimize.descent import Descent, Iterate, descend
from fem_inverse.optimize.time_grids import with_checked_steps
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.problem.priors.prior import Penalties
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Block, Seed, Space, Vector

from . import criteria
from .conditions import EXCHANGES, Conditions, Distributions
from .criteria import Criterion
from .estimates import ParetoFront, RobustFit, mode, undominated
from .smoothing import Statistic

CLIMBS = 4
"""The worst case is sought from so many of the worst scenarios, as the cost may have many peaks."""
CLIMB_LIMITS = 1e-4, 50
"""The tolerance and the most steps of each such search. The cost is level at a peak, so a rough
position gives its height to far more digits."""

WORSE_BY = 1e-3
"""A peak is a new worst case if it tops the others by this share of the costs' spread, which is
the width over which their maximum is rounded off at last."""
COST_ACCURACY = 1e-9
"""A smaller relative difference of two costs may be the error of the solves."""

Minimizer = Callable[..., Descent]
"""`descend`, with the options and the run of one calibration."""


class ScenarioCosts(Stack):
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


@record("ScenarioMinimum")
class ScenarioMinimum:
    """The best controls in one scenario, and the cost there."""

    x: Vector
    cost: float
    converged: bool


def scenario_minimum(fixed: Problem, start: Array, **options: Any) -> ScenarioMinimum:
    """Fit the controls in one scenario. The `options` go to `descend`. Collective."""
    descent = descend(fixed, start, **options)
    return ScenarioMinimum(descent.point.x, descent.point.value, descent.converged)


def missed_minima(converged: Sequence[bool]) -> list[Doubt]:
    """One doubt for all the scenarios whose own fits did not converge."""
    missed = len(converged) - sum(converged)
    message = f"the fits of {missed} scenarios did not converge. Try minimize in one of them"
    return [Doubt("scenario_fits", message)] if missed else []


@with_checked_steps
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
    checkpoint: Folder = None,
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
    split, groups = Conditions(problem, conditions), problem.tasks(ensemble)
    criteria.check_criterion(criterion, split.nominal)
    nominal, x = split.nominal, split.controls(start)
    if criterion.over != "mean":
        _check_room(split, criterion, x, split.count(scenarios), groups)
    sample = split.sample(criterion.over, scenarios, design, seed)
    settings = {"criterion": criterion, "scenarios": sample, "the start": nominal.digest(x)}
    settings |= {"method": method, "tolerance": tolerance}
    options: Any = {"method": method, "tolerance": tolerance, "max_iterations": max_iterations}
    new_run = partial(Run, "calibrate", settings=settings, checkpoint=checkpoint, progress=progress)
    # The groups take each step together, so they must also save, and stop, together.
    shared = lambda whole: whole if groups.groups == 1 else whole.replace(ensemble=groups)
    with new_run(shared(nominal)) as run:
        minimize: Minimizer = partial(descend, callback=callback, run=run, **options)
        if start is None and criterion.over != "mean":
            x = minimize(nominal, x, key="mean conditions").point.x
        units, minimizers, doubts = np.ones(1), None, []
        if criterion.relative or criterion.modal:
            with new_run(nominal, total=len(sample), ensemble=groups) as apart:
                minima = apart.map(lambda u: scenario_minimum(split.fix(u), x, **options), sample)
            minimizers = np.array([minimum.x for minimum in minima])
            doubts = missed_minima([minimum.converged for minimum in minima])
            if criterion.relative:
                units = criteria.check_least_costs(np.array([minimum.cost for minimum in minima]))
        costs, checked = ScenarioCosts(split, sample, groups), "the mode of their fits"
        own: tuple[Doubt, ...] = ()
        if criterion.modal and minimizers is not None:
            x = mode(minimizers, nominal.space)
        elif criterion.extreme < 0:
            folder = checkpoint and Path(checkpoint, "all")
            with new_run(shared(problem), checkpoint=folder) as joint:
                x, costs, own, checked = _fit_jointly(costs, x, partial(minimize, run=joint))
        else:
            exchange = criterion.extreme > 0 and not isinstance(scenarios, Mapping)
            x, costs, own, checked = _sharpen(costs, criterion, units, x, minimize, exchange)
        found = costs.at(x).value
        doubts += [*own, *criterion.doubts(found / units), *nominal.doubts_at(x)]
        outcome = (float(criterion.value(found / units)), costs.scenarios, found, minimizers)
        return run.finish(RobustFit.of(split, criterion, x, *outcome, doubts, checked))


def _check_room(
    split: Conditions, criterion: Criterion, x: Array, count: int, groups: Ensemble
) -> None:
    """Refuse more scenarios than fit in memory, judging by the arrays that one of them holds."""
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
    if criterion.modal:
        size += 40.0 * count**2  # `mode` holds five square matrices
    remedy = "Take fewer, share them over more machines with ensemble=, or give the model a Budget."
    check_memory(groups.everyone, size, f"Keeping {count} scenarios", remedy)


Optimum = tuple[Array, ScenarioCosts, tuple[Doubt, ...], str]
"""The controls, the scenarios that chose them, the doubts of the search, and what it checked."""


def _sharpen(
    costs: ScenarioCosts,
    criterion: Criterion,
    units: Array,
    x: Array,
    minimize: Minimizer,
    exchange: bool,
) -> Optimum:
    """Minimise ever sharper versions of a statistic of the costs divided by `units`.

    Args:
        exchange: Then seek worse scenarios, add them and minimise again, until none is found. This
            is the exchange method of J. W. Blankenship and J. E. Falk, "Infinitely constrained
            optimization problems", J. Optim. Theory Appl. 19 (1976), 261-281.
    """
    split, last = costs.conditions, criterion.stages - 1
    values = costs.at(x).value if last else np.zeros(0)
    for number in range(criterion.stages + EXCHANGES):
        smooth = criterion.smooth(values / units, min(number, last))
        statistic = Statistic(costs.codomain, smooth, units) @ costs
        descent = minimize(Objective(statistic, split.nominal.prior), x, key=f"stage {number}")
        x, values = descent.point.x, descent.point.linearization.inner.value
        doubts, checked = descent.doubts, descent.checked
        del descent  # its trajectories would double the memory
        if number < last:
            continue
        if not (exchange and (worse := _worse_scenarios(costs, x, values))):
            return x, costs, doubts, checked
        costs = ScenarioCosts(split, np.vstack([costs.scenarios, *worse]), costs.ensemble)
        values = costs.at(x).value
    message = f"worse scenarios were still found after {EXCHANGES} rounds. Give more scenarios"
    return x, costs, (*doubts, Doubt("exchanges", message)), checked


def _worse_scenarios(costs: ScenarioCosts, x: Array, values: Array) -> list[Array]:
    """The peaks near the worst scenarios whose costs top all `values`."""
    starts = costs.scenarios[np.argsort(-values, kind="stable")[:CLIMBS]]
    peaks = costs.ensemble.map(partial(_climb, costs.conditions, x), starts)
    bar = values.max() + WORSE_BY * values.std()
    return [scenario for scenario, cost in peaks if cost > bar + COST_ACCURACY * abs(cost)]


def _climb(split: Conditions, x: Array, scenario: Array) -> tuple[Array, float]:
    """The nearest peak of the cost in the box of conditions, and its height."""
    held = split.problem.fix(**split.nominal.entries(x))
    objective = Objective(split.confine(held.likelihood, -1.0))
    top = descend(objective, held.pack(split.space.split(scenario)), "lbfgs", *CLIMB_LIMITS).point
    return split.space.join(held.entries(top.x)), split.nominal.penalty.at(x).value[0] - top.value


def _fit_jointly(costs: ScenarioCosts, x: Array, minimize: Minimizer) -> Optimum:
    """Fit controls and conditions together, starting from the scenario of least cost."""
    split, scenario = costs.conditions, costs.scenarios[costs.at(x).value.argmin()]
    problem, prior = split.problem, split.nominal.prior
    cost = split.confine(Sum([problem.likelihood, Penalties(problem.space, prior)]))
    descent = minimize(Objective(cost, prior), split.join(x, scenario))
    entries = problem.entries(descent.point.x)
    best = split.space.join({name: entries[name] for name in split.space.blocks})
    costs = ScenarioCosts(split, best[None], costs.ensemble)
    return split.controls(descent.point.x), costs, descent.doubts, descent.checked


@with_checked_steps
def pareto_front(
    problem: Problem,
    conditions: Distributions,
    weights: Sequence[float] | None = None,
    *,
    checkpoint: Folder = None,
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

    with Run("pareto_front", problem) as run:
        fits = [fit(criteria.Mean(), 0)]
        options["scenarios"] = fits[0].scenarios
        default = np.geomspace(0.1, 100, 7) / (fits[0].costs.std() or 1.0)
        for weight in np.sort(default if weights is None else weights):
            options["start"] = fits[-1]
            # A checkpoint compares criteria as they print, so rounding must not change the weight.
            fits.append(fit(criteria.MeanVariance(float(f"{weight:.6g}")), len(fits)))
        means, variances = np.array([(f.costs.mean(), f.costs.var()) for f in fits]).T
        kept, doubts = undominated(means, variances), tuple(d for f in fits for d in f.doubts)
        points = np.array([f.x for f in fits])[kept], means[kept], variances[kept]
        return run.finish(ParetoFront(problem, *points, doubts=doubts))
