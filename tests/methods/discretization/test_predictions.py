"""Predictions whose error is not what the error at the fit suggests, against closed forms."""

import re
from functools import cache

import exact_problems as exact
import numpy as np
import pytest
import ufl
from dolfinx import fem
from scipy.special import erfcx
from support import space
from ufl import ds, dx

import fem_inverse as fi

pytestmark = pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")
CELLS, SIGMA, WEIGHT = 6, 2e-4, 6.0
NODES = np.linspace(0, 1, CELLS + 1)


def miss(interval, reference):
    """How far the ends fall short of those of a reference, as a share of the width."""
    (low, high), (lowest, highest) = interval, reference
    return np.max(np.maximum(low - lowest, highest - high) / (high - low))


@cache
def rough_source(sensors, offset):
    """The fit of -u'' = f to readings of u + c, and the exact intervals of any rows in (f, c)."""
    s = (np.arange(6000) + 0.5) / 6000
    hats = np.array([np.interp(s, NODES, unit) for unit in np.eye(CELLS + 1)]).T

    def green(x, c=0.0):
        weights = np.minimum.outer(x, s) * (1 - np.maximum.outer(x, s))
        return np.column_stack([weights @ hats / len(s), np.full(len(x), c)])

    forward, prior = green(np.array(sensors), offset), np.eye(CELLS + 2)
    prior[:-1, :-1] = WEIGHT * hats.T @ hats / len(s)
    y = green(np.array(sensors)) @ np.append(np.sin(3 * NODES), 0.0)
    covariance = np.linalg.inv(forward.T @ forward / SIGMA**2 + prior)

    def intervals(rows):
        std = np.sqrt((rows @ covariance * rows).sum(axis=1))
        return rows @ covariance @ forward.T @ y / SIGMA**2 + 1.96 * np.array([-std, std])

    V = space(1, CELLS)
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - p.f * v) * dx
    model = fi.Steady(form, V, {"f": fi.Field(V), "c": fi.Scalar(0.0)}, bcs=[fi.dirichlet(V, 0.0)])
    data = fi.Measurements(fi.Points(sensors, of=lambda u, p: u + offset * p.c), y, SIGMA)
    priors = {"f": fi.L2(V, WEIGHT), "c": fi.Normal(0.0, 1.0)}
    return fi.minimize(fi.Problem(model, data, prior=priors)), green, intervals


@pytest.mark.parametrize("method", ["laplace", "ellipsoid", "profile", "sample"])
def test_a_prediction_between_nodes_has_the_spread_that_linear_elements_miss(method):
    fit, green, intervals = rough_source(tuple(NODES[1:-1]), 0.0)
    where, reference = fi.Points([0.08]), intervals(green(np.array([0.08])))[:, 0]
    if method in ("laplace", "sample"):
        posterior = fi.laplace(fit) if method == "laplace" else fi.sample(fit, ess=100)
        found = posterior.predict(where).interval()[:, 0]
    else:
        found = getattr(fi, method)(fit, where).intervals()["quantity"]
    plain = fi.ellipsoid(fi.minimize(fit.problem.replace(discrete_truth=True)), where)
    assert miss(plain.intervals()["quantity"], reference) > 0.5
    assert miss(found, reference) < 0.02 and np.ptp(list(found)) < 2 * np.ptp(reference)


def test_more_predictions_than_are_compared_in_full_have_that_spread_too():
    fit, green, intervals = rough_source(tuple(NODES[1:-1]), 0.0)
    x = np.linspace(0.01, 0.99, 80)
    assert miss(fi.laplace(fit).predict(fi.Points(x)).interval(), intervals(green(x))) < 0.05


@pytest.mark.parametrize("method", ["laplace", "ellipsoid", "profile"])
def test_a_scalar_beside_a_field_has_the_spread_that_linear_elements_miss(method, folder):
    """Linear elements are straight up to the wall, so two sensors there seem to fix the offset."""
    fit, _, intervals = rough_source((0.05, 0.12, 0.5, 0.8), 1.0)
    reference = intervals(np.eye(1, CELLS + 2, CELLS + 1))[:, 0]
    result = fi.load(fi.save(getattr(fi, method)(fit), folder / "result.h5"), fit.problem)
    found = result.interval("c") if method == "laplace" else result.intervals()["c"]
    assert miss(found, reference) < 0.02


def test_slopes_at_many_points_are_right_even_where_their_errors_cancel():
    """The readings are exact, so the true interval is centred on the true slope."""
    x, y = np.random.default_rng(0).random((2, 300))
    where, truth = fi.Points(np.c_[x, y], of=lambda u, p: u.dx(1)), np.pi * np.sin(np.pi * x)

    def predicted(**options):
        return fi.laplace(fi.minimize(exact.poisson(6).problem(0.002, **options))).predict(where)

    reach = 1.96 * predicted(discrete_truth=True).std
    reference = truth * np.cos(np.pi * y) + np.array([-reach, reach])
    assert miss(predicted().interval(), reference) < 0.05


def test_an_early_prediction_in_a_layer_that_no_degree_resolves_is_a_doubt():
    """The surface of a half-space that cools by Newton's law is at erfcx(h √t)."""
    V, times = space(1, 4), [0.01, 0.02, 0.04]
    form = lambda u, u_t, v, p, t: (u_t * v + u.dx(0) * v.dx(0)) * dx + p.h * u * v * ds
    model = fi.Transient(form, V, {"h": fi.Scalar(4.0, log=True)}, times=[0, 0.04], initial=1.0)
    data = fi.Measurements(fi.Points([0.0], times=times), erfcx(5 * np.sqrt(times)), 0.02)
    laplace = fi.laplace(fi.minimize(fi.Problem(model, data)))
    early = laplace.predict(fi.Points([0.0], times=[1e-6]))
    assert laplace.converged and "the error of the mesh in a prediction" in early.reason


