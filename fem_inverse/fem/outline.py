"""The curved boundaries and interfaces that the straight facets of a mesh stand for.

A mesher puts the vertices on the true surface, so the facets cut off a sliver of it. That error is
of second order in the cells' size whatever the elements' degree, and no higher degree shows it. A
quadric through the vertices around each facet gives the sliver's mean thickness. With its vertices
moved by that much, the mesh has the true volume on either side, and most of the error is gone.

What remains comes from the facets' tilt against the true surface, and matters in a thin wall or
where data depend on the position. A zigzag of the vertices doubles that tilt's mean square, and so
shows how large the rest is. Its sign may differ, since the zigzag has another wavelength.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import basix
import numpy as np
from dolfinx.mesh import Mesh, MeshTags, entities_to_geometry
from scipy import sparse
from scipy.spatial import KDTree

from fem_inverse.problem.model import BENDS, FACETS, TILT, Rounding, Roundings
from fem_inverse.spaces import Array, Indices

from .forms.blocks import spaces_of
from .forms.elements import coordinate_element
from .forms.motion import PerGeometry, displaced, geometry_version
from .forms.workspace import Workspace
from .geometry import tag_groups
from .sensors.faceting import FLAT

CORNER = np.radians(65)
"""Facets that meet at a larger angle form a true corner. Gmsh gives a small circle six or seven."""
SHALLOW = 0.09
"""A vertex moves only in directions that hold this share of the squares of its facets' normals,
as two facets do that meet at over 33°. At a shallower bend it would slide far along the surface."""
THINNEST = 0.5
"""A facet moves by at most this share of its distance from the centre of its cell."""
ZIGZAG, TRIAL = {2: 1.8, 3: 1.05}, 0.3
"""By dimension, the multiple of the moves that tilts facets by as much as they are tilted against
the true surface. A trial takes this share of it."""
_regions: WeakKeyDictionary[Mesh, Indices] = WeakKeyDictionary()
_inherited: WeakKeyDictionary[Mesh, tuple[int, "Moves"]] = WeakKeyDictionary()


class Moves(NamedTuple):
    """The vertices that must move, the same on every rank.

    Attributes:
        places, steps: A row for each: where it is, and how far it must move.
        share: The part of those steps that the thinnest cell allows.
        signs: For each, 1 or -1, and unlike most of its neighbours. None if these are not known.
        unsure: Other moves, by as much as a curve may be off where it bends too sharply to tell.
        first: Those of the mesh that this one was refined from, whose facets it still has.
    """

    places: Array
    steps: Array
    share: float
    signs: Array | None = None
    unsure: "Moves | None" = None
    first: "Moves | None" = None

    def of(self, mesh: Mesh) -> Array:
        """The step of each node of a mesh, or of a submesh, which has copies of the nodes."""
        steps, dimension = np.zeros_like(mesh.geometry.x), mesh.geometry.dim
        if len(self.places):
            tree, x = KDTree(self.places), mesh.geometry.x[:, :dimension]
            distances, rows = tree.query(x, distance_upper_bound=1e-9 * abs(self.steps).max())
            steps[np.isfinite(distances), :dimension] = self.steps[rows[np.isfinite(distances)]]
        return steps


def note_regions(mesh: Mesh, tags: MeshTags) -> None:
    """Have the interfaces of tagged cells count, even if only a coefficient tells them apart."""
    _regions[mesh] = _labels(mesh, [tags])


def _labels(mesh: Mesh, tags: Sequence[MeshTags]) -> Indices:
    """For each owned cell a number that is equal for cells in the same groups. Collective."""
    owned, rng = mesh.topology.index_map(mesh.topology.dim).size_local, np.random.default_rng(0)
    labels = _regions.get(mesh, np.zeros(owned, np.int64)).copy()
    for cells in (cells for each in tags for cells in tag_groups(each).values()):
        labels[cells[cells < owned]] += rng.integers(2**40)
    return labels


def inherit(fine: Mesh, moves: Moves, places: Array, steps: Array) -> None:
    """Pass moves on to a refined mesh, whose new vertices hide the bends. Collective.

    Args:
        places, steps: For each of this rank's new cells, its vertices and their interpolated steps.
    """
    own = _shared(fine, places, steps, moves.share)
    _inherited[fine] = geometry_version(fine), own._replace(first=moves.first or moves)


def moves_of(mesh: Mesh, tags: Sequence[MeshTags] = ()) -> Moves:
    """The moves that give a mesh the volumes of its curved regions. Collective."""
    version, moves = _inherited.get(mesh, (0, None))
    if moves is not None and version == geometry_version(mesh):
        return moves
    dimension, tdim = mesh.geometry.dim, mesh.topology.dim
    kinds = basix.cell.subentity_types(mesh.basix_cell())[min(tdim, dimension - 1)]
    if (degree := coordinate_element(mesh).degree) == 2 and dimension > 1:
        return _arcs(mesh)
    if not (degree == 1 and 1 < dimension <= tdim + 1 and len(set(kinds)) == 1):
        return Moves(np.zeros((0, dimension)), np.zeros((0, dimension)), 1.0)
    return _moves(*_surfaces(mesh, _labels(mesh, tags)))


def moves_of_inner(mesh: Mesh, groups: Sequence[tuple[MeshTags, int]], known: Moves) -> Moves:
    """The same for inner facets, such as a river's, where `known` has no moves. Collective."""
    dimension, facet = mesh.geometry.dim, mesh.topology.dim - 1
    kinds = basix.cell.subentity_types(mesh.basix_cell())[facet]
    none = Moves(np.zeros((0, dimension)), np.zeros((0, dimension)), 1.0)
    is_plain = coordinate_element(mesh).degree == 1 and len(set(kinds)) == 1
    if not (groups and is_plain and 1 < dimension == facet + 1):
        return none
    mesh.topology.create_connectivity(facet, facet + 1)
    facets = np.unique(np.concatenate([tags.find(number) for tags, number in groups]))
    owned = facets[facets < mesh.topology.index_map(facet).size_local].astype(np.int32)
    nodes = entities_to_geometry(mesh, facet, owned)
    nodes = nodes[~known.of(mesh)[nodes].any(axis=2).all(axis=1)]
    numbers = mesh.geometry.index_map().local_to_global(nodes.ravel()).reshape(nodes.shape)
    parts = numbers, mesh.geometry.x[:, :dimension].astype(float)[nodes]
    numbers, x = (np.concatenate(mesh.comm.allgather(part)) for part in parts)
    return _moves(numbers, np.zeros(len(x), int), x, x.mean(axis=1)) if len(x) else none


