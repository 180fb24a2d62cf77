"""The gradient of the protein Pom1p along the membrane of a fission yeast cell.

On `-7 < x < 7` µm, with no flux at the ends, its concentration solves

    u_t = D u_xx - a u² + J exp(-x²/(2w²)) / (√(2π) w)
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from fem_inverse.fem.model import Steady, Transient
from fem_inverse.problem.measurements import Measurements, simulate
from fem_inverse.problem.observations import Functional, Observation, Patches, Points
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Scalar
from fem_inverse.spaces import Array, Seed
from fem_inverse.tables import Column, read_table

LENGTH = 7.0
TIP = 1.75 * np.pi / 2
"""How far the cell's tip, which is bleached, reaches along the membrane."""
TRUTH = {"D": 0.1, "a": 4e-4, "J": 600.0, "w": 0.6, "s1": 3e-3, "s2": 3e-4}
"""The values from which `simulated` makes its readings."""
BOUNDS = {"D": (1e-2, 1e2), "a": (1e-5, 1e2), "J": (1.0, 1e4), "w": (10**-1.5, 1e2)}


def _unknowns(starts: Mapping[str, float]) -> dict[str, Scalar]:
    return {n: Scalar(v, log=True, bounds=BOUNDS.get(n, (1e-5, 1e-2))) for n, v in starts.items()}


def _line(comm: MPI.Comm, nodes: Array) -> Any:
    domain = mesh.create_interval(comm, len(nodes) - 1, [0, len(nodes) - 1])
    domain.geometry.x[:, 0] = nodes[np.rint(domain.geometry.x[:, 0]).astype(int)]
    return domain


def _regions(domain: Any, edges: Any) -> Any:
    """Cell tags that count the edges to the left of each cell."""
    owners = domain.topology.index_map(1)
    cells = np.arange(owners.size_local + owners.num_ghosts, dtype=np.int32)
    tags = np.searchsorted(edges, mesh.compute_midpoints(domain, 1, cells)[:, 0])
    return mesh.meshtags(domain, 1, cells, tags.astype(np.int32))


def balance(u: Any, v: Any, p: Any) -> Any:
    """The residual of the steady equation."""
    x = ufl.SpatialCoordinate(ufl.domain.extract_unique_domain(v))[0]
    source = p.J * ufl.exp(-(x**2) / (2 * p.w**2)) / (np.sqrt(2 * np.pi) * p.w)
    return (p.D * u.dx(0) * v.dx(0) + (p.a * u**2 - source) * v) * ufl.dx(degree=6)


