"""Fitting all at once: condensed Newton steps, judged by an exact penalty function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.spaces import Array

from .active_set import advance, held
from .all_at_once import AllAtOnce, Condensed, KKTPoint
from .descent import FLAT, Descent, Iterate, descend
from .newton import Direction, newton_search


def is_all_at_once(formulation: str) -> bool:
    if formulation not in ("reduced", "all_at_once"):
        raise ValueError(f'The formulation is "reduced" or "all_at_once", not {formulation!r}.')
    return formulation == "all_at_once"


def descender(formulation: str) -> Callable[..., Descent]:
    """`descend`, or its counterpart for the all-at-once formulation."""
    return descend_all_at_once if is_all_at_once(formulation) else descend


def descend_all_at_once(
    objective: Objective,
    start: Array | KKTPoint,
    method: str = "newton",
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    callback: Callable[[Point, Iterate], None] | None = None,
    saved: Checkpoint | None = None,
) -> Descent:
    """As `descend`, but no nonlinear state equation is ever solved. Collective.

    It has converged when the states need a relative correction below `tolerance`, and the next
    step promises no change worth making.
    """
    if method not in ("newton", "gauss_newton"):
        raise ValueError(f'All at once, the method is "newton" or "gauss_newton", not {method!r}.')
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}.")
    if saved is not None and saved.folder is not None:
        raise ValueError("An all-at-once fit keeps no checkpoint. Use the reduced formulation.")
    space, limit = objective.space, 200 if max_iterations is None else max_iterations
    search: Any = newton_search(objective, method != "newton")
    if isinstance(start, KKTPoint):
        point = start
    else:
        form = AllAtOnce(objective.cost, getattr(objective, "everyone", space.comm))
        point = form.at(space.clip(start), form.start(space.clip(start)))
    history, fraction, penalty = [], 0.0, 0.0
    while True:
        state, norm = point.residuals
        history.append(Iterate(point.value, norm, fraction))
        if callback is not None:
            callback(point, history[-1])
        fallen = norm and norm / max(iterate.gradient_norm for iterate in history)
        status = f"the state residual is {state:.0e}, and the gradient fell by {fallen:.0e}"
        while True:
            model = point.condensed(search.exact)
            direction = Direction.along(0 * point.x)
            # States that are far off say nothing of the parameters, so they move alone.
            if state < 0.5 and space.any(_free_gradient(point, model) != 0):
                direction = search.direction(model, min(0.03, max(np.sqrt(fallen), 1e-4)))
            gain = -space.pair(model.gradient, direction.step) / max(abs(point.value), 1e-300)
            reach = space.norm(direction.step) / max(space.norm(point.x), 1e-300)
            if state <= tolerance and (abs(gain) <= tolerance**2 or reach <= tolerance):
                return Descent(point, True, status, history)
            if len(history) > limit:
                reason = f"max_iterations={limit} came first; {status}"
                return Descent(point, False, reason, history)
            penalty = max(penalty / 4, least_penalty(point, model))
            trial, fraction, cause = line_search(point, model, direction, penalty)
            if trial is not None:
                break
            if state <= max(tolerance, FLAT) and min(abs(gain), reach) <= FLAT:
                return Descent(point, True, status, history)
            if not search.forget():
                return Descent(point, False, f"no step lowers the merit. {cause}", history)
        if reach:
            search.accept(point, trial, fraction)
        search.exact &= trial.infeasibility < 0.01
        point = trial


def consistent_states(form: AllAtOnce, x: Array) -> Array:
    """The states at a fixed `x`, by all-at-once steps from the models' guesses. Collective."""
    if not form.places:
        return np.zeros(0)
    point, cause = form.at(x, form.start(x)), "Give the model a better guess."
    for _ in range(100):
        if point.infeasibility <= 1e-5:
            return point.states + point.correction
        model = point.condensed(False)
        penalty = max(least_penalty(point, model), FLAT)
        trial, _, cause = line_search(point, model, Direction.along(0 * x), penalty)
        if trial is None:
            break
        point = trial
    raise SolveError(f"The all-at-once iteration found no states at these parameters. {cause}")


def _free_gradient(point: KKTPoint, model: Condensed) -> Array:
    return ~held(point.space, point.x, model.gradient) * model.gradient


def least_penalty(point: KKTPoint, model: Condensed) -> float:
    """A penalty for `KKTPoint.merit` that outweighs what correcting the states can cost."""
    size = point.form.norm(point.correction)
    return size and 2 * max(abs(model.slope), point.corrected_value - point.value) / size


def line_search(
    point: KKTPoint, model: Condensed, direction: Direction, penalty: float
) -> tuple[KKTPoint | None, float, str]:
    """Backtrack until the merit falls enough. Gives the point and fraction, or why it cannot."""
    space, form, fraction = point.space, point.form, 1.0
    cause = "Is the model smooth here? Try the reduced formulation, or a better start."
    merit, size = point.merit(point, penalty), form.norm(point.correction)
    noise, rounding = FLAT * abs(merit), FLAT * form.norm(point.states)
    for _ in range(20):
        x = advance(space, point.x, direction.path(fraction))
        slope = space.pair(model.gradient, x - point.x) + fraction * (model.slope - penalty * size)
        enough = merit + (noise if fraction == 1 and -slope <= noise else 1e-4 * min(slope, 0))
        try:
            trial = point.moved(x, fraction)
            remainder = point.remainder(trial)
            error = remainder - (1 - fraction) * point.correction
            # The linearised equations must hold roughly, whatever the cost gains.
            if form.norm(error) <= 0.5 * form.norm(trial.states - point.states) + rounding:
                value = trial.value + penalty * form.norm(remainder)
                if value > enough:  # a second-order correction, against the Maratos effect
                    trial = form.at(x, trial.states + error)
                    value = point.merit(trial, penalty)
                if value <= enough:
                    trial.residuals  # noqa: B018 (a Jacobian that fails rejects the step too)
                    return trial, fraction, ""
        except SolveError as failure:
            cause = str(failure)
        fraction *= 0.4
    return None, 0.0, cause
