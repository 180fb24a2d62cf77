"""Where a posterior has its mass, which is not at its mode if a noise level is unknown.

A fit spends some of the readings on matching their noise, so its σ is too low. With as many
unknowns as readings it matches all of them, and the mode lies at σ = 0.
"""

import numpy as np

from fem_inverse.methods.regularization.tikhonov import hold_noise
from fem_inverse.optimize.descent import find_mode
from fem_inverse.problem.noise.whitening import squares_over_noise
from fem_inverse.problem.objective import Point
from fem_inverse.problem.priors.gaussian import CHUNK
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array
from fem_inverse.spectrum import Spectrum

from .low_rank import LowRankGaussian, rough_laplace
from .target import TargetDensity

MAX_ROUNDS = 12
"""Each round moves a noise level by up to a factor of ten, so these mend even a very poor start."""


def unknown_levels(problem: Problem) -> dict[str, int]:
    """For each unknown noise level, the number of readings that have it."""
    levels = dict.fromkeys(noise.level for noise in problem.noise.values() if noise.level)
    return {s: sum(n.count for n in problem.noise.values() if n.level == s) for s in levels}


def spent_readings(
    problem: Problem, x: Array, laplace: LowRankGaussian | Spectrum
) -> dict[str, float]:
    """For each set of measurements, the degrees of freedom that the fit spends on it. Collective.

    They are its part of the trace of the hat matrix, which maps readings to fitted readings.
    """
    linear, split = problem.forward.at(x), problem.forward.codomain.split
    spent, predicted = dict.fromkeys(problem.noise, 0.0), split(linear.value)
    for rows in (slice(i, i + CHUNK) for i in range(0, len(laplace.values), CHUNK)):
        changes = split(linear.tangent(laplace.vectors[rows]))
        for name, noise in problem.noise_at(x).items():
            squares = squares_over_noise(noise, predicted[name], changes[name])
            spent[name] += float(squares @ (1 / (1 + laplace.values[rows])))
    return spent


def centre(target: TargetDensity, x: Array) -> Point:
    """The point around which chains start. Collective.

    It is the mode, unless a noise level is unknown and the other unknowns number a quarter of its
    readings or more. Then the level is put at the peak of its marginal, as the Laplace
    approximation of the others gives it, by the iteration of MacKay, "Bayesian interpolation",
    Neural Computation 4, 1992.
    """
    problem, space, levels = target.problem, target.space, unknown_levels(target.problem)
    if 4 * (space.dimension - len(levels)) < min(levels.values(), default=np.inf):
        return find_mode(target, x)
    x = space.clip(x)
    for _ in range(MAX_ROUNDS):
        before = problem.entries(x)
        held = TargetDensity(hold_noise(problem, x))
        point = find_mode(held, held.space.join({n: space.split(x)[n] for n in held.space.blocks}))
        x = space.join(space.split(x) | held.space.split(point.x))
        try:
            laplace = rough_laplace(held, point)
        except ValueError:  # a field without a Gaussian prior has no such marginal
            break
        spent = spent_readings(held.problem, point.x, laplace)
        readings = problem.forward.codomain.split(problem.forward.at(x).value)
        settled = True
        for level, count in levels.items():
            names = [name for name, noise in problem.noise.items() if noise.level == level]
            chi2 = sum(held.problem.noise[name].chi2(readings[name]) for name in names)
            left = count - sum(spent[name] for name in names)
            sigma = _likeliest(problem, level, before[level][0], chi2, left)
            # Settled means that the level moved by under a third of its standard deviation.
            settled &= 2 * count * np.log(sigma / before[level][0]) ** 2 < 0.1
            x[space.slices[level]] = np.log(sigma) if problem.parameters[level].log else sigma
        x = space.clip(x)
        if settled:
            break
    return target.at(x)


def _likeliest(problem: Problem, level: str, sigma: float, chi2: float, left: float) -> float:
    """The noise level at the peak of its marginal, within a factor of ten of `sigma`.

    Args:
        chi2: The readings' χ² at the level `sigma`.
        left: Their number, less the degrees of freedom that the fit spends on them.
    """
    from scipy.optimize import minimize_scalar

    law = problem.distribution(level)
    log, bounds = law.parameter.log, np.append(law.lower, law.upper)
    ends = np.clip([0.1, 10], *(np.exp(bounds) if log else bounds) / sigma)

    def potential(s: float) -> float:
        """That of `s = log(level / sigma)`, which has no unit."""
        prior = law.costs(np.array([[np.log(sigma) + s if log else sigma * np.exp(s)]]))[0]
        return chi2 * np.exp(-2 * s) / 2 + left * s + prior - (0 if log else s)

    return sigma * float(np.exp(minimize_scalar(potential, bounds=np.log(ends)).x))
