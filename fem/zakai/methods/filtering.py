"""The Zakai filter and smoother."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zakai.descriptions.field import Field
from zakai.descriptions.model import Model
from zakai.descriptions.observations import Path, Samples
from zakai.descriptions.solver import Solver
from zakai.methods.diagnostics import Diagnostics
from zakai.methods.moments import Moments, difference
from zakai.methods.results import Posterior
from zakai.sweeps.control import Converged, converge
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import Resolution
from zakai.sweeps.sweep import Sweep


def filter(
    model: Model,
    observations: Samples | Path | None = None,
    *,
    times: Any = (),
    expectations: Mapping[str, Any] | None = None,
    fields: int = 20,
    tolerance: float | None = None,
    solver: Solver | None = None,
) -> Posterior:
    """The law of the state given the data so far, from dp = 𝒜†p dt + h p·dZ/r² or its sampled form. Collective.

    It is reported at the data's times and at `times`, where it is a prediction. `expectations` names functions of the
    state to average, and `fields` caps the number of times at which the whole law is kept.
    """
    return _posterior(model, observations, times, expectations, fields, Solver.of(solver, tolerance), False)


def smooth(
    model: Model,
    observations: Samples | Path | None = None,
    *,
    times: Any = (),
    expectations: Mapping[str, Any] | None = None,
    fields: int = 20,
    tolerance: float | None = None,
    solver: Solver | None = None,
) -> Posterior:
    """The filter, and the law given all the data: p·q, with −dq = 𝒜q dt + h q·dZ/r² and q_T = 1. Collective.

    The arguments are those of `filter`.
    """
    return _posterior(model, observations, times, expectations, fields, Solver.of(solver, tolerance), True)


@dataclass(frozen=True, eq=False)
class Laws:
    """What one run gives: the filter's moments, then the smoother's if asked for."""

    moments: list[Moments]
    diagnostics: Diagnostics | None


def laws(
    problem: Problem,
    solver: Solver,
    smoothing: bool,
    expectations: Mapping[str, Field] | None = None,
    fields: int = 0,
    start: Resolution | None = None,
) -> Converged[Laws]:
    """A problem's filter, and its smoother, to the solver's tolerance. Collective."""

    def solve(sweep: Sweep) -> Laws:
        moments = [Moments(sweep, expectations, fields) for _ in range(1 + smoothing)]
        diagnostics = Diagnostics(sweep) if sweep.final else None
        for block in sweep.forward(keep=smoothing):
            moments[0].add(block)
            if diagnostics:
                diagnostics.add(block)
        for block in sweep.backward() if smoothing and sweep.trouble is None else ():
            moments[1].add(block)
        return Laws(moments, diagnostics)

    return converge(problem, solver, solve, lambda coarse, fine: difference(coarse.moments, fine.moments), start)


def _posterior(
    model: Model,
    observations: Samples | Path | None,
    times: Any,
    expectations: Mapping[str, Any] | None,
    fields: int,
    solver: Solver,
    smoothing: bool,
) -> Posterior:
    began, observations = time.perf_counter(), observations or Samples()
    wanted = {name: Field(source, f"expectations: {name}") for name, source in (expectations or {}).items()}
    problem = Problem(model, observations, observations.clock.numbers(times), probed=list(wanted.values()))
    found = laws(problem, solver, smoothing, wanted, fields)
    moments, diagnostics = found.answer.moments, found.answer.diagnostics
    return Posterior(
        filter=moments[0].law(),
        smoother=moments[1].law() if smoothing else None,
        log_evidence=float(found.sweep.log_evidence),
        diagnostics=diagnostics.table() if diagnostics else {},
        error_estimate=float(found.error),
        unknowns=int(found.sweep.space.size),
        ranks=problem.comm.size,
        seconds=time.perf_counter() - began,
    )
