"""A result on a surrogate counts the error of the time steps that the surrogate was built on."""

import numpy as np
import pytest
from scipy import optimize
from support import space
from ufl import dx

import fem_inverse as fi


def test_steps_that_are_too_long_for_the_noise_that_was_found_are_noticed_and_refined():
    t = np.linspace(0.2, 2, 10)
    values = np.exp(-2 * t) + 1e-3 * np.cos(40 * t)
    (best,), ((variance,),) = optimize.curve_fit(lambda t, k: np.exp(-k * t), t, values, [2.0])
    decay, k = lambda u, u_t, v, p, t: (u_t + p.k * u) * v * dx, fi.Scalar(1.8, bounds=(1.5, 2.5))
    pde = fi.Transient(decay, space(1, 4), {"k": k}, times=[0, 2], initial=1.0)
    data = fi.Measurements(fi.Points([0.5], t), values, fi.Scalar(0.1, log=True))
    problem = fi.Problem(pde, data, discrete_truth=True)
    cheap = problem.replace(model=fi.polynomial_chaos(problem, degree=5, tests=4))
    with pytest.warns(fi.ConvergenceWarning, match="times the noise"):
        assert abs(fi.minimize(cheap)["k"] - best) > np.sqrt(variance)
    posterior = fi.sample(cheap, ess=100)
    assert posterior.converged
    assert posterior.mean["k"] == pytest.approx(best, abs=0.5 * np.sqrt(variance))
