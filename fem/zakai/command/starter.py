"""Write a starter case, and simulated data beside it. No file is ever replaced."""

import json
import random
from pathlib import Path

from zakai.errors import InputError

CASE = """\
# A particle in a double well, seen through noise:  dX = depth (X - X^3) dt + sigma dB,  y = X + noise.

[domain]
box = [[-3, 3]]            # one to three intervals; or polygon = [[x, y], ...]; or file = "mesh.msh"

[parameters]
depth = 1.0

[model]
drift = ["depth*(x - x**3)"]
sigma = 0.7
prior = "exp(-2*x**2)"     # a density up to a constant, or {{ point = [0] }}
start = 0

[observations]
file = {data}
time = "t"                 # numbers, or dates with time_unit = "hour"
columns = ["value"]
h = ["x"]                  # what each column measures
noise = 0.5                # its standard deviation

[solver]
tolerance = 1e-2           # in posterior standard deviations

[output]
times = [31, 32]           # further times to report: here a forecast

[simulate]
horizon = 30
step = 0.1
"""


def write(case: Path) -> str:
    """Write the two files, and say what to do next. A folder gets a case.toml."""
    case = case if case.suffix and not case.is_dir() else case / "case.toml"
    data = case.with_name(f"{case.stem}-data.csv")
    for path in case, data:
        if path.exists():
            raise InputError(f"{path}: exists already; name another file, like `zakai init other.toml`")
    draw, x, rows = random.Random(1).gauss, 0.0, ["t,value"]
    for row in range(1, 301):
        for _ in range(100):
            x += (x - x**3) * 1e-3 + draw(0, 0.7 * 1e-3**0.5)
        rows.append(f"{row / 10},{x + draw(0, 0.5):.4f}")
    case.parent.mkdir(parents=True, exist_ok=True)
    data.write_text("\n".join(rows) + "\n", "utf-8")
    case.write_text(CASE.format(data=json.dumps(data.name, ensure_ascii=False)), "utf-8")
    return f"Wrote {case} and {data}. Next: zakai smooth {case} --out result"