def _arcs(mesh: Mesh) -> Moves:
    """The moves of the middle nodes that give parabolic edges the areas of circular ones.

    Over a chord c, a circular segment of the height s has 1 + 0.8 (s / c)² times their area.
    """
    element, dimension = coordinate_element(mesh), mesh.geometry.dim
    ends = basix.topology(mesh.basix_cell())[1]
    edges = [[*end, *middle] for end, middle in zip(ends, element.entity_dofs[1], strict=True)]
    nodes = mesh.geometry.dofmaps[0][:, edges].reshape(-1, 3)
    start, end, middle = mesh.geometry.x[:, :dimension][nodes.T]
    chords, bulges = end - start, middle - (start + end) / 2
    squares = np.square(chords).sum(axis=1, keepdims=True)
    bulges -= chords * (bulges * chords).sum(axis=1, keepdims=True) / squares
    growth = 0.8 * np.square(bulges).sum(axis=1, keepdims=True) / squares
    curved = growth[:, 0] > FLAT**2
    moves = _shared(mesh, middle, bulges * growth * curved[:, None], 1.0)
    if dimension > 2:
        return moves
    arcs = np.vstack(mesh.comm.allgather(np.hstack([start, end, middle])[curved]))
    arcs = arcs[np.unique(arcs[:, 4:], axis=0, return_index=True)[1]]
    return moves._replace(unsure=_kinks(*(arcs[:, ::2] + 1j * arcs[:, 1::2]).T))


