"""What Points and Patches read, against closed forms and plain DOLFINx."""

import numpy as np
import pytest
import ufl
from combinations import distort, lift, mapped_mesh
from dolfinx import fem
from hypothesis import given
from hypothesis import strategies as st
from support import COMM, check_contract, noisy, space
from ufl import dx, grad

import fem_inverse as fi
from fem_inverse.fem.sensors.boxes import locate_boxes
from fem_inverse.fem.sensors.points import evaluation_matrix


def box_mean(u, centre, width, degree):
    V = u.function_space
    located = locate_boxes(V.mesh, np.array([centre]), np.array(width), degree, True, str)
    B = evaluation_matrix(V, located)
    return COMM.allreduce(B @ u.x.array[: B.shape[1]])[0]


def interpolant(V, values):
    u = fem.Function(V)
    u.interpolate(values)
    return u


def holding(u):
    """A model whose state is this Function."""
    return fi.Transient(
        lambda u, u_t, v, p, t: u_t * v * dx, u.function_space, times=[0, 1], initial=u
    )


@given(st.integers(1, 3), st.integers(0, 2**32), st.booleans())
def test_the_mean_of_a_kinked_function_over_any_box_is_exact(dimension, seed, thin):
    rng = np.random.default_rng(seed)
    low, high = rng.uniform(0, 0.45, dimension), rng.uniform(0.55, 1, dimension)
    if thin and dimension > 1:
        high[-1] = low[-1]
    u = interpolant(
        space(dimension, 4, ("P", 2)), lambda x: abs(x[0] - 0.5) + x[dimension - 1] ** 2
    )
    kink = ((high[0] - 0.5) ** 2 + (low[0] - 0.5) ** 2) / (2 * (high[0] - low[0]))
    square = (low[-1] ** 2 + low[-1] * high[-1] + high[-1] ** 2) / 3
    assert box_mean(u, (low + high) / 2, high - low, 2) == pytest.approx(kink + square, 1e-8)


@pytest.mark.parametrize(
    "cell, degree, tolerance",
    [("quadrilateral", 1, 1e-12), ("hexahedron", 1, 1e-3), ("triangle", 2, 1e-4)],
)
def test_boxes_that_cut_cells_which_are_not_affine(cell, degree, tolerance):
    mesh = mapped_mesh(cell, degree, distort)
    u = interpolant(fem.functionspace(mesh, ("P", degree)), lambda x: x[0] + 2 * x[1])
    centre, width = [0.4, 0.55, 0.5][: mesh.geometry.dim], [0.7, 0.8, 0.3][: mesh.geometry.dim]
    assert box_mean(u, centre, width, degree) == pytest.approx(1.5, tolerance)


def test_a_narrow_peak_under_a_wide_sensor_and_boxes_at_the_boundary():
    pde = holding(interpolant(space(1, 400), lambda x: np.exp(-(((x[0] - 0.5) / 0.02) ** 2))))
    area = 0.02 * np.sqrt(np.pi)
    assert pde.predict(fi.Points([0.5, 0.45], width=0.4)) == pytest.approx([area / 0.4] * 2)
    assert pde.predict(fi.Points([0.4], width=1.0)) == pytest.approx([area / 0.9])
    growth = fi.Points(
        [0.3], width=0.2, of=lambda u, p: ufl.exp(ufl.SpatialCoordinate(pde.V.mesh)[0])
    )
    assert pde.predict(growth) == pytest.approx([(np.exp(0.4) - np.exp(0.2)) / 0.2], 1e-12)
    with pytest.raises(ValueError, match=r"box of width \(40\) around row 0 .* outside"):
        pde.predict(fi.Points([0.5], width=40))
    for width in (-1, np.nan, [1, 2]):
        with pytest.raises(ValueError, match="width is"):
            fi.Points([0.5], width=width)


