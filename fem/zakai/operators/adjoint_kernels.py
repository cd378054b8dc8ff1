"""Compiled inner loops of the reverse mode."""

from __future__ import annotations

import numpy as np

from zakai.operators.kernels import LANES, Sliced, _slice_product, compiled
from zakai.operators.series import Series


@compiled
def outer(
    pointers: np.ndarray, columns: np.ndarray, sums: np.ndarray, rows: np.ndarray, place: np.ndarray,
    left: np.ndarray, right: np.ndarray,
) -> None:  # fmt: skip
    """Add left·rightᵀ to the entries of some `rows` of a sparse matrix. `place` is each column's row of right, or −1."""
    for i in range(len(rows)):
        for entry in range(pointers[rows[i]], pointers[rows[i] + 1]):
            j = place[columns[entry]]
            if j >= 0:
                dot = 0.0
                for k in range(left.shape[1]):
                    dot += left[i, k] * right[j, k]
                sums[entry] += dot


@compiled
def _drive(
    values: np.ndarray, starts: np.ndarray, slices: np.ndarray, work: np.ndarray, first: int, weights: np.ndarray,
    begin: int, end: int, centre: float, focus: float, sign: int,
) -> None:  # fmt: skip
    """Terms `begin` to `end` of a driven recurrence. Row 0 of `work` is the source, and row k + 1 is term k."""
    product, lanes, source = np.empty(LANES), np.uint64(LANES), work[0]
    for k in range(begin, end):
        before, last, term, weight = work[k - 1], work[k], work[k + 1], weights[k]
        scale, keep = 2 / focus, float(sign) if k > 1 else 0.0
        for s in range(len(slices) - 1):
            _slice_product(values, starts, slices[s], slices[s + 1], last, product)
            row = np.uint64(first + LANES * s)
            for lane in range(lanes):
                i = row + np.uint64(lane)
                term[i] = scale * (product[lane] - centre * last[i]) + keep * before[i] + weight * source[i]


def driven(kernel: Sliced, series: Series, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows y_k = weights_k·source + 2B y_(k−1) + sign·y_(k−2). Collective."""
    count, owned, halo = len(weights), kernel._owned, kernel._halo
    work = np.empty((count + 1, kernel._work.shape[1]))
    work[:, : owned.start] = work[:, owned.stop :] = 0
    work[0, owned], work[1, owned] = source, weights[0] * source
    for begin, end in [(1, count)] if kernel._serial else zip(range(1, count), range(2, count + 1)):
        halo.update(work[begin, LANES:])
        _drive(*kernel._arrays, work, owned.start, weights, begin, end, series.centre, series.focus, series.sign)
    return work[1:, owned]
