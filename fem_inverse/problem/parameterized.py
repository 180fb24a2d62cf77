"""A model in which some unknowns are sums of a few modes."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from fem_inverse.maps import Explicit, Exponential, Linearization, Map
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Mask, Space, allsum

from .accuracy import Accuracy
from .identity import digest
from .model import Experiment, Model, Ripple, Roundings
from .observations import Observation
from .unknowns import Scalar


class Coefficients(Scalar):
    """The unknown c that stands for `offset + c @ modes`.

    Args:
        modes: A dense or sparse matrix with this rank's entries of one mode in each row.
        value, **options: As for `Scalar`.

    Attributes:
        of_variable: Whether the sum stands for the logarithm of the unknown that it replaces, where
            that has `log=True`. Otherwise it stands for the natural value.
    """

    of_variable = True

    def __init__(self, modes: Any, offset: Array, value: ArrayLike, **options: Any) -> None:
        if np.shape(value) not in ((), modes.shape[:1]):
            raise ValueError(f"Give one value, or {modes.shape[0]}, not shape {np.shape(value)}.")
        super().__init__(np.broadcast_to(value, modes.shape[:1]), **options)
        self.modes, self.offset = modes, offset
        self._columns = modes.T.tocsr() if isinstance(modes, csr_array) else modes.T

    def expand(self, coefficients: Array) -> Array:
        """The sum of the modes, without the offset, for a vector or each row of a block."""
        return (self._columns @ coefficients.T).T


class Expand(Map):
    """From coefficients to what they stand for. Other unknowns pass through."""

    def __init__(
        self, domain: Space, codomain: Space, expansions: Mapping[str, Coefficients]
    ) -> None:
        self.domain, self.codomain, self.expansions = domain, codomain, expansions
        self._offset = codomain.join({name: e.offset for name, e in expansions.items()})

    def _push(self, dx: Array) -> Array:
        parts = self.domain.split(dx)
        fields = {name: e.expand(parts[name]) for name, e in self.expansions.items()}
        return self.codomain.join(parts | fields, len(dx))

    def _pull(self, w: Array) -> Array:
        parts = self.codomain.split(w)
        for name, expansion in self.expansions.items():
            parts[name] = (expansion.modes @ parts[name].T).T
            if self.codomain.blocks[name].distributed is not None:
                parts[name] = allsum(self.domain.comm, parts[name])
        return self.domain.join(parts, len(w))

    def at(self, x: Array) -> Linearization:
        return Explicit(self._offset + self._push(x[None])[0], self._push, self._pull)


class Parameterized(Model):
    """A model some of whose unknowns are replaced by coefficients. Collective."""

    def __init__(self, model: Model, expansions: Mapping[str, Coefficients]) -> None:
        super().__init__(model.comm, model.declared | dict(expansions))
        self.model, self.expansions, self.fixed = model, dict(expansions), dict(model.fixed)
        self._logs = [n for n, e in expansions.items() if e.of_variable and model.declared[n].log]

    def _inner(self, values: Mapping[str, Array]) -> Model:
        """The original model with these values fixed, and coefficients expanded to do so."""
        values = dict(values)
        for name in values.keys() & self.expansions.keys():
            field = self.expansions[name].offset + self.expansions[name].expand(values[name])
            values[name] = np.exp(field) if name in self._logs else field
        return self.model.fix(**values)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        return self._expanded(self._inner(self.fixed).observe(observations, losses))

    def operator_key(self) -> Hashable | None:
        key = (inner := self._inner(self.fixed)).operator_key()
        return None if key is None else (type(inner), key, *self.expansions.items())

    def observe_together(
        self, experiments: Sequence[Experiment], losses: Sequence[str] = ()
    ) -> Map:
        pairs: Any = experiments
        inner = [(model._inner(model.fixed), observations) for model, observations in pairs]
        return self._expanded(inner[0][0].observe_together(inner, losses))

    def _expanded(self, readings: Map) -> Map:
        """A Map of the original unknowns as one of the coefficients."""
        free = {name: e for name, e in self.expansions.items() if name not in self.fixed}
        expand: Map = Expand(self.domain, readings.domain, free)
        logs = [name for name in self._logs if name in free]
        return readings @ (Exponential(expand.codomain, logs) @ expand if logs else expand)

    def _around(self, model: Model) -> "Parameterized":
        """The same expansions in another model, or this one if that is the same."""
        if model is self.model:
            return self
        outer = copy.copy(self)
        outer.model = model
        return outer

    @property
    def exact(self) -> Model:
        return self._around(self.model.exact)

    @property
    def chooses_steps(self) -> bool:
        return self.model.chooses_steps

    def for_accuracy(self, accuracy: Accuracy) -> Model:
        values = self._inner(self.fix_all(**accuracy.values).fixed).fixed
        return self._around(self.model.for_accuracy(replace(accuracy, values=values)))

    def time_grids(self) -> list[Array]:
        return self.model.time_grids()

    def with_shorter_steps(self) -> Model:
        return self._around(self.model.with_shorter_steps())

    def richer(self, degrees: int, halvings: int) -> Model:
        return self._around(self.model.richer(degrees, halvings))

    def cheaper(self) -> Model:
        return self._around(self.model.cheaper())

    def roundings(self) -> Roundings:
        return self.model.roundings()

    def ripple(self, observation: Observation) -> Ripple | None:
        return self.model.ripple(observation)

    def discretization(self) -> Any:
        return self.model.discretization()

    def reads_complex(self, observation: Observation) -> bool:
        return self.model.reads_complex(observation)

    def angles(self, observation: Observation) -> Mask | bool:
        return self.model.angles(observation)

    def state(self) -> Any:
        return self._inner(self.fixed).solve()

    def flatten(self, states: Any) -> Array:
        return self.model.flatten(states)

    def write(self, path: str | Path, fields: Mapping[str, Any], /) -> Path:
        return self.model.write(path, fields)

    @property
    def may_hide_error(self) -> bool:
        return self.model.may_hide_error

    @property
    def has_small_kinks(self) -> bool:
        return self.model.has_small_kinks

    def region(self) -> dict[str, Array]:
        """That of the original model, for the unknowns that are neither replaced nor fixed."""
        kept = self.parameters.keys() - self.expansions.keys()
        return {name: ends for name, ends in self.model.region().items() if name in kept}

    def doubts_at(self, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
        own = {name: v for name, v in problem.entries(x).items() if name in self.parameters}
        return self._inner(self.fixed | own).doubts_at(problem, experiment, x)

    def identity(self, observations: Mapping[str, Observation]) -> Any:
        """That of the original model, and the offset and one random sum of each expansion."""
        found = [self._inner(self.fixed).identity(observations)]
        for name, expansion in self.expansions.items():
            space = Space(self.comm, {name: self.model.declared[name].block})
            # The signs of eigenvectors are arbitrary, but the meaning of the coefficients depends
            # on them, so they count.
            some = expansion.expand(expansion.block.normal(np.random.default_rng(0), 1)[0])
            found += [digest(expansion.offset, space), digest(some, space)]
        return found
