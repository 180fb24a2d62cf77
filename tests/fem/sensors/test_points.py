import basix
import numpy as np
import pytest
from basix.ufl import element, enriched_element, mixed_element, quadrature_element, real_element
from dolfinx import fem
from dolfinx import mesh as meshes
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from support import from_arrays

from fem_inverse.fem.sensors.points import evaluation_matrix, locate

COMM = MPI.COMM_WORLD
CELLS = ["interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"]


def unit_mesh(cell, n=3, comm=COMM, **options):
    kind = meshes.CellType[cell]
    if cell == "interval":
        return meshes.create_unit_interval(comm, n, **options)
    if cell in ("triangle", "quadrilateral"):
        return meshes.create_unit_square(comm, n, n, kind, **options)
    return meshes.create_unit_cube(comm, n, n, n, kind, **options)


def mapped_mesh(cell, mapping, degree=1, n=3):
    """The image of a unit mesh, with shuffled nodes so that cells have all orientations."""
    V = fem.functionspace(unit_mesh(cell, n, MPI.COMM_SELF), ("P", degree))
    x = mapping(V.tabulate_dof_coordinates()[:, : V.mesh.geometry.dim])
    order = np.random.default_rng(0).permutation(len(x))
    return from_arrays(cell, order.argsort()[V.dofmap.list], x[order], degree)


def bend(x):
    return x + 0.3 * np.roll(x, 1, axis=1) ** 2 + 0.2 * x.prod(axis=1, keepdims=True)


def interpolated(mesh, space, values):
    u = fem.Function(fem.functionspace(mesh, space))
    u.interpolate(values)
    return u


def read(u, points, components=None):
    B = evaluation_matrix(u.function_space, locate(u.function_space.mesh, points), components)
    return u.function_space.mesh.comm.allreduce(B @ u.x.array[: B.shape[1]])


def cell_numbers(mesh):
    u = fem.Function(fem.functionspace(mesh, ("DG", 0)))
    u.x.array[u.function_space.dofmap.list[:, 0]] = mesh.topology.original_cell_index
    return u


def spaces(cell, d):
    P = [element("P", cell, degree) for degree in (1, 2, 3, 4)]
    yield from (P[0], P[3], element("DG", cell, 0), element("DG", cell, 2))
    yield element("P", cell, 3, shape=(d,))
    yield element("P", cell, 1, shape=(2, 3))
    yield mixed_element([element("P", cell, 2, shape=(d,)), P[0]])
    if d > 1:
        RT, N1curl = element("RT", cell, 2), element("N1curl", cell, 2)
        yield from (RT, N1curl, mixed_element([P[2], mixed_element([RT, P[0]]), N1curl]))
    if cell in ("triangle", "tetrahedron"):
        yield enriched_element([P[0], element("Bubble", cell, d + 1)])
        yield element("Regge", cell, 1)


def evaluated(u, x, cells):
    if u.function_space.ufl_element().is_mixed:
        return np.hstack([evaluated(part.collapse(), x, cells) for part in u.split()])
    values = u.eval(x, cells, tol=1e-13, maxit=50)
    return values.reshape(len(cells), u.function_space.value_size)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("cell", CELLS)
def test_readings_match_dolfinx_and_the_transpose_is_exact(cell, degree):
    mesh, rng = mapped_mesh(cell, bend, degree, n=2), np.random.default_rng(1)
    d = mesh.geometry.dim
    points = bend(rng.uniform(0.1, 0.9, (40, d)))
    located = locate(mesh, points)
    assert sorted(np.concatenate(COMM.allgather(located.rows))) == list(range(40))
    x = np.pad(points[located.rows], [(0, 0), (0, 3 - d)])
    for space in spaces(cell, d):
        u = fem.Function(V := fem.functionspace(mesh, space))
        u.x.array[:] = np.random.default_rng(COMM.rank).normal(size=u.x.array.size)
        u.x.scatter_forward()
        components, w = rng.integers(V.value_size, size=40), rng.normal(size=40)
        B = evaluation_matrix(V, located, components)
        assert B.shape == (40, V.dofmap.index_map.size_local * V.dofmap.index_map_bs)
        owned = u.x.array[: B.shape[1]]
        readings = COMM.allreduce(B @ owned)
        expected = evaluated(u, x, located.cells)[np.arange(len(x)), components[located.rows]]
        np.testing.assert_allclose(readings[located.rows], expected, atol=1e-9, err_msg=str(space))
        assert COMM.allreduce((B.T @ w) @ owned) == pytest.approx(w @ readings)


