"""The curvature of the log-likelihood at its maximum, and the directions in which it has none."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from zakai.errors import Refusal
from zakai.methods.fit.chart import Chart

FLAT = 0.04  # a curvature below this, in a chart's units, bounds nothing: the standard error is five units or more
WEAK = 0.1  # an eigenvalue of the scaled curvature below this is measured again, with more care
Slope = Callable[[np.ndarray, bool], np.ndarray | None]


def flatness(near: float) -> float:
    """The curvature that counts as none in a search that may end `near` standard errors from the maximum."""
    return max(FLAT, 1.6 * near**2)


class Curvature:
    """The observed information, by differences of `slope(u, finely)`: the gradient in a chart, None where undefined.

    Parameters `held` at a bound are left out. The rest are scaled to a unit diagonal. Along a ridge, the least
    eigenvalue is then nothing but error; so a weak one counts only if `settle` finds it again, nearer the maximum, on
    the finer resolution and with half the step. `guess` is a rough diagonal, which sets the steps.
    """

    def __init__(self, slope: Slope, gradient: np.ndarray, chart: Chart, guess: np.ndarray, precision: float) -> None:
        self._slope, self._limits, self.chart = slope, chart.limits, chart
        self._step = float(np.clip(precision**0.5 / 5, 1e-3, 0.1))  # in standard errors
        self._outward = 1.0 * (self._limits[1] <= 0) - (self._limits[0] >= 0)
        self.held = self._outward * gradient > 0
        matrix = np.zeros((len(gradient),) * 2)
        for i in np.flatnonzero(~self.held):
            direction = np.eye(len(gradient))[i] / max(guess[i], 9) ** 0.5
            matrix[i] = self._along(0 * gradient, direction, self._step, False, gradient) / direction[i]
        own, flat = np.diag(matrix), flatness(precision)
        self._moving = ~self.held & ((own > flat) | (own < -5 * flat))  # a slight negative one is error, not a saddle
        self._scale = np.eye(len(gradient))[:, self._moving] / abs(np.diag(matrix))[self._moving] ** 0.5
        self._matrix = self._scale.T @ (matrix + matrix.T) @ self._scale / 2
        values, vectors = np.linalg.eigh(self._matrix)
        self._weak = vectors[:, values < WEAK]
        self.doubtful = bool(self._weak.size)
        self._measure(0 * gradient, self._step, False)
        self._kept = np.arange(len(values)) >= self._weak.shape[1]

    def _along(
        self, u: np.ndarray, direction: np.ndarray, step: float, finely: bool, here: np.ndarray | None = None
    ) -> np.ndarray:
        """The information times a direction: by a central difference, or a one-sided one from the gradient `here`."""
        for size in step * 0.2 ** np.arange(4):
            ends = [] if here is None else [(0.0, here)]
            for length in size, -size, 0.0:
                moved = u + length * direction
                inside = (moved == moved.clip(*self._limits)).all() and (length or here is None)
                if inside and (found := self._slope(moved, finely)) is not None:
                    ends.append((length, found))
                if len(ends) == 2:
                    return (ends[0][1] - ends[1][1]) / (ends[1][0] - ends[0][0])
        raise Refusal("the model is undefined on both sides of there")

    def _measure(self, u: np.ndarray, step: float, finely: bool) -> None:
        """Replace the matrix along the weak directions by central differences."""
        if self.doubtful:
            weak = self._weak
            products = np.array([self._along(u, self._scale @ v, step, finely) for v in weak.T]) @ self._scale
            miss = products.T - self._matrix @ weak
            inner = weak.T @ miss
            self._matrix += miss @ weak.T + weak @ miss.T - weak @ (inner + inner.T) @ weak.T / 2
        self._values, self._vectors = np.linalg.eigh(self._matrix)

    def settle(self, u: np.ndarray) -> None:
        """Decide which weak directions the data determine."""
        first = self._values
        self._measure(u, self._step / 2, True)
        steady = (abs(self._values - first) < 0.3 * abs(first)) & (abs(self._values) > 1e-7)
        spans = np.linalg.norm(self._scale @ self._vectors, axis=0)
        curved = abs(self._values) > FLAT * spans**2
        self._kept |= steady & curved
        if (self._values[self._kept] < 0).any():
            raise Refusal("the likelihood has a saddle there, not a maximum")

    @property
    def covariance(self) -> np.ndarray:
        """The inverse of the information in the chart, on the directions that have any."""
        directions = self._scale @ self._vectors[:, self._kept]
        return directions / self._values[self._kept] @ directions.T

    def newton(self, gradient: np.ndarray) -> np.ndarray:
        return self.covariance @ gradient

    def length(self, step: np.ndarray) -> float:
        """A step's length in standard errors."""
        parts = self._vectors.T @ (step[self._moving] / self._scale.sum(0))
        return float(np.sqrt(parts[self._kept] ** 2 @ self._values[self._kept]))

    def released(self, gradient: np.ndarray) -> bool:
        """Whether a parameter that was held now wants to leave its bound."""
        return bool((self.held & (self._outward * gradient < 0)).any())

    @property
    def flat(self) -> np.ndarray:
        """A mask of the parameters that have no curvature by themselves."""
        return ~self._moving & ~self.held

    @property
    def ridges(self) -> list[np.ndarray]:
        """A mask of the parameters that trade off along each direction without curvature, or that are flat alone."""
        alone = np.eye(len(self.held), dtype=bool)[self.flat]
        dropped = self._vectors[:, ~self._kept]
        loads, moves = abs(np.eye(len(self.held))[:, self._moving] @ dropped).T, abs(self._scale @ dropped).T
        # A parameter takes part if it leads, or if one unit of the leader moves it by much of a standard error.
        lead = moves.max(1, keepdims=True, initial=0)
        return [*alone, *((moves == lead) | (loads > np.maximum(0.02, 0.3 * lead)))]
