"""Filters on many paths at once against a loop over the filter, on the same cells, steps and data.

The first loop calls `zakai.filter`, which also checks its error on a finer space. The second is the least that a loop
could do: one forward sweep a path, on a space that is built once. The ensemble's time includes building its space.
"""

from dataclasses import replace
from time import process_time

import numpy as np
from mpi4py import MPI

import zakai
from zakai.sweeps.ensemble.equations import Batch
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import first_resolution

STEPS, LOOPED = 100, 6
TIMES = np.linspace(0, 1, STEPS + 1)
RATES = [[-1.0, 0.7, 0.3], [0.5, -1.5, 1.0], [0.8, 0.4, -1.2]]
WELL = zakai.Diffusion([[-3, 3]], ["x - x**3"], 0.6, "exp(-3*(x - 0.5)**2)")
DUFFING = zakai.Diffusion([[-3, 3], [-4, 4]], ["y", "x - x**3 - y/2"], [0.4, 0.6], "exp(-2*(x**2 + y**2))")
ROOM = zakai.Diffusion(zakai.Polygon([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]), ["0.3", "0"], 0.5)
CASES = {
    "chain": (zakai.Chain(RATES), zakai.Solver(substeps=1), 4096),
    "1D box": (WELL, zakai.Solver(cells=16, degree=6, substeps=1), 1024),
    "2D box": (DUFFING, zakai.Solver(cells=[12, 12], degree=4, substeps=1), 256),
    "2D mesh": (ROOM, zakai.Solver(degree=4, substeps=1), 256),
}


def per_path(job, count):
    """The least of two runs' CPU seconds a path, and the result."""
    seconds = []
    for _ in range(2):
        began, found = process_time(), job()
        seconds.append((process_time() - began) / count)
    return min(seconds), found


def compare(name, model, solver, count):
    rises = np.random.default_rng(0).normal(0, STEPS**-0.5, (STEPS, count, 1))
    paths = [zakai.Path(TIMES, np.append(0, rises[:, k].cumsum()), "x") for k in range(LOOPED)]
    problem = Problem(model, zakai.Path(h="x"), TIMES[-1:], comm=MPI.COMM_SELF)
    resolution = first_resolution(problem, solver)
    space, depth = resolution.layout.space(resolution.degree), 14.0
    # An event weighs by the halves of the steps on either side of it.
    halves = np.pad(rises / 2, [(2, 1), (0, 0), (0, 0)])
    halves = halves[:-1] + halves[1:]

    def ensemble():
        batch = Batch(problem, resolution.layout.space(resolution.degree), 1 / STEPS, depth=depth)
        for step in batch.forward(halves):
            laws = step.law
        return laws @ space.nodes[0]

    def sweeps():
        shallow = replace(resolution, depth=depth)
        for path in paths:
            for _ in shallow.sweep(Problem(model, path, comm=MPI.COMM_SELF), solver, space=space).forward():
                pass

    together, means = per_path(ensemble, count)
    looped, found = per_path(lambda: [zakai.filter(model, path, solver=solver, fields=0) for path in paths], LOOPED)
    swept = per_path(sweeps, LOOPED)[0]
    apart = max(abs(mean - each.filter.mean[-1, 0]) / each.filter.sd[-1, 0] for mean, each in zip(means, found))
    print(f"{name}, {space.size} unknowns, ensemble of {count}, ms a path: {1e3 * together:.3g}")
    print(f"{name}, times faster than a loop over zakai.filter: {looped / together:.3g}")
    print(f"{name}, times faster than a loop over bare sweeps: {swept / together:.3g}")
    print(f"{name}, difference of the means in sd: {apart:.1g}")


if __name__ == "__main__":
    for name, case in CASES.items():
        compare(name, *case)
