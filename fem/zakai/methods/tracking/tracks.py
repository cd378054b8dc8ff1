"""A smoothed track on a coast: where the time was spent, credible regions, GeoJSON and the map."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from shapely.affinity import translate

from zakai.descriptions.field import numbers
from zakai.descriptions.geography import flatten, read_water
from zakai.errors import InputError
from zakai.parallel import on_root

if TYPE_CHECKING:
    from zakai.descriptions.coast import Coast
    from zakai.methods.paths import Paths
    from zakai.methods.report import Report
    from zakai.methods.results import Law
    from zakai.operators.space import Sketch

LEVELS = (0.5, 0.95)
LINES = 100  # sampled paths in the GeoJSON


def as_areas(coast: Coast, areas: Mapping[str, Any]) -> dict[str, Any]:
    """Polygons in degrees, from GeoJSON or Shapely, on a coast's map."""
    found = {}
    for name, source in areas.items():
        try:
            found[name] = flatten(read_water(source), coast.plane)
        except InputError as error:
            raise InputError(f"areas: {name}: {error}") from None
    return found


def as_levels(levels: Any) -> list[float]:
    levels = np.unique(numbers(levels, "levels"))
    if not len(levels) or not 0 < levels[0] <= levels[-1] < 1:
        raise InputError(f"levels: expected probabilities between 0 and 1, like [0.5, 0.95]; got {levels.tolist()}")
    return levels.tolist()


@dataclass(frozen=True, eq=False)
class Track:
    """The smoother's `law` on a `coast`. `spent` holds this rank's weights of the time spent, `duration` in all.

    `time_inside` is the expected time in each of the `areas`. Times are in the data's unit, and shapes in kilometres
    on the coast's map. `fixes` (n, 2) and `paths` join the map.
    """

    coast: Coast
    law: Law
    spent: np.ndarray
    duration: float
    areas: Mapping[str, Any]
    time_inside: Mapping[str, float]
    levels: Sequence[float]
    fixes: np.ndarray
    paths: Paths | None

    def time_spent(self) -> Any:
        """The expected time spent per km², as a `dolfinx.fem.Function`. Collective."""
        assert self.law.space
        return self.law.space.function(self.law.space.density(self.spent))

    def region(self, level: float = 0.95, time: Any = None) -> Any:
        """The smallest Shapely shape in degrees that holds a share of the time, or of the law at a kept time. Collective."""
        assert self.law.space
        (level,), sketch = as_levels(level), self._sketch
        if time is not None:
            sketch = self.law.sketch([self.law.kept_row(time)])
        return on_root(self.law.space.comm, lambda: self.degrees(regions(sketch, sketch.values[0], [level])[0]))  # type: ignore[arg-type,union-attr]

    def degrees(self, shape: Any) -> Any:
        """A shape of the map in longitude and latitude, split at the date line."""
        middle = float(self.coast.unproject(0.0, 0.0)[0])

        def unproject(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            longitude, latitude = self.coast.unproject(x, y)
            return longitude + 360 * np.rint((middle - longitude) / 360), latitude

        shape = shapely.transform(shape, unproject, interleaved=False)  # type: ignore[arg-type]
        west, _, east, _ = shape.bounds
        if west < -180 or east > 180:
            sides = [translate(shape, turn) for turn in (-360, 0, 360)]
            if shape.area:
                parts = shapely.get_parts(
                    shapely.intersection(shapely.make_valid(sides), shapely.box(-180, -90, 180, 90))
                )
                shape = shapely.multipolygons(parts[shapely.get_type_id(parts) == 3])
            else:
                parts = shapely.get_parts(shapely.clip_by_rect(sides, -180, -90, 180, 90))
                shape = shapely.multilinestrings(parts)
        return shapely.orient_polygons(shape)

    def plot(self, ax: Any = None) -> Any:
        """Draw the map on a Matplotlib axis, by default pyplot's current one, and return it. Collective."""
        from zakai.methods.tracking import chart

        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.gca()
        if self._sketch is not None:
            chart.draw(ax, self, self._ranges)
        return ax

    def write(self, report: Report) -> None:
        """Add the GeoJSON, the tables, the field and the map to a report. Collective."""
        from zakai.methods.tracking import chart

        law, sketch, kept = self.law, self._sketch, self.law.sketch(self.law.rows) if self.law.rows else None
        report.write("track.geojson", lambda path: self._dump(path, self._lines()))
        report.write("regions.geojson", lambda path: self._dump(path, self._regions(kept)))
        if self.duration:
            table = {}
            if sketch is not None:
                seen = sketch.values[0] > 1e-6 * sketch.values.max()
                table = dict(zip(("x", "y", "time_per_km2"), np.vstack([sketch.points.T, sketch.values])[:, seen]))
            report.table("time_spent", table)
            report.fields("time_spent", law.times[-1:], sketch, ["time_per_km2"])
        if self.areas:
            times = np.array(list(self.time_inside.values()))
            report.summary["time_inside"] = dict(self.time_inside)
            report.summary["share_inside"] = dict(zip(self.areas, times / (self.duration or np.nan)))
        report.picture("map", lambda: chart.figure(self, self._ranges))

    @cached_property
    def _sketch(self) -> Sketch | None:
        assert self.law.space
        return self.law.space.sketch(self.law.space.density(self.spent[None]))

    @cached_property
    def _ranges(self) -> list[Any]:
        assert self._sketch is not None
        return regions(self._sketch, self._sketch.values[0], self.levels)

    def _lines(self) -> list[tuple[Any, dict[str, Any]]]:
        law = self.law
        series = [(law.mean, {"kind": "mean"}), (np.c_[law.columns["mode_x"], law.columns["mode_y"]], {"kind": "mode"})]
        for index, path in enumerate(self.paths.states[:LINES] if self.paths else ()):
            series.append((path[~np.isnan(path[:, 0])], {"kind": "path", "path": index}))
        ends = {"start": self._stamp(0), "end": self._stamp(-1)}
        return [(shapely.linestrings(x) if len(x) > 1 else shapely.points(x[0]), keys | ends) for x, keys in series]

    def _regions(self, kept: Sketch | None) -> list[tuple[Any, dict[str, Any]]]:
        found: list[tuple[Any, Any]] = [({"kind": "time_spent"}, self._ranges)] if self.duration else []
        for row, values in zip(self.law.rows, kept.values) if kept else ():
            if self.law.sd[row].any():
                found.append(({"kind": "position", "t": self._stamp(row)}, regions(kept, values, self.levels)))  # type: ignore[arg-type]
        return [
            (shape, keys | {"level": level, "area_km2": shape.area})
            for keys, shapes in found
            for level, shape in zip(self.levels, shapes)
        ]

    def _stamp(self, row: int) -> Any:
        clock, stamp = self.law.clock, self.law.clock.stamps(self.law.times[[row]])
        if stamp.dtype.kind == "f":
            return float(stamp[0])
        return stamp.astype("datetime64[us]")[0].item().isoformat() + "Z" * clock.zoned

    def _dump(self, path: Path, shapes: list[tuple[Any, dict[str, Any]]]) -> None:
        def geometry(shape: Any) -> Any:
            return json.loads(shapely.to_geojson(shapely.transform(self.degrees(shape), lambda x: x.round(7))))

        features = [{"type": "Feature", "properties": keys, "geometry": geometry(shape)} for shape, keys in shapes]
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}) + "\n")

    def __repr__(self) -> str:
        return f"<Track at {len(self.law.times)} times; time inside: {dict(self.time_inside)}>"


