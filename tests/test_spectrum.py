"""The low-rank eigensolver, against spectra that are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COMM

from fem_inverse.spaces import Block, Space
from fem_inverse.spectrum import eigenpairs


def pencil(values, seed=0):
    """H, R⁻¹ and the space of a pencil with these eigenvalues, and dense H and R."""
    rng, n = np.random.default_rng(seed), len(values)
    root = np.linalg.qr(rng.standard_normal((n, n)))[0] * np.logspace(-1, 1, n)
    H, R = root.T * values @ root, root.T @ root
    C = np.linalg.inv(R)
    return (lambda x: x @ H, lambda w: w @ C, Space(COMM, {"x": Block(n)})), H, R


@pytest.mark.parametrize("tolerance", [1e-2, 1e-8])
def test_the_last_eigenvalue_is_as_accurate_as_asked(tolerance):
    exact = np.arange(1, 501) ** -0.5  # so slow a decay defeats fixed oversampling
    found = eigenpairs(*pencil(exact)[0], rank=30, tolerance=tolerance)
    assert found.converged and found.actions < 400
    assert np.allclose(found.values, exact[:30], rtol=tolerance, atol=0)
    assert (np.abs(found.values - exact[:30]) <= found.residuals + 1e-11).all()
    assert found.remainder == pytest.approx(exact[30], rel=tolerance)


@given(st.integers(1, 80), st.integers(0, 80), st.floats(0.1, 8), st.integers(0, 99))
def test_all_eigenvalues_above_a_threshold_are_found(n, nonzero, decades, seed):
    rng = np.random.default_rng(seed)
    exact = 10 ** rng.uniform(-2, decades, n) * rng.choice([-1, 1], n) * (np.arange(n) < nonzero)
    operators, H, R = pencil(exact, seed)
    found = eigenpairs(*operators, above=0.1, tolerance=1e-5)
    wanted = sorted(exact[np.abs(exact) > 0.1], key=abs, reverse=True)
    assert found.converged and np.allclose(found.values, wanted, rtol=1e-4)
    assert np.allclose(found.vectors @ R @ found.vectors.T, np.eye(len(wanted)), atol=1e-8)
    assert np.allclose(found.vectors @ R, found.duals, atol=1e-7)
    reduced = found.vectors @ H @ found.vectors.T
    assert np.allclose(reduced, np.diag(found.values), atol=1e-8 * 10**decades)


def test_an_eigenvalue_with_more_copies_than_the_block_is_found_whole():
    found = eigenpairs(*pencil(np.repeat([5.0, 0.0], [20, 180]))[0], above=1.0)
    assert np.allclose(found.values, np.full(20, 5.0))


def test_a_rank_that_is_cut_short_is_not_converged():
    found = eigenpairs(*pencil(1 / np.arange(1, 201))[0], above=0.01, max_rank=10)
    assert not found.converged and found.remainder == pytest.approx(1 / 11, rel=1e-3)
