"""Times as users give them, and the numbers that a model runs on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from zakai.descriptions.field import numbers


@dataclass(frozen=True)
class Clock:
    """Converts between a user's times and model times."""

    @classmethod
    def read(cls, times: Any, unit: str | None) -> tuple[Clock, np.ndarray]:
        """The clock of a series, and its model times."""
        return cls(), numbers(times, "times")

    def numbers(self, times: Any, label: str = "times") -> np.ndarray:
        """Model times from further times of the user's."""
        return numbers(times, label).ravel()

    def stamps(self, times: np.ndarray) -> np.ndarray:
        """The user's times from model times."""
        return times

    def name(self, time: float) -> str:
        """One time, for a message."""
        return f"t = {time:.10g}"