def test_symmetric_tensors_real_numbers_and_subspaces():
    mesh, points = unit_mesh("tetrahedron", 2), np.full((9, 3), 0.3)
    u = fem.Function(
        fem.functionspace(mesh, element("P", "tetrahedron", 1, shape=(3, 3), symmetry=True))
    )
    u.x.array.reshape(-1, 6)[:] = np.arange(6)
    np.testing.assert_allclose(
        read(u, points, np.arange(9)), [0, 1, 3, 1, 2, 4, 3, 4, 5], atol=1e-14
    )
    real = fem.Function(fem.functionspace(mesh, real_element("tetrahedron", (2,))))
    real.x.array[:] = [3, 4]
    np.testing.assert_allclose(read(real, points, 1), 4)
    parts = [element("P", "tetrahedron", 1), element("P", "tetrahedron", 2, shape=(3,))]
    velocity = fem.Function(fem.functionspace(mesh, mixed_element(parts))).sub(1)
    velocity.interpolate(lambda x: [x[0], x[1] ** 2, x[2]])
    np.testing.assert_allclose(read(velocity, points, 1), 0.09)


@pytest.mark.parametrize("cell", CELLS)
def test_a_sensor_at_every_vertex(cell):
    mesh = unit_mesh(cell, 4, ghost_mode=meshes.GhostMode.shared_facet)
    x = np.random.default_rng(2).permutation(unit_mesh(cell, 4, MPI.COMM_SELF).geometry.x)
    u = interpolated(mesh, ("P", 1), lambda x: 1 + [1, 10, 100] @ x)
    np.testing.assert_allclose(read(u, x[:, : mesh.geometry.dim]), 1 + x @ [1, 10, 100], 1e-13)


@pytest.mark.parametrize("cell", CELLS)
def test_a_shared_point_goes_to_the_first_cell(cell):
    whole = unit_mesh(cell, 3, MPI.COMM_SELF)
    first = np.full(len(whole.geometry.x), np.inf)
    np.minimum.at(first, whole.geometry.dofmaps[0], whole.topology.original_cell_index[:, None])
    points = whole.geometry.x[:, : whole.geometry.dim]
    np.testing.assert_allclose(read(cell_numbers(unit_mesh(cell, 3)), points), first)


def test_a_point_in_the_box_around_a_cell_but_outside_it_is_refused():
    mesh = from_arrays("tetrahedron", [[0, 1, 2, 3]], basix.geometry(basix.CellType.tetrahedron))
    points = np.array([[0, 0, 0], [0.1] * 3, [0.9] * 3, [1 / 3] * 3, [0.5, 0.5, 0]])
    with pytest.raises(ValueError, match=r"row 3 at \(0.9, 0.9, 0.9\) is outside.*1 of 5.*remove"):
        locate(mesh, points, lambda i: f"row {i + 1}")
    inside = np.delete(points, 2, axis=0)  # on two ranks, one has no cells
    u = interpolated(mesh, ("P", 1), lambda x: 1 + x[0])
    np.testing.assert_allclose(read(u, inside), 1 + inside[:, 0])


def ring(comm):
    whole = unit_mesh("triangle", 6, comm)
    cells = meshes.locate_entities(whole, 2, lambda x: np.abs(x[:2] - 0.5).max(axis=0) > 0.1)
    return meshes.create_submesh(whole, 2, cells)[0]


def test_a_point_in_a_hole_is_refused():
    mesh = ring(COMM)
    with pytest.raises(ValueError, match=r"point 2 at \(0.5, 0.5\) is outside"):
        locate(mesh, [[0, 0], [0.1, 0.2], [0.5, 0.5], [1 / 3, 0.5], [1, 1]])


def test_a_submesh_reads_the_same_on_any_number_of_ranks():
    fields = [interpolated(ring(c), ("DG", 0), lambda x: x[0]) for c in (COMM, MPI.COMM_SELF)]
    points = fields[1].function_space.mesh.geometry.x[:, :2]
    np.testing.assert_allclose(read(fields[0], points), read(fields[1], points))


@pytest.mark.parametrize("cell", ["triangle", "quadrilateral"])
@pytest.mark.parametrize("thickness", [1, 1e-3])
def test_boundary_points_with_six_digits_are_found(cell, thickness):
    turn = np.array([[np.cos(1), np.sin(1)], [-np.sin(1) * thickness, np.cos(1) * thickness]])
    mesh = mapped_mesh(cell, lambda x: 1 + x @ turn, n=20)
    edges = [point for s in np.linspace(0, 1, 50) for point in ([s, 0], [s, 1], [0, s], [1, s])]
    points = np.char.mod("%.6g", 1 + edges @ turn).astype(float)
    u = interpolated(mesh, ("P", 1), lambda x: x[0])
    np.testing.assert_allclose(read(u, points), points[:, 0], atol=2e-5 / thickness)
    with pytest.raises(ValueError, match="outside"):
        locate(mesh, 1 + [[0.5, -1e-4 / thickness]] @ turn)


