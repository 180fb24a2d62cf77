"""Point evaluation as a sparse matrix: find each point's cell, then tabulate the basis there."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import basix
import numpy as np
import ufl
from dolfinx.fem import FunctionSpace
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy import sparse

from fem_inverse.errors import collectively

_CHUNK = 2**15  # cells or points handled at once: bounds the memory, and stays in the cache
_NOWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class Located:
    """Where points lie in a mesh. Each point is on exactly one rank.

    Attributes:
        mesh: The mesh that was searched.
        count: The number of points on all ranks together.
        rows: The indices of this rank's points, ascending.
        cells: The owned local cell of each of them.
        reference: Their coordinates in the reference cell, one row each.
    """

    mesh: Mesh
    count: int
    rows: np.ndarray
    cells: np.ndarray
    reference: np.ndarray


def locate(
    mesh: Mesh, points: ArrayLike, label: Callable[[int], str] = lambda i: f"point {i}"
) -> Located:
    """Find the cell that holds each point. Collective.

    A point that several cells share goes to the one with the lowest original index, so that a
    discontinuous field reads the same on any number of ranks. A point that misses the boundary by
    the rounding of six digits, and by less than a tenth of a cell, is moved onto it.

    Args:
        mesh: The mesh to search.
        points: Coordinates of shape (n, geometric dimension), the same on every rank.
        label: Gives the name of point i for error messages.

    Raises:
        ValueError: On every rank, if a point is outside, not finite or of the wrong dimension.
    """
    comm = mesh.comm
    with collectively(comm):
        x = _checked_points(points, mesh.geometry.dim, label)
    if len(set(comm.allgather(zlib.crc32(x)))) > 1:
        raise ValueError("The points differ between ranks. Pass all of them on every rank.")
    low, high = bounding_box(mesh)
    extent, magnitude = (high - low).max(), np.abs([low, high]).max()
    noise = 1e-12 * extent + 16 * float(np.finfo(mesh.geometry.x.dtype).eps) * magnitude
    # Far from the origin, six digits would span the whole mesh: such files must carry more.
    rounding = 1e-5 * min(magnitude, 100 * extent)

    tdim, original = mesh.topology.dim, _precedence(mesh)
    best = np.full(len(x), _NOWHERE)
    cells, reference = np.zeros(len(x), np.int32), np.zeros((len(x), tdim))
    for row, cell, X, distance in _matches(mesh, x, noise, rounding):
        # The nearest cell wins; among those that are equally near up to noise, the first.
        key = (distance / noise).astype(np.int64) << 33 | original[cell]
        np.minimum.at(best, row, key)
        wins = np.flatnonzero(key == best[row])
        cells[row[wins]], reference[row[wins]] = cell[wins], X[wins]

    overall = best.copy()
    comm.Allreduce(MPI.IN_PLACE, overall, MPI.MIN)
    if (outside := np.flatnonzero(overall == _NOWHERE)).size:
        first = int(outside[0])
        span = " × ".join(f"[{a:.10g}, {b:.10g}]" for a, b in zip(low, high, strict=True))
        raise ValueError(
            f"{label(first)} at {_format(x[first])} is outside the mesh ({outside.size} of "
            f"{len(x)} points outside). The mesh lies within {span}. Check the units and the "
            "order of the coordinates, then move or remove the points outside."
        )
    owner = np.where(best == overall, comm.rank, comm.size)  # in case two cells share a key
    comm.Allreduce(MPI.IN_PLACE, owner, MPI.MIN)
    rows = np.flatnonzero(owner == comm.rank)
    reference = reference[rows].clip(0, 1)
    if mesh.ufl_cell().is_simplex:
        reference /= np.maximum(reference @ np.ones((tdim, 1)), 1)
    return Located(mesh, len(x), rows, cells[rows], reference)


def evaluation_matrix(
    V: FunctionSpace, located: Located, components: ArrayLike | None = None
) -> sparse.csr_array:
    """Build the matrix B that reads a function of V at the located points. Collective.

    The readings are `comm.allreduce(B @ u.x.array[:owned])`, in the order of the points, and
    `B.T @ w` is the exact transpose with no communication.

    Args:
        V: The space. For a subspace `W.sub(i)`, the columns are the dofs of W.
        located: The points, located in the mesh of V.
        components: The flattened value component that each point reads, or one for all.
            Required unless V is scalar.

    Returns:
        A matrix of shape (number of points, number of owned dofs with blocks unrolled).
    """
    comm, index_map, bs = V.mesh.comm, V.dofmap.index_map, V.dofmap.index_map_bs
    with collectively(comm):
        if V.mesh.geometry._cpp_object is not located.mesh.geometry._cpp_object:
            raise ValueError("The points were located in another mesh. Locate them in V.mesh.")
        wanted = _checked_components(components, V.value_size, located.count)
    local = local_matrix(V, located.cells, located.reference, wanted[located.rows]).tocoo()
    rows, columns, values = located.rows[local.row], local.col, local.data

    owned = index_map.size_local * bs
    ghost = columns >= owned
    block, offset = np.divmod(columns[ghost] - owned, bs)
    owners = index_map.owners[block]
    entries = rows[ghost], index_map.ghosts[block] * bs + offset, values[ghost]
    received = comm.alltoall([[a[owners == rank] for a in entries] for rank in range(comm.size)])
    parts = [(rows[~ghost], columns[~ghost], values[~ghost])]
    parts += [(i, j - index_map.local_range[0] * bs, v) for i, j, v in received]
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=(located.count, owned))


def local_matrix(
    V: FunctionSpace, cells: np.ndarray, reference: np.ndarray, components: np.ndarray
) -> sparse.csr_array:
    """Build the matrix from owned and ghost dofs to values in this rank's cells. Collective.

    Row i reads `components[i]` at the reference point `reference[i]` of `cells[i]`.
    """
    mesh, dofmap = V.mesh, V.dofmap
    readers = list(_readers(mesh, V.ufl_element()))
    if any(_needs_transformation(element) for element, _, _ in readers):
        mesh.topology.create_entity_permutations()
    widths = np.array([element.dim for element, _, _ in readers])
    starts = np.concatenate([[0], widths[components].cumsum()])
    columns, values = np.empty(starts[-1], np.int32), np.empty(starts[-1])
    for component, (element, positions, entry) in enumerate(readers):
        block, offset = np.divmod(positions, dofmap.bs)
        rows = np.flatnonzero(components == component)
        for start in range(0, len(rows), _CHUNK):
            row = rows[start : start + _CHUNK]
            slots = starts[row, None] + np.arange(element.dim)
            columns[slots] = dofmap.list[cells[row]][:, block] * dofmap.bs + offset
            values[slots] = _basis(mesh, element, cells[row], reference[row])[:, :, entry]
    size = (dofmap.index_map.size_local + dofmap.index_map.num_ghosts) * dofmap.index_map_bs
    matrix = sparse.csr_array((values, columns, starts), shape=(len(cells), size))
    matrix.eliminate_zeros()
    return matrix


def bounding_box(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest coordinates of the mesh's nodes. Collective."""
    axes = mesh.geometry.x.T[: mesh.geometry.dim]
    box = np.array([[-x.min(initial=np.inf), x.max(initial=-np.inf)] for x in axes], float)
    mesh.comm.Allreduce(MPI.IN_PLACE, box, MPI.MAX)
    return 0.0 - box[:, 0], box[:, 1]


