"""The parabolic source problem."""

from typing import Any

import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from ..fem.boundary import dirichlet
from ..fem.fields import Field
from ..fem.model import Transient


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

    `a` and `c` are numbers, Functions or UFL expressions, and `a` may be a matrix. `g` is a
    number, a `time_series` or a UFL function of `t`. `options` go to `Transient`.
    """

    def form(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        strength = g if isinstance(g, ufl.core.expr.Expr) or not callable(g) else g(t)
        diffusion = ufl.inner(a * ufl.grad(u), ufl.grad(v))
        return (u_t * v + diffusion + c * u * v - strength * p.f * v) * ufl.dx

    return Transient(form, V, {"f": f}, times=times, bcs=[dirichlet(V, 0.0)], **options)
