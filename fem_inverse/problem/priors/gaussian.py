"""A quadratic penalty as a Gaussian measure: its covariance, its samples and its variance."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import splu

from fem_inverse.linalg.conjugate_gradients import conjugate_gradients
from fem_inverse.spaces import Action, Array, Indices, Space
from fem_inverse.spectrum import eigenpairs

from .prior import Quadratic

CHUNK = 32
"""How many vectors go through an operator at a time. More would gain little, and take memory."""

EIGENVALUE_TOLERANCE, SPECTRUM_MARGIN = 0.05, 0.2
"""The ends of a spectrum are found to 5%, and the polynomial covers 20% more on either side."""

DEGREE_FACTOR, NEGLIGIBLE_COEFFICIENT = 12, 1e-11
"""The Chebyshev coefficients of a square root fall like exp(-2 n / √κ), where κ is the condition
number. At n = 12 √κ they have fallen to about this share of the first, and smaller ones are cut."""

EXACT_INVERSE = 1e-8
"""A preconditioner that leaves this relative residual counts as the covariance itself."""

CG_TOLERANCE, CG_ITERATIONS, LARGEST_RESIDUAL = 1e-10, 50, 1e-6
"""Otherwise conjugate gradients apply the covariance. The preconditioner differs from it in a few
directions only, so a residual that stays large shows that the precision is singular."""
ROW_PROBES = 16
"""So many random vectors give the norm of each row of an operator to about a fifth."""


def positions(space: Space) -> Indices:
    """The place of each local entry in a whole vector, on any number of ranks. Collective."""
    places, start = [], 0
    for block in space.blocks.values():
        own = np.arange(block.size)
        if block.labels is not None:
            labels = block.labels()
            own = np.searchsorted(np.sort(np.concatenate(space.comm.allgather(labels))), labels)
        places.append(start + own)
        start += block.dimension
    return np.concatenate(places)


def diagonal(operator: Action, space: Space) -> Array:
    """The diagonal of an operator, by one action for each entry. Collective."""
    places, entries = positions(space), np.zeros(space.size)
    for start in range(0, space.dimension, CHUNK):
        units = np.arange(start, min(start + CHUNK, space.dimension))[:, None] == places
        entries[units.any(axis=0)] = operator(1.0 * units).T[units.T]
    return entries


def square_root(operator: Action, inverse: Action, space: Space) -> Action:
    """A factor S of a positive definite operator, so that S Sᵀ is that operator. Collective.

    Applied to rows of standard normal entries, it gives samples with the operator as covariance.
    `inverse` need only approximate the inverse; it serves to find the smallest eigenvalue.

    It is a Chebyshev polynomial of the operator, scaled by the metric, so it needs no factors and
    is the same on any number of ranks. A mass matrix takes a degree of about twenty.
    """
    for block in space.blocks.values():
        if block.frame and (frame := block.frame()) is not None:
            return _root_in_frame(operator, inverse, space, frame)
    weights, root = space.weights, np.sqrt(space.weights)
    top, bottom = (
        eigenpairs(a, b, space, rank=1, tolerance=EIGENVALUE_TOLERANCE).values[0]
        for a, b in (
            (operator, lambda w: w / weights),
            (lambda x: weights * x, inverse),
        )
    )
    low, high = (1 - SPECTRUM_MARGIN) / bottom, (1 + SPECTRUM_MARGIN) * top
    degree = int(DEGREE_FACTOR * np.sqrt(high / low))
    series = np.polynomial.Chebyshev.interpolate(np.sqrt, degree, (low, high)).coef
    series = np.polynomial.chebyshev.chebtrim(series, NEGLIGIBLE_COEFFICIENT * series[0])

    def mapped(z: Array) -> Array:
        """The scaled operator, with its spectrum moved into [-1, 1]."""
        return (2 * operator(z / root) / root - (high + low) * z) / (high - low)

    def apply(noise: Array) -> Array:
        before, term = noise, mapped(noise)
        total = series[0] * before + series[1] * term
        for coefficient in series[2:]:
            before, term = term, 2 * mapped(term) - before
            total += coefficient * term
        return root * total

    return apply


def _root_in_frame(operator: Action, inverse: Action, space: Space, frame: Any) -> Action:
    """`square_root` for one field whose basis follows the partition, in the basis of its frame.

    The metric follows the partition too. So the operator is scaled by the norms of its rows
    instead, as `ROW_PROBES` random vectors estimate them.
    """
    ((name, block),) = space.blocks.items()
    solve = splu(frame.tocsc()).solve if block.size else lambda b, trans: b

    def changed(z: Array) -> Array:
        return solve(operator(solve(z.T, "N").T).T, "T").T

    block = replace(block, frame=None)
    images = changed(block.normal(np.random.default_rng(0), ROW_PROBES))
    scaled = Space(space.comm, {name: replace(block, weights=np.linalg.norm(images, axis=0))})
    root = square_root(changed, lambda w: inverse(w @ frame) @ frame.T, scaled)
    # `Block.normal` has given the noise the signs of this rank's basis, which are taken off again.
    return lambda noise: root(noise * np.sign(frame.diagonal())) @ frame


class GaussianMeasure:
    """The Gaussian whose negative log density is a quadratic prior. Collective.

    It uses the prior's own covariance, samples and variances if the prior is `factored`, and
    otherwise finds them by iteration.

    Args:
        space: Has the prior's block alone.

    Attributes:
        precision, covariance: Operators on blocks of rows.
    """

    def __init__(self, prior: Quadratic, space: Space) -> None:
        self.space, self.prior, self.precision = space, prior, prior.precision
        self.mean = np.broadcast_to(prior.mean, space.size)
        self.covariance = self._approximate = prior.preconditioner(self.mean, None)
        if prior.factored:
            return
        probe = space.weights * (1 + space.normal(0, 1))
        error = self.precision(self.covariance(probe)) - probe
        if space.dual_norm(error[0]) > EXACT_INVERSE * space.dual_norm(probe[0]):
            self.covariance = self._iterate

    def _iterate(self, duals: Array) -> Array:
        """The covariance times each row, by conjugate gradients on the precision."""
        precision, approximate = (
            lambda x, action=action: action(x[None])[0]
            for action in (self.precision, self._approximate)
        )
        solutions = np.empty_like(duals)
        for row, dual in enumerate(duals):
            found = conjugate_gradients(
                precision, dual, self.space, approximate, CG_TOLERANCE, max_iterations=CG_ITERATIONS
            )
            error = self.space.dual_norm(precision(found.solution) - dual)
            if not error <= LARGEST_RESIDUAL * self.space.dual_norm(dual):
                raise ValueError(
                    f"The penalty of {next(iter(self.space.blocks))!r} has no covariance, as it "
                    "leaves some fields unpenalised. Use Matern, or give it a finite length."
                )
            solutions[row] = found.solution
        return solutions

    @cached_property
    def _root(self) -> Action:
        return square_root(self.precision, self.covariance, self.space)

    def correlate(self, noise: Array) -> Array:
        """Deviations from the mean, from rows of standard normal entries."""
        if self.prior.factored:
            return self.prior.correlate(noise)
        return self.covariance(self._root(noise))

    def variance(self) -> Array:
        """The variance of each entry, exactly; at worst by one covariance action for each."""
        if self.prior.factored:
            return np.broadcast_to(self.prior.variance(), self.space.size)
        return diagonal(self.covariance, self.space)
