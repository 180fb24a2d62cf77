"""An interval from the curvature has a doubt if the data allow values far beyond it."""

from contextlib import nullcontext

import numpy as np
import pytest
import ufl
from support import space
from toys import Curve, problem_of

import fem_inverse as fi

METHODS = [fi.laplace, lambda fit: fi.ellipsoid(fit, fisher=True)]


def levelling(height, unit=1.0):
    """The cost has the curvature 1 at zero, and levels off at this height."""
    top = np.sqrt(2 * height)
    reading = lambda a: [top * np.tanh(a / unit / top)]
    slope = lambda a: [[np.cosh(a / unit / top) ** -2 / unit]]
    unknown = fi.Scalar(0.1 * unit, bounds=(-9 * unit, 9 * unit))
    return fi.minimize(problem_of(Curve(reading, slope, {"a": unknown}), [0.0], 1.0))


def ridge(flattening):
    """Precise readings hold b at a². Along that ridge the cost is `tanh(flattening a)²` scaled."""
    readings = lambda a, b: [100 * (b - a**2), np.tanh(flattening * a) / flattening]
    slopes = lambda a, b: [[-200 * a, 100], [np.cosh(flattening * a) ** -2, 0]]
    unknowns = {"a": fi.Scalar(0.1, bounds=(-9, 9)), "b": fi.Scalar(0.1, bounds=(-99, 99))}
    return fi.minimize(problem_of(Curve(readings, slopes, unknowns, 2), [0.0, 0.0], 1.0))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_a_cost_that_levels_off_near_the_threshold_is_a_doubt(method, unit):
    # At 1.25 × 1.96 the two costs have risen by 1.85 and by 2.11.
    with pytest.warns(fi.ConvergenceWarning, match="values of a far below"):
        assert [doubt.kind for doubt in method(levelling(3.6, unit)).doubts] == ["shape"]
    assert method(levelling(5.0, unit)).converged


@pytest.mark.parametrize("method", METHODS)
def test_a_curved_ridge_is_followed(method):
    # The curvature gives b = 0 ± 0.01, while the ridge takes it to a² = 3.84.
    with pytest.warns(fi.ConvergenceWarning, match="values of b far above"):
        assert not method(ridge(0.01)).converged


def test_an_end_that_the_data_rule_out_by_far_is_a_doubt():
    steepening = lambda rate: Curve(
        lambda a: [a + rate * a**3], lambda a: [[1 + 3 * rate * a**2]], {"a": fi.Scalar(0.1)}
    )
    assert fi.laplace(problem_of(steepening(0.02), [0.0], 1.0)).converged
    with pytest.warns(fi.ConvergenceWarning, match="rule out much of the interval of a"):
        fi.laplace(problem_of(steepening(0.3), [0.0], 1.0))


def test_only_the_scalars_that_were_asked_for_count():
    assert fi.ellipsoid(ridge(0.01), "a", fisher=True).converged
    with pytest.warns(fi.ConvergenceWarning, match="values of a far below"):
        fi.ellipsoid(ridge(1.0), "a", fisher=True)


def test_a_valley_is_followed_where_the_straight_line_ends_in_another():
    """Two phases of a shear wave, whose valley runs to a quarter of the fitted modulus."""
    x, frequency = np.array([0.016, 0.052]), 2 * np.pi * 150

    def phases(mu, eta):
        k = frequency * np.sqrt(1000 / (mu + 1j * frequency * eta))
        return np.angle(np.cos(k * (0.08 - x)) / np.cos(k * 0.08) * np.exp([1.81j, 1.4711j]))

    def slopes(*p):
        steps = 1e-6 * np.diag(p)
        return np.transpose([(phases(*p + h) - phases(*p - h)) / (2 * h.sum()) for h in steps])

    unknowns = {"mu": fi.Scalar(3200.0, log=True), "eta": fi.Scalar(1.0, log=True)}
    prior = {"mu": fi.Normal(np.log(5e3), 1.0), "eta": fi.Normal(0.0, 1.0)}
    fit = fi.minimize(problem_of(Curve(phases, slopes, unknowns, 2), [0.0, 0.0], 0.08, **prior))
    with pytest.warns(fi.ConvergenceWarning, match="values of mu far below"):
        fi.laplace(fit, search=0)