def _kinks(start: Array, end: Array, middle: Array) -> Moves | None:
    """Moves of arcs that show too little of their curve, given as points in the complex plane.

    The circles through two neighbouring arcs meet at an angle φ unless the curvature is constant.
    Evening that out moves the middle of a chord c by about `c φ / 8`.
    """
    chords, ends = end - start, np.concatenate([start, end])
    # These tangents of the circle point into the arc.
    tangents = np.concatenate(
        [chords * (middle - start) / (end - middle), -chords * (middle - end) / (start - middle)]
    )
    order, kinks = np.argsort(ends), np.zeros(len(ends))
    meet = ends[order[1:]] == ends[order[:-1]]
    one, other = order[1:][meet], order[:-1][meet]
    angles = abs(np.angle(-tangents[one] / tangents[other]))
    kinks[one] = kinks[other] = np.where((angles > FLAT**2) & (angles < CORNER), angles, 0.0)
    outwards = 1j * chords * np.sign(((middle - start) / chords).imag)
    steps = outwards * kinks.reshape(2, -1).mean(axis=0) / 8
    places, steps = (np.column_stack([z.real, z.imag])[steps != 0] for z in (middle, steps))
    return Moves(places, steps, TRIAL) if len(places) else None


def _shared(mesh: Mesh, places: Array, steps: Array, share: float) -> Moves:
    """The moves of all ranks, from each rank's own, which may list a node several times."""
    moving, dimension = steps.any(axis=-1), mesh.geometry.dim
    own = np.unique(np.hstack([places[moving], steps[moving][:, :dimension]]), axis=0)
    rows = np.vstack(mesh.comm.allgather(own))
    return Moves(rows[:, :dimension], rows[:, dimension:], share)


@contextmanager
def rounded(meshes: Sequence[Mesh], moves: Moves) -> Iterator[float]:
    """Within this, the meshes are moved. It gives the share of the moves that was made."""
    with ExitStack() as stack:
        for mesh in meshes:
            stack.enter_context(displaced(mesh, moves.share * moves.of(mesh)))
        yield moves.share


@contextmanager
def zigzagged(meshes: Sequence[Mesh], moves: Moves, way: int) -> Iterator[float]:
    """Within this, neighbouring vertices are moved apart. It gives the share of the added tilt.

    The sum of the changes for the `way` 1 and -1 has no part of first order.
    """
    assert moves.signs is not None
    amplitude = way * TRIAL * ZIGZAG[moves.steps.shape[1]] * moves.signs[:, None]
    with rounded(meshes, moves._replace(steps=amplitude * moves.steps)) as share:
        yield 2 * (TRIAL * share) ** 2


def curves_of(workspace: Workspace, integrals: Sequence[Any]) -> tuple[Moves, Moves]:
    """The moves of a model's mesh: around its regions, and on its inner lines. Collective.

    Args:
        integrals: Those of the model's forms, whose tags mark its interfaces and inner lines.
    """
    mesh = workspace.mesh
    tagged = [i for i in integrals if isinstance(i.subdomain_data(), MeshTags)]
    own = [i for i in tagged if i.ufl_domain() == mesh.ufl_domain()]
    tags = tuple(dict.fromkeys(i.subdomain_data() for i in own if i.integral_type() == "cell"))
    inner = (i for i in own if i.integral_type() == "interior_facet")
    groups = ((i.subdomain_data(), n) for i in inner for n in np.ravel(i.subdomain_id()).tolist())
    lines = tuple(dict.fromkeys(group for group in groups if isinstance(group[1], int)))

    def both() -> tuple[Moves, Moves]:
        return (moves := moves_of(mesh, tags)), moves_of_inner(mesh, lines, moves)

    return workspace.keep(("outline", tags, lines), lambda: PerGeometry(mesh, both))()


def roundings_of(V: Any, curves: Sequence[Moves]) -> Roundings:
    """The changes of the meshes of a space that show the errors of their curves."""
    mesh = V.mesh
    meshes = list(dict.fromkeys([mesh, *(part.mesh for part in spaces_of(V))]))
    return {
        (source, (mesh, part, way)): rounding
        for part, moves in enumerate(curves)
        for (source, way), rounding in _trials(meshes, moves).items()
    }


def _trials(meshes: Sequence[Mesh], moves: Moves) -> dict[tuple[str, int], Rounding]:
    """The changes of the meshes that show their errors, by the source of error and a number."""
    found: dict[tuple[str, int], Rounding] = {(FACETS, 0): partial(rounded, meshes, moves)}
    for way in (1, -1) if moves.signs is not None else ():
        found[TILT, way] = partial(zigzagged, meshes, moves, way)
    if moves.unsure:
        found[BENDS, 0] = partial(rounded, meshes, moves.unsure)
    return found if len(moves.places) else {}


