"""Stages in sequence, and the states of a solution."""

import numpy as np
import pytest
from support import close, space
from ufl import dx

import fem_inverse as fi


def ramp(V, times, rate=1.0, **options):
    form = lambda u, u_t, v, p, t: (u_t - speed) * v * dx
    speed = fi.time_series(V.mesh, [times[0], times[-1]], [rate, rate])
    return fi.Transient(form, V, times=times, scheme="backward_euler", **options)


@pytest.mark.parametrize("pulse", [1e-8, 1e-15])
def test_a_short_stage_is_read_beside_a_long_one(pulse):
    V = space(1, 4)
    flash = ramp(V, np.linspace(0, pulse, 11), 1 / pulse)
    pde = ramp(V, [-100, 0], 0.0).then(flash).then(ramp(V, [pulse, 100], -0.01))
    times = [-pulse, 0.2 * pulse, 0.85 * pulse, 50]
    assert pde.predict(fi.Points([0.5], times)) == pytest.approx([0, 0.2, 0.85, 0.5])
    with pytest.raises(ValueError, match="overlap"):
        flash.then(ramp(V, [0, 100])).predict(fi.Points([0.5], [pulse / 2]))


def test_a_gap_between_stages_is_refused_unless_it_is_rounding():
    V = space(1, 4)
    pde = ramp(V, [0, 0.3]).then(ramp(V, [0.1 + 0.2, 1]))
    assert pde.predict(fi.Points([0.5], [0.3, 1])) == pytest.approx([0.3, 1])
    with pytest.raises(ValueError, match="ends at t = 1, but the next starts at t = 2"):
        pde.then(ramp(V, [2, 3]))


@pytest.mark.parametrize("budget", [None, fi.Budget(states=20)])
def test_reading_a_solution_at_every_time_takes_at_most_one_more_solve(budget):
    times = np.linspace(0, 1, 41)
    solution = ramp(space(1, 4), times, budget=budget).solve()
    with fi.count() as counts:
        assert all(close(solution.at(t).x.array, np.array(t)) for t in times[1:])
    assert counts.steps == (0 if budget is None else len(times))
    assert close(solution.at(0.31).x.array, np.array(0.31))
