"""Results in one versioned HDF5 format, which loads on any number of ranks and runs no code.

A result is a tree of plain data. Its structure is stored as JSON and its arrays as datasets;
docs/storage.md has the format.
"""

import dataclasses
import json
import os
import sys
import typing
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.runtime.records import CLASSES, MIGRATIONS, NAMES
from fem_inverse.spaces import Array, Block, Readings, Space, Vector

from .result import Result

FORMAT, VERSION = "fem_inverse", 2
CHUNK = 2**20  # entries of a field that a rank reads at a time


def save(result: Any, path: str | Path, comm: MPI.Comm | None = None) -> Path:
    """Write any result to an HDF5 file. The file is complete or else untouched. Collective.

    Args:
        comm: The ranks that hold the result; only needed if it belongs to no problem.
    """
    problem = _problem_of(result)
    if problem is None:
        if comm is None and isinstance(result, Result):
            comm = result.everyone
        if comm is None and not isinstance(comm := getattr(result, "comm", None), MPI.Comm):
            comm = MPI.COMM_SELF
        return write(Path(path), result, None, comm, {})
    header = {"problem": problem.fingerprint}
    return problem.once(lambda: write(Path(path), result, problem, problem.comm, header))


def load(path: str | Path, problem: Problem | None = None) -> Any:
    """Read a result that `save` wrote, on any number of ranks. Collective.

    Args:
        problem: The problem that the result belongs to, built as before. Files hold no code, and
            so no models.
    """
    return read(Path(path), problem, None if problem is None else problem.fingerprint)[0]


def _problem_of(result: Any) -> Problem | None:
    if isinstance(result, Problem):
        return result
    if dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    parts = result.values() if isinstance(result, dict) else result
    found = map(_problem_of, parts) if isinstance(result, list | tuple | dict) else ()
    return next((problem for problem in found if problem is not None), None)


def _is_vector(annotation: Any) -> bool:
    return annotation == Vector or any(map(_is_vector, typing.get_args(annotation)))


def _fields(kind: type) -> dict[str, Any]:
    if dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    return dict(kind.__annotations__)


class _Encoder:
    """Turns a tree into JSON, and sets its arrays aside: whole ones, and parts of fields."""

    def __init__(self, problem: Problem | None) -> None:
        self.problem = problem
        self.arrays: list[tuple[np.ndarray, Block | None]] = []

    def _array(self, array: np.ndarray, block: Block | None = None) -> dict[str, Any]:
        if array.dtype.kind in "OU":
            return {"objects": self(array.ravel().tolist()), "shape": array.shape}
        self.arrays.append((array, block if block and block.distributed is not None else None))
        return {"array": len(self.arrays) - 1}

    def _vector(self, value: Array, space: Space) -> dict[str, Any]:
        return {n: self._array(part, space.blocks[n]) for n, part in space.split(value).items()}

    def __call__(self, value: Any, vector: bool = False) -> Any:
        if isinstance(value, np.generic):
            return self(value.item())
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Problem):
            if value.space.blocks.keys() != (self.problem and self.problem.space.blocks.keys()):
                raise TypeError("A result that holds different problems cannot be saved whole.")
            return {"problem": True}
        if isinstance(value, np.ndarray):
            if vector and self.problem is not None:
                return {"vector": self._vector(value, self.problem.space)}
            return self._array(value)
        kind = type(value)
        if kind.__module__.startswith("pandas") and kind.__name__ == "DataFrame":
            index = [value.index.get_level_values(i) for i in range(value.index.nlevels)]
            columns = [(name, np.asarray(column)) for name, column in value.items()]
            return {"table": self(columns), "index": self([(i.name, np.asarray(i)) for i in index])}
        if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
            fields = {
                name: self._readings(getattr(value, name))
                if annotation == Readings
                else self(getattr(value, name), _is_vector(annotation))
                for name, annotation in _fields(kind).items()
            }
            return {"type": NAMES.get(kind, kind.__name__), "fields": fields}
        if isinstance(value, list | tuple):
            return {kind.__name__: [self(item, vector) for item in value]}
        if isinstance(value, Mapping):
            items = [[self(key), self(item, vector)] for key, item in value.items()]
            return {"named" if isinstance(value, Named) else "dict": items}
        raise TypeError(f"{value!r} cannot be saved: it is not a result or plain data.")

    def _readings(self, parts: Mapping[str, Array]) -> dict[str, Any]:
        assert self.problem is not None
        blocks = self.problem.forward.codomain.blocks
        return {"readings": {n: self._array(part, blocks[n]) for n, part in parts.items()}}


def write(path: Path, tree: Any, problem: Problem | None, comm: MPI.Comm, header: dict) -> Path:
    """Write a tree through rank 0, which holds one rank's share of a field at a time."""
    import h5py

    encoder = _Encoder(problem)
    with collectively(comm):
        text = json.dumps({"header": header, "tree": encoder(tree)})
    partial, failure, file = path.with_name(f".{path.name}.{uuid4().hex}"), None, None
    with ExitStack() as cleanup:
        with collectively(comm):
            if comm.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(partial.unlink, missing_ok=True)
                file = cleanup.enter_context(h5py.File(partial, "w", locking=False, libver="v110"))
                file.attrs.update(format=FORMAT, version=VERSION)
        datasets = [("structure", np.frombuffer(text.encode(), np.uint8))]
        for name, array in _datasets(datasets, encoder.arrays, comm):
            if file is not None and failure is None:
                try:  # a full disk must not keep the other ranks waiting to send
                    checked = array.ndim > 0 and array.size > 0
                    file.create_dataset(name, data=array, fletcher32=checked)
                except (OSError, RuntimeError) as error:
                    failure = error
        with collectively(comm):
            if failure is not None:
                raise failure
            if file is not None:
                file.close()
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
                partial.replace(path)
    return path


