"""Quadrature rules for the mean over boxes, which respect the cells that a box covers.

A cell within the box gets a Gauss rule. A cell that the box cuts is divided into simplices, these
are clipped to the box, and each piece gets a Gauss rule. So a peak that the mesh resolves is
integrated however wide the box is. The mean of a polynomial is exact on affine cells; a curved cell
that is cut is followed by several straight simplices.
"""

import basix
import numpy as np
import scipy
from dolfinx.mesh import Mesh

from fem_inverse.fem.forms.elements import BasixElement, coordinate_element, is_affine, tabulate
from fem_inverse.spaces import Array, Indices, allsum

from .cell_maps import pull_back, push_forward
from .points import Located, Namer, checked_points, format_point
from .search import nearby

THIN = 1e-7
"""A side of zero width gets this share of the longest: its error and that of rounding are alike."""
TOUCHING = 1e-12
"""A cell that leaves a box by less than this share of its width is within it, up to rounding."""
LEAST_COVERED = 0.6
"""A box of which less lies in the mesh is refused. One centred on the boundary has one half."""
DIVISIONS = {1: 8, 2: 4, 3: 2}
"""Along each edge a curved cell is cut into so many straight pieces, by its dimension."""
EXTRA_DEGREES, HIGHEST_DEGREE = 6, 16
"""A rule has so many degrees more for what is no polynomial, up to a limit on its cost."""
CellRule = tuple[Indices, Array, Array]
"""For each point the cell that it is in, among those given; its place there; and its weight."""


def locate_boxes(
    mesh: Mesh, centres: Array, width: Array, degree: int, polynomial: bool, label: Namer
) -> Located:
    """Points and weights for the mean over the part of the mesh in each box. Collective.

    Args:
        centres: One row for each box, the same on every rank.
        width: The length of the boxes' sides along each axis.
        degree: UFL's estimate of the degree of what is averaged.
        polynomial: Whether that is a polynomial on the reference cell.
        label: Gives the name of box i for error messages.
    """
    element, tdim = coordinate_element(mesh), mesh.topology.dim
    centres = checked_points(mesh, centres, label)
    half = np.maximum(width, THIN * width.max()) / 2
    in_cells = degree + (0 if polynomial else EXTRA_DEGREES)
    # The degree of a box-shaped element counts along each axis, and that of a simplex in total.
    in_pieces = degree * (1 if mesh.ufl_cell().is_simplex else tdim)
    in_pieces += 0 if polynomial and is_affine(mesh) else EXTRA_DEGREES
    found: list[tuple] = [(np.zeros(0, int), np.zeros(0, int), np.zeros((0, tdim)), np.zeros(0))]
    for pairs in nearby(mesh, centres, lambda sizes: half[:, None]):
        nodes = pairs.nodes[:, :, pairs.which] - centres[pairs.points].T[:, None]
        within = (np.abs(nodes.T) <= half * (1 + TOUCHING)).all(axis=(1, 2))
        rules = [
            (within, _whole_cells(element, nodes[..., within], in_cells)),
            (~within, _cut_cells(element, nodes[..., ~within], in_pieces, half)),
        ]
        for chosen, (cell, *rule) in rules:
            found.append((pairs.points[chosen][cell], pairs.cells[chosen][cell], *rule))
    rows, cells, reference, shares = map(np.concatenate, zip(*found, strict=True))
    covered = allsum(mesh.comm, np.bincount(rows, shares, len(centres)))
    # A line or a plane may lie in the boundary, so one side of it is enough.
    needed = LEAST_COVERED * np.prod(np.where(width > 0, width, half)) * (tdim == len(half))
    if (short := np.flatnonzero(covered <= needed)).size:
        raise ValueError(
            f"Much of the box of width {format_point(width)} around {label(int(short[0]))} at "
            f"{format_point(centres[short[0]])} is outside the mesh ({short.size} of "
            f"{len(centres)} boxes). Check the units of the width, or move the sensor inwards."
        )
    return Located(mesh, len(centres), rows, cells, reference, shares / covered[rows])


def _volumes(edges: Array) -> Array:
    """The volume that the columns of each matrix span. Unlike a Gram matrix, QR suits thin ones."""
    return np.abs(np.linalg.qr(edges, "r").diagonal(0, 1, 2).prod(axis=1))


