"""Boundary, initial and field values on every kind of element, and on a mesh that moves."""

import numpy as np
import pytest
import ufl
from basix.ufl import element, mixed_element, quadrature_element
from combinations import lift, mapped_mesh
from dolfinx import fem
from dolfinx import mesh as meshes
from support import COMM, close, halves, on, space
from ufl import ds, dx, grad, inner

import fem_inverse as fi
from fem_inverse.fem.sensors.points import evaluation_matrix, locate

P1, AT_QUADRATURE = element("P", "triangle", 1), quadrature_element("triangle", degree=2)
SENSORS = [[0.3, 0.3], [0.9, 0.15]]


def test_a_quadrature_component_leaves_conditions_tractions_and_sensors_right():
    """The state is u = 1 + 2 x, and its square at the quadrature points."""
    W = space(2, 4, mixed_element([AT_QUADRATURE, P1]))
    x = ufl.SpatialCoordinate(W.mesh)

    def form(w, z, p):
        traction = p.slope * ufl.FacetNormal(W.mesh)[0] * z[1] * ds
        return (inner(grad(w[1]), grad(z[1])) + (w[0] - w[1] ** 2) * z[0]) * dx - traction

    bcs = [fi.dirichlet(W.sub(1), 1 + 2 * x[0], on(0, 0))]
    pde = fi.Steady(form, W, {"slope": fi.Scalar(2.0)}, bcs=bcs, guess=[x[1], 1])
    u = np.array([1.6, 2.8])
    assert pde.predict(fi.Points(SENSORS, component=1)) == pytest.approx(u)
    assert pde.predict(fi.Points(SENSORS, of=lambda w, p: w[1])) == pytest.approx(u)
    assert pde.predict(fi.Points(SENSORS, of=lambda w, p: w[1].dx(0) / w[1])) == pytest.approx(
        2 / u
    )
    both = fi.Functional(lambda w, p: [w[1] * ds, w[0] * dx])
    assert pde.predict(both) == pytest.approx([8, 13 / 3])
    for between in [
        fi.Points(SENSORS, component=0),
        fi.Points(SENSORS, of=lambda w, p: w[1] * w[0]),
        fi.Functional(lambda w, p: w[0] * ds),
    ]:
        with pytest.raises(ValueError, match="only at its quadrature points"):
            pde.predict(between)


def test_a_quadrature_function_gives_values_only_at_its_own_points():
    V, Q = space(2, 4), space(2, 4, AT_QUADRATURE)
    q = fem.Function(Q)
    q.interpolate(lambda x: 1 + x[0])
    still = lambda u, u_t, v, p, t: u_t * v * dx
    assert close(
        fi.Transient(still, Q, times=[0, 1], initial=2 * q).solve().final.x.array, 2 * q.x.array
    )
    for refused in [
        lambda: fi.Transient(still, V, times=[0, 1], initial=q),
        lambda: fi.Transient(still, V, times=[0, 1], bcs=[fi.dirichlet(V, q)]),
        lambda: fi.Field(V, q),
    ]:
        with pytest.raises(ValueError, match="only at its quadrature points"):
            refused()


def test_many_components():
    V = space(1, 4, ("P", 1, (10,)))
    pde = fi.Steady(lambda u, v, p: inner(2 * u - p.f, v) * dx, V, {"f": fi.Field(V, range(10))})
    assert pde.predict(fi.Points([0.3], component=[range(10)])) == pytest.approx(np.arange(10) / 2)


@pytest.mark.parametrize(
    "kind, value, components",
    [
        (("DG", 0, (2, 2), True), ufl.Identity(2), [1, 0, 0, 1]),
        (("P", 1, (2,)), ufl.as_vector([1.0, 2.0]), [1, 2]),
        (("P", 1, (2,)), ufl.zero(2), [0, 0]),
        (("P", 1), ufl.as_ufl(3), [3]),
        (("RT", 1), ufl.as_vector([0, 2]), [0, 2]),
        (mixed_element([element("RT", "triangle", 1), P1]), (1, 2, 0), [1, 2, 0]),
    ],
)
def test_a_field_starts_from_a_constant(kind, value, components):
    V = space(2, 4, kind)
    located = locate(V.mesh, [SENSORS[0]] * V.value_size)
    B = evaluation_matrix(V, located, np.arange(V.value_size))
    assert COMM.allreduce(B @ fi.Field(V, value).initial) == pytest.approx(components)


