"""Networks as terms of forms, and samples to train them on."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh

from fem_inverse.fem.forms.compiler import compile_form
from fem_inverse.fem.forms.symbolic import Expr
from fem_inverse.fem.forms.workspace import Workspace
from fem_inverse.methods.networks.network import Network
from fem_inverse.spaces import Array

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "tanh": ufl.tanh,
    "logistic": lambda z: (1 + ufl.tanh(z / 2)) / 2,  # which cannot overflow
    "arctan": ufl.atan,
    # Beyond 37, the softplus equals z to the last digit, and the exponential could overflow.
    "softplus": lambda z: ufl.conditional(z > 37, z, ufl.ln(1 + ufl.exp(z))),
    "relu": lambda z: ufl.max_value(z, 0),
}


def network_term(network: Network, *inputs: Any, weights: Expr | None = None) -> Expr:
    """The network's output as a UFL expression: a scalar, or a vector if it has several.

    Its weights are never compiled in, so networks with the same layers share their kernels.

    Args:
        inputs: Expressions whose components, in order, are the inputs, such as `x, y`.
        weights: Takes the place of `network.parameters`: a Constant that you change, or an unknown
            `p.w` that is declared as `Scalar(network.parameters, scale=1)`.
    """
    given = [ufl.as_ufl(value) for value in inputs]
    values = [v[index] if index else v for v in given for index in np.ndindex(v.ufl_shape)]
    if len(values) != network.sizes[0]:
        raise ValueError(f"The network takes {network.sizes[0]} inputs, but got {len(values)}.")
    if weights is None:
        domains = [d for value in values for d in _domains(value)]
        if not domains:
            raise ValueError("The inputs belong to no mesh. For numbers, call the network itself.")
        weights = fem.Constant(domains[0], network.parameters)
    if getattr(weights, "ufl_shape", None) != network.parameters.shape:
        raise ValueError(
            f"weights must be a Constant or an unknown of shape {network.parameters.shape}. For "
            "an array, use network.with_parameters."
        )
    numbers = network.with_parameters(np.arange(len(network.parameters)))
    for layer, (matrix, bias) in enumerate(zip(numbers.weights, numbers.biases, strict=True)):
        values = [ACTIVATIONS[network.activation](z) for z in values] if layer else values
        terms = [[weights[int(w)] * a for w, a in zip(row, values, strict=True)] for row in matrix]
        values = [_sum([weights[int(b)], *row]) for row, b in zip(terms, bias, strict=True)]
    return values[0] if len(values) == 1 else ufl.as_vector(values)


def _domains(value: Expr) -> list[Any]:
    constants = ufl.algorithms.extract_type(value, ufl.Constant)
    return [*ufl.domain.extract_domains(value), *(c.ufl_domain() for c in constants)]


def _sum(terms: list[Expr]) -> Expr:
    """A balanced sum, since UFL recurses through a long one."""
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else terms[0]


def nonlinearity_samples(
    pairs: Iterable[tuple[fem.Function, Any]], *, coordinates: bool = False
) -> tuple[Array, Array]:
    """Samples of f from states y and controls u that solve `-Δy + f = u`. Collective.

    Each inner vertex gives one: the means of y and of `f = Δy + u`, weighted by its hat function.
    So boundary conditions play no part, and the error is of second order in the cell size.

    Args:
        pairs: Each a continuous Function y, and a Function or UFL expression u.
        coordinates: Put the position before y among the inputs, to learn `f(x, y)`.

    Returns:
        The inputs and the outputs for `train_network`, the same on every rank.
    """
    tables = []
    for y, u in pairs:
        if not isinstance(y, fem.Function) or y.ufl_shape or y.ufl_element().discontinuous:
            raise ValueError("Each pair is (state, control), and a state a continuous Function.")
        domain, workspace = y.function_space.mesh, Workspace.of(y.function_space)
        hats = workspace.keep("hats", lambda: fem.functionspace(domain, ("P", 1)))  # noqa: B023
        v, halo, facet = ufl.TestFunction(hats), workspace.halo(hats), domain.topology.dim - 1
        domain.topology.create_connectivity(facet, facet + 1)
        outer = np.zeros(halo.size)
        facets = mesh.exterior_facet_indices(domain.topology)
        outer[fem.locate_dofs_topological(hats, facet, facets)] = 1.0
        integrands = [v, y * v, u * v - ufl.inner(ufl.grad(y), ufl.grad(v))]
        forms = [compile_form(integrand * ufl.dx, domain.comm) for integrand in integrands]
        volume, *moments = (halo.collect(fem.assemble_vector(form).array) for form in forms)
        x = hats.tabulate_dof_coordinates()[: halo.owned, : domain.geometry.dim * coordinates]
        means = [moment / volume for moment in moments]
        table = np.column_stack([workspace.numbering(hats).labels, x, *means])
        table = np.concatenate(domain.comm.allgather(table[halo.collect(outer) == 0]))
        tables.append(table[np.argsort(table[:, 0]), 1:])
    if not tables:
        raise ValueError("Give at least one pair (state, control).")
    samples = np.concatenate(tables)
    return samples[:, :-1] if coordinates else samples[:, 0], samples[:, -1]
