"""The discretisation error of readings, from the readings of richer models.

The errors of the mesh and of the time steps are found one at a time and added up, since they may
have opposite signs. For each, the model is made richer twice, and the ratio of the two changes says
how much is still to come. One degree more would not do at a singular corner, where the error falls
only like a power of the degree: see I. Babuška and M. Suri, "The p and h-p versions of the finite
element method, basic principles and properties", SIAM Review 36 (1994).
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from mpi4py import MPI

from fem_inverse.problem.model import BENDS, TILT, Model, Rounding
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array

from .widening import MARGIN

SOURCES = {"the mesh": (1, 0), "the time steps": (0, 1)}
"""The sources of error, each with the degrees and the halvings that one enrichment adds."""
REMEDIES = {
    "the mesh": "Refine, also in any thin layer, keep the sensors clear of singularities, and give "
    "a curved boundary curved cells",
    "the time steps": "Put one of the times= within each brief pulse, read the logarithm of a long "
    "decay, and give a named scheme more steps",
}
UNSIGNED = TILT, BENDS
"""These sources are not corrected for. They are a doubt unless the widening has room for them."""
ROOM = (MARGIN - 1) / 2
"""It has room for this share of the shift, as their sizes may be found twice too low."""
TOO_FEW_FACETS = "it is large enough to matter. Give the curves second-order cells, or more facets"
NEGLIGIBLE = 0.1
"""A first change of up to this size, in units of the noise, can move no estimate by more than a
tenth of its standard deviation. The second and dearer model is then not solved."""
HARMLESS = 0.5
"""Where richer models may miss part of the error, they must change the readings by less than this
share of the noise. A jump that interpolation has misplaced can be 1.5 to 4 times further off."""
TAIL = 3.0
"""All further changes add up to the second times this multiple of the ratio of the second to the
first, or without a trend at most to the second itself. That is Richardson's extrapolation for
backward Euler, whose ratio is 1/2. It fits a re-entrant corner, where the ratio is 0.2 to 0.35 and
the tail 0.7 to 1.05 times the second change. For a smooth solution the ratio is small, and so is
the tail."""
STEADY = 0.9
"""Two changes have a trend if their sum is at least this share of their sizes together."""
SLOW_TAILS = {"the mesh": 2.0, "the time steps": 1.0}
"""A trend whose ratio is r leaves at least this multiple of `r / (1 - r)` times the second change.
That is a geometric series for halved steps. Rising degrees converge like a power, which is slower:
the flux through a boundary with a singular end has ratios of 0.4 to 0.7, and tails of 1.6 to 4."""
STAGNANT = 0.75
"""A trend with a higher ratio has no end in sight, as in a layer that no degree resolves."""
UNDONE = 0.75
"""If the second change leaves less than this of the first, there is no trend to follow, and the
richest model is taken as it is. A fixed penalty can make the middle one nearly singular."""


class ReadingError(NamedTuple):
    """What must be added to some readings to free them of one source of error.

    Attributes:
        change: That correction. It is zero if no richer model could be solved.
        caveat: A sentence that says what could not be checked, and why; empty if all could.
        diverges: Whether the richer models differ too much from each other to be extrapolated.
        unbounded: Why the error may be of any size, whatever was found; or else empty.
        swing: The larger of the two changes, which shows even if the second has undone the first.
        tail: The part of the change that no model has shown, but only their trend.
        slack: The part of the change that the first richer model has not shown.
        unsigned: The size of an error that has no known sign, and so is no part of the change.
    """

    change: Array
    caveat: str = ""
    diverges: bool = False
    unbounded: str = ""
    swing: float = 0.0
    tail: Array | float = 0.0
    slack: Array | float = 0.0
    unsigned: float = 0.0


class Subject(Protocol):
    """What has readings and can be made richer, such as a Problem."""

    @property
    def models(self) -> Mapping[Any, Model]: ...

    @property
    def everyone(self) -> MPI.Comm: ...

    def richer(self, degrees: int, halvings: int) -> Self: ...


def total(errors: Mapping[str, ReadingError]) -> Array:
    """The correction for all sources of error together."""
    return np.sum([error.change for error in errors.values()], axis=0)


def total_slack(errors: Mapping[str, ReadingError]) -> Array:
    """The part of that correction that is least sure."""
    return np.sum([0 * error.change + error.slack for error in errors.values()], axis=0)


def reading_errors(
    subject: Subject,
    read: Callable[[Any], Array],
    values: Array,
    size: Callable[[Array], float],
    bounds: bool = False,
    negligible: float = NEGLIGIBLE,
) -> dict[str, ReadingError]:
    """The error of some readings, by its source. Collective.

    Args:
        read: Gives the readings of the subject or of a richer one.
        values: What it gives for the subject.
        size: The norm of a change of the readings, in units of what matters, such as their noise.
        bounds: Whether to look at errors too that can be neither corrected nor given a sign.
        negligible: After a first change of up to this size, no second model is solved.
    """
    models = list(subject.models.values())
    is_hidden = any(own.may_hide_error for own in models)
    one_degree_up: list[tuple[Any, Array]] = []

    def error(source: str, degrees: int, halvings: int) -> ReadingError:
        found: list[Array] = []
        try:
            # Explicit steps must be shorter for a higher degree. Level 0 has those steps too.
            for level in range(3):
                richer = subject.richer(level * degrees, level * halvings)
                same = richer is subject or (halvings and not level)
                found.append(values if same else read(richer))
                if subject.everyone.allreduce(not np.isfinite(found[-1]).all()):
                    raise ArithmeticError("its readings are not finite")
                if degrees and level == 1:
                    one_degree_up.append((richer, found[1]))
                may_end = level == 1 and not (degrees and is_hidden)
                if may_end and size(found[1] - found[0]) <= negligible:
                    return ReadingError(found[1] - found[0])
        # Whatever keeps a richer model from being compiled or solved must not cost the user the
        # result of their own model. The library raises its errors on all ranks alike.
        except Exception as failure:
            cause = _cause(failure)
            if level < 2:
                return ReadingError(0 * values, f"The error of {source} was not checked: {cause}.")
            caveat = f"The error of {source} is from one richer model, and may be larger: {cause}."
            return ReadingError(found[1] - found[0], caveat)
        first, second = np.diff(found, axis=0)
        return _extrapolated(first, second, size, SLOW_TAILS[source])

    errors = {source: error(source, *rise) for source, rise in SOURCES.items()}
    roundings = {key: way for own in models for key, way in own.exact.roundings().items()}
    sources = dict.fromkeys(source for source, _ in roundings if bounds or source not in UNSIGNED)
    for source in sources if one_degree_up else ():
        ways = [way for (own, _), way in roundings.items() if own == source]
        errors[source] = _error_of_shape(source, ways, read, *one_degree_up[0])
    for source in (source for source in UNSIGNED if source in errors):
        errors[source] = ReadingError(0 * values, unsigned=size(errors[source].change))
    return errors


def with_room(errors: Mapping[str, ReadingError], shift: float) -> dict[str, ReadingError]:
    """The errors without the unsigned ones, unless a shift of this length has no room for those."""
    signed = {source: error for source, error in errors.items() if source not in UNSIGNED}
    if sum(error.unsigned for error in errors.values()) > max(HARMLESS, ROOM * shift):
        worst = max(errors, key=lambda source: errors[source].unsigned)
        signed[worst] = errors[worst]._replace(unbounded=TOO_FEW_FACETS)
    return signed


def with_blind_spots(
    error: ReadingError, reasons: Iterable[Doubt], size: Callable[[Array], float]
) -> ReadingError:
    """The error of the mesh, with the gravest of some reasons why richer models may miss part."""
    reason = min(reasons, key=lambda doubt: doubt.kind != "unchecked", default=None)
    if reason is None:
        return error
    is_large = max(size(error.change), error.swing) > HARMLESS
    if reason.kind == "unchecked" or error.caveat or is_large:
        error = error._replace(unbounded=reason.message)
    caveat = f"The error of the mesh may be larger than was found: {reason.message}."
    return error._replace(caveat=error.caveat or caveat, diverges=is_large)


def doubts_about(
    errors: Mapping[str, ReadingError], where: str = "", measure: str = "the noise"
) -> tuple[Doubt, ...]:
    """A doubt for each error that may be far larger than was found.

    Args:
        where, measure: Words for what has the errors, and for what they are judged against.
    """

    def doubt(source: str, error: ReadingError) -> Doubt:
        if error.unbounded:
            return unknown_error(source + where, error.unbounded)
        message = (
            f"richer models do not settle, so the error of {source}{where} may well exceed "
            f"{measure}. {REMEDIES[source]}"
        )
        return Doubt("discretization", message, "model")

    return tuple(doubt(source, e) for source, e in errors.items() if e.diverges or e.unbounded)


def unknown_error(source: str, cause: str) -> Doubt:
    return Doubt("discretization", f"the error of {source} is not known: {cause}", "model")


def _error_of_shape(
    source: str,
    roundings: Iterable[Rounding],
    read: Callable[[Any], Array],
    richer: Subject,
    values: Array,
) -> ReadingError:
    """The change in a richer model's readings once its meshes take on their true shape.

    The richer model is the one that is read, so that the factors of the user's own stay valid.
    """
    change = 0 * values
    try:
        for rounding in roundings:
            with rounding() as share:
                change = change + (read(richer) - values) / share
        if richer.everyone.allreduce(not np.isfinite(change).all()):
            raise ArithmeticError("its readings are not finite")
    except Exception as failure:  # as for any richer model
        caveat = f"The error of {source} was not checked: {_cause(failure)}."
        return ReadingError(0 * values, caveat)
    return ReadingError(change)


def _cause(failure: Exception) -> str:
    return str(failure).strip().split(". ")[0].rstrip(".") or type(failure).__name__


def _extrapolated(
    first: Array, second: Array, size: Callable[[Array], float], slow_tail: float
) -> ReadingError:
    """The whole error, from the changes that two enrichments have made in turn."""
    before, after, both = size(first), size(second), size(first + second)
    if both < UNDONE * before or not after:
        return ReadingError(first + second, swing=max(before, after), slack=second)
    ratio = after / before if before else np.inf
    tail, diverges = min(TAIL * ratio, 1.0), after > max(before, 1.0)
    if before > NEGLIGIBLE and both >= STEADY * (before + after):
        tail = max(tail, slow_tail / (1 / min(ratio, STAGNANT) - 1))
        diverges |= ratio > STAGNANT
    rest, swing = tail * second, max(before, after)
    return ReadingError(first + second + rest, "", diverges, "", swing, rest, second + rest)
