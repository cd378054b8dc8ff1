"""The Doob transform: the paths of a model, weighed by exp(∫f dt + g), by an end point, and by staying inside."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zakai.descriptions.field import AXES, Field, number, numbers
from zakai.descriptions.model import Model, Point
from zakai.descriptions.solver import Solver
from zakai.errors import InputError, Refusal
from zakai.methods.conditioning.futures import Futures, as_probes, walled
from zakai.methods.conditioning.results import Conditioned
from zakai.methods.moments import Moments, difference
from zakai.methods.paths import check_request
from zakai.methods.paths.stops import Stops
from zakai.operators.layout import BoxLayout
from zakai.sweeps.control import ACCEPT, Converged, Difference, converge
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import Resolution, first_resolution, is_fixed
from zakai.sweeps.sweep import Sweep

TIMES = 21  # reported, if none are asked for
SCOUTS = 3  # probes a round whose paths are followed, to find where they need cells
DEEPEST = 600.0  # e-folds


def condition(
    model: Model,
    horizon: float,
    *,
    terminal: Any = None,
    running: Any = None,
    end: Any = None,
    times: Any = (),
    probes: Any = None,
    fields: int = 20,
    paths: int = 0,
    seed: int = 0,
    tolerance: float | None = None,
    solver: Solver | None = None,
) -> Conditioned:
    """The model's paths up to the time `horizon`, weighed by exp(∫running dt + terminal). Collective.

    H solves (∂_t + 𝒜 + running)H = 0 with H = e^terminal at the horizon and H = 0 on absorbing walls. The conditioned
    process has the drift a + σσᵀ∇log H, or on a chain the rates A_ij H_j/H_i, and starts from prior·H. A `terminal` of
    −inf outside a region makes the paths end in it, and `end` makes them end at a point. Laws are reported at `times`,
    by default 21 even ones, with H and the drift at the `probes`; `fields` caps the times at which all of H is kept.
    So many `paths` are drawn with the `seed`, at the start and at `times`.
    """
    began, solver = time.perf_counter(), Solver.of(solver, tolerance)
    start, horizon = model.start or 0.0, number(horizon, "horizon")
    if horizon <= start:
        raise InputError(f"horizon: {horizon:g} must come after the start, {start:g}")
    times = np.unique(numbers(times, "times"))
    times = times if len(times) else np.linspace(start, horizon, TIMES)
    problem = Problem(
        model,
        times=np.append(times, start),
        horizon=horizon,
        running=None if running is None else Field(running, "running"),
        terminal=None if terminal is None else Field(terminal, "terminal"),
        end=None if end is None else model.law(end if isinstance(end, Point) else Point(end), "end"),  # type: ignore[arg-type]
    )
    check_request(paths, seed, len(problem.reported) * model.dimension)
    found, drawn = transform(problem, solver, as_probes(model, probes), fields, paths=paths > 0), None
    if found.answer.stops:
        from zakai.methods.paths.sampling import follow

        drawn = follow(found.answer.stops, found.resolution.layout, found.answer.moments.law(), paths, seed)
    return Conditioned(found, solver, times, time.perf_counter() - began, drawn)


@dataclass(frozen=True, eq=False)
class Transform:
    """What one run gives: the law of the weighed paths, and H."""

    moments: Moments
    futures: Futures
    stops: Stops | None = None


def transform(
    problem: Problem,
    solver: Solver,
    probes: np.ndarray,
    fields: int = 0,
    start: Resolution | None = None,
    paths: bool = False,
) -> Converged[Transform]:
    """A problem's smoother, and its H at the probes (m, d), to the solver's tolerance. Collective."""
    tails = np.zeros(len(problem.reported))  # as the latest run found them

    def solve(sweep: Sweep) -> Transform:
        _require_possible(sweep)
        _deepen(sweep, tails)
        moments = Moments(sweep, fields=fields)
        futures = Futures(sweep, probes, moments.kept)
        stops = Stops(sweep) if paths and sweep.final else None
        for _ in sweep.forward(keep=True):
            pass
        for block in sweep.backward() if sweep.trouble is None else ():
            moments.add(block)
            futures.add(block)
            if stops:
                stops.add(block)
        tails[:] = np.nan_to_num(futures.tails)
        return Transform(moments, futures, stops)

    def compare(coarse: Transform, fine: Transform) -> Difference:
        found = difference([coarse.moments], [fine.moments])
        errors = coarse.futures.errors(fine.futures, fine.moments.sd)
        for _ in range(min(SCOUTS, len(probes))):
            row, probe = divmod(int(errors.argmax()), len(probes))
            found = replace(found, error=float(np.maximum(found.error, errors[row, probe])))
            if errors[row, probe] > ACCEPT * solver.tolerance and not is_fixed(problem, solver):
                found = replace(found, times=(problem.reported[row], *found.times))
                coarse.futures.scout(row, probe)
            errors[:, probe] = 0
        return found

    return converge(problem, solver, solve, compare, start or around(problem, solver, probes))


def around(problem: Problem, solver: Solver, probes: np.ndarray) -> Resolution:
    """The first resolution, with a box's open sides well clear of the probes."""
    resolution = first_resolution(problem, solver)
    layout = resolution.layout
    if not isinstance(layout, BoxLayout) or not len(probes) or is_fixed(problem, solver):
        return resolution
    bounds = np.array([edges[[0, -1]] for edges in layout.edges])
    opens = [[layout.boundary[f"{axis}_{side}"] == "open" for side in ("min", "max")] for axis in AXES[: len(bounds)]]
    margins = np.c_[probes.min(0) - bounds[:, 0], bounds[:, 1] - probes.max(0)]
    return replace(resolution, layout=layout.widened((0.1 * np.diff(bounds) - margins).clip(0) * opens))


def _require_possible(sweep: Sweep) -> None:
    for label, point in ("prior", sweep.problem.model.prior), ("end", sweep.problem.end):
        for place in walled(sweep.space, np.array([point.at]), label) if isinstance(point, Point) else ():
            raise Refusal(
                f"{label}: ({place}) lies on an absorbing wall, which no surviving path touches; move it inside"
            )


def _deepen(sweep: Sweep, tails: np.ndarray) -> None:
    """Make a sweep resolve H where the filter has no mass, down to `tails` e-folds below its peak at each time."""
    flow, timeline, problem = sweep.flow, sweep.timeline, sweep.problem
    flow.windowed = False
    if sweep.space.states and problem.horizon is not None:
        flow.surprise[:] = DEEPEST
        return
    # A tail is made by all the steps that follow, each of which bears a share.
    left = np.maximum(problem.finish - problem.reported, 1e-300)
    since = np.searchsorted(problem.reported, timeline.time - timeline.gap / 2).clip(1) - 1
    shares = np.sqrt(timeline.gap) * np.maximum.accumulate(tails / np.sqrt(left))[since]
    flow.surprise[:] = np.maximum(flow.surprise, np.maximum(shares, tails[since] / 4).clip(max=DEEPEST))
