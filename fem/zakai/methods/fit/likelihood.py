"""The log-likelihood of a model's parameters, and its gradient."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from zakai.descriptions.field import numbers
from zakai.descriptions.model import Model
from zakai.descriptions.observations import Observations, Path, Samples
from zakai.descriptions.solver import Solver
from zakai.errors import InputError, Refusal, suggest
from zakai.methods.diagnostics import Diagnostics
from zakai.operators.layout import Layout
from zakai.operators.space import Space, Unseen
from zakai.sweeps.control import Difference, converge
from zakai.sweeps.gradient import scores
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import Resolution
from zakai.sweeps.sweep import Sweep

STEP = 2e-7  # of a parameter's size, for differences of its formulas
UNIT = 5.0  # standard errors in the unit of the tolerance, for an estimate
DEEPER = 2.0  # e-folds added to a frozen resolution's depth, so that a change of series or window hardly shows
Data = Samples | Path | Sequence[Samples | Path] | Mapping[Any, Samples | Path]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A log-likelihood; its gradient as `scores` (stretches of time, parameters); and each series' diagnostics."""

    value: float
    scores: np.ndarray
    diagnostics: tuple[dict[str, np.ndarray], ...] = ()

    @property
    def gradient(self) -> np.ndarray:
        return self.scores.sum(0)


@dataclass(frozen=True, eq=False)
class Frozen(Layout):
    """The layout of one space, which is built once."""

    kept: Space

    def space(self, degree: int, inset: bool = False) -> Space:
        return self.kept

    def unknowns(self, degree: int) -> float:
        return self.kept.size


class Series:
    """One series, with the `coarse` and `fine` resolutions that last agreed on it. All is collective."""

    def __init__(self, problem: Problem, solver: Solver) -> None:
        self._solver, self._start = solver, problem.start
        self._problem = replace(problem, observations=_informative(problem))
        self.coarse: Resolution | None = None
        self.error, self.unknowns = np.nan, 0

    def problem(self, parameters: Mapping[str, float]) -> Problem:
        return replace(self._problem, model=self._problem.model.replace(start=self._start, parameters=parameters))

    def adapt(
        self, parameters: Mapping[str, float], steps: Mapping[str, float], tolerance: float, afresh: bool
    ) -> Evaluation:
        """Freeze resolutions on which the value, and the gradient in any parameters with `steps`, meet a tolerance."""
        problem, solver = self.problem(parameters), replace(self._solver, tolerance=tolerance)

        def compare(coarse: Evaluation, fine: Evaluation) -> Difference:
            spread = np.maximum(np.linalg.norm(fine.scores, axis=0), 0.2 * STEP / np.array([*steps.values()]))
            shifts = abs(coarse.gradient - fine.gradient) / (UNIT * spread)
            return Difference(shifts.max(initial=abs(coarse.value - fine.value) / problem.count**0.5))

        solve = partial(_evaluate, steps=steps, detailed=bool(steps))
        found = converge(problem, solver, solve, compare, None if afresh else self.coarse)
        self.coarse, self.error, self.unknowns = found.coarse, found.error, found.sweep.space.size
        self.frozen = {True: _freeze(found.resolution.informed(found.sweep), found.sweep.space)}
        self.frozen[False] = _freeze(found.coarse) if found.coarse else self.frozen[True]
        return found.answer

    def sweep(self, parameters: Mapping[str, float], fine: bool = True) -> Sweep:
        return self.frozen[fine].sweep(self.problem(parameters), self._solver, fine)


def _freeze(resolution: Resolution, space: Space | None = None) -> Resolution:
    space = space or resolution.layout.space(resolution.degree, resolution.inset)
    return replace(resolution, layout=Frozen(space), depth=min(resolution.depth + DEEPER, 36.0))


