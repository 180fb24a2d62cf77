"""Twice differentiable maps, and the ways to combine them.

There is no tape and no current point: `f.at(x)` gives a linearisation that never changes.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.spaces import Action, Array, Block, Space


@dataclass(frozen=True, eq=False)
class Pullback:
    """The derivatives of `w · f(x)` for a fixed `w`.

    Attributes:
        gradient: `f'(x)ᵀ w`.
        sweep: `sweep(dx, exact)` takes a block of directions and gives `(dy, back)`, where
            `dy = f'(x) dx` and `back(dw) = f'(x)ᵀ dw + w · f''(x) dx`. The two phases let a
            composition go out through all of its maps and back again in one pass. With `exact`
            false, only losses keep their curvature, which gives Gauss-Newton.
    """

    gradient: Array
    sweep: Callable[[Array, bool], tuple[Array, Action]]


class Linearization(ABC):
    """A map's value and derivatives at one point. All methods are collective.

    A subclass sets `value`, and implements `push` and `pull` on blocks. If it is not linear it
    also gives `curvature`, or its own `pullback`.
    """

    value: Array

    @abstractmethod
    def push(self, dx: Array) -> Array:
        """The Jacobian applied to each row."""

    @abstractmethod
    def pull(self, w: Array) -> Array:
        """The transposed Jacobian applied to each row."""

    def curvature(self, w: Array, dx: Array, exact: bool) -> Array | float:
        """`w · f''(x) dx` for each row of `dx`, or what Gauss-Newton keeps of it."""
        return 0.0

    def pullback(self, w: Array) -> Pullback:
        """Prepare second-order sweeps with the multiplier `w`."""
        w = w.copy()

        def sweep(dx: Array, exact: bool) -> tuple[Array, Action]:
            return self.push(dx), lambda dw: self.pull(dw) + self.curvature(w, dx, exact)

        return Pullback(self.adjoint(w), sweep)

    def labelled(self) -> dict[str, Array]:
        """Intermediate values that the maps in a combination offer by name, such as readings."""
        return {}

    def forms_jacobian(self) -> bool | None:
        """Whether all models in it form their Jacobians for Gauss-Newton; None without a model.

        A block of actions then takes far less time than as many single ones. Collective.
        """
        return None

    def tangent(self, dx: Array) -> Array:
        """The Jacobian action on one direction, or on each row of a block."""
        return on_rows(self.push, dx)

    def adjoint(self, w: Array) -> Array:
        """The transposed Jacobian action on one dual vector, or on each row of a block."""
        return on_rows(self.pull, w)


class Map(ABC):
    """A twice differentiable function from one Space to another."""

    domain: Space
    codomain: Space
    vectorized = False
    """Whether `values` takes little longer for a dozen points than for one."""

    @abstractmethod
    def at(self, x: Array) -> Linearization:
        """Evaluate at `x`. Collective."""

    def values(self, points: Array) -> Array:
        """The value alone at each row, or NaN where there is no solution. Collective."""
        values = np.full((len(points), self.codomain.size), np.nan)
        for row, x in enumerate(points):
            if not self.domain.any(np.isnan(x)):
                with suppress(SolveError):
                    values[row] = self.at(x).value
        return values

    def __matmul__(self, inner: "Map") -> "Map":
        return Composition(self, inner)

    def substitute(self, replace: Callable[["Map"], "Map"]) -> "Map":
        """The same combination of maps, with `replace(f)` for each elementary one, in order."""
        return replace(self)

    def weighted(self, matrix: csr_array, codomain: Space) -> "Map":
        """Sums of the values, with a row of weights for each. A map may skip what they omit."""
        return sparse_map(self.codomain, codomain, matrix) @ self


def on_rows(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of blocks to a block or to a single vector."""
    x = np.asarray(x, dtype=float)
    return function(x) if x.ndim == 2 else function(x[None])[0]


def real_line(like: Space) -> Space:
    """The Space of one number, which is the codomain of a loss, on the ranks of another Space."""
    return Space(like.comm, {"value": Block(1)})


class Linear(Map):
    """A linear map, from its action and that of its transpose on blocks."""

    vectorized = True

    def __init__(self, domain: Space, codomain: Space, push: Action, pull: Action) -> None:
        self.domain, self.codomain, self.push, self.pull = domain, codomain, push, pull

    def at(self, x: Array) -> Linearization:
        return Explicit(on_rows(self.push, x), self.push, self.pull)

    def values(self, points: Array) -> Array:
        return self.push(points)


def entry_of(space: Space, entry: int) -> Map:
    """The map to one entry that every rank has."""
    spread = lambda w: w * np.eye(1, space.size, entry)
    return Linear(space, real_line(space), lambda x: x[:, [entry]], spread)


