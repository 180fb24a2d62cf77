"""What samplers with a dense covariance share. Every rank holds their vectors whole."""

import numpy as np

from fem_inverse.problem.objective import Point
from fem_inverse.problem.priors.gaussian import CHUNK, positions
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, Space, allsum

LARGEST = 5000
"""The most unknowns for which a dense covariance is learned."""


class Whole:
    """The passage between local vectors and whole ones. Collective."""

    def __init__(self, space: Space, chains: int = 1) -> None:
        alternative = 'Use method="laplace_pcn", or a KarhunenLoeve expansion.'
        size = space.dimension
        if size > LARGEST:
            raise MemoryError(
                f"A dense covariance is for up to {LARGEST} unknowns, not {size}. {alternative}"
            )
        check_memory(space.comm, 8 * (12 + 4 * chains) * size**2, "A dense covariance", alternative)
        self.space, self.places = space, positions(space)
        self._holders = self._add(np.ones(space.size))
        self.lower, self.upper = self.gather(space.lower), self.gather(space.upper)

    def _add(self, local: Array) -> Array:
        whole = np.zeros((*local.shape[:-1], self.space.dimension))
        whole[..., self.places] = local
        return allsum(self.space.comm, whole)

    def gather(self, local: Array) -> Array:
        return local if self.space.replicated else self._add(local) / self._holders

    def local(self, whole: Array) -> Array:
        return whole if self.space.replicated else whole[..., self.places]

    def factor(self, point: Point) -> Array:
        """F such that `FᵀF` inverts the Gauss-Newton Hessian, made definite where that is flat."""
        size = self.space.dimension
        units = (np.eye(min(CHUNK, size - start), size, start) for start in range(0, size, CHUNK))
        hessian = np.vstack([self.gather(point.gauss_newton(self.local(u))) for u in units])
        uniform = 12 / (self.upper - self.lower) ** 2
        diagonal = hessian.diagonal()
        floor = np.where(diagonal + uniform > 0, 1e-10 * diagonal, self.gather(self.space.weights))
        hessian = (hessian + hessian.T) / 2 + np.diag(uniform + floor)
        scales = hessian.diagonal() ** -0.5
        return power(scales * hessian * scales[:, None], -0.5) * scales


def power(matrix: Array, exponent: float) -> Array:
    """A power of a symmetric matrix that is positive definite up to rounding."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-12 * values[-1]) ** exponent @ vectors.T


def scatter(rows: Array) -> Array:
    """The covariance within chains, from an array of chains and rows."""
    centred = (rows - rows.mean(axis=1, keepdims=True)).reshape(-1, rows.shape[-1])
    return centred.T @ centred / len(centred)
