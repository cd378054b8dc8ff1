"""The mode of a law on a plane mesh. Unlike the mean, it cannot fall on land."""

from __future__ import annotations

from typing import Any

import basix
import numpy as np
from numba import njit
from scipy import sparse

from zakai.descriptions.model import Point
from zakai.methods.gatherers import Gatherer
from zakai.operators.particles.interpolant import cell_nodes
from zakai.parallel import joined, largest, total
from zakai.sweeps.block import Block
from zakai.sweeps.sweep import Sweep

NEAR, MOST = 0.7, 100  # the density is solved for around nodes so near the lumped one's peak, and at most so many
LATTICE = 24  # the mode is sought among points that divide each edge of a cell so often


class Modes(Gatherer):
    """The highest point of the density at each reported time, as `points` of shape (times, 2).

    The density M⁻¹w is solved for only near the peaks of the lumped one, which gives it on the rim: the error of that
    decays fast inward.
    """

    SAVED = ("points",)

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        space: Any = sweep.space
        self.points = np.zeros((len(sweep.timeline.reports), 2))
        mass = sparse.csr_array(sparse.vstack(space.comm.allgather(space.mass.rows)))
        self._mass, self._first = (mass.indptr, mass.indices, mass.data), space.mass.first
        self._dofs, self._nodes = cell_nodes(space), joined(space.comm, space.nodes)
        cells = np.repeat(np.arange(len(self._dofs)), self._dofs.shape[1])
        self._cells = sparse.csr_array((np.ones(len(cells)), (self._dofs.ravel(), cells)))
        lattice = basix.create_lattice(space.element.cell_type, LATTICE, basix.LatticeType.equispaced, True)
        self._basis = space.element.tabulate(0, lattice)[0, ..., 0].T.copy()
        self._diagonal, self._density, self._marks = mass.diagonal(), np.zeros(space.size), np.zeros(space.size, bool)
        volumes = joined(space.comm, space.volumes)  # some, as at the vertices of quadratics, are no guide
        self._lumping = 1 / np.where(volumes > 0.3 * self._diagonal, volumes, np.inf)

    def add(self, block: Block) -> None:
        problem = self.sweep.problem
        for row, local in zip(*self.reported(block)):
            start = isinstance(problem.model.prior, Point) and problem.reported[row] == problem.start
            self.points[row] = problem.model.prior.at if start else self._mode(block, local)  # type: ignore[union-attr]

    def _mode(self, block: Block, row: int) -> np.ndarray:
        comm, first, count, cells = self.space.comm, self._first, len(self.space.alive), self._cells
        lumped = block.law[row] * self._lumping[first : first + count]
        peak = largest(comm, lumped.max(initial=0))
        if not 0 < peak < np.inf:  # the run has failed, and will not be reported
            return np.zeros(2)
        core = np.flatnonzero(lumped >= NEAR * peak)
        core, heights = joined(self.space.comm, first + core), joined(self.space.comm, lumped[core])
        core = core[np.argpartition(heights, -min(MOST, len(core)))[-MOST:]]
        near = _around(*self._mass[:2], self._marks, core)
        solved = _around(*self._mass[:2], self._marks, near)
        nodes = _around(*self._mass[:2], self._marks, solved)
        mine, known = np.flatnonzero((nodes >= first) & (nodes < first + count)), np.zeros((2, len(nodes)))
        own = nodes[mine] - first
        known[:, mine] = block.ahead[row, own], block.weight[row, own]
        known[1, mine] *= 1 if block.future is None else block.future[row, own]
        ahead, factor = total(comm, known)
        self._density[nodes] = ahead * self._lumping[nodes]
        _relax(*self._mass, self._diagonal, solved, ahead, factor, self._density)
        self._density[nodes] *= factor
        top = near[self._density[near].argmax()]
        dofs = self._dofs[cells.indices[cells.indptr[top] : cells.indptr[top + 1]]]
        cell, point = divmod(int((self._density[dofs] @ self._basis).argmax()), self._basis.shape[1])
        return self._nodes[:, dofs[cell]] @ self._basis[:, point]


@njit(cache=True)
def _around(starts: np.ndarray, columns: np.ndarray, marks: np.ndarray, core: np.ndarray) -> np.ndarray:
    """The core's nodes, and then their neighbours. `marks` is false before and after."""
    nodes, found = np.empty(len(marks), np.int64), len(core)
    for n in range(found):
        nodes[n], marks[core[n]] = core[n], True
    for i in core:
        for k in range(starts[i], starts[i + 1]):
            if not marks[columns[k]]:
                nodes[found], marks[columns[k]] = columns[k], True
                found += 1
    for n in range(found):
        marks[nodes[n]] = False
    return nodes[:found]


@njit(cache=True)
def _relax(
    starts: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    diagonal: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    factor: np.ndarray,
    density: np.ndarray,
) -> None:
    """Gauss–Seidel sweeps on M·density = weights at some nodes, until its product with a factor settles."""
    for _ in range(40):
        change, peak = 0.0, 0.0
        for n, i in enumerate(nodes):
            rest = weights[n]
            for k in range(starts[i], starts[i + 1]):
                rest -= entries[k] * density[columns[k]]
            density[i] += rest / diagonal[i]
            change, peak = max(change, abs(rest / diagonal[i] * factor[n])), max(peak, density[i] * factor[n])
        if change < 5e-4 * peak:
            break
