"""Jumps and thin regions inside cells, whose error a higher degree may not show."""

import exact_problems as exact
import numpy as np
import pytest
import ufl
from coarse_rod import X, assert_mends, rod, shift_for
from dolfinx import fem
from exact_problems import unknown
from support import space
from ufl import dx

import fem_inverse as fi
from fem_inverse.fem.interfaces import blind_spots


def test_an_interface_inside_a_cell_is_seen_and_doubted():
    with pytest.warns(fi.ConvergenceWarning):
        result = fi.ellipsoid(fi.minimize(exact.layers(edge=0.41).problem()))
    low, high = result.intervals()["k"]
    assert low < 0.1 < high and "a coefficient jumps inside cells" in str(result)
    followed = fi.ellipsoid(fi.minimize(exact.layers(edge=0.4).problem()))
    assert followed.converged and not followed.shift.caveats


def test_a_strong_reaction_that_starts_inside_a_cell_is_doubted():
    """It holds the state at zero up to x = 0.41, and a higher degree cannot follow that kink."""
    V = space(1, 6)
    rate = ufl.conditional(ufl.SpatialCoordinate(V.mesh)[0] < 0.41, 1e8, 0)
    form = lambda u, v, p: (p.k * u.dx(0) * v.dx(0) + (rate * u - 2) * v) * dx
    model = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)])
    with pytest.warns(fi.ConvergenceWarning):
        _, shift = shift_for(model, fi.Measurements(X, (X - 0.41).clip(0) * (1 - X), 1e-3))
    assert not shift.converged and "a coefficient jumps inside cells" in str(shift)


def test_a_source_that_jumps_is_doubted_only_if_it_is_too_thin_to_integrate():
    """Outside the source, the solution is the Green's function of its centre."""
    V = space(1, 6)
    x, width = ufl.SpatialCoordinate(V.mesh)[0], fem.Constant(V.mesh, 0.05)
    inside = ufl.And(x > 0.42 - width, x < 0.42 + width)
    source, at = ufl.conditional(inside, 0.5 / width, 0), X[abs(X - 0.42) > 0.1]
    data = fi.Measurements(at, np.minimum(0.58 * at, 0.42 * (1 - at)), 1e-3)
    fit, shift = shift_for(rod(source, V), data)
    assert not shift.caveats and fit["k"] + shift["k"] == pytest.approx(1, abs=0.02)
    width.value = 0.004
    (doubt,) = blind_spots(rod(source, V).phases)
    assert "a region is much thinner" in doubt.message


REGIONS = {
    "layer": lambda x, w: abs(x[0] - 0.4127) < w,
    "layer between two conditions": lambda x, w: ufl.And(x[0] > 0.4127, x[0] < 0.4127 + w),
    "layer along facets": lambda x, w: ufl.And(x[0] > 0.5, x[0] < 0.5 + w),
    "ball": lambda x, w: sum((each - 0.4127) ** 2 for each in x) < w**2,
}


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("dimension", [1, 2])
@pytest.mark.thorough(keep_every=3)
def test_a_region_between_all_quadrature_points_is_doubted(dimension, name):
    V = space(dimension, 4)
    x, width = ufl.SpatialCoordinate(V.mesh), fem.Constant(V.mesh, 2e-5)
    k = ufl.conditional(REGIONS[name](x, width), 1e-6, 1)
    form = lambda u, v, p: (p.k * k * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * dx
    richer = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)]).richer(1, 0)
    (doubt,) = blind_spots(richer.original.phases)
    assert doubt.kind == "unchecked" and "a region is much thinner" in doubt.message
    width.value = 1e-12  # which is a tolerance
    assert all(doubt.kind != "unchecked" for doubt in blind_spots(richer.original.phases))


def test_a_barrier_that_no_rule_sees_leaves_no_interval_converged():
    """The barrier doubles the rod's resistance, so the fit finds half of its conductivity."""
    V = space(1, 6)
    x = ufl.SpatialCoordinate(V.mesh)[0]
    k = ufl.conditional(abs(x - 0.4127) < 5e-6, 1e-5, 1)
    form = lambda u, v, p: p.k * k * u.dx(0) * v.dx(0) * dx - v * ufl.ds
    model = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0, lambda x: x[0] < 0.01)])
    fit = fi.minimize(fi.Problem(model, fi.Measurements([1.0], [2.0], 1e-3)))
    with pytest.warns(fi.ConvergenceWarning, match="much thinner"):
        assert not fi.ellipsoid(fit).converged


