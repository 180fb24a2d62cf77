"""Whether the variances that a design promises rest on the discretisation error.

The search rewards any pattern in the readings that tells two unknowns apart. If the true equations
have none, it finds the sensors at which the mesh's error has one, as beside a change of cell size.
A richer model has far less of that pattern. A coarse mesh also hides how a forecast responds to the
rough parts of a field.
"""

from collections.abc import Callable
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
from .reduction import Reduced, Reduction
from .study import Source, Study

MOST_GROWTH = 1.15
"""In the richer model a standard deviation may be so many times the promised one, or so many times
that of the best design there."""
MESSAGE = (
    "the design rests on the error of the mesh: with elements of a higher degree, {}. Refine the "
    "mesh, or give priors"
)


@announced("checking the error of the mesh")
def doubts_about_the_mesh(
    study: Study,
    source: Source,
    chosen: list[int],
    promised: Array,
    improved: Callable[[Reduced], list[int]],
) -> tuple[Doubt, ...]:
    """The doubt if a richer model does not bear out the variances or the choice. Collective.

    Args:
        promised: Two rows, with the variance of each goal before and after the chosen readings, at
            the study's first point.
        improved: Gives the design that exchanges of the chosen candidates lead to in a model.
    """
    problem = study.problem
    if exemption(problem):
        return ()

    # The richer model would have another fit, and the slopes may differ there.
    x = problem.space.clip(study.points[0] + (shift_of(source).step if type(source) is Fit else 0))
    for degrees in (2, 1):
        try:
            model = _reduced(study, x, chosen, degrees)
            break
        except (NotImplementedError, MemoryError, SolveError):
            continue
        except ValueError:
            cause = "the readings leave some unknown open"
            return (Doubt("discretization", MESSAGE.format(cause), "design"),)
    else:  # There is no richer model to ask.
        return ()
    bundles = Bundles(model.rows, model.groups, sum(map(len, study.tables)))
    after, agreed = variances(model, bundles.posterior(chosen)), problem.everyone.bcast
    found = np.array([variances(model), after])
    growth = np.sqrt(found / np.where(promised > 0, promised, np.inf)).max(axis=0)
    worst, most = agreed((int(growth.argmax()), growth.max()))
    cause = f"the standard deviation of {study.goals[worst].name} is {most:.2g} times as large"
    # A design for several points need not be the best for the first.
    if most <= MOST_GROWTH and len(study.points) == 1:
        better = improved(model)
        least = variances(model, bundles.posterior(better))
        ratios = np.divide(after, least, out=np.ones_like(after), where=least > 0)
        better, most = agreed((better, np.exp(np.log(ratios).mean() / 2)))
        cause = (
            f"the candidates {better} leave standard deviations that are {most:.2g} times smaller"
        )
    return (Doubt("discretization", MESSAGE.format(cause), "design"),) * bool(most > MOST_GROWTH)


def _reduced(study: Study, x: Array, chosen: list[int], degrees: int) -> Reduced:
    """The linear model of all candidates and goals, with elements of a higher degree."""
    problem = study.problem

    @cache
    def richer(f: Map) -> Map:
        if not isinstance(f, Observed):
            return f
        return problem.observe(f.observation, problem.model(f.experiment).richer(degrees, 0))

    def enriched(block: ReadingBlock) -> ReadingBlock:
        return replace(block, readings=richer(block.readings))

    def refined(goal: Goal) -> Goal:
        own = goal.source
        return goal._replace(source=own if isinstance(own, str) else own.substitute(richer))

    present, blocks = [*map(enriched, study.present)], [*map(enriched, study.blocks)]
    reduction = Reduction(study.prior, x, [*map(refined, study.goals)], present)
    reduction.resolve(blocks, study.share)
    reduction.resolve(blocks, only=np.array(chosen))
    return reduction.reduced(blocks)[0]
