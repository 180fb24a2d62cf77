"""Quantitative MRI."""

import warnings
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from support import COMM, check_contract

import fem_inverse as fi
from fem_inverse.models.mri.imaging import fourier_samples
from fem_inverse.spaces import Block, Space


@cache
def scanned():
    tissue = fi.phantom(24)
    scan = fi.Scan.simulate(tissue)
    return tissue, scan, {"bloch": scan.sequence, "network": scan.sequence.learn()}


@pytest.mark.serial
@pytest.mark.parametrize(("T1", "T2"), [(0.3, 0.05), (2.5, 0.8)])
def test_the_bloch_map_matches_an_ode_solver(T1, T2):
    angles, TR = np.random.default_rng(0).uniform(-1.5, 1.5, 8), 0.03

    def evolve(m, duration, field, relaxing):
        def rate(t, m):
            return np.cross(m, [field, 0, 0]) - relaxing * (m - [0, 0, 1]) / [T2, T2, T1]

        return solve_ivp(rate, (0, duration), m, "DOP853", rtol=1e-12, atol=1e-13).y[:, -1]

    m, signal = np.array([0, 0, -1.0]), []
    for angle in angles:
        m = evolve(evolve(m, 1, angle, False), TR / 2, 0, True)
        signal.append(m[0] + 1j * m[1])
        m = evolve(m, TR / 2, 0, True)
    assert np.abs(fi.Bloch(angles, TR)(T1, T2) - signal).max() < 1e-10


@pytest.mark.serial
@given(seed=st.integers(0, 10**6), rows=st.integers(2, 7), columns=st.integers(2, 7))
def test_fourier_samples_are_those_of_numpy_and_have_their_transpose(seed, rows, columns):
    rng = np.random.default_rng(seed)
    frames = rng.normal(size=(3, rows, columns))
    mask = rng.random(frames.shape) < 0.7
    at = fourier_samples(Space(COMM, {"frames": Block(frames.size)}), mask).at(frames.ravel())
    assert np.allclose(at.value, np.fft.fft2(1j * frames, norm="ortho")[mask].view(float))
    w = rng.normal(size=len(at.value))
    assert at.adjoint(w) @ frames.ravel() == pytest.approx(w @ at.value)


@pytest.mark.parametrize("signal", ["bloch", "network"])
def test_both_models_keep_the_contract_and_halve_the_error_of_the_dictionary(signal):
    tissue, scan, signals = scanned()
    check_contract(fi.MRI(COMM, scan, signals[signal], start={"T1": 1, "T2": 0.1, "rho": 0.7}))
    result, baseline = fi.sqp(fi.MRI(COMM, scan, signals[signal])), fi.match_dictionary(scan)
    assert result.converged
    for name, image in tissue.items():
        ours, theirs = ((found[name] - image)[tissue["rho"] > 0] for found in (result, baseline))
        assert np.linalg.norm(ours) < np.linalg.norm(theirs) / 2


def test_a_users_centred_arrays_are_fitted_and_stored(folder):
    rng, sequence = np.random.default_rng(1), fi.Bloch(np.radians(45) * (-1) ** np.arange(24), 0.05)
    T1, T2, rho = rng.uniform(0.5, 2, (5, 7)), rng.uniform(0.05, 0.3, (5, 7)), 300.0
    kspace = np.fft.fftshift(np.fft.fft2(rho * sequence(T1, T2), norm="ortho"), axes=(1, 2))
    mask = rng.random(kspace.shape) < 0.6
    scan = fi.Scan(
        np.where(mask, 1j * kspace, np.nan), mask, sequence, 1e-3, centered=True, phase=np.pi / 2
    )
    problem = fi.MRI(COMM, scan)
    loaded = fi.load(fi.save(fi.sqp(problem), folder / "scan.h5"), problem)
    assert np.allclose([loaded["T1"] / T1, loaded["T2"] / T2, loaded["rho"] / rho], 1, atol=1e-4)
    loaded.plot(folder / "scan.png")
    with pytest.raises(ValueError, match="24 flip angles"):
        fi.Scan(kspace[1:], mask[1:], sequence, 1.0)
    with pytest.raises(ValueError, match="start needs"):
        fi.MRI(COMM, scan, start=fi.phantom(8))
    with pytest.raises(ValueError, match="radians"):
        fi.Bloch([45, -45], 0.05)
    with pytest.raises(ValueError, match="seconds"):
        fi.Bloch([0.7, -0.7], 40)


def test_a_wrong_phase_or_centre_is_pointed_out():
    scan = fi.Scan.simulate(fi.phantom(16))
    with pytest.warns(UserWarning, match=r"phase=(0\.70|0\.699)"):
        fi.Scan(np.exp(0.7j) * scan.kspace, scan.mask, scan.sequence, scan.sigma)
    shifted = [np.fft.fftshift(array, axes=(1, 2)) for array in (scan.kspace, scan.mask)]
    with pytest.warns(UserWarning, match="centered=True"):
        fi.Scan(*shifted, scan.sequence, scan.sigma)
    with warnings.catch_warnings(action="error"):
        right = fi.Scan(*shifted, scan.sequence, scan.sigma, centered=True)
    assert np.array_equal(right.kspace, scan.kspace)
