"""What the readers of all mesh formats hand over: lists of entities, each of one shape."""

import re
from typing import NamedTuple

import numpy as np

# Cell shapes by the start of their name in meshio or XDMF: our name, dimension and vertices.
_SHAPES = {
    "vertex|polyvertex": ("point", 0, 1),
    "line|polyline|edge": ("interval", 1, 2),
    "tri": ("triangle", 2, 3),
    "quad": ("quadrilateral", 2, 4),
    "tet": ("tetrahedron", 3, 4),
    "hex": ("hexahedron", 3, 8),
    "wedge": ("prism", 3, 6),
    "pyramid": ("pyramid", 3, 5),
}
UNTAGGED = np.iinfo(np.int32).min
"""The tag of an entity that is in no group."""


class UnusableMesh(ValueError):
    """The file is sound, but does not hold one mesh that DOLFINx can use."""


class Entities(NamedTuple):
    """Cells, facets or points of one shape. An entity is listed once for each group that it is in.

    Attributes:
        shape: The name of the shape in DOLFINx.
        dim: Its topological dimension.
        vertices: How many vertices it has. They come first among its nodes.
        nodes: A row of node numbers for each entity.
        tags: The group of each entity, or `UNTAGGED`.
        vtk_order: Whether the nodes are in VTK's order, as opposed to Gmsh's.
    """

    shape: str
    dim: int
    vertices: int
    nodes: np.ndarray
    tags: np.ndarray
    vtk_order: bool


def entities(kind: str, nodes: np.ndarray, tags: np.ndarray | int, vtk_order: bool) -> Entities:
    """Describe entities whose shape has the name `kind` in meshio or in XDMF."""
    for pattern, (shape, dim, vertices) in _SHAPES.items():
        if re.match(pattern, kind.lower()):
            values = np.broadcast_to(tags, len(nodes)).astype(np.int32)
            return Entities(shape, dim, vertices, np.asarray(nodes, np.int64), values, vtk_order)
    raise UnusableMesh(f"cells of type {kind} are not supported. Export an unstructured mesh.")
