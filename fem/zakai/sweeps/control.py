"""Error control: solve at two resolutions, and refine where the coarser one is rough until they agree.

The reported run is the finer in everything at once: degree, time step, series, windows and the width of an open box.
Its distance from the coarser run estimates the coarser one's error, and so bounds its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, sqrt

import numpy as np

from zakai.descriptions.field import AXES
from zakai.descriptions.model import Diffusion
from zakai.descriptions.solver import Solver
from zakai.errors import InputError, Refusal
from zakai.operators.layout import BoxLayout
from zakai.operators.space import Unseen
from zakai.sweeps import excerpts
from zakai.sweeps.flow import Flow
from zakai.sweeps.monitor import Monitor
from zakai.sweeps.problem import Problem
from zakai.sweeps.refinement import Refinement, log
from zakai.sweeps.resolution import Resolution, first_resolution, is_fixed, understatement
from zakai.sweeps.restart.checkpoint import Search, searching
from zakai.sweeps.sweep import Sweep

ROUNDS = 30
ROUNDING = 1e-14  # allowed for each event
ACCEPT = 0.8  # the share of the tolerance within which the two runs must agree
UNFORESEEN = 7.0  # e-folds of surprise beyond what a run was prepared for, past which it is run again


@dataclass(frozen=True)
class Difference:
    """How far apart two answers are, in the units of the tolerance; `times` are where most, worst first.

    Excerpts also need the distance on each of the reported `rows`.
    """

    error: float
    times: tuple[float, ...] = ()
    rows: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Converged[T]:
    """An answer, its estimated error, the sweep and resolution that gave it, and any coarser one that agreed."""

    answer: T
    error: float
    sweep: Sweep
    resolution: Resolution
    coarse: Resolution | None = None
    parts: Sequence[T] = ()  # answers on stretches of the series, which replace its rows there


def converge[T](
    problem: Problem,
    solver: Solver,
    solve: Callable[[Sweep], T],
    compare: Callable[[T, T], Difference],
    start: Resolution | None = None,
    once: bool = False,
    scout: bool = False,
    stretches: float = 0.0,
) -> Converged[T]:
    """The answer that `solve` takes from a sweep, within the solver's tolerance, or a refusal. Collective.

    `compare` takes the coarser answer first. `start` is a resolution for the first checking run. `once` says that
    `solve` approximates nothing itself, so that one run will do if the sweep can bound its own error. To `scout` is
    to stop at the first checking run that looks smooth, whose error is then unknown. If `solve` and `compare` also
    serve for a stretch of a series, `stretches` is the most error that the answer may keep where it is replaced.
    """
    with searching(problem, solver, solve) as search:
        control = Control(problem, solver, solve, compare, start or first_resolution(problem, solver))
        if stretches and not is_fixed(problem, solver):
            control.allow(stretches)
        if once and problem.exact and ROUNDING * len(problem.reported) < 0.1 * solver.tolerance:
            return control.once()
        return control.as_given() if is_fixed(problem, solver) else control.adapt(search, scout)


class Control[T](Refinement):
    """The search for a resolution. A checkpoint holds its plain attributes: all that one round tells the next.

    `ends` are given if the problem is a stretch of a longer one.
    """

    def __init__(
        self,
        problem: Problem,
        solver: Solver,
        solve: Callable[[Sweep], T],
        compare: Callable[[T, T], Difference],
        resolution: Resolution,
        ends: excerpts.Ends | None = None,
    ) -> None:
        super().__init__(solver, resolution)
        self.problem, self.solve, self.compare, self.ends = problem, solve, compare, ends
        self.stretches, self.waited = 0.0, 0

    def allow(self, stretches: float) -> None:
        """Solve the hard stretches on their own, if the series is long; the rest may then be coarser."""
        if excerpts.is_long(self.problem, self.resolution) and not self._cut:
            self.stretches, self.smooth = stretches, self.problem.model.dimension * self.smooth
            if isinstance(self.resolution.layout, BoxLayout):
                self.resolution = replace(self.resolution, depth=self.resolution.depth - 1.5)

    def once(self) -> Converged[T]:
        """Solve a problem in which only series are cut short."""
        sweep, answer = self._run(self.resolution, final=True, watch=True)
        if sweep.trouble is not None:
            self.mend(sweep, slack=1)
        return Converged(answer, sweep.doubt + ROUNDING * len(sweep.timeline), sweep, self.resolution)

    def as_given(self) -> Converged[T]:
        """Solve at a fixed resolution, and estimate the error from a finer one."""
        try:
            sweep, answer = self._run(self.resolution, final=True, watch=True)
            check, finer = self._run(self.resolution.finer(), final=False)
        except Unseen as unseen:
            raise InputError(f"{unseen}, or more cells") from None
        assert sweep.monitor
        for when in (run.timeline.name(run.trouble) for run in (sweep, check) if run.trouble is not None):
            raise Refusal(f"the law breaks down at {when} at this resolution; add cells, or give only a tolerance")
        error = self.compare(answer, finer).error
        if sweep.monitor.spill.max() > max(self.tolerance, 10 * error):
            raise Refusal("the law reaches an open side of the box; widen the box, or give only a tolerance")
        return Converged(answer, max(error, sweep.monitor.spill.max()), sweep, self.resolution)

    def adapt(self, search: Search, scout: bool = False) -> Converged[T]:
        """Refine until two runs agree."""
        earlier, aim, long = None, ACCEPT * self.tolerance, bool(self.stretches)
        if not search.resume(self):
            self._pilot()
        for _ in range(ROUNDS):
            search.round(self, linked=earlier is not None and self._cut)
            rough, coarse = self._run(self.resolution, final=False, watch=True)
            self.resolution = self.resolution.informed(rough, doubt=True)
            if self.mend(rough, (8 if long else 2.5) * 1.5**self.waited):
                self.waited += 1
                continue
            self.resolution = self.resolution.informed(rough)
            if rough.flow.unforeseen.max() > 3 * UNFORESEEN or rough.overdrawn > (4 if long else 0.7) * UNFORESEEN:
                continue
            if scout:
                return Converged(coarse, np.inf, rough, self.resolution, self.resolution)
            assert rough.monitor
            watch = long or rough.monitor.harm.max() > self.spill  # what passed for ripples must fade
            sweep, fine = self._run(self.resolution.finer(), final=True, watch=watch, cells=False)
            found, self.resolution = self._distance(coarse, fine, sweep), self.resolution.informed(sweep)
            if found.error <= aim and self._cut:  # two degrees may miss a jump alike, so other cells must agree too
                again = Difference(2 * self.tolerance) if earlier is None else self._distance(earlier, fine, sweep)
                found = max(found, again, key=lambda difference: difference.error)
            log.info("%d unknowns: difference %.2g", sweep.space.size, found.error)
            if sweep.monitor and not long and found.error <= aim < sweep.monitor.harm.max():
                if self.widen(rough.monitor, sweep.monitor):
                    continue
                found = Difference(sweep.monitor.harm.max())
            parts, found = self._stretches(found, rough, sweep, fine) if long else ([], found)
            if found.error <= aim:
                return Converged(fine, found.error, sweep, self.resolution.finer(), self.resolution, parts)
            earlier = fine if sweep.trouble is None else None
            self._blame(found, rough, coarse, sweep, fine)
        raise self.refusal(f"{ROUNDS} rounds of refinement")

    def _pilot(self) -> None:
        """Adapt to the start of a long series that no run has seen yet, which costs little."""
        if self.problem.model.states or self.ends or self.resolution.surprises or len(self.problem.reported) < 100:
            return
        for attempt in range(8):
            sweep = self._sweep(self.resolution, False)
            until = max(len(sweep.timeline) // 25, 16)
            sweep.monitor = Monitor(sweep.space, sweep.timeline, events=until)
            self._guard(lambda: list(map(id, sweep.forward(until=until))), self.resolution)  # noqa: B023
            self.resolution = self.resolution.informed(sweep, until, doubt=True)
            if not self.mend(sweep, slack=(2.5 if self.stretches else 1.5) * 1.5**attempt, pilot=True):
                return

    def _blame(self, found: Difference, rough: Sweep, coarse: T, sweep: Sweep, fine: T) -> None:
        """Refine after two runs disagreed: in time, in space, or in both."""
        resolution, aim, in_space = self.resolution, 0.4 * self.tolerance, found.error
        where = f" at {self.problem.observations.clock.name(found.times[0])}" if found.times else ""
        self.cause, self.focus = f"the error{where} is still {found.error:.2g}", np.append(self.focus, found.times)
        if (self.problem.varying or self.problem.continuous) and np.isfinite(found.error):
            check, between = self._run(replace(resolution, split=2 * resolution.split), final=False)
            in_time, in_space = self._distance(coarse, between, check).error, self._distance(between, fine, sweep).error
            if in_time > aim:
                self.adopt(replace(resolution, split=ceil(resolution.split * min(1.2 * sqrt(in_time / aim), 16))))
                if in_space < aim:
                    return
        self.tighten(in_space, rough, sweep)

    def _stretches(self, found: Difference, rough: Sweep, sweep: Sweep, fine: T) -> tuple[list[T], Difference]:
        """Solutions of the hard stretches of a long series, and the finer run's error elsewhere."""
        if found.rows is None:
            return [], found
        aim, finest = ACCEPT * self.tolerance, excerpts.finest(self.resolution, sweep)
        space, flows = cache(lambda: finest.layout.space(finest.degree)), list[Flow]()

        def solve(problem: Problem, ends: excerpts.Ends, doubt: float) -> tuple[T, np.ndarray]:
            ends.give(third := self._guard(lambda: finest.sweep(problem, self.solver, False, space()), finest))
            if flows:
                third.flow.inherit(flows.pop())
            part = self._guard(lambda: self.solve(third), finest)
            flows.append(third.flow)
            errors = self._distance(fine, part, third).rows
            if errors is None or not excerpts.settles(doubt, errors.max(), aim):
                near = (
                    errors is not None and errors.max() < 10 * aim
                )  # then one more degree will do; else cells must change
                start = replace(finest, inset=True, degree=finest.degree - (not near))
                part = Control(problem, self.solver, self.solve, self.compare, start, ends).adapt(Search()).answer
                errors = self.problem.comm.bcast(self.compare(fine, part).rows)
            log.info("from %s, %d rows: error %.2g", third.timeline.name(0), len(errors), errors.max())
            return part, errors

        parts, error = excerpts.mend(rough, sweep, found.rows, aim, self.stretches, solve)
        for flow in flows:
            flow.release()
        log.info("%d stretches solved again: error %.2g", len(parts), error)
        return parts, replace(found, error=error if error <= aim else min(max(found.error / 3, 1.5 * aim), 10 * aim))

    def _distance(self, coarse: T, fine: T, sweep: Sweep) -> Difference:
        if sweep.trouble is not None:
            return Difference(np.inf, (sweep.timeline.time[sweep.trouble],))
        if (unforeseen := sweep.flow.unforeseen).max() > UNFORESEEN:  # both runs may have left out the same tail
            return Difference(2 * self.tolerance, (sweep.timeline.time[unforeseen.argmax()],))
        if sweep.overdrawn > UNFORESEEN and sweep.problem is self.problem:
            return Difference(2 * self.tolerance)
        with np.errstate(all="ignore"):
            found = self.problem.comm.bcast(self.compare(coarse, fine))  # ranks that each solve alone must agree
        factor = understatement(self.problem.model, sweep.space, sweep.flow.values(len(sweep.timeline) - 1))
        error = float(np.nan_to_num(factor * found.error, nan=np.inf, posinf=np.inf))
        return Difference(error, found.times, None if found.rows is None else factor * found.rows)

    @property
    def _cut(self) -> bool:
        """Whether a formula may jump inside a cell."""
        axes, model = set(AXES[: self.problem.model.dimension]), self.problem.model
        constants = model.parameters if isinstance(self.resolution.layout, BoxLayout) else None
        return not model.states and any(f.jumps_in(axes, constants) for e in self.problem.fields for f in e.formulas)

    def _run(self, resolution: Resolution, final: bool, watch: bool = False, cells: bool = True) -> tuple[Sweep, T]:
        sweep = self._sweep(resolution, final)
        if watch:
            near = np.searchsorted(sweep.timeline.time, self.focus)[:, None] + np.arange(-2, 2)
            sweep.monitor = Monitor(sweep.space, sweep.timeline, near.clip(0, len(sweep.timeline) - 1).ravel())
            sweep.monitor.cells = cells
        if final and self.stretches:
            sweep.marks = excerpts.marks(sweep)
        sweep.lenient = bool(self.stretches) and not final and self.best == np.inf and not len(self.focus)
        if self.ends:
            self.ends.give(sweep)
        answer = self._guard(lambda: self.solve(sweep), resolution)
        sweep.flow.release()
        if depth := sweep.deeper():
            self.resolution = replace(self.resolution, depth=depth)
            return self._run(replace(resolution, depth=depth), final, watch, cells)
        return sweep, answer

    def _sweep(self, resolution: Resolution, final: bool) -> Sweep:
        while True:
            try:
                return self._guard(lambda: resolution.sweep(self.problem, self.solver, final), resolution)  # noqa: B023
            except Unseen:
                fixed = is_fixed(self.problem, self.solver) or self.problem.model.states
                if fixed or resolution.layout.unknowns(resolution.degree) > 1e5:
                    raise
                self.resolution = resolution = replace(resolution, layout=resolution.layout.halved())

    def _guard[R](self, job: Callable[[], R], resolution: Resolution) -> R:
        """Do a job; a formula that fails only where the box has been widened is not bad input."""
        try:
            with np.errstate(over="ignore", invalid="ignore", under="ignore"):
                return job()
        except InputError as error:
            layout, model = resolution.layout, self.problem.model
            if isinstance(error, Unseen) or not isinstance(layout, BoxLayout) or not isinstance(model, Diffusion):
                raise
            if all(
                low <= edges[0] and edges[-1] <= high for edges, (low, high) in zip(layout.edges, model.domain.bounds)
            ):
                raise
            raise Refusal(
                f"the law reaches an open side of the box, which cannot be widened ({error}); "
                "make that side reflecting or absorbing, or define the model beyond it"
            ) from None
