"""A surrogate as a model: the Map that evaluates its polynomials, with their derivatives."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Explicit, Linearization, Map
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.unknowns import Parameter, check_names
from fem_inverse.spaces import Array, Space

if TYPE_CHECKING:
    from .surrogate import Surrogate


class StandIn(Model):
    """A surrogate with known values for some unknowns."""

    def __init__(self, surrogate: "Surrogate", fixed: dict[str, Array]) -> None:
        self.surrogate, self.fixed = surrogate, fixed
        self._exact = surrogate.model.fix(**fixed) if fixed else surrogate.model
        self.comm = self._exact.comm

    @property
    def exact(self) -> Model:
        return self._exact

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.exact.parameters

    def fix(self, **values: Any) -> "StandIn":
        known = self.surrogate.parameters
        check_names(values, known)
        fixed = {name: known[name].flatten(value) for name, value in values.items()}
        return StandIn(self.surrogate, self.fixed | fixed)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        exact = self.exact.observe(observations, losses)
        parts = [self.surrogate.expansion(each).coefficients for each in observations.values()]
        return Polynomial(self, exact, np.hstack(parts), losses)

    def flatten(self, states: Any) -> Array:
        return self.exact.flatten(states)

    def solve(self, /, **values: Any) -> Any:
        return self.exact.solve(**values)

    def write(self, *arguments: Any) -> Any:
        return self.exact.write(*arguments)


class Polynomial(Map):
    """Readings as polynomials within the surrogate's region, and as it prescribes outside."""

    vectorized = True

    def __init__(
        self, model: StandIn, exact: Map, coefficients: Array, losses: Sequence[str]
    ) -> None:
        self.surrogate, self.basis = model.surrogate, model.surrogate.basis
        self.exact, self.coefficients = exact, coefficients
        self.domain, self.codomain = exact.domain, exact.codomain
        whole = Space(model.comm, {n: p.block for n, p in self.surrogate.parameters.items()})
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
