"""What the filter and the smoother return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.descriptions.clock import Clock
from zakai.descriptions.field import AXES

if TYPE_CHECKING:
    from zakai.operators.space import Space


@dataclass(frozen=True, eq=False)
class Law:
    """The law of the state at each of `times`, the same on every rank.

    `mean` and `sd` have shape (times, d); `probabilities`, on a chain, (times, states). `columns` holds further
    series by name, such as expectations. `weights` maps some rows to this rank's part of the whole law on `space`.
    """

    times: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    probabilities: np.ndarray | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    space: Space | None = None
    weights: dict[int, np.ndarray] = field(default_factory=dict)

    def table(self) -> dict[str, np.ndarray]:
        """The columns of the law table."""
        if self.probabilities is not None:
            moments = {f"p_{state}": p for state, p in enumerate(self.probabilities.T)}
        else:
            moments = {
                f"{name}_{axis}": series[:, i]
                for i, axis in enumerate(AXES[: self.mean.shape[1]])
                for name, series in (("mean", self.mean), ("sd", self.sd))
            }
        return {"t": self.clock.stamps(self.times), **moments, **self.columns}


@dataclass(frozen=True, eq=False)
class Posterior:
    """The `filter`, the `smoother` if it was asked for, and the log-evidence of the data.

    `diagnostics` has a row for each observation: `t`, its predictive log-density `log_density`, and for each channel
    i the `innovation_i` y − π(h) (on a path ΔZ − π(h)Δt) and the `residual_i`, which is that over its predicted
    standard deviation. `error_estimate` is in the units of the tolerance.
    """

    filter: Law
    smoother: Law | None
    log_evidence: float
    diagnostics: dict[str, np.ndarray]
    error_estimate: float
    unknowns: int
    ranks: int
    seconds: float

    @property
    def law(self) -> Law:
        """The smoother if there is one, else the filter."""
        return self.smoother or self.filter

    def summary(self) -> dict[str, Any]:
        names = ("log_evidence", "error_estimate", "unknowns", "ranks", "seconds")
        return {name: getattr(self, name) for name in names}
