"""The mesh of the ground under a line of electrodes, and how far such a mesh reaches."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from dolfinx import mesh
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy import spatial

from fem_inverse.fem.forms.motion import displaced
from fem_inverse.spaces import Array

from .triangulation import mesh_of_triangles

LEAST_EXTENT = 4.0
"""A mesh that ends within this multiple of the electrodes' reach leaves too little to stretch."""
UNSTRETCHED, STRETCHES = 2.0, (1.0, 0.5)
"""The check stretches what lies beyond this multiple of the electrodes' reach. A coordinate is
multiplied by a power of how far beyond it lies: the first that leaves all cells upright."""
FAR = 10.0
"""The mesh reaches so many lengths of the profile beyond the electrodes."""
GROWTH = 0.3, 0.7
"""By this share of their distance from the electrodes the cells grow: down to the depth that the
readings see, a fifth of the profile's length, and beyond."""


def section_mesh(
    comm: MPI.Comm, electrodes: ArrayLike, surface: ArrayLike | None = None, *, cells: int = 2
) -> mesh.Mesh:
    """Triangles under a line of electrodes, which grow with their distance from it. Collective.

    Args:
        electrodes: The position along the line and the height of each. They become nodes.
        surface: Further points of the surface, which is straight between all points and level
            beyond the last.
        cells: The number of cells between electrodes of the usual spacing.
    """
    electrodes = np.unique(np.asarray(electrodes, float), axis=0)
    if electrodes.ndim != 2 or electrodes.shape[1] != 2 or len(electrodes) < 2 or cells < 1:
        raise ValueError("Give at least two electrodes as rows of x and z, and at least one cell.")
    if not (np.isfinite(electrodes).all() and np.diff(electrodes[:, 0]).all()):
        raise ValueError(
            "The electrodes must lie on the surface, each at a finite x of its own. For boreholes, "
            "make a mesh yourself."
        )
    further = np.reshape([] if surface is None else surface, (-1, 2))
    top = np.vstack([electrodes, further])
    top = top[np.unique(top[:, 0], return_index=True)[1]]
    flat = _graded_nodes(electrodes, cells)
    triangles = spatial.Delaunay(flat - flat[0]).simplices
    # Deeper nodes follow the mean height of a wider stretch, so that their cells stay upright.
    along, depth = flat.T
    heights = np.interp(along + np.linspace(-0.5, 0.5, 9)[:, None] * depth, *top.T).mean(axis=0)
    nodes = np.column_stack([along, heights - depth])
    area = lambda x: np.linalg.det(x[triangles[:, 1:]] - x[triangles[:, :1]])
    if (area(flat) * area(nodes) >= 0).any():
        raise ValueError(
            "The surface is too rough for this mesh. Give more cells, or your own mesh."
        )
    return mesh_of_triangles(comm, nodes, triangles)


def _graded_nodes(electrodes: Array, cells: int) -> Array:
    """Positions and depths, on curves that keep a distance from the line of electrodes."""
    x, gaps = electrodes[:, 0], np.linalg.norm(np.diff(electrodes, axis=0), axis=1)
    size, length = np.median(gaps) / cells, x[-1] - x[0]
    parts = np.maximum(np.round(gaps / size), cells).astype(int)
    along = np.interp(np.arange(parts.sum() + 1), np.r_[0, parts.cumsum()], x)
    curves, distance, step = [np.column_stack([along, 0 * along])], 0.0, 0.6 * size
    while distance < FAR * length:
        distance += step
        width = size + GROWTH[0] * distance + GROWTH[1] * max(distance - length / 5, 0)
        # The curve is a quarter circle, a line under the electrodes, and another quarter circle.
        arc, step = np.pi / 2 * distance, 0.6 * width
        s = np.linspace(-arc, length + arc, max(round((length + 2 * arc) / width), 8) + 1)
        angle = (s - s.clip(0, length)) / distance
        depth = np.r_[0, distance * np.cos(angle[1:-1]), 0]
        curves.append(np.column_stack([x[0] + s.clip(0, length) + distance * np.sin(angle), depth]))
    return np.vstack(curves)


def extent_of(section: mesh.Mesh, centre: Array) -> float:
    """The least of the distances to the left, to the right and down that a mesh reaches."""
    x = section.geometry.x[:, :2] - centre
    own = np.column_stack([x[:, 0], -x]).max(axis=0, initial=0.0)
    return float(np.max(section.comm.allgather(own), axis=0).min())


def centre_and_reach(places: Array) -> tuple[Array, float]:
    """The middle electrode, and its distance from the farthest."""
    centre = places[np.argsort(places[:, 0])[len(places) // 2]]
    return centre, float(np.linalg.norm(places - centre, axis=1).max())


@contextmanager
def reaching_further(section: mesh.Mesh, centre: Array, reach: float) -> Iterator[float]:
    """Within this the ground beyond the electrodes is stretched, as if it had no end.

    Each axis is stretched by itself, so that layers keep their thickness. The error falls at least
    like the inverse of the extent, which gives the share of it that has gone.
    """
    if (beyond := extent_of(section, centre) / (UNSTRETCHED * reach)) <= 1:
        raise NotImplementedError("the mesh ends too near to the electrodes")
    x, cells = section.geometry.x[:, :2] - centre, section.geometry.dofmaps[0][:, :3]
    area = lambda x: np.linalg.det(x[cells[:, 1:]] - x[cells[:, :1]])
    for power in STRETCHES:
        moved = x * np.maximum(abs(x) / (UNSTRETCHED * reach), 1.0) ** power
        if not section.comm.allreduce(bool((area(x) * area(moved) <= 0).any())):
            with displaced(section, np.pad(moved - x, [(0, 0), (0, 1)])):
                yield 1 - beyond**-power
            return
    raise NotImplementedError("its cells would turn over if they were stretched")
