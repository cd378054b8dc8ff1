"""The dual problem at t = 0 to 1%: on a line against single filter runs, and in the plane on two ranks."""

import subprocess
import sys
import time
from statistics import median

from measure import report
from mpi4py import MPI

import zakai

LINES = {
    "double well": (zakai.Diffusion(zakai.Box([[-3, 3]]), "x - x**3", 0.8, "exp(-2*x**2)"), 0.6),
    "Beneš": (zakai.Diffusion(zakai.Box([[-8, 8]]), "tanh(x)", 1.0, "cosh(x)*exp(-x**2)"), 1.0),
}


def seconds(job):
    began = time.process_time()
    job()
    return time.process_time() - began


def line(name, model, noise):
    """The filter follows 100 rows of data over the same horizon, at the same tolerance."""
    sensor = zakai.Path(h="x", noise=noise)
    paths = [drawn.observations for drawn in zakai.simulate_ensemble(model, sensor, 1.0, 0.01, 15)]
    single = median(seconds(lambda data=data: zakai.filter(model, data, fields=0)) for data in paths)
    whole = median(seconds(lambda s=s: zakai.dual(model, sensor, "x", 1.0, steps=0, seed=s)) for s in range(3))
    print(f"{name}, one filter run: {1e3 * single:.1f} ms")
    print(f"{name}, dual problem: {whole:.2f} s")
    report(f"{name}, dual problem", f"{whole / single:.0f} runs", "our filter", "200 runs", whole <= 200 * single)


def plane():
    basin = zakai.Polygon([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]])
    model = zakai.Diffusion(basin, ["0.8 - y", "x - 0.8"], 0.5, "exp(-3*((x - 1)**2 + (y - 0.5)**2))")
    solver = zakai.Solver(cells=1000, degree=2)
    found = zakai.dual(model, zakai.Path(h="x", noise=0.4), "y", 1.0, steps=0, solver=solver)
    if MPI.COMM_WORLD.rank == 0:
        print(f"basin, unknowns: {found.space.size}")
        print(f"basin, error estimate: {found.error_estimate:.2g}")
        print(f"basin, cost less expected variance: {found.cost - found.expected_variance:.2g}")
        report("basin, two ranks", f"{found.seconds:.1f} s", target="about 60 s", met=found.seconds < 66)


if __name__ == "__main__":
    if sys.argv[1:] == ["plane"]:
        plane()
    else:
        for name, case in LINES.items():
            line(name, *case)
        subprocess.run(["mpirun", "-n", "2", sys.executable, __file__, "plane"], check=True)
