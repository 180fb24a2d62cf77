"""The discretisation error of predictions, which is judged against their standard deviations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import SolveError
from fem_inverse.maps import Explicit, FunctionMap, Linearization, Map
from fem_inverse.problem.accuracy import Accuracy
from fem_inverse.problem.angles import nearest_turn, turned_towards
from fem_inverse.problem.assembly import Observed
from fem_inverse.problem.model import Model
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array

from .extrapolation import (
    doubts_about,
    reading_errors,
    total,
    total_slack,
    unknown_error,
    with_blind_spots,
    with_room,
)

ROUNDING = 1e-8
"""A standard deviation counts as at least this share of the largest prediction."""
NEGLIGIBLE = 1e-3
"""The second richer model is left out if the first changes no prediction by more than this many
standard deviations. The limit is low, as the first change of a single number may be small by
chance."""
UNRESOLVED = 15.0
"""If even the first richer model is off by so many standard deviations, the quantity is too far
from resolved for the changes to show a trend, as at a front within one cell."""
NO_SOLUTION = "its model has no solution at the shifted estimates. Refine"


class PredictedShift(NamedTuple):
    """The shifts of some predictions, what could not be checked, and why they may be too small.

    `widening.moves` says what the slack of a shift is.
    """

    shifts: Array
    slacks: Array
    caveats: list[str]
    doubts: tuple[Doubt, ...] = ()


@dataclass(frozen=True)
class Predictor:
    """Some Maps from `x`, with other models in the place of those that they read. Collective.

    Attributes:
        models: The model for each part of the Maps that reads one.
        turns: The readings of that part at the estimates, in whose turns any angles are kept.
    """

    problem: Problem
    maps: Sequence[Map]
    models: Mapping[Observed, Model]
    turns: Mapping[Observed, Array]

    @classmethod
    def of(cls, problem: Problem, maps: Sequence[Map], x: Array) -> Self:
        models: dict[Observed, Model] = {}

        def note(part: Map) -> Map:
            if isinstance(part, Observed):
                # Any time steps are then chosen once, for this model and all richer ones.
                accuracy = Accuracy({"readings": part.observation})
                models[part] = problem.model(part.experiment).exact.for_accuracy(accuracy)
            return part

        for whole in maps:
            whole.substitute(note)
        turns = {f: problem.observe(f.observation, own).at(x).value for f, own in models.items()}
        return cls(problem, maps, models, turns)

    @property
    def everyone(self) -> MPI.Comm:
        return self.problem.everyone

    def richer(self, degrees: int, halvings: int) -> Self:
        """As `Model.richer`, but halvings alone apply to chosen steps too.

        Those suit the size of a prediction, which may be far above its standard deviation.
        """

        def richer(own: Model) -> Model:
            if degrees or not (halvings and own.chooses_steps):
                return own.richer(degrees, halvings)
            for _ in range(halvings):
                own = own.with_shorter_steps()
            return own

        models = {f: richer(own) for f, own in self.models.items()}
        is_same = all(models[f] is own for f, own in self.models.items())
        return self if is_same else replace(self, models=models)

    def values(self, x: Array, readings: Mapping[Observed, Array] | None = None) -> Array:
        """The values of all the Maps. No model is solved if its `readings` are given."""

        def read(f: Observed) -> Array:
            found = self.problem.observe(f.observation, self.models[f]).at(x).value
            return nearest_turn(found, self.turns[f], f.angles)

        known = {f: _constant(f, readings[f] if readings else read(f)) for f in self.models}
        return np.concatenate([each.value for each in self._given(known, x)])

    def slopes(self, x: Array) -> list[Linearization]:
        """The linearisation of each Map, with one solve for all that share a model's readings."""

        def solved(f: Observed) -> Map:
            turned = turned_towards(f.codomain, self.turns[f], f.angles)
            found = (turned @ self.problem.observe(f.observation, self.models[f])).at(x)
            return FunctionMap(f.domain, f.codomain, lambda x: found)

        return self._given({f: solved(f) for f in self.models}, x)

    def _given(self, known: Mapping[Observed, Map], x: Array) -> list[Linearization]:
        solved = lambda part: known[part] if isinstance(part, Observed) else part
        return [whole.substitute(solved).at(x) for whole in self.maps]

    def ripples(self, x: Array) -> Array:
        """How far the values may be off beside a curved wall; `x` is that of `turns`."""

        def rippled(f: Observed, own: Model) -> Array:
            here = self.turns[f]
            if (ripple := own.ripple(f.observation)) is None:
                return here
            nearby = (self.problem.observe(y, f.experiment).at(x).value for y in ripple.moved)
            changes = [abs(nearest_turn(y, here, f.angles) - here) for y in nearby]
            shares = np.resize(ripple.relative, len(here))  # The sensors repeat for each time.
            return here + np.max(changes, axis=0) + shares * abs(here)

        readings = {f: rippled(f, own) for f, own in self.models.items()}
        return abs(self.values(x, readings) - self.values(x, self.turns))

    def blind_spots(self, x: Array) -> tuple[list[Doubt], list[Doubt]]:
        """Why richer models may miss some error: anywhere, and just where these Maps read."""
        anywhere, here = list[Doubt](), list[Doubt]()
        for f, own in self.models.items():
            with suppress(NotImplementedError, MemoryError):  # A caveat says that there is none.
                richer = own.richer(1, 0)
                anywhere += richer.doubts_at(self.problem.reading(), "", x)
                here += richer.doubts_at(self.problem.reading(f.observation), "", x)
        return anywhere, [doubt for doubt in dict.fromkeys(here) if doubt not in anywhere]


