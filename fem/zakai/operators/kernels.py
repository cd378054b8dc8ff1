"""Compiled inner loops, for jobs long enough to repay loading them."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from scipy import sparse

from zakai.operators.matrix import Matrix
from zakai.operators.series import Series

LANES = 16
compiled = numba.njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


@compiled
def recur(
    matrices: np.ndarray, pieces: np.ndarray, vector: np.ndarray, weights: np.ndarray, ahead: np.ndarray,
    totals: np.ndarray, forward: bool, least: float, floor: float,
) -> int:  # fmt: skip
    """The sweep's recursion with dense matrices, in place; it stops before a step whose total is below `least`."""
    n = len(vector)
    old, new = np.empty(n), np.empty(n)
    for step in range(len(pieces)):
        k = step if forward else len(pieces) - 1 - step
        for i in range(n):
            old[i] = vector[i]
        for piece in pieces[k]:
            if piece >= 0:
                for i in range(n):
                    entry = 0.0
                    for j in range(n):
                        entry += matrices[piece, i, j] * old[j]
                    new[i] = entry
                for i in range(n):
                    old[i] = new[i]
        total = 0.0
        for i in range(n):
            ahead[k, i] = old[i]
            old[i] = (old[i] + floor) * weights[k, i]
            total += old[i] if forward else abs(old[i])
        if not least < total < np.inf:
            return step
        totals[k], scale = total, 1 / total
        for i in range(n):
            vector[i] = old[i] * scale
    return len(pieces)


@intrinsic
def _slice_term(
    context: Any, matrix: Any, begin: Any, end: Any, vectors: Any, row: Any, numbers: Any
) -> Any:  # fmt: skip
    """On one slice, in vector registers: term = scale·(Q − centre)·last + keep·before + weight·source."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        from numba.core import cgutils

        vector, index, fast = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(64), ["contract", "reassoc"]

        def arrays(place: int) -> list[Any]:
            parts = zip(signature.args[place], cgutils.unpack_tuple(builder, arguments[place]))
            return [context.make_array(kind)(context, builder, part).data for kind, part in parts]

        def at(array: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(array, [offset]), ir.VectorType(array.type.pointee, LANES).as_pointer())

        def load(array: Any, offset: Any) -> Any:
            lanes = builder.load(at(array, offset), align=4)
            return lanes if lanes.type == vector else builder.fpext(lanes, vector)

        def add(total: Any, a: Any, b: Any) -> Any:
            return builder.fadd(total, builder.fmul(a, b, flags=fast), flags=fast)

        def spread(number: Any) -> Any:
            first = builder.insert_element(vector(None), number, index(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

        (values, starts, diagonal), (source, before, last, term), row = arrays(0), arrays(3), arguments[4]
        scale, centre, keep, weight = map(spread, cgutils.unpack_tuple(builder, arguments[5]))
        own = builder.fmul(builder.fsub(load(diagonal, row), centre), load(last, row))
        sums = cgutils.alloca_once_value(builder, own)
        with cgutils.for_range_slice(builder, arguments[1], arguments[2], index(1)) as (e, _):
            start = builder.zext(builder.load(builder.gep(starts, [e])), index)
            builder.store(add(builder.load(sums), load(values, builder.mul(e, index(LANES))), load(last, start)), sums)
        rest = add(builder.fmul(weight, load(source, row)), keep, load(before, row))
        builder.store(add(rest, scale, builder.load(sums)), at(term, row), align=8)

    return numba.void(matrix, numba.int64, numba.int64, vectors, numba.int64, numbers), generate


@compiled
def _terms(
    values: np.ndarray, starts: np.ndarray, diagonal: np.ndarray, slices: np.ndarray, work: np.ndarray, first: int,
    weights: np.ndarray, begin: int, end: int, centre: float, focus: float, sign: int, halved: int,
) -> None:  # fmt: skip
    """Terms `begin` to `end` of a driven recurrence. Row 0 of `work` is the source; terms take turns in the rest."""
    ring = len(work) - 1
    for k in range(begin, end):
        vectors = work[0], work[1 + (k - 2) % ring], work[1 + (k - 1) % ring], work[1 + k % ring]
        numbers = (1 if k == halved else 2) / focus, centre, float(sign), weights[k]
        for s in range(len(slices) - 1):
            _slice_term((values, starts, diagonal), slices[s], slices[s + 1], vectors, first + LANES * s, numbers)


@compiled
def _slice(pointers: np.ndarray, columns: np.ndarray, data: np.ndarray, below: int, width: int, values: Any) -> Any:
    """Fill `values` with the entries off the diagonal; no slices come back if they do not fit."""
    rows, limit = len(pointers) - 1, len(values) // LANES
    slices, place = np.zeros((rows + LANES - 1) // LANES + 1, np.int64), np.full(width + 2 * LANES, -1)
    starts, count = np.empty(limit, np.uint32), 0
    for s in range(len(slices) - 1):
        for row in range(LANES * s, min(LANES * s + LANES, rows)):
            for entry in range(pointers[row], pointers[row + 1]):
                if columns[entry] == below + row:
                    continue
                start = columns[entry] + LANES - row % LANES
                if place[start] < slices[s]:
                    if count == limit:
                        return slices[:0], starts
                    place[start], starts[count] = count, start
                    count += 1
                values[place[start] * LANES + row % LANES] = data[entry]
        slices[s + 1] = count
    return slices, starts[:count]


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
        self._halo, self._serial = matrix.halo, matrix.comm.size == 1
        rows, columns, below = matrix.rows, matrix.halo.columns, matrix.halo.below
        self._owned = slice(LANES + below, LANES + below + matrix.width)
        self._length, diagonal = LANES * (len(columns) // LANES + 4), q.diagonal(matrix.first)
        if single:
            error = sparse.csr_array((q.data - q.data.astype(np.float32), q.indices, q.indptr), q.shape)
            diagonal = diagonal.astype(np.float32) + error.sum(1)
        local = rows.indices if self._serial else np.searchsorted(columns, rows.indices)
        values = _aligned(3 * rows.nnz + 64 * LANES, np.float32 if single else float)
        entries = rows.indptr.astype(np.int64), local.astype(np.int32, copy=False), rows.data
        slices, starts = _slice(*entries, below, len(columns), values)
        self.fits = not matrix.comm.allreduce(not len(slices))
        self._work = _aligned(4 * self._length).reshape(4, -1)
        self._work[3, self._owned] = diagonal
        self._matrix = values, starts, self._work[3], slices

    def sum(self, series: Series, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Σ c_k T_k v, by Clenshaw's recurrence."""
        self._work[1:3] = 0
        return self._drive(self._work[:3], series, vector, weights[::-1].copy(), True)[(len(weights) - 1) % 2].copy()

    def driven(self, series: Series, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The rows y_k = weights_k·source + 2B y_(k−1) + sign·y_(k−2)."""
        return self._drive(np.zeros((len(weights) + 1, self._length)), series, source, weights, False)

    def _drive(self, work: np.ndarray, series: Series, source: np.ndarray, weights: np.ndarray, halve: bool) -> Any:
        count, owned = len(weights), self._owned
        work[0, owned], work[1, owned] = source, weights[0] * source
        shape = series.centre, series.focus, series.sign, halve * (count - 1)
        if self._serial:
            _terms(*self._matrix, work, owned.start, weights, 1, count, *shape)
        for k in range(count if self._serial else 1, count):
            self._halo.update(work[1 + (k - 1) % (len(work) - 1), LANES:])
            _terms(*self._matrix, work, owned.start, weights, k, k + 1, *shape)
        return work[1:, owned]
