"""The advance of each event of a timeline: by which propagator, and on which window."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from math import exp
from typing import Any

import numpy as np
from mpi4py import MPI

from zakai.operators.dense import Dense
from zakai.operators.generator import Generator
from zakai.operators.grid import Grid
from zakai.operators.propagator import Propagator
from zakai.operators.space import Space
from zakai.operators.window import Patches, Planes, Window, Windows
from zakai.parallel import largest, total
from zakai.sweeps import tails
from zakai.sweeps.brakes import Brakes
from zakai.sweeps.restart.state import capture
from zakai.sweeps.runs import Passage, Run, find_runs
from zakai.sweeps.stages import Stages
from zakai.sweeps.timeline import Timeline

WINDOWED = 4000  # unknowns from which windows are tried
BRAKED = 1000  # the same on a grid, where brakes may serve instead
VITAL = 60_000  # unknowns from which a grid keeps its windows, as deep as rounding allows, however far data drag it
KEPT = 400_000  # unknowns a rank, in all the propagators that are kept for reuse, and in their factors
DEEPEST = 650.0  # e-folds; arithmetic ends soon after
COMPILED = 500  # events that repay loading the compiled loop


def trim() -> None:
    """Hand freed memory back to the system: glibc keeps the gaps that factorisations of many sizes leave."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def propagator_for(
    generator: Generator,
    depth: float,
    gaps: np.ndarray,
    surprise: float = 0.0,
    options: Mapping[str, Any] | None = None,
    compiled: bool = False,
) -> Dense | Propagator:
    """The cheaper propagator for these gaps. Collective."""
    gaps = gaps[gaps > 0]
    series = Propagator(generator, depth, max(len(gaps), 1), options)
    series.compiled = compiled
    if not len(gaps) or generator.spectrum.decay == 0 and generator.size > 100:
        return series
    distinct, usual = (np.unique(gaps), np.quantile(gaps, [0.1, 0.5, 0.95])) if len(gaps) > 1 else (gaps, gaps)
    cost = Dense.cost(generator, depth, distinct, len(gaps))
    if cost < 1e-4 * len(gaps) + 0.02 * (len(gaps) > 1 or generator.spectrum.decay == 0) or (
        cost < np.inf and cost < len(gaps) * np.mean([series.plan(gap, 2.0)[1] for gap in usual])
    ):
        return Dense(generator, depth, distinct, surprise, len(gaps))
    return series


