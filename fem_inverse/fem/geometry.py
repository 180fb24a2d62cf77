"""Places on a mesh of any shape, for boundary conditions and simulated sensors."""

import basix
import numpy as np
from dolfinx import mesh as meshes

from fem_inverse.spaces import Array, Indices, Seed, allsum

from .sensors.points import bounding_box


def extreme_facets(mesh: meshes.Mesh, axis: int, side: str) -> Indices:
    """The boundary facets that reach the "low" or "high" end of an axis. Collective.

    Where a face lies flat in that end, it is that face; else the facets that touch the end.
    """
    if side not in ("low", "high"):
        raise ValueError(f'side must be "low" or "high", not {side!r}.')
    low, high = bounding_box(mesh)
    dimension = mesh.topology.dim
    mesh.topology.create_connectivity(dimension - 1, dimension)
    facets = meshes.exterior_facet_indices(mesh.topology)
    x = mesh.geometry.x[meshes.entities_to_geometry(mesh, dimension - 1, facets), axis]
    end = low[axis] if side == "low" else high[axis]
    there = np.abs(x - end) <= 1e-8 * (high[axis] - low[axis])
    flat = mesh.comm.allreduce(int(there.all(axis=1).sum()))
    return facets[there.all(axis=1) if flat else there.any(axis=1)]


def random_points(mesh: meshes.Mesh, count: int, seed: Seed) -> Array:
    """Points in cells that are drawn at random, the same on any number of ranks. Collective.

    They are as dense as the cells are, and so uniform on a uniform mesh.
    """
    rng, cells = np.random.default_rng(seed), mesh.topology.index_map(mesh.topology.dim)
    element = mesh.ufl_domain().ufl_coordinate_element().basix_element
    corners = basix.geometry(mesh.basix_cell())
    if len(corners) == mesh.topology.dim + 1:
        reference = rng.dirichlet(np.ones(len(corners)), count) @ corners
    else:
        reference = rng.random((count, mesh.topology.dim))
    drawn = rng.integers(cells.size_global, size=count)
    original = np.asarray(mesh.topology.original_cell_index)[: cells.size_local]
    mine, order = np.isin(drawn, original), np.argsort(original)
    local = order[np.searchsorted(original[order], drawn[mine])]
    nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][local], : mesh.geometry.dim]
    points = np.zeros((count, mesh.geometry.dim))
    points[mine] = np.einsum("pn,pnd->pd", element.tabulate(0, reference)[0, mine, :, 0], nodes)
    return allsum(mesh.comm, points)
