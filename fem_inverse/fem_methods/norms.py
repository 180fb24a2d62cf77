"""The L², H¹ and H⁻¹ norms in which error studies measure a field."""

from collections.abc import Callable

import basix
import numpy as np
import ufl
from dolfinx import fem, mesh

from fem_inverse.fem.fields import Field
from fem_inverse.fem.forms.elements import unroll
from fem_inverse.fem.forms.workspace import Workspace
from fem_inverse.fem.priors.penalties import H1, L2
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.spaces import Action, Array


def error_norms(problem: Problem, truth: Array) -> Callable[[Array], dict[str, Array]]:
    """A function from rows of `x` to their errors on the natural scale, by name. Collective.

    A scalar keeps its signed error, so that a bias shows.
    """
    space, true = problem.space, problem.natural.at(truth).value
    grams = {n: _grams(p.space) for n, p in problem.parameters.items() if isinstance(p, Field)}

    def measure(x: Array) -> dict[str, Array]:
        columns: dict[str, Array] = {}
        for name, errors in space.split(problem.natural.values(x) - true).items():
            if name not in grams:
                labels = entry_labels({name: problem.parameters[name]})
                columns |= zip(labels, errors.T, strict=True)
            for norm, gram in grams.get(name, {}).items():
                squares = space.part(name).pair_rows(errors, gram(errors))
                columns[norm if len(grams) == 1 else f"{name} {norm}"] = np.sqrt(squares.clip(0))
        return columns

    return measure


def _grams(V: fem.FunctionSpace) -> dict[str, Action]:
    """The matrix of each squared norm. H¹ and H⁻¹ are for Lagrange elements only.

    Where those are discontinuous, jumps count in H¹ as they do in the penalty.
    """
    element = V.ufl_element()
    grams: dict[str, Action] = {"L2": L2(V, 1.0).precision}
    if not element.is_mixed and element.element_family == basix.ElementFamily.P:
        return grams | {"H1": H1(V, 1.0, length=1.0).precision, "H-1": _dual_of_h1(V)}
    return grams


def _dual_of_h1(V: fem.FunctionSpace) -> Action:
    """The matrix of `‖∇w‖²`, where `-Δw` is the field and w is zero on the boundary.

    A closed surface has no boundary, and there the operator is `1 - Δ`.
    """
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
