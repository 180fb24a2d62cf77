"""Choosing the best sensors, times or experiments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fem_inverse.errors import collectively
from fem_inverse.methods.bayes.summaries import shortened
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.results.result import Result
from fem_inverse.results.run import Run
from fem_inverse.runtime.arguments import check_choice, check_positive
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Diagonal, Indices, Seed

from . import pictures
from .candidates import ModelOrName, Offered, offers, tidy
from .criteria import (
    Bundles,
    Combination,
    DesignCriterion,
    Information,
    WeightedVariance,
    information_about_goals,
    variances,
)
from .goals import Wanted
from .mesh_information import doubts_about_the_mesh
from .reduction import Reduced
from .search import ROUNDING, Exchange
from .study import Samples, Source, Study, problem_of

RANDOM_DESIGNS = 1000
"""The number of random designs that the chosen one is compared with."""
MOST_STARTS, EFFORT, OVERHEAD = 100, 2e7, 2e4
"""By default the search has as many starts as take under a second. The work of a start is the size
of the design times the entries of the candidates' matrices, plus an overhead for each matrix."""
TYPICAL_RANK = 200
"""Stands for the width of a matrix in that work, since the true one depends on rounding."""


@record("Design")
class Design(Result):
    """The result of `design`. Only `plot`, `std_before` and `std_after` are collective.

    Attributes:
        chosen: The numbers of the chosen candidates, the most useful first.
        candidates: A DataFrame with a row for each candidate: its place or time, and its cost.
        name: The criterion, "variance" or "information".
        criteria: The criterion with none of the chosen candidates, with the first, the first two,
            and so on. Lower is better, so that of "information" is minus the gain.
        random_criteria: That of 1,000 random designs within the same limits.
        greedy_criterion: That of the design that always adds the best candidate.
        goals: For each unknown or forecast, its mean variance before and after.
        variance_before, variance_after: The variance of each entry of the flat vector.
        samples: The number of points that all these are averaged over.
    """

    problem: Problem
    chosen: Indices
    candidates: Any
    name: str
    criteria: Array
    random_criteria: Array
    greedy_criterion: float
    goals: dict[str, Array]
    variance_before: Diagonal
    variance_after: Diagonal
    samples: int

    @property
    def criterion(self) -> float:
        """The criterion of the design. Lower is better."""
        return float(self.criteria[-1])

    @property
    def gain(self) -> float:
        """The variance that the design removes, or the information that it gives, in nats."""
        return float(self.criteria[0] - self.criteria[-1])

    @property
    def cost(self) -> float:
        return float(self.candidates.cost[self.chosen].sum())

    @property
    def points(self) -> Array:
        """The coordinates of the chosen sensors, as rows."""
        return pictures.places(self.candidates.iloc[self.chosen])

    @property
    def std_before(self) -> Named:
        """Standard deviations by name without the design; of the logarithm where `log=True`."""
        return self.problem.named(np.sqrt(self.variance_before))

    @property
    def std_after(self) -> Named:
        """The same with the design."""
        return self.problem.named(np.sqrt(self.variance_after))

    def lines(self) -> list[str]:
        figure = f"mean variance from {self.criteria[0]:.4g} to {self.criterion:.4g}"
        figure = figure if self.name == "variance" else f"information gain {self.gain:.5g} nats"
        best, median = np.quantile(self.random_criteria, [0, 0.5])
        lines = [f"{len(self.chosen)} of {len(self.candidates)} candidates"]
        lines.append(f"{figure}, at a cost of {self.cost:.6g}")
        lines.append(
            f"criterion {self.criterion:.4g}; greedy {self.greedy_criterion:.4g}; "
            f"{len(self.random_criteria)} random designs: best {best:.4g}, median {median:.4g}"
        )
        deviations = ((name, np.sqrt(both)) for name, both in self.goals.items())
        lines += shortened([f"std of {name}  {a:.4g} to {b:.4g}" for name, (a, b) in deviations])
        return lines + self.to_frame().to_string(float_format="{:.4g}".format).splitlines()

    def to_frame(self) -> Any:
        """A row for each chosen candidate, with the criterion of it and those above it."""
        return self.candidates.iloc[self.chosen].assign(criterion=self.criteria[1:])

    def panels(self) -> list[plot.Panel]:
        """The variance of each field before and after, with the sensors; and the gain."""
        both = self.variance_before, self.variance_after
        panels = pictures.variance_panels(self.problem, *both, self.candidates, self.chosen)
        if not panels:
            panels = [partial(pictures.choice, candidates=self.candidates, chosen=self.chosen)]
            panels.append(partial(pictures.deviations, goals=self.goals))
        curve: Any = {"name": self.name, "criteria": self.criteria, "random": self.random_criteria}
        return [*panels, partial(pictures.gain, **curve)]


