"""Write fit_well.csv: noisy positions of three particles in a tilted double well, by Euler's method."""

from pathlib import Path

import numpy as np

DEPTH, TILT, KICK, ERROR, STEP = 1.0, 0.15, 0.8, 0.3, 1e-3

rng, rows = np.random.default_rng(1), ["particle,t,position"]
x = rng.normal(0, 0.5**0.5, 3)
for time in 0.25 * np.arange(200):
    rows += [f"{name},{time:g},{seen:.3f}" for name, seen in zip("abc", rng.normal(x, ERROR))]
    for _ in range(round(0.25 / STEP)):
        x = x + (DEPTH * (x - x**3) + TILT) * STEP + KICK * STEP**0.5 * rng.normal(size=3)
Path(__file__).with_name("fit_well.csv").write_text("\n".join(rows) + "\n")
