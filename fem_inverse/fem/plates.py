"""Plates with a curved edge, whose error on straight facets no richer model shows.

A simply supported polygon does not tend to the disc as its sides grow in number, since each corner
holds it like a clamp. See I. Babuška and J. Pitkäranta, "The plate paradox for hard and soft simple
support", SIAM Journal on Mathematical Analysis 21 (1990).
"""

from typing import Any

from ufl import classes
from ufl.algorithms import expand_derivatives, extract_coefficients, extract_type

from fem_inverse.runtime.doubts import Doubt

from .forms.blocks import spaces_of
from .forms.elements import coordinate_element, leaves
from .forms.operators import FormOperator
from .forms.symbolic import whole_of

MOMENT_FAMILIES = ("HHJ",)
"""The elements for the bending moments of a mixed form."""
MESSAGE = (
    "straight facets stand for a curved edge, and a plate that rests on a polygon is stiffer than "
    "one on the curve, however many sides there are. Use second-order cells"
)


def doubts_about_plates(model: Any) -> tuple[Doubt, ...]:
    """The doubt if a model of fourth order has straight facets on a curve. Collective."""
    is_straight = coordinate_element(model.V.mesh).degree == 1
    is_exposed = is_straight and _is_of_fourth_order(model) and model.roundings()
    return (Doubt("unchecked", MESSAGE, "model"),) if is_exposed else ()


def _is_of_fourth_order(model: Any) -> bool:
    """Whether it has moments as unknowns, or bends its test functions and ties them across facets.

    A least-squares stabilisation has second derivatives of the test function too, but no such ties.
    """
    elements = (leaf.element for V in spaces_of(model.V) for leaf in leaves(V.ufl_element()))
    if any(element.family_name in MOMENT_FAMILIES for element in elements):
        return True
    residuals = (phase.equation.residual for phase in model.phases)
    return any(_bends(each) for each in residuals if isinstance(each, FormOperator) and each.facets)


def _bends(residual: FormOperator) -> bool:
    """Whether a form has second derivatives of its test function."""
    slopes = extract_type(expand_derivatives(residual.functional), classes.Grad)
    twice = (each for each in slopes if isinstance(each.ufl_operands[0], classes.Grad))
    return any(whole_of(f) is residual.z for each in twice for f in extract_coefficients(each))
