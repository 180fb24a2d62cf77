"""Interpolation written as a form, so that it has the derivatives of any other form.

With an element's nodes as quadrature points, the mass matrix is diagonal, and dividing a load
vector by it gives nodal values. Where the data jump, a node gets the mean by volume of its cells.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem

from fem_inverse.spaces import Array, Indices

from .derivatives import Vector
from .operators import FormOperator, Symbols
from .symbolic import Expr, Form
from .workspace import Workspace


def as_expression(value: Any, mesh: Any, shape: tuple[int, ...], what: str) -> Expr:
    """A UFL expression of the given shape. Numbers become Constants, so they compile nothing."""
    if isinstance(value, list | tuple) and any(isinstance(v, ufl.core.expr.Expr) for v in value):
        value = ufl.as_tensor(value)
    if not isinstance(value, ufl.core.expr.Expr):
        try:
            numbers = np.array(value, dtype=float)
        except (TypeError, ValueError):
            raise TypeError(
                f"Give {what} as a number or a UFL expression, not {value!r}."
            ) from None
        value = fem.Constant(mesh, numbers if numbers.ndim else np.full(shape, numbers))
    if isinstance(value, ufl.classes.Zero):
        value = fem.Constant(mesh, np.zeros(value.ufl_shape))
    if value.ufl_shape != shape:
        raise ValueError(f"The shape of {what} is {value.ufl_shape}, but its space has {shape}.")
    return value


def _leaves(element: Any) -> Iterator[Any]:
    """The scalar element of each flattened component of a nodal element."""
    if element.is_mixed:
        for sub in element.sub_elements:
            yield from _leaves(sub)
    elif element.sub_elements:
        yield from [element.sub_elements[0]] * _width(element)
    else:
        yield from [element] * _width(element)


def _width(element: Any) -> int:
    """The number of components that UFL sees, with both halves of a symmetric tensor."""
    if element.is_symmetric:
        return int(np.prod(element.pullback._block_shape))
    return int(element.reference_value_size)


def _components(V: fem.FunctionSpace, path: Sequence[int]) -> list[tuple[int, Any]]:
    """The flattened components of a subspace of V, each with its scalar element."""
    element, offset = V.ufl_element(), 0
    for index in path:
        offset += sum(len(list(_leaves(sub))) for sub in element.sub_elements[:index])
        element = element.sub_elements[index]
    return list(enumerate(_leaves(element), offset))


def is_nodal(V: fem.FunctionSpace, path: Sequence[int] = ()) -> bool:
    """Whether the dofs of a space, or of a subspace, are values at points."""
    return all(
        not leaf.is_quadrature
        and not leaf.is_real
        and leaf.map_type == basix.MapType.identity
        and leaf.basix_element.interpolation_is_identity
        for _, leaf in _components(V, path)
    )


def _flat(expression: Expr) -> list[Expr]:
    shape = expression.ufl_shape
    return [expression[index] for index in np.ndindex(shape)] if shape else [expression]


def nodal_form(value: Expr, V: fem.FunctionSpace, path: Sequence[int], cells: Any) -> Form:
    """The load of `value` by nodal quadrature, on all cells or on the listed ones."""
    v, form = _flat(ufl.TestFunction(V)), 0
    for (component, leaf), part in zip(_components(V, path), _flat(value), strict=True):
        points = leaf.basix_element.points
        rule = {"quadrature_points": points, "quadrature_weights": np.ones(len(points))}
        rule |= {"quadrature_rule": "custom", "quadrature_degree": 1}
        region = "everywhere" if cells is None else 1
        form += part * v[component] * ufl.Measure("dx", V.mesh, region, rule, cells)
    return form


def interpolation(
    symbols: Symbols,
    value: Expr,
    V: fem.FunctionSpace,
    *,
    path: Sequence[int] = (),
    dofs: Indices | None = None,
) -> FormOperator:
    """The operator that interpolates `value` into V, or into a subspace. Collective.

    Args:
        dofs: The local entries to fill, with their ghosts; by default all.
    """
    workspace = symbols.workspace
    halo, cells = workspace.halo(V), None
    wanted = np.ones(halo.size, bool)
    if dofs is not None:
        wanted = np.isin(np.arange(halo.size), dofs)
        owned = V.mesh.topology.index_map(V.mesh.topology.dim).size_local
        touching = wanted.reshape(-1, V.dofmap.bs).any(axis=1)[V.dofmap.list[:owned]].any(axis=1)
        cells = _region(workspace, np.flatnonzero(touching).astype(np.int32))
    one = workspace.symbol("one", value.ufl_shape)
    mass = Vector(workspace, nodal_form(one, V, path, cells), workspace.symbol("z", V))
    diagonal = halo.spread(halo.collect(mass(lambda _: np.ones((1, 1, 1)))[0, 0]))
    scale: Array = np.divide(1, diagonal, out=np.zeros(halo.size), where=wanted & (diagonal != 0))
    return FormOperator(symbols, nodal_form(value, V, path, cells), scale)


def _region(workspace: Workspace, cells: Indices) -> list[tuple[int, Indices]]:
    """The same object for the same cells, so that forms over them are built once."""
    key = ("region", *workspace.comm.allgather(hash(cells.tobytes())))
    return workspace.keep(key, lambda: [(1, cells)])
