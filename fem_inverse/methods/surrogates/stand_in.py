"""A surrogate as a model: the Map that evaluates its polynomials, with their derivatives."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fem_inverse.maps import Explicit, Linearization, Map
from fem_inverse.problem.accuracy import Accuracy
from fem_inverse.problem.identity import digest
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array

from .accuracy import squares_over_noise

if TYPE_CHECKING:
    from .surrogate import Surrogate

MAX_LOCAL_ERROR = 0.2
"""The norm of error / σ that a result tolerates. It bounds the shift of an estimate in standard
deviations, and at this size a 95% interval still covers 94.5%."""


class StandIn(Model):
    """A surrogate in the place of its model, possibly with known values for some unknowns."""

    def __init__(self, surrogate: "Surrogate") -> None:
        super().__init__(surrogate.model.comm, surrogate.model.parameters)
        self.surrogate = surrogate

    @property
    def exact(self) -> Model:
        return self.surrogate.model.fix(**self.fixed)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the unknowns, on their natural scale, to one block for each observation."""
        parts = [self.surrogate.expansion(each).coefficients for each in observations.values()]
        exact = self.surrogate.model.observe(observations, losses)
        return self.with_fixed(PolynomialReadings(self.surrogate, exact, np.hstack(parts), losses))

    def doubts_at(self, problem: Problem, experiment: str, x: Array) -> tuple[Doubt, ...]:
        """The surrogate's own doubts, and its error at `x` against the noise there, by a solve.

        The error includes that of any time steps, which were chosen for other values and noise.
        """
        entries, noises = problem.entries(x), problem.noise_at(x)
        values = self.fixed | {name: entries[name] for name in self.parameters}
        point, surrogate = self.surrogate.domain.join(values), self.surrogate
        own = {n: problem.observations[n] for n in noises if problem.experiments[n] == experiment}
        used = surrogate if surrogate.basis.covers(point) else surrogate.model
        if not own or (used is surrogate.model and not used.chooses_steps):
            return surrogate.doubts
        accuracy = Accuracy(own, values, lambda space, readings: noises, "optimum")
        maps = used.observe(own), surrogate.model.for_accuracy(accuracy).observe(own)
        cheap, exact = (f.codomain.split(f.values(point[None])) for f in maps)
        squares = [squares_over_noise(noises[n], cheap[n][0], cheap[n] - exact[n]) for n in own]
        if (error := np.sqrt(np.sum(squares))) <= MAX_LOCAL_ERROR:
            return surrogate.doubts
        message = (
            f"where the result lies, the error is {error:.3g} times the noise, so estimates may be "
            "as many standard deviations off. Build it on ranges_around(fit), with any unknown σ "
            "starting at its estimate, or use sample"
        )
        return (*surrogate.doubts, Doubt("surrogate_error", message, "surrogate"))

    def identity(self, observations: Mapping[str, Observation]) -> Any:
        basis, space = self.surrogate.basis, self.surrogate.problem.forward.codomain
        sums = {name: rows.sum(axis=0) for name, rows in self.surrogate.coefficients.items()}
        region = [basis.degree, *basis.lower.tolist(), *basis.upper.tolist()]
        return [self.exact.identity(observations), region, digest(space.join(sums), space)]

    def flatten(self, states: Any) -> Array:
        return self.exact.flatten(states)

    def state(self) -> Any:
        """The state of the full model."""
        return self.exact.state()

    def write(self, path: str | Path, fields: Mapping[str, Any], /) -> Path:
        """Write fields as the full model does."""
        return self.exact.write(path, fields)


class PolynomialReadings(Map):
    """Readings from the polynomials within the region, and from the full model outside it."""

    vectorized = True

    def __init__(
        self, surrogate: "Surrogate", exact: Map, coefficients: Array, losses: Sequence[str]
    ) -> None:
        self.surrogate, self.basis = surrogate, surrogate.basis
        self.exact, self.coefficients = exact, coefficients
        self.domain, self.codomain = exact.domain, exact.codomain
        self.losses, self.curved = self.codomain.ones(losses), bool(losses)

    def values(self, points: Array) -> Array:
        if (inside := self.basis.covers(points)).all():
            return self.basis(points) @ self.coefficients
        values = np.empty((len(points), self.codomain.size))
        values[inside] = self.basis(points[inside]) @ self.coefficients
        values[~inside] = super().values(points[~inside])
        return values

    def at(self, x: Array) -> Linearization:
        if not self.basis.covers(point := np.array(x, dtype=float)):
            self.surrogate.leave(point)
            return self.exact.at(x)
        basis, coefficients, space = self.basis, self.coefficients, self.codomain
        jacobian: Callable[[], Array] = cache(lambda: basis.derivatives(point) @ coefficients)

        def curvature(w: Array, dx: Array, exact: bool) -> Array | float:
            if not (exact or self.curved):
                return 0.0
            weights = space.pair(coefficients, w if exact else self.losses * w)
            return dx @ basis.derivatives(point, weights)

        return Explicit(
            basis(point)[0] @ coefficients,
            lambda dx: dx @ jacobian(),
            lambda w: space.pair(w, jacobian()),
            curvature,
        )
