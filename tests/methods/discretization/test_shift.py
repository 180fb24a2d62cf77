"""The shift by the discretisation error, against PDEs whose solutions are known."""

from functools import partial

import basix.ufl
import exact_problems as exact
import numpy as np
import pytest
import ufl
from coarse_rod import SINE, X, assert_mends, rod, shift_for
from dolfinx import fem, mesh
from exact_problems import bump, bump_at, unknown
from support import COMM, halves, space, unit
from ufl import dx, pi

import fem_inverse as fi
from fem_inverse.methods.discretization import correction, extrapolation
from fem_inverse.methods.discretization import shift as shifts
from fem_inverse.runtime import memory

CASES = {
    "backward Euler": partial(exact.heat, 12, 10, dimension=1),
    "chosen steps": partial(exact.heat, 12, 10, None, dimension=1),
    "explicit steps": partial(exact.heat, 8, 60, "ssprk2", dimension=1),
    "nonlinear": partial(exact.nonlinear, dimension=1),
    "slit": partial(exact.corner, 4, angle=2 * np.pi),
    "interior penalty": partial(exact.interior_penalty, dimension=1),
    "artificial diffusion": exact.artificial_diffusion,
    "Taylor-Hood": exact.stokes,
    "Raviart-Thomas": exact.darcy,
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thorough(keep_every=3)
def test_the_shift_is_near_the_true_one(name):
    for ratio in CASES[name]().ratios().values():
        assert 0.7 < ratio < 1.4


def test_the_errors_of_mesh_and_steps_are_told_apart():
    fit = fi.minimize(exact.heat(12, 10, dimension=1).problem())
    sources = fi.discretization_shift(fit).sources
    finer = fi.discretization_shift(fi.minimize(exact.heat(12, 40, dimension=1).problem())).sources
    assert finer["the time steps"] == pytest.approx(sources["the time steps"] / 4, rel=0.1)
    assert finer["the mesh"] == pytest.approx(sources["the mesh"], rel=0.1)


def test_a_closure_is_read_as_it_was_when_the_model_was_built():
    V, models = space(1, 6), {}
    for factor in (1.0, 3.0):
        form = lambda u, v, p: (p.k * u.dx(0) * v.dx(0) - factor * load * v) * dx  # noqa: B023
        load = pi**2 * bump(V.mesh)
        models[str(factor)] = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)])
    data = {name: fi.Measurements(X, float(name) * SINE, 1e-3) for name in models}
    assert_mends(*shift_for(models, data))


@pytest.mark.thorough
def test_the_users_functions_tags_and_fixed_unknowns_carry_over():
    V, tags = space(1, 6), halves(unit(1, 6))
    parts, one = ufl.Measure("dx", V.mesh, subdomain_data=tags), fem.Function(V)
    one.x.array[:] = 1.0

    def form(u, v, p):
        flux = p.k * one * u.dx(0) * v.dx(0)
        return flux * parts(1) + flux * parts(2) - p.c * pi**2 * bump(V.mesh) * v * dx

    bcs = [fi.dirichlet(V, lambda p: p.c - 1)]
    model = fi.Steady(form, V, {"k": unknown(), "c": fi.Scalar(5.0)}, bcs=bcs).fix(c=1.0)
    data = [
        fi.Measurements(fi.Patches(tags), [2 / np.pi] * 2, 1e-3),
        fi.Measurements(fi.Functional(lambda u, p: u * u * parts(1)), [0.25], 1e-3),
        fi.Measurements(fi.Points(X, of=lambda u, p: u**2), SINE**2, 1e-3),
    ]
    assert_mends(*shift_for(model, data))


def test_stages_are_enriched_together():
    V = space(1, 6)
    cooling = fi.Transient(
        lambda u, u_t, v, p, t: (u_t * v + p.k * u.dx(0) * v.dx(0)) * dx,
        V,
        {"k": unknown()},
        times=np.linspace(0, 0.1, 21),
        bcs=[fi.dirichlet(V, 0.0)],
        scheme="backward_euler",
    )
    data = fi.Measurements(fi.Points(X, [0.1]), np.exp(-0.1 * np.pi**2) * SINE, 1e-4)
    fit, shift = shift_for(rod(V=V).then(cooling), data)
    assert shift["k"] == pytest.approx(1 - fit["k"], rel=0.15)


