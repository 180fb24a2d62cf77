import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fem_inverse.methods.surrogates.expansion import Expansion
from fem_inverse.methods.surrogates.polynomials import Basis

pytestmark = pytest.mark.serial


@pytest.mark.parametrize(
    ("distribution", "tolerance"),
    [
        (stats.uniform(14.7, 0.6), 1e-12),
        (stats.norm(1, 2), 1e-12),
        (stats.beta(0.5, 3), 1e-10),
        (stats.gamma(2.5, scale=3), 1e-10),
        (stats.truncnorm(-1, 2, loc=3), 1e-10),
        (stats.triang(0.3), 1e-6),  # its kink limits the quadrature
        (stats.binom(9, 0.4), 1e-12),
        (stats.rv_discrete(values=([1, 2, 4.5, 7, 8], [0.1, 0.2, 0.3, 0.2, 0.2]))(), 1e-12),
    ],
)
def test_gauss_rules_give_the_moments(distribution, tolerance):
    points, weights = Basis.of([distribution], 3).gauss()
    for order in range(8):
        assert weights @ points[:, 0] ** order == pytest.approx(
            distribution.moment(order), rel=tolerance
        )


def test_log_normal_and_log_uniform_variables_enter_by_their_logarithm():
    distributions = [stats.lognorm(0.5, scale=2), stats.loguniform(0.1, 3)]
    basis = Basis.of(distributions, 14)
    points, weights = basis.gauss()
    expansion = Expansion.fit(basis, points, points, weights)
    assert expansion.mean == pytest.approx([d.mean() for d in distributions], rel=1e-12)
    assert expansion.variance == pytest.approx([d.var() for d in distributions], rel=1e-10)


def test_ishigamis_function_has_its_known_variance_and_indices():
    basis = Basis.of([stats.uniform(-np.pi, 2 * np.pi)] * 3, 12)
    x, weights = basis.design()
    assert len(x) == 2 * len(basis)
    values = np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2
    expansion = Expansion.fit(basis, x, values, weights)
    parts = np.array([(1 + np.pi**4 / 50) ** 2 / 2, 49 / 8, 0])
    interaction = 0.01 * np.pi**8 * 8 / 225
    variance = parts.sum() + interaction
    assert (expansion.mean, expansion.variance) == pytest.approx((3.5, variance), rel=1e-4)
    assert expansion.sobol() == pytest.approx(parts / variance, abs=1e-4)
    assert expansion.sobol(total=True)[2] == pytest.approx(interaction / variance, abs=1e-4)


@given(st.integers(1, 6), st.integers(0, 4), st.integers(0, 99))
def test_the_design_recovers_any_polynomial(count, degree, seed):
    rng = np.random.default_rng(seed)
    families = [stats.norm(1, 3), stats.uniform(-2, 1), stats.lognorm(0.3)]
    basis = Basis.of([families[i] for i in rng.integers(3, size=count)], degree)
    points, weights = basis.design()
    coefficients = rng.normal(size=(len(basis), 2, 3))
    found = Expansion.fit(basis, points, np.tensordot(basis(points), coefficients, 1), weights)
    assert np.allclose(found.coefficients, coefficients, atol=1e-9)


def test_leave_one_out_is_what_refitting_gives():
    basis, x = Basis.of([stats.uniform()], 2), np.random.default_rng(0).random(9)
    others = ~np.eye(9, dtype=bool)
    refits = [np.polyval(np.polyfit(x[o], np.exp(x[o]), 2), x[~o][0]) for o in others]
    expected = np.sqrt(np.mean((refits - np.exp(x)) ** 2))
    assert Expansion.fit(basis, x, np.exp(x)).leave_one_out == pytest.approx(expected)
    assert "too few runs" in repr(Expansion.fit(basis, x[:3], x[:3]))


def test_bad_requests_are_refused():
    basis = Basis.of([stats.uniform()], 2)
    with pytest.raises(ValueError, match="too heavy"):
        Basis.of([stats.t(5)], 4)
    with pytest.raises(TypeError, match="frozen SciPy"):
        Basis.of([stats.norm], 4)
    with pytest.raises(MemoryError, match="Lower the degree"):
        Basis.of([stats.norm()] * 64, 8)
    with pytest.raises(ValueError, match="do not determine"):
        Expansion.fit(basis, [0.1, 0.1, 0.3], [1, 1, 2])
    with pytest.raises(ValueError, match="outside the region"):
        Expansion.fit(basis, [0.1, 0.2, 0.3], [1, 1, 2])([1.5])
