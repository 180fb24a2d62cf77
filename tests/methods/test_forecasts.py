"""Forecasts against the closed forms of linear regression."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from scipy import stats
from support import COMM
from toys import Regression

import fem_inverse as fi
from fem_inverse import noise

MODEL = Regression({"a": lambda x, t: 1.0, "b": lambda x, t: t})
WHERE = fi.Points([0.0], np.linspace(0, 1, 10))
A = MODEL.matrix(WHERE)
VALUES = A @ [1.0, 2.0] + 0.1 * np.random.default_rng(0).standard_normal(10)
# Another model, which has the unknowns in another order, and a parameter of its own.
OTHER = Regression({"c": lambda x, t: 1.0, "b": lambda x, t: x * t, "a": lambda x, t: -x})
NEW = fi.Points([1.0], [0.5, 3.0])
B = np.array([[-1, 0.5], [-1, 3.0]])
SIDES = np.array([[-1], [1]])
BEST, (SQUARES,) = np.linalg.lstsq(A, VALUES)[:2]
MEAN, SHARE = 5 + B @ BEST, np.diag(B @ np.linalg.solve(A.T @ A, B.T))


def fitted(sigma=None, **options):
    return fi.minimize(fi.Problem(MODEL, fi.Measurements(WHERE, VALUES, sigma, **options)))


def forecast(fit, method, *arguments, **options):
    if method in ("profile", "ellipsoid"):
        return fi.forecast(fit, *arguments, method=method, **options)
    source = fi.laplace(fit) if method == "laplace" else fi.sample(fit, ess=1500)
    return fi.forecast(source, *arguments, **options)


def check(found, method, half):
    """Chains give the ends to a few percent of the width, and the others exactly."""
    for ends, variance in ((found.true_value, SHARE), (found.new_reading, 1 + SHARE)):
        scaled = (ends - MEAN) / (half * np.sqrt(variance))
        assert scaled == pytest.approx(SIDES + 0 * MEAN, abs=0.1 if method == "chains" else 2e-3)
    assert found.converged


@pytest.mark.parametrize("method", ["profile", "ellipsoid", "laplace", "chains"])
def test_known_noise_gives_normal_intervals(method):
    found = forecast(fitted(0.1), method, NEW, OTHER.fix(c=5.0), noise=True, level=0.9)
    check(found, method, 0.1 * stats.norm.ppf(0.95))


@pytest.mark.parametrize("method", ["profile", "ellipsoid", "chains"])
def test_estimated_noise_gives_students_intervals(method):
    fit = fitted(fi.Scalar(0.1, log=True))
    found = forecast(fit, method, NEW, OTHER.fix(c=5.0), noise="data", level=0.9)
    freedom = 7 if method == "chains" else 8  # A flat prior on σ costs one more.
    check(found, method, np.sqrt(SQUARES / freedom) * stats.t(freedom).ppf(0.95))


def test_a_new_reading_has_the_marginal_of_correlated_noise():
    fit = fitted(noise=noise.AR1(0.1, 0.6))
    own, given = (fi.forecast(fit, NEW, noise=n, method="ellipsoid") for n in (True, 0.1))
    assert own.new_reading == pytest.approx(given.new_reading)
    halves = [np.ptp(ends, axis=0) / 2 for ends in (own.new_reading, own.true_value)]
    assert halves[0] ** 2 - halves[1] ** 2 == pytest.approx((0.1 * stats.norm.ppf(0.975)) ** 2)


@pytest.mark.parametrize("method", ["profile", "chains"])
def test_a_new_count_against_the_negative_binomial(method):
    model, counts = Regression({"a": lambda x, t: 1.0}, a=fi.Scalar(30.0, log=True)), [25, 41, 33]
    data = fi.Measurements(np.zeros(3), counts, noise=noise.Poisson())
    found = forecast(fi.minimize(fi.Problem(model, data)), method, fi.Points([0.0]), noise=True)
    expected = stats.nbinom(sum(counts) + 1, 3 / 4).ppf([0.025, 0.975])
    assert found.new_reading.ravel() == pytest.approx(expected, abs=1.5)


def test_the_mesh_of_the_other_model_widens_its_forecast():
    V = fem.functionspace(mesh.create_unit_interval(COMM, 2), ("P", 1))
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - p.b * v) * ufl.dx
    rod = fi.Steady(form, V, {"b": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, 0.0)])
    found = fi.forecast(fi.laplace(fitted(1e-4)), fi.Points([0.25]), rod)
    assert found.estimate == pytest.approx(BEST[1] / 16)
    assert found.true_value[0] < BEST[1] * 0.25 * 0.75 / 2 < found.true_value[1]
    assert "too narrow" in str(found)


def test_what_cannot_be_forecast_is_refused():
    fit = fitted(np.linspace(0.1, 0.2, 10))
    for match, arguments, options in [
        (r"model.fix\(c=", (NEW, OTHER), {}),
        ("another shape", (NEW, Regression(MODEL.terms, a=fi.Scalar(np.ones(2)))), {}),
        ("its own sigma", (WHERE,), {"noise": True}),
        ("not estimated", (NEW,), {"noise": noise.Gaussian(fi.Scalar(1.0))}),
        ("negative", (NEW,), {"noise": -1.0}),
        ("level", (NEW,), {"level": 95}),
    ]:
        with pytest.raises(ValueError, match=match):
            fi.forecast(fit, *arguments, **options)


def level_from(values, scatter):
    model = Regression({"a": lambda x, t: 1.0}, a=fi.Scalar(1.0, log=True))
    data = fi.Measurements(np.zeros(len(values)), values, noise=scatter)
    return fi.minimize(fi.Problem(model, data))


@pytest.mark.parametrize("limit", [0.0, 0.4])
def test_a_new_log_normal_reading_has_the_normal_interval_of_its_logarithm(limit):
    values, scatter = np.array([0.5, 3.0, 1.2]), noise.LogNormal(1.0)
    new = noise.Censored(scatter, limit) if limit else True
    found = fi.forecast(level_from(values, scatter), fi.Points([0.0]), noise=new)
    ends = np.exp(stats.norm(np.log(values).mean(), np.sqrt(1 + 1 / 3)).interval(0.95))
    assert found.new_reading.ravel() == pytest.approx(np.maximum(ends, limit), rel=3e-3)


@pytest.mark.parametrize("method", ["profile", "ellipsoid", "laplace"])
def test_a_new_count_is_whole_even_where_the_linearised_mean_is_negative(method):
    found = forecast(level_from([1, 0, 1], noise.Poisson()), method, fi.Points([0.0]), noise=True)
    assert found.new_reading.ravel().tolist() == stats.nbinom(2, 3 / 4).ppf([0.025, 0.975]).tolist()


def test_an_open_interval_of_the_true_value_leaves_that_of_a_reading_open():
    model = Regression({"a": lambda x, t: 1.0, "b": lambda x, t: x})
    fit = fi.minimize(fi.Problem(model, fi.Measurements(np.zeros(3), [1.0, 1.1, 0.9], 0.1)))
    found = fi.forecast(fit, fi.Points([0.0, 1.0]), noise=True, method="ellipsoid")
    assert found.new_reading[:, 0] == pytest.approx(stats.norm(1, 0.2 / 3**0.5).interval(0.95))
    assert found.new_reading[:, 1].tolist() == [-np.inf, np.inf]