def _surfaces(mesh: Mesh, labels: Indices) -> tuple[Indices, Indices, Array, Array]:
    """The facets around each region, or the cells of a surface, on every rank. Collective.

    Returns:
        For each facet, the numbers of its vertices, the label of its region, the coordinates of its
        vertices, and the centre of its cell.
    """
    dimension, cell = mesh.geometry.dim, mesh.basix_cell()
    corners = np.array(basix.topology(cell)[dimension - 1])
    cells = mesh.geometry.dofmaps[0][: len(labels)]
    nodes = cells[:, corners].reshape(-1, corners.shape[1])
    numbers = mesh.geometry.index_map().local_to_global(nodes.ravel()).reshape(nodes.shape)
    regions, x = labels.repeat(len(corners)), mesh.geometry.x[:, :dimension].astype(float)

    def unpaired(numbers: Indices, regions: Indices) -> Indices:
        keys = np.column_stack([regions, np.sort(numbers, axis=1)])
        order = np.lexsort(keys.T)
        differs = np.ones(len(keys) + 1, bool)
        differs[1:-1] = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
        return order[differs[1:] & differs[:-1]]

    own = unpaired(numbers, regions)
    parts = numbers[own], regions[own], x[nodes[own]], x[cells[own // len(corners)]].mean(axis=1)
    numbers, regions, places, centres = (np.concatenate(mesh.comm.allgather(p)) for p in parts)
    kept = unpaired(numbers, regions)  # The facets between two ranks have now met their twins.
    return numbers[kept], regions[kept], places[kept], centres[kept]


def _moves(numbers: Indices, regions: Indices, x: Array, centres: Array) -> Moves:
    count, corners, dimension = x.shape
    _, first, vertices = np.unique(numbers, return_index=True, return_inverse=True)
    middles, places = x.mean(axis=1), x.reshape(-1, dimension)[first]
    # The last axis of each frame is the normal, which points out of the region.
    _, extents, frames = np.linalg.svd(x - middles[:, None])
    sizes, normals = extents[:, : dimension - 1].prod(axis=1), frames[:, -1]
    heights = np.einsum("fd,fd->f", middles - centres, normals)
    is_solid = abs(heights).max(initial=0.0) > 1e-9 * extents.max(initial=0.0)
    normals *= np.where(heights < 0, -1, 1)[:, None]

    # A vertex counts once for each region, so that only facets of the same region are neighbours.
    own = vertices * count + np.unique(regions, return_inverse=True)[1][:, None]
    own = np.unique(own, return_inverse=True)[1].ravel()
    where = own, np.arange(own.size)
    around = sparse.csr_array((np.ones(own.size), where))
    corner, other = (around.T @ around).nonzero()
    facet, other = corner // corners, other // corners
    cosines = np.einsum("pd,pd->p", normals[facet], normals[other])
    angles = np.arccos(np.clip(cosines if is_solid else abs(cosines), -1, 1))
    bends = np.zeros(own.size)
    np.maximum.at(bends, corner, angles)
    # A facet with a vertex in a flat region is flat. So a lone kink or chamfer is taken as it is.
    curved = (bends.reshape(count, corners) > FLAT).all(axis=1)
    smooth = (angles < CORNER) & curved[facet] & curved[other]
    facet, ring = facet[smooth].repeat(corners), vertices[other[smooth]].ravel()
    facet, ring = np.divmod(np.unique(facet * len(places) + ring), len(places))

    scales = extents[:, 0, None]
    near = np.einsum("pad,pd->pa", frames[facet], places[ring] - middles[facet]) / scales[facet]
    inner = np.einsum("fad,fcd->fca", frames, x - middles[:, None]) / scales[:, None]
    gaps = scales[:, 0] * _mean_gaps(facet, near, inner[..., :-1])

    # Each vertex moves so that its facets are as near as can be to their gaps, flat ones included.
    plain, weighted = np.zeros((2, len(places), dimension, dimension))
    squares = normals[:, :, None] * normals[:, None]
    np.add.at(plain, vertices, squares[:, None])
    np.add.at(weighted, vertices, (sizes[:, None, None] * squares)[:, None])
    shares, axes = np.linalg.eigh(plain)
    axes *= (shares > SHALLOW * shares[:, -1:])[:, None]
    inverses = axes @ np.linalg.pinv(axes.mT @ weighted @ axes, hermitian=True) @ axes.mT

    def closing(gaps: Array) -> Moves:
        loads = np.zeros((len(places), dimension))
        np.add.at(loads, vertices, ((sizes * gaps)[:, None] * normals)[:, None])
        steps = (inverses @ loads[..., None])[..., 0]
        across = abs(np.einsum("fcd,fd->fc", steps[vertices], normals)).max(axis=1)
        worst = (across / (THINNEST * abs(heights))).max(initial=1.0) if is_solid else 1.0
        moving = steps.any(axis=1)
        return Moves(places[moving], steps[moving], 1 / worst, signs[moving])

    # A sharp bend between two curves may be a corner, or the tip of an ellipse. In the second case
    # a facet of the length h lies a further h φ / 24 inside.
    signs, tips = _unlike_neighbours(places, vertices), np.zeros(count)
    at_tips = (dimension == 2) & (angles >= CORNER) & (angles < 2 * CORNER)
    at_tips &= gaps[corner // corners] * gaps[other] > 0
    np.add.at(tips, corner[at_tips] // corners, angles[at_tips] / 24)
    tips *= np.sign(gaps) * np.linalg.norm(x[:, 1] - x[:, 0], axis=1)
    return closing(gaps)._replace(unsure=closing(tips) if tips.any() else None)


def _unlike_neighbours(places: Array, facets: Indices) -> Array:
    """A sign for each vertex that most of its neighbours lack, whatever the vertices' order."""
    entries = np.ones(facets.size), (np.arange(facets.size) // facets.shape[1], facets.ravel())
    incidence = sparse.csr_array(entries, (len(facets), len(places)))
    neighbours, signs = (incidence.T @ incidence).tocsr(), np.zeros(len(places))
    for vertex in np.lexsort(places.T):
        near = neighbours.indices[neighbours.indptr[vertex] : neighbours.indptr[vertex + 1]]
        signs[vertex] = -1.0 if signs[near].sum() > 0 else 1.0
    return signs


def _mean_gaps(facet: Indices, near: Array, inner: Array) -> Array:
    """For each facet, the mean height above it of the quadric that fits the vertices near it.

    Args:
        facet, near: Pairs of a facet and a vertex, which is given in the frame of that facet.
        inner: The vertices of each facet in its plane.
    """
    count, corners, axes = inner.shape
    pairs = list(combinations_with_replacement(range(axes), 2))
    squares = lambda t: np.stack([t[..., i] * t[..., j] for i, j in pairs], axis=-1)
    # With chords in place of their projections, the fit is exact for a circle or a sphere.
    along = np.square(near[:, :-1]).sum(axis=1, keepdims=True)
    stretch = 1 + near[:, -1:] ** 2 / np.maximum(along, np.finfo(float).tiny)
    rows = np.column_stack([stretch * squares(near[:, :-1]), near[:, :-1], np.ones(len(near))])
    rows = np.column_stack([rows, near[:, -1]])
    # Distant vertices count less, as the surface is a quadric only nearby.
    rows /= 0.25 + np.square(near).sum(axis=1, keepdims=True)
    sums = np.zeros((count, rows.shape[1], rows.shape[1]))
    np.add.at(sums, facet, rows[:, :, None] * rows[:, None])
    enough = np.bincount(facet, minlength=count) > corners
    fitted = np.zeros((count, len(pairs)))
    inverses = np.linalg.pinv(sums[enough, :-1, :-1], 1e-10, hermitian=True)
    fitted[enough] = (inverses @ sums[enough, :-1, -1:])[:, : len(pairs), 0]
    # Over an edge e, a quadratic form q lies below its chord by q(e)/6 on average. Over a triangle
    # or a parallelogram it lies below by a twelfth of the sum for all edges.
    kind = [basix.CellType.interval, basix.CellType.triangle, basix.CellType.quadrilateral]
    start, end = np.transpose(basix.topology(kind[corners - 2])[1])
    edges = squares(inner[:, end] - inner[:, start]).sum(axis=1)
    gaps = -np.einsum("fk,fk->f", edges, fitted) / (6 * axes)
    return np.where(abs(gaps) > FLAT / 100, gaps, 0.0)