def regions(sketch: Sketch, density: np.ndarray, levels: Sequence[float]) -> list[Any]:
    """For each level, the shape in which a density, linear on the sketch's triangles, is highest and has that share."""
    from matplotlib.figure import Figure
    from scipy.optimize import brentq

    peak = density.max()
    if not peak > 0:
        return [shapely.MultiPolygon() for _ in levels]
    cells = sketch.cells[(density > 1e-4 * (1 - max(levels)) * peak)[sketch.cells].any(1)]
    corners, (low, middle, high) = sketch.points[cells], np.sort(density[cells].clip(0) / peak).T
    sizes = abs(np.linalg.det(corners[:, 1:] - corners[:, :1]))

    def above(c: float) -> float:
        """The mass where the density is over c: a corner of a triangle, or all but a corner."""
        with np.errstate(all="ignore"):
            tip = (high - c) ** 2 / ((high - low) * (high - middle)) * (high + 2 * c)
            rest = low + middle + high - (c - low) ** 2 / ((high - low) * (middle - low)) * (low + 2 * c)
        return sizes @ np.select([c >= high, c > middle, c > low], [0, tip, rest], low + middle + high)

    used, cells = np.unique(cells, return_inverse=True)
    ax, mass, found = Figure().add_axes((0, 0, 1, 1)), above(0), []
    for level in levels:
        height = brentq(lambda c, level=level: above(c) - level * mass, 0, 1, rtol=1e-4)
        filled = ax.tricontourf(*sketch.points[used].T, cells.reshape(-1, 3), density[used] / peak, levels=[height, 2])
        rings = [shapely.linearrings(ring) for ring in filled.get_paths()[0].to_polygons() if len(ring) > 3]
        shape = shapely.build_area(shapely.node(shapely.multilinestrings(rings))) if rings else shapely.MultiPolygon()
        found.append(shape)
    return found