def coordinate_element(mesh: Mesh) -> basix.finite_element.FiniteElement:
    """Return the scalar element that maps the reference cell to the mesh's cells."""
    return mesh.ufl_domain().ufl_coordinate_element().basix_element


def _format(point: np.ndarray) -> str:
    return "(" + ", ".join(f"{value:.10g}" for value in point) + ")"


def _checked_points(points: ArrayLike, gdim: int, label: Callable[[int], str]) -> np.ndarray:
    remedy = f"Give the points as numbers in an array of shape (n, {gdim})."
    try:
        x = np.ascontiguousarray(points, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The points are not a table of numbers. {remedy}") from error
    if len(x) == 0 or (x.ndim == 1 and gdim == 1):
        x = x.reshape(-1, gdim)
    if x.ndim != 2:
        raise ValueError(f"The points have shape {x.shape}. {remedy}")
    if x.shape[1] != gdim:
        raise ValueError(
            f"{label(0)} at {_format(x[0])} has dimension {x.shape[1]} (as do all {len(x)} "
            f"points), but the mesh has dimension {gdim}. {remedy}"
        )
    if not np.isfinite(x).all():
        bad = np.flatnonzero(~np.isfinite(x).all(axis=1))
        raise ValueError(
            f"{label(int(bad[0]))} at {_format(x[bad[0]])} is not finite ({bad.size} of {len(x)} "
            "points). Fill in the missing coordinates, or remove those points."
        )
    return x


def _checked_components(components: ArrayLike | None, size: int, count: int) -> np.ndarray:
    remedy = f"Give `components`: an integer from 0 to {size - 1} for each of the {count} points."
    if components is None and size > 1:
        raise ValueError(f"The field has {size} components, and a point reads one. {remedy}")
    wanted = np.asarray(0 if components is None else components)
    if wanted.shape not in ((), (count,)) or (wanted.size and wanted.dtype.kind not in "iu"):
        raise ValueError(f"`components` has shape {wanted.shape} and type {wanted.dtype}. {remedy}")
    wanted = np.broadcast_to(wanted.astype(np.int64), count)
    if (bad := np.flatnonzero((wanted < 0) | (wanted >= size))).size:
        raise ValueError(f"Component {wanted[bad[0]]} of point {bad[0]} is out of range. {remedy}")
    return wanted


# The search. Its arrays have the cell or point as their last axis, along which NumPy is fast.


def _precedence(mesh: Mesh) -> np.ndarray:
    """Give each cell a number below 2³³ that does not depend on the partition."""
    try:
        return mesh.topology.original_cell_index
    except RuntimeError:  # a submesh has none, but its nodes keep theirs: hash those
        nodes = mesh.geometry.input_global_indices[mesh.geometry.dofmaps[0]]
        return (nodes * 1_000_003 % 2**31 * (nodes + 1)).sum(axis=1) % (2**33 - 9)


class _Bins:
    """Points sorted into a grid. Its lines are quantiles, so that it adapts to clusters."""

    def __init__(self, x: np.ndarray) -> None:
        gdim, n = x.shape
        # With few points each has its own grid lines, and most cells fail on the first axis.
        self.side = min(n, round(max(n, 10**5) ** (1 / gdim)))
        cuts = np.arange(self.side + 1) * n // self.side
        line = np.repeat(np.arange(self.side), np.diff(cuts))
        self.limits, index = [], np.zeros(n, np.int64)
        for coordinate in x:
            order = coordinate.argsort()
            self.limits.append((coordinate[order[cuts[:-1]]], coordinate[order[cuts[1:] - 1]]))
            index *= self.side
            index[order] += line
        self.order = index.argsort()
        self.starts = np.bincount(index + 1, minlength=self.side**gdim + 1).cumsum()

    def overlaps(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair each box with the points in the bins that it meets, as positions in `order`."""
        box, index = np.arange(low.shape[1]), np.zeros(low.shape[1], np.int64)
        for axis, (lowest, highest) in enumerate(self.limits):
            first = index * self.side + highest.searchsorted(low[axis, box])
            last = index * self.side + lowest.searchsorted(high[axis, box], "right")
            if axis == len(low) - 1:  # neighbours along the last axis hold consecutive points
                first, last = self.starts[first], self.starts[last]
            counts = last - first
            box = box.repeat(counts)
            index = np.arange(len(box)) + (last - counts.cumsum()).repeat(counts)
        return box, index


def _matches(
    mesh: Mesh, points: np.ndarray, noise: float, rounding: float
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield (points, cells, reference coordinates, distances) for all pairs within reach."""
    owned = mesh.topology.index_map(mesh.topology.dim).size_local
    if not (owned and len(points)):
        return
    element, bins = coordinate_element(mesh), _Bins(points.T)
    x = np.ascontiguousarray(points.take(bins.order, axis=0).T)
    coordinates = np.ascontiguousarray(mesh.geometry.x.T[: len(x)], dtype=float)
    for first in range(0, owned, _CHUNK):
        nodes = coordinates.take(mesh.geometry.dofmaps[0][:owned][first : first + _CHUNK].T, axis=1)
        low, high = nodes.min(axis=1), nodes.max(axis=1)
        size = (high - low).max(axis=0)
        reach = noise + 1e-6 * size + np.minimum(rounding, 0.1 * size)
        margin = reach + _bulge(element, nodes)
        low, high = low - margin, high + margin
        boxes, positions = bins.overlaps(low, high)
        for start in range(0, len(boxes), _CHUNK):
            box, position = boxes[start : start + _CHUNK], positions[start : start + _CHUNK]
            y = x.take(position, 1)
            boxed = np.flatnonzero(((low.take(box, 1) <= y) & (y <= high.take(box, 1))).all(axis=0))
            if not boxed.size:
                continue
            box, position, y = box[boxed], position[boxed], y.take(boxed, 1)
            new = np.diff(box, prepend=-1) > 0
            X, distance = _pull_back(element, nodes.take(box[new], 2), new.cumsum() - 1, y, noise)
            near = np.flatnonzero(distance <= reach[box])
            yield bins.order[position[near]], first + box[near], X.take(near, 1).T, distance[near]


def _bulge(element: basix.finite_element.FiniteElement, nodes: np.ndarray) -> np.ndarray | float:
    """Bound how far curved cells reach beyond the box around their nodes."""
    if element.degree == 1:
        return 0.0
    linear = basix.create_element(basix.ElementFamily.P, element.cell_type, 1)
    straight = _tabulate(linear, element.points)[0, :, :, 0] @ nodes[:, : linear.dim]
    lattice = basix.create_lattice(element.cell_type, 12, basix.LatticeType.equispaced, True)
    lebesgue = np.abs(_tabulate(element, lattice)).sum(axis=2).max()
    return 1.1 * lebesgue * np.abs(nodes - straight).max(axis=1)


def _pull_back(
    element: basix.finite_element.FiniteElement,
    nodes: np.ndarray,
    cell: np.ndarray,
    x: np.ndarray,
    noise: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference coordinates of x[:, i] in nodes[:, :, cell[i]], and its distance."""
    x = x - nodes[:, 0].take(cell, 1)  # differences keep their digits far from the origin
    nodes = nodes - nodes[:, :1]
    vertices = basix.geometry(element.cell_type)
    centre = vertices.mean(axis=0)[:, None]
    middle, J = _map(element, nodes, centre.repeat(nodes.shape[2], axis=1))
    affine = middle[:, None] + np.einsum("gtc,tn->gnc", J, element.points.T - centre)
    curved = np.abs(nodes - affine).max(axis=(0, 1)) > noise / 100

    # One step from the centre is exact in affine cells, and the first of Newton's in the others.
    K, residual = _inverse(J).take(cell, 2), x - middle.take(cell, 1)
    step = np.einsum("tgp,gp->tp", K, residual)
    X = centre + step
    residual -= np.einsum("gtp,tp->gp", J.take(cell, 2), step)  # not zero off a manifold
    active = np.flatnonzero(curved[cell]) if element.dim > len(X) + 1 else cell[:0]
    for _ in range(30):
        if not active.size:
            break
        guess = X[:, active].clip(-0.25, 1.25)  # further out the map may fold
        image, J = _map(element, nodes.take(cell[active], 2), guess)
        K[:, :, active] = inverse = _inverse(J)
        residual[:, active] = miss = x[:, active] - image
        step = np.einsum("tgp,gp->tp", inverse, miss)
        X[:, active] = guess + step
        active = active[np.abs((guess + step).clip(-0.25, 1.25) - guess).max(axis=0) > 1e-13]

    # The distance to a facet is its reference coordinate over the length of that one's gradient.
    slope = np.sqrt((K * K).sum(axis=1))
    if len(vertices) == len(X) + 1:
        beyond = (X.sum(axis=0) - 1) / np.sqrt((K.sum(axis=0) ** 2).sum(axis=0))
    else:
        beyond = ((X - 1) / slope).max(axis=0)
    beyond = np.maximum(beyond, (-X / slope).max(axis=0))
    return X, np.maximum(beyond, np.abs(residual).max(axis=0))


def _map(
    element: basix.finite_element.FiniteElement, nodes: np.ndarray, X: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image of X[:, i] in the cell nodes[:, :, i], and the Jacobian there."""
    table = np.ascontiguousarray(_tabulate(element, X.T, 1)[..., 0].transpose(0, 2, 1))
    result = np.einsum("gnp,dnp->gdp", nodes, table)
    return result[:, 0], result[:, 1:]


def _inverse(J: np.ndarray) -> np.ndarray:
    """Invert each J[:, :, i] by cofactors, as LAPACK is slow on small matrices."""
    if J.shape[0] != J.shape[1]:
        return np.einsum("stp,gtp->sgp", _inverse(np.einsum("gsp,gtp->stp", J, J)), J)
    if len(J) == 1:
        adjugate = np.ones_like(J)
    elif len(J) == 2:
        adjugate = np.array([[J[1, 1], -J[0, 1]], [-J[1, 0], J[0, 0]]])
    else:
        adjugate = np.array([np.cross(J[:, i - 2], J[:, i - 1], axis=0) for i in range(3)])
    determinant = (adjugate[0] * J[:, 0]).sum(axis=0)
    return adjugate / np.where(determinant == 0, np.nan, determinant)  # NaN matches no point


# The basis.


def _tabulate(
    element: basix.finite_element.FiniteElement, X: np.ndarray, derivatives: int = 0
) -> np.ndarray:
    return element.tabulate(derivatives, np.ascontiguousarray(X, dtype=element.dtype))


def _readers(
    mesh: Mesh, element: ufl.AbstractFiniteElement, start: int = 0
) -> Iterator[tuple[basix.finite_element.FiniteElement, np.ndarray, int]]:
    """Yield for each component its Basix element, its dofs in a cell and its entry in the value."""
    if element.is_mixed:
        for part in element.sub_elements:
            yield from _readers(mesh, part, start)
            start += part.dim
        return
    if element.is_quadrature:
        raise ValueError(
            "A function in a quadrature space has no values between its quadrature points. "
            "Project it into a Lagrange or DG space first."
        )
    space, bs = ufl.FunctionSpace(mesh.ufl_domain(), element), element.block_size
    positions = start + np.arange(0, element.dim, bs)
    for component in range(space.value_size):
        if bs == 1:
            yield element.basix_element, positions, component
            continue
        if element.is_symmetric:  # only the lower triangle is stored, row by row
            j, i = sorted(divmod(component, space.value_shape[0]))
            component = i * (i + 1) // 2 + j
        yield element.basix_element, positions + component, 0


def _needs_transformation(element: basix.finite_element.FiniteElement) -> bool:
    return not element.dof_transformations_are_permutations  # those are already in the dofmap


def _basis(
    mesh: Mesh, element: basix.finite_element.FiniteElement, cells: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """Return the physical basis functions at X[i] in cells[i], as (point, dof, entry)."""
    values = _tabulate(element, X)[0]
    if _needs_transformation(element):
        orientations = mesh.topology.get_cell_permutation_info()[cells]
        for orientation in np.unique(orientations):
            T = np.eye(element.dim, dtype=element.dtype)
            element.T_apply(T.reshape(-1), element.dim, int(orientation))
            alike = orientations == orientation
            values[alike] = T @ values[alike]
    if element.map_type == basix.MapType.identity:
        return values
    nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][cells], : mesh.geometry.dim].T
    _, J = _map(coordinate_element(mesh), nodes - nodes[:, :1], X.T)
    J, K = (np.ascontiguousarray(A.transpose(2, 0, 1), element.dtype) for A in (J, _inverse(J)))
    volume = np.linalg.det(J) if J.shape == K.shape else np.sqrt(np.linalg.det(J.mT @ J))
    return element.push_forward(values, J, volume, K)
