"""Fit, estimate, mark and refine, until the mesh's error is small against the noise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import compress, count
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI

from fem_inverse.errors import SolveError
from fem_inverse.fem.files.pictures import picture
from fem_inverse.fem.forms.numbering import cell_order
from fem_inverse.fem.refinement import can_carry, carry, check_refinable, kept_periodic, mesh_of
from fem_inverse.methods.discretization.shift import shift_of
from fem_inverse.methods.profiles.optimum import NO_OPTIMUM
from fem_inverse.methods.profiles.quantities import Quantity, Wanted, quantities
from fem_inverse.optimize.fit import Fit, minimize
from fem_inverse.problem.model import FACETS
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.arguments import check_positive
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Indices, Mask, allsum

from .indicators import indicators, on_problem, periodic_conditions, state_size
from .result import Adaptation, MeshLevel, gathered

MARGIN = 2.0
"""A true shift is taken to be at most this multiple of the estimated one. Small shifts are found
from one richer model alone, which is only known to halve the error."""
REMEDIES = {
    "the time steps": ("time_steps", "Shorten them, or leave out scheme= to have them chosen"),
    FACETS: ("facets", "Give the curves more facets in the mesher"),
}
"""The sources of error that refinement leaves as they are, each with a kind of doubt and advice."""
CANCELLATION = 10.0
"""The cells' parts in a shift may add up to so many tolerances in magnitude. More could cancel by
chance, and the shift would then be too small a difference to be known well."""
BIN_WIDTH, BINS = 0.1, 400
"""Cells are marked in bins of the logarithm of their indicator, which span 17 decades. So cells
that are alike by symmetry are marked together, whatever their rounding errors."""
FIELD_NOTE = (
    "The shifts are those of the state's error. They do not tell what a field would gain from a "
    "finer space of its own."
)


class Outcome(NamedTuple):
    """The work on one mesh.

    Attributes:
        sources: The norm of the readings' error from each source, as in `Shift`.
        doubts, caveats: Those of the check, and what it could not tell.
    """

    fit: Fit
    level: MeshLevel
    sources: dict[str, float]
    doubts: tuple[Doubt, ...] = ()
    caveats: tuple[str, ...] = ()


def adapt(
    problem_on: Callable[[Any], Problem],
    mesh: Any,
    of: Wanted | Callable[[Problem, Any], Wanted] = None,
    *,
    tolerance: float = 0.1,
    fraction: float = 0.4,
    max_meshes: int = 40,
    max_cells: int = 500_000,
    start: Mapping[str, Any] | None = None,
    fit_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    checkpoint: Folder = None,
) -> Adaptation:
    """Fit on ever finer meshes, until their error no longer matters to some quantities. Collective.

    Cells are refined where the dual-weighted residuals of the quantities are large. Each fit starts
    from the one before.

    Args:
        problem_on: Builds the Problem on a mesh, which it is given in the same form as `mesh`.
        mesh: The first mesh, of intervals, triangles or tetrahedra with straight sides: that of
            DOLFINx, or the result of `read_mesh`, whose tags, names and measures are carried along.
        of: The quantities, as for `profile`; by default all scalar unknowns. For those that need
            the mesh's tags or the problem, give a function of `(problem, mesh)` that returns them.
        tolerance: Stop once the discretisation error shifts no quantity by more than this many of
            its standard deviations.
        fraction: Each step refines the fewest cells that hold this share of the error. With 1 it
            refines all cells.
        max_meshes, max_cells: Stop with a doubt rather than fit on more meshes, or on a larger one.
        start: Values by name, at which the fit on the first mesh starts.
        fit_options: Further arguments of `minimize`, such as `method`.
        checkpoint: A folder to keep the progress in. The same call then resumes from it, also with
            another tolerance or other limits.
    """
    _check_settings(tolerance, fraction, max_meshes, max_cells)
    check_refinable(mesh)
    problem = _built(problem_on, mesh)
    wanted, x = _wanted(problem, mesh, of), problem.vector(start)
    try:
        problem.richer(1)
    except NotImplementedError as cause:
        raise ValueError(f"The mesh's error cannot be estimated, since {cause}.") from None
    settings = {"the fraction": fraction, "the quantities": [q.name for q in wanted]}
    if checkpoint is not None:
        settings["what the quantities read"] = [q.map.at(x).value for q in wanted]

    def outcome_on(problem: Problem, mesh: Any, x: Array, number: int) -> Outcome:
        # A checkpoint belongs to one problem, so each mesh has a folder of its own.
        folder = None if checkpoint is None else Path(checkpoint, f"mesh_{number}")
        with Run("adapt", problem, checkpoint=folder) as own:
            if (stored := own.load("outcome")) is not None:
                return Outcome(*stored)
            kept: dict[str, Any] = {"checkpoint": folder and folder / "fit", "progress": False}
            fit = minimize(problem, x, **kept, **(fit_options or {}))
            outcome = _examine(fit, _wanted(fit.problem, mesh, of), mesh_of(mesh), fraction)
            if not _stopped_early(fit):  # such a fit resumes, if it is allowed more iterations
                own.save("outcome", tuple(outcome), force=True)
            return outcome

    with Run("adapt", problem, settings, checkpoint, progress) as run:
        outcome, levels, pictures = outcome_on(problem, mesh, x, 0), [], []
        for number in count(1):
            levels.append(level := outcome.level)
            pictures.append(_picture(mesh_of(mesh)))
            run.step(dofs=level.dofs, shift=np.abs(level.shifts).max())
            if (doubts := _verdict(outcome, tolerance)) is not None:
                break
            finer = level.refine(mesh) if number < max_meshes else None
            if finer is None or _size(mesh_of(finer)) > max_cells:
                limit = "max_meshes" if finer is None else "max_cells"
                doubts = (*outcome.doubts, _limit(limit, level))
                break
            try:
                following = _built(problem_on, finer)
                outcome = outcome_on(following, finer, _carried(outcome.fit, following), number)
            except (SolveError, MemoryError) as error:
                doubts = (Doubt("refinement", f"the next mesh gave no fit. {error}", "adapt"),)
                break
            problem, mesh = following, finer
        fit, shown = outcome.fit, sorted({0, len(levels) // 2, len(levels) - 1})
        return run.finish(
            Adaptation(
                [q.name for q in wanted],
                [q.log for q in wanted],
                levels,
                tolerance,
                [] if problem.space.replicated else [FIELD_NOTE],
                {f"{levels[n].cells} cells": problem.comm.bcast(pictures[n]) for n in shown},
                gathered(fit),
                problem.fingerprint,
                fit,
                mesh,
                doubts=(*fit.doubts, *(doubts or ())),
                checked="" if doubts else f"no shift exceeds {tolerance:g} standard deviations",
                held_by=problem.everyone,
            )
        )


def _check_settings(tolerance: float, fraction: float, max_meshes: int, max_cells: int) -> None:
    check_positive(tolerance=tolerance, max_cells=max_cells)
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, not {fraction}.")
    if not (isinstance(max_meshes, Integral) and max_meshes >= 1):
        raise ValueError(f"max_meshes must be a whole number of at least 1, not {max_meshes}.")


def _built(problem_on: Callable[[Any], Problem], mesh: Any) -> Problem:
    problem = problem_on(mesh) if callable(problem_on) else None
    if not isinstance(problem, Problem):
        raise TypeError("The first argument must be a function that returns the Problem on a mesh.")
    return problem


def _wanted(problem: Problem, mesh: Any, of: Any) -> list[Quantity]:
    """The quantities on one mesh. Those from `observe` of any other problem are read on this."""
    again = on_problem(problem)
    found = quantities(problem, of(problem, mesh) if callable(of) else of)
    found = [quantity._replace(map=again(quantity.map)) for quantity in found]
    if any(quantity.map.domain.dimension != problem.space.dimension for quantity in found):
        raise ValueError(
            "A Map in of= belongs to the unknowns of another mesh. Give a function of "
            "(problem, mesh) that builds it."
        )
    return found


def _size(mesh: Mesh) -> int:
    return mesh.topology.index_map(mesh.topology.dim).size_global


def _stopped_early(fit: Fit) -> bool:
    """Whether the fit is no optimum, and so has no standard deviations."""
    ran = {runaway.name for runaway in fit.runaways}
    is_short = any(doubt.kind in NO_OPTIMUM for doubt in fit.doubts)
    return (is_short and not ran) or not ran.isdisjoint(fit.problem.noise_unknowns)


def _examine(fit: Fit, wanted: Sequence[Quantity], mesh: Mesh, fraction: float) -> Outcome:
    """Find the shifts of the quantities, and the cells to refine."""
    sizes = _size(mesh), state_size(fit.problem)
    if _stopped_early(fit):
        values = np.array([quantity.map.at(fit.x).value[0] for quantity in wanted])
        blank = np.nan * values
        level = MeshLevel(*sizes, values, blank, blank, blank, blank, np.zeros(0, int))
        return Outcome(fit, level, {}, caveats=("The fit reached no optimum. Change fit_options.",))
    if (shift := shift_of(fit)).exemption:
        raise ValueError(
            f"The mesh has no error to remove, since {shift.exemption}. Leave out discrete_truth, "
            "and simulate any readings once, on a model that is much finer than the first mesh."
        )
    values, deviations, cells = indicators(fit, wanted, mesh, shift.step)
    for quantity in compress(wanted, deviations == 0):
        raise ValueError(
            f"{quantity.name!r} does not depend on the unknowns on this mesh, so it has no "
            "standard deviation to hold its error against. Leave it out."
        )
    shifts, _, caveats, unsettled = shift.of([quantity.map for quantity in wanted], deviations)
    net, gross = allsum(mesh.comm, [cells.sum(axis=1), np.abs(cells).sum(axis=1)])
    relative = np.where(np.isfinite(deviations), shifts / deviations, np.nan)
    # The residuals do not see every error, such as that of the quadrature in a Functional.
    is_unseen = np.abs(relative).max() > CANCELLATION * gross.max()
    is_unseen &= not any(shift.sources.get(source) for source in REMEDIES)
    share = 1.0 if is_unseen or _is_too_coarse(fit, deviations, shift.sources) else fraction
    worst = mark(mesh.comm, np.abs(cells).sum(axis=0), share)
    marked = _numbers(mesh, kept_periodic(mesh, worst, periodic_conditions(fit.problem, mesh)))
    level = MeshLevel(*sizes, values, deviations, relative, net, gross, marked)
    if loose := [quantity.name for quantity in compress(wanted, ~np.isfinite(deviations))]:
        caveats.append(f"The data do not determine {', '.join(loose)}. Add a prior, or change of=.")
    return Outcome(fit, level, shift.sources, shift.doubts + unsettled, (*shift.caveats, *caveats))


def _is_too_coarse(fit: Fit, deviations: Array, sources: Mapping[str, float]) -> bool:
    """Whether something is undetermined, and a mesh error above the noise may be the cause."""
    is_loose = bool(fit.runaways) or not np.isfinite(deviations).all()
    return is_loose and sources.get("the mesh", 0.0) > 1


def mark(comm: MPI.Comm, sizes: Array, fraction: float) -> Mask:
    """The cells with the largest indicators, which together hold a fraction of their sum.

    See W. Dörfler, "A convergent adaptive algorithm for Poisson's equation", SIAM Journal on
    Numerical Analysis 33 (1996). Collective.
    """
    largest = comm.allreduce(sizes.max(initial=0.0), MPI.MAX)
    if fraction == 1 or largest == 0:
        return np.ones(len(sizes), bool)
    with np.errstate(divide="ignore"):
        bins = np.minimum(np.log(largest / sizes) / BIN_WIDTH, BINS - 1).astype(int)
    sums = allsum(comm, np.bincount(bins, sizes, BINS)).cumsum()
    return bins <= sums.searchsorted(fraction * sums[-1])


def _numbers(mesh: Mesh, marked: Mask) -> Indices:
    """The numbers of the marked cells of all ranks."""
    own = cell_order(mesh)[0][: len(marked)][marked]
    return np.sort(np.concatenate(mesh.comm.allgather(own)))


def _verdict(outcome: Outcome, tolerance: float) -> tuple[Doubt, ...] | None:
    """The doubts to stop with, or None if a finer mesh is called for."""
    level = outcome.level
    known = np.isfinite(level.deviations)
    unchecked = tuple(Doubt("unchecked", text.rstrip("."), "adapt") for text in outcome.caveats)
    if _is_too_coarse(outcome.fit, level.deviations, outcome.sources):
        return None
    if not known.any():
        return unchecked
    shifts, net, gross = (np.abs(sizes[known]) for sizes in (level.shifts, level.net, level.gross))
    if gross.max() > CANCELLATION * tolerance:
        return None
    # Where the richer models gave no shift, the residuals still say whether to go on.
    if MARGIN * np.maximum(shifts, net * bool(unchecked)).max() <= tolerance:
        return (*outcome.doubts, *unchecked)
    # Another source is to blame if its error is large, or if the mesh has next to none.
    size, source = max((outcome.sources.get(source, 0.0), source) for source in REMEDIES)
    is_large = MARGIN * size > tolerance and 2 * MARGIN * net.max() <= tolerance
    if not (is_large or (size and CANCELLATION * gross.max() <= tolerance)):
        return None
    kind, remedy = REMEDIES[source]
    message = (
        f"{source} leave a shift of {shifts.max():.2g} standard deviations, which refinement does "
        f"not remove. {remedy}"
    )
    return (*outcome.doubts, *unchecked, Doubt(kind, message, "adapt"))


def _limit(name: str, level: MeshLevel) -> Doubt:
    message = (
        f"{name} was reached with a shift of {np.fmax.reduce(np.abs(level.shifts)):.2g} standard "
        f"deviations, whose parts in the cells add up to {level.gross.max():.2g} in magnitude. "
        "Raise that limit or the tolerance, or use elements of a higher degree"
    )
    return Doubt(name, message, "adapt")


def _carried(fit: Fit, problem: Problem) -> Array:
    """The estimates of a fit as the start of the problem on the next mesh.

    A field is interpolated in the variable that is fitted, so a logarithm keeps it positive. What
    cannot be carried over keeps its declared start. So does a fit that ran away, since the cost
    has no slope there that could lead back.
    """
    parts = problem.space.split(problem.initial)
    for name, entries in fit.problem.space.split(fit.x).items():
        if fit.runaways or (new := problem.parameters.get(name)) is None:
            continue
        if new.block.distributed is None and new.block.size == len(entries):
            parts[name] = entries
        elif new.block.distributed is not None and can_carry(new.space):
            parts[name] = carry(entries, fit.problem.parameters[name].space, new.space)
    return problem.space.clip(problem.space.join(parts))


def _picture(mesh: Mesh) -> dict[str, Any] | None:
    """The fields of the Picture of the cells' sizes, on rank 0. Collective."""
    sizes = fem.Function(fem.functionspace(mesh, ("DG", 0)))
    cells = sizes.function_space.dofmap.list[:, 0]
    mesh.topology.create_connectivity(mesh.topology.dim, mesh.topology.dim)
    sizes.x.array[cells] = mesh.h(mesh.topology.dim, np.arange(len(cells), dtype=np.int32))
    drawn = picture(sizes, log=True)
    return None if drawn is None else asdict(drawn)
