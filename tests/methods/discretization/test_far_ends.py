"""The discretisation error at ends of intervals that lie far from their fit."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from support import COMM, space
from ufl import dx

import fem_inverse as fi


def test_the_limit_of_an_undetected_source_takes_in_the_error_of_the_mesh():
    V = space(1, 4)
    x = ufl.SpatialCoordinate(V.mesh)[0]
    form = lambda u, v, p: (u.dx(0) * v.dx(0) + 12 * p.c * x**2 * v) * dx  # u = c x⁴

    def profiled(**bounds):
        ends = [fi.dirichlet(V, lambda p: p.c * x)]
        model = fi.Steady(form, V, {"c": fi.Scalar(1.0, **bounds)}, bcs=ends)
        return fi.profile(fi.minimize(fi.Problem(model, fi.Measurements([0.625], [1e-4], 0.01))))

    limit, found = (1e-4 + 0.0196) / 0.625**4, profiled(bounds=(0, None))
    assert found.converged
    assert limit < found.interval().high < 1.15 * limit
    with pytest.warns(fi.ConvergenceWarning, match="too narrow"):
        profiled()


@pytest.mark.parametrize("method", [fi.ellipsoid, fi.laplace, fi.sample, fi.randomized_fits])
def test_every_interval_of_an_undetected_source_is_doubted_until_the_mesh_is_fine(method):
    """Four cells overstate the reading of u = c x⁴ by a quarter, and are exact at the fit c = 0."""

    def result(cells):
        V = space(1, cells)
        x = ufl.SpatialCoordinate(V.mesh)[0]
        form = lambda u, v, p: (u.dx(0) * v.dx(0) + 12 * p.c * x**2 * v) * dx
        model = fi.Steady(form, V, {"c": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, lambda p: p.c * x)])
        data, prior = fi.Measurements([0.625], [1e-4], 0.01), {"c": fi.Normal(0, 10)}
        return method(fi.minimize(fi.Problem(model, data, prior=prior)))

    with pytest.warns(fi.ConvergenceWarning, match="too narrow"):
        assert not result(4).converged
    assert result(12).converged


@pytest.mark.parametrize("method", [fi.profile, fi.ellipsoid, fi.laplace])
def test_unknowns_that_only_the_mesh_tells_apart_are_doubted(method):
    """Shallow boreholes tell a source from a flux by a curvature, which P1 lacks within a cell."""
    domain = mesh.create_rectangle(COMM, [[0, 0], [4, 1]], [12, 6])
    nodes = domain.geometry.x
    nodes[:, 1] += 0.15 * np.sin(5 * nodes[:, 0]) * nodes[:, 1] * (1 - nodes[:, 1])
    V = fem.functionspace(domain, ("P", 1))
    # The flux q enters at depth 1.
    form = lambda u, v, p: (ufl.inner(ufl.grad(u), ufl.grad(v)) - p.a * v - p.q * v.dx(1)) * dx
    top = fi.dirichlet(V, 0.0, lambda x: x[1] < 1e-9)
    model = fi.Steady(form, V, {"q": fi.Scalar(2.0), "a": fi.Scalar(2.0)}, bcs=[top])
    points = np.array([(x, z) for x in np.linspace(0.3, 3.7, 9) for z in (0.003, 0.006, 0.009)])
    depth = points[:, 1]
    fit = fi.minimize(fi.Problem(model, fi.Measurements(points, 2 * depth - depth**2 / 2, 2e-4)))
    with pytest.warns(fi.ConvergenceWarning, match="too narrow"):
        assert not method(fit).converged


def film(transfer, share):
    """A thin reactive layer behind a film. Its uptake is read without noise, to this share.

    Returns:
        The fit on six cells, which overstate the uptake, and the true upper end of the interval.
    """
    V, inner = space(1, 6), 8 * np.tanh(8)
    outside = 1 - ufl.SpatialCoordinate(V.mesh)[0]
    form = lambda u, v, p: (
        (u.dx(0) * v.dx(0) + 64 * u * v) * dx + p.S * (u - 1) * outside * v * ufl.ds
    )
    model = fi.Steady(form, V, {"S": fi.Scalar(10.0, log=True, bounds=(1e-2, 1e9))})
    uptake = 1 / (1 / transfer + 1 / inner)
    data = fi.Measurements(fi.Functional(lambda u, p: 64 * u * dx), [uptake], share * uptake)
    resistance = 1 / (uptake * (1 + 1.96 * share)) - 1 / inner
    return fi.minimize(fi.Problem(model, data)), 1 / resistance if resistance > 0 else np.inf


def test_an_end_that_only_the_mesh_has_closed_is_a_doubt():
    fit, high = film(400.0, 0.02)
    assert high == np.inf
    with pytest.warns(fi.ConvergenceWarning, match="too narrow"):
        assert not fi.profile(fit).converged


@pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")
def test_a_converged_end_reaches_the_true_one_though_the_error_adds_a_resistance():
    converged = 0
    for transfer in (20.0, 50.0, 80.0, 110.0, 150.0):
        fit, high = film(transfer, 0.02)
        if (found := fi.profile(fit)).converged:
            converged += 1
            assert 0.97 * high < found.interval().high < 3 * high
    assert converged >= 3
