"""A prior of one's own for a field needs no preconditioner, in any units."""

import numpy as np
import pytest
from dolfinx import fem
from support import space
from ufl import dx

import fem_inverse as fi

SENSORS = np.linspace(0.125, 0.875, 7)
SOLVERS = [fi.minimize, lambda problem: fi.minimize(problem, method="lbfgs"), fi.sqp]


class Plain(fi.Prior):
    """The cost of another prior, and nothing else of it."""

    def __init__(self, prior):
        self.prior = prior

    def at(self, x, space):
        return self.prior.at(x, space)


def problem_in(unit, own):
    V = space(1, 8)
    scale = fem.Constant(V.mesh, unit)
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - (p.f / scale + p.g) * v) * dx
    pde = fi.Steady(form, V, {"f": fi.Field(V), "g": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, 0.0)])
    data, prior = fi.Measurements(SENSORS, np.sin(5 * SENSORS) / 20, 0.01), fi.H1(V, unit**-2)
    prior = 0.5 * (Plain(prior) if own else prior)
    return fi.Problem(pde, data, prior={"f": prior}, discrete_truth=True)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("solver", SOLVERS)
def test_fits_and_intervals_are_those_of_the_same_prior_with_a_preconditioner(solver, unit):
    reference, fit = fi.minimize(problem_in(1.0, own=False)), solver(problem_in(unit, own=True))
    assert fit.converged
    assert fit.cost == pytest.approx(reference.cost, rel=1e-7)
    expected = fi.ellipsoid(reference).intervals()["g"]
    for method in (fi.ellipsoid, fi.profile):
        assert [*method(fit).intervals()["g"]] == pytest.approx(expected, rel=2e-3)
