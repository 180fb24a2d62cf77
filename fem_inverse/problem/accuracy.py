"""What is asked of a model that chooses its own time steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fem_inverse.spaces import Array, Space

from .noise.noise import Noise
from .observations import Observation

Purpose = Literal["start", "rough", "descent", "optimum"]
RELATIVE_TOLERANCE = 1e-4
"""The error of states and readings that have no noise to be judged by."""
FINEST_PREDICTION = 1e-9
"""The least relative error that is asked of a prediction. It is well above that of the solvers."""
FADED, MOST_FADED = 0.02, 1e-4
"""Late predictions below this share of the norm of all get a tolerance that shrinks with them, by
up to this factor."""
NOISE_TOLERANCE = 0.07
"""The norm of the error of all readings together, in units of their noise. To first order no
estimate can move by more standard deviations than that. The error is measured against a solution
with halved steps, which shows at least 3/4 of it, so this keeps the promise of one tenth."""
BESIDE_NOISE = 0.01
"""The relative error of the state in a fit. The noise then decides on the readings, and this keeps
their derivatives accurate even where the noise is large."""
ROUGH = 0.05
"""The relative error of the state on a fit's way from its start, where the answer is far off."""


@dataclass(frozen=True, eq=False)
class Accuracy:
    """A request for time steps that suit some readings at some values. Methods are collective.

    Attributes:
        observations: What is read, by the name of its block.
        values: This rank's entries of the unknowns, on their natural scale. Those that are left out
            have their starting values.
        noise: Gives the noise of those blocks that have any, from the layout of the readings and
            their values.
        purpose: "start" is for a Problem that has not been fitted. Its steps must serve other
            values too, and a model that has steps for these readings keeps them. "rough" is for the
            first part of a fit. "optimum" checks the steps that the model has, and only adds to
            them. "descent" does the same, but leaves it to the next check to verify what it added.
        experiments: How many experiments share the tolerance.
        grids: The grids to take without any check, as `Model.time_grids` gave them.
        fitted: The request of the fit that these readings are predicted from, if any.
        relative: The relative error of readings that have no noise.
    """

    observations: Mapping[str, Observation]
    values: Mapping[str, Array] = field(default_factory=dict)
    noise: Callable[[Space, Array], Mapping[str, Noise]] = lambda space, readings: {}
    purpose: Purpose = "start"
    experiments: int = 1
    grids: Sequence[Array] | None = None
    fitted: "Accuracy | None" = None
    relative: float = RELATIVE_TOLERANCE

    def precision(self, space: Space, readings: Array) -> float:
        """The relative error that these readings may have, which also suits their predictions."""
        allowed = 1 / max(self.excess(space, 2 * readings, readings, 0.0)[0], 1.0)
        return float(np.clip(allowed, FINEST_PREDICTION, RELATIVE_TOLERANCE))

    @property
    def checked_again(self) -> bool:
        """Whether the caller will check a refined grid again, so that it need not be verified."""
        return self.purpose == "descent"

    def tolerance(self, space: Space, readings: Array) -> float:
        """The relative error that the state may have when it is read."""
        if self.purpose == "rough":
            return ROUGH
        noise = self.noise(space, readings)
        if not any(name in noise for name in space.blocks):
            return RELATIVE_TOLERANCE
        if self.purpose != "start":
            return BESIDE_NOISE
        # The part of the data that the start does not explain must be resolved as well.
        parts = space.split(readings).items()
        misfit = np.sqrt(sum(noise[name].chi2(part) for name, part in parts if name in noise))
        return float(np.clip(NOISE_TOLERANCE / (1 + misfit), 1e-6, BESIDE_NOISE / 10))

    def excess(self, space: Space, coarse: Array, fine: Array, state: float) -> tuple[float, Array]:
        """The error of the readings over its tolerance, and a dual vector that pairs with it to 1.

        Args:
            coarse, fine: The readings on a grid, and on the grid with halved steps.
            state: The relative error of the state.
        """
        noise, errors, duals = self.noise(space, fine), space.split(coarse - fine), {}
        for name, readings in space.split(fine).items() if self.purpose != "rough" else ():
            if name in noise:
                whitening = noise[name].whitening(readings).at(errors[name])
                duals[name] = whitening.adjoint(whitening.value) * self.experiments
                duals[name] /= NOISE_TOLERANCE**2
                continue
            block = space.part(name)
            error, size = (np.sqrt(block.pair(y, y)) for y in (errors[name], readings))
            # Readings that vanish, as by symmetry, have no relative accuracy to be had. They are
            # known by an error of over a tenth where the state is 100 times better than asked.
            if error > 0.1 * size:
                shortfall = min(100 * state / RELATIVE_TOLERANCE, 8.0)
                duals[name] = errors[name] / error * (shortfall > 1) * shortfall**2 / error
            elif size > 0:
                scales = size * self._faded(name, readings / size, block)
                duals[name] = errors[name] / scales / (self.relative**2 * scales)
        w = space.join(duals)
        square = float(space.pair(w, coarse - fine))
        return (np.sqrt(square), w / square) if square > 0 else (0.0, w)

    def _faded(self, name: str, shares: Array, block: Space) -> Array | float:
        """The factor on each prediction's tolerance, which is below 1 once all have died away.

        The posterior's deviation dies away with them, so an early time must not set their error.
        """
        read = self.observations.get(name)
        if self.fitted is None or read is None or read.times is None or not block.replicated:
            return 1.0
        times = read.times if read.paired else np.repeat(read.times, len(shares) // len(read.times))
        if len(times) != len(shares):
            return 1.0
        latest_first, envelope = np.lexsort((-abs(shares), -times)), np.empty(len(shares))
        envelope[latest_first] = np.maximum.accumulate(abs(shares[latest_first]))
        return np.clip(envelope / FADED, max(MOST_FADED, FINEST_PREDICTION / self.relative), 1.0)

    def can_judge(self, space: Space, readings: Array) -> bool:
        """Whether the noise has a likelihood for them, as a log-normal has if they are positive."""
        noise, parts = self.noise(space, readings), space.split(readings)
        with np.errstate(all="ignore"):
            costs = [noise[n].costs(parts[n], **noise[n].known) for n in parts if n in noise]
        return bool(np.isfinite(costs).all())

    def tolerates(self, state: float) -> bool:
        """Whether this relative error of the state will do, if the goal itself is out of reach."""
        return self.purpose in ("start", "rough") and state <= RELATIVE_TOLERANCE
