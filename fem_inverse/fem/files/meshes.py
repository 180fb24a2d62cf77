"""Gmsh and XDMF meshes with their tags. The first rank reads the file and shares out the cells."""

import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from math import comb
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

import basix
import basix.ufl
import dolfinx
import numpy as np
import ufl
from dolfinx.io.utils import cell_perm_gmsh, cell_perm_vtk, distribute_entity_data
from dolfinx.mesh import GhostMode, Mesh, MeshTags
from mpi4py import MPI

from fem_inverse.errors import collectively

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
# The type and number of nodes for each code in a mixed XDMF topology.
_XDMF_CODES = {
    1: ("vertex", 1), 2: ("line", 2), 4: ("tri", 3), 5: ("quad", 4), 6: ("tet", 4),
    7: ("pyramid", 5), 8: ("wedge", 6), 9: ("hex", 8), 34: ("line", 3), 35: ("quad", 9),
    36: ("tri", 6), 37: ("quad", 8), 38: ("tet", 10), 48: ("hex", 20), 50: ("hex", 27),
}  # fmt: skip
_UNTAGGED = np.iinfo(np.int32).min


@dataclass(frozen=True, eq=False)
class TaggedMesh:
    """A mesh with its marked parts.

    An entity may be in several groups. The measures and the tags' ``find`` know them all, while
    the tags' ``values`` hold the smallest group of each entity.

    Attributes:
        mesh: The mesh, with ghost cells across shared facets.
        cell_tags: Tags of cells; empty if the file has none.
        facet_tags: Tags of boundary and interior facets; empty if the file has none.
        names: The tag of each named physical group.
        dx: The measure over cells: ``dx(tag)`` integrates over one group.
        ds: The measure over boundary facets.
        dS: The measure over interior facets.
    """

    mesh: Mesh
    cell_tags: MeshTags
    facet_tags: MeshTags
    names: dict[str, int]
    dx: ufl.Measure
    ds: ufl.Measure
    dS: ufl.Measure


class _OverlappingTags(MeshTags):
    """DOLFINx stores one tag per entity, but builds integration domains with ``find``."""

    def __init__(self, layers: list[MeshTags]) -> None:
        super().__init__(layers[0]._cpp_object)
        self._layers = layers

    def find(self, value: int) -> np.ndarray:
        return np.sort(np.concatenate([layer.find(value) for layer in self._layers]))


class _Block(NamedTuple):
    """Entities of one shape, as the file lists them: once for each group that they are in."""

    shape: str
    dim: int
    vertices: int
    nodes: np.ndarray
    tags: np.ndarray
    vtk_order: bool


class _Unusable(ValueError):
    """The file is sound, but does not hold one mesh that DOLFINx can use."""


def read_mesh(
    path: str | PathLike[str], comm: MPI.Comm, *, tags: Collection[str] | None = None
) -> TaggedMesh:
    """Read a Gmsh (.msh) or XDMF (.xdmf) mesh with its tags. Collective, and so are its errors.

    Trailing coordinates that are constant are dropped: a flat mesh of triangles is two-dimensional.

    Args:
        path: The file.
        comm: The ranks that share the mesh.
        tags: The names of the XDMF attributes to use as tags, if the file has several for cells
            or for facets.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, or its cells are mixed or of an unsupported type.
    """
    description = None
    layers: list = [[], []]
    with collectively(comm):
        if comm.rank == 0:
            points, cells, layers, description = _load(Path(path), tags)
    shape, degree, gdim, (size, width), links, counts, names = comm.bcast(description)
    if comm.rank != 0:
        points, cells = np.empty((0, gdim)), np.empty((0, width), np.int64)

    variant = basix.LagrangeVariant.equispaced
    element = basix.ufl.element("Lagrange", shape, degree, variant, shape=(gdim,))
    method = [_keep_on_first_rank] if size <= comm.size else []  # ParMETIS fails on a lone cell
    partitioner = dolfinx.mesh.create_cell_partitioner(*method, GhostMode.shared_facet, links)
    mesh = dolfinx.mesh.create_mesh(comm, cells, ufl.Mesh(element), points, partitioner, links)
    tdim = mesh.topology.dim
    mesh.topology.create_connectivity(tdim - 1, tdim)
    cell_tags = _distribute(mesh, tdim, layers[0], counts[0], "cell_tags")
    facet_tags = _distribute(mesh, tdim - 1, layers[1], counts[1], "facet_tags")

    owned = int((facet_tags.indices < mesh.topology.index_map(tdim - 1).size_local).sum())
    if lost := counts[1][0] - comm.allreduce(owned):
        warnings.warn(
            f"{path}: {lost} tagged facets are not facets of any cell, and are left out. In Gmsh, "
            "embed them in the domain, and put all of the domain in physical groups.",
            stacklevel=2,
        )
    dx = ufl.Measure("dx", mesh, subdomain_data=cell_tags)
    ds, dS = (ufl.Measure(kind, mesh, subdomain_data=facet_tags) for kind in ("ds", "dS"))
    return TaggedMesh(mesh, cell_tags, facet_tags, names, dx, ds, dS)