def test_a_whole_field_is_read_at_its_own_nodes():
    V = space(1, 6)
    form = lambda u, v, p: (u.dx(0) * v.dx(0) + (p.k * u - (pi**2 + 1) * bump(V.mesh)) * v) * dx
    model, state = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)]), fem.Function(V)
    state.interpolate(lambda x: np.sin(np.pi * x[0]))
    assert_mends(*shift_for(model, fi.Measurements(fi.WholeField(), state, 1e-4)))


def test_terms_in_the_cost_shift_the_optimum_as_readings_do():
    model = rod()
    cost = fi.Functional(lambda u, p: 1e6 * (u - bump(model.V.mesh)) ** 2 * dx)
    fit = fi.minimize(fi.Problem(model, cost=cost))
    assert_mends(fit, fi.discretization_shift(fit))


def test_a_field_gets_the_shift_of_a_refit_as_a_function():
    M = space(1, 6, ("DG", 0))
    options = {"prior": {"k": fi.L2(M, 100.0)}}
    field = lambda V: rod(V=V, k=fi.Field(M, 1.0, log=True))
    fit, shift = shift_for(field(space(1, 6)), **options)
    fine, _ = shift_for(field(space(1, 6, ("P", 3))), **options, discrete_truth=True)
    true = fine["k"].x.array - fit["k"].x.array
    assert shift["k"].function_space == M
    worst = COMM.allreduce(abs(true).max(initial=0), max)
    assert shift["k"].x.array == pytest.approx(true, abs=0.1 * worst)


def test_a_large_field_is_fitted_again_and_doubted_if_that_does_not_settle(monkeypatch):
    M = space(1, 6, ("DG", 0))
    options = {"prior": {"k": fi.L2(M, 100.0)}}
    model = rod(k=fi.Field(M, 1.0, log=True))
    monkeypatch.setattr(correction, "is_few", lambda space: True)
    expected = shift_for(model, **options)[1]
    monkeypatch.setattr(correction, "is_few", lambda space: False)
    fit, shift = shift_for(model, **options)
    norm = fit.problem.space.norm
    assert shift.converged and norm(shift.step - expected.step) < 0.02 * norm(shift.step)
    monkeypatch.setattr(correction, "MAX_ITERATIONS", 0)
    with pytest.warns(fi.ConvergenceWarning, match="does not settle"):
        assert not shift_for(model, **options)[1].converged


def test_a_parameterised_field_and_a_surrogate_are_checked_through_their_models():
    M = space(1, 6, ("DG", 0))
    layers = fi.PiecewiseConstant(M, halves(unit(1, 6)), value=1.3, log=True)
    fit, shift = shift_for(fi.parameterize(rod(k=fi.Field(M, 1.0)), k=layers))
    assert shift["k"] == pytest.approx(1 - fit["k"], rel=0.05)
    problem = fi.Problem(rod(k=fi.Scalar(1.1, bounds=(0.8, 1.3))), fi.Measurements(X, SINE, 1e-3))
    fit = fi.minimize(fi.polynomial_chaos(problem, degree=8).problem)
    assert_mends(fit, fi.discretization_shift(fit))


def test_a_shift_stops_at_a_bound():
    fit, shift = shift_for(rod(k=fi.Scalar(0.9, bounds=(0.5, 0.99))))
    assert fit["k"] < 0.985 and fit["k"] + shift["k"] == pytest.approx(0.99)


def test_the_error_inflates_an_estimated_noise_level():
    noise = np.random.default_rng(1).normal(0, 1e-3, 12)
    fit, shift = shift_for(rod(), fi.Measurements(X, SINE + noise, fi.Scalar(0.1, log=True)))
    left = noise - SINE * (SINE @ noise) / (SINE @ SINE)  # by the exact solution's fit
    assert fit["sigma"] > 5e-3
    assert fit["sigma"] + shift["sigma"] == pytest.approx(np.sqrt(np.mean(left**2)), rel=0.3)
    assert "Without that error, sigma would be" in str(shift)
    assert 1e-3 in fi.profile(fit, "sigma").interval()


def test_the_check_is_made_once_and_not_by_the_fit():
    model = rod()
    fit = fi.minimize(fi.Problem(model, fi.Measurements(X, SINE, 1e-3)))
    with fi.count() as first:
        fi.discretization_shift(fit)
    with fi.count() as second:
        fi.discretization_shift(fit)
    assert first.compilations > 0 and second.solves == 0


