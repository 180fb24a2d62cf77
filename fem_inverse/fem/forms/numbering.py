"""Numbers for cells and dofs that are the same however the mesh is shared between ranks.

Files and seeded random fields need them. A mesh that was read or generated remembers the order in
which its cells, and the vertices of each, were given. A submesh does not, and a refined mesh gives
its cells in an order that follows the partition. On those two, cells and vertices are put in order
by their positions.
"""

from functools import cached_property
from weakref import WeakKeyDictionary

import basix
import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from scipy import sparse

from fem_inverse.spaces import Array, Indices

from .elements import (
    Leaf,
    cell_entries,
    dof_transformation,
    is_oriented,
    leaves,
    orientations,
    tabulate,
)
from .halo import Halo, send_to_owners

_SKEW = np.array([1.0, np.pi / 7, np.e / 11])
"""Positions are sorted along this direction, to which no plane of a regular mesh is normal."""
_RUN = 1024
"""So many consecutive cells go to one rank in the search for bisected edges."""
_ROUNDING = 1e-9
"""Relative differences below this are rounding, in a midpoint or in a change of basis."""
_orders: WeakKeyDictionary[Mesh, tuple[Indices, Indices]] = WeakKeyDictionary()


def cell_order(mesh: Mesh) -> tuple[Indices, Indices]:
    """Order the cells of this rank and its ghosts, and the vertices of each. Collective.

    Returns:
        The number of each cell, counted from zero over all ranks; and for each cell a row with the
        local vertex that is its origin, then the vertex at the end of each of its axes.
    """
    if mesh not in _orders:
        _orders[mesh] = _cell_order(mesh)
    return _orders[mesh]


def _cell_order(mesh: Mesh) -> tuple[Indices, Indices]:
    tdim, corners = mesh.topology.dim, basix.geometry(mesh.basix_cell())
    vertices = mesh.geometry.dofmaps[0][:, : len(corners)]
    usual = np.append(0, (corners[:, None] == np.eye(tdim)).all(axis=2).argmax(axis=0))
    axes = np.broadcast_to(usual, (len(vertices), tdim + 1))
    given = given_order(mesh)
    if given is not None and not _is_refined(mesh, given, vertices):
        return given, axes
    keys = heights(mesh.geometry.x)[vertices]
    if mesh.ufl_cell().is_simplex:
        axes = keys.argsort(axis=1)
    elif len(corners) == 2**tdim:  # the neighbours of a box's vertex differ from it in one bit
        origin = keys.argmin(axis=1)[:, None]
        ends = origin ^ usual[1:]
        order = np.take_along_axis(keys, ends, 1).argsort(axis=1)
        axes = np.hstack([origin, np.take_along_axis(ends, order, 1)])
    centres = np.sort(keys, axis=1).sum(axis=1)
    owned = centres[: mesh.topology.index_map(tdim).size_local]
    return np.sort(np.concatenate(mesh.comm.allgather(owned))).searchsorted(centres), axes


def heights(x: Array) -> Array:
    """The coordinate of points along the direction in which positions are sorted."""
    return (x * _SKEW[: x.shape[-1]]).sum(axis=-1)


def given_order(mesh: Mesh) -> Indices | None:
    """The place of each cell in the list that the mesh was made from; None for a submesh."""
    try:
        return np.asarray(mesh.topology.original_cell_index, dtype=np.int64)
    except RuntimeError:
        return None