def design(
    source: Source,
    candidates: Offered = None,
    count: int | None = None,
    *,
    budget: float | None = None,
    criterion: str = "variance",
    of: Wanted = None,
    model: ModelOrName = None,
    samples: Samples = None,
    starts: int | None = None,
    seed: Seed = 0,
    progress: bool = True,
) -> Design:
    """Choose the sensors, times or experiments that leave the least uncertainty. Collective.

    Args:
        source: A Problem, a fit, or the result of `laplace` or `sample`. Its readings count as
            taken, unless they are the candidates.
        candidates: `Candidates`, or a list or dict of several kinds. An observation or coordinates
            stand for sensors with the problem's noise, and None for the problem's own sensors.
        count: How many to choose; with a budget, the most.
        budget: The most that their costs may add up to.
        criterion: "variance", the mean posterior variance, or "information", the expected gain.
        of: What the criterion is of: the name of an unknown, an observation, a Map from `x`, or a
            list or dict of these. By default all unknowns. Several variances are each divided by
            their value before, and then averaged.
        model: The experiment or other model that the observations in `of` read, as in `forecast`.
        samples: For a nonlinear model, the number of points to average over, or a list of them.
            They come from the posterior or, for a Problem, from the prior. Zero takes the fit or
            the start alone. The default is zero for a fit, and otherwise 8.
        starts: The number of starts of the search; by default up to 100, as the size allows.
    """
    check_choice("criterion", criterion, ("variance", "information"))
    _check_limits(count, budget, starts)
    problem, rng = problem_of(source), np.random.default_rng(seed)
    with Run("design", problem, progress=progress) as run:
        study = Study(source, offers(candidates), of, model, samples, rng)
        table, points = tidy(study.tables), range(len(study.points))
        size = _typical_size(costs := table.cost.to_numpy(), count, budget)
        if criterion == "information" and of is not None:
            for name in (goal.source for goal in study.goals if isinstance(goal.source, str)):
                raise ValueError(
                    f"The information is of all unknowns, or of scalars and forecasts. For the "
                    f'field {name!r} alone, give its values at Points, or criterion="variance".'
                )

        def judge(models: Sequence[Reduced]) -> DesignCriterion:
            return _criterion(models, len(table), criterion, of is None)

        def reduced(point: int) -> Reduced:
            study.at(point).resolve(study.blocks, study.share)
            return study.at(point).reduced(study.blocks, study.share)[0]

        run.stage("derivatives")
        models = run.map(reduced, points)
        is_exact, rows = study.at(points[-1]).is_exact, len(models[0].rows)
        entries = rows * min(rows, study.problem.space.dimension, TYPICAL_RANK)
        work = size * len(points) * (entries + OVERHEAD)
        starts = starts or int(np.clip(EFFORT // work, 1, MOST_STARTS))
        run.stage("search", starts)
        found = None
        with collectively(problem.everyone):  # One rank searches, so that all have one answer.
            if problem.everyone.rank == 0:
                search = Exchange(judge(models), costs, count, budget or np.inf)
                order, matched = search.best(starts, rng, run.advance)
                others = [search.random(rng) for _ in range(RANDOM_DESIGNS)]
                greedy = sorted(search.filled(frozenset()))
                found = order, matched, greedy, np.array([search.value(each) for each in others])
        order, matched, greedy, random = problem.everyone.bcast(found)
        run.stage("variances")

        def outcome(point: int) -> tuple[Reduced, Array, Array]:
            reduction = study.at(point)
            reduction.resolve(study.blocks, only=np.union1d(order, greedy))
            own, basis = reduction.reduced(study.blocks)
            after = Bundles(own.rows, own.groups, len(table)).posterior(order)
            parts = [np.square(part).sum(axis=1) for part in (basis.T, after.apply(basis.T, 0.5))]
            fields = [reduction.variance, reduction.variance - parts[0] + parts[1]]
            return own, np.array([variances(own), variances(own, after)]), np.array(fields)

        models, goals, fields = zip(*run.map(outcome, reversed(points)), strict=True)  # type: ignore[assignment]
        final, names = judge(models), [goal.name for goal in study.goals]
        criteria = np.array([final.value(order[:number]) for number in range(len(order) + 1)])
        figures = (criteria + 0.0, random, final.value(greedy))
        by_goal = dict(zip(names, np.mean(goals, axis=0).T, strict=True))
        checked = f"no exchange improves it, and {matched} of {starts} starts reached it"
        checked += "" if is_exact else " in a model of reduced rank"
        before, after = np.mean(fields, axis=0).clip(0.0)
        numbers = (np.array(order), table, criterion, *figures, by_goal, before, after, len(points))

        def improved(model: Reduced) -> list[int]:
            search = Exchange(judge([model]), costs, count, budget or np.inf)
            return sorted(search.improved(frozenset(order)))

        doubts = study.doubts or doubts_about_the_mesh(study, source, order, goals[-1], improved)
        return run.finish(Design(study.problem, *numbers, doubts=doubts, checked=checked))


def _check_limits(count: int | None, budget: float | None, starts: int | None) -> None:
    if count is None and budget is None:
        raise ValueError("Say how many candidates to choose, as count=, or give a budget=.")
    check_positive(budget=budget)
    for name, number in {"count": count, "starts": starts}.items():
        if number is not None and not (isinstance(number, int | np.integer) and number > 0):
            raise ValueError(f"{name} must be a positive whole number, not {number!r}.")


def _typical_size(costs: Array, count: int | None, budget: float | None) -> int:
    """The most candidates that a design can have. Limits that no design meets are refused."""
    if budget is None and count is not None and count > len(costs):
        raise ValueError(f"There are only {len(costs)} candidates to choose {count} from.")
    most = int(np.sum(np.cumsum(np.sort(costs)) <= (budget or np.inf) * (1 + ROUNDING)))
    if not most:
        raise ValueError(
            f"The cheapest candidate costs {costs.min():g}, above the budget {budget}."
        )
    return min(most, count or most)


def _criterion(models: Sequence[Reduced], count: int, name: str, of_all: bool) -> DesignCriterion:
    """The criterion with this name, averaged over the models of all points."""
    before = np.mean([variances(model) for model in models], axis=0)
    if not before.any():
        raise ValueError("What of= names does not depend on the unknowns. Choose another forecast.")
    # Goals have different units, so several are each measured against their variance before.
    weights = (before > 0) / np.where(before > 0, before, 1.0) / np.count_nonzero(before)

    def one(model: Reduced) -> DesignCriterion:
        if name == "variance":
            return WeightedVariance(model, count, weights if len(before) > 1 else np.ones(1))
        if of_all:
            return Information(model.rows, model.groups, count)
        return information_about_goals(model, count)

    return Combination([(1 / len(models), one(model)) for model in models])