@pytest.mark.parametrize("scale, shift", [(1e-6, 0), (1e6, 0), (1, 5e6), (1e3, -5e6)])
@pytest.mark.parametrize("cell, degree", [(cell, 1) for cell in CELLS] + [("triangle", 2)])
def test_readings_survive_scaling_and_shifting_the_mesh(cell, degree, scale, shift):
    mesh = mapped_mesh(cell, bend, degree)
    d = mesh.geometry.dim
    vertices = unit_mesh(cell, comm=MPI.COMM_SELF).geometry.x[:, :d]
    points = bend(np.vstack([vertices, np.random.default_rng(3).uniform(0.1, 0.9, (20, d))]))
    fields = interpolated(mesh, ("P", 2), lambda x: np.sin(x.sum(axis=0))), cell_numbers(mesh)
    expected = [read(u, points) for u in fields]
    mesh.geometry.x[:, :d] = mesh.geometry.x[:, :d] * scale + shift
    readings = [read(u, points * scale + shift) for u in fields]
    np.testing.assert_allclose(readings, expected, atol=1e-7)
    with pytest.raises(ValueError, match="outside"):
        locate(mesh, np.full((1, d), -0.01 * scale + shift))


def test_a_curved_cell_reaches_beyond_its_nodes():
    nodes = [[0, 0], [1, -0.3], [0, 1], [0.5, 0.35], [0, 0.5], [0.5, -0.3]]
    u = interpolated(from_arrays("triangle", [range(6)], nodes, 2), ("P", 2), lambda x: x[1])
    assert read(u, [[0.75, -0.33]]) == pytest.approx([-0.33])
    with pytest.raises(ValueError, match="outside"):
        read(u, [[0.75, -0.34]])


@pytest.mark.parametrize("cell", ["interval", "triangle", "quadrilateral"])
def test_manifolds(cell):
    def lift(x):
        return np.column_stack([x, (x**2).sum(axis=1)])

    mesh = mapped_mesh(cell, lift, degree=2)
    points = lift(np.random.default_rng(4).random((20, mesh.topology.dim)))
    u = interpolated(mesh, ("P", 2), lambda x: x[mesh.topology.dim])
    np.testing.assert_allclose(read(u, points), points[:, -1], atol=1e-12)
    points[7, -1] += 1e-3
    with pytest.raises(ValueError, match=r"point 7 .* outside"):
        locate(mesh, points)


def test_many_points_on_a_graded_mesh():
    mesh = mapped_mesh("triangle", lambda x: x**4, n=140)  # more than one chunk of each
    points = np.random.default_rng(5).random((50_000, 2)) ** 4
    u = interpolated(mesh, ("P", 2), lambda x: x[0] * x[1])
    np.testing.assert_allclose(read(u, points), points.prod(axis=1), atol=1e-11)


@given(st.sampled_from(CELLS), st.integers(2, 4), st.lists(st.floats(0, 1), min_size=6, max_size=6))
def test_quadratics_are_read_exactly_anywhere(cell, n, coordinates):
    u = interpolated(mesh := unit_mesh(cell, n), ("P", 2), lambda x: (1 + x.sum(axis=0)) ** 2)
    points = np.reshape(coordinates, (-1, mesh.geometry.dim))
    np.testing.assert_allclose(read(u, points), (1 + points.sum(axis=1)) ** 2, 1e-10)


def test_bad_input_is_explained():
    mesh = unit_mesh("triangle")
    for points, message in [
        ([[0, 0], [0.5, np.nan]], r"point 1 at \(0.5, nan\) is not finite"),
        ([[0, 0, 1]], r"point 0 at \(0, 0, 1\) has dimension 3"),
        ([[0, 0], [1]], "not a table of numbers"),
        ([0.5, 0.5], r"shape \(n, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            locate(mesh, points)
    if COMM.size > 1:
        with pytest.raises(ValueError, match="differ between ranks"):
            locate(mesh, np.zeros((COMM.rank, 2)))
    V, located = fem.functionspace(mesh, ("P", 1, (2,))), locate(mesh, [[0, 0], [1, 1]])
    for components, message in [
        (None, "has 2 components"),
        ([0, 2], "Component 2 of point 1 is out of range"),
        ([-1, 0], "out of range"),
        ([0], "shape"),
        ([0.5, 1], "float"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluation_matrix(V, located, components)
    with pytest.raises(ValueError, match="another mesh"):
        evaluation_matrix(fem.functionspace(unit_mesh("triangle"), ("P", 1)), located)
    with pytest.raises(ValueError, match="quadrature space"):
        evaluation_matrix(
            fem.functionspace(mesh, quadrature_element("triangle", degree=2)), located
        )
    assert evaluation_matrix(V, locate(mesh, []), []).shape[0] == 0
