"""The scalar quantities that intervals are asked for, and the program that their fit solves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.maps import Linear, Map, real_line
from fem_inverse.methods.regularization.ivanov import IvanovFit, constraint
from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained.program import Node, Program
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.objective import small_blocks
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.spaces import Array, Space

One = str | Observation | Map
Wanted = One | Sequence[One] | Mapping[str, One] | None


class Quantity(NamedTuple):
    """A Map from `x` to one number.

    Attributes:
        entry: Its place in `x`, if it is an unknown.
        log: Whether the map gives the logarithm of what is reported.
    """

    name: str
    map: Map
    entry: int | None = None
    log: bool = False
    bounds: tuple[float, float] = (-np.inf, np.inf)


def natural(value: Array | float, log: bool) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(value) if log else np.asarray(value)


def _pick(space: Space, entry: int) -> Map:
    spread = lambda w: w * np.eye(1, space.size, entry)
    return Linear(space, real_line(space), lambda x: x[:, [entry]], spread)


def _labels(name: str, size: int) -> list[str]:
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]


def scalars(problem: Problem) -> dict[str, Quantity]:
    """The entries of the unknowns that are not fields, by name: "k", or "k[0]" in an array."""
    names = small_blocks(problem.space)
    return {q.name: q for name in names for q in _expand(problem, None, name)}


def _expand(problem: Problem, label: str | None, one: One) -> Iterator[Quantity]:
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
            yield Quantity(title, _pick(space, start + index), start + index, log, (low, high))
        return
    if not isinstance(one, Observation | Map):
        raise TypeError(f"{one!r} is no quantity. Give an unknown's name, an observation or a Map.")
    if isinstance(one, Observation) and len(problem.models) > 1:
        raise ValueError("There are several experiments. Give problem.observe(observation, name).")
    readings = problem.observe(one) if isinstance(one, Observation) else one
    if not readings.codomain.replicated:
        raise ValueError("A whole field has no interval. Choose Points, Patches or a Functional.")
    for entry, name in enumerate(_labels(label or "quantity", readings.codomain.size)):
        yield Quantity(name, _pick(readings.codomain, entry) @ readings)


def quantities(problem: Problem, wanted: Wanted) -> list[Quantity]:
    """One Quantity for each number that is wanted; by default the scalar unknowns. Collective."""
    if wanted is None:
        found = list(scalars(problem).values())
    else:
        listed: Any = wanted if isinstance(wanted, list | tuple) else [wanted]
        items = wanted.items() if isinstance(wanted, Mapping) else [(None, one) for one in listed]
        found = [quantity for label, one in items for quantity in _expand(problem, label, one)]
    if not found:
        raise ValueError(
            "There is nothing to give an interval for. Name a quantity, such as "
            "Points(x, of=lambda u, p: p.m) for the value of a field."
        )
    if len({quantity.name for quantity in found}) < len(found):
        raise ValueError("Two quantities have one name. Give them as {name: quantity}.")
    return found


def program_of(fit: Fit, tolerance: float, all_at_once: bool = False) -> Program:
    """What the fit has minimised. Collective."""
    if not isinstance(fit, Fit):
        given = type(fit).__name__
        raise TypeError(f"Give the result of minimize or ivanov, or choice.fit, not {given}.")
    if not fit.converged:
        raise ValueError(f"Intervals need an optimum, but the fit did not converge: {fit.reason}")
    problem = fit.problem
    if isinstance(fit, IvanovFit):
        return constraint(problem, fit.radius, fit.pointwise, tolerance, all_at_once)
    problem = problem.with_duals()
    cost = AllAtOnce(problem.cost, problem.everyone, all_at_once)
    return Program(problem, problem.space, cost, tolerance)


def optimum_of(fit: Fit, program: Program) -> Node:
    """The fit as an iterate of its program. Collective."""
    node = Node(program, program.pack(fit.x, getattr(fit, "factor", 0.0)))
    if abs(node.value - fit.cost) > 0.01 + 1e-4 * abs(fit.cost):
        raise ValueError(
            f"The fit's cost is {fit.cost:.6g}, but the model now gives {node.value:.6g} there. If "
            "it has several solutions, as an all-at-once fit may find, give it a guess= near the "
            "fitted one. If it has been changed, fit again."
        )
    return node


def threshold(level: float, dimensions: int = 1) -> float:
    """How far the cost may rise at a confidence level: half the quantile of χ²."""
    from scipy.special import chdtri

    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
    return float(chdtri(dimensions, 1 - level)) / 2


def caveats(fit: Fit) -> list[str]:
    """What a reader must know before trusting any interval of this fit."""
    from scipy.special import chdtrc

    problem, notes = fit.problem, []
    readings = sum(noise.count for noise in problem.noise.values())
    free = sum(b.dimension for n, b in problem.space.blocks.items() if n not in problem.prior)
    freedom = readings - free
    known = not any(noise.unknown for noise in problem.noise.values())
    if known and freedom > 0 and chdtrc(freedom, fit.chi2) < 1e-3:
        notes.append(
            f"The model does not fit: χ² = {fit.chi2:.1f} for {freedom} degrees of freedom. The "
            f"intervals are too narrow, by about {np.sqrt(fit.chi2 / freedom):.2g} times if the "
            "noise is merely understated."
        )
    if problem.experiments.keys() - problem.data.keys():
        notes.append("The level holds only if the terms in cost= are negative log-likelihoods.")
    if isinstance(fit, IvanovFit):
        if fit.chosen:
            notes.append(
                "The radius is the least that fits, so the intervals are too narrow. Give ivanov a "
                "radius that is known to contain the truth."
            )
        elif fit.active:
            notes.append(
                "The Ivanov constraint binds the fit. The intervals assume that the truth meets it."
            )
    elif problem.prior:
        notes.append("The cost includes the priors, which narrow the intervals as data would.")
    return notes
