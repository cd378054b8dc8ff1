"""Projection, and simplification of the shore."""

import json

import numpy as np
import pyproj
import pytest
import shapely

from ranks import on_ranks
from shapes import measures
from zakai import Coast, InputError, initial_cells, write_mesh
from zakai.descriptions.geography.shoreline import simplify
from zakai.descriptions.sources import as_domain

EARTH = pyproj.Geod(ellps="WGS84")
HALVES = shapely.MultiPolygon([shapely.box(179, -41, 180, -40), shapely.box(-180, -41, -178.5, -40)])


def counts(shape):
    return sorted(shapely.get_num_interior_rings(shapely.get_parts(shape)))


@pytest.mark.parametrize(
    "water",
    [
        HALVES,
        shapely.box(179, -41, 181.5, -40),
        shapely.Polygon([(179, -41), (-178.5, -41), (-178.5, -40), (179, -40)]),
    ],
)
def test_across_the_date_line(water):
    coast = Coast(water, 0.01)
    area = abs(EARTH.geometry_area_perimeter(shapely.box(0, -41, 2.5, -40).segmentize(0.01))[0]) / 1e6
    assert counts(coast.shape) == [0] and coast.shape.area == pytest.approx(area, rel=2e-4)
    lon, lat = np.array([179.1, -178.6]), np.array([-40.9, -40.2])
    x, y = coast.project(lon, lat)
    assert np.hypot(np.diff(x), np.diff(y)) == pytest.approx(EARTH.inv(lon[0], lat[0], lon[1], lat[1])[2] / 1e3, 1e-4)
    assert x[0] < 0 < x[1] and y[0] < 0 < y[1] and np.allclose(coast.unproject(x, y), (lon, lat), rtol=0, atol=1e-9)


def test_north_and_missing_positions():
    coast = Coast(shapely.box(10, 59, 14, 61))
    convergence = np.radians(np.array([-2, 0, 2])) * np.sin(np.radians(60))
    assert coast.north([10, 12, 14], 60) == pytest.approx(np.pi / 2 + convergence, abs=1e-4)
    assert np.allclose(coast.project([12, np.nan], [60, 60]), [[0, np.nan]] * 2, equal_nan=True)
    assert coast.unproject(0, 0) == pytest.approx((12, 60))
    with pytest.raises(InputError, match="latitude: 120"):
        coast.project(60, 120)


def test_a_causeway_between_long_parallels_keeps_its_width():
    coast = Coast(shapely.MultiPolygon([shapely.box(0, 60, 3, 60.5), shapely.box(0.7, 60.5002, 2, 61)]))
    assert 0.5 < shapely.distance(*coast.shape.geoms) / 0.0223 < 1.01
    assert not shapely.contains_xy(coast.shape, *coast.project(np.linspace(0.7, 2, 999), 60.5001)).any()


@pytest.mark.parametrize("land", [False, True])
def test_a_winding_channel_or_barrier_keeps_half_its_width(land):
    s = np.linspace(0, 6, 2000)
    middle = shapely.LineString(np.column_stack([s, 0.2 * np.sin(5 * s)]))
    strip, left = middle.buffer(0.015), shapely.box(-5, -5, 0.1, 5)
    water = shapely.box(-5, -5, 9, 5) - left - strip if land else left | strip | shapely.box(5.9, -5, 9, 5)
    simple = simplify(shapely.MultiPolygon([water]), 0.25)
    inner = middle & shapely.box(0.6, -1, 5.4, 1)
    assert simple.boundary.distance(inner) > 0.015 / 2.1 and simple.contains(inner) != land
    assert shapely.get_num_coordinates(simple) < 300


@pytest.mark.parametrize("raster", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_rough_shores_keep_their_topology_and_mesh(seed, raster):
    """Pixels touch at their corners; discs leave gaps and cusps of every width."""
    rng = np.random.default_rng(seed)
    if raster:
        i, j = np.nonzero(rng.random((14, 14)) < 0.65)
        water = shapely.union_all(shapely.box(i / 512, j / 512, (i + 1) / 512, (j + 1) / 512))
    else:
        land = shapely.buffer(shapely.points(rng.random((60, 2)) / 10), rng.random(60) / 100, quad_segs=20)
        water = shapely.box(0, 0, 0.1, 0.1) - shapely.union_all(land)
    coast = Coast(water)
    exact = shapely.transform(water, coast.project, interleaved=False)
    parts = [part for part in shapely.get_parts(exact) if part.area > 1e-5 * exact.area]
    assert len(coast.shape.geoms) == len(parts) and (raster or counts(coast.shape) == counts(parts))
    assert shapely.hausdorff_distance(coast.shape.boundary, shapely.MultiPolygon(parts).boundary, 0.2) <= 0.2501
    assert measures(initial_cells(coast))[[0, 2]] == pytest.approx([coast.shape.area, coast.shape.length])


def area_of(path):
    with pytest.raises(InputError, match="none.json"):
        as_domain(path.with_name("none.json"))
    return as_domain(path).shape.area


def test_files_and_a_saved_mesh(tmp_path):
    geometries = [shapely.geometry.mapping(part) for part in [*HALVES.geoms, shapely.Point(0, 0)]] + [None]
    features = [{"type": "Feature", "geometry": geometry} for geometry in geometries]
    (path := tmp_path / "sea.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    coast = Coast(HALVES)
    assert on_ranks(2, area_of, path) == pytest.approx([coast.shape.area] * 2)
    write_mesh(cells := initial_cells(coast), tmp_path / "sea.msh")
    again = Coast(path, mesh=tmp_path / "sea.msh")
    assert np.array_equal(initial_cells(again).points, cells.points) and again.plane == coast.plane
    with pytest.raises(InputError, match="sea.msh strays"):
        Coast(shapely.box(179, -41, 181, -40), mesh=tmp_path / "sea.msh")


@pytest.mark.parametrize(
    "source, fault",
    [
        (shapely.box(5e5, 6e6, 6e5, 7e6), "WGS 84"),
        (shapely.box(-80, -50, 20, 60), "km from its centre"),
        (shapely.box(-180, 80, 180, 90), "all the way round"),
        (shapely.LineString([(0, 0), (1, 1)]), "LineString"),
        (shapely.Polygon([(0, 0), (1, 1), (2, 2)]), "no area"),
        ({"type": "Polygon"}, "cannot read|0 vertices"),
        ([1, 2], "cannot read"),
    ],
)
def test_bad_water(source, fault):
    with pytest.raises(InputError, match=fault):
        Coast(source)
