"""Widening a profile's interval by the discretisation error at ends that are far from its fit."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.methods.discretization.extrapolation import NEGLIGIBLE
from fem_inverse.methods.discretization.far_ends import LEAST_ROOT, TOO_NARROW, is_far, stretch
from fem_inverse.methods.discretization.shift import Shift
from fem_inverse.methods.discretization.true_profile import TrueProfile
from fem_inverse.methods.discretization.widening import MARGIN, moves
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.progress import announced

from .quantities import Quantity
from .results import Branch, Profile

MOST_MOVES, CLOSE = 3, 0.98
"""An end is tried at so many places, until it is this share as many standard deviations out as the
level asks for."""


def _outward_move(
    profile: Profile, shift: Shift, quantity: Quantity, sign: int
) -> tuple[float, float]:
    """How far an end moves outwards without the error, and its standard deviation."""
    branch = profile.upper if sign > 0 else profile.lower
    if branch.ending != "threshold" or not branch.slopes[-1]:
        return -np.inf, 0.0
    x, rise, std, move = branch.x[-1], branch.rises[-1], _std_at_end(branch), profile.shift
    (estimate, end), is_distant = branch.values[[0, -1]], is_far(shift, x)
    # A prediction has an error of its own, which may grow in proportion to it.
    may_grow = abs(move * (end - estimate)) > NEGLIGIBLE * std * abs(estimate)
    if quantity.entry is None and shift.problem.everyone.bcast(is_distant or may_grow):
        with suppress(SolveError):
            move = shift.at_an_end(quantity.map, x, std)
    further = np.sqrt(2 * rise) * stretch(shift, x, rise) if is_distant else 0.0
    return sign * move + std * further, std


def without_drift(move: float, shift: Shift, lower: Branch, upper: Branch) -> float:
    """The shift of an unknown of the model, as far as it bears on the end that it would move.

    On a plateau an estimate can drift far without changing any reading. An end moves by no more of
    its own standard deviations than the whole shift has, if that is short enough to be linear.
    """
    branch = upper if move > 0 else lower
    if shift.distance >= 1 or branch.ending != "threshold" or not branch.slopes[-1]:
        return move
    most = MARGIN * shift.distance * _std_at_end(branch)
    return float(np.clip(move, -most, most))


def _outwards(profile: Profile, sign: int) -> float:
    """How far the widening moves one end."""
    return float((sign * moves(profile.shift, profile.slack)).max())


def _std_at_end(branch: Branch) -> float:
    return float(np.sqrt(2 * branch.rises[-1]) / abs(branch.slopes[-1]))


@announced("checking the error of the mesh")
def with_far_ends(
    profile: Profile, truth: TrueProfile, quantity: Quantity, verify: bool
) -> tuple[Profile, list[Doubt]]:
    """The profile with a shift that serves its ends, or the doubt that none does. Collective.

    Args:
        verify: Whether the ends of an unknown are to be held to the true profile.
    """
    if not truth.shift.is_measured:
        return profile, []
    found, entry = _extrapolated(profile, truth.shift, quantity), quantity.entry
    for sign in (-1, 1) if verify and truth.matters(entry) else ():
        found = found and _verified(found, truth, entry or 0, sign)
    return (found, []) if found else (profile, [Doubt("discretization", TOO_NARROW, profile.name)])


def _verified(profile: Profile, truth: TrueProfile, entry: int, sign: int) -> Profile | None:
    """The profile with one end moved out until the true cost rules it out, if that can be done."""
    branch, shift = profile.upper if sign > 0 else profile.lower, truth.shift
    if branch.ending != "threshold" or not is_far(shift, branch.x[-1] + shift.step):
        return profile
    goal = profile.pivot.roots(profile.level)[int(sign > 0)]
    end = profile.end(goal).value
    end = np.log(end) if profile.log else end
    for _ in range(MOST_MOVES):
        value = end + sign * _outwards(profile, sign)
        if (share := truth.root(branch.x[-1], entry, value) / abs(goal)) >= CLOSE:
            return profile
        is_needed_opposite = sign * profile.shift < -NEGLIGIBLE * _std_at_end(branch)
        if share < LEAST_ROOT or is_needed_opposite:
            return None
        # The root seldom keeps up with the distance, so the move is twice what a line would need.
        beyond = abs(value - truth.centre[entry]) * 2 * (1 / share - 1)
        profile = replace(profile, shift=float(value - end + sign * beyond) / MARGIN)
    return None


def _extrapolated(profile: Profile, shift: Shift, quantity: Quantity) -> Profile | None:
    """The profile with a shift that covers the error at its ends to first order, if any does."""
    needed, is_covered = {}, True
    for sign in (-1, 1):
        move, std = _outward_move(profile, shift, quantity, sign)
        if move > NEGLIGIBLE * std:
            needed[sign] = move
            is_covered &= move <= _outwards(profile, sign) + NEGLIGIBLE * std
    if is_covered:
        return profile
    (sign, move), *others = needed.items()
    return replace(profile, shift=float(sign * move)) if np.isfinite(move) and not others else None
