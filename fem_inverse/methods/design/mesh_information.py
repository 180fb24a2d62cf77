"""Whether the variances that a design promises rest on the discretisation error.

The search rewards any pattern in the readings that tells two unknowns apart. If the true equations
have none, it finds the sensors at which the mesh's error has one, as beside a change of cell size.
A richer model has far less of that pattern. A coarse mesh also hides how a forecast responds to the
rough parts of a field.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map
from fem_inverse.methods.discretization.shift import exemption, shift_of
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.assembly import Observed
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.progress import announced
from fem_inverse.spaces import Array

from .candidates import ReadingBlock
from .criteria import Bundles, variances
from .goals import Goal
from .reduction import Reduction
from .study import Source, Study

MOST_CHANGE = 1.15
"""A standard deviation may be so many times larger or smaller in the richer model."""
MESSAGE = (
    "the design owes part of what it promises to the error of the mesh: with elements of a higher "
    "degree, {}. Refine the mesh, or give priors"
)


@announced("checking the error of the mesh")
def doubts_about_the_mesh(
    study: Study, source: Source, chosen: list[int], promised: Array
) -> tuple[Doubt, ...]:
    """The doubt if a richer model does not bear out the variances of the goals. Collective.

    Args:
        promised: Two rows, with the variance of each goal before and after the chosen readings, at
            the study's first point.
    """
    problem = study.problem
    if exemption(problem):
        return ()

    @cache
    def richer(f: Map) -> Map:
        if not isinstance(f, Observed):
            return f
        return problem.observe(f.observation, problem.model(f.experiment).richer(1, 0))

    def enriched(block: ReadingBlock) -> ReadingBlock:
        return replace(block, readings=richer(block.readings))

    def refined(goal: Goal) -> Goal:
        own = goal.source
        return goal._replace(source=own if isinstance(own, str) else own.substitute(richer))

    # The richer model would have another fit, and the slopes may differ there.
    x = problem.space.clip(study.points[0] + (shift_of(source).step if type(source) is Fit else 0))
    try:
        present, blocks = [*map(enriched, study.present)], [*map(enriched, study.blocks)]
        reduction = Reduction(study.prior, x, [*map(refined, study.goals)], present)
        reduction.resolve(blocks, only=np.array(chosen))
        model = reduction.reduced(blocks)[0]
    except (NotImplementedError, MemoryError, SolveError):  # There is no richer model to ask.
        return ()
    except ValueError:
        return (Doubt("discretization", MESSAGE.format("they leave some unknown open"), "design"),)
    after = Bundles(model.rows, model.groups, sum(map(len, study.tables))).posterior(chosen)
    found = np.array([variances(model), variances(model, after)])
    growth = np.sqrt(np.divide(found, promised, out=np.ones_like(found), where=promised > 0))
    # A deviation that is overstated is safe as a promise, but the choice then rests on the error.
    changes = np.maximum(growth, 1 / growth.clip(1e-100))
    place = np.unravel_index(changes.argmax(), changes.shape)
    worst, ratio, most = problem.everyone.bcast((int(place[1]), growth[place], changes[place]))
    cause = f"the standard deviation of {study.goals[worst].name} is {ratio:.2g} times as large"
    return (Doubt("discretization", MESSAGE.format(cause), "design"),) * bool(most > MOST_CHANGE)
