"""The Galerkin matrices of an array that depends on the random variables in any smooth way.

`E[f ψᵢ ψⱼ] = Σᵣ Gᵣ[i, j] fᵣ` is defined by a tensor Gauss rule, far too large to visit. So f is
interpolated on those of its nodes that matter, in Newton's form, which takes one value for each
term and leaves out the interactions that vanish. Its arrays are compressed to their rank as they
come: an affine f, or `exp(θ)` times a fixed array, needs few, whatever the degree.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import SolveError
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, allsum

from .polynomials import Basis

ROUNDING = 1e-14
"""The relative error of an assembled array: some tens of machine epsilons."""
NEGLIGIBLE = 1e-3
"""An interaction is dropped if it is below this share of the first term that the basis omits."""
MAX_EXACT_RANK = 32
"""Beyond this rank the products get costly, so negligible directions are dropped from it too."""
Index = tuple[int, ...]


class TripleProducts:
    """Expands functions for one basis, on the longest Gauss rules that this has."""

    def __init__(self, basis: Basis, comm: MPI.Comm) -> None:
        self.basis, self.comm = basis, comm
        self.axes = np.arange(len(basis.log))
        nodes, weights = basis.rules(basis.a.shape[1])
        x = basis.variables(nodes)
        orders, newtons = zip(*map(_leja, x.T, weights.T), strict=True)
        order = np.transpose(orders)
        self.nodes, self.weights, x = (a[order, self.axes] for a in (nodes, weights, x))
        self.newton = np.array(newtons)  # variable, polynomial, node
        psi = basis.univariate(x, basis.degree)
        self.products = np.einsum("vkq,qv,iqv,jqv->vkij", self.newton, self.weights, psi, psi)

    @cached_property
    def _norms(self) -> Array:
        """Each Newton polynomial's root mean square, and the norm of its Galerkin matrix."""
        means = np.sqrt(np.einsum("vkq,qv->vk", self.newton**2, self.weights))
        return np.array([means, np.linalg.norm(self.products, 2, axis=(2, 3))])

    def matrices(self, f: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The matrices G and the arrays of `E[f ψᵢ ψⱼ]`. Collective."""
        return self._expand(f, len(self.basis))

    def coefficients(self, f: Callable[[Array], Array]) -> Array:
        """`E[f ψᵢ]` for each term of the basis. Collective."""
        columns, arrays = self._expand(f, 1)
        return np.tensordot(columns[:, :, 0].T, arrays, 1)

    def _expand(self, f: Callable[[Array], Array], columns: int) -> tuple[Array, Array]:
        indices, surpluses, arrays = self._interpolate(f)
        terms = self.basis.indices
        self._check_memory(len(arrays) + 3, len(terms) * columns)
        matrices = np.zeros((len(arrays), len(terms), columns))
        for index, surplus in zip(indices, surpluses, strict=True):
            product = np.ones(matrices.shape[1:])
            for factor, degrees in zip(self.products[self.axes, index], terms.T, strict=True):
                product *= factor[degrees][:, degrees[:columns]]
            for r in np.flatnonzero(surplus):
                matrices[r] += surplus[r] * product
        return matrices, arrays

    def _check_memory(self, count: int, size: int) -> None:
        what = f"A Galerkin expansion of rank {count}"
        remedy = "Use polynomial_chaos, or lower the degree."
        check_memory(self.comm, 16.0 * count * size, what, remedy)

    def _interpolate(self, f: Callable[[Array], Array]) -> tuple[list[Index], Array, Array]:
        """Newton's terms, their coordinates, and the orthonormal arrays that these refer to."""
        level: list[Index] = [(0,) * len(self.axes)]
        first = f(self.nodes[0])
        row, arrays = self._coordinates(first.ravel(), np.zeros((0, first.size)))
        surpluses, matters = row[None], {level[0]: True}
        rounding, cut = 100 * ROUNDING * np.linalg.norm(row), 0.0
        while level := self._next(level, matters):
            # A Newton polynomial vanishes at the other nodes of its own total degree.
            known, rows = np.array(list(matters)), []
            for index in level:
                row, arrays = self._coordinates(f(self.nodes[index, self.axes]).ravel(), arrays)
                earlier = self.newton[self.axes, known, index].prod(axis=1) @ surpluses
                rows.append(row - _widened(earlier, len(row)))
            new = np.array([_widened(row, len(arrays)) for row in rows])
            surpluses = np.vstack([_widened(surpluses, len(arrays)), new])
            sizes, effects = np.linalg.norm(new, axis=1) * self._norms[:, self.axes, level].prod(2)
            rounding = max(rounding, 100 * ROUNDING * sizes.max())
            if sum(level[0]) == self.basis.degree + 1:
                cut = NEGLIGIBLE * sizes.max()
            mixed = np.count_nonzero(level, axis=1) > 1
            matters |= dict(zip(level, effects > np.maximum(cut * mixed, rounding), strict=True))
        if cut and len(arrays) > MAX_EXACT_RANK:  # as for exp(Σ θᵢ φᵢ(x))
            reach = self._norms[1, self.axes, list(matters)].prod(axis=1)
            _, effects, turns = np.linalg.svd(reach[:, None] * surpluses, full_matrices=False)
            surpluses, arrays = surpluses @ turns[effects > cut].T, turns[effects > cut] @ arrays
        return list(matters), surpluses, arrays.reshape(len(arrays), *first.shape)

    def _next(self, level: list[Index], matters: dict[Index, bool]) -> list[Index]:
        """The terms of the next total degree that follow one which matters."""

        def moved(index: Index, axis: int, by: int) -> Index:
            return (*index[:axis], index[axis] + by, *index[axis + 1 :])

        def wanted(index: Index) -> bool:
            used = np.flatnonzero(index).tolist()
            if len(used) == 1:  # one term may vanish by chance, so it takes two in a row to stop
                return any(matters.get(moved(index, used[0], -k), True) for k in (1, 2))
            below = [matters.get(moved(index, axis, -1)) for axis in used]
            return sum(index) <= 2 * self.basis.degree + 2 and None not in below and any(below)

        following = {moved(index, axis, 1) for index in level for axis in range(len(index))}
        return [i for i in sorted(following) if max(i) < len(self.nodes) and wanted(i)]

    def _coordinates(self, value: Array, arrays: Array) -> tuple[Array, Array]:
        """A value's coordinates in orthonormal arrays, which grow by one if they do not span it."""
        size = np.sqrt(allsum(self.comm, value @ value))
        if not np.isfinite(size):
            raise SolveError("The form is not finite in all of the range. Narrow the range.")
        row = np.zeros(len(arrays))
        for _ in range(2):
            part = allsum(self.comm, arrays @ value)
            row, value = row + part, value - part @ arrays
        rest = np.sqrt(allsum(self.comm, value @ value))
        if rest <= ROUNDING * size:
            return row, arrays
        self._check_memory(len(arrays) + 1, len(value))
        return np.append(row, rest), np.vstack([arrays, value / rest])


def _widened(rows: Array, width: int) -> Array:
    return np.concatenate([rows, np.zeros((*rows.shape[:-1], width - rows.shape[-1]))], axis=-1)


def _leja(x: Array, weights: Array) -> tuple[list[int], Array]:
    """The weighted Leja order, which keeps interpolation stable, and Newton's polynomials."""
    order, rows, polynomial = [], [], np.ones(len(x))
    # The tilt breaks the ties of a symmetric rule.
    importance = np.sqrt(weights) * (1 + 1e-6 * np.arange(len(x)))
    for _ in x:
        order.append(node := int(np.argmax(importance * np.abs(polynomial))))
        rows.append(polynomial / polynomial[node])
        polynomial = rows[-1] * (x - x[node])
    return order, np.array(rows)[:, order]