def test_a_source_that_is_narrower_than_a_cell_is_integrated():
    """Outside the peak, the solution is the Green's function of its centre."""
    V = space(1, 6)
    peak = ufl.exp(-(((ufl.SpatialCoordinate(V.mesh)[0] - 0.44) / 0.02) ** 2)) / 0.02 / np.pi**0.5
    x = X[abs(X - 0.42) > 0.1]
    data = fi.Measurements(x, np.minimum(0.56 * x, 0.44 * (1 - x)), 1e-4)
    assert_mends(*shift_for(rod(peak, V), data))


@pytest.mark.parametrize(("end", "is_cut_back"), [(0.5, False), (0.51, False), (0.7, True)])
def test_a_dirichlet_region_that_ends_within_a_facet_is_doubted(end, is_cut_back):
    V = space(2, 4)
    patch = fi.dirichlet(V, 0.0, lambda x: (x[0] < 0.01) & (x[1] <= end))
    form = lambda u, v, p: (p.k * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * dx
    doubts = blind_spots(fi.Steady(form, V, {"k": unknown()}, bcs=[patch]).phases)
    assert ["ends within one" in doubt.message for doubt in doubts] == [True] * is_cut_back


@pytest.mark.parametrize(("edge", "is_cut"), [(0.5, False), (0.58, True)])
@pytest.mark.parametrize("place", ["initial state", "Dirichlet value"])
def test_a_jump_that_is_interpolated_inside_a_cell_is_a_blind_spot(place, edge, is_cut):
    V = space(2, 4)
    step = ufl.conditional(ufl.SpatialCoordinate(V.mesh)[0] < edge, 1.0, 0.0)
    form = lambda u, u_t, v, p, t: (u_t * v + p.k * ufl.inner(ufl.grad(u), ufl.grad(v))) * dx
    data = {"initial": step} if place == "initial state" else {"bcs": [fi.dirichlet(V, step)]}
    model = fi.Transient(form, V, {"k": unknown()}, times=[0, 1], **data)
    doubts = blind_spots(model.phases)
    assert [f"{place} jumps inside" in doubt.message for doubt in doubts] == [True] * is_cut


def test_a_misplaced_jump_is_doubted_though_the_second_degree_undoes_the_first():
    V, times = space(1, 20), np.geomspace(0.01, 0.5, 12)
    step = ufl.conditional(ufl.SpatialCoordinate(V.mesh)[0] < 0.166, 1.0, 0.0)
    form = lambda u, u_t, v, p, t: (u_t * v + p.k * u.dx(0) * v.dx(0)) * dx
    model = fi.Transient(form, V, {"k": unknown()}, times=[0, 0.5], initial=step)
    waves = np.pi * np.arange(1, 200)
    series = 0.166 + np.exp(-np.outer(times, waves**2)) @ (2 * np.sin(0.166 * waves) / waves)
    fit = fi.minimize(fi.Problem(model, fi.Measurements(fi.Points([0.0], times), series, 0.0025)))
    with pytest.warns(fi.ConvergenceWarning, match="initial state jumps"):
        assert not fi.ellipsoid(fit).converged


def test_a_prediction_beside_a_point_source_is_doubted():
    V = space(2, 8)
    source = fi.point_measure(V.mesh, [[0.3, 0.3]])
    form = lambda u, v, p: p.k * ufl.inner(ufl.grad(u), ufl.grad(v)) * dx - v * source
    model = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)])
    posterior = fi.laplace(fi.Problem(model, fi.Measurements([[0.7, 0.7]], [0.03], 1e-3)))
    assert posterior.predict(fi.Points([[0.7, 0.5]])).converged
    with pytest.warns(fi.ConvergenceWarning, match="within a cell or two of a point source"):
        assert not posterior.predict(fi.Points([[0.33, 0.31]])).converged
