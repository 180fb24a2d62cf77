"""Evaluating an integrand with NumPy, for arbitrary values of the fields and constants in it.

The integrand must be in index notation, as `calculus.normalize` leaves it. The value of a node is
an array whose axes are the sample, the node's shape, and its free indices in UFL's order.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ufl import classes

from fem_inverse.spaces import Array

from .point_values import ELEMENTWISE, operation
from .quadrature_spaces import flat_components
from .symbolic import Expr

LABELS = (classes.MultiIndex, classes.Label)
STRUCTURAL: tuple[type, ...] = (classes.Product, classes.Indexed, classes.IndexSum)
STRUCTURAL += (classes.ComponentTensor, classes.ListTensor, classes.ConstantValue, *LABELS)


def is_leaf(node: Expr) -> bool:
    """Whether a node takes a value of its own at a point, as a field or its gradient does."""
    return type(node) not in ELEMENTWISE and not isinstance(node, STRUCTURAL)


def nodes(expression: Expr) -> Iterator[Expr]:
    """Each node down to the leaves, once, and after its operands."""
    seen, stack = set(), [(expression, False)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            operands = () if is_leaf(node) else node.ufl_operands
            stack += [(node, True), *((operand, False) for operand in operands)]


def evaluate(expression: Expr, given: Mapping[Expr, Array]) -> np.ndarray:
    """The value of an expression. `given` holds the leaves, and may override any other node."""
    values: dict[Expr, Any] = {}  # with the sample as the last axis, which `operation` needs
    with np.errstate(all="ignore"):
        for node in nodes(expression):
            if node in given:
                values[node] = np.moveaxis(given[node], 0, -1)
            elif isinstance(node, classes.Zero):
                values[node] = np.zeros((*node.ufl_shape, *node.ufl_index_dimensions, 1))
            elif isinstance(node, classes.ConstantValue):
                numbers = [float(part) for part in flat_components(node)]
                values[node] = np.reshape(numbers, (*node.ufl_shape, 1))
            elif not isinstance(node, LABELS):
                values[node] = operation(node)(*map(values.get, node.ufl_operands))
    return np.moveaxis(values[expression], -1, 0)
