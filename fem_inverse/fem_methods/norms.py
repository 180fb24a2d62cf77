"""The L², H¹ and H⁻¹ norms of errors in a field."""

import basix
import numpy as np
import ufl
from dolfinx import fem, mesh

from fem_inverse.fem.fields import Field
from fem_inverse.fem.forms.halo import unroll
from fem_inverse.fem.forms.workspace import Workspace
from fem_inverse.fem.priors.penalties import H1, L2
from fem_inverse.methods.studies.norms import Norms, norms_of
from fem_inverse.problem.priors.prior import Action
from fem_inverse.spaces import Array, allsum


@norms_of.register
def field_norms(parameter: Field, name: str, alone: bool) -> Norms:
    """H¹ and H⁻¹ are for Lagrange elements. Where these jump, H¹ is as for the penalty."""
    V, element = parameter.space, parameter.space.ufl_element()
    operators: dict[str, Action] = {"L2": L2(V, 1.0).precision}
    if not element.is_mixed and element.element_family == basix.ElementFamily.P:
        operators |= {"H1": H1(V, 1.0, length=1.0).precision, "H-1": _dual_of_h1(V)}

    def measure(errors: Array) -> dict[str, Array]:
        squares = {k: np.einsum("ij,ij->i", errors, A(errors)) for k, A in operators.items()}
        return {
            label if alone else f"{name} {label}": np.sqrt(allsum(V.mesh.comm, square).clip(0))
            for label, square in squares.items()
        }

    return measure


def _dual_of_h1(V: fem.FunctionSpace) -> Action:
    """The matrix of `‖∇w‖²`, where `-Δw` is the field and w is zero on the boundary."""
    domain, element, workspace = V.mesh, V.ufl_element(), Workspace.of(V)
    degree = max(1, element.embedded_subdegree)
    W = fem.functionspace(domain, ("P", degree, V.value_shape)) if element.discontinuous else V
    facets = domain.topology.dim - 1
    domain.topology.create_connectivity(facets, facets + 1)
    nodes = fem.locate_dofs_topological(W, facets, mesh.exterior_facet_indices(domain.topology))
    closed = not domain.comm.allreduce(len(nodes))
    laplacian = H1(W, 1.0, length=1.0 if closed else np.inf)
    theirs, ours = laplacian.halo, workspace.halo(V)
    free = ~np.isin(np.arange(theirs.owned), unroll(nodes, W.dofmap.bs))
    solve = laplacian.inverse(laplacian.matrix, free)
    mass = workspace.matrix(ufl.inner(ufl.TrialFunction(V), ufl.TestFunction(W)) * ufl.dx)

    def apply(x: Array) -> Array:
        w = solve(free * theirs.collect(mass.apply(ours.spread(x))))
        return ours.collect(mass.apply(theirs.spread(w), transpose=True))

    return apply
