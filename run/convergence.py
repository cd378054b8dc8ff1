"""Print and plot the errors of the smoother in space and in time, on 1D models whose answers are known.

run/env python run/convergence.py [PICTURE]
"""

import sys
from pathlib import Path

import numpy as np

import zakai
from zakai.methods.pictures import plots

BOX = [[-8, 8]]
MODELS = {
    "Kalman–Bucy": zakai.Linear(-0.7, 0.9, 1.3, 0.8, 0.3, 0.6, offset=0.4, start=0),
    "Beneš": zakai.Benes(1.2, 0.8, 0.9, 1.1, 0.2, 0.5, start=0),
}
DEGREES, CELLS, SUBSTEPS = (1, 2, 3, 4), (56, 80, 112), (1, 2, 4, 8)
TIMES = np.linspace(0, 1, 9)


def error(reference, kind, **resolution):
    """The worst error of the filter's and the smoother's means and standard deviations, in standard deviations."""
    data = reference.simulate(TIMES, 1, kind)[1]
    found = zakai.smooth(reference.model(BOX), data, fields=0, solver=zakai.Solver(1e-6, **resolution))
    exact = reference.smooth(data)
    pairs = (found.filter, exact.filter), (found.smoother, exact.smoother)
    return max((np.maximum(abs(a.mean - b.mean), abs(a.sd - b.sd)) / b.sd).max() for a, b in pairs)


def in_space(reference, degree):
    """Cell widths and errors. Between samples time is not approximated."""
    errors = [error(reference, "samples", cells=cells, degree=degree) for cells in CELLS]
    return np.ptp(BOX) / np.array(CELLS), np.array(errors)


def in_time(reference):
    """Time steps and errors on a path, with cells that are fine enough not to matter."""
    errors = [error(reference, "path", cells=24, degree=7, substeps=count) for count in SUBSTEPS]
    return TIMES[1] / np.array(SUBSTEPS), np.array(errors)


def order(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def study():
    """Print the study, and return its figure."""
    page = plots.figure(9, 3.4)
    *spaces, time = page.subplots(1, 3, gridspec_kw={"left": 0.085, "right": 0.99, "bottom": 0.14, "wspace": 0.24})

    def show(ax, case, label, sizes, errors):
        slope = f"order {order(sizes, errors):.1f}"
        print(f"{case:34}{slope}   errors", *(f"{e:.1e}" for e in errors))
        ax.loglog(sizes, errors, "o-", markersize=3.5, linewidth=1.1, label=f"{label}: {slope}")

    for ax, (name, reference) in zip(spaces, MODELS.items()):
        for degree in DEGREES:
            show(ax, f"{name}, samples, degree {degree}", f"degree {degree}", *in_space(reference, degree))
        ax.set(title=f"{name} model, samples", xlabel="cell width", ylim=(1e-16, 1e-1))
        ax.set_xticks([0.15, 0.2, 0.25])
    for name, reference in MODELS.items():
        show(time, f"{name}, path, in time", name, *in_time(reference))
    time.set(title="Paths", xlabel="time step")
    time.set_xticks([0.02, 0.05, 0.1])
    spaces[0].set_ylabel("worst error (posterior sd)")
    for ax in page.axes:
        ax.tick_params(which="minor", labelbottom=False)
        ax.legend(loc="lower right", fontsize=8)
    return page


if __name__ == "__main__":
    picture = Path(sys.argv[1] if len(sys.argv) > 1 else "out/convergence.png")
    picture.parent.mkdir(parents=True, exist_ok=True)
    plots.save(study, picture, {})
    print(f"The picture is {picture}")
