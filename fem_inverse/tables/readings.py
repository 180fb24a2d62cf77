"""Tables of measurements, with one row for each reading."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

import numpy as np

from .headers import Column, unit_of
from .table import Table, read_table

_READINGS = {
    "x": "x pos_x position_x x_position x_coordinate",
    "y": "y pos_y position_y y_position y_coordinate",
    "z": "z pos_z position_z z_position z_coordinate",
    "time": "time t times",
    "value": "value values reading measurement measured observation observed signal",
    "sigma": "sigma σ std sd stdev stddev std_dev standard_deviation standard_error stderr "
    "std_err std_error sem uncertainty",
    "component": "component comp",
    "experiment": "experiment experiment_id",
}


def read_readings(
    path: str | PathLike[str],
    columns: Mapping[str, str | int | None] | None = None,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Table:
    """Read a table of measurements. Rows without a value are skipped and counted.

    The keys are x, y, z, time, value, sigma, component (an integer) and experiment (text). Only
    value must be present. Numbers are never converted from the units in the headers.

    Args:
        path: The file.
        columns: For any key, its header, its 0-based position, or None to leave it out. The other
            keys are looked for under their usual names.
        decimal: "." or ",". By default it is taken from the numbers.
        encoding: The encoding of the file.

    Raises:
        ValueError: As `read_table`, or for a σ ≤ 0, a component that is no index, or headers that
            give σ another unit than the value, or the coordinates different units.
    """
    wanted = {
        key: Column(
            tuple(names.split()),
            required=key == "value",
            text=key == "experiment",
            skip_missing=key == "value",
        )
        for key, names in _READINGS.items()
    }
    for key, source in (columns or {}).items():
        if key not in wanted:
            raise ValueError(f"columns has the key {key!r}. Its keys are {', '.join(_READINGS)}.")
        if isinstance(source, str):
            wanted[key] = replace(wanted[key], names=(source,), required=True)
        elif isinstance(source, int | np.integer) and source >= 0:
            wanted[key] = replace(wanted[key], names=(), position=int(source), required=True)
        elif source is None and key != "value":
            del wanted[key]
        else:
            raise ValueError(f"columns[{key!r}] is {source!r}. Give a header or a position from 0.")
    table = read_table(path, wanted, decimal=decimal, encoding=encoding)
    _check_units(table.headers, path)

    def refuse(key: str, wrong: np.ndarray, remedy: str) -> None:
        if wrong.any():
            line, value = table.lines[wrong][0], table.columns[key][wrong][0]
            raise ValueError(f"{path}: line {line}: {key} is {value:g}. {remedy}")

    if (sigma := table.columns.get("sigma")) is not None:
        refuse("sigma", sigma <= 0, "Give a positive σ, or empty the value to skip the row.")
    if (index := table.columns.get("component")) is not None:
        wrong = (index < 0) | (index % 1 != 0) | (index >= 2**31)
        refuse("component", wrong, "Give an index into the state: 0, 1, 2...")
        table.columns["component"] = index.astype(np.int64)
    return table


def _check_units(headers: dict[str, str], path: object) -> None:
    """Refuse columns that must share a unit, but whose headers name different ones."""
    units = {key: unit_of(header) for key, header in headers.items()}
    for a, b in [("value", "sigma"), ("x", "y"), ("x", "z"), ("y", "z")]:
        if a not in units or b not in units or units[a] == units[b]:
            continue
        if (units[a] and units[b]) or "%" in units[b]:
            raise ValueError(
                f"{path}: the columns {headers[a]!r} and {headers[b]!r} must have the same unit. "
                "Convert one of them, and change its header."
            )
