"""The model without an equation, for smoothing and denoising."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from dolfinx import fem
from scipy import sparse

from fem_inverse.maps import Explicit, Linear, Linearization, Map, Stack
from fem_inverse.problem.observations import Observation, Points
from fem_inverse.problem.priors.prior import Action
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Parameter, check_names
from fem_inverse.spaces import Array, Block, Indices, Mask, Space, allsum

from .fields import Field, entries_of
from .files.output import write_paraview
from .forms.assembly import Matrix
from .forms.workspace import Workspace
from .priors.penalties import places
from .sensors.points import local_matrix, locate


class State(NamedTuple):
    final: fem.Function


class Direct:
    """A scalar field that is itself read at points. Collective.

    Its misfit has a sparse Hessian, so a fit takes a factorisation and a few passes over the data.

    Args:
        name: The name of the unknown.
    """

    write = staticmethod(write_paraview)

    def __init__(self, field: Field, name: str = "u") -> None:
        if not isinstance(field, Field) or field.space.value_shape:
            raise TypeError("Direct takes one Field on a scalar space.")
        self.field, self.name, self.V, self.comm = field, name, field.space, field.space.mesh.comm
        self.halo = Workspace.of(self.V).halo(self.V)
        self.known: Array | None = None
        self._sensors: WeakKeyDictionary = WeakKeyDictionary()
        self._normal: WeakKeyDictionary = WeakKeyDictionary()

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {self.name: self.field} if self.known is None else {}

    def fix(self, **values: Any) -> "Direct":
        """The model with a known field."""
        check_names(values, [self.name])
        model = copy.copy(self)
        model.known = self.flatten(values[self.name]) if values else self.known
        return model

    def flatten(self, states: Any) -> Array:
        return entries_of(self.V, states)

    def _entries(self, values: Mapping[str, Any]) -> Array:
        known = self.fix(**values).known
        return self.field.initial if known is None else known

    def solve(self, /, **values: Any) -> State:
        """The field, as the `final` state."""
        return State(self.field.wrap(self._entries(values), self.name))

    def predict(self, observation: Observation, /, **values: Any) -> Array:
        """The field's values at points."""
        return self._read("readings", observation).at(self._entries(values)).value

    def _matrix(self, points: Observation) -> tuple[Indices, sparse.csr_array]:
        """This rank's readings, and the matrix that makes them from its local entries."""
        if not isinstance(points, Points) or not all(
            option is None for option in (points.times, points.of, points.width, points.component)
        ):
            raise ValueError("Direct is read at plain Points only. For more, write a Steady model.")
        if points not in self._sensors:
            at = locate(self.V.mesh, points.x, points.label)
            matrix = local_matrix(self.V, at.cells, at.reference, np.zeros(len(at.rows), int))
            self._sensors[points] = at.rows, matrix
        return self._sensors[points]

    def _read(self, name: str, points: Any) -> Map:
        (rows, matrix), count = self._matrix(points), len(points.x)
        mine = slice(None) if len(rows) == count else rows

        def push(x: Array) -> Array:
            readings = np.zeros((len(x), count))
            readings[:, mine] = (matrix @ self.halo.spread(x).T).T
            return allsum(self.comm, readings)

        domain = Space(self.comm, {self.name: self.field.block})
        pull = lambda w: self.halo.collect(w[:, mine] @ matrix)
        return Linear(domain, Space(self.comm, {name: Block(count)}), push, pull)

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the field to one block of readings for each observation."""
        readings = Stack([self._read(name, points) for name, points in observations.items()])
        if self.known is None:
            return readings
        return readings @ _Known(self.known, readings.domain)

    def preconditioner(self, problem: Problem, x: Array, free: Mask | None) -> Action | None:
        """The inverse of the whole Hessian, where the penalty's is sparse too."""
        penalty: Any = problem.prior.get(self.name)
        factor, penalty = getattr(penalty, "factor", 1.0), getattr(penalty, "base", penalty)
        alone = list(problem.parameters) == [self.name]
        if not alone or penalty is None or self.field.log or penalty.sparse_hessian(x) is None:
            return None
        terms, levels = [(factor, penalty.sparse_hessian(x))], problem.noise_levels(x)
        for name, noise in problem.noise.items():
            misfit = self._misfit(problem.data[name], noise.weights, terms[0][1].pattern)
            terms.append((levels[name] ** -2, misfit))
        inverse, mask = penalty._inverse(Matrix.sum(terms), free), 1.0 if free is None else free
        return lambda dual: mask * inverse(np.atleast_2d(mask * dual)).reshape(dual.shape)

    def _misfit(self, data: Any, weights: Array, pattern: Any) -> Matrix:
        if data not in self._normal:
            rows, matrix = self._matrix(data.observation)
            self._normal[data] = (
                matrix.T @ (sparse.diags_array(weights[rows] ** 2) @ matrix)
            ).tocoo()
        normal, entries = self._normal[data], np.zeros(len(pattern.indices))
        entries[places(pattern, normal.row, normal.col)] = normal.data
        return Matrix(pattern, entries)


class _Known(Map):
    """The constant map from no unknowns to a known vector."""

    def __init__(self, value: Array, space: Space) -> None:
        self.domain, self.codomain, self.value = Space(space.comm, {}), space, value

    def _zeros(self, dx: Array) -> Array:
        return np.zeros((len(dx), self.codomain.size))

    def at(self, x: Array) -> Linearization:
        return Explicit(self.value.copy(), self._zeros, lambda w: w[:, :0])
