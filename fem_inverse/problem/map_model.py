"""Any Map as the model of a Problem."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.errors import collectively
from fem_inverse.maps import Explicit, Linearization, Map, select
from fem_inverse.spaces import Array, Block, Space

from .observations import Observation
from .unknowns import Named, Parameter, check_names


class Output(Observation):
    """What a `MapModel` gives.

    Args:
        name: One block of the Map's codomain; by default all.
        entries: The positions to read in it, if every rank holds it whole; by default all.
    """

    def __init__(self, name: str | None = None, entries: ArrayLike | None = None) -> None:
        super().__init__(None, None)
        self.name, self.entries = name, None if entries is None else np.ravel(entries)


class MapModel:
    """A Map as a model, whose readings are chosen with `Output`. Immutable. Collective.

    Args:
        map: Takes the parameters on their natural scale; its domain has one block for each.
        parameters: The unknowns by name, each a `Scalar` or a `Field`.
    """

    def __init__(self, map: Map, parameters: Mapping[str, Parameter]) -> None:
        if not isinstance(map, Map):
            raise TypeError(f"Expected a Map, got {map!r}. Subclass Map and give it at(x).")
        self.map, self.declared, self.comm = map, dict(parameters), map.domain.comm
        self.fixed: dict[str, Array] = {}
        taken = {name: block.size for name, block in map.domain.blocks.items()}
        given = {name: parameter.block.size for name, parameter in self.declared.items()}
        with collectively(self.comm):
            if taken != given:
                raise ValueError(
                    f"The Map takes blocks of the sizes {taken}, but the parameters have {given}. "
                    "Declare one parameter for each block."
                )

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {name: p for name, p in self.declared.items() if name not in self.fixed}

    def fix(self, **values: Any) -> "MapModel":
        """The model with known values for some parameters."""
        check_names(values, self.declared)
        model = copy.copy(self)
        model.fixed = self.fixed | {n: self.declared[n].flatten(v) for n, v in values.items()}
        return model

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the unknowns to one block for each observation."""
        domain = Space(self.comm, {name: p.block for name, p in self.parameters.items()})
        outputs = self.map @ _Completion(domain, self.map.domain, self.fixed)
        return _Reading(self.map.codomain, observations) @ (_Loss(outputs) if losses else outputs)

    def solve(self, /, **values: Any) -> Named:
        """The outputs by name. Parameters that are not given keep their starting values."""
        starts = {name: parameter.initial for name, parameter in self.parameters.items()}
        x = self.map.domain.join(self.fix(**starts | values).fixed)
        return Named(self.map.codomain.split(self.map.at(x).value))

    def flatten(self, states: Any) -> Array:
        return np.ravel(states)


class _Completion(Map):
    """Puts the fixed parameters beside the unknowns."""

    def __init__(self, domain: Space, codomain: Space, fixed: Mapping[str, Array]) -> None:
        self.domain, self.codomain, self.fixed = domain, codomain, codomain.join(fixed)
        self.unknowns = select(codomain, domain.blocks).at(self.fixed)

    def at(self, x: Array) -> Linearization:
        value = self.fixed + self.unknowns.adjoint(x)
        return Explicit(value, self.unknowns.pull, self.unknowns.push)


class _Loss(Map):
    """A Map that holds a cost, so that Gauss-Newton must keep its curvature."""

    def __init__(self, inner: Map) -> None:
        self.inner, self.domain, self.codomain = inner, inner.domain, inner.codomain

    def at(self, x: Array) -> Linearization:
        inner = self.inner.at(x)

        def curvature(w: Array, dx: Array, exact: bool) -> Array:
            dy, back = inner.pullback(w).sweep(dx, True)
            return back(np.zeros_like(dy))

        return Explicit(inner.value, inner.push, inner.pull, curvature)


class _Reading(Map):
    """Picks the entries that each observation reads."""

    def __init__(self, outputs: Space, observations: Mapping[str, Observation]) -> None:
        found = {name: _entries(outputs, observed) for name, observed in observations.items()}
        self.domain = outputs
        self.codomain = Space(outputs.comm, {name: block for name, (_, block) in found.items()})
        self.rows = np.concatenate([np.zeros(0, int), *(rows for rows, _ in found.values())])
        self.whole = np.array_equal(self.rows, np.arange(outputs.size))

    def at(self, x: Array) -> Linearization:
        if self.whole:
            return Explicit(x, lambda dx: dx, lambda w: w)

        def pull(w: Array) -> Array:
            return np.array([np.bincount(self.rows, row, self.domain.size) for row in w], float)

        return Explicit(x[self.rows], lambda dx: dx[:, self.rows], pull)


def _entries(outputs: Space, observation: Observation) -> tuple[Any, Block]:
    if not isinstance(observation, Output):
        raise TypeError(f"A MapModel is read with Output(), not with {type(observation).__name__}.")
    names = list(outputs.blocks)
    name = names[0] if observation.name is None and len(names) == 1 else observation.name
    if name not in names and not (name is None and outputs.replicated):
        raise ValueError(f"There is no output {name!r}. Give Output one of {names}.")
    rows = np.arange(outputs.size)[slice(None) if name is None else outputs.slices[name]]
    block = Block(len(rows)) if name is None else outputs.blocks[name]
    if observation.entries is None:
        return rows, block
    if block.distributed is not None:
        raise ValueError(f"The ranks share the output {name!r}. Read it whole, without entries.")
    rows = rows[observation.entries]
    return rows, Block(len(rows))
