"""Windows: the parts of a space that hold nearly all of a measure, so that the rest costs no work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from zakai.operators.matrix import Matrix
from zakai.operators.space import Space
from zakai.parallel import joined, largest, offset, total

PATCH = 64  # nodes


@dataclass(frozen=True, eq=False)
class Window:
    """A mask of patches, the same on every rank, with `size` nodes in all."""

    patches: np.ndarray
    size: int


class Windows:
    """Chooses windows from patches of nearby nodes, reusing earlier ones, whose operators exist. All is collective."""

    SAVED, NODAL = (), ("_patch",)

    def __init__(self, space: Space, matrix: Matrix) -> None:
        self._space, self._matrix = space, matrix
        self._most = space.size * (0.55 if space.mass else 0.2)  # a larger window does not pay
        self.known: list[Window] = []
        self._last: tuple[Window, np.ndarray] | None = None

    def mask(self, patches: np.ndarray) -> np.ndarray:
        """Which of this rank's nodes lie in a mask of patches."""
        return patches[self._patch]

    def nodes(self, window: Window) -> np.ndarray:
        """This rank's nodes in a window."""
        if self._last is None or self._last[0] is not window:
            self._last = window, np.flatnonzero(self.mask(window.patches))
        return self._last[1]

    def choose(
        self, weights: np.ndarray, least: float, failed: Window | None = None, loose: float = 4
    ) -> Window | None:
        """A window with room around all but `least` of a measure, and beyond one that `failed`; None for all.

        An earlier window serves if it is at most `loose` times larger than need be.
        """
        space, size = self._space, abs(weights)
        if total(space.comm, (size > least).sum()) > self._most / (1 if space.mass else 2):
            return None
        masses = total(space.comm, np.bincount(self._patch, size, len(self._sizes)))
        order = np.argsort(masses)
        core = np.ones(len(masses), bool)
        core[order[np.cumsum(masses[order]) < least]] = False
        distance = self._distance(core)
        need = max(1.1 * self._sizes[core].sum(), 1.3 * failed.size if failed else 0, 8 * PATCH)
        wanted = self._nearest(distance, min(need, 1.3 * self._sizes[core].sum()))
        fits = [w for w in self.known if w.size <= loose * need and w.patches[wanted].all()]
        fits = [w for w in fits if not failed or w.size > 1.1 * failed.size]
        if fits:
            return min(fits, key=lambda window: window.size)
        patches = self._nearest(distance, 1.4 * need)
        window = Window(patches, int(self._sizes[patches].sum()))
        if window.size > self._most or (failed and window.size <= failed.size):
            return None
        self.known.append(window)
        return window

    def _nearest(self, distance: np.ndarray, nodes: float) -> np.ndarray:
        order = np.argsort(distance, kind="stable")
        last = order[min(int(np.searchsorted(np.cumsum(self._sizes[order]), nodes)), len(order) - 1)]
        return (distance <= distance[last]) & np.isfinite(distance)

    def _distance(self, core: np.ndarray) -> np.ndarray:
        from scipy.sparse.csgraph import dijkstra

        return dijkstra(self._graph, indices=np.flatnonzero(core), min_only=True)

    @cached_property
    def _points(self) -> np.ndarray:
        """The nodes; on a grid, whose axes may differ in unit, within the unit box."""
        space = self._space
        ends = largest(space.comm, np.array([(sign * space.nodes).max(1, initial=-np.inf) for sign in (1, -1)]))
        return space.nodes if space.mass else space.nodes / ends.sum(0)[:, None]

    @cached_property
    def _patch(self) -> np.ndarray:
        """Each node's patch, from the leaves of a k-d tree."""
        from scipy.spatial import cKDTree

        count = self._points.shape[1]
        patch, leaves = np.zeros(count, np.intp), 0
        branches = [cKDTree(self._points.T, leafsize=PATCH).tree] if count else []
        while branches:
            branch = branches.pop()
            if branch.lesser is None:
                patch[branch.indices], leaves = leaves, leaves + 1
            else:
                branches += branch.lesser, branch.greater
        return patch + offset(self._space.comm, leaves)

    @cached_property
    def _sizes(self) -> np.ndarray:
        comm = self._space.comm
        return total(comm, np.bincount(self._patch, minlength=int(largest(comm, self._patch.max(initial=0))) + 1))

    @cached_property
    def _graph(self) -> sparse.csr_array:
        """The distances between the centres of patches that the generator joins."""
        comm, rows, halo, count = self._space.comm, self._matrix.rows, self._matrix.halo, len(self._sizes)
        centres = total(comm, np.array([np.bincount(self._patch, x, count) for x in self._points])) / self._sizes
        there = halo.extend(self._patch).astype(int)[np.searchsorted(halo.columns, rows.indices)]
        here = np.repeat(self._patch, np.diff(rows.indptr))
        pairs = joined(comm, np.unique((here * count + there)[here != there]))
        a, b = np.divmod(pairs, count)
        graph = sparse.csr_array((np.linalg.norm(centres[:, a] - centres[:, b], axis=0) + 1e-300, (a, b)), (count,) * 2)
        return graph.maximum(graph.T)
