"""The backward sweep's futures q, kept so that paths can follow them forward."""

from __future__ import annotations

from math import isqrt, log

import numpy as np

from zakai.methods.gatherers import Gatherer
from zakai.parallel import largest, total
from zakai.sweeps.block import Block
from zakai.sweeps.sweep import Sweep

Scaled = tuple[np.ndarray, float]  # values, and the logarithm of the factor that they lack


class Stops(Gatherer):
    """The distinct times of a sweep up to the last that is reported; `events[k]` happen at stop k. All is collective.

    On windows, which leave out far tails, futures are kept in single precision. Past a quarter of the solver's memory
    only some are kept, and the others are computed again from those.
    """

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        timeline = sweep.timeline
        firsts = np.flatnonzero(np.append(True, timeline.gap[1:] > 0))
        self._firsts = np.append(firsts, len(timeline))
        self.reports = np.searchsorted(firsts, timeline.reports, side="right") - 1
        self.last = int(np.searchsorted(firsts, timeline.last, side="right")) - 1  # nothing weighs after this stop
        self._room, self._stride = sweep.solver.memory * 2.5e8, isqrt(len(firsts))
        self._kept: dict[int, tuple[np.ndarray, np.ndarray | None, float]] = {}
        self._recent: dict[int, Scaled] = {}
        self._windows: dict[bytes, np.ndarray] = {}

    def events(self, stop: int) -> np.ndarray:
        return np.arange(*self._firsts[stop : stop + 2])

    def add(self, block: Block) -> None:
        assert block.future is not None and block.log_future is not None
        comm, events = self.sweep.space.comm, block.events
        low, high = np.searchsorted(self._firsts[1:] - 1, [events.start, events.stop])
        nodes = self._listed(self.sweep.flow.covered(range(events.start, min(events.stop + 1, self._firsts[-1]))))
        for stop in range(low, min(high, self.last)):
            if self._room > 0 or stop % self._stride == 0:
                row = self._firsts[stop + 1] - 1 - events.start
                mass = abs(total(comm, block.law[row].sum())) or 1.0
                values = block.future[row][slice(None) if nodes is None else nodes] / mass
                if nodes is not None:
                    values = values.clip(-1e38, 1e38).astype(np.float32)
                self._kept[stop] = values, nodes, block.log_future[row] + log(mass)
                self._room -= values.nbytes
        self._room = -largest(comm, -self._room)

    def _listed(self, mask: np.ndarray | None) -> np.ndarray | None:
        """The nodes of a mask, in a list that the stops on one window share."""
        if mask is None:
            return None
        if (key := np.packbits(mask).tobytes()) not in self._windows:
            self._windows[key] = np.flatnonzero(mask).astype(np.int32)
            self._room -= self._windows[key].nbytes + len(key)
        return self._windows[key]

    def future(self, stop: int) -> Scaled:
        """q after the stop's weights, at this rank's nodes."""
        if stop >= self.last:
            return self.sweep.one, 0.0
        if stop in self._kept:
            values, nodes, scale = self._kept[stop]
            future = np.zeros(len(self.sweep.space.alive))
            future[slice(None) if nodes is None else nodes] = values
            return future, scale
        if stop not in self._recent:
            self._recent = {}
            known = next(later for later in range(stop, self.last + 1) if later in self._kept or later == self.last)
            for later in range(known, stop, -1):
                values, scale = self.arrival(later)
                values = self.sweep.flow.advance(int(self._firsts[later]), values, False)
                if (later - 1) % self._stride == 0:  # a resumed run has none of these
                    self._kept[later - 1], self._recent = (
                        (values, None, scale),
                        self._recent if later - 1 == stop else {},
                    )
                self._recent[later - 1] = values, scale
        return self._recent[stop]

    def arrival(self, stop: int) -> Scaled:
        """q times the stop's weights."""
        sweep = self.sweep
        values, scale = self.future(stop)
        if sweep.problem.end and stop == self.last:
            values = np.ones_like(values)
        weights, shifts = sweep.timeline.weights(sweep.space, self.events(stop))
        values = values * weights.prod(0)
        peak = largest(sweep.space.comm, abs(values).max(initial=0)) or 1.0
        return values / peak, scale + shifts.sum() + log(peak)
