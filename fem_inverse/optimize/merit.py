"""The search of the all-at-once formulation: condensed Newton steps, judged by an exact penalty.

See Nocedal and Wright, Numerical Optimization, 2nd edition, 2006, sections 15.4 to 15.6.
"""

from contextlib import suppress

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.objective import Objective
from fem_inverse.runtime.arguments import check_choice
from fem_inverse.spaces import Array

from .active_set import advance
from .all_at_once import AllAtOnce, Condensed, KKTPoint
from .directions.direction import Memory, StepPath
from .reduced import LineSearch
from .scaling import NOISE, magnitude
from .search import SUFFICIENT_DECREASE, Outcome, Trial, backtrack
from .stopping import Distance

FAR_OFF = 0.5
"""States with a larger relative error say nothing of the unknowns, so they move alone."""
NEARLY_SOLVED = 0.01
"""With a larger error in the states, the multipliers are too poor for the full Hessian."""
ONE_STEP_LEFT = 1e-5
"""From this relative error, one more of Newton's corrections leaves about 1e-10."""


def is_all_at_once(formulation: str) -> bool:
    check_choice("formulation", formulation, ("reduced", "all_at_once"))
    return formulation == "all_at_once"


class AllAtOnceSearch(LineSearch):
    """A line search on states and unknowns together, which solves no nonlinear state equation."""

    def __init__(self, objective: Objective, method: str = "newton") -> None:
        if method == "lbfgs":
            raise ValueError('All at once, the method is "newton" or "gauss_newton", not "lbfgs".')
        super().__init__(objective, method)
        self.form = AllAtOnce(self.objective.cost, objective.everyone)

    def start(self, x: Array) -> KKTPoint:
        x = self.space.clip(x)
        return self.form.at(x, self.form.start(x))

    def resume(self, x: Array, memory: Memory) -> KKTPoint:
        guessed = super().resume(x, memory)
        with suppress(SolveError):  # Early iterates need not have states that solve the model.
            return self.form.at(guessed.x, consistent_states(self.form, guessed.x))
        return guessed

    def near(self, point: KKTPoint, x: Array) -> KKTPoint:
        return self.form.at(x, point.states)

    def quadratic(self, point: KKTPoint) -> Condensed:
        self.memory.exact &= point.infeasibility < NEARLY_SOLVED
        return point.condensed(self.memory.exact)

    def examine(self, point: KKTPoint) -> Distance:
        if point.infeasibility < FAR_OFF:
            return super().examine(point)
        self.model = self.quadratic(point)
        return Distance(np.inf, state=point.infeasibility)

    def step(self, point: KKTPoint, accuracy: float) -> Outcome:
        if point.infeasibility < FAR_OFF:
            return super().step(point, accuracy)
        return self.along(point, StepPath.along(0 * point.x))

    def along(self, point: KKTPoint, step: StepPath) -> Outcome:
        self.memory.penalty = max(self.memory.penalty / 4, least_penalty(point, self.model))
        size = magnitude(self.objective, point.value)
        return merit_search(point, self.model, step, self.memory.penalty, size)


def consistent_states(form: AllAtOnce, x: Array) -> Array:
    """The states at a fixed `x`, by all-at-once steps from the models' guesses. Collective."""
    if not form.places:
        return np.zeros(0)
    outcome = Outcome(form.at(x, form.start(x)))
    for _ in range(100):
        if (point := outcome.point) is None:
            break
        if point.infeasibility <= ONE_STEP_LEFT:
            return point.states + point.correction
        model = point.condensed(False)
        outcome = merit_search(
            point, model, StepPath.along(0 * x), least_penalty(point, model) or 1.0
        )
    cause = outcome.error or "Give the model a better guess."
    raise SolveError(f"The all-at-once iteration found no states at these parameters. {cause}")


def least_penalty(point: KKTPoint, model: Condensed) -> float:
    """A penalty for `KKTPoint.merit` that outweighs what correcting the states can cost."""
    size = point.form.norm(point.correction)
    return size and 2 * max(abs(model.slope), point.corrected_value - point.value) / size


def merit_search(
    point: KKTPoint, model: Condensed, step: StepPath, penalty: float, cost: float = 0.0
) -> Outcome:
    """Search along a step, with the states following it. `cost` is the size of the cost."""
    space, form = point.space, point.form
    merit, size = point.merit(point, penalty), form.norm(point.correction)
    noise, harmless = NOISE * max(abs(merit), cost), NEARLY_SOLVED * form.norm(point.states)

    def attempt(fraction: float) -> Trial:
        x = advance(space, point.x, step.path(fraction))
        slope = space.pair(model.gradient, x - point.x) + fraction * (model.slope - penalty * size)
        allowance = noise if fraction == 1 and -slope <= noise else 0.0
        trial = point.moved(x, fraction)
        remainder = point.remainder(trial)
        error = remainder - (1 - fraction) * point.correction
        # The linearised equations must hold roughly, whatever the cost gains. Along a valley of the
        # cost the states hardly move, so an error that is small in itself passes too.
        if not form.norm(error) <= 0.5 * form.norm(trial.states - point.states) + harmless:
            return Trial(None)
        change = trial.value + penalty * form.norm(remainder) - merit - allowance
        # A second-order correction keeps a good step from being rejected (the Maratos effect).
        if change > SUFFICIENT_DECREASE * slope:
            trial = form.at(x, trial.states + error)
            change = point.merit(trial, penalty) - merit - allowance
        return Trial(trial, change, min(slope, 0.0))

    return backtrack(attempt, tries=20, shrink=0.4)
