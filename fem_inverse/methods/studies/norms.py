"""How the error of each kind of unknown is measured. `fem/norms.py` adds fields."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np

from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array

Norms = Callable[[Array], dict[str, Array]]
"""From errors, one a row, to columns by name."""


@singledispatch
def norms_of(parameter: object, name: str, alone: bool) -> Norms:
    """Scalars keep their signed errors, so that a bias shows. `alone` marks the only field."""
    labels = [
        name + (str(list(i)) if i else "") for i in np.ndindex(getattr(parameter, "shape", ()))
    ]
    return lambda errors: dict(zip(labels, errors.T, strict=True))


def error_norms(problem: Problem, truth: Array) -> Norms:
    """Measures rows of `x` against the truth, on the natural scale. Collective."""
    space = problem.space
    alone = sum(block.distributed is not None for block in space.blocks.values()) == 1
    norms = {name: norms_of(p, name, alone) for name, p in problem.parameters.items()}
    natural = lambda x: problem.natural.values(np.atleast_2d(x))

    def measure(x: Array) -> dict[str, Array]:
        errors = space.split(natural(x) - natural(truth))
        return {k: v for name, norm in norms.items() for k, v in norm(errors[name]).items()}

    return measure
