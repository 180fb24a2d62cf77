"""Errors of straight facets on a curve that no degree shows, since the polygon itself has them.

A simply supported polygon does not tend to the disc as its sides grow in number, since each corner
holds it like a clamp. See I. Babuška and J. Pitkäranta, "The plate paradox for hard and soft simple
support", SIAM Journal on Mathematical Analysis 21 (1990).

And each corner is a weak singularity. So a gradient along the wall has a ripple, whose relative
size is about the angle between the facets. Like any harmonic wave of the length h, it fades as
`exp(-2π d / h)` with the distance d from the wall.
"""

import copy
from collections.abc import Iterator
from typing import Any

import basix
import numpy as np
from scipy.spatial import KDTree
from ufl import H1, L2, classes
from ufl.algorithms import expand_derivatives, extract_coefficients, extract_type

from fem_inverse.problem.model import Ripple
from fem_inverse.problem.observations import Observation, Points
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, allsum

from .forms.blocks import spaces_of
from .forms.elements import coordinate_element, leaves
from .forms.operators import FormOperator
from .forms.symbolic import whole_of
from .outline import Moves
from .sensors.cell_maps import nodes_of, push_forward
from .sensors.points import locate_some

MOMENT_FAMILIES = ("HHJ",)
"""The elements for the bending moments of a mixed form."""
NEIGHBOURS = 2
"""The facets at a vertex are taken to be as long as the way to its neighbour of this rank."""
KINKS = {True: 12, False: 32}
"""The angle between two facets, over the ratio of the move that they need to their length: for
straight ones, and for the parabolas of second-order cells."""
PEAK = 2.0
"""The ripple peaks at the corners, at about this multiple of what the move or the angle suggest."""
NO_RIPPLE = 1e-6
"""A sensor that feels a smaller angle than this is far from the curve."""
SLIGHT_RIPPLE, HARMLESS = 2e-4, 0.3
"""A ripple does not count below the first share of a reading, or below the second of its noise."""
PLATE = (
    "straight facets stand for a curved edge, and a plate that rests on a polygon is stiffer than "
    "one on the curve, however many sides there are. Use second-order cells"
)
RIPPLE = (
    "a gradient or a flux is read beside straight facets that stand for a curve, whose corners "
    "disturb it. Use second-order cells"
)


def doubts_about_polygons(model: Any, problem: Any, experiment: str, x: Array) -> Iterator[Doubt]:
    """The doubts if a model, or what a problem reads of it, needs curved cells. Collective."""
    if not (_is_straight(model) and _curves(model)):
        return
    if _is_of_fourth_order(model):
        yield Doubt("unchecked", PLATE, "model")
    for name, read in problem.observations_of(experiment).items():
        if not (isinstance(read, Points) and _reads_a_gradient(model, read)):
            continue
        if (angles := _faded(model, read)[1]).max() > SLIGHT_RIPPLE:
            relative = np.sqrt(np.mean(np.square(angles)))
            if name not in problem.data or relative * _over_noise(problem, name, x) > HARMLESS:
                yield Doubt("unchecked", RIPPLE, "model")


def ripple_of(model: Any, observation: Observation) -> Ripple | None:
    """The ripple in the readings of points, unless they are far from all curves. Collective."""
    if not (isinstance(observation, Points) and _curves(model)):
        return None
    gaps, angles = _faded(model, observation)
    if angles.max() < NO_RIPPLE:
        return None
    moved = []
    for x in _nearby(model.V.mesh, observation.x, PEAK * gaps):
        moved.append(copy.copy(observation))
        moved[-1].x = x
    return Ripple(PEAK * angles * _reads_a_gradient(model, observation), moved)


def _is_straight(model: Any) -> bool:
    return coordinate_element(model.V.mesh).degree == 1


def _curves(model: Any) -> list[Moves]:
    return [moves.first or moves for moves in model.curves() if len(moves.places)]


def _faded(model: Any, points: Points) -> Array:
    """Two rows: the wall's distance from its curve and its kinks, as the points feel them."""

    def of(moves: Moves) -> Array:
        tree, x = KDTree(moves.places), points.x
        distances, nearest = tree.query(x)
        places, steps = moves.places[nearest], moves.steps[nearest]
        gaps = np.linalg.norm(steps, axis=1)
        spacings = tree.query(places, [min(NEIGHBOURS + 1, tree.n)])[0][:, 0].clip(gaps)
        depths = np.maximum(abs(((x - places) * steps).sum(axis=1)) / gaps, distances - spacings)
        angles = KINKS[_is_straight(model)] * gaps / spacings
        return np.array([gaps, angles]) * np.exp(-2 * np.pi * depths / spacings)

    return np.sum([of(moves) for moves in _curves(model)], axis=0)


def _nearby(mesh: Any, x: Array, distances: Array) -> Iterator[Array]:
    """The points moved within their cells by these distances, towards each corner in turn."""
    located, found = locate_some(mesh, x)
    nodes, start = nodes_of(mesh, mesh.geometry.dofmaps[0][located.cells]), located.reference.T
    image = lambda reference: push_forward(coordinate_element(mesh), nodes, reference)[0]
    corners = basix.geometry(mesh.basix_cell())
    for goal in (corners + corners.mean(axis=0)) / 2:
        way = goal[:, None] - start
        lengths = np.linalg.norm(image(start + way) - image(start), axis=0)
        shares = distances[located.rows] / np.maximum(lengths, distances[located.rows] + 1e-300)
        moved = np.zeros_like(x)
        moved[located.rows] = image(start + shares * way).T
        yield np.where(found[:, None], allsum(mesh.comm, moved), x)


def _over_noise(problem: Any, name: str, x: Array) -> float:
    """The norm of a block of readings, in units of their noise."""
    readings = problem.forward.codomain.split(problem.forward.at(x).value)[name]
    return float(np.linalg.norm(problem.noise_at(x)[name].whitening(readings).at(readings).value))


def _reads_a_gradient(model: Any, points: Points) -> bool:
    """Whether the points read derivatives of the state, or a state that is itself a flux."""
    if any(element.sobolev_space not in (H1, L2) for element in _elements(model)):
        return True
    form = getattr(model.probe(points)[0].operator, "functional", None)
    slopes = extract_type(expand_derivatives(form), classes.Grad) if form else ()
    varying = {whole_of(f) for each in slopes for f in extract_coefficients(each)}
    return not varying.isdisjoint(model.symbols.slots)


def _elements(model: Any) -> list[Any]:
    return [leaf.element for V in spaces_of(model.V) for leaf in leaves(V.ufl_element())]


def _is_of_fourth_order(model: Any) -> bool:
    """Whether it has moments as unknowns, or bends its test functions and ties them across facets.

    A least-squares stabilisation has second derivatives of the test function too, but no such ties.
    """
    if any(element.family_name in MOMENT_FAMILIES for element in _elements(model)):
        return True
    residuals = (phase.equation.residual for phase in model.phases)
    return any(_bends(each) for each in residuals if isinstance(each, FormOperator) and each.facets)


def _bends(residual: FormOperator) -> bool:
    """Whether a form has second derivatives of its test function."""
    slopes = extract_type(expand_derivatives(residual.functional), classes.Grad)
    twice = (each for each in slopes if isinstance(each.ufl_operands[0], classes.Grad))
    return any(whole_of(f) is residual.z for each in twice for f in extract_coefficients(each))
