import struct
from pathlib import Path

import dolfinx
import meshio
import numpy as np
import pytest
import ufl
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.fem.files.meshes import read_mesh
from fem_inverse.fem.geometry import tag_groups

COMM = MPI.COMM_WORLD
PLATE = Path(__file__).parents[3] / "meshes" / "plate.msh"


def on_first_rank(action):
    with collectively(COMM):
        if COMM.rank == 0:
            action()


def integrate(measure):
    form = dolfinx.fem.form(1 * measure(degree=4))
    return COMM.allreduce(dolfinx.fem.assemble_scalar(form))


def sizes(measure, tags):
    """The size of each group, from one compiled form."""
    weights = dolfinx.fem.Constant(measure.ufl_domain(), np.zeros(len(tags)))
    form = dolfinx.fem.form(sum(weights[i] * measure(tag, degree=6) for i, tag in enumerate(tags)))
    result = []
    for weights.value in np.eye(len(tags)):
        result.append(COMM.allreduce(dolfinx.fem.assemble_scalar(form)))
    return result


def count(tags, value):
    return COMM.allreduce(
        int((tags.find(value) < tags.topology.index_map(tags.dim).size_local).sum())
    )


def check_plate(plate):
    assert plate.mesh.geometry.dim == 2
    assert sizes(plate.dx, [1, 2]) == pytest.approx([1.75, 0.25])
    assert sizes(plate.ds, [3, 4, 5, 6, 7]) == pytest.approx([1, 1, 2, 2, 0])
    assert sizes(plate.dS, [3, 7]) == pytest.approx([0, 2])


def msh22(points, elements):
    """A Gmsh 2.2 file from points and (type, physical tag, 0-based nodes)."""
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat", "$Nodes", len(points)]
    lines += [" ".join(map(str, [i, *p, 0, 0][:4])) for i, p in enumerate(points, 1)]
    lines += ["$EndNodes", "$Elements", len(elements)]
    for i, (kind, tag, nodes) in enumerate(elements, 1):
        lines.append(" ".join(map(str, [i, kind, 2, tag, 1, *(n + 1 for n in nodes)])))
    return "\n".join(map(str, [*lines, "$EndElements\n"]))


def load(folder, text, name="mesh.msh"):
    on_first_rank(lambda: (folder / name).write_text(text))
    return read_mesh(folder / name, COMM)


def test_plate_has_its_names_and_measures():
    plate = read_mesh(PLATE, COMM)
    check_plate(plate)
    names = ["matrix", "inclusion", "left", "right", "bottom", "top", "interface"]
    assert plate.names == dict(zip(names, range(1, 8), strict=True))
    # 16 x 8 squares: the interior edges need ghost cells wherever the ranks meet.
    assert integrate(plate.dS) == pytest.approx(15 + 7 * 2 + 128 * np.sqrt(2) / 8)


@pytest.mark.parametrize("kind", ["binary", "crlf", "HDF", "XML"])
def test_plate_in_other_formats(folder, kind):
    path = folder / ("plate.xdmf" if kind.isupper() else "plate.msh")

    def write():
        if kind == "crlf":
            path.write_bytes(PLATE.read_bytes().replace(b"\n", b"\r\n"))
        elif kind == "binary":
            meshio.gmsh.write(path, meshio.gmsh.read(PLATE), "2.2", binary=True)
        else:
            meshio.xdmf.write(path, meshio.gmsh.read(PLATE), data_format=kind)

    on_first_rank(write)
    check_plate(read_mesh(path, COMM))


