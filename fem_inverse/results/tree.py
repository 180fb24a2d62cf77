"""A result as a tree of JSON, with its arrays set aside. docs/storage.md describes the nodes."""

import dataclasses
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.runtime.records import CLASSES, MIGRATIONS, NAMES
from fem_inverse.spaces import Array, Block, Diagonal, Dual, Readings, Space, Vector


class Mismatch(ValueError):
    """A file is sound, but does not belong to this program or problem."""


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _annotations(kind: type) -> dict[str, Any]:
    """The annotation of each field that is stored: all but those whose metadata say not to."""
    if not dataclasses.is_dataclass(kind):
        found = dict(kind.__annotations__)
    else:
        kept = (f for f in dataclasses.fields(kind) if f.init and f.metadata.get("stored", True))
        found = {field.name: field.type for field in kept}
    if any(isinstance(annotation, str | typing.ForwardRef) for annotation in found.values()):
        evaluated = typing.get_type_hints(kind, include_extras=True)
        return {name: evaluated[name] for name in found}
    return found


def _roles(annotation: Any) -> list[str]:
    """For each `Vector`, `Dual` or `Diagonal` in an annotation, that word in lower case."""
    if annotation in (Vector, Dual, Diagonal):
        return list(annotation.__metadata__)
    return [role for part in typing.get_args(annotation) for role in _roles(part)]


def problems_in(value: Any) -> Iterator[Problem]:
    """Every Problem in a tree, in order and with repeats."""
    if isinstance(value, Problem):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from problems_in(item)
    elif _is_record(type(value)):
        yield from problems_in([getattr(value, name) for name in _annotations(type(value))])


