"""Straight facets that stand for curves, against the volumes and solutions of round bodies."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from scipy.spatial import ConvexHull, Delaunay
from support import COMM, from_arrays, integrate, unit

import fem_inverse as fi
from fem_inverse.fem.geometry import folded_cells
from fem_inverse.fem.outline import _kinks, moves_of, moves_of_inner, rounded
from fem_inverse.fem.refinement import refined
from fem_inverse.problem.model import FACETS


def rings(radii, sides=24, scale=1.0, centre=0.0, unevenness=0.2, ghosts=False):
    """A disc whose vertices lie on circles, at uneven angles."""
    turns = np.arange(sides) + np.random.default_rng(0).uniform(-unevenness, unevenness, sides)
    circle = np.exp(2j * np.pi * turns / sides)
    z = np.append(0, np.outer(radii, circle))
    x = np.column_stack([z.real, z.imag])
    return from_arrays("triangle", Delaunay(x).simplices, centre + scale * x, ghosts=ghosts)


def sphere(count=150):
    heights, turns = np.linspace(-1, 1, 2 * count + 1)[1::2], 2.39996 * np.arange(count)
    radii = np.sqrt(1 - heights**2)
    x = np.column_stack([radii * np.cos(turns), radii * np.sin(turns), heights])
    return x, ConvexHull(x).simplices


def ball():
    x, faces = sphere()
    cells = np.column_stack([faces, np.full(len(faces), len(x))])
    return from_arrays("tetrahedron", cells, np.vstack([x, np.zeros(3)]))


def pipe():
    """A quarter of a pipe in hexahedra, with the radii 1 and 2 and the length 1."""
    domain = mesh.create_unit_cube(COMM, 2, 6, 2, mesh.CellType.hexahedron)
    r, angle = 1 + domain.geometry.x[:, 0], np.pi / 2 * domain.geometry.x[:, 1]
    domain.geometry.x[:, :2] = np.column_stack([r * np.cos(angle), r * np.sin(angle)])
    return domain


def everywhere_finer(domain):
    return refined(domain, np.ones(domain.topology.index_map(2).size_local, bool))


def errors(domain, truth, measure=None, tags=()):
    """The relative error of a volume, as it is and with the moves."""
    form, before = 1.0 * (measure or ufl.dx(domain)), domain.geometry.x.copy()
    with rounded([domain], moves_of(domain, tags)) as share:
        moved = integrate(form)
    plain = integrate(form)
    assert np.array_equal(domain.geometry.x, before)
    return plain / truth - 1, (plain + (moved - plain) / share) / truth - 1


@pytest.mark.parametrize(
    "make, volume",
    [
        (lambda: rings([0.5, 1]), np.pi),
        (lambda: rings([0.5, 1], scale=1e-6), 1e-12 * np.pi),
        (lambda: rings([0.5, 1], centre=5e6), np.pi),
        (lambda: rings([0.5, 0.998, 1]), np.pi),  # a layer that is thinner than the moves
        (lambda: everywhere_finer(rings([0.5, 1])), np.pi),
        (lambda: rings([0.5, 1], sides=7, unevenness=0), np.pi),
        (ball, 4 * np.pi / 3),
        (lambda: from_arrays("triangle", *sphere()[::-1]), None),
        (pipe, 3 * np.pi / 4),
    ],
)
def test_the_moves_restore_the_volume(make, volume):
    before, after = errors(make(), volume or 4 * np.pi)
    # The area of a surface follows its mean radius, which is not what the moves restore.
    assert before < -0.005 and abs(after) < abs(before) * (0.1 if volume else 0.6)


def sectors(bulge=1.0):
    """The unit disc as seven quadratic triangles, whose outer middle nodes have this radius."""
    rim = np.exp(2j * np.pi * np.arange(7) / 7)
    z = np.concatenate([[0], rim, rim / 2, bulge * rim * np.exp(1j * np.pi / 7)])
    one, next_one = 1 + np.arange(7), 1 + np.arange(1, 8) % 7
    cells = np.column_stack([0 * one, one, next_one, 14 + one, 7 + next_one, 7 + one])
    return from_arrays("triangle", cells, np.column_stack([z.real, z.imag]), degree=2)


def test_parabolic_edges_get_the_areas_of_arcs():
    before, after = errors(sectors(), np.pi)
    assert before < -1e-3 and abs(after) < abs(before) / 50


def test_cells_that_fold_over_are_counted():
    assert [folded_cells(sectors(bulge)) for bulge in (1.0, 0.3)] == [0, 7]


def test_an_interface_is_moved_too():
    domain = rings([0.25, 0.5, 1])
    inner = mesh.locate_entities(domain, 2, lambda x: np.hypot(x[0], x[1]) < 0.51)
    tags = mesh.meshtags(domain, 2, inner, 1)
    before, after = errors(domain, np.pi / 4, ufl.dx(1, domain=domain, subdomain_data=tags), [tags])
    assert before < -0.01 and abs(after) < abs(before) / 10


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_flat_sides_and_lone_kinks_stay(dimension):
    domain = mesh.create_unit_square(COMM, 4, 4) if dimension == 2 else unit(dimension, 2)
    if dimension == 2:
        x = domain.geometry.x
        x[:, 1] *= 1 + 0.3 * abs(x[:, 0] - 0.5)
    assert not len(moves_of(domain).places)


def heated_disc(domain):
    """-k Δu = 4 with u = 0 on the rim, which has the solution 1 - r² for k = 1."""
    V = fem.functionspace(domain, ("P", 2))
    form = lambda u, v, p: (p.k * ufl.inner(ufl.grad(u), ufl.grad(v)) - 4 * v) * ufl.dx
    model = fi.Steady(form, V, {"k": fi.Scalar(2.0, log=True)}, bcs=[fi.dirichlet(V, 0.0)])
    x = np.array([[0.0, 0.0], [0.3, 0.2], [-0.5, 0.1], [0.1, -0.7]])
    return fi.Problem(model, fi.Measurements(x, 1 - np.square(x).sum(axis=1), 1e-3))


def test_an_interval_takes_in_the_error_of_a_polygon():
    fit = fi.minimize(heated_disc(rings([0.3, 0.6, 0.8, 1])))
    shift, found = fi.discretization_shift(fit), fi.profile(fit)
    low, high = found["k"].interval()
    assert shift["k"] == pytest.approx(1 - fit["k"], rel=0.1) and shift.sources[FACETS] > 10
    assert found.converged and low < 1 < high < 1.01
    assert fit.problem.at(fit.x).value == pytest.approx(fit.cost, rel=1e-12)


@pytest.mark.parametrize(("sigma", "is_doubted"), [(1e-4, True), (3e-2, False)])
def test_a_flux_that_depends_on_the_facets_tilt_is_a_doubt(sigma, is_doubted):
    """The flux 1/r puts the same heat into any disc, and more into any polygon of whatever size."""
    domain = rings([0.3, 0.6, 0.8, 1])
    V, x = fem.functionspace(domain, ("P", 2)), ufl.SpatialCoordinate(domain)

    def form(u, v, p):
        inflow = p.q / ufl.sqrt(ufl.dot(x, x)) * v * ufl.ds(degree=6)
        return (ufl.inner(ufl.grad(u), ufl.grad(v)) + u * v) * ufl.dx - inflow

    heat = fi.Measurements(fi.Functional(lambda u, p: u * ufl.dx), [2 * np.pi], sigma * 2 * np.pi)
    fit = fi.minimize(fi.Problem(fi.Steady(form, V, {"q": fi.Scalar(2.0)}), heat))
    assert abs(fit["q"] - 1) > 2e-3
    with pytest.warns(fi.ConvergenceWarning, match="tilt") if is_doubted else nullcontext():
        assert fi.profile(fit).converged != is_doubted


def test_the_tips_of_an_ellipse_are_unsure_but_a_circle_and_a_sector_are_not():
    disc = rings([0.5, 1], sides=16, unevenness=0.0)
    assert moves_of(disc).unsure is None and moves_of(pipe()).unsure is None
    disc.geometry.x[:, 1] *= 0.25  # The boundary now turns by 77° at both tips.
    unsure = moves_of(disc).unsure
    assert (abs(unsure.places[:, 0]) > 0.9).all() and len(unsure.places) == 6


@pytest.mark.parametrize("flattening", [1.0, 0.3])
def test_arcs_are_unsure_where_the_curvature_changes(flattening):
    curve = lambda turns: np.cos(turns) + 1j * flattening * np.sin(turns)
    turns = 2 * np.pi * np.arange(12) / 12
    ends, middles = curve(turns), curve(turns + np.pi / 12)
    unsure = _kinks(ends, np.roll(ends, -1), middles)
    if flattening == 1:
        assert unsure is None
    else:
        assert 1e-3 < np.linalg.norm(unsure.steps, axis=1).max() < 0.05


def test_a_round_river_inside_one_region_is_a_curve_too():
    """A ring of the radius 0.6 leaks 1 a length, which raises its inside by `-0.6 log 0.6`."""
    domain = rings([0.3, 0.6, 0.8, 1], unevenness=0.0, ghosts=True)
    facets = mesh.locate_entities(domain, 1, lambda x: np.isclose(np.hypot(x[0], x[1]), 0.6))
    river = ufl.dS(domain, subdomain_data=mesh.meshtags(domain, 1, facets, 1))(1)
    V = fem.functionspace(domain, ("P", 2))
    flow = lambda u, v: ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx
    form = lambda u, v, p: flow(u, v) - p.q * ufl.avg(v) * river
    model = fi.Steady(form, V, {"q": fi.Scalar(2.0)}, bcs=[fi.dirichlet(V, 0.0)])
    tags = river.subdomain_data()
    moves = moves_of_inner(domain, [(tags, 1)], moves_of(domain))
    assert np.linalg.norm(moves.places, axis=1) == pytest.approx(np.full(24, 0.6))
    outwards = np.einsum("vd,vd->v", moves.steps, moves.places) / 0.6
    assert outwards == pytest.approx(np.full(24, 0.6 * (np.pi / 24) ** 2 / 3), rel=0.03)
    fit = fi.minimize(fi.Problem(model, fi.Measurements([[0, 0]], [-0.6 * np.log(0.6)], 3e-4)))
    with warnings.catch_warnings(action="ignore", category=fi.ConvergenceWarning):
        assert 1.0 in fi.profile(fit).interval()


def test_refinement_says_that_it_cannot_remove_that_error():
    with pytest.warns(fi.ConvergenceWarning, match="more facets in the mesher"):
        fi.adapt(heated_disc, rings([0.5, 1], sides=12), tolerance=2.0)


def test_vertices_do_not_slide_along_a_circle_whose_facets_differ_in_length():
    disc = rings([0.5, 1], sides=30, unevenness=0.45)
    moves = moves_of(disc)
    outwards = (moves.steps * moves.places).sum(axis=1)
    assert (outwards > 0.95 * np.linalg.norm(moves.steps, axis=1)).all()


@pytest.mark.parametrize("is_round", [True, False])
def test_a_plate_on_straight_facets_that_stand_for_a_curve_is_a_doubt(is_round):
    domain = rings([0.5, 1], sides=12, ghosts=True) if is_round else unit(2, 3)
    V, n = fem.functionspace(domain, ("P", 2)), ufl.FacetNormal(domain)
    bent, kink = lambda w: ufl.grad(ufl.grad(w)), lambda w: ufl.jump(ufl.grad(w), n)

    def form(u, v, p):
        return (ufl.inner(bent(u), bent(v)) - p.q * v) * ufl.dx + 99 * kink(u) * kink(v) * ufl.dS

    plate = fi.Steady(form, V, {"q": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, 0.0)])
    fit = fi.minimize(fi.Problem(plate, fi.Measurements([[0.3, 0.4]], [0.01], 1.0)))
    with pytest.warns(fi.ConvergenceWarning, match="plate") if is_round else nullcontext():
        assert fi.discretization_shift(fit).converged != is_round


def poiseuille(domain, where, values, sigma):
    """The fit of the drive of a flow in a pipe, whose true velocity is 1 - r²."""
    V = fem.functionspace(domain, ("P", 2))
    form = lambda u, v, p: (ufl.inner(ufl.grad(u), ufl.grad(v)) - p.q * v) * ufl.dx
    model = fi.Steady(form, V, {"q": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, 0.0)])
    return fi.minimize(fi.Problem(model, fi.Measurements(where, values, sigma)))


def shear(radius):
    """The squared shear rate over the middle of a facet, which is 4 r²."""
    z = radius * np.exp(1j * np.pi / 24)
    return fi.Points([[z.real, z.imag]], of=lambda u, p: ufl.inner(ufl.grad(u), ufl.grad(u)))


@pytest.mark.parametrize("is_refined", [False, True])
def test_a_predicted_gradient_beside_straight_facets_is_a_doubt(is_refined):
    disc = rings([0.3, 0.6, 0.8, 1], unevenness=0.0)
    disc = everywhere_finer(disc) if is_refined else disc
    laplace = fi.laplace(poiseuille(disc, [[0.0, 0.0]], [1.0], 0.003))
    with pytest.warns(fi.ConvergenceWarning, match="corners disturb"):
        laplace.predict(shear(0.93))
    (low,), (high,) = (inner := laplace.predict(shear(0.5))).interval()
    assert inner.converged and low < 1 < high
    assert laplace.predict(fi.Points([[0.82, 0.0]])).converged


def test_a_value_between_a_facet_and_its_circle_is_not_zero():
    laplace = fi.laplace(poiseuille(rings([0.3, 0.6, 0.8, 1], unevenness=0.0), [[0, 0]], [1], 0.01))
    z = np.outer([0.999, 0.995, 0.99], np.exp(1j * np.pi / 24 * np.linspace(0, 1, 5))).ravel()
    with warnings.catch_warnings(action="ignore", category=fi.ConvergenceWarning):
        low, high = laplace.predict(fi.Points(np.c_[z.real, z.imag])).interval()
    assert ((low < 1 - abs(z) ** 2) & (1 - abs(z) ** 2 < high) & (high - low < 0.1)).all()


@pytest.mark.parametrize(("sigma", "is_doubted"), [(0.01, True), (2.0, False)])
def test_a_gauge_beside_straight_facets_is_a_doubt_if_it_is_precise(sigma, is_doubted):
    fit = poiseuille(rings([0.3, 0.6, 0.8, 1], unevenness=0.0), shear(0.97), [4 * 0.97**2], sigma)
    with pytest.warns(fi.ConvergenceWarning, match="corners") if is_doubted else nullcontext():
        assert fi.discretization_shift(fit).converged != is_doubted
