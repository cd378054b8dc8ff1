"""Compiled inner loops, for jobs long enough to repay loading them."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from zakai.operators.matrix import Matrix
from zakai.operators.series import Series

LANES = 8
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
def _slice_product(context: Any, values: Any, starts: Any, begin: Any, end: Any, x: Any, out: Any) -> Any:
    """out[:8] = Σ values[e]·x[starts[e]:][:8] over begin ≤ e < end, in vector registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        from numba.core import cgutils

        values, starts, _, _, x, out = (
            context.make_array(kind)(context, builder, value).data if isinstance(kind, numba.types.Array) else None
            for kind, value in zip(signature.args, arguments)
        )
        vector, index = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(64)

        def at(array: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(array, [offset]), vector.as_pointer())

        sums = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range_slice(builder, arguments[2], arguments[3], index(1)) as (e, _):
            start = builder.zext(builder.load(builder.gep(starts, [e])), index)
            a, b = builder.load(at(values, builder.mul(e, index(LANES))), align=8), builder.load(at(x, start), align=8)
            term = builder.fmul(a, b, flags=["fast"])
            builder.store(builder.fadd(builder.load(sums), term, flags=["fast"]), sums)
        builder.store(builder.load(sums), at(out, index(0)), align=8)

    return numba.void(values, starts, numba.int64, numba.int64, x, out), generate


@compiled
def _terms(
    values: np.ndarray, starts: np.ndarray, slices: np.ndarray, work: np.ndarray, first: int, weights: np.ndarray,
    begin: int, end: int, centre: float, focus: float, sign: int,
) -> None:  # fmt: skip
    """Terms `begin` to `end` of a series. The rows of `work` hold the even term, the odd term and the sum."""
    product, lanes = np.empty(LANES), np.uint64(LANES)
    for k in range(begin, end):
        last, term, result, weight = work[(k - 1) % 2], work[k % 2], work[2], weights[k]
        scale, keep = (1 / focus, 0.0) if k == 1 else (2 / focus, float(sign))
        for s in range(len(slices) - 1):
            _slice_product(values, starts, slices[s], slices[s + 1], last, product)
            row = np.uint64(first + LANES * s)
            for lane in range(lanes):
                i = row + np.uint64(lane)
                term[i] = scale * (product[lane] - centre * last[i]) + keep * term[i]
                result[i] += weight * term[i]


@compiled
def _slice(pointers: np.ndarray, columns: np.ndarray, data: np.ndarray, width: int, limit: int) -> Any:
    rows = len(pointers) - 1
    slices, place = np.zeros((rows + LANES - 1) // LANES + 1, np.int64), np.full(width + 2 * LANES, -1)
    starts, values, count = np.empty(limit, np.uint32), np.zeros(limit * LANES), 0
    for s in range(len(slices) - 1):
        for row in range(LANES * s, min(LANES * s + LANES, rows)):
            for entry in range(pointers[row], pointers[row + 1]):
                start = columns[entry] + LANES - row % LANES
                if place[start] < slices[s]:
                    if count == limit:
                        return slices[:0], starts, values
                    place[start], starts[count] = count, start
                    count += 1
                values[place[start] * LANES + row % LANES] += data[entry]
        slices[s + 1] = count
    return slices, starts[:count], values[: count * LANES]


class Sliced:
    """A matrix as short diagonals through slices of eight rows. A grid fills them, and they need no gathers."""

    def __init__(self, matrix: Matrix, slices: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        self._arrays, self._halo, self._serial = (values, starts, slices), matrix.halo, matrix.comm.size == 1
        self._owned = slice(LANES + matrix.halo.below, LANES + matrix.halo.below + matrix.width)
        self._work = np.zeros((3, len(matrix.halo.columns) + 3 * LANES))

    @classmethod
    def of(cls, matrix: Matrix) -> Sliced | None:
        """None where the diagonals would be mostly empty. Collective."""
        rows, columns = matrix.rows, matrix.halo.columns
        local = rows.indices if matrix.comm.size == 1 else np.searchsorted(columns, rows.indices)
        pointers, limit = rows.indptr.astype(np.int64), rows.nnz * 3 // LANES + 64
        slices, starts, values = _slice(pointers, local.astype(np.int32, copy=False), rows.data, len(columns), limit)
        return None if matrix.comm.allreduce(not len(slices)) else cls(matrix, slices, starts, values)

    def sum(self, series: Series, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Σ c_k T_k v. Collective."""
        work, count = self._work, len(weights)
        work[:2] = 0
        work[0, self._owned], work[2, self._owned] = vector, weights[0] * vector
        shape = series.centre, series.focus, series.sign
        for begin, end in [(1, count)] if self._serial else zip(range(1, count), range(2, count + 1)):
            self._halo.update(work[(begin - 1) % 2, LANES:])
            _terms(*self._arrays, work, self._owned.start, weights, begin, end, *shape)
        return work[2, self._owned].copy()
