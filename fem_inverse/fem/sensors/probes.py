"""From the description of an observation to a probe: an operator, a matrix and weights in time."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from fem_inverse.fem.fields import block_of
from fem_inverse.fem.forms.derivatives import Vector
from fem_inverse.fem.forms.halo import unroll
from fem_inverse.fem.forms.interpolation import interpolation
from fem_inverse.fem.forms.operators import FormOperator, Symbols
from fem_inverse.fem.forms.symbolic import Expr
from fem_inverse.problem.observations import Functional, Observation, Patches, Points, WholeField
from fem_inverse.spaces import Array, Block, Indices, allsum
from fem_inverse.stepping.steps import Probe

from .points import evaluation_matrix, locate

Sensors = tuple[FormOperator | None, sparse.csr_array, Indices]
"""An operator, a matrix from its owned output to sensors, and the sensor of each reading."""
Clock = Callable[[Observation], tuple[Indices, Array]]
"""For each time of an observation, the two levels around it and their weights."""


def build_probe(observation: Observation, symbols: Symbols, clock: Clock) -> tuple[Probe, Block]:
    """The probe, and the layout of its readings. Collective."""
    operator, matrix, sensors = _sensors(observation, symbols)
    V = symbols.workspace.V
    halo = symbols.workspace.halo(V)
    matrix.resize((matrix.shape[0], halo.size if operator is None else operator.size))
    levels, weights = clock(observation)
    repeats, whole = len(levels), isinstance(observation, WholeField)
    if not observation.paired:
        moments = np.repeat(np.arange(repeats), len(sensors))
        sensors, levels, weights = np.tile(sensors, repeats), levels[moments], weights[moments]
    block = Block(len(sensors))
    if whole:

        def labels() -> Indices:
            return (halo.labels * repeats + np.arange(repeats)[:, None]).ravel()

        block = replace(
            block_of(V), size=len(sensors), distributed=repeats * halo.total, labels=labels
        )
    rows, side = np.nonzero(weights)
    return Probe(
        operator, matrix, rows, sensors[rows], levels[rows, side], weights[rows, side]
    ), block


@singledispatch
def _sensors(observation: object, symbols: Symbols) -> Sensors:
    raise TypeError(
        f"{observation!r} is no observation. Use Points, Patches, Functional or WholeField."
    )


@_sensors.register
def _(observation: WholeField, symbols: Symbols) -> Sensors:
    owned = symbols.workspace.halo(symbols.workspace.V).owned
    return None, sparse.eye_array(owned, format="csr"), np.arange(owned)


@_sensors.register
def _(observation: Functional, symbols: Symbols) -> Sensors:
    forms = symbols.call(observation.form, "a Functional", "u, p", "u, p, t")
    forms = list(forms) if isinstance(forms, list | tuple) else [forms]
    if not forms or not all(isinstance(f, ufl.Form) and not f.arguments() for f in forms):
        raise TypeError("A Functional must give integrals with no test function, such as u * dx.")
    count = len(forms)
    return FormOperator(symbols, forms), sparse.eye_array(count, format="csr"), np.arange(count)


def _quantity(observation: Points | Patches, symbols: Symbols) -> Expr:
    if observation.of is None:
        return symbols.u
    quantity = symbols.call(observation.of, "of=", "u, p", "u, p, t")
    if not isinstance(quantity, ufl.core.expr.Expr):
        raise TypeError(f"of= must give a UFL expression, not {quantity!r}.")
    return quantity


def _broken_space(symbols: Symbols, degree: int, shape: tuple[int, ...]) -> fem.FunctionSpace:
    cell = symbols.workspace.mesh.basix_cell()
    # Nodes inside the cells keep clear of jumps at interfaces, and of 1/r on an axis.
    variant = basix.LagrangeVariant.gl_centroid if degree else basix.LagrangeVariant.unset
    return symbols.workspace.space(
        basix.ufl.element("DG", cell, degree, variant, shape=shape or None)
    )


@_sensors.register
def _(observation: Patches, symbols: Symbols) -> Sensors:
    workspace, marked = symbols.workspace, observation.cell_tags
    topology, quantity = workspace.mesh.topology, _quantity(observation, symbols)
    if getattr(marked, "dim", None) != topology.dim:
        raise ValueError(
            "Patches needs MeshTags on the cells. For facets, use a Functional with ds."
        )
    if quantity.ufl_shape:
        raise ValueError("Patches read a scalar. Choose one with of=lambda u, p: u[0].")
    present = np.unique(np.concatenate(workspace.comm.allgather(np.unique(marked.values))))
    tags = present if observation.tags is None else np.array(observation.tags)
    if len(missing := np.setdiff1d(tags, present)):
        raise ValueError(f"No cell has the tag {missing[0]}. The tags are {present.tolist()}.")
    Q = _broken_space(symbols, 0, ())
    q, owned = ufl.TestFunction(Q), marked.indices < topology.index_map(topology.dim).size_local
    where = (
        np.searchsorted(present, marked.values[owned]),
        Q.dofmap.list[marked.indices[owned], 0],
    )
    matrix = sparse.csr_array((np.ones(owned.sum()), where), (len(present), workspace.halo(Q).size))
    if observation.mean:
        volumes = Vector(workspace, q * ufl.dx, workspace.symbol("z", Q))(symbols.p.__getitem__)
        matrix = sparse.diags_array(1 / allsum(workspace.comm, matrix @ volumes[0, 0])) @ matrix
    return FormOperator(symbols, quantity * q * ufl.dx), matrix, np.searchsorted(present, tags)


@_sensors.register
def _(observation: Points, symbols: Symbols) -> Sensors:
    x, component, V = observation.x, observation.component, symbols.workspace.V
    first = sensors = np.arange(len(x))
    if observation.paired:  # a table repeats each sensor for every time
        keys = x if component is None else np.column_stack([x, component])
        _, first, sensors = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    offsets, weights = _box(observation.width, x.shape[1])
    nodes = (x[first, None] + offsets).reshape(-1, x.shape[1])
    located = locate(V.mesh, nodes, lambda i: observation.label(int(first[i // len(weights)])))
    operator = None
    if observation.of is not None:
        quantity = _quantity(observation, symbols)
        estimate = ufl.algorithms.estimate_total_polynomial_degree
        degree = min(6, max(1, estimate(ufl.algorithms.expand_derivatives(quantity))))
        V = _broken_space(symbols, degree, quantity.ufl_shape)
        dofs = unroll(V.dofmap.list[np.unique(located.cells)], V.dofmap.bs)
        operator = interpolation(symbols, quantity, V, dofs=dofs)
    if component is None and V.value_size > 1:
        raise ValueError(
            f"What the sensors read has {V.value_size} components. Choose one with "
            "Points(x, component=0) or a table's component column, or several at every sensor "
            "with component=[[0, 1]]."
        )
    components = None if component is None else np.repeat(component[first], len(weights))
    matrix = evaluation_matrix(V, located, components)
    if len(weights) > 1:
        matrix = sparse.kron(sparse.eye_array(len(first)), weights[None], format="csr") @ matrix
    return operator, matrix, sensors


def _box(width: object, dimension: int) -> tuple[Array, Array]:
    """Offsets and weights for the mean over a box."""
    if width is None:
        return np.zeros((1, dimension)), np.ones(1)
    nodes, weights = np.polynomial.legendre.leggauss(4)
    corners = np.array(list(itertools.product(range(4), repeat=dimension)))
    return nodes[corners] * np.asarray(width) / 2, (weights[corners] / 2).prod(axis=1)
