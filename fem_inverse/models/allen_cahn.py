"""The Allen-Cahn equation, and other semilinear equations with a distributed control."""

from collections.abc import Callable
from typing import Any

import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.fem.fields import Field
from fem_inverse.fem.model import Steady, Transient
from fem_inverse.fem_methods.network_terms import network_term
from fem_inverse.methods.networks.network import Network
from fem_inverse.problem.observations import Functional


def double_well(y: Any, epsilon: Any = 0.004) -> Any:
    """`(y³ - y) / epsilon`, the slope of the double-well potential, for arrays or in forms."""
    return (y**3 - y) / epsilon


def semilinear(
    V: fem.FunctionSpace,
    u: Field,
    f: Network | Callable[[Any], Any],
    *,
    source: Any = 0.0,
    times: ArrayLike | None = None,
    dx: Any = ufl.dx,
    **options: Any,
) -> Steady | Transient:
    """`y_t - Δy + f(y) = u + source`, with the control "u" unknown.

    `f` is a UFL function of y, or a Network of y or of `(x, y)`. There is no flux where `bcs` say
    nothing. Without `times` it is the steady state. `options` go to `Steady` or `Transient`.
    """

    def steady(y: Any, v: Any, p: Any) -> Any:
        if isinstance(f, Network):
            position = [ufl.SpatialCoordinate(V.mesh)] if f.sizes[0] > 1 else []
            reaction = network_term(f, *position, y)
        else:
            reaction = f(y)
        return (ufl.inner(ufl.grad(y), ufl.grad(v)) + reaction * v - (p.u + source) * v) * dx

    def transient(y: Any, y_t: Any, v: Any, p: Any, t: Any) -> Any:
        return y_t * v * dx + steady(y, v, p)

    if times is None:
        return Steady(steady, V, {"u": u}, **options)
    return Transient(transient, V, {"u": u}, times=times, **options)


def allen_cahn(
    V: fem.FunctionSpace, u: Field, *, epsilon: float = 0.004, **options: Any
) -> Steady | Transient:
    """`semilinear` with `f(y) = (y³ - y) / epsilon`.

    One control can have several steady states. The model follows the one that Newton's method
    reaches from `guess`, which must therefore be given. With `times`, give `initial` instead.
    """
    if not epsilon > 0:
        raise ValueError(f"epsilon must be positive, not {epsilon}.")
    if options.get("times") is None and options.get("guess") is None:
        raise ValueError(
            "The Allen-Cahn equation has several steady states. Choose one with guess=, such as "
            "the target, or guess=1 for a pure phase."
        )
    width = fem.Constant(V.mesh, float(epsilon))
    return semilinear(V, u, lambda y: double_well(y, width), **options)


def tracking(target: Any, times: ArrayLike | None = None, dx: Any = ufl.dx) -> Functional:
    """The cost `‖y - target‖² / 2`, of the final state or summed over `times`."""
    return Functional(lambda y, p: ufl.inner(y - target, y - target) / 2 * dx, times)
