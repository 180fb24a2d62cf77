"""A surrogate as a model: the Map that evaluates its polynomials, with their derivatives."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Explicit, Linearization, Map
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
        return PolynomialReadings(
            self, self.exact.observe(observations, losses), np.hstack(parts), losses
        )

    def doubts_at(self, problem: Problem, experiment: str, x: Array) -> tuple[Doubt, ...]:
        """The surrogate's own doubts, and its error at `x` against the noise there, by a solve."""
        entries, noises = problem.entries(x), problem.noise_at(x)
        model = self.fix(**{name: entries[name] for name in self.parameters})
        if not self.surrogate.basis.covers(np.concatenate([model.fixed[n] for n in self.declared])):
            return self.surrogate.doubts  # the polynomials are not used there
        own = {n: problem.observations[n] for n in noises if problem.experiments[n] == experiment}
        if not own:
            return self.surrogate.doubts
        maps = model.observe(own), model.exact.observe(own)
        cheap, exact = (f.codomain.split(f.values(np.zeros((1, 0)))) for f in maps)
        error = np.sqrt(
            sum(squares_over_noise(noises[n], cheap[n][0], cheap[n] - exact[n]) for n in own)
        )[0]
        message = (
            f"where the result lies, the error is {error:.3g} times the noise, so estimates may be "
            "as many standard deviations off. Build it on ranges_around(fit), or use sample"
        )
        local = (
            () if error <= MAX_LOCAL_ERROR else (Doubt("surrogate_error", message, "surrogate"),)
        )
        return self.surrogate.doubts + local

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
        self, model: StandIn, exact: Map, coefficients: Array, losses: Sequence[str]
    ) -> None:
        self.surrogate, self.basis = model.surrogate, model.surrogate.basis
        self.exact, self.coefficients = exact, coefficients
        self.domain, self.codomain = exact.domain, exact.codomain
        whole = self.surrogate.domain
        self.known = whole.join(model.fixed)
        self.free = np.flatnonzero(whole.join(dict.fromkeys(self.domain.blocks, 1.0)))
        self.losses, self.curved = self.codomain.join(dict.fromkeys(losses, 1.0)), bool(losses)

    def _points(self, x: Array) -> Array:
        if len(self.free) == len(self.known):
            return x
        points = np.tile(self.known, (len(x), 1))
        points[:, self.free] = x
        return points

    def values(self, x: Array) -> Array:
        points = self._points(x)
        inside = self.basis.covers(points)
        if inside.all():
            return self.basis(points) @ self.coefficients
        values = np.full((len(x), self.codomain.size), np.nan)
        values[inside] = self.basis(points[inside]) @ self.coefficients
        for row in np.flatnonzero(~inside & np.isfinite(points).all(axis=1)):
            try:
                values[row] = self.at(x[row]).value
            except SolveError:
                continue
        return values

    def at(self, x: Array) -> Linearization:
        point = self._points(np.array(x, dtype=float)[None])[0]
        if not self.basis.covers(point):
            self.surrogate.leave(point)
            return self.exact.at(x)
        basis, coefficients, free, space = self.basis, self.coefficients, self.free, self.codomain
        jacobian: Callable[[], Array] = cache(lambda: basis.derivatives(point)[free] @ coefficients)

        def curvature(w: Array, dx: Array, exact: bool) -> Array | float:
            if not (exact or self.curved):
                return 0.0
            weights = space.pair(coefficients, w if exact else self.losses * w)
            return dx @ basis.derivatives(point, weights)[np.ix_(free, free)]

        return Explicit(
            basis(point)[0] @ coefficients,
            lambda dx: dx @ jacobian(),
            lambda w: space.pair(w, jacobian()),
            curvature,
        )
