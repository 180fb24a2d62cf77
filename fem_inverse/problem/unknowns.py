"""Named unknowns. Fields, which need a function space, are in `fem_inverse.fem.fields`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.runtime.arguments import real_array
from fem_inverse.spaces import Array, Block, Space


class Parameter(Protocol):
    """An unknown: where it lives, where it starts, and how it is transformed."""

    block: Block
    """Layout and bounds of the variable that methods work on: the logarithm if `log` is set."""
    initial: Array
    limits: tuple[Array, Array]
    """The bounds on the natural scale."""
    log: bool
    space: Any
    """The function space of the field that it describes, or None."""

    def flatten(self, value: Any) -> Array:
        """This rank's entries of a value as the user gives it."""

    def wrap(self, entries: Array, name: str) -> Any:
        """The value as the user wants it: a float, an array or a Function. Collective."""

    def pictures(self, entries: Array, name: str) -> dict[str, Any]:
        """What there is to draw, by title; the pictures are on rank 0. Collective."""


class Logarithms(Block):
    """The block of a Scalar with `log=True`, so that a prior on the natural value can tell."""


def variable_bounds(initial: Array, lower: Array, upper: Array, log: bool) -> tuple[Array, Array]:
    """Check a start and its bounds, and give the bounds of the transformed variable."""
    if not np.isfinite(initial).all():
        raise ValueError("The starting value of an unknown is not finite. Give a number.")
    if not (lower <= upper).all():
        raise ValueError("A lower bound lies above its upper bound. Give bounds=(lower, upper).")
    if log and (initial <= 0).any():
        raise ValueError("log=True needs a positive starting value. Give one, or drop log=True.")
    if ((initial < lower) | (initial > upper)).any():
        raise ValueError("A starting value lies outside its bounds. Move it, or widen the bounds.")
    if not log:
        return lower, upper
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(lower, 0.0)), np.log(upper)


class Scalar:
    """An unknown number, or a small array of numbers, that every rank holds.

    Args:
        value: The starting value. Forms see a UFL expression of the same shape.
        log: Work on the logarithm, which keeps the value positive and suits one that is only known
            to some orders of magnitude. Forms, bounds and results keep the natural scale.
        bounds: `(lower, upper)`; either may be None.
        scale: The size of a typical change, used to compare it with other unknowns. By default 1
            for a logarithm, else the size of the starting value, or 1 if that is zero.
    """

    space: Any = None

    def __init__(
        self,
        value: ArrayLike,
        *,
        log: bool = False,
        bounds: tuple[ArrayLike | None, ArrayLike | None] = (None, None),
        scale: ArrayLike | None = None,
    ) -> None:
        self.shape = np.shape(value)
        self.log = log
        self.initial = self.flatten(value)
        low, high = bounds
        self.limits = (
            self.flatten(-np.inf if low is None else low),
            self.flatten(np.inf if high is None else high),
        )
        lower, upper = variable_bounds(self.initial, *self.limits, log)
        typical = np.where(log | (self.initial == 0), 1.0, np.abs(self.initial))
        scales = typical if scale is None else self.flatten(scale)
        if not (scales > 0).all():
            raise ValueError(f"scale must be positive, not {scale!r}.")
        kind = Logarithms if log else Block
        self.block = kind(self.initial.size, lower=lower, upper=upper, weights=scales**-2.0)

    def flatten(self, value: Any) -> Array:
        value = real_array(value, "The value, bounds and scale of a Scalar")
        if np.shape(value) == (math.prod(self.shape),):
            return value
        if np.shape(value) not in ((), self.shape):
            raise ValueError(f"Expected a value of shape {self.shape}, got {np.shape(value)}.")
        return np.broadcast_to(value, self.shape).flatten()

    def wrap(self, entries: Array, name: str) -> Any:
        return entries.reshape(self.shape).copy() if self.shape else float(entries[0])

    def pictures(self, entries: Array, name: str) -> dict[str, Any]:
        return {}


def entry_labels(parameters: Mapping[str, Parameter]) -> list[str]:
    """A label such as "k" or "a[0, 1]" for each entry of the unknowns that are not fields."""
    small = {n: p for n, p in parameters.items() if p.block.distributed is None}
    shapes = {name: np.shape(p.wrap(p.initial, name)) for name, p in small.items()}
    return [f"{name}{list(i) or ''}" for name, shape in shapes.items() for i in np.ndindex(shape)]


def check_names(names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"There is no parameter {name!r}. Choose from {list(known)}.")


def merge(groups: Iterable[Mapping[str, Parameter]], comm: MPI.Comm) -> dict[str, Parameter]:
    """Unknowns that have one name are one unknown. Collective."""
    merged: dict[str, Parameter] = {}
    for name, new in (item for group in groups for item in group.items()):
        old = merged.setdefault(name, new)
        if old is not new:
            same = (old.log, old.space) == (new.log, new.space)
            pairs = zip((old.initial, *old.limits), (new.initial, *new.limits), strict=True)
            if not comm.allreduce(same and all(np.array_equal(*pair) for pair in pairs), MPI.LAND):
                raise ValueError(
                    f"The parameter {name!r} is declared twice, in different ways. Use one "
                    "declaration for both, or give each its own name."
                )
    return merged


class Named(Mapping[str, Any]):
    """Values by name, as `p["m"]` or `p.m`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise TypeError(
                "This is p, the parameters by name, and not a position. Write what varies in space "
                "with x = ufl.SpatialCoordinate(mesh)."
            )
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        known = self.__dict__.get("_values", {})
        if name not in known:
            raise AttributeError(
                f"There is no parameter {name!r}, only {list(known)}. Declare it in the model."
            )
        return known[name]

    def __repr__(self) -> str:
        return repr(self._values)


def entry_places(parameters: Mapping[str, Parameter], space: Space) -> dict[str, int]:
    """The place in the flat vector of each entry of the Scalars, by its label."""
    places = np.flatnonzero(space.ones(space.scalars)).tolist()
    return dict(zip(entry_labels(parameters), places, strict=True))
