"""The generator of each event of a timeline. Events whose generators differ by a factor share one."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from zakai.operators.generator import Generator
from zakai.operators.space import Space
from zakai.parallel import largest
from zakai.sweeps.timeline import Timeline


class Stages:
    """`constant` says that one generator serves all events. All is collective."""

    def __init__(self, space: Space, timeline: Timeline) -> None:
        self.space, self.timeline = space, timeline
        problem = timeline.problem
        names = {name for field in problem.model.coefficients for name in field.names}
        self._covariates, self._timed = sorted(names & set(problem.observations.columns)), "t" in names
        self.constant = not (self._timed or self._covariates)
        self._stages: dict[Any, tuple[int, float]] = {}
        self._generators: dict[int, tuple[Any, Generator]] = {}

    def values(self, event: int) -> dict[str, Any]:
        """What the generator's formulas see during an event's gap."""
        problem, time = self.timeline.problem, self.timeline.time[event] - self.timeline.gap[event] / 2
        return {**problem.model.parameters, "t": time, **problem.observations.covariates(self._covariates, time)}

    def key(self, event: int) -> tuple:
        """What tells those values apart, as far as the generator sees."""
        if self.constant:
            return ()
        problem, values = self.timeline.problem, self.values(event)
        epoch = event if problem.varying else int(np.searchsorted(problem.jumps, values["t"])) * self._timed
        return epoch, *(values[name] for name in self._covariates)

    def stage(self, event: int) -> tuple[int, float]:
        """The event whose generator this one's is a multiple of, and the multiple."""
        if self.constant:
            return 0, 1.0
        if (key := self.key(event)) not in self._stages:
            coefficients = self.space.coefficients(self.timeline.problem.model, self.values(event))
            for first, (known, _) in reversed(self._generators.items()):
                if (factor := self._ratio(coefficients, known)) is not None:
                    self._stages[key] = first, factor
                    break
            else:
                self._stages[key] = event, 1.0
                self.generator(event, coefficients)
        return self._stages[key]

    def _ratio(self, coefficients: Any, known: Any) -> float | None:
        def size(array: Any) -> float:
            return largest(self.space.comm, abs(array.data if sparse.issparse(array) else array).max(initial=0))

        factor = size(coefficients) / (size(known) or 1)
        miss = abs(coefficients - factor * known) - 1e-13 * abs(coefficients)
        return factor if size(miss + abs(miss)) == 0 else None

    def generator(self, stage: int, coefficients: Any = None) -> Generator:
        if stage not in self._generators:
            if coefficients is None:
                coefficients = self.space.coefficients(self.timeline.problem.model, self.values(stage))
            self._generators[stage] = coefficients, self.space.generator(coefficients)
            if len(self._generators) > (1 if self.timeline.problem.varying else 4):
                del self._generators[next(iter(self._generators))]
        return self._generators[stage][1]