def _keep_on_first_rank(comm: MPI.Comm, parts: int, graph: Any, ghosts: bool) -> Any:
    return dolfinx.graph.adjacencylist(np.zeros((graph.num_nodes, 1), np.int32))._cpp_object


def _distribute(mesh: Mesh, dim: int, layers: list, counts: list[int], name: str) -> MeshTags:
    """Turn the first rank's layers of (nodes, tags) into tags on every rank. Collective."""
    mesh.topology.create_connectivity(dim, mesh.topology.dim)
    width = len(mesh.geometry.cmaps[0].create_dof_layout().entity_closure_dofs(dim, 0))
    nothing = (np.empty((0, width), np.int64), np.empty(0, np.int32))
    parts = []
    for nodes, values in layers or [nothing] * len(counts):
        # Only the vertices, which come first, are looked at.
        nodes = np.ascontiguousarray(nodes[:, np.arange(width) % nodes.shape[1]])
        entities, values = distribute_entity_data(mesh, dim, nodes, values)
        adjacency = dolfinx.graph.adjacencylist(entities.astype(np.int32))
        parts.append(dolfinx.mesh.meshtags_from_entities(mesh, dim, adjacency, values))
    parts[0].name = name
    return parts[0] if len(parts) == 1 else _OverlappingTags(parts)


def _load(path: Path, tags: Collection[str] | None) -> tuple[np.ndarray, np.ndarray, list, tuple]:
    """Points, cells, the layers of cell and facet tags, and what the other ranks must know."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no mesh file {path}.")
    try:
        if path.suffix.lower() == ".msh":
            return _arrange(*_read_gmsh(path))
        if path.suffix.lower() in (".xdmf", ".xmf"):
            return _arrange(*_read_xdmf(path, tags), {})
        raise _Unusable("only Gmsh (.msh) and XDMF (.xdmf) files are read. Convert it with meshio.")
    except _Unusable as error:
        raise ValueError(f"{path}: {error}") from None
    except Exception as error:  # parsers meet damage with any kind of exception
        raise ValueError(
            f"{path} is damaged or is no mesh file ({type(error).__name__}: {error}). "
            "Export it again, as Gmsh 2.2 or 4.1 or as XDMF with its .h5 file beside it."
        ) from error


def _arrange(
    points: np.ndarray, blocks: list[_Block], names: dict[str, int]
) -> tuple[np.ndarray, np.ndarray, list, tuple]:
    """Check all that could make one rank fail later, and put the nodes in DOLFINx's order."""
    blocks = [block for block in blocks if len(block.nodes)]
    tdim = max((block.dim for block in blocks), default=0)
    if tdim == 0:
        raise _Unusable("it has no cells. In Gmsh, mesh the domain and put it in a physical group.")
    if any(block.nodes.min() < 0 or block.nodes.max() >= len(points) for block in blocks):
        raise ValueError("a cell refers to a node that is not listed")
    top = [block for block in blocks if block.dim == tdim]
    degree, order = _cell_order(top)
    cells = np.concatenate([block.nodes for block in top])
    corners = np.sort(cells[:, : top[0].vertices])
    if (np.diff(corners) == 0).any():
        raise ValueError("a cell has the same vertex twice")
    cells = cells[np.sort(np.unique(_identify(corners), return_index=True)[1])][:, order]

    used = np.unique(cells)
    renumber = np.full(len(points), -1)
    renumber[used] = np.arange(len(used))
    points = points[used].astype(float)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not finite")
    extent = np.ptp(points, axis=0)
    gdim = max([tdim - 1, *np.flatnonzero(extent > 1e-12 * extent.max()).tolist()]) + 1
    if gdim > points.shape[1]:
        raise ValueError("the nodes have too few coordinates")
    # Shells and networks may branch. Without a bound on that, partitioning is 50 times slower.
    facets = cells[:, basix.topology(basix.CellType[top[0].shape])[tdim - 1]]
    links = max(2, int(np.bincount(_identify(np.sort(facets).reshape(-1, facets.shape[2]))).max()))
    if links > 2 and gdim == tdim:
        raise ValueError("cells overlap")

    layers, counts = [], []
    for dim in (tdim, tdim - 1):
        stack = _layers([block for block in blocks if block.dim == dim])
        counts.append([len(values) for _, values in stack])
        inside = [(renumber[nodes] >= 0).all(axis=1) for nodes, _ in stack]
        layers.append([(renumber[n[i]], v[i]) for (n, v), i in zip(stack, inside, strict=True)])
    description = (top[0].shape, degree, gdim, cells.shape, links, counts, names)
    return np.ascontiguousarray(points[:, :gdim]), renumber[cells], layers, description