def test_xdmf_from_dolfinx(folder):
    plate, path = read_mesh(PLATE, COMM), folder / "plate.xdmf"
    with dolfinx.io.XDMFFile(COMM, path, "w") as file:
        file.write_mesh(plate.mesh)
        file.write_meshtags(plate.cell_tags, plate.mesh.geometry)
        file.write_meshtags(plate.facet_tags, plate.mesh.geometry)
        file.write_function(dolfinx.fem.Function(dolfinx.fem.functionspace(plate.mesh, ("DG", 0))))
    check_plate(read_mesh(path, COMM))

    plate.cell_tags.name = "other"
    with dolfinx.io.XDMFFile(COMM, path, "a") as file:
        file.write_meshtags(plate.cell_tags, plate.mesh.geometry)
    with pytest.raises(ValueError, match=r"'cell_tags' and 'other'.*tags="):
        read_mesh(path, COMM)
    check_plate(read_mesh(path, COMM, tags=["other", "facet_tags"]))
    with pytest.raises(ValueError, match="no integer cell attribute 'typo'"):
        read_mesh(path, COMM, tags=["typo"])

    on_first_rank(path.with_suffix(".h5").unlink)
    with pytest.raises(ValueError, match=r"plate\.h5"):
        read_mesh(path, COMM)


@pytest.mark.parametrize("suffix", ["vtu", "vtk", "mesh", "med"])
def test_plate_in_formats_with_integer_attributes(folder, suffix):
    def write():
        plate = meshio.gmsh.read(PLATE)
        cells = [(kind, plate.get_cells_type(kind)) for kind in ("triangle", "line")]
        tags = [plate.get_cell_data("gmsh:physical", kind) for kind, _ in cells]
        data = {"cell_tags": tags, "a_field": [np.ones(len(part)) for part in tags]}
        mesh = meshio.Mesh(plate.points, cells, cell_data=data)
        mesh.cell_tags = {1: ["solid"], 2: ["solid", "inclusion"]}  # only MED has names
        mesh.write(folder / f"plate.{suffix}")

    on_first_rank(write)
    plate = read_mesh(folder / f"plate.{suffix}", COMM)
    check_plate(plate)
    if suffix == "med":
        assert sizes(plate.dx, list(plate.names.values())) == pytest.approx([2, 0.25])


ABAQUS = """*Heading
** Three squares of widths 1, 2 and 4, the first of them in no set.
*Part, name=Strip
*Node
 1, 0., 0.
 2, 1., 0.
 3, 3., 0.
 4, 7., 0.
11, 0., 1.
12, 1., 1.
13, 3., 1.
14, 7., 1.
*Element, type=CPS4
1, 1, 2, 12, 11
*Element, type=CPS4, elset=Steel
2, 2, 3, 13, 12
*ELEMENT, TYPE=DC2D4, ELSET=STEEL
3, 3, 4, 14, 13
*End Part
*Instance, name=Strip-1, part=Strip
*End Instance
*Elset, elset="Both ends"
1,
*Elset, elset="Both ends"
3,
*Nset, nset=Bottom, generate
1, 4, 1
*Nset, nset=Gauges
13, 2
"""


def test_abaqus_sets_of_elements_and_of_nodes(folder):
    strip = load(folder, ABAQUS, "strip.inp")
    steel, ends, bottom, gauges = map(strip.names.get, ["Steel", "Both ends", "Bottom", "Gauges"])
    assert len(strip.names) == 4
    assert sizes(strip.dx, [steel, ends]) == pytest.approx([6, 5])
    assert sizes(strip.ds, [bottom, gauges]) == pytest.approx([7, 0])
    assert strip.points[gauges].tolist() == [[3, 1], [1, 0]]


def test_quadratic_abaqus_cells_and_their_edges(folder):
    nodes = "1,0,0\n2,2,0\n3,0,2\n4,1,0\n5,1,1\n6,0,1"
    cells = "*Element, type=CPS6, elset=A\n1,1,2,3,4,5,6\n*Element, type=T3D3, elset=B\n2,1,4,2"
    triangle = load(folder, f"*Node\n{nodes}\n{cells}\n", "curved.inp")
    assert sizes(triangle.dx, [1, 2]) + sizes(triangle.ds, [1, 2]) == pytest.approx([2, 0, 0, 2])


