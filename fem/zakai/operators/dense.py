"""e^(tQ) as dense matrices, for small systems: no stiffness or length of gap makes these dear."""

from __future__ import annotations

from math import ceil, log, log2

import numpy as np

from zakai.operators.generator import Generator

MAX_SIZE, MAX_BYTES = 3000, 5e8
DISTINCT = 24  # up to this many gaps get a matrix each


class Dense:
    """Matrices for the given gaps: one each if they are few, else one for each hexadecimal digit of a gap.

    They come from a Taylor series and squaring, whose rounding errors are local, so tails keep their digits.
    """

    def __init__(self, generator: Generator, depth: float, gaps: np.ndarray, surprise: float = 0.0) -> None:
        self.generator, self.depth, self._reach = generator, depth, max(40.0, depth + surprise)
        self._distinct = set(gaps.tolist()) if len(gaps) <= DISTINCT else set()
        self._matrices: dict[float, np.ndarray] = {}
        self._q = generator.matrix.rows if generator.mass is None and generator.size > 100 else generator.dense()
        self._norm = float(abs(self._q).sum(1).max())

    @staticmethod
    def cost(generator: Generator, depth: float, gaps: np.ndarray, steps: int) -> float:
        """A rough cost in seconds of `steps` steps over these distinct gaps."""
        n, spectrum = generator.size, generator.spectrum
        squarings = log2(2 + (spectrum.decay + spectrum.swirl) * gaps.max())
        few, digits = len(gaps) <= DISTINCT, _digits(depth)
        matrices = len(gaps) + 1 if few else 16 * (digits + 1 + log(gaps.max() / gaps.min(), 16))
        if generator.matrix.comm.size > 1 or n > MAX_SIZE or 8 * n * n * matrices > MAX_BYTES:
            return np.inf
        products = len(gaps) * (squarings + 12) if few else matrices + 8 * digits + squarings
        return products * (4e-11 * n**3 + 4e-9 * n * n + 1e-5) + steps * (1 if few else digits) * (2e-10 * n * n + 1e-6)

    def pieces(self, gaps: np.ndarray) -> np.ndarray:
        """Each gap as a row of times that have a matrix each; 0 stands for none."""
        if self._distinct.issuperset(np.unique(gaps[gaps > 0]).tolist()):
            return gaps[:, None]
        lead = np.floor(np.log2(np.where(gaps > 0, gaps, 1)) / 4)
        units = 16.0 ** (lead[:, None] - np.arange(-1, _digits(self.depth)))
        return ((gaps[:, None] + units[:, -1:] / 2) // units % 16) * units

    def matrix(self, time: float) -> np.ndarray:
        """e^(time·Q)."""
        if time not in self._matrices:
            unit = 16.0 ** np.floor(log2(time) / 4)
            if time in self._distinct or (time == unit and time * self._norm <= 1):
                found = self.exponential(time)
            else:
                half = unit * (time // unit // 2) or time / 2
                found = _multiply(self.matrix(half), self.matrix(time - half))
            self._matrices[time] = found
        return self._matrices[time]

    def exponential(self, time: float) -> np.ndarray:
        squarings = max(ceil(log2(time * self._norm + 1e-300)), 0)
        step = time / 2**squarings
        # On a chain, adding the largest rate leaves no negative term.
        shift = 0.0 if self.generator.dimension else self._norm / 2
        term = np.eye(self.generator.size)
        found, size, k = term.copy(), 0.0, 0
        while size > -self._reach:
            k += 1
            term = (self._q @ term + shift * term) * (step / k)
            found += term
            size += log(step * self._norm / k + 1e-300)
        found /= found.sum(1, keepdims=True)
        for _ in range(squarings):
            found = _multiply(found, found)
        return found

    def advance(self, vectors: np.ndarray, time: float, forward: bool, surprise: float = 0.0) -> np.ndarray:
        """A measure moved forward, or a function moved back, by `time`; or each row of an array."""
        for piece in [time] if time in self._distinct or not time else self.pieces(np.array([time]))[0].tolist():
            if piece:
                vectors = vectors @ (self.matrix(piece) if forward else self.matrix(piece).T)
        return vectors


def _digits(depth: float) -> int:
    return min(ceil((depth + 3) / log(16)) + 1, 13)


def _multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product, with rows that sum to 1 again: squaring would double their rounding error each time."""
    with np.errstate(all="ignore"):
        found = a @ b
        found /= found.sum(1, keepdims=True)
    found[abs(found) < 1e-300] = 0
    return found
