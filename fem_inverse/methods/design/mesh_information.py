"""Whether the variances that a design promises rest on the discretisation error.

The search rewards any pattern in the readings that tells two unknowns apart. If the true equations
have none, it finds the sensors at which the mesh's error has one, as beside a change of cell size.
A richer model has far less of that pattern.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.methods.discretization.shift import exemption, shift_of
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.objective import is_few
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.progress import announced
from fem_inverse.spaces import Array

from .candidates import ReadingBlock
from .criteria import Bundles, variances
from .reduction import Reduction
from .study import Source, Study

MOST_GROWTH = 1.15
"""A standard deviation may be so many times larger in the richer model."""
MESSAGE = (
    "the chosen readings owe part of what they tell to the error of the mesh: with elements of a "
    "higher degree, {}. Refine the mesh, or give priors"
)


@announced("checking the error of the mesh")
def doubts_about_the_mesh(
    study: Study, source: Source, chosen: list[int], promised: Array
) -> tuple[Doubt, ...]:
    """The doubt if a richer model does not bear out the variances of a few scalars. Collective.

    Args:
        promised: The variance of each goal after the chosen readings, at the study's first point.
    """
    problem = study.problem
    if exemption(problem) or not is_few(problem.space):
        return ()

    def enriched(block: ReadingBlock) -> ReadingBlock:
        read: Any = block.readings
        richer = problem.model(read.experiment).richer(1, 0)
        return replace(block, readings=problem.observe(read.observation, richer))

    # The richer model would have another fit, and the slopes may differ there.
    x = problem.space.clip(study.points[0] + (shift_of(source).step if type(source) is Fit else 0))
    try:
        present, blocks = [*map(enriched, study.present)], [*map(enriched, study.blocks)]
        reduction = Reduction(study.prior, x, study.goals, present)
        reduction.resolve(blocks, only=np.array(chosen))
        model = reduction.reduced(blocks)[0]
    except (NotImplementedError, MemoryError, SolveError):  # There is no richer model to ask.
        return ()
    except ValueError:
        return (Doubt("discretization", MESSAGE.format("they leave some unknown open"), "design"),)
    after = Bundles(model.rows, model.groups, sum(map(len, study.tables))).posterior(chosen)
    growth = np.sqrt(variances(model, after) / np.where(promised > 0, promised, np.inf))
    worst, most = problem.everyone.bcast((int(growth.argmax()), growth.max()))
    found = f"the standard deviation of {study.goals[worst].name} is {most:.2g} times as large"
    return (Doubt("discretization", MESSAGE.format(found), "design"),) * bool(most > MOST_GROWTH)