def _is_refined(mesh: Mesh, given: Indices, vertices: Indices) -> bool:
    """Whether refinement made the mesh. DOLFINx keeps no record of that, but it leaves a trace.

    It lists the children of a cell together, and numbers the midpoint of an edge after the two
    ends. A mesh that is mistaken for a refined one is merely put in order by position.
    """
    comm, cells = mesh.comm, mesh.topology.index_map(mesh.topology.dim)
    order = given[: cells.size_local].argsort(kind="stable")
    vertices, x = np.ascontiguousarray(vertices.take(order, 0).T), mesh.geometry.x
    # Two skew projections of each position, as one complex number, stand in for its coordinates.
    keys = x @ _SKEW + 1j * (x @ _SKEW[::-1])
    arrays = [given[order], mesh.geometry.input_global_indices.take(vertices), keys.take(vertices)]
    if comm.size > 1:
        home = arrays[0] // _RUN % comm.size
        shares = [[array[..., home == rank] for array in arrays] for rank in range(comm.size)]
        arrays = [np.hstack(parts) for parts in zip(*comm.alltoall(shares), strict=True)]
        order = arrays[0].argsort(kind="stable")
        arrays = [array.take(order, -1) for array in arrays]
    number, nodes, keys = arrays
    newest = nodes.max(axis=0)
    # DOLFINx's own squares with crossed diagonals look refined: each four cells share a new node.
    lags = newest - number // 4
    extremes = comm.allgather([lags.min(), lags.max()] if len(lags) else [])
    if np.ptp(np.concatenate(extremes)) == 0 and cells.size_global > 3:
        return False
    # Is the newest vertex of a cell midway between another of its own and an older one of the next?
    middle = (keys * (nodes == newest)).sum(axis=0)[:-1]
    paired = (number[1:] % _RUN > 0) & (nodes[:, 1:] == newest[:-1]).any(axis=0)
    found = False
    for here in keys[:, :-1] - middle:
        mirrored, rounding = middle - here, _ROUNDING * np.abs(here.real)
        for there, node in zip(keys[:, 1:], nodes[:, 1:], strict=True):
            near = np.flatnonzero(np.abs(there.real - mirrored.real) < rounding)
            near = near[paired[near] & (node[near] < newest[near])]
            found |= (np.abs(there[near] - mirrored[near]) < _ROUNDING * np.abs(here[near])).any()
    return comm.allreduce(bool(found), MPI.LOR)


def reorder_points(mesh: Mesh, axes: Indices, X: Array) -> Array:
    """The reference coordinates of points that have the coordinates X along a cell's `axes`."""
    corners = basix.geometry(mesh.basix_cell())[axes]
    origin = corners[..., 0, :]
    return origin + np.einsum("...a,...at->...t", X, corners[..., 1:, :] - origin[..., None, :])


