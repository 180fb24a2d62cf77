"""Robust calibration from a small budget of runs, without derivatives: for few unknowns."""

from collections.abc import Iterable

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, Seed

from . import criteria as kinds
from .conditions import Conditions, Distributions, unit_design
from .criteria import Criterion
from .kriging import Kriging, check_scikit_learn
from .landscape import Landscape, pairs
from .runs import Runs, box, failure_doubts, freeze, krige

MAX_VARIABLES = 12
"""Controls and conditions together. Beyond this a surrogate needs more runs than adjoints do."""
RETUNE_AFTER = 1.4
"""The costly search for kriging's hyperparameters is repeated when the runs have grown so much."""
RESOLUTION = 2e-3
"""Runs are placed to this share of each variable's range. Two that are closer tell no more than
one, and make kriging's matrix singular."""


def explore(
    problem: Problem,
    conditions: Distributions,
    criteria: Criterion | Iterable[Criterion] = (),
    *,
    runs: int = 150,
    initial: int | None = None,
    design: str = "sobol",
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    checkpoint: Folder = None,
    progress: bool = True,
) -> Runs:
    """Spend a budget of model runs where they tell most about some criteria. Collective.

    After a design, each round makes one run for each criterion, and one where kriging knows
    least. The controls must be a few bounded scalars. Other arguments are those of `calibrate`.

    Args:
        criteria: Those that guide the runs. The result can estimate any other too.
        runs: The whole budget.
        initial: The size of the design; by default a third, or all if there are no criteria.
    """
    check_scikit_learn()
    guides = [criteria] if isinstance(criteria, Criterion | str | type) else list(criteria)
    split, groups = Conditions(problem, conditions), problem.tasks(ensemble)
    for criterion in guides:
        kinds.check_criterion(criterion, split.nominal)
    space, size = split.nominal.space, problem.space.dimension
    if not space.replicated or size > MAX_VARIABLES:
        raise ValueError(
            f"explore takes up to {MAX_VARIABLES} scalars, but there are {size} values. Use "
            "calibrate, or first reduce them with KarhunenLoeve or active_subspace."
        )
    labels = entry_labels(split.nominal.parameters)
    for label, low, high in zip(labels, space.lower, space.upper, strict=True):
        if not -np.inf < low < high < np.inf:
            raise ValueError(f"explore needs a range for {label}. Give it bounds=(lower, upper).")
    if initial is None:
        initial = max(runs // 3, min(runs, 2 * size + 2)) if guides else runs
    if not size + 2 <= initial <= runs:
        raise ValueError(f"The design needs from {size + 2} to all {runs} runs, not {initial}.")
    check_memory(problem.comm, 24.0 * (size + 4) * runs**2, "Kriging", "Use fewer runs.")
    split, rng = split.refined([(space.lower + space.upper) / 2]), np.random.default_rng(seed)
    shares, stream = unit_design(design, initial, size, rng), int(rng.integers(2**32))
    controls = space.lower + shares[:, : space.size] * (space.upper - space.lower)
    points = pairs(controls, split.quantiles(shares[:, space.size :]))
    settings = {"criteria": guides, "design": points, "stream": stream}

    def solve(point: Array) -> tuple[Array, float, str]:
        """The point, its cost, and what the model said if it failed."""
        try:
            return point, split.fix(point[space.size :]).at(point[: space.size]).value, ""
        except SolveError as error:
            return point, np.nan, str(error)

    with Run("explore", problem, settings, checkpoint, progress, groups, runs) as run:
        done, kernel, tuned = run.map(solve, points), None, 0
        if sum(not failure for *_, failure in done) < size + 2:
            cause = next(failure for *_, failure in done if failure)
            raise SolveError(f"Nearly all runs failed. Narrow the bounds. The first said: {cause}")
        while True:
            points, costs = (np.array([record[i] for record in done]) for i in (0, 1))
            if len(done) >= min(RETUNE_AFTER * tuned, runs):
                kernel, tuned = None, len(done)
            kriging = krige(split, points, costs, kernel)
            # Ranks on unlike processors may round differently, and must not choose differently.
            kernel = groups.everyone.bcast(kriging.kernel)
            if len(done) >= runs:
                break
            proposals = _round(split, kriging, guides, [stream, len(done)])[: runs - len(done)]
            done += run.map(solve, groups.everyone.bcast(proposals))
        failures = [failure for *_, failure in done if failure]
        families = {name: freeze(given) for name, given in conditions.items()}
        record = (problem, families, points, costs, initial, kernel, failures)
        best = points[np.nanargmin(costs), : space.size]
        doubts = (*failure_doubts(failures), *split.surrogate_doubts(best))
        return run.finish(Runs(*record, split, doubts=doubts))


def _round(split: Conditions, kriging: Kriging, guides: list, seed: list[int]) -> list[Array]:
    """The next runs. Each is chosen as if the earlier ones had given what kriging predicts."""
    (lower, upper), count = box(split), 64 * min(split.space.size, 4)
    shares = unit_design("sobol", 1024, len(lower), np.random.default_rng(seed))
    anywhere = lower + np.clip(1.1 * shares - 0.05, 0, 1) * (upper - lower)  # some on the faces
    proposals, near = [], RESOLUTION * (upper - lower)
    for number, criterion in enumerate([*guides, None]):
        if criterion is not None:
            landscape = Landscape(split, kriging, criterion, count, RESOLUTION, [*seed, number])
            point = landscape.proposal()
        # A run that all but repeats another would tell nothing.
        if criterion is None or (abs(kriging.points - point) < near).all(axis=1).any():
            scale = kriging(anywhere) if kriging.kernel.log else 1.0
            best = (kriging.std(anywhere) / scale).argmax()
            point, anywhere = anywhere[best], np.delete(anywhere, best, axis=0)
        proposals.append(point)
        kriging = kriging.believing(point)
    return proposals
