"""The inner loops of a sweep. They see arrays as flat pointers and allocate nothing, so that `native` can call them."""

from __future__ import annotations

from math import inf
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from zakai.operators import LANES

OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
compiled = numba.njit(cache=True, **OPTIONS)  # for the loops of other modules, which Numba itself calls


def recur(
    matrices: Any, n: int, pieces: Any, steps: int, digits: int, vector: Any, old: Any, new: Any, weights: Any,
    ahead: Any, totals: Any, forward: int, least: float, floor: float,
) -> int:  # fmt: skip
    """The sweep's recursion with dense matrices, in place; it stops before a step whose total is below `least`.

    `pieces` (steps, digits) names the matrices of each step. `old` and `new` are room for a vector.
    """
    for step in range(steps):
        k = step if forward else steps - 1 - step
        for i in range(n):
            old[i] = vector[i]
        for digit in range(digits):
            first = pieces[k * digits + digit] * n * n
            if first >= 0:
                for i in range(n):
                    entry = 0.0
                    for j in range(n):
                        entry += matrices[first + i * n + j] * old[j]
                    new[i] = entry
                for i in range(n):
                    old[i] = new[i]
        total = 0.0
        for i in range(n):
            ahead[k * n + i] = old[i]
            old[i] = (old[i] + floor) * weights[k * n + i]
            total += old[i] if forward else abs(old[i])
        if not least < total < inf:
            return step
        totals[k], scale = total, 1 / total
        for i in range(n):
            vector[i] = old[i] * scale
    return steps


@intrinsic
def _slice_term(context: Any, arrays: Any, begin: Any, end: Any, row: Any, offsets: Any, numbers: Any) -> Any:
    """On one slice, in vector registers: term = mask·(scale·(Q − centre)·last + keep·before + weight·source)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, index, fast = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(64), ["contract", "reassoc"]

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

        (values, starts, diagonal, mask, source), row = cgutils.unpack_tuple(builder, arguments[0]), arguments[3]
        before, last, term = (builder.gep(source, [offset]) for offset in cgutils.unpack_tuple(builder, arguments[4]))
        scale, centre, keep, weight = map(spread, cgutils.unpack_tuple(builder, arguments[5]))
        own = builder.fmul(builder.fsub(load(diagonal, row), centre), load(last, row))
        sums = cgutils.alloca_once_value(builder, own)
        with cgutils.for_range_slice(builder, arguments[1], arguments[2], index(1)) as (e, _):
            start = builder.zext(builder.load(builder.gep(starts, [e])), index)
            builder.store(add(builder.load(sums), load(values, builder.mul(e, index(LANES))), load(last, start)), sums)
        rest = add(builder.fmul(weight, load(source, row)), keep, load(before, row))
        builder.store(builder.fmul(add(rest, scale, builder.load(sums)), load(mask, row)), at(term, row), align=8)

    return numba.void(arrays, numba.int64, numba.int64, numba.int64, offsets, numbers), generate


def terms(
    values: Any, starts: Any, diagonal: Any, slices: Any, first: int, length: int, mask: Any, active: Any, count: int,
    work: Any, ring: int, weights: Any, begin: int, end: int, centre: float, focus: float, sign: float, halved: int,
) -> int:  # fmt: skip
    """Terms `begin` to `end` of a driven recurrence, on the `active` slices.

    Row 0 of `work` is the source, and the terms take turns in `ring` more.
    """
    arrays = values, starts, diagonal, mask, work
    for k in range(begin, end):
        offsets = length * (1 + (k - 2) % ring), length * (1 + (k - 1) % ring), length * (1 + k % ring)
        numbers = (1 if k == halved else 2) / focus, centre, sign, weights[k]
        for place in range(count):
            s = active[place]
            _slice_term(arrays, slices[s], slices[s + 1], first + LANES * s, offsets, numbers)
    return 0


def cut(
    pointers: Any, columns: Any, data: Any, rows: int, below: int, place: Any, limit: int, values: Any, starts: Any,
    slices: Any,
) -> int:  # fmt: skip
    """Cut a CSR matrix off its diagonal into slices. The number of short diagonals; −1 if it passes the `limit`."""
    count = 0
    for s in range((rows + LANES - 1) // LANES):
        for row in range(LANES * s, min(LANES * s + LANES, rows)):
            for entry in range(pointers[row], pointers[row + 1]):
                if columns[entry] == below + row:
                    continue
                start = columns[entry] + LANES - row % LANES
                if place[start] < slices[s]:
                    if count == limit:
                        return -1
                    place[start], starts[count] = count, start
                    count += 1
                values[place[start] * LANES + row % LANES] = data[entry]
        slices[s + 1] = count
    return count
