"""Posteriors that do not exist, because an unknown has no prior and its likelihood levels off."""

import numpy as np
import pytest
from scipy import stats
from toys import Curve, problem_of

import fem_inverse as fi

SATURATING = {
    "1/c": (lambda c: 1 / c, lambda c: -1 / c**2, {"log": True}, "grows"),
    "exp(-c)": (lambda c: np.exp(1 - c), lambda c: -np.exp(1 - c), {}, "grows"),
    "exp(c)": (lambda c: np.exp(c - 1), lambda c: np.exp(c - 1), {}, "falls"),
}


def saturating(case, rise, bounds=(None, None), **prior):
    """Readings of f(c) + b and of b. With f = 0 and the best b, the cost is `rise`."""
    f, slope, options, _ = SATURATING[case]
    unknowns = {"b": fi.Scalar(0.3), "c": fi.Scalar(1.0, bounds=bounds, **options)}
    model = Curve(
        lambda b, c: [f(c) + b, b], lambda b, c: [[1, slope(c)], [1, 0]], unknowns, readings=2
    )
    return problem_of(model, [1.0, 0.0], (4 * rise) ** -0.5, **prior)


@pytest.mark.parametrize("case", SATURATING)
def test_a_plateau_is_found_with_its_height_and_its_unknown(case):
    message = f"no posterior: as 'c' {SATURATING[case][3]} .* levels off"
    with pytest.raises(ValueError, match=rf"{message} (10|9\.9\d) above"):
        fi.sample(saturating(case, 10))
    with pytest.warns(fi.ConvergenceWarning, match=f"{message} 35 above"):
        results = [fi.laplace(saturating(case, 35)), fi.sample(saturating(case, 35), 40, warmup=32)]
    assert all("improper" in [doubt.kind for doubt in result.doubts] for result in results)


@pytest.mark.filterwarnings("ignore:.*no parabola")
@pytest.mark.parametrize("case", SATURATING)
def test_a_prior_or_bounds_or_sharp_data_close_the_tail(case):
    for closing in ({"c": fi.Distribution(stats.gamma(2))}, {"bounds": (1e-3, 8)}):
        # A cost that levels off so low is too skew for a Gaussian, but has a posterior.
        doubts = fi.laplace(saturating(case, 10, **closing)).doubts
        assert {doubt.kind for doubt in doubts} <= {"shape"}
    assert fi.laplace(saturating(case, 80)).converged


def test_a_curved_ridge_and_an_unknown_without_effect_are_refused_by_name():
    unknowns = {"a": fi.Scalar(1.0), "b": fi.Scalar(1.0, bounds=(0, 2))}
    ridge = Curve(lambda a, b: [a * b], lambda a, b: [[b, a]], unknowns)
    with pytest.raises(ValueError, match="as 'a' grows"):
        fi.sample(problem_of(ridge, [1.0], 1e-3))
    idle = Curve(lambda a, b: [b], lambda a, b: [[0, 1]], unknowns)
    for method, message in [(fi.sample, "as 'a' grows"), (fi.laplace, r"of \['a'\] open")]:
        with pytest.raises(ValueError, match=message):
            method(problem_of(idle, [1.0], 0.1))


def test_an_estimated_noise_level_lowers_the_plateau():
    values = 1 + 0.05 * np.array([1, -1] * 3)
    unknowns = {"c": fi.Scalar(1.0, log=True)}
    model = Curve(lambda c: [1 / c] * 6, lambda c: [[-1 / c**2]] * 6, unknowns, readings=6)
    assert fi.laplace(problem_of(model, values, 0.05)).converged
    with pytest.warns(fi.ConvergenceWarning, match=f"levels off {3 * np.log(401):.3g} above"):
        fi.laplace(problem_of(model, values, fi.Scalar(0.1, log=True)))


def test_a_linear_model_costs_one_solve_for_each_tail():
    calls = []
    model = Curve(lambda c: calls.append(c) or [c], lambda c: [[1]], {"c": fi.Scalar(1.0)})
    counts = []
    for prior in ({}, {"c": fi.Normal(0, 10)}):
        fit = fi.minimize(problem_of(model, [2.0], 0.1, **prior))
        calls.clear()
        assert fi.laplace(fit).converged
        counts.append(len(calls))
    assert counts[0] <= counts[1] + 3  # two tails, and the mode once


@pytest.mark.parametrize("sigma", [0.1, 1e-4])
@pytest.mark.parametrize("t", [np.zeros(1), np.linspace(0, 2, 4)])
def test_a_phase_without_bounds_has_no_posterior(t, sigma):
    def sampled(bounds):
        unknowns = {"a": fi.Scalar(0.4, bounds=bounds)}
        wave = Curve(lambda a: np.sin(t + a), lambda a: np.cos(t + a)[:, None], unknowns, len(t))
        return fi.sample(problem_of(wave, np.sin(t + 0.5), sigma), ess=50)

    with pytest.warns(fi.ConvergenceWarning, match="repeats itself as 'a' changes by 6.28"):
        sampled((None, None))
    assert sampled((-1.5, 1.5)).converged


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("wide_prior", [False, True])
def test_laplace_doubts_a_fit_at_which_the_readings_have_no_slope(unit, wide_prior):
    square = Curve(
        lambda a: [(a / unit) ** 2], lambda a: [[2 * a / unit**2]], {"a": fi.Scalar(unit)}
    )
    prior = {"a": fi.Normal(0, 10 * unit)} if wide_prior else {}
    with pytest.warns(fi.ConvergenceWarning, match="standard deviations are too large"):
        fi.laplace(problem_of(square, [-0.05], 0.1, **prior))
    assert fi.laplace(problem_of(square, [1.0], 0.1, **prior), search=False).converged
