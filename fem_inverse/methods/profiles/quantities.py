"""The scalar quantities that intervals are asked for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.maps import Map, entry_of
from fem_inverse.problem.assembly import continued_from
from fem_inverse.problem.objective import small_blocks
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.spaces import Array

One = str | Observation | Map
Wanted = One | Sequence[One] | Mapping[str, One] | None


class Quantity(NamedTuple):
    """A Map from `x` to one number.

    Attributes:
        entry: Its place in `x`, if it is an unknown.
        log: Whether the map gives the logarithm of what is reported.
        bounds: The bounds of an unknown, on the natural scale.
    """

    name: str
    map: Map
    entry: int | None = None
    log: bool = False
    bounds: tuple[float, float] = (-np.inf, np.inf)


def natural(value: Array | float, log: bool) -> Array:
    """The value itself, given the variable that methods work on."""
    with np.errstate(over="ignore"):
        return np.exp(value) if log else np.asarray(value)


def _labels(name: str, size: int) -> list[str]:
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]


def scalars(problem: Problem) -> dict[str, Quantity]:
    """The entries of the unknowns that are not fields, by name: "k", or "k[0]" in an array."""
    names = small_blocks(problem.space)
    return {q.name: q for name in names for q in _expand(problem, None, name)}


def _expand(
    problem: Problem, label: str | None, one: One, around: Array | None = None
) -> Iterator[Quantity]:
    """A Quantity for each entry of an unknown, or for each reading of an observation or Map."""
    if isinstance(one, str):
        name = one.partition("[")[0]
        check_names([name], problem.parameters)
        space, log = problem.space, problem.parameters[name].log
        block, start = space.blocks[name], space.slices[name].start
        if block.distributed is not None:
            raise ValueError(
                f"{name!r} is a field. Ask for a number made from it, such as "
                f"Points(x, of=lambda u, p: p.{name}), or the same with Patches."
            )
        own = _labels(name, block.size)
        check_names([one], [name, *own])
        shown = _labels(label, block.size) if label and one == name else own
        for index in range(block.size) if one == name else [own.index(one)]:
            title = label if label and one != name else shown[index]
            low, high = (float(limit[index]) for limit in problem.parameters[name].limits)
            yield Quantity(title, entry_of(space, start + index), start + index, log, (low, high))
        return
    if not isinstance(one, Observation | Map):
        raise TypeError(f"{one!r} is no quantity. Give an unknown's name, an observation or a Map.")
    if isinstance(one, Observation) and len(problem.models) > 1:
        raise ValueError("There are several experiments. Give problem.observe(observation, name).")
    readings = problem.observe(one) if isinstance(one, Observation) else one
    if not readings.codomain.replicated:
        raise ValueError("A whole field has no interval. Choose Points, Patches or a Functional.")
    readings = readings if around is None else continued_from(readings, around)
    for entry, name in enumerate(_labels(label or "quantity", readings.codomain.size)):
        yield Quantity(name, entry_of(readings.codomain, entry) @ readings)


def quantities(problem: Problem, wanted: Wanted, around: Array | None = None) -> list[Quantity]:
    """One Quantity for each number that is wanted; by default the scalar unknowns. Collective.

    Args:
        around: An `x` around which angles are to be continuous.
    """
    if wanted is None:
        found = list(scalars(problem).values())
    else:
        listed: Any = wanted if isinstance(wanted, list | tuple) else [wanted]
        items = wanted.items() if isinstance(wanted, Mapping) else [(None, one) for one in listed]
        found = [
            quantity for label, one in items for quantity in _expand(problem, label, one, around)
        ]
    if not found:
        raise ValueError(
            "There is nothing to give an interval for. Name a quantity, such as "
            "Points(x, of=lambda u, p: p.m) for the value of a field."
        )
    if len({quantity.name for quantity in found}) < len(found):
        raise ValueError("Two quantities have one name. Give them as {name: quantity}.")
    return found