class Encoder:
    """Turns a tree into JSON.

    Args:
        problems: All problems in the tree. A node refers to one by its place in this list. Vectors
            belong to the problem of the nearest record that has one, or else to the first.

    Attributes:
        arrays: The arrays that were met, each with its block if the ranks hold shares of it, and
            its role.
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(problems)
        self._nodes: dict[Problem, dict[str, Any]] = {}
        self.arrays: list[tuple[np.ndarray, Block | None, str]] = []

    def encode(self, value: Any, roles: Sequence[str] = (), owner: int = 0) -> Any:
        """The node of a value. Given `roles`, its arrays belong to the problem number `owner`."""
        match value:
            case np.generic():
                return self.encode(value.item())
            case None | bool() | int() | float() | str():
                return value
            case MPI.Comm():
                return None
            case Problem():
                return self._problem(value)
            case np.ndarray() if roles and self.problems:
                space = self.problems[owner].space
                return {roles[0]: self._blocks(space.split(value), space, roles[0]), "of": owner}
            case np.ndarray():
                return self._array(value)
            case _ if _is_record(type(value)):
                return self._record(value, owner)
            case tuple() if len(roles) == len(value):
                pairs = zip(value, roles, strict=True)
                return {"tuple": [self.encode(item, [role], owner) for item, role in pairs]}
            case list() | tuple():
                kind = "list" if isinstance(value, list) else "tuple"
                return {kind: [self.encode(item, roles, owner) for item in value]}
            case Mapping():
                items = [[self.encode(k), self.encode(v, roles, owner)] for k, v in value.items()]
                return {"named" if isinstance(value, Named) else "dict": items}
        return self._table(value)

    def _number(self, problem: Problem) -> int:
        """The place of a problem, or else of one that differs from it only in its time steps."""
        if problem in self.problems:
            return self.problems.index(problem)
        return [listed.origin for listed in self.problems].index(problem.origin)

    def _problem(self, problem: Problem) -> dict[str, Any]:
        """A fingerprint leaves out the time steps that a fit has chosen, so the node holds them."""
        if problem not in self._nodes:
            self._nodes[problem] = node = {"problem": self._number(problem)}
            if (x := problem.fitted_at) is not None:
                node["at"] = self.encode(x, ["vector"], node["problem"])
                node["grids"] = self.encode(problem.time_grids())
        return self._nodes[problem]

    def _array(
        self, array: np.ndarray, block: Block | None = None, role: str = ""
    ) -> dict[str, Any]:
        if array.dtype.kind in "OU":
            return {"objects": self.encode(array.ravel().tolist()), "shape": array.shape}
        self.arrays.append((array, block if block and block.labels else None, role))
        return {"array": len(self.arrays) - 1}

    def _blocks(
        self, parts: Mapping[str, Array], space: Space, role: str = "vector"
    ) -> dict[str, Any]:
        return {name: self._array(part, space.blocks[name], role) for name, part in parts.items()}

    def _record(self, record: Any, owner: int) -> dict[str, Any]:
        kind, nodes = type(record), {}
        if kind not in NAMES:
            raise TypeError(
                f"{kind.__name__} cannot be saved. Decorate it with fem_inverse.record."
            )
        fields = {name: getattr(record, name) for name in _annotations(kind)}
        own = (self._number(v) for v in fields.values() if isinstance(v, Problem))
        owner = next(own, owner)
        for name, annotation in _annotations(kind).items():
            if annotation == Readings:
                readings = self.problems[owner].forward.codomain
                nodes[name] = {"readings": self._blocks(fields[name], readings), "of": owner}
            else:
                nodes[name] = self.encode(fields[name], _roles(annotation), owner)
        return {"type": NAMES[kind], "fields": nodes}

    def _table(self, table: Any) -> dict[str, Any]:
        import pandas as pd

        if not isinstance(table, pd.DataFrame):
            raise TypeError(f"{table!r} cannot be saved: it is not a result or plain data.")
        levels = map(table.index.get_level_values, range(table.index.nlevels))
        index = [(level.name, np.asarray(level)) for level in levels]
        columns = [(name, np.asarray(column)) for name, column in table.items()]
        return {"table": self.encode(columns), "index": self.encode(index)}


@dataclasses.dataclass
class Decoder:
    """Turns JSON back into a tree. It builds no class but plain data and declared records.

    Attributes:
        array: Reads the array with a number: this rank's share, if it is given a block and a role.
        problems: The problems that the nodes refer to.
        version: The format of the file.
        refined: Those problems on the time grids of the nodes that have been read.
    """

    array: Callable[..., Array]
    problems: Sequence[Problem]
    version: int
    refined: dict[str, Problem] = dataclasses.field(default_factory=dict)

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        (kind, content), *_ = node.items()
        match kind:
            case "array":
                return self.array(content)
            case "objects":
                return np.array(self.decode(content)).reshape(node["shape"])
            case "list" | "tuple":
                return (list if kind == "list" else tuple)(map(self.decode, content))
            case "dict" | "named":
                pairs = {self.decode(key): self.decode(item) for key, item in content}
                return pairs if kind == "dict" else Named(pairs)
            case "type":
                return self._record(content, {k: self.decode(v) for k, v in node["fields"].items()})
            case "table":
                return _table(self.decode(content), self.decode(node["index"]))
            case "problem" if "grids" in node:
                if (key := repr(node)) not in self.refined:
                    x, grids = self.decode(node["at"]), self.decode(node["grids"])
                    self.refined[key] = self.problems[content].on_grids(x, grids)
                return self.refined[key]
            case "problem":
                return self.problems[content if self.version > 1 else 0]
        problem = self.problems[node.get("of", 0)]
        if kind == "readings":
            blocks = problem.forward.codomain.blocks
            return {n: self.array(content[n]["array"], blocks[n], "vector") for n in content}
        blocks = problem.space.blocks
        parts = [self.array(content[name]["array"], blocks[name], kind) for name in blocks]
        return np.concatenate(parts, -1)

    def _record(self, name: str, fields: dict[str, Any]) -> Any:
        kind = CLASSES.get(name)
        if self.version > 1:
            if kind is None:
                raise Mismatch(f"it holds a record {name!r}. Define or import that class first")
            return kind(**fields)
        if kind is None:
            return fields  # for the migration of the record that holds it
        for base in reversed(kind.__mro__):
            fields = MIGRATIONS.get(base, dict)(fields)
        return kind(**{key: value for key, value in fields.items() if key in _annotations(kind)})


def _table(columns: list[tuple[Any, Array]], levels: list[tuple[Any, Array]]) -> Any:
    import pandas as pd

    names, values = zip(*levels, strict=True)
    index = pd.MultiIndex.from_arrays(values, names=names)
    return pd.DataFrame(dict(columns), index.get_level_values(0) if len(levels) == 1 else index)
