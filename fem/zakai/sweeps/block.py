"""A stretch of a sweep, as the methods see it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zakai.operators.space import Space


@dataclass(eq=False)
class Block:
    """Consecutive events, a row each: the prediction `ahead`, the scaled `weight`, and the `totals` of their product.

    The backward sweep adds the `future` q: the chance of all later weights, over e^`log_future`.
    """

    events: range
    ahead: np.ndarray
    weight: np.ndarray
    totals: np.ndarray
    future: np.ndarray | None = None
    log_future: np.ndarray | None = None
    free: int | None = None  # the first row whose future is 1, which beside absorbing walls holds only weakly

    @cached_property
    def law(self) -> np.ndarray:
        """The filter's weights; on the way back the smoother's, up to a factor in each row."""
        law = self.ahead * self.weight
        law *= 1 / self.totals[:, None]
        if self.future is not None:
            law *= self.future
        return law

    def density(self, space: Space, rows: np.ndarray) -> np.ndarray:
        """The density of some rows of `law`. Collective."""
        density = space.density(self.ahead[rows]) * self.weight[rows] / self.totals[rows, None]
        if self.future is None:
            return density
        return density * np.where(self.free is not None and rows[:, None] >= self.free, 1, self.future[rows])
