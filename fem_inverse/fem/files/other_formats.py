"""Meshes in the other formats that meshio reads, such as Abaqus, VTU, MED, Medit and Exodus.

Their groups are integer attributes of the cells, or named sets of cells and of nodes.
"""

import io
import re
from collections.abc import Collection, Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from .entities import UNTAGGED, Listing, UnusableMesh, check_attributes, entities

# Integer attributes that number or partition the cells, and are no groups.
_BOOKKEEPING = re.compile(r"gmsh:geometrical|vtk.*|Global(Element)?Ids?|PedigreeElementId")
# meshio knows few of Abaqus's element types. Those of one shape differ only in their physics, so
# each is replaced by a known one with as many nodes.
_SOLID = re.compile(r"(?i)type *= *[a-z]*C3D(\d+)\w*")
_PLANE = re.compile(r"(?i)type *= *(?:CP[ES]|[AD]?CAX|[AD]C2D|DS|M3D)([34689])\w*")
_KNOWN_PLANE = {"3": "CPS3", "4": "CPS4", "6": "CPE6", "8": "S8R", "9": "S9R5"}
_OCCURRENCE = "\0"  # parts the name of an Abaqus set from the number of the block that lists it


def read_other(path: Path, wanted: Collection[str] | None) -> Listing:
    """The nodes and the entities. Named sets get the tags that follow those of the attributes."""
    mesh = _read_abaqus(path) if path.suffix.lower() == ".inp" else _read(path)
    blocks = [entities(cells.type, cells.data, UNTAGGED, vtk_order=True) for cells in mesh.cells]
    plain, dims = blocks.copy(), {}
    for name, parts in mesh.cell_data.items():
        chosen = not _BOOKKEEPING.fullmatch(name) if wanted is None else name in wanted
        # Numbers with a decimal point are a field, unless they are asked for and are whole.
        whole = (p.dtype.kind in "iu" or (wanted and not (p % 1).any()) for p in parts)
        if chosen and all(whole) and sum(p.size for p in parts) == sum(map(len, mesh.cells)):
            blocks += [
                b._replace(tags=p.ravel().astype(np.int32))
                for b, p in zip(plain, parts, strict=True)
            ]
            dims[name] = {block.dim for block in plain}
    check_attributes(dims, blocks, wanted)
    names: dict[str, int] = {}
    first = 1 + max([0, *(int(block.tags.max(initial=0)) for block in blocks)])
    tag = lambda name: names.setdefault(name.partition(_OCCURRENCE)[0], first + len(names))
    for name, parts in _cell_sets(mesh):
        for cells, rows in zip(mesh.cells, parts, strict=False):
            if rows is not None and len(rows) and not name.startswith(_OCCURRENCE):
                blocks.append(entities(cells.type, cells.data[rows], tag(name), vtk_order=True))
    for name, nodes in mesh.point_sets.items():
        blocks.append(entities("vertex", np.reshape(nodes, (-1, 1)), tag(name), vtk_order=True))
    return Listing(mesh.points, blocks, names, node_sets=bool(mesh.point_sets))


def _cell_sets(mesh: Any) -> Iterator[tuple[str, list]]:
    """Each named set, as its rows in each block of cells. MED names groups of tags instead."""
    yield from mesh.cell_sets.items()
    for family, groups in vars(mesh).get("cell_tags", {}).items():
        rows = [np.flatnonzero(tags == family) for tags in mesh.cell_data.get("cell_tags", [])]
        yield from ((name, rows) for name in groups)


def _read(path: Path) -> Any:
    import meshio

    said = io.StringIO()
    try:  # meshio answers a damaged file by printing the cause and ending the program
        with redirect_stdout(said), redirect_stderr(said):
            return meshio.read(path)
    except SystemExit:
        raise ValueError(" ".join(said.getvalue().split())) from None
    except meshio.ReadError:
        known = " ".join(sorted(meshio.extension_to_filetypes))
        raise UnusableMesh(f"its suffix names no mesh format. These do: {known}.") from None


def _read_abaqus(path: Path) -> Any:
    """Let meshio read an Abaqus file, but refuse or rewrite what it would silently get wrong.

    It keeps only the last block of nodes and the last block of each set, ignores where an instance
    is moved to, and gives the sets of *ELEMENT lines to the wrong blocks unless each has its own.
    """
    import meshio

    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    text = "\n".join(line.strip() for line in lines if line.strip() and not line.startswith("**"))
    refused = {
        r"^\*node *(,|$)(?s:.*)^\*node *(,|$)": "several blocks of nodes, such as several parts",
        r"^\*instance\b(?s:.*)^\*instance\b|^\*instance\b.*\n[^*]": "moved or several instances",
        r"^\*include\b": "an *INCLUDE",
        r"^\*(el|n)set\b.*\n([-+\d].*\n)*[^-+\d*]": "a set that is made of other sets",
    }
    for pattern, what in refused.items():
        if re.search(pattern, text, re.IGNORECASE | re.MULTILINE):
            raise UnusableMesh(
                f"it has {what}, which cannot be read. Write it as one flat file: in Abaqus/CAE, "
                'choose "Do not use parts and assemblies in input files".'
            )
    spellings: dict[str, str] = {}

    def number_set(line: re.Match) -> str:
        """Give a keyword line's set a name that no other has. Abaqus ignores the case of names."""
        key = "NSET" if line[1].upper() == "NSET" else "ELSET"
        option = re.compile(rf', *{key} *= *("[^"]*"|[^,]*)', re.IGNORECASE)
        name = given[1].strip('" ') if (given := option.search(line[0])) else ""
        name = spellings.setdefault(name.casefold(), name)
        return f"{option.sub('', line[0]).rstrip(', ')}, {key}={name}{_OCCURRENCE}{line.start()}"

    text = re.sub(r"(?im)^\*(element|elset|nset) *,.*", number_set, text)
    text = _SOLID.sub(r"TYPE=C3D\1", text)
    text = _PLANE.sub(lambda kind: f"TYPE={_KNOWN_PLANE[kind[1]]}", text)
    mesh = meshio.abaqus.read(io.StringIO(text + "\n"))
    for cells in mesh.cells:
        if cells.type == "line3":  # Abaqus lists the middle node between the ends
            cells.data = cells.data[:, [0, 2, 1]]
    return mesh
