"""A coarse, graded triangulation of a polygon."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import shapely

from zakai.descriptions.domain import Polygon
from zakai.descriptions.meshes.cells import MAX_CELLS, Cells
from zakai.descriptions.meshes.gmsh_process import GmshFailure, mesh_rings, size_field
from zakai.descriptions.meshes.meshfile import from_gmsh_job
from zakai.errors import InputError, Refusal

# Pairs (multiple of a boundary edge's length, growth with the distance from it). Cells grow fast over the first few
# layers; kept up, that pace would let slivers span the whole way to a small hole.
GROWTH = (1, 1.5), (2.5, 1.0)
FOCUS_GROWTH = 0.3
SLENDER = 2.5  # the longest edge along a channel, in widths


def triangulate(domain: Polygon, focus: np.ndarray | None = None) -> Cells:
    """Triangles that cover the polygon exactly, sized by its edges and narrows, and by `focus`."""
    focus = np.empty((0, 3)) if focus is None else np.array(focus, dtype=float).reshape(-1, 3)
    if not np.isfinite(focus).all() or (focus[:, 2] <= 0).any():
        raise InputError("focus: expected rows (x, y, size) of finite numbers, with positive sizes")
    # Gmsh's tolerances suit a shape of size 1 about the origin.
    centre, scale = domain.bounds.mean(1), 2.0 ** np.ceil(np.log2(np.ptp(domain.bounds, axis=1).max()))
    cap = np.hypot(*np.ptp(domain.bounds, axis=1)) / scale / 7
    rings, part = shapely.get_rings(shapely.get_parts(domain.shape), return_index=True)
    exact = [shapely.get_coordinates(ring)[:-1] for ring in rings]
    outline = _Outline([(ring - centre) / scale for ring in exact])

    def sources() -> list[tuple[np.ndarray, float]]:
        edges = [(outline.sizes() * [1, 1, multiple], growth) for multiple, growth in GROWTH]
        return [*edges, ((focus - [*centre, 0]) / scale, FOCUS_GROWTH)]

    outline.divide(lambda: size_field(sources(), cap), domain.finest / scale, domain.name)
    parts: list[list[np.ndarray]] = [[] for _ in range(part[-1] + 1)]
    for index, ring in zip(part, outline.rings()):
        parts[index].append(ring)
    try:
        cells = from_gmsh_job(mesh_rings, parts, sources(), cap)
        x = cells.points[cells.nodes]
        area = abs(np.linalg.det(x[:, 1:] - x[:, :1])).sum() / 2 * scale**2
        if abs(area / domain.shape.area - 1) > 1e-8:
            raise GmshFailure(f"Gmsh covered an area of {area:.10g}, not {domain.shape.area:.10g}")
    except (GmshFailure, InputError) as error:
        raise Refusal(f"{domain.name}: {error}; simplify the boundary, or give a mesh of it") from None
    points, given = cells.points * scale + centre, np.concatenate(exact)
    _, ours, theirs = np.intersect1d(cells.points @ [1, 1j], ((given - centre) / scale) @ [1, 1j], return_indices=True)
    points[ours] = given[theirs]  # to the last bit
    return replace(cells, points=points)


class _Outline:
    """The segments of rings that have the domain on their left, in order. `edge` is the given edge that each is of."""

    def __init__(self, rings: list[np.ndarray]) -> None:
        self.start = np.concatenate(rings)
        self.end = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
        self.edge = np.arange(len(self.start))
        self._ring = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
        self._next = np.concatenate([np.roll(edges, -1) for edges in self._by_ring(self.edge)])
        self._tree = shapely.STRtree(shapely.linestrings(np.stack([self.start, self.end], axis=1)))

    def _by_ring(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.flatnonzero(np.diff(self._ring[self.edge])) + 1)

    def rings(self) -> list[np.ndarray]:
        return self._by_ring(self.start)

    def sizes(self) -> np.ndarray:
        """A row (x, y, length) at the middle of each segment."""
        return np.column_stack([(self.start + self.end) / 2, np.hypot(*(self.end - self.start).T)])

    def divide(self, field: Callable[[], Callable[[np.ndarray], np.ndarray]], finest: float, name: str) -> None:
        """Halve the segments that are long for their channel or for the size field, until none is."""
        fresh = np.ones(len(self.edge), dtype=bool)
        while True:
            middle, length = np.hsplit(self.sizes(), [2])
            long = length[:, 0] > np.sqrt(2) * field()(middle)
            long[self._narrow(np.flatnonzero(fresh & ~long & (length[:, 0] > finest)))] = True
            if not long.any():
                return
            if len(long) + long.sum() > MAX_CELLS // 4:
                raise Refusal(f"{name}: its boundary needs over {MAX_CELLS // 4:,} edges; simplify it")
            first = (np.cumsum(1 + long) - 2)[long]
            self.start, self.end, self.edge, fresh = (
                np.repeat(array, 1 + long, axis=0) for array in (self.start, self.end, self.edge, long)
            )
            self.end[first] = self.start[first + 1] = middle[long]

    def _narrow(self, rows: np.ndarray) -> np.ndarray:
        """Those of the segments that face, from close by, an edge which does not meet their own."""
        start, end = self.start[rows], self.end[rows]
        inward = (end - start) @ [[0, 1], [-1, 0]] / SLENDER
        roofs = shapely.polygons(
            np.stack([0.9 * start + 0.1 * end, 0.1 * start + 0.9 * end, (start + end) / 2 + inward], 1)
        )
        index, other = self._tree.query(roofs, "intersects")
        own = self.edge[rows[index]]
        return rows[index[(other != own) & (other != self._next[own]) & (self._next[other] != own)]]
