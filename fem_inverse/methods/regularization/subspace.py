"""Least squares with a quadratic penalty, for all weights and data sets in one Krylov space.

The problem is `min ‖J x - y‖² + factor xᵀ R x`, with J and y in units of the noise. Its normal
equations are projected onto a basis that grows by preconditioned residuals. With the
preconditioner R⁻¹ that is the Krylov space of Golub and Kahan, which is the same for all factors.
Unlike there, R may be singular and the preconditioner inexact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fem_inverse.errors import SolveError
from fem_inverse.linalg.projection import Projection, dots
from fem_inverse.maps import Linear
from fem_inverse.problem.priors.prior import Action
from fem_inverse.runtime.memory import machine_memory
from fem_inverse.spaces import Array, Space

USUAL, LARGEST = 1500, 5000
"""The most vectors in a basis before it restarts, and in one that is to serve all data."""
BLOCK = 2**22
"""The most entries in a block of vectors or of readings that goes through the model at once."""


@dataclass(eq=False)
class Data:
    """Data sets, one a row, with what has been computed from them."""

    y: Array
    loads: Array | None = None
    modal: Array | None = None


class Minimizers(NamedTuple):
    """For each data set: the coefficients of x in `basis`, `yᵀ J x` and `xᵀ R x`."""

    coefficients: Array
    basis: Array
    explained: Array
    penalty: Array
    converged: bool

    @property
    def x(self) -> Array:
        return self.coefficients @ self.basis


class Subspace(Projection):
    """A basis that grows until the minimisers asked for lie in it. Collective.

    Args:
        preconditioner: Gives, for a factor, an approximate inverse of `factor R`, or better of
            `Jᵀ J + factor R`. What it leaves at zero stays so.
    """

    def __init__(self, J: Linear, R: Action, preconditioner: Callable[[float], Action]) -> None:
        self.J, self.R, self.preconditioner = J, R, preconditioner
        space = J.domain
        self.spare = machine_memory(space.comm) / 4 / 8  # entries
        fitting = int(self.spare * space.comm.size / (3 * space.dimension))
        self.largest = min(space.dimension, LARGEST, max(fitting, 32))
        self.batch = max(1, BLOCK // max(space.dimension, J.codomain.dimension))
        self.restarts = 0
        normal = partial(self.in_blocks, lambda x: J.pull(J.push(x)))
        super().__init__(space, space.weights, [normal, R], min(self.largest, USUAL))
        self._cholesky: tuple[float, Array] = (0.0, np.empty((0, 0)))
        self._inverse: tuple[float, Action] | None = None

    def in_blocks(self, action: Action, rows: Array) -> Array:
        size = min(self.batch, 64)
        return np.concatenate([action(rows[i : i + size]) for i in range(0, len(rows), size)])

    def solve(
        self, data: Data, factor: float, tolerance: float = 1e-6, limit: int = USUAL
    ) -> Minimizers:
        """Minimise to a relative error in the penalty's norm, with at most `limit` extensions."""
        space = self.space
        if data.loads is None:
            data.loads = self.in_blocks(self.J.pull, data.y)
        if self._inverse is None or not 0.9 < factor / self._inverse[0] < 1.1:
            self._inverse = factor, self.preconditioner(factor)
        while True:
            V, HV, RV = self.rows
            loads = space.pair(data.loads, V)
            c = linalg.cho_solve((self._factorize(factor), True), loads.T, check_finite=False).T
            penalty = np.maximum((c @ self.projected[1] * c).sum(axis=1), 0)
            found = Minimizers(c, V, (c * loads).sum(axis=1), penalty, True)
            if self.count == space.dimension:
                return found
            residuals = data.loads - c @ HV - factor * (c @ RV)
            residuals -= space.pair(residuals, V) @ V * space.weights  # that part is rounding
            directions = self._inverse[1](residuals)
            allowed = tolerance**2 * factor * penalty + 1e-18 * found.explained
            unsolved = dots(space, residuals, directions) > allowed
            if not unsolved.any() or not limit:
                return found._replace(converged=not unsolved.any())
            limit -= 1
            if self.count + unsolved.sum() > self.room and self.room < space.dimension:
                self._restart(c)
            if not self.extend(directions[unsolved]):
                return found

    def _factorize(self, factor: float) -> Array:
        """The Cholesky factor of the projected matrix, bordered as the basis grows."""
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
        j = self.count
        self.shrink(np.linalg.qr(np.vstack([np.eye(j // 4, j), c]).T)[0].T)
        self._cholesky, self.restarts = (0.0, np.empty((0, 0))), self.restarts + 1

    def modes(self, factor: float) -> "Modes | None":
        """Grow until all data are served at this factor and above. None if that takes too much.

        The proof is a block of random data sets that needs no further vector.
        """
        readings = self.J.codomain
        needed = min(self.space.dimension, 2 * readings.dimension)
        if needed > self.largest or needed * readings.dimension > self.spare:
            return None
        self.room = self.largest
        restarts, rng, before = self.restarts, np.random.default_rng(0), -1
        while before < self.count < self.space.dimension:
            before = self.count
            self.solve(Data(readings.normal(rng, min(32, max(8, self.room // 4)))), factor, 1e-7)
            if self.restarts > restarts:
                return None
        H, R = self.projected
        shares, mixes = linalg.eigh(H, H + factor * R)
        basis, shares = mixes.T @ self.rows[0], shares.clip(0, 1)
        least = 0.0 if self.count == self.space.dimension else factor
        # 1 - shares would lose the digits of the leading modes.
        penalties = np.maximum((R @ mixes * mixes).sum(axis=0), 0)
        return Modes(readings, basis, self.in_blocks(self.J.push, basis), shares, penalties, least)


@dataclass(frozen=True, eq=False)
class Modes:
    """A generalised singular value decomposition: a basis in which Jᵀ J and R are diagonal.

    Attributes:
        images: J times the basis.
        misfits, penalties: The two diagonals.
        least: The least factor for which the basis holds every minimiser.
    """

    readings: Space
    basis: Array
    images: Array
    misfits: Array
    penalties: Array
    least: float

    def solve(self, data: Data, factor: float | Array) -> Minimizers:
        """Minimise without the model, at one factor or at one for each data set. Collective."""
        if data.modal is None:
            data.modal = self.readings.pair(data.y, self.images)
        c = data.modal / (self.misfits + np.reshape(factor, (-1, 1)) * self.penalties)
        return Minimizers(c, self.basis, (c * data.modal).sum(axis=1), c**2 @ self.penalties, True)

    def distances(self, c: Array, y: Array) -> Array:
        """`‖J x - y‖²` for each row of coefficients, expanded about the first to keep digits."""
        first, change = c[0] @ self.images - y, c - c[0]
        cross = change @ self.readings.pair(self.images, first)
        return np.maximum(
            self.readings.pair(first, first) + 2 * cross + change**2 @ self.misfits, 0
        )

    def trace(self, factor: float) -> float:
        """The trace of the influence matrix."""
        return float(np.sum(self.misfits / (self.misfits + factor * self.penalties)))
