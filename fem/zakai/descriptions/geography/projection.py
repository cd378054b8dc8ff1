"""Water in longitude and latitude, and its projection to kilometres."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely
from shapely.affinity import translate
from shapely.geometry import shape as from_mapping

from zakai.descriptions.domain import MAX_VERTICES
from zakai.errors import InputError

MAX_BYTES = 2**28
MAX_RADIUS = 3500.0  # km from the centre, where the projection stretches lengths by 5%
_STEP = 0.01  # degrees; a parallel strays 2 cm from a chord this long
_ROUND = "it goes all the way round the Earth's axis; clip it to the longitudes of the track"


def read_water(source: Any) -> shapely.MultiPolygon:
    """The union of the polygons in a GeoJSON file, mapping or Shapely shape, with longitudes that do not jump."""
    try:
        if isinstance(source, str | os.PathLike):
            if Path(source).stat().st_size > MAX_BYTES:
                raise InputError(f"it is over {MAX_BYTES // 2**20} MiB; clip it to the region of the track")
            source = json.loads(Path(source).read_bytes())
        parts = list(_polygons(getattr(source, "__geo_interface__", source)))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, RecursionError, shapely.errors.ShapelyError) as error:
        raise InputError(f"cannot read it ({type(error).__name__}: {error}); give GeoJSON polygons of water") from None
    degrees = shapely.get_coordinates(parts)
    if not 0 < len(degrees) <= MAX_VERTICES:
        raise InputError(f"its polygons have {len(degrees):,} vertices; give water with 3 to {MAX_VERTICES:,}")
    for lon, lat in degrees[~(abs(degrees) <= [360, 90]).all(1)][:1]:
        raise InputError(f"({lon:.10g}, {lat:.10g}) is not a longitude and latitude; save it in WGS 84 degrees")
    parts = [_unwrap(part) for part in parts]
    west = _western_edge(shapely.bounds(parts))
    return merge([translate(part, -360 * np.floor((part.bounds[0] - west) / 360 + 1e-12)) for part in parts])


def merge(shapes: Any) -> shapely.MultiPolygon:
    """The valid union of polygons; those that share an edge become one."""
    union = shapely.union_all(shapely.make_valid(shapes, method="structure", keep_collapsed=False))
    if not union.area:
        raise InputError("its polygons have no area; give polygons of water")
    return shapely.multipolygons(shapely.get_parts(union))


def plane_of(water: shapely.MultiPolygon) -> pyproj.Proj:
    """The azimuthal equidistant projection of WGS 84 about the middle of the water, in kilometres."""
    west, south, east, north = water.bounds
    lon, lat = round(((west + east) / 2 + 180) % 360 - 180, 6), round((south + north) / 2, 6)
    return pyproj.Proj(proj="aeqd", lon_0=lon, lat_0=lat, ellps="WGS84", units="km")


def flatten(water: shapely.MultiPolygon, plane: pyproj.Proj) -> shapely.MultiPolygon:
    """The water in the plane. Edges are straight in longitude and latitude, so they bend."""
    radius = np.hypot(*plane(*shapely.get_coordinates(shapely.segmentize(water, 1.0)).T)).max()
    if not radius <= MAX_RADIUS:
        raise InputError(
            f"it reaches {radius:,.0f} km from its centre, and no flat map keeps lengths beyond {MAX_RADIUS:,.0f} km; "
            "clip it to the region of the track"
        )
    step = max(_STEP, water.length / MAX_VERTICES)
    return merge(shapely.transform(shapely.segmentize(water, step), plane, interleaved=False))


def _polygons(item: Any) -> Iterator[shapely.Polygon]:
    if item is None:
        return
    if not isinstance(item, Mapping):
        raise TypeError(f"expected an object, got {str(item)[:40]}")
    if item["type"] == "Feature":
        yield from _polygons(item["geometry"])
    elif item["type"] in ("FeatureCollection", "GeometryCollection"):
        for member in item["features" if item["type"] == "FeatureCollection" else "geometries"]:
            yield from _polygons(member)
    elif item["type"] in ("Polygon", "MultiPolygon"):
        yield from (part for part in shapely.get_parts(shapely.force_2d(from_mapping(item))) if not part.is_empty)
    elif item["type"] not in ("Point", "MultiPoint"):
        raise InputError(f"it holds a {str(item['type'])[:40]}; give the water as polygons, with the land cut out")


def _unwrap(part: shapely.Polygon) -> shapely.Polygon:
    """A polygon whose rings step over the date line, as from 179 to -179, with its longitudes made continuous."""
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(part)]
    for ring in rings:
        round_the_world = (abs(np.diff(ring[:, 0])) == 360).any() and (abs(ring[:, 0]) == 180).all()
        ring[1:, 0] -= 360 * np.cumsum(np.round(np.diff(ring[:, 0]) / 360))
        if round_the_world or abs(ring[0, 0] - ring[-1, 0]) > 180:
            raise InputError(_ROUND)
    middle = (rings[0][:, 0].min() + rings[0][:, 0].max()) / 2
    return shapely.Polygon(rings[0], [ring - [360 * np.round((ring[0, 0] - middle) / 360), 0] for ring in rings[1:]])


def _western_edge(bounds: np.ndarray) -> float:
    """The longitude at which the widest band without water ends."""
    order = np.argsort(bounds[:, 0] % 360)
    west, width = bounds[order, 0], (bounds[:, 2] - bounds[:, 0])[order]
    start = np.concatenate([west % 360, west % 360 + 360])
    gaps = (start[1:] - np.maximum.accumulate(start + np.tile(width, 2))[:-1])[len(west) - 1 :]
    if gaps.max() <= 0:
        raise InputError(_ROUND)
    return west[gaps.argmax()]
