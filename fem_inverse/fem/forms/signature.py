"""A signature of a form that is the same in every run.

UFL's own signature depends on the order in which Functions, Constants and indices were created,
since it sorts the operands of sums and products by their running numbers.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import numpy as np
from ufl import classes
from ufl.corealg.traversal import unique_post_traversal

from .symbolic import Expr, Form


def signature_of(form: Form, names: Mapping[Expr, str]) -> str:
    """A hash of the integrands, regions and rules. `names` labels each Function and Constant."""
    integrals = []
    for integral in form.integrals():
        rule = {key: np.ravel(value).tolist() for key, value in sorted(integral.metadata().items())}
        place = integral.integral_type(), str(integral.subdomain_id())
        integrals.append(_hash(_of_integrand(integral.integrand(), names), place, rule))
    return _hash(sorted(integrals))


def _hash(*parts: Any) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:32]


def _of_integrand(integrand: Expr, names: Mapping[Expr, str]) -> str:
    """A Merkle hash, in which a free index is known by the places where it is used."""
    hashes: dict[Expr, str] = {}
    uses: dict[Expr, dict[int, str]] = {}
    for node in unique_post_traversal(integrand):
        operands, kind = node.ufl_operands, type(node).__name__
        if isinstance(node, classes.MultiIndex):
            free = [i.count() if isinstance(i, classes.Index) else None for i in node]
            hashes[node] = _hash(
                [int(i) if isinstance(i, classes.FixedIndex) else None for i in node]
            )
            uses[node] = {i: _hash([j == i for j in free]) for i in free if i is not None}
        elif not operands:
            element = repr(node.ufl_element()) if isinstance(node, classes.Coefficient) else None
            number = float(node) if isinstance(node, classes.RealValue) else None
            named = names.get(node) if number is None else number
            hashes[node], uses[node] = _hash(kind if named is None else named, element), {}
        else:
            order = sorted if isinstance(node, classes.Sum | classes.Product) else list
            indices = {i for operand in operands for i in uses[operand]}
            used = {
                i: _hash(order((hashes[o], uses[o].get(i, "")) for o in operands)) for i in indices
            }
            free = [] if isinstance(node, classes.Condition) else node.ufl_free_indices
            bound = sorted(used[i] for i in indices if i not in free)
            hashes[node] = _hash(kind, order(hashes[o] for o in operands), bound)
            uses[node] = {i: used[i] for i in indices if i in free}
    return hashes[integrand]
