"""Simplify a shoreline without closing a channel, thinning a barrier or joining two waters.

This is Douglas and Peucker's algorithm with a tolerance for each vertex, which falls where another stretch of shore
is near, across water or across land. No island is dropped.
"""

import numpy as np
import shapely
from scipy.spatial import Delaunay

from zakai.descriptions.domain import MAX_VERTICES

SHARE = 0.25  # of a channel's or a barrier's width, by which each of its sides may move
DETOUR = 4.0  # Two places face each other if the shore between them is this many times their distance and resolution.


def drain(water: shapely.MultiPolygon, resolution: float) -> shapely.MultiPolygon:
    """The water less its puddles: separate parts with an area under resolution², and under 1e-5 of the whole."""
    parts = shapely.get_parts(water)
    areas = shapely.area(parts)
    return shapely.multipolygons(parts[areas >= min(resolution**2, 1e-5 * water.area, areas.max())])


def simplify(water: shapely.MultiPolygon, resolution: float) -> shapely.MultiPolygon:
    """Water whose shore is within `resolution` of the given one, with the same parts and islands."""
    water = shapely.segmentize(_unpinch(water, resolution), max(resolution, 4 * water.length / MAX_VERTICES))
    rings, part = shapely.get_rings(shapely.get_parts(water), return_index=True)
    x, ring = shapely.get_coordinates(rings, return_index=True)  # Each ring ends with its first point again.
    # A small lake keeps its outline, and a small island its bulk.
    share = np.where(np.diff(part, prepend=-1), 0.05, 0.5)
    own = share * 2 * shapely.area(shapely.polygons(rings)) / shapely.length(rings)
    tolerance = np.minimum(np.minimum(resolution, own)[ring], SHARE * _widths(x, ring, resolution))
    tolerance = np.maximum(tolerance, 1e-12 * resolution)

    keep = (np.diff(ring, prepend=-1) > 0) | (np.diff(ring, append=len(rings)) > 0)
    while True:
        kept, chord = np.flatnonzero(keep), np.cumsum(keep) - 1
        error = _distance(x, x[kept[chord]], x[kept[np.minimum(chord + 1, len(kept) - 1)]])
        due = np.maximum.reduceat(error / tolerance, kept) > 1
        if not due.any():
            due[_crossing(x[kept], ring[kept])] = True
        # Splitting at the farthest point, not the least tolerant one, finds the corners.
        farthest = np.flatnonzero(due[chord] & ~keep & (error == np.maximum.reduceat(error, kept)[chord]))
        if not len(farthest):
            break
        keep[farthest[np.unique(chord[farthest], return_index=True)[1]]] = True
    return shapely.multipolygons(shapely.polygons(shapely.linearrings(x[keep], indices=ring[keep]), indices=part))


def _distance(x: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """From each point to its segment."""
    along, offset = end - start, x - start
    share = np.einsum("ij,ij->i", offset, along) / np.maximum(np.einsum("ij,ij->i", along, along), 1e-300)
    return np.hypot(*(offset - share.clip(0, 1)[:, None] * along).T)


def _widths(x: np.ndarray, ring: np.ndarray, resolution: float) -> np.ndarray:
    """At each vertex, the distance from the edges beside it to the nearest shore that faces them."""
    last = np.flatnonzero(np.diff(ring, append=ring[-1] + 1))
    first = np.append(0, last[:-1] + 1)
    arc = np.append(0, np.cumsum(np.hypot(*np.diff(x, axis=0).T)))
    distinct = np.delete(np.arange(len(x)), last)
    offsets, neighbours = Delaunay(x[distinct], qhull_options="QJ Qbb").vertex_neighbor_vertices
    i, j = distinct.repeat(np.diff(offsets)), distinct[neighbours]
    way = abs(arc[i] - arc[j])
    way = np.minimum(way, (arc[last] - arc[first])[ring[i]] - way)
    facing = (ring[i] != ring[j]) | (way > DETOUR * np.maximum(np.hypot(*(x[i] - x[j]).T), resolution))
    i, j = i[facing], j[facing]
    widths = np.full(len(x), np.inf)
    for start in j, np.where(j == first[ring[j]], last[ring[j]], j) - 1:
        gap = _distance(x[i], x[start], x[start + 1])
        for vertex in i, start, start + 1:
            np.minimum.at(widths, vertex, gap)
    return widths


def _edges(x: np.ndarray, ring: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first vertex of each edge of closed rings, and the edges as lines."""
    start = np.flatnonzero(np.diff(ring) == 0)
    return start, shapely.linestrings(np.stack([x[start], x[start + 1]], axis=1))


def _crossing(x: np.ndarray, ring: np.ndarray) -> np.ndarray:
    """The edges that meet any but their two neighbours."""
    start, lines = _edges(x, ring)
    return start[np.bincount(shapely.STRtree(lines).query(lines, "intersects")[0]) != 3]


def _unpinch(water: shapely.MultiPolygon, resolution: float) -> shapely.MultiPolygon:
    """Widen the land where it narrows to a point: nothing swims through there, and Gmsh cannot mesh it."""
    x, ring = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(water)), return_index=True)
    start, lines = _edges(x, ring)
    places, counts = np.unique(x[start] @ [1, 1j], return_counts=True)
    if counts.max() == 1:
        return water
    pinches = shapely.points(places[counts > 1].real, places[counts > 1].imag)
    pinch, line = shapely.STRtree(lines).query(pinches, "dwithin", resolution)
    gap, radius = shapely.distance(pinches[pinch], lines[line]), np.full(len(pinches), resolution / 4)
    np.minimum.at(radius, pinch, np.where(gap > 0, gap, shapely.length(lines[line])) / 4)
    return shapely.difference(water, shapely.union_all(shapely.buffer(pinches, radius, quad_segs=1)))
