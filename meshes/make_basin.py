"""Write basin.msh: a curved bay, 12 km long, that opens to the sea at x = 0. Units are metres."""

from pathlib import Path

import meshio
import numpy as np


def basin(along: int = 18, across: int = 6) -> meshio.Mesh:
    """Gmsh triangles with the groups "water" and "sea"."""
    s, r = np.meshgrid(np.linspace(0, 1, along + 1), np.linspace(-1, 1, across + 1), indexing="ij")
    x = 12000 * s * (1 - 0.08 * r**2)
    y = 1200 * np.sin(np.pi * s) ** 2 + r * (1200 + 1300 * np.sin(0.7 * np.pi * s) ** 2)
    node = np.arange(x.size).reshape(x.shape)
    a, b, c, d = (v.ravel() for v in (node[:-1, :-1], node[1:, :-1], node[1:, 1:], node[:-1, 1:]))
    triangles = np.vstack([np.column_stack([a, b, c]), np.column_stack([a, c, d])])
    sea = np.column_stack([node[0, :-1], node[0, 1:]])
    tags = [np.full(len(triangles), 1), np.full(len(sea), 2)]
    return meshio.Mesh(
        np.column_stack([x.ravel(), y.ravel(), np.zeros(x.size)]),
        [("triangle", triangles), ("line", sea)],
        cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags},
        field_data={"water": np.array([1, 2]), "sea": np.array([2, 1])},
    )


if __name__ == "__main__":
    path = Path(__file__).with_name("basin.msh")
    meshio.gmsh.write(path, basin(), "2.2", binary=False, float_fmt="g")
