"""Least squares with a quadratic penalty, for all weights and data sets in one Krylov space.

The problem is `min ‖J x - y‖² + factor xᵀ R x`, with J and y in units of the noise. Its normal
equations are projected onto a basis that grows by preconditioned residuals. With the preconditioner
R⁻¹ the basis spans the Krylov space of Golub-Kahan bidiagonalisation, which is the same for all
factors. Here R may also be singular, and the preconditioner inexact, as in the generalised Krylov
method of Lampe, Reichel and Voss, Large-scale Tikhonov regularization via reduction by orthogonal
projection, Linear Algebra Appl. 436, 2012.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fem_inverse.errors import SolveError
from fem_inverse.linalg.projection import Projection
from fem_inverse.maps import Linear
from fem_inverse.runtime.memory import machine_memory
from fem_inverse.spaces import Action, Array, Space

RESTART_SIZE = 1500
"""The basis restarts at this many vectors, where orthogonalising costs about as much as solving."""
LARGEST_SIZE = 5000
"""The most vectors in a basis that is to serve all data. Its dense eigenproblem costs n³."""
BLOCK_ENTRIES = 2**22
"""The most entries, 32 MB, in a block of vectors or readings that the model takes at once."""
TOLERANCE = 1e-6
"""The relative error of a minimiser in the penalty's norm: a hundredth of a chosen weight's."""
ROUNDING = 1e-18
"""A squared residual below this share of `yᵀ J x` is rounding. It ends the search where the penalty
of the minimiser is zero, so that no relative error can be reached."""
SAME_FACTOR = 0.1
"""The preconditioner is kept for factors within this relative distance, as it hardly changes."""


@dataclass(eq=False)
class DataSets:
    """Whitened data `y`, one set a row, with products that are computed when first needed.

    Attributes:
        loads: `Jᵀ y`, the right-hand sides of the normal equations.
        modal: The pairings of `y` with the images of the `Modes`.
    """

    y: Array
    loads: Array | None = None
    modal: Array | None = None


class Minimizers(NamedTuple):
    """The minimiser x for each data set.

    Attributes:
        coefficients: Those of x in `basis`.
        explained: `yᵀ J x`, by which the cost lies below `‖y‖²`.
        penalty: `xᵀ R x`.
        converged: Whether all of them have met the tolerance.
    """

    coefficients: Array
    basis: Array
    explained: Array
    penalty: Array
    converged: bool

    @property
    def x(self) -> Array:
        return self.coefficients @ self.basis


class KrylovBasis(Projection):
    """A basis that grows until the minimisers that are asked for lie in it. Collective.

    Args:
        preconditioner: Gives, for a factor, an approximate inverse of `factor R`, or better of
            `Jᵀ J + factor R`. Entries that it leaves at zero stay zero in every minimiser.
        on_step: Called each time the basis has grown.
    """

    def __init__(
        self,
        J: Linear,
        R: Action,
        preconditioner: Callable[[float], Action],
        on_step: Callable[[], None],
    ) -> None:
        self.J, self.preconditioner, self.on_step, space = J, preconditioner, on_step, J.domain
        # A quarter of the memory may go to the basis and its two images, at 8 bytes an entry.
        self.spare_entries = machine_memory(space.comm) / 4 / 8
        fitting = int(self.spare_entries * space.comm.size / (3 * space.dimension))
        self.largest = min(space.dimension, LARGEST_SIZE, max(fitting, 32))
        self.batch = min(64, max(1, BLOCK_ENTRIES // max(space.dimension, J.codomain.dimension)))
        self.restarts = 0
        normal = partial(self.in_blocks, lambda x: J.pull(J.push(x)))
        super().__init__(space, space.weights, [normal, R], min(self.largest, RESTART_SIZE))
        self._cholesky: tuple[float, Array] = (0.0, np.empty((0, 0)))
        self._inverse: tuple[float, Action] | None = None

    def in_blocks(self, action: Action, rows: Array) -> Array:
        """An action on many rows, a few at a time, which bounds the memory that the model takes."""
        starts = range(0, len(rows), self.batch)
        return np.concatenate([action(rows[i : i + self.batch]) for i in starts])

    def solve(
        self, data: DataSets, factor: float, tolerance: float = TOLERANCE, limit: int = RESTART_SIZE
    ) -> Minimizers:
        """Minimise to a relative error in the penalty's norm, with at most `limit` extensions."""
        space = self.space
        if data.loads is None:
            data.loads = self.in_blocks(self.J.pull, data.y)
        if self._inverse is None or abs(factor / self._inverse[0] - 1) > SAME_FACTOR:
            self._inverse = factor, self.preconditioner(factor)
        if not self.count and len(space.blocks) > 1:
            self.metric = _balanced_metric(space, self._inverse[1])
        while True:
            V, HV, RV = self.rows
            loads = space.pair(data.loads, V)
            c = linalg.cho_solve((self._factorize(factor), True), loads.T, check_finite=False).T
            penalty = np.maximum((c @ self.projected[1] * c).sum(axis=1), 0)
            found = Minimizers(c, V, (c * loads).sum(axis=1), penalty, True)
            if self.count == space.dimension:
                return found
            residuals = data.loads - c @ HV - factor * (c @ RV)
            residuals -= space.pair(residuals, V) @ V * self.metric  # that part is rounding
            directions = self._inverse[1](residuals)
            allowed = tolerance**2 * factor * penalty + ROUNDING * found.explained
            unsolved = space.pair_rows(residuals, directions) > allowed
            if not unsolved.any() or not limit:
                return found._replace(converged=not unsolved.any())
            limit -= 1
            if self.count + unsolved.sum() > self.room and self.room < space.dimension:
                self._restart(c)
            if not self.extend(directions[unsolved]):
                return found
            self.on_step()

    def _factorize(self, factor: float) -> Array:
        """The Cholesky factor of the projected matrix, which is bordered as the basis grows."""
        old = self._cholesky[1] if self._cholesky[0] == factor else np.empty((0, 0))
        j, k = len(old), self.count
        if j == k:
            return old
        border = self.projected[0, :, j:] + factor * self.projected[1, :, j:]
        lower = np.zeros((k, k), order="F")
        lower[:j, :j] = old
        lower[j:, :j] = linalg.solve_triangular(old, border[:j], lower=True, check_finite=False).T
        try:
            lower[j:, j:] = np.linalg.cholesky(border[j:] - lower[j:, :j] @ lower[j:, :j].T)
        except np.linalg.LinAlgError:
            raise SolveError(
                "Data and penalty together do not determine the unknowns. Raise the weight, or "
                "choose a penalty that ignores less."
            ) from None
        self._cholesky = factor, lower
        return lower

    def _restart(self, c: Array) -> None:
        """Keep the first quarter of the basis, which is the smoothest, and the minimisers."""
        self.shrink(np.linalg.qr(np.vstack([np.eye(self.count // 4, self.count), c]).T)[0].T)
        self._cholesky, self.restarts = (0.0, np.empty((0, 0))), self.restarts + 1

    def modes(self, factor: float) -> "Modes | None":
        """Grow until the basis serves all data at this factor and above, and diagonalise it.

        It serves all data once a block of random data sets needs no further vector. The result is
        None if that would take too many vectors, or too much memory.
        """
        readings = self.J.codomain
        needed = min(self.space.dimension, 2 * readings.dimension)
        if needed > self.largest or needed * readings.dimension > self.spare_entries:
            return None
        self.room = self.largest
        restarts, rng, before = self.restarts, np.random.default_rng(0), -1
        while before < self.count < self.space.dimension:
            before, trials = self.count, readings.normal(rng, min(32, max(8, self.room // 4)))
            self.solve(DataSets(trials), factor, TOLERANCE / 10)
            if self.restarts > restarts:
                return None
        H, R = self.projected
        misfits, mixes = linalg.eigh(H, H + factor * R)
        basis = mixes.T @ self.rows[0]
        # These equal (1 - misfits) / factor, but that would lose the digits of the leading modes.
        penalties = np.maximum((R @ mixes * mixes).sum(axis=0), 0)
        least = 0.0 if self.count == self.space.dimension else factor
        images = self.in_blocks(self.J.push, basis)
        return Modes(readings, basis, images, misfits.clip(0, 1), penalties, least)


def _balanced_metric(space: Space, inverse: Action) -> Array:
    """The space's metric, scaled in each block to the curvature that the preconditioner assumes.

    Otherwise the unknown with the largest numbers would drown the others when the basis is
    orthogonalised, and the answer would depend on their units.
    """
    masks = np.array([space.ones([name]) for name in space.blocks])
    duals = masks * np.sqrt(space.weights) * space.normal(0)
    compliances = space.pair_rows(duals, inverse(duals))
    return space.weights / (np.where(compliances > 0, compliances, 1.0) @ masks)


@dataclass(frozen=True, eq=False)
class Modes:
    """A generalised singular value decomposition: a basis in which Jᵀ J and R are diagonal.

    Attributes:
        images: J times the basis.
        misfits, penalties: The diagonals of Jᵀ J and of R.
        least: The least factor for which the basis holds every minimiser.
    """

    readings: Space
    basis: Array
    images: Array
    misfits: Array
    penalties: Array
    least: float

    def solve(self, data: DataSets, factor: float | Array) -> Minimizers:
        """Minimise without the model, at one factor or at one for each data set. Collective."""
        if data.modal is None:
            data.modal = self.readings.pair(data.y, self.images)
        c = data.modal / (self.misfits + np.reshape(factor, (-1, 1)) * self.penalties)
        return Minimizers(c, self.basis, (c * data.modal).sum(axis=1), c**2 @ self.penalties, True)

    def distances(self, c: Array, y: Array) -> Array:
        """`‖J x - y‖²` for each row of coefficients, expanded about the first to keep digits."""
        first, change = c[0] @ self.images - y, c - c[0]
        cross = change @ self.readings.pair(self.images, first)
        squares = self.readings.pair(first, first) + 2 * cross + change**2 @ self.misfits
        return np.maximum(squares, 0)

    def trace(self, factor: float) -> float:
        """The trace of the influence matrix."""
        return float(np.sum(self.misfits / (self.misfits + factor * self.penalties)))
