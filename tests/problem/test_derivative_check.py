"""The check of derivatives gives the same verdict in any units."""

import numpy as np
import pytest
from invariance import COMBINED, REFERENCE
from support import COMM

import fem_inverse as fi
from fem_inverse.maps import Explicit
from fem_inverse.spaces import Block


class Growth(fi.Map):
    """`exp(a / unit)`, with a curvature that is too large by the factor `error`."""

    domain, codomain = (fi.Space(COMM, {name: Block(1)}) for name in "ay")

    def __init__(self, unit, error):
        self.unit, self.error = unit, error

    def at(self, a):
        y = np.exp(a / self.unit)
        slope = lambda d: d * y / self.unit
        curvature = lambda w, d, exact: exact * self.error * slope(w * d) / self.unit
        return Explicit(y, slope, slope, curvature)


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("error", [1.0, 1.1])
def test_an_unknown_that_starts_at_zero_is_checked_in_any_units(unit, error):
    model = fi.MapModel(Growth(unit, error), {"a": fi.Scalar(0.0)})
    problem = fi.Problem(model, fi.Measurements(fi.Output(), [2.0], 0.1))
    assert fi.check_derivatives(problem, show=False).passed == (error == 1)


@pytest.mark.parametrize("variant", [REFERENCE, *COMBINED], ids=["reference", "up", "down"])
def test_the_orders_of_a_pde_are_measured_in_any_units(variant):
    check = fi.check_derivatives(variant.problem(), show=False)
    assert check.passed
    assert [check.gradient_order, check.hessian_order] == pytest.approx([2, 3], abs=0.15)
