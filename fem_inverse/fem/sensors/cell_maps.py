"""The maps from the reference cell to many cells at once, and their inverses.

The arrays here have the cell or the point as their last axis, along which NumPy is fast. So the
nodes of cells have the axes (coordinate, node, cell), and Jacobians the axes (coordinate,
reference coordinate, point).
"""

import basix
import numpy as np
from dolfinx.mesh import Mesh

from fem_inverse.fem.forms.elements import BasixElement, tabulate
from fem_inverse.spaces import Array, Indices

NEWTON_STEPS = 30
"""Newton's method needs about five steps in a valid cell; far outside one it may never settle."""
SETTLED = 1e-13
"""A step in reference coordinates below this is rounding."""
UNFOLDED = (-0.25, 1.25)
"""Iterates are kept within these reference coordinates, since further out a map may fold."""


def nodes_of(mesh: Mesh, nodes: Indices) -> Array:
    """The coordinates of the nodes that are listed in one row for each cell or facet."""
    return np.ascontiguousarray(mesh.geometry.x[nodes, : mesh.geometry.dim].T, dtype=float)


def push_forward(element: BasixElement, nodes: Array, X: Array) -> tuple[Array, Array]:
    """The image of X[:, i] in the cell nodes[:, :, i], and the Jacobian there."""
    table = np.ascontiguousarray(tabulate(element, X.T, 1)[..., 0].transpose(0, 2, 1))
    result = np.einsum("gnp,dnp->gdp", nodes, table)
    return result[:, 0], result[:, 1:]


def inverse(J: Array) -> Array:
    """The inverse of each Jacobian, or on a manifold its pseudo-inverse; NaN if it is singular.

    It uses cofactors, since LAPACK is slow on small matrices.
    """
    if J.shape[0] != J.shape[1]:
        return np.einsum("stp,gtp->sgp", inverse(np.einsum("gsp,gtp->stp", J, J)), J)
    if len(J) == 1:
        adjugate = np.ones_like(J)
    elif len(J) == 2:
        adjugate = np.array([[J[1, 1], -J[0, 1]], [-J[1, 0], J[0, 0]]])
    else:
        adjugate = np.array([np.cross(J[:, i - 2], J[:, i - 1], axis=0) for i in range(3)])
    determinant = (adjugate[0] * J[:, 0]).sum(axis=0)
    return adjugate / np.where(determinant == 0, np.nan, determinant)


def pull_back(
    element: BasixElement, nodes: Array, cell: Indices, x: Array, noise: float
) -> tuple[Array, Array]:
    """The reference coordinates of x[:, i] in nodes[:, :, cell[i]], and its distance from it.

    Args:
        noise: The rounding error of a coordinate. A cell that is straight to well within it is
            treated as affine.
    """
    x = x - nodes[:, 0].take(cell, 1)  # differences keep their digits far from the origin
    nodes = nodes - nodes[:, :1]
    vertices = basix.geometry(element.cell_type)
    centre = vertices.mean(axis=0)[:, None]
    middle, J = push_forward(element, nodes, centre.repeat(nodes.shape[2], axis=1))
    affine = middle[:, None] + np.einsum("gtc,tn->gnc", J, element.points.T - centre)
    curved = np.abs(nodes - affine).max(axis=(0, 1)) > noise / 100

    # One step from the centre is exact in affine cells, and the first of Newton's in the others.
    K, residual = inverse(J).take(cell, 2), x - middle.take(cell, 1)
    step = np.einsum("tgp,gp->tp", K, residual)
    X = centre + step
    residual -= np.einsum("gtp,tp->gp", J.take(cell, 2), step)  # not zero off a manifold
    active = np.flatnonzero(curved[cell]) if element.dim > len(X) + 1 else cell[:0]
    for _ in range(NEWTON_STEPS):
        if not active.size:
            break
        guess = X[:, active].clip(*UNFOLDED)
        image, J = push_forward(element, nodes.take(cell[active], 2), guess)
        K[:, :, active] = inverted = inverse(J)
        residual[:, active] = miss = x[:, active] - image
        step = np.einsum("tgp,gp->tp", inverted, miss)
        X[:, active] = guess + step
        active = active[np.abs((guess + step).clip(*UNFOLDED) - guess).max(axis=0) > SETTLED]

    # The distance to a facet is its reference coordinate over the length of that one's gradient.
    slope = np.sqrt((K * K).sum(axis=1))
    if len(vertices) == len(X) + 1:
        beyond = (X.sum(axis=0) - 1) / np.sqrt((K.sum(axis=0) ** 2).sum(axis=0))
    else:
        beyond = ((X - 1) / slope).max(axis=0)
    beyond = np.maximum(beyond, (-X / slope).max(axis=0))
    return X, np.maximum(beyond, np.abs(residual).max(axis=0))


def linear_basis(element: BasixElement, X: Array) -> Array:
    """The weights of a cell's vertices at the rows of X, in a cell with straight edges."""
    return tabulate(basix.create_element(basix.ElementFamily.P, element.cell_type, 1), X)[0, ..., 0]


def bulge(element: BasixElement, nodes: Array) -> Array | float:
    """A bound on how far curved cells reach beyond the box around their nodes.

    It is the distance of the nodes from the straight cell times the element's Lebesgue constant,
    which is found on a lattice and so gets a margin of a tenth.
    """
    if element.degree == 1:
        return 0.0
    weights = linear_basis(element, element.points)
    straight = weights @ nodes[:, : weights.shape[1]]
    lattice = basix.create_lattice(element.cell_type, 12, basix.LatticeType.equispaced, True)
    lebesgue = np.abs(tabulate(element, lattice)).sum(axis=2).max()
    return 1.1 * lebesgue * np.abs(nodes - straight).max(axis=1)
