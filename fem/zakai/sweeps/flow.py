"""The advance of each event of a timeline: by which propagator, and on which window."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from math import exp
from typing import Any

import numpy as np
from mpi4py import MPI

from zakai.operators.dense import Dense
from zakai.operators.generator import Generator
from zakai.operators.propagator import Propagator
from zakai.operators.space import Space
from zakai.operators.window import Window, Windows
from zakai.parallel import total
from zakai.sweeps import tails
from zakai.sweeps.brakes import Brakes
from zakai.sweeps.restart.state import capture
from zakai.sweeps.runs import Passage, Run, find_runs
from zakai.sweeps.stages import Stages
from zakai.sweeps.timeline import Timeline

WINDOWED = 4000  # unknowns from which windows are tried
BRAKED = 1000  # the same on a grid, where brakes may serve instead
KEPT = 400_000  # unknowns a rank, in all the propagators that are kept for reuse; a third if all are factored
DEEPEST = 650.0  # e-folds; arithmetic ends soon after
COMPILED = 30_000  # events that repay loading the compiled loop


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
            generator = self.generator(stage)
            if window:
                keep = self._windows.mask(window.patches)
                found = Propagator(generator.restrict(keep), self.depth, len(timeline) // 20 + 1, self._options)
            elif level:
                assert self._brakes
                found = Propagator(self._brakes.generator(level), self.depth, len(timeline), self._options)
            else:
                few = len(timeline) // (len(timeline.problem.jumps) + 1) // (20 if self._covariates else 1) + 1
                gaps = timeline.gap[stage : stage + (1 if varying else few)]
                compiled = varying and len(timeline) > 200 and not (self.space.mass or self.space.states)
                found = propagator_for(generator, self.depth, gaps, self.surprise.max(), self._options, compiled)
            kept, budget = (
                self._propagators,
                0 if varying else KEPT * self.space.comm.size / (3 if self.space.mass else 1),
            )
            while kept and sum(max(p.generator.size, KEPT / 200) for p in (found, *kept.values())) > budget:
                del kept[next(iter(kept))]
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
        vectors[..., nodes] = propagator.advance(vectors[..., nodes], *step)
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
        if run and event == run.events[0]:
            self._passage = self._settle(run.events, weights, lambda: self._pass(run, weights, True))
        elif run and passage and again:
            self._passage = self._settle(run.events, passage.start, lambda: self._pass(run, passage.start, True))
        if run and self._passage and event in self._passage.order:
            ahead = self._passage.after(event) if event == run.events[0] else self.repeat(event, weights, True)
        elif self.windowed and self.timeline.gap[event] > 0:
            events = range(event, event + 1)
            if (window := self._fitting(weights, least := self._least(events))) is None:
                self.windows[event], self.leaks[event] = None, 0
                self._window, self._reach = None, self._braked(event, weights, least)
                return self._reach

            def attempt() -> Passage:
                return Passage(events, weights, slice(None), self.advance(event, weights, True)[None])

            alone = self._settle(events, weights, attempt, window)
            ahead = alone.rows[0]  # type: ignore[union-attr]
        else:
            return self.advance(event, weights, True)
        self.leaks[event] = total(self.space.comm, weights.sum() - ahead.sum()) if self.windows.get(event) else 0
        return ahead

    def _braked(self, event: int, weights: np.ndarray, least: float) -> np.ndarray:
        """Advance on the whole space, braking as hard as the law allows."""
        kept = False
        while self._brakes and not kept:
            self._levels[event] = level = self._brakes.usable(self._level, self.timeline.gap[event])
            ahead = self.advance(event, weights, True)
            kept, after = self._brakes.next(self._level, weights, ahead, least)
            kept, self._level = kept or not level, after
        return ahead if kept else self.advance(event, weights, True)

    def _least(self, events: range) -> float:
        """The mass that these events may neglect."""
        return exp(-self.depth - (not self.space.mass) - max(self._worst - 20, *map(self.need, events)))

    def _fitting(self, weights: np.ndarray, least: float) -> Window | None:
        """The window to try first for a law."""
        window = self._window
        small = not self.windowed or self.space.size < WINDOWED * (3 if self._level else 1)
        if small or least < 1e-13:  # rounding would hide so small a leak
            return None
        if window is None:
            self._waste += 1
            if self._waste % (4 if self.space.mass or self._waste < 32 else 128) != 1:
                return None
        size = abs(weights)
        reach = size if self._reach is None else np.maximum(size, abs(self._reach))
        if window is None:
            window = self._windows.choose(reach, least)
            self._waste *= window is None
            return window
        inside = size[self._windows.nodes(window)].sum()
        left, held = total(self.space.comm, [size.sum() - inside, (reach > least / 8).sum()])
        if left > 4 * least or window.size > 2 * held + 500:
            window = self._windows.choose(reach, least, loose=1.8)
        return window

    def _settle(
        self, events: range, weights: np.ndarray, attempt: Callable[[], Passage | None], window: Window | None = None
    ) -> Passage | None:
        """Make an attempt at some events on ever larger windows, until the leak is small."""
        least = self._least(events)
        window = window or self._fitting(weights, least)
        while True:
            self.windows |= dict.fromkeys(events, window)
            if (passage := attempt()) is None:
                return None
            ahead = passage.after(events[-1])
            if window is None or abs(total(self.space.comm, weights.sum() - ahead.sum())) < least:
                self._window, self._reach = window, ahead
                return passage
            window = self._windows.choose(np.maximum(abs(weights), abs(ahead)), least, failed=window)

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
    def _brakes(self) -> Brakes | None:
        space = self.space
        suits = self.constant and not space.mass and space.dimension > 1 and space.size < KEPT * space.comm.size / 4
        return Brakes(self.generator(0)) if suits and isinstance(self.propagator(0)[0], Propagator) else None

    @cached_property
    def _windows(self) -> Windows:
        return Windows(self.space, self.space.mass or self.generator(self.stage(self.timeline.moved)[0]).matrix)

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
