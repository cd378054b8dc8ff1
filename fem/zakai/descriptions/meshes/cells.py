"""An unstructured mesh as plain arrays, the same on every rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

MAX_CELLS = 5_000_000


@dataclass(frozen=True, eq=False)
class Cells:
    """Cells of one `kind`: interval, triangle, quadrilateral, tetrahedron or hexahedron.

    `points` has shape (n, d). Each row of `nodes` lists a cell's points in DOLFINx's order, vertices first, for
    equispaced Lagrange geometry of the given `degree`. `tags` maps a name to boundary facets, a row of vertices each.
    """

    kind: str
    points: np.ndarray
    nodes: np.ndarray
    degree: int = 1
    tags: Mapping[str, np.ndarray] = field(default_factory=dict)