def test_conditions_on_a_symmetric_tensor_behind_a_flux_on_a_surface():
    parts = [element("RT", "triangle", 1), element("P", "triangle", 1, shape=(2, 2), symmetry=True)]
    W = fem.functionspace(mapped_mesh("triangle", 1, lift), mixed_element(parts))
    bcs = [fi.dirichlet(W.sub(1).sub(i), 1.0 + i) for i in range(3)]
    pde = fi.Steady(lambda w, z, p: inner(w, z) * dx, W, bcs=bcs)
    corner = fi.Points([[0, 0, 0]], component=[[3, 4, 5, 6]])
    assert pde.predict(corner) == pytest.approx([1, 2, 2, 3])


def test_one_vertex_can_be_pinned():
    V, corner = space(2, 4), lambda x: np.hypot(x[0], x[1]) < 1e-9
    laplace = lambda u, v, p: inner(grad(u), grad(v)) * dx
    pde = fi.Steady(laplace, V, bcs=[fi.dirichlet(V, 3.0, corner)])
    assert pde.predict(fi.Points(SENSORS)) == pytest.approx([3, 3])
    with pytest.raises(ValueError, match="vertices on the boundary"):
        fi.dirichlet(V, 3.0, lambda x: corner(x - 0.5))


def test_complex_values_are_refused():
    V = space(1, 4)
    x, still = ufl.SpatialCoordinate(V.mesh)[0], lambda u, u_t, v, p, t: u_t * v * dx
    function, constant = fem.Function(V, dtype=complex), fem.Constant(V.mesh, 1j)
    for value in (1j, np.complex128(1j), 1j * x, function, constant):
        for build in [
            lambda value: fi.Field(V, value),
            lambda value: fi.Transient(still, V, times=[0, 1], initial=value),
            lambda value: fi.Transient(still, V, times=[0, 1], bcs=[fi.dirichlet(V, value)]),
        ]:
            with pytest.raises(TypeError, match="must be real"):
                build(value)
    with pytest.raises(TypeError, match="must be real"):
        fi.Field(V, lambda x: np.exp(1j * x[0]))


def test_what_was_built_before_a_mesh_moved_equals_what_is_built_after():
    def problem(V):
        pde = fi.Steady(
            lambda u, v, p: (inner(grad(u), grad(v)) - p.f * v) * dx,
            V,
            {"f": fi.Field(V, 1.0), "g": fi.Field(V, 1.0), "h": fi.Field(V, 1.0)},
            bcs=[fi.dirichlet(V, 1.0)],
        )
        readings = [
            fi.Measurements(observation, values, 0.1)
            for observation, values in [
                (fi.Points([0.5]), [0.0]),
                (fi.Points([0.5], of=lambda u, p: 1 / u, width=0.2), [0.0]),
                (fi.Patches(tags[V.mesh]), [0.0, 0.0]),
            ]
        ]
        prior = {"f": fi.H1(V, 1.0), "g": fi.Matern(V, 1.0, 0.5), "h": fi.TotalVariation(V, 1.0)}
        return fi.Problem(pde, readings, prior=prior)

    moved, fresh = (meshes.create_unit_interval(COMM, 8) for _ in range(2))
    tags = {mesh: halves(mesh) for mesh in (moved, fresh)}
    V = fem.functionspace(moved, ("P", 1))
    old = problem(V)
    x = old.initial + 0.1 * old.space.normal(0)
    old.at(x).hessian(x)
    for mesh in (moved, fresh):
        mesh.geometry.x[:] *= 2
    expected = problem(fem.functionspace(fresh, ("P", 1))).at(x)
    for built in (old, problem(V)):
        assert built.forward.at(built.initial).value[0] == pytest.approx(1 + 0.5 * 1.5 / 2)
        point = built.at(x)
        assert point.value == pytest.approx(expected.value, 1e-10)
        assert close(point.gradient, expected.gradient)
        assert close(point.hessian(x), expected.hessian(x))
