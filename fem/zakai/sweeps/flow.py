"""The advance of each event of a timeline: which generator, which propagator, and on which window."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from zakai.operators.dense import Dense
from zakai.operators.generator import Generator
from zakai.operators.propagator import Propagator
from zakai.operators.space import Space
from zakai.operators.window import Window, Windows
from zakai.parallel import largest, total
from zakai.sweeps.timeline import Timeline

WINDOWED = 4000  # unknowns from which windows are tried
KEPT = 400_000  # unknowns a rank, in all the propagators that are kept for reuse
DEEPEST = 650.0  # e-folds; arithmetic ends soon after
COMPILED = 30_000  # events that repay loading the compiled loop


def propagator_for(
    generator: Generator,
    depth: float,
    gaps: np.ndarray,
    surprise: float = 0.0,
    options: Mapping[str, Any] | None = None,
) -> Dense | Propagator:
    """The cheaper propagator for these gaps. Collective."""
    gaps = gaps[gaps > 0]
    series = Propagator(generator, depth, max(len(gaps), 1), options)
    if not len(gaps) or generator.spectrum.decay == 0 and generator.size > 100:
        return series
    distinct = np.unique(gaps)
    cost = Dense.cost(generator, depth, distinct, len(gaps))
    if cost < 1e-4 * len(gaps) + 0.02 or (
        cost < np.inf
        and cost < len(gaps) * np.mean([series.plan(gap)[1] for gap in np.quantile(gaps, [0.1, 0.5, 0.95])])
    ):
        return Dense(generator, depth, distinct, surprise)
    return series


class Flow:
    """Advances a vector over each event's gap. What it decides going forward, it repeats going back. All is collective.

    Errors stay under e^(−depth) of a result that data magnify by e^`surprise`, event by event. On a window the mass
    outside stands still: it is still weighed, and the window grows to take it in if it gains weight.
    """

    def __init__(
        self, space: Space, timeline: Timeline, depth: float, surprise: np.ndarray, options: Mapping[str, Any]
    ) -> None:
        self.space, self.timeline, self.depth, self.surprise, self._options = space, timeline, depth, surprise, options
        problem = timeline.problem
        names = {name for field in problem.model.coefficients for name in field.names}
        self._covariates, self._timed = sorted(names & set(problem.observations.columns)), "t" in names
        self.constant = not (self._timed or self._covariates)
        self.windowed = space.size >= WINDOWED and not space.states and not problem.varying and len(timeline) > 8
        self.windows: dict[int, Window | None] = {}
        self.leaks = np.zeros(len(timeline))  # the mass that left each window
        self._stages: dict[Any, tuple[int, float]] = {}
        self._generators: dict[int, tuple[Any, Generator]] = {}
        self._propagators: dict[tuple[int, Window | None], Dense | Propagator] = {}
        self._window: Window | None = None
        self._reach: np.ndarray | None = None  # the latest prediction

    def values(self, event: int) -> dict[str, Any]:
        """What the generator's formulas see during an event's gap."""
        problem, time = self.timeline.problem, self.timeline.time[event] - self.timeline.gap[event] / 2
        return {**problem.model.parameters, "t": time, **problem.observations.covariates(self._covariates, time)}

    def stage(self, event: int) -> tuple[int, float]:
        """The event whose generator this one's is a multiple of, and the multiple."""
        if self.constant:
            return 0, 1.0
        problem, values = self.timeline.problem, self.values(event)
        epoch = event if problem.varying else int(np.searchsorted(problem.jumps, values["t"])) * self._timed
        key = epoch, *(values[name] for name in self._covariates)
        if key not in self._stages:
            coefficients = self.space.coefficients(problem.model, values)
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

    def propagator(self, event: int, window: Window | None = None) -> tuple[Dense | Propagator, float]:
        """An event's propagator on a window, and the time to run it for."""
        (stage, factor), timeline = self.stage(event), self.timeline
        time = factor * timeline.gap[event]
        found = self._propagators.pop((stage, window), None)
        if found is None:
            generator = self.generator(stage)
            if window:
                keep = np.zeros(len(self.space.alive), bool)
                keep[self._windows.nodes(window)] = True
                found = Propagator(generator.restrict(keep), self.depth, len(timeline) // 20 + 1, self._options)
            else:
                few = len(timeline) // (len(timeline.problem.jumps) + 1) // (20 if self._covariates else 1) + 1
                gaps = timeline.gap[stage : stage + (1 if timeline.problem.varying else few)]
                found = propagator_for(generator, self.depth, gaps, self.surprise.max(), self._options)
            budget = KEPT * self.space.comm.size - found.generator.size
            while (
                self._propagators and sum(max(p.generator.size, KEPT / 40) for p in self._propagators.values()) > budget
            ):
                del self._propagators[next(iter(self._propagators))]
        self._propagators[stage, window] = found
        return found, time

    def advance(self, event: int, vectors: np.ndarray, forward: bool) -> np.ndarray:
        """Advance a vector, or each row of an array, as decided so far."""
        if event >= len(self.timeline) or self.timeline.gap[event] == 0:
            return vectors
        window = self.windows.get(event)
        propagator, time = self.propagator(event, window)
        if window is None:
            return propagator.advance(vectors, time, forward, self.surprise[event])
        nodes, vectors = self._windows.nodes(window), vectors.copy()
        vectors[..., nodes] = propagator.advance(vectors[..., nodes], time, forward, self.surprise[event])
        return vectors

    def explore(self, event: int, weights: np.ndarray) -> np.ndarray:
        """Advance a law for the first time, on a window from which hardly any of it escapes."""
        if not self.windowed or self.timeline.gap[event] == 0:
            return self.advance(event, weights, True)
        comm, window, size = self.space.comm, self._window, abs(weights)
        least = np.exp(-self.depth - 3 - max(self.foresight[event], self.surprise[event]))
        reach = size if self._reach is None else np.maximum(size, self._reach)
        if least < 1e-13:  # rounding would hide the leak
            window = None
        elif window is None:
            window = self._windows.choose(reach, least) if len(self.windows) % 4 == 0 else None
        else:
            left, held = total(comm, [size.sum() - size[self._windows.nodes(window)].sum(), (reach > least / 64).sum()])
            if left > 4 * least or 4 * held < window.size > 1500:
                window = self._windows.choose(reach, least)
        while True:
            self.windows[event] = window
            ahead = self.advance(event, weights, True)
            self.leaks[event] = 0 if window is None else total(comm, (weights - ahead).sum())
            if window is None or abs(self.leaks[event]) < least:
                break
            window = self._windows.choose(np.maximum(size, abs(ahead)), least, failed=window)
        self._window, self._reach = window, abs(ahead)
        return ahead

    def deepen(self, event: int, surprise: float) -> bool:
        """Learn an event's surprise. True if it was advanced too shallowly for that, and should be again."""
        if surprise <= self.surprise[event] + 2 or self.surprise[event] >= DEEPEST or self.timeline.gap[event] == 0:
            return False
        self.surprise[event] = min(surprise + 1, DEEPEST)
        return event in self.windows or not isinstance(self.propagator(event)[0], Dense)

    def covered(self, events: range) -> np.ndarray | None:
        """This rank's nodes in any of the events' windows; None for all."""
        windows = {self.windows.get(k) for k in range(max(events.start - 2, 0), events.stop) if self.timeline.gap[k]}
        if not windows or None in windows:
            return None
        return self._windows.nodes(Window(np.any([w.patches for w in windows if w], axis=0), 0))

    @cached_property
    def _windows(self) -> Windows:
        return Windows(self.space, self.space.mass or self.generator(self.stage(self.timeline.moved)[0]).matrix)

    @cached_property
    def foresight(self) -> np.ndarray:
        """How many e-folds of each law's tail the data to come will magnify, going by the surprises known at first."""
        weighs = self.timeline.row >= 0
        weighs[self.timeline.last] = True
        usual = float(np.median(self.surprise[weighs]))
        found, pull, worst = np.empty(len(weighs)), 0.0, 0.0
        for event in reversed(range(len(found))):
            surprise = self.surprise[event]
            if weighs[event] or self.timeline.span[event]:
                pull = max(surprise - usual, 0) + 0.5 * pull
            worst = max(worst, surprise - 20)
            found[event] = usual + max(pull, worst)
        return found

    @cached_property
    def compiled(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If a compiled loop will pay: its dense matrices, and the row of them that each event applies."""
        gaps = self.timeline.gap
        if not self.constant or self.space.size > 300 or len(gaps) < (200 if "numba" in sys.modules else COMPILED):
            return None
        dense = self.propagator(0)[0]
        if not isinstance(dense, Dense):
            return None
        distinct, kind = np.unique(gaps, return_inverse=True)
        pieces = dense.pieces(distinct)
        times = np.unique(pieces[pieces > 0])
        index = np.where(pieces > 0, np.searchsorted(times, pieces), -1).astype(np.int16)
        return np.array([dense.matrix(time) for time in times.tolist()]), np.append(index[kind], 0 * index[:1] - 1, 0)
