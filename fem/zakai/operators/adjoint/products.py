"""Sums of outer products, on the entries of a sparse matrix alone."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import sparse

from zakai.operators.matrix import Matrix

CHUNK = 256  # rows whose diagonals are summed together, so that their factors stay in cache
HOLE = 16  # missing entries that a run along a diagonal passes over
LONG = 16  # entries in an average run, from which runs pay


class Products:
    """Sums on the entries of a `pattern`: along its diagonals where those are long, as on a grid. All is collective."""

    def __init__(self, pattern: Matrix) -> None:
        self._pattern, rows = pattern, pattern.rows
        self._columns = rows.indices if pattern.comm.size == 1 else np.searchsorted(pattern.halo.columns, rows.indices)
        self._runs, self._places = _runs(np.repeat(np.arange(pattern.width), np.diff(rows.indptr)), self._columns)
        self.along = LONG * len(self._runs) < rows.nnz

    def zeros(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for the sums by entry, and for those along diagonals."""
        return np.zeros(len(self._columns)), np.zeros(self._runs[:, 2].sum() * self.along)

    def add(self, sums: tuple[np.ndarray, np.ndarray], left: np.ndarray, right: np.ndarray, nodes: np.ndarray) -> None:
        """Add Σ left_k ⊗ right_(−1−k), for rows on some of this rank's nodes."""
        from zakai.operators.adjoint.kernels import diagonals, outer

        pattern, reached = self._pattern, nodes
        if pattern.comm.size > 1:
            whole = np.zeros((len(right), pattern.width))
            whole[:, nodes] = right
            right, reached = np.array([pattern.halo.extend(row) for row in whole]), np.arange(len(pattern.halo.columns))
        if self.along and len(nodes) == pattern.width:
            diagonals(self._runs, sums[1], len(left), *_flat(left), *_flat(right))
            return
        place = np.full(max(pattern.width, len(reached)), -1)
        place[reached] = np.arange(len(reached))
        outer(pattern.rows.indptr, self._columns, sums[0], nodes, place, left.T.copy(), right[::-1].T.copy())

    def matrix(self, sums: tuple[np.ndarray, np.ndarray]) -> sparse.csr_array:
        """This rank's rows of the sums."""
        rows, entries = self._pattern.rows, sums[0] + sums[1][self._places] if self.along else sums[0]
        return sparse.csr_array((entries, rows.indices, rows.indptr), shape=rows.shape)


def _runs(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs that cover these entries, in the form that `diagonals` takes; and each entry's place along them."""
    order = np.lexsort((columns - rows, rows // CHUNK))
    rows, columns = rows[order], columns[order]
    begins = np.ones(len(rows), bool)
    begins[1:] = (np.diff(columns - rows) != 0) | (np.diff(rows // CHUNK) != 0) | (np.diff(rows) > HOLE)
    lengths = rows[np.roll(begins, -1)] - rows[begins] + 1
    firsts, places = np.cumsum(lengths) - lengths, np.empty_like(order)
    places[order] = (firsts - rows[begins])[np.cumsum(begins) - 1] + rows
    return np.column_stack([rows[begins], columns[begins], lengths, firsts]), places


def _flat(rows: np.ndarray) -> tuple[np.ndarray, int]:
    """The memory that some rows span, and how far apart they begin in it."""
    if rows.strides[0] < 0 or rows.strides[1] != rows.itemsize:
        rows = rows.copy()
    apart = rows.strides[0] // rows.itemsize
    return as_strided(rows, ((len(rows) - 1) * apart + rows.shape[1],), (rows.itemsize,)), apart
