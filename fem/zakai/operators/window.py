"""Windows: the parts of a space that hold nearly all of a measure, so that the rest costs no work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from zakai.operators.generator import Generator
from zakai.operators.grid import Grid
from zakai.operators.space import Space
from zakai.parallel import joined, largest, offset, total

PATCH = 64  # nodes of a mesh
ROOM = 1.4  # a new window's size over what is needed
LOOSE = 3.0  # the same for a window on a mesh that has been factored already
RECENT = 256  # windows that may serve again


@dataclass(frozen=True, eq=False)
class Window:
    """A mask of patches, the same on every rank, and its `size` in nodes."""

    patches: np.ndarray
    size: int


class Windows(ABC):
    """Chooses windows up to a size of `most`, reusing the `known` ones, whose operators exist. All is collective."""

    SAVED = ()

    def __init__(self, most: float) -> None:
        self.known: list[Window] = []
        self._most, self._nodes = most, dict[Window, np.ndarray]()
        self._table: tuple[Any, ...] = (None,)  # the latest, and the patches and sizes of the recent ones

    @abstractmethod
    def mask(self, patches: np.ndarray) -> np.ndarray:
        """Which of this rank's nodes lie in a mask of patches."""

    @abstractmethod
    def choose(
        self, size: np.ndarray, least: float, failed: Window | None = None, time: float = 0, last: Window | None = None
    ) -> Window | None:
        """A window with room around all but `least` of a positive measure, beyond one that `failed`; None for all.

        It is to serve for a `time`, and the `last` one may serve again.
        """

    def nodes(self, window: Window) -> np.ndarray:
        """This rank's nodes in a window."""
        if window not in self._nodes:
            if sum(map(len, self._nodes.values())) > 1e6:
                self._nodes.clear()
            self._nodes[window] = np.flatnonzero(self.mask(window.patches))
        return self._nodes[window]

    def _smallest(self, wanted: np.ndarray, most: float, failed: Window | None) -> Window | None:
        """Of the known windows that hold the wanted patches."""
        if not (recent := self.known[-RECENT:]):
            return None
        if self._table[0] is not recent[-1]:
            self._table = recent[-1], np.array([w.patches for w in recent]), np.array([w.size for w in recent])
        _, patches, sizes = self._table
        fits = (patches >= wanted).all(1) & (sizes > (1.1 * failed.size if failed else 0)) & (sizes <= most)
        return recent[np.where(fits, sizes, np.inf).argmin()] if fits.any() else None

    def _new(self, window: Window, failed: Window | None) -> Window | None:
        if window.size > self._most or (failed and window.size <= failed.size):
            return None
        self.known.append(window)
        return window


def _core(masses: np.ndarray, least: float) -> np.ndarray:
    """The fewest patches that leave out less than `least`."""
    order, core = np.argsort(masses), np.ones(len(masses), bool)
    core[order[np.cumsum(masses[order]) < least]] = False
    return core


