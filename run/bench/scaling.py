"""A filter in three dimensions under MPI: speed and memory on two ranks, its messages, and an estimate for a cluster.

Each run is one forward sweep at a fixed resolution, without the second that would estimate its error. Times are wall
seconds, with set-up. Figures for a step are means over the second half of the sweep.
`scaling.py CELLS ROWS` makes one run and prints its record.
"""

import json
import resource
import sys
import time
from collections import Counter
from math import log2

import numpy as np
from measure import execute, report, report_race
from problems import PROBLEMS

DEGREE = 4
TINY, LARGE, VAST = (4, 2), (20, 16), (32, 3)  # cells a side, and rows
LATENCY, BANDWIDTH = 10e-6, 1e9  # assumed of a cluster: seconds a message, and bytes a second for each rank


def count(counts):
    """Count this rank's reductions and halo exchanges, before the modules that make them are imported."""
    from zakai import parallel

    def counting(function, cost):
        def counted(first, *others):
            counts.update(cost(first))
            return function(first, *others)

        return counted

    def exchange(halo):
        return {"exchanges": 1, "bytes": 8 * len(halo.ghosts)}

    parallel.total = counting(parallel.total, lambda comm: {"reductions": 1})
    parallel.together = counting(parallel.together, lambda comm: {"reductions": 1})
    from zakai.operators.matrix import Halo, Matrix

    Halo.update = counting(Halo.update, exchange)
    Matrix.__call__ = counting(Matrix.__call__, lambda matrix: exchange(matrix.halo) if matrix.comm.size > 1 else {})


def run(cells, rows):
    counts, marks = Counter(), []
    count(counts)
    from mpi4py.MPI import COMM_WORLD as comm

    import zakai
    from zakai.sweeps.problem import Problem
    from zakai.sweeps.resolution import first_resolution

    rotor, solver = PROBLEMS["rotor"], zakai.Solver(cells=3 * [cells], degree=DEGREE, memory=16)
    model = zakai.Diffusion(zakai.Box(rotor.box), **rotor.model(), boundary="reflecting")
    problem = Problem(model, zakai.Samples(*rotor.data(rows), "x", rotor.noise), comm=comm)
    began = time.perf_counter()
    sweep = first_resolution(problem, solver).sweep(problem, solver)
    marks.append((0, {**counts, "seconds": time.perf_counter()}))
    for block in sweep.forward():
        marks.append((block.events.stop, {**counts, "seconds": time.perf_counter()}))
    seconds, mean = time.perf_counter() - began, sweep.space.comm.allreduce(sweep.space.nodes @ block.law[-1])
    peak = max(comm.allgather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    (first, before), (last, after) = marks[(len(marks) - 1) // 2], marks[-1]
    step = {key: (after[key] - before.get(key, 0)) / max(last - first, 1) for key in after}
    if comm.rank == 0:
        record = {"unknowns": sweep.space.size, "seconds": seconds, "megabytes": peak, "step": step}
        print(json.dumps(record | {"answer": [sweep.log_evidence, *mean]}))


def on(ranks, case):
    return json.loads(execute("mpirun", "-n", ranks, sys.executable, __file__, *case).output.splitlines()[-1])


def apart(one, other):
    return f"{abs(np.subtract(one['answer'], other['answer'])).max():.1g}"


def estimate(two, ranks):
    """The parallel efficiency of a step when each rank holds a cube as large as on two ranks.

    There a rank exchanges one face, and here six; a reduction takes log₂(ranks) messages. Nothing overlaps.
    """
    step = two["step"]
    halos = 6 * (step["exchanges"] * LATENCY + step["bytes"] / 2 ** (2 / 3) / BANDWIDTH)
    return step["seconds"] / (step["seconds"] + halos + step["reductions"] * log2(ranks) * LATENCY)


def main():
    on(1, (10, 20))  # compiles
    one, two = on(1, LARGE), on(2, LARGE)
    work, step = f"3D, {two['unknowns']:,} unknowns, {LARGE[1]} rows, two ranks", two["step"]
    report_race(work, two["seconds"], one["seconds"], "one rank", 1.7, f"results {apart(one, two)} apart")
    report_race("the same, one step of its time loop", step["seconds"], one["step"]["seconds"], "one rank")
    share = two["megabytes"] / one["megabytes"]
    figure = f"{share:.0%} ({two['megabytes']:,.0f} MB against {one['megabytes']:,.0f} MB)"
    report("the same, peak memory a rank", figure, "one rank", "at most 60%", share <= 0.6)
    figure = (
        f"{step['reductions']:.0f} reductions; {step['exchanges']:.0f} halo exchanges, {step['bytes'] / 1e6:.1f} MB"
    )
    report("the same, messages a step and rank", figure)
    for ranks in 64, 1024:
        work = f"**estimate**: a step on {ranks:,} ranks, {two['unknowns'] * ranks / 2e6:.0f} million unknowns"
        report(work, f"{estimate(two, ranks):.0%} of the speed a rank", "two ranks")
    vast = on(2, VAST)
    figure = f"{vast['seconds']:.3g} s, {vast['step']['seconds']:.2g} s a step, {vast['megabytes']:,.0f} MB a rank"
    report(f"3D, {vast['unknowns']:,} unknowns, {VAST[1]} rows, two ranks", figure)
    one, eight = on(1, TINY), on(8, TINY)
    report(f"3D, {one['unknowns']:,} unknowns, eight ranks", f"results {apart(one, eight)} apart", "one rank")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
