"""Checking a covariance matrix that a user gives."""

import numpy as np

from fem_inverse.spaces import Array

ASYMMETRY = 1e-8
"""Correlations may differ from their mirror images by this much, as after an inversion."""


def covariance_factor(matrix: Array, what: str) -> Array:
    """The lower Cholesky factor of a covariance, or an error that starts with `what`."""
    if matrix.ndim != 2 or len(matrix) != len(matrix.T) or not np.isfinite(matrix).all():
        raise ValueError(
            f"{what} must be a square matrix of finite numbers; its shape is {matrix.shape}."
        )
    variances = np.abs(matrix.diagonal())
    if (np.abs(matrix - matrix.T) > ASYMMETRY * np.sqrt(np.outer(variances, variances))).any():
        raise ValueError(f"{what} is not symmetric. Give the whole matrix, not a factor of it.")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{what} is not positive definite. Add a small variance to its diagonal."
        ) from None
