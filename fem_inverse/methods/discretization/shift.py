"""How far the estimates would move if the model had no discretisation error."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map, entry_of
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.objective import is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named, entry_labels
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame
from fem_inverse.results.run import Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.progress import announced
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Readings, Vector

from .correction import Correction
from .extrapolation import doubts_about, total, unknown_error, with_room
from .predictions import PredictedShift, Predictor, predicted_shift
from .spread import Scatter, added_reach
from .widening import widened

_known: "WeakKeyDictionary[Fit, Shift]" = WeakKeyDictionary()


@record("Shift")
class Shift(Result):
    """The result of `discretization_shift`. Printing is not collective; all else is.

    `shift[name]` is what to add to an estimate, as a number, an array or a Function.

    Attributes:
        x: The estimates, as the problem's flat vector.
        step: Their shift, and so that of the logarithm where `log=True`.
        distance: The length of that step in standard deviations, or of its `slack` if that is
            longer. To first order, no estimate moves by more of its own.
        corrections: What to add to the model's readings at `x`, by the name of their measurements.
        sources: The norm of those corrections in units of the noise, for "the mesh" and for "the
            time steps".
        exemption: Why there was nothing to check, or else empty.
        caveats: What could not be checked, and why.
        support: For each Scalar, the lowest and the highest values that bounds and priors allow.
        slack: The least sure part of `step`, for which intervals allow on both sides.
        reach: What a posterior adds to that for Scalars beside a field; see `added_reach`.
    """

    problem: Problem
    x: Vector
    step: Vector
    distance: float = 0.0
    corrections: Readings = field(default_factory=dict)
    sources: dict[str, float] = field(default_factory=dict)
    exemption: str = ""
    caveats: list[str] = field(default_factory=list)
    support: dict[str, Array] = field(default_factory=dict)
    slack: Vector | None = None
    reach: Vector | None = None

    @property
    def is_measured(self) -> bool:
        """Whether there was an error to look for, and a richer model for some source of it."""
        return any(self.sources.values()) or len(self.caveats) < len(self.sources)

    @property
    def _steps(self) -> Array:
        return np.array([self.step, 0 * self.step if self.slack is None else self.slack])

    @property
    def _natural(self) -> Array:
        before, after = self.problem.natural.values(np.array([self.x, self.x + self.step]))
        return after - before

    @cached_property
    def values(self) -> Named:
        """The shifts by name, on the natural scale."""
        return self.problem.named(self._natural)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def widen(self, name: str, ends: Array) -> Array:
        """The intervals of a Scalar's entries with their shifts taken in. It is not collective."""
        parameter, part = self.problem.parameters[name], self.problem.space.slices[name]
        step, slack = self._steps[:, part]
        slack = abs(slack) + (0.0 if self.reach is None else self.reach[part])
        support = self.support.get(name, parameter.limits)
        wide = widened(np.reshape(ends, (2, -1)), step, slack, parameter.log, support)
        return wide.reshape(np.shape(ends))

    @announced("checking the error of the mesh")
    def of(
        self, maps: Sequence[Map], deviations: ArrayLike, scatter: Scatter | None = None
    ) -> PredictedShift:
        """The shift of the values of one Map from `x`, or of several Maps to a number each.

        A prediction moves with the estimates, and has a discretisation error of its own. The result
        has only those caveats and doubts that this shift lacks.

        Args:
            deviations: The standard deviation of each value, against which its error is judged.
        """
        if self.exemption:
            none = np.zeros(sum(f.codomain.size for f in maps))
            return PredictedShift(none, none, [])
        predictor, scales = Predictor.of(self.problem.exact, maps, self.x), np.asarray(deviations)
        shifts, slacks, caveats, doubts = predicted_shift(predictor, self.x, self._steps, scales)
        slacks = slacks + np.copysign(self._added_reach(predictor, scales, scatter), slacks)
        caveats = [f"For a prediction: {c}" for c in caveats if c not in self.caveats]
        return PredictedShift(shifts, slacks, caveats, () if self.doubts else doubts)

    def at_an_end(self, quantity: Map, x: Array, deviation: float) -> float:
        """The shift of one number at another point than the estimates."""
        predictor = Predictor.of(self.problem.exact, [quantity], x)
        return float(predicted_shift(predictor, x, self._steps, np.array([deviation])).shifts[0])

    def with_reach(self, deviations: Mapping[int, float], scatter: Scatter) -> Self:
        """The shift with the `reach` of some entries of `x`, given their standard deviations."""
        maps = [entry_of(self.problem.space, place) for place in deviations]
        predictor, reach = Predictor.of(self.problem.exact, maps, self.x), 0 * self.x
        scales = np.array([*deviations.values()])
        reach[[*deviations]] = self._added_reach(predictor, scales, scatter)
        return replace(self, reach=reach)

    def _added_reach(self, predictor: Predictor, scales: Array, scatter: Scatter | None) -> Array:
        # With a few scalars alone, the checks of their ends show any error in their slopes.
        is_needed = self.is_measured and (predictor.models or not is_few(self.problem.space))
        if self.doubts or not (is_needed and self.problem.everyone.allreduce(any(scales < np.inf))):
            return np.zeros(len(scales))
        return added_reach(predictor, (self.x, self.step, self.corrections), scales, scatter)

    def notes(self) -> list[str]:
        """What the print of a result says about the check."""
        if self.exemption:
            return [f"The discretisation needs no check: {self.exemption}."]
        notes, sources = list(self.caveats), [s for s, size in self.sources.items() if size > 0]
        if sources and (self.distance or not self.doubts):
            cause = " and ".join(sorted(sources, key=lambda source: -self.sources[source]))
            notes.append(
                f"The error of {cause} shifts the estimates by up to {self.distance:.2g} "
                "standard deviations."
            )
        for name in self.problem.noise_unknowns:
            (own,), (change,) = (self.problem.space.split(v)[name] for v in (self.x, self._natural))
            own = np.exp(own) if self.problem.parameters[name].log else own
            if abs(change) > 0.01 * abs(own):
                notes.append(
                    f"Without that error, {name} would be {own + change:.4g}, not {own:.4g}."
                )
        return notes

    def lines(self) -> list[str]:
        rows = self.to_frame().head(12).itertuples()
        table = [
            f"{name}  {estimate:.6g}  shifts by {shift:+.3g}" for name, estimate, shift in rows
        ]
        return ["the shift by the discretisation error", *table, *self.notes()]

    def to_frame(self) -> Any:
        """The estimate and the shift of each entry of the Scalars."""
        space = self.problem.space
        small = space.ones(space.scalars) > 0
        columns = {"estimate": self.problem.natural.values(self.x[None])[0], "shift": self._natural}
        labels = entry_labels(self.problem.parameters)
        return data_frame({title: column[small] for title, column in columns.items()}, labels)

    def panels(self) -> list[plot.Panel]:
        """The shift of each field, and the size of each source of error."""

        def sources(axes: Any) -> None:
            axes.bar([*self.sources, "shift"], [*self.sources.values(), self.distance])
            axes.set(title="discretisation error", ylabel="norm, in standard deviations")

        fields = plot.field_panels(self.problem, {"shift of {}": self._natural}, expansions=False)
        return [*fields, sources]


