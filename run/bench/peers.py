"""Filtering the Duffing oscillator to an error of 1e-3, beside `particles`, `py-pde` and a Fourier code.

Times are CPU seconds of the solve alone, after compiling. zakai's include its set-up and error control. Each method
climbs a ladder of resolutions, and its cheapest rung within the error counts; the particle filter's time is
extrapolated from its last rung by error ∝ 1/√N. Draws docs/benchmarks.png.
"""

from functools import partial

import numpy as np
from measure import ROOT, install, least, report_race
from problems import PROBLEMS, fourier, miss, weigh

import zakai

PROBLEM, ROWS, ERROR = PROBLEMS["duffing"], 200, 1e-3
TIMES, VALUES = PROBLEM.data(ROWS)


def ours(tolerance):
    model = zakai.Diffusion(zakai.Box(PROBLEM.box), **PROBLEM.model())
    data = zakai.Samples(TIMES, VALUES, "x", PROBLEM.noise)
    return lambda: zakai.filter(model, data, tolerance=tolerance, fields=0).filter.mean


def spectral(modes, steps):
    return lambda: fourier(PROBLEM, VALUES, modes, steps)[0]


def finite_differences(cells, steps):
    """py-pde's compiled central differences, in RK4 steps that are compiled with them."""
    import numba
    import pde

    grid, dt = pde.CartesianGrid(PROBLEM.box, cells), PROBLEM.gap / steps
    points = np.moveaxis(grid.cell_coords, -1, 0).copy()
    (a, b), (c, d) = PROBLEM.drift(*points), np.square(PROBLEM.sigma) / 2
    names = "d_dx", "d_dy", "d2_dx2", "d2_dy2"
    dx, dy, dxx, dyy = (grid.make_operator(name, bc={"value": 0}, backend="numba") for name in names)

    @numba.njit(fastmath=True)
    def rate(p):
        return c * dxx(p) + d * dyy(p) - dx(a * p) - dy(b * p)

    @numba.njit(fastmath=True)
    def advance(p):
        for _ in range(steps):
            term = p
            for order in range(4, 0, -1):  # RK4 for a linear equation, by Horner's rule
                term = p + dt / order * rate(term)
            p = term
        return p

    advance(np.zeros(grid.shape))
    return lambda: weigh(PROBLEM, points, advance, VALUES)[0]


def bootstrap(count):
    """The bootstrap filter with systematic resampling. One Heun step a gap has weak order two."""
    import particles
    from particles.collectors import Moments

    rng, gap = np.random.default_rng(0), PROBLEM.gap
    np.random.seed(0)  # the resampler's

    def drift(x):
        return np.array([x[1], x[0] * (1 - x[0] * x[0]) - x[1] / 2])  # products are far faster than a cube

    class Duffing(particles.FeynmanKac):
        def M0(self, N):
            return self.M(0, rng.normal(0, 0.5, (N, 2)))

        def M(self, t, xp):
            x = np.ascontiguousarray(xp.T)
            kicked, slope = x + rng.standard_normal(x.shape) * (np.c_[PROBLEM.sigma] * gap**0.5), drift(x)
            return (kicked + gap / 2 * (slope + drift(kicked + gap * slope))).T

        def logG(self, t, xp, x):
            return -0.5 * ((x[:, 0] - VALUES[t]) / PROBLEM.noise) ** 2

    def solve():
        run = particles.SMC(Duffing(ROWS), count, collect=[Moments(mom_func=lambda weights, x: weights @ x)])
        run.run()
        return np.array(run.summaries.moments)

    return solve


LADDERS = {
    "zakai": [partial(ours, tolerance) for tolerance in (0.1, 0.03, 0.01, 0.005, 1e-3, 1e-4)],
    "Fourier": [partial(spectral, modes, modes // 4 - 1) for modes in (24, 28, 32, 36, 40, 48, 60)],
    "py-pde": [partial(finite_differences, *rung) for rung in ((96, 6), (288, 20))],
    "particles": [partial(bootstrap, count) for count in (3000, 30_000, 300_000)],
}
TARGETS = {"particles": ("`particles`, by √N", 100), "py-pde": ("`py-pde`", 20), "Fourier": ("a Fourier code", 0)}


def climb(ladder, reference):
    """Each rung's seconds and error. Short runs are made twice."""
    for rung in ladder:
        solve = rung()
        seconds, means = least(solve, 1)
        yield min(seconds, least(solve, 1)[0]) if seconds < 2 else seconds, miss(means, reference)


def cost(curve):
    """The seconds to reach the error, and how they were found."""
    if reached := [rung for rung in curve if rung[1] <= ERROR]:
        return min(reached)[0], f"error {min(reached)[1]:.1e}"
    seconds, error = curve[-1]
    return seconds * (error / ERROR) ** 2, f"time extrapolated from {seconds:.2g} s at error {error:.1e}"


def draw(curves):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, curve), marker in zip(curves.items(), "osD^"):
        (line,) = axes.loglog(*zip(*sorted(curve, key=lambda rung: -rung[1])), marker=marker, label=name)
        if min(error for _, error in curve) > ERROR:
            ends = curve[-1], (cost(curve)[0], ERROR)
            axes.loglog(*zip(*ends), "--", color=line.get_color(), label=f"{name}, extrapolated")
    axes.axhline(ERROR, color="grey", linewidth=0.8, zorder=0)
    axes.set(xlabel="CPU seconds, solve alone", ylabel="RMS error of the mean, in posterior sd")
    axes.set_title(f"Filtering the Duffing oscillator, {ROWS} rows")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs/benchmarks.png", dpi=120)


def main():
    install("particles==0.4", "py-pde==0.60.0", "joblib==1.6.0", "cloudpickle==3.1.1")
    reference = fourier(PROBLEM, VALUES, 80, 24)
    curves = {name: list(climb(ladder, reference)) for name, ladder in LADDERS.items()}
    seconds, how = cost(curves["zakai"])
    for name, (beside, target) in TARGETS.items():
        theirs, their_how = cost(curves[name])
        work = f"Duffing, {ROWS} rows, to {ERROR:g}"
        report_race(work, seconds, theirs, beside, target, f"our {how}, their {their_how}")
    draw(curves)


if __name__ == "__main__":
    main()
