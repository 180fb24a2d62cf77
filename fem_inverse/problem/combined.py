"""Readings made of readings: a model that combines those of other models."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fem_inverse.errors import SolveError
from fem_inverse.maps import Explicit, Linearization, Map, Stack, Sum, select, sparse_map
from fem_inverse.runtime.arguments import real_array
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Block, Mask, Space

from .accuracy import Accuracy
from .experiments import in_order, surveys
from .identity import digest
from .map_model import MapModel, reading
from .model import Experiment, Model, Roundings
from .noise.jets import differentiate
from .observations import Observation, as_observation
from .surrogate_error import surrogate_error
from .unknowns import merge

_CACHED = ("_parts", "_surveys", "_readings", "_sums")


class Combined(Model):
    """The readings `function(weights @ y + offset)`, where y lists those of some models in turn.

    They are read with `Output()`. Unknowns that have one name are shared, and `solve` gives a list
    of the models' states. Immutable. Collective.

    Args:
        models: One model, or a list or a dict of them, such as the experiments that `fix` makes.
        where: What is read of them: an observation or the coordinates of point sensors, or a list
            with an observation for each model.
        weights: A dense or sparse matrix, with a column for each reading in y. By default they are
            all kept as they are.
        offset: One number, or one for each row of the weights.
        function: A formula in NumPy, such as `np.log`, which acts on each combination alone. It is
            differentiated automatically. Where it is not finite, the model raises `SolveError`.
    """

    def __init__(
        self,
        models: Model | Sequence[Model] | Mapping[str, Model],
        where: Observation | ArrayLike | Sequence[Observation],
        weights: Any = None,
        *,
        offset: ArrayLike = 0.0,
        function: Callable[[Any], Any] | None = None,
    ) -> None:
        models = list(models.values()) if isinstance(models, Mapping) else models
        self.models: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
        if not self.models or not all(isinstance(model, Model) for model in self.models):
            raise TypeError(f"Combined takes a model or a list of models, not {models!r}.")
        comm = self.models[0].comm
        super().__init__(comm, merge([model.parameters for model in self.models], comm))
        self.observations = _one_for_each(where, len(self.models))
        space = self._readings.codomain
        if not space.replicated:
            raise ValueError("Combined cannot take a WholeField, as no rank holds all of it.")
        self.weights = _checked_weights(weights, space.size)
        self.offset, self.function = real_array(offset, "The offset").ravel(), function
        if self.offset.size not in (1, self.weights.shape[0]) or not np.isfinite(self.offset).all():
            raise ValueError(
                f"Give one finite offset, or one for each of the {self.weights.shape[0]} rows."
            )
        rows = Space(comm, {"combined": Block(self.weights.shape[0])})
        self._last = _Entrywise(rows, self.offset, function)

    def __copy__(self) -> Self:
        """A copy is made to be changed, and so keeps none of the Maps."""
        other = object.__new__(type(self))
        kept = {name: value for name, value in vars(self).items() if name not in _CACHED}
        vars(other).update(kept)
        return other

    def fix(self, /, **values: Any) -> Self:
        return super().fix(**values) if values else self

    @cached_property
    def _parts(self) -> list[Model]:
        """The models, with the values that have been fixed on this one."""
        known = [{n: v for n, v in self.fixed.items() if n in m.parameters} for m in self.models]
        return [m.fix(**own) if own else m for m, own in zip(self.models, known, strict=True)]

    @cached_property
    def _surveys(self) -> list[Map]:
        """The Maps to the readings of the models, with those that share an operator together."""
        pairs = enumerate(zip(self._parts, self.observations, strict=True))
        return surveys([(model, {str(i): read}) for i, (model, read) in pairs], self.domain)

    @cached_property
    def _readings(self) -> Map:
        """The Map from the unknowns to y, which has a block for each model."""
        return in_order(self._surveys, [str(i) for i in range(len(self.models))])

    @cached_property
    def _sums(self) -> Map:
        """The Map from the unknowns to `weights @ y`."""
        # A survey that knows its weights never forms the far larger Jacobian of its own readings.
        y, columns, sums = self._readings.codomain, self.weights.tocsc(), []
        for survey in self._surveys:
            own = np.r_[tuple(y.slices[name] for name in survey.codomain.blocks)]
            sums.append(survey.weighted(columns[:, own].tocsr(), self._last.domain))
        return Sum(sums)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        own = [name for name in losses if name in observations]
        return MapModel(self._last @ self._sums, self.parameters).observe(observations, own)

    def angles(self, observation: Observation) -> Mask | bool:
        """The sums that hold angles, each with a whole number as its weight."""
        y = self._readings.codomain
        pairs = enumerate(zip(self._parts, self.observations, strict=True))
        held = y.join({str(i): 1.0 * model.angles(read) for i, (model, read) in pairs}) > 0
        if self.function is not None or not held.any():
            return False
        weights = self.weights[:, np.flatnonzero(held)]
        is_angle = (abs(weights).sum(axis=1) > 0) & (abs(weights - weights.rint()).sum(axis=1) == 0)
        return reading(self._last.domain, {"angles": observation}).at(1.0 * is_angle).value > 0

    def operator_key(self) -> Hashable | None:
        """Combinations of models that have the same operators, unless those choose their steps."""
        keys = frozenset((type(model), model.operator_key()) for model in self._parts)
        return None if self.chooses_steps or any(key is None for _, key in keys) else keys

    def observe_together(
        self, experiments: Sequence[Experiment], losses: Sequence[str] = ()
    ) -> Map:
        """The sums of all experiments are those of one combination of all their models."""
        if any(name in losses for _, observations in experiments for name in observations):
            return super().observe_together(experiments, losses)
        each: list[Any] = [model for model, _ in experiments]
        whole = Combined(
            [part for model in each for part in model._parts],
            [observation for model in each for observation in model.observations],
            sparse.block_diag([model.weights for model in each]),
        )
        sums, start, readings = whole._sums, 0, []
        for model, (_, observations) in zip(each, experiments, strict=True):
            rows, last = model._last.domain, model._last
            own = sparse.eye_array(rows.size, sums.codomain.size, k=start, format="csr")
            readings.append(
                reading(rows, observations) @ last @ sparse_map(sums.codomain, rows, own)
            )
            start += rows.size
        return Stack(readings) @ sums @ select(self.domain, whole.parameters)

    def _around(self, models: Sequence[Model]) -> Self:
        """The same combination of other models, or this one if they are the same."""
        if all(new is old for new, old in zip(models, self.models, strict=True)):
            return self
        other = copy.copy(self)
        other.models = list(models)
        return other

    @property
    def exact(self) -> Model:
        return self._around([model.exact for model in self.models])

    def richer(self, degrees: int, halvings: int) -> Model:
        return self._around([model.richer(degrees, halvings) for model in self.models])

    def roundings(self) -> Roundings:
        return {key: way for model in self.models for key, way in model.roundings().items()}

    def with_shorter_steps(self) -> Model:
        return self._around([model.with_shorter_steps() for model in self.models])

    @property
    def may_hide_error(self) -> bool:
        return any(model.may_hide_error for model in self.models)

    @property
    def has_small_kinks(self) -> bool:
        return any(model.has_small_kinks for model in self.models)

    def region(self) -> dict[str, Array]:
        """The values that all the models cover."""
        found: dict[str, Array] = {}
        for model in self._parts:
            for name, (lower, upper) in model.region().items():
                low, high = found.get(name, (-np.inf, np.inf))
                found[name] = np.array([np.maximum(lower, low), np.minimum(upper, high)])
        return found

    @property
    def chooses_steps(self) -> bool:
        return any(model.chooses_steps for model in self.models)

    def time_grids(self) -> list[Array]:
        return [grid for model in self.models for grid in model.time_grids()]

    def for_accuracy(self, accuracy: Accuracy) -> Model:
        """Each model gets steps on which its part in the error of the combinations is small."""
        if not self.chooses_steps:
            return self
        starts = {name: p.initial for name, p in self.declared.items()}
        values, readings = starts | dict(accuracy.values) | self.fixed, self._readings
        y = cache(lambda: readings.at(readings.domain.join(values)).value)
        combined = self._last @ sparse_map(readings.codomain, self._last.domain, self.weights)
        combined = reading(combined.codomain, accuracy.observations) @ combined
        # The errors of the models may add up, and not only their squares.
        shares = accuracy.experiments * sum(model.chooses_steps for model in self.models) ** 2
        models, grids = [], iter(accuracy.grids or ())
        for model, observation, (name, place) in zip(
            self.models, self.observations, readings.codomain.slices.items(), strict=True
        ):
            own = {f.name: getattr(accuracy, f.name) for f in fields(Accuracy)}
            own["experiments"] = shares
            own["observations"] = {name: observation}
            own["values"] = {name: values[name] for name in model.parameters}
            if accuracy.grids is not None:
                own["grids"] = [next(grids) for _ in model.time_grids()]
            part = _AccuracyOfPart(**own, whole=accuracy, combined=combined, y=y, place=place)
            models.append(model.for_accuracy(part))
        return self._around(models)

    def discretization(self) -> Any:
        found = [model.discretization() for model in self.models]
        return [one for place, one in enumerate(found) if one not in found[:place]]

    def state(self) -> list[Any]:
        return [model.solve() for model in self._parts]

    def write(self, path: str | Path, fields: Mapping[str, Any], /) -> Path:
        return self.models[0].write(path, fields)

    def doubts_at(self, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
        found: dict[Doubt, None] = {}
        for model, observation in zip(self._parts, self.observations, strict=True):
            view = problem.reading(observation, experiment=experiment)
            found |= dict.fromkeys(model.doubts_at(view, experiment, x))
        if (full := self.exact) is not self:  # only the combinations have a noise to compare with
            values = {n: v for n, v in problem.entries(x).items() if n in self.parameters}
            found |= dict.fromkeys(surrogate_error(self, full, values, problem, experiment, x))
        return tuple(found)

    def identity(self, observations: Mapping[str, Observation]) -> Any:
        """Those of the models and what they read, and samples of the weights and the function."""
        pairs = zip(self._parts, self.observations, strict=True)
        found = [[model.identity({"part": o}), o.identity()] for model, o in pairs]
        y = np.random.default_rng(0).normal(size=self.weights.shape[1])
        with np.errstate(all="ignore"):
            samples = self.function and digest(self.function(np.linspace(-2.05, 2.95, 11)))
        entries = [getattr(o, "entries", None) for o in observations.values()]
        chosen = [None if rows is None else digest(rows) for rows in entries]
        return [found, digest(self.weights @ y), digest(self.offset), samples, chosen]


def _one_for_each(where: Any, count: int) -> list[Observation]:
    if isinstance(where, list | tuple) and any(isinstance(one, Observation) for one in where):
        if len(where) != count or not all(isinstance(one, Observation) for one in where):
            raise ValueError(f"Give one observation for all {count} models, or one for each.")
        return list(where)
    return [as_observation(where)] * count


def _checked_weights(weights: Any, columns: int) -> sparse.csr_array:
    if weights is None:
        return sparse.eye_array(columns, format="csr")
    if not sparse.issparse(weights):
        weights = np.atleast_2d(real_array(weights, "The weights"))
    if weights.ndim != 2 or weights.shape[1] != columns or not weights.shape[0]:
        raise ValueError(
            f"The weights have the shape {weights.shape}, and the models have {columns} readings "
            "in all. Give a row for each combination, with a column for each of those readings."
        )
    matrix = sparse.csr_array(weights, copy=True)
    if not np.isfinite(real_array(matrix.data, "The weights")).all():
        raise ValueError("Some weights are not finite. Check how they were computed.")
    return matrix.astype(float)


class _Entrywise(Map):
    """`function(y + offset)`, for a formula in NumPy that acts on each entry alone."""

    def __init__(self, space: Space, offset: Array, function: Callable | None) -> None:
        self.domain = self.codomain = space
        self.offset, self.function = offset, function or (lambda y: y)

    def at(self, x: Array) -> Linearization:
        y = x + self.offset
        try:
            with np.errstate(all="ignore"):
                value, (slope,), ((bend,),) = differentiate(self.function, [y], [0])
        except (TypeError, AttributeError) as error:
            raise TypeError(
                "The function of Combined must act on each combination alone, by arithmetic, exp, "
                "log, log10, sqrt and arctan. Put sums into the weights, and write a ratio as a "
                f"difference of logarithms. The cause: {error}"
            ) from error
        if np.shape(value) != y.shape:
            raise ValueError("The function of Combined must give one value for each combination.")
        if self.domain.any(broken := ~np.isfinite(value)):
            raise SolveError(
                f"The function of combination {broken.argmax()} is not finite, as that combination "
                f"is {y[broken.argmax()]:.6g}. Check the signs of its weights, and the parameters. "
                "If its reading is missing, leave its row out of the weights."
            )
        scaled = lambda rows: slope * rows
        return Explicit(value, scaled, scaled, lambda w, dy, exact: bend * w * dy if exact else 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class _AccuracyOfPart(Accuracy):
    """A request to one of the models, whose readings are judged by what they do to the whole.

    Attributes:
        whole: The request to the combined model.
        combined: The Map from y to the readings of that request.
        y: Gives the readings of all the models, on the steps that they had before.
        place: Where those of this model are in y.
    """

    whole: Accuracy
    combined: Map
    y: Callable[[], Array]
    place: slice

    def tolerance(self, space: Space, readings: Array) -> float:
        return self.whole.tolerance(self.combined.codomain, self.combined.at(self.y()).value)

    def excess(self, space: Space, coarse: Array, fine: Array, state: float) -> tuple[float, Array]:
        # The error goes through the linearisation, since a coarse grid may give readings at which
        # the function is undefined.
        here, error = self.combined.at(self.y()), np.zeros(self.combined.domain.size)
        error[self.place] = coarse - fine
        whole = replace(self.whole, relative=self.relative, experiments=self.experiments)
        worse = here.value + here.tangent(error)
        size, dual = whole.excess(self.combined.codomain, worse, here.value, state)
        return size, here.adjoint(dual)[self.place]