class DofNumbering:
    """Labels for the owned entries of a space, and the basis that they refer to. Collective.

    An entry belongs to the first cell that has it. Its label says which cell that is, and which dof
    of the reference element it is when the cell's vertices are taken in the order of `cell_order`.
    """

    def __init__(self, V: fem.FunctionSpace, halo: Halo) -> None:
        self._V, self._halo = V, halo

    def _first(self, numbers: Indices, places: Indices) -> tuple[Indices, Indices]:
        """The lowest label of each owned entry, and the label that each cell would give it."""
        proposed = numbers[:, None] * self._V.ufl_element().dim + places
        lowest = np.full(self._halo.size, np.iinfo(np.int64).max)
        np.minimum.at(lowest, cell_entries(self._V, slice(None)).ravel(), proposed.ravel())
        return self._halo.collect(lowest, np.minimum), proposed

    @cached_property
    def _changes(self) -> tuple[Indices, Indices, list[sparse.coo_array]]:
        """The kind of each cell; and for each kind the places of its dofs, and their frame."""
        mesh, element = self._V.mesh, self._V.ufl_element()
        axes, turns = cell_order(mesh)[1], orientations(self._V)
        codes = turns.astype(np.int64) * 8 ** axes.shape[1] + axes @ 8 ** np.arange(axes.shape[1])
        _, examples, kinds = np.unique(codes, return_index=True, return_inverse=True)
        places, frames = np.zeros((len(examples), element.dim), np.int64), []
        for kind, cell in enumerate(examples):
            frame = np.zeros((element.dim, element.dim))
            for leaf in leaves(element):
                rows, change = _change_of_basis(mesh, leaf, axes[cell], turns[cell])
                places[kind, leaf.positions] = leaf.positions[rows]
                frame[np.ix_(leaf.positions, leaf.positions)] = change[rows]
            frames.append(sparse.coo_array(frame))
        return kinds, places, frames

    def _labelled(self) -> tuple[Indices, Indices]:
        kinds, places, _ = self._changes
        return self._first(cell_order(self._V.mesh)[0], places[kinds])

    @cached_property
    def labels(self) -> Indices:
        """A number for each owned entry that no other entry has."""
        return self._labelled()[0]

    @cached_property
    def format_1_labels(self) -> Indices:
        """The labels in files of format 1, which took the given order of cells for any mesh."""
        given = given_order(self._V.mesh)
        places = np.arange(self._V.ufl_element().dim)
        return self.labels if given is None else self._first(given, places)[0]

    @cached_property
    def frame(self) -> sparse.csr_array | None:
        """The matrix from the owned entries to the dofs that the labels name; None for identity.

        It is needed for dofs that are moments, as those of Raviart-Thomas and Nédélec elements are,
        since the directions of edges and faces follow the partition.
        """
        halo, (kinds, _, frames) = self._halo, self._changes
        plain = all((f.row == f.col).all() and (f.data == 1).all() for f in frames)
        # An oriented element has a frame on every partition, even where it is the identity.
        oriented = any(is_oriented(leaf.element) for leaf in leaves(self._V.ufl_element()))
        if not oriented and halo.comm.allreduce(plain, MPI.LAND):
            return None
        labels, proposed = self._labelled()
        entries, topology = cell_entries(self._V, slice(None)), self._V.mesh.topology
        is_first = halo.spread(labels)[entries] == proposed
        is_first[topology.index_map(topology.dim).size_local :] = False
        found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for kind, frame in enumerate(frames):
            cells = np.flatnonzero(kinds == kind)
            which, k = np.nonzero(is_first[cells][:, frame.row])
            cells = cells[which]
            found.append(
                (entries[cells, frame.row[k]], entries[cells, frame.col[k]], frame.data[k])
            )
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        # Only dofs of one edge, face or cell mix, so the owner of a row owns its columns too.
        rows, columns, values = send_to_owners(self._V, rows, halo.numbers()[columns], values)
        return sparse.csr_array((values, (rows, columns - halo.offset)), (halo.owned, halo.owned))


def _change_of_basis(mesh: Mesh, leaf: Leaf, axes: Indices, turn: int) -> tuple[Indices, Array]:
    """How a cell's dofs change when its vertices are taken in the order `axes`.

    Returns:
        For each dof, the new dof that takes its place; and the matrix from old dofs to new ones.
    """
    element, tdim = leaf.element, mesh.topology.dim
    change = dof_transformation(element, turn).T
    corners = basix.geometry(mesh.basix_cell())[axes]
    J = (corners[1:] - corners[0]).T
    if element.is_real or np.array_equal(J, np.eye(tdim)):
        pass
    elif element.is_quadrature:
        points = element.custom_quadrature()[0]
        same = np.isclose(reorder_points(mesh, axes, points)[:, None], points).all(axis=2)
        if same.any(axis=1).all():  # otherwise the rule is not symmetric, and its points move
            change = 1.0 * same
    else:
        basis, determinant = element.basix_element, np.linalg.det(J)
        values = tabulate(basis, reorder_points(mesh, axes, basis.points))[0]
        # On a manifold DOLFINx takes every cell to be positively oriented.
        volume = abs(determinant) if mesh.geometry.dim > tdim else determinant
        geometry = (np.array([a] * len(values), basis.dtype) for a in (J, volume, np.linalg.inv(J)))
        pulled = basis.pull_back(values, *geometry).transpose(2, 0, 1).reshape(-1, basis.dim)
        change = basis.interpolation_matrix @ pulled @ change
    change = np.where(np.abs(change - change.round()) < _ROUNDING, change.round(), change)
    if np.diagonal(change).all():
        return np.arange(element.dim), change
    return sparse.csgraph.maximum_bipartite_matching(sparse.csr_array(change), "row"), change
