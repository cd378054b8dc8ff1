"""A problem: a model, and everything that weighs its paths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from mpi4py import MPI

from zakai.descriptions.field import Field
from zakai.descriptions.model import Model, Point
from zakai.descriptions.observations import Path, Samples
from zakai.errors import InputError


@dataclass(frozen=True, eq=False)
class Problem:
    """The paths of `model`, weighed by the `observations` and by exp(∫running dt + terminal) up to a `horizon`.

    An `end` point weighs them by its Dirac function. Laws are reported at the data's times and at `times`.
    `probed` are further fields that will be evaluated, whose jumps the cells should follow.
    """

    model: Model
    observations: Samples | Path = field(default_factory=Samples)
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))
    horizon: float | None = None
    running: Field | None = None
    terminal: Field | None = None
    end: Point | None = None
    probed: Sequence[Field] = ()
    comm: MPI.Comm = field(default_factory=lambda: MPI.COMM_WORLD)

    def __post_init__(self) -> None:
        self.observations.require(self.model)
        for weight in (self.running, self.terminal, *self.probed):
            if weight:
                weight.require(self.model.parameters, self.model.dimension)
        name = self.observations.clock.name
        if not len(self.reported):
            raise InputError("there is no time to report; give observations or times")
        if self.reported[0] < self.start:
            raise InputError(
                f"start: {name(self.reported[0])} comes before the start, {name(self.start)}; start sooner"
            )
        if self.horizon is not None and not self.start < self.horizon:
            raise InputError(f"horizon: {name(self.horizon)} must come after the start, {name(self.start)}")
        if self.horizon is not None and self.horizon < self.reported[-1]:
            late, horizon = name(self.reported[-1]), name(self.horizon)
            raise InputError(f"horizon: {late} lies beyond the horizon, {horizon}; drop that time, or end later")

    @cached_property
    def start(self) -> float:
        times = self.observations.times
        return self.model.start if self.model.start is not None else float(times[0]) if len(times) else 0.0

    @cached_property
    def reported(self) -> np.ndarray:
        return np.unique(np.concatenate([self.observations.times, self.times]))

    @cached_property
    def finish(self) -> float:
        return float(self.reported[-1]) if self.horizon is None else self.horizon

    @property
    def fields(self) -> list[Field]:
        """Every function of the state."""
        given = (*self.model.coefficients, self.model.prior, *self.observations.fields, self.running, self.terminal)
        return [field for field in (*given, *self.probed) if isinstance(field, Field)]

    @cached_property
    def jumps(self) -> np.ndarray:
        """The times at which a formula jumps."""
        found = np.array(
            [*self.model.jumps, *(t for f in self.fields for t in f.thresholds("t", self.model.parameters))]
        )
        return np.unique(found[(found > self.start) & (found < self.finish)])

    @cached_property
    def varying(self) -> bool:
        """Whether the generator changes between the jumps and the rows."""
        return any(field.varies(self.model.parameters) for field in self.model.coefficients)

    @property
    def continuous(self) -> bool:
        """Whether weights act all the time, and not only at instants."""
        return self.running is not None or isinstance(self.observations, Path)

    @property
    def exact(self) -> bool:
        """Whether neither space nor time is approximated."""
        return bool(self.model.states) and not (self.varying or self.continuous)

    @cached_property
    def count(self) -> int:
        """The number of observation times, or 1 if there is none."""
        return max(len(np.unique(self.observations.times[self.observations.observed])), 1)