def discretization_shift(fit: Fit) -> Shift:
    """How far the estimates would move without the error of the mesh and time steps. Collective.

    `profile`, `ellipsoid`, `laplace` and `sample` call it, and widen their intervals by it. It is
    computed once for a fit.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"Give the result of minimize or ivanov, not {type(fit).__name__}.")
    with Run("discretization_shift", fit.problem) as run:
        shift = shift_of(fit)
        return run.finish(replace(shift, doubts=(*fit.doubts, *shift.doubts)))


def shift_of(fit: Fit) -> Shift:
    """The shift of a fit, with no doubts but its own. Collective."""
    # The groups of an ensemble, or ranks, must agree on whether there is work to do.
    if fit.problem.everyone.allreduce(fit not in _known):
        _known[fit] = shift_at(fit.problem, fit.x, fit if isinstance(fit, IvanovFit) else None)
    return _known[fit]


@announced("checking the error of the mesh")
def shift_at(problem: Problem, x: Array, ivanov: IvanovFit | None = None) -> Shift:
    """The shift of estimates `x`, which are an optimum or the centre of a posterior. Collective."""
    if why := exemption(problem):
        return Shift(problem, x, 0 * x, exemption=why)
    model = Correction(problem.exact, x, problem.simulated(), ivanov)
    errors = model.errors_at(x, bounds=True)
    doubts: tuple[Doubt, ...] = ()
    try:
        step, slack = model.step(errors)
    except SolveError as error:
        step = slack = 0 * x
        cause = f"a fit without it meets a model that has no solution. {error}".rstrip(".")
        doubts += (unknown_error("the discretisation", cause),)
    if model.unfinished:
        cause = "it moves the estimates so far that a fit without it does not settle. Refine"
        doubts += (unknown_error("the discretisation", cause),)
    errors = with_room(errors, distance := max(model.length(step), model.length(slack)))
    doubts = doubts_about(errors) + doubts
    caveats = [error.caveat for error in errors.values() if error.caveat]
    sources = {source: model.size(error.change) for source, error in errors.items()}
    found = (step, distance, model.readings(total(errors)), sources)
    return Shift(problem, x, *found, "", caveats, _support(problem), slack, doubts=doubts)


def exemption(problem: Problem) -> str:
    """Why a problem has no discretisation error to check, or else nothing. Collective."""
    if problem.discrete_truth:
        return "the discrete model is declared to be the truth"
    is_simulated = problem.simulated() == set(problem.observations)
    return "the readings were simulated on it" if is_simulated else ""


def _support(problem: Problem) -> dict[str, Array]:
    small = [name for name, block in problem.space.blocks.items() if block.distributed is None]
    ends = {
        name: np.array([(law := problem.distribution(name)).lower, law.upper]) for name in small
    }
    return {name: np.exp(e) if problem.parameters[name].log else e for name, e in ends.items()}
