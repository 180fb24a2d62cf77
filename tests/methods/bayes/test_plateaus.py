"""A low plateau of the likelihood holds mass if the bounds or the prior are wide."""

import warnings

import numpy as np
import pytest
import ufl
from scipy import stats
from support import space
from toys import Curve, Linear, problem_of

import fem_inverse as fi

SIGMA = 0.25
"""The reading 1/k is 1 ± 0.25, so the cost levels off at 8 as k grows."""


def resistance(highest=None, log=True, prior=None):
    unknown = fi.Scalar(0.9, log=log, bounds=(0.1, highest))
    model = Curve(lambda k: [1 / k], lambda k: [[-1 / k**2]], {"k": unknown})
    return problem_of(model, [1.0], SIGMA, **({"k": fi.Distribution(prior)} if prior else {}))


def share_beyond(limit, prior):
    k = np.geomspace(0.1, prior.isf(1e-9), 100_001)
    density = k * prior.pdf(k) * stats.norm(1, SIGMA).pdf(1 / k)
    return density[k > limit].sum() / density.sum()


@pytest.mark.parametrize(
    "options, prior",
    [
        ({"highest": 3e3}, stats.uniform(0, 3e3)),
        ({"highest": 3e3, "log": False}, stats.uniform(0, 3e3)),
        ({"prior": stats.halfnorm(scale=3e3)}, stats.halfnorm(scale=3e3)),
    ],
)
def test_chains_give_a_plateau_its_share(options, prior):
    posterior = fi.sample(resistance(**options), ess=200)
    assert posterior.converged
    assert np.mean(posterior.draws["k"] > 30) == pytest.approx(share_beyond(30, prior), abs=0.06)


def test_laplace_doubts_a_plateau_only_if_it_has_mass():
    assert share_beyond(8, stats.uniform(0, 10)) < 0.01
    with pytest.warns(fi.ConvergenceWarning, match="no parabola"):
        assert [doubt.kind for doubt in fi.laplace(resistance(10)).doubts] == ["shape"]
    with pytest.warns(fi.ConvergenceWarning, match="other modes have about"):
        fi.laplace(resistance(3e3))


def test_a_line_that_leaves_the_valley_does_not_pass_for_a_closed_tail():
    """The valley levels off at 8 in a. Beside it the cost at a = 11.3 is 64, as for a Gaussian."""
    bend = np.sqrt(112) / np.tanh(np.sqrt(128) / 4) ** 2
    level, slope = lambda a: np.tanh(a / 4), lambda a: np.cosh(np.clip(a, -99, 99) / 4) ** -2 / 4
    readings = lambda a, b: [4 * level(a), b - bend * level(a) ** 2]
    slopes = lambda a, b: [[4 * slope(a), 0], [-2 * bend * level(a) * slope(a), 1]]
    model = Curve(readings, slopes, {"a": fi.Scalar(0.1), "b": fi.Scalar(0.1)}, 2)
    with pytest.raises(ValueError, match="there is no posterior"):
        fi.sample(problem_of(model, [0.0, 0.0], 1.0))


@pytest.mark.parametrize("highest, has_mass", [(10.0, False), (3e3, True)])
def test_a_plateau_beside_a_field_is_a_doubt(highest, has_mass):
    V = space(1, 4)
    unknowns = {"k": fi.Scalar(0.9, log=True, bounds=(0.1, highest)), "m": fi.Field(V)}
    model = fi.Steady(lambda u, v, p: (u - 1 / p.k - p.m) * v * ufl.dx, V, unknowns)
    prior = {"m": fi.Matern(V, std=0.01, length=0.5)}
    fit = fi.minimize(fi.Problem(model, fi.Measurements([0.5], [1.0], SIGMA), prior=prior))
    with warnings.catch_warnings(action="ignore", category=fi.ConvergenceWarning):
        results = [fi.laplace(fit), fi.sample(fit, 8, warmup=0)]
    for result in results:
        assert ("modes" in [doubt.kind for doubt in result.doubts]) == has_mass


@pytest.mark.parametrize("has_prior", [True, False])
@pytest.mark.parametrize("log", [True, False])
def test_laplace_gives_a_noise_level_its_exact_marginal(has_prior, log):
    """For a mean, the squares over σ² have n - 1 degrees of freedom, or n - 2 if σ is flat."""
    model = Linear(np.ones((24, 1)), {"a": fi.Scalar(0.1)})
    values = np.random.default_rng(0).normal(size=24)
    level = fi.Scalar(1.0, log=log, bounds=(1e-3, 1e3))
    prior = {"sigma": fi.Distribution(stats.loguniform(1e-5, 1e5))} if has_prior else {}
    exact = np.sqrt(24 * values.var() / stats.chi2(22 + has_prior).isf([0.05, 0.95]))
    found = fi.laplace(problem_of(model, values, level, **prior)).interval("sigma", 0.9)
    assert found == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("readings, is_doubted", [(5, True), (12, True), (30, False)])
def test_students_tails_are_no_plateau_but_a_doubt_of_the_gaussian(readings, is_doubted):
    model = Linear(np.ones((readings, 1)), {"a": fi.Scalar(0.1, bounds=(-1e3, 1e3))})
    values, level = np.random.default_rng(0).normal(size=readings), fi.Scalar(1.0, log=True)
    problem = problem_of(model, values, level, sigma=fi.Distribution(stats.loguniform(1e-5, 1e5)))
    with warnings.catch_warnings(action="ignore", category=fi.ConvergenceWarning):
        found = fi.laplace(problem)
    assert [doubt.kind for doubt in found.doubts] == ["noise_level"] * is_doubted
    assert "no other mode" in found.checked
