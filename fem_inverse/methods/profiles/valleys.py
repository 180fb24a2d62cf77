"""Other valleys of the cost below the threshold, which a profile that follows one cannot see."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.modes import WELL_COVERED, budget_beside, other_minima, searched_scalars
from fem_inverse.problem.problem import Problem
from fem_inverse.results.checkpoint import Vectors
from fem_inverse.results.run import Run
from fem_inverse.runtime.counters import Counts
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array

from .quantities import Quantity, natural
from .results import Branch, Profile

STARTS = 8
"""By default the search has a start in each eighth of each unknown's prior, if it can afford to."""
FEWEST_STARTS = 4
"""With up to `WELL_COVERED` unknowns so few starts meet most valleys, and are worth more work."""
SHARE, FREE_SOLVES = 0.1, 4000
"""Otherwise the search may take this share of the profiles' linear solves, or so many. That allows
all starts for a steady model, and none for a long nonlinear evolution with many unknowns."""
CLEARLY_BELOW = 0.9
"""A point whose cost has risen by less than this share of the threshold is surely allowed."""
ITERATIONS = 15
"""About so many linearisations lead from a sample of the prior to a minimum."""


class Valleys(NamedTuple):
    """What the search has found.

    Attributes:
        x, rises: The bottom of each valley below the threshold, and its cost above the fit's.
        checked: How far the search went, in words.
    """

    x: Array
    rises: Array
    checked: str


def affordable_starts(problem: Problem, work: Counts) -> int:
    """The number of starts that is worth its cost beside the work of the profiles."""
    each = ITERATIONS * work.solves / max(work.linearizations, 1)
    affordable = max(FREE_SOLVES, SHARE * work.solves) / max(each, 1.0)
    # Counts differ a little with the ranks, and powers of two rarely show that.
    starts = 2 ** int(np.log2(min(affordable, STARTS))) if affordable >= 1 else 0
    return max(starts, FEWEST_STARTS * _is_well_covered(problem))


def affordable_work(fit: Fit, work: Counts) -> float:
    """The budget of a search. With few unknowns, each of the fewest starts has a whole one."""
    budget = max(FREE_SOLVES, budget_beside(fit, work))
    return budget * (FEWEST_STARTS if _is_well_covered(fit.problem) else 1)


def _is_well_covered(problem: Problem) -> bool:
    scalars = set(searched_scalars(problem)).difference(problem.noise_unknowns)
    return sum(problem.space.blocks[name].size for name in scalars) <= WELL_COVERED


def find_valleys(fit: Fit, starts: int, budget: float, threshold: float, run: Run) -> Valleys:
    """The other minima whose cost exceeds the fit's by less than the threshold. Collective."""
    if not (starts and searched_scalars(fit.problem)):
        nothing = np.zeros((0, len(fit.x))), np.zeros(0)
        return Valleys(*nothing, "other valleys were not searched for")

    def search(_: None) -> tuple[Vectors, Array, int]:
        # Only one group searches. If it kept what it found, later results would differ by group.
        kept = fit if run.ensemble.groups == 1 else None
        limits = {"starts": starts, "most": starts, "budget": budget}
        points, rises, made = other_minima(fit.problem, fit.x, fit=kept, **limits)
        return Vectors(np.vstack([fit.x, points])), np.append(0.0, rises), made

    run.stage("other valleys")
    ((points, rises, made),) = run.map(search, [None], f"valleys from {starts} starts")
    low = 1 + np.flatnonzero(rises[1:] < threshold)
    if not (made or len(low)):
        dear = "other valleys were not searched for, as a start is too dear. Give search=8"
        return Valleys(points.array[low], rises[low], dear)
    checked = (
        f"{made} start{'s' * (made != 1)} met {len(low) or 'no'} other valley{'s' * (len(low) > 1)}"
    )
    return Valleys(points.array[low], rises[low], f"{checked} below the threshold")


def doubts_about_valleys(
    valleys: Valleys, wanted: Sequence[Quantity], profiles: Mapping[str, Profile]
) -> list[Doubt]:
    """The doubt if the bottom of some valley lies outside an interval. Collective."""
    for number, (x, rise) in enumerate(zip(valleys.x, valleys.rises, strict=True)):
        values = {q.name: float(natural(q.map.at(x).value[0], q.log)) for q in wanted}
        outside = [f"{n} = {v:.6g}" for n, v in values.items() if _excludes(profiles[n], v)]
        if outside:
            message = (
                f"another valley lies below the threshold, with a cost {rise:+.3g} from the fit's, "
                f"at {', '.join(outside[:4])}. The data allow that too, but the intervals leave it "
                f"out. Profile a fit from start=result.valleys[{number}] too, or bound it away"
            )
            return [Doubt("valleys", message, "profile")]
    return []


def doubts_about_forks(
    branches: Sequence[Branch],
    wanted: Sequence[Quantity],
    profiles: Mapping[str, Profile],
    threshold: float,
) -> list[Doubt]:
    """The doubt if a branch of one profile has allowed a value that another one leaves out.

    A valley that forks symmetrically has a ridge between its arms, and a branch can stay on that.
    """
    allowed = np.vstack([_below(branch, CLEARLY_BELOW * threshold) for branch in branches])
    allowed += (1 - CLEARLY_BELOW) * (allowed[0] - allowed)  # well clear of a bound's rounding
    for q in (q for q in wanted if q.entry is not None):
        values = natural(allowed[:, q.entry], q.log)
        for value in (v for v in (values.min(), values.max()) if _excludes(profiles[q.name], v)):
            message = (
                f"the valley forks: another profile has found that the data allow {q.name} = "
                f"{value:.6g}, which its interval leaves out. Bound the unknowns to one arm"
            )
            return [Doubt("valleys", message, "profile")]
    return []


def _below(branch: Branch, rise: float) -> Array:
    """The points of a branch below a rise, and the place between two where it first crosses it."""
    rows, roots = branch.x[branch.rises < rise], np.sqrt(branch.rises.clip(0.0))
    for i in np.flatnonzero(branch.rises >= rise)[:1]:
        share = (np.sqrt(rise) - roots[i - 1]) / (roots[i] - roots[i - 1])
        rows = np.vstack([rows, branch.x[i - 1] + share * (branch.x[i] - branch.x[i - 1])])
    return rows


def _excludes(profile: Profile, value: float) -> bool:
    """Whether a value lies beyond an end that is known."""
    low, high = profile.interval()
    return value < low or value > high
