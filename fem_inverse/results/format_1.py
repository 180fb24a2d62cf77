"""Whether a file of format 1 belongs to a problem.

Format 1 knew a problem by its sizes, by digests of its data and bounds, and by its cost at one
point. That cost depends on the library's version, as defaults and quadrature rules change, so it
is not compared. The digests depend on the version too if the program simulated its data or began
from a fit, so a difference in them cannot be a reason to refuse the file. It gives a warning.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fem_inverse.problem.identity import same
from fem_inverse.problem.noise.gaussian import GaussianNoise
from fem_inverse.problem.problem import Problem

from .tree import Mismatch

SIZES = ("their unknowns", "their readings")
TYPED = ("tolerance", "the tolerance", "the level", "weight", "safety", "step_size")
"""The real-valued settings of checkpoints that users type. The others were computed."""


def check(
    stored: Mapping[str, Any],
    problem: Problem,
    fingerprint: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> None:
    """Raise Mismatch where the old fingerprint differs in what cannot have changed. Collective."""
    current = {aspect: fingerprint[aspect] for aspect in SIZES}
    _compare(stored, current | {name: _setting(value) for name, value in settings.items()})
    if not all(isinstance(noise, GaussianNoise) for noise in problem.noise.values()):
        raise Mismatch("it belongs to another problem: format 1 knew only Gaussian noise")
    _compare(stored, _digests(problem))


def _compare(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    for aspect in (aspect for aspect in current if aspect in stored):
        old, new = stored[aspect], current[aspect]
        if same(old, new):
            continue
        if not (isinstance(old, float) and isinstance(new, float)) or aspect in TYPED:
            raise Mismatch(f"it belongs to another problem: the two differ in {aspect}")
        warnings.warn(
            f"A file of format 1 differs from this problem in {aspect}. That is to be expected if "
            "the program computes them, as the library's numbers have changed since. Otherwise the "
            "file belongs to another problem: do not use it.",
            stacklevel=1,
        )


def _setting(value: Any) -> Any:
    """A setting as format 1 wrote it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    return value if value is None or isinstance(value, bool | int | float | str) else repr(value)


def _digests(problem: Problem) -> dict[str, float]:
    """The digests of the data and bounds, from the same random numbers as format 1 drew."""
    space, readings, rng = problem.space, problem.forward.codomain, np.random.default_rng(0)
    gaussian: dict[str, Any] = problem.noise
    values = readings.join({name: noise.values for name, noise in gaussian.items()})
    weights = readings.join({name: noise.weights for name, noise in gaussian.items()})
    lower, upper = np.nan_to_num([space.lower, space.upper], posinf=0, neginf=0)
    space.normal(rng)  # this draw chose the point at which the cost was taken
    return {
        "the measured values": float(readings.pair(values, readings.normal(rng))),
        "the noise levels": float(readings.pair(weights, readings.normal(rng))),
        "the bounds": float(space.pair(lower + 2 * upper, space.normal(rng))),
    }
