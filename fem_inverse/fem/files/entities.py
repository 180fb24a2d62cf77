"""What the readers of all mesh formats hand over: lists of entities, each of one shape."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

# Cell shapes by the start of their name in meshio or XDMF: our name, dimension and vertices.
_SHAPES = {
    "vertex|polyvertex": ("point", 0, 1),
    "line|polyline|edge|vtk_lagrange_curve": ("interval", 1, 2),
    "tri|vtk_lagrange_tri": ("triangle", 2, 3),
    "quad|vtk_lagrange_quad": ("quadrilateral", 2, 4),
    "tet|vtk_lagrange_tet": ("tetrahedron", 3, 4),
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


class Listing(NamedTuple):
    """What a mesh file holds.

    Attributes:
        points: The coordinates of the nodes.
        blocks: The entities of all dimensions.
        names: The tag of each named group.
        node_sets: Whether a group of points also stands for the boundary facets between them, as
            in formats that apply boundary conditions to sets of nodes.
    """

    points: np.ndarray
    blocks: list[Entities]
    names: dict[str, int]
    node_sets: bool = False


def check_attributes(
    dims: dict[str, set[int]], blocks: list[Entities], wanted: Collection[str] | None
) -> None:
    """Refuse attributes that would mix their tags, and `wanted` ones that were not found.

    Args:
        dims: The dimensions of the entities that each integer attribute in use has tagged.
    """
    tdim = max((block.dim for block in blocks), default=0)
    for dim in (tdim, tdim - 1, 0):
        if len(names := sorted(name for name in dims if dim in dims[name])) > 1:
            raise UnusableMesh(
                f"{' and '.join(map(repr, names))} each tag the entities of dimension {dim}. "
                f"List those to use, as in tags=[{names[0]!r}]."
            )
    if unknown := set(wanted or ()).difference(dims):
        raise UnusableMesh(f"it has no integer cell attribute {min(unknown)!r}. Check tags=.")


def entities(kind: str, nodes: np.ndarray, tags: np.ndarray | int, vtk_order: bool) -> Entities:
    """Describe entities whose shape has the name `kind` in meshio or in XDMF."""
    for pattern, (shape, dim, vertices) in _SHAPES.items():
        if re.match(pattern, kind.lower()):
            values = np.broadcast_to(tags, len(nodes)).astype(np.int32)
            return Entities(shape, dim, vertices, np.asarray(nodes, np.int64), values, vtk_order)
    raise UnusableMesh(f"cells of type {kind} are not supported. Export an unstructured mesh.")
