"""The HDF5 files that hold results. Rank 0 writes them, and every rank reads for itself.

Each rank's share of a field is stored with labels that do not depend on the partition, so a file
can be read on any number of ranks. No rank ever holds a whole field.
"""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.runtime.atomic import replacing
from fem_inverse.spaces import Array, Block, Indices

from .tree import Mismatch

FORMAT, VERSION = "fem_inverse", 2
CHUNK = 2**20
"""The entries of a field that a rank reads at a time: 8 MB, enough to read at full speed."""
RANK_TOLERANCE = 1e-6
"""How far the ranks' copies of an array may differ: far above rounding, far below other data."""
Arrays = Sequence[tuple[np.ndarray, Block | None, str]]


class _ForgivingFile(io.FileIO):
    """A file that keeps its first write error to itself, and from then on writes nothing.

    HDF5 cannot close a file after a failed write, and the process then crashes. So it never learns
    of one, and the error is raised once it has finished.
    """

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while len(rest) and self.failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0


def write(path: Path, structure: dict[str, Any], arrays: Arrays, comm: MPI.Comm) -> None:
    """Write a file completely, or raise on every rank and leave `path` as it was. Collective."""
    _check_whole([array for array, block, _ in arrays if block is None], comm)
    datasets = _datasets(structure, arrays, comm)
    with collectively(comm):
        try:
            if comm.rank == 0:
                _write_datasets(path, datasets)
        finally:  # the other ranks send their shares here, and after a failure rank 0 drops them
            for _ in datasets:
                pass


def _write_datasets(path: Path, datasets: Iterator[tuple[str, np.ndarray]]) -> None:
    import h5py

    with ExitStack() as stack:
        raw = stack.enter_context(_ForgivingFile(stack.enter_context(replacing(path)), "w+"))
        try:
            with h5py.File(raw, "w", libver="v110") as file:
                file.attrs.update(format=FORMAT, version=VERSION)
                for name, array in datasets:
                    if raw.failure is None:
                        has_entries = array.ndim > 0 and array.size > 0
                        file.create_dataset(name, data=array, fletcher32=has_entries)
        finally:
            if (error := raw.failure) is not None:
                remedy = f"{error.strerror}. Make room or write elsewhere; nothing was changed"
                raise OSError(error.errno, remedy, str(path))


def _check_whole(arrays: list[np.ndarray], comm: MPI.Comm) -> None:
    """Refuse arrays that differ between ranks, since only rank 0's copy would be stored."""
    if comm.size == 1:
        return
    sums = [np.abs(a[np.isfinite(a)]).sum() if a.dtype.kind in "fiu" else 0 for a in arrays]
    shapes = [array.shape for array in arrays]
    first_shapes, first_sums = comm.bcast((shapes, sums))
    same = shapes == first_shapes and np.allclose(sums, first_sums, rtol=RANK_TOLERANCE, atol=0)
    if not comm.allreduce(same, MPI.LAND):
        raise ValueError(
            "An array differs between the ranks, so it cannot be saved as one. If it holds the "
            "problem's unknowns, keep it in a field that is annotated as fem_inverse.spaces.Vector."
        )


def _datasets(
    structure: dict[str, Any], arrays: Arrays, comm: MPI.Comm
) -> Iterator[tuple[str, np.ndarray]]:
    """The datasets with their names, on rank 0. The other ranks send their shares as it goes."""
    yield "structure", np.frombuffer(json.dumps(structure).encode(), np.uint8)
    labelled: dict[int, int] = {}
    for number, (array, block, role) in enumerate(arrays):
        if block is None or block.labels is None:
            yield f"arrays/{number}", array
            continue
        entries = change_basis(array, block.frame and block.frame(), role, True)
        shares: dict[str, np.ndarray] = {f"arrays/{number}": entries}
        if id(block) not in labelled:
            labelled[id(block)] = number
            shares[f"labels/{number}"] = block.labels()
        yield f"arrays/{number}/labels", np.array([labelled[id(block)]])
        for name, share in shares.items():
            if comm.rank:
                comm.ssend(share, 0)
                continue
            for rank in range(comm.size):
                yield f"{name}/{rank}", comm.recv(source=rank) if rank else share


def change_basis(entries: Array, frame: Any, role: str, storing: bool) -> Array:
    """Entries in the stored basis from those in this partition's, or the reverse; see `Block`.

    A diagonal stays as it is. That is exact where the frame only changes signs.
    """
    if frame is None or role == "diagonal" or not entries.size:
        return entries
    from scipy.sparse.linalg import splu

    columns, dual = entries.reshape(-1, entries.shape[-1]).T, role == "dual"
    matrix = (frame.T if dual else frame).tocsc()
    changed = splu(matrix).solve(columns) if storing == dual else matrix @ columns
    return changed.T.reshape(entries.shape)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The open file. Whatever goes wrong in reading it becomes an error that names the file."""
    import h5py

    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file.attrs.get("format") != FORMAT:
                raise Mismatch("fem_inverse did not write it")
            if file.attrs["version"] > VERSION:
                raise Mismatch(f"it has format {file.attrs['version']}. Upgrade fem_inverse")
            yield file
    except Mismatch as cause:
        raise refusal(path, cause) from None
    except (OSError, LookupError, RuntimeError, TypeError, ValueError) as cause:
        raise ValueError(
            f"{path} is damaged or no result file ({cause}). It was left as it is; restore a copy, "
            "or move it away to start afresh."
        ) from cause


def refusal(path: Path, cause: object) -> ValueError:
    return ValueError(f"{path} cannot be used: {cause}. It was left as it is.")


def read_structure(file: Any) -> dict[str, Any]:
    return json.loads(file["structure"][...].tobytes())


def read_share(file: Any, number: int, wanted: Indices) -> Array:
    """The entries of a stored field that have the `wanted` labels, in their order."""
    group, order = file[f"arrays/{number}"], np.argsort(wanted)
    entries, found = np.empty((*group["0"].shape[:-1], len(wanted))), 0
    for share, labels in file[f"labels/{group['labels'][0]}"].items():
        for start in range(0, len(labels), CHUNK):
            stored = labels[start : start + CHUNK]
            mine = np.isin(stored, wanted)
            places = order[np.searchsorted(wanted, stored[mine], sorter=order)]
            entries[..., places] = group[share][..., start : start + CHUNK][..., mine]
            found += len(places)
    if found != len(wanted):
        raise Mismatch("its fields are on another mesh")
    return entries
