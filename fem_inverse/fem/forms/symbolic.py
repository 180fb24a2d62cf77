"""Rewriting UFL forms. None stands for a form that vanishes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, reduce
from operator import mul
from typing import Any

import basix.ufl
import ufl
from ufl import classes
from ufl.algorithms import estimate_total_polynomial_degree, expand_derivatives, extract_type
from ufl.algorithms.apply_restrictions import apply_restrictions
from ufl.algorithms.compute_form_data import preprocess_form
from ufl.corealg.traversal import unique_post_traversal

Expr = Any
Form = Any
KINKS = (classes.MaxValue, classes.MinValue)


def form_of(integrals: Iterable[ufl.Integral]) -> Form | None:
    kept = [i for i in integrals if not isinstance(i.integrand(), classes.Zero)]
    return ufl.Form(kept) if kept else None


def rewrite(form: Form, rule: Callable[[Expr, list[Expr]], Expr | None]) -> Form | None:
    """Rebuild a form from its leaves up; `rule(node, operands)` may replace any node."""

    def visit(root: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in unique_post_traversal(root):
            operands = [done[operand] for operand in node.ufl_operands]
            new = rule(node, operands)
            if new is None:
                same = all(a is b for a, b in zip(operands, node.ufl_operands, strict=True))
                new = node if same else node._ufl_expr_reconstruct_(*operands)
            done[node] = new
        return done[root]

    return form_of(i.reconstruct(integrand=visit(i.integrand())) for i in form.integrals())


def substitute(form: Form, mapping: Mapping[Expr, Expr]) -> Form | None:
    """Replace terminals, also by zero."""

    def rule(node: Expr, operands: list[Expr]) -> Expr | None:
        if node._ufl_is_terminal_:
            return mapping.get(node)
        modifiers = (classes.Grad, classes.Restricted, classes.Variable)
        if isinstance(node, modifiers) and isinstance(operands[0], classes.Zero):
            return classes.Zero(node.ufl_shape, node.ufl_free_indices, node.ufl_index_dimensions)
        return None

    return rewrite(form, rule)


def multiply_out_powers(form: Form) -> Form:
    """Write small whole powers as products, since C's `pow` would dominate the kernel."""

    def rule(node: Expr, operands: list[Expr]) -> Expr | None:
        if isinstance(node, classes.Power) and isinstance(operands[1], classes.RealValue):
            exponent = float(operands[1])
            if exponent in (3, 4, 5, 6):
                return reduce(mul, [operands[0]] * int(exponent))
        return None

    return rewrite(form, rule)


def simplify_tanh_slopes(form: Form) -> Form | None:
    """Write the slope of tanh as 1 - tanh². UFL's quotient of two cosh is slow, and overflows."""

    def rule(node: Expr, operands: list[Expr]) -> Expr | None:
        if not (isinstance(node, classes.Power) and isinstance(operands[0], classes.Division)):
            return None
        for factor in operands[0].ufl_operands[0].ufl_operands:
            if isinstance(factor, classes.Cosh):
                (z,) = factor.ufl_operands
                if operands == [(2.0 * factor) / (1.0 + ufl.cosh(2.0 * z)), ufl.as_ufl(2)]:
                    return 1 - ufl.tanh(z) * ufl.tanh(z)
        return None

    return rewrite(form, rule) if extract_type(form, classes.Cosh) else form


def kinks(expression: Expr, symbols: Iterable[Expr]) -> list[Expr]:
    """The maxima and minima in an expression that depend on these symbols, in a fixed order."""
    moving, found = set(symbols), []
    for node in unique_post_traversal(expression):
        if any(operand in moving for operand in node.ufl_operands):
            moving.add(node)
            found += [node] if isinstance(node, KINKS) else []
    return found


def normalize(form: Form) -> Form | None:
    """Expand derivatives and freeze the quadrature.

    UFL estimates another degree for a differentiated integrand, and the result would then not be
    the derivative of the discrete problem.
    """
    integrals = []
    for integral in preprocess_form(form, complex_mode=False).integrals():
        metadata = dict(integral.metadata())
        if metadata.get("quadrature_degree", -1) < 0:
            metadata["quadrature_degree"] = estimate_total_polynomial_degree(integral.integrand())
        if integral.integral_type() == "interior_facet":
            integral = apply_restrictions(integral)
        integrals.append(integral.reconstruct(metadata=metadata))
    return form_of(integrals)


def terms(form: Form) -> Iterator[Form]:
    """The form as a sum of small forms, which can then be told apart by what they depend on."""

    @cache
    def summands(expression: Expr) -> list[Expr]:
        if isinstance(expression, classes.Sum):
            return [term for operand in expression.ufl_operands for term in summands(operand)]
        if isinstance(expression, classes.Product):
            a, b = expression.ufl_operands
            # Only a sum times a plain factor is opened, so the number of terms stays small.
            for factor, rest in ((a, b), (b, a)):
                if len(summands(factor)) == 1 and 1 < len(inner := summands(rest)) <= 8:
                    return [classes.Product(factor, term) for term in inner]
        return [expression]

    for integral in form.integrals():
        for term in summands(integral.integrand()):
            yield ufl.Form([integral.reconstruct(integrand=term)])


def total(forms: Iterable[Form | None]) -> Form | None:
    return form_of(integral for form in forms if form is not None for integral in form.integrals())


def inputs(form: Form | None) -> tuple[Expr, ...]:
    """The Functions and Constants in a form."""
    return () if form is None else (*form.coefficients(), *form.constants())


def differentiate(form: Form | None, symbol: Expr, direction: Expr) -> Form | None:
    """The Gateaux derivative with respect to a Function or a Constant."""
    if form is None or not any(symbol is found for found in inputs(form)):
        return None
    if isinstance(symbol, ufl.Coefficient):
        derivative = expand_derivatives(ufl.derivative(form, symbol, direction))
        return form_of(derivative.integrals()) and simplify_tanh_slopes(derivative)
    # UFL differentiates only by coefficients, so a real-valued one stands in for the constant.
    domain = symbol.ufl_domain()
    element = basix.ufl.real_element(domain.ufl_cell().cellname, symbol.ufl_shape)
    stand_in = ufl.Coefficient(ufl.FunctionSpace(domain, element))
    derivatives = []
    for integral in form.integrals():
        two_sided = integral.integral_type() == "interior_facet"
        along = direction("+") if two_sided and isinstance(direction, ufl.Argument) else direction
        part = substitute(ufl.Form([integral]), {symbol: stand_in})
        derivatives.append(differentiate(part, stand_in, along))
    derivative = total(derivatives)
    return None if derivative is None else substitute(derivative, {stand_in: symbol})
