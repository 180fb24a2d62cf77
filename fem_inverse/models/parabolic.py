"""The parabolic source problem."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.fem.boundary import dirichlet
from fem_inverse.fem.fields import Field
from fem_inverse.fem.model import Transient


def _at(coefficient: Any, where: Any) -> Any:
    if callable(coefficient) and not isinstance(coefficient, ufl.core.expr.Expr):
        coefficient = coefficient(where)
    coefficient = coefficient.tolist() if isinstance(coefficient, np.ndarray) else coefficient
    return ufl.as_tensor(coefficient) if isinstance(coefficient, list | tuple) else coefficient


def parabolic_source(
    V: fem.FunctionSpace,
    f: Field,
    times: ArrayLike,
    *,
    a: Any = 1.0,
    c: Any = 0.0,
    g: Any = 1.0,
    **options: Any,
) -> Transient:
    """`u_t - div(a grad u) + c u = f(x) g(t)`, from rest and zero on the boundary; "f" is unknown.

    `a` and `c` are numbers, Functions, UFL expressions or UFL functions of `x`, and `a` may be a
    matrix. `g` is a number, a `time_series` or a UFL function of `t`. `options` go to `Transient`.
    """
    a, c = (_at(coefficient, ufl.SpatialCoordinate(V.mesh)) for coefficient in (a, c))

    def form(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        diffusion = ufl.inner(a * ufl.grad(u), ufl.grad(v))
        return (u_t * v + diffusion + c * u * v - _at(g, t) * p.f * v) * ufl.dx

    return Transient(form, V, {"f": f}, times=times, bcs=[dirichlet(V, 0.0)], **options)
