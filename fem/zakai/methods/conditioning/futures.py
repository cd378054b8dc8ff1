"""Gathers the backward sweep's H at probes, with the control σᵀ∇log H, and shows error control where they need cells."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from zakai.descriptions.field import Values, numbers
from zakai.descriptions.model import Diffusion, Model, Point
from zakai.errors import InputError
from zakai.operators.space import Space
from zakai.parallel import largest, total
from zakai.sweeps.block import Block
from zakai.sweeps.monitor import Monitor
from zakai.sweeps.problem import Problem
from zakai.sweeps.sweep import Sweep
from zakai.sweeps.timeline import Timeline

MAX_PROBED = 2e7  # times × probes
LOOKS = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 15 / 16])  # shares of its time at which a scout is watched


def as_probes(model: Model, probes: Any) -> np.ndarray:
    """Points of the state space, of shape (m, d)."""
    points = numbers(() if probes is None else probes, "probes")
    if points.size and points.shape[1:] != (model.dimension,) and (points.ndim > 1 or model.dimension > 1):
        raise InputError(
            f"probes: expected a list of points with {model.dimension} coordinates each, got {probes!r:.80}"
        )
    return points.reshape(-1, model.dimension)


def walled(space: Space, points: np.ndarray, label: str) -> list[str]:
    """Those of the points (m, d) that lie on an absorbing wall, in words. Collective."""
    inside = total(space.comm, abs(space.probes(points, label=label)) @ space.alive) if len(points) else np.zeros(0)
    return [", ".join(f"{c:.10g}" for c in point) for point in points[inside < 1e-11]]


class Gauge:
    """Reads a function and its gradient at `points` (m, d), none of which may lie on an absorbing wall. Collective."""

    def __init__(self, space: Space, points: np.ndarray) -> None:
        self._comm, axes = space.comm, [None, *range(0 if space.states else space.dimension)]
        self._rows = [space.probes(points, axis) if len(points) else np.zeros((0, len(space.alive))) for axis in axes]
        for place in walled(space, points, "probes"):
            raise InputError(
                f"probes: ({place}) lies on an absorbing wall, where the drift is infinite; move it inside"
            )

    def __call__(self, function: np.ndarray) -> np.ndarray:
        """The values, then each derivative: of shape (1 + d, m), or (1, m) on a chain."""
        return total(self._comm, np.array([rows @ function for rows in self._rows]))


def steer(model: Diffusion, points: np.ndarray, values: Values, slopes: np.ndarray) -> tuple[np.ndarray, ...]:
    """From ∇log H at points, both (m, d): the control σᵀ∇log H, the drift a + σ·control, and the diagonal of σσᵀ."""
    sigma = model.sigma_at(points.T, values)
    control = np.einsum("ikm,mi->mk", sigma, slopes)
    return control, model.drift_at(points.T, values).T + np.einsum("ikm,mk->mi", sigma, control), (sigma**2).sum(1).T


def drift_errors(coarse: np.ndarray, fine: np.ndarray, spread: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Each drift's error, over ten times its size or over σ²/sd if that is more; the axes, last, are reduced."""
    return (abs(coarse - fine) / np.maximum(10 * abs(fine), spread / sd + 1e-300)).max(-1)


def values_at(problem: Problem, time: float) -> Values:
    """What the model's formulas see at a time."""
    data = problem.observations
    return {**problem.model.parameters, "t": time, **data.covariates(data.columns, time)}