def test_tagged_points_are_kept_even_if_they_are_no_vertices(folder):
    elements = [(2, 1, [0, 1, 2]), (2, 1, [0, 2, 3]), (15, 7, [2]), (15, 8, [4]), (15, 7, [1])]
    square = load(folder, msh22([*SQUARE, [0.25, 0.5]], elements))
    assert {tag: x.tolist() for tag, x in square.points.items()} == {
        7: [[1, 1], [1, 0]],
        8: [[0.25, 0.5]],
    }
    assert (count(square.point_tags, 7), count(square.point_tags, 8)) == (2, 0)
    x = ufl.SpatialCoordinate(square.mesh)
    total = dolfinx.fem.assemble_scalar(dolfinx.fem.form((x[0] + 2 * x[1]) * square.dP(7)))
    assert COMM.allreduce(total) == pytest.approx(4)


def test_interval_with_overlapping_groups_and_an_unused_node(folder):
    lines = [(1, 1, [1, 2]), (1, 1, [2, 3]), (1, 1, [3, 4]), (1, 2, [2, 3])]
    rod = load(folder, msh22([[9], [0], [1], [3], [7]], [*lines, (15, 3, [1]), (15, 4, [1])]))
    assert rod.mesh.geometry.dim == 1
    assert sizes(rod.dx, [1, 2]) == pytest.approx([7, 2])
    assert sizes(rod.ds, [3, 4]) == pytest.approx([1, 1])
    assert set(rod.cell_tags.values[rod.cell_tags.find(2)]) <= {2}


def test_gmsh41_with_unnamed_overlapping_groups_and_an_entity_in_none(folder):
    sections = {
        "MeshFormat": "4.1 0 8",
        "Entities": "0 1 2 0\n1 0 0 0 1 0 0 2 3 4 0\n1 0 0 0 1 1 0 2 1 2 0\n2 0 0 0 1 1 0 0 0",
        "Nodes": "1 4 1 4\n2 1 0 4\n1\n2\n3\n4\n0 0 0\n1 0 0\n1 1 0\n0 3 0",
        "Elements": "3 3 1 3\n1 1 1 1\n1 1 2\n2 1 2 1\n2 1 2 3\n2 2 2 1\n3 1 3 4",
    }
    tagged = load(folder, "".join(f"${k}\n{v}\n$End{k}\n" for k, v in sections.items()))
    assert sizes(tagged.dx, [1, 2]) == pytest.approx([0.5, 0.5])
    assert sizes(tagged.ds, [3, 4, 5, 6, 7]) == pytest.approx([1, 1, 0, 0, 0])
    assert tagged.mesh.topology.index_map(2).size_global == 2
    assert list(tag_groups(tagged.cell_tags)) == [1, 2]  # although one hides the other


def packed(binary, *records):
    """Records of (struct format, numbers), as a section of a Gmsh file holds them."""
    if binary:
        return b"".join(struct.pack("=" + form, *numbers) for form, *numbers in records) + b"\n"
    return "".join(" ".join(map(str, numbers)) + "\n" for _, *numbers in records).encode()


@pytest.mark.parametrize("binary", [0, 1])
@pytest.mark.parametrize("version", ["2.2", "4.1"])
def test_parametric_coordinates_are_passed_over(folder, version, binary):
    """A triangle with a node on a point, one on a curve and one on a surface."""
    nodes = [(0, [0, 0, 0]), (1, [2, 0, 0, 0.7]), (2, [0, 3, 0, 0.8, 0.9])]
    if version == "2.2":
        rows = [(f"i3d2i{d}d", d + 1, *x[:3], d, 1, *x[3:]) for d, x in nodes]
        cell = ("9i", 2, 1, 2, 1, 5, 1, 1, 2, 3) if binary else ("", 1, 2, 2, 5, 1, 1, 2, 3)
        sections = {
            "ParametricNodes": b"3\n" + packed(binary, *rows),
            "Elements": b"1\n" + packed(binary, cell),
        }
    else:
        rows = [(f"3i2Q{3 + d}d", d, 1, int(d > 0), 1, 10 * d + 1, *x) for d, x in nodes]
        surface = ("i6dQiQ", 1, 0, 0, 0, 2, 3, 0, 1, 5, 0)
        sections = {
            "Entities": packed(binary, ("4Q", 0, 0, 1, 0), surface),
            "Nodes": packed(binary, ("4Q", 3, 3, 1, 21), *rows),
            "Elements": packed(binary, ("4Q", 1, 1, 1, 1), ("3i5Q", 2, 1, 2, 1, 1, 1, 11, 21)),
        }
    head = f"{version} {binary} 8\n".encode() + binary * packed(binary, ("i", 1))
    sections = {"MeshFormat": head} | sections
    data = b"".join(f"${k}\n".encode() + v + f"$End{k}\n".encode() for k, v in sections.items())
    on_first_rank(lambda: (folder / "mesh.msh").write_bytes(data))
    assert sizes(read_mesh(folder / "mesh.msh", COMM).dx, [5, 6]) == pytest.approx([3, 0])