def sparse_map(domain: Space, codomain: Space, matrix: csr_array) -> Map:
    """The map of a sparse matrix, which takes this rank's entries to this rank's entries."""
    transposed = matrix.T
    return Linear(domain, codomain, lambda x: (matrix @ x.T).T, lambda w: (transposed @ w.T).T)


def _all_formed(parts: Iterable[bool | None]) -> bool | None:
    return min((part for part in parts if part is not None), default=None)


class FunctionMap(Map):
    """A Map, from the function that gives its linearisation at a point."""

    def __init__(self, domain: Space, codomain: Space, at: Callable[[Array], Linearization]):
        self.domain, self.codomain, self._at = domain, codomain, at

    def at(self, x: Array) -> Linearization:
        return self._at(x)


class Explicit(Linearization):
    """A linearisation from its value and functions for its derivatives."""

    def __init__(
        self,
        value: Array,
        push: Action,
        pull: Action,
        curvature: Callable[[Array, Array, bool], Array | float] = lambda w, dx, exact: 0.0,
    ) -> None:
        self.value, self._push, self._pull, self._curvature = value, push, pull, curvature

    def push(self, dx: Array) -> Array:
        return self._push(dx)

    def pull(self, w: Array) -> Array:
        return self._pull(w)

    def curvature(self, w: Array, dx: Array, exact: bool) -> Array | float:
        return self._curvature(w, dx, exact)


def loss_at(value: float, gradient: Array, space: Space, hessian: Callable) -> Linearization:
    """The linearisation of a loss, from its gradient and its `hessian(dx, exact)`."""
    return Explicit(
        np.array([value]),
        lambda dx: space.pair(dx, gradient[None]),
        lambda w: w * gradient,
        lambda w, dx, exact: w[0] * hessian(dx, exact),
    )


def select(space: Space, names: Iterable[str]) -> Map:
    """The map that keeps the named blocks."""
    part = space.part(*names)

    def move(source: Space, target: Space) -> Action:
        if list(source.blocks) == list(target.blocks):
            return np.array
        return lambda x: target.join({n: x[:, source.slices[n]] for n in part.blocks}, len(x))

    return Linear(space, part, move(space, part), move(part, space))


def total(space: Space, weights: Array | None = None) -> Map:
    """The map that adds up all entries, each times its weight if there are any."""
    row = np.ones((1, space.size)) if weights is None else weights[None]
    return Linear(space, real_line(space), lambda x: space.pair(x, row), lambda w: w * row)


class Exponential(Map):
    """Take the named blocks from logarithms to natural values, and leave the others."""

    vectorized = True

    def __init__(self, space: Space, names: Iterable[str]) -> None:
        self.domain = self.codomain = space
        self.logs = space.ones(names) > 0

    def values(self, points: Array) -> Array:
        with np.errstate(over="ignore"):  # the model reports what is not finite
            return np.exp(points, out=points.copy(), where=self.logs)

    def at(self, x: Array) -> Linearization:
        value = self.values(np.asarray(x, dtype=float))
        slope = np.where(self.logs, value, 1.0)
        return Explicit(
            value,
            lambda dx: slope * dx,
            lambda w: slope * w,
            lambda w, dx, exact: (self.logs * slope * w) * dx if exact else 0.0,
        )


class Composition(Map):
    """`outer(inner(x))`, also written `outer @ inner`."""

    def __init__(self, outer: Map, inner: Map) -> None:
        self.outer, self.inner = outer, inner
        self.domain, self.codomain = inner.domain, outer.codomain
        self.vectorized = outer.vectorized and inner.vectorized

    def values(self, points: Array) -> Array:
        return self.outer.values(self.inner.values(points))

    def at(self, x: Array) -> "Chain":
        inner = self.inner.at(np.asarray(x, dtype=float))
        return Chain(self.outer.at(inner.value), inner)

    def substitute(self, replace: Callable[[Map], Map]) -> Map:
        return self.outer.substitute(replace) @ self.inner.substitute(replace)

    def weighted(self, matrix: csr_array, codomain: Space) -> Map:
        return self.outer.weighted(matrix, codomain) @ self.inner


class Chain(Linearization):
    """The linearisation of a composition, by the chain rule."""

    def __init__(self, outer: Linearization, inner: Linearization) -> None:
        self.outer, self.inner, self.value = outer, inner, outer.value

    def push(self, dx: Array) -> Array:
        return self.outer.push(self.inner.push(dx))

    def pull(self, w: Array) -> Array:
        return self.inner.pull(self.outer.pull(w))

    def labelled(self) -> dict[str, Array]:
        return self.inner.labelled() | self.outer.labelled()

    def forms_jacobian(self) -> bool | None:
        return _all_formed([self.inner.forms_jacobian(), self.outer.forms_jacobian()])

    def pullback(self, w: Array) -> Pullback:
        outer = self.outer.pullback(w)
        inner = self.inner.pullback(outer.gradient)

        def sweep(dx: Array, exact: bool) -> tuple[Array, Action]:
            dy, inner_back = inner.sweep(dx, exact)
            dz, outer_back = outer.sweep(dy, exact)
            return dz, lambda dw: inner_back(outer_back(dw))

        return Pullback(inner.gradient, sweep)


