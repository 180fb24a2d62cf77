"""Write plate.msh: a 2 x 1 plate with a rectangular inclusion, as tagged Gmsh triangles."""

from pathlib import Path

import meshio
import numpy as np


def plate(n: int = 8) -> meshio.Mesh:
    """The plate with n squares per unit length. The inclusion is exact if 4 divides n."""
    x, y = np.meshgrid(np.linspace(0, 2, 2 * n + 1), np.linspace(0, 1, n + 1), indexing="ij")
    points = np.column_stack([x.ravel(), y.ravel(), np.zeros(x.size)])
    node = np.arange(x.size).reshape(x.shape)
    a, b, c, d = (v.ravel() for v in (node[:-1, :-1], node[1:, :-1], node[1:, 1:], node[:-1, 1:]))
    triangles = np.vstack([np.column_stack([a, b, c]), np.column_stack([a, c, d])])
    inside = (abs(points[triangles].mean(axis=1)[:, :2] - (1.25, 0.5)) < 0.25).all(axis=1)

    def outline(nodes: np.ndarray) -> list[np.ndarray]:
        sides = nodes[0], nodes[-1], nodes[:, 0], nodes[:, -1]
        return [np.column_stack([side[:-1], side[1:]]) for side in sides]

    interface = np.vstack(outline(node[n : 3 * n // 2 + 1, n // 4 : 3 * n // 4 + 1]))
    lines = zip(("left", "right", "bottom", "top"), outline(node), strict=True)
    groups = {"matrix": triangles[~inside], "inclusion": triangles[inside]}
    groups |= {**dict(lines), "interface": interface}
    tags = [np.full(len(cells), tag) for tag, cells in enumerate(groups.values(), 1)]
    return meshio.Mesh(
        points,
        [("triangle" if cells.shape[1] == 3 else "line", cells) for cells in groups.values()],
        cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags},
        field_data={
            name: np.array([tag, cells.shape[1] - 1])
            for tag, (name, cells) in enumerate(groups.items(), 1)
        },
    )


if __name__ == "__main__":
    path = Path(__file__).with_name("plate.msh")
    meshio.gmsh.write(path, plate(), "2.2", binary=False, float_fmt="g")
