"""Time 10,000 paths of 200 steps on a mesh with holes, against the smoother alone."""

import time

import numpy as np
import shapely

import zakai

PATHS, STEPS = 10_000, 200


def pond(boundary):
    """Eleven fixes of a walk past three islands."""
    islands = shapely.buffer(shapely.points([1, 2, 3], [0.7, 1.3, 0.7]), 0.25, quad_segs=4)
    water = shapely.box(0, 0, 4, 2).difference(shapely.union_all(islands))
    model = zakai.Diffusion(water, [0.3, 0], 0.5, "exp(-8*((x - 0.4)**2 + (y - 1.2)**2))", boundary=boundary)
    times = np.linspace(0, 4, 11)
    fixes = np.c_[0.4 + 0.8 * times, 1 + 0.3 * np.cos(4 * times)]
    return model, zakai.Samples(times, fixes, ["x", "y"], 0.25)


def timed(model, data, paths, tolerance):
    began = time.process_time()
    found = zakai.smooth(model, data, times=np.linspace(0, 4, STEPS + 1), paths=paths, tolerance=tolerance)
    return time.process_time() - began, found


for boundary, tolerance in ("reflecting", 0.01), ("absorbing", 0.03):
    case = pond(boundary)
    timed(*case, 2, 0.2)  # compiles
    (alone, _), (both, found) = timed(*case, 0, tolerance), timed(*case, PATHS, tolerance)
    print(f"{boundary} walls, the smoother on {found.unknowns:,} unknowns: {alone:.2f} s")
    print(f"{boundary} walls, {PATHS:,} paths of {STEPS} steps: {both - alone:.2f} s")
    mean, error = found.paths.estimate()
    miss = (mean - found.smoother.mean) / error
    print(f"{boundary} walls, RMS miss of their mean in standard errors: {np.sqrt(np.mean(miss**2)):.2f}")