class Stack(Map):
    """The values of several maps side by side. Their blocks must have distinct names.

    With an ensemble each group evaluates its share of the maps.
    """

    def __init__(self, maps: Sequence[Map], ensemble: Ensemble | None = None) -> None:
        self.maps, self.domain = list(maps), maps[0].domain
        self.ensemble = ensemble or Ensemble(self.domain.comm, 1)
        self.codomain, self.places = self._layout()
        self.vectorized = all(f.vectorized for f in self.maps)

    def values(self, points: Array) -> Array:
        if len(self.maps) == self.ensemble.groups == 1:
            return self.maps[0].values(points)
        values = np.zeros((len(points), self.codomain.size))
        for index, part in self.ensemble.share(lambda f: f.values(points), self.maps).items():
            values[:, self.places[index]] += part
        return self.ensemble.sum(values)

    def _layout(self) -> tuple[Space, list[slice]]:
        """The codomain, and the place of each map's output in it."""
        blocks = {name: block for f in self.maps for name, block in f.codomain.blocks.items()}
        if len(blocks) < sum(len(f.codomain.blocks) for f in self.maps):
            raise ValueError("Stacked maps share the name of an output. Give each its own.")
        ends = np.cumsum([0, *(f.codomain.size for f in self.maps)])
        return Space(self.domain.comm, blocks), list(map(slice, ends[:-1], ends[1:]))

    def at(self, x: Array) -> "Stacked":
        x = np.asarray(x, dtype=float)
        return Stacked(self, self.ensemble.share(lambda f: f.at(x), self.maps))

    def substitute(self, replace: Callable[[Map], Map]) -> Map:
        stack = copy.copy(self)
        stack.maps = [f.substitute(replace) for f in self.maps]
        return stack


class Sum(Stack):
    """The sum of maps that have the same codomain: a stack in which all share one place."""

    def _layout(self) -> tuple[Space, list[slice]]:
        return self.maps[0].codomain, [slice(None)] * len(self.maps)


class Stacked(Linearization):
    """The linearisation of a Stack or Sum; `parts` has those of this group's maps."""

    def __init__(self, stack: Stack, parts: dict[int, Linearization]) -> None:
        self.stack, self.parts = stack, parts
        self.value = self._outputs({i: part.value for i, part in parts.items()}, ())

    def labelled(self) -> dict[str, Array]:
        found = self.stack.ensemble.gather({i: part.labelled() for i, part in self.parts.items()})
        return {name: value for part in found for name, value in part.items()}

    def forms_jacobian(self) -> bool | None:
        own = {index: part.forms_jacobian() for index, part in self.parts.items()}
        return _all_formed(self.stack.ensemble.gather(own))

    def _each(self, function: Callable) -> dict:
        """Call a function with the position of each map that belongs to this group."""
        return self.stack.ensemble.share(function, range(len(self.stack.maps)))

    def _outputs(self, values: dict[int, Array], rows: tuple[int, ...]) -> Array:
        """Put the outputs of this group's maps in their places, and sum over the groups."""
        y = np.zeros((*rows, self.stack.codomain.size))
        for index, value in values.items():
            y[..., self.stack.places[index]] += value
        return self.stack.ensemble.sum(y)

    def _inputs(self, duals: Iterable[Array], rows: tuple[int, ...]) -> Array:
        """The sum of the derivatives of all maps of all groups."""
        return self.stack.ensemble.sum(sum(duals, np.zeros((*rows, self.stack.domain.size))))

    def push(self, dx: Array) -> Array:
        return self._outputs(self._each(lambda i: self.parts[i].push(dx)), (len(dx),))

    def pull(self, w: Array) -> Array:
        duals = self._each(lambda i: self.parts[i].pull(w[:, self.stack.places[i]]))
        return self._inputs(duals.values(), (len(w),))

    def pullback(self, w: Array) -> Pullback:
        places = self.stack.places
        pullbacks = self._each(lambda i: self.parts[i].pullback(w[places[i]]))

        def sweep(dx: Array, exact: bool) -> tuple[Array, Action]:
            swept = self._each(lambda i: pullbacks[i].sweep(dx, exact))

            def back(dw: Array) -> Array:
                duals = self._each(lambda i: swept[i][1](dw[:, places[i]]))
                return self._inputs(duals.values(), (len(dx),))

            return self._outputs({i: dy for i, (dy, _) in swept.items()}, (len(dx),)), back

        return Pullback(self._inputs((p.gradient for p in pullbacks.values()), ()), sweep)
