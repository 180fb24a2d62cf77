"""Each flaw is reported as what it is, and clean data raise no alarm."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support import COMM
from toys import Regression

import fem_inverse as fi
from fem_inverse import noise

MODEL = Regression({"a": lambda x, t: 1.0, "b": lambda x, t: t})
WHERE = fi.Points(np.arange(12.0), np.linspace(0, 1, 200))
EXACT = MODEL.predict(WHERE, a=20.0, b=100.0).reshape(200, 12)
UNKNOWN = fi.Scalar(1.0, log=True)


def normal(seed=0):
    return np.random.default_rng(seed).standard_normal(EXACT.shape)


def fitted(values, sigma=None, **options):
    problem = fi.Problem(MODEL, fi.Measurements(WHERE, values, sigma, **options))
    return fi.minimize(problem, {"a": 20.0, "b": 100.0})


def kinds(fit):
    return {finding.kind: finding for finding in fit.findings}


@pytest.mark.parametrize("sigma", [1.0, UNKNOWN])
def test_outliers_are_named_by_their_lines(sigma, folder):
    values, rows = (EXACT + normal()).ravel(), [17, 480, 1033, 1700, 2391]
    values[rows] += 50
    values[5] = np.nan
    x, t = np.meshgrid(WHERE.x, WHERE.times)
    path = folder / f"heads{COMM.rank}.csv"
    pd.DataFrame({"x": x.ravel(), "time": t.ravel(), "value": values}).to_csv(path, index=False)
    fit = fi.minimize(fi.Problem(MODEL, fi.read_measurements(path, sigma=sigma)))
    assert fit.converged and list(kinds(fit)) == ["outliers"]
    assert all(f"line {row + 2} of " in str(fit) for row in rows) and "StudentT" in str(fit)
    table = fit.residual_table()
    assert sorted(table.loc[list(fit.findings[0].rows)].line) == [row + 2 for row in rows]


@pytest.mark.parametrize("sigma", [1.0, UNKNOWN])
def test_an_outlier_among_few_readings_does_not_hide_in_the_scatter_that_it_causes(sigma):
    where = fi.Points([0.0], np.linspace(0, 1, 15))
    values = MODEL.predict(where) + normal()[:15, 0] + 30 * np.eye(15)[6]
    fit = fi.minimize(fi.Problem(MODEL, fi.Measurements(where, values, sigma)))
    assert [finding.rows for finding in fit.findings] == [(("data", 6),)]


def test_the_pull_of_an_outlier_on_the_fit_is_no_further_finding():
    model, where = Regression({"b": lambda x, t: t}), fi.Points([0.0], np.linspace(0, 1, 60))
    values = model.predict(where, b=100.0) + normal()[:60, 0] + 300 * np.eye(60)[40]
    fit = fi.minimize(fi.Problem(model, fi.Measurements(where, values, 1.0)))
    assert [finding.rows for finding in fit.findings] == [(("data", 40),)]


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_an_understated_sigma_is_overdispersion_alone(unit):
    fit = fitted(unit * (EXACT + 3 * normal()), unit)
    assert list(kinds(fit)) == ["overdispersion"]
    assert fit.findings[0].factor == pytest.approx(3, rel=0.04)


def test_overdispersed_counts_ask_for_the_negative_binomial():
    counts = np.random.default_rng(0).negative_binomial(10, 10 / (10 + EXACT))
    fit = fitted(counts, noise=noise.Poisson())
    assert "NegativeBinomial" in kinds(fit)["overdispersion"].remedy
    assert not fitted(counts, noise=noise.NegativeBinomial(10.0)).findings


def test_a_biased_sensor_is_named_and_not_taken_for_correlation():
    labels = np.tile([f"P{i}" for i in range(12)], 200)
    fit = fitted(EXACT + normal() + 1.5 * (np.arange(12) == 7), UNKNOWN, sensor=labels)
    assert list(kinds(fit)) == ["bias"]
    assert fit.findings[0].culprits[0].startswith("sensor P7: its 200 readings lie 1.")
    # The offset moves the mean of all readings by 1.5 / 12, which is so many standard errors.
    assert fit.findings[0].factor == pytest.approx(1.5 / 12 * 2400**0.5 / fit["sigma"], rel=0.15)


def test_a_biased_experiment_is_named_in_the_place_of_its_sensors():
    offsets = {"dry": 0.0, "wet": 0.6, "cold": 0.0, "warm": 0.0}
    data = {
        name: fi.Measurements(WHERE, EXACT + normal(seed) + offset, 1.0)
        for seed, (name, offset) in enumerate(offsets.items())
    }
    fit = fi.minimize(fi.Problem(dict.fromkeys(data, MODEL), data))
    assert kinds(fit)["bias"].culprits[0].startswith("the experiment 'wet'")
    assert not any("in 'wet'" in culprit for culprit in kinds(fit)["bias"].culprits)


def test_correlation_gives_the_factor_by_which_intervals_are_too_narrow():
    values = EXACT + lfilter([0.6], [1, -0.8], normal(), axis=0)
    correlated = noise.AR1(UNKNOWN, fi.Scalar(0.5, bounds=(0, 0.99)))
    white, right = fitted(values, UNKNOWN), fitted(values, noise=correlated)
    widths = [np.ptp(fi.ellipsoid(fit).intervals()["a"]) for fit in (white, right)]
    assert kinds(white)["correlation"].factor == pytest.approx(widths[1] / widths[0], rel=0.1)
    assert "AR1" in str(white) and not right.findings


def test_noise_that_grows_with_the_prediction_is_not_taken_for_outliers():
    fit = fitted(EXACT * (1 + 0.05 * normal()), UNKNOWN)
    assert list(kinds(fit)) == ["spread"] and "Relative" in str(fit)


def test_the_order_of_the_rows_does_not_matter():
    values = (EXACT + lfilter([0.6], [1, -0.8], normal(), axis=0)).ravel()
    x, t = (a.ravel() for a in np.meshgrid(WHERE.x, WHERE.times))
    order = np.random.default_rng(1).permutation(len(x))
    data = fi.Measurements(x[order], values[order], 0.5, times=t[order])
    one, other = fi.minimize(fi.Problem(MODEL, data)), fitted(values, 0.5)
    assert [f.lines() for f in one.findings] == [f.lines() for f in other.findings] != []


def test_residuals_far_below_sigma_are_no_finding():
    assert not fitted(EXACT + 1e-6 * np.sin(9 * EXACT / 100), 1.0).findings
    assert not fitted(EXACT, 1.0).findings


def test_an_estimated_sigma_is_not_said_to_match_the_noise():
    assert "times the noise" not in str(fitted(EXACT + normal(), UNKNOWN))
    assert "times the noise" in str(fitted(EXACT + normal(), 1.0))


@pytest.mark.serial
def test_clean_data_rarely_raise_an_alarm():
    where, alarms = fi.Points(np.arange(3.0), np.linspace(0, 1, 16)), 0
    for seed in range(100):
        data = fi.simulate(MODEL, where, sigma=1.0, seed=seed)
        alarms += bool(fi.minimize(fi.Problem(MODEL, data)).findings)
    assert alarms <= 5


def test_one_rank_can_print_alone_and_a_stored_fit_prints_the_same(folder):
    fit = fitted(EXACT + 3 * normal(), 1.0)
    again = fi.load(fi.save(fit, folder / "fit.h5"), fit.problem)
    if COMM.rank == 0:
        assert str(again) == str(fit) and "Overdispersion" in str(fit)


@pytest.mark.parametrize("method", [fi.profile, fi.ellipsoid, fi.laplace, fi.sample])
def test_every_interval_says_that_it_is_too_narrow(method, folder):
    where = fi.Points([0.0], np.linspace(0, 1, 60))
    values = MODEL.predict(where) + normal(3)[:60, 0]
    for sigma in (0.25, 2.0):
        fit = fi.minimize(fi.Problem(MODEL, fi.Measurements(where, values, sigma)))
        result = method(fit, **({"ess": 50} if method is fi.sample else {}))
        note = f"too narrow, by about {np.sqrt(fit.chi2 / 58):.2g} times"
        assert result.converged and (note in str(result)) == (sigma < 1)
        assert "too narrow" not in str(result) or sigma < 1
        again = fi.load(fi.save(result, folder / "result.h5"), fit.problem)
        assert (note in str(again)) == (sigma < 1)


@pytest.mark.parametrize("sigma", [1.0, UNKNOWN])
def test_under_correlated_noise_the_reading_after_an_outlier_is_not_blamed(sigma):
    values = EXACT + lfilter([0.8], [1, -0.6], normal(), axis=0)
    values[[40, 90, 91], [3, 5, 5]] += [40, 40, -15]
    fit = fitted(values, noise=noise.AR1(sigma, 0.6))
    assert sorted(row for _, row in kinds(fit)["outliers"].rows) == [483, 1085, 1097]


def test_a_negative_binomial_of_huge_size_is_judged_as_poisson_noise():
    counts, mean = np.random.default_rng(0).poisson(EXACT), EXACT.ravel()
    fits = [fitted(counts, noise=n) for n in (noise.NegativeBinomial(1e20), noise.Poisson())]
    own, expected = (f.problem.noise_at(f.x)["data"].quantile_residuals(mean) for f in fits)
    assert own == pytest.approx(expected, abs=1e-5) and not fits[0].findings