class Futures:
    """H(t, x): the expectation, from x at t, of all later weights. It is read at the `probes` at every reported time.

    `logs` has shape (times, m) and `slopes`, ∇log H, (times, m, d); both are NaN where the sweep's H is not positive.
    `fields` maps the rows in `kept` to H over its largest value, and the logarithm of that. `tails` is how many
    e-folds H lies below its largest value, at the lowest probe or under the filter. All is collective.
    """

    def __init__(self, sweep: Sweep, probes: np.ndarray, kept: Any = ()) -> None:
        self.sweep, self.probes, self._kept = sweep, probes, set(kept)
        count = len(sweep.timeline.reports)
        if count * len(probes) > MAX_PROBED:
            raise InputError(f"probes: {len(probes)} at {count} times are over {MAX_PROBED:.0e} rows; ask for fewer")
        self._gauge = Gauge(sweep.space, probes)
        self.logs, self.tails = np.full((count, len(probes)), np.nan), np.zeros(count)
        self.slopes = np.full((count, *probes.shape), np.nan)
        self.fields: dict[int, tuple[np.ndarray, float]] = {}

    def add(self, block: Block) -> None:
        assert block.future is not None and block.log_future is not None
        timeline, comm = self.sweep.timeline, self.sweep.space.comm
        for row in range(*np.searchsorted(timeline.reports, [block.events.start, block.events.stop])):
            if timeline.reports[row] >= timeline.last:
                self._add_last(row)
                continue
            k = timeline.reports[row] - block.events.start
            peak = largest(comm, abs(block.future[k]).max(initial=0)) or 1.0
            future, scale = block.future[k] / peak, block.log_future[k] + np.log(peak)
            read = self._gauge(future)
            with np.errstate(all="ignore"):
                self.logs[row] = np.log(read[0]) + scale
                if len(read) > 1:
                    self.slopes[row] = np.where(read[0] > 0, read[1:] / read[0], np.nan).T
            usual = total(comm, block.law[k].sum()) / peak
            self.tails[row] = -np.log(abs(read[0]).min(initial=abs(usual), where=read[0] != 0) + 1e-280)
            if row in self._kept:
                self.fields[row] = future, float(scale)

    def _add_last(self, row: int) -> None:
        """Once nothing more is to come H = e^g, which needs no sweep. An end point leaves it without a value."""
        problem, space = self.sweep.problem, self.sweep.space
        values = values_at(problem, problem.finish)

        def g(x: np.ndarray) -> np.ndarray:
            found = problem.terminal(x, values, space.states, allow=-np.inf) if problem.terminal else 0.0
            if problem.end:
                found = np.where((x[0] == np.ravel(problem.end.at)[0]) & (space.states > 0), found, -np.inf)
            return np.broadcast_to(found, x.shape[1:])

        logs = space.sample(g)
        self.logs[row] = g(self.probes.T)
        with np.errstate(all="ignore"):
            if not space.states:
                self.slopes[row] = self._gauge(np.nan_to_num(logs, nan=0, neginf=0))[1:].T
                self.slopes[row, ~np.isfinite(self._gauge(logs)[0] + self.logs[row])] = np.nan
            if row in self._kept and np.isfinite(scale := largest(space.comm, logs.max(initial=-np.inf))):
                self.fields[row] = np.exp(logs - scale), float(scale)

    def steering(self) -> tuple[np.ndarray, ...]:
        """What `steer` gives at every time, for a diffusion."""
        problem = self.sweep.problem
        assert isinstance(problem.model, Diffusion)
        rows = zip(problem.reported.tolist(), self.slopes)
        found = [steer(problem.model, self.probes, values_at(problem, time), slopes) for time, slopes in rows]
        return tuple(np.array(series) for series in zip(*found))

    def errors(self, fine: Futures, sd: np.ndarray) -> np.ndarray:
        """The distance (times, m) from a finer run, in the units of the tolerance, for a law of deviations `sd`."""
        problem, chain = self.sweep.problem, self.sweep.space.states
        errors = abs(self.logs - fine.logs) / (0.5 if chain else np.maximum(abs(fine.logs), 1))
        void = np.isneginf(self.logs) & np.isneginf(fine.logs)  # no path from there meets the condition
        if not chain and len(self.probes):
            (_, drift, spread), last = fine.steering(), fine.sweep.timeline.reports >= fine.sweep.timeline.last
            sd = np.where(sd[:, None] > 0, sd[:, None], np.sqrt(spread * (problem.finish - problem.start)) + 1e-300)
            errors = np.maximum(errors, drift_errors(self.steering()[1], drift, spread, sd))
            void |= last[:, None] & np.isnan(fine.slopes + self.slopes).any(2)
        return np.where(void, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))

    def scout(self, row: int, probe: int) -> None:
        """Add to the sweep's monitor what the conditioned paths from one probe meet: H there depends on no more."""
        sweep, problem, monitor = self.sweep, self.sweep.problem, self.sweep.monitor
        time, point = problem.reported[row], Point(self.probes[probe])
        if monitor is None or sweep.space.states or time >= problem.finish:
            return
        looks = time + (problem.finish - time) * LOOKS
        problem = replace(problem, model=problem.model.replace(prior=point), times=np.r_[time, looks])
        timeline = Timeline(problem, sweep.timeline.gap.max())
        timeline.moved = past = int(timeline.reports[np.searchsorted(problem.reported, time)]) + 1
        timeline.gap[:past], timeline.span[:past], timeline.row[:past] = 0, 0, -1
        surprise = np.full(len(timeline), max(self.tails[row] / 2, 2.0))
        scout = Sweep(sweep.space, timeline, sweep.flow.depth, sweep.solver, surprise, final=False)
        scout.flow.windowed = False
        for _ in scout.forward(keep=True):
            pass
        scout.monitor = Monitor(sweep.space, timeline, np.searchsorted(timeline.time, looks))
        for _ in scout.backward():
            pass
        for name in "roughness", "spill", "beside":
            setattr(monitor, name, np.maximum(getattr(monitor, name), getattr(scout.monitor, name)))
