"""A Laplace interval has a doubt if the room of the other unknowns moves the mass off the mode."""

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