class Flow(Stages):
    """Advances a vector over each event's gap. What it decides going forward, it repeats going back. All is collective.

    Errors stay under e^(−depth) of a result that data magnify by e^`surprise`, event by event. On a window the mass
    outside stands still: it is still weighed, and the window grows to take it in if it gains weight.
    """

    SAVED, NODAL = ("surprise", "foresight", "leaks", "_levels", "_level", "_waste"), ("_reach",)

    def __init__(
        self, space: Space, timeline: Timeline, depth: float, surprise: np.ndarray, options: Mapping[str, Any]
    ) -> None:
        super().__init__(space, timeline)
        self.depth, self.surprise, self._options = depth, surprise, options
        large = space.size >= (WINDOWED if space.mass or space.dimension == 1 else BRAKED)
        self.windowed = large and not space.states and not timeline.problem.varying and len(timeline) > 8
        self._levels, self._level = np.zeros(len(timeline), np.int8), 0  # of the brakes
        self.windows: dict[int, Window | None] = {}
        self.leaks = np.zeros(len(timeline))  # the mass that left each window
        self._propagators: dict[tuple[int, Window | int], Dense | Propagator] = {}
        self._window: Window | None = None
        self._waste, self._worst = 0, surprise.max()  # a vast surprise may call back mass from long before
        self._guess = surprise.copy()
        self._passage: Passage | None = None
        self._reach: np.ndarray | None = None  # the latest prediction

    def nodes(self, event: int) -> np.ndarray:
        """This rank's nodes in an event's window."""
        window = self.windows.get(event)
        return np.arange(len(self.space.alive)) if window is None else self._windows.nodes(window)

    def propagator(self, event: int, window: Window | None = None) -> tuple[Dense | Propagator, float]:
        """An event's propagator on a window, and the time to run it for."""
        (stage, factor), timeline = self.stage(event), self.timeline
        time = factor * timeline.gap[event]
        level, varying = int(self._levels[event]), timeline.problem.varying
        key = stage, window or level
        found = self._propagators.pop(key, None)
        if found is None:
            if window:
                whole = self.propagator(event)[0]
                assert isinstance(whole, Propagator)
                found = whole.within(self._windows.mask(window.patches))
            elif level:
                assert self._brakes
                found = Propagator(self._brakes.generator(level), self.depth, len(timeline), self._options)
            else:
                generator = self.generator(stage)
                few = len(timeline) // (len(timeline.problem.jumps) + 1) // (20 if self._covariates else 1) + 1
                gaps = timeline.gap[stage : stage + (1 if varying else few)]
                compiled = varying and len(timeline) > 200 and not (self.space.mass or self.space.states)
                found = propagator_for(generator, self.depth, gaps, self.surprise.max(), self._options, compiled)
            kept, budget = self._propagators, 0 if varying else KEPT * self.space.comm.size
            while kept and sum(max(p.bulk, KEPT / 200) for p in (found, *kept.values())) > budget:
                if kept.pop(next(iter(kept))).bulk > KEPT / 8:
                    trim()
        self._propagators[key] = found
        return found, time

    def advance(self, event: int, vectors: np.ndarray, forward: bool, share: float = 1.0) -> np.ndarray:
        """Advance a vector, or each row of an array, as decided so far, over a `share` of the gap."""
        if event >= len(self.timeline) or self.timeline.gap[event] == 0:
            return vectors
        window = self.windows.get(event)
        propagator, time = self.propagator(event, window)
        step = share * time, forward, self.need(event), self._parts[event]
        if window is None:
            return propagator.advance(vectors, *step)
        nodes, vectors = self._windows.nodes(window), vectors.copy()
        vectors.T[nodes] = propagator.advance(vectors.take(nodes, -1), *step).T
        return vectors

    def repeat(self, event: int, vector: np.ndarray, forward: bool) -> np.ndarray:
        """The same for a sweep's own vector, which between weights is a multiple of what was returned last."""
        run = self._runs.get(event)
        if run and event == run.events[0 if forward else -1]:
            self._passage = self._pass(run, vector, forward)
        passage = self._passage
        if not passage or event not in passage.order or passage.order.step != (1 if forward else -1):
            self._passage = None
            return self.advance(event, vector, forward)
        if event == passage.order[0]:
            return passage.after(event)
        before = passage.after(event - passage.order.step)
        return passage.after(event) * np.divide(*total(self.space.comm, [abs(vector).sum(), abs(before).sum()]))

    def _pass(self, run: Run, vector: np.ndarray, forward: bool) -> Passage | None:
        order, window = run.events[:: 1 if forward else -1], self.windows.get(run.events[0])
        propagator, nodes = self.propagator(order[0], window)[0], self._windows.nodes(window) if window else slice(None)
        if not isinstance(propagator, Propagator) or len({self.windows.get(event) for event in order}) > 1:
            return None
        times, surprise = np.cumsum(self.timeline.gap[order]), max(map(self.need, order))
        rows = propagator.through(vector[nodes], times, run.span, forward, surprise)
        return None if rows is None else Passage(order, vector.copy(), nodes, rows)

    @cached_property
    def _runs(self) -> dict[int, Run]:
        pays = self.constant and self.space.mass and self.space.comm.allreduce(self.space.alive.all(), MPI.LAND)
        return find_runs(self.timeline) if pays else {}

    def explore(self, event: int, weights: np.ndarray, again: bool = False) -> np.ndarray:
        """Advance a law for the first time, or `again` more deeply, on a window from which hardly any of it escapes."""
        run, passage = self._runs.get(event), self._passage
        if run and (event == run.events[0] or (passage and again)):
            start = passage.start if passage and event != run.events[0] else weights

            def attempt() -> np.ndarray | None:
                self._passage = self._pass(run, start, True)
                return self._passage.after(run.events[-1]) if self._passage else None

            self._settle(run.events, start, attempt)
        if run and self._passage and event in self._passage.order:
            ahead = self._passage.after(event) if event == run.events[0] else self.repeat(event, weights, True)
        elif self.windowed and self.timeline.gap[event] > 0:
            return self._settle(range(event, event + 1), weights, lambda: self._step(event, weights))
        else:
            return self.advance(event, weights, True)
        self.leaks[event] = total(self.space.comm, weights.sum() - ahead.sum()) if self.windows.get(event) else 0
        return ahead

    def _step(self, event: int, weights: np.ndarray) -> np.ndarray:
        """Advance on the event's window; or else on the whole space, braking as hard as the law allows."""
        self._levels[event] = 0
        while self.windows[event] is None and self._brakes:
            self._levels[event] = level = self._brakes.usable(self._level, self.timeline.gap[event])
            ahead = self.advance(event, weights, True)
            kept, self._level = self._brakes.next(self._level, weights, ahead, self._least(range(event, event + 1)))
            if kept or not level:
                return ahead
        return self.advance(event, weights, True)

    def _least(self, events: range) -> float:
        """The mass that these events may neglect."""
        return exp(-self.depth - (not self.space.mass) - max(self._worst - 20, *map(self.need, events)))

    def _leak(self, events: range) -> float:
        """The mass that they may lose for good: a window holds the law's own width, from wherever data drag it."""
        dragged = (self.depth**0.5 + self._drag[events[0]] ** 0.5) ** 2
        return min(self._least(events), exp(-dragged if self.space.size < VITAL else -min(dragged, 29)))

    @cached_property
    def _drag(self) -> list[float]:
        return self._dragged(self._guess).tolist()

    def _dragged(self, surprises: np.ndarray) -> np.ndarray:
        return 0 * surprises if self.space.mass else tails.drag(self.timeline, surprises)

    def overdrawn(self, surprises: np.ndarray) -> float:
        """By how many e-folds the surprises that were met have dragged the law further than its windows foresaw."""
        events = [event for event, window in self.windows.items() if window]
        return float((self._dragged(surprises) - self._drag)[events].max()) if events else 0.0

    def _fitting(self, events: range, weights: np.ndarray, least: float) -> Window | None:
        """The window to try first for a law."""
        window, space = self._window, self.space
        small = not self.windowed or space.size < WINDOWED * (3 if self._level else 1)
        if small or least < 1e-13:  # rounding would hide so small a leak
            return None
        self._waste += window is None
        if window is None and not space.mass and self._waste % (4 if self._waste < 32 else 32) != 1:
            return None
        size = abs(weights)
        if window and not space.mass and events[0] % 8:  # choosing costs a step or two
            left = total(space.comm, size.sum() - size[self._windows.nodes(window)].sum())
            if left < 4 * least:
                return window
        if self._reach is not None and not self._variance:
            size = np.maximum(size, abs(self._reach))
        time = self.stage(events[0])[1] * self.timeline.gap[events].sum()
        window = self._windows.choose(size, least, None, time, window)
        self._waste *= window is None
        return window

    def _settle(self, events: range, weights: np.ndarray, attempt: Callable[[], Any]) -> Any:
        """Make an attempt at the law after some events on ever larger windows, until the leak is small."""
        least = self._leak(events)
        window, failed = self._fitting(events, weights, least), False
        while True:
            self.windows |= dict.fromkeys(events, window)
            if (ahead := attempt()) is None:
                return None
            leak = total(self.space.comm, weights.sum() - ahead.sum()) if window else 0
            if abs(leak) < least or window is None:
                self._window, self._reach, self.leaks[events[-1]] = window, ahead, leak
                return ahead
            # The law may only have moved on. After that the window must grow.
            reach, tried = np.maximum(abs(weights), abs(ahead)), window
            if not failed:
                window, failed = self._windows.choose(reach, least), True
            if window is tried:
                window = self._windows.choose(reach, least, tried)

    def deepen(self, event: int, surprise: float) -> bool:
        """Learn an event's surprise. True if it was advanced too shallowly for that, and should be again."""
        if surprise <= self.surprise[event] + 2 or self.surprise[event] >= DEEPEST or self.timeline.gap[event] == 0:
            return False
        self.surprise[event] = min(surprise + 1, DEEPEST)
        return self.windows.get(event) is not None or not isinstance(self.propagator(event)[0], Dense)

    def inherit(self, earlier: Flow) -> None:
        """Take over the operators and windows of a flow on the same space, unless the generator changes."""
        if self.constant:
            for name in "_generators", "_propagators", "windowed", "_windows", "_window", "_waste", "_reach":
                if name in vars(earlier):
                    setattr(self, name, getattr(earlier, name))

    def release(self) -> None:
        """Free the propagators, which are made again if need be."""
        self._propagators.clear()
        self._passage = None
        if self.space.size > KEPT / 8:
            trim()

    def state(self) -> dict[str, Any]:
        """What has been decided so far, for a checkpoint."""
        if not self.windowed:
            return capture(self, self.space)
        known = self._windows.known
        numbers = {window: number for number, window in enumerate(known)}
        used = [(event, numbers.get(w, -1)) for event, w in [*self.windows.items(), (-1, self._window)]]  # type: ignore[arg-type]
        windows = capture(self._windows, self.space), np.array([w.patches for w in known]), [w.size for w in known]
        return capture(self, self.space) | {"windows": (*windows, np.array(used))}

    def restore(self, state: dict[str, Any]) -> None:
        if "windows" in state:
            patches, masks, sizes, used = state.pop("windows")
            known = list(map(Window, masks, sizes))
            vars(self._windows).update(patches, known=known)
            self.windows = {event: known[number] if number >= 0 else None for event, number in used.tolist()}
            self._window = self.windows.pop(-1)
        vars(self).update(state)

    def covered(self, events: range) -> np.ndarray | None:
        """Which of this rank's nodes lie in any of the events' windows; None for all."""
        if not self.windows:
            return None
        windows = {self.windows.get(k) for k in range(max(events.start - 2, 0), events.stop) if self.timeline.gap[k]}
        if not windows or None in windows:
            return None
        return self._windows.mask(np.any([w.patches for w in windows if w], axis=0))

    @cached_property
    def _variance(self) -> float:
        """On a mesh, and if no drift holds a law back, the variance that it gains in a unit of time; else 0."""
        if not self.space.mass:
            return 0.0
        drift, *diffusion = self.space.coefficients(
            self.timeline.problem.model, self.values(self.stage(self.timeline.moved)[0])
        )
        most = largest(self.space.comm, [abs(drift).max(initial=0), np.abs(diffusion).sum(0).max(initial=0)])
        return 0.0 if most[0] else 2 * most[1]

    @cached_property
    def _brakes(self) -> Brakes | None:
        space = self.space
        suits = self.constant and not space.mass and space.dimension > 1 and space.size < KEPT * space.comm.size / 4
        return Brakes(self.generator(0)) if suits and isinstance(self.propagator(0)[0], Propagator) else None

    @cached_property
    def _windows(self) -> Windows:
        if isinstance(self.space, Grid):
            return Planes(self.space)
        return Patches(self.space, self.generator(self.stage(self.timeline.moved)[0]), self._variance)

    @cached_property
    def foresight(self) -> np.ndarray:
        """As of the surprises known at first."""
        return np.minimum(tails.foresight(self.timeline, self.surprise), DEEPEST)

    @cached_property
    def _parts(self) -> np.ndarray:
        return tails.parts(self.timeline)

    def need(self, event: int) -> float:
        """The e-folds beyond the depth to which an event is advanced."""
        return max(self.surprise[event], self.foresight[event])

    @property
    def unforeseen(self) -> np.ndarray:
        """By how many e-folds each event's surprise has passed the foresight of the steps before it."""
        local = self.space.mass or any(self.windows.values()) or self._levels.any()
        return self.surprise - (self.foresight if local else DEEPEST)

    @cached_property
    def compiled(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If a compiled loop will pay: its dense matrices, and the row of them that each event applies."""
        gaps = self.timeline.gap
        if not self.constant or self.space.size > 300 or len(gaps) < COMPILED:
            return None
        dense = self.propagator(0)[0]
        if not isinstance(dense, Dense):
            return None
        distinct, kind = np.unique(gaps, return_inverse=True)
        pieces = dense.pieces(distinct)
        times = np.unique(pieces[pieces > 0])
        index = np.where(pieces > 0, np.searchsorted(times, pieces), -1).astype(np.int16)
        return np.array([dense.matrix(time) for time in times.tolist()]), np.append(index[kind], 0 * index[:1] - 1, 0)
