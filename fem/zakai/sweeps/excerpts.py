"""Refinement in time: the few hard stretches of a long series are solved again on their own, to the full tolerance.

Two runs differ by the coarser one's error, which is some ten times the finer one's and peaks where that does.
A stretch around a peak begins and ends where they agree, and takes its filter and its future from the finer run
there. Its solution replaces that run's rows, and measures what share of the difference was that run's own error.
Stretches are solved, worst first, until that share of the remaining difference is within the tolerance.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zakai.descriptions.observations import Path
from zakai.operators.layout import BoxLayout
from zakai.operators.space import Space
from zakai.operators.transfer import transfer
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import Resolution
from zakai.sweeps.sweep import Sweep

ROWS = 300  # the fewest rows of a long series
LEAST, SAFETY = 1 / 8, 1.5  # the least share that is believed, and the margin on a measured one
RIPPLE = 1 / 2  # the least on a grid, where one more degree may hardly lessen a ripple that data magnify
USUAL = 1 / 3  # the share of the mean square and of the evidence, which the series and time steps limit
SETTLE = 5  # rows in which data may still magnify the ripples of a law that came from other cells
MOST = 0.3  # of a series; beyond it all is solved again


@dataclass(frozen=True, eq=False)
class Ends:
    """The filter's weights at the start of a stretch and the future at its end, on a space; None at a series' own."""

    space: Space
    law: np.ndarray | None
    future: np.ndarray | None

    def give(self, sweep: Sweep) -> None:
        """Collective."""
        if self.law is not None:
            sweep.initial = transfer(self.law, self.space, sweep.space)
        if self.future is not None:
            sweep.closing = sweep.space.density(transfer(self.space.weights(self.future), self.space, sweep.space))


def is_long(problem: Problem, resolution: Resolution) -> bool:
    """Whether excerpts will pay."""
    model, data = problem.model, problem.observations
    steady = not any(field.names & {"t", *data.columns} for field in model.coefficients)
    long = len(data.times) >= ROWS and problem.horizon is None
    return (
        model.dimension > 1 and long and steady and (isinstance(resolution.layout, BoxLayout) or resolution.degree < 2)
    )


def finest(resolution: Resolution, fine: Sweep) -> Resolution:
    """A third resolution, beyond the `fine` run's, and wider where that spilt."""
    assert fine.monitor
    third, layout = resolution.finer().finer(), resolution.layout
    if not isinstance(layout, BoxLayout):
        return third
    return replace(
        third, layout=layout.widened(0.15 * layout.halves * (fine.monitor.harm > fine.solver.tolerance / 10))
    )


def settles(first: float, second: float, aim: float) -> bool:
    """Whether the last of three runs, `first` and `second` apart, is within the aim."""
    return second <= aim or second <= min(aim / USUAL, first * USUAL / 2)


def marks(sweep: Sweep) -> np.ndarray:
    """The events at which a stretch may begin or end: after every few rows of data."""
    problem, timeline = sweep.problem, sweep.timeline
    events = timeline.reports[np.isin(problem.reported, problem.observations.times)]
    stride = max(8, int(len(events) * sweep.space.size * 16 / (sweep.solver.memory * 1e8 * sweep.space.comm.size)))
    return events[events < timeline.last][stride::stride]


def mend[T](
    coarse: Sweep,
    fine: Sweep,
    distances: np.ndarray,
    aim: float,
    limit: float,
    solve: Callable[[Problem, Ends, float], tuple[T, np.ndarray]],
) -> tuple[list[T], float]:
    """Solutions of stretches, and the error of the `fine` run's other rows; infinite if that cannot reach the `aim`.

    `distances` are each row's from the `coarse` run. `solve` also gives each row's distance from the fine run,
    which must not pass `limit`. Collective.
    """
    assert fine.monitor
    reports, count = fine.timeline.reports, len(distances)
    before = np.append(0, reports[:-1] + 1)  # each row's first event
    doubts = np.maximum(distances, spills := np.maximum.reduceat(fine.monitor.spills, before))
    cuts = np.array([-1, *np.searchsorted(reports, sorted(fine.marked)), count - 1])
    calm = np.array([-1, *(cut for cut in cuts[1:-1] if doubts[cut : cut + SETTLE].max() < aim), count - 1])
    parts, shares, share, left = list[T](), list[float](), 1.0, np.ones(count, bool)

    def around(low: Any, high: Any) -> tuple[Any, Any]:
        """The calm rows just before `low` and from `high` on."""
        return calm[np.searchsorted(calm, np.maximum(low, 0)) - 1], calm[np.searchsorted(calm[:-1], high)]

    needed = np.flatnonzero(LEAST * doubts > aim)
    if np.diff(np.unique(around(needed, needed), axis=1), axis=0).sum() > MOST * count:
        return [], np.inf
    while share * (worst := (doubts * left).max()) > aim:
        first, last = around(*[(doubts * left).argmax()] * 2)
        short = np.array([False, LEAST * spills[first + 1 : last + 1].max() > aim])  # both runs recover alike from that
        while True:
            first, last = around(
                first + 1 - short[0] * (last - first + 1) // 2, last + short[1] * (last - first + 1) // 2
            )
            left[first + 1 : last + 1] = False
            if left.mean() < 1 - MOST:
                return [], np.inf
            part, errors = solve(*_excerpt(fine, first, last), worst)
            if errors.max() > max(limit, aim):
                return [], np.inf
            ends = np.array([errors[:SETTLE].max(), errors[-1]])
            if not (short := (ends > aim) & [first >= 0, last < count - 1]).any():
                break
        shares.append(np.clip(SAFETY * errors.max() / worst, LEAST if fine.space.mass else RIPPLE, 1))
        share = max(shares[-2:]) if LEAST * worst <= aim else 1  # a gross difference says little of the ordinary ones
        parts.append(part)
    evidence = abs((fine.row_evidence - coarse.row_evidence) @ left) / fine.problem.count**0.5
    overall = USUAL * max(evidence, 2.5 * np.sqrt(np.mean((distances * left) ** 2)))
    lost = abs(np.add.reduceat(fine.monitor.losses, before) @ left) / fine.problem.count**0.5
    return parts, max(share * worst, overall, lost)


def _excerpt(sweep: Sweep, first: int, last: int) -> tuple[Problem, Ends]:
    """The problem after one reported row, up to another."""
    problem, data, reports = sweep.problem, sweep.problem.observations, sweep.timeline.reports
    start, finish, model = problem.reported[first] if first >= 0 else -np.inf, problem.reported[last], problem.model
    rows = (data.times <= finish) & (data.times >= start if isinstance(data, Path) else data.times > start)
    columns = {name: column[rows] for name, column in data.columns.items()}
    law, future = sweep.marked.get(reports[first]) if first >= 0 else None, sweep.marked.get(reports[last])
    part = replace(
        problem,
        model=model.replace(start=problem.start) if law is None else model.replace(prior=1.0, start=start),
        observations=data.with_rows(data.times[rows], data.values[rows], columns, data.clock),
        times=problem.times[(problem.times > start) & (problem.times <= finish)],
        horizon=None if future is None else finish,
    )
    return part, Ends(sweep.space, None if law is None else law[0], None if future is None else future[1])
