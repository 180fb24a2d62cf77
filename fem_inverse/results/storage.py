"""Saving and loading results, and matching a file with the problems that it belongs to.

A file holds no code and so no model. It holds the fingerprint of each problem instead, and opens
only with problems that have the same fingerprints. docs/storage.md describes the format.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.problem.identity import same
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Block, Indices

from . import format_1, hdf5
from .result import Result
from .tree import Decoder, Encoder, Mismatch, problems_in


class Identified(NamedTuple):
    """A problem with its fingerprint, which is too costly to take at every step of a method."""

    problem: Problem
    fingerprint: dict[str, Any]


def save(result: Any, path: str | Path, comm: MPI.Comm | None = None) -> Path:
    """Write a result, or a list or dict of results, to an HDF5 file. Collective.

    If the write fails, as on a full disk, an OSError is raised and `path` stays as it was.

    Args:
        comm: The ranks that hold the result. It is only needed for plain data.
    """
    problems = [Identified(p, p.fingerprint) for p in dict.fromkeys(problems_in(result))]
    if comm is None:
        comm = result.everyone if isinstance(result, Result) else MPI.COMM_SELF
    write(Path(path), result, problems, {}, comm)
    return Path(path)


def load(path: str | Path, problem: Problem | Sequence[Problem] | None = None) -> Any:
    """Read what `save` wrote, on any number of ranks. Collective.

    Args:
        problem: The problem that the result belongs to, built as before. For results of several
            problems give a list of them, in any order. Those that differ from a given one only in
            their measured values and noise levels may be left out.
    """
    given = [problem] if isinstance(problem, Problem) else problem or []
    return read(Path(path), [Identified(p, p.fingerprint) for p in given], {})


def write(
    path: Path,
    tree: Any,
    identified: Sequence[Identified],
    settings: Mapping[str, Any],
    comm: MPI.Comm = MPI.COMM_SELF,
) -> None:
    """Write a tree from the ranks of its problems or, if it has none, from those of `comm`."""
    problems = [problem for problem, _ in identified]
    comm = problems[0].comm if problems else comm
    if any(problem.comm.size != comm.size for problem in problems):
        raise ValueError("These results are on different ranks. Save each to a file of its own.")
    encoder = Encoder(problems)
    with collectively(comm):
        structure = {
            "header": {"problems": [mark for _, mark in identified], "settings": _plain(settings)},
            "tree": encoder.encode(tree),
            "data": encoder.encode([_data(p) for p in problems] if len(problems) > 1 else []),
        }
    work = lambda: hdf5.write(path, structure, encoder.arrays, comm)
    problems[0].once(work) if problems else work()


def read(path: Path, given: Sequence[Identified], settings: Mapping[str, Any]) -> Any:
    """The tree in a file, provided that it was written for these problems and settings."""
    comm = given[0].problem.comm if given else MPI.COMM_SELF
    with collectively(comm), hdf5.opened(path) as file:
        structure, version = hdf5.read_structure(file), int(file.attrs["version"])
        whole = Decoder(lambda number: file[f"arrays/{number}"][...], [], version)
        data = whole.decode(structure.get("data"))
    try:
        problems = _matching(structure, data, given, settings)
    except Mismatch as cause:
        raise hdf5.refusal(path, cause) from None
    spaces = [space for problem in problems for space in (problem.space, problem.forward.codomain)]
    # Labels and frames are collective, so they are found before the ranks read on their own.
    blocks = [block for space in spaces for block in space.blocks.values() if block.labels]
    layouts = {id(block): _layout(block, version) for block in blocks}

    def array(number: int, block: Block | None = None, role: str = "") -> Array:
        if id(block) in layouts:
            labels, frame = layouts[id(block)]
            return hdf5.change_basis(hdf5.read_share(file, number, labels), frame, role, False)
        return file[f"arrays/{number}"][...]

    with collectively(comm), hdf5.opened(path) as file:
        return Decoder(array, problems, version).decode(structure["tree"])


def _layout(block: Any, version: int) -> tuple[Indices, Any]:
    """The labels and the frame that a file of this version has for a distributed block."""
    if version == 1:
        return (block.format_1_labels or block.labels)(), None
    return block.labels(), block.frame and block.frame()


def _matching(
    structure: dict[str, Any], data: list, given: Sequence[Identified], settings: Mapping[str, Any]
) -> list[Problem]:
    """For each problem of a file, the one here that has its fingerprint. Collective."""
    header = structure["header"]
    if not header.get("problems") and "problem" not in header:
        return []
    if not given:
        raise Mismatch("it belongs to a problem. Build that as before, and pass it too")
    if "problem" in header:
        format_1.check(structure, *given[0], settings)
        return [given[0].problem]
    problems = []
    for number, stored in enumerate(header["problems"]):
        found = (p for p, mark in given if _difference(stored, mark) is None)
        problem = next(found, None) or (_rebuilt(given, stored, data[number]) if data else None)
        if problem is None:
            cause = f"the two differ in {_difference(stored, given[0].fingerprint)}"
            remedy = f". It holds {len(data)} problems: pass a list of them" if data else ""
            raise Mismatch(f"it belongs to another problem: {cause}{remedy}")
        problems.append(problem)
    if (name := _difference(header["settings"], _plain(settings))) is not None:
        raise Mismatch(f"it belongs to another problem: the two differ in {name}")
    return problems


def _data(problem: Problem) -> dict[str, tuple[Array, Array | None]]:
    """The values and known noise levels of the measurements that every rank holds whole."""
    whole = {n: data for n, data in problem.data.items() if n in problem.forward.codomain.scalars}
    known = lambda sigma: sigma if isinstance(sigma, np.ndarray) else None
    return {name: (data.values, known(data.sigma)) for name, data in whole.items()}


def _rebuilt(given: Sequence[Identified], stored: dict[str, Any], data: dict) -> Problem | None:
    """A given problem with the stored data in place of its own, if it then is the stored one."""
    for problem, mark in given:
        if same(stored["their readings"], mark["their readings"]):
            new = {n: old.with_values(*data[n]) for n, old in problem.data.items() if n in data}
            candidate = problem.with_measurements(new)
            if _difference(stored, candidate.fingerprint) is None:
                return candidate
    return None


def _difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """The first entry in which two fingerprints, or two sets of settings, differ."""
    names = {**current, **stored}
    return next((name for name in names if not same(stored.get(name), current.get(name))), None)


def _plain(value: Any) -> Any:
    """A setting as JSON. What JSON has no type for is compared as it prints."""
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case np.random.Generator():
            return _plain(value.bit_generator.state)
        case Mapping():
            return {str(name): _plain(item) for name, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case None | bool() | int() | float() | str():
            return value
    return repr(value)
