import numpy as np
import pytest
from support import COMM, close, space

import fem_inverse as fi
from fem_inverse.spaces import Space


def value(penalty, V, function):
    field = fi.Field(V, function)
    return penalty.at(field.initial, Space(COMM, {"m": field.block})).value[0]


def test_penalties_are_the_norms_that_they_name():
    V, square = space(2, 4, ("P", 2)), lambda x: x[0] ** 2
    assert value(fi.L2(V, 6.0), V, square) == pytest.approx(3 / 5)
    assert value(fi.L2(V, 2.0, mean=lambda x: x[0]), V, square) == pytest.approx(1 / 30)
    assert value(fi.H1(V, 2.0, length=np.inf), V, square) == pytest.approx(4 / 3)
    assert value(fi.H1(V, 2.0, length=0.5), V, square) == pytest.approx(4 / 3 + 4 / 5)
    cells = space(1, 8, ("DG", 0))
    assert value(fi.H1(cells, 2.0, length=np.inf), cells, lambda x: x[0]) == pytest.approx(7 / 8)


@pytest.mark.parametrize(("dimension", "n"), [(1, 200), (2, 96)])
def test_matern_has_the_variance_and_correlation_asked_for(dimension, n):
    V = space(dimension, n)
    prior, field = fi.Matern(V, std=2.0, length=0.25), fi.Field(V)
    x = V.tabulate_dof_coordinates()[: field.block.size, :dimension]
    units = (
        np.array([np.isclose(x, [a, 0.5][:dimension]).all(axis=1) for a in (0.5, 0.75, 0)]) * 1.0
    )
    covariance = COMM.allreduce(prior.preconditioner(field.initial, None)(units) @ units.T)
    assert np.sqrt(covariance[0, 0]) == pytest.approx(2.0, rel=0.02)
    assert covariance[0, 1] / covariance[0, 0] == pytest.approx(0.14, abs=0.01)
    assert np.sqrt(covariance[2, 2]) == pytest.approx(2.0, rel=0.2)


def test_a_scaled_penalty_is_the_penalty_with_that_weight():
    V = space(2, 4)
    field = fi.Field(V, lambda x: np.sin(3 * x[0]))
    x, own = field.initial, Space(COMM, {"m": field.block})
    scaled, direct = np.float64(2) * (fi.H1(V, 1.0, mean=0.3) * 3), fi.H1(V, 6.0, mean=0.3)

    def everything(penalty):
        at, one, rows = penalty.at(x, own), np.ones(1), own.normal(0, 2)
        actions = penalty.precision(rows), penalty.preconditioner(x, None)(rows)
        return at.value, at.adjoint(one), at.curvature(one, rows, True), *actions

    assert all(map(close, everything(scaled), everything(direct)))
    with pytest.raises(ValueError, match="positive"):
        0 * direct
