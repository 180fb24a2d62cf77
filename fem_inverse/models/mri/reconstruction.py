"""Quantitative MRI: relaxation times and proton density from undersampled Fourier data."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.maps import on_rows
from fem_inverse.problem.map_model import MapModel, Output
from fem_inverse.problem.measurements import Measurements
from fem_inverse.problem.objective import Objective
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Scalar
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Action, Array, Mask

from .bloch import Bloch, LearnedBloch
from .imaging import TISSUE, ImageH1, Magnetization, fourier_samples

CORRELATION_PIXELS = 4.0
"""In pixels: where there is no signal, the images return to their means over this distance."""


class Scan:
    """Cartesian k-space data, one frame for each pulse.

    Args:
        kspace: Complex, of shape (pulses, rows, columns): `fft2(image, norm="ortho")` of each
            frame. Entries outside the mask are ignored.
        mask: True where k-space was sampled; one for each frame, or one for all.
        sequence: The pulses that were played.
        sigma: The standard deviation of the noise in the real and in the imaginary part.
        centered: Whether frequency zero is in the middle, as after `fftshift`, and not first.
        phase: The receiver's, in radians: the data are `exp(i phase)` times the model's signal.
    """

    def __init__(
        self,
        kspace: ArrayLike,
        mask: ArrayLike,
        sequence: Bloch,
        sigma: float,
        *,
        centered: bool = False,
        phase: float = 0.0,
    ) -> None:
        data, sampled = np.exp(-1j * phase) * np.asarray(kspace, complex), np.asarray(mask)
        pulses = len(sequence.flip_angles)
        if data.ndim != 3 or len(data) != pulses or min(data.shape[1:]) < 2:
            raise ValueError(
                f"kspace has shape {data.shape}. With {pulses} flip angles it must be "
                f"({pulses}, rows, columns)."
            )
        if sampled.shape not in (data.shape, data.shape[1:]) or not np.isin(sampled, (0, 1)).all():
            raise ValueError(
                f"The mask must be boolean, of shape {data.shape} or {data.shape[1:]}."
            )
        sampled = np.broadcast_to(sampled.astype(bool), data.shape)
        if not (np.isfinite(data[sampled]).all() and data[sampled].any()):
            raise ValueError("The sampled entries of kspace must be finite, and not all zero.")
        if not 0 < sigma < np.inf:
            raise ValueError(f"sigma must be a positive number, not {sigma}.")
        shift = (lambda a: np.fft.ifftshift(a, axes=(1, 2))) if centered else np.array
        self.kspace, self.mask = shift(np.where(sampled, data, 0)), shift(sampled)
        self.sequence, self.sigma, self.shape = sequence, float(sigma), data.shape[1:]
        if doubt := self._doubt(centered, phase):
            warnings.warn(doubt, stacklevel=2)

    def _doubt(self, centered: bool, phase: float) -> str | None:
        """A warning if the data seem to follow another convention for the centre or the phase.

        The model's signal is imaginary, and an image has most of its power at frequency zero. Power
        counts as signal where it is above that of five standard deviations of the noise.
        """
        zero, middle = self.kspace[:, 0, 0], self.kspace[:, self.shape[0] // 2, self.shape[1] // 2]
        power = lambda samples: np.sum(np.abs(samples) ** 2)
        noise = 25 * self.sigma**2 * len(zero)
        if power(middle) > 4 * power(zero) + noise:
            return f"The highest frequency is stronger than zero. Try centered={not centered}."
        if power(zero.real) > 0.01 * power(zero) + noise:
            found = (phase + np.angle(-np.sum(zero**2)) / 2) % np.pi
            return (
                "The model's signal is imaginary, but that of the data is not. Try "
                f"phase={found:.3f} or phase={found - np.pi:.3f}."
            )
        return None

    @classmethod
    def simulate(
        cls,
        tissue: Mapping[str, Array],
        sequence: Bloch | None = None,
        *,
        share: float = 0.25,
        sigma: float = 0.005,
        seed: int = 0,
    ) -> "Scan":
        """A noisy scan of the images T1, T2 and rho.

        Each frame samples a `share` of the rows of k-space, at random, and low frequencies more
        often. The default sequence has 32 alternating pulses of 40°, 40 ms apart.
        """
        sequence = sequence or Bloch(np.radians(40) * (-1.0) ** np.arange(32), 0.04, T2=(0.02, 1.0))
        if not 0 < share <= 1:
            raise ValueError(f"share must lie between 0 and 1, not {share}.")
        frames = tissue["rho"] * sequence(tissue["T1"], tissue["T2"])
        rng, rows = np.random.default_rng(seed), frames.shape[1]
        waits = rng.exponential(np.abs(np.fft.fftfreq(rows)) + 0.02, frames.shape[:2])
        sampled = waits.argsort(axis=1).argsort(axis=1) < share * rows
        noise = rng.normal(0, sigma, (2, *frames.shape))
        kspace = np.fft.fft2(frames, norm="ortho") + noise[0] + 1j * noise[1]
        return cls(kspace, np.broadcast_to(sampled[..., None], frames.shape), sequence, sigma)


def match_dictionary(scan: Scan, size: int = 64) -> dict[str, Array]:
    """The images T1, T2 and rho of magnetic resonance fingerprinting. Not collective.

    The samples that were not taken are filled with zeros, and each pixel gets the best match among
    `size²` simulated signals (Ma et al., Magnetic resonance fingerprinting, Nature 495, 2013).
    """
    if size < 2:
        raise ValueError(f"The dictionary needs a size of at least 2, not {size}.")
    needed = 8 * size**2 * (3 * len(scan.mask) + 256)
    check_memory(MPI.COMM_SELF, needed, "This dictionary", "Take a smaller size.")
    # Each frequency counts as if it had been sampled in every frame.
    filled = scan.kspace / np.maximum(scan.mask.mean(axis=0), 1 / len(scan.mask))
    pixels = np.fft.ifft2(filled, norm="ortho").imag.reshape(len(filled), -1).T
    times = scan.sequence.grid(size)
    atoms = scan.sequence.derivatives(times, 0)[0]
    lengths = np.linalg.norm(atoms, axis=0)
    atoms = atoms / lengths
    chunks = np.array_split(pixels, -(-len(pixels) // 256))
    best = np.concatenate([(chunk @ atoms).argmax(axis=1) for chunk in chunks])
    rho = np.maximum((pixels * atoms.T[best]).sum(axis=1) / lengths[best], 0)
    return dict(zip(TISSUE, np.reshape([*times[:, best], rho], (3, *scan.shape)), strict=True))


def MRI(
    comm: MPI.Comm,
    scan: Scan,
    signal: Bloch | LearnedBloch | None = None,
    *,
    weight: float = 5.0,
    start: Mapping[str, Array] | None = None,
) -> Problem:
    """The Problem of a scan, with the images "T1", "T2" and "rho" unknown. Every rank holds them.

    Its cost is χ²/2 plus H¹ penalties on log T1, log T2 and rho, and it starts from dictionary
    matching. It preconditions Newton steps pixel by pixel.

    Args:
        signal: Takes the place of the scan's Bloch equations, such as `scan.sequence.learn()`.
        weight: The weight of the penalties. Neighbouring pixels are expected to differ by a share
            of `weight^(-1/2)`.
        start: The images to start from, in place of `match_dictionary(scan)`.
    """
    check_memory(comm, 240 * scan.mask.size, "This scan", "Fit fewer pulses or pixels.")
    start, ranges = start or match_dictionary(scan), scan.sequence.ranges
    derivatives = (signal or scan.sequence).derivatives
    if (pulses := len(derivatives(ranges, 0)[0])) != len(scan.mask):
        raise ValueError(f"The signal has {pulses} pulses, but the scan has {len(scan.mask)}.")
    if any(name not in start or np.shape(start[name]) not in ((), scan.shape) for name in TISSUE):
        raise ValueError(f"start needs {TISSUE}, each a number or an image of {scan.shape}.")
    images = {name: np.broadcast_to(start[name], scan.shape) for name in TISSUE}
    density = float(np.sqrt(np.mean(images["rho"] ** 2))) or 1.0
    unknowns = {
        name: Scalar(images[name], log=True, bounds=(low, high))
        for name, (low, high) in zip(TISSUE, ranges, strict=False)
    }
    unknowns["rho"] = Scalar(images["rho"], bounds=(0, None), scale=density)
    weights, means = [weight, weight, weight / density**2], [*np.log(ranges).mean(axis=1), 0.0]
    prior = {
        name: ImageH1(scan.shape, w, CORRELATION_PIXELS, mean)
        for name, w, mean in zip(TISSUE, weights, means, strict=True)
    }
    model = _ScanModel(Magnetization(comm, derivatives, pulses, scan.mask[0].size), scan, unknowns)
    data = Measurements(Output(), scan.kspace[scan.mask].view(float), scan.sigma)
    return Problem(model, data, prior=prior)


class _ScanModel(MapModel):
    """From the three images to the samples of k-space."""

    recycles_curvature = False

    def __init__(self, frames: Magnetization, scan: Scan, unknowns: Mapping[str, Scalar]) -> None:
        super().__init__(fourier_samples(frames.codomain, scan.mask) @ frames, unknowns)
        self._frames = frames
        # The Fourier transform is unitary, so each pixel gets the share of it that was sampled.
        self._information = scan.mask.mean(axis=(1, 2))[:, None] / scan.sigma**2
        self._blocks: tuple[Any, Any] = (None, None)

    def _pixel_hessians(self, problem: Problem, x: Array) -> Array:
        """The 3 × 3 blocks on the diagonal of the misfit's Gauss-Newton Hessian, kept for one x."""
        if not np.array_equal(x, self._blocks[0]):
            natural = problem.natural.at(x)
            slopes = natural.tangent(np.ones_like(x)).reshape(3, 1, -1)
            jacobian = slopes * self._frames.jacobian(natural.value)
            blocks = np.einsum("iln,jln->nij", self._information * jacobian, jacobian)
            self._blocks = x.copy(), blocks
        return self._blocks[1]

    def preconditioner(self, problem: Problem, x: Array, free: Mask | None) -> Action | None:
        """The inverse of each pixel's block of the Hessian, with the diagonal of the penalties."""
        if tuple(problem.parameters) != TISSUE or problem.prior.keys() != set(TISSUE):
            return None
        diagonal = 1 / Objective(problem.penalty, problem.prior).preconditioner(x, {})(x * 0 + 1)
        hessians = self._pixel_hessians(problem, x) + diagonal.reshape(3, -1).T[:, None] * np.eye(3)
        kept = (np.ones(len(x), bool) if free is None else free).reshape(3, -1).T
        coupled = kept[:, None] & kept[:, :, None]
        inverse = coupled * np.linalg.inv(np.where(coupled, hessians, np.eye(3)))
        inverse = np.ascontiguousarray(inverse.transpose(1, 2, 0))

        def apply(dual: Array) -> Array:
            pixels = dual.reshape(len(dual), 3, -1)
            return np.einsum("ijn,kjn->kin", inverse, pixels).reshape(dual.shape)

        return lambda dual: on_rows(apply, dual)