def _evolution(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
    return u_t * v * ufl.dx(degree=6) + balance(u, v, p)


def simulated(
    comm: MPI.Comm, seed: Seed = 0, patches: int = 60, steps: int | None = None
) -> Problem:
    """Kaltenbacher's example: six unknowns, and 71 readings of a gradient that forms from nothing.

    The readings are `s1` times the amounts in 60 patches at t = 100, `s2` times the whole amount
    at ten times, and the whole amount at t = 100. Their noise is 5% of the largest of each kind.
    The library chooses the time steps, unless `steps` says about how many to take. Collective.
    """
    edges = np.linspace(-LENGTH, LENGTH, patches + 1)
    domain = _line(comm, edges)
    unknowns = _unknowns({"D": 0.2, "a": 2e-4, "J": 400.0, "w": 1.0, "s1": 2e-3, "s2": 2e-4})
    V, times = fem.functionspace(domain, ("P", 2)), np.linspace(10, 100, 10)
    model = Transient(_evolution, V, unknowns, **_stepping(times, steps))
    observations = {
        "profile": Patches(_regions(domain, edges), of=lambda u, p: p.s1 * u, mean=False),
        "time course": Functional(lambda u, p: p.s2 * u * ufl.dx, times),
        "amount": Functional(lambda u, p: u * ufl.dx),
    }
    rng = np.random.default_rng(seed)
    data = {
        name: simulate(
            model, where, TRUTH, sigma=0.05 * model.predict(where, **TRUTH).max(), seed=rng
        )
        for name, where in observations.items()
    }
    return Problem(model, data)


def _read(path: Path, along: str | None) -> dict[str, Array]:
    columns = {"value": Column(("value",), skip_missing=True), "sigma": Column(("standard_error",))}
    return read_table(path, columns | ({"at": Column((along,))} if along else {})).columns


def _stepping(readings: Array, steps: int | None) -> dict[str, Any]:
    """The arguments of `Transient`: for chosen steps, or for about so many that meet the readings.

    Those are shorter early on, when change is fast.
    """
    knots = np.unique([0.0, *readings])
    if steps is None:
        return {"times": knots}
    shares = (knots / knots[-1]) ** (1 / 3)
    counts = np.maximum(np.rint(steps * np.diff(shares)), 1).astype(int)
    parts = zip(shares[:-1], shares[1:], counts, strict=True)
    roots = np.concatenate([[0], *(np.linspace(a, b, n + 1)[1:] for a, b, n in parts)])
    return {"times": knots[-1] * roots**3, "scheme": "sdirk2"}


def measured(
    comm: MPI.Comm, folder: str | Path, cells: int = 16, steps: int | None = None
) -> Problem:
    """The steady gradient, and its recovery after bleaching, fitted to tables. Collective.

    Args:
        folder: Holds profile.csv (with a column x), frap_full_tip.csv and frap_half_tip.csv (time)
            and total_amount.csv, each with the columns value and standard_error.
        cells: The number of cells on half the tip.
        steps: By default the library chooses the time steps. A number fixes about how many each
            recovery has, and each reading then ends one.
    """
    # Bleaching leaves jumps, so nodes lie on them and cells shrink towards them.
    grading = (1 - np.cos(np.linspace(0, np.pi, cells + 1))) / 2
    outer = TIP + (LENGTH - TIP) * np.linspace(0, 1, cells + 1)[1:] ** 2
    half = np.concatenate([TIP * (grading + np.linspace(0, 1, cells + 1)) / 2, outer])
    domain = _line(comm, np.concatenate([-half[:0:-1], half]))
    V, x = fem.functionspace(domain, ("P", 2)), ufl.SpatialCoordinate(domain)[0]
    logs = {"D": -1.8, "a": -9, "J": 6, "w": -1.45, "s1": -7.133, "s2": -9.44, "s3": -8.69}
    unknowns = _unknowns({name: np.exp(value) for name, value in logs.items()})
    steady = Steady(
        balance, V, unknowns, guess=lambda p: ufl.sqrt(p.J / (2 * LENGTH * p.a)) * 3 / (1 + x**2)
    )

    def measurements(table: dict[str, Array], where: Observation) -> Measurements:
        return Measurements(where, table["value"], table["sigma"])

    folder = Path(folder)
    shape, amount = _read(folder / "profile.csv", "x"), _read(folder / "total_amount.csv", None)
    models: dict[str, Any] = {"steady": steady}
    data: dict[str, Any] = {}
    data["steady"] = [
        measurements(shape, Points(shape["at"], of=lambda u, p: p.s1 * u)),
        measurements(amount, Functional(lambda u, p: [2 * u * ufl.dx] * len(amount["value"]))),
    ]
    for name, left, gain in (("full", -TIP, "s2"), ("half", 0.0, "s3")):
        table = _read(folder / f"frap_{name}_tip.csv", "time")
        bleached = fem.Function(fem.functionspace(domain, ("DG", 0)))
        bleached.interpolate(lambda x, left=left: 1.0 * ((x[0] > left) & (x[0] < TIP)))
        recovery = Transient(
            _evolution,
            V,
            unknowns,
            initial=lambda u, p, region=bleached: (1 - region) * u,
            **_stepping(table["at"], steps),
        )
        glow = lambda u, p, region=bleached, gain=gain: p[gain] * region * u * ufl.dx
        models[f"{name} tip"] = steady.then(recovery)
        data[f"{name} tip"] = measurements(table, Functional(glow, table["at"]))
    return Problem(models, data)
