"""Telling problems apart, and noticing that the ranks were given different ones.

Each function gives identities (see `identity.py`) under the words by which an error names them.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from .identity import by_block, digest, fine_digest
from .noise.noise import Noise

if TYPE_CHECKING:
    from .problem import Problem

SHARE_OF_NOISE = 0.1
"""Readings that differ, all together, by this part of their σ move no estimate by more of its."""


def of_declarations(problem: "Problem") -> dict[str, Any]:
    """What is known before any model has been asked for readings. Collective."""
    space = problem.space
    return {
        "their unknowns": [[n, p.block.dimension, p.log] for n, p in problem.parameters.items()],
        "the sensors or their times": {n: o.identity() for n, o in problem.observations.items()},
        "the starting values": by_block(space, problem.initial),
        "the bounds": [by_block(space, end, field=False) for end in (space.lower, space.upper)],
    }


def of_data(problem: "Problem") -> dict[str, Any]:
    """The readings and their noise. Collective."""
    noise, blocks = problem.noise.items(), problem.forward.codomain.blocks
    return {
        "their readings": [[name, block.dimension] for name, block in blocks.items()],
        "the measured values": {name: digest(n.measured, n.space) for name, n in noise},
        "the noise": {name: n.identity() for name, n in noise},
        "the last digits of the measured values": {name: _last_digits(n) for name, n in noise},
    }


def _last_digits(noise: Noise) -> Any:
    """Tells readings on a large offset apart, by their σ if that is known, or else their spread."""
    if noise.gaussian and noise.independent and not noise.unknown_names:
        weighted = np.sqrt(noise.precisions(noise.values)) * noise.values
        return fine_digest(weighted, noise.space, SHARE_OF_NOISE)
    return fine_digest(noise.measured, noise.space)


def of_priors(problem: "Problem") -> dict[str, Any]:
    """The priors, by the name of their unknown. Collective."""
    starts = problem.space.split(problem.initial)
    found = {n: p.identity(starts[n], problem.space.part(n)) for n, p in problem.prior.items()}
    return {"the priors": found}


def of_models(problem: "Problem") -> dict[str, Any]:
    """The models, with what each one's observations read. Collective."""
    models = problem.models.items()
    return {"the model": {name: m.identity(problem.observations_of(name)) for name, m in models}}
