"""The names under which records are stored in files.

A record is a dataclass or a NamedTuple of plain data. A file holds its declared name and its
fields, so a class can be renamed or moved without making old files unreadable. Reading a file
builds only classes that are declared here, and never imports or runs anything that the file names.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

Kind = TypeVar("Kind", bound=type)
Fields = dict[str, Any]
Migration = Callable[[Fields], Fields]

CLASSES: dict[str, type] = {}
"""The class that is built for each stored name."""
NAMES: dict[type, str] = {}
"""The name that each class is stored under."""
MIGRATIONS: dict[type, Migration] = {}
"""For classes whose fields have changed since format 1, the function that converts them."""


def stored(name: str, from_format_1: Migration | None = None) -> Callable[[Kind], Kind]:
    """Declare the name that a dataclass or NamedTuple is stored under.

    Args:
        name: It must stay the same for as long as files with it are to be read.
        from_format_1: Turns the fields that a file of format 1 holds under this name into today's.
            The migrations of base classes run first, and fields that the class no longer has are
            dropped afterwards. A nested record whose name is no longer declared arrives as a dict.
    """

    def declare(kind: Kind) -> Kind:
        # Running a definition again, as a notebook does, replaces the class.
        old = CLASSES.get(name, kind)
        if (old.__module__, old.__qualname__) != (kind.__module__, kind.__qualname__):
            raise ValueError(f"{old} is already stored as {name!r}. Choose another name.")
        CLASSES[name], NAMES[kind] = kind, name
        if from_format_1 is not None:
            MIGRATIONS[kind] = from_format_1
        return kind

    return declare


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def record(name: str, from_format_1: Migration | None = None) -> Callable[[Kind], Kind]:
    """Make a class a frozen dataclass that `save` can write, and `load` finds under this name.

    Its fields may hold numbers, text, arrays, DataFrames, lists, tuples, dicts, other records and
    the Problem. Annotate an array as `fem_inverse.spaces.Vector` if its last axis is a vector of
    the problem's unknowns, so that it can be read on another number of ranks.

    Args:
        name: It must stay the same for as long as files with it are to be read.
        from_format_1: For the package's own records: converts the fields that format 1 stored.
    """

    def declare(kind: Kind) -> Kind:
        has_no_print = kind.__repr__ is object.__repr__
        dataclass(frozen=True, eq=False, repr=has_no_print)(kind)
        return stored(name, from_format_1)(kind)

    return declare
