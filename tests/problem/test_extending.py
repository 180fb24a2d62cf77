"""A user's own model, noise and prior give what SciPy's densities give by brute force."""

from functools import cache

import numpy as np
import pytest
from extending import own
from scipy import optimize, stats

import fem_inverse as fi

T = own.where.times
Y = np.exp(-2 * T) + 0.02 * stats.t(4).rvs(len(T), random_state=1) + 0.5 * (np.arange(len(T)) == 3)


def cost(rate, scale):
    rate, scale = np.broadcast_arrays(rate, scale)
    readings = stats.t.logpdf(Y, 4, np.exp(-rate[..., None] * T), scale[..., None]).sum(axis=-1)
    return -readings - stats.gamma.logpdf(rate, 3) - stats.gamma.logpdf(scale, 2, scale=1 / 20)


@cache
def fitted():
    data = fi.Measurements(own.where, Y, noise=own.noise)
    prior = {"rate": own.Gamma(3, 1.0), "scale": own.Gamma(2, 20.0)}
    return fi.minimize(fi.Problem(own.model, data, prior=prior))


def profiled(rate):
    return optimize.minimize_scalar(lambda s: cost(rate, np.exp(s)), (-5, -3))


@pytest.mark.parametrize("method", ["newton", "gauss_newton", "lbfgs"])
def test_the_fit_is_the_mode(method):
    fit = fi.minimize(fitted().problem, method=method)
    rate = optimize.minimize_scalar(lambda rate: profiled(rate).fun, (1.9, 2.1)).x
    assert fit.converged
    assert [fit["rate"], fit["scale"]] == pytest.approx([rate, np.exp(profiled(rate).x)], rel=1e-5)


def test_the_profile_ends_where_the_likelihood_ratio_says():
    fit = fitted()
    found = fi.profile(fit)
    rises = [
        profiled(end).fun - cost(fit["rate"], fit["scale"]) for end in found["rate"].interval()
    ]
    assert found.converged
    # The scale is estimated, so the threshold is that of Student's t for 20 readings and one rate.
    threshold = 20 / 2 * np.log1p(stats.t.ppf(0.975, 19) ** 2 / 19)
    assert rises == pytest.approx([threshold] * 2, rel=0.01)


def test_laplace_has_the_curvature_of_the_cost():
    fit, steps = fitted(), 1e-4 * np.eye(2)
    f = lambda step: cost(*np.exp(fit.x + step))
    hessian = [[f(a + b) - f(a - b) - f(b - a) + f(-a - b) for a in steps] for b in steps]
    expected = np.diag(np.linalg.inv(np.array(hessian) / 4e-8))
    assert fi.laplace(fit, hessian="full").variance() == pytest.approx(expected, rel=1e-3)


def test_the_chains_have_the_posterior_of_a_quadrature():
    grid = {"rate": np.linspace(1.5, 2.6, 120)[:, None], "scale": np.linspace(4e-3, 0.09, 120)}
    density = np.exp(-cost(**grid))
    density /= density.sum()
    posterior = fi.sample(fitted().problem, ess=1000, seed=0)
    assert posterior.converged
    for name, values in grid.items():
        mean = np.sum(density * values)
        std = np.sqrt(np.sum(density * (values - mean) ** 2))
        assert posterior.draws[name].mean() == pytest.approx(mean, abs=4 * std / np.sqrt(1000))
        assert posterior.draws[name].std() == pytest.approx(std, rel=0.12)