def test_steep_and_switching_expressions_are_read_exactly():
    pde, x = holding(interpolant(space(1, 4), lambda x: x[0])), np.array([0.001, 0.01, 0.29, 0.31])
    for of, expected in [
        (lambda u, p: 1 / u, 1 / x),
        (lambda u, p: ufl.ln(u) * u.dx(0), np.log(x)),
        (lambda u, p: u**9, x**9),
        (lambda u, p: 0 * u, 0 * x),
        (lambda u, p: ufl.max_value(u - 0.3, 0), np.maximum(x - 0.3, 0)),
        (lambda u, p, t: ufl.conditional(u > 0.3, t, 0), x > 0.3),
    ]:
        np.testing.assert_allclose(pde.predict(fi.Points(x, of=of)), expected, 1e-11, 1e-30)
    with pytest.raises(ValueError, match="no value at a point"):
        pde.predict(fi.Points(x, of=lambda u, p: ufl.exp(u) * ufl.FacetNormal(pde.V.mesh)[0]))


@pytest.mark.parametrize("cell, degree, mapping", [("triangle", 2, distort), ("triangle", 1, lift)])
def test_tensor_expressions_of_known_functions_match_dolfinx(cell, degree, mapping):
    mesh = mapped_mesh(cell, degree, mapping)
    x, gdim = ufl.SpatialCoordinate(mesh), mesh.geometry.dim
    flux, T = (fem.Function(fem.functionspace(mesh, kind)) for kind in [("RT", 2), ("P", 3)])
    for u in (flux, T):
        u.x.array[:] = np.sin(np.arange(len(u.x.array))) / 100
        u.x.scatter_forward()
    size = ufl.CellDiameter(mesh) if degree == 1 else 1
    A = ufl.sym(grad(flux)) + grad(grad(T)) + size * ufl.Identity(gdim)
    quantity = ufl.dot(A, flux) / (2 + ufl.det(A) ** 2)
    cells = np.arange(mesh.topology.index_map(2).size_local, dtype=np.int32)
    both = fem.Expression(ufl.as_vector([*x, *quantity]), np.array([[0.2, 0.3]]))
    table = np.concatenate(COMM.allgather(both.eval(mesh, cells).reshape(-1, 2 * gdim)))
    pde = fi.Steady(lambda u, v, p: u * v * dx, fem.functionspace(mesh, ("DG", 0)))
    sensors = fi.Points(table[:, :gdim], of=lambda u, p: quantity, component=[range(gdim)])
    np.testing.assert_allclose(pde.predict(sensors), table[:, gdim:].ravel(), atol=1e-10)


def test_derivatives_of_a_nonlinear_reading_in_time():
    V = space(1, 6)
    drift = fi.time_series(V.mesh, [0, 1], [1.0, 2.0])
    pde = fi.Transient(
        lambda u, u_t, v, p, t: (u_t + u - p.f) * v * dx,
        V,
        {"f": fi.Field(V, lambda x: 1 + x[0]), "a": fi.Scalar([0.5, 2.0])},
        times=[0, 0.5, 1],
    )
    of = lambda u, p, t: ufl.as_vector(
        [drift * ufl.exp(p.a[0] * u) / p.f, ufl.sin(p.a[1] * p.f + t)]
    )
    sensors = fi.Points([0.1, 0.12, 0.7], [0.3, 1], of=of, component=[[0, 1]], width=0.1)
    static = fi.Points([0.2], [0.5, 1], of=lambda u, p: p.a[0] / p.f)
    check_contract(fi.Problem(pde, [noisy(pde, sensors), noisy(pde, static)]))


def test_patches_read_the_whole_of_groups_that_overlap(folder):
    if COMM.rank == 0:
        (folder / "two.msh").write_text(
            "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$Nodes\n4\n1 0 0 0\n2 1 0 0\n3 1 1 0\n4 0 1 0\n"
            "$EndNodes\n$Elements\n3\n1 2 2 1 1 1 2 3\n2 2 2 1 2 1 3 4\n3 2 2 2 2 1 3 4\n"
            "$EndElements\n"
        )
    plate = fi.read_mesh(folder / "two.msh", COMM)
    pde = holding(interpolant(fem.functionspace(plate.mesh, ("P", 1)), lambda x: x[0]))
    assert pde.predict(fi.Patches(plate.cell_tags)) == pytest.approx([1 / 2, 1 / 3])
    assert pde.predict(fi.Patches(plate.cell_tags, [2, 1], mean=False)) == pytest.approx(
        [1 / 6, 1 / 2]
    )
