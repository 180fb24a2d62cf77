"""The leverage of a reading: the share of its own noise that the fit has absorbed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from fem_inverse.problem.objective import is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Mask
from fem_inverse.spectrum import eigenpairs

PROBES = 64
"""With a field, the leverage of up to this many readings takes a solve for each. Sums over more are
estimated from this many probes, which leaves an error of about 1% in the width of an interval."""
NEGLIGIBLE = 1e-3
"""Eigenvalues of the hat matrix below this are left out. No leverage changes by more."""
BLOCK = 32
"""They are sought in blocks of this size, as solves for many rows together are far quicker."""


class SingularFisherMatrix(ValueError):
    """The readings and the priors leave so much open that there are no leverages."""


class HatMatrix:
    """`W J F⁻¹ Jᵀ Wᵀ`, which maps whitened readings to fitted ones. Collective.

    J is the model's Jacobian at `x`, W whitens the noise, and F is the Fisher matrix with the
    priors. Its diagonal holds the leverages, and its trace is the effective number of unknowns.

    Args:
        inverse: Applies F⁻¹ to rows, as `Node.inverse_hessian` does.
    """

    def __init__(
        self,
        problem: Problem,
        x: Array,
        inverse: Callable[[Array, bool], tuple[Array, Mask] | None],
    ) -> None:
        self.problem, self.readings, self._inverse = problem, problem.forward.codomain, inverse
        self._forward, noise = problem.forward.at(x), problem.noise_at(x)
        predicted = self.readings.split(self._forward.value)
        self._whitening = {n: noise[n].whitening(predicted[n]).at(predicted[n]) for n in noise}

    def tangent(self, steps: Array) -> Array:
        """`W J` times each row."""
        changes = self.readings.split(self._forward.tangent(steps))
        parts = {name: w.tangent(changes[name]) for name, w in self._whitening.items()}
        return self.readings.join(parts, len(steps))

    def solve(self, rows: Array) -> Array:
        """`F⁻¹` times each row."""
        if (found := self._inverse(rows, False)) is None:
            raise SingularFisherMatrix(
                "The Fisher matrix could not be inverted, so the degrees of freedom that the fit "
                "has spent are unknown. Give each field a prior, or give sigma a value."
            )
        return found[0]

    def apply(self, rows: Array) -> Array:
        """The hat matrix times each row."""
        parts = {n: w.adjoint(self.readings.split(rows)[n]) for n, w in self._whitening.items()}
        return self.tangent(self.solve(self._forward.adjoint(self.readings.join(parts, len(rows)))))

    def leverages(self, for_sums: bool = False) -> Array:
        """The diagonal.

        Args:
            for_sums: Only sums over many readings are needed, which a few probes give.
        """
        if is_few(self.problem.space):
            identity = np.eye(self.problem.space.size)
            jacobian = self.tangent(identity)
            return (jacobian * (self.solve(identity) @ jacobian)).sum(axis=0)
        if for_sums or (self.readings.replicated and self.readings.size <= PROBES):
            probes = self._probes()
            return (probes * self.apply(probes)).sum(axis=0)
        most = min(self.readings.dimension, self.problem.space.dimension)
        # With this tolerance, no residual exceeds an eigenvalue that is left out.
        limits: Any = {"above": NEGLIGIBLE, "tolerance": NEGLIGIBLE**0.5, "max_rank": most}
        found = eigenpairs(self.apply, np.array, self.readings, block=BLOCK, **limits)
        return found.values @ np.square(found.vectors)

    def _probes(self) -> Array:
        """Rows of signs in which each reading appears once, to estimate the diagonal."""
        readings = self.readings
        if readings.replicated:
            # Dealing the readings out by their values makes their order in the file irrelevant.
            values = readings.join({n: noise.values for n, noise in self.problem.noise.items()})
            numbers = np.argsort(np.argsort(values))
            signs = np.sign(readings.normal(0))[numbers]
        else:
            uniform, signs = special.ndtr(readings.normal(1)), np.sign(readings.normal(0))
            numbers = (PROBES * uniform).astype(int)
        return signs * (numbers % PROBES == np.arange(min(PROBES, readings.dimension))[:, None])