def _cell_order(blocks: list[_Block]) -> tuple[int, np.ndarray]:
    """The degree of the cells, and the permutation of their nodes."""
    kinds = sorted({f"{block.nodes.shape[1]}-node {block.shape}" for block in blocks})
    if len(kinds) > 1:
        raise _Unusable(
            f"it has mixed cell types ({' and '.join(kinds)}), but forms need a single one. "
            "Mesh it again with one type: in Gmsh, recombine all surfaces or none."
        )
    shape, dim, vertices, nodes, _, vtk_order = blocks[0]
    width = nodes.shape[1]
    sizes = [comb(p + dim, dim) if vertices == dim + 1 else (p + 1) ** dim for p in range(1, 11)]
    unsupported = _Unusable(
        f"{kinds[0]} cells are not supported. Use simplices, quadrilaterals or hexahedra, of a "
        "lower order or with all their nodes (in Gmsh, Mesh.SecondOrderIncomplete = 0)."
    )
    if shape in ("prism", "pyramid") or width not in sizes:
        raise unsupported
    try:
        order = (cell_perm_vtk if vtk_order else cell_perm_gmsh)(dolfinx.mesh.to_type(shape), width)
    except RuntimeError:
        raise unsupported from None
    return sizes.index(width) + 1, np.asarray(order)


def _identify(rows: np.ndarray) -> np.ndarray:
    """A number for each row, the same for equal rows. Far quicker than ``np.unique(axis=0)``."""
    order = np.lexsort(rows.T)
    numbers = np.zeros(len(rows), np.int64)
    numbers[order[1:]] = np.diff(rows[order], axis=0).any(axis=1).cumsum()
    return numbers