# Each node in Gmsh's order, as the vertices whose mean it is.
SQUARE = [[0, 0], [1, 0], [1, 1], [0, 1]]
HIGH_ORDER = {
    "line3": (8, [[0], [1]], "0 1 01"),
    "line4": (26, [[0], [1]], "0 1 001 011"),
    "triangle6": (9, [[0, 0], [1, 0], [0, 1]], "0 1 2 01 12 20"),
    "quad9": (10, SQUARE, "0 1 2 3 01 12 23 30 0123"),
    "tetra10": (11, np.eye(4, 3, -1), "0 1 2 3 01 12 20 30 32 31"),
    "hexahedron27": (
        12,
        [[*p, z] for z in (0, 1) for p in SQUARE],
        "0 1 2 3 4 5 6 7 01 03 04 12 15 23 26 37 45 47 56 67 0123 0145 0347 1256 2367 4567 06",
    ),
}


@pytest.mark.parametrize("name", HIGH_ORDER)
def test_node_order_of_high_order_cells(folder, name):
    kind, vertices, nodes = HIGH_ORDER[name]
    points = [np.mean([vertices[int(v)] for v in node], axis=0) for node in nodes.split()]
    meshes = [load(folder, msh22(points, [(kind, 1, range(len(points)))])).mesh]
    newer = folder / "newer.msh"
    on_first_rank(lambda: meshio.gmsh.write(newer, meshio.gmsh.read(folder / "mesh.msh"), "4.1"))
    meshes.append(read_mesh(newer, COMM).mesh)
    if name != "line4":  # which XDMF lacks
        on_first_rank(lambda: meshio.gmsh.read(folder / "mesh.msh").write(folder / "mesh.xdmf"))
        meshes.append(read_mesh(folder / "mesh.xdmf", COMM).mesh)
    for mesh in meshes:  # the cell is the reference cell, so its nodes must be the element's
        expected = mesh.ufl_domain().ufl_coordinate_element().basix_element.points
        for cell in mesh.geometry.dofmaps[0]:
            assert mesh.geometry.x[cell, : mesh.geometry.dim] == pytest.approx(expected)


def test_bent_surface_keeps_three_coordinates_and_has_empty_tags(folder):
    shell = load(folder, msh22(np.eye(4, 3, -1), [(2, 0, [0, 1, k]) for k in (2, 3)]))
    assert (shell.mesh.topology.dim, shell.mesh.geometry.dim) == (2, 3)
    assert len(shell.cell_tags.indices) == len(shell.facet_tags.indices) == 0
    assert isinstance(shell.ds, ufl.Measure)


def test_network_may_branch(folder):
    network = load(folder, msh22([*SQUARE, [3, 0]], [(1, 1, [1, k]) for k in (0, 2, 4)]))
    assert sizes(network.dx, [1, 2]) == pytest.approx([4, 0])


