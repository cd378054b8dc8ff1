"""The forward sweep's predictions, kept for the backward sweep as far as memory allows."""

import numpy as np
from mpi4py import MPI

from zakai.parallel import largest


class Tape:
    """Blocks by number. Above `budget` bytes a rank the earliest go, since the backward sweep wants them last.

    If `single`, blocks on a window are kept in single precision.
    """

    def __init__(self, comm: MPI.Comm, budget: float, single: bool = False) -> None:
        self._comm, self._room, self._kind = comm, budget, np.float32 if single else float
        self._blocks: dict[int, tuple[np.ndarray, np.ndarray | None, int, float]] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._blocks

    def put(self, index: int, rows: np.ndarray, nodes: np.ndarray | None, spare: int = 1) -> None:
        """Keep the rows, on a mask of `nodes` alone if given. The latest `spare` blocks always stay. Collective."""
        kept = rows if nodes is None else rows.compress(nodes, 1).astype(self._kind, copy=False)
        size = largest(self._comm, kept.nbytes + rows.shape[1] // 8)
        self._blocks[index] = kept, None if nodes is None else np.packbits(nodes), rows.shape[1], size
        self._room -= size
        while self._room < 0 and len(self._blocks) > spare:
            self._room += self._blocks.pop(next(iter(self._blocks)))[-1]

    def pop(self, index: int) -> np.ndarray:
        kept, nodes, width, size = self._blocks.pop(index)
        self._room += size
        if nodes is None:
            return kept
        rows = np.zeros((len(kept), width))
        rows[:, np.unpackbits(nodes, count=width).view(bool)] = kept
        return rows
