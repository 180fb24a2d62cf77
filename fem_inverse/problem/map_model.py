"""Any Map as the model of a Problem."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.errors import collectively
from fem_inverse.maps import Explicit, FunctionMap, Linear, Linearization, Map
from fem_inverse.spaces import Array, Block, Space

from .model import Model
from .observations import Observation
from .unknowns import Named, Parameter


class Output(Observation):
    """What a `MapModel` or a `Combined` model gives.

    Args:
        name: One block of the Map's codomain; by default all.
        entries: The positions to read in it, if every rank holds it whole; by default all.
    """

    def __init__(self, name: str | None = None, entries: ArrayLike | None = None) -> None:
        super().__init__(None, None)
        self.name, self.entries = name, None if entries is None else np.ravel(entries)


class MapModel(Model):
    """A Map as a model, whose readings are chosen with `Output`. Immutable. Collective.

    Args:
        map: Takes the parameters on their natural scale; its domain has one block for each.
        parameters: The unknowns by name, each a `Scalar` or a `Field`.
    """

    def __init__(self, map: Map, parameters: Mapping[str, Parameter]) -> None:
        if not isinstance(map, Map):
            raise TypeError(f"Expected a Map, got {map!r}. Subclass Map and give it at(x).")
        super().__init__(map.domain.comm, parameters)
        self.map = map
        taken = {name: block.size for name, block in map.domain.blocks.items()}
        given = {name: parameter.block.size for name, parameter in self.declared.items()}
        with collectively(self.comm):
            if taken != given:
                raise ValueError(
                    f"The Map takes blocks of the sizes {taken}, but the parameters have {given}. "
                    "Declare one parameter for each block."
                )

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the unknowns to one block for each observation."""
        outputs = self.with_fixed(self.map)
        as_loss = FunctionMap(outputs.domain, outputs.codomain, partial(_as_loss, outputs))
        return reading(self.map.codomain, observations) @ (as_loss if losses else outputs)

    def state(self) -> Named:
        """The Map's outputs by name, which is what `solve` gives."""
        return Named(self.map.codomain.split(self.map.at(self.map.domain.join(self.fixed)).value))


def _as_loss(f: Map, x: Array) -> Linearization:
    """The linearisation of a Map that holds a cost, so that Gauss-Newton keeps its curvature."""
    inner = f.at(x)

    def curvature(w: Array, dx: Array, exact: bool) -> Array:
        dy, back = inner.pullback(w).sweep(dx, True)
        return back(np.zeros_like(dy))

    return Explicit(inner.value, inner.push, inner.pull, curvature)


def reading(outputs: Space, observations: Mapping[str, Observation]) -> Map:
    """The Map that picks the entries that each observation reads."""
    found = {name: _entries(outputs, observed) for name, observed in observations.items()}
    readings = Space(outputs.comm, {name: block for name, (_, block) in found.items()})
    rows = np.concatenate([np.zeros(0, int), *(rows for rows, _ in found.values())])
    if np.array_equal(rows, np.arange(outputs.size)):
        return Linear(outputs, readings, lambda dx: dx, lambda w: w)
    pull = lambda w: np.array([np.bincount(rows, row, outputs.size) for row in w], float)
    return Linear(outputs, readings, lambda dx: dx[:, rows], pull)


def _entries(outputs: Space, observation: Observation) -> tuple[Any, Block]:
    """The places among the outputs that an observation reads, and the block that they make."""
    if not isinstance(observation, Output):
        raise TypeError(
            f"This model is read with Output(), not with {type(observation).__name__}. To read one "
            "of the models in it, give that model itself and not an experiment's name: "
            "predict(observation, model), or for a profile problem.observe(observation, model)."
        )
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
