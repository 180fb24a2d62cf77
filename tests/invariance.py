"""One small problem, written in other units, in another order and on other ranks.

A method must give the same answer and the same verdict on every variant:

    @pytest.mark.parametrize("variant", VARIANTS, ids=str)
    def test_a_fit_is_the_same_in_every_variant(variant):
        fit, reference = (fi.minimize(v.problem()) for v in (variant, REFERENCE))
        assert variant.undo(fit.values) == pytest.approx(REFERENCE.undo(reference.values))

The equation is `u_t - k u'' + u³ = power (q + b x + f)` on a rod with cold ends. The units enter
as Constants, so all variants share their compiled forms.
"""

from dataclasses import dataclass, fields
from functools import cache

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

CELLS, STEPS, SIGMA = 8, 3, 0.01
TRUTH = {"k": 0.5, "q": 3.0, "b": 1.0, "f": 0.0}
POWERS = {"weak": 1.0, "strong": 2.0}
PLACES = np.tile([0.15, 0.3, 0.55, 0.7, 0.9], 2)
TIMES = np.repeat([1 / 3, 1.0], 5)


@dataclass(frozen=True)
class Variant:
    """A way to write the problem. A factor multiplies the numbers that the library sees.

    Attributes:
        k, q, b, f: The factors of the unknowns. `k` has `log=True`, `b` starts at zero, and `f`
            is a field.
        readings, mesh, clock: The factors of the state with its readings, of lengths and of times.
        order: "readings" or "experiments", to give these in reverse.
        alone: Each rank solves the whole problem by itself.
    """

    k: float = 1.0
    q: float = 1.0
    b: float = 1.0
    f: float = 1.0
    readings: float = 1.0
    mesh: float = 1.0
    clock: float = 1.0
    order: str = ""
    alone: bool = False

    def __str__(self):
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        shown = lambda value: f"{value:g}" if isinstance(value, float) else value
        return ",".join(f"{name}={shown(getattr(self, name))}" for name in changed) or "reference"

    def factor(self, name):
        """The factor of an unknown. Any other name is taken for a noise level or a reading."""
        return getattr(self, name) if name in TRUTH else self.readings

    def undo(self, values):
        """Named values as one array in the reference's units, with a field from left to right."""
        return np.concatenate([_whole(values[name]) / self.factor(name) for name in sorted(values)])

    @property
    def V(self):
        return _space(self.mesh, self.alone)

    def points(self, places, times):
        """Sensors at places and times that are given in the reference's units."""
        return fi.Points(self.mesh * np.array(places), self.clock * np.array(times), paired=True)

    def model(self, unknowns="kqb", bounded=False):
        """The model with these unknowns and `power`. The others have their true values."""
        limits = {"k": (0.2, 1.2), "q": (1.0, 5.0), "b": (-2.0, 4.0), "f": (-0.3, 0.3)}
        bounds = {
            name: tuple(self.factor(name) * np.array(ends)) if bounded else (None, None)
            for name, ends in limits.items()
        }
        declared = {
            "k": fi.Scalar(0.8 * self.k, log=True, bounds=bounds["k"]),
            "q": fi.Scalar(2.0 * self.q, bounds=bounds["q"]),
            "b": fi.Scalar(0.0, bounds=bounds["b"]),
            "f": fi.Field(self.V, bounds=bounds["f"]),
            "power": fi.Scalar(1.0),
        }
        factors = [self.k, self.q, self.b, self.f, self.readings, self.mesh, self.clock]
        K, Q, B, F, U, L, T = fem.Constant(self.V.mesh, np.array(factors))
        x = ufl.SpatialCoordinate(self.V.mesh)[0] / L

        def form(u, u_t, v, p, t):
            source = p.power * (p.q / Q + p.b / B * x + p.f / F)
            diffusion = p.k / K * L**2 * u.dx(0) * v.dx(0)
            return ((T * u_t + u**3 / U**2 - U * source) * v + diffusion) * ufl.dx(degree=4)

        times, walls = self.clock * np.linspace(0, 1, STEPS + 1), [fi.dirichlet(self.V, 0.0)]
        model = fi.Transient(
            form, self.V, declared, times=times, bcs=walls, scheme="backward_euler"
        )
        return model.fix(**{n: TRUTH[n] * self.factor(n) for n in TRUTH if n not in unknowns})

    def priors(self, unknowns):
        known = {
            "k": lambda: fi.Normal(np.log(0.6 * self.k), 0.5),
            "q": lambda: fi.Normal(2.5 * self.q, self.q),
            "b": lambda: fi.Normal(0.0, 2 * self.b),
            "f": lambda: fi.Matern(self.V, std=self.f, length=0.5 * self.mesh),
        }
        return {name: known[name]() for name in unknowns}

    def problem(self, unknowns="kqb", priors="f", bounded=False, estimate_sigma=False, exact=True):
        """Two experiments on the rod.

        Args:
            unknowns, priors: The letters of the unknowns, and of those that have a prior.
            exact: Take the discrete model for the truth, which spares the check of the mesh.
        """
        model, data = self.model(unknowns, bounded), {}
        rows = slice(None, None, -1 if self.order == "readings" else 1)
        names = list(POWERS)[:: -1 if self.order == "experiments" else 1]
        sigma = SIGMA * self.readings
        if estimate_sigma:
            sigma = fi.Scalar(3 * sigma, log=True)
        for name in names:
            values = self.readings * _measured(name)[rows]
            data[name] = fi.Measurements(self.points(PLACES[rows], TIMES[rows]), values, sigma)
        models = {name: model.fix(power=POWERS[name]) for name in names}
        prior = self.priors(set(priors) & set(unknowns))
        return fi.Problem(models, data, prior=prior, discrete_truth=exact)


@cache
def _space(length, alone):
    comm = MPI.COMM_SELF if alone else MPI.COMM_WORLD
    return fem.functionspace(mesh.create_interval(comm, CELLS, [0, length]), ("P", 1))


@cache
def _measured(experiment):
    power = POWERS[experiment]
    exact = REFERENCE.model("").predict(REFERENCE.points(PLACES, TIMES), power=power)
    return exact + SIGMA * np.random.default_rng(int(power)).standard_normal(len(exact))


def _whole(value):
    if not isinstance(value, fem.Function):
        return np.ravel(value)
    V = value.function_space
    owned = slice(V.dofmap.index_map.size_local)
    mine = np.column_stack([V.tabulate_dof_coordinates()[owned, 0], value.x.array[owned]])
    rows = np.vstack(V.mesh.comm.allgather(mine))
    return rows[np.argsort(rows[:, 0]), 1]


REFERENCE = Variant()
FACTORS = ["k", "q", "b", "f", "readings", "mesh", "clock"]
REARRANGED = [Variant(order="readings"), Variant(order="experiments"), Variant(alone=True)]
VARIANTS = [Variant(**{name: s}) for name in FACTORS for s in (1e-12, 1e12)] + REARRANGED
"""One change at a time."""
COMBINED = [
    Variant(1e12, 1e-12, 1e12, 1e-12, 1e12, 1e-12, 1e12, order="readings"),
    Variant(1e-12, 1e12, 1e-12, 1e12, 1e-12, 1e12, 1e-12, order="experiments", alone=True),
]
"""Every change of `VARIANTS` in two problems, for methods that take long."""
