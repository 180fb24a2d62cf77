"""A model in which some unknowns are sums of a few modes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from fem_inverse.maps import Explicit, Exponential, Linearization, Map
from fem_inverse.spaces import Array, Space, allsum

from .observations import Observation
from .unknowns import Parameter, Scalar


class Coefficients(Scalar):
    """The unknown c that stands for `offset + c @ modes`.

    Args:
        modes: A dense or sparse matrix with this rank's entries of one mode in each row.
        value, **options: As for `Scalar`.

    Attributes:
        of_variable: Whether that is the logarithm of a replaced unknown that has `log=True`.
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


class Parameterized:
    """A model some of whose unknowns are replaced by coefficients. Collective."""

    def __init__(self, model: Any, expansions: Mapping[str, Coefficients]) -> None:
        self.model, self.comm, self.expansions = model, model.comm, dict(expansions)
        self._logs = [n for n, e in expansions.items() if e.of_variable and model.parameters[n].log]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.model.parameters) | self.expansions

    def fix(self, **values: Any) -> "Parameterized":
        """The model with known values for some parameters, as coefficients for an expansion."""
        for name in sorted(values.keys() & self.expansions.keys()):
            expansion = self.expansions[name]
            field = expansion.offset + expansion.expand(expansion.flatten(values[name]))
            values[name] = np.exp(field) if name in self._logs else field
        rest = {name: e for name, e in self.expansions.items() if name not in values}
        return Parameterized(self.model.fix(**values), rest)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        readings = self.model.observe(observations, losses)
        domain = Space(self.comm, {name: p.block for name, p in self.parameters.items()})
        expand: Map = Expand(domain, readings.domain, self.expansions)
        return readings @ (
            Exponential(expand.codomain, self._logs) @ expand if self._logs else expand
        )

    def _at(self, values: Mapping[str, Any]) -> Any:
        return self.fix(**{n: e.initial for n, e in self.expansions.items()} | dict(values)).model

    def predict(self, observation: Observation, /, **values: Any) -> Array:
        """The readings without noise. Parameters that are not given keep their starting values."""
        return self._at(values).predict(observation)

    def solve(self, /, **values: Any) -> Any:
        """The state. Parameters that are not given keep their starting values."""
        return self._at(values).solve()

    def flatten(self, states: Any) -> Array:
        return self.model.flatten(states)

    def write(self, *arguments: Any) -> Any:
        return self.model.write(*arguments)
