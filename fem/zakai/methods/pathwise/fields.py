"""The pathwise form of smoothing, and the optimal control problem that the smoother solves.

With z = ∫dZ/r², the fields μ = log p − h·z and λ = log q + h·z solve equations in which z is only a coefficient:

     ∂μ/∂t = e^(−μ − h·z) 𝒜† e^(μ + h·z) − ½|h/r|²,    μ = log prior at the start,
    −∂λ/∂t = e^(−λ + h·z) 𝒜 e^(λ − h·z) − ½|h/r|²,     λ = h·z at the end.

Both come from the two sweeps, in logarithms, so e^(h·z) is never formed.
"""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from zakai.descriptions.model import Model, Point
from zakai.descriptions.observations import Path
from zakai.descriptions.solver import Solver
from zakai.errors import InputError
from zakai.methods.conditioning.transform import TIMES, Transform, transform
from zakai.methods.conditioning.futures import LOOKS, Futures, as_probes, values_at
from zakai.methods.conditioning.results import Conditioned, whole
from zakai.parallel import largest, total
from zakai.sweeps.block import Block
from zakai.sweeps.control import Converged
from zakai.sweeps.problem import Problem
from zakai.sweeps.sweep import Sweep
from zakai.sweeps.timeline import Timeline


def pathwise(
    model: Model,
    observations: Path,
    *,
    times: Any = (),
    probes: Any = None,
    fields: int = 21,
    tolerance: float | None = None,
    solver: Solver | None = None,
) -> Pathwise:
    """The smoother of a path Z as μ, λ and an optimal control, at `times`: by default, up to 21 of the data's. Collective.

    They are within the tolerance at the `probes`; `fields` caps the number of times at which they are kept whole.
    """
    began, solver = time.perf_counter(), Solver.of(solver, tolerance)
    start, data = start_of(model, observations), observations.times
    times = np.unique(observations.clock.numbers(times))
    times = times if len(times) else np.unique(data[np.linspace(0, len(data) - 1, TIMES).round().astype(int)])
    problem = Problem(model, observations, np.append(times, start))
    found = transform(problem, solver, as_probes(model, probes), times, fields, Pair)
    return Pathwise(found, solver, times, time.perf_counter() - began)


def start_of(model: Model, observations: Path) -> float:
    """When the prior holds, for observations that must be a path with data."""
    if not isinstance(observations, Path) or not observations.observed.any():
        raise InputError("observations: expected a Path with two rows or more; for samples, use `smooth`")
    return Problem(model, observations).start


class Pair(Futures):
    """The futures q, and the unnormalised filter p likewise: `past_logs`, `past_fields` and `past_tails`."""

    def __init__(self, sweep: Sweep, probes: np.ndarray, rows: np.ndarray, fields: int) -> None:
        super().__init__(sweep, probes, rows, fields)
        self.past_logs, self.past_tails = np.full_like(self.logs, np.nan), np.zeros(len(self.logs))
        self.past_fields: dict[int, tuple[np.ndarray, float]] = {}
        self._scale = 0.0

    def deepen(self, earlier: Futures | None) -> None:
        super().deepen(earlier)
        if isinstance(earlier, Pair):
            problem, timeline, surprise = self.sweep.problem, self.sweep.timeline, self.sweep.flow.surprise
            until = np.searchsorted(problem.reported, timeline.time - timeline.gap / 2).clip(max=len(self.logs) - 1)
            paces = earlier.past_tails / np.sqrt(np.maximum(problem.reported - problem.start, 1e-300))
            shares = np.sqrt(timeline.gap) * np.maximum.accumulate(paces[::-1])[::-1][until]
            surprise[:] = np.maximum(surprise, np.maximum(shares, earlier.past_tails[until] / 4))

    def foresee(self, block: Block) -> None:
        sweep, space, events = self.sweep, self.sweep.space, slice(block.events.start, block.events.stop)
        scales = self._scale + np.cumsum(np.log(sweep.totals[events]) + sweep.shifts[events])
        self._scale = scales[-1]
        for row, k in self._within(block):
            if sweep.timeline.reports[row] < sweep.timeline.moved:
                self._add_first(row)
                continue
            density = block.density(space, np.array([k]))[0]
            peak = largest(space.comm, abs(density).max(initial=0)) or 1.0
            read, scale = self._gauge(density / peak)[0], scales[k] + np.log(peak)
            with np.errstate(all="ignore"):
                self.past_logs[row] = np.log(read) + scale
            self.past_tails[row] = self._tail(row, read, 1.0)
            if row in self._kept:
                self.past_fields[row] = density / peak, float(scale)

    def _add_first(self, row: int) -> None:
        """At the start p is the prior, which on a continuum has no density if it is a point."""
        space, problem = self.sweep.space, self.sweep.problem
        prior, values, density = problem.model.prior, values_at(problem, problem.start), self.sweep.initial
        if space.states:
            read = self._gauge(density)[0]
        elif isinstance(prior, Point):
            self.past_logs[row] = -np.inf
            return
        else:
            mass = total(space.comm, space.load(lambda x: np.broadcast_to(prior(x, values), x.shape[1:])).sum())
            read, density = prior(self.probes.T, values) / mass, space.interpolate(prior, values) / mass
        with np.errstate(divide="ignore"):
            self.past_logs[row] = np.log(read)
        if row in self._kept:
            self.past_fields[row] = density, 0.0

    def errors(self, fine: Futures, sd: np.ndarray) -> np.ndarray:
        assert isinstance(fine, Pair)
        first = fine.sweep.timeline.reports < fine.sweep.timeline.moved
        self._past_errors = self._log_errors(self.past_logs, fine.past_logs, first)
        return np.maximum(super().errors(fine, sd), self._past_errors)

    def scout(self, row: int, probe: int) -> None:
        """The paths that end at the probe count too, since p there depends on them."""
        super().scout(row, probe)
        problem, time = self.sweep.problem, self.sweep.problem.reported[row]
        if time > problem.start and not self.sweep.space.states:
            looks = time - (time - problem.start) * LOOKS
            problem = replace(problem, end=Point(self.probes[probe]), times=np.r_[looks, time])
            timeline = Timeline(problem, self.sweep.timeline.gap.max())
            timeline.last = int(timeline.reports[np.searchsorted(problem.reported, time)])
            for name in "time", "gap", "span", "row":
                setattr(timeline, name, getattr(timeline, name)[: timeline.last + 1])
            self._watch(timeline, looks, self.past_tails[row])


