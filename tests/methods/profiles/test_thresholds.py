"""Intervals with an estimated noise level, against the textbook intervals of linear regression."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from invariance import REFERENCE
from scipy import stats
from toys import Linear

import fem_inverse as fi
from fem_inverse import maps
from fem_inverse.spaces import Block

SIGMA = fi.Scalar(1.0, log=True)


def regression(seed, readings, size):
    rng = np.random.default_rng(seed)
    design, values = rng.standard_normal((readings, size)), rng.standard_normal(readings)
    model = Linear(design, {"a": fi.Scalar(np.ones(size))})
    fit = fi.minimize(fi.Problem(model, fi.Measurements(np.arange(readings), values, SIGMA)))
    centre, (squares,) = np.linalg.lstsq(design, values)[:2]
    return fit, centre, squares, squares / (readings - size) * np.linalg.inv(design.T @ design)


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(2, 20), st.sampled_from([0.5, 0.95]))
def test_a_regression_has_students_interval_and_sigma_that_of_chi2(seed, size, freedom, level):
    fit, centre, squares, covariance = regression(seed, size + freedom, size)
    student = stats.t(freedom, centre[0], np.sqrt(covariance[0, 0])).interval(level)
    sigma = np.sqrt(squares / np.array(stats.chi2(freedom).interval(level)))[::-1]
    for method in (fi.profile, fi.ellipsoid):
        found = method(fit, ["a[0]", "sigma"]).intervals(level)
        assert list(found["a[0]"]) == pytest.approx(student, abs=2e-3 * np.ptp(student))
        assert list(found["sigma"]) == pytest.approx(sigma, abs=2e-3 * np.ptp(sigma))


def test_the_joint_region_of_a_regression_is_fishers(folder):
    fit, centre, _, covariance = regression(0, 7, 2)
    region = fi.ellipsoid(fit, "a")
    assert region.covariance == pytest.approx(covariance, rel=1e-5)
    edge = np.linalg.cholesky(covariance) @ [0.6, 0.8] * np.sqrt(2 * stats.f(2, 5).ppf(0.95))
    for factor in (0.99, 1.01):
        values = dict(zip(["a[0]", "a[1]"], centre + factor * edge, strict=True))
        assert region.contains(values) == (factor < 1)
    for result in (region, fi.profile(fit)):
        loaded = fi.load(fi.save(result, folder / "result.h5"), fit.problem)
        assert loaded.intervals() == result.intervals()


def test_two_noise_levels_give_welchs_interval_for_a_difference():
    rng = np.random.default_rng(3)
    samples = {"few": rng.normal(0, 2, 4), "many": rng.normal(1, 0.5, 12)}
    unknowns = {"a": fi.Scalar([0.0, 0.0])}  # The first mean is the second plus a[0].
    model = Linear([[1, 1]] * 4 + [[0, 1]] * 12, unknowns)
    whole = model.observe({"data": None})
    blocks = fi.Space(model.comm, {name: Block(len(values)) for name, values in samples.items()})
    model.observe = lambda *_: maps.Linear(whole.codomain, blocks, np.array, np.array) @ whole
    data = {
        name: fi.Measurements(np.arange(len(values)), values, {f"sigma {name}": SIGMA})
        for name, values in samples.items()
    }
    fit = fi.minimize(fi.Problem(model, data))
    welch = stats.ttest_ind(*samples.values(), equal_var=False).confidence_interval()
    assert fi.ellipsoid(fit, "a[0]").intervals()["a[0]"] == pytest.approx(welch, rel=1e-5)
    assert list(fi.profile(fit, "a[0]").interval()) == pytest.approx(
        welch, abs=0.01 * np.ptp(welch)
    )


def test_a_field_takes_the_trace_of_its_hat_matrix_from_the_degrees_of_freedom():
    problem = REFERENCE.problem("kf", estimate_sigma=True)
    fit = fi.minimize(problem)
    # The hat matrix, by dense algebra on the whole problem in each rank.
    alone = type(REFERENCE)(alone=True).problem("kf", estimate_sigma=True)
    x, identity = fi.minimize(alone).x, np.eye(alone.space.size)
    jacobian = alone.forward.at(x).tangent(identity).T / fit["sigma"]
    hat = jacobian @ np.linalg.solve(alone.at(x).gauss_newton(identity), jacobian.T)
    (pivot,) = fi.ellipsoid(fit, "sigma").pivots
    assert pivot.freedom == pytest.approx(20 - np.trace(hat), rel=1e-3)


def test_noise_that_turns_out_to_be_gaussian_still_gives_an_interval():
    values, sigma = np.linspace(-1, 1, 12), 0.7  # Their tails are lighter than any Student's.
    noise = fi.noise.StudentT(sigma, dof=fi.Scalar(4.0, log=True))
    model = Linear(np.ones((12, 1)), {"a": fi.Scalar(0.5)})
    with pytest.warns(fi.ConvergenceWarning, match="dof"):
        fit = fi.minimize(fi.Problem(model, fi.Measurements(np.arange(12), values, noise=noise)))
        low, high = fi.profile(fit, "a").interval()
    # It lies between the intervals for a known and for an estimated noise level.
    assert 1.95 < (high - low) / 2 / (sigma / np.sqrt(12)) < stats.t(11).ppf(0.975) * 1.05