def _evaluate(sweep: Sweep, steps: Mapping[str, float], detailed: bool) -> Evaluation:
    """One forward sweep, and one backward if there are `steps`. `detailed` adds stretches of time and diagnostics."""
    diagnostics = Diagnostics(sweep) if detailed and sweep.final else None
    for block in sweep.forward(keep=bool(steps)):
        if diagnostics:
            diagnostics.add(block)
    found = np.zeros((1, len(steps)))
    if steps and sweep.trouble is None:
        stretches = min(sweep.problem.count // 2 + 1, (4 if sweep.space.size < 3000 else 16) * (len(steps) + 2))
        found = scores(sweep, steps, stretches if detailed else 1)
    sound = sweep.trouble is None and np.isfinite(sweep.log_evidence + found.sum())
    return Evaluation(sweep.log_evidence if sound else -np.inf, found, (diagnostics.table(),) if diagnostics else ())


def _informative(problem: Problem) -> Samples | Path:
    """The observations without their empty rows, unless the model reads covariates from those."""
    data = problem.observations
    if isinstance(data, Path) or any(field.names & set(data.columns) for field in problem.model.coefficients):
        return data
    rows, data = data.observed, copy.copy(data)
    data.times, data.values, data.observed = data.times[rows], data.values[rows], rows[rows]
    data.columns = {name: column[rows] for name, column in data.columns.items()}
    return data


class Likelihood:
    """The log-likelihood of the `free` parameters, summed over independent series. Every call is collective.

    `value`, `gradient` and `value_and_gradient` take the parameters in the order of `free`, or by name. Where the model
    is undefined they give −inf and a gradient of 0. The resolution stays fixed, which makes them smooth; it is checked
    against the tolerance, and refined if need be, whenever a point lies well outside all that were checked before.
    """

    def __init__(
        self,
        model: Model,
        observations: Data,
        free: Sequence[str] | str,
        *,
        tolerance: float | None = None,
        solver: Solver | None = None,
        comm: MPI.Comm = MPI.COMM_WORLD,
    ) -> None:
        self.model, self.solver, self.comm = model, Solver.of(solver, tolerance), comm
        self.free = (free,) if isinstance(free, str) else tuple(free)
        several = [observations] if isinstance(observations, Observations) else observations
        self.observations = dict(several if isinstance(several, Mapping) else enumerate(several))
        problems = [Problem(model, data, comm=comm) for data in self.observations.values() if data.observed.any()]
        if not problems:
            raise InputError("observations: no row holds data, so there is nothing to fit; check the columns")
        _require(self.free, problems)
        self.series = [Series(problem, self.solver) for problem in problems]
        self.start = np.array([model.parameters[name] for name in self.free])
        self.evaluations, self._checked = 0, np.zeros((0, len(self.free)))

    def __call__(self, point: Any) -> float:
        return self.value(point)

    def value(self, point: Any) -> float:
        """The log-likelihood, from one forward sweep."""
        return self._checking(point, False).value

    def gradient(self, point: Any) -> np.ndarray:
        """Its gradient, from one forward and one backward sweep."""
        return self.value_and_gradient(point)[1]

    def value_and_gradient(self, point: Any) -> tuple[float, np.ndarray]:
        """Both, at the cost of the gradient."""
        found = self._checking(point, True)
        return found.value, found.gradient

    def _checking(self, point: Any, gradient: bool) -> Evaluation:
        if isinstance(point, Mapping):
            for name in sorted(set(point) - set(self.free)):
                raise InputError(f"point: '{name}' is not a free parameter; {suggest(name, self.free)}")
            point = [point.get(name, value) for name, value in zip(self.free, self.start)]
        point = numbers(point, "point").ravel()
        if len(point) != len(self.free):
            raise InputError(f"point: expected a value for each of {', '.join(self.free)}; got {len(point)}")
        if not len(self._checked):
            self._check(self.start)
        if not (abs(point - self._checked[:, 0]) <= self._checked[:, 1]).any(0).all():
            try:
                self._check(point)
            except InputError:
                return self._undefined()
        return self.evaluate(point, gradient=gradient)

    def _check(self, point: np.ndarray) -> None:
        """Meet the tolerance at a point, and trust it within ten standard errors, or less if that is a great change."""
        found = self.adapt(point, self.solver.tolerance, gradient=True)
        with np.errstate(divide="ignore"):
            reach = np.minimum(10 / np.linalg.norm(found.scores, axis=0), 0.3 * self.sizes(point, 0.1))
        exact = self.solver.cells is not None or (self.model.states and not self.series[0].problem({}).continuous)
        self._checked = np.array([*self._checked, [point, reach + (np.inf if exact else 0)]])

    def sizes(self, point: np.ndarray, share: float) -> np.ndarray:
        """How large each parameter is, but no less than a share of its starting value, or of 1 if that is 0."""
        return np.maximum(abs(point), share * np.where(self.start, abs(self.start), 1))

    def named(self, point: np.ndarray) -> dict[str, float]:
        return dict(zip(self.free, point.tolist()))

    def _steps(self, point: np.ndarray, wanted: bool) -> dict[str, float]:
        return self.named(STEP * self.sizes(point, 0.01)) if wanted else {}

    def adapt(self, point: np.ndarray, tolerance: float, gradient: bool, afresh: bool = False) -> Evaluation:
        """Freeze resolutions that meet a tolerance at a point, in the value and perhaps in the gradient."""
        steps = self._steps(point, gradient)
        return self._sum([series.adapt(self.named(point), steps, tolerance, afresh) for series in self.series])

    def evaluate(
        self, point: np.ndarray, fine: bool = True, gradient: bool = True, detailed: bool = False
    ) -> Evaluation:
        """The evaluation on the frozen resolutions, with no check of their error."""
        self.evaluations += 1
        steps = self._steps(point, gradient)
        try:
            with np.errstate(all="ignore"):
                found = self._sum([_evaluate(s.sweep(self.named(point), fine), steps, detailed) for s in self.series])
        except (InputError, Refusal, Unseen):
            return self._undefined()
        return found if found.value > -np.inf else self._undefined()

    def _undefined(self) -> Evaluation:
        return Evaluation(-np.inf, np.zeros((1, len(self.free))))

    def _sum(self, parts: list[Evaluation]) -> Evaluation:
        """Ranks that each solve alone must take the same decisions, so all get rank 0's figures."""
        figures = float(sum(part.value for part in parts)), np.vstack([part.scores for part in parts])
        return Evaluation(*self.comm.bcast(figures), tuple(table for part in parts for table in part.diagnostics))


def _require(free: tuple[str, ...], problems: list[Problem]) -> None:
    if not free or len(set(free)) < len(free):
        raise InputError(f"free: expected the parameters to fit, each once; got {list(free)}")
    fields, known = [field for problem in problems for field in problem.fields], problems[0].model.parameters
    for name in free:
        if name not in known:
            raise InputError(f"free: unknown parameter '{name}'; give its starting value, or {suggest(name, known)}")
        if not any(name in field.names for field in fields):
            raise InputError(f"free: no formula uses the parameter '{name}'; use it, or remove it from free")
        for field in (field for field in fields if any(formula.jumps_in({name}) for formula in field.formulas)):
            raise InputError(
                f"free: '{name}' moves a jump in {field.label}, {str(field)[:80]}, so the likelihood has no gradient "
                "in it; write the formula with min, max or abs, or smooth the jump with tanh"
            )
