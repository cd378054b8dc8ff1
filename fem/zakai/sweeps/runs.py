"""Runs of events with nothing weighed between them, which one series can serve at once."""

from dataclasses import dataclass

import numpy as np

from zakai.sweeps.timeline import Timeline

LONGEST, SPAN = 32, 32.0  # events in a run, and its length over that of its first or last gap


@dataclass(frozen=True)
class Run:
    events: range
    span: float


@dataclass(frozen=True, eq=False)
class Passage:
    """A run's vectors, by event: each is `start`, but for its row of `rows` on the `nodes`."""

    order: range
    start: np.ndarray
    nodes: np.ndarray | slice
    rows: np.ndarray

    def after(self, event: int) -> np.ndarray:
        vector = self.start.copy()
        vector[self.nodes] = self.rows[self.order.index(event)]
        return vector


def find_runs(timeline: Timeline) -> dict[int, Run]:
    """The run of each event that is in one."""
    gaps, silent = timeline.gap.tolist(), (timeline.row < 0) & (timeline.span == 0)
    silent[timeline.last] = False
    runs: dict[int, Run] = {}
    for first in np.flatnonzero(silent & (timeline.gap > 0)).tolist():
        if first in runs:
            continue
        stop, length = first + 1, gaps[first]
        while stop < min(len(gaps), first + LONGEST) and silent[stop - 1]:
            if length + gaps[stop] > SPAN * min(gaps[first], gaps[stop]):
                break
            length, stop = length + gaps[stop], stop + 1
        if stop > first + 1:
            runs |= dict.fromkeys(
                range(first, stop), Run(range(first, stop), length / min(gaps[first], gaps[stop - 1]))
            )
    return runs
