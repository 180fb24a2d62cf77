"""A Laplace interval has a doubt if the mass of its posterior lies to one side of the mode."""

import numpy as np
import pytest
from toys import Curve, problem_of

import fem_inverse as fi


def scaled_sources(count, spread):
    """Precise readings of `exp(-k) s` are all zero, and the priors of k and s are normal.

    The profile of k is its prior. Integrating out s adds `-count k` to its potential, which moves
    its mean by `count × spread` standard deviations.
    """
    readings = lambda k, *s: np.exp(-k) * np.array(s)
    slopes = lambda k, *s: np.exp(-k) * np.column_stack([-np.array(s), np.eye(count)])
    model = Curve(readings, slopes, {"k": fi.Scalar(0.0), "s": fi.Scalar(np.zeros(count))}, count)
    return problem_of(model, np.zeros(count), 1e-3, k=fi.Normal(0, spread), s=fi.Normal(0, 1))


@pytest.mark.parametrize("count", [10, 40])
def test_the_offset_is_that_of_the_marginal(count):
    with pytest.warns(fi.ConvergenceWarning, match="of k lies perhaps 0.8 standard .* above"):
        fi.laplace(scaled_sources(count, 0.8 / count), search=0)
    assert fi.laplace(scaled_sources(count, 0.3 / count), search=0).converged


def test_curved_readings_move_the_unknown_that_makes_up_for_them():
    """A precise reading holds b at `bend × Σ aᵢ²`, whose mean is `30 bend` and whose mode is 0."""

    def problem(bend):
        readings = lambda b, *a: [b - bend * np.square(a).sum()]
        slopes = lambda b, *a: [[1, *(-2 * bend * np.array(a))]]
        model = Curve(readings, slopes, {"b": fi.Scalar(0.0), "a": fi.Scalar(np.zeros(30))})
        return problem_of(model, [0.0], 1.0, b=fi.Normal(0, 100), a=fi.Normal(0, 1))

    with pytest.warns(
        fi.ConvergenceWarning, match=r"of b lies perhaps 0\.[78]\d* standard .* above"
    ):
        fi.laplace(problem(0.8 / 30), search=0)
    assert fi.laplace(problem(0.2 / 30), search=0).converged
