"""Gmsh meshes, without the gmsh module.

meshio reads the older formats. Format 4.1 is read here, because meshio keeps one physical group for
each entity, fails where an entity has none, and refuses nodes with parametric coordinates. The
formats are specified in the chapter "Gmsh file formats" of Gmsh's reference manual.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .entities import UNTAGGED, Entities, Listing, UnusableMesh, entities

# The number of nodes of the straight cells. The names of all other cells end in theirs.
_NODES = {"vertex": 1, "line": 2, "triangle": 3, "quad": 4, "tetra": 4, "pyramid": 5, "wedge": 6}
_NODES |= {"hexahedron": 8}

Take = Callable[[str, int], np.ndarray]
"""Reads so many numbers of a type from a file, be it text or binary."""


def read_gmsh(path: Path) -> Listing:
    """Read a file of format 2.2, 4.0 or 4.1, in text or binary."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4096, 0))
        if not file.read().rstrip().rpartition(b"\n")[2].startswith(b"$End"):
            raise ValueError("it does not end with a complete section")
        file.seek(0)
        if not any(line.strip().endswith(b"$MeshFormat") for line in file):
            raise ValueError("it has no $MeshFormat section")
        version, binary, size = file.readline().decode().split()
        types = {"int": "i4", "size": f"u{size}", "float": "f8"}

        def take(kind: str, count: int) -> np.ndarray:
            numbers = np.fromfile(file, types[kind], int(count), sep="" if int(binary) else " ")
            if len(numbers) < count:
                raise ValueError("a section ends early")
            return numbers if kind == "float" else numbers.astype(np.int64)

        if int(binary) and take("int", 1) != 1:
            raise UnusableMesh("it comes from a machine of another byte order. Save it as text.")
        if version == "4.1":
            return _read_version_4(file, take)
        with tempfile.TemporaryDirectory() as folder:
            if any(line.strip() == b"$ParametricNodes" for line in file):
                path = Path(folder) / "plain.msh"
                path.write_bytes(_without_parameters(file, take, int(binary)))
            return _read_with_meshio(path)


def _tags(physical: np.ndarray | int) -> np.ndarray:
    """Gmsh gives 0 for no group, and a negative tag to an entity that is reversed in its group."""
    return np.where(physical, np.abs(physical), UNTAGGED)


def _read_with_meshio(path: Path) -> Listing:
    import meshio

    mesh = meshio.gmsh.read(path)
    physical = mesh.cell_data.get("gmsh:physical", [0] * len(mesh.cells))
    reordered = ("tetra10", "hexahedron27")  # meshio leaves the others in Gmsh's order
    blocks = [
        entities(cells.type, cells.data, _tags(tags), cells.type in reordered)
        for cells, tags in zip(mesh.cells, physical, strict=True)
    ]
    return Listing(mesh.points, blocks, {name: int(v[0]) for name, v in mesh.field_data.items()})


def _without_parameters(file: BinaryIO, take: Take, binary: int) -> bytes:
    """A file of format 2.2 with plain nodes in place of the parametric ones that come next."""
    start, count, nodes = file.tell(), file.readline(), []
    for _ in range(int(count)):
        if binary:
            nodes.append(file.read(4 + 3 * 8))  # the node's number and its coordinates
            dim, _ = take("int", 2)
            take("float", dim % 3)  # only nodes on curves and surfaces have parameters
        else:
            nodes.append(b" ".join(file.readline().split()[:4]) + b"\n")
    after = file.read().partition(b"$EndParametricNodes")[2]
    file.seek(0)
    before = file.read(start).rpartition(b"$ParametricNodes")[0]
    return b"".join([before, b"$Nodes\n", count, *nodes, b"\n" * binary, b"$EndNodes", after])


def _read_version_4(file: BinaryIO, take: Take) -> Listing:
    names: dict[str, int] = {}
    groups: dict[tuple[int, int], list[int]] = {}
    points, numbers = np.empty((0, 3)), np.empty(0, np.int64)
    for line in map(bytes.strip, file):
        if line == b"$PhysicalNames":
            for _ in range(int(file.readline())):
                _, tag, name = file.readline().decode(errors="replace").split(maxsplit=2)
                names[name.strip().strip('"')] = int(tag)
        elif line == b"$Entities":
            groups = _physical_groups(take)
        elif line == b"$PartitionedEntities":
            raise UnusableMesh("it is partitioned. Save it whole: it is shared out as it is read.")
        elif line == b"$Nodes":
            points, numbers = _nodes(take)
        elif line == b"$Elements":
            return Listing(points, _elements(take, numbers, groups), names)
    return Listing(points, [], names)


def _physical_groups(take: Take) -> dict[tuple[int, int], list[int]]:
    """The groups of each geometrical entity, by its dimension and number."""
    groups = {}
    for dim, count in enumerate(take("size", 4)):
        for _ in range(count):
            (number,) = take("int", 1)
            take("float", 6 if dim else 3)  # its bounding box, or a point's position
            groups[dim, number] = take("int", *take("size", 1)).tolist()
            if dim:
                take("int", *take("size", 1))  # the entities that bound it
    return groups


def _nodes(take: Take) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates of the nodes, and the numbers by which the elements refer to them."""
    points, numbers = [np.empty((0, 3))], [np.empty(0, np.int64)]
    for _ in range(take("size", 4)[0]):
        (dim, _, parametric), (count,) = take("int", 3), take("size", 1)
        numbers.append(take("size", count))
        width = 3 + dim * parametric
        points.append(take("float", count * width).reshape(count, width)[:, :3])
    return np.concatenate(points), np.concatenate(numbers)


def _elements(take: Take, numbers: np.ndarray, groups: dict) -> list[Entities]:
    from meshio.gmsh import gmsh_to_meshio_type
    from pandas import Index

    blocks, rows = [], Index(numbers)
    for _ in range(take("size", 4)[0]):
        (dim, entity, code), (count,) = take("int", 3), take("size", 1)
        kind = gmsh_to_meshio_type[code]
        width = _NODES.get(kind) or int(re.sub(r"\D", "", kind))
        listed = take("size", count * (1 + width)).reshape(count, 1 + width)[:, 1:]
        nodes = rows.get_indexer(listed.ravel()).reshape(listed.shape)
        for tag in groups.get((dim, entity)) or [0]:
            blocks.append(entities(kind, nodes, _tags(tag), vtk_order=False))
    return blocks
