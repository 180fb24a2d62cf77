"""Sensors on a true curved shape are taken in, and those that are really outside are refused."""

import numpy as np
import pytest
from dolfinx import fem
from dolfinx import mesh as meshes
from mpi4py import MPI
from scipy.spatial import ConvexHull
from support import COMM, from_arrays

from fem_inverse.fem.sensors.points import evaluation_matrix, locate


def places(mesh, points):
    """Where the sensors end up."""
    gdim, degree = mesh.geometry.dim, mesh.ufl_domain().ufl_coordinate_element().degree
    x = fem.Function(fem.functionspace(mesh, ("P", degree, (gdim,))))
    x.interpolate(lambda x: x[:gdim])
    located = locate(mesh, points)
    matrices = [evaluation_matrix(x.function_space, located, axis) for axis in range(gdim)]
    return np.transpose([COMM.allreduce(B @ x.x.array[: B.shape[1]]) for B in matrices])


def assert_refused(mesh, points):
    with pytest.raises(ValueError, match=f"{len(points)} of {len(points)} points outside"):
        locate(mesh, points)


def mapped(cell, mapping, divisions, degree=1):
    make = [meshes.create_unit_square, meshes.create_unit_cube][len(divisions) - 2]
    V = fem.functionspace(make(MPI.COMM_SELF, *divisions, meshes.CellType[cell]), ("P", degree))
    return from_arrays(cell, V.dofmap.list, mapping(V.tabulate_dof_coordinates()), degree)


def pipe(s, scale=1.0):
    """A sector of an elliptic pipe, with facets that grow along it. `s[:, 0] = 1` is outside."""
    radius, angle = scale * (1 + s[:, 0]) / 2, s[:, 1] + s[:, 1] ** 2
    return np.column_stack([1.3 * radius * np.cos(angle), radius * np.sin(angle), 5 * s[:, 2]])


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(
    "cell, divisions, degree, too_far",
    [
        ("triangle", (2, 10), 1, 1.04),
        ("quadrilateral", (2, 5), 2, 1.02),
        ("tetrahedron", (1, 10, 2), 1, 1.04),
        ("hexahedron", (1, 10, 2), 1, 1.04),
    ],
)
def test_a_curved_boundary(cell, divisions, degree, too_far, unit):
    gdim = len(divisions)
    mesh = mapped(cell, lambda s: unit * pipe(s)[:, :gdim], divisions, degree)
    s = np.random.default_rng(0).random((80, 3))
    s[:, 0], s[:20, 2] = 1, 0
    points = unit * pipe(s)[:, :gdim]
    assert np.abs(places(mesh, points) - points).max() < (too_far - 1) / 2 * unit
    assert_refused(mesh, unit * pipe(s, too_far)[:, :gdim])
    s[:, 0], s[:, 1] = s[:, 1], -1e-3  # beyond the flat end
    assert_refused(mesh, unit * pipe(s)[:, :gdim])


def test_a_sphere():
    rng = np.random.default_rng(1)
    nodes, points = (x / np.linalg.norm(x, axis=1)[:, None] for x in rng.normal(size=(2, 400, 3)))
    sphere = from_arrays("triangle", ConvexHull(nodes).simplices, nodes)
    assert np.linalg.norm(places(sphere, points) - points, axis=1).max() < 0.05
    assert_refused(sphere, 1.2 * points)
    assert_refused(sphere, 0.75 * points)


def test_a_curve_in_space_and_the_rim_of_a_flat_surface():
    helix = lambda t: np.column_stack([np.cos(t), np.sin(t), t / 5])
    wire = from_arrays("interval", np.arange(30)[:, None] + [0, 1], helix(np.linspace(0, 6, 31)))
    points = helix(np.linspace(0, 6, 77))
    assert np.abs(places(wire, points) - points).max() < 0.2**2 / 8
    assert_refused(wire, points * [1.03, 1.03, 1])
    sheet = mapped("triangle", pipe, (2, 10))
    rim = pipe(np.column_stack([np.ones(30), np.linspace(0, 1, 30), np.zeros(30)]))
    assert np.abs(places(sheet, rim) - rim).max() < 0.02
    assert_refused(sheet, rim + np.array([0, 0, 0.05]))


def test_a_chamfer_and_a_sharp_tip_are_not_taken_for_curves():
    outline = lambda s: np.column_stack([s[:, 0], s[:, 1] * np.minimum(1, 1.25 - s[:, 0] / 2)])
    s = np.column_stack([np.linspace(0, 1, 50), np.full(50, 1.001)])
    assert_refused(mapped("triangle", outline, (4, 2)), outline(s))
    wedge = from_arrays("triangle", [[0, 1, 2]], [[0, 0], [1, 0], [1, 0.4]])
    assert_refused(wedge, [[0.3, -1e-3], [0.5, 0.201]])