def test_simulated_readings_need_no_check_on_their_own_discretisation():
    model = rod()
    data = fi.simulate(model, X, {"k": 1.0}, sigma=1e-3, seed=0)
    for same in (data, data.with_values(data.values, 2e-3), data.subset(X < 0.8)):
        _, shift = shift_for(rod(), same)
        assert shift["k"] == 0 and "simulated" in str(shift)
    finer = fi.simulate(rod(V=space(1, 6, ("P", 3))), X, {"k": 1.0}, sigma=1e-4, seed=0)
    assert_mends(*shift_for(model, finer))
    assert_mends(*shift_for(model, data.with_values(finer.values, 1e-4)))
    _, shift = shift_for(model, finer, discrete_truth=True)
    assert shift["k"] == 0 and "declared" in str(shift)


def test_a_quadrature_element_is_reported_as_not_checked():
    V, element = space(1, 6), basix.ufl.quadrature_element("interval", degree=2)
    load = fem.Function(fem.functionspace(V.mesh, element))
    load.x.array[:] = 8.0
    fit, shift = shift_for(rod(load, V))
    assert shift["k"] == 0
    assert "mesh was not checked: a quadrature element" in str(fi.ellipsoid(fit))


def test_a_richer_model_that_would_not_fit_in_memory_is_not_built(monkeypatch):
    fit = fi.minimize(fi.Problem(rod(), fi.Measurements(X, SINE, 1e-3)))
    monkeypatch.setattr(memory, "machine_memory", lambda comm: 1000.0)
    assert "not checked: a model of degree 2 needs" in str(fi.discretization_shift(fit))


def test_a_richer_model_without_a_solution_is_reported():
    """Straight elements never fall below zero here, but curved ones do, and have no root."""
    V = fem.functionspace(mesh.create_unit_interval(COMM, 4), ("P", 1))
    bend = lambda u: ufl.sqrt(1 + u.dx(0).dx(0))
    form = lambda u, v, p: (p.k * u.dx(0) * v.dx(0) - (7 + bend(u)) * v) * dx
    _, shift = shift_for(fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)]))
    assert shift["k"] == 0 and "mesh was not checked" in str(shift)


def test_a_very_coarse_mesh_does_not_overshoot():
    V = space(1, 2)
    fit, shift = shift_for(rod(V=V), fi.Measurements(X, bump_at(X[:, None]), 1e-3))
    assert fit["k"] < 0.85
    assert shift["k"] == pytest.approx(1 - fit["k"], rel=0.2)


class Sequence(fi.Model):
    """The rod, with readings that are off by a given factor at each degree."""

    def __init__(self, factors):
        self.inner, self.factors = rod(), factors
        super().__init__(COMM, self.inner.declared)

    def observe(self, observations, losses=()):
        readings = self.inner.observe(observations, losses)
        scale, space = lambda y: self.factors[0] * y, readings.codomain
        return fi.maps.Linear(space, space, scale, scale) @ readings

    def richer(self, degrees, halvings):
        return Sequence(self.factors[degrees:]) if degrees else self


def test_richer_models_that_do_not_settle_raise_a_doubt():
    with pytest.warns(fi.ConvergenceWarning, match="do not settle"):
        fit, shift = shift_for(Sequence([1.0, 1.01, 1.05]))
        assert [doubt.kind for doubt in fi.ellipsoid(fit).doubts] == ["discretization"]
    assert fit.converged and not shift.converged


@pytest.mark.parametrize("factors", [[1.0, 1.04, 1.06], [1.0, 0.7, 1.1]])
def test_halving_changes_are_extrapolated_and_an_outlier_between_is_not(factors):
    """Degrees converge like a power, so a change that has halved has twice itself to come."""
    fit, shift = shift_for(Sequence(factors))
    assert shift.converged and shift["k"] == pytest.approx(0.1 * fit["k"], rel=0.02)


