"""Every command at a small size, a usual size and ten times that, on models that nothing was tuned to.

Each figure is the CPU time and peak memory of one whole process, at the default tolerance and with its picture. Gaps
between rows are uneven. Two processes run at a time. Arguments choose jobs by name, to run singly.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import ROOT, execute, report, write_case

LIMIT = 10  # CPU seconds for one process
GAP, THINNING = 0.2, 8  # the mean gap, and the simulated steps in it


def case(domain, model, h, noise, **parameters):
    sensor = {"columns": [f"sensor{k}" for k in range(len(h))], "h": h, "noise": noise}
    return {"domain": domain, "parameters": parameters, "model": model | {"start": 0}, "observations": sensor}


LINE = {"box": [[-3, 3]]}
BAY = {"polygon": [[0, 0], [3, 0], [3.5, 1.5], [2, 2.4], [0, 2]], "holes": [[[1.4, 0.8], [2, 0.9], [1.7, 1.4]]]}
FORCED = {"drift": ["x - x**3 + push*sin(t)"], "sigma": 0.6, "prior": "exp(-2*x**2)"}
TILTED = {"drift": ["push*cos(2*x) - x"], "sigma": "kick", "prior": "exp(-2*x**2)"}
CYCLE = {"drift": ["y", "(1 - x**2)*y/2 - x"], "sigma": [0.4, 0.6], "prior": "exp(-(x - 1)**2 - y**2)"}
GYRE = {"drift": ["0.3*(1.1 - y)", "0.3*(x - 1.7)"], "sigma": "kick", "prior": "exp(-4*((x - 0.7)**2 + (y - 1)**2))"}
MODELS = {
    "forced well": case(LINE, FORCED, ["x"], 0.4, push=0.6),
    "tilted line": case(LINE, TILTED, ["x"], 0.4, push=0.6, kick=0.7),
    "van der Pol": case({"box": [[-5, 5], [-6, 6]]}, CYCLE, ["x"], 0.5),
    "2D mesh": case(BAY, GYRE, ["x", "y"], 0.4, kick=0.5),
    "2D mesh with a tide": case(BAY, GYRE | {"drift": ["0.4*sin(t)", "0.1*x*cos(t)"]}, ["x", "y"], 0.4, kick=0.5),
    "3D mesh": case({"file": str(ROOT / "meshes/pear.geo")}, {"drift": ["-y", "x", 0.2], "sigma": 0.7}, ["x"], 0.5),
}
PATH, ABSORBING = {"kind": "path"}, {"boundary": "absorbing"}

# The command, the model, what the size counts, the small and usual sizes, and a size's rows and further keys.
JOBS = [
    ("filter", "forced well", "rows", 10, 100, lambda n: (n, {})),
    ("filter", "van der Pol", "rows", 10, 100, lambda n: (n, {})),
    ("filter", "2D mesh with a tide", "rows", 3, 10, lambda n: (n, {})),
    ("smooth", "2D mesh", "rows", 5, 50, lambda n: (n, {})),
    ("smooth", "3D mesh", "rows", 3, 10, lambda n: (n, {})),
    ("smooth", "2D mesh", "rows, absorbing", 3, 10, lambda n: (n, {"model": ABSORBING})),
    ("smooth", "2D mesh", "paths", 10, 1000, lambda n: (20, {"output": {"paths": n}})),
    ("fit", "tilted line", "rows", 50, 300, lambda n: (n, {"fit": {"free": ["push", "kick"]}})),
    ("fit", "2D mesh", "rows", 10, 20, lambda n: (n, {"fit": {"free": ["kick"]}})),
    ("pathwise", "tilted line", "rows", 10, 100, lambda n: (n, {"observations": PATH})),
    ("condition", "forced well", "units of time", 1, 3, lambda n: (0, {"condition": {"horizon": n, "end": [1]}})),
    ("eigen", "2D mesh", "modes", 1, 4, lambda n: (0, {"model": ABSORBING, "eigen": {"count": n}})),
    (
        "dual", "tilted line", "steps", 1, 5,
        lambda n: (0, {"observations": PATH, "dual": {"terminal": "x", "horizon": 1, "steps": n}}),
    ),
    (
        "observability", "2D mesh", "modes", 1, 3,
        lambda n: (0, {"observations": PATH | {"noise": 1}, "observability": {"horizon": 1, "modes": n}}),
    ),
    (
        "stability", "tilted line", "units of time", 0.2, 0.5,
        lambda n: (0, {"observations": PATH, "stability": {"wrong_prior": "exp(-(x - 0.5)**2)", "horizon": n}}),
    ),
    ("simulate", "2D mesh with a tide", "rows", 10, 100, lambda n: (0, {"simulate": {"horizon": n / 5, "step": 0.2}})),
    ("mesh", "2D mesh", "rows", 10, 100, lambda n: (n, {})),
]  # fmt: skip


def draw(folder, tables, rows):
    """The header and some rows, at random times, of data simulated from a case."""
    simulate = {"simulate": {"horizon": rows * GAP, "step": GAP / THINNING}, "output": {"picture": False}}
    tables = tables | simulate | {"model": {key: v for key, v in tables["model"].items() if key != "boundary"}}
    execute("zakai", "simulate", write_case(folder / "draw.toml", tables), "--out", folder / "drawn")
    header, *lines = (folder / "drawn/data.csv").read_text().splitlines(keepends=True)
    return header, [lines[k] for k in sorted(random.Random(0).sample(range(len(lines)), rows))]


def measure(job):
    command, model, unit, small, usual, keys = job
    sizes, figures, data = (small, usual, 10 * usual), [], None
    with TemporaryDirectory() as name:
        folder = Path(name)
        for size in sizes:
            rows, more = keys(size)
            tables = {table: MODELS[model].get(table, {}) | more.get(table, {}) for table in MODELS[model] | more}
            if rows:
                data = data or draw(folder, tables, keys(sizes[-1])[0])
                (folder / "data.csv").write_text("".join([data[0], *data[1][:rows]]))
                tables["observations"] |= {"file": "data.csv"}
            path = write_case(folder / "case.toml", tables)
            done = execute("zakai", command, path, "--out", folder / f"out{size}", limit=LIMIT)
            if done.status:
                figures.append(f"**over {LIMIT} s**" if done.status < 0 else f"**exit {done.status}**")
                print(done.output, end="", file=sys.stderr)
                break
            figures.append(f"{done.seconds:.1f} s, {done.megabytes:.0f} MB")
    return f"`{command}`, {model}, {' / '.join(f'{size:,g}' for size in sizes)} {unit}", " / ".join(figures)


if __name__ == "__main__":
    words = sys.argv[1:]
    chosen = [job for job in JOBS if not words or any(word in " ".join(job[:3]) for word in words)]
    with ThreadPoolExecutor(1 if words else 2) as pool:
        for line in pool.map(measure, chosen):
            report(*line)
