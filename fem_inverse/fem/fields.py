"""Unknown fields, and the passage between DOLFINx Functions and plain arrays."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.problem.unknowns import variable_bounds
from fem_inverse.spaces import Array, Block, allsum

from .files.output import Picture, picture
from .forms.assembly import Matrix
from .forms.workspace import Workspace


def entries_of(V: fem.FunctionSpace, value: Any) -> Array:
    """The owned entries of a number, Function, UFL expression or function of `x`. Collective."""
    owned = V.dofmap.index_map.size_local * V.dofmap.index_map_bs
    if isinstance(value, fem.Function) and value.function_space == V:
        return value.x.array[:owned].copy()
    shape = () if V.ufl_element().is_mixed else tuple(V.value_shape)
    # Entries are the components in turn only in a blocked space without symmetry.
    if shape and np.prod(shape) != V.dofmap.index_map_bs:
        constant = not isinstance(value, ufl.core.expr.Expr) and np.shape(value) == shape
        if V.mesh.comm.allreduce(constant, MPI.LAND):
            value = fem.Constant(V.mesh, np.array(value, dtype=float))
        shape = ()
    if isinstance(value, ufl.core.expr.Expr):
        if any(domain != V.mesh.ufl_domain() for domain in ufl.domain.extract_domains(value)):
            raise ValueError(
                "A value for a field is on another mesh. Bring it over first, with "
                "Function.interpolate_nonmatching."
            )
        value = fem.Expression(value, V.element.interpolation_points, comm=V.mesh.comm)
    function = fem.Function(V) if callable(value) or isinstance(value, fem.Expression) else None
    with collectively(V.mesh.comm):
        if function is not None:
            function.interpolate(value)
            value = function.x.array[:owned]
        elif np.shape(value) == shape != ():
            value = np.tile(np.ravel(value), owned // np.size(value))
        elif np.shape(value) not in ((), (owned,)):
            raise ValueError(
                f"An array of shape {np.shape(value)} does not fit a field with {owned} entries on "
                "this rank. Give a number, a Function, a UFL expression or a function of x."
            )
    return np.array(np.broadcast_to(value, owned), dtype=float)


def function_of(V: fem.FunctionSpace, entries: Array, name: str) -> fem.Function:
    """A new Function with these owned entries. Collective."""
    function = fem.Function(V, name=name)
    function.x.array[: len(entries)] = entries
    function.x.scatter_forward()
    return function


def pictures(function: fem.Function, name: str, log: bool = False) -> dict[str, Picture | None]:
    """A picture of a function, or of each part of a mixed one. Collective."""
    element = function.function_space.ufl_element()
    if not element.is_mixed:
        return {name: picture(function, log)}
    parts = [pictures(function.sub(i), f"{name}_{i}", log) for i in range(element.num_sub_elements)]
    return {title: drawn for part in parts for title, drawn in part.items()}


def mass_matrix(V: fem.FunctionSpace) -> Matrix:
    return Workspace.of(V).matrix(ufl.inner(ufl.TrialFunction(V), ufl.TestFunction(V)) * ufl.dx)


def block_of(V: fem.FunctionSpace, **attributes: Any) -> Block:
    """The block of a Space that holds a field."""
    halo = Workspace.of(V).halo(V)
    return Block(halo.owned, distributed=halo.total, labels=lambda: halo.labels, **attributes)


class Field:
    """An unknown function. Collective.

    Values and bounds may be numbers, Functions, UFL expressions or functions of `x`.

    Args:
        space: Its function space, on the state's mesh.
        value: Where it starts.
        log: Work on the logarithm of its nodal values, which keeps them positive. Forms, bounds
            and results keep the natural scale; priors and penalties apply to the logarithm.
        bounds: `(lower, upper)` for its nodal values; either may be None.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        value: Any = 0.0,
        *,
        log: bool = False,
        bounds: tuple[Any, Any] = (None, None),
    ) -> None:
        halo = Workspace.of(space).halo(space)
        self.space, self.log, self.initial = space, log, entries_of(space, value)
        low, high = bounds
        self.limits = (
            self.flatten(-np.inf if low is None else low),
            self.flatten(np.inf if high is None else high),
        )
        with collectively(halo.comm):
            lower, upper = variable_bounds(self.initial, *self.limits, log)
        # The diagonal of the mass matrix gives a norm that is equivalent to L² on every mesh and
        # that treats bounds entry by entry. Scaled, it is a root mean square, free of units.
        diagonal = halo.collect(mass_matrix(space).local.diagonal())
        weights = diagonal / allsum(halo.comm, diagonal.sum())
        self.block = block_of(space, lower=lower, upper=upper, weights=weights)

    def flatten(self, value: Any) -> Array:
        return entries_of(self.space, value)

    def wrap(self, entries: Array, name: str) -> fem.Function:
        return function_of(self.space, entries, name)

    def pictures(self, entries: Array, name: str) -> dict[str, Picture | None]:
        return pictures(self.wrap(entries, name), name, self.log)
