"""Where a posterior has its mass, which is not at its mode if a noise level is unknown.

A fit spends some of the readings on matching their noise, so its σ is too low. With as many
unknowns as readings it matches all of them, and the mode lies at σ = 0.
"""

import numpy as np

from fem_inverse.optimize.descent import descend
from fem_inverse.problem.objective import Point
from fem_inverse.problem.priors.gaussian import CHUNK
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array
from fem_inverse.spectrum import Spectrum

from .reference import Reference, curvatures, gaussian_priors, informed
from .target import Target

ROUNDS = 12


def unknown_levels(problem: Problem) -> dict[str, list[str]]:
    """For each unknown noise level, the names of the measurements that have it."""
    levels: dict[str, list[str]] = {}
    for name, noise in problem.noise.items():
        if noise.unknown is not None and noise.unknown in problem.parameters:
            levels.setdefault(noise.unknown, []).append(name)
    return levels


def spent_readings(problem: Problem, x: Array, spectrum: Spectrum) -> dict[str, float]:
    """For each set of measurements, its part of the trace of the hat matrix. Collective."""
    linear, sigmas = problem.forward.at(x), problem.noise_levels(x)
    spent = dict.fromkeys(problem.noise, 0.0)
    for start in range(0, len(spectrum.values), CHUNK):
        rows = slice(start, start + CHUNK)
        changes = problem.forward.codomain.split(linear.tangent(spectrum.vectors[rows]))
        for name, noise in problem.noise.items():
            squares = noise.space.pair(changes[name] ** 2, (noise.weights / sigmas[name]) ** 2)
            spent[name] += float(squares @ (1 / (1 + spectrum.values[rows])))
    return spent


def centre(target: Target, x: Array) -> Point:
    """The mode; or with many unknowns, that given the noise levels' marginal mode. Collective.

    The marginal is that of the Laplace approximation, and is sought by MacKay's iteration.
    """
    problem, space = target.problem, target.space
    levels = unknown_levels(problem)
    counts = {level: sum(problem.noise[n].count for n in names) for level, names in levels.items()}
    if 4 * (space.dimension - len(levels)) < min(counts.values(), default=np.inf):
        return _mode(target, x)
    x = space.clip(x)
    for _ in range(ROUNDS):
        before = problem.entries(x)
        held = Target(problem.fix(**{level: before[level] for level in levels}))
        point = _mode(held, held.space.join({n: space.split(x)[n] for n in held.space.blocks}))
        x = space.join(space.split(x) | held.space.split(point.x))
        try:
            priors = Reference(held.space, gaussian_priors(held, point.x, curvatures(held, point)))
        except ValueError:  # a field without a Gaussian prior has no such marginal
            break
        spectrum = informed(point, priors, above=0.03, tolerance=1e-2)
        spent = spent_readings(held.problem, point.x, spectrum)
        readings = problem.forward.codomain.split(problem.forward.at(x).value)
        settled = True
        for level, names in levels.items():
            squares = sum(problem.noise[n].sum_of_squares(readings[n]) for n in names)
            left = counts[level] - sum(spent[n] for n in names)
            sigma = _likeliest(target, level, before[level][0], squares, left)
            settled &= 2 * counts[level] * np.log(sigma / before[level][0]) ** 2 < 0.1
            x[space.slices[level]] = np.log(sigma) if problem.parameters[level].log else sigma
        x = space.clip(x)
        if settled:
            break
    return target.at(x)


def _mode(target: Target, x: Array) -> Point:
    return descend(target, x, "gauss_newton", 1e-6, 50).point


def _likeliest(target: Target, level: str, sigma: float, squares: float, left: float) -> float:
    """The noise level that best explains the readings that are left, within a factor of ten."""
    from scipy.optimize import minimize_scalar

    place, log = target.space.slices[level].start, target.problem.parameters[level].log
    bounds = np.array([target.space.lower[place], target.space.upper[place]])
    ends = np.clip([sigma / 10, sigma * 10], *(np.exp(bounds) if log else bounds))

    def potential(s: float) -> float:
        prior = target.prior_costs(level, np.array([[s if log else np.exp(s)]]))[0]
        return squares * np.exp(-2 * s) / 2 + left * s + prior - (0 if log else s)

    return float(np.exp(minimize_scalar(potential, bounds=np.log(ends)).x))
