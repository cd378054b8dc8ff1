"""The discrete generator Q = M⁻¹A, with bounds on its spectrum."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zakai.operators.matrix import Matrix, Submatrix, scale_rows
from zakai.parallel import largest


@dataclass(frozen=True)
class Spectrum:
    """The region −decay ≤ Re z ≤ 0, |Im z| ≤ min(swirl, √(peclet·|Re z|)); for a chain, the disc on that diameter."""

    decay: float
    swirl: float
    peclet: float

    def rim(self, time: float) -> np.ndarray:
        """Points along the upper edge of the region, times `time`."""
        decay = self.decay * time
        depth = np.concatenate([[0], np.geomspace(min(1e-2, decay / 100), decay, 48), decay * np.linspace(0.1, 1, 10)])
        height = np.minimum(self.swirl * time, np.sqrt(min(self.peclet * time, 1e100) * np.maximum(depth, 1e-60)))
        return -depth + 1j * height


@dataclass(frozen=True, eq=False)
class Generator:
    """Q = M⁻¹A, where `mass` is None for M = I. Q·1 = 0: what a wall absorbs stays on its nodes, whose rows are 0.

    `bounds` holds the spectrum's three numbers for each of this rank's nodes; a chain has `dimension` 0.
    """

    matrix: Matrix
    mass: Matrix | None
    bounds: np.ndarray
    dimension: int

    @property
    def size(self) -> int:
        return self.matrix.columns

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(*largest(self.matrix.comm, self.bounds.max(1, initial=0)).tolist())

    def restrict(self, keep: np.ndarray) -> Generator:
        """The generator of the state that is killed on leaving a mask of nodes. Collective."""
        mass = self.mass.restrict(keep) if self.mass else None
        return Generator(Submatrix(self.matrix, keep), mass, self.bounds.compress(keep, 1), self.dimension)

    def slowed(self, paces: np.ndarray) -> Generator:
        """The generator of the state whose time runs at a pace for each node; the mass must be diagonal."""
        matrix = Matrix(self.matrix.comm, scale_rows(self.matrix.rows, paces))
        return Generator(matrix, None, self.bounds * paces, self.dimension)

    def dense(self) -> np.ndarray:
        """Q as an array, on one rank."""
        matrix = self.matrix.rows.toarray()
        return np.linalg.solve(self.mass.rows.toarray(), matrix) if self.mass else matrix


def peclet(drift: np.ndarray, diffusion: np.ndarray) -> np.ndarray:
    """aᵀD⁻¹a at each node, by elimination; vast where the drift has a part that no noise matches."""
    drift, diffusion, result = drift.copy(), diffusion.copy(), np.zeros(drift.shape[1])
    floors = 1e-14 * np.einsum("iin->in", diffusion) + 1e-150
    for i, floor in enumerate(floors):
        pivot = np.maximum(diffusion[i, i], floor)
        result += drift[i] ** 2 / pivot
        ratios = diffusion[i + 1 :, i] / pivot
        drift[i + 1 :] -= ratios * drift[i]
        diffusion[i + 1 :] -= ratios[:, None] * diffusion[i]
    return result