def _layers(blocks: list[_Block]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Vertices and tags, in layers that hold no entity twice. Smaller groups come first."""
    if not any((block.tags != _UNTAGGED).any() for block in blocks):
        return [(np.empty((0, 1), np.int64), np.empty(0, np.int32))]
    nodes = np.concatenate([block.nodes[:, : block.vertices] for block in blocks])
    tags = np.concatenate([block.tags for block in blocks])
    nodes, tags = nodes[tags != _UNTAGGED], tags[tags != _UNTAGGED]
    entity = _identify(np.sort(nodes))
    _, group, sizes = np.unique(tags, return_inverse=True, return_counts=True)
    left = np.unique(entity * len(sizes) + group, return_index=True)[1]
    left = left[np.argsort(sizes[group[left]], kind="stable")]
    layers = []
    while len(left):
        first = np.unique(entity[left], return_index=True)[1]
        layers.append((nodes[left[first]], tags[left[first]]))
        left = np.delete(left, first)
    return layers


def _block(kind: str, nodes: np.ndarray, tags: np.ndarray | int, vtk_order: bool) -> _Block:
    for pattern, (shape, dim, vertices) in _SHAPES.items():
        if re.match(pattern, kind.lower()):
            values = np.broadcast_to(tags, len(nodes)).astype(np.int32)
            return _Block(shape, dim, vertices, np.asarray(nodes, np.int64), values, vtk_order)
    raise _Unusable(f"cells of type {kind} are not supported. Export an unstructured mesh.")


def _read_gmsh(path: Path) -> tuple[np.ndarray, list[_Block], dict[str, int]]:
    # Not meshio.read, which answers a damaged file with sys.exit.
    from meshio.gmsh.main import _read_header, read_buffer

    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4096, 0))
        if not file.read().rstrip().rpartition(b"\n")[2].startswith(b"$End"):
            raise ValueError("it does not end with a complete section")
        file.seek(0)
        if not any(line.strip() == b"$MeshFormat" for line in file):
            raise ValueError("it has no $MeshFormat section")
        version, size, is_ascii = _read_header(file)
        if version == "4.1":
            points, groups, names = _read_gmsh41(file, is_ascii, size)
        else:
            file.seek(0)
            mesh = read_buffer(file)
            points, names = mesh.points, mesh.field_data
            physical = mesh.cell_data.get("gmsh:physical", [0] * len(mesh.cells))
            groups = list(zip(mesh.cells, physical, strict=True))
    reordered = ("tetra10", "hexahedron27")  # meshio leaves the others in Gmsh's order
    blocks = [
        _block(c.type, c.data, np.where(tags, np.abs(tags), _UNTAGGED), c.type in reordered)
        for c, tags in groups
    ]
    return points, blocks, {name: int(tag) for name, (tag, _) in names.items()}


def _read_gmsh41(file: BinaryIO, is_ascii: bool, size: int) -> tuple[np.ndarray, list, dict]:
    """Call meshio by section: its reader keeps one group per entity, and fails if one has none."""
    from meshio.gmsh import _gmsh41 as sections

    names: dict = {}
    data: dict = {}
    points, numbers, physical, cells = np.empty((0, 3)), None, None, []
    for line in map(bytes.strip, file):
        if line == b"$PhysicalNames":
            sections._read_physical_names(file, names)
        elif line == b"$Entities":
            physical, _ = sections._read_entities(file, is_ascii, size)
        elif line == b"$PartitionedEntities":
            raise _Unusable("it is partitioned. Save it whole: it is shared out as it is read.")
        elif line == b"$Nodes":
            points, numbers, _ = sections._read_nodes(file, is_ascii, size)
        elif line == b"$Elements":
            cells, data, _ = sections._read_elements(file, numbers, None, None, is_ascii, size, {})
            break
    groups = [
        (block, tag)
        for block, entity in zip(cells, data.get("gmsh:geometrical", []), strict=True)
        if len(entity)
        for tag in (physical and physical[block.dim].get(entity[0])) or [0]
    ]
    return points, groups, names


def _read_xdmf(path: Path, wanted: Collection[str] | None) -> tuple[np.ndarray, list[_Block]]:
    """One reader for both dialects: meshio takes only one grid, and DOLFINx no mixed topology."""
    import h5py

    def array(parent: ElementTree.Element) -> np.ndarray:
        (item,) = parent.findall("DataItem")
        text, shape = (item.text or "").strip(), list(map(int, item.attrib["Dimensions"].split()))
        if item.get("Format", "XML") == "XML":
            return np.array(text.split(), float).reshape(shape)
        if item.get("Format") != "HDF":
            raise _Unusable(f"its data are in the format {item.get('Format')}. Use HDF or XML.")
        name, _, key = text.rpartition(":")
        with h5py.File(path.parent / name, "r") as file:
            return file[key][()].reshape(shape)

    grids = ElementTree.parse(path).findall("Domain/Grid[Topology]")
    geometries = [geometry for grid in grids for geometry in grid.findall("Geometry")]
    if len(geometries) != 1:
        raise _Unusable(f"it holds {len(geometries)} meshes. Write exactly one to the file.")
    blocks: list[_Block] = []
    sources: dict[int, set[str]] = {}
    for grid in grids:
        (topology,) = grid.findall("Topology")
        kind, nodes = topology.get("TopologyType") or topology.attrib["Type"], array(topology)
        parts = _unmix(nodes) if kind == "Mixed" else [(kind, nodes, np.arange(len(nodes)))]
        blocks += [_block(kind, nodes, _UNTAGGED, True) for kind, nodes, _ in parts]
        for attribute in grid.findall("Attribute[@Center='Cell']"):
            name, values = attribute.get("Name", ""), array(attribute).ravel()
            if name == "gmsh:geometrical" if wanted is None else name not in wanted:
                continue
            if len(values) == sum(len(rows) for *_, rows in parts) and (values % 1 == 0).all():
                for kind, nodes, rows in parts:
                    blocks.append(_block(kind, nodes, values[rows], True))
                    sources.setdefault(blocks[-1].dim, set()).add(name)
    tdim = max(block.dim for block in blocks)
    for dim in (tdim, tdim - 1):
        if len(names := sorted(sources.get(dim, ()))) > 1:
            raise _Unusable(
                f"{' and '.join(map(repr, names))} each tag the entities of dimension {dim}. "
                f"List those to use, as in tags=[{names[0]!r}]."
            )
    if unknown := set(wanted or ()).difference(*sources.values()):
        raise _Unusable(f"it has no integer cell attribute {min(unknown)!r}. Check tags=.")
    return array(geometries[0]), blocks


def _unmix(data: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """The type, nodes and row numbers of each kind of entity in a mixed XDMF topology."""
    data = data.ravel().astype(np.int64)
    found: dict[int, list[tuple[int, int]]] = {}
    codes, start, row = data.tolist(), 0, 0
    while start < len(codes):
        code = codes[start]
        start += 2 if code in (1, 2) else 1  # points and lines also give their number of nodes
        found.setdefault(code, []).append((start, row))
        start, row = start + _XDMF_CODES[code][1], row + 1
    parts = []
    for code, entries in found.items():
        (kind, width), (starts, rows) = _XDMF_CODES[code], np.transpose(entries)
        parts.append((kind, data[starts[:, None] + np.arange(width)], rows))
    return parts