def test_the_profile_of_a_long_decay_takes_in_the_error_at_its_upper_end():
    V, times = space(1, 2), np.array([0.5, 1.0, 1.5])
    form = lambda u, u_t, v, p, t: (u_t + p.k * u) * v * dx
    model = fi.Transient(form, V, {"k": fi.Scalar(1.2)}, times=[0, 50], initial=1.0)
    logs = fi.Points([0.5], times=times, of=lambda u, p: ufl.ln(u))
    fit = fi.minimize(fi.Problem(model, fi.Measurements(logs, -times, 0.04)))
    found = fi.profile(fit, fi.Points([0.5], times=[50.0]), search=0).intervals()["quantity"]
    reach = 1.96 * 0.04 / np.linalg.norm(times)
    assert miss(found, np.exp(-50 * (1 + np.array([reach, -reach])))) < 0.02


def test_a_model_without_a_solution_at_the_shifted_estimates_is_a_doubt():
    """The mesh leaves k below 0.99, and the other model has a root of 0.99 - k."""
    case = exact.poisson(6, 1)
    laplace = fi.laplace(fi.minimize(case.problem(0.002)))
    form = lambda u, v, p: (u - ufl.sqrt(0.99 - p.k)) * v * dx
    other = fi.Steady(form, case.model.V, case.model.parameters)
    assert "no solution at the shifted" in laplace.predict(fi.Points([0.5]), other).reason


def test_prints_tell_the_ends_of_an_interval_apart_on_a_large_offset():
    fit = fi.minimize(exact.poisson(6, 1).problem(0.002))
    where = fi.Points([0.5], of=lambda u, p: u + 1e6)
    laplace = fi.laplace(fit).predict(where)
    for result in (
        laplace,
        fi.profile(fit, where),
        fi.ellipsoid(fit, where),
        fi.forecast(fit, where),
    ):
        ends = re.search(r"\[(1000\S+), (1000\S+)\]", str(result)).groups()
        assert np.array(ends, float) == pytest.approx(laplace.interval()[:, 0], abs=2e-4, rel=0)


def test_a_whole_field_is_as_wide_as_its_nodes_one_by_one():
    fit = rough_source((0.05, 0.12, 0.5, 0.8), 1.0)[0]
    laplace, V = fi.laplace(fit), fit.problem.model().V
    own = V.tabulate_dof_coordinates()[: V.dofmap.index_map.size_local, 0]
    each = laplace.predict(fi.Points(NODES)).interval()[:, np.rint(own * CELLS).astype(int)]
    assert laplace.predict(fi.WholeField()).interval() == pytest.approx(each, abs=1e-3)


def test_an_error_of_the_slopes_that_meets_the_residuals_moves_an_interval():
    """The readings and the reference come from elements of degree 6."""
    x, M = np.linspace(0.027, 0.967, 25), space(1, 12)

    def model(degree):
        V = fem.functionspace(M.mesh, ("P", degree))
        form = lambda u, v, p: (u.dx(0) * v.dx(0) + (90 * u + p.f) * v) * dx
        top = fi.dirichlet(V, 0.0, lambda x: x[0] < 0.01)
        return fi.Steady(form, V, {"f": fi.Field(M)}, bcs=[top])

    f = lambda x: np.exp(-3.75 * x[0]) + 0.6 * np.exp(-56 * (x[0] - 0.6) ** 2)
    y = model(6).predict(x, f=f) + np.random.default_rng(13).normal(0, 4.4e-5, 25)

    def interval(degree):
        problem = fi.Problem(model(degree), fi.Measurements(x, y, 4.4e-5), prior={"f": fi.H1(M, 2)})
        return fi.laplace(problem).predict(fi.Functional(lambda u, p: p.f * dx)).interval()

    assert miss(interval(2), interval(6)) < 0.02


def test_the_gradient_at_a_front_within_one_cell_is_a_doubt():
    """The state is exp(-60 x) + k x, and no degree near 1 can follow that in a cell of 0.25."""
    V, x = space(1, 4), np.array([0.5, 0.75])
    at = ufl.SpatialCoordinate(V.mesh)[0]
    form = lambda u, v, p: (u.dx(0) * v.dx(0) + 3600 * ufl.exp(-60 * at) * v) * dx(degree=40)
    ends = fi.dirichlet(V, lambda p: ufl.exp(-60 * at) + p.k * at)
    model = fi.Steady(form, V, {"k": fi.Scalar(0.5)}, bcs=[ends])
    laplace = fi.laplace(fi.Problem(model, fi.Measurements(x, x, 0.01)))
    slopes = [laplace.predict(fi.Points([x], of=lambda u, p: u.dx(0))) for x in (0.01, 0.6)]
    assert "in a prediction" in slopes[0].reason and slopes[1].converged


def test_a_slope_in_the_middle_of_a_cell_has_the_spread_that_one_degree_more_misses():
    fit, green, intervals = rough_source(tuple(NODES[1:-1]), 0.0)
    x = np.array([0.5 / CELLS])
    slope = fi.laplace(fit).predict(fi.Points(x, of=lambda u, p: u.dx(0)))
    assert miss(slope.interval(), intervals((green(x + 1e-3) - green(x - 1e-3)) / 2e-3)) < 0.02
