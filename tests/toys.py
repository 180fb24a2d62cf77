"""Models in plain NumPy, whose posteriors are known and whose chains are cheap."""

import numpy as np
from support import COMM

import fem_inverse as fi
from fem_inverse.maps import Explicit, Map
from fem_inverse.spaces import Block, Space


class Linear(Map, fi.Model):
    """A model with the readings `matrix @ x + shift`, and no solution where `fails(x)`."""

    def __init__(self, matrix, parameters, shift=0.0, fails=None, vectorized=True, comm=COMM):
        super().__init__(comm, parameters)
        self.matrix, self.shift = np.array(matrix, float), shift
        self.fails, self.vectorized = fails, vectorized
        self.codomain = Space(comm, {"data": Block(len(self.matrix))})

    def observe(self, observations, losses=()):
        return self

    def values(self, points):
        values = points @ self.matrix.T + self.shift
        return (
            values
            if self.fails is None
            else np.where(self.fails(points.T)[:, None], np.nan, values)
        )

    def at(self, x):
        (value,) = self.values(x[None])
        if np.isnan(value).any():
            raise fi.SolveError("No solution here.")
        return Explicit(value, lambda dx: dx @ self.matrix.T, lambda w: w @ self.matrix)


def problem_of(model, values, sigma, /, **prior):
    return fi.Problem(model, fi.Measurements(np.zeros(len(values)), values, sigma), prior=prior)


MATRIX = np.array([[1.0, 0.8, 0.0], [0.0, 1.0, -2.0], [1.0, 1.0, 0.3], [0.5, 0.0, 0.1]])
VALUES, SIGMA = np.array([2.0, -1.0, 2.5, 0.3]), 0.7
MEAN, STD = np.array([1.0, -0.5, 2.0]), np.array([1.0, 0.6, 0.8])
COVARIANCE = np.linalg.inv(MATRIX.T @ MATRIX / SIGMA**2 + np.diag(STD**-2))
CENTRE = COVARIANCE @ (MATRIX.T @ VALUES / SIGMA**2 + MEAN / STD**2)


def gaussian(scale=1.0, **options):
    """A linear-Gaussian problem with a prior mean that is not zero."""
    model = Linear(scale * MATRIX, {"a": fi.Scalar(np.zeros(3))}, **options)
    return problem_of(model, VALUES, SIGMA, a=fi.Normal(MEAN, STD))
