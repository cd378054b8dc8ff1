"""Compiled inner loops of the reverse mode."""

from __future__ import annotations

import numpy as np

from zakai.operators.kernels import compiled


@compiled
def outer(
    pointers: np.ndarray, columns: np.ndarray, sums: np.ndarray, rows: np.ndarray, place: np.ndarray,
    left: np.ndarray, right: np.ndarray,
) -> None:  # fmt: skip
    """Add left·rightᵀ to the entries of some `rows` of a sparse matrix. `place` is a column's row of right, or −1."""
    for i in range(len(rows)):
        for entry in range(pointers[rows[i]], pointers[rows[i] + 1]):
            j = place[columns[entry]]
            if j >= 0:
                dot = 0.0
                for k in range(left.shape[1]):
                    dot += left[i, k] * right[j, k]
                sums[entry] += dot
