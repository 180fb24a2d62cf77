import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from matplotlib.colors import LogNorm
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.results import plot

COMM = MPI.COMM_WORLD


def projection(domain, unknown):
    V = fem.functionspace(domain, ("P", 1))
    return fi.Steady(lambda u, v, p: (u - p.k) * v * ufl.dx, V, {"k": unknown(V)})


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("dim", [1, 2])
def test_a_field_is_drawn_on_the_scale_that_it_is_fitted_on(folder, dim, log):
    domain = mesh.create_unit_square(COMM, 3, 3) if dim == 2 else mesh.create_unit_interval(COMM, 4)
    model = projection(domain, lambda V: fi.Field(V, lambda x: 1e4 ** x[0], log=log))
    problem = fi.Problem(model, fi.Measurements([[0.5] * dim], [1.0], 1.0))
    panels = plot.field_panels(problem, {"{}": problem.natural.at(problem.initial).value})
    if drawn := plot.figure(COMM, panels, folder / "field.png"):
        axes = drawn.axes[0]
        if dim == 1:
            assert axes.get_yscale() == ("log" if log else "linear")
        for norm in (patches.norm for patches in axes.collections):
            assert isinstance(norm, LogNorm) == log
            assert norm(100.0) == pytest.approx(0.5 if log else 99 / 9999)


@pytest.mark.parametrize("most", [36, 5])
def test_every_experiment_is_drawn(folder, monkeypatch, most):
    monkeypatch.setattr(plot, "MOST_PANELS", most)
    model = projection(mesh.create_unit_interval(COMM, 4), lambda V: fi.Field(V, 1.0))
    data = {f"run {i}": fi.Measurements([0.5], [float(i)], 1.0) for i in range(10)}
    data["whole"] = fi.Measurements(fi.WholeField(), model.solve().final, 1.0)
    problem = fi.Problem(model, data)
    predictions = problem.forward.codomain.split(problem.forward.at(problem.initial).value)
    if drawn := plot.figure(COMM, plot.reading_panels(problem, predictions), folder / "fit.png"):
        dots = [line for axes in drawn.axes for line in axes.lines if line.get_marker() == "."]
        shown = np.concatenate([line.get_ydata() for line in dots])
        assert shown == pytest.approx([*range(10), *[1] * 5])
        assert len(drawn.axes) == (11 if most > 11 else 1)
