"""The output of a script that runs unchanged on any number of ranks."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.fem.fields import pictures
from fem_inverse.results import plot
from fem_inverse.runtime.atomic import replacing
from fem_inverse.runtime.counters import TOTAL


class Report:
    """A folder for pictures and a summary, which rank 0 alone writes and prints. Collective.

    `report / "name"` is a path in it.
    """

    def __init__(self, folder: str | Path, comm: MPI.Comm) -> None:
        self.folder, self.comm = Path(folder), comm
        with collectively(comm):
            if comm.rank == 0:
                self.folder.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def print(self, *things: object) -> None:
        """Print from rank 0 alone."""
        if self.comm.rank == 0:
            print(*things, flush=True)

    def figure(self, name: str, *panels: plot.Panel, title: str = "", columns: int = 3) -> None:
        """Save a picture, each of whose panels is drawn by a function of a Matplotlib Axes."""
        plot.figure(self.comm, panels, self / name, title, columns)

    def fields(
        self, name: str, functions: Mapping[str, Any], columns: int = 3, **style: Any
    ) -> None:
        """Save a picture of DOLFINx Functions side by side, by title."""
        found = [item for title, u in functions.items() for item in pictures(u, title).items()]
        panels = [partial(plot.field, picture=p, title=title, **style) for title, p in found]
        self.figure(name, *panels, columns=columns)

    def summary(self, **entries: Any) -> None:
        """Write `summary.json`, and into `work.json` the most that any rank has done so far."""
        counts = self.comm.allgather(asdict(TOTAL))
        work = {"ranks": self.comm.size} | {key: max(c[key] for c in counts) for key in counts[0]}
        with collectively(self.comm):
            for name, content in {"work": work, "summary": entries}.items():
                if self.comm.rank == 0:
                    text = json.dumps(content, indent=2, default=lambda x: np.asarray(x).tolist())
                    with replacing(self / f"{name}.json") as partial_file:
                        partial_file.write_text(text + "\n")
