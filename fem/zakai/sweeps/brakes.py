"""Brakes: the fastest drift, in a box's empty corners, sets the length of a series. So time runs slower there."""

from __future__ import annotations

import numpy as np

from zakai.operators.generator import Generator
from zakai.parallel import total

LEVELS, RATIO = 8, 1.45  # each level caps the swirl this much lower than the one before
HOP = 24.0  # the most swirl in one gap: a law then moves by two or three cells, and cannot cross a brake unseen


class Brakes:
    """Finds the hardest brake that delays hardly any of a law; level 0 is none. All is collective."""

    def __init__(self, generator: Generator) -> None:
        self._generator, spectrum = generator, generator.spectrum
        caps = spectrum.swirl / RATIO ** np.arange(LEVELS)
        caps = caps[: max(int((caps > spectrum.decay / 6).sum()), 1)]  # below that, diffusion sets the length
        self._caps, self._delays = caps.tolist(), (generator.bounds[1] / caps[:, None].clip(1e-300) - 1).clip(0)

    def generator(self, level: int) -> Generator:
        return self._generator.slowed(1 / (1 + self._delays[level]))

    def usable(self, level: int, gap: float) -> int:
        return level if self._caps[level] * gap < HOP else 0

    def next(self, level: int, before: np.ndarray, after: np.ndarray, least: float) -> tuple[bool, int]:
        """Whether a step at a level delayed less than `least` of a measure, and the level to try next."""
        delays = self._delays[level : level + 2]
        first, now, *harder = map(abs, total(self._generator.matrix.comm, [delays[0] @ before, *(delays @ after)]))
        if level and max(first, now) > least / 2:
            return max(first, now) < least, level - 1
        return True, level + bool(harder and harder[0] < least / 4)
