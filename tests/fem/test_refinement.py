"""Local refinement, and the passage of tags and fields to the refined mesh."""

import basix.ufl
import meshio
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from support import COMM, close, from_arrays, integrate, unit

import fem_inverse as fi
from fem_inverse.fem.fields import entries_of
from fem_inverse.fem.forms.numbering import cell_order
from fem_inverse.fem.refinement import carry, check_refinable, mesh_of, refined


def at_random(domain, seed):
    """Refine a third of the cells, the same on any number of ranks."""
    cells = mesh_of(domain).topology.index_map(mesh_of(domain).topology.dim)
    chosen = np.random.default_rng(seed).random(cells.size_global) < 1 / 3
    return refined(domain, chosen[cell_order(mesh_of(domain))[0][: cells.size_local]])


def listing(domain):
    """The coordinates of the vertices of all cells, in the order that stored fields rest on."""
    owned = domain.topology.index_map(domain.topology.dim).size_local
    numbers, axes = (array[:owned] for array in cell_order(domain))
    corners = domain.geometry.x[np.take_along_axis(domain.geometry.dofmaps[0][:owned], axes, 1)]
    numbers, corners = map(
        np.concatenate, zip(*domain.comm.allgather((numbers, corners)), strict=True)
    )
    return corners[numbers.argsort()]


def full_of_ties(comm, dimension):
    """A mesh in which many faces have two or three longest edges."""
    if dimension == 1:
        return mesh.create_unit_interval(comm, 7)
    if dimension == 3:
        return mesh.create_unit_cube(comm, 2, 2, 2)
    domain = mesh.create_unit_square(comm, 4, 4)
    domain.geometry.x[:, :2] = domain.geometry.x[:, :2] @ [[1, 0], [-0.5, np.sqrt(0.75)]]
    return domain


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_the_mesh_depends_on_neither_the_ranks_nor_the_units(dimension):
    shared, alone = full_of_ties(COMM, dimension), full_of_ties(MPI.COMM_SELF, dimension)
    shared.geometry.x[:, :dimension] = 3.7e-5 * shared.geometry.x[:, :dimension] + 0.01
    first, before = shared, shared.geometry.x.copy()
    for seed in range(3):
        shared, alone = at_random(shared, seed), at_random(alone, seed)
    assert np.array_equal(first.geometry.x, before)
    found, expected = (listing(domain)[..., :dimension] for domain in (shared, alone))
    assert (found - 0.01) / 3.7e-5 == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_overlapping_groups_of_cells_facets_and_points_survive(dimension, folder):
    whole = unit(dimension, 2, "self")
    x, kinds = whole.geometry.x, ["vertex", "line", "triangle", "tetra"]

    def group(dim, where):
        found = mesh.locate_entities(whole, dim, where)
        whole.topology.create_connectivity(dim, dimension)
        whole.topology.create_entity_permutations()
        return kinds[dim], mesh.entities_to_geometry(whole, dim, found)

    groups = {
        "all": group(dimension, lambda x: x[0] < 2),
        "left": group(dimension, lambda x: x[0] < 0.6),
        "middle": group(dimension - 1, lambda x: x[0] == 0.5),
        "ends": group(dimension - 1, lambda x: (x[0] == 0) | (x[0] == 1)),
        "far end": group(dimension - 1, lambda x: x[0] == 1),
        "corner": group(0, lambda x: x.sum(axis=0) == dimension),
    }
    tags = [np.full(len(nodes), tag) for tag, (_, nodes) in enumerate(groups.values(), 1)]
    names = {n: [tag, kinds.index(g[0])] for tag, (n, g) in enumerate(groups.items(), 1)}
    if COMM.rank == 0:
        data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
        file = meshio.Mesh(x, list(groups.values()), cell_data=data, field_data=names)
        meshio.gmsh.write(folder / "box.msh", file, "2.2", binary=False)
    coarse = fi.read_mesh(folder / "box.msh", COMM)
    fine = at_random(at_random(coarse, 1), 2)
    assert fine.names == coarse.names and fine.points.keys() == coarse.points.keys()
    f, tag = 1 + ufl.SpatialCoordinate(fine.mesh)[0], fine.names
    assert integrate(f * fine.dx(tag["all"])) == pytest.approx(1.5)
    assert integrate(f * fine.dx(tag["left"])) == pytest.approx(0.625)
    assert integrate(f("+") * fine.dS(tag["middle"])) == pytest.approx(1.5)
    assert integrate(f * fine.ds(tag["ends"])) == pytest.approx(3)
    assert integrate(f * fine.ds(tag["far end"])) == pytest.approx(2)
    vertex = fine.point_tags.find(tag["corner"])
    places = np.vstack(COMM.allgather(mesh.compute_midpoints(fine.mesh, 0, vertex)))
    assert len(places) and (places[:, :dimension] == 1).all()


def test_a_field_is_carried_over_unchanged():
    coarse = unit(2, 3)
    parts = [basix.ufl.element(name, "triangle", 2) for name in ("P", "RT", "DG")]
    V, W = (
        fem.functionspace(domain, basix.ufl.mixed_element(parts))
        for domain in (coarse, at_random(coarse, 0))
    )

    def entries(space):
        x, y = ufl.SpatialCoordinate(space.mesh)
        return entries_of(space, ufl.as_vector([x * y, 1 + y, x - y, y * y]))

    assert close(carry(entries(V), V, W), entries(W))


def test_what_dolfinx_cannot_refine_is_refused():
    corners = [[0, 0], [1, 0], [0, 1], [0.6, 0.6], [0, 0.5], [0.5, 0]]
    meshes = {
        "quadrilateral": mesh.create_unit_square(COMM, 3, 3, mesh.CellType.quadrilateral),
        "curved": from_arrays("triangle", [range(6)], corners, degree=2),
    }
    for cause, domain in meshes.items():
        with pytest.raises(ValueError, match=cause):
            check_refinable(domain)
    with pytest.raises(TypeError, match="read_mesh"):
        check_refinable("plate.msh")
