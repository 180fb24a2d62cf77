"""One polynomial through the costs of some runs, whose moments over the conditions are exact."""

from math import comb

import numpy as np

from fem_inverse.methods.surrogates.expansion import Expansion
from fem_inverse.methods.surrogates.polynomials import Basis
from fem_inverse.spaces import Array

from .conditions import Conditions

MAX_DEGREE = 12
"""Least squares on scattered points is too ill-conditioned beyond this degree."""
RUNS_PER_TERM = 1.5
"""With fewer runs for each coefficient, the leave-one-out error is itself unreliable."""


class CostPolynomial:
    """A polynomial chaos expansion of the cost in the controls and the conditions.

    Its degree is the one with the least leave-one-out error.
    """

    def __init__(self, conditions: Conditions, points: Array, costs: Array) -> None:
        from scipy.stats import uniform

        space, fits = conditions.nominal.space, []
        controls = [uniform(a, b - a) for a, b in zip(space.lower, space.upper, strict=True)]
        for degree in range(1, MAX_DEGREE + 1):
            if RUNS_PER_TERM * comb(points.shape[1] + degree, degree) > len(points):
                break
            try:
                basis = Basis.of([*controls, *conditions.marginals], degree)
                fits.append(Expansion.fit(basis, points, costs))
            except ValueError:  # the runs or the distributions bear no higher degree
                break
        if not fits:
            raise ValueError(f"{len(points)} runs determine no polynomial. Make more runs.")
        misses = np.array([fit.leave_one_out for fit in fits])
        self.expansion = fits[np.nan_to_num(misses, nan=np.inf).argmin()]
        # As a matrix, the coefficients take terms in the controls to terms in the conditions.
        indices = self.expansion.basis.indices
        self.basis = Basis.of(controls, self.expansion.basis.degree)
        places = {tuple(index): i for i, index in enumerate(self.basis.indices)}
        columns = [places[tuple(index)] for index in indices[:, : space.size]]
        rows = np.unique(indices[:, space.size :], axis=0, return_inverse=True)[1]
        self.matrix = np.zeros((rows.max() + 1, len(places)))
        self.matrix[rows, columns] = self.expansion.coefficients

    def __call__(self, points: Array) -> Array:
        """The predicted cost; the last axis of `points` runs over the variables."""
        terms = self.expansion.basis(points.reshape(-1, points.shape[-1]))
        return (terms @ self.expansion.coefficients).reshape(points.shape[:-1])

    def std(self, points: Array) -> Array:
        """The leave-one-out error, everywhere."""
        return np.full(points.shape[:-1], self.expansion.leave_one_out)

    def moments(self, controls: Array) -> tuple[Array, Array]:
        """The mean and the variance over the conditions, and their gradients as two rows."""
        terms = self.matrix @ self.basis(controls)[0]
        slopes = self.matrix @ self.basis.derivatives(controls).T
        moments = np.array([terms[0], terms[1:] @ terms[1:]])
        return moments, np.array([slopes[0], 2 * terms[1:] @ slopes[1:]])
