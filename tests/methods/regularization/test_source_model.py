import numpy as np
import pytest
import ufl
from support import l2_distance, space

import fem_inverse as fi
from fem_inverse.models import parabolic_source


@pytest.mark.parametrize(("dimension", "sizes"), [(1, (16, 32)), (2, (12, 24)), (3, (6, 12))])
def test_variable_coefficients_converge_at_second_order_in_h(dimension, sizes):
    """With `L w = 70 w` and `g = 1 + 70 t`, the source w gives `u = t w`, at any time step."""
    errors = []
    for n in sizes:
        V = space(dimension, n)
        x = ufl.SpatialCoordinate(V.mesh)
        w = np.prod([ufl.sin(np.pi * x[i]) for i in range(dimension)])
        # -div(a grad w) = (a d + cos πx) π² w
        a = lambda x: 2 + ufl.cos(np.pi * x[0])
        c = 70 - a(x) * dimension * np.pi**2 - np.pi**2 * ufl.cos(np.pi * x[0])
        model = parabolic_source(
            V, fi.Field(V), [0, 0.1, 0.3], a=a, c=c, g=lambda t: 1 + 70 * t, scheme="backward_euler"
        )
        errors.append(l2_distance(model.solve(f=w).final, 0.3 * w))
    assert np.log2(errors[0] / errors[1]) > 1.75, errors


def test_the_error_in_time_is_of_first_order_for_a_rough_source():
    V, T = space(1, 400), 0.05
    x, k = np.linspace(0, 1, 101), np.pi * np.arange(1, 2000)
    modes = 2 * (np.cos(0.2 * k) - np.cos(0.74 * k)) / k * -np.expm1(-2 * k**2 * T) / (2 * k**2)
    exact, points, steps = np.sin(np.outer(x, k)) @ modes, fi.Points(x), np.array([8, 16, 32, 64])
    f = fi.Field(V, lambda x: np.clip((0.27 - np.abs(x[0] - 0.47)) * 400 + 0.5, 0, 1))
    models = [
        parabolic_source(V, f, np.linspace(0, T, n + 1), a=[[2.0]], scheme="backward_euler")
        for n in steps
    ]
    errors = [model.predict(points) - exact for model in models]
    assert fi.fit_rate(T / steps, errors).rate == pytest.approx(1.0, abs=0.05)
