"""Gatherers for tracks on a plane mesh: the mode, the time spent, and the chance of being inside an area."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import basix
import numpy as np
import shapely
from numba import njit
from scipy import sparse

from zakai.descriptions.model import Point
from zakai.methods.gatherers import Gatherer
from zakai.operators.interpolant import whole
from zakai.parallel import total
from zakai.sweeps.block import Block
from zakai.sweeps.sweep import Sweep

NEAR = 0.02  # of the highest, the weights around which the density is solved for
LATTICE = 24  # the mode is sought among points that divide each edge of a cell so often


class Modes(Gatherer):
    """The highest point of the density at each reported time, as `points` of shape (times, 2).

    The density M⁻¹w is solved for only around the largest weights: the error of that decays fast from the rim.
    """

    SAVED = ("points",)

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        space: Any = sweep.space
        self.points = np.zeros((len(sweep.timeline.reports), 2))
        self._mass = sparse.csr_array(sparse.vstack(space.comm.allgather(space.mass.rows)))
        numbers = space.functionspace.dofmap.index_map.local_to_global(space.dofs.ravel()).reshape(space.dofs.shape)
        self._dofs, self._nodes = whole(space, numbers.T).T, whole(space, space.nodes)
        cells = np.repeat(np.arange(len(self._dofs)), self._dofs.shape[1])
        self._cells = sparse.csr_array((np.ones(len(cells)), (self._dofs.ravel(), cells)))
        lattice = basix.create_lattice(space.element.cell_type, LATTICE, basix.LatticeType.equispaced, True)
        self._basis = space.element.tabulate(0, lattice)[0, ..., 0].T.copy()
        self._inverse, self._density = 1 / self._mass.diagonal(), np.zeros(space.size)

    def add(self, block: Block) -> None:
        mass, cells, problem = self._mass, self._cells, self.sweep.problem
        for row, local in zip(*self.reported(block)):
            if isinstance(problem.model.prior, Point) and problem.reported[row] == problem.start:
                self.points[row] = problem.model.prior.at
                continue
            parts = (block.law, block.ahead, block.weight, block.weight if block.future is None else block.future)
            law, ahead, weight, future = (whole(self.space, part[local]) for part in parts)
            arrays = mass.indptr, mass.indices, mass.data, self._inverse, self._density
            nodes, top = _solve(*arrays, law, ahead, weight, future, block.future is not None)
            dofs = self._dofs[cells.indices[cells.indptr[top] : cells.indptr[top + 1]]]
            cell, point = divmod(int((self._density[dofs] @ self._basis).argmax()), self._basis.shape[1])
            self.points[row], self._density[nodes] = self._nodes[:, dofs[cell]] @ self._basis[:, point], 0


@njit(cache=True)
def _solve(
    starts: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    inverse: np.ndarray,
    density: np.ndarray,
    law: np.ndarray,
    ahead: np.ndarray,
    weight: np.ndarray,
    future: np.ndarray,
    smoothing: bool,
) -> tuple[np.ndarray, int]:
    """Fill in `density` by Gauss–Seidel sweeps around the law's peaks. Returns the nodes reached, and the highest."""
    highest, chosen = 0.0, np.zeros(len(law), np.bool_)
    for i in range(len(law)):
        highest = max(highest, law[i] * inverse[i])
    for i in range(len(law)):
        if law[i] * inverse[i] >= NEAR * highest:
            chosen[columns[starts[i] : starts[i + 1]]] = True
    nodes = np.flatnonzero(chosen)
    for _ in range(40):
        change, peak = 0.0, 0.0
        for i in nodes:
            rest = ahead[i]
            for k in range(starts[i], starts[i + 1]):
                rest -= entries[k] * density[columns[k]]
            density[i] += rest * inverse[i]
            factor = weight[i] * (future[i] if smoothing else 1.0)
            change, peak = max(change, abs(rest * inverse[i] * factor)), max(peak, density[i] * factor)
        if change < 5e-4 * peak:
            break
    for i in nodes:
        density[i] *= weight[i] * (future[i] if smoothing else 1.0)
    return nodes, nodes[np.argmax(density[nodes])]


class Spent(Gatherer):
    """The `weights` of ∫ law dt, by the trapezoidal rule over all the sweep's times."""

    NODAL = ("weights",)

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        gaps, self.weights = sweep.timeline.gap, np.zeros(len(sweep.space.alive))
        self._spans = (gaps + np.append(gaps[1:], 0)) / 2

    def add(self, block: Block) -> None:
        spans = self._spans[block.events.start : block.events.stop] / total(self.space.comm, block.law.sum(1))
        self.weights += spans @ block.law


class Inside(Gatherer):
    """For each of some `areas` of the plane, the `chances` (times, areas) of being in it, and the `times` spent there."""

    SAVED = ("chances", "times")

    def __init__(self, sweep: Sweep, areas: Mapping[str, Any]) -> None:
        super().__init__(sweep)
        gaps, self.names = sweep.timeline.gap, list(areas)
        self._spans = (gaps + np.append(gaps[1:], 0)) / 2
        loads = np.array([_load(sweep.space, area) for area in areas.values()])
        self._functions = np.vstack([np.ones(loads.shape[1]), sweep.space.density(loads)])
        self.chances, self.times = np.zeros((len(sweep.timeline.reports), len(areas))), np.zeros(len(areas))
        prior = sweep.problem.model.prior
        self._start = shapely.intersects_xy(list(areas.values()), *prior.at) if isinstance(prior, Point) else None  # type: ignore[misc]

    def add(self, block: Block) -> None:
        sums, (rows, local) = total(self.space.comm, block.law @ self._functions.T), self.reported(block)
        chances = (sums[:, 1:] / sums[:, :1]).clip(0, 1)
        if self._start is not None:
            chances[np.array(block.events) < self.sweep.timeline.moved] = self._start
        self.chances[rows] = chances[local]
        self.times += self._spans[block.events.start : block.events.stop] @ chances

    def errors(self, fine: Gatherer) -> np.ndarray:
        assert isinstance(fine, Inside)
        return abs(self.chances - fine.chances).max(1)


def _load(space: Any, area: Any) -> np.ndarray:
    """The weights ∫φ over an area, exactly: the cells that its outline cuts are clipped to it. Collective."""
    corners = whole(space, space.mesh.geometry.x[space.mesh.geometry.dofmaps[0][: len(space.dofs)], :2].T).T
    cells = shapely.polygons(corners)
    cut = cells[shapely.STRtree(cells).query(area.boundary, "intersects")]
    rim = shapely.union_all(cut)
    shapely.prepare([area, rim])
    weights = space.load(lambda x: 1.0 * (shapely.contains_xy(area, *x) & ~shapely.intersects_xy(rim, *x)))
    pieces = shapely.get_parts(shapely.intersection(cut, area))
    pieces = shapely.get_parts(shapely.constrained_delaunay_triangles(pieces[shapely.area(pieces) > 0]))
    if not len(pieces):
        return weights
    corners = shapely.get_coordinates(pieces).reshape(-1, 4, 2)
    places, shares = basix.make_quadrature(basix.CellType.triangle, space.degree)
    points = corners[:, :1] + places @ (corners[:, 1:3] - corners[:, :1])
    return weights + np.outer(2 * shapely.area(pieces), shares).ravel() @ space.probes(points.reshape(-1, 2))
