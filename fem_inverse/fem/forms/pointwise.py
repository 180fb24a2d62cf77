"""Evaluating an integrand with NumPy, for arbitrary values of the fields and constants in it.

The integrand must be in index notation, as `calculus.normalize` leaves it. The value of a node is
an array whose axes are the sample, the node's shape, and its free indices in UFL's order.
"""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np
from scipy import special
from ufl import classes as c

from fem_inverse.spaces import Array

from .symbolic import Expr

ELEMENTWISE = {
    c.Sum: np.add,
    c.Power: np.power,
    c.Abs: np.abs,
    c.Sqrt: np.sqrt,
    c.Exp: np.exp,
    c.Ln: np.log,
    c.Cos: np.cos,
    c.Sin: np.sin,
    c.Tan: np.tan,
    c.Cosh: np.cosh,
    c.Sinh: np.sinh,
    c.Tanh: np.tanh,
    c.Acos: np.arccos,
    c.Asin: np.arcsin,
    c.Atan: np.arctan,
    c.Atan2: np.arctan2,
    c.Erf: special.erf,
    c.BesselJ: special.jv,
    c.BesselY: special.yv,
    c.BesselI: special.iv,
    c.BesselK: special.kv,
    c.MaxValue: np.maximum,
    c.MinValue: np.minimum,
    c.LT: np.less,
    c.LE: np.less_equal,
    c.GT: np.greater,
    c.GE: np.greater_equal,
    c.EQ: np.equal,
    c.NE: np.not_equal,
    c.AndCondition: np.logical_and,
    c.OrCondition: np.logical_or,
    c.NotCondition: np.logical_not,
    c.Variable: lambda value: value,
}
STRUCTURAL = (c.Product, c.Division, c.Indexed, c.IndexSum, c.ComponentTensor, c.ListTensor)
STRUCTURAL += (c.Conditional, c.ConstantValue)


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
            stack += [(node, True), *((operand, False) for operand in _operands(node))]


def evaluate(expression: Expr, given: Mapping[Expr, Array]) -> Array:
    """The value of an expression. `given` holds the leaves, and may override any other node."""
    values = dict(given)
    with np.errstate(all="ignore"):
        for node in nodes(expression):
            if node not in values:
                values[node] = _value(node, [values[operand] for operand in _operands(node)])
    return values[expression]


def _operands(node: Expr) -> list[Expr]:
    operands = () if is_leaf(node) else node.ufl_operands
    return [operand for operand in operands if not isinstance(operand, c.MultiIndex | c.Label)]


def _value(node: Expr, operands: list[Array]) -> Array:
    if type(node) in ELEMENTWISE:
        return ELEMENTWISE[type(node)](*operands)  # type: ignore[operator]
    if isinstance(node, c.Identity):
        return np.eye(node.ufl_shape[0])[None]
    if isinstance(node, c.ConstantValue):
        number = float(node) if isinstance(node, c.RealValue) else 0.0
        return np.full((1, *node.ufl_shape, *node.ufl_index_dimensions), number)
    if isinstance(node, c.ListTensor):
        return np.stack(np.broadcast_arrays(*operands), axis=1)
    if isinstance(node, c.Conditional | c.Division):
        scalar = operands[isinstance(node, c.Division)]
        scalar = scalar.reshape(-1, *[1] * (max(value.ndim for value in operands) - 1))
        return operands[0] / scalar if len(operands) == 2 else np.where(scalar, *operands[1:])
    return _contract(node, operands)


def _contract(node: Expr, operands: list[Array]) -> Array:
    """Products, and the nodes that bind or free indices, as one call of einsum."""
    first, second = node.ufl_operands
    axes, result = [list(first.ufl_free_indices)], list(node.ufl_free_indices)
    if isinstance(node, c.Product):
        axes.append(list(second.ufl_free_indices))
    elif isinstance(node, c.Indexed):
        fixed = [slice(None) if isinstance(i, c.Index) else int(i) for i in second]
        operands = [operands[0][(slice(None), *fixed)]]
        axes = [[i.count() for i in second if isinstance(i, c.Index)] + axes[0]]
    elif isinstance(node, c.ComponentTensor):
        result = [i.count() for i in second] + result
    else:
        shape = [-1 - k for k in range(len(node.ufl_shape))]
        axes, result = [shape + axes[0]], shape + result
    label = {index: k for k, index in enumerate(set(reduce(list.__add__, axes)))}
    pairs = zip(operands, ([..., *map(label.get, own)] for own in axes), strict=True)
    return np.einsum(*(item for pair in pairs for item in pair), [..., *map(label.get, result)])
