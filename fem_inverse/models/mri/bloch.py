"""The MRI signal of a tissue: from the Bloch equations, or from a network that has learned them."""

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.methods.networks.network import Network
from fem_inverse.methods.networks.training import train_network
from fem_inverse.runtime.arguments import real_array
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array

Range = tuple[float, float]


class Bloch:
    """A pulse sequence: balanced steady-state free precession (bSSFP) after an inversion.

    Times are in seconds, and nothing here is collective.

    The magnetisation starts at (0, 0, -1). Each pulse turns it about the x axis, and it is read
    halfway to the next. So `mx` stays zero, and the signal `mx + i my` is imaginary.

    Args:
        flip_angles: In radians, with their signs: bSSFP alternates them.
        repetition_time: The time between pulses.
        T1, T2: The ranges of the relaxation times that are looked for.
    """

    def __init__(
        self,
        flip_angles: ArrayLike,
        repetition_time: float,
        *,
        T1: Range = (0.1, 5.0),
        T2: Range = (0.02, 2.0),
    ) -> None:
        self.flip_angles = real_array(flip_angles, "flip_angles")
        self.repetition_time, self.ranges = repetition_time, real_array([T1, T2], "T1 and T2")
        angles = self.flip_angles
        if angles.ndim != 1 or not angles.any() or not (np.abs(angles) <= np.pi).all():
            raise ValueError(
                "Give a flat array of flip angles in radians, between -π and π and not all zero. "
                "np.radians converts degrees."
            )
        if not (np.isfinite(self.ranges).all() and (np.diff(self.ranges, prepend=0) > 0).all()):
            raise ValueError(f"T1 and T2 are ranges with 0 < low < high, not {T1} and {T2}.")
        if not 0 < repetition_time < self.ranges[0, 1]:
            raise ValueError(
                f"The repetition time {repetition_time} must be positive and below the longest "
                f"T1, {T1[1]}. Give both in seconds."
            )

    def __call__(self, T1: ArrayLike, T2: ArrayLike) -> np.ndarray:
        """The complex signal for unit density, with the pulses along the first axis."""
        times = real_array(np.broadcast_arrays(T1, T2), "T1 and T2")
        return 1j * self.derivatives(times.reshape(2, -1), 0)[0].reshape(-1, *times.shape[1:])

    def derivatives(self, times: Array, order: int) -> list[Array]:
        """`my` and its derivatives up to `order`, for n pairs (T1, T2) in an array (2, n).

        With L pulses their shapes are (L, n), (2, L, n) and (2, 2, L, n).
        """
        # Derivatives are carried along as a jet: an array whose rows are the value, its derivatives
        # in T1 and T2, and its second derivatives in (T1, T1), (T1, T2) and (T2, T2).
        rows, half = (1, 3, 6)[order], self.repetition_time / 2
        decay = np.exp(-half / times)
        slope = decay * half / times**2
        bend = slope * (half / times - 2) / times

        def relax(jet: Array, i: int) -> Array:
            """The jet times the decay over half a repetition: with T1 if i is 0, or else T2."""
            new = decay[i] * jet
            if order > 0:
                new[1 + i] += slope[i] * jet[0]
            if order > 1:
                new[3 + 2 * i] += 2 * slope[i] * jet[1 + i] + bend[i] * jet[0]
                new[4] += slope[i] * jet[2 - i]
            return new

        rest = np.eye(rows, 1)
        y, z = np.zeros((rows, times.shape[1])), -rest
        signal = np.empty((rows, len(self.flip_angles), times.shape[1]))
        for pulse, angle in enumerate(self.flip_angles):
            y, z = np.cos(angle) * y + np.sin(angle) * z, np.cos(angle) * z - np.sin(angle) * y
            signal[:, pulse] = y = relax(y, 1)
            y, z = relax(y, 1), rest + relax(relax(z - rest, 0), 0)
        second = [signal[np.array([[3, 4], [4, 5]])]] if order > 1 else []
        return [signal[0], signal[1:3], *second][: order + 1]

    def grid(self, size: int) -> Array:
        """Pairs (T1, T2) that cover the ranges evenly in their logarithms, as an array (2, n)."""
        axes = [np.geomspace(low, high, size) for low, high in self.ranges]
        return np.array(np.meshgrid(*axes)).reshape(2, -1)

    def learn(
        self, hidden: int = 30, *, seed: int = 0, max_iterations: int = 200
    ) -> "LearnedBloch":
        """Train a tanh network, from the logarithms of T1 and T2 to the signal, on a grid."""
        times = self.grid(24)
        samples = np.log(times).T, self.derivatives(times, 0)[0].T
        network = train_network(*samples, hidden, seed=seed, max_iterations=max_iterations)
        return LearnedBloch(network)


@record("LearnedBloch")
class LearnedBloch:
    """A network from `(log T1, log T2)` to `my` at each pulse, to take the place of `Bloch`."""

    network: Network

    def derivatives(self, times: Array, order: int) -> list[Array]:
        """As `Bloch.derivatives`."""
        jets = [jet.swapaxes(-1, -2) for jet in self.network.derivatives(np.log(times).T, order)]
        inverse = 1 / times[:, None]
        if order > 1:
            jets[2] = (jets[2] - np.eye(2)[..., None, None] * jets[1]) * inverse * inverse[:, None]
        if order > 0:
            jets[1] = jets[1] * inverse
        return jets