class Pathwise(Conditioned):
    """The smoother as a conditioned process, whose H is q, with the pathwise fields `mu` and `lam` (times, probes).

    The smoother is e^(μ + λ − log_evidence). The `value` function of the control problem is −λ, its optimal `control`
    is σᵀ∇(λ − h·z), from the `initial` law prior·e^λ, and its least `cost` is −log_evidence.
    """

    def __init__(self, found: Converged[Transform], solver: Solver, times: np.ndarray, seconds: float) -> None:
        super().__init__(found, solver, times, seconds)
        pair = found.answer.futures
        assert isinstance(pair, Pair)
        self._past_fields, self.cost = pair.past_fields, -self.log_evidence
        tilts = np.array([self._tilt(self.probes.T, row) for row in self._rows])
        self.mu, self.lam = pair.past_logs[self._rows] - tilts, self.log_h + tilts
        self.value = -self.lam

    def fields(self, time: Any) -> tuple[Any, Any]:
        """μ and λ at a kept time, as `dolfinx.fem.Function`s or on a chain as arrays; −inf where p or q is lost. Collective."""
        row = self._row(time, self._past_fields)
        tilt = self.space.sample(lambda x: self._tilt(x, row))
        with np.errstate(divide="ignore"):
            logs = [np.log(field.clip(0)) + scale for field, scale in (self._past_fields[row], self._fields[row])]
        return whole(self.space, logs[0] - tilt), whole(self.space, logs[1] + tilt)

    def probe_table(self) -> dict[str, np.ndarray]:
        return super().probe_table() | {"mu": self.mu.ravel(), "lambda": self.lam.ravel()}

    @cached_property
    def _z(self) -> np.ndarray:
        """∫dZ/r² at each reported time and for each channel, with r as in the middle of each step."""
        problem, data = self.problem, self.problem.observations
        assert isinstance(data, Path)
        gaps, found = np.diff(data.times), []
        for channel, slopes in enumerate(data.slopes[:-1].T):
            rows, rises = np.flatnonzero(~np.isnan(slopes)), np.zeros(len(gaps))
            values = data.row_values(problem.model, rows, data.times[rows] + gaps[rows] / 2)
            noise = data.scale(channel, problem.model, np.zeros((problem.model.dimension, 1)), values)
            rises[rows] = slopes[rows] * gaps[rows] / np.ravel(noise) ** 2
            found.append(np.interp(problem.reported, data.times, np.cumulative_sum(rises, include_initial=True)))
        return np.transpose(found)

    def _tilt(self, x: np.ndarray, row: int) -> np.ndarray:
        """h·z at points (d, n)."""
        problem, tilt = self.problem, np.zeros(x.shape[1])
        values = values_at(problem, problem.reported[row])
        for h, z in zip(problem.observations.h if x.size else (), self._z[row]):
            tilt += z * h(x, values, problem.model.states)
        return tilt
