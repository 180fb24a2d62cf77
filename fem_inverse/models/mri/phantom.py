"""A generated slice through a head."""

import numpy as np

from fem_inverse.spaces import Array

TISSUES = {  # T1 and T2 in seconds, and the proton density: round values of the usual sizes
    "skin": (0.9, 0.05, 0.8),
    "fat": (0.35, 0.07, 1.0),
    "fluid": (2.6, 0.33, 1.0),
    "grey matter": (1.2, 0.1, 0.85),
    "white matter": (0.7, 0.07, 0.7),
    "lesion": (1.5, 0.2, 0.9),
}


def phantom(n: int = 128) -> dict[str, Array]:
    """The images T1, T2 and rho of a head, of n × n pixels. Outside it rho is zero."""
    if n < 2:
        raise ValueError(f"A phantom needs at least 2 pixels a side, not {n}.")
    y, x = (2 * np.indices((n, n)) + 1) / n - 1
    radius, angle = np.hypot(x / 0.75, y / 0.92), np.arctan2(y, x)
    regions = [
        ("skin", radius < 1),
        ("fat", radius < 0.94),
        ("fluid", radius < 0.87),
        ("grey matter", radius < 0.82),
        ("white matter", radius < 0.62 + 0.08 * np.cos(11 * angle)),
        ("fluid", np.hypot((np.abs(x) - 0.1 - 0.4 * y**2) / 0.06, y / 0.28) < 1),
        ("lesion", np.hypot(x - 0.22, y - 0.36) < 0.07),
    ]
    images = np.empty((n, n, 3))
    images[:] = (*TISSUES["skin"][:2], 0.0)
    for tissue, inside in regions:
        images[inside] = TISSUES[tissue]
    return dict(zip(("T1", "T2", "rho"), images.transpose(2, 0, 1).copy(), strict=True))
