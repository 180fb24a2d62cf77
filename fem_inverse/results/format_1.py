"""Whether a file of format 1 belongs to a problem.

Format 1 knew a problem by its sizes, by digests of its data and bounds, and by its cost at one
point. Only the sizes are sure to be the same today. The cost changes with defaults and quadrature
rules, and so do the digests if the program simulated its data or began from a fit. A difference in
those is therefore no reason to refuse the file, but it gives a warning.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.identity import same
from fem_inverse.problem.noise.gaussian import GaussianNoise
from fem_inverse.problem.problem import Problem

from .tree import Mismatch

SIZES = ("their unknowns", "their readings")
TYPED = ("tolerance", "the tolerance", "the level", "weight", "safety", "step_size")
"""The real-valued settings of checkpoints that users type. The others were computed."""


def check(
    structure: Mapping[str, Any],
    problem: Problem,
    fingerprint: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> None:
    """Raise Mismatch where the old fingerprint differs in what cannot have changed. Collective."""
    stored = structure["header"]["problem"]
    current = {aspect: fingerprint[aspect] for aspect in SIZES}
    _compare(stored, current | {name: _setting(value) for name, value in settings.items()})
    if not all(isinstance(noise, GaussianNoise) for noise in problem.noise.values()):
        raise Mismatch("it belongs to another problem: format 1 knew only Gaussian noise")
    # A checkpoint begins with a file that holds the method's name. It stands for all the others.
    if not settings or structure["tree"] == settings["the method"]:
        _compare(stored, _digests(problem))


def _compare(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    for aspect in (aspect for aspect in current if aspect in stored):
        old, new = stored[aspect], current[aspect]
        if same(old, new):
            continue
        if not (isinstance(old, float) and isinstance(new, float)) or aspect in TYPED:
            raise Mismatch(f"it belongs to another problem: the two differ in {aspect}")
        warnings.warn(
            f"A file of format 1 differs from this problem in {aspect}. If the program is the one "
            "that wrote it, the library's numbers have changed since, and the file holds the old "
            "ones. Otherwise it belongs to another problem: do not use it.",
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
    """The numbers of the old fingerprint, from the same random draws. They take one solve."""
    space, readings, rng = problem.space, problem.forward.codomain, np.random.default_rng(0)
    gaussian: dict[str, Any] = problem.noise
    values = readings.join({name: noise.values for name, noise in gaussian.items()})
    weights = readings.join({name: noise.weights for name, noise in gaussian.items()})
    lower, upper = np.nan_to_num([space.lower, space.upper], posinf=0, neginf=0)
    x = space.clip(problem.initial + 1e-2 * np.abs(space.normal(rng)) * space.scales)
    found = {
        "the measured values": float(readings.pair(values, readings.normal(rng))),
        "the noise levels": float(readings.pair(weights, readings.normal(rng))),
        "the bounds": float(space.pair(lower + 2 * upper, space.normal(rng))),
    }
    with suppress(SolveError):
        found["the model or its starting values"] = float(problem.likelihood.at(x).value[0])
        found["the priors"] = float(problem.penalty.at(x).value[0])
    return found
