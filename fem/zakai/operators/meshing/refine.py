"""Conforming refinement that keeps the geometry and the tags.

A marked simplex has all its edges halved. Its neighbours follow by Plaza and Carey's rule: a triangle that loses an
edge loses its longest too, and edges are cut longest first, so both sides of a face cut it alike.
"""

import itertools
from functools import cache

import numpy as np

from zakai.descriptions.meshes.cells import Cells
from zakai.descriptions.meshes.topology import (
    DIMENSION,
    connect,
    entities,
    find_sets,
    lagrange,
    number_nodes,
    number_sets,
    shape_functions,
    vertices,
)


def refine(cells: Cells, marked: np.ndarray) -> tuple[Cells, np.ndarray]:
    """The mesh with each marked cell cut in 2^d, and the row of each new cell's parent, ascending. Not collective.

    Quadrilaterals and hexahedra are all cut if any is marked.
    """
    marked, kind = np.asarray(marked, dtype=bool), cells.kind
    if not marked.any():
        return cells, np.arange(len(cells.nodes))
    # Children are rows of their parent's quadratic nodes: its vertices, then the middles of its other entities.
    nodes, x = number_nodes(kind, 2, vertices(cells)), cells.points[cells.nodes]
    if kind in ("quadrilateral", "hexahedron"):
        parent, children = _repeat(np.arange(len(nodes)), _middles(kind))
    else:
        parent, children = _cut_simplices(kind, nodes, x[:, : DIMENSION[kind] + 1], marked)
    order = np.argsort(parent, kind="stable")
    parent, children = parent[order], children[order]
    corners = nodes[parent[:, None], children]

    shapes, first = number_sets(children + nodes.shape[1] * np.arange(children.shape[1]))
    inside = shape_functions(kind, 1, lagrange(kind, cells.degree).points) @ lagrange(kind, 2).points[children[first]]
    weights = shape_functions(kind, cells.degree, inside)
    tags = _tags(cells, parent, children, corners)
    return connect(kind, cells.degree, corners, weights[shapes] @ x[parent], tags), parent


def _repeat(rows: np.ndarray, pattern: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parents and children when each of these rows is cut by one pattern."""
    return rows.repeat(len(pattern)), np.tile(pattern, (len(rows), 1))


@cache
def _middles(kind: str) -> np.ndarray:
    """The quadratic node half-way between each two vertices."""
    corners, nodes = lagrange(kind, 1).points, lagrange(kind, 2).points
    return abs((corners[:, None, None] + corners[:, None]) / 2 - nodes).sum(3).argmin(2)


def _cut_simplices(kind: str, nodes: np.ndarray, x: np.ndarray, marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, ends = x.shape[1], entities(kind, 1)
    edges = nodes[:, count:] - nodes[:, count:].min()
    length = np.empty(edges.max() + 1)
    length[edges] = ((x[:, ends[:, 0]] - x[:, ends[:, 1]]) ** 2).sum(2)
    edges = np.argsort(np.argsort(length, kind="stable"))[edges]  # numbered from the shortest up
    cut = np.zeros(len(length), dtype=bool)
    cut[edges[marked]] = True
    if count > 2:
        sides = [[_middles(kind)[pair] - count for pair in itertools.combinations(f, 2)] for f in entities(kind, 2)]
        short, medium, longest = np.sort(edges[:, sides].reshape(-1, 3), axis=1).T
        while (due := (cut[short] | cut[medium]) & ~cut[longest]).any():
            cut[longest[due]] = True

    # Similar children where the faces allow: in the plane always, in space when the whole mesh is cut.
    regular = cut[edges].all(1) & (count < 4 or marked.all())
    done = [_cut_regularly(kind, np.flatnonzero(regular), x)]
    turn = np.zeros((len(nodes), nodes.shape[1] + 1), dtype=np.int64)
    turn[:, count:-1] = np.where(cut[edges], edges + 1, 0)
    middle = np.full((nodes.shape[1],) * 2, -1)
    middle[:count, :count] = _middles(kind)
    parent, children = _repeat(np.flatnonzero(~regular), np.arange(count)[None])
    while len(parent):
        middles = middle[children[:, ends[:, 0]], children[:, ends[:, 1]]]
        turns = turn[parent[:, None], middles]
        whole = ~turns.any(1)
        done.append((parent[whole], children[whole]))
        edge = turns[~whole].argmax(1)
        new = middles[~whole, edge]
        parent, children = parent[~whole].repeat(2), children[~whole].repeat(2, axis=0)
        children[np.arange(len(parent)), ends[edge].ravel()] = new.repeat(2)
    return np.concatenate([p for p, _ in done]), np.concatenate([c for _, c in done])


def _cut_regularly(kind: str, rows: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A half-size copy at each vertex, and what is left: a triangle, or an octahedron cut on its shortest diagonal."""
    m = _middles(kind)
    if kind != "tetrahedron":
        return _repeat(rows, m if kind == "interval" else np.vstack([m, [3, 4, 5]]))
    pairings = np.array([[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2]])
    patterns = []
    for a, b, c, d in pairings:
        around = m[a, c], m[c, b], m[b, d], m[d, a]
        patterns.append([*m, *([m[a, b], m[c, d], around[i - 1], around[i]] for i in range(4))])
    diagonals = np.array([1, 1, -1, -1]) @ (x[rows] - x[rows, :1])[:, pairings]
    return rows.repeat(8), np.array(patterns)[(diagonals**2).sum(2).argmin(1)].reshape(-1, 4)


def _tags(cells: Cells, parent: np.ndarray, children: np.ndarray, corners: np.ndarray) -> dict[str, np.ndarray]:
    """For each tag, the children's facets that lie in its facets."""
    sides = entities(cells.kind, -2)
    on_side = np.zeros((len(sides), lagrange(cells.kind, 2).dim), dtype=bool)
    np.put_along_axis(on_side, np.array(lagrange(cells.kind, 2).entity_closure_dofs[-2]), True, axis=1)
    old, tags = cells.nodes[:, sides].reshape(-1, sides.shape[1]), {}
    for name, rows in cells.tags.items():
        cell, side = np.divmod(find_sets(rows, old), len(sides))
        first, counts = np.searchsorted(parent, cell), np.bincount(parent)[cell]
        child = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        index, facet = np.nonzero(on_side[side.repeat(counts)[:, None, None], children[child][:, sides]].all(2))
        tags[name] = corners[child[index, None], sides[facet]]
    return tags
