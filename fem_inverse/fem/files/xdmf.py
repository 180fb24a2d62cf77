"""XDMF meshes, as DOLFINx and meshio write them.

Neither library reads the other's files in full. DOLFINx writes a grid for each set of tags, while
meshio reads only one grid. meshio writes cells and facets as one mixed topology, which DOLFINx does
not read, and meshio itself does not if it holds points or curved cells.
"""

from collections.abc import Collection
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from .entities import UNTAGGED, Entities, Listing, UnusableMesh, check_attributes, entities

# The type and number of nodes for each code in a mixed XDMF topology.
_XDMF_CODES = {
    1: ("vertex", 1), 2: ("line", 2), 4: ("tri", 3), 5: ("quad", 4), 6: ("tet", 4),
    7: ("pyramid", 5), 8: ("wedge", 6), 9: ("hex", 8), 34: ("line", 3), 35: ("quad", 9),
    36: ("tri", 6), 37: ("quad", 8), 38: ("tet", 10), 48: ("hex", 20), 50: ("hex", 27),
}  # fmt: skip


def read_xdmf(path: Path, wanted: Collection[str] | None) -> Listing:
    """The nodes and the entities, tagged by the `wanted` attributes or by the only ones."""
    import h5py

    def array(parent: ElementTree.Element) -> np.ndarray:
        (item,) = parent.findall("DataItem")
        text, shape = (item.text or "").strip(), list(map(int, item.attrib["Dimensions"].split()))
        if item.get("Format", "XML") == "XML":
            return np.array(text.split(), float).reshape(shape)
        if item.get("Format") != "HDF":
            raise UnusableMesh(f"its data are in the format {item.get('Format')}. Use HDF or XML.")
        name, _, key = text.rpartition(":")
        with h5py.File(path.parent / name, "r") as file:
            return file[key][()].reshape(shape)

    grids = ElementTree.parse(path).findall("Domain/Grid[Topology]")
    geometries = [geometry for grid in grids for geometry in grid.findall("Geometry")]
    if len(geometries) != 1:
        raise UnusableMesh(f"it holds {len(geometries)} meshes. Write exactly one to the file.")
    blocks: list[Entities] = []
    dims: dict[str, set[int]] = {}
    for grid in grids:
        (topology,) = grid.findall("Topology")
        kind, nodes = topology.get("TopologyType") or topology.attrib["Type"], array(topology)
        parts = _unmix(nodes) if kind == "Mixed" else [(kind, nodes, np.arange(len(nodes)))]
        blocks += [entities(kind, nodes, UNTAGGED, True) for kind, nodes, _ in parts]
        for attribute in grid.findall("Attribute[@Center='Cell']"):
            name, values = attribute.get("Name", ""), array(attribute).ravel()
            if name == "gmsh:geometrical" if wanted is None else name not in wanted:
                continue
            if len(values) == sum(len(rows) for *_, rows in parts) and (values % 1 == 0).all():
                for kind, nodes, rows in parts:
                    blocks.append(entities(kind, nodes, values[rows], True))
                    dims.setdefault(name, set()).add(blocks[-1].dim)
    check_attributes(dims, blocks, wanted)
    return Listing(array(geometries[0]), blocks, {})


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
