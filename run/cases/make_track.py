"""Invent the coast, the reserve and the Argos-like fixes of track.toml: run/env python run/cases/make_track.py"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import shapely
import shapely.affinity

import zakai

HERE = Path(__file__).parent
PLANE = pyproj.Proj(proj="aeqd", lon_0=-20, lat_0=57, units="km")  # really open ocean
ERRORS, SHARES = {"3": 0.5, "2": 0.7, "1": 1.0, "A": 2.0, "B": 4.0}, [0.1, 0.15, 0.2, 0.25, 0.3]
rng = np.random.default_rng(4)


def land(x, y, width, height):
    """An ellipse whose shore is ragged at every scale, by waves in both directions."""
    shore = shapely.affinity.scale(shapely.Point(x, y).buffer(1), width, height).segmentize(0.2)
    points = shapely.get_coordinates(shore)
    for length in np.geomspace(12, 1.5, 14).repeat(2):
        turn, phase = rng.uniform(0, 2 * np.pi, 2)
        wave = np.sin(points @ [np.cos(turn), np.sin(turn)] * 2 * np.pi / length + phase)
        points += 0.07 * length * np.outer(wave, [-np.sin(turn), np.cos(turn)])  # a shear, so nothing folds
    return shapely.Polygon(points).buffer(0)


def save(name, shape):
    degrees = shapely.transform(shape, lambda x, y: np.round(PLANE(x, y, inverse=True), 5), interleaved=False)
    (HERE / name).write_text(shapely.to_geojson(degrees) + "\n")
    return HERE / name


lands = [land(-30, 0, 14, 42), land(-8, 4, 15, 1.5), land(9, -7, 4, 5), land(-5, -9, 2, 1.5)]
coast = zakai.Coast(save("track_water.geojson", shapely.box(-32, -30, 34, 32).difference(shapely.union_all(lands))))
save("track_reserve.geojson", shapely.Polygon([(-16, 7), (-1, 7), (1, 16), (-14, 18)]))

# The animal swims from the south of the spit to its north, over two days.
start, goal = (np.ravel(coast.project(*PLANE(*place, inverse=True))) for place in ((-11, -4), (-8, 12)))
hours = np.unique(np.append(0, rng.uniform(0, 48, 59)).round(2))
swimmer = zakai.Diffusion(coast, sigma=2, prior=zakai.Point(start))
truth = zakai.condition(swimmer, 49, end=goal, times=hours, paths=1, seed=2, tolerance=0.1).paths.states[0]

classes = rng.choice(list(ERRORS), len(hours), p=SHARES)
scales = np.array([ERRORS[name] for name in classes]) * np.sqrt(4 / rng.chisquare(4, len(hours)))
longitude, latitude = coast.unproject(*(truth + scales[:, None] * rng.standard_normal(truth.shape)).T)
times = (pd.Timestamp("2025-06-01") + pd.to_timedelta(hours, "h")).round("s").strftime("%Y-%m-%dT%H:%M:%SZ")
table = pd.DataFrame({"time": times, "class": classes, "longitude": longitude, "latitude": latitude})
table.to_csv(HERE / "track_fixes.csv", index=False, float_format="%.4f")