def _constant(like: Map, value: Array) -> Map:
    """A stand-in for a Map whose value is known."""
    zeros = lambda space: lambda rows: np.zeros((len(rows), space.size))
    known = Explicit(value, zeros(like.codomain), zeros(like.domain))
    return FunctionMap(like.domain, like.codomain, lambda x: known)


def predicted_shift(
    predictor: Predictor, x: Array, steps: Array, deviations: Array
) -> PredictedShift:
    """How predictions change if `x` shifts and their models lose their error. Collective.

    Args:
        steps: The shift of `x`, and its least sure part.
        deviations: The standard deviation of each value. One that is not finite counts as the
            largest of the values.
    """
    problem, everyone = predictor.problem, predictor.everyone
    moved, slack = problem.space.clip(x + steps[0]), steps[1]
    before = predictor.values(x, predictor.turns)
    try:
        after = predictor.values(moved)
    except SolveError:
        doubt = unknown_error("the discretisation in a prediction", NO_SOLUTION)
        return PredictedShift(0 * before, 0 * before, [], (doubt,))
    unsure = 0 * after
    if problem.space.any(slack != 0):
        with suppress(SolveError):
            unsure = after - predictor.values(problem.space.clip(moved - slack))
    if not predictor.models:
        return PredictedShift(after - before, unsure, [])
    highest = lambda values: everyone.allreduce(np.abs(values).max(initial=0.0), MPI.MAX)
    largest = highest(before) or 1e-100
    scales = np.where(np.isfinite(deviations), deviations, largest).clip(ROUNDING * largest)
    size = lambda change: highest(change / scales)
    errors = reading_errors(predictor, lambda p: p.values(moved), after, size, True, NEGLIGIBLE)
    anywhere, here = predictor.blind_spots(x)
    errors["the mesh"] = with_blind_spots(errors["the mesh"], anywhere, size)
    for source, error in errors.items():
        if size(error.slack + 0 * after) > UNRESOLVED:
            errors[source] = error._replace(diverges=True)
    shifts = after + total(errors) - before
    errors = with_room(errors, size(shifts))
    caveats = [error.caveat for error in errors.values() if error.caveat]
    doubts = (*here, *doubts_about(errors, " in a prediction", "its standard deviation"))
    unsure = unsure + total_slack(errors)
    unsure += np.copysign(predictor.ripples(x), unsure)
    return PredictedShift(shifts, unsure, caveats, doubts)