def _datasets(
    first: list[tuple[str, np.ndarray]],
    arrays: list[tuple[np.ndarray, Block | None]],
    comm: MPI.Comm,
) -> Iterator[tuple[str, np.ndarray]]:
    """The datasets in turn, on rank 0. The other ranks send theirs as it goes."""
    yield from first
    labelled: dict[int, int] = {}
    for number, (array, block) in enumerate(arrays):
        if block is None or block.labels is None:
            yield f"arrays/{number}", array
            continue
        shares = {f"arrays/{number}": array}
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


def _classes() -> dict[str, type]:
    """The package's own record types. Nothing else is ever built from a file."""
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == FORMAT]
    return {
        kind.__name__: kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__
        if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    } | CLASSES


class _Decoder:
    def __init__(self, file: Any, problem: Problem | None, labels: dict[int, np.ndarray]) -> None:
        self.file, self.problem, self.labels, self.classes = file, problem, labels, _classes()

    def _block(self, node: dict, block: Block) -> Array:
        if block.distributed is None:
            return self(node)
        group, wanted = self.file[f"arrays/{node['array']}"], self.labels[id(block)]
        order = np.argsort(wanted)
        entries, found = np.empty((*group["0"].shape[:-1], block.size)), 0
        for share, labels in self.file[f"labels/{group['labels'][0]}"].items():
            for start in range(0, len(labels), CHUNK):
                stored = labels[start : start + CHUNK]
                mine = np.isin(stored, wanted)
                places = order[np.searchsorted(wanted, stored[mine], sorter=order)]
                entries[..., places] = group[share][..., start : start + CHUNK][..., mine]
                found += len(places)
        if found != block.size:
            raise Mismatch("its fields are on another mesh")
        return entries

    def _record(self, name: str, fields: dict[str, Any]) -> Any:
        if self.file.attrs["version"] > 1:
            return self.classes[name](**fields)
        if (kind := self.classes.get(name)) is None:
            return fields  # for the migration of the record that holds it
        for base in reversed(kind.__mro__):
            fields = MIGRATIONS.get(base, dict)(fields)
        return kind(**{k: v for k, v in fields.items() if k in _fields(kind)})

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        (kind, content), *_ = node.items()
        if kind == "array":
            return self.file[f"arrays/{content}"][...]
        if kind == "objects":
            return np.array(self(content)).reshape(node["shape"])
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(self, content))
        if kind in ("dict", "named"):
            return (dict if kind == "dict" else Named)({self(k): self(v) for k, v in content})
        if kind == "type":
            return self._record(content, {k: self(v) for k, v in node["fields"].items()})
        if kind == "table":
            import pandas as pd

            names, levels = zip(*self(node["index"]), strict=True)
            index = pd.MultiIndex.from_arrays(levels, names=names)
            flat = index.get_level_values(0) if len(levels) == 1 else index
            return pd.DataFrame(dict(self(content)), index=flat)
        if self.problem is None:
            raise Mismatch("it belongs to a problem. Build that as before, and pass it too")
        if kind == "problem":
            return self.problem
        space = self.problem.space if kind == "vector" else self.problem.forward.codomain
        parts = {name: self._block(part, space.blocks[name]) for name, part in content.items()}
        return (
            np.concatenate([parts[n] for n in space.blocks], axis=-1) if kind == "vector" else parts
        )


class Mismatch(ValueError):
    """A sound file that does not belong here."""


def read(path: Path, problem: Problem | None, fingerprint: dict | None) -> tuple[Any, dict]:
    """The tree and header of a file, which every rank reads for itself."""
    spaces = [] if problem is None else [problem.space, problem.forward.codomain]
    blocks = [block for space in spaces for block in space.blocks.values()]
    labels = {id(block): block.labels() for block in blocks if block.labels}
    with collectively(MPI.COMM_SELF if problem is None else problem.comm), _opened(path) as file:
        content = json.loads(file["structure"][...].tobytes())
        if fingerprint is not None and "problem" in content["header"]:
            _compare(content["header"]["problem"], fingerprint)
        return _Decoder(file, problem, labels)(content["tree"]), content["header"]


def _compare(stored: dict, current: dict) -> None:
    for aspect, value in current.items():
        old: Any = stored.get(aspect)
        numeric = isinstance(value, float) and isinstance(old, float)
        if not (np.isclose(old, value, rtol=1e-7, atol=0) if numeric else old == value):
            raise Mismatch(f"it belongs to another problem: the two differ in {aspect}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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
        raise ValueError(f"{path} cannot be used: {cause}. It was left as it is.") from None
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as cause:
        raise ValueError(
            f"{path} is damaged or no result file ({cause}). It was left as it is; restore a copy, "
            "or move it away to start afresh."
        ) from None