def test_tagged_facets_outside_the_mesh_are_reported(folder):
    elements = [
        (2, 1, [0, 1, 2]),
        (2, 1, [0, 2, 3]),
        (1, 3, [0, 1]),
        (1, 3, [1, 3]),
        (1, 3, [0, 4]),
    ]
    with pytest.warns(UserWarning, match="2 tagged facets"):
        assert count(load(folder, msh22([*SQUARE, [5, 5]], elements)).facet_tags, 3) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.msh", "", "damaged"),
        ("a.msh", "no mesh\n$End", "damaged"),
        ("a.msh", PLATE.read_text()[:-300], "damaged"),
        ("a.msh", msh22(SQUARE, [(2, 1, [0, 1, 7])]), "damaged"),
        ("a.msh", msh22(SQUARE, [(2, 1, [0, 1, 1])]), "same vertex twice"),
        ("a.msh", msh22([[0], ["nan"]], [(1, 1, [0, 1])]), "not finite"),
        ("a.msh", msh22(SQUARE, [(15, 1, [0])]), "no cells"),
        ("a.msh", msh22(SQUARE, [(2, 1, [0, 1, 2]), (3, 1, range(4))]), "mixed cell types"),
        ("a.msh", msh22(SQUARE * 2, [(16, 1, range(8))]), "8-node quadrilateral"),
        ("a.msh", msh22([[0], [1], [2], [3]], [(1, 1, [0, k]) for k in (1, 2, 3)]), "overlap"),
        ("a.xdmf", "<Xdmf><Domain>", "damaged"),
        ("a.step", "solid", "names no mesh format"),
        ("a.vtu", "<VTKFile", "damaged"),
        ("a.inp", ABAQUS + "*Node\n9, 3., 3.\n", "several blocks of nodes"),
        ("a.inp", ABAQUS.replace("*End Instance", "1., 0., 0.\n*End Instance"), "moved"),
        ("a.inp", ABAQUS + "*Elset, elset=all\nSteel\n", "made of other sets"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_files_raise_on_every_rank(folder, name, text, message):
    with pytest.raises(ValueError, match=message):
        load(folder, text, name)


def test_missing_file_raises_on_every_rank(folder):
    with pytest.raises(FileNotFoundError, match=r"absent\.msh"):
        read_mesh(folder / "absent.msh", COMM)


# Dimension, then {tag: (elements, size)} for cells and for facets, as computed by Gmsh.
REFERENCE = {
    "rectangle_2d_v41": (2, {6: (774, 0.03)}, {2: (40, 0.4)}),
    "two_regions_2d_v41": (2, {3: (16, 0.04), 4: (250, 0.96)}, {1: (8, 0.8), 5: (8, 0.8)}),
    "two_cubes_3d_v41": (3, {25: (1391, 2)}, {26: (66, 1), 27: (66, 1)}),
    "nested_cubes_3d_v22": (
        3,
        {1: (350, 0.875), 2: (170, 0.125)},
        {tag: (26, 1) if tag < 7 else (14, 0.25) for tag in range(1, 13)},
    ),
    "annulus_sector_order3_2d_v22": (
        2,
        {1: (26, 1.570795188)},
        {1: (3, 1.04719994), 2: (5, 2.094395723), 3: (2, 1), 4: (2, 1)},
    ),
}


@pytest.mark.parametrize("name", REFERENCE)
def test_meshes_of_other_projects(reference_data, name):
    dim, cells, facets = REFERENCE[name]
    tagged = read_mesh(reference_data / "meshes" / f"{name}.msh", COMM)
    assert tagged.mesh.topology.dim == tagged.mesh.geometry.dim == dim
    for tags, groups, measures in [
        (tagged.cell_tags, cells, [tagged.dx]),
        (tagged.facet_tags, facets, [tagged.ds, tagged.dS]),
    ]:
        counts, expected = zip(*groups.values(), strict=True)
        assert tuple(count(tags, tag) for tag in groups) == counts
        total = np.sum([sizes(measure, list(groups)) for measure in measures], axis=0)
        assert total == pytest.approx(expected, rel=1e-8)


def test_mixed_mesh_of_another_project_names_the_cause(reference_data):
    with pytest.raises(ValueError, match="6-node triangle and 9-node quadrilateral"):
        read_mesh(reference_data / "meshes" / "cylinder_order2_mixed_2d_v22.msh", COMM)