class Planes(Windows):
    """On a grid a patch is a plane of nodes across one axis, and a window holds the nodes whose planes it holds."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(0.2 * grid.size)  # beyond that, brakes do as well
        ends = np.cumulative_sum(grid.shape, include_initial=True).tolist()
        self._grid, self._axes = grid, list(map(slice, ends, ends[1:]))

    def mask(self, patches: np.ndarray) -> np.ndarray:
        return self._grid.spread([patches[axis] for axis in self._axes]).all(0)

    def choose(
        self, size: np.ndarray, least: float, failed: Window | None = None, time: float = 0, last: Window | None = None
    ) -> Window | None:
        cores = [_core(masses[0], least / len(self._axes)) for masses in self._grid.marginals(size[None])]
        wanted = self._around(cores, 1)
        if window := self._smallest(wanted.patches, 2 * max(wanted.size, failed.size if failed else 0), failed):
            return window
        if failed:
            cores = [core | failed.patches[axis] for core, axis in zip(cores, self._axes)]
        return self._new(self._around(cores, ROOM), failed)

    def _around(self, cores: list[np.ndarray], factor: float) -> Window:
        """With `factor` times the nodes, and one more plane on each side."""
        masks = []
        for core, line in zip(cores, self._grid.lines):
            reach = 1 + int(core.sum() * (factor ** (1 / len(cores)) - 1) / 2)
            padded = np.pad(core, reach, "wrap") if line.periodic else np.pad(core, reach)
            counts = np.cumulative_sum(padded, include_initial=True)
            masks.append(counts[2 * reach + 1 :] > counts[: len(core)])
        return Window(np.concatenate(masks), prod(int(mask.sum()) for mask in masks))


class Patches(Windows):
    """On a mesh a patch is a cluster of nearby nodes. A window grows along the mesh, and so not across a wall.

    Each new window costs factorisations, so it takes in as much as `variance` a unit of time can reach.
    """

    NODAL = ("_patch",)

    def __init__(self, space: Space, generator: Generator, variance: float) -> None:
        super().__init__(0.55 * space.size)
        self._space, self._matrix, self._variance = space, generator.matrix, variance

    def mask(self, patches: np.ndarray) -> np.ndarray:
        return patches[self._patch]

    def choose(
        self, size: np.ndarray, least: float, failed: Window | None = None, time: float = 0, last: Window | None = None
    ) -> Window | None:
        masses = total(self._space.comm, np.bincount(self._patch, size, len(self._sizes)))
        if self._sizes[core := _core(masses, least)].sum() > self._most:
            return None
        distance = self._distance(core, np.sqrt(2 * self._variance * time * np.log(masses[core] / least).clip(0)))
        held = self._sizes[distance <= 0].sum()
        need = max(1.1 * held, 1.3 * failed.size if failed else 0, 8 * PATCH)
        wanted = self._nearest(distance, min(need, 1.3 * held))
        if last and last.size < LOOSE * need and last.patches[wanted].all():
            return last
        if window := self._smallest(wanted, LOOSE * need, failed):
            return window
        patches = self._nearest(distance, ROOM * need)
        return self._new(Window(patches, int(self._sizes[patches].sum())), failed)

    def _nearest(self, distance: np.ndarray, nodes: float) -> np.ndarray:
        order = np.argsort(distance, kind="stable")
        last = order[min(int(np.searchsorted(np.cumsum(self._sizes[order]), nodes)), len(order) - 1)]
        return (distance <= distance[last]) & np.isfinite(distance)

    def _distance(self, core: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """How far each patch lies beyond the radii around the core's."""
        from scipy.sparse.csgraph import dijkstra

        graph, count, top = self._graph, len(core), radii.max(initial=0)
        # One more node joins the core, by edges that are shorter where its radii are longer.
        edges = np.append(graph.data, top - radii), np.append(graph.indices, np.flatnonzero(core))
        graph = sparse.csr_array((*edges, np.append(graph.indptr, len(edges[0]))), (count + 1,) * 2)
        return dijkstra(graph, indices=count)[:count] - top

    @cached_property
    def _patch(self) -> np.ndarray:
        """Each node's patch, from the leaves of a k-d tree."""
        from scipy.spatial import cKDTree

        count = self._space.nodes.shape[1]
        patch, leaves = np.zeros(count, np.intp), 0
        branches = [cKDTree(self._space.nodes.T, leafsize=PATCH).tree] if count else []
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
        centres = total(comm, np.array([np.bincount(self._patch, x, count) for x in self._space.nodes])) / self._sizes
        there = halo.extend(self._patch).astype(int)[np.searchsorted(halo.columns, rows.indices)]
        here = np.repeat(self._patch, np.diff(rows.indptr))
        pairs = joined(comm, np.unique((here * count + there)[here != there]))
        a, b = np.divmod(pairs, count)
        graph = sparse.csr_array((np.linalg.norm(centres[:, a] - centres[:, b], axis=0) + 1e-300, (a, b)), (count,) * 2)
        return graph.maximum(graph.T)
