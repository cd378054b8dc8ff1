"""Error control: solve at two resolutions, and refine where the coarser one is rough until they agree.

The reported run is the finer in everything at once: degree, time step, series, windows and the width of an open box.
Its distance from the coarser run estimates the coarser one's error, and so bounds its own.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from zakai.descriptions.field import AXES
from zakai.descriptions.model import Diffusion
from zakai.descriptions.solver import Solver
from zakai.errors import InputError, Refusal
from zakai.operators.layout import BoxLayout, MeshLayout
from zakai.operators.space import Unseen
from zakai.sweeps import excerpts
from zakai.sweeps.checkpoint import Search, searching
from zakai.sweeps.monitor import Monitor
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import Resolution, best_degree, first_resolution, is_fixed
from zakai.sweeps.sweep import Sweep

ROUNDS = 30
ROUNDING = 1e-14  # allowed for each event
ACCEPT = 0.8  # the share of the tolerance within which the two runs must agree
UNFORESEEN = 7.0  # e-folds of surprise beyond what a run was prepared for, past which it is run again
log = logging.getLogger("zakai")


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
    stretches: bool = False,
) -> Converged[T]:
    """The answer that `solve` takes from a sweep, within the solver's tolerance, or a refusal. Collective.

    `compare` takes the coarser answer first. `start` is a resolution for the first checking run. `once` says that
    `solve` approximates nothing itself, so that one run will do if the sweep can bound its own error. To `scout` is
    to stop at the first checking run that looks smooth, whose error is then unknown. `stretches` says that `solve` and
    `compare` also serve for a stretch of the series.
    """
    with searching(problem, solver, solve) as search:
        control = Control(problem, solver, solve, compare, start or first_resolution(problem, solver))
        if stretches and not is_fixed(problem, solver):
            control.allow_excerpts()
        if once and problem.exact and ROUNDING * len(problem.reported) < 0.1 * solver.tolerance:
            return control.once()
        return control.as_given() if is_fixed(problem, solver) else control.adapt(search, scout)


class Control[T]:
    """The search for a resolution. `smooth` is the roughness that it aims at, and `spill` the error from a box's side."""

    def __init__(
        self,
        problem: Problem,
        solver: Solver,
        solve: Callable[[Sweep], T],
        compare: Callable[[T, T], Difference],
        resolution: Resolution,
        ends: excerpts.Ends | None = None,
    ) -> None:
        self.problem, self.solver, self.solve, self.compare, self.resolution = (
            problem,
            solver,
            solve,
            compare,
            resolution,
        )
        self.tolerance, self.first = solver.tolerance, resolution.layout
        self.smooth, self.spill = 0.5 * solver.tolerance**0.5, 0.4 * solver.tolerance
        self.long, self.ends = False, ends  # whether it may solve stretches on their own, and whether it is one
        self.focus, self.cause, self.best = np.zeros(0), "", np.inf

    def allow_excerpts(self) -> None:
        self.long = excerpts.is_long(self.problem, self.resolution) and not self._cut
        self.smooth *= 2 if self.long else 1

    def once(self) -> Converged[T]:
        """Solve a problem in which only series are cut short."""
        sweep, answer = self._run(self.resolution, final=True, watch=True)
        if sweep.trouble is not None:
            self._mend(sweep, slack=1)
        return Converged(answer, sweep.doubt + ROUNDING * len(sweep.timeline), sweep, self.resolution)

    def as_given(self) -> Converged[T]:
        """Solve at a fixed resolution, and estimate the error from a finer one."""
        try:
            sweep, answer = self._run(self.resolution, final=True, watch=True)
            check, finer = self._run(self.resolution.finer(), final=False)
        except Unseen as unseen:
            raise InputError(f"{unseen.args[0].label}: it is 0 all over these cells; check it, or add cells") from None
        assert sweep.monitor
        if sweep.trouble is not None or check.trouble is not None:
            when = (
                sweep.timeline.name(sweep.trouble) if sweep.trouble is not None else check.timeline.name(check.trouble)
            )  # type: ignore[arg-type]
            raise Refusal(f"the law breaks down at {when} at this resolution; add cells, or give only a tolerance")
        error = self.compare(answer, finer).error
        if sweep.monitor.spill.max() > max(self.tolerance, 10 * error):
            raise Refusal("the law reaches an open side of the box; widen the box, or give only a tolerance")
        return Converged(answer, max(error, sweep.monitor.spill.max()), sweep, self.resolution)

    def adapt(self, search: Search, scout: bool = False) -> Converged[T]:
        """A checkpoint holds this object's plain attributes, so what one round tells the next belongs among them."""
        earlier, self.waited = None, 0
        if not search.resume(self):
            self._pilot()
        for _ in range(ROUNDS):
            search.round(self, linked=earlier is not None and self._cut)
            rough, coarse = self._run(self.resolution, final=False, watch=True)
            self.resolution = self.resolution.informed(rough)
            if self._mend(rough, slack=(8 if self.long else 2.5) * 1.5**self.waited):
                self.waited += 1
                continue
            if scout:
                return Converged(coarse, np.inf, rough, self.resolution, self.resolution)
            sweep, fine = self._run(self.resolution.finer(), final=True, watch=self.long)
            found = self._distance(coarse, fine, sweep)
            if found.error <= ACCEPT * self.tolerance and self._cut:
                # Two degrees may miss a jump inside a cell alike, so other cells must agree too.
                found = (
                    Difference(2 * self.tolerance) if earlier is None else self._distance(earlier, fine, sweep, found)
                )
            log.info("%d unknowns: difference %.2g", sweep.space.size, found.error)
            parts, found = self._mended(found, rough, sweep, fine) if self.long else ([], found)
            if found.error <= ACCEPT * self.tolerance:
                return Converged(fine, found.error, sweep, self.resolution.finer(), self.resolution, parts)
            earlier = fine if sweep.trouble is None else None
            self._tighten(found, rough, coarse, sweep, fine)
        raise self._refusal(f"{ROUNDS} rounds of refinement")

    def _mended(self, found: Difference, rough: Sweep, sweep: Sweep, fine: T) -> tuple[list[T], Difference]:
        """Solutions of the hard stretches of a long series, and the finer run's error elsewhere."""
        assert sweep.monitor
        aim = ACCEPT * self.tolerance

        def solve(problem: Problem, ends: excerpts.Ends) -> tuple[T, np.ndarray]:
            start = replace(self.resolution.informed(sweep).finer(), inset=True, depth=self.resolution.depth + 4)
            control = Control(problem, self.solver, self.solve, self.compare, start, ends)
            part = control.adapt(Search()).answer
            return part, self.problem.comm.bcast(self.compare(fine, part).rows)

        if found.rows is None:
            return [], found
        parts, error = excerpts.mend(rough, sweep, found.rows, aim, solve)
        log.info("%d stretches solved again: error %.2g", len(parts), error)
        failed = max(excerpts.USUAL * max(found.error, sweep.monitor.harm.max()), 1.5 * aim)
        return parts, replace(found, error=error if error <= aim else failed)

    @property
    def _cut(self) -> bool:
        """Whether a formula may jump inside a cell."""
        axes, model = set(AXES[: self.problem.model.dimension]), self.problem.model
        constants = model.parameters if isinstance(self.first, BoxLayout) else None
        return not model.states and any(f.jumps_in(axes, constants) for e in self.problem.fields for f in e.formulas)

    def _run(self, resolution: Resolution, final: bool, watch: bool = False) -> tuple[Sweep, T]:
        sweep = self._sweep(resolution, final)
        if watch:
            near = np.searchsorted(sweep.timeline.time, self.focus)[:, None] + np.arange(-2, 2)
            sweep.monitor = Monitor(sweep.space, sweep.timeline, near.clip(0, len(sweep.timeline) - 1).ravel())
        if final and self.long:
            assert sweep.monitor
            sweep.marks, sweep.monitor.cells = excerpts.marks(sweep), False
        if self.ends:
            self.ends.give(sweep)
        answer = self._guard(lambda: self.solve(sweep), resolution)
        if depth := sweep.deeper():
            self.resolution = replace(self.resolution, depth=depth)
            return self._run(replace(resolution, depth=depth), final, watch)
        return sweep, answer

    def _sweep(self, resolution: Resolution, final: bool) -> Sweep:
        while True:
            try:
                return self._guard(lambda: resolution.sweep(self.problem, self.solver, final), resolution)  # noqa: B023
            except Unseen as unseen:
                if is_fixed(self.problem, self.solver):
                    raise
                if self.problem.model.states or resolution.layout.unknowns(resolution.degree) > 1e5:
                    raise InputError(
                        f"{unseen.args[0].label}: it is 0 all over the domain, as far as can be seen; check the "
                        "formula, or give a point"
                    ) from None
                self.resolution = resolution = replace(resolution, layout=resolution.layout.halved())

    def _guard[R](self, job: Callable[[], R], resolution: Resolution) -> R:
        """Do a job; a formula that fails only where the box has been widened is not bad input."""
        try:
            with np.errstate(over="ignore", invalid="ignore", under="ignore"):
                return job()
        except InputError as error:
            layout, model = resolution.layout, self.problem.model
            if not isinstance(layout, BoxLayout) or not isinstance(model, Diffusion):
                raise
            if all(
                low <= edges[0] and edges[-1] <= high for edges, (low, high) in zip(layout.edges, model.domain.bounds)
            ):
                raise
            raise Refusal(
                f"the law reaches an open side of the box, which cannot be widened ({error}); "
                "make that side reflecting or absorbing, or define the model beyond it"
            ) from None

    def _pilot(self) -> None:
        """Adapt to the start of a long series, which costs little."""
        if self.problem.model.states or self.ends or len(self.problem.reported) < 100:
            return
        for attempt in range(8):
            sweep = self._sweep(self.resolution, False)
            until = max(len(sweep.timeline) // 25, 16)
            sweep.monitor = Monitor(sweep.space, sweep.timeline, events=until)
            self._guard(lambda: list(map(id, sweep.forward(until=until))), self.resolution)  # noqa: B023
            self.resolution = self.resolution.informed(sweep, until)
            if not self._mend(sweep, slack=1.5 * 1.5**attempt, margin=0.6):
                return

    def _mend(self, sweep: Sweep, slack: float, margin: float = 1.0) -> bool:
        """Adapt to a run that is plainly too coarse; False if it is not."""
        monitor, timeline, resolution = sweep.monitor, sweep.timeline, self.resolution
        assert monitor
        excess, room = (
            monitor.roughness / (margin * self.smooth),
            self._room(
                monitor, margin**4 * (np.inf if self.long and margin == 1 and monitor.spills.mean() < self.spill else 1)
            ),
        )
        log.info(
            "%d unknowns: roughness %.2g for %.2g, spill %.2g%s", sweep.space.size, monitor.roughness.max(), self.smooth,
            monitor.spill.max(), "" if sweep.trouble is None else f", broken at {timeline.name(sweep.trouble)}",
        )  # fmt: skip
        if sweep.trouble is None and excess.max() <= slack and not room.any():
            return bool(margin == 1 and sweep.flow.unforeseen.max() > 3 * UNFORESEEN)
        self.cause = f"the law is too sharp at {timeline.name(monitor.worst)}"
        if room.any():
            self.cause = "the law keeps reaching an open side of the box"
        if sweep.trouble is not None:
            self.cause = f"the data at {timeline.name(sweep.trouble)} are impossible, or too far in the model's tail"
            if timeline.problem.horizon is not None:
                self.cause = f"the condition at {timeline.name(sweep.trouble)} is impossible, or too unlikely"
            if sweep.space.states or (monitor.blind and sweep.space.size > 50_000):
                raise self._refusal("")
            self.focus = np.append(self.focus, timeline.time[sweep.trouble])
            if not sweep.space.alive.all() and excess.max() <= slack:  # all may have been absorbed in one step
                gap = timeline.gap[sweep.trouble] and max(timeline.gap[sweep.trouble], timeline.gap.max() / 4)
                resolution = replace(resolution, step=min(resolution.step, gap / 4 or np.inf))
            if monitor.blind or excess.max() <= slack:
                self._adopt(replace(resolution, layout=resolution.layout.halved(), depth=resolution.depth + 2), room)
                return True
        elif excess.max() <= slack:
            excess = excess.clip(max=1)
        resolution = self._refined(resolution, excess, monitor, room)
        if margin < 1 and isinstance(resolution.layout, BoxLayout):  # the law will yet wander further
            resolution = replace(resolution, layout=resolution.layout.evened())
        self._adopt(resolution, room)
        return True

    def _room(self, monitor: Monitor, margin: float = 1.0) -> np.ndarray:
        """How far to move each side of a box. Ripples on coarse cells are no reason to."""
        layout = self.resolution.layout
        if not isinstance(layout, BoxLayout) or (monitor.cells and not monitor.roughness.ndim):  # a lone point
            return 0 * monitor.spill
        spill = monitor.harm
        ripples = monitor.roughness[layout.outermost].clip(min(monitor.ripple, 0.03)) if monitor.cells else 0
        real = monitor.beside > 3 * ripples
        with np.errstate(all="ignore"):  # as for a Gaussian tail
            share = np.sqrt(np.log(min(margin, 1) * self.spill / 100) / np.log(spill.clip(1e-300, 10) / 25)) - 1
        halves = np.array([[np.ptp(edges) / 2] for edges in layout.edges])
        return np.where((spill > margin * self.spill) & real, share.clip(0.05, 1) * halves, 0)

    def _refined(self, resolution: Resolution, excess: np.ndarray, monitor: Monitor, room: np.ndarray) -> Resolution:
        layout = resolution.layout
        if isinstance(layout, BoxLayout):
            ripples = np.where(room > 0, 0, monitor.harm / self.spill)
            excess = excess.copy()
            np.maximum.at(excess, layout.outermost, np.where(excess.max() < 4 and not self.long, ripples, 0))
        return replace(resolution, layout=layout.refined(excess, resolution.degree))

    def _adopt(self, resolution: Resolution, room: np.ndarray) -> None:
        if isinstance(resolution.layout, BoxLayout):
            resolution = replace(resolution, layout=resolution.layout.widened(room))
        if (memory := resolution.layout.memory(resolution.degree + 1)) > self.solver.memory:
            unknowns = resolution.layout.unknowns(resolution.degree + 1)
            raise self._refusal(
                f"{self.solver.memory:g} GB a rank: the next try has {unknowns:.2g} unknowns and needs {memory:.2g}"
            )
        self.resolution = resolution

    def _distance(self, coarse: T, fine: T, sweep: Sweep, floor: Difference | None = None) -> Difference:
        if sweep.trouble is not None:
            return Difference(np.inf, (sweep.timeline.time[sweep.trouble],))
        if (unforeseen := sweep.flow.unforeseen).max() > UNFORESEEN:  # both runs may have left out the same tail
            return Difference(2 * self.tolerance, (sweep.timeline.time[unforeseen.argmax()],))
        with np.errstate(all="ignore"):
            found = self.problem.comm.bcast(self.compare(coarse, fine))  # ranks that each solve alone must agree
        found = replace(found, error=float(np.nan_to_num(found.error, nan=np.inf, posinf=np.inf)))
        return found if floor is None or found.error > floor.error else floor

    def _tighten(self, found: Difference, rough: Sweep, coarse: T, sweep: Sweep, fine: T) -> None:
        """Refine after two runs disagreed: in time, in space, or in both."""
        resolution, monitor, aim = self.resolution.informed(sweep), rough.monitor, 0.4 * self.tolerance
        assert monitor
        where = f" at {self.problem.observations.clock.name(found.times[0])}" if found.times else ""
        self.cause = f"the error{where} is still {found.error:.2g}"
        self.focus, in_space = np.append(self.focus, found.times), found.error
        if (self.problem.varying or self.problem.continuous) and np.isfinite(found.error):
            check, between = self._run(replace(resolution, split=2 * resolution.split), final=False)
            in_time, in_space = self._distance(coarse, between, check).error, self._distance(between, fine, sweep).error
            if in_time > aim:
                factor = min(1.2 * sqrt(in_time / aim), 16)
                resolution = replace(resolution, split=int(np.ceil(resolution.split * factor)))
                if in_space < aim:
                    return self._adopt(resolution, 0 * monitor.spill)
        stalled, self.best = in_space > 0.7 * self.best, min(self.best, in_space)
        layout, gain = resolution.layout, np.clip(in_space / aim, 2, 300)
        if resolution.depth < 40:
            resolution = replace(resolution, depth=resolution.depth + 1 + 2 * stalled)
        if sweep.space.states and stalled:
            raise self._refusal("the precision of arithmetic")
        if isinstance(layout, MeshLayout) and resolution.degree < best_degree(layout, self.tolerance):
            return self._adopt(replace(resolution, degree=resolution.degree + 1), monitor.spill)
        self.smooth = min(self.smooth, max(monitor.roughness.max(), 1e-14)) / gain**0.7
        self.spill /= min(gain, 4) if monitor.harm.max() > in_space / 30 else 1
        excess, room = monitor.roughness / self.smooth, self._room(sweep.monitor or monitor)
        if stalled:  # the roughness misses the cause: look between the events, and everywhere
            if len(rough.timeline) < 500:
                resolution = replace(resolution, step=rough.timeline.gap.max() / 3 or np.inf)
            if isinstance(layout, BoxLayout):
                excess = excess.clip(1.4 ** (resolution.degree + 1))
            else:
                excess *= 8
        self._adopt(self._refined(resolution, excess, monitor, room), room)

    def _refusal(self, limit: str) -> Refusal:
        if not limit:
            return Refusal(f"{self.cause}; check the model, and what it is given there")
        return Refusal(
            f"the tolerance {self.tolerance:g} is out of reach within {limit}: {self.cause}. "
            "Check the model and data there, loosen the tolerance, or allow more memory or ranks"
        )