def _whole_cells(element: BasixElement, nodes: Array, degree: int) -> CellRule:
    """A Gauss rule in each cell, with more degrees for the determinant where that varies."""
    tdim, count = element.points.shape[1], nodes.shape[2]
    degree += tdim * element.degree * (element.dim > tdim + 1)
    X, weights = basix.make_quadrature(element.cell_type, min(degree, HIGHEST_DEGREE))
    cell, X = np.arange(count).repeat(len(X)), np.tile(X, (count, 1))
    J = push_forward(element, nodes[..., cell], X.T)[1]
    return cell, X, np.tile(weights, count) * _volumes(J.transpose(2, 0, 1))


def _cut_cells(element: BasixElement, nodes: Array, degree: int, half: Array) -> CellRule:
    """A Gauss rule in each piece of these cells in which `|x| <= half`."""
    pieces, tdim = _simplices(element), element.points.shape[1]
    basis = tabulate(element, pieces.reshape(-1, tdim))[0, ..., 0].reshape(*pieces.shape[:2], -1)
    x = np.einsum("svn,gnp->psvg", basis, nodes)
    # Each vertex carries its reference coordinates along, behind its physical ones.
    vertices = np.concatenate([x, np.broadcast_to(pieces, (len(x), *pieces.shape))], axis=-1)
    cell: Indices = np.arange(len(x)).repeat(len(pieces))
    vertices, cell = _clip(vertices.reshape(-1, *vertices.shape[2:]), cell, half)
    volumes = _volumes((vertices[:, 1:] - vertices[:, :1])[..., : len(half)].mT)
    simplex = basix.CellType[("interval", "triangle", "tetrahedron")[tdim - 1]]
    X, weights = basix.make_quadrature(simplex, min(degree, HIGHEST_DEGREE))
    points = np.column_stack([1 - X.sum(axis=1), X]) @ vertices
    x, X = np.hsplit(points.reshape(-1, len(half) + tdim), [-tdim])
    cell = cell.repeat(len(weights))
    if element.dim > tdim + 1:  # the cell's map is not affine
        X = pull_back(element, nodes, cell, x.T, 0.0)[0].T
    return cell, X, np.outer(volumes, weights).ravel()


def _simplices(element: BasixElement) -> Array:
    """Simplices that fill the reference cell, with the axes (simplex, vertex, coordinate)."""
    tdim = element.points.shape[1]
    divisions = 1 if element.degree == 1 else DIVISIONS[tdim]
    lattice = basix.create_lattice(element.cell_type, divisions, basix.LatticeType.equispaced, True)
    if tdim == 1:
        return np.stack([lattice[:-1], lattice[1:]], axis=1)
    simplices = lattice[scipy.spatial.Delaunay(lattice).simplices]
    return simplices[~np.isclose(np.linalg.det(simplices[:, 1:] - simplices[:, :1]), 0)]


def _clip(vertices: Array, tags: Indices, half: Array) -> tuple[Array, Indices]:
    """Simplices that fill the parts of these in which `|x| <= half`, each with its parent's tag.

    An edge that crosses a side of the box is split there, which makes two simplices of one. When no
    edge crosses any more, each simplex is wholly on one side.
    """
    count = vertices.shape[1]
    for axis, sign in [(axis, sign) for axis in range(len(half)) for sign in (1, -1)]:
        for a, b in zip(*np.triu_indices(count, 1), strict=True):
            beyond = sign * vertices[:, [a, b], axis] - half[axis]
            cut = np.flatnonzero(np.sign(beyond).prod(axis=1) < 0)
            share = beyond[cut, :1] / (beyond[cut, :1] - beyond[cut, 1:])
            crossing = vertices[cut, a] + share * (vertices[cut, b] - vertices[cut, a])
            crossing[:, axis] = sign * half[axis]
            others = vertices[cut]
            vertices[cut, a] = others[:, b] = crossing
            vertices, tags = np.concatenate([vertices, others]), np.append(tags, tags[cut])
        inside = (sign * vertices[:, :, axis] <= half[axis]).all(axis=1)
        vertices, tags = vertices[inside], tags[inside]
    return vertices, tags
