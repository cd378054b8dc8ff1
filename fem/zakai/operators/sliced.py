"""A generator in the form in which a compiled loop sums a series."""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np
from scipy import sparse

from zakai.operators import LANES
from zakai.operators.matrix import Matrix
from zakai.operators.native import Kernel
from zakai.operators.series import Series


def _aligned(count: int, kind: Any = float) -> np.ndarray:
    """Zeros that begin on a cache line."""
    zeros = np.zeros(count + LANES, kind)
    return zeros[-zeros.ctypes.data % 64 // zeros.itemsize :][:count]


class Sliced:
    """Q or its transpose as short diagonals through slices of rows. A grid fills them, and they need no gathers.

    If `single`, the entries off the diagonal are stored in single precision, and the diagonal makes up each row of Q.
    Sums stay in double precision. `fits` is False where the diagonals would be mostly empty. All is collective.
    """

    def __init__(self, matrix: Matrix, transpose: bool, single: bool) -> None:
        q, matrix = matrix.rows, matrix.T if transpose else matrix
        self._halo = matrix.halo if matrix.comm.size > 1 else None
        rows, count, diagonal = matrix.rows, -(-matrix.width // LANES), q.diagonal(matrix.first)
        below, width = (self._halo.below, len(self._halo.columns)) if self._halo else (0, matrix.width)
        self._first, self._length = LANES + below, LANES * (width // LANES + 4)
        if single:
            error = sparse.csr_array((q.data - q.data.astype(np.float32), q.indices, q.indptr), q.shape)
            diagonal = diagonal.astype(np.float32) + error @ np.ones(q.shape[1])
        local = np.searchsorted(self._halo.columns, rows.indices) if self._halo else rows.indices
        limit = 3 * rows.nnz // LANES + 64
        values, starts = _aligned(limit * LANES, np.float32 if single else float), np.empty(limit, np.uint32)
        slices, place = np.zeros(count + 1, np.int64), np.full(width + 2 * LANES, -1)
        entries = rows.indptr.astype(np.int64), local.astype(np.int32, copy=False), rows.data
        used = Kernel("cut")(*entries, matrix.width, below, place, limit, values, starts, slices)
        self.fits = not matrix.comm.allreduce(used < 0)
        self._work, rest = _aligned(3 * self._length).reshape(3, -1), _aligned(self._length)
        rest[self._first :][: matrix.width] = diagonal
        self._matrix = values, starts, rest, slices, self._first, self._length
        self._confine(np.ones(matrix.width, bool))

    def within(self, keep: np.ndarray) -> Sliced:
        """The principal submatrix on a mask of this rank's nodes. It shares this one's entries."""
        part = copy(self)
        part._confine(keep)
        return part

    def _confine(self, keep: np.ndarray) -> None:
        nodes, mask = np.flatnonzero(keep), _aligned(self._length, np.float32)
        self._owned: Any = slice(self._first, self._first + len(keep)) if keep.all() else self._first + nodes
        mask[self._owned], active = 1, np.flatnonzero(np.bincount(nodes // LANES))
        self._part = *self._matrix, mask, active, len(active)
        self._summing = Kernel("terms", *self._part, self._work, 2)

    def sum(self, series: Series, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Σ c_k T_k v, by Clenshaw's recurrence."""
        work, count = self._work, len(weights)
        work.fill(0)
        self._drive(self._summing, work, series, vector, weights[::-1].copy(), count - 1)
        return work[1 + (count - 1) % 2][self._owned].copy()

    def driven(self, series: Series, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The rows y_k = weights_k·source + 2B y_(k−1) + sign·y_(k−2)."""
        work = _aligned((len(weights) + 1) * self._length).reshape(-1, self._length)
        terms = Kernel("terms", *self._part, work, len(weights))
        self._drive(terms, work, series, source, np.ascontiguousarray(weights), 0)
        return work[1:, self._owned] if isinstance(self._owned, slice) else work[1:].take(self._owned, 1)

    def _drive(
        self, terms: Kernel, work: np.ndarray, series: Series, source: np.ndarray, weights: np.ndarray, halved: int
    ) -> None:
        work[0][self._owned], work[1][self._owned] = source, weights[0] * source
        shape = float(series.centre), float(series.focus), float(series.sign), halved
        if self._halo is None:
            terms(weights, 1, len(weights), *shape)
            return
        for k in range(1, len(weights)):
            self._halo.update(work[1 + (k - 1) % (len(work) - 1), LANES:])
            terms(weights, k, k + 1, *shape)