def test_a_surrogate_inside_a_reduced_problem_is_checked_by_its_full_model():
    V, unknowns = space(1, 6), {"a": fi.Scalar([0.0, 0.0], bounds=(-0.1, 0.1))}
    form = lambda u, v, p: (
        (u.dx(0) * v.dx(0) - (1 + p.a[0] + p.a[1]) * pi**2 * bump(V.mesh) * v) * dx
    )
    model = fi.Steady(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(model, fi.Measurements(X, SINE, 1e-2), prior={"a": fi.Normal(0, 0.05)})
    cheap = problem.replace(model=fi.polynomial_chaos(problem, degree=1))
    fit = fi.minimize(fi.active_subspace(cheap, "a", samples=4).reduce(1))
    assert_mends(fit, fi.discretization_shift(fit), "a", 0.0)


@pytest.mark.parametrize("kind", ["scalar", "bare field", "ivanov"])
def test_a_refit_that_does_not_settle_is_doubted(monkeypatch, kind):
    M, data = space(1, 6, ("DG", 0)), fi.Measurements(X, SINE, 1e-3)
    model = rod() if kind == "scalar" else rod(k=fi.Field(M, 1.0, log=True))
    if kind == "ivanov":
        fit = fi.ivanov(fi.Problem(model, data, prior={"k": fi.L2(M, 1.0)}), radius=0.01)
    else:
        fit = fi.minimize(fi.Problem(model, data))
    shift_at = partial(shifts.shift_at, fit.problem, fit.x, fit if kind == "ivanov" else None)
    assert shift_at().converged
    monkeypatch.setattr(correction, "MAX_ITERATIONS", 0)
    assert "does not settle" in shift_at().doubts[0].message


def test_a_refit_whose_model_has_no_solution_is_doubted(monkeypatch):
    def fail(*arguments, **options):
        raise fi.SolveError("The matrix is singular.")

    monkeypatch.setattr(correction, "settle", fail)
    with pytest.warns(fi.ConvergenceWarning, match="has no solution"):
        assert not shift_for(rod())[1].converged


@pytest.mark.parametrize("repeats", [0, 8])
def test_a_long_shift_is_doubted_unless_it_has_settled(repeats, monkeypatch):
    monkeypatch.setattr(correction, "MAX_REPEATS", repeats)
    fit = fi.minimize(fi.Problem(rod(), fi.Measurements(X, SINE, 1e-3)))
    doubts = shifts.shift_of(fit).doubts
    assert ["does not settle" in doubt.message for doubt in doubts] == [True] * (not repeats)


def test_the_error_across_one_symmetric_layer_is_seen():
    """For a state that is even across the layer, a cubic is no better than a parabola."""
    domain = mesh.create_rectangle(COMM, [[0, -1], [4, 1]], [4, 1], mesh.CellType.quadrilateral)
    V = fem.functionspace(domain, ("P", 2))
    form = lambda u, v, p: (ufl.inner(ufl.grad(u), ufl.grad(v)) + (p.k * u - 1) * v) * dx
    faces = fi.dirichlet(V, 0.0, lambda x: np.abs(x[1]) > 0.99)
    model = fi.Steady(form, V, {"k": fi.Scalar(5.0, log=True)}, bcs=[faces])
    total = 8 * (1 - np.tanh(3) / 3) / 9  # for k = 9
    data = fi.Measurements(fi.Functional(lambda u, p: u * dx), [total], 1e-3)
    with pytest.warns(fi.ConvergenceWarning, match="do not settle"):
        assert not fi.profile(fi.minimize(fi.Problem(model, data))).converged


def film(modulus, sigma):
    """The uptake `1 / (1/k + 1/modulus)` through a film k, into a slab that reacts in a layer."""
    V = space(1, 6)
    x = ufl.SpatialCoordinate(V.mesh)[0]
    inside = lambda u, v: (u.dx(0) * v.dx(0) + modulus**2 * u * v) * dx
    form = lambda u, v, p: inside(u, v) + p.k * (u - 1) * v * x * ufl.ds
    model = fi.Steady(form, V, {"k": fi.Scalar(100.0, log=True)})
    uptake = fi.Functional(lambda u, p: p.k * (1 - u) * x * ufl.ds)
    data = fi.Measurements(uptake, [1 / (1 / 100 + 1 / modulus)], sigma)
    return fi.minimize(fi.Problem(model, data))


def test_a_layer_that_no_degree_resolves_is_doubted_though_each_change_is_below_the_noise():
    with pytest.warns(fi.ConvergenceWarning, match="do not settle"):
        assert not fi.profile(film(600, 1.5)).converged


def test_a_slow_trend_is_extrapolated_to_its_end():
    errors = 1 / np.arange(2.0, 5.0)  # like the flux at a corner, for the degrees 2 to 4
    found = extrapolation._extrapolated(*-np.diff(errors)[:, None], np.linalg.norm, 2.0)
    assert found.change == pytest.approx(errors[0], rel=0.2) and not found.diverges