def test_a_prediction_is_doubted_if_its_linearisation_falls_short():
    V = space(1, 2)
    model = fi.Steady(lambda u, v, p: (u - p.a) * v * ufl.dx, V, {"a": fi.Scalar(0.1)})
    posterior = fi.laplace(fi.Problem(model, fi.Measurements([0.5], [0.0], 1.0)))
    growing = lambda rate: fi.Points([0.5], of=lambda u, p: ufl.exp(rate * u))
    # At 1.96 deviations the prediction has risen by 1.05 or 1.7 times as much as its slope says.
    assert posterior.predict(growing(0.05)).converged
    with pytest.warns(fi.ConvergenceWarning, match="prediction 0 far above"):
        assert not posterior.predict(growing(0.5)).converged
    fit = fi.minimize(posterior.problem)
    assert fi.ellipsoid(fit, growing(0.05)).converged
    with pytest.warns(fi.ConvergenceWarning, match="growth far above"):
        assert not fi.ellipsoid(fit, {"growth": growing(0.5)}).converged


@pytest.mark.parametrize(("mean", "std", "is_short"), [(0.0, 4.0, True), (3.0, 0.5, False)])
def test_a_prediction_of_a_field_is_doubted_if_the_readings_level_off(mean, std, is_short):
    """The readings of exp(m) say nothing of how far m may lie below zero."""
    V = space(1, 60)
    model = fi.Steady(lambda u, v, p: (u - ufl.exp(p.m)) * v * ufl.dx, V, {"m": fi.Field(V, mean)})
    data = fi.Measurements([0.5], [np.exp(mean)], 1.0)
    problem = fi.Problem(
        model, data, prior={"m": fi.Matern(V, std, 0.5, mean=mean)}, discrete_truth=True
    )
    field = fi.Points([0.5], of=lambda u, p: p.m)
    with pytest.warns(fi.ConvergenceWarning, match="far below") if is_short else nullcontext():
        assert fi.laplace(problem).predict(field).converged != is_short


def test_a_prediction_that_grows_fast_is_doubted_though_the_cost_is_nearly_a_parabola():
    V = space(1, 2)
    form = lambda u, v, p: (u - p.a - 0.01 * p.a**5) * v * ufl.dx
    problem = fi.Problem(fi.Steady(form, V, {"a": fi.Scalar(0.1)}), fi.Measurements([0.5], [0], 1))
    # The cost has risen by 1.92 at a = 1.8, where exp(2a) - 1 is 9 times its linearised end.
    posterior = fi.laplace(problem)
    with pytest.warns(fi.ConvergenceWarning, match="prediction 0 far above"):
        posterior.predict(fi.Points([0.5], of=lambda u, p: ufl.exp(2 * p.a)))


@pytest.mark.parametrize(("fold", "is_doubted"), [(2.2, True), (30.0, False)])
def test_a_prediction_is_doubted_if_its_model_has_no_solution_near_an_end(fold, is_doubted):
    V, unknown = space(1, 2), {"a": fi.Scalar(0.1)}
    model = fi.Steady(lambda u, v, p: (u - p.a) * v * ufl.dx, V, unknown)
    posterior = fi.laplace(fi.Problem(model, fi.Measurements([0.5], [0.0], 1.0)))
    form = lambda u, v, p: (u - p.a - 1e-3 * ufl.sqrt(fold - p.a)) * v * ufl.dx
    with pytest.warns(fi.ConvergenceWarning, match="no solution") if is_doubted else nullcontext():
        found = posterior.predict(fi.Points([0.5]), fi.Steady(form, V, unknown))
    assert found.converged != is_doubted
