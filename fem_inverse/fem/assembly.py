"""Compiled forms that are assembled from plain arrays, with no communication."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from dolfinx import cpp, fem, la
from petsc4py import PETSc
from scipy.sparse import csr_array

from ..counters import TOTAL
from ..spaces import Array, Indices
from .halo import Halo
from .symbolic import Expr, Form, inputs


class Pattern:
    """The sparsity of this rank's cells between two spaces, and a place to assemble. Collective."""

    def __init__(self, compiled: fem.Form, rows: Halo, columns: Halo, facets: bool) -> None:
        self.rows, self.columns, self.facets = rows, columns, facets
        self.target = fem.create_matrix(compiled, la.BlockMode.expanded)
        # Other ranks' cells add columns that are not local. Their entries stay zero here.
        local = self.target.indices < columns.size
        self.kept = slice(None) if local.all() else local
        self.indices = self.target.indices[self.kept]
        self.indptr = np.concatenate([[0], np.cumsum(local)])[self.target.indptr].astype(np.int32)

    def assemble(self, form: Any, constants: Array, coefficients: dict) -> Array:
        """The entries of a compiled bilinear form."""
        if self.rows.width == self.columns.width:
            self.target.data[:] = 0.0
            cpp.fem.assemble_matrix(self.target._cpp_object, form, constants, coefficients, [])
            return self.target.data[self.kept].copy()
        # DOLFINx's own matrix is faster, but cannot take blocks that are not square.
        data, shape = np.zeros(len(self.indices)), (self.rows.size, self.columns.size)
        arrays = (self.indptr.astype(PETSc.IntType), self.indices.astype(PETSc.IntType), data)
        target = PETSc.Mat().createAIJWithArrays(shape, arrays, comm=PETSc.COMM_SELF)
        numbers = [np.arange(size, dtype=PETSc.IntType) for size in shape]
        target.setLGMap(*(PETSc.LGMap().create(n, comm=PETSc.COMM_SELF) for n in numbers))
        cpp.fem.petsc.assemble_matrix(target, form, constants, coefficients, [], True)
        return data

    def row_indices(self) -> Indices:
        """The row of each entry."""
        return np.repeat(np.arange(self.rows.size, dtype=np.int32), np.diff(self.indptr))

    def matrix(self, data: Array) -> csr_array:
        shape = (self.rows.size, self.columns.size)
        return csr_array((data, self.indices, self.indptr), shape=shape)


class Matrix:
    """This rank's contributions to a matrix: it takes primal vectors to dual ones, both local."""

    def __init__(self, pattern: Pattern, data: Array) -> None:
        self.pattern, self.data = pattern, data

    @staticmethod
    def sum(terms: Sequence[tuple[float, "Matrix"]]) -> "Matrix":
        """A weighted sum of matrices that have one pattern."""
        (weight, first), *others = terms
        if weight == 1 and not others:
            return first
        return Matrix(first.pattern, sum((w * m.data for w, m in others), weight * first.data))

    @cached_property
    def local(self) -> csr_array:
        return self.pattern.matrix(self.data)

    @cached_property
    def _transposed(self) -> csr_array:
        return self.local.T

    def apply(self, x: Array, transpose: bool = False) -> Array:
        """Multiply the vectors along the last axis."""
        matrix = self._transposed if transpose else self.local
        rows = x.reshape(int(np.prod(x.shape[:-1])) if x.ndim != 2 else len(x), x.shape[-1])
        if len(rows) == 1:
            y = matrix @ rows[0]
        elif rows.shape[1] > 4000:  # long vectors: transposing the block costs more than it saves
            y = np.stack([matrix @ row for row in rows])
        else:
            y = (matrix @ rows.T).T
        return y.reshape(*x.shape[:-1], matrix.shape[0])


class Kernel:
    """A compiled form and the places that its inputs are loaded into."""

    def __init__(self, form: Form, compiled: fem.Form, pattern: Pattern | None, size: int) -> None:
        self.form, self.compiled, self.pattern, self.size = (
            form,
            compiled._cpp_object,
            pattern,
            size,
        )
        self._module = compiled
        self.inputs = inputs(form)
        self._places = [
            (
                symbol,
                symbol.x.array if isinstance(symbol, fem.Function) else symbol.value.reshape(-1),
            )
            for symbol in self.inputs
        ]
        self._matrices: WeakValueDictionary = WeakValueDictionary()
        self._latest: Matrix | None = None

    def _pack(self, values: Mapping[Expr, Array]) -> tuple:
        for symbol, place in self._places:
            place[:] = values[symbol]
        return cpp.fem.pack_constants(self.compiled), cpp.fem.pack_coefficients(self.compiled)

    def add_to(self, vector: Array, values: Mapping[Expr, Array]) -> None:
        """Add this rank's contributions to a vector."""
        start = perf_counter()
        if self.size:  # a rank without cells does not even hold the dofs of a real space
            cpp.fem.assemble_vector(vector, self.compiled, *self._pack(values))
        TOTAL.vector_assemblies += 1
        TOTAL.assembly_seconds += perf_counter() - start

    def matrix(self, values: Mapping[Expr, Array], key: tuple | None = None) -> Matrix:
        """The matrix. Callers that give the same `key` for their values share one."""
        assert self.pattern is not None
        matrix = None if key is None else self._matrices.get(key)
        if matrix is None:
            start = perf_counter()
            matrix = Matrix(self.pattern, self.pattern.assemble(self.compiled, *self._pack(values)))
            TOTAL.matrix_assemblies += 1
            TOTAL.assembly_seconds += perf_counter() - start
        if key is not None:
            self._latest = self._matrices[key] = matrix
        return matrix
