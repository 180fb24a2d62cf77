"""Maps and a penalty for images on a grid of pixels, which every rank holds whole."""

from collections.abc import Callable

import numpy as np
import scipy
from mpi4py import MPI
from scipy import sparse

from fem_inverse.maps import Explicit, Linear, Linearization, Map
from fem_inverse.problem.priors.prior import Quadratic
from fem_inverse.problem.unknowns import Parameter
from fem_inverse.spaces import Action, Array, Block, Mask, Space

TISSUE = ("T1", "T2", "rho")


class Magnetization(Map):
    """From the images T1, T2 and rho to `rho * signal(T1, T2)`, one image for each pulse.

    Args:
        signal: Such as `Bloch.derivatives`.
    """

    def __init__(
        self, comm: MPI.Comm, signal: Callable[[Array, int], list[Array]], pulses: int, pixels: int
    ) -> None:
        self.signal, self.pulses = signal, pulses
        self.domain = Space(comm, dict.fromkeys(TISSUE, Block(pixels)))
        self.codomain = Space(comm, {"frames": Block(pulses * pixels)})

    def jacobian(self, x: Array) -> Array:
        """The derivatives in T1, T2 and rho, with the axes (unknown, pulse, pixel)."""
        tissue = x.reshape(3, -1)
        value, slopes = self.signal(tissue[:2], 1)
        return np.concatenate([tissue[2] * slopes, value[None]])

    def at(self, x: Array) -> Linearization:
        tissue, jacobian = x.reshape(3, -1).copy(), self.jacobian(x)
        weighted: list[Array] = []  # a multiplier, and the signal's derivatives weighted by it

        def push(dx: Array) -> Array:
            changes = np.einsum("iln,kin->kln", jacobian, dx.reshape(len(dx), 3, -1))
            return changes.reshape(len(dx), -1)

        def pull(w: Array) -> Array:
            duals = np.einsum("iln,kln->kin", jacobian, w.reshape(len(w), self.pulses, -1))
            return duals.reshape(len(w), -1)

        def curvature(w: Array, dx: Array, exact: bool) -> Array | float:
            if not exact:
                return 0.0
            if not weighted or weighted[0] is not w:
                jets, rows = self.signal(tissue[:2], 2)[1:], w.reshape(self.pulses, -1)
                weighted[:] = [w, *(np.einsum("...ln,ln->...n", jet, rows) for jet in jets)]
            _, first, second = weighted
            d = dx.reshape(len(dx), 3, -1)
            times = tissue[2] * np.einsum("ijn,kjn->kin", second, d[:, :2]) + first * d[:, 2:]
            density = (first * d[:, :2]).sum(axis=1, keepdims=True)
            return np.concatenate([times, density], axis=1).reshape(dx.shape)

        return Explicit((tissue[2] * jacobian[2]).ravel(), push, pull, curvature)


def fourier_samples(frames: Space, mask: Mask) -> Map:
    """From frames of `my` to the sampled, unitary Fourier transforms of `i my`.

    Each sample gives two readings: its real and its imaginary part.
    """
    # The transform of a real image is symmetric, so half of it serves.
    pulse, row, column = np.nonzero(mask)
    (_, rows, columns), kept = mask.shape, mask.shape[2] // 2 + 1
    mirrored = column >= kept
    row, column = np.where(mirrored, -row % rows, row), np.where(mirrored, columns - column, column)
    half = (len(mask), rows, kept)
    places = 2 * np.ravel_multi_index((pulse, row, column), half)
    # i (a + ib) = -b + ia, and mirroring changes the sign of b.
    places = np.column_stack([places + 1, places]).ravel()
    signs = np.column_stack([np.where(mirrored, 1.0, -1.0), np.ones(len(row))]).ravel()
    # The inverse transform counts twice each column that has a mirror image.
    shares = signs * np.repeat(np.where(2 * column % columns, 0.5, 1.0), 2)

    def sample(images: Array) -> Array:
        spectrum = scipy.fft.rfft2(images.reshape(mask.shape), norm="ortho")
        return signs * spectrum.ravel().view(float)[places]

    def spread(w: Array) -> Array:
        spectrum = np.bincount(places, shares * w, 2 * np.prod(half)).view(complex).reshape(half)
        return scipy.fft.irfft2(spectrum, (rows, columns), norm="ortho", overwrite_x=True).ravel()

    def on_each(function: Action) -> Action:
        return lambda block: (
            function(block[0])[None] if len(block) == 1 else np.array([*map(function, block)])
        )

    readings = Space(frames.comm, {"kspace": Block(len(places))})
    return Linear(frames, readings, on_each(sample), on_each(spread))


class ImageH1(Quadratic):
    """`weight/2 (‖∇(m - mean)‖² + ‖m - mean‖²/length²)` for an image, with lengths in pixels."""

    def __init__(self, shape: tuple[int, ...], weight: float, length: float, mean: float) -> None:
        if not (0 < weight < np.inf and 0 < length < np.inf):
            raise ValueError(f"weight and length must be positive, not {weight} and {length}.")
        steps = [sparse.eye_array(n - 1, n, k=1) - sparse.eye_array(n - 1, n) for n in shape]
        laplacian = sparse.kronsum(*(step.T @ step for step in reversed(steps)))
        mass = sparse.eye_array(laplacian.shape[0]) / length**2
        self.matrix, self.mean = sparse.csr_array(weight * (laplacian + mass)), np.array(mean)

    def check(self, name: str, parameter: Parameter) -> None:
        if parameter.block.distributed is not None or parameter.block.size != self.matrix.shape[0]:
            raise ValueError(f"The penalty for {name!r} must have the shape of that image.")

    def precision(self, x: Array) -> Array:
        return (self.matrix @ x.T).T

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        diagonal = self.matrix.diagonal()
        return lambda dual: dual / diagonal
