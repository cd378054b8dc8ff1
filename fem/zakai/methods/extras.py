"""What a filter or a smoother is asked for besides its moments: probes, paths, and the results of tracking."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.descriptions.solver import Solver
from zakai.errors import InputError
from zakai.methods.conditioning.probes import around, as_probes
from zakai.methods.gatherers import Densities, Gatherer
from zakai.methods.paths import check_request
from zakai.methods.paths.stops import Stops

if TYPE_CHECKING:
    from zakai.methods.results import Law, Posterior
    from zakai.sweeps.problem import Problem
    from zakai.sweeps.resolution import Resolution
    from zakai.sweeps.sweep import Sweep

BETWEEN, MOMENTS = 4, 2000  # the time spent is summed over so many times a fix, unless that is over so many in all


class Extras:
    """The requests of `smooth`, checked. `gather` is the hook for `laws`, and `add` puts its finds in the result."""

    def __init__(
        self,
        problem: Problem,
        probes: Any = None,
        paths: int = 0,
        seed: int = 0,
        areas: Mapping[str, Any] | None = None,
        levels: Any = None,
    ) -> None:
        check_request(paths, seed, len(problem.reported) * problem.model.dimension)
        self.problem, self.probes, self.count, self.seed = problem, as_probes(problem.model, probes), paths, seed
        domain = getattr(problem.model, "domain", None)
        self.coast: Any = domain if hasattr(domain, "unproject") else None
        if self.coast is not None:
            from zakai.methods.tracking import tracks

            self.areas = tracks.as_areas(self.coast, areas or {})
            self.levels = tracks.as_levels(tracks.LEVELS if levels is None else levels)
        elif areas or levels is not None:
            raise InputError(f"{'areas' if areas else 'levels'}: needs a GeoJSON domain; elsewhere use expectations")

    def start(self, solver: Solver, smoothing: bool) -> Resolution:
        """The first resolution. A track needs laws between its fixes too."""
        problem, resolution = self.problem, around(self.problem, solver, self.probes)
        if self.coast is None or not smoothing or problem.finish == problem.start:
            return resolution
        step = (problem.finish - problem.start) / min(BETWEEN * max(problem.count, 8), MOMENTS)
        return replace(resolution, step=min(resolution.step, step))

    def gather(self, sweep: Sweep, smoother: bool) -> dict[str, Gatherer]:
        found: dict[str, Gatherer] = {"probes": Densities(sweep, self.probes)} if len(self.probes) else {}
        if smoother and sweep.final and self.count:
            found["stops"] = Stops(sweep)
        if self.coast is not None:
            from zakai.methods.tracking.whereabouts import Inside, Modes, Spent

            found |= {"modes": Modes(sweep)} if sweep.final else {}
            found |= {"spent": Spent(sweep)} if smoother and sweep.final else {}
            found |= {"inside": Inside(sweep, self.areas)} if smoother and self.areas else {}
        return found

    def add(self, posterior: Posterior, gathered: list[dict[str, Any]], resolution: Resolution) -> Posterior:
        """Collective."""
        laws = [_with_columns(law, found) for law, found in zip((posterior.filter, posterior.law), gathered)]
        found, paths, probes, track = gathered[-1], None, {}, None
        if "probes" in found:
            probes = found["probes"].table()
            probes |= {"filter_density": gathered[0]["probes"].values.ravel()} if len(laws) > 1 else {}
        if "stops" in found:
            from zakai.methods.paths.sampling import follow

            paths = follow(found["stops"], resolution.layout, laws[1], self.count, self.seed)
        if "spent" in found:
            from zakai.methods.tracking.tracks import Track

            data, duration = self.problem.observations, self.problem.finish - self.problem.start
            fixes = data.values[data.observed] if [h.source for h in data.h] == ["x", "y"] else np.zeros((0, 2))
            inside = dict(zip(self.areas, found["inside"].times.tolist())) if self.areas else {}
            spent = found["spent"].weights
            track = Track(self.coast, laws[1], spent, duration, self.areas, inside, self.levels, fixes, paths)
        smoother = laws[1] if len(laws) > 1 else None
        return replace(
            posterior, filter=laws[0], smoother=smoother, probes=probes, paths=paths, track=track, coast=self.coast
        )


def _with_columns(law: Law, found: dict[str, Any]) -> Law:
    columns = dict(zip(("mode_x", "mode_y"), found["modes"].points.T)) if "modes" in found else {}
    if "inside" in found:
        columns |= {f"inside_{name}": chance for name, chance in zip(found["inside"].names, found["inside"].chances.T)}
    for name in sorted(set(columns) & set(law.columns)):
        raise InputError(f"expectations: the table has a column '{name}' already; choose another name")
    return replace(law, columns=columns | law.columns)
