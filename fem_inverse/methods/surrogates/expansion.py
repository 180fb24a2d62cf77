"""Polynomial chaos expansions of plain arrays, with their moments and sensitivities."""

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array

from .polynomials import Basis

LEAST_FREEDOM = 1e-10
"""A run whose leverage is within this of 1 is interpolated, and has no leave-one-out error."""


@record("Expansion")
class Expansion:
    """An array as a polynomial in random variables. Nothing here communicates.

    Attributes:
        coefficients: One array for each term of the basis.
        leave_one_out: After `Expansion.fit`, each entry's root mean square error at runs that were
            left out in turn. NaN if the runs are too few for that.
    """

    basis: Basis
    coefficients: Array
    leave_one_out: Array | None = None

    @classmethod
    def fit(
        cls, basis: Basis, points: ArrayLike, values: ArrayLike, weights: ArrayLike | None = None
    ) -> "Expansion":
        """Fit runs by least squares. With the weights of a Gauss rule that is the projection.

        Args:
            points: One row for each run, such as random draws or those of `basis.design()`.
            values: One number or array for each run.
        """
        runs, terms = np.asarray(values, dtype=float), basis(points)
        if runs.shape[:1] != terms.shape[:1] or not np.isfinite(runs).all():
            raise ValueError(
                f"Give one finite value or array for each of the {len(terms)} points. The values "
                f"have shape {runs.shape}, and {np.sum(~np.isfinite(runs))} are not finite."
            )
        projection = basis.projection(points, weights)
        coefficients = np.tensordot(projection, runs, 1)
        freedom = 1 - np.einsum("ij,ji->i", terms, projection)
        misses = (runs - np.tensordot(terms, coefficients, 1)).T
        misses = misses / np.where(freedom > LEAST_FREEDOM, freedom, np.nan)
        shares = np.broadcast_to(1.0 if weights is None else weights, len(terms))
        return cls(basis, coefficients, np.sqrt(misses**2 @ shares / shares.sum()).T)

    def __call__(self, points: ArrayLike) -> Array:
        """The value at each row of points, which must lie in the basis's region."""
        terms = self.basis(points)
        if not (inside := self.basis.covers(np.reshape(points, (len(terms), -1)))).all():
            raise ValueError(
                f"Point {np.argmin(inside)} lies outside the region of the expansion, from "
                f"{self.basis.lower} to {self.basis.upper}. Build it on wider distributions, or "
                "extrapolate with basis(points) @ coefficients."
            )
        return np.tensordot(terms, self.coefficients, 1)

    @property
    def mean(self) -> Array:
        return self.coefficients[0]

    @property
    def variance(self) -> Array:
        return np.square(self.coefficients[1:]).sum(axis=0)

    def sobol(self, total: bool = False) -> Array:
        """Each variable's share of the variance: alone, or with all of its interactions."""
        involved = self.basis.indices > 0
        counted = involved & (total | (involved.sum(axis=1, keepdims=True) == 1))
        parts = np.tensordot(counted.T, np.square(self.coefficients), 1)
        return parts / np.where(self.variance > 0, self.variance, np.inf)

    def __repr__(self) -> str:
        basis, misses = self.basis, self.leave_one_out
        size = f"{len(basis.log)} variables, {len(basis)} terms"
        text = f"Expansion of degree {basis.degree} in {size}"
        if misses is None:
            return text
        error = f"{np.max(misses):.1e}" if np.isfinite(misses).all() else "unknown (too few runs)"
        return f"{text}; largest leave-one-out error {error}"
