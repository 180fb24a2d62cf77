"""What both kinds of polynomial surrogate share: choosing the degree, testing, and standing in."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map
from fem_inverse.optimize.fit import ConvergenceWarning
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Parameter, check_names
from fem_inverse.results import plot
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, Readings, Seed

from . import accuracy
from .accuracy import Errors, meets
from .expansion import Expansion
from .polynomials import Basis
from .ranges import Trials, distributions, trials
from .stand_in import StandIn

DEGREES = (1, 2, 3, 4, 6, 8, 11, 15, 20)
MOST_TERMS = 500  # in a basis whose degree is chosen automatically
Runner = Callable[[Map, Array], Array]
"""Gives a model's readings at rows of points."""


class ExtrapolationWarning(UserWarning):
    """A surrogate was asked for a point outside its region, and ran the full model there."""


def run(readings: Map, point: Array) -> Array:
    """The full model's readings at a point that a surrogate needs."""
    try:
        return readings.at(point).value
    except SolveError as error:
        where = ", ".join(f"{n} = {v}" for n, v in readings.domain.split(point).items())
        raise SolveError(f"The model fails at {where}; narrow the range. {error}") from None


def run_all(readings: Map, points: Array) -> Array:
    return np.array([run(readings, point) for point in points])


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate(Model):
    """Polynomials that stand in for a model, as in `problem.replace(model=surrogate)`.

    An observation that the problem does not have is expanded and tested when first asked for.
    Printing is not collective; all else is.

    Attributes:
        problem, experiment: Where the full model is.
        coefficients: For each block of readings, one row for each term of the basis.
        history: For each degree that was tried, the errors by block.
        tolerances: The largest acceptable `Errors.relative` and `Errors.noise`.
        trials: Where it was tested.
        outside: What happens outside the region: "model" or "raise".
    """

    problem: Problem
    experiment: str | None
    basis: Basis
    coefficients: Readings
    history: dict[int, dict[str, Errors]]
    tolerances: tuple[float, float]
    trials: Trials
    outside: str
    method: ClassVar[str]

    @staticmethod
    def nodes(degree: int) -> int:
        """The longest Gauss rule that the method uses."""
        return degree + 1

    @staticmethod
    def expand(readings: Map, basis: Basis, runner: Runner, progress: bool) -> Array:
        """The coefficients of a model's readings."""
        raise NotImplementedError

    @classmethod
    def build(
        cls,
        problem: Problem,
        over: Mapping[str, Any] | None,
        degree: int | None,
        tolerances: tuple[float, float],
        tests: int,
        outside: str,
        experiment: str | None,
        seed: Seed,
        runner: Runner,
        progress: bool,
    ) -> Self:
        """Raise the degree, unless it is given, until the errors meet the tolerances."""
        if not isinstance(problem, Problem):
            raise TypeError("A surrogate is built for a Problem. Give Problem(model, data).")
        if outside not in ("model", "raise"):
            raise ValueError(f'outside must be "model" or "raise", not {outside!r}.')
        if not (tests >= 2 and all(tolerance > 0 for tolerance in tolerances)):
            raise ValueError("A surrogate needs at least 2 tests, and positive tolerances.")
        if not isinstance(over, Mapping | None):
            raise TypeError('Give ranges by name, as in over={"k": (0.5, 2.0)}.')
        check_names(over or {}, problem.parameters)
        model = problem.model(experiment)
        variables = distributions(model.parameters, problem.prior, over or {})
        own = {
            name: observation
            for name, observation in problem.observations.items()
            if experiment in (None, problem.experiments[name])
        }
        readings, levels = model.observe(own), problem.noise_levels(problem.initial)
        weights = {n: problem.noise[n].weights / levels[n] for n in own if n in problem.noise}
        Basis.of(variables, 0)  # refuses what is no distribution
        test, history, exact = trials(variables, tests, seed), {}, None
        small = [p for p in DEGREES if p == 1 or math.comb(len(variables) + p, p) <= MOST_TERMS]
        for tried in small if degree is None else [degree]:
            basis = Basis.of(variables, tried, cls.nodes(tried))
            coefficients = cls._expand(readings, basis, runner, progress)
            exact = runner(readings, test.points) if exact is None else exact
            values = basis(test.points) @ coefficients
            history[tried] = accuracy.errors(readings.codomain, test, values, exact, weights)
            if meets(history[tried], tolerances):
                break
        blocks = readings.codomain.split(coefficients)
        surrogate = cls(problem, experiment, basis, blocks, history, tolerances, test, outside)
        if not surrogate.converged:
            warnings.warn(str(surrogate), ConvergenceWarning, stacklevel=3)
        return surrogate

    @classmethod
    def _expand(cls, readings: Map, basis: Basis, runner: Runner, progress: bool) -> Array:
        size, what = (
            48.0 * len(basis) * readings.codomain.size,
            f"A surrogate of {len(basis)} terms",
        )
        check_memory(readings.domain.comm, size, what, "Lower the degree, or read fewer values.")
        return cls.expand(readings, basis, runner, progress)

    @property
    def degree(self) -> int:
        return self.basis.degree

    @property
    def errors(self) -> dict[str, Errors]:
        """The errors, by the name of their block of readings."""
        return self.history[self.degree]

    @property
    def converged(self) -> bool:
        return meets(self.errors, self.tolerances)

    @property
    def reason(self) -> str:
        limits = "{:g} of the variation and {:g} of the noise".format(*self.tolerances)
        return f"the error is {'within' if self.converged else 'not within'} {limits}"

    @property
    def excursions(self) -> int:
        """How often it has been asked for a point outside its region."""
        return self._counts["outside"]

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter()

    def leave(self, point: Array) -> None:
        """Note a point outside the region, and refuse it unless the full model is to be run."""
        self._counts["outside"] += 1
        region = zip(self._labels, point, self.basis.lower, self.basis.upper, strict=True)
        strays = [
            f"{n} = {x:g} is not in [{a:g}, {b:g}]" for n, x, a, b in region if not a <= x <= b
        ]
        text = f"The surrogate does not cover this point: {', '.join(strays)}."
        if self.outside == "raise":
            raise SolveError(f"{text} Build it on a wider range.")
        if self.excursions == 1:
            text += " The full model is run at all such points; a wider range would be faster."
            warnings.warn(text, ExtrapolationWarning, stacklevel=2)

    @cached_property
    def _labels(self) -> list[str]:
        sizes = {name: parameter.block.size for name, parameter in self.parameters.items()}
        return [f"{n}[{i}]" if size > 1 else n for n, size in sizes.items() for i in range(size)]

    @cached_property
    def _expansions(self) -> WeakKeyDictionary:
        known = self.problem.observations
        return WeakKeyDictionary({known[name]: rows for name, rows in self.coefficients.items()})

    def expansion(self, observation: Observation | str) -> Expansion:
        """The readings of any observation, or of a named block, with their mean and variance."""
        if isinstance(observation, str):
            if observation not in self.coefficients:
                raise ValueError(f"Choose a block of readings from {list(self.coefficients)}.")
            return Expansion(self.basis, self.coefficients[observation])
        if observation not in self._expansions:
            readings = self.model.observe({"readings": observation})
            rows = self._expand(readings, self.basis, run_all, False)
            exact, values = (
                run_all(readings, self.trials.points),
                self.basis(self.trials.points) @ rows,
            )
            errors = accuracy.errors(readings.codomain, self.trials, values, exact, {})
            if not meets(errors, self.tolerances):
                error = errors["readings"].relative
                text = f"The surrogate misses new readings by {error:.1e} of their variation."
                warnings.warn(f"{text} Raise its degree.", ConvergenceWarning, stacklevel=2)
            self._expansions[observation] = rows
        return Expansion(self.basis, self._expansions[observation])

    @property
    def model(self) -> Model:
        """The full model."""
        return self.problem.model(self.experiment)

    @property
    def comm(self) -> MPI.Comm:
        return self.model.comm

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.model.parameters

    def fix(self, **values: Any) -> StandIn:
        """The surrogate with known values for some unknowns."""
        return StandIn(self, {}).fix(**values)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the unknowns, on their natural scale, to one block for each observation."""
        return self.fix().observe(observations, losses)

    @property
    def exact(self) -> Model:
        return self.model

    def flatten(self, states: Any) -> Array:
        return self.model.flatten(states)

    def solve(self, /, **values: Any) -> Any:
        """The state of the full model."""
        return self.fix().solve(**values)

    def write(self, *arguments: Any) -> Any:
        """Write fields as the full model does."""
        return self.fix().write(*arguments)

    def __repr__(self) -> str:
        basis, verdict = self.basis, "" if self.converged else "NOT CONVERGED: "
        title = f"{self.method} surrogate of degree {self.degree}, {len(basis)} terms"
        lines = [f"{verdict}{title}: {self.reason}"]
        region = zip(self._labels, basis.lower, basis.upper, strict=True)
        lines += [f"  {name} in [{lower:.6g}, {upper:.6g}]" for name, lower, upper in region]
        for name, error in self.errors.items():
            noise = f", {error.noise:.1e} of the noise" if error.noise else ""
            lines.append(
                f"  {name}: error {error.relative:.1e} of the variation (worst {error.worst:.1e})"
                f"{noise}, on {len(self.trials.points)} new points"
            )
        if not self.converged:
            lines.append("  Narrow the ranges, raise the degree, or correct by delayed acceptance.")
        if self.excursions:
            fate = "refused" if self.outside == "raise" else "left to the full model"
            lines.append(f"  {self.excursions} points outside the region were {fate}.")
        return "\n".join(lines)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the decay of the coefficients and the errors. The Figure is on rank 0."""
        space = self.problem.forward.codomain
        panels = accuracy.panels(space, self.basis, self.coefficients, self.history)
        title = "" if self.converged else "NOT CONVERGED"
        return plot.figure(self.problem.everyone, panels, path, title)
